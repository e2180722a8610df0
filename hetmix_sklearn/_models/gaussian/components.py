"""Components w_i ~ N(μ_k, V_k + S_i) with S_i known (Thamerus 1996), in any number of features."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..._engine.core.block import Block, Frame
from ..._engine.core.charts import Basis, Chart, Regularization
from ..._engine.core.layout import Layout
from ..._engine.core.matrices import (
    SMALLEST_PIVOT,
    SMALLEST_VARIANCE,
    THINNEST,
    congruence,
    diagonal,
    is_degenerate,
    outer,
    pack,
    packed_index,
    padded,
)
from ..._engine.core.protocol import (
    Residuals,
    SpreadSample,
    WithBackground,
    WithLimits,
    WithPenalty,
    WithSelection,
)
from ..._engine.core.slivers import Spreads
from ..._engine.core.table import Attribute
from ..._typing import Array, Arrays
from .curves import as_normal
from .kernels import GaussianSums, GaussianTerms
from .measured import Measured, measured_frame
from .observation import Moments, ObservationModel, Simulator
from .starts import GaussianStarts
from .structure import Parameters, Structure, gaussian_attributes

# A feature that is missing throughout a component gets this share of a typical precision.
LEAST_PRECISION = 1e-8
# This variance, in the frame's units, stands in where an error is needed and there is none.
TOKEN_ERROR = 1e-4
# Nothing holds back the spread of a component with no rows. It stops here, short of overflow.
_LARGEST_SPREAD = 1e100
# Where a few exact rows among noisy ones hold all the precision, no one basis suits both, and the
# digits run out at this thinness.
_THINNEST_IF_UNEVEN = 1e-7
# A point mass with fewer rows than this has not collapsed: no exact row touches it.
_UNTOUCHED = 1e-50
# An error scale counts as 0 below this share of its standard error.
NO_SCALE = 1e-2


def _scale_variance(sums: GaussianSums) -> Array:
    """The variance (B, 1, .) of the square of each `Parameters.scale`, were all else known."""
    return 1 / (sums.scale_information.sum(axis=1, keepdims=True) + SMALLEST_PIVOT)


def scale_step(scale: Array, sums: GaussianSums, step: Array) -> Array:
    """Take half a scoring step in s², because the spreads move to explain the same scatter."""
    slope = sums.scale_score.sum(axis=1, keepdims=True) / (2 * scale)
    change = step[:, None, None] * slope * _scale_variance(sums) / 2
    return np.sqrt(np.maximum(scale**2 + change, scale**2 / 4 + SMALLEST_PIVOT**2))


def scale_unit(scale: Array, sums: GaussianSums) -> Array:
    """About the standard error of each s, also at 0."""
    variance = _scale_variance(sums)
    return np.sqrt(variance / (4 * scale**2 + np.sqrt(variance)))


class _Metrics(NamedTuple):
    """What sets the size of a step, as blocks (B, K or 1, G or 1, ...).

    Attributes
    ----------
    precision : the mean of P
    for_means : its inverse root on the free means
    for_spreads : the basis in which each spread moves
    pooled : the number of values behind each spread
    """

    precision: Array
    for_means: Array
    for_spreads: Basis
    pooled: Array


@dataclass(frozen=True)
class GaussianComponents(WithPenalty, WithBackground, WithSelection, WithLimits):
    """A component's parameters are those of `Structure.layout`, in the frame's units.

    Attributes
    ----------
    structure : Structure
    frame : Frame
    fixed_values : array of shape (K, q)
        In the user's units; NaN where free.
    observation : ObservationModel
    regularization : Regularization or None
    """

    structure: Structure
    frame: Frame
    fixed_values: Array
    observation: ObservationModel
    regularization: Regularization | None = None

    @property
    def d(self) -> int:
        return self.structure.n_features

    @cached_property
    def is_diagonal(self) -> bool:
        """Whether V + S is diagonal, so that the sums have one entry for each feature."""
        return self.observation.is_diagonal(self.structure)

    @property
    def measured_frame(self) -> Frame:
        return measured_frame(self.frame, self.observation.n_measured, self.observation.projected)

    @cached_property
    def layout(self) -> Layout:
        return self.structure.layout(len(self.fixed_values))

    @cached_property
    def _origin_and_unit(self) -> tuple[Array, Array]:
        centre, scale, _ = self.frame
        unit = self.structure.packed(outer(scale, scale))
        unit = np.r_[scale, unit, [1] * (self.layout.width - self.d - len(unit))]
        return np.pad(centre, (0, len(unit) - self.d)), unit

    def encode(self, values: Array) -> Array:
        """Parameters (..., K, q) from the user's units to the frame's."""
        origin, unit = self._origin_and_unit
        return (values - origin) / unit

    @cached_property
    def fixed(self) -> Array:
        return self.encode(self.fixed_values)

    @cached_property
    def _free(self) -> Parameters:
        return self.structure.split(np.isnan(self.fixed))

    @property
    def free_means(self) -> Array:
        """The mask (K, d) of the means that are estimated."""
        return self._free.means

    @property
    def n_mean_slopes(self) -> int:
        """The number of coefficients that each mean has beside its intercept."""
        return 0

    @property
    def free_spreads(self) -> Array:
        """The mask (K,) of the covariances that are estimated. Each is so whole or not at all."""
        return self._free.spreads[:, 0]

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        structure = self.structure
        means, spreads, scale = self._free
        spreads = structure.to_attribute(spreads).astype(bool)
        spreads = np.tril(spreads) if structure.is_matrix else spreads
        return gaussian_attributes(structure, len(means), means, spreads, scale[:, :1].any())

    @property
    def cost(self) -> float:
        return self.observation.cost(self.structure)

    @property
    def footprint(self) -> int:
        return self.observation.footprint(self.structure)

    @property
    def rough(self) -> "GaussianComponents | None":
        if (observation := self.observation.rough) is None:
            return None
        # The few nodes of rough tails would not give a true slope by ν, so it is held.
        held = self.fixed_values.copy()
        self.structure.split(held).scale[:, self.structure.fits_error_scale :] = 1
        return replace(self, fixed_values=held, observation=observation)

    def evaluate(self, params: Array, block: Block) -> GaussianTerms:
        basis = partial(self.working_basis, params)
        return self.observation.terms(self.structure, params, block, basis)

    def selection(self, params: Array, block: Block) -> GaussianTerms:
        basis = partial(self.working_basis, params)
        return self.observation.selected(self.structure, params, block, basis)

    def moments(self, params: Array, data: Measured) -> Moments:
        return self.observation.moments(self.structure, params, data)

    def split(self, params: Array) -> Parameters:
        return self.structure.split(params)

    def less(self, sums: GaussianSums, other: GaussianSums) -> GaussianSums:
        return sums._replace(
            score=sums.score - other.score,
            score_products=sums.score_products - (other.score_products - other.precision),
            scale_score=None if sums.scale_score is None else sums.scale_score - other.scale_score,
        )

    def log_background(self, block: Block, selected: bool = False) -> Array:
        observation = self.observation
        background = observation.background
        data = block.data._replace(curves=None) if observation.is_rough else block.data
        if selected:
            return background.log_selected(data, observation.variances(data), observation.selection)
        if data.curves is None:
            return background.log_density(data, observation.variances(data))
        data, log_areas = as_normal(data)
        return background.log_density(data, data.error_variances) + log_areas

    def _spreads(self, params: Array) -> Array:
        return self.structure.split(params).spreads

    def blocks(self, matrices: Array) -> Array:
        """A matrix among the sums, as the blocks (B, K, G, s, s) that the spreads have."""
        if not (self.structure.is_matrix or self.is_diagonal):
            matrices = matrices[..., diagonal(packed_index(self.d))]
        return self.structure.blocks(matrices)

    def working_basis(self, params: Array) -> Basis:
        """The basis in which V_k plus a typical error is the identity.

        Exact values can be far more precise than typical ones. A basis that mixed their feature
        with the others would drown those in rounding, and stall a run on its way to a collapse.
        """
        error = self.observation.shared_error
        if self.observation.projected:
            error = TOKEN_ERROR * np.eye(self.d)
        elif error is None:
            error = np.diag(np.square(self.frame.error / self.frame.scale))
        total = self.structure.matrices(self._spreads(params)) + error
        if self.structure.shared_means:
            total[:] = total.mean(axis=1, keepdims=True)
        return Basis.along_axes(total + SMALLEST_VARIANCE * np.eye(self.d))

    def _by_spreads(self, twice: Array) -> Array:
        """The gradient by the packed spreads, from twice that by their blocks (B, K, G, s, s)."""
        packed = pack(twice * (1 - np.eye(twice.shape[-1]) / 2)).reshape(*twice.shape[:2], -1)
        return packed.sum(axis=-1, keepdims=True) if self.structure.spherical else packed

    def gradient(self, sums: GaussianSums) -> Array:
        by_spreads = self._by_spreads(self.blocks(sums.score_products - sums.precision))
        scale = [] if sums.scale_score is None else [sums.scale_score]
        return np.concatenate([sums.score, by_spreads, *scale], axis=-1)

    def _spread_blocks(self, params: Array) -> Array:
        return self.structure.blocks(self._spreads(params))

    def penalty(self, params: Array) -> Array | float:
        if self.regularization is None:
            return 0.0
        return -self.regularization.value(self._spread_blocks(params))

    def penalty_gradient(self, params: Array) -> Array | float:
        if self.regularization is None:
            return 0.0
        own, total = self.regularization.inverses(self._spread_blocks(params))
        gradient = np.zeros(params.shape)
        strength = self.regularization.strength[..., None]
        self._spreads(gradient)[:] = self._by_spreads(strength * (total - own))
        return gradient

    def penalty_hessian(self, params: Array) -> Array | float:
        if self.regularization is None:
            return 0.0
        structure = self.structure
        root = np.ones((1, 1))
        if structure.is_matrix:
            root = self.working_basis(params).inverse[:, :, None]
        blocks = self.regularization.information(self._spread_blocks(params), root)
        hessian = np.zeros((*params.shape, params.shape[-1]))
        own = self.layout.columns["spread"]
        hessian[..., own, own] = _block_diagonal(
            blocks.sum(axis=2, keepdims=True) if structure.spherical else blocks
        )
        return hessian

    def _metrics(self, params: Array, sums: GaussianSums) -> _Metrics:
        """Work out the metrics of a step from the sums.

        The information about a variance is Σ r P², so its basis has the root mean square of P
        on the diagonal. With the plain mean, steps overshoot when the errors differ widely.
        """
        structure = self.structure
        counts = np.broadcast_to(sums.counts[..., None], sums.score.shape)
        counts = structure.vectors(counts)[..., :1]
        typical = 1 + structure.variances(self._spreads(params))
        floor = structure.vectors(LEAST_PRECISION / typical) * counts
        precision = self.blocks(sums.precision).copy()
        np.einsum("...aa->...a", precision)[...] = np.maximum(diagonal(precision), floor)

        pooled = structure.pool(counts)
        lengths = np.sqrt(structure.pool(structure.vectors(sums.squared_precision)) / pooled)
        lengths = np.maximum(lengths, structure.pool(diagonal(precision)) / pooled)
        for_spreads = Basis.of(structure.pool(precision), lengths)
        if structure.shared_means:
            precision[:] = precision.sum(1, keepdims=True)
            counts = counts.sum(1, keepdims=True)
        precision /= counts[..., None]
        free = structure.vectors(self.free_means)
        coupled = outer(free, free) | np.eye(free.shape[-1], dtype=bool)
        for_means = Basis.of(precision * coupled).forward * free[..., None]
        return _Metrics(precision, for_means, for_spreads, pooled)

    def _distinct_spreads(self, params: Array) -> Array:
        return self.structure.blocks(self.structure.distinct(self._spreads(params)))

    def m_step(self, params: Array, sums: GaussianSums, step: Array) -> Array:
        structure = self.structure
        precision, for_means, for_spreads, pooled = self._metrics(params, sums)
        step = step[:, None, None, None, None]
        counts = sums.counts[..., None, None, None]
        score = structure.vectors(sums.score)[..., None] / counts
        pull = score
        if structure.shared_means:
            pull = (counts * score).sum(axis=1, keepdims=True) / counts.sum(axis=1, keepdims=True)
            precision = self.blocks(sums.precision) / counts
        shift = for_means @ (for_means.mT @ pull)
        # The scatter is wanted about the new mean, and the sums were taken about the old one.
        absorbed = precision @ shift
        recentring = absorbed @ score.mT + score @ absorbed.mT - absorbed @ absorbed.mT
        excess = self.blocks(sums.score_products - sums.precision)
        change = step * excess - step**2 * counts * recentring
        barrier = None
        if self.regularization is not None:
            # The step follows the tangent of -log|V + S̄|, and takes log|V| exactly.
            total = self.regularization.inverses(self._spread_blocks(params))[1]
            strength = step * self.regularization.strength[..., None]
            strength = strength * np.ones_like(total[..., :1, :1])
            change = change - strength * total
            barrier = structure.pool(strength[..., 0]) / pooled
        before = self._distinct_spreads(params)
        spreads = for_spreads.step(before, structure.pool(change) / pooled[..., None], barrier)
        runaway = spreads.max(axis=(-2, -1), keepdims=True) > _LARGEST_SPREAD
        spreads = np.where(runaway, before, spreads)
        means, _, scale = structure.split(params)
        means = means + (step * shift).reshape(means.shape)
        if structure.n_scales:
            scale = scale_step(scale, sums, step.ravel())
        return structure.join(self.fixed, means, pack(spreads), scale)

    def project(self, params: Array, sums: GaussianSums) -> Array:
        basis = self._metrics(np.abs(params), sums).for_spreads
        spreads = basis.step(self._distinct_spreads(params))
        means, _, scale = self.structure.split(params)
        return self.structure.join(self.fixed, means, pack(spreads), abs(scale) + SMALLEST_PIVOT)

    def chart(self, params: Array, sums: GaussianSums, gradient: Array) -> Chart:
        structure = self.structure
        layout = self.layout
        mean = layout.columns["mean"]
        spread = layout.columns["spread"]
        _, for_means, for_spreads, pooled = self._metrics(params, sums)
        counts = padded(sums.counts)[..., None, None]
        spreads = self._distinct_spreads(params)
        packed_shape = (*spreads.shape[:3], -1)
        inner = for_spreads.chart(
            spreads,
            structure.distinct(self._spreads(gradient)).reshape(packed_shape),
            pooled + (counts - sums.counts[..., None, None])[:, :1],
        )
        free = self.free_spreads[:, None, None]
        jacobian, curvature = np.zeros((2, *params.shape, params.shape[-1]))
        of_means = counts.sum(axis=1, keepdims=True) if structure.shared_means else counts
        jacobian[..., mean, mean] = mean_jacobian = _block_diagonal(for_means) / np.sqrt(of_means)
        jacobian[..., spread, spread] = _block_diagonal(inner.jacobian) * free
        curvature[..., spread, spread] = _block_diagonal(inner.curvature) * free
        means, _, scale = structure.split(params)
        unit = self._free.scale
        if unit.size:
            unit = unit * scale_unit(scale, sums)
            own = spread.stop + np.arange(structure.n_scales)
            jacobian[..., own, own] = unit

        def move(coordinates: Array) -> Array:
            of_means, of_spreads, of_scale = structure.split(coordinates[:, layout.index])
            return structure.join(
                self.fixed,
                means + (mean_jacobian @ of_means[..., None])[..., 0],
                inner.move(structure.distinct(of_spreads).reshape(packed_shape)),
                np.maximum(abs(scale + unit * of_scale), SMALLEST_PIVOT),
            )

        boundary = np.zeros(params.shape, dtype=bool)
        on_edge = structure.split(boundary)
        on_edge.spreads[:] = inner.boundary.reshape(*spreads.shape[:2], -1) & free[:, 0]
        on_edge.scale[:] = scale < NO_SCALE * unit
        to_working = None
        if structure.is_matrix:
            whiten = self.working_basis(params).forward.mT
            blocks = np.zeros(jacobian.shape) + np.eye(layout.width)
            blocks[..., mean, mean] = whiten
            blocks[..., spread, spread] = congruence(whiten)
            to_working = layout.place(blocks)
        return Chart(layout.place(jacobian), layout.place(curvature), move, boundary, to_working)

    def collapsed(self, sums: GaussianSums) -> Array:
        precision = sums.precision / sums.counts[..., None]
        if self.is_diagonal:
            degenerate = np.max(is_degenerate(precision[..., None, None]), axis=-1)
        else:
            matrices = precision[..., packed_index(self.d)]
            if_even = diagonal(matrices) ** 2 * sums.counts[..., None]
            uneven = np.max(sums.squared_precision > 4 * if_even, -1) & self.observation.some_exact
            degenerate = is_degenerate(matrices, np.where(uneven, _THINNEST_IF_UNEVEN, THINNEST))
        return degenerate & (sums.counts > _UNTOUCHED)

    def spreads(self, params: Array, sums: GaussianSums) -> Spreads:
        structure = self.structure
        precision = self.blocks(sums.precision)
        n_means = len(self.fixed) if structure.tied else 1
        return Spreads(
            true=np.broadcast_to(self._spread_blocks(params), precision.shape),
            precision=precision,
            squared_precision=structure.vectors(sums.squared_precision),
            locations=structure.vectors(structure.split(params).means)[..., None],
            estimated=self.free_spreads,
            n_fitted=precision.shape[-1] - 1 + n_means * (1 + self.n_mean_slopes),
            shared=structure.tied,
        )

    @property
    def starts(self) -> GaussianStarts:
        return GaussianStarts(self.structure, self.fixed, self.observation.background is not None)

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        return Simulator(self.structure, self.observation, params, rng).observe(labels, block)

    def limits(self, block: Block) -> Array | None:
        data = block.data
        if data.dof is None and data.curves is None:
            return None if data.limit is None else data.limit[:, 0]
        drawn = data.curved | (data.tailed & (data.finite_variances > 0))
        return (drawn if data.limit is None else drawn | (data.limit != 0))[:, 0]

    def uncensor(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        return Simulator(self.structure, self.observation, params, rng).uncensor(labels, block)

    def estimates(self, params: Array) -> Arrays:
        origin, unit = self._origin_and_unit
        values = np.where(np.isnan(self.fixed_values), origin + unit * params, self.fixed_values)
        means, spread, scale = self.structure.split(values)
        found = {
            "means": means,
            "covariances": self.structure.to_attribute(spread),
            "variances": self.structure.variances(spread),
        }
        if self.structure.fits_error_scale:
            found["error_scale"] = scale[..., 0, 0]
        if self.structure.fits_tails:
            found["tail_weight"] = scale[..., 0, -1] / 2
        return found

    def from_estimates(self, estimates: Arrays) -> Array:
        means = np.asarray(estimates["means"])
        spreads = self.structure.from_attribute(np.asarray(estimates["covariances"]), len(means))
        scale = self.structure.scales(estimates)
        values = self.structure.join(self.fixed_values, means[None], spreads[None], scale)
        return self.encode(values[0])

    def principal_axes(self, params: Array, sums: GaussianSums) -> tuple[Array, Array]:
        """λ and F with V = F diag(λ) F', and F F' a typical V + S, for each distinct spread."""
        return self._metrics(params, sums).for_spreads.decompose(self._distinct_spreads(params))

    def shared_mean_root(self, params: Array, sums: GaussianSums) -> Array:
        """F (G, s, s) with F F' the covariance of a shared mean, were the labels known."""
        return self._metrics(params, sums).for_means[0, 0] / np.sqrt(sums.counts.sum())

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        structure = self.structure
        observation = self.observation
        values = block.data.values[:, 0]
        errors = observation.variances(block.data)[:, 0] * structure.error_factor(params) ** 2
        transforms, cdf = Simulator(structure, observation, params, rng).places(block)

        def with_background(array: Array, value: float) -> Array:
            if observation.background is None:
                return array
            return np.insert(array, array.shape[1], value, axis=1)

        n_locations = with_background(self.free_means.T + self.n_mean_slopes, 0)
        found = Residuals(
            values, np.broadcast_to(errors, values.shape), transforms, cdf, n_locations
        )
        if observation.selection is not None or observation.projected or structure.fits_error_scale:
            return found
        score, precision = self.evaluate(params[None], block).per_row()
        if not self.is_diagonal:
            precision = precision[diagonal(packed_index(self.d))]
        score, precision = np.broadcast_arrays(score[:, :, 0], precision[:, :, 0])
        return found._replace(
            score=with_background(score, 0), precision=with_background(precision, _UNTOUCHED)
        )

    def with_typical_errors(self, params: Array, sums: GaussianSums) -> Array:
        """Put a typical V + S for each V, with the product of two deviations off the diagonal."""
        stds = np.linalg.norm(self._metrics(params, sums).for_spreads.forward, axis=-1)
        means, _, scale = self.structure.split(params)
        return self.structure.join(self.fixed, means, pack(outer(stds, stds)), np.maximum(scale, 1))

    def spread_sample(self, sums: GaussianSums) -> SpreadSample:
        structure = self.structure
        lengths = diagonal(self.blocks(sums.precision))
        squares = structure.vectors(sums.squared_precision) + np.finfo(float).tiny
        rows = (structure.pool(lengths) ** 2 / structure.pool(squares)).mean(axis=(2, 3))
        locations = structure.pool(structure.vectors(self.free_means[None] + self.n_mean_slopes))
        locations = locations / (len(self.fixed) if structure.shared_means else 1)
        rows = np.where(self.free_spreads, rows, np.inf)
        return SpreadSample(rows, np.broadcast_to(locations.mean(axis=(2, 3)), rows.shape))


def _block_diagonal(blocks: Array) -> Array:
    """Join blocks (..., G, m, m) to matrices (..., G m, G m), where G or m is 1."""
    if blocks.shape[-3] == 1:
        return blocks[..., 0, :, :]
    return blocks[..., 0] * np.eye(blocks.shape[-3])
