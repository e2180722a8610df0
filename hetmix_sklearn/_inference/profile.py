"""Profile-likelihood intervals for the estimates in a model's table.

Holding a quantity c(θ) fixed would need a constrained optimiser for each constraint. The ordinary
one is used instead, with a *tether*: the penalty stiffness · (c(θ) - target)²/2. Wherever its
maximum falls, it is an exact point of the profile, and the tether's pull is the profile's slope.
Newton's method on the root of the deviance then moves the target to the cut-off.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.special import expit, logit, ndtri

from .._engine.core.block import join_runs, take_runs
from .._engine.core.charts import ZERO_SHARE
from .._engine.core.matrices import TINY
from .._engine.core.table import Constraint
from .._engine.execution.work import batches, dispatch, run_cost, worth_workers
from .._engine.optimize.climb import NEGLIGIBLE_ROWS, Stopping, climb_by_newton
from .._engine.optimize.runs import Objective, PenaltyTerms
from .._engine.optimize.weights import for_newton
from .._typing import Array
from .fit import Fit, align
from .information import Louis

# This bounds each climb, and the number of climbs for one end.
_STOP = Stopping(tol=1e-5, max_iter=100)
# The tether is this many times stiffer than the profile.
_STIFFNESS = 30
# In roots of the deviance: a point this close to the goal ends a search, and one this far past it
# may have slipped to another maximum.
_CLOSE = 0.01
_ASTRAY = 0.5
# The first aim, and any later one, goes at most this share of the way to a wall.
_FIRST_SHARE = 0.7
_MOST_SHARE = 0.99
# One aim is at most this many times the last.
_MOST_GROWTH = 3
# A bracket this narrow, relative to its position, is closed.
_NARROW = 1e-4
# A search resolves distances within this factor of its first guess. If it cannot go on by less, it
# has met a wall, and further out the profile is taken to stay level.
FARTHEST = 1e6
# A search that gives up, or is level, short of its goal so many usual changes out has no end.
UNBOUNDED = 300
# Beyond this normal score a p-value is lost in the rounding of 1 - p, and beyond the next it is 0.
CERTAIN = -ndtri(np.finfo(float).eps / 2)
UNDERFLOWING = -ndtri(TINY)


class Distance(Protocol):
    """For each run, how far some quantity has moved outwards from its value at the fit."""

    def at(self, params: Array) -> tuple[Array, Array]:
        """The distance (B,), and its gradient (B, P)."""

    def bend(self, gradient: Array) -> Array:
        """A (B, t, P) such that -A'A is its Hessian, as far as a climb needs that."""

    def take(self, runs: Array) -> "Distance": ...


class Tether(NamedTuple):
    """The `Penalty` that draws each run's distance to its target."""

    distance: Distance
    target: Array
    stiffness: Array

    def at(self, params: Array) -> PenaltyTerms:
        distance, gradient = self.distance.at(params)
        gap = distance - self.target
        pull = -self.stiffness * gap
        along = np.sqrt(self.stiffness)[:, None, None] * gradient[:, None]
        across = np.sqrt(pull.clip(0))[:, None, None] * self.distance.bend(gradient)
        return PenaltyTerms(-pull * gap / 2, -pull[:, None] * gradient, np.hstack([along, across]))

    def take(self, runs: Array) -> "Tether":
        return Tether(self.distance.take(runs), self.target[runs], self.stiffness[runs])


class Goals(NamedTuple):
    """For each end, the root of the deviance that is sought, three distances, and a start.

    The distances are a first ``guess``, the ``wall`` where the quantity's range is known to end,
    and the ``farthest`` to try, past which the profile is taken to stay level.
    """

    root: Array
    guess: Array
    wall: Array
    farthest: Array
    start: Array


class _Points(NamedTuple):
    """A point of each profile.

    Attributes
    ----------
    params : array of shape (B, K, q)
    distance, root : arrays of shape (B,)
        The root of the deviance is NaN after a collapse.
    rate : array of shape (B,)
        The slope of the root by the distance, or 0 if it does not rise.
    crossing : array of shape (B,)
        The distance at which the tangent of the root reaches the goal.
    stalled : array of shape (B,)
        Whether the pull has grown and the distance has not, as at a wall that was not known.
    adrift : array of shape (B,)
        Whether the climb ran out of steps short of the goal.
    """

    params: Array
    distance: Array
    root: Array
    rate: Array
    crossing: Array
    stalled: Array
    adrift: Array


