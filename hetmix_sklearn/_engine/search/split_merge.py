"""From one maximum to a higher one, by splits and mergers that are first tried locally.

If the replaced components hold the share h_i of row i, and have the mixing weight α, the pair
changes the fit's density f to f · (1 - h_i + α Σ share · f_half / f). So a few EM steps on the
pair alone give the exact change in the log-likelihood (Ueda et al. 2000), and one run of the model
holds a half for each of its K components.

Every split and merger is first fitted on its own. Their changes to the log-likelihood add up to
what a move can be expected to gain.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from ..._typing import Array
from ..core import partitions
from ..core.block import Block, all_finite, join_runs, map_arrays, take_runs
from ..core.matrices import TINY
from ..core.mixture import LOWEST_LOG_MEMBERSHIP, Mixture, make_room
from ..core.slivers import allowance
from ..execution.rows import Rows
from ..execution.work import pass_cost, row_pass
from ..optimize.climb import NANOSECONDS_OF_OVERHEAD
from ..optimize.stochastic import restore_fixed
from .effort import FEW_COMPONENTS, gain_of_no_population, gain_of_noise, within_reach

# The steps of a fit in which the rest of the mixture is held.
LOCAL_STEPS = 4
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
    pair starts with. Each is (K, B, n_units). Of many units, a pair sees only those that it holds.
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
    places = [_Places(slice(None), block, held, log_odds)]
    if len(trials) * pass_cost(model, block.n_units) > NANOSECONDS_OF_OVERHEAD:
        places = [places[0].only(k) for k in range(len(held))]
    before = model.split(fits[trials]).components
    params = components.starts.from_memberships(block, memberships)
    counts = np.vecdot(memberships, block.weight).T
    for steps_left in reversed(range(LOCAL_STEPS + 1)):
        params[..., shared] = before[..., shared]
        counts = counts.reshape(2, len(fits), -1) + TINY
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


class _Places(NamedTuple):
    """Some of the K places, as a slice, with the units that they see and their h and log(α/f)."""

    own: slice
    block: Block
    held: Array
    log_odds: Array

    def only(self, k: int) -> "_Places":
        """One of all the places, with the units that it holds."""
        own = slice(k, k + 1)
        most_held = self.held[k].max(axis=0)
        # Written so that a fit that is not finite keeps its units.
        units = np.flatnonzero(~(most_held < LEAST_HELD * most_held.max()))
        held = self.held[own].take(units, -1)
        return _Places(own, self.block.units(units), held, self.log_odds[own].take(units, -1))

    def step(self, model: Mixture, params: Array, shares: Array) -> tuple[Array, Any]:
        """The gains (B, places) of these pairs, and the components' sums for the 2 B halves."""
        n_places, n_trials, _ = self.held.shape
        weight = self.block.weight
        terms = model.components.evaluate(params[:, self.own], self.block)
        ratios = (terms.log_density + self.log_odds).reshape(n_places, 2, n_trials, -1)
        ratios += np.log(shares.transpose(2, 0, 1)[self.own, ..., None])
        ratios.clip(LOWEST_LOG_MEMBERSHIP, -LOWEST_LOG_MEMBERSHIP, out=ratios)
        np.exp(ratios, out=ratios)
        change = np.maximum(1 - self.held, 0) + ratios.sum(axis=1)
        ratios /= change[:, None]
        gains = np.vecdot(np.log(change), weight[:n_trials])
        return gains.T, terms.sums(ratios.reshape(terms.log_density.shape) * weight)


# Trials are made in batches of about so many memberships, which bounds their memory.
_NUMBERS_AT_ONCE = 2**17


class _Trial(IntEnum):
    """The local fits of each component. The numbers from ``SPLIT`` on are ways to split it.

    In a retreat it hands its neighbour all the rows on that side, which EM will not do across a
    gap. In a division the two share out their rows at random, which rearranges nested components.
    """

    MERGER = 0
    RETREAT = 1
    DIVISION = 2
    OTHER_DIVISION = 3
    SPLIT = 4


