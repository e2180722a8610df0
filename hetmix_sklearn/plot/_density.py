"""`DensityDisplay`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .. import HeteroscedasticGaussianMixture
from .._estimators.inspection import background_of, simulated_values
from .._estimators.settings import check_level
from .._input.features import read_feature
from .._typing import Array
from ._display import Display
from ._inputs import MeasuredPoints, fitted_mixture, read_measured, row_weights
from ._marginal import Marginal, bootstrap_band, broadened_density, flat_density, louis_band
from ._marks import GREY, component_keys, ink, key, line
from ._scales import bulk

# A peak this many times higher than the data leaves the axes, or it would flatten all else.
_TALLEST = 4
_N_DRAWN = 400_000
_N_STEPS = 100


@dataclass(repr=False, eq=False, kw_only=True)
class DensityDisplay(Display):
    """The deconvolved density of one feature, and the broadened one that the data should match.

    A component with no variance is a point mass. It is drawn as a vertical line, and is left out of
    ``components`` or ``band``.

    Attributes
    ----------
    grid : ndarray of shape (n_grid,)
    components : ndarray of shape (K, n_grid)
        Each component's density times its weight. Their sum is the density of the true values.
    background : ndarray of shape (n_grid,)
        That of the background, which adds to the sum; 0 without one.
    weights : ndarray of shape (K,)
    point_masses : dict
        The position of each component that has no variance.
    band : ndarray of shape (2, n_grid), or None
        A pointwise interval for the sum: bootstrap percentiles if the fit has replicates, else the
        delta method on the Louis covariance. None if a standard error that it needs is missing.
    band_label : str
    broadened : ndarray of shape (n_grid,), or None
        The density of the measured values, given the errors of these rows. With limits or a
        selection it is simulated, and is that of the values which are seen.
    histogram : tuple of ndarrays of shapes (n_bins,) and (n_bins + 1,), or None
        The density of the rows in each bin, and the edges.
    name : str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    grid: Array
    components: Array
    background: Array
    weights: Array
    point_masses: dict[int, float]
    band: Array | None
    band_label: str
    broadened: Array | None
    histogram: tuple[Array, Array] | None
    name: str

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any = None,
        *,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        feature: int | str = 0,
        level: float = 0.95,
        bins: Any = None,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the marginal density of one feature.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements, default=None
            Rows that lack the feature are left out. Without X, only the true density is drawn.
        sample_error_var : float or array-like, default=None
        sample_weight : array-like of shape (n,), default=None
        feature : int or str, default=0
        level : float, default=0.95
            Of the band.
        bins : int or array-like, default=None
            The number of bins or their edges. If None, 3 ∛n bins. Unless edges are given, far
            tails get no bins, and the axes end near the last one.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : DensityDisplay
        """
        check_level(level)
        mixture = fitted_mixture(estimator, None, HeteroscedasticGaussianMixture)[0]
        column = read_feature(mixture, feature)[0]
        rows = None if X is None else read_measured(estimator, X, sample_error_var)
        return cls(**vars(density_of(mixture, rows, column, sample_weight, level, bins))).plot(ax)

    def _draw(self, ax: Axes) -> tuple[str, str]:
        grid = self.grid
        density = self.components.sum(axis=0) + self.background
        top = density.max() if self.band is None else min(self.band.max(), 2 * density.max())
        if self.histogram is not None and self.broadened is not None:
            ax.stairs(*self.histogram, fill=True, color=GREY, alpha=0.22, label="measured values")
            ax.stairs(*self.histogram, color=GREY, lw=0.8, zorder=2)
            ax.plot(grid, self.broadened, "--", color=ink(), lw=1.6, label="fit, with the errors")
            height = max(self.histogram[0].max(), self.broadened.max() / _TALLEST)
            top = np.clip(top, height, _TALLEST * height)
            edges = self.histogram[1]
            ends = edges[[0, -1]] + np.ptp(edges) * np.array([-0.1, 0.1])
            # A few rows can lie closer together than their errors, and would cut the curve short.
            high = grid[self.broadened > 0.1 * self.broadened.max()]
            ax.set_xlim(high.min(initial=ends[0]), high.max(initial=ends[1]))
        if density.any():
            label = "fit, true values" + "\n(no band: no standard errors)" * (self.band is None)
            ax.plot(grid, density, color=ink(), lw=1.6, label=label)
            if self.band is not None:
                ax.fill_between(
                    grid, *self.band, color="steelblue", alpha=0.45, lw=0, label=self.band_label
                )
        if self.background.any():
            ax.plot(grid, self.background, color=GREY, lw=0.7, label="background")
        several = len(self.weights) > 1 or self.background.any()
        for k, curve in enumerate(self.components):
            if k in self.point_masses:
                x = [self.point_masses[k]] * 2
                upright = ax.get_xaxis_transform()
                ax.plot(x, [0, 0.95], transform=upright, **line(k))
                ax.plot(x[0], 0.95, "^", transform=upright, color=ink(), ms=5)
            elif several:
                ax.plot(grid, curve, **line(k))
        if several:
            component_keys(ax, self.weights, rows=False)
        if self.point_masses:
            key(ax, "a point mass", color=ink(), marker="^", ms=5, ls="")
        ax.set_ylim(0, 1.08 * top or 1)
        return self.name, "density"


def density_of(
    mixture: Any,
    rows: MeasuredPoints | None,
    column: int,
    sample_weight: Any,
    level: float,
    bins: Any,
    span: Any = None,
) -> DensityDisplay:
    """The display, not yet drawn. The histogram covers ``span``, or else the bulk of the rows."""
    marginal = Marginal.of(mixture, column)
    broadened = None
    histogram = None
    if rows is None:
        background = background_of(mixture)
        grid = _grid(marginal, 0, np.empty(0) if background is None else background.box[:, column])
    else:
        values = rows.values[:, column]
        variances = rows.variances[:, column]
        weights = row_weights(mixture, sample_weight, rows.observations)
        used = rows.observed(column) & (weights > 0)
        shown = used & rows.informative(column) & (rows.limit[:, column] == 0)
        if not shown.any():
            raise ValueError(
                f"X has no measured value of feature {rows.feature(column)[1]!r} for a histogram: "
                "its rows are limits, or have no weight. DensityDisplay can be drawn without X."
            )
        bins = round(3 * np.cbrt(shown.sum())) if bins is None else bins
        span = tuple(
            bulk(values[shown], marginal.means, np.sqrt(marginal.variances))
            if span is None
            else span
        )
        counts, edges = np.histogram(values[shown], bins, span, weights=weights[shown])
        histogram = counts / np.diff(edges) / weights[used].sum(), edges
        typical = np.quantile(variances[used], 0.5, weights=weights[used], method="inverted_cdf")
        grid = _grid(marginal, float(typical), edges)
        if rows.observations.incomplete.given:
            drawn = simulated_values(
                mixture, rows.X, rows.sample_error_var, weights * used, column, _N_DRAWN
            )
            broadened = _simulated_density(drawn, grid)
        else:
            broadened = broadened_density(mixture, column, grid, variances[used], weights[used])

    band = None
    source = "Louis"
    if len(getattr(mixture, "bootstrap_labels_", ())) > 1:
        band = bootstrap_band(mixture, column, grid, level)
        source = "bootstrap"
    elif hasattr(mixture, "parameter_covariance_"):
        band = louis_band(mixture, column, grid, level)
    points = np.flatnonzero(marginal.variances == 0).tolist()
    return DensityDisplay(
        grid=grid,
        components=marginal.densities(grid),
        background=mixture.background_weight_ * flat_density(mixture, column, grid),
        weights=marginal.weights,
        point_masses={k: float(marginal.means[k]) for k in points},
        band=band,
        band_label=f"{100 * level:g}% band ({source})",
        broadened=broadened,
        histogram=histogram,
        name=read_feature(mixture, column)[1],
    )


def _simulated_density(drawn: Array, grid: Array) -> Array:
    """A histogram of the values that are not NaN, with narrower bins where there are more."""
    seen = drawn[~np.isnan(drawn)]
    even = np.linspace(seen.min(), seen.max(), _N_STEPS // 2)
    by_count = np.quantile(seen, np.linspace(0, 1, _N_STEPS // 2))
    edges = np.unique(np.sort(np.r_[even, by_count]).reshape(-1, 2).mean(axis=1))
    heights = np.histogram(seen, edges)[0] / np.diff(edges) / len(drawn)
    inside = (edges[0] <= grid) & (grid <= edges[-1])
    return inside * np.interp(grid, edges[:-1] + np.diff(edges) / 2, heights)


def _grid(marginal: Marginal, error_var: float, edges: Array) -> Array:
    """Points that span the data and the fit, and resolve each component however narrow."""
    steps = np.linspace(-4, 4, 81)
    true, measured = (
        marginal.means[:, None] + np.sqrt(marginal.variances + added)[:, None] * steps
        for added in (0, error_var)
    )
    span = np.r_[measured.ravel(), edges]
    return np.unique(
        np.r_[np.linspace(span.min(), span.max(), 400), true.ravel(), measured.ravel()]
    )
