"""The methods of `ErrorsInVariablesRegression`, with its choice of components.

They are added while the BIC falls. But large errors hide a shape from the BIC long before it stops
biasing a slope, so the first component that the BIC refuses is kept if it moves one.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2
from sklearn.base import RegressorMixin, clone
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from ..._data.labels import check_columns
from ..._data.measurements import Measurements
from ..._data.observations import read_observations
from ..._engine.core.block import Block, Frame
from ..._engine.core.matrices import SMALLEST_VARIANCE, TINY, diagonal
from ..._engine.core.mixing import weights_attributes
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._engine.core.selected import SelectedMixture
from ..._engine.core.table import SHARED, Table
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import row_pass
from ..._engine.optimize.climb import Stopping, climb
from ..._engine.optimize.runs import Objective, Runs, Status
from ..._engine.search.effort import ROUGH_TOL, STEPS_FROM_NEAR
from ..._estimator import diagnostics, settings
from ..._estimator.base import BaseMixture
from ..._estimator.fitting import Solution, solved, stopping
from ..._estimator.memory import remembered
from ..._estimator.problem import Query
from ..._estimator.reader import Arguments
from ..._estimator.report.concerns import Description, Wording
from ..._inference.checks import symptoms
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._inference.spreads import Linearised, Studies, linearised
from ..._typing import Array, Arrays
from ..gaussian.fitted_tails import ErrorTails
from ..gaussian.observation import ObservationModel
from ..gaussian.selection import Reach, with_selection
from ..gaussian.structure import TAIL_WEIGHT
from ..gaussian.univariate import Distribution
from ..glm.design import Design
from ..glm.families import FAMILIES
from ..glm.family import Family
from ..glm.held import free_axes
from ..glm.inputs import read_family
from ..glm.true_y import Doubt, TrueY
from .components import LineComponents, with_free_weights
from .parameters import ORTHOGONAL, Scales, line_attributes, squared_orthogonal_scatter
from .posterior import true_y
from .problem import (
    LEVEL,
    MOST_ROWS_TO_CHOOSE,
    LineProblem,
    LineRecord,
    observation_of,
    without_spread,
)
from .rows import line_arguments, line_rows
from .terms import LineTerms

# A bias of so many standard errors takes less than 0.005 from the coverage of a 95% interval.
_NEGLIGIBLE_SHIFT = 0.2
# Akaike's price of one parameter. A component that gains less cannot repay the noise of its shift.
_LEAST_GAIN = 1
# A run seldom takes more steps than this, unless its slope grows without end.
_USUAL_STEPS = 50


@dataclass(frozen=True)
class Candidate:
    """A problem with its maxima, best first, and how often each was found."""

    estimator: Any
    problem: LineProblem
    maxima: Runs
    counts: Array

    @cached_property
    def louis(self) -> Louis:
        stop = stopping(self.estimator, self.problem)
        return Louis(self.problem.fit_at(self.maxima.params[0], stop))

    @property
    def height(self) -> float:
        """The log-likelihood, less what it owes to slivers."""
        return self.maxima.log_likelihood[0] - self.maxima.sliver_gain[0]

    @property
    def bic(self) -> float:
        n_rows = max(self.problem.rows.total_weight, 2)
        return -2 * self.height + self.problem.n_parameters * np.log(n_rows)

    def faults(self) -> set[str]:
        """The names of the warnings that this fit would give."""
        fit = self.louis.fit
        found = self.problem.examine(fit, self.louis).messages
        found = diagnostics.faults(
            self.estimator, self.problem, fit, self.maxima, self.louis, found, 0, True
        )
        return set(found)

    def is_enough(self, seed: int) -> bool:
        """Whether no other shape could move the slopes, and the checks of fit ask for none.

        The shape only fills in the share of the true covariates' variance V that a row's errors S
        hide, which is below 1 and below S/V. The square of a shift, in standard errors, is at most
        about the sum of those shares if it is a bias, and their mean if it is noise.
        """
        if self.problem.has_other_rows:
            return False  # for the shape then says which rows are missing, or do not belong
        fit = self.louis.fit
        line = self.problem.components.line
        (spread,) = line.parts(fit.model.split(fit.params).components).spread
        variances, axes = np.linalg.eigh(spread)
        precisions = axes**2 @ (1 / np.maximum(variances, SMALLEST_VARIANCE))

        def hidden(block: Block) -> float:
            data = block.data
            errors = np.where(data.hidden, np.inf, data.error_variances)[:-1, 0]
            return np.minimum(precisions[:, None] * errors, 1).sum(axis=0) @ block.weight[0]

        share = sum(fit.rows.map(hidden)) / fit.rows.total_weight
        if self.problem.shape_can_bias:
            share *= self.problem.n_samples
        if share >= _NEGLIGIBLE_SHIFT**2:
            return False
        # No shape of x changes the distances from the line.
        return all(symptom.feature > line.d for symptom in symptoms(fit, (seed, 3)))

    def wants_spreads(self, follows: Array) -> bool:
        """Whether a likelihood-ratio test says that the spreads of x follow these covariates."""
        problem = self.problem
        larger = problem.with_components(problem.model.n_components, problem.rows, follows)
        n_added = larger.n_parameters - problem.n_parameters
        place = problem.model.layout.columns["spread_coef"].stop
        start = np.insert(self.maxima.params[:1], [place] * n_added, 0, axis=-1)
        stop = Stopping(ROUGH_TOL * problem.rows.one_row, STEPS_FROM_NEAR)
        run = climb(Objective(larger.model, larger.rows), start, stop, near=True)
        gain = run.log_likelihood[0] - self.maxima.log_likelihood[0]
        return run.proper[0] and 2 * gain > chi2.isf(LEVEL, n_added)

    def is_corrected_by(self, larger: "Candidate") -> bool:
        """Whether the ``larger`` model moves a slope, and has no fault that this one lacks."""
        has_errors = larger.problem.model.layout.size <= settings.MOST_PARAMETERS_WITH_ERRORS
        gains = larger.height - self.height > _LEAST_GAIN
        if not (self.problem.shape_can_bias and has_errors and gains):
            return False
        fit = self.louis.fit
        errors = fit.table.unflatten(self.louis.standard_errors)["coef"]
        shifts = np.abs(larger.louis.fit.estimates["coef"] - fit.estimates["coef"])
        return (shifts > _NEGLIGIBLE_SHIFT * errors).any() and larger.faults() <= self.faults()


def _solved_short_of_infinity(estimator: Any, problem: LineProblem, seed: int) -> Solution:
    """As `solved`, but a slope that is not determined is not followed on its way to infinity."""
    if estimator.max_iter != "auto":
        return solved(estimator, problem, seed)
    solution = solved(clone(estimator).set_params(max_iter=_USUAL_STEPS), problem, seed)
    maxima = solution.maxima
    if maxima.status[0] == Status.UNFINISHED:
        fit = problem.fit_at(maxima.params[0], stopping(estimator, problem))
        if without_spread(fit, problem.components) is None:
            return solved(estimator, problem, seed)
        maxima.status[0] = Status.CONVERGED
    return solution


def _fitted(estimator: Any, problem: LineProblem, seed: int) -> Candidate:
    _, maxima, counts = _solved_short_of_infinity(estimator, problem, seed)
    return Candidate(estimator, problem, maxima, counts)


def _best_size(estimator: Any, problem: LineProblem, rows: Rows, seed: int) -> Candidate:
    """The fit of these rows with the number of components that was given, or else the best."""

    def fitted(n_components: int) -> Candidate:
        return _fitted(estimator, problem.with_components(n_components, rows), seed)

    if not problem.is_auto:
        return fitted(problem.model.n_components)
    kept = fitted(1)
    most = 1 if kept.maxima.proper[0] and kept.is_enough(seed) else problem.most_components
    for n_components in range(2, most + 1):
        larger = fitted(n_components)
        if not larger.maxima.proper[0]:
            break
        if larger.bic >= kept.bic:
            if kept.maxima.proper[0] and kept.is_corrected_by(larger):
                kept = larger
            break
        kept = larger
    return kept


def chosen(estimator: Any, problem: LineProblem, seed: int) -> Solution:
    """The fit to keep. Of many rows, a sample makes the choice."""
    rows = problem.rows
    if rows.n_units > MOST_ROWS_TO_CHOOSE:
        rows = Rows.of_block(rows.sample(MOST_ROWS_TO_CHOOSE, (seed,)))
    kept = _best_size(estimator, problem, rows, seed)
    every = np.ones_like(problem.scales.follows)
    is_open = problem.tests_spreads and not problem.scales.follows.any()
    if is_open and kept.maxima.proper[0] and kept.wants_spreads(every):
        problem = problem.with_components(problem.model.n_components, problem.rows, every)
        kept = _best_size(estimator, problem, rows, seed)
    if rows is not problem.rows:
        whole = problem.with_components(kept.problem.model.n_components, problem.rows)
        kept = _fitted(estimator, whole, seed)
    return Solution(kept.problem, kept.maxima, kept.counts)


class BaseErrorsInVariablesRegression(TrueY, ErrorTails, RegressorMixin, BaseMixture[LineRecord]):
    """The methods of `hetmix_sklearn.ErrorsInVariablesRegression`."""

    _problem_type = LineProblem
    _record_type = LineRecord
    _keywords = ("offset", "trials", "sample_weight")
    _n_starts = 16

    __metadata_request__fit: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__score: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__predict: ClassVar = {"offset": True, "trials": True}

    family: str
    target: Any
    background: str | None
    dispersion_: float
    covariances_: Array
    uncorrected_coef_: Array
    uncorrected_intercept_: float

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        family = FAMILIES.get(str(self.family))
        tags.regressor_tags.poor_score = True  # for score is not R²
        tags.target_tags.required = self.target is None
        tags.target_tags.positive_only = family is not None and family.positive_only
        return tags

    @property
    def scatter_(self) -> float:
        if not (hasattr(self, "_state") and self._family.has_units):
            raise AttributeError("scatter_ is that of a fit with a Gaussian y.")
        return np.sqrt(self.dispersion_)

    @property
    def orthogonal_scatter_(self) -> float:
        return self.scatter_ / np.hypot.reduce(self.coef_, initial=1)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the regression and the distribution of the true covariates together.

        A fit that fails or is interrupted leaves the estimator as it was.

        Parameters
        ----------
        X : Measurements of shape (n, p), or array-like if all columns are exact
        y : array-like of shape (n,), or Measurements
            Left out if it is the column ``target`` of X.
        offset, trials, sample_weight : default=None
            As in `RegressionMixture`.

        Returns
        -------
        self
        """
        return self._fit(X, y, offset=offset, trials=trials, sample_weight=sample_weight)

    def predict(self, X: Any, *, offset: Any = None, trials: Any = None) -> Array:
        """The mean of y given each row's measured covariates and their errors, of shape (n,).

        Imprecise covariates are drawn in towards their populations. For the relation itself, give
        errors of 0. A ``target`` column must be there, and is not used. The mean is that of a row
        on the line, before any selection.
        """
        query = self._query(X, None, offset=offset, trials=trials, with_y=False)
        components = cast(LineComponents, query.model.components)
        own = query.model.split(query.params[None]).components
        weights = np.maximum(self.weights_, TINY)

        def means(block: Block) -> tuple[Array]:
            logs, each = components.expected_y(own, block)
            log_joint = logs + np.log(weights)[:, None, None]
            return ((softmax(log_joint, axis=0) * each).sum(axis=0)[0],)

        return row_pass(query.model, query.rows, means)[0]

    @available_if(lambda self: self.background is not None)
    def predict_proba(self, X: Any, y: Any = None, *, offset: Any = None) -> Array:
        """The probability (n, K + 1) of each component of the true covariates, given all of a row.

        The last column is the background's: the chance that the row is off the line.
        """
        query = self._scored(X, y, offset=offset)
        return query.per_row(lambda _, memberships: memberships)

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """The weighted mean of log p(y | measured covariates), over the rows with a y; not R².

        For rows with bounds or a completeness, it is that of the covariates and y together.
        """
        query = self._scored(X, y, offset=offset, trials=trials, sample_weight=sample_weight)
        model = query.model
        if isinstance(model, SelectedMixture):
            totals = query.totals()
            return totals.log_likelihood / totals.n_samples
        alone = self._query(X, y, with_y=False, offset=offset, trials=trials)
        params = query.params[None]
        family = self._family

        def of_covariates(block: Block) -> tuple[Array]:
            components = cast(LineComponents, alone.model.components)
            found = components.joint_terms(model.split(params).components, block)
            logs = alone.model.weigh(params, block, found, -np.inf).log_likelihood + block.constant
            return ((logs if family.has_units else logs - family.constant(block.data.response))[0],)

        def of_both(block: Block) -> tuple[Array, Array]:
            weight = block.weight * (block.data.present[-1] | (not family.has_units))
            return model.e_step(params, block, -np.inf).log_likelihood[0], weight[0]

        logs, weight = row_pass(model, query.rows, of_both)
        if not weight.any():
            raise ValueError("Every row has a sample_weight of zero or no y.")
        logs -= row_pass(model, alone.rows, of_covariates)[0]
        return float(np.average(logs, weights=weight))

    def _true_y(self, X: Any, y: Any, keywords: Any, doubt: Doubt, new: bool) -> Distribution:
        model, _, rows, *_ = self._query(X, y, with_y=not new, **keywords)
        fitted = self._estimates()

        def encoded(dispersion: Array, shift: Array) -> Array:
            moved = {
                "intercept": fitted["intercept"] + shift[0],
                "coef": fitted["coef"] + shift[1:],
            }
            return model.from_estimates(fitted | moved | {"dispersion": dispersion})

        sets = np.array(list(map(encoded, doubt.dispersions, doubt.shifts[:, 0])))
        return Distribution(*row_pass(model, rows, partial(true_y, model, sets, doubt, new)))

    def _read(self, X: Any, y: Any, keywords: dict[str, Any], fitted: LineRecord) -> Arguments:
        family = read_family(fitted.model_type or self.family)
        roles = fitted.roles
        if roles is None:
            return line_arguments(family, X, y, self.target, keywords, fitted)
        observations = read_observations(X, None, fitted.units)
        check_columns(self, observations.n_true, observations.true_names)
        if roles.noisy.size and not isinstance(X, Measurements):
            raise ValueError(
                "This model was fitted with errors in X, so it needs X as Measurements for these "
                "rows too. To mean exact values, pass Measurements(X, 0)."
            )
        return line_arguments(family, X, y, roles.target, keywords, fitted)

    def _solved(self, problem: LineProblem, seed: int) -> Solution:
        has_choice = problem.is_auto or problem.tests_spreads
        return (chosen if has_choice else _solved_short_of_infinity)(self, problem, seed)

    def _query(self, X: Any, y: Any = None, with_y: bool = True, **keywords: Any) -> Query:
        given = self._arguments(X, y, keywords)
        if not with_y:
            given = given._replace(y=None, y_error_var=None, y_limit=None)
        family = self._family
        scales = self._scales
        record = self._record
        measured, _ = line_rows(family, given, scales.roles.target, scales.roles, self.error_tails_)
        raw, sampling = self._query_weights(measured.rows, given.weight)
        measured = measured._replace(rows=raw).pooled(record.variance_prior)
        selection = None
        if with_y:
            reach = None
            if measured.completeness is not None:
                reach = record.reach.holding(measured) if record.reach else Reach.of(measured)
            measured, selection = with_selection(measured, reach)
        model, params = self._model()
        observation = observation_of(measured, scales.frame, record.background, selection)
        components = replace(model.components, observation=observation)
        model = (Mixture if selection is None else SelectedMixture)(model.mixing, components)
        rows = measured.rows.apply(partial(scales.standardise, family))
        return Query(model, params, rows, sampling=sampling)

    @remembered
    def _model(self) -> tuple[Any, Array]:
        """The fitted mixture and its parameters. It has no `ObservationModel` yet."""
        scales = self._scales
        blank = cast(ObservationModel, None)
        # The basis of a plain design is the identity, and so serves as `Line.to_response`.
        components = LineComponents(
            len(self.weights_), self._family, scales, scales.design.basis, blank
        )
        model = with_free_weights(components, bool(self._record.background))
        return model, model.from_estimates(self._estimates())

    @property
    def _family(self) -> Family:
        return FAMILIES[self._record.model_type]

    @property
    def _scales(self) -> Scales:
        """The fit's frame, with the exact covariates as they are but for their centre."""
        record = self._record
        n_exact = len(record.exact_centre)
        design = Design.plain(n_exact, np.arange(n_exact))._replace(centre=record.exact_centre)
        frame = Frame(record.centre, record.scale, error=0 * record.scale)
        return Scales(
            record.roles, frame, design, design, np.full(n_exact, "spread_coef" in record.free)
        )

    def _table(self) -> Table:
        k = len(self.weights_)
        record = self._record
        free = record.free | ({"orthogonal_scatter": np.array(False)} if record.orthogonal else {})
        own = line_attributes(self._family, record.roles, k, free, record.held)
        weights, *rest = weights_attributes(k, free["weights"], bool(record.background))
        return Table((weights, *own, *[TAIL_WEIGHT] * record.fits_tails, *rest))

    def _with_derived(self, arrays: Arrays) -> Arrays:
        derived = {"stds": np.sqrt(diagonal(np.asarray(arrays["covariances"])))}
        if self._family.has_units:
            derived["scatter"] = np.sqrt(arrays["dispersion"])
            derived["orthogonal_scatter"] = np.sqrt(squared_orthogonal_scatter(arrays))
        return {key: np.asarray(value) for key, value in (arrays | derived).items()}

    def _unbounded(self) -> Arrays:
        free = self._record.free
        across = free["dispersion"] | (self.dispersion_ > 0)
        return {key: free[key] for key in ("intercept", "coef")} | {ORTHOGONAL: across}

    def _wording(self) -> Wording:
        family = self._family
        free = self._record.free["dispersion"]
        label = "intrinsic scatter" if family.has_units else str(family.dispersion_label)
        return Wording(
            f"{family.name} family" + ", on a uniform background" * bool(self._record.background),
            "with known errors",
            {label: [SHARED] * bool(free and self.dispersion_ == 0)},
            family.zero_dispersion or "The measurement errors explain all of that scatter.",
        )

    def _describe(self) -> Description:
        """Put the regression first, with the uncorrected one beside it."""
        found = super()._describe()
        plain = {key: np.full(value.shape, np.nan) for key, value in found.estimates.items()}
        plain |= {
            "intercept": np.asarray(self.uncorrected_intercept_),
            "coef": self.uncorrected_coef_,
        }
        return found._replace(
            entries=sorted(found.entries, key=lambda entry: entry.owner),
            with_errors=self._record.roles.noisy.size > 0,
            uncorrected=plain,
            is_line=True,
        )


