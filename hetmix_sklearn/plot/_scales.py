"""What an axis spans, and how it reads under a transform."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from .._typing import Array
from ._marks import key

# Rows are left outside the axes only if they would make them this many times longer.
_WORTH_CUTTING = 1.5
# A component with a smaller share of the rows is taken for outliers.
_TINY = 0.03
_N_STEPS = 4001
OUTSIDE = "rows off the axes"


def bulk(values: Array, centres: Array, stds: Any = 0) -> Array:
    """The range (2,) of the values (n,), without the far tails that would squeeze the rest.

    It holds the central 90%, the centres (K,) of all but very broad components, and as much again.
    """
    core = np.nanquantile(values, [0.05, 0.95])
    core = np.r_[core, centres[np.broadcast_to(stds, centres.shape) <= np.ptp(core)]]
    whole = np.array([min(np.nanmin(values), core.min()), max(np.nanmax(values), core.max())])
    padded = np.array([core.min(), core.max()]) + np.ptp(core) * np.array([-0.5, 0.5])
    padded = padded.clip(*whole)
    return padded if 0 < _WORTH_CUTTING * np.ptp(padded) < np.ptp(whole) else whole


def beyond(points: Array, ranges: Array) -> Array:
    """Which of the points (n, 2) lie outside the ranges (2, 2)."""
    return np.logical_or(*((points < ranges[:, 0]) | (points > ranges[:, 1])).T)


def count_outside(ax: Axes, outside: Array) -> None:
    if outside.any():
        key(ax, f"{OUTSIDE}: {outside.sum()}", ls="")


def leave_out_tails(ax: Axes, points: Array, labels: Array) -> None:
    """Limit the axes to the `bulk` of points (n, 2) and to all but tiny components."""
    large = [k for k in np.unique(labels) if np.mean(labels == k) >= _TINY]
    centres = np.reshape([np.median(points[labels == k], axis=0) for k in large], (-1, 2))
    ranges = np.array([with_margins(bulk(points[:, j], centres[:, j])) for j in (0, 1)])
    if (outside := beyond(points, ranges)).any():
        ax.set(xlim=ranges[0], ylim=ranges[1])
    count_outside(ax, outside)


def with_margins(values: Any) -> Array:
    """A range (2,) a little wider than that of the finite values."""
    finite = np.asarray(values)[np.isfinite(values)]
    margin = 0.04 * np.ptp(finite) or 0.04 * abs(finite[0]) or 1
    return np.array([finite.min() - margin, finite.max() + margin])


class Scale(NamedTuple):
    """How the numbers of an axis are written. Positions on it stay on the scale of the fit."""

    name: str
    transform: Callable[[Array], Any] | None = None
    given_ticks: Array | None = None

    @classmethod
    def of(cls, feature: str, name: str | None, transform: Any, ticks: Any) -> "Scale":
        """From the arguments of a display."""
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
    def read(self, positions: Any) -> Array:
        positions = np.asarray(positions, dtype=float)
        if self.transform is None:
            return positions
        return np.vectorize(self.transform, [float])(positions)

    def short(self, positions: Array, span: Array) -> list[str]:
        """What the positions read, as precisely as the eye can place them on the axis."""
        return _written(self.read(np.r_[span, positions]), 3, 0.005)[2:]

    def span(self, positions: Array) -> Array:
        """The range (2,) of the axis: that of the given ticks, or else of these positions."""
        low, high = span = with_margins(positions if self.given_ticks is None else self.given_ticks)
        if not _is_monotone(self.read(np.linspace(low, high, _N_STEPS))):
            raise ValueError(
                f"transform must be finite, and rise or fall steadily, from {low:.4g} to "
                f"{high:.4g}, which the axis spans on the scale of the fit. ticks sets that span."
            )
        return span

    def ticks(self, span: Array, most: int) -> tuple[Array, list[str]]:
        """The positions of round numbers, at least 1 / ``most`` of the axis apart; their labels."""
        if self.given_ticks is not None:
            return self.given_ticks, _written(self.read(self.given_ticks))
        low, high = span
        grid = np.linspace(low, high, _N_STEPS)
        read = self.read(grid)
        order = np.argsort(read)

        def merit(numbers: Array) -> float:
            """Many ticks over much of the axis, and none too close."""
            places = np.interp(numbers, read[order], grid[order]) / (high - low)
            crowded = len(places) < 2 or abs(np.diff(places)).min() < 1 / most
            return -len(places) if crowded else len(places) * np.ptp(places)

        numbers = max(_round_numbers(read.min(), read.max(), most), key=merit)
        return np.interp(numbers, read[order], grid[order]), _written(numbers)


def _written(numbers: Array, least: int = 4, tolerance: float = 1e-3) -> list[str]:
    """With the least digits, or as many as place the numbers to that share of their range."""
    for digits in range(least, 16):
        rounded = np.array([float(f"{number:.{digits}g}") for number in numbers])
        if np.allclose(rounded, numbers, 0, tolerance * np.ptp(numbers)):
            break
    return [f"{number + 0.0:.{max(digits, 9)}g}".replace("-", "−") for number in rounded]


def _is_monotone(values: Array) -> bool:
    if not np.isfinite(values).all() or values[0] == values[-1]:
        return False
    return bool((np.diff(values) * np.sign(values[-1] - values[0]) >= 0).all())


def _round_numbers(low: float, high: float, most: int) -> list[Array]:
    """Series that could label the range: with even steps, and with even ratios."""
    locators = (MaxNLocator(n, steps=[1, 2, 5, 10]) for n in range(2, 2 * most))
    series = [np.asarray(locator.tick_values(low, high)) for locator in locators]
    if low > 0:
        powers = np.arange(np.floor(np.log10(low)), np.log10(high) + 1)
        for digits in [1], [1, 3], [1, 2, 5], [1, 1.5, 2, 3, 5, 7]:
            series.append(np.outer(10**powers, digits).ravel())
        series += [10 ** powers[powers % step == 0] for step in (2, 3, 5, 10)]
    inside = (numbers[(low <= numbers) & (numbers <= high)] for numbers in series)
    return [numbers for numbers in inside if len(numbers) > 1]
