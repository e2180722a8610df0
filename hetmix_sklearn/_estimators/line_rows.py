"""The rows of an `ErrorsInVariablesRegression`, checked and read."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._errors_in_variables.scales import Roles
from .._errors_in_variables.terms import Paired
from .._execution.rows import Rows
from .._gaussian.measured import read_block, with_fields
from .._glm.family import Family
from .._input.dependence import refuse_dependent_covariates
from .._input.features import column_label
from .._input.incomplete import Incomplete, checked_errors
from .._input.limits import with_limit_errors, without_limits
from .._input.numeric import is_dask
from .._input.placeholders import refuse_placeholders
from .._input.validity import find_missing, variances_of
from .._pipeline.measurements import Measurements
from .._pipeline.observations import Observations, read_observations
from .._typing import Array
from .regression_arguments import Arguments, paired_arguments, refuse_codes, sides_of
from .regression_inputs import check_responses, read_columns, read_response_block


def read_target(target: Any, family: Family, features: Observations) -> int | None:
    if target is None:
        return None
    if np.ndim(target) or isinstance(target, bool):
        raise ValueError(f"target must be the name or the number of one column, got {target!r}.")
    if not family.has_units:
        raise ValueError(f"target needs a y with errors, which family={family.name!r} cannot have.")
    return int(read_columns("target", target, features)[0])


def line_arguments(
    family: Family, X: Any, y: Any, target: Any, keywords: dict[str, Any], fitted: dict[str, Any]
) -> tuple[Arguments, int | None]:
    """The arguments, with y taken from X if it is there; and the number of that column."""
    # Only y can have limits, and its errors are read apart from those of X.
    features = read_observations(X, None, fitted.get("units")).with_limit_var(0.0)
    if not isinstance(X, Measurements):
        refuse_codes(X, features)
    fields, column = features.incomplete, read_target(target, family, features)
    if refused := set(fields.given) - {"upper_limit", "lower_limit"}:
        raise ValueError(f"ErrorsInVariablesRegression cannot take X with {min(refused)}.")
    if column is None:
        return paired_arguments(family, features, y, keywords, fitted), None
    if y is not None:
        raise ValueError(f"y is the column target={target!r} of X, so leave the argument y out.")
    y, limit = features.values[:, column], sides_of(fields, column)
    errors = np.zeros((1, 1)) if features.error_var is None else variances_of(features.error_var)
    errors = errors[:, min(column, errors.shape[1] - 1)]
    given = paired_arguments(family, features, None, keywords, {"y_unit": features.units[column]})
    given = given._replace(y=y, error_var=np.where(np.isnan(y), np.inf, errors), limit=limit)
    return given.with_limit_errors(fitted.get("limit_var")), column


class _Chunk(NamedTuple):
    values: Array
    error_var: Array
    upper_limit: Any
    lower_limit: Any
    y: Any
    offset: Any
    trials: Any
    y_error_var: Any
    weight: Any
    limit: Any

    @property
    def sides(self) -> Any:
        return Incomplete(self.upper_limit, self.lower_limit).sides()

    def responses(self, roles: Roles) -> tuple[Any, ...]:
        return self.values[:, roles.exact], *self[4:]


def _scan(names: Array | None, to_fit: Array | None, raw: tuple[Any, ...], first_row: int) -> Array:
    """Check X. For each column, whether it has an error, a gap and a limit.

    ``to_fit`` holds the numbers of the covariates, or is None for new rows.
    """
    chunk = _Chunk(*raw)
    errors = checked_errors(*chunk[:2], Incomplete(*chunk[2:4]), 0.0, names, first_row)
    missing = find_missing(chunk.values, errors)
    if to_fit is not None and len(to_fit) > 1:
        ignored = missing if errors.ndim == 2 else missing[:, :, None] | missing[:, None]
        values = np.where(missing, np.nan, chunk.values)
        refuse_dependent_covariates(values, np.where(ignored, 0, errors), to_fit, names)
    limited = (
        np.zeros(missing.shape, bool) if chunk.sides is None else (chunk.sides != 0) & ~missing
    )
    return np.array(
        [flags.any(axis=0) for flags in ((variances_of(errors) > 0) & ~missing, missing, limited)]
    )


def _read(family: Family, roles: Roles, raw: tuple[Any, ...]) -> Block:
    chunk = _Chunk(*raw)
    block, n, d = (
        read_response_block(family, chunk.responses(roles)),
        len(chunk.values),
        len(roles.noisy),
    )
    response, errors = block.data, with_limit_errors(chunk.error_var, chunk.sides, 0.0)
    y = (response.y - response.offset)[0] if family.has_units and chunk.y is not None else np.nan
    values = np.c_[chunk.values[:, roles.noisy], np.broadcast_to(y, n)]
    # Any column holds the place of y's, unless that is in X.
    columns = np.r_[roles.noisy, roles.target or 0]
    own = 0 if chunk.y_error_var is None else chunk.y_error_var
    if errors.ndim == 2:
        errors = np.broadcast_to(errors, chunk.values.shape)[:, columns].astype(float)
        errors[:, d] = own
    else:
        errors = np.broadcast_to(errors, (n, *errors.shape[1:]))[
            :, columns[:, None], columns
        ].astype(float)
        if roles.target is None:
            errors[:, d] = errors[:, :, d] = 0
        errors[:, d, d] = own
    measured = read_block(values, errors, chunk.weight, any_missing=True)
    if chunk.limit is not None:
        measured = with_fields(measured, np.pad(chunk.limit[:, None], [(0, 0), (d, 0)]), None, None)
    weight = measured.weight if family.has_units else block.weight
    response = response._replace(observed=None, error_var=None, limit=None)
    return Block(Paired(measured.data, response), block.constant, weight)


def line_rows(
    family: Family, given: Arguments, target: int | None, roles: Roles | None
) -> tuple[Rows, Roles]:
    """Blocks in the user's units. Without the ``roles`` of a fit, the errors decide them."""
    (values, error_var, _, names, _, fields, _), n_columns = given.X, given.X.values.shape[1]
    error_var = np.zeros((1, 1)) if error_var is None else error_var
    error_var = np.asarray(error_var) if len(error_var) == 1 else error_var
    arrays = _Chunk(values, error_var, *fields[:2], *given[1:6], given.limit)
    raw = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
    covariates = np.flatnonzero(np.arange(n_columns) != target)
    scan = partial(_scan, names, covariates if roles is None else None)
    noisy, gaps, limited = np.any(raw.map_with_position(scan), axis=0)

    def refuse(bad: Array, columns: Array, fault: str) -> None:
        for j in columns[bad[columns]][:1]:
            raise ValueError(f"Column {column_label(names, j)} of X {fault}.")

    refuse(limited, covariates, "has limits, which only y can have")
    if to_fit := roles is None:
        roles = Roles(covariates[noisy[covariates]], covariates[~noisy[covariates]], target)
    assert roles is not None
    refuse(noisy, roles.exact, "has errors, but was exact in the fit. Fit again with its errors")
    refuse(
        gaps,
        roles.exact,
        "is exact, and so cannot have NaN or inf: drop those rows, or fill them in",
    )

    def check(chunk: tuple[Any, ...], first_row: int) -> None:
        check_responses(family, None, _Chunk(*chunk).responses(roles), first_row)

    def of_values(scan: Any, raw: tuple[Any, ...], first_row: int) -> Any:
        chunk = _Chunk(*raw)
        return scan(
            (without_limits(chunk.values, chunk.sides), chunk.error_var, chunk.weight), first_row
        )

    raw.map_with_position(check)
    if to_fit and len(error_var) > 1:
        refuse_placeholders(lambda scan: raw.map_with_position(partial(of_values, scan)), names)
    return raw.apply(partial(_read, family, roles)), roles
