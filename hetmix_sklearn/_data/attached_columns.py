"""The features of `AttachErrors`: their checked parameters, and the reading of their columns."""

import warnings
from collections.abc import Callable, Mapping, Set
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from .._typing import Array
from .containers import as_numeric, columns_of, is_dask, unit_of
from .fields import NO_TYPICAL_ERROR, SIDES, as_flags, read_marks
from .labels import named_after, position_of, row_index, stems
from .measurements import Measurements
from .shapes import read_values
from .units import factor, ratio_factor, rising_factor

Column = str | int
# The errors by which a measurement must stand out to be a detection by any convention.
_CLEAR_DETECTION = 5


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
        if (position := position_of(column, self.labels)) is None:
            raise ValueError(
                f"X has {len(self.labels)} feature(s), and none is column {column!r}. Select "
                "columns by position, or by name from "
                f"{[label for label in self.labels if isinstance(label, str)]}."
            )
        label = self.labels[position]
        entries = self.columns[label]
        return TableColumn(label, f"X column {column!r}", entries, unit_of(entries))


def as_list(columns: Any) -> list[Any]:
    return list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]


class Reading(NamedTuple):
    """The numbers of one feature (n,), or of all (n, d). A limit stands in its value's place.

    ``sides`` is 1 for an upper limit, -1 for a lower one and 0 for a value. ``came_as_limit`` also
    flags the values that a ``limit_level`` has recovered. ``least`` is the lower of two limits, and
    ``asymmetry`` as in `Measurements`.
    """

    values: Array
    variances: Array
    sides: Array
    came_as_limit: Array
    least: Array
    asymmetry: Array


