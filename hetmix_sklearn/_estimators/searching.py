"""From an estimator's settings and its problem to the maxima of the likelihood."""

from typing import Any, NamedTuple

import numpy as np

from .._inference.alignment import align, relabel
from .._optimize.climb import Stopping, climb_by_newton
from .._optimize.objective import Objective
from .._optimize.runs import Runs, Status
from .._search.effort import MAX_ITER, TOL, are_distinct, is_a_survey, within_noise
from .._search.maxima import distinct_maxima
from .._search.schedule import Search
from .._typing import Array
from .diagnostics import NOTABLE_GAP
from .problem import Problem

# Where an EM step would gain less than one row, so many Newton steps most often reach the maximum.
_MOST_FINISHING_STEPS = 25


class Solution(NamedTuple):
    """A problem with its distinct maxima, best first, and how often each was found."""

    problem: Problem
    maxima: Runs
    counts: Array


def stopping(estimator: Any, problem: Problem) -> Stopping:
    """The stop at a tight maximum. Weights below 1 shrink the log-likelihood, and ``tol`` too."""
    tol = TOL if estimator.tol == "auto" else estimator.tol
    max_iter = MAX_ITER if estimator.max_iter == "auto" else estimator.max_iter
    return Stopping(tol * min(1, problem.n_samples / problem.rows.n_units), max_iter)


def search_stop(estimator: Any, problem: Problem) -> Stopping:
    """A survey stops within noise, unless a tolerance or any uncertainty was asked for."""
    tight = stopping(estimator, problem)
    forced = estimator.compute_standard_errors not in ("auto", False) or estimator.n_bootstrap
    if forced or estimator.tol != "auto" or not is_a_survey(problem.model, problem.rows.n_units):
        return tight
    return within_noise(problem.model, problem.rows, tight.max_iter)


def n_starts(estimator: Any) -> int:
    """The estimator's ``n_init`` as a number."""
    return estimator._n_starts if estimator.n_init == "auto" else estimator.n_init


def _sorted(problem: Problem, params: Array) -> Array:
    """Fits (B, K, q) with the components that may swap labels in ascending order."""
    patterns = problem.model.patterns
    key = problem.sort_key(params)
    order = np.empty(key.shape, dtype=np.intp)
    ascending = np.lexsort([key, np.broadcast_to(patterns, key.shape)])
    order[:, np.argsort(patterns, stable=True)] = ascending
    return relabel(params, order)


def maxima_from(
    estimator: Any, problem: Problem, given: Array | None, n_others: int, seed: int
) -> Solution:
    """The maxima from a ``given`` start and from others, with the components in published order."""
    model = problem.model
    rows = problem.rows
    stop = search_stop(estimator, problem)
    thrifty = estimator.n_init == "auto"
    search = Search(model, stop, seed=(seed, 0), n_jobs=estimator.n_jobs, thrifty=thrifty)
    runs = search.run(rows, np.empty(0) if given is None else given[None], n_others)
    if (runs.status == Status.FAILED).all():
        raise ValueError(
            "The likelihood is not finite at any start. The values, their errors or the initial "
            "parameters span more orders of magnitude than float64 can square; rescale or remove "
            "the extreme ones."
        )
    if not runs.proper.any():
        runs = search.past_collapse(rows, runs)
    best = runs.best(1, search.slack)
    # Left out are runs that collapsed or stopped short, unless one is the winner, and slivers that
    # it clearly beat or that are higher.
    shown = (runs.status == Status.CONVERGED) & runs.proper[best]
    ordinary = (runs.merit == runs.log_likelihood) | (runs.merit > runs.merit[best] - NOTABLE_GAP)
    shown &= ordinary & (runs.log_likelihood <= runs.log_likelihood[best] + search.slack)
    shown[best] = True
    runs = runs.take(shown)
    leaders, members = np.zeros((2, 1), dtype=np.intp)
    if len(runs.params) > 1:
        by_height = runs._replace(merit=runs.log_likelihood)
        leaders, members = distinct_maxima(
            model, rows.sample(5000, (seed,)), by_height, search.slack
        )
    maxima = runs.take(leaders)
    if not problem.user_order or given is None:
        maxima = maxima._replace(params=_sorted(problem, maxima.params))
    elif n_others:
        maxima = maxima._replace(params=align(model, rows, given, maxima.params)[0])
    return Solution(problem, maxima, np.bincount(members))


def solved(estimator: Any, problem: Problem, seed: int) -> Solution:
    """The maxima that the estimator's search finds."""
    given = problem.first_start(seed)
    n_others = n_starts(estimator) - (given is not None)
    return maxima_from(estimator, problem, given, n_others, seed)


def finished_maxima(estimator: Any, problem: Problem, maxima: Runs) -> tuple[Runs, bool]:
    """The best run taken to its maximum if that is near, and whether it was."""
    model = problem.model
    rows = problem.rows
    best = maxima.params[:1]
    objective = Objective(model, rows)
    if not (maxima.proper[0] and are_distinct(model, rows.sample(2000, (0,)), best)):
        return maxima, False
    sums = objective.at(best).sums
    step = model.layout.flatten(model.m_step(best, sums, np.ones(1)) - best)
    if np.vecdot(model.gradient(best, sums), step)[0] > rows.one_row:
        return maxima, False
    stop = stopping(estimator, problem)._replace(max_iter=_MOST_FINISHING_STEPS)
    finished = climb_by_newton(objective, best, stop)
    if arrived := finished.status[0] == Status.CONVERGED:
        finished.n_iter[:] += maxima.n_iter[0]
        maxima.put(np.arange(1), finished)
    return maxima, bool(arrived)
