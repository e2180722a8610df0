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
from ..gaussian.measured import Measured, standardise, ungrouped
from ..gaussian.observation import Moments, ObservationModel
from ..gaussian.problem import gaussian_components
from ..gaussian.structure import Parameters, Structure
from ..gaussian.tails import TailTerms
from .components import RegressionComponents, RegressionSums, RegressionTerms
from .family import Responses, Slopes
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

    matrix: Any = Responses.matrix

    @property
    def observed(self) -> Array:
        return self.present[0]

    @property
    def error_var(self) -> Array:
        return self.finite_variances[0]


def _as_responses(block: Block, chunk: Chunk) -> Block:
    """The block with the offset and the columns of X, which its chunk holds as covariates."""
    ones = np.ones(block.n_rows)
    offset = 0 * ones if chunk.offset is None else chunk.offset * ones
    terms = np.vstack([ones, offset, chunk.fields.covariates.T])[:, None]
    return replace(block, data=MeasuredResponses(*block.data)._replace(mean_design=terms))


def measured_responses(given: Arguments, tails: float | None) -> MeasuredRows:
    """The rows of y with all its fields, as blocks of `MeasuredResponses` in the user's units."""
    y, errors = (
        np.zeros((len(given.X.values), 1)) if column is None else column[:, None]
        for column in (given.y, given.y_error_var)
    )
    fields = given.y_fields._replace(covariates=given.X.values)
    response = Observations(y, errors, [None], np.array(["y"], dtype=object), None, fields)
    arguments = Arguments(response, given.weight, offset=given.offset)
    return measured_rows(arguments, per_row=True, tails=tails, finish=_as_responses)


def observation_of(
    measured: MeasuredRows, frame: Frame, background: Background | None, selection: Any
) -> ObservationModel:
    """How rows like these show y and any noisy covariates. All is given in the user's units."""
    structure = Structure("full", measured.n_measured)
    components = gaussian_components(structure, frame, np.empty(0), measured, background, selection)
    return components.observation


class _Regressed(Structure):
    """A regression's parameters as those of one feature: its mean is 0, and its slopes do all."""

    def split(self, params: Array) -> Parameters:
        phi = params[..., :1]
        return super().split(np.concatenate([np.zeros_like(phi), phi], axis=-1))

    def slopes(self, params: Array) -> Array:
        return np.concatenate([np.ones_like(params[..., :1]), params[..., 1:]], axis=-1)


class _ObservedTerms(RegressionTerms):
    """The terms of a regression, from the ``inner`` ones of the Gaussian mixture for each row."""

    def __init__(self, inner: Any, block: Block) -> None:
        self.inner = self.tails = inner  # `FittedTails` knows them by the second name.
        self.block = block
        self.design = block.data.matrix
        self.log_density = block.to_units(inner.log_density)

    def per_row(self) -> tuple[Array, Array]:
        return self.inner.per_row()

    @cached_property
    def slopes(self) -> Slopes:
        (z,), (precision,) = self.per_row()
        # These only size the steps, and some error laws bend the wrong way.
        size = abs(precision)
        return Slopes(z, size, by_phi=(z * z - precision) / 2, precision=size)

    def sums(self, weighted: Array) -> RegressionSums:
        sums = super().sums(weighted)
        if isinstance(self.inner, TailTerms):
            return self.inner.with_own(sums, self.block.row_weights(weighted))
        return sums

    def derivatives(self, weighted: Array, sums: RegressionSums, scores: Array) -> Array:
        weighted = self.block.row_weights(weighted)
        found = np.empty((len(scores) + 2, *weighted.shape))
        information = self.inner.derivatives(weighted, None, found)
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
    def of(cls, plain: RegressionComponents, observation: ObservationModel) -> "ObservedComponents":
        """The same regressions, for rows that are observed in this way."""
        fields = plain.n_components, plain.family, plain.design, plain.frame, plain.held
        return cls(*fields, observation=observation)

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

    def evaluate(self, params: Array, block: Block) -> RegressionTerms:
        return _ObservedTerms(self._shared.evaluate(self._allowed(params), block), block)

    def selection(self, params: Array, block: Block) -> RegressionTerms:
        return _ObservedTerms(self._shared.selection(self._allowed(params), block), block)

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
