"""The ends of profile-likelihood intervals, all sought at once.

Holding a quantity c(θ) fixed would need a constrained optimiser for each constraint. The ordinary
one is used instead, with a *tether*: the penalty stiffness · (c(θ) - target)²/2. Wherever its
maximum falls, it is an exact point of the profile, and the tether's pull is the profile's slope.
Newton's method on the root of the deviance then moves the target to the cut-off.
"""

from typing import NamedTuple, Protocol

import numpy as np

from .._core.records import take_runs
from .._optimize.climb import Stopping, climb_by_newton
from .._optimize.objective import Objective, PenaltyTerms
from .._typing import Array
from .fit import Fit

# These bound the aims tried for one end, and the climb to each.
_MOST_ROUNDS = 40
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
# A search that cannot go on by this share of its first guess has met a wall.
_STALLED = 1e-7
# A search that gives up short of its goal so many usual changes out has no end.
UNBOUNDED = 300


class Distance(Protocol):
    """For each run, how far some quantity has moved outwards from its value at the fit."""

    def at(self, params: Array) -> tuple[Array, Array]:
        """The distance (B,), and its gradient (B, P)."""

    def take(self, runs: Array) -> "Distance": ...


class Tether(NamedTuple):
    """The `Penalty` that draws each run's distance to its target."""

    distance: Distance
    target: Array
    stiffness: Array

    def at(self, params: Array) -> PenaltyTerms:
        distance, gradient = self.distance.at(params)
        gap = distance - self.target
        return PenaltyTerms(
            0.5 * self.stiffness * gap**2,
            (self.stiffness * gap)[:, None] * gradient,
            (np.sqrt(self.stiffness)[:, None] * gradient)[:, None],
        )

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
        stalled=(left > 0) & (left < _STALLED * goals.guess * pull),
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
    for _ in range(_MOST_ROUNDS):
        if not ends.size:
            break
        points = _climb(fit, peak, distance.take(ends), goals, brackets)
        brackets = _narrowed(brackets, points, goals)
        low = brackets.inner
        high = brackets.outer
        close = (points.rate > 0) & (np.abs(points.root - goals.root) < tolerance)
        endless = points.adrift & (low > UNBOUNDED * goals.guess) & (high == np.inf)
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
