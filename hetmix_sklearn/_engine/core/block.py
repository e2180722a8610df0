"""Rows as the likelihoods read them: records of arrays, blocks, and the origin and unit of values.

Each model declares its own records of rows and of sums. The engine slices and adds them with
these functions, and never needs their names.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..._typing import Array

Record = TypeVar("Record")


def map_arrays(function: Callable[..., Any], record: Record, *others: Record) -> Record:
    """The record of ``function(array, *the others' arrays)``. A field that is None stays so."""
    if not isinstance(record, tuple):
        return record if record is None else function(record, *others)
    mapped = []
    for fields in zip(record, *others, strict=True):
        # A climb does this at every step, so it recurses only where it must.
        if isinstance(fields[0], tuple):
            mapped.append(map_arrays(function, *fields))
        else:
            mapped.append(None if fields[0] is None else function(*fields))
    return tuple.__new__(type(record), mapped)


def arrays_in(record: Any) -> Iterator[Array]:
    """The arrays of a record, depth first."""
    if isinstance(record, tuple):
        for field in record:
            yield from arrays_in(field)
    elif record is not None:
        yield record


def add_records(records: Iterable[Record]) -> Record:
    """The sum of the records, array by array."""
    return reduce(partial(map_arrays, np.add), records)


def take_runs(record: Record, runs: Array | slice | int) -> Record:
    """The record with each array indexed along its first axis."""
    return map_arrays(itemgetter(runs), record)


def join_runs(records: Sequence[Record]) -> Record:
    """The records joined along the first axis of each array."""
    return map_arrays(lambda *arrays: np.concatenate(arrays), *records)


def all_finite(record: Any) -> Array:
    """A mask (B,) of the runs that have only finite numbers."""
    return np.isfinite(np.concatenate([a.reshape(len(a), -1) for a in arrays_in(record)], 1).sum(1))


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
    labels : int array of shape (1 or R, n), or None
        The component that a row is known to be from: -1 for a background, else `UNLABELLED`.
    """

    data: Any
    constant: Array
    weight: Array
    first_rows: Array | None = None
    row_weight: Array | None = None
    weight_design: Array | None = None
    labels: Array | None = None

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
        return self.data, self.constant, self.row_weight, self.weight_design, self.labels

    def _map_rows(
        self, function: Callable[..., Array], weight: Array, first_rows: Any, *others: "Block"
    ) -> "Block":
        """The block of ``function`` of each array over the rows, with the given units."""
        data, constant, row_weight, weight_design, labels = map_arrays(
            function, self._per_row, *(other._per_row for other in others)
        )
        return Block(data, constant, weight, first_rows, row_weight, weight_design, labels)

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

    def as_replicates(self, sizes: Array) -> "Block":
        """Ungrouped rows as R replicates of one length. The first ``sizes`` (R,) have weight."""

        def split(array: Array) -> Array:
            return array.reshape(*array.shape[:-2], len(sizes), -1)

        weight = split(self.weight)
        return self._map_rows(split, weight * (np.arange(weight.shape[1]) < sizes[:, None]), None)

    def canonical(self, merge: bool = True) -> "Block":
        """The same data as distinct, sorted rows of positive weight; groups keep their order.

        Starts drawn from the result depend neither on the order of the rows, nor on whether a
        row was repeated or weighted. Without ``merge``, equal units stay apart.
        """
        arrays = arrays_in((self.data, self.labels))
        keys = [key for array in arrays for key in array.reshape(-1, self.n_rows)]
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


# A frame need only be rough, so no more than about so many rows of a block are sorted.
_ROWS_LOOKED_AT = 1024


def _quantile(values: Array, share: float) -> Array:
    """An order statistic (d,) of values (d, n), ignoring NaN; NaN where nothing is left."""
    ordered = np.sort(values, axis=-1)
    place = ((~np.isnan(ordered)).sum(axis=-1) - 1) * share
    return ordered[np.arange(len(ordered)), np.maximum(place, 0).astype(int)]


class Frame(NamedTuple):
    """A typical value, a typical deviation from it, and a smallish error, each (d,).

    None is swayed by outliers or by placeholders with huge errors. The maximum of the
    likelihood does not depend on the frame; the starts and the limits of float64 do.
    """

    centre: Array
    scale: Array
    error: Array | float = 0.0

    @classmethod
    def of(cls, values: Array, variances: Array) -> "Frame":
        """The frame of values (d, n) with error variances (d, n), infinite where missing."""
        stride = -(-values.shape[-1] // _ROWS_LOOKED_AT)
        if np.isfinite(variances[:, ::stride]).any(axis=-1).all():
            values = values[:, ::stride]
            variances = variances[:, ::stride]
        errors = np.sqrt(np.where(np.isinf(variances), np.nan, variances))
        small_error = _quantile(errors, 0.25)
        centre = _quantile(np.where(errors <= small_error[:, None], values, np.nan), 0.5)
        deviations = abs(values - centre[:, None])
        resolved = deviations > errors + 1e-13 * abs(centre[:, None])
        scale = _quantile(np.where(resolved, deviations, np.nan), 0.5)
        return cls(centre, np.where(np.isnan(scale), small_error, scale), small_error)

    @classmethod
    def join(cls, frames: Sequence["Frame"]) -> "Frame":
        """One frame with a positive scale. The centre is NaN for a feature with no value."""
        centre, scale, error = frames[0]
        if len(frames) > 1:
            centres, scales, errors = np.array(frames).transpose(1, 2, 0)
            centre = _quantile(centres, 0.5)
            error = _quantile(errors, 0.5)
            scales = scales + abs(centres - centre[:, None])
            scale = _quantile(np.where(scales > 0, scales, np.nan), 0.5)
        of_constant = np.where(centre != 0, abs(centre), 1)
        return cls(centre, np.where(scale > 0, scale, of_constant), error)
