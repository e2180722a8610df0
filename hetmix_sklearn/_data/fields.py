"""The fields of `Measurements` beyond values and errors: how each is read, split and checked."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .checks import check_observations, errors_of, find_missing, variances_of
from .containers import Columns, as_numeric, as_text, columns_of, entries_of, is_dask, is_missing
from .labels import column_label, column_labels, lone_label, row_index
from .laws import check_laws
from .shapes import Values
from .units import rising_factor, scaled, units_of

SIDES = {"upper_limit": 1, "lower_limit": -1}
# The side that each word stands for. The blanks include what a missing entry is as text.
_SIGNS = {
    **dict.fromkeys(["<", "<=", "=<", "<<", "<~", "≤", "≦", "⩽", "≲", "≪", "＜"], 1),
    **dict.fromkeys([">", ">=", "=>", ">>", ">~", "≥", "≧", "⩾", "≳", "≫", "＞"], -1),
    **dict.fromkeys(["", "=", "-", "--", "nan", "none", "null", "na", "<na>", "false"], 0),
}
# The most rows that are read to judge a whole table, which bounds the memory for a lazy one.
SAMPLED_ROWS = 50_000


def read_marks(column: Any, name: str, argument: str) -> Array | None:
    """Read booleans or signs as the marks of ``argument``, or return None for numbers.

    Marks are booleans, or else int8: 1 where flagged, 0 where not, and -1 beside a sign of the
    other side.
    """
    entries = column if is_dask(column) else entries_of(column)
    if entries.dtype == bool:
        return entries
    if is_dask(column) or entries.dtype.kind not in "OUST":
        return None

    listed = entries.ravel().tolist()
    words = {e: "" if is_missing(e) else as_text(e).lower() for e in dict.fromkeys(listed)}
    meanings = {word: side * SIDES[argument] for word, side in _SIGNS.items()} | {"true": 1}
    unknown = [entry for entry, word in words.items() if word not in meanings]
    if not unknown:
        marks = [meanings[words[entry]] for entry in listed]
        return np.array(marks, dtype=np.int8).reshape(entries.shape)
    first = unknown[0]
    has_signs = any(map(_SIGNS.get, words.values()))
    if any(map(str.isdigit, words[first])) and not has_signs:
        return None
    row = np.unravel_index(listed.index(first), entries.shape or 1)[0]
    raise ValueError(
        f"{name} is {first!a} in row {row}, but flags of limits are True and False, or '<', "
        f"'>' and blanks. If that marks a limit, use flags == {first!a}; if not, blank it."
    )


def as_flags(marks: dict[str, Any], **titles: str) -> dict[str, Any]:
    """Turn the `read_marks` of both sides into flags. Messages call them by their `titles`.

    Raises if a sign is flagged on neither side, because its limit would pass as a value.
    """
    flags = {}
    for argument, other, sign in zip(SIDES, reversed(SIDES), "><", strict=True):
        own = flags[argument] = marks[argument]
        if own is None or own.dtype != np.int8:
            continue
        if (unread := (own == -1) & (marks[other] != 1)).any():
            raise ValueError(
                f"{titles.get(argument, argument)} is {sign!r} in row {np.argwhere(unread)[0, 0]}, "
                f"which {argument} does not read. Give the same flags as {other} too."
            )
        flags[argument] = own == 1
    return flags


def median(numbers: Array, weight: Any = None) -> float:
    """Return the lower median of the finite numbers (n,) that have weight, or NaN without any."""
    used = np.isfinite(numbers)
    if weight is not None:
        used &= (weight > 0) & (weight < np.inf)
    numbers = numbers[used]
    if not numbers.size:
        return np.nan
    if weight is not None:
        return np.quantile(numbers, 0.5, weights=weight[used], method="inverted_cdf")
    middle = (numbers.size - 1) // 2
    return np.partition(numbers, middle)[middle]  # np.quantile is far slower


def typical_of_detections(numbers: Array, values: Array, sides: Any, weight: Any = None) -> Array:
    """Return each column's median (d,) of `numbers` where it has a value that is no limit, or NaN.

    The `numbers`, such as error variances, broadcast against ``values`` and ``sides`` (n, d).
    ``weight`` is (n,). Any of them may be lazy.
    """
    n, d = values.shape
    if len(numbers) == 1:
        return np.full(d, np.asarray(numbers)[0], dtype=float)
    rows: Any = slice(None)
    if n > SAMPLED_ROWS:
        rows = np.sort(np.random.default_rng(0).integers(n, size=SAMPLED_ROWS))
    detections = without_limits(values[rows], None if sides is None else sides[rows])
    numbers = np.asarray(np.where(np.isnan(detections), np.nan, numbers[rows]), dtype=float)
    weight = None if weight is None else np.asarray(weight[rows], dtype=float)
    return np.array([median(column, weight) for column in numbers.T])


def with_limit_errors(error_var: Array, sides: Any, limit_var: Any) -> Array:
    """Return the errors with ``limit_var`` (d,) for a limit's NaN, and 0 for its covariances."""
    if sides is None or not (is_dask(error_var) or np.isnan(error_var).any()):
        return error_var
    if error_var.ndim == 3:
        limit_var = np.where(np.eye(sides.shape[1], dtype=bool), limit_var, 0)
    return np.where(errors_of(sides != 0, error_var) & np.isnan(error_var), limit_var, error_var)


