"""The problem that `ErrorsInVariablesRegression` fits, and what a fit leaves open."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np
from scipy.stats import chi2

from ..._data.units import factor, unit_of
from ..._engine.core.block import Block, Frame, add_records, map_arrays
from ..._engine.core.matrices import SMALLEST_VARIANCE
from ..._engine.core.protocol import Sums
from ..._engine.core.restricted import RestrictedMixture
from ..._engine.core.selected import LEAST_LOG_CHANCE
from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import Stopping
from ..._engine.search.schedule import Search
from ..._engine.search.single import searched
from ..._estimator import settings
from ..._estimator.normal import restricted
from ..._estimator.problem import Findings
from ..._estimator.reader import Arguments, read_columns
from ..._estimator.report.phrases import counted, listed
from ..._inference.checks import informative
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._typing import Array, Arrays
from ..gaussian.accuracy import FIRST_NODES
from ..gaussian.covariates import Designs
from ..gaussian.observation import ObservationModel
from ..gaussian.refined import RefinedRecord
from ..gaussian.selection import selected_mixture
from ..glm.components import RegressionComponents
from ..glm.design import SLIGHT, Design
from ..glm.family import Family
from ..glm.held import Held
from ..glm.observed import MeasuredResponses, ObservedComponents
from ..glm.problem import BaseRegressionProblem, build_design, cancels, mixture_of
from .components import LineComponents
from .outliers import sway
from .parameters import ORTHOGONAL, Parts, Roles, Scales
from .rows import line_rows, target_column

# The level at which a fit rejects a spread of 0 in x, equal spreads, or that it has no outliers.
LEVEL = 0.01
# A sample of so many rows chooses the model and is searched for outliers, which bounds the time.
MOST_ROWS_TO_CHOOSE = 20_000
# A standard error above this, on the scale of η, means that a coefficient has no finite best value.
_SEPARATED = 30


def without_spread(fit: Fit, components: LineComponents) -> int | None:
    """The noisy covariate that is most in a direction along which x might not vary, if any."""
    line = components.line
    if not line.d or not np.isfinite(fit.sums.log_likelihood[0]):
        return None
    _, scale, error = components.scales.x
    precision = np.diag(1 / (np.square(error / scale) + 1e-6))
    params = fit.params.copy()
    own = fit.model.split(params).components[:, : line.layout.width]
    own[:], weakest = line.squeezed(own, fit.estimates["weights"], precision)
    own[:] = components.with_fixed(own)
    if not fit.table.free["coef"][components.scales.roles.is_noisy][weakest]:
        return None
    deviance = 2 * (fit.sums.log_likelihood - fit.objective.at(params[None]).height)[0]
    is_rejected = deviance > chi2.isf(LEVEL, line.d + 2 * line.n_components - 1)
    return None if is_rejected else weakest


def separated_coefficients(louis: Louis) -> Arrays:
    """Masks of the coefficients whose variance is mostly along directions with next to no data."""
    fit = louis.fit
    layout = fit.model.layout
    columns = layout.positions("slope", "coef")
    root = np.nan_to_num(louis.root_along(np.eye(layout.size)[columns]))
    directions, errors, _ = np.linalg.svd(root, full_matrices=False)
    loadings = fit.jacobian[:, columns] @ directions * errors
    loose = np.hypot.reduce(loadings * (errors > _SEPARATED), axis=1, initial=0)
    firm = np.hypot.reduce(loadings * (errors <= _SEPARATED), axis=1, initial=0)
    masks = fit.table.unflatten(loose > firm)
    return {key: masks[key] for key in ("intercept", "coef")}


# n_components="auto" tries no more than so many.
MOST_AUTO_COMPONENTS = 6


@dataclass(frozen=True, kw_only=True)
class LineRecord(RefinedRecord):
    """What a line remembers, in the user's units.

    Attributes
    ----------
    roles : Roles
    centre, scale : arrays of shape (d + 1,)
        The frame of the noisy covariates and y.
    exact_centre : array
        The centre of the exact covariates.
    x_limit_var
        What ``limit_var`` is for y, for the columns of X.
    n_nodes
        As in `GaussianRecord`.
    orthogonal : bool
        Whether the orthogonal scatter is among the estimates.
    y_has_errors : bool
        Whether y came with errors.
    """

    nested = RefinedRecord.nested | {"roles": Roles}

    roles: Any = None
    centre: Any = None
    scale: Any = None
    exact_centre: Any = None
    x_limit_var: Any = None
    n_nodes: int = FIRST_NODES
    orthogonal: bool = False
    y_has_errors: bool = False


@dataclass(frozen=True, kw_only=True)
class _RestrictedLine(RestrictedMixture):
    """REML that allows for the fitted slopes of ``n_noisy`` covariates too.

    Those move the covariance of the rows, and so cannot be integrated out. But each takes as much
    from the scatter of y as the intercept does, whose term is therefore counted once more for each.
    With equal errors, the variance of y about its regression on w then has the divisor of least
    squares. With unequal ones, that holds on average over the covariates.
    """

    of_intercept: RestrictedMixture
    n_noisy: int

    @classmethod
    def of(cls, model: RestrictedMixture) -> Self:
        if not model.table.free["intercept"]:
            raise ValueError(
                "reml=True cannot allow for the slope of a noisy X without a fitted intercept. Set "
                "reml=False, or leave fit_intercept and fixed_intercept at their defaults."
            )
        intercept = np.eye(model.layout.size)[:, model.layout.positions("coef")[:1]]
        return cls(
            model.mixing,
            model.components,
            locations=model.locations,
            n_slopes=0,
            of_intercept=replace(model, locations=intercept),
            n_noisy=model.n_slopes,
        )

    def restricted_sums(self, plain_pass: Any, *arguments: Any) -> Sums:
        return map_arrays(
            lambda sums, once, plain: sums + self.n_noisy * (once - plain),
            super().restricted_sums(plain_pass, *arguments),
            self.of_intercept.restricted_sums(plain_pass, *arguments),
            plain_pass(*arguments),
        )


def _of_response(block: Block) -> Block:
    return replace(block, data=block.data.response)


def _mean_coef(rows: Rows) -> Array:
    """Estimate B' by least squares, in which imprecise values count for less."""

    def sums(block: Block) -> tuple[Array, Array]:
        data = block.data
        design = data.mean_design[:, 0]
        weighted = block.weight / (1 + data.error_variances[:-1]) * design
        return weighted @ design.T, weighted @ data.values[:-1].mT

    gram, moments = add_records(rows.map(sums))
    return (np.linalg.pinv(gram, hermitian=True) @ moments)[:, 1:, 0].T


