"""What a transformer does to each field of `Measurements`, or why the field cannot follow it."""

from typing import Any, NamedTuple

import numpy as np

from .._typing import Array
from .checks import ROUNDING, variances_of
from .derivatives import LOG_REMEDY, Map, filled
from .fields import Composed, Incomplete
from .laws import curved, laws_of

# The points along a column with limits or bounds at which a transformer must keep its direction.
_PROBES = 256
_LEAVE_OUT = (
    "Leave this step out: a fit does not depend on the units or the origin of its features."
)


class _Route(NamedTuple):
    """The way from the columns of ``values`` (n, d) to those of their ``images`` (n, m).

    ``links`` (m, d) flags the inputs on which each output depends. A column that has a field must
    lead to one output, which depends on no other. ``slopes`` (n or 1, m) are those of such outputs.
    """

    forward: Map
    values: Array
    images: Array
    links: Array
    slopes: Array

    def refuse(self, bad: Any, fault: str) -> None:
        """Raise if anything is `bad`. The `fault` is formatted with the first such column."""
        for index in np.argwhere(bad):
            raise self.forward.refusal(f"{fault.format(*index[-1:])}. {_LEAVE_OUT}")

    def moved(self, field: Array, blank: Any = np.nan) -> Array:
        """Return a field (..., d) of the inputs as one (..., m) of the outputs."""
        return np.where(self.links.any(axis=1), field[..., self.links.argmax(axis=1)], blank)

    def images_of(self, ends: Array, others: Array) -> Array:
        """Transform the finite `ends` as values are, in rows filled with `others`. Else NaN."""
        is_end = np.isfinite(ends)
        rows = np.where(is_end, ends, others)
        try:
            found = self.forward.function(rows)
        except ValueError:
            # Some transformers refuse the very edge of their domain, as Box and Cox's does 0.
            found = self.forward.function(np.nextafter(rows, self.forward.center))
        return np.where(self.moved(is_end, False), found, np.nan)

    def ends_of_rows(self, ends: Array, name: str) -> Array:
        """Transform the finite `ends` (n, d), each in its own row. Raises if one has no image."""
        found = self.images_of(ends, filled(self.values, self.forward.center))
        for row, _ in np.argwhere(self.moved(np.isfinite(ends), False) & ~np.isfinite(found)):
            raise self.forward.refusal(
                f"has no value at one end of {name} in row {row}. {LOG_REMEDY}"
            )
        return found


@np.errstate(all="ignore")
def carry_measurements(
    forward: Map, values: Array, error_var: Array, fields: Incomplete
) -> tuple[Array, Array, Incomplete]:
    """Transform values, errors and every field, or refuse a field that cannot follow."""
    if not fields.given:
        is_plain = forward.matrix is None and error_var.ndim == 2
        found = is_plain and forward.carry_elementwise(values, error_var)
        return *(found or forward.carry(values, error_var, probed=False))[:2], fields
    sides = fields.sides()
    limited = ~np.isnan(values) & (sides is not None and sides != 0)
    has_curve = curved(fields)
    cut = np.zeros(values.shape[1], dtype=bool)
    for ends in fields.bounds or ():
        cut |= np.isfinite(ends).any(axis=0)
    # Rows may share their bounds, which then cannot follow even an exact column that is mixed in.
    images, errors, jacobians = forward.carry(values, error_var, limited | has_curve | cut.any())
    links: Any = jacobians.any(axis=0)
    route = _Route(forward, values, images, links, jacobians.sum(axis=2))

    is_mixed = (links.sum(axis=0) > 1) | links[links.sum(axis=1) > 1].any(axis=0)
    mixes = "mixes or repeats column {}, which"
    route.refuse(is_mixed & limited, f"{mixes} holds limits")
    route.refuse(is_mixed & cut, f"{mixes} has bounds")
    route.refuse(is_mixed & has_curve, f"{mixes} has {' or '.join(laws_of(fields))}")
    route.refuse(cut & ~links.any(axis=0), "drops column {}, whose bounds selected the rows")
    # A map with a matrix is known to be affine at the values, but not at other ends.
    if cut.any() or fields.between or (forward.matrix is None and limited.any()):
        _require_one_direction(route, fields, limited.any(axis=0) | cut, cut)

    carried = _scales(route, fields) | {"low": None, "high": None}
    if sides is not None:
        sides = np.sign(route.slopes) * route.moved(sides * limited, 0)
        carried.update(upper_limit=sides > 0, lower_limit=sides < 0)
    if cut.any():
        # A bound beyond the transformer's domain is open.
        low, high = (route.images_of(ends, forward.center) for ends in fields.bounds)
        falls = (route.slopes < 0).any(axis=0)
        carried["low"] = filled(np.where(falls, high, low), -np.inf)
        carried["high"] = filled(np.where(falls, low, high), np.inf)
    if fields.between:
        other_end = route.ends_of_rows(np.where(limited, fields.least, np.nan), "between")
        carried.update(least=np.minimum(other_end, images), most=np.maximum(other_end, images))
    if fields.asymmetry is not None:
        stds = np.where(limited, 0, np.sqrt(variances_of(error_var)))
        carried["asymmetry"], errors = _asymmetric(route, fields.asymmetry, stds, errors)
    if fields.completeness is not None:
        rows = filled(values, forward.center)
        back: Any = forward.inverse
        is_lost = (
            back is None or abs(back(forward.function(rows)) - rows) > ROUNDING * forward.spread
        )
        route.refuse(is_lost, "has no exact inverse, which completeness needs")
        carried["completeness"] = Composed(fields.completeness, back)
    if fields.projection is not None:
        route.refuse(
            not _is_linear(forward), "shifts or bends the values, which a projection cannot follow"
        )
        seen = np.where(np.isnan(values)[..., None], 0, fields.projection)
        carried["projection"] = forward.matrix @ seen
    return images, errors, fields._replace(**carried)