def without_limits(values: Array, sides: Any) -> Array:
    """Return the values with NaN in the place of limits."""
    return values if sides is None else np.where(sides == 0, values, np.nan)


# How far, as a share of itself, a number can pass its bound when both are rounded to float32.
_SLACK = 2 * float(np.finfo(np.float32).eps)
OPEN_ENDS = (-np.inf, np.inf)
NO_TYPICAL_ERROR = (
    "a limit without an error takes that of its column's detections in the fit, and there were "
    "none. Give it its error, or 0 to make it a hard limit"
)
_LABELS = (
    "a label is the number of a row's component, from 0 on, or NaN where that is not known. For a "
    "pandas column of names, pass column.map({'member': 0, 'field': 1}).astype(float)"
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

    The flags are (n, m), the two bounds (n or 1, m), the projection (n or 1, m, d), the covariates
    (n, p), the labels and ``dof`` (n,), and the other laws (n or 1, m), with NaN where one does not
    apply. ``least`` and ``most`` are the ends of ``between``. Every field before ``completeness``
    is an array, and is indexed, chunked and loaded with the rows.
    """

    upper_limit: Any = None
    lower_limit: Any = None
    low: Any = None
    high: Any = None
    projection: Any = None
    covariates: Any = None
    labels: Any = None
    dof: Any = None
    log: Any = None
    least: Any = None
    most: Any = None
    asymmetry: Any = None
    exposure: Any = None
    trials: Any = None
    completeness: Any = None
    covariate_names: Any = None
    covariate_units: Any = None

    @property
    def bounds(self) -> Any:
        return None if self.low is None else (self.low, self.high)

    @property
    def between(self) -> Any:
        return None if self.least is None else (self.least, self.most)

    def as_limits(self, values: Array) -> tuple[Array, "Incomplete"]:
        """The rows with each measurement between two limits as an upper limit at the higher.

        Elsewhere ``least`` is then -inf. One end alone is a plain limit, and equal ends a value.
        Without ``most``, the rows are taken to be in that form already.
        """
        if self.most is None:
            return values, self
        low, high = (np.broadcast_to(end, values.shape) for end in self.between)
        has_low = low > -np.inf
        has_high = high < np.inf
        applies = has_low | has_high
        values = np.where(has_high, high, np.where(has_low, low, values))
        is_range = has_low & has_high & (low != high)
        return values, self._replace(
            upper_limit=np.where(applies, has_high & (low != high), self.upper_limit == 1),
            lower_limit=np.where(applies, ~has_high, self.lower_limit == 1),
            least=np.where(is_range, low, -np.inf),
            most=np.where(is_range, high, np.inf),
        )

    @property
    def arrays(self) -> tuple[Any, ...]:
        return self[: self._fields.index("completeness")]

    @property
    def given(self) -> list[str]:
        return [name for name in FIELDS if getattr(self, name) is not None]

    def map_arrays(self, function: Callable[[Array], Array]) -> "Incomplete":
        arrays = [None if array is None else function(array) for array in self.arrays]
        return Incomplete(*arrays, *self[len(arrays) :])

    def in_other_units(self, factors: Array) -> "Incomplete":
        """Convert to values that were multiplied by `factors` (m,). Negative ones swap sides."""
        if (factors == 1).all():
            return self
        turned = factors < 0

        def swapped(first: Any, second: Any) -> tuple[Array, Array]:
            return np.where(turned, second, first), np.where(turned, first, second)

        changed: dict[str, Any] = {}
        if turned.any() and self.sides() is not None:
            flags = (False if f is None else f for f in (self.upper_limit, self.lower_limit))
            changed["upper_limit"], changed["lower_limit"] = swapped(*flags)
        if self.bounds:
            changed["low"], changed["high"] = swapped(self.low * factors, self.high * factors)
        if self.between:
            changed["least"], changed["most"] = swapped(self.least * factors, self.most * factors)
        if self.asymmetry is not None:
            changed["asymmetry"] = self.asymmetry * np.sign(factors)
        if self.projection is not None:
            changed["projection"] = self.projection * factors[:, None]
        if self.completeness is not None:
            changed["completeness"] = Composed(self.completeness, (1 / factors).__mul__)
        return self._replace(**changed)

    def sides(self) -> Any:
        """Return 1 for an upper limit, -1 for a lower one and 0 for a value; None without flags."""
        if self.upper_limit is None and self.lower_limit is None:
            return None
        upper = np.int8(1) * (self.upper_limit == 1)  # booleans cannot be subtracted
        return upper - (self.lower_limit == 1)


def in_other_units(
    values: Array, error_var: Any, fields: Incomplete, factors: Array
) -> tuple[Array, Any, Incomplete]:
    """Multiply the values by `factors` (m,) of either sign, and convert any errors and fields."""
    if set(factors.tolist()) == {1}:
        return values, error_var, fields
    if error_var is not None and error_var.ndim == 3:
        error_var = error_var * np.outer(factors, factors)
    elif error_var is not None:
        error_var = scaled(error_var, factors**2)
    return values * factors, error_var, fields.in_other_units(factors)


def read_fields(values: Values, **given: Any) -> dict[str, Any]:
    """Return the attributes of `Measurements` for its keywords of the same names."""
    fields = {
        name: None if field is None else FIELDS[name](field, name, values)
        for name, field in given.items()
    }
    return fields | as_flags(fields)


def _read_flags(flags: Any, name: str, values: Values) -> Array:
    """Return `read_marks` in the shape of the values. Boolean and lazy arrays are held."""
    if is_dask(flags):
        array = as_numeric(flags, name)
    elif columns := columns_of(flags := values.paired(flags, name), name):
        array = np.stack([_marks(column, name) for column in columns.values()], axis=1)
    else:
        array = _marks(flags, name)
    if array.ndim == values.m == 1:
        array = array[:, None]
    if array.shape != (values.n, values.m):
        raise values.wrong_shape(name, array, "It needs True or False for each value.")
    return array


def _marks(flags: Any, name: str) -> Array:
    if isinstance(flags, list | tuple):
        with suppress(ValueError):  # they are signs
            flags = as_numeric(flags, name)  # NumPy would drop the masks of the rows
    if (marks := read_marks(flags, name, name)) is not None:
        return marks
    numbers = np.atleast_1d(as_numeric(flags, name))
    _check_flags(numbers, name, first_row=0)
    return numbers == 1


def _check_flags(flags: Any, name: str, first_row: int) -> None:
    if flags is not None and (bad := (flags != 0) & (flags != 1) & ~np.isnan(flags)).any():
        code = flags[bad][0]
        raise ValueError(
            f"{name} is {code} in row {first_row + bad.nonzero()[0][0]}, but must be True or "
            f"False. If that is a code, pass {name}=flags == {code:g}. If it is the limit itself, "
            "put it in the place of the value."
        )


def _read_bounds(bounds: Any, name: str, values: Values) -> tuple[Array, ...]:
    if not isinstance(bounds, tuple | list) or len(bounds) != 2:
        raise ValueError(
            f"{name} must be a pair (low, high), each a number or one for each feature, as in "
            f"{name}=([0, -np.inf], [10, np.inf]); got {type(bounds).__name__}."
        )
    return tuple(
        _read_bound(bound, f"{name}[{side}]", values, OPEN_ENDS[side])
        for side, bound in enumerate(bounds)
    )


def _read_bound(bound: Any, name: str, values: Values, open_end: float) -> Array:
    _, n, m, units = values
    if isinstance(bound, list | tuple):
        bound = [open_end if end is None else end for end in bound]
    if row_index(bound) is not None and bound.shape == (m,) and m > 1:  # a Series by feature
        bound = bound.to_frame().T
    bound = open_end if bound is None else values.paired(bound, name)
    array = as_numeric(bound, name)
    if array.ndim < 2:
        array = array.reshape((-1, 1) if m == 1 else (1, -1))
    if array.shape[0] not in (1, n) or array.shape[1:] not in ((1,), (m,)):
        remedy = f"Pass a number, ({m},) for one per feature, {n, 1} for one per row, or {n, m}."
        remedy += " Write ±inf where it is open." * bool(np.isinf(open_end))
        raise values.wrong_shape(name, bound, remedy)
    factors = [rising_factor(name, *pair) for pair in zip(units_of(bound, m), units, strict=True)]
    return scaled(np.broadcast_to(array, (len(array), m)), factors)


def _read_per_value(numbers: Any, name: str, values: Values) -> Array:
    """Read pure numbers that broadcast against the values, with NaN for None."""
    if isinstance(numbers, Mapping) and not isinstance(numbers, Columns):
        labels = column_labels(values.source) or [lone_label(values.source), *range(1, values.m)]
        if unknown := numbers.keys() - {*labels, *range(values.m)}:
            raise ValueError(f"{name} has the key {unknown.pop()!r}, which is none of {labels}.")
        by_position = {j: number for j, number in numbers.items() if j not in labels}
        numbers = [numbers.get(label, by_position.get(j)) for j, label in enumerate(labels)]
    if isinstance(numbers, str):
        raise ValueError(f"{name} must hold numbers, such as 10 or np.e, got {numbers!r}.")
    return _read_bound(numbers, name, values._replace(units=[""] * values.m), np.nan)


def _read_dof(dof: Any, name: str, values: Values) -> Array:
    array = values.numbers(dof, name)
    if isinstance(dof, bool):
        raise ValueError(f"dof must hold degrees of freedom, such as a count less 1, got {dof}.")
    if array.shape not in ((), (values.n,), (values.n, 1)):
        raise values.wrong_shape(name, array, f"Pass a number, or ({values.n},) for one per row.")
    return array.reshape(-1)


def _read_completeness(completeness: Any, name: str, values: Values) -> Any:
    if not callable(completeness):
        raise TypeError(
            "completeness must be a function from values (m, d) to their chances (m,) of being "
            "in the sample. If you have only each row's own chance, pass its inverse as "
            "sample_weight."
        )
    return completeness


def _read_projection(projection: Any, name: str, values: Values) -> Array:
    _, n, m, _ = values
    array = values.numbers(projection, name)
    if m == 1 and array.ndim == 2:
        array = array[:, None]
    if array.shape[:-1] not in ((n, m), (1, m)) or not array.size:
        remedy = (
            f"For d true features pass ({n}, {m}, d), or (1, {m}, d) for one matrix that serves "
            "all rows."
        )
        raise values.wrong_shape(name, array, remedy)
    return array


def _read_covariates(covariates: Any, name: str, values: Values) -> Array:
    array = values.numbers(covariates, name)
    if array.ndim == 1:
        array = array[:, None]
    if array.shape[:-1] != (values.n,) or not array.size:
        raise values.wrong_shape(name, array, f"For p covariates pass ({values.n}, p).")
    return array


def _read_labels(labels: Any, name: str, values: Values) -> Array:
    labels = values.aligned(labels, name)
    try:
        array = as_numeric(labels, name)
    except ValueError:
        raise ValueError(f"{name} holds names or categories, but {_LABELS}.") from None
    if array.shape not in ((values.n,), (values.n, 1)):
        raise values.wrong_shape(name, array, f"Pass ({values.n},), with NaN where unknown.")
    return array.reshape(-1)


# The reader of each keyword of `Measurements`. It checks the shape, and leaves lazy arrays unread.
FIELDS: dict[str, Callable[[Any, str, Values], Any]] = {
    "upper_limit": _read_flags,
    "lower_limit": _read_flags,
    "bounds": _read_bounds,
    "completeness": _read_completeness,
    "projection": _read_projection,
    "covariates": _read_covariates,
    "labels": _read_labels,
    "dof": _read_dof,
    "log": _read_per_value,
    "between": _read_bounds,
    "asymmetry": _read_per_value,
    "exposure": _read_per_value,
    "trials": _read_per_value,
}


def checked_errors(
    values: Array,
    error_var: Array,
    fields: Incomplete,
    limit_var: Any,
    names: Any,
    first_row: int = 0,
) -> Array:
    """Check rows in memory, and return their errors with `limit_var` for a limit's blank one."""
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
        """Raise at the first `bad` entry. The `fault` is formatted with its bounds and value."""
        if (bad := bad & present).any():
            i, j = np.argwhere(bad)[0]
            ends = [np.broadcast_to(end, bad.shape)[i, j] for end in fields.bounds or ()]
            raise ValueError(
                f"Row {first_row + i}, column {column_label(names, j)}: "
                + fault.format(*ends, value=values[i, j])
            )

    for name in SIDES:
        _check_flags(getattr(fields, name), name, first_row)
    upper = np.asarray(fields.upper_limit == 1)
    lower = np.asarray(fields.lower_limit == 1)
    refuse(upper & lower, "{value:g} is flagged as both an upper and a lower limit.")
    refuse((upper | lower) & np.isnan(variances_of(error_var)), f"{NO_TYPICAL_ERROR}.")
    if fields.bounds:
        low, high = fields.bounds
        slack = _SLACK * abs(values)
        refuse(~(low < high), "the bounds are ({:g}, {:g}). Low must be below high; ±inf is open.")
        below = np.where(upper, values <= low, (values + slack < low) & ~lower)
        above = np.where(lower, values >= high, (values - slack > high) & ~upper)
        refuse(
            below | above,
            "{value:g} lies outside the bounds ({:g}, {:g}). They state the cut that made the "
            "sample, so drop the rows outside them first.",
        )
    if fields.projection is not None:
        finite = np.isfinite(fields.projection).all(axis=2)
        refuse(~finite, "the projection of {value:g} holds NaN or inf.")
    check_labels(fields.labels, first_row)
    check_laws(values, error_var, fields, refuse)


def check_labels(labels: Any, first_row: int) -> None:
    """Raise for a label (n,) that is neither NaN nor a whole number from -1 on."""
    if labels is not None:
        for row in np.flatnonzero((labels < -1) | (labels == np.inf) | (np.floor(labels) < labels)):
            raise ValueError(f"labels is {labels[row]:g} in row {first_row + row}, but {_LABELS}.")


def chances_of(completeness: Callable[[Array], Any], values: Array) -> Array:
    """Call a user's completeness on values (n, d), and return its checked chances (n,)."""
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
