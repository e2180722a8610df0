"""Wald and percentile intervals, and intervals for any number that follows from the estimates."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit, ndtr

from .._engine.core.matrices import diagonal, outer
from .._engine.core.table import Constraint, Table
from .._engine.optimize.roots import rising_roots
from .._typing import Array
from .calibration import Calibration, Robust
from .information import Louis
from .profile import (
    CERTAIN,
    FARTHEST,
    UNBOUNDED,
    UNDERFLOWING,
    Goals,
    find_ends,
    over_maxima,
    rough_change,
)
from .spreads import Integral


def wald_ends(estimates: Array, reach: Array, constraints: Array, totals: Array) -> Array:
    """Estimates (Q,) moved by ``reach`` (..., Q): shares by their logit, spreads by their log.

    A spread that the reach could take past 0 goes by the log of its total instead, which is the
    spread with a typical error added. So it can start at 0, and can leave it.
    """
    noise = np.where(np.abs(reach) > estimates, np.maximum(totals - estimates, 0), 0)
    # Fixed values, which may be 0 or 1, divide 0 by 0 here and are put back below.
    with np.errstate(all="ignore"):
        shares = expit(logit(estimates) + reach / (estimates * (1 - estimates)))
        positive = np.maximum((estimates + noise) * np.exp(reach / (estimates + noise)) - noise, 0)
    ends = np.where(constraints == Constraint.POSITIVE, positive, estimates + reach)
    return np.where(reach == 0, estimates, np.where(constraints == Constraint.SHARE, shares, ends))


def percentile_interval(replicates: Array, error: Array, level: float) -> Array:
    """The central quantiles of replicates (R, ...), as (..., 2); NaN where their error is."""
    interval = np.full((*error.shape, 2), np.nan)
    known = ~np.isnan(error)
    if known.any():
        interval[known] = np.quantile(replicates[:, known], [0.5 - level / 2, 0.5 + level / 2], 0).T
    return interval


def p_values(
    reach: Callable[[Array, Array], Array], gaps: Array, errors: Array, tolerance: float
) -> Array:
    """Find the tails (m,), both together, at which intervals first hold the values that are tested.

    Those lie ``gaps`` from the estimates. ``reach(tails, numbers)`` gives the end on their side,
    less the estimate. The search is in the logarithm of the normal score, from that of ``errors``.

    An end can jump to infinity, as where a profile passes to other labels. To find that level takes
    many searches. If it is lost in the rounding of 1 - p, the p-value is that rounding, as a bound.
    """
    least, rounding, most = np.log([_SHORT_STEP, CERTAIN, UNDERFLOWING])

    def excess(logs: Array, numbers: Array) -> Array:
        shares = reach(ndtr(-np.exp(logs)), numbers) / gaps[numbers]
        shares[np.isinf(shares) & (logs > rounding) & (gaps[numbers] != 0)] = np.nan
        # An end at a wall stays there, however far beyond its level the search has gone.
        is_past = (shares == 1) | (gaps[numbers] == 0)
        # An end that is far past the value says little about the level at which it gets there.
        return np.where(is_past, np.inf, np.log(np.abs(shares)).clip(max=1))

    with np.errstate(all="ignore"):
        start = np.nan_to_num(np.log(np.abs(gaps) / errors))
    logs = rising_roots(excess, start, least, most, tolerance, tolerance)
    if (lost := np.flatnonzero(np.isnan(logs))).size:
        logs[lost] = rising_roots(
            lambda at, numbers: excess(at, lost[numbers]),
            np.full(len(lost), rounding),
            least,
            rounding,
            tolerance,
            tolerance,
        )
    scores = np.exp(logs)
    return np.where((gaps == 0) & (scores > 0), 1, 2 * ndtr(-scores))


# Steps in rough standard errors. The short one gives a slope. The long one is for a function that
# is level at the fit, as a tail probability is at a spread of 0, and bounds the trial points.
_SHORT_STEP = 1e-4
_LONG_STEP = 2.0
# Trial points lie at these shares of the way to the cut-off.
_TRIAL_SHARES = np.array([0.9, 0.3, -0.9, -0.3])
# The root of the deviance must come this close to its goal, as the ends are not extrapolated.
VERY_CLOSE = 5e-4
# A Wald interval looks at the function on these rings around the fit, and in these directions.
_RADII = np.linspace(0, 1, 9)
_ANGLES = np.linspace(0, 2 * np.pi, 25)


def _unit_vector(vector: Array) -> Array:
    return vector / (np.linalg.norm(vector) or 1)


def _range_along(function: Callable[[float], float]) -> Array:
    """The least and the greatest value (2,) from -1 to 1. Both are infinite across a pole.

    Where the function turns, each extreme is looked at ever closer. Only at a pole does it run off.
    """
    places = np.r_[-_RADII[:0:-1], _RADII]
    values = np.array([function(place) for place in places])
    ends = np.array([np.nanmin(values), np.nanmax(values)])
    steps = np.diff(values[~np.isnan(values)])
    if (steps >= 0).all() or (steps <= 0).all():
        return ends
    size = np.ptp(ends)
    for end, find in enumerate([np.nanargmin, np.nanargmax]):
        near = places
        found = values
        while np.ptp(near) > _SHORT_STEP**2 and not np.isnan(found).all():
            best = near[find(found)]
            step = near[1] - near[0]
            ends[end] = found[find(found)]
            near = np.linspace(max(best - step, -1), min(best + step, 1), len(_RADII))
            found = np.array([function(place) for place in near])
    return np.where(abs(ends - function(0)) > UNBOUNDED * size, [-np.inf, np.inf], ends)


class Derived:
    """A function of the flat estimates (Q,), which are ``here`` at the fit.

    ``scales`` are rough standard errors, and 0 for the estimates that are fixed.

    Attributes
    ----------
    value : float
    by_estimate : array of shape (Q,)
        The slope by each estimate alone, in `unit`. It tells which ones matter. Where estimates are
        nearly collinear it is too rough for an error, which takes slopes along their joint moves.
    unit : float
        The largest change over one of the scales, so that squares of slopes do not underflow.
    """

    def __init__(
        self, function: Callable[[Array], float], table: Table, here: Array, scales: Array
    ) -> None:
        self.function = function
        self.table = table
        self.here = here
        self.value = function(here)
        self.ranges = table.ranges.T
        self.scales = scales
        seen = scales * table.column(lambda attribute: attribute.root is None)
        for step in _SHORT_STEP, _LONG_STEP:
            changes = self.slopes(here, np.diag(seen), step)
            if changes.any():
                break
        self.step = step
        self.unit = float(np.abs(changes).max()) or 1.0
        self.by_estimate = changes / self.unit / np.where(seen > 0, seen, 1)

    @np.errstate(all="ignore")
    def __call__(self, estimates: Array) -> float:
        """Evaluate the function; NaN outside the estimates' range and where it has no value."""
        valid = estimates.clip(*self.ranges)
        if (np.abs(valid - estimates) > _SHORT_STEP**2 * self.scales).any():
            return np.nan
        try:
            return self.function(valid)
        except (ValueError, ArithmeticError):
            return np.nan

    def slopes(self, estimates: Array, moves: Array, step: float) -> Array:
        """Differences along each of the moves (m, Q); one-sided where the other has no value."""
        slopes = np.zeros(len(moves))
        middle = self(estimates)
        for j in np.flatnonzero(moves.any(axis=1)):
            sides = [side * (self(estimates + side * step * moves[j]) - middle) for side in (-1, 1)]
            known = list(filter(np.isfinite, sides))
            if known:
                slopes[j] = sum(known) / len(known) / step
        return slopes

    def ignores_others(self, point: Array) -> bool:
        """Whether, at a point (Q,), the estimates with no slope can move far and change nothing."""
        moves = np.outer([-_LONG_STEP, _LONG_STEP], self.scales * (self.by_estimate == 0))
        return all(self((point + move).clip(*self.ranges)) == self(point) for move in moves)

    @np.errstate(invalid="ignore")
    def carried(self, sole: int, ends: Array) -> Array | None:
        """The function at the ends (2,) of one estimate, if it is a monotone function of that."""
        centre = self.here[sole]
        scale = self.scales[sole]
        first, last = np.arctan((ends - centre) / scale)
        angles = np.linspace(first, last, len(_ANGLES))
        points = np.tile(self.here, (len(angles), 1))
        points[:, sole] = np.r_[ends[0], centre + scale * np.tan(angles[1:-1]), ends[1]]
        values = np.array([self(point) for point in points])
        is_monotone = (values[1:] >= values[:-1]).all() or (values[1:] <= values[:-1]).all()
        if is_monotone and all(map(self.ignores_others, points[[0, -1]])):
            return np.sort(values[[0, -1]])
        return None

    def location_slopes(self, integral: Integral) -> Array:
        """The slopes (G, r) by the locations of the integral, in `unit`."""
        moves = integral.by_location
        moves = moves * moves[..., self.by_estimate != 0].any(axis=-1, keepdims=True)
        slopes = self.slopes(self.here, np.concatenate(moves), self.step)
        return slopes.reshape(moves.shape[:2]) / self.unit

    def integrated_interval(self, integral: Integral, tail: float, rise: Array) -> Array:
        """The function's range along its doubt in the locations, and as spreads ``rise`` (Q,)."""
        slopes = self.location_slopes(integral)
        reach = integral.location_reach(slopes[..., None], np.array([tail]))
        direction = np.tensordot(slopes, integral.by_location) / (np.vdot(slopes, slopes) or 1)
        ends = _range_along(lambda t: self(self.here + direction * abs(t) * reach[0, int(t > 0)]))
        values = [*ends, self(self.here + rise * (self.by_estimate != 0))]
        return np.array([np.nanmin(values), np.nanmax(values)])

    def calibrated(self, calibration: Calibration) -> Calibration:
        """The calibration of the function's one value, in `unit`."""
        root = self.slopes(self.here, calibration.root.T, self.step) / self.unit
        return calibration.along(self.by_estimate, root)

    def standard_error(self, own: Calibration, robust: Robust) -> float:
        """The function's standard error, from its ``own`` calibration; NaN if it has none."""
        errors = own.errors(robust)
        return np.nan if own.boundary[0] or own.unknown[0] else self.unit * float(errors[0])

    def wald_interval(
        self, calibration: Calibration, own: Calibration, tail: float, robust: Robust
    ) -> Array:
        """The function's range over two moves: that of its greatest doubt, and off the boundary.

        Each estimate moves on the scale of its own Wald interval, and matrices stay valid.
        """
        if own.unknown[0]:
            return np.full(2, np.nan)
        pull = own.followed_ratios(robust) * own.root[0]
        regular = calibration.root @ pull * own.reach(tail, robust) / (own.root[0] @ pull or 1)
        reach = np.where(calibration.boundary, calibration.reach(tail, robust), 0)
        outward = reach * _unit_vector(reach * self.by_estimate)

        def moved(move: Array) -> float:
            point = wald_ends(self.here, move, self.table.constraints, calibration.totals)
            return self(self._with_valid_correlations(point))

        values = list(_range_along(lambda t: moved(t * regular)))
        if outward.any():
            moves = np.outer(np.cos(_ANGLES), regular) + np.outer(np.sin(_ANGLES), outward)
            values += map(moved, np.kron(_RADII[:, None], moves))
        return np.array([np.nanmin(values), np.nanmax(values)])

    def _with_valid_correlations(self, estimates: Array) -> Array:
        arrays = self.table.unflatten(estimates)
        for key in (attribute.key for attribute in self.table if attribute.symmetric):
            limits = np.sqrt(outer(diagonal(arrays[key]), diagonal(arrays[key])))
            arrays[key] = arrays[key].clip(-limits, limits)
        return self.table.column(lambda attribute: arrays[attribute.key])

    def profile_interval(
        self, louis: Louis, rivals: Sequence[Array], cut_off: float, sides: Sequence[int] = (-1, 1)
    ) -> Array:
        """Find where the deviance reaches the cut-off. A side not sought stays at the value."""

        def around(maximum: Louis, cut_offs: Array) -> Array:
            profile = _Profile(self, maximum, cut_offs[0])
            return np.array([[profile.end(s) if s in sides else profile.origin for s in (-1, 1)]])

        # A contrast takes its sign from the order of the components, which matching may reverse.
        owners = self.table.owners[self.by_estimate != 0]
        is_contrast = len(set(owners)) > 1
        return over_maxima(louis, rivals, np.array([cut_off]), around, also_as_given=is_contrast)[0]


