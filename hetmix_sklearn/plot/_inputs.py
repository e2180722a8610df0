"""The estimator and the rows that a display was given, checked and read."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from .. import HeteroscedasticGaussianMixture, Measurements
from .._estimators.base import BaseMixture
from .._estimators.inspection import (
    arguments_for,
    background_of,
    observations_for,
    true_variances,
    weights_for,
)
from .._estimators.reader import Arguments
from .._estimators.settings import check_weights
from .._glm.family import Responses
from .._input.features import find_feature, read_feature
from .._input.labels import align_rows, row_index
from .._input.tables import columns_of
from .._input.validity import find_missing, variances_of
from .._pipeline.last_step import last_step
from .._pipeline.observations import Observations, read_row_vector
from .._typing import Array
from ._scales import bulk, with_margins

# An error this many times the scatter of the data marks a placeholder, such as 9999 ± 10⁶.
_UNINFORMATIVE = 10


def fitted_mixture(estimator: Any, X: Any = None, *required: type) -> tuple[Any, Any]:
    """The fitted mixture, alone or at the end of a pipeline, and X as it arrives there."""
    mixture, X = last_step(estimator, X)
    if not isinstance(mixture, required or BaseMixture):
        wanted = " or ".join(cls.__name__ for cls in required) or "mixture of hetmix_sklearn"
        raise TypeError(
            f"estimator must be a {wanted}, or a Pipeline that ends in one, for this display; got "
            f"{type(mixture).__name__}."
        )
    check_is_fitted(mixture)
    return mixture, X


def per_row(data: Any, name: str, rows: Observations, default: float) -> Array:
    return np.asarray(read_row_vector(default if data is None else data, name, rows), dtype=float)


def row_weights(mixture: Any, sample_weight: Any, rows: Observations) -> Array:
    weights = per_row(sample_weight, "sample_weight", rows, 1)
    check_weights(weights, 0)
    return weights_for(mixture, weights)


def read_position(value: Any, name: str) -> float:
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise ValueError(f"{name} must be a finite number on the scale of the fit, got {value!r}.")
    return float(value)


def read_features(mixture: Any, features: Any) -> list[int]:
    """The numbers of the features of a display that draws them in pairs."""
    if mixture.n_features_in_ < 2:
        raise ValueError("estimator has one feature, and no ellipses. Use DensityDisplay.")
    columns = [read_feature(mixture, f, "features")[0] for f in np.array(features, object).flat]
    if len(set(columns)) != len(columns) or len(columns) < 2:
        raise ValueError(f"features must be two different features, or more; got {features!r}.")
    return columns


def read_row_labels(labels: Any, X: Any, rows: Observations) -> list[str]:
    """From the argument, from the column of X that it names, or from the index."""
    index = row_index(X)
    n = len(rows.values)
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


class ResponsePoints(NamedTuple):
    """A regression's rows in memory and in its units, each array (n,); their memberships (n, K)."""

    X: Observations
    rows: Responses
    memberships: Array


def read_responses(mixture: Any, X: Any, y: Any, **keywords: Any) -> ResponsePoints:
    if y is None:
        raise ValueError("y is None. Pass the responses of the regression, as to fit.")
    memberships = mixture.predict_proba(X, y, **keywords)  # which checks the rows
    given = arguments_for(mixture, X, y, **keywords)
    return ResponsePoints(given.X, responses_of(given), memberships)


def responses_of(given: Arguments) -> Responses:
    return Responses(
        y=per_row(given.y, "y", given.X, np.nan),
        design=np.empty(0),
        offset=per_row(given.offset, "offset", given.X, 0),
        trials=per_row(given.trials, "trials", given.X, 1),
        error_var=per_row(given.y_error_var, "sample_error_var", given.X, 0),
        limit=per_row(given.y_limit, "y", given.X, 0),
    )


