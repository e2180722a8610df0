"""The CPU time of the calls that users make, on a small input and on one ten times larger.

Each call stands beside a peer or a plainer call, and the worst ratio comes first.
"""

import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatchcase
from functools import cache
from multiprocessing import get_context
from operator import itemgetter
from timeit import timeit

from threadpoolctl import threadpool_limits

from .report import duration, table

# A call is repeated until it has taken so many seconds in all, and its best time counts.
PATIENCE = 0.1
FACTORS = {"small": 1, "large": 10}


def _cases():
    # A worker must choose its checkout before anything imports the library.
    from .waits_cases import CASES

    return CASES


def _use_checkout(path):
    sys.path.insert(0, path)


@cache
def seconds(name, n):
    """The CPU time of a case at one size, with one thread."""
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        call = _cases()[name].call(n)
        times = []
        while sum(times) < PATIENCE:
            times.append(timeit(call, timer=time.process_time, number=1))
    return min(times)


def _compared(other, name, n):
    """The time of a case in the ``other`` checkout, and that over ours."""
    try:
        theirs = other.submit(seconds, name, n).result()
    except (AttributeError, TypeError, ValueError) as error:  # It lacks a method or an option.
        return type(error).__name__, ""
    return duration(theirs), f"{theirs / seconds(name, n):.1f}"


def run(patterns=("*",), sizes=tuple(FACTORS), against=None):
    """Time the cases whose names match, and the same in the checkout at the path ``against``."""
    cases = _cases()
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in cases):
            sys.exit(f"No case is called {pattern}. The cases are {', '.join(cases)}.")
    names = [name for name in cases if any(fnmatchcase(name, pattern) for pattern in patterns)]
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), _use_checkout, (str(against),)) as other:
        for name in names:
            case = cases[name]
            for n in [case.n * FACTORS[size] for size in sizes] if case.n else [None]:
                ours = seconds(name, n)
                print(f"{name}, {n}: {duration(ours)}", file=sys.stderr)
                ratio = ours / seconds(case.beside or name, n)
                row = [name, n or "", duration(ours), case.beside or "", f"{ratio:.1f}"]
                row += _compared(other, name, n) if against else []
                rows.append((-ratio, row))
    header = ["Case", "Size", "Time", "Beside", "Ratio"]
    header += ["Other checkout", "Over ours"] if against else []
    table("Where users wait", header, (row for _, row in sorted(rows, key=itemgetter(0))))
