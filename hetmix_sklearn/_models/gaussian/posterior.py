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
from .predictive import Predictive, doubt_in_means, predictive_structure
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
    tracks = Tracks(components.structure, params[None], data)
    if components.is_diagonal:
        return _entries_last(tracks.means + tracks.variances * score)
    if data.has_tracks:
        return _entries_last(tracks.means + times(tracks.covariances, score))
    return _entries_last(tracks.means) + _entries_last(score) @ _spreads(components, params)


def _covariances(
    components: GaussianComponents, params: Array, precision: Array, data: Measured, doubts: Any
) -> tuple[Array, Any]:
    """The posterior covariances (K, n, d, d), or just their diagonals where V + S is diagonal.

    They are V - G V, with the gain G = V P. Without limits and projections that is computed as
    (I - G) V (I - G)' + G S G', which keeps its digits when the error is far below the spread.

    The second result is what any ``doubts`` W in the means add to them, (I - G) W (I - G)'. The row
    does not narrow that doubt, for it may be one of those that the fit has used.
    """
    tracks = Tracks(components.structure, params[None], data)
    precision = _entries_last(precision)
    lifted = components.observation.lifted
    if components.is_diagonal:
        spreads = _entries_last(tracks.variances)
        gain = spreads * precision
        kept = abs(1 - gain)
        added = 0 if doubts is None else kept**2 * diagonal(doubts)
        if lifted:
            return kept * spreads, added
        return kept**2 * spreads + gain**2 * data.finite_variances[:, 0].T, added

    identity = np.eye(components.d)
    spreads = tracks.spreads[:, :, :, 0].transpose(2, 3, 0, 1)
    gain = spreads @ precision[..., packed_index(components.d)]
    kept = identity - gain
    if lifted:
        left = kept @ spreads
    else:
        unexplained = kept @ square_root(spreads)
        left = unexplained @ unexplained.mT + gain @ data.error_matrices() @ gain.mT
    # Under a singular error, rounding can leave a variance of zero just below it.
    left = np.where(identity, abs(left), (left + left.mT) / 2)
    return left, 0 if doubts is None else kept @ doubts @ kept.mT


