"""Threads: our own for compiled passes, and one for BLAS, here and in every worker.

BLAS rounds differently with another number of threads, so results would depend on ``n_jobs``. Its
threads also gain nothing on blocks that fit the cache, and stall when the cores are busy.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from threading import Lock
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

T = TypeVar("T")

# Other threads and processes see the default, so work is shared out on one level only.
_n_threads = ContextVar("n_threads", default=1)
_controller = cache(ThreadpoolController)
_lock, _limit, _n_holders = Lock(), ExitStack(), 0


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """The limit is the whole process's, so the first holder sets it and the last one lifts it."""
    global _n_holders
    with _lock:
        if not _n_holders:
            _limit.enter_context(_controller().limit(limits=1, user_api="blas"))
        _n_holders += 1
    try:
        yield
    finally:
        with _lock:
            _n_holders -= 1
            if not _n_holders:
                _limit.close()


@contextmanager
def with_threads(number: int) -> Iterator[None]:
    """Lets `threaded_map` use so many."""
    token = _n_threads.set(number)
    try:
        yield
    finally:
        _n_threads.reset(token)


def n_threads() -> int:
    return _n_threads.get()


@cache
def _pool(size: int, process: int) -> ThreadPoolExecutor:
    """joblib polls for results, which takes longer than a pass. A fork needs a pool of its own."""
    return ThreadPoolExecutor(size)


def threaded_map(function: Callable[..., T], *items: Sequence[Any]) -> list[T]:
    """The results in the order of the items, whichever thread computed them."""
    if n_threads() == 1 or len(items[0]) == 1:
        return list(map(function, *items))
    return list(_pool(n_threads(), os.getpid()).map(function, *items))
