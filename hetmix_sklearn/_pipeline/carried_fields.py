"""Limits, selections and projections behind a transformer."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .._input.incomplete import Composed, Incomplete
from .._typing import Array
from .jacobians import Map

# A transformer and its inverse must return a value to within this share of its feature's range.
_ROUND_TRIP = 1e-6
_PROBES = 256


def carry_measurements(
    forward: Map,
    back: Callable[[Array], Array] | None,
    values: Array,
    error_var: Array,
    fields: Incomplete,
    matrix: Array | None,
) -> tuple[Array, Array, Incomplete]:
    """`Map.carry`, with the fields. ``back`` is the inverse function, if there is one."""
    sides = fields.sides()
    carried = Incomplete()
    sides = np.zeros(values.shape, dtype=np.int8) if sides is None else sides * ~np.isnan(values)
    cut = np.zeros(values.shape[1], dtype=bool)
    if fields.low is not None:
        cut = (np.isfinite(fields.low) | np.isfinite(fields.high)).any(axis=0)
    images, errors, jacobians = forward.carry(values, error_var, matrix, cut | (sides != 0))

    if fields.sides() is not None:
        _refuse_mixing(forward, jacobians, sides != 0, "holds limits")
        sides = (np.sign(jacobians) @ sides[..., None])[..., 0]
        carried = carried._replace(upper_limit=sides > 0, lower_limit=sides < 0)
    if cut.any():
        _refuse_mixing(forward, jacobians, cut[None], "has bounds")
        low, high = _bounds(forward, jacobians, fields, np.flatnonzero(cut))
        carried = carried._replace(low=low, high=high)
    if fields.completeness is not None:
        rows = np.where(np.isnan(values), forward.center, values)
        if (
            back is None
            or (abs(back(forward.function(rows)) - rows) > _ROUND_TRIP * forward.spread).any()
        ):
            raise _refusal(forward, "has no exact inverse, which completeness needs")
        carried = carried._replace(completeness=Composed(fields.completeness, back))
    if fields.projection is not None:
        origin = np.zeros((1, len(cut)))
        if (
            matrix is None
            or (abs(forward.function(origin)) > 1e-12 * abs(matrix) @ forward.spread).any()
        ):
            raise _refusal(forward, "shifts or bends the values, which a projection cannot follow")
        projection = np.where(np.isnan(values)[..., None], 0, fields.projection)
        carried = carried._replace(projection=matrix @ projection)
    return images, errors, carried


def _refusal(forward: Map, fault: str) -> ValueError:
    return ValueError(
        f"{forward.transformer!r} {fault}. Leave this step out: a fit does not depend on the units "
        "or the origin of its features."
    )


def _refuse_mixing(forward: Map, jacobians: Array, marked: Array, what: str) -> None:
    """A marked entry (n or 1, d) must not share an output with another, nor have two."""
    depends = jacobians != 0
    shared = (depends & (depends.sum(axis=2, keepdims=True) > 1)).any(axis=1)
    if (bad := marked & (shared | (depends.sum(axis=1) > 1))).any():
        raise _refusal(forward, f"mixes or repeats column {np.argwhere(bad)[0, 1]}, which {what}")


def _images(forward: Map, j: int, values: Array) -> Array:
    rows = np.tile(forward.center, (len(values), 1))
    rows[:, j] = values
    try:
        return forward.function(rows)
    except ValueError:
        # Some transformers refuse the very edge of their domain, as Box and Cox's does 0.
        rows[:, j] = np.nextafter(values, forward.center[j])
        return forward.function(rows)


def _bounds(forward: Map, jacobians: Array, fields: Incomplete, cut: Array) -> Any:
    """The two bounds (2, n or 1, m) of the outputs. One beyond the transformer's domain is open."""
    ends = np.array(np.broadcast_arrays(fields.low, fields.high), dtype=float)
    open_ends = np.array([[-np.inf], [np.inf]])
    found = np.full((*ends.shape[:2], jacobians.shape[1]), open_ends[..., None])
    for j in cut:
        signs = np.sign(jacobians[:, :, j])
        outputs = np.flatnonzero(signs.any(axis=0))
        if len(outputs) != 1:
            raise _refusal(forward, f"drops column {j}, whose bounds selected the rows")
        if (sign := signs[:, outputs[0]]).min() < 0 < sign.max():
            raise _refusal(forward, f"both rises and falls with column {j}, which has bounds")
        direction = np.sign(sign.sum())
        finite = np.isfinite(ends[..., j])
        spanned = np.r_[ends[finite, j], forward.center[j]]
        along = np.linspace(spanned.min(), spanned.max(), _PROBES)
        images = _images(
            forward, j, np.r_[np.where(finite, ends[..., j], forward.center[j]).ravel(), along]
        )
        images, along = (
            images[:-_PROBES, outputs[0]].reshape(finite.shape),
            images[-_PROBES:, outputs[0]],
        )
        if (direction * np.diff(along[np.isfinite(along)]) < 0).any():
            raise _refusal(forward, f"turns round between the rows and a bound of column {j}")
        images = np.where(finite & ~np.isnan(images), images, direction * open_ends)
        found[..., outputs[0]] = images if direction > 0 else images[::-1]
    return found
