"""What makes rows incomplete: limits, the selection that they passed, and projections."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .features import column_label
from .labels import align_rows, column_labels, column_order, row_index
from .limits import read_marks, refuse_unread_signs, with_limit_errors
from .numeric import as_numeric, is_dask
from .shapes import in_feature_order
from .tables import columns_of
from .units import Units, rising_factor, scaled, units_of
from .validity import check_observations, find_missing, variances_of

FIELDS = ("upper_limit", "lower_limit", "bounds", "completeness", "projection")
# A value on its bound stays inside when it is rounded to float32.
_SLACK = 2e-7
NO_TYPICAL_ERROR = (
    "a limit without an error takes that of its column's detections in the fit, and there were "
    "none. Give it its error, or 0 to make it a hard limit"
)


class Composed(NamedTuple):
    """A completeness of transformed values. What no value is transformed to has no chance."""

    completeness: Callable[[Array], Any]
    back: Callable[[Array], Array]

    def __call__(self, values: Array) -> Array:
        before = self.back(values)
        chances = np.zeros(len(values))
        if (possible := np.isfinite(before).all(axis=1)).any():
            chances[possible] = np.ravel(self.completeness(before[possible]))
        return chances


class Incomplete(NamedTuple):
    """The fields of `Measurements` beyond values and errors, each None if it was not given.

    The flags are (n, m), the two bounds (n or 1, m), and the projection (n or 1, m, d).
    """

    upper_limit: Any = None
    lower_limit: Any = None
    low: Any = None
    high: Any = None
    projection: Any = None
    completeness: Any = None

    @classmethod
    def read(cls, X: Any, shape: tuple[int, ...], units: Units, **given: Any) -> "Incomplete":
        """From the keywords of `Measurements`. `X` is the caller's own object, for its labels."""
        bounds = given["bounds"]
        completeness = given["completeness"]
        if bounds is not None and (not isinstance(bounds, tuple | list) or len(bounds) != 2):
            raise ValueError(
                "bounds must be a pair (low, high), each a number or one for each feature, as in "
                f"bounds=([0, -np.inf], [10, np.inf]); got {type(bounds).__name__}."
            )
        if completeness is not None and not callable(completeness):
            raise TypeError(
                "completeness must be a function from values (m, d) to their chances (m,) of being "
                "in the sample. If you have only each row's own chance, pass its inverse as "
                "sample_weight."
            )
        low, high = (
            None if bounds is None else _read_bound(bounds[side], side, X, shape, units)
            for side in (0, 1)
        )
        upper, lower = (_read_flags(given[name], name, X, shape) for name in FIELDS[:2])
        for marks, others, name in (upper, lower, "upper_limit"), (lower, upper, "lower_limit"):
            refuse_unread_signs(marks, others, name, name)
        upper, lower = (a if a is None or a.dtype != np.int8 else a == 1 for a in (upper, lower))
        projection = _read_projection(given["projection"], X, shape)
        return cls(upper, lower, low, high, projection, completeness)

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[:-1]

    @property
    def fields(self) -> dict[str, Any]:
        """As the keywords of `Measurements`."""
        bounds = None if self.low is None else (self.low, self.high)
        given = self.upper_limit, self.lower_limit, bounds, self.completeness, self.projection
        return dict(zip(FIELDS, given, strict=True))

    @property
    def given(self) -> list[str]:
        return [name for name, field in self.fields.items() if field is not None]

    def take(self, rows: Any) -> "Incomplete":
        flags = (a if a is None else a[rows] for a in self[:2])
        others = (a if a is None or len(a) == 1 else a[rows] for a in self[2:-1])
        return Incomplete(*[*flags, *others, self.completeness])

    def in_other_units(self, factors: Array) -> "Incomplete":
        """For values that were multiplied by `factors` (m,). A negative one swaps the sides."""
        changed = self
        if (factors == 1).all():
            return changed
        changed = changed.with_sides_turned(factors < 0)
        if self.low is not None:
            low = np.where(factors < 0, self.high, self.low) * factors
            high = np.where(factors < 0, self.low, self.high) * factors
            changed = changed._replace(low=low, high=high)
        if self.projection is not None:
            changed = changed._replace(projection=self.projection * factors[:, None])
        if self.completeness is not None:
            back = (1 / factors).__mul__
            changed = changed._replace(completeness=Composed(self.completeness, back))
        return changed

    def with_sides_turned(self, turned: Array) -> "Incomplete":
        """With upper and lower limits exchanged in the columns that are `turned` (m,)."""
        if not turned.any() or self.sides() is None:
            return self
        upper, lower = (False if flags is None else flags for flags in self[:2])
        return self._replace(
            upper_limit=np.where(turned, lower, upper), lower_limit=np.where(turned, upper, lower)
        )

    def sides(self) -> Any:
        """1 for an upper limit, -1 for a lower one and 0 for a value; None without any flags."""
        if self.upper_limit is None and self.lower_limit is None:
            return None
        upper, lower = (0 if flags is None else (flags == 1).astype(np.int8) for flags in self[:2])
        return upper - lower


