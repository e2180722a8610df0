"""Which runs ended at the same maximum."""

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._optimize.runs import Runs
from .._typing import Array

# A fingerprint is taken on so many units.
_PROBES = 32
# Runs whose fingerprints differ by more than this anywhere group the units differently.
_SAME_GROUPING = 0.2


def _fingerprints(model: Mixture, block: Block, params: Array) -> Array:
    """How much each pair of a few units shares components, (B, pairs), from 0 to 1.

    Σ_k r_ik r_jk / mean(r_k) changes neither with the labels, nor with the units of the data, nor
    when a component is split into two equal ones.
    """
    probes = block.units(np.linspace(0, block.n_units - 1, min(_PROBES, block.n_units)).astype(int))
    with np.errstate(all="ignore"):
        memberships = model.e_step(params, probes).memberships.swapaxes(0, 1)
        shared = (memberships / memberships.sum(axis=-1, keepdims=True)).mT @ memberships
        lengths = np.sqrt(np.diagonal(shared, axis1=1, axis2=2))
        return (shared / lengths[:, None] / lengths[..., None]).reshape(len(params), -1)


def distinct_maxima(model: Mixture, block: Block, runs: Runs, slack: float) -> tuple[Array, Array]:
    """One run for each maximum, proper and higher ones first, and the maximum of each run.

    Runs share a maximum if they agree in log-likelihood and in how they group the units: an
    unidentified model has different solutions of equal height.
    """
    fingerprints = _fingerprints(model, block, runs.params)
    members = np.full(len(runs.params), -1)
    leaders: list[int] = []
    while (left := np.flatnonzero(members < 0)).size:
        leader = left[runs.take(left).best(1, slack)[0]]
        height = runs.log_likelihood[leader]
        same = np.isclose(runs.log_likelihood[left], height, rtol=1e-12, atol=10 * slack)
        same &= np.abs(fingerprints[left] - fingerprints[leader]).max(axis=1) < _SAME_GROUPING
        members[leader] = members[left[same]] = len(leaders)
        leaders.append(leader)
    return np.array(leaders), members
