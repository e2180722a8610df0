"""Independent tasks through joblib, with progress."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from typing import TypeVar

from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import get_active_backend

from .._core.mixture import Mixture
from . import progress
from .costs import pass_cost
from .rows import Rows
from .threads import one_blas_thread, with_threads

Result = TypeVar("Result")

# A task is about this long, so that sending it to a worker costs little beside it.
_NANOSECONDS_IN_A_TASK = 1e8
# A shorter pass gains less from processes than it takes to share it out.
_NANOSECONDS_IN_A_SHARED_PASS = 4e7
# Starting worker processes takes about this long, so less work is done sooner without them.
_NANOSECONDS_WORTH_WORKERS = 7e8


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
def _run(task: Callable[[range], Result], batch: range) -> Result:
    return task(batch)


def dispatch(
    task: Callable[[range], Result], work: Sequence[range], n_jobs: int | None
) -> list[Result]:
    """The results of the task for each batch.

    The task must not be a closure, which joblib's multiprocessing backend cannot send.
    """
    results = list[Result]()
    wave = max(len(work), 1)
    if progress.is_shown():
        # Not every backend hands over results as they come, so progress is shown between waves.
        wave = effective_n_jobs(n_jobs) * (1 + len(work) // 40)
    with Parallel(n_jobs) as workers:
        for first in range(0, len(work), wave):
            results += workers(delayed(_run)(task, batch) for batch in work[first : first + wave])
            progress.count(work[len(results) - 1].stop, work[-1].stop)
    return results