def _in_order(data: Any, name: str, X: Any) -> Any:
    """Rows and columns paired with those of `X` by their labels."""
    return in_feature_order(align_rows(data, name, row_index(X)), name, column_labels(X))


def _read_flags(flags: Any, name: str, X: Any, shape: tuple[int, ...]) -> Any:
    """Return None, or `read_marks` in the shape of the values. Boolean and lazy arrays are held."""
    if flags is None:
        return None
    if type(flags) in (np.ndarray, np.memmap) and flags.dtype == bool:
        array = flags
    elif is_dask(flags):
        array = as_numeric(flags, name)
    elif columns := columns_of(flags := _in_order(flags, name, X), name):
        array = np.stack([_marks(column, name) for column in columns.values()], axis=1)
    else:
        array = _marks(flags, name)
    array = array[:, None] if array.ndim == 1 and shape[1] == 1 else array
    if array.shape != shape:
        raise ValueError(
            f"{name} has shape {array.shape}, and the values have shape {shape}. It needs True or "
            "False for each value."
        )
    return array


def _marks(flags: Any, name: str) -> Array:
    if isinstance(flags, list | tuple):
        with suppress(ValueError):  # they are signs
            flags = as_numeric(flags, name)  # NumPy would drop the masks of the rows
    if (marks := read_marks(flags, name, name)) is not None:
        return marks
    numbers = np.atleast_1d(as_numeric(flags, name))
    _check_flags(numbers, name, 0)
    return (numbers == 1).astype(np.int8)


def _check_flags(flags: Any, name: str, first_row: int) -> None:
    if flags is not None and (bad := (flags != 0) & (flags != 1) & ~np.isnan(flags)).any():
        raise ValueError(
            f"{name} is {flags[bad][0]} in row {first_row + np.argwhere(bad)[0, 0]}, but must be "
            f"True or False. If that is a code, pass {name}=flags == {flags[bad][0]:g}. If it is "
            "the limit itself, put it in the place of the value."
        )


def _read_bound(bound: Any, side: int, X: Any, shape: tuple[int, ...], units: Units) -> Array:
    n, m = shape
    name = f"bounds[{side}]"
    open_end = np.inf if side else -np.inf
    if isinstance(bound, list | tuple):
        bound = [open_end if end is None else end for end in bound]
    features = column_labels(X)
    index = row_index(bound)
    if index is not None and bound.ndim == 1 and len(bound) == m > 1:  # a Series by feature
        bound = bound.iloc[column_order(list(index), name, features) or slice(None)].to_numpy()
    bound = open_end if bound is None else _in_order(bound, name, X)
    array = as_numeric(bound, name)
    array = array[:, None] if array.ndim == 1 and m == 1 else array
    array = array.reshape(1, -1) if array.ndim < 2 else array
    if array.ndim > 2 or array.shape[0] not in (1, n) or array.shape[1] not in (1, m):
        raise ValueError(
            f"{name} has shape {np.shape(bound)}, and the values have shape {shape}. Pass a "
            f"number, ({m},) for one bound per feature, or ({n}, {m}), with ±inf where it is open."
        )
    factors = [rising_factor(name, *pair) for pair in zip(units_of(bound, m), units, strict=True)]
    return scaled(np.broadcast_to(array, (len(array), m)), factors)


