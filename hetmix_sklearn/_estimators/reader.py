"""The one way from a method's arguments to chunks of rows. Each model makes blocks of those."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._execution.rows import Rows
from .._input.incomplete import Incomplete
from .._input.limits import without_limits
from .._input.numeric import is_dask
from .._input.placeholders import refuse_placeholders
from .._pipeline.observations import (
    Observations,
    read_observations,
    read_row_vector,
    refuse_errors_as_y,
)
from .._typing import Array
from .record import Record


class Chunk(NamedTuple):
    """Some rows as the user holds them, rows first. What was not given is None.

    ``error_var`` and the ``fields`` of X may have one row that serves for all.
    """

    values: Array
    error_var: Array
    fields: Incomplete
    weight: Any
    y: Any
    y_error_var: Any
    y_limit: Any
    offset: Any
    trials: Any


_BESIDE_X = Chunk._fields[3:]


class Arguments(NamedTuple):
    """What a method was given, paired row by row and in the model's units.

    The arrays beside X have the shape (n,), or are None. Their numbers are not yet checked, for
    they may lie in a memory map or a Dask array.

    Attributes
    ----------
    y_limit
        1 for an upper limit, -1 for a lower one, and else 0.
    groups
        Codes from 0 on.
    limit_var
        The variances that the blank errors of limits have been given, or are to be.
    """

    X: Observations
    weight: Any = None
    y: Any = None
    y_error_var: Any = None
    y_limit: Any = None
    offset: Any = None
    trials: Any = None
    groups: Any = None
    y_unit: str | None = None
    limit_var: Any = None

    @property
    def error_var(self) -> Array:
        """The errors of X, which are one 0 for all if none were given."""
        return np.zeros((1, 1)) if self.X.error_var is None else self.X.error_var

    @property
    def keywords(self) -> dict[str, bool]:
        """Which of the per-row keywords were given, in whatever form."""
        given = {name: getattr(self, name) is not None for name in ("offset", "trials", "groups")}
        has_errors = self.X.error_var is not None or self.y_error_var is not None
        return given | {"sample_error_var": has_errors}

    def chunks(self) -> Rows:
        """The rows, each part of which comes as a `Chunk`."""
        others = (
            self.error_var,
            *(getattr(self, name) for name in _BESIDE_X),
            *self.X.incomplete.arrays,
        )
        arrays = [self.X.values, *(np.asarray(a) if np.shape(a)[:1] == (1,) else a for a in others)]
        rows = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
        return replace(rows, steps=(*rows.steps, _as_chunk))


def _as_chunk(arrays: tuple[Any, ...], first_row: int) -> Chunk:
    values, error_var, *others = arrays
    n_beside = len(_BESIDE_X)
    return Chunk(values, error_var, Incomplete(*others[n_beside:]), *others[:n_beside])


def read_measurements(X: Any, y: Any, keywords: dict[str, Any], fitted: Record) -> Arguments:
    """The arguments of a model that has no y, read as the ``fitted`` rows were."""
    observations = read_observations(X, keywords.get("sample_error_var"), fitted.units)
    refuse_errors_as_y(y, observations, warn=not fitted.model_type)
    weight = read_row_vector(keywords.get("sample_weight"), "sample_weight", observations)
    observations = observations.with_limit_var(fitted.limit_var, weight)
    return Arguments(observations, weight, limit_var=observations.limit_var)


def refuse_codes_for_gaps(chunks: Rows, names: Array | None, in_y: bool = False) -> None:
    """Raise for a value such as -99 ± 0 in X, or ``in_y``. Only training rows can show one."""

    def measured(chunk: Chunk) -> tuple[Any, ...]:
        if in_y:
            y = without_limits(chunk.y, chunk.y_limit)
            return y[:, None], chunk.y_error_var[:, None], chunk.weight
        return without_limits(chunk.values, chunk.fields.sides()), chunk.error_var, chunk.weight

    def map_chunks(scan: Callable[..., Any]) -> list[Any]:
        return chunks.map_with_position(lambda chunk, first_row: scan(measured(chunk), first_row))

    refuse_placeholders(map_chunks, names, "y" if in_y else "X")


def read_columns(name: str, chosen: Any, observations: Observations) -> Array:
    """Column numbers, ascending, from numbers, names or a mask."""
    n_features = observations.values.shape[1]
    names = [] if observations.feature_names is None else observations.feature_names.tolist()
    items = [] if chosen is None else np.ravel(np.asarray(chosen, dtype=object)).tolist()
    if len(items) == n_features and all(isinstance(item, bool | np.bool_) for item in items):
        return np.flatnonzero(items)
    mask = np.zeros(n_features, dtype=bool)
    for item in items:
        number = names.index(item) if item in names else item
        if not (np.issubdtype(type(number), np.integer) and -n_features <= number < n_features):
            raise ValueError(
                f"{name} holds {item!r}, which is no column of X. Use the numbers 0 to "
                f"{n_features - 1}{f' or {names}' if names else ''}."
            )
        mask[number] = True
    return np.flatnonzero(mask)
