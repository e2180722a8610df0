"""From a problem to the attributes of a fitted estimator."""

from functools import partial
from typing import Any

import numpy as np

from .._execution import progress
from .._execution.costs import step_time
from .._execution.rows import Rows
from .._execution.threads import one_blas_thread
from .._inference.alignment import align, relabel
from .._inference.bootstrap import BOOTSTRAP, bootstrap
from .._inference.calibration import Calibration
from .._inference.checks import symptoms
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._inference.replicates import replicate_size, replicates_time
from .._optimize.climb import Stopping, climb_by_newton
from .._optimize.objective import Objective
from .._optimize.runs import Runs, Status
from .._search.effort import (
    CHECKS,
    MAX_ITER,
    STEPS_FROM_NEAR,
    TOL,
    are_distinct,
    is_a_survey,
    within_noise,
)
from .._search.maxima import distinct_maxima
from .._search.schedule import Search
from .._typing import Array, Arrays
from . import diagnostics, settings
from .misfit import misfit_concerns
from .problem import Problem

# A sliver that loses by less than this is still shown as a rival.
_CLOSE_RIVAL = 3
_MOST_ROWS_TO_CHOOSE = 20_000
# Where an EM step has a slope below this, so many Newton steps most often reach the maximum.
_LEVEL, _MOST_FINISHING_STEPS = 1, 25
_APPROXIMATE = (
    "This fit is large, and stopped once its gains were within sampling noise. That serves as a "
    "density, but is too far from a maximum for standard errors. For the maximum, refit with "
    "tol=1e-6, which takes much longer."
)


def stopping(estimator: Any, problem: Problem) -> Stopping:
    """For a tight maximum. Weights below 1 shrink the log-likelihood, and the tolerance with it."""
    tol = TOL if estimator.tol == "auto" else estimator.tol
    max_iter = MAX_ITER if estimator.max_iter == "auto" else estimator.max_iter
    return Stopping(tol * min(1, problem.n_samples / problem.rows.n_units), max_iter)


def _search_stop(estimator: Any, problem: Problem) -> Stopping:
    """A survey stops within noise, unless a tolerance or any uncertainty was asked for."""
    model, rows, tight = problem.model, problem.rows, stopping(estimator, problem)
    forced = estimator.compute_standard_errors not in ("auto", False) or estimator.n_bootstrap
    if forced or estimator.tol != "auto" or not is_a_survey(model, rows.n_units):
        return tight
    return within_noise(model, rows, tight.max_iter)


def n_starts(estimator: Any) -> int:
    return estimator._n_starts if estimator.n_init == "auto" else estimator.n_init


def _parameters(problem: Problem, params: Array) -> Arrays:
    """The estimates that become attributes."""
    estimates = problem.model.estimates(params)
    return {a.key: np.array(estimates[a.key]) for a in problem.model.table if not a.root}


def _sorted(problem: Problem, params: Array) -> Array:
    """Fits (B, K, q) with the components that may swap labels in ascending order."""
    patterns, key = problem.model.patterns, problem.sort_key(params)
    order = np.empty(key.shape, dtype=np.intp)
    ascending = np.lexsort([key, np.broadcast_to(patterns, key.shape)])
    order[:, np.argsort(patterns, stable=True)] = ascending
    return relabel(params, order)


def _maxima(
    estimator: Any, problem: Problem, given: Array | None, n_others: int, seed: int
) -> tuple[Runs, Array]:
    """The distinct maxima, best first and in the published order, and how often each was found."""
    model, rows = problem.model, problem.rows
    stop, thrifty = _search_stop(estimator, problem), estimator.n_init == "auto"
    search = Search(model, stop, (seed, 0), 1, estimator.n_jobs, thrifty)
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
    ordinary = (runs.merit == runs.log_likelihood) | (runs.merit > runs.merit[best] - _CLOSE_RIVAL)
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
    return maxima, np.bincount(members)


def _searched(estimator: Any, problem: Problem, seed: int) -> tuple[Runs, Array]:
    given = problem.first_start(seed)
    return _maxima(estimator, problem, given, n_starts(estimator) - (given is not None), seed)


def _chosen(estimator: Any, problem: Problem, seed: int) -> tuple[Problem, Runs, Array]:
    """The problem, or its last candidate that lowers the BIC, with `_maxima`."""
    rows, lowest, found = problem.rows, np.inf, None
    for candidate in problem.candidates():
        if found is None and rows.n_units > _MOST_ROWS_TO_CHOOSE:
            rows = Rows.of_block(rows.sample(_MOST_ROWS_TO_CHOOSE, (seed,)))
        candidate.rows = rows
        maxima, counts = _searched(estimator, candidate, seed)
        deviance = -2 * (maxima.log_likelihood[0] - maxima.sliver_gain[0])
        bic = deviance + candidate.n_parameters * np.log(max(rows.total_weight, 2))
        if found and not (maxima.proper[0] and bic < lowest):
            break
        lowest, found = bic, (candidate, maxima, counts)
    if found and rows is problem.rows:
        return found
    if found:
        found[0].rows, problem = problem.rows, found[0]
    return problem, *_searched(estimator, problem, seed)


