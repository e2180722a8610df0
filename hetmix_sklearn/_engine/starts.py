"""Starts for a whole mixture: fresh ones, and ones made from a fit."""

import numpy as np

from .._models import partitions
from .._models.block import Block
from .._models.crowds import FEWEST_ROWS, find_crowds
from .._models.mixture import Mixture
from .._typing import Array
from .climb import Stopping, climb_by_em
from .rows import Rows


def fresh_starts(
    model: Mixture, block: Block, kinds: Array, owners: Array, rng: np.random.Generator
) -> Array:
    """Starts of the given kinds. Every eighth is first fitted without errors, as Thamerus did."""
    starts = model.assemble(*model.components.starts.fresh(block.replicates(owners), kinds, rng))
    chosen = np.flatnonzero(kinds % 8 == 0)
    if chosen.size and (exact := model.components.without_errors(block)):
        simple, rows = Mixture(model.mixing, exact[0]), Rows.of_block(exact[1])
        fitted = climb_by_em(simple, rows, starts[chosen], owners[chosen], Stopping(1.0, 5))
        starts[chosen[fitted.proper]] = fitted.params[fitted.proper]
    return starts


def relocated_starts(model: Mixture, block: Block, fits: Array, rng: np.random.Generator) -> Array:
    """Starts made from fits (B, K, q) by putting one component elsewhere."""
    step = model.e_step(fits, block)
    points = model.components.starts.points(block, len(fits), rng)
    memberships = partitions.relocate(
        points, block.weight, step.responsibilities, step.log_likelihood, rng
    )
    return _from_memberships(model, block, memberships)


def aimed_starts(model: Mixture, block: Block, fit: Array, rng: np.random.Generator) -> Array:
    """Starts that move one component of a fit (1, K, q) to a crowd of rows that it has missed.

    The two clearest crowds are each tried with the component that holds them, and with the two most
    dispensable. Points that differ from run to run, as a regression's do, give no crowd.
    """
    if block.n_units < FEWEST_ROWS:
        return fit[:0]
    step, points = model.e_step(fit, block), model.components.starts.points(block, 2, rng)
    dispensable = np.argsort(partitions.losses(step.responsibilities, block.weight)[:, 0])[:2]
    moves = [
        (k, np.isin(np.arange(block.n_units), crowd))
        for crowd in find_crowds(points, block.weight[0], step.log_likelihood[0], rng)[:2]
        for k in np.union1d(dispensable, step.responsibilities[:, 0, crowd].sum(axis=1).argmax())
    ]
    if not moves:
        return fit[:0]
    moved, taken = map(np.array, zip(*moves, strict=True))
    memberships = partitions.without(step.responsibilities, moved)
    return _from_memberships(model, block, partitions.hand_over(memberships, moved, taken))


def _from_memberships(model: Mixture, block: Block, memberships: Array) -> Array:
    shares = partitions.shares(memberships, block.weight)
    return model.assemble(shares, model.components.starts.from_memberships(block, memberships))
