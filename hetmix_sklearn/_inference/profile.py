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
from .._optimize.climb import NEGLIGIBLE_ROWS
from .._typing import Array
from .alignment import align
from .ends import Goals, find_ends
from .fit import Fit
from .louis import Louis

# Past this many times the first guess, or past this logit, the profile is taken to stay level.
FARTHEST = 1e6
_FARTHEST_LOGIT = 25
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


def over_maxima(
    louis: Louis,
    rivals: Sequence[Array],
    cut_offs: Array,
    around: Callable[[Louis, Array], Array],
    also_as_given: bool = False,
) -> Array:
    """Find intervals (m, 2) that span ``around(maximum, what is left of the cut-offs)``.

    ``rivals`` are the parameters (K, q) of other maxima. One that is not rejected has accepted
    values around it too, and counts with its labels matched to the fit's, and if wanted
    also with those that it has.
    """
    fit = louis.fit
    intervals = around(louis, cut_offs)
    if rivals:
        others = np.array(rivals)
        others = others[louis.deviances(others) < cut_offs.max()]
        matched, _ = align(fit.model, fit.rows, fit.params, others)
        again = (matched != others).any(axis=(1, 2)) & also_as_given
        for params in [*matched, *others[again]]:
            left = cut_offs - louis.deviances(params[None]).clip(0)
            low, high = around(Louis(off_zero(replace(fit, params=params))), left).T
            intervals = np.c_[np.fmin(intervals[:, 0], low), np.fmax(intervals[:, 1], high)]
    return intervals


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
    sought = np.flatnonzero(free & (highest > 0))

    intervals = np.repeat(np.where(free, np.nan, fit.flat_estimates)[:, None], 2, axis=1)
    if sought.size:
        intervals[sought] = _limits(louis, sought, highest[sought], n_jobs)
    # A free weight has only what the fixed ones leave.
    fixed = fit.model.mixing.fixed
    weights = fit.table.spans.get("weights", range(0))
    available = 1 - np.nansum(fixed) * np.isnan(fixed)
    intervals[weights] = np.minimum(intervals[weights], available[:, None])
    return intervals[distinct]


def _limits(louis: Louis, sought: Array, cut_offs: Array, n_jobs: int | None) -> Array:
    """Both ends (m, 2) for each of the flat estimates that are sought."""
    fit = louis.fit
    which = np.repeat(sought, 2)
    sides = np.tile([-1, 1], len(sought))
    start = np.broadcast_to(fit.params, (len(which), *fit.params.shape))
    distance = _EstimateDistance(fit, which, sides, origin=np.zeros(len(which)))
    distance = distance._replace(origin=distance.at(start)[0])
    estimate = fit.flat_estimates[which]
    constraint = fit.table.constraints[which]
    is_share = constraint == Constraint.SHARE
    share = np.clip(estimate[is_share], *_SHARES)

    root = np.sqrt(np.repeat(cut_offs, 2))
    guess = root * rough_errors(louis)[which]
    guess[is_share] /= share * (1 - share)
    goals = Goals(
        root=root,
        guess=guess,
        wall=np.where((constraint == Constraint.POSITIVE) & (sides < 0), estimate, np.inf),
        farthest=np.where(is_share, _FARTHEST_LOGIT - distance.origin, FARTHEST * guess),
        start=start,
    )

    find = partial(find_ends, fit, louis.sums.log_likelihood[0], distance, goals)
    cost = run_cost(fit.model, fit.rows.n_units)
    n_jobs = 1 if fit.rows.on_dask else worth_workers(n_jobs, cost * len(which))
    distances, _ = join_runs(dispatch(find, batches(len(which), cost), n_jobs))
    reach = sides * distances
    limits = estimate + reach
    limits[is_share] = expit(logit(share) + reach[is_share])
    return limits.reshape(-1, 2)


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
    return replace(fit, params=params)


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
