"""From starts to maxima: EM while it is the cheaper way up, then Newton steps."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._core.mixture import Mixture
from .._execution.costs import newton_cost, pass_cost
from .._execution.passes import sum_pass
from .._execution.rows import Rows
from .._typing import Array, Arrays
from .em import em, mark_collapsed
from .newton import newton
from .runs import Ascent, Runs, Status

_MOST_PARAMETERS_FOR_NEWTON = 2000
# A component with less than this share of a row is empty.
NEGLIGIBLE_ROWS = 1e-3


class Stopping(NamedTuple):
    """Stop within ``tol`` of the maximum log-likelihood, or after ``max_iter`` passes."""

    tol: float
    max_iter: int


def _em_passes(model: Mixture, rows: Rows) -> float:
    """EM runs for about as long as the Newton steps that would replace it."""
    if model.layout.size > _MOST_PARAMETERS_FOR_NEWTON:
        return np.inf
    ratio = newton_cost(model, rows.n_units) / pass_cost(model, rows.n_units)
    return min(max(3, int(4 * ratio) - 10), 300)


def _begin(params: Array, sums: Arrays) -> Ascent:
    status = np.where(np.isfinite(sums["log_likelihood"]), Status.UNFINISHED, Status.FAILED)
    return Ascent(params.copy(), sums, status, np.zeros(len(params), dtype=int))


def climb_by_em(
    model: Mixture, rows: Rows, starts: Array, owners: Array, stop: Stopping, cautious: bool = True
) -> Runs:
    """EM alone, run b on replicate ``owners[b]``. A ``cautious`` one stops at a collapse."""

    def evaluate(params: Array, runs: Array) -> Arrays:
        return sum_pass(model, rows, params, owners[runs])

    ascent = _begin(starts, sum_pass(model, rows, starts, owners))
    em(model, evaluate, ascent, *stop, cautious)
    mark_collapsed(model, ascent, np.flatnonzero(ascent.status != Status.FAILED))
    return ascent.result(model)


def climb_by_newton(
    model: Mixture,
    rows: Rows,
    starts: Array,
    owners: Array,
    stop: Stopping,
    penalise: Callable[[Array, Array, Arrays], None] | None = None,
) -> Runs:
    """Newton steps alone. ``penalise(params, runs, sums)`` changes the objective in the sums."""

    def evaluate(params: Array, runs: Array, information: bool = True) -> Arrays:
        sums = sum_pass(model, rows, params, owners[runs], information)
        if penalise is not None:
            penalise(params, runs, sums)
        return sums

    ascent = _begin(starts, evaluate(starts, np.arange(len(starts))))
    runs, last = newton(model, evaluate, ascent, *stop)
    if runs.size:
        ascent.offer(runs, last, evaluate(last, runs, information=False), ascent.noise(runs))
        mark_collapsed(model, ascent, runs)
    return ascent.result(model)


def climb(
    model: Mixture, rows: Rows, starts: Array, owners: Array, stop: Stopping, near: bool = False
) -> Runs:
    """The maximum above each start. Starts that are ``near`` one skip the first EM steps."""
    runs = _ascend(model, rows, starts, owners, stop, near)
    negligible = NEGLIGIBLE_ROWS * min(1, rows.total_weight / rows.n_units)
    going = np.arange(len(starts))
    while True:
        smallest = model.mixing.shares(model.split(runs.params[going])[0]).min(axis=1)
        going = going[(smallest * rows.total_weight < negligible) & runs.proper[going]]
        going = going[runs.n_iter[going] < stop.max_iter]
        if not going.size:
            return runs
        params = runs.params[going]
        revived = model.revive(params, sum_pass(model, rows, params, owners[going]), negligible)
        changed = (revived != params).any(axis=(1, 2))
        if not (going := going[changed]).size:
            return runs
        rest = Stopping(stop.tol, stop.max_iter - runs.n_iter[going].min())
        again = _ascend(model, rows, revived[changed], owners[going], rest, near)
        again.n_iter[:] += runs.n_iter[going]
        rose = again.proper & (again.log_likelihood > runs.log_likelihood[going] + stop.tol)
        going = going[rose]
        runs.put(going, again.take(rose))


def _ascend(
    model: Mixture, rows: Rows, starts: Array, owners: Array, stop: Stopping, near: bool
) -> Runs:
    if near and _em_passes(model, rows) <= 3:
        return climb_by_newton(model, rows, starts, owners, stop)
    n_passes = int(min(_em_passes(model, rows), stop.max_iter))
    runs = climb_by_em(model, rows, starts, owners, Stopping(stop.tol, n_passes))
    # EM also comes to rest on saddles, such as two equal components. Where curvature is cheap,
    # it has the last word.
    cheap = n_passes <= 20 or newton_cost(model, rows.n_units) < 1e6
    doubted = (runs.status == Status.CONVERGED) & (cheap and not near)
    going = np.flatnonzero(doubted | (runs.status == Status.UNFINISHED))
    if going.size and n_passes < stop.max_iter:
        rest = Stopping(stop.tol, stop.max_iter - n_passes)
        finished = climb_by_newton(model, rows, runs.params[going], owners[going], rest)
        finished.n_iter[:] += runs.n_iter[going]
        runs.put(going, finished)
    return runs
