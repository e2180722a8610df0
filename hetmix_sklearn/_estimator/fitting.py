"""From a problem to its maxima, and on to the attributes of a fitted estimator."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._engine.execution import progress
from .._engine.execution.threads import one_blas_thread
from .._engine.optimize.climb import NEGLIGIBLE_ROWS, Stopping, climb, climb_by_em, climb_by_newton
from .._engine.optimize.runs import Objective, Runs, Status
from .._engine.search.effort import (
    CANDIDATES_KEPT,
    MAX_ITER,
    MOST_ROUNDS,
    TOL,
    is_a_survey,
    within_noise,
)
from .._engine.search.schedule import Search, distinct_maxima
from .._engine.search.single import searched
from .._inference.calibration import Calibration
from .._inference.checks import symptoms
from .._inference.fit import Fit, align, relabel
from .._inference.fixed import n_differentiated, without_fixed
from .._inference.information import Louis
from .._inference.replicates import bootstrap, replicate_size
from .._typing import Array, Arrays
from . import diagnostics, settings
from .diagnostics import NOTABLE_GAP, misfit_concerns
from .normal import heterogeneity, penalty
from .problem import Problem

# Where an EM step would gain less than one row, so many Newton steps most often reach the maximum.
_MOST_FINISHING_STEPS = 25
# A collapsed fit has no maximum to stop at.
_MOST_STEPS_PAST_A_COLLAPSE = 200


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


def in_published_order(problem: Problem, params: Array) -> Array:
    """Fits (B, K, q) with the components that may swap labels in ascending order."""
    if problem.model.n_components == 1:
        return params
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
    thrifty = estimator.n_init == "auto" or estimator._is_screened
    search = Search(model, stop, seed=(seed, 0), n_jobs=estimator.n_jobs, thrifty=thrifty)
    runs = searched(search, rows, np.empty(0) if given is None else given[None], n_others)
    if (runs.status == Status.FAILED).all():
        raise ValueError(
            "The likelihood is not finite at any start. The values, their errors or the initial "
            "parameters span more orders of magnitude than float64 can square; rescale or remove "
            "the extreme ones."
        )
    if not runs.proper.any():
        # A constant, exact column collapses every start at once. The others can still be fitted.
        starts = runs.params[runs.status == Status.COLLAPSED][:CANDIDATES_KEPT]
        brief = stop._replace(max_iter=min(stop.max_iter, _MOST_STEPS_PAST_A_COLLAPSE))
        runs = climb_by_em(Objective(model, rows), starts, brief, cautious=False)
    best = runs.best(1, search.slack)
    # Left out are runs that collapsed or stopped short, unless one is the winner, and slivers that
    # it clearly beat or that are higher.
    shown = (runs.status == Status.CONVERGED) & runs.proper[best]
    ordinary = (runs.merit == runs.log_likelihood) | (runs.merit > runs.merit[best] - NOTABLE_GAP)
    shown &= ordinary & (runs.log_likelihood <= runs.log_likelihood[best] + search.slack)
    shown[best] = True
    runs = runs.take(shown)
    leaders, members = np.zeros((2, 1), dtype=np.intp)
    members = members.repeat(len(runs.params))
    if (runs.params != runs.params[0]).any():
        by_height = runs._replace(merit=runs.log_likelihood)
        leaders, members = distinct_maxima(
            model, rows.sample(5000, (seed,)), by_height, search.slack
        )
    maxima = runs.take(leaders)
    if not problem.user_order or given is None:
        maxima = maxima._replace(params=in_published_order(problem, maxima.params))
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


def refined(estimator: Any, solution: Solution, seed: int, warm: bool) -> Solution:
    """The solution of the last of the problem's refinements, which can call for each other."""
    problem, maxima, counts = solution
    stop = search_stop(estimator, problem)
    for _ in range(MOST_ROUNDS):
        # A run that stuck on a slope goes on, for a rough integral may be what stopped it.
        # Screened candidates go on too, or they would be compared on unequal terms.
        is_spent = maxima.n_iter[0] >= stop.max_iter and not estimator._is_screened
        if is_spent or not maxima.proper[0]:
            break
        if (better := problem.refined(maxima.params[0], stop)) is None:
            break
        problem = better
        objective = Objective(problem.model, problem.rows)
        runs = climb(objective, maxima.params, stop, near=True)
        heights = runs.log_likelihood[0], maxima.log_likelihood[0]
        change = np.ptp([*heights, *objective.at(maxima.params[:1]).height])
        # A change of more than chance can give may have raised a maximum that was not there, and
        # no climb brings back a background that has died.
        is_large = change > problem.n_parameters * problem.rows.one_row
        rest = problem.model.estimates(runs.params[:1]).get("background_weight", 1)
        if not warm and (is_large or rest * problem.rows.n_units < NEGLIGIBLE_ROWS):
            problem, maxima, counts = estimator._solved(problem, seed)
        else:
            runs.n_iter[:] += maxima.n_iter
            order = np.lexsort([-runs.merit, ~runs.proper])[: max(runs.proper.sum(), 1)]
            maxima = runs.take(order)
            counts = counts[order]
    return Solution(problem, maxima, counts)


