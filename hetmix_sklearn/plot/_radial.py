"""`RadialDisplay`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from .._typing import Array
from ._display import Display
from ._inputs import read_measured, read_position
from ._marks import GREY, component_keys, ink, key, line, scatter_by_component
from ._scales import Scale, bulk, count_outside, with_margins

# In units of the arc's radius: the steepest ray's slope, and the most that ±2 may stand for.
_STEEPEST = 0.8
_WIDEST_BAND = 0.3
_TICK = 0.015
# On a vertical axis that spans more than this, the labels of -2 and 2 would touch.
_TALLEST = 60


@dataclass(repr=False, eq=False, kw_only=True)
class RadialDisplay(Display):
    """Galbraith's radial plot, for comparing values whose errors differ.

    A value z with the error σ is the point (1 / σ, (z - centre) / σ). Precise rows lie to the
    right, every row has the same error bar, and the ray from the origin through a row meets the arc
    at its value. If all rows share the true value ``centre``, about 95% lie in the band of ±2.
    Each component has a ray to its mean.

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
    means, weights : ndarrays of shape (K,)
    span : ndarray of shape (2,)
        The values at the ends of the arc, on the scale of the fit.
    scale : named tuple
        The ``name``, ``transform`` and ``given_ticks`` of the arc.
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
    weights: Array
    span: Array
    scale: Scale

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
        """Draw one feature of the rows, and the components' means.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
            Errors are multiplied by the fit's ``error_scale_``.
        sample_error_var : float or array-like, default=None
        feature : int or str, default=0
        centre : float, default=None
            The value of the horizontal ray, on the scale of the fit. If None, the mean of the
            components.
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
        rows = read_measured(estimator, X, sample_error_var)
        column, feature_name = rows.feature(feature)
        scale = Scale.of(feature_name, name, transform, ticks)
        observed = rows.observed(column)
        errors = np.sqrt(rows.variances[:, column])
        if not (shown := observed & (errors > 0)).any():
            raise ValueError(
                f"X has no error above 0 for feature {feature_name!r}, and a radial plot divides "
                "by the errors. Use DensityDisplay."
            )
        values = rows.values[:, column]
        means = rows.mixture.means_[:, column]
        if centre is None:
            centre = np.average(means, weights=rows.mixture.weights_)
        centre = read_position(centre, "centre")
        # The arc reaches across the band, however close together the values are.
        band = centre + 2 * errors[shown].min() * np.array([-1, 1])
        return cls(
            precisions=1 / errors[shown],
            standardised=(values[shown] - centre) / errors[shown],
            limits=rows.limit[shown, column],
            labels=rows.labels()[shown],
            n_exact=int(observed.sum() - shown.sum()),
            centre=centre,
            means=means,
            weights=rows.mixture.weights_,
            span=scale.span(np.r_[bulk(values[rows.informative(column)], means), band]),
            scale=scale,
        ).plot(ax)

    def _draw(self, ax: Axes) -> tuple[str, str]:
        x = self.precisions
        y = self.standardised
        # With y multiplied by this, the arc is a circle about the origin.
        stretch = min(_STEEPEST / abs(self.span - self.centre).max(), _WIDEST_BAND * x.max() / 2)
        on_scale = np.clip(y, *np.outer(self.span - self.centre, x))
        radius = 1.06 * np.hypot(x, stretch * on_scale).max()

        def on_arc(values: Any) -> Array:
            """The points (m, 2) at which the rays of values (m,) meet the arc."""
            slopes = np.asarray(values) - self.centre
            return (
                np.c_[np.ones(len(slopes)), slopes]
                * radius
                / np.hypot(1, stretch * slopes)[:, None]
            )

        arc = on_arc(np.linspace(self.span[0], self.span[1], 200))
        scatter_by_component(ax, x, y, self.labels, y_limit=self.limits)
        for k, end in enumerate(on_arc(self.means)):
            ax.plot([0, end[0]], [0, end[1]], **line(k))
        centre, *means = self.scale.short(np.r_[self.centre, self.means], self.span)
        component_keys(ax, self.weights, notes=[f": {mean}" for mean in means])
        edge = np.linspace(-2, 2, 21)
        reach = np.sqrt(radius**2 - (stretch * edge) ** 2)
        label = f"±2σ about {centre}"
        ax.fill_betweenx(edge, 0, reach, color=GREY, alpha=0.25, lw=0, zorder=0.5, label=label)

        low, high = with_margins(np.r_[arc[:, 1], -2, 2])
        ax.set(xlim=(0, (1 + _TICK) * radius), ylim=(low, high))
        self._draw_arc(ax, arc, on_arc)
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(which="both", top=False, right=False)
        ax.locator_params(nbins=5)
        if high - low < _TALLEST:
            ax.set_yticks([-2, 0, 2] if high - low < _TALLEST / 2 else [-2, 2])
            ax.spines["left"].set_bounds(-2, 2)
        count_outside(ax, (y < low) | (y > high) | (x > radius))
        if self.n_exact:
            key(ax, f"rows with no error: {self.n_exact}", ls="")
        return "precision, 1/σ", "standardised estimate"

    def _draw_arc(self, ax: Axes, arc: Array, on_arc: Callable[[Any], Array]) -> None:
        style: dict[str, Any] = {"color": ink(), "lw": 0.8, "clip_on": False}
        ax.plot(*arc.T, **style)
        positions, texts = self.scale.ticks(self.span, most=9)
        beside: dict[str, Any] = {"va": "center", "annotation_clip": False}
        written = []
        for point, text in zip(on_arc(positions), texts, strict=True):
            ax.plot(*np.outer(point, [1, 1 + _TICK]), **style)
            end = tuple((1 + _TICK) * point)
            written.append(ax.annotate(text, end, (3, 0), textcoords="offset points", **beside))

        def right_of_all(renderer: Any) -> Bbox:
            return Bbox.union([ax.bbox, *(text.get_window_extent(renderer) for text in written)])

        ax.annotate(
            self.scale.name, (1, 0.5), (4, 0), right_of_all, "offset points", rotation=90, **beside
        )
