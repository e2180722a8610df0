"""Normal distributions cut to a box: their chances, their derivatives and random draws.

Derivatives are taken by the mean, and are the cumulants of the score z = C⁻¹ (w - mean) under the
integrand. Those by the covariance follow, because any such integral F has ∂F/∂C = ½ ∂²F/∂mean². So
it acts like a measured value with some score and precision, plus a third and a fourth cumulant.

Arrays have the c dimensions first. An *index* is a sorted tuple of the dimensions by which a
derivative is taken.
"""

from collections.abc import Callable, Iterator
from functools import cache, reduce
from itertools import combinations, product
from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.legendre import leggauss, legvander
from scipy import stats
from scipy.special import log_ndtr, ndtr, ndtri, ndtri_exp, owens_t

from ..._engine.core.matrices import (
    SMALLEST_PIVOT,
    SMALLEST_VARIANCE,
    TINY,
    diagonal,
    outer,
    square_root,
)
from ..._typing import Array
from .kernels import whitening

# Gauss and Legendre's nodes and weights, by the number of dimensions.
RULES = {2: leggauss(64), 3: leggauss(32), 4: leggauss(24)}
_PLACKETT_RULE = leggauss(12)
# Temporary arrays hold about so many numbers, which fit in the processor's cache.
NUMBERS_AT_ONCE = 2**16
# The share of a chance that may be lost to cancellation, or to the ends of a quadrature.
_LOST = 1e-10
# A quadrature is repeated if its integrand matters on less than this share of the range.
_NARROWER = 0.6

_ROUNDING = np.finfo(float).epsneg
# The least chance of which even a rounding error is a normal number, and its place in the tail.
LEAST_CHANCE = TINY / _ROUNDING
_DEEP = ndtri(LEAST_CHANCE)
# Beyond this many standard deviations, a normal tail is lost beside 1.
OUT_OF_REACH = -ndtri(_ROUNDING / 2)


