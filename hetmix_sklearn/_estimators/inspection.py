"""What plots may know of a fitted estimator beyond its public attributes."""

from typing import Any

import numpy as np
from sklearn.base import DensityMixin

from .._core.block import Block
from .._core.records import join_runs
from .._core.table import Role
from .._execution.passes import blocks
from .._execution.rows import Rows
from .._glm.family import Family
from .._pipeline.observations import Observations
from .._report.description import Description
from .._typing import Array, Arrays
from .reader import Arguments

# A simulated density rests on this many rows, each drawn 100 times. It bounds the curve's noise.
_ROWS_SIMULATED = 4000


def describe(model: Any) -> Description:
    return model._describe()


def with_derived(model: Any, arrays: Arrays) -> Arrays:
    """Add the estimates that follow from arrays keyed like the attributes, such as "stds"."""
    return model._with_derived(arrays)


def generator(model: Any, random_state: Any) -> np.random.Generator:
    return model._rng(random_state)


def weights_for(model: Any, weights: Array) -> Array:
    """Put weights (n,) on the scale on which the estimator takes them."""
    rows = Rows.of_block(Block(None, np.zeros((1, len(weights))), weights[None]))
    return model._query_weights(rows, weights)[0].gather().weight[0]


def is_model_of_values(model: Any) -> bool:
    """Tell whether the estimator describes the true values behind X, as no regression does."""
    return isinstance(model, DensityMixin)


def observations_for(model: Any, X: Any, sample_error_var: Any) -> Observations:
    """New rows for a model of values, checked against the fit and in its units."""
    return model._arguments(X, None, {"sample_error_var": sample_error_var}).X


def locations(model: Any, column: int) -> Arrays:
    """The estimates that are places on one feature's axis, by label: (K,) each, or a number."""
    found = {}
    for attribute in model._table():
        if attribute.role == Role.LOCATION and np.any(attribute.listed):
            values = getattr(model, f"{attribute.key}_")
            found[attribute.label] = values[..., column] if attribute.shape else values
    return found


def places(
    model: Any, X: Any, sample_error_var: Any, column: int, rng: np.random.Generator
) -> tuple[Array, ...]:
    """One column's `Residuals.transforms`, and the memberships with and without the values.

    Each is (n, K), with any background last. A value is drawn behind each limit.
    """
    query = model._query(X, sample_error_var=sample_error_var)
    mixture = query.model
    batch = query.params[None]
    found = []
    for block in blocks(mixture, query.rows.gather()):
        whole = mixture.uncensor(query.params, block, rng)
        residuals = mixture.components.residuals(mixture.split(query.params).components, whole, rng)
        after = mixture.e_step(batch, whole, -np.inf).with_background[:, 0]
        before = np.broadcast_to(mixture.expected_memberships(batch, whole)[:, 0], after.shape)
        found.append((residuals.transforms[column].T, after.T, before.T))
    return join_runs(found)


def true_stds(mixture: Any, column: int) -> Array:
    """The standard deviations (K,) of one feature in a Gaussian mixture's components."""
    return mixture._estimates()["stds"][:, column]


def covariance_matrices(mixture: Any) -> Array:
    """A Gaussian mixture's ``covariances_`` as (K, d, d), whatever their type."""
    structure = mixture._structure
    return structure.matrices(structure.from_attribute(mixture.covariances_, len(mixture.weights_)))


def background_ends(mixture: Any, column: int) -> Array:
    """The range (2,) of one feature in a Gaussian mixture's background; empty without one."""
    return mixture._background.box[:, column] if mixture._background else np.empty(0)


def simulated_values(
    mixture: Any, X: Any, sample_error_var: Any, weights: Array, column: int
) -> tuple[Array, Array]:
    """Values of one column, drawn for rows like these and selected alike; and their components.

    A value behind a limit is NaN.
    """
    query = mixture._query(X, sample_error_var=sample_error_var)
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(weights), _ROWS_SIMULATED, p=weights / weights.sum())
    drawn, labels = query.model.simulate(query.params, query.rows.gather().units(chosen), 100, rng)
    frame = mixture._frame
    values = frame.centre[column] + frame.scale[column] * drawn.data.values[column]
    if drawn.data.limit is not None:
        values = np.where(drawn.data.limit[column], np.nan, values)
    return values, labels


def uncensored_y(model: Any, X: Any, y: Any, rng: np.random.Generator, **keywords: Any) -> Array:
    """A regression's responses (n,), with a value drawn behind each limit."""
    query = model._query(X, y, **keywords)
    drawn = query.model.uncensor(query.params, query.rows.gather(), rng).data.y[0]
    return query.in_user_order(drawn * model._record.scale)


def arguments_for(model: Any, X: Any, y: Any, keywords: dict[str, Any]) -> Arguments:
    """New rows for a regression, checked against the fit and in its units."""
    return model._arguments(X, y, keywords)


def covariates_of(line: Any) -> Array:
    """The columns of X that have an entry in the ``coef_`` of a line with errors in X."""
    return line._record.roles.covariates


def family_of(model: Any) -> Family:
    return model._family
