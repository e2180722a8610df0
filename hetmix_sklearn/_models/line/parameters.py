"""The parameters of the line, the joint normal that they imply, and the user's units.

With u the design of the exact covariates, whose first column is 1, a component has
    x ~ N(μ + Γ u[1:], V),   η = β'(x + origin) + γ' T u,   w = x + error.
So (w, η) has the mean Θ'u and a covariance C, of which only the design differs between rows.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.block import Block, Frame, take_runs
from ..._engine.core.charts import Basis
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import diagonal, outer, pack, packed_index
from ..._engine.core.table import SHARED, Attribute, Constraint, Role
from ..._typing import Array, Arrays
from ..gaussian.measured import Measured, standardise
from ..gaussian.structure import Structure, gaussian_attributes
from ..glm.design import Design
from ..glm.family import Family, Responses

# `Line.squeezed` leaves this share of the standard deviation of x, so that the slope stays finite.
_SQUEEZE = 1e-3


class Parts(NamedTuple):
    """Parameters by name: μ (d,), V (d, d), φ (1 or 0,), β (d,), γ (t,) and Γ' (r - 1, d)."""

    mean: Array
    spread: Array
    dispersion: Array
    slope: Array
    coef: Array
    mean_coef: Array

    @property
    def centres(self) -> Array:
        """The coefficients (..., r, d) of the mean of x."""
        return np.concatenate([self.mean[..., None, :], self.mean_coef], axis=-2)


