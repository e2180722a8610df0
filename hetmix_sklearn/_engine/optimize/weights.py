"""The maximum when only the weights are free, by an interior-point method.

The log-likelihood is then Σ_i w_i log(x · f_i), for shares x of what the fixed weights leave. It is
concave, and the densities f_i never change. Taking N Σ x off it, with N the total weight, puts its
maximum over all x ≥ 0 where they add to 1.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from ..._typing import Array
from ..core.block import Block, add_records
from ..core.mixture import Mixture
from ..core.selected import SelectedMixture
from ..execution.work import blocks
from .runs import ROUNDING, Objective

# Beyond this, the densities are computed anew in each step to save memory.
_MOST_DENSITIES_KEPT = 2**25
# A safeguard: closing the duality gap to rounding takes far fewer steps.
_MOST_STEPS = 100
# Each step aims at this share of the duality gap, and leaves as much of the way to a boundary.
_CENTRING = 0.05


def is_concave(model: Mixture) -> bool:
    """Whether only the weights are free. A selection's normaliser would be convex in them."""
    return not (np.isnan(model.components.fixed).any() or isinstance(model, SelectedMixture))


def _densities(model: Mixture, even: Array, replicates: Array, block: Block) -> tuple[Array, Array]:
    """f (B, m, n_units) of the m free weights, over the density at ``even`` ones; and w."""
    block = block.for_runs(replicates)
    free = np.isnan(model.mixing.all_fixed)
    memberships = model.e_step(even, block).with_background.swapaxes(0, 1)
    held = memberships[:, ~free].sum(axis=1, keepdims=True)
    return free.sum() * memberships[:, free] + held, block.weight[:, None]


def _derivatives(shares: Array, part: tuple[Array, Array]) -> tuple[Array, Array]:
    """The gradient and minus the Hessian of Σ w log(x · f)."""
    densities, weight = part
    scaled = densities * (np.sqrt(weight) / (shares[:, None] @ densities))
    return np.vecdot(scaled, np.sqrt(weight)), scaled @ scaled.mT


def _evaluation(objective: Objective, even: Array) -> Callable[[Array], tuple[Array, Array]]:
    """`_derivatives` over all rows. The densities are computed once if they fit in memory."""
    model = objective.model
    rows = objective.rows
    replicates = objective.replicates
    replicates = np.zeros(len(even), dtype=np.intp) if replicates is None else replicates
    of_block = partial(_densities, model, even, replicates)
    cut = partial(blocks, model, information=False, n_runs=len(even))
    if not rows.on_dask and rows.n_units * even[..., 0].size <= _MOST_DENSITIES_KEPT:
        chunks = rows.map(lambda chunk: list(map(of_block, cut(chunk))))
        return lambda x: add_records(_derivatives(x, part) for chunk in chunks for part in chunk)

    def of_chunk(shares: Array, chunk: Block) -> tuple[Array, Array]:
        return add_records(_derivatives(shares, of_block(block)) for block in cut(chunk))

    return lambda x: add_records(rows.map(partial(of_chunk, x)))


def _inside(values: Array, change: Array) -> Array:
    """The positive values (B, m) after as much of the change as keeps them so."""
    worst = (-change / values).max(axis=1, keepdims=True)
    return values + change / np.maximum(worst / (1 - _CENTRING), 1)


@np.errstate(all="ignore")
def best_weights(objective: Objective, n_runs: int) -> Array:
    """The parameters (B, K, q) at the maximum, for a model that `is_concave`."""
    model = objective.model
    free = np.isnan(model.mixing.all_fixed)
    even = np.tile(
        model.assemble(np.ones(model.n_components), model.components.fixed), (n_runs, 1, 1)
    )
    if (m := int(free.sum())) < 2:
        return even
    derivatives = _evaluation(objective, even)
    prior = model.mixing.all_pseudo_counts[free]
    shares = np.full((n_runs, m), 1 / m)
    slack = None
    for _ in range(_MOST_STEPS):
        gradient, curvature = derivatives(shares)
        gradient += prior / shares
        total = np.vecdot(shares, gradient)[:, None]
        slack = total * np.ones(m) if slack is None else slack
        gap = np.vecdot(shares, slack)[:, None]
        residual = np.vecdot(shares, abs(gradient - total + slack))[:, None]
        if not ((gap > ROUNDING * total) | (residual > np.sqrt(ROUNDING) * total)).any():
            break
        target = _CENTRING * np.maximum(gap, ROUNDING * total) / m
        # In relative changes of the shares, the system keeps its digits as some of them vanish.
        system = curvature * shares[:, None] * shares[..., None]
        system += np.eye(m) * (prior + shares * slack + ROUNDING * total * shares**2)[..., None]
        pull = shares * (gradient - total) + target
        relative = np.linalg.solve(system, pull[..., None])[..., 0]
        slack = _inside(slack, target / shares - slack * (1 + relative))
        shares = _inside(shares, shares * relative)
    weights = np.ones((n_runs, len(free)))
    weights[:, free] = shares
    if model.mixing.background:
        weights = weights[:, :-1] / weights[:, -1:]
    return model.assemble(weights, model.split(even).components)
