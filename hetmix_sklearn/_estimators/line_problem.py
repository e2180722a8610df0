"""The problem that `ErrorsInVariablesRegression` fits."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.mixing import MixingWeights
from .._core.mixture import Mixture
from .._core.records import add_records
from .._errors_in_variables.components import LineComponents
from .._errors_in_variables.line import Parts
from .._errors_in_variables.scales import Roles, Scales
from .._execution.rows import Rows
from .._gaussian.measured import frame_of
from .._glm.components import RegressionComponents
from .._glm.design import Design
from .._glm.family import Responses
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._input.units import factor, unit_of
from .._optimize.climb import Stopping
from .._report.phrases import listed
from .._search.schedule import Search
from .._typing import Array, Arrays
from . import settings
from .line_faults import separated_coefficients, without_spread
from .line_rows import line_rows, target_column
from .problem import Findings, Problem
from .reader import Arguments
from .record import Record
from .regression_arguments import read_family
from .regression_design import build_design, cancels, collinear, feature_frame

MOST_AUTO_COMPONENTS = 6
# In the uncorrected fit, a row with a gap has this share of its weight.
_TRACE = 1e-9


@dataclass(frozen=True, kw_only=True)
class LineRecord(Record):
    """The roles of the columns, the frame of the noisy ones and y, and the exact ones' centre."""

    nested = Record.nested | {"roles": Roles}

    roles: Any = None
    centre: Any = None
    scale: Any = None
    exact_centre: Any = None


def _of_measured(block: Block) -> Block:
    return replace(block, data=block.data.measured)


def _of_response(block: Block) -> Block:
    return replace(block, data=block.data.response)


def _has_limits(block: Block) -> bool:
    limit = block.data.measured.limit
    return limit is not None and bool((limit * block.weight).any())


