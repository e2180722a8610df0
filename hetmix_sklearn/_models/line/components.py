"""Components of the true covariates, which share one regression."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..._engine.core.block import Block, Frame
from ..._engine.core.charts import Chart
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import (
    SMALLEST_VARIANCE,
    TINY,
    congruence,
    is_degenerate,
    packed_index,
)
from ..._engine.core.mixing import LEAST_INFORMATION
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import (
    Components,
    Residuals,
    SpreadSample,
    WithBackground,
    WithLimits,
    WithSelection,
)
from ..._engine.core.slivers import Spreads
from ..._engine.core.table import Attribute
from ..._estimator.normal import Deviations
from ..._typing import Array, Arrays
from ..gaussian.components import GaussianComponents
from ..gaussian.lifted import Part, Subset, given_the_rest, stacked, times, with_parts
from ..gaussian.measured import Measured
from ..gaussian.observation import N_RANKED, Moments, ObservationModel, Simulator
from ..gaussian.structure import Parameters, Structure
from ..gaussian.tails import Scales as Nodes
from ..gaussian.tails import TailTerms
from ..gaussian.tracks import Tracks
from ..gaussian.univariate import normal_cdf
from ..glm.components import dispersion_chart
from ..glm.convolved import convolved
from ..glm.design import SLIGHT, inverse_root
from ..glm.family import Family
from ..glm.held import Held
from ..glm.problem import mixture_of
from .parameters import Line, Scales, line_attributes
from .starts import LineStarts
from .terms import LineSums, LineTerms

# Rows that have no other fields keep their likelihood when β'w is taken off y.
_SHEARABLE = {"values", "errors", "missing", "limit", "mean_design", "response"}


def with_free_weights(components: Components, background: bool = False) -> Mixture:
    """The mixture of these components in which every weight is estimated."""
    return mixture_of(components, None, background)


def _with_last(array: Array, last: Any) -> Array:
    """An array (m, R or 1, n) with another last entry, which may have more replicates."""
    return np.stack(np.broadcast_arrays(*array[:-1], last, array[-1])[:-1])


def _can_shear(data: Measured) -> bool:
    """Whether the rows show all of w, and have no fields that belong to y alone but its limits."""
    if data.hidden is not None and data.hidden[:-1].any():
        return False
    return {name for name, field in data._asdict().items() if field is not None} <= _SHEARABLE


def _without_y(data: Measured) -> Measured:
    """The rows as if y were missing."""
    limit = None if data.limit is None else _with_last(data.limit, 0)
    curves = data.curves and data.curves._replace(kind=_with_last(data.curves.kind, 0))
    return data._replace(missing=~_with_last(data.present, False), limit=limit, curves=curves)


@dataclass(frozen=True)
class LineComponents(WithBackground, WithSelection, WithLimits):
    """Components with the parameters of `Line`.

    Attributes
    ----------
    observation : ObservationModel
        How rows show the noisy covariates and y.
    fixed_dispersion : float
        In the frame's units; NaN if it is free, or if the family has none.
    held : Held or None
        The constraints on β and γ.
    plain : Parts
        See `LineStarts`.
    linearised : bool
        Whether y is replaced by a normal value on the scale of η, which needs no quadrature.
    has_y : bool
        False for rows whose y only holds a place, so that the density is that of the covariates.
    orthogonal : bool
        Whether the orthogonal scatter is among the estimates.
    """

    n_components: int
    family: Family
    scales: Scales
    observation: ObservationModel
    fixed_dispersion: float = np.nan
    held: Held | None = None
    plain: Any = None
    linearised: bool = False
    has_y: bool = True
    orthogonal: bool = False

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
            to_response=self.scales.to_response,
            to_spread=self.scales.to_spread,
            fixed_dispersion=self.fixed_dispersion if self.family.has_dispersion else 1,
            adds_dispersion=self._is_normal and self.family.has_dispersion,
        )

    @cached_property
    def latent(self) -> GaussianComponents | None:
        """The true covariates as a Gaussian mixture, for its steps, charts and starts."""
        if not self.line.d:
            return None
        observation = ObservationModel(self.line.d, None, correlated=True, some_exact=False)
        free = self.fixed[:, ~self.layout.shared]
        return GaussianComponents(Structure("full", self.line.d), self.scales.x, free, observation)

    @cached_property
    def joint(self) -> GaussianComponents:
        """The Gaussian model of (x, ε), whose parameters `Line.placement` gives."""
        structure = Structure("full", self.line.d + 1)
        free = np.full((1, structure.layout(1).width), np.nan)
        return GaussianComponents(structure, self.frame, free, self.observation)

    @property
    def frame(self) -> Frame:
        return self.scales.frame

    measured_frame = frame

    @property
    def free_spreads(self) -> Array:
        """The mask (K,) of the components that could run away from a selection."""
        return np.full(self.n_components, self.line.d > 0 or self.line.fits_dispersion)

    @property
    def layout(self) -> Layout:
        return self.line.layout

    @cached_property
    def attributes(self) -> tuple[Attribute, ...]:
        roles = self.scales.roles
        held = self.held.masks if self.held else {}
        free: dict[str, Any] = {
            "intercept": self.scales.intercept ^ held.get("intercept", False),
            "coef": True ^ held.get("coef", False),
            "dispersion": self.line.fits_dispersion,
        }
        if (follows := self.scales.follows).any():
            free["spread_coef"] = follows
        return line_attributes(self.family, roles, self.n_components, free, held, self.orthogonal)

    @property
    def cost(self) -> float:
        of_a_node = 40 + 10 * (self.line.d + 1) ** 2 + 800 * (not self._is_normal)
        return of_a_node * self.observation.n_nodes

    @property
    def footprint(self) -> int:
        return (self.layout.width + (self.line.d + 2) ** 2) * self.observation.bulk

    @property
    def footprint_of_derivatives(self) -> int:
        return self.layout.width * (self.line.d + 1) ** 2

    @property
    def rough(self) -> "LineComponents | None":
        observation = self.observation.rough
        if self._is_normal and observation is None:
            return None
        linearised = not self.family.has_units
        return replace(self, linearised=linearised, observation=observation or self.observation)

    @property
    def starts(self) -> LineStarts:
        latent = self.latent.starts if self.latent else None
        background = self.observation.background is not None
        return LineStarts(self.line, latent, self.plain, self.with_fixed, background)

    def with_fixed(self, params: Array) -> Array:
        """The nearest parameters that have any fixed coefficients."""
        if not self.held:
            return params
        columns = self.line.columns_of("slope", "coef")
        params = params.copy()
        params[..., columns] = self.held.nearest(params[..., columns])
        return params

    def estimates(self, params: Array) -> Arrays:
        found = self.scales.estimates(self.line.parts(self.with_fixed(params)))
        found = self.held.exact(found) if self.held else found
        return {attribute.key: found[attribute.key] for attribute in self.attributes}

    def from_estimates(self, estimates: Arrays) -> Array:
        return self.with_fixed(self.line.join(self.scales.parts(estimates)))

    def _with_linearised_y(self, data: Measured) -> Measured:
        y, precision = self.family.linearised(data.response)
        return data._replace(
            values=_with_last(data.values, y - data.response.offset),
            errors=_with_last(data.packed_errors(), self.family.is_discrete / precision**2),
            missing=~_with_last(data.present, True),
        )

    def _projected(self, params: Array, block: Block) -> tuple[Array, Block]:
        """Parameters (B, K, q) and a block, as `joint` takes them."""
        data = self.line.projected(params, block.data)
        return self.line.placed(params), replace(block, data=data)

    def as_joint(self, params: Array, block: Block) -> tuple[Array, Block]:
        """One fit (K, q) and a block as `joint` takes them, with a projection in every row."""
        own, block = self._projected(params[None], block)
        return own[0], block.with_data(projection=block.data.projection.repeat(block.n_rows, -1))

    def _sheared(self, params: Array, data: Measured) -> Measured:
        """The rows of each run with β'w taken off y, which then need no projection.

        Where they lie very close to the line, their covariance would otherwise lose its digits.
        """
        matrices = self.line.shear(params, -1)
        values = matrices @ data.values.swapaxes(0, 1)
        errors = congruence(matrices) @ data.packed_errors().swapaxes(0, 1)
        return self.line.with_spread_design(data)._replace(
            values=values.swapaxes(0, 1),
            errors=errors.swapaxes(0, 1),
        )

    def moments(self, params: Array, data: Measured) -> Moments:
        """The moments of the noisy covariates and η."""
        return self.joint.moments(self.line.placed(params), self.line.projected(params, data))

    def split(self, params: Array) -> Parameters:
        """The `Parameters` of one fit (K, q), with the means of the noisy covariates and η."""
        own = self.joint.split(self.line.placed(params))
        return own._replace(means=own.means @ self.line.shear(params[None], 1)[0].T)

    def _at_nodes(self, params: Array, block: Block) -> tuple[Nodes, Block]:
        """The nodes of Student's errors, and the block with its data repeated at them."""
        own, shown = self._projected(params, block)
        nodes = self.observation.scales(self.joint.structure, own, shown.data)
        return nodes, replace(block, data=nodes.repeated(block.data))

    def expected_y(self, params: Array, block: Block) -> tuple[Array, Array]:
        """The log-density (K, B, n) of the measured values, and the mean of y in the user's units.

        Where a Gaussian y is among those values, it is the mean of the true y behind it.
        """
        if block.data.dof is not None:
            nodes, repeats = self._at_nodes(params, block)
            logs, means = self.expected_y(params, repeats)
            logs, shares = nodes.weigh(logs)
            return logs, nodes.add(shares * means)
        found, _, eta, variance = self._given_measured(params, block)
        rows = block.data.response
        centre, scale, _ = self.scales.y
        eta = centre + scale * eta + rows.offset
        return found.log_density, self.family.mean_over(eta, variance, rows)

    def _given_measured(self, params: Array, block: Block) -> tuple[Any, Array, Array, Array]:
        """The terms of the measured values; `Part.directions`; the mean and the variance of η."""
        found: Any = self.joint.evaluate(*self._projected(params, block))
        mean, spread, *_ = self.moments(params, block.data)
        last = np.eye(len(mean))[-1:, :, None, None, None]
        _, z, precision, *_ = found.shown
        directions, mean, variance = given_the_rest(
            last, mean, spread[packed_index(len(z))], z, precision
        )
        return found, directions, mean[0], variance[0, 0]

    def given_covariates(self, params: Array, block: Block) -> Array:
        """The expected x (d, K, B, n), given all of the rows but y."""
        own, shown = self._projected(params, replace(block, data=_without_y(block.data)))
        z = self.joint.evaluate(own, shown).per_row()[0]
        tracks = Tracks(self.joint.structure, own, shown.data)
        return (tracks.means + times(tracks.covariances, z))[:-1]

    def evaluate(self, params: Array, block: Block) -> LineTerms | TailTerms:
        data = block.data._replace(curves=None) if self.observation.is_rough else block.data
        line = self.line
        if data.dof is not None:
            nodes, repeats = self._at_nodes(params, block)
            return TailTerms(self.evaluate(params, repeats), nodes)
        if self._is_normal or not self.has_y:
            data = self._with_linearised_y(data) if self.linearised else data
            data = self._sheared(params, data) if _can_shear(data) else line.projected(params, data)
            found = self.joint.evaluate(line.placed(params), replace(block, data=data))
            return LineTerms(line, self.joint, found)

        # η is hidden, as a value behind a limit is, and weighted by the density of y.
        terms, directions, mean, variance = self._given_measured(params, block)
        phi = line.parts(params).dispersion.swapaxes(0, 1) + SMALLEST_VARIANCE
        eta = mean + data.response.offset
        integral, by_phi = convolved(self.family, eta, variance, phi, data.response)
        terms.inner.shown = with_parts(terms.shown, [Part(Subset(), directions, integral)])
        return LineTerms(line, self.joint, terms, by_phi)

    def selection(self, params: Array, block: Block) -> LineTerms:
        found = self.joint.selection(*self._projected(params, block))
        return LineTerms(self.line, self.joint, found)

    def less(self, sums: LineSums, other: LineSums) -> LineSums:
        latent = self.latent and self.latent.less(sums.latent, other.latent)
        return sums._replace(latent=latent, gradient=sums.gradient - other.gradient)

    def log_background(self, block: Block, selected: bool = False) -> Array:
        return self.joint.log_background(block, selected)

    def gradient(self, sums: LineSums) -> Array:
        return sums.gradient

    def _split(self, params: Array) -> tuple[Array, Array, Array]:
        """The parameters (B, K, ·) of `latent`, φ, and the others. Shared ones are the first's."""
        params = np.where(self.layout.shared, params[:, :1], params)
        phi = self.layout.columns["dispersion"]
        return params[..., : phi.start], params[..., phi], params[..., phi.stop :]

    def _join(self, latent: Array, phi: Array, coef: Array) -> Array:
        return self.with_fixed(np.concatenate([latent, phi, coef], axis=-1))

    def _coef_root(self, pooled: LineSums) -> Array:
        """A root F (B, ·, ·) such that F F' is roughly the covariance of β, γ, B and Γ.

        The information has three blocks, each as if all else were known: β and γ, then B, then Γ.
        """
        width = self.layout.n_shared - self.line.fits_dispersion
        n = pooled.coef_information.shape[-1]
        information = np.zeros((*pooled.counts.shape, width, width))
        information[..., :n, :n] = pooled.coef_information
        end = width - self.line.d * len(self.line.to_spread)
        if n < end:
            of_x = pooled.latent.precision[..., packed_index(self.line.d)]
            information[..., n:end, n:end] = np.kron(np.eye((end - n) // self.line.d), of_x)
        if end < width:
            metric = pooled.spread_metric[:, :, :-1, :-1, packed_index(len(self.line.to_spread))]
            # The information vanishes with the spread, and steps must not grow as it does.
            floor = LEAST_INFORMATION * pooled.counts[..., None, None] * np.eye(width - end)
            information[..., end:, end:] = metric.swapaxes(3, 4).reshape(floor.shape) + floor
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
        if self.line.fits_dispersion:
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
        chart = Chart.linear(coef, self._coef_root(pooled), np.arange(coef.shape[-1])[None])
        if self.line.fits_dispersion:
            of_phi = dispersion_chart(pooled.phi_basis, phi, by_phi, pooled.counts)
            chart = of_phi.followed_by(chart)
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
        rows = np.where(self.line.fits_dispersion, rows, np.inf)
        n_fixed = self.held.n_fixed if self.held else 0
        n_locations = np.full(len(rows), sums.coef_information.shape[-1] - n_fixed)
        return own._replace(shared=SpreadSample(rows, n_locations))

    def _simulator(
        self, params: Array, block: Block, rng: np.random.Generator
    ) -> tuple[Simulator, Block]:
        """What draws from one fit (K, q), and the block as it takes that."""
        own, block = self.as_joint(params, block)
        return Simulator(self.joint.structure, self.observation, own, rng), block

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        simulator, shown = self._simulator(params, block, rng)
        if self.family.has_units:
            return simulator.observe(labels, shown).with_data(projection=None, spread_design=None)
        values = simulator.unselected(labels, shown.data)
        before = block.data.response
        phi = np.full(labels.shape, self.line.parts(params[0]).dispersion + SMALLEST_VARIANCE)
        response = before._replace(y=self.family.draw(values[-1] + before.offset, phi, before, rng))
        constant = block.constant - self.family.constant(before) + self.family.constant(response)
        values = values * block.data.present
        return replace(block, constant=constant).with_data(values=values, response=response)

    def limits(self, block: Block) -> Array | None:
        """The sides of the limits, and last whether a row's distance from the line has any."""
        limits = self.joint.limits(block)
        return None if limits is None else np.vstack([limits, limits.any(axis=0)])

    def uncensor(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        simulator, shown = self._simulator(params, block, rng)
        return simulator.uncensor(labels, shown).with_data(projection=None, spread_design=None)

    def deviations(self, params: Array, block: Block) -> Deviations:
        """York's residuals of a Gaussian y, whose variances hold the errors of x too."""
        data = block.data
        parts = self.line.parts(params[0])
        error_var = congruence(np.r_[-parts.slope, 1][None])[0] @ data.packed_errors()[:, 0]
        return Deviations(
            distances=self.line.distances(parts, data)[0],
            error_var=np.where(data.present[:, 0].all(axis=0), error_var, np.inf),
            spread=np.full(block.n_rows, parts.dispersion),
        )

    def _ranks(self, params: Array, block: Block, rng: np.random.Generator) -> Array:
        """The places (K, n) of a Gaussian y's distances, or of another y, among simulated ones."""

        def quantity(data: Measured) -> Array:
            if self.family.has_units:
                return self.line.distances(self.line.parts(params[0]), data)
            return data.response.y

        shape = len(params) + (self.observation.background is not None), N_RANKED, block.n_rows
        labels = np.concatenate(np.indices(shape)[0])
        drawn = quantity(self.simulate(params, labels, block, rng).data).reshape(shape)
        own = quantity(block.data)
        ties = (drawn == own).sum(axis=1) + 1
        return ((drawn < own).sum(axis=1) + rng.random(block.n_rows) * ties) / (N_RANKED + 1)

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        """Place each noisy covariate and y in its own distribution.

        For a Gaussian y and noisy covariates, a last quantity is the distance of `deviations`.
        """
        data = block.data
        simulator, shown = self._simulator(params, block, rng)
        transforms = simulator.places(shown)[0]
        values = data.values[:, 0]
        error_var = data.error_variances[:, 0]
        if not self.family.has_units:
            values = _with_last(values, data.response.y[0])
            error_var = _with_last(error_var, 0)
            transforms = _with_last(transforms, self._ranks(params, block, rng))
        elif self.line.d:
            distances, errors, spread = self.deviations(params, block)
            places = normal_cdf(distances, errors + spread)[None]
            if self.observation.selection is not None or self.observation.background:
                places = self._ranks(params, block, rng)
            values = np.vstack([values, distances])
            error_var = np.vstack([error_var, errors])
            transforms = stacked([transforms, places[None]])
        return Residuals(values, error_var, transforms, None, np.ones(transforms.shape[:2]))
