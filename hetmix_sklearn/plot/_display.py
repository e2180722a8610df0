"""What all displays share: the axes, labels in plain text, and a legend that covers nothing."""

import re
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self, dataclass_transform

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.layout_engine import ConstrainedLayoutEngine, TightLayoutEngine
from matplotlib.text import Text
from matplotlib.ticker import AutoLocator, MaxNLocator
from matplotlib.transforms import Bbox, ScaledTranslation

from .._estimator.report.page import can_typeset, escaped
from .._typing import Array


def make_literal(*texts: Text) -> None:
    """Escape each text, so that no character of it is markup.

    Switching markup off would do as much, but also for a formula that the user puts there later.
    """
    for text in texts:
        plain = text.get_text()
        if plt.rcParams["text.usetex"] and can_typeset(plain):
            text.set(text=escaped(plain), usetex=True)
        else:
            text.set(text=plain.replace("$", r"\$"), usetex=False, parse_math=True)


Entries = dict[str, Any]
"""The handle of each label of a legend."""

# The share of the width that so many columns may fill. A wide legend keeps clear of its neighbours.
_WIDTHS = {4: 0.85, 3: 0.85, 2: 1, 1: 1}
# The share of their width and height that axes keep, however much stands around them.
_LEAST_KEPT = 0.3


def entries_of(ax: Axes) -> Entries:
    handles, labels = ax.get_legend_handles_labels()
    return dict(zip(labels, handles, strict=True))


def add_legend(ax: Axes, entries: Entries) -> None:
    """Put a legend in the empty corner of a grid of panels if it fits, and else under the axes."""
    figure: Any = ax.figure
    if earlier := ax.get_legend():
        earlier.remove()
    engine = figure.figure.get_layout_engine()
    if laid_out := isinstance(engine, ConstrainedLayoutEngine | TightLayoutEngine):
        engine.execute(figure.figure)
    else:
        _make_room(ax, 0)
    if ax.child_axes:
        extent = _legend(ax, entries, loc="upper right")
        if not extent.count_overlaps([panel.bbox for panel in ax.child_axes]):
            return
        ax.legend_ = None
    room: Any = ax.get_tightbbox(for_layout_only=True)
    # An offset in inches stays right when the layout moves the axes.
    x = (room.intervalx - ax.bbox.intervalx).mean() / figure.dpi
    y = (room.y0 - ax.bbox.y0) / figure.dpi
    under = ax.transAxes + ScaledTranslation(x, y, figure.dpi_scale_trans)
    for ncols, share in _WIDTHS.items():
        extent = _legend(
            ax,
            entries,
            loc="upper center",
            ncols=ncols,
            bbox_to_anchor=(0.5, 0),
            bbox_transform=under,
        )
        if extent.width <= share * room.width:
            break
    if not laid_out:
        _make_room(ax, 0 if earlier else room.y0 - extent.y0)
        _make_room(ax, 0)  # shorter axes can have other ticks, with longer labels


def _legend(ax: Axes, entries: Entries, **place: Any) -> Bbox:
    """Draw the legend, and return the space that it takes."""
    legend = ax.legend(
        entries.values(),
        entries.keys(),
        fontsize="small",
        frameon=False,
        borderpad=0,
        borderaxespad=0.4,
        columnspacing=1,
        handletextpad=0.5,
        labelspacing=0.3,
        **place,
    )
    make_literal(*legend.get_texts())
    return legend.get_window_extent()


def _make_room(ax: Axes, legend_height: float) -> None:
    """Do a layout engine's job: shrink the axes by the legend, and by what leaves the figure."""
    box = ax.bbox
    page = ax.figure.bbox
    whole: Any = ax.get_tightbbox(for_layout_only=True)
    left, below = np.maximum(page.min - whole.min, [0, legend_height])
    right = max(whole.x1 - page.x1, 0)
    size = np.array(box.size)
    width, height = np.maximum(size - [left + right, below], _LEAST_KEPT * size)
    shrunk = Bbox.from_bounds(box.x0 + left, box.y1 - height, width, height)
    ax.set_position(shrunk.transformed(ax.figure.transSubfigure.inverted()))
    ax.set_in_layout(True)  # which set_position undoes, and a later tight_layout needs


class _SpacedLocator(AutoLocator):
    """Matplotlib's ticks, but fewer where long numbers would run into each other."""

    axis: Any

    def __call__(self) -> Any:
        ticks = super().__call__()
        labels = self.axis.get_major_formatter().format_ticks(ticks)
        n_digits = max(len(re.findall(r"[\d−-]", label)) for label in labels)
        # Matplotlib gives each tick the room of three digits, and of one more as a gap.
        n_fitting = max(4 * self.axis.get_tick_space() // (n_digits + 1), 2)
        view = self.axis.get_view_interval()
        if np.ptp(view) <= n_fitting * (ticks[1] - ticks[0]):
            return ticks
        return MaxNLocator(n_fitting, steps=[1, 2, 5, 10]).tick_values(*view)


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
        if type(ax.xaxis.get_major_locator()) is AutoLocator:
            ax.xaxis.set_major_locator(_SpacedLocator())
        n_earlier = len(ax.texts)
        x_label, y_label = self._draw(ax)
        make_literal(ax.set_xlabel(x_label), ax.set_ylabel(y_label), *ax.texts[n_earlier:])
        if legend:
            add_legend(ax, self._entries(ax))
        self.ax_ = ax
        self.figure_ = ax.figure
        return self


class PointsDisplay(Display):
    """A display that marks each row by its component, and by any limits."""

    limits: Array
    spans: Array
    labels: Array
    weights: Array
