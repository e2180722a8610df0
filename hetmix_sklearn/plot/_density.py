"""The density of one feature: of its true and its measured values, with its uncertainty."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri
from scipy.stats import norm

from .. import HeteroscedasticGaussianMixture
from .._data.labels import read_feature
from .._estimator.inspection import with_derived
from .._estimator.settings import check_level
from .._models.gaussian.estimator import background_ends, simulated_values, true_stds
from .._models.gaussian.univariate import Distribution
from .._typing import Array, Arrays
from ._display import AxisLabels, Display
from ._inputs import MeasuredPoints, fitted_mixture, read_measured, row_weights
from ._marks import GREY, component_keys, ink, key, line, percent
from ._scales import bulk

# Rows are pooled by their errors into at most this many groups, which bounds the cost of a curve.
_MOST_DISTINCT_ERRORS = 500


def normal_densities(means: Array, stds: Array, grid: Array) -> Array:
    """The densities (K, n_grid) of K normal distributions. A point mass has none, and gives 0."""
    return norm.pdf(grid, means[:, None], np.where(stds > 0, stds, np.inf)[:, None])


def broadened_density(true: Distribution, grid: Array, errors: Array, weights: Array) -> Array:
    """The density (n_grid,) of measured values: the average over the rows' errors (n,)."""
    total = np.zeros(len(grid))
    for group in np.array_split(np.argsort(errors), min(len(errors), _MOST_DISTINCT_ERRORS)):
        variances = true.variances + np.average(errors[group] ** 2, weights=weights[group])
        measured = replace(true, variances=variances)
        if true.cuts is not None:
            # A background's edges cut the true value, with which a measured one correlates less.
            measured = replace(measured, cuts=true.cuts.copy())
            measured.cuts[:, -1] *= np.sqrt(true.variances / np.where(variances, variances, 1))
        total += weights[group].sum() * measured.pdf(grid)
    return total / weights.sum()


def bootstrap_band(samples: Arrays, column: int, grid: Array, flat: Array, level: float) -> Array:
    """Pointwise percentiles (2, n_grid) of the replicates' densities.

    ``flat`` is the density of the background, without its weight.
    """
    fields = samples["weights"], samples["means"][..., column], samples["stds"][..., column] ** 2
    curves = [Distribution(*replicate).pdf(grid) for replicate in zip(*fields, strict=True)]
    background = np.outer(samples.get("background_weight", 0), flat)
    return np.quantile(curves + background, [0.5 - level / 2, 0.5 + level / 2], axis=0)


def louis_band(mixture: Any, column: int, grid: Array, flat: Array, level: float) -> Array | None:
    """f ± z sqrt(g' C g), (2, n_grid), for the gradient g of f and the parameters' covariance C.

    None if f depends on a parameter that has no standard error.
    """
    means = mixture.means_[:, column]
    stds = true_stds(mixture, column)
    unweighted = normal_densities(means, stds, grid)
    densities = mixture.weights_[:, None] * unweighted
    # An infinite variance in place of 0 zeroes the derivatives of a point mass.
    variances = np.where(stds > 0, stds**2, np.inf)[:, None]
    slope = (grid - means[:, None]) / variances
    steps = _unit_steps(mixture)
    gradient = (
        steps["weights"] @ (unweighted - flat)
        + steps["means"][..., column] @ (densities * slope)
        + steps["stds"][..., column] ** 2 @ (densities * (slope**2 - 1 / variances) / 2)
    )
    matters = gradient.any(axis=1)
    gradient = gradient[matters].T
    covariance = mixture.parameter_covariance_[matters][:, matters]
    if np.isnan(covariance).any():
        return None
    reach = ndtri((1 + level) / 2) * np.sqrt(np.vecdot(gradient, gradient @ covariance).clip(0))
    density = densities.sum(axis=0) + mixture.background_weight_ * flat
    return np.maximum([density - reach, density + reach], 0)


def _unit_steps(mixture: Any) -> Arrays:
    """The change (P, ...) of each estimate with each of the P ``parameter_names_``."""
    names = mixture.parameter_names_
    errors = mixture.standard_errors_
    steps = {key: np.zeros((len(names), *np.shape(errors[key]))) for key in errors}
    for row, name in enumerate(names):
        key, _, position = name.removesuffix("]").partition("[")
        if position:
            steps[key][row, *map(int, position.split(","))] = 1
    if mixture.shared_means:
        steps["means"][:] = steps["means"][:, :1]
    # The one weight that is neither fixed nor a parameter is what the others leave.
    last = (errors["weights"] != 0) & ~steps["weights"].any(axis=0)
    steps["weights"] -= np.outer(steps["weights"].sum(axis=1), last)
    return with_derived(mixture, steps)


# A peak this many times higher than the data leaves the axes, or it would flatten all else.
_TALLEST = 4
# The edges of the bins of a simulated density. More would be jagged; fewer would blunt its peaks.
_N_EDGES = 50


