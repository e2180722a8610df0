"""From the rows and the estimates that users see to those of the model, and back."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.records import take_runs
from .._core.table import SHARED, Attribute, Constraint, Role
from .._gaussian.measured import Measured, standardise
from .._gaussian.structure import Structure
from .._gaussian.table import gaussian_attributes
from .._glm.design import Design
from .._glm.family import Family, Responses
from .._linalg.packed import diagonal, outer
from .._typing import Array, Arrays
from .line import Parts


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
    family: Family, roles: Roles, n_components: int, intercept: bool, dispersion: bool
) -> tuple[Attribute, ...]:
    """Describe the estimates. ``intercept`` and ``dispersion`` say whether those are free."""
    d = len(roles.noisy)
    covariates = roles.covariates
    location = partial(Attribute, role=Role.LOCATION, owner=SHARED)
    spread = partial(Attribute, role=Role.SPREAD, constraint=Constraint.POSITIVE, owner=SHARED)
    # The intercept takes up the slopes times the origin of x, so it is affine in the parameters.
    found = [
        location("intercept", (), "intercept", free=intercept, listed=intercept),
        location("coef", covariates.shape, "coef[{}]", features=covariates),
        spread(
            "dispersion",
            (),
            family.dispersion_label or "",
            free=dispersion,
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
