"""Boxes, completeness grids and random draws, against SciPy."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats
from scipy.special import expit, log_ndtr

from hetmix_sklearn._models.gaussian.completeness import CompletenessGrid
from hetmix_sklearn._models.gaussian.lattices import BLUR
from hetmix_sklearn._models.gaussian.truncated import (
    Sources,
    censored,
    log_interval,
    log_mass,
    over_box,
)

INF = np.inf


def one(function, *arrays):
    return function(*(np.asarray(array, dtype=float)[..., None] for array in arrays))


def adaptive(low, high, rho):
    """The log-chance of a rectangle, by integrating around the peak of the first dimension."""
    rest = np.sqrt(1 - rho**2)

    def logs(x):
        a, b = (low[1] - rho * x) / rest, (high[1] - rho * x) / rest
        a, b = np.minimum(a, -b), np.minimum(b, -a)
        return stats.norm.logpdf(x) + log_ndtr(b) + np.log(-np.expm1(log_ndtr(a) - log_ndtr(b)))

    x = np.linspace(max(low[0], -60), min(high[0], 60), 20001)
    x = x[np.convolve(logs(x) > logs(x).max() - 40, [1, 1, 1], "same") > 0]
    peak, knots = logs(x).max(), np.linspace(x[0], x[-1], 12)[1:-1]
    area = integrate.quad(lambda t: np.exp(logs(t) - peak), x[0], x[-1], points=knots, epsabs=0)[0]
    return peak + np.log(area)


@pytest.mark.parametrize("rho", [-0.95, -0.4, 0, 0.6, 0.995])
def test_rectangles_keep_their_digits_in_the_tails(rho):
    sides = [(-INF, 0.3), (0, INF), (-1, 2), (-INF, -10), (10, INF), (4, 4.5)]
    for first, second in product(sides, repeat=2):
        low, high = np.transpose([first, second])
        found = one(log_mass, low, high, [[1, rho], [rho, 1]])
        assert_allclose(found, adaptive(low, high, rho), atol=1e-8, rtol=1e-9)


@pytest.mark.parametrize("c", [3, 4])
@pytest.mark.parametrize("shift", [0.5, -3, -10])
def test_orthants_match_a_one_factor_integral(c, shift):
    loadings, high = np.array([0.9, -0.3, 0.6, 0.75])[:c], shift + np.array([0, 1, 0.3, -0.5])[:c]
    factor = np.linspace(-40, 40, 40001)[:, None]
    logs = log_ndtr((high - loadings * factor) / np.sqrt(1 - loadings**2)).sum(axis=1)
    expected = np.logaddexp.reduce(logs + stats.norm.logpdf(factor[:, 0])) + np.log(0.002)
    covariance = np.where(np.eye(c), 1, np.outer(loadings, loadings))
    assert_allclose(one(log_mass, [-INF] * c, high, covariance), expected, atol=1e-6)


@pytest.mark.parametrize("c", [3, 4])
@pytest.mark.parametrize("strength", [0.3, 0.7, 0.97])
def test_boxes_match_a_one_factor_integral(c, strength):
    """Weak correlations go by Plackett's identity, and strong ones or far boxes by quadrature."""
    rng = np.random.default_rng(0)
    loadings = strength * np.array([1, -0.9, 0.6, 0.95])[:c, None]
    low = rng.normal(-1, 1, (c, 12))
    high = np.where(rng.random(low.shape) < 0.3, INF, low + rng.uniform(1, 4, low.shape))
    factor = np.linspace(-12, 12, 2001)[:, None, None]
    sides = ((end - loadings * factor) / np.sqrt(1 - loadings**2) for end in (low, high))
    logs = log_interval(*sides).sum(axis=1) + stats.norm.logpdf(factor[:, 0])
    covariance = np.where(np.eye(c), 1, loadings * loadings.T)[..., None]
    expected = np.logaddexp.reduce(logs) + np.log(0.012)
    assert_allclose(
        log_mass(low, high, covariance), expected, atol=1e-9 if strength < 0.9 else 1e-6
    )


