"""Some rows, in the layout that the likelihoods read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._typing import Array
from .records import arrays_in, map_arrays


@dataclass(frozen=True)
class Block:
    """Rows on the last axis, replicates of the data on the one before it.

    A *unit* is what belongs to one component: a row, or a group of adjacent rows.

    Attributes
    ----------
    data : record of arrays of shape (..., 1 or R, n)
        What the components read of each row.
    constant : array of shape (1 or R, n)
        The term of a row's log-density that does not depend on the parameters.
    weight : array of shape (1 or R, n_units)
        How many times each unit counts.
    first_rows : array of shape (n_units,), or None when every row is a unit
        Where each group begins.
    row_weight : array of shape (1 or R, n), or None when every row is a unit
        How many times each row counts within its group.
    weight_design : array of shape (r, 1, n), or None
        The features that drive the mixing weights.
    """

    data: Any
    constant: Array
    weight: Array
    first_rows: Array | None = None
    row_weight: Array | None = None
    weight_design: Array | None = None

    @property
    def n_units(self) -> int:
        return self.weight.shape[-1]

    @property
    def n_rows(self) -> int:
        return self.constant.shape[-1]

    @property
    def unit_sizes(self) -> Array:
        if self.first_rows is None:
            return np.ones(self.n_units, dtype=np.intp)
        return np.diff(self.first_rows, append=self.n_rows)

    def with_data(self, **fields: Array | None) -> "Block":
        return replace(self, data=self.data._replace(**fields))

    @property
    def _per_row(self) -> tuple[Any, ...]:
        return self.data, self.constant, self.row_weight, self.weight_design

    def _map_rows(
        self, function: Callable[..., Array], weight: Array, first_rows: Any, *others: "Block"
    ) -> "Block":
        """The block of ``function`` of each array over the rows, with the given units."""
        data, constant, row_weight, weight_design = map_arrays(
            function, self._per_row, *(other._per_row for other in others)
        )
        return Block(data, constant, weight, first_rows, row_weight, weight_design)

    def _rows(self, rows: slice | Array, weight: Array, first_rows: Array | None = None) -> "Block":
        """The block of the chosen rows, with the given units."""
        return self._map_rows(partial(_columns, index=rows), weight, first_rows)

    def to_units(self, per_row: Array) -> Array:
        """Sum (..., n) over the rows of each unit; rows of a group carry their own weights."""
        if self.first_rows is None:
            return per_row
        return np.add.reduceat(per_row * self.row_weight, self.first_rows, axis=-1)

    def to_rows(self, per_unit: Array) -> Array:
        """Repeat (..., n_units) for each row of the unit."""
        if self.first_rows is None:
            return per_unit
        return np.repeat(per_unit, self.unit_sizes, axis=-1)

    def row_weights(self, unit_weights: Array) -> Array:
        """Spread weights (..., n_units) to the rows, times each row's weight in its group."""
        if self.first_rows is None:
            return unit_weights
        return self.to_rows(unit_weights) * self.row_weight

    def units(self, index: slice | Array) -> "Block":
        """The block of the chosen units."""
        rows = index
        first_rows = None
        if self.first_rows is not None:
            sizes = self.unit_sizes[index]
            first_rows = np.cumsum(sizes) - sizes
            rows = np.repeat(self.first_rows[index] - first_rows, sizes) + np.arange(sizes.sum())
        return self._rows(rows, _columns(self.weight, index), first_rows)

    def for_runs(self, replicates: Array) -> "Block":
        """The block with ``replicates[b]`` in place b. What all replicates share is kept."""

        def choose(array: Array) -> Array:
            return array if array.shape[-2] == 1 else array.take(replicates, axis=-2)

        return self._map_rows(choose, choose(self.weight), self.first_rows)

    def canonical(self, merge: bool = True) -> "Block":
        """The same data as distinct, sorted rows of positive weight; groups keep their order.

        Starts drawn from the result depend neither on the order of the rows, nor on whether a
        row was repeated or weighted. Without ``merge``, equal units stay apart.
        """
        keys = [key for array in arrays_in(self.data) for key in array.reshape(-1, self.n_rows)]
        if self.row_weight is None:
            ties = [] if merge else [self.weight[0], np.arange(self.n_rows)]
            rows, weight = _distinct([*keys, *ties], self.weight)
            return self._rows(rows, weight)
        group = self.to_rows(np.arange(self.n_units))
        rows, row_weight = _distinct([group, *keys], self.row_weight)
        first_rows = np.flatnonzero(np.diff(group[rows], prepend=-1))
        weight = _columns(self.weight, group[rows[first_rows]])
        return replace(self._rows(rows, weight, first_rows), row_weight=row_weight)

    def written_out(self, n_replicates: int, rng: np.random.Generator) -> "Block":
        """A row of weight w as w rows of weight 1, so that a simulation draws each copy anew.

        Where w is not whole, that holds on average over the replicates (systematic sampling).
        """
        weights = self.row_weights(self.weight)[0]
        copies = np.maximum(np.ceil(weights), 1).astype(np.intp)
        rows = np.repeat(np.arange(self.n_rows), copies)
        shares = (weights / copies)[None, rows]
        if (shares % 1).any():
            drawn = np.floor(shares.cumsum() + rng.random((n_replicates, 1)))
            shares = np.diff(drawn, prepend=0)
        block = self._rows(rows, shares)
        if self.first_rows is None:
            return block
        first_rows = (np.cumsum(copies) - copies)[self.first_rows]
        return replace(block, weight=self.weight, first_rows=first_rows, row_weight=shares)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        """One block from several ungrouped ones."""
        if len(blocks) == 1:
            return blocks[0]

        def joined(*arrays: Array) -> Array:
            return np.concatenate(arrays, axis=-1)

        weight = joined(*(block.weight for block in blocks))
        return blocks[0]._map_rows(joined, weight, None, *blocks[1:])


def _columns(array: Array, index: slice | Array) -> Array:
    # Fancy indexing would return the rows on the slowest axis; take keeps them on the fastest.
    return array[..., index] if isinstance(index, slice) else array.take(index, axis=-1)


def _distinct(keys: list[Array], weight: Array) -> tuple[Array, Array]:
    """One row of positive weight for each value of the keys (n,), in order; its total weight."""
    kept = np.flatnonzero(weight[0] > 0)
    order = kept[np.argsort(keys[0][kept])]
    if (np.diff(keys[0][order]) > 0).all():
        return order, _columns(weight, order)
    order = kept[np.lexsort([key[kept] for key in reversed(keys)])]
    table = np.array([key[order] for key in keys])
    firsts = np.flatnonzero(np.r_[True, (table[:, 1:] != table[:, :-1]).any(axis=0)])
    return order[firsts], np.add.reduceat(weight[:, order], firsts, axis=-1)
