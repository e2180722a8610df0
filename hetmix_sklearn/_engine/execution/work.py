"""Work, divided by its cost: passes in blocks that fit the cache, and tasks in batches.

They are NumPy's whatever the backend, so that both take the same steps.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend
from numpy.typing import ArrayLike

from ..._typing import Array
from ..core.block import Block, add_records, join_runs
from ..core.mixture import NUMPY, Mixture, make_room
from ..core.protocol import Sums
from ..core.restricted import RestrictedMixture
from . import progress
from .rows import Rows
from .threads import one_blas_thread, threaded_map, with_threads

_STEPS_IN_A_RUN = 20


def pass_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds for one plain pass of one run."""
    return model.cost * model.n_components * n_units + 30 * model.layout.size


def newton_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds for one Newton iteration of one run."""
    size = model.layout.size
    width = model.layout.width
    per_unit = 0.03 * size**2 + model.n_components * (2 * width + 0.12 * width**2)
    return pass_cost(model, n_units) + per_unit * n_units + 60 * size**2 + 0.2 * size**3


def run_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds from a start to its maximum."""
    return _STEPS_IN_A_RUN * newton_cost(model, n_units)


T = TypeVar("T")

# The rows in a block: fewer cannot hide the interpreter, and more leave the cache in any model.
_SHORTEST_BLOCK = 32
_LONGEST_BLOCK = 10_000


def parts(block: Block, most_rows: int) -> list[Block]:
    """The units in stretches of equal length, each of about ``most_rows`` rows at the most."""
    n_slices = -(-block.n_rows // min(max(most_rows, _SHORTEST_BLOCK), _LONGEST_BLOCK))
    if n_slices <= 1:
        return [block]
    size = -(-block.n_units // n_slices)
    return [block.units(slice(first, first + size)) for first in range(0, block.n_units, size)]


def blocks(model: Mixture, block: Block, information: bool = True, n_runs: int = 1) -> list[Block]:
    """The units in stretches that are short enough for the `Terms` of ``n_runs`` runs at once."""
    pairs = NUMPY.block_size(model, information)
    make_room(model, min(pairs, n_runs * model.n_components * block.n_rows), information)
    return parts(block, pairs // (model.n_components * max(n_runs, 1)))


# A trial step may overflow. It then fails the comparison of likelihoods, and is dropped.
@np.errstate(all="ignore")
def _chunk_sums(
    model: Mixture, params: Array, replicates: Array, information: bool, chunk: Block
) -> Sums:
    """The sums of one chunk: of many runs at once if it is short, else of a run's parts at once."""
    most_rows = model.backend.block_size(model, information) // model.n_components
    n_runs = max(most_rows // max(chunk.n_rows, 1), 1)
    pieces = parts(chunk, most_rows)
    batches = [slice(first, first + n_runs) for first in range(0, len(params), n_runs)]

    @np.errstate(all="ignore")  # Each thread has a state of its own.
    def sums(runs: slice, part: Block = chunk) -> Sums:
        return model.backend.sums(model, params[runs], part.for_runs(replicates[runs]), information)

    if len(pieces) == 1:
        found = threaded_map(sums, batches)
    else:
        found = [add_records(threaded_map(partial(sums, runs), pieces)) for runs in batches]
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
        if isinstance(model, RestrictedMixture):
            plain_pass = partial(sum_pass, model.plain, rows)
            return model.restricted_sums(plain_pass, params, replicates, information)
        chunks = rows.map(partial(_chunk_sums, model, params, replicates, information))
        sums = model.finish(params, add_records(chunks))
    progress.step()
    return sums


def _each_block(
    model: Mixture, function: Callable[[Block], T], by_backend: bool, chunk: Block
) -> list[T]:
    if not (by_backend and model.backend.is_compiled):
        return list(map(function, blocks(model, chunk)))
    most_rows = model.backend.block_size(model, False) // model.n_components
    return threaded_map(function, parts(chunk, most_rows))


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


# A task is about this long, so that sending it to a worker costs little beside it.
_NANOSECONDS_IN_A_TASK = 1e8
# Starting worker processes takes about this long, so less work is done sooner without them.
_NANOSECONDS_WORTH_WORKERS = 7e8
# Passes are shared out if those of one run make up for that.
_NANOSECONDS_IN_A_SHARED_PASS = _NANOSECONDS_WORTH_WORKERS / _STEPS_IN_A_RUN


def batches(n_items: int, cost: float) -> list[range]:
    """Items of the given cost in even batches. They never depend on ``n_jobs``, nor do results."""
    n_batches = int(n_items * cost / _NANOSECONDS_IN_A_TASK) + 1
    # Every batch waits for its slowest run, so little work stays whole. Otherwise a multiple of
    # four keeps two or four workers busy to the end.
    n_batches = min(n_items, 1 if n_batches < 4 else 4 * -(-n_batches // 4))
    return [
        range(n_items * b // n_batches, n_items * (b + 1) // n_batches) for b in range(n_batches)
    ]


def worth_workers(n_jobs: int | None, cost: float) -> int | None:
    """``n_jobs``, or None for little work: serial, unless `joblib.parallel_config` is set."""
    return n_jobs if n_jobs == 1 or cost > _NANOSECONDS_WORTH_WORKERS else None


def threads_for(model: Mixture, n_jobs: int | None) -> AbstractContextManager[None]:
    """Allow threads for a compiled pass. NumPy's calls on one block are too short to gain."""
    return with_threads(effective_n_jobs(n_jobs) if model.backend.is_compiled else 1)


@contextmanager
def shared_out(model: Mixture, rows: Rows, n_jobs: int | None) -> Iterator[Rows]:
    """The rows, with every pass divided among threads, or processes if it is long enough to gain.

    While a pool of processes is open, joblib keeps one shared copy of an array that no file
    holds.
    """
    long_enough = pass_cost(model, rows.n_units) > _NANOSECONDS_IN_A_SHARED_PASS
    if model.backend.is_compiled:
        with threads_for(model, n_jobs):
            yield rows
    elif long_enough and len(rows.chunks) > 1 and not rows.on_dask and effective_n_jobs(n_jobs) > 1:
        # Under `joblib.parallel_config` all pools share a backend, which the first to end closes.
        with Parallel(n_jobs, copy(get_active_backend()[0])) as workers:
            yield replace(rows, workers=workers)
    else:
        yield rows


@one_blas_thread()
@progress.shown(False)
def _run(task: Callable[[range], T], batch: range) -> T:
    return task(batch)


def dispatch(task: Callable[[range], T], work: Sequence[range], n_jobs: int | None) -> list[T]:
    """The results of the task for each batch.

    The task must not be a closure, which joblib's multiprocessing backend cannot send.
    """
    if len(work) == 1 and not progress.is_shown():
        return [_run(task, work[0])]
    results = list[T]()
    wave = max(len(work), 1)
    if progress.is_shown():
        # Not every backend hands over results as they come, so progress is shown between waves.
        wave = effective_n_jobs(n_jobs) * (1 + len(work) // 40)
    with Parallel(n_jobs) as workers:
        for first in range(0, len(work), wave):
            results += workers(delayed(_run)(task, batch) for batch in work[first : first + wave])
            progress.count(work[len(results) - 1].stop, work[-1].stop)
    return results
