"""The chance that a normal vector is selected, for a completeness that is constant in each cell.

Blur the completeness with a normal kernel of variance v, and read it on a lattice. The sum of those
heights against a normal density of covariance T - v is then the integral for T, however steep the
completeness. A lattice whose step is half of the density's width is exact to about 1e-9. So each
integral takes the lattice that suits it, and its cost does not depend on the number of cells.

Arrays have the N integrals first, and the c dimensions last.
"""

from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial.polynomial import polyfit
from scipy.special import ndtr

from ..._engine.core.matrices import diagonal, outer
from ..._typing import Array
from .kernels import whitening
from .truncated import LEAST_CHANCE, OUT_OF_REACH, LogIntegral, batches

# In squared steps: v, and the T from which the error, exp(-2 pi² v (T - v)/T), is that of float32.
_BLUR = 2.0
_NARROWEST = _BLUR / (1 + float(np.log(np.finfo("f4").epsneg)) / (2 * np.pi**2 * _BLUR))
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

    It reaches its ``margins``, in steps, beyond the cube at ``position``. A needle would need too
    many nodes to be resolved, and gets ``bumps`` on fewer, which are exact for smooth chances only.
    """

    levels: tuple[float, ...]
    position: tuple[float, ...]
    margins: tuple[float, ...]
    bumps: bool

    def heights(self, edges: Array, cells: Array, greatest: float) -> Array:
        """The heights on the nodes, for ``cells`` between ``edges`` (c, n + 1) centred on 0.

        A floor stands in for what a sum misses. It falls away from the cells, so that a component
        that leaves them is still seen to run away.
        """
        stride = _STRIDES[cells.ndim]
        floor = np.array(ndtr(-_REACH) * greatest)
        blur = np.sqrt(_BLUR)
        kernels = []
        spans = []
        axes = zip(edges, self.levels, self.position, self.margins, strict=True)
        for own, level, position, margin in axes:
            own = own / 2 ** (level / 2)
            nodes = np.arange(-margin, stride + margin + 1) + (position - 0.5) * stride
            floor = floor[..., None] * np.exp(1 - np.hypot(1, nodes / own[-1]))
            first = max(own.searchsorted(nodes[0] - OUT_OF_REACH * blur) - 1, 0)
            last = own.searchsorted(nodes[-1] + OUT_OF_REACH * blur)
            spans.append(slice(first, last))
            gaps = own[first : last + 1, None] - nodes
            below = gaps.clip(-0.5, 0.5) if self.bumps else ndtr(gaps / blur)
            kernels.append(np.diff(below, axis=0))
        heights = reduce(partial(np.tensordot, axes=(0, 0)), kernels, cells[*spans])
        return np.maximum(floor, LEAST_CHANCE) + (sharpened(heights) if self.bumps else heights)


def sharpened(cells: Array, n_points: int = 1000) -> Array:
    """Heights of bumps that undo their blur, and that of the cells, where the function is smooth.

    Each cell is the mean of ``n_points`` along each axis. Mass is moved between neighbours. None
    gives more than it has, so no height is negative.
    """
    angles = np.linspace(0.02, 1.5, 50)
    gain = np.exp((BUMP * angles) ** 2 / 2) * n_points * np.sin(angles / 2 / n_points)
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


def _choose_lattices(total: Array, most_nodes: int) -> tuple[Array, Array]:
    """The levels (N, c) of the coarsest lattices that resolve covariances, and which get bumps."""
    variances = diagonal(total)
    stds = np.sqrt(variances)
    whiten = whitening(total / outer(stds, stds)) / stds[:, None]
    precision = whiten.mT @ whiten
    widths = diagonal(precision) ** -0.5
    # Gershgorin's bound on the greatest eigenvalue, which is exact in two dimensions.
    greatest = abs(precision * outer(widths, widths)).sum(axis=2).max(axis=1, keepdims=True)
    levels = np.floor(np.log2(widths**2 / greatest / _NARROWEST))
    n_nodes = 2 * _REACH * np.sqrt(np.maximum(variances / 2**levels - _BLUR, 1))
    bumps = n_nodes.prod(axis=1) > most_nodes
    side = most_nodes ** (1 / total.shape[1])
    affordable = np.ceil(np.log2(variances * (2 * _REACH / side) ** 2))
    return np.where(bumps[:, None], affordable, levels), bumps


def _batches(tiles: Array, halves: Array) -> Iterator[Array]:
    """The numbers of integrals with one tile, and with windows of about one size."""
    sizes = (2 * halves + 1).prod(axis=1)
    order = np.lexsort([-sizes, *tiles.T])
    new_tile = np.diff(tiles[order], axis=0).any(axis=1)
    for group in np.split(order, 1 + np.flatnonzero(new_tile)):
        yield from batches(group, sizes[group[0]])


def on_lattices(
    heights: Callable[[Tile], Array], mean: Array, total: Array, most_nodes: int
) -> tuple[Array, ...]:
    """The `power_sums` for means (N, c) and covariances (N, c, c), over at most so many nodes.

    Also returns their means and W, and the steps (N, c) of their lattices.
    """
    c = mean.shape[1]
    # A failed run stays NaN.
    sound = abs(mean).sum(axis=1) + abs(total).sum(axis=(1, 2)) < 1e150
    mean = np.where(sound[:, None], mean, 0)
    total = np.where(sound[:, None, None], total, np.eye(c))

    levels, bumps = _choose_lattices(total, most_nodes)
    steps = 2 ** (levels / 2)
    added = np.where(bumps, BUMP**2, -_BLUR)
    total = total / outer(steps, steps) + added[:, None, None] * np.eye(c)
    halves = np.ceil(_REACH * np.sqrt(diagonal(total).clip(1, most_nodes))).astype(np.intp)
    # Margins are rounded up, so that windows of about one size share a tile.
    margins = np.maximum((halves + 7) // 8 * 8, 16)
    nearest = np.round(mean / steps)
    positions, places = np.divmod(nearest + _STRIDES[c] // 2, _STRIDES[c])
    offsets = mean / steps - nearest

    whiten = whitening(total)
    sums = np.empty((*_POWERS.shape * c, len(mean)))
    for some in _batches(np.c_[levels, positions, margins, bumps], halves):
        one = some[0]
        half = halves[some].max(axis=0)
        tile = Tile(tuple(levels[one]), tuple(positions[one]), tuple(margins[one]), bumps[one])
        windows = sliding_window_view(heights(tile), tuple(2 * half + 1))
        corners = places[some].astype(np.intp) + margins[one] - half
        sums[..., some] = power_sums(windows[*corners.T], offsets[some], whiten[some])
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
        self._slopes = slopes.T.reshape(c, c, -1)
        super().__init__(np.log(mass) + heights, c, lambda i: sums[*map(i.count, range(c))] / mass)
        self.score -= np.vecdot(slopes, mean[:, None]).T.reshape(c, *shape)
        self.precision += (whitened_axes.mT @ whitened_axes).T.reshape(c, c, *shape)

    def _tensor(self, order: int) -> Array:
        of_x = super()._tensor(order)
        tensor = of_x.reshape(*of_x.shape[:order], -1)
        for _ in range(order):
            tensor = np.einsum("abn,a...n->...bn", self._slopes, tensor)
        return tensor.reshape(of_x.shape)
