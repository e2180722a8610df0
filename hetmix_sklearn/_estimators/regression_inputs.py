"""The rows of a regression, checked and read."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows
from .._glm.family import Family, Responses, is_count
from .._input.features import column_label
from .._input.incomplete import NO_TYPICAL_ERROR
from .._typing import Array
from .reader import Arguments, Chunk, refuse_codes_for_gaps
from .settings import check_weights, refuse_rows


def check_responses(family: Family, names: Array | None, chunk: Chunk, first_row: int) -> None:
    """Raise for a number that a regression on exact features cannot use."""
    features = chunk.values
    if not (finite := np.isfinite(features)).all():
        row, column = np.argwhere(~finite)[0]
        raise ValueError(
            f"X is {features[row, column]} in row {first_row + row}, column "
            f"{column_label(names, column)}. A regression cannot use NaN or "
            "inf in X: drop the row or fill it in."
        )
    check_weights(chunk.weight, first_row)

    def refuse(name: str, values: Array, good: Any, rule: str) -> None:
        refuse_rows(~(good & np.isfinite(values)), first_row, name, values, rule)

    y = chunk.y
    limit = chunk.y_limit
    if limit is not None:
        refuse("y", np.nan_to_num(y), limit < 2, "it is flagged as both an upper and a lower limit")
    if chunk.offset is not None:
        refuse("offset", chunk.offset, True, "it must be finite")
    if (trials := chunk.trials) is not None:
        refuse("trials", trials, is_count(trials), "it must be a whole number of at least 0")
    if (error_var := chunk.y_error_var) is not None:
        if limit is not None:
            blank = (limit != 0) & np.isnan(error_var)
            refuse_rows(blank, first_row, "the error of y", error_var, NO_TYPICAL_ERROR)
        rule = "a variance cannot be negative or NaN"
        refuse_rows(~(error_var >= 0), first_row, "sample_error_var", error_var, rule)
        y = None if y is None else np.where(np.isinf(error_var), 0, y)
    if y is None:
        return
    refuse("y", y, True, "it must be finite (not NaN or inf)")
    in_range = family.in_range(y, 1 if trials is None else trials)
    refuse("y", y, in_range, f"family={family.name!r} needs {family.needs}")


def read_response_block(family: Family, chunk: Chunk) -> Block:
    """The chunk as a block. Without y, it holds a placeholder in the family's range."""

    def row(values: Array | None, default: float) -> Array:
        return np.full((1, len(chunk.values)), default if values is None else values, dtype=float)

    rows = Responses(
        y=row(chunk.y, family.placeholder),
        design=np.array(chunk.values.T[:, None], dtype=float, order="C"),
        offset=row(chunk.offset, 0),
        trials=row(chunk.trials, 1) if "trials" in family.keywords else None,
    )
    weight = row(chunk.weight, 1)
    if chunk.y_error_var is not None:
        # A y of infinite variance is missing: `observed` masks it, and the rest is never used.
        observed = np.isfinite(chunk.y_error_var)[None]
        weight *= observed
        rows = rows._replace(
            y=np.where(observed, rows.y, 0),
            observed=observed,
            error_var=np.where(observed, row(chunk.y_error_var, 0), 0),
            limit=None if chunk.y_limit is None else (chunk.y_limit * observed).astype(np.int8),
        )
    return Block(rows, row(None, 0), weight)


def regression_rows(
    family: Family, given: Arguments, weight_columns: Array, to_fit: bool = False
) -> tuple[Rows, Array | None]:
    """Checked blocks in the user's units, and where each row went if they were sorted into groups.

    The ``weight_columns`` of X must be constant within a group.
    """
    names = given.X.feature_names
    chunks = given.chunks()
    chunks.map_with_position(partial(check_responses, family, names))
    if to_fit and given.y_error_var is not None:
        refuse_codes_for_gaps(chunks, None, in_y=True)
    rows = chunks.apply(partial(read_response_block, family))
    if (codes := given.groups) is None:
        return rows, None

    order = np.argsort(codes, stable=True)
    block = rows.gather().units(order)
    first_rows = np.flatnonzero(np.diff(codes[order], prepend=-1))
    present = np.add.reduceat(block.weight, first_rows, axis=-1) > 0
    block = replace(block, weight=present * 1.0, first_rows=first_rows, row_weight=block.weight)
    features = block.data.design[weight_columns, 0]
    varies = (features != block.to_rows(features[:, first_rows])).any(axis=1)
    for column in weight_columns[varies]:
        raise ValueError(
            f"Column {column_label(names, column)} is in weight_features "
            "but varies within a group. A group has one set of mixing weights, so use a value "
            "per group, such as the group's mean."
        )
    return Rows.of_block(block), np.argsort(order)
