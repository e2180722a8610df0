"""Derivatives of a fitted transformer, found by calling it, and the errors that follow."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._input.validity import variances_of
from .._typing import Array

MISSING_REMEDY = (
    "Drop the incomplete rows, or use a transformer that treats each feature on its own, such "
    "as StandardScaler."
)
# How far a transformer may miss a plane, or its inverse a value, as a share of the range.
MAP_TOLERANCE = 1e-6
_EPSILON = np.finfo(np.float64).eps


def center_and_spread(values: Array) -> tuple[Array, Array]:
    """Return each feature's median and a positive measure of its range, both (d,)."""
    values = np.where(np.isnan(values).all(axis=0), 0.0, values)
    low, center, high = np.nanquantile(values, [0, 0.5, 1], axis=0)
    spread = np.maximum(high - low, 1e-6 * abs(center))
    return center, np.where(spread > 0, spread, 1.0)


class Map(NamedTuple):
    """A transformer's function from rows (n, d) to (n, m), and where its rows lie, both (d,)."""

    function: Callable[[Array], Array]
    transformer: Any
    center: Array
    spread: Array

    @np.errstate(all="ignore")
    def matrix(self, values: Array) -> Array:
        """Return A (m, d) from one step of `spread` along each feature, if the map is affine.

        An output that does not depend on a feature gets an exact 0.
        """
        points = np.vstack([self.center, self.center + np.diag(self.spread)])
        # Probes on both sides of the data expose clipping now, in fit, where a search stops.
        probes = self.center + np.kron([[-2.0], [2.0]], np.diag(self.spread))
        rows = np.vstack([np.where(np.isnan(values), self.center, values), probes])
        try:
            ends = self.function(points)
            images = self.function(rows)
        except ValueError as error:  # an affine map has no edge to its domain
            raise self._not_affine() from error
        matrix = (ends[1:] - ends[0]).T / (np.diagonal(points[1:]) - self.center)
        self._require_affine(rows, images, matrix)
        return matrix

    def carry(
        self, values: Array, error_var: Array, matrix: Array | None, probed: Any = False
    ) -> tuple[Array, Array, Array]:
        """Map values with NaN and their finite errors, by `matrix` or by each row's derivative.

        Also returns the derivatives (n or 1, m, d), which hold for exact entries if `probed`.
        """
        missing = np.isnan(values)
        rows = np.where(missing, self.center, values)
        images = self.function(rows)
        if matrix is None:
            stds = np.where(missing, self.spread, np.sqrt(abs(variances_of(error_var))))
            stds = np.where(probed & (stds == 0), self.spread, stds)
            jacobians = self._row_jacobians(rows, images, stds, missing)
        else:
            self._require_affine(rows, images, matrix)
            jacobians = matrix[None]
        if missing.any():
            depends = jacobians != 0
            on_missing = (depends & missing[:, None]).any(axis=2)
            on_observed = (depends & ~missing[:, None]).any(axis=2)
            if (mixed := on_missing & on_observed).any():
                row = np.argwhere(mixed)[0, 0]
                raise ValueError(
                    f"X is missing in row {row}, column {np.argmax(missing[row])}, and "
                    f"{self.transformer!r} mixes that feature with observed ones. {MISSING_REMEDY}"
                )
            images = np.where(on_missing, np.nan, images)
        return images, _propagate(jacobians, error_var), jacobians

    def _require_affine(self, rows: Array, images: Array, matrix: Array) -> None:
        """Raise unless the `images` (n, m) of `rows` (n, d) are f(center) + A (row - center)."""
        origin = self.function(self.center[None])
        residuals = images - origin - (rows - self.center) @ matrix.T
        rounding = 64 * _EPSILON * (abs(matrix) @ abs(self.center) + abs(origin))
        allowed = MAP_TOLERANCE * abs(matrix) @ self.spread + rounding
        # The rounding error of A grows with the distance over which it is extrapolated.
        distances = 1 + abs(rows - self.center) @ (1 / self.spread)
        if not np.all(abs(residuals) <= distances[:, None] * allowed):
            raise self._not_affine()

    def _not_affine(self) -> ValueError:
        remedy = f"For first order, use PropagateErrors({self.transformer!r}, linearize=True)."
        if self.function(self.center[None]).shape[1] > len(self.center):
            remedy = (
                "Several terms made of one noisy value, such as its powers and products, cannot be "
                "fitted. Make the terms of exact columns before you attach the errors."
            )
        return ValueError(
            f"{self.transformer!r} is not affine, so the errors cannot be propagated exactly. "
            + remedy
        )

    @np.errstate(invalid="ignore")  # rows outside the domain are reported below
    def _row_jacobians(self, rows: Array, images: Array, stds: Array, missing: Array) -> Array:
        """Return the derivative (n, m, d) at each of `rows` (n, d), by central differences.

        Steps are small against the error, `stds` (n, d), over which the map has to be nearly
        linear anyway, and against the value, so that a log stays in its domain. Two floors keep
        them above rounding. Exact entries are not moved, and get 0.
        """
        steps = np.clip(1e-4 * abs(rows), 1e-9 * stds, 1e-4 * stds)
        steps = np.maximum(steps, 1e-10 * abs(rows))
        steps[stds == 0] = 0
        # At a missing entry only dependence matters, which a central difference hides at a
        # turning point, and a short one beside a large output.
        upper = rows + np.where(missing, np.maximum(steps, 1e-4 * stds), steps)
        lower = rows - np.where(missing, 0, steps)
        changes = [
            self.function(np.where(one, upper, rows)) - self.function(np.where(one, lower, rows))
            for one in np.eye(rows.shape[1], dtype=bool)
        ]
        widths = np.where(upper > lower, upper - lower, np.inf)
        jacobians = np.stack(changes, axis=2) / widths[:, None]
        finite = np.isfinite(images) & np.isfinite(jacobians).all(axis=2)
        if not finite.all():
            raise ValueError(
                f"{self.transformer!r} has no finite value or derivative at row "
                f"{np.argwhere(~finite)[0, 0]} of X. Drop the row, or set the value that lies "
                "outside the transformer's domain to NaN."
            )
        if not np.allclose(self.function(rows[:1]), images[:1], atol=1e-5 * np.ptp(images, axis=0)):
            raise ValueError(
                f"{self.transformer!r} transforms a row differently alone and among others, so "
                "it has no derivative per row. Learn statistics of the data in fit, as "
                "StandardScaler does."
            )
        return jacobians


def _propagate(jacobians: Array, error_var: Array) -> Array:
    """Return A S A' for `jacobians` (n or 1, m, d) and finite `error_var`.

    The result is (n or 1, m) where independent errors stay independent, and else
    (n or 1, m, m). Errors shared by all rows stay shared under a shared A.
    """
    _, m, d = jacobians.shape
    transposed = jacobians.transpose(0, 2, 1)
    if error_var.ndim == 2:
        scaled = jacobians * error_var[:, None]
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
