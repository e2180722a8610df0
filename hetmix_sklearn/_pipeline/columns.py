"""The columns of a table, by name or by position."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from .._input.numeric import as_numeric, is_dask
from .._input.shapes import read_values
from .._input.tables import columns_of, unit_of
from .._typing import Array
from .measurements import Measurements

Column = str | int


class TableColumn(NamedTuple):
    """A column: its label in the table, what messages call it, its raw entries and their unit."""

    label: Any
    title: str
    entries: Any
    unit: Any

    def numbers(self, codes: Array | None = None) -> Array:
        """Return the entries as floats (n,), with NaN for any of the `codes`."""
        numbers = as_numeric(self.entries, self.title).astype(np.float64, copy=False)
        if numbers.ndim != 1:
            raise ValueError(f"{self.title} holds several numbers in each row. Split it up.")
        return numbers if codes is None else np.where(np.isin(numbers, codes), np.nan, numbers)

    def factor(self, rule: Callable[..., float], *wanted: Any) -> float:
        """Return what turns the numbers into the `wanted` unit, by one of the rules for units."""
        return rule(self.title, self.unit, *wanted)

    def require(self, valid: Array, expected: str, what: str = "an observed value") -> None:
        """Raise at the first invalid row, while the column's name is still known."""
        if not is_dask(valid) and not valid.all():
            raise ValueError(f"{self.title}, row {np.argmin(valid)}: {what} needs {expected}.")


class Table:
    """A table or a 2-D array, indexed by the name or the position of a column."""

    def __init__(self, X: Any) -> None:
        if isinstance(X, Measurements):
            raise TypeError("X already holds its errors. Remove the AttachErrors step.")
        self.columns: Any = columns_of(X, "X")
        if self.columns is None:
            array = read_values(X, "X", with_errors=False)
            self.columns = dict(enumerate((array if unit_of(X) is None else X).T))
        self.labels = list(self.columns)

    def __getitem__(self, column: Any) -> TableColumn:
        width = len(self.labels)
        if isinstance(column, Integral) and -width <= int(column) < width:
            label = self.labels[column]
        elif isinstance(column, str) and column in self.columns:
            label = column
        else:
            raise ValueError(
                f"X has {width} feature(s), and none is column {column!r}. Select columns by "
                f"position, or by name from {[c for c in self.labels if isinstance(c, str)]}."
            )
        entries = self.columns[label]
        return TableColumn(label, f"X column {column!r}", entries, unit_of(entries))


def as_list(columns: Any) -> list[Any]:
    return list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]
