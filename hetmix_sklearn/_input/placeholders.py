"""Refuse a code for a missing value, such as -99 ± 0, that would be fitted as an exact one."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._typing import Array
from .features import column_label
from .validity import variances_of

# A code lies outside the values with errors by this many times their range. If it is written
# with nines alone, as 99.99 is, the range itself is enough.
_FAR = 20
# The most distinct codes in a column. More are a population that was measured exactly.
_MOST_CODES = 3
# The most distinct outliers among which those written with nines are still codes.
_MOST_WITH_NINES = 12


def refuse_placeholders(
    map_chunks: Callable[[Any], list[Any]], names: Any, name: str = "X"
) -> None:
    """Raise for exact values far outside their column's other ones. A zero count is no code.

    ``map_chunks(function)`` lists ``function((values, error_var, weight), first_row)`` for each
    chunk of the checked rows. `names` are those of the columns, or None.
    """
    ranges = map_chunks(_range_with_errors)
    lows, highs, errors, n_noisy, n_exact = map(np.array, zip(*ranges, strict=True))
    for j in np.flatnonzero(n_noisy.any(axis=0) & n_exact.any(axis=0)).tolist():
        scan = partial(_exact_outliers, j, lows[:, j].min(), highs[:, j].max(), errors[:, j].min())
        found = map_chunks(scan)
        rows = {value: row for chunk in found[::-1] for value, row in chunk.items()}
        # Nobody picks a code with a long fraction. Seven digits hide the rounding of float32.
        codes = [v for v in rows if _is_nines(v) and len(rows) <= _MOST_WITH_NINES]
        if len(rows) <= _MOST_CODES:
            codes += [v for v in rows if v % 1 == 0 or f"{v:.7g}" == f"{v:.5g}"]
        if codes and len(rows) <= n_noisy[:, j].sum() / 2:
            value = min(codes, key=rows.__getitem__)
            where = f"X column {column_label(names, j)}" if name == "X" else name
            raise ValueError(
                f"{where} is {value:g} ± 0 in row {rows[value]}, far outside the rows that have "
                "errors. If it marks a missing value, say so, as in AttachErrors(..., missing="
                f"[{value!r}]), or give it a variance of inf. If it is real, give it its error."
            )


def _is_nines(value: float) -> bool:
    return re.fullmatch(r"-9|-?9[9.]*9(e.*)?", f"{value:.7g}") is not None


def _split(chunk: tuple[Any, ...]) -> tuple[Array, Array]:
    """Return the values and their standard deviations, inf where they do not count; (n, d)."""
    values, error_var, weight = chunk
    counts = ~np.isnan(values) if weight is None else ~np.isnan(values) & (weight > 0)[:, None]
    return values, np.sqrt(np.where(counts, variances_of(error_var), np.inf))


def _range_with_errors(chunk: tuple[Any, ...], first_row: int) -> list[Array]:
    """Return each column's ends, least error, and numbers of noisy and of exact values.

    Each value is drawn in by its error, so that one such as 9999 ± 10⁶ widens nothing.
    """
    values, stds = _split(chunk)
    noisy = (stds > 0) & (stds < np.inf)
    values = np.where(noisy, values, 0.0)
    errors = np.where(noisy, stds, np.inf)
    low = (values + errors).min(axis=0)
    high = (values - errors).max(axis=0)
    return [low, high, errors.min(axis=0), noisy.sum(axis=0), (stds == 0).sum(axis=0)]


@np.errstate(over="ignore")
def _exact_outliers(
    column: int, low: float, high: float, error: float, chunk: tuple[Any, ...], first_row: int
) -> dict[float, int]:
    """Return the first row of each distinct outlier, stopping once they are too many for codes."""
    values, stds = (array[:, column] for array in _split(chunk))
    distances = np.maximum(low - values, values - high)
    width = abs(high - low) + 2 * error
    rows = np.flatnonzero((stds == 0) & (values != 0) & (distances > width))
    found: dict[float, int] = {}
    for row in rows[np.unique(values[rows], return_index=True)[1]]:
        if distances[row] > _FAR * width or _is_nines(values[row]):
            found[float(values[row])] = first_row + row
        if len(found) > _MOST_WITH_NINES:
            break
    return found
