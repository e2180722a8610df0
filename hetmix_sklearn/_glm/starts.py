"""Starts for regression components, by least squares on the linearised response.

Random partitions alone are not enough: each cluster then sees the same cloud, and two parallel
lines are missed.
"""

from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from .._core import partitions
from .._core.block import Block
from .._core.layout import Layout
from .._core.partitions import Points
from .._core.protocol import Starts
from .._linalg.spreads import SMALLEST_VARIANCE
from .._typing import Array
from .design import FAR
from .family import Family
from .least_squares import gram, solve
from .levels import FactorLevel, find_levels

# Both are slight, or they would outweigh a cluster whose rows span a narrow range of x.
_TRACE = 1e-10
_RIDGE = 1e-3 * _TRACE
# How far the second and third coordinates of a point count beside the first.
_STRESSES = np.array([[0, 1, 4, 1, 0, 0, 0, 0], [0, 0, 0, 1, 4, 16, 16, 16]])


def _ordinary(block: Block) -> Array:
    """A mask (n,) of the rows that are not far. The design's columns have a mean square of 1."""
    design = block.data.design[:, 0]
    return np.einsum("an,an->n", design, design) < max(FAR**2, block.n_rows) * len(design)


def _crowding(columns: Array) -> Array:
    """How much more densely the rows lie in some range of each column (p, n) than in others."""
    ranges = np.diff(np.quantile(columns, np.linspace(0.05, 0.95, 10), axis=1), axis=0)
    narrowest = np.where(ranges > 1e-12, ranges, np.inf).min(axis=0)
    return np.clip(ranges.max(axis=0) / narrowest, 1, 100)


