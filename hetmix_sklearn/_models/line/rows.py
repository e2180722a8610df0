"""The rows of an `ErrorsInVariablesRegression`, checked and read."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._data.checks import find_missing, refuse_dependent_covariates, variances_of
from ..._data.fields import SIDES, Incomplete, chances_of, checked_errors
from ..._data.labels import column_label
from ..._data.observations import Observations
from ..._engine.core.block import Block
from ..._estimator.reader import Arguments, Chunk, read_columns, with_y_errors
from ..._estimator.record import Record
from ..._typing import Array
from ..gaussian.inputs import MeasuredRows, measured_rows
from ..glm.family import Family
from ..glm.inputs import (
    check_responses,
    paired_arguments,
    read_response_block,
    require_gaussian,
    sides_of,
)
from .parameters import Roles

# What a field holds for a value to which it does not apply, where that is not NaN.
_BLANKS = dict.fromkeys(SIDES, False) | {"low": -np.inf, "high": np.inf, "least": -np.inf}


def target_column(target: Any, family: Family, features: Observations) -> int | None:
    """The number of the column of X that holds y, if one does."""
    if target is None:
        return None
    if np.ndim(target) or isinstance(target, bool):
        raise ValueError(f"target must be the name or the number of one column, got {target!r}.")
    if not family.has_units:
        raise ValueError(f"target needs a y with errors, which family={family.name!r} cannot have.")
    return int(read_columns("target", target, features)[0])


def _check_fields(family: Family, name: str, fields: Incomplete) -> None:
    """Raise for a field of X or y that a line cannot use."""
    for field in fields.given:
        if field in ("projection", "covariates", "labels"):
            raise ValueError(f"ErrorsInVariablesRegression cannot take {name} with {field}.")
        if field not in (*SIDES, "dof"):
            require_gaussian(family, f"{name} with {field}")


def line_arguments(
    family: Family, features: Observations, y: Any, target: Any, keywords: Any, fitted: Any
) -> Arguments:
    """The arguments, with y taken from X if it is there."""
    _check_fields(family, "X", features.incomplete)
    values, fields = features.incomplete.as_limits(features.values)
    features = features._replace(values=values, incomplete=fields)
    if (column := target_column(target, family, features)) is not None:
        given = _with_target(family, features, y, column, keywords, fitted)
    else:
        given = paired_arguments(family, features, y, keywords, fitted)
        _check_fields(family, "y", given.y_fields)
    return given._replace(X=features.with_limit_var(fitted.x_limit_var, given.weight))


def _with_target(
    family: Family, features: Observations, y: Any, column: int, keywords: Any, fitted: Record
) -> Arguments:
    """The arguments, if y is this column of X."""
    if y is not None:
        raise ValueError("y is the target column of X, so leave the argument y out.")
    y = features.values[:, column]
    in_its_unit = Record(y_unit=features.units[column])
    given = paired_arguments(family, features, None, keywords, in_its_unit)
    # One column of variances may serve for all.
    variances = variances_of(given.error_var)
    variances = variances[:, column % variances.shape[1]]
    of_y = features.incomplete.map_arrays(lambda a: a[:, [column]] if a.ndim > 1 else a)
    given = given._replace(
        y=y,
        y_error_var=np.where(np.isnan(y), np.inf, variances),
        y_limit=sides_of(features.incomplete, column),
        y_fields=of_y._replace(completeness=None),
    )
    return with_y_errors(given, fitted.limit_var)


def _scan(
    names: Any, limit_var: Any, completeness: Any, to_fit: Any, chunk: Chunk, first_row: int
) -> Array:
    """Check X, and say for each column whether it has an error, a gap, a limit, and selects rows.

    ``to_fit`` holds the numbers of the covariates, or is None for new rows.
    """
    errors = checked_errors(
        chunk.values, chunk.error_var, chunk.fields, limit_var, names, first_row
    )
    missing = find_missing(chunk.values, errors)
    if to_fit is not None and len(to_fit) > 1:
        ignored = missing if errors.ndim == 2 else missing[:, :, None] | missing[:, None]
        values = np.where(missing, np.nan, chunk.values)
        refuse_dependent_covariates(values, np.where(ignored, 0, errors), to_fit, names)
    sides = chunk.fields.sides()
    noisy = (variances_of(errors) > 0) & ~missing
    limited = (sides is not None and sides != 0) & ~missing
    selects = np.zeros(missing.shape, dtype=bool)
    if to_fit is not None and completeness:
        values = np.nan_to_num(chunk.values)
        chances = chances_of(completeness, values)
        for j, own in enumerate(np.eye(values.shape[1], dtype=bool)):
            selects[:, j] = chances_of(completeness, np.where(own, values[::-1], values)) != chances
    return np.any([noisy, missing, limited, selects], axis=1)


def _joint_errors(roles: Roles, chunk: Chunk) -> Array:
    """The variances (n, d + 1) or covariances of the noisy covariates and, last, of y."""
    errors = np.broadcast_to(chunk.error_var, chunk.values.shape + chunk.error_var.shape[2:])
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


class _Completeness(NamedTuple):
    """The chances of the noisy covariates and y, from functions of X and of y, or None.

    ``row`` holds values for the other columns of X, on which they do not depend.
    """

    of_x: Any
    of_y: Any
    roles: Roles
    row: Array

    def __call__(self, values: Array) -> Array:
        X = np.tile(self.row, (len(values), 1))
        X[:, self.roles.noisy] = values[:, :-1]
        if self.roles.target is not None:
            X[:, self.roles.target] = values[:, -1]
        pairs = (self.of_x, X), (self.of_y, values[:, -1:])
        return np.prod([chances_of(*pair) for pair in pairs if pair[0]], axis=0)


def _joint_fields(given: Arguments, roles: Roles) -> Incomplete:
    """The fields of the noisy covariates and, last, of y."""
    of_x = given.X.incomplete
    of_y = given.y_fields
    dof = of_y.dof if of_x.dof is None else of_x.dof
    if of_y.dof is not None and np.any((dof != of_y.dof) & (dof == dof)):
        raise ValueError(
            "X and y have different dof, but the errors of a row share one. Give both the smaller, "
            "or leave dof out where it is large."
        )
    if of_x.dof is None and dof is not None and given.y_error_var is not None:
        dof = np.where(given.y_error_var == np.inf, np.inf, dof)  # A missing y needs none.

    def joined(name: str, x: Any, y: Any) -> Any:
        if name == "dof":
            return dof
        # The values already hold the higher ends of `between`.
        if name == "most" or (x is None and y is None):
            return None
        blank = np.full((1, len(roles.noisy) + 1), _BLANKS.get(name, np.nan))
        parts = blank[:, 1:] if x is None else x[:, roles.noisy], blank[:, :1] if y is None else y
        n = max(map(len, parts))
        return np.concatenate([np.broadcast_to(a, (n, a.shape[1])) for a in parts], axis=1)

    fields = Incomplete(*map(joined, Incomplete._fields, of_x.arrays, of_y.arrays))
    if not (of_x.completeness or of_y.completeness):
        return fields
    if given.offset is not None and (of_y.completeness or roles.target is not None):
        raise ValueError(
            "offset cannot be combined with a completeness of y. Give it as an exact column of X, "
            "with a 1 in fixed_coef."
        )
    row = np.asarray(given.X.values[0], dtype=float)
    chances = _Completeness(of_x.completeness, of_y.completeness, roles, row)
    return fields._replace(completeness=chances)


def _joint_chunk(family: Family, roles: Roles, chunk: Chunk, first_row: int) -> Chunk:
    """The chunk with the noisy covariates and y for values, and the exact ones for covariates.

    Among the values y is missing if it is not Gaussian.
    """
    y = np.full(len(chunk.values), np.nan)
    if family.has_units and chunk.y is not None:
        y[:] = chunk.y
    return chunk._replace(
        values=np.c_[chunk.values[:, roles.noisy], y],
        error_var=_joint_errors(roles, chunk),
        fields=chunk.fields._replace(covariates=chunk.values[:, roles.exact]),
    )


def _with_response(family: Family, known: Array, block: Block, chunk: Chunk) -> Block:
    """The block of a `_joint_chunk` with the `Responses` of its exact covariates, less any offset.

    ``known`` (m,) marks the values that were given without ``dof``.
    """
    data = block.data
    if family.has_units and chunk.offset is not None:
        data = data.less(np.eye(len(known))[-1, :, None, None] * chunk.offset)
    if chunk.fields.dof is not None:
        data = data._replace(known=known[:, None, None].repeat(block.n_rows, axis=-1))
    plain = chunk._replace(values=chunk.fields.covariates, y_error_var=None)
    if family.has_units:
        plain = plain._replace(y=None)
    own = read_response_block(family, plain)
    # A row with no value at all loses its weight, but a y that is not Gaussian is never missing.
    weight = block.weight if family.has_units else own.weight
    return replace(block, weight=weight, data=data._replace(response=own.data))


def line_rows(
    family: Family,
    given: Arguments,
    target: int | None,
    fitted: Roles | None,
    tails: float | None,
    outlined: bool = False,
) -> tuple[MeasuredRows, Roles]:
    """The noisy covariates and y as measured rows, and the roles of the columns.

    Unless those are ``fitted``, a column is noisy if it has errors or limits, or if a completeness
    reads it.
    """
    X = given.X
    names = X.feature_names
    chunks = given.chunks()
    covariates = np.flatnonzero(np.arange(X.values.shape[1]) != target)
    scan = partial(
        _scan, names, X.limit_var, X.incomplete.completeness, None if fitted else covariates
    )
    noisy, gaps, limited, selects = np.any(chunks.map_with_position(scan), axis=0)
    is_modelled = (noisy | limited | selects)[covariates]
    roles = fitted or Roles(covariates[is_modelled], covariates[~is_modelled], target)

    def refuse(bad: Array, columns: Array, fault: str) -> None:
        for j in columns[bad[columns]][:1]:
            raise ValueError(f"Column {column_label(names, j)} of X {fault}.")

    def check(chunk: Chunk, first_row: int) -> None:
        exact = chunk._replace(values=chunk.values[:, roles.exact])
        check_responses(family, None, exact, first_row)

    if limited.any():
        require_gaussian(family, "X with limits")
    refuse(limited, roles.exact, "has limits, but was exact in the fit. Fit again with its limits")
    refuse(noisy, roles.exact, "has errors, but was exact in the fit. Fit again with its errors")
    refuse(
        gaps,
        roles.exact,
        "is exact, and so cannot have NaN or inf: drop those rows, or fill them in",
    )
    chunks.map_with_position(check)

    if (base := X.incomplete.log) is not None:
        is_logged = (base > 1) & np.isin(np.arange(X.values.shape[1]), roles.exact)
        logs = np.log(np.where(is_logged, X.values, 1.0)) / np.log(base)
        X = X._replace(values=np.where(is_logged, logs, X.values))
    known = np.r_[[X.incomplete.dof is None] * len(roles.noisy), given.y_fields.dof is None] > 0
    labels = np.arange(X.values.shape[1]) if names is None else names
    joint = X._replace(incomplete=_joint_fields(given, roles))
    chunks = given._replace(X=joint).chunks()
    joint = joint._replace(
        values=np.empty((0, len(roles.noisy) + 1)),
        feature_names=np.array([*labels[roles.noisy].tolist(), "y"], dtype=object),
        limit_var=np.r_[np.broadcast_to(X.limit_var, len(labels))[roles.noisy], given.limit_var],
    )
    measured = measured_rows(
        given._replace(X=joint),
        per_row=True,
        to_fit=not fitted,
        outlined=outlined,
        tails=tails,
        chunks=replace(chunks, steps=(*chunks.steps, partial(_joint_chunk, family, roles))),
        finish=partial(_with_response, family, known),
    )
    return measured, roles
