"""Any table or array as its columns or its numbers, with NaN for what is missing."""

import re
import sys
from importlib.util import find_spec
from types import NoneType
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._typing import Array

# The attribute that betrays each container, what it holds, and what to pass instead.
_UNREAD = {
    "toarray": ("sparse data", "{0}.toarray()"),
    "to_dask_array": ("lazy rows", "{0}.to_dask_array(lengths=True)"),
    "collect": ("lazy rows", "{0}.collect()"),
    "columns": (
        "columns with nulls or units",
        "a pandas, polars, pyarrow or astropy table, such as QTable.read(path) for a FITS file "
        "or pyarrow.table({0}) for a record batch",
    ),
    "coords": ("labels", "{0}.to_pandas() to pair by label, or {0}.to_numpy() to pair by position"),
    "units": ("units", "an astropy Quantity, or plain numbers in one unit"),
    "mask": ("a mask", "numpy.ma.array({0}.data, mask={0}.mask)"),
    "uncertainty": ("errors", "Measurements({0}.data, variances)"),
}
# The types that hold nothing but their entries. narwhals takes longer to say so than a small query.
_BARE = {np.ndarray, np.memmap, list, tuple, float, int, NoneType}


class Columns(dict[Any, Any]):
    """A table of any library, as its unconverted columns by label."""


