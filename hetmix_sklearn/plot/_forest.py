"""`ForestDisplay`."""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from scipy.special import ndtri

from .. import Measurements
from .._data.containers import columns_of
from .._data.labels import align_rows, row_index
from .._estimator.report.phrases import q_phrase, written
from .._estimator.settings import check_choice, check_level
from .._models.gaussian.described import shown_means, true_stds, true_tracks
from .._typing import Array
from ._display import AxisLabels, Display
from ._inputs import MeasuredRows, read_position, row_weights
from ._marks import (
    GREY,
    background_key,
    colour,
    component_keys,
    component_label,
    ink,
    key,
    percent,
    point,
)
from ._scales import Scale

# A figure of more rows would be taller than 60 inches.
_MOST_ROWS = 300


class ForestDisplay(Display):
    """A forest plot: a line for each study, then the pooled estimate and the prediction interval.

    One population, or several with ``shared_means=True``, has one diamond. Otherwise each component
    has its own. With several components, a study has the marker of its most probable one.

    With covariates, a diamond holds at their means, and the prediction is over those of all rows.

    All numbers here, and the coordinates of ``ax_``, are on the scale of the fit. A transform
    changes only what is written.

    Attributes
    ----------
    row_labels : list of str
    studies : ndarray of shape (n, 3)
        Each value, and the two ends of its interval. NaN if it is missing. A limit has one end at
        its value, and the other infinite. Between two limits, those are the ends and the value is
        NaN. Intervals follow the error law, and one is open below for a count of 0.
    shares : ndarray of shape (n,)
        Each row's share of 1 / (error variance + true variance), averaged over its memberships.
        With one population, one feature and no limits, law or selection, that is its weight in the
        pooled estimate. They are written as percentages. Markers have these areas, but none is too
        small to see.
    labels : ndarray of shape (n,)
        The most probable component of each row.
    shrunken : ndarray of shape (n, 3), or None
        The mean and the interval of each row's ``posterior``.
    fitted : ndarray of shape (n,), or None
        With covariates, the mean of each row's most probable component at its own.
    pooled : ndarray of shape (1, 3) or (K, 3)
        Each mean, and its confidence interval.
    prediction : ndarray of shape (2,)
        The ``prediction_interval``, for the true value in a new study from any component.
    weights : ndarray of shape (K,)
    heterogeneity : str
        The note on the fit's ``heterogeneity_``. Empty if it has none.
    level : float
    reference : float or None
    annotate : bool
    span : ndarray of shape (2,)
        The ends of the axis. An interval that goes beyond ends in an arrow.
    scale : named tuple
        The ``name``, ``transform`` and ``given_ticks`` of the axis.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    row_labels: list[str]
    studies: Array
    shares: Array
    labels: Array
    shrunken: Array | None
    pooled: Array
    prediction: Array
    weights: Array
    level: float
    reference: float | None
    annotate: bool
    span: Array
    scale: Scale
    heterogeneity: str = ""
    fitted: Array | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        *,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        feature: int | str = 0,
        row_labels: Any = None,
        shrunken: bool = False,
        level: float = 0.95,
        method: str | None = None,
        reference: float | None = 0,
        transform: Callable[[Array], Any] | None = None,
        ticks: Any = None,
        name: str | None = None,
        annotate: bool = True,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the rows from top to bottom, in their order in X.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
            At most 300 rows. Errors are multiplied by the fit's ``error_scale_``.
        sample_error_var, sample_weight : default=None
            As for ``fit``.
        feature : int or str, default=0
        row_labels : array-like of shape (n,), or str, default=None
            A label for each row, or the name of a column of X that holds them. If None, the pandas
            index, or else the rows' numbers.
        shrunken : bool, default=False
            Also draw each row's ``posterior``: its true value, given the other studies too.
        level : float, default=0.95
            Of all intervals.
        method : {"profile", "wald", "bootstrap"}, default=None
            For the pooled interval, as in ``confidence_intervals``. None is "profile", for which X
            must be the training rows, in any order.
        reference : float or None, default=0
            The place of the line of no effect, on the scale of the fit.
        transform : callable, default=None
            Applied to the numbers that are written. With ``np.exp``, a fit to log ratios reads as
            ratios on a logarithmic axis.
        ticks : array-like, default=None
            Where the axis is labelled, on the scale of the fit, such as ``np.log([0.1, 1, 10])``.
            It then spans these.
        name : str, default=None
            The title of the axis. If None, from the names of the feature and the transform.
        annotate : bool, default=True
            Write each estimate, interval and weight on the right.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : ForestDisplay
        """
        check_level(level)
        check_choice("shrunken", shrunken, (True, False))
        check_choice("annotate", annotate, (True, False))
        reference = None if reference is None else read_position(reference, "reference")
        rows = MeasuredRows(estimator, X, sample_error_var)
        mixture = rows.mixture
        measured = rows.feature(feature)
        column = measured.column
        scale = Scale.of(measured.name, name, transform, ticks)
        if (n := len(measured.values)) > _MOST_ROWS:
            raise ValueError(
                f"X has {n:,} rows, and a forest plot has room for {_MOST_ROWS}. "
                "Pass some of them with method='wald', or use RadialDisplay."
            )
        names = _read_row_labels(row_labels, X, n)
        studies = measured.interval(ndtri((1 + level) / 2)).T
        given = rows.given
        labels = rows.labels
        means, variances = true_tracks(mixture, given, column)
        weights = row_weights(mixture, sample_weight, rows.observations)
        shares = _shares(rows, measured.errors[:, None] ** 2 + variances, weights)
        n_means = 1 if mixture.shared_means else len(mixture.weights_)
        intervals = mixture.confidence_intervals(
            rows.X,
            sample_error_var=sample_error_var,
            sample_weight=sample_weight,
            level=level,
            method=method,
            parameters=[f"means[{k}, {column}]" for k in range(n_means)],
        )
        pooled = np.c_[shown_means(mixture)[:, column], intervals["means"][:, column]][:n_means]
        pooled[np.isnan(pooled[:, 0])] = np.nan
        prediction = np.array(mixture.prediction_interval(column, level, given=given))
        posteriors = None
        if shrunken:
            posterior = mixture.posterior(rows.X, column, sample_error_var=sample_error_var)
            posteriors = np.c_[posterior.mean(), *posterior.interval(level)]
        # As a float, None is NaN, which takes no room.
        shown = [studies[measured.informative], pooled, prediction, reference, posteriors]
        fitted = None
        if given is not None:
            fitted = np.where(labels < 0, np.nan, means[np.arange(n), labels])
            shown.append(fitted[measured.informative])
        return cls(
            row_labels=names,
            studies=studies,
            shares=shares,
            labels=labels,
            fitted=fitted,
            shrunken=posteriors,
            pooled=pooled,
            prediction=prediction,
            weights=mixture.weights_,
            level=level,
            reference=reference,
            annotate=annotate,
            span=scale.span(np.concatenate([np.array(each, float) for each in shown], axis=None)),
            scale=scale,
            heterogeneity=_heterogeneity(mixture),
        ).plot(ax)

    @property
    def _is_limit(self) -> Array:
        """Flag the studies that are one limit: open, and with their value at the other end."""
        value, *ends = self.studies.T
        return np.isfinite(value) & np.isinf(ends).any(axis=0) & (value == ends).any(axis=0)

    def _size(self, width: float, height: float) -> tuple[float, float]:
        inches_a_row = 0.2 if self.shrunken is None else 0.26
        return width, 1.2 + inches_a_row * (len(self.studies) + len(self.pooled) + 2)

    def _draw(self, ax: Axes) -> AxisLabels:
        n = len(self.studies)
        heights = np.r_[np.arange(n), n + 0.5 + np.arange(len(self.pooled) + 1)]
        ax.set_xticks(*self.scale.ticks(self.span, most=5))
        ax.set(xlim=self.span, ylim=(heights[-1] + 0.8, -0.7), yticks=[])
        ax.spines[["left", "top", "right"]].set_visible(False)
        ax.tick_params(top=False, labelsize="small")
        ax.minorticks_off()
        ax.axhline(n - 0.25, color=GREY, lw=0.5)
        if self.reference is not None:
            ax.axvline(self.reference, color=GREY, lw=0.8, ls=":", zorder=0.5)
        self._draw_studies(ax)

        # A mean without an interval is a diamond of no width.
        corners = np.where(np.isnan(self.pooled), self.pooled[:, :1], self.pooled).clip(*self.span)
        levels = np.add.outer([0, 0.35, 0, -0.35], heights[n:-1])
        ax.fill(corners.T[[1, 0, 2, 0]], levels, color=ink(), lw=0.6)
        self._intervals(ax, heights[n:-1], self.pooled[:, 1:], color=ink(), lw=0)
        self._intervals(ax, heights[-1:], self.prediction[None], color=GREY, lw=3)

        means = ["pooled"]
        if len(self.pooled) > 1:
            means = [component_label(k, weight) for k, weight in enumerate(self.weights)]
        if self.fitted is not None:
            means = [f"{name} at mean covariates" for name in means]

        write = partial(_write_column, ax, heights)
        write([*self.row_labels, *means, "prediction"], ax, -1)
        if self.annotate:
            estimates, intervals = self._numbers()
            shares = [f"{share:.1%}" if share else "" for share in self.shares]
            last = write(intervals, write(estimates, ax, 1), 1)
            _write_column(ax, range(-1, n), ["weight", *shares], last, 1, "x-small")
        if self.heterogeneity:
            below = (0.5, 0), (0, -4), ax.xaxis.label, "offset points"
            ax.annotate(self.heterogeneity, *below, ha="center", va="top", size="small")
        return self.scale.name, ""

    def _draw_studies(self, ax: Axes) -> None:
        heights = np.arange(len(self.studies)) - 0.17 * (self.shrunken is not None)
        values = self.studies[:, 0]
        self._intervals(ax, heights, self.studies[:, 1:], color=ink(), lw=0.8)
        areas = np.maximum(60 * self.shares / self.shares.max(), 14)
        is_limit = self._is_limit
        several = len(self.weights) > 1 or (self.labels < 0).any()
        for k in np.unique(self.labels):
            own = (self.labels == k) & ~is_limit
            style = point(k, colour(k)) if several else point(0, GREY) | {"marker": "s"}
            ax.scatter(values[own], heights[own], areas[own], zorder=1.5, **style)
        stated = is_limit | np.isnan(values)
        ax.plot(self.studies[stated, 1:], heights[stated], "|", color=ink(), ms=6)
        label = f"study, {percent(self.level)} interval"
        key(
            ax,
            label,
            "-",
            color=ink(),
            lw=0.8,
            marker="" if several else "s",
            mfc=GREY,
            mew=0,
            ms=5,
        )
        if self.fitted is not None:
            ax.plot(self.fitted, heights, "x", color="C3", ms=4, label="fitted at its covariates")
        if self.shrunken is not None:
            heights += 0.42
            self._intervals(ax, heights, self.shrunken[:, 1:], color=GREY, lw=0.8)
            hollow = partial(ax.plot, marker="o", ms=3, mfc=ax.get_facecolor(), mec=ink(), mew=0.7)
            hollow(self.shrunken[:, 0], heights, ls="")
            hollow([], [], label="shrunken", color=GREY, lw=0.8)
        if several:
            component_keys(ax, self.weights, curves=False)
        background_key(ax, self.labels)

    def _intervals(self, ax: Axes, heights: Array, ends: Array, color: Any, lw: float) -> None:
        """Draw lines between the ends (m, 2), with an arrowhead where one leaves the axis."""
        ax.hlines(heights, *ends.clip(*self.span).T, color=color, lw=lw)
        beyond = ends[:, 0] < self.span[0], ends[:, 1] > self.span[1]
        for edge, cut, head in zip(self.span, beyond, "<>", strict=True):
            if cut.any():
                x = np.full(cut.sum(), edge)
                ax.plot(x, heights[cut], head, color=color, ms=3 + lw, mew=0, clip_on=False)

    def _numbers(self) -> tuple[list[str], list[str]]:
        """The estimates and the intervals that are written beside the lines."""
        positions = np.r_[self.studies, self.pooled, [[np.nan, *self.prediction]]]
        read = self.scale.read(positions)
        widths = abs(read[:, 2] - read[:, 1])[np.isfinite(positions).all(axis=1)]
        # All get the decimals that the narrower intervals need.
        error = np.quantile(widths[widths > 0], 0.25) if (widths > 0).any() else np.nan
        rising = np.diff(self.scale.read(self.span))[0] > 0

        def text(number: float) -> str:
            # Rounding must not put a number on 0, where a ratio cannot be and a sign is lost.
            shown = written(number, error)
            shown = shown if shown.strip("0.") else written(number, abs(number))
            return shown.replace("-", "−").replace("inf", "∞")

        estimates = list(map(text, read[:-1, 0]))
        intervals = [f"[{text(low)}, {text(high)}]" for low, high in np.sort(read[:, 1:])]
        for row, (value, low, _) in enumerate(self.studies):
            if np.isnan(low):
                estimates[row] = ""
                intervals[row] = "missing"
            elif np.isnan(value):
                estimates[row] = "between"
            elif self._is_limit[row]:
                intervals[row] = "upper limit" if np.isinf(low) == rising else "lower limit"
        return [*estimates, ""], intervals


