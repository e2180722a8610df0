"""Lists and counts in words."""

from collections.abc import Iterable

import numpy as np

from .._typing import Array


def listed(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    words = [str(item) for item in items]
    return separator.join(words[:most]) + (f" and {len(words) - most} more" if words[most:] else "")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def components_named(mask: Array) -> str:
    return ("component " if mask.sum() == 1 else "components ") + listed(np.flatnonzero(mask))
