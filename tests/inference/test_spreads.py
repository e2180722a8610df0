"""Intervals and tests that integrate the spread out, against plain sums on a fine grid."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    MinimumAgeModel,
    RegressionMixture,
)
from hetmix_sklearn._inference.spreads import Studies, integrate

ERRORS = np.r_[0.001, 0.002, np.linspace(0.5, 1.5, 8)]
ARMS = np.arange(10)[:, None] % 2


def on_a_grid(design, y, errors):
    """The posterior of τ, with the mean and the error of the last coefficient at each."""
    stds = np.geomspace(1e-6, 1e3, 1500)
    p = 1 / (stds[:, None] ** 2 + errors**2)
    covariances = np.linalg.inv(np.einsum("mn,na,nb->mab", p, design, design))
    coef = np.einsum("mab,nb,mn->ma", covariances, design, p * y)
    left = 1 - p * np.einsum("na,mab,nb->mn", design, covariances, design)
    logs = stats.norm.logpdf(y, coef @ design.T, p**-0.5).sum(axis=1)
    logs += (np.linalg.slogdet(covariances)[1] + np.average(np.log(p), 1, left)) / 2
    return stds, softmax(logs + np.log(stds)), coef[:, -1], np.sqrt(covariances[:, -1, -1])


def effects(spread, seed=0):
    return np.random.default_rng(seed).normal(0.3, np.hypot(spread, ERRORS))


@pytest.mark.parametrize("spread", [0, 2])
@pytest.mark.parametrize("kind", ["mean", "slope", "line"])
def test_intervals_are_the_quantiles_of_the_integral(kind, spread):
    y = effects(spread)
    rows = [Measurements.from_std(y, ERRORS)]
    model = HeteroscedasticGaussianMixture()
    design = np.ones((10, 1))
    key = "means"
    if kind != "mean":
        rows.insert(0, ARMS)
        model = RegressionMixture() if kind == "slope" else ErrorsInVariablesRegression()
        design = np.c_[design, ARMS]
        key = "coef"
    model.fit(*rows)
    stds, weights, means, errors = on_a_grid(design, y, ERRORS)
    for given in rows, []:
        ends = model.confidence_intervals(*given, robust=False)[key].reshape(2, 1)
        assert_allclose(stats.norm.cdf(ends, means, errors) @ weights, [0.025, 0.975], atol=2e-4)
    if kind == "mean":
        highest = model.confidence_intervals(robust=False)["stds"].max()
        assert weights[stds < highest].sum() > 0.97
        assert highest < 5 * (1 + spread)


def test_a_batch_with_padding_gives_what_each_set_gives_alone():
    scores = np.array([effects(0), effects(30, 1)]) / ERRORS**2
    weight = np.array([np.arange(10) < 4, np.ones(10)])
    batch = Studies(np.zeros(2), weight, np.tile(ERRORS**-2, (2, 1)), scores, np.ones((2, 10, 1)))
    nodes, given = integrate(batch)
    for j, n in enumerate([4, 10]):
        alone = Studies(np.zeros(()), *(field[j, :n] for field in batch[1:]))
        own_nodes, own = integrate(alone)
        assert_allclose(nodes.weights[:, j], own_nodes.weights, atol=1e-6)
        assert_allclose(given.shift[:, j], own.shift, atol=1e-6)


@pytest.mark.parametrize("n", [20, 400])
def test_a_precise_row_vouches_for_no_spread_in_a_mixture_or_among_many_rows(n):
    errors = np.r_[1e-4, np.ones(2 * n - 1)]
    x = 0.8 * np.r_[0, stats.norm.ppf(np.arange(0.5, n - 1) / (n - 1))]
    X = Measurements.from_std(np.r_[x, 30 + 2 * x], errors)
    model = HeteroscedasticGaussianMixture(2, n_init=2, random_state=0).fit(X)
    assert model.covariances_[0].item() < 1e-6
    for rows in X, None:
        found = model.confidence_intervals(rows, robust=False)
        assert 1 < np.ptp(found["means"][0]) * np.sqrt(n) < 6
        assert 0.05 < found["stds"][0].max() < 1.5


@pytest.mark.parametrize("method", ["wald", "profile"])
def test_excess_scatter_about_a_fixed_spread_gives_students_interval(method):
    rng = np.random.default_rng(0)
    x = np.linspace(1, 9, 6)
    errors = rng.uniform(0.5, 1, 6)
    y = rng.normal(2 * x, 5 * errors)
    rows = Measurements.from_std(x, 1e-4), Measurements.from_std(y, errors)
    model = ErrorsInVariablesRegression(1, scatter=0).fit(*rows)
    (slope, _), covariance = np.polyfit(x, y, 1, w=1 / errors, cov=True)
    expected = stats.t.interval(0.95, 4, slope, np.sqrt(covariance[0, 0]))
    summary = model.summary(*rows, method=method, parameters=["coef"])
    assert_allclose([np.nanmax(summary.table[end]) for end in ("low", "high")], expected, rtol=1e-3)
    assert "MSWD" in summary.widening


def fits():
    y = Measurements.from_std(effects(1), ERRORS)
    rng = np.random.default_rng(0)
    counts = rng.poisson(3 + 2 * ARMS[:, 0])
    ages = Measurements(rng.normal(np.maximum(rng.normal(size=40), 0), 0.1), 0.01)
    return {
        "mean": (HeteroscedasticGaussianMixture(), [y], lambda m: np.exp(m.means_[0, 0])),
        "arm": (RegressionMixture(), [ARMS, y], lambda m: m.intercept_[0] + m.coef_[0, 0]),
        "counts": (RegressionMixture(family="poisson"), [ARMS, counts], lambda m: m.coef_[0, 0]),
        "minimum": (MinimumAgeModel(random_state=0), [ages], lambda m: m.minimum_),
    }


@pytest.mark.parametrize("with_rows", [False, True])
@pytest.mark.parametrize("name", ["mean", "arm", "counts", "minimum"])
def test_the_p_value_at_the_end_of_an_interval_is_one_less_its_level(name, with_rows):
    model, rows, function = fits()[name]
    model.fit(*rows)
    rows = rows * with_rows
    estimate, _, *ends = model.interval(function, *rows, level=0.9)
    assert_allclose([model.p_value(function, *rows, value=end) for end in ends], 0.1, rtol=2e-3)
    assert model.p_value(function, *rows, value=estimate) == 1


@pytest.mark.parametrize("with_rows", [False, True])
@pytest.mark.parametrize("name", ["arm", "counts"])
def test_the_p_values_of_all_coefficients_are_those_of_each(name, with_rows):
    model, rows, _ = fits()[name]
    model.fit(*rows)
    table = model.summary(*rows * with_rows).table
    found = dict(zip(table["parameter"], table["p_value"], strict=True))
    expected = model.p_value(lambda m: m.coef_, *rows * with_rows)
    assert_allclose(found["coef[x0]"], expected, rtol=1e-3)
    assert np.isnan(found.get("residual std", np.nan))


def test_exact_rows_get_the_classical_joint_tests():
    rng = np.random.default_rng(0)
    X = rng.normal(0.5, 1, (12, 3))
    y = X[:, 0] + rng.normal(size=12)
    model = RegressionMixture().fit(X, y)
    f = (y.var() / model.dispersion_[0] - 1) * 8 / 3
    assert_allclose(model.p_value(lambda m: m.coef_, robust=False), stats.f.sf(f, 3, 8), 1e-4)
    means = X.mean(axis=0)
    f = 12 * means @ np.linalg.solve(np.cov(X.T), means) * 9 / 33
    model = HeteroscedasticGaussianMixture().fit(X)
    assert_allclose(model.p_value(lambda m: m.means_, robust=False), stats.f.sf(f, 3, 9), 1e-4)
    with pytest.raises(ValueError, match="one for each of the 3"):
        model.p_value(lambda m: m.means_, value=[0, 1])


def test_a_spread_of_zero_is_tested_where_its_interval_reaches_zero():
    X = Measurements(1.3 * stats.zscore(np.random.default_rng(0).normal(size=30)), 1)
    model = HeteroscedasticGaussianMixture().fit(X)
    p = model.p_value(lambda m: m.covariances_, X)
    lows = [model.interval(lambda m: m.covariances_, X, level=1 - f * p).low for f in (0.9, 1.1)]
    assert lows[0] == 0 < lows[1]


def test_a_slope_that_may_be_vertical_has_an_infinite_end():
    X = Measurements.from_std([2.0, 1.9, 2.1, 2.0], 1)
    y = Measurements.from_std([-3.0, 4, -2, 1.2], 0.3)
    model = ErrorsInVariablesRegression(scatter=0, fit_intercept=False, random_state=0).fit(X, y)
    assert np.isinf(model.confidence_intervals(X, y, parameters=["coef"])["coef"]).any()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_true_values_are_covered_under_a_fitted_error_scale():
    held = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        true = rng.normal(size=20)
        errors = np.exp(rng.uniform(-1.5, 0.5, 20))
        X = Measurements.from_std(rng.normal(true, errors), errors)
        model = HeteroscedasticGaussianMixture(error_scale="fit", random_state=0).fit(X)
        low, high = model.posterior(X).interval()
        means, variances = map(np.ravel, model.denoise(X, return_cov=True))
        held.append([(low < true) & (true < high), (true - means) ** 2 < 1.96**2 * variances])
    assert (np.mean(held, axis=(0, 2)) > 0.88).all()


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_a_contrast_has_the_moments_of_its_features(covariance_type):
    rng = np.random.default_rng(0)
    X = Measurements(rng.normal(size=(60, 3)) @ np.triu([1, 2, 30]), rng.uniform(0.1, 1, (60, 3)))
    model = HeteroscedasticGaussianMixture(covariance_type=covariance_type).fit(X)
    a = np.array([2, 0, -1])
    means, covariances = model.denoise(X, return_cov=True, plug_in=True)
    found = model.posterior(X, {0: 2, 2: -1}, plug_in=True)
    assert_allclose([found.mean(), found.var()], [means @ a, a @ covariances @ a])
    (spread,) = model.covariances_
    spread = spread if covariance_type == "full" else np.diag(spread)
    assert_allclose(model.marginal({0: 2, 2: -1}).var(), a @ spread @ a)
    with pytest.raises(ValueError, match="not all 0"):
        model.marginal({0: 0})


def test_draws_and_quantiles_follow_the_distribution_behind_a_limit():
    rng = np.random.default_rng(0)
    values = rng.normal(4 * rng.integers(2, size=(50, 1)), 1.2, (50, 2))
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(Measurements(values, 0.3))
    rows = Measurements([[2.0, 2.0], [1.0, 3.0]], 0.3, upper_limit=[[True, False], [False, False]])
    posterior = model.posterior(rows, {0: 1, 1: -1}, plug_in=True)
    parts = [model.posterior(rows, j, plug_in=True).mean() for j in (0, 1)]
    assert_allclose(posterior.mean(), parts[0] - parts[1])
    levels = np.array([[0.05], [0.5], [0.9]])
    quantiles = posterior.ppf(levels)
    assert_allclose(posterior.cdf(quantiles) - levels, 0, atol=1e-9)
    draws = posterior.rvs((20_000, 2), random_state=0)
    assert_allclose((draws[:, None] < quantiles).mean(axis=0) - levels, 0, atol=0.012)
    assert posterior.rvs().shape == (2,)
    with pytest.raises(ValueError, match="size must end"):
        posterior.rvs(5)