class Feature(NamedTuple):
    """A value column, and what the parameters of `AttachErrors` say about it.

    ``errors`` holds no column, one, or those below and above. ``power`` is 1 if they hold standard
    deviations and 2 if variances. ``codes`` are the numbers that mark an entry as missing.
    """

    column: Column
    errors: list[Column]
    n_sigma: float
    relative: bool | str
    upper_limit: Column | None
    lower_limit: Column | None
    limit_level: float | None
    bounds: Any
    projection: list[Any]
    log: float | None
    exposure: Any
    trials: Any
    power: int
    codes: Array
    averages_pairs: bool

    @property
    def limits(self) -> dict[str, Column]:
        """The columns of limits, by the name of their parameter."""
        return {name: column for name in SIDES if (column := getattr(self, name)) is not None}

    @property
    def used_columns(self) -> list[Column]:
        entries = (*self.bounds, *self.projection, self.exposure, self.trials)
        named = [entry for entry in entries if isinstance(entry, str)]
        return [self.column, *self.errors, *self.limits.values(), *named]

    @np.errstate(invalid="ignore", over="ignore")  # in the errors of missing values
    def read(self, table: Table, unit: Any) -> Reading:
        """Read the values, NaN where missing, and their variances, NaN for a limit's blank."""
        values, sides, least = self._values_and_sides(table, unit)
        limited = sides != 0
        lacks_error = np.zeros_like(limited)
        is_count = self.exposure is not None or self.trials is not None
        error = np.zeros_like(values) + is_count
        parts = []
        for name in self.errors:
            column = table[name]
            if self.power == 1 and column.label == table[self.column].label:
                raise ValueError(
                    f"std gives column {name!r} as the error of {self.column!r}, which is the "
                    "same column. Name the column of the errors, or None for an exact feature."
                )
            part = column.numbers()
            is_code = np.isin(part, self.codes[self.codes != 0])
            blank = limited & (np.isnan(part) | is_code)
            lacks_error |= ~limited & (is_code | (np.isnan(part) & np.isnan(self.codes).any()))
            part = np.where(blank, np.nan, part)
            if len(self.errors) == 2:  # the errors below and above, of either sign
                part = abs(part) / 2
            column.require(
                (part >= 0) | blank | lacks_error | np.isnan(values),
                "an error of at least 0. To treat it as missing, name what stands in the error's "
                "place, as in missing=[-99], or missing=[np.nan] for a blank",
            )
            if self.relative:
                percent = "%" if self.relative == "percent" else ""
                share = part * column.factor(ratio_factor, percent) / (100 if percent else 1)
                part = np.where(np.isinf(share), share, share * abs(values))
            else:
                part = part * abs(column.factor(factor, *[unit] * self.power))
            parts.append(part / self.n_sigma)
            error = error + parts[-1]
        asymmetry = np.zeros_like(values)
        if len(parts) == 2 and not self.averages_pairs:
            asymmetry = np.where(limited, 0, np.nan_to_num((parts[1] - parts[0]) / error))
            # Nearer the peak than n_sigma, the same curve is less lopsided.
            narrower = np.sqrt(1 - asymmetry**2 * (1 - 1 / self.n_sigma**2))
            asymmetry = asymmetry / narrower / self.n_sigma
            error = error * narrower
        # Keeping the sign lets the fit refuse a negative error in a lazy array.
        variances = error * abs(error) if self.power == 1 else error
        values = np.where(lacks_error, np.nan, values)
        return Reading(values, variances, sides, limited, least, asymmetry)

    def _values_and_sides(self, table: Table, unit: Any) -> tuple[Array, Array, Array]:
        """Read limits: booleans or signs flag values, and numbers fill in for missing ones."""
        values = table[self.column].numbers(self.codes)
        lacking = np.isnan(values)
        marks = dict.fromkeys(SIDES, np.zeros_like(lacking))
        titles = {}
        numbers = dict.fromkeys(SIDES, values * np.nan)
        for argument, name in self.limits.items():
            column = table[name]
            titles[argument] = column.title
            if (flags := read_marks(column.entries, column.title, argument)) is not None:
                expected = "the limit in its place if it is flagged as one"
                column.require(~((flags == 1) & lacking), expected, "a value")
            else:
                limits = column.numbers(self.codes)
                flags = ~np.isnan(limits)
                self._refuse_numbers_beside_values(argument, column.entries, flags & ~lacking)
                numbers[argument] = limits * column.factor(rising_factor, unit)
                values = np.where(flags & np.isnan(values), numbers[argument], values)
            marks[argument] = flags
        least = np.where(np.isnan(numbers["upper_limit"]), np.nan, numbers["lower_limit"])
        upper, lower = as_flags(marks, **titles).values()
        lower = lower & ~(least <= values)
        table[self.column].require(
            ~(upper & lower),
            "one side, but is both an upper and a lower limit, or has the lower above the upper",
            "it",
        )
        return values, upper.astype(np.int8) - lower, least

    def _refuse_numbers_beside_values(self, argument: str, entries: Any, beside: Array) -> None:
        """Raise for flags such as -1 and 0, which as limits would be ignored without a word."""
        rows = np.flatnonzero(np.asarray(beside))
        if not rows.size:
            return
        name = self.limits[argument]
        found = np.asarray(entries)[rows].tolist()
        code = next(filter(float, found), 1)
        lacking = f"table[{self.column!r}].isna()"
        if listed := np.unique(self.codes[np.isfinite(self.codes)]).tolist():
            lacking += f" | table[{self.column!r}].isin({listed})"
        raise ValueError(
            f"{argument} names column {name!r}, which holds the number {found[0]} beside a value "
            f"in row {rows[0]}. If it flags limits, make it boolean with the code of a limit, as "
            f"in table[{name!r}] = table[{name!r}] == {code!r}. If it holds the limits themselves, "
            f"blank it beside the values: table[{name!r}].where({lacking})."
        )

    @np.errstate(invalid="ignore", divide="ignore")
    def read_completed(self, table: Table, unit: Any, typical: float, middle: float) -> Reading:
        """Read, give limits without an error the ``typical`` variance, and undo a limit_level.

        ``typical`` and ``middle`` are the median variance and value of the fit's detections.
        """
        reading = self.read(table, unit)
        values, variances, sides, limited, least, _ = reading
        blank = limited & np.isnan(variances)
        variances = np.where(blank, typical, variances)
        if self.limit_level is None:
            return reading._replace(variances=variances)
        require = table[self.column].require
        require(~(blank & np.isnan(typical)), f"an error: {NO_TYPICAL_ERROR}", "limit_level")
        # The limit is w ± z s, for the measurement w and its error s. A hard limit shows no w.
        recovered = limited & (variances > 0) & (variances < np.inf) & np.isnan(least)
        margin = np.where(recovered, sides * ndtri(self.limit_level) * np.sqrt(variances), 0)
        beyond = sides * (values - margin - middle) > _CLEAR_DETECTION * np.sqrt(typical)
        self._warn_of_weak_limits(table, blank & recovered & beyond)
        ratio: Any = 1
        if self.relative:
            # The error is a share of w, and was read as that share of the limit.
            ratio = np.where(recovered & ~blank, values / (values + margin), 1)
            expected = "a smaller relative error to follow from a measurement"
            require((ratio > 0) & (ratio < np.inf), expected, "a limit")
        return reading._replace(
            values=values - margin * ratio, variances=variances * ratio**2, sides=sides * ~recovered
        )

    def _warn_of_weak_limits(self, table: Table, is_weak: Array) -> None:
        """Warn of limits that with the typical error would have been published as detections.

        Such a limit is weak because its own error is large, and so it shows no measurement.
        """
        rows = np.flatnonzero(np.asarray(is_weak))
        if not rows.size:
            return
        column = table[self.column]
        index = row_index(column.entries)  # Unlike positions, labels hold in the folds of a search.
        labels = rows if index is None else index[rows].unique()
        warnings.warn(
            f"{column.title}, row {rows[0]}: this limit has no error, and is too weak to have had "
            "the typical one, with which limit_level makes it a precise value far beyond most "
            "detections. Give such limits their errors, or keep them as hard limits with an error "
            f"of 0: table = table.fillna(pandas.DataFrame(0, {labels.tolist()}, {self.errors})).",
            stacklevel=2,
        )


