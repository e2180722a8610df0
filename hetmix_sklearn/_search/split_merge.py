"""From one maximum to a higher one: two components merge, and the one set free splits another.

Every split and merger is first fitted on its own. Their changes to the log-likelihood add up to
what a move can be expected to gain.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from .._core import partitions
from .._core.block import Block
from .._core.mixture import LOWEST_LOG_MEMBERSHIP, EStep, Mixture
from .._core.records import join_runs, take_runs
from .._execution.passes import row_pass
from .._execution.rows import Rows
from .._typing import Array
from .pairs import Pairs, fit_pairs

# The trials of each component, by number. It merges with its neighbour. It hands that one so many
# of the rows that it explains worst, or all on that one's side, which EM will not do across a gap.
# The two divide their rows anew. And it is split in several ways.
_MERGER = 0
_HANDOVERS = {1: 1, 2: 4}
_RETREAT = 3
_DIVISION = 4
_FIRST_SPLIT = 5
_MOST_SPLITS = 8
_MANY_COMPONENTS = 11
# A quick move is not made if it is expected to lose this much for each parameter and each unit:
# more than the other components could make up for.
_HOPELESS = 2, 0.01
_NUMBERS_AT_ONCE = 2**17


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

    Where components are nested, a move shifts them all, and its local fits say little. A
    ``quick`` move tries only mergers, retreats and splits, each on the rows of its own component,
    for a single fit.
    """

    model: Mixture
    block: Block
    n_starts: int
    slack: float
    at_random: bool = False
    quick: bool = False

    @property
    def _apart(self) -> bool:
        return self.quick or self.model.n_components >= _MANY_COMPONENTS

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

    def _trials(self, fits: Array, block: Block, rng: np.random.Generator) -> tuple[Array, Pairs]:
        """Each component's neighbour (K, R), and the pairs of all trials."""
        every = np.arange(_FIRST_SPLIT + min(self.n_starts, _MOST_SPLITS))
        skipped = np.isin(every, [*_HANDOVERS, _DIVISION]) & self.quick
        trials = every[~skipped]
        with np.errstate(all="ignore"):
            step = weighed(self.model, fits, block)
            neighbours = find_neighbours(step.memberships, block.weight)
            n_batches = min(
                -(-len(trials) * step.memberships.size // _NUMBERS_AT_ONCE), len(trials)
            )
            found = [
                self._try(fits, block, step, neighbours, batch, rng)
                for batch in np.array_split(trials, n_batches)
            ]
        places = np.searchsorted(trials, every)[:, None] * len(fits) + np.arange(len(fits))
        pairs = take_runs(join_runs(found), places.ravel())
        pairs.gains[np.repeat(skipped, len(fits))] = -np.inf
        return neighbours, pairs

    def _try(
        self,
        fits: Array,
        block: Block,
        step: EStep,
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
            of_neighbours = np.take_along_axis(values, neighbours[..., None], axis=0)[:, replicates]
            return values[:, replicates] + (trials < _FIRST_SPLIT)[:, None] * of_neighbours

        own = step.memberships[:, replicates]
        held = replaced(step.memberships)
        points = self.model.components.starts.points(block, len(replicates), rng)
        misfits = partitions.misfits(points, log_density)
        recipes = np.where(trials < _FIRST_SPLIT, partitions.HALF, trials - _FIRST_SPLIT - 1)
        first = partitions.cut(points, block.weight, held, misfits, recipes, rng).astype(float)
        first[:, trials == _MERGER] = 0.5
        for trial, n_units in _HANDOVERS.items():
            runs = trials == trial
            kept = own[:, runs] / held[:, runs]
            weight = np.broadcast_to(block.weight, misfits.shape)[runs]
            np.put_along_axis(
                kept, partitions.worst(own[:, runs], weight, misfits[runs], n_units), 0, -1
            )
            first[:, runs] = kept
        if (runs := trials == _RETREAT).any():
            kept = partitions.far_side(points, block.weight, own, held - own) * own / held
            first[:, runs] = kept[:, runs]
        log_odds = np.log(replaced(np.exp(step.log_weights[: len(neighbours)]))) - log_density
        before = self.model.split(fits[replicates]).components
        return fit_pairs(self.model, block, before, held, log_odds, first, self._apart)

    def _starts(
        self, fit: Array, neighbours: Array, pairs: Pairs, rng: np.random.Generator
    ) -> Array:
        """The best moves from one fit (K, q). The first makes all those that gain, at once."""
        changes = _ranked(pairs.gains, neighbours, self.n_starts, self.slack)
        if self.at_random:
            changes = _ranked(pairs.gains, neighbours, 4 * self.n_starts, self.slack)
            changes = [change for change in changes if change.trial >= _FIRST_SPLIT]
            changes = [changes[i] for i in rng.permutation(len(changes))]
        if self.quick:
            most = _HOPELESS[0] * self.model.layout.size + _HOPELESS[1] * self.block.n_units
            least = -most * self.block.weight.mean()
            changes = [change for change in changes if change.expected_gain > least]
        starts = [self._changed(fit, neighbours, pairs, change) for change in changes]
        together, n_changes = self._together(fit, neighbours, pairs)
        starts = [together] * (n_changes > 1) + starts
        return np.resize(
            starts, (min(len(starts), self.n_starts) if self.quick else self.n_starts, *fit.shape)
        )

    def _together(self, fit: Array, neighbours: Array, pairs: Pairs) -> tuple[Array, int]:
        """The fit after all moves that gain and share no component, and their number."""
        involved = list[set[int]]()
        changes = _ranked(pairs.gains, neighbours, len(fit) ** 2, self.slack)
        for change in sorted(changes, key=lambda change: -change.expected_gain):
            needed = {change.host, change.freed, neighbours[change.freed]}
            if change.expected_gain > self.slack and all(map(needed.isdisjoint, involved)):
                fit = self._changed(fit, neighbours, pairs, change)
                involved.append(needed)
        return fit, len(involved)

    def _changed(self, fit: Array, neighbours: Array, pairs: Pairs, change: _Change) -> Array:
        _, trial, host, freed, half = change
        changed = fit.copy()
        mixing, own = self.model.split(changed)
        sizes = self.model.log_sizes(changed)
        heir = neighbours[freed]
        sizes[heir] = np.logaddexp(sizes[heir], sizes[freed])
        if np.isfinite(pairs.gains[_MERGER, freed]):
            own[heir] = pairs.params[_MERGER, freed, 0]
        if np.isfinite(pairs.gains[trial, host]):
            shares = pairs.shares[trial, host]
            halves = pairs.params[trial, host]
            host = heir if trial < _FIRST_SPLIT else host
            mixing[freed] = mixing[host]
            own[freed] = halves[half]
            sizes[freed] += np.log(shares[half])
            if host != freed:
                sizes[host] += np.log(shares[1])
            # A host that has just taken over the freed component's rows must go on covering them.
            if host not in (heir, freed) or trial < _FIRST_SPLIT:
                own[host] = halves[1]
        fixed = self.model.components.fixed
        np.copyto(own, fixed, where=~np.isnan(fixed))
        return changed


def weighed(model: Mixture, fits: Array, block: Block) -> EStep:
    """The E-step. For one fit of many components it is taken block by block, to save memory."""
    if len(fits) > 1 or model.n_components < _MANY_COMPONENTS:
        return model.e_step(fits, block)

    def weigh(part: Block) -> tuple[Array, Array]:
        log_likelihood, memberships = model.backend.weigh(model, fits[0], part)
        return log_likelihood, np.maximum(memberships.T, np.exp(LOWEST_LOG_MEMBERSHIP))

    log_likelihood, by_row = row_pass(model, Rows.of_block(block), weigh, by_backend=True)
    memberships = np.ascontiguousarray(by_row.T)[:, None]
    log_weights = model.mixing.log_weights(model.split(fits).mixing, block)
    own = memberships[: model.n_components]
    return EStep(log_likelihood[None], own, memberships, log_weights, cast(Any, None))


def find_neighbours(memberships: Array, weight: Array) -> Array:
    """For each component (K, R), the other one that overlaps it most."""
    roots = np.sqrt(memberships * weight).swapaxes(0, 1)
    overlap = roots @ roots.mT
    overlap /= np.sqrt(np.diagonal(overlap, axis1=1, axis2=2))[:, None]
    return np.where(np.eye(len(memberships)), -1, overlap).argmax(axis=2).T


def _ranked(gains: Array, neighbours: Array, most: int, slack: float) -> list[_Change]:
    """Handovers that gain, divisions of the pairs that differ least, and splits with a merger.

    Splits of one component often end alike, so its second best waits until every other choice of
    host and merger has had its turn.
    """
    k = np.arange(len(neighbours))
    trials = _FIRST_SPLIT + np.argsort(-gains[_FIRST_SPLIT:], axis=0, stable=True)
    expected = gains[trials, k][:, :, None] + gains[_MERGER]
    # Two that are each other's neighbours make one merger, not two.
    is_second = (neighbours[neighbours] == k) & (neighbours < k)
    repeated = is_second & (k[:, None] != neighbours) & (k[:, None] != k)
    allowed = np.broadcast_to(~repeated, expected.shape)
    places = np.argwhere(allowed)
    places = places[np.lexsort([-expected[allowed], places[:, 0]])[:most]]
    best = gains[:_FIRST_SPLIT].argmax(axis=0)
    handovers = [
        _Change(gains[t, j], t, j, j)
        for j, t in enumerate(best)
        if t in (*_HANDOVERS, _RETREAT) and gains[t, j] > slack
    ]
    pairs = [j for j in np.argsort(-gains[_MERGER], stable=True) if not is_second[j]]
    divided = gains[_DIVISION].max() > -np.inf
    divisions = [_Change(gains[_DIVISION, j], _DIVISION, j, j) for j in pairs if divided]
    return (
        handovers
        + divisions[: most // 4]
        + [
            _Change(expected[turn, host, freed], trials[turn, host], host, freed, half)
            for turn, host, freed in places
            for half in range(1 + (host == freed))
        ]
    )
