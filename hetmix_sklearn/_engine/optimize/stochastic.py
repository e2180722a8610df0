"""Short EM steps, each on another few of the rows.

They cost a small share of a pass each, and cannot fit the noise of any one sample.
"""

from dataclasses import replace

import numpy as np

from ..._typing import Array
from ..core.block import Block
from ..core.mixture import Mixture
from ..core.protocol import Sums
from ..execution.rows import Rows
from ..execution.work import row_pass, total_pass
from .runs import Objective

# The share of an M-step that a batch takes, which averages the noise of about five.
_STEP = 0.2
# A new component starts this share of the way from its host to another.
_APART = 0.05


def restore_fixed(model: Mixture, fits: Array) -> Array:
    """Put the components' fixed values back into the fits (..., K, q), in place; return those."""
    fixed = model.components.fixed
    np.copyto(model.split(fits).components, fixed, where=~np.isnan(fixed))
    return fits


def _chances(model: Mixture, block: Block, params: Array) -> Array:
    """Each unit's share in a batch. A small component gets as many as a large one, or would die."""
    rows = Rows.of_block(block)

    def counts(part: Block) -> Array:
        return model.backend.weigh(model, params, part)[1] @ part.weight[0]

    sizes = total_pass(model, rows, counts, by_backend=True) + rows.one_row

    def shares(part: Block) -> tuple[Array]:
        return ((1 / sizes) @ model.backend.weigh(model, params, part)[1] * part.weight[0],)

    found = row_pass(model, rows, shares, by_backend=True)[0]
    return (found / found.sum() + block.weight[0] / rows.total_weight) / 2


def without_collapsed(model: Mixture, params: Array, sums: Sums) -> Array:
    """A fit (1, K, q) in which each collapsed component starts anew, as half of a heavy one.

    The one run of a large problem has no other to fall back on.
    """
    collapsed = model.components.collapsed(sums.components)[0]
    hosts = [k for k in np.argsort(-sums.counts[0]) if not collapsed[k]]
    fit = params[0].copy()
    for lost, host, other in zip(np.flatnonzero(collapsed), hosts, hosts[1:], strict=False):
        model.log_sizes(fit)[host] -= np.log(2)
        # Two equal components would never part.
        fit[lost] = fit[host] + _APART * (fit[other] - fit[host])
    return restore_fixed(model, fit)[None]


@np.errstate(all="ignore")
def stochastic_em(
    model: Mixture, block: Block, start: Array, size: int, n_steps: int, rng: np.random.Generator
) -> Array:
    """From ``start`` (1, K, q), by batches of about ``size`` units; on a failure, the start."""
    chances = np.minimum(size * _chances(model, block, start[0]), 1)
    params = start
    ends = chances.cumsum()
    for _ in range(n_steps):
        # Evenly spaced, so that a unit with a chance of 1 is in every batch once.
        chosen = np.searchsorted(ends, np.arange(rng.random(), ends[-1]))
        batch = replace(block.units(chosen), weight=block.weight[:, chosen] / chances[chosen])
        here = Objective(model, Rows.of_block(batch)).at(params)
        if not np.isfinite(here.height[0]):
            return start
        params = model.m_step(params, here.sums, np.array([_STEP]))
    return params
