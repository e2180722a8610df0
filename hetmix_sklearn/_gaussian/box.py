"""The logarithm of the chance that a centred normal vector lies in a box, however far out that is.

Arrays have the c dimensions first: the ends are (c, ...), and the covariance (c, c, ...).
"""

import numpy as np
from numpy.polynomial.legendre import leggauss
from scipy.special import log_ndtr, ndtr, owens_t

from .._linalg.spreads import SMALLEST_PIVOT
from .._typing import Array

# Gauss and Legendre's nodes and weights, by the number of dimensions.
RULES = {2: leggauss(64), 3: leggauss(32), 4: leggauss(24)}
# Below this many standard deviations the normal CDF nears the end of float64.
_DEEP = -35
# Owen's formula is a difference, which keeps ten digits down to this share of its terms.
_CANCELLED = 1e-6
_TAIL = 1e-8
# An integrand is negligible this far below its peak, in the logarithm.
_NEGLIGIBLE = 23
# The range is narrowed while that leaves less than this share of it, at most so many times.
_NARROWER, _MOST_ZOOMS = 0.6, 6
_BOXES_AT_ONCE = 512


@np.errstate(divide="ignore", invalid="ignore")
def log_interval(low: Array, high: Array) -> Array:
    """log(Φ(high) - Φ(low)), from whichever tail keeps the digits."""
    top = np.minimum(high, -low)
    if not (np.isfinite(low).any() and np.isfinite(high).any()):
        bottom, logs = np.array(-np.inf), np.log(ndtr(top))
    else:
        bottom = np.minimum(low, -high)
        logs = np.log(ndtr(top) - ndtr(bottom))
    if (deep := top < _DEEP).any():
        upper, lower = (log_ndtr(np.broadcast_to(end, top.shape)[deep]) for end in (top, bottom))
        logs[deep] = upper + np.log(-np.expm1(lower - upper))
    return logs


def conditional(covariance: Array, i: int) -> tuple[list[int], Array, Array]:
    """The other dimensions, their slopes on the ``i``-th, and their covariance given it."""
    others = [j for j in range(len(covariance)) if j != i]
    slopes, among = covariance[others, i] / covariance[i, i], covariance[others][:, others]
    left = among - slopes[:, None] * covariance[i, others]
    for j in range(len(others)):
        left[j, j] = np.maximum(left[j, j], SMALLEST_PIVOT * among[j, j])
    return others, slopes, left


def log_mass(low: Array, high: Array, covariance: Array, in_tails: bool = True) -> Array:
    """In closed form for one or two dimensions, and by quadrature over any others.

    Unless it is wanted ``in_tails``, a chance below `_TAIL` may be far off.
    """
    c = len(low)
    if c == 1:
        std = np.sqrt(covariance[0, 0])
        return log_interval(low[0] / std, high[0] / std)
    shape = np.broadcast_shapes(low.shape[1:], high.shape[1:], covariance.shape[2:])
    stds = np.sqrt(covariance[range(c), range(c)])
    low, high = (np.broadcast_to(end / stds, (c, *shape)).reshape(c, -1) for end in (low, high))
    correlation = np.broadcast_to(covariance / stds / stds[:, None], (c, c, *shape))
    correlation = correlation.reshape(c, c, -1)
    logs = np.full(low.shape[1], np.nan)
    if c == 2:
        mass, terms = _rectangle(low, high, correlation[0, 1])
        sound = mass > _CANCELLED * terms if in_tails else ~np.isnan(mass)
        logs[sound] = np.log(np.maximum(mass[sound], 0 if in_tails else _TAIL**3))
    # A failed run stays NaN.
    hard = np.flatnonzero(np.isnan(logs) & (low < high).all(axis=0))
    for first in range(0, len(hard), _BOXES_AT_ONCE):
        some = hard[first : first + _BOXES_AT_ONCE]
        # With the narrowest side first, the chance of the others is seldom small.
        order = np.argsort(log_interval(low[:, some], high[:, some]), axis=0)
        ordered = low[order, some], high[order, some], correlation[order[:, None], order, some]
        logs[some] = _by_quadrature(*ordered, in_tails)
    return logs.reshape(shape)


@np.errstate(all="ignore")
def _rectangle(low: Array, high: Array, rho: Array) -> tuple[Array, Array]:
    """The chance by Owen's (1956) formula for each corner, and the size of the terms in it."""
    top, bottom, flipped = np.minimum(high, -low), np.minimum(low, -high), high > -low
    rho = np.where(flipped[0] == flipped[1], rho, -rho)
    rest, mass = np.sqrt(np.maximum(1 - rho * rho, SMALLEST_PIVOT)), np.zeros(len(rho))
    for sign, *corner in (
        (1, top[0], top[1]),
        (-1, bottom[0], top[1]),
        (-1, top[0], bottom[1]),
        (1, bottom[0], bottom[1]),
    ):
        some = np.flatnonzero(np.minimum(*corner) > _DEEP)
        h, k = (np.where(end[some] == 0, 1e-100, np.minimum(end[some], -_DEEP)) for end in corner)
        r, s = rho[some], rest[some]
        turned = owens_t(h, (k - r * h) / (h * s)) + owens_t(k, (h - r * k) / (k * s))
        mass[some] += sign * ((ndtr(h) + ndtr(k) - (h * k < 0)) / 2 - turned)
    return mass, ndtr(top.max(axis=0))


@np.errstate(all="ignore")
def _by_quadrature(
    low: Array, high: Array, correlation: Array, in_tails: bool, zooms: int = _MOST_ZOOMS
) -> Array:
    """Over the first dimension. The integrand has one peak, to which the range is narrowed."""
    nodes, weights = RULES[len(low)]
    reach = np.hypot(6.5, 2 * np.linalg.norm(np.clip(0, low, high), axis=0))
    start, stop = np.maximum(low[0], -reach), np.minimum(high[0], reach)
    x = start + (stop - start) * (1 + nodes[:, None]) / 2
    others, slopes, left = conditional(correlation, 0)
    inner = *(end[others, None] - slopes[:, None] * x for end in (low, high)), left[:, :, None]
    logs = log_mass(inner[0], inner[1], inner[2], in_tails=False) - x * x / 2
    if in_tails and (small := logs.max(axis=0) + (x * x).min(axis=0) / 2 < np.log(_TAIL)).any():
        logs[:, small] = (
            log_mass(inner[0][..., small], inner[1][..., small], inner[2][..., small])
            - x[:, small] ** 2 / 2
        )
    peak = np.maximum(logs.max(axis=0), -np.finfo(float).max)
    found = peak + np.log(weights @ np.exp(logs - peak) * (stop - start) / np.sqrt(8 * np.pi))

    matters, boxes, x = logs > peak - _NEGLIGIBLE, np.arange(len(peak)), np.vstack([start, x, stop])
    first, last = x[matters.argmax(axis=0), boxes], x[-1 - matters[::-1].argmax(axis=0), boxes]
    if zooms and in_tails and (again := last - first < _NARROWER * (stop - start)).any():
        low, high = (np.vstack([a, end[1:]])[:, again] for a, end in ((first, low), (last, high)))
        found[again] = _by_quadrature(low, high, correlation[..., again], in_tails, zooms - 1)
    return found
