"""What summaries and plots read from a fitted estimator."""

from typing import Any, NamedTuple

import numpy as np

from .._input.features import input_names
from .._typing import Array, Arrays


class Parameter(NamedTuple):
    """One estimate, at ``[key][..., *position]`` in dicts such as ``standard_errors_``.

    Its ``component`` is None if all components share it.
    """

    component: int | None
    name: str
    key: str
    position: tuple[Any, ...]

    def of(self, arrays: Arrays) -> Any:
        return arrays[self.key][..., *self.position]

    def __str__(self) -> str:
        return self.name + ("" if self.component is None else f" of component {self.component}")


def is_regression(estimator: Any) -> bool:
    return hasattr(estimator, "coef_")


def feature_names(estimator: Any) -> list[str]:
    return input_names(estimator, None).tolist()


def covariance_matrices(estimator: Any, covariances: Array) -> Array:
    """Arrays shaped like ``covariances_``, after any leading axes, as (..., K, d, d)."""
    structure = estimator._structure
    return structure.matrices(structure.from_attribute(covariances, len(estimator.weights_)))


def true_variances(estimator: Any, covariances: Array) -> Array:
    """The diagonals (..., K, d) of `covariance_matrices`."""
    structure = estimator._structure
    return structure.variances(structure.from_attribute(covariances, len(estimator.weights_)))


def parameters(estimator: Any) -> list[Parameter]:
    """The distinct parameters, by component, with the shared ones last."""
    n_components = len(estimator.weights_)
    describe = _regression_parameters if is_regression(estimator) else _gaussian_parameters
    found = []
    for k in range(n_components):
        found += [Parameter(k, "weight", "weights", (k,))] * (n_components > 1)
        found += [p for p in describe(estimator, k) if p.component is not None or k == 0]
    return sorted(found, key=lambda parameter: parameter.component is None)


def _gaussian_parameters(estimator: Any, k: int) -> list[Parameter]:
    names, kind = feature_names(estimator), estimator._state["kind"]
    found = [Parameter(k, f"mean[{name}]", "means", (k, j)) for j, name in enumerate(names)]
    if kind == "spherical":
        return [*found, Parameter(k, "std", "stds", (k, 0))]
    owner = None if kind == "tied" else k
    found += [Parameter(owner, f"std[{name}]", "stds", (k, j)) for j, name in enumerate(names)]
    if kind != "diag":
        for i, j in zip(*np.triu_indices(len(names), 1), strict=True):
            position = (i, j) if kind == "tied" else (k, i, j)
            found.append(Parameter(owner, f"cov[{names[i]}, {names[j]}]", "covariances", position))
    return found


def _regression_parameters(estimator: Any, k: int) -> list[Parameter]:
    names, free = feature_names(estimator), estimator._state["free"]
    # A shared coefficient is a parameter of the first component only.
    used, shared = free["coef"][0], ~free["coef"][-1]
    found = [Parameter(k, "intercept", "intercept", (k,))] * bool(free["intercept"][k])
    found += [
        Parameter(None if shared[j] else k, f"coef[{names[j]}]", "coef", (k, j))
        for j in np.flatnonzero(used).tolist()
    ]
    spread = {"gaussian": "residual variance", "gamma": "dispersion"}.get(estimator._state["kind"])
    if spread:
        found.append(Parameter(k, spread, "dispersion", (k,)))
    if k > 0 and hasattr(estimator, "weight_coef_"):
        found.append(Parameter(k, "weight intercept", "weight_intercept", (k,)))
        found += [
            Parameter(k, f"weight coef[{names[column]}]", "weight_coef", (k, j))
            for j, column in enumerate(estimator._state["weight_columns"])
        ]
    return found
