"""The initial and fixed parameters of a Gaussian mixture, and single objects, checked and read."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._gaussian.structure import Structure
from .._input.numeric import as_numeric
from .._input.shapes import in_feature_order
from .._input.tables import Columns
from .._input.units import Units, factor, unit_of, units_of
from .._input.validity import covariance_fault
from .._pipeline.measurements import Measurements
from .._pipeline.observations import Observations, read_observations
from .._typing import Array


def read_parameter(name: str, value: Any, observations: Observations, square: bool) -> Any:
    """An initial or fixed parameter in the order of the features. It must be in their units."""
    if value is None:
        return None
    if observations.incomplete.projection is not None:
        return value
    value = in_feature_order(value, name, observations.feature_names, square)
    units = observations.units
    power = 2 if "covariances" in name else 1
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


def read_weights(name: str, value: Any, n_components: int, fixed: bool, background: bool) -> Array:
    """(K,), NaN where not given. Beside a ``background``, fixed ones must leave it some."""
    if value is None or (fixed and as_numeric(value, name).ndim == 0):
        value = np.full(n_components, np.nan if value is None else value)
        fixed = True
    weights = _read(name, value, (n_components,), 0, fixed)
    if (bad := (weights <= 0) | (weights > 1)).any():
        raise ValueError(f"{name}[{bad.argmax()}] is {weights[bad][0]}; it must lie in (0, 1].")
    total = np.nansum(weights)
    if (np.isnan(weights).any() or (background and fixed)) and total >= 1:
        raise ValueError(f"{name} sums to {total:.8g}, which leaves nothing for the free weights.")
    if not np.isnan(weights).any() and not (-1 if background else -1e-6) <= total - 1 <= 1e-6:
        raise ValueError(f"{name} must sum to 1, but sums to {total:.8g}.")
    return weights


def read_weight_prior(value: Any, n_components: int) -> Array:
    """(K,)."""
    if value is None or as_numeric(value, "weight_prior").ndim == 0:
        value = np.full(n_components, 0 if value is None else value)
    counts = _read("weight_prior", value, (n_components,), 0, fixed=False)
    if (bad := counts < 0).any():
        raise ValueError(
            f"weight_prior[{bad.argmax()}] is {counts[bad][0]}; pseudo-counts cannot be negative."
        )
    return counts


def read_means(name: str, value: Any, n_components: int, n_features: int, fixed: bool) -> Array:
    """(K, d), NaN where not given."""
    shape = n_components, n_features
    if value is None or (fixed and as_numeric(value, name).ndim == 0):
        value = np.full(shape, np.nan if value is None else value)
        fixed = True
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


def read_parameters(
    estimator: Any, structure: Structure, observations: Observations, fixed: bool
) -> tuple[Array, Array]:
    """The ``fixed`` or else the initial weights (K,) and parameters (K, q), NaN where not given."""
    k = estimator.n_components
    pattern = "fixed_{}" if fixed else "{}_init"

    def given(key: str) -> tuple[str, Any]:
        name = pattern.format(key)
        square = key == "covariances" and structure.is_matrix
        return name, read_parameter(name, getattr(estimator, name), observations, square)

    means = read_means(*given("means"), k, structure.n_features, fixed)
    spreads = read_covariances(*given("covariances"), k, structure, fixed)
    if structure.shared_means and not np.array_equal(means[1:], means[:-1], equal_nan=True):
        raise ValueError(f"With shared_means, all rows of {pattern.format('means')} must be equal.")
    scale = np.full((k, int(structure.fits_error_scale)), np.nan)
    weights = read_weights(*given("weights"), k, fixed, estimator.background is not None)
    return weights, structure.layout(k).join(mean=means, spread=spreads, error_scale=scale)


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

    X = as_table(X, "X")
    errors = as_table(sample_error_var, "sample_error_var")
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
    if refused := {"upper_limit", "lower_limit", "projection"} & set(observations.incomplete.given):
        raise ValueError(
            f"condition cannot take {min(refused)}. For such a row, denoise and posterior give the "
            "true values of all features."
        )
    return (
        observations._replace(feature_names=names)
        if observations.feature_names is None
        else observations
    )
