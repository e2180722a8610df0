"""Two components fitted in place of one or two, with the rest of the mixture held.

If the replaced components hold the share h_i of row i, and have the mixing weight α, the pair
changes the fit's density f to f · (1 - h_i + α Σ share · f_half / f). So a few EM steps on the
pair alone give the exact change in the log-likelihood (Ueda et al. 2000), and one run of the model
holds a half for each of its K components.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._core.backend import make_room
from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import add_records, all_finite, map_arrays, take_runs
from .._core.slivers import allowance
from .._execution.passes import block_slices
from .._typing import Array

LOCAL_STEPS = 4
# Ratios of densities are kept within exp(±this), so that their sums stay finite and positive.
WIDEST_LOG_RATIO = 200
_LEAST_HELD = 0.01

_Evaluation = Callable[[Array, Array], tuple[Array, Any]]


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


def fit_pairs(
    model: Mixture,
    block: Block,
    before: Array,
    held: Array,
    log_odds: Array,
    first: Array,
    apart: bool,
) -> Pairs:
    """Fit the pairs of B trials, whose components had the own parameters ``before`` (B, K, q).

    ``held`` is h, ``log_odds`` is log(α/f), and ``first`` is the share of h that the first of the
    pair starts with. Each is (K, B, n_units). With ``apart``, a pair sees only the units that it
    holds.
    """
    components = model.components
    shared = model.components.layout.shared
    make_room(model, held.size, information=False)
    log_odds = log_odds + block.to_units(block.constant)
    # Runs b and B + b are the two halves of trial b.
    trials = np.tile(np.arange(len(before)), 2)
    block = block.for_runs(trials)
    memberships = np.hstack([held * first, held * (1 - first)])
    log_odds = log_odds[:, trials] if len(before) > 1 else log_odds
    evaluate = _by_component if apart else _by_block
    gains_and_sums = evaluate(model, block, held, log_odds)
    params = components.starts.from_memberships(block, memberships)
    counts = np.vecdot(memberships, block.weight).T
    for steps_left in reversed(range(LOCAL_STEPS + 1)):
        params[..., shared] = before[trials][..., shared]
        counts = counts.reshape(2, len(before), -1) + np.finfo(float).tiny
        shares = counts / counts.sum(axis=0)
        gains, sums = gains_and_sums(params, shares)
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


def _by_block(model: Mixture, block: Block, held: Array, log_odds: Array) -> _Evaluation:
    """`_sums` of all components on all the units."""
    parts = [
        (block.units(units), held[..., units], log_odds[..., units])
        for units in block_slices(model, block, information=False, n_runs=held.shape[1] // 2)
    ]
    return lambda params, shares: add_records(_sums(model, params, shares, *part) for part in parts)


def _by_component(model: Mixture, block: Block, held: Array, log_odds: Array) -> _Evaluation:
    """`_sums` of each component on its own units alone, which among many are a small share."""
    parts: list[tuple[slice, Any]] = []
    for k, shares in enumerate(held.max(axis=1)):
        units = np.flatnonzero(shares >= _LEAST_HELD * shares.max())
        own = slice(k, k + 1)
        units = units if units.size else np.arange(1)  # of a fit that is not finite
        parts.append(
            (own, (block.units(units), *(a[own].take(units, -1) for a in (held, log_odds))))
        )

    def evaluate(params: Array, shares: Array) -> tuple[Array, Any]:
        found = (_sums(model, params[:, own], shares[..., own], *part) for own, part in parts)
        return map_arrays(lambda *arrays: np.concatenate(arrays, axis=1), *found)

    return evaluate


def _sums(
    model: Mixture, params: Array, shares: Array, block: Block, held: Array, log_odds: Array
) -> tuple[Array, Any]:
    """The gains (B, K), and the components' sums for the 2 B halves."""
    _, n_trials, n_places = shares.shape
    terms = model.components.evaluate(params, block)
    ratios = terms.log_density + log_odds
    ratios = ratios.reshape(n_places, 2, n_trials, -1)
    ratios += np.log(shares).transpose(2, 0, 1)[..., None]
    np.exp(np.clip(ratios, -WIDEST_LOG_RATIO, WIDEST_LOG_RATIO, out=ratios), out=ratios)
    change = np.maximum(1 - held, 0) + ratios.sum(axis=1)
    ratios /= change[:, None]
    weighted = ratios.reshape(n_places, 2 * n_trials, -1) * block.weight
    gains = np.vecdot(np.log(change), block.weight[:n_trials]).T
    return gains, terms.sums(weighted)
