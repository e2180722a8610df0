"""Whether the integrals of a selection are exact enough for a fit, and finer ones if not.

An approximation is judged against a better one, by how far the maximum would move.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from .._core.block import Block
from .._core.selected import SelectedMixture
from .._core.sums import Sums
from .._execution.passes import sum_pass, total_pass
from .._execution.rows import Rows
from .._gaussian.completeness import LAST_LEVEL, MOST_FEATURES_READ, CompletenessGrid, inside
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._linalg.packed import outer
from .._optimize.climb import Stopping
from .._typing import Array
from . import settings
from .windows import Reach, tabulated

# The chances are first interpolated from so many nodes, then from more, and at last not at all.
FIRST_NODES = 36
_MORE_NODES = {FIRST_NODES: 126, 126: 462, 462: 0}
# No function of the estimates may move by more standard errors under a finer table, nor the
# log-likelihood by more than the second number.
_NEGLIGIBLE = np.array([0.1, 2])
# Where no table is finer, a fit is refused if they may move by more than this.
_TOLERABLE = 0.25
# The interpolation may take this share of what is negligible.
_SHARE_OF_NODES = 0.05
# It is compared with the integrals of so many rows, whose noise makes its error look larger.
_ROWS_TRIED = 200
# A direction that keeps less of the information of known labels is weighed as if it had this much.
_LEAST_CURVATURE = 1e-3


@dataclass(frozen=True)
class _Judge:
    """Compares passes at the parameters (1, K, q) of a fit."""

    louis: Louis

    @property
    def params(self) -> Array:
        return self.louis.fit.params[None]

    @property
    def _has_errors(self) -> bool:
        """Whether the parameters are few enough. If not, only the log-likelihood counts."""
        return self.louis.fit.model.layout.size <= settings.MOST_PARAMETERS_FOR_AUTO

    @property
    def sums(self) -> Sums:
        return self.louis.sums if self._has_errors else self.louis.fit.sums

    def gaps(self, first: Sums, second: Sums) -> Array:
        """How far apart their maxima lie, in standard errors; and their log-likelihoods."""
        louis = self.louis
        shift = 0.0
        if self._has_errors and np.isfinite(louis.observed_information).all():
            gradient = partial(louis.fit.model.gradient, self.params)
            curvatures, directions = louis.spectrum
            slopes = (gradient(first) - gradient(second)) @ louis.chart.jacobian[0] @ directions
            shift = np.sqrt(np.sum(slopes**2 / np.maximum(abs(curvatures), _LEAST_CURVATURE)))
        return np.array([shift, abs(first.log_likelihood - second.log_likelihood)[0]])


def finer_integrals(problem: Any, params: Array) -> dict[str, Any] | None:
    """What must change in a `GaussianProblem`'s record, for its maximum (K, q) to be exact."""
    model = problem.model
    rows = problem.rows
    reach = problem.reach
    if reach is None and getattr(model, "nodes", None) is None:
        return None
    judge = _Judge(Louis(Fit(model, rows, params, Stopping(0, 0))))
    if model.components.collapsed(judge.sums.components).any():
        return None  # for the likelihood has no maximum
    if reach and (finer := _finer_reach(problem, reach, judge)):
        return {"reach": finer}
    if isinstance(model, SelectedMixture) and model.nodes is not None:
        block = rows.sample(_ROWS_TRIED, (0,))
        block = replace(block, weight=block.weight * (rows.total_weight / block.weight.sum()))
        exact = replace(model, nodes=None)
        passes = (sum_pass(each, Rows.of_block(block), params[None]) for each in (model, exact))
        if (judge.gaps(*passes) > _SHARE_OF_NODES * _NEGLIGIBLE).any():
            return {"n_nodes": _MORE_NODES[problem.record.n_nodes]}
    return None


def _finer_reach(problem: Any, reach: Reach, judge: _Judge) -> Reach | None:
    """That of a finer table, if one is needed. Raises if there is none."""
    assert reach.level is not None
    components = problem.components
    params = judge.params[0]
    finer = reach._replace(level=reach.level + 1, **_moments(problem, params))
    table = tabulated(problem.measured, finer)
    known = components.observation.selection
    if not isinstance(table, CompletenessGrid):
        return None
    if not isinstance(known, CompletenessGrid) or len(known.features) < len(table.features):
        # Near a narrow component the function reads a feature that it seemed to ignore.
        return finer._replace(level=reach.level)

    observation = replace(components.observation, selection=table.within(components.measured_frame))
    better = replace(problem.model, components=replace(components, observation=observation))
    shift, change = judge.gaps(judge.sums, sum_pass(better, problem.rows, judge.params))
    shift = max(shift, _shift_by_sampling(problem, reach, judge))
    if reach.level + 1 < LAST_LEVEL:
        # Integrals along a ridge are slow and rough until the table is turned.
        turns = table.turned is not table.upright and known.turned is known.upright
        return finer if turns or (np.array([shift, change]) > _NEGLIGIBLE).any() else None
    if shift > _TOLERABLE:
        raise ValueError(
            f"completeness has more detail in column {problem.measured.named(table.features)} than "
            f"a table of {known.turned.chances.size:,} cells can follow, which may move the "
            f"estimates by {shift:.2g} standard errors. State a sharp cut in one column as "
            "bounds=(low, high), average the function over its finest detail, or drop rows that "
            "lie far from all others."
        )
    return None


def _shift_by_sampling(problem: Any, reach: Reach, judge: _Judge) -> float:
    """The least shift, in standard errors, that points drawn from each component show.

    Two tables agree on what both of them miss. These points get the function itself.
    """
    model = cast(SelectedMixture, problem.model)
    components = problem.components
    grid = components.observation.selection
    own = model.split(judge.params).components
    moments = components.observation.moments(
        components.structure, own, model.typical.data, grid.features
    )
    means, totals = (each[:, 0] for each in moments.by_row(model.typical.n_rows))
    centre, scale = np.array(components.measured_frame[:2])[:, grid.features]
    function = reach.chances(problem.measured, grid.features)
    chances = partial(inside, lambda values: function(centre + scale * values), grid.ends)
    gaps = [grid.gap_to(chances, *each) for each in zip(means, totals, strict=True)]
    return float(np.max(gaps * np.sqrt(judge.sums.counts[0])))


def _moments(problem: Any, params: Array) -> dict[str, Any]:
    """`Reach.means` and `Reach.covariances`, for the components that hold a few rows."""
    model = problem.model
    centre, scale, _ = problem.components.measured_frame

    def sums(block: Block) -> Array:
        weighted = model.e_step(params[None], block).memberships * block.weight
        values = np.r_[np.ones((1, block.n_rows)), block.data.values[:, 0]]
        return (weighted * values) @ values.T

    totals = total_pass(model, problem.rows, sums)
    totals = totals[totals[:, 0, 0] > (MOST_FEATURES_READ + 1) * problem.rows.one_row]
    totals /= totals[:, :1, :1]
    means = totals[:, 0, 1:]
    squares = totals[:, 1:, 1:]
    # The variances of rows that are all alike must not be lost in rounding.
    covariances = squares - outer(means, means) + 1e-13 * (1 + squares) * np.eye(len(scale))
    return {"means": centre + scale * means, "covariances": covariances * outer(scale, scale)}
