"""Starts for Gaussian components. No one recipe finds the best maximum on all data."""

from dataclasses import dataclass

import numpy as np

from ..._engine.core import partitions
from ..._engine.core.block import Block
from ..._engine.core.matrices import SMALLEST_VARIANCE, outer, pack
from ..._engine.core.mixing import UNLABELLED
from ..._engine.core.partitions import Points
from ..._engine.core.protocol import Starts
from ..._typing import Array
from .measured import Measured, back_projected
from .streams import stream_memberships
from .structure import Structure
from .tracks import regression

_RECIPES = np.array([0, 3, 2, 1, 3, 0, 3, 2, 0, 3, 1, 3, 2, 3, 1, 3])
_FEWEST_IN_A_PEAK, _SEEDS_OF_A_PEAK = 8, 32
# The squared distance of a row that an earlier peak holds.
_TAKEN = 1e100


def points_of(block: Block) -> Points:
    """The values. An error of up to twice the typical deviation is trusted in full."""
    data: Measured = block.data
    if data.projection is not None:
        values, shares = back_projected(data)
        return Points(values / np.maximum(shares, 0.25), shares)
    if not data.has_errors:
        return Points(data.values, np.ones((1, 1, block.n_rows)))
    return Points(data.values, 4 / np.maximum(data.error_variances, 4))


def _levelled(block: Block) -> Points:
    """`points_of`, less the trend with the covariates that all rows share."""
    points = points_of(block)
    if not block.data.has_tracks:
        return points
    design = block.data.mean_design
    slopes = regression(points, block.weight[None], design)[:, 0, :, 1:]
    return points._replace(coordinates=points.coordinates - slopes @ design[1:, 0])


