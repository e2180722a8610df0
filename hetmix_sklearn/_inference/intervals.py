"""Wald and percentile intervals."""

import numpy as np
from scipy.special import expit, logit, ndtri

from .._core.table import Constraint
from .._typing import Array


def wald_interval(estimate: Array, error: Array, level: float, constraint: Array) -> Array:
    """estimate ± z · error on the logit scale for shares and the log scale for positive values."""
    estimate = estimate[..., None]
    reach = ndtri((1 + level) / 2) * error[..., None] * np.array([-1, 1])
    # Fixed values, which may be 0 or 1, divide 0 by 0 here and are put back below.
    with np.errstate(all="ignore"):
        interval = np.select(
            [
                constraint[..., None] == Constraint.SHARE,
                constraint[..., None] == Constraint.POSITIVE,
            ],
            [
                expit(logit(estimate) + reach / (estimate * (1 - estimate))),
                estimate * np.exp(reach / estimate),
            ],
            estimate + reach,
        )
    return np.where(reach == 0, estimate, interval)


def percentile_interval(replicates: Array, error: Array, level: float) -> Array:
    """The central quantiles of replicates (R, ...), as (..., 2); NaN where their error is."""
    interval, known = np.full((*error.shape, 2), np.nan), ~np.isnan(error)
    if known.any():
        interval[known] = np.quantile(replicates[:, known], [0.5 - level / 2, 0.5 + level / 2], 0).T
    return interval
