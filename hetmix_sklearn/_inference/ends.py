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
# One aim is at most this many times the last, and at least this share of it.
_MOST_GROWTH = 3
_LEAST_SHARE = 1e-3
# A bracket this narrow, relative to its position, is closed; sooner if it ends in a collapse.
_NARROW = 1e-4
_NARROW_AT_A_COLLAPSE = 1e-2
# A search that cannot go on by this share of its first guess has met a wall.
_STALLED = 1e-7
# A search that is adrift so many first guesses out has no end.
_FAR_ADRIFT = 1000
# At a root of 0 its slope would be infinite.
_LEAST_ROOT = 1e-2


class Distance(Protocol):
    """For each run, how far some quantity has moved outwards from its value at the fit."""

    def at(self, params: Array) -> tuple[Array, Array]:
        """The distance (B,), and its gradient (B, P)."""

    def take(self, runs: Array | range) -> "Distance": ...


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
    """Points of the profiles. ``root`` is NaN after a collapse, and ``rate`` its slope, or 0.

    ``pull`` is the slope of half the deviance. A point is ``adrift`` if its climb ran out of steps
    short of the goal.
    """

    distance: Array
    root: Array
    rate: Array
    pull: Array
    adrift: Array


class _Ends:
    """Each end lies between the distances ``inner`` and ``outer``, and ``aim`` is tried next."""

    def __init__(self, fit: Fit, peak: float, distance: Distance, goals: Goals) -> None:
        self.fit = fit
        self.peak = peak
        self.distance = distance
        self.goals = goals
        self.params = goals.start.copy()
        self.inner_params = self.params.copy()
        self.inner = np.zeros(len(goals.root))
        self.outer = goals.wall.copy()
        self.outer_collapses = np.zeros(len(goals.root), dtype=bool)
        self.aim = np.minimum(goals.guess, _FIRST_SHARE * goals.wall)
        self.rate = goals.root / goals.guess
        self.found = np.where(goals.wall > 0, np.nan, 0)

    def propose(self, ends: Array) -> _Points:
        """Climb under tethers that should come to rest at the aims."""
        goal = self.goals.root[ends]
        aim = self.aim[ends]
        rate = self.rate[ends]
        stiffness = _STIFFNESS * np.maximum(goal / aim, rate) ** 2
        tether = Tether(self.distance.take(ends), aim + goal * rate / stiffness, stiffness)
        objective = Objective(self.fit.model, self.fit.rows, penalties=(tether,))
        runs = climb_by_newton(objective, self.params[ends], _STOP)
        self.params[ends] = runs.params
        distance = tether.distance.at(runs.params)[0]
        root = np.sqrt(
            2 * np.maximum(self.peak - np.where(runs.proper, runs.log_likelihood, np.nan), 0)
        )
        pull = stiffness * (tether.target - distance)
        # From a lower maximum a profile can rise above its peak, where the root has no slope.
        rate = np.where((pull > 0) & (root > 0), pull / np.maximum(root, _LEAST_ROOT), 0)
        adrift = (runs.n_iter >= _STOP.max_iter) & (root < goal)
        return _Points(distance, root, np.nan_to_num(rate), pull, adrift)

    def _newton(self, ends: Array, points: _Points) -> Array:
        """Where the tangent of the root reaches the goal."""
        rising = points.rate > 0
        step = (self.goals.root[ends] - points.root) / np.where(rising, points.rate, 1)
        return np.where(rising, points.distance + step, np.inf)

    def accept(self, ends: Array, points: _Points) -> None:
        """Narrow the brackets to the new points, and take the next aims within them."""
        goal = self.goals.root[ends]
        tried = self.aim[ends]
        inside = points.root < goal
        collapsed = np.isnan(points.root)
        low = np.where(inside, np.maximum(points.distance, self.inner[ends]), self.inner[ends])
        high = np.where(inside, self.outer[ends], np.where(collapsed, tried, points.distance))
        self.inner[ends] = low
        self.outer[ends] = high
        self.rate[ends] = points.rate
        self.outer_collapses[ends[~inside]] = collapsed[~inside]
        self.inner_params[ends[inside]] = self.params[ends[inside]]
        astray = ends[~(points.root < goal + _ASTRAY)]
        self.params[astray] = self.inner_params[astray]

        newton = self._newton(ends, points)
        limit = np.minimum(_MOST_GROWTH * np.maximum(low, tried), low + _MOST_SHARE * (high - low))
        bracketed = np.where((low < newton) & (newton < high), newton, (low + high) / 2)
        aim = np.where(high == self.goals.wall[ends], np.minimum(newton, limit), bracketed)
        self.aim[ends] = np.maximum(aim, _LEAST_SHARE * tried)

    def stop(self, ends: Array, points: _Points, tolerance: float) -> None:
        """Record the ends that are at the goal, in a closed bracket, at a wall, or out of reach."""
        low = self.inner[ends]
        high = self.outer[ends]
        wall = self.goals.wall[ends]
        collapses = self.outer_collapses[ends]
        closed = high - low < np.where(collapses, _NARROW_AT_A_COLLAPSE, _NARROW) * low
        # A profile that ends in a collapse before the cut-off excludes nothing on this side.
        found = np.where(closed, np.where((high == wall) | collapses, wall, low), np.nan)
        # At a wall that was not known, the pull grows and the distance does not.
        left = (self.goals.root[ends] ** 2 - points.root**2) / 2
        found = np.where(
            (left > 0) & (left < _STALLED * self.goals.guess[ends] * points.pull), low, found
        )
        endless = points.adrift & (low > _FAR_ADRIFT * self.goals.guess[ends]) & (high == np.inf)
        found = np.where(endless | (low > self.goals.farthest[ends]), np.inf, found)
        close = (points.rate > 0) & (np.abs(points.root - self.goals.root[ends]) < tolerance)
        self.inner_params[ends[close]] = self.params[ends[close]]
        self.found[ends] = np.where(close, np.minimum(self._newton(ends, points), wall), found)


@np.errstate(invalid="ignore")
def find_ends(
    fit: Fit, peak: float, distance: Distance, goals: Goals, batch: range, tolerance: float = _CLOSE
) -> tuple[Array, Array]:
    """For a batch of ends, the distance at which the goal is reached, or else the wall.

    Also returns the parameters of the last point before it. ``peak`` is the fit's log-likelihood.
    """
    search = _Ends(fit, peak, distance.take(batch), take_runs(goals, np.array(batch)))
    for _ in range(_MOST_ROUNDS):
        if not (ends := np.flatnonzero(np.isnan(search.found))).size:
            break
        points = search.propose(ends)
        search.accept(ends, points)
        search.stop(ends, points, tolerance)
    given_up = np.where(search.outer_collapses, search.goals.wall, search.outer)
    return np.where(np.isnan(search.found), given_up, search.found), search.inner_params
