"""The rows of an `ErrorsInVariablesRegression`, checked and read."""

from functools import partial
from typing import Any

import numpy as np

from ..._data.checks import find_missing, refuse_dependent_covariates, variances_of
from ..._data.fields import checked_errors, with_limit_errors
from ..._data.labels import column_label
from ..._data.measurements import Measurements
from ..._data.observations import Observations, read_observations
from ..._engine.core.block import Block
from ..._engine.execution.rows import Rows
from ..._estimator.reader import (
    Arguments,
    Chunk,
    read_columns,
    refuse_codes_for_gaps,
    with_y_errors,
)
from ..._estimator.record import Record
from ..._typing import Array
from ..gaussian.measured import read_block, with_fields
from ..glm.family import Family
from ..glm.inputs import (
    check_responses,
    paired_arguments,
    read_response_block,
    refuse_codes,
    sides_of,
)
from .parameters import Paired, Roles


def target_column(target: Any, family: Family, features: Observations) -> int | None:
    """The number of the column of X that holds y, if one does."""
    if target is None:
        return None
    if np.ndim(target) or isinstance(target, bool):
        raise ValueError(f"target must be the name or the number of one column, got {target!r}.")
    if not family.has_units:
        raise ValueError(f"target needs a y with errors, which family={family.name!r} cannot have.")
    return int(read_columns("target", target, features)[0])


def line_arguments(
    family: Family, X: Any, y: Any, target: Any, keywords: dict[str, Any], fitted: Record
) -> Arguments:
    """The arguments, with y taken from X if it is there."""
    # Only y can have limits, and its errors are read apart from those of X.
    features = read_observations(X, None, fitted.units).with_limit_var(0.0)
    if not isinstance(X, Measurements):
        refuse_codes(X, features)
    column = target_column(target, family, features)
    if refused := set(features.incomplete.given) - {"upper_limit", "lower_limit"}:
        raise ValueError(f"ErrorsInVariablesRegression cannot take X with {min(refused)}.")
    for name in ("labels", "bounds", "completeness"):
        if isinstance(y, Measurements) and getattr(y, name) is not None:
            raise ValueError(f"ErrorsInVariablesRegression cannot take y with {name}.")
    if column is None:
        return paired_arguments(family, features, y, keywords, fitted)
    if y is not None:
        raise ValueError(f"y is the column target={target!r} of X, so leave the argument y out.")
    y = features.values[:, column]
    in_its_unit = Record(y_unit=features.units[column])
    given = paired_arguments(family, features, None, keywords, in_its_unit)
    # One column of variances may serve for all.
    variances = variances_of(given.error_var)
    variances = variances[:, column % variances.shape[1]]
    given = given._replace(
        y=y,
        y_error_var=np.where(np.isnan(y), np.inf, variances),
        y_limit=sides_of(features.incomplete, column),
    )
    return with_y_errors(given, fitted.limit_var)


def _scan(names: Array | None, to_fit: Array | None, chunk: Chunk, first_row: int) -> Array:
    """Check X, and say for each column whether it has an error, a gap and a limit.

    ``to_fit`` holds the numbers of the covariates, or is None for new rows.
    """
    errors = checked_errors(chunk.values, chunk.error_var, chunk.fields, 0.0, names, first_row)
    missing = find_missing(chunk.values, errors)
    if to_fit is not None and len(to_fit) > 1:
        ignored = missing if errors.ndim == 2 else missing[:, :, None] | missing[:, None]
        values = np.where(missing, np.nan, chunk.values)
        refuse_dependent_covariates(values, np.where(ignored, 0, errors), to_fit, names)
    sides = chunk.fields.sides()
    noisy = (variances_of(errors) > 0) & ~missing
    limited = (sides is not None and sides != 0) & ~missing
    return np.any([noisy, missing, limited], axis=1)


def _with_exact_values(roles: Roles, chunk: Chunk) -> Chunk:
    """The chunk as an ordinary regression on the exact covariates would have it."""
    return chunk._replace(values=chunk.values[:, roles.exact])


def _joint_errors(roles: Roles, chunk: Chunk) -> Array:
    """The variances (n, d + 1) or covariances of the noisy covariates and, last, of y."""
    errors = with_limit_errors(chunk.error_var, chunk.fields.sides(), 0.0)
    errors = np.broadcast_to(errors, chunk.values.shape + errors.shape[2:])
    # Any column holds the place of y's, unless that is in X.
    columns = np.r_[roles.noisy, roles.target or 0]
    of_y = 0 if chunk.y_error_var is None else chunk.y_error_var
    if errors.ndim == 2:
        errors = errors[:, columns].astype(float)
        errors[:, -1] = of_y
        return errors
    errors = errors[:, columns[:, None], columns].astype(float)
    if roles.target is None:
        errors[:, -1] = errors[:, :, -1] = 0
    errors[:, -1, -1] = of_y
    return errors


def _read(family: Family, roles: Roles, chunk: Chunk) -> Block:
    """Checked rows as a block of `Paired` data, in the user's units."""
    block = read_response_block(family, _with_exact_values(roles, chunk))
    response = block.data
    y = (response.y - response.offset)[0] if family.has_units and chunk.y is not None else np.nan
    values = np.c_[chunk.values[:, roles.noisy], np.broadcast_to(y, len(chunk.values))]
    measured = read_block(values, _joint_errors(roles, chunk), chunk.weight, any_missing=True)
    if chunk.y_limit is not None:
        sides = np.pad(chunk.y_limit[:, None], [(0, 0), (len(roles.noisy), 0)])
        measured = with_fields(measured, sides, None, None)
    # A row with no value at all loses its weight, but a y that is not Gaussian is never missing.
    weight = measured.weight if family.has_units else block.weight
    response = response._replace(observed=None, error_var=None, limit=None)
    return Block(Paired(measured.data, response), block.constant, weight)


def line_rows(
    family: Family, given: Arguments, target: int | None, fitted: Roles | None
) -> tuple[Rows, Roles]:
    """Blocks in the user's units, and the roles of the columns: as ``fitted``, or by the errors."""
    names = given.X.feature_names
    chunks = given.chunks()
    covariates = np.flatnonzero(np.arange(given.X.values.shape[1]) != target)
    scan = partial(_scan, names, None if fitted else covariates)
    noisy, gaps, limited = np.any(chunks.map_with_position(scan), axis=0)
    roles = fitted or Roles(covariates[noisy[covariates]], covariates[~noisy[covariates]], target)

    def refuse(bad: Array, columns: Array, fault: str) -> None:
        for j in columns[bad[columns]][:1]:
            raise ValueError(f"Column {column_label(names, j)} of X {fault}.")

    def check(chunk: Chunk, first_row: int) -> None:
        check_responses(family, None, _with_exact_values(roles, chunk), first_row)

    refuse(limited, covariates, "has limits, which only y can have")
    refuse(noisy, roles.exact, "has errors, but was exact in the fit. Fit again with its errors")
    refuse(
        gaps,
        roles.exact,
        "is exact, and so cannot have NaN or inf: drop those rows, or fill them in",
    )
    chunks.map_with_position(check)
    if not fitted and len(given.error_var) > 1:
        refuse_codes_for_gaps(chunks, names)
    return chunks.apply(partial(_read, family, roles)), roles
