"""Time to within 0.01 of the maximum, beside pyGMMis and astroML, from the same start."""

import contextlib
import logging
import time
from functools import partial

import numpy as np
import pygmmis
from astroML.density_estimation import XDGMM
from scipy.stats import gmean

from .report import duration, in_turns, seconds, table
from .workloads import WORKLOADS, error_free_start, log_likelihood, ours_from, parameters, simulate

GAP = 0.01
MOST_ITERATIONS = 5000


class _Arrived(Exception):
    pass


def _pygmmis(X, errors, start, goal):
    """Seconds, iterations and the gap left. Its log is the only way to watch its iterations."""
    gmm = pygmmis.GMM(len(start[0]), X.shape[1])
    gmm.amp[:], gmm.mean[:], gmm.covar[:] = start
    trace = []

    class Watch(logging.Handler):
        def emit(self, record):
            fields = record.getMessage().split("\t")
            if fields[0].isdigit():
                state = gmm.amp.copy(), gmm.mean.copy(), gmm.covar.copy()
                trace.append((time.perf_counter() - began, state))
                if float(fields[2]) > goal + 0.001:
                    raise _Arrived

    logger = logging.getLogger("pygmmis")
    logger.handlers, logger.propagate = [Watch()], False
    logger.setLevel(logging.INFO)
    began = time.perf_counter()
    with contextlib.suppress(_Arrived):
        pygmmis.fit(gmm, X, covar=errors, init_method="none", tol=0, maxiter=MOST_ITERATIONS)
    while len(trace) > 1 and log_likelihood(X, errors, *trace[-2][1]) >= goal:
        trace.pop()
    return trace[-1][0], len(trace), goal - log_likelihood(X, errors, *trace[-1][1])


def _astroml_iteration(X, errors, start):
    """What its fit repeats: a step and a likelihood. fit itself cannot be given a start."""
    model = XDGMM(len(start[0]))
    model.alpha, model.mu, model.V = (array.copy() for array in start)
    return seconds(lambda: (model._EMstep(X, errors), model.logL(X, errors)), 2)


def _compare(name, shape, ratios):
    X, errors = simulate(shape)
    start = error_free_start(X, shape.k)
    default = ours_from(start).fit(X, sample_error_var=errors)
    plain, quick = (ours_from(start, tol=GAP, backend=name) for name in ("numpy", "numba"))
    times = in_turns([partial(model.fit, X, sample_error_var=errors) for model in (plain, quick)])
    goal = log_likelihood(X, errors, *parameters(default)) - GAP
    assert log_likelihood(X, errors, *parameters(quick)) >= goal
    their_time, iterations, short = _pygmmis(X, errors, start, goal)
    astroml = iterations * _astroml_iteration(X, errors, start)
    ratios.append([their_time / times[0], their_time / times[1], astroml / times[1]])
    note = f", still {short + GAP:.2g} short" if short > 0 else ""
    return (
        name,
        f"{duration(times[0])} ({quick.n_iter_})",
        duration(times[1]),
        f"{duration(their_time)} ({iterations}{note})",
        *(f"{ratio:.0f}×" for ratio in ratios[-1]),
    )


def run():
    def rows():
        ratios = []
        for name, shape in WORKLOADS.items():
            yield _compare(name, shape, ratios)
        yield "geometric mean", "", "", "", *(f"{mean:.0f}×" for mean in gmean(np.array(ratios)))

    header = ["Workload", "NumPy (steps)", "numba", "pyGMMis (iterations)", "Over NumPy"]
    header += ["Over numba", "astroML over numba"]
    table("Time to within 0.01 of the maximum", header, rows())
