"""How much of a log-likelihood is owed to a few exact rows that happen to line up.

Short of collapsing, a component can settle on a handful of rows that lie almost on a point, line
or plane. Small samples are full of such maxima, and they are often the highest.
"""

import numpy as np
from scipy.special import gammaln

from .._typing import Array
from .spread import Basis

# A small sample from an ordinary component is rarely thinner than this share of the variance.
_THIN = 0.1
_FEW_ROWS_PER_DIMENSION = 4


def sliver_gain(precision: Array, counts: Array, n_fitted: float) -> Array:
    """What each component (B, K) gains from being thin, as far as chance could explain it.

    ``precision`` is (B, K, G, s, s), and any ``n_fitted`` rows can be fitted exactly. The gain is
    what m rows would lose if each thin direction were widened to `_THIN` times the components'
    average variance. Among the C(n, m) subsets, chance offers one with a gain of about
    m/(m - n_fitted) · log C(n, m); a component that gains more keeps the rest.
    """
    n = counts.sum(axis=1, keepdims=True)
    few = (counts < _FEW_ROWS_PER_DIMENSION * (n_fitted + 1)) & (n > 2 * (n_fitted + 1))
    if not few.any():
        return np.zeros(counts.shape)
    root = Basis.of(precision).forward
    average = ((root @ root.mT) * (counts / n)[..., None, None, None]).sum(axis=1, keepdims=True)
    relative = Basis.of(average).forward.mT @ root
    thinness = np.clip(np.linalg.eigvalsh(relative @ relative.mT) / _THIN, 1e-30, 1)
    gain = counts / 2 * (thinness - 1 - np.log(thinness)).sum(axis=(2, 3))
    log_subsets = gammaln(n + 1) - gammaln(counts + 1) - gammaln(n - counts + 1)
    return few * np.minimum(gain, counts / np.maximum(counts - n_fitted, 0.5) * log_subsets)
