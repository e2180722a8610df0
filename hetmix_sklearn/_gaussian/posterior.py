"""What a fitted mixture says about the true values behind measured rows."""

from functools import partial
from typing import Any, cast

import numpy as np

from .._core.block import Block
from .._core.mixture import EStep, Mixture
from .._linalg.basis import Basis
from .._linalg.packed import diagonal, outer, packed_index
from .._linalg.spreads import SMALLEST_VARIANCE, is_singular, square_root
from .._typing import Array
from .components import GaussianComponents
from .kernels import DiagonalTerms, GaussianTerms, PerRowTerms
from .lifted import LiftedTerms
from .limits import show_rows
from .measured import Measured, as_matrices, standardise
from .predictive import predictive_structure
from .structure import Structure
from .univariate import NO_CUT, with_flat_term

# A row takes no gaps over from a component that is this much less likely than its own.
_UNLIKELY = 0.01


def _centres(means: Array, spreads: Array, score: Array) -> Array:
    """μ + V z, (K, n, d), for variances (K, d) or matrices (K, d, d), and z (d, K, 1, n)."""
    score = score[:, :, 0].transpose(1, 2, 0)
    return means[:, None] + (spreads[:, None] * score if spreads.ndim == 2 else score @ spreads)


def _spreads(components: GaussianComponents, params: Array, excess: Array | None = None) -> Array:
    """Each V, with any `Predictive.excess`: as variances if V + S is diagonal, else as matrices."""
    structure, packed = components.structure, components.layout.view(params, "spread")
    as_form = (
        Structure.variances if components.observation.is_diagonal(structure) else Structure.matrices
    )
    added = 0 if excess is None else as_form(predictive_structure(structure), excess)
    return as_form(structure, packed) + added


def component_posteriors(
    components: GaussianComponents, params: Array, block: Block, excess: Array | None = None
) -> tuple[Array, Array]:
    """Means (K, n, d) and covariances (K, n, d, d) of the true values, given the component.

    They are μ + V z and V - G V, with G = V P. The latter is computed as (I - G) V (I - G)' +
    G S G', which keeps its digits when the error is far below the spread. The block must carry
    its errors.
    """
    data: Measured = block.data
    d, means = components.d, components.layout.view(params, "mean")
    spreads = _spreads(components, params, excess)
    if components.observation.lifted:
        return _lifted_posteriors(components, means, spreads, block)
    if spreads.ndim == 2:
        z, precision = DiagonalTerms(
            means[None], spreads[None], data.error_variances, data
        ).per_row()
        gain = spreads[:, None] * precision[:, :, 0].transpose(1, 2, 0)
        errors = np.nan_to_num(data.error_variances[:, 0].T, posinf=0)
        left = (1 - gain) ** 2 * spreads[:, None] + gain**2 * errors
        return _centres(means, spreads, z), left[..., None] * np.eye(d)

    z, precision = PerRowTerms(means[None], spreads[None], data).per_row()
    gain = spreads[:, None] @ precision[:, :, 0].transpose(1, 2, 0)[..., packed_index(d)]
    unexplained = (np.eye(d) - gain) @ square_root(spreads)[:, None]
    covariances = unexplained @ unexplained.mT + gain @ data.error_matrices() @ gain.mT
    # Under a singular error, rounding can leave a variance of zero just below it.
    covariances = np.where(np.eye(d), np.abs(covariances), (covariances + covariances.mT) / 2)
    return _centres(means, spreads, z), covariances


def _lifted_posteriors(
    components: GaussianComponents, means: Array, spreads: Array, block: Block
) -> tuple[Array, Array]:
    structure, d = predictive_structure(components.structure), components.d
    spreads = as_matrices(spreads, d)
    params = np.c_[means, structure.packed(spreads)][None]
    terms = components.observation.terms(structure, params, block, partial(Basis.of, spreads))
    z, precision = cast(LiftedTerms, terms).full
    explained = (
        spreads[:, None]
        @ precision[:, :, 0].transpose(1, 2, 0)[..., packed_index(d)]
        @ spreads[:, None]
    )
    covariances = spreads[:, None] - (explained + explained.mT) / 2
    return _centres(means, spreads, z), np.where(np.eye(d), np.abs(covariances), covariances)


