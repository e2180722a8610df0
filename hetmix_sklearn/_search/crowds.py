"""A scan for neighbourhoods, of any size, that hold more rows than a fit expects."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._typing import Array

# A neighbourhood is a place and those nearest to it, so many in all. The next sizes are reached by
# pooling so many places into one, which keeps the whole scan linear in the rows.
_SIZES = (6, 12)
_POOLED = 3
# Of each size, so many neighbourhoods stay in the running.
_MOST_SEEDS = 2000


class Crowd(NamedTuple):
    """The numbers of some neighbouring rows, the weight that is unexpected, and its evidence."""

    rows: Array
    excess: float
    evidence: float


class _Scale(NamedTuple):
    """The clearest neighbourhoods of one size: their places (S, size), and the rows' (n,)."""

    evidence: Array
    excess: Array
    neighbourhoods: Array
    place_of_row: Array


def find_crowds(
    coordinates: Array, weight: Array, log_density: Array, least: float, rng: np.random.Generator
) -> Iterator[Crowd]:
    """Separate crowds among the rows (n, d), the clearest first.

    The evidence for a weight O where the fit expects E is Poisson's log-likelihood ratio,
    O log(O/E) - O + E. That of a crowd is above ``least``.
    """
    scales = list(_scales(coordinates, weight, log_density, rng))
    ranked = [
        (scale.evidence[seed], number, seed)
        for number, scale in enumerate(scales)
        for seed in np.flatnonzero(scale.evidence > least)
    ]
    taken = [np.zeros(scale.place_of_row.max() + 1, dtype=bool) for scale in scales]
    for evidence, number, seed in sorted(ranked, reverse=True):
        places = scales[number].neighbourhoods[seed]
        if taken[number][places].any():
            continue
        rows = np.flatnonzero(np.isin(scales[number].place_of_row, places))
        for scale, mask in zip(scales, taken, strict=True):
            mask[scale.place_of_row[rows]] = True
        yield Crowd(rows, scales[number].excess[seed], evidence)


def _scales(
    coordinates: Array, weight: Array, log_density: Array, rng: np.random.Generator
) -> Iterator[_Scale]:
    """Neighbourhoods of growing size. Rows with equal coordinates are one place from the start."""
    d = coordinates.shape[1]
    key = coordinates @ rng.uniform(1, 2, d)
    _, firsts, place_of_row = np.unique(key, return_index=True, return_inverse=True)
    places = coordinates[firsts]
    seen = np.bincount(place_of_row, weight)
    expected: Array | None = None
    while len(places) > _POOLED * _SIZES[-1]:
        reach, near = _tree(places).query(places, _SIZES[-1])
        if expected is None:
            in_balls = _expected_in_balls(near, reach**d, log_density[firsts])
            expected = in_balls[-1] / _SIZES[-1]
        else:
            in_balls = [expected[near[:, :size]].sum(axis=1) for size in _SIZES]
        for size, in_ball in zip(_SIZES, in_balls, strict=True):
            yield _compared(near[:, :size], seen, in_ball, place_of_row)
        kept = rng.choice(places, len(places) // _POOLED, replace=False)
        pool = np.unique(_tree(kept).query(places)[1], return_inverse=True)[1]
        moments = np.array([np.bincount(pool, seen * column) for column in places.T])
        seen = np.bincount(pool, seen)
        expected = np.bincount(pool, expected)
        places = (moments / seen).T
        place_of_row = pool[place_of_row]


def _tree(places: Array) -> KDTree:
    return KDTree(places, balanced_tree=False, compact_nodes=False)


def _expected_in_balls(near: Array, volumes: Array, log_density: Array) -> list[Array]:
    """For each size, a ball's volume times the density in it, up to a common factor.

    That density is the geometric mean of its rows', which one far row does not sway.
    """
    relative = log_density - log_density.max()
    return [volumes[:, size - 1] * np.exp(relative[near[:, :size]].mean(axis=1)) for size in _SIZES]


def _compared(near: Array, seen: Array, expected: Array, place_of_row: Array) -> _Scale:
    observed = seen[near].sum(axis=1)
    shares = expected / observed + np.finfo(float).tiny
    # The typical neighbourhood holds what is expected, which settles the common factor.
    shares = np.minimum(shares / np.median(shares), 1)
    evidence = observed * (shares - 1 - np.log(shares))
    best = np.argpartition(-evidence, min(_MOST_SEEDS, len(near) - 1))[:_MOST_SEEDS]
    return _Scale(evidence[best], (observed * (1 - shares))[best], near[best], place_of_row)
