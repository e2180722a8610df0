"""One fit for each of many small data sets, as the replicates of one block where that can be done.

A batch answers only for the sets whose fit is regular. Every other set gets a single fit, so that
each fault is found and worded in one place.
"""

import copy
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from joblib import Parallel, delayed
from sklearn.base import clone
from sklearn.utils import Bunch

from .._data.labels import row_index
from .._data.observations import read_labels
from .._engine.core.mixture import NUMPY
from .._engine.execution.rows import Rows
from .._engine.execution.threads import one_blas_thread
from .._engine.optimize.runs import Status
from .._engine.optimize.weights import is_concave, is_grid
from .._engine.search.schedule import Search
from .._engine.search.single import searched
from .._inference.calibration import Calibration
from .._inference.fit import Fit
from .._inference.information import Louis
from .._inference.spreads import MOST_ROWS_READ
from .._typing import Array, Arrays
from . import settings
from .base import BaseMixture
from .diagnostics import NOTABLE_GAP
from .fitting import fitted_attributes, in_published_order, n_starts, stopping
from .intervals import Calibrated
from .normal import penalty
from .problem import Problem
from .reader import with_y_errors
from .sets import Sets, batches_of

# The `Sets.kinds` of a batch. Starts for several components need a frame that fits each set well.
_RATIO_FOR_ONE = 32
_RATIO_FOR_SEVERAL = 2
# The integrals over the spreads of so many rows stay in the cache.
_ROWS_INTEGRATED = 2**14


class _Found(NamedTuple):
    """The results for the sets with these numbers. Arrays have the sets on their last axis."""

    numbers: Array
    log_likelihood: Any = np.nan
    converged: Any = False
    reasons: str = ""
    warnings: str = ""
    estimates: Any = None
    standard_errors: Any = None
    intervals: Any = None


def fit_each(
    estimator: Any, X: Any, y: Any = None, *, by: Any, level: float = 0.95, **keywords: Any
) -> Bunch:
    """Fit one small data set for each label in ``by``: a meta-analysis for each gene, say.

    The results are those of single fits, and come far sooner than from a loop. The sets may differ
    in size and in scale. The checks of fit and any bootstrap are left out.

    Parameters
    ----------
    estimator : estimator of this package
        The model for each set. It is not changed. Its ``n_jobs`` shares out the batches.
    X, y
        The rows of all the sets, in any order, as the estimator's ``fit`` takes them.
    by : array-like of shape (n,)
        The set of each row: numbers, strings or categories. A pandas Series is paired with the
        rows by its index.
    level : float, default=0.95
        The level of the intervals.
    **keywords
        The per-row keywords of ``fit``, such as ``sample_error_var``.

    Returns
    -------
    results : Bunch
        Each array has a first axis for the sets.

        - ``labels``: sorted.
        - ``log_likelihood``, ``converged``.
        - ``estimates``, ``standard_errors``, ``intervals``: dicts keyed like ``standard_errors_``.
          The intervals are those of ``confidence_intervals()`` without rows.
        - ``reasons``: why a set could not be fitted, and so has NaN; else "". A constant or
          collinear column of X is such a reason. A row's number counts within its set.
        - ``warnings``: what a single fit of the set would have warned of, or "".

    Raises
    ------
    ValueError
        If no set at all can be fitted.
    """
    if not isinstance(estimator, BaseMixture):
        raise TypeError(
            "estimator must be a mixture, a regression or a MinimumAgeModel of hetmix_sklearn, got "
            f"{estimator!r}. Apply any steps of a pipeline to X first."
        )
    if isinstance(by, str):
        raise TypeError(f"by takes a label for each row, not a name. Pass by=table[{by!r}].")
    settings.check_level(level)
    settings.check_common(estimator)
    each = clone(estimator).set_params(
        warm_start=False, compute_standard_errors=True, n_bootstrap=0, n_jobs=1
    )
    # Blank errors of limits stay blank, for each set has a typical error of its own.
    blank = each._record_type(limit_var=np.nan)
    given = each._read(X, y, each._all_keywords(keywords), blank)
    rows = given.X._replace(row_labels=row_index(y)) if given.X.row_labels is None else given.X
    labels, codes = read_labels(by, "by", rows)
    ratio = _RATIO_FOR_ONE if getattr(each, "n_components", 1) == 1 else _RATIO_FOR_SEVERAL
    tasks = (delayed(_fitted)(each, sets, level) for sets in batches_of(given, codes, ratio))
    return _gathered(
        labels, [part for parts in Parallel(estimator.n_jobs)(tasks) for part in parts]
    )


@one_blas_thread()
def _fitted(estimator: Any, sets: Sets, level: float) -> list[_Found]:
    """The results of a batch. If it cannot be fitted, its halves are tried, down to single sets."""
    left = np.arange(len(sets.numbers))
    found = []
    try:
        if len(left) == 1:
            return [_single(estimator, sets, level)]
        if problem := _pooled(estimator, sets):
            found = _together(estimator, problem, sets, level)
    except ValueError as error:
        if len(left) == 1:
            return [_Found(sets.numbers, reasons=str(error))]
        parts = np.array_split(left, 2)
    else:
        done = [number for part in found for number in part.numbers.tolist()]
        parts = list(left[~np.isin(sets.numbers, done), None])
    return found + [each for part in parts for each in _fitted(estimator, sets.take(part), level)]


