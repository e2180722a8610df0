"""Starts for regression components, by least squares on the linearised response.

Random partitions alone are not enough: each cluster then sees the same cloud, and two parallel
lines are missed.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import rankdata

from .._core import partitions
from .._core.block import Block
from .._core.layout import Layout
from .._core.partitions import Points
from .._core.protocol import Starts
from .._linalg.spreads import SMALLEST_VARIANCE, TINY
from .._typing import Array
from .design import FAR
from .family import Family
from .least_squares import gram, solve, weighted_sum
from .levels import FactorLevel, find_levels

# The weight of other rows in a cluster's line, and a ridge on its coefficients, each as a share of
# one row. Both are slight, or they would outweigh a cluster whose rows span a narrow range of x.
_TRACE = 1e-10
_RIDGE = 1e-3 * _TRACE
# How far the second and third coordinates of a point count beside the first.
_STRESSES = np.array([[0, 1, 4, 1, 0, 0, 0, 0], [0, 0, 0, 1, 4, 16, 16, 16]]).T


def _ordinary(block: Block) -> Array:
    """A mask (n,) of the rows that are not far. The design's columns have a mean square of 1."""
    design = block.data.matrix
    return np.einsum("an,an->n", design, design) < max(FAR**2, block.n_rows) * len(design)


def _crowding(columns: Array) -> Array:
    """The ratio of the rows' highest density to their lowest, along each column (p, n)."""
    ranges = np.diff(np.quantile(columns, np.linspace(0.05, 0.95, 10), axis=1), axis=0)
    narrowest = np.where(ranges > 1e-12, ranges, np.inf).min(axis=0)
    return np.clip(ranges.max(axis=0) / narrowest, 1, 100)


class _Lines(NamedTuple):
    """Coefficients (B, K, r), the residuals (K, B, n), and their mean square (B, K)."""

    coef: Array
    residuals: Array
    mean_square: Array


