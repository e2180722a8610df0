"""A Gaussian y with more than normal errors, as the Gaussian mixture observes it.

y is then one measured feature, whose mean in each row is the linear predictor.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._data.observations import Observations
from ..._engine.core.block import Block, Frame
from ..._engine.core.protocol import Residuals, WithBackground, WithLimits, WithSelection
from ..._estimator.reader import Arguments, Chunk
from ..._typing import Array
from ..gaussian.background import Background
from ..gaussian.components import GaussianComponents
from ..gaussian.inputs import MeasuredRows, measured_rows
from ..gaussian.lifted import Shown
from ..gaussian.measured import Measured, standardise, ungrouped
from ..gaussian.observation import Moments, ObservationModel
from ..gaussian.problem import gaussian_components
from ..gaussian.structure import Parameters, Structure
from ..gaussian.tails import TailTerms
from .components import RegressionComponents, RegressionSums, ShownTerms
from .starts import RegressionStarts


class MeasuredResponses(Measured):
    """Rows of y that also read as `Responses`. The mean design is 1, the offset and the design."""

    __slots__ = ()

    @property
    def y(self) -> Array:
        return self.values[0]

    @property
    def offset(self) -> Array:
        return self.mean_design[1]

    @property
    def design(self) -> Array:
        return self.mean_design[2:]

    @property
    def matrix(self) -> Array:
        return self.design[:, 0]

    @property
    def observed(self) -> Array:
        return self.present[0]

    @property
    def error_var(self) -> Array:
        return self.finite_variances[0]


class _Predictors:
    """In the place of `Covariates`, what reads the mean design of `MeasuredResponses`."""

    def reader(self, _: Observations) -> Any:
        return self.read

    def read(self, chunk: Chunk, *_: Any) -> Array:
        offset = np.broadcast_to(0 if chunk.offset is None else chunk.offset, len(chunk.values))
        return np.vstack([np.ones(len(offset)), offset, chunk.fields.covariates.T])[:, None]


def _as_responses(block: Block) -> Block:
    data = MeasuredResponses(*block.data)
    return replace(block, data=data._replace(covariates=None, mean_design=data.covariates))


def measured_responses(given: Arguments, tails: float | None) -> MeasuredRows:
    """The rows of y with all its fields, as blocks of `MeasuredResponses` in the user's units."""
    y, errors = (
        np.zeros((len(given.X.values), 1)) if column is None else column[:, None]
        for column in (given.y, given.y_error_var)
    )
    fields = given.y_fields._replace(covariates=given.X.values)
    response = Observations(y, errors, [None], np.array(["y"], dtype=object), None, fields)
    arguments = Arguments(response, given.weight, offset=given.offset)
    predictors: Any = _Predictors()
    measured = measured_rows(arguments, per_row=True, covariates=predictors, tails=tails)
    return measured._replace(rows=measured.rows.apply(_as_responses))


class _Regressed(Structure):
    """A regression's parameters as those of one feature: its mean is 0, and its slopes do all."""

    def split(self, params: Array) -> Parameters:
        phi = params[..., :1]
        return super().split(np.concatenate([np.zeros_like(phi), phi], axis=-1))

    def slopes(self, params: Array) -> Array:
        return np.concatenate([np.ones_like(params[..., :1]), params[..., 1:]], axis=-1)


class _TailedTerms(ShownTerms):
    """The terms of a y with Student's errors, whose derivatives come from its `TailTerms`."""

    def __init__(self, tails: TailTerms, block: Block) -> None:
        super().__init__(Shown(tails.log_density, *tails.per_row()), block)
        self.tails = tails

    def sums(self, weighted: Array) -> RegressionSums:
        return self.tails.with_own(super().sums(weighted), self.block.row_weights(weighted))

    def derivatives(self, weighted: Array, sums: RegressionSums, scores: Array) -> Array:
        weighted = self.block.row_weights(weighted)
        found = np.empty((len(scores) + 2, *weighted.shape))
        information = self.tails.derivatives(weighted, None, found)
        # There the mean comes before φ, and the offset's coefficient after it.
        kept = np.r_[1, 3 : len(found)]
        scores[:] = self.block.to_units(found[kept])
        return information[..., kept[:, None], kept]


