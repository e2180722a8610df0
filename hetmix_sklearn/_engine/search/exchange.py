"""From one maximum to a higher one, by components that trade places, wholly or in part."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ..core.block import Block, add_records
from ..core.mixture import Mixture
from ..core.protocol import Level
from ..execution.rows import Rows
from ..execution.work import blocks
from ..optimize.climb import Stopping, climb_by_em
from ..optimize.runs import Objective
from ..optimize.stochastic import restore_fixed
from .effort import CANDIDATES_KEPT
from .split_merge import LOCAL_STEPS

# The pairs grow as K², so only a random choice of so many is tried in a round.
_MOST_TRIALS = 100
_TRIAL = Stopping(tol=1e-3, max_iter=2)


@dataclass(frozen=True)
class Swap:
    """Two components that are constrained differently trade their free parameters.

    Up to `_MOST_TRIALS` such swaps get a short trial, and the ``n_starts`` highest are proposed.
    """

    model: Mixture
    rows: Rows
    n_starts: int

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        patterns = self.model.patterns
        pairs = rng.permutation(np.argwhere(patterns[:, None] < patterns))[:_MOST_TRIALS]
        orders = np.tile(np.arange(len(patterns)), (len(pairs), 1))
        np.put_along_axis(orders, pairs, pairs[:, ::-1], axis=1)
        starts = fits[:, orders].swapaxes(0, 1).reshape(-1, *fits.shape[1:])
        objective = Objective(self.model, self.rows, np.resize(replicates, len(starts)))
        trials = climb_by_em(objective, restore_fixed(self.model, starts), _TRIAL)
        return np.concatenate(trials.highest(self.n_starts, len(fits)))


# The moves in a level grow as K², so more components than this get none.
MOST_COMPONENTS = 20
# A share of the components' mean information, which holds back one that has no rows in a level.
_DAMPING = 1e-2


class _LevelSums(NamedTuple):
    """The log-likelihood of the units that a level touches, and `Level.derivatives`."""

    log_likelihood: Array
    gradient: Array
    information: Array


@dataclass(frozen=True)
class Exchange:
    """Moves in each of the ``levels``.

    Two components trade places. If ``thorough``, one also jumps to just beyond another, to split
    its rows with it, or, if there are few, trades places with a pair. A move is tried on the rows
    and coefficients of its level alone, so all the levels together cost about as much as one.
    """

    model: Mixture
    rows: Rows
    levels: Sequence[Level]
    slack: float
    thorough: bool

    @cached_property
    def _moves(self) -> Array:
        """T - I for each move, where T (K, K) gives the new components in terms of the old.

        The first changes nothing.
        """
        unit = np.eye(self.model.n_components)
        moves = [0 * unit, *(-np.outer(a - b, a - b) for a, b in combinations(unit, 2))]
        if self.thorough:
            moves += [1.3 * np.outer(a, b - a) for a, b in permutations(unit, 2)]
        if self.thorough and len(unit) <= 5:
            for k, a in enumerate(unit):
                pairs = combinations(np.delete(unit, k, axis=0), 2)
                moves += [np.outer(b + c - a, a - (b + c) / 2) for b, c in pairs]
        return np.array(moves)

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        """One start with the best move of every level that gains; failing that, the nearest."""
        shifts, gains = self._try(fits, replicates)
        gaining = gains.max(axis=1) > self.slack
        if not (gaining.any() or self.thorough):
            return fits[:0]
        starts = []
        for r, (fit, gain) in enumerate(zip(fits, gains.transpose(2, 0, 1), strict=True)):
            choices = [self._separate(gain), [np.unravel_index(gain.argmax(), gain.shape)]]
            if self.thorough and not gaining.any(axis=0).all():
                # A trial understates a gain, and a swap that loses little is a rival maximum.
                is_swap = (self._moves == self._moves.mT).all(axis=(1, 2))
                losses = np.where(is_swap & (np.abs(gain) > self.slack), -gain, np.inf)
                least = np.argsort(losses, axis=None, stable=True)[:CANDIDATES_KEPT]
                choices += [[np.unravel_index(place, gain.shape)] for place in least]
            starts.append([self._moved(fit, shifts, r, choice) for choice in choices])
        return np.swapaxes(starts, 0, 1).reshape(-1, *fits.shape[1:])

    def _separate(self, gains: Array) -> list[tuple[int, int]]:
        """The best (level, move) of each level that gains and shares no row with a better one."""
        chosen = []
        taken = np.zeros_like(self.levels[0].rows)
        for level in np.argsort(-gains.max(axis=1), stable=True):
            if gains[level].max() > self.slack and not (taken & self.levels[level].rows).any():
                chosen.append((level, gains[level].argmax()))
                taken |= self.levels[level].rows
        return chosen

    def _moved(
        self, fit: Array, shifts: list[Array], r: int, choice: Sequence[Sequence[int]]
    ) -> Array:
        """The fit (K, q) of replicate r after the chosen (level, move) pairs."""
        moved = fit.copy()
        for level, move in choice:
            self.model.split(moved).components[:] += (
                shifts[level][move, r] @ self.levels[level].basis.T
            )
        return moved

    def _try(self, fits: Array, replicates: Array) -> tuple[list[Array], Array]:
        """For each level, every move's shift (M, R, K, s) of its coefficients; gains (L, M, R)."""
        own = self.model.split(fits).components
        trials = [self._moves[:, None] @ own @ level.dual for level in self.levels]
        shifts = [trial.copy() for trial in trials]
        heights = np.full((len(self.levels), len(self._moves), len(fits)), -np.inf)
        for _ in range(LOCAL_STEPS if self.thorough else 2):
            chunks = self.rows.map(partial(self._sums, fits, replicates, trials))
            for level, sums in enumerate(map(add_records, zip(*chunks, strict=True))):
                higher = sums.log_likelihood > heights[level]
                shifts[level][higher] = trials[level][higher]
                heights[level][higher] = sums.log_likelihood[higher]
                information = sums.information[higher]
                information += _DAMPING * information.mean(axis=1, keepdims=True)
                information += np.finfo(float).eps * np.eye(information.shape[-1])
                inverse = np.linalg.pinv(information, hermitian=True)
                trials[level][higher] += (inverse @ sums.gradient[higher, ..., None])[..., 0]
        gains = heights - heights[:, :1]
        gains[:, 0] = -np.inf
        return shifts, gains

    def _sums(
        self, fits: Array, replicates: Array, trials: list[Array], chunk: Block
    ) -> list[_LevelSums]:
        """For each level, the sums (M, R, ...) of its trials over the units that it touches."""
        found = []
        for level, trial in zip(self.levels, trials, strict=True):
            params = np.tile(fits, (len(trial), 1, 1))
            self.model.split(params).components[:] += (
                trial.reshape(*params.shape[:2], -1) @ level.basis.T
            )
            block = chunk.units(level.units(chunk)).for_runs(np.tile(replicates, len(trial)))
            short_blocks = blocks(self.model, block, information=False, n_runs=len(params) // 8)
            with np.errstate(all="ignore"):
                sums = add_records(self._block_sums(level, params, short) for short in short_blocks)
            found.append(_LevelSums(*(v.reshape(*trial.shape[:2], *v.shape[1:]) for v in sums)))
        return found

    def _block_sums(self, level: Level, params: Array, block: Block) -> _LevelSums:
        step = self.model.e_step(params, block)
        gradient, information = level.derivatives(step.terms, step.memberships * block.weight)
        height = np.vecdot(step.log_likelihood, block.weight)
        return _LevelSums(height, gradient, information)
