"""Record and compare the number and names of an estimator's input features."""

import warnings
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from .._typing import Array


def column_label(names: Array | None, column: int | np.integer) -> str:
    """Return a column as messages show it: its quoted name, or else its number."""
    return str(column) if names is None else repr(names[column])


def record_columns(estimator: Any, n_features: int, names: Array | None) -> None:
    """Set `n_features_in_`, and set or remove `feature_names_in_`."""
    estimator.n_features_in_ = n_features
    if names is None:
        vars(estimator).pop("feature_names_in_", None)
    else:
        estimator.feature_names_in_ = names


def input_names(estimator: Any, input_features: Any) -> Array:
    """Return the checked argument of `get_feature_names_out`, or its default."""
    return OneToOneFeatureMixin.get_feature_names_out(estimator, input_features)


def check_columns(estimator: Any, n_features: int, names: Array | None) -> None:
    """Raise or warn if the features differ from those that `estimator` was fitted on.

    scikit-learn's `validate_data` reads names only from a data frame, which `Measurements` is not.
    The wording follows its own, because users' warning filters and its checks match on it.
    """
    owner = type(estimator).__name__
    fitted: Any = getattr(estimator, "feature_names_in_", None)
    if (fitted is None) != (names is None):
        message = (
            f"X does not have valid feature names, but {owner} was fitted with feature names"
            if names is None
            else f"X has feature names, but {owner} was fitted without feature names"
        )
        warnings.warn(message, stacklevel=2)
    elif names is not None and not np.array_equal(fitted, names):
        raise ValueError(_describe_mismatch(set(fitted), set(names)))
    if n_features != estimator.n_features_in_:
        raise ValueError(
            f"X has {n_features} features, but {owner} is expecting {estimator.n_features_in_} "
            "features as input."
        )


def _describe_mismatch(fitted: set[str], given: set[str]) -> str:
    message = "The feature names should match those that were passed during fit.\n"
    for heading, names in (
        ("Feature names unseen at fit time:", sorted(given - fitted)),
        ("Feature names seen at fit time, yet now missing:", sorted(fitted - given)),
    ):
        if names:
            shown = names if len(names) <= 5 else [*names[:5], "..."]
            message += "\n- ".join([heading, *shown]) + "\n"
    if fitted == given:
        message += "Feature names must be in the same order as they were in fit.\n"
    return message


def read_feature(mixture: Any, feature: Any, argument: str = "feature") -> tuple[int, str]:
    """Return the number and the name of a fitted model's feature that is given by either."""
    return find_feature(input_names(mixture, None).tolist(), feature, argument)


def find_feature(names: list[str], feature: Any, argument: str = "feature") -> tuple[int, str]:
    """Return the number and the name of the one of `names` that is given by either."""
    if isinstance(feature, str) and feature in names:
        return names.index(feature), feature
    if isinstance(feature, int | np.integer) and -len(names) <= feature < len(names):
        return int(feature) % len(names), names[feature]
    raise ValueError(
        f"{argument} holds {feature!r}, which is no feature of the model. Use a number from 0 to "
        f"{len(names) - 1}, or one of {names}."
    )
