"""Starts for regression components: lines by least squares, and levels for exchanges.

Each level has coefficients of its own, so components can trade places within one level at little
cost in likelihood. With L levels that makes about (K!)^L maxima, too many for restarts.

Random partitions alone are not enough: each cluster then sees the same cloud, and two parallel
lines are missed.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata

from ..._engine.core import partitions
from ..._engine.core.block import Block
from ..._engine.core.layout import Layout
from ..._engine.core.matrices import SMALLEST_PIVOT, SMALLEST_VARIANCE, TINY
from ..._engine.core.partitions import Points
from ..._engine.core.protocol import Starts
from ..._typing import Array
from .design import (
    FAR,
    NEGLIGIBLE_SHARE,
    RANK_TOLERANCE,
    SLIGHT,
    gram,
    on_design,
    solve,
    weighted_sum,
)
from .family import Family


class FactorLevel(NamedTuple):
    """A `Level` of a regression. ``local`` (r, s) is its basis among the design's own columns."""

    basis: Array
    dual: Array
    rows: Array
    local: Array

    def _design(self, block: Block) -> Array:
        return self.local.T @ block.data.matrix[: len(self.local)]

    def units(self, block: Block) -> Array:
        inside = abs(self._design(block)).max(axis=0) > NEGLIGIBLE_SHARE
        return np.unique(block.to_rows(np.arange(block.n_units))[inside])

    def derivatives(self, terms: Any, weighted: Array) -> tuple[Array, Array]:
        design = self._design(terms.block)
        weighted = terms.block.row_weights(weighted)
        gradient = weighted_sum(design, weighted * terms.slopes.by_eta)
        return gradient, gram(design, weighted * terms.slopes.eta_eta)


def _codes(column: Array) -> Array:
    """Number the distinct values in ascending order. The column has a spread of about 1."""
    order = np.argsort(column)
    codes = np.zeros(len(column), dtype=np.intp)
    codes[order[1:]] = np.cumsum(np.diff(column[order]) > RANK_TOLERANCE)
    return codes


def _candidates(columns: Array, most: int) -> list[Array]:
    """Masks (n,) of the rows that may be a level, from columns (p, n)."""
    discrete = [codes for codes in map(_codes, columns) if 0 < codes.max() < most]
    if not discrete:
        return []
    found: list[Array] = []
    covered = np.zeros(columns.shape[1], dtype=bool)
    for codes in discrete:
        if codes.max() > 1:
            found.extend(codes == np.unique(codes)[:, None])
            continue
        # A run of dummies that never overlap is one factor, and leaves out its reference level.
        dummy = codes == 1
        if (covered & dummy).any():
            found.append(~covered)
            covered = np.zeros_like(covered)
        found.append(dummy)
        covered = covered | dummy
    found.append(~covered)
    cells = np.unique(discrete, axis=1, return_inverse=True)[1].ravel()
    if cells.max() < most:
        found.extend(cells == np.unique(cells)[:, None])
    return found


def _smaller_side(mask: Array) -> Array:
    """The mask or its complement: the one with fewer rows, or else without the first row."""
    return ~mask if 2 * mask.sum() + mask[0] > len(mask) else mask


def find_levels(design: Array, columns: Array, padding: tuple[int, int]) -> list[FactorLevel]:
    """The sets of rows to which the design (r, n) gives an intercept of their own.

    ``columns`` (p, r) gives the standardised columns of X in the design. ``padding`` counts a
    component's other parameters, before and after these r.
    """
    # Trading places in a set of rows or in all the others is the same, but for the labels.
    sides = map(_smaller_side, _candidates(columns @ design, len(design)))
    distinct = {mask.tobytes(): mask for mask in sides if mask.any()}
    if not distinct:
        return []
    orthonormal, lengths, axes = np.linalg.svd(design.T, full_matrices=False)
    kept = lengths > SMALLEST_PIVOT * lengths[0]
    lengths = lengths[kept]
    axes = axes[kept].T
    whole = 1 - NEGLIGIBLE_SHARE**2
    levels = []
    for mask in distinct.values():
        inside = orthonormal[mask][:, kept]
        if np.square(inside.sum(axis=0)).sum() < whole * len(inside):
            continue
        _, shares, directions = np.linalg.svd(inside, full_matrices=False)
        directions = directions[shares**2 > whole].T
        local = axes / lengths @ directions
        dual = axes * lengths @ directions
        widths = padding, (0, 0)
        levels.append(FactorLevel(np.pad(local, widths), np.pad(dual, widths), mask, local))
    return levels


# How far the second and third coordinates of a point count beside the first.
_STRESSES = np.array([[0, 1, 4, 1, 0, 0, 0, 0], [0, 0, 0, 1, 4, 16, 16, 16]]).T


def _ordinary(block: Block) -> Array:
    """A mask (n,) of the rows that are not far. The design's columns have a mean square of 1."""
    design = block.data.matrix
    return (
        np.einsum("...an,...an->...n", design, design)
        < max(FAR**2, block.n_rows) * design.shape[-2]
    )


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
    background: bool = False

    @property
    def n_components(self) -> int:
        return self.layout.n_components

    def _least_squares(self, block: Block, memberships: Array, precision: Array) -> _Lines:
        """Fit each cluster's line to the linearised response, whose rows have this precision.

        Every cluster also sees a trace of all rows, so that none is undetermined. That and the
        ridge are slight, or they would outweigh a cluster whose rows span a narrow range of x.
        """
        response = self.family.linearised(block.data)[0] - block.data.offset
        design = block.data.matrix
        trace = SLIGHT / block.n_units * _ordinary(block) * block.row_weights(block.weight)
        weights = (block.row_weights(memberships * block.weight) + trace) * precision
        total = weights.sum(axis=-1).T
        ridge = SMALLEST_PIVOT * total / block.n_units
        gradient = weighted_sum(design, weights * response)
        coef = solve(self.layout, gram(design, weights), ridge, gradient)
        residuals = response - on_design(design, coef)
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
            eta = on_design(block.data.matrix, params[..., 1:]) + block.data.offset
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

        A background takes the place of the sparsest line in a start with one more.
        """
        if self.background:
            layout = Layout(self.n_components + 1, self.layout.segments)
            more = replace(self, layout=layout, background=False)
            shares, params = more.fresh(block, numbers, rng)
            densest = np.sort(np.argsort(params[..., 0] / shares**2)[:, :-1])
            kept = np.arange(len(numbers))[:, None], densest
            return shares[kept], params[kept]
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
