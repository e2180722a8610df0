"""Threads: our own for compiled passes, and one for BLAS, here and in every worker.

BLAS rounds differently with another number of threads, so results would depend on ``n_jobs``. Its
threads also gain nothing on blocks that fit the cache, and stall when the cores are busy.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock, local
from typing import Any, TypeVar

from threadpoolctl import OpenBLASController, ThreadpoolController

T = TypeVar("T")

_n_threads = ContextVar("n_threads", default=1)
_this_thread = local()
_lock = Lock()
_n_holders = 0
_process_limit: AbstractContextManager[Any]
# From threadpoolctl 3.8 on, OpenBLAS obeys only the thread that set it, until that is cleared.
_clear_controlling_thread = getattr(OpenBLASController, "clear_controlling_thread", lambda _: None)


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _limit(libraries: ThreadpoolController) -> AbstractContextManager[Any]:
    """Set the libraries to one thread, now. A limit that was there already is not ours to lift."""
    threaded = [each.filepath for each in libraries.lib_controllers if each.num_threads != 1]
    return libraries.select(filepath=threaded).limit(limits=1)


@contextmanager
def _limit_for_the_process() -> Iterator[None]:
    """A pool of pthreads is the whole process's: its first holder limits it, its last frees it."""
    global _n_holders, _process_limit
    with _lock:
        if not _n_holders:
            _process_limit = _limit(_blas().select(threading_layer="pthreads"))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if not _n_holders:
                with _process_limit:
                    _clear_controlling_thread(True)


def is_holding_blas() -> bool:
    """Whether this thread is inside `one_blas_thread`."""
    return getattr(_this_thread, "is_holding", False)


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """Hold BLAS to one thread. MKL and OpenMP may keep a count for each thread that calls them."""
    if is_holding_blas():
        yield
        return
    with _limit_for_the_process(), _limit(_blas()):
        _this_thread.is_holding = True
        try:
            yield
        finally:
            _this_thread.is_holding = False


@contextmanager
def with_threads(number: int) -> Iterator[None]:
    """Let `threaded_map` use this number of threads."""
    token = _n_threads.set(number)
    try:
        yield
    finally:
        _n_threads.reset(token)


def n_threads() -> int:
    return _n_threads.get()


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """The pool of one process, for a fork needs its own. joblib's polling would outlast a pass."""
    # Threads may inherit their context, and would then wait on their own pool.
    return ThreadPoolExecutor(size, initializer=_n_threads.set, initargs=(1,))


def threaded_map(function: Callable[..., T], *items: Sequence[Any]) -> list[T]:
    """The results in the order of the items, whichever thread computed them."""
    if n_threads() == 1 or len(items[0]) == 1:
        return list(map(function, *items))
    return list(_pool(n_threads(), os.getpid()).map(one_blas_thread()(function), *items))
