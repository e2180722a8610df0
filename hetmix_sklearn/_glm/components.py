"""Components y_i ~ F(g⁻¹(offset_i + x_i'β_k), φ_k)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.layout import Layout
from .._core.slivers import Spreads
from .._linalg.basis import Basis
from .._linalg.chart import Chart
from .._linalg.spreads import SMALLEST_VARIANCE, is_degenerate, padded
from .._typing import Array, Arrays
from .design import Design
from .families import Family, Slopes
from .least_squares import gram, inverse_root, solve
from .starts import RegressionStarts

_SLIGHT = 1e-9


class RegressionTerms:
    """A block with ``"design"`` (r, 1, n), ``"offset"`` and the family's fields."""

    def __init__(self, family: Family, coef: Array, phi: Array, block: Block) -> None:
        self.family, self.block, self.design = family, block, block.fields["design"][:, 0]
        self.eta = coef.swapaxes(0, 1) @ self.design + block.fields["offset"]
        self.phi = phi.T[..., None] + SMALLEST_VARIANCE
        log_density = family.log_density(self.eta, self.phi, block.fields)
        if "observed" in block.fields:
            log_density *= block.fields["observed"]
        self.log_density = block.to_units(log_density)

    @cached_property
    def slopes(self) -> Slopes:
        return self.family.slopes(self.eta, self.phi, self.block.fields)

    def sums(self, weighted: Array) -> Arrays:
        weighted, slopes = self.block.row_weights(weighted), self.slopes
        self.by_coef = gram(self.design, weighted * slopes.eta_eta)
        sums = {
            "rows": weighted.sum(axis=-1).T,
            "by_coef": ((weighted * slopes.by_eta) @ self.design.T).swapaxes(0, 1),
            "coef_coef": self.by_coef,
        }
        if slopes.precision is not None:
            scaled = weighted * slopes.precision
            sums["by_phi"] = (weighted * slopes.by_phi).sum(axis=-1).T
            sums["p"] = scaled.sum(axis=-1).T
            sums["pp"] = (scaled * slopes.precision).sum(axis=-1).T
        return sums

    def derivatives(self, weighted: Array, scores: Array) -> Array:
        weighted, slopes = self.block.row_weights(weighted), self.slopes
        first = len(scores) - len(self.design)
        scores[first:] = self.block.to_units(self.design[:, None, None] * slopes.by_eta)
        information = np.empty((*self.by_coef.shape[:2], len(scores), len(scores)))
        information[..., first:, first:] = self.by_coef
        if slopes.by_phi is not None:
            scores[0] = self.block.to_units(slopes.by_phi)
            between = ((weighted * slopes.eta_phi) @ self.design.T).swapaxes(0, 1)
            information[..., 0, 1:] = information[..., 1:, 0] = between
            information[..., 0, 0] = (weighted * slopes.phi_phi).sum(axis=-1).T
        return information


