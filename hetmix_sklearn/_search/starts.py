"""Fresh starts for a whole mixture."""

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._execution.rows import Rows
from .._optimize.climb import Stopping, climb_by_em
from .._typing import Array


def fresh_starts(
    model: Mixture, block: Block, kinds: Array, owners: Array, rng: np.random.Generator
) -> Array:
    """Starts of the given kinds. Every eighth is first fitted without errors, as Thamerus did."""
    starts = model.assemble(*model.components.starts.fresh(block.replicates(owners), kinds, rng))
    chosen = np.flatnonzero(kinds % 8 == 0)
    if chosen.size and (exact := model.components.without_errors(block)):
        simple, rows = Mixture(model.mixing, exact[0]), Rows.of_block(exact[1])
        fitted = climb_by_em(simple, rows, starts[chosen], owners[chosen], Stopping(1.0, 5))
        starts[chosen[fitted.proper]] = fitted.params[fitted.proper]
    return starts
