"""The problem that `MinimumAgeModel` fits, and its methods."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..._data.labels import find_feature, input_names
from ..._data.laws import laws_of, refuse_with
from ..._engine.core.block import Block, Frame
from ..._engine.core.mixing import MixingWeights
from ..._engine.core.mixture import Mixture
from ..._engine.core.table import Table
from ..._estimator import settings
from ..._estimator.base import BaseMixture
from ..._estimator.memory import remembered
from ..._estimator.problem import Findings, Problem, Query, lengthened
from ..._estimator.reader import Arguments
from ..._estimator.record import Record
from ..._estimator.report.concerns import Wording
from ..._inference.calibration import Calibration
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._typing import Array
from ..gaussian.inputs import MeasuredRows, measured_rows
from ..gaussian.univariate import Distribution
from .likelihood import Grains, MinimumAge, truncated_mixture

_ONE_AGE = (
    "The errors and known_spread explain all of the scatter. minimum_ is the weighted mean, and "
    "share_, mean_ and std_ are arbitrary. For intervals, pass the rows."
)
_SINGULAR = "Too few rows lie above the minimum to tell their shape. For intervals, pass the rows."


@dataclass(frozen=True, kw_only=True)
class MinimumAgeRecord(Record):
    """The frame of the fit, and the ``known_spread`` that it had."""

    centre: Any = None
    scale: Any = None
    known_spread: float = 0.0


def _measured(given: Arguments, known_spread: float, to_fit: bool = False) -> MeasuredRows:
    if given.X.n_true != 1:
        raise ValueError(f"MinimumAgeModel takes one feature, but X has {given.X.n_true}.")
    if given.X.incomplete.log is not None:
        raise ValueError(
            "MinimumAgeModel cannot be combined with log. Galbraith's model takes relative errors: "
            "pass Measurements.from_std(np.log(age), error / age)."
        )
    if laws := laws_of(given.X.incomplete):
        refuse_with(laws, "MinimumAgeModel")
    for name in given.X.incomplete.given:
        raise ValueError(f"MinimumAgeModel cannot take rows with {name}.")
    measured = measured_rows(given, per_row=True, to_fit=to_fit)
    if measured.first_exact_row is not None and not known_spread:
        raise ValueError(
            f"Row {measured.first_exact_row} has no error, so it would be infinitely likely at the "
            "minimum. Pass its variance in sample_error_var, or set known_spread."
        )
    return measured


def _as_grains(record: MinimumAgeRecord, block: Block) -> Block:
    """The block in the frame's units. A row with no value has no weight, and any error."""
    (scale,) = record.scale
    variances = np.nan_to_num(block.data.error_variances[0], posinf=scale**2)
    values = (block.data.values[0] - record.centre) / scale
    grains = Grains(values, np.sqrt(variances + record.known_spread**2) / scale)
    return Block(grains, block.constant - np.log(scale * np.sqrt(2 * np.pi)), block.weight)


def _mixture(record: MinimumAgeRecord, free_mean: bool) -> Mixture:
    components = MinimumAge(Frame(record.centre, record.scale), free_mean)
    return Mixture(MixingWeights(np.full(1, np.nan)), components)


