"""What each heuristic of the search buys: a maximum, or passes over the rows.

The samples were chosen as ones on which the heuristic matters. Each test fails without it.
"""

import numpy as np
import pytest
from scipy import stats
from simulated import Case

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture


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
