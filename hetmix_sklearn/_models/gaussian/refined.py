"""What problems with a selection or a background share: each is made more exact after a fit."""

from dataclasses import replace
from typing import Any, Self

import numpy as np

from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import Stopping
from ..._estimator.problem import Problem
from ..._inference.fit import Fit
from ..._typing import Array
from .accuracy import finer_integrals
from .background_edges import FieldFit, rescaled, root_of_edges
from .inputs import MeasuredRows
from .selection import Reach, with_selection


class RefinedProblem(Problem):
    """A problem whose record has a ``background``, a ``reach`` and ``n_nodes``.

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
    _arguments: tuple[Any, Any]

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
