"""Calls on few rows, alone and by the thousand. Each function of a size gives a call to time."""

from functools import partial

import numpy as np

import hetmix_sklearn
from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture


def _studies(n_sets, n_rows=10, gap=0):
    """Effects with their errors, in two populations ``gap`` apart, and the set of each."""
    rng = np.random.default_rng(0)
    std = rng.uniform(0.2, 1, n_sets * n_rows)
    effects = rng.normal(gap * rng.integers(2, size=len(std)), np.hypot(0.7, std))
    return Measurements.from_std(effects, std), np.arange(n_sets).repeat(n_rows)


def _one(**parameters):
    return HeteroscedasticGaussianMixture(random_state=0, **parameters)


def one_component(n_rows=10):
    return partial(_one().fit, _studies(1, n_rows)[0])


def loop_of_means(n_sets=100):
    """What `each_mean` replaces. It also runs on release 0.2.0."""
    X, by = _studies(n_sets)
    return lambda: [_one().fit(X[by == j]).confidence_intervals() for j in range(n_sets)]


def each_mean(n_sets=10_000, **parameters):
    X, by = _studies(n_sets)
    return partial(hetmix_sklearn.fit_each, _one(**parameters), X, by=by)


def each_mean_by_reml(n_sets=10_000):
    return each_mean(n_sets, reml=True)


def each_slope(n_sets=10_000):
    y, by = _studies(n_sets)
    x = np.random.default_rng(1).normal(size=y.shape)
    return partial(hetmix_sklearn.fit_each, RegressionMixture(random_state=0), x, y, by=by)


def each_pair_of_populations(n_sets=100):
    X, by = _studies(n_sets, n_rows=40, gap=5)
    return partial(hetmix_sklearn.fit_each, _one(n_components=2), X, by=by)
