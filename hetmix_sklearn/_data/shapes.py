"""The one place that gives meaning to the shapes of values and errors."""

from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .containers import Columns, as_numeric, columns_of
from .labels import align_rows, column_labels, column_order, refuse_crossed_levels, row_index
from .units import Units, factor, scaled, units_of


class Values(NamedTuple):
    """The values (n, m) that other arguments describe: the caller's own object, and its units."""

    source: Any
    n: int
    m: int
    units: Units

    def aligned(self, data: Any, name: str) -> Any:
        """Order the rows of `data` as those of the values, by their labels."""
        return align_rows(data, name, row_index(self.source))

    def numbers(self, data: Any, name: str) -> Array:
        """Return `data` as numbers, with its rows in the order of those of the values."""
        return as_numeric(self.aligned(data, name), name)

    def paired(self, data: Any, name: str) -> Any:
        """Order the rows and the columns of `data` as those of the values, by their labels."""
        return in_feature_order(self.aligned(data, name), name, column_labels(self.source))

    def wrong_shape(self, name: str, data: Any, remedy: str) -> ValueError:
        """Return the error for an argument whose shape does not suit the values."""
        return ValueError(
            f"{name} has shape {np.shape(data)}, and the values have shape {self.n, self.m}. "
            + remedy
        )


def read_values(X: Any, name: str, *, with_errors: bool) -> Array:
    """Return `X` as a numeric array of shape (n, d). With errors, (n,) is one feature."""
    values = as_numeric(X, name)
    if values.ndim == 1 and with_errors:
        values = values[:, None]
    if values.ndim < 2:
        raise ValueError(
            f"Expected 2D array, got {'1D' if values.ndim else 'scalar'} array instead. Reshape "
            f"your data with {name}.reshape(-1, 1) if it has a single feature, or with "
            f"{name}.reshape(1, -1) if it is a single sample."
        )
    if values.ndim > 2:
        raise ValueError(f"Found array with dim {values.ndim}, but {name} must be 2D.")
    if 0 in values.shape:
        raise ValueError(
            f"Found array with 0 {'feature' if values.shape[0] else 'sample'}(s) "
            f"(shape={values.shape}) while a minimum of 1 is required."
        )
    return values


def read_errors(errors: Any, name: str, values: Values, power: int = 2) -> Array:
    """Return errors in the values' units, with shape (n or 1, d or 1) or (n or 1, d, d).

    `power` is 2 for variances and 1 for standard deviations.
    """
    X, n, d, units = values
    _refuse_index_of_features(errors, name, X)
    refuse_crossed_levels(getattr(errors, "columns", None), getattr(X, "columns", None), name)
    errors = values.paired(errors, name)
    array = as_numeric(errors, name)
    if array.shape in ((), (n,)):
        array = array.reshape(-1, 1)
    if array.shape[0] in (1, n) and array.shape[1:] in ((1,), (d,), (d, d)):
        pairs = zip(units_of(errors, d), units, strict=True)
        return scaled(array, [abs(factor(name, own, *[unit] * power)) for own, unit in pairs])

    remedies: dict[tuple[int, ...], str] = {
        (d,): f"For one error per feature, shared by all rows, pass shape (1, {d}): "
        f"np.asarray({name})[None, :].",
        (d, d): f"For one covariance matrix, shared by all rows, pass shape {1, d, d}: "
        f"np.asarray({name})[None, :, :].",
    }
    remedy = remedies.get(array.shape) or (
        f"Pass a scalar, shape ({n},) for one error per row, {n, d} or (1, {d}) for one per "
        f"feature, or {n, d, d} or {1, d, d} for covariance matrices."
    )
    raise values.wrong_shape(name, array, remedy)


def in_feature_order(table: Any, name: str, features: Any, square: bool = False) -> Any:
    """Return a table with a column per feature in the features' order; anything else as it is.

    The rows of a `square` one, such as a covariance matrix, follow their own labels if these name
    the columns, and else stand in the order of the columns.
    """
    if (columns := columns_of(table, name)) is None:
        return table
    if square and (index := row_index(table)) is not None and set(index) == set(columns):
        table = table.loc[list(columns)]
    order = column_order(list(columns), name, None if features is None else list(features))
    if order is None:
        return table
    if square and len(table) == len(order):
        return as_numeric(table, name)[np.ix_(order, order)]
    return Columns(list(columns.items())[j] for j in order)


def _refuse_index_of_features(errors: Any, name: str, X: Any) -> None:
    """Raise for pandas errors of shape (d,) or (d, d), which n = d would let pass as rows."""
    index = row_index(errors)
    if index is None or index.equals(row_index(X)):
        return
    features = column_labels(X) or ()
    if not 1 < len(index) == len(features):
        return
    is_series = errors.ndim == 1
    if set(index) == set(features) or (is_series and len(X) != len(index)):
        as_row = ".to_frame().T" if is_series else ".loc[X.columns, X.columns].to_numpy()[None]"
        raise ValueError(
            f"{name} is indexed by the features of X, not by its rows. To give every row these "
            f"errors, pass {name}{as_row}."
        )
