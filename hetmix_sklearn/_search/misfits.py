"""The rows that a sample must not miss."""

import numpy as np

from .._core import partitions
from .._core.block import Block
from .._core.mixture import Mixture
from .._execution.passes import row_pass
from .._execution.rows import Rows
from .._typing import Array

# So many rows join a sample, whatever the lottery says.
_WORST_ROWS_TAKEN = 1000


def worst_units(model: Mixture, rows: Rows, fit: Array) -> dict[int, Array]:
    """The units that a fit (1, K, q) explains worst, by the first unit of their chunk."""

    def weigh(block: Block) -> tuple[Array, ...]:
        return model.backend.weigh(model, fit[0], block)[:1]

    def candidates(chunk: Block) -> tuple[Array, Array]:
        points = model.components.starts.points(chunk, 1, np.random.default_rng(0))
        with np.errstate(all="ignore"):
            densities = row_pass(model, Rows.of_block(chunk), weigh, by_backend=True)[0]
        misfits = partitions.misfits(points, densities[None])[0]
        misfits = np.where(chunk.weight[0] > 0, misfits, -np.inf)
        n_kept = min(_WORST_ROWS_TAKEN, chunk.n_units)
        units = np.argpartition(-misfits, n_kept - 1)[:n_kept]
        return units.copy(), misfits[units]

    found = rows.map(candidates)
    limit = np.sort(np.concatenate([misfits for _, misfits in found]))[-_WORST_ROWS_TAKEN]
    return {
        first: units[misfits > limit]
        for first, (units, misfits) in zip(rows.bounds, found, strict=False)
    }
