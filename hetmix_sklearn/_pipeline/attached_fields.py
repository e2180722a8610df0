"""The limits, bounds and projections that `AttachErrors` finds in a table."""

from collections.abc import Iterator, Mapping
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from .._input.incomplete import Incomplete
from .._input.limits import SIDES, read_marks, refuse_unread_signs
from .._input.numeric import as_numeric
from .._input.tables import Columns
from .._input.units import Units, rising_factor, unit_of
from .._typing import Array
from .columns import Column, as_list, column_unit, label_of, numbers_in, require


class Limits(NamedTuple):
    """One feature's values (n,) with its limits in their places, and which are of each kind."""

    values: Array
    upper_limit: Array
    lower_limit: Array

    @property
    def sides(self) -> Array:
        """1 for an upper limit, -1 for a lower one and 0 for a value."""
        return Incomplete(self.upper_limit, self.lower_limit).sides()


class FieldColumns(NamedTuple):
    """The checked parameters. The first three are keyed by the value columns."""

    upper_limit: Mapping[Column, Column]
    lower_limit: Mapping[Column, Column]
    bounds: Mapping[Column, Any]
    projection: list[list[Any]]

    @classmethod
    def of(cls, step: Any) -> "FieldColumns":
        values = as_list(step.values)
        by_feature = []
        for name, example in zip(cls._fields, ["'flags'", "'flags'", "(0, None)"], strict=False):
            given = {} if getattr(step, name) is None else getattr(step, name)
            if not isinstance(given, Mapping) or not given.keys() <= set(values):
                raise ValueError(
                    f"{name} must be a dict with keys among values={values}, as in "
                    f"{{{values[0]!r}: {example}}}; got {given!r}."
                )
            by_feature.append(given)
        if any(len(as_list(ends)) != 2 for ends in by_feature[2].values()):
            raise ValueError(f"Each of bounds must be a pair (low, high), got {step.bounds!r}.")
        matrix = [] if step.projection is None else list(map(as_list, as_list(step.projection)))
        if step.projection is not None and (
            len(matrix) != len(values) or len(set(map(len, matrix))) > 1
        ):
            raise ValueError(
                f"projection must hold a list for each of values={values}, with a column or a "
                f"number for each true feature; got {step.projection!r}."
            )
        return cls(by_feature[0], by_feature[1], by_feature[2], matrix)

    def used(self) -> Iterator[Column]:
        yield from (*self.upper_limit.values(), *self.lower_limit.values())
        for entries in (*self.bounds.values(), *self.projection):
            yield from (entry for entry in entries if isinstance(entry, str))

    def limits(
        self, table: Columns, feature: Column, values: Array, codes: Array, unit: Any
    ) -> Limits:
        """A column of booleans or signs flags limits; one of numbers holds them for blanks."""
        lacking = np.isnan(values)
        marks = dict.fromkeys(SIDES, np.zeros_like(lacking))
        columns = {name: getattr(self, name).get(feature) for name in SIDES}
        for name, column in columns.items():
            if column is None:
                continue
            label = f"X column {column!r}"
            entries = table[label_of(table, column)]
            if (read := read_marks(entries, label, name)) is not None:
                marks[name] = read
                expected = "the limit in its place if it is flagged as one"
                require(~((read == 1) & lacking), column, expected, "a value")
                continue
            numbers = numbers_in(table, column)
            marks[name] = ~np.isnan(numbers) & ~np.isin(numbers, codes)
            beside = marks[name] & ~lacking
            _refuse_numbers_beside_values(name, feature, column, entries, beside, codes)
            numbers = numbers * rising_factor(label, column_unit(table, column), unit)
            values = np.where(marks[name], numbers, values)
        for name, other in zip(SIDES, reversed(SIDES), strict=True):
            refuse_unread_signs(marks[name], marks[other], f"X column {columns[name]!r}", name)
        upper, lower = (marks[name] == 1 for name in SIDES)
        require(~(upper & lower), feature, "one side, but is both an upper and a lower limit", "it")
        return Limits(values, upper, lower)

    def read(
        self, table: Columns, features: list[Column], limits: list[Limits], units: Units
    ) -> Incomplete:
        def stacked(entries: list[Any]) -> Array:
            """(n, m), or (1, m) if all are numbers."""
            if not any(map(np.ndim, entries)):
                return np.array([entries], dtype=float)
            return np.stack([e + np.zeros_like(limits[0].values) for e in entries], axis=1)

        found = {
            name: np.stack([getattr(each, name) for each in limits], axis=1)
            for name in self._fields[:2]
            if getattr(self, name)
        }
        for side, (name, open_end) in enumerate([("low", -np.inf), ("high", np.inf)]):
            if self.bounds:
                ends = [self.bounds.get(feature, (None, None))[side] for feature in features]
                found[name] = stacked(
                    [
                        open_end if end is None else _entry(table, "bounds", end, unit)
                        for end, unit in zip(ends, units, strict=True)
                    ]
                )
        if self.projection:
            entries = [_entry(table, "projection", e, None) for row in self.projection for e in row]
            found["projection"] = stacked(entries).reshape(
                -1, len(features), len(self.projection[0])
            )
        return Incomplete(**found)


def _entry(table: Columns, name: str, entry: Any, unit: Any) -> Any:
    """A number, or the numbers (n,) of a named column, in the given unit."""
    if isinstance(entry, str):
        own = column_unit(table, entry)
        return numbers_in(table, entry) * rising_factor(f"X column {entry!r}", own, unit)
    if not isinstance(entry, Real) and np.shape(entry):
        raise ValueError(f"{name} must hold numbers or the names of columns, got {entry!r}.")
    return float(as_numeric(entry, name)) * rising_factor(name, unit_of(entry), unit)


def _refuse_numbers_beside_values(
    name: str, feature: Column, column: Column, entries: Any, beside: Array, codes: Array
) -> None:
    """Read as limits, flags such as -1 and 0 would be ignored without a word."""
    rows = np.flatnonzero(np.asarray(beside))
    if not len(rows):
        return
    found = np.asarray(entries)[rows].tolist()
    code = next((entry for entry in found if float(entry)), 1)
    lacking = f"table[{feature!r}].isna()"
    if listed := np.unique(codes[np.isfinite(codes)]).tolist():
        lacking += f" | table[{feature!r}].isin({listed})"
    raise ValueError(
        f"{name} names column {column!r}, which holds the number {found[0]} beside a value in row "
        f"{rows[0]}. If it flags limits, make it boolean with the code of a limit, as in "
        f"table[{column!r}] = table[{column!r}] == {code!r}. If it holds the limits themselves, "
        f"blank it beside the values: table[{column!r}].where({lacking})."
    )
