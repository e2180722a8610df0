"""Gaussian components whose means and spreads follow covariates."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._engine.core.block import arrays_in, map_arrays
from ..._engine.core.charts import Basis, Chart
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import diagonal, outer, packed_index, padded
from ..._engine.core.mixing import LEAST_INFORMATION
from ..._engine.core.table import SHARED, Attribute, Role
from ..._typing import Array, Arrays
from .components import LEAST_PRECISION, GaussianComponents
from .covariates import Designs, TermDesign
from .kernels import GaussianSums
from .structure import Structure


def _by_key(designs: Designs) -> dict[str, TermDesign]:
    """The designs that the components have, by the key of their coefficients."""
    both = {"mean_coef": designs.mean, "spread_coef": designs.spread}
    return {key: design for key, design in both.items() if design}


def _is_shared(structure: Structure, key: str) -> bool:
    """Whether all components have these coefficients in common, as they have their intercepts."""
    return structure.shared_means if key == "mean_coef" else structure.tied


def slope_attributes(structure: Structure, designs: Designs, free: Arrays) -> tuple[Attribute, ...]:
    """Describe the coefficients, given the masks (K, d, p) of the distinct, estimated ones."""
    labels = {
        "mean_coef": "mean[{}] by {}",
        "spread_coef": "log std by {}" if structure.spherical else "log std[{}] by {}",
    }
    return tuple(
        Attribute(
            key,
            free[key].shape,
            labels[key],
            Role.LOCATION if key == "mean_coef" else Role.SPREAD,
            free=free[key],
            owner=SHARED if _is_shared(structure, key) else None,
            listed=free[key],
            terms=design.names,
        )
        for key, design in _by_key(designs).items()
    )


def with_slopes(structure: Structure, designs: Designs, fixed_values: Array) -> Array:
    """Fixed values (K, q) followed by those of the coefficients, which are 0 or free.

    They are free wherever they can have an effect, which a variance of 0 denies its own.
    """
    can_stretch = structure.variances(structure.split(fixed_values).spreads) != 0
    columns = [fixed_values]
    for key, design in _by_key(designs).items():
        has_effect = can_stretch[:, : len(design.free), None] | (key == "mean_coef")
        free = design.spread_out(design.free & has_effect)
        columns.append(np.where(free, np.nan, 0).reshape(len(free), -1))
    return np.hstack(columns)


@dataclass(frozen=True)
class VaryingComponents(GaussianComponents):
    """The parameters go on with B and Γ of `Tracks`, and μ and V hold at the mean covariates."""

    designs: Designs = Designs()  # noqa: RUF009

    @cached_property
    def layout(self) -> Layout:
        slopes = (
            Segment(key, len(design.places) * len(design.terms), _is_shared(self.structure, key))
            for key, design in _by_key(self.designs).items()
        )
        k = len(self.fixed_values)
        return Layout(k, (*self.structure.layout(k).segments, *slopes))

    def _slopes(self, params: Array, key: str) -> Array:
        """The coefficients (..., g, r) of one design."""
        n_rows = len(_by_key(self.designs)[key].places)
        return self.layout.view(params, key).reshape(*params.shape[:-1], n_rows, -1)

    def _unit(self, key: str) -> Array:
        """The unit (d, 1) of some coefficients."""
        return self.frame.scale[:, None] if key == "mean_coef" else np.ones((self.d, 1))

    @property
    def n_mean_slopes(self) -> int:
        return len(self.designs.mean.names) if self.designs.mean else 0

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        free = {}
        for key, design in _by_key(self.designs).items():
            own = design.picked(np.isnan(self._slopes(self.fixed, key)))
            own = np.pad(own, [(0, 0), (0, self.d - len(design.free)), (0, 0)])
            own[1:] &= not _is_shared(self.structure, key)
            free[key] = own
        return super().attributes + slope_attributes(self.structure, self.designs, free)

    @property
    def cost(self) -> float:
        return super().cost * (2 + bool(self.designs.spread))

    @property
    def footprint(self) -> int:
        is_matrix = self.designs.spread or not self.is_diagonal
        return super().footprint + self.d ** (2 if is_matrix else 1)

    @property
    def footprint_of_derivatives(self) -> int:
        return self.layout.width * max(self.d, self.observation.n_measured) ** 2

    def estimates(self, params: Array) -> Arrays:
        return super().estimates(params) | {
            key: design.to_user(self._slopes(params, key)) * self._unit(key)
            for key, design in _by_key(self.designs).items()
        }

    def from_estimates(self, estimates: Arrays) -> Array:
        params = super().from_estimates(estimates)
        for key, design in _by_key(self.designs).items():
            slopes = design.from_user(estimates[key] / self._unit(key))
            self.layout.view(params, key)[:] = slopes.reshape(len(params), -1)
        return params

    def less(self, sums: GaussianSums, other: GaussianSums) -> GaussianSums:
        by_means, _, by_spreads, _ = map_arrays(np.subtract, sums.slopes, other.slopes)
        slopes = sums.slopes._replace(by_means=by_means, by_spreads=by_spreads)
        return super().less(sums, other)._replace(slopes=slopes)

    def gradient(self, sums: GaussianSums) -> Array:
        by_means, _, by_spreads, _ = sums.slopes
        slopes = arrays_in((by_means[..., 1:], by_spreads))
        flat = (each.reshape(*sums.counts.shape, -1) for each in slopes)
        return np.concatenate([super().gradient(sums), *flat], axis=-1)

    def _roots(self, params: Array, sums: GaussianSums) -> list[tuple[Array, Array]]:
        """For μ and B together, and for Γ: their columns, and F (B, K, ., .) to size their steps.

        F F' is about the inverse of their information, were the labels known.
        """
        columns = np.arange(self.layout.width)
        counts = padded(sums.counts)[..., None]
        own = self.layout.view(columns, "mean")[:, None]
        if self.designs.mean:
            own = np.c_[own, self._slopes(columns, "mean_coef")]
        metric = sums.slopes.mean_metric
        if self.is_diagonal:
            metric = metric[:, :, None] * np.eye(self.d)[..., None]
        else:
            metric = metric[:, :, packed_index(self.d)]
        typical = 1 + self.structure.variances(self._spreads(params))
        # Where a component has no rows at some covariates, its coefficients are held back.
        floor = LEAST_PRECISION * (diagonal(metric[..., 0]) + counts / typical)
        roots = [self._root(own, metric, floor)]
        if self.designs.spread:
            own = self._slopes(columns, "spread_coef")
            # The information vanishes with the spread, and steps must not grow as it does.
            roots.append(self._root(own, sums.slopes.spread_metric, LEAST_INFORMATION * counts))
        return roots

    def _root(self, columns: Array, metric: Array, floor: Array) -> tuple[Array, Array]:
        """One of `_roots`, from columns (g, r), a metric (B, K, g, g, f) and a floor (B, K, g)."""
        matrices = metric[..., packed_index(columns.shape[1])].swapaxes(3, 4)
        matrices = matrices.reshape(*metric.shape[:2], columns.size, -1)
        identity = np.eye(columns.size)
        floor = floor.repeat(columns.size // floor.shape[-1], axis=-1)
        matrices = matrices + identity * floor[..., None]
        columns = columns.ravel()
        if self.layout.shared[columns[0]]:
            matrices[:] = matrices.sum(axis=1, keepdims=True)
        free = np.isnan(self.fixed[:, columns])
        matrices = np.where(outer(free, free), matrices, identity)
        return columns, Basis.along_axes(matrices).forward * outer(free, free)

    def shared_mean_root(self, params: Array, sums: GaussianSums) -> Array:
        """A root of the covariance of a shared μ and B, in the order of `mean_coefficients`."""
        return self._roots(params, sums)[0][1][0, 0]

    def m_step(self, params: Array, sums: GaussianSums, step: Array) -> Array:
        """The step of V, about the old means, and scoring steps for those and the coefficients."""
        moved = super().m_step(params, sums._replace(score=0 * sums.score), step)
        gradient = self.layout.fold(self.gradient(sums).T).T[:, self.layout.index, None]
        for columns, root in self._roots(params, sums):
            change = root @ (root.mT @ gradient[:, :, columns])
            moved[..., columns] = params[..., columns] + step[:, None, None] * change[..., 0]
        return moved

    def project(self, params: Array, sums: GaussianSums) -> Array:
        projected = super().project(params, sums)
        self.structure.slopes(projected)[:] = self.structure.slopes(params)
        return projected

    def chart(self, params: Array, sums: GaussianSums, gradient: Array) -> Chart:
        """The chart of the spreads, with linear coordinates for the means and coefficients."""
        chart = super().chart(params, sums, gradient)
        index = self.layout.index
        linear = []
        for columns, root in self._roots(params, sums):
            own = index[:, columns]
            chart.jacobian[:, own[:, :, None], own[:, None]] = root
            linear += list(columns)
        if chart.to_working is not None:
            means = self.layout.positions("mean")
            chart.to_working[:, means[:, None], means] = np.eye(len(means))
        jacobian = chart.jacobian

        def move(coordinates: Array) -> Array:
            moved = chart.move(coordinates)
            change = (jacobian @ coordinates[..., None])[:, index[:, linear], 0]
            moved[..., linear] = params[..., linear] + change
            return moved

        return chart._replace(move=move)

    def collapsed(self, sums: GaussianSums) -> Array:
        """A component can also shrink onto an exact row at one end of its covariates."""
        precision = sums.slopes.mean_metric[..., 0]
        return super().collapsed(sums) | super().collapsed(sums._replace(precision=precision))
