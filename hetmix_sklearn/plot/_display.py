"""What all displays share: the axes, their labels and the legend."""

from abc import ABC, abstractmethod
from typing import Any, Self

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ._legend import add_legend, entries_of
from ._text import make_literal


class Display(ABC):
    """Numbers that can draw themselves."""

    ax_: Axes
    figure_: Any

    @abstractmethod
    def _draw(self, ax: Axes) -> tuple[str, str]:
        """Draw, and return the labels of the two axes. All text is plain, with no markup."""

    def _size(self, width: float, height: float) -> tuple[float, float]:
        """That of a new figure, in inches, from the style's."""
        return width, height

    def _entries(self, ax: Axes) -> dict[str, Any]:
        """Those of the legend, after drawing."""
        return entries_of(ax)

    def plot(self, ax: Axes | None = None, *, legend: bool = True) -> Self:
        """Draw the display, and set ``ax_`` and ``figure_``.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            If None, a new figure.
        legend : bool, default=True
            It goes under the axes. In a figure without a layout engine, they shrink to make room.

        Returns
        -------
        self
        """
        if ax is None:
            size = self._size(*plt.rcParams["figure.figsize"])
            ax = plt.subplots(figsize=size, layout="constrained")[1]
        elif not isinstance(ax, Axes):
            raise TypeError(f"ax must be one Matplotlib Axes, or None; got {type(ax).__name__}.")
        n_earlier = len(ax.texts)
        x_label, y_label = self._draw(ax)
        make_literal(ax.set_xlabel(x_label), ax.set_ylabel(y_label), *ax.texts[n_earlier:])
        if legend:
            add_legend(ax, self._entries(ax))
        self.ax_ = ax
        self.figure_ = ax.figure
        return self
