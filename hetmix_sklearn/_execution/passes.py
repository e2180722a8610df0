"""One pass over the rows, in blocks that fit the processor's cache."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from .._core.backend import NUMPY, make_room
from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import add_records, join_runs
from .._core.sums import Sums
from .._typing import Array
from .rows import Rows

_SHORTEST_BLOCK, _LONGEST_BLOCK = 32, 10_000


def _even_slices(block: Block, most_rows: int) -> list[slice]:
    n_slices = -(-block.n_rows // min(max(most_rows, _SHORTEST_BLOCK), _LONGEST_BLOCK))
    if n_slices <= 1:
        return [slice(None)]
    size = -(-block.n_units // n_slices)
    return [slice(first, first + size) for first in range(0, block.n_units, size)]


def block_slices(model: Mixture, block: Block, information: bool, n_runs: int) -> list[slice]:
    """The units in stretches that are short enough for the `Terms` of ``n_runs`` runs at once."""
    pairs = NUMPY.block_size(model, information)
    make_room(model, min(pairs, n_runs * model.n_components * block.n_rows), information)
    return _even_slices(block, pairs // (model.n_components * max(n_runs, 1)))


def _cut(block: Block, slices: list[slice]) -> Iterator[Block]:
    return iter([block]) if len(slices) == 1 else map(block.units, slices)


def blocks(
    model: Mixture, block: Block, information: bool = True, n_runs: int = 1
) -> Iterator[Block]:
    """The blocks of `block_slices`."""
    return _cut(block, block_slices(model, block, information, n_runs))


def _chunk_sums(
    model: Mixture, params: Array, replicates: Array, information: bool, chunk: Block
) -> Sums:
    most_rows = model.backend.block_size(model, information) // model.n_components
    n_runs, slices = max(most_rows // max(chunk.n_rows, 1), 1), _even_slices(chunk, most_rows)
    batches = []
    # A trial step may overflow. It then fails the comparison of likelihoods, and is dropped.
    with np.errstate(all="ignore"):
        for first in range(0, len(params), n_runs):
            runs = slice(first, first + n_runs)
            sums = partial(model.backend.sums, model, params[runs], information=information)
            batches.append(add_records(map(sums, _cut(chunk.for_runs(replicates[runs]), slices))))
    return batches[0] if len(batches) == 1 else join_runs(batches)


def sum_pass(
    model: Mixture,
    rows: Rows,
    params: Array,
    replicates: Array | None = None,
    information: bool = False,
) -> Sums:
    """The model's sums for runs (B, K, q), run b on ``replicates[b]``. They may not be finite."""
    replicates = np.zeros(len(params), dtype=np.intp) if replicates is None else replicates
    with np.errstate(all="ignore"):
        chunks = rows.map(partial(_chunk_sums, model, params, replicates, information))
        return model.finish(params, add_records(chunks))


def row_pass(
    model: Mixture, rows: Rows, function: Callable[[Block], tuple[Array, ...]]
) -> tuple[Array, ...]:
    """The arrays, rows first, that ``function`` gives for each block, joined."""
    chunks = rows.map(lambda chunk: [function(block) for block in blocks(model, chunk)])
    return join_runs([result for chunk in chunks for result in chunk])


def total_pass(model: Mixture, rows: Rows, function: Callable[[Block], ArrayLike]) -> Array:
    """The sum of what ``function`` gives for each block."""

    def total(chunk: Block) -> Array:
        return np.array([function(block) for block in blocks(model, chunk)]).sum(axis=0)

    return np.sum(rows.map(total), axis=0)
