"""The search on a grid. Its weights need no start, so only what its components share is tried."""

import numpy as np

from ..._typing import Array
from ..execution.rows import Rows
from ..optimize.climb import Stopping
from ..optimize.runs import Objective, Runs
from ..optimize.weights import best_weights, climb_grid, is_concave
from .effort import CANDIDATES_KEPT, sample_size

# Trial values of what is free reach this factor below and above those of the fresh starts.
_REACH = 8


def _screened(objective: Objective, n_starts: int, stop: Stopping, seed: tuple[int, ...]) -> Array:
    """The best (m R, K, q) of some parameters for the components, each with its best weights."""
    model = objective.model
    replicates = np.tile(np.asarray(objective.replicates), n_starts)
    n_replicates = len(replicates) // n_starts
    block = objective.rows.sample(sample_size(model), seed)
    numbers = np.arange(n_starts).repeat(n_replicates)
    rng = np.random.default_rng(seed)
    _, trials = model.components.starts.fresh(block.for_runs(replicates), numbers, rng)
    # Fresh starts differ in their places, but hardly in their scales.
    ladder = _REACH ** np.linspace(-1, 1, n_starts + 2)[1:-1]
    factors = np.where(np.isnan(model.components.fixed), ladder[numbers, None, None], 1)
    on_sample = Objective(model, Rows.of_block(block), replicates)
    rough = stop._replace(tol=on_sample.rows.one_row)
    runs = best_weights(on_sample, trials * factors, rough)
    return model.split(np.concatenate(runs.highest(CANDIDATES_KEPT, n_replicates))).components


def search_grid(
    objective: Objective, given: Array, n_starts: int, stop: Stopping, seed: tuple[int, ...]
) -> Runs:
    """Runs on the objective's replicates, from the ``given`` starts (G, K, q) and others."""
    model = objective.model
    n_replicates = len(np.asarray(objective.replicates))
    if is_concave(model):
        starts = [np.tile(model.components.fixed, (n_replicates, 1, 1))]
    else:
        starts = [np.tile(model.split(each).components, (n_replicates, 1, 1)) for each in given]
        starts += [_screened(objective, n_starts, stop, seed)] if n_starts else []
    components = np.concatenate(starts)
    return climb_grid(objective.take(np.arange(len(components)) % n_replicates), components, stop)
