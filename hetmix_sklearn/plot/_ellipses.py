"""`EllipseDisplay`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from scipy.spatial.distance import cdist
from scipy.stats import chi

from .._estimators.gaussian import covariance_matrices, true_stds
from .._estimators.settings import check_integer, check_level
from .._typing import Array
from ._display import AxisLabels, Display
from ._inputs import Feature, MeasuredPoints, read_features, read_measured
from ._marks import (
    GREY,
    component_keys,
    halo,
    ink,
    key,
    line,
    percent,
    scatter_by_component,
    spread_out,
)
from ._scales import beyond, bulk, count_outside, with_margins

# Numbers on more ellipses than this would hide them.
_MOST_NUMBERED = 12


class EllipseDisplay(Display):
    """Two features: the rows with their errors, and the components' ellipses.

    The ellipses describe the true values, so the measured ones scatter beyond them. A row that has
    only one of the two features is a tick on that feature's axis. Far tails are left outside the
    axes, and the legend counts their rows.

    Attributes
    ----------
    values : ndarray of shape (n, 2)
        NaN where a value is missing, or has an error over ten times the scatter of the data.
    limits : ndarray of shape (n, 2)
        1 for an upper limit, -1 for a lower one, and else 0.
    labels : ndarray of shape (n,)
        The most probable component of each row, given all its features.
    error_ellipses : ndarray of shape (n_drawn, n_vertices, 2)
        Outlines at one standard deviation.
    ellipses : ndarray of shape (K, n_vertices, 2)
        Outlines that hold ``level`` of each component.
    means : ndarray of shape (K, 2)
    ranges : ndarray of shape (2, 2)
        The ends of the two axes.
    weights : ndarray of shape (K,)
    level : float
    names : tuple of two str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    values: Array
    limits: Array
    labels: Array
    error_ellipses: Array
    ellipses: Array
    means: Array
    ranges: Array
    weights: Array
    level: float
    names: AxisLabels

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
        rows = read_measured(estimator, X, sample_error_var)
        pair = read_features(rows, features)
        if len(pair) != 2:
            raise ValueError(f"features must be two, got {features!r}. CornerDisplay takes more.")
        return cls(**vars(ellipses_of(rows, rows.labels(), pair, level, max_errors))).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        x, y = self.values.T
        no_x, no_y = np.isnan(self.values.T)
        ax.set(xlim=self.ranges[0], ylim=self.ranges[1])
        scatter_by_component(ax, x, y, self.labels, *self.limits.T)
        for k, outline in enumerate(self.ellipses):
            ax.plot(*outline.T, **line(k))
        component_keys(ax, self.weights)
        key(ax, f"{percent(self.level)} of true values", color=ink(), ms=9, marker="o", mfc="none")
        # Only a component with no outline gets a mark: on any other it would hide the rows.
        if (points := ~np.ptp(self.ellipses, axis=1).any(axis=1)).any():
            ax.plot(*self.means[points].T, "+", color=ink(), mew=0.8, label="no true spread")
        if 1 < len(self.weights) <= _MOST_NUMBERED:
            self._number(ax)
        if errors := list(self.error_ellipses):
            outlines = LineCollection(errors, colors=GREY, lw=0.5, alpha=0.7, zorder=0.5)
            ax.add_collection(outlines, autolim=False)
            label = f"1σ errors of {len(errors)} rows"
            key(ax, label, color=GREY, mew=0.5, ms=6, marker="o", mfc="none")
        if (no_x != no_y).any():
            only_x = x[no_y & ~no_x]
            only_y = y[no_x & ~no_y]
            tick = partial(ax.plot, color=GREY, ms=12, mew=0.6)
            tick(only_x, 0 * only_x, "|", transform=ax.get_xaxis_transform())
            tick(0 * only_y, only_y, "_", transform=ax.get_yaxis_transform())
            tick([], [], "|", label="one value missing")
        count_outside(ax, beyond(self.values, self.ranges))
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
            room = np.c_[cdist(places, others), places, 1 - places].min(axis=1)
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


def ellipses_of(
    rows: MeasuredPoints, labels: Array, pair: Sequence[Feature], level: float, max_errors: int
) -> EllipseDisplay:
    """The display of two features, not yet drawn."""
    mixture = rows.mixture
    x, y = pair
    values = np.column_stack([np.where(f.informative, f.values, np.nan) for f in pair])
    errors = np.c_[x.errors, y.errors]
    covariances = np.zeros(len(values))
    if rows.error_var.ndim == 3:
        covariances += rows.error_var[:, x.column, y.column]
    drawn = np.flatnonzero(x.informative & y.informative & errors.any(axis=1))
    drawn = drawn[spread_out(len(drawn), max_errors)]
    columns = [x.column, y.column]
    matrices = _radius(level) ** 2 * covariance_matrices(mixture)
    means = mixture.means_[:, columns]
    return EllipseDisplay(
        values=values,
        limits=rows.limits[:, columns],
        labels=labels,
        error_ellipses=_outlines(values[drawn], errors[drawn], covariances[drawn]),
        ellipses=_outlines(
            means, np.sqrt(matrices[:, columns, columns]), matrices[:, x.column, y.column]
        ),
        means=means,
        ranges=np.array([axis_range(mixture, feature, level) for feature in pair]),
        weights=mixture.weights_,
        level=level,
        names=(x.name, y.name),
    )


def axis_range(mixture: Any, feature: Feature, level: float) -> Array:
    """The ends (2,) of an axis that holds the bulk of the rows, and all but vast ellipses."""
    means = mixture.means_[:, feature.column]
    stds = true_stds(mixture, feature.column)
    ends = bulk(feature.values[feature.informative], means, stds)
    tips = means + np.outer([-1, 1], _radius(level) * stds)
    return with_margins(np.r_[ends, tips[abs(tips - ends.mean()) < 0.65 * np.ptp(ends)]])


def _radius(level: float) -> float:
    """The Mahalanobis distance within which a bivariate normal has this share."""
    return chi.ppf(level, 2)


def _outlines(centres: Array, stds: Array, covariances: Array) -> Array:
    """The curves (m, n_vertices, 2) at Mahalanobis distance 1 from centres (m, 2).

    They are (σ_x cos t, σ_y cos(t - arccos ρ)), which holds for flat ellipses and in any units.
    """
    angles = np.linspace(0, 2 * np.pi, 97)
    product = stds.prod(axis=1)
    lags = np.arccos(np.clip(covariances / np.where(product > 0, product, 1), -1, 1))
    return centres[:, None] + stds[:, None] * np.cos(angles[:, None] - lags[:, None, None] * [0, 1])
