"""Populations that few of the rows belong to, each against a start at the truth."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._engine.optimize.runs import Objective
from hetmix_sklearn._engine.search import birth, effort
from hetmix_sklearn._engine.search.birth import find_crowds


def shortfall(X, weights, means, spreads, **settings):
    """How far the default fit ends below one that starts at these round components."""
    means = np.array(means, dtype=float)
    model = HeteroscedasticGaussianMixture(
        len(means), compute_standard_errors=False, backend="numpy", random_state=0, **settings
    )
    default = model.fit(X).log_likelihood_
    covariances = np.square(spreads)[:, None, None] * np.eye(means.shape[1])
    model.set_params(n_init=1, means_init=means, covariances_init=covariances)
    if not model.background:
        model.set_params(weights_init=np.divide(weights, np.sum(weights)))
    return model.fit(X).log_likelihood_ - default


def drawn(rng, counts, means, spreads, errors):
    """Values of round populations, and errors that are log-uniform between the two given."""
    labels = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    centres = np.array(means, dtype=float)[labels]
    std = np.exp(rng.uniform(*np.log(errors), centres.shape))
    return rng.normal(centres, np.hypot(np.array(spreads)[labels, None], std)), std


def test_one_component_finds_a_cluster_in_a_large_field():
    rng = np.random.default_rng(0)
    centre = rng.uniform(2, 8, (1, 2))
    rows = np.r_[rng.uniform(0, 10, (60_000, 2)), rng.normal(centre, 0.04, (70, 2))]
    X = Measurements.from_std(rows, 0.02, bounds=(0, 10))
    assert shortfall(X, None, centre, [0.04], background="uniform") < 0.01


@pytest.mark.slow
def test_a_cluster_inside_a_broad_population_is_found():
    truth = [30_000, 20_000, 25], [[0, 0], [5, 1], [1, 1]], [1, 1, 0.006]
    X = Measurements.from_std(*drawn(np.random.default_rng(0), *truth, (0.002, 0.01)))
    assert shortfall(X, *truth) < 0.01


def test_rows_that_share_a_limit_do_not_hide_a_cluster():
    truth = [12_000, 25], [[0, 0], [1, 0.5]], [1, 0.012]
    values, std = drawn(np.random.default_rng(0), *truth, (0.003, 0.01))
    limits = (values < -1) & [True, False]
    X = Measurements.from_std(np.where(limits, -1, values), std, upper_limit=limits)
    assert shortfall(X, *truth) < 0.01


def gain_of_a_birth(X, weights, means):
    """What the best start of a birth gains at once, from components of unit variance."""
    model = HeteroscedasticGaussianMixture(
        len(means), weights_init=weights, means_init=means, covariances_init=np.ones(len(means))
    )
    problem = model.set_params(covariance_type="spherical")._problem(X)
    fit = problem.first_start(0)[None]
    starts = birth.Birth(problem.model, problem.rows).starts(fit, np.random.default_rng(0))
    heights = Objective(problem.model, problem.rows).at(np.concatenate([fit, starts])).height
    return heights.max() - heights[0]


def test_a_merger_pays_for_a_birth_where_no_component_could_vanish():
    truth = [5000, 5000, 20], [[0, 0], [6, 0], [1, 1]], [1, 1, 0.01]
    X = Measurements.from_std(*drawn(np.random.default_rng(0), *truth, (0.002, 0.01)))
    assert gain_of_a_birth(X, [0.25, 0.25, 0.5], [[-0.1, 0], [0.1, 0], [6, 0]]) > 30


def test_a_birth_allows_for_the_chance_of_being_selected():
    def completeness(values):
        return 0.002 + 0.5 * expit(4 * values[:, 0] - 4)

    rng = np.random.default_rng(0)
    values = drawn(rng, [50_000, 10_000], [[0], [-1.5]], [1, 0.003], (0.001, 0.001))[0]
    values = values[rng.random(len(values)) < completeness(values)]
    X = Measurements.from_std(values, 0.001, completeness=completeness)
    assert gain_of_a_birth(X, [0.5, 0.5], [[0], [0]]) > 30


@pytest.mark.parametrize("seed", range(2))
def test_ten_rows_that_meet_in_three_features_are_no_sliver(seed):
    truth = [3000, 10], [[0, 0, 0], [1, 0, 1]], [1, 0.03]
    X = Measurements.from_std(*drawn(np.random.default_rng(seed), *truth, (0.02, 0.04)))
    assert shortfall(X, *truth) < 0.01


@pytest.mark.parametrize("decimals", [3, 12])
@pytest.mark.parametrize(("n_members", "spread"), [(60, 2e-4), (900, 0.08)])
def test_the_clearest_crowd_is_the_cluster_whatever_its_size(n_members, spread, decimals):
    """The wide one raises the density by a fifth. Rounding repeats each value many times."""
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=80_000), rng.normal(0.9, spread, n_members)].round(decimals)
    crowds = find_crowds(x[:, None], np.ones(len(x)), stats.norm.logpdf(x), 5, rng)
    rows, excess, _ = next(crowds)
    assert abs(x[rows].mean() - 0.9) < spread + 0.003
    assert 0.5 < excess / n_members < 1.5


def test_all_rows_are_scanned_only_if_a_component_can_be_spared(monkeypatch):
    scanned = []

    def counted(coordinates, *others):
        scanned.append(len(coordinates))
        return find_crowds(coordinates, *others)

    monkeypatch.setattr(birth, "find_crowds", counted)
    values, std = drawn(np.random.default_rng(0), [25_000] * 2, [[0], [6]], [1, 1], (0.1, 0.5))
    model = HeteroscedasticGaussianMixture(2, compute_standard_errors=False, random_state=0)
    model.fit(Measurements.from_std(values, std))
    assert max(scanned) < 2000


@pytest.mark.parametrize("seed", range(3))
def test_a_fit_that_stops_early_loses_no_distinct_population(seed):
    rng = np.random.default_rng(seed)
    counts = np.geomspace(570, 28, 16).astype(int)
    truth = counts, rng.uniform(0, 12, (16, 7)), np.exp(rng.uniform(-1, 0.5, 16))
    assert shortfall(Measurements.from_std(*drawn(rng, *truth, (0.1, 0.7))), *truth) < 10


@pytest.mark.slow
def test_a_fit_that_stops_early_finds_clusters_that_its_sample_hides(monkeypatch):
    monkeypatch.setattr(effort, "_NANOSECONDS_TO_FINISH", 0)
    grid = 8 * np.indices((5, 2)).reshape(2, 10).T
    truth = [12_000] * 10 + [25], np.r_[grid, [[0.5, 0.5]]], [1] * 10 + [0.005]
    X = Measurements.from_std(*drawn(np.random.default_rng(0), *truth, (0.002, 0.005)))
    assert shortfall(X, *truth) < 10