class _Brackets(NamedTuple):
    """Each end lies between the distances ``inner`` and ``outer``.

    The next climb goes from ``start`` to the distance ``aim``, where the root's slope should be
    ``rate``. ``collapses`` says whether the climb to ``outer`` ended in a collapse.
    """

    inner: Array
    inner_params: Array
    outer: Array
    collapses: Array
    aim: Array
    rate: Array
    start: Array


def _climb(fit: Fit, peak: float, distance: Distance, goals: Goals, brackets: _Brackets) -> _Points:
    """Climb under tethers that should come to rest at the aims."""
    goal = goals.root
    stiffness = _STIFFNESS * np.maximum(goal / brackets.aim, brackets.rate) ** 2
    target = brackets.aim + goal * brackets.rate / stiffness
    objective = Objective(fit.model, fit.rows, penalties=(Tether(distance, target, stiffness),))
    runs = climb_by_newton(objective, brackets.start, _STOP)
    reached, _ = distance.at(runs.params)
    root = np.where(runs.proper, np.sqrt(2 * np.maximum(peak - runs.log_likelihood, 0)), np.nan)
    pull = stiffness * (target - reached)
    # From a lower maximum a profile can rise above its peak, where the root has no slope. The
    # tangent of the deviance then leads the way, or ever slacker tethers would leave it up there.
    above = np.sqrt(goal**2 + 2 * (runs.log_likelihood - peak))
    rising = (pull > 0) & runs.proper
    rate = np.where(rising, pull / np.where(root > 0, np.maximum(root, _CLOSE), above), 0)
    to_go = np.where(root > 0, goal - root, above / 2)
    left = (goal**2 - root**2) / 2
    return _Points(
        params=runs.params,
        distance=reached,
        root=root,
        rate=rate,
        crossing=np.where(rising, reached + to_go / rate, np.inf),
        stalled=(left > 0) & (FARTHEST * left < goals.guess * pull),
        adrift=(runs.n_iter >= _STOP.max_iter) & (left > 0),
    )


def _narrowed(old: _Brackets, points: _Points, goals: Goals) -> _Brackets:
    """Narrow the brackets to the new points, and take the next aims within them."""
    inside = points.root < goals.root
    collapsed = np.isnan(points.root)
    low = np.where(inside, np.maximum(points.distance, old.inner), old.inner)
    high = np.where(inside, old.outer, np.where(collapsed, old.aim, points.distance))
    inner_params = np.where(inside[:, None, None], points.params, old.inner_params)

    newton = points.crossing
    is_in_bracket = (low < newton) & (newton < high)
    # No climb comes back from a plateau beyond the goal, as where a component has died.
    on_course = inside | (is_in_bracket & (points.root < goals.root + _ASTRAY))
    limit = np.minimum(_MOST_GROWTH * np.maximum(low, old.aim), low + _MOST_SHARE * (high - low))
    bracketed = np.where(is_in_bracket, newton, (low + high) / 2)
    return _Brackets(
        inner=low,
        inner_params=inner_params,
        outer=high,
        collapses=np.where(inside, old.collapses, collapsed),
        aim=np.where(high == goals.wall, np.minimum(newton, limit), bracketed),
        rate=points.rate,
        start=np.where(on_course[:, None, None], points.params, inner_params),
    )


