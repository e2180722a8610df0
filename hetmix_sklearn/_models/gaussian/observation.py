"""How rows show the true values: the kernel for their likelihood, and new draws of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.block import Block, take_runs
from ..._engine.core.charts import Basis
from ..._engine.core.matrices import (
    diagonal,
    lower,
    pack,
    packed_index,
    square_root,
)
from ..._typing import Array
from .completeness import CompletenessGrid
from .kernels import (
    WIDE,
    DiagonalTerms,
    GaussianTerms,
    PerRowTerms,
    SharedTerms,
    WideTerms,
    whitening,
)
from .lifted import ErrorScale, LiftedTerms, Part, Shown, Subset, sandwiched, show_rows, times
from .measured import Measured
from .structure import Structure
from .tracks import Tracks, TrackTerms
from .truncated import Sources, censored, over_box
from .univariate import normal_cdf

# Rough nanoseconds for a row and component, by the number of features that have bounds.
_COSTS_OF_BOUNDS = {1: 50, 2: 1500, 3: 50_000}
MOST_BOUNDED = max(_COSTS_OF_BOUNDS)
# The same by the number that a completeness reads.
_COSTS_OF_COMPLETENESS = {1: 1000, 2: 10_000, 3: 200_000}


class Moments(NamedTuple):
    """R μ (m, K, B, n or 1), packed R V R' and s² S, and what `LiftedTerms` need of R and s."""

    mean: Array
    spread: Array
    errors: Array
    lift: Array | None
    scale: ErrorScale | None

    def by_row(self, n_rows: int) -> tuple[Array, Array]:
        """The means (K, n, m) and total covariances (K, n, m, m) of a single run."""
        total = (self.spread + self.errors[:, None])[packed_index(len(self.mean))]
        mean, total = self.mean[:, :, 0].transpose(1, 2, 0), total[:, :, :, 0].transpose(2, 3, 0, 1)
        return (
            np.broadcast_to(mean, (len(mean), n_rows, *mean.shape[2:])),
            np.broadcast_to(total, (len(mean), n_rows, *total.shape[2:])),
        )