@dataclass(frozen=True)
class RegressionStarts(Starts):
    """Starts for a family whose coefficients have the given layout, and `Design.own_columns`."""

    family: Family
    layout: Layout
    own_columns: Array

    @property
    def n_components(self) -> int:
        return self.layout.n_components

    def _least_squares(
        self, block: Block, memberships: Array, precision: Array | None = None
    ) -> tuple[Array, Array, Array]:
        """Coefficients (B, K, r) for the linearised response; residuals and weights (K, B, n).

        Every cluster also sees a trace of all rows, so that none is undetermined.
        """
        response, typical = self.family.linearised(block.data)
        precision = typical if precision is None else precision
        response = response - block.data.offset
        design = block.data.design[:, 0]
        trace = _TRACE / block.n_units * _ordinary(block) * block.row_weights(block.weight)
        weights = (block.row_weights(memberships * block.weight) + trace) * precision
        gradient = ((weights * response) @ design.T).swapaxes(0, 1)
        ridge = _RIDGE * weights.sum(axis=-1).T / block.n_units
        coef = solve(self.layout, gram(design, weights), ridge, gradient)
        return coef, response - coef.swapaxes(0, 1) @ design, weights

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        """Each cluster's line, through its far rows or without them, whichever is likelier.

        A far row holds a line flat, and a climb cannot tell whether it would agree with a slope.
        """
        coef, phi = self._lines(block, memberships, None)
        if not (ordinary := _ordinary(block)).all():
            others = self._lines(
                block, memberships, self.family.linearised(block.data)[1] * ordinary
            )
            heights = [self._heights(block, memberships, *lines) for lines in ((coef, phi), others)]
            better = heights[1] > heights[0]
            if self.layout.n_shared:
                better[:] = np.sum(heights[1] - heights[0], axis=1, keepdims=True) > 0
            coef[better] = others[0][better]
            phi[better] = others[1][better]
        return np.dstack([phi, coef]) if self.family.has_dispersion else coef

    def _lines(
        self, block: Block, memberships: Array, precision: Array | None
    ) -> tuple[Array, Array]:
        coef, residuals, weights = self._least_squares(block, memberships, precision)
        squares = np.vecdot(np.square(residuals), weights) / weights.sum(axis=-1)
        return coef, squares.T + 1e-3 * squares.mean(axis=0)[:, None]

    def _heights(self, block: Block, memberships: Array, coef: Array, phi: Array) -> Array:
        """The log-likelihood (B, K) of each cluster's rows."""
        eta = coef.swapaxes(0, 1) @ block.data.design[:, 0] + block.data.offset
        phi = phi.T[..., None] + SMALLEST_VARIANCE
        with np.errstate(all="ignore"):
            densities = self.family.log_density(eta, phi, block.data)
            return np.vecdot(densities, block.row_weights(memberships * block.weight)).T

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        """The residual of one regression, then its product with a feature, then a feature.

        Parallel lines lie apart in the first, crossing ones in the second, stretches in the third.
        The first feature is a random combination, and the second a column, most often one with
        rows crowded into a narrow range. Both are taken by rank, so that such rows lie apart too,
        and runs stress them differently.
        """
        everyone = np.ones((self.layout.n_components, len(block.weight), block.n_units))
        precision = self.family.linearised(block.data)[1]
        ordinary = _ordinary(block)
        _, residuals, weights = self._least_squares(block, everyone, precision * ordinary)
        residuals = residuals[0]
        weights = weights[0]
        spread = np.sqrt(np.vecdot(residuals**2, weights) / weights.sum(axis=-1))
        residuals = residuals / (spread[:, None] + SMALLEST_VARIANCE)
        design = block.data.design[:, 0]
        directions = rng.standard_normal((2, n_runs, len(design)))
        if len(self.own_columns):
            odds = _crowding(self.own_columns @ design[: self.layout.n_own])
            columns = rng.choice(self.own_columns, n_runs, p=odds / odds.sum())
            directions[1] = np.pad(columns, [(0, 0), (0, self.layout.n_shared)])
        ranks = np.sqrt(12) * ((rankdata(directions @ design, axis=-1) - 0.5) / block.n_rows - 0.5)
        tilt, place = ranks * np.resize(rng.permutation(_STRESSES.T), (n_runs, 2)).T[..., None]
        coordinates = np.stack(np.broadcast_arrays(residuals, np.sign(residuals) * tilt, place))
        coordinates = np.clip(coordinates, -FAR, FAR)
        total = block.to_units(precision) + np.finfo(float).tiny
        trust = np.minimum(4 * total / np.median(total, axis=-1, keepdims=True), 1)
        return Points(block.to_units(coordinates * precision) / total, trust[None])

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Four recipes in turn.

        0. k-means on the residuals of one regression: parallel lines, and small outlying groups.
        1. Lines through a few random units, each taking the units nearest to it.
        2. k-means on all of `points`.
        3. A random partition.
        """
        if self.layout.n_components == 1:
            return np.ones((len(numbers), 1)), self._ladder(block, numbers)
        n_components = self.layout.n_components
        n_runs = len(numbers)
        recipe = numbers % 4
        points = self.points(block, n_runs, rng)
        points.coordinates[1:, recipe == 0] = 0
        free = np.full((n_components, len(points.coordinates)), np.nan)
        centres = partitions.seed_centres(points, block.weight, recipe % 2 == 0, free, rng)
        memberships = partitions.k_means(points, block.weight, centres, numbers % 8 < 4)
        labels = rng.integers(n_components, size=(n_runs, block.n_units))
        memberships[:, recipe == 3] = partitions.one_hot(labels[recipe == 3], n_components)
        if (lines := np.flatnonzero(recipe == 1)).size:
            memberships[:, lines] = self._random_lines(block.for_runs(lines), len(lines), rng)
        return partitions.shares(memberships, block.weight), self.from_memberships(
            block, memberships
        )

    def levels(self, block: Block) -> list[FactorLevel]:
        design = block.data.design[: self.layout.n_own, 0]
        padding = int(self.family.has_dispersion), self.layout.n_shared
        return find_levels(design, self.own_columns, padding)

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

    def _ladder(self, block: Block, numbers: Array) -> Array:
        everyone = np.ones((1, len(numbers), block.n_units))
        params = self.from_memberships(block, everyone)
        # Counts scatter of themselves, as rows with errors do, so φ may have a maximum at 0 too.
        has_noise = self.family.is_discrete or block.data.error_var is not None
        if self.family.has_dispersion and has_noise:
            params[..., 0] *= partitions.LADDER[numbers, None]
        if block.data.error_var is not None:
            precision = 1 / (params[..., 0] + block.data.error_var + SMALLEST_VARIANCE)
            params[..., 1:] = self._least_squares(block, everyone, precision)[0]
        return params
