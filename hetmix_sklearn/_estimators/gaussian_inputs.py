"""Measured rows, and the initial and fixed parameters of a Gaussian mixture, checked and read."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows
from .._gaussian.measured import as_matrices, read_block
from .._gaussian.structure import Structure
from .._input.numeric import as_numeric, is_dask
from .._input.placeholders import refuse_placeholders
from .._input.shapes import in_feature_order
from .._input.tables import Columns
from .._input.units import Units, factor, unit_of, units_of
from .._input.validity import check_observations, covariance_fault, variances_of
from .._pipeline.measurements import Measurements
from .._pipeline.observations import Observations, read_observations, read_row_vector
from .._typing import Array
from .settings import check_weights


class MeasuredRows(NamedTuple):
    """Blocks in the user's units; the error (d, d) of all rows, unless the blocks carry theirs."""

    rows: Rows
    shared_error: Array | None
    total_weight: float
    first_exact_row: int | None
    any_missing: bool
    correlated: bool


def _scan(chunk: tuple[Any, ...], first_row: int) -> tuple[bool, Array | None, float, Array]:
    """Check a chunk; return if it has gaps, its rows' common error, its weight, an exact row."""
    values, error_var, weight = chunk
    check_observations(values, error_var, first_row)
    check_weights(weight, first_row)
    missing = bool(np.isnan(values.min()) or np.isinf(error_var).any())
    same = (error_var[-1] == error_var[0]).all() and (error_var == error_var[0]).all()
    total = len(values) if weight is None else weight.sum(dtype=float)
    variances = variances_of(error_var)
    exact = first_row + np.flatnonzero(variances == 0)[:1] // variances.shape[1]
    return missing, np.array(error_var[:1], dtype=float) if same else None, float(total), exact


def measured_rows(
    observations: Observations, sample_weight: Any, per_row: bool = False, to_fit: bool = False
) -> MeasuredRows:
    """Check and read the rows. With ``per_row`` the blocks always carry their errors.

    Rows that are ``to_fit`` are also searched for placeholders, which a few new rows cannot show.
    """
    values, error_var = observations.values, observations.error_var
    if error_var is None:
        error_var = np.zeros((1, 1))
    elif len(error_var) == 1:
        error_var = np.asarray(error_var)
    weight = read_row_vector(sample_weight, "sample_weight", observations)
    arrays = values, error_var, weight
    raw = Rows.of_arrays(arrays, any(map(is_dask, arrays)))
    gaps, errors, weights, exact = zip(*raw.map_with_position(_scan), strict=True)
    any_missing, shared = any(gaps), None
    if not (per_row or any_missing) and all(
        e is not None and (e == errors[0]).all() for e in errors
    ):
        matrix = as_matrices(errors[0], values.shape[1])[0]
        shared = (matrix + matrix.T) / 2

    def read(chunk: tuple[Any, ...]) -> Block:
        return read_block(chunk[0], chunk[1] if shared is None else None, chunk[2], any_missing)

    first_exact_row = min(np.concatenate(exact), default=None)
    if to_fit and first_exact_row is not None and len(error_var) > 1:
        refuse_placeholders(raw.map_with_position, observations.feature_names)
    return MeasuredRows(
        raw.apply(read), shared, sum(weights), first_exact_row, any_missing, error_var.ndim == 3
    )


def read_parameter(name: str, value: Any, observations: Observations, square: bool) -> Any:
    """An initial or fixed parameter in the order of the features. It must be in their units."""
    if value is None:
        return None
    value = in_feature_order(value, name, observations.feature_names, square)
    units, power = observations.units, 2 if "covariances" in name else 1
    for own, unit in zip(units_of(value, len(units)), units, strict=False):
        if not np.isclose(factor(name, own, *[unit] * power), 1):
            raise ValueError(f"{name} is in {own}, and X in {unit}. Give it in the units of X.")
    return value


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


def sampling_errors(
    sample_error_var: Any, shape: tuple[int, int], names: Array | None, units: Units | None
) -> Observations:
    """The errors that `sample` is to add, beside values of 0."""
    errors = in_feature_order(sample_error_var, "sample_error_var", names)
    return read_observations(np.zeros(shape), errors, units)


def one_object(
    X: Any, sample_error_var: Any, n_features: int, names: Array | None, units: Units | None
) -> Observations:
    """The arguments of `condition` as one row, for which (d,) and (d, d) are unambiguous."""
    labels = list(range(n_features) if names is None else names)
    positions = {key: j for j, label in enumerate(labels) for key in (j, label)}

    def as_table(data: Any, name: str) -> Any:
        """Entries that are given one by one become columns, and so keep their own units."""
        is_flat = isinstance(data, list | tuple) and not any(map(np.ndim, data))
        if is_flat and len(data) == n_features:
            data = dict(enumerate(data))
        elif names is not None and hasattr(data, "keys") and np.ndim(data) < 2:
            if any(isinstance(unit_of(c), str) for c in getattr(data, "columns", {}).values()):
                raise TypeError(f"{name} is a row without its table's units. Pass table[[row]].")
            data = dict(data)  # a pandas Series, or a row of an astropy table
        if not isinstance(data, Mapping):
            return data
        table = Columns({label: [np.nan] for label in labels})
        for key, value in data.items():
            if key not in positions:
                raise ValueError(f"{name} has the key {key!r}, which is none of {list(positions)}.")
            table[labels[positions[key]]] = np.reshape(value, 1)
        return table

    def with_row_axis(data: Any, name: str) -> Any:
        return (data if isinstance(data, np.ndarray) else as_numeric(data, name))[None]

    X, errors = as_table(X, "X"), as_table(sample_error_var, "sample_error_var")
    if n_features > 1 and errors is not None and not isinstance(errors, Columns):
        shape = as_numeric(errors, "sample_error_var").shape
        if shape in ((n_features,), (n_features, n_features)):
            errors = in_feature_order(errors, "sample_error_var", names, square=True)
            errors = with_row_axis(errors, "sample_error_var")
    if not isinstance(X, Measurements) and as_numeric(X, "X").ndim == 1:
        X = with_row_axis(X, "X")
    observations = read_observations(X, errors, units)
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
