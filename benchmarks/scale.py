"""Time and memory as the rows grow, on workload B."""

import tempfile
import tracemalloc
from pathlib import Path

import numpy as np

from hetmix_sklearn import HeteroscedasticGaussianMixture

from .report import duration, in_turns, seconds, table
from .workloads import WORKLOADS, error_free_start, one_pass, simulate

SHAPE = WORKLOADS["B"]


def _allocated(function):
    """The peak of what the call allocates beside its input, in MB."""
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{peak / 1e6:.0f} MB"


def _fits(X, errors, pass_time, folder):
    model = HeteroscedasticGaussianMixture(SHAPE.k, random_state=0)
    fit = seconds(lambda: model.fit(X, sample_error_var=errors), 2)
    np.save(folder / "X.npy", X)
    np.save(folder / "errors.npy", errors)
    mapped = [np.load(folder / name, mmap_mode="r") for name in ("X.npy", "errors.npy")]
    return [
        duration(fit),
        f"{fit / pass_time:.0f}",
        f"{(X.nbytes + errors.nbytes) / 1e6:.3g} MB",
        _allocated(lambda: model.fit(X, sample_error_var=errors)),
        _allocated(lambda: model.fit(mapped[0], sample_error_var=mapped[1])),
    ]


def _rows():
    data = [simulate(SHAPE._replace(n=10**power)) for power in range(4, 8)]
    start = error_free_start(data[0][0], SHAPE.k)
    times = in_turns([one_pass(X, errors, start) for X, errors in data], 15)
    for (X, errors), now, before in zip(data, times, [None, *times], strict=False):
        growth = f"{now / before:.1f}×" if before else ""
        with tempfile.TemporaryDirectory() as folder:
            yield f"{len(X):,}", duration(now), growth, *_fits(X, errors, now, Path(folder))


def run():
    header = ["Rows", "A pass", "Growth", "Default fit", "In passes", "Input", "Peak allocation"]
    table("Scale", [*header, "Memory-mapped"], _rows())
