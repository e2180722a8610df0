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

from .._engine.core.block import take_runs
from .._engine.core.charts import ZERO_SHARE
from .._engine.core.matrices import TINY, eigh
from .._engine.core.protocol import Sums
from .._engine.optimize.roots import rising_roots
from .._typing import Array
from .fit import Fit

# With more rows, the likelihood of a spread has the shape that equal errors would give it.
MOST_ROWS_READ = 300
# So many nodes give the quantiles of Student's t to three digits, even for one degree of freedom.
_N_NODES = 64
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
        widened = np.maximum(1 + change[..., None] * self.precision, _EPSILON)
        precision = self.precision / widened
        score = self.score / widened * self.weight
        free = self.design.mT.any(axis=-1, keepdims=True)
        information = self.design.mT * (precision * self.weight)[..., None, :] @ self.design
        values, vectors = eigh(information)
        values = np.maximum(values, _EPSILON * values[..., -1:] + FLOOR)
        root = vectors * free / np.sqrt(values)[..., None, :]
        whitened = self.design @ root
        pull = score[..., None, :] @ whitened
        # The eigenvalues that fixed locations leave come first.
        logs = np.log(values) * np.sort(free, axis=-2)[..., 0]
        gain = change * np.vecdot(score, self.score) - np.vecdot(np.log(widened), self.weight)
        left = self.weight * np.maximum(1 - precision * np.vecdot(whitened, whitened), ZERO_SHARE)
        return Given(
            gain=gain + (pull[..., 0, :] ** 2 - logs).sum(axis=-1),
            dof=left.sum(axis=-1),
            log_precision=np.vecdot(left, np.log(precision + TINY)),
            shift=np.vecdot(root, pull),
            root=root,
        )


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
        starts = -ndtri(above.clip(TINY, 1 - _EPSILON))
        ends = np.concatenate([starts[1:], starts[-1:] + 1])
        passed = ((scores - starts) / (ends - starts + _EPSILON)).clip(0, 1)
        # Against a wall at 0 the first cell has no lower score, but an even density.
        passed[:, 0] = (ndtr(scores[:, 0]) / (self.weights[0] + FLOOR)).clip(0, 1)
        return self.variances(passed.sum(axis=1))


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
    nodes = Nodes(knee, 0 * knee, 0 * knee + 2 * depth / _N_NODES)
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
    """The values (m,) below which mixtures (M, m) of normal distributions have these tails."""
    centre = (weights * means).sum(axis=0)
    unit = np.exp((weights * np.log(stds)).sum(axis=0))
    means = (means - centre) / unit
    stds = stds / unit
    scores = ndtri(tails)
    own = np.arcsinh(means + stds * scores)

    def excess(points: Array, rows: Array) -> Array:
        below = weights[:, rows] * ndtr((np.sinh(points) - means[:, rows]) / stds[:, rows])
        return ndtri(below.sum(axis=0).clip(0, 1)) - scores[rows]

    found = rising_roots(excess, np.arcsinh(scores), own.min(axis=0), own.max(axis=0))
    return centre + unit * np.sinh(found)


class Linearised(NamedTuple):
    """A fit as `Studies`, in G directions that may take several axes.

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
        nodes, given = integrate(studies, rows.pool)
        n_directions, r, _ = by_location.shape
        weights = np.broadcast_to(nodes.weights, (_N_NODES, *shape)).reshape(_N_NODES, -1)
        roots = given.root.reshape(_N_NODES, n_directions, r, r)
        unit = roots[weights.argmax(axis=0), np.arange(n_directions)]
        # The columns of a root are orthogonal.
        inverse = unit.mT / (np.vecdot(unit.mT, unit.mT)[..., None] + TINY)
        knee, start, width, variances = (
            np.broadcast_to(each, shape).ravel() for each in (*nodes[:3], studies.variance)
        )
        return cls(
            knee=knee,
            start=start,
            width=width,
            weights=weights.copy(),
            variances=variances,
            shifts=np.vecdot(inverse, given.shift.reshape(_N_NODES, n_directions, 1, r)),
            roots=inverse @ roots,
            by_location=unit.mT @ by_location,
            by_spread=by_spread,
            exact=rows.exact,
            precisions=np.exp(given.log_precision / (given.dof + FLOOR)).reshape(_N_NODES, -1),
        )

    def location_reach(self, slopes: Array, tails: Array) -> Array:
        """How far (m, 2) intervals reach, for slopes (G, r, m) by the locations and tails (m,).

        The reaches along several directions add in quadrature, about the sum of their centres.
        """
        direction, quantity = np.nonzero(slopes.any(axis=1))
        slope = slopes[direction, :, quantity]
        size = np.abs(slope).max(axis=1, keepdims=True)
        weights = self.weights[:, direction]
        means = np.vecdot(self.shifts[:, direction], slope / size)
        stds = np.linalg.norm(((slope / size)[:, None] @ self.roots[:, direction])[:, :, 0], axis=2)
        centres = np.zeros((len(slopes), len(tails), 1))
        centres[direction, quantity] = (weights * means).sum(axis=0)[:, None] * size
        reach = np.zeros((len(slopes), len(tails), 2))
        ends = [s * mixture_quantiles(weights, s * means, stds, tails[quantity]) for s in (1, -1)]
        reach[direction, quantity] = np.transpose(ends) * size
        reach -= centres
        return centres.sum(axis=0) + np.sign(reach.sum(axis=0)) * np.hypot.reduce(reach, axis=0)

    def spread_reach(self, tails: Array) -> Array:
        """How far (Q,) above each variance its interval ends, for tails (Q,); 0 for the others."""
        direction, estimate = np.nonzero(self.by_spread)
        nodes = Nodes(*take_runs(self[:3], direction), self.weights[:, direction])
        (highest,) = nodes.quantiles(-ndtri(tails[None, None, estimate]))
        reach = (highest - self.variances[direction]) * self.by_spread[direction, estimate]
        return np.bincount(estimate, reach, len(tails)).clip(0)