def _read_row_labels(labels: Any, X: Any, n: int) -> list[str]:
    """Take a label for each row from the argument, the column that it names, or the index."""
    index = row_index(X)
    if labels is None:
        labels = range(n) if index is None else index
    elif isinstance(labels, str):
        columns: Any = (None if isinstance(X, Measurements) else columns_of(X, "X")) or {}
        if labels not in columns:
            raise ValueError(
                f"row_labels={labels!r} is no column of X. Pass the labels themselves, as in "
                f"row_labels=table[{labels!r}]."
            )
        labels = columns[labels]
    labels = list(align_rows(labels, "row_labels", index)) if np.iterable(labels) else [labels]
    if len(labels) != n:
        raise ValueError(f"row_labels has {len(labels)} entries, but X has {n} rows.")
    parts = (label if isinstance(label, tuple) else [label] for label in labels)
    return [" ".join(map(str, label)) for label in parts]


def _write_column(
    ax: Axes, heights: Any, texts: Any, beside: Artist, side: int, size: str = "small"
) -> Artist:
    """Write texts on the left (-1) or the right (1) of an artist, and return the longest."""
    column = [
        ax.annotate(
            text,
            (max(side, 0), height),
            (4 * side, 0),
            (beside, "data"),
            "offset points",
            ha="left" if side > 0 else "right",
            va="center",
            size=size,
        )
        for height, text in zip(heights, texts, strict=True)
    ]
    return max(column, key=lambda text: len(text.get_text()))


def _heterogeneity(mixture: Any) -> str:
    """The note on the true spread and Cochran's Q, if the fit has that."""
    if not (found := mixture.heterogeneity_) or found["dof"] <= 0:
        return ""
    (std,) = true_stds(mixture, 0)
    return (
        "residual " * hasattr(mixture, "mean_coef_")
        + f"τ = {std:.3g}, I² = {found['I2']:.1%}\n{q_phrase(found)}"
    )


def _shares(rows: MeasuredRows, totals: Array, weights: Array) -> Array:
    """Each row's share (n,) of the precision of all, from its total variances (n, K)."""
    memberships = rows.mixture.predict_proba(rows.X, sample_error_var=rows.sample_error_var)
    # An exact value in a component without spread outweighs all others, but stays finite.
    totals = np.maximum(totals, 1e-12 * (np.nanmax(totals) or 1))
    precisions = weights * np.nansum(memberships[:, : totals.shape[1]] / totals, axis=1)
    return precisions / precisions.sum()
