"""The density of one feature under a Gaussian mixture: with errors, and its uncertainty."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import ndtri
from scipy.stats import norm

from .._estimators.gaussian import true_stds
from .._estimators.inspection import with_derived
from .._gaussian.univariate import Distribution
from .._typing import Array, Arrays

# Rows are pooled by their errors into at most this many groups, which bounds the cost of a curve.
_MOST_DISTINCT_ERRORS = 500


def normal_densities(means: Array, stds: Array, grid: Array) -> Array:
    """The densities (K, n_grid) of K normal distributions. A point mass has none, and gives 0."""
    return norm.pdf(grid, means[:, None], np.where(stds > 0, stds, np.inf)[:, None])


def broadened_density(true: Distribution, grid: Array, errors: Array, weights: Array) -> Array:
    """The density (n_grid,) of measured values: the average over the rows' errors (n,)."""
    total = np.zeros(len(grid))
    for group in np.array_split(np.argsort(errors), min(len(errors), _MOST_DISTINCT_ERRORS)):
        variances = true.variances + np.average(errors[group] ** 2, weights=weights[group])
        measured = replace(true, variances=variances)
        if true.cuts is not None:
            # A background's edges cut the true value, with which a measured one correlates less.
            measured = replace(measured, cuts=true.cuts.copy())
            measured.cuts[:, -1] *= np.sqrt(true.variances / np.where(variances, variances, 1))
        total += weights[group].sum() * measured.pdf(grid)
    return total / weights.sum()


def bootstrap_band(samples: Arrays, column: int, grid: Array, flat: Array, level: float) -> Array:
    """Pointwise percentiles (2, n_grid) of the replicates' densities.

    ``flat`` is the density of the background, without its weight.
    """
    fields = samples["weights"], samples["means"][..., column], samples["stds"][..., column] ** 2
    curves = [Distribution(*replicate).pdf(grid) for replicate in zip(*fields, strict=True)]
    background = np.outer(samples.get("background_weight", 0), flat)
    return np.quantile(curves + background, [0.5 - level / 2, 0.5 + level / 2], axis=0)


def louis_band(mixture: Any, column: int, grid: Array, flat: Array, level: float) -> Array | None:
    """f ± z sqrt(g' C g), (2, n_grid), for the gradient g of f and the parameters' covariance C.

    None if f depends on a parameter that has no standard error.
    """
    means = mixture.means_[:, column]
    stds = true_stds(mixture, column)
    unweighted = normal_densities(means, stds, grid)
    densities = mixture.weights_[:, None] * unweighted
    # An infinite variance in place of 0 zeroes the derivatives of a point mass.
    variances = np.where(stds > 0, stds**2, np.inf)[:, None]
    slope = (grid - means[:, None]) / variances
    steps = _unit_steps(mixture)
    gradient = (
        steps["weights"] @ (unweighted - flat)
        + steps["means"][..., column] @ (densities * slope)
        + steps["stds"][..., column] ** 2 @ (densities * (slope**2 - 1 / variances) / 2)
    )
    matters = gradient.any(axis=1)
    gradient = gradient[matters].T
    covariance = mixture.parameter_covariance_[matters][:, matters]
    if np.isnan(covariance).any():
        return None
    reach = ndtri((1 + level) / 2) * np.sqrt(np.vecdot(gradient, gradient @ covariance).clip(0))
    density = densities.sum(axis=0) + mixture.background_weight_ * flat
    return np.maximum([density - reach, density + reach], 0)


def _unit_steps(mixture: Any) -> Arrays:
    """The change (P, ...) of each estimate with each of the P ``parameter_names_``."""
    names = mixture.parameter_names_
    errors = mixture.standard_errors_
    steps = {key: np.zeros((len(names), *np.shape(errors[key]))) for key in errors}
    for row, name in enumerate(names):
        key, _, position = name.removesuffix("]").partition("[")
        if position:
            steps[key][row, *map(int, position.split(","))] = 1
    if mixture.shared_means:
        steps["means"][:] = steps["means"][:, :1]
    # The one weight that is neither fixed nor a parameter is what the others leave.
    last = (errors["weights"] != 0) & ~steps["weights"].any(axis=0)
    steps["weights"] -= np.outer(steps["weights"].sum(axis=1), last)
    return with_derived(mixture, steps)
