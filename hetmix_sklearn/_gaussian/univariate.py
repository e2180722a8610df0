"""Normal distributions of one variable, which may be point masses."""

import numpy as np
from scipy.special import ndtr

from .._typing import Array


def normal_cdf(deviations: Array, variances: Array) -> Array:
    """Φ(deviation / sqrt(variance)). With no variance it is a step, and ½ on its edge."""
    smooth = ndtr(deviations / np.sqrt(np.where(variances > 0, variances, 1)))
    return np.where(variances > 0, smooth, np.heaviside(deviations, 0.5))
