"""What a fitted mixture says about the true values of new objects and of measured rows.

Along each principal direction f of a component, V + δ f f' changes the likelihood of a row as if
it had one value, with the precision p = f'Pf and the residual f'z/p. So each direction is a small
meta-analysis, whose mean and spread are integrated out. For predictions the prior is flat in the
logarithm of the total variance (Jeffreys'), which for exact rows gives Student's prediction
interval. A few quantiles of that posterior then stand for all of it.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ..._data.labels import read_feature
from ..._engine.core.block import Block, take_runs
from ..._engine.core.charts import ZERO_SHARE
from ..._engine.core.matrices import (
    SMALLEST_VARIANCE,
    diagonal,
    eigh,
    is_singular,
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
from .background import Background
from .components import GaussianComponents
from .kernels import GaussianSums, GaussianTerms, by_entry
from .lifted import given_the_rest, sandwiched, show_rows, times
from .measured import Measured, standardise
from .structure import Structure
from .univariate import Terms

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


# A row takes no gaps over from a component that is this much less likely than its own.
_UNLIKELY = 0.01


def _entries_last(entries: Array) -> Array:
    """Turn the entries (e, K, 1, n) of a single run to (K, n, e)."""
    return entries[:, :, 0].transpose(1, 2, 0)


def _spreads(components: GaussianComponents, params: Array) -> Array:
    """Each V: as variances (K, d) if V + S is diagonal, and else as matrices (K, d, d)."""
    structure = components.structure
    unpack = structure.variances if components.is_diagonal else structure.matrices
    return unpack(structure.split(params).spreads)


def _centres(components: GaussianComponents, params: Array, score: Array) -> Array:
    """The posterior means μ + V z, (K, n, d), for the scores z (d, K, 1, n)."""
    spreads = _spreads(components, params)
    score = _entries_last(score)
    shifts = spreads[:, None] * score if components.is_diagonal else score @ spreads
    return components.structure.split(params).means[:, None] + shifts


def component_posteriors(
    components: GaussianComponents, params: Array, block: Block
) -> tuple[Array, Array]:
    """Means (K, n, d) and covariances (K, n, d, d) of the true values, given the component.

    They are μ + V z and V - G V, with G = V P. Without limits and projections the latter is
    computed as (I - G) V (I - G)' + G S G', which keeps its digits when the error is far below the
    spread. The block must carry its errors.
    """
    identity = np.eye(components.d)
    lifted = components.observation.lifted
    score, precision = components.evaluate(params[None], block).per_row()
    centres = _centres(components, params, score)
    spreads = _spreads(components, params)[:, None]
    if components.is_diagonal:
        left = _left_of_variances(components, spreads, precision, block.data.finite_variances)
        return centres, left[..., None] * identity

    gain = spreads @ _entries_last(precision)[..., packed_index(components.d)]
    if lifted:
        left = spreads - gain @ spreads
    else:
        unexplained = (identity - gain) @ square_root(spreads)
        left = unexplained @ unexplained.mT + gain @ block.data.error_matrices() @ gain.mT
    # Under a singular error, rounding can leave a variance of zero just below it.
    return centres, np.where(identity, abs(left), (left + left.mT) / 2)


def _contrast_posteriors(
    components: GaussianComponents, params: Array, contrast: Array, block: Block
) -> Terms:
    """The posteriors (n, K) of a'x for a ``contrast`` a, as in `component_posteriors`."""
    if not components.is_diagonal:
        centres, spreads = component_posteriors(components, params, block)
        return Terms((centres @ contrast).T, np.abs(contrast @ spreads @ contrast).T)
    used = np.flatnonzero(contrast)
    score, precision = components.evaluate(params[None], block).per_row()
    spreads = _spreads(components, params)[:, None, used]
    means = components.structure.split(params).means[:, None, used]
    centres = means + spreads * _entries_last(score[used])
    left = _left_of_variances(
        components, spreads, precision[used], block.data.finite_variances[used]
    )
    return Terms((centres @ contrast[used]).T, (left @ contrast[used] ** 2).T)


def _left_of_variances(
    components: GaussianComponents, spreads: Array, precision: Array, errors: Array
) -> Array:
    """The posterior variances (K, n, d) of independent features."""
    gain = spreads * _entries_last(precision)
    if components.observation.lifted:
        return abs(1 - gain) * spreads
    return (1 - gain) ** 2 * spreads + gain**2 * errors[:, 0].T