def batches(items: Array, numbers_each: int) -> Iterator[Array]:
    """Runs of items that need about `NUMBERS_AT_ONCE` between them."""
    size = max(NUMBERS_AT_ONCE // numbers_each, 1)
    return (items[first : first + size] for first in range(0, len(items), size))


@np.errstate(divide="ignore", invalid="ignore")
def log_interval(low: Array, high: Array) -> Array:
    """log(Φ(high) - Φ(low)), from whichever tail keeps the digits."""
    top = np.minimum(high, -low)
    two_sided = np.isfinite(low).any() and np.isfinite(high).any()
    bottom = np.minimum(low, -high) if two_sided else -np.inf
    logs = np.log(ndtr(top) - ndtr(bottom))
    if (deep := top < _DEEP).any():
        upper, lower = (log_ndtr(end[deep]) for end in np.broadcast_arrays(top, bottom))
        logs[deep] = upper + np.log(-np.expm1(lower - upper))
    return logs


def _section(ends: Array, covariance: Array, i: int, x: Array) -> tuple[Array, Array, Array]:
    """Where a box with ``ends`` (2, c, ...) has the values x (M, ...) in dimension i.

    Returns their log-density, and the ends (2, c - 1, M, ...) and covariance of the others there.
    """
    covariance = covariance[:, :, None]
    variance = covariance[i, i]
    others = [j for j in range(len(covariance)) if j != i]
    slopes = covariance[others, i] / variance
    among = covariance[others][:, others]
    left = among - slopes[:, None] * covariance[i, others]
    own = range(len(others))
    left[own, own] = np.maximum(left[own, own], SMALLEST_PIVOT * among[own, own])
    log_density = (x * x / variance + np.log(2 * np.pi * variance)) / -2
    return log_density, ends[:, others, None] - slopes * x, left


def log_mass(low: Array, high: Array, covariance: Array) -> Array:
    """The log-chance of a box: in closed form for up to two dimensions, and else by quadrature."""
    c = len(low)
    stds = np.sqrt(covariance[range(c), range(c)])
    if c < 2:
        return log_interval(low / stds, high / stds).sum(axis=0)
    ends = np.array([low, high]) / stds
    shape = ends.shape[2:]
    ends = ends.reshape(2, c, -1)
    correlation = np.broadcast_to(covariance / stds / stds[:, None], (c, c, *shape))
    correlation = correlation.reshape(c, c, -1)
    logs = np.empty(ends.shape[-1])
    quick = _rectangle if c == 2 else _by_plackett
    for some in batches(np.arange(len(logs)), 2**c * len(_PLACKETT_RULE[0]) ** (c > 2)):
        logs[some] = quick(ends[..., some], correlation[..., some])
    # A failed run stays NaN.
    hard = np.flatnonzero(np.isnan(logs) & np.less(*ends).all(axis=0))
    for some in batches(hard, len(RULES[c][0]) * c):
        # With the narrowest side first, the chance of the others is seldom small.
        order = log_interval(*ends[..., some]).argsort(axis=0)
        ordered = correlation[order[:, None], order, some]
        logs[some] = _by_quadrature(ends[:, order, some], ordered)
    return logs.reshape(shape)


@np.errstate(all="ignore")
def _rectangle(ends: Array, correlation: Array) -> Array:
    """The log-chance between ``ends`` (2, 2, N) by Owen (1956); NaN where its terms cancel."""
    # Each side is mirrored into the lower tail, where the terms are smallest.
    flipped = ends[1] > -ends[0]
    ends = np.minimum(ends, -ends[::-1])
    rho = np.where(flipped[0] == flipped[1], 1, -1) * correlation[0, 1]
    # The formula divides by h and k, which must be finite and not 0.
    ends = np.where(ends == 0, 1e-100, np.minimum(ends, -_DEEP))
    i, j, n = np.nonzero(np.minimum(ends[:, None, 0], ends[:, 1]) > _DEEP)
    h = ends[i, 0, n]
    k = ends[j, 1, n]
    r = rho[n]
    s = np.sqrt(np.maximum(1 - r * r, SMALLEST_PIVOT))
    turned = owens_t(h, (k - r * h) / (h * s)) + owens_t(k, (h - r * k) / (k * s))
    corners = (ndtr(h) + ndtr(k) - (h * k < 0)) / 2 - turned
    mass = np.bincount(n, np.where(i == j, corners, -corners), len(rho))
    return np.where(_LOST * mass > _ROUNDING * ndtr(ends[1].max(axis=0)), np.log(mass), np.nan)


@np.errstate(all="ignore")
def _by_plackett(ends: Array, correlation: Array) -> Array:
    """The log-chance between ``ends`` (2, c, N); NaN where this way is not exact enough.

    The first dimension begins as independent, and its correlations grow as t from 0 to 1. The slope
    by each is the derivative by its two means (Plackett 1954), which needs two dimensions fewer.
    """
    nodes, weights = _PLACKETT_RULE
    grown = np.repeat(correlation[:, :, None], len(nodes), axis=2)
    grown[0, 1:] = grown[1:, 0] = grown[0, 1:] * (1 + nodes[:, None]) / 2
    box = _Box(ends[:, :, None], grown, 0)
    slope: Any = sum(correlation[0, j] * box.moment((0, j)) for j in range(1, len(grown)))
    low, high = ends[:, 1:]
    apart = np.exp(log_interval(*ends[:, 0]) + log_mass(low, high, correlation[1:, 1:]))
    mass = apart + weights @ slope / 2

    # The rule fails at twice the degree of the last terms that it shows of the slope's series.
    size = abs(slope).max(axis=0) + TINY
    last = abs(legvander(nodes, len(nodes) - 1).T[-2:] * weights @ slope).sum(axis=0) * len(nodes)
    lost = _ROUNDING * (apart + size) + last**2 / size
    return np.where(_LOST * mass > lost, np.log(mass), np.nan)


@np.errstate(all="ignore")
def _by_quadrature(ends: Array, correlation: Array) -> Array:
    """The log-chance between ``ends`` (2, c, N), by quadrature over the first dimension."""
    nodes, weights = RULES[len(correlation)]
    nearest = np.linalg.norm(np.clip(0, *ends), axis=0)
    reach = np.hypot(6.5, 2 * nearest)
    start, stop = ends[:, 0].clip(-reach, reach)
    x = start + (stop - start) * (1 + nodes[:, None]) / 2
    logs, (low, high), left = _section(ends, correlation, 0, x)
    logs += log_mass(low, high, left)
    peak = np.maximum(logs.max(axis=0), -np.finfo(float).max)
    heights = np.exp(logs - peak)
    found = peak + np.log(weights @ heights * (stop - start) / 2)

    # The integrand has one peak, and the range is narrowed to the nodes on either side of it.
    matters = heights > _LOST
    around = [matters.argmax(axis=0), -1 - matters[::-1].argmax(axis=0)]
    narrowed = ends.copy()
    narrowed[:, 0] = np.vstack([start, x, stop])[around, np.arange(len(peak))]
    if (again := np.ptp(narrowed[:, 0], axis=0) < _NARROWER * (stop - start)).any():
        found[again] = _by_quadrature(narrowed[..., again], correlation[..., again])
    return found


Index = tuple[int, ...]
# Below this log-chance, 140 standard deviations out, the fourth cumulant is lost in rounding.
REMOTE = -(_ROUNDING**-0.25)


class LogIntegral:
    """log F, with its derivatives from the ``moment``, ∂F/F, of each index, or as ``cumulants``.

    Attributes
    ----------
    log_mass : array
    score : array of shape (c, ...)
        The first derivatives.
    precision : array of shape (c, c, ...)
        The second, negated.
    remote : boolean array
        Where the higher derivatives are taken as 0.
    """

    def __init__(
        self, log_mass: Array, c: int, moment: Any, cumulants: dict[Any, Array] | None = None
    ) -> None:
        self.log_mass = log_mass
        self.remote = np.zeros(log_mass.shape, dtype=bool)
        self._c = c
        self._moment = moment
        self._cumulants: dict[Index, Array] = cumulants or {}
        self.score = self._tensor(1)
        self.precision = -self._tensor(2)

    @classmethod
    def of(cls, found: Array) -> "LogIntegral":
        """An integral over one value, from its logarithm and four derivatives (5, ...)."""
        return cls(found[0], 1, None, {(0,) * n: found[n] for n in range(1, 5)})

    def _cumulant(self, index: Index) -> Array:
        """The moment, less a cumulant times a moment for each way to split the index in two."""
        if index not in self._cumulants:
            total = self._moment(index)
            for n in range(len(index) - 1):
                for chosen in combinations(index[1:], n):
                    rest = reduce(_without, chosen, index[1:])
                    total = total - self._cumulant((index[0], *chosen)) * self._moment(rest)
            self._cumulants[index] = total
        return self._cumulants[index]

    @np.errstate(all="ignore")
    def _tensor(self, order: int) -> Array:
        indices = product(range(self._c), repeat=order)
        entries = np.array([self._cumulant(tuple(sorted(index))) for index in indices])
        return entries.reshape((self._c,) * order + self.log_mass.shape)

    def higher(self) -> tuple[Array, Array]:
        """The third and the fourth derivatives, as (c, c², ...) and (c², c², ...)."""
        c = self._c
        third, fourth = (
            self._tensor(2 + n).reshape(c**n, c * c, *self.remote.shape) for n in (1, 2)
        )
        third[..., self.remote] = fourth[..., self.remote] = 0
        return third, fourth


def over_box(low: Array, high: Array, covariance: Array) -> LogIntegral:
    """The chance of a box whose ends (c, ...) are counted from the mean."""
    logs = log_mass(low, high, covariance)
    integral = LogIntegral(logs, len(low), _Box(np.array([low, high]), covariance, -logs).moment)
    integral.remote = remote = logs < REMOTE
    if remote.any():
        # It is then as if the nearest value inside had been measured.
        nearest = np.clip(0, low, high)
        own = np.diag_indices(len(low))
        precision = (nearest != 0) / covariance[own]
        np.copyto(integral.score, nearest * precision, where=remote)
        integral.precision[..., remote] = 0
        integral.precision[own] += precision * remote
    return integral


class _Box:
    """The derivatives of a box's chance, all times exp(``log_factor``) to keep them in range.

    Moving the mean carries mass through the faces, which are boxes of one less dimension.
    """

    def __init__(self, ends: Array, covariance: Array, log_factor: Array | float) -> None:
        self.ends = ends
        self.covariance = covariance
        self.log_factor = log_factor
        self._faces: dict[int, _Faces] = {}
        self._moments: dict[Index, Array] = {}

    def moment(self, index: Index) -> Array:
        if index not in self._moments:
            self._moments[index] = self._by_faces(index[0], index[1:]) if index else self._chance()
        return self._moments[index]

    def _chance(self) -> Array:
        return np.exp(self.log_factor + log_mass(self.ends[0], self.ends[1], self.covariance))

    def _by_faces(self, i: int, rest: Index) -> Array:
        if i not in self._faces:
            self._faces[i] = _Faces(self, i)
        return (self._faces[i].signs * self._faces[i].moment(rest)).sum(axis=0)


class _Faces:
    """G, the density of dimension i at an edge times the chance that the others are then inside.

    It obeys Stein's identity, Σ_j C_ij ∂_j G = edge · G, which gives the derivatives by i. Arrays
    have the edges first. Mass enters where their ``signs`` are 1, and leaves where they are -1.
    """

    def __init__(self, box: _Box, i: int) -> None:
        self.i = i
        self.covariances = box.covariance[i]
        self.others = [j for j in range(len(box.covariance)) if j != i]
        is_finite = np.isfinite(box.ends[:, i])
        used = is_finite.reshape(2, -1).any(axis=1)
        self.signs = (is_finite.T * [1, -1]).T[used]
        self.edge = np.where(self.signs, box.ends[used, i], 0)
        logs, ends, left = _section(box.ends, box.covariance, i, self.edge)
        self.inner = _Box(ends, left, np.where(self.signs, box.log_factor + logs, -np.inf))
        self._moments: dict[Index, Array] = {}

    def moment(self, index: Index) -> Array:
        if self.i not in index:
            return self.inner.moment(tuple(map(self.others.index, index)))
        if index not in self._moments:
            self._moments[index] = self._by_edge(index)
        return self._moments[index]

    def _by_edge(self, index: Index) -> Array:
        """A derivative by i and others, from Stein's identity differentiated by those others."""
        i = self.i
        rest = _without(index, self.i)
        total = self.edge * self.moment(rest)
        if i in rest:
            total = total - rest.count(i) * self.moment(_without(rest, i))
        for j in self.others:
            total = total - self.covariances[j] * self.moment(tuple(sorted((*rest, j))))
        return total / self.covariances[i]


def _without(index: Index, i: int) -> Index:
    place = index.index(i)
    return index[:place] + index[place + 1 :]


# Trials are repeated at most so many times, lest a tiny chance of selection take for ever.
_MOST_ROUNDS = 200
# So many points stand for one distribution.
N_POINTS = 2**11

# The chances (n,) that values (n, m) are selected.
Chances = Callable[[Array], Array]


@np.errstate(all="ignore")
def by_rejection(
    propose: Callable[[Array], tuple[Array, Array]],
    shape: tuple[int, int],
    rng: np.random.Generator,
    chances: Chances | None,
) -> Array:
    """Values of a ``shape`` (n, m), from trials that are inside their box and pass the ``chances``.

    ``propose`` gives a trial for each of some rows, and the nearest point in its box. A trial
    *needs* some factor on the chances to be kept. Where they are so small that none is kept, the
    one that needs the least is taken, which has the same distribution.
    """
    values = np.empty(shape)
    least_needs = np.full(len(values), np.inf)
    pending = np.arange(len(values))
    n_trials = 1
    for _ in range(_MOST_ROUNDS):
        places = np.repeat(pending, n_trials)
        drawn, clipped = propose(places)
        needs = 0 if chances is None else (1 - rng.random(len(places))) / chances(clipped)
        needs = np.where((clipped == drawn).all(axis=1), needs, np.inf)
        best = np.arange(0, len(places), n_trials) + needs.reshape(-1, n_trials).argmin(axis=1)
        best = best[needs[best] <= least_needs[pending]]
        values[places[best]] = clipped[best]
        least_needs[places[best]] = needs[best]
        if not (pending := pending[least_needs[pending] > 1]).size:
            break
        n_trials = min(2 * n_trials, 1 + NUMBERS_AT_ONCE // len(pending))
    return values


class Sources(NamedTuple):
    """N normal distributions, each cut to a box.

    The means and the ends are (N, m), and the covariances (N, m, m).
    """

    means: Array
    covariances: Array
    low: Array
    high: Array

    @property
    def _stds(self) -> Array:
        return np.sqrt(np.maximum(diagonal(self.covariances), SMALLEST_VARIANCE))

    @np.errstate(all="ignore")
    def draw(self, which: Array, rng: np.random.Generator, chances: Chances | None = None) -> Array:
        """A value (m,) from each of the sources ``which``, thinned by the ``chances``.

        The narrowest side is drawn inside the box, and the others until they fall there too.
        """
        m = self.means.shape[1]
        roots = square_root(self.covariances)
        ends = (np.array([self.low, self.high]) - self.means) / self._stds
        side = log_interval(*ends).argmin(axis=1)
        narrowest = np.arange(len(side)), side
        low, high = ends[:, *narrowest]
        std = self._stds[narrowest]
        slopes = self.covariances[narrowest] / std[:, None] ** 2

        def propose(places: Array) -> tuple[Array, Array]:
            own = which[places]
            first = np.arange(len(own)), side[own]
            noise = np.vecdot(roots[own], rng.standard_normal((len(own), 1, m)))
            inside = std[own] * truncated_normal(low[own], high[own], rng.random(len(own)))
            drawn = self.means[own] + noise + slopes[own] * (inside - noise[first])[:, None]
            clipped = drawn.clip(self.low[own], self.high[own])
            drawn[first] = clipped[first]  # which only rounding can have moved
            return drawn, clipped

        return by_rejection(propose, (len(which), m), rng, chances)

    @np.errstate(all="ignore")
    def evenly(self, k: int, chances: Chances | None) -> tuple[Array, Array]:
        """Points (m, N) that cover one source evenly, with their weights (Genz 1992)."""
        root = np.linalg.inv(whitening(self.covariances[k]))
        points = np.tile(self.means[k, :, None], N_POINTS)
        logs = np.zeros(N_POINTS)
        for j, shares in enumerate(even_shares(len(root), N_POINTS)):
            low, high = ((end[k, j] - points[j]) / root[j, j] for end in (self.low, self.high))
            logs += log_interval(low, high)
            points[j:] += root[j:, j, None] * truncated_normal(low, high, shares)
        return points, np.exp(logs - logs.max()) * (1 if chances is None else chances(points.T))

    def given(self, values: Array, seen: Array) -> "Sources":
        """The sources, conditioned on their ``values`` (N, m) where those are ``seen``."""
        inverse_stds = seen / self._stds
        scale = outer(inverse_stds, inverse_stds)
        gain = self.covariances @ (np.linalg.pinv(self.covariances * scale, hermitian=True) * scale)
        return self._replace(
            means=self.means + np.vecdot(gain, (values - self.means)[:, None]),
            covariances=(self.covariances - gain @ self.covariances) * outer(~seen, ~seen),
        )


@cache
def even_shares(m: int, n_points: int) -> Array:
    """Sobol's points (m, n) in the unit cube."""
    return stats.qmc.Sobol(m, scramble=False).random(n_points).T + 0.5 / n_points


def truncated_normal(low: Array, high: Array, shares: Array) -> Array:
    """Standard normal values between two ends, for ``shares`` that are uniform from 0 to 1."""
    top = log_ndtr(np.minimum(high, -low))
    bottom = log_ndtr(np.minimum(low, -high))
    drawn = ndtri_exp(top + np.log1p(shares * np.expm1(bottom - top)))
    return np.where(high > -low, -drawn, drawn)


def censored(
    drawn: Array, values: Array, limit: Array, present: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """New values (R, n) of one feature and their sides, censored as its ``values`` (n,) were.

    A row with a limit keeps it. Any other had some threshold that its value passed, which is drawn
    from Kaplan and Meier's estimate of the thresholds (Davison and Hinkley 1997, algorithm 3.1).
    """
    shown = drawn.copy()
    sides = np.zeros(drawn.shape, dtype=np.int8)
    for side in (1, -1):
        if not (own := limit == side).any():
            continue
        # Mirrored, lower limits are upper ones.
        mirrored = side * values
        levels, counts = np.unique(mirrored[own], return_counts=True)
        at_risk = np.sort(mirrored[present]).searchsorted(levels, side="right")
        hazards = np.r_[0, -np.log1p(-counts / (at_risk + 1e-12 * at_risk)).cumsum()]
        passed = hazards[levels.searchsorted(mirrored, side="right")]
        first = hazards.searchsorted(passed - rng.exponential(size=drawn.shape))
        thresholds = np.where(own, mirrored, np.r_[-np.inf, levels][first])
        hidden = (side * drawn < thresholds) & present
        shown[hidden] = side * thresholds[hidden]
        sides[hidden] = side
    return shown, sides
