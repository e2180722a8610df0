"""From the parameters of the model to the estimates that users see, and back."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.table import SHARED, Attribute, Constraint, Role
from .._gaussian.measured import standardise
from .._gaussian.structure import Structure
from .._gaussian.table import gaussian_attributes
from .._glm.design import Design
from .._glm.family import Family
from .._linalg.packed import diagonal, outer
from .._typing import Array, Arrays
from .line import Parts
from .terms import Paired


class Roles(NamedTuple):
    """The numbers of the columns of X that are noisy, and exact; and of y, if it is among them."""

    noisy: Array
    exact: Array
    target: int | None

    @property
    def covariates(self) -> Array:
        return np.union1d(self.noisy, self.exact)

    @property
    def places(self) -> Array:
        """Where the noisy and then the exact covariates stand in ``coef_``."""
        return np.concatenate([self.noisy, self.exact]).argsort().argsort()


def line_attributes(
    family: Family, roles: Roles, n_components: int, intercept: bool, dispersion: bool
) -> tuple[Attribute, ...]:
    """``intercept`` and ``dispersion`` say whether those are estimated."""
    d, spread = len(roles.noisy), {"role": Role.SPREAD, "constraint": Constraint.POSITIVE}
    spread = cast(Any, spread | {"owner": SHARED})
    # The intercept takes up the slopes times the origin of x, so it is affine in the parameters.
    found = [
        Attribute(
            "intercept", (), "intercept", Role.LOCATION, intercept, owner=SHARED, listed=intercept
        ),
        Attribute(
            "coef",
            roles.covariates.shape,
            "coef[{}]",
            Role.LOCATION,
            owner=SHARED,
            features=roles.covariates,
        ),
        Attribute(
            "dispersion",
            (),
            family.dispersion_label or "",
            free=dispersion,
            listed=family.has_dispersion and not family.has_units,
            **spread,
        ),
    ]
    if family.has_units:
        found.append(
            Attribute("squared_scatter", (), "scatter", free=False, root="scatter", **spread)
        )
    latent = gaussian_attributes(
        Structure("full", d), n_components, True, np.tri(d, dtype=bool), False
    )
    found += [replace(attribute, features=roles.noisy) for attribute in latent]
    if d and len(roles.exact):
        found.append(
            Attribute(
                "means_coef", (d, len(roles.exact)), "", Role.LOCATION, owner=SHARED, listed=False
            )
        )
    return tuple(found)


class Scales(NamedTuple):
    """The frame of the noisy covariates and then y, and the exact ones' designs for x and y."""

    roles: Roles
    frame: Frame
    design: Design
    response_design: Design

    @property
    def origin(self) -> Array:
        """`Line.origin`."""
        centre, scale, _ = self.frame
        return centre[:-1] / scale[:-1] * (not self.response_design.intercept)

    def standardise(self, family: Family, block: Block) -> Block:
        measured, response = block.data
        block = standardise(replace(block, data=measured), self.frame)
        constant = block.constant + (0 if family.has_units else family.constant(response))
        response = response._replace(design=self.design.of(response.design))
        return replace(block, data=Paired(block.data, response), constant=constant)

    def coefficients(self, slope: Array, coef: Array) -> Arrays:
        """The intercept and ``coef_`` from β and γ."""
        centre, scale, _ = self.frame
        slopes, others = (
            slope * scale[-1] / scale[:-1],
            scale[-1] * coef @ self.response_design.to_user.T,
        )
        intercept = centre[-1] + others[..., 0] - slopes @ centre[:-1]
        joined = np.concatenate([slopes, others[..., 1:]], axis=-1)
        return {
            "intercept": intercept * self.response_design.intercept,
            "coef": joined[..., np.argsort(self.roles.places)],
        }

    def estimates(self, parts: Parts) -> Arrays:
        """Parts (..., K, ·) in the user's units. The means are those at the design's centre."""
        (centre, scale, _), basis = self.frame, self.design.basis
        unit, mean_coef = scale[:-1], parts.mean_coef[..., 0, :, :]
        covariances, phi = (
            parts.spread * outer(unit, unit),
            parts.dispersion[..., 0, :].prod(axis=-1),
        )
        return self.coefficients(parts.slope[..., 0, :], parts.coef[..., 0, :]) | {
            "dispersion": phi * scale[-1] ** 2,
            "squared_scatter": phi * scale[-1] ** 2,
            "means": centre[:-1]
            + unit * (parts.mean * basis[0, 0] + basis[0, 1:] @ parts.mean_coef),
            "covariances": covariances,
            "variances": diagonal(covariances),
            "means_coef": (basis[1:, 1:] @ mean_coef * unit).mT,
        }

    def parts(self, estimates: Arrays, has_dispersion: bool) -> Parts:
        """The inverse of `estimates`, for one fit."""
        (centre, scale, _), d, design = self.frame, len(self.roles.noisy), self.design
        coef, unit = np.asarray(estimates["coef"])[self.roles.places], scale[:-1]
        intercept = estimates["intercept"] - centre[-1] + coef[:d] @ centre[:-1]
        others = np.r_[intercept * self.response_design.intercept, coef[d:]] / scale[-1]
        slopes = (
            np.asarray(estimates.get("means_coef", np.zeros((d, len(coef) - d)))) / unit[:, None]
        )
        shared = design.from_user(np.c_[-slopes @ design.centre, slopes])
        return Parts(
            ((estimates["means"] - centre[:-1]) / unit) / design.basis[0, 0] + shared[:, 0],
            estimates["covariances"] / outer(unit, unit),
            np.full(int(has_dispersion), estimates["dispersion"] / scale[-1] ** 2),
            coef[:d] * unit / scale[-1],
            self.response_design.from_user(others[None])[0],
            shared[:, 1:].T,
        )
