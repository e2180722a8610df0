"""Each row's probability integral transform under each component, of shape (n, K)."""

from typing import Any

import numpy as np
from scipy import stats
from scipy.special import ndtr

from .._typing import Array
from ._marginal import Marginal


def _normal_cdf(deviations: Array, variances: Array) -> Array:
    """With no variance it is a step."""
    smooth = ndtr(deviations / np.sqrt(np.where(variances > 0, variances, 1)))
    return np.where(variances > 0, smooth, np.heaviside(deviations, 0.5))


def feature_transforms(marginal: Marginal, values: Array, error_var: Array) -> Array:
    """Φ((w_i - μ_k) / sqrt(v_k + s_i)), for values w and error variances s (n,)."""
    deviations = values[:, None] - marginal.means
    return _normal_cdf(deviations, marginal.variances + error_var[:, None])


def response_transforms(
    family: str,
    y: Array,
    *,
    means: Array,
    dispersion: Array,
    error_var: Array,
    trials: Array,
    rng: Any,
) -> Array:
    """F_ik(y_i), for the family's distributions with these means (n, K).

    A count gets a uniform draw between F(y - 1) and F(y), without which it could not be uniform.
    """
    y, trials = y[:, None], trials[:, None]
    if family == "gaussian":
        return _normal_cdf(y - means, dispersion + error_var[:, None])
    if family == "gamma":
        return stats.gamma.cdf(y, 1 / dispersion, scale=means * dispersion)
    is_poisson = family == "poisson"
    counts = stats.poisson(means) if is_poisson else stats.binom(trials, means / trials.clip(1))
    return counts.cdf(y) - rng.random(y.shape) * counts.pmf(y)