def test_an_interval_far_out_stays_finite():
    low, high = np.array([50, -INF, -1001.0]), np.array([INF, -1e6, -1000])
    assert_allclose(log_interval(low, high), log_ndtr([-50, -1e6, -1000]))
    with np.errstate(all="ignore"):
        found = over_box(low[None], high[None], np.ones((1, 1, 3)))
    assert_allclose(found.score[0], [50.02, -1e6, -1000], rtol=1e-4)
    assert_allclose(found.precision[0, 0], 1, rtol=1e-3)
    assert np.abs(found.higher()).max() < 1e-3


@pytest.mark.parametrize("edge", [-1, 2, 10])
def test_derivatives_are_the_cumulants_of_a_truncated_normal(edge):
    law, found = stats.truncnorm(edge, INF), one(over_box, [edge], [INF], [[1]])
    mean = law.expect(lambda x: x, ub=edge + 12)
    second, third, fourth = (
        law.expect(lambda x, n=n: (x - mean) ** n, ub=edge + 12) for n in (2, 3, 4)
    )
    assert_allclose([found.score[0, 0], found.precision[0, 0, 0]], [mean, 1 - second], rtol=1e-8)
    assert_allclose(np.ravel(found.higher()), [third, fourth - 3 * second**2], atol=1e-8)


def tabulated(chances, c, covariance=None):
    """Between -8 and 8, and finest for a normal vector at 0."""
    foci = np.zeros((1, c)), np.array([np.eye(c) if covariance is None else covariance])
    return CompletenessGrid.of(chances, np.arange(c), np.outer([-8, 8], np.ones(c)), foci, level=0)


@pytest.mark.parametrize(("variance", "error"), [(1e-3, 5e-4), (0.01, 2e-5), (1, 1e-6)])
def test_a_grid_holds_for_narrow_components_too(variance, error):
    grid = tabulated(lambda w: stats.norm.cdf(w @ [1, -0.5]), 2)
    means = np.random.default_rng(0).uniform(-1, 1, (2, 20))
    found = grid.integral(means, variance * np.eye(2)[..., None]).log_mass
    assert_allclose(found, log_ndtr([1, -0.5] @ means / np.sqrt(1 + 1.25 * variance)), atol=error)


def test_a_grid_follows_a_mask_with_a_hole():
    grid = tabulated(lambda w: 1.0 * (np.hypot(*w.T) > 1), 2)
    offsets = np.linspace(0, 2, 9)
    found = grid.integral(np.array([offsets, 0 * offsets]), np.eye(2)[..., None]).log_mass
    assert_allclose(found, stats.ncx2.logsf(1, 2, offsets**2), atol=1e-4)


@pytest.mark.parametrize(("c", "rho"), [(1, 0), (2, 0.3), (2, 0.9999), (3, -0.2), (3, 0.95)])
def test_a_grid_has_the_four_derivatives_of_a_normal_cdf(c, rho):
    normal = np.array([1, -0.5, 0.7])[:c]
    covariance = rho + (1 - rho) * np.eye(c)
    grid = tabulated(lambda w: stats.norm.cdf(w @ normal), c, covariance)
    assert (grid.turned is not grid.upright) == (rho > 0.9)
    found = one(grid.integral, np.full(c, -0.3), covariance)

    std = np.sqrt(1 + normal @ covariance @ normal)
    x = np.linspace(-0.5, 0.5, 41)
    series = np.polynomial.Polynomial.fit(x, log_ndtr(x - 0.3 * normal.sum() / std), 10)
    direction = np.ones(1)
    whitening = np.ones((1, 1))
    for order, tensor in enumerate(
        [found.log_mass, found.score, -found.precision, *found.higher()]
    ):
        errors = tensor.ravel() - series.deriv(order)(0) * direction
        assert abs(errors @ whitening).max() < 1e-3
        whitening = np.kron(whitening, np.linalg.cholesky(covariance))
        direction = np.kron(direction, normal / std)