_APPROXIMATE = (
    "This fit is large, and stopped once its gains were within sampling noise. That serves as a "
    "density, but is too far from a maximum for standard errors. For the maximum, refit with "
    "tol=1e-6, which takes much longer."
)


def _parameters(problem: Problem, params: Array) -> Arrays:
    """The estimates that become attributes."""
    estimates = problem.model.estimates(params)
    return {a.key: np.array(estimates[a.key]) for a in problem.model.table if not a.root}


def _error_attributes(problem: Problem, louis: Louis, calibration: Calibration) -> dict[str, Any]:
    fit = louis.fit
    table = louis.fit.table
    chosen = np.flatnonzero(table.is_free)
    lacking = calibration.boundary | calibration.unknown
    root = calibration.root[chosen]
    errors = np.where(lacking, np.nan, louis.standard_errors * np.sqrt(calibration.inflation))
    if fit.sampling:
        # The weighted information alone is no measure of how the estimates vary.
        root = root * np.sqrt(calibration.ratios)
        errors = calibration.robust_errors

    def without(matrix: Array, mask: Array) -> Array:
        return np.where(mask[chosen, None] | mask[chosen], np.nan, matrix)

    published = partial(table.published_errors, estimates=fit.flat_estimates)
    return {
        "standard_errors_": published(errors),
        "robust_standard_errors_": published(calibration.robust_errors),
        "information_matrix_": without(louis.information(chosen), table.mask(problem.aliased())),
        "parameter_covariance_": without(root @ root.T, lacking),
        "parameter_names_": np.array(diagnostics.entry_names(table.free), dtype=object),
    }


def _bootstrap_attributes(
    estimator: Any, problem: Problem, fit: Fit, undetermined: Array, seed: int
) -> dict[str, Any]:
    result = bootstrap(
        fit,
        estimator.n_bootstrap,
        parametric=estimator.bootstrap == "parametric",
        n_init=estimator.bootstrap_n_init,
        seed=(seed, 1),
        n_jobs=estimator.n_jobs,
    )
    n_kept = len(result.params)
    solutions = result.solutions.params
    samples = fit.table.published(fit.model.estimates(result.params))
    # Deviations from one replicate leave a fixed value with an error of exactly 0.
    errors = {
        name: (value - value[0]).std(axis=0, ddof=1)
        if n_kept > 1
        else np.full(value.shape[1:], np.nan)
        for name, value in samples.items()
    }
    for name, mask in fit.table.published(fit.table.unflatten(undetermined), np.array).items():
        errors[name] = np.where(mask, np.nan, errors[name])[()]
    return {
        "bootstrap_samples_": samples,
        "bootstrap_standard_errors_": errors,
        "bootstrap_stability_": result.overlaps.sum(axis=0) / (n_kept or np.nan),
        "bootstrap_solutions_": {
            "share": result.shares,
            "log_likelihood": result.solutions.log_likelihood + penalty(fit, solutions),
            **_parameters(problem, solutions),
        },
        "bootstrap_labels_": result.members,
        "bootstrap_n_failed_": estimator.n_bootstrap - n_kept,
    }


