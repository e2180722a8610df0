"""The methods of `ErrorsInVariablesRegression`, with its choice of components.

Components are added while the BIC falls. But large errors can hide a shape from the BIC although it
still biases a slope, so the first component that the BIC refuses is kept if it moves a slope.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from scipy.special import softmax
from scipy.stats import chi2
from sklearn.base import clone
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from ..._data.labels import check_columns
from ..._data.measurements import Measurements
from ..._data.observations import read_observations
from ..._engine.core.block import Block, Frame
from ..._engine.core.matrices import SMALLEST_VARIANCE, diagonal
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._engine.core.selected import SelectedMixture
from ..._engine.core.table import SHARED, Table
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import row_pass
from ..._engine.optimize.climb import Stopping, climb
from ..._engine.optimize.runs import Objective, Runs, Status
from ..._engine.search.effort import MANY_STARTS, ROUGH_TOL, STEPS_FROM_NEAR
from ..._estimator import diagnostics, settings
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
from ..gaussian.univariate import Distribution
from ..glm.design import Design
from ..glm.estimator import BaseRegression
from ..glm.held import free_axes
from ..glm.inputs import read_family, refuse_codes
from ..glm.observed import observation_of
from ..glm.problem import mixture_of
from ..glm.true_y import Doubt
from .components import LineComponents
from .parameters import ORTHOGONAL, Scales, line_attributes, squared_orthogonal_scatter
from .posterior import true_y
from .problem import (
    LEVEL,
    MOST_ROWS_TO_CHOOSE,
    LineProblem,
    LineRecord,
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
    """The maxima of the problem. A slope that is not determined is followed for few steps only."""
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


def _with_short_search(estimator: Any, problem: LineProblem) -> Any:
    """The estimator that tries further components.

    If no shape can bias a slope, its search is short: so few starts that it makes no moves, of
    which only the promising ones are finished.
    """
    if problem.shape_can_bias or estimator.n_init != "auto":
        return estimator
    short = clone(estimator).set_params(n_init=MANY_STARTS - 1, max_iter=_USUAL_STEPS)
    short._is_screened = True
    return short


def _best_size(estimator: Any, problem: LineProblem, rows: Rows, seed: int) -> Candidate:
    """The fit of these rows with the number of components that was given, or else the best."""
    kept = _fitted(estimator, problem.with_components(problem.model.n_components, rows), seed)
    if not problem.is_auto or (kept.maxima.proper[0] and kept.is_enough(seed)):
        return kept
    for_trials = _with_short_search(estimator, problem)
    for n_components in range(2, problem.most_components + 1):
        larger = _fitted(for_trials, problem.with_components(n_components, rows), seed)
        if not larger.maxima.proper[0]:
            break
        if larger.bic >= kept.bic:
            if kept.maxima.proper[0] and kept.is_corrected_by(larger):
                kept = larger
            break
        kept = larger
    return kept


def chosen(estimator: Any, problem: LineProblem, seed: int) -> Solution:
    """The fit to keep. If a sample or a short search has made the choice, a full one follows."""
    rows = problem.rows
    if rows.n_units > MOST_ROWS_TO_CHOOSE:
        rows = Rows.of_block(rows.sample(MOST_ROWS_TO_CHOOSE, (seed,)))
    kept = _best_size(estimator, problem, rows, seed)
    every = np.ones_like(problem.scales.follows)
    is_open = problem.tests_spreads and not problem.scales.follows.any()
    if is_open and kept.maxima.proper[0] and kept.wants_spreads(every):
        problem = problem.with_components(problem.model.n_components, problem.rows, every)
        kept = _best_size(estimator, problem, rows, seed)
    if rows is not problem.rows or kept.estimator is not estimator:
        whole = problem.with_components(kept.problem.model.n_components, problem.rows)
        kept = _fitted(estimator, whole, seed)
    return Solution(kept.problem, kept.maxima, kept.counts)


class BaseErrorsInVariablesRegression(BaseRegression[LineRecord]):
    """The methods of `hetmix_sklearn.ErrorsInVariablesRegression`."""

    _problem_type = LineProblem
    _record_type = LineRecord
    _keywords = ("offset", "trials", "sample_weight")
    _n_starts = 16

    __metadata_request__fit: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__score: ClassVar = dict.fromkeys(_keywords, True)

    target: Any
    background: str | None
    dispersion_: float
    covariances_: Array
    uncorrected_coef_: Array
    uncorrected_intercept_: float

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = self.target is None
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
        return self._expected_y(self._query(X, None, offset=offset, trials=trials, with_y=False))

    def _expected_y(self, query: Query) -> Array:
        """The mean (n,) of the true y, given all that the rows show."""
        model: Any = query.model
        components = model.components
        params = query.params[None]
        log_weights, own = model.split(params)
        background = components.observation.background

        def of_block(block: Block) -> tuple[Array]:
            logs, each = components.expected_y(own, block)
            means = (softmax(logs + log_weights[0, :, None], axis=0) * each).sum(axis=0)[0]
            if background and components.has_y:
                centre, scale, _ = components.scales.y
                flat = background.true_values(block.data, block.data.error_variances).mean()[-1]
                off_the_line = centre + scale * flat + block.data.response.offset[0]
                chances = model.e_step(params, block, -np.inf).with_background[-1, 0]
                means += chances * (off_the_line - means)
            return (means,)

        return row_pass(model, query.rows, of_block)[0]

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
        if isinstance(query.model, SelectedMixture):
            totals = query.totals()
            return totals.log_likelihood / totals.n_samples
        alone = self._query(X, y, with_y=False, offset=offset, trials=trials)
        of_both, of_covariates = (each.per_row(lambda logs, _: logs) for each in (query, alone))
        is_never_missing = not self._family.has_units

        def weight_of_y(block: Block) -> Array:
            return block.weight * (block.data.present[-1] | is_never_missing)

        (weight,) = np.hstack(query.rows.map(weight_of_y))
        if not weight.any():
            raise ValueError("Every row has a sample_weight of zero or no y.")
        return float(np.average(of_both - of_covariates, weights=weight))

    def denoise(self, X: Any, y: Any = None, **keywords: Any) -> Array:
        """Estimate the true y behind each row, missing values and limits included.

        Parameters
        ----------
        X, y : array-like or Measurements
            The rows, as `score` takes them.
        **keywords
            The per-row keywords of `score`.

        Returns
        -------
        means : ndarray of shape (n,)
            The posterior means under the fitted parameters: the shrunken values.
        """
        # The mean of `posterior` would be exact for only one of the limits in a row.
        self._asked("denoise", plug_in=True)
        self._check_errors_of_y(y)
        return self._expected_y(self._query(X, y, **self._all_keywords(keywords)))

    def _check_errors_of_y(self, y: Any) -> None:
        if self._record.y_has_errors and not (y is None or isinstance(y, Measurements)):
            raise ValueError(
                "This model was fitted with errors in y, so it needs y as Measurements for these "
                "rows too. To mean exact values, pass Measurements(y, 0)."
            )

    def _true_y(self, X: Any, y: Any, keywords: Any, doubt: Doubt, new: bool) -> Distribution:
        self._check_errors_of_y(y)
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
        features = read_observations(X, None, fitted.units)
        if roles := fitted.roles:
            check_columns(self, features.n_true, features.true_names)
        if not isinstance(X, Measurements):
            if roles and roles.noisy.size:
                raise ValueError(
                    "This model was fitted with errors in X, so it needs X as Measurements for "
                    "these rows too. To mean exact values, pass Measurements(X, 0)."
                )
            refuse_codes(X, features)
        target = roles.target if roles else self.target
        return line_arguments(family, features, y, target, keywords, fitted)

    def _solved(self, problem: LineProblem, seed: int) -> Solution:
        has_choice = problem.is_auto or problem.tests_spreads
        return (chosen if has_choice else _solved_short_of_infinity)(self, problem, seed)

    def _query(self, X: Any, y: Any = None, with_y: bool = True, **keywords: Any) -> Query:
        given = self._arguments(X, y, keywords)
        if not with_y:
            given = given._replace(y=None, y_error_var=None, y_limit=None)
        family = self._family
        record = self._record
        model, params = self._model()
        scales = model.components.scales
        measured, _ = line_rows(family, given, scales.roles.target, scales.roles, self.error_tails_)
        raw, sampling = self._query_weights(measured.rows, given.weight)
        measured = measured._replace(rows=raw).pooled(record.variance_prior)
        measured, selection = record.with_selection(measured) if with_y else (measured, None)
        observation = observation_of(measured, scales.frame, record.background, selection)
        observation = replace(observation, lifted=True)
        components = replace(model.components, observation=observation, has_y=with_y)
        model = (Mixture if selection is None else SelectedMixture)(model.mixing, components)
        rows = measured.rows.apply(partial(scales.standardise, family))
        return Query(model, params, rows, sampling=sampling)

    @remembered
    def _model(self) -> tuple[Any, Array]:
        """The fitted mixture and its parameters. It has no `ObservationModel` yet.

        Its frame is the fit's, but it takes the exact covariates as they are, less their centre.
        """
        record = self._record
        n_exact = len(record.exact_centre)
        design = Design.plain(n_exact, np.arange(n_exact))._replace(centre=record.exact_centre)
        frame = Frame(record.centre, record.scale, error=0 * record.scale)
        follows = np.full(n_exact, "spread_coef" in record.free)
        scales = Scales(record.roles, frame, design, design, follows)
        blank: Any = None
        components = LineComponents(len(self.weights_), self._family, scales, blank)
        model = mixture_of(components, background=bool(record.background))
        return model, model.from_estimates(self._estimates())

    def _table(self) -> Table:
        record = self._record
        k = len(self.weights_)
        return self._table_with(
            line_attributes(
                self._family, record.roles, k, record.free, record.held, record.orthogonal
            )
        )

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
            self._title,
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
    # The first component's share of a shared parameter is the whole change.
    layout = line.layout
    moves = np.eye(layout.width, layout.index.size).reshape(-1, *layout.index.shape)
    locations = np.tensordot(axes.T, moves[line.columns_of("slope", "coef")], 1)[None]
    of_scatter = moves[layout.columns["dispersion"]].sum(axis=0, keepdims=True)
    return Linearised(studies, locations, of_scatter, exact=not line.d, shows_scatter=True)


def covariates_of(line: Any) -> Array:
    """The columns of X that have an entry in ``coef_``, for plots."""
    return line._record.roles.covariates
