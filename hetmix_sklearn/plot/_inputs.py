"""The estimator and the rows that a display was given, checked and read."""

from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from .. import ErrorsInVariablesRegression, HeteroscedasticGaussianMixture, Measurements
from .._data.labels import find_feature, input_names, read_feature
from .._data.meta_estimators import last_step
from .._data.observations import Observations, read_row_vector
from .._estimator.base import BaseMixture
from .._estimator.inspection import arguments_for, weights_for
from .._estimator.reader import Arguments
from .._estimator.settings import check_weights
from .._models.gaussian.described import has_covariates, true_moments
from .._typing import Array
from ._features import Feature


def fitted_mixture(estimator: Any, X: Any = None, *required: type) -> tuple[Any, Any]:
    """The fitted mixture inside any pipelines and frozen estimators, and X as it arrives there."""
    mixture, X = last_step(estimator, X)
    if isinstance(mixture, FrozenEstimator):
        return fitted_mixture(mixture.estimator, X, *required)
    if not isinstance(mixture, required or BaseMixture):
        wanted = " or ".join(cls.__name__ for cls in required) or "mixture of hetmix_sklearn"
        raise TypeError(
            f"estimator must be a {wanted}, or a Pipeline that ends in one, for this display; got "
            f"{type(mixture).__name__}."
        )
    check_is_fitted(mixture)
    return mixture, X


def per_row(data: Any, name: str, rows: Observations, default: float = 0) -> Array:
    """Read an argument that has a number for each row, as (n,)."""
    return np.asarray(read_row_vector(default if data is None else data, name, rows), dtype=float)


def row_weights(mixture: Any, sample_weight: Any, rows: Observations) -> Array:
    """Read ``sample_weight``, on the scale on which the estimator takes it."""
    weights = per_row(sample_weight, "sample_weight", rows, 1)
    check_weights(weights, 0)
    return weights_for(mixture, weights)


def read_position(value: Any, name: str) -> float:
    """Read an argument that is one place on an axis."""
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise ValueError(f"{name} must be a finite number on the scale of the fit, got {value!r}.")
    return float(value)


def name_of(series: Any, default: str) -> str:
    """The name of one column, if it has any."""
    if isinstance(series, Measurements) and series.feature_names is not None:
        return series.feature_names[0]
    return str(getattr(series, "name", None) or default)


def read_responses(
    model: Any, X: Any, y: Any, **keywords: Any
) -> tuple[Arguments, Feature, dict[str, Any]]:
    """A regression's arguments in its units, its y, and those keywords that the model takes."""
    if isinstance(model, ErrorsInVariablesRegression):
        for name in "groups", "sample_error_var":
            if keywords.pop(name) is not None:
                raise ValueError("ErrorsInVariablesRegression takes no groups or sample_error_var.")
    given = arguments_for(model, X, y, keywords)
    if given.y is None:
        raise ValueError("y is None. Pass the responses of the regression, as to fit.")
    model.score(X, y, **keywords)  # which checks the numbers
    name = name_of(y, "y") if y is not None else read_feature(model, model.target)[1]
    errors = None if given.y_error_var is None else given.y_error_var[:, None]
    rows = Observations(given.y[:, None], errors, [None], None, None, given.y_fields)
    return given, Feature(model, rows.in_memory(), -1, name), keywords


class MeasuredRows:
    """A Gaussian mixture, or one of ``other_models`` of the values of X, with rows in memory.

    ``as_true`` is for a display that draws the measured values on the axes of the true ones.

    Attributes
    ----------
    mixture : estimator
    X, sample_error_var
        As the estimator's methods take them.
    given
        The rows as the argument ``given`` of a model with covariates; None for any other.
    observations : Observations
    in_memory : tuple
        The values, errors and other fields as they were given.
    """

    def __init__(
        self,
        estimator: Any,
        X: Any,
        sample_error_var: Any,
        *other_models: type,
        as_true: bool = True,
    ) -> None:
        # A frozen pipeline shows its steps too.
        if hasattr(estimator, "steps") and sample_error_var is not None:
            raise ValueError(
                "sample_error_var would skip the steps of the Pipeline. Pass X as Measurements, or "
                "start the Pipeline with AttachErrors."
            )
        mixture, X = fitted_mixture(estimator, X, HeteroscedasticGaussianMixture, *other_models)
        observations = arguments_for(mixture, X, None, {"sample_error_var": sample_error_var}).X
        if as_true and observations.incomplete.projection is not None:
            raise ValueError(
                "Rows with a projection do not lie on the axes of the true features, so this "
                "display cannot draw them. Use FitCheckDisplay, or DensityDisplay without X."
            )
        self.mixture = mixture
        self.observations = observations
        self.in_memory = observations.in_memory()
        self.X = X
        self.sample_error_var = sample_error_var
        self.given = None
        if not isinstance(mixture, other_models) and has_covariates(mixture):
            self.given = X if sample_error_var is None else Measurements(X, sample_error_var)

    @cached_property
    def labels(self) -> Array:
        """The most probable component (n,) of each row; 0 if the estimator cannot predict one."""
        if hasattr(self.mixture, "predict"):
            return self.mixture.predict(self.X, sample_error_var=self.sample_error_var)
        return np.zeros(len(self.observations.values), int)

    def feature(self, feature: int | str, argument: str = "feature") -> Feature:
        """Look a column up by its number or its name. It must have a value."""
        names: Any = self.observations.feature_names
        if self.observations.incomplete.projection is None:
            names = input_names(self.mixture, None)
        elif names is None:
            names = [f"x{j}" for j in range(self.observations.values.shape[1])]
        column, name = find_feature(list(names), feature, argument)
        found = Feature(self.mixture, self.in_memory, column, name)
        if not found.observed.any():
            raise ValueError(f"X has no value of feature {name!r} to draw. Choose another feature.")
        return found

    def features(self, features: Any) -> list[Feature]:
        """Look up the columns of a display that draws them in pairs."""
        if self.observations.n_true < 2:
            raise ValueError("estimator has one feature, and no ellipses. Use DensityDisplay.")
        found = [self.feature(feature, "features") for feature in np.array(features, object).flat]
        if not 2 <= len(found) == len({feature.column for feature in found}):
            raise ValueError(f"features must be two different features, or more; got {features!r}.")
        return found

    def marks(self, feature: Feature, shown: Array) -> dict[str, Any]:
        """The fields of a `PointsDisplay` of the rows that are flagged as shown."""
        return dict(
            limits=feature.limits[shown],
            spans=feature.spans[shown],
            labels=self.labels[shown],
            weights=self.mixture.weights_,
        )


def means_and_stds(mixture: Any, given: Any, column: int) -> tuple[Array, Array]:
    """The `true_moments` (K,) of one feature in the components."""
    means, variances = true_moments(mixture, given, [column])
    return means.ravel(), np.sqrt(variances.ravel())