def wrapped(data: Any, name: str) -> Any:
    """Return a narwhals DataFrame or Series if `data` is one of any library, and else `data`."""
    if type(data) in _BARE:
        return data
    try:
        return nw.from_native(data, pass_through=True, eager_only=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(
            f"{name} repeats a column name. Rename it, or pass {name}.to_numpy(). {error}"
        ) from None


def columns_of(data: Any, name: str) -> Columns | None:
    """Return the columns of a table or structured array, and None for any other container."""
    if isinstance(data, Columns):
        return data
    table = wrapped(data, name)
    if isinstance(table, nw.DataFrame):
        return Columns({label: table.get_column(label).to_native() for label in table.columns})
    if isinstance(table, nw.Series):
        return None
    fields = getattr(getattr(data, "dtype", None), "names", None)
    # A mask that can be filled is read, and astropy's tables keep masks and units in the columns.
    if not (type(data) in _BARE or hasattr(type(data), "filled")):
        for attribute, (what, remedy) in _UNREAD.items():
            # The fields of a record array are attributes too, but not of its class.
            held = getattr(type(data) if fields else data, attribute, None)
            if held is not None and (attribute != "coords" or len(held)):
                raise TypeError(
                    f"{name} is of type {type(data).__name__}, and holds {what} that would not be "
                    f"read. Pass {remedy.format(name)}."
                )
    return Columns({field: data[field] for field in fields}) if fields else None


def unit_of(column: Any) -> Any:
    """Return the astropy unit of an array or a column; for a plain Column, its string and "?"."""
    if not hasattr(unit := getattr(column, "unit", None), "is_equivalent"):
        return None
    return unit if hasattr(column, "to_value") else f"{unit}?"


def refuse_stored_index(table: Any, labels: list[Any], name: str) -> None:
    """Raise if a column is the index that pandas stored on its way to Arrow or Parquet."""
    metadata = getattr(getattr(table, "schema", None), "pandas_metadata", None) or {}
    for label in labels:
        if label in metadata.get("index_columns", ()) or re.match("__index_level_", str(label)):
            raise ValueError(
                f"{name} column {label!r} is a stored pandas index, and would be fitted as data. "
                f"Drop that column, or pass {name}.to_pandas(). If it is data, call reset_index() "
                "in pandas first."
            )


def frame_library(data: Any) -> str | None:
    """Return the installed library whose DataFrame best stands in for the table `data`."""
    if nw.dependencies.is_polars_dataframe(data):
        return "polars"
    return next(filter(find_spec, ["pandas", "polars"]), None)


def make_frame(library: Any, rows: np.ndarray, names: np.ndarray | None) -> Any:
    """Return a copy of `rows` (n, d): a DataFrame if there are names and a library for it."""
    if library is None or names is None:
        return np.copy(rows)
    return nw.from_numpy(rows.copy(), list(names), backend=library).to_native()


DUMMIES = (
    "make dummies, with pandas.get_dummies(X, columns=[...], drop_first=True) or "
    "OneHotEncoder(drop='first', sparse_output=False)"
)


def is_dask(data: object) -> bool:
    """Tell whether `data` is a Dask array, without importing Dask."""
    return isinstance(data, getattr(sys.modules.get("dask.array"), "Array", ()))


def is_missing(entry: Any) -> bool:
    """Tell whether one entry is None, masked, NaN, NaT or pandas' NA."""
    pandas_na = getattr(sys.modules.get("pandas"), "NA", None)
    if entry is None or entry is np.ma.masked or entry is pandas_na:
        return True
    return not isinstance(entry, np.ndarray) and bool(entry != entry)


def is_categorical(data: Any) -> bool:
    """Tell whether `data` is a column of a categorical, enum or dictionary type."""
    if isinstance(series := wrapped(data, "X"), nw.Series):
        return series.dtype in (nw.Categorical, nw.Enum)
    return hasattr(type(data), "categories") or hasattr(type(data), "dictionary")


def as_text(entry: Any) -> str:
    """Return one entry as a string without the spaces around it."""
    return (entry.decode(errors="replace") if isinstance(entry, bytes) else str(entry)).strip()


def entries_of(column: Any) -> Array:
    """Return labels or flags as an array in which `is_missing` finds the null and masked ones."""
    # As an array, an Arrow dictionary has labels for its nulls.
    if is_categorical(column) and hasattr(column, "to_pylist"):
        column = column.to_pylist()
    return _with_nan_where_masked(np.asarray(column), column)


def _with_nan_where_masked(array: Array, source: Any) -> Array:
    # Astropy's masked quantities have this interface without being NumPy masked arrays.
    if not (hasattr(type(source), "filled") and np.any(source.mask)):
        return array
    entries = array if array.dtype.kind in "fiu" else array.astype(object)
    return np.where(source.mask, np.nan, entries)


def as_numeric(data: Any, name: str) -> Array:
    """Return integers or floats, with NaN for None, null and masked entries.

    `data` is never changed, and `name` is what messages call it. A numeric ndarray or memory map
    comes back as it is, and a Dask array stays lazy.
    """
    if type(data) in (np.ndarray, np.memmap) and data.dtype.kind in "fiu":
        return data
    if is_dask(data):
        return _from_dask(data, name)
    if (columns := columns_of(data, name)) is not None:
        refuse_stored_index(data, list(columns), name)
        # Column by column, because a table of mixed types converts as a whole to Python objects.
        arrays = [as_numeric(columns[label], f"{name} column {label!r}") for label in columns]
        return np.stack(arrays, axis=1) if arrays else np.empty((len(data), 0))
    if is_categorical(data):
        raise ValueError(
            f"{name} holds categories, which are not fitted as numbers. Either {DUMMIES}; or, if "
            "they are quantities, cast them to float."
        )

    entries = _without_wrappers(data, name)
    try:
        array = np.asarray(entries)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from error
    _check_dtype(array.dtype, name)
    if array.dtype == bool:
        array = array.astype(np.float64)
    array = _with_nan_where_masked(array, data)
    return _from_objects(array, name) if array.dtype.kind in "OUST" else array


def _check_dtype(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} has dtype {dtype}.")
    if dtype.kind in "mMV":
        raise TypeError(
            f"{name} has dtype {dtype}, but numbers are required. Express dates and durations "
            "as a number of days or seconds."
        )


def _from_dask(data: Any, name: str) -> Array:
    if np.isnan(data.shape).any():
        raise ValueError(
            f"{name} is a Dask array with unknown chunk sizes. Pass {name}.compute_chunk_sizes()."
        )
    _check_dtype(data.dtype, name)
    dtype = data.dtype if data.dtype.kind == "f" else np.float64

    # Every chunk is looked at when it is read: Dask need not know that some are masked.
    def read(chunk: Any) -> Array:
        return np.asarray(_without_wrappers([chunk], name)[0], dtype=dtype)

    return data.map_blocks(read, meta=np.empty((0,) * data.ndim, dtype))


def _without_wrappers(data: Any, name: str) -> Any:
    """Read the arrays inside nested lists one by one: NumPy would drop their masks and units."""
    if not isinstance(data, list | tuple) or set(map(type, data)) <= {float, int}:
        return data
    labels = {tuple(entry.index) for entry in data if hasattr(entry, "iloc")}
    if len(labels) > 1 or any(unit_of(entry) is not None for entry in data):
        raise TypeError(
            f"{name} is made of pieces with units or labels of their own. Join them, with "
            f"astropy.units.Quantity({name}) or pandas.DataFrame({name}), or pass plain numbers."
        )
    return [
        as_numeric(entry, name) if getattr(entry, "shape", ()) else _without_wrappers(entry, name)
        for entry in data
    ]


def _from_objects(array: Array, name: str) -> Array:
    numbers = np.empty(array.size)
    for position, entry in enumerate(array.ravel().tolist()):
        if isinstance(entry, complex | np.generic):
            _check_dtype(np.asarray(entry).dtype, name)
        try:
            numbers[position] = np.nan if is_missing(entry) else float(entry)
        except (TypeError, ValueError) as error:
            index = zip(("row", "column"), np.unravel_index(position, array.shape), strict=False)
            place = "".join(f", {axis} {i}" for axis, i in index)
            raise type(error)(
                f"{name}{place}: {entry!r} is not a number ({error}). {_remedy(entry)}"
            ) from None
    return numbers.reshape(array.shape)


def _remedy(entry: Any) -> str:
    text = as_text(entry)
    if text.startswith(tuple("<≤>≥")):
        field = "upper_limit" if text[0] in "<≤" else "lower_limit"
        return (
            "It is a limit, and a plain number or NaN in its place would bias the fit. Keep the "
            f"number without its sign, and flag it: Measurements(values, error_var, "
            f"{field}=flags), or AttachErrors(..., {field}={{column: flag_column}})."
        )
    return (
        "Replace it with a number, or with NaN if it is missing. If the column holds categories, "
        f"{DUMMIES}."
    )
