"""The problem that `ErrorsInVariablesRegression` fits, and what a fit leaves open."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import chi2

from ..._data.units import factor, unit_of
from ..._engine.core.block import Block, Frame, add_records
from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import Stopping
from ..._engine.search.schedule import Search
from ..._engine.search.single import searched
from ..._estimator import settings
from ..._estimator.normal import restricted
from ..._estimator.problem import Findings, Problem
from ..._estimator.reader import Arguments
from ..._estimator.record import Record
from ..._estimator.report.phrases import listed
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._typing import Array, Arrays
from ..gaussian.measured import frame_of
from ..glm.components import RegressionComponents
from ..glm.design import SLIGHT, Design
from ..glm.family import Family, Responses
from ..glm.held import Held
from ..glm.inputs import read_family
from ..glm.problem import build_design, cancels, collinear, feature_frame
from .components import LineComponents, with_free_weights
from .parameters import Parts, Roles, Scales
from .rows import line_rows, target_column

# The slope counts as determined once a spread of 0 in x is rejected at this level.
_LEVEL_OF_SPREAD = 0.01
# A standard error above this, on the scale of η, means that a coefficient has no finite best value.
_SEPARATED = 30


def without_spread(fit: Fit, components: LineComponents) -> int | None:
    """The noisy covariate that is most in a direction along which x might not vary, if any."""
    line = components.line
    if not line.d or not np.isfinite(fit.sums.log_likelihood[0]):
        return None
    precision = np.diag(1 / (components.scales.error_variances[:-1] + 1e-6))
    params = fit.params.copy()
    own = fit.model.split(params).components
    own[:], weakest = line.squeezed(own, fit.estimates["weights"], precision)
    own[:] = components.with_fixed(own)
    if not fit.table.free["coef"][components.scales.roles.is_noisy][weakest]:
        return None
    deviance = 2 * (fit.sums.log_likelihood - fit.objective.at(params[None]).height)[0]
    is_rejected = deviance > chi2.isf(_LEVEL_OF_SPREAD, line.d + 2 * line.n_components - 1)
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
class LineRecord(Record):
    """The roles of the columns, the frame of the noisy ones and y, and the exact ones' centre."""

    nested = Record.nested | {"roles": Roles}

    roles: Any = None
    centre: Any = None
    scale: Any = None
    exact_centre: Any = None


def _of_response(block: Block) -> Block:
    return replace(block, data=block.data.response)


def _measured_frame(block: Block) -> Frame:
    return frame_of(replace(block, data=block.data.measured), np.zeros(0))


def _has_limits(block: Block) -> bool:
    return (block.data.measured.limit * block.weight).any()


def _mean_coef(rows: Rows) -> Array:
    """Estimate Γ' by least squares, in which imprecise values count for less."""

    def sums(block: Block) -> tuple[Array, Array]:
        data, response = block.data
        weighted = block.weight / (1 + data.error_variances[:-1]) * response.matrix
        return weighted @ response.matrix.T, weighted @ data.values[:-1].mT

    gram, moments = add_records(rows.map(sums))
    return (np.linalg.pinv(gram, hermitian=True) @ moments)[:, 1:, 0].T


def _to_response(responses: Rows, design: Design, response_design: Design) -> Array:
    """Find `Line.to_response`. Without an intercept, the design of y is a part of that of x."""
    if response_design is design:
        return np.eye(design.basis.shape[1])

    def sums(block: Block) -> Array:
        of_x = design.of(block.data.design)[:, 0]
        of_y = response_design.of(block.data.design)[:, 0]
        return np.vstack([of_x, of_y]) * block.weight @ of_x.T

    gram, mixed = np.split(add_records(responses.map(sums)), [design.basis.shape[1]])
    return np.linalg.solve(gram, mixed.T).T


def _uncorrected_rows(components: LineComponents, block: Block) -> Block:
    """The block of the regression that takes w for x."""
    data, response = block.data
    line = components.line
    noisy = data.values[:-1] + line.origin[:, None, None]
    design = np.concatenate([noisy, np.tensordot(line.to_response, response.design, 1)])
    # A row with a gap gives only the least information, in case no row is whole.
    weight = block.weight * np.where(data.missing[:-1].any(axis=0), SLIGHT, 1)
    if not components.family.has_units:
        return Block(response._replace(design=design), block.constant, weight)
    observed = data.present[-1]
    error_var = data.finite_variances[-1]
    limit = None if data.limit is None else data.limit[-1]
    response = Responses(
        data.values[-1], design, 0 * error_var, observed=observed, error_var=error_var, limit=limit
    )
    return Block(response, block.constant, weight * observed)


