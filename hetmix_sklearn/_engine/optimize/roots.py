"""The roots of many rising functions of one variable, found together."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ..core.block import take_runs

HALF_THE_DIGITS = np.finfo(float).eps ** 0.5


class _Search(NamedTuple):
    """The unfinished functions, each with its bracket, and its last point, value and slope."""

    numbers: Array
    low: Array
    high: Array
    point: Array
    value: Array
    slope: Array


@np.errstate(all="ignore")
def rising_roots(
    function: Callable[[Array, Array], Array],
    start: Array,
    low: Array | float,
    high: Array | float,
    tolerance: float = HALF_THE_DIGITS,
    resolution: float = np.finfo(float).eps,
) -> Array:
    """Find where (m,) each function reaches 0 between ``low`` and ``high``, by bracketed secants.

    ``function(points, numbers)`` evaluates the functions with these numbers, whose slopes should be
    near 1. A search ends at a value within the ``tolerance``, or at the top of a bracket that is
    narrower than the ``resolution``, as around a jump. A value of NaN gives NaN.
    """
    roots = np.empty(len(start))
    numbers = np.arange(len(start))
    ones = np.ones(len(start))
    point = start.clip(low, high)
    search = _Search(numbers, low * ones, high * ones, point, function(point, numbers), ones)
    gaining = ones > 0
    while search.numbers.size:
        below = search.value < 0
        low = np.where(below, search.point, search.low)
        high = np.where(below, search.high, search.point)
        secant = (search.point - search.value / search.slope).clip(low, high)
        arrived = np.abs(search.value) <= tolerance
        roots[search.numbers] = np.where(arrived & np.isfinite(secant), secant, high)
        roots[search.numbers[np.isnan(search.value)]] = np.nan
        going = np.abs(search.value) > tolerance
        going &= high - low > 2 * resolution * (1 + np.abs(high))
        point = np.where(gaining & (low < secant) & (secant < high), secant, (low + high) / 2)
        kept = np.flatnonzero(going)  # Numbers pick several times faster than a mask.
        search, point = take_runs((search._replace(low=low, high=high), point), kept)
        if kept.size:
            value = function(point, search.numbers)
            gaining = np.abs(value) < np.abs(search.value) / 2
            slope = (value - search.value) / (point - search.point)
            search = search._replace(point=point, value=value, slope=slope)
    return roots
