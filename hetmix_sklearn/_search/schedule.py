"""The search for the highest maximum: fresh starts, then moves from the best fit so far.

When the rows are many, that is done on a subsample, whose best maxima are carried to all of them.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple, Protocol

import numpy as np

from .._core import partitions
from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import join_runs
from .._execution.costs import run_cost
from .._execution.passes import blocks
from .._execution.rows import Rows
from .._execution.tasks import batches, dispatch, worth_workers
from .._optimize.climb import Stopping, climb, climb_by_em
from .._optimize.objective import Objective
from .._optimize.runs import Runs, Status
from .._typing import Array
from .exchange import MOST_COMPONENTS, Exchange
from .maxima import distinct_maxima
from .split_merge import SplitMerge
from .starts import fresh_starts
from .swap import Swap

_MANY_STARTS = 8
_GROWTH_OF_SAMPLES = 8
_WORST_ROWS_TAKEN = 1000
_CANDIDATES_KEPT = 3
_MOST_ROUNDS = 20
_ROUGH_TOL = 0.01
# With fewer components one round makes every move, and with more a random one has no chance.
_COMPONENTS_FOR_LUCK = range(5, 11)


class _Race(NamedTuple):
    """Above this cost of a run, starts get a trial of so many steps, and only the best go on."""

    nanoseconds: float
    n_steps: int


_RACE = _Race(2e8, 15)
# Among so few components most moves repeat each other, and show sooner what they are worth.
_FEW_COMPONENTS, _RACE_OF_FEW_MOVES = 3, _Race(5e6, 8)


def sample_size(model: Mixture) -> int:
    """The most units on which starts are tried."""
    return max(5000, min(10 * model.layout.size, 20_000), 50 * model.n_components)


class Move(Protocol):
    """A way from one maximum to the neighbourhood of another."""

    label: ClassVar[str]

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        """Starts (m R, K, q) from fits (R, K, q) of the ``replicates``, which take turns."""


@dataclass(frozen=True)
class Search:
    """Runs from many starts. Run b is on replicate b mod ``n_replicates`` of the rows.

    Half of the starts are fresh, and half are splits and mergers in the best of those fits. Moves
    go on for as long as they gain, and then displace the lowest runs. Several replicates are
    allowed only for rows that need no subsample.
    """

    model: Mixture
    stop: Stopping
    seed: tuple[int, ...]
    n_replicates: int = 1
    n_jobs: int | None = 1
    verbose: bool = False

    @property
    def slack(self) -> float:
        return self.stop.slack

    def run(self, rows: Rows, given: Array, n_starts: int, near: bool = False) -> Runs:
        """Runs from the ``given`` starts (G, K, q), which come first, and ``n_starts`` others."""
        if not np.isnan(self.model.components.fixed).any():
            # With only the weights free, the likelihood is concave and has one maximum.
            n_starts = 0 if len(given) else 1
        elif self.model.is_single:
            n_starts = min(n_starts, len(partitions.LADDER))
        found, rough = [], self.model.rough
        if len(given):
            starts = np.repeat(given, self.n_replicates, axis=0)
            replicates = np.arange(len(starts)) % self.n_replicates
            objective = Objective(self.model, rows, replicates)
            if rough is not None and not near:
                starts, near = self._by_way_of(rough, objective, starts), True
            found.append(climb(objective, starts, self.stop, near))
        if not n_starts:
            return found[0]
        if rough is not None:
            runs = replace(self, model=rough).run(rows, given[:0], n_starts)
            return join_runs([*found, self._refine(runs, rows)])
        if rows.in_memory and rows.n_units <= sample_size(self.model):
            return self._explore(rows.chunks[0], found, n_starts, len(given) + n_starts)
        return join_runs([*found, self._explore_samples(rows, n_starts)])

    def _by_way_of(self, rough: Mixture, objective: Objective, starts: Array) -> Array:
        """Where each start climbs to in the rough model, if that is a gain; else the start."""
        ahead = climb(replace(objective, model=rough), starts, self.stop._replace(tol=_ROUGH_TOL))
        gained = ahead.proper & (objective.at(ahead.params).height > objective.at(starts).height)
        return np.where(gained[:, None, None], ahead.params, starts)

    def _refine(self, runs: Runs, rows: Rows) -> Runs:
        """From the maxima of the rough model to those of the model itself."""
        if (n := self.n_replicates) == 1:
            return self._promote(runs, rows.sample(1000, self.seed), rows, 1)
        starts = np.concatenate(runs.highest(2, n))
        objective = Objective(self.model, rows, np.arange(len(starts)) % n)
        return climb(objective, starts, self.stop, near=True)

    def _n_moves(self, n_starts: int) -> int:
        return n_starts // 2 if n_starts >= _MANY_STARTS and self.model.n_components > 1 else 0

    def _explore(self, block: Block, found: list[Runs], n_starts: int, n_kept: int) -> Runs:
        rows, n_moves = Rows.of_block(block), self._n_moves(n_starts)
        runs = join_runs([*found, self._fresh(block, n_starts - n_moves)])
        if n_moves and not runs.proper.any():
            # A collapsed fit is no base to build on.
            runs = join_runs([runs, replace(self, seed=(*self.seed, 1))._fresh(block, n_moves)])
        return self._improve(rows, runs, self._moves(rows, block, n_moves, n_moves > 0), n_kept)

    def _fresh(self, block: Block, n_starts: int) -> Runs:
        starts, replicates = partial(self._fresh_starts, block), np.arange(self.n_replicates)
        return self._climb_all(
            Rows.of_block(block), starts, n_starts, replicates, _RACE, "Fresh starts"
        )

    def _fresh_starts(self, block: Block, batch: range) -> Array:
        rng = np.random.default_rng([*self.seed, block.n_units, batch.start])
        replicates = np.tile(range(self.n_replicates), len(batch))
        return fresh_starts(self.model, block, np.repeat(batch, self.n_replicates), replicates, rng)

    def _moves(self, rows: Rows, block: Block, n_splits: int, thorough: bool) -> list[Move]:
        """The moves for the rows, of which the block is all or a sample."""
        moves: list[Move] = (
            [SplitMerge(self.model, block, n_splits, self.slack)] if n_splits else []
        )
        if n_splits and self.model.n_components in _COMPONENTS_FOR_LUCK:
            moves.append(SplitMerge(self.model, block, n_splits, self.slack, at_random=True))
        if n_splits and self.model.patterns.any():
            moves.insert(0, Swap(self.model, rows, max(n_splits // 2, 1)))
        if 1 < self.model.n_components <= MOST_COMPONENTS and (
            levels := self.model.components.starts.levels(block)
        ):
            moves.insert(0, Exchange(self.model, rows, levels, self.slack, thorough))
        return moves

    def _improve(self, rows: Rows, runs: Runs, moves: list[Move], n_kept: int) -> Runs:
        """Make each move from each replicate's best fit, until none of them gains."""
        n, rng = self.n_replicates, np.random.default_rng([*self.seed, rows.n_units])
        race = _RACE_OF_FEW_MOVES if self.model.n_components <= _FEW_COMPONENTS else _RACE
        untried = np.full((len(moves), n), n_kept > 1)
        for _ in range(_MOST_ROUNDS * len(moves)):
            best = runs.take(runs.best(n, self.slack))
            if not (untried := untried & best.proper).any():
                break
            turn = untried.any(axis=1).argmax()
            move, replicates = moves[turn], np.flatnonzero(untried[turn])
            untried[turn] = False
            if not len(starts := move.propose(best.params[replicates], replicates, rng)):
                continue
            starts = starts.reshape(-1, len(replicates), *starts.shape[1:])
            chosen = partial(_chosen, starts)
            found = self._climb_all(rows, chosen, len(starts), replicates, race, move.label)
            runs = join_runs([runs, found.spread_over(replicates, n)]).at_most(
                n_kept, n, self.slack
            )
            untried |= runs.merit[runs.best(n, self.slack)] > best.merit + self.slack
        return runs

    def _climb_all(
        self,
        rows: Rows,
        starts: Callable[[range], Array],
        n_starts: int,
        replicates: Array,
        race: _Race,
        label: str,
    ) -> Runs:
        """Runs from the ``starts`` of each batch. Of costly ones, only the best are finished."""
        cost = run_cost(self.model, rows.n_units)
        n_jobs = worth_workers(self.n_jobs, 2 * cost * n_starts) if rows.in_memory else 1
        work = batches(n_starts, cost) if self.n_replicates == 1 else [range(n_starts)]
        # A trial does not pay for dropping only one or two.
        racing = cost > race.nanoseconds and n_starts > _CANDIDATES_KEPT + 2
        task = partial(
            self._climb_batch, rows, starts, replicates, race.n_steps if racing else None
        )
        runs = join_runs(dispatch(task, work, n_jobs, label if self.verbose else None))
        if not racing:
            return runs
        kept = runs.highest(_CANDIDATES_KEPT, len(replicates))
        task = partial(self._climb_batch, rows, partial(_chosen, kept), replicates, None)
        return join_runs(dispatch(task, batches(len(kept), cost), n_jobs, None))

    def _climb_batch(
        self,
        rows: Rows,
        starts: Callable[[range], Array],
        replicates: Array,
        n_steps: int | None,
        batch: range,
    ) -> Runs:
        objective = Objective(self.model, rows, np.tile(replicates, len(batch)))
        if n_steps is None:
            return climb(objective, starts(batch), self.stop._replace(competing=True))
        stop = Stopping(self.stop.tol, min(n_steps, self.stop.max_iter))
        return climb_by_em(objective, starts(batch), stop)

    def _explore_samples(self, rows: Rows, n_starts: int) -> Runs:
        """Explore a subsample, then carry its best maxima through a larger one to all the rows.

        A quarter of the moves wait for the second sample, where rarer populations show. It holds
        the rows that the first fit explains worst, however few of them a random one would.
        """
        size, n_late = sample_size(self.model), self._n_moves(n_starts) // 4
        block = rows.sample(size, self.seed)
        runs = self._explore(block, [], n_starts, n_starts)
        needed = None
        if n_late and rows.n_units > size * _GROWTH_OF_SAMPLES:
            needed = _worst_units(self.model, rows, runs.params[runs.best(1, self.slack)])
        larger = rows.sample(size * _GROWTH_OF_SAMPLES, self.seed, needed)
        stage = Rows.of_block(larger)
        runs = self._promote(runs, block, stage, larger.n_units / block.n_units)
        runs = self._improve(stage, runs, self._moves(stage, larger, n_late, False), n_starts)
        if rows.in_memory and larger.n_units == rows.n_units:
            return runs
        runs = self._promote(runs, block, rows, rows.n_units / larger.n_units)
        return self._improve(rows, runs, self._moves(rows, block, 0, False), n_starts)

    def _promote(self, runs: Runs, probe: Block, rows: Rows, growth: float) -> Runs:
        """Refit on more rows those maxima that could win there; each repeats as often as found."""
        leaders, members = distinct_maxima(self.model, probe, runs, self.slack)
        leaders = leaders[runs.proper[leaders] == runs.proper[leaders[0]]]
        # Chance and overfitting move a log-likelihood by about the number of parameters.
        margin = (10 + self.model.layout.size) * rows.total_weight / rows.n_units
        close = runs.log_likelihood[leaders] >= runs.log_likelihood[leaders[0]] - margin
        candidates = np.flatnonzero(close)[: 2 * _CANDIDATES_KEPT]
        objective = Objective(self.model, rows)
        if len(candidates) > 1:
            height = objective.at(runs.params[leaders[candidates]]).height
            order = np.argsort(-height, stable=True)[:_CANDIDATES_KEPT]
            candidates = candidates[order[height[order] >= height.max() - margin * growth / 2]]
        refitted = climb(objective, runs.params[leaders[candidates]], self.stop, near=True)
        times_found = np.bincount(members)[candidates]
        return refitted.take(np.repeat(np.arange(len(candidates)), times_found))

    def past_collapse(self, rows: Rows, runs: Runs) -> Runs:
        """When every run has collapsed, fit what is left to fit around the collapse."""
        starts = runs.params[runs.status == Status.COLLAPSED]
        starts = starts[: 1 if rows.n_units > sample_size(self.model) else 8]
        stop = Stopping(self.stop.tol, min(self.stop.max_iter, 200))
        return climb_by_em(Objective(self.model, rows), starts, stop, cautious=False)


def _chosen(starts: Array, batch: range) -> Array:
    """Some of the starts (m, R, K, q), as one batch."""
    return np.concatenate(starts[batch])


def _worst_units(model: Mixture, rows: Rows, fit: Array) -> dict[int, Array]:
    """The units that a fit (1, K, q) explains worst, by the first unit of their chunk."""

    def candidates(chunk: Block) -> tuple[Array, Array]:
        points = model.components.starts.points(chunk, 1, np.random.default_rng(0))
        with np.errstate(all="ignore"):
            densities = [model.e_step(fit, b).log_likelihood for b in blocks(model, chunk, False)]
        misfits = partitions.misfits(points, np.hstack(densities))[0]
        misfits = np.where(chunk.weight[0] > 0, misfits, -np.inf)
        n_kept = min(_WORST_ROWS_TAKEN, chunk.n_units)
        units = np.argpartition(-misfits, n_kept - 1)[:n_kept]
        return units.copy(), misfits[units]

    found = rows.map(candidates)
    limit = np.sort(np.concatenate([misfits for _, misfits in found]))[-_WORST_ROWS_TAKEN]
    return {
        first: units[misfits > limit]
        for first, (units, misfits) in zip(rows.bounds, found, strict=False)
    }
