"""Refusals of numbers: invalid errors, codes for missing values, and dependent covariates."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._typing import Array
from .labels import column_label

# How far ten roundings to float32 can move a correlation, or any other ratio near 1.
ROUNDING = 1e-6
# The most values in a block, so that the elimination stays in the processor's cache.
BLOCK_VALUES = 2**14
_VALID_VARIANCES = "Give the value its error, 0 if it is exact, or inf to treat it as missing."


def check_observations(values: Array, error_var: Array, first_row: int = 0) -> None:
    """Raise a ValueError that names the first row with an invalid value or error.

    `values` (n, d) are rows in memory, from `first_row` of the whole data on. A feature is
    missing where its value is NaN or its variance is +inf. Its other entries are then ignored.
    Zero variances and singular covariances are valid.
    """
    step = BLOCK_VALUES // values.shape[1] + 1
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        block = values[rows]
        errors = error_var if len(error_var) == 1 else error_var[rows]
        if _are_valid(errors).all() and not np.isinf(block).any():
            continue
        # Errors that are valid as a whole are valid for any subset of features, so only now do
        # the missing features need blanking out.
        missing = find_missing(block, errors)
        block = np.where(missing, 0, block)
        errors = np.where(errors_of(missing, errors), 0, errors)
        for i, _ in np.argwhere(~_are_valid(errors) | np.isinf(block)):
            raise ValueError(_describe(block[i], errors[i], first_row + start + i))


def variances_of(error_var: Array) -> Array:
    """Return the variances, (n or 1, d or 1), of independent errors or covariance matrices."""
    return error_var if error_var.ndim == 2 else np.diagonal(error_var, axis1=1, axis2=2)


def errors_of(flags: Array, error_var: Array) -> Array:
    """Flag the entries of the errors that concern the values with `flags` (n, d)."""
    return flags if error_var.ndim == 2 else flags[:, :, None] | flags[:, None]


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


# A code lies outside the values with errors by this many times their range. If it is written
# with nines alone, as 99.99 is, the range itself is enough.
_FAR = 20
# The most distinct codes in a column. More are a population that was measured exactly.
_MOST_CODES = 3
# The most distinct outliers among which those written with nines are still codes.
_MOST_WITH_NINES = 12


def refuse_placeholders(
    map_chunks: Callable[[Any], list[Any]], names: Any, name: str = "X"
) -> None:
    """Raise for exact values far outside their column's other ones. A zero count is no code.

    ``map_chunks(function)`` lists ``function(values, error_var, weight, first_row)`` for each
    chunk of the checked rows. `names` are those of the columns, or None.
    """
    if all(map_chunks(lambda values, error_var, *_: variances_of(error_var).min() > 0)):
        return
    ranges = map_chunks(_range_with_errors)
    lows, highs, errors, n_noisy, n_exact = map(np.array, zip(*ranges, strict=True))
    for j in np.flatnonzero(n_noisy.any(axis=0) & n_exact.any(axis=0)).tolist():
        scan = partial(_exact_outliers, j, lows[:, j].min(), highs[:, j].max(), errors[:, j].min())
        found = map_chunks(scan)
        rows = {value: row for chunk in found[::-1] for value, row in chunk.items()}
        # Nobody picks a code with a long fraction. Seven digits hide the rounding of float32.
        codes = [v for v in rows if _is_nines(v) and len(rows) <= _MOST_WITH_NINES]
        if len(rows) <= _MOST_CODES:
            codes += [v for v in rows if v % 1 == 0 or f"{v:.7g}" == f"{v:.5g}"]
        if codes and len(rows) <= n_noisy[:, j].sum() / 2:
            value = min(codes, key=rows.__getitem__)
            where = f"X column {column_label(names, j)}" if name == "X" else name
            raise ValueError(
                f"{where} is {value:g} ± 0 in row {rows[value]}, far outside the rows that have "
                "errors. If it marks a missing value, say so, as in AttachErrors(..., missing="
                f"[{value!r}]), or give it a variance of inf. If it is real, give it its error."
            )


def _is_nines(value: float) -> bool:
    return re.fullmatch(r"-9|-?9[9.]*9(e.*)?", f"{value:.7g}") is not None


def _counted_stds(values: Array, error_var: Array, weight: Any) -> Array:
    """Return the standard deviations (n, d), with inf where a value is missing or has no weight."""
    counts = ~np.isnan(values) & (weight is None or weight[:, None] > 0)
    return np.sqrt(np.where(counts, variances_of(error_var), np.inf))


def _range_with_errors(values: Array, error_var: Array, weight: Any, first_row: int) -> list[Array]:
    """Return each column's ends, least error, and numbers of noisy and of exact values.

    Each value is drawn in by its error, so that one such as 9999 ± 10⁶ widens nothing.
    """
    stds = _counted_stds(values, error_var, weight)
    noisy = (stds > 0) & (stds < np.inf)
    values = np.where(noisy, values, 0.0)
    errors = np.where(noisy, stds, np.inf)
    low = (values + errors).min(axis=0)
    high = (values - errors).max(axis=0)
    return [low, high, errors.min(axis=0), noisy.sum(axis=0), (stds == 0).sum(axis=0)]


@np.errstate(over="ignore")
def _exact_outliers(
    column: int,
    low: float,
    high: float,
    error: float,
    values: Array,
    error_var: Array,
    weight: Any,
    first_row: int,
) -> dict[float, int]:
    """Return the first row of each distinct outlier, stopping once they are too many for codes."""
    stds = _counted_stds(values, error_var, weight)[:, column]
    values = values[:, column]
    distances = np.maximum(low - values, values - high)
    width = abs(high - low) + 2 * error
    rows = np.flatnonzero((stds == 0) & (values != 0) & (distances > width))
    found: dict[float, int] = {}
    for row in rows[np.unique(values[rows], return_index=True)[1]]:
        if distances[row] > _FAR * width or _is_nines(values[row]):
            found[float(values[row])] = first_row + row
        if len(found) > _MOST_WITH_NINES:
            break
    return found


# The fewest rows in which a relation between columns holds by construction, and not by chance.
_COINCIDENCES = 8


def refuse_dependent_covariates(
    values: Array, error_var: Array, covariates: Array, names: Any
) -> None:
    """Raise for terms such as x² or x times a dummy, beside a noisy x.

    Their true values lie on a curve, and their errors depend on those values. A line takes them
    for a cloud with independent errors, and gives coefficients of any size. The arrays are those
    of checked rows, (n, d) and (n, d) or (n, d, d), with 0 in the errors of what is missing.
    """
    values = values[:, covariates]
    has_error = variances_of(error_var)[:, covariates] > 0
    noisy: Any = has_error.any(axis=0)
    are_several = noisy.sum() > 1
    found = (are_several and _product(values, noisy)) or _switched(values, has_error)
    if not found and are_several and error_var.ndim == 3:
        found = _turning_errors(error_var[:, covariates[:, None], covariates], noisy)
    if found:
        columns = " and ".join(column_label(names, covariates[j]) for j in found)
        raise ValueError(
            f"Columns {columns} of X are functions of each other, as the powers and products of a "
            "noisy value are. A line cannot be fitted to such terms, so leave them out. For a "
            "slope in each group, fit each group alone: model.fit(X[group == 1], y[group == 1]). "
            "If the columns are separate quantities whose errors have one source, give them a "
            "correlation of at most 0.9999."
        )


@np.errstate(over="ignore", invalid="ignore")
def _product(values: Array, noisy: Array) -> list[int]:
    """Find two noisy columns, of which one is the other times any column."""
    columns = np.flatnonzero(noisy)
    complete = np.isfinite(values[:, columns]).all(axis=1)
    for k in columns:
        rows = np.flatnonzero(complete & (values[:, k] != 0))
        first = np.unique(values[rows, k], return_index=True)[1]
        if len(first) < _COINCIDENCES:
            continue
        spread_out = np.linspace(0, len(first) - 1, _COINCIDENCES).astype(int)
        some = values[rows[first[spread_out]]].astype(float)
        others = columns[columns != k]
        products = some[:, others, None] * some[:, None, :]
        own = some[:, k, None, None]
        # Far from their origin, unrelated values agree in many digits.
        tolerance = np.minimum(ROUNDING * abs(own), np.diff(some[:, k]).min() / _COINCIDENCES)
        equal = (abs(products - own) <= tolerance).all(axis=0)
        if equal.any():
            return sorted([others[equal.any(axis=1).argmax()], int(k)])
    return []


def _switched(values: Array, has_error: Array) -> list[int]:
    """Find a noisy column, and a dummy that tells just where that is an exact constant."""
    for k in np.flatnonzero(has_error.any(axis=0)):
        on = has_error[:, k]
        off = ~on & ~np.isnan(values[:, k])
        if min(on.sum(), off.sum()) < _COINCIDENCES or np.ptp(values[off, k]):
            continue
        level = values[on.argmax()]
        switches = (values[on] == level).all(axis=0) & (values[off] != level).all(axis=0)
        if switches.any():
            return sorted([int(k), int(switches.argmax())])
    return []


def _turning_errors(matrices: Array, noisy: Array) -> list[int]:
    """Find the columns whose errors lie in a plane that turns from row to row, along a curve.

    Errors that share one source lie in the same plane in all rows, and are legitimate.
    """
    matrices = matrices[:, noisy][:, :, noisy].astype(float)
    correlations = _correlations(matrices)
    ranks = _ranks(correlations)
    singular = ranks < np.count_nonzero(variances_of(matrices), axis=1)
    if not singular.any():
        return []
    sizes = np.trace(matrices, axis1=1, axis2=2)
    pooled = np.tensordot(1 / np.where(sizes > 0, sizes, 1), matrices, axes=1)
    if ranks.max() >= _ranks(_correlations(pooled)):
        return []
    row = correlations[singular.argmax()]
    eigenvalues, vectors = np.linalg.eigh(row)
    shares = np.square(vectors[:, eigenvalues < ROUNDING]).sum(axis=1) * np.diagonal(row)
    return np.flatnonzero(noisy)[shares > ROUNDING].tolist()


def _correlations(matrices: Array) -> Array:
    """Turn covariances (..., d, d) into correlations, with 0 throughout for an exact entry."""
    stds = np.sqrt(np.diagonal(matrices, axis1=-2, axis2=-1))
    stds = np.where(stds > 0, stds, 1)
    return matrices / stds[..., None] / stds[..., None, :]


def _ranks(correlations: Array) -> Array:
    return np.linalg.matrix_rank(correlations, tol=ROUNDING, hermitian=True)
