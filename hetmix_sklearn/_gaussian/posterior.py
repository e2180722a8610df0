"""What a fitted mixture says about the true values behind measured rows."""

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._linalg.packed import diagonal, outer, packed_index
from .._linalg.spreads import is_singular, square_root
from .._typing import Array
from .components import GaussianComponents
from .kernels import DiagonalTerms, PerRowTerms
from .measured import Measured, standardise

# A row takes no gaps over from a component that is this much less likely than its own.
_UNLIKELY = 0.01


def component_posteriors(
    components: GaussianComponents, params: Array, block: Block, with_covariances: bool
) -> tuple[Array, Array | None]:
    """Means (K, n, d) and covariances (K, n, d, d) of the true values, given the component.

    They are μ + V z and V - G V, with G = V P. The latter is computed as (I - G) V (I - G)' +
    G S G', which keeps its digits when the error is far below the spread. The block must carry
    its errors.
    """
    data: Measured = block.data
    d, structure = components.d, components.structure
    means, spread = params[:, :d], params[:, d:]
    if components.observation.is_diagonal(structure):
        variances = structure.variances(spread)
        independent = DiagonalTerms(means[None], variances[None], data.error_variances, data)
        variances = variances[:, None]
        centres = means[:, None] + variances * independent.z[:, :, 0].transpose(1, 2, 0)
        if not with_covariances:
            return centres, None
        gain = variances * independent.precision[:, :, 0].transpose(1, 2, 0)
        errors = np.nan_to_num(data.error_variances[:, 0].T, posinf=0)
        left = (1 - gain) ** 2 * variances + gain**2 * errors
        return centres, left[..., None] * np.eye(d)

    spread = structure.matrices(spread)
    terms = PerRowTerms(means[None], spread[None], data)
    z, precision = terms.z[:, :, 0], terms.precision[:, :, 0]
    centres = means[:, None] + z.transpose(1, 2, 0) @ spread
    if not with_covariances:
        return centres, None
    gain = spread[:, None] @ precision.transpose(1, 2, 0)[..., packed_index(d)]
    unexplained = (np.eye(d) - gain) @ square_root(spread)[:, None]
    covariances = unexplained @ unexplained.mT + gain @ data.error_matrices() @ gain.mT
    # Under a singular error, rounding can leave a variance of zero just below it.
    covariances = np.where(np.eye(d), np.abs(covariances), (covariances + covariances.mT) / 2)
    return centres, covariances


def without_unlikely_gaps(memberships: Array, unobserved: Array) -> Array:
    """Memberships (K, n) without unlikely components that have an ``unobserved`` (K, d) feature."""
    unlikely = memberships < _UNLIKELY * memberships.max(axis=0)
    kept = np.where(unlikely & np.any(unobserved, axis=1, keepdims=True), 0, memberships)
    return kept / kept.sum(axis=0)


def denoise(
    model: Mixture,
    components: GaussianComponents,
    params: Array,
    unobserved: Array,
    raw: Block,
    covariances: bool,
) -> tuple[Array, ...]:
    """Posterior means (n, d) and, if asked, covariances (n, d, d) in the user's units.

    They are NaN in a feature that is ``unobserved`` (K, d) in the row's most probable component
    or, if the row lacks the feature too, in any that is not unlikely.
    """
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    memberships = model.e_step(params[None], block, -np.inf).memberships[:, 0]
    variances = raw.data.error_variances[:, 0].T
    noisy = variances > 0
    if unobserved.any():
        memberships = without_unlikely_gaps(memberships, unobserved)
        guessed = (memberships.T @ unobserved > 0) & np.isinf(variances)
        scale = np.where(guessed | (unobserved[memberships.argmax(axis=0)] & noisy), np.nan, scale)
    centres, spreads = component_posteriors(
        components, model.split(params).components, block, covariances
    )
    mean = np.einsum("kn,kna->na", memberships, centres)
    values = np.where(noisy, centre + scale * mean, raw.data.values[:, 0].T)
    if spreads is None:
        return (values,)
    spreads += outer(centres - mean, centres - mean)
    total = np.einsum("kn,knab->nab", memberships, spreads)
    return values, total * outer(scale * noisy, scale * noisy)


def hidden_components(covariances: Array, shared_error: Array | None, raw: Block) -> Array:
    """Which components (K,) have no density at any row: their spread is 0 where it is exact."""
    if shared_error is None:
        variances = raw.data.error_variances[:, 0].T
        exact = variances[raw.weight[0] > 0] == 0
    else:
        exact = diagonal(shared_error)[None] == 0
    hidden = np.ones(len(covariances), dtype=bool)
    for features in np.unique(exact, axis=0):
        hidden &= features.any() and is_singular(covariances[:, features][:, :, features])
    return hidden