def _finished(estimator: Any, problem: Problem, maxima: Runs) -> tuple[Runs, bool]:
    """The best run taken to its maximum if that is near, and whether it was."""
    model, rows, best = problem.model, problem.rows, maxima.params[:1]
    objective, stop = Objective(model, rows), stopping(estimator, problem)
    if not (maxima.proper[0] and are_distinct(model, rows.sample(2000, (0,)), best)):
        return maxima, False
    sums = objective.at(best).sums
    step = model.layout.flatten(model.m_step(best, sums, np.ones(1)) - best)
    if np.vecdot(model.gradient(best, sums), step)[0] > _LEVEL * rows.one_row:
        return maxima, False
    finished = climb_by_newton(objective, best, stop._replace(max_iter=_MOST_FINISHING_STEPS))
    if arrived := finished.status[0] == Status.CONVERGED:
        finished.n_iter[:] += maxima.n_iter[0]
        maxima.put(np.arange(1), finished)
    return maxima, bool(arrived)


def _error_attributes(problem: Problem, louis: Louis, calibration: Calibration) -> dict[str, Any]:
    fit, table = louis.fit, louis.fit.table
    chosen, lacking = (
        np.flatnonzero(table.mask(table.free)),
        calibration.boundary | calibration.unknown,
    )
    root, errors = calibration.root[chosen], np.where(lacking, np.nan, louis.standard_errors)
    if fit.sampling:
        # The weighted information alone is no measure of how the estimates vary.
        root, errors = root * np.sqrt(calibration.ratios), calibration.robust_errors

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
    n_kept, solutions = len(result.params), result.solutions.params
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
            "log_likelihood": result.solutions.log_likelihood + fit.model.penalty(solutions),
            **_parameters(problem, solutions),
        },
        "bootstrap_labels_": result.members,
        "bootstrap_n_failed_": estimator.n_bootstrap - n_kept,
    }


@one_blas_thread()
def fitted_attributes(estimator: Any, problem: Problem, warm: bool) -> dict[str, Any]:
    """Everything that `fit` publishes. The estimator itself is only read."""
    size, with_errors = problem.model.layout.size, estimator.compute_standard_errors
    if with_errors == "auto":
        with_errors = problem.n_parameters <= settings.MOST_PARAMETERS_FOR_AUTO
        with_errors &= size <= settings.MOST_PARAMETERS_WITH_ERRORS
    elif with_errors:
        settings.check_information_size(size, "Standard errors")
    model, n_units = problem.model, problem.rows.n_units
    n_steps = 1 + STEPS_FROM_NEAR * bool(_search_stop(estimator, problem).noise)
    progress.forecast(CHECKS, n_steps * step_time(model, n_units, True) * with_errors)
    if n_replicates := estimator.n_bootstrap:
        n_rows = replicate_size(problem.rows, estimator.bootstrap == "parametric", problem.sampling)
        n_runs = 1 + estimator.bootstrap_n_init
        time = replicates_time(model, n_rows, n_replicates, n_runs, estimator.n_jobs)
        progress.forecast(BOOTSTRAP, time)

    seed = settings.draw_seed(estimator.random_state)
    if warm:
        maxima, counts = _maxima(estimator, problem, estimator._params_in(problem), 0, seed)
    else:
        problem, maxima, counts = _chosen(estimator, problem, seed)
    progress.begin(CHECKS)
    at_maximum = not _search_stop(estimator, problem).noise
    if not at_maximum and problem.n_parameters <= settings.MOST_PARAMETERS_FOR_AUTO:
        maxima, at_maximum = _finished(estimator, problem, maxima)
    fit = Fit(
        problem.model,
        problem.rows,
        maxima.params[0],
        stopping(estimator, problem),
        problem.sampling,
    )
    parameters = _parameters(problem, maxima.params)
    heights = maxima.log_likelihood + problem.model.penalty(maxima.params)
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
    state: dict[str, Any] = problem.state | {
        "free": fit.table.free,
        "bootstrap": estimator.bootstrap,
        "sampling": problem.sampling,
        "calibration": None,
        "predictive": None,
        "checks": {},
        "at_maximum": at_maximum,
        "penalty": float(heights[0] - maxima.log_likelihood[0]),
        "unobserved": None,
    }
    attributes["_state"] = state
    if problem.feature_names is not None:
        attributes["feature_names_in_"] = problem.feature_names
    louis = Louis(fit) if with_errors and at_maximum else None
    found = problem.examine(fit, louis)
    attributes |= found.attributes
    state |= found.state
    undetermined = fit.table.mask(found.undetermined) | fit.table.mask(problem.aliased())
    if louis:
        calibration = Calibration.of(louis, undetermined)
        attributes |= _error_attributes(problem, louis, calibration)
        state["calibration"] = calibration._asdict()
    if maxima.proper[0]:
        withheld = {"approximate": _APPROXIMATE} if not at_maximum else {}
        state["checks"] = misfit_concerns(problem, symptoms(fit, (seed, 3))) | withheld
        if louis:
            state["predictive"] = problem.predictive(fit, louis.sums, calibration)
    if estimator.n_bootstrap:
        attributes |= _bootstrap_attributes(estimator, problem, fit, undetermined, seed)
    n_failed = attributes.get("bootstrap_n_failed_", 0)
    attributes["diagnostics_"] = diagnostics.faults(
        estimator, problem, fit, maxima, louis, found.messages, n_failed, at_maximum
    )
    if getattr(estimator, "regularization", 0) and "empty" in attributes["diagnostics_"]:
        # The penalty itself empties the components that a density does not need.
        state["checks"]["empty"] = attributes["diagnostics_"].pop("empty")
    return attributes
