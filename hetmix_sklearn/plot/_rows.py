"""Each measured value against its error, or against its denoised value."""

from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .._estimator.settings import check_integer
from .._typing import Array
from ._display import AxisLabels, PointsDisplay
from ._inputs import MeasuredRows
from ._marks import component_keys, error_bars, ink, scatter_by_component
from ._scales import beyond, bulk, set_ranges, with_margins

# A component with a smaller share of the rows is taken for outliers.
_TINY = 0.03


class _ValuesDisplay(PointsDisplay):
    """A display with the measured values of one feature on its horizontal axis."""

    values: Array
    name: str

    def _scatter(self, ax: Axes, heights: Array) -> None:
        """Draw the rows, on axes that hold their `bulk` and all but tiny components."""
        labels = self.labels
        scatter_by_component(ax, self.values, heights, labels, self.limits, x_span=self.spans)
        component_keys(ax, self.weights, curves=False)
        large = [k for k in np.unique(labels) if np.mean(labels == k) >= _TINY]
        points = np.c_[self.values, heights]
        ranges = [
            with_margins(bulk(axis, [np.median(axis[labels == k]) for k in large]))
            for axis in points.T
        ]
        if beyond(points, ranges).any():
            set_ranges(ax, points, ranges)


class ErrorDisplay(_ValuesDisplay):
    """Each value against its error, as in Figure 2 of Thamerus (1996).

    The model takes a row's error to say nothing about its true value. A trend here contradicts
    that, and often goes away on a log scale. Counts have no such error, and are refused.

    Attributes
    ----------
    values, errors : ndarrays of shape (n_observed,)
        The errors are standard deviations as stated: linear under ``log``, and the mean of two.
    limits : ndarray of shape (n_observed,)
        1 for an upper limit, -1 for a lower one, and else 0.
    spans : ndarray of shape (n_observed,)
        For a row between two limits, which is drawn in the middle, half their distance; else 0.
    labels : ndarray of shape (n_observed,)
        The most probable component of each row.
    weights : ndarray of shape (K,)
    name : str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    errors: Array

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample_error_var: Any = None,
        feature: int | str = 0,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the rows that have one feature.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
        sample_error_var : float or array-like, default=None
        feature : int or str, default=0
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : ErrorDisplay
        """
        rows = MeasuredRows(estimator, X, sample_error_var, as_true=False)
        measured = rows.feature(feature)
        if measured.is_count.any():
            raise ValueError(
                "ErrorDisplay cannot draw counts, whose errors follow from their values. Use "
                "FitCheckDisplay."
            )
        shown = measured.observed
        return cls(
            values=measured.values[shown],
            errors=measured.stated[shown],
            name=measured.name,
            **rows.marks(measured, shown),
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        self._scatter(ax, self.errors)
        ax.set_ylim(bottom=0)
        return self.name, "stated error (standard deviation)"


class DenoiseDisplay(_ValuesDisplay):
    """Denoised against measured values. Imprecise rows move furthest from the diagonal.

    Far tails are left outside the axes, and the legend counts their rows.

    Attributes
    ----------
    values : ndarray of shape (n_shown,)
        Without those that are missing, or have an error over ten times the scatter of the data.
    denoised, stds : ndarrays of shape (n_shown,)
        The posterior means and standard deviations of the true values.
    limits : ndarray of shape (n_shown,)
        1 for an upper limit, -1 for a lower one, and else 0.
    spans : ndarray of shape (n_shown,)
        For a row between two limits, which is drawn in the middle, half their distance; else 0.
    labels : ndarray of shape (n_shown,)
        The most probable component of each row.
    weights : ndarray of shape (K,)
    max_errors : int
    name : str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    denoised: Array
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
        max_errors: int = 150,
        ax: Axes | None = None,
    ) -> Self:
        """Draw one feature, denoised with the help of all.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
        sample_error_var : float or array-like, default=None
        feature : int or str, default=0
        max_errors : int, default=150
            The most rows, evenly spaced in X, that get a bar.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : DenoiseDisplay
        """
        check_integer("max_errors", max_errors, 0)
        rows = MeasuredRows(estimator, X, sample_error_var)
        measured = rows.feature(feature)
        shown = measured.informative
        column = measured.column
        means, covariances = rows.mixture.denoise(
            rows.X, sample_error_var=sample_error_var, return_cov=True
        )
        return cls(
            values=measured.values[shown],
            denoised=means[shown, column],
            stds=np.sqrt(covariances[shown, column, column].clip(0)),
            max_errors=max_errors,
            name=measured.name,
            **rows.marks(measured, shown),
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        self._scatter(ax, self.denoised)
        ends = [self.values.min(), self.values.max()]
        ax.plot(ends, ends, "--", color=ink(), lw=0.8, label="unchanged")
        error_bars(ax, self.values, self.denoised, self.stds, self.max_errors)
        return f"{self.name}, measured", f"{self.name}, denoised"