def _plain_fit(components: LineComponents, rows: Rows) -> Parts:
    """Fit the regression that takes w for x, and that of w on the exact covariates."""
    line = components.line
    n_features = line.d + len(line.to_response) - 1
    design = Design.plain(n_features, np.arange(n_features))
    frame = Frame(np.zeros(1), np.ones(1))
    # The constraints are on the same coefficients, but their values are in other units.
    held = components.held and components.held._replace(values={})
    model = with_free_weights(RegressionComponents(1, components.family, design, frame, held))
    search = Search(model, Stopping(tol=1e-4, max_iter=30), (0,))
    runs = searched(search, rows.apply(partial(_uncorrected_rows, components)), np.empty(0), 1)
    found = np.nan_to_num(model.split(runs.params[0, 0]).components)
    phi, slope, coef = np.split(found, [line.n_dispersions, line.n_dispersions + line.d])
    phi = np.where(components.fits_dispersion, phi.clip(1e-3), components.fixed_dispersion)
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


class LineProblem(Problem):
    """The checked parameters and rows of one call of `fit`."""

    misfit_display = ""
    misfit_advice = "Try more components for the covariates, another family, or another scale."

    def __init__(self, estimator: Any, given: Arguments, earlier: LineRecord) -> None:
        super().__init__(estimator, given, earlier)
        k = estimator.n_components
        self.is_auto = isinstance(k, str) and k == "auto"
        if self.is_auto:
            # A number that a fit has chosen stays, for a warm start and for its profiles.
            is_new = not (earlier.model_type or estimator._is_warm())
            k = 1 if is_new else len(estimator.weights_)
            self.is_auto = is_new and not self.record.reml
        settings.check_integer("n_components", k, 1)
        settings.check_choice("fit_intercept", estimator.fit_intercept, (True, False))
        if given.y is None:
            raise ValueError(
                "ErrorsInVariablesRegression requires y to be passed, but the target y is None. "
                "If y is a column of X, name it in the parameter target."
            )
        self.family = family = read_family(estimator.family)
        scatter = _read_scatter(estimator.scatter, given.y_unit, family)
        target = target_column(estimator.target, family, given.X)
        raw, self.roles = line_rows(family, given, target, None)
        d = len(self.roles.noisy)
        if not d:
            k = 1
            self.is_auto = False
        settings.check_size(
            self.n_features, k, k * (d + 1) * (d + 2) // 2 + (d + 1) * self.n_features
        )
        raw = self.in_order(self.weighted(raw, k))
        self.n_samples = raw.total_weight
        self.has_limits = given.y_limit is not None and any(raw.map(_has_limits))

        intercept = bool(estimator.fit_intercept)
        frame = self._frame(raw, intercept)
        responses = raw.apply(_of_response)
        design, response_design = self._designs(responses, intercept)
        to_response = _to_response(responses, design, response_design)
        if d + len(to_response) == 0:
            raise ValueError("There is no coefficient to fit: fit_intercept is False, and X is 0.")
        self.scales = scales = Scales(self.roles, frame, design, response_design)
        self.rows = raw.apply(partial(scales.standardise, family))
        fixed_dispersion = (scatter / frame.scale[-1]) ** 2
        held = Held.read(
            estimator,
            lambda flat: scales.coefficients(*np.hsplit(flat, [d])),
            d + len(to_response),
            self.aliased(),
            None if self.feature_names is None else self.feature_names[self.roles.covariates],
        )
        components = LineComponents(k, family, scales, to_response, fixed_dispersion, held)
        self.components = replace(components, plain=_plain_fit(components, self.rows))
        self.model = with_free_weights(self.components)
        self.model = restricted(self, not self.shape_can_bias, slopes="slope")
        if not self.shape_can_bias and (given.y_error_var is not None or not np.isnan(scatter)):
            self.deviations = LineComponents.deviations
        self.remember(
            held=held.masks if held else {},
            model_type=family.name,
            roles=self.roles,
            centre=frame.centre,
            scale=frame.scale,
            exact_centre=design.centre,
        )

    def _frame(self, raw: Rows, intercept: bool) -> Frame:
        """The frame of the noisy covariates and y. Only a Gaussian y is shifted and scaled."""
        frame = np.array(Frame.join(raw.map(_measured_frame)))
        if not self.family.has_units:
            frame[:, -1] = [0, 1, 0]  # the centre, the scale and the error
        centre, scale, error = frame
        for j in np.flatnonzero(np.isnan(centre)).tolist():
            raise ValueError(f"There is no value of {self.checked_name(j)} in any row with weight.")
        centre[-1] *= intercept
        settings.check_scales(scale, self.checked_name)
        return Frame(centre, scale, error)

    def _designs(self, responses: Rows, intercept: bool) -> tuple[Design, Design]:
        """The exact covariates' designs for x, which always has an intercept, and for y."""
        exact = self.roles.exact
        columns = feature_frame(responses)
        settings.check_scales(columns.scale, lambda j: f"Column {self.feature(exact[j])} of X")
        build = partial(
            build_design, responses, columns, own=np.arange(exact.size), shared=exact[:0]
        )
        design = build(intercept=True)
        return design, design if intercept else build(intercept=False)

    @property
    def most_components(self) -> int:
        """The most components that "auto" tries."""
        return min(MOST_AUTO_COMPONENTS, self.rows.n_units // (2 * len(self.roles.noisy) + 4))

    @property
    def shape_can_bias(self) -> bool:
        """A linear fit without limits needs only the mean and covariance of x to be right."""
        return self.has_limits or not self.family.has_units

    def with_components(self, n_components: int, rows: Rows) -> "LineProblem":
        """The same regression with so many components, on all of its rows or a sample."""
        other = copy.copy(self)
        other.rows = rows
        other.components = replace(self.components, n_components=n_components)
        other.model = with_free_weights(other.components)
        return other

    def sort_key(self, params: Array) -> Array:
        return self.model.layout.view(params, "mean")[..., :1].sum(axis=-1)

    def aliased(self) -> Arrays:
        of_y = self.scales.response_design.aliased
        coef = self.roles.joined(np.zeros_like(self.roles.noisy, dtype=bool), of_y[1:])
        return {"intercept": of_y[0], "coef": coef, "means_coef": self.scales.design.aliased[1:]}

    def is_estimable(self, slopes: Arrays) -> bool:
        along = np.r_[slopes["intercept"], slopes["coef"][~self.roles.is_noisy]]
        return cancels(along, self.scales.response_design.null)

    @property
    def n_parameters(self) -> int:
        """Collinear columns count once."""
        held = self.components.held
        n_fixed = int(not np.isnan(self.components.fixed_dispersion))
        return self.model.layout.size - 1 - n_fixed - (held.n_fixed if held else 0)

    def checked_name(self, number: int) -> str:
        noisy = self.roles.noisy
        return f"column {self.feature(noisy[number])} of X" if number < len(noisy) else "y"

    def explain_collapse(self) -> str:
        return (
            "That happens when y has no errors and lies exactly on a line, or when there are no "
            "more rows than coefficients. Use fewer components, or give y its errors."
        )

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        plain = self.scales.coefficients(self.components.plain.slope, self.components.plain.coef)
        attributes = {f"uncorrected_{key}_": value[()] for key, value in plain.items()}
        found = Findings(attributes=attributes | {"n_components_": self.model.n_components})
        if terms := self._terms(self.aliased()):
            found.messages["collinear"] = collinear(terms)
        if (weakest := without_spread(fit, self.components)) is not None:
            others = ", alone or combined with the others" * (len(self.roles.noisy) > 1)
            found.messages["slope"] = (
                "The slope is not determined: the errors explain all, or nearly all, of the spread "
                f"of {self.checked_name(weakest)}{others}. The coefficients are arbitrary, and "
                "their intervals unbounded. Check that the errors are variances."
            )
            found.undetermined.update({key: fit.table.free[key] for key in plain})
            found.record["unbounded"] = True
        elif (self.family.is_discrete or self.has_limits) and louis is not None:
            found.undetermined.update(separated_coefficients(louis))
            if terms := self._terms(found.undetermined):
                found.messages["separation"] = (
                    f"There is separation in {listed(terms)}: some rows could be predicted "
                    "perfectly, so these have no finite best value, and no standard error. Their "
                    "profile intervals give any limit that there is."
                )
        return found

    def _terms(self, masks: Arrays) -> list[str]:
        columns = [f"column {self.feature(j)}" for j in self.roles.covariates[masks["coef"]]]
        return ["the intercept"] * int(masks["intercept"]) + columns
