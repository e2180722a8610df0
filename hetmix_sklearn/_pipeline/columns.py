"""The columns of a table, by name or by position."""

from numbers import Integral
from typing import Any

import numpy as np

from .._input.numeric import as_numeric, is_dask
from .._input.shapes import read_values
from .._input.tables import Columns, columns_of
from .._input.units import unit_of
from .._typing import Array
from .measurements import Measurements

Column = str | int


def read_table(X: Any) -> Columns:
    if isinstance(X, Measurements):
        raise TypeError("X already holds its errors. Remove the AttachErrors step.")
    if (table := columns_of(X, "X")) is not None:
        return table
    array = read_values(X, "X", with_errors=False)
    return Columns(enumerate((array if unit_of(X) is None else X).T))


def label_of(table: Columns, column: Any) -> Any:
    """Return the label of a column that is given by name or by position."""
    if isinstance(column, Integral) and -len(table) <= int(column) < len(table):
        return list(table)[column]
    if not isinstance(column, str) or column not in table:
        raise ValueError(
            f"X has {len(table)} feature(s), and none is column {column!r}. Select columns by "
            f"position, or by name from {[label for label in table if isinstance(label, str)]}."
        )
    return column


def column_unit(table: Columns, column: Column) -> Any:
    return unit_of(table[label_of(table, column)])


def numbers_in(table: Columns, column: Column) -> Array:
    numbers = as_numeric(table[label_of(table, column)], f"X column {column!r}")
    if numbers.ndim != 1:
        raise ValueError(f"X column {column!r} holds several numbers in each row. Split it up.")
    return numbers.astype(np.float64, copy=False)


def as_list(columns: Any) -> list[Any]:
    return list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]


def require(valid: Array, column: Column, expected: str, what: str = "an observed value") -> None:
    """Name the table's own column, which the estimator's later check no longer knows."""
    if not is_dask(valid) and not valid.all():
        row = np.argmin(valid)
        raise ValueError(f"X column {column!r}, row {row}: {what} needs {expected}.")
