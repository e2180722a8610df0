"""A Gaussian mixture from its parameters, as a paper gives them."""

from typing import Any

import numpy as np

from ..._data.containers import as_numeric
from ..._data.labels import column_labels, row_index
from ..._data.shapes import in_feature_order
from ..._typing import Array
from .inputs import _check_covariance, _read
from .problem import GaussianRecord
from .structure import Structure

# A weight that is printed with two decimals is off by up to this.
_ROUNDING_OF_A_WEIGHT = 0.005


def _structure(covariances: Array, k: int, d: int) -> Structure:
    """The covariance type that the shape stands for."""
    structures = (Structure(name, d) for name in ("full", "diag", "spherical", "tied"))
    matching = [each for each in structures if each.shape(k) == covariances.shape]
    if len(matching) > 1 and d > 1:
        raise ValueError(
            f"covariances of shape {covariances.shape} may be one matrix, or the variances of each "
            f"component. Give a matrix for each component, in the shape {(k, d, d)}."
        )
    return matching[0] if matching and d > 1 else Structure("full", d)


def _in_order(given: Any, name: str, features: Any, square: bool = False) -> Array:
    """The numbers in the features' order, also from a list of tables or Series."""
    if isinstance(given, list | tuple) and any(row_index(entry) is not None for entry in given):
        return np.array([_in_order(entry, name, features, square=True) for entry in given])
    if row_index(given) is not None and given.ndim == 1 and features is not None:
        return _in_order(given.to_frame().T, name, features)[0]
    return as_numeric(in_feature_order(given, name, features, square), name)


def attributes_of(
    structure: Structure, weights: Array, means: Array, covariances: Array, names: Any, **kept: Any
) -> dict[str, Any]:
    """The attributes of an estimator that has these parameters, but was not fitted to any rows.

    ``names`` are those of the features, or None. ``kept`` are fields of its `GaussianRecord`.
    """
    k = len(weights)
    free = {"covariances": np.zeros(covariances.shape, dtype=bool)}
    return {
        "n_components": k,
        "covariance_type": structure.name,
        "weights_": weights,
        "selected_weights_": weights.copy(),
        "background_weight_": 0.0,
        "means_": means,
        "covariances_": covariances,
        "error_scale_": 1.0,
        "log_likelihood_": np.nan,
        "sliver_gain_": 0.0,
        "heterogeneity_": None,
        "converged_": True,
        "n_iter_": 0,
        "n_parameters_": k - 1 + structure.layout(k).size,
        "n_samples_": np.nan,
        "n_features_in_": structure.n_features,
        "diagnostics_": {},
        "_state": GaussianRecord(model_type=structure.name, free=free, **kept).saved(),
    } | ({} if names is None else {"feature_names_in_": np.array(names, dtype=object)})


def published_attributes(
    weights: Any, means: Any, covariances: Any, feature_names: Any
) -> dict[str, Any]:
    """The attributes of a fitted estimator that has these parameters, which are checked."""
    k = as_numeric(weights, "weights").size
    weights = _read("weights", weights, (k,), fixed=False)
    if (weights < 0).any() or abs(weights.sum() - 1) > k * _ROUNDING_OF_A_WEIGHT:
        raise ValueError(f"weights must be shares that sum to 1, got {weights.tolist()}.")
    weights = weights / weights.sum()
    names: Any = column_labels(means, "means") if feature_names is None else list(feature_names)
    means = _in_order(means, "means", names)
    d = max(means.size // k, 1)
    means = _read("means", np.atleast_2d(means) if k == 1 else means, (k, d), fixed=False)
    are_names = names is not None and all(isinstance(name, str) for name in names)
    if feature_names is not None and not (are_names and len(set(feature_names)) == len(names) == d):
        raise ValueError(f"feature_names must be {d} different strings, got {feature_names!r}.")
    structure = _structure(_in_order(covariances, "covariances", None), k, d)
    covariances = _in_order(covariances, "covariances", names, structure.tied)
    if d == 1:
        covariances = covariances.ravel()
    covariances = _read("covariances", covariances, structure.shape(k), fixed=False)
    packed = structure.from_attribute(covariances, k)
    for number, entries in enumerate([covariances] if structure.tied else covariances):
        _check_covariance(f"covariances[{number}]", entries, structure.is_matrix)

    centre = weights @ means
    scale = np.sqrt(weights @ (structure.variances(packed) + (means - centre) ** 2))
    scale[scale == 0] = 1
    if structure.spherical:
        scale[:] = scale.max()
    names = names if are_names else None
    return attributes_of(structure, weights, means, covariances, names, centre=centre, scale=scale)
