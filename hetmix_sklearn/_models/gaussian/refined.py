"""What problems with a selection or a background share: each is made more exact after a fit."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import Stopping
from ..._estimator.problem import Problem
from ..._estimator.reader import Arguments
from ..._estimator.record import Record
from ..._inference.fit import Fit
from ..._typing import Array
from .accuracy import finer_integrals
from .background import Background
from .background_edges import FieldFit, rescaled, root_of_edges
from .fitted_tails import FittedTails, read_tails
from .inputs import MeasuredRows
from .selection import Reach, with_selection
from .tails import VariancePrior


@dataclass(frozen=True, kw_only=True)
class RefinedRecord(Record):
    """What a model of measured rows remembers of how they were observed, in the user's units.

    Attributes
    ----------
    background : Background or None
        Its ``error_scale`` is a factor on the errors as they were stated.
    reach : Reach or None
        Where a completeness was tabulated.
    fits_tails : bool
    error_tails : float or None
        As given, unless it was fitted.
    variance_prior : VariancePrior or None
        What the training rows showed about estimated variances.
    """

    nested = Record.nested | {"background": Background, "reach": Reach}
    nested |= {"variance_prior": VariancePrior}
    for_warm_start = (*Record.for_warm_start, "background")

    background: Background | None = None
    reach: Reach | None = None
    fits_tails: bool = False
    error_tails: float | None = None
    variance_prior: VariancePrior | None = None


class RefinedProblem(Problem):
    """A problem whose record is a `RefinedRecord`.

    Attributes
    ----------
    measured : MeasuredRows
        The weighted rows in the user's units, `in_order`.
    components
        Those of the model, with their ``observation`` and ``frame``.
    """

    measured: MeasuredRows
    components: Any
    error_scale = 1.0

    def __init__(self, estimator: Any, given: Arguments, earlier: Any) -> None:
        super().__init__(estimator, given, earlier)
        self._arguments = estimator, given
        self.remember(**read_tails(estimator.error_tails, given.keywords["sample_error_var"]))

    def _pooled(self, raw: Rows, measured: MeasuredRows | None) -> Rows:
        """The weighted rows, with any estimated variances drawn towards their own prior."""
        if not (measured and "dof" in measured.laws):
            return raw
        self.remember(variance_prior=VariancePrior.of(raw))
        return raw.apply(self.record.variance_prior.pooled)

    def _with_tails(self, components: Any) -> Any:
        """A regression's components, with the parameter of any fitted tails."""
        return FittedTails(components) if self.record.fits_tails else components

    def _with_selection(self, raw: Rows, earlier: Any) -> tuple[Rows, Any]:
        """`with_selection`, for the ``raw`` rows of ``measured`` in the user's order."""
        self.reach = None
        if self.measured.completeness is not None:
            self.reach = earlier.reach or Reach.of(self.measured)
        chanced, selection = with_selection(self.measured._replace(rows=raw), self.reach)
        return self.measured.rows if chanced.rows is raw else self.in_order(chanced.rows), selection

    def _again(self, record: Any) -> Self:
        """The same problem with another record."""
        return type(self)(*self._arguments, record)

    def _better_background(self, params: Array, stop: Stopping) -> dict[str, Any] | None:
        """The change of the record that gives the background better edges, if there are any."""
        if not self.record.background:
            return None
        is_open = np.isinf(self.measured.outline.hull)
        if (background := FieldFit(self.model, self.rows, params, stop, is_open).better()) is None:
            return None
        # The range keeps its last digit, by which the rows are known again.
        reach = self.record.background.reach
        in_user_units = background.from_frame(*self.components.frame[:2])._replace(reach=reach)
        return {"background": rescaled(in_user_units, self.error_scale)}

    def refined(self, params: Array, stop: Stopping) -> Self | None:
        changes = finer_integrals(self, params) or self._better_background(params, stop)
        if changes is None:
            return None
        better = self._again(replace(self.record, **changes))
        better.rows = replace(better.rows, workers=self.rows.workers)
        return better

    def fit_at(self, params: Array, stop: Stopping) -> Fit:
        background = self.record.background
        nuisance = root_of_edges if background and background.has_fitted_edges else None
        return replace(super().fit_at(params, stop), nuisance=nuisance)
