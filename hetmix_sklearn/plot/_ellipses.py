"""`EllipseDisplay`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.patheffects import withStroke

from .._estimators.inspection import covariance_matrices
from .._estimators.settings import check_integer, check_level
from .._input.features import read_feature
from .._typing import Array
from ._display import (
    GREY,
    Display,
    bulk,
    colour,
    component_keys,
    ink,
    key,
    scatter_by_component,
    spread_out,
)
from ._inputs import read_measured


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
        mixture = rows.mixture
        if mixture.n_features_in_ < 2:
            raise ValueError("estimator has one feature, and no ellipses. Use DensityDisplay.")
        chosen = dict(read_feature(mixture, f, "features") for f in np.array(features, object).flat)
        if len(chosen) != 2:
            raise ValueError(f"features must be two different features, got {features!r}.")
        (i, j), (x_name, y_name) = chosen, chosen.values()
        values = np.where(
            np.c_[rows.informative(i), rows.informative(j)], rows.values[:, [i, j]], np.nan
        )
        variances = rows.variances[:, [i, j]]
        covariance = rows.error_var[:, i, j] if rows.error_var.ndim == 3 else 0
        drawn = np.flatnonzero(~np.isnan(values).any(axis=1) & variances.any(axis=1))
        drawn = drawn[spread_out(len(drawn), max_errors)]
        # The squared Mahalanobis radius of a bivariate normal is χ² with two degrees of freedom.
        matrices = -2 * np.log1p(-level) * covariance_matrices(mixture, mixture.covariances_)
        means = mixture.means_[:, [i, j]]
        return cls(
            values=values,
            limits=rows.limit[:, [i, j]],
            labels=rows.labels(),
            error_ellipses=_outlines(
                values[drawn], variances[drawn], np.broadcast_to(covariance, len(values))[drawn]
            ),
            ellipses=_outlines(means, matrices[:, [i, j], [i, j]], matrices[:, i, j]),
            means=means,
            weights=mixture.weights_,
            level=level,
            names=(x_name, y_name),
        ).plot(ax)

    def _draw(self, ax: Axes) -> tuple[str, str]:
        (x, y), (no_x, no_y) = self.values.T, np.isnan(self.values.T)
        scatter_by_component(ax, x, y, self.labels, *self.limits.T)
        halo = [withStroke(linewidth=3.2, foreground=ax.get_facecolor())]
        for k, (outline, mean) in enumerate(zip(self.ellipses, self.means, strict=True)):
            ax.plot(*outline.T, color=colour(k), lw=1.6, path_effects=halo)
            ax.plot(*mean, "P", color=colour(k), mec=ink(), mew=0.7, ms=7, zorder=3)
        component_keys(ax, self.weights, marker="P", mec=ink(), mew=0.7)
        key(ax, f"{100 * self.level:g}% of the true values", color=ink())
        if len(self.error_ellipses):
            errors = LineCollection(list(self.error_ellipses), colors=GREY, lw=0.6, alpha=0.8)
            errors.set_zorder(0.5)
            ax.add_collection(errors, autolim=False)
            label = f"1σ errors of {len(self.error_ellipses)} rows"
            key(ax, label, color=GREY, marker="o", mfc="none", ms=9, ls="")
        if (no_x != no_y).any():
            only_x, only_y = x[no_y & ~no_x], y[no_x & ~no_y]
            tick: dict[str, Any] = {"color": GREY, "ls": "", "ms": 12, "mew": 0.6}
            ax.plot(only_x, 0 * only_x, marker="|", transform=ax.get_xaxis_transform(), **tick)
            ax.plot(0 * only_y, only_y, marker="_", transform=ax.get_yaxis_transform(), **tick)
            key(ax, "rows with one of the two", marker="|", **tick)
        outside = np.zeros(len(x), dtype=bool)
        for limits, values, means in zip(("xlim", "ylim"), (x, y), self.means.T, strict=True):
            low, high = bulk(values, means)
            if (beyond := (values < low) | (values > high)).any():
                ax.set(**{limits: (low, high)})
                outside |= beyond
        if outside.any():
            key(ax, f"rows outside the axes: {outside.sum()}", ls="")
        return self.names


def _outlines(centres: Array, variances: Array, covariances: Array) -> Array:
    """The curves (m, n_vertices, 2) at Mahalanobis distance 1 from centres (m, 2).

    They are (σ_x cos t, σ_y cos(t - arccos ρ)), which holds for flat ellipses and in any units.
    """
    stds, angles = np.sqrt(variances), np.linspace(0, 2 * np.pi, 97)
    product = stds.prod(axis=1)
    lags = np.arccos(np.clip(covariances / np.where(product > 0, product, 1), -1, 1))
    return centres[:, None] + stds[:, None] * np.cos(angles[:, None] - lags[:, None, None] * [0, 1])
