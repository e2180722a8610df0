"""The search for the highest maximum: many starts, on a subsample first when the rows are many."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from .._models import partitions
from .._models.block import Block
from .._models.mixture import Mixture
from .._typing import Array
from .climb import Stopping, climb, climb_by_em
from .exchange import Exchange
from .maxima import distinct_maxima
from .passes import sum_pass
from .rows import Rows
from .runs import Runs, Status
from .starts import aimed_starts, fresh_starts, relocated_starts
from .tasks import batches, dispatch, run_cost, worth_workers

_MANY_STARTS = 8
_GROWTH_OF_SAMPLES = 8
_CANDIDATES_KEPT = 3
# When a run takes longer than this, starts get a short trial and only the best go on.
_NANOSECONDS_TO_ABANDON = 2e8
_PASSES_ON_TRIAL = 15


def sample_size(model: Mixture) -> int:
    """The most units on which starts are tried."""
    return max(5000, min(10 * model.layout.size, 20_000), 50 * model.n_components)


@dataclass(frozen=True)
class Search:
    """Runs from many starts. Run b is on replicate b mod ``n_replicates`` of the rows.

    Half of the starts are fresh. The others come in rounds, each moving one component of the best
    fit so far. Several replicates are allowed only for rows that need no subsample.
    """

    model: Mixture
    stop: Stopping
    seed: tuple[int, ...]
    n_replicates: int = 1
    n_jobs: int | None = 1
    verbose: bool = False

    @property
    def slack(self) -> float:
        """Log-likelihoods closer than this are one maximum's."""
        return 100 * self.stop.tol

    def run(self, rows: Rows, given: Array, n_starts: int, near: bool = False) -> Runs:
        """Runs from the ``given`` starts (G, K, q), which come first, and ``n_starts`` others."""
        if self.model.n_components == 1:
            n_starts = min(n_starts, len(partitions.LADDER))
        found = []
        if len(given):
            starts = np.repeat(given, self.n_replicates, axis=0)
            found.append(self._climb(rows, starts, near))
        if n_starts and rows.in_memory and rows.n_units <= sample_size(self.model):
            runs = self._explore(rows.parts[0], found, *self._divide(n_starts))
            runs = self._aim(rows.parts[0], runs) if n_starts >= _MANY_STARTS else runs
            lone = len(given) + n_starts == 1
            return runs if lone else self._exchange(rows, rows.parts[0], runs, n_starts)
        if n_starts:
            found.append(self._explore_samples(rows, *self._divide(n_starts)))
        return Runs.join(found)

    def _divide(self, n_starts: int) -> tuple[int, int]:
        n_moves = n_starts // 2 if n_starts >= _MANY_STARTS and self.model.n_components > 1 else 0
        return n_starts - n_moves, n_moves

    def _climb(self, rows: Rows, starts: Array, near: bool = False) -> Runs:
        owners = np.arange(len(starts)) % self.n_replicates
        return climb(self.model, rows, starts, owners, self.stop, near)

    def _explore(self, block: Block, found: list[Runs], n_fresh: int, n_moves: int) -> Runs:
        runs = Runs.join([*found, self._round(block, None, range(n_fresh))] if n_fresh else found)
        n_rounds = min(1 + self.model.n_components // 4, n_moves)
        for r in range(n_rounds):
            numbers = range(n_moves * r // n_rounds, n_moves * (r + 1) // n_rounds)
            best = runs.take(runs.best(self.n_replicates, self.slack))
            # A collapsed fit is no base to build on.
            base = best.params if best.proper.any() else None
            runs = Runs.join([runs, self._round(block, base, numbers)])
        return runs

    def _aim(self, block: Block, runs: Runs) -> Runs:
        """The runs, with the lowest replaced as long as a move to a missed crowd beats the best."""
        rng = np.random.default_rng([*self.seed, block.n_units])
        for _ in range(self.model.n_components - 1 if self.n_replicates == 1 else 0):
            best = runs.take(runs.best(1, self.slack))
            if not best.proper:
                break
            starts = aimed_starts(self.model, block, best.params, rng)
            if not len(starts):
                break
            found = self._climb_all(block, starts.__getitem__, len(starts), "Missed clusters")
            found = found.take(found.best(1, self.slack))
            if not found.proper or found.merit <= best.merit + self.slack:
                break
            runs.put(runs.lowest(1)[:1], found)
        return runs

    def _exchange(self, rows: Rows, probe: Block, runs: Runs, n_starts: int = 0) -> Runs:
        """The runs after an `Exchange`, which is thorough if it follows many starts."""
        if self.model.n_components == 1 or not len(parts := self.model.parts(probe)):
            return runs
        exchange = Exchange(
            self.model, rows, parts, self.stop, self.slack, n_starts >= _MANY_STARTS
        )
        return exchange.improve(runs, self.n_replicates)

    def _round(self, block: Block, base: Array | None, numbers: range) -> Runs:
        """One run for each number and replicate: from fresh starts, or by moves from ``base``."""

        def starts(batch: range) -> Array:
            seed = [*self.seed, block.n_units, base is None, numbers.stop, numbers[batch.start]]
            rng, owners = np.random.default_rng(seed), np.tile(range(self.n_replicates), len(batch))
            if base is not None:
                return relocated_starts(self.model, block.replicates(owners), base[owners], rng)
            kinds = np.repeat(np.array(numbers)[batch], self.n_replicates)
            return fresh_starts(self.model, block, kinds, owners, rng)

        label = "Fresh starts" if base is None else "Moved components"
        return self._climb_all(block, starts, len(numbers), label)

    def _climb_all(
        self, block: Block, starts: Callable[[range], Array], n_starts: int, label: str
    ) -> Runs:
        """Runs from the ``starts`` of each batch. Of costly ones, only the best are finished."""
        cost, rows = run_cost(self.model, block.n_units), Rows.of_block(block)
        n_jobs = worth_workers(self.n_jobs, 2 * cost * n_starts)
        work = batches(n_starts, cost) if self.n_replicates == 1 else [range(n_starts)]
        progress = label if self.verbose else None
        if cost <= _NANOSECONDS_TO_ABANDON or n_starts <= _CANDIDATES_KEPT:
            return Runs.join(
                dispatch(lambda b: self._climb(rows, starts(b)), work, n_jobs, progress)
            )

        def on_trial(batch: range) -> Runs:
            brief = Stopping(self.stop.tol, min(_PASSES_ON_TRIAL, self.stop.max_iter))
            owners = np.tile(range(self.n_replicates), len(batch))
            return climb_by_em(self.model, rows, starts(batch), owners, brief)

        runs = Runs.join(dispatch(on_trial, work, n_jobs, progress))
        kept = runs.take(np.lexsort([-runs.merit, ~runs.proper])[:_CANDIDATES_KEPT])
        work = batches(len(kept.params), cost)
        return Runs.join(dispatch(lambda b: self._climb(rows, kept.params[b]), work, n_jobs, None))

    def _explore_samples(self, rows: Rows, n_fresh: int, n_moves: int) -> Runs:
        """Explore a subsample, then carry its best maxima through larger ones to all the rows.

        A quarter of the moves wait for the second sample, where rarer populations show.
        """
        size, n_late = sample_size(self.model), n_moves // 4
        block = rows.sample(size, self.seed)
        runs = self._explore(block, [], n_fresh, n_moves - n_late)
        runs = self._exchange(Rows.of_block(block), block, runs, n_fresh + n_moves)
        larger = rows.sample(size * _GROWTH_OF_SAMPLES, self.seed)
        runs = self._promote(runs, block, Rows.of_block(larger), larger.n_units / block.n_units)
        if n_late:
            runs = self._aim(larger, self._explore(larger, [runs], 0, n_late))
        if not (rows.in_memory and larger.n_units == rows.n_units):
            runs = self._promote(runs, block, rows, rows.n_units / larger.n_units)
        return self._exchange(rows, block, runs)

    def _promote(self, runs: Runs, probe: Block, rows: Rows, growth: float) -> Runs:
        """Refit on more rows those maxima that could win there; each repeats as often as found."""
        leaders, members = distinct_maxima(self.model, probe, runs, self.slack)
        leaders = leaders[runs.proper[leaders] == runs.proper[leaders[0]]]
        # Chance and overfitting move a log-likelihood by about the number of parameters.
        margin = (10 + self.model.layout.size) * rows.total_weight / rows.n_units
        close = runs.log_likelihood[leaders] >= runs.log_likelihood[leaders[0]] - margin
        candidates = np.flatnonzero(close)[: 2 * _CANDIDATES_KEPT]
        if len(candidates) > 1:
            height = sum_pass(self.model, rows, runs.params[leaders[candidates]])["log_likelihood"]
            order = np.argsort(-height, stable=True)[:_CANDIDATES_KEPT]
            candidates = candidates[order[height[order] >= height.max() - margin * growth / 2]]
        refitted = self._climb(rows, runs.params[leaders[candidates]], near=True)
        times_found = np.bincount(members)[candidates]
        return refitted.take(np.repeat(np.arange(len(candidates)), times_found))

    def past_collapse(self, rows: Rows, runs: Runs) -> Runs:
        """When every run has collapsed, fit what is left to fit around the collapse."""
        starts = runs.params[runs.status == Status.COLLAPSED]
        starts = starts[: 1 if rows.n_units > sample_size(self.model) else 8]
        owners = np.zeros(len(starts), dtype=np.intp)
        stop = Stopping(self.stop.tol, min(self.stop.max_iter, 200))
        return climb_by_em(self.model, rows, starts, owners, stop, cautious=False)
