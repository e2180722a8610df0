"""Check that values are finite and that errors are variances or covariances."""

import numpy as np

from .._typing import Array

# Per feature and relative to the row's own variances: about ten float32 roundings.
_TOLERANCE = 1e-6
# Matrix entries per block, so that the elimination stays in the processor's cache.
_BLOCK_ENTRIES = 2**16
_MIN_BLOCK_ROWS = 256


def check_observations(values: Array, error_var: Array | None, first_row: int = 0) -> None:
    """Raise a ValueError that names the first row with an invalid value or error.

    A feature is missing where its value is NaN or its variance is +inf. Its other entries are
    then ignored. Zero variances and singular covariances are valid.

    Parameters
    ----------
    values : ndarray of shape (n, d)
        One chunk of rows, in memory.
    error_var : ndarray of shape (n or 1, d or 1) or (n or 1, d, d), or None
        The errors of those rows.
    first_row : int, default=0
        The position of the chunk in the whole data, for messages.
    """
    if error_var is None:
        error_var = np.zeros((1, 1))
    suspect = _invalid_errors(error_var)
    infinite = np.isinf(values)
    if infinite.any():
        suspect = suspect | infinite.any(axis=1)
    if not suspect.any():
        return

    # Errors that are valid as a whole are valid for any subset of features, so only the
    # suspect rows need their missing features blanked out and a second look.
    n, d = values.shape
    error_var = np.broadcast_to(error_var, (n, d, d)[: error_var.ndim])
    suspect_rows = np.flatnonzero(np.broadcast_to(suspect, n))
    step = _block_rows(d)
    for start in range(0, len(suspect_rows), step):
        rows = suspect_rows[start : start + step]
        block_values, block_errors = _blank_missing(values[rows], error_var[rows])
        invalid = _invalid_errors(block_errors) | np.isinf(block_values).any(axis=1)
        if invalid.any():
            i = np.argmax(invalid)
            raise ValueError(_describe(block_values[i], block_errors[i], first_row + rows[i]))


def variances_of(error_var: Array) -> Array:
    """Return the variances, (n or 1, d or 1), of independent errors or covariance matrices."""
    return error_var if error_var.ndim == 2 else np.diagonal(error_var, axis1=1, axis2=2)


def find_missing(values: Array, error_var: Array) -> Array:
    """Flag the entries (n, d) whose value is NaN or whose variance is +inf."""
    return np.isnan(values) | (variances_of(error_var) == np.inf)


def covariance_fault(matrix: Array) -> str | None:
    """Return what a finite matrix (d, d) with no negative variance fails to be, if anything."""
    if not _are_symmetric(matrix[:, :, None], np.sqrt(np.diagonal(matrix))[:, None])[0]:
        return "symmetric"
    return None if _are_covariances(matrix[None])[0] else "positive semi-definite"


def _block_rows(n_features: int) -> int:
    return max(_MIN_BLOCK_ROWS, _BLOCK_ENTRIES // n_features**2)


def _blank_missing(values: Array, error_var: Array) -> tuple[Array, Array]:
    """Set the value and the error entries of every missing feature to 0."""
    missing = find_missing(values, error_var)
    ignored = missing if error_var.ndim == 2 else missing[:, :, None] | missing[:, None, :]
    return np.where(missing, 0, values), np.where(ignored, 0, error_var)


def _invalid_errors(error_var: Array) -> Array:
    """Flag the rows whose errors are invalid as they stand; shape (n or 1,)."""
    if error_var.ndim == 2:
        valid = error_var >= 0
        return np.zeros(1, dtype=bool) if valid.all() else ~np.all(valid, axis=1)
    step = _block_rows(error_var.shape[1])
    blocks = (error_var[start : start + step] for start in range(0, len(error_var), step))
    return ~np.concatenate([_are_covariances(block) for block in blocks])


@np.errstate(all="ignore")  # NaN and overflow fail the comparisons, which is the answer
def _are_covariances(matrices: Array) -> Array:
    """Flag the matrices (n, d, d) that are symmetric and positive semi-definite; shape (n,).

    S is accepted when Gaussian elimination of S + tolerance · diag(S) meets only positive
    pivots. The smallest float added on top lets an exact feature pass only if all its
    covariances are 0.
    """
    n, d, _ = matrices.shape
    entries = np.array(matrices.transpose(1, 2, 0), dtype=np.float64, order="C")
    pivots = entries.reshape(d * d, n)[:: d + 1]
    valid = np.ones(n, dtype=bool)
    if not (entries == entries.transpose(1, 0, 2)).all():
        valid = _are_symmetric(entries, np.sqrt(pivots))
    pivots *= 1 + d * _TOLERANCE
    pivots += np.finfo(np.float64).tiny
    for j in range(d - 1):
        row = entries[j, j + 1 :]
        entries[j + 1 :, j + 1 :] -= row[:, None] * (row / pivots[j])
    return valid & (pivots > 0).all(axis=0)


def _are_symmetric(entries: Array, stds: Array) -> Array:
    """Flag |S_jk - S_kj| <= tolerance · std_j std_k, for entries (d, d, n) and stds (d, n)."""
    gaps = abs(entries - entries.transpose(1, 0, 2))
    return np.all(gaps <= len(stds) * _TOLERANCE * stds * stds[:, None], axis=(0, 1))


def _describe(values: Array, errors: Array, row: int) -> str:
    """Say what is wrong with one row, whose missing features have been blanked out."""
    variances = errors if errors.ndim == 1 else np.diagonal(errors)
    if np.isinf(values).any():
        return (
            f"X contains infinity in row {row}, column {np.argmax(np.isinf(values))}. Use NaN "
            "for a missing value."
        )
    if (variances < 0).any():
        return (
            f"sample_error_var is negative in row {row}, column {np.argmax(variances < 0)}. A "
            "variance or standard deviation is at least 0; use inf to mark the value as missing."
        )
    if np.isnan(variances).any():
        return (
            f"sample_error_var is NaN in row {row}, column {np.argmax(np.isnan(variances))}, "
            "beside an observed value. Give its variance, 0 if it is exact, or inf to treat "
            "it as missing."
        )
    if not np.isfinite(errors).all():
        j, k = np.argwhere(~np.isfinite(errors))[0]
        return (
            f"sample_error_var is {'NaN' if np.isnan(errors[j, k]) else 'infinite'} in row {row}, "
            f"as the covariance of the observed columns {j} and {k}. Use 0 for independent errors."
        )
    if covariance_fault(errors) == "symmetric":
        return f"sample_error_var is not symmetric in row {row}. Fill in both triangles alike."
    return (
        f"sample_error_var is not positive semi-definite in row {row}. Check that the diagonal "
        "holds variances, not standard deviations, and that the correlations lie between -1 and "
        "1 and agree with each other."
    )
