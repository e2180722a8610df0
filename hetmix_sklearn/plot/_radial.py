"""`RadialDisplay`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from .. import MinimumAgeModel
from .._typing import Array
from ._display import AxisLabels, Display
from ._inputs import MeasuredRows, means_and_stds, read_position
from ._marks import GREY, component_keys, ink, key, line, scatter_by_component
from ._scales import Scale, bulk, set_ranges, with_margins

# The slope of the steepest ray on the page, which keeps the arc well short of a half circle.
_STEEPEST = 0.8
# The greatest half-width of the band of ±2, as a share of the largest precision.
_WIDEST_BAND = 0.3
# On a vertical axis that spans more than this, the labels of -2 and 2 would touch.
_TALLEST = 60


class RadialDisplay(Display):
    """Galbraith's radial plot, for comparing values whose errors differ.

    A value z with the error σ is the point (1 / σ, (z - centre) / σ). Precise rows lie to the
    right, every row has the same error bar, and the ray from the origin through a row meets the arc
    at its value. If all rows share the true value ``centre``, about 95% lie in the band of ±2.
    Each estimate of a place, such as a component's mean or a minimum age, has a ray. With
    covariates, that is a component's mean over the covariates of all the rows.

    Under an error law, σ is half of the row's 2σ interval on the side that faces ``centre``. So a
    row lies in the band exactly if that interval holds ``centre``.

    Attributes
    ----------
    precisions, standardised : ndarrays of shape (n_shown,)
        The two coordinates of each row that has the feature, and an error above 0.
    limits : ndarray of shape (n_shown,)
        1 for an upper limit, -1 for a lower one, and else 0.
    labels : ndarray of shape (n_shown,)
        The most probable component of each row.
    n_exact : int
        The rows whose error is 0. They have no place, and the legend counts them.
    centre : float
    means : ndarray of shape (n_rays,)
        The value of each ray.
    weights : ndarray of shape (K,), or None for a model without components
    ray_names : list of str
        What the legend calls the rays of a model without components.
    span : ndarray of shape (2,)
        The values at the ends of the arc, on the scale of the fit.
    scale : named tuple
        The ``name``, ``transform`` and ``given_ticks`` of the arc.
    is_averaged : bool
        Whether the rays are over the covariates of the rows.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    precisions: Array
    standardised: Array
    limits: Array
    labels: Array
    n_exact: int
    centre: float
    means: Array
    weights: Array | None
    ray_names: list[str]
    span: Array
    scale: Scale
    is_averaged: bool = False

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample_error_var: Any = None,
        feature: int | str = 0,
        centre: float | None = None,
        transform: Callable[[Array], Any] | None = None,
        ticks: Any = None,
        name: str | None = None,
        ax: Axes | None = None,
    ) -> Self:
        """Draw one feature of the rows, and the fitted places among them.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, MinimumAgeModel, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
            Errors are multiplied by the fit's ``error_scale_``.
        sample_error_var : float or array-like, default=None
        feature : int or str, default=0
        centre : float, default=None
            The value of the horizontal ray, on the scale of the fit. If None, the mean of the
            rays, weighted like their components.
        transform : callable, default=None
            Applied to the numbers on the arc and in the legend. With ``np.exp``, a fit to the
            logarithms of ages reads in years.
        ticks : array-like, default=None
            Where the arc is labelled, on the scale of the fit, such as ``np.log([10, 30, 100])``.
            It then spans these.
        name : str, default=None
            The title of the arc. If None, from the names of the feature and the transform.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : RadialDisplay
        """
        rows = MeasuredRows(estimator, X, sample_error_var, MinimumAgeModel)
        model = rows.mixture
        measured = rows.feature(feature)
        scale = Scale.of(measured.name, name, transform, ticks)
        if not (shown := measured.errors > 0).any():
            raise ValueError(
                f"X has no error above 0 for feature {measured.name!r}, and a radial plot divides "
                "by the errors. Use DensityDisplay."
            )
        weights = getattr(model, "weights_", None)
        if weights is None:
            ray_names = ["minimum"] if model.mean_ == model.minimum_ else ["minimum", "mean"]
            means = np.array([getattr(model, f"{ray}_") for ray in ray_names])
        else:
            means, _ = means_and_stds(model, rows.given, measured.column)
            ray_names = ["mean"]
        if centre is None:
            centre = np.ma.average(np.ma.masked_invalid(means), weights=weights)
        centre = read_position(centre, "centre")
        _, low, high = measured.interval(2)
        facing = abs(np.where(measured.values > centre, low, high) - measured.values) / 2
        errors = np.where(measured.is_limit, measured.errors, facing)[shown]
        # The arc reaches across the band, however close together the values are.
        band = centre + errors.min() * np.array([-2, 2])
        return cls(
            precisions=1 / errors,
            standardised=(measured.values[shown] - centre) / errors,
            limits=measured.limits[shown],
            labels=rows.labels[shown],
            n_exact=int((measured.errors == 0).sum()),
            centre=centre,
            means=means,
            weights=weights,
            ray_names=ray_names,
            span=scale.span(np.r_[bulk(measured.values[measured.informative], means), band]),
            scale=scale,
            is_averaged=rows.given is not None,
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        x = self.precisions
        y = self.standardised
        end_slopes = self.span - self.centre
        # With y multiplied by this, the arc is a circle about the origin.
        stretch = min(_STEEPEST / abs(end_slopes).max(), _WIDEST_BAND * x.max() / 2)
        on_scale = np.clip(y, *np.outer(end_slopes, x))
        radius = 1.06 * np.hypot(x, stretch * on_scale).max()

        def on_arc(values: Array) -> Array:
            """The points (m, 2) at which the rays of values (m,) meet the arc."""
            slopes = values - self.centre
            across = radius / np.hypot(1, stretch * slopes)
            return np.c_[across, slopes * across]

        arc = on_arc(np.linspace(self.span[0], self.span[1], 200))
        scatter_by_component(ax, x, y, self.labels, y_limit=self.limits)
        for k, end in enumerate(on_arc(self.means)):
            ax.plot(*np.outer(end, [0, 1]), **line(k))
        written = np.nan_to_num(np.r_[self.centre, self.means], nan=self.centre)
        centre, *means = self.scale.short(written, self.span)
        if self.weights is None:
            for k, name in enumerate(self.ray_names):
                key(ax, f"{name}: {means[k]}", **line(k))
        else:
            notes = np.where(np.isnan(self.means), "never measured", means)
            component_keys(ax, self.weights, notes=[f": {note}" for note in notes])
        if self.is_averaged:
            key(ax, "rays: means over all covariates")
        edge = np.linspace(-2, 2, 21)
        reach = np.sqrt(radius**2 - (stretch * edge) ** 2)
        label = f"±2σ about {centre}"
        ax.fill_betweenx(edge, 0, reach, color=GREY, alpha=0.25, lw=0, zorder=0.5, label=label)

        low, high = with_margins(np.r_[arc[:, 1], -2, 2])
        tick_end = 1.015  # as a multiple of the radius
        set_ranges(ax, np.c_[x, y], [(0, tick_end * radius), (low, high)])
        positions, texts = self.scale.ticks(self.span, most=9)
        self._draw_arc(ax, arc, on_arc(positions)[..., None] * [1, tick_end], texts)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(which="both", top=False, right=False)
        ax.locator_params(nbins=5)
        if high - low < _TALLEST:
            ax.set_yticks([-2, 0, 2] if high - low < _TALLEST / 2 else [-2, 2])
            ax.spines["left"].set_bounds(-2, 2)
        if self.n_exact:
            key(ax, f"rows with no error: {self.n_exact}")
        return "precision, 1/σ", "standardised estimate"

    def _draw_arc(self, ax: Axes, arc: Array, ticks: Array, texts: list[str]) -> None:
        """Draw the arc (m, 2), its title, and its ticks (n, 2, 2), with their two ends last."""
        for points in arc.T, *ticks:
            ax.plot(*points, color=ink(), lw=0.8, clip_on=False)
        write = partial(ax.annotate, textcoords="offset points", va="center", annotation_clip=False)
        written = [write(text, end, (3, 0)) for text, end in zip(texts, ticks[..., 1], strict=True)]

        def right_of_all(renderer: Any) -> Bbox:
            return Bbox.union([ax.bbox, *(text.get_window_extent(renderer) for text in written)])

        write(self.scale.name, (1, 0.5), (4, 0), right_of_all, rotation=90)
