"""The chance that a normal vector is selected, for a completeness that is constant in each cell.

Blur the completeness with a normal kernel of variance v, and read it on a lattice. The sum of those
heights against a normal density of covariance T - v is then the integral for T, however steep the
completeness. A lattice whose step is half of the density's width is exact to about 1e-9. So each
integral takes the lattice that suits it, and its cost does not depend on the number of cells.

Arrays have the N integrals first, and the c dimensions last.
"""

from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.polynomial.polynomial import polyfit
from scipy.ndimage import convolve1d
from scipy.special import ndtr

from ..._engine.core.matrices import diagonal, outer
from ..._typing import Array
from .kernels import whitening
from .truncated import LEAST_CHANCE, OUT_OF_REACH, LogIntegral, batches

# The variance v of the blur, in squared steps. The error is about exp(-2 pi² v (T - v)/T).
BLUR = 2.0
# The least T/v, at which that is the rounding of float32.
_NARROWEST = 1 / (1 + float(np.log(np.finfo("f4").epsneg)) / (2 * np.pi**2 * BLUR))
# A sum reaches this many standard deviations, and so misses 1e-12 of the greatest chance.
_REACH = 7
# The standard deviation, in steps, of a bump on a node. Narrower ones would ripple between nodes.
BUMP = 0.75
# A tile serves the means within a cube of so many steps, by the number of dimensions.
_STRIDES = {1: 64, 2: 64, 3: 16}
# Four derivatives need the powers up to the fourth.
_POWERS = np.arange(5)


class Tile(NamedTuple):
    """A part of a lattice, whose step along each axis is 2 to the power of half of its level.

    It reaches a ``margin``, in steps, beyond the cube at ``position``. A needle would need too many
    nodes to be resolved. It has no ``blur`` but bumps, which are exact for smooth chances only.
    """

    levels: tuple[float, ...]
    position: tuple[float, ...]
    margin: float
    blur: float


class _Kernel(NamedTuple):
    """The ``shares`` that some cells have in some nodes of an axis, and the floor on all nodes."""

    cells: slice
    nodes: slice
    shares: Array
    floor: Array


def _kernel(
    all_edges: Array, axis: int, level: float, position: float, margin: float, blur: float
) -> _Kernel:
    """The blur that carries the cells along one axis to the nodes of a `Tile`."""
    stride = _STRIDES[len(all_edges)]
    edges = all_edges[axis] / 2 ** (level / 2)
    nodes = np.arange(-margin, stride + margin + 1) + (position - 0.5) * stride
    reach = OUT_OF_REACH * np.sqrt(blur or 1) * np.array([-1, 1])
    first, last = edges.searchsorted(nodes[[0, -1]] + reach)
    first = max(first - 1, 0)
    near = slice(*nodes.searchsorted(edges[[0, -1]] + reach))
    gaps = edges[first : last + 1, None] - nodes[near]
    below = ndtr(gaps / np.sqrt(blur)) if blur else gaps.clip(-0.5, 0.5)
    floor = np.exp(1 - np.hypot(1, nodes / edges[-1]))
    return _Kernel(slice(first, last), near, np.diff(below, axis=0), floor)


def _heights(kernel: Callable[..., _Kernel], cells: Array, greatest: float, tile: Tile) -> Array:
    """The heights on a tile's nodes.

    A floor stands in for what a sum misses. It falls away from the ``cells``, so that a component
    that leaves them is still seen to run away.
    """
    axes = zip(range(cells.ndim), tile.levels, tile.position, strict=True)
    kernels = (kernel(*axis, tile.margin, tile.blur) for axis in axes)
    spans, near, shares, floors = zip(*kernels, strict=True)
    blurred = reduce(partial(np.tensordot, axes=(0, 0)), shares, cells[spans])
    heights = reduce(np.multiply.outer, floors, ndtr(-_REACH) * greatest)
    heights += LEAST_CHANCE
    heights[near] += blurred if tile.blur or not blurred.size else sharpened(blurred)
    return heights


def tiles_of(edges: Array, cells: Array, greatest: float) -> Callable[[Tile], Array]:
    """The heights of tiles, for ``cells`` between ``edges`` (c, n + 1). It keeps the last ones."""
    kernel = partial(_kernel, edges)
    # Tiles share their kernels, except in one dimension, where those are also the largest.
    shared = lru_cache(kernel) if cells.ndim > 1 else kernel
    return lru_cache(partial(_heights, shared, cells, greatest))


