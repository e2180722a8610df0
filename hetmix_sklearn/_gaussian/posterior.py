"""What a fitted mixture says about the true values behind measured rows."""

from typing import Any, cast

import numpy as np

from .._core.block import Block
from .._core.mixture import EStep, Mixture
from .._linalg.packed import diagonal, outer, packed_index
from .._linalg.spreads import is_singular, square_root
from .._typing import Array
from .components import GaussianComponents
from .hidden_posteriors import cut_posteriors, flat_posterior, lifted_posteriors
from .kernels import DiagonalTerms, GaussianTerms, PerRowTerms
from .measured import Measured, standardise
from .predictive import predictive_structure
from .structure import Structure
from .univariate import Terms

# A row takes no gaps over from a component that is this much less likely than its own.
_UNLIKELY = 0.01


def _centres(means: Array, spreads: Array, score: Array) -> Array:
    """μ + V z, (K, n, d), for variances (K, d) or matrices (K, d, d), and z (d, K, 1, n)."""
    score = score[:, :, 0].transpose(1, 2, 0)
    return means[:, None] + (spreads[:, None] * score if spreads.ndim == 2 else score @ spreads)


def _spreads(components: GaussianComponents, params: Array, excess: Array | None = None) -> Array:
    """Each V, with any `Predictive.excess`: as variances if V + S is diagonal, else as matrices."""
    structure = components.structure
    packed = components.layout.view(params, "spread")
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
    d = components.d
    means = components.layout.view(params, "mean")
    spreads = _spreads(components, params, excess)
    if components.observation.lifted:
        return lifted_posteriors(components, means, spreads, block)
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
    memberships = without_unlikely_gaps(memberships, unobserved)
    variances = _variances(block.data)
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
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    if excess is not None:
        excess = excess / predictive_structure(components.structure).packed(outer(scale, scale))
    compiled = None
    if model.backend.is_compiled:
        own = model.split(params).components
        spreads = _spreads(components, own, excess) if covariances else None
        compiled = cast(Any, model.backend).true_values(model, params, block, spreads)
    if compiled is not None:
        mean, total = compiled
    else:
        mean, total, known = _true_values(model, params, block, unobserved, covariances, excess)
        scale = scale * known
    noisy = _variances(raw.data) > 0
    values = centre + scale * mean
    values = values if noisy.all() else np.where(noisy, values, raw.data.values[:, 0].T)
    return (values, total * outer(scale * noisy, scale * noisy)) if covariances else (values,)


def _true_values(
    model: Mixture,
    params: Array,
    block: Block,
    unobserved: Array,
    covariances: bool,
    excess: Array | None,
) -> tuple[Array, Any, Array]:
    """The means and any covariances of `denoise` in the frame's units, and `_weigh`'s 1 or NaN."""
    components = cast(GaussianComponents, model.components)
    step = model.e_step(params[None], block, -np.inf)
    own = model.split(params).components
    memberships, known = _weigh(step, unobserved, block)
    z = cast(GaussianTerms, step.terms).per_row()[0]
    centres = _centres(components.layout.view(own, "mean"), _spreads(components, own), z)
    if (background := components.observation.background) is not None:
        flat = flat_posterior(background, block.data)
        centres = np.concatenate([centres, flat[0]])
    mean = np.einsum("kn,kna->na", memberships, centres)
    if not covariances:
        return mean, None, known
    centres, spreads = component_posteriors(components, own, block, excess)
    if background is not None:
        centres = np.concatenate([centres, flat[0]])
        spreads = np.concatenate([spreads, flat[1]])
    spreads += outer(centres - mean, centres - mean)
    return mean, np.einsum("kn,knab->nab", memberships, spreads), known


def feature_posteriors(
    model: Mixture, params: Array, unobserved: Array, feature: int, prior_means: Array, raw: Block
) -> tuple[Any, ...]:
    """The fields of the `Distribution` of one feature's true values, in the user's units.

    Means are counted from the ``prior_means`` (K,), so that a point mass stays exactly in place.
    """
    components = cast(GaussianComponents, model.components)
    block = standardise(raw, components.frame)
    own = model.split(params).components
    memberships, known = _weigh(model.e_step(params[None], block, -np.inf), unobserved, block)
    if block.data.limit is None:
        centres, spreads = component_posteriors(components, own, block)
        centres = centres[..., feature]
        spreads = spreads[..., feature, feature]
        cuts = None
    else:
        centres, spreads, cuts = cut_posteriors(components, own, feature, block.data)
        cuts = cuts.T
    centre = components.frame.centre[feature]
    scale = components.frame.scale[feature]
    shifts = centres.T - components.layout.view(own, "mean")[:, feature]
    means = prior_means + scale * shifts
    variances = scale**2 * spreads.T
    errors = _variances(raw.data)[:, [feature]]
    values = np.nan if components.observation.projected else raw.data.values[feature].T
    if (background := components.observation.background) is not None:
        flat = background.true_values(block.data, block.data.error_variances)
        last = Terms(
            centre + scale * flat.means[feature],
            scale**2 * flat.variances[feature],
            flat.cuts[feature],
        )
        means, variances, cuts = Terms(means, variances, cuts).followed_by(last)
        memberships = np.r_[memberships[:-1], memberships[-1] * flat.weights.T]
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
