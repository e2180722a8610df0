"""A fit, with the estimates that users see."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.mixture import Mixture
from .._core.selected import SelectedMixture
from .._core.sums import Sums
from .._core.table import Table
from .._execution.passes import sum_pass
from .._execution.rows import Rows
from .._optimize.climb import Stopping
from .._optimize.objective import Objective
from .._typing import Array, Arrays

Seed = tuple[int, ...]


def copies(weight: Array, sampling: bool) -> Array:
    """How often each unit was observed: once, whatever its sampling weight, unless that is 0."""
    return np.sign(weight) if sampling else weight


@dataclass(frozen=True)
class Fit:
    """Parameters (K, q) at a maximum of the model's likelihood on the rows.

    With ``sampling``, the weights of the rows are sampling weights on their effective scale.
    """

    model: Mixture
    rows: Rows
    params: Array
    stop: Stopping
    sampling: bool = False

    @property
    def table(self) -> Table:
        return self.model.table

    @property
    def objective(self) -> Objective:
        return Objective(self.model, self.rows)

    @cached_property
    def sums(self) -> Sums:
        return sum_pass(self.model, self.rows, self.params[None])

    @cached_property
    def estimates(self) -> Arrays:
        return {name: value[0] for name, value in self.model.estimates(self.params[None]).items()}

    @property
    def shares(self) -> Array:
        """Each component's share of the rows. Only under a selection does that take a pass."""
        if not isinstance(self.model, SelectedMixture):
            return self.estimates["weights"].copy()
        return self.sums.counts[0] / self.sums.mixing.seen[0].sum()

    @cached_property
    def flat_estimates(self) -> Array:
        """All the Q estimates in one array, in the order of the table."""
        return self.table.column(lambda attribute: self.estimates[attribute.key])

    def estimates_at(self, params: Array) -> Array:
        """The flat estimates (B, Q) of other parameters (B, K, q)."""
        return self.table.flatten(self.model.estimates(params))

    @cached_property
    def jacobian(self) -> Array:
        """Derivatives of the flat estimates by the flat parameters, (Q, P)."""
        return self.model.jacobian(self.params)
