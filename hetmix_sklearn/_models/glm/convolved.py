"""The density of a response whose linear predictor is itself normal, η ~ N(mean, variance).

The integrand has one peak. Where that is narrow it is nearly normal, and gets Gauss and Hermite's
nodes. Otherwise the response's density may fall off like a cliff beside a broad normal, so the
trapezoid rule is used, on nodes that spread out from the cliff as a hyperbolic sine does.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial.hermite_e import hermegauss

from ..._engine.core.block import map_arrays, take_runs
from ..._typing import Array
from ..gaussian.quadrature import LEAST_SHARE, derivatives_from
from ..gaussian.truncated import LogIntegral, batches
from .family import Family, Responses

# Gauss and Hermite's rule, each (Q, 1).
_NODES, _WEIGHTS = np.array(hermegauss(12))[..., None]
# A peak up to this wide, in η, gets those nodes.
_NARROW = 0.3
# Nodes are even within the first distance of the cliff, and at most the second apart there.
_EVEN = 4
_AT_THE_CLIFF = 0.6
# Elsewhere they are at most so many standard deviations apart.
_SPACING = 0.9
# They reach out so many, to where a normal density has lost half the digits of a float.
_REACH = np.sqrt(-np.log(np.finfo(float).eps))
# The numbers of nodes on offer. Rows that need as many are integrated together.
_COUNTS = np.array([20, 26, 34, 48, 80, 140, 300])
# A continuous response is given this share of the variance, so that its peak has a width.
_LEAST_DISPERSION = 1e-7
# The search for a peak ends after so many steps at the latest.
_MOST_STEPS = 50


class ByDispersion(NamedTuple):
    """The slope of a log-density by φ, and its derivatives by the mean, twice by it, and by φ.

    ``precision`` is as in `Slopes`.
    """

    slope: Array
    by_mean: Array
    twice_by_mean: Array
    by_itself: Array
    precision: Array


class _Pairs(NamedTuple):
    """Rows under components, all flat (N,). ``cliff`` is where the response puts η."""

    mean: Array
    variance: Array
    phi: Array
    rows: Responses
    cliff: Array
    peak: Any = None
    width: Any = None

    def log_integrand(self, family: Family, offsets: Array | float) -> Array:
        """The log-integrand at offsets from the peak, without the normal's constant."""
        logs = family.log_density(self.peak + offsets, self.phi, self.rows)
        return logs - np.square(self.peak - self.mean + offsets) * (0.5 / self.variance)


def _with_peaks(family: Family, pairs: _Pairs) -> _Pairs:
    """Find the peaks by Newton steps that grow with the distance from the cliff and stop at it."""
    certainty = family.eta_slopes(pairs.cliff, pairs.phi, pairs.rows)[1] * pairs.variance
    peak = (pairs.mean + certainty * pairs.cliff) / (1 + certainty)
    width = np.empty(len(peak))
    going = np.arange(len(peak))
    some = pairs
    for _ in range(_MOST_STEPS):
        eta = peak[going]
        slope, curvature = family.eta_slopes(eta, some.phi, some.rows)
        variance = 1 / (curvature + 1 / some.variance)
        apart = eta - some.cliff
        step = (slope + (some.mean - eta) / some.variance) * variance
        longest = 2 + 2 * abs(apart)
        step = np.clip(step, -longest, longest)
        step = np.where((abs(apart) > 2) & (apart * (apart + step) < 0), -apart, step)
        peak[going] = eta + step
        width[going] = np.sqrt(variance)
        far = np.flatnonzero(step * step > 0.01 * np.minimum(variance, 1))
        if not far.size:
            break
        going = going[far]
        some = take_runs(some, far)
    return pairs._replace(peak=peak, width=width)


def _spans(family: Family, pairs: _Pairs) -> tuple[Array, Array, Array]:
    """The ends of the integrand in u, for η = cliff + _EVEN sinh(u), and the nodes it needs."""
    sides = np.array([[-1], [1]])
    top = pairs.log_integrand(family, 0)
    reach = _REACH * pairs.width
    # The logarithm is concave, so it falls at least as fast further out.
    fall = top - pairs.log_integrand(family, sides * reach)
    reach = reach * np.maximum(_REACH**2 / 2 / np.maximum(fall, 1e-300), 1)
    most = np.maximum(sides * (pairs.mean - pairs.peak), 0) + _REACH * np.sqrt(pairs.variance)
    apart = pairs.peak - pairs.cliff
    low, high = np.arcsinh((apart + sides * np.minimum(reach, most)) / _EVEN)
    for_peak = (_EVEN**2 + apart**2 + 9 * pairs.width**2) / (_SPACING * pairs.width) ** 2
    return low, high, (high - low) * np.sqrt((_EVEN / _AT_THE_CLIFF) ** 2 + for_peak)