@dataclass(frozen=True)
class ObservationModel:
    """A row shows w = R x + u, with u ~ N(0, s² S). What holds for all rows is stated here.

    Attributes
    ----------
    n_measured : int
        The length of w. That of x is `Structure.n_features`.
    shared_error : array of shape (m, m), or None if the blocks carry the errors
        In the frame's units.
    correlated : bool
        Whether the errors were given as matrices.
    some_exact : bool
        Whether any error variance is 0.
    lifted : bool
        Whether there are limits or projections, which need `LiftedTerms`, as a fitted s does.
    projected : bool
    selection : int array, CompletenessGrid or None
        The features that have bounds, or else the completeness with any bounds folded into it.
    background : Background or None
    """

    n_measured: int
    shared_error: Array | None
    correlated: bool
    some_exact: bool
    lifted: bool = False
    projected: bool = False
    selection: Any = None
    background: Any = None

    @property
    def is_plain(self) -> bool:
        return not self.lifted and self.selection is None and self.background is None

    @cached_property
    def _independent(self) -> bool:
        if (shared := self.shared_error) is None:
            return not self.correlated or self.n_measured == 1
        return np.count_nonzero(shared) == np.count_nonzero(diagonal(shared))

    def is_diagonal(self, structure: Structure) -> bool:
        """Whether V + S is. The sums then have one entry for each feature, and else are packed."""
        return self._independent and not (structure.is_matrix or self.projected)

    def variances(self, data: Measured) -> Array:
        """The diagonal of S, (m, 1, n or 1)."""
        shared = self.shared_error
        return data.error_variances if shared is None else diagonal(shared)[:, None, None]

    def errors(self, data: Measured) -> Array:
        """S, packed, (e, 1, n or 1), with 0 for a missing value."""
        if self.shared_error is not None:
            return pack(self.shared_error)[:, None, None]
        return data.packed_errors()

    def moments(
        self, structure: Structure, params: Array, data: Measured, features: Any = slice(None)
    ) -> Moments:
        """Those of some of the measured values, under parameters (B, K, q)."""
        scale = structure.split(params).scale
        tracks = Tracks(structure, params, data)
        mean = tracks.means
        errors = self.errors(data)
        lift = None
        if not isinstance(features, slice):
            errors = errors[pack(packed_index(self.n_measured)[np.ix_(features, features)])]
            lift = np.eye(self.n_measured)[:, features, None, None, None]
        if data.projection is None:
            mean = mean[features]
            spread = np.ascontiguousarray(
                tracks.covariances[features][:, features][lower(len(mean))]
            )
        else:
            matrices = data.projection[features, :, None]
            mean = times(matrices[:, :-1], mean) + matrices[:, -1]
            spread = sandwiched(matrices[:, :-1], tracks.covariances)
            lift = matrices[:, :-1].swapaxes(0, 1)
        if not structure.fits_error_scale:
            return Moments(mean, spread, errors, lift, None)
        unscaled = ErrorScale(scale[:, 0], errors[packed_index(len(mean)), None])
        return Moments(mean, spread, errors * scale[:, 0] ** 2, lift, unscaled)

    def selected(
        self, structure: Structure, params: Array, block: Block, working_basis: Callable[[], Basis]
    ) -> GaussianTerms:
        """Terms whose density is the chance of being selected, given a row's error and bounds."""
        grid = self.selection if isinstance(self.selection, CompletenessGrid) else None
        features, data = self.selection if grid is None else grid.features, block.data
        moments, c = self.moments(structure, params, data, features), len(features)
        mean, spread, errors = moments[:3]
        ends = np.zeros(1) if grid else data.bounds[:, features, None]
        # Rows that are all alike need one integral between them.
        if all((a[..., -1] == a[..., 0]).all() and (a == a[..., :1]).all() for a in (errors, ends)):
            errors, ends = errors[..., :1], ends[..., :1]
        total = (spread + errors[:, None])[packed_index(c)]
        if data.has_tracks:
            mean = np.broadcast_to(mean, (*mean.shape[:-1], block.n_rows))
            total = np.broadcast_to(total, (c, *mean.shape))
        integral = (
            grid.integral(mean, total) if grid else over_box(ends[0] - mean, ends[1] - mean, total)
        )
        z, precision = (
            np.broadcast_to(a, (*a.shape[:-1], block.n_rows))
            for a in (integral.score, integral.precision[lower(c)])
        )
        part = Part(Subset(), np.eye(c)[..., None, None, None], integral)
        shown = Shown(np.broadcast_to(integral.log_mass, z.shape[1:]).copy(), z, precision, [part])
        terms = self._lifted(structure, shown, moments, working_basis)
        if data.has_tracks:
            return TrackTerms(Tracks(structure, params, data), terms, working_basis)
        return terms

    def _lifted(
        self,
        structure: Structure,
        shown: Shown,
        moments: Moments,
        working_basis: Callable[[], Basis],
    ) -> LiftedTerms:
        basis = working_basis if structure.is_matrix else None
        return LiftedTerms(shown, moments.lift, moments.scale, basis, self.is_diagonal(structure))

    def terms(
        self, structure: Structure, params: Array, block: Block, working_basis: Callable[[], Basis]
    ) -> GaussianTerms:
        data = block.data
        tracks = Tracks(structure, params, data)
        is_diagonal = self.is_diagonal(structure)
        terms: Any
        if is_diagonal and not self.lifted:
            terms = DiagonalTerms(tracks.means, tracks.variances, self.variances(data), data)
        elif self.lifted or data.has_tracks:
            moments = self.moments(structure, params, data)
            shown = show_rows(*moments[:3], data, is_diagonal)
            terms = self._lifted(structure, shown, moments, working_basis)
        else:
            return self._matrix_terms(structure, params, data, working_basis)
        return TrackTerms(tracks, terms, working_basis) if data.has_tracks else terms

    def _matrix_terms(
        self,
        structure: Structure,
        params: Array,
        data: Measured,
        working_basis: Callable[[], Basis],
    ) -> GaussianTerms:
        """The terms of plain rows, where V + S is not diagonal."""
        shared = self.shared_error
        means, spreads, _ = structure.split(params)
        basis = working_basis if structure.is_matrix else None
        if shared is None:
            return PerRowTerms(means, structure.matrices(spreads), data, basis)
        kernel = WideTerms if self.n_measured > WIDE else SharedTerms
        return kernel(means, whitening(structure.matrices(spreads) + shared), data, basis)

    def cost(self, structure: Structure) -> float:
        m = max(self.n_measured, structure.n_features)
        if self.lifted:
            return 30 + 6 * m**2 + m**3
        if not (structure.is_matrix or self.correlated):
            return 4 + 4 * m
        if self.shared_error is not None or m == 1:
            return 6 + 2 * m + 0.06 * m**2
        return 8 + 2 * m**2 + 0.3 * m**3

    @property
    def selection_cost(self) -> float:
        if isinstance(self.selection, CompletenessGrid):
            return _COSTS_OF_COMPLETENESS[len(self.selection.features)]
        return _COSTS_OF_BOUNDS[len(self.selection)]

    def footprint(self, structure: Structure) -> int:
        m = max(self.n_measured, structure.n_features)
        per_row_matrices = self.shared_error is None and not self.is_diagonal(structure)
        return m * (m + 3) // 2 if per_row_matrices or self.lifted else m


