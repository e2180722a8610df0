"""A scan for small clusters that a fit has missed among many rows."""

import numpy as np
from scipy.spatial import KDTree

from .._core.partitions import Points
from .._typing import Array

_SIZES = (12, 48, 192)
_N_SEEDS = 2000
# The highest of so many log-likelihood ratios is about this by chance.
_EVIDENCE = 10
# Fewer rows are covered by random neighbourhoods, and a tree is no help in more dimensions.
_FEWEST_ROWS = 1000
_MOST_DIMENSIONS = 10


def find_crowds(
    points: Points, weight: Array, log_density: Array, rng: np.random.Generator
) -> list[Array]:
    """The units of separate neighbourhoods that hold too many for the fit, the clearest first.

    Around each of many units, the m nearest are compared with the number E that the fit, whose
    ``log_density`` is (n_units,), expects in that ball. They are ranked by Poisson's log-likelihood
    ratio, m log(m/E) - m + E. Only precise rows of a single data set are scanned.
    """
    n_dimensions, n_sets, _ = points.coordinates.shape
    precise = np.flatnonzero((points.trust > 0.5).all(axis=(0, 1)) & (weight > 0))
    if n_sets > 1 or len(precise) < _FEWEST_ROWS or n_dimensions > _MOST_DIMENSIONS:
        return []
    coordinates = points.coordinates[:, 0, precise].T
    # Some of the seeds are the rows of lowest density, where a few more already stand out.
    n_sparse = min(len(precise) // 3, _N_SEEDS) // 8
    sparse = np.argpartition(log_density[precise], n_sparse)[:n_sparse]
    seeds = np.r_[sparse, rng.choice(len(precise), 7 * n_sparse, replace=False)]
    reach, near = KDTree(coordinates).query(coordinates[seeds], _SIZES[-1])
    near, evidence = precise[near], []
    for m in _SIZES:
        inside, radius = near[:, :m], reach[:, m - 1] + np.finfo(float).tiny
        excess = np.log(weight[inside].sum(axis=1)) - log_density[inside].mean(axis=1)
        excess -= n_dimensions * np.log(radius)
        # The typical ball holds what is expected, which settles the constant.
        excess = np.maximum(excess - np.median(excess), 0)
        evidence.append(m * (excess + np.expm1(-excess)))
    ranked = np.argsort(-np.ravel(evidence), stable=True)[: np.sum(np.ravel(evidence) > _EVIDENCE)]
    crowds, taken = list[Array](), np.zeros(len(weight), dtype=bool)
    for size, seed in zip(*np.divmod(ranked, len(seeds)), strict=True):
        if not taken[near[seed, 0]]:
            crowds.append(near[seed, : _SIZES[size]])
            taken[near[seed]] = True
    return crowds