def sharpened(cells: Array, n_points: int = 1000) -> Array:
    """Heights of bumps that undo their blur, and that of the cells, where the function is smooth.

    Each cell is the mean of ``n_points`` along each axis. Mass is moved between neighbours. None
    gives more than it has, so no height is negative.
    """
    angles = np.linspace(0.02, 1.5, 50)
    gain = np.exp((BUMP * angles) ** 2 / 2) * n_points * np.sin(angles / 2 / n_points)
    bend = 4 * np.sin(angles / 2) ** 2  # what a negated second difference does to each frequency
    series = polyfit(bend, (gain / np.sin(angles / 2) - 1) / bend, 3)
    second = np.array([-1, 2, -1])
    stencil = series[-1:]
    for coefficient in series[-2::-1]:
        stencil = np.convolve(stencil, second)
        stencil[len(stencil) // 2] += coefficient
    for _ in range(cells.ndim):
        cells = np.moveaxis(cells, 0, -1).copy()
        most = np.minimum(cells[..., :-1], cells[..., 1:])
        flow = np.diff(convolve1d(cells, stencil)).clip(-most, most)
        cells[..., :-1] -= flow
        cells[..., 1:] += flow
        np.maximum(cells, 0, out=cells)
    return cells


def _choose_lattices(total: Array, most_nodes: int, blur: float) -> tuple[Array, Array]:
    """The levels (N, c) of the coarsest lattices that resolve covariances, and which get bumps."""
    variances = diagonal(total)
    stds = np.sqrt(variances)
    whiten = whitening(total / outer(stds, stds)) / stds[:, None]
    precision = whiten.mT @ whiten
    widths = diagonal(precision) ** -0.5
    # Gershgorin's bound on the greatest eigenvalue, which is exact in two dimensions.
    greatest = abs(precision * outer(widths, widths)).sum(axis=2).max(axis=1, keepdims=True)
    levels = np.floor(np.log2(widths**2 / greatest / (_NARROWEST * blur)))
    n_nodes = 2 * _REACH * np.sqrt(np.maximum(variances / 2**levels - blur, 1))
    bumps = n_nodes.prod(axis=1) > most_nodes
    side = most_nodes ** (1 / total.shape[1])
    affordable = np.ceil(np.log2(variances * (2 * _REACH / side) ** 2))
    return np.where(bumps[:, None], affordable, levels), bumps


def _windows(heights: Callable[[Tile], Array], tiles: Array, corners: Array, shape: Array) -> Array:
    """The heights (N, *shape) that begin at ``corners`` (N, c) in the sorted ``tiles``."""
    c = len(shape)
    windows = np.empty((len(tiles), *shape))
    changes = 1 + np.flatnonzero((tiles[1:] != tiles[:-1]).any(axis=1))
    for first, last in pairwise([0, *changes, len(tiles)]):
        *place, blur, margin = tiles[first].tolist()
        tile = heights(Tile(tuple(place[:c]), tuple(place[c:]), margin, blur))
        every = as_strided(tile, (*(tile.shape - shape + 1), *shape), 2 * tile.strides)
        windows[first:last] = every[*corners[first:last].T]
    return windows


def on_lattices(
    heights: Callable[[Tile], Array], mean: Array, total: Array, most_nodes: int, blur: float
) -> tuple[Array, ...]:
    """The `power_sums` for means (N, c) and covariances (N, c, c), over at most so many nodes.

    Also returns their means and W, and the steps (N, c) of their lattices.
    """
    c = mean.shape[1]
    # A failed run stays NaN.
    sound = abs(mean).sum(axis=1) + abs(total).sum(axis=(1, 2)) < 1e150
    mean = np.where(sound[:, None], mean, 0)
    total = np.where(sound[:, None, None], total, np.eye(c))

    levels, bumps = _choose_lattices(total, most_nodes, blur)
    steps = 2 ** (levels / 2)
    added = np.where(bumps, BUMP**2, -blur)
    total = total / outer(steps, steps) + added[:, None, None] * np.eye(c)
    halves = np.ceil(_REACH * np.sqrt(diagonal(total).clip(1, most_nodes))).astype(np.intp)
    # Margins are rounded up, so that windows of about one size share a tile.
    margins = np.maximum((halves.max(axis=1) + 7) // 8 * 8, 16)
    nearest = np.round(mean / steps)
    positions, places = np.divmod(nearest + _STRIDES[c] // 2, _STRIDES[c])
    offsets = mean / steps - nearest

    whiten = whitening(total)
    sums = np.empty((*_POWERS.shape * c, len(mean)))
    tiles = np.column_stack([levels, positions, blur * ~bumps, margins])
    centres = places.astype(np.intp) + margins[:, None]
    sizes = (2 * halves + 1).prod(axis=1)
    # Integrals with the same margin go together, whatever their tiles.
    order = np.lexsort([sizes, *tiles.T])
    for alike in np.split(order, 1 + np.flatnonzero(np.diff(margins[order]))):
        for some in batches(alike, sizes[alike].max() // c):
            half = halves[some].max(axis=0)
            windows = _windows(heights, tiles[some], centres[some] - half, 2 * half + 1)
            sums[..., some] = power_sums(windows, offsets[some], whiten[some])
    sums[..., ~sound] = np.nan
    return sums, offsets, whiten, steps


def power_sums(heights: Array, mean: Array, whiten: Array) -> Array:
    """Sums (5, ..., 5, N) of height × exp(-|W (x - mean)|²/2) × the powers of x along each axis.

    The nodes x of the ``heights`` (N or 1, ...) are counted from their middle. W is triangular.
    """
    nodes = [np.arange(n) - (n - 1) / 2 for n in heights.shape[1:]]
    exponent = np.zeros((len(mean), 1))
    # The entries of W (x - mean) that are still to be squared, with the axes so far filled in.
    rest = -np.vecdot(whiten, mean[:, None]).T[..., None]
    for axis, x in enumerate(nodes):
        own = rest[0]
        slope = whiten[:, axis, axis, None]
        parabolas = np.empty((*own.shape, 3))
        parabolas[..., 0] = exponent - own * own / 2
        parabolas[..., 1] = -own * slope
        parabolas[..., 2] = -slope * slope / 2
        exponent = (parabolas.reshape(-1, 3) @ np.array([x**0, x, x * x])).reshape(len(mean), -1)
        rest = rest[1:, :, :, None] + whiten[:, axis + 1 :, axis].T[..., None, None] * x
        rest = rest.reshape(len(rest), *exponent.shape)
    # Subnormal numbers would be slow.
    sums = np.exp(np.maximum(exponent, -200, out=exponent), out=exponent)
    sums *= heights.reshape(len(heights), -1)
    for x in reversed(nodes):
        sums = np.vander(x, len(_POWERS), increasing=True).T @ sums.reshape(-1, len(x)).T
    return sums.reshape(*_POWERS.shape * len(nodes), -1)


class LatticeIntegral(LogIntegral):
    """The integral from `power_sums` and their means and W, arranged in some ``shape``.

    Derivatives are by a vector w that lies at ``axes`` @ w, which are (N or 1, c, c) and in steps.
    """

    def __init__(
        self, sums: Array, mean: Array, whiten: Array, axes: Array, shape: tuple[int, ...]
    ) -> None:
        c = mean.shape[1]
        sums = sums.reshape(*sums.shape[:c], *shape)
        mass = sums[(0,) * c]
        heights = np.log(diagonal(whiten) / np.sqrt(2 * np.pi)).sum(axis=1).reshape(shape)
        # The score is an affine function of x, which turns the cumulants of x into its own.
        whitened_axes = whiten @ axes
        slopes = whitened_axes.mT @ whiten
        self._slopes = np.ascontiguousarray(slopes.T)
        super().__init__(np.log(mass) + heights, c, lambda i: sums[*map(i.count, range(c))] / mass)
        self.score -= np.vecdot(slopes, mean[:, None]).T.reshape(c, *shape)
        self.precision += (whitened_axes.mT @ whitened_axes).T.reshape(c, c, *shape)

    def _tensor(self, order: int) -> Array:
        of_x = super()._tensor(order)
        tensor = of_x.reshape(*of_x.shape[:order], -1)
        for _ in range(order):
            tensor = np.einsum("abn,a...n->...bn", self._slopes, tensor)
        return tensor.reshape(of_x.shape)