def _mean_coef(rows: Rows) -> Array:
    """Γ' by least squares, in which imprecise values count for less."""

    def sums(block: Block) -> tuple[Array, Array]:
        data, design = block.data.measured, block.data.response.design[:, 0]
        weighted = block.weight / (1 + data.error_variances[:-1]) * design
        return weighted @ design.T, weighted @ data.values[:-1].mT

    gram, moments = add_records(rows.map(sums))
    return (np.linalg.pinv(gram, hermitian=True) @ moments)[:, 1:, 0].T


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
            self.is_auto = not (earlier.model_type or estimator._is_warm())
            k = 1 if self.is_auto else len(estimator.weights_)
        settings.check_integer("n_components", k, 1)
        settings.check_choice("fit_intercept", estimator.fit_intercept, (True, False))
        if given.y is None:
            raise ValueError(
                "ErrorsInVariablesRegression requires y to be passed, but the target y is None. "
                "If y is a column of X, name it in the parameter target."
            )
        self.family = family = read_family(estimator.family)
        scatter = self._read_scatter(estimator.scatter, given.y_unit)
        target = target_column(estimator.target, family, given.X)
        raw, self.roles = line_rows(family, given, target, None)
        d = len(self.roles.noisy)
        k = k if d else 1
        self.is_auto &= d > 0
        settings.check_size(
            self.n_features, k, k * (d + 1) * (d + 2) // 2 + (d + 1) * self.n_features
        )
        raw = self.in_order(self.weighted(raw, k))
        self.has_limits = given.y_limit is not None and any(raw.map(_has_limits))

        self.scales = self._scales(raw, bool(estimator.fit_intercept))
        self.rows, self.n_samples = (
            raw.apply(partial(self.scales.standardise, family)),
            raw.total_weight,
        )
        to_response = self._to_response(raw)
        if d + len(to_response) == 0:
            raise ValueError("There is no coefficient to fit: fit_intercept is False, and X is 0.")
        fixed = (scatter / self.scales.frame.scale[-1]) ** 2
        self.components = LineComponents(k, family, self.scales, to_response, fixed)
        self.components = replace(self.components, plain=self._plain_fit())
        self.model = Mixture(MixingWeights(np.full(k, np.nan)), self.components)
        self.remember(
            model_type=family.name,
            roles=self.roles,
            centre=self.scales.frame.centre,
            scale=self.scales.frame.scale,
            exact_centre=self.scales.design.centre,
        )

    def _read_scatter(self, scatter: Any, y_unit: str | None) -> float:
        if scatter is None:
            return np.nan
        if (unit := unit_of(scatter)) is not None and not np.ndim(scatter):
            scatter = float(scatter.value) * factor("scatter", unit, y_unit, of="y is")
        if not isinstance(scatter, Real) or not 0 <= float(scatter) < np.inf:
            raise ValueError(f"scatter must be None or a number of at least 0, got {scatter!r}.")
        if not self.family.has_units:
            raise ValueError(
                f"scatter is that of a Gaussian y, and family={self.family.name!r} has none."
            )
        return float(scatter)

    def _scales(self, raw: Rows, intercept: bool) -> Scales:
        centre, scale, error = Frame.join(
            raw.map(lambda block: frame_of(_of_measured(block), np.zeros(0)))
        )
        error = np.array(error)
        if not self.family.has_units:
            centre[-1], scale[-1], error[-1] = 0, 1, 0
        for j in np.flatnonzero(np.isnan(centre)).tolist():
            raise ValueError(f"There is no value of {self.checked_name(j)} in any row with weight.")
        centre[-1] *= intercept
        settings.check_scales(scale, self.checked_name)
        responses, exact = raw.apply(_of_response), np.arange(len(self.roles.exact))
        columns = feature_frame(responses)
        settings.check_scales(
            columns.scale, lambda j: f"Column {self.feature(self.roles.exact[j])} of X"
        )
        design = build_design(responses, columns, True, exact, exact[:0])
        of_y = design if intercept else build_design(responses, columns, False, exact, exact[:0])
        return Scales(self.roles, Frame(centre, scale, error), design, of_y)

    def _to_response(self, raw: Rows) -> Array:
        """Without an intercept, the design of y is a part of the one that x has."""
        design, of_y = self.scales.design, self.scales.response_design
        if of_y is design:
            return np.eye(design.basis.shape[1])

        def products(block: Block) -> Array:
            features = block.data.response.design
            both = np.concatenate([design.of(features), of_y.of(features)])[:, 0]
            return both * block.weight @ both[: design.basis.shape[1]].T

        gram, mixed = np.split(np.sum(raw.map(products), axis=0), [design.basis.shape[1]])
        return np.linalg.solve(gram, mixed.T).T

    def _plain_fit(self) -> Parts:
        """The regression that takes w for x, and that of w on the exact covariates."""
        family, line = self.family, self.components.line

        def as_exact(block: Block) -> Block:
            (data, response), w = block.data, block.data.measured.values[:-1]
            design = np.concatenate(
                [w + line.origin[:, None, None], np.tensordot(line.to_response, response.design, 1)]
            )
            response, weight = response._replace(design=design), block.weight
            if family.has_units:
                seen, limit = ~data.missing[-1], None if data.limit is None else data.limit[-1]
                errors, weight = np.where(seen, data.error_variances[-1], 0), weight * seen
                response = Responses(data.values[-1], design, 0 * errors, None, seen, errors, limit)
            return Block(
                response,
                block.constant,
                weight * np.where(data.missing[:-1].any(axis=0), _TRACE, 1),
            )

        width = line.d + len(line.to_response)
        design = Design.plain(width - 1, np.arange(width - 1))
        model = Mixture(
            MixingWeights(np.full(1, np.nan)),
            RegressionComponents(1, family, design, Frame(np.zeros(1), np.ones(1))),
        )
        search = Search(model, Stopping(tol=1e-4, max_iter=30), (0,))
        runs = search.run(self.rows.apply(as_exact), np.empty(0), n_starts=1)
        found = np.nan_to_num(model.split(runs.params[0, 0]).components)
        phi, slope, coef = np.split(
            found, [int(family.has_dispersion), len(found) - len(line.to_response)]
        )

        phi = (
            np.maximum(phi, 1e-3)
            if np.isnan(self.components.fixed_dispersion)
            else np.array([self.components.fixed_dispersion])
        )
        return Parts(np.empty(0), np.empty(0), phi, slope, coef, _mean_coef(self.rows))

    @property
    def most_components(self) -> int:
        """The most that "auto" tries."""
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
        other.model = Mixture(MixingWeights(np.full(n_components, np.nan)), other.components)
        return other

    def sort_key(self, params: Array) -> Array:
        return self.model.layout.view(params, "mean")[..., :1].sum(axis=-1)

    def aliased(self) -> Arrays:
        of_y, d = self.scales.response_design.aliased, len(self.roles.noisy)
        coef = np.r_[np.zeros(d, dtype=bool), of_y[1:]][np.argsort(self.roles.places)]
        return {"intercept": of_y[0], "coef": coef, "means_coef": self.scales.design.aliased[1:]}

    def is_estimable(self, slopes: Arrays) -> bool:
        along = np.r_[
            slopes["intercept"], slopes["coef"][self.roles.places][len(self.roles.noisy) :]
        ]
        return cancels(along, self.scales.response_design.null)

    @property
    def n_parameters(self) -> int:
        """Collinear columns count once."""
        return self.model.layout.size - 1 - int(not np.isnan(self.components.fixed_dispersion))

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
            found.undetermined.update(intercept=np.array(True), coef=np.array(True))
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
