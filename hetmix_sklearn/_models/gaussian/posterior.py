"""What a fitted mixture says about the true values of measured rows."""

from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any, cast

import numpy as np

from ..._data.labels import read_feature
from ..._engine.core.block import Block, map_arrays
from ..._engine.core.matrices import (
    SMALLEST_VARIANCE,
    TINY,
    diagonal,
    is_singular,
    outer,
    packed_index,
    square_root,
)
from ..._engine.core.mixture import Mixture
from ..._typing import Array
from .background import Background
from .components import GaussianComponents
from .curves import LIMIT, posterior_pieces
from .lifted import behind, sandwiched, times
from .measured import OPEN, Measured, standardise, ungrouped
from .predictive import Predictive, doubt_in_true_values, predictive_structure
from .tracks import Tracks
from .univariate import Terms

# A row takes no gaps over from a component that is this much less likely than its own.
_UNLIKELY = 0.01
# So many normal errors stand for Student's in a posterior, whose chances they give to about 0.001.
_N_SCALES = 20


def _entries_last(entries: Array) -> Array:
    """Turn the entries (e, K, 1, n) of a single run to (K, n, e)."""
    return entries[:, :, 0].transpose(1, 2, 0)


def _spreads(components: GaussianComponents, params: Array) -> Array:
    """Each V: as variances (K, d) if V + S is diagonal, and else as matrices (K, d, d)."""
    structure = components.structure
    unpack = structure.variances if components.is_diagonal else structure.matrices
    return unpack(structure.split(params).spreads)


def _centres(components: GaussianComponents, params: Array, score: Array, data: Measured) -> Array:
    """The posterior means μ + V z, (K, n, d), for the scores z (d, K, 1, n)."""
    if data.has_tracks:
        tracks = Tracks(components.structure, params[None], data)
        return _entries_last(tracks.means + times(tracks.covariances, score))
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
    centres = _centres(components, params, score, block.data)
    spreads = _spreads(components, params)[:, None]
    if block.data.has_tracks:
        stretch = _entries_last(Tracks(components.structure, params[None], block.data).stretch)
        spreads = spreads * (stretch**2 if components.is_diagonal else outer(stretch, stretch))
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
    if not components.is_diagonal or block.data.has_tracks:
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
) -> tuple[Terms, Array]:
    """The posteriors (n, G K) of a contrast, and their shares in their components.

    One hidden value is taken exactly: a limit cuts a normal distribution, and a curve makes G
    pieces of it. It is the first within the contrast, or else of all. Others act through two
    moments.
    """
    observation = components.observation
    structure = components.structure
    special = data.hidden & data.present
    is_own = contrast[:, None, None] != 0
    if data.projection is not None:
        # How nearly each measured value is the contrast itself.
        matrices = data.projection[:, :-1]
        lengths = np.linalg.norm(matrices, axis=1) + SMALLEST_VARIANCE
        is_own = abs(np.tensordot(contrast, matrices, (0, 1))) / lengths
    picks = np.indices(special.shape)[0] == (special * (1 + is_own)).argmax(axis=0)

    # That value, given the rest of its row.
    *moments, lift, _ = observation.moments(structure, params[None], data)
    shown, directions, centre, variance, curve = behind(
        picks, moments, data, components.is_diagonal
    )
    _, score, precision, _ = shown
    index = packed_index(len(special))
    std = np.sqrt(variance[0, 0])
    ends = np.where(curve.kind == LIMIT, np.array([curve.first, curve.second])[:, None], OPEN)

    # The true value, from its covariances with the measured ones.
    tracks = Tracks(structure, params[None], data)
    prior = np.tensordot(contrast, tracks.spreads, 1)
    cross = (prior if lift is None else times(lift.swapaxes(0, 1), prior))[None]
    true_mean = np.tensordot(contrast, tracks.means, 1) + times(cross, score)
    true_variance = np.maximum(
        np.tensordot(contrast, prior, 1) - sandwiched(cross, precision[index]), 0
    )
    rho = times(cross, directions[0]) / std / np.sqrt(true_variance + SMALLEST_VARIANCE)
    rho = rho.clip(-1, 1)
    pieces = np.reshape([1, 0, 1], (3, 1, 1, 1, 1))
    if data.curves is not None:
        pieces = posterior_pieces(curve, centre[0], variance[0, 0])
    shares, shifts, variances = pieces
    means = true_mean + np.sqrt(true_variance) * rho * shifts
    variances = true_variance * (1 + rho**2 * (variances - 1))
    found = np.broadcast_arrays(shares, means, variances, *(ends - centre) / std, rho)
    shares, means, variances, *cuts = (each.reshape(-1, each.shape[-1]).T for each in found)
    return Terms(means, variances, None if data.limit is None else np.stack(cuts, -1)), shares


