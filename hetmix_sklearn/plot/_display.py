"""What all displays share: the axes, their labels and the legend."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self, dataclass_transform

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

from ._legend import Entries, add_legend, entries_of
from ._text import make_literal

AxisLabels = tuple[str, str]


@dataclass_transform(eq_default=False, kw_only_default=True)
class Display(ABC):
    """Numbers that can draw themselves. Each subclass is a dataclass that takes keywords."""

    ax_: Axes
    figure_: Any

    def __init_subclass__(cls) -> None:
        dataclass(cls, repr=False, eq=False, kw_only=True)

    @abstractmethod
    def _draw(self, ax: Axes) -> AxisLabels:
        """Draw, and return the labels of the two axes. All text is plain, with no markup."""

    def _size(self, width: float, height: float) -> tuple[float, float]:
        """The size of a new figure in inches, given the style's."""
        return width, height

    def _entries(self, ax: Axes) -> Entries:
        """The legend's handle for each label, after drawing."""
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
