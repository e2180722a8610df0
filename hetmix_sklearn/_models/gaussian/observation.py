"""How rows show the true values: the kernel for their likelihood, and new draws of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.block import Block, map_arrays, take_runs
from ..._engine.core.charts import Basis
from ..._engine.core.matrices import (
    SMALLEST_VARIANCE,
    diagonal,
    lower,
    pack,
    packed_index,
    square_root,
)
from ..._typing import Array
from .completeness import CompletenessGrid
from .curves import CurveTerms, posterior_pieces, redrawn
from .kernels import (
    WIDE,
    DiagonalTerms,
    GaussianTerms,
    PerRowTerms,
    SharedTerms,
    WideTerms,
    whitening,
)
from .laws import KINDS, LogarithmBetween
from .lifted import (
    ErrorScale,
    LiftedTerms,
    Part,
    Shown,
    Subset,
    behind,
    sandwiched,
    show_rows,
    times,
)
from .measured import Measured
from .quadrature import draw_pieces
from .structure import Structure
from .tails import EXACT, ROUGH, Scales, TailTerms
from .tracks import Tracks, TrackTerms
from .truncated import Sources, censored, over_box
from .univariate import normal_cdf

# Rough nanoseconds for a row and component, by the number of features that have bounds.
_COSTS_OF_BOUNDS = {1: 50, 2: 1500, 3: 50_000}
MOST_BOUNDED = max(_COSTS_OF_BOUNDS)
# Rough nanoseconds for a row and component, by the number of features that a completeness reads.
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
        Whether rows are other than normal: there are limits, laws, projections or a fitted s.
    projected : bool
    selection : int array, CompletenessGrid or None
        The features that have bounds, or else the completeness with any bounds folded into it.
    background : Background or None
    curved, tailed : bool
        Whether rows have `Measured.curves`, and `Measured.dof`.
    has_rough, is_rough : bool
        Whether a search should take short cuts, and whether this model does. It then takes curves
        for normal, approximates more than two limits, and has few nodes for tails.
    """

    n_measured: int
    shared_error: Array | None
    correlated: bool
    some_exact: bool
    lifted: bool = False
    projected: bool = False
    selection: Any = None
    background: Any = None
    curved: bool = False
    tailed: bool = False
    has_rough: bool = False
    is_rough: bool = False

    @property
    def is_plain(self) -> bool:
        return not self.lifted and self.selection is None and self.background is None

    @property
    def rough(self) -> "ObservationModel | None":
        return replace(self, has_rough=False, is_rough=True) if self.has_rough else None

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
        """The `Moments` of the measured values, or of some ``features``, for params (B, K, q)."""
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
        unscaled = ErrorScale(scale[:, 0, :1], errors[packed_index(len(mean)), None])
        return Moments(mean, spread, errors * unscaled.factor**2, lift, unscaled)

    def margins(self, structure: Structure, params: Array, data: Measured) -> tuple[Array, Array]:
        """The mean and the variance (m, K, B, n or 1) of each value, without its error."""
        if data.projection is None:
            # This spares the covariances between features, of which there may be very many.
            tracks = Tracks(structure, params, data)
            return tracks.means, tracks.variances
        moments = self.moments(structure, params, data)
        return moments.mean, moments.spread[diagonal(packed_index(self.n_measured))]

    def scales(
        self, structure: Structure, params: Array, data: Measured, n_nodes: int = 0
    ) -> Scales:
        """The nodes for Student's errors: those that an exact fit needs, or else so many."""
        dof = structure.dof(params)[:, :1] if structure.fits_tails else data.dof
        # Rough nodes must not move with the parameters, or the likelihood would jump.
        means = self.margins(structure, params[:1] * 0 if self.is_rough else params, data)[0]
        errors = np.where(data.error_variances > 0, data.error_variances, np.inf)
        squares = (np.square(data.values[:, None] - means) / errors[:, None]).sum(axis=0)
        squares = np.fmax.reduce(squares, axis=(0, 1), initial=0)
        if structure.fits_error_scale and not self.is_rough:
            squares = squares / np.square(structure.split(params).scale[:, 0, :1])
        depth = ROUGH if self.is_rough else EXACT / 2 if n_nodes else EXACT
        return Scales.of(dof, squares, self.n_measured, depth, n_nodes)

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
        basis = working_basis if structure.is_matrix else None
        terms = LiftedTerms(shown, moments.lift, moments.scale, basis, self.is_diagonal(structure))
        if data.has_tracks:
            return TrackTerms(Tracks(structure, params, data), terms, working_basis)
        return terms

    def terms(
        self, structure: Structure, params: Array, block: Block, working_basis: Any
    ) -> GaussianTerms:
        """The terms of the rows, by the cheapest kernel that can follow all that they have."""
        data = block.data._replace(curves=None) if self.is_rough and self.curved else block.data
        if data.dof is not None:
            scales = self.scales(structure, params, data)
            repeats = replace(block, data=scales.repeated(data))
            inner = self.terms(structure, params, repeats, working_basis)
            column = structure.n_features + structure.width + structure.fits_error_scale
            root = params[:, :1, column] if structure.fits_tails else None
            return TailTerms(inner, scales, root, column)
        tracks = Tracks(structure, params, data)
        is_diagonal = self.is_diagonal(structure)
        has_hidden = data.limit is not None or data.curves is not None
        is_general = structure.fits_error_scale or data.projection is not None
        is_general |= data.response is not None  # A line adds to `LiftedTerms`.
        basis = working_basis if structure.is_matrix else None
        terms: Any
        if is_diagonal and not (is_general or (has_hidden and data.has_tracks)):
            kernel = CurveTerms if has_hidden else DiagonalTerms
            terms = kernel(tracks.means, tracks.variances, self.variances(data), data)
        elif has_hidden or is_general or data.has_tracks:
            moments = self.moments(structure, params, data)
            shown = show_rows(*moments[:3], data, is_diagonal, self.is_rough)
            terms = LiftedTerms(shown, moments.lift, moments.scale, basis, is_diagonal)
        else:
            means, spreads, _ = structure.split(params)
            matrices = structure.matrices(spreads)
            if self.shared_error is None:
                return PerRowTerms(means, matrices, data, basis)
            kernel_of_shared = WideTerms if self.n_measured > WIDE else SharedTerms
            return kernel_of_shared(means, whitening(matrices + self.shared_error), data, basis)
        return TrackTerms(tracks, terms, working_basis) if data.has_tracks else terms

    @property
    def n_nodes(self) -> int:
        """About how many times a row is evaluated, for the integrals of its laws."""
        depth = ROUGH if self.is_rough else EXACT
        return 2 * depth if self.tailed or (self.curved and not self.is_rough) else 1

    @property
    def bulk(self) -> int:
        """The factor on a row's footprint that keeps blocks in the cache when rows are repeated."""
        return self.n_nodes**2 // 2 if self.tailed else 1

    def _is_general(self, structure: Structure) -> bool:
        """Whether the rows may need `LiftedTerms`."""
        return self.lifted and (structure.fits_error_scale or not self.is_diagonal(structure))

    def cost(self, structure: Structure) -> float:
        """Rough nanoseconds for one row and component in NumPy, by the kernel that serves them."""
        return self.n_nodes * self._cost_of_a_node(structure)

    def _cost_of_a_node(self, structure: Structure) -> float:
        m = max(self.n_measured, structure.n_features)
        if self._is_general(structure):
            return 30 + 6 * m**2 + m**3
        if self.lifted:
            return 30 + 7 * m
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
        numbers = m * (m + 3) // 2 if per_row_matrices or self._is_general(structure) else m
        return numbers * self.bulk


