"""A fitted transformer as a function: its derivatives, and the errors that follow from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .checks import BLOCK_VALUES, ROUNDING, variances_of
from .fields import median

MISSING_REMEDY = (
    "Drop the incomplete rows, or use a transformer that treats each feature on its own, such "
    "as StandardScaler."
)
LOG_REMEDY = (
    "For a logarithm, leave this step out and pass log=10 to AttachErrors or Measurements. If the "
    "errors are relative, as those of ages are, pass Measurements.from_std(np.log(x), std / x)."
)
_EPSILON = np.finfo(np.float64).eps
_TINY = np.finfo(np.float64).tiny
# A map is straight across an error whose two ends it moves alike, up to this share of their sum.
# For a logarithm that is an error of a fifth of the value.
_STRAIGHT = 0.1


def filled(values: Array, fallback: Any) -> Array:
    """Return the values with `fallback` in the place of NaN. Without any, they are not copied."""
    missing = np.isnan(values)
    return np.where(missing, fallback, values) if missing.any() else values


def center_and_spread(values: Array) -> tuple[Array, Array]:
    """Return each feature's middle and a positive measure of its range, both (d,)."""
    columns = np.ascontiguousarray(values.T)
    low = filled(np.fmin.reduce(columns, axis=1), 0)
    center = filled(np.array(list(map(median, columns[:, :: _stride(values)]))), low)
    spread = np.fmax(np.fmax.reduce(columns, axis=1) - low, 1e-6 * abs(center))
    return center, np.where(spread > 0, spread, 1.0)


def _stride(values: Array) -> int:
    """Return the step between the evenly spaced rows that stand for all in a fit."""
    return len(values) // BLOCK_VALUES + 1


