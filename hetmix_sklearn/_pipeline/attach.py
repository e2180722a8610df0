"""The pipeline step that turns a table's columns into `Measurements`."""

from collections.abc import Mapping, Sequence, Set
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._input.features import check_columns, input_names, record_columns
from .._input.incomplete import NO_TYPICAL_ERROR
from .._input.labels import feature_names, named_after, row_index, stems
from .._input.limits import typical_variances
from .._input.numeric import as_numeric, is_dask
from .._input.tables import Columns, frame_library
from .._input.units import (
    Units,
    as_strings,
    factor,
    first_known,
    ratio_factor,
    scaled,
    scaled_errors,
    to_fitted,
)
from .._input.validity import find_missing
from .._saving import Saved
from .._typing import Array
from .attached_fields import FieldColumns, Limits
from .columns import Column, as_list, column_unit, label_of, numbers_in, read_table, require
from .measurements import Measurements, labelled

Pairs = Mapping[tuple[Column, Column], Column]
_PAIRED = ("correlation", "covariance")


class _Feature(NamedTuple):
    """A value column, its error columns (none, one, or below and above), and their convention."""

    column: Column
    errors: list[Column]
    n_sigma: float
    relative: bool | str
    limit_level: float | None


class BaseAttachErrors(Saved, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The methods of `hetmix_sklearn.AttachErrors`."""

    values: Column | Sequence[Column]
    std: Any
    var: Any
    correlation: Pairs | None
    covariance: Pairs | None
    missing: float | Sequence[float] | None
    n_sigma: Any
    relative: Any
    upper_limit: Any
    lower_limit: Any
    limit_level: Any
    completeness: Any

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check that a table or 2-D array has the columns; note their units and typical errors."""
        table = read_table(X)
        features = self._features()
        for column in self._used_columns():
            label_of(table, column)
        if not isinstance(self.std if self.var is None else self.var, Mapping):
            _refuse_crossed_names(features)
        record_columns(self, len(table), feature_names(list(table)))
        self._units = as_strings([column_unit(table, feature.column) for feature in features])
        fields = FieldColumns.of(self)
        self._limit_var = np.full(len(features), np.nan)
        for j, feature in enumerate(features):
            if feature.column in fields.upper_limit or feature.column in fields.lower_limit:
                limits, variances = self._read(table, fields, feature, self._units[j])
                columns = (a[:, None] for a in (limits.values, variances, limits.sides))
                (self._limit_var[j],) = typical_variances(*columns)
        return self

    def transform(self, X: Any) -> Measurements:
        """Return `Measurements`, named after the value columns and in the units seen in `fit`.

        If all columns are selected by name, X needs only those.
        """
        check_is_fitted(self)
        table = read_table(X)
        features = self._features()
        columns = as_list(self.values)
        if not all(isinstance(column, str) for column in self._used_columns()):
            check_columns(self, len(table), feature_names(list(table)))
        units = first_known([column_unit(table, column) for column in columns], self._units)
        fields = FieldColumns.of(self)
        factors, fitted_units = to_fitted(units, self._units or units, columns)
        read = [
            _with_errors(feature, *self._read(table, fields, feature, unit), typical)
            for feature, unit, typical in zip(
                features, units, self._limit_var / np.square(factors), strict=True
            )
        ]
        limits = [each for each, _, _ in read]
        values = np.stack([each.values for each in limits], axis=1)
        errors = np.stack([variances for _, variances, _ in read], axis=1)
        if self._pairs():
            errors = self._matrices(table, values, errors, units, [each for _, _, each in read])
        incomplete = fields.read(table, columns, limits, fitted_units)
        incomplete = incomplete.with_sides_turned(factors < 0)
        incomplete = incomplete._replace(completeness=self.completeness)
        sides = incomplete.sides()
        if self.limit_level is not None and not (is_dask(sides) or np.any(sides)):
            incomplete = incomplete._replace(upper_limit=None, lower_limit=None)
        values = scaled(values, factors)
        errors = scaled_errors(errors, factors)
        names = feature_names([label_of(table, column) for column in columns])
        labels = names, row_index(X), fitted_units, frame_library(X)
        return labelled(values, errors, incomplete, *labels)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the value columns, given those of all columns if `fit` saw none."""
        names = input_names(self, input_features)
        columns = as_list(self.values)
        return np.array([c if isinstance(c, str) else names[c] for c in columns], dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Ignore a pipeline's output setting, because a data frame has no place for the errors."""
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # skops stores dicts as JSON, whose keys cannot be pairs.
        state = super().__getstate__()
        return state | {k: list(state[k].items()) for k in _PAIRED if state[k] is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        dicts = {k: dict(state[k]) for k in _PAIRED if state.get(k) is not None}
        super().__setstate__(state | dicts)

    def _features(self) -> list[_Feature]:
        """Return the checked parameters, feature by feature."""
        if (self.std is None) == (self.var is None):
            raise ValueError(
                "Give either std (standard deviations) or var (variances), as in "
                "AttachErrors(values=['a', 'b'], std=['a_error', 'b_error'])."
            )
        name, given = ("std", self.std) if self.var is None else ("var", self.var)
        if isinstance(self.values, Set | Mapping) or isinstance(given, Set):
            raise ValueError(f"values and {name} are paired in order, so they must be lists.")
        values = as_list(self.values)
        if isinstance(given, Mapping) and given.keys() != set(values):
            raise ValueError(f"The keys of {name} must be values={values}, got {list(given)}.")
        listed = [given[v] for v in values] if isinstance(given, Mapping) else as_list(given)
        if len(values) == 1 and isinstance(given, tuple) and len(given) == 2:
            listed = [given]
        errors = [[] if entry is None else as_list(entry) for entry in listed]
        if any(0 in columns for columns in errors) and all(isinstance(v, str) for v in values):
            raise ValueError(
                f"{name}={listed} holds 0 beside named values. Write None for an exact feature, or "
                "the name of the first column."
            )
        too_many = any(len(columns) > (2 if name == "std" else 1) for columns in errors)
        if not values or None in values or len(values) != len(errors) or too_many:
            raise ValueError(
                f"values must list at least one column, and {name} one column for each (None for "
                f"an exact feature; in std, a pair for errors below and above); got "
                f"values={values} and {name}={listed}."
            )
        n_sigma = _for_each(values, "n_sigma", self.n_sigma, 1)
        relative = _for_each(values, "relative", self.relative, False)
        if not all(isinstance(n, Real) and 0 < float(n) < np.inf for n in n_sigma):
            raise ValueError(f"n_sigma must hold positive numbers, got {self.n_sigma!r}.")
        if not all(setting in (False, True, "percent") for setting in relative):
            raise ValueError(f"relative must hold False, True or 'percent', got {self.relative!r}.")
        if isinstance(self.missing, Mapping):
            raise ValueError(
                f"missing lists codes for all columns, as in [-99]; got {self.missing}."
            )
        if name == "var" and (any(relative) or set(n_sigma) != {1}):
            raise ValueError("n_sigma and relative describe std columns, and do not apply to var.")
        return list(map(_Feature, values, errors, n_sigma, relative, self._limit_levels(values)))

    def _limit_levels(self, values: list[Column]) -> list[Any]:
        levels = _for_each(values, "limit_level", self.limit_level, None)
        given = {v: level for v, level in zip(values, levels, strict=True) if level is not None}
        if not all(isinstance(level, Real) and 0.5 < float(level) < 1 for level in given.values()):
            raise ValueError(
                "limit_level must hold one-sided levels between 0.5 and 1, such as 0.95, or "
                f"scipy.stats.norm.cdf(3) for 3-sigma limits; got {self.limit_level!r}."
            )
        fields = FieldColumns.of(self)
        if given and given.keys().isdisjoint([*fields.upper_limit, *fields.lower_limit]):
            raise ValueError(
                "limit_level needs limits. Say which they are, as in "
                f"upper_limit={{{next(iter(given))!r}: 'flags'}}."
            )
        return levels

    def _pairs(self) -> dict[tuple[int, int], tuple[str, Column]]:
        """Return the argument and the column for each pair j < k of correlated features."""
        values = as_list(self.values)
        pairs = {}
        for argument in _PAIRED:
            for pair, column in (getattr(self, argument) or {}).items():
                members = as_list(pair)
                features = sorted({values.index(member) for member in members if member in values})
                if not len(members) == len(features) == 2 or tuple(features) in pairs:
                    raise ValueError(
                        f"Each key of {argument} must be a pair of two of values={values}, named "
                        f"only once in correlation and covariance; got {pair!r}."
                    )
                pairs[features[0], features[1]] = argument, column
        return pairs

    def _used_columns(self) -> list[Column]:
        columns = [c for feature in self._features() for c in (feature.column, *feature.errors)]
        columns += [column for _, column in self._pairs().values()]
        return [*columns, *FieldColumns.of(self).used()]

    @np.errstate(invalid="ignore", over="ignore")  # in the errors of missing values
    def _read(
        self, table: Columns, fields: FieldColumns, feature: _Feature, unit: Any
    ) -> tuple[Limits, Array]:
        """Return one feature's values, NaN where a code marks them, and variances (n,).

        The variance of a limit is NaN if its error is blank.
        """
        codes = as_numeric([] if self.missing is None else as_list(self.missing), "missing")
        codes = np.r_[codes, codes.astype(np.float32)]  # as a float32 column holds them
        values = numbers_in(table, feature.column)
        values = np.where(np.isin(values, codes), np.nan, values)
        limits = fields.limits(table, feature.column, values, codes, unit)
        values = limits.values
        limited = limits.sides != 0
        coded = np.zeros_like(limited)
        error = np.zeros_like(values)
        for column in feature.errors:
            if self.var is None and label_of(table, column) == label_of(table, feature.column):
                raise ValueError(
                    f"std gives column {column!r} as the error of {feature.column!r}, which is the "
                    "same column. Name the column of the errors, or None for an exact feature."
                )
            side = numbers_in(table, column)
            name = f"X column {column!r}"
            own = column_unit(table, column)
            is_code = np.isin(side, codes[codes != 0])
            blank = limited & (np.isnan(side) | is_code)
            coded |= ~limited & (is_code | (np.isnan(side) & np.isnan(codes).any()))
            side = np.where(blank, np.nan, side)
            is_valid = (side >= 0) | ((side < 0) & (len(feature.errors) == 2))
            require(
                is_valid | blank | coded | np.isnan(values),
                column,
                "an error of at least 0. To treat it as missing, name what stands in the error's "
                "place, as in missing=[-99], or missing=[np.nan] for a blank",
            )
            if feature.relative:
                one = "%" if feature.relative == "percent" else ""
                share = side * ratio_factor(name, own, one) / (100 if one else 1)
                side = np.where(np.isinf(share), share, share * abs(values))
            else:
                side = side * abs(factor(name, own, *[unit] * (1 if self.var is None else 2)))
            error = error + (abs(side) / 2 if len(feature.errors) == 2 else side) / feature.n_sigma
        # Keeping the sign lets the fit refuse a negative error in a lazy array.
        variances = error * abs(error) if self.var is None else error
        return limits._replace(values=np.where(coded, np.nan, values)), variances

    @np.errstate(invalid="ignore")
    def _matrices(
        self, table: Columns, values: Array, variances: Array, units: Units, limited: list[Array]
    ) -> Array:
        """Return the covariance matrices, (n, d, d). A limit's blank covariances are 0."""
        d = len(units)
        stds = np.sqrt(abs(variances))
        missing = find_missing(values, variances)
        zeros = np.zeros_like(values[:, 0])
        entries = [[variances[:, j] if j == k else zeros for k in range(d)] for j in range(d)]
        for (j, k), (argument, column) in self._pairs().items():
            entry = numbers_in(table, column)
            most = stds[:, j] * stds[:, k]
            entry = np.where(np.isnan(entry) & ((most == 0) | limited[j] | limited[k]), 0, entry)
            if argument == "correlation":
                valid = abs(entry) <= 1
                entry = entry * most
            else:
                own = column_unit(table, column)
                entry = entry * factor(f"X column {column!r}", own, units[j], units[k])
                valid = (abs(entry) <= most * (1 + 1e-6)) | np.isnan(most)
            expected = (
                "a covariance that makes " * (argument == "covariance")
                + "a correlation from -1 to 1"
            )
            require(valid | missing[:, j] | missing[:, k], column, expected)
            entries[j][k] = entries[k][j] = entry
        # Stacking, unlike assignment, keeps Dask arrays lazy.
        return np.stack([np.stack(row, axis=1) for row in entries], axis=1)


@np.errstate(invalid="ignore", divide="ignore")
def _with_errors(
    feature: _Feature, limits: Limits, variances: Array, typical: float
) -> tuple[Limits, Array, Array]:
    """Give limits without an error the ``typical`` variance, and undo a ``limit_level``.

    Returns the values with the limits that remain, the variances, and which rows came as limits.
    """
    limited = limits.sides != 0
    blank = limited & np.isnan(variances)
    variances = np.where(blank, typical, variances)
    if feature.limit_level is None:
        return limits, variances, limited
    unknown = limited & np.isnan(variances)
    require(~unknown, feature.column, f"an error: {NO_TYPICAL_ERROR}", "limit_level")
    # The limit is w ± z s, for the measurement w and its error s. A hard limit shows no w.
    recovered = limited & (variances > 0) & (variances < np.inf)
    margin = np.where(recovered, limits.sides * ndtri(feature.limit_level) * np.sqrt(variances), 0)
    if feature.relative:
        # The error is a share of w, and was read as that share of the limit.
        ratio = np.where(recovered & ~blank, limits.values / (limits.values + margin), 1)
        possible = (ratio > 0) & (ratio < np.inf)
        require(
            possible,
            feature.column,
            "a smaller relative error to follow from a measurement",
            "a limit",
        )
        margin = margin * ratio
        variances = variances * ratio**2
    upper = limits.upper_limit & ~recovered
    lower = limits.lower_limit & ~recovered
    return Limits(limits.values - margin, upper, lower), variances, limited


def _for_each(values: list[Column], name: str, setting: Any, default: Any) -> list[Any]:
    """Return a setting for each of `values`, from one for all, a list, or a dict for some."""
    if isinstance(setting, Mapping) and setting.keys() <= set(values):
        return [setting.get(value, default) for value in values]
    if isinstance(setting, str) or not np.iterable(setting):
        return [setting] * len(values)
    if isinstance(setting, Mapping | Set) or len(as_list(setting)) != len(values):
        raise ValueError(f"{name} must be one setting, or one for each of {values}; got {setting}.")
    return list(setting)


def _refuse_crossed_names(features: list[_Feature]) -> None:
    """Raise if an error column is named after another feature, whose own errors are not."""
    values = [feature.column for feature in features if isinstance(feature.column, str)]
    uses = [(f.column, error, named_after(error, values)) for f in features for error in f.errors]
    errors = [error for _, error, _ in uses if isinstance(error, str)]
    if len(uses) == len(values) == len(errors) > 1 and sorted(stems(errors)) == sorted(
        stems(values)
    ):
        owner = dict(zip(stems(values), values, strict=True))  # as in psfMag_g and psfMagErr_g
        uses = [(v, e, [owner[s]]) for (v, e, _), s in zip(uses, stems(errors), strict=True)]
    served = {value for value, _, _ in uses} - {v for v, _, owners in uses if v not in owners}
    for value, error, owners in uses:
        if owners and value not in owners and served.isdisjoint(owners):
            raise ValueError(
                f"Column {error!r} is given as the error of {value!r}, but is named after "
                f"{owners[0]!r}. List the errors in the order of values. If this is meant, say so "
                f"with a dict: {{{value!r}: {error!r}, ...}}."
            )
