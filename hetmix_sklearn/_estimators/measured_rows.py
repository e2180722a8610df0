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
from .._input.incomplete import checked_errors
from .._input.limits import with_limit_errors
from .._input.validity import variances_of
from .._linalg.packed import diagonal
from .._report.phrases import listed
from .._typing import Array
from .reader import Arguments, Chunk, refuse_codes_for_gaps
from .settings import check_weights


class MeasuredRows(NamedTuple):
    """Blocks in the user's units; the error (m, m) of all rows, unless the blocks carry theirs.

    The ``outline`` is None for rows that have nothing but values and errors, unless it was wanted.
    """

    rows: Rows
    shared_error: Array | None
    first_exact_row: int | None
    any_missing: bool
    correlated: bool
    n_measured: int
    names: Array | None
    has_limits: bool
    projected: bool
    completeness: Any
    outline: Any

    @property
    def is_selected(self) -> bool:
        return self.completeness is not None or bool(self.outline and self.outline.bounded.size)

    def named(self, columns: Any) -> str:
        """The names of some columns, for a message."""
        return listed(column_label(self.names, j) for j in columns)

    def frame(self, of_true: bool = True) -> Frame:
        """The frame of the true features, or else of the measured ones."""
        shared = self.shared_error
        variances = np.zeros(self.n_measured) if shared is None else diagonal(shared)
        return Frame.join(
            self.rows.map(partial(frame_of, shared_variances=variances, of_true=of_true))
        )


def _scan(names: Array | None, limit_var: Any, chunk: Chunk, first_row: int) -> tuple[Any, ...]:
    """Check a chunk, and say what it holds.

    That is whether it has a gap, and a limit; the error of all its rows, or None if they differ;
    and the number of its first exact row, in an array that is empty if there is none.
    """
    values = chunk.values
    sides = chunk.fields.sides()
    error_var = checked_errors(values, chunk.error_var, chunk.fields, limit_var, names, first_row)
    check_weights(chunk.weight, first_row)
    first = error_var[:1].astype(float)
    same = (error_var[-1] == first).all() and (error_var == error_var[0]).all()
    exact = variances_of(error_var) == 0
    exact = exact if sides is None else exact & (sides == 0)
    return (
        np.isnan(values.min()) or np.isinf(error_var).any(),
        sides is not None and sides.any(),
        first if same else None,
        first_row + np.flatnonzero(exact)[:1] // exact.shape[1],
    )


def measured_rows(
    given: Arguments,
    error_scale: float = 1,
    *,
    per_row: bool = False,
    to_fit: bool = False,
    outlined: bool = False,
) -> MeasuredRows:
    """Check and read the rows. With ``per_row`` the blocks always carry their errors.

    Rows that are ``to_fit`` are also searched for placeholders, which a few new rows cannot show.
    """
    observations = given.X
    names = observations.feature_names
    limit_var = observations.limit_var
    incomplete = observations.incomplete
    n_measured = observations.values.shape[1]
    chunks = given.chunks()
    scans = chunks.map_with_position(partial(_scan, names, limit_var))
    gaps, limits, errors, exact_rows = zip(*scans, strict=True)
    any_missing = any(gaps)
    has_limits = any(limits)
    projected = incomplete.projection is not None
    shared = None
    is_plain = not (per_row or any_missing or has_limits or projected)
    if is_plain and all(each is not None and (each == errors[0]).all() for each in errors):
        matrix = as_matrices(errors[0], n_measured)[0]
        shared = (matrix + matrix.T) / 2 * error_scale**2

    def read(chunk: Chunk) -> Block:
        fields = chunk.fields
        sides = fields.sides()
        own = None
        if shared is None:
            own = with_limit_errors(chunk.error_var, sides, limit_var)
            own = own if error_scale == 1 else own * np.float64(error_scale) ** 2
        block = read_block(chunk.values, own, chunk.weight, any_missing)
        if not fields.given:
            return block
        bounds = None
        if fields.low is not None:
            bounds = np.array(np.broadcast_arrays(fields.low, fields.high), float)
        return with_fields(block, sides if has_limits else None, bounds, fields.projection)

    first_exact_row = min(np.concatenate(exact_rows), default=None)
    if to_fit and first_exact_row is not None and len(given.error_var) > 1:
        refuse_codes_for_gaps(chunks, names)
    rows = chunks.apply(read)
    return MeasuredRows(
        rows=rows,
        shared_error=shared,
        first_exact_row=first_exact_row,
        any_missing=any_missing,
        correlated=given.error_var.ndim == 3,
        n_measured=n_measured,
        names=names,
        has_limits=has_limits,
        projected=projected,
        completeness=incomplete.completeness,
        outline=Outline.join(rows.map(Outline.of)) if outlined or incomplete.given else None,
    )
