"""What each heuristic of the search buys: a maximum, or passes over the rows.

The samples were chosen as ones on which the heuristic matters. Each test fails without it.
"""

import numpy as np
import pytest
from reference_cases import regression
from scipy import stats
from scipy.special import expit
from simulated import Case

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)
from hetmix_sklearn._engine.core.mixture import Mixture
from hetmix_sklearn._engine.optimize.climb import Stopping, climb
from hetmix_sklearn._engine.optimize.runs import Objective
from hetmix_sklearn._engine.search.schedule import fresh_starts
from hetmix_sklearn._engine.search.split_merge import SplitMerge


def mixture(k, X, variances, seed=0):
    model = HeteroscedasticGaussianMixture(
        k, compute_standard_errors=False, backend="numpy", random_state=seed
    )
    return Case(model, {"X": X, "sample_error_var": variances})


@pytest.mark.parametrize(
    ("k", "seed", "best"), [(4, 5, -759.43), (4, 21, -783.97), (3, 16, -685.07)]
)
def test_a_level_needs_more_than_the_swaps_that_gain_at_once(k, seed, best):
    """It needs jumps, trades with a pair, or a swap that first loses, to reach the best known."""
    rng = np.random.default_rng([6, seed])
    levels = np.arange(600) % 10
    means = rng.normal(0, 2, (k, 10))
    weights = np.geomspace(1, 0.3, k)
    labels = rng.choice(k, 600, p=weights / weights.sum())
    x = rng.normal(size=600)
    y = rng.normal(means[labels, levels] + 0.3 * labels * x, 0.4)
    model = RegressionMixture(k, compute_standard_errors=False, random_state=seed)
    fit = Case(model, {"X": np.c_[x, np.eye(10)[levels, 1:]], "y": y}).fit_quietly()
    assert fit.log_likelihood_ > best - 1


def test_splits_on_the_second_sample_find_a_line_that_the_first_hides():
    rng = np.random.default_rng([9, 6])
    weights = np.geomspace(1, 0.01, 3)
    weights /= weights.sum()
    labels = rng.choice(3, 20_000, p=weights)
    rng.random(20_000)
    intercepts = rng.normal(0, 3, 3)
    spreads = rng.uniform(0.3, 1.2, 3)
    noise = rng.normal(0, spreads[labels])
    x = rng.normal(size=20_000)
    lines = intercepts + np.outer(x, rng.normal(size=3))
    y = lines[np.arange(20_000), labels] + noise
    model = RegressionMixture(3, compute_standard_errors=False, random_state=6)
    fit = Case(model, {"X": x[:, None], "y": y}).fit_quietly()
    assert fit.log_likelihood_ > np.log(stats.norm.pdf(y[:, None], lines, spreads) @ weights).sum()


def test_random_splits_reach_what_the_most_promising_ones_miss():
    rng = np.random.default_rng([7, 10])
    labels = rng.choice(5, 30, p=rng.dirichlet([2] * 5))
    variances = 10 ** rng.uniform(-2, 0, (30, 2))
    X = rng.normal(0, 2.5, (5, 2))[labels]
    X += rng.uniform(0.3, 1.3, 5)[labels, None] * rng.standard_t(5, (30, 2))
    case = mixture(5, X + rng.normal(0, np.sqrt(variances)), variances, seed=10)
    best_known = case.fit_quietly(n_init=200).log_likelihood_
    assert case.fit_quietly().log_likelihood_ > best_known - 0.01


def test_hopeless_splits_cost_no_passes_over_many_rows(rows_summed):
    """It takes 15 passes, and 60 if they are followed up."""
    rng = np.random.default_rng(0)
    variances = 10 ** rng.uniform(-2, 0, (50_000, 2))
    X = rng.normal(rng.choice([[0, 0], [5, 5], [10, 0]], 50_000), np.sqrt(1 + variances))
    assert mixture(3, X, variances).fit().converged_
    assert sum(rows_summed) < 25 * 50_000


