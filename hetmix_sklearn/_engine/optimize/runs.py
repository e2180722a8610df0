"""What a climb maximises, and the state and outcome of a batch of runs."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._typing import Array
from ..core.block import all_finite, map_arrays, take_runs
from ..core.mixture import Mixture
from ..core.protocol import Sums
from ..execution.rows import Rows
from ..execution.work import sum_pass


class PenaltyTerms(NamedTuple):
    """A penalty (B,), its gradient (B, P), and A (B, t, P) such that its Hessian is about A'A."""

    value: Array
    gradient: Array
    hessian_root: Array


class Penalty(Protocol):
    """A function of the parameters that may differ from run to run."""

    def at(self, params: Array) -> PenaltyTerms: ...

    def take(self, runs: Array) -> "Penalty":
        """The penalty of some of the runs."""


class Evaluation(NamedTuple):
    """The objective at a batch of points. The derivatives are None unless they were asked for.

    Attributes
    ----------
    height : array of shape (B,)
        -inf where anything is not finite.
    sums : Sums
    gradient : array of shape (B, P)
    information : array of shape (B, P, P)
        The information of the likelihood alone, in the model's working coordinates.
    penalty_root : array of shape (B, t, P)
        The penalties' `PenaltyTerms.hessian_root`, stacked; None if there are none.
    """

    height: Array
    sums: Sums
    gradient: Any = None
    information: Any = None
    penalty_root: Array | None = None


@dataclass(frozen=True)
class Objective:
    """The objective of a batch of runs: run b on ``replicates[b]`` of the rows, or on the first.

    EM steps know nothing of the penalties, so only Newton steps can climb with them.
    """

    model: Mixture
    rows: Rows
    replicates: Array | None = None
    penalties: tuple[Penalty, ...] = ()

    def take(self, runs: Array) -> "Objective":
        replicates = None if self.replicates is None else self.replicates[runs]
        return Objective(
            self.model, self.rows, replicates, tuple(p.take(runs) for p in self.penalties)
        )

    @np.errstate(all="ignore")
    def at(self, params: Array, derivatives: bool = False) -> Evaluation:
        sums = sum_pass(self.model, self.rows, params, self.replicates, derivatives)
        penalties = [penalty.at(params) for penalty in self.penalties]
        found = Evaluation(sums.log_likelihood - sum(p.value for p in penalties), sums)
        if derivatives:
            found = Evaluation(
                found.height,
                sums._replace(louis=None),
                self.model.gradient(params, sums) - sum(p.gradient for p in penalties),
                self.model.information(params, sums),
                np.hstack([p.hessian_root for p in penalties]) if penalties else None,
            )
        found.height[~all_finite(found[1:])] = -np.inf
        return found


# The relative rounding error of a sum over the rows.
ROUNDING = 1e-14


class Status(IntEnum):
    """How a run ended, best first."""

    CONVERGED = 0
    UNFINISHED = 1
    COLLAPSED = 2
    FAILED = 3


class Runs(NamedTuple):
    """Parameters (B, K, q), and a log-likelihood, a `Status` and an iteration count for each.

    Runs are ranked by ``merit``: the objective less the first of `Mixture.sliver_gains`.
    ``sliver_gain`` is the second.
    """

    params: Array
    log_likelihood: Array
    status: Array
    n_iter: Array
    merit: Array
    sliver_gain: Array

    def take(self, index: Array | slice) -> "Runs":
        return take_runs(self, index)

    def put(self, index: Array | int, runs: "Runs") -> None:
        for field, values in zip(self, runs, strict=True):
            field[index] = values

    @property
    def proper(self) -> Array:
        return self.status <= Status.UNFINISHED

    @property
    def record(self) -> float:
        """The highest merit of a proper run."""
        return self.merit.max(where=self.proper, initial=-np.inf)

    def best(self, n_replicates: int, slack: float) -> Array:
        """The winner of each replicate, where run b belongs to replicate b mod ``n_replicates``.

        A collapsed run never beats a proper one. Among runs within ``slack`` of the highest the
        first converged one wins, so that rounding does not pick the winner.
        """
        status = self.status.reshape(-1, n_replicates)
        rank = np.maximum(status, Status.UNFINISHED)
        height = np.where(rank == rank.min(axis=0), self.merit.reshape(rank.shape), -np.inf)
        contenders = np.where(height >= height.max(axis=0) - slack, status, Status.FAILED + 1)
        return contenders.argmin(axis=0) * n_replicates + np.arange(n_replicates)

    def ranking(self, n_replicates: int) -> Array:
        """The numbers (m, R) of each replicate's runs, from the highest down, proper ones first."""
        heights = np.where(self.proper, self.merit, -np.inf).reshape(-1, n_replicates)
        return np.argsort(-heights, axis=0, stable=True) * n_replicates + np.arange(n_replicates)

    def highest(self, n_runs: int, n_replicates: int) -> Array:
        """The parameters (n_runs, R, K, q) of each replicate's best runs."""
        return self.params[self.ranking(n_replicates)[:n_runs]]

    def spread_over(self, replicates: Array, n_replicates: int) -> "Runs":
        """Runs that take turns among ``replicates``, with failed ones for the other replicates."""
        n_turns = len(self.params) // len(replicates)
        places = np.arange(n_turns)[:, None] * n_replicates + replicates
        spread = self.take(np.zeros(n_turns * n_replicates, dtype=np.intp))
        spread.status[:] = Status.FAILED
        spread.put(places.ravel(), self)
        return spread

    def at_most(self, n_runs: int, n_replicates: int) -> "Runs":
        """The highest ``n_runs`` of each replicate, in their order.

        Each replicate's first run stays: the bootstrap knows a warm start by its place.
        """
        others = self.take(slice(n_replicates, None)).ranking(n_replicates)[: n_runs - 1]
        return self.take(np.r_[:n_replicates, np.sort(others, axis=0).ravel() + n_replicates])


