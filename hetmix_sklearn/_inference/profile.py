"""Profile-likelihood intervals, with all the ends sought at once.

Holding an estimate c(θ) fixed would need a constrained optimiser for each kind of parameter. The
ordinary one is used instead, on ℓ(θ) - stiffness · (c(θ) - target)²/2. Wherever its maximum
falls, it is an exact point of the profile, and the pull of the penalty is the profile's slope.
Newton's method on the signed root of the deviance then moves the target to the cut-off.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit, logit, ndtri

from .._execution.costs import run_cost
from .._execution.passes import sum_pass
from .._execution.tasks import batches, dispatch, worth_workers
from .._execution.threads import one_blas_thread
from .._optimize.climb import Stopping, climb_by_newton
from .._typing import Array, Arrays
from .alignment import align
from .bartlett import bartlett_factors
from .fit import Fit, flatten
from .louis import Louis

_MOST_ROUNDS = 40
_STIFFNESS = 30
_STOP = Stopping(tol=1e-5, max_iter=100)
# Past this many times the first guess, or past this logit, the profile is taken to stay level.
_FARTHEST = 1e6
_FARTHEST_LOGIT = 25


class _Ends:
    """The search for one end each of the intervals of the flat estimates ``which``.

    Positions are distances from the estimate, outwards. Weights are on the logit scale.
    """

    def __init__(self, fit: Fit, which: Array, sides: Array) -> None:
        self.fit, self.which, self.sides = fit, which, sides
        self.is_share = which < fit.model.n_components
        self.origin = np.zeros(len(which))
        everyone = np.arange(len(which))
        start = np.repeat(fit.params[None], len(which), axis=0)
        self.origin = self.position(start, everyone)[0]
        self.target, self.stiffness = np.zeros((2, len(which)))

    def position(self, params: Array, ends: Array) -> tuple[Array, Array]:
        """The position (B,) of each run, and its gradient (B, P)."""
        which = self.which[ends]
        gradient = self.fit.jacobian[which]
        value = np.vecdot(gradient, self.fit.model.layout.flatten(params - self.fit.params))
        if (shares := np.flatnonzero(self.is_share[ends])).size:
            own = np.arange(len(shares)), which[shares]
            weight = self.fit.model.mixing.shares(self.fit.model.split(params[shares])[0])[own]
            weight = np.clip(weight, 1e-300, 1 - 1e-15)
            value[shares] = logit(weight)
            slopes = self.fit.share_jacobian(params[shares])[own]
            gradient[shares] = slopes / (weight * (1 - weight))[:, None]
        sides = self.sides[ends]
        return sides * value - self.origin[ends], sides[:, None] * gradient

    def _solve(self, params: Array, ends: Array) -> tuple[Array, Array, Array, Array]:
        """Maxima under the penalty: parameters, position, pull and log-likelihood."""

        def penalise(params: Array, runs: Array, sums: Arrays) -> None:
            position, gradient = self.position(params, ends[runs])
            stiffness, gap = self.stiffness[ends[runs]], self.target[ends[runs]] - position
            sums["log_likelihood"] -= 0.5 * stiffness * gap**2
            if "gradient" in sums:
                sums["gradient"] += (stiffness * gap)[:, None] * gradient
                sums["tether"] = np.sqrt(stiffness)[:, None] * gradient

        owners = np.zeros(len(ends), dtype=np.intp)
        runs = climb_by_newton(self.fit.model, self.fit.rows, params, owners, _STOP, penalise)
        position = self.position(runs.params, ends)[0]
        pull = self.stiffness[ends] * (self.target[ends] - position)
        height = runs.log_likelihood + 0.5 * pull**2 / self.stiffness[ends]
        return runs.params, position, pull, np.where(runs.proper, height, np.nan)

    def find(self, peak: float, goal: Array, guess: Array, wall: Array) -> Array:
        """Where the root deviance reaches ``goal``, or ``wall`` if the range ends sooner."""
        n = len(goal)
        inner_params = np.repeat(self.fit.params[None], n, axis=0)
        inner, outer, found = np.zeros(n), wall.copy(), np.where(wall > 0, np.nan, 0)
        aim, slope = np.minimum(guess, 0.7 * wall), goal / guess
        farthest = np.where(self.is_share, _FARTHEST_LOGIT - self.origin, _FARTHEST * guess)
        params, collapses = inner_params.copy(), np.zeros(n, dtype=bool)
        for _ in range(_MOST_ROUNDS):
            if not (ends := np.flatnonzero(np.isnan(found))).size:
                return found
            z, tried = goal[ends], aim[ends]
            self.stiffness[ends] = _STIFFNESS * np.maximum(z / tried, slope[ends]) ** 2
            self.target[ends] = tried + z * slope[ends] / self.stiffness[ends]
            params[ends], position, pull, height = self._solve(params[ends], ends)
            root = np.sqrt(2 * np.maximum(peak - height, 0))
            inside, lost = root < z, np.isnan(root)
            inner[ends] = np.where(inside, np.maximum(position, inner[ends]), inner[ends])
            outer[ends] = np.where(inside, outer[ends], np.where(lost, tried, position))
            collapses[ends] = np.where(inside, collapses[ends], lost)
            inner_params[ends[inside]] = params[ends[inside]]
            # Far outside, a run may have slipped to another maximum. Go on from inside instead.
            astray = ends[~(root < z + 0.5)]
            params[astray] = inner_params[astray]

            rising = (pull > 0) & (root > 0)
            rate = np.where(rising, pull, 1) / np.where(rising, root, 1)
            newton = np.where(rising, position + (z - root) / rate, np.inf)
            low, high = inner[ends], outer[ends]
            open_ended = high == wall[ends]
            farther = np.minimum(
                np.minimum(newton, 3 * np.maximum(low, tried)), low + 0.99 * (high - low)
            )
            bracketed = np.where((low < newton) & (newton < high), newton, (low + high) / 2)
            aim[ends] = np.maximum(np.where(open_ended, farther, bracketed), 1e-3 * tried)
            slope[ends] = np.where(rising, rate, 0)

            # A profile that ends in a collapse before the cut-off excludes nothing on this side.
            limit = np.where(open_ended | collapses[ends], wall[ends], low)
            result = np.where(
                high - low < np.where(collapses[ends], 1e-2, 1e-4) * low, limit, np.nan
            )
            result = np.where(low > farthest[ends], np.inf, result)
            close = rising & (np.abs(root - z) < 0.01)
            found[ends] = np.where(close, np.minimum(newton, wall[ends]), result)
        return np.where(np.isnan(found), np.where(collapses, wall, outer), found)


def _find_ends(
    fit: Fit, which: Array, sides: Array, peak: float, searches: Array, batch: range
) -> Array:
    """``searches`` holds the goal, the guess and the wall of each end."""
    with np.errstate(invalid="ignore"):
        return _Ends(fit, which[batch], sides[batch]).find(peak, *searches[:, batch])


@one_blas_thread()
def profile_intervals(
    fit: Fit, rivals: Sequence[Array], level: float, positive: Arrays, n_jobs: int | None
) -> Arrays:
    """Intervals (..., 2) for the estimates. ``positive`` marks those that cannot be negative.

    ``rivals`` are the parameters (K, q) of other maxima. One that is not rejected has accepted
    values around it too, and the intervals span those, with its labels matched to the fit's.
    """
    louis, bounded = Louis(_off_zero(fit)), fit.flat(positive)
    cut_offs = ndtri((1 + level) / 2) ** 2 * bartlett_factors(louis)
    intervals = _around(louis, cut_offs, bounded, n_jobs)
    if rivals:
        others = np.array(rivals)
        heights = sum_pass(fit.model, fit.rows, others)["log_likelihood"]
        deviances = 2 * (louis.sums["log_likelihood"][0] - heights)
        accepted = deviances < cut_offs.max()
        others = align(fit.model, fit.rows, fit.params, others[accepted])[0]
        for params, deviance in zip(others, deviances[accepted], strict=True):
            rival = Louis(_off_zero(replace(fit, params=params)))
            low, high = _around(rival, cut_offs - deviance, bounded, n_jobs).T
            intervals = np.c_[np.fmin(intervals[:, 0], low), np.fmax(intervals[:, 1], high)]
    return fit.unflatten(intervals)


def _around(louis: Louis, cut_offs: Array, positive: Array, n_jobs: int | None) -> Array:
    """Where the deviance from one maximum reaches ``cut_offs`` (Q,), as (Q, 2); NaN below 0."""
    fit, n_components = louis.fit, louis.fit.model.n_components
    estimates = flatten(fit.model.estimates(fit.params[None]))[0]
    # A symmetric matrix, a shared coefficient and a variance all show one parameter twice.
    _, distinct, copies = np.unique(fit.jacobian, axis=0, return_index=True, return_inverse=True)
    free = np.count_nonzero(fit.jacobian, axis=1) > 0
    distinct = np.where(free, distinct[copies.ravel()], np.arange(len(free)))
    sought = np.unique(distinct[free])
    sought = sought[cut_offs[sought] > 0]

    which, sides = np.repeat(sought, 2), np.tile([-1, 1], len(sought))
    is_share, estimate = which < n_components, estimates[which]
    goal = np.sqrt(cut_offs[which])
    guess = goal * _first_scale(louis)[which]
    share = np.clip(estimate[is_share], 1e-300, 1 - 1e-15)
    guess[is_share] = np.minimum(guess[is_share] / (share * (1 - share)), 2)
    wall = np.where(positive[which] & (sides < 0), estimate, np.inf)
    peak = louis.sums["log_likelihood"][0]

    find = partial(_find_ends, fit, which, sides, peak, np.array([goal, guess, wall]))
    cost = run_cost(fit.model, fit.rows.n_units)
    n_jobs = 1 if fit.rows.on_dask else worth_workers(n_jobs, cost * len(which))
    found = dispatch(find, batches(len(which), cost), n_jobs, None)
    reach = sides * np.concatenate([np.empty(0), *found])
    limits = estimate + reach
    limits[is_share] = expit(logit(share) + reach[is_share])
    intervals = np.repeat(np.where(free, np.nan, estimates)[:, None], 2, axis=1)
    intervals[sought] = limits.reshape(-1, 2)
    available = 1 - np.nansum(fit.model.mixing.fixed) * np.isnan(fit.model.mixing.fixed)
    intervals[:n_components] = np.minimum(intervals[:n_components], available[:, None])
    return intervals[distinct]


def _off_zero(fit: Fit) -> Fit:
    """The fit with a ten-thousandth of a row in each empty component, for a usable logit."""
    if fit.model.mixing.width > 1:
        return fit
    params = fit.params.copy()
    params[:, 0] = np.maximum(params[:, 0], params[:, 0].max() + np.log(1e-4 / fit.rows.n_units))
    return replace(fit, params=params)


def _first_scale(louis: Louis) -> Array:
    """A rough standard error (Q,) even on a boundary: the change over one unit of the chart."""
    fit, size = louis.fit, louis.fit.model.layout.size
    here = flatten(fit.model.estimates(fit.params[None]))
    # From a spread of 0, no one coordinate changes a covariance, so all are also moved at once.
    steps = np.r_[np.eye(size), np.ones((1, size))]
    moved = np.concatenate([louis.chart.move(step[None]) for step in steps])
    changes = np.abs(flatten(fit.model.estimates(moved)) - here)
    rough = np.maximum(np.linalg.norm(changes[:-1], axis=0), changes[-1] / np.sqrt(size))
    errors = louis.standard_errors
    return np.where(errors > 0, np.minimum(errors, 5 * rough), rough) + np.finfo(float).tiny