@dataclass(frozen=True)
class GaussianStarts(Starts):
    """Starts that keep the values in ``fixed`` (K, q). On a ``background``, half seek its peaks."""

    structure: Structure
    fixed: Array
    background: bool = False

    @property
    def n_components(self) -> int:
        return len(self.fixed)

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        """Rows with a limit do not lie where they seem to, and are trusted half as much."""
        points = _levelled(block)
        if block.data.limit is None:
            return points
        return points._replace(trust=points.trust / (1 + block.data.limit.any(axis=0)))

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        """Each cluster's mean and scatter, the latter mixed with one row's worth of the whole."""
        structure, points = self.structure, points_of(block)
        weighted = memberships * block.weight
        pooled = np.broadcast_to(weighted.sum(axis=0), weighted.shape)
        behind_means = pooled if structure.shared_means else weighted
        means = partitions.centroids(points, behind_means)
        centres = means[..., None]
        if block.data.has_tracks:
            coefficients = regression(points, behind_means, block.data.mean_design)
            means = coefficients[..., 0]
            centres = coefficients @ block.data.mean_design[:, 0]
        one_row = block.weight.mean(axis=-1)[:, None, None]
        counts = np.vecdot(points.trust[:, None], weighted).T + one_row
        counts = structure.vectors(np.broadcast_to(counts, means.T.shape))
        scatters = []
        for centre, weights in zip(centres.swapaxes(0, 1), weighted, strict=True):
            residuals = (points.coordinates - centre) * np.sqrt(points.trust * weights)
            residuals = structure.vectors(residuals.transpose(1, 2, 0)).transpose(0, 2, 3, 1)
            scatters.append(residuals @ residuals.mT)
        whole = one_row[..., None, None] * np.eye(counts.shape[-1]) / len(memberships) ** 2
        roots = np.sqrt(structure.pool(counts))
        spreads = structure.pool(np.stack(scatters, axis=1) + whole) / outer(roots, roots)
        params = structure.join(self.fixed, means.T, pack(spreads))
        if block.data.has_tracks:
            slopes = np.concatenate(coefficients[..., 1:], axis=-1).swapaxes(0, 1)
            structure.slopes(params)[..., : slopes.shape[-1]] = slopes
        return np.where(np.isnan(self.fixed), params, self.fixed)

    def _with(self, params: Array, means: Array, spreads: Array) -> Array:
        """Parameters with other means and spreads, and the same coefficients."""
        joined = self.structure.join(self.fixed, means, spreads)
        self.structure.slopes(joined)[:] = self.structure.slopes(params)
        return joined

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Four recipes; the last, which does best on real catalogues, comes up most often.

        0. k-means.
        1. Random rows as means, each with the covariance of all the data.
        2. Rows far apart as seeds of a partition, which favours small, distant populations.
        3. As 1, with covariances of very different sizes, for a cluster inside a field.

        Where the means follow covariates, some starts look for a thin stream. Labelled rows are
        given to their components.
        """
        if len(self.fixed) == 1 and not self.background:
            return np.ones((len(numbers), 1)), self._ladder(block, numbers)
        d, n_components, recipe = (
            self.structure.n_features,
            len(self.fixed),
            _RECIPES[numbers % len(_RECIPES)],
        )
        points = _levelled(block)
        partitioned = recipe % 2 == 0
        centres = partitions.seed_centres(points, block.weight, partitioned, self.fixed[:, :d], rng)
        if block.labels is not None:
            known = partitions.one_hot(block.labels, n_components)
            is_known = (known * block.weight).any(axis=-1)
            centres = np.where(
                is_known, partitions.centroids(points, known * block.weight), centres
            )
        memberships = partitions.k_means(points, block.weight, centres, recipe == 0)
        memberships[:, ~partitioned] = 1
        peaks = np.flatnonzero((numbers % 4 > 1) & self.background)
        if peaks.size:
            memberships[:, peaks] = self._peaks(block.for_runs(peaks), len(peaks), rng)
            partitioned[peaks], recipe[peaks] = True, 0
        if block.data.has_tracks and len(block.data.mean_design) > 1:
            # The first starts are spared, for they are all that a bootstrap replicate gets.
            for run in np.flatnonzero((numbers % 4 == 0) & (numbers > 0)):
                own = block.for_runs(np.array([run]))
                stream = stream_memberships(own, points_of(own), self.background, rng)
                memberships[0, run] += memberships[-1, run]
                memberships[:, run] *= 1 - stream
                memberships[-1, run] = stream
                partitioned[run] = True
                recipe[run] = 0
        if block.labels is not None:
            memberships = np.where(block.labels == UNLABELLED, memberships, known)
        if self.structure.shared_means:
            recipe[recipe == 1] = 3
        params = self.from_memberships(block, memberships)
        means, spreads, _ = self.structure.split(params)
        means[~partitioned] = centres.T[~partitioned]
        sizes = 10 ** rng.uniform(-2.5, 0.5, (len(numbers), n_components, 1))
        sizes = self.structure.distinct(np.where(recipe[:, None, None] == 3, sizes, 1))
        shares = partitions.shares(memberships, block.weight)
        return shares, self._with(params, means, spreads * sizes)

    def _peaks(self, block: Block, n_runs: int, rng: np.random.Generator) -> Array:
        """Memberships (K, B, n) of the tightest neighbourhoods of random sizes, in turn."""
        points, n, runs = _levelled(block), block.n_units, np.arange(n_runs)
        odds = np.broadcast_to(block.weight * points.trust.mean(axis=0), (n_runs, n)).copy()
        memberships = np.zeros((len(self.fixed), n_runs, n))
        for own in memberships:
            most = max(n // (2 * len(self.fixed)), 1)
            sizes = (most * min(_FEWEST_IN_A_PEAK / most, 1) ** rng.random(n_runs)).astype(int)
            tightest, apart = np.full(n_runs, np.inf), np.zeros(odds.shape)
            for _ in range(_SEEDS_OF_A_PEAK):
                seeds = partitions.at(points, partitions.draw(odds, rng))
                gaps = (
                    partitions.distances(points, seeds)
                    / np.maximum(points.trust.mean(axis=0), 1e-6) ** 2
                )
                gaps = np.where(odds > 0, gaps, _TAKEN)
                radii = np.sort(gaps, axis=1)[runs, np.minimum(sizes, n - 1)]
                apart[radii < tightest] = gaps[radii < tightest]
                tightest = np.minimum(tightest, radii)
            own[:] = apart <= tightest[:, None]
            odds[apart <= 4 * tightest[:, None]] = 0
        return memberships

    def completed(
        self, block: Block, weights: Array, params: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """A user's weights (K,) and parameters (K, q), with their NaN filled in.

        The values come from the rows nearest to each mean, and missing means from k-means.
        """
        means = given = params[:, : self.structure.n_features]
        if np.isnan(given).any():
            found = self.fresh(block, np.zeros(1, dtype=int), rng)[1][0, :, : given.shape[1]]
            means = np.where(np.isnan(given), found[np.argsort(found[:, 0])], given)
        memberships = partitions.nearest(_levelled(block), means.T[..., None])
        return (
            np.where(np.isnan(weights), partitions.shares(memberships, block.weight)[0], weights),
            np.where(np.isnan(params), self.from_memberships(block, memberships)[0], params),
        )

    def _ladder(self, block: Block, numbers: Array) -> Array:
        points = _levelled(block)
        params = self.from_memberships(block, np.ones((1, len(numbers), block.n_units)))
        means, spreads, _ = self.structure.split(params)
        if block.data.has_errors:
            spreads = spreads * partitions.LADDER[numbers, None, None]
        if block.data.has_errors and block.data.projection is None:
            total = self.structure.variances(spreads).T[:, 0, :, None] + SMALLEST_VARIANCE
            precision = 1 / (total + block.data.error_variances)
            means = partitions.centroids(points._replace(trust=precision), block.weight[None]).T
        return self._with(params, means, spreads)
