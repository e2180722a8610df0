"""What each kind of start and of cut is for. Each case fails without its kind."""

import tracemalloc

import numpy as np
import pytest

from hetmix_sklearn import HeteroscedasticGaussianMixture
from hetmix_sklearn._engine.core import partitions
from hetmix_sklearn._engine.core.partitions import Cut, Points
from hetmix_sklearn._engine.search.split_merge import weighed


def points_of(X):
    return Points(X.T[:, None], np.ones((1, 1, len(X))))


def separate(rng, k, size):
    """Rows of k unit populations far apart in seven features, and their labels."""
    labels = np.repeat(np.arange(k), size)
    return rng.normal(rng.normal(0, 6, (k, 7))[labels]), labels


def test_greedy_seeds_miss_few_of_many_populations():
    """Plain k-means++ misses several times as many, and a large fit would have to repair each."""
    rng = np.random.default_rng(0)
    X, labels = separate(rng, 64, 30)
    unknown = np.full((64, 7), np.nan)
    weight = np.ones((1, len(X)))
    centres = partitions.seed_centres(points_of(X), weight, np.ones(5, dtype=bool), unknown, rng)
    rows = (centres[0, ..., None] == X[:, 0]).argmax(axis=-1)
    assert np.mean([len(set(labels[run])) for run in rows.T]) > 0.93 * 64


def test_lloyds_steps_mend_centres_that_lie_to_one_side():
    X = np.random.default_rng(0).normal(np.repeat([0, 8], 100))[:, None]
    centres = np.array([-2.0, 2.0]).reshape(1, 2, 1)
    found = partitions.k_means(points_of(X), np.ones((1, 200)), centres, np.array([True]))
    assert found.sum(axis=-1).ravel().tolist() == [100, 100]


@pytest.mark.parametrize(
    ("kind", "centre", "spread", "size"),
    [
        (Cut.HALF, [2.5, 0], 1, 300),
        (Cut.CORE, [0, 0], 0.03, 30),
        (Cut.WORST, [7, 0], 0.1, 5),
        (Cut.RANDOM, [1.5, 0], 0.03, 40),
    ],
)
def test_each_cut_isolates_a_population_that_the_others_seldom_do(kind, centre, spread, size):
    rng = np.random.default_rng(0)
    host = rng.normal([-2.5 * (spread == 1), 0], 1, (300, 2))
    X = np.r_[host, rng.normal(centre, spread, (size, 2))]
    is_hidden = np.arange(len(X)) >= 300
    n_runs = 300 * len(Cut)
    misfits = np.tile(np.square(X - X.mean(axis=0)).sum(axis=1), (n_runs, 1))
    held = np.ones((1, n_runs, len(X)))
    (taken,) = partitions.cut(points_of(X), held[0, :1], held, misfits, np.arange(n_runs), rng)
    overlaps = (taken & is_hidden).sum(axis=1) / (taken | is_hidden).sum(axis=1)
    hits = (overlaps.reshape(-1, len(Cut)) > 0.7).sum(axis=0)
    assert hits[kind] > 2 * np.delete(hits, kind).max()


def test_the_memberships_of_many_components_are_found_block_by_block():
    rng = np.random.default_rng(0)
    X, _ = separate(rng, 20, 500)
    model = HeteroscedasticGaussianMixture(20, means_init=X[::500], backend="numpy")
    problem = model._problem(X, sample_error_var=rng.uniform(0.1, 0.2, X.shape))
    fit = problem.first_start(0)[None]
    tracemalloc.start()
    step = weighed(problem.model, fit, problem.rows.gather())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # All at once, each membership would need a matrix of 28 numbers, and more.
    assert peak < 28 * step.memberships.nbytes