@one_blas_thread()
def fitted_attributes(estimator: Any, problem: Problem, start: Array | None) -> dict[str, Any]:
    """Everything that `fit` publishes, from any warm ``start``. The estimator is only read."""
    size = n_differentiated(problem.model)
    with_errors = estimator.compute_standard_errors
    if with_errors == "auto":
        with_errors = problem.n_parameters <= settings.MOST_PARAMETERS_FOR_AUTO
        with_errors &= size <= settings.MOST_PARAMETERS_WITH_ERRORS
    elif with_errors:
        settings.check_information_size(size, "Standard errors")
    if estimator.n_bootstrap:
        # Weights that no bootstrap can take are refused before the long search.
        replicate_size(problem.rows, estimator.bootstrap == "parametric", problem.record.sampling)

    seed = settings.draw_seed(estimator.random_state)
    warm = start is not None
    if warm:
        solution = maxima_from(estimator, problem, start, 0, seed)
    else:
        solution = estimator._solved(problem, seed)
    problem, maxima, counts = refined(estimator, solution, seed, warm)
    progress.begin("Standard errors and checks")
    at_maximum = not search_stop(estimator, problem).noise
    is_small = problem.n_parameters <= settings.MOST_PARAMETERS_FOR_AUTO
    if maxima.proper[0] and is_small and not at_maximum:
        maxima, at_maximum = finished_maxima(estimator, problem, maxima)
    fit = problem.fit_at(maxima.params[0], stopping(estimator, problem))
    parameters = _parameters(problem, maxima.params)
    heights = maxima.log_likelihood + penalty(fit, maxima.params)
    attributes: dict[str, Any] = {f"{name}_": value[0].copy() for name, value in parameters.items()}
    attributes |= {
        "log_likelihood_": float(heights[0]),
        "sliver_gain_": float(maxima.sliver_gain[0]),
        "converged_": bool(maxima.status[0] == Status.CONVERGED),
        "n_iter_": max(int(maxima.n_iter[0]), 1),
        "n_parameters_": problem.n_parameters,
        "n_samples_": problem.n_samples,
        "n_features_in_": problem.n_features,
        "local_maxima_": {"log_likelihood": heights, "count": counts, **parameters},
    }
    if problem.feature_names is not None:
        attributes["feature_names_in_"] = problem.feature_names
    louis = Louis(without_fixed(fit)) if with_errors and at_maximum else None
    found = problem.examine(fit, louis)
    attributes |= found.attributes
    undetermined = fit.table.mask(found.undetermined) | fit.table.mask(problem.aliased())
    scatter = heterogeneity(problem, fit)
    attributes |= scatter.attributes
    checks = scatter.messages
    if maxima.proper[0] and not estimator._is_screened:
        checks |= misfit_concerns(problem, symptoms(fit, (seed, 3), problem.stated_errors))
        checks |= {} if at_maximum else {"approximate": _APPROXIMATE}
    if louis:
        calibration = Calibration.of(louis, undetermined)
        attributes |= _error_attributes(problem, louis, calibration)
        problem.remember(calibration=calibration)
        if maxima.proper[0] and louis.fit is fit:  # Fixed components are not in doubt.
            problem.remember(**problem.for_predictions(fit, louis.sums, calibration))
    if estimator.n_bootstrap:
        attributes |= _bootstrap_attributes(estimator, problem, fit, undetermined, seed)
    n_failed = attributes.get("bootstrap_n_failed_", 0)
    faults = diagnostics.faults(
        estimator, problem, fit, maxima, louis, found.messages, n_failed, at_maximum
    )
    checks |= {name: faults.pop(name) for name in problem.tolerated if name in faults}
    problem.remember(
        free=fit.table.free,
        at_maximum=at_maximum,
        penalty=float(heights[0] - maxima.log_likelihood[0]),
        checks=checks,
        **found.record,
    )
    return attributes | {"diagnostics_": faults, "_state": problem.record.saved()}
