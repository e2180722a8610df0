"""The doubt in a fitted mixture, as weighted sets of parameters that predictions average over.

Along each principal direction f of a component, V + δ f f' changes the likelihood of a row as if
it had one value, with the precision p = f'Pf and the residual f'z/p. So each direction is a small
meta-analysis, whose mean and spread are integrated out. For predictions the prior is flat in the
logarithm of the total variance (Jeffreys'), which for exact rows gives Student's prediction
interval. A few quantiles of that posterior then stand for all of it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ..._engine.core.block import Block, take_runs
from ..._engine.core.charts import ZERO_SHARE
from ..._engine.core.matrices import (
    diagonal,
    eigh,
    pack,
)
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._engine.optimize.climb import NEGLIGIBLE_ROWS
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._inference.profile import off_zero, profile_points
from ..._inference.spreads import FLOOR, Linearised, Studies, integrate, linearised
from ..._typing import Array, Arrays
from .components import GaussianComponents
from .kernels import GaussianSums, GaussianTerms
from .structure import Structure

# This many quantiles stand for the posterior of a variance.
_N_QUANTILES = 9
_SCORES, _WEIGHTS = hermegauss(_N_QUANTILES)
# The quantiles are merged if the variance is known this well.
_NEGLIGIBLE = 0.02
# Rows that scatter too much count as fewer, but not as fewer than this: the tails would run wild.
_FEWEST_TRUSTED = 20


class Predictive(NamedTuple):
    """M weighted sets of parameters, in the user's units. The doubt in a mean is added to its V.

    Attributes
    ----------
    weights : array of shape (M,)
    means : array of shape (M, K, d)
    spreads : array of shape (M, K, e)
        Packed, in the `predictive_structure`.
    excess : array of shape (K, e)
        By how much true values scatter about the fitted mean beyond the fitted spread.
    fitted : array
        The `fingerprint` of the estimates that all this belongs to.
    error_scales : array of shape (M,), or None
        The error scale of each set, if that is uncertain too.
    """

    weights: Array
    means: Array
    spreads: Array
    excess: Array
    fitted: Array
    error_scales: Any = None


def fingerprint(estimates: Arrays) -> Array:
    """The means and covariances in one array, to tell whether a user has changed them."""
    return np.r_[np.ravel(estimates["means"]), np.ravel(estimates["covariances"])]


def predictive_structure(structure: Structure) -> Structure:
    """An untied structure, for the doubt in the means differs by component and by feature."""
    return Structure("full" if structure.is_matrix else "diag", structure.n_features)


def _directions(
    model: Mixture, params: Array, sums: Sums, block: Block | None
) -> tuple[Studies, Array]:
    """The rows as studies (K, G, s) along the principal axes, and those axes (K, G, s, s).

    Without a block, their sums stand in. With one, a batch of fits (R, K, q) adds a leading axis.
    """
    components = cast(GaussianComponents, model.components)
    structure = components.structure
    runs = params.reshape(-1, *params.shape[-2:])
    at = slice(None) if params.ndim == runs.ndim else 0
    own = model.split(runs).components
    fitted, axes = take_runs(components.principal_axes(own, sums.components), at)
    free = structure.vectors(components.free_means).max(axis=-1, keepdims=True)
    free = free & (not structure.shared_means)
    if block is None:
        # Two rows of equal error, one spread to either side, with as much information as all.
        total = components.blocks(sums.components.precision)[0]
        squares = structure.vectors(sums.components.squared_precision)[0]
        rows = diagonal(total) ** 2 / (squares + FLOOR)
        rows = rows.mean(axis=-1, keepdims=True)[..., None] + FLOOR
        precision = diagonal(axes.mT @ total @ axes)[..., None] / rows * [1, 1]
        weight = rows / 2 * np.ones(precision.shape)
        score = np.sqrt(precision) * [-1, 1]
    else:
        step = model.e_step(runs, block)
        score, precision = cast(GaussianTerms, step.terms).per_row()
        score = structure.vectors(score[:, :, at].T)[..., None, :] @ axes
        precision = diagonal(axes.mT @ components.blocks(precision[:, :, at].T) @ axes)
        precision, score = (
            np.moveaxis(a, 0, -1) for a in np.broadcast_arrays(precision, score[..., 0, :])
        )
        weight = (step.memberships * block.weight).swapaxes(0, 1)[at, :, None, None]
        weight = weight * (precision > 0)
    design = (free[..., None] * np.ones(weight.shape))[..., None]
    return Studies(fitted, weight, precision, score, design), axes


@linearised.register
def _as_studies(components: GaussianComponents, fit: Fit, sums: Sums) -> Linearised | None:
    """The principal directions of each component, unless values are hidden or selected.

    Rows without errors need no nodes: their integral is Student's t.
    """
    model = fit.model
    structure = components.structure
    observation = components.observation
    is_whole = not observation.lifted and observation.selection is None
    is_whole &= not structure.slopes(components.fixed).size
    is_exact = observation.shared_error is not None and not observation.shared_error.any()
    if is_exact or not is_whole or not (model.is_single or components.free_spreads.any()):
        return None
    studies, axes = _directions(model, fit.params, sums, fit.rows.gather())
    shape = studies.weight.shape[-4:-1]
    units = np.eye(int(np.prod(shape))).reshape(-1, *shape)
    axes, free = (np.expand_dims(a, len(fit.batch)) for a in (axes, studies.design[..., 0, 0]))
    moves = np.zeros((2, *fit.batch, len(units), *components.fixed.shape))
    means = structure.split(moves[0]).means
    means[:] = (axes @ (units * free)[..., None]).reshape(means.shape)
    spreads = structure.split(moves[1]).spreads
    shares = units / structure.pool(np.ones((1, *shape)))
    spreads[:] = _packed(shares, axes).reshape(*spreads.shape, -1).sum(axis=-1)
    exact = model.is_single and not structure.is_matrix
    return Linearised(
        studies, moves[0, ..., None, :, :], moves[1], exact, model.is_single, structure.pool
    )


def _packed(variances: Array, axes: Array) -> Array:
    """The packed matrices (..., e) with these variances (..., G, s) along the axes."""
    packed = pack((axes * variances[..., None, :]) @ axes.mT)
    return packed.reshape(*packed.shape[:-2], -1)


def with_lost_information(
    components: GaussianComponents, sums: GaussianSums, errors: Arrays, ratios: Arrays
) -> Arrays:
    """Multiply the ``ratios`` by how much more the estimates vary than their sums of P suggest.

    That is what a selection, limits or an error scale cost. ``errors`` are the standard errors.
    """
    scale = components.frame.scale
    precision = diagonal(components.blocks(sums.precision)).reshape(-1, len(scale))
    means = np.square(errors["means"] / scale) * precision
    variances = np.square(errors["variances"] / scale**2) * sums.squared_precision[0] / 2
    return {
        "means": ratios["means"] * np.fmax(means, 1),
        "variances": ratios["variances"] * np.fmax(variances, 1),
    }


def predictive(
    model: Mixture, params: Array, sums: Sums, ratios: Arrays, block: Block | None
) -> Predictive:
    """Average over the doubt in a fit (K, q), from its sums and, if they are few, its rows.

    ``ratios`` (K, d) say how much more ``"means"`` and ``"variances"`` vary than the model allows.
    """
    components = cast(GaussianComponents, model.components)
    structure = components.structure
    own = model.split(params).components
    rows, axes = _directions(model, params, sums, block)
    fitted = rows.variance
    weights = _WEIGHTS / _WEIGHTS.sum()
    of_means, of_spreads = (
        structure.vectors(ratios[key]).mean(-1, keepdims=True) for key in ("means", "variances")
    )

    weight = rows.weight[None]
    first, second = (structure.pool(np.vecdot(weight, rows.precision**j))[0] for j in (1, 2))
    least = np.minimum(_FEWEST_TRUSTED * (second + FLOOR) / (first**2 + FLOOR), 1)
    trust = np.maximum(1 / of_spreads[: len(fitted), : fitted.shape[1]], least)
    # Each of the other directions costs one row.
    nodes, _ = integrate(rows, structure.pool, trust, order=2, lost=fitted.shape[-1] - 1)
    quantiles = nodes.quantiles(_SCORES[:, None, None, None, None])
    # A component with no rows says nothing about itself, and has no weight either.
    used = rows.weight.sum(axis=-1) > NEGLIGIBLE_ROWS
    changes = np.where(used & components.free_spreads[:, None, None], quantiles - fitted, 0)
    changed = rows.given(changes)
    shifts = np.where(used, changed.shift[..., 0], 0)
    doubts = np.where(used, changed.root[..., 0, 0] ** 2, 0) * of_means

    # The top two quantiles have almost no weight, but with few rows they would outweigh the others.
    excess = changes + doubts + shifts**2
    excess = np.tensordot(weights, np.minimum(excess, excess[-3]), 1).clip(0)
    if (np.abs(changes[_N_QUANTILES // 2 + 1]) <= _NEGLIGIBLE * fitted).all():
        changes, shifts, doubts = np.average([changes, shifts, doubts], 1, weights, keepdims=True)
        weights = np.ones(1)

    scale = structure.vectors(components.frame.scale)[..., None]
    user_axes = scale * axes
    free_axes = user_axes * structure.vectors(components.free_means)[..., None]
    estimates = components.estimates(own)
    held = ~components.free_spreads[:, None]
    shifts = (free_axes @ shifts[..., None]).reshape(-1, *estimates["means"].shape)
    as_fitted = structure.from_attribute(estimates["covariances"], len(own))
    spreads = np.where(held, as_fitted, _packed(fitted + changes, user_axes))
    of_shared_mean: Array | float = 0
    if structure.shared_means:
        root = scale * components.shared_mean_root(own[None], sums.components)
        of_shared_mean = _packed(of_means[0], root).ravel()
    excess_axes = np.where(held[..., None, None], free_axes, user_axes)
    return Predictive(
        weights=weights,
        means=estimates["means"] + shifts,
        spreads=spreads + _packed(doubts, free_axes) + of_shared_mean,
        excess=_packed(excess, excess_axes) + of_shared_mean,
        fitted=fingerprint(estimates),
    )


def over_error_scales(fit: Fit, given: Callable[[Fit], Predictive]) -> Predictive:
    """Average the sets that are ``given`` at each error scale over its profile, under a flat prior.

    The cells lie between the points at which the root of the deviance is a whole number.
    """
    louis = Louis(off_zero(fit))
    points = profile_points(louis, fit.table.spans["error_scale"].start, np.arange(1.0, 4))
    middles = (points[1:] + points[:-1]) / 2
    widths = np.abs(np.diff(fit.model.estimates(points)["error_scale"]))
    shares = widths * np.exp(-louis.deviances(middles) / 2)
    kept = shares > ZERO_SHARE * shares.max()
    if not kept.any():
        return given(fit)
    shares = shares[kept] / shares[kept].sum()
    sets = [given(replace(fit, params=params)) for params in middles[kept]]
    components = cast(GaussianComponents, fit.model.components)
    as_fitted = components.structure.from_attribute(fit.estimates["covariances"], len(fit.params))
    # The usual spread is that of the middle quantile. Any excess over the fit's must stay valid.
    wider = np.tensordot(shares, [each.spreads[len(each.spreads) // 2] for each in sets], 1)
    structure = predictive_structure(components.structure)
    excess = structure.blocks(wider - as_fitted)
    values, axes = eigh(excess)
    scales = fit.model.estimates(middles[kept])["error_scale"]
    return Predictive(
        weights=np.concatenate([s * each.weights for s, each in zip(shares, sets, strict=True)]),
        means=np.concatenate([each.means for each in sets]),
        spreads=np.concatenate([each.spreads for each in sets]),
        excess=_packed(values.clip(0), axes),
        fitted=fingerprint(fit.estimates),
        error_scales=np.repeat(scales, [len(each.weights) for each in sets]),
    )