def _uncorrected_rows(components: LineComponents, block: Block) -> Block:
    """The block of the regression that takes w for x."""
    data = block.data
    design = components.line.regressors(data.values[:-1], data.mean_design)
    # A row with a gap or a limit in X gives only the least information, in case no row is whole.
    hidden = data._replace(curves=None).hidden
    lacking = hidden is not None and hidden[:-1].any(axis=0)
    weight = block.weight * np.where(lacking, SLIGHT, 1)
    if not components.family.has_units:
        return Block(data.response._replace(design=design), block.constant, weight)
    fields = {
        name: getattr(data, name) for name in ("values", "missing", "limit", "floor", "curves")
    }
    of_y = map_arrays(lambda array: array[-1:], MeasuredResponses(**fields))
    constant = data.mean_design[:1]
    response = of_y._replace(
        errors=data.error_variances[-1:],
        mean_design=np.concatenate([constant, 0 * constant, design]),
        dof=data.dof if data.tailed[-1].any() else None,
    )
    return Block(response, block.constant, weight * data.present[-1])


def _plain_fit(components: LineComponents, rows: Rows) -> Parts:
    """Fit the regression that takes w for x, and that of w on the exact covariates."""
    line = components.line
    n_features = line.d + len(line.to_response) - 1
    design = Design.plain(n_features, np.arange(n_features))
    frame = Frame(np.zeros(1), np.ones(1))
    # The constraints are on the same coefficients, but their values are in other units.
    held = components.held and components.held._replace(values={})
    regression = RegressionComponents(1, components.family, design, frame, held)
    if components.family.has_units:
        of_y = ObservationModel(1, None, correlated=False, some_exact=True, lifted=True)
        regression = ObservedComponents.of(regression, of_y)
    model = mixture_of(regression)
    search = Search(model, Stopping(tol=1e-4, max_iter=30), (0,))
    runs = searched(search, rows.apply(partial(_uncorrected_rows, components)), np.empty(0), 1)
    found = np.nan_to_num(model.split(runs.params[0, 0]).components)
    phi = found[:1].clip(1e-3) if line.fits_dispersion else np.full(1, line.fixed_dispersion)
    slope, coef = np.split(found[components.family.has_dispersion :], [line.d])
    return Parts(np.empty(0), np.empty(0), phi, slope, coef, _mean_coef(rows))


