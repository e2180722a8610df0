"""Read the X and the errors that an estimator's method was given."""

from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .features import check_columns
from .labels import column_labels, feature_names
from .measurements import Measurements
from .numeric import as_numeric
from .shapes import read_errors, read_values

# Enough of y to tell labels from variances, without reading the whole of a lazy array.
_ROWS_OF_Y_TO_READ = 10_000


class Observations(NamedTuple):
    """Rows whose shapes have been checked, but not their values.

    Attributes
    ----------
    values : array of shape (n, d)
        Of any integer or float dtype; possibly a memory map or a Dask array.
    error_var : array of shape (n or 1, d or 1) or (n or 1, d, d), or None
        None when no errors were given.
    feature_names : ndarray of shape (d,) or None
        The column names, if all are strings.
    """

    values: Array
    error_var: Array | None
    feature_names: Array | None


def read_observations(X: Any, sample_error_var: Any) -> Observations:
    """Bring X and its errors, given as `Measurements` or by keyword, to standard shapes."""
    if isinstance(X, Measurements):
        if sample_error_var is not None:
            raise ValueError(
                "X is a Measurements object, which already holds its errors, and "
                "sample_error_var was given too. Leave sample_error_var out."
            )
        read_values(X.values, "X", with_errors=True)  # indexing may have left no rows
        return Observations(X.values, X.error_var, X.feature_names)
    values = read_values(X, "X", with_errors=sample_error_var is not None)
    names = feature_names(column_labels(X))
    if sample_error_var is None:
        return Observations(values, None, names)
    error_var = read_errors(sample_error_var, "sample_error_var", X, values.shape)
    return Observations(values, error_var, names)


def check_features(estimator: Any, observations: Observations) -> None:
    """Compare the number and names of the features with those that `estimator` was fitted on."""
    n_features = observations.values.shape[1]
    check_columns(estimator, n_features, observations.feature_names)


def refuse_errors_as_y(y: Any, observations: Observations) -> None:
    """Raise if the ignored argument y looks like the errors, as in ``fit(X, Xerr)``.

    That is a scalar, a number per entry of X, a matrix per row, or non-negative numbers that
    are not all whole. One whole number per row cannot be told from a label, and passes.
    """
    if y is None or observations.error_var is not None:
        return
    try:
        numbers = as_numeric(y, "y")
    except (TypeError, ValueError):
        return  # labels need not be numbers
    n_features = observations.values.shape[1]
    if numbers.ndim == 1 or (numbers.ndim == 2 and not 1 < numbers.shape[1] == n_features):
        head = np.asarray(numbers[:_ROWS_OF_Y_TO_READ])
        if (head < 0).any() or not (head > np.floor(head)).any():
            return
    raise ValueError(
        f"The second argument, y, is ignored, but it looks like errors (shape {numbers.shape}). "
        "Pass error variances by keyword, as in fit(X, sample_error_var=Xerr), or as "
        "fit(Measurements(X, Xerr)). If it is not the errors, leave it out."
    )
