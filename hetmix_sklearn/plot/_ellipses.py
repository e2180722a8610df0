"""`EllipseDisplay`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke
from scipy.spatial.distance import cdist

from .._estimators.inspection import covariance_matrices
from .._estimators.settings import check_integer, check_level
from .._typing import Array
from ._display import Display
from ._inputs import MeasuredPoints, read_features, read_measured
from ._marks import GREY, component_keys, ink, key, line, scatter_by_component, spread_out
from ._scales import beyond, count_outside

# Numbers on more ellipses than this would hide them.
_MOST_NUMBERED = 12


@dataclass(repr=False, eq=False, kw_only=True)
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
    names: tuple[str, str]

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
        columns = read_features(rows.mixture, features)
        if len(columns) != 2:
            raise ValueError(f"features must be two, got {features!r}. CornerDisplay takes more.")
        i, j = columns
        return cls(**vars(ellipses_of(rows, rows.labels(), i, j, level, max_errors))).plot(ax)

    def _draw(self, ax: Axes) -> tuple[str, str]:
        x, y = self.values.T
        no_x, no_y = np.isnan(self.values.T)
        ax.set(xlim=self.ranges[0], ylim=self.ranges[1])
        scatter_by_component(ax, x, y, self.labels, *self.limits.T)
        for k, outline in enumerate(self.ellipses):
            ax.plot(*outline.T, **line(k))
        component_keys(ax, self.weights)
        ring: dict[str, Any] = {"marker": "o", "mfc": "none", "ls": ""}
        key(ax, f"{100 * self.level:g}% of true values", color=ink(), ms=9, **ring)
        # Only a component with no outline gets a mark: on any other it would hide the rows.
        if (points := ~np.ptp(self.ellipses, axis=1).any(axis=1)).any():
            ax.plot(*self.means[points].T, "+", color=ink(), mew=0.8, label="no true spread")
        if 1 < len(self.weights) <= _MOST_NUMBERED:
            self._number(ax)
        if len(self.error_ellipses):
            errors = LineCollection(list(self.error_ellipses), colors=GREY, lw=0.5, alpha=0.7)
            errors.set_zorder(0.5)
            ax.add_collection(errors, autolim=False)
            label = f"1σ errors of {len(self.error_ellipses)} rows"
            key(ax, label, color=GREY, mew=0.5, ms=6, **ring)
        if (no_x != no_y).any():
            only_x = x[no_y & ~no_x]
            only_y = y[no_x & ~no_y]
            tick: dict[str, Any] = {"color": GREY, "ls": "", "ms": 12, "mew": 0.6}
            ax.plot(only_x, 0 * only_x, marker="|", transform=ax.get_xaxis_transform(), **tick)
            ax.plot(0 * only_y, only_y, marker="_", transform=ax.get_yaxis_transform(), **tick)
            key(ax, "one value missing", marker="|", **tick)
        count_outside(ax, beyond(self.values, self.ranges))
        return self.names

    def _number(self, ax: Axes) -> None:
        """Write each component's number beside its ellipse, as far as can be from the others."""
        low = self.ranges[:, 0]
        extent = np.ptp(self.ranges, axis=1)
        outlines = (self.ellipses - low) / extent
        halo = [withStroke(linewidth=2, foreground=ax.get_facecolor())]
        leader = {
            "arrowstyle": "-",
            "color": ink(),
            "lw": 0.5,
            "shrinkA": 4,
            "shrinkB": 0,
            "patchA": None,
        }
        taken = np.empty((0, 2))
        for k, outline in enumerate(outlines):
            along = np.gradient(outline, axis=0)
            angles = np.arctan2(-along[:, 0], along[:, 1])
            outward = np.c_[np.cos(angles), np.sin(angles)]
            places = outline + 0.07 * outward
            others = np.r_[np.delete(outlines, k, axis=0).reshape(-1, 2), taken]
            room = np.minimum(
                cdist(places, others).min(axis=1), (0.5 - abs(places - 0.5)).min(axis=1)
            )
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
                    path_effects=halo,
                    arrowprops=leader,
                )


def ellipses_of(
    rows: MeasuredPoints, labels: Array, i: int, j: int, level: float, max_errors: int
) -> EllipseDisplay:
    """The display of the columns i and j, not yet drawn."""
    mixture = rows.mixture
    informative = np.c_[rows.informative(i), rows.informative(j)]
    values = np.where(informative, rows.values[:, [i, j]], np.nan)
    variances = rows.variances[:, [i, j]]
    covariance = rows.error_var[:, i, j] if rows.error_var.ndim == 3 else 0
    drawn = np.flatnonzero(~np.isnan(values).any(axis=1) & variances.any(axis=1))
    drawn = drawn[spread_out(len(drawn), max_errors)]
    # The squared Mahalanobis radius of a bivariate normal is χ² with two degrees of freedom.
    matrices = -2 * np.log1p(-level) * covariance_matrices(mixture, mixture.covariances_)
    means = mixture.means_[:, [i, j]]
    return EllipseDisplay(
        values=values,
        limits=rows.limit[:, [i, j]],
        labels=labels,
        error_ellipses=_outlines(
            values[drawn], variances[drawn], np.broadcast_to(covariance, len(values))[drawn]
        ),
        ellipses=_outlines(means, matrices[:, [i, j], [i, j]], matrices[:, i, j]),
        means=means,
        ranges=np.array([rows.axis_range(i, level), rows.axis_range(j, level)]),
        weights=mixture.weights_,
        level=level,
        names=(rows.feature(i)[1], rows.feature(j)[1]),
    )


def _outlines(centres: Array, variances: Array, covariances: Array) -> Array:
    """The curves (m, n_vertices, 2) at Mahalanobis distance 1 from centres (m, 2).

    They are (σ_x cos t, σ_y cos(t - arccos ρ)), which holds for flat ellipses and in any units.
    """
    stds = np.sqrt(variances)
    angles = np.linspace(0, 2 * np.pi, 97)
    product = stds.prod(axis=1)
    lags = np.arccos(np.clip(covariances / np.where(product > 0, product, 1), -1, 1))
    return centres[:, None] + stds[:, None] * np.cos(angles[:, None] - lags[:, None, None] * [0, 1])
