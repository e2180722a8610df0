"""The doubt in a fitted mixture, as weighted sets of parameters that predictions average over.

Along each principal direction f of a component, V + δ f f' changes the likelihood of a row as if
it had one value, with the precision p = f'Pf and the residual f'z/p. So each direction is a small
meta-regression, whose R coefficients and spread are integrated out. For predictions the prior is
flat in the logarithm of the total variance (Jeffreys'), which for exact rows gives Student's
prediction interval. A few quantiles of that posterior then stand for all of it.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ..._engine.core.block import Block, map_arrays, take_runs
from ..._engine.core.charts import ZERO_SHARE
from ..._engine.core.matrices import (
    diagonal,
    eigh,
    outer,
    pack,
    packed_index,
    square_root,
)
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._engine.optimize.climb import NEGLIGIBLE_ROWS
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._inference.profile import off_zero, profile_points
from ..._inference.spreads import FLOOR, Linearised, Studies, integrate, linearised
from ..._typing import Array, Arrays
from .components import LEAST_PRECISION, GaussianComponents
from .kernels import GaussianSums, GaussianTerms
from .structure import Structure
from .tracks import mean_coefficients
from .varying import VaryingComponents

# This many quantiles stand for the posterior of a variance.
N_QUANTILES = 9
_SCORES, _WEIGHTS = hermegauss(N_QUANTILES)
# The quantiles are merged if the variance is known this well.
_NEGLIGIBLE = 0.02
# Rows that scatter too much count as fewer, but not as fewer than this: the tails would run wild.
_FEWEST_TRUSTED = 20


class Predictive(NamedTuple):
    """M weighted sets of parameters, in the user's units.

    The doubt in a mean is added to its V. With covariates it differs by row, and is kept apart.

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
    mean_coef : array of shape (M, K, d, p), or None
    doubts, excess_doubt : arrays of shapes (M, K, R, R, e) and (K, R, R, e), or None
        The covariances of the R coefficients of the means, packed like a spread: in each set, and
        about the fitted ones.
    """

    weights: Array
    means: Array
    spreads: Array
    excess: Array
    fitted: Array
    error_scales: Any = None
    mean_coef: Any = None
    doubts: Any = None
    excess_doubt: Any = None


def fingerprint(estimates: Arrays) -> Array:
    """The moments and their coefficients in one array, to tell whether a user has changed them."""
    keys = ("means", "covariances", "mean_coef", "spread_coef")
    return np.concatenate([estimates.get(key, []) for key in keys], axis=None)


def predictive_structure(structure: Structure) -> Structure:
    """An untied structure, for the doubt in the means differs by component and by feature."""
    return Structure("full" if structure.is_matrix else "diag", structure.n_features)


def doubt_in_means(structure: Structure, doubt: Array, block: Block) -> Array:
    """The covariances W (K, n, d, d) of the rows' means, from that of the coefficients."""
    design = block.data.mean_design[:, 0].T
    products = outer(design, design).reshape(len(design), -1)
    return structure.matrices(products @ doubt.reshape(len(doubt), -1, doubt.shape[-1]))


def _mean_metric(components: GaussianComponents, sums: GaussianSums) -> Array:
    """Σ P ⊗ u u' for the design u of the means, as blocks (R, R, K, G, s, s)."""
    if sums.slopes is None:
        return components.blocks(sums.precision[None])
    by_means, metric, *_ = sums.slopes
    return components.blocks(np.moveaxis(metric[0], -1, 0)[packed_index(by_means.shape[-1])])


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
    metric = _mean_metric(components, sums.components)
    n_terms = len(metric)
    free = mean_coefficients(structure, np.isnan(components.fixed), n_terms)
    free = free.reshape(len(free), -1, 1, axes.shape[-1], n_terms) & (not structure.shared_means)
    if block is None:
        # Pairs of rows of equal error, one spread to either side, with as much information as all.
        total = components.blocks(sums.components.precision)[0]
        squares = structure.vectors(sums.components.squared_precision)[0]
        rows = diagonal(total) ** 2 / (squares + FLOOR)
        rows = rows.mean(axis=-1, keepdims=True)[..., None] + FLOOR
        along = diagonal(axes.mT @ total @ axes)[..., None]
        sides = np.repeat([-1, 1], n_terms)
        precision = along / rows * sides**2
        weight = rows / len(sides) * np.ones(precision.shape)
        score = np.sqrt(precision) * sides
        gram = np.moveaxis(diagonal(axes.mT @ metric @ axes), [0, 1], [-2, -1])
        # A term that only one feature has, its error trend, is not confounded with another's.
        common: Any = free.all(axis=-2)
        gram = gram * (outer(common, common) | np.eye(n_terms, dtype=bool))
        design = np.tile(square_root(n_terms * gram / (along[..., None] + FLOOR)).mT, (2, 1))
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
        design = block.data.mean_design[:, 0].T if block.data.has_tracks else np.ones(1)
    design = design * free.any(axis=-2, keepdims=True) * np.ones((*weight.shape, 1))
    return Studies(fitted, weight, precision, score, design), axes


