"""One line that says what a fit is doing, and how long it has left.

A stage has a name and a forecast of its cost, in the rough nanoseconds of `costs`. What is left of
it is priced at the pace that it has shown, or early on at that of the whole fit so far. Nothing
here reaches the results, and without `shown` all of it does nothing.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic

_SECONDS_BETWEEN_LINES = 0.2
# A stage that outlasts its forecast is expected to go on for this share of what it has done.
_OVERRUN = 0.15
# A stage's own pace counts as much as the fit's once it has done this share of what is left.
_BORROWED = 0.1


class _Line:
    def __init__(self) -> None:
        self.began = self.last = self.last_shown = monotonic()
        self.stage = ""
        self.count = ""
        self.since_begun = 0.0
        self.left, self.done, self.seconds = (defaultdict[str, float](float) for _ in range(3))

    def seconds_left(self) -> float:
        overall = sum(self.seconds.values()) / sum(self.done.values())
        seconds = 0.0
        for stage, cost in self.left.items():
            borrowed = _BORROWED * cost
            if cost:
                seconds += (
                    cost
                    * (self.seconds[stage] + borrowed * overall)
                    / (self.done[stage] + borrowed)
                )
        return seconds

    def advance(self, cost: float, is_counted: bool) -> None:
        now = monotonic()
        stage = self.stage
        self.seconds[stage] += now - self.last
        self.done[stage] += cost
        self.last = now
        self.since_begun = self.since_begun + cost
        self.left[stage] = max(
            self.left[stage] - cost, _OVERRUN * self.since_begun * (not is_counted)
        )
        if is_counted or now - self.last_shown > _SECONDS_BETWEEN_LINES:
            self.last_shown = now
            left = self.seconds_left()
            rounded = f"{left:.{int(left < 10)}f}"
            self.write(f"{stage}{self.count}, {now - self.began:.1f} s, about {rounded} s left")

    def write(self, text: str, end: str = "") -> None:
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
        line.write(f"Done in {monotonic() - line.began:.1f} s", end="\n")


def is_shown() -> bool:
    return _line.get() is not None


def forecast(stage: str, cost: float) -> None:
    """Say what is left of a stage, which may lie ahead."""
    if line := _line.get():
        line.left[stage] = cost


def begin(stage: str, cost: float | None = None) -> None:
    """End the present stage, and begin another."""
    if line := _line.get():
        if stage != line.stage:
            line.left[line.stage] = 0
        line.stage = stage
        line.count = ""
        line.since_begun = 0
        line.left[stage] = line.left[stage] if cost is None else cost


def advance(cost: float, count: str = "") -> None:
    """So much of the present stage is done. A ``count`` such as "3/8" is shown beside its name."""
    if (line := _line.get()) and cost:
        line.count = count and f": {count}"
        line.advance(cost, bool(count))