# With a selection, a row's place in a component is its rank among so many simulated rows.
_N_RANKED = 16
# If all rows are alike, a background's is its rank among so many.
_N_TABULATED = 2**15


class Simulator(NamedTuple):
    """Random draws from the components ``params`` (K, q), as the ``observation`` shows them."""

    structure: Structure
    observation: ObservationModel
    params: Array
    rng: np.random.Generator

    def _sources(self, data: Measured, ends: Array) -> Sources:
        """The distribution of each component and row in turn, cut to ``ends`` (2, m, 1, n)."""
        moments = self.observation.moments(self.structure, self.params[None], data)
        means, totals = map(np.concatenate, moments.by_row(ends.shape[-1]))
        low, high = np.tile(ends[:, :, 0], len(self.params)).mT
        return Sources(means, totals, low, high)

    @property
    def _chances(self) -> Any:
        """The function that thins the values, if there is one."""
        selection = self.observation.selection
        return selection.at if isinstance(selection, CompletenessGrid) else None

    def _from_background(self, data: Measured, ends: Array, rows: Array, chances: Any) -> Array:
        """Values (m, len(rows)) for some of the rows, between their ``ends`` (2, m, 1, n)."""
        variances = np.broadcast_to(self.observation.variances(data), ends.shape[1:])
        return self.observation.background.draw(
            variances[..., rows], ends[..., rows], self.rng, chances
        )

    def _selected(self, labels: Array, data: Measured) -> Array:
        """Values (m, ..., n) that pass the selection, for labels (..., n)."""
        rows = np.indices(labels.shape)[-1]
        flat = labels == len(self.params)
        which = (labels * labels.shape[-1] + rows)[~flat]
        values = np.empty((len(data.values), *labels.shape))
        values[:, ~flat] = self._sources(data, data.window).draw(which, self.rng, self._chances).T
        if flat.any():
            values[:, flat] = self._from_background(data, data.window, rows[flat], self._chances)
        return values

    def unselected(self, labels: Array, data: Measured) -> Array:
        """Values (m, R, n) with the rows' errors and no selection, for labels (R, n)."""
        fit = self.structure.split(self.params)
        true = self.rng.standard_normal((self.structure.n_features, *labels.shape))
        shared = self.observation.shared_error
        tracks = Tracks(self.structure, self.params[None], data)
        for k, root in enumerate(square_root(self.structure.matrices(fit.spreads))):
            own = labels == k
            take = Subset(own.nonzero()[-1][None]).take
            scatter = root @ true[:, own] * take(tracks.stretch[:, k, 0])
            true[:, own] = take(tracks.means[:, k, 0]) + scatter
        if data.projection is not None:
            true = times(data.projection[:, :-1], true) + data.projection[:, -1]
        noise = self.rng.standard_normal(true.shape) * fit.error_factor
        if shared is not None:
            values = true + np.tensordot(square_root(shared), noise, axes=1)
        elif data.correlated_errors is not None:
            values = true + np.einsum("nab,brn->arn", square_root(data.error_matrices()), noise)
        else:
            values = true + np.sqrt(data.finite_variances) * noise
        if (flat := labels == len(self.params)).any():
            ends = data._replace(bounds=None).window
            values[:, flat] = self._from_background(data, ends, flat.nonzero()[-1], None)
        return values

    def observe(self, labels: Array, block: Block) -> Block:
        """Replicates for labels (R, n), with the rows' errors, gaps, selection and censoring."""
        data: Measured = block.data
        draw = self.unselected if self.observation.selection is None else self._selected
        present = data.present
        values = np.where(present, draw(labels, data), 0)
        if data.limit is None:
            return block.with_data(values=values)
        features = zip(values, data.values[:, 0], data.limit[:, 0], present[:, 0], strict=True)
        shown, sides = zip(*(censored(*feature, self.rng) for feature in features), strict=True)
        return block.with_data(values=np.array(shown), limit=np.array(sides))

    def uncensor(self, labels: Array, block: Block) -> Block:
        """The block with a value drawn behind each limit, given the labels (n,) and the values."""
        rows = np.flatnonzero(block.data.limit[:, 0].any(axis=0))
        data = block.units(rows).data
        ends = data.intervals()
        flat = labels[rows] == len(self.params)
        own = labels[rows] * ~flat * len(rows) + np.arange(len(rows))
        sources = take_runs(self._sources(data, ends), own)
        sources = sources.given(data.values[:, 0].T, ~data.hidden[:, 0].T)
        drawn = np.empty(data.values.shape)
        drawn[:, 0, ~flat] = sources.draw(np.flatnonzero(~flat), self.rng).T
        if flat.any():
            drawn[:, 0, flat] = self._from_background(data, ends, flat, None)
        values = block.data.values.copy()
        values[..., rows] = np.where(data.limit, drawn, data.values)
        return block.with_data(values=values, limit=None)

    def _tabulated(self, row: Measured) -> list[Array]:
        """For each component, sorted values (m, N) of one selected row, over their CDF."""
        sources = self._sources(row, row.window)
        weighted = [sources.evenly(k, self._chances) for k in range(len(self.params))]
        if self.observation.background is not None:
            same = np.zeros(_N_TABULATED, dtype=np.intp)
            drawn = self._from_background(row, row.window, same, self._chances)
            weighted.append((drawn, np.ones(_N_TABULATED)))
        tables = []
        for points, weights in weighted:
            order = points.argsort(axis=1)
            below = (weights[order].cumsum(axis=1) - weights[order] / 2) / weights.sum()
            tables.append(np.array([np.take_along_axis(points, order, axis=1), below]))
        return tables

    def _margins(self, data: Measured) -> tuple[Array, Array]:
        """The mean and the variance (m, K, n or 1) of each measured value."""
        fit = self.structure.split(self.params)
        errors = self.observation.variances(data) * fit.error_factor**2
        if data.projection is None:
            # This spares the covariances between features, of which there may be very many.
            tracks = Tracks(self.structure, self.params[None], data)
            return tracks.means[:, :, 0], tracks.variances[:, :, 0] + errors
        moments = self.observation.moments(self.structure, self.params[None], data)
        spreads = moments.spread[diagonal(packed_index(len(errors)))]
        return moments.mean[:, :, 0], spreads[:, :, 0] + errors

    def places(self, block: Block) -> tuple[Array, Callable[[int, Array], Array]]:
        """`Residuals.transforms` and `Residuals.cdf`, for rows without limits."""
        data = block.data
        n = block.n_rows
        observation = self.observation
        background = observation.background
        are_alike = observation.shared_error is not None and not data.has_tracks
        if observation.selection is None:
            means, totals = self._margins(data)

            def cdf(j: int, value: Array) -> Array:
                below = normal_cdf(value - means[j], totals[j])
                below = np.broadcast_to(below, (len(self.params), n))
                if background is None:
                    return below
                variances = observation.variances(data)[[j]]
                flat = background.of_features([j]).between(variances, -np.inf, value).ravel()
                # The outermost rows may have set the box, and are no outliers for lying on it.
                return np.vstack([below, np.broadcast_to((flat.clip(0, 1) * n + 1) / (n + 2), n)])

        elif are_alike and (data.window == data.window[..., :1]).all():
            tables = self._tabulated(block.units(slice(1)).data)

            def cdf(j: int, value: Array) -> Array:
                value = np.broadcast_to(value, n)
                return np.array([np.interp(value, *table[:, j]) for table in tables])

        else:
            labels = np.indices((len(self.params) + (background is not None), _N_RANKED, n))[0]
            drawn = self._selected(labels, data)
            ranks = (drawn < data.values[:, None]).sum(axis=2)
            transforms = (ranks + self.rng.random(ranks.shape)) / (_N_RANKED + 1)
            return transforms, lambda j, value: (drawn[j] < value).mean(axis=1)
        return np.array([cdf(j, values) for j, values in enumerate(data.values[:, 0])]), cdf
