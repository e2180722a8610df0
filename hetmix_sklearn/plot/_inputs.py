"""The estimator and the rows that a display was given, checked and read."""

from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.utils.validation import check_is_fitted

from .. import ErrorsInVariablesRegression, HeteroscedasticGaussianMixture, Measurements
from .._data.containers import columns_of
from .._data.labels import align_rows, find_feature, input_names, read_feature, row_index
from .._data.meta_estimators import last_step
from .._data.observations import Observations, read_row_vector
from .._estimator.base import BaseMixture
from .._estimator.inspection import arguments_for, is_model_of_values, weights_for
from .._estimator.reader import Arguments
from .._estimator.settings import check_weights
from .._models.gaussian.described import has_covariates
from .._typing import Array
from ._features import Feature, InMemory


def _unwrapped(estimator: Any, X: Any = None) -> tuple[Any, Any]:
    """What stands at the end of any pipelines and frozen estimators, and X as it arrives there."""
    estimator, X = last_step(estimator, X)
    if isinstance(estimator, FrozenEstimator):
        return _unwrapped(estimator.estimator, X)
    return estimator, X


def fitted_mixture(estimator: Any, X: Any = None, *required: type) -> tuple[Any, Any]:
    """The fitted mixture, alone or at the end of a pipeline, and X as it arrives there."""
    mixture, X = _unwrapped(estimator, X)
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
    if not isinstance(value, Real) or not np.isfinite(float(value)):
        raise ValueError(f"{name} must be a finite number on the scale of the fit, got {value!r}.")
    return float(value)


def read_row_labels(labels: Any, X: Any, rows: Observations) -> list[str]:
    """Take a label for each row from the argument, the column that it names, or the index."""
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


class MeasuredPoints(NamedTuple):
    """A model of values, with rows in memory.

    Attributes
    ----------
    mixture : estimator
    X, sample_error_var
        As the estimator's methods take them.
    in_memory : tuple
        The values, errors and other fields as they were given.
    observations : Observations
    """

    mixture: Any
    X: Any
    sample_error_var: Any
    in_memory: InMemory
    observations: Observations

    @property
    def given(self) -> Any:
        """The rows as the argument ``given`` of a model with covariates; None for any other."""
        if not (
            isinstance(self.mixture, HeteroscedasticGaussianMixture)
            and has_covariates(self.mixture)
        ):
            return None
        if self.sample_error_var is None:
            return self.X
        return Measurements(self.X, self.sample_error_var)

    def labels(self) -> Array:
        """The most probable component (n,) of each row; 0 if the estimator cannot predict one."""
        if not hasattr(self.mixture, "predict"):
            return np.zeros(len(self.observations.values), int)
        return self.mixture.predict(self.X, sample_error_var=self.sample_error_var)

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


def read_measured(
    estimator: Any, X: Any, sample_error_var: Any, *, any_model: bool = False, as_true: bool = True
) -> MeasuredPoints:
    """Read the rows of a Gaussian mixture or, with ``any_model``, of any model of values.

    ``as_true`` is for a display that draws the measured values on the axes of the true ones.
    """
    # A frozen pipeline shows its steps too.
    if hasattr(estimator, "steps") and sample_error_var is not None:
        raise ValueError(
            "sample_error_var would skip the steps of the Pipeline. Pass X as Measurements, or "
            "start the Pipeline with AttachErrors."
        )
    any_model &= is_model_of_values(_unwrapped(estimator)[0])
    mixture, X = fitted_mixture(
        estimator, X, BaseMixture if any_model else HeteroscedasticGaussianMixture
    )
    observations = arguments_for(mixture, X, None, {"sample_error_var": sample_error_var}).X
    if as_true and observations.incomplete.projection is not None:
        raise ValueError(
            "Rows with a projection do not lie on the axes of the true features, so this display "
            "cannot draw them. Use FitCheckDisplay, or DensityDisplay without X."
        )
    return MeasuredPoints(mixture, X, sample_error_var, observations.in_memory(), observations)


def read_features(rows: MeasuredPoints, features: Any) -> list[Feature]:
    """The features of a display that draws them in pairs."""
    if rows.observations.n_true < 2:
        raise ValueError("estimator has one feature, and no ellipses. Use DensityDisplay.")
    found = [rows.feature(feature, "features") for feature in np.array(features, object).flat]
    if not 2 <= len(found) == len({feature.column for feature in found}):
        raise ValueError(f"features must be two different features, or more; got {features!r}.")
    return found
