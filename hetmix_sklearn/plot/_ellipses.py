"""Features in pairs: one pair, or a grid of all."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy.spatial.distance import cdist
from scipy.stats import chi

from .._data.checks import variances_of
from .._data.labels import read_feature
from .._estimator.settings import check_integer, check_level
from .._models.gaussian.described import true_moments
from .._typing import Array
from ._density import DensityDisplay, density_of
from ._display import AxisLabels, Display, Entries, PointsDisplay, entries_of
from ._features import Feature
from ._inputs import MeasuredRows, means_and_stds
from ._marks import (
    GREY,
    MOST_KEYS,
    component_keys,
    halo,
    ink,
    key,
    line,
    percent,
    scatter_by_component,
    spread_out,
)
from ._scales import OUTSIDE, beyond, bulk, count_outside, set_ranges, with_margins


class EllipseDisplay(PointsDisplay):
    """Two features: the rows with their errors, and the components' ellipses.

    The ellipses describe the true values, so the measured ones scatter beyond them. A row that has
    only one of the two features is a tick on that feature's axis. Far tails are left outside the
    axes, and the legend counts their rows.

    With covariates, an ellipse has the mean and the covariance of its component over the covariates
    of all the rows. It then holds only about ``level`` of it, and does not follow a curved track.

    Attributes
    ----------
    values : ndarray of shape (n, 2)
        NaN where a value is missing, or has an error over ten times the scatter of the data.
    limits : ndarray of shape (n, 2)
        1 for an upper limit, -1 for a lower one, and else 0.
    spans : ndarray of shape (n, 2)
        For a row between two limits, which is drawn in the middle, half their distance; else 0.
    labels : ndarray of shape (n,)
        The most probable component of each row, given all its features.
    error_ellipses : ndarray of shape (n_drawn, n_vertices, 2)
        Outlines at one standard deviation, through the ends of the law's error bars.
    ellipses : ndarray of shape (K, n_vertices, 2)
        Outlines that hold ``level`` of each component.
    means : ndarray of shape (K, 2)
    ranges : ndarray of shape (2, 2)
        The ends of the two axes.
    weights : ndarray of shape (K,)
    level : float
    names : tuple of two str
    is_averaged : bool
        Whether the ellipses are over the covariates of the rows.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    values: Array
    error_ellipses: Array
    ellipses: Array
    means: Array
    ranges: Array
    level: float
    names: AxisLabels
    is_averaged: bool = False

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample_error_var: Any = None,
        features: Sequence[int | str] = (0, 1),
        level: float = 0.95,
        max_errors: int = 40,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the fit in the plane of two features.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
        sample_error_var : float or array-like, default=None
        features : pair of int or str, default=(0, 1)
        level : float, default=0.95
            The share of a component's true values inside its ellipse.
        max_errors : int, default=40
            The most rows, evenly spaced in X, whose errors are drawn.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : EllipseDisplay
        """
        check_level(level)
        check_integer("max_errors", max_errors, 0)
        rows = MeasuredRows(estimator, X, sample_error_var)
        pair = rows.features(features)
        if len(pair) != 2:
            raise ValueError(f"features must be two, got {features!r}. CornerDisplay takes more.")
        ranges = np.array([_axis_range(rows, feature, level) for feature in pair])
        return cls(**vars(_ellipses_of(rows, pair, ranges, level, max_errors))).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        x, y = self.values.T
        no_x, no_y = np.isnan(self.values.T)
        scatter_by_component(ax, x, y, self.labels, *self.limits.T, *self.spans.T)
        for k, outline in enumerate(self.ellipses):
            ax.plot(*outline.T, **line(k))
        component_keys(ax, self.weights)
        label = f"{percent(self.level)} of true values"
        label = f"about {label},\nover all covariates" if self.is_averaged else label
        key(ax, label, color=ink(), ms=9, marker="o", mfc="none")
        # Only a component with no outline gets a mark: on any other it would hide the rows.
        if (points := ~np.ptp(self.ellipses, axis=1).any(axis=1)).any():
            ax.plot(*self.means[points].T, "+", color=ink(), mew=0.8, label="no true spread")
        if 1 < len(self.weights) <= MOST_KEYS:
            self._number(ax)
        if errors := list(self.error_ellipses):
            outlines = LineCollection(errors, colors=GREY, lw=0.5, alpha=0.7, zorder=0.5)
            ax.add_collection(outlines, autolim=False)
            label = f"1σ errors of {len(errors)} rows"
            key(ax, label, color=GREY, mew=0.5, ms=6, marker="o", mfc="none")
        if (no_x != no_y).any():
            tick = partial(ax.plot, color=GREY, ms=12, mew=0.6)
            tick(x[no_y], 0 * x[no_y], "|", transform=ax.get_xaxis_transform())
            tick(0 * y[no_x], y[no_x], "_", transform=ax.get_yaxis_transform())
            tick([], [], "|", label="one value missing")
        set_ranges(ax, self.values, self.ranges)
        return self.names

    def _number(self, ax: Axes) -> None:
        """Write each component's number beside its ellipse, as far as can be from the others."""
        outlines = (self.ellipses - self.ranges[:, 0]) / np.ptp(self.ranges, axis=1)
        leader = dict(arrowstyle="-", color=ink(), lw=0.5, shrinkA=4, shrinkB=0, patchA=None)
        taken = np.empty((0, 2))
        for k, outline in enumerate(outlines):
            dx, dy = np.gradient(outline, axis=0).T
            angles = np.arctan2(-dx, dy)
            outward = np.c_[np.cos(angles), np.sin(angles)]
            places = outline + 0.07 * outward
            others = np.r_[np.delete(outlines, k, axis=0).reshape(-1, 2), taken]
            # The distance to the nearest other mark, or edge of the axes.
            room = np.fmin.reduce(np.c_[cdist(places, others), places, 1 - places], axis=1)
            if room[best := room.argmax()] > 0:
                taken = np.r_[taken, places[[best]]]
                ax.annotate(
                    str(k),
                    self.ellipses[k, best],
                    11 * outward[best],
                    textcoords="offset points",
                    ha="center",
                    va="center",
                    size="small",
                    path_effects=halo(ax),
                    arrowprops=leader,
                )


