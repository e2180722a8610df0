"""The one integral of all laws: the likelihood of a true value u, against u ~ N(mean, variance).

The trapezoid rule is used, on nodes that spread out from the law's sharpest bend as a hyperbolic
sine does. It begins on a range that must hold all the mass, and checks itself: where the integrand
still varies from node to node, it is repeated on the part that matters, with more nodes. So it
needs no derivatives, and copes with two peaks. Arrays are flat, (N,).
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import ndtri

from ..._engine.core.block import take_runs
from ..._engine.core.matrices import SMALLEST_PIVOT, TINY
from ..._engine.core.mixture import LOWEST_LOG_MEMBERSHIP
from ..._typing import Array
from .truncated import REMOTE, batches

# An integrand has ended where its logarithm has fallen by this, which is all the digits of a float.
_FALL = -np.log(np.finfo(float).eps)
# The numbers of nodes in each attempt.
_ATTEMPTS = (44, 44, 88, 88, 176, 352, 704)
# The largest share of an integrand that may vary with a period of 2.5 nodes. The rule's error is
# the share with a period of 1, which is about the square of that or less.
_RIPPLE = 3e-5
# Derivatives are moments over powers of the variance. They are taken at a standard deviation of at
# least this share of the distance over which the law changes, and extrapolated.
LEAST_SHARE = 0.01
# A posterior is cut into soft pieces around these normal scores. They bound the error of its
# chances at about 0.005.
_PIECES = np.linspace(-3, 3, 13)[:, None, None]
# The `pieces` (3, G, 1) of a value about which nothing is learnt: each is standard normal.
STANDARD_PIECES = np.full((1, len(_PIECES), 3), [1 / len(_PIECES), 0, 1]).T


def _raised(law: Any, mean: Array, variance: Array) -> Array:
    """The variance, raised where need be to the least at which the moments keep their digits."""
    place, width = law.steepest
    step = LEAST_SHARE * np.hypot(width, mean - place)
    logs = law.log_density(mean + step * np.arange(-1, 2)[:, None])
    change = np.ptp(logs, axis=0) / np.sqrt(LEAST_SHARE)
    return np.maximum(variance, np.fmax(1 / (1 + change) ** 2, SMALLEST_PIVOT) * step**2)


def _integrate(
    law: Any, mean: Array, variance: Array, summary: Callable[..., Any], attempts: tuple[int, ...]
) -> Array:
    """The log-integral, and below it ``summary(u - mean, shares)`` of the nodes (Q, N)."""
    place, width = (np.broadcast_to(each, mean.shape) for each in law.steepest)
    width = 2 * width
    # The mass lies between the mean and the law's peak, and where the normal density allows.
    margin = np.sqrt(2 * variance * _FALL)
    reach = np.sqrt(2 * variance * (_FALL + 1 - law.log_density(mean)))
    low = np.fmax(np.minimum(mean, 0) - margin, mean - reach)
    high = np.fmin(np.maximum(mean, 0) + margin, mean + reach)
    ends = np.arcsinh((np.array([low, high]) - place) / width)
    found = np.empty((1 + len(summary(*np.ones((2, 1, 1)))), len(mean)))
    going = np.arange(len(mean))
    for n_nodes in attempts:
        numbers = np.arange(n_nodes)
        waves = np.exp(2j * np.pi * numbers / 2.5)
        is_rough = np.zeros(len(mean), dtype=bool)
        for some in batches(going, 4 * n_nodes):
            start, stop = ends[:, some]
            step = (stop - start) / (n_nodes - 1)
            rising = np.exp(start + step * numbers[:, None]) * (width[some] / 2)
            falling = (width[some] / 2) ** 2 / rising
            u = rising - falling + place[some]
            logs = take_runs(law, some).log_density(u)
            u -= mean[some]
            logs -= u * u * (0.5 / variance[some])
            top = logs.max(axis=0)
            logs -= top
            shares = np.exp(np.maximum(logs, LOWEST_LOG_MEMBERSHIP)) * (rising + falling)
            total = shares.sum(axis=0)
            shares /= total
            found[0, some] = top + np.log(total * step / np.sqrt(2 * np.pi * variance[some]))
            found[1:, some] = summary(u, shares)

            # A hopeless pair needs only the leading digits of its logarithm.
            ripple = np.hypot(waves.real @ shares, waves.imag @ shares)
            is_rough[some] = again = ripple > _RIPPLE * (1 - top / _FALL)
            matters = logs[:, again] > -_FALL
            kept = np.array([matters.argmax(axis=0) - 1, n_nodes - matters[::-1].argmax(axis=0)])
            ends[:, some[again]] = start[again] + step[again] * kept.clip(0, n_nodes - 1)
        if not (going := np.flatnonzero(is_rough)).size:
            break
    return found


def _central_moments(offsets: Array, shares: Array) -> list[Array]:
    """The mean and the next three central moments of nodes (Q, N) with these shares."""
    shift = np.einsum("qn,qn->n", shares, offsets)
    gaps = offsets - shift
    squares = gaps * gaps
    weighted = shares * squares
    higher = (np.einsum("qn,qn->n", weighted, factor) for factor in (gaps, squares))
    return [shift, weighted.sum(axis=0), *higher]


def derivatives_from(found: Array, raised: Array, variance: Array) -> Array:
    """A log-integral and its first four derivatives by the mean, (5, ...).

    They come from it and the `_central_moments` at a ``raised`` variance, which the heat equation
    carries back to the one that was asked for.
    """
    logs, first, second, third, fourth = (each / raised**n for n, each in enumerate(found))
    is_near = logs > REMOTE
    third = np.where(is_near, third, 0)
    fourth = np.where(is_near, fourth - 3 * second**2, 0)
    second = second - 1 / raised
    back = (variance - raised) / 2
    logs = logs + back * (second + first**2)
    score = first + back * (third + 2 * first * second)
    bend = second + back * (fourth + 2 * second**2 + 2 * first * third)
    return np.array([logs, score, bend, third, fourth])


@np.errstate(all="ignore")
def averaged(law: Any, mean: Array, variance: Array) -> Array:
    """The logarithm of the law's average over u, and its first four derivatives by the mean."""
    raised = _raised(law, mean, variance)
    return derivatives_from(
        _integrate(law, mean, raised, _central_moments, _ATTEMPTS), raised, variance
    )


