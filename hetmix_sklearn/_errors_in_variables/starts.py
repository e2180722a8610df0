"""Starts: those of a Gaussian mixture for the true covariates, and the uncorrected regression."""

from dataclasses import dataclass, replace

import numpy as np

from .._core.block import Block
from .._core.partitions import LADDER, Points
from .._core.protocol import Starts
from .._gaussian.measured import Measured
from .._gaussian.starts import GaussianStarts
from .._linalg.packed import packed_index
from .._linalg.spreads import SMALLEST_VARIANCE
from .._typing import Array
from .line import Line, Parts

# Errors flatten a slope, so starts make the uncorrected one so many times steeper.
_STEEPER = np.array([1, 1.5, 1, 2.5])
# No run can turn its line through the vertical, and a few rows with unequal errors may favour
# several angles. So half of the starts add these multiples of the slope's standard error. That
# sends them all round a shapeless cloud of rows, and costs nothing where the line is clear.
_TURNS = np.array([0, 0, 2, 0, -2, 0, -6, 6])
# One component takes these rungs of the ladder of spreads. On the lower ones no slope is defined.
_RUNGS = np.array([0, 3, 3, 0, 0, 2, 0, 3])


@dataclass(frozen=True)
class LineStarts(Starts):
    """Starts around ``plain``: the uncorrected regression, and Γ by least squares."""

    line: Line
    latent: GaussianStarts | None
    plain: Parts
    fits_dispersion: bool

    @property
    def n_components(self) -> int:
        return self.line.n_components

    def _covariates(self, block: Block) -> Block:
        """The block of w, less what the exact covariates explain of it."""
        data, response = block.data
        values = data.values[:-1] - np.tensordot(self.plain.mean_coef.T, response.design[1:], 1)
        return replace(block, data=Measured(values * ~data.missing[:-1], data.error_variances[:-1]))

    def _whole(self, latent: Array, shared: Parts) -> Array:
        """All parameters, from those of the true covariates and the shared ones."""
        d = self.line.d
        spread = latent[..., d + packed_index(d)]
        return self.line.join(shared._replace(mean=latent[..., :d], spread=spread))

    def _slope_error(self, block: Block) -> Array:
        """A rough standard error (B or 1,) of the uncorrected slope, or 0 if y is not Gaussian.

        It is the scatter about that line, over the root of the effective number of rows.
        """
        plain = self.plain
        data, response = block.data
        fitted = np.tensordot(plain.slope, data.values[:-1] + self.line.origin[:, None, None], 1)
        fitted = fitted + np.tensordot(plain.coef @ self.line.to_response, response.design, 1)
        variances = data.error_variances.sum(axis=0) + plain.dispersion.sum() + SMALLEST_VARIANCE
        shares = block.weight / variances
        total = shares.sum(axis=-1) + SMALLEST_VARIANCE
        squares = np.vecdot(shares, np.square(data.values[-1] - fitted)) / total
        return np.sqrt(squares * np.vecdot(shares, 1 / variances)) / total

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
        plain = self.plain
        single = self.n_components == 1
        if self.latent is None:
            weights = np.ones((len(numbers), 1))
            latent = np.empty((*weights.shape, 0))
        else:
            recipes = _RUNGS[numbers] if single else numbers
            weights, latent = self.latent.fresh(self._covariates(block), recipes, rng)
        numbers = numbers[:, None, None]
        steeper = _STEEPER.take(numbers, mode="wrap")
        turns = _TURNS.take(numbers, mode="wrap") * self._slope_error(block)[:, None, None]
        shared = plain._replace(slope=plain.slope * steeper + np.copysign(1, plain.slope) * turns)
        if single and self.fits_dispersion:
            shared = shared._replace(dispersion=plain.dispersion * LADDER[numbers].clip(1e-2))
        return weights, self._whole(latent, shared)
