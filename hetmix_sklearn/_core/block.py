"""A run of rows, in the layout that the likelihoods read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from .._typing import Array, Arrays


@dataclass(frozen=True)
class Block:
    """Rows on the last axis, replicates of the data on the one before it.

    A *unit* is what belongs to one component: a row, or a group of adjacent rows.

    Attributes
    ----------
    fields : dict of arrays of shape (..., 1 or R, n)
        The model's per-row data. ``"constant"`` is the part of a row's log-density that does
        not depend on the parameters.
    weight : array of shape (1 or R, n_units)
        How many times each unit counts.
    first_rows : array of shape (n_units,), or None when every row is a unit
        Where each group begins.
    """

    fields: Arrays
    weight: Array
    first_rows: Array | None = None

    @property
    def n_units(self) -> int:
        return self.weight.shape[-1]

    @property
    def n_rows(self) -> int:
        return self.fields["constant"].shape[-1]

    @property
    def unit_sizes(self) -> Array:
        if self.first_rows is None:
            return np.ones(self.n_units, dtype=np.intp)
        return np.diff(self.first_rows, append=self.n_rows)

    def with_fields(self, **fields: Array) -> Self:
        return replace(self, fields=self.fields | fields)

    def to_units(self, per_row: Array) -> Array:
        """Sum (..., n) over the rows of each unit; rows of a group carry their own weights."""
        if self.first_rows is None:
            return per_row
        return np.add.reduceat(per_row * self.fields["row_weight"], self.first_rows, axis=-1)

    def to_rows(self, per_unit: Array) -> Array:
        """Repeat (..., n_units) for each row of the unit."""
        if self.first_rows is None:
            return per_unit
        return np.repeat(per_unit, self.unit_sizes, axis=-1)

    def row_weights(self, unit_weights: Array) -> Array:
        """Spread weights (..., n_units) to the rows, times each row's weight in its group."""
        if self.first_rows is None:
            return unit_weights
        return self.to_rows(unit_weights) * self.fields["row_weight"]

    def units(self, index: slice | Array) -> "Block":
        """The block of the chosen units."""
        rows, first_rows = index, None
        if self.first_rows is not None:
            sizes = self.unit_sizes[index]
            first_rows = np.cumsum(sizes) - sizes
            rows = np.repeat(self.first_rows[index] - first_rows, sizes) + np.arange(sizes.sum())
        fields = {name: _columns(field, rows) for name, field in self.fields.items()}
        return Block(fields, _columns(self.weight, index), first_rows)

    def replicates(self, index: Array) -> "Block":
        """The block with replicate ``index[b]`` in place b. What all replicates share is kept."""

        def choose(array: Array) -> Array:
            return array if array.shape[-2] == 1 else array.take(index, axis=-2)

        fields = {name: choose(field) for name, field in self.fields.items()}
        return Block(fields, choose(self.weight), self.first_rows)

    def canonical(self) -> "Block":
        """The same data as distinct, sorted rows of positive weight; groups keep their order.

        Starts drawn from the result depend neither on the order of the rows, nor on whether a
        row was repeated or weighted.
        """
        if self.first_rows is not None:
            fields = {"group": self.to_rows(np.arange(self.n_units))[None], **self.fields}
            weight = fields.pop("row_weight")
            rows = Block(fields, weight).canonical()
            first_rows = np.flatnonzero(np.diff(rows.fields.pop("group")[0], prepend=-1))
            weight = np.ones((1, len(first_rows)))
            return Block(rows.fields | {"row_weight": rows.weight}, weight, first_rows)
        kept = np.flatnonzero(self.weight[0] > 0)
        keys = [key for field in self.fields.values() for key in field.reshape(-1, self.n_rows)]
        order = kept[np.argsort(keys[0][kept])]
        if (np.diff(keys[0][order]) > 0).all():
            return self.units(order)
        order = kept[np.lexsort([key[kept] for key in reversed(keys)])]
        table = np.array([key[order] for key in keys])
        firsts = np.flatnonzero(np.r_[True, (table[:, 1:] != table[:, :-1]).any(axis=0)])
        weight = np.add.reduceat(self.weight[:, order], firsts, axis=-1)
        return replace(self.units(order[firsts]), weight=weight)

    def written_out(self, n_replicates: int, rng: np.random.Generator) -> "Block":
        """A row of weight w as w rows of weight 1, so that a simulation draws each copy anew.

        Where w is not whole, that holds on average over the replicates (systematic sampling).
        """
        weights = self.row_weights(self.weight)[0]
        copies = np.maximum(np.ceil(weights), 1).astype(np.intp)
        rows = np.repeat(np.arange(self.n_rows), copies)
        fields = {name: _columns(field, rows) for name, field in self.fields.items()}
        shares = (weights / copies)[None, rows]
        if (shares % 1).any():
            shares = np.diff(np.floor(shares.cumsum() + rng.random((n_replicates, 1))), prepend=0)
        if self.first_rows is None:
            return Block(fields, shares)
        first_rows = (np.cumsum(copies) - copies)[self.first_rows]
        return Block(fields | {"row_weight": shares}, self.weight, first_rows)

    @staticmethod
    def join(blocks: Sequence["Block"]) -> "Block":
        """One block from several ungrouped ones."""
        if len(blocks) == 1:
            return blocks[0]
        fields = {
            name: np.concatenate([block.fields[name] for block in blocks], axis=-1)
            for name in blocks[0].fields
        }
        return Block(fields, np.concatenate([block.weight for block in blocks], axis=-1))


def _columns(array: Array, index: slice | Array) -> Array:
    # Fancy indexing would return the rows on the slowest axis; take keeps them on the fastest.
    return array[..., index] if isinstance(index, slice) else array.take(index, axis=-1)
