"""Many starts, climbed in batches. Where that is costly, only the best of a trial are finished."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.mixture import Mixture
from .._core.records import join_runs
from .._execution.costs import run_cost
from .._execution.rows import Rows
from .._execution.tasks import batches, dispatch, worth_workers
from .._optimize.climb import Stopping, climb, climb_by_em
from .._optimize.objective import Objective
from .._optimize.runs import Runs
from .._typing import Array
from .effort import CANDIDATES_KEPT


class _Race(NamedTuple):
    """Above this cost of a run, starts get a trial of so many steps, and only the best go on."""

    nanoseconds: float
    n_steps: int


RACE = _Race(nanoseconds=2e8, n_steps=15)
# The trial of every start in a thrifty search.
_THRIFTY_STEPS = 6
# Among so few components most moves repeat each other, and show sooner what they are worth.
_VERY_FEW_COMPONENTS = 3
_RACE_OF_FEW_MOVES = _Race(nanoseconds=5e6, n_steps=8)


@dataclass(frozen=True)
class Racing:
    """What the stages of a search share. A ``thrifty`` one always begins with a short trial."""

    model: Mixture
    stop: Stopping
    seed: tuple[int, ...]
    n_replicates: int = 1
    n_jobs: int | None = 1
    thrifty: bool = False

    @property
    def slack(self) -> float:
        return self.stop.slack

    @property
    def _race_of_moves(self) -> _Race:
        return _RACE_OF_FEW_MOVES if self.model.n_components <= _VERY_FEW_COMPONENTS else RACE

    def _trial_steps(self, n_units: int, n_starts: int, race: _Race) -> int:
        """The length of the trial, or 0 for none. It does not pay for dropping one or two."""
        if self.thrifty:
            return _THRIFTY_STEPS
        costly = run_cost(self.model, n_units) > race.nanoseconds
        return race.n_steps * (costly and n_starts > CANDIDATES_KEPT + 2)

    def _climb_all(
        self,
        rows: Rows,
        starts: Callable[[range], Array],
        n_starts: int,
        replicates: Array,
        race: _Race,
    ) -> Runs:
        """Runs from the ``starts`` of each batch. Of costly ones, only the best are finished."""
        cost = run_cost(self.model, rows.n_units)
        n_steps = self._trial_steps(rows.n_units, n_starts, race)
        n_jobs = worth_workers(self.n_jobs, 2 * cost * n_starts) if rows.in_memory else 1
        work = batches(n_starts, cost) if self.n_replicates == 1 else [range(n_starts)]
        task = partial(self._climb_batch, rows, starts, replicates, n_steps)
        runs = join_runs(dispatch(task, work, n_jobs))
        if not n_steps:
            return runs
        kept = runs.highest(CANDIDATES_KEPT, len(replicates))
        task = partial(self._climb_batch, rows, partial(chosen, kept), replicates, 0)
        return join_runs(dispatch(task, batches(len(kept), cost), n_jobs))

    def _climb_batch(
        self,
        rows: Rows,
        starts: Callable[[range], Array],
        replicates: Array,
        n_steps: int,
        batch: range,
    ) -> Runs:
        """Runs from a batch of starts: ``n_steps`` of EM, or to their maxima if that is 0."""
        objective = Objective(self.model, rows, np.tile(replicates, len(batch)))
        if not n_steps:
            return climb(objective, starts(batch), self.stop)
        stop = Stopping(self.stop.tol, min(n_steps, self.stop.max_iter))
        return climb_by_em(objective, starts(batch), stop)


def chosen(starts: Array, batch: range) -> Array:
    """Some of the starts (m, R, K, q), as one batch."""
    return np.concatenate(starts[batch])
