"""The search for the highest maximum: fresh starts, then moves from the best fit so far.

When the rows are many, that is done on a subsample, whose best maxima are carried to all of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

import numpy as np

from ..._typing import Array
from ..core import partitions
from ..core.block import Block, join_runs
from ..core.mixture import Mixture
from ..core.protocol import Level
from ..execution import progress
from ..execution.rows import Rows
from ..execution.work import batches, dispatch, newton_cost, pass_cost, run_cost, worth_workers
from ..optimize.climb import NANOSECONDS_OF_OVERHEAD, Stopping, climb, climb_by_newton, em_passes
from ..optimize.runs import Objective, Runs, Status
from ..optimize.weights import is_concave, is_grid
from .birth import Birth, least_price, needs_all
from .effort import (
    CANDIDATES_KEPT,
    FEW_COMPONENTS,
    GROWTH_OF_SAMPLES,
    MANY_STARTS,
    MOST_ROUNDS,
    ROUGH_TOL,
    chance_gain,
    first_size,
    gain_of_noise,
    is_large,
    n_finalists,
    sample_size,
    trial_steps,
    within_reach,
)
from .exchange import MOST_COMPONENTS, Exchange, Swap
from .grid import search_grid
from .split_merge import SplitMerge
from .survey import survey, worst_units


def fresh_starts(
    model: Mixture, block: Block, numbers: Array, replicates: Array, rng: np.random.Generator
) -> Array:
    """Starts (B, K, q) on the ``replicates`` of the block. Their ``numbers`` choose the recipes."""
    return model.assemble(*model.components.starts.fresh(block.for_runs(replicates), numbers, rng))


# A fingerprint is taken on so many units.
_PROBES = 32
# Runs whose fingerprints differ by more than this anywhere group the units differently.
_SAME_GROUPING = 0.2


def _fingerprints(model: Mixture, block: Block, params: Array) -> Array:
    """How much each pair of a few units shares components, (B, pairs), from 0 to 1.

    Σ_k r_ik r_jk / mean(r_k) changes neither with the labels, nor with the units of the data, nor
    when a component is split into two equal ones.
    """
    probes = block.units(np.linspace(0, block.n_units - 1, min(_PROBES, block.n_units)).astype(int))
    with np.errstate(all="ignore"):
        memberships = model.e_step(params, probes).memberships.swapaxes(0, 1)
        shared = (memberships / memberships.sum(axis=-1, keepdims=True)).mT @ memberships
        lengths = np.sqrt(np.diagonal(shared, axis1=1, axis2=2))
        return (shared / lengths[:, None] / lengths[..., None]).reshape(len(params), -1)


def distinct_maxima(model: Mixture, block: Block, runs: Runs, slack: float) -> tuple[Array, Array]:
    """One run for each maximum, proper and higher ones first, and the maximum of each run.

    Runs share a maximum if they agree in log-likelihood and in how they group the units: an
    unidentified model has different solutions of equal height.
    """
    fingerprints = _fingerprints(model, block, runs.params)
    members = np.full(len(runs.params), -1)
    leaders: list[int] = []
    while (left := np.flatnonzero(members < 0)).size:
        leader = left[runs.take(left).best(1, slack)[0]]
        height = runs.log_likelihood[leader]
        same = np.isclose(runs.log_likelihood[left], height, rtol=1e-12, atol=10 * slack)
        same &= np.abs(fingerprints[left] - fingerprints[leader]).max(axis=1) < _SAME_GROUPING
        members[leader] = members[left[same]] = len(leaders)
        leaders.append(leader)
    return np.array(leaders), members


def _chosen(starts: Array, batch: range) -> Array:
    """Some of the starts (m, R, K, q), as one batch."""
    return np.concatenate(starts[batch])


# Where one run costs more than this, any search gives its starts a trial.
_NANOSECONDS_WORTH_A_TRIAL = 2e8
# A thrifty search makes no more fresh starts once so many have reached its best maximum.
_AGREEING_STARTS = 3
# A likelihood-ratio test cannot tell apart maxima that differ by less than this.
_INSIGNIFICANT = 2
# With fewer components one round makes every move, and with more a random one has no chance.
_COMPONENTS_FOR_LUCK = range(5, FEW_COMPONENTS + 1)


def _agree(runs: Runs, gap: float) -> bool:
    """Whether several runs have come within ``gap`` of the highest.

    If r starts have reached the best maximum so far, a higher one that is as easy to reach has been
    missed with a chance of about 2^-r. Those that are harder to reach are left to the moves.
    """
    return bool((runs.merit[runs.proper] > runs.record - gap).sum() >= _AGREEING_STARTS)


def _levels(model: Mixture, block: Block) -> Sequence[Level]:
    """The levels of any factor within which components can be exchanged."""
    if 1 < model.n_components <= MOST_COMPONENTS:
        return model.components.starts.levels(block)
    return ()


class Move(Protocol):
    """A way from one maximum to the neighbourhood of another."""

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        """Starts (m R, K, q) from fits (R, K, q) of the ``replicates``, which take turns."""


@dataclass(frozen=True)
class Search:
    """Runs from many starts. Run b is on replicate b mod ``n_replicates`` of the rows.

    Half of the starts are fresh, and half are splits and mergers in the best of those fits. Moves
    go on for as long as they gain, and then displace the lowest runs. Several replicates are
    allowed only for rows that need no subsample. A ``thrifty`` search makes fewer starts if the
    first ones agree, finishes only the promising ones, and spends less where the rows or the
    components are many. A rough search lets its runs stop within ``leeway`` of their maxima.
    """

    model: Mixture
    stop: Stopping
    seed: tuple[int, ...]
    n_replicates: int = 1
    n_jobs: int | None = 1
    thrifty: bool = False
    leeway: float = 0.0

    @property
    def slack(self) -> float:
        return max(self.stop.slack, self.leeway)

    def _roughly(self, rows: Rows) -> "Search":
        """The search whose runs come only near enough to their maxima to be ranked."""
        return replace(self, leeway=ROUGH_TOL * rows.one_row)

    def _against(self, record: float, rows: Rows) -> "Search":
        """The search that, if rough and thrifty, gives up the runs that cannot rival the record."""
        if not (self.leeway and self.thrifty) or self.n_replicates > 1:
            return self
        return replace(self, stop=self.stop._replace(record=record - _INSIGNIFICANT * rows.one_row))

    def _stop(self, n_steps: int) -> Stopping:
        """The stop of a climb of at most so many steps."""
        return self.stop._replace(tol=max(self.stop.tol, self.leeway), max_iter=n_steps)

    def run(self, rows: Rows, given: Array, n_starts: int, near: bool = False) -> Runs:
        """Runs from the ``given`` starts (G, K, q), which come first, and ``n_starts`` others."""
        if is_concave(self.model) or is_grid(self.model):
            objective = Objective(self.model, rows, np.arange(self.n_replicates))
            return search_grid(objective, given, n_starts, self.stop, self.seed)
        if not np.isnan(self.model.components.fixed).any():
            n_starts = 0 if len(given) else 1
        elif self.model.is_single:
            n_starts = min(n_starts, len(partitions.LADDER))
        found = []
        if len(given):
            progress.begin("The given start")
            found.append(self._from(np.repeat(given, self.n_replicates, axis=0), rows, near))
        if not n_starts:
            return found[0]
        if (rough := self.model.rough) is not None:
            runs = replace(self._roughly(rows), model=rough).run(rows, given[:0], n_starts)
            found.append(refined := self._refine(runs, rows))
            # A rough maximum can lie where the model has next to no likelihood, and no way up.
            stuck = (refined.status != Status.CONVERGED) & (refined.n_iter < self.stop.max_iter)
            if self.n_replicates > 1 or not stuck.all():
                return join_runs(found)
        large = self.thrifty and is_large(self.model, rows.n_units)
        # Only exchanges can join the components rightly across the levels of a factor.
        if large and not _levels(self.model, rows.sample(sample_size(self.model), self.seed)):
            return join_runs([*found, survey(self.model, rows, self.stop, self.seed)])
        if rows.in_memory and rows.n_units <= sample_size(self.model):
            # The ways to join the levels of a factor are so many that starts never agree.
            search = replace(self, thrifty=False) if _levels(self.model, rows.chunks[0]) else self
            return search._explore(rows.chunks[0], found, n_starts, is_whole=True)
        return join_runs([*found, self._explore_samples(rows, n_starts)])

    def _is_raced(self, rows: Rows) -> bool:
        """Whether only the promising runs go on after a trial."""
        is_costly = run_cost(self.model, rows.n_units) > _NANOSECONDS_WORTH_A_TRIAL
        return self.n_replicates == 1 and (self.thrifty or is_costly)

    def _is_brief(self, rows: Rows) -> bool:
        """Whether no run may go on after its trial."""
        return self.stop.max_iter <= trial_steps(self.model, rows)

    def _first_steps(self, rows: Rows) -> int:
        """The steps that every start gets."""
        n_steps = trial_steps(self.model, rows) if self._is_raced(rows) else self.stop.max_iter
        return min(n_steps, self.stop.max_iter)

    def _tried(
        self, rows: Rows, starts: Callable[[range], Array], n_starts: int, replicates: Array
    ) -> Runs:
        """Runs from the ``starts`` of each batch, up to the end of their trial."""
        n_steps = self._first_steps(rows)
        task = partial(self._climb_batch, rows, starts, replicates, n_steps, False)
        cost = run_cost(self.model, rows.n_units)
        if self.thrifty and n_steps <= em_passes(self.model, rows):
            cost = n_steps * pass_cost(self.model, rows.n_units)
        return self._in_batches(task, rows, n_starts, cost)

    def _finished(self, rows: Rows, runs: Runs, record: float = -np.inf) -> Runs:
        """The runs that ended within their trial, and the others at their maxima.

        In a race those are the highest few, if within reach of the highest and of the ``record``.
        """
        n_tried = trial_steps(self.model, rows)
        n_steps = self.stop.max_iter - n_tried
        if n_steps <= 0:
            return runs
        kept = (runs.status != Status.UNFINISHED) | (runs.n_iter > n_tried)
        ranked = runs.ranking(1)[:, 0]
        going = ranked[~kept[ranked]]
        if self._is_raced(rows):
            least = max(record, runs.merit[ranked[0]]) - within_reach(self.model, rows)
            going = going[runs.merit[going] > least][: n_finalists(self.model, rows.n_units)]
        if going.size:
            starts = partial(_chosen, runs.params[going, None])
            task = partial(self._climb_batch, rows, starts, np.arange(1), n_steps, True)
            finished = self._in_batches(task, rows, len(going), run_cost(self.model, rows.n_units))
            finished.n_iter[:] += runs.n_iter[going]
            runs.put(going, finished)
            kept[going] = True
        return runs.take(kept)

    def _in_batches(
        self, task: Callable[[range], Runs], rows: Rows, n_starts: int, cost: float
    ) -> Runs:
        """The task's runs, each of that cost, from several workers if that pays."""
        n_jobs = worth_workers(self.n_jobs, 2 * cost * n_starts) if rows.in_memory else 1
        work = batches(n_starts, cost) if self.n_replicates == 1 else [range(n_starts)]
        return join_runs(dispatch(task, work, n_jobs))

    def _climb_batch(
        self,
        rows: Rows,
        starts: Callable[[range], Array],
        replicates: Array,
        n_steps: int,
        near: bool,
        batch: range,
    ) -> Runs:
        """Runs of at most ``n_steps`` from a batch of starts."""
        objective = Objective(self.model, rows, np.tile(replicates, len(batch)))
        return climb(objective, starts(batch), self._stop(n_steps), near)

    def _refine(self, runs: Runs, rows: Rows) -> Runs:
        """From the maxima of the rough model to those of the model itself."""
        if self.n_replicates == 1:
            return self._promote(runs, rows.sample(1000, self.seed), rows)
        return self._from(np.concatenate(runs.highest(2, self.n_replicates)), rows, near=True)

    def _from(self, starts: Array, rows: Rows, near: bool) -> Runs:
        """Runs to their maxima, from starts that take turns among the replicates."""
        objective = Objective(self.model, rows, np.arange(len(starts)) % self.n_replicates)
        return climb(objective, starts, self._stop(self.stop.max_iter), near)

    def _n_moves(self, n_starts: int) -> int:
        """How many of the starts are splits and mergers."""
        return n_starts // 2 if n_starts >= MANY_STARTS and self.model.n_components > 1 else 0

    def _explore(self, block: Block, found: list[Runs], n_starts: int, is_whole: bool) -> Runs:
        """The runs ``found`` already, fresh ones, and moves from the best.

        A thrifty search is rough until its end. It tries its fresh starts on a subsample, and its
        moves too if every component is plainly needed there. If the moves gain much, the starts
        have misled it and the problem is hard, so thorough moves follow.
        """
        rows = Rows.of_block(block)
        n_moves = self._n_moves(n_starts)
        numbers = range(n_starts - n_moves)
        search = self
        sample = block
        if self.thrifty and len(numbers) >= MANY_STARTS and not self.model.is_single:
            if block.n_units > 2 * first_size(self.model):
                sample = rows.sample(first_size(self.model), self.seed)
            search, runs, n_made = self._roughly(rows)._settled(block, sample, numbers, is_whole)
            n_moves = min(n_moves, n_made)
        else:
            runs = self._fresh(block, numbers)
            runs = self._finished(rows, runs) if self._is_raced(rows) else runs
        runs = join_runs([*found, runs])
        if sample is not block:
            best = runs.take(runs.best(1, search.slack))
            may_serve = search.thrifty and best.proper[0]
            sample = sample if may_serve and needs_all(self.model, best.params, sample) else block
        moves = search._moves(rows, sample, n_moves, thorough=n_moves > 0)
        moves += self._births(Rows.of_block(sample), n_starts)
        n_kept = n_starts + sum(len(given.params) for given in found) // self.n_replicates
        settled = runs.record
        runs = search._improve(rows, runs, moves, n_kept)
        by_chance = max(gain_of_noise(self.model, rows), _INSIGNIFICANT * rows.one_row)
        misled = runs.record > settled + by_chance
        if misled and is_whole and self.thrifty and search.leeway and not self._is_brief(rows):
            thorough = replace(search, thrifty=False, seed=(*self.seed, 1))
            moves = thorough._moves(rows, block, self._n_moves(n_starts), thorough=True)
            runs = thorough._improve(rows, runs, moves, n_kept)
        return self._polished(block, runs, search.slack) if search.slack > self.slack else runs

    def _settled(
        self, block: Block, sample: Block, numbers: range, is_whole: bool
    ) -> tuple["Search", Runs, int]:
        """The search that is to follow, runs from fresh starts, and the number of those.

        Starts are tried on the ``sample`` a few at a time, and finished on the block.
        They stop once they agree, or once the best has a component to spare: its rivals then
        differ in which noise they trace. If neither happens and their heights lie far apart, the
        run that ends highest often looks poor in its trial, and the search turns thorough. That is
        of no use if the block is not the whole, or if no run may go on after its trial.
        """
        rows = Rows.of_block(block)
        record = -np.inf
        tried = []
        found = []
        for first in numbers[::MANY_STARTS]:
            some = numbers[first : first + MANY_STARTS]
            if sample is block:
                search = self._against(record, rows)
                tried.append(search._fresh(block, some))
                found.append(search._finished(rows, tried[-1], record))
            else:
                found.append(self._promote(self._fresh(sample, some), sample, rows))
            runs = join_runs(found)
            record = runs.record
            if _agree(runs, self.slack) or self._has_a_spare(block, runs):
                return self, runs, some.stop
        if _agree(runs, _INSIGNIFICANT * rows.one_row) or not is_whole or self._is_brief(rows):
            return self, runs, len(numbers)
        # Runs that were tried on a sample have missed whatever only all the rows show.
        trials = join_runs(tried or [runs, self._fresh(block, numbers)])
        thorough = replace(self, thrifty=False)
        return thorough, thorough._finished(rows, trials), len(numbers)

    def _has_a_spare(self, block: Block, runs: Runs) -> bool:
        """Whether the best run owes no more than noise to one of its components."""
        best = runs.take(runs.best(1, self.slack))
        noise = gain_of_noise(self.model, Rows.of_block(block))
        return best.proper[0] and least_price(self.model, best.params, block) < noise

    def _polished(self, block: Block, runs: Runs, slack: float) -> Runs:
        """Rough runs, with one set of parameters for each maximum, and exact ones for the best."""
        converged = np.flatnonzero(runs.status == Status.CONVERGED)
        if not converged.size:
            return runs
        leaders, members = distinct_maxima(self.model, block, runs.take(converged), slack)
        leaders = converged[leaders]
        best = leaders[: n_finalists(self.model, block.n_units)]
        is_cheap = newton_cost(self.model, block.n_units) < NANOSECONDS_OF_OVERHEAD
        ascend = climb_by_newton if is_cheap else partial(climb, near=True)
        exact = ascend(Objective(self.model, Rows.of_block(block)), runs.params[best], self.stop)
        exact.n_iter[:] += runs.n_iter[best]
        runs.put(best, exact)
        runs.put(converged, runs.take(leaders[members]))
        return runs

    def _fresh(self, block: Block, numbers: range) -> Runs:
        """The trial of the fresh starts with these numbers, on each replicate."""
        starts = partial(self._fresh_starts, block, numbers)
        replicates = np.arange(self.n_replicates)
        progress.begin("Fresh starts")
        return self._tried(Rows.of_block(block), starts, len(numbers), replicates)

    def _fresh_starts(self, block: Block, numbers: range, batch: range) -> Array:
        own = np.repeat(np.take(numbers, batch), self.n_replicates)
        rng = np.random.default_rng([*self.seed, block.n_units, own[0]])
        replicates = np.tile(range(self.n_replicates), len(batch))
        return fresh_starts(self.model, block, own, replicates, rng)

    def _moves(self, rows: Rows, block: Block, n_splits: int, thorough: bool) -> list[Move]:
        """The moves for the rows, of which the block is all or a sample."""
        split = SplitMerge(
            self.model, block, n_splits, self.slack, thrifty=self.thrifty, late=not thorough
        )
        moves: list[Move] = [split] if n_splits else []
        if n_splits and self.model.n_components in _COMPONENTS_FOR_LUCK:
            moves.append(replace(split, at_random=True))
        if n_splits and self.model.patterns.any():
            moves.insert(0, Swap(self.model, rows, max(n_splits // 2, 1)))
        if levels := _levels(self.model, block):
            moves.insert(0, Exchange(self.model, rows, levels, self.slack, thorough))
        return moves

    def _births(self, rows: Rows, n_starts: int, *searched: Block) -> list[Move]:
        """The birth move, if it is wanted, on rows of which these samples were ``searched``."""
        wanted = n_starts >= MANY_STARTS and self.n_replicates == 1 and not self.model.is_single
        return [Birth(self.model, rows, searched)] if wanted else []

    def _improve(self, rows: Rows, runs: Runs, moves: list[Move], n_kept: int) -> Runs:
        """Make each move from each replicate's best fit, until none of them gains."""
        n = self.n_replicates
        rng = np.random.default_rng([*self.seed, rows.n_units])
        untried = np.full((len(moves), n), n_kept > 1)
        for n_made in range(MOST_ROUNDS * len(moves)):
            best = runs.take(runs.best(n, self.slack))
            if not (untried := untried & best.proper).any():
                break
            progress.begin(f"Move {n_made + 1} on {rows.n_units:,} rows")
            turn = untried.any(axis=1).argmax()
            move = moves[turn]
            replicates = np.flatnonzero(untried[turn])
            untried[turn] = False
            if not len(starts := move.propose(best.params[replicates], replicates, rng)):
                continue
            starts = starts.reshape(-1, len(replicates), *starts.shape[1:])
            in_batch = partial(_chosen, starts)
            search = self._against(best.record, rows)
            found = search._tried(rows, in_batch, len(starts), replicates)
            if self._is_raced(rows):
                found = search._finished(rows, found, best.record)
            if not len(found.params):
                continue
            runs = join_runs([runs, found.spread_over(replicates, n)])
            runs = runs.at_most(n_kept, n)
            untried |= runs.merit[runs.best(n, self.slack)] > best.merit + self.slack
        return runs

    def _explore_samples(self, rows: Rows, n_starts: int) -> Runs:
        """Explore a subsample, then carry its best maxima through a larger one to all the rows.

        A quarter of the moves wait for the second sample, where rarer populations show. It holds
        the rows that the first fit explains worst, however few of them a random one would.
        """
        size = sample_size(self.model)
        n_late = self._n_moves(n_starts) // 4
        block = rows.sample(first_size(self.model) if self.thrifty else size, self.seed)
        runs = self._explore(block, [], n_starts, is_whole=False)
        progress.begin("More rows")
        needed = None
        if n_late and rows.n_units > size * GROWTH_OF_SAMPLES:
            needed = worst_units(self.model, rows, runs.params[runs.best(1, self.slack)])
        larger = rows.sample(size * GROWTH_OF_SAMPLES, self.seed, needed)
        stage = Rows.of_block(larger)
        runs = self._promote(runs, block, stage)
        moves = self._moves(stage, larger, n_late, thorough=False) + self._births(
            stage, n_starts, block
        )
        runs = self._improve(stage, runs, moves, n_starts)
        if rows.in_memory and larger.n_units == rows.n_units:
            return runs
        progress.begin("All rows")
        runs = self._promote(runs, block, rows)
        moves = self._moves(rows, block, 0, thorough=False) + self._births(
            rows, n_starts, block, larger
        )
        return self._improve(rows, runs, moves, n_starts)

    def _promote(self, runs: Runs, probe: Block, rows: Rows) -> Runs:
        """Refit on the rows those maxima that could win there.

        Each is repeated as often as it was found. They are told apart on the ``probe``.
        """
        leaders, members = distinct_maxima(self.model, probe, runs, self._roughly(rows).slack)
        leaders = leaders[runs.proper[leaders] == runs.proper[leaders[0]]]
        margin = chance_gain(self.model) * rows.total_weight / rows.n_units
        close = runs.log_likelihood[leaders] >= runs.log_likelihood[leaders[0]] - margin
        candidates = np.flatnonzero(close)[:CANDIDATES_KEPT]
        refitted = self._from(runs.params[leaders[candidates]], rows, near=True)
        times_found = np.bincount(members)[candidates]
        return refitted.take(np.repeat(np.arange(len(candidates)), times_found))
