"""Row and column labels of tables, and the pairing of two tables by them."""

import re
import sys
from importlib import import_module
from typing import Any

import numpy as np

from .._typing import Array


def is_pandas(data: object) -> bool:
    """Tell whether `data` is a pandas DataFrame or Series, without importing pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def frame_library(data: object) -> str | None:
    """Return "pandas" or "polars" for their tables, and None for anything else."""
    if is_pandas(data):
        return "pandas"
    is_polars = isinstance(data, getattr(sys.modules.get("polars"), "DataFrame", ()))
    return "polars" if is_polars else None


def make_frame(library: str, rows: Array, names: list[str]) -> Any:
    """Return `rows` (n, d) as a DataFrame of `library`, "pandas" or "polars"."""
    if library == "pandas":
        return import_module("pandas").DataFrame(rows, columns=names)
    return import_module("polars").DataFrame(rows, schema=names, orient="row")


def is_missing(entry: Any) -> bool:
    """Tell whether one entry is None, masked, NaN, NaT or pandas' NA."""
    if entry is None or entry is np.ma.masked:
        return True
    if entry is getattr(sys.modules.get("pandas"), "NA", None):
        return True
    return not isinstance(entry, np.ndarray) and bool(entry != entry)


def column_labels(data: Any) -> list[Any] | None:
    """Return the column labels of a table or structured array, and None for anything else."""
    if isinstance(data, np.ndarray):
        return list(data.dtype.names) if data.dtype.names else None
    if is_pandas(data):
        return data.columns.tolist() if data.ndim == 2 else None
    # pyarrow's `columns` holds the data, so `column_names` goes first.
    labels = getattr(data, "column_names", None) or getattr(data, "columns", None)
    return None if labels is None else list(labels)


def table_column(table: Any, position: int) -> Any:
    """Return one column of a table or of a 2-D array."""
    if is_pandas(table):
        return table.iloc[:, position]
    labels = column_labels(table)
    return table[:, position] if labels is None else table[labels[position]]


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
    """Return the index of a pandas object, and None for anything else."""
    return data.index if is_pandas(data) else None


def align_rows(data: Any, name: str, index: Any) -> Any:
    """Put the rows of a pandas object in the order of X's `index`, or refuse to pair them.

    Anything without an index, or of another length, is left to the caller's shape check.
    """
    own = row_index(data)
    if own is None or index is None or len(own) != len(index) or len(own) == 1 or own.equals(index):
        return data

    by_position = f"If the rows already match by position, pass {name}.to_numpy()."
    if not (own.is_unique and index.is_unique):
        raise ValueError(
            f"{name} and X have different indexes with repeated labels, so their rows cannot be "
            f"paired by label. {by_position}"
        )
    order = own.get_indexer(index)
    if (order < 0).any():
        # Cross-validation splits by position, so a shuffled index arrives here as other labels.
        row = int(np.argmax(order < 0))
        raise ValueError(
            f"{name} and X have different indexes: {name} has no label {index.tolist()[row]!r} "
            f"(row {row} of X). To pair the rows by label, pass {name}.loc[X.index]. {by_position}"
        )
    if any(labels.equals(sys.modules["pandas"].RangeIndex(len(own))) for labels in (own, index)):
        raise ValueError(
            f"{name} and X have the same index labels in another order, and one index is the "
            "default 0, 1, 2, ..., which may only count the rows. To pair the rows by label, "
            f"pass {name}.loc[X.index]. {by_position}"
        )
    return data.iloc[order]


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
    are_strings = all(isinstance(label, str) for label in labels + features)
    own, wanted = (_stems(labels), _stems(features)) if are_strings else (labels, features)
    if set(own) == set(wanted) and len(set(own)) == len(own):
        if list(range(len(own))) in (own, wanted):
            raise ValueError(
                f"{name} and X have the same column labels in another order, and one has the "
                "default 0, 1, 2, ..., which may only count the columns. To pair them by label, "
                f"pass {name}[X.columns]; by position, {name}.to_numpy()."
            )
        return None if own == wanted else [own.index(stem) for stem in wanted]

    feature_words = [_words(feature) for feature in features]
    for position, label in enumerate(labels):
        label_words = _words(label)
        named = [i for i, words in enumerate(feature_words) if words and words <= label_words]
        if named and position not in named:
            raise ValueError(
                f"{name} column {label!r} seems to belong to {features[named[0]]!r}, but stands "
                f"in the place of {features[position]!r}. Give the columns of {name} the names "
                f"of those of X, or pass {name}.to_numpy() to pair them by position."
            )
    return None


def _stems(labels: list[str]) -> list[str]:
    """Strip the prefix and the suffix that all labels share."""
    while all(labels) and len({label[0] for label in labels}) == 1:
        labels = [label[1:] for label in labels]
    while all(labels) and len({label[-1] for label in labels}) == 1:
        labels = [label[:-1] for label in labels]
    return labels


def _words(label: Any) -> set[Any]:
    return set(re.findall(r"[^\W_]+", label.casefold())) if isinstance(label, str) else {label}
