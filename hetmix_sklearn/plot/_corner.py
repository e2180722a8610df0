"""`CornerDisplay`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .._estimators.settings import check_integer, check_level
from .._input.features import read_feature
from .._typing import Array
from ._density import DensityDisplay, density_of
from ._display import AxisLabels, Display
from ._ellipses import EllipseDisplay, axis_range, ellipses_of
from ._inputs import read_features, read_measured
from ._legend import Entries, entries_of
from ._scales import OUTSIDE, beyond, count_outside

# With more features, the panels of a page are too small to read.
_MOST_FEATURES = 10


class CornerDisplay(Display):
    """Several features at once: each one's density on the diagonal, and each pair below it.

    Attributes
    ----------
    densities : list of DensityDisplay
        One for each feature.
    pairs : dict of EllipseDisplay
        By the (row, column) of their panel.
    ranges : ndarray of shape (n_features, 2)
        The ends of each feature's axes. The legend counts the rows beyond them.
    axes_ : ndarray of shape (n_features, n_features)
        The Axes of each panel, and None above the diagonal.
    ax_ : matplotlib.axes.Axes
        Invisible. It holds the panels and the legend.
    figure_ : matplotlib.figure.Figure
    """

    densities: list[DensityDisplay]
    pairs: dict[tuple[int, int], EllipseDisplay]
    ranges: Array

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        features: Sequence[int | str] | None = None,
        ranges: Mapping[int | str, tuple[float, float]] | None = None,
        level: float = 0.95,
        bins: int | None = None,
        max_errors: int = 0,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the rows and the components in all pairs of some features.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
        sample_error_var : float or array-like, default=None
        sample_weight : array-like of shape (n,), default=None
            For the histograms.
        features : list of int or str, default=None
            From two to ten, in the order of the panels. If None, all.
        ranges : dict, default=None
            From features to the (low, high) of their axes. The others leave out only far tails.
        level : float, default=0.95
            Of the ellipses, and of the bands of the densities.
        bins : int, default=None
            Of each histogram. If None, 3 ∛n.
        max_errors : int, default=0
            The most rows, evenly spaced in X, whose errors are drawn.
        ax : matplotlib.axes.Axes, default=None
            The panels share its space.

        Returns
        -------
        display : CornerDisplay
        """
        check_level(level)
        check_integer("max_errors", max_errors, 0)
        if bins is not None:
            check_integer("bins", bins, 1)
        rows = read_measured(estimator, X, sample_error_var)
        mixture = rows.mixture
        shown = read_features(rows, range(mixture.n_features_in_) if features is None else features)
        if len(shown) > _MOST_FEATURES:
            raise ValueError(
                f"A corner plot takes 2 to {_MOST_FEATURES} features, got {len(shown)}. Choose "
                "them with features."
            )
        given = {} if ranges is None else _read_ranges(mixture, ranges)
        spans = np.array([given.get(f.column, axis_range(mixture, f, level)) for f in shown])
        labels = rows.labels()
        pairs = {}
        for column, row in combinations(range(len(shown)), 2):
            pair = ellipses_of(rows, labels, [shown[column], shown[row]], level, max_errors)
            pairs[row, column] = replace(pair, ranges=spans[[column, row]])
        densities = [
            density_of(mixture, rows, feature.column, sample_weight, level, bins, span)
            for feature, span in zip(shown, spans, strict=True)
        ]
        return cls(densities=densities, pairs=pairs, ranges=spans).plot(ax)

    def _size(self, width: float, height: float) -> tuple[float, float]:
        side = max(width, 2.1 * len(self.densities))
        return side, side

    def _draw(self, ax: Axes) -> AxisLabels:
        n = len(self.densities)
        gap = 0.06  # between two panels, as a share of one
        self.axes_ = np.full((n, n), None)
        panels = self.pairs | {(j, j): density for j, density in enumerate(self.densities)}
        for (row, column), display in panels.items():
            place: Any = np.array([column, n - 1 - row, 1 - gap, 1 - gap]) / (n - gap)
            panel = self.axes_[row, column] = ax.inset_axes(place)
            display.plot(panel, legend=False)
            panel.set_xlim(self.ranges[column])
            panel.locator_params(nbins=4)
            if row < n - 1:
                panel.set_xlabel("")
                panel.tick_params(labelbottom=False)
            if row == column:
                panel.set(yticks=[], ylabel="")
            elif column:
                panel.set_ylabel("")
                panel.tick_params(labelleft=False)
        ax.set_axis_off()
        outside = np.any([beyond(pair.values, pair.ranges) for pair in self.pairs.values()], axis=0)
        count_outside(ax, outside)
        return "", ""

    def _entries(self, ax: Axes) -> Entries:
        """Collect each entry of the panels once, and one count of rows in place of theirs."""
        entries: Entries = {}
        for panel in [*self.pairs.values(), *self.densities]:
            for label, handle in entries_of(panel.ax_).items():
                if not label.startswith(OUTSIDE):
                    entries.setdefault(label, handle)
        return entries | entries_of(ax)


def _read_ranges(mixture: Any, ranges: Any) -> dict[int, Array]:
    if not isinstance(ranges, Mapping):
        raise TypeError(f"ranges must be a dict from features to (low, high), got {ranges!r}.")
    spans = {}
    for feature, ends in ranges.items():
        span = np.asarray(ends, dtype=float)
        if span.shape != (2,) or not -np.inf < span[0] < span[1] < np.inf:
            raise ValueError(f"ranges[{feature!r}] must be finite, with low < high; got {ends!r}.")
        spans[read_feature(mixture, feature, "ranges")[0]] = span
    return spans
