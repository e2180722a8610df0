"""Derivatives of a fitted transformer, found by calling it, and the errors that follow."""

from collections.abc import Callable

import numpy as np

from .._typing import Array
from .validity import variances_of

# Maps rows (n, d) to rows (n, m).
Transform = Callable[[Array], Array]

# The departure from a plane that still counts as affine, as a share of the output's range.
_AFFINE_TOLERANCE = 1e-6
_EPSILON = np.finfo(np.float64).eps


def secant_jacobian(transform: Transform, center: Array, spread: Array) -> Array:
    """Return A (m, d) of an affine map, from one step of `spread` (d,) along each feature.

    An output that does not depend on a feature gets an exact 0.
    """
    points = np.vstack([center, center + np.diag(spread)])
    images = transform(points)
    return (images[1:] - images[0]).T / (np.diagonal(points[1:]) - center)


def departs_from_plane(
    transform: Transform, rows: Array, images: Array, jacobian: Array, center: Array, spread: Array
) -> Array:
    """Flag the `rows` (n, d) whose `images` (n, m) are not f(center) + A (row - center)."""
    origin = transform(center[None])
    residuals = images - origin - (rows - center) @ jacobian.T
    rounding = 64 * _EPSILON * (abs(jacobian) @ abs(center) + abs(origin))
    allowed = _AFFINE_TOLERANCE * abs(jacobian) @ spread + rounding
    # The rounding error of A grows with the distance over which it is extrapolated.
    distances = 1 + abs(rows - center) @ (1 / spread)
    return ~np.all(abs(residuals) <= distances[:, None] * allowed, axis=1)


@np.errstate(invalid="ignore")  # the caller reports rows outside the domain
def row_jacobians(transform: Transform, rows: Array, stds: Array, missing: Array) -> Array:
    """Return the derivative (n, m, d) at each of `rows` (n, d), by central differences.

    Steps are small against the error, `stds` (n, d), over which the map has to be nearly
    linear anyway, and against the value, so that a log stays in its domain. Two floors keep
    them above rounding. Exact entries are not moved, and get 0.
    """
    steps = np.maximum(np.clip(1e-4 * abs(rows), 1e-9 * stds, 1e-4 * stds), 1e-10 * abs(rows))
    steps[stds == 0] = 0
    # At a missing entry only dependence matters, which a central difference hides at a
    # turning point, and a short one beside a large output.
    upper = rows + np.where(missing, np.maximum(steps, 1e-4 * stds), steps)
    lower = rows - np.where(missing, 0, steps)
    widths = np.where(upper > lower, upper - lower, np.inf)
    columns = [
        (transform(np.where(moved, upper, rows)) - transform(np.where(moved, lower, rows)))
        / widths[:, moved]
        for moved in np.eye(rows.shape[1], dtype=bool)
    ]
    return np.stack(columns, axis=2)


def propagate(jacobians: Array, error_var: Array) -> Array:
    """Return A S A' for `jacobians` (n or 1, m, d) and finite `error_var`.

    The result is (n or 1, m) where independent errors stay independent, and else
    (n or 1, m, m). Errors shared by all rows stay shared under a shared A.
    """
    _, m, d = jacobians.shape
    transposed = jacobians.transpose(0, 2, 1)
    if error_var.ndim == 2:
        scaled = jacobians * error_var[:, None, :]
        if np.count_nonzero(jacobians, axis=1).max() <= 1:
            return np.einsum("...jk,...jk->...j", scaled, jacobians)
        return scaled @ transposed

    covariances = jacobians @ error_var @ transposed
    covariances = (covariances + covariances.transpose(0, 2, 1)) / 2
    # Where fully correlated errors cancel, rounding can leave a negative variance. Adding a
    # bound on the rounding error to the diagonal keeps the matrix positive semi-definite.
    stds = np.sqrt(abs(variances_of(error_var)))
    magnitudes = np.einsum("...jk,...k->...j", abs(jacobians), stds)
    covariances[:, range(m), range(m)] += m * d * np.finfo(error_var.dtype).eps * magnitudes**2
    return covariances