# A row's place in a distribution that has no formula is its rank among so many draws.
N_RANKED = 16
# If all rows are alike, a row's place in the background is its rank among so many.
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
        noise = self.rng.standard_normal(true.shape) * self.structure.error_factor(self.params)
        if data.dof is not None:
            dof = self.structure.dof(self.params)[0] if self.structure.fits_tails else data.dof
            half = np.minimum(dof / 2, 1 / SMALLEST_VARIANCE)
            noise /= np.sqrt(self.rng.gamma(half, 1 / half, labels.shape)) ** data.tailed
        if shared is not None:
            values = true + np.tensordot(square_root(shared), noise, axes=1)
        elif data.is_correlated:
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
        if data.curves is None:
            values = draw(labels, data)
        else:
            if (data.curves.kind == KINDS[LogarithmBetween]).any():
                raise ValueError(
                    "Rows cannot be simulated where log= meets limits that have errors. Use "
                    "bootstrap='nonparametric', and choose the components by BIC."
                )
            values = draw(labels, data.with_variances(data.error_variances * ~data.curved))
            curves: Any = redrawn(data.curves, values, self.rng)
            values = np.where(data.curved, curves.centre, values)
            block = block.with_data(curves=curves)
        values = np.where(present, values, 0)
        if data.limit is None:
            return block.with_data(values=values)

        binned = present & (data.floor is not None and data.floor > -np.inf)
        limit = (data.limit * ~binned)[:, 0]
        features = zip(values, data.values[:, 0], limit, (present & ~binned)[:, 0], strict=True)
        found = zip(*(censored(*feature, self.rng) for feature in features), strict=True)
        shown, sides = map(np.array, found)
        if data.floor is not None:
            # A value between two limits is rounded to a grid that has those among its lines.
            width = np.where(binned, data.values - data.floor, 1)
            high = data.values + width * np.ceil((values - data.values) / width)
            shown = np.where(binned, high, shown)
            sides = sides + binned
            block = block.with_data(floor=np.where(binned, high - width, -np.inf))
        if data.curves is not None:
            block = block.with_data(curves=curves._replace(kind=curves.kind * (sides == 0)))
        return block.with_data(values=shown, limit=sides)

    def _with_drawn_scales(self, labels: Array, block: Block) -> Block:
        """The block with normal errors S/λ, for a λ drawn from each row's posterior."""
        terms: Any = self.observation.terms(self.structure, self.params[None], block, None)
        scales = terms.scales
        nodes = np.arange(scales.counts.sum())
        passed = terms.shares[scales.repeat(labels), 0, nodes].cumsum()
        chosen = passed.searchsorted(np.arange(len(labels)) + self.rng.random(len(labels)))
        factors = np.exp(-scales.logs.take(chosen, -1, mode="clip"))
        return replace(block, data=block.data.given_factors(factors))

    def _with_drawn_values(self, labels: Array, block: Block) -> Block:
        """The block with a true value drawn behind each curve in turn, and then blurred.

        That blur is the same for all rows, and gives a component without spread a density.
        """
        data = block.data
        curved = data.curved
        arguments = self.structure, self.params[None]
        is_diagonal = self.observation.is_diagonal(self.structure)
        stand_ins = data.error_variances
        flat = labels == len(self.params)
        labels = np.where(flat, 0, labels)  # The values of the background are replaced at the end.
        for j in np.flatnonzero(curved.any(axis=(1, 2))):
            picks = curved & (np.arange(len(curved)) == j)[:, None, None]
            if is_diagonal:
                mean, variance = (a[j] for a in self.observation.margins(*arguments, data))
            else:
                moments = self.observation.moments(*arguments, data)
                _, _, (mean,), ((variance,),), _ = behind(picks, moments[:3], data, False)
            rows = np.flatnonzero(curved[j, 0])
            shape = len(self.params), 1, block.n_rows
            mean, variance = (
                np.broadcast_to(a, shape)[labels[rows], 0, rows] for a in (mean, variance)
            )
            found = posterior_pieces(map_arrays(itemgetter(picks), data.curves), mean, variance)
            data = map_arrays(np.copy, data).with_variances(
                np.where(picks, 0, data.error_variances)
            )
            data.values[picks] = mean + np.sqrt(variance) * draw_pieces(found, self.rng)
            data.curves.kind[picks] = 0
            if data.limit is not None:
                data.limit[picks] = 0
        if flat.any():
            true = self.observation.background.true_values(block.data, stand_ins)
            np.copyto(data.values[:, 0], true.rvs(None, self.rng), where=curved[:, 0] & flat)
        blur = np.where(curved, stand_ins, np.inf).min(axis=-1, keepdims=True)
        values = self.rng.normal(data.values, np.sqrt(np.where(curved, blur, 0)))
        data = data.with_variances(np.where(curved, blur, data.error_variances))
        return replace(block, data=data._replace(values=values, curves=None))

    def uncensor(self, labels: Array, block: Block) -> Block:
        """The block as normal rows, by drawing what it hides given the labels (n,) and values."""
        if block.data.dof is not None:
            block = self._with_drawn_scales(labels, block)
        if block.data.curves is not None:
            block = self._with_drawn_values(labels, block)
        if not np.any(block.data.limit):
            return block.with_data(limit=None)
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

    def places(self, block: Block) -> tuple[Array, Callable[[int, Array], Array]]:
        """`Residuals.transforms` and `Residuals.cdf`, for rows without limits."""
        data = block.data
        n = block.n_rows
        observation = self.observation
        background = observation.background
        are_alike = observation.shared_error is not None and not data.has_tracks
        if observation.selection is None:
            margins = observation.margins(self.structure, self.params[None], data)
            means, totals = (each[:, :, 0] for each in margins)
            factor = self.structure.error_factor(self.params)
            totals = totals + observation.variances(data) * factor**2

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
            labels = np.indices((len(self.params) + (background is not None), N_RANKED, n))[0]
            drawn = self._selected(labels, data)
            ranks = (drawn < data.values[:, None]).sum(axis=2)
            transforms = (ranks + self.rng.random(ranks.shape)) / (N_RANKED + 1)
            return transforms, lambda j, value: (drawn[j] < value).mean(axis=1)
        return np.array([cdf(j, values) for j, values in enumerate(data.values[:, 0])]), cdf