def _flat_ranges(box: Array, data: Measured) -> tuple[Array, Array, Array]:
    """In the background, which values (n, d) are uniform as they are hidden, and their ends."""
    hidden = np.zeros(data.values.shape, dtype=bool) if data.hidden is None else data.hidden
    ends = (-np.inf, np.inf) if data.limit is None else (end[:, 0].T for end in data.intervals())
    low, high = (np.broadcast_to(np.clip(end, *box), hidden[:, 0].T.shape) for end in ends)
    return hidden[:, 0].T, low, high


def _flat_posterior(box: Array, data: Measured) -> tuple[Array, Array]:
    """The mean (1, n, d) and covariance of the true values of rows from the background."""
    hidden, low, high = _flat_ranges(box, data)
    errors = data.error_matrices() * outer(~hidden, ~hidden)
    covariances = errors + as_matrices(hidden * (high - low) ** 2 / 12, len(data.values))
    return np.where(hidden, (low + high) / 2, data.values[:, 0].T)[None], covariances[None]


def _cut_posteriors(
    components: GaussianComponents, params: Array, feature: int, data: Measured
) -> tuple[Array, Array, Array]:
    """The means and variances (K, n) of a true value before one limit, and that limit's cuts.

    It is the feature's own limit, or else the first. Others act through their first two moments.
    """
    observation, structure, n = components.observation, components.structure, data.values.shape[-1]
    limited, rows = data.limit[:, 0] != 0, np.arange(n)
    own = (np.arange(len(limited)) == feature)[:, None] & (not observation.projected)
    chosen = (limited * (1 + own)).argmax(axis=0)
    is_chosen = ((np.arange(len(limited))[:, None] == chosen) & limited)[:, None]
    missing = is_chosen if data.missing is None else data.missing | is_chosen
    moments = observation.moments(structure, params[None], data)
    others = data._replace(missing=missing, limit=data.limit * ~is_chosen)
    shown = show_rows(*moments[:3], others, observation.is_diagonal(structure))
    z = shown.z[:, :, 0].transpose(1, 2, 0)
    precision = shown.precision[:, :, 0].transpose(1, 2, 0)[..., packed_index(len(limited))]

    (mean, total), (means, spreads, _) = moments.by_row(n), structure.split(params)
    spreads = structure.matrices(spreads)[:, feature]
    of_true = (
        spreads[:, None]
        if moments.lift is None
        else np.einsum("ka,amn->knm", spreads, moments.lift[:, :, 0, 0])
    )
    of_true, of_limit = np.broadcast_to(of_true, z.shape), total[:, rows, chosen]

    def left(prior: Array, first: Array, second: Array) -> Array:
        return prior - np.einsum("kna,knab,knb->kn", first, precision, second)

    variance = np.maximum(left(spreads[:, [feature]], of_true, of_true), 0)
    std = np.sqrt(
        np.maximum(left(of_limit[:, rows, chosen], of_limit, of_limit), SMALLEST_VARIANCE)
    )
    rho = (
        left(of_true[:, rows, chosen], of_true, of_limit)
        / std
        / np.sqrt(variance + SMALLEST_VARIANCE)
    )
    centre = mean[:, rows, chosen] + np.vecdot(of_limit, z)
    low, high = ((end[chosen, 0, rows] - centre) / std for end in data.intervals())
    return (
        means[:, [feature]] + np.vecdot(of_true, z),
        variance,
        np.array([low, high, rho.clip(-1, 1)]),
    )


def without_unlikely_gaps(memberships: Array, unobserved: Array) -> Array:
    """Memberships (K, n) without unlikely components that have an ``unobserved`` (K, d) feature."""
    unobserved = np.pad(unobserved, [(0, len(memberships) - len(unobserved)), (0, 0)])
    unlikely = memberships < _UNLIKELY * memberships.max(axis=0)
    kept = np.where(unlikely & np.any(unobserved, axis=1, keepdims=True), 0, memberships)
    return kept / kept.sum(axis=0)


def _variances(data: Measured) -> Array:
    """Those (n, d or 1) with which the true features were measured: infinite if they were not."""
    if data.projection is not None:
        return np.full((data.values.shape[-1], data.projection.shape[1] - 1), np.inf)
    variances = data.error_variances
    return (variances if data.limit is None else np.where(data.limit, np.inf, variances))[:, 0].T


