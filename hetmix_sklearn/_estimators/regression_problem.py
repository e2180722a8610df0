"""The problem that `RegressionMixture` fits."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.mixing import MixingWeights, WeightCovariates
from .._core.mixture import Mixture
from .._execution.rows import Rows
from .._glm.components import RegressionComponents
from .._glm.design import Design
from .._glm.family import Family
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._typing import Array, Arrays
from . import settings
from .problem import Findings, Problem
from .reader import Arguments, read_columns
from .record import Record
from .regression_arguments import read_family
from .regression_design import build_design, cancels, collinear, feature_frame
from .regression_faults import examine
from .regression_inputs import regression_rows


@dataclass(frozen=True, kw_only=True)
class RegressionRecord(Record):
    """The unit (1,) in which y was fitted, and the columns of X that drive the weights."""

    scale: Any = None
    weight_columns: Any = None


def standardise(components: RegressionComponents, logit: Design | None, block: Block) -> Block:
    if logit is not None:
        block = replace(block, weight_design=logit.of(block.data.design))
    return components.standardise(block)


def encode(model: Mixture, logit: Design | None, estimates: Arrays, weight_columns: Array) -> Array:
    """The parameters (K, q) that published estimates stand for."""
    params = model.from_estimates(estimates)
    if logit is not None and "weight_coef" in estimates:
        odds = np.zeros((len(params), len(logit.basis)))
        odds[:, 0] = estimates["weight_intercept"]
        odds[:, 1 + weight_columns] = estimates["weight_coef"]
        model.split(params).mixing[:] = logit.from_user(odds)
    return params


def _reference_blocks(total_weight: float, chunk: Block) -> list[tuple[Array, Array]]:
    """A chunk's `WeightCovariates.reference`, in blocks short enough to evaluate for many runs."""
    design = MixingWeights.design(chunk)
    shares = chunk.weight[0] / total_weight
    slices = (slice(first, first + 4096) for first in range(0, chunk.n_units, 4096))
    return [(design[:, units], shares[units]) for units in slices]


def _response_frame(block: Block) -> Frame:
    values = block.data.y - block.data.offset
    absent = np.where(block.row_weights(block.weight) > 0, 0, np.inf)
    error_var = block.data.error_var
    return Frame.of(values, absent if error_var is None else error_var + absent)


