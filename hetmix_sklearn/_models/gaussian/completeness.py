"""A completeness as a table of cells, which are narrow where the components are.

The user's function is called only to fill the table. So the likelihood is smooth, and its
derivatives are its own, even where the function has steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.ndimage import binary_dilation, laplace
from scipy.optimize import brentq
from scipy.special import ndtri

from ..._engine.core.block import Frame
from ..._engine.core.matrices import SMALLEST_VARIANCE, diagonal, lower, outer
from ..._typing import Array
from .kernels import whitening
from .lattices import (
    BLUR,
    BUMP,
    LatticeIntegral,
    Tile,
    on_lattices,
    power_sums,
    sharpened,
    tiles_of,
)
from .truncated import N_POINTS, NUMBERS_AT_ONCE, Chances, LogIntegral, batches, even_shares

# The cells of the first table, by the number of features. Each level has four times as many.
_FIRST_CELLS = {1: 2**11, 2: 2**16, 3: 2**18}
MOST_FEATURES_READ = max(_FIRST_CELLS)
# The last table takes 130 MB in three features.
LAST_LEVEL = 3
# How many more cells lie near a centre than geometric growth alone would put there.
_CORE = 3
# The cells are turned if the most slanted integral gets so much rounder, which halves its nodes.
_ROUNDER = 4
# A cell is rough if its second differences exceed this share of the greatest chance.
_ROUGH = 0.01
# The most nodes in one integral on the first table. Each level doubles them.
_MOST_NODES = 2**17
# Points drawn from a component show an error only if so many of them are selected,
_FEWEST_SELECTED = 100
# and if it is so many times what their scatter explains.
_BEYOND_CHANCE = 4


def features_read(chances: Chances, extent: Array, centres: Array, covariances: Array) -> Array:
    """The features that change the chances, in the ``extent`` (2, m) or near centres (F, m)."""
    rng = np.random.default_rng(0)
    shape = (2, N_POINTS, extent.shape[1])
    anywhere = rng.uniform(extent[0], extent[1], shape)
    stds = np.sqrt(diagonal(covariances))
    near = [rng.normal(a, b, shape).clip(*extent) for a, b in zip(centres, stds, strict=True)]
    pairs: Array = np.hstack([anywhere, *near])
    points, others = pairs
    before = chances(points)
    changed = np.eye(shape[-1], dtype=bool)
    return np.flatnonzero([(chances(np.where(j, others, points)) != before).any() for j in changed])


def inside(chances: Chances, ends: Array, values: Array) -> Array:
    """The chances of values (n, c), and 0 beyond the ``ends`` (2, c), where none is asked for."""
    nearest = values.clip(ends[0], ends[1])
    return chances(nearest) * (nearest == values).all(axis=1)


def _edges(reach: float, centres: Array, stds: Array, n_cells: int) -> Array:
    """Edges up to the ``reach`` on either side of 0.

    Cells are even within two standard deviations of a centre, and far from all grow geometrically.
    """
    first, last = np.arcsinh(([[-reach], [reach]] - centres) / stds)
    turns = np.linspace(first, last, 4 * n_cells)
    knots = np.unique(np.clip(centres + stds * np.sinh(turns), -reach, reach))
    distances = (knots[:, None] - centres) / (2 * stds)
    counts = (np.arcsinh(distances) + _CORE * distances / np.hypot(1, distances)).sum(axis=1)
    return np.interp(np.linspace(counts[0], counts[-1], n_cells + 1), counts, knots)


def _straightening(covariances: Array) -> Array | None:
    """Axes (c, c) along which the most slanted of some covariances (F, c, c) is much less so."""

    def roundness(axes: Array) -> float:
        """The least determinant of the correlations. An integral's nodes go as its inverse root."""
        turned = axes @ covariances @ axes.T
        return np.min(np.linalg.det(turned) / diagonal(turned).prod(axis=1))

    stds = np.sqrt(diagonal(covariances))
    principal = np.linalg.eigh(covariances / outer(stds, stds))[1].mT / stds[:, None]
    best = max(principal, key=roundness)
    return best if roundness(best) > _ROUNDER * roundness(np.eye(len(best))) else None


