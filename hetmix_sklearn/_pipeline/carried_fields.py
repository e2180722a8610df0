"""Limits, selections and projections behind a transformer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._input.incomplete import OPEN_ENDS, Composed, Incomplete
from .._typing import Array
from .jacobians import MAP_TOLERANCE, Map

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
    missing = np.isnan(values)
    sides = fields.sides()
    limited = False if sides is None else (sides != 0) & ~missing
    cut = np.zeros(values.shape[1], dtype=bool)
    for ends in fields.bounds or ():
        cut |= np.isfinite(ends).any(axis=0)
    images, errors, jacobians = forward.carry(values, error_var, matrix, probed=cut | limited)

    carried: dict[str, Any] = {}
    if sides is not None:
        _refuse_mixing(forward, jacobians, limited, "holds limits")
        sides = (np.sign(jacobians) @ (sides * limited)[..., None])[..., 0]
        carried.update(upper_limit=sides > 0, lower_limit=sides < 0)
    if cut.any():
        _refuse_mixing(forward, jacobians, cut, "has bounds")
        carried["low"], carried["high"] = _bounds(forward, jacobians, fields.bounds, cut)
    if fields.completeness is not None:
        rows = np.where(missing, forward.center, values)
        allowed = MAP_TOLERANCE * forward.spread
        if back is None or (abs(back(forward.function(rows)) - rows) > allowed).any():
            raise _refusal(forward, "has no exact inverse, which completeness needs")
        carried["completeness"] = Composed(fields.completeness, back)
    if fields.projection is not None:
        if matrix is None or _shifts(forward, matrix):
            raise _refusal(forward, "shifts or bends the values, which a projection cannot follow")
        carried["projection"] = matrix @ np.where(missing[..., None], 0, fields.projection)
    return images, errors, Incomplete(**carried)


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