class DensityDisplay(Display):
    """The deconvolved density of one feature, and the broadened one that the data should match.

    A component with no variance is a point mass. It is drawn as a vertical line, and is left out of
    ``components`` or ``band``. A component whose rows never showed the feature is NaN, and is not
    drawn. The density of the true values is then unknown, and has no curve either.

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
        rows = None if X is None else read_measured(estimator, X, sample_error_var)
        return cls(**vars(density_of(mixture, rows, feature, sample_weight, level, bins))).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        grid = self.grid
        unknown = np.isnan(self.components).any(axis=1)
        density = self.components[~unknown].sum(axis=0) + self.background
        top = density.max() if self.band is None else min(self.band.max(), 2 * density.max())
        if self.histogram is not None and self.broadened is not None:
            heights, edges = self.histogram
            ax.stairs(heights, edges, fill=True, color=GREY, alpha=0.22, label="measured values")
            ax.stairs(heights, edges, color=GREY, lw=0.8, zorder=2)
            ax.plot(grid, self.broadened, "--", color=ink(), lw=1.6, label="fit, with the errors")
            height = max(heights.max(), self.broadened.max() / _TALLEST)
            top = np.clip(top, height, _TALLEST * height)
            margin = 0.1 * np.ptp(edges)
            # A few rows can lie closer together than their errors, and would cut the curve short.
            high = grid[self.broadened > 0.1 * self.broadened.max()]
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
            if (x := self.point_masses.get(k)) is not None:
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
    rows: MeasuredPoints | None,
    feature: int | str,
    sample_weight: Any,
    level: float,
    bins: Any,
    span: Any = None,
) -> DensityDisplay:
    """The display, not yet drawn. The histogram covers ``span``, or else the bulk of the rows."""
    column, name = read_feature(mixture, feature)
    marginal = mixture.marginal(column)
    n_components = len(mixture.weights_)
    means = marginal.means[:n_components]
    stds = true_stds(mixture, column)
    # A component that never showed the feature has a mean of NaN, and no share in its histogram.
    known = ~np.isnan(marginal.means)
    if not known.any():
        raise ValueError(f"No training row showed feature {name!r}, so it has no density to draw.")
    true = replace(marginal, weights=marginal.weights * known, means=np.nan_to_num(marginal.means))
    broadened = None
    histogram = None
    if rows is None:
        grid = _grid(means, stds, 0, background_ends(mixture, column))
    else:
        measured = rows.feature(column)
        weights = row_weights(mixture, sample_weight, rows.observations) * measured.observed
        used = weights > 0
        shown = used & measured.informative & (measured.limits == 0)
        if not shown.any():
            raise ValueError(
                f"X has no measured value of feature {name!r} for a histogram: "
                "its rows are limits, or have no weight. DensityDisplay can be drawn without X."
            )
        values = measured.values[shown]
        errors = measured.errors[used]
        bins = round(3 * np.cbrt(len(values))) if bins is None else bins
        span = bulk(values, means, stds) if span is None else span
        counts, edges = np.histogram(values, bins, tuple(span), weights=weights[shown])
        histogram = counts / np.diff(edges) / weights.sum(), edges
        typical = np.quantile(errors, 0.5, weights=weights[used], method="inverted_cdf")
        grid = _grid(means, stds, typical, edges)
        if rows.observations.incomplete.given:
            drawn, labels = simulated_values(
                mixture, rows.X, rows.sample_error_var, weights, column
            )
            broadened = _simulated_density(drawn[known[labels]], grid)
        else:
            broadened = broadened_density(true, grid, errors, weights[used]) / true.weights.sum()

    is_background = np.arange(len(known)) >= n_components
    background = replace(true, weights=true.weights * is_background).pdf(grid)
    flat = background / (mixture.background_weight_ or 1)
    band = None
    has_replicates = len(getattr(mixture, "bootstrap_labels_", ())) > 1
    if known.all() and has_replicates:
        band = bootstrap_band(mixture.bootstrap_samples_, column, grid, flat, level)
    elif known.all() and hasattr(mixture, "parameter_covariance_"):
        band = louis_band(mixture, column, grid, flat, level)
    points = np.flatnonzero((stds == 0) & ~np.isnan(means)).tolist()
    return DensityDisplay(
        grid=grid,
        components=mixture.weights_[:, None] * normal_densities(means, stds, grid),
        background=background,
        weights=mixture.weights_,
        point_masses={k: float(means[k]) for k in points},
        band=band,
        band_label=f"{percent(level)} band ({'bootstrap' if has_replicates else 'Louis'})",
        broadened=broadened,
        histogram=histogram,
        name=name,
    )


def _simulated_density(drawn: Array, grid: Array) -> Array:
    """A histogram of the values that are not NaN, with narrower bins where there are more."""
    seen = drawn[~np.isnan(drawn)]
    even = np.linspace(seen.min(), seen.max(), _N_EDGES)
    by_count = np.quantile(seen, np.linspace(0, 1, _N_EDGES))
    edges = np.unique(np.sort(np.r_[even, by_count]).reshape(-1, 2).mean(axis=1))
    heights = np.histogram(seen, edges)[0] / np.diff(edges) / len(drawn)
    inside = (edges[0] <= grid) & (grid <= edges[-1])
    return inside * np.interp(grid, edges[:-1] + np.diff(edges) / 2, heights)


def _grid(means: Array, stds: Array, error: Any, edges: Array) -> Array:
    """Points that span the edges and the fit, and resolve each component however narrow."""
    widths = np.array([stds, np.hypot(stds, error)])
    near = means + np.linspace(-4, 4, 81)[:, None, None] * widths
    near = near[~np.isnan(near)]
    span = np.r_[near, edges]
    return np.union1d(np.linspace(span.min(), span.max(), 400), near)
