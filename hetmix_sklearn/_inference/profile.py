"""Profile-likelihood intervals for the estimates in a model's table."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.special import expit, logit

from .._core.records import join_runs
from .._core.table import Constraint
from .._execution.costs import run_cost
from .._execution.tasks import batches, dispatch, worth_workers
from .._typing import Array
from .alignment import align
from .ends import Goals, find_ends
from .fit import Fit
from .louis import Louis

# Past this many times the first guess, or past this logit, the profile is taken to stay level.
FARTHEST = 1e6
_FARTHEST_LOGIT = 25
# Shares are kept this far from 0 and 1, so that they have a logit.
_SHARES = 1e-300, 1 - 1e-15
# An empty component is given this share of a row, so that its logit can be moved.
_LEAST_ROWS = 1e-4


class _EstimateDistance(NamedTuple):
    """The `Distance` of the flat estimates ``which``, on ``sides`` of ±1. Shares go by logit."""

    fit: Fit
    which: Array
    sides: Array
    origin: Array

    @classmethod
    def of(cls, fit: Fit, which: Array, sides: Array) -> "_EstimateDistance":
        from_zero = cls(fit, which, sides, np.zeros(len(which)))
        at_fit = np.broadcast_to(fit.params, (len(which), *fit.params.shape))
        return from_zero._replace(origin=from_zero.at(at_fit)[0])

    def take(self, runs: Array | range) -> "_EstimateDistance":
        return _EstimateDistance(self.fit, self.which[runs], self.sides[runs], self.origin[runs])

    def at(self, params: Array) -> tuple[Array, Array]:
        fit = self.fit
        which = self.which
        # The change of a linear estimate keeps its digits, however far its origin is.
        gradient = fit.jacobian[which]
        value = np.vecdot(gradient, fit.model.layout.flatten(params - fit.params))
        for key in (attribute.key for attribute in fit.table if not attribute.linear):
            span = fit.table.spans[key]
            if (runs := np.flatnonzero((which >= span.start) & (which < span.stop))).size:
                values, slopes = fit.model.tangent(key, params[runs])
                own = np.arange(len(runs)), which[runs] - span.start
                value[runs] = values[own]
                gradient[runs] = slopes[own]
        if (is_share := fit.table.constraints[which] == Constraint.SHARE).any():
            share = np.clip(value[is_share], *_SHARES)
            value[is_share] = logit(share)
            gradient[is_share] /= (share * (1 - share))[:, None]
        return self.sides * value - self.origin, self.sides[:, None] * gradient


def over_maxima(
    louis: Louis,
    rivals: Sequence[Array],
    cut_offs: Array,
    around: Callable[[Louis, Array], Array],
    also_as_given: bool = False,
) -> Array:
    """Intervals (m, 2) that span ``around(maximum, what is left of the cut-offs)``.

    ``rivals`` are the parameters (K, q) of other maxima. One that is not rejected has accepted
    values around it too, and counts with its labels matched to the fit's, and if wanted
    also with those that it has.
    """
    fit = louis.fit
    intervals = around(louis, cut_offs)
    if rivals:
        others = np.array(rivals)
        deviances = 2 * (louis.sums.log_likelihood[0] - fit.objective.at(others).height)
        accepted = deviances < cut_offs.max()
        others = others[accepted]
        deviances = deviances[accepted].clip(0)
        matched = align(fit.model, fit.rows, fit.params, others)[0]
        again = (matched != others).any(axis=(1, 2)) & also_as_given
        for params, deviance in zip(
            [*matched, *others[again]], [*deviances, *deviances[again]], strict=True
        ):
            low, high = around(Louis(off_zero(replace(fit, params=params))), cut_offs - deviance).T
            intervals = np.c_[np.fmin(intervals[:, 0], low), np.fmax(intervals[:, 1], high)]
    return intervals


def profile_intervals(
    louis: Louis, rivals: Sequence[Array], cut_offs: Array, n_jobs: int | None
) -> Array:
    """Intervals (Q, 2) for the flat estimates; none where the cut-off is 0."""
    return over_maxima(louis, rivals, cut_offs, partial(_around, n_jobs=n_jobs))


def _around(louis: Louis, cut_offs: Array, n_jobs: int | None) -> Array:
    """Where the deviance from one maximum reaches ``cut_offs`` (Q,), as (Q, 2); NaN below 0."""
    fit = louis.fit
    # A symmetric matrix, a shared coefficient and a variance all show one parameter twice.
    _, distinct, copies = np.unique(fit.jacobian, axis=0, return_index=True, return_inverse=True)
    free = np.count_nonzero(fit.jacobian, axis=1) > 0
    distinct = np.where(free, distinct[copies.ravel()], np.arange(len(free)))
    cut_offs = cut_offs.copy()
    np.maximum.at(cut_offs, distinct, cut_offs.copy())
    sought = np.unique(distinct[free])
    sought = sought[cut_offs[sought] > 0]

    intervals = np.repeat(np.where(free, np.nan, fit.flat_estimates)[:, None], 2, axis=1)
    if sought.size:
        intervals[sought] = _limits(louis, sought, cut_offs[sought], n_jobs)
    fixed = fit.model.mixing.fixed
    weights = fit.table.spans["weights"]
    available = 1 - np.nansum(fixed) * np.isnan(fixed)
    intervals[weights] = np.minimum(intervals[weights], available[:, None])
    return intervals[distinct]


def _limits(louis: Louis, sought: Array, cut_offs: Array, n_jobs: int | None) -> Array:
    """Both ends (m, 2) for each of the flat estimates that are sought."""
    fit = louis.fit
    which = np.repeat(sought, 2)
    sides = np.tile([-1, 1], len(sought))
    distance = _EstimateDistance.of(fit, which, sides)
    estimate = fit.flat_estimates[which]
    constraint = fit.table.constraints[which]
    is_share = constraint == Constraint.SHARE
    share = np.clip(estimate[is_share], *_SHARES)

    root = np.sqrt(np.repeat(cut_offs, 2))
    guess = root * rough_errors(louis)[which]
    guess[is_share] = np.minimum(guess[is_share] / (share * (1 - share)), 2)
    wall = np.where((constraint == Constraint.POSITIVE) & (sides < 0), estimate, np.inf)
    farthest = np.where(is_share, _FARTHEST_LOGIT - distance.origin, FARTHEST * guess)
    goals = Goals(
        root, guess, wall, farthest, np.broadcast_to(fit.params, (len(which), *fit.params.shape))
    )

    find = partial(find_ends, fit, louis.sums.log_likelihood[0], distance, goals)
    cost = run_cost(fit.model, fit.rows.n_units)
    n_jobs = 1 if fit.rows.on_dask else worth_workers(n_jobs, cost * len(which))
    reach = sides * join_runs(dispatch(find, batches(len(which), cost), n_jobs))[0]
    limits = estimate + reach
    limits[is_share] = expit(logit(share) + reach[is_share])
    return limits.reshape(-1, 2)


def off_zero(fit: Fit) -> Fit:
    """The fit from which a profile starts."""
    if fit.model.mixing.covariates:
        return fit
    params = fit.params.copy()
    sizes = fit.model.log_sizes(params)
    least = sizes.max() + np.log(_LEAST_ROWS / fit.rows.n_units)
    np.maximum(sizes, least, out=sizes)
    if fit.model.mixing.background:
        sizes -= max(least, 0)
    return replace(fit, params=params)


def rough_change(louis: Louis, of: Callable[[Array], Array]) -> Array:
    """How much the numbers (B, m) of some parameters change over one unit of the chart, (m,)."""
    size = louis.fit.model.layout.size
    # From a spread of 0, no one coordinate changes a covariance, so all are also moved at once.
    steps = np.r_[np.eye(size), np.ones((1, size))]
    moved = np.concatenate([louis.chart.move(step[None]) for step in steps])
    changes = np.abs(of(moved) - of(louis.fit.params[None]))
    return np.maximum(np.linalg.norm(changes[:-1], axis=0), changes[-1] / np.sqrt(size))


def rough_errors(louis: Louis) -> Array:
    """A rough standard error (Q,) even on a boundary."""
    fit = louis.fit
    errors = louis.standard_errors
    rough = rough_change(louis, lambda params: fit.table.flatten(fit.model.estimates(params)))
    return np.where(errors > 0, np.minimum(errors, 5 * rough), rough) + np.finfo(float).tiny
