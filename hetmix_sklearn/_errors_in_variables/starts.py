"""Starts: those of a Gaussian mixture for the true covariates, and the uncorrected regression."""

from dataclasses import dataclass, replace

import numpy as np

from .._core.block import Block
from .._core.partitions import LADDER, Points
from .._core.protocol import Starts
from .._gaussian.measured import Measured
from .._gaussian.starts import GaussianStarts, points_of
from .._linalg.packed import packed_index
from .._typing import Array
from .line import Line, Parts

# Errors flatten a slope, so starts make the uncorrected one so many times steeper.
_STEEPER = np.array([1, 1.5, 1, 2.5, 1, 1.5, 1, 1])
# No run can turn its line through the vertical, and rows with unequal errors may favour several
# angles. So half of the starts add these multiples of the scatter about the uncorrected line, which
# sends them all round a shapeless cloud of rows, and keeps them within a narrow one.
_TURNS = np.array([0, 0, 1, 0, -1, 0, 3, -3])
# One component takes these rungs of the ladder of spreads. On the lower ones no slope is defined.
_RUNGS = np.array([0, 3, 3, 0, 0, 2, 0, 3])


@dataclass(frozen=True)
class LineStarts(Starts):
    """``plain`` holds the shared parameters of least squares and of the uncorrected regression."""

    line: Line
    latent: GaussianStarts | None
    plain: Parts
    fits_dispersion: bool

    @property
    def n_components(self) -> int:
        return self.line.n_components

    def _covariates(self, block: Block) -> Block:
        """w, less what the exact covariates explain of it."""
        data, design = block.data.measured, block.data.response.design[1:]
        values = data.values[:-1] - np.tensordot(self.plain.mean_coef.T, design, 1)
        return replace(block, data=Measured(values * ~data.missing[:-1], data.error_variances[:-1]))

    def _whole(self, latent: Array, shared: Parts) -> Array:
        spread = latent[..., self.line.d :][..., packed_index(self.line.d)]
        return self.line.join(shared._replace(mean=latent[..., : self.line.d], spread=spread))

    def _scatter(self, block: Block) -> Array:
        """The deviation (B or 1,) of y from the uncorrected line, or 0 if y is not Gaussian."""
        data, design = block.data.measured, block.data.response.design
        residuals = data.values[-1] - self.plain.slope @ self.line.origin
        residuals = residuals - np.tensordot(self.plain.slope, data.values[:-1], 1)
        residuals = residuals - np.tensordot(self.plain.coef @ self.line.to_response, design, 1)
        weight = block.weight * points_of(replace(block, data=data)).trust.min(axis=0)
        total = weight.sum(axis=-1) + np.finfo(float).tiny
        return np.sqrt(np.vecdot(weight, residuals**2) / total)

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        if self.latent is None:
            return Points(*np.ones((2, 1, 1, block.n_rows)))
        return self.latent.points(self._covariates(block), n_runs, rng)

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        assert self.latent is not None
        return self._whole(
            self.latent.from_memberships(self._covariates(block), memberships), self.plain
        )

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        plain, single = self.plain, self.n_components == 1
        weights, latent = np.ones((len(numbers), 1)), np.empty((len(numbers), 1, 0))
        if self.latent is not None:
            recipes = _RUNGS[numbers] if single else numbers
            weights, latent = self.latent.fresh(self._covariates(block), recipes, rng)
        steeper = _STEEPER[numbers % len(_STEEPER), None, None]
        turns = _TURNS[numbers % len(_TURNS)] * self._scatter(block)
        shared = plain._replace(slope=plain.slope * steeper + turns[:, None, None])
        if single and self.fits_dispersion:
            shared = shared._replace(
                dispersion=plain.dispersion * np.maximum(LADDER[numbers, None, None], 1e-2)
            )
        return weights, self._whole(latent, shared)