@dataclass(frozen=True)
class RegressionComponents:
    """A component's parameters are φ, if the family has one, then the design's coefficients.

    ``frame`` is that of a Gaussian y, and the identity for the other families.
    """

    n_components: int
    family: Family
    design: Design
    frame: Frame

    @property
    def _first(self) -> int:
        return int(self.family.has_dispersion)

    @cached_property
    def coef_layout(self) -> Layout:
        return Layout(self.n_components, self.design.basis.shape[1], self.design.n_shared)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.n_components, self._first + self.coef_layout.width, self.design.n_shared)

    @property
    def fixed(self) -> Array:
        return np.full((self.n_components, self.layout.width), np.nan)

    @property
    def cost(self) -> float:
        return 20 + 2 * self.layout.width + 0.1 * self.layout.width**2

    @property
    def footprint(self) -> int:
        return self.layout.width

    def _split(self, params: Array) -> tuple[Array, Array]:
        phi = params[..., 0] if self._first else np.ones(params.shape[:-1])
        return params[..., self._first :], phi

    def _join(self, coef: Array, phi: Array) -> Array:
        return np.concatenate([phi[..., None], coef], axis=-1) if self._first else coef

    def evaluate(self, params: Array, block: Block) -> RegressionTerms:
        return RegressionTerms(self.family, *self._split(params), block)

    def gradient(self, sums: Arrays) -> Array:
        return self._join(sums["by_coef"], sums.get("by_phi", sums["rows"]))

    def _floor(self, sums: Arrays) -> Array:
        """A little information about every coefficient: without it, separation has no step size.

        It is slight, or it would outweigh a component whose rows span a narrow range of x.
        """
        if self._first:
            return _SLIGHT * padded(sums["rows"]) * sums["p"] / sums["rows"]
        return _SLIGHT * padded(sums["rows"])

    def _phi_basis(self, sums: Arrays) -> Basis:
        # The root mean square is never below the mean, except where its squares underflow.
        typical = np.maximum(np.sqrt(sums["pp"] / sums["rows"]), sums["p"] / sums["rows"])
        return Basis.of(typical[..., None, None] + np.finfo(float).tiny)

    def m_step(self, params: Array, sums: Arrays, step: Array) -> Array:
        coef, phi = self._split(params)
        step = step[:, None]
        shift = solve(
            self.coef_layout, sums["coef_coef"], 1e-3 * self._floor(sums), sums["by_coef"]
        )
        if self._first:
            # The residuals are wanted about the new coefficients, which explain this much more.
            pull = (sums["coef_coef"] @ shift[..., None])[..., 0]
            explained = np.vecdot(shift, 2 * sums["by_coef"] - pull) * sums["p"] / sums["rows"]
            change = (2 * step * sums["by_phi"] - step**2 * explained) / sums["rows"]
            phi = self._phi_basis(sums).step(phi[..., None, None], change[..., None, None])[
                ..., 0, 0
            ]
        return self._join(coef + step[..., None] * shift, phi)

    def project(self, params: Array, sums: Arrays) -> Array:
        coef, phi = self._split(params)
        return self._join(coef, np.maximum(phi, 0))

    def chart(self, params: Array, sums: Arrays, gradient: Array) -> Chart:
        coef, phi = self._split(params)
        first = self._first * self.n_components
        jacobian, curvature = np.zeros((2, len(params), self.layout.size, self.layout.size))
        information = sums["coef_coef"] * (padded(sums["rows"]) / sums["rows"])[..., None, None]
        root = inverse_root(self.coef_layout, information, self._floor(sums))
        jacobian[:, first:, first:] = root
        boundary = np.zeros(params.shape, dtype=bool)
        if first:
            inner = self._phi_basis(sums).chart(
                phi[..., None, None], gradient[..., :1], padded(sums["rows"])[..., None]
            )
            k = np.arange(first)
            jacobian[:, k, k], curvature[:, k, k] = (
                inner.jacobian[..., 0, 0],
                inner.curvature[..., 0, 0],
            )
            boundary[..., :1] = inner.boundary

        def move(coordinates: Array) -> Array:
            shift = (root @ coordinates[:, first:, None])[:, self.coef_layout.index, 0]
            moved = inner.move(coordinates[:, :first, None])[..., 0] if first else phi
            return self._join(coef + shift, moved)

        return Chart(jacobian, curvature, move, boundary)

    def collapsed(self, sums: Arrays) -> Array:
        if not self._first:
            return np.zeros(sums["rows"].shape, dtype=bool)
        return is_degenerate((sums["p"] / sums["rows"])[..., None, None])

    def spreads(self, params: Array, sums: Arrays) -> Spreads:
        coef, phi = self._split(params)
        precision, squared = (sums.get(name, sums["rows"])[..., None, None] for name in ("p", "pp"))
        return Spreads(
            true=phi[..., None, None, None],
            precision=precision[..., None],
            squared_precision=squared,
            locations=coef[:, :, None, None],
            estimated=np.array([self.family.has_dispersion]),
            n_fitted=self.coef_layout.n_own,
        )

    @property
    def starts(self) -> RegressionStarts:
        return RegressionStarts(self.family, self.coef_layout, self.design.own_columns)

    def without_errors(self, block: Block) -> None:
        return None

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        coef, phi = self._split(params)
        labels = block.to_rows(labels)
        eta = np.take_along_axis(coef @ block.fields["design"][:, 0], labels, axis=0)
        phi = phi[labels] + SMALLEST_VARIANCE
        y = self.family.draw(eta + block.fields["offset"], phi, block.fields, rng)
        return block.with_fields(y=y, constant=self._constant(block.fields | {"y": y}))

    def _constant(self, fields: Arrays) -> Array:
        return (self.family.constant(fields) - np.log(self.frame.scale)) * fields.get("observed", 1)

    def standardise(self, block: Block) -> Block:
        """A block with ``"features"`` (p, 1, n) in the user's units, in the form that is fitted."""
        fields, (centre, scale, _) = dict(block.fields), self.frame
        fields["design"] = self.design.of(fields.pop("features"))
        fields["y"], fields["offset"] = (fields["y"] - centre) / scale, fields["offset"] / scale
        if "error_var" in fields:
            fields["error_var"] = fields["error_var"] / scale**2
        return Block(fields | {"constant": self._constant(fields)}, block.weight, block.first_rows)

    def estimates(self, params: Array) -> Arrays:
        (coef, phi), (centre, scale, _) = self._split(params), self.frame
        coef = scale * coef @ self.design.to_user.T
        return {
            "intercept": centre + coef[..., 0],
            "coef": coef[..., 1:],
            "dispersion": phi * scale**2,
        }

    def spread_sample(self, sums: Arrays) -> tuple[Array, Array]:
        rows = sums["p"] ** 2 / sums["pp"] if self._first else np.full(sums["rows"].shape, np.inf)
        return rows, np.full(rows.shape, self.coef_layout.size / self.n_components)
