"""The initial and fixed parameters of a Gaussian mixture, and single objects, checked and read."""

from collections.abc import Mapping
from math import prod
from typing import Any

import numpy as np

from .._gaussian.structure import Structure
from .._input.numeric import as_numeric
from .._input.shapes import in_feature_order
from .._input.tables import Columns
from .._input.units import Units, factor, unit_of, units_of
from .._input.validity import ROUNDING, covariance_fault
from .._pipeline.measurements import Measurements
from .._pipeline.observations import Observations, read_observations
from .._typing import Array


def _refuse(bad: Array, name: str, array: Array, rule: str) -> None:
    """Raise for the first entry of a parameter where ``bad`` holds."""
    for index in np.argwhere(bad).tolist():
        raise ValueError(f"{name}{index} is {array[*index]}; it must {rule}.")


def _read(name: str, value: Any, shape: tuple[int, ...], fixed: bool) -> Array:
    """An array of the attribute's shape, NaN if not given. With one feature, it may be flat.

    Only a ``fixed`` parameter may hold NaN, or be one number for all entries.
    """
    if value is None:
        return np.full(shape, np.nan)
    array = np.array(as_numeric(value, name), dtype=float)
    if (fixed and array.ndim == 0) or array.shape == shape[:1] == (prod(shape),):
        array = np.resize(array, shape)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    _refuse(np.isinf(array) if fixed else ~np.isfinite(array), name, array, "be finite")
    return array


def read_weight_prior(value: Any, n_components: int) -> Array:
    """The pseudo-counts (K,) of the components."""
    counts = _read("weight_prior", 0 if value is None else value, (n_components,), fixed=True)
    _refuse(~(counts >= 0), "weight_prior", counts, "be a pseudo-count, and not negative")
    return counts


def _check_weights(name: str, weights: Array, fixed: bool, background: bool) -> None:
    """Raise unless the weights sum to 1, or to less where others are free to take the rest."""
    _refuse((weights <= 0) | (weights > 1), name, weights, "lie in (0, 1]")
    total = np.nansum(weights)
    if np.isnan(weights).any() or (background and fixed):
        if total >= 1:
            raise ValueError(
                f"{name} sums to {total:.8g}, which leaves nothing for the free weights."
            )
    elif total - 1 > ROUNDING or (1 - total > ROUNDING and not background):
        raise ValueError(f"{name} must sum to 1, but sums to {total:.8g}.")


def _check_covariance(name: str, entries: Array, is_matrix: bool) -> None:
    """Raise unless one component's covariance is valid, or all NaN."""
    if np.isnan(entries).all():
        return
    if np.isnan(entries).any():
        raise ValueError(f"{name} is partly NaN; a covariance is fixed whole or not at all.")
    if np.min(entries.diagonal() if is_matrix else entries) < 0:
        raise ValueError(f"{name} has a negative variance.")
    if is_matrix and (fault := covariance_fault(entries)):
        raise ValueError(f"{name} is not {fault}.")


def read_parameters(
    estimator: Any, structure: Structure, observations: Observations, fixed: bool
) -> tuple[Array, Array]:
    """The ``fixed`` or else the initial weights (K,) and parameters (K, q), NaN where not given.

    Tables are put in the order of the features. Quantities must be in the units of X.
    """
    k = estimator.n_components
    d = structure.n_features
    name_of = ("fixed_{}" if fixed else "{}_init").format

    def read(key: str, shape: tuple[int, ...], power: int = 1) -> Array:
        name = name_of(key)
        value = getattr(estimator, name)
        square = power == 2 and structure.is_matrix
        if value is not None and observations.incomplete.projection is None:
            value = in_feature_order(value, name, observations.feature_names, square)
            for own, unit in zip(units_of(value, d), observations.units, strict=False):
                if not np.isclose(factor(name, own, *[unit] * power), 1):
                    raise ValueError(
                        f"{name} is in {own}, and X in {unit}. Give it in the units of X."
                    )
        array = _read(name, value, shape, fixed)
        # One number is the variance in every direction.
        is_number = value is not None and as_numeric(value, name).ndim == 0
        return array * np.eye(d) if square and is_number else array

    means = read("means", (k, d))
    covariances = read("covariances", structure.shape(k), power=2)
    for number, entries in enumerate([covariances] if structure.tied else covariances):
        which = "" if structure.tied else f"[{number}]"
        _check_covariance(name_of("covariances") + which, entries, structure.is_matrix)
    if structure.shared_means and not np.array_equal(means[1:], means[:-1], equal_nan=True):
        raise ValueError(f"With shared_means, all rows of {name_of('means')} must be equal.")
    weights = read("weights", (k,))
    _check_weights(name_of("weights"), weights, fixed, estimator.background is not None)
    return weights, structure.layout(k).join(
        mean=means,
        spread=structure.from_attribute(covariances, k),
        error_scale=np.full((k, int(structure.fits_error_scale)), np.nan),
    )


def one_object(
    X: Any, sample_error_var: Any, d: int, names: Array | None, units: Units | None
) -> Observations:
    """The arguments of `condition` as one row, for which (d,) and (d, d) are unambiguous."""
    labels = list(range(d) if names is None else names)
    positions = {key: j for j, label in enumerate(labels) for key in (j, label)}

    def as_table(data: Any, name: str) -> Any:
        """Entries that are given one by one become columns, and so keep their own units."""
        is_flat = isinstance(data, list | tuple) and not any(map(np.ndim, data))
        if is_flat and len(data) == d:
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
    is_array = d > 1 and not isinstance(errors, Columns | None)
    if is_array and as_numeric(errors, "sample_error_var").shape in ((d,), (d, d)):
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
    if observations.feature_names is None:
        return observations._replace(feature_names=names)
    return observations
