"""Derivatives of a fitted transformer, and the errors and fields that follow from them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .checks import BLOCK_VALUES, ROUNDING, variances_of
from .fields import OPEN_ENDS, SAMPLED_ROWS, Composed, Incomplete
from .laws import curved, laws_of

MISSING_REMEDY = (
    "Drop the incomplete rows, or use a transformer that treats each feature on its own, such "
    "as StandardScaler."
)
_EPSILON = np.finfo(np.float64).eps
# A map is straight across an error whose two ends it moves alike, up to this share of their sum.
# For a logarithm that is an error of a fifth of the value.
_STRAIGHT = 0.1
# The points between a value's two limits at which a map must keep its direction.
_PROBES_OF_EACH_ROW = 17
_LOG_REMEDY = (
    "For a logarithm, leave this step out and pass log=10 to AttachErrors or Measurements. If the "
    "errors are relative, as those of ages are, pass Measurements.from_std(np.log(x), std / x)."
)


def _ends_and_middle(column: Array) -> tuple[Any, ...]:
    """Return the least value, the median of some evenly spaced ones, and the greatest."""
    column = np.ascontiguousarray(column)
    if np.isnan(column).any():
        column = column[~np.isnan(column)]
    if not column.size:
        return 0.0, 0.0, 0.0
    return column.min(), np.quantile(column[:: len(column) // BLOCK_VALUES + 1], 0.5), column.max()


def _neighbours(rows: Array, stds: Array, missing: Array) -> tuple[Array, Array]:
    """Return the values (n, d) above and below the `rows` between which a slope is taken.

    Steps are small against the error, `stds` (n, d), over which the map has to be nearly
    linear anyway, and against the value, so that a log stays in its domain. Two floors keep
    them above rounding. Exact entries are not moved.
    """
    sizes = abs(rows)
    steps = np.maximum(np.minimum(sizes, stds), np.maximum(1e-5 * stds, 1e-6 * sizes))
    steps *= 1e-4
    steps[stds == 0] = 0
    upper = rows + steps
    lower = rows - steps
    if missing.any():
        # At a missing entry only dependence matters, which a central difference hides at a
        # turning point, and a short one beside a large output.
        upper = np.where(missing, rows + np.maximum(steps, 1e-4 * stds), upper)
        lower = np.where(missing, rows, lower)
    return upper, lower


def center_and_spread(values: Array) -> tuple[Array, Array]:
    """Return each feature's middle and a positive measure of its range, both (d,)."""
    low, center, high = np.transpose(list(map(_ends_and_middle, values.T)))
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

    @np.errstate(all="ignore")
    def carry_elementwise(self, values: Array, variances: Array) -> tuple[Array, Array] | None:
        """`carry` many rows with independent errors, if each output follows its own input alone.

        All entries then move at once, in blocks that stay in the cache. To prove that, a random
        half move up and the others down, and each output must be just what it was among its like.
        None leaves the rows to `carry`, which also words any refusal.
        """
        size = 2 * BLOCK_VALUES // values.shape[1] + 1
        if len(values) <= size:
            return None
        all_images = np.empty(values.shape)
        errors = np.empty(values.shape)
        variances = np.broadcast_to(variances, values.shape)
        draws = np.random.default_rng(0).random(values[:size].shape) < 0.5
        for first in range(0, len(values), size):
            block = slice(first, first + size)
            rows = values[block]
            stds = np.sqrt(variances[block], dtype=float)
            missing = np.isnan(rows)
            if missing.any():
                rows = np.where(missing, self.center, rows)
                stds = np.where(missing, self.spread, stds)
            upper, lower = _neighbours(rows, stds, missing)
            rises = draws[: len(rows)]
            images, above, below, mixed = map(
                self.function, [rows, upper, lower, np.where(rises, upper, lower)]
            )
            if images.shape != rows.shape:
                return None
            slopes = (above - below) / np.maximum(upper - lower, np.finfo(float).tiny)
            are_own = (mixed == above) & rises | (mixed == below) & ~rises
            if not (are_own & np.isfinite(images) & np.isfinite(slopes)).all():
                return None
            if not (first or np.array_equal(self.function(rows[:1]), images[:1])):
                return None
            all_images[block] = images
            all_images[block][missing & (slopes != 0)] = np.nan
            np.multiply(slopes * variances[block], slopes, out=errors[block])
        return all_images, errors

    @np.errstate(all="ignore")
    def require_straight(self, values: Array, error_var: Array, fields: Incomplete) -> None:
        """Raise if the map bends so much across the errors that its slopes would bias a fit.

        A row is moved by about its bend times its error, and so a mean by up to the sum of the
        bends over √n, in standard errors. Asymmetric errors follow by their ends, and do not count.
        """
        stride = len(values) // SAMPLED_ROWS + 1
        variances = np.where(curved(fields), 0, variances_of(error_var))
        variances = np.broadcast_to(variances, values.shape)[::stride]
        missing = np.isnan(values[::stride])
        rows = np.where(missing, self.center, values[::stride])
        stds = np.sqrt(variances * ~missing)
        images = self.function(rows)
        if not np.isfinite(images).all():
            return  # `carry` names that row
        bends, squares = np.zeros((2, *images.shape))
        for own in np.eye(rows.shape[1])[stds.any(axis=0)]:
            try:
                above, below = (self.function(rows + side * own * stds) for side in (1, -1))
            except ValueError:  # as Box and Cox's does outside its domain
                above = below = images * np.nan
            # A fit refuses several terms of one noisy value, and says so.
            if images.shape[1] <= len(own) or (above != below).any(axis=0).sum() == 1:
                bends += above + below - 2 * images
                squares += np.square(above - below)
        bends /= np.sqrt(squares) + np.sqrt(_EPSILON) * abs(images) + np.finfo(float).tiny
        is_bent = ~(abs(bends) <= _STRAIGHT)
        shifts = bends.clip(-1, 1).sum(axis=0, where=is_bent) * stride / np.sqrt(len(values))
        if not (abs(shifts) <= 1).all():
            raise ValueError(
                f"{self.transformer!r} bends too much across the errors of X, as in row "
                f"{stride * abs(bends).max(axis=1).argmax()}, so linearize=True would bias a fit. "
                f"{_LOG_REMEDY} That is exact, also for values of 0 or below. Otherwise fit the "
                "values as they are."
            )

    def _require_affine(self, rows: Array, images: Array, matrix: Array) -> None:
        """Raise unless the `images` (n, m) of `rows` (n, d) are f(center) + A (row - center)."""
        origin = self.function(self.center[None])
        residuals = images - origin - (rows - self.center) @ matrix.T
        rounding = 64 * _EPSILON * (abs(matrix) @ abs(self.center) + abs(origin))
        allowed = ROUNDING * abs(matrix) @ self.spread + rounding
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
        """Return the derivative (n, m, d) at each of `rows` (n, d), by central differences."""
        upper, lower = _neighbours(rows, stds, missing)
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


