"""`RegressionDisplay`."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes

from .. import ErrorsInVariablesRegression, Measurements, RegressionMixture
from .._data.containers import Columns
from .._data.fields import Incomplete
from .._data.labels import input_names, read_feature
from .._data.observations import Observations
from .._estimator.inspection import describe
from .._estimator.settings import check_choice, check_integer, check_level
from .._models.glm.estimator import family_of
from .._models.glm.family import Responses
from .._models.line.estimator import covariates_of
from .._typing import Array, Arrays
from ._display import AxisLabels, Display
from ._features import Feature
from ._inputs import fitted_mixture, name_of, per_row, read_responses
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
from ._scales import bulk


class RegressionDisplay(Display):
    """Each component's mean curve, with its confidence band and any bootstrap replicates.

    For an `ErrorsInVariablesRegression` the one curve is the relation to the true covariate, and
    has the uncorrected curve beside it.

    With several features, each point is moved to where it would lie if the others were at their
    means, by the coefficients of its most probable component. A share of successes keeps its
    distance from the curve, and so may leave the range from 0 to 1. A row with a limit in one of
    the other features has no such place, and is left out.

    Under bounds or a completeness the curves are those before the selection, and need not run
    through the middle of the rows.

    Responses are shown per trial, and with their offset taken out. A binomial offset cannot be
    taken out of a count, so those curves are drawn at the mean offset.

    Attributes
    ----------
    x, y : ndarrays of shape (n,)
    errors, x_errors : ndarrays of shape (n,)
        The known standard deviations of y and of x, or 0. Under a law, the nearest normal ones.
    bars, x_bars : ndarrays of shape (2, n)
        How far the error bars reach below and above, by the rows' law.
    limits, x_limits : ndarrays of shape (n,)
        1 for an upper limit, -1 for a lower one, and else 0.
    spans, x_spans : ndarrays of shape (n,)
        For a row between two limits, which is drawn in the middle, half their distance; else 0.
    cuts, x_cuts : ndarrays
        The finite bounds that lie at one place for all rows.
    labels : ndarray of shape (n,)
        The most probable component of each row, and -1 for a background.
    grid : ndarray of shape (n_grid,)
    curves : ndarray of shape (K, n_grid)
    replicates : ndarray of shape (n_drawn, K, n_grid)
    weights : ndarray of shape (K,)
    band : ndarray of shape (2, n_grid) for one curve and else (2, K, n_grid), or None
        The Wald interval of each mean. NaN for a curve whose coefficients have no standard errors,
        and None if no curve's have.
    prediction_band : ndarray of shape (2, n_grid), or None
        Where the true y of a new object lies, under the whole mixture.
    level : float
    uncorrected : ndarray of shape (n_grid,), or None
    names : tuple of two str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    x: Array
    y: Array
    errors: Array
    x_errors: Array
    bars: Array
    x_bars: Array
    limits: Array
    x_limits: Array
    spans: Array
    x_spans: Array
    cuts: Array
    x_cuts: Array
    labels: Array
    grid: Array
    curves: Array
    replicates: Array
    weights: Array
    names: AxisLabels
    band: Array | None = None
    prediction_band: Array | None = None
    level: float = 0.95
    uncorrected: Array | None = None

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        feature: int | str | None = None,
        against: Any = None,
        max_replicates: int = 100,
        level: float = 0.95,
        prediction_band: bool = False,
        ax: Axes | None = None,
    ) -> Self:
        """Draw the rows and the curves along one feature.

        Parameters
        ----------
        estimator : RegressionMixture, ErrorsInVariablesRegression, or a Pipeline that ends in one
        X : array-like of shape (n, p), Measurements, or None
            A model of intercepts alone needs ``against``.
        y : array-like of shape (n,), or Measurements
        offset, trials, groups, sample_error_var : default=None
            As for ``fit``.
        feature : int or str, default=None
            The feature that varies: if None, the first with errors, or else the first. The others
            are held at their means.
        against : array-like of shape (n,), default=None
            In place of ``feature``, a quantity that determines all the features, such as the x of
            a polynomial or the day of a trial. The curves then join the means of the rows.
        max_replicates : int, default=100
            The most bootstrap replicates that are drawn, if the fit has any.
        level : float, default=0.95
            Of the bands.
        prediction_band : bool, default=False
            Whether to draw the estimator's ``prediction_interval`` too. It needs a Gaussian y.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : RegressionDisplay
        """
        check_integer("max_replicates", max_replicates, 0)
        check_level(level)
        check_choice("prediction_band", prediction_band, (True, False))
        mixture, X = fitted_mixture(estimator, X, RegressionMixture, ErrorsInVariablesRegression)
        family = family_of(mixture)
        given, measured, keywords = read_responses(
            mixture,
            X,
            y,
            offset=offset,
            trials=trials,
            groups=groups,
            sample_error_var=sample_error_var,
        )
        rows = Responses(
            y=measured.values,
            offset=per_row(given.offset, "offset", given.X),
            trials=per_row(given.trials, "trials", given.X, default=1),
        )
        if is_line := isinstance(mixture, ErrorsInVariablesRegression):
            labels = np.zeros(len(rows.y), int)
            if hasattr(mixture, "background_weight_"):
                labels -= mixture.predict_proba(X, y, offset=offset)[:, -1] > 0.5
            columns = covariates_of(mixture)
        else:
            labels = mixture.predict_proba(X, y, **keywords).argmax(axis=1)
            labels[labels == len(mixture.weights_)] = -1
            columns = np.arange(mixture.n_features_in_)
        along = _along(mixture, given.X, columns, feature, against)
        shown = family.shown(rows, measured.name, with_offset=offset is not None)

        def mean(linear: Array) -> Array:
            return family.mean(linear + shown.offset, rows._replace(trials=1))

        def means(arrays: Arrays) -> Array:
            """The curves (..., K, n_grid) of some estimates."""
            found = mean(arrays["intercept"][..., None] + arrays["coef"] @ along.design.T)
            return found[..., None, :] if is_line else found

        described = describe(mixture)
        curves = means(described.estimates)
        replicates = np.empty((0, *curves.shape))
        if samples := getattr(mixture, "bootstrap_samples_", None):
            drawn = spread_out(len(samples["coef"]), max_replicates)
            replicates = means({name: values[drawn] for name, values in samples.items()})
        band = _band(mixture, along, level)
        intercepts = np.ravel(mixture.intercept_)[labels]
        coef = np.atleast_2d(mixture.coef_)[labels]
        eta = intercepts + np.vecdot(coef, along.rows) + rows.offset
        moves = np.vecdot(coef, along.to_means)
        return cls(
            x=along.x.values,
            y=family.moved(shown.y, eta, moves),
            errors=measured.errors,
            x_errors=along.x.errors,
            bars=measured.bars,
            x_bars=along.x.bars,
            limits=measured.limits,
            x_limits=along.x.limits,
            spans=measured.spans,
            x_spans=along.x.spans,
            cuts=_common(measured.bounds - rows.offset + moves),
            x_cuts=_common(along.x.bounds),
            labels=labels,
            grid=along.grid,
            curves=curves,
            replicates=replicates,
            weights=np.ones(1) if is_line else mixture.weights_,
            names=(along.x.name, shown.label),
            band=None if band is None else mean(band),
            prediction_band=_predicted(mixture, along, columns, level) if prediction_band else None,
            level=level,
            uncorrected=None if described.uncorrected is None else means(described.uncorrected)[0],
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        marks = self.x_limits, self.limits, self.x_spans, self.spans
        scatter_by_component(ax, self.x, self.y, self.labels, *marks)
        if self.bars.any() or self.x_bars.any():
            bars = self.bars, self.x_bars if self.x_bars.any() else None
            ax.errorbar(self.x, self.y, *bars, fmt="none", c=GREY, lw=0.5, zorder=0.5, label="±1σ")
            # The bar of a faint value can reach so far down that it would squeeze all else.
            reach = np.r_[self.y - self.bars[0], self.y + self.bars[1]]
            ax.dataLim.intervaly = bulk(reach, np.r_[self.y - self.spans, self.y + self.spans])
        for draw, cuts in (ax.axvline, self.x_cuts), (ax.axhline, self.cuts):
            for cut in cuts:
                draw(cut, color=ink(), ls=":", lw=0.8, label="cut")
        if n_left_out := np.isnan(self.x + self.y).sum():
            key(ax, f"rows not drawn: {n_left_out}")
        if self.prediction_band is not None:
            name = f"{percent(self.level)} prediction band"
            ax.fill_between(
                self.grid, *self.prediction_band, color=GREY, alpha=0.2, lw=0, zorder=0, label=name
            )
        if self.uncorrected is not None:
            ax.set_ylim(ax.get_ylim())  # an undetermined slope can be wild
        for k, curve in enumerate(self.curves):
            ax.plot(self.grid, curve, **line(k, 1.6))
        if len(self.curves) > 1:
            component_keys(ax, self.weights)
        elif self.uncorrected is None:
            key(ax, "fit", **line(0, 1.6))
        else:
            note = "\n(no band: no standard errors)" * (self.band is None)
            key(ax, f"relation to the true values{note}", **line(0, 1.6))
            ax.plot(self.grid, self.uncorrected, "--", color=ink(), lw=1, label="uncorrected")
        if self.band is not None:
            ax.set_ylim(ax.get_ylim())  # and so can a band
            for k, ends in enumerate(self.band.reshape(2, *self.curves.shape).swapaxes(0, 1)):
                label = None if k else f"{percent(self.level)} band"
                ax.fill_between(self.grid, *ends, color=colour(k), alpha=0.25, lw=0, label=label)
        if len(self.replicates):
            # The data set the limits: one wild replicate would flatten everything else.
            ax.set_ylim(ax.get_ylim())
            for k, curves in enumerate(self.replicates.transpose(1, 2, 0)):
                ax.plot(self.grid, curves, color=colour(k), lw=0.6, alpha=0.2, zorder=0.8)
            key(
                ax,
                f"{len(self.replicates)} bootstrap replicates",
                "-",
                color=ink(),
                lw=0.6,
                alpha=0.5,
            )
        return self.names


class _Along(NamedTuple):
    """The rows on the horizontal axis, and the covariates along a grid on it.

    ``rows`` (n, p) are the rows' own covariates, with the mean for any that is missing.
    ``to_means`` takes those that are not on the axis to their means, and is NaN for a limit.
    """

    x: Feature
    grid: Array
    design: Array
    rows: Array
    to_means: Array


def _along(model: Any, rows: Observations, columns: Array, feature: Any, against: Any) -> _Along:
    """Choose the horizontal axis. ``columns`` are those of X that have a coefficient."""
    covariates = []
    if len(columns):
        in_memory = rows.in_memory()
        names = input_names(model, None)
        covariates = [Feature(model, in_memory, j, names[j]) for j in columns]
    features = np.reshape([each.values for each in covariates], (-1, len(rows.values))).T
    means = np.nanmean(features, axis=0)
    filled = np.where(np.isnan(features), means, features)
    if against is not None:
        exact = per_row(against, "against", rows)[:, None], np.zeros((1, 1)), Incomplete()
        x = Feature(model, exact, 0, name_of(against, "x"))
        grid, firsts = np.unique(x.values, return_index=True)
        return _Along(x, grid, features[firsts], filled, 0 * filled)
    if not covariates:
        raise ValueError("X is None, so there is no feature to draw along. Pass against.")
    first = int(columns[np.argmax([(each.errors > 0).any() for each in covariates])])
    on_axis = columns == read_feature(model, first if feature is None else feature)[0]
    if not on_axis.any():
        raise ValueError(f"feature={feature!r} is the target. Choose a covariate.")
    x = covariates[on_axis.argmax()]
    x.name += " (other features at their means)" * (len(columns) > 1)
    grid = np.linspace(np.nanmin(x.values), np.nanmax(x.values), 200)
    limits = np.transpose([each.limits for each in covariates])
    to_means = np.where(on_axis, 0, np.where(limits, np.nan, means - filled))
    return _Along(x, grid, np.where(on_axis, grid[:, None], means), filled, to_means)


def _common(bounds: Array) -> Array:
    """Those of the bounds (2, n) that are finite, and the same for all rows."""
    first = bounds[:, 0]
    return first[np.isfinite(first) & (first == bounds.T).all(axis=0)]


def _band(model: Any, along: _Along, level: float) -> Array | None:
    """The band of each linear predictor. Its reach is interpolated between some of the points."""
    if not hasattr(model, "standard_errors_") or not np.isfinite(along.design).all():
        return None
    some = spread_out(len(along.grid), POINTS_OF_A_BAND)
    bands = []
    for k in range(np.size(model.intercept_)):
        functions = (partial(_linear, k, row) for row in along.design[some])
        estimates, _, *ends = np.transpose([model.interval(f, level=level) for f in functions])
        reach = np.where(np.isfinite(ends).all(), ends - estimates, np.nan)
        curve = _linear(k, along.design, model)
        bands.append([curve + np.interp(along.grid, along.grid[some], side) for side in reach])
    if np.isnan(bands).all():
        return None
    return np.stack(bands, axis=1) if bands[1:] else np.array(bands[0])


def _predicted(model: Any, along: _Along, columns: Array, level: float) -> Array:
    """The prediction band (2, n_grid), at exact covariates and with no offset."""
    X: Any = np.zeros((len(along.grid), model.n_features_in_))
    X[:, columns] = along.design
    if hasattr(model, "feature_names_in_"):
        X = Columns(zip(model.feature_names_in_, X.T, strict=True))
    if isinstance(model, ErrorsInVariablesRegression):
        X = Measurements(X, 0)
    return np.array(model.prediction_interval(X, level, offset=0))


def _linear(k: int, rows: Array, model: Any) -> Array:
    """The linear predictor of component k."""
    return np.ravel(model.intercept_)[k] + rows @ np.atleast_2d(model.coef_)[k]