class MinimumAgeProblem(Problem):
    """The checked parameters and rows of one call of `fit`."""

    misfit_advice = "Try free_mean=True, another known_spread, or the logarithm of the values."
    misfit_display = ""
    edge_advice = "A minimum age needs all the grains."

    def __init__(self, estimator: Any, given: Arguments, earlier: MinimumAgeRecord) -> None:
        super().__init__(estimator, given, earlier)
        settings.check_not_negative("known_spread", estimator.known_spread)
        settings.check_choice("free_mean", estimator.free_mean, (True, False))
        known_spread = float(estimator.known_spread)
        measured = _measured(given, known_spread, to_fit=True)
        raw = self.in_order(self.weighted(measured.rows, 1))
        centre, scale, _ = measured._replace(rows=raw).frame()
        settings.check_scales(scale, lambda _: "X")
        self.remember(centre=centre, scale=scale, known_spread=known_spread)
        self.rows = raw.apply(partial(_as_grains, self.record))
        self.n_samples = raw.total_weight
        self.model = _mixture(self.record, bool(estimator.free_mean))
        self.remember(model_type=f"{self.n_parameters} parameters")

    def restore(self, estimates: Any, record: Any) -> Any:
        """A share of 1 traps a profile. No spread is the same fit, and can be left."""
        if np.isclose(estimates["share"], 1):
            estimates = estimates | {"share": 0.5, "mean": estimates["minimum"], "std": 0.0}
        return super().restore(estimates, record)

    def checked_value(self, number: int, value: float) -> float:
        return self.record.centre[0] + self.record.scale[0] * value

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        found = Findings()
        all_at_minimum = fit.model.from_estimates(fit.estimates | {"share": np.array(1.0)})
        if fit.objective.at(all_at_minimum[None]).height > fit.sums.log_likelihood - fit.stop.slack:
            found.messages["one_age"] = _ONE_AGE
            found.undetermined = {"share": np.array(True), "std": np.array(True)}
        elif louis:
            found.undetermined = fit.table.unflatten(louis.on_boundary)
            if louis.unidentified.any():
                found.messages["singular"] = _SINGULAR
        return found

    def for_predictions(self, fit: Fit, sums: Any, calibration: Calibration) -> dict[str, Any]:
        """The curvature takes the share at the minimum to be known. With 60 grains it is not."""
        return lengthened(fit, calibration, "minimum")


class BaseMinimumAgeModel(DensityMixin, BaseMixture[MinimumAgeRecord]):
    """The methods of `hetmix_sklearn.MinimumAgeModel`."""

    _problem_type = MinimumAgeProblem
    _record_type = MinimumAgeRecord

    __metadata_request__fit: ClassVar = dict.fromkeys(BaseMixture._keywords, True)
    __metadata_request__score: ClassVar = dict.fromkeys(BaseMixture._keywords, True)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Self:
        """Find the highest maximum of the likelihood, and measure its uncertainty.

        The arguments are those of `HeteroscedasticGaussianMixture.fit`, for one feature.
        """
        return self._fit(X, y, sample_error_var=sample_error_var, sample_weight=sample_weight)

    def score(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> float:
        """The weighted mean log-density of the rows that have a value."""
        query = self._scored(X, y, sample_error_var=sample_error_var, sample_weight=sample_weight)
        totals = query.totals()
        return totals.log_likelihood / totals.n_samples

    def marginal(self, feature: int | str = 0) -> Distribution:
        """The distribution of the true values, without the ``known_spread``."""
        check_is_fitted(self)
        find_feature(input_names(self, None).tolist(), feature)
        model = MinimumAge(Frame(np.zeros(1), np.ones(1)), free_mean=True)
        return truncated_mixture(model.from_estimates(self._estimates())[0], 0)

    def _query(self, X: Any, y: Any = None, **keywords: Any) -> Query:
        given = self._arguments(X, y, keywords)
        record = self._record
        measured = _measured(given, record.known_spread)
        raw, sampling = self._query_weights(measured.rows, given.weight)
        return Query(*self._model(), raw.apply(partial(_as_grains, record)), sampling=sampling)

    @property
    def _blank(self) -> Mixture:
        """The mixture that was fitted, without its parameters."""
        return _mixture(self._record, bool(self._record.free["mean"]))

    @remembered
    def _model(self) -> tuple[Mixture, Array]:
        """The fitted mixture and its parameters."""
        return self._blank, self._blank.from_estimates(self._estimates())

    def _table(self) -> Table:
        return self._blank.table

    def _wording(self) -> Wording:
        spread = self._record.known_spread
        added = f", plus a spread of {spread:g}" if spread else ""
        return Wording(self._record.model_type, f"with known errors{added}", {}, "")
