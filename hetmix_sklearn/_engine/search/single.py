"""The short way to the maximum of one component: one climb, and a test of the other starts.

Unequal errors can give the likelihood a second maximum in the spread. A start on the flank of the
maximum that was found lies lower, and its slope towards that maximum accounts for the difference.
Only the starts that fail this test are climbed too. It can miss a maximum along another spread, so
a model that has several climbs all of its starts.
"""

import numpy as np

from ..._typing import Array
from ..core.block import take_runs
from ..core.partitions import LADDER
from ..core.selected import SelectedMixture
from ..core.table import Role
from ..execution import progress
from ..execution.rows import Rows
from ..execution.work import newton_cost
from ..optimize.climb import NANOSECONDS_OF_OVERHEAD, PLAIN_STEPS, Stopping, climb_by_newton
from ..optimize.runs import Objective, Runs, Status
from .effort import FEWEST_ROWS_TRIED
from .schedule import Search, fresh_starts

# The slope must account for this share of the difference. On a parabola it gives twice all of it.
_LEAST_SHARE = 0.25


def searched(search: Search, rows: Rows, given: Array, n_starts: int) -> Runs:
    """The runs of `Search.run`, by the short way for one plain component on few rows."""
    model = search.model
    is_plain = not (model.components.is_one_population or isinstance(model, SelectedMixture))
    is_small = rows.in_memory and rows.n_units <= FEWEST_ROWS_TRIED
    is_cheap = newton_cost(model, rows.n_units) < NANOSECONDS_OF_OVERHEAD and model.rough is None
    is_free = np.isnan(model.components.fixed).any()
    if len(given) or not (model.is_single and is_plain and is_small and is_cheap and is_free):
        return search.run(rows, given, n_starts)

    progress.begin("Fresh starts")
    n = search.n_replicates
    numbers, replicates = np.divmod(np.arange(min(n_starts, len(LADDER)) * n), n)
    rng = np.random.default_rng(search.seed)
    starts = fresh_starts(model, rows.chunks[0], numbers, replicates, rng)
    objective = Objective(model, rows, replicates)
    n_spreads = model.table.mask(model.table.free)[model.table.roles == Role.SPREAD].sum()
    if n_spreads > 1 or len(starts) == n:
        return _climbed(objective, starts, search.stop)

    if model.layout.n_shared:
        # A slope may have maxima at several angles. A few steps show where each start is bound.
        starts = _stepped(objective, starts, min(PLAIN_STEPS, search.stop.max_iter - 1))
    runs = _climbed(objective.take(np.arange(n)), starts[:n], search.stop).take(replicates)
    here = objective.at(starts)
    with np.errstate(all="ignore"):
        gap = runs.log_likelihood - here.height
        way = model.layout.flatten(runs.params - starts)
        rise = np.vecdot(model.gradient(starts, here.sums), way)
    on_flank = np.minimum(gap, rise - _LEAST_SHARE * gap) > -search.stop.tol
    on_flank &= runs.status == Status.CONVERGED
    if (others := np.flatnonzero(~on_flank & (numbers > 0))).size:
        runs.put(others, _climbed(objective.take(others), starts[others], search.stop))
    return runs


@np.errstate(all="ignore")
def _stepped(objective: Objective, starts: Array, n_steps: int) -> Array:
    """The parameters after so many whole M-steps, or after the last of them that gained."""
    params = starts.copy()
    trial = starts.copy()
    heights = np.full(len(starts), -np.inf)
    for step in range(n_steps + 1):
        there = objective.at(trial)
        rose = there.height > heights
        params[rose] = trial[rose]
        heights[rose] = there.height[rose]
        if step == n_steps or not rose.any():
            break
        own = take_runs(there.sums, rose)
        trial[rose] = objective.model.m_step(params[rose], own, np.ones(rose.sum()))
    return params


def _climbed(objective: Objective, starts: Array, stop: Stopping) -> Runs:
    """Take a few M-steps, and then Newton steps to the maximum."""
    n_steps = min(PLAIN_STEPS, stop.max_iter - 1)
    rest = stop._replace(max_iter=stop.max_iter - n_steps)
    runs = climb_by_newton(objective, _stepped(objective, starts, n_steps), rest)
    runs.n_iter[:] += n_steps
    return runs
