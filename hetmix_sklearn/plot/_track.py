"""`TrackDisplay`."""

from functools import partial
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from .._estimator.settings import check_integer, check_level
from .._models.gaussian.described import covariates_of, has_covariates, shown_means, true_stds
from .._typing import Array, Arrays
from ._display import AxisLabels, Display
from ._inputs import name_of, per_row, read_measured
from ._marks import (
    GREY,
    POINTS_OF_A_BAND,
    colour,
    component_keys,
    ink,
    key,
    line,
    percent,
    scatter_by_component,
    spread_out,
)
from ._scales import beyond, bulk, count_outside, with_margins


class TrackDisplay(Display):
    """One feature against a covariate: the rows, and each component's track and width.

    With several covariates, the curves hold where the others are at their means. Each row is moved
    there by the coefficients of its most probable component.

    Attributes
    ----------
    x, y : ndarrays of shape (n_shown,)
        Without the rows that lack the feature, or whose error is over ten times the scatter.
    limits : ndarray of shape (n_shown,)
        1 for an upper limit, -1 for a lower one, and else 0.
    spans : ndarray of shape (n_shown,)
        For a row between two limits, which is drawn in the middle, half their distance; else 0.
    bars : ndarray of shape (2, n_shown)
        How far the error bars reach below and above, by the rows' law.
    labels : ndarray of shape (n_shown,)
        The most probable component of each row.
    grid : ndarray of shape (n_grid,)
    tracks, stds : ndarrays of shape (K, n_grid)
        The mean and the standard deviation of each component's true values.
    band : ndarray of shape (2, K, n_grid)
        The Wald interval of each track. NaN for one that has no standard errors.
    weights : ndarray of shape (K,)
    level : float
    max_errors : int
    names : tuple of two str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    x: Array
    y: Array
    limits: Array
    spans: Array
    bars: Array
    labels: Array
    grid: Array
    tracks: Array
    stds: Array
    band: Array
    weights: Array
    level: float
    max_errors: int
    names: AxisLabels

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample_error_var: Any = None,
        feature: int | str = 0,
        covariate: int | str | None = None,
        against: Any = None,
        level: float = 0.95,
        max_errors: int = 40,
        ax: Axes | None = None,
    ) -> Self:
        """Draw one feature of a model with covariates.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : Measurements with the covariates, or an array-like of shape (n, d) for ``error_trend``
        sample_error_var : float or array-like, default=None
        feature : int or str, default=0
        covariate : int or str, default=None
            The one that varies; ``"log error"`` for ``error_trend``. If None, the first that the
            means follow, or else the spreads.
        against : array-like of shape (n,), default=None
            In place of ``covariate``, a quantity that determines all that the means and spreads
            follow, such as the x of a spline. The curves then join the values of the rows.
        level : float, default=0.95
            Of the band, and the share of a component's true values between its thin curves.
        max_errors : int, default=40
            The most rows, evenly spaced in X, that get a bar.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : TrackDisplay
        """
        check_level(level)
        check_integer("max_errors", max_errors, 0)
        rows = read_measured(estimator, X, sample_error_var)
        mixture = rows.mixture
        if not has_covariates(mixture):
            raise ValueError("estimator has no covariates, and so no tracks. Use DensityDisplay.")
        if against is not None and covariate is not None:
            raise ValueError("Pass either covariate or against, not both.")
        measured = rows.feature(feature)
        column = measured.column
        centres, everything, of_means, of_spreads = covariates_of(mixture, rows.given, column)
        labels = rows.labels()
        y = measured.values
        if against is None:
            name = _read_covariate(covariate, list(centres), [*of_means, *of_spreads])
            x = centres[name] + everything[name]
            grid = np.linspace(x.min(), x.max(), 200)
            along = {each: (grid - centres[name]) * (each == name) for each in centres}
            others = {each: values * (each != name) for each, values in of_means.items()}
            moves = _effect(mixture, "mean_coef_", column, others, len(y))
            y = y - moves[labels, np.arange(len(y))] * (labels >= 0)
            of_means, of_spreads = (
                {each: along[each] for each in own} for own in (of_means, of_spreads)
            )
            name += " (other covariates at their means)" * bool({*of_means, *of_spreads} - {name})
        else:
            name = name_of(against, "x")
            x = per_row(against, "against", rows.observations)
            grid, firsts = np.unique(x, return_index=True)
            of_means, of_spreads = (
                {each: own[each][firsts] for each in own} for own in (of_means, of_spreads)
            )
        tracks = _effect(mixture, "mean_coef_", column, of_means, len(grid))
        tracks += shown_means(mixture)[:, [column]]
        stretch = np.exp(_effect(mixture, "spread_coef_", column, of_spreads, len(grid)))
        shown = measured.informative
        return cls(
            x=x[shown],
            y=y[shown],
            limits=measured.limits[shown],
            spans=measured.spans[shown],
            bars=measured.bars[:, shown],
            labels=labels[shown],
            grid=grid,
            tracks=tracks,
            stds=true_stds(mixture, column)[:, None] * stretch,
            band=tracks + _reach(mixture, column, of_means, grid, level),
            weights=mixture.weights_,
            level=level,
            max_errors=max_errors,
            names=(name, measured.name),
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        scatter_by_component(
            ax, self.x, self.y, self.labels, y_limit=self.limits, y_span=self.spans
        )
        drawn = spread_out(len(self.x), self.max_errors)
        if (reach := self.bars[:, drawn]).any():
            ax.errorbar(self.x[drawn], self.y[drawn], reach, fmt="none", c=GREY, lw=0.5, zorder=0.5)
            key(ax, f"±1σ of {len(drawn)} rows", color=GREY, marker="|", mew=0.5, ms=8)
        widths = ndtri((1 + self.level) / 2) * self.stds
        for k, track in enumerate(self.tracks):
            ax.plot(self.grid, track, **line(k, 1.6))
            ax.plot(self.grid, np.c_[track - widths[k], track + widths[k]], **line(k, 0.6))
            ax.fill_between(self.grid, *self.band[:, k], color=colour(k), alpha=0.3, lw=0)
        component_keys(ax, self.weights)
        key(ax, f"{percent(self.level)} of true values", "-", color=ink(), lw=0.6)
        if np.isfinite(self.band).any():
            ax.fill([], [], color=GREY, alpha=0.4, lw=0, label=f"{percent(self.level)} band")
        # The rows set the limits, for a track can run wild where its component has none.
        heights = np.r_[self.y, self.y[drawn] - reach[0], self.y[drawn] + reach[1]]
        ranges = [with_margins(self.x), with_margins(bulk(heights, np.median(self.tracks, axis=1)))]
        ax.set(xlim=ranges[0], ylim=ranges[1])
        count_outside(ax, beyond(np.c_[self.x, self.y], np.array(ranges)))
        return self.names


def _read_covariate(covariate: Any, names: list[str], followed: list[str]) -> str:
    if covariate is None:
        return [*followed, *names][0]
    if covariate not in [*names, *range(-len(names), len(names))]:
        raise ValueError(f"covariate must be one of {names}, or its number; got {covariate!r}.")
    return covariate if covariate in names else names[covariate]


def _effect(mixture: Any, attribute: str, column: int, terms: Arrays, n: int) -> Array:
    """The sum (K, n) of the coefficients in an attribute times their centred terms."""
    if not terms:
        return np.zeros((len(mixture.weights_), n))
    return getattr(mixture, attribute)[:, column] @ np.array(list(terms.values()))


def _reach(mixture: Any, column: int, terms: Arrays, grid: Array, level: float) -> Array:
    """How far (2, K, n_grid) each track's interval reaches, interpolated between some points."""
    reach = np.full((2, len(mixture.weights_), len(grid)), np.nan)
    if not hasattr(mixture, "standard_errors_"):
        return reach
    some = spread_out(len(grid), POINTS_OF_A_BAND if terms else 1)

    def track(k: int, point: int, model: Any) -> float:
        at_point = {name: values[[point]] for name, values in terms.items()}
        return model.means_[k, column] + _effect(model, "mean_coef_", column, at_point, 1)[k, 0]

    for k in range(reach.shape[1]):
        found = [mixture.interval(partial(track, k, point), level=level) for point in some]
        estimates, _, *ends = np.transpose(found)
        if np.isfinite(ends).all():
            reach[:, k] = [np.interp(grid, grid[some], side - estimates) for side in ends]
    return reach
