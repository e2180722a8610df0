"""What users would lose without each correction of the intervals: coverage, or an exact value."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)


def reweighted_sample(seed, n, **parameters):
    """A fit of N(0, 1) to rows from N(1, 1), whose few low values get most of the weight."""
    x = np.random.default_rng(seed).normal(1, 1, (n, 1))
    return HeteroscedasticGaussianMixture(**parameters).fit(x, sample_weight=np.exp(-x[:, 0]))


def added_variance(model):
    """How much the doubt in the fit adds to the variance of a new true value."""
    return model.marginal(plug_in=False).var() - model.marginal().var()


@pytest.mark.slow
def test_a_mean_that_rests_on_a_few_heavy_rows_is_covered():
    """Coverage is 0.91; 0.88 without the leverage, and 0.89 without the degrees of freedom."""
    ends = [reweighted_sample(seed, 60).confidence_intervals()["means"] for seed in range(400)]
    low, high = np.reshape(ends, (-1, 2)).T
    assert np.mean((low < 0) & (high > 0)) > 0.9


@pytest.mark.parametrize("method", ["wald", "profile"])
def test_clustered_rows_get_students_interval_for_the_means_of_their_groups(method):
    groups = np.repeat(np.arange(6), 8)
    y = np.random.default_rng(0).normal(5 * (groups % 2))
    model = RegressionMixture().fit(None, y, groups=groups)
    found = model.confidence_intervals(None, y, groups=groups, method=method, robust=True)
    # The sandwich has the usual factor (n - 1)/(n - p), where p counts the dispersion too.
    error = stats.sem(y.reshape(6, 8).mean(axis=1)) * np.sqrt(47 / 46)
    student = stats.t.interval(0.95, 5, scale=error)
    assert_allclose(found["intercept"][0] - y.mean(), student, rtol=1e-3)


def test_the_wald_interval_of_a_dispersion_allows_for_many_coefficients():
    rng = np.random.default_rng(0)
    model = RegressionMixture().fit(rng.normal(size=(60, 9)), rng.normal(size=60))
    ends = model.confidence_intervals(robust=False)["dispersion"][0]
    coverage = np.ptp(stats.chi2(50).cdf(60 * model.dispersion_ / ends))
    assert coverage > 0.92


def test_heavy_tails_in_one_feature_shorten_no_interval_of_another():
    rng = np.random.default_rng(0)
    X = np.c_[rng.laplace(size=2000), rng.uniform(size=2000)]
    model = HeteroscedasticGaussianMixture().fit(X)
    default = np.diff(model.confidence_intervals()["stds"]).ravel()
    plain = np.diff(model.confidence_intervals(robust=False)["stds"]).ravel()
    assert default[0] > 1.3 * plain[0]
    assert_allclose(default[1], plain[1])


def test_a_slight_excess_of_scatter_in_many_rows_raises_no_notice():
    """Student's t with 44 degrees of freedom makes a variance vary 1.075 times as much."""
    x = stats.t(44).ppf(np.arange(0.5, 100_000) / 100_000)
    assert HeteroscedasticGaussianMixture().fit(x[:, None]).summary().widening is None


def test_a_shared_slope_counts_the_rows_of_all_components():
    """The 5 rows of the last component alone would give Student's quantile of about 3."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(65, 1))
    y = rng.normal(x[:, 0] + np.repeat([0, 50], [60, 5]))
    model = RegressionMixture(2, shared_features=[0], random_state=0).fit(x, y)
    ends = model.confidence_intervals(robust=False)["coef"][0, 0]
    quantile = np.ptp(ends) / 2 / model.standard_errors_["coef"][0, 0]
    assert_allclose(quantile, stats.t(62).ppf(0.975), rtol=0.05)


def test_a_line_through_exact_rows_gets_students_interval():
    x, y = np.random.default_rng(0).normal(size=(2, 8))
    line = stats.linregress(x, y)
    model = ErrorsInVariablesRegression(n_components=1).fit(Measurements(x, 1e-12), y)
    found = model.confidence_intervals(robust=False)["coef"].ravel() - line.slope
    assert_allclose(found, stats.t.interval(0.95, 6, scale=line.stderr), rtol=1e-3)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_mean_of_a_lone_outlier_has_an_interval_on_the_scale_of_its_error():
    X = Measurements(np.r_[stats.norm.ppf(np.arange(0.5, 40) / 40), 5.5], 0.5)
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(X)
    low, high = model.confidence_intervals()["means"][1, 0]
    assert 2 * 1.96 < (high - low) / np.sqrt(0.5) < 50


def test_a_new_value_carries_the_robust_doubt_in_the_mean():
    model = reweighted_sample(0, 2000, fixed_covariances=1)
    assert_allclose(added_variance(model), model.robust_standard_errors_["means"][0] ** 2, 0.01)


def cut_sample(seed, n):
    """A fit of N(0, 1) to rows that were seen only above -0.3."""
    x = np.random.default_rng(seed).normal(0, np.sqrt(1.05), 400)
    return HeteroscedasticGaussianMixture().fit(
        Measurements(x[x > -0.3][:n], 0.05, bounds=(-0.3, None))
    )


@pytest.mark.filterwarnings("ignore:The selection hides")
@pytest.mark.slow
def test_prediction_intervals_allow_for_what_a_cut_hides():
    ends = [cut_sample(seed, 60).prediction_interval() for seed in range(100)]
    assert np.diff(stats.norm.cdf(ends)).mean() > 0.92


@pytest.mark.filterwarnings("ignore:The selection hides")
def test_a_cut_that_hides_most_rows_leaves_prediction_intervals_of_some_use():
    """The population's own interval is 3.9 long."""
    ends = [cut_sample(seed, 30).prediction_interval() for seed in range(40)]
    assert np.diff(ends).mean() < 10


def test_an_empty_component_adds_no_doubt():
    X = Measurements(np.random.default_rng(0).normal(size=200), 0.5)
    with pytest.warns(UserWarning, match="No rows are left"):
        two = HeteroscedasticGaussianMixture(2, means_init=[[9], [0]], n_init=1).fit(X)
    one = HeteroscedasticGaussianMixture().fit(X)
    assert_allclose(added_variance(two), added_variance(one), rtol=1e-3)


def test_the_shortcut_of_denoise_stays_near_the_posterior_of_four_rows():
    model = HeteroscedasticGaussianMixture().fit(Measurements(np.linspace(-1, 1, 4), 0.01))
    vague = Measurements([0.0], 100)
    _, variance = model.denoise(vague, return_cov=True)
    assert_allclose(variance.item(), model.posterior(vague).var(), rtol=0.1)


def test_the_doubt_in_a_fit_of_many_rows_costs_its_posteriors_no_memory():
    X = Measurements(np.random.default_rng(0).normal(size=20_000), 0.3)
    model = HeteroscedasticGaussianMixture().fit(X)
    averaged, plain = (len(pickle.dumps(model.posterior(X, plug_in=p))) for p in (False, True))
    assert averaged < 2 * plain