def _sampled(chances: Chances, edges: Array, cells: Array, n_pairs: int) -> Array:
    """The mean chance in the ``cells`` with these numbers, from pairs of opposite points.

    Such a pair is exact for a slope. The pairs follow a Kronecker sequence, so that along a step
    their errors cancel.
    """
    c = len(edges)
    axes = np.arange(c)[:, None]
    # Powers of this root, which is the golden ratio for one dimension, spread the most evenly.
    strides = brentq(lambda x: x ** (c + 1) - x - 1, 1, 2) ** -(1.0 + axes)
    found = []
    for numbers in batches(np.arange(len(cells) * n_pairs), 2):
        places = np.array(np.unravel_index(cells[numbers // n_pairs], (edges.shape[1] - 1,) * c))
        places += axes * edges.shape[1]
        low = edges.take(places)
        high = edges.take(places + 1)
        turns = 0.25 + strides * numbers
        inset = (high - low) * (turns - np.floor(turns))
        found.append(chances((low + inset).T) + chances((high - inset).T))
    return np.concatenate(found).reshape(-1, n_pairs).mean(axis=1) / 2


def _cell_means(chances: Chances, edges: Array) -> Array:
    """The mean chances, from a pair of points in each cell and as many again in the rough ones."""
    shape = (edges.shape[1] - 1,) * len(edges)
    means = _sampled(chances, edges, np.arange(np.prod(shape)), 1).reshape(shape)
    # A cell that a step halves has no second difference, but its neighbours have.
    bent = abs(laplace(means, mode="nearest")) > _ROUGH * means.max()
    if (rough := np.flatnonzero(binary_dilation(bent))).size:
        means.flat[rough] = _sampled(chances, edges, rough, means.size // rough.size)
    return means


def _with_slopes(edges: Array, means: Array) -> Array:
    """Cells that also have the function's first moments, which flat cell means lose.

    Mass moves up the slope between neighbours. None gives more than it has.
    """
    for widths in np.diff(edges):
        means = np.moveaxis(means, 0, -1).copy()
        left = widths[:-1]
        right = widths[1:]
        flow = np.diff(means) * (left * right / (left + right) / 6)
        most = np.minimum(means[..., :-1], means[..., 1:]) * (np.minimum(left, right) / 2)
        flow = flow.clip(-most, most)
        means[..., :-1] -= flow / left
        means[..., 1:] += flow / right
    return means


class Cells(NamedTuple):
    """``chances`` between ``edges`` (c, n + 1) along some ``axes`` (c, c) through a unit cube.

    The cube is centred on 0.
    """

    axes: Array
    edges: Array
    chances: Array

    @classmethod
    def of(
        cls, chances: Chances, axes: Array, centres: Array, covariances: Array, level: int
    ) -> "Cells":
        """Cells that are finest where normal vectors with these moments (F, ...) lie."""
        n_cells = round((_FIRST_CELLS[len(axes)] * 4**level) ** (1 / len(axes)))
        stds = np.sqrt(diagonal(axes @ covariances @ axes.T))
        along = zip(abs(axes).sum(axis=1) / 2, axes @ centres.T, stds.T, strict=True)
        edges = np.array([_edges(*each, n_cells) for each in along])
        back = np.linalg.inv(axes)
        means = _cell_means(lambda points: chances((back @ points.T).T), edges)
        return cls(axes, edges, _with_slopes(edges, means))


@dataclass(frozen=True)
class CompletenessGrid:
    """The chances along some features.

    Attributes
    ----------
    features : int array of shape (c,)
    ends : array of shape (2, c)
        The box that the cells take for their cube. Beyond it the chance is 0.
    upright : Cells
        The cells along the features.
    turned : Cells
        The cells for the integrals: the same, or others along the axes of a slanted ridge.
    greatest : float
        The chance against which others count as small.
    most_nodes : int
        The most nodes that one integral may take.
    blur : float
        That of the lattices. With less they have fewer nodes, and are less exact.
    """

    features: Array
    ends: Array
    upright: Cells
    turned: Cells
    greatest: float
    most_nodes: int
    blur: float = BLUR

    @classmethod
    def of(
        cls, chances: Chances, features: Array, ends: Array, foci: tuple[Array, Array], level: int
    ) -> "CompletenessGrid":
        """The table of ``chances`` of the features alone, finest at the means and covariances."""
        middle = ends.mean(axis=0)
        width = ends[1] - ends[0]
        centres = (foci[0] - middle) / width
        covariances = foci[1] / outer(width, width)

        def in_cube(places: Array) -> Array:
            return chances(middle + width * places)

        upright = turned = Cells.of(in_cube, np.eye(len(features)), centres, covariances, level)
        if (axes := _straightening(covariances)) is not None:
            cut = partial(inside, in_cube, np.array([-0.5, 0.5]))
            turned = Cells.of(cut, axes, centres, covariances, level)
        greatest = float(upright.chances.max())
        return cls(features, ends, upright, turned, greatest, _MOST_NODES * 2**level)

    def within(self, frame: Frame) -> "CompletenessGrid":
        """The same table in the frame's units."""
        ends = (self.ends - frame.centre[self.features]) / frame.scale[self.features]
        return replace(self, ends=ends)

    def _places(self, values: Array) -> Array:
        """Values (..., c) in the unit cube."""
        return (values - self.ends.mean(axis=0)) / (self.ends[1] - self.ends[0])

    def at(self, values: Array) -> Array:
        """The chances (n,) of values (n, m), as shares of the greatest."""
        places = self._places(values[:, self.features]).T
        axes, edges, chances = self.turned
        cells = tuple(map(np.searchsorted, edges[:, 1:-1], axes @ places))
        return (abs(places) <= 0.5).all(axis=0) * chances[cells] / self.greatest

    def mean_over(self, box: Array) -> float:
        """The mean chance in a box (2, m)."""
        total = self.upright.chances
        sides = self._places(box[:, self.features]).T
        for (low, high), edges in zip(sides, self.upright.edges, strict=True):
            total = np.tensordot(np.diff(edges.clip(low, high)) / (high - low), total, axes=1)
        return float(total)

    @cached_property
    def _heights(self) -> Callable[[Tile], Array]:
        _, edges, chances = self.turned
        return tiles_of(edges, chances, self.greatest)

    def __getstate__(self) -> dict[str, Any]:
        """Workers make their own tiles."""
        return {name: value for name, value in vars(self).items() if name != "_heights"}

    # A trial step may overflow, and is then dropped.
    @np.errstate(all="ignore")
    def integral(self, mean: Array, covariance: Array) -> LogIntegral:
        """The chance that a normal vector is selected; ``mean`` is (c, ...)."""
        c = len(mean)
        mean, total = np.broadcast_arrays(mean, covariance)
        axes = self.turned.axes / (self.ends[1] - self.ends[0])
        places = (mean[0].reshape(c, -1).T - self.ends.mean(axis=0)) @ axes.T
        total = axes @ (total.reshape(c, c, -1).T + SMALLEST_VARIANCE * np.eye(c)) @ axes.T
        sums, offsets, whiten, steps = self._power_sums(places, total)
        return LatticeIntegral(sums, offsets, whiten, axes / steps[..., None], mean.shape[2:])

    def _power_sums(self, mean: Array, total: Array) -> tuple[Array, ...]:
        """As `on_lattices`, for means and covariances along the axes of the cells."""
        return on_lattices(self._heights, mean, total, self.most_nodes, self.blur)

    def gap_to(self, chances: Chances, mean: Array, covariance: Array) -> float:
        """The least error in the first two moments of a normal vector (c,) that is selected.

        They are in units of its spread, and are compared with those of points that get the true
        ``chances``. What the points' own scatter could explain does not count.
        """
        c = len(mean)
        root = np.linalg.inv(whitening(covariance))
        points = ndtri(even_shares(c, NUMBERS_AT_ONCE // 2))
        weights = chances((root @ points).T + mean)
        if weights.sum() <= _FEWEST_SELECTED * weights.max():
            return 0.0
        integral = self.integral(mean[:, None], covariance[..., None])
        first = root.T @ integral.score[:, 0]
        second = np.eye(c) - root.T @ integral.precision[..., 0] @ root + outer(first, first)
        a, b = lower(c)
        gaps = (
            np.r_[points, points[a] * points[b]] - np.r_[first, second[a, b]][:, None]
        ) * weights
        excess = abs(gaps.sum(axis=1)) - _BEYOND_CHANCE * np.sqrt(np.vecdot(gaps, gaps))
        return max(excess.max() / weights.sum(), 0.0)


# By the number of features: the cells along each, and the points at which the function is called.
_CELLS = {1: (256, 1024, 4096), 2: (64, 128), 3: (32,)}
_POINTS = {1: 2**16, 2: 512, 3: 64}


def _even_means(chances: Chances, ends: Array) -> Array:
    """Means on the fewest cells whose second differences stay below a tenth of the greatest."""
    c = ends.shape[1]
    places = (np.indices((_POINTS[c],) * c).reshape(c, -1).T + 0.5) / _POINTS[c]
    found = chances(ends[0] + places * (ends[1] - ends[0]))
    for size in _CELLS[c]:
        cells = found.reshape((size, _POINTS[c] // size) * c).mean(tuple(range(1, 2 * c, 2)))
        if all(abs(np.diff(cells, 2, axis)).max() <= 0.1 * cells.max() for axis in range(c)):
            break
    return cells


@dataclass(frozen=True)
class EvenGrid(CompletenessGrid):
    """A table of even cells, with one bump on each."""

    @classmethod
    def over(cls, chances: Chances, features: Array, ends: Array) -> "EvenGrid":
        """The table over that part of the box where the chance is not 0."""
        cells = _even_means(chances, ends)
        if cells.any():
            used = np.argwhere(cells)
            shares = np.array([used.min(axis=0) - 1, used.max(axis=0) + 2]) / len(cells)
            ends = ends[0] + shares.clip(0, 1) * (ends[1] - ends[0])
            cells = _even_means(chances, ends)
        edges = np.tile(np.linspace(-0.5, 0.5, len(cells) + 1), (cells.ndim, 1))
        table = Cells(np.eye(cells.ndim), edges, cells)
        return cls(features, ends, table, table, greatest=1, most_nodes=cells.size)

    @cached_property
    def _bumps(self) -> Array:
        cells = self.upright.chances
        return sharpened(cells, _POINTS[cells.ndim] // len(cells))

    def _power_sums(self, mean: Array, total: Array) -> tuple[Array, ...]:
        bumps = self._bumps
        n = len(bumps)
        mean = n * mean
        whiten = whitening(n**2 * total + BUMP**2 * np.eye(bumps.ndim))
        each = batches(np.arange(len(mean)), bumps.size // 2)
        sums = [power_sums(bumps[None], mean[some], whiten[some]) for some in each]
        return np.concatenate(sums, axis=-1), mean, whiten, np.array(1 / n)
