"""`interval`, against the intervals of plain parameters and against SciPy's constrained profile."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import optimize, stats
from simulated import CASES, fitted

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")
PLAIN = [
    ("full-3d", "means", (1, 2)),
    ("full-3d", "covariances", (0, 0, 1)),
    ("tied-3d", "covariances", (1, 1)),
    ("three-components", "weights", (2,)),
    ("fixed-weight", "weights", (0,)),
    ("shared", "coef", (1, 1)),
    ("known-errors", "dispersion", (0,)),
    ("everything", "weight_coef", (1, 0)),
    ("everything", "weights", (1,)),
]


@pytest.mark.parametrize("method", ["profile", "wald"])
@pytest.mark.parametrize(("name", "key", "place"), PLAIN)
def test_a_plain_parameter_gets_its_own_interval(name, key, place, method):
    model, data = fitted(name)
    found = model.interval(lambda m: getattr(m, f"{key}_")[place], **data, method=method)
    expected = model.confidence_intervals(**data, method=method)[key][place]
    assert_allclose(found[2:], expected, rtol=1e-6)
    # Any other function takes the general way.
    found = model.interval(lambda m: -getattr(m, f"{key}_")[place], **data, method=method)
    assert found.estimate == -getattr(model, f"{key}_")[place]
    assert_allclose(found[2:], -expected[::-1], atol=1e-3 * np.ptp(expected), rtol=0)
    errors = model.robust_standard_errors_ if model.summary().widening else model.standard_errors_
    assert_allclose(found.standard_error, errors[key][place], rtol=1e-5)


@pytest.mark.parametrize("method", ["profile", "wald", "bootstrap"])
def test_a_monotone_function_carries_the_ends_along(method):
    case = CASES["full-1d"]
    model = case.fit(n_bootstrap=41 * (method == "bootstrap"))
    ends = model.confidence_intervals(**case.data, method=method)
    found = model.interval(lambda m: 1000 / m.means_[1, 0], **case.data, method=method)
    assert_allclose(found[2:], 1000 / ends["means"][1, 0, ::-1], rtol=1e-4)
    found = model.interval(lambda m: np.sqrt(m.covariances_[0]), **case.data, method=method)
    assert_allclose(found[2:], ends["stds"][0, 0], rtol=1e-3)


def tail(p, limit):
    return stats.norm.sf(limit, p[1:3], np.sqrt(p[3:])) @ [p[0], 1 - p[0]]


@pytest.mark.parametrize(
    ("function", "same"),
    [
        (lambda m: m.marginal().sf(5), lambda p: tail(p, 5)),
        (lambda m: m.marginal().sf(12), lambda p: np.log(tail(p, 12))),
        (
            lambda m: np.diff(m.means_.ravel()) / m.covariances_.sum() ** 0.5,
            lambda p: (p[2] - p[1]) / p[3:].sum() ** 0.5,
        ),
    ],
)
def test_a_nonlinear_function_reaches_the_cut_off_of_a_constrained_profile(function, same):
    """With 3,000 rows the correction is below 1%. The second is about 1e-16."""
    rng = np.random.default_rng(0)
    errors = rng.uniform(0, 1, (3000, 1))
    x = rng.normal(4 * (rng.random((3000, 1)) < 0.3), np.sqrt(1 + errors))
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(X := Measurements(x, errors))
    here = np.r_[model.weights_[0], model.means_.ravel(), model.covariances_.ravel()]
    estimate, _, *ends = model.interval(function, X)

    def deviance(p):
        densities = stats.norm.pdf(x, p[1:3], np.sqrt(p[3:] + errors)) @ [p[0], 1 - p[0]]
        return 2 * (model.log_likelihood_ - np.log(densities).sum())

    for end in np.log(ends) if estimate < 1e-10 else ends:
        held = optimize.NonlinearConstraint(same, end, end)
        best = optimize.minimize(
            deviance, here, constraints=held, bounds=np.c_[here - 0.25, here + 0.25]
        )
        assert_allclose(best.fun, stats.chi2(1).ppf(0.95), rtol=0.015)


@pytest.fixture(scope="module")
def no_spread():
    x = 0.6 + 0.7 * stats.zscore(np.random.default_rng(0).normal(size=40))
    return HeteroscedasticGaussianMixture(n_bootstrap=20, random_state=0).fit(
        X := Measurements(x, 1)
    ), X


@pytest.mark.parametrize("method", ["profile", "wald", "bootstrap"])
def test_a_spread_of_zero_gets_its_interval_through_a_root(no_spread, method):
    model, X = no_spread
    found = model.interval(lambda m: np.sqrt(m.covariances_), X, method=method)
    assert found.estimate == found.low == 0
    assert np.isnan(found.standard_error) == (method != "bootstrap")
    assert_allclose(found.high, model.confidence_intervals(X, method=method)["stds"].max(), 1e-3)


def test_a_wald_interval_at_a_spread_of_zero_keeps_the_doubt_in_the_mean(no_spread):
    model, X = no_spread
    wald, profile = (model.interval(lambda m: m.marginal().ppf(0.975), rows) for rows in (None, X))
    assert_allclose(wald.low, profile.low, atol=0.03)
    assert wald.high > profile.high


@pytest.mark.parametrize("method", ["profile", "wald"])
def test_a_far_origin_of_a_covariate_changes_no_interval(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1))
    y = rng.poisson(np.exp(1 + 0.3 * x[:, 0]))

    def interval(origin):
        model = RegressionMixture(family="poisson").fit(origin + x, y)
        return model.interval(lambda m: m.predict([[origin + 1]]), origin + x, y, method=method)

    assert_allclose(interval(2.45e6), interval(0), rtol=1e-3)


def test_a_share_that_may_vanish_ends_at_zero():
    rng = np.random.default_rng(2)
    errors = rng.uniform(0.05, 0.5, 120)
    X = Measurements(rng.normal(rng.choice([0, 2.5, 6], 120), np.sqrt(0.6 + errors)), errors)
    model = HeteroscedasticGaussianMixture(3, n_init=16, random_state=0).fit(X)
    without = HeteroscedasticGaussianMixture(2, random_state=0).fit(X)
    assert 2 * (model.log_likelihood_ - without.log_likelihood_) < stats.chi2.ppf(0.999, 1)
    assert 0 <= model.interval(lambda m: 100 * m.weights_[0], X, level=0.999).low < 1e-3


def test_a_function_that_is_level_at_the_fit_still_has_an_upper_limit(no_spread):
    """At a spread of 0, no true value is negative, and small changes leave that so."""
    model, X = no_spread
    estimate, _, low, high = model.interval(lambda m: m.marginal().cdf(0), X)
    assert estimate == low == 0

    def deviance(std):
        mean = -std * stats.norm.ppf(high)
        return 2 * (
            model.log_likelihood_ - stats.norm.logpdf(X.values, mean, np.hypot(1, std)).sum()
        )

    factor = optimize.minimize_scalar(deviance, bounds=(0, 2)).fun / stats.chi2(1).ppf(0.95)
    assert 1 < factor < 1 + 2 / 40


def test_an_extreme_within_the_accepted_values_is_an_end(no_spread):
    model, X = no_spread
    low, high = model.confidence_intervals(X)["means"].ravel()
    found = model.interval(lambda m: (m.means_ - 0.5) ** 2, X)
    assert low < 0.5
    assert_allclose(found[2:], [0, (high - 0.5) ** 2], atol=1e-3)
    assert model.interval(lambda m: 1 / (m.means_ - 0.5), X).high == np.inf


@pytest.mark.parametrize("covariance_type", ["full", "tied"])
def test_the_summary_gives_the_interval_of_a_vanished_direction(covariance_type):
    """The scatter is 9 along the diagonal and 0.9 across it, and the errors 1."""
    white = np.linalg.qr(stats.zscore(np.random.default_rng(0).normal(size=(400, 2))))[0] * 20
    X = Measurements(white * np.sqrt([9, 0.9]) @ [[1, 1], [1, -1]] / np.sqrt(2), 1)
    model = HeteroscedasticGaussianMixture(covariance_type=covariance_type).fit(X)
    row = model.summary(X).to_frame().xs("std[vanished direction]", level="parameter").iloc[0]
    assert row["estimate"] == row["low"] == 0
    total = 1 + row["high"] ** 2
    assert_allclose(400 * (np.log(total) + 0.9 / total - 0.9), stats.chi2(1).ppf(0.95), rtol=0.015)
    assert np.isfinite(model.confidence_intervals()["covariances"]).all()

    def correlation(m):
        (a, b), (_, c) = m.covariances_.reshape(2, 2)
        return b / np.sqrt(a * c)

    assert_allclose([model.interval(correlation, rows).high for rows in (None, X)], 1)


def test_a_prediction_has_an_interval_although_its_coefficients_have_none():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(50, 1))
    y = x[:, 0] + rng.normal(size=50)
    with pytest.warns(UserWarning, match="collinear"):
        twice = RegressionMixture().fit(np.c_[x, x], y)
    once = RegressionMixture().fit(x, y).interval(lambda m: m.predict([[1.0]]), x, y)
    found = twice.interval(lambda m: m.predict([[1.0, 1.0]]), np.c_[x, x], y)
    assert_allclose(found[2:], once[2:], rtol=1e-3)
    assert twice.interval(lambda m: m.coef_[0, 0], np.c_[x, x], y)[2:] == (-np.inf, np.inf)


@pytest.mark.parametrize("method", ["profile", "wald"])
def test_a_fixed_value_is_its_own_interval_and_the_model_is_left_alone(method):
    model, data = fitted("fixed-weight")
    before = model.means_.copy()

    def meddling(m):
        m.means_ *= 2
        return m.weights_[1]

    assert model.interval(meddling, **data, method=method) == (0.3, 0, 0.3, 0.3)
    assert_equal(model.means_, before)


def test_a_function_without_one_finite_number_is_refused():
    model = fitted("full-1d")[0]
    with pytest.raises(TypeError, match=r"one real number.*\(2, 1\)"):
        model.interval(lambda m: m.means_)
    with pytest.raises(TypeError, match="function must be"):
        model.interval("means")
    with pytest.raises(ValueError, match="is nan for the fitted model"):
        model.interval(lambda m: np.nan)
