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
from .fields import OPEN_ENDS, SIDES, Incomplete, typical_variances
from .labels import check_columns, feature_names, input_names, record_columns, row_index
from .measurements import Measurements, labelled
from .units import (
    Units,
    as_strings,
    factor,
    first_known,
    rising_factor,
    scaled,
    scaled_errors,
    to_fitted,
)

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
        """Check that a table or 2-D array has the columns; note their units and typical errors."""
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
        for j, feature in enumerate(features):
            if feature.limits:
                values, variances, sides, *_ = _side_by_side([feature.read(table, self._units[j])])
                (self._limit_var[j],) = typical_variances(values, variances, sides)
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
        typical = self._limit_var / np.square(factors)
        reading = _side_by_side(
            [f.read_completed(table, units[j], typical[j]) for j, f in enumerate(features)]
        )
        errors = self._matrices(table, reading, units) if self._pairs() else reading.variances
        fields = self._fields(table, features, reading.sides, fitted_units)
        # A law that no row turns out to have is left out, for the models that take none.
        is_lazy = is_dask(reading.values)
        has_pairs = any(len(f.errors) == 2 and not f.averages_pairs for f in features)
        if has_pairs and (is_lazy or reading.asymmetry.any()):
            fields = fields._replace(asymmetry=reading.asymmetry)
        has_both = any(len(feature.limits) == 2 for feature in features)
        if has_both and (is_lazy or not np.isnan(reading.least).all()):
            most = np.where(np.isnan(reading.least), np.nan, reading.values)
            ends = Incomplete(least=reading.least, most=most).in_other_units(factors)
            fields = fields._replace(least=ends.least, most=ends.most)
        return labelled(
            scaled(reading.values, factors),
            scaled_errors(errors, factors),
            fields.with_sides_turned(factors < 0),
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

    def _fields(
        self, table: Table, features: list[Feature], sides: Array, units: Units
    ) -> Incomplete:
        """Return the fields beyond values and errors, with the bounds in the given units."""
        found: dict[str, Any] = {}
        codes = features[0].codes
        # Where limit_level has left no limit, the rows serve models that take none.
        if self.limit_level is None or is_dask(sides) or sides.any():
            found = {name: sides == side for name, side in SIDES.items() if getattr(self, name)}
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
                numbers = [np.nan if entry is None else entry for entry in entries]
                positions = self._by_position and name != "log"
                sizes = _entries(table, name, numbers, [""] * len(entries), codes, positions)
                # A blank would turn a count into a value with a normal error. A fit refuses -1.
                found[name] = np.where(np.isnan(sizes) & is_given, -1, sizes)
        return Incomplete(completeness=self.completeness, **found)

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
