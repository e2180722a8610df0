"""Read arguments that hold one entry per row."""

from collections.abc import Sized
from typing import Any

import numpy as np

from .._typing import Array
from .labels import align_rows, is_missing, row_index
from .measurements import Measurements
from .numeric import as_numeric


def read_row_vector(data: Any, name: str, X: Any) -> Array:
    """Return a numeric argument with shape (n,), its rows paired with those of `X`.

    A scalar is broadcast (read-only), and lazy arrays stay lazy. Values are not checked.
    """
    array = as_numeric(_align(data, name, X), name)
    if array.ndim == 0:
        return np.broadcast_to(np.asarray(array), _count_rows(X))
    return _one_per_row(array, name, X)


def read_groups(groups: Any, X: Any) -> Array:
    """Return codes 0, 1, ... of shape (n,) for labels of any hashable type, in sorted order."""
    groups = _align(groups, "groups", X)
    if isinstance(groups, list | tuple) and not any(isinstance(label, list) for label in groups):
        # np.asarray would unpack tuples, and merge 1 with "1".
        groups = np.fromiter(groups, dtype=object)
    labels = _one_per_row(np.asarray(groups), "groups", X)

    are_objects = labels.dtype == object
    missing = np.array([is_missing(label) for label in labels]) if are_objects else labels != labels
    if np.ma.isMaskedArray(groups):
        missing |= np.ma.getmaskarray(groups).ravel()
    if missing.any():
        raise ValueError(
            f"groups has no label in row {np.argmax(missing)}. Give a row that belongs to no "
            "group a label of its own."
        )
    if not are_objects:
        return np.unique(labels, return_inverse=True)[1]
    try:
        distinct = sorted(set(labels))
    except TypeError:  # labels of mixed types have no order of their own
        distinct = sorted(set(labels), key=repr)
    codes = {label: code for code, label in enumerate(distinct)}
    return np.array([codes[label] for label in labels], dtype=np.intp)


def _align(data: Any, name: str, X: Any) -> Any:
    return align_rows(data, name, X.index if isinstance(X, Measurements) else row_index(X))


def _count_rows(X: Any) -> int:
    return len(X if isinstance(X, Sized) else np.asarray(X))


def _one_per_row(array: Array, name: str, X: Any) -> Array:
    n = _count_rows(X)
    if array.shape not in ((n,), (n, 1)):
        raise ValueError(
            f"{name} has shape {array.shape}, but X has {n} rows. Pass one entry per row, "
            f"with shape ({n},)."
        )
    return array if array.ndim == 1 else array[:, 0]
