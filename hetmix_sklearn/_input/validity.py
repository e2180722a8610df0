"""Check that values are finite and that errors are variances or covariances."""

import numpy as np

from .._typing import Array

# How far ten roundings to float32 can move a correlation, or any other ratio near 1.
ROUNDING = 1e-6
# The most matrix entries in a block, so that the elimination stays in the processor's cache.
_BLOCK_ENTRIES = 2**16
# The fewest rows in a block, which bounds the share of Python's overhead for many features.
_MIN_BLOCK_ROWS = 256
_VALID_VARIANCES = "Give the value its error, 0 if it is exact, or inf to treat it as missing."


def check_observations(values: Array, error_var: Array | None, first_row: int = 0) -> None:
    """Raise a ValueError that names the first row with an invalid value or error.

    `values` (n, d) are rows in memory, from `first_row` of the whole data on. A feature is
    missing where its value is NaN or its variance is +inf. Its other entries are then ignored.
    Zero variances and singular covariances are valid.
    """
    error_var = np.zeros((1, 1)) if error_var is None else error_var
    step = max(_MIN_BLOCK_ROWS, _BLOCK_ENTRIES // values.shape[1] ** (error_var.ndim - 1))
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        block = values[rows]
        errors = error_var if len(error_var) == 1 else error_var[rows]
        if _are_valid(errors).all() and not np.isinf(block).any():
            continue
        # Errors that are valid as a whole are valid for any subset of features, so only now do
        # the missing features need blanking out.
        missing = find_missing(block, errors)
        ignored = missing if errors.ndim == 2 else missing[:, :, None] | missing[:, None, :]
        block = np.where(missing, 0, block)
        errors = np.where(ignored, 0, errors)
        valid = (_are_valid(errors) & ~np.isinf(block)).all(axis=1)
        if not valid.all():
            i = int(np.argmin(valid))
            raise ValueError(_describe(block[i], errors[i], first_row + start + i))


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


def _are_valid(error_var: Array) -> Array:
    """Flag the variances, or the whole matrices, that are valid as they stand; (n, d or 1)."""
    return error_var >= 0 if error_var.ndim == 2 else _are_covariances(error_var)[:, None]


@np.errstate(all="ignore")  # NaN and overflow fail the comparisons, which is the answer
def _are_covariances(matrices: Array) -> Array:
    """Flag the matrices (n, d, d) that are symmetric and positive semi-definite; shape (n,).

    S is accepted when Gaussian elimination of S + d · ROUNDING · diag(S) meets only positive
    pivots. The smallest float added on top lets an exact feature pass only if all its
    covariances are 0.
    """
    n, d, _ = matrices.shape
    entries = np.array(matrices.transpose(1, 2, 0), dtype=np.float64, order="C")
    pivots = entries.reshape(d * d, n)[:: d + 1]
    valid = np.ones(n, dtype=bool)
    if not (entries == entries.transpose(1, 0, 2)).all():
        valid = _are_symmetric(entries, np.sqrt(pivots))
    pivots *= 1 + d * ROUNDING
    pivots += np.finfo(np.float64).tiny
    for j in range(d - 1):
        row = entries[j, j + 1 :]
        entries[j + 1 :, j + 1 :] -= row[:, None] * (row / pivots[j])
    return valid & (pivots > 0).all(axis=0)


def _are_symmetric(entries: Array, stds: Array) -> Array:
    """Flag |S_jk - S_kj| <= d · ROUNDING · std_j std_k, for entries (d, d, n) and stds (d, n)."""
    gaps = abs(entries - entries.transpose(1, 0, 2))
    return np.all(gaps <= len(stds) * ROUNDING * stds * stds[:, None], axis=(0, 1))


def _describe(values: Array, errors: Array, row: int) -> str:
    """Say what is wrong with one row, whose missing features have been blanked out."""
    variances = errors if errors.ndim == 1 else np.diagonal(errors)
    for flags, fault, remedy in (
        (np.isinf(values), "X contains infinity", "Use NaN for a missing value."),
        (variances < 0, "sample_error_var is negative", _VALID_VARIANCES),
        (np.isnan(variances), "sample_error_var is NaN", _VALID_VARIANCES),
    ):
        if flags.any():
            return f"{fault} in row {row}, column {np.argmax(flags)}. {remedy}"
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