class MeasuredPoints(NamedTuple):
    """A Gaussian mixture with rows in memory.

    Attributes
    ----------
    mixture : HeteroscedasticGaussianMixture
    X, sample_error_var
        As the mixture's methods take them.
    values, variances : arrays of shape (n, d)
        NaN where a value is missing. The errors have the fit's scale.
    error_var : array of shape (n or 1, d or 1) or (n or 1, d, d)
    limit : array of shape (n, d)
        1 for an upper limit, -1 for a lower one, and else 0.
    observations : Observations
    """

    mixture: Any
    X: Any
    sample_error_var: Any
    values: Array
    variances: Array
    error_var: Array
    limit: Array
    observations: Observations

    def labels(self) -> Array:
        return self.mixture.predict(self.X, sample_error_var=self.sample_error_var)

    def feature(self, feature: int | str) -> tuple[int, str]:
        """The number and the name of one of the measured columns."""
        names = self.observations.feature_names
        if self.observations.incomplete.projection is None:
            return read_feature(self.mixture, feature)
        return find_feature(
            [f"x{j}" for j in range(self.values.shape[1])] if names is None else names.tolist(),
            feature,
        )

    def observed(self, column: int) -> Array:
        """Which rows (n,) have the feature."""
        present = ~np.isnan(self.values[:, column])
        if not present.any():
            name = self.feature(column)[1]
            raise ValueError(f"X has no value of feature {name!r} to draw. Choose another feature.")
        return present

    def informative(self, column: int) -> Array:
        """Which rows (n,) have the feature, with an error small enough to belong on the axes."""
        mixture = self.mixture
        variances = self.variances[:, column]
        means = mixture.means_[:, column]
        spreads = true_variances(mixture, mixture.covariances_)[:, column]
        weights = mixture.weights_ / mixture.weights_.sum()
        scatter = weights @ (spreads + (means - weights @ means) ** 2)
        if (background := background_of(mixture)) is not None:
            scatter += mixture.background_weight_ * np.ptp(background.box[:, column]) ** 2 / 12
        scatter += np.median(variances[self.observed(column)])
        return variances <= _UNINFORMATIVE**2 * scatter

    def axis_range(self, column: int, level: float) -> Array:
        """That (2,) of the bulk of the rows, and of all but vast ellipses of components."""
        means = self.mixture.means_[:, column]
        stds = np.sqrt(true_variances(self.mixture, self.mixture.covariances_)[:, column])
        ends = bulk(self.values[self.informative(column), column], means, stds)
        reach = np.sqrt(-2 * np.log1p(-level)) * stds
        tips = np.r_[means - reach, means + reach]
        return with_margins(np.r_[ends, tips[abs(tips - ends.mean()) < 0.65 * np.ptp(ends)]])


def read_measured(
    estimator: Any, X: Any, sample_error_var: Any, as_true: bool = True
) -> MeasuredPoints:
    """``as_true`` is for a display that draws the measured values on the axes of the true ones."""
    if isinstance(estimator, Pipeline) and sample_error_var is not None:
        raise ValueError(
            "sample_error_var would skip the steps of the Pipeline. Pass X as Measurements, or "
            "start the Pipeline with AttachErrors."
        )
    mixture, X = fitted_mixture(estimator, X, HeteroscedasticGaussianMixture)
    observations = observations_for(mixture, X, sample_error_var)
    if as_true and observations.incomplete.projection is not None:
        raise ValueError(
            "Rows with a projection do not lie on the axes of the true features, so this display "
            "cannot draw them. Use FitCheckDisplay, or DensityDisplay without X."
        )
    values, error_var, fields = observations.in_memory()
    values = values.astype(float)
    error_var = error_var.astype(float) * mixture.error_scale_**2
    missing = find_missing(values, error_var)
    values, variances = (np.where(missing, np.nan, a) for a in (values, variances_of(error_var)))
    limit = np.where(missing, 0, 0 if fields.sides() is None else fields.sides())
    return MeasuredPoints(
        mixture, X, sample_error_var, values, variances, error_var, limit, observations
    )
