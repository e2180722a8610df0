"""What plots may know of a fitted estimator beyond its public attributes."""

from typing import Any

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows
from .._glm.family import Family
from .._pipeline.observations import Observations
from .._report.description import Description
from .._typing import Array, Arrays
from .base import BaseMixture
from .regression import BaseRegressionMixture
from .regression_arguments import Arguments
from .true_values import BaseHeteroscedasticGaussianMixture


def describe(mixture: BaseMixture) -> Description:
    return mixture._describe()


def with_derived(mixture: BaseMixture, arrays: Arrays) -> Arrays:
    """Arrays keyed like the fitted attributes, and those that follow from them, such as stds."""
    return mixture._with_derived(arrays)


def generator(mixture: BaseMixture, random_state: Any) -> np.random.Generator:
    return mixture._rng(random_state)


def weights_for(mixture: BaseMixture, weights: Array) -> Array:
    """Weights (n,) on the scale on which the estimator takes them."""
    rows = Rows.of_block(Block(None, np.zeros((1, len(weights))), weights[None]))
    return mixture._query_weights(rows, weights)[0].gather().weight[0]


def covariance_matrices(mixture: BaseHeteroscedasticGaussianMixture, covariances: Array) -> Array:
    """Arrays shaped like ``covariances_``, after any leading axes, as (..., K, d, d)."""
    structure = mixture._structure
    return structure.matrices(structure.from_attribute(covariances, len(mixture.weights_)))


def true_variances(mixture: BaseHeteroscedasticGaussianMixture, covariances: Array) -> Array:
    """The diagonals (..., K, d) of `covariance_matrices`."""
    return mixture._variances(covariances)


def observations_for(
    mixture: BaseHeteroscedasticGaussianMixture, X: Any, sample_error_var: Any
) -> Observations:
    """New rows, checked against the fit and in its units."""
    return mixture._observations(X, sample_error_var)


def arguments_for(mixture: BaseRegressionMixture, X: Any, y: Any, **keywords: Any) -> Arguments:
    """New rows, checked against the fit and in its units."""
    return mixture._arguments(X, y, keywords)


def family_of(mixture: BaseRegressionMixture) -> Family:
    return mixture._family