@dataclass(frozen=True)
class Line:
    """The map from the parameters to the distribution of (w, η), all in the frame's units.

    Attributes
    ----------
    origin : array of shape (d,)
        Where 0 is left without an intercept, which otherwise takes it up.
    to_response : array of shape (t, r)
        T, from the design to that of the response.
    n_dispersions : int
        1 if the family has a dispersion φ, and else 0.
    adds_dispersion : bool
        Whether φ is a variance that adds to that of η. Otherwise it is the last joint parameter.
    shear : array of shape (B, 1, d), or 0
        A slope times w that is taken off η and y. Where the rows lie very close to the line, w and
        y are so correlated that their covariance would otherwise lose its digits.
    """

    n_components: int
    origin: Array
    to_response: Array
    n_dispersions: int
    adds_dispersion: bool
    shear: Any = 0.0

    @property
    def d(self) -> int:
        """The number of noisy covariates."""
        return len(self.origin)

    @cached_property
    def layout(self) -> Layout:
        d = self.d
        t, r = self.to_response.shape
        segments = (
            Segment("mean", d),
            Segment("spread", d * (d + 1) // 2),
            Segment("dispersion", self.n_dispersions, shared=True),
            Segment("slope", d, shared=True),
            Segment("coef", t, shared=True),
            Segment("mean_coef", (r - 1) * d, shared=True),
        )
        return Layout(self.n_components, segments)

    def parts(self, params: Array) -> Parts:
        """Name the parameters (..., q), and unpack their matrices."""
        flat = Parts(*(params[..., columns] for columns in self.layout.columns.values()))
        return flat._replace(
            spread=flat.spread[..., packed_index(self.d)],
            mean_coef=flat.mean_coef.reshape(
                *params.shape[:-1], self.to_response.shape[1] - 1, self.d
            ),
        )

    def join(self, parts: Parts) -> Array:
        """The inverse of `parts`. The others broadcast to the leading axes of the means."""
        flat = parts._replace(
            spread=pack(parts.spread),
            mean_coef=parts.mean_coef.reshape(*parts.mean_coef.shape[:-2], -1),
        )
        params = np.empty((*parts.mean.shape[:-1], self.layout.width), parts.mean.dtype)
        for columns, part in zip(self.layout.columns.values(), flat, strict=True):
            params[..., columns] = part
        return params

    def lift(self, parts: Parts) -> Array:
        """The matrix [I β] (..., d, d + 1), with which (w, η) follows x."""
        identity = np.broadcast_to(np.eye(self.d), parts.spread.shape)
        return np.concatenate([identity, (parts.slope - self.shear)[..., None]], axis=-1)

    def joint(self, params: Array) -> tuple[Array, Array]:
        """The coefficients Θ (..., r, d + 1) of the mean, and the covariance C of (w, η)."""
        parts = self.parts(params)
        lift = self.lift(parts)
        means = parts.centres @ lift
        means[..., -1] += parts.coef @ self.to_response
        means[..., 0, -1] += parts.slope @ self.origin
        covariance = lift.mT @ parts.spread @ lift
        if self.adds_dispersion:
            covariance[..., -1, -1] += parts.dispersion.sum(axis=-1)
        return means, covariance

    def pull_back(
        self, params: Array, by_means: Array, by_covariance: Array, by_phi: Array | float
    ) -> Array:
        """A gradient by the parameters, from those by Θ, by C's every entry, and by φ (..., 1)."""
        parts = self.parts(params)
        lift = self.lift(parts)
        by_eta = by_means[..., -1]
        by_centres = by_means @ lift.mT
        pulled = lift @ by_covariance
        through_mean = (by_eta[..., None] * parts.centres).sum(axis=-2)
        through_spread = 2 * (parts.spread @ pulled[..., -1:])[..., 0]
        gradient = Parts(
            mean=by_centres[..., 0, :],
            spread=pulled @ lift.mT * (2 - np.eye(self.d)),
            dispersion=by_covariance[..., -1, -1:] * self.adds_dispersion + by_phi,
            slope=through_mean + by_eta[..., :1] * self.origin + through_spread,
            coef=by_eta @ self.to_response.T,
            mean_coef=by_centres[..., 1:, :],
        )
        return self.join(gradient)

    def squeezed(self, params: Array, weights: Array, precision: Array) -> tuple[Array, int]:
        """One fit (K, q) with the spread of x taken out along its weakest direction, and η kept.

        That is the limit of an infinite slope. ``precision`` (d, d) says what is weak. Also returns
        the covariate that has the greatest part in that direction.
        """
        parts = self.parts(params)
        centre = weights @ parts.mean
        gaps = parts.mean - centre
        total = np.tensordot(weights, parts.spread + outer(gaps, gaps), 1)
        _, axes = Basis.of(precision).decompose(total)
        projection = outer(axes[:, 0], np.linalg.inv(axes)[0])
        shrink = np.eye(self.d) - (1 - _SQUEEZE) * projection
        steepening = (1 / _SQUEEZE - 1) * parts.slope[0] @ projection
        shift = np.vstack([centre + self.origin, parts.mean_coef[0]]) @ steepening
        parts = parts._replace(
            mean=centre + gaps @ shrink.T,
            spread=shrink @ parts.spread @ shrink.T,
            slope=parts.slope + steepening,
            coef=parts.coef - shift @ np.linalg.pinv(self.to_response),
        )
        return self.join(parts), int(np.diag(projection).argmax())


class Paired(NamedTuple):
    """A block's rows: the noisy covariates and then y, and the response with the exact covariates.

    In ``measured`` y is less its offset, or missing if it is not Gaussian.
    """

    measured: Measured
    response: Responses


class Roles(NamedTuple):
    """The numbers of the columns of X that are noisy, and exact; and of y, if it is among them."""

    noisy: Array
    exact: Array
    target: int | None

    @property
    def covariates(self) -> Array:
        return np.union1d(self.noisy, self.exact)

    @property
    def is_noisy(self) -> Array:
        """A mask of the entries of ``coef_`` that belong to noisy covariates."""
        return np.isin(self.covariates, self.noisy)

    def joined(self, of_noisy: Array, of_exact: Array) -> Array:
        """Join values for the two kinds of covariate along the last axis, as ``coef_`` has them."""
        order = np.r_[self.noisy, self.exact].argsort()
        return np.concatenate([of_noisy, of_exact], axis=-1)[..., order]


def line_attributes(
    family: Family, roles: Roles, n_components: int, free: Arrays, held: Arrays
) -> tuple[Attribute, ...]:
    """Describe the estimates. ``free`` also has a mask of the dispersion."""
    d = len(roles.noisy)
    covariates = roles.covariates
    intercept = free["intercept"] | held.get("intercept", False)
    location = partial(Attribute, role=Role.LOCATION, owner=SHARED)
    spread = partial(Attribute, role=Role.SPREAD, constraint=Constraint.POSITIVE, owner=SHARED)
    # The intercept takes up the slopes times the origin of x, so it is affine in the parameters.
    found = [
        location("intercept", (), "intercept", free=free["intercept"], listed=intercept),
        location("coef", covariates.shape, "coef[{}]", free=free["coef"], features=covariates),
        spread(
            "dispersion",
            (),
            family.dispersion_label or "",
            free=free["dispersion"],
            listed=family.has_dispersion and not family.has_units,
        ),
    ]
    if family.has_units:
        found.append(spread("squared_scatter", (), "scatter", free=False, root="scatter"))
    latent = gaussian_attributes(
        Structure("full", d),
        n_components,
        free_means=True,
        free_covariances=np.tri(d, dtype=bool),
        free_scale=False,
    )
    found += [replace(attribute, features=roles.noisy) for attribute in latent]
    if d and roles.exact.size:
        found.append(location("means_coef", (d, roles.exact.size), "", listed=False))
    return tuple(found)


class Scales(NamedTuple):
    """The frame of the noisy covariates and then y, and the exact ones' designs for x and y."""

    roles: Roles
    frame: Frame
    design: Design
    response_design: Design

    @property
    def x(self) -> Frame:
        """The frame of the noisy covariates."""
        return take_runs(self.frame, slice(-1))

    @property
    def y(self) -> Frame:
        """The frame of y, in plain numbers."""
        return take_runs(self.frame, -1)

    @property
    def intercept(self) -> bool:
        return self.response_design.intercept

    @property
    def error_variances(self) -> Array:
        """Smallish error variances (d + 1,), in the frame's units."""
        return np.square(self.frame.error / self.frame.scale)

    def standardise(self, family: Family, block: Block) -> Block:
        """The block in the frame's units, with a constant that keeps the density in the user's."""
        measured, response = block.data
        block = standardise(replace(block, data=measured), self.frame)
        constant = block.constant + (0 if family.has_units else family.constant(response))
        response = response._replace(design=self.design.of(response.design))
        return replace(block, data=Paired(block.data, response), constant=constant)

    def coefficients(self, slope: Array, coef: Array) -> Arrays:
        """The intercept and ``coef_`` from β and γ."""
        x = self.x
        y = self.y
        of_noisy = slope * y.scale / x.scale
        others = y.scale * coef @ self.response_design.to_user.T
        intercept = y.centre + others[..., 0] - of_noisy @ x.centre
        return {
            "intercept": intercept * self.intercept,
            "coef": self.roles.joined(of_noisy, others[..., 1:]),
        }

    def estimates(self, parts: Parts) -> Arrays:
        """Parts (..., K, ·) in the user's units. The means are those at the design's centre."""
        centre, unit, _ = self.x
        basis = self.design.basis
        covariances = parts.spread * outer(unit, unit)
        # The product of no dispersions is 1, as a family without one has it.
        dispersion = parts.dispersion[..., 0, :].prod(axis=-1) * self.y.scale**2
        return self.coefficients(parts.slope[..., 0, :], parts.coef[..., 0, :]) | {
            "dispersion": dispersion,
            "squared_scatter": dispersion,
            "means": centre + unit * (basis[0] @ parts.centres),
            "covariances": covariances,
            "variances": diagonal(covariances),
            "means_coef": (basis[1:, 1:] @ parts.mean_coef[..., 0, :, :] * unit).mT,
        }

    def parts(self, estimates: Arrays) -> Parts:
        """The inverse of `estimates`, for one fit."""
        centre, unit, _ = self.x
        y = self.y
        design = self.design
        coef = np.asarray(estimates["coef"])
        of_noisy = coef[self.roles.is_noisy]
        of_exact = coef[~self.roles.is_noisy]
        intercept = estimates["intercept"] - y.centre + of_noisy @ centre
        others = np.r_[intercept * self.intercept, of_exact] / y.scale
        means_coef = estimates.get("means_coef", np.zeros(unit.shape + of_exact.shape))
        means_coef = means_coef / unit[:, None]
        shared = design.from_user(np.c_[-means_coef @ design.centre, means_coef]).T
        return Parts(
            mean=(estimates["means"] - centre) / unit / design.basis[0, 0] + shared[0],
            spread=estimates["covariances"] / outer(unit, unit),
            dispersion=estimates["dispersion"] / y.scale**2,
            slope=of_noisy * unit / y.scale,
            coef=self.response_design.from_user(others[None]),
            mean_coef=shared[1:],
        )
