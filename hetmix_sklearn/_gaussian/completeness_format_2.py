"""The even table with which models were fitted that are saved in format 2. They answer by it."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._typing import Array
from .box import batches
from .completeness import Cells, CompletenessGrid
from .draws import Chances
from .kernels import whitening
from .lattices import BUMP, PowerSums, power_sums, sharpened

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

    def _power_sums(self, mean: Array, total: Array) -> PowerSums:
        bumps = self._bumps
        n = len(bumps)
        mean = n * mean
        whiten = whitening(n**2 * total + BUMP**2 * np.eye(bumps.ndim))
        each = batches(np.arange(len(mean)), bumps.size // 2)
        sums = [power_sums(bumps[None], mean[some], whiten[some]) for some in each]
        return PowerSums(np.concatenate(sums, axis=-1), mean, whiten, np.array([[1 / n]]))
