"""The one place that gives meaning to the shapes of values and errors."""

from typing import Any

import numpy as np

from .._typing import Array
from .labels import align_rows, column_labels, column_order, refuse_crossed_levels, row_index
from .numeric import as_numeric
from .tables import Columns, columns_of
from .units import Units, factor, scaled, units_of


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


def read_errors(errors: Any, name: str, X: Any, n: int, units: Units, power: int = 2) -> Array:
    """Return the errors of the n rows of `X` with shape (n or 1, d or 1) or (n or 1, d, d).

    `X` is the caller's own object, for its labels, and `units` are those of its d features.
    `power` is 2 for variances and 1 for standard deviations.
    """
    d = len(units)
    features = column_labels(X)
    if _is_indexed_by_feature(errors, X, features):
        as_matrix = ".loc[X.columns, X.columns].to_numpy()[None]"
        raise ValueError(
            f"{name} is indexed by the features of X, not by its rows. To give every row these "
            f"errors, pass {name}{'.to_frame().T' if errors.ndim == 1 else as_matrix}."
        )

    refuse_crossed_levels(getattr(errors, "columns", None), getattr(X, "columns", None), name)
    array = as_numeric(align_rows(errors, name, row_index(X)), name)
    if array.shape in ((), (n,)):
        array = array.reshape(-1, 1)
    if array.shape[0] in (1, n) and array.shape[1:] in ((1,), (d,), (d, d)):
        own = units_of(errors, d)
        if (order := column_order(column_labels(errors), name, features)) is not None:
            array = array[:, order]
            own = [own[j] for j in order]
        return scaled(array, [abs(factor(name, own[j], *[units[j]] * power)) for j in range(d)])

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
    raise wrong_shape(name, array, (n, d), remedy)


def wrong_shape(name: str, data: Any, shape: tuple[int, int], remedy: str) -> ValueError:
    """Return the error for an argument that does not fit the `shape` of the values."""
    return ValueError(
        f"{name} has shape {np.shape(data)}, and the values have shape {shape}. {remedy}"
    )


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


def _is_indexed_by_feature(errors: Any, X: Any, features: list[Any] | None) -> bool:
    """Recognise pandas errors of shape (d,) or (d, d), which n = d would let pass as rows."""
    index = row_index(errors)
    if index is None or features is None or not 1 < len(index) == len(features):
        return False
    if index.equals(row_index(X)):
        return False
    return set(index) == set(features) or (errors.ndim == 1 and len(X) != len(index))
