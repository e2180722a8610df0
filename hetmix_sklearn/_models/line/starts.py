"""Starts for a line: those of a mixture for the covariates, and turns of the uncorrected fit."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..._engine.core.block import Block
from ..._engine.core.matrices import SMALLEST_VARIANCE, packed_index
from ..._engine.core.partitions import LADDER, Points
from ..._engine.core.protocol import Starts
from ..._typing import Array
from ..gaussian.measured import Measured
from ..gaussian.starts import GaussianStarts
from .outliers import resistant_fit
from .parameters import Line, Parts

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
    """Starts around ``plain``: the uncorrected regression, and B by least squares."""

    line: Line
    latent: GaussianStarts | None
    plain: Parts
    held: Callable[[Array], Array]
    background: bool

    @property
    def n_components(self) -> int:
        return self.line.n_components

    def _covariates(self, block: Block) -> Block:
        """The block of w, less what the exact covariates explain of it."""
        data = block.data
        values = data.values[:-1] - np.tensordot(self.plain.mean_coef.T, data.mean_design[1:], 1)
        return replace(block, data=Measured(values * data.present[:-1], data.error_variances[:-1]))

    def _whole(self, latent: Array, shared: Parts) -> Array:
        """All parameters, from those of the true covariates and the shared ones."""
        d = self.line.d
        spread = latent[..., d + packed_index(d)]
        return self.held(self.line.join(shared._replace(mean=latent[..., :d], spread=spread)))

    def _slope_error(self, block: Block) -> Array:
        """A rough standard error (B or 1,) of the uncorrected slope, or 0 if y is not Gaussian.

        It is the scatter about that line, over the root of the effective number of rows.
        """
        plain = self.plain
        data = block.data
        variances = data.error_variances.sum(axis=0) + plain.dispersion + SMALLEST_VARIANCE
        shares = block.weight / variances
        total = shares.sum(axis=-1) + SMALLEST_VARIANCE
        squares = np.vecdot(shares, np.square(self.line.distances(plain, data))) / total
        return np.sqrt(squares * np.vecdot(shares, 1 / variances)) / total

    def _past_outliers(self, block: Block, rng: np.random.Generator) -> Array:
        """Any free φ, then β and γ, of a line that follows most whole rows of one replicate."""
        data = block.data
        usable = block.weight[0] > 0
        if data.hidden is not None:
            usable &= ~data.hidden[:, 0].any(axis=0)
        rows = usable == usable.max()
        design = self.line.regressors(data.values[:-1], data.mean_design)[:, 0, rows].T
        change, squares = resistant_fit(design, self.line.distances(self.plain, data)[0, rows], rng)
        phi = [np.median(squares)] * self.line.fits_dispersion
        return np.r_[phi, self.plain.regression + change]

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
            recipes = _RUNGS.take(numbers, mode="wrap") if single else numbers
            weights, latent = self.latent.fresh(self._covariates(block), recipes, rng)
        pick = partial(np.take, indices=numbers[:, None, None], mode="wrap")
        turns = pick(_TURNS) * self._slope_error(block)[:, None, None]
        shared = plain._replace(
            slope=plain.slope * pick(_STEEPER) + np.copysign(1, plain.slope) * turns
        )
        if single:
            shared = shared._replace(dispersion=plain.dispersion * pick(LADDER).clip(1e-2))
        params = self._whole(latent, shared)
        columns = self.line.columns_of("dispersion", "slope", "coef")
        for run in np.flatnonzero((numbers % len(_STEEPER) > 0) & self.background):
            params[run][:, columns] = self._past_outliers(block.for_runs(np.array([run])), rng)
        return weights, self.held(params)
