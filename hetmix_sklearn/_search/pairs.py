"""Two components fitted in place of one or two, with the rest of the mixture held.

If the replaced components hold the share h_i of row i, and have the mixing weight α, the pair
changes the fit's density f to f · (1 - h_i + α Σ share · f_half / f). So a few EM steps on the
pair alone give the exact change in the log-likelihood (Ueda et al. 2000), and one run of the model
holds a half for each of its K components.
"""

from typing import Any, NamedTuple

import numpy as np

from .._core.backend import make_room
from .._core.block import Block
from .._core.mixture import LOWEST_LOG_MEMBERSHIP, Mixture
from .._core.records import all_finite, map_arrays, take_runs
from .._core.slivers import allowance
from .._execution.passes import row_pass
from .._execution.rows import Rows
from .._typing import Array
from .effort import FEW_COMPONENTS

# The steps of a fit in which the rest of the mixture is held.
LOCAL_STEPS = 4
# Ratios of densities are kept within exp(±this), so that their sums stay finite and positive.
WIDEST_LOG_RATIO = 200
# A local fit leaves out the rows of which a component holds less than this share.
LEAST_HELD = 0.01


class Weighed(NamedTuple):
    """An E-step: the log-likelihood (B, n_units), memberships (K, B, n_units) and log-weights."""

    log_likelihood: Array
    memberships: Array
    log_weights: Array


class Pairs(NamedTuple):
    """A pair of components for each of K places, in each of B trials.

    Attributes
    ----------
    params : array of shape (B, K, 2, q)
        The components' own parameters.
    shares : array of shape (B, K, 2)
        How the two divide the weight that they replace.
    gains : array of shape (B, K)
        The change in the log-likelihood, less what is owed to slivers; -inf if the trial failed.
    """

    params: Array
    shares: Array
    gains: Array


def weighed(model: Mixture, fits: Array, block: Block) -> Weighed:
    """The E-step. For one fit of many components it is taken block by block, to save memory."""
    k = model.n_components
    log_weights = model.mixing.log_weights(model.split(fits).mixing, block)[:k]
    if len(fits) > 1 or k <= FEW_COMPONENTS:
        step = model.e_step(fits, block)
        return Weighed(step.log_likelihood, step.memberships, log_weights)

    def weigh(part: Block) -> tuple[Array, Array]:
        log_likelihood, memberships = model.backend.weigh(model, fits[0], part)
        return log_likelihood, np.maximum(memberships[:k].T, np.exp(LOWEST_LOG_MEMBERSHIP))

    log_likelihood, by_row = row_pass(model, Rows.of_block(block), weigh, by_backend=True)
    return Weighed(log_likelihood[None], np.ascontiguousarray(by_row.T)[:, None], log_weights)


def find_neighbours(memberships: Array, weight: Array) -> Array:
    """For each component (K, R), the other one that overlaps it most."""
    roots = np.sqrt(memberships * weight).swapaxes(0, 1)
    overlap = roots @ roots.mT
    overlap /= np.sqrt(np.diagonal(overlap, axis1=1, axis2=2))[:, None]
    return np.where(np.eye(len(memberships)), -1, overlap).argmax(axis=2).T


def repeats_a_merger(neighbours: Array) -> Array:
    """A mask (K,) of the later of two that are each other's neighbours, and so merge only once."""
    k = np.arange(len(neighbours))
    return (neighbours[neighbours] == k) & (neighbours < k)


def merged(model: Mixture, fit: Array, pairs: Pairs, freed: int, heir: int) -> Array:
    """The fit (K, q) in which ``heir`` also covers ``freed``, by the first trial of the pairs."""
    fit = fit.copy()
    sizes = model.log_sizes(fit)
    sizes[heir] = np.logaddexp(sizes[heir], sizes[freed])
    if np.isfinite(pairs.gains[0, freed]):
        model.split(fit).components[heir] = pairs.params[0, freed, 0]
    return fit


def fit_pairs(
    model: Mixture, block: Block, fits: Array, held: Array, log_odds: Array, first: Array
) -> Pairs:
    """Fit the pairs of B trials, each within one of the ``fits`` (B, K, q).

    ``held`` is h, ``log_odds`` is log(α/f), and ``first`` is the share of h that the first of the
    pair starts with. Each is (K, B, n_units). A pair sees only the units that it holds.
    """
    components = model.components
    shared = components.layout.shared
    make_room(model, held.size, information=False)
    log_odds = log_odds + block.to_units(block.constant)
    # Runs b and B + b are the two halves of trial b.
    trials = np.tile(np.arange(len(fits)), 2)
    block = block.for_runs(trials)
    memberships = np.hstack([held * first, held * (1 - first)])
    log_odds = log_odds[:, trials] if len(fits) > 1 else log_odds
    places = [_Place.of(k, block, held, log_odds) for k in range(len(held))]
    before = model.split(fits[trials]).components
    params = components.starts.from_memberships(block, memberships)
    counts = np.vecdot(memberships, block.weight).T
    for steps_left in reversed(range(LOCAL_STEPS + 1)):
        params[..., shared] = before[..., shared]
        counts = counts.reshape(2, len(fits), -1) + np.finfo(float).tiny
        shares = counts / counts.sum(axis=0)
        found = (place.step(model, params, shares) for place in places)
        gains, sums = map_arrays(lambda *arrays: np.concatenate(arrays, axis=1), *found)
        counts = sums.counts
        sound = all_finite(sums)
        sums = take_runs(sums, sound)
        if steps_left and sound.any():
            params[sound] = components.m_step(params[sound], sums, np.ones(sound.sum()))

    by_chance = np.full(counts.shape, np.inf)
    if sound.any():
        charges = components.charges(params[sound], sums).thinness
        excess = np.maximum(charges - allowance(sums.counts)[:, None], 0)
        by_chance[sound] = np.where(components.collapsed(sums), np.inf, excess)
    gains -= by_chance.reshape(shares.shape).sum(axis=0)
    return Pairs(
        np.stack(np.split(params, 2), axis=2),
        np.moveaxis(shares, 0, -1),
        np.where(np.isfinite(gains), gains, -np.inf),
    )


class _Place(NamedTuple):
    """One of the K places, as a slice, with the units that it holds and their h and log(α/f)."""

    own: slice
    block: Block
    held: Array
    log_odds: Array

    @classmethod
    def of(cls, k: int, block: Block, held: Array, log_odds: Array) -> "_Place":
        most_held = held[k].max(axis=0)
        # Written so that a fit that is not finite keeps its units.
        units = np.flatnonzero(~(most_held < LEAST_HELD * most_held.max()))
        return cls(
            slice(k, k + 1),
            block.units(units),
            held[k].take(units, -1),
            log_odds[k].take(units, -1),
        )

    def step(self, model: Mixture, params: Array, shares: Array) -> tuple[Array, Any]:
        """The gains (B, 1) of this place's pairs, and the components' sums for the 2 B halves."""
        n_trials = len(self.held)
        weight = self.block.weight
        terms = model.components.evaluate(params[:, self.own], self.block)
        ratios = (terms.log_density + self.log_odds).reshape(2, n_trials, -1)
        ratios += np.log(shares[..., self.own])
        np.exp(np.clip(ratios, -WIDEST_LOG_RATIO, WIDEST_LOG_RATIO, out=ratios), out=ratios)
        change = np.maximum(1 - self.held, 0) + ratios.sum(axis=0)
        ratios /= change
        gains = np.vecdot(np.log(change), weight[:n_trials])
        return gains[:, None], terms.sums(ratios.reshape(terms.log_density.shape) * weight)
