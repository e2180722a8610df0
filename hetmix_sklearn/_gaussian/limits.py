"""The likelihood of rows in which some values are known only to lie beyond a limit.

It is the density of the other values, times the chance of the limits given those.
"""

from collections.abc import Iterator

import numpy as np

from .._core.records import map_arrays
from .._linalg.packed import lower, packed_index
from .._linalg.spreads import SMALLEST_PIVOT
from .._typing import Array
from .box import RULES
from .integrals import over_box
from .kernels import invert
from .lifted import Part, Shown, Subset, sandwiched, times
from .measured import OPEN, Measured

# The most limits in a row of dependent values: each adds a dimension to its integral.
MOST_LIMITS = max(RULES)


def _groups(limited: Array, independent: bool) -> Iterator[tuple[Subset, Array, Array]]:
    """Rows with equally many limits; their features (c, R, n'); and which rows really belong.

    Replicates differ in their limits, so those with fewer such rows are filled up with others.
    """
    counts = limited.sum(axis=0)
    numbers = range(len(limited)) if independent else range(1, counts.max() + 1)
    for number in numbers:
        members = limited[number] if independent else counts == number
        if not (size := members.sum(axis=-1).max()):
            continue
        subset = Subset(np.argsort(~members, axis=-1, stable=True)[:, :size])
        features = np.full((1, *subset.rows.shape), number)
        if not independent:
            features = np.argsort(~subset.take(limited), axis=0, stable=True)[:number]
        yield subset, features, subset.take(members)


def show_rows(
    mean: Array, spread: Array, errors: Array, data: Measured, independent: bool
) -> Shown:
    """The log-density, score and precision of rows with any gaps and limits.

    The means are (m, K, B, n or 1), the packed spreads like them, and the errors (e, B or 1, n).
    If the values are ``independent``, each limit is integrated on its own.
    """
    m = len(mean)
    hidden = data.hidden
    index = packed_index(m)
    masked = errors
    if hidden is not None:
        a, b = lower(m)
        masked = np.where((a == b)[:, None, None] & hidden[a], np.inf, errors)
    z = data.values[:, None] - mean
    precision = spread + masked[:, None]
    shown = Shown(-0.5 * invert(precision, z, hidden), z, precision)
    if data.limit is None:
        return shown

    parts = []
    for subset, features, belong in _groups(data.limit != 0, independent):
        take = subset.take
        picks = (features[:, None] == np.arange(m)[:, None, None])[:, :, None] * 1.0
        total = (take(spread) + take(errors)[:, None])[index]
        directions, centre, covariance = given_the_rest(
            picks, take(mean), total, take(z), take(precision)
        )
        ends = np.take_along_axis(map_arrays(take, data).intervals(), features[None], axis=1)
        low, high = np.where(belong, ends, OPEN)[:, :, None]
        parts.append(Part(subset, directions, over_box(low - centre, high - centre, covariance)))
    return with_parts(shown, parts)


def given_the_rest(
    picks: Array, mean: Array, total: Array, z: Array, precision: Array
) -> tuple[Array, Array, Array]:
    """`Part.directions`, mean and covariance of the hidden values that ``picks`` (c, m) take.

    ``total`` is the covariance (m, m) of all values; z and the packed P are those of the seen ones.
    """
    cross = np.einsum("ca...,ab...->cb...", picks, total)
    directions = picks - np.einsum("ca...,ab...->cb...", cross, precision[packed_index(len(z))])
    covariance = np.einsum("ca...,ea...->ce...", directions, cross)
    for j, least in enumerate(SMALLEST_PIVOT * (picks * cross).sum(axis=1)):
        covariance[j, j] = np.maximum(covariance[j, j], least)
    return directions, times(picks, mean) + times(cross, z), covariance


def with_parts(shown: Shown, parts: list[Part]) -> Shown:
    """Add each integral to the log-density, score and precision of its rows, in place."""
    for subset, directions, integral in parts:
        subset.add(shown.log_density, integral.log_mass)
        subset.add(shown.z, times(directions.swapaxes(0, 1), integral.score))
        subset.add(shown.precision, sandwiched(directions.swapaxes(0, 1), integral.precision))
    return shown._replace(parts=parts)
