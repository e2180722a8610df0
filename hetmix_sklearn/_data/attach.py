"""The pipeline step that turns a table's columns into `Measurements`."""

from collections.abc import Mapping, Sequence, Set
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._saving import Saved
from .._typing import Array
from .features import check_columns, input_names, record_columns
from .labels import (
    column_labels,
    feature_names,
    frame_library,
    row_index,
    table_column,
)
from .measurements import Measurements
from .numeric import as_numeric, is_dask, refuse_lazy_table
from .shapes import read_values
from .units import in_units, units_of
from .validity import find_missing

Column = str | int
ErrorColumns = Column | Sequence[Column | None] | Mapping[Column, Column | None]


class AttachErrors(Saved, TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Make `Measurements` from the value and error columns of a table.

    As the first step of a pipeline, it lets searches and cross-validation split one table,
    errors included. Strings select columns by name and integers by position. Other columns
    are ignored, and need not be numeric.

    Parameters
    ----------
    values : column or list of columns
        The observed values, one column per feature.
    std : column, list of columns or dict, default=None
        The standard deviation of each feature's error, in the order of `values` or keyed by them.
        None in place of a column marks an exact feature. Give either `std` or `var`.
    var : column, list of columns or dict, default=None
        Like `std`, for columns that hold variances.
    correlation : dict, default=None
        Maps a pair of `values` to the column with the correlation of their errors, as in
        ``{("pmra", "pmdec"): "pmra_pmdec_corr"}``. Other pairs are uncorrelated.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns of the table seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if all are strings.

    Examples
    --------
    >>> from hetmix_sklearn import AttachErrors
    >>> AttachErrors(values=[0], std=[1]).fit_transform([[10.0, 0.5], [12.0, 2.0]]).error_var
    array([[0.25],
           [4.  ]])
    """

    def __init__(
        self,
        values: Column | Sequence[Column],
        *,
        std: ErrorColumns | None = None,
        var: ErrorColumns | None = None,
        correlation: Mapping[tuple[Column, Column], Column] | None = None,
    ) -> None:
        self.values = values
        self.std = std
        self.var = var
        self.correlation = correlation

    def fit(self, X: Any, y: Any = None) -> Self:
        """Check that the table has the columns.

        Parameters
        ----------
        X : table or array-like of shape (n_samples, n_columns)
            A pandas, polars, pyarrow or astropy table, a structured array, or a numeric array.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted step.
        """
        table = _Table(X)
        for column in self._used_columns():
            table.position(column)
        record_columns(self, table.width, table.names)
        return self

    def transform(self, X: Any) -> Measurements:
        """Read the values and their errors.

        Parameters
        ----------
        X : table or array-like of shape (n_samples, n_columns)
            If all columns are selected by name, only those have to be present.

        Returns
        -------
        Measurements of shape (n_samples, len(values))
            Named after the value columns.
        """
        check_is_fitted(self)
        table = _Table(X)
        if not all(isinstance(column, str) for column in self._used_columns()):
            check_columns(self, table.width, table.names)

        value_columns, error_columns = self._paired_columns()
        values = table.read(value_columns)
        power = 1 if self.var is None else 2
        errors = np.hstack(
            [
                np.zeros_like(values[:, :1]) if error is None else table.errors(error, value, power)
                for value, error in zip(value_columns, error_columns, strict=True)
            ]
        )
        observed = ~find_missing(values, errors)
        _require(
            (errors >= 0) | ~observed,
            error_columns,
            "an error of at least 0 (or inf, to treat the value as missing)",
        )

        if self.correlation:
            std = errors if self.var is None else np.sign(errors) * np.sqrt(abs(errors))
            result = Measurements.from_std(values, std, self._correlations(table, observed))
        else:
            result = (Measurements.from_std if self.var is None else Measurements)(values, errors)
        if table.names is not None:
            result.feature_names = table.names[[table.position(c) for c in value_columns]]
        result.index, result._library = row_index(X), frame_library(X)
        return result

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the value columns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of all the table's columns; by default those seen in `fit`.

        Returns
        -------
        ndarray of shape (len(values),)
            The names of the features of the output.
        """
        names = input_names(self, input_features)
        columns = self._paired_columns()[0]
        return np.array([c if isinstance(c, str) else names[c] for c in columns], dtype=object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Accept a pipeline's output setting; the output is `Measurements` regardless.

        Parameters
        ----------
        transform : str, default=None
            Ignored, because a data frame has no place for the errors.

        Returns
        -------
        self
            Unchanged.
        """
        return self

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = []
        return tags

    def __getstate__(self) -> dict[str, Any]:
        # skops stores dicts as JSON, whose keys cannot be pairs.
        pairs = None if self.correlation is None else list(self.correlation.items())
        return {**super().__getstate__(), "correlation": pairs}

    def __setstate__(self, state: dict[str, Any]) -> None:
        pairs = state["correlation"]
        super().__setstate__({**state, "correlation": None if pairs is None else dict(pairs)})

    def _paired_columns(self) -> tuple[list[Any], list[Any]]:
        """Return the value columns and the error column of each."""
        if (self.std is None) == (self.var is None):
            raise ValueError(
                "Give either std (standard deviations) or var (variances), as in "
                "AttachErrors(values=['a', 'b'], std=['a_error', 'b_error'])."
            )
        name, errors = ("std", self.std) if self.var is None else ("var", self.var)
        if isinstance(self.values, Set | Mapping) or isinstance(errors, Set):
            raise ValueError(f"values and {name} are paired in order, so they must be lists.")
        values = _as_list(self.values)
        if isinstance(errors, Mapping):
            if errors.keys() != set(values):
                raise ValueError(f"The keys of {name} must be values={values}, got {list(errors)}.")
            errors = [errors[value] for value in values]
        errors = _as_list(errors)
        if 0 in errors and all(isinstance(value, str) for value in values):
            raise ValueError(
                f"{name}={errors} holds 0 beside named values. Write None for an exact feature, or "
                "the name of the first column."
            )
        if not values or None in values or len(values) != len(errors):
            raise ValueError(
                f"values must list at least one column, and {name} one column for each (None for "
                f"an exact feature); got values={values} and {name}={errors}."
            )
        return values, errors

    def _correlated_pairs(self) -> dict[tuple[int, int], Column]:
        """Return the correlation column of each pair j < k of features that has one."""
        values = self._paired_columns()[0]
        pairs = {}
        for pair, column in (self.correlation or {}).items():
            members = _as_list(pair)
            features = sorted({values.index(member) for member in members if member in values})
            if not len(members) == len(features) == 2 or tuple(features) in pairs:
                raise ValueError(
                    f"Each key of correlation must be a pair of two of values={values}, and name "
                    f"that pair only once; got {pair!r}."
                )
            pairs[features[0], features[1]] = column
        return pairs

    def _used_columns(self) -> list[Column]:
        values, errors = self._paired_columns()
        columns = [*values, *errors, *self._correlated_pairs().values()]
        return [column for column in columns if column is not None]

    def _correlations(self, table: "_Table", observed: Array) -> Array:
        """Return the correlation matrices, (n, d, d)."""
        d = observed.shape[1]
        zeros = np.zeros_like(observed[:, 0], dtype=np.float64)
        entries = [[zeros + 1 if j == k else zeros for k in range(d)] for j in range(d)]
        for (j, k), column in self._correlated_pairs().items():
            correlation = table.read([column])
            needed = observed[:, [j]] & observed[:, [k]]
            _require((abs(correlation) <= 1) | ~needed, [column], "a correlation from -1 to 1")
            entries[j][k] = entries[k][j] = correlation[:, 0]
        # Stacking, unlike assignment, keeps Dask arrays lazy.
        return np.stack([np.stack(row, axis=1) for row in entries], axis=1)


class _Table:
    """Columns by name or position, converted only when they are read."""

    def __init__(self, X: Any) -> None:
        if isinstance(X, Measurements):
            raise TypeError("X already holds its errors. Remove the AttachErrors step.")
        refuse_lazy_table(X, "X")
        self.labels = column_labels(X)
        self.names = feature_names(self.labels)
        self.data = read_values(X, "X", with_errors=False) if self.labels is None else X
        self.width = self.data.shape[1] if self.labels is None else len(self.labels)

    def position(self, column: Any) -> int:
        if isinstance(column, Integral) and -self.width <= int(column) < self.width:
            return int(column) % self.width
        if self.labels is None or not isinstance(column, str):
            raise ValueError(
                f"X has {self.width} feature(s), and none is column {column!r}. Select columns "
                "by position, or by name from a table with named columns."
            )
        if self.labels.count(column) != 1:
            raise ValueError(
                f"X must have exactly one column {column!r}, but its columns are {self.labels}."
            )
        return self.labels.index(column)

    def read(self, columns: list[Column]) -> Array:
        """Return the columns as floats, (n, len(columns))."""
        arrays = [
            as_numeric(table_column(self.data, self.position(column)), f"X column {column!r}")
            for column in columns
        ]
        return np.stack(arrays, axis=1).astype(np.float64, copy=False)

    def errors(self, column: Column, of: Column, power: int) -> Array:
        """Return a column (n, 1) in the unit of the column `of`, raised to `power`."""
        if power == 1 and self.position(column) == self.position(of):
            raise ValueError(
                f"std gives column {column!r} as the error of {of!r}, which is the same column. "
                "Name the column that holds the errors, or None for an exact feature."
            )
        own, wanted = (units_of(table_column(self.data, self.position(c))) for c in (column, of))
        return in_units(self.read([column]), f"X column {column!r}", own, wanted, power)


def _as_list(columns: Any) -> list[Any]:
    return list(columns) if np.iterable(columns) and not isinstance(columns, str) else [columns]


def _require(valid: Array, columns: list[Column], expected: str) -> None:
    """Name the table's own column, which the estimator's later check no longer knows."""
    if not is_dask(valid) and not valid.all():
        row, position = np.argwhere(~valid)[0]
        raise ValueError(
            f"X column {columns[position]!r}, row {row}: an observed value needs {expected}."
        )
