"""Confidence intervals, against exact ones and against a profile computed with SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_cases import table
from scipy import optimize, stats
from scipy.special import logit
from simulated import CASES, assert_dicts_close, fitted, gaussian

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture
from hetmix_sklearn._inference import profile as profiles
from hetmix_sklearn._inference.calibration import normal_factors


@pytest.mark.parametrize(("m", "p"), [(5, 1), (12, 1), (12, 4)])
def test_the_correction_is_the_mean_of_the_statistic(m, p):
    for_location = stats.t(m - p).expect(lambda t: m * np.log1p(t**2 / (m - p)))
    for_variance = stats.chi2(m - p).expect(lambda s: s - m - m * np.log(s / m))
    assert_allclose(
        normal_factors(np.array(m), np.array(p)), [for_location, for_variance], rtol=1e-6
    )


@pytest.mark.parametrize("level", [0.8, 0.95, 0.99])
def test_a_normal_sample_gets_students_interval_and_exact_coverage(level):
    """Uncorrected, the interval of the mean would be 10% too short at this size."""
    x = np.random.default_rng(0).normal(size=(10, 1))
    intervals = HeteroscedasticGaussianMixture().fit(x).confidence_intervals(x, level=level)
    student = stats.t.interval(level, 9, scale=stats.sem(x.ravel()))
    assert_allclose(intervals["means"].ravel() - x.mean(), student, rtol=5e-3)
    covered = -np.diff(stats.chi2(9).cdf(10 * x.var() / intervals["covariances"].ravel()))
    assert_allclose(covered, level, atol=3e-3)


def test_a_regression_gets_students_intervals():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 12))
    line = stats.linregress(x, y)
    intervals = RegressionMixture().fit(x[:, None], y).confidence_intervals(x[:, None], y)
    student = stats.t.interval(0.95, 10, scale=line.stderr)
    assert_allclose(intervals["coef"].ravel() - line.slope, student, rtol=5e-3)


def profile_deviance(model, x, errors, j, value, reach=0.2):
    """With parameter j of (α₁, μ₁, μ₂, V₁, V₂) held, by SciPy from the nearest of the maxima."""

    def deviance(others):
        weight, *rest = np.insert(others, j, value)
        densities = stats.norm.pdf(x[:, None], rest[:2], np.sqrt(rest[2:] + errors[:, None]))
        return 2 * (model.log_likelihood_ - np.log(densities @ [weight, 1 - weight]).sum())

    maxima = model.local_maxima_
    starts = np.c_[
        maxima["weights"][:, 0], maxima["means"][..., 0], maxima["covariances"][..., 0, 0]
    ]
    start = np.delete(starts[np.abs(starts[:2, j] - value).argmin()], j)
    reach = reach * np.maximum(np.abs(start), 1)
    valid = np.delete([[0.01, 0.99], [-99, 99], [-99, 99], [0, 99], [0, 99]], j, axis=0)
    bounds = np.c_[start - reach, start + reach].clip(valid[:, :1], valid[:, 1:])
    return optimize.minimize(deviance, start, bounds=bounds).fun


def assert_ends_are_at_the_cut_off(model, x, errors):
    """With 3,000 rows the correction is below 1%."""
    intervals = model.confidence_intervals(x, sample_error_var=errors)
    ends = np.r_[
        intervals["weights"][:1], intervals["means"][:, 0], intervals["covariances"][:, 0, 0]
    ]
    for (j, _), value in np.ndenumerate(ends):
        deviance = profile_deviance(model, x, errors, j, value)
        assert_allclose(deviance, stats.chi2(1).ppf(0.95), rtol=0.015)
    return intervals


def test_the_profile_of_a_mixture_falls_by_the_cut_off_at_each_end():
    rng = np.random.default_rng(0)
    errors = rng.uniform(0, 1, 3000)
    x = rng.normal(4 * (rng.random(3000) < 0.3), np.sqrt(1 + errors))
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(x, sample_error_var=errors)
    assert_ends_are_at_the_cut_off(model, x, errors)


def test_the_cut_off_of_a_weight_is_raised_to_the_mean_of_the_binomial_statistic():
    """The populations are so far apart that the labels are known: 6 rows of 30."""
    x = np.random.default_rng(0).normal(np.repeat([0, 50], [6, 24]))
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(x, sample_error_var=0.1)
    ends = model.confidence_intervals(x, sample_error_var=0.1)["weights"][0]

    def deviance(count, weight):
        return 2 * (
            stats.binom.logpmf(count, 30, count / 30) - stats.binom.logpmf(count, 30, weight)
        )

    mean = stats.binom(30, 0.2).expect(lambda count: deviance(count, 0.2))
    assert_allclose(deviance(6, ends) / stats.chi2(1).ppf(0.95) - 1, mean - 1, rtol=0.25)


def test_uncertain_labels_raise_the_cut_off_as_fewer_rows_would():
    """A mean keeps the share (T/m)/SE² of the information of its m rows of total variance T."""
    rng = np.random.default_rng(0)
    x, errors = rng.normal(3.5 * (rng.random(120) < 0.5)), np.full(120, 0.1)
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(x, sample_error_var=errors)
    low = model.confidence_intervals(x, sample_error_var=errors)["means"][0, 0, 0]
    rows = (model.covariances_[0].item() + 0.1) / model.standard_errors_["means"][0, 0] ** 2
    assert rows < 0.7 * 120 * model.weights_[0]
    mean = stats.t(rows - 1).expect(lambda t: rows * np.log1p(t**2 / (rows - 1)))
    factor = profile_deviance(model, x, errors, 1, low, reach=2) / stats.chi2(1).ppf(0.95)
    assert_allclose(factor - 1, mean - 1, rtol=0.05)


@pytest.mark.parametrize(("stretch", "spans_both"), [(0.002, True), (0.05, False)])
def test_intervals_span_a_rival_maximum_unless_it_is_rejected(stretch, spans_both):
    """Two components must merge the left or the right of three clusters, nearly mirror images."""
    half = np.random.default_rng(0).normal(np.repeat([0, 10], [500, 1000]))
    x, errors = np.r_[-half, half + stretch * (half > 5)], np.full(3000, 0.2)
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(x, sample_error_var=errors)
    heights, means = model.local_maxima_["log_likelihood"], model.local_maxima_["means"][1]
    assert (heights[0] - heights[1] < 1.92) == spans_both
    low, high = assert_ends_are_at_the_cut_off(model, x, errors)["means"].T
    assert ((low < means.T) & (high > means.T) == spans_both).all()


@pytest.mark.parametrize("name", CASES)
def test_profile_intervals_hold_the_estimate_and_are_about_as_long_as_walds(name):
    model, data = fitted(name)
    profile, wald = model.confidence_intervals(**data), model.confidence_intervals()
    assert profile.keys() == wald.keys() == model.standard_errors_.keys()
    for key, estimate in model._estimates().items():
        assert profile[key].shape == wald[key].shape == (*estimate.shape, 2)
        assert (profile[key][..., 0] <= estimate + 1e-12).all()
        assert (profile[key][..., 1] >= estimate - 1e-12).all()
        assert_allclose(
            np.diff(profile[key]), np.diff(wald[key]), rtol=0.5, atol=1e-12, err_msg=key
        )


@pytest.mark.parametrize("spread", [0.5, 1.1])
def test_the_interval_of_a_variance_may_start_at_zero(spread):
    """With one shared error the deviance has a closed form, here at a variance of 0 or near it."""
    x = spread * stats.zscore(np.random.default_rng(0).normal(size=40))
    model = HeteroscedasticGaussianMixture().fit(x, sample_error_var=1)
    low, high = model.confidence_intervals(x, sample_error_var=1)["covariances"].ravel()
    assert low == 0

    def deviance(variance):
        return 40 * (np.log(1 + variance) + spread**2 / (1 + variance))

    cut_off = stats.chi2(1).ppf(0.95) * (1 + 11 / (6 * 40))
    assert_allclose(deviance(high) - deviance(model.covariances_.item()), cut_off, rtol=0.01)


@pytest.mark.parametrize("n_features", [2, 3])
def test_a_covariance_has_a_finite_interval_when_the_spread_is_zero(n_features):
    """With a round scatter below the errors, the cheapest V with a covariance c has rank 1."""
    x = np.linalg.qr(stats.zscore(np.random.default_rng(0).normal(size=(400, n_features))))[0]
    x *= np.sqrt(400 * 0.9)
    model = HeteroscedasticGaussianMixture().fit(x, sample_error_var=1)
    total = 1 + 2 * abs(model.confidence_intervals(x, sample_error_var=1)["covariances"][0, 0, 1])
    deviance = 400 * (np.log(total) + 0.9 / total - 0.9)
    assert_allclose(deviance, stats.chi2(1).ppf(0.95), rtol=0.015)


def test_wald_intervals_are_symmetric_in_the_logit_and_the_log_and_a_little_longer():
    """With many rows, where no integral over the spreads extends them."""
    rng = np.random.default_rng(0)
    x = rng.normal(6 * (rng.random((400, 1)) < 0.4), 1.1, (400, 3))
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(x, sample_error_var=0.2)
    intervals, errors = model.confidence_intervals(level=0.9), model.standard_errors_
    weights, stds = model.weights_, np.sqrt(np.einsum("kaa->ka", model.covariances_))
    for ends, estimate, error in [
        (logit(intervals["weights"]), logit(weights), errors["weights"] / weights.prod()),
        (np.log(intervals["stds"]), np.log(stds), errors["stds"] / stds),
        (intervals["means"], model.means_, errors["means"]),
    ]:
        assert_allclose(ends.mean(axis=-1), estimate, atol=1e-12)
        factors = (ends[..., 1] - estimate) / (stats.norm.ppf(0.95) * error)
        assert ((factors > 1) & (factors < 1.05)).all()
    assert_allclose(np.einsum("kaae->kae", intervals["covariances"]), intervals["stds"] ** 2)


@pytest.mark.parametrize("n", [3, 10])
def test_the_wald_interval_of_a_normal_mean_is_students(n):
    x = np.random.default_rng(0).normal(size=(n, 1))
    interval = HeteroscedasticGaussianMixture().fit(x).confidence_intervals()["means"].ravel()
    assert_allclose(interval, stats.t.interval(0.95, n - 1, x.mean(), stats.sem(x.ravel())))


@pytest.mark.parametrize("method", ["wald", "bootstrap"])
def test_a_spread_on_its_boundary_gets_an_interval_from_zero(method):
    """It reaches about as far as χ² would put it, had the scatter been that of the errors."""
    x = 0.5 * stats.zscore(np.random.default_rng(0).normal(size=40))
    model = HeteroscedasticGaussianMixture(n_bootstrap=50, random_state=0)
    low, high = (
        model.fit(x, sample_error_var=1).confidence_intervals(method=method)["covariances"].ravel()
    )
    assert low == 0
    assert_allclose(1 + high, 40 / stats.chi2(39).ppf(0.025), rtol=0.1)


@pytest.mark.parametrize("method", ["profile", "wald"])
def test_only_the_parameters_that_are_asked_for_get_intervals(method):
    model, data = fitted("full-3d")
    everything = model.confidence_intervals(**data, method=method)
    chosen = ["weights", "means[1, 2]", "covariances[0, 2, 1]", "stds[1, 0]"]
    found = model.confidence_intervals(**data, method=method, parameters=chosen)
    places = {key: np.argwhere(~np.isnan(ends[..., 0])).tolist() for key, ends in found.items()}
    assert places == {
        "weights": [[0], [1]],
        "means": [[1, 2]],
        "stds": [[1, 0]],
        "covariances": [[0, 1, 2], [0, 2, 1]],
    }
    for key, ends in found.items():
        assert_allclose(ends[~np.isnan(ends)], everything[key][~np.isnan(ends)], rtol=1e-6)
    table = model.summary(**data, method=method, parameters="means").table
    assert ((table["low"] < table["high"]) == ["mean" in p for p in table["parameter"]]).all()


def test_what_is_not_asked_for_is_not_profiled(monkeypatch):
    sought, find_ends = [], profiles.find_ends
    monkeypatch.setattr(profiles, "find_ends", lambda *a: sought.extend(a[-1]) or find_ends(*a))
    model, data = fitted("full-3d")
    model.confidence_intervals(**data, parameters=["means[0, 0]"])
    assert len(sought) == 2


def test_bootstrap_intervals_are_percentiles():
    model = CASES["full-1d"].fit(n_bootstrap=50)
    for key, interval in model.confidence_intervals(level=0.8, method="bootstrap").items():
        assert_allclose(interval[..., 1], np.percentile(model.bootstrap_samples_[key], 90, axis=0))


@pytest.mark.parametrize("method", ["profile", "wald", "bootstrap"])
def test_a_fixed_value_is_its_own_interval(method):
    case = CASES["fixed-weight"]
    model = case.fit(n_bootstrap=10, fixed_covariances=0.7)
    intervals = model.confidence_intervals(**case.data, method=method)
    assert_array_equal(intervals["weights"][1], 0.3)
    assert_array_equal(intervals["covariances"], 0.7)


def test_profile_intervals_follow_the_units_and_the_weights():
    case, copies = CASES["full-1d"], np.arange(200) % 3
    weighted = case.using(sample_weight=copies)
    X, errors = case.rows(np.repeat(np.arange(200), copies)).data.values()
    repeated = case.using(X=X * 1e-8, sample_error_var=errors * 1e-16)
    first, second = (each.fit().confidence_intervals(**each.data) for each in (weighted, repeated))
    assert_allclose(second["stds"] * 1e8, first["stds"], rtol=1e-4)
    assert_allclose(second["weights"], first["weights"], rtol=1e-4)


def test_intervals_that_cannot_be_given_are_refused():
    model, data = fitted("full-1d")
    for arguments, message in [
        ({"method": "profile"}, "needs the training rows"),
        (CASES["full-1d"].rows(slice(100)).data, "need the training rows"),
        ({"X": data["X"]}, "fitted with sample_error_var"),
        ({"method": "bootstrap"}, "n_bootstrap"),
        ({"method": "bca"}, "method must be"),
        ({"level": 95}, "level must"),
        ({"robust": "yes"}, "robust must"),
        ({"parameters": ["mean"]}, r"holds 'mean'.*'means\[0, 0\]'"),
        ({"parameters": ["means[2, 0]"]}, "parameters holds"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.confidence_intervals(**arguments)


def test_a_collapsed_fit_has_no_profile():
    X = np.repeat([[7.0], [14.0]], 20, axis=0)
    with pytest.warns(UserWarning, match="collapsed"):
        model = HeteroscedasticGaussianMixture(2, random_state=0).fit(X)
    assert all(np.isnan(ends).all() for ends in model.confidence_intervals(X).values())


def test_parameters_changed_after_the_fit_are_refused():
    case = CASES["full-3d"]
    with pytest.raises(ValueError, match="are those of the last fit"):
        case.fit().set_params(covariance_type="diag").confidence_intervals(**case.data)


@pytest.mark.filterwarnings("ignore:No rows are left")
def test_an_absent_population_gets_an_upper_limit():
    """No row can be in it, so the deviance of a weight α is -2 n log(1 - α)."""
    x = np.random.default_rng(0).normal(size=200)
    model = HeteroscedasticGaussianMixture(
        2, fixed_means=[30, np.nan], fixed_covariances=[0, np.nan]
    )
    summary = model.fit(x, sample_error_var=0.5).summary()
    low, high = model.confidence_intervals(x, sample_error_var=0.5)["weights"][0]
    assert "empty" in summary.concerns
    assert low == 0
    assert 1 <= -400 * np.log1p(-high) / stats.chi2(1).ppf(0.95) < 1.4


def test_profile_limits_do_not_follow_a_later_change_of_tol():
    case = gaussian(1, "rows")
    model = case.fit()
    before = model.confidence_intervals(**case.data)
    assert_dicts_close(model.set_params(tol=5).confidence_intervals(**case.data), before, rtol=0)


def test_a_profile_from_a_lower_maximum_that_rises_above_it_still_ends():
    """The second peak of these doses also lies under a rival, from which it slides to the fit."""
    doses = table("cueva_anton_ca1")
    X = Measurements.from_std(np.log(doses["de"]), doses["se"] / doses["de"])
    model = HeteroscedasticGaussianMixture(5, fixed_covariances=0, random_state=0).fit(X)
    ends = model.confidence_intervals(X, parameters=["means[1, 0]"])["means"][1, 0]
    assert_allclose(np.exp(ends), model.interval(lambda m: np.exp(m.means_[1, 0]), X)[2:], 1e-3)
