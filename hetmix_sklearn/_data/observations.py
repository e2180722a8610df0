"""Read the X, the errors and the other per-row arguments that an estimator's method was given."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .checks import variances_of
from .containers import as_numeric, columns_of, entries_of, is_categorical, is_dask, is_missing
from .fields import SAMPLED_ROWS, Incomplete, checked_errors, in_other_units, typical_of_detections
from .labels import align_rows, column_labels, feature_names, row_index
from .measurements import Measurements, incomplete_of
from .shapes import Values, read_errors, read_values
from .units import Units, first_known, to_fitted, units_of


class Observations(NamedTuple):
    """The attributes of `Measurements`, with `error_var` None if no errors were given.

    Shapes have been checked, but not the numbers, which may be in a memory map or a Dask array.
    `limit_var` holds the variances (d,) that a fit keeps for limits without an error.
    """

    values: Array
    error_var: Array | None
    units: Units
    feature_names: Array | None
    row_labels: Any
    incomplete: Incomplete = Incomplete()
    limit_var: Any = np.nan

    @property
    def n_true(self) -> int:
        """The number of true features."""
        projection = self.incomplete.projection
        return self.values.shape[1] if projection is None else projection.shape[2]

    @property
    def true_names(self) -> Array | None:
        return self.feature_names if self.incomplete.projection is None else None

    @property
    def errors(self) -> Array:
        """The `error_var`, or one 0 for all values if none was given."""
        return np.zeros((1, 1)) if self.error_var is None else self.error_var

    def with_limit_var(self, fitted: Any, weight: Any = None) -> "Observations":
        """Set `limit_var` to what a fit has kept, or if that is None to what these rows show."""
        if fitted is None:
            variances = variances_of(self.errors)
            fitted = typical_of_detections(variances, self.values, self.incomplete.sides(), weight)
        # Behind a projection, new rows may have other columns than the fit had.
        are_same = np.shape(fitted) in ((), self.values.shape[1:])
        return self._replace(limit_var=fitted if are_same else np.nan)

    def in_memory(self) -> tuple[Array, Array, Incomplete]:
        """Return the checked values, errors and other fields, as NumPy arrays."""
        values, fields = self.incomplete.map_arrays(np.asarray).as_limits(np.asarray(self.values))
        errors = np.asarray(self.errors)
        errors = checked_errors(values, errors, fields, self.limit_var, self.feature_names)
        return values, errors, fields


def read_observations(X: Any, sample_error_var: Any, fitted: Units | None = None) -> Observations:
    """Bring X and its errors to standard shapes, and to the `fitted` units if there are any."""
    has_errors = sample_error_var is not None
    is_measured = isinstance(X, Measurements)
    if is_measured and has_errors:
        raise ValueError(
            "X is a Measurements object, which already holds its errors, and "
            "sample_error_var was given too. Leave sample_error_var out."
        )
    values = read_values(X.values if is_measured else X, "X", with_errors=has_errors)
    n, d = values.shape
    if fitted is None or len(fitted) != d:  # the caller refuses another number of features
        fitted = [None] * d
    if is_measured:
        units = first_known(X._units or fitted, fitted)
        names = X.feature_names
        errors = X.error_var
        fields = incomplete_of(X)
    else:
        units = first_known(units_of(X, d), fitted)
        names = feature_names(column_labels(X))
        errors = None
        fields = Incomplete()
    if has_errors:
        errors = read_errors(sample_error_var, "sample_error_var", Values(X, n, d, units))
    factors, units = to_fitted(units, fitted, names)
    values, errors, fields = in_other_units(values, errors, fields, factors)
    return Observations(values, errors, units, names, row_index(X), fields)


def read_row_vector(data: Any, name: str, rows: Observations) -> Any:
    """Return a numeric argument with shape (n,), paired with `rows` by their labels, or None.

    A scalar is broadcast (read-only), and lazy arrays stay lazy. Values are not checked.
    """
    if data is None:
        return None
    array = as_numeric(align_rows(data, name, rows.row_labels), name)
    if array.ndim == 0:
        return np.broadcast_to(np.asarray(array), len(rows.values))
    return _one_per_row(array, name, len(rows.values))


def read_groups(groups: Any, rows: Observations) -> Array:
    """Return codes 0, 1, ... of shape (n,) for labels of any hashable type, in sorted order."""
    return read_labels(groups, "groups", rows)[1]


def read_labels(groups: Any, name: str, rows: Observations) -> tuple[Array, Array]:
    """Return the distinct labels in sorted order, and the place (n,) of each row's among them."""
    groups = align_rows(groups, name, rows.row_labels)
    if (columns := columns_of(groups, name)) and len(columns) == 1:
        (groups,) = columns.values()
    if isinstance(groups, list | tuple) and not any(isinstance(label, list) for label in groups):
        # np.asarray would unpack tuples, and merge 1 with "1".
        groups = np.fromiter(groups, dtype=object)
    labels = _one_per_row(entries_of(groups), name, len(rows.values))

    are_objects = labels.dtype == object
    missing = np.array([is_missing(label) for label in labels]) if are_objects else labels != labels
    if missing.any():
        raise ValueError(
            f"{name} has no label in row {np.argmax(missing)}. Give a row that belongs to no "
            "group a label of its own."
        )
    if not are_objects:
        return np.unique(labels, return_inverse=True)
    try:
        distinct = sorted(set(labels))
    except TypeError:  # labels of mixed types have no order of their own
        distinct = sorted(set(labels), key=repr)
    codes = {label: code for code, label in enumerate(distinct)}
    places = np.array([codes[label] for label in labels], dtype=np.intp)
    return np.fromiter(distinct, dtype=object), places


def _one_per_row(array: Array, name: str, n: int) -> Array:
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} has shape {array.shape}, but X has {n} rows. Pass one entry per row, "
            f"with shape ({n},)."
        )
    return array if array.ndim == 1 else array[:, 0]


def refuse_errors_as_y(y: Any, observations: Observations, warn: bool = False) -> None:
    """Raise if the ignored argument y looks like the errors, as in ``fit(X, Xerr)``.

    That is a scalar, a number per entry of X, a matrix per row, or non-negative numbers that
    are not all whole. Whole numbers may be labels, so at most they get a warning.
    """
    if y is None or observations.error_var is not None or is_categorical(y):
        return
    try:
        numbers = y if is_dask(y) else as_numeric(np.asarray(y), "y")
    except (TypeError, ValueError):
        return  # labels need not be numbers
    message = (
        f"The second argument, y, is ignored, but it looks like errors (shape {numbers.shape}). "
        "Pass error variances by keyword, as in fit(X, sample_error_var=Xerr), or as "
        "fit(Measurements(X, Xerr)). If it is not the errors, leave it out."
    )
    d = observations.values.shape[1]
    if numbers.ndim not in (1, 2) or (d > 1 and numbers.shape[1:] == (d,)):
        raise ValueError(message)
    head = np.asarray(numbers[:SAMPLED_ROWS])
    distinct = np.unique(head[np.isfinite(head)])
    if distinct.size == 0 or distinct[0] < 0:
        return
    if (distinct % 1).any():
        raise ValueError(message)
    # Classes are counted from about 0 with few gaps. As floats, they start at 0 or are few.
    are_counted = distinct[0] <= 2 and distinct[-1] < 2 * len(distinct)
    if head.dtype.kind == "f":
        are_counted &= 0 in distinct or distinct[-1] < 8
    if warn and not are_counted:
        warnings.warn(message, stacklevel=2)