def _background_posterior(background: Background, data: Measured) -> tuple[Array, Array]:
    """The mean (1, n, d) and covariance of the true values of rows from the background.

    Near an edge, the errors keep their correlations.
    """
    true = background.true_values(data, data.error_variances)
    variances = true.var().T
    errors = data.error_matrices()
    ratios = np.sqrt(variances / np.maximum(diagonal(errors), SMALLEST_VARIANCE))
    ratios[np.isinf(_error_variances(data))] = 0
    covariances = errors * outer(ratios, ratios)
    np.einsum("naa->na", covariances)[:] = variances
    return true.mean().T[None], covariances[None]


def _cut_posteriors(
    components: GaussianComponents, params: Array, contrast: Array, data: Measured
) -> Terms:
    """The posteriors (n, K) of a contrast, each a normal distribution that one limit cuts.

    It is the first limit within the contrast, or else of all. Others act through two moments.
    """
    observation = components.observation
    structure = components.structure
    limited = data.limit != 0
    features = np.indices(limited.shape)[0]
    is_own = 0 if observation.projected else contrast[:, None, None] != 0
    picks = features == (limited * (1 + is_own)).argmax(axis=0)
    others = data._replace(missing=picks & limited | ~data.present, limit=data.limit * ~picks)

    # The value behind that limit, given the rest of its row.
    mean, spread, errors, lift, _ = observation.moments(structure, params[None], data)
    _, score, precision, _ = show_rows(mean, spread, errors, others, components.is_diagonal)
    index = packed_index(len(limited))
    total = (spread + errors[:, None])[index]
    directions, centre, variance = given_the_rest(
        picks[None, :, None], mean, total, score, precision
    )
    std = np.sqrt(variance[0, 0])
    ends = (data.intervals().sum(axis=1, where=picks, keepdims=True) - centre) / std

    # The true value, from its covariances with the measured ones.
    means, spreads, _ = structure.split(params[None])
    prior = by_entry(structure.matrices(spreads) @ contrast)
    cross = (prior if lift is None else times(lift.swapaxes(0, 1), prior))[None]
    true_mean = np.tensordot(contrast, by_entry(means), 1) + times(cross, score)
    true_variance = np.maximum(
        np.tensordot(contrast, prior, 1) - sandwiched(cross, precision[index]), 0
    )
    rho = times(cross, directions[0]) / std / np.sqrt(true_variance + SMALLEST_VARIANCE)
    cuts = np.concatenate([ends, rho.clip(-1, 1)])
    return Terms(true_mean[0, :, 0].T, true_variance[0, :, 0].T, cuts[:, :, 0].T)


def without_unlikely_gaps(memberships: Array, unobserved: Array) -> Array:
    """Memberships (K, n) without unlikely components that have an ``unobserved`` (K, d) feature."""
    unlikely = memberships < _UNLIKELY * memberships.max(axis=0)
    unlikely[: len(unobserved)] &= unobserved.any(axis=1, keepdims=True)
    unlikely[len(unobserved) :] = False  # A background shows every feature.
    kept = np.where(unlikely, 0, memberships)
    return kept / kept.sum(axis=0)


def _error_variances(data: Measured) -> Array:
    """The error variances (n, d) of the true features: infinite for one that was not measured."""
    if data.projection is not None:
        return np.full_like(data.projection[0, :-1, 0].T, np.inf)
    variances = data.error_variances
    return (variances if data.limit is None else np.where(data.limit, np.inf, variances))[:, 0].T


def _weigh(memberships: Array, unobserved: Array, data: Measured) -> tuple[Array, Array]:
    """The memberships (K, n) to average with, and a factor of 1 or NaN (n, d) for each true value.

    NaN is for a feature that is ``unobserved`` (K, d) in the row's most probable component or, if
    the row lacks the feature too, in any that is not unlikely.
    """
    if not unobserved.any() or data.projection is not None:
        return memberships, np.ones_like(unobserved[:1], dtype=float)
    memberships = without_unlikely_gaps(memberships, unobserved)
    variances = _error_variances(data)
    unobserved = np.pad(unobserved, [(0, len(memberships) - len(unobserved)), (0, 0)])
    guessed = (memberships.T @ unobserved > 0) & np.isinf(variances)
    unknown = guessed | (unobserved[memberships.argmax(axis=0)] & (variances > 0))
    return memberships, np.where(unknown, np.nan, 1)


