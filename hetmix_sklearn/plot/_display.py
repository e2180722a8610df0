"""What all displays share: axes, labels, legend and colours."""

from abc import ABC, abstractmethod
from typing import Any, Self

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from .._typing import Array

GREY = "0.55"


class Display(ABC):
    """Numbers that can draw themselves."""

    ax_: Axes
    figure_: Any

    @abstractmethod
    def _draw(self, ax: Axes) -> tuple[str, str]:
        """Draw, and return the labels of the two axes."""

    def plot(self, ax: Axes | None = None) -> Self:
        """Draw the display, and set ``ax_`` and ``figure_``.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            If None, a new figure, with the legend beside the axes.

        Returns
        -------
        self
        """
        place: dict[str, Any] = {"loc": "best"}
        if ax is None:
            ax = plt.subplots(figsize=(8, 4.2), layout="constrained")[1]
            place = {"loc": "upper left", "bbox_to_anchor": (1.01, 1), "frameon": False}
        x_label, y_label = self._draw(ax)
        # Labels hold the user's column names, in which $ and _ are not markup.
        ax.set_xlabel(x_label, parse_math=False, usetex=False)
        ax.set_ylabel(y_label, parse_math=False, usetex=False)
        ax.legend(fontsize="small", **place)
        self.ax_, self.figure_ = ax, ax.figure
        return self


def ink() -> Any:
    """The style's foreground colour, which is not black on a dark background."""
    return plt.rcParams["text.color"]


def colour(component: int) -> str:
    """Grey for the background, whose label is -1."""
    return GREY if component < 0 else f"C{component}"


def key(ax: Axes, label: str, **style: Any) -> None:
    """Add a legend entry, which stays legible however faint or small the marks themselves are."""
    ax.plot([], [], label=label, **style)


def scatter_by_component(
    ax: Axes, x: Array, y: Array, labels: Array, x_limit: Any = 0, y_limit: Any = 0
) -> None:
    """Draw points (n,) in the colour of their component, smaller the more there are.

    A limit (1 for an upper one, -1 for a lower) is an arrow towards the value.
    """
    size = float(np.clip(120 / np.sqrt(len(x) + 1), 1.5, 20))
    x_limit, y_limit = np.broadcast_arrays(x_limit, y_limit, x)[:2]
    limited = (x_limit != 0) | (y_limit != 0)
    # The largest component goes first, so that it hides no other.
    for k in np.argsort(-np.bincount(labels + 1)) - 1:
        own = (labels == k) & ~limited
        if k >= 0 or own.any():
            ax.scatter(
                x[own], y[own], size, colour(k), alpha=0.7, linewidths=0, rasterized=len(x) > 5000
            )
    if (labels < 0).any():
        key(ax, "background", color=GREY, marker="o", ms=4, ls="")
    if limited.any():
        arrows = x[limited], y[limited], -x_limit[limited], -y_limit[limited]
        colours, length = list(map(colour, labels[limited])), np.sqrt(size) / 24
        ax.quiver(*arrows, color=colours, units="inches", scale=1 / length, width=length / 10)
        key(ax, "limits", color=ink(), marker="v", mfc="none", ms=4, ls="")


def component_keys(ax: Axes, weights: Array, **style: Any) -> None:
    for k, weight in enumerate(weights):
        key(ax, component_label(k, weight), color=colour(k), **style)


def component_label(component: int, weight: float) -> str:
    return f"component {component} (weight {weight:.2g})"


def bulk(values: Array, means: Array) -> Array:
    """The range (2,) of the values (n,), without the far tails that would squeeze the rest.

    It holds the central 98% and the components' means (K,), and half as much again.
    """
    core = np.r_[np.nanquantile(values, [0.01, 0.99]), means]
    padded = np.array([core.min(), core.max()]) + np.ptp(core) * np.array([-0.25, 0.25])
    return padded.clip(min(np.nanmin(values), core.min()), max(np.nanmax(values), core.max()))


def spread_out(n_rows: int, most: int) -> Array:
    """The positions of at most so many rows, evenly spaced."""
    return np.linspace(0, n_rows - 1, min(n_rows, most)).astype(np.intp)