def _read_scatter(scatter: Any, y_unit: str | None, family: Family) -> float:
    """The parameter ``scatter`` in the unit of y, or NaN if it is to be fitted."""
    if scatter is None:
        return np.nan
    if (unit := unit_of(scatter)) is not None and not np.ndim(scatter):
        scatter = float(scatter.value) * factor("scatter", unit, y_unit, of="y is")
    if not isinstance(scatter, Real) or not 0 <= float(scatter) < np.inf:
        raise ValueError(f"scatter must be None or a number of at least 0, got {scatter!r}.")
    if not family.has_units:
        raise ValueError(f"scatter is that of a Gaussian y, and family={family.name!r} has none.")
    return float(scatter)


class LineProblem(BaseRegressionProblem):
    """The checked parameters and rows of one call of `fit`."""

    misfit_display = ""
    misfit_advice = (
        "Look for outliers, and compare the intervals with robust=True. Else try more components "
        "for the covariates, or another scale."
    )
    advice_without_y = " If y is a column of X, name it in the parameter target."
    tolerated = ("few_rows",)
    components: LineComponents

    def __init__(self, estimator: Any, given: Arguments, earlier: LineRecord) -> None:
        super().__init__(estimator, given, earlier)
        # What a fit has chosen stays, for a warm start and for its profiles.
        is_new = not (earlier.model_type or estimator._is_warm())
        k = estimator.n_components
        self.is_auto = isinstance(k, str) and k == "auto"
        if self.is_auto:
            k = 1 if is_new else len(estimator.weights_)
            self.is_auto = is_new and not self.record.reml
        settings.check_integer("n_components", k, 1)
        family = self.family
        scatter = _read_scatter(estimator.scatter, given.y_unit, family)
        target = target_column(estimator.target, family, given.X)
        measured, self.roles = line_rows(
            family, given, target, None, self.record.error_tails, self.has_background
        )
        d = len(self.roles.noisy)
        if not d:
            k = 1
            self.is_auto = False
        settings.check_size(
            self.n_features, k, k * (d + 1) * (d + 2) // 2 + (d + 1) * self.n_features
        )
        raw = self._pooled(self.weighted(measured.rows, k), measured)
        self.measured = measured._replace(rows=self.in_order(raw))
        frame = self._frame()
        raw, observation = self._observed(raw, frame, earlier)
        self.n_samples = raw.total_weight

        design, response_design = self._designs(raw.apply(_of_response))
        n_coefficients = d + response_design.basis.shape[1]
        if not n_coefficients:
            raise ValueError("There is no coefficient to fit: fit_intercept is False, and X is 0.")
        asked = estimator.spread_covariates
        self.tests_spreads = isinstance(asked, str) and asked == "auto"
        if self.tests_spreads:
            follows = np.full(
                self.roles.exact.size, not is_new and hasattr(estimator, "spread_coef_")
            )
            self.tests_spreads = is_new and d > 0 and design.basis.shape[1] > 1
        else:
            follows = self._read_spread_covariates(asked, given, design)
        scales = Scales(self.roles, frame, design, response_design, follows)
        self.rows = raw.apply(partial(scales.standardise, family))
        # A model that was saved in format 2 keeps the estimates that it had.
        orthogonal = family.has_units and (earlier.orthogonal or not earlier.model_type)
        self.components = LineComponents(
            k,
            family,
            scales,
            replace(observation, lifted=True),
            fixed_dispersion=(scatter / frame.scale[-1]) ** 2,
            orthogonal=orthogonal,
        )
        names = None if self.feature_names is None else self.feature_names[self.roles.covariates]
        held = Held.read(estimator, scales.coefficients, n_coefficients, self.aliased(), names)
        components = replace(self.components, held=held)
        self.components = replace(components, plain=_plain_fit(components, self.rows))
        if not self.shape_can_bias and (given.y_error_var is not None or not np.isnan(scatter)):
            self.deviations = LineComponents.deviations
        if family.has_units and not measured.laws:
            self.misfit_advice = (
                "For outliers, set background='uniform'; for a cut, give bounds= in Measurements. "
                "Else try more components for the covariates, or another scale."
            )
        self.remember(
            held=held.masks if held else {},
            roles=self.roles,
            centre=frame.centre,
            scale=frame.scale,
            exact_centre=design.centre,
            x_limit_var=given.X.limit_var,
            y_has_errors=given.y_error_var is not None,
            n_nodes=earlier.n_nodes,
            orthogonal=orthogonal,
        )
        self._build_model()

    def _read_spread_covariates(self, asked: Any, given: Arguments, design: Design) -> Array:
        """The mask of the exact covariates that the parameter lists."""
        columns = read_columns("spread_covariates", asked, given.X)
        varying = self.roles.exact[design.own_columns.any(axis=1)]
        for column in np.setdiff1d(columns, varying if self.roles.noisy.size else []):
            raise ValueError(
                f"spread_covariates holds column {self.feature(column)}. It must list exact "
                "columns of X that vary, and X needs a column with errors."
            )
        return np.isin(self.roles.exact, columns)

    def _build_model(self) -> None:
        components: Any = self.components
        self.model = mixture_of(self._with_tails(components), background=self.has_background)
        if components.observation.selection is not None:
            # Exact covariates change a row's chance of being selected.
            designs = Designs(components.scales.design if self.roles.exact.size else None)
            measured = self.measured._replace(designs=designs)
            self.model = selected_mixture(
                self.model, components, self.rows, measured, self.record.n_nodes
            )
        self.model = restricted(self, not self.shape_can_bias, slopes="slope")
        fits_scatter = components.line.fits_dispersion
        if fits_scatter and isinstance(self.model, RestrictedMixture) and self.model.n_slopes:
            self.model = _RestrictedLine.of(self.model)

    def _frame(self) -> Frame:
        """The frame of the noisy covariates and y. Only a Gaussian y is shifted and scaled."""
        frame = np.array(self.measured.frame())
        if not self.family.has_units:
            frame[:, -1] = [0, 1, 0]  # the centre, the scale and the error
        centre, scale, error = frame
        for j in np.flatnonzero(np.isnan(centre)).tolist():
            raise ValueError(f"There is no value of {self.checked_name(j)} in any row with weight.")
        centre[-1] *= self.intercept
        settings.check_scales(scale, self.checked_name)
        return Frame(centre, scale, error)

    def _designs(self, responses: Rows) -> tuple[Design, Design]:
        """The exact covariates' designs for x, which always has an intercept, and for y."""
        own = np.arange(self.roles.exact.size)
        columns = self._column_frame(responses, own, self.roles.exact)
        design = build_design(responses, columns, True, own, own[:0])
        if self.intercept:
            return design, design
        return design, build_design(responses, columns, False, own, own[:0])

    @property
    def scales(self) -> Scales:
        return self.components.scales

    @property
    def most_components(self) -> int:
        """The most components that "auto" tries."""
        return min(MOST_AUTO_COMPONENTS, self.rows.n_units // (2 * len(self.roles.noisy) + 4))

    @property
    def has_other_rows(self) -> bool:
        """Whether a selection or a background sets the rows apart from the line's population."""
        return self.has_background or self.components.observation.selection is not None

    @property
    def shape_can_bias(self) -> bool:
        """A plain linear fit needs only the mean and covariance of x to be right."""
        return self.has_other_rows or not (self.measured.is_normal and self.family.has_units)

    def with_components(self, n_components: int, rows: Rows, follows: Any = None) -> Self:
        """The same regression with so many components, on all of its rows or a sample.

        ``follows`` is as in `Scales`, or None to keep it.
        """
        scales = self.scales if follows is None else self.scales._replace(follows=follows)
        other = copy.copy(self)
        other.components = replace(self.components, n_components=n_components, scales=scales)
        other._build_model()
        other.rows = rows
        return other

    def _again(self, record: LineRecord) -> Self:
        # With a model_type, the choices would be those of an estimator that has been fitted.
        other = super()._again(replace(record, model_type=""))
        return other.with_components(self.model.n_components, other.rows, self.scales.follows)

    def sort_key(self, params: Array) -> Array:
        return self.model.layout.view(params, "mean")[..., :1].sum(axis=-1)

    def aliased(self) -> Arrays:
        of_y = self.scales.response_design.aliased
        coef = self.roles.joined(np.zeros_like(self.roles.noisy, dtype=bool), of_y[1:])
        of_x = dict.fromkeys(["means_coef", "spread_coef"], self.scales.design.aliased[1:])
        return {"intercept": of_y[0], "coef": coef, ORTHOGONAL: coef.any()} | of_x

    def is_estimable(self, slopes: Arrays) -> bool:
        along = np.r_[slopes["intercept"], slopes["coef"][~self.roles.is_noisy]]
        return cancels(along, self.scales.response_design.null)

    def checked_name(self, number: int) -> str:
        noisy = self.roles.noisy
        if number < len(noisy):
            return f"column {self.feature(noisy[number])} of X"
        return "y" if number == len(noisy) else "y about the line"

    def explain_collapse(self) -> str:
        return (
            "That happens when y has no errors and lies exactly on a line, or when there are no "
            "more rows than coefficients. Use fewer components, or give y its errors."
        )

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        plain = self.scales.coefficients(self.components.plain.regression)
        attributes = {f"uncorrected_{key}_": value[()] for key, value in plain.items()}
        found = Findings(attributes=attributes | {"n_components_": self.model.n_components})
        aliased = self.aliased()
        columns = self.roles.covariates
        found.messages |= self._collinear(aliased["intercept"], columns[aliased["coef"]])
        if (weakest := without_spread(fit, self.components)) is not None:
            others = ", alone or combined with the others" * (len(self.roles.noisy) > 1)
            found.messages["slope"] = (
                "The slope is not determined: the errors explain all, or nearly all, of the spread "
                f"of {self.checked_name(weakest)}{others}. The coefficients are arbitrary, and "
                "their intervals unbounded. Check that the errors are variances."
            )
            found.undetermined.update({key: fit.table.free[key] for key in plain})
            found.undetermined[ORTHOGONAL] = np.array(self.components.fixed_dispersion != 0)
            found.record["unbounded"] = True
        elif (self.family.is_discrete or not self.measured.is_normal) and louis is not None:
            found.undetermined = masks = separated_coefficients(louis)
            if masks["intercept"] or masks["coef"].any():
                terms = self._named(masks["intercept"], columns[masks["coef"]])
                found.messages["separation"] = (
                    f"There is separation in {terms}: some rows could be predicted "
                    "perfectly, so these have no finite best value, and no standard error. Their "
                    "profile intervals give any limit that there is."
                )
        chances = fit.sums.mixing.chances
        if chances and (chances.logs < LEAST_LOG_CHANCE).all():
            found.messages["window"] = (
                "The selection hides nearly all of the fitted population, so the estimates may "
                "hold only as a shape inside it. Check bounds and completeness, or widen them."
            )
        if self.family.has_units and not (self.has_background or found.messages):
            found.messages |= self._few_rows(fit)
        return found

    def _few_rows(self, fit: Fit) -> dict[str, str]:
        """A concern if a few outliers put a slope outside the interval that the others give it."""
        rng = np.random.default_rng(0)
        line = self.components.line
        block = fit.model.uncensor(fit.params, fit.rows.sample(MOST_ROWS_TO_CHOOSE, (0,)), rng)
        own = fit.model.split(fit.params).components
        distances, error_var, spread = self.components.deviations(own, block)
        used = (block.weight[0] > 0) & informative(distances, error_var)
        stds = np.sqrt(error_var + spread + SMALLEST_VARIANCE)[used]
        design = line.regressors(block.data.values[:-1], block.data.mean_design)[:, 0, used]
        if (found := sway((design / stds).T, distances[used] / stds, LEVEL, rng)) is None:
            return {}
        moves = np.vstack([found.change, found.margin.T])
        change, *margin = self.scales.coefficients(moves)["coef"]
        swayed = (abs(change) > np.hypot.reduce(margin)) & fit.table.free["coef"]
        if not swayed.any():
            return {}
        terms = self._named(False, self.roles.covariates[swayed])
        return {
            "few_rows": f"A few rows decide the slope of {terms}: it moves by about "
            f"{listed(f'{each:+.2g}' for each in change[swayed])} without "
            f"{counted(found.n_rows, 'row')} far off the line of the others. To allow for "
            "outliers, refit with background='uniform'; predict_proba(X, y) then shows them."
        }
