"""Record and compare the number and names of an estimator's input features.

scikit-learn's `validate_data` reads names only from a data frame, which `Measurements` is not.
The wording here follows its own, because users' warning filters and its checks match on it.
"""

import warnings
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._typing import Array


def record_columns(estimator: Any, n_features: int, names: Array | None) -> None:
    """Set `n_features_in_`, and set or remove `feature_names_in_`."""
    estimator.n_features_in_ = n_features
    if names is None:
        vars(estimator).pop("feature_names_in_", None)
    else:
        estimator.feature_names_in_ = names


def input_names(estimator: Any, input_features: Any) -> Array:
    """Return the checked argument of `get_feature_names_out`, or its default."""
    check_is_fitted(estimator)
    fitted, n_features = getattr(estimator, "feature_names_in_", None), estimator.n_features_in_
    if input_features is None:
        input_features = [f"x{j}" for j in range(n_features)] if fitted is None else fitted
    names = np.asarray(input_features, dtype=object)
    if fitted is not None and not np.array_equal(fitted, names):
        raise ValueError("input_features is not equal to feature_names_in_.")
    if len(names) != n_features:
        raise ValueError(
            f"input_features should have length equal to number of features ({n_features}), "
            f"got {len(names)}."
        )
    return names


def check_columns(estimator: Any, n_features: int, names: Array | None) -> None:
    """Raise or warn if the features differ from those that `estimator` was fitted on."""
    owner = type(estimator).__name__
    fitted = getattr(estimator, "feature_names_in_", None)
    if fitted is not None and names is not None:
        if not np.array_equal(fitted, names):
            raise ValueError(_describe_mismatch(set(fitted), set(names)))
    elif fitted is not None:
        message = f"X does not have valid feature names, but {owner} was fitted with feature names"
        warnings.warn(message, stacklevel=2)
    elif names is not None:
        message = f"X has feature names, but {owner} was fitted without feature names"
        warnings.warn(message, stacklevel=2)
    if n_features != estimator.n_features_in_:
        raise ValueError(
            f"X has {n_features} features, but {owner} is expecting {estimator.n_features_in_} "
            "features as input."
        )


def _describe_mismatch(fitted: set[str], given: set[str]) -> str:
    lines = ["The feature names should match those that were passed during fit."]
    for heading, names in (
        ("Feature names unseen at fit time:", sorted(given - fitted)),
        ("Feature names seen at fit time, yet now missing:", sorted(fitted - given)),
    ):
        if names:
            shown = names if len(names) <= 5 else [*names[:5], "..."]
            lines += [heading, *(f"- {name}" for name in shown)]
    if fitted == given:
        lines.append("Feature names must be in the same order as they were in fit.")
    return "\n".join(lines) + "\n"
