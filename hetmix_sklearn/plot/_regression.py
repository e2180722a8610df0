"""`RegressionDisplay`."""

from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .. import ErrorsInVariablesRegression, Measurements, RegressionMixture
from .._data.containers import Columns
from .._data.fields import Incomplete
from .._data.labels import input_names, read_feature
from .._data.observations import Observations
from .._estimator.settings import check_choice, check_integer, check_level
from .._models.glm.estimator import family_of
from .._models.glm.family import Responses
from .._models.line.estimator import covariates_of
from .._typing import Array
from ._curves import CurvesDisplay, confidence_band, sweep
from ._display import AxisLabels
from ._features import Feature
from ._inputs import fitted_mixture, name_of, per_row, read_responses
from ._marks import GREY, colour, error_bars, ink, key, percent, scatter_by_component, spread_out
from ._scales import bulk


class RegressionDisplay(CurvesDisplay):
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

    errors: Array
    x_errors: Array
    x_bars: Array
    x_limits: Array
    x_spans: Array
    cuts: Array
    x_cuts: Array
    curves: Array
    replicates: Array
    prediction_band: Array | None = None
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
        x, covariates, limited, on_axis = _read_axis(mixture, given.X, columns, feature, against)
        grid, design, moved = sweep(x.values, covariates, on_axis, np.nanmean(covariates, axis=0))
        shown = family.shown(rows, measured.name, with_offset=offset is not None)

        def mean(linear: Array) -> Array:
            return family.mean(linear + shown.offset, rows._replace(trials=1))

        curves = mean(_linear(mixture, design).T)
        band = mean(confidence_band(mixture, _linear, grid, design, level))
        band = band if len(curves) > 1 else band[:, 0]
        replicates = np.empty(0)
        if samples := getattr(mixture, "bootstrap_samples_", None):
            drawn = spread_out(len(samples["coef"]), max_replicates)
            intercepts = samples["intercept"][drawn, ..., None]
            replicates = mean(intercepts + samples["coef"][drawn] @ design.T)
        uncorrected = None
        if is_line:
            uncorrected = mean(mixture.uncorrected_intercept_ + design @ mixture.uncorrected_coef_)
        # A missing covariate is taken to be at its mean already, and one at a limit has no place.
        steps = np.where(limited, np.nan, np.nan_to_num(moved - covariates))
        moves = np.vecdot(np.atleast_2d(mixture.coef_)[labels], steps)
        eta_after = _linear(mixture, np.nan_to_num(moved))[np.arange(len(labels)), labels]
        return cls(
            x=x.values,
            y=family.moved(shown.y, eta_after - moves + rows.offset, moves),
            errors=measured.errors,
            x_errors=x.errors,
            bars=measured.bars,
            x_bars=x.bars,
            limits=measured.limits,
            x_limits=x.limits,
            spans=measured.spans,
            x_spans=x.spans,
            cuts=_common(measured.bounds, moves - rows.offset),
            x_cuts=_common(x.bounds),
            labels=labels,
            grid=grid,
            curves=curves,
            replicates=replicates.reshape(-1, *curves.shape),
            weights=np.ones(1) if is_line else mixture.weights_,
            names=(x.name, shown.label),
            band=None if np.isnan(band).all() else band,
            prediction_band=_predicted(mixture, design, columns, level)
            if prediction_band
            else None,
            level=level,
            uncorrected=uncorrected,
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        x = self.x
        y = self.y
        marks = self.x_limits, self.limits, self.x_spans, self.spans
        scatter_by_component(ax, x, y, self.labels, *marks)
        error_bars(ax, x, y, self.bars, len(x), self.x_bars if self.x_bars.any() else None)
        # The bar of a faint value can reach so far down that it would squeeze all else.
        reach = np.r_[y - self.bars[0], y + self.bars[1]]
        ax.dataLim.intervaly = bulk(reach, np.r_[y - self.spans, y + self.spans])
        for draw, cuts in (ax.axvline, self.x_cuts), (ax.axhline, self.cuts):
            for cut in cuts:
                draw(cut, color=ink(), ls=":", lw=0.8, label="cut")
        if n_left_out := np.isnan(x + y).sum():
            key(ax, f"rows not drawn: {n_left_out}")
        if self.prediction_band is not None:
            name = f"{percent(self.level)} prediction band"
            ax.fill_between(
                self.grid, *self.prediction_band, color=GREY, alpha=0.2, lw=0, zorder=0, label=name
            )
        if self.uncorrected is None:
            self._draw_curves(ax, self.curves)
        else:
            ax.set_ylim(ax.get_ylim())  # an undetermined slope can be wild
            note = "\n(no band: no standard errors)" * (self.band is None)
            self._draw_curves(ax, self.curves, f"relation of the true values{note}")
            ax.plot(self.grid, self.uncorrected, "--", color=ink(), lw=1, label="uncorrected")
        if n_drawn := len(self.replicates):
            for k, curves in enumerate(self.replicates.transpose(1, 2, 0)):
                ax.plot(self.grid, curves, color=colour(k), lw=0.6, alpha=0.2, zorder=0.8)
            key(ax, f"{n_drawn} bootstrap replicates", "-", color=ink(), lw=0.6, alpha=0.5)
        return self.names


def _read_axis(
    model: Any, rows: Observations, columns: Array, feature: Any, against: Any
) -> tuple[Feature, Array, Any, Any]:
    """Choose the horizontal axis. ``columns`` are those of X that have a coefficient.

    Returns the rows on that axis, their covariates (n, p), the flags (n, p) of limits off the axis,
    and the flags ``on_axis`` that `sweep` takes.
    """
    features = []
    if len(columns):
        in_memory = rows.in_memory()
        names = input_names(model, None)
        features = [Feature(model, in_memory, j, names[j]) for j in columns]
    covariates = np.reshape([each.values for each in features], (-1, len(rows.values))).T
    if against is not None:
        exact = per_row(against, "against", rows)[:, None], np.zeros((1, 1)), Incomplete()
        return Feature(model, exact, 0, name_of(against, "x")), covariates, False, None
    if not features:
        raise ValueError("X is None, so there is no feature to draw along. Pass against.")
    if feature is None:
        feature = columns[np.argmax([(each.errors > 0).any() for each in features])]
    on_axis = columns == read_feature(model, feature)[0]
    if not on_axis.any():
        raise ValueError(f"feature={feature!r} is the target. Choose a covariate.")
    x = features[on_axis.argmax()]
    x.name += " (other features at their means)" * (len(columns) > 1)
    return x, covariates, np.transpose([each.limits for each in features]) * ~on_axis, on_axis


def _common(bounds: tuple[Array, Array], shift: Any = 0) -> Array:
    """Those of the rows' two bounds that are finite and, after a shift, the same for all."""
    shifted = [bound + shift for bound in bounds]
    return np.array([each[0] for each in shifted if np.isfinite(each[0]) and not np.ptp(each)])


def _predicted(model: Any, design: Array, columns: Array, level: float) -> Array:
    """The prediction band (2, n_grid), at exact covariates and with no offset."""
    X: Any = np.zeros((len(design), model.n_features_in_))
    X[:, columns] = design
    if hasattr(model, "feature_names_in_"):
        X = Columns(zip(model.feature_names_in_, X.T, strict=True))
    if isinstance(model, ErrorsInVariablesRegression):
        X = Measurements(X, 0)
    return np.array(model.prediction_interval(X, level, offset=0))


def _linear(model: Any, covariates: Array) -> Array:
    """The linear predictors (..., K) at covariates (..., p). A line has K = 1."""
    return model.intercept_ + covariates @ np.atleast_2d(model.coef_).T