@np.errstate(invalid="ignore", divide="ignore")
def find_ends(
    fit: Fit, peak: float, distance: Distance, goals: Goals, batch: range, tolerance: float = _CLOSE
) -> tuple[Array, Array]:
    """Find, for a batch of ends, the distance at which the goal is reached, or else the wall.

    Also returns the parameters of the last point before it. ``peak`` is the fit's log-likelihood.
    """
    found = np.zeros(len(goals.root))
    params = goals.start.copy()
    brackets = _Brackets(
        inner=found,
        inner_params=params,
        outer=goals.wall,
        collapses=np.zeros(len(found), dtype=bool),
        aim=np.minimum(goals.guess, _FIRST_SHARE * goals.wall),
        rate=goals.root / goals.guess,
        start=params,
    )
    ends = np.array(batch)[goals.wall[batch] > 0]
    goals, brackets = take_runs((goals, brackets), ends)
    for _ in range(_STOP.max_iter):
        if not ends.size:
            break
        points = _climb(fit, peak, distance.take(ends), goals, brackets)
        brackets = _narrowed(brackets, points, goals)
        low = brackets.inner
        high = brackets.outer
        close = (points.rate > 0) & (np.abs(points.root - goals.root) < tolerance)
        # A profile is level if its slope by the logarithm would not take it to the goal in reach.
        level = points.rate * low * np.log(FARTHEST) < goals.root - points.root
        endless = (points.adrift | level) & (low > UNBOUNDED * goals.guess) & (high == np.inf)
        endless |= low > goals.farthest
        closed = high - low < _NARROW * low
        # A profile that ends in a collapse before the cut-off excludes nothing on this side.
        unbounded = brackets.collapses | (high == goals.wall)
        found[ends] = np.select(
            [close, endless, points.stalled, unbounded, closed],
            [np.minimum(points.crossing, goals.wall), np.inf, low, goals.wall, low],
            default=high,
        )
        params[ends] = np.where(close[:, None, None], points.params, brackets.inner_params)
        done = close | endless | points.stalled | closed
        ends, goals, brackets = take_runs((ends, goals, brackets), ~done)
    return found[batch], params[batch]


# Shares are kept this far from 0 and 1, so that they have a logit.
_SHARES = np.finfo(float).tiny, 1 - np.finfo(float).resolution
# With this share of a row a component still counts as empty, but its logit can be moved.
_LEAST_ROWS = NEGLIGIBLE_ROWS / 10


class _EstimateDistance(NamedTuple):
    """The `Distance` of the flat estimates ``which``, on ``sides`` of ±1. Shares go by logit."""

    fit: Fit
    which: Array
    sides: Array
    origin: Array

    def take(self, runs: Array) -> "_EstimateDistance":
        return _EstimateDistance(self.fit, self.which[runs], self.sides[runs], self.origin[runs])

    def at(self, params: Array) -> tuple[Array, Array]:
        fit = self.fit
        which = self.which
        # The change of a linear estimate keeps its digits, however far its origin is.
        gradient = fit.jacobian[which]
        value = np.vecdot(gradient, fit.model.layout.flatten(params - fit.params))
        for key in (attribute.key for attribute in fit.table if not attribute.linear):
            span = fit.table.spans[key]
            runs = np.flatnonzero((which >= span.start) & (which < span.stop))
            if runs.size:
                values, slopes = fit.model.tangent(key, params[runs])
                own = np.arange(len(runs)), which[runs] - span.start
                value[runs] = values[own]
                gradient[runs] = slopes[own]
        is_share = fit.table.constraints[which] == Constraint.SHARE
        if is_share.any():
            share = np.clip(value[is_share], *_SHARES)
            value[is_share] = logit(share)
            gradient[is_share] /= (share * (1 - share))[:, None]
        return self.sides * value - self.origin, self.sides[:, None] * gradient

    def bend(self, gradient: Array) -> Array:
        """The logit of a weight has the Hessian s s' - diag s, for the shares s in the others.

        On a grid that outweighs the likelihood's own curvature between neighbours. Without it, a
        weight that should come back from 0 seems to be at rest there.
        """
        model = self.fit.model
        k = model.n_components * model.mixing.in_roots
        rises = (self.which < k) & (self.sides > 0)
        shares = (-gradient).clip(0) * rises[:, None]
        return np.sqrt(shares[:, :k, None]) * (np.eye(k, model.layout.size) - shares[:, None])


