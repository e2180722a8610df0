"""Memory maps on their way to other processes.

joblib sends any array that lies in a `numpy.memmap` as the name of its file. It misreads transposed
and reversed views, and cannot know that a map was edited in memory or that its file was replaced.
So it is never shown a user's map.
"""

import mmap
import os
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from ._typing import Array

# Bounds the memory that the comparison of a view with its file takes.
_NUMBERS_COMPARED_AT_ONCE = 2**16


def _whole_map(array: Any) -> np.memmap | None:
    """Return the memory map that an array is a view of, if any."""
    while (base := getattr(array, "base", None)) is not None:
        if isinstance(base, mmap.mmap) and isinstance(array, np.memmap):
            return array
        array = base
    return None


def _is_mapped(value: Any) -> bool:
    return type(value) in (np.ndarray, np.memmap) and _whole_map(value) is not None


def detached(value: Any) -> Any:
    """Turn a mapped array into a plain one on the same memory, which joblib sends by contents.

    Any other value is returned as it is.
    """
    return np.asarray(memoryview(value)) if _is_mapped(value) else value


def sendable(value: Any) -> Any:
    """Wrap a mapped array in `MappedRows`. Any other value is returned as it is."""
    return MappedRows(value) if _is_mapped(value) else value


class MappedRows:
    """A view of a memory map, to be sliced by rows. It is unpickled as an array.

    If the file holds what the view shows, joblib gets a plain stretch of that file's bytes, which
    it sends by name. Otherwise it gets the contents.
    """

    def __init__(self, view: Array) -> None:
        self.view = view
        self.contents = detached(view)

    def __getitem__(self, rows: slice) -> Array:
        return self.contents[rows]

    @cached_property
    def _in_file(self) -> tuple[str, os.stat_result, tuple[Any, ...]] | None:
        """The file's name and identity, and the arguments that make the view an `ndarray` on it."""
        view = self.view
        whole: Any = _whole_map(view)
        low, high = byte_bounds(view)
        start = whole.offset + low - whole.ctypes.data
        try:
            identity = os.stat(whole.filename)
            stretch = np.memmap(whole.filename, np.uint8, "r", start, high - low)
        except (OSError, TypeError, ValueError):  # The file is gone, has no name, or is too short.
            return None
        arguments = view.shape, view.dtype, stretch, view.ctypes.data - low, view.strides
        stored: Array = np.ndarray(*arguments)
        step = max(_NUMBERS_COMPARED_AT_ONCE // max(view[:1].size, 1), 1)
        for first in range(0, len(view), step):
            rows = slice(first, first + step)
            if stored[rows].tobytes() != view[rows].tobytes():
                return None
        return whole.filename, identity, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        if self._in_file is not None:
            name, identity, arguments = self._in_file
            # Workers open the file anew for every task, and it may go in the middle of a fit.
            with suppress(OSError):
                if os.path.samestat(os.stat(name), identity):
                    return np.ndarray, arguments
        return np.asarray, (self.contents,)
