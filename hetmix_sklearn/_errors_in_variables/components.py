"""Components of the true covariates, which share one regression."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.layout import Layout, Segment
from .._core.protocol import Components, Residuals, SpreadSample
from .._core.slivers import Spreads
from .._core.table import Attribute
from .._gaussian.components import GaussianComponents
from .._gaussian.draws import censored
from .._gaussian.measured import Measured
from .._gaussian.observation import ObservationModel
from .._gaussian.simulation import Simulator
from .._gaussian.structure import Structure
from .._gaussian.univariate import normal_cdf
from .._glm.family import Family, Responses
from .._glm.least_squares import inverse_root
from .._linalg.basis import Basis
from .._linalg.chart import Chart
from .._linalg.packed import diagonal, pack, packed_index
from .._linalg.spreads import SMALLEST_VARIANCE, is_degenerate
from .._typing import Array, Arrays
from .line import Line
from .scales import Scales, line_attributes
from .starts import LineStarts
from .terms import Joint, LineSums, LineTerms, Paired, sheared

# The least information about a coefficient, as a share of a typical one.
_SLIGHT = 1e-9
_N_RANKED = 24


@dataclass(frozen=True)
class LineComponents(Components):
    """The parameters are those of `Line`.

    Attributes
    ----------
    fixed_dispersion : float
        In the frame's units; NaN if it is free.
    plain : Parts
        See `LineStarts`.
    linearised : bool
        Whether y is replaced by a normal value on the scale of η, which needs no quadrature.
    """

    n_components: int
    family: Family
    scales: Scales
    to_response: Array
    fixed_dispersion: float = np.nan
    plain: Any = None
    linearised: bool = False

    @property
    def _is_normal(self) -> bool:
        return self.family.has_units or self.linearised

    @cached_property
    def line(self) -> Line:
        given = self.scales.origin, self.to_response, self.family.has_dispersion
        return Line(self.n_components, *given, adds_dispersion=self._is_normal)

    @cached_property
    def latent(self) -> GaussianComponents | None:
        """The true covariates as a Gaussian mixture, for its steps, charts and starts."""
        if not (d := self.line.d):
            return None
        frame = Frame(*(np.broadcast_to(field, d + 1)[:-1] for field in self.scales.frame))
        free = np.full((self.n_components, d * (d + 3) // 2), np.nan)
        return GaussianComponents(
            Structure("full", d), frame, free, ObservationModel(d, None, True, False)
        )

    @property
    def layout(self) -> Layout:
        return self.line.layout

    @cached_property
    def fixed(self) -> Array:
        fixed = np.full((self.n_components, self.layout.width), np.nan)
        self.layout.view(fixed, "dispersion")[:] = self.fixed_dispersion
        return fixed

    @property
    def _fits_dispersion(self) -> bool:
        return self.family.has_dispersion and bool(np.isnan(self.fixed_dispersion))

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        free = self.scales.response_design.intercept, self._fits_dispersion
        return line_attributes(self.family, self.scales.roles, self.n_components, *free)

    @property
    def cost(self) -> float:
        return 40 + 10 * (self.line.d + 1) ** 2 + 800 * (not self._is_normal)

    @property
    def footprint(self) -> int:
        return self.layout.width + (self.line.d + 2) ** 2

    @property
    def rough(self) -> "LineComponents | None":
        return None if self._is_normal else replace(self, linearised=True)

    @property
    def starts(self) -> LineStarts:
        return LineStarts(
            self.line,
            None if self.latent is None else self.latent.starts,
            self.plain,
            self._fits_dispersion,
        )

    def estimates(self, params: Array) -> Arrays:
        found = self.scales.estimates(
            self.line.parts(np.where(np.isnan(self.fixed), params, self.fixed))
        )
        return {attribute.key: found[attribute.key] for attribute in self.attributes}

    def from_estimates(self, estimates: Arrays) -> Array:
        params = self.line.join(self.scales.parts(estimates, self.family.has_dispersion))
        return np.where(np.isnan(self.fixed), params, self.fixed)

    def _working_basis(self, line: Line, params: Array) -> Basis:
        _, scale, error = self.scales.frame
        typical = np.square(error / scale) + SMALLEST_VARIANCE
        total = line.joint(params)[1] + np.diag(typical)
        total[..., -1, -1] += np.sum(line.shear**2 * typical[:-1], axis=-1) + (
            not self.family.has_units
        )
        return Basis.along_axes(total)

    def _with_linearised_y(self, rows: Paired) -> Paired:
        data, (values, precision) = rows.measured, self.family.linearised(rows.response)
        shape = len(values), values.shape[-1]

        def ending_in(array: Any, last: Any) -> Array:
            whole = np.broadcast_to(
                array, (len(array), max(len(array[0]), shape[0]), shape[1])
            ).copy()
            whole[-1] = last
            return whole

        errors = ending_in(data.packed_errors(), self.family.is_discrete / precision**2)
        values = ending_in(data.values, values - rows.response.offset)
        return rows._replace(
            measured=Measured(values, None, errors, ending_in(data.missing, False))
        )

    def evaluate(self, params: Array, block: Block) -> LineTerms:
        rows = self._with_linearised_y(block.data) if self.linearised else block.data
        family = None if self._is_normal else self.family
        line, missing = self.line, block.data.measured.missing
        if self.family.has_units and not missing[:-1].any():
            line = replace(line, shear=line.parts(params).slope[:, :1])
            rows = rows._replace(measured=sheared(rows.measured, line.shear[:, 0]))
        return LineTerms(line, family, params, rows, partial(self._working_basis, line, params))

    def gradient(self, sums: LineSums) -> Array:
        return sums.gradient

    def _split(self, params: Array) -> tuple[Array, Array, Array]:
        """Those of `latent`; and φ and the coefficients, which are shared, without the axis K."""
        phi = self.layout.columns["dispersion"]
        return params[..., : phi.start], params[:, 0, phi], params[:, 0, phi.stop :]

    def _join(self, latent: Array, phi: Array, coef: Array) -> Array:
        phi = phi if self._fits_dispersion else np.full(phi.shape, self.fixed_dispersion)
        shared = np.repeat(np.hstack([phi, coef])[:, None], self.n_components, axis=1)
        return np.concatenate([latent, shared], axis=-1)

    def _coef_root(self, sums: LineSums) -> Array:
        """F with F F' about the covariance of β, γ and Γ, were all else known."""
        of_line, width = sums.coef_information.sum(axis=1), self._split(sums.gradient)[2].shape[1]
        information, n = np.zeros((len(of_line), width, width)), of_line.shape[-1]
        information[:, :n, :n] = of_line
        if self.latent is not None:
            of_x = sums.latent.precision.sum(axis=1)[:, packed_index(self.line.d)]
            information[:, n:, n:] = np.kron(np.eye(self.to_response.shape[1] - 1), of_x)
        typical = sums.counts if self.family.is_discrete else sums.precision
        layout = Layout(1, (Segment("coef", width),))
        return inverse_root(
            layout, information[:, None], _SLIGHT * typical.sum(axis=1, keepdims=True)
        )

    def _phi_basis(self, sums: LineSums) -> Basis:
        squares, total, rows = (
            a.sum(axis=1) for a in (sums.squared_precision, sums.precision, sums.counts)
        )
        typical = np.maximum(np.sqrt(squares / rows), total / rows) + np.finfo(float).tiny
        return Basis.of(typical[:, None, None])

    def m_step(self, params: Array, sums: LineSums, step: Array) -> Array:
        (latent, phi, coef), root = self._split(params), self._coef_root(sums)
        _, by_phi, by_coef = self._split(sums.gradient.sum(axis=1, keepdims=True))
        if self.latent is not None:
            latent = self.latent.m_step(latent, sums.latent, step)
        if self._fits_dispersion:
            change = 2 * step[:, None] * by_phi / sums.counts.sum(axis=1, keepdims=True)
            phi = self._phi_basis(sums).step(phi[..., None], change[..., None])[..., 0]
        return self._join(
            latent, phi, coef + step[:, None] * (root @ (root.mT @ by_coef[..., None]))[..., 0]
        )

    def project(self, params: Array, sums: LineSums) -> Array:
        latent, phi, coef = self._split(params)
        latent = latent if self.latent is None else self.latent.project(latent, sums.latent)
        return self._join(latent, np.maximum(phi, 0), coef)

    def chart(self, params: Array, sums: LineSums, gradient: Array) -> Chart:
        (latent, phi, coef), root = self._split(params), self._coef_root(sums)
        own, n = slice(latent[0].size), latent[0].size + phi.shape[1]
        jacobian, curvature = np.zeros((2, len(params), self.layout.size, self.layout.size))
        jacobian[:, n:, n:], boundary = root, np.zeros(params.shape, dtype=bool)
        of_latent, of_phi = None, None
        if self.latent is not None:
            of_latent = self.latent.chart(latent, sums.latent, self._split(gradient)[0])
            jacobian[:, own, own], curvature[:, own, own] = of_latent[:2]
            self._split(boundary)[0][:] = of_latent.boundary
        if self._fits_dispersion:
            rows = sums.counts.sum(axis=1, keepdims=True)
            of_phi = self._phi_basis(sums).chart(phi[..., None], self._split(gradient)[1], rows)
            jacobian[:, own.stop : n, own.stop : n], curvature[:, own.stop : n, own.stop : n] = (
                of_phi[:2]
            )
            self.layout.view(boundary, "dispersion")[:] = of_phi.boundary[:, None]

        def move(coordinates: Array) -> Array:
            return self._join(
                of_latent.move(coordinates[:, own]) if of_latent else latent,
                of_phi.move(coordinates[:, own.stop : n]) if of_phi else phi,
                coef + (root @ coordinates[:, n:, None])[..., 0],
            )

        return Chart(jacobian, curvature, move, boundary)

    def collapsed(self, sums: LineSums) -> Array:
        collapsed = is_degenerate((sums.precision / sums.counts)[..., None, None]) & (
            sums.counts > 0.5
        )
        return collapsed if self.latent is None else collapsed | self.latent.collapsed(sums.latent)

    def spreads(self, params: Array, sums: LineSums) -> Spreads | None:
        return (
            None
            if self.latent is None
            else self.latent.spreads(self._split(params)[0], sums.latent)
        )

    def with_typical_errors(self, params: Array, sums: LineSums) -> Array:
        latent, phi, coef = self._split(params)
        if self.latent is not None:
            latent = self.latent.with_typical_errors(latent, sums.latent)
        return self._join(latent, self._phi_basis(sums).forward[:, 0, : phi.shape[1]] ** 2, coef)

    def spread_sample(self, sums: LineSums) -> SpreadSample:
        own = (
            super().spread_sample(sums)
            if self.latent is None
            else self.latent.spread_sample(sums.latent)
        )
        rows = sums.precision.sum(axis=1) ** 2 / (
            sums.squared_precision.sum(axis=1) + np.finfo(float).tiny
        )
        n_locations = np.full(len(rows), sums.coef_information.shape[-1])
        return own._replace(
            shared=SpreadSample(rows if self._fits_dispersion else rows + np.inf, n_locations)
        )

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        (data, response), (means, covariances), m = (
            block.data,
            self.line.joint(params),
            self.line.d + 1,
        )
        centred = np.c_[np.zeros((len(params), m)), pack(covariances)]
        simulator = Simulator(
            Structure("full", m), ObservationModel(m, None, True, False), centred, rng
        )
        centres = means.mT @ response.design[:, 0]
        values = simulator.unselected(labels, data) + np.moveaxis(
            centres[labels, :, np.arange(block.n_rows)], -1, 0
        )
        limit, constant = data.limit, block.constant
        if limit is not None:
            limit = np.zeros(values.shape, dtype=np.int8)
            values[-1], limit[-1] = censored(
                values[-1], data.values[-1, 0], data.limit[-1, 0], ~data.missing[-1, 0], rng
            )
        if not self.family.has_units:
            constant = constant - self.family.constant(response)
            response = response._replace(y=self._draw(values[-1], params, response, rng))
            constant = constant + self.family.constant(response)
        data = data._replace(values=np.where(data.missing, 0, values), limit=limit)
        return replace(block, data=Paired(data, response), constant=constant)

    def _draw(
        self, eta: Array, params: Array, response: Responses, rng: np.random.Generator
    ) -> Array:
        phi = np.full(eta.shape, self.line.parts(params).dispersion[0].sum() + SMALLEST_VARIANCE)
        return self.family.draw(eta + response.offset, phi, response, rng)

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        """Each value's place in its own distribution. That of a count is its rank among draws."""
        (data, response), joint = block.data, Joint.of(self.line, params[None], block.data)
        own = diagonal(packed_index(self.line.d + 1))
        totals = joint.spread[own, :, 0] + joint.errors[own]
        transforms = normal_cdf(data.values - joint.mean[:, :, 0], totals)
        values, error_var = data.values[:, 0].copy(), data.error_variances[:, 0].copy()
        jitter = rng.random(block.n_rows)
        if not self.family.has_units:
            mean, std = joint.mean[-1], np.sqrt(joint.spread[-1])
            drawn = self._draw(
                rng.normal(mean, std, (len(params), _N_RANKED, block.n_rows)), params, response, rng
            )
            ties = (drawn == response.y).sum(axis=1) + 1
            transforms[-1] = ((drawn < response.y).sum(axis=1) + jitter * ties) / (_N_RANKED + 1)
            values[-1], error_var[-1] = response.y[0], 0
        elif data.limit is not None:
            error_var[-1] = np.inf
        return Residuals(values, error_var, transforms, None, np.ones(transforms.shape[:2]))
