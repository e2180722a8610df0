"""What tracks and regressions share: rows along a covariate, with a curve for each component."""

from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from .._typing import Array
from ._display import AxisLabels, PointsDisplay
from ._marks import colour, component_keys, key, line, percent, spread_out

# A band is interpolated between this many intervals, which bounds its cost.
_POINTS_OF_A_BAND = 30


def sweep(x: Array, covariates: Array, on_axis: Any, means: Any) -> tuple[Array, Array, Array]:
    """A grid along x (n,), the covariates on it (n_grid, p), and those (n, p) that rows move to.

    The covariates that are flagged as ``on_axis`` are x, and the others are held at their means. If
    it is None, x determines them all: the grid is then that of the rows, and no row moves.
    """
    if on_axis is None:
        grid, firsts = np.unique(x, return_index=True)
        return grid, covariates[firsts], covariates
    grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
    return grid, np.where(on_axis, grid[:, None], means), np.where(on_axis, covariates, means)


def confidence_band(
    model: Any, predict: Callable[[Any, Array], Array], grid: Array, design: Array, level: float
) -> Array:
    """The Wald intervals (2, K, n_grid) of curves; NaN for one that has no standard errors.

    ``predict`` takes a model and covariates (..., p) to the heights (..., K) of its curves.
    """
    curves = predict(model, design).T
    reach = np.full((2, *curves.shape), np.nan)
    if not hasattr(model, "standard_errors_") or np.isnan(design).any():
        return reach
    some = spread_out(len(grid), _POINTS_OF_A_BAND if design.size else 1)

    def interval(k: int, row: Array) -> Any:
        return model.interval(lambda varied: predict(varied, row)[k], level=level)

    for k in range(len(curves)):
        estimates, _, *ends = np.transpose([interval(k, row) for row in design[some]])
        if np.isfinite(ends).all():
            reach[:, k] = [np.interp(grid, grid[some], side - estimates) for side in ends]
    return curves + reach


class CurvesDisplay(PointsDisplay):
    """A display of the rows' y against their x, with a curve and a band for each component."""

    x: Array
    y: Array
    bars: Array
    grid: Array
    names: AxisLabels
    band: Array | None = None
    level: float = 0.95

    def _draw_curves(self, ax: Axes, curves: Array, name: str = "fit") -> None:
        """Draw the curves (K, n_grid), fix the vertical axis, and add the bands.

        The legend calls a single curve by this name.
        """
        for k, curve in enumerate(curves):
            ax.plot(self.grid, curve, **line(k, 1.6))
        if len(curves) > 1:
            component_keys(ax, self.weights)
        else:
            key(ax, name, **line(0, 1.6))
        ax.set_ylim(ax.get_ylim())  # or one wild band would flatten all else
        if self.band is not None and np.isfinite(self.band).any():
            for k, ends in enumerate(self.band.reshape(2, *curves.shape).swapaxes(0, 1)):
                label = None if k else f"{percent(self.level)} band"
                ax.fill_between(self.grid, *ends, color=colour(k), alpha=0.25, lw=0, label=label)
