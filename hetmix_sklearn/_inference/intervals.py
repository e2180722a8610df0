"""Wald and percentile intervals."""

import numpy as np
from scipy.special import expit, logit, ndtri

from .._typing import Array


def wald_interval(
    estimate: Array, error: Array, level: float, *, is_share: bool, is_positive: Array | bool
) -> Array:
    """estimate ± z · error on the logit scale for shares and the log scale for positive values."""
    estimate = estimate[..., None]
    reach = ndtri((1 + level) / 2) * error[..., None] * np.array([-1, 1])
    # Fixed values, which may be 0 or 1, divide 0 by 0 here and are put back below.
    with np.errstate(all="ignore"):
        if is_share:
            interval = expit(logit(estimate) + reach / (estimate * (1 - estimate)))
        else:
            on_log_scale = estimate * np.exp(reach / estimate)
            interval = np.where(np.asarray(is_positive)[..., None], on_log_scale, estimate + reach)
    return np.where(reach == 0, estimate, interval)


def percentile_interval(replicates: Array, error: Array, level: float) -> Array:
    """The central quantiles of replicates (R, ...), as (..., 2); NaN where their error is."""
    interval, known = np.full((*error.shape, 2), np.nan), ~np.isnan(error)
    if known.any():
        interval[known] = np.quantile(replicates[:, known], [0.5 - level / 2, 0.5 + level / 2], 0).T
    return interval
