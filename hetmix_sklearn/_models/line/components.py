"""Components of the true covariates, which share one regression, and their starts."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from ..._engine.core.block import Block
from ..._engine.core.charts import Basis, Chart
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import (
    SMALLEST_VARIANCE,
    TINY,
    congruence,
    is_degenerate,
    pack,
    packed_index,
)
from ..._engine.core.mixing import MixingWeights
from ..._engine.core.mixture import Mixture
from ..._engine.core.partitions import LADDER, Points
from ..._engine.core.protocol import Components, Residuals, SpreadSample, Starts
from ..._engine.core.slivers import Spreads
from ..._engine.core.table import Attribute
from ..._estimator.normal import Deviations
from ..._typing import Array, Arrays
from ..gaussian.components import GaussianComponents
from ..gaussian.measured import Measured
from ..gaussian.observation import ObservationModel, Simulator
from ..gaussian.starts import GaussianStarts
from ..gaussian.structure import Structure
from ..gaussian.truncated import censored
from ..gaussian.univariate import normal_cdf
from ..glm.components import dispersion_chart
from ..glm.design import SLIGHT, inverse_root
from ..glm.family import Family, Responses
from ..glm.held import Held
from .parameters import Line, Paired, Parts, Scales, line_attributes
from .terms import Joint, LineSums, LineTerms, sheared

# Errors flatten a slope, so starts make the uncorrected one so many times steeper.
_STEEPER = np.array([1, 1.5, 1, 2.5])
# No run can turn its line through the vertical, and a few rows with unequal errors may favour
# several angles. So half of the starts add these multiples of the slope's standard error. That
# sends them all round a shapeless cloud of rows, and costs nothing where the line is clear.
_TURNS = np.array([0, 0, 2, 0, -2, 0, -6, 6])
# One component takes these rungs of the ladder of spreads. On the lower ones no slope is defined.
_RUNGS = np.array([0, 3, 3, 0, 0, 2, 0, 3])


@dataclass(frozen=True)
class LineStarts(Starts):
    """Starts around ``plain``: the uncorrected regression, and Γ by least squares."""

    line: Line
    latent: GaussianStarts | None
    plain: Parts
    fits_dispersion: bool
    held: Callable[[Array], Array]

    @property
    def n_components(self) -> int:
        return self.line.n_components

    def _covariates(self, block: Block) -> Block:
        """The block of w, less what the exact covariates explain of it."""
        data, response = block.data
        values = data.values[:-1] - np.tensordot(self.plain.mean_coef.T, response.design[1:], 1)
        return replace(block, data=Measured(values * ~data.missing[:-1], data.error_variances[:-1]))

    def _whole(self, latent: Array, shared: Parts) -> Array:
        """All parameters, from those of the true covariates and the shared ones."""
        d = self.line.d
        spread = latent[..., d + packed_index(d)]
        return self.held(self.line.join(shared._replace(mean=latent[..., :d], spread=spread)))

    def _slope_error(self, block: Block) -> Array:
        """A rough standard error (B or 1,) of the uncorrected slope, or 0 if y is not Gaussian.

        It is the scatter about that line, over the root of the effective number of rows.
        """
        plain = self.plain
        data, response = block.data
        fitted = np.tensordot(plain.slope, data.values[:-1] + self.line.origin[:, None, None], 1)
        fitted = fitted + np.tensordot(plain.coef @ self.line.to_response, response.design, 1)
        variances = data.error_variances.sum(axis=0) + plain.dispersion.sum() + SMALLEST_VARIANCE
        shares = block.weight / variances
        total = shares.sum(axis=-1) + SMALLEST_VARIANCE
        squares = np.vecdot(shares, np.square(data.values[-1] - fitted)) / total
        return np.sqrt(squares * np.vecdot(shares, 1 / variances)) / total

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        if self.latent is None:
            return Points(*np.ones((2, 1, 1, block.n_rows)))
        return self.latent.points(self._covariates(block), n_runs, rng)

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        assert self.latent is not None
        return self._whole(
            self.latent.from_memberships(self._covariates(block), memberships), self.plain
        )

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        plain = self.plain
        single = self.n_components == 1
        if self.latent is None:
            weights = np.ones((len(numbers), 1))
            latent = np.empty((*weights.shape, 0))
        else:
            recipes = _RUNGS[numbers] if single else numbers
            weights, latent = self.latent.fresh(self._covariates(block), recipes, rng)
        numbers = numbers[:, None, None]
        steeper = _STEEPER.take(numbers, mode="wrap")
        turns = _TURNS.take(numbers, mode="wrap") * self._slope_error(block)[:, None, None]
        shared = plain._replace(slope=plain.slope * steeper + np.copysign(1, plain.slope) * turns)
        if single and self.fits_dispersion:
            shared = shared._replace(dispersion=plain.dispersion * LADDER[numbers].clip(1e-2))
        return weights, self._whole(latent, shared)


# A row's place in the distribution of a y that is not Gaussian is its rank among so many draws.
_N_RANKED = 24


def with_free_weights(components: Components) -> Mixture:
    """The mixture of these components in which every weight is estimated."""
    return Mixture(MixingWeights(np.full(components.layout.n_components, np.nan)), components)


def _with_errors_of_each_row(n_features: int) -> tuple[Structure, ObservationModel]:
    """The form of Gaussian components with full covariances, in blocks that carry their errors."""
    observation = ObservationModel(n_features, None, correlated=True, some_exact=False)
    return Structure("full", n_features), observation


def _shared_chart(params: Array, jacobian: Array) -> Chart:
    """The linear chart of parameters (B, K, ·) that all components share."""
    return Chart.linear(params, jacobian, np.arange(params.shape[-1])[None])


def _with_last(array: Array, last: Array) -> Array:
    """An array (m, R or 1, n) with another last entry, which may have more replicates."""
    return np.stack(np.broadcast_arrays(*array[:-1], last))


@dataclass(frozen=True)
class LineComponents(Components):
    """Components with the parameters of `Line`.

    Attributes
    ----------
    to_response : array of shape (t, r)
        See `Line`.
    fixed_dispersion : float
        In the frame's units; NaN if it is free.
    held : Held or None
        The constraints on β and γ.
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
    held: Held | None = None
    plain: Any = None
    linearised: bool = False

    @property
    def _is_normal(self) -> bool:
        """Whether y is one more measured value."""
        return self.family.has_units or self.linearised

    @cached_property
    def line(self) -> Line:
        centre, scale, _ = self.scales.x
        return Line(
            self.n_components,
            origin=centre / scale * (not self.scales.intercept),
            to_response=self.to_response,
            n_dispersions=int(self.family.has_dispersion),
            adds_dispersion=self._is_normal,
        )

    @cached_property
    def latent(self) -> GaussianComponents | None:
        """The true covariates as a Gaussian mixture, for its steps, charts and starts."""
        if not self.line.d:
            return None
        structure, observation = _with_errors_of_each_row(self.line.d)
        free = self.fixed[:, ~self.layout.shared]
        return GaussianComponents(structure, self.scales.x, free, observation)

    @property
    def layout(self) -> Layout:
        return self.line.layout

    @cached_property
    def fixed(self) -> Array:
        fixed = super().fixed
        self.layout.view(fixed, "dispersion")[:] = self.fixed_dispersion
        return fixed

    @property
    def fits_dispersion(self) -> bool:
        return self.family.has_dispersion and bool(np.isnan(self.fixed_dispersion))

    @cached_property
    def attributes(self) -> tuple[Attribute, ...]:
        roles = self.scales.roles
        held = self.held.masks if self.held else {}
        free: dict[str, Any] = {
            "intercept": self.scales.intercept ^ held.get("intercept", False),
            "coef": True ^ held.get("coef", False),
            "dispersion": self.fits_dispersion,
        }
        return line_attributes(self.family, roles, self.n_components, free, held)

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
        latent = self.latent.starts if self.latent else None
        return LineStarts(self.line, latent, self.plain, self.fits_dispersion, self.with_fixed)

    def with_fixed(self, params: Array) -> Array:
        """The nearest parameters that have any fixed dispersion and coefficients."""
        params = np.where(np.isnan(self.fixed), params, self.fixed)
        if self.held:
            columns = slice(self.layout.columns["slope"].start, self.layout.columns["coef"].stop)
            params[..., columns] = self.held.nearest(params[..., columns])
        return params

    def estimates(self, params: Array) -> Arrays:
        found = self.scales.estimates(self.line.parts(self.with_fixed(params)))
        found = self.held.exact(found) if self.held else found
        return {attribute.key: found[attribute.key] for attribute in self.attributes}

    def from_estimates(self, estimates: Arrays) -> Array:
        return self.with_fixed(self.line.join(self.scales.parts(estimates)))

    def _working_basis(self, line: Line, params: Array) -> Basis:
        """The basis in which C plus a typical error is the identity."""
        typical = self.scales.error_variances + SMALLEST_VARIANCE
        total = line.joint(params)[1] + np.diag(typical)
        through_shear = np.sum(line.shear**2 * typical[:-1], axis=-1)
        total[..., -1, -1] += through_shear + (not self.family.has_units)
        return Basis.along_axes(total)

    def _with_linearised_y(self, data: Measured, response: Responses) -> Measured:
        y, precision = self.family.linearised(response)
        return Measured(
            _with_last(data.values, y - response.offset),
            correlated_errors=_with_last(
                data.packed_errors(), self.family.is_discrete / precision**2
            ),
            missing=~_with_last(data.present, np.ones(y.shape, dtype=bool)),
        )

    def evaluate(self, params: Array, block: Block) -> LineTerms:
        data, response = block.data
        line = self.line
        if self.linearised:
            data = self._with_linearised_y(data, response)
        elif self.family.has_units and not data.missing[:-1].any():
            line = replace(line, shear=self.layout.view(params[:, :1], "slope"))
            data = sheared(data, line.shear[:, 0])
        family = None if self._is_normal else self.family
        basis = partial(self._working_basis, line, params)
        return LineTerms(line, family, params, Paired(data, response), basis)

    def gradient(self, sums: LineSums) -> Array:
        return sums.gradient

    def _split(self, params: Array) -> tuple[Array, Array, Array]:
        """The parameters (B, K, ·) of `latent`, φ, and β, γ and Γ. Shared ones are the first's."""
        params = np.where(self.layout.shared, params[:, :1], params)
        phi = self.layout.columns["dispersion"]
        return params[..., : phi.start], params[..., phi], params[..., phi.stop :]

    def _join(self, latent: Array, phi: Array, coef: Array) -> Array:
        return self.with_fixed(np.concatenate([latent, phi, coef], axis=-1))

    def _coef_root(self, pooled: LineSums) -> Array:
        """F (B, ·, ·) with F F' about the covariance of β, γ and Γ, were all else known."""
        width = self.layout.n_shared - self.line.n_dispersions
        n = pooled.coef_information.shape[-1]
        information = np.zeros((*pooled.counts.shape, width, width))
        information[..., :n, :n] = pooled.coef_information
        if self.latent:
            of_x = pooled.latent.precision[..., packed_index(self.line.d)]
            information[..., n:, n:] = np.kron(np.eye(self.to_response.shape[1] - 1), of_x)
        typical = pooled.counts if self.family.is_discrete else pooled.precision
        root = inverse_root(Layout(1, (Segment("coef", width),)), information, SLIGHT * typical)
        return self.held.narrowed(root) if self.held else root

    def m_step(self, params: Array, sums: LineSums, step: Array) -> Array:
        latent, phi, coef = self._split(params)
        pooled = sums.pooled()
        _, by_phi, by_coef = self._split(pooled.gradient)
        if self.latent:
            latent = self.latent.m_step(latent, sums.latent, step)
        step = step[:, None, None]
        if self.fits_dispersion:
            change = 2 * step * by_phi / pooled.counts[..., None]
            phi = pooled.phi_basis.step(phi[..., None], change[..., None])[..., 0]
        root = self._coef_root(pooled)
        return self._join(latent, phi, coef + step * (root @ (root.mT @ by_coef.mT)).mT)

    def project(self, params: Array, sums: LineSums) -> Array:
        latent, phi, coef = self._split(params)
        if self.latent:
            latent = self.latent.project(latent, sums.latent)
        return self._join(latent, np.maximum(phi, 0), coef)

    def chart(self, params: Array, sums: LineSums, gradient: Array) -> Chart:
        latent, phi, coef = self._split(params)
        by_latent, by_phi, _ = self._split(gradient)
        pooled = sums.pooled()
        if self.fits_dispersion:
            chart = dispersion_chart(pooled.phi_basis, phi, by_phi, pooled.counts)
        else:
            n = self.line.n_dispersions
            chart = _shared_chart(phi, np.zeros((len(phi), n, n)))
        chart = chart.followed_by(_shared_chart(coef, self._coef_root(pooled)))
        if self.latent:
            return self.latent.chart(latent, sums.latent, by_latent).followed_by(chart)
        return chart

    def collapsed(self, sums: LineSums) -> Array:
        precision = sums.precision / sums.counts
        of_y = is_degenerate(precision[..., None, None]) & (sums.counts > 0.5)
        return of_y | self.latent.collapsed(sums.latent) if self.latent else of_y

    def spreads(self, params: Array, sums: LineSums) -> Spreads | None:
        return self.latent.spreads(self._split(params)[0], sums.latent) if self.latent else None

    def with_typical_errors(self, params: Array, sums: LineSums) -> Array:
        latent, phi, coef = self._split(params)
        if self.latent:
            latent = self.latent.with_typical_errors(latent, sums.latent)
        phi[:] = sums.pooled().phi_basis.forward[..., 0] ** 2
        return self._join(latent, phi, coef)

    def spread_sample(self, sums: LineSums) -> SpreadSample:
        own = self.latent.spread_sample(sums.latent) if self.latent else super().spread_sample(sums)
        rows = sums.precision.sum(axis=1) ** 2 / (sums.squared_precision.sum(axis=1) + TINY)
        rows = np.where(self.fits_dispersion, rows, np.inf)
        n_fixed = self.held.n_fixed if self.held else 0
        n_locations = np.full(len(rows), sums.coef_information.shape[-1] - n_fixed)
        return own._replace(shared=SpreadSample(rows, n_locations))

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        data, response = block.data
        means, covariances = self.line.joint(params)
        centred = np.c_[np.zeros(covariances.shape[:-1]), pack(covariances)]
        simulator = Simulator(*_with_errors_of_each_row(len(data.values)), centred, rng)
        centres = (means.mT @ response.matrix).swapaxes(0, 1)
        values = simulator.unselected(labels, data) + centres[:, labels, np.arange(block.n_rows)]
        limit = None
        if data.limit is not None:
            limit = np.zeros(values.shape, dtype=np.int8)
            values[-1], limit[-1] = censored(
                values[-1], data.values[-1, 0], data.limit[-1, 0], data.present[-1, 0], rng
            )
        constant = block.constant
        if not self.family.has_units:
            constant = constant - self.family.constant(response)
            response = response._replace(y=self._draw(values[-1], params, response, rng))
            constant = constant + self.family.constant(response)
        data = data._replace(values=np.where(data.missing, 0, values), limit=limit)
        return replace(block, data=Paired(data, response), constant=constant)

    def _draw(
        self, eta: Array, params: Array, response: Responses, rng: np.random.Generator
    ) -> Array:
        """Draw a y that is not Gaussian for each η, which lacks the offset."""
        phi = np.full(eta.shape, self.line.parts(params[0]).dispersion.sum() + SMALLEST_VARIANCE)
        return self.family.draw(eta + response.offset, phi, response, rng)

    def deviations(self, params: Array, block: Block) -> Deviations:
        """York's residuals of a Gaussian y, whose variances hold the errors of x too."""
        data, response = block.data
        line = self.line
        parts = line.parts(params[0])
        contrast = np.r_[-parts.slope, 1]
        expected = parts.coef @ line.to_response @ response.matrix + parts.slope @ line.origin
        error_var = congruence(contrast[None])[0] @ data.packed_errors()[:, 0]
        return Deviations(
            distances=contrast @ data.values[:, 0] - expected,
            error_var=np.where(data.missing[:, 0].any(axis=0), np.inf, error_var),
            spread=np.full(block.n_rows, parts.dispersion),
        )

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        """Place each value in its own distribution. A y that is not Gaussian is ranked."""
        data, response = block.data
        joint = Joint.of(self.line, params[None], block.data)
        totals = np.einsum("aakbn->akn", joint.total)
        transforms = normal_cdf(data.values - joint.mean[:, :, 0], totals)
        values = data.values[:, 0].copy()
        error_var = data.error_variances[:, 0].copy()
        jitter = rng.random(block.n_rows)
        if not self.family.has_units:
            shape = len(params), _N_RANKED, block.n_rows
            eta = rng.normal(joint.mean[-1], np.sqrt(joint.spread[-1]), shape)
            drawn = self._draw(eta, params, response, rng)
            ties = (drawn == response.y).sum(axis=1) + 1
            transforms[-1] = ((drawn < response.y).sum(axis=1) + jitter * ties) / (_N_RANKED + 1)
            values[-1] = response.y[0]
            error_var[-1] = 0
        elif data.limit is not None:
            error_var[-1] = np.inf
        return Residuals(values, error_var, transforms, None, np.ones(transforms.shape[:2]))