def test_a_survey_with_few_rows_for_each_parameter_stops_soon(rows_summed):
    """Later steps would only fit noise."""
    rng = np.random.default_rng(0)
    X = rng.standard_t(6, (20_000, 3))
    case = mixture(64, X, rng.uniform(0.01, 0.1, X.shape))
    assert case.fit_quietly(regularization=4).converged_
    assert sum(rows_summed) < 13 * 20_000


@pytest.mark.slow
def test_small_populations_survive_the_steps_on_batches(large):
    """They would hardly be among rows that were drawn evenly."""
    means = 8 * np.indices((4, 3)).reshape(2, 12).T
    labels = np.repeat(np.arange(12), np.geomspace(12, 25_000, 12).astype(int))
    case = mixture(12, np.random.default_rng(0).normal(means[labels]), 0.2)
    from_truth = case.fit_quietly(n_init=1, means_init=means)
    assert case.fit_quietly().log_likelihood_ > from_truth.log_likelihood_ - 10


def test_a_start_with_two_equal_components_leaves_its_saddle():
    """EM alone would stay there."""
    x = np.random.default_rng(0).normal(np.repeat([0, 4], 100))
    case = mixture(2, x, 0)
    start = {"means_init": [x.mean()] * 2, "covariances_init": [x.var()] * 2}
    fit = case.fit_quietly(n_init=1, weights_init=[0.5, 0.5], **start)
    assert fit.log_likelihood_ > case.fit().log_likelihood_ - 1e-3


def test_a_line_that_lets_half_of_its_rows_go_reaches_a_higher_maximum():
    """Without that move the search ends 3.2 lower."""
    rng = np.random.default_rng([3, 1])
    x = rng.normal(size=(80, 2))
    lines = rng.normal(0, 1.5, (3, 3))[rng.integers(3, size=80)]
    y = rng.normal(lines[:, 0] + np.vecdot(x, lines[:, 1:]))
    case = Case(RegressionMixture(4, random_state=0), {"X": x, "y": y})
    assert case.fit_quietly().log_likelihood_ > -128


def three_populations(k, n):
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.1, 1, (n, 2))
    X = rng.normal(rng.choice([[0, 0], [6, 0], [0, 7]], n), np.sqrt(1 + variances))
    return mixture(k, X, variances)


