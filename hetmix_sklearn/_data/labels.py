"""The names of features and the labels of rows, and the pairing of two tables by them."""

import re
import warnings
from functools import lru_cache
from typing import Any

import numpy as np
from sklearn.base import OneToOneFeatureMixin

from .._typing import Array
from .containers import columns_of, is_dask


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


def position_of(column: Any, labels: list[Any]) -> int | None:
    """Return the place among `labels` of a column's name or number, or None if it has none."""
    if isinstance(column, str) and column in labels:
        return labels.index(column)
    is_number = isinstance(column, int | np.integer) and not isinstance(column, bool)
    return int(column) % len(labels) if is_number and -len(labels) <= column < len(labels) else None


def find_feature(names: list[str], feature: Any, argument: str = "feature") -> tuple[int, str]:
    """Return the number and the name of the one of `names` that is given by either."""
    if (number := position_of(feature, names)) is not None:
        return number, names[number]
    raise ValueError(
        f"{argument} holds {feature!r}, which is no feature of the model. Use a number from 0 to "
        f"{len(names) - 1}, or one of {names}."
    )


# What people put around a column's name to name its error, with the separators left out.
_ERROR = "(?:err(?:or)?s?|var(?:iance)?s?|std(?:ev)?|sig(?:ma)?|unc(?:ertainty)?|s[de]i?|e[mp]|vi)"
_AROUND = re.compile(f"(?:{_ERROR}*|[desv]) (?:{_ERROR}*|[esv]|(?:err|std|var).*)")


def column_labels(data: Any, name: str = "X") -> list[Any] | None:
    """Return the column labels of a table or structured array, and None for anything else."""
    columns = columns_of(data, name)
    return None if columns is None else list(columns)


def lone_label(data: Any) -> Any:
    """Return the name of a Series or of a table's first column, and None for anything else."""
    label = (column_labels(data) or [getattr(data, "name", None)])[0]
    return label if isinstance(label, str) and not is_dask(data) else None


def feature_names(labels: list[Any] | None) -> Array | None:
    """Apply scikit-learn's rule: column labels are feature names if all are strings."""
    are_strings = [isinstance(label, str) for label in labels or ()]
    if not any(are_strings):
        return None
    if not all(are_strings):
        raise TypeError(
            "Feature names are only supported if all input features have string names, but the "
            f"columns of X are {labels}. Convert them with X.columns = X.columns.astype(str)."
        )
    return np.array(labels, dtype=object)


def row_index(data: Any) -> Any:
    """Return the pandas index of a pandas object or of `Measurements`, and else None."""
    index = getattr(data, "index", None)
    return index if hasattr(index, "get_indexer") else None


def align_rows(data: Any, name: str, index: Any, X: str = "X") -> Any:
    """Put the rows of a pandas object in the order of the `index` of `X`, or refuse to pair them.

    Anything without an index, or of another length, is left to the caller's shape check.
    """
    own = row_index(data)
    if own is None or index is None or len(own) != len(index) or len(own) == 1:
        return data
    refuse_crossed_levels(own, index, name)
    if own.equals(index):
        return data

    by_position = f"If the rows already match by position, pass {name}.to_numpy()."
    either_way = f"To pair the rows by label, pass {name}.loc[{X}.index]. {by_position}"
    if not (own.is_unique and index.is_unique):
        raise ValueError(
            f"{name} and {X} have different indexes with repeated labels, so their rows cannot be "
            f"paired by label. {by_position}"
        )
    order = own.get_indexer(index)
    if (order < 0).any():
        # Cross-validation splits by position, so a shuffled index arrives here as other labels.
        row = int(np.argmax(order < 0))
        raise ValueError(
            f"{name} and {X} have different indexes: {name} has no label {index.tolist()[row]!r} "
            f"(row {row} of {X}). {either_way}"
        )
    if any(np.array_equal(labels, np.arange(len(own))) for labels in (own, index)):
        raise ValueError(
            f"{name} and {X} have the same index labels in another order, and one index is the "
            f"default 0, 1, 2, ..., which may only count the rows. {either_way}"
        )
    return getattr(data, "iloc", data)[order]


def refuse_crossed_levels(own: Any, other: Any, name: str) -> None:
    """Raise if two MultiIndexes order their levels differently: pandas pairs those by position."""
    levels, wanted = (list(getattr(labels, "names", ())) for labels in (own, other))
    if any(a not in (None, b) and a in wanted for a, b in zip(levels, wanted, strict=False)):
        raise ValueError(
            f"The labels of {name} have the levels {levels}, where {wanted} are expected. Pass "
            f"{name}.reorder_levels({wanted}), with axis=1 if they label the columns."
        )


def column_order(
    labels: list[Any] | None, name: str, features: list[Any] | None
) -> list[int] | None:
    """Return the position of each feature's column among `labels`, or None to pair in order.

    Labels match when they are equal, or equal but for a prefix and suffix common to their
    table ("a_err" and "a"; "radius error" and "mean radius"). Labels that say nothing about
    the features pair by position, and labels that contradict their position are refused.
    """
    if labels is None or features is None or len(labels) != len(features) or labels == features:
        return None
    own = labels
    wanted = features
    if all(isinstance(label, str) for label in labels + features):
        own = stems(labels)
        wanted = stems(features)
    if set(own) == set(wanted) and len(set(own)) == len(own):
        if list(range(len(own))) in (own, wanted):
            raise ValueError(
                f"{name} and X have the same column labels in another order, and one has the "
                "default 0, 1, 2, ..., which may only count the columns. To pair them by label, "
                f"pass {name}[X.columns]; by position, {name}.to_numpy()."
            )
        return None if own == wanted else [own.index(stem) for stem in wanted]

    for label, feature in zip(labels, features, strict=True):
        if (named := named_after(label, features)) and feature not in named:
            raise ValueError(
                f"{name} column {label!r} seems to belong to {named[0]!r}, but stands "
                f"in the place of {feature!r}. Give the columns of {name} the names "
                f"of those of X, or pass {name}.to_numpy() to pair them by position."
            )
    return None


def is_error_of(label: Any, column: Any) -> bool:
    """Tell whether `label` names the error of `column`: "x_err", "e_x", "dx" or "x" for "x"."""
    text, _ = _parsed(label)
    name, _ = _parsed(column)
    if not name or name not in text or re.fullmatch(f"{_ERROR}+", text):
        return False
    return any(_AROUND.fullmatch(" ".join(split(name, 1))) for split in (text.split, text.rsplit))


def named_after(label: Any, columns: list[Any]) -> list[Any]:
    """Return the columns whose error `label` names, or else those whose words it all holds."""
    exact = [column for column in columns if is_error_of(label, column)]
    return exact or [c for c in columns if _parsed(c)[1] and _parsed(c)[1] <= _parsed(label)[1]]


@lru_cache(maxsize=4096)
def _parsed(label: Any) -> tuple[str, set[Any]]:
    """Return a label without case, separators or a leading "mean", and the set of its words."""
    if not isinstance(label, str):
        return "", {label}
    words = re.findall(r"[^\W_]+", label.casefold())
    has_prefix = len(words) > 1 and words[0] == "mean"
    return "".join(words[1:] if has_prefix else words), set(words)


def stems(labels: list[str]) -> list[str]:
    """Strip the prefix and the suffix that all labels share."""
    while all(labels) and len({label[0] for label in labels}) == 1:
        labels = [label[1:] for label in labels]
    while all(labels) and len({label[-1] for label in labels}) == 1:
        labels = [label[:-1] for label in labels]
    return labels