def _single(estimator: Any, sets: Sets, level: float) -> _Found:
    """Fit one set on its own."""
    given = sets.given
    if given.y is None:
        given = given._replace(X=given.X.with_limit_var(None, given.weight))
    problem = estimator._problem_type(
        estimator, with_y_errors(given, None), estimator._record_type()
    )
    model = copy.copy(estimator)
    vars(model).update(fitted_attributes(estimator, problem, None))
    # These faults leave numbers that look like estimates and mean nothing.
    for fault in ("collapse", "collinear"):
        if fault in model.diagnostics_:
            raise ValueError(model.diagnostics_[fault])
    estimates = model._estimates()
    errors = model.standard_errors_

    def as_one_set(arrays: Arrays) -> Arrays:
        return {key: np.expand_dims(arrays[key], -1) for key in errors}

    return _Found(
        numbers=sets.numbers,
        log_likelihood=model.log_likelihood_,
        converged=model.converged_,
        warnings=" ".join(model.diagnostics_.values()),
        estimates=as_one_set(estimates),
        standard_errors=as_one_set(errors),
        intervals=as_one_set(model.confidence_intervals(level=level)),
    )


def _pooled(estimator: Any, sets: Sets) -> Problem | None:
    """The problem of all the sets' rows in their order, if its model can serve for each of them."""
    given = sets.given
    if given.weight is not None or given.groups is not None or sets.sizes.max() > MOST_ROWS_READ:
        return None
    pooling = copy.copy(estimator)
    pooling._is_pooled = True
    problem = estimator._problem_type(pooling, given, estimator._record_type())
    model = problem.model
    block = problem.rows.gather()
    fields = {name for name, a in (vars(block) | block.data._asdict()).items() if a is not None}
    fields -= {"data", "constant", "weight"}
    is_special = is_concave(model) or is_grid(model) or model.table.mask(problem.aliased()).any()
    is_plain = not is_special and fields <= set(problem.batched) and problem.first_start(0) is None
    return problem if is_plain else None


def _together(estimator: Any, problem: Problem, sets: Sets, level: float) -> list[_Found]:
    """Fit the sets as the replicates of one block, and give the results of the regular ones."""
    model = replace(problem.model, backend=NUMPY)
    block = problem.rows.gather().as_replicates(sets.sizes)
    stop = stopping(estimator, problem)
    n_sets = len(sets.sizes)
    search = Search(model, stop, (settings.draw_seed(estimator.random_state), 0), n_sets)
    runs = searched(search, Rows.of_block(block), np.empty(0), n_starts(estimator))
    best = runs.take(runs.best(n_sets, search.slack))
    params = in_published_order(problem, best.params)
    is_regular = (best.status == Status.CONVERGED) & (
        block.weight.sum(axis=1) >= model.n_components
    )
    is_regular &= best.log_likelihood - best.merit <= NOTABLE_GAP
    regular = np.flatnonzero(is_regular)
    found = []
    for kept in np.array_split(regular, 1 + len(regular) * block.n_rows // _ROWS_INTEGRATED):
        while kept.size:
            fit = Fit(model, Rows.of_block(block.for_runs(kept)), params[kept], stop)
            louis = Louis(fit)
            suspect = (louis.unidentified | louis.lost).any(axis=1) | problem.suspect(fit)
            if not suspect.any():
                heights = best.log_likelihood[kept] + penalty(fit, fit.params)
                found.append(
                    _with_intervals(_Found(sets.numbers[kept], heights, True), louis, level)
                )
                break
            kept = kept[~suspect]
    return found


def _with_intervals(found: _Found, louis: Louis, level: float) -> _Found:
    """Add the estimates of a batch of fits, and their uncertainty."""
    table = louis.fit.table
    estimates = louis.fit.flat_estimates
    everything = np.ones(estimates.shape[1], dtype=bool)
    calibration = Calibration.of(louis, undetermined=~everything)
    ends = Calibrated(table, estimates, calibration).wald(everything, (1 - level) / 2)
    return found._replace(
        estimates=table.published(table.unflatten(estimates.T)),
        standard_errors=table.published_errors(louis.standard_errors, estimates),
        intervals=table.published(table.unflatten(np.moveaxis(ends, 0, -1))),
    )


def _gathered(labels: Array, parts: list[_Found]) -> Bunch:
    """The results of all sets. Arrays are as large as any set's, and NaN beyond each one's own."""
    fitted = [part for part in parts if not part.reasons]
    if not fitted:
        raise ValueError(
            f"No set can be fitted. For {labels[parts[0].numbers[0]]}: {parts[0].reasons}"
        )
    results = Bunch(labels=labels)
    kinds = {"log_likelihood": float, "converged": bool, "reasons": object, "warnings": object}
    for name, dtype in kinds.items():
        results[name] = np.empty(len(labels), dtype)
        for part in parts:
            results[name][part.numbers] = getattr(part, name)
    for name in ("estimates", "standard_errors", "intervals"):
        pieces = defaultdict(list)
        for part in fitted:
            for key, array in getattr(part, name).items():
                pieces[key].append((part.numbers, np.moveaxis(array, -1, 0)))
        results[name] = {key: _filled(len(labels), each) for key, each in pieces.items()}
    return results


def _filled(n_sets: int, pieces: list[tuple[Array, Array]]) -> Array:
    """One array from pairs of the numbers of some sets and their entries."""
    shapes = (array.shape[1:] for _, array in pieces)
    whole = np.full((n_sets, *map(max, zip(*shapes, strict=True))), np.nan)
    for numbers, array in pieces:
        corner: Any = numbers, *map(slice, array.shape[1:])
        whole[corner] = array
    return whole
