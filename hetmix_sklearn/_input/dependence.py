"""Refuse covariates that were computed from each other's noisy values."""

from typing import Any

import numpy as np

from .._typing import Array
from .features import column_label
from .validity import ROUNDING, variances_of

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
