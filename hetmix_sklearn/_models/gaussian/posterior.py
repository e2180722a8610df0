"""What a fitted mixture says about the true values behind measured rows."""

import numpy as np

from ..._typing import Array
from ..block import Block
from ..mixture import Mixture
from ..spread import outer, packed_index, square_root
from .components import GaussianComponents
from .kernels import PerRowTerms
from .measured import error_variances, standardise


def component_posteriors(
    components: GaussianComponents, params: Array, block: Block, with_covariances: bool
) -> tuple[Array, Array | None]:
    """Means (K, n, d) and covariances (K, n, d, d) of the true values, given the component.

    They are μ + V z and V - G V, with G = V P. The latter is computed as (I - G) V (I - G)' +
    G S G', which keeps its digits when the error is far below the spread. The block must carry
    its errors.
    """
    d, errors = components.d, block.fields["errors"]
    means, spread = params[:, :d], components.structure.matrices(params[:, d:])
    terms = PerRowTerms(means[None], spread[None], errors, block)
    z, precision = terms.z[:, :, 0], terms.precision[:, :, 0]
    centres = means[:, None] + z.transpose(1, 2, 0) @ spread
    if not with_covariances:
        return centres, None
    errors = np.nan_to_num(errors[:, 0].T, posinf=0)
    errors = errors[:, packed_index(d)] if errors.shape[1] > d else errors[..., None] * np.eye(d)
    gain = spread[:, None] @ precision.transpose(1, 2, 0)[..., packed_index(d)]
    unexplained = (np.eye(d) - gain) @ square_root(spread)[:, None]
    covariances = unexplained @ unexplained.mT + gain @ errors @ gain.mT
    # Under a singular error, rounding can leave a variance of zero just below it.
    covariances = np.where(np.eye(d), np.abs(covariances), (covariances + covariances.mT) / 2)
    return centres, covariances


def denoise(
    model: Mixture, components: GaussianComponents, params: Array, raw: Block, covariances: bool
) -> tuple[Array, ...]:
    """Posterior means (n, d) and, if asked, covariances (n, d, d) in the user's units."""
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    memberships = model.e_step(params[None], block, -np.inf).responsibilities[:, 0]
    centres, spreads = component_posteriors(components, model.split(params)[1], block, covariances)
    mean = np.einsum("kn,kna->na", memberships, centres)
    noisy = error_variances(raw.fields["errors"], components.d)[:, 0].T > 0
    values = np.where(noisy, centre + scale * mean, raw.fields["values"][:, 0].T)
    if spreads is None:
        return (values,)
    spreads += outer(centres - mean, centres - mean)
    return values, np.einsum("kn,knab->nab", memberships, spreads) * outer(
        scale * noisy, scale * noisy
    )
