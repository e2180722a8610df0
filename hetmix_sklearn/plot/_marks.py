"""How components and their rows look. Colour never tells two of them apart alone."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.patheffects import withStroke

from .._typing import Array

GREY = "0.55"
_MARKERS = "o^sDvX*P<>"
MOST_KEYS = len(_MARKERS)
"""A legend tells so many components apart. Beyond that, their looks repeat."""
_DASHES = [
    (),
    (4, 1.5),
    (1, 1.2),
    (5, 1.2, 1, 1.2),
    (9, 2),
    (3, 1, 1, 1, 1, 1),
    (2, 2.5),
    (7, 1.2, 2.5, 1.2),
    (1, 3),
    (1, 1, 1, 3.5),
]


def ink() -> Any:
    """The style's foreground colour, which is not black on a dark background."""
    return plt.rcParams["text.color"]


def colour(component: int) -> str:
    """The colour of a component; grey for the background, whose label is -1."""
    return GREY if component < 0 else f"C{component}"


def marker(component: int) -> str:
    """The shape of a component's rows."""
    return "p" if component < 0 else _MARKERS[component % len(_MARKERS)]


def point(component: int, shade: Any) -> dict[str, Any]:
    """The style of a component's rows in a scatter plot. Those of the background are hollow."""
    if component < 0:
        return dict(marker=marker(component), facecolor="none", edgecolor=GREY, lw=0.8)
    return dict(marker=marker(component), color=shade, lw=0)


def _mixed(first: Any, second: Any, share: float) -> tuple[float, ...]:
    """The colour that lies this share of the way from the first to the second."""
    return tuple((1 - share) * np.array(to_rgb(first)) + share * np.array(to_rgb(second)))


def line(component: int, width: float = 1) -> dict[str, Any]:
    """The style of a component's curve: darker than its rows, so that it shows among them."""
    dashes = _DASHES[component % len(_DASHES)]
    return dict(color=_mixed(colour(component), ink(), 0.35), ls=(0, dashes), lw=width)


def key(ax: Axes, label: str, ls: Any = "", **style: Any) -> None:
    """Add a legend entry, which stays legible however faint or small the marks themselves are."""
    ax.plot([], [], label=label, ls=ls, **style)


def background_key(ax: Axes, labels: Array) -> None:
    if (labels < 0).any():
        key(ax, "background", color=GREY, marker=marker(-1), ms=5, mfc="none")


def halo(ax: Axes) -> list[withStroke]:
    """The path effects that keep a text legible on top of marks."""
    return [withStroke(linewidth=2, foreground=ax.get_facecolor())]


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def component_label(component: int, weight: float) -> str:
    return f"component {component} ({float(f'{100 * weight:.2g}'):g}%)"


def component_keys(
    ax: Axes, weights: Array, *, rows: bool = True, curves: bool = True, notes: Any = None
) -> None:
    """Add a legend entry for each component, unless there are so many that their looks repeat."""
    if len(weights) > MOST_KEYS:
        key(ax, f"{len(weights)} components")
        return
    for k, weight in enumerate(weights):
        style = line(k) if curves else {}
        if rows:
            style.update(marker=marker(k), mfc=colour(k), mew=0, ms=4.5)
        key(ax, component_label(k, weight) + (notes[k] if notes else ""), **style)


def scatter_by_component(
    ax: Axes,
    x: Array,
    y: Array,
    labels: Array,
    x_limit: Any = 0,
    y_limit: Any = 0,
    x_span: Any = 0,
    y_span: Any = 0,
) -> None:
    """Draw points (n,) with the mark of their component, smaller the more it has.

    A limit (1 for an upper one, -1 for a lower) is an arrow towards the value. A point between two
    limits lies on a strip, which reaches its span to either side.
    """
    arrows = np.array(np.broadcast_arrays(x, y, -x_limit, -y_limit))
    limited = arrows[2:].any(axis=0)
    counts = np.bincount(labels + 1)
    sizes = np.clip(120 / np.sqrt(counts + len(x) / 10), 1.5, 20)
    # A crowd of points merges into a patch, which must stay paler than the curves on it.
    paleness = np.interp(len(x), [100, 1000], [0, 0.35])
    # The largest component goes first, so that it hides no other.
    for k in np.argsort(-counts) - 1:
        if (own := (labels == k) & ~limited).any():
            shade = _mixed(colour(k), ax.get_facecolor(), paleness)
            style = point(k, shade)
            ax.scatter(x[own], y[own], sizes[k + 1], alpha=0.85, rasterized=len(x) > 5000, **style)
    background_key(ax, labels)
    if limited.any():
        colours = list(map(colour, labels[limited]))
        length = np.sqrt(sizes.min()) / 24  # in inches
        ax.quiver(
            *arrows[:, limited], color=colours, units="inches", scale=1 / length, width=length / 14
        )
        key(ax, "limits", color=ink(), marker=r"$\downarrow$", mew=0, ms=7)
    strip: Any = dict(color=_mixed(GREY, ax.get_facecolor(), 0.55), lw=2.5, zorder=0.4)
    for draw, across, along, span in (ax.hlines, y, x, x_span), (ax.vlines, x, y, y_span):
        if np.any(own := span > 0):
            segments = np.array([across, along - span, along + span])
            draw(*segments[:, own], label="between two limits", **strip)


def error_bars(ax: Axes, x: Array, y: Array, bars: Array, most: int, x_bars: Any = None) -> None:
    """Draw the bars (2, n) or (n,) of at most so many points, evenly spaced among the rows.

    Horizontal bars are for all points, and so need ``most`` to be n.
    """
    drawn = spread_out(len(x), most)
    if bars[..., drawn].any() or x_bars is not None:
        label = "±1σ" + f" of {len(drawn)} rows" * (most < len(x))
        style: Any = dict(fmt="none", color=GREY, lw=0.5, zorder=0.5, label=label)
        ax.errorbar(x[drawn], y[drawn], bars[..., drawn], x_bars, **style)


def spread_out(n_rows: int, most: int) -> Array:
    """The positions of at most so many rows, evenly spaced."""
    return np.linspace(0, n_rows - 1, min(n_rows, most)).astype(np.intp)
