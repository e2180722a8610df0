"""Where a catalogue's values, bounds, limits and gaps lie, found in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from .._core.block import Block
from .._typing import Array


def extremes(values: Array, counted: Array) -> Array:
    """The least and the greatest (2, m) of the values (m, ..., n) that are counted."""
    values, counted = (a.reshape(len(a), -1) for a in np.broadcast_arrays(values, counted))
    least = values.min(axis=1, where=counted, initial=np.inf)
    return np.array([least, values.max(axis=1, where=counted, initial=-np.inf)])


def widest(ranges: Sequence[ArrayLike]) -> Array:
    """The range (2, m) that holds all of some `extremes`."""
    least, greatest = np.stack(ranges, axis=1)
    return np.array([least.min(axis=0), greatest.max(axis=0)])


class Outline(NamedTuple):
    """The least and the greatest (2, m) of some numbers, over the rows that have a weight.

    Attributes
    ----------
    values, low, high
        The values and their two bounds.
    measured
        The values that are no limits.
    errors
        Each entry of the rows' own errors.
    missing, limit
        The flags of gaps, and the sides of limits.
    n_limits
        The number of limits in a row.
    """

    values: Array
    low: Array
    high: Array
    measured: Array
    errors: Array
    missing: Array
    limit: Array
    n_limits: Array

    @classmethod
    def of(cls, block: Block) -> "Outline":
        data = block.data
        weighs = block.weight[None] > 0
        nothing = np.zeros(data.values.shape)
        limit = nothing if data.limit is None else data.limit * 1.0
        present = weighs & data.present
        measured = present & (limit == 0)
        low, high = data.window
        errors = data.correlated_errors
        if errors is None:
            errors = data.error_variances if data.has_errors else nothing
        # A gap, or a limit without an error, says nothing about the other rows' errors.
        whole = measured.all(axis=0, keepdims=True)
        return cls(
            values=extremes(data.values, present),
            low=extremes(low, present),
            high=extremes(high, present),
            measured=extremes(data.values, measured),
            errors=extremes(errors, whole),
            missing=extremes(1.0 - data.present, weighs),
            limit=extremes(limit, weighs),
            n_limits=extremes(abs(limit).sum(axis=0, keepdims=True), weighs),
        )

    @classmethod
    def join(cls, outlines: Sequence["Outline"]) -> "Outline":
        return cls._make(map(widest, zip(*outlines, strict=True)))

    @property
    def bounded(self) -> Array:
        """The numbers of the features in which some row has a bound."""
        return np.flatnonzero((self.low[1] > -np.inf) | (self.high[0] < np.inf))

    @property
    def hull(self) -> Array:
        """The box (2, m) that holds the bounds of all rows."""
        lacking = self.low[0] > self.high[1]
        return np.where(lacking, [[-np.inf], [np.inf]], [self.low[0], self.high[1]])

    @property
    def bounds_differ(self) -> bool:
        return bool(((self.low[0] < self.low[1]) | (self.high[0] < self.high[1])).any())
