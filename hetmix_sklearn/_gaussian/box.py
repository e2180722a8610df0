"""The logarithm of the chance that a centred normal vector lies in a box, however far out that is.

Arrays have the c dimensions first: the ends are (c, ...), and the covariance (c, c, ...).
"""

from collections.abc import Iterator
from itertools import product

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy.special import log_ndtr, ndtr, ndtri, owens_t

from .._linalg.spreads import SMALLEST_PIVOT, TINY
from .._typing import Array

# Gauss and Legendre's nodes and weights, by the number of dimensions.
RULES = {2: leggauss(64), 3: leggauss(32), 4: leggauss(24)}
# Beyond this many standard deviations, a normal tail is lost beside 1 in float64.
OUT_OF_REACH = 8.5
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
# Below this chance, a difference of numbers near 1 keeps less than half of the digits.
_TAIL = np.sqrt(_ROUNDING)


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


def conditional(covariance: Array, i: int) -> tuple[list[int], Array, Array]:
    """The other dimensions, their slopes on the ``i``-th, and their covariance given it."""
    others = [j for j in range(len(covariance)) if j != i]
    slopes = covariance[others, i] / covariance[i, i]
    among = covariance[others][:, others]
    left = among - slopes[:, None] * covariance[i, others]
    variances = np.diag_indices(len(others))
    left[variances] = np.maximum(left[variances], SMALLEST_PIVOT * among[variances])
    return others, slopes, left


def log_mass(low: Array, high: Array, covariance: Array, in_tails: bool = True) -> Array:
    """The log-chance of a box: in closed form for one or two dimensions, and else by quadrature.

    Unless it is wanted ``in_tails``, a chance below `_TAIL` may be far off.
    """
    c = len(low)
    stds = np.sqrt(covariance[np.diag_indices(c)])
    if c == 1:
        return log_interval(low / stds, high / stds)[0]
    ends = np.array(np.broadcast_arrays(low / stds, high / stds))
    shape = ends.shape[2:]
    ends = ends.reshape(2, c, -1)
    correlation = np.broadcast_to(covariance / stds / stds[:, None], (c, c, *shape))
    correlation = correlation.reshape(c, c, -1)
    logs = np.full(ends.shape[-1], np.nan)
    if c == 2:
        mass, terms = _rectangle(ends, correlation[0, 1])
        sound = _LOST * mass > _ROUNDING * terms if in_tails else ~np.isnan(mass)
        logs[sound] = np.log(np.maximum(mass[sound], 0 if in_tails else _TAIL**3))
    # A failed run stays NaN.
    hard = np.flatnonzero(np.isnan(logs) & np.less(*ends).all(axis=0))
    for some in batches(hard, len(RULES[c][0]) * c):
        # With the narrowest side first, the chance of the others is seldom small.
        order = log_interval(*ends[..., some]).argsort(axis=0)
        ordered = correlation[order[:, None], order, some]
        logs[some] = _by_quadrature(ends[:, order, some], ordered, in_tails)
    return logs.reshape(shape)


@np.errstate(all="ignore")
def _rectangle(ends: Array, rho: Array) -> tuple[Array, Array]:
    """The chance between ``ends`` (2, 2, N) by Owen's (1956) formula, and the size of its terms."""
    # Each side is mirrored into the lower tail, where the terms are smallest.
    flipped = ends[1] > -ends[0]
    ends = np.minimum(ends, -ends[::-1])
    rho = np.where(flipped[0] == flipped[1], rho, -rho)
    rest = np.sqrt(np.maximum(1 - rho * rho, SMALLEST_PIVOT))
    mass = np.zeros(len(rho))
    for i, j in product((1, 0), repeat=2):
        corner = ends[i, 0], ends[j, 1]
        some = np.flatnonzero(np.minimum(*corner) > _DEEP)
        # The formula divides by h and k, which must be finite and not 0.
        h, k = (np.where(end[some] == 0, 1e-100, np.minimum(end[some], -_DEEP)) for end in corner)
        r = rho[some]
        s = rest[some]
        turned = owens_t(h, (k - r * h) / (h * s)) + owens_t(k, (h - r * k) / (k * s))
        mass[some] += (-1) ** (i + j) * ((ndtr(h) + ndtr(k) - (h * k < 0)) / 2 - turned)
    return mass, ndtr(ends[1].max(axis=0))


@np.errstate(all="ignore")
def _by_quadrature(ends: Array, correlation: Array, in_tails: bool) -> Array:
    """The log-chance between ``ends`` (2, c, N), by quadrature over the first dimension."""
    nodes, weights = RULES[len(correlation)]
    nearest = np.linalg.norm(np.clip(0, *ends), axis=0)
    reach = np.hypot(6.5, 2 * nearest)
    start, stop = ends[:, 0].clip(-reach, reach)
    x = start + (stop - start) * (1 + nodes[:, None]) / 2
    others, slopes, left = conditional(correlation, 0)
    low, high = ends[:, others, None] - slopes[:, None] * x
    left = left[:, :, None]
    exponent = -x * x / 2
    logs = exponent + log_mass(low, high, left, in_tails=False)
    if in_tails and (small := logs.max(axis=0) - exponent.max(axis=0) < np.log(_TAIL)).any():
        exact = log_mass(low[..., small], high[..., small], left[..., small])
        logs[:, small] = exponent[:, small] + exact
    peak = np.maximum(logs.max(axis=0), -np.finfo(float).max)
    heights = np.exp(logs - peak)
    found = peak + np.log(weights @ heights * (stop - start) / np.sqrt(8 * np.pi))

    # The integrand has one peak, and the range is narrowed to the nodes on either side of it.
    matters = heights > _LOST
    around = [matters.argmax(axis=0), -1 - matters[::-1].argmax(axis=0)]
    narrowed = ends.copy()
    narrowed[:, 0] = np.vstack([start, x, stop])[around, np.arange(len(peak))]
    if in_tails and (again := np.ptp(narrowed[:, 0], axis=0) < _NARROWER * (stop - start)).any():
        found[again] = _by_quadrature(narrowed[..., again], correlation[..., again], in_tails)
    return found
