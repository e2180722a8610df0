"""The density of one feature under a Gaussian mixture, and its uncertainty."""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri

from .._estimators.inspection import background_of, true_variances
from .._typing import Array, Arrays

_MOST_DISTINCT_ERRORS = 500
_KEYS = ("weights", "means", "covariances")


class Marginal(NamedTuple):
    """The weights, means and variances (..., K) of one feature."""

    weights: Array
    means: Array
    variances: Array

    @classmethod
    def of(cls, mixture: Any, column: int, arrays: Arrays | None = None) -> Self:
        """Of the fit, or of arrays keyed and shaped like its estimates after any leading axes."""
        weights, means, covariances = ((arrays or _estimates(mixture))[name] for name in _KEYS)
        return cls(weights, means[..., column], true_variances(mixture, covariances)[..., column])

    def densities(self, grid: Array, error_var: float = 0) -> Array:
        """α_k N(x; μ_k, v_k + error_var), (..., K, n_grid). A point mass has none, and gives 0."""
        total = _widened(self.variances + error_var)[..., None]
        exponent = -((grid - self.means[..., None]) ** 2) / (2 * total)
        return self.weights[..., None] * np.exp(exponent) / np.sqrt(2 * np.pi * total)


def _estimates(mixture: Any) -> Arrays:
    return {key: getattr(mixture, f"{key}_") for key in _KEYS}


def _widened(variances: Array) -> Array:
    """An infinite variance in place of 0 zeroes a density and its derivatives."""
    return np.where(variances > 0, variances, np.inf)


def flat_density(mixture: Any, column: int, grid: Array, error_var: float = 0) -> Array:
    """The density of the background, without its weight."""
    density = np.zeros(len(grid))
    if (background := background_of(mixture)) is not None:
        own = background.of_features([column]).sharp
        for share, part in zip(own.shares, own.parts(np.full((1, 1, 1), error_var)), strict=True):
            low, high = np.ravel(part.closed(-np.inf, np.inf))
            inside = np.exp(part.log_inside(grid)) * (low <= grid) * (grid <= high)
            density += share * np.ravel(inside / part.widths)
    return density


def broadened_density(
    mixture: Any, column: int, grid: Array, error_var: Array, weights: Array
) -> Array:
    """The density (n_grid,) of measured values: the average over the rows' errors (n,).

    Many rows are pooled with their neighbours in size of error, which bounds the cost.
    """
    marginal = Marginal.of(mixture, column)
    total = np.zeros(len(grid))
    for group in np.array_split(np.argsort(error_var), min(len(error_var), _MOST_DISTINCT_ERRORS)):
        variance = np.average(error_var[group], weights=weights[group])
        density = marginal.densities(grid, variance).sum(axis=0)
        density += mixture.background_weight_ * flat_density(mixture, column, grid, variance)
        total += weights[group].sum() * density
    return total / weights.sum()


def bootstrap_band(mixture: Any, column: int, grid: Array, level: float) -> Array:
    """Pointwise percentiles (2, n_grid) of the replicates' densities."""
    replicates = zip(*Marginal.of(mixture, column, mixture.bootstrap_samples_), strict=True)
    curves = [Marginal(*replicate).densities(grid).sum(axis=0) for replicate in replicates]
    rest = mixture.bootstrap_samples_.get("background_weight", 0)
    flat = np.outer(rest, flat_density(mixture, column, grid))
    return np.quantile(curves + flat, [0.5 - level / 2, 0.5 + level / 2], axis=0)


def louis_band(mixture: Any, column: int, grid: Array, level: float) -> Array | None:
    """f ± z sqrt(g' C g), (2, n_grid), for the gradient g of f and the parameters' covariance C.

    None if f depends on a parameter that has no standard error.
    """
    marginal = Marginal.of(mixture, column)
    variances = _widened(marginal.variances)[:, None]
    slope = (grid - marginal.means[:, None]) / variances
    unweighted = marginal._replace(weights=np.ones_like(marginal.weights)).densities(grid)
    densities = marginal.weights[:, None] * unweighted
    steps = Marginal.of(mixture, column, _unit_steps(mixture))
    flat = flat_density(mixture, column, grid)
    gradient = (
        steps.weights @ (unweighted - flat)
        + steps.means @ (densities * slope)
        + steps.variances @ (densities * (slope**2 - 1 / variances) / 2)
    )
    matters = gradient.any(axis=1)
    gradient = gradient[matters]
    covariance = mixture.parameter_covariance_[matters][:, matters]
    if np.isnan(covariance).any():
        return None
    error = np.sqrt(np.maximum(np.vecdot(gradient.T, gradient.T @ covariance), 0))
    reach = ndtri((1 + level) / 2) * error
    return np.maximum(
        densities.sum(axis=0) + mixture.background_weight_ * flat + np.outer([-1, 1], reach), 0
    )


def _unit_steps(mixture: Any) -> Arrays:
    """How the estimates move with each of the P ``parameter_names_``: arrays (P, ...)."""
    names = mixture.parameter_names_
    estimates = _estimates(mixture)
    steps = {key: np.zeros((len(names), *estimates[key].shape)) for key in _KEYS}
    for row, name in enumerate(names):
        key, _, position = name.removesuffix("]").partition("[")
        if key in steps:
            steps[key][row, *map(int, position.split(","))] = 1
    if mixture.shared_means:
        steps["means"][:] = steps["means"][:, :1]
    # The one weight that is neither fixed nor a parameter is what the others leave.
    last = (mixture.standard_errors_["weights"] != 0) & ~steps["weights"].any(axis=0)
    steps["weights"] -= np.outer(steps["weights"].sum(axis=1), last)
    return steps
