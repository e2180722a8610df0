"""Records: named tuples whose fields are arrays, None, or further records.

Each model declares its own records of rows and of sums. The engine slices and adds them with
these functions, and never needs their names.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from typing import Any, TypeVar

import numpy as np

from .._typing import Array

Record = TypeVar("Record")


def map_arrays(function: Callable[..., Any], record: Record, *others: Record) -> Record:
    """The record of ``function(array, *the others' arrays)``. A field that is None stays so."""
    if not isinstance(record, tuple):
        return record if record is None else function(record, *others)
    mapped = [map_arrays(function, *fields) for fields in zip(record, *others, strict=True)]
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
    return map_arrays(lambda array: array[runs], record)


def join_runs(records: Sequence[Record]) -> Record:
    """The records joined along the first axis of each array."""
    return map_arrays(lambda *arrays: np.concatenate(arrays), *records)


def all_finite(record: Any) -> Array:
    """A mask (B,) of the runs that have only finite numbers."""
    return np.isfinite(sum(a.reshape(len(a), -1).sum(axis=1) for a in arrays_in(record)))
