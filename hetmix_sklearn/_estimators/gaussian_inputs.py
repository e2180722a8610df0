"""Measured rows, and the initial and fixed parameters of a Gaussian mixture, checked and read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._data import (
    Measurements,
    Observations,
    as_numeric,
    check_observations,
    in_feature_order,
    is_dask,
    read_observations,
    read_row_vector,
)
from .._data.validity import covariance_fault, variances_of
from .._engine.rows import Rows
from .._models.block import Block
from .._models.gaussian.measured import as_matrices, read_block
from .._models.gaussian.structure import Structure
from .._typing import Array
from .settings import check_weights


class MeasuredRows(NamedTuple):
    """Blocks in the user's units; the error (d, d) of all rows, unless the blocks carry theirs."""

    rows: Rows
    shared_error: Array | None
    total_weight: float
    first_exact_row: int | None
    any_missing: bool


def _scan(part: tuple[Any, ...], first_row: int) -> tuple[bool, Array | None, float, Array]:
    """Check a part; return if it has gaps, its rows' common error, its weight, an exact row."""
    values, error_var, weight = part
    check_observations(values, error_var, first_row)
    check_weights(weight, first_row)
    missing = bool(np.isnan(values.min()) or np.isinf(error_var).any())
    same = (error_var[-1] == error_var[0]).all() and (error_var == error_var[0]).all()
    total = len(values) if weight is None else weight.sum(dtype=float)
    variances = variances_of(error_var)
    exact = first_row + np.flatnonzero(variances == 0)[:1] // variances.shape[1]
    return missing, np.array(error_var[:1], dtype=float) if same else None, float(total), exact


def measured_rows(
    observations: Observations,
    X: Any,
    sample_weight: Any,
    per_row: bool = False,
) -> MeasuredRows:
    """Check and read the rows. With ``per_row`` the blocks always carry their errors."""
    values, error_var, _ = observations
    if error_var is None:
        error_var = np.zeros((1, 1))
    elif len(error_var) == 1:
        error_var = np.asarray(error_var)
    weight = None if sample_weight is None else read_row_vector(sample_weight, "sample_weight", X)
    arrays = values, error_var, weight
    raw = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
    gaps, errors, weights, exact = zip(*raw.map_with_position(_scan), strict=True)
    any_missing, shared = any(gaps), None
    if not (per_row or any_missing) and all(
        e is not None and (e == errors[0]).all() for e in errors
    ):
        matrix = as_matrices(errors[0], values.shape[1])[0]
        shared = (matrix + matrix.T) / 2

    def read(part: tuple[Any, ...]) -> Block:
        return read_block(part[0], part[1] if shared is None else None, part[2], any_missing)

    first_exact_row = min(np.concatenate(exact), default=None)
    return MeasuredRows(raw.apply(read), shared, sum(weights), first_exact_row, any_missing)


def _read(name: str, value: Any, shape: tuple[int, ...], n_features: int, fixed: bool) -> Array:
    """An array of the attribute's shape. With one feature, its axes may be left out."""
    array = np.array(as_numeric(value, name), dtype=float)
    if n_features == 1 and array.shape == shape[:1]:
        array = array.reshape(shape)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    bad = np.isinf(array) if fixed else ~np.isfinite(array)
    if bad.any():
        raise ValueError(
            f"{name}{np.argwhere(bad)[0].tolist()} is {array[bad][0]}; it must be finite."
        )
    return array


def read_weights(name: str, value: Any, n_components: int, fixed: bool) -> Array:
    """(K,), NaN where not given."""
    if value is None or (fixed and as_numeric(value, name).ndim == 0):
        value, fixed = np.full(n_components, np.nan if value is None else value), True
    weights = _read(name, value, (n_components,), 0, fixed)
    if (bad := (weights <= 0) | (weights > 1)).any():
        raise ValueError(f"{name}[{bad.argmax()}] is {weights[bad][0]}; it must lie in (0, 1].")
    total = np.nansum(weights)
    if np.isnan(weights).any() and total >= 1:
        raise ValueError(f"{name} sums to {total:.8g}, which leaves nothing for the free weights.")
    if not np.isnan(weights).any() and abs(total - 1) > 1e-6:
        raise ValueError(f"{name} must sum to 1, but sums to {total:.8g}.")
    return weights


def read_means(name: str, value: Any, n_components: int, n_features: int, fixed: bool) -> Array:
    """(K, d), NaN where not given."""
    shape = n_components, n_features
    if value is None or (fixed and as_numeric(value, name).ndim == 0):
        value, fixed = np.full(shape, np.nan if value is None else value), True
    return _read(name, value, shape, n_features, fixed)


def read_covariances(
    name: str, value: Any, n_components: int, structure: Structure, fixed: bool
) -> Array:
    """Packed (K, width), NaN where not given."""
    d = structure.n_features
    if value is None:
        return np.full((n_components, structure.width), np.nan)
    if fixed and as_numeric(value, name).ndim == 0:
        identity = np.tile(structure.packed(np.eye(d)), (n_components, 1))
        value = structure.to_attribute(identity * _read(name, value, (), 0, fixed))
    covariances = _read(name, value, structure.shape(n_components), d, fixed)
    packed = structure.from_attribute(covariances, n_components)
    given = covariances.reshape(1 if structure.name == "tied" else n_components, -1)
    for k, entries in enumerate(given):
        which = name if structure.name == "tied" else f"{name}[{k}]"
        if np.isnan(entries).all():
            continue
        if np.isnan(entries).any():
            raise ValueError(f"{which} is partly NaN; a covariance is fixed whole or not at all.")
        if (structure.variances(packed[k]) < 0).any():
            raise ValueError(f"{which} has a negative variance.")
        if structure.is_matrix and (fault := covariance_fault(entries.reshape(d, d))):
            raise ValueError(f"{which} is not {fault}.")
    return packed


def one_object(X: Any, sample_error_var: Any, n_features: int, names: Array | None) -> Observations:
    """The arguments of `condition` as one row, for which (d,) and (d, d) are unambiguous."""
    columns: dict[Any, int] = {j: j for j in range(n_features)}
    if names is not None:
        columns |= {name: j for j, name in enumerate(names)}

    def as_row(entries: Mapping[Any, Any], name: str) -> list[list[Any]]:
        row: list[Any] = [np.nan] * n_features
        for key, value in entries.items():
            if key not in columns:
                raise ValueError(f"{name} has the key {key!r}, which is none of {list(columns)}.")
            row[columns[key]] = value
        return [row]

    def as_mapping(data: Any) -> Any:
        labelled = hasattr(data, "iloc") and data.ndim == 1 and names is not None
        return dict(data.items()) if labelled else data

    X, errors = as_mapping(X), as_mapping(sample_error_var)
    if isinstance(errors, Mapping):
        errors = as_row(errors, "sample_error_var")
    elif np.shape(errors) in ((n_features,), (n_features, n_features)) and n_features > 1:
        errors = in_feature_order(errors, "sample_error_var", names, square=True)
        errors = as_numeric(errors, "sample_error_var")[None]
    if isinstance(X, Mapping):
        X = as_row(X, "X")
    elif not isinstance(X, Measurements) and np.ndim(X) == 1:
        X = as_numeric(X, "X")[None]
    observations = read_observations(X, errors)
    if len(observations.values) != 1:
        raise ValueError(
            f"condition takes one object, but X has {len(observations.values)} rows. "
            "denoise gives the mean and covariance of the missing features for many."
        )
    return (
        observations._replace(feature_names=names)
        if observations.feature_names is None
        else observations
    )
