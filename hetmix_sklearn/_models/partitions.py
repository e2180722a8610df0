"""Random partitions of the units, a different one for each run, from which starts are made.

Imprecise coordinates count for less throughout, so a placeholder such as 9999 ± 10⁶ neither
seeds a component nor drags one along.
"""

import numpy as np

from .._typing import Array
from .protocol import Points

# One component needs no partition, but unequal errors can give its likelihood several maxima in
# the spread. Its starts take these shares of the scatter, each with the best location for it.
LADDER = np.array([1, 1e-12, 1e-2, 1e-1, 1e-3, 1e-4, 1e-6, 10])
_NEIGHBOURHOODS = 8


def draw(odds: Array, rng: np.random.Generator) -> Array:
    """One unit for each run, with the given odds (B, n_units)."""
    cumulative = np.cumsum(odds, axis=-1)
    return (cumulative < rng.random((len(odds), 1)) * cumulative[:, -1:]).sum(axis=-1)


def one_hot(labels: Array, n_components: int) -> Array:
    """Labels (B, n_units) as memberships (K, B, n_units)."""
    return (labels == np.arange(n_components)[:, None, None]).astype(float)


def shares(memberships: Array, weight: Array) -> Array:
    """The share (B, K) of each part, with one average unit added so that none is empty."""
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


def _at(points: Points, units: Array) -> Array:
    """The coordinates (e, B) of one unit per run, pulled to the origin where imprecise."""
    return np.take_along_axis(points.coordinates * points.trust, units[None, :, None], -1)[..., 0]


def seed_centres(
    points: Points, weight: Array, spread_out: Array, known: Array, rng: np.random.Generator
) -> Array:
    """Units as centres (e, K, B): by greedy k-means++ where ``spread_out`` (B,), else at random.

    ``known`` (K, e) gives coordinates that are not to be drawn, and is NaN elsewhere.
    """
    n_components, n_runs = len(known), len(spread_out)
    odds = np.broadcast_to(weight * points.trust.mean(axis=0), (n_runs, weight.shape[-1]))
    centres = np.empty((known.shape[1], n_components, n_runs))
    gaps = np.full(odds.shape, np.inf)
    for place, k in enumerate(np.argsort(np.isnan(known).sum(axis=1), kind="stable")):
        chances = odds * np.where(spread_out[:, None], gaps, gaps > 0) if place else odds
        best = np.full(n_runs, np.inf)
        previous = gaps.copy()
        for attempt in range(2 + int(np.log(n_components)) if place else 1):
            centre = _at(points, draw(chances, rng))
            centre = np.where(np.isnan(known[k])[:, None], centre, known[k][:, None])
            closer = np.minimum(previous, distances(points, centre))
            potential = np.vecdot(closer, odds)
            better = spread_out & (potential < best) if attempt else np.ones(n_runs, dtype=bool)
            centres[:, k, better], gaps[better] = centre[:, better], closer[better]
            best[better] = potential[better]
    return centres


def k_means(points: Points, weight: Array, centres: Array, refine: Array) -> Array:
    """Memberships of the centres, after a few of Lloyd's iterations where ``refine`` (B,)."""
    memberships = nearest(points, centres)
    for _ in range(3 * refine.any()):
        centres = np.where(refine, centroids(points, memberships * weight), centres)
        memberships = nearest(points, centres)
    return memberships


def _crowded_neighbourhood(
    points: Points, weight: Array, log_density: Array, n_components: int, rng: np.random.Generator
) -> Array:
    """Of a few neighbourhoods with equal counts, the densest against the fit, as (B, n_units)."""
    (n_runs, n_units), n_dimensions = weight.shape, len(points.coordinates)
    trust, fewest = points.trust.mean(axis=0), n_dimensions + 2
    most = max(n_units / n_components, fewest)
    size = np.exp(rng.uniform(np.log(max(fewest, np.sqrt(most))), np.log(most), n_runs))
    last = np.minimum(size.astype(int), n_units - 1)
    chosen, highest = np.zeros(weight.shape, dtype=bool), np.full(n_runs, -np.inf)
    for _ in range(_NEIGHBOURHOODS):
        seed = _at(points, draw(weight * trust, rng))
        apart = distances(points, seed) / np.maximum(trust, 1e-12) ** 2
        reach = np.sort(np.where(weight > 0, apart, np.inf))[np.arange(n_runs), last]
        inside = apart <= reach[:, None]
        fitted = np.vecdot(log_density, inside) / inside.sum(axis=-1)
        excess = -n_dimensions / 2 * np.log(reach + 1e-300) - fitted
        chosen[excess >= highest], highest = inside[excess >= highest], np.fmax(excess, highest)
    return chosen


def losses(memberships: Array, weight: Array) -> Array:
    """The log-likelihood per unit (K, B) that is lost by dropping a component, with no refit."""
    total = weight.sum(axis=-1)
    held = np.vecdot(memberships, weight) / total
    return np.log1p(1e-12 - held) - np.vecdot(np.log1p(1e-12 - memberships), weight) / total


def without(memberships: Array, moved: Array) -> Array:
    """Memberships (K, B, n_units) in which component ``moved`` (B,) has no units."""
    memberships = memberships * (np.arange(len(memberships))[:, None] != moved)[..., None]
    return memberships / memberships.sum(axis=0)


def hand_over(memberships: Array, moved: Array, taken: Array) -> Array:
    """Give the empty component ``moved`` (B,) nearly all of the shares ``taken`` (B, n_units)."""
    memberships = memberships * (1 - 0.99 * taken)
    memberships[moved, np.arange(len(moved))] = 0.99 * taken
    return memberships


def relocate(
    points: Points, weight: Array, memberships: Array, log_density: Array, rng: np.random.Generator
) -> Array:
    """Memberships (K, B, n_units) of a fit in which one component has been put elsewhere.

    The component is the most dispensable one or a random one. It takes either a crowded
    neighbourhood, or half of another component, cut towards a unit that is explained badly.
    """
    n_components, n_runs, n_units = memberships.shape
    runs = np.arange(n_runs)
    weight = np.broadcast_to(weight, (n_runs, n_units))
    at_random = rng.integers(n_components, size=n_runs)
    moved = np.where(rng.random(n_runs) < 0.6, losses(memberships, weight).argmin(0), at_random)
    memberships = without(memberships, moved)

    misfit = (1 + np.argsort(np.argsort(-log_density, axis=-1, stable=True), axis=-1)) / n_units
    emphasis = rng.choice([0, 4, 16], size=(n_runs, 1))
    unit = draw(weight * points.trust.mean(axis=0) * misfit**emphasis, rng)
    seed = _at(points, unit)

    host = memberships[memberships[:, runs, unit].argmax(axis=0), runs]
    middle = centroids(points, (host * weight)[None])[:, 0]
    half = host * (distances(points, seed) < distances(points, 2 * middle - seed))

    crowd = _crowded_neighbourhood(points, weight, log_density, n_components, rng)
    return hand_over(memberships, moved, np.where(rng.random((n_runs, 1)) < 0.5, half, crowd))
