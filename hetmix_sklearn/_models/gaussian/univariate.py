"""Mixtures of normal distributions of one variable, among which may be point masses."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from ..._engine.core.matrices import THINNEST, TINY
from ..._saving import SavedByName
from ..._typing import Array
from .truncated import log_interval, log_mass, over_box

# A normal distribution that is this many times wider than a range is flat in it to seven digits.
FLAT = 1e3


def _stds(variances: Array) -> Array:
    """The standard deviations to divide by: 1 stands in for that of a point mass."""
    return np.sqrt(np.where(variances == 0, 1, variances))


def normal_cdf(deviations: Array, variances: Array, on_edge: float = 0.5) -> Array:
    """Φ(deviation / sqrt(variance)). With no variance it is a step."""
    smooth = ndtr(deviations / _stds(variances))
    return np.where(variances == 0, np.heaviside(deviations, on_edge), smooth)


class Terms(NamedTuple):
    """The fields of a `Distribution` that describe its terms."""

    means: Array
    variances: Array
    cuts: Any = None

    def followed_by(self, other: "Terms") -> "Terms":
        """Append other terms, which have cuts."""
        cuts = [-np.inf, np.inf, 0] if self.cuts is None else self.cuts
        own_cuts = np.broadcast_to(cuts, (*self.means.shape, 3))
        return Terms(
            np.concatenate([self.means, other.means], axis=-1),
            np.concatenate([self.variances, other.variances], axis=-1),
            np.concatenate([own_cuts, other.cuts], axis=-2),
        )


def flat_terms(low: Array, high: Array) -> Terms:
    """Terms that are uniform between two ends."""
    cuts = np.broadcast_to([-0.5 / FLAT, 0.5 / FLAT, 1], (*low.shape, 3))
    return Terms((low + high) / 2, (FLAT * (high - low)) ** 2, cuts)


@np.errstate(invalid="ignore")
def _cut_cdf(t: Array, low: Array, high: Array, rho: Array) -> Array:
    """P(X < t | low < Y < high), for standard normal X and Y with the correlation ρ; all (n,)."""
    low, high, rho = np.where(rho < 0, [-high, -low, -rho], [low, high, rho])
    t = t.clip(-1e4, 1e4)
    logs = log_interval(low, np.clip(t, low, high))
    joint = rho < 1 - THINNEST  # Any other term is cut itself.
    one = np.ones(len(t))
    ends = np.array([[-np.inf * one, low], [t, high]])
    correlations = np.array([[one, rho], [rho, one]])
    logs[joint] = log_mass(ends[0][:, joint], ends[1][:, joint], correlations[..., joint])
    return np.exp(logs - log_interval(low, high))


@dataclass(frozen=True, eq=False, repr=False)
class Distribution(SavedByName):
    """The distribution of one true value, or of one for each of n rows, with SciPy's methods.

    Arguments broadcast against the rows: a number serves all of them, (n,) gives each its own, and
    (m, 1) gives a result of shape (m, n). Point masses are exact in all but `pdf`.

    Attributes
    ----------
    weights, means, variances : ndarrays of shape (n_terms,) or (n, n_terms)
        The normal distributions that it is a mixture of.
    cuts : ndarray with one more axis, of length 3, or None
        Behind a limit, a term is conditioned on a standard normal variable lying in an interval.
        These are the two ends, and its correlation with the true value.
    """

    weights: Array
    means: Array
    variances: Array
    cuts: Any = None

    def __repr__(self) -> str:
        if self.weights.ndim > 1:
            return f"<Distribution of {len(self.weights):,} true values>"
        return f"<Distribution with mean {self.mean():.6g} and std {self.std():.6g}>"

    def _deviations(self, x: ArrayLike) -> Array:
        return np.asarray(x, dtype=float)[..., None] - self.means

    def _average(self, values: Array) -> Any:
        return np.vecdot(values, self.weights)

    def _below(self, deviations: Array, side: Any, on_edge: float) -> Any:
        """The probability that ``side`` times a value's deviation is below that of these."""
        chances = normal_cdf(side * deviations, self.variances, on_edge)
        if self.cuts is not None:
            low, high, rho = np.moveaxis(self.cuts, -1, 0)
            is_cut = (rho != 0) & (high > low) & (np.isfinite(low) | np.isfinite(high))
            is_cut = np.broadcast_to(is_cut & (self.variances > 0), chances.shape)
            t = side * deviations / _stds(self.variances)
            arguments = np.broadcast_arrays(t, low, high, side * rho)
            chances[is_cut] = _cut_cdf(*(a[is_cut] for a in arguments))
        return self._average(chances)

    def _moments(self) -> tuple[Array, Array]:
        """The mean and the variance of each term, after its cut."""
        if self.cuts is None:
            return self.means, self.variances
        low, high, rho = np.moveaxis(self.cuts, -1, 0)
        with np.errstate(all="ignore"):
            cut = over_box(low[None], high[None], np.ones((1,) * (low.ndim + 2)))
        # The variance in a narrow cut would be lost in rounding, and is that of a flat one.
        width = np.minimum(high - low, 1)
        left = np.where(width < 2 / FLAT, width**2 / 12, 1 - cut.precision[0, 0])
        kept = np.maximum(1 - rho**2 + rho**2 * left, 0)
        return self.means + np.sqrt(self.variances) * rho * cut.score[0], self.variances * kept

    @np.errstate(all="ignore")
    def pdf(self, x: ArrayLike) -> Any:
        """The density, without the point masses."""
        stds = _stds(self.variances)
        t = self._deviations(x) / stds
        logs = -t * t / 2
        if self.cuts is not None:
            low, high, rho = np.moveaxis(self.cuts, -1, 0)
            rest = np.sqrt(np.maximum(1 - rho**2, 1e-30))
            centre = rho * t.clip(-1e4, 1e4)
            given_value = log_interval((low - centre) / rest, (high - centre) / rest)
            logs += given_value - log_interval(low, high)
            logs[np.isnan(logs) & ~np.isnan(t)] = -np.inf
        return self._average(np.exp(logs) / (stds * np.sqrt(2 * np.pi)) * (self.variances != 0))

    def cdf(self, x: ArrayLike) -> Any:
        """The probability of x or less."""
        return self._below(self._deviations(x), 1, on_edge=1).clip(0, 1)

    def sf(self, x: ArrayLike) -> Any:
        """The probability of more than x."""
        return self._below(self._deviations(x), -1, on_edge=0).clip(0, 1)

    def ppf(self, q: ArrayLike) -> Any:
        """The least x whose `cdf` reaches q; NaN unless q is from 0 to 1."""
        q = np.asarray(q, dtype=float)
        means, variances = self._moments()
        quantiles = ndtri(q)[..., None]
        with np.errstate(invalid="ignore"):
            own = means + np.where(variances == 0, 0, quantiles * np.sqrt(variances))
        margin = 0 if self.cuts is None else -ndtri(TINY) * np.sqrt(variances)
        low = np.where(self.weights == 0, np.inf, own - margin).min(axis=-1)
        high = np.where(self.weights == 0, -np.inf, own + margin).max(axis=-1)
        # The upper tail keeps its digits as the lower tail of the mirror image.
        side = np.where(q > 0.5, -1, 1)[..., None]
        with np.errstate(invalid="ignore", over="ignore"):
            for _ in range(np.finfo(float).bits):
                middle = np.where(q == 0, low, np.where(q == 1, high, (low + high) / 2))
                tail = self._below(self._deviations(middle), side, on_edge=0.5)
                reached = np.where(q > 0.5, tail <= 1 - q, tail >= q) & (q < 1) | (q == 0)
                low = np.where(reached, low, middle)
                high = np.where(reached, middle, high)
        # A point mass within the last bracket is the answer itself.
        inside = (self.variances == 0) & (low[..., None] <= own) & (own <= high[..., None])
        found = np.where(inside, own, high[..., None]).min(axis=-1)
        return np.where((q >= 0) & (q <= 1), found, np.nan)[()]

    def mean(self) -> Any:
        """The mean."""
        means = self._moments()[0]
        return means[..., 0] + self._average(means - means[..., :1])

    def var(self) -> Any:
        """The variance."""
        means, variances = self._moments()
        return self._average(variances + np.square(means - np.expand_dims(self.mean(), -1)))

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
        return np.minimum(self.cdf(0), self._below(-self.means, -1, on_edge=1))
