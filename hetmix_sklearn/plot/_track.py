"""`TrackDisplay`."""

from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from scipy.special import ndtri

from .._estimator.settings import check_integer, check_level
from .._models.gaussian.described import covariates_of, shown_means, true_stds
from .._typing import Array
from ._curves import CurvesDisplay, confidence_band, sweep
from ._display import AxisLabels
from ._inputs import MeasuredRows, name_of, per_row
from ._marks import error_bars, ink, key, line, percent, scatter_by_component
from ._scales import bulk, set_ranges, with_margins


class TrackDisplay(CurvesDisplay):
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

    tracks: Array
    stds: Array
    max_errors: int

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
        rows = MeasuredRows(estimator, X, sample_error_var)
        mixture = rows.mixture
        if rows.given is None:
            raise ValueError("estimator has no covariates, and so no tracks. Use DensityDisplay.")
        if against is not None and covariate is not None:
            raise ValueError("Pass either covariate or against, not both.")
        measured = rows.feature(feature)
        column = measured.column
        centres, centred, of_means, of_spreads = covariates_of(mixture, rows.given, column)
        followed = [*of_means, *of_spreads]
        if against is None:
            name = _read_covariate(covariate, list(centres), followed)
            x = centred[name]
            origin: Any = centres[name]
            on_axis = np.isin(followed, name)
            name += " (other covariates at their means)" * (not on_axis.all())
        else:
            name = name_of(against, "x")
            x = per_row(against, "against", rows.observations)
            origin = 0
            on_axis = None
        # The first p terms are those that the means follow. All are centred.
        p = len(of_means)
        terms = np.reshape([*of_means.values(), *of_spreads.values()], (-1, len(x))).T
        grid, design, moved = sweep(x, terms, on_axis, 0)
        no_coef = np.empty((*mixture.means_.shape, 0))

        def track(model: Any, terms: Array) -> Array:
            coef = getattr(model, "mean_coef_", no_coef)[:, column]
            return model.means_[:, column] + terms[..., :p] @ coef.T

        moves = track(mixture, moved) - track(mixture, terms)
        y = measured.values + moves[np.arange(len(x)), rows.labels] * (rows.labels >= 0)
        stretch = np.exp(design[:, p:] @ getattr(mixture, "spread_coef_", no_coef)[:, column].T)
        # This is NaN for a component that never showed the feature, and so has no track.
        blank = 0 * shown_means(mixture)[:, [column]]
        shown = measured.informative
        return cls(
            x=origin + x[shown],
            y=y[shown],
            bars=measured.bars[:, shown],
            grid=origin + grid,
            tracks=track(mixture, design).T + blank,
            stds=(true_stds(mixture, column) * stretch).T,
            band=confidence_band(mixture, track, grid, design[:, :p], level) + blank,
            level=level,
            max_errors=max_errors,
            names=(name, measured.name),
            **rows.marks(measured, shown),
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        x = self.x
        y = self.y
        scatter_by_component(ax, x, y, self.labels, y_limit=self.limits, y_span=self.spans)
        error_bars(ax, x, y, self.bars, self.max_errors)
        # The rows set the limits, for a track can run wild where its component has none.
        heights = bulk(np.r_[y, ax.dataLim.intervaly], np.median(self.tracks, axis=1))
        self._draw_curves(ax, self.tracks)
        for k, width in enumerate(ndtri((1 + self.level) / 2) * self.stds):
            ax.plot(self.grid, (self.tracks[k] + [-width, width]).T, **line(k, 0.6))
        key(ax, f"{percent(self.level)} of true values", "-", color=ink(), lw=0.6)
        set_ranges(ax, np.c_[x, y], [with_margins(x), with_margins(heights)])
        return self.names


def _read_covariate(covariate: Any, names: list[str], followed: list[str]) -> str:
    """The name of the covariate on the axis; by default the first that the feature follows."""
    if covariate is None:
        return [*followed, *names][0]
    if covariate not in [*names, *range(-len(names), len(names))]:
        raise ValueError(f"covariate must be one of {names}, or its number; got {covariate!r}.")
    return covariate if covariate in names else names[covariate]
