"""Wald and percentile intervals."""

import numpy as np
from scipy.special import expit, logit

from .._core.table import Constraint
from .._typing import Array


def wald_ends(estimates: Array, reach: Array, constraints: Array, totals: Array) -> Array:
    """Estimates (Q,) moved by ``reach`` (..., Q): shares by their logit, spreads by their log.

    A spread that the reach could take past 0 goes by the log of its total instead, which is the
    spread with a typical error added. So it can start at 0, and can leave it.
    """
    noise = np.where(np.abs(reach) > estimates, np.maximum(totals - estimates, 0), 0)
    # Fixed values, which may be 0 or 1, divide 0 by 0 here and are put back below.
    with np.errstate(all="ignore"):
        shares = expit(logit(estimates) + reach / (estimates * (1 - estimates)))
        positive = np.maximum((estimates + noise) * np.exp(reach / (estimates + noise)) - noise, 0)
    ends = np.where(constraints == Constraint.POSITIVE, positive, estimates + reach)
    return np.where(reach == 0, estimates, np.where(constraints == Constraint.SHARE, shares, ends))


def percentile_interval(replicates: Array, error: Array, level: float) -> Array:
    """The central quantiles of replicates (R, ...), as (..., 2); NaN where their error is."""
    interval = np.full((*error.shape, 2), np.nan)
    known = ~np.isnan(error)
    if known.any():
        interval[known] = np.quantile(replicates[:, known], [0.5 - level / 2, 0.5 + level / 2], 0).T
    return interval
