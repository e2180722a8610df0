"""Components w_i ~ N(μ_k, V_k + S_i) with S_i known (Thamerus 1996), in any number of features."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.layout import Layout
from .._core.protocol import Terms
from .._core.slivers import Spreads
from .._linalg.basis import Basis
from .._linalg.chart import Chart
from .._linalg.packed import congruence, diagonal, outer, pack, packed_index
from .._linalg.spreads import SMALLEST_VARIANCE, THINNEST, is_degenerate, padded, square_root
from .._typing import Array, Arrays
from .kernels import WIDE, DiagonalTerms, PerRowTerms, SharedTerms, WideTerms, whitening
from .starts import GaussianStarts, points_of
from .structure import Structure, keep_fixed


@dataclass(frozen=True)
class GaussianComponents:
    """A component's parameters are its mean, then its packed covariance, in the frame's units.

    Attributes
    ----------
    structure : Structure
    frame : Frame
    fixed_values : array of shape (K, q)
        In the user's units; NaN where free.
    shared_error : array of shape (d, d), or None if the blocks carry the errors
        In the frame's units.
    some_exact : bool
        Whether any error variance is 0.
    correlated_errors : bool
        Whether the errors were given as matrices.
    """

    structure: Structure
    frame: Frame
    fixed_values: Array
    shared_error: Array | None
    some_exact: bool = False
    correlated_errors: bool = True

    @property
    def d(self) -> int:
        return self.structure.n_features

    @cached_property
    def layout(self) -> Layout:
        n_shared = self.structure.width if self.structure.name == "tied" else 0
        return Layout(len(self.fixed_values), self.d + self.structure.width, n_shared)

    @cached_property
    def _origin_and_unit(self) -> tuple[Array, Array]:
        centre, scale, _ = self.frame
        unit = self.structure.packed(outer(scale, scale))
        return np.r_[centre, np.zeros(len(unit))], np.r_[scale, unit]

    def encode(self, values: Array) -> Array:
        """Parameters (..., K, q) from the user's units to the frame's."""
        origin, unit = self._origin_and_unit
        return (values - origin) / unit

    @cached_property
    def fixed(self) -> Array:
        return self.encode(self.fixed_values)

    @property
    def _is_diagonal(self) -> bool:
        return not (self.structure.is_matrix or self.correlated_errors)

    @property
    def cost(self) -> float:
        d = self.d
        if self._is_diagonal:
            return 4 + 4 * d
        if self.shared_error is not None or d == 1:
            return 6 + 2 * d + 0.06 * d**2
        return 8 + 2 * d**2 + 0.3 * d**3

    @property
    def footprint(self) -> int:
        if self._is_diagonal or self.shared_error is not None:
            return self.d
        return self.d * (self.d + 3) // 2

    def evaluate(self, params: Array, block: Block) -> Terms:
        d, structure, shared = self.d, self.structure, self.shared_error
        means, spread = params[..., :d], params[..., d:]
        if shared is None:
            errors = block.fields["errors"]
            independent = len(errors) == d
        else:
            errors = diagonal(shared)[:, None, None]
            independent = np.count_nonzero(shared) == np.count_nonzero(errors)
        if independent and not structure.is_matrix:
            return DiagonalTerms(means, structure.variances(spread), errors, block)
        terms: PerRowTerms | SharedTerms
        if shared is None:
            terms = PerRowTerms(means, structure.matrices(spread), errors, block)
        else:
            kernel = WideTerms if d > WIDE else SharedTerms
            terms = kernel(means, whitening(structure.matrices(spread) + shared), block)
        terms.working_basis = partial(self._working_basis, params)
        return terms

    def _working_basis(self, params: Array) -> Basis:
        """The basis in which V_k plus a typical error is the identity.

        Exact values can be far more precise than typical ones. A basis that mixed their feature
        with the others would drown those in rounding, and stall a run on its way to a collapse.
        """
        error = self.shared_error
        if error is None:
            error = np.diag(np.square(self.frame.error / self.frame.scale))
        total = self.structure.matrices(params[..., self.d :]) + error
        return Basis.along_axes(total + SMALLEST_VARIANCE * np.eye(self.d))

    def gradient(self, sums: Arrays) -> Array:
        excess = self.structure.blocks(sums["zz"] - sums["p"])
        excess = pack(excess * (1 - np.eye(excess.shape[-1]) / 2)).reshape(*excess.shape[:2], -1)
        if self.structure.name == "spherical":
            excess = excess.sum(axis=-1, keepdims=True)
        return np.concatenate([sums["z"], excess], axis=-1)

    def _metrics(self, params: Array, sums: Arrays) -> tuple[Array, Array, Basis, Array]:
        """The mean precision, its inverse root on the free means, a spread's basis and count.

        The information about a variance is Σ r P², so its basis has the root mean square of P
        on the diagonal. With the plain mean, steps overshoot when the errors differ widely.
        """
        structure = self.structure
        counts = np.broadcast_to(sums["counts"][..., None], params[..., : self.d].shape)
        counts = structure.vectors(counts)[..., :1]
        # A feature that is missing throughout a component has no precision of its own.
        floor = structure.vectors(1e-8 / (1 + structure.variances(params[..., self.d :]))) * counts
        precision = structure.blocks(sums["p"]).copy()
        np.einsum("...aa->...a", precision)[...] = np.maximum(diagonal(precision), floor)

        pooled = structure.pool(counts)
        lengths = np.sqrt(structure.pool(structure.vectors(sums["pp"])) / pooled)
        lengths = np.maximum(lengths, structure.pool(diagonal(precision)) / pooled)
        for_spreads = Basis.of(structure.pool(precision), lengths)
        precision /= counts[..., None]
        free = structure.vectors(np.isnan(self.fixed[:, : self.d]))
        coupled = outer(free, free) | np.eye(free.shape[-1], dtype=bool)
        for_means = Basis.of(precision * coupled).forward * free[..., None]
        return precision, for_means, for_spreads, pooled

    def _distinct_spreads(self, params: Array) -> Array:
        return self.structure.blocks(self.structure.distinct(params[..., self.d :]))

    def m_step(self, params: Array, sums: Arrays, step: Array) -> Array:
        structure = self.structure
        precision, for_means, for_spreads, pooled = self._metrics(params, sums)
        step, counts = step[:, None, None, None, None], sums["counts"][..., None, None, None]
        score = structure.vectors(sums["z"])[..., None] / counts
        shift = for_means @ (for_means.mT @ score)
        # The scatter is wanted about the new mean, and the sums were taken about the old one.
        absorbed = precision @ shift
        recentring = absorbed @ score.mT + score @ absorbed.mT - absorbed @ absorbed.mT
        change = step * structure.blocks(sums["zz"] - sums["p"]) - step**2 * counts * recentring
        spreads = for_spreads.step(
            self._distinct_spreads(params), structure.pool(change) / pooled[..., None]
        )
        # Nothing holds back the spread of a component with no rows, until float64 overflows.
        runaway = spreads.max(axis=(-2, -1), keepdims=True) > 1e100
        spreads = np.where(runaway, self._distinct_spreads(params), spreads)
        means = params[..., : self.d] + (step * shift).reshape(*params.shape[:2], -1)
        return keep_fixed(self.fixed, means, pack(spreads))

    def project(self, params: Array, sums: Arrays) -> Array:
        spreads = self._metrics(np.abs(params), sums)[2].step(self._distinct_spreads(params))
        return keep_fixed(self.fixed, params[..., : self.d], pack(spreads))

    def chart(self, params: Array, sums: Arrays, gradient: Array) -> Chart:
        d, structure, layout = self.d, self.structure, self.layout
        _, for_means, for_spreads, pooled = self._metrics(params, sums)
        counts = padded(sums["counts"])[..., None, None]
        spreads = self._distinct_spreads(params)
        packed_shape = (*spreads.shape[:3], -1)
        inner = for_spreads.chart(
            spreads,
            structure.distinct(gradient[..., d:]).reshape(packed_shape),
            pooled + (counts - sums["counts"][..., None, None])[:, :1],
        )
        free = np.isnan(self.fixed[:, -1])[:, None, None]
        jacobian, curvature = np.zeros((2, *params.shape, params.shape[-1]))
        jacobian[..., :d, :d] = mean_jacobian = _block_diagonal(for_means) / np.sqrt(counts)
        jacobian[..., d:, d:] = _block_diagonal(inner.jacobian) * free
        curvature[..., d:, d:] = _block_diagonal(inner.curvature) * free

        def move(coordinates: Array) -> Array:
            coordinates = coordinates[:, layout.index]
            means = params[..., :d] + (mean_jacobian @ coordinates[..., :d, None])[..., 0]
            moved = inner.move(structure.distinct(coordinates[..., d:]).reshape(packed_shape))
            return keep_fixed(self.fixed, means, moved)

        boundary = np.zeros(params.shape, dtype=bool)
        boundary[..., d:] = inner.boundary.reshape(*spreads.shape[:2], -1) & free[:, 0]
        to_working = None
        if structure.is_matrix:
            whiten, blocks = self._working_basis(params).forward.mT, np.zeros(jacobian.shape)
            blocks[..., :d, :d], blocks[..., d:, d:] = whiten, congruence(whiten)
            to_working = layout.place(blocks)
        return Chart(layout.place(jacobian), layout.place(curvature), move, boundary, to_working)

    def collapsed(self, sums: Arrays) -> Array:
        precision = sums["p"] / sums["counts"][..., None]
        if precision.shape[-1] > self.d:
            # Where a few exact rows among noisy ones hold all the precision, no one basis suits
            # both, and the digits run out sooner.
            matrices = precision[..., packed_index(self.d)]
            uneven = np.max(
                sums["pp"] > 4 * diagonal(matrices) ** 2 * sums["counts"][..., None], -1
            )
            degenerate = is_degenerate(matrices, np.where(uneven & self.some_exact, 1e-7, THINNEST))
        else:
            degenerate = np.max(is_degenerate(precision[..., None, None]), axis=-1)
        # A point mass that no exact row touches is merely empty.
        return degenerate & (sums["counts"] > 1e-50)

    def spreads(self, params: Array, sums: Arrays) -> Spreads:
        structure, d = self.structure, self.d
        precision, tied = structure.blocks(sums["p"]), structure.name == "tied"
        return Spreads(
            true=np.broadcast_to(structure.blocks(params[..., d:]), precision.shape),
            precision=precision,
            squared_precision=structure.vectors(sums["pp"]),
            locations=structure.vectors(params[..., :d])[..., None],
            estimated=np.isnan(self.fixed[:, -1]),
            n_fitted=precision.shape[-1] + tied * (len(self.fixed) - 1),
            shared=tied,
        )

    @property
    def starts(self) -> GaussianStarts:
        return GaussianStarts(self.structure, self.fixed)

    def without_errors(self, block: Block) -> "tuple[GaussianComponents, Block] | None":
        if self.shared_error is not None or not np.isnan(self.fixed).all():
            return None
        values, trust = points_of(block)
        fields = {"values": values * trust, "constant": block.fields["constant"]}
        exact = replace(self, shared_error=np.zeros((self.d, self.d)))
        return exact, Block(fields, block.weight * trust.mean(axis=0) ** 2)

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        d = self.d
        true, noise = rng.standard_normal((2, d, *labels.shape))
        roots = square_root(self.structure.matrices(params[:, d:]))
        values = np.empty(true.shape)
        for k, root in enumerate(roots):
            values[:, labels == k] = params[k, :d, None] + root @ true[:, labels == k]
        if self.shared_error is not None:
            values += np.tensordot(square_root(self.shared_error), noise, axes=1)
        else:
            errors = np.nan_to_num(block.fields["errors"], posinf=0)
            if len(errors) > d:
                error_roots = square_root(errors[:, 0].T[:, packed_index(d)])
                values += np.einsum("nab,brn->arn", error_roots, noise)
            else:
                values += np.sqrt(errors) * noise
        return block.with_fields(values=np.where(block.fields.get("missing", False), 0, values))

    def estimates(self, params: Array) -> Arrays:
        origin, unit = self._origin_and_unit
        values = np.where(np.isnan(self.fixed_values), origin + unit * params, self.fixed_values)
        spread = values[..., self.d :]
        return {
            "means": values[..., : self.d],
            "covariances": self.structure.to_attribute(spread),
            "variances": self.structure.variances(spread),
        }

    def spread_sample(self, sums: Arrays) -> tuple[Array, Array]:
        structure = self.structure
        lengths = diagonal(structure.blocks(sums["p"]))
        squares = structure.vectors(sums["pp"]) + np.finfo(float).tiny
        rows = (structure.pool(lengths) ** 2 / structure.pool(squares)).mean(axis=(2, 3))
        locations = structure.pool(structure.vectors(np.isnan(self.fixed[None, :, : self.d])))
        rows = np.where(np.isnan(self.fixed[:, -1]), rows, np.inf)
        return rows, np.broadcast_to(locations.mean(axis=(2, 3)), rows.shape)


def _block_diagonal(blocks: Array) -> Array:
    """(..., G, m, m) as (..., G m, G m), where G or m is 1."""
    if blocks.shape[-3] == 1:
        return blocks[..., 0, :, :]
    return blocks[..., 0] * np.eye(blocks.shape[-3])