class _Profile:
    """The profile of a function around one maximum.

    A tether has no hold on a function that is level, so each end starts from the best of some
    ``trials`` (B, K, q) that are not rejected. The first is the maximum.
    """

    def __init__(self, derived: Derived, louis: Louis, cut_off: float) -> None:
        self.derived = derived
        self.louis = louis
        self.fit = louis.fit
        self.cut_off = cut_off
        self.scales = rough_change(louis, self.fit.model.layout.flatten)
        # Trials lie along each axis of the information, and along the function's steepest rise.
        curvatures, directions = louis.spectrum
        errors = np.maximum(curvatures, _LONG_STEP**-2) ** -0.5
        rise = self.gradient(self.fit.params, derived.step) / derived.unit @ louis.axes * errors
        axes = directions * errors
        steps = np.vstack([axes.T, axes @ _unit_vector(rise)])
        moved = louis.moved(np.kron(steps, np.sqrt(cut_off) * _TRIAL_SHARES[:, None]))
        trials = np.concatenate([self.fit.params[None], moved[louis.deviances(moved) < cut_off]])
        values = self.at(trials)
        known = np.isfinite(values)
        self.trials = trials[known]
        self.values = values[known]
        self.origin = self.values[0]

    def at(self, params: Array) -> Array:
        """The function's values (B,) at the points (B, K, q)."""
        return np.array([self.derived(estimates) for estimates in self.fit.estimates_at(params)])

    def gradient(self, params: Array, step: float = _SHORT_STEP) -> Array:
        """The function's gradient by the flat parameters (P,), at one point (K, q)."""
        moves = (self.fit.model.jacobian(params) * self.scales).T
        slopes = self.derived.slopes(self.fit.estimates_at(params[None])[0], moves, step)
        return slopes / np.where(self.scales > 0, self.scales, 1)

    def end(self, side: int) -> float:
        """Find the function's least (``side`` -1) or greatest (1) value that is not rejected."""
        origin = self.origin
        changes = np.abs(self.values - origin)
        sizes = np.abs(self.values)
        if not changes.any():
            return origin
        # A function that keeps its sign may span many powers of ten.
        keeps_sign = np.ptp(np.sign(self.values)) == 0
        distance = _FunctionDistance(self, side, sizes.min() if keeps_sign else 10 * sizes.max())
        reached = distance.of_values(self.values)
        best = reached.argmax()
        # However small a probability is at the fit, the search must be able to take it past 1.
        far = max(FARTHEST * changes.max(), 2 if self.values.min() >= 0 else 0)
        goals = Goals(
            root=np.sqrt([self.cut_off]),
            guess=np.array([reached[best] or np.ptp(reached)]),
            wall=np.array([np.inf]),
            farthest=distance.of_values(np.array([origin + side * far])),
            start=self.trials[[best]],
        )
        _, params = find_ends(
            self.fit, self.louis.sums.log_likelihood[0], distance, goals, range(1), VERY_CLOSE
        )
        (end,) = self.at(params)
        is_far = abs(end - origin) > UNBOUNDED * np.median(changes[changes > 0])
        is_far &= not 0 <= end <= 1  # A probability has ends, however small its usual changes.
        stopped_short = self.louis.deviances(params)[0] < (goals.root[0] - VERY_CLOSE) ** 2
        return side * np.inf if is_far and stopped_short else end


class _FunctionDistance(NamedTuple):
    """The `Distance` of one run: in asinh(f/knee), which is f near 0 and log f far from it."""

    profile: _Profile
    side: int
    knee: float

    def take(self, runs: Array) -> "_FunctionDistance":
        return self

    def bend(self, gradient: Array) -> Array:
        return gradient[:, None][:, :0]

    def of_values(self, values: Array) -> Array:
        origin = self.profile.origin
        return self.side * (np.arcsinh(values / self.knee) - np.arcsinh(origin / self.knee))

    def at(self, params: Array) -> tuple[Array, Array]:
        values = self.profile.at(params)
        gradient = self.profile.gradient(params[0])
        return self.of_values(values), self.side * gradient / np.hypot(values[:, None], self.knee)
