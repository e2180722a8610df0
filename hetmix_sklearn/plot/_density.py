"""The density of one feature: of its true and its measured values, with its uncertainty."""

from dataclasses import astuple, replace
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .. import HeteroscedasticGaussianMixture
from .._data.labels import read_feature
from .._engine.core.block import take_runs
from .._estimator.inspection import bootstrap_band, louis_band
from .._estimator.settings import check_level
from .._models.gaussian.described import (
    background_ends,
    has_covariates,
    histogram_values,
    simulated_values,
)
from .._models.gaussian.univariate import Distribution
from .._typing import Array
from ._display import AxisLabels, Display
from ._inputs import MeasuredRows, fitted_mixture, means_and_stds, row_weights
from ._marks import GREY, component_keys, ink, key, line, percent
from ._scales import bulk

# A curve averages over at most this many errors or sets of covariates, which bounds its cost.
_MOST_DISTINCT_ROWS = 1000


def broadened_density(true: Distribution, grid: Array, errors: Array, weights: Array) -> Array:
    """The density (n_grid,) of measured values: the average over the rows' errors (n,)."""
    total = np.zeros(len(grid))
    for group in np.array_split(np.argsort(errors), min(len(errors), _MOST_DISTINCT_ROWS)):
        variances = true.variances + np.average(errors[group] ** 2, weights=weights[group])
        measured = replace(true, variances=variances)
        if true.cuts is not None:
            # A background's edges cut the true value, with which a measured one correlates less.
            measured = replace(measured, cuts=true.cuts.copy())
            measured.cuts[:, -1] *= np.sqrt(true.variances / np.where(variances, variances, 1))
        total += weights[group].sum() * measured.pdf(grid)
    return total / weights.sum()


# A peak this many times higher than the data leaves the axes, or it would flatten all else.
_TALLEST = 4


