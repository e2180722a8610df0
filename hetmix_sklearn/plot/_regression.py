"""`RegressionDisplay`."""

from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib.axes import Axes

from .. import ErrorsInVariablesRegression, Measurements, RegressionMixture
from .._data.checks import find_missing, variances_of
from .._data.containers import Columns
from .._data.labels import read_feature
from .._data.observations import Observations
from .._estimator.inspection import describe
from .._estimator.settings import check_choice, check_integer, check_level
from .._models.glm.estimator import family_of
from .._models.line.estimator import covariates_of
from .._typing import Array, Arrays
from ._display import AxisLabels, Display
from ._inputs import fitted_mixture, per_row, read_responses
from ._marks import (
    GREY,
    colour,
    component_keys,
    ink,
    key,
    line,
    percent,
    scatter_by_component,
    spread_out,
)

# The band is interpolated between this many intervals, which bounds its cost.
_POINTS_OF_A_BAND = 30


class RegressionDisplay(Display):
    """Each component's mean curve, with its confidence band and any bootstrap replicates.

    For an `ErrorsInVariablesRegression` the one curve is the relation to the true covariate, and
    has the uncorrected curve beside it.

    With several features, each point is moved to where it would lie if the others were at their
    means, by the coefficients of its most probable component. A share of successes keeps its
    distance from the curve, and so may leave the range from 0 to 1.

    Responses are shown per trial, and with their offset taken out. A binomial offset cannot be
    taken out of a count, so those curves are drawn at the mean offset.

    Attributes
    ----------
    x, y : ndarrays of shape (n,)
    errors, x_errors : ndarrays of shape (n,)
        The known standard deviations of y and of x, or 0.
    limits : ndarray of shape (n,)
        1 for an upper limit, -1 for a lower one, and else 0.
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
    limits: Array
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
        keywords = dict(offset=offset, trials=trials)
        if is_line := isinstance(mixture, ErrorsInVariablesRegression):
            if groups is not None or sample_error_var is not None:
                raise ValueError("ErrorsInVariablesRegression takes no groups or sample_error_var.")
            mixture.score(X, y, **keywords)  # which checks the numbers
            observations, rows = read_responses(mixture, X, y, **keywords)
            labels = np.zeros(len(rows.y), int)
            columns = covariates_of(mixture)
        else:
            keywords.update(groups=groups, sample_error_var=sample_error_var)
            observations, rows = read_responses(mixture, X, y, **keywords)
            labels = mixture.predict_proba(X, y, **keywords).argmax(axis=1)
            labels[labels == len(mixture.weights_)] = -1
            columns = np.arange(mixture.n_features_in_)
        along = _along(mixture, observations, columns, feature, against)
        y_name = _name_of(y, "y") if y is not None else read_feature(mixture, mixture.target)[1]
        shown = family.shown(rows, y_name, with_offset=offset is not None)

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
        return cls(
            x=along.x,
            y=family.moved(shown.y, eta, np.vecdot(coef, along.to_means)),
            errors=np.sqrt(rows.error_var),
            x_errors=along.errors,
            limits=rows.limit,
            labels=labels,
            grid=along.grid,
            curves=curves,
            replicates=replicates,
            weights=np.ones(1) if is_line else mixture.weights_,
            names=(along.name, shown.label),
            band=None if band is None else mean(band),
            prediction_band=_predicted(mixture, along, columns, level) if prediction_band else None,
            level=level,
            uncorrected=None if described.uncorrected is None else means(described.uncorrected)[0],
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        scatter_by_component(ax, self.x, self.y, self.labels, y_limit=self.limits)
        if self.errors.any() or self.x_errors.any():
            y_reach = self.errors * (self.limits == 0)
            x_reach = self.x_errors if self.x_errors.any() else None
            ax.errorbar(
                self.x,
                self.y,
                y_reach,
                x_reach,
                fmt="none",
                c=GREY,
                lw=0.5,
                zorder=0.5,
                label="±1σ",
            )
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
    """The rows' places (n,) on the horizontal axis, and the covariates along a grid on it.

    ``rows`` (n, p) are the rows' own covariates, with the mean for any that is missing.
    ``to_means`` takes those that are not on the axis to their means.
    """

    x: Array
    errors: Array
    grid: Array
    design: Array
    name: str
    rows: Array
    to_means: Array


def _along(model: Any, rows: Observations, columns: Array, feature: Any, against: Any) -> _Along:
    """Choose the horizontal axis. ``columns`` are those of X that have a coefficient."""
    features = np.asarray(rows.values, dtype=float)
    errors = np.zeros(features.shape)
    if rows.error_var is not None:
        values, error_var, _ = rows.in_memory()
        features = np.where(find_missing(values, error_var), np.nan, features)
        errors = np.sqrt(np.where(np.isnan(features), 0, variances_of(error_var)))
    means = np.nanmean(features, axis=0)
    filled = np.where(np.isnan(features), means, features)[:, columns]
    if against is not None:
        x = per_row(against, "against", rows)
        grid, firsts = np.unique(x, return_index=True)
        design = features[firsts][:, columns]
        return _Along(x, np.zeros(len(x)), grid, design, _name_of(against, "x"), filled, 0 * filled)
    if not len(columns):
        raise ValueError("X is None, so there is no feature to draw along. Pass against.")
    first = int(columns[errors[:, columns].any(axis=0).argmax()])
    column, name = read_feature(model, first if feature is None else feature)
    if column not in columns:
        raise ValueError(f"feature={feature!r} is the target. Choose a covariate.")
    x = features[:, column]
    grid = np.linspace(np.nanmin(x), np.nanmax(x), 200)
    design = np.tile(means, (len(grid), 1))
    design[:, column] = grid
    name += " (other features at their means)" * (len(columns) > 1)
    to_means = (means[columns] - filled) * (columns != column)
    return _Along(x, errors[:, column], grid, design[:, columns], name, filled, to_means)


def _band(model: Any, along: _Along, level: float) -> Array | None:
    """The band of each linear predictor. Its reach is interpolated between some of the points."""
    if not hasattr(model, "standard_errors_") or not np.isfinite(along.design).all():
        return None
    some = spread_out(len(along.grid), _POINTS_OF_A_BAND)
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


def _name_of(series: Any, default: str) -> str:
    if isinstance(series, Measurements) and series.feature_names is not None:
        return series.feature_names[0]
    return str(getattr(series, "name", None) or default)