def _accepted(
    louis: Louis, rivals: Sequence[Array], cut_off: float, also_as_given: bool = False
) -> Iterator[tuple[Louis, Any]]:
    """The fit and each of the ``rivals`` (K, q) that the cut-off accepts, with their deviances.

    A rival has its labels matched to the fit's, and if wanted comes again with those that it had.
    """
    yield louis, 0
    fit = louis.fit
    if rivals:
        others = np.array(rivals)
        others = others[louis.deviances(others) < cut_off]
        matched, _ = align(fit.model, fit.rows, fit.params, others)
        again = (matched != others).any(axis=(1, 2)) & also_as_given
        for params in [*matched, *others[again]]:
            rival = Louis(off_zero(replace(fit, params=params)))
            yield rival, louis.deviances(params[None]).clip(0)


def over_maxima(
    louis: Louis,
    rivals: Sequence[Array],
    cut_offs: Array,
    around: Callable[[Louis, Array], Array],
    also_as_given: bool = False,
) -> Array:
    """Find intervals (m, 2) that span ``around(maximum, what is left of the cut-offs)``.

    ``rivals`` are other maxima. One that is not rejected has accepted values around it too.
    """
    maxima = _accepted(louis, rivals, cut_offs.max(), also_as_given)
    lows, highs = np.transpose([around(each, cut_offs - deviance) for each, deviance in maxima])
    return np.c_[np.fmin.reduce(lows, axis=1), np.fmax.reduce(highs, axis=1)]


def profile_intervals(
    louis: Louis, rivals: Sequence[Array], cut_offs: Array, n_jobs: int | None
) -> Array:
    """Intervals (Q, 2) for the flat estimates; none where the cut-off is 0."""
    return over_maxima(louis, rivals, cut_offs, partial(_around, n_jobs=n_jobs))


def _around(louis: Louis, cut_offs: Array, n_jobs: int | None) -> Array:
    """Find where (Q, 2) the deviance from one maximum reaches ``cut_offs``; NaN below 0."""
    fit = louis.fit
    # A symmetric matrix, a shared coefficient and a variance all show one parameter twice.
    _, firsts, kinds = np.unique(fit.jacobian, axis=0, return_index=True, return_inverse=True)
    free = np.count_nonzero(fit.jacobian, axis=1) > 0
    distinct = np.where(free, firsts[kinds.ravel()], np.arange(len(free)))
    highest = np.zeros(len(free))
    np.maximum.at(highest, distinct, cut_offs)
    sought = np.flatnonzero(free & (highest > 0)).repeat(2)

    intervals = np.repeat(np.where(free, np.nan, fit.flat_estimates)[:, None], 2, axis=1)
    if sought.size:
        end = np.arange(len(sought)) % 2
        intervals[sought, end], _ = _ends(louis, sought, 2 * end - 1, highest[sought], n_jobs)
    # A free weight has only what the fixed ones leave.
    fixed = fit.model.mixing.fixed
    weights = fit.table.spans.get("weights", range(0))
    available = 1 - np.nansum(fixed) * np.isnan(fixed)
    intervals[weights] = np.minimum(intervals[weights], available[:, None])
    return intervals[distinct]


def profile_points(louis: Louis, estimate: int, roots: Array) -> Array:
    """The parameters along one estimate's profile, in its order: at ∓``roots``, and at the fit."""
    signed = np.r_[-roots[::-1], roots]
    _, params = _ends(louis, np.full(len(signed), estimate), np.sign(signed), signed**2, n_jobs=1)
    return np.insert(params, len(roots), louis.fit.params, axis=0)