def features_of(step: Any) -> list[Feature]:
    """Check the parameters of an `AttachErrors`, and return them feature by feature."""
    values, errors = _values_and_errors(step)
    if isinstance(step.missing, Mapping):
        raise ValueError(f"missing lists codes for all columns, as in [-99]; got {step.missing}.")
    codes = as_numeric([] if step.missing is None else as_list(step.missing), "missing")
    codes = np.r_[codes, codes.astype(np.float32)]  # as a float32 column holds them
    settings: dict[str, Any] = {
        "column": values,
        "errors": errors,
        "n_sigma": _for_each(step, "n_sigma", default=1),
        "relative": _for_each(step, "relative", default=False),
        "upper_limit": _for_each(step, "upper_limit", example="'flags'"),
        "lower_limit": _for_each(step, "lower_limit", example="'flags'"),
        "limit_level": _for_each(step, "limit_level"),
        "bounds": _for_each(step, "bounds", example="(0, None)", default=(None, None)),
        "projection": _projection(step, values),
        "log": _for_each(step, "log"),
        "exposure": _for_each(step, "exposure", example="'hours'"),
        "trials": _for_each(step, "trials", example="'total'"),
        "averages_pairs": [step._averages_pairs] * len(values),
    }
    power = 1 if step.var is None else 2
    features = [
        Feature(**{name: each[j] for name, each in settings.items()}, power=power, codes=codes)
        for j in range(len(values))
    ]
    for feature in features:
        _check_settings(feature, step)
    levelled = [feature for feature in features if feature.limit_level is not None]
    if levelled and not any(feature.limits for feature in levelled):
        raise ValueError(
            "limit_level needs limits. Say which they are, as in "
            f"upper_limit={{{levelled[0].column!r}: 'flags'}}."
        )
    return features


def _values_and_errors(step: Any) -> tuple[list[Column], list[list[Column]]]:
    """Return the value columns, and the error columns of each."""
    counts = [*as_list(step.exposure), *as_list(step.trials)]
    if step.std is None and step.var is None and all(v in counts for v in as_list(step.values)):
        return as_list(step.values), [[]] * len(as_list(step.values))
    if (step.std is None) == (step.var is None):
        raise ValueError(
            "Give either std (standard deviations) or var (variances), as in "
            "AttachErrors(values=['a', 'b'], std=['a_error', 'b_error'])."
        )
    name = "std" if step.var is None else "var"
    given = getattr(step, name)
    if isinstance(step.values, Set | Mapping) or isinstance(given, Set):
        raise ValueError(f"values and {name} are paired in order, so they must be lists.")
    values = as_list(step.values)
    listed = as_list(given)
    if isinstance(given, Mapping):
        if given.keys() != set(values):
            raise ValueError(f"The keys of {name} must be values={values}, got {listed}.")
        listed = [given[value] for value in values]
    elif len(values) == 1 and isinstance(given, tuple) and len(given) == 2:
        listed = [given]
    errors = [[] if entry is None else as_list(entry) for entry in listed]
    if any(0 in columns for columns in errors) and all(isinstance(v, str) for v in values):
        raise ValueError(
            f"{name}={listed} holds 0 beside named values. Write None for an exact feature, or "
            "the name of the first column."
        )
    most = 2 if name == "std" else 1
    if not values or None in values or len(values) != len(errors) or max(map(len, errors)) > most:
        raise ValueError(
            f"values must list at least one column, and {name} one column for each (None for "
            f"an exact feature; in std, a pair for errors below and above); got "
            f"values={values} and {name}={listed}."
        )
    return values, errors