class RegressionProblem(Problem):
    """The checked parameters and rows of one call of `fit`."""

    def __init__(self, estimator: Any, given: Arguments, earlier: RegressionRecord) -> None:
        super().__init__(estimator, given, earlier)
        settings.check_integer("n_components", estimator.n_components, 1)
        settings.check_choice("fit_intercept", estimator.fit_intercept, (True, False))
        if given.y is None:
            raise ValueError("RegressionMixture requires y to be passed, but the target y is None.")
        family = read_family(estimator.family)
        observations = given.X
        self.has_limits = given.y_limit is not None
        k = estimator.n_components
        p = self.n_features
        settings.check_size(p, k, k * (p + 3) * (p + 1) // 2)
        self.intercept = bool(estimator.fit_intercept)
        self.shared = read_columns("shared_features", estimator.shared_features, observations)
        self.drivers = read_columns("weight_features", estimator.weight_features, observations)
        unused = read_columns("excluded_features", estimator.excluded_features, observations)
        if both := np.intersect1d(unused, self.shared).tolist():
            raise ValueError(
                f"Column {self.feature(both[0])} is in shared_features and excluded_features."
            )
        self.own = np.setdiff1d(np.arange(p), np.r_[self.shared, unused])

        raw = regression_rows(family, given, self.drivers, to_fit=True).rows
        raw = self.in_order(self.weighted(raw, k))
        self.n_samples = float(sum(raw.map(lambda block: block.row_weights(block.weight).sum())))
        self._build(family, k, raw)
        self.misfit_advice = family.if_misfit
        self.remember(
            model_type=family.name, scale=self.components.frame.scale, weight_columns=self.drivers
        )

    def _build(self, family: Family, n_components: int, raw: Rows) -> None:
        columns = feature_frame(raw)
        used = np.r_[self.own, self.shared, self.drivers]
        settings.check_scales(columns.scale[used], lambda j: f"Column {self.feature(used[j])} of X")
        design = build_design(raw, columns, self.intercept, self.own, self.shared)
        if design.basis.shape[1] == 0:
            raise ValueError(
                "There is no coefficient to fit: fit_intercept is False, and every column of X is "
                "zero or in excluded_features."
            )
        frame = Frame(np.zeros(1), np.ones(1))
        if family.has_units:
            frame = Frame.join(raw.map(_response_frame))
            frame = frame._replace(centre=frame.centre * self.intercept)
            settings.check_scales(frame.scale, lambda _: "y")
        self.components = RegressionComponents(n_components, family, design, frame)

        self.logit = None
        if self.drivers.size:
            self.logit = build_design(raw, columns, True, self.drivers, self.drivers[:0])
        self.rows = raw.apply(partial(standardise, self.components, self.logit))
        free = np.full(n_components, np.nan)
        if self.logit is None:
            self.model = Mixture(MixingWeights(free), self.components)
            return
        chunks = self.rows.map(partial(_reference_blocks, self.rows.total_weight))
        reference = [block for chunk in chunks for block in chunk]
        to_user = self.logit.to_user[np.r_[0, 1 + self.drivers]]
        covariates = WeightCovariates(to_user, self.drivers, reference)
        self.model = Mixture(MixingWeights(free, covariates=covariates), self.components)

    def restore(self, estimates: Arrays, record: RegressionRecord) -> Array:
        return encode(self.model, self.logit, estimates, record.weight_columns)

    def sort_key(self, params: Array) -> Array:
        estimates = self.components.estimates(self.model.split(params).components)
        if self.intercept or not self.own.size:
            return estimates["intercept"]
        return estimates["coef"][..., self.own[0]]

    def aliased(self) -> Arrays:
        k = self.model.n_components
        aliased = self.components.design.aliased
        masks = {"intercept": np.full(k, aliased[0]), "coef": np.tile(aliased[1:], (k, 1))}
        if self.logit is not None:
            masks["weight_intercept"] = (np.arange(k) > 0) & self.logit.aliased[0]
            masks["weight_coef"] = np.outer(np.arange(k) > 0, self.logit.aliased[1 + self.drivers])
        return masks

    def is_estimable(self, slopes: Arrays) -> bool:
        lines = [(np.c_[slopes["intercept"], slopes["coef"]], self.components.design.null)]
        if self.logit is not None:
            odds = np.c_[slopes["weight_intercept"], slopes["weight_coef"]]
            lines.append((odds, self.logit.null[np.r_[0, 1 + self.drivers]]))
        return all(cancels(*line) for line in lines)

    @property
    def n_parameters(self) -> int:
        """Collinear columns count once."""
        return self.model.layout.size - self.model.mixing.width

    def checked_name(self, number: int) -> str:
        return "y"

    def checked_value(self, number: int, value: float) -> float:
        centre, scale, _ = self.components.frame
        return centre[0] + scale[0] * value

    def explain_collapse(self) -> str:
        return (
            "A regression passes exactly through its rows when it has no more rows than "
            "coefficients, or when y repeats. Use fewer components or features, or give y its "
            "errors with sample_error_var."
        )

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        found = examine(
            fit, self.components, self.own, self.n_samples / self.rows.n_units, self.has_limits
        )
        aliased = self.components.design.aliased | (self.logit is not None and self.logit.aliased)
        if aliased.any():
            terms = ["the intercept"] * int(aliased[0])
            terms += [f"column {self.feature(j)}" for j in np.flatnonzero(aliased[1:])]
            found.messages["collinear"] = collinear(terms)
        return found
