"""What plots may know of a fitted estimator beyond its public attributes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from .._engine.core.block import Block, join_runs, map_arrays
from .._engine.core.table import Role
from .._engine.execution.rows import Rows
from .._engine.execution.work import blocks
from .._engine.optimize.roots import HALF_THE_DIGITS
from .._typing import Array, Arrays
from .intervals import Request
from .reader import Arguments
from .report.concerns import Description


def describe(model: Any) -> Description:
    """The estimates with their labels, as a summary lists them."""
    return model._describe()


def with_derived(model: Any, arrays: Arrays) -> Arrays:
    """Add the estimates that follow from arrays keyed like the attributes, such as "stds"."""
    return model._with_derived(arrays)


def bootstrap_band(model: Any, curve: Callable[[Any], Array], level: float) -> Array:
    """Pointwise percentiles (2, m) of a function (m,) of the model, over its replicates."""
    request = Request(model, None, level, "bootstrap", False)
    replicates = request.table.unpublished(model.bootstrap_samples_)
    curves = list(map(request.on_estimates(curve), replicates))
    return np.quantile(curves, [request.tail, 1 - request.tail], axis=0)


def louis_band(model: Any, curve: Callable[[Any], Array], level: float) -> Array | None:
    """The pointwise interval (2, m) of a function (m,) of the model, by the delta method.

    None if it depends on a parameter that has no standard error.
    """
    if (covariance := getattr(model, "parameter_covariance_", None)) is None:
        return None
    request = Request(model, None, level, "wald", False)
    table = request.table
    here = request.estimates
    free = table.mask(table.free)
    # Shared estimates repeat a parameter, and the last weight is what the others leave.
    follows = ~free & table.column(lambda a: model.standard_errors_[a.public_key] != 0)
    steps = np.eye(len(here))[free] + follows * np.isclose(here, here[free, None], 1e-12, 0)
    is_weight = table.roles == Role.WEIGHT
    steps[np.ix_(is_weight[free], is_weight & follows)] = -1

    errors = np.sqrt(covariance.diagonal())
    sizes = np.sqrt(HALF_THE_DIGITS) * np.where(np.isnan(errors), here[free], errors)[:, None]
    at = request.on_estimates(curve)
    values = at(here)
    above, below = np.clip([here + sizes * steps, here - sizes * steps], *table.ranges.T)
    changes = np.array([at(up) - at(down) for up, down in zip(above, below, strict=True)])
    changes = changes.reshape(len(steps), len(values))
    matters = changes.any(axis=1)
    slopes = (changes[matters] / (2 * sizes[matters])).T
    variances = np.vecdot(slopes, slopes @ covariance[np.ix_(matters, matters)])
    reach = -ndtri(request.tail) * np.sqrt(variances.clip(0))
    return None if np.isnan(reach).any() else np.array([values - reach, values + reach])


def weights_for(model: Any, weights: Array) -> Array:
    """Put weights (n,) on the scale on which the estimator takes them."""
    rows = Rows.of_block(Block(None, np.zeros((1, len(weights))), weights[None]))
    return model._query_weights(rows, weights)[0].gather().weight[0]


def variance_prior(model: Any, column: int) -> Any:
    """What the fit found about the estimated variances of one column of X, or of y (-1)."""
    if not (prior := getattr(model._record, "variance_prior", None)):
        return None
    if getattr(model._record, "fits_error_scale", False):
        prior = prior.scaled(model.error_scale_)
    # A line has none for its exact columns.
    roles = getattr(model._record, "roles", None)
    own = np.r_[roles.noisy, -1] == column if roles else [column % len(prior.coefficients)]
    return prior._replace(coefficients=prior.coefficients[own])


def places(
    model: Any, X: Any, y: Any, keywords: dict[str, Any], column: int, random_state: Any
) -> tuple[Array, ...]:
    """One quantity's `Residuals` in the frame's units, with values drawn behind limits and laws.

    These are its values, its error variances and the flags of what was drawn, each (n,). Then come
    its transforms, and the memberships with and without the values: (n, K), any background last.
    """
    rng = model._rng(random_state)
    query = model._query(X, y, **keywords)
    mixture, params, rows, *_ = query
    batch = params[None]
    found = []
    for block in blocks(mixture, rows.gather()):
        whole = mixture.uncensor(params, block, rng)
        residuals = mixture.components.residuals(mixture.split(params).components, whole, rng)
        after = mixture.e_step(batch, whole, -np.inf).with_background[:, 0]
        before = np.broadcast_to(mixture.expected_memberships(batch, whole)[:, 0], after.shape)
        limits = mixture.limits(block)
        drawn = np.broadcast_to(limits is not None and limits[column] != 0, block.n_rows)
        values, error_var, transforms = (each[column].T for each in residuals[:3])
        memberships = block.to_rows(np.array([after, before])).mT
        found.append((values, error_var, drawn, transforms, *memberships))
    return map_arrays(query.in_user_order, join_runs(found))


def unit_of_y(line: Any) -> float:
    """The unit in which `places` gives the distances from a line."""
    return line._record.scale[-1]


def arguments_for(model: Any, X: Any, y: Any, keywords: dict[str, Any]) -> Arguments:
    """New rows, checked against the fit and in its units."""
    return model._arguments(X, y, keywords)
