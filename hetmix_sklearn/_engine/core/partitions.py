"""Random partitions of the units, a different one for each run, from which starts are made.

Imprecise coordinates count for less throughout, so a placeholder such as 9999 ± 10⁶ neither
seeds a component nor drags one along.
"""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from ..._typing import Array

# One component needs no partition, but unequal errors can give its likelihood several maxima in
# the spread. Its starts take these shares of the scatter, each with the best location for it.
LADDER = np.array([1, 1e-12, 1e-2, 1e-1, 1e-3, 1e-4, 1e-6, 10])


class Cut(IntEnum):
    """The ways in which `cut` takes some of a component's units."""

    # Half of them, cut towards a random one.
    HALF = 0
    # The core, to tell a cluster from the field around it.
    CORE = 1
    # The neighbours of the unit that it explains worst.
    WORST = 2
    # The neighbours of a random unit, most often a badly explained one.
    RANDOM = 3


class Points(NamedTuple):
    """Units as points (e, 1 or B, n_units) for starts to cluster; trust in each entry, 0 to 1."""

    coordinates: Array
    trust: Array


def draw(odds: Array, rng: np.random.Generator) -> Array:
    """One unit for each run, with the given odds (B, n_units)."""
    cumulative = np.cumsum(odds, axis=-1)
    return (cumulative < rng.random((len(odds), 1)) * cumulative[:, -1:]).sum(axis=-1)


def one_hot(labels: Array, n_components: int) -> Array:
    """Labels (B, n_units) as memberships (K, B, n_units)."""
    return (labels == np.arange(n_components)[:, None, None]).astype(float)


def shares(memberships: Array, weight: Array) -> Array:
    """The share (B, K) of each cluster, with one average unit added so that none is empty."""
    counts = np.vecdot(memberships, weight).T + weight.mean(axis=-1)[:, None]
    return counts / counts.sum(axis=1, keepdims=True)


def distances(points: Points, centre: Array) -> Array:
    """Squared distance (B, n_units) of each unit from its run's centre (e, B)."""
    return (np.square(points.coordinates - centre[..., None]) * points.trust).sum(axis=0)


def centroids(points: Points, weighted: Array) -> Array:
    """Means (e, K, B) under weights (K, B, n_units)."""
    total = np.vecdot(points.trust[:, None], weighted)
    return np.vecdot((points.trust * points.coordinates)[:, None], weighted) / (total + 1e-300)


def nearest(points: Points, centres: Array) -> Array:
    """Memberships (K, B, n_units) of the nearest of the centres (e, K, B)."""
    apart = [distances(points, centre) for centre in centres.swapaxes(0, 1)]
    return one_hot(np.argmin(apart, axis=0), centres.shape[1])


def at(points: Points, units: Array) -> Array:
    """The coordinates (e, B) of one unit per run, pulled to the origin where imprecise."""
    return np.take_along_axis(points.coordinates * points.trust, units[None, :, None], -1)[..., 0]


def seed_centres(
    points: Points, weight: Array, spread_out: Array, known: Array, rng: np.random.Generator
) -> Array:
    """Units as centres (e, K, B): by greedy k-means++ where ``spread_out`` (B,), else at random.

    ``known`` (K, e) gives coordinates that are not to be drawn, and is NaN elsewhere.
    """
    n_components = len(known)
    n_runs = len(spread_out)
    odds = np.broadcast_to(weight * points.trust.mean(axis=0), (n_runs, weight.shape[-1]))
    centres = np.empty((known.shape[1], n_components, n_runs))
    gaps = np.full(odds.shape, np.inf)
    for place, k in enumerate(np.argsort(np.isnan(known).sum(axis=1), kind="stable")):
        chances = odds * np.where(spread_out[:, None], gaps, gaps > 0) if place else odds
        best = np.full(n_runs, np.inf)
        previous = gaps.copy()
        for attempt in range(2 + int(np.log(n_components)) if place else 1):
            centre = at(points, draw(chances, rng))
            centre = np.where(np.isnan(known[k])[:, None], centre, known[k][:, None])
            closer = np.minimum(previous, distances(points, centre))
            potential = np.vecdot(closer, odds)
            better = spread_out & (potential < best) if attempt else np.ones(n_runs, dtype=bool)
            centres[:, k, better] = centre[:, better]
            gaps[better] = closer[better]
            best[better] = potential[better]
    return centres


