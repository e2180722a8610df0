"""Where a catalogue's values, bounds, limits and gaps lie, found in one pass."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._core.block import Block
from .._typing import Array


def _ends(values: Array, counted: Array) -> Array:
    """The least and the greatest (2, m) of the values (m, 1, n) that are counted."""
    values, counted = np.broadcast_arrays(values[:, 0], counted[:, 0])
    least = values.min(axis=1, where=counted, initial=np.inf)
    return np.array([least, values.max(axis=1, where=counted, initial=-np.inf)])


class Outline(NamedTuple):
    """The least and the greatest (2, m) of some numbers, over the rows that have a weight.

    Attributes
    ----------
    values, low, high
        Of the values and their two bounds.
    measured
        Of the values that are no limits.
    errors
        Of each entry of the rows' own errors.
    missing, limit
        Of the flags of gaps, and of the sides of limits.
    n_limits
        Of the number of limits in a row.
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
        nothing = np.zeros(block.data.values.shape)
        missing = nothing if data.missing is None else data.missing * 1.0
        limit = nothing if data.limit is None else data.limit * 1.0
        limited = abs(limit)
        present = weighs & (missing == 0)
        low, high = (nothing - np.inf, nothing + np.inf) if data.bounds is None else data.bounds
        errors = next((e for e in data[1:3] if e is not None), nothing)
        # A gap, or a limit without an error, says nothing about the other rows' errors.
        whole = (present & (limited == 0)).all(axis=0, keepdims=True)
        ends = [_ends(values, present) for values in (data.values, low, high)]
        ends += [_ends(data.values, present & (limited == 0)), _ends(errors, whole)]
        ends += [_ends(flags, weighs) for flags in (missing, limit, limited.sum(axis=0)[None])]
        return cls(*ends)

    @classmethod
    def join(cls, outlines: Sequence["Outline"]) -> "Outline":
        fields = map(np.array, zip(*outlines, strict=True))
        return cls._make(np.array([a[:, 0].min(axis=0), a[:, 1].max(axis=0)]) for a in fields)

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