@linearised.register
def _as_studies(components: LineComponents, fit: Fit, sums: Sums) -> Linearised | None:
    """The regression of a Gaussian y on the expected true covariates, as a single direction.

    A row is one study for each component, weighted by its membership.
    """
    block = fit.rows.gather()
    observation = components.observation
    has_laws = observation.curved or observation.tailed or np.any(block.data.limit)
    if not components.family.has_units or observation.selection is not None or has_laws:
        return None
    step = fit.model.e_step(fit.params[None], block)
    terms = cast(LineTerms, step.terms)
    line = terms.line
    parts = line.parts(fit.model.split(fit.params[None]).components)
    z, precision = terms.per_row
    design = terms.regressors
    precision = np.broadcast_to(precision[-1], step.memberships.shape).ravel()
    (axes,) = free_axes(components.held, np.arange(len(design))[None])
    studies = Studies(
        variance=parts.dispersion[0, 0],
        weight=(step.memberships * block.weight * block.data.present[-1]).reshape(1, -1),
        precision=precision[None],
        score=z[-1].reshape(1, -1),
        design=design.reshape(1, len(design), -1).mT @ axes,
    )
    # Noisy covariates add to the slope's score, so this regression alone is not at its maximum.
    moved = studies.design @ studies.given(np.zeros(1)).shift[0]
    studies = studies._replace(score=studies.score - precision * moved)
    free = np.isnan(components.fixed)
    moves = np.eye(free.shape[1], free.size).reshape(-1, *free.shape) * free
    columns = line.layout.columns
    locations = np.tensordot(axes.T, moves[columns["slope"].start : columns["coef"].stop], 1)[None]
    return Linearised(studies, locations, moves[columns["dispersion"]], not line.d, True)


def covariates_of(line: Any) -> Array:
    """The columns of X that have an entry in ``coef_``, for plots."""
    return line._record.roles.covariates