# The points between the rows and a bound at which a transformer must keep its direction.
_PROBES = 256


def carry_measurements(
    forward: Map,
    back: Callable[[Array], Array] | None,
    values: Array,
    error_var: Array,
    fields: Incomplete,
    matrix: Array | None,
) -> tuple[Array, Array, Incomplete]:
    """Transform values, errors and every field, or refuse a field that cannot follow.

    ``back`` is the inverse function, if there is one, and ``matrix`` that of an affine map.
    """
    is_plain = matrix is None and error_var.ndim == 2 and not fields.given
    if is_plain and (found := forward.carry_elementwise(values, error_var)):
        return *found, fields
    missing = np.isnan(values)
    sides = fields.sides()
    limited = False if sides is None else (sides != 0) & ~missing
    cut = np.zeros(values.shape[1], dtype=bool)
    for ends in fields.bounds or ():
        cut |= np.isfinite(ends).any(axis=0)
    images, errors, jacobians = forward.carry(values, error_var, matrix, probed=cut | limited)

    carried: dict[str, Any] = {"low": None, "high": None}
    if sides is not None:
        _refuse_mixing(forward, jacobians, limited, "holds limits")
        sides = (np.sign(jacobians) @ (sides * limited)[..., None])[..., 0]
        carried.update(upper_limit=sides > 0, lower_limit=sides < 0)
    if cut.any():
        _refuse_mixing(forward, jacobians, cut, "has bounds")
        carried["low"], carried["high"] = _bounds(forward, jacobians, fields.bounds, cut)
    if fields.completeness is not None:
        rows = np.where(missing, forward.center, values)
        allowed = ROUNDING * forward.spread
        if back is None or (abs(back(forward.function(rows)) - rows) > allowed).any():
            raise _refusal(forward, "has no exact inverse, which completeness needs")
        carried["completeness"] = Composed(fields.completeness, back)
    if fields.projection is not None:
        if matrix is None or _shifts(forward, matrix):
            raise _refusal(forward, "shifts or bends the values, which a projection cannot follow")
        carried["projection"] = matrix @ np.where(missing[..., None], 0, fields.projection)
    if laws_of(fields._replace(dof=None)):
        errors = _carry_laws(
            forward, values, error_var, fields, (images, errors, jacobians), carried
        )
    return images, errors, fields._replace(**carried)