def _ellipses_of(
    rows: MeasuredRows, pair: Sequence[Feature], ranges: Array, level: float, max_errors: int
) -> EllipseDisplay:
    """The display of two features, not yet drawn."""
    mixture = rows.mixture
    x, y = pair
    values = np.column_stack([np.where(f.informative, f.values, np.nan) for f in pair])
    bars = np.stack([x.bars, y.bars], axis=-1)
    drawn = np.flatnonzero(x.informative & y.informative & bars.any(axis=(0, 2)))
    drawn = drawn[spread_out(len(drawn), max_errors)]
    columns = [x.column, y.column]
    errors = rows.in_memory[1].take(drawn, axis=0, mode="clip")
    unit = _outlines(errors[:, columns][..., columns] if errors.ndim == 3 else np.eye(2)[None])
    below, above = bars[:, drawn, None]
    means, matrices = true_moments(mixture, rows.given, columns)
    radii = _radius(level) * np.sqrt(variances_of(matrices))
    return EllipseDisplay(
        values=values,
        limits=np.c_[x.limits, y.limits],
        spans=np.c_[x.spans, y.spans],
        labels=rows.labels,
        error_ellipses=values[drawn, None] + unit * np.where(unit < 0, below, above),
        ellipses=means[:, None] + _outlines(matrices) * radii[:, None],
        means=means,
        ranges=ranges,
        weights=mixture.weights_,
        level=level,
        names=(x.name, y.name),
        is_averaged=rows.given is not None,
    )


def _axis_range(rows: MeasuredRows, feature: Feature, level: float) -> Array:
    """The ends (2,) of an axis that holds the bulk of the rows, and all but vast ellipses."""
    means, stds = means_and_stds(rows.mixture, rows.given, feature.column)
    ends = bulk(feature.values[feature.informative], means, stds)
    tips = means + np.outer([-1, 1], _radius(level) * stds)
    return with_margins(np.r_[ends, tips[abs(tips - ends.mean()) < 0.65 * np.ptp(ends)]])


def _radius(level: float) -> float:
    """The Mahalanobis distance within which a bivariate normal has this share."""
    return chi.ppf(level, 2)


def _outlines(matrices: Array) -> Array:
    """The ellipses (m, n_vertices, 2) of covariances (m, 2, 2), in their standard deviations.

    They are (cos t, cos(t - arccos ρ)), which holds for flat ellipses and in any units.
    """
    angles = np.linspace(0, 2 * np.pi, 97)
    product = np.sqrt(variances_of(matrices)).prod(axis=1)
    lags = np.arccos(np.clip(matrices[:, 0, 1] / np.where(product > 0, product, 1), -1, 1))
    return np.cos(angles[:, None] - lags[:, None, None] * [0, 1])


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
        rows = MeasuredRows(estimator, X, sample_error_var)
        mixture = rows.mixture
        shown = rows.features(range(mixture.n_features_in_) if features is None else features)
        if len(shown) > _MOST_FEATURES:
            raise ValueError(
                f"A corner plot takes 2 to {_MOST_FEATURES} features, got {len(shown)}. Choose "
                "them with features."
            )
        given = {} if ranges is None else _read_ranges(mixture, ranges)
        spans = np.array([given.get(f.column, _axis_range(rows, f, level)) for f in shown])
        pairs = {
            (row, column): _ellipses_of(
                rows, [shown[column], shown[row]], spans[[column, row]], level, max_errors
            )
            for column, row in combinations(range(len(shown)), 2)
        }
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
