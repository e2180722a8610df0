"""What a climb maximises: the log-likelihood, less any penalties."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._core.mixture import Mixture
from .._core.records import all_finite
from .._core.sums import Sums
from .._execution.passes import sum_pass
from .._execution.rows import Rows
from .._typing import Array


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