@np.errstate(all="ignore")
def _carry_laws(
    forward: Map,
    values: Array,
    error_var: Array,
    fields: Incomplete,
    transformed: tuple[Array, Array, Array],
    carried: dict[str, Any],
) -> Array:
    """Add the laws to the ``carried`` fields, and return the errors. Raises if one cannot follow.

    The ends of an interval or of asymmetric errors are transformed as values are.
    """
    images, errors, jacobians = transformed
    present = ~np.isnan(values)
    binned = present & (fields.least is not None and fields.least > -np.inf)
    marked = np.any(curved(fields) | binned, axis=0)
    _refuse_mixing(forward, jacobians, marked, f"has {' or '.join(laws_of(fields))}")
    follows = jacobians.any(axis=0) & marked

    def moved(field: Array, blank: Any = np.nan) -> Array:
        """A field of the inputs as one of the outputs."""
        return np.where(follows.any(axis=1), field[:, follows.argmax(axis=1)], blank)

    def ends(shifted: Array, own: Array, name: str) -> Array:
        """The images of the `shifted` values, which stand in where they are `own`."""
        found = forward.function(np.where(own, shifted, np.where(present, values, forward.center)))
        for row, _ in np.argwhere(moved(own, False) & ~np.isfinite(found)):
            raise ValueError(
                f"{forward.transformer!r} has no value at one end of {name} in row {row}. "
                + _LOG_REMEDY
            )
        return found

    slopes = np.einsum("nkj,kj->nk", jacobians, follows)
    for name in "log", "exposure", "trials":
        if (field := getattr(fields, name)) is not None:
            carried[name] = moved(field)
            factors = abs(slopes) if name == "log" else 1
            kept = np.isclose(images, factors * moved(values), ROUNDING, 0, equal_nan=True)
            if (~kept & np.isfinite(carried[name])).any():
                raise _refusal(
                    forward, f"changes a column with {name}, which its law cannot follow"
                )
    if fields.between:
        shares = np.linspace(0, 1, _PROBES_OF_EACH_ROW)
        path = [ends(fields.least + s * (values - fields.least), binned, "between") for s in shares]
        steps = np.diff(path, axis=0)
        if ((steps > 0).any(axis=0) & (steps < 0).any(axis=0)).any():
            raise _refusal(forward, "turns round between the two limits of a value")
        both = np.sort([path[0], images], axis=0)
        carried["least"], carried["most"] = np.where(moved(binned, False), both, np.nan)
    if fields.asymmetry is not None:
        own = present & (abs(fields.asymmetry) > 0) & (variances_of(error_var) > 0)
        own &= fields.sides() is None or fields.sides() == 0
        stds = np.sqrt(variances_of(error_var))
        shifts = (stds * (fields.asymmetry + side) for side in (-1, 1))
        low, high = np.sort(
            [ends(values + s, own, "the asymmetric errors") for s in shifts], axis=0
        )
        own = moved(own, False)
        if (own & ~((low <= images) & (images <= high)) & (abs(moved(fields.asymmetry)) < 1)).any():
            raise _refusal(forward, "turns round within an asymmetric error")
        asymmetry = (high + low - 2 * images) / (high - low)
        carried["asymmetry"] = np.where(own, asymmetry.clip(-1, 1), 0)
        variances = np.square(high - low) / 4
        if errors.ndim == 3:
            own = own[:, None] & np.eye(own.shape[1], dtype=bool)
            variances = variances[:, None]
        errors = np.where(own, variances, errors)
    return errors


