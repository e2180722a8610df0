"""The compiled pass beside NumPy's, and beside what the processor can do."""

import numpy as np
from threadpoolctl import threadpool_limits

from .report import in_turns, seconds, table
from .workloads import Shape, one_pass, rough_start, simulate

N_ROWS, K = 100_000, 32


def _operations(d):
    """The arithmetic operations for a row and component, to within 2% of a count in the kernel."""
    return 4 * d**3 / 3 + 7.3 * d**2 + 12 * d + 75


@threadpool_limits.wrap(1)
def _peak():
    """Operations a second in a large matrix product on one core."""
    matrix = np.ones((2000, 2000))
    other = matrix.copy()
    return 2 * len(matrix) ** 3 / seconds(lambda: matrix @ other)


def _rows():
    peak = _peak()
    for d in range(1, 11):
        X, errors = simulate(Shape(N_ROWS, d, K, 0.5, 2))
        settings, few = [("numpy", 1), ("numba", 1), ("numba", 2)], rough_start(X, 8)
        plain, one, two = in_turns([one_pass(X, errors, rough_start(X, K), *s) for s in settings])
        ratios = [
            np.divide(*in_turns([one_pass(X, errors, few, *s, louis) for s in settings[:2]], 3))
            for louis in (False, True)
        ]
        yield (
            d,
            *(f"{1e9 * time / N_ROWS / K:.3g}" for time in (plain, one)),
            f"{plain / one:.1f}×",
            f"{one / two:.2f}×",
            f"{_operations(d) * N_ROWS * K / one / peak:.0%}",
            *(f"{ratio:.1f}×" for ratio in ratios),
        )


def run():
    header = ["Features", "NumPy, ns", "numba, ns", "Ratio", "A second thread", "Of the peak"]
    table(
        "One step, for a row and component",
        [*header, "Ratio at K = 8", "With the information"],
        _rows(),
    )
