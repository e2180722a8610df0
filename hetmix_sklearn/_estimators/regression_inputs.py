"""The rows of a regression, checked and read."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows
from .._glm.family import Family, Responses, is_count
from .._input.features import column_label
from .._input.incomplete import NO_TYPICAL_ERROR
from .._input.limits import without_limits
from .._input.numeric import is_dask
from .._input.placeholders import refuse_placeholders
from .._pipeline.observations import Observations
from .._typing import Array
from .regression_arguments import Arguments
from .settings import check_weights, refuse_rows


class RegressionRows(NamedTuple):
    """Blocks in the user's units, and where each row went if they were sorted into groups."""

    rows: Rows
    places: Array | None


def read_columns(name: str, chosen: Any, observations: Observations) -> Array:
    """Column numbers, ascending, from numbers, names or a mask."""
    n_features = observations.values.shape[1]
    names = observations.feature_names
    items = [] if chosen is None else np.ravel(np.asarray(chosen, dtype=object)).tolist()
    if len(items) == n_features and all(isinstance(item, bool | np.bool_) for item in items):
        return np.flatnonzero(items)
    columns = set()
    for item in items:
        if isinstance(item, str) and names is not None and item in names:
            columns.add(names.tolist().index(item))
        elif np.issubdtype(type(item), np.integer) and -n_features <= item < n_features:
            columns.add(int(item) % n_features)
        else:
            known = f"the numbers 0 to {n_features - 1}" + (
                "" if names is None else f" or {names.tolist()}"
            )
            raise ValueError(f"{name} holds {item!r}, which is no column of X. Use {known}.")
    return np.array(sorted(columns), dtype=np.intp)


def check_responses(
    family: Family, names: Array | None, chunk: tuple[Any, ...], first_row: int
) -> None:
    features, y, offset, trials, error_var, weight, limit = chunk
    if not np.isfinite(features).all():
        row, column = np.argwhere(~np.isfinite(features))[0]
        raise ValueError(
            f"X is {features[row, column]} in row {first_row + row}, column "
            f"{column_label(names, column)}. A regression cannot use NaN or "
            "inf in X: drop the row or fill it in."
        )
    check_weights(weight, first_row)

    def refuse(name: str, values: Array, good: Array, rule: str) -> None:
        refuse_rows(~(good & np.isfinite(values)), first_row, name, values, rule)

    if limit is not None:
        refuse("y", np.nan_to_num(y), limit < 2, "it is flagged as both an upper and a lower limit")
    if offset is not None:
        refuse("offset", offset, np.array(True), "it must be finite")
    if trials is not None:
        refuse("trials", trials, is_count(trials), "it must be a whole number of at least 0")
    if error_var is not None:
        if limit is not None:
            blank = (limit != 0) & np.isnan(error_var)
            refuse_rows(blank, first_row, "the error of y", error_var, NO_TYPICAL_ERROR)
        rule = "a variance cannot be negative or NaN"
        refuse_rows(~(error_var >= 0), first_row, "sample_error_var", error_var, rule)
        y = None if y is None else np.where(np.isinf(error_var), 0, y)
    if y is None:
        return
    refuse("y", y, np.array(True), "it must be finite (not NaN or inf)")
    in_range = family.in_range(y, 1 if trials is None else trials)
    refuse("y", y, in_range, f"family={family.name!r} needs {family.needs}")


def read_response_block(family: Family, chunk: tuple[Any, ...]) -> Block:
    features, y, offset, trials, error_var, weight, limit = chunk

    def row(values: Array | None, default: float) -> Array:
        return np.full((1, len(features)), default if values is None else values, dtype=float)

    rows = Responses(
        y=row(y, family.placeholder),
        design=np.array(features.T[:, None], dtype=float, order="C"),
        offset=row(offset, 0),
        trials=row(trials, 1) if "trials" in family.keywords else None,
    )
    if error_var is None:
        return Block(rows, row(None, 0), row(weight, 1))
    # A y of infinite variance is missing: `observed` masks it, and the rest is never used.
    observed = np.isfinite(error_var)[None]
    y, error_var = (np.where(observed, values, 0) for values in (rows.y, row(error_var, 0)))
    rows = rows._replace(y=y, observed=observed, error_var=error_var)
    if limit is not None:
        rows = rows._replace(limit=(limit * observed).astype(np.int8))
    return Block(rows, row(None, 0), row(weight, 1) * observed)


def _refuse_placeholders(raw: Rows) -> None:
    def of_y(scan: Any, chunk: tuple[Any, ...], first_row: int) -> Any:
        _, y, _, _, error_var, weight, limit = chunk
        return scan((without_limits(y, limit)[:, None], error_var[:, None], weight), first_row)

    refuse_placeholders(lambda scan: raw.map_with_position(partial(of_y, scan)), None, "y")


def regression_rows(family: Family, given: Arguments, to_fit: bool = False) -> RegressionRows:
    """Check and read the rows. Without y, the blocks hold a placeholder in its range."""
    arrays: Any = given.X.values, given.y, given.offset, given.trials, given.error_var, given.weight
    arrays = (*arrays, given.limit)
    raw = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
    raw.map_with_position(partial(check_responses, family, given.X.feature_names))
    if to_fit and given.error_var is not None:
        _refuse_placeholders(raw)
    rows = raw.apply(partial(read_response_block, family))
    if (codes := given.groups) is None:
        return RegressionRows(rows, None)

    order = np.argsort(codes, stable=True)
    block = rows.gather().units(order)
    first_rows = np.flatnonzero(np.diff(codes[order], prepend=-1))
    present = np.add.reduceat(block.weight, first_rows, axis=-1) > 0
    grouped = replace(block, weight=present * 1.0, first_rows=first_rows, row_weight=block.weight)
    return RegressionRows(Rows.of_block(grouped), np.argsort(order))
