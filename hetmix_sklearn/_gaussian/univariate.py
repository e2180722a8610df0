"""Mixtures of normal distributions of one variable, among which may be point masses."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from .._saving import SavedByName
from .._typing import Array

_BISECTIONS = 60


def normal_cdf(deviations: Array, variances: Array, on_edge: float = 0.5) -> Array:
    """Φ(deviation / sqrt(variance)). With no variance it is a step."""
    smooth = ndtr(deviations / np.sqrt(np.where(variances == 0, 1, variances)))
    return np.where(variances == 0, np.heaviside(deviations, on_edge), smooth)


@dataclass(frozen=True, eq=False, repr=False)
class Distribution(SavedByName):
    """The distribution of one true value, or of one for each of n rows, with SciPy's methods.

    Arguments broadcast against the rows: a number serves all of them, (n,) gives each its own, and
    (m, 1) gives a result of shape (m, n). Point masses are exact in all but `pdf`.

    Attributes
    ----------
    weights, means, variances : ndarrays of shape (n_terms,) or (n, n_terms)
        The normal distributions that it is a mixture of.
    """

    weights: Array
    means: Array
    variances: Array

    def __repr__(self) -> str:
        if self.weights.ndim > 1:
            return f"<Distribution of {len(self.weights):,} true values>"
        return f"<Distribution with mean {self.mean():.6g} and std {self.std():.6g}>"

    def _deviations(self, x: ArrayLike) -> Array:
        return np.asarray(x, dtype=float)[..., None] - self.means

    def _average(self, values: Array) -> Any:
        return np.vecdot(values, self.weights)

    @np.errstate(over="ignore")
    def pdf(self, x: ArrayLike) -> Any:
        """The density, without the point masses."""
        stds = np.sqrt(np.where(self.variances == 0, 1, self.variances))
        densities = np.exp(-np.square(self._deviations(x) / stds) / 2) / (stds * np.sqrt(2 * np.pi))
        return self._average(densities * (self.variances != 0))

    def cdf(self, x: ArrayLike) -> Any:
        """The probability of x or less."""
        return self._average(normal_cdf(self._deviations(x), self.variances, 1)).clip(0, 1)

    def sf(self, x: ArrayLike) -> Any:
        """The probability of more than x."""
        return self._average(normal_cdf(-self._deviations(x), self.variances, 0)).clip(0, 1)

    def ppf(self, q: ArrayLike) -> Any:
        """The least x whose `cdf` reaches q; NaN unless q is from 0 to 1."""
        q = np.asarray(q, dtype=float)
        with np.errstate(invalid="ignore"):
            reach = np.where(self.variances == 0, 0, ndtri(q)[..., None] * np.sqrt(self.variances))
        own = self.means + reach
        low = np.where(self.weights == 0, np.inf, own).min(axis=-1)
        high = np.where(self.weights == 0, -np.inf, own).max(axis=-1)
        # The upper tail keeps its digits as the lower tail of the mirror image.
        side = np.where(q > 0.5, -1, 1)[..., None]
        scale = side / np.maximum(np.sqrt(self.variances), np.finfo(float).tiny)
        with np.errstate(invalid="ignore", over="ignore"):
            for _ in range(_BISECTIONS):
                middle = np.where(q == 0, low, np.where(q == 1, high, (low + high) / 2))
                tail = self._average(ndtr(self._deviations(middle) * scale))
                reached = np.where(q > 0.5, tail <= 1 - q, tail >= q) & (q < 1) | (q == 0)
                low, high = np.where(reached, low, middle), np.where(reached, middle, high)
        # A point mass within the last bracket is the answer itself.
        inside = (self.variances == 0) & (low[..., None] <= own) & (own <= high[..., None])
        found = np.where(inside, own, high[..., None]).min(axis=-1)
        return np.where((q >= 0) & (q <= 1), found, np.nan)[()]

    def mean(self) -> Any:
        """The mean."""
        first = self.means[..., 0]
        return first + self._average(self.means - first[..., None])

    def var(self) -> Any:
        """The variance."""
        return self._average(self.variances + np.square(self._deviations(self.mean())))

    def std(self) -> Any:
        """The standard deviation."""
        return np.sqrt(self.var())

    def median(self) -> Any:
        """`ppf` of ½."""
        return self.ppf(0.5)

    def interval(self, level: float = 0.95) -> tuple[Any, Any]:
        """(low, high), between which lies the central share ``level``."""
        if not 0 < level < 1:
            raise ValueError(f"level must lie strictly between 0 and 1, got {level!r}.")
        return self.ppf((1 - level) / 2), self.ppf((1 + level) / 2)

    def false_sign_rate(self) -> Any:
        """The probability that the likelier sign is wrong. A true value of 0 has neither."""
        at_least_zero = self._average(normal_cdf(self.means, self.variances, 1))
        return np.minimum(self.cdf(0), at_least_zero)