def test_starts_stop_once_they_agree_unless_their_number_is_given():
    case = three_populations(3, 500)
    default = case.fit()
    full = case.fit(n_init=32)
    assert default.local_maxima_["count"].sum() <= 16
    assert full.local_maxima_["count"].sum() > 16
    assert default.log_likelihood_ == pytest.approx(full.log_likelihood_, abs=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_moves_that_promise_nothing_still_follow_starts_that_agree(seed):
    """On the tone data every fresh start ends at 141.2, and the lines are nested."""
    parameters, X, y, keywords = regression("tonedata_gaussian_k2")
    model = RegressionMixture(**parameters).set_params(random_state=seed)
    assert model.fit(X, y, **keywords).log_likelihood_ > 145


def test_starts_go_on_while_they_disagree():
    assert three_populations(6, 100).fit_quietly().local_maxima_["count"].sum() > 16


def test_only_promising_runs_go_on_after_their_trial(rows_summed):
    case = three_populations(4, 3000)
    default = case.fit_quietly()
    of_default = sum(rows_summed)
    full = case.fit_quietly(n_init=32)
    assert of_default < 0.7 * (sum(rows_summed) - of_default)
    assert default.converged_
    # The fourth component traces noise, of which a default fit may leave 0.0025 for each row.
    assert default.log_likelihood_ > full.log_likelihood_ - 0.0025 * 3000


def test_a_component_to_spare_ends_the_search_among_many_rows_but_not_among_few():
    many, few = (three_populations(5, n).fit_quietly() for n in (3000, 100))
    assert many.local_maxima_["count"].sum() <= 8 < few.local_maxima_["count"].sum()


def test_a_component_to_spare_still_goes_to_a_population_that_the_starts_missed():
    """The poor fit has two components on the first population, and one on the other two."""
    case = three_populations(3, 2000)
    problem = case.estimator._problem(**case.data)
    poor = case.fit_quietly(n_init=1, max_iter=2, means_init=[[-0.5, 0], [0.5, 0], [3, 3.5]])
    fits = [problem.restore(m._estimates(), m._record)[None] for m in (poor, case.fit())]
    move = SplitMerge(problem.model, problem.rows.gather(), 8, 0.01, thrifty=True)
    rng = np.random.default_rng(0)
    from_poor, from_best = (move.propose(fit, np.arange(1), rng) for fit in fits)
    assert len(from_poor) > 0
    assert len(from_best) == 0


def test_starts_and_moves_take_a_subsample_of_a_few_thousand_rows(rows_summed):
    case = three_populations(3, 5000)
    default = case.fit()
    assert sum(rows_summed) < 40 * 5000
    assert default.log_likelihood_ == pytest.approx(case.fit(n_init=8).log_likelihood_, abs=1e-6)


@pytest.mark.parametrize("covariance_type", ["full", "diag"])
@pytest.mark.parametrize("n_features", [2, 8])
@pytest.mark.filterwarnings("ignore:.*is a sliver")
def test_a_rough_search_ends_at_an_exact_maximum(covariance_type, n_features):
    X = np.random.default_rng(0).standard_t(5, (300, n_features))
    case = mixture(3, X, 0)
    model = case.fit_quietly(covariance_type=covariance_type)
    found = model.log_likelihood_
    model.set_params(warm_start=True, tol=1e-10).fit(X)
    assert model.log_likelihood_ - found < 1e-6


def test_only_the_runs_that_are_too_slow_for_the_record_are_given_up():
    case = three_populations(4, 300)
    problem = case.estimator._problem(**case.data)
    rng = np.random.default_rng(0)
    replicates = np.zeros(16, dtype=int)
    starts = fresh_starts(problem.model, problem.rows.gather(), np.arange(16), replicates, rng)
    objective = Objective(problem.model, problem.rows)
    free = climb(objective, starts, Stopping(1e-6, 1000))
    raced = climb(objective, starts, Stopping(1e-6, 1000, record=free.record - 2))
    assert raced.record == pytest.approx(free.record, abs=1e-6)
    hopeless = climb(objective, starts, Stopping(1e-6, 1000, record=free.record + 100))
    assert not hopeless.proper.any()
    assert hopeless.n_iter.sum() < 0.6 * free.n_iter.sum()


@pytest.mark.slow
def test_costly_runs_get_a_trial_even_if_their_number_is_given(rows_summed):
    rng = np.random.default_rng(0)
    X = rng.standard_t(6, (2000, 5))
    model = mixture(12, X, rng.uniform(0.01, 0.1, X.shape)).fit_quietly(n_init=7, max_iter=40)
    assert model.n_iter_ == 40
    assert sum(rows_summed) < 5 * 40 * 2000


def logistic(variance, slope):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, 2))
    data = {"X": Measurements(x, variance), "y": rng.random(200) < expit(slope * x[:, 0])}
    return Case(ErrorsInVariablesRegression(family="binomial", random_state=0), data)


def test_the_search_for_a_logistic_line_spares_most_of_its_integrals(monkeypatch):
    n_runs = {True: 0, False: 0}
    block_sums = Mixture.block_sums

    def counted(model, params, *others):
        n_runs[model.rough is not None] += len(params)
        return block_sums(model, params, *others)

    monkeypatch.setattr(Mixture, "block_sums", counted)
    logistic(0.1, slope=1).fit_quietly(n_components=2)
    assert 0 < n_runs[True] < n_runs[False] / 4


def test_a_slope_that_is_not_determined_is_not_followed_for_ever():
    model = logistic(1, slope=0).fit_quietly()
    assert list(model.diagnostics_) == ["slope"]
    assert model.n_iter_ < 100