def _shifts(forward: Map, matrix: Array) -> Any:
    """Tell whether an affine map moves the origin by more than its rounding."""
    origin = forward.function(np.zeros_like(matrix[:1]))
    return (abs(origin) > 1e-12 * abs(matrix) @ forward.spread).any()


def _refusal(forward: Map, fault: str) -> ValueError:
    return ValueError(
        f"{forward.transformer!r} {fault}. Leave this step out: a fit does not depend on the units "
        "or the origin of its features."
    )


def _refuse_mixing(forward: Map, jacobians: Array, marked: Any, what: str) -> None:
    """Raise if a `marked` entry (n, d) or column (d,) shares an output, or has two."""
    depends = jacobians != 0
    shared = (depends & (depends.sum(axis=2, keepdims=True) > 1)).any(axis=1)
    if (bad := marked & (shared | (depends.sum(axis=1) > 1))).any():
        raise _refusal(forward, f"mixes or repeats column {np.argwhere(bad)[0, 1]}, which {what}")


def _images(forward: Map, j: int, values: Array) -> Array:
    """Transform rows that have the `values` in column j, and are otherwise at the center."""
    rows = np.tile(forward.center, (len(values), 1))
    rows[:, j] = values
    try:
        return forward.function(rows)
    except ValueError:
        # Some transformers refuse the very edge of their domain, as Box and Cox's does 0.
        rows[:, j] = np.nextafter(values, forward.center[j])
        return forward.function(rows)


def _bounds(forward: Map, jacobians: Array, bounds: Any, cut: Array) -> Array:
    """Return the two bounds (2, n or 1, m) of the outputs. One beyond the domain is open."""
    ends = np.array(np.broadcast_arrays(*bounds), dtype=float)
    open_ends = np.array(OPEN_ENDS)[:, None]
    found = np.full((*ends.shape[:2], jacobians.shape[1]), open_ends[..., None])
    for j in np.flatnonzero(cut).tolist():
        outputs = np.flatnonzero(jacobians[..., j].any(axis=0))
        if len(outputs) != 1:
            raise _refusal(forward, f"drops column {j}, whose bounds selected the rows")
        (k,) = outputs
        slopes = jacobians[:, k, j]
        if slopes.min() < 0 < slopes.max():
            raise _refusal(forward, f"both rises and falls with column {j}, which has bounds")
        direction = 1 if slopes.max() > 0 else -1
        finite = np.isfinite(ends[..., j])
        closed = np.where(finite, ends[..., j], forward.center[j])
        spanned = np.append(closed, forward.center[j])
        path = _images(forward, j, np.linspace(spanned.min(), spanned.max(), _PROBES))[:, k]
        if (direction * np.diff(path[np.isfinite(path)]) < 0).any():
            raise _refusal(forward, f"turns round between the rows and a bound of column {j}")
        images = _images(forward, j, closed.ravel())[:, k].reshape(closed.shape)
        images = np.where(finite & ~np.isnan(images), images, direction * open_ends)
        found[..., k] = images[::direction]
    return found