@pytest.mark.parametrize("c", [1, 2, 3])
@pytest.mark.parametrize(("blur", "error"), [(BLUR, 1e-9), (BLUR / 2, 1e-3)])
def test_a_batch_over_many_tiles_has_the_integrals_of_single_ones(c, blur, error):
    grid = tabulated(lambda w: 0.1 + 0.9 * (w.sum(axis=1) > 0.2), c)
    rng = np.random.default_rng(0)
    means = rng.uniform(-7, 7, (c, 12))
    covariances = np.eye(c)[..., None] * np.exp(rng.uniform(-3, 5, (c, 12)))
    singles = [one(grid.integral, means[:, i], covariances[..., i]).log_mass[0] for i in range(12)]
    found = replace(grid, blur=blur).integral(means, covariances).log_mass
    assert_allclose(found, singles, atol=error)


def test_a_grid_has_no_jump_where_it_changes_its_lattice():
    grid = tabulated(lambda w: 1.0 * (w @ [1, 0.3] > 0.2), 2)
    variances = np.geomspace(0.2, 1, 2000)
    found = grid.integral(np.zeros((2, 1)), variances * np.eye(2)[..., None]).log_mass
    assert abs(np.diff(found, 3)).max() < 2e-7


def test_the_chance_goes_on_falling_far_beyond_a_grid():
    grid, means = tabulated(lambda w: expit(w[:, 0]), 1), np.array([[10, 30, 300, 3000]])
    found = grid.integral(means, np.ones((1, 1, 1)))
    assert_allclose(found.log_mass[0], log_ndtr(-2), atol=1e-3)
    assert (np.diff(found.log_mass) < -10).all()
    assert (found.score < 0).all()


def test_a_grid_gives_the_mean_chance_in_a_box():
    box = np.array([[-1, 0.5], [2, 3]])
    mean = integrate.dblquad(lambda y, x: expit(x - 2 * y) / 7.5, *box.T.ravel())[0]
    grid = tabulated(lambda w: expit(w @ [1, -2]), 2, [[1, 0.99], [0.99, 1]])
    assert_allclose(grid.mean_over(box), mean, rtol=2e-4)
    assert_allclose(grid.at(np.array([[0.2, 0.1], [9, 0]])), [0.5, 0], atol=0.01)


def test_draws_are_thinned_even_if_hardly_any_is_kept():
    ends = np.full((2, 1, 1), INF) * [[[-1]], [[1]]]
    sources = Sources(np.zeros((1, 1)), np.ones((1, 1, 1)), *ends)
    rng = np.random.default_rng(0)
    drawn = sources.draw(np.zeros(2000, int), rng, lambda w: 1e-9 * stats.norm.cdf(2 * w[:, 0]))
    assert stats.kstest(drawn[:, 0], stats.skewnorm(2).cdf).pvalue > 0.01


def test_draws_follow_the_cut_and_thinned_distribution():
    rng, covariance = np.random.default_rng(0), np.array([[1, 0.7], [0.7, 2]])
    low, high = np.array([-INF, 1.5]), np.array([1, 4])
    sources = Sources(np.zeros((1, 2)), covariance[None], low[None], high[None])
    drawn = sources.draw(np.zeros(5000, int), rng, lambda w: expit(w[:, 0]))
    plain = rng.multivariate_normal([0, 0], covariance, 200_000)
    kept = ((low < plain) & (plain < high)).all(axis=1) & (
        rng.random(len(plain)) < expit(plain[:, 0])
    )
    for direction in [1, 0], [0, 1], [1, -1]:
        assert stats.ks_2samp(drawn @ direction, plain[kept] @ direction).pvalue > 0.01


def test_new_values_are_censored_as_often_and_as_high_as_the_old():
    rng = np.random.default_rng(0)
    values, thresholds = rng.normal(size=4000), rng.uniform(-1.5, 0.5, 4000)
    limit = 1 * (values < thresholds)
    values = np.maximum(values, thresholds)
    shown, sides = censored(rng.normal(size=(20, 4000)), values, limit, limit < 2, rng)
    assert abs(sides.mean() - limit.mean()) < 0.02
    assert abs(shown[sides == 1].mean() - values[limit == 1].mean()) < 0.03
    assert abs(shown[sides == 0].mean() - values[limit == 0].mean()) < 0.03
