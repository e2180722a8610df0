"""What an axis spans, and how it reads under a transform."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import Locator, LogLocator, MaxNLocator

from .._typing import Array
from ._marks import key

# Rows are left outside the axes only if they would make them this many times longer.
_WORTH_CUTTING = 1.5
# A transform is read at this many places along the axis, which bounds the error in a tick's place.
_N_STEPS = 4001
OUTSIDE = "rows off the axes"


def bulk(values: Array, centres: Any, stds: Any = 0) -> Array:
    """The range (2,) of the values (n,), without the far tails that would squeeze the rest.

    It holds the central 90%, the centres (K,) of all but very broad components, and as much again.
    """
    core = np.nanquantile(values, [0.05, 0.95])
    core = _ends(np.r_[core, np.where(stds <= np.ptp(core), centres, np.nan)])
    whole = _ends(np.r_[values, core])
    padded = (core + np.ptp(core) * np.array([-0.5, 0.5])).clip(*whole)
    return padded if 0 < _WORTH_CUTTING * np.ptp(padded) < np.ptp(whole) else whole


def _ends(values: Array) -> Array:
    """The least and the greatest of the finite values."""
    return np.quantile(values[np.isfinite(values)], [0, 1])


def beyond(points: Array, ranges: Any) -> Array:
    """Flag the points (n, 2) that lie outside the ranges (2, 2)."""
    low, high = np.transpose(ranges)
    return np.any((points < low) | (points > high), axis=1)


def count_outside(ax: Axes, outside: Array) -> None:
    """Say in the legend how many rows are flagged."""
    if outside.any():
        key(ax, f"{OUTSIDE}: {outside.sum()}")


def set_ranges(ax: Axes, points: Array, ranges: Any) -> None:
    """Give the axes these ranges (2, 2), and count the points (n, 2) beyond them."""
    ax.set(xlim=ranges[0], ylim=ranges[1])
    count_outside(ax, beyond(points, ranges))


def with_margins(values: Array) -> Array:
    """A range (2,) a little wider than that of the finite values."""
    low, high = _ends(values)
    margin = 0.04 * (high - low or abs(low)) or 1
    return np.array([low - margin, high + margin])


class Scale(NamedTuple):
    """How the numbers of an axis are written. Positions on it stay on the scale of the fit."""

    name: str
    transform: Callable[[Array], Any] | None = None
    given_ticks: Array | None = None

    @classmethod
    def of(cls, feature: str, name: str | None, transform: Any, ticks: Any) -> "Scale":
        """Check and keep the arguments of a display."""
        if transform is not None and not callable(transform):
            raise TypeError(f"transform must be a function such as np.exp, got {transform!r}.")
        if ticks is not None:
            ticks = np.asarray(ticks, dtype=float)
            if ticks.ndim != 1 or not np.isfinite(ticks).all() or len(set(ticks)) < 2:
                raise ValueError(f"ticks must be two or more different numbers, got {ticks}.")
        if name is None and transform is not None:
            function = getattr(transform, "__name__", "")
            name = f"{function}({feature})" if function.isidentifier() else f"transformed {feature}"
        return cls(feature if name is None else str(name), transform, ticks)

    @np.errstate(all="ignore")
    def read(self, positions: Array) -> Array:
        """The numbers that are written for these positions."""
        return np.vectorize(self.transform or float, [float])(positions)

    def short(self, positions: Array, span: Array) -> list[str]:
        """Write the positions' numbers as precisely as the eye can place them on the axis."""
        return _written(self.read(np.r_[span, positions]), 3, 0.005)[2:]

    @np.errstate(all="ignore")
    def span(self, positions: Array) -> Array:
        """The range (2,) of the axis: that of the given ticks, or else of these positions."""
        low, high = span = with_margins(positions if self.given_ticks is None else self.given_ticks)
        steps = np.diff(self.read(np.linspace(low, high, _N_STEPS)))
        if not np.isfinite(steps).all() or any(steps > 0) == any(steps < 0):
            raise ValueError(
                f"transform must be finite, and rise or fall steadily, from {low:.4g} to "
                f"{high:.4g}, which the axis spans on the scale of the fit. ticks sets that span."
            )
        return span

    def ticks(self, span: Array, most: int) -> tuple[Array, list[str]]:
        """The positions of round numbers, at least 1 / ``most`` of the axis apart; their labels."""
        if self.given_ticks is not None:
            return self.given_ticks, _written(self.read(self.given_ticks))
        grid = np.linspace(span[0], span[1], _N_STEPS)
        read = self.read(grid)
        order = np.argsort(read)
        position_of: Any = partial(np.interp, xp=read[order], fp=grid[order])

        def merit(numbers: Array) -> float:
            """Prefer many ticks over much of the axis, with none too close."""
            places = position_of(numbers) / np.ptp(span)
            crowded = abs(np.diff(places)).min() < 1 / most
            return -len(places) if crowded else len(places) * np.ptp(places)

        numbers = max(_round_numbers(read.min(), read.max(), most), key=merit)
        return position_of(numbers), _written(numbers)


def _written(numbers: Array, least: int = 4, tolerance: float = 1e-3) -> list[str]:
    """Write the numbers with the ``least`` digits, or enough for that share of their range."""
    for digits in range(least, 16):
        rounded = np.array([float(f"{number:.{digits}g}") for number in numbers])
        if np.allclose(rounded, numbers, 0, tolerance * np.ptp(numbers)):
            break
    return [f"{number + 0.0:.{max(digits, 9)}g}".replace("-", "−") for number in rounded]


def _round_numbers(low: float, high: float, most: int) -> list[Array]:
    """Series that could label the range: with even steps, and with even ratios."""
    locators: list[Locator] = [MaxNLocator(n, steps=[1, 2, 5, 10]) for n in range(2, 2 * most)]
    if low > 0:
        for digits in [1], [1, 3], [1, 2, 5], [1, 1.5, 2, 3, 5, 7]:
            locators.append(LogLocator(subs=digits, numticks=_N_STEPS))
        locators += [LogLocator(base, numticks=_N_STEPS) for base in (1e2, 1e3, 1e5, 1e10)]
    series = (np.array(locator.tick_values(low, high)) for locator in locators)
    inside = (numbers[(low <= numbers) & (numbers <= high)] for numbers in series)
    return [numbers for numbers in inside if len(numbers) > 1]