def k_means(points: Points, weight: Array, centres: Array, refine: Array) -> Array:
    """Memberships of the centres, after a few of Lloyd's iterations where ``refine`` (B,)."""
    memberships = nearest(points, centres)
    for _ in range(3 * refine.any()):
        centres = np.where(refine, centroids(points, memberships * weight), centres)
        memberships = nearest(points, centres)
    return memberships


def far_side(points: Points, weight: Array, own: Array, other: Array) -> Array:
    """Masks (K, B, n_units) of what lies beyond each cluster's mean, as seen from another's.

    ``own`` and ``other`` are the memberships of the two.
    """
    middles = centroids(points, own * weight)
    away = middles - centroids(points, other * weight)
    along = np.einsum("ekb,ebn->kbn", away, points.coordinates)
    return along > (away * middles).sum(axis=0)[..., None]


def misfits(points: Points, log_density: Array) -> Array:
    """How badly units are explained. A low density that is due to a large error does not count."""
    return np.log(np.where(points.trust > 0, points.trust, 1)).sum(axis=0) / 2 - log_density


def cut(
    points: Points,
    weight: Array,
    memberships: Array,
    misfits: Array,
    recipes: Array,
    rng: np.random.Generator,
) -> Array:
    """For each component and run, a mask (K, B, n_units) of some of its units.

    ``recipes`` (B,) count through the kinds of `Cut`, again and again. The first cut around the
    worst unit takes the fewest: from those a distant population of any size can grow.
    """
    n_runs, n_units = misfits.shape
    is_random = (recipes != Cut.WORST)[:, None]
    recipes = recipes % len(Cut)
    trust = points.trust.mean(axis=0)
    ranks = np.argsort(np.argsort(misfits, stable=True)) + 1
    emphasis = np.where(recipes == Cut.RANDOM, rng.choice([0, 4, 16], n_runs), 0)[:, None]
    odds = weight * trust * (ranks / n_units) ** emphasis
    middles = centroids(points, memberships * weight)
    worst = np.where((memberships > 0.5) & (weight > 0), misfits, -np.inf).argmax(axis=-1)
    inside = np.empty(memberships.shape, dtype=bool)
    for k, held in enumerate(memberships):
        units = np.where(recipes == Cut.WORST, worst[k], draw(held * odds, rng))
        seed = np.where(recipes == Cut.CORE, middles[:, k], at(points, units))
        apart = distances(points, seed)
        half = apart < distances(points, 2 * middles[:, k] - seed)
        apart /= np.maximum(trust, 1e-12) ** 2
        smallness = np.where(is_random, rng.random((n_runs, 1)), 1)
        near = _nearest_share(apart, held * (weight > 0), len(seed) + 2, smallness)
        inside[k] = np.where(recipes[:, None] == Cut.HALF, half, near)
    return inside


def _nearest_share(apart: Array, held: Array, fewest: int, smallness: Array) -> Array:
    """The nearest units (B, n): half of those held at a ``smallness`` of 0, ``fewest`` at 1."""
    order = np.argsort(apart, axis=1)
    counts = np.take_along_axis(held, order, axis=1).cumsum(axis=1)
    most = counts[:, -1:] / 2
    wanted = most * np.minimum(fewest / most, 1) ** smallness
    last = np.take_along_axis(order, (counts < wanted).sum(axis=1, keepdims=True), axis=1)
    return apart <= np.take_along_axis(apart, last, axis=1)
