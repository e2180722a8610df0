"""`RegressionDisplay`."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .. import RegressionMixture
from .._estimators.inspection import describe, family_of
from .._estimators.settings import check_integer
from .._input.features import read_feature
from .._typing import Array, Arrays
from ._display import (
    GREY,
    Display,
    colour,
    component_keys,
    ink,
    key,
    scatter_by_component,
    spread_out,
)
from ._inputs import fitted_mixture, per_row, read_responses


@dataclass(repr=False, eq=False, kw_only=True)
class RegressionDisplay(Display):
    """Each component's mean curve among its bootstrap replicates, as in Grün and Leisch (2004).

    Responses are shown per trial, and with their offset taken out. A binomial offset cannot be
    taken out of a count, so those curves are drawn at the mean offset.

    Attributes
    ----------
    x, y : ndarrays of shape (n,)
    errors : ndarray of shape (n,)
        The known standard deviations of y, or 0.
    limits : ndarray of shape (n,)
        1 for an upper limit, -1 for a lower one, and else 0.
    labels : ndarray of shape (n,)
        The most probable component of each row.
    grid : ndarray of shape (n_grid,)
    curves : ndarray of shape (K, n_grid)
    replicates : ndarray of shape (n_drawn, K, n_grid)
    weights : ndarray of shape (K,)
    names : tuple of two str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    x: Array
    y: Array
    errors: Array
    limits: Array
    labels: Array
    grid: Array
    curves: Array
    replicates: Array
    weights: Array
    names: tuple[str, str]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        feature: int | str = 0,
        against: Any = None,
        max_replicates: int = 100,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the rows and the curves along one feature.

        Parameters
        ----------
        estimator : RegressionMixture, or a Pipeline that ends in one
        X : array-like of shape (n, p), or None
            A model of intercepts alone needs ``against``.
        y : array-like of shape (n,), or Measurements
        offset, trials, groups, sample_error_var : default=None
            As for ``fit``.
        feature : int or str, default=0
            The feature that varies. The others are held at their means.
        against : array-like of shape (n,), default=None
            In place of ``feature``, a quantity that determines all the features, such as the x of
            a polynomial or the day of a trial. The curves then join the means of the rows.
        max_replicates : int, default=100
            The most bootstrap replicates that are drawn, if the fit has any.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : RegressionDisplay
        """
        check_integer("max_replicates", max_replicates, 0)
        mixture, X = fitted_mixture(estimator, X, RegressionMixture)
        family = family_of(mixture)
        keywords = dict(offset=offset, trials=trials, groups=groups)
        given = read_responses(mixture, X, y, **keywords, sample_error_var=sample_error_var)
        features = np.asarray(given.X.values, dtype=float)
        if against is None and X is None:
            raise ValueError("X is None, so there is no feature to draw along. Pass against.")
        if against is None:
            column, x_name = read_feature(mixture, feature)
            x = features[:, column]
            grid = np.linspace(x.min(), x.max(), 200)
            design = np.tile(features.mean(axis=0), (len(grid), 1))
            design[:, column] = grid
            x_name += " (other features at their means)" * (features.shape[1] > 1)
        else:
            x, x_name = per_row(against, "against", given.X, np.nan), _name_of(against, "x")
            grid, first = np.unique(x, return_index=True)
            design = features[first]

        shown = family.shown(given.rows, _name_of(y, "y"), with_offset=offset is not None)

        def means(arrays: Arrays) -> Array:
            linear = arrays["intercept"][..., None] + arrays["coef"] @ design.T + shown.offset
            return family.mean(linear, given.rows._replace(trials=1))

        curves = means(describe(mixture).estimates)
        replicates = np.empty((0, *curves.shape))
        if samples := getattr(mixture, "bootstrap_samples_", None):
            drawn = spread_out(len(samples["coef"]), max_replicates)
            replicates = means({name: values[drawn] for name, values in samples.items()})
        return cls(
            x=x,
            y=shown.y,
            errors=np.sqrt(given.rows.error_var),
            limits=given.rows.limit,
            labels=given.memberships.argmax(axis=1),
            grid=grid,
            curves=curves,
            replicates=replicates,
            weights=mixture.weights_,
            names=(x_name, shown.label),
        ).plot(ax)

    def _draw(self, ax: Axes) -> tuple[str, str]:
        scatter_by_component(ax, self.x, self.y, self.labels, y_limit=self.limits)
        for k, curve in enumerate(self.curves):
            ax.plot(self.grid, curve, color=colour(k), lw=2)
        component_keys(ax, self.weights, marker="o", ms=4)
        if self.errors.any():
            ax.errorbar(
                self.x, self.y, self.errors, fmt="none", c=GREY, lw=0.5, zorder=0.5, label="±1σ"
            )
        if len(self.replicates):
            # The data set the limits: one wild replicate would flatten everything else.
            ax.set_ylim(ax.get_ylim())
            for k, curves in enumerate(self.replicates.transpose(1, 2, 0)):
                ax.plot(self.grid, curves, color=colour(k), lw=0.6, alpha=0.2, zorder=0.8)
            key(ax, f"{len(self.replicates)} bootstrap replicates", color=ink(), lw=0.6, alpha=0.5)
        return self.names


def _name_of(series: Any, default: str) -> str:
    return str(getattr(series, "name", None) or default)
