"""The flags that mark limits, and the errors of limits that come without any."""

from typing import Any

import numpy as np

from .._typing import Array
from .numeric import as_text, entries_of, is_dask, is_missing
from .validity import variances_of

SIDES = {"upper_limit": 1, "lower_limit": -1}
# The side that each word stands for. The blanks include what a missing entry is as text.
_SIGNS = {
    **dict.fromkeys(["<", "<=", "=<", "<<", "<~", "≤", "≦", "⩽", "≲", "≪", "＜"], 1),
    **dict.fromkeys([">", ">=", "=>", ">>", ">~", "≥", "≧", "⩾", "≳", "≫", "＞"], -1),
    **dict.fromkeys(["", "=", "-", "--", "nan", "none", "null", "na", "<na>", "false"], 0),
}
# The most rows that are read to judge a whole table, which bounds the memory for a lazy one.
SAMPLED_ROWS = 50_000


def read_marks(column: Any, name: str, argument: str) -> Array | None:
    """Read booleans or signs as the marks of ``argument``, or return None for numbers.

    Marks are booleans, or else int8: 1 where flagged, 0 where not, and -1 beside a sign of the
    other side.
    """
    entries = column if is_dask(column) else entries_of(column)
    if entries.dtype == bool:
        return entries
    if is_dask(column) or entries.dtype.kind not in "OUST":
        return None

    listed = entries.ravel().tolist()
    words = {e: "" if is_missing(e) else as_text(e).lower() for e in dict.fromkeys(listed)}
    meanings = {word: side * SIDES[argument] for word, side in _SIGNS.items()} | {"true": 1}
    unknown = [entry for entry, word in words.items() if word not in meanings]
    if not unknown:
        marks = [meanings[words[entry]] for entry in listed]
        return np.array(marks, dtype=np.int8).reshape(entries.shape)
    first = unknown[0]
    has_signs = any(map(_SIGNS.get, words.values()))
    if any(map(str.isdigit, words[first])) and not has_signs:
        return None
    row = np.unravel_index(listed.index(first), entries.shape or 1)[0]
    raise ValueError(
        f"{name} is {first!a} in row {row}, but flags of limits are True and False, or '<', "
        f"'>' and blanks. If that marks a limit, use flags == {first!a}; if not, blank it."
    )


def as_flags(marks: dict[str, Any], **titles: str) -> dict[str, Any]:
    """Turn the `read_marks` of both sides into flags. Messages call them by their `titles`.

    Raises if a sign is flagged on neither side, because its limit would pass as a value.
    """
    flags = {}
    for argument, other, sign in zip(SIDES, reversed(SIDES), "><", strict=True):
        own = flags[argument] = marks[argument]
        if own is None or own.dtype != np.int8:
            continue
        if (unread := (own == -1) & (marks[other] != 1)).any():
            raise ValueError(
                f"{titles.get(argument, argument)} is {sign!r} in row {np.argwhere(unread)[0, 0]}, "
                f"which {argument} does not read. Give the same flags as {other} too."
            )
        flags[argument] = own == 1
    return flags


def typical_variances(values: Array, error_var: Any, sides: Any, weight: Any = None) -> Array:
    """Return the median error variance (d,) of each column's detections, or NaN if it has none.

    ``values`` and ``sides`` are (n, d), and ``weight`` is (n,). Any of them may be lazy.
    """
    n, d = values.shape
    variances = np.zeros((1, 1)) if error_var is None else variances_of(error_var)
    if len(variances) == 1:
        return np.broadcast_to(np.asarray(variances, dtype=float)[0], d).copy()
    rows: Any = slice(None)
    if n > SAMPLED_ROWS:
        rows = np.unique(np.random.default_rng(0).integers(n, size=SAMPLED_ROWS))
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
    """Return the values with NaN in the place of limits."""
    return values if sides is None else np.where(sides == 0, values, np.nan)
