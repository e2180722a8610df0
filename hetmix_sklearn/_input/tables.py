"""Tables as their columns, and the refusal of containers that hold more than we read."""

import re
from importlib.util import find_spec
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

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


class Columns(dict[Any, Any]):
    """A table of any library, as its unconverted columns by label."""


def wrapped(data: Any, name: str) -> Any:
    """Return a narwhals DataFrame or Series if `data` is one of any library, and else `data`."""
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
    if not hasattr(type(data), "filled"):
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
        return rows.copy()
    return nw.from_numpy(rows.copy(), list(names), backend=library).to_native()