def cut_offs_at_zero(
    louis: Louis, rivals: Sequence[Array], tested: Array, n_jobs: int | None
) -> Array:
    """The deviances (Q,) with which the profiles of the ``tested`` (Q,) estimates reach 0.

    Far from its maximum a mixture's profile is rugged and slow to follow, so there the search ends
    with a lower bound, once the p-value is lost in rounding.
    """
    found = tested * (UNDERFLOWING if louis.fit.model.is_single else CERTAIN) ** 2
    for maximum, deviance in _accepted(louis, rivals, found.max()):
        estimates = maximum.fit.flat_estimates
        # An interval spans a rival on the other side of 0 as soon as it accepts that.
        is_beyond = np.sign(estimates) * louis.fit.flat_estimates <= 0
        found = np.where(is_beyond, np.minimum(found, deviance), found)
        if (which := np.flatnonzero(found > deviance)).size:
            sides = -np.sign(estimates[which])
            ends, params = _ends(maximum, which, sides, found[which] - deviance, n_jobs, to_0=True)
            # The last point lies a little to one side of 0, and a parabola makes up for that.
            reached = maximum.fit.estimates_at(params)[np.arange(len(which)), which]
            share = np.maximum(1 - reached / estimates[which], 1 - 1 / _STIFFNESS)
            at_zero = deviance + maximum.deviances(params).clip(0) / share**2
            found[which] = np.minimum(found[which], np.where(ends == 0, at_zero, np.inf))
    return found


def _ends(
    louis: Louis,
    which: Array,
    sides: Array,
    cut_offs: Array,
    n_jobs: int | None,
    to_0: bool = False,
) -> tuple[Array, Array]:
    """The ends (B,) of the flat estimates ``which`` on ``sides`` of ±1, and the parameters there.

    With ``to_0`` they all stop at 0, as the lower end of a spread does.
    """
    fit = louis.fit
    start = np.broadcast_to(fit.params, (len(which), *fit.params.shape))
    distance = _EstimateDistance(fit, which, sides, origin=np.zeros(len(which)))
    distance = distance._replace(origin=distance.at(start)[0])
    estimate = fit.flat_estimates[which]
    constraint = fit.table.constraints[which]
    is_share = constraint == Constraint.SHARE
    share = np.clip(estimate[is_share], *_SHARES)

    root = np.sqrt(cut_offs)
    guess = root * rough_errors(louis)[which]
    # A share that is far smaller than its error has only the logarithm of their ratio to go.
    guess[is_share] = np.arcsinh(guess[is_share] / (share * (1 - share)))
    falls_to_0 = (constraint == Constraint.POSITIVE) & (sides < 0)
    goals = Goals(
        root=root,
        guess=guess,
        wall=np.where(to_0 | falls_to_0, abs(estimate), np.inf),
        farthest=np.where(is_share, -logit(ZERO_SHARE) - distance.origin, FARTHEST * guess),
        start=start,
    )

    find = partial(find_ends, fit, louis.sums.log_likelihood[0], distance, goals)
    cost = run_cost(fit.model, fit.rows.n_units)
    n_jobs = 1 if fit.rows.on_dask else worth_workers(n_jobs, cost * len(which))
    distances, params = join_runs(dispatch(find, batches(len(which), cost), n_jobs))
    reach = sides * distances
    ends = estimate + reach
    ends[is_share] = expit(logit(share) + reach[is_share])
    return ends, params


def off_zero(fit: Fit) -> Fit:
    """Give each empty component of a fit a little weight, from which a profile can start."""
    if fit.model.mixing.covariates:
        return fit
    params = fit.params.copy()
    sizes = fit.model.log_sizes(params)
    least = sizes.max() + np.log(_LEAST_ROWS / fit.rows.n_units)
    np.maximum(sizes, least, out=sizes)
    if fit.model.mixing.background:
        sizes -= max(least, 0)
    return replace(fit, model=for_newton(fit.model), params=params)


def rough_change(louis: Louis, of: Callable[[Array], Array]) -> Array:
    """Measure how much (m,) a function of the parameters changes over one unit of the chart."""
    size = louis.fit.model.layout.size
    # From a spread of 0, no one coordinate changes a covariance, so all are also moved at once.
    moved = louis.moved(np.r_[np.eye(size), np.ones((1, size))])
    changes = np.abs(of(moved) - of(louis.fit.params[None]))
    return np.maximum(np.linalg.norm(changes[:-1], axis=0), changes[-1] / np.sqrt(size))


def rough_errors(louis: Louis) -> Array:
    """A rough standard error (Q,) even on a boundary."""
    errors = louis.standard_errors
    rough = rough_change(louis, louis.fit.estimates_at)
    return np.where(errors > 0, np.minimum(errors, 5 * rough), rough) + np.finfo(float).tiny
