"""From starts to maxima: EM while it is the cheaper way up, then Newton steps."""

from typing import NamedTuple

import numpy as np

from .._core.mixture import Mixture
from .._execution.costs import newton_cost, pass_cost
from .._execution.rows import Rows
from .._typing import Array
from .em import PLAIN_STEPS, em
from .newton import newton
from .objective import Objective
from .runs import Ascent, Runs, Status

# Beyond this, the information matrix is too large to build and factorise.
_MOST_PARAMETERS_FOR_NEWTON = 2000
# A component with less than this share of a row is empty.
NEGLIGIBLE_ROWS = 1e-3
# Newton steps take over after so many EM steps at the latest.
_MOST_EM_PASSES = 300
# Curvature is cheap where EM gets no more passes than this, or it takes no more nanoseconds.
_CHEAP_PASSES = 20
_CHEAP_NANOSECONDS = 1e6


class Stopping(NamedTuple):
    """Stop within ``tol`` of the maximum log-likelihood, or after ``max_iter`` passes.

    With ``noise``, runs take EM steps alone, and also stop once a ``window`` of those gains less
    than that.
    """

    tol: float
    max_iter: int
    noise: float = 0.0
    window: int = 0

    @property
    def slack(self) -> float:
        """Log-likelihoods closer than this are one maximum's."""
        return max(100 * self.tol, self.noise)


def _em_passes(model: Mixture, rows: Rows) -> float:
    """EM runs for about as long as the Newton steps that would replace it."""
    if model.layout.size > _MOST_PARAMETERS_FOR_NEWTON:
        return np.inf
    ratio = newton_cost(model, rows.n_units) / pass_cost(model, rows.n_units)
    return min(max(PLAIN_STEPS, int(4 * ratio) - 10), _MOST_EM_PASSES)


def climb_by_em(objective: Objective, starts: Array, stop: Stopping, cautious: bool = True) -> Runs:
    """EM alone. A ``cautious`` climb stops at a collapse."""
    ascent = Ascent(objective, starts)
    em(ascent, stop.tol, stop.max_iter, cautious, stop.noise, stop.window)
    ascent.mark_collapsed(np.flatnonzero(ascent.status != Status.FAILED))
    return ascent.result()


def climb_by_newton(objective: Objective, starts: Array, stop: Stopping) -> Runs:
    """Newton steps alone."""
    ascent = Ascent(objective, starts, derivatives=True)
    newton(ascent, stop.tol, stop.max_iter)
    return ascent.result()


def climb(objective: Objective, starts: Array, stop: Stopping, near: bool = False) -> Runs:
    """The maximum above each start. Starts that are ``near`` one skip the first EM steps.

    An empty component that would gain by growing is given some rows, and its run goes on.
    """
    if stop.noise:
        return climb_by_em(objective, starts, stop)
    model = objective.model
    rows = objective.rows
    runs = _ascend(objective, starts, stop, near)
    negligible = NEGLIGIBLE_ROWS * rows.one_row
    going = np.arange(len(starts))
    while True:
        smallest = model.weights(runs.params[going]).min(axis=1)
        going = going[(smallest * rows.total_weight < negligible) & runs.proper[going]]
        going = going[runs.n_iter[going] < stop.max_iter]
        if not going.size:
            return runs
        params = runs.params[going]
        revived = model.revive(params, objective.take(going).at(params).sums, negligible)
        changed = (revived != params).any(axis=(1, 2))
        if not (going := going[changed]).size:
            return runs
        rest = stop._replace(max_iter=stop.max_iter - runs.n_iter[going].min())
        again = _ascend(objective.take(going), revived[changed], rest, near)
        again.n_iter[:] += runs.n_iter[going]
        rose = again.proper & (again.log_likelihood > runs.log_likelihood[going] + stop.tol)
        going = going[rose]
        runs.put(going, again.take(rose))


def _ascend(objective: Objective, starts: Array, stop: Stopping, near: bool) -> Runs:
    """EM steps, and then Newton steps for the runs that need them."""
    model = objective.model
    rows = objective.rows
    if near and _em_passes(model, rows) <= PLAIN_STEPS:
        return climb_by_newton(objective, starts, stop)
    n_passes = int(min(_em_passes(model, rows), stop.max_iter))
    runs = climb_by_em(objective, starts, Stopping(stop.tol, n_passes))
    # EM also comes to rest on saddles, such as two equal components. Where curvature is cheap,
    # it has the last word.
    cheap = n_passes <= _CHEAP_PASSES or newton_cost(model, rows.n_units) < _CHEAP_NANOSECONDS
    doubted = (runs.status == Status.CONVERGED) & (cheap and not near)
    going = np.flatnonzero(doubted | (runs.status == Status.UNFINISHED))
    if going.size and n_passes < stop.max_iter:
        rest = stop._replace(max_iter=stop.max_iter - n_passes)
        finished = climb_by_newton(objective.take(going), runs.params[going], rest)
        finished.n_iter[:] += runs.n_iter[going]
        runs.put(going, finished)
    return runs
