"""What problems with a selection or a background share: each is made more exact after a fit."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from ..._data.checks import variances_of
from ..._data.fields import SAMPLED_ROWS
from ..._data.laws import laws_of
from ..._engine.core.block import Block
from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import Stopping
from ..._estimator.problem import Problem, lengthened
from ..._estimator.reader import Arguments
from ..._estimator.record import Record
from ..._inference.calibration import Calibration
from ..._inference.fit import Fit
from ..._inference.spreads import MOST_ROWS_READ
from ..._typing import Array
from .accuracy import finer_integrals
from .background import Background
from .background_edges import FieldFit, rescaled, root_of_edges
from .fitted_tails import FittedTails, read_tails
from .inputs import MeasuredRows
from .laws import KINDS, Asymmetric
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

    def with_selection(self, measured: MeasuredRows) -> tuple[MeasuredRows, Any]:
        """`with_selection` for new rows, whose completeness is tabulated where the fit's was."""
        reach = None
        if measured.completeness is not None:
            reach = self.reach.holding(measured) if self.reach else Reach.of(measured)
        return with_selection(measured, reach)


@np.errstate(invalid="ignore")
def _are_counts(values: Array, variances: Array) -> bool:
    """Whether some column holds whole numbers, with errors that differ and are near their roots."""
    values, variances = (np.asarray(each[:SAMPLED_ROWS], float) for each in (values, variances))
    is_like = (values % 1 == 0) & (abs(np.sqrt(values) - np.sqrt(variances)) <= 1)
    differ = (variances != variances[0]).any(axis=0)
    return bool(np.any((is_like | np.isnan(values)).all(axis=0) & differ))


def _asymmetric_errors(block: Block, column: int) -> Array | None:
    """Two readings (2, n) of a column's error variances, or None if none of them is asymmetric.

    Errors a below and b above say that the logarithm of the error grows with the value at the rate
    1/a - 1/b, and the likelihood allows for that. So beside the stated errors come those that
    the rows would have had at the median value. Only a trend that both show is a concern.
    """
    data = block.data
    if column >= len(data.values):
        return None
    kind, values, unit, _, asymmetry = (field[column, 0] for field in data.curves)
    if not (is_asymmetric := kind == KINDS[Asymmetric]).any():
        return None
    rates = 2 * unit * asymmetry / (1 - asymmetry**2)
    growth = np.where(is_asymmetric, rates * (values - np.median(values[is_asymmetric])), 0)
    return data.error_variances[column] * np.exp([[0], [-2]] * growth)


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
        self.remember(laws=measured.laws if measured else ())
        if measured and measured.curved:
            self.stated_errors = _asymmetric_errors
        if "dof" not in self.record.laws:
            return raw
        self.remember(variance_prior=VariancePrior.of(raw))
        return raw.apply(self.record.variance_prior.pooled)

    def _with_tails(self, components: Any) -> Any:
        """A regression's components, with the parameter of any fitted tails."""
        return FittedTails(components) if self.record.fits_tails else components

    def for_predictions(self, fit: Fit, sums: Any, calibration: Calibration) -> dict[str, Any]:
        """Few rows can hardly tell a spread from fitted tails, which the curvature understates."""
        if not self.record.fits_tails or self.rows.n_units > MOST_ROWS_READ:
            return {}
        return lengthened(fit, calibration, "variances", "dispersion", "squared_scatter")

    def law_advice(self, concern: str) -> str:
        estimator, given = self._arguments
        fields = given.X.incomplete, given.y_fields
        if any(laws_of(each, between=False) for each in fields):
            return ""
        columns = [(given.X.values, variances_of(given.error_var))]
        if given.y_error_var is not None:
            columns.append((given.y, given.y_error_var))
        if any(_are_counts(*pair) for pair in columns):
            return (
                " These look like counts whose variances equal them. Pass "
                "Measurements.from_counts(counts), which takes them for Poisson counts."
            )
        has_errors = given.keywords["sample_error_var"]
        is_alone = not (estimator.error_tails or estimator.background)
        is_alone &= not any(each.bounds or each.completeness for each in fields)
        if concern == "misfit" and has_errors and is_alone:
            return " If the errors have heavy tails, set error_tails='fit'."
        return ""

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
