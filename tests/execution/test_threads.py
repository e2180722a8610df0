"""BLAS has one thread while any call runs, and its own number again afterwards."""

import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from itertools import permutations

import numpy as np
import pytest
from simulated import fitted
from threadpoolctl import ThreadpoolController, threadpool_limits

from hetmix_sklearn._engine.execution import threads


def counts():
    return {each["num_threads"] for each in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture(params=["held by the caller", "set earlier"])
def three_threads(request):
    """From threadpoolctl 3.8 on, a thread that holds a limit keeps all others from setting one."""
    with threadpool_limits(3, user_api="blas"):
        if counts() != {3}:
            pytest.skip("this BLAS takes no limit")
        if request.param == "set earlier":
            threads._clear_controlling_thread(True)
        yield


@pytest.mark.parametrize("order", list(permutations(range(3))))
def test_overlapping_calls_end_in_any_order(order, three_threads):
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second, ExitStack() as cleanup:
        callers = [lambda function: function()]
        callers += [lambda f, pool=pool: pool.submit(f).result() for pool in (first, second)]
        calls = [ExitStack() for _ in callers]
        for caller, call in zip(callers, calls, strict=True):
            caller(partial(call.enter_context, threads.one_blas_thread()))
            cleanup.callback(caller, call.close)
        for leaving in order:
            assert callers[leaving](counts) == {1}
            callers[leaving](calls[leaving].close)
        assert counts() == {3}


def test_a_query_on_dask_and_a_refusal_leave_the_count(three_threads):
    da = pytest.importorskip("dask.array")
    model, data = fitted("full-entries")
    lazy = {name: da.from_array(np.tile(array, (50, 1)), 500) for name, array in data.items()}
    for _ in range(3):
        model.predict(**lazy)
        assert counts() == {3}
    with pytest.raises(ValueError, match="negative"):
        model.predict(data["X"], sample_error_var=-data["sample_error_var"])
    assert counts() == {3}


def test_a_count_that_each_thread_keeps_is_limited_and_restored_in_each(monkeypatch):
    """As MKL's is, and that of OpenBLAS under OpenMP."""
    own = threading.local()
    for library in threads._blas().lib_controllers:
        get, put = (
            partial(getattr, own, library.filepath, 3),
            partial(setattr, own, library.filepath),
        )
        monkeypatch.setattr(library, "threading_layer", "openmp")
        monkeypatch.setattr(library, "get_num_threads", get)
        monkeypatch.setattr(library, "set_num_threads", put)

    def seen(_=None):
        return {library.num_threads for library in threads._blas().lib_controllers}

    with threads.one_blas_thread(), threads.with_threads(2):
        assert threads.threaded_map(seen, range(4)) == [seen()] * 4 == [{1}] * 4
    assert seen() == {3}


def test_threads_that_inherit_their_context_do_not_share_out_again(monkeypatch):
    def start(thread, start=threading.Thread.start):
        thread.run = partial(contextvars.copy_context().run, thread.run)
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start)
    threads._pool.cache_clear()
    with threads.with_threads(2):
        assert threads.threaded_map(lambda _: threads.n_threads(), range(4)) == [1] * 4
