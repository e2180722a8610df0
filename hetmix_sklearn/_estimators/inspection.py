"""What plots may know of a fitted estimator beyond its public attributes."""

from typing import Any

import numpy as np

from .._core.block import Block
from .._core.records import join_runs
from .._execution.passes import blocks
from .._execution.rows import Rows
from .._gaussian.background import Background
from .._glm.family import Family
from .._pipeline.observations import Observations
from .._report.description import Description
from .._typing import Array, Arrays
from .base import BaseMixture
from .gaussian import BaseHeteroscedasticGaussianMixture
from .line import BaseErrorsInVariablesRegression
from .reader import Arguments
from .regression import BaseRegressionMixture

_ROWS_SIMULATED = 4000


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
    return mixture._arguments(X, None, {"sample_error_var": sample_error_var}).X


def background_of(mixture: BaseHeteroscedasticGaussianMixture) -> Background | None:
    return mixture._background


def places(
    mixture: BaseHeteroscedasticGaussianMixture,
    X: Any,
    sample_error_var: Any,
    column: int,
    rng: np.random.Generator,
) -> tuple[Array, ...]:
    """One column's `Residuals.transforms`, and the memberships with and without the values.

    Each is (n, K), with any background last. A value is drawn behind each limit.
    """
    model, params, rows, *_ = mixture._query(X, sample_error_var=sample_error_var)
    found = []
    for block in blocks(model, rows.gather()):
        whole = model.uncensor(params, block, rng)
        residuals = model.components.residuals(model.split(params).components, whole, rng)
        assert residuals is not None
        after = model.e_step(params[None], whole, -np.inf).with_background[:, 0]
        before = np.broadcast_to(model.expected_memberships(params[None], whole)[:, 0], after.shape)
        found.append((residuals.transforms[column].T, after.T, before.T))
    return join_runs(found)


def simulated_values(
    mixture: BaseHeteroscedasticGaussianMixture,
    X: Any,
    sample_error_var: Any,
    weights: Array,
    column: int,
    n_values: int,
) -> Array:
    """Values of one column, drawn for rows like these and selected alike; NaN behind a limit."""
    query = mixture._query(X, sample_error_var=sample_error_var)
    rng = np.random.default_rng(0)
    rows = query.rows.gather()
    block = rows.units(rng.choice(len(weights), _ROWS_SIMULATED, p=weights / weights.sum()))
    data = query.model.simulate(query.params, block, n_values // _ROWS_SIMULATED, rng)[0].data
    centre, scale, _ = mixture._frame
    limited = False if data.limit is None else data.limit[column] != 0
    return np.where(limited, np.nan, centre[column] + scale[column] * data.values[column]).ravel()


def uncensored_y(
    mixture: BaseRegressionMixture, X: Any, y: Any, rng: np.random.Generator, **keywords: Any
) -> Array:
    """The responses (n,), with a value drawn behind each limit."""
    query = mixture._query(X, y, **keywords)
    drawn = query.model.uncensor(query.params, query.rows.gather(), rng).data.y[0]
    return query.in_user_order(drawn * mixture._record.scale)


def arguments_for(mixture: BaseRegressionMixture, X: Any, y: Any, **keywords: Any) -> Arguments:
    """New rows, checked against the fit and in its units."""
    return mixture._arguments(X, y, keywords)


def line_arguments_for(
    model: BaseErrorsInVariablesRegression, X: Any, y: Any, **keywords: Any
) -> tuple[Arguments, Array]:
    """New rows, checked against the fit and in its units; and the columns of X in ``coef_``."""
    model.score(X, y, **keywords)  # which checks the numbers
    return model._arguments(X, y, keywords), model._record.roles.covariates


def family_of(mixture: BaseRegressionMixture | BaseErrorsInVariablesRegression) -> Family:
    return mixture._family
