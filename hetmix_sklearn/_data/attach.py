"""The pipeline step that turns a table's columns into `Measurements`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._saving import Saved
from .._typing import Array
from .attached_columns import (
    Column,
    Feature,
    Reading,
    Table,
    as_list,
    features_of,
    refuse_crossed_names,
)
from .checks import ROUNDING, find_missing
from .containers import as_numeric, frame_library, is_dask, unit_of
from .fields import OPEN_ENDS, SIDES, Incomplete, in_other_units, typical_of_detections
from .labels import check_columns, feature_names, input_names, record_columns, row_index
from .measurements import Measurements, labelled
from .units import Units, as_strings, factor, first_known, rising_factor, to_fitted

Pairs = Mapping[tuple[Column, Column], Column]
_PAIRED = ("correlation", "covariance")


class BaseAttachErrors(Saved, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """The methods of `hetmix_sklearn.AttachErrors`."""

    values: Column | Sequence[Column]
    std: Any
    var: Any
    limit_level: Any
    bounds: Any
    projection: Any
    completeness: Any
    covariates: Any
    labels: Any
    dof: Any
    # True in a step that was fitted by a release which took two errors for their mean.
    _averages_pairs = False

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check that a table or 2-D array has the columns; note units and typical detections."""
        self._averages_pairs = False
        table = Table(X)
        features = features_of(self)
        for column in self._used_columns(features):
            table[column]  # raises if there is none
        if not isinstance(self.std if self.var is None else self.var, Mapping):
            refuse_crossed_names(features)
        record_columns(self, len(table.labels), feature_names(table.labels))
        self._units = as_strings([table[feature.column].unit for feature in features])
        self._limit_var = np.full(len(features), np.nan)
        self._middle = np.full(len(features), np.nan)
        for j, feature in enumerate(features):
            if feature.limits:
                values, variances, sides, *_ = _side_by_side([feature.read(table, self._units[j])])
                (self._limit_var[j],) = typical_of_detections(variances, values, sides)
                (self._middle[j],) = typical_of_detections(values, values, sides)
        return self

    def transform(self, X: Any) -> Measurements:
        """Return `Measurements`, named after the value columns and in the units seen in `fit`.

        If all columns are selected by name, X needs only those.
        """
        check_is_fitted(self)
        table = Table(X)
        features = features_of(self)
        if not all(isinstance(column, str) for column in self._used_columns(features)):
            check_columns(self, len(table.labels), feature_names(table.labels))
        columns = as_list(self.values)
        units = first_known([table[column].unit for column in columns], self._units)
        factors, fitted_units = to_fitted(units, self._units or units, columns)
        detections = zip(units, self._limit_var / factors**2, self._middle / factors, strict=True)
        reading = _side_by_side(
            [f.read_completed(table, *each) for f, each in zip(features, detections, strict=True)]
        )
        errors = self._matrices(table, reading, units) if self._pairs() else reading.variances
        fields = self._limits_and_asymmetry(features, reading)
        values, errors, fields = in_other_units(reading.values, errors, fields, factors)
        return labelled(
            values,
            errors,
            fields._replace(**self._other_fields(table, features, fitted_units)),
            feature_names=feature_names([table[column].label for column in columns]),
            index=row_index(X),
            _units=fitted_units,
            _library=frame_library(X),
        )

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

    @property
    def _by_position(self) -> bool:
        """Whether the values are selected by position, so that whole numbers select columns."""
        return all(isinstance(column, Integral) for column in as_list(self.values))

    @property
    def _dof_column(self) -> Any:
        """The column that ``dof`` selects, or None if it is a number."""
        is_position = self._by_position and isinstance(self.dof, Integral)
        return self.dof if is_position or isinstance(self.dof, str) else None

    def _used_columns(self, features: list[Feature]) -> list[Column]:
        of_features = [column for feature in features for column in feature.used_columns]
        of_rows = [
            c for c in (*as_list(self.covariates), self.labels, self._dof_column) if c is not None
        ]
        return of_features + of_rows + [column for _, column in self._pairs().values()]

    def _limits_and_asymmetry(self, features: list[Feature], reading: Reading) -> Incomplete:
        """Return the fields that were read with the values, and so are in their units.

        A law that no row turns out to have is left out, for the models that take none. So are
        the limits if ``limit_level`` has left none.
        """
        found: dict[str, Any] = {}
        is_lazy = is_dask(reading.values)
        if self.limit_level is None or is_lazy or reading.sides.any():
            found = {n: reading.sides == side for n, side in SIDES.items() if getattr(self, n)}
        has_pairs = any(len(f.errors) == 2 and not f.averages_pairs for f in features)
        if has_pairs and (is_lazy or reading.asymmetry.any()):
            found["asymmetry"] = reading.asymmetry
        has_both = any(len(feature.limits) == 2 for feature in features)
        if has_both and (is_lazy or not np.isnan(reading.least).all()):
            found["least"] = reading.least
            found["most"] = np.where(np.isnan(reading.least), np.nan, reading.values)
        return Incomplete(**found)

    def _other_fields(self, table: Table, features: list[Feature], units: Units) -> dict[str, Any]:
        """Return the fields that have columns or numbers of their own, with bounds in `units`."""
        found = {"completeness": self.completeness}
        codes = features[0].codes
        if self.bounds:
            for side, name in enumerate(["low", "high"]):
                ends = [feature.bounds[side] for feature in features]
                ends = [OPEN_ENDS[side] if end is None else end for end in ends]
                found[name] = _entries(table, "bounds", ends, units)
        if self.projection is not None:
            entries = [entry for feature in features for entry in feature.projection]
            flat = _entries(table, "projection", entries, units=[None] * len(entries))
            found["projection"] = flat.reshape(len(flat), len(features), -1)
        if self.covariates is not None:
            columns = [table[column] for column in as_list(self.covariates)]
            found["covariates"] = np.stack([column.numbers(codes) for column in columns], axis=1)
            found["covariate_names"] = feature_names([column.label for column in columns])
            found["covariate_units"] = as_strings([column.unit for column in columns])
        # New rows, whose components are to be found, may well lack the column.
        if self.labels is not None and (
            self.labels in table.labels or not isinstance(self.labels, str)
        ):
            found["labels"] = table[self.labels].numbers(codes)
        found["dof"] = self.dof if self._dof_column is None else table[self.dof].numbers(codes)
        for name in "log", "exposure", "trials":
            entries = [getattr(feature, name) for feature in features]
            is_given = np.array([entry is not None for entry in entries])
            if is_given.any():
                positions = self._by_position and name != "log"
                sizes = _entries(table, name, entries, [""] * len(entries), codes, positions)
                # A blank would turn a count into a value with a normal error. A fit refuses -1.
                found[name] = np.where(np.isnan(sizes) & is_given, -1, sizes)
        return found

    @np.errstate(invalid="ignore")
    def _matrices(self, table: Table, reading: Reading, units: Units) -> Array:
        """Return the covariance matrices, (n, d, d). A limit's blank covariances are 0."""
        d = len(units)
        values, variances, _, limited, *_ = (part.T for part in reading)
        stds = np.sqrt(abs(variances))
        missing = find_missing(values, variances)
        zeros = np.zeros_like(values[0])
        entries = [[variances[j] if j == k else zeros for k in range(d)] for j in range(d)]
        for (j, k), (argument, name) in self._pairs().items():
            column = table[name]
            entry = column.numbers()
            most = stds[j] * stds[k]
            entry = np.where(np.isnan(entry) & ((most == 0) | limited[j] | limited[k]), 0, entry)
            expected = "a correlation from -1 to 1"
            if argument == "correlation":
                valid = abs(entry) <= 1
                entry = entry * most
            else:
                entry = entry * column.factor(factor, units[j], units[k])
                valid = (abs(entry) <= most * (1 + ROUNDING)) | np.isnan(most)
                expected = f"a covariance that makes {expected}"
            column.require(valid | missing[j] | missing[k], expected)
            entries[j][k] = entries[k][j] = entry
        # Stacking, unlike assignment, keeps Dask arrays lazy.
        return np.stack([np.stack(row, axis=1) for row in entries], axis=1)


def _side_by_side(readings: list[Reading]) -> Reading:
    return Reading._make(np.stack(parts, axis=1) for parts in zip(*readings, strict=True))


def _entries(
    table: Table,
    name: str,
    entries: list[Any],
    units: Units,
    codes: Any = None,
    positions: bool = False,
) -> Array:
    """Return numbers and columns in the given units: (n, k), or (1, k) without a column.

    With ``positions`` an integer selects a column. The ``codes`` in a column become NaN.
    """
    read = []
    for entry, unit in zip(entries, units, strict=True):
        if isinstance(entry, str) or (positions and isinstance(entry, Integral)):
            read.append(table[entry].numbers(codes) * table[entry].factor(rising_factor, unit))
        elif np.ndim(entry):
            raise ValueError(f"{name} must hold numbers or the names of columns, got {entry!r}.")
        else:
            number = float(as_numeric(entry, name))
            read.append(np.array([number * rising_factor(name, unit_of(entry), unit)]))
    return np.stack(np.broadcast_arrays(*read), axis=1)
