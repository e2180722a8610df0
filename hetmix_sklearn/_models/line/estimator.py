"""The methods of `ErrorsInVariablesRegression`, with its choice of components.

They are added while the BIC falls. But large errors hide a shape from the BIC long before it stops
biasing a slope, so the first component that the BIC refuses is kept if it moves one.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.base import RegressorMixin, clone
from sklearn.utils import Tags

from ..._data.labels import check_columns
from ..._data.measurements import Measurements
from ..._data.observations import read_observations
from ..._engine.core.block import Block, Frame
from ..._engine.core.matrices import SMALLEST_VARIANCE, diagonal
from ..._engine.core.mixing import weights_attributes
from ..._engine.core.protocol import Sums
from ..._engine.core.table import SHARED, Table
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import row_pass, total_pass
from ..._engine.optimize.runs import Runs, Status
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
from ..gaussian.kernels import transform
from ..glm.design import Design
from ..glm.families import FAMILIES
from ..glm.family import Family
from ..glm.held import free_axes
from ..glm.inputs import read_family
from .components import LineComponents, with_free_weights
from .parameters import Scales, line_attributes
from .problem import LineProblem, LineRecord, without_spread
from .rows import line_arguments, line_rows
from .terms import Joint, LineTerms, Predictor

# A sample of so many rows chooses the number of components, which bounds the time that takes.
_MOST_ROWS_TO_CHOOSE = 20_000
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
        fit = self.louis.fit
        line = self.problem.components.line
        (spread,) = line.parts(fit.model.split(fit.params).components).spread
        variances, axes = np.linalg.eigh(spread)
        precisions = axes**2 @ (1 / np.maximum(variances, SMALLEST_VARIANCE))

        def hidden(block: Block) -> float:
            errors = block.data.measured.error_variances[:-1, 0]
            return np.minimum(precisions[:, None] * errors, 1).sum(axis=0) @ block.weight[0]

        share = sum(fit.rows.map(hidden)) / fit.rows.total_weight
        if self.problem.shape_can_bias:
            share *= self.problem.n_samples
        return share < _NEGLIGIBLE_SHIFT**2 and not symptoms(fit, (seed, 3))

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


def chosen(estimator: Any, problem: LineProblem, seed: int) -> Solution:
    """The fit to keep. Of many rows, a sample makes the choice."""

    def fitted(n_components: int, rows: Rows) -> Candidate:
        other = problem.with_components(n_components, rows)
        _, maxima, counts = _solved_short_of_infinity(estimator, other, seed)
        return Candidate(estimator, other, maxima, counts)

    rows = problem.rows
    if rows.n_units > _MOST_ROWS_TO_CHOOSE:
        rows = Rows.of_block(rows.sample(_MOST_ROWS_TO_CHOOSE, (seed,)))
    kept = fitted(1, rows)
    most = 1 if kept.maxima.proper[0] and kept.is_enough(seed) else problem.most_components
    for n_components in range(2, most + 1):
        larger = fitted(n_components, rows)
        if not larger.maxima.proper[0]:
            break
        if larger.bic >= kept.bic:
            if kept.maxima.proper[0] and kept.is_corrected_by(larger):
                kept = larger
            break
        kept = larger
    if rows is not problem.rows:
        kept = fitted(kept.problem.model.n_components, problem.rows)
    return Solution(kept.problem, kept.maxima, kept.counts)


class BaseErrorsInVariablesRegression(RegressorMixin, BaseMixture[LineRecord]):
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
        errors of 0. A ``target`` column must be there, and is not used.
        """
        query = self._query(X, None, offset=offset, trials=trials, with_y=False)
        family = self._family
        y = self._scales.y

        def means(block: Block) -> tuple[Array]:
            log_joint, eta = _given_covariates(query, block)
            rows = block.data.response
            each = family.mean_over(y.centre + y.scale * eta.mean + rows.offset, eta.variance, rows)
            return ((softmax(log_joint, axis=0) * each).sum(axis=0)[0],)

        return row_pass(query.model, query.rows, means)[0]

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """The weighted mean of log p(y | measured covariates), over the rows with a y; not R²."""
        query = self._scored(X, y, offset=offset, trials=trials, sample_weight=sample_weight)
        constants = -np.log(self._scales.x.scale * np.sqrt(2 * np.pi))
        y_is_measured = self._family.has_units

        def totals(block: Block) -> list[float]:
            missing = block.data.measured.missing[:, 0]
            log_joint, _ = _given_covariates(query, block)
            of_covariates = logsumexp(log_joint, axis=0) + constants @ ~missing[:-1]
            of_both = query.model.e_step(query.params[None], block, -np.inf).log_likelihood
            weight = block.weight * ~(missing[-1] & y_is_measured)
            return [np.vdot(of_both - of_covariates, weight), weight.sum()]

        total, weight = total_pass(query.model, query.rows, totals)
        if not weight:
            raise ValueError("Every row has a sample_weight of zero or no y.")
        return float(total / weight)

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
        return (chosen if problem.is_auto else _solved_short_of_infinity)(self, problem, seed)

    def _query(self, X: Any, y: Any = None, with_y: bool = True, **keywords: Any) -> Query:
        given = self._arguments(X, y, keywords)
        if not with_y:
            given = given._replace(y=None, y_error_var=None, y_limit=None)
        family = self._family
        scales = self._scales
        raw, _ = line_rows(family, given, scales.roles.target, scales.roles)
        raw, sampling = self._query_weights(raw, given.weight)
        rows = raw.apply(partial(scales.standardise, family))
        return Query(*self._model(), rows, sampling=sampling)

    @remembered
    def _model(self) -> tuple[Any, Array]:
        """The fitted mixture and its parameters."""
        scales = self._scales
        # The basis of a plain design is the identity, and so serves as `Line.to_response`.
        components = LineComponents(len(self.weights_), self._family, scales, scales.design.basis)
        model = with_free_weights(components)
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
        return Scales(record.roles, frame, design, design)

    def _table(self) -> Table:
        k = len(self.weights_)
        free = self._record.free
        own = line_attributes(self._family, self._record.roles, k, free, self._record.held)
        return Table((*weights_attributes(k, free["weights"]), *own))

    def _with_derived(self, arrays: Arrays) -> Arrays:
        derived = {"stds": np.sqrt(diagonal(np.asarray(arrays["covariances"])))}
        if self._family.has_units:
            derived["scatter"] = np.sqrt(arrays["dispersion"])
        return {key: np.asarray(value) for key, value in (arrays | derived).items()}

    def _unbounded(self) -> Arrays:
        free = self._record.free
        return {key: free[key] for key in ("intercept", "coef")}

    def _wording(self) -> Wording:
        family = self._family
        free = self._record.free["dispersion"]
        label = "intrinsic scatter" if family.has_units else str(family.dispersion_label)
        return Wording(
            f"{family.name} family",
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
    if not components.family.has_units or np.any(block.data.measured.limit):
        return None
    step = fit.model.e_step(fit.params[None], block)
    terms = cast(LineTerms, step.terms)
    line = terms.line
    parts = line.parts(terms.params)
    _, z, precision, _ = terms.shown
    true = terms.joint.mean[:-1] + transform(parts.spread, transform(line.lift(parts), z))
    design = np.empty((line.d + len(line.to_response), *step.memberships.shape))
    design[: line.d] = true + line.origin[:, None, None, None]
    design[line.d :] = (line.to_response @ terms.design)[:, None, None]
    precision = np.broadcast_to(precision[-1], step.memberships.shape).ravel()
    (axes,) = free_axes(components.held, np.arange(len(design))[None])
    studies = Studies(
        variance=parts.dispersion[0, 0],
        weight=(step.memberships * block.weight * block.data.measured.present[-1]).reshape(1, -1),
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


def _given_covariates(query: Query, block: Block) -> tuple[Array, Predictor]:
    """Find log α f(w) of each component (K, 1, n), without the constant, and η given w."""
    model = query.model
    mixing, own = model.split(query.params[None])
    line = cast(LineComponents, model.components).line
    eta = Joint.of(line, own, block.data).predictor()
    return eta.shown.log_density + model.mixing.log_weights(mixing, block), eta