def _weigh(step: EStep, unobserved: Array, block: Block) -> tuple[Array, Array]:
    """Memberships (K, n), and 1 or NaN (n, d) for each true value.

    NaN is for a feature that is ``unobserved`` (K, d) in the row's most probable component or, if
    the row lacks the feature too, in any that is not unlikely.
    """
    memberships = step.with_background[:, 0]
    if not unobserved.any() or block.data.projection is not None:
        return memberships, np.ones((1, unobserved.shape[1]))
    memberships, variances = without_unlikely_gaps(memberships, unobserved), _variances(block.data)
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
    components = cast(GaussianComponents, model.components)
    (centre, scale, _), block = components.frame, standardise(raw, components.frame)
    if excess is not None:
        excess = excess / predictive_structure(components.structure).packed(outer(scale, scale))
    step, own = model.e_step(params[None], block, -np.inf), model.split(params).components
    memberships, known = _weigh(step, unobserved, block)
    noisy, scale = _variances(raw.data) > 0, scale * known
    z = cast(GaussianTerms, step.terms).per_row()[0]
    centres = _centres(components.layout.view(own, "mean"), _spreads(components, own), z)
    if (box := components.observation.background) is not None:
        flat = _flat_posterior(box, block.data)
        centres = np.concatenate([centres, flat[0]])
    mean = np.einsum("kn,kna->na", memberships, centres)
    values = centre + scale * mean
    values = values if noisy.all() else np.where(noisy, values, raw.data.values[:, 0].T)
    if not covariances:
        return (values,)
    centres, spreads = component_posteriors(components, own, block, excess)
    if box is not None:
        centres, spreads = np.concatenate([centres, flat[0]]), np.concatenate([spreads, flat[1]])
    spreads += outer(centres - mean, centres - mean)
    total = np.einsum("kn,knab->nab", memberships, spreads)
    return values, total * outer(scale * noisy, scale * noisy)


def feature_posteriors(
    model: Mixture, params: Array, unobserved: Array, feature: int, prior_means: Array, raw: Block
) -> tuple[Any, ...]:
    """The fields of the `Distribution` of one feature's true values, in the user's units.

    Means are counted from the ``prior_means`` (K,), so that a point mass stays exactly in place.
    """
    components = cast(GaussianComponents, model.components)
    block, own = standardise(raw, components.frame), model.split(params).components
    memberships, known = _weigh(model.e_step(params[None], block, -np.inf), unobserved, block)
    if block.data.limit is None:
        centres, spreads = component_posteriors(components, own, block)
        centres, spreads, cuts = centres[..., feature], spreads[..., feature, feature], None
    else:
        centres, spreads, cuts = _cut_posteriors(components, own, feature, block.data)
        cuts = cuts.T
    centre, scale = components.frame.centre[feature], components.frame.scale[feature]
    shifts = centres.T - components.layout.view(own, "mean")[:, feature]
    means, variances = prior_means + scale * shifts, scale**2 * spreads.T
    errors = _variances(raw.data)[:, [feature]]
    values = np.nan if components.observation.projected else raw.data.values[feature].T
    if (box := components.observation.background) is not None:
        hidden, low, high = (a[:, feature] for a in _flat_ranges(box, block.data))
        means, variances, cuts = with_flat_term(
            means, variances, cuts, centre + scale * low, centre + scale * high
        )
        means[~hidden, -1], variances[~hidden, -1] = np.ravel(values)[~hidden], errors[~hidden, 0]
        cuts[~hidden, -1] = NO_CUT
    means = np.where(errors == 0, values, means) * known[:, [feature]]
    return memberships.T, means, variances * (errors > 0) * known[:, [feature]], cuts


def hidden_components(covariances: Array, shared_error: Array | None, raw: Block) -> Array:
    """Which components (K,) have no density at any row: their spread is 0 where it is exact."""
    if shared_error is None:
        variances = _variances(raw.data)
        exact = variances[raw.weight[0] > 0] == 0
    else:
        exact = diagonal(shared_error)[None] == 0
    hidden = np.ones(len(covariances), dtype=bool)
    for features in np.unique(exact, axis=0):
        hidden &= features.any() and is_singular(covariances[:, features][:, :, features])
    return hidden
