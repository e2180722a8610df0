"""The one way from a method's arguments to chunks of weighted rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import norm

from .._data.checks import refuse_placeholders, variances_of
from .._data.containers import is_dask
from .._data.fields import Incomplete, typical_of_detections, with_limit_errors, without_limits
from .._data.labels import position_of
from .._data.laws import refuse_other_scales
from .._data.observations import (
    Observations,
    read_observations,
    read_row_vector,
    refuse_errors_as_y,
)
from .._engine.core.block import Block
from .._engine.execution.rows import Rows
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
    y_fields
        All that y has as `Measurements`, beside its values and errors.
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
    y_fields: Incomplete = Incomplete()

    @property
    def error_var(self) -> Array:
        """The errors of X, which are one 0 for all if none were given."""
        return self.X.errors

    @property
    def keywords(self) -> dict[str, bool]:
        """Which of the per-row keywords were given, in whatever form."""
        given = {name: getattr(self, name) is not None for name in ("offset", "trials", "groups")}
        has_errors = self.X.error_var is not None or self.y_error_var is not None
        return given | {"sample_error_var": has_errors}

    def check_scales(self, of_x: list[str], of_y: list[str]) -> None:
        """Raise unless the rows have the laws that put the fit on these scales."""
        X = self.X
        if len(of_x) == X.values.shape[1]:
            refuse_other_scales("X", of_x, X.incomplete, X.values, variances_of(X.errors))
        if self.y is not None and self.y_error_var is not None:
            refuse_other_scales(
                "y", of_y, self.y_fields, self.y[:, None], self.y_error_var[:, None]
            )

    def chunks(self) -> Rows:
        """The rows, each part of which comes as a `Chunk`."""
        others = self.error_var, *attrgetter(*_BESIDE_X)(self), *self.X.incomplete.arrays
        given = {place: array for place, array in enumerate(others) if array is not None}
        # One row that serves for all goes to every chunk, and so is computed if it is lazy.
        arrays = [self.X.values, *(a if len(a) > 1 else np.asarray(a) for a in given.values())]
        rows = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
        return replace(rows, steps=(*rows.steps, partial(_as_chunk, list(given))))


def _as_chunk(places: list[int], arrays: tuple[Any, ...], first_row: int) -> Chunk:
    """Make a `Chunk` of the values, and of the other arrays that `Arguments.chunks` has placed."""
    values, *given = arrays
    n_beside = len(_BESIDE_X)
    by_place: Any = dict(zip(places, given, strict=True))
    error_var, *others = map(by_place.get, range(1 + n_beside + len(Incomplete._fields)))
    values, fields = Incomplete(*others[n_beside:]).as_limits(values)
    return Chunk(values, error_var, fields, *others[:n_beside])


def read_measurements(X: Any, y: Any, keywords: dict[str, Any], fitted: Record) -> Arguments:
    """The arguments of a model that has no y, read as the ``fitted`` rows were."""
    observations = read_observations(X, keywords.get("sample_error_var"), fitted.units)
    refuse_errors_as_y(y, observations, warn=not fitted.model_type)
    weight = read_row_vector(keywords.get("sample_weight"), "sample_weight", observations)
    observations = observations.with_limit_var(fitted.limit_var, weight)
    return Arguments(observations, weight, limit_var=observations.limit_var)


def with_y_errors(given: Arguments, limit_var: Any) -> Arguments:
    """The arguments with ``limit_var`` for each limit of y whose error is blank.

    If that is None, it is the typical variance of these rows.
    """
    if given.y is None or given.y_error_var is None:
        return given._replace(limit_var=0.0 if limit_var is None else limit_var)
    errors = given.y_error_var[:, None]
    sides = None if given.y_limit is None else given.y_limit[:, None]
    if limit_var is None:
        limit_var = float(typical_of_detections(errors, given.y[:, None], sides, given.weight)[0])
    errors = with_limit_errors(errors, sides, limit_var)
    return given._replace(y_error_var=errors[:, 0], limit_var=limit_var)


def refuse_codes_for_gaps(chunks: Rows, names: Array | None, in_y: bool = False) -> None:
    """Raise for a value such as -99 ± 0 in X, or ``in_y``. Only training rows can show one."""

    def measured(chunk: Chunk) -> tuple[Any, ...]:
        if in_y:
            y = without_limits(chunk.y, chunk.y_limit)
            return y[:, None], chunk.y_error_var[:, None], chunk.weight
        return without_limits(chunk.values, chunk.fields.sides()), chunk.error_var, chunk.weight

    def map_chunks(scan: Callable[..., Any]) -> list[Any]:
        return chunks.map_with_position(lambda chunk, first_row: scan(*measured(chunk), first_row))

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
        if (number := position_of(item, names or [None] * n_features)) is None:
            raise ValueError(
                f"{name} holds {item!r}, which is no column of X. Use the numbers 0 to "
                f"{n_features - 1}{f' or {names}' if names else ''}."
            )
        mask[number] = True
    return np.flatnonzero(mask)


# Read as counts, whole weights claim Σ w rows; read as a survey's, (Σ w)² / Σ w². "auto" chooses
# only while the two agree to this factor, which no weights of up to this size can exceed.
_LARGEST_DOUBT = 20


def _by_group(block: Block) -> Block:
    """A group weighs the mean of its rows, which keep their ratios."""
    if block.row_weight is None:
        return block
    n_rows = np.add.reduceat(block.row_weight > 0, np.asarray(block.first_rows), axis=-1, dtype=int)
    means = block.to_units(np.ones(block.n_rows)) / np.maximum(n_rows, 1)
    row_weight = block.row_weight / block.to_rows(np.where(means > 0, means, 1))
    return replace(block, weight=means, row_weight=row_weight)


def _whole_sums(block: Block) -> tuple[float, float]:
    """Σ w and Σ w², or NaN unless all weights are whole. Past 2⁵³ every float is, and no count."""
    weights = block.row_weights(block.weight)
    if weights.max() >= 2**53 or (weights % 1).any():
        return np.nan, np.nan
    return weights.sum(), np.square(weights).sum()


def _are_counts(rows: Rows, after_counts: bool) -> bool:
    """Tell whether all weights are whole, and raise if they may as well be those of a survey."""
    total, squares = np.sum(rows.map(_whole_sums), axis=0)
    if squares > _LARGEST_DOUBT * total and not after_counts:
        raise ValueError(
            f"sample_weight holds large whole numbers. As counts they stand for {total:,.0f} rows, "
            f"and as survey weights for {total**2 / squares:,.0f}, with standard errors "
            f"{np.sqrt(squares / total):.3g} times as large. Say which they are: "
            "weight_type='frequency' if each row was observed that many times, or "
            "weight_type='sampling' if it was observed once and stands for that many."
        )
    return not np.isnan(total)


def _sizes(block: Block) -> tuple[float, float]:
    """Σ w and the root of Σ w², which is found without squares that could overflow."""
    return block.weight.sum(), norm(block.weight.ravel())


def weighted_rows(
    rows: Rows, weight_type: str, has_weights: bool, after_counts: bool
) -> tuple[Rows, bool]:
    """The rows, and whether their weights are sampling weights.

    Those are put on the scale where Σ w = Σ w², which is the effective number of units (Kish's).
    Whole weights of any size are counts ``after_counts``, that is, for a model fitted to such.
    """
    if not has_weights or weight_type == "frequency":
        return rows, False
    if weight_type == "auto" and _are_counts(rows, after_counts):
        return rows, False
    rows = rows.apply(_by_group)
    sums, roots = np.transpose(rows.map(_sizes))
    if not (root := norm(roots)):
        return rows, True
    factor = sums.sum() / root
    return rows.apply(lambda block: replace(block, weight=block.weight / root * factor)), True
