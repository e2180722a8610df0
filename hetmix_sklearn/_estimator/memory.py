"""What follows from a fitted estimator's attributes, kept beside it for as long as they last.

Nothing is stored in the estimator, so nothing here is saved, cloned or copied with it.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

T = TypeVar("T")


class _Memory(NamedTuple):
    """Results by method, and the record's state and the estimates that they follow from."""

    state: dict[str, Any]
    names: list[str]
    contents: list[Any]
    results: dict[Any, Any]


_memories = WeakKeyDictionary[Any, _Memory]()


def _contents(estimator: Any, names: list[str]) -> list[Any]:
    """The numbers in some attributes, which users may replace or change in place."""
    arrays = (np.asarray(getattr(estimator, name), dtype=float) for name in names)
    return [(array.shape, array.tobytes()) for array in arrays]


def remembered(method: Callable[[Any], T]) -> Callable[[Any], T]:
    """Decorate a method that reads nothing but the estimates and the record.

    The result is shared, so it must not be changed. Nor may it refer to the estimator, which would
    then never be freed.
    """

    @wraps(method)
    def recall(estimator: Any) -> T:
        memory = _memories.get(estimator)
        is_of_this_fit = memory is not None and memory.state is estimator._state
        if not (
            memory and is_of_this_fit and memory.contents == _contents(estimator, memory.names)
        ):
            names = [f"{attribute.key}_" for attribute in estimator._table() if not attribute.root]
            memory = _Memory(estimator._state, names, _contents(estimator, names), {})
            _memories[estimator] = memory
        if method not in memory.results:
            memory.results[method] = method(estimator)
        return memory.results[method]

    return recall