def _read_projection(projection: Any, X: Any, shape: tuple[int, ...]) -> Any:
    if projection is None:
        return None
    array = as_numeric(align_rows(projection, "projection", row_index(X)), "projection")
    n, m = shape
    array = array[:, None] if m == 1 and array.ndim == 2 else array
    if array.ndim != 3 or array.shape[:2] not in ((n, m), (1, m)) or not array.shape[2]:
        raise ValueError(
            f"projection has shape {array.shape}, and the values have shape {shape}. For d true "
            f"features pass ({n}, {m}, d), or (1, {m}, d) for one matrix that serves all rows."
        )
    return array


def checked_errors(
    values: Array,
    error_var: Array,
    fields: Incomplete,
    limit_var: Any,
    names: Any,
    first_row: int = 0,
) -> Array:
    """Check rows in memory, and return their errors `with_limit_errors`."""
    error_var = with_limit_errors(error_var, fields.sides(), limit_var)
    if fields.given:
        _check_fields(values, error_var, fields, names, first_row)
    check_observations(values, error_var, first_row)
    return error_var


def _check_fields(
    values: Array, error_var: Array, fields: Incomplete, names: Any, first_row: int
) -> None:
    """Raise a ValueError that names the first row in memory at odds with its fields."""
    present = ~find_missing(values, error_var)

    def refuse(bad: Any, fault: str) -> None:
        if (bad := bad & present).any():
            i, j = np.argwhere(bad)[0]
            ends = [np.broadcast_to(a, bad.shape)[i, j] for a in fields[2:4] if a is not None]
            where = f"Row {first_row + i}, column {column_label(names, j)}"
            raise ValueError(f"{where}: {fault.format(*ends, value=values[i, j])}")

    for name, flags in zip(FIELDS, fields[:2], strict=False):
        _check_flags(flags, name, first_row)
    upper, lower = (False if flags is None else flags == 1 for flags in fields[:2])
    refuse(upper & lower, "{value:g} is flagged as both an upper and a lower limit.")
    refuse((upper | lower) & np.isnan(variances_of(error_var)), f"{NO_TYPICAL_ERROR}.")
    if (low := fields.low) is not None:
        high = fields.high
        slack = _SLACK * np.abs(values)
        refuse(~(low < high), "the bounds are ({:g}, {:g}). Low must be below high; ±inf is open.")
        below = np.where(upper, values <= low, (values + slack < low) & ~np.asarray(lower))
        above = np.where(lower, values >= high, (values - slack > high) & ~np.asarray(upper))
        refuse(
            below | above,
            "{value:g} lies outside the bounds ({:g}, {:g}). They state the cut that made the "
            "sample, so drop the rows outside them first.",
        )
    if fields.projection is not None:
        finite = np.isfinite(fields.projection).all(axis=2)
        refuse(~finite, "the projection of {value:g} holds NaN or inf.")


def chances_of(completeness: Callable[[Array], Any], values: Array) -> Array:
    """The checked results (n,) of a user's function."""
    with np.errstate(all="ignore"):
        chances = np.asarray(completeness(np.array(values, dtype=float)), dtype=float)
    if chances.shape not in ((len(values),), (len(values), 1)):
        raise ValueError(
            f"completeness gave shape {chances.shape} for values of shape {values.shape}. It must "
            "give one chance for each row."
        )
    chances = chances.ravel()
    if (bad := ~((chances >= 0) & (chances <= 1 + _SLACK))).any():
        raise ValueError(
            f"completeness gave {chances[bad][0]:g} for the values {values[bad][0].tolist()}. It "
            "must give a chance from 0 to 1, also beyond the range of the rows."
        )
    return chances
