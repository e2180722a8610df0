"""Mixtures of normal distributions of one variable, among which may be point masses."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, ndtri

from ..._engine.core.block import map_arrays, take_runs
from ..._engine.core.matrices import THINNEST, TINY
from ..._engine.optimize.roots import HALF_THE_DIGITS, rising_roots
from ..._estimator.settings import draw_seed
from ..._saving import SavedByName
from ..._typing import Array
from .truncated import batches, log_interval, log_mass, over_box, truncated_normal

# A normal distribution that is this many times wider than a range is flat in it to seven digits.
FLAT = 1e3


def _stds(variances: Array) -> Array:
    """The standard deviations to divide by: 1 stands in for that of a point mass."""
    return np.sqrt(np.where(variances == 0, 1, variances))


def normal_cdf(deviations: Array, variances: Array, on_edge: float = 0.5) -> Array:
    """Φ(deviation / sqrt(variance)). With no variance it is a step."""
    if np.all(variances):
        return ndtr(deviations / np.sqrt(variances))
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

    @property
    def _shape(self) -> tuple[int, ...]:
        """The shape of the rows, and then the number of terms."""
        return np.broadcast_shapes(self.weights.shape, self.means.shape, self.variances.shape)

    def _deviations(self, x: ArrayLike) -> Array:
        return np.asarray(x, dtype=float)[..., None] - self.means

    def _average(self, values: Array) -> Any:
        return np.einsum("...k,...k->...", values, self.weights)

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
        # An axis is put in front, so that a single quantile too is a row.
        shape = np.broadcast_shapes((1, *q.shape, 1), (1, *self._shape))
        q = np.broadcast_to(q, shape[:-1])
        fields = [np.broadcast_to(a, shape) for a in (self.weights, self.means, self.variances)]
        cuts: Any = None if self.cuts is None else np.broadcast_to(self.cuts, (*shape, 3))
        found = np.empty(q.shape)
        for some in batches(np.arange(q.size), shape[-1]):
            rows: Any = np.unravel_index(some, q.shape)
            found[rows] = Distribution(*take_runs((*fields, cuts), rows))._quantiles(q[rows])
        return found[0]

    @np.errstate(all="ignore")
    def _quantiles(self, q: Array) -> Array:
        """`ppf` for one q (n,) to each row."""
        # The upper tail keeps its digits as the lower tail of the mirror image.
        side = np.where(q > 0.5, -1, 1)
        tail = np.minimum(q, 1 - q)
        scores = side * ndtri(tail)
        means, variances = self._moments()
        stds = np.sqrt(variances)
        is_point = (variances == 0) & (self.weights > 0)
        own = means + np.where(variances == 0, 0, scores[:, None] * stds)
        margin = 0 if self.cuts is None else -ndtri(TINY) * stds
        low = np.where(self.weights == 0, np.inf, own - margin).min(axis=-1)
        high = np.where(self.weights == 0, -np.inf, own + margin).max(axis=-1)
        centre = self._average(means)
        unit = self._average(np.hypot(stds, means - centre[:, None])) + TINY

        def excess(x: Array, rows: Any, on_edge: Any = 0.5) -> Array:
            fields = self.weights, self.means, self.variances, self.cuts
            part = Distribution(*map_arrays(lambda field: field.take(rows, axis=0), fields))
            chance = part._below(part._deviations(x), side[rows, None], on_edge)
            return side[rows] * ndtri(chance.clip(0, 1)) - scores[rows]

        def reached(x: Array, with_x: bool = True) -> Array:
            return excess(x, np.arange(len(q)), (side[:, None] > 0) == with_x) >= 0

        found = np.where(q > 0.5, high, low)
        sought = (tail > 0) & (low < high)
        if is_point.any():
            # Most quantiles on a jump are on the heaviest, which spares their long search.
            heaviest = (is_point * self.weights).argmax(axis=1)
            point = means[np.arange(len(q)), heaviest]
            on_jump = sought & reached(point) & ~reached(point, with_x=False)
            found[on_jump] = point[on_jump]
            sought &= ~on_jump
        rows = np.flatnonzero(sought)
        origin, scale, *ends = take_runs((centre, unit, low, high), rows)
        roots = rising_roots(
            lambda t, numbers: excess(origin[numbers] + scale[numbers] * t, rows[numbers]),
            scores[rows],
            *(np.array(ends) - origin) / scale,
        )
        found[rows] = origin + scale * roots
        if is_point.any():
            # A search ends next to a jump, or anywhere on the level stretch that follows it.
            near = means <= (found + HALF_THE_DIGITS * unit)[:, None]
            point = np.where(is_point & near, means, -np.inf).max(axis=1)
            found = np.where(sought & reached(point), point, found)
        return np.where((tail >= 0) & ~np.isnan(centre), found, np.nan)

    def rvs(self, size: Any = None, random_state: Any = None) -> Any:
        """Draw true values: one for each row, or an array of the shape ``size``.

        As in SciPy, a ``size`` ends with the number of rows if there are any: (m, n) gives m draws
        for each. ``random_state`` is an int, a RandomState or a Generator.
        """
        rng = np.random.default_rng(draw_seed(random_state))
        terms = self._shape
        shape = terms[:-1] if size is None else np.broadcast_shapes(size)
        if terms[:-1] not in ((), (1,), shape[-1:], shape):
            raise ValueError(
                f"size must end with the number of rows, as in (100, {terms[0]}); got {size!r}."
            )
        passed = rng.random((*shape, 1)) > self.weights.cumsum(axis=-1)[..., :-1]
        chosen = passed.sum(axis=-1, keepdims=True)

        def of_chosen(values: Array) -> Array:
            return np.take_along_axis(np.broadcast_to(values, (*shape, terms[-1])), chosen, -1)

        deviations = rng.normal(size=chosen.shape)
        if self.cuts is not None:
            low, high, rho = map(of_chosen, np.moveaxis(self.cuts, -1, 0))
            cut = np.where(high > low, truncated_normal(low, high, rng.random(chosen.shape)), 0)
            deviations = rho * cut + np.sqrt(1 - rho**2) * deviations
        return (of_chosen(self.means) + np.sqrt(of_chosen(self.variances)) * deviations)[..., 0][()]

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