def component_posteriors(
    components: GaussianComponents, params: Array, block: Block, doubts: Any = None
) -> tuple[Array, Array]:
    """Means (K, n, d) and covariances (K, n, d, d) of the true values, given the component.

    The block must carry its errors. ``doubts`` (K, n, d, d) are the covariances of the rows' prior
    means, if those are uncertain.
    """
    score, precision = components.evaluate(params[None], block).per_row()
    covariances = np.add(*_covariances(components, params, precision, block.data, doubts))
    if components.is_diagonal:
        covariances = covariances[..., None] * np.eye(components.d)
    return _centres(components, params, score, block.data), covariances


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
    """The posteriors (n, G K) of a contrast in rows with limits or curves, and their shares.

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


def _contrast_posteriors(
    components: GaussianComponents,
    params: Array,
    contrast: Array,
    block: Block,
    evaluated: Any,
    doubts: Any,
) -> tuple[Terms, Any]:
    """The posteriors (n, G K) of a'x for a ``contrast`` a, and their shares in their components.

    G is 1, unless an error law takes several normal terms to describe. ``evaluated`` are the
    block's terms under these parameters, and ``doubts`` are as in `component_posteriors`.
    """
    data = block.data
    if data.dof is not None:
        # At each node of the integral over Student's errors, a row has normal ones.
        scales = components.observation.scales(components.structure, params[None], data, _N_SCALES)
        rows = scales.repeat(np.arange(block.n_rows))
        repeats = replace(ungrouped(block).units(rows), data=scales.repeated(data))
        evaluated = components.evaluate(params[None], repeats)
        shares = scales.weigh(evaluated.log_density)[1][:, 0].T
        doubts = None if doubts is None else doubts[:, rows]
        terms, _ = _contrast_posteriors(components, params, contrast, repeats, evaluated, doubts)
        return map_arrays(lambda a: a.reshape(block.n_rows, -1, *a.shape[2:]), (terms, shares))

    def variances_of(covariances: Array) -> Array:
        if components.is_diagonal:
            return (covariances @ contrast**2).T
        return abs(contrast @ covariances @ contrast).T

    score, precision = evaluated.per_row()
    if data.limit is None and data.curves is None:
        left, added = _covariances(components, params, precision, data, doubts)
        centres = _centres(components, params, score, data)
        return Terms((centres @ contrast).T, variances_of(left + added)), 1

    terms, shares = _cut_posteriors(components, params, contrast, data)
    if doubts is None:
        return terms, shares
    _, added = _covariances(components, params, precision, data, doubts)
    variances = terms.variances + np.tile(variances_of(added), shares.shape[1] // len(params))
    if terms.cuts is not None:
        # No limit cuts the doubt, which thus weakens the correlation with what is cut.
        terms.cuts[..., 2] *= np.sqrt(terms.variances / (variances + TINY))
    return terms._replace(variances=variances), shares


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


def _without_unknown(memberships: Array, unobserved: Array, data: Measured) -> tuple[Array, Array]:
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
    doubts = None
    if covariances and sets:
        wider = replace(components, structure=predictive_structure(components.structure))
        means, spreads, _ = components.structure.split(own)
        excess = sets.excess / wider.structure.packed(outer(scale, scale))
        wider_params = np.c_[means, spreads + excess, components.structure.slopes(own)]
        if sets.excess_doubt is not None:
            doubts = doubt_in_means(wider.structure, sets.excess_doubt, block) / outer(scale, scale)

    if covariances and components.observation.tailed:
        # The factor that a row's errors share makes its true values depend on each other.
        wider = replace(wider, observation=replace(wider.observation, correlated=True))

    compiled = None
    if model.backend.is_compiled and doubts is None:
        wanted = _spreads(wider, wider_params) if covariances else None
        compiled = cast(Any, model.backend).true_values(model, params, block, wanted)
    if compiled is not None:
        mean, total = compiled
    else:
        step: Any = model.e_step(params[None], block, -np.inf)
        memberships, known = _without_unknown(step.with_background[:, 0], unobserved, block.data)
        scale = scale * known
        centres = _centres(components, own, step.terms.per_row()[0], block.data)
        if (background := components.observation.background) is not None:
            flat_centres, flat_spreads = _background_posterior(background, block.data)
            centres = np.concatenate([centres, flat_centres])
        mean = np.einsum("kn,kna->na", memberships, centres)
        if covariances:
            centres[: len(own)], spreads = component_posteriors(wider, wider_params, block, doubts)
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
    doubts: Any = None,
) -> tuple[Any, ...]:
    """The fields of the `Distribution` of a contrast (d,) of true values, in the user's units.

    Means are counted from the ``prior_means`` (K,), so that a point mass stays exactly in place.
    If the components' means are uncertain, ``doubts`` are their covariances (K, n, d, d) in each
    row, or a function that gives those for the block.
    """
    components = cast(GaussianComponents, model.components)
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    own = model.split(params).components
    step = model.e_step(params[None], block, -np.inf)
    memberships = block.to_rows(step.with_background[:, 0])
    memberships, known = _without_unknown(memberships, unobserved, block.data)

    unit = np.abs(contrast * scale).max()
    in_frame = contrast * scale / unit
    if doubts is not None:
        doubts = (doubts(raw) if callable(doubts) else doubts) / outer(scale, scale)
    terms, shares = _contrast_posteriors(components, own, in_frame, block, step.terms, doubts)
    owners = np.arange(terms.means.shape[1]) % len(own)
    weights = memberships[owners].T * shares
    origins = components.structure.split(own).means[owners] @ in_frame
    terms = terms._replace(means=prior_means[owners] + unit * (terms.means - origins))
    used = np.flatnonzero(contrast)
    if background := components.observation.background:
        (feature,) = used
        flat = background.true_values(block.data, block.data.error_variances)
        means = centre[feature] + unit * flat.means[feature]
        terms = terms.followed_by(Terms(means, flat.variances[feature], flat.cuts[feature]))
        weights = np.c_[weights, memberships[-1, :, None] * flat.weights]

    # An exact value is its own true value.
    noisy = (_error_variances(raw.data)[:, used] > 0).any(axis=1, keepdims=True)
    means = terms.means
    if not noisy.all():
        means = np.where(noisy, means, raw.data.values[used, 0].T @ contrast[used, None])
    known = known[:, used].prod(axis=1, keepdims=True)
    return weights, means * known, terms.variances * (unit**2 * noisy * known), terms.cuts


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