def denoise(
    model: Mixture,
    params: Array,
    unobserved: Array,
    covariances: bool,
    excess: Array | None,
    raw: Block,
) -> tuple[Array, ...]:
    """Posterior means (n, d) and, if asked, covariances (n, d, d), all in the user's units.

    The covariances are about those means, for true values with spreads wider by the ``excess``.
    """
    components = wider = cast(GaussianComponents, model.components)
    own = wider_params = model.split(params).components
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    if excess is not None:
        wider = replace(components, structure=predictive_structure(components.structure))
        means, spreads, _ = components.structure.split(own)
        wider_params = np.c_[means, spreads + excess / wider.structure.packed(outer(scale, scale))]

    compiled = None
    if model.backend.is_compiled:
        wanted = _spreads(wider, wider_params) if covariances else None
        compiled = cast(Any, model.backend).true_values(model, params, block, wanted)
    if compiled is not None:
        mean, total = compiled
    else:
        step: Any = model.e_step(params[None], block, -np.inf)
        memberships, known = _weigh(step.with_background[:, 0], unobserved, block.data)
        scale = scale * known
        centres = _centres(components, own, step.terms.per_row()[0])
        if (background := components.observation.background) is not None:
            flat_centres, flat_spreads = _background_posterior(background, block.data)
            centres = np.concatenate([centres, flat_centres])
        mean = np.einsum("kn,kna->na", memberships, centres)
        if covariances:
            centres[: len(own)], spreads = component_posteriors(wider, wider_params, block)
            if background is not None:
                spreads = np.concatenate([spreads, flat_spreads])
            spreads += outer(centres - mean, centres - mean)
            total = np.einsum("kn,knab->nab", memberships, spreads)

    noisy = _error_variances(raw.data) > 0
    values = centre + scale * mean
    values = values if noisy.all() else np.where(noisy, values, raw.data.values[:, 0].T)
    return (values, total * outer(scale * noisy, scale * noisy)) if covariances else (values,)


def feature_posteriors(
    model: Mixture,
    params: Array,
    unobserved: Array,
    contrast: Array,
    prior_means: Array,
    raw: Block,
) -> tuple[Any, ...]:
    """The fields of the `Distribution` of a contrast (d,) of true values, in the user's units.

    Means are counted from the ``prior_means`` (K,), so that a point mass stays exactly in place.
    """
    components = cast(GaussianComponents, model.components)
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    data = block.data
    own = model.split(params).components
    memberships = model.e_step(params[None], block, -np.inf).with_background[:, 0]
    memberships, known = _weigh(memberships, unobserved, data)
    used = np.flatnonzero(contrast)
    unit = np.abs(contrast * scale).max()
    in_frame = contrast * scale / unit
    if data.limit is None:
        terms = _contrast_posteriors(components, own, in_frame, block)
    else:
        terms = _cut_posteriors(components, own, in_frame, data)
    origins = components.structure.split(own).means @ in_frame
    if (background := components.observation.background) is not None:
        (feature,) = used
        flat = background.true_values(data, data.error_variances)
        terms = terms.followed_by(
            Terms(flat.means[feature], flat.variances[feature], flat.cuts[feature])
        )
        memberships = np.r_[memberships[:-1], memberships[-1] * flat.weights.T]
        extra = (0, len(background.shares))
        origins = np.pad(origins, extra)
        prior_means = np.pad(prior_means, extra, constant_values=centre[feature])

    noisy = (_error_variances(raw.data)[:, used] > 0).any(axis=1, keepdims=True)
    values = np.nan
    if not components.observation.projected:
        values = raw.data.values[used, 0].T @ contrast[used, None]
    means = np.where(noisy, prior_means + unit * (terms.means - origins), values)
    variances = unit**2 * terms.variances * noisy
    known = known[:, used].prod(axis=1, keepdims=True)
    return memberships.T, means * known, variances * known, terms.cuts


def read_contrast(mixture: Any, feature: Any, with_background: bool) -> Array:
    """The coefficients (d,) of one feature, or of a dict from features to numbers."""
    contrast = np.zeros(mixture.n_features_in_)
    for name, factor in (feature if isinstance(feature, Mapping) else {None: 1}).items():
        column = read_feature(mixture, feature if name is None else name)[0]
        contrast[column] += float(factor) if isinstance(factor, Real) else np.nan
    if not (contrast.any() and np.isfinite(contrast).all()):
        raise ValueError(
            f"feature needs finite coefficients, not all 0, as in {{0: 1, 1: -1}}: {feature!r}."
        )
    if with_background and contrast[contrast != 0].tolist() != [1]:
        raise ValueError(
            "A contrast as feature cannot be combined with background='uniform'. Fit the contrast "
            "as a column of its own, with PropagateErrors."
        )
    return contrast


def hidden_components(covariances: Array, shared_error: Array | None, raw: Block) -> Array:
    """Mark the components (K,) that have no density at any row: no spread where it is exact."""
    if shared_error is None:
        variances = _error_variances(raw.data)[raw.weight[0] > 0]
    else:
        variances = diagonal(shared_error)[None]
    hidden = np.ones(len(covariances), dtype=bool)
    for exact in np.unique(variances == 0, axis=0):
        hidden &= exact.any() and is_singular(covariances[:, exact][:, :, exact])
    return hidden
