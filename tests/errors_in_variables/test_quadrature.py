"""The density of a response under a normal linear predictor, against SciPy's quadrature."""

import naive_line as naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetmix_sklearn._models.glm.convolved import convolved
from hetmix_sklearn._models.glm.families import FAMILIES
from hetmix_sklearn._models.glm.family import Responses

pytestmark = pytest.mark.parametrize("family", naive.FAMILIES[1:])


def rows_of(family, rng, n):
    """Means, variances, dispersions, trials and responses over many powers of ten."""
    mean, variance = (
        rng.uniform(-4, 4 if family == "binomial" else 9, n),
        10 ** rng.uniform(-7, 1.5, n),
    )
    phi, trials = 10 ** rng.uniform(-3, 0.5, n), rng.choice([1, 1, 3, 40, 5000], n)
    etas = np.minimum(mean + 1.5 * variance**0.5 * rng.normal(size=n), 12)
    laws = (naive.response(family, *row) for row in zip(etas, phi, trials, strict=True))
    return (
        mean,
        variance,
        phi,
        trials,
        np.array([law.rvs(*a, random_state=rng) for law, a in laws], float),
    )


def found(family, mean, variance, phi, trials, y):
    rows = Responses(y, None, None, 1.0 * trials)
    integral, by_phi = convolved(FAMILIES[family], mean, variance, phi, rows)
    return integral.log_mass + FAMILIES[family].constant(rows), integral, by_phi


def test_the_density_matches_adaptive_quadrature(family):
    mean, variance, phi, trials, y = rows = rows_of(family, np.random.default_rng(0), 30)
    expected = [
        naive.adaptive(family, *row) for row in zip(y, mean, variance, phi, trials, strict=True)
    ]
    assert y.max() > 1000
    assert_allclose(found(family, *rows)[0], expected, atol=2e-7, rtol=0)


def test_a_cliff_beside_a_very_broad_predictor(family):
    y = 1.0 if family == "gamma" else 0.0
    for mean, variance in (3, 1e2), (-20, 1e3), (40, 1e3):
        rows = np.array([[mean], [variance], [0.5], [1], [y]])
        assert_allclose(
            found(family, *rows)[0], naive.adaptive(family, y, mean, variance, 0.5), atol=2e-7
        )


def test_derivatives_match_differences(family):
    mean, variance, phi, *rest = rows_of(family, np.random.default_rng(1), 200)
    _, integral, by_phi = found(family, mean, variance, phi, *rest)
    unit = 1 / np.sqrt(1 + integral.precision[0, 0])

    def chain(logs, integral, by_phi):
        return np.array(
            [logs, integral.score[0], -integral.precision[0, 0], integral.higher()[0][0, 0]]
        )

    up, down = (
        chain(*found(family, mean + s * 1e-2 * unit, variance, phi, *rest)) for s in (1, -1)
    )
    expected = integral.score[0], -integral.precision[0, 0], *(a[0, 0] for a in integral.higher())
    powers = unit ** np.arange(4)[:, None]
    assert_allclose((up - down) / 2e-2 * powers, expected * powers * unit, atol=3e-3)
    if by_phi is not None:
        up, down = (found(family, mean, variance, phi * (1 + s * 1e-3), *rest) for s in (1, -1))
        slopes = (
            np.r_[
                (chain(*up) - chain(*down))[:3] * powers[:3], [(up[2].slope - down[2].slope) * phi]
            ]
            / 2e-3
        )
        assert_allclose(
            slopes, np.array(by_phi[:4]) * [*powers[:3], phi] * phi, atol=2e-3, rtol=2e-3
        )
