"""Starts for regression components, by least squares on the linearised response.

Random partitions alone are not enough: each part then sees the same cloud, and two parallel
lines are missed.
"""

from dataclasses import dataclass

import numpy as np

from ..._typing import Array
from .. import partitions
from ..block import Block
from ..layout import Layout
from ..protocol import Points
from ..spread import SMALLEST_VARIANCE
from .families import Family
from .least_squares import gram, solve
from .levels import level_projections


@dataclass(frozen=True)
class RegressionStarts:
    """Starts for a family whose coefficients have the given layout, and `Design.own_columns`."""

    family: Family
    layout: Layout
    own_columns: Array

    def _least_squares(
        self, block: Block, memberships: Array, precision: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Coefficients (B, K, r) for the linearised response; residuals and weights (K, B, n).

        Every part also sees a trace of all rows, so that none is undetermined.
        """
        response, typical = self.family.linearised(block.fields)
        precision = typical if precision is None else precision
        response, design = response - block.fields["offset"], block.fields["design"][:, 0]
        weights = block.row_weights((memberships + 0.03 / block.n_units) * block.weight) * precision
        gradient = ((weights * response) @ design.T).swapaxes(0, 1)
        coef = solve(self.layout, gram(design, weights), 1e-10 * weights.sum(axis=-1).T, gradient)
        return coef, response - coef.swapaxes(0, 1) @ design, weights

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        coef, residuals, weights = self._least_squares(block, memberships)
        squares = np.vecdot(np.square(residuals), weights) / weights.sum(axis=-1)
        phi = squares.T + 1e-3 * squares.mean(axis=0)[:, None]
        return np.dstack([phi, coef]) if self.family.has_dispersion else coef

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        """The residual of one regression, then its product with a feature, then a feature.

        Parallel lines lie apart in the first, crossing ones in the second, pieces in the third.
        The features are random combinations, and each run stresses the last two at random.
        """
        everyone = np.ones((self.layout.n_components, len(block.weight), block.n_units))
        _, residuals, weights = self._least_squares(block, everyone)
        residuals, weights = residuals[0], weights[0]
        spread = np.sqrt(np.vecdot(residuals**2, weights) / weights.sum(axis=-1))
        residuals = residuals / (spread[:, None] + SMALLEST_VARIANCE)
        design = block.fields["design"][:, 0]
        directions = rng.standard_normal((2, n_runs, len(design))) / np.sqrt(max(len(design), 1))
        tilt, place = directions * rng.choice([0, 1, 4], size=(2, n_runs, 1)) @ design
        coordinates = np.stack(np.broadcast_arrays(residuals, np.sign(residuals) * tilt, place))
        precision = self.family.linearised(block.fields)[1]
        total = block.to_units(precision) + np.finfo(float).tiny
        trust = np.minimum(4 * total / np.median(total, axis=-1, keepdims=True), 1)
        return Points(block.to_units(coordinates * precision) / total, trust[None])

    def fresh(self, block: Block, kinds: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Four recipes in turn.

        0. k-means on the residuals of one regression: parallel lines, and small outlying groups.
        1. Lines through a few random units, each taking the units nearest to it.
        2. k-means on all of `points`.
        3. A random partition.
        """
        if self.layout.n_components == 1:
            return np.ones((len(kinds), 1)), self._ladder(block, kinds)
        n_components, n_runs, recipe = self.layout.n_components, len(kinds), kinds % 4
        points = self.points(block, n_runs, rng)
        points.coordinates[1:, recipe == 0] = 0
        free = np.full((n_components, len(points.coordinates)), np.nan)
        centres = partitions.seed_centres(points, block.weight, recipe % 2 == 0, free, rng)
        memberships = partitions.k_means(points, block.weight, centres, kinds % 8 < 4)
        labels = rng.integers(n_components, size=(n_runs, block.n_units))
        memberships[:, recipe == 3] = partitions.one_hot(labels[recipe == 3], n_components)
        if (lines := np.flatnonzero(recipe == 1)).size:
            memberships[:, lines] = self._random_lines(block.replicates(lines), len(lines), rng)
        return partitions.shares(memberships, block.weight), self.from_memberships(
            block, memberships
        )

    def parts(self, block: Block) -> Array:
        """The levels of the factors."""
        design = block.fields["design"][: self.layout.n_own, 0]
        padding = int(self.family.has_dispersion), self.layout.n_shared
        return np.pad(level_projections(design, self.own_columns), [(0, 0), padding, padding])

    def _random_lines(self, block: Block, n_runs: int, rng: np.random.Generator) -> Array:
        n_needed = -(-(self.layout.n_own + 1) * block.n_units // block.n_rows)
        lottery = rng.random((self.layout.n_components, n_runs, block.n_units)) + (
            block.weight == 0
        )
        last = np.sort(lottery)[..., min(n_needed, block.n_units) - 1, None]
        memberships = (lottery <= last).astype(float)
        for _ in range(3):
            misfit = block.to_units(np.square(self._least_squares(block, memberships)[1]))
            memberships = partitions.one_hot(misfit.argmin(axis=0), self.layout.n_components)
        return memberships

    def _ladder(self, block: Block, kinds: Array) -> Array:
        everyone = np.ones((1, len(kinds), block.n_units))
        params = self.from_memberships(block, everyone)
        if "error_var" in block.fields:
            params[..., 0] *= partitions.LADDER[kinds, None]
            precision = 1 / (params[..., 0] + block.fields["error_var"] + SMALLEST_VARIANCE)
            params[..., 1:] = self._least_squares(block, everyone, precision)[0]
        return params
