"""From one maximum to a higher one, by giving a fixed value to another cluster."""

from dataclasses import dataclass

import numpy as np

from .._core.mixture import Mixture
from .._execution.rows import Rows
from .._optimize.climb import Stopping, climb_by_em
from .._optimize.objective import Objective
from .._optimize.stochastic import restore_fixed
from .._typing import Array

# The pairs grow as K², so only a random choice of so many is tried in a round.
_MOST_TRIALS = 100
_TRIAL = Stopping(tol=1e-3, max_iter=2)


@dataclass(frozen=True)
class Swap:
    """Two components that are constrained differently trade their free parameters.

    Up to `_MOST_TRIALS` such swaps get a short trial, and the ``n_starts`` highest are proposed.
    """

    model: Mixture
    rows: Rows
    n_starts: int

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        patterns = self.model.patterns
        pairs = rng.permutation(np.argwhere(patterns[:, None] < patterns))[:_MOST_TRIALS]
        orders = np.tile(np.arange(len(patterns)), (len(pairs), 1))
        np.put_along_axis(orders, pairs, pairs[:, ::-1], axis=1)
        starts = fits[:, orders].swapaxes(0, 1).reshape(-1, *fits.shape[1:])
        objective = Objective(self.model, self.rows, np.resize(replicates, len(starts)))
        trials = climb_by_em(objective, restore_fixed(self.model, starts), _TRIAL)
        return np.concatenate(trials.highest(self.n_starts, len(fits)))
