"""One line that says which stage a fit is in, and how much of that is done.

Nothing here reaches the results, and outside `shown` all of it does nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_SECONDS_BETWEEN_LINES = 0.2


class _Line:
    def __init__(self) -> None:
        self.began = self.written = monotonic()
        self.stage = ""
        self.n_steps = 0

    def write(self, text: str, end: str = "") -> None:
        self.written = monotonic()
        text += f" ({self.written - self.began:.1f} s)"
        # A carriage return rewrites the line in terminals and notebooks alike.
        print(f"\r{text:<70}", end=end, flush=True)


_line = ContextVar[_Line | None]("line", default=None)


@contextmanager
def shown(wanted: bool) -> Iterator[None]:
    """Show the progress of what runs inside, or hide it from a line that is open."""
    line = _Line() if wanted else None
    token = _line.set(line)
    try:
        yield
    finally:
        _line.reset(token)
    if line:
        line.write("Done", end="\n")


def is_shown() -> bool:
    return _line.get() is not None


def begin(stage: str) -> None:
    if line := _line.get():
        line.stage = stage
        line.n_steps = 0
        line.write(stage)


def step() -> None:
    """Count a pass over the rows, in a stage whose length is not known."""
    if line := _line.get():
        line.n_steps += 1
        if monotonic() - line.written > _SECONDS_BETWEEN_LINES:
            line.write(f"{line.stage}: step {line.n_steps}")


def count(done: int, total: int) -> None:
    """Say how many of the stage's starts or replicates are done."""
    if line := _line.get():
        line.write(f"{line.stage}: {done}/{total}")