@linearised.register
def _as_studies(components: GaussianComponents, fit: Fit, sums: Sums) -> Linearised | None:
    """The principal directions of each component, unless values are hidden or selected.

    Rows without errors need no nodes: their integral is Student's t. A spread that follows
    covariates is more than the one number that the integral has.
    """
    model = fit.model
    structure = components.structure
    observation = components.observation
    is_whole = not observation.lifted and observation.selection is None
    is_whole &= "spread_coef" not in fit.table.spans
    is_exact = observation.shared_error is not None and not observation.shared_error.any()
    if is_exact or not is_whole or not (model.is_single or components.free_spreads.any()):
        return None
    studies, axes = _directions(model, fit.params, sums, fit.rows.gather())
    shape = studies.weight.shape[-4:-1]
    units = np.eye(int(np.prod(shape))).reshape(-1, *shape)
    directions = *fit.batch, len(units)
    axes = np.expand_dims(axes, len(fit.batch))
    width = components.layout.width
    columns = mean_coefficients(structure, np.arange(width), studies.design.shape[-1])
    along = (axes @ units[..., None]).reshape(*directions, model.n_components, -1)
    free = studies.design.any(axis=-2).reshape(*directions, -1, 1, 1)
    of_locations = free * np.tensordot(along, np.eye(width)[columns], 1).swapaxes(-2, -3)
    of_spreads = np.zeros((*directions, *components.fixed.shape))
    spreads = structure.split(of_spreads).spreads
    shares = units / structure.pool(np.ones((1, *shape)))
    spreads[:] = _packed(shares, axes).reshape(*spreads.shape, -1).sum(axis=-1)
    exact = model.is_single and not structure.is_matrix
    return Linearised(studies, of_locations, of_spreads, exact, model.is_single, structure.pool)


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
    metric = diagonal(_mean_metric(components, sums))
    from_sums = np.linalg.pinv(np.moveaxis(metric, [0, 1], [-2, -1]))[..., 0, 0]
    means = np.square(errors["means"] / scale) / (from_sums.reshape(-1, len(scale)) + FLOOR)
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
    shifts = np.where(used[..., None], changed.shift, 0)
    # Coefficients that a component's rows leave open must not drown the others in rounding.
    sizes = np.vecdot(changed.root.mT, changed.root.mT)[..., None, :]
    root = changed.root / np.sqrt(np.fmax(LEAST_PRECISION * sizes / (sizes[..., -1:] + FLOOR), 1))
    doubts = np.where(used[..., None, None], root @ root.mT, 0) * of_means[..., None, None]

    # The top two quantiles have almost no weight, but with few rows they would outweigh the others.
    capped = np.minimum(np.arange(N_QUANTILES), N_QUANTILES - 3)
    excess = np.tensordot(weights, changes[capped], 1).clip(0)
    about_fit = np.tensordot(weights, (doubts + outer(shifts, shifts))[capped], 1)
    if (np.abs(changes[N_QUANTILES // 2 + 1]) <= _NEGLIGIBLE * fitted).all():
        changes, shifts, doubts = (
            np.average(each, 0, weights, keepdims=True) for each in (changes, shifts, doubts)
        )
        weights = np.ones(1)

    scale = structure.vectors(components.frame.scale)[..., None]
    axes = scale * axes
    n_terms = shifts.shape[-1]
    free = mean_coefficients(structure, np.isnan(components.fixed), n_terms)
    shifts = (axes @ shifts).reshape(-1, *free.shape) * free
    doubts = np.moveaxis(np.r_[doubts, about_fit[None]], [-2, -1], [1, 2])
    doubts = np.moveaxis(_packed(doubts, axes), 3, 1)
    doubts *= predictive_structure(structure).packed(np.einsum("kar,kbt->krtab", free, free))
    if structure.shared_means:
        root = components.shared_mean_root(own[None], sums.components)
        root = root.reshape(*scale.shape[:2], n_terms, -1) * scale[..., None]
        shared = np.einsum("garj,gbtj,g->rtgab", root, root, of_means[0, :, 0])
        doubts += pack(shared).reshape(n_terms, n_terms, -1)

    estimates = components.estimates(own)
    as_fitted = structure.from_attribute(estimates["covariances"], len(own))
    sets = Predictive(
        weights=weights,
        means=estimates["means"] + shifts[..., 0],
        spreads=np.where(
            components.free_spreads[:, None], _packed(fitted + changes, axes), as_fitted
        ),
        excess=_packed(excess, axes),
        fitted=fingerprint(estimates),
    )
    if not isinstance(components, VaryingComponents):
        at_mean = doubts[:, :, 0, 0]
        return sets._replace(spreads=sets.spreads + at_mean[:-1], excess=sets.excess + at_mean[-1])
    design = components.designs.mean
    return sets._replace(
        mean_coef=design and estimates["mean_coef"] + design.to_user(shifts[..., 1:]),
        doubts=doubts[:-1],
        excess_doubt=doubts[-1],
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
    joined = map_arrays(lambda *parts: np.concatenate(parts), *sets)
    sizes = [len(each.weights) for each in sets]
    return joined._replace(
        weights=joined.weights * shares.repeat(sizes),
        excess=_packed(values.clip(0), axes),
        fitted=fingerprint(fit.estimates),
        error_scales=scales.repeat(sizes),
        excess_doubt=sets[shares.argmax()].excess_doubt,
    )