class _Change(NamedTuple):
    """``freed`` merges into its neighbour, and becomes a ``half`` from the ``trial`` of ``host``.

    It may be its own host, and then keeps one half of its rows and lets the others go.
    """

    expected_gain: float
    trial: int
    host: int
    freed: int
    half: int = 0


@dataclass(frozen=True)
class SplitMerge:
    """Proposes the ``n_starts`` moves of highest expected gain on the block, or random ones.

    Random ones serve where components are nested: a move then shifts them all, and its local fits
    say little.

    A ``thrifty`` move is for a single fit. It leaves out the hopeless changes if no split reveals
    a population, or if it is ``late``, which is after a search of a sample. It proposes nothing if
    it could only trade one patch of noise for another.
    """

    model: Mixture
    block: Block
    n_starts: int
    slack: float
    at_random: bool = False
    thrifty: bool = False
    late: bool = False

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        neighbours, pairs = self._trials(fits, self.block.for_runs(replicates), rng)
        starts = [
            self._starts(fit, neighbours[:, r], take_runs(pairs, slice(r, None, len(fits))), rng)
            for r, fit in enumerate(fits)
        ]
        return np.stack(starts, axis=1).reshape(-1, *fits.shape[1:])

    def gainful(self, fit: Array, rng: np.random.Generator) -> Array:
        """One start (1, K, q) with all moves that gain and share no component, or none."""
        neighbours, pairs = self._trials(fit, self.block, rng)
        neighbours = neighbours[:, 0]
        involved = set[int]()
        changed = fit[0]
        changes = self._ranked(pairs.gains, neighbours, len(changed) ** 2)
        for change in sorted(changes, key=lambda change: -change.expected_gain):
            needed = {change.host, change.freed, neighbours[change.freed]}
            if change.expected_gain > self.slack and needed.isdisjoint(involved):
                changed = self._changed(changed, neighbours, pairs, change)
                involved |= needed
        return changed[None] if involved else fit[:0]

    @np.errstate(all="ignore")
    def _trials(self, fits: Array, block: Block, rng: np.random.Generator) -> tuple[Array, Pairs]:
        """Each component's neighbour (K, R), and the pairs of all trials. No cut is made thrice."""
        trials = np.arange(_Trial.SPLIT + min(self.n_starts, 2 * len(partitions.Cut)))
        step = weighed(self.model, fits, block)
        neighbours = find_neighbours(step.memberships, block.weight)
        n_batches = 1 + len(trials) * step.memberships.size // _NUMBERS_AT_ONCE
        batches = np.array_split(trials, min(n_batches, len(trials)))
        found = [self._try(fits, block, step, neighbours, batch, rng) for batch in batches]
        return neighbours, join_runs(found)

    def _try(
        self,
        fits: Array,
        block: Block,
        step: Weighed,
        neighbours: Array,
        trials: Array,
        rng: np.random.Generator,
    ) -> Pairs:
        """The pairs of some trials, each for all the fits in turn."""
        replicates = np.tile(range(len(fits)), len(trials))
        trials = np.repeat(trials, len(fits))
        block = block.for_runs(replicates)
        log_density = step.log_likelihood[replicates]

        def replaced(values: Array) -> Array:
            """The values of each component, plus its neighbour's in the trials that take both."""
            of_neighbours = np.take_along_axis(values, neighbours[..., None], axis=0)[:, replicates]
            return values[:, replicates] + (trials < _Trial.SPLIT)[:, None] * of_neighbours

        held = replaced(step.memberships)
        points = self.model.components.starts.points(block, len(replicates), rng)
        misfits = partitions.misfits(points, log_density)
        cuts = np.maximum(trials - _Trial.SPLIT, partitions.Cut.HALF)
        first = partitions.cut(points, block.weight, held, misfits, cuts, rng).astype(float)
        first[:, trials == _Trial.MERGER] = 0.5
        if (retreats := trials == _Trial.RETREAT).any():
            own = step.memberships[:, replicates]
            kept = partitions.far_side(points, block.weight, own, held - own) * own / held
            first[:, retreats] = kept[:, retreats]
        log_odds = np.log(replaced(np.exp(step.log_weights))) - log_density
        return fit_pairs(self.model, block, fits[replicates], held, log_odds, first)

    def _starts(
        self, fit: Array, neighbours: Array, pairs: Pairs, rng: np.random.Generator
    ) -> Array:
        """The best moves from one fit (K, q)."""
        changes = self._ranked(
            pairs.gains, neighbours, self.n_starts * (4 if self.at_random else 1)
        )
        if self.at_random:
            changes = [changes[i] for i in rng.permutation(len(changes))]
        n_starts = self.n_starts
        if self.thrifty:
            changes = self._worthwhile(changes, pairs.gains)
            n_starts = min(len(changes), n_starts)
        starts = [self._changed(fit, neighbours, pairs, change) for change in changes]
        # Every replicate needs the same number, so too few are repeated.
        return np.resize(starts, (n_starts, *fit.shape))

    def _worthwhile(self, changes: list[_Change], gains: Array) -> list[_Change]:
        """The changes that could matter, given the ``gains`` (trials, K) of the local fits."""
        rows = Rows.of_block(self.block)
        most_gained = gains[_Trial.RETREAT :].max()
        least_lost = -gains[_Trial.MERGER].max()
        if max(most_gained, least_lost) < gain_of_noise(self.model, rows):
            return []
        if self.late or most_gained < gain_of_no_population(self.model, rows):
            least = -within_reach(self.model, rows)
            return [change for change in changes if change.expected_gain > least]
        return changes

    def _changed(self, fit: Array, neighbours: Array, pairs: Pairs, change: _Change) -> Array:
        """The fit (K, q) after one change."""
        _, trial, host, freed, half = change
        heir = neighbours[freed]
        changed = merged(self.model, fit, pairs, freed, heir)
        if np.isfinite(pairs.gains[trial, host]):
            mixing, own = self.model.split(changed)
            sizes = self.model.log_sizes(changed)
            log_shares = np.log(pairs.shares[trial, host])
            halves = pairs.params[trial, host]
            if trial < _Trial.SPLIT:
                host = heir
            # A host that has just taken over the freed component's rows must go on covering them.
            if trial < _Trial.SPLIT or host != heir:
                own[host] = halves[1]
            mixing[freed] = mixing[host]
            own[freed] = halves[half]
            sizes[freed] += log_shares[half]
            if host != freed:
                sizes[host] += log_shares[1]
        return restore_fixed(self.model, changed)

    def _ranked(self, gains: Array, neighbours: Array, most: int) -> list[_Change]:
        """The retreats that gain, a few divisions, and the ``most`` promising splits with a merger.

        Splits of one component often end alike, so its second best waits until every other choice
        of host and merger has had its turn.
        """
        k = np.arange(len(neighbours))
        trials = _Trial.SPLIT + np.argsort(-gains[_Trial.SPLIT :], axis=0, stable=True)
        expected = gains[trials, k][:, :, None] + gains[_Trial.MERGER]
        repeated = repeats_a_merger(neighbours) & (k[:, None] != neighbours) & (k[:, None] != k)
        allowed = np.broadcast_to(~repeated, expected.shape)
        places = np.argwhere(allowed)
        places = places[np.lexsort([-expected[allowed], places[:, 0]])[:most]]
        retreats = [
            _Change(gain, _Trial.RETREAT, host=j, freed=j)
            for j, gain in enumerate(gains[_Trial.RETREAT])
            if gain > self.slack
        ]
        alike = np.argsort(-gains[_Trial.MERGER], stable=True)
        divisions = [
            _Change(gains[trial, j], trial, host=j, freed=j)
            for j in alike[~repeats_a_merger(neighbours)[alike]]
            for trial in (_Trial.DIVISION, _Trial.OTHER_DIVISION)
            if not (self.thrifty or self.at_random)
        ]
        splits = [
            _Change(expected[turn, host, freed], trials[turn, host], host, freed, half)
            for turn, host, freed in places
            for half in range(1 + (host == freed))
        ]
        return retreats + divisions[: most // 4] + splits
