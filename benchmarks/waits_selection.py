"""Timed calls with a selection or a background. Each case takes a number of rows.

All rows are simulated: three unit populations 5 apart, with errors from 0.2 to 1. A case is to be
read beside the plain one with as many features.
"""

from functools import partial

import numpy as np
from scipy.special import expit

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

MEANS = np.array([[0, 0, 0], [5, 0, 2], [2.5, 4.33, -1]])
WINDOW = -1, 6
FIELD = -5, 10
FIELD_SHARE = 0.25


def in_window(values):
    return ((values > WINDOW[0]) & (values < WINDOW[1])).all(axis=1)


def smooth(values):
    return expit(values.sum(axis=1) + 1)


def with_hole(values):
    return np.linalg.norm(values - 0.7, axis=1) > 1


def catalogue(n, d, selection=None, field=False, seed=0):
    """n rows of d features that pass a ``selection``, drawn with or without a flat ``field``."""
    rng = np.random.default_rng(seed)
    shape = 4 * n, d
    true = rng.normal(MEANS[rng.integers(3, size=4 * n), :d])
    if field:
        true = np.where(rng.random((4 * n, 1)) < FIELD_SHARE, rng.uniform(*FIELD, shape), true)
    std = rng.uniform(0.2, 1, shape)
    values = rng.normal(true, std)
    kept = np.flatnonzero(rng.random(4 * n) < selection(values)) if selection else np.arange(n)
    stated = {"bounds": WINDOW} if selection is in_window else {"completeness": selection}
    return Measurements.from_std(values[kept[:n]], std[kept[:n]], **stated)


def fit(n, d=2, selection=None, field=False, seed=0):
    """The call that fits a `catalogue`."""
    model = HeteroscedasticGaussianMixture(
        3, background="uniform" if field else None, backend="numpy", random_state=seed
    )
    return partial(model.fit, catalogue(n, d, selection, field, seed))


def summary(n, d=2, selection=None, seed=0):
    """The call that gives the profile intervals of a fit."""
    call = fit(n, d, selection, seed=seed)
    return partial(call().summary, *call.args)


def plain_fit(n):
    return fit(n)


def fit_with_bounds(n):
    return fit(n, selection=in_window)


def fit_with_a_completeness(n):
    return fit(n, selection=smooth)


def fit_with_a_mask(n):
    return fit(n, selection=with_hole)


def fit_with_a_background(n):
    return fit(n, field=True)


def fit_with_a_background_and_bounds(n):
    return fit(n, selection=in_window, field=True)


def plain_summary(n):
    return summary(n)


def summary_with_bounds(n):
    return summary(n, selection=in_window)


def summary_with_a_completeness(n):
    return summary(n, selection=smooth)


def plain_fit_in_three_features(n):
    return fit(n, 3)


def fit_with_bounds_in_three_features(n):
    return fit(n, 3, in_window)


def fit_with_a_completeness_in_three_features(n):
    return fit(n, 3, smooth)


def fit_with_a_background_and_bounds_in_three_features(n):
    return fit(n, 3, in_window, field=True)
