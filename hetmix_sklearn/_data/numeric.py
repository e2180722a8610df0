"""Turn any array-like into a numeric array, with NaN for what is missing."""

import sys
from typing import Any

import numpy as np
from scipy.sparse import issparse

from .._typing import Array
from .labels import column_labels, is_missing, is_pandas, table_column


def is_dask(data: object) -> bool:
    """Tell whether `data` is a Dask array, without importing Dask."""
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def refuse_lazy_table(data: object, name: str) -> None:
    if isinstance(data, getattr(sys.modules.get("polars"), "LazyFrame", ())):
        raise TypeError(f"{name} is a LazyFrame, which holds no rows yet. Pass {name}.collect().")
    if hasattr(type(data), "to_dask_array"):
        raise TypeError(f"{name} is a Dask table. Pass {name}.to_dask_array(lengths=True).")


def as_numeric(data: Any, name: str) -> Array:
    """Convert an array-like of any shape to numbers.

    Parameters
    ----------
    data : array-like
        Lists, arrays, masked arrays, or pandas, polars and pyarrow objects. Never changed.
    name : str
        What error messages call `data`.

    Returns
    -------
    array
        Integers or floats, with NaN for None, null and masked entries. A numeric ndarray,
        memory map or Dask array comes back as it is, unread.
    """
    if type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "fiu":
        return data
    if is_dask(data):
        return _from_dask(data, name)
    if issparse(data):
        raise TypeError(f"{name} is sparse, but dense data is required. Pass {name}.toarray().")
    refuse_lazy_table(data, name)
    labels = column_labels(data)
    if labels is not None:
        return _from_table(data, labels, name)

    array = _without_mask(data, name)
    kind = array.dtype.kind
    if kind in "fiu":
        return array
    if kind == "b":
        return array.astype(np.float64)
    if kind in "OUST":
        return _from_objects(array, name)
    raise _wrong_dtype(array.dtype, name)


def _wrong_dtype(dtype: np.dtype, name: str) -> Exception:
    if dtype.kind == "c":
        return ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    return TypeError(
        f"{name} has dtype {dtype}, but numbers are required. Express dates and durations "
        "as a number of days or seconds."
    )


def _from_dask(data: Any, name: str) -> Array:
    if np.isnan(data.shape).any():
        raise ValueError(
            f"{name} is a Dask array with unknown chunk sizes. Pass {name}.compute_chunk_sizes()."
        )
    if data.dtype.kind in "cmMV":
        raise _wrong_dtype(data.dtype, name)
    if data.dtype.kind in "fiu" and not np.ma.isMaskedArray(data._meta):
        return data
    meta = np.empty((0,) * data.ndim)
    return data.map_blocks(lambda block: as_numeric(block, name).astype(np.float64), meta=meta)


def _from_table(table: Any, labels: list[Any], name: str) -> Array:
    if not labels:
        return np.empty((len(table), 0))
    if is_pandas(table) and all(isinstance(t, np.dtype) and t.kind in "fiu" for t in table.dtypes):
        return table.to_numpy()
    # Column by column, because a table of mixed types converts as a whole to Python objects.
    columns = [
        as_numeric(table_column(table, position), f"{name} column {label!r}")
        for position, label in enumerate(labels)
    ]
    return np.stack(columns, axis=1)


def _without_mask(data: Any, name: str) -> Array:
    """Return `data` as an ndarray, with NaN where it was masked."""
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        data = np.ma.stack(data)
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from error
    # Astropy's masked quantities have this interface without being NumPy masked arrays.
    if hasattr(type(data), "filled") and np.any(data.mask) and array.dtype.kind not in "cmMV":
        entries = array if array.dtype.kind in "fiub" else array.astype(object)
        return np.where(data.mask, np.nan, entries)
    return array


def _from_objects(array: Array, name: str) -> Array:
    numbers = np.empty(array.size)
    for position, entry in enumerate(array.ravel().tolist()):
        if isinstance(entry, complex | np.complexfloating | np.datetime64 | np.timedelta64):
            raise _wrong_dtype(np.asarray(entry).dtype, name)
        try:
            numbers[position] = float(entry)
        except (TypeError, ValueError) as error:
            if is_missing(entry):
                numbers[position] = np.nan
                continue
            index = np.unravel_index(position, array.shape)
            place = "".join(
                f", {axis} {i}" for axis, i in zip(("row", "column"), index, strict=False)
            )
            raise type(error)(
                f"{name}{place}: {entry!r} is not a number. Replace it with a number, or with "
                f"NaN if it is missing ({error})."
            ) from None
    return numbers.reshape(array.shape)