# The pace of a run is what it gained in so many steps, of which one is a leap. It is given so many
# times that to reach the record.
STEPS_WITH_A_LEAP = 4
_PATIENCE = 5


def _fastest(chosen: Array, n_all: int) -> Array | slice:
    """An index for some ascending numbers: a slice if they are all, which spares the copies."""
    return slice(None) if len(chosen) == n_all else chosen


class Ascent:
    """Runs under way: each at its highest point so far, ``params``, with the objective ``here``.

    A run fails once its recent gains are too small for it to reach the ``record``. A
    ``cautious`` one ends when a component collapses.
    """

    def __init__(
        self,
        objective: Objective,
        starts: Array,
        derivatives: bool = False,
        record: float = -np.inf,
        cautious: bool = True,
    ) -> None:
        self.cautious = cautious
        self.objective = objective
        self.params = starts.copy()
        self.here = objective.at(starts, derivatives)
        self.status = np.where(np.isfinite(self.here.height), Status.UNFINISHED, Status.FAILED)
        self.n_iter = np.zeros(len(starts), dtype=int)
        self.record = record
        self.gains = np.full((len(starts), STEPS_WITH_A_LEAP), np.inf)

    def offer(
        self, runs: Array, trial: Array, derivatives: bool = False, give: Array | float = 0.0
    ) -> Array:
        """Move the runs whose trial is lower by no more than ``give``. Returns all the gains."""
        objective = self.objective if len(runs) == len(self.params) else self.objective.take(runs)
        there = objective.at(trial, derivatives)
        gain = there.height - self.here.height[runs]
        accepted = gain >= -give
        moved = _fastest(runs[accepted], len(self.params))
        among = _fastest(np.flatnonzero(accepted), len(runs))

        def put(new: Array, old: Array) -> None:
            old[moved] = new[among]

        map_arrays(put, (trial, there), (self.params, self.here))
        self.gains[runs, self.n_iter[runs] % STEPS_WITH_A_LEAP] = np.where(accepted, gain, 0)
        self.n_iter[runs] += 1
        hopes = self.here.height[runs] + _PATIENCE * self.gains[runs].sum(axis=1)
        self.status[runs[hopes < self.record]] = Status.FAILED
        if self.cautious:
            self._mark_collapsed(runs)
        return gain

    def of(self, record: Any, runs: Array) -> Any:
        """What a record of all runs holds of these, in ascending order. It may be no copy."""
        return record if len(runs) == len(self.params) else take_runs(record, runs)

    def rounding(self, runs: Array) -> Array:
        """The rounding error of the objective."""
        return ROUNDING * (np.abs(self.here.height[runs]) + self.here.sums.counts[runs].sum(axis=1))

    def unfinished(self, max_iter: int) -> Array:
        return (self.status == Status.UNFINISHED) & (self.n_iter < max_iter)

    def settle(self, runs: Array) -> None:
        """Mark the runs as converged, unless they have collapsed."""
        self.status[runs[self.status[runs] == Status.UNFINISHED]] = Status.CONVERGED

    def _mark_collapsed(self, runs: Array) -> None:
        sums = self.of(self.here.sums.components, runs)
        collapsed = self.objective.model.components.collapsed(sums).any(axis=1)
        self.status[runs[collapsed]] = Status.COLLAPSED

    def result(self) -> Runs:
        """The runs as they stand."""
        model = self.objective.model
        height = self.here.height
        sums = self.here.sums
        self._mark_collapsed(np.flatnonzero(self.status != Status.FAILED))
        proper = np.flatnonzero(self.status <= Status.UNFINISHED)
        gains = np.zeros((2, len(height)))
        if not model.is_single:
            gains[:, proper] = model.sliver_gains(self.params[proper], take_runs(sums, proper))
        log_likelihood = np.where(np.isfinite(height), sums.log_likelihood, -np.inf)
        return Runs(
            self.params, log_likelihood, self.status, self.n_iter, height - gains[0], gains[1]
        )
