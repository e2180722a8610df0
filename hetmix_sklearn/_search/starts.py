"""Fresh starts for a whole mixture."""

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._typing import Array


def fresh_starts(
    model: Mixture, block: Block, numbers: Array, replicates: Array, rng: np.random.Generator
) -> Array:
    """Starts (B, K, q) on the ``replicates`` of the block. Their ``numbers`` choose the recipes."""
    return model.assemble(*model.components.starts.fresh(block.for_runs(replicates), numbers, rng))
