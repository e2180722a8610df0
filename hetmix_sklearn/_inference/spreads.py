"""The integral over an uncertain spread, from which intervals and predictions follow.

Adding δ to a variance changes a row as if it were one study of a meta-regression: its precision p
and its score z = p · residual are both divided by 1 + δ p. For each δ the locations are then normal
under a flat prior, and have a closed integral. That over the standard deviation τ is a sum over
nodes. Its prior is one over the rows' typical total error, which for exact rows gives Student's t.

Leading axes (...) are a batch: of the directions in which a model spreads, or of data sets.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from .._engine.core.charts import ZERO_SHARE
from .._engine.core.matrices import TINY, eigh, outer
from .._engine.core.protocol import Sums
from .._engine.optimize.roots import HALF_THE_DIGITS, rising_roots
from .._typing import Array
from .fit import Fit

# With more rows, the likelihood of a spread has the shape that equal errors would give it.
MOST_ROWS_READ = 300
# So many nodes give the quantiles of Student's t to three digits, even for one degree of freedom.
_N_NODES = 48
_EPSILON = np.finfo(float).eps
# This keeps divisors above 0 for a component with no rows. Its cube does not underflow.
FLOOR = np.cbrt(TINY)


class Given(NamedTuple):
    """What follows from a change of the variance.

    Attributes
    ----------
    gain : array of shape (...)
        Twice the logarithm of the likelihood's integral over the locations, but for a constant.
    dof, log_precision : arrays of shape (...)
        Σ (1 - h) and Σ (1 - h) log p, for the leverages h: a row counts as far as it is left over.
    shift : array of shape (..., r)
        The change of the best locations.
    root : array of shape (..., r, r)
        A root of their covariance.
    """

    gain: Array
    dof: Array
    log_precision: Array
    shift: Array
    root: Array


def _with_ones(values: Array) -> Array:
    """Values (...) as pairs (..., 2) with 1, so that a product of matrices gives 1 + a b."""
    pairs = np.ones((*values.shape, 2))
    pairs[..., 0] = values
    return pairs


class Studies(NamedTuple):
    """The fitted variance (...), each row's weight, p and z (..., n), and its design (..., n, r).

    A row of weight 0 is padding, and a column of zeros is a location that is fixed.
    """

    variance: Array
    weight: Array
    precision: Array
    score: Array
    design: Array

    def given(self, change: Array) -> Given:
        """Refit the locations for changes of the variance, which may have more leading axes."""
        *batch, n = self.weight.shape
        r = self.design.shape[-1]
        leading = change.shape[: change.ndim - len(batch)]
        # With the L changes next to the rows, a sum over the rows is one product of matrices.
        changes = np.moveaxis(change.reshape(-1, *change.shape[len(leading) :]), 0, -1)
        weight = self.weight[..., None]
        score = self.score[..., None]
        scaled = self.design * np.sqrt(self.precision)[..., None]
        products = outer(scaled, scaled).reshape(*batch, n, -1)
        terms = weight * np.concatenate([products, self.design * score, score**2], axis=-1)

        widened = _with_ones(changes) @ _with_ones(self.precision).mT
        np.maximum(widened, _EPSILON, out=widened)
        log_widened = np.log(widened)
        shrink = np.reciprocal(widened, out=widened)
        sums = shrink @ terms
        values, vectors = eigh(sums[..., : r * r].reshape(*batch, -1, r, r))
        values = np.maximum(values, _EPSILON * values[..., -1:] + FLOOR)
        free = np.expand_dims(self.design.any(axis=-2), -2)
        root = vectors * free[..., None] / np.sqrt(values)[..., None, :]
        pull = np.einsum("...a,...ab->...b", sums[..., r * r : -1], root)
        # The eigenvalues that fixed locations leave come first.
        logs = np.log(values) * np.sort(free)
        gain = changes * sums[..., -1] - (log_widened @ weight)[..., 0] + (pull**2 - logs).sum(-1)

        whitened = (root.mT.reshape(*batch, -1, r) @ scaled.mT).reshape(*batch, -1, r, n)
        left = np.einsum("...an,...an->...n", whitened, whitened)
        left *= shrink
        np.maximum(np.subtract(1, left, out=left), ZERO_SHARE, out=left)
        log_precision = left @ (weight * np.log(self.precision + TINY)[..., None])
        log_widened *= left
        found = Given(
            gain=gain,
            dof=(left @ weight)[..., 0],
            log_precision=(log_precision - log_widened @ weight)[..., 0],
            shift=np.einsum("...ab,...b->...a", root, pull),
            root=root,
        )
        changes_first = (np.moveaxis(array, len(batch), 0) for array in found)
        return Given._make(array.reshape(leading + array.shape[1:]) for array in changes_first)


class Nodes(NamedTuple):
    """The posterior of τ = knee · sinh u: the ``weights`` (M, ...) of cells of one ``width`` in u.

    That scale is like τ below the smallest error, and like its logarithm above.
    """

    knee: Array
    start: Array
    width: Array
    weights: Any = None

    def variances(self, cells: Array) -> Array:
        """τ² at so many cells from the start."""
        return np.square(self.knee * np.sinh(self.start + self.width * cells))

    def quantiles(self, scores: Array) -> Array:
        """The quantiles of τ² at normal scores, which broadcast to (L, 1, ...)."""
        above = np.cumsum(self.weights[::-1], axis=0)[::-1]
        cells = (above[1:-1] > ndtr(-scores)).sum(axis=1)
        scores = scores[:, 0]
        start, end = (
            -ndtri(np.take_along_axis(above, edge, axis=0).clip(TINY, 1 - _EPSILON))
            for edge in (cells, cells + 1)
        )
        within = (scores - start) / (end - start + _EPSILON)
        # Against a wall at 0 the first cell has no lower score, but an even density.
        within = np.where(cells == 0, ndtr(scores) / (self.weights[0] + FLOOR), within)
        # The last cell has no upper score, so the one before it reaches over both.
        return self.variances(cells + within.clip(0, 2))


def integrate(
    studies: Studies,
    pool: Callable[[Array], Array] = np.asarray,
    trust: Array | float = 1.0,
    order: int = 1,
    lost: int = 0,
) -> tuple[Nodes, Given]:
    """Place the nodes where the posterior of the variance lies, and refit the locations at each.

    ``pool`` adds arrays (M, ...) over the entries of the batch that share a variance. The
    likelihood is raised to the power ``trust``. The prior is flat in τ to the power ``order`` while
    that is below the errors, and takes ``lost`` degrees of freedom, as far as it can leave one.
    """
    share_of_error = np.maximum(1 - studies.variance[..., None] * studies.precision, ZERO_SHARE)
    finest = (studies.precision / share_of_error * (studies.weight > 0)).max(axis=-1)
    knee = (pool(finest[None])[0] + FLOOR) ** -0.5
    depth = -np.log(_EPSILON)
    # Beyond the widest row, the posterior falls as τ to the power of the degrees of freedom.
    total = 1 / (studies.precision + FLOOR)
    squares = (total + np.square(studies.score * total)) * (studies.weight > 0)
    widest = np.sqrt(pool(squares.max(axis=-1)[None])[0])
    dof = pool(studies.weight.sum(axis=-1)[None] - studies.design.shape[-1])[0]
    end = np.arcsinh(widest / knee) + depth / np.maximum(trust * dof - lost, 1)
    nodes = Nodes(knee, 0 * knee, np.minimum(end, 2 * depth) / _N_NODES)
    cells = np.arange(0.5, _N_NODES).reshape(-1, *[1] * knee.ndim)
    while True:
        variances = nodes.variances(cells)
        given = studies.given(variances - studies.variance)
        dof = pool(given.dof) + FLOOR
        power = order + np.maximum(-lost, 1 - trust * dof[-1])
        prior = power * pool(given.log_precision) / dof + (order - 1) * np.log(variances)
        logs = (trust * pool(given.gain) + prior + np.log(variances + knee**2)) / 2
        logs -= logs.max(axis=0)
        first = (logs > -depth).argmax(axis=0)
        first = np.maximum(first - 1, 0)
        span = np.minimum(_N_NODES + 1 - (logs[::-1] > -depth).argmax(axis=0), _N_NODES) - first
        # Each entry zooms in until it fills a third of its grid, whatever the others in the batch.
        zoom = (3 * span < _N_NODES) & (nodes.width > _EPSILON)
        if not zoom.any():
            weights = np.exp(logs)
            return nodes._replace(weights=weights / weights.sum(axis=0)), given
        start = nodes.start + zoom * first * nodes.width
        nodes = Nodes(knee, start, nodes.width * np.where(zoom, span / _N_NODES, 1))


def mixture_quantiles(weights: Array, means: Array, stds: Array, tails: Array) -> Array:
    """The values (m,) below which mixtures (m, M) of normal distributions have these tails.

    The mixtures have the mean 0. The search is in asinh x, which tames their long tails.
    """
    unit = np.exp(np.vecdot(weights, np.log(stds)))
    sharpness = unit[:, None] / stds
    offsets = means / stds
    scores = ndtri(tails)
    own = np.arcsinh((offsets + scores[:, None]) / sharpness)

    def excess(points: Array, rows: Array) -> Array:
        below = ndtr(np.sinh(points)[:, None] * sharpness[rows] - offsets[rows])
        reached = ndtri(np.minimum(np.vecdot(weights[rows], below), 1))
        # For a single normal distribution, this has the slope 1 at its root.
        return (reached - scores[rows]) / np.hypot(1, scores[rows])

    # The search ends with one more secant step, which leaves far more digits than the nodes give.
    tolerance = np.sqrt(HALF_THE_DIGITS)
    found = rising_roots(excess, np.vecdot(weights, own), own.min(1), own.max(1), tolerance)
    return unit * np.sinh(found)


class Linearised(NamedTuple):
    """A fit as `Studies`, in G directions that may take several axes, after those of a batch.

    Attributes
    ----------
    studies : Studies
    location_moves, spread_moves : arrays of shape (G, r, K, q) and (G, K, q)
        The change of the components' parameters for a unit of each location and of each variance.
        Components that share a parameter add up their changes. A fixed variance has none.
    exact : bool
        Whether the likelihood is just that of the studies.
    shows_scatter : bool
        Whether all rows scatter about one mean or line, so that their MSWD tests a fixed spread.
    pool : callable
        See `integrate`.
    """

    studies: Studies
    location_moves: Array
    spread_moves: Array
    exact: bool
    shows_scatter: bool
    pool: Callable[[Array], Array] = np.asarray


@singledispatch
def linearised(components: Any, fit: Fit, sums: Sums) -> Linearised | None:
    """The rows of a fit as studies, if they can be. A model registers this for its components."""
    return None


class Integral(NamedTuple):
    """What a fit keeps of the integrals along its G directions, for Q estimates.

    For a batch of fits, its axis comes before that of the directions.

    Attributes
    ----------
    knee, start, width, weights
        The `Nodes`.
    variances : array of shape (G,)
        As fitted.
    shifts, roots : arrays of shape (M, G, r) and (M, G, r, r)
        As in `Given`, in units in which the locations are standard normal at the likeliest node.
    by_location, by_spread : arrays of shape (G, r, Q) and (G, Q)
        The slopes of the estimates. Of the spreads, only variances have any.
    exact : bool
        Whether the integral alone makes the intervals of the locations.
    precisions : array of shape (M, G)
        One over the rows' typical total variance at each node.
    """

    knee: Array
    start: Array
    width: Array
    weights: Array
    variances: Array
    shifts: Array
    roots: Array
    by_location: Array
    by_spread: Array
    exact: bool
    precisions: Array

    @classmethod
    def of(cls, rows: Linearised, by_location: Array, by_spread: Array) -> "Integral":
        """Integrate the rows, and flatten the axes of their directions."""
        studies = rows.studies
        shape = studies.weight.shape[:-1]
        *directions, r, _ = by_location.shape
        first_pooled = len(directions)

        def pool(array: Array) -> Array:
            pooled = rows.pool(array.reshape(-1, *array.shape[first_pooled:]))
            return pooled.reshape(array.shape[:first_pooled] + pooled.shape[1:])

        nodes, given = integrate(studies, pool)
        weights = np.broadcast_to(nodes.weights, (_N_NODES, *shape)).reshape(-1, *directions)
        roots = given.root.reshape(*weights.shape, r, r)
        unit = roots[weights.argmax(axis=0), *np.indices(directions)]
        # The columns of a root are orthogonal.
        inverse = unit.mT / (np.vecdot(unit.mT, unit.mT)[..., None] + TINY)
        knee, start, width, variances = (
            np.full(shape, each).reshape(directions) for each in (*nodes[:3], studies.variance)
        )
        return cls(
            knee=knee,
            start=start,
            width=width,
            weights=weights.copy(),
            variances=variances,
            shifts=np.einsum("...ab,...b->...a", inverse, given.shift.reshape(*weights.shape, r)),
            roots=np.einsum("...ab,...bc->...ac", inverse, roots),
            by_location=unit.mT @ by_location,
            by_spread=by_spread,
            exact=rows.exact,
            precisions=np.exp(given.log_precision / (given.dof + FLOOR)).reshape(_N_NODES, -1),
        )

    def location_reach(self, slopes: Array, tails: Array) -> Array:
        """How far (m, 2) intervals reach, for slopes (G, r, m) by the locations and tails (m,).

        The reaches along several directions add in quadrature, about the sum of their centres.
        """
        pairs = np.nonzero(slopes.any(axis=-2))
        *direction, quantity = pairs
        slope = slopes.mT[pairs]
        size = np.abs(slope).max(axis=1, keepdims=True)
        slope = slope / size
        at_nodes: Any = slice(None), *direction
        weights = self.weights[at_nodes].T
        means = np.einsum("mea,ea->em", self.shifts[at_nodes], slope)
        stds = np.linalg.norm(np.einsum("meab,ea->emb", self.roots[at_nodes], slope), axis=2)
        centre = np.vecdot(weights, means)[:, None]
        lower, upper = (
            mixture_quantiles(weights, side * (means - centre), stds, tails[quantity])
            for side in (1, -1)
        )
        each = np.zeros((*slopes.shape[:-2], len(tails), 3))
        each[pairs] = np.c_[centre, lower, -upper] * size
        total = each.sum(axis=-3)
        return total[..., :1] + np.sign(total[..., 1:]) * np.hypot.reduce(each[..., 1:], axis=-3)

    def spread_reach(self, tails: Array) -> Array:
        """How far (Q,) above each variance its interval ends, for tails (Q,); 0 for the others."""
        distinct, places = np.unique_inverse(tails)
        scores = -ndtri(distinct).reshape(-1, *[1] * self.weights.ndim)
        rises = Nodes(*self[:4]).quantiles(scores) - self.variances
        return (np.moveaxis(rises[places], 0, -1) * self.by_spread).sum(axis=-2).clip(0)