def _moments(family: Family, pairs: _Pairs, offsets: Array, weights: Array) -> Array:
    """Integrate by a rule with these offsets from the peak and weights, both (Q, N).

    The rows of the result are the log-integral, and the mean and three central moments of η. With a
    dispersion, five more hold what `ByDispersion` is made from.
    """
    logs = pairs.log_integrand(family, offsets)
    top = logs.max(axis=0)
    logs -= top
    shares = np.exp(np.maximum(logs, -200, out=logs), out=logs)
    shares *= weights
    total = shares.sum(axis=0)
    shares /= total

    def mean(*factors: Array) -> Array:
        return np.einsum("qn," * len(factors) + "qn->n", shares, *factors)

    shift = mean(offsets)
    gaps = offsets - shift
    squares = gaps * gaps
    found = [top + np.log(total), pairs.peak - pairs.mean + shift]
    found += [mean(squares), mean(squares, gaps), mean(squares, squares)]
    if family.has_dispersion:
        slopes = family.slopes(pairs.peak + offsets, pairs.phi, pairs.rows)
        slope = mean(slopes.by_phi)
        excess = slopes.by_phi - slope
        found += [slope, mean(excess, gaps), mean(excess, squares)]
        found += [mean(excess**2 - slopes.phi_phi), (shares * slopes.precision).sum(axis=0)]
    return np.array(found)


def _integrate(family: Family, pairs: _Pairs) -> Array:
    """Find the `_moments` of all pairs, each by the rule that suits its peak."""
    found = np.empty((5 + 5 * family.has_dispersion, len(pairs.mean)))
    is_broad = pairs.width > _NARROW
    for piece in batches(np.flatnonzero(~is_broad), len(_NODES)):
        some = take_runs(pairs, piece)
        weights = _WEIGHTS * np.exp(_NODES**2 / 2) * some.width
        found[:, piece] = _moments(family, some, _NODES * some.width, weights)
    broad = np.flatnonzero(is_broad)
    low, high, needed = _spans(family, take_runs(pairs, broad))
    counts = _COUNTS[np.searchsorted(_COUNTS[:-1], needed)]
    for n_nodes in np.unique(counts):
        for piece in batches(np.flatnonzero(counts == n_nodes), n_nodes):
            some = take_runs(pairs, broad[piece])
            step = (high - low)[piece] / n_nodes
            rising = np.exp(low[piece] + step * np.arange(0.5, n_nodes)[:, None]) * (_EVEN / 2)
            falling = (_EVEN / 2) ** 2 / rising
            offsets = rising - falling + (some.cliff - some.peak)
            found[:, broad[piece]] = _moments(family, some, offsets, (rising + falling) * step)
    return found


@np.errstate(all="ignore")
def convolved(
    family: Family, mean: Array, variance: Array, phi: Array, rows: Responses
) -> tuple[LogIntegral, ByDispersion | None]:
    """Average the density of y over η, with derivatives. The arrays broadcast to ``mean``."""

    def flat(array: Array) -> Array:
        return np.broadcast_to(array, mean.shape).ravel()

    rows = Responses(rows.y, trials=rows.trials)
    if not family.is_discrete:
        phi = np.maximum(phi, _LEAST_DISPERSION * variance)
    pairs = map_arrays(flat, _Pairs(mean, variance, phi, rows, family.linearised(rows)[0]))
    slope, curvature = family.eta_slopes(pairs.mean, pairs.phi, pairs.rows)
    raised = np.maximum(pairs.variance, LEAST_SHARE**2 / (1 + curvature + slope * slope))
    found = _integrate(family, _with_peaks(family, pairs._replace(variance=raised)))
    found = found.reshape(-1, *mean.shape)
    raised = raised.reshape(mean.shape)
    found[0] -= np.log(2 * np.pi * raised) / 2
    integral = LogIntegral.of(derivatives_from(found[:5], raised, variance))
    if not family.has_dispersion:
        return integral, None
    slope, by_mean, twice, by_itself, precision = found[5:]
    by_mean /= raised
    twice /= raised**2
    slope += (variance - raised) / 2 * (twice + 2 * found[1] / raised * by_mean)
    return integral, ByDispersion(slope, by_mean, twice, by_itself, 1 / (variance + 1 / precision))
