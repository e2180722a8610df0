"""A completeness as a sum of small normal bumps on a grid, against which integrals are exact.

The user's function is called only to make the grid. So the likelihood is smooth, and its
derivatives are its own, even where the function has steps.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np
from numpy.polynomial.polynomial import polyfit
from scipy.ndimage import map_coordinates

from .._linalg.packed import diagonal, outer
from .._typing import Array
from .integrals import Index, LogIntegral
from .kernels import whitening

# By the number of features: the cells along each, of which a function gets the fewest that follow
# it; and the points along each at which it is called.
_CELLS = {1: (256, 1024, 4096), 2: (64, 128), 3: (32,)}
_POINTS = {1: 2**16, 2: 512, 3: 64}
MOST_FEATURES_READ = max(_CELLS)
# Cells follow a function if its second differences stay below this share of its greatest value.
_STEP = 0.1
# A bump's standard deviation, in cells. Narrower ones would ripple between their centres.
_BUMP = 0.75
_PROBES, _POINTS_AT_ONCE, _NUMBERS_AT_ONCE = 2048, 2**14, 2**17

Chances = Callable[[Array], Array]


def features_read(chances: Chances, extent: Array, centre: Array, scale: Array) -> Array:
    """The features that change the chances, in the ``extent`` (2, m) or near the centre."""
    rng, shape = np.random.default_rng(0), (2, _PROBES, len(centre))
    near = np.clip(rng.normal(centre, scale, shape), *extent)
    points, others = np.hstack([rng.uniform(extent[0], extent[1], shape), near])
    before, changed = chances(points), np.eye(len(centre), dtype=bool)
    return np.flatnonzero([(chances(np.where(j, others, points)) != before).any() for j in changed])


def _cell_means(chances: Chances, features: Array, ends: Array, centre: Array) -> Array:
    c, side = len(features), _POINTS[len(features)]
    places = (np.indices((side,) * c).reshape(c, -1).T + 0.5) / side

    def at(places: Array) -> Array:
        points = np.tile(centre, (len(places), 1))
        points[:, features] = ends[0] + places * (ends[1] - ends[0])
        return chances(points)

    found = np.concatenate(list(map(at, np.array_split(places, len(places) // _POINTS_AT_ONCE))))
    for size in _CELLS[c]:
        cells = _pooled(found.reshape((side,) * c), size)
        if all(abs(np.diff(cells, 2, axis)).max() <= _STEP * cells.max() for axis in range(c)):
            break
    return cells


def _pooled(cells: Array, size: int) -> Array:
    return cells.reshape((size, len(cells) // size) * cells.ndim).mean(
        tuple(range(1, 2 * cells.ndim, 2))
    )


def _sharpened(cells: Array) -> Array:
    """Heights of bumps that undo their blur, and that of the cells, where the function is smooth.

    Mass is moved between neighbours. None gives more than it has, so no height is negative.
    """
    n_points, angles = _POINTS[cells.ndim] // len(cells), np.linspace(0.02, 1.5, 50)
    gain = np.exp((_BUMP * angles) ** 2 / 2) * n_points * np.sin(angles / 2 / n_points)
    bend = 4 * np.sin(angles / 2) ** 2  # what a negated second difference does to each frequency
    series = polyfit(bend, (gain / np.sin(angles / 2) - 1) / bend, 3)
    ends = [(1, 1)] + [(0, 0)] * (cells.ndim - 1)
    for _ in range(cells.ndim):
        level = np.zeros(cells.shape)
        for coefficient in series[::-1]:
            level = coefficient * cells - np.diff(np.pad(level, ends, "edge"), 2, axis=0)
        most = np.minimum(cells[:-1], cells[1:])
        flow = np.clip(np.diff(level, axis=0), -most, most)
        cells = np.moveaxis(np.maximum(cells - np.diff(np.pad(flow, ends), axis=0), 0), 0, -1)
    return cells


@dataclass(frozen=True)
class CompletenessGrid:
    """The mean chance in each of the ``cells`` along some ``features``, between ``ends`` (2, c).

    Beyond the ends the chance is 0.
    """

    features: Array
    ends: Array
    cells: Array

    @classmethod
    def of(
        cls, chances: Chances, features: Array, extent: Array, centre: Array
    ) -> "CompletenessGrid":
        """Over that part of the ``extent`` (2, m) where the chance is not 0."""
        ends = extent[:, features]
        cells = _cell_means(chances, features, ends, centre)
        if cells.any():
            used = np.argwhere(cells)
            shares = np.array([used.min(axis=0) - 1, used.max(axis=0) + 2]) / len(cells)
            if np.ptp(shares, axis=0).min() < 1:
                ends = ends[0] + shares.clip(0, 1) * (ends[1] - ends[0])
                cells = _cell_means(chances, features, ends, centre)
        return cls(features, ends, cells)

    def coarse(self) -> "CompletenessGrid":
        return replace(
            self,
            cells=_pooled(
                self.cells,
                len(self.cells) // (2 if len(self.cells) in _CELLS[self.cells.ndim][:1] else 4),
            ),
        )

    @property
    def _steps(self) -> Array:
        return (self.ends[1] - self.ends[0]) / len(self.cells)

    def at(self, values: Array) -> Array:
        """The chances (n,) of values (n, m), interpolated."""
        places = ((values[:, self.features] - self.ends[0]) / self._steps).T
        inside = ((places >= 0) & (places <= len(self.cells))).all(axis=0)
        return inside * map_coordinates(self.cells, places - 0.5, order=1, mode="nearest")

    def mean_over(self, box: Array) -> float:
        """The mean chance in a box (2, m)."""
        total = self.cells
        for (low, high), ends in zip(box.T[self.features], self.ends.T, strict=True):
            edges = np.linspace(ends[0], ends[1], len(self.cells) + 1).clip(low, high)
            total = np.tensordot(np.diff(edges) / (high - low), total, axes=1)
        return float(total)

    @cached_property
    def _indices(self) -> list[Index]:
        dimensions = range(self.cells.ndim)
        return [i for order in range(5) for i in combinations_with_replacement(dimensions, order)]

    @cached_property
    def _bumps(self) -> tuple[Array, Array]:
        """Of their places x, in cells from the middle: (x, x x', log height), and all monomials."""
        heights = _sharpened(self.cells)
        x = np.argwhere(heights).T - (len(heights) - 1) / 2
        products = (x[:, None] * x).reshape(-1, x.shape[1])
        monomials = np.array([x[list(index)].prod(axis=0) for index in self._indices])
        return np.vstack([x, products, np.log(heights[heights > 0])]), monomials.T.copy()

    def integral(self, mean: Array, covariance: Array) -> LogIntegral:
        """The chance that a normal vector is selected; ``mean`` is (c, ...)."""
        c, steps, (basis, monomials) = len(mean), self._steps, self._bumps
        shape = np.broadcast_shapes(mean.shape[1:], covariance.shape[2:])
        mean = np.broadcast_to(mean, (c, *shape)).reshape(c, -1).T
        mean = (mean - self.ends.mean(axis=0)) / steps
        total = np.broadcast_to(covariance, (c, c, *shape)).reshape(c, c, -1).T / outer(
            steps, steps
        )
        whiten = whitening(total + _BUMP**2 * np.eye(c))
        precision = whiten.mT @ whiten
        pull = np.vecdot(precision, mean[:, None])
        exponents = np.c_[pull, -0.5 * precision.reshape(-1, c * c), np.ones(len(pull))]

        peaks, sums = np.empty(len(pull)), np.empty((len(pull), monomials.shape[1]))
        size = max(_NUMBERS_AT_ONCE // len(monomials), 16)
        for some in (slice(first, first + size) for first in range(0, len(pull), size)):
            terms = exponents[some] @ basis
            peaks[some] = terms.max(axis=1)
            terms -= peaks[some, None]
            # Subnormal numbers would be slow.
            sums[some] = np.exp(np.maximum(terms, -200, out=terms), out=terms) @ monomials
        logs = peaks + np.log(sums[:, 0]) - 0.5 * np.vecdot(pull, mean)
        logs += np.log(diagonal(whiten) / np.sqrt(2 * np.pi)).sum(axis=1)

        # The score is an affine function of x, which turns the moments of x into its own.
        moments = dict(zip(self._indices, (sums / sums[:, :1]).T, strict=True))
        slopes, origin = precision.T / steps[:, None, None], -pull.T / steps[:, None]
        scores = _Affine(moments, slopes, origin, shape)
        integral = LogIntegral(logs.reshape(shape), c, scores.moment)
        integral.precision += (slopes / steps[:, None]).reshape(c, c, *shape)
        return integral


class _Affine:
    """The moments of z = origin + slopes x, from those of x."""

    def __init__(
        self, of_x: dict[Index, Array], slopes: Array, origin: Array, shape: tuple[int, ...]
    ) -> None:
        self.slopes, self.origin, self.shape = slopes, origin, shape
        self.known: dict[tuple[Index, Index], Array] = {
            ((), index): moment for index, moment in of_x.items()
        }

    def _mixed(self, of_z: Index, of_x: Index) -> Array:
        if (of_z, of_x) not in self.known:
            i, rest = of_z[0], of_z[1:]
            total = self.origin[i] * self._mixed(rest, of_x)
            for j, slope in enumerate(self.slopes[i]):
                total += slope * self._mixed(rest, tuple(sorted((*of_x, j))))
            self.known[of_z, of_x] = total
        return self.known[of_z, of_x]

    def moment(self, index: Index) -> Array:
        return self._mixed(index, ()).reshape(self.shape)