class Map(NamedTuple):
    """A transformer's function from rows (n, d) to (n, m), and where its rows lie, both (d,).

    ``inverse`` is None if it has none, and ``matrix`` (m, d) unless it is known to be affine.
    """

    function: Callable[[Array], Array]
    inverse: Callable[[Array], Array] | None
    transformer: Any
    center: Array
    spread: Array
    matrix: Array | None = None

    def refusal(self, fault: str) -> ValueError:
        """Return the error that names the transformer, followed by its `fault`."""
        return ValueError(f"{self.transformer!r} {fault}")

    @np.errstate(all="ignore")
    def find_matrix(self, values: Array) -> Array:
        """Return A (m, d) from one step of `spread` along each feature, if the map is affine.

        An output that does not depend on a feature gets an exact 0.
        """
        steps = np.diag(self.spread)
        points = np.vstack([self.center, self.center + steps])
        # Probes on both sides of the data expose clipping now, in fit, where a search stops.
        rows = np.vstack([filled(values, self.center), self.center + np.kron([[-2], [2]], steps)])
        try:
            ends = self.function(points)
            images = self.function(rows)
        except ValueError as error:  # an affine map has no edge to its domain
            raise self._not_affine() from error
        matrix = (ends[1:] - ends[0]).T / (np.diagonal(points[1:]) - self.center)
        self._require_affine(rows, images, matrix)
        return matrix

    def carry(self, values: Array, error_var: Array, probed: Any) -> tuple[Array, Array, Array]:
        """Map values with NaN and their finite errors, by `matrix` or by each row's derivative.

        Also returns the derivatives (n or 1, m, d), which hold for exact entries if `probed`.
        """
        missing = np.isnan(values)
        rows = filled(values, self.center)
        images = self.function(rows)
        if self.matrix is None:
            variances = variances_of(error_var)
            variances = np.where(probed & (variances == 0), self.spread**2, variances)
            jacobians = self._row_jacobians(rows, images, *self._neighbours(values, variances))
        else:
            self._require_affine(rows, images, self.matrix)
            jacobians = self.matrix[None]
        if missing.any():
            depends = jacobians != 0
            on_missing = (depends & missing[:, None]).any(axis=2)
            on_observed = (depends & ~missing[:, None]).any(axis=2)
            for row, _ in np.argwhere(on_missing & on_observed):
                raise ValueError(
                    f"X is missing in row {row}, column {np.argmax(missing[row])}, and "
                    f"{self.transformer!r} mixes that feature with observed ones. {MISSING_REMEDY}"
                )
            images = np.where(on_missing, np.nan, images)
        return images, _propagate(jacobians, error_var), jacobians

    @np.errstate(all="ignore")
    def carry_elementwise(self, values: Array, variances: Array) -> tuple[Array, Array] | None:
        """`carry` many rows with independent errors, if each output follows its own input alone.

        All entries then move at once, in blocks that stay in the cache. To prove that, a random
        half move up and the others down, and each output must be just what it was among its like.
        None leaves the rows to `carry`, which also words any refusal.
        """
        size = BLOCK_VALUES // values.shape[1] + 1
        if len(values) <= size:
            return None
        all_images, errors = np.empty((2, *values.shape))
        errors[:] = variances
        draws = np.random.default_rng(0).random(values[:size].shape) < 0.5
        for first in range(0, len(values), size):
            block = slice(first, first + size)
            rows = filled(values[block], self.center)
            upper, lower = self._neighbours(values[block], errors[block])
            rises = draws[: len(rows)]
            images, above, below, mixed = map(
                self.function, [rows, upper, lower, np.where(rises, upper, lower)]
            )
            if images.shape != rows.shape:
                return None
            slopes = (above - below) / (upper - lower + _TINY)
            are_own = (mixed == above) & rises | (mixed == below) & ~rises
            if not (are_own & np.isfinite(images) & np.isfinite(slopes)).all():
                return None
            if not (first or np.array_equal(self.function(rows[:1]), images[:1])):
                return None
            all_images[block] = images
            all_images[block][np.isnan(values[block]) & (slopes != 0)] = np.nan
            errors[block] *= slopes
            errors[block] *= slopes
        return all_images, errors

    @np.errstate(all="ignore")
    def require_straight(self, values: Array, variances: Array) -> None:
        """Raise if the map bends so much across the errors that its slopes would bias a fit.

        A row is moved by about its bend times its error, and so a mean by up to the sum of the
        bends over √n, in standard errors.
        """
        stride = _stride(values)
        # Column by column in memory, NumPy broadcasts and sums over the rows many times faster.
        some = np.asfortranarray(values[::stride])
        stds = np.asfortranarray(np.sqrt(variances[::stride] * ~np.isnan(some)))
        rows = filled(some, self.center)
        images = self.function(rows)
        if not np.isfinite(images).all():
            return  # `carry` names that row
        bends = np.zeros_like(images)
        squares = np.zeros_like(images)
        for own in np.eye(rows.shape[1])[stds.any(axis=0)]:
            try:
                above, below = (self.function(rows + side * own * stds) for side in (1, -1))
            except ValueError:  # as Box and Cox's does outside its domain
                above = below = images * np.nan
            # A fit refuses several terms of one noisy value, and says so.
            if images.shape[1] <= len(own) or (above != below).any(axis=0).sum() == 1:
                bends += above + below - 2 * images
                squares += np.square(above - below)
        bends /= np.sqrt(squares) + np.sqrt(_EPSILON) * abs(images) + _TINY
        is_bent = ~(abs(bends) <= _STRAIGHT)
        shifts = bends.clip(-1, 1).sum(axis=0, where=is_bent) * stride / np.sqrt(len(values))
        if not (abs(shifts) <= 1).all():
            raise self.refusal(
                "bends too much across the errors of X, as in row "
                f"{stride * abs(bends).max(axis=1).argmax()}, so linearize=True would bias a fit. "
                f"{LOG_REMEDY} That is exact, also for values of 0 or below. Otherwise fit the "
                "values as they are."
            )

    def _require_affine(self, rows: Array, images: Array, matrix: Array) -> None:
        """Raise unless the `images` (n, m) of `rows` (n, d) are f(center) + A (row - center)."""
        origin = self.function(self.center[None])
        offsets = rows - self.center
        rounding = 64 * _EPSILON * (abs(matrix) @ abs(self.center) + abs(origin))
        allowed = ROUNDING * abs(matrix) @ self.spread + rounding
        # The rounding error of A grows with the distance over which it is extrapolated.
        distances = 1 + abs(offsets) @ (1 / self.spread)
        if not np.all(abs(images - origin - offsets @ matrix.T) <= distances[:, None] * allowed):
            raise self._not_affine()

    def _not_affine(self) -> ValueError:
        remedy = f"For first order, use PropagateErrors({self.transformer!r}, linearize=True)."
        if self.function(self.center[None]).shape[1] > len(self.center):
            remedy = (
                "Several terms made of one noisy value, such as its powers and products, cannot be "
                "fitted. Make the terms of exact columns before you attach the errors."
            )
        return self.refusal(f"is not affine, so the errors cannot be propagated exactly. {remedy}")

    def _neighbours(self, values: Array, variances: Array) -> tuple[Array, Array]:
        """Return the numbers (n, d) above and below the `values` between which a slope is taken.

        Steps are small against the error, over which the map has to be nearly linear anyway, and
        against the value, so that a log stays in its domain. Two floors keep them above rounding.
        Exact entries are not moved.
        """
        stds = np.sqrt(abs(variances))
        sizes = abs(values)
        steps = np.maximum(np.minimum(sizes, stds), np.maximum(1e-5 * stds, 1e-6 * sizes))
        steps *= 1e-4
        np.copyto(steps, 0, where=stds == 0)
        # At a missing entry only dependence matters, which a central difference hides at a
        # turning point, and a short one beside a large output.
        upper = filled(values + steps, self.center + 1e-4 * self.spread)
        return upper, filled(values - steps, self.center)

    @np.errstate(invalid="ignore")  # rows outside the domain are reported below
    def _row_jacobians(self, rows: Array, images: Array, upper: Array, lower: Array) -> Array:
        """Return the derivative (n, m, d) at each of `rows` (n, d), between their neighbours."""
        changes = [
            self.function(np.where(one, upper, rows)) - self.function(np.where(one, lower, rows))
            for one in np.eye(rows.shape[1], dtype=bool)
        ]
        widths = np.where(upper > lower, upper - lower, np.inf)
        jacobians = np.stack(changes, axis=2) / widths[:, None]
        for row, _ in np.argwhere(~np.isfinite(images + jacobians.sum(axis=2))):
            raise self.refusal(
                f"has no finite value or derivative at row {row} of X. Drop the row, or set the "
                "value that lies outside the transformer's domain to NaN."
            )
        if not np.allclose(self.function(rows[:1]), images[:1], atol=1e-5 * np.ptp(images, axis=0)):
            raise self.refusal(
                "transforms a row differently alone and among others, so it has no derivative per "
                "row. Learn statistics of the data in fit, as StandardScaler does."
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
