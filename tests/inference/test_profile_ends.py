"""The search for the ends of profile intervals, where few rows make the likelihood awkward."""

import numpy as np
import pytest
import reference_cases
from numpy.testing import assert_allclose
from scipy import optimize, stats
from sklearn.base import clone

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._inference import profile

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CUT_OFF = stats.chi2(1).ppf(0.95)


def two_components(seed, gap=2.5, noise=1):
    """A fit to 25 rows, of which about 30% lie ``gap`` higher; and the rows."""
    rng = np.random.default_rng(seed)
    errors = noise * rng.uniform(0.05, 0.5, 25)
    X = Measurements(rng.normal(gap * (rng.random(25) < 0.3), np.sqrt(0.6 + errors)), errors)
    return HeteroscedasticGaussianMixture(2, n_init=6, random_state=0).fit(X), X


def deviance_along_the_ridge(model, X, j, value):
    """Walk parameter j of (α₁, μ₁, μ₂, V₁, V₂) to the value, refitting the others with SciPy."""
    here = np.r_[model.weights_[0], model.means_.ravel(), model.covariances_.ravel()]
    errors = np.reshape(X.error_var, (-1, 1))
    bounds = np.delete([[0.01, 0.99], [-9, 9], [-9, 9], [1e-3, 9], [1e-3, 9]], j, axis=0)

    def deviance(others, held):
        weight, *rest = np.insert(others, j, held)
        densities = stats.norm.pdf(X.values, rest[:2], np.sqrt(rest[2:] + errors))
        return 2 * (model.log_likelihood_ - np.log(densities @ [weight, 1 - weight]).sum())

    others = np.delete(here, j)
    for held in np.linspace(here[j], value, 6):
        best = optimize.minimize(deviance, others, held, bounds=bounds)
        others = best.x
    return best.fun


def test_the_mean_of_a_component_that_the_rows_can_do_without_has_no_limit():
    model, X = two_components(1)
    one = HeteroscedasticGaussianMixture().fit(X)
    assert 2 * (model.log_likelihood_ - one.log_likelihood_) < CUT_OFF
    assert model.confidence_intervals(X)["means"][1, 0, 1] == np.inf


def test_the_interval_of_a_variance_stays_with_its_own_component():
    """A leap towards 0 would make the large component trade places with the small one."""
    model, X = two_components(1)
    low = model.confidence_intervals(X)["stds"][0, 0, 0]
    assert 1 < deviance_along_the_ridge(model, X, 3, low**2) / CUT_OFF < 1.25


def test_a_step_that_slips_to_a_lower_maximum_does_not_cut_an_interval_short():
    model, X = two_components(3, gap=0, noise=0)
    held = clone(model).set_params(fixed_means=[0.4, np.nan]).fit(X)
    assert 2 * (model.log_likelihood_ - held.log_likelihood_) < CUT_OFF
    assert model.confidence_intervals(X)["means"][0, 0, 1] > 0.4


def test_a_variance_that_collapses_before_the_cut_off_may_be_zero():
    """The likelihood of exact rows grows without bound as a variance goes to 0."""
    model, X = two_components(3, gap=0, noise=0)
    assert model.confidence_intervals(X)["covariances"][0, 0, 0, 0] == 0


def test_the_gap_between_components_that_may_trade_places_has_either_sign():
    model, X = two_components(5)
    found = model.interval(lambda m: m.means_[1, 0] - m.means_[0, 0], X)
    assert_allclose(found.low, -found.high, rtol=1e-3)


def test_a_free_weight_reaches_no_further_than_the_fixed_ones_leave():
    X = Measurements(np.random.default_rng(0).normal(np.repeat([0, 30], [20, 8])), 0.5)
    model = HeteroscedasticGaussianMixture(
        3, fixed_weights=[np.nan, np.nan, 0.3], fixed_means=[0, 4, 30], fixed_covariances=1
    )
    assert_allclose(model.fit(X).confidence_intervals(X)["weights"][0, 1], 0.7)


