"""The search for a large problem: one start, repairs, and steps on ever more rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from ..._typing import Array
from ..core import partitions
from ..core.block import Block, join_runs
from ..core.mixture import Mixture
from ..execution import progress
from ..execution.rows import Rows
from ..execution.work import row_pass
from ..optimize.climb import PLAIN_STEPS, Stopping, climb, climb_by_em
from ..optimize.runs import Objective, Runs, Status
from ..optimize.stochastic import stochastic_em, without_collapsed
from .birth import Birth
from .effort import (
    CANDIDATES_KEPT,
    FEWEST_ROWS_TRIED,
    GROWTH_OF_SAMPLES,
    MOST_MEMBERSHIPS,
    MOST_ROUNDS,
    TRIAL_STEPS,
    are_distinct,
    sample_size,
)
from .split_merge import SplitMerge

# So many rows join a sample, whatever the lottery says.
_WORST_ROWS_TAKEN = 1000


def worst_units(model: Mixture, rows: Rows, fit: Array) -> dict[int, Array]:
    """The units that a fit (1, K, q) explains worst, by the first unit of their chunk."""

    def weigh(block: Block) -> tuple[Array, ...]:
        return model.backend.weigh(model, fit[0], block)[:1]

    def candidates(chunk: Block) -> tuple[Array, Array]:
        points = model.components.starts.points(chunk, 1, np.random.default_rng(0))
        with np.errstate(all="ignore"):
            densities = row_pass(model, Rows.of_block(chunk), weigh, by_backend=True)[0]
        misfits = partitions.misfits(points, densities[None])[0]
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


# The first batches hold so many rows for each component.
_FEWEST_ROWS_OF_A_COMPONENT = 15
# Batches double in size until they hold this share of the rows. Each size gets so many steps, or
# so many passes' worth if that is less.
_LARGEST_SHARE = 0.25
_MOST_STEPS = 120
_PASSES = 2
# A pass counts for no more than this many times the rows that are drawn for the batches.
_REUSE = 3


def _trial(model: Mixture, rows: Rows, starts: Array, n_steps: int = TRIAL_STEPS) -> Runs:
    """The best run after a few steps; fewer, once two of them hardly change the likelihood."""
    stop = Stopping(0, n_steps, noise=rows.one_row, window=2)
    runs = climb_by_em(Objective(model, rows), starts, stop)
    return runs.take(runs.best(1, 0))


def _repaired(model: Mixture, block: Block, params: Array, rng: np.random.Generator) -> Array:
    """The fit once two rounds of splits, which are random, and a birth have all failed in a row.

    A move must gain more than plain steps still do. Among distinct populations those come to rest,
    and then the smallest population counts.
    """
    rows = Rows.of_block(block)
    trial = partial(_trial, model, rows)
    splits = SplitMerge(model, block, CANDIDATES_KEPT, rows.one_row).gainful
    moves = splits, splits, Birth(model, rows).starts
    best = trial(params)
    n_failures = 0
    for n_rounds in range(MOST_ROUNDS):
        if not best.proper[0] or n_failures == len(moves):
            break
        progress.begin(f"Move {n_rounds + 1} on {rows.n_units:,} rows")
        starts = moves[n_failures](best.params, rng)
        n_failures += 1
        if not len(starts):
            continue
        stayed = trial(best.params)
        to_beat = stayed.merit[0] + max(stayed.merit[0] - best.merit[0], rows.one_row)
        both = join_runs([stayed, trial(starts)])
        best = both.take(both.best(1, 0))
        if best.merit[0] > to_beat:
            n_failures = 0
    return best.params if best.proper[0] else params


def _with_births(birth: Birth, run: Runs, stop: Stopping, rng: np.random.Generator) -> Runs:
    """The run after as many births on all the rows as gain."""
    for _ in range(MOST_ROUNDS):
        if not (run.proper[0] and len(starts := birth.starts(run.params, rng))):
            break
        found = climb(Objective(birth.model, birth.rows), starts[:1], stop)
        if not (found.proper[0] and found.merit[0] > run.merit[0] + birth.rows.one_row):
            break
        run = found
    return run


def _batches(model: Mixture, n_units: int, n_drawn: int) -> Iterator[tuple[int, int]]:
    """The sizes of the batches, and the number of steps with each."""
    size = model.n_components * max(model.layout.width, _FEWEST_ROWS_OF_A_COMPONENT)
    while size <= _LARGEST_SHARE * min(n_units, n_drawn):
        yield size, min(_MOST_STEPS, _PASSES * min(n_units, _REUSE * n_drawn) // size)
        size *= 2


def survey(model: Mixture, rows: Rows, stop: Stopping, seed: tuple[int, ...]) -> Runs:
    """One run from k-means, repaired on a sample if its components are distinct."""
    rng = np.random.default_rng(seed)
    k = model.n_components
    n_units = rows.n_units
    n_tried = max(k * (30 + 2 * model.layout.width), FEWEST_ROWS_TRIED)
    n_drawn = GROWTH_OF_SAMPLES * sample_size(model)
    batches = list(_batches(model, n_units, n_drawn))

    block = rows.sample(n_tried, seed)
    progress.begin("Fresh starts")
    start = model.assemble(*model.components.starts.fresh(block, np.zeros(1, dtype=int), rng))
    settled = _trial(model, Rows.of_block(block), start, PLAIN_STEPS)
    params = settled.params if settled.proper[0] else start
    birth = None
    if are_distinct(model, block, params):
        block = rows.sample(min(n_drawn, MOST_MEMBERSHIPS // k), (*seed, 1))
        params = _repaired(model, block, params, rng)
        if block.n_units == n_units:
            batches = []
        else:
            birth = Birth(model, rows, (block,))

    for size, n_steps in batches:
        progress.begin(f"{n_steps} steps on batches of {size:,} rows")
        block = rows.sample(n_drawn, (*seed, size))
        block = replace(block, weight=block.weight * (rows.total_weight / block.weight.sum()))
        params = stochastic_em(model, block, params, size, n_steps, rng)
    progress.begin("All rows")
    objective = Objective(model, rows)
    run = climb(objective, params, stop)
    for _ in range(MOST_ROUNDS):
        if run.status[0] != Status.COLLAPSED:
            break
        sums = objective.at(run.params).sums
        run = climb(objective, without_collapsed(model, run.params, sums), stop)
    return run if birth is None else _with_births(birth, run, stop, rng)
