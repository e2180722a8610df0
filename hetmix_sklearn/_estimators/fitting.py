"""From a problem to the attributes of a fitted estimator."""

from functools import partial
from typing import Any

import numpy as np

from .._execution import progress
from .._execution.threads import one_blas_thread
from .._inference.bootstrap import bootstrap
from .._inference.calibration import Calibration
from .._inference.checks import symptoms
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._inference.replicates import replicate_size
from .._optimize.runs import Status
from .._typing import Array, Arrays
from . import diagnostics, settings
from .misfit import misfit_concerns
from .problem import Problem
from .refining import refined
from .searching import finished_maxima, maxima_from, search_stop, stopping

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
    chosen = np.flatnonzero(table.mask(table.free))
    lacking = calibration.boundary | calibration.unknown
    root = calibration.root[chosen]
    errors = np.where(lacking, np.nan, louis.standard_errors)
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
            "log_likelihood": result.solutions.log_likelihood + fit.model.penalty(solutions),
            **_parameters(problem, solutions),
        },
        "bootstrap_labels_": result.members,
        "bootstrap_n_failed_": estimator.n_bootstrap - n_kept,
    }


@one_blas_thread()
def fitted_attributes(estimator: Any, problem: Problem, start: Array | None) -> dict[str, Any]:
    """Everything that `fit` publishes, from any warm ``start``. The estimator is only read."""
    size = problem.model.layout.size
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
    if not at_maximum and problem.n_parameters <= settings.MOST_PARAMETERS_FOR_AUTO:
        maxima, at_maximum = finished_maxima(estimator, problem, maxima)
    fit = problem.fit_at(maxima.params[0], stopping(estimator, problem))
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
    if problem.feature_names is not None:
        attributes["feature_names_in_"] = problem.feature_names
    louis = Louis(fit) if with_errors and at_maximum else None
    found = problem.examine(fit, louis)
    attributes |= found.attributes
    undetermined = fit.table.mask(found.undetermined) | fit.table.mask(problem.aliased())
    checks = {}
    if maxima.proper[0]:
        checks = misfit_concerns(problem, symptoms(fit, (seed, 3)))
        checks |= {} if at_maximum else {"approximate": _APPROXIMATE}
    if louis:
        calibration = Calibration.of(louis, undetermined)
        attributes |= _error_attributes(problem, louis, calibration)
        problem.remember(calibration=calibration)
        if maxima.proper[0]:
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
