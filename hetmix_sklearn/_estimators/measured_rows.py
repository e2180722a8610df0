"""Measured rows, checked and read as blocks."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._execution.rows import Rows
from .._gaussian.measured import as_matrices, frame_of, read_block, with_fields
from .._gaussian.outline import Outline
from .._input.features import column_label
from .._input.incomplete import Incomplete, checked_errors
from .._input.limits import with_limit_errors, without_limits
from .._input.numeric import is_dask
from .._input.placeholders import refuse_placeholders
from .._input.validity import variances_of
from .._linalg.packed import diagonal
from .._pipeline.observations import Observations, read_row_vector
from .._report.phrases import listed
from .._typing import Array
from .settings import check_weights


class MeasuredRows(NamedTuple):
    """Blocks in the user's units; the error (m, m) of all rows, unless the blocks carry theirs.

    The ``outline`` is None for rows that have nothing but values and errors, unless it was wanted.
    """

    rows: Rows
    shared_error: Array | None
    total_weight: float
    first_exact_row: int | None
    any_missing: bool
    correlated: bool
    n_measured: int
    names: Array | None
    has_limits: bool
    projected: bool
    completeness: Any
    outline: Any
    limit_var: Any

    @property
    def is_selected(self) -> bool:
        return self.completeness is not None or (
            self.outline is not None and self.outline.bounded.size > 0
        )

    def named(self, columns: Array) -> str:
        """The names of some columns, for a message."""
        return listed(column_label(self.names, j) for j in columns)

    def frame(self, of_true: bool = True) -> Frame:
        shared = self.shared_error
        variances = np.zeros(self.n_measured) if shared is None else diagonal(shared)
        return Frame.join(
            self.rows.map(partial(frame_of, shared_variances=variances, of_true=of_true))
        )


class _Scan(NamedTuple):
    """What a chunk holds. ``common_error`` is None if its rows differ in theirs."""

    any_missing: bool
    any_limit: bool
    common_error: Array | None
    weight: float
    first_exact_row: Array


def _scan(names: Array | None, limit_var: Any, chunk: tuple[Any, ...], first_row: int) -> _Scan:
    values, error_var, weight, *others = chunk
    sides = (fields := Incomplete(*others)).sides()
    error_var = checked_errors(values, error_var, fields, limit_var, names, first_row)
    check_weights(weight, first_row)
    same = (error_var[-1] == error_var[0]).all() and (error_var == error_var[0]).all()
    exact = variances_of(error_var) == 0
    exact = exact if sides is None else exact & (sides == 0)
    return _Scan(
        bool(np.isnan(values.min()) or np.isinf(error_var).any()),
        sides is not None and bool(sides.any()),
        np.array(error_var[:1], dtype=float) if same else None,
        float(len(values) if weight is None else weight.sum(dtype=float)),
        first_row + np.flatnonzero(exact)[:1] // exact.shape[1],
    )


def _measured_values(scan: Any, chunk: tuple[Any, ...], first_row: int) -> Any:
    return scan((without_limits(chunk[0], Incomplete(*chunk[3:]).sides()), *chunk[1:3]), first_row)


def measured_rows(
    observations: Observations,
    sample_weight: Any,
    error_scale: float = 1,
    *,
    per_row: bool = False,
    to_fit: bool = False,
    outlined: bool = False,
    limit_var: Any = None,
) -> MeasuredRows:
    """Check and read the rows. With ``per_row`` the blocks always carry their errors.

    Rows that are ``to_fit`` are also searched for placeholders, which a few new rows cannot show.
    They also give the errors of limits that have none, unless an earlier fit's ``limit_var`` does.
    """
    values, error_var, _, names, _, incomplete, _ = observations
    if error_var is None:
        error_var = np.zeros((1, 1))
    weight = read_row_vector(sample_weight, "sample_weight", observations)
    if to_fit:
        observations = observations.with_limit_var(limit_var, weight)
    limit_var = observations.limit_var
    arrays: Any = values, error_var, weight, *incomplete.arrays
    arrays = [values, *(np.asarray(a) if np.shape(a)[:1] == (1,) else a for a in arrays[1:])]
    raw = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
    gaps, limits, errors, weights, exact = zip(
        *raw.map_with_position(partial(_scan, names, limit_var)), strict=True
    )
    any_missing = any(gaps)
    has_limits = any(limits)
    projected = incomplete.projection is not None
    shared = None
    if not (per_row or any_missing or has_limits or projected) and all(
        e is not None and (e == errors[0]).all() for e in errors
    ):
        matrix = as_matrices(errors[0], values.shape[1])[0]
        shared = (matrix + matrix.T) / 2 * error_scale**2

    def read(chunk: tuple[Any, ...]) -> Block:
        fields = Incomplete(*chunk[3:])
        sides = fields.sides()
        own = None
        if shared is None:
            own = with_limit_errors(chunk[1], sides, limit_var)
            own = own if error_scale == 1 else own * np.float64(error_scale) ** 2
        block = read_block(chunk[0], own, chunk[2], any_missing)
        if not fields.given:
            return block
        bounds = (
            None
            if fields.low is None
            else np.array(np.broadcast_arrays(fields.low, fields.high), float)
        )
        return with_fields(block, sides if has_limits else None, bounds, fields.projection)

    first_exact_row = min(np.concatenate(exact), default=None)
    if to_fit and first_exact_row is not None and len(error_var) > 1:
        refuse_placeholders(
            lambda scan: raw.map_with_position(partial(_measured_values, scan)), names
        )
    rows = raw.apply(read)
    return MeasuredRows(
        rows,
        shared,
        sum(weights),
        first_exact_row,
        any_missing,
        error_var.ndim == 3,
        values.shape[1],
        names,
        has_limits,
        projected,
        incomplete.completeness,
        Outline.join(rows.map(Outline.of)) if outlined or incomplete.given else None,
        limit_var,
    )
