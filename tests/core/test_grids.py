"""Grids of fixed components: their weights, their uncertainty, and the densities that are kept."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._engine.execution import rows
from hetmix_sklearn._engine.optimize import weights
from hetmix_sklearn._engine.optimize.climb import Stopping
from hetmix_sklearn._inference.fixed import without_fixed
from hetmix_sklearn._inference.information import Louis

pytestmark = pytest.mark.filterwarnings("error")
SPREADS = np.r_[0, np.geomspace(0.1, 10, 15)] ** 2


def effects(n, factor=1):
    rng = np.random.default_rng(0)
    std = rng.uniform(0.3, 1, n)
    true = rng.laplace(size=n) * (rng.random(n) < 0.2)
    return Measurements.from_std(rng.normal(true, factor * std), std)


def grid(means=0, variances=SPREADS, **parameters):
    k = np.broadcast(means, variances).size
    return HeteroscedasticGaussianMixture(
        k, fixed_means=means, fixed_covariances=variances, random_state=0, **parameters
    )


def densities(X, means=0, variances=SPREADS):
    return stats.norm.pdf(X.values, means, np.sqrt(variances + X.error_var))


def left_to_gain(table, found, prior=0):
    slopes = 1 / (table @ found) @ table + prior / found
    return slopes.max() - slopes @ found


@pytest.mark.parametrize(("k", "prior"), [(400, 0), (400, 0.01), (10_000, 0)])
def test_a_grid_wider_than_its_window_and_than_its_rows_reaches_its_maximum(k, prior):
    X = effects(150)
    points = np.linspace(-6, 6, k)
    model = grid(points, 0, weight_prior=prior, compute_standard_errors=False).fit(X)
    table = densities(X, points, 0)
    assert model.converged_
    assert left_to_gain(table, model.weights_, prior) < 2e-6
    assert_allclose(model.score_samples(X), np.log(table @ model.weights_))


def test_only_a_grid_of_weights_alone_may_be_so_large():
    with pytest.raises(ValueError, match=r"10,001 components.*limit is 10,000"):
        grid(np.arange(10_001), 0).fit(effects(20))
    with pytest.raises(ValueError, match=r"1,001 components.*limit is 1,000"):
        grid(np.r_[np.nan, np.arange(1000)], 0).fit(effects(1001))


def test_a_grid_says_when_it_ran_out_of_steps():
    with pytest.warns(match="did not converge in max_iter=1 "):
        assert not grid(max_iter=1).fit(effects(300)).converged_


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("n_kept", [0, 300])
def test_it_changes_nothing_how_many_densities_are_kept(n_kept, chunked, monkeypatch):
    X = effects(700)
    model = grid(variances=np.array([0, 1, 9]))
    expected = model.fit(X).weights_, model.parameter_covariance_, model.confidence_intervals(X)
    monkeypatch.setattr(weights, "_MOST_DENSITIES_KEPT", 3 * n_kept)
    if chunked:
        monkeypatch.setattr(rows, "_NUMBERS_KEPT_IN_MEMORY", 0)
        monkeypatch.setattr(rows, "_NUMBERS_IN_A_CHUNK", 0)
    assert_allclose(model.fit(X).weights_, expected[0], rtol=1e-6)
    assert_allclose(model.parameter_covariance_, expected[1], rtol=1e-5)
    assert_allclose(model.confidence_intervals(X)["weights"], expected[2]["weights"], atol=1e-4)


@pytest.mark.parametrize(
    "parameters",
    [{}, {"background": "uniform"}, {"weight_prior": 2}, {"fixed_weights": [np.nan, 0.1, np.nan]}],
)
def test_the_weights_alone_have_the_information_of_the_whole_model(parameters):
    model = grid(variances=np.array([0, 1, 9]), **parameters)
    problem = model._problem(effects(300), sample_weight=np.arange(300) % 3)
    params = problem.model.assemble(np.array([5.0, 2, 1]), problem.model.components.fixed)
    fit = problem.fit_at(params, Stopping(1e-6, 10))
    whole = Louis(fit)
    alone = Louis(without_fixed(fit))
    assert_allclose(alone.sums.log_likelihood, whole.sums.log_likelihood)
    assert_allclose(alone.observed_information, whole.observed_information[:, :3, :3], atol=1e-9)
    assert_allclose(alone.fit.flat_estimates, fit.flat_estimates)
    block = fit.rows.gather()
    scores = alone.fit.model.unit_scores(alone.fit.params, block)
    assert_allclose(scores, fit.model.unit_scores(params, block)[:3], atol=1e-12)


def test_a_profile_brings_other_weights_back_from_zero():
    X = effects(1000)
    model = grid().fit(X)
    cut_offs = model._record.calibration.cut_offs(0.025, "auto")
    for k, (_, high) in enumerate(model.confidence_intervals(X)["weights"]):
        held = grid(fixed_weights=np.where(np.arange(16) == k, high, np.nan)).fit(X)
        assert_allclose(2 * (model.log_likelihood_ - held.log_likelihood_), cut_offs[k], atol=0.002)


@pytest.mark.parametrize("factor", [0.5, 3])
def test_a_fitted_error_scale_is_the_best_of_all_given_ones(factor):
    X = effects(400, factor)
    model = grid(error_scale="fit").fit(X)
    given = grid(compute_standard_errors=False)
    best = optimize.minimize_scalar(
        lambda scale: -given.set_params(error_scale=scale).fit(X).log_likelihood_, bounds=(0.1, 6)
    )
    assert_allclose(model.log_likelihood_, -best.fun, rtol=0, atol=1e-5)


@pytest.mark.parametrize("side", [-1, 1])
def test_a_shared_mean_finds_the_higher_of_two_peaks(side):
    rng = np.random.default_rng(0)
    true = side * rng.choice([-3, 0, 5], 300, p=[0.3, 0.25, 0.45])
    X = Measurements(rng.normal(true, 0.2), 0.04)
    parameters = {"shared_means": True, "n_bootstrap": 3, "compute_standard_errors": False}
    model = grid(None, SPREADS[::3], **parameters).fit(X)
    assert_allclose(model.means_, 5 * side, atol=0.1)
    assert_allclose(model.bootstrap_samples_["means"], 5 * side, atol=0.2)


def test_an_exact_row_on_a_point_of_the_grid_is_a_collapse():
    X = effects(100)
    X.values[0] = X.error_var[0] = 0
    with pytest.warns(match="collapsed onto exact"):
        grid().fit(X)
