"""A fit, with the estimates that users see, and the matching of other fits' labels to its own."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import linear_sum_assignment

from .._engine.core.block import Block, Record, take_runs
from .._engine.core.mixture import Mixture
from .._engine.core.partitions import one_hot
from .._engine.core.protocol import Sums
from .._engine.core.selected import SelectedMixture
from .._engine.core.table import Table
from .._engine.execution.rows import Rows
from .._engine.execution.work import sum_pass, total_pass
from .._engine.optimize.climb import Stopping
from .._engine.optimize.runs import Objective
from .._typing import Array, Arrays

Seed = tuple[int, ...]


def copies(weight: Array, sampling: bool) -> Array:
    """How often each unit was observed: once, whatever its sampling weight, unless that is 0."""
    return np.sign(weight) if sampling else weight


@dataclass(frozen=True)
class Fit:
    """Parameters (K, q) at a maximum of the model's likelihood on the rows.

    With ``sampling``, the weights of the rows are sampling weights on their effective scale.
    ``nuisance`` is for parameters that were fitted outside the model. From the fit's `Louis` it
    gives a root (Q, E) of what they add to the covariance of the estimates.

    Parameters (R, K, q) are a batch: one fit for each replicate of the rows. The estimates and
    their uncertainty then have that leading axis too.
    """

    model: Mixture
    rows: Rows
    params: Array
    stop: Stopping
    sampling: bool = False
    nuisance: Callable[..., Array] | None = None

    @property
    def table(self) -> Table:
        return self.model.table

    @property
    def objective(self) -> Objective:
        return Objective(self.model, self.rows)

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading axes of the results: (R,), or none for a single fit."""
        return self.params.shape[:-2]

    @property
    def runs(self) -> Array:
        """The parameters (R or 1, K, q), as the engine takes them."""
        return self.params if self.batch else self.params[None]

    def of_runs(self, record: Record) -> Record:
        """A result for the `runs`, without their axis if this is a single fit."""
        return record if self.batch else take_runs(record, 0)

    def number(self, column: Array) -> Any:
        """One value (..., 1) for each fit, as a plain number if this is a single one."""
        return column if self.batch else column.item()

    def pass_sums(self, information: bool) -> Sums:
        """Make a pass at the `runs`, each on its own replicate."""
        return sum_pass(self.model, self.rows, self.runs, np.arange(len(self.runs)), information)

    @cached_property
    def sums(self) -> Sums:
        return self.pass_sums(information=False)

    @cached_property
    def estimates(self) -> Arrays:
        return {key: self.of_runs(each) for key, each in self.model.estimates(self.runs).items()}

    @property
    def shares(self) -> Array:
        """Each component's share of the rows. Only under a selection does that take a pass."""
        if not isinstance(self.model, SelectedMixture):
            return self.estimates["weights"].copy()
        return self.sums.counts[0] / self.sums.mixing.seen[0].sum()

    @cached_property
    def flat_estimates(self) -> Array:
        """All the Q estimates in one array, in the order of the table."""
        return np.hstack([self.estimates[a.key].reshape(*self.batch, -1) for a in self.table])

    def estimates_at(self, params: Array) -> Array:
        """The flat estimates (B, Q) of other parameters (B, K, q)."""
        return self.table.flatten(self.model.estimates(params))

    @cached_property
    def jacobian(self) -> Array:
        """Derivatives of the flat estimates by the flat parameters, (Q, P)."""
        return self.model.jacobian(self.params)


def relabel(params: Array, order: Array) -> Array:
    """Parameters (B, K, q) with component ``order[b, k]`` in place k."""
    return np.take_along_axis(params, order[..., None], axis=1)


def align(model: Mixture, rows: Rows, reference: Array, params: Array) -> tuple[Array, Array]:
    """Fits (B, K, q) relabelled to match the reference (K, q), and their Jaccard overlaps (B, K).

    Labels go by the assignment that maximises the shared membership probability of the rows. The
    overlap is that of the sets of rows that each component wins (Hennig 2007); 0 if both are empty.
    """
    if len(set(model.patterns)) < model.n_components:
        params = relabel(params, _matching(model, rows, np.r_[reference[None], params]))

    def wins(block: Block) -> Array:
        """The weight (2, 1 + B, K) that each component wins, and wins in the reference too."""
        winners = _memberships(model, np.r_[reference[None], params], block).argmax(axis=0)
        weights = np.broadcast_arrays(block.weight, block.weight * (winners == winners[0]))
        return np.vecdot(one_hot(winners, model.n_components), np.array(weights)[:, None]).mT

    sizes, common = total_pass(model, rows, wins)
    either = sizes[0] + sizes - common
    return params, (common / np.where(either > 0, either, 1))[1:]


@np.errstate(all="ignore")
def _memberships(model: Mixture, fits: Array, block: Block) -> Array:
    """The memberships (K, B, n_units) under fits (B, K, q), followed by any background's."""
    return model.e_step(fits, block).with_background


def _matching(model: Mixture, rows: Rows, fits: Array) -> Array:
    """The order (B, K) in which the later of the fits (1 + B, K, q) match the first."""

    def shared(block: Block) -> Array:
        own = _memberships(model, fits, block)[: model.n_components]
        return (own[:, 0] * block.weight) @ own[:, 1:].transpose(1, 2, 0)

    may_swap = model.patterns[:, None] == model.patterns
    costs = np.where(may_swap, -total_pass(model, rows, shared), np.inf)
    order = np.empty(costs.shape[:2], dtype=np.intp)
    for run, cost in enumerate(costs):
        order[run] = linear_sum_assignment(cost)[1]
    return order