def _require_one_direction(route: _Route, fields: Incomplete, has_ends: Array, cut: Array) -> None:
    """Raise unless the map only rises or only falls along the columns (d,) with limits or bounds.

    Otherwise what lies on one side of an end would not lie on one side of its image.
    """
    center = route.forward.center
    ends = np.vstack([route.values, *(fields.bounds or ()), *(fields.between or ())])
    ends = np.where(np.isfinite(ends) & has_ends, ends, center)
    path = route.images_of(np.linspace(ends.min(axis=0), ends.max(axis=0), _PROBES), center)
    steps = np.vstack([np.diff(path, axis=0), route.slopes * route.moved(cut, 0)])
    turns = (steps > 0).any(axis=0) & (steps < 0).any(axis=0)
    route.refuse(
        has_ends & route.links[turns].any(axis=0),
        "turns round in column {}: its limits or bounds need a transform that only rises or falls",
    )


def _scales(route: _Route, fields: Incomplete) -> dict[str, Any]:
    """Return the laws that set a scale. A count must stay as it is, and a log only be rescaled."""
    carried = {}
    for name, factors in ("log", abs(route.slopes)), ("exposure", 1), ("trials", 1):
        if (field := getattr(fields, name)) is not None:
            carried[name] = route.moved(field)
            allowed = factors * route.moved(route.values)
            kept = np.isclose(route.images, allowed, ROUNDING, 0, equal_nan=True)
            route.refuse(
                ~kept & np.isfinite(carried[name]),
                f"changes a column with {name}, which its law cannot follow",
            )
    return carried


def _asymmetric(route: _Route, asymmetry: Array, stds: Array, errors: Array) -> tuple[Array, Array]:
    """Return the outputs' asymmetry and `errors`, from the two ends of each asymmetric error."""
    stds = np.where(abs(asymmetry) * stds > 0, stds, np.nan)
    ends = (route.values + stds * (asymmetry + side) for side in (-1, 1))
    low, high = np.sort([route.ends_of_rows(end, "the asymmetric errors") for end in ends], axis=0)
    below = route.images - low
    above = high - route.images
    route.refuse(
        (np.minimum(below, above) < 0) & (abs(route.moved(asymmetry)) < 1),
        "turns round within an asymmetric error",
    )
    variances = np.square(high - low) / 4
    if errors.ndim == 3:
        variances = np.where(np.eye(low.shape[1], dtype=bool), variances[:, None], np.nan)
    return filled((above - below) / (high - low), 0).clip(-1, 1), filled(variances, errors)


def _is_linear(forward: Map) -> bool:
    """Tell whether a map is affine, and moves the origin by no more than its rounding."""
    if forward.matrix is None:
        return False
    origin = forward.function(np.zeros_like(forward.matrix[:1]))
    return not (abs(origin) > 1e-12 * abs(forward.matrix) @ forward.spread).any()