class DensityDisplay(Display):
    """The deconvolved density of one feature, and the broadened one that the data should match.

    A component with no variance is a point mass. It is drawn as a vertical line, and is left out of
    ``components`` or ``band``. A component whose rows never showed the feature is NaN, and is not
    drawn. The density of the true values is then unknown, and has no curve either.

    With covariates, all curves are averages over those of the rows. A component with no variance
    about its track is then a point mass for each row, and those are drawn as ticks.

    Attributes
    ----------
    grid : ndarray of shape (n_grid,)
    components : ndarray of shape (K, n_grid)
        Each component's density times its weight. Their sum is the density of the true values.
    background : ndarray of shape (n_grid,)
        That of the background, which adds to the sum; 0 without one.
    weights : ndarray of shape (K,)
    point_masses : dict
        The position of each component that has no variance; an array if it has a track.
    band : ndarray of shape (2, n_grid), or None
        A pointwise interval for the sum: bootstrap percentiles if the fit has replicates, else the
        delta method on the Louis covariance. None if a standard error that it needs is missing.
    band_label : str
    broadened : ndarray of shape (n_grid,), or None
        The density of the measured values, given the errors of these rows. With limits, a law or a
        selection it is simulated, and is that of the values which are seen. None without X, and
        where logarithms have limits with errors.
    histogram : tuple of ndarrays of shapes (n_bins,) and (n_bins + 1,), or None
        The density of the rows in each bin, and the edges. A count, or a value between two limits,
        has a random place within its step. Under ``log``, a value v with the error σ lies at
        ln σ + asinh(v / 2σ), which is ln v unless it is faint.
    name : str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    grid: Array
    components: Array
    background: Array
    weights: Array
    point_masses: dict[int, Any]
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
            A model with covariates needs X.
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
        rows = None if X is None else MeasuredRows(estimator, X, sample_error_var)
        return cls(**vars(density_of(mixture, rows, feature, sample_weight, level, bins))).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        grid = self.grid
        unknown = np.isnan(self.components).any(axis=1)
        density = self.components[~unknown].sum(axis=0) + self.background
        top = density.max() if self.band is None else min(self.band.max(), 2 * density.max())
        if self.histogram is not None:
            heights, edges = self.histogram
            ax.stairs(heights, edges, fill=True, color=GREY, alpha=0.22, label="measured values")
            ax.stairs(heights, edges, color=GREY, lw=0.8, zorder=2)
            if (broadened := self.broadened) is None:
                broadened = 0 * grid
                key(ax, "no fit with the errors: log has limits")
            else:
                ax.plot(grid, broadened, "--", color=ink(), lw=1.6, label="fit, with the errors")
            height = max(heights.max(), broadened.max() / _TALLEST)
            top = np.clip(top, height, _TALLEST * height)
            margin = 0.1 * np.ptp(edges)
            # A few rows can lie closer together than their errors, and would cut the curve short.
            high = grid[broadened > 0.1 * broadened.max()]
            ax.set_xlim(high.min(initial=edges[0] - margin), high.max(initial=edges[-1] + margin))
        if density.any() and not unknown.any():
            label = "fit, true values" + "\n(no band: no standard errors)" * (self.band is None)
            ax.plot(grid, density, color=ink(), lw=1.6, label=label)
            if self.band is not None:
                ax.fill_between(
                    grid, *self.band, color="steelblue", alpha=0.45, lw=0, label=self.band_label
                )
        if self.background.any():
            ax.plot(grid, self.background, color=GREY, lw=0.7, label="background")
        several = len(self.weights) > 1 or self.background.any()
        upright = ax.get_xaxis_transform()
        for k, curve in enumerate(self.components):
            x: Any = self.point_masses.get(k)
            if np.ndim(x):
                ax.plot(x, 0 * x + 0.02, "^", transform=upright, color=line(k)["color"], ms=3)
            elif x is not None:
                ax.plot([x, x], [0, 0.95], transform=upright, **line(k))
                ax.plot(x, 0.95, "^", transform=upright, color=ink(), ms=5)
            elif several:
                ax.plot(grid, curve, **line(k))
        if several or unknown.any():
            notes = list(np.where(unknown, ": never measured", ""))
            component_keys(ax, self.weights, rows=False, notes=notes)
        if self.point_masses:
            key(ax, "a point mass", color=ink(), marker="^", ms=5)
        ax.set_ylim(0, 1.08 * top or 1)
        return self.name, "density"


def density_of(
    mixture: Any,
    rows: MeasuredRows | None,
    feature: int | str,
    sample_weight: Any,
    level: float,
    bins: Any,
    span: Any = None,
) -> DensityDisplay:
    """The display, not yet drawn. The histogram covers ``span``, or else the bulk of the rows."""
    column, name = read_feature(mixture, feature)
    given = None
    if rows is not None:
        measured = rows.feature(column)
        name = measured.name
        weights = row_weights(mixture, sample_weight, rows.observations) * measured.observed
        given = None if rows.given is None else rows.given[_typical(weights)]
    elif has_covariates(mixture):
        raise ValueError(
            "The populations depend on covariates, so their density needs rows: pass X."
        )
    marginal = mixture.marginal(column, given=given)
    k = len(mixture.weights_)
    means, stds = means_and_stds(mixture, given, column)
    # A component that never showed the feature has a mean of NaN, and no share in its histogram.
    known = ~np.isnan(marginal.means)
    if not known.any():
        raise ValueError(f"No training row showed feature {name!r}, so it has no density to draw.")
    broadened = None
    histogram = None
    if rows is None:
        grid = _grid(means, stds, 0, background_ends(mixture, column))
    else:
        used = weights > 0
        (values,) = histogram_values(measured.data, 0)
        shown = used & measured.informative & ~np.isnan(values)
        if not shown.any():
            raise ValueError(
                f"X has no measured value of feature {name!r} for a histogram: "
                "its rows are limits, or have no weight. DensityDisplay can be drawn without X."
            )
        values = values[shown]
        errors = measured.errors[used]
        bins = round(3 * np.cbrt(len(values))) if bins is None else bins
        span = bulk(values, means, stds) if span is None else span
        counts, edges = np.histogram(values, bins, tuple(span), weights=weights[shown])
        histogram = counts / np.diff(edges) / weights.sum(), edges
        typical = np.quantile(errors, 0.5, weights=weights[used], method="inverted_cdf")
        grid = _grid(means, stds, typical, edges)
        has_fields = rows.observations.incomplete.given or measured.data.dof is not None
        if not has_fields and given is None:
            shares = marginal.weights * known
            true = replace(
                marginal, weights=shares / shares.sum(), means=np.nan_to_num(marginal.means)
            )
            broadened = broadened_density(true, grid, errors, weights[used])
        elif found := simulated_values(mixture, rows.X, rows.sample_error_var, weights, column):
            drawn, labels = found
            broadened = _simulated_density(drawn[np.r_[known[:k], True][labels]], grid)

    def terms(own: slice) -> Distribution:
        return Distribution(*take_runs(astuple(marginal), own))

    def density(model: Any) -> Array:
        return model.marginal(column, given=given).pdf(grid)

    # The terms are the components for each row in turn, and then those of any background.
    n_terms = k if given is None else k * len(given)
    components = [terms(slice(j, n_terms, k)) for j in range(k)]
    has_replicates = len(getattr(mixture, "bootstrap_labels_", ())) > 1
    band_of = bootstrap_band if has_replicates else louis_band
    band = band_of(mixture, density, level) if known.all() else None
    return DensityDisplay(
        grid=grid,
        components=np.array([each.pdf(grid) for each in components]),
        background=terms(slice(n_terms, None)).pdf(grid),
        weights=mixture.weights_,
        point_masses={
            j: np.unique(each.means).squeeze()[()]
            for j, each in enumerate(components)
            if known[j] and not each.variances.any()
        },
        band=None if band is None else band.clip(0),
        band_label=f"{percent(level)} band ({'bootstrap' if has_replicates else 'Louis'})",
        broadened=broadened,
        histogram=histogram,
        name=name,
    )


def _typical(weights: Array) -> Array:
    """The numbers of some rows that stand for all, each as often as its weight says."""
    used = weights[weights > 0]
    m = _MOST_DISTINCT_ROWS if np.ptp(used) else min(len(used), _MOST_DISTINCT_ROWS)
    return np.searchsorted(weights.cumsum(), (np.arange(m) + 0.5) / m * weights.sum())


def _simulated_density(drawn: Array, grid: Array) -> Array:
    """The slope of the values' distribution function, in narrower steps where there are more."""
    seen = np.sort(drawn[(grid[0] <= drawn) & (drawn <= grid[-1])])
    shares = np.linspace(0, 1, round(np.cbrt(len(drawn))))
    even = seen[0] + np.ptp(seen) * shares
    edges = np.unique(np.sort(np.r_[even, np.quantile(seen, shares)]).reshape(-1, 2).mean(axis=1))
    return np.interp(grid, edges, np.gradient(seen.searchsorted(edges) / len(drawn), edges), 0, 0)


def _grid(means: Array, stds: Array, error: Any, edges: Array) -> Array:
    """Points that span the edges and the fit, and resolve each component however narrow."""
    widths = np.array([stds, np.hypot(stds, error)])
    near = means + np.linspace(-4, 4, 81)[:, None, None] * widths
    near = near[~np.isnan(near)]
    span = np.r_[near, edges]
    return np.union1d(np.linspace(span.min(), span.max(), 400), near)