def test_a_tiny_probability_has_an_upper_limit_many_powers_of_ten_above_it():
    """The spread is 0 at the fit, and the correction for 40 rows is below 2/40."""
    x = 0.6 + 0.7 * stats.zscore(np.random.default_rng(0).normal(size=40))
    X = Measurements(x, 1)
    high = HeteroscedasticGaussianMixture().fit(X).interval(lambda m: m.marginal().sf(11), X).high

    def deviance(std):
        mean = 11 - std * stats.norm.isf(high)
        return 2 * (stats.norm.logpdf(x, 0.6) - stats.norm.logpdf(x, mean, np.hypot(1, std))).sum()

    assert 1 < optimize.minimize_scalar(deviance, bounds=(0, 2)).fun / CUT_OFF < 1 + 2 / 40


def test_the_means_of_overlapping_components_do_not_trade_places_in_the_first_step():
    rng = np.random.default_rng(1)
    X = Measurements(rng.normal(1.8 * (rng.random(1000) < 0.4)), 0.3)
    model = HeteroscedasticGaussianMixture(2, n_init=4, random_state=0).fit(X)
    lower, upper = model.confidence_intervals(X, parameters="means")["means"][:, 0]
    assert lower[1] < upper.mean()
    assert upper[0] > lower.mean()


def test_a_contrast_spans_a_rival_whose_components_come_in_the_other_order():
    """A narrow component takes the clump on the left, or equally well that on the right."""
    half = np.r_[3 * stats.halfnorm.ppf(np.arange(0.5, 100) / 100), np.linspace(2.9, 3.1, 30)]
    X = Measurements(np.r_[-half, half], 0.01)
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(X)
    found = model.interval(lambda m: np.diff(m.covariances_.ravel()), X)
    assert_allclose(found.low, -found.high, rtol=0.01)


@pytest.fixture
def steps(monkeypatch):
    """The Newton steps that each climb along a profile takes."""
    taken = []
    climb = profile.climb_by_newton

    def counted(*arguments):
        runs = climb(*arguments)
        taken.append(runs.n_iter.max())
        return runs

    monkeypatch.setattr(profile, "climb_by_newton", counted)
    return taken


def test_the_search_stops_once_a_weight_is_as_good_as_zero(steps):
    X = Measurements(np.random.default_rng(0).normal(size=200), 0.5)
    model = HeteroscedasticGaussianMixture(
        2, fixed_means=[30, np.nan], fixed_covariances=[0, np.nan]
    )
    model.fit(X).confidence_intervals(X, parameters="weights")
    assert len(steps) < 15


def test_the_search_stops_at_the_least_value_of_a_function(steps):
    X = Measurements(0.7 * stats.zscore(np.random.default_rng(0).normal(size=40)), 1)
    model = HeteroscedasticGaussianMixture().fit(X)
    assert model.interval(lambda m: (m.means_ - 0.1) ** 2, X).low < 1e-6
    assert len(steps) < 20


def test_the_search_stops_when_it_drifts_far_out_on_a_level_profile(steps):
    model, X = two_components(7, noise=0)
    assert np.isinf(model.confidence_intervals(X, parameters="means")["means"]).any()
    assert sum(steps) < 500


def test_an_end_is_found_after_a_first_aim_at_which_the_component_dies():
    values, errors = reference_cases.measured("cueva_anton_ca1_k2")
    X = Measurements(values, errors)
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(X)
    low = model.confidence_intervals(X)["means"][0, 0, 0]
    held = clone(model).set_params(fixed_means=[[low], [np.nan]]).fit(X)
    without = HeteroscedasticGaussianMixture().fit(X)
    assert 2 * (model.log_likelihood_ - held.log_likelihood_) > CUT_OFF
    assert held.log_likelihood_ > without.log_likelihood_ + 0.01
