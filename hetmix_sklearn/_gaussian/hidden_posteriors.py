"""True values behind limits or projections, and in a background."""

from functools import partial
from typing import cast

import numpy as np

from .._core.block import Block
from .._linalg.basis import Basis
from .._linalg.packed import diagonal, outer, packed_index
from .._linalg.spreads import SMALLEST_VARIANCE
from .._typing import Array
from .background import Background
from .components import GaussianComponents
from .lifted import LiftedTerms
from .limits import show_rows
from .measured import Measured, as_matrices
from .predictive import predictive_structure


def lifted_posteriors(
    components: GaussianComponents, means: Array, spreads: Array, block: Block
) -> tuple[Array, Array]:
    structure = predictive_structure(components.structure)
    d = components.d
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
    centres = means[:, None] + z[:, :, 0].transpose(1, 2, 0) @ spreads
    return centres, np.where(np.eye(d), np.abs(covariances), covariances)


def flat_posterior(background: Background, data: Measured) -> tuple[Array, Array]:
    """The mean (1, n, d) and covariance of the true values of rows from the background.

    Near an edge, the errors keep their correlations.
    """
    true = background.true_values(data, data.error_variances)
    variances = true.var().T
    errors = data.error_matrices()
    ratios = np.sqrt(variances / np.maximum(diagonal(errors), SMALLEST_VARIANCE))
    if data.hidden is not None:
        ratios[data.hidden[:, 0].T] = 0
    covariances = errors * outer(ratios, ratios)
    np.einsum("naa->na", covariances)[:] = variances
    return true.mean().T[None], covariances[None]


def cut_posteriors(
    components: GaussianComponents, params: Array, feature: int, data: Measured
) -> tuple[Array, Array, Array]:
    """The means and variances (K, n) of a true value before one limit, and that limit's cuts.

    It is the feature's own limit, or else the first. Others act through their first two moments.
    """
    observation = components.observation
    structure = components.structure
    n = data.values.shape[-1]
    limited = data.limit[:, 0] != 0
    rows = np.arange(n)
    own = (np.arange(len(limited)) == feature)[:, None] & (not observation.projected)
    chosen = (limited * (1 + own)).argmax(axis=0)
    is_chosen = ((np.arange(len(limited))[:, None] == chosen) & limited)[:, None]
    missing = is_chosen if data.missing is None else data.missing | is_chosen
    moments = observation.moments(structure, params[None], data)
    others = data._replace(missing=missing, limit=data.limit * ~is_chosen)
    shown = show_rows(*moments[:3], others, observation.is_diagonal(structure))
    z = shown.z[:, :, 0].transpose(1, 2, 0)
    precision = shown.precision[:, :, 0].transpose(1, 2, 0)[..., packed_index(len(limited))]

    mean, total = moments.by_row(n)
    means, spreads, _ = structure.split(params)
    spreads = structure.matrices(spreads)[:, feature]
    of_true = (
        spreads[:, None]
        if moments.lift is None
        else np.einsum("ka,amn->knm", spreads, moments.lift[:, :, 0, 0])
    )
    of_true = np.broadcast_to(of_true, z.shape)
    of_limit = total[:, rows, chosen]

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
