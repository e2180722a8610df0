"""True values behind limits, projections and a background, against weighted draws."""

import naive_catalogues as naive
import numpy as np
import pytest
from naive_catalogues import fitted
from numpy.testing import assert_allclose
from scipy import integrate, stats

from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn import Measurements

pytestmark = pytest.mark.filterwarnings("error")


def weighted_draws(model, row, n=150_000):
    """True values from the mixture, with the likelihood of the row's measurements as weights."""
    true = model.sample(n, random_state=0)[0]
    (values,), (errors,), (gaps,), _, (limited,), ((low,), (high,)) = naive.rows_of(row)
    shown, seen = true if row.projection is None else true @ row.projection[0].T, ~gaps & ~limited
    noise = np.random.default_rng(1).multivariate_normal(0 * low.clip(0, 0), errors, n)
    weights = np.ones(n)
    if seen.any():
        among, residuals = errors[seen][:, seen], (values - shown)[:, seen]
        weights = stats.multivariate_normal.pdf(residuals, cov=among)
        noise += (residuals - noise[:, seen]) @ np.linalg.solve(among, errors[seen])
    inside = ((low < shown + noise) & (shown + noise < high))[:, limited].all(axis=1)
    return true, weights * inside / (weights @ inside)


@pytest.mark.parametrize("name", ["limits-1d", "limits-2d", "limits-gaps", "projection-2d"])
def test_denoise_and_posterior_match_weighted_draws(name):
    model, X = fitted(name)
    n_limits = naive.rows_of(X)[4].sum(axis=1)
    rows = np.concatenate([np.flatnonzero(n_limits == count)[:2] for count in range(4)])
    means, covariances = model.denoise(X[rows], return_cov=True, plug_in=True)
    quartiles = model.posterior(X[rows], plug_in=True).ppf([[0.25], [0.75]])
    for i, row in enumerate(rows):
        true, weights = weighted_draws(model, X[row])
        noise, stds = 4 * np.linalg.norm(weights), np.sqrt(np.diag(covariances[i]))
        assert_allclose((weights @ true - means[i]) / stds, 0, atol=noise)
        scatter = np.cov(true.T, aweights=weights, ddof=0)
        assert_allclose((scatter - covariances[i]) / np.outer(stds, stds), 0, atol=2 * noise)
        # With several limits the shape is approximate.
        below = [weights @ (true[:, 0] < end) for end in quartiles[:, i]]
        assert_allclose(below, [0.25, 0.75], atol=noise / 2 + 0.02 * (n_limits[row] > 1))


@pytest.mark.parametrize("limit", [-10, -0.5, 2])
def test_the_value_behind_an_exact_limit_is_a_truncated_normal(limit):
    model = Mixture(fixed_means=0, fixed_covariances=1).fit([[0.0], [1]], sample_error_var=0.1)
    row, law = Measurements([limit], 0, upper_limit=[True]), stats.truncnorm(-np.inf, limit)
    found, x = model.posterior(row), law.ppf([[1e-4], [0.3], [0.9]])
    for method, at in (
        ("pdf", x),
        ("cdf", x),
        ("sf", x),
        ("ppf", [[0.01], [0.7]]),
        ("cdf", [[limit + 1]]),
    ):
        assert_allclose(getattr(found, method)(at), getattr(law, method)(at), rtol=1e-7)
    mean, covariance = model.denoise(row, return_cov=True)
    assert_allclose([found.mean()[0], found.var()[0]], law.stats(), rtol=1e-7)
    assert_allclose([mean.item(), covariance.item()], law.stats(), rtol=1e-7)


def test_the_value_behind_a_noisy_limit_is_skewed():
    model = Mixture(fixed_means=0, fixed_covariances=1).fit([[0.0], [1]], sample_error_var=0.1)
    found, law = model.posterior(Measurements([0], 0.25, lower_limit=[True])), stats.skewnorm(2)
    x = np.linspace(-1, 3, 5)[:, None]
    assert_allclose([found.pdf(x), found.cdf(x)], [law.pdf(x), law.cdf(x)], atol=1e-10)
    assert_allclose([found.std(), found.false_sign_rate()], [[law.std()], [law.cdf(0)]])


def test_a_background_has_flat_true_values():
    model, _ = fitted("background-2d")
    low, high = model._state["background"]["box"][:, 1]
    flat = stats.uniform(low, high - low)
    laws = stats.norm(model.means_[:, 1], model.covariances_[:, 1, 1] ** 0.5)
    marginal = model.marginal(1)
    for method in "pdf", "cdf":
        expected = model.weights_ @ getattr(laws, method)(-2)
        expected += model.background_weight_ * getattr(flat, method)(-2)
        assert_allclose(getattr(marginal, method)(-2), expected, rtol=1e-6)
    mean = integrate.quad(lambda x: x * marginal.pdf(x), -9, 12, points=[low, high])[0]
    assert_allclose(marginal.mean(), mean, rtol=1e-6)

    # Strays, far outside the field.
    rows = Measurements(
        [[40, 41], [40, np.nan], [40, 0]], 0.04, upper_limit=[[0, 0], [0, 0], [0, 1]]
    )
    means, covariances = model.denoise(rows, return_cov=True)
    assert_allclose(means[:, 1], [41, flat.mean(), low / 2])
    assert_allclose(covariances[:, 1, 1], [0.04, flat.var(), low**2 / 12])
    each = model.posterior(rows, 1)
    assert_allclose([each.mean(), each.var()], [means[:, 1], covariances[:, 1, 1]], rtol=1e-5)

    given = model.condition([1.0, np.nan], sample_error_var=0.04)
    shares = model.predict_proba([[1.0, np.nan]], sample_error_var=0.04)[0]
    assert_allclose([*given.weights_, given.background_weight_], shares)
    assert_allclose(
        given.marginal().cdf(2),
        model.posterior([[1.0, np.nan]], 1, sample_error_var=0.04, plug_in=True).cdf(2),
    )


@pytest.mark.parametrize("name", ["cut-1d", "shared-1d", "projection-2d", "all-diag"])
def test_prediction_allows_for_the_uncertainty_of_the_fit(name):
    model, X = fitted(name)
    wide, narrow = (np.diff(model.prediction_interval(plug_in=known)) for known in (False, True))
    assert narrow < wide < 1.1 * narrow
    assert np.isfinite(model.posterior(X[:20]).interval()).all()