def _soft_pieces(offsets: Array, shares: Array) -> Array:
    """The weights, means and variances (3 G, N) of nodes (Q, N), in overlapping windows of rank."""
    scores = ndtri((shares.cumsum(axis=0) - shares / 2).clip(0, 1))
    # A window reaches one and a half pieces to each side, so that their sum has no ripples.
    apart = (scores.clip(_PIECES[0], _PIECES[-1]) - _PIECES) / (_PIECES[1] - _PIECES[0])
    windows = np.square(np.maximum(1.5**2 - apart**2, 0))
    windows *= shares / windows.sum(axis=0)
    weights = windows.sum(axis=1) + TINY
    means = (windows * offsets).sum(axis=1) / weights
    variances = (windows * np.square(offsets - means[:, None])).sum(axis=1) / weights
    return np.concatenate([weights, means, variances])


@np.errstate(all="ignore")
def pieces(law: Any, mean: Array, variance: Array) -> Array:
    """The posterior of (u - mean)/std as G normal pieces: weights, means and variances (3, G, N).

    Each is so narrow that it is nearly normal. Together they have the exact mean and variance.
    """
    raised = _raised(law, mean, variance)
    found = _integrate(law, mean, raised, _soft_pieces, _ATTEMPTS[2:])
    found = found[1:].reshape(3, len(_PIECES), -1)
    # In its own standard deviations, a narrower normal is moved less.
    found[1] -= (found[0] * found[1]).sum(axis=0) * (1 - np.sqrt(variance / raised))
    return found / np.sqrt(raised) ** np.arange(3)[:, None, None]


def draw_pieces(found: Array, rng: np.random.Generator) -> Array:
    """A value (N,) from each mixture of `pieces`."""
    weights, means, variances = found
    chosen = (rng.random(weights.shape[1]) > weights.cumsum(axis=0)[:-1]).sum(axis=0)
    own = chosen, np.arange(len(chosen))
    return means[own] + np.sqrt(variances[own]) * rng.standard_normal(len(chosen))