def _for_each(step: Any, name: str, default: Any = None, example: str = "") -> list[Any]:
    """Return a parameter for each feature, from one for all, a list, or a dict for some.

    A parameter with an `example` of a dict's entry must be such a dict, or None.
    """
    values = as_list(step.values)
    setting = getattr(step, name)
    if example and setting is None:
        setting = {}
    if isinstance(setting, Mapping) and setting.keys() <= set(values):
        return [setting.get(value, default) for value in values]
    if example:
        raise ValueError(
            f"{name} must be a dict with keys among values={values}, as in "
            f"{{{values[0]!r}: {example}}}; got {setting!r}."
        )
    if isinstance(setting, str) or not np.iterable(setting):
        return [setting] * len(values)
    if isinstance(setting, Mapping | Set) or len(as_list(setting)) != len(values):
        raise ValueError(f"{name} must be one setting, or one for each of {values}; got {setting}.")
    return list(setting)


def _projection(step: Any, values: list[Column]) -> list[list[Any]]:
    if step.projection is None:
        return [[]] * len(values)
    matrix = list(map(as_list, as_list(step.projection)))
    if len(matrix) != len(values) or len(set(map(len, matrix))) > 1:
        raise ValueError(
            f"projection must hold a list for each of values={values}, with a column or a "
            f"number for each true feature; got {step.projection!r}."
        )
    return matrix


def _check_settings(feature: Feature, step: Any) -> None:
    if not _is_between(feature.n_sigma, 0, np.inf):
        raise ValueError(f"n_sigma must hold positive numbers, got {step.n_sigma!r}.")
    if feature.relative not in (False, True, "percent"):
        raise ValueError(f"relative must hold False, True or 'percent', got {step.relative!r}.")
    if feature.power == 2 and (feature.relative or feature.n_sigma != 1):
        raise ValueError("n_sigma and relative describe std columns, and do not apply to var.")
    if feature.limit_level is not None and not _is_between(feature.limit_level, 0.5, 1):
        raise ValueError(
            "limit_level must hold one-sided levels between 0.5 and 1, such as 0.95, or "
            f"scipy.stats.norm.cdf(3) for 3-sigma limits; got {step.limit_level!r}."
        )
    if feature.log is not None and not _is_between(feature.log, 1, np.inf):
        raise ValueError(f"log must hold bases above 1, such as 10 or np.e; got {step.log!r}.")
    if feature.errors and (feature.exposure is not None or feature.trials is not None):
        raise ValueError(f"{feature.column!r} holds counts, so give None as its std or var.")
    if len(as_list(feature.bounds)) != 2:
        raise ValueError(f"Each of bounds must be a pair (low, high), got {step.bounds!r}.")


def _is_between(number: Any, low: float, high: float) -> bool:
    return isinstance(number, Real) and low < float(number) < high


def refuse_crossed_names(features: list[Feature]) -> None:
    """Raise if an error column is named after another feature, whose own errors are not."""
    values = [feature.column for feature in features if isinstance(feature.column, str)]
    uses = [(feature.column, error) for feature in features for error in feature.errors]
    errors = [error for _, error in uses if isinstance(error, str)]
    owners = {error: named_after(error, values) for _, error in uses}
    is_one_each = len(uses) == len(values) == len(errors) > 1
    if is_one_each and sorted(stems(errors)) == sorted(stems(values)):
        by_stem = dict(zip(stems(values), values, strict=True))  # as in psfMag_g and psfMagErr_g
        owners = {error: [by_stem[s]] for error, s in zip(errors, stems(errors), strict=True)}
    misnamed = [(value, error) for value, error in uses if value not in owners[error]]
    served = dict(uses).keys() - dict(misnamed)
    for value, error in misnamed:
        if owners[error] and served.isdisjoint(owners[error]):
            raise ValueError(
                f"Column {error!r} is given as the error of {value!r}, but is named after "
                f"{owners[error][0]!r}. List the errors in the order of values. If this is meant, "
                f"say so with a dict: {{{value!r}: {error!r}, ...}}."
            )
