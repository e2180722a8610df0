"""The one place that gives meaning to the shapes of values and errors."""

from typing import Any

from .._typing import Array
from .labels import align_rows, column_labels, column_order, row_index
from .numeric import as_numeric
from .units import in_units, units_of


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
        raise ValueError(
            f"Found array with dim {values.ndim}, but {name} must have shape "
            "(n_samples, n_features)."
        )
    if 0 in values.shape:
        raise ValueError(
            f"Found array with 0 {'feature' if values.shape[0] else 'sample'}(s) "
            f"(shape={values.shape}) while a minimum of 1 is required."
        )
    return values


def read_errors(errors: Any, name: str, X: Any, shape: tuple[int, ...], power: int = 2) -> Array:
    """Return the errors of `X` with shape (n or 1, d or 1) or (n or 1, d, d).

    `X` is the caller's own object, for its labels and units; `shape` is the (n, d) of its values.
    `power` is 2 for variances and 1 for standard deviations.
    """
    n, d = shape
    features = column_labels(X)
    if _is_indexed_by_feature(errors, X, features):
        as_matrix = ".loc[X.columns, X.columns].to_numpy()[None]"
        raise ValueError(
            f"{name} is indexed by the features of X, not by its rows. To give every row these "
            f"errors, pass {name}{'.to_frame().T' if errors.ndim == 1 else as_matrix}."
        )

    array = as_numeric(align_rows(errors, name, row_index(X)), name)
    if array.shape in ((), (n,)):
        array = array.reshape(-1, 1)
    if array.shape[0] in (1, n) and array.shape[1:] in ((1,), (d,), (d, d)):
        units = units_of(errors)
        if (order := column_order(column_labels(errors), name, features)) is not None:
            array, units = array[:, order], [units[j % len(units)] for j in order]
        return in_units(array, name, units, units_of(X), power)

    problem = f"{name} has shape {array.shape}, and the values have shape {shape}."
    if array.shape == (d,):
        raise ValueError(
            f"{problem} For one error per feature, shared by all rows, pass shape (1, {d}): "
            f"np.asarray({name})[None, :]."
        )
    if array.shape == (d, d):
        raise ValueError(
            f"{problem} For one covariance matrix, shared by all rows, pass shape (1, {d}, {d}): "
            f"np.asarray({name})[None, :, :]."
        )
    raise ValueError(
        f"{problem} Pass a scalar, shape ({n},) for one error per row, ({n}, {d}) or (1, {d}) for "
        f"one per feature, or ({n}, {d}, {d}) or (1, {d}, {d}) for covariance matrices."
    )


def in_feature_order(table: Any, name: str, features: Any, square: bool = False) -> Any:
    """Return a table with a column per feature in the features' order; anything else as it is.

    The rows of a `square` one, such as a covariance matrix, follow their own labels if these name
    the columns, and else stand in the order of the columns.
    """
    labels = column_labels(table)
    if square and (index := row_index(table)) is not None and set(index) == set(labels or ()):
        table = table.loc[labels]
    order = column_order(labels, name, None if features is None else list(features))
    if order is None:
        return table
    array = as_numeric(table, name)[:, order]
    return array[order] if square and len(array) == len(order) else array


def _is_indexed_by_feature(errors: Any, X: Any, features: list[Any] | None) -> bool:
    """Recognise pandas errors of shape (d,) or (d, d), which n = d would let pass as rows."""
    index = row_index(errors)
    if index is None or features is None or not 1 < len(index) == len(features):
        return False
    if index.equals(row_index(X)):
        return False
    return set(index) == set(features) or (errors.ndim == 1 and len(X) != len(index))
