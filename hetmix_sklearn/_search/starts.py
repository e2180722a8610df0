"""Fresh starts for a whole mixture."""

from dataclasses import replace

import numpy as np

from .._core.backend import NUMPY
from .._core.block import Block
from .._core.mixture import Mixture
from .._execution.rows import Rows
from .._optimize.climb import Stopping, climb_by_em
from .._optimize.objective import Objective
from .._typing import Array

_ROUGHLY = Stopping(tol=1.0, max_iter=5)


def fresh_starts(
    model: Mixture, block: Block, numbers: Array, replicates: Array, rng: np.random.Generator
) -> Array:
    """The numbered starts. Every eighth is first fitted without errors, as Thamerus did."""
    starts = model.assemble(
        *model.components.starts.fresh(block.for_runs(replicates), numbers, rng)
    )
    chosen = np.flatnonzero(numbers % 8 == 0)
    # The start of a single component is its error-free fit already.
    if chosen.size and not model.is_single and (exact := model.components.without_errors(block)):
        simple = replace(model, components=exact[0], backend=NUMPY)
        rows = Rows.of_block(exact[1])
        fitted = climb_by_em(Objective(simple, rows, replicates[chosen]), starts[chosen], _ROUGHLY)
        starts[chosen[fitted.proper]] = fitted.params[fitted.proper]
    return starts
