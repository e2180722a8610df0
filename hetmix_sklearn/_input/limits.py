"""The flags that mark limits, and the errors of limits that come without any."""

from typing import Any

import numpy as np

from .._typing import Array
from .numeric import is_categorical, is_dask, is_missing
from .validity import variances_of

SIDES = {"upper_limit": 1, "lower_limit": -1}
# The side that each word stands for. The blanks include what a missing entry is as text.
_SIGNS = {
    **dict.fromkeys(["<", "<=", "=<", "<<", "<~", "≤", "≦", "⩽", "≲", "≪", "＜"], 1),
    **dict.fromkeys([">", ">=", "=>", ">>", ">~", "≥", "≧", "⩾", "≳", "≫", "＞"], -1),
    **dict.fromkeys(["", "=", "-", "--", "nan", "none", "null", "na", "<na>", "false"], 0),
}
# The typical error of a longer table is that of this many random rows, which bounds the memory.
_MOST_ROWS = 50_000


def read_marks(column: Any, name: str, argument: str) -> Array | None:
    """Read booleans or signs as the flags of ``argument``, or return None for numbers.

    The result is 1 where flagged, 0 where not, and -1 beside a sign of the other side.
    """
    if is_dask(column):
        return column.astype(np.int8) if column.dtype == bool else None
    # As an array, an Arrow dictionary has labels for its nulls.
    is_dictionary = is_categorical(column) and hasattr(column, "to_pylist")
    entries = np.asarray(column.to_pylist() if is_dictionary else column)
    if entries.dtype.kind not in "bOUST":
        return None
    if hasattr(type(column), "filled"):
        entries = np.where(column.mask, "", entries.astype(object))
    if entries.dtype == bool:
        return entries.astype(np.int8)

    listed = entries.ravel().tolist()
    words = {entry: _as_word(entry) for entry in dict.fromkeys(listed)}
    meanings = {word: side * SIDES[argument] for word, side in _SIGNS.items()} | {"true": 1}
    unknown = [entry for entry, word in words.items() if word not in meanings]
    if not unknown:
        marks = [meanings[words[entry]] for entry in listed]
        return np.array(marks, dtype=np.int8).reshape(entries.shape)
    has_signs = any(map(_SIGNS.get, words.values()))
    if any(map(str.isdigit, words[unknown[0]])) and not has_signs:
        return None
    row = np.unravel_index(listed.index(unknown[0]), entries.shape or 1)[0]
    raise ValueError(
        f"{name} is {unknown[0]!a} in row {row}, but flags of limits are True and False, or '<', "
        f"'>' and blanks. If that marks a limit, use flags == {unknown[0]!a}; if not, blank it."
    )


def _as_word(entry: Any) -> str:
    text = entry.decode(errors="replace") if isinstance(entry, bytes) else str(entry)
    return "" if is_missing(entry) else text.strip().lower()


def refuse_unread_signs(marks: Any, other_flags: Any, name: str, argument: str) -> None:
    """Raise if a sign of the other side is not among ``other_flags``, and would pass as a value."""
    if marks is None or is_dask(marks) or marks.dtype == bool:
        return
    if (unread := (marks == -1) & (other_flags != 1)).any():
        sign, other = (">", "lower_limit") if SIDES[argument] > 0 else ("<", "upper_limit")
        raise ValueError(
            f"{name} is {sign!r} in row {np.argwhere(unread)[0, 0]}, which {argument} does not "
            f"read. Give the same flags as {other} too."
        )


def typical_variances(values: Array, error_var: Any, sides: Any, weight: Any = None) -> Array:
    """Return the median error variance (d,) of each column's detections, or NaN if it has none.

    ``values`` and ``sides`` are (n, d), and ``weight`` is (n,). Any of them may be lazy.
    """
    n, d = values.shape
    variances = np.zeros((1, 1)) if error_var is None else variances_of(error_var)
    if len(variances) == 1:
        return np.broadcast_to(np.asarray(variances, dtype=float)[0], d).copy()
    rows: Any = slice(None)
    if n > _MOST_ROWS:
        rows = np.unique(np.random.default_rng(0).integers(n, size=_MOST_ROWS))
    detected = ~np.isnan(values[rows])
    if sides is not None:
        detected = detected & (sides[rows] == 0)
    variances = np.asarray(np.where(detected, variances[rows], np.nan), dtype=float)
    weight = np.ones(len(variances)) if weight is None else np.asarray(weight[rows], dtype=float)
    typical = np.full(d, np.nan)
    for j, column in enumerate(variances.T):
        if (used := np.isfinite(column) & np.isfinite(weight) & (weight > 0)).any():
            typical[j] = np.quantile(column[used], 0.5, weights=weight[used], method="inverted_cdf")
    return typical


def with_limit_errors(error_var: Array, sides: Any, limit_var: Any) -> Array:
    """Return the errors with ``limit_var`` (d,) for a limit's NaN, and 0 for its covariances."""
    if sides is None or not (is_dask(error_var) or np.isnan(error_var).any()):
        return error_var
    limited = sides != 0
    if error_var.ndim == 3:
        limit_var = np.where(np.eye(sides.shape[1], dtype=bool), limit_var, 0)
        limited = limited[:, :, None] | limited[:, None]
    return np.where(limited & np.isnan(error_var), limit_var, error_var)


def without_limits(values: Array, sides: Any) -> Array:
    return values if sides is None else np.where(sides == 0, values, np.nan)
