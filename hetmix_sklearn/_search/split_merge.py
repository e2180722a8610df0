"""From one maximum to a higher one: two components merge, and the one set free splits another.

Every split and merger is first fitted on its own. Their changes to the log-likelihood add up to
what a move can be expected to gain.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from .._core import partitions
from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import join_runs, take_runs
from .._optimize.stochastic import restore_fixed
from .._typing import Array
from .pairs import Pairs, Weighed, find_neighbours, fit_pairs, merged, repeats_a_merger, weighed

# Each component is split in at most so many ways.
_MOST_SPLITS = 8
# The other components cannot make up for a move that is expected to lose this much for each
# parameter, and this much for each unit.
_HOPELESS_FOR_A_PARAMETER = 2
_HOPELESS_FOR_A_UNIT = 0.01
# Trials are made in batches of about so many memberships, which bounds their memory.
_NUMBERS_AT_ONCE = 2**17


class _Trial(IntEnum):
    """The local fits of each component. The numbers from ``SPLIT`` on are ways to split it.

    In a retreat it hands its neighbour all the rows on that side, which EM will not do across a
    gap.
    """

    MERGER = 0
    RETREAT = 1
    SPLIT = 2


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
    say little. A ``thrifty`` move, which is for a single fit, leaves out the hopeless ones.
    """

    model: Mixture
    block: Block
    n_starts: int
    slack: float
    at_random: bool = False
    thrifty: bool = False

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        neighbours, pairs = self._trials(fits, self.block.for_runs(replicates), rng)
        starts = [
            self._starts(fit, neighbours[:, r], take_runs(pairs, slice(r, None, len(fits))), rng)
            for r, fit in enumerate(fits)
        ]
        return np.stack(starts, axis=1).reshape(-1, *fits.shape[1:])

    def gainful(self, fit: Array, rng: np.random.Generator) -> Array:
        """One start (1, K, q) with all the moves that gain more than the slack, or none."""
        neighbours, pairs = self._trials(fit, self.block, rng)
        together, n_changes = self._together(fit[0], neighbours[:, 0], pairs)
        return together[None][:n_changes]

    @np.errstate(all="ignore")
    def _trials(self, fits: Array, block: Block, rng: np.random.Generator) -> tuple[Array, Pairs]:
        """Each component's neighbour (K, R), and the pairs of all trials."""
        trials = np.arange(_Trial.SPLIT + min(self.n_starts, _MOST_SPLITS))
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
        cuts = trials - _Trial.SPLIT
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
        """The best moves from one fit (K, q). The first makes all those that gain, at once."""
        changes = self._ranked(
            pairs.gains, neighbours, self.n_starts * (4 if self.at_random else 1)
        )
        if self.at_random:
            changes = [changes[i] for i in rng.permutation(len(changes))]
        if self.thrifty:
            hopeless = _HOPELESS_FOR_A_PARAMETER * self.model.layout.size
            least = (
                -(hopeless + _HOPELESS_FOR_A_UNIT * self.block.n_units) * self.block.weight.mean()
            )
            changes = [change for change in changes if change.expected_gain > least]
        starts = [self._changed(fit, neighbours, pairs, change) for change in changes]
        together, n_changes = self._together(fit, neighbours, pairs)
        if n_changes > 1:
            starts.insert(0, together)
        # Every replicate needs the same number, so too few are repeated.
        n_starts = min(len(starts), self.n_starts) if self.thrifty else self.n_starts
        return np.resize(starts, (n_starts, *fit.shape))

    def _together(self, fit: Array, neighbours: Array, pairs: Pairs) -> tuple[Array, int]:
        """The fit after all moves that gain and share no component, and their number."""
        involved = list[set[int]]()
        changes = self._ranked(pairs.gains, neighbours, len(fit) ** 2)
        for change in sorted(changes, key=lambda change: -change.expected_gain):
            needed = {change.host, change.freed, neighbours[change.freed]}
            if change.expected_gain > self.slack and all(map(needed.isdisjoint, involved)):
                fit = self._changed(fit, neighbours, pairs, change)
                involved.append(needed)
        return fit, len(involved)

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
            if trial == _Trial.RETREAT:
                host = heir
            # A host that has just taken over the freed component's rows must go on covering them.
            if trial == _Trial.RETREAT or host != heir:
                own[host] = halves[1]
            mixing[freed] = mixing[host]
            own[freed] = halves[half]
            sizes[freed] += log_shares[half]
            if host != freed:
                sizes[host] += log_shares[1]
        return restore_fixed(self.model, changed)

    def _ranked(self, gains: Array, neighbours: Array, most: int) -> list[_Change]:
        """The retreats that gain, and then the ``most`` promising splits, each with a merger.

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
        return retreats + [
            _Change(expected[turn, host, freed], trials[turn, host], host, freed, half)
            for turn, host, freed in places
            for half in range(1 + (host == freed))
        ]