@dataclass(frozen=True, kw_only=True)
class ObservedComponents(RegressionComponents, WithBackground, WithSelection, WithLimits):
    """Gaussian regressions on `MeasuredResponses`. Only their steps are a regression's own.

    They also have the attributes by which the Gaussian mixture's tools know its components.
    """

    observation: ObservationModel

    structure = _Regressed("diag", 1)
    d = 1
    is_diagonal = True
    free_means = True

    @classmethod
    def of(
        cls,
        plain: RegressionComponents,
        measured: MeasuredRows,
        background: Background | None,
        selection: Any,
    ) -> "ObservedComponents":
        """The components for rows like these. All is given in the user's units."""
        free = np.full((plain.n_components, 2), np.nan)
        shared = gaussian_components(
            cls.structure, plain.frame, free, measured, background, selection
        )
        fields = plain.n_components, plain.family, plain.design, plain.frame, plain.held
        return cls(*fields, observation=shared.observation)

    @cached_property
    def _shared(self) -> GaussianComponents:
        return GaussianComponents(self.structure, self.frame, self.fixed[:, :2], self.observation)

    @property
    def measured_frame(self) -> Frame:
        return self.frame

    @property
    def free_spreads(self) -> Array:
        return np.ones(self.n_components, dtype=bool)

    @property
    def cost(self) -> float:
        return super().cost * self.observation.n_nodes

    @property
    def footprint(self) -> int:
        return super().footprint * self.observation.bulk

    @property
    def rough(self) -> "ObservedComponents | None":
        observation = self.observation.rough
        return replace(self, observation=observation) if observation else None

    @property
    def starts(self) -> RegressionStarts:
        return replace(super().starts, background=self.observation.background is not None)

    def with_design(self, block: Block) -> Block:
        """The block with the offset and the design in the form that is fitted, and y as it was."""
        raw = block.data
        terms = [raw.mean_design[0], raw.offset / self.frame.scale, *self.design.of(raw.design)]
        return block.with_data(mean_design=np.array(terms))

    def standardise(self, block: Block) -> Block:
        return standardise(self.with_design(block), self.frame)

    def _allowed(self, params: Array) -> Array:
        """The parameters, made to meet any constraints."""
        return self._join(*self._split(params))

    def evaluate(self, params: Array, block: Block) -> ShownTerms:
        terms: Any = self._shared.evaluate(self._allowed(params), block)
        if block.data.dof is not None:
            return _TailedTerms(terms, block)
        return ShownTerms(terms.shown, block)

    def selection(self, params: Array, block: Block) -> ShownTerms:
        terms: Any = self._shared.selection(self._allowed(params), block)
        return ShownTerms(terms.shown, block)

    def moments(self, params: Array, data: Measured) -> Moments:
        return self._shared.moments(params, data)

    def split(self, params: Array) -> Parameters:
        return self._shared.split(params)

    def less(self, sums: RegressionSums, other: RegressionSums) -> RegressionSums:
        return sums._replace(
            coef_score=sums.coef_score - other.coef_score,
            dispersion_score=sums.dispersion_score - other.dispersion_score,
        )

    def log_background(self, block: Block, selected: bool = False) -> Array:
        return self._shared.log_background(block, selected)

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        return self._shared.simulate(self._allowed(params), block.to_rows(labels), block, rng)

    def limits(self, block: Block) -> Array | None:
        return self._shared.limits(block)

    def uncensor(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        labels = block.to_rows(labels)
        drawn = self._shared.uncensor(self._allowed(params), labels, ungrouped(block), rng)
        return replace(block, data=drawn.data)

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        found = self._shared.residuals(self._allowed(params), block, rng)
        padding = 0, found.n_locations.size - self.n_components
        return found._replace(n_locations=np.pad(self._n_locations, padding)[None])