def with_doubt(terms: Terms, added: Array) -> Terms:
    """The terms with an independent normal error of these variances, which no limit cuts."""
    variances = terms.variances + added
    if terms.cuts is not None:
        terms.cuts[..., 2] *= np.sqrt(terms.variances / (variances + TINY))
    return terms._replace(variances=variances)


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
    sets: Predictive | None,
    raw: Block,
) -> tuple[Array, ...]:
    """Posterior means (n, d) and, if asked, covariances (n, d, d), all in the user's units.

    The covariances are about those means, for true values with the excess of any ``sets``.
    """
    components = wider = cast(GaussianComponents, model.components)
    own = wider_params = model.split(params).components
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    doubt = sets.excess_doubt if sets and covariances else None
    if sets is not None:
        wider = replace(components, structure=predictive_structure(components.structure))
        means, spreads, _ = components.structure.split(own)
        excess = sets.excess / wider.structure.packed(outer(scale, scale))
        wider_params = np.c_[means, spreads + excess]
        wider_params = np.c_[wider_params, components.structure.slopes(own)]

    if covariances and components.observation.tailed:
        # The factor that a row's errors share makes its true values depend on each other.
        wider = replace(wider, observation=replace(wider.observation, correlated=True))

    compiled = None
    if model.backend.is_compiled and doubt is None:
        wanted = _spreads(wider, wider_params) if covariances else None
        compiled = cast(Any, model.backend).true_values(model, params, block, wanted)
    if compiled is not None:
        mean, total = compiled
    else:
        step: Any = model.e_step(params[None], block, -np.inf)
        memberships, known = _weigh(step.with_background[:, 0], unobserved, block.data)
        scale = scale * known
        centres = _centres(components, own, step.terms.per_row()[0], block.data)
        if (background := components.observation.background) is not None:
            flat_centres, flat_spreads = _background_posterior(background, block.data)
            centres = np.concatenate([centres, flat_centres])
        mean = np.einsum("kn,kna->na", memberships, centres)
        if covariances:
            centres[: len(own)], spreads = component_posteriors(wider, wider_params, block)
            if doubt is not None:
                spreads = spreads + doubt_in_true_values(wider, wider_params, doubt, block)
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
    doubt: Array | None = None,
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
    memberships, known = _weigh(block.to_rows(memberships), unobserved, data)
    if data.dof is not None:
        scales = components.observation.scales(components.structure, own[None], data, _N_SCALES)
        repeats = ungrouped(raw).units(scales.repeat(np.arange(raw.n_rows)))
        repeats = replace(repeats, data=scales.repeated(raw.data))
        at_nodes = components.evaluate(own[None], standardise(repeats, components.frame))
        weights = scales.weigh(at_nodes.log_density)[1][:, 0] * scales.repeat(memberships)
        _, *rest = feature_posteriors(
            model, params, unobserved, contrast, prior_means, repeats, doubt
        )
        return map_arrays(lambda a: a.reshape(raw.n_rows, -1, *a.shape[2:]), (weights.T, *rest))
    used = np.flatnonzero(contrast)
    unit = np.abs(contrast * scale).max()
    in_frame = contrast * scale / unit
    origins = components.structure.split(own).means @ in_frame
    if data.limit is None and data.curves is None:
        terms = _contrast_posteriors(components, own, in_frame, block)
    else:
        terms, shares = _cut_posteriors(components, own, in_frame, data)
    if data.curves is not None:
        of_pieces = np.resize(memberships[: len(own)], shares.T.shape) * shares.T
        memberships = np.r_[of_pieces, memberships[len(own) :]]
        origins = np.resize(origins, len(of_pieces))
        prior_means = np.resize(prior_means, len(of_pieces))
    if doubt is not None:
        added = in_frame @ doubt_in_true_values(components, own, doubt, block) @ in_frame
        terms = with_doubt(terms, np.resize(abs(added), terms.variances.T.shape).T)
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
