"""Lists, counts and numbers, as they are written for a reader."""

import math
from collections.abc import Iterable, Mapping
from sys import float_info

import numpy as np

from ..._typing import Array


def listed(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    words = [str(item) for item in items]
    return separator.join(words[:most]) + (f" and {len(words) - most} more" if words[most:] else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def components_named(mask: Array) -> str:
    return ("component " if mask.sum() == 1 else "components ") + listed(np.flatnonzero(mask))


def _exponent(value: float, digits: int) -> int:
    """The power of ten of the leading digit, after rounding to so many digits."""
    return int(f"{value:.{digits - 1}e}".partition("e")[2])


def written(value: float, error: float) -> str:
    """The value, down to the second significant digit of the error.

    An error that is 0 or not finite says nothing about digits, and five are shown.
    """
    if not math.isfinite(value):
        return "n/a" if math.isnan(value) else str(value)
    if value == 0 or not 0 < error < math.inf:
        return f"{value + 0.0:.5g}"
    leading = _exponent(value, float_info.dig)
    last = max(_exponent(error, 2) - 1, leading + 1 - float_info.dig)
    if max(leading, last + 1) >= -4 and last <= 3:
        return f"{round(value, -last) + 0.0:.{max(-last, 0)}f}"
    return f"{value:.{max(leading - last, 0)}e}"


def p_text(p_value: float) -> str:
    """A p-value with four decimals, or the bound that it is below."""
    return "<0.0001" if round(p_value, 4) == 0 else f"{p_value:.4f}"


def q_phrase(heterogeneity: Mapping[str, float]) -> str:
    """Cochran's Q with its degrees of freedom and its p-value."""
    p_value = p_text(heterogeneity["p_value"])
    relation = p_value.replace("<", "< ") if "<" in p_value else f"= {p_value}"
    return f"Q = {heterogeneity['Q']:.2f} on {heterogeneity['dof']:,.10g} df, p {relation}"
