"""`ErrorDisplay`."""

from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .._typing import Array
from ._display import AxisLabels, Display
from ._inputs import read_measured
from ._marks import component_keys, scatter_by_component
from ._scales import leave_out_tails


class ErrorDisplay(Display):
    """Each value against its error, as in Figure 2 of Thamerus (1996).

    The model takes a row's error to say nothing about its true value. A trend here contradicts
    that, and often goes away on a log scale.

    Attributes
    ----------
    values, errors : ndarrays of shape (n_observed,)
        The errors are standard deviations.
    limits : ndarray of shape (n_observed,)
        1 for an upper limit, -1 for a lower one, and else 0.
    labels : ndarray of shape (n_observed,)
        The most probable component of each row.
    weights : ndarray of shape (K,)
    name : str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    values: Array
    errors: Array
    limits: Array
    labels: Array
    weights: Array
    name: str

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
        rows = read_measured(estimator, X, sample_error_var, as_true=False)
        measured = rows.feature(feature)
        shown = measured.observed
        return cls(
            values=measured.values[shown],
            errors=measured.errors[shown],
            limits=measured.limits[shown],
            labels=rows.labels()[shown],
            weights=rows.mixture.weights_,
            name=measured.name,
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        scatter_by_component(ax, self.values, self.errors, self.labels, self.limits)
        component_keys(ax, self.weights, curves=False)
        leave_out_tails(ax, np.c_[self.values, self.errors], self.labels)
        ax.set_ylim(bottom=0)
        return self.name, "error (standard deviation)"