@dataclass(frozen=True)
class RegressionStarts(Starts):
    """Starts for a family whose coefficients have the given layout, and `Design.own_columns`."""

    family: Family
    layout: Layout
    own_columns: Array

    @property
    def n_components(self) -> int:
        return self.layout.n_components

    def _least_squares(self, block: Block, memberships: Array, precision: Array) -> _Lines:
        """Fit each cluster's line to the linearised response, whose rows have this precision.

        Every cluster also sees a trace of all rows, so that none is undetermined.
        """
        response = self.family.linearised(block.data)[0] - block.data.offset
        design = block.data.matrix
        trace = _TRACE / block.n_units * _ordinary(block) * block.row_weights(block.weight)
        weights = (block.row_weights(memberships * block.weight) + trace) * precision
        total = weights.sum(axis=-1).T
        ridge = _RIDGE * total / block.n_units
        gradient = weighted_sum(design, weights * response)
        coef = solve(self.layout, gram(design, weights), ridge, gradient)
        residuals = response - coef.swapaxes(0, 1) @ design
        return _Lines(coef, residuals, np.vecdot(residuals**2, weights).T / total)

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        """Each cluster's line, through its far rows or without them, whichever is likelier.

        A far row holds a line flat, and a climb cannot tell whether it would agree with a slope.
        """

        def fit(precision: Array) -> Array:
            lines = self._least_squares(block, memberships, precision)
            squares = lines.mean_square
            return np.dstack([squares + 1e-3 * squares.mean(axis=1, keepdims=True), lines.coef])

        @np.errstate(all="ignore")
        def log_likelihood(params: Array) -> Array:
            by_component = params.swapaxes(0, 1)
            eta = by_component[..., 1:] @ block.data.matrix + block.data.offset
            phi = by_component[..., :1] + SMALLEST_VARIANCE
            densities = self.family.log_density(eta, phi, block.data)
            return np.vecdot(densities, block.row_weights(memberships * block.weight)).T

        precision = self.family.linearised(block.data)[1]
        params = fit(precision)
        if not (ordinary := _ordinary(block)).all():
            others = fit(precision * ordinary)
            gain = log_likelihood(others) - log_likelihood(params)
            if self.layout.n_shared:
                gain[:] = gain.sum(axis=1, keepdims=True)
            params = np.where(gain[..., None] > 0, others, params)
        return params if self.family.has_dispersion else params[..., 1:]

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        """The residual of one regression, then its product with a feature, then a feature.

        Parallel lines lie apart in the first, crossing ones in the second, stretches in the third.
        The first feature is a random combination, and the second a column, most often one with
        rows crowded into a narrow range. Both are taken by rank, so that such rows lie apart too,
        and runs stress them differently.
        """
        everyone = np.ones((self.n_components, len(block.weight), block.n_units))
        precision = self.family.linearised(block.data)[1]
        pooled = self._least_squares(block, everyone, precision * _ordinary(block))
        residuals = pooled.residuals[0] / (np.sqrt(pooled.mean_square[:, :1]) + SMALLEST_VARIANCE)
        design = block.data.matrix
        directions = rng.standard_normal((2, n_runs, len(design)))
        if len(self.own_columns):
            odds = _crowding(self.own_columns @ design[: self.layout.n_own])
            columns = rng.choice(self.own_columns, n_runs, p=odds / odds.sum())
            directions[1] = np.pad(columns, [(0, 0), (0, self.layout.n_shared)])
        ranks = np.sqrt(12) * ((rankdata(directions @ design, axis=-1) - 0.5) / block.n_rows - 0.5)
        stresses = np.resize(rng.permutation(_STRESSES), (n_runs, 2))
        tilt, place = ranks * stresses.T[..., None]
        coordinates = np.stack(np.broadcast_arrays(residuals, np.sign(residuals) * tilt, place))
        coordinates = np.clip(coordinates, -FAR, FAR)
        total = block.to_units(precision) + TINY
        trust = np.minimum(4 * total / np.median(total, axis=-1, keepdims=True), 1)
        return Points(block.to_units(coordinates * precision) / total, trust[None])

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Starts by four recipes in turn.

        0. k-means on the residuals of one regression: parallel lines, and small outlying groups.
        1. Lines through a few random units, each taking the units nearest to it.
        2. k-means on all of `points`.
        3. A random partition.
        """
        if self.n_components == 1:
            return np.ones((len(numbers), 1)), self._ladder(block, numbers)
        n_runs = len(numbers)
        recipe = numbers % 4
        points = self.points(block, n_runs, rng)
        points.coordinates[1:, recipe == 0] = 0
        free = np.full((self.n_components, len(points.coordinates)), np.nan)
        centres = partitions.seed_centres(points, block.weight, recipe % 2 == 0, free, rng)
        memberships = partitions.k_means(points, block.weight, centres, numbers % 8 < 4)
        labels = rng.integers(self.n_components, size=(n_runs, block.n_units))
        memberships[:, recipe == 3] = partitions.one_hot(labels[recipe == 3], self.n_components)
        if (lines := np.flatnonzero(recipe == 1)).size:
            memberships[:, lines] = self._random_lines(block.for_runs(lines), len(lines), rng)
        shares = partitions.shares(memberships, block.weight)
        return shares, self.from_memberships(block, memberships)

    def levels(self, block: Block) -> list[FactorLevel]:
        design = block.data.matrix[: self.layout.n_own]
        padding = int(self.family.has_dispersion), self.layout.n_shared
        return find_levels(design, self.own_columns, padding)

    def _random_lines(self, block: Block, n_runs: int, rng: np.random.Generator) -> Array:
        """Memberships of lines that begin through a few units, and take those nearest to them."""
        n_needed = -(-(self.layout.n_own + 1) * block.n_units // block.n_rows)
        lottery = rng.random((self.n_components, n_runs, block.n_units)) + (block.weight == 0)
        last = np.sort(lottery)[..., :n_needed].max(axis=-1, keepdims=True)
        memberships = lottery <= last
        precision = self.family.linearised(block.data)[1]
        for _ in range(3):
            misfit = block.to_units(
                self._least_squares(block, memberships, precision).residuals ** 2
            )
            memberships = partitions.one_hot(misfit.argmin(axis=0), self.n_components)
        return memberships

    def _ladder(self, block: Block, numbers: Array) -> Array:
        """Starts for one component, whose dispersions go down a ladder."""
        everyone = np.ones((1, len(numbers), block.n_units))
        params = self.from_memberships(block, everyone)
        # Counts scatter of themselves, as rows with errors do, so φ may have a maximum at 0 too.
        has_noise = self.family.is_discrete or block.data.error_var is not None
        if self.family.has_dispersion and has_noise:
            params[..., 0] *= partitions.LADDER[numbers, None]
        if block.data.error_var is not None:
            precision = 1 / (params[..., 0] + block.data.error_var + SMALLEST_VARIANCE)
            params[..., 1:] = self._least_squares(block, everyone, precision).coef
        return params
