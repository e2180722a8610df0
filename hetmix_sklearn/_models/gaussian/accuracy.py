"""Whether the integrals of a selection are exact enough for a fit, and finer ones if not.

An approximation is judged against a better one, by how far the maximum would move.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from ..._engine.core.block import Block
from ..._engine.core.matrices import outer
from ..._engine.core.protocol import Sums
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import sum_pass
from ..._engine.optimize.climb import Stopping
from ..._estimator import settings
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._typing import Array
from .completeness import LAST_LEVEL, CompletenessGrid, inside
from .selection import ROWS_TRIED, Reach, tabulated, with_observation

# The chances are first interpolated from so many nodes, then from more, and at last not at all.
_MORE_NODES = {21: 56, 56: 126, 126: 462, 462: 0}
FIRST_NODES = min(_MORE_NODES)
# A change is negligible if it moves no function of the estimates by more standard errors than the
# first number, nor the log-likelihood by more than the second.
NEGLIGIBLE_GAPS = np.array([0.1, 2])
# Where no table is finer, a fit is refused if they may move by more than this.
_TOLERABLE = 0.25
# The interpolation may take this share of what is negligible.
_SHARE_OF_NODES = 0.05
# A direction that keeps less of the information of known labels is weighed as if it had this much.
_LEAST_CURVATURE = 1e-3


class _Judge:
    """Compares passes at the maximum (K, q) of a `GaussianProblem`."""

    def __init__(self, problem: Any, params: Array) -> None:
        self.params = params[None]
        self._model = problem.model
        fit = Fit(self._model, problem.rows, params, Stopping(0, 0))
        self._louis = Louis(fit)
        # With too many parameters for standard errors, only the log-likelihood counts.
        self._has_errors = self._model.layout.size <= settings.MOST_PARAMETERS_FOR_AUTO
        self.sums = self._louis.sums if self._has_errors else fit.sums

    def gaps(self, first: Sums, second: Sums) -> Array:
        """How far apart two passes put the maximum, in standard errors, and its height."""
        louis = self._louis
        shift = 0.0
        if self._has_errors and np.isfinite(louis.observed_information).all():
            gradient = partial(self._model.gradient, self.params)
            curvatures, directions = louis.spectrum
            slopes = (gradient(first) - gradient(second)) @ louis.chart.jacobian[0] @ directions
            shift = np.sqrt(np.sum(slopes**2 / np.maximum(abs(curvatures), _LEAST_CURVATURE)))
        return np.array([shift, abs(first.log_likelihood - second.log_likelihood)[0]])


def finer_integrals(problem: Any, params: Array) -> dict[str, Any] | None:
    """What must change in a `GaussianProblem`'s record, for its maximum (K, q) to be exact."""
    model = problem.model
    rows = problem.rows
    is_interpolated = getattr(model, "nodes", None) is not None
    if not (problem.reach or is_interpolated):
        return None
    judge = _Judge(problem, params)
    if model.components.collapsed(judge.sums.components).any():
        return None  # for the likelihood has no maximum
    block = rows.sample(ROWS_TRIED, (0,))
    if problem.reach and (finer := _finer_reach(problem, judge, block)):
        return {"reach": finer}
    if is_interpolated:
        # The noise of so few rows makes the error look larger than it is.
        block = replace(block, weight=block.weight * (rows.total_weight / block.weight.sum()))
        exact = replace(model, nodes=None)
        passes = (sum_pass(each, Rows.of_block(block), judge.params) for each in (model, exact))
        if (judge.gaps(*passes) > _SHARE_OF_NODES * NEGLIGIBLE_GAPS).any():
            return {"n_nodes": _MORE_NODES[problem.record.n_nodes]}
    return None


def _finer_reach(problem: Any, judge: _Judge, sample: Block) -> Reach | None:
    """The reach of a finer table, if one is needed. Raises if there is none."""
    components = problem.components
    frame = components.measured_frame
    means, covariances = _moments(problem, judge.params, sample)
    focused = problem.reach._replace(
        means=frame.centre + frame.scale * means,
        covariances=covariances * outer(frame.scale, frame.scale),
    )
    finer = focused._replace(level=focused.level + 1)
    table = tabulated(problem.measured, finer)
    known = components.observation.selection
    if not isinstance(table, CompletenessGrid):
        return None
    if not isinstance(known, CompletenessGrid) or len(known.features) < len(table.features):
        # Near a narrow component the function reads a feature that it seemed to ignore.
        return focused

    better = with_observation(problem.model, selection=table.within(frame))
    shift, change = judge.gaps(judge.sums, sum_pass(better, problem.rows, judge.params))
    errors = _errors_by_sampling(problem, means, covariances)
    shift = max(shift, np.max(errors * np.sqrt(judge.sums.counts[0])))
    if finer.level < LAST_LEVEL:
        return finer if any(np.greater([shift, change], NEGLIGIBLE_GAPS)) else None
    if shift > _TOLERABLE:
        raise ValueError(
            f"completeness has more detail in column {problem.measured.named(table.features)} than "
            f"a table of {known.turned.chances.size:,} cells can follow, which may move the "
            f"estimates by {shift:.2g} standard errors. State a sharp cut in one column as "
            "bounds=(low, high), average the function over its finest detail, or drop rows that "
            "lie far from all others."
        )
    return None


def _moments(problem: Any, params: Array, block: Block) -> tuple[Array, Array]:
    """The means (K, m) and covariances (K, m, m) of the values in the row with median errors."""
    components = problem.components
    own = problem.model.split(params).components
    moments = components.moments(own, block.data)
    means, covariances = moments.by_row(block.n_rows)
    row = np.linalg.trace(covariances[0]).argsort()[block.n_rows // 2]
    return means[:, row], covariances[:, row]


def _errors_by_sampling(problem: Any, means: Array, covariances: Array) -> list[float]:
    """The least error of the table's integral, for each component, that points drawn from it show.

    Two tables agree on what both of them miss. These points get the function itself.
    """
    grid = problem.components.observation.selection
    cut = grid.features
    frame = problem.components.measured_frame
    function = problem.reach.chances(problem.measured, cut)

    def chances(values: Array) -> Array:
        return function(frame.centre[cut] + frame.scale[cut] * values)

    gap = partial(grid.gap_to, partial(inside, chances, grid.ends))
    return list(map(gap, means[:, cut], covariances[:, cut[:, None], cut]))
