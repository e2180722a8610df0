"""One pass over the rows, in blocks that fit the processor's cache."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from .._core.backend import NUMPY, make_room
from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import add_records, join_runs
from .._core.sums import Sums
from .._typing import Array
from . import progress
from .rows import Rows
from .threads import threaded_map

T = TypeVar("T")

# The rows in a block: fewer cannot hide the interpreter, and more leave the cache in any model.
_SHORTEST_BLOCK = 32
_LONGEST_BLOCK = 10_000


def _even_slices(block: Block, most_rows: int) -> list[slice]:
    """The units in stretches of equal length, each of about ``most_rows`` rows at the most."""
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


def blocks(model: Mixture, block: Block, information: bool = True, n_runs: int = 1) -> list[Block]:
    """The blocks of `block_slices`."""
    return _parts(block, block_slices(model, block, information, n_runs))


def _parts(block: Block, slices: list[slice]) -> list[Block]:
    return [block] if len(slices) == 1 else list(map(block.units, slices))


# A trial step may overflow. It then fails the comparison of likelihoods, and is dropped.
@np.errstate(all="ignore")
def _chunk_sums(
    model: Mixture, params: Array, replicates: Array, information: bool, chunk: Block
) -> Sums:
    """The sums of one chunk: of many runs at once if it is short, else of a run's parts at once."""
    most_rows = model.backend.block_size(model, information) // model.n_components
    n_runs = max(most_rows // max(chunk.n_rows, 1), 1)
    parts = _parts(chunk, _even_slices(chunk, most_rows))
    batches = [slice(first, first + n_runs) for first in range(0, len(params), n_runs)]

    @np.errstate(all="ignore")  # Each thread has a state of its own.
    def sums(runs: slice, part: Block = chunk) -> Sums:
        return model.backend.sums(model, params[runs], part.for_runs(replicates[runs]), information)

    if len(parts) == 1:
        found = threaded_map(sums, batches)
    else:
        found = [add_records(threaded_map(partial(sums, runs), parts)) for runs in batches]
    return found[0] if len(found) == 1 else join_runs(found)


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
        sums = model.finish(params, add_records(chunks))
    progress.step()
    return sums


def _each_block(
    model: Mixture, function: Callable[[Block], T], by_backend: bool, chunk: Block
) -> list[T]:
    if not (by_backend and model.backend.is_compiled):
        return list(map(function, blocks(model, chunk)))
    slices = _even_slices(chunk, model.backend.block_size(model, False) // model.n_components)
    return threaded_map(function, _parts(chunk, slices))


def row_pass(
    model: Mixture,
    rows: Rows,
    function: Callable[[Block], tuple[Array, ...]],
    by_backend: bool = False,
) -> tuple[Array, ...]:
    """The arrays, rows first, that ``function`` gives for each block, joined.

    A function that works ``by_backend`` gets blocks of the size that suits that.
    """
    chunks = rows.map(partial(_each_block, model, function, by_backend))
    return join_runs([result for chunk in chunks for result in chunk])


def total_pass(
    model: Mixture, rows: Rows, function: Callable[[Block], ArrayLike], by_backend: bool = False
) -> Array:
    """The sum of what ``function`` gives for each block."""

    def total(chunk: Block) -> Array:
        return np.array(_each_block(model, function, by_backend, chunk)).sum(axis=0)

    return np.sum(rows.map(total), axis=0)
