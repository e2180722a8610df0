"""The parameters of the line, the Gaussian model that they imply, and the user's units.

With u the design of the exact covariates, whose first column is 1, a component has
    x ~ N(μ + B u[1:], D V D),   D = diag exp(Γ U u),   ε ~ N(β'origin + γ' T u, φ).
That is the Gaussian model of (x, ε), which a row shows through the projection to (x, β'x + ε).

Each component has its own mean μ and spread V. All share the rest: the dispersion φ, the slopes β
of the noisy covariates, the coefficients γ of the exact ones and the intercept, and the
coefficients B and Γ by which the means and spreads of x follow the exact ones.
"""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import orth

from ..._engine.core.block import Block, Frame, take_runs
from ..._engine.core.charts import Basis
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import diagonal, outer, pack, packed_index
from ..._engine.core.table import SHARED, Attribute, Constraint, Role
from ..._typing import Array, Arrays
from ..gaussian.measured import Measured, standardise
from ..gaussian.structure import Structure, gaussian_attributes
from ..glm.design import RANK_TOLERANCE, Design
from ..glm.family import Family

# `Line.squeezed` leaves this share of the standard deviation of x, so that the slope stays finite.
_SQUEEZE = 1e-3
ORTHOGONAL = "squared_orthogonal_scatter"


class Parts(NamedTuple):
    """Parameters: μ (d,), V (d, d), φ (1,), β (d,), γ (t,), B' (r - 1, d) and Γ (d s,)."""

    mean: Array
    spread: Array
    dispersion: Array
    slope: Array
    coef: Array
    mean_coef: Array
    spread_coef: Any = 0.0

    @property
    def regression(self) -> Array:
        """β and γ side by side."""
        return np.concatenate([self.slope, self.coef], axis=-1)


@dataclass(frozen=True)
class Line:
    """The map from the parameters to the Gaussian model of (x, ε), all in the frame's units.

    Attributes
    ----------
    origin : array of shape (d,)
        The frame's centre of x, in its units. It is 0 if an intercept takes that up.
    to_response : array of shape (t, r)
        T, from the design to that of the response.
    to_spread : array of shape (s, r)
        U, from the design to that of the spreads.
    fixed_dispersion : float
        φ, or NaN if that is among the parameters. It is 1 for a family that has none.
    adds_dispersion : bool
        Whether φ is the variance of ε. Otherwise that is 0, and φ is the family's own.
    """

    n_components: int
    origin: Array
    to_response: Array
    to_spread: Array
    fixed_dispersion: float
    adds_dispersion: bool

    @property
    def d(self) -> int:
        """The number of noisy covariates."""
        return len(self.origin)

    @cached_property
    def fits_dispersion(self) -> bool:
        return bool(np.isnan(self.fixed_dispersion))

    @cached_property
    def layout(self) -> Layout:
        d = self.d
        t, r = self.to_response.shape
        segments = (
            Segment("mean", d),
            Segment("spread", d * (d + 1) // 2),
            Segment("dispersion", int(self.fits_dispersion), shared=True),
            Segment("slope", d, shared=True),
            Segment("coef", t, shared=True),
            Segment("mean_coef", (r - 1) * d, shared=True),
            Segment("spread_coef", d * len(self.to_spread), shared=True),
        )
        return Layout(self.n_components, segments)

    def parts(self, params: Array) -> Parts:
        """Name the parameters (..., q), and unpack their matrices."""
        flat = Parts(*(params[..., columns] for columns in self.layout.columns.values()))
        if not self.fits_dispersion:
            flat = flat._replace(dispersion=np.full(params[..., :1].shape, self.fixed_dispersion))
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

    @cached_property
    def _corners(self) -> Array:
        """The parameters (q + 1, .) of the Gaussian model at each unit vector, and last at 0."""
        n = self.layout.width + 1
        parts = self.parts(np.eye(n, n - 1))
        of_y = parts.coef @ self.to_response
        columns = [
            parts.mean,
            of_y[:, 0] + parts.slope @ self.origin,
            pack(parts.spread),
            np.zeros((n, self.d)),
            parts.dispersion * self.adds_dispersion,
            *parts.mean_coef.transpose(2, 0, 1),
            of_y[:, 1:],
            parts.spread_coef,
            np.zeros((n, len(self.to_spread))),
        ]
        return np.column_stack(columns)

    @cached_property
    def placement(self) -> Array:
        """The slopes (q, .) of `placed`."""
        return self._corners[:-1] - self._corners[-1]

    def placed(self, params: Array) -> Array:
        """The parameters of the Gaussian model, from those (..., q) of the line."""
        return params @ self.placement + self._corners[-1]

    def columns_of(self, *names: str) -> Array:
        """The places of some segments among the q, in this order."""
        return np.r_[*(self.layout.columns[name] for name in names)]

    @cached_property
    def movers(self) -> Array:
        """The matrix (q, .) that adds the derivatives along each direction to its parameter's.

        The directions move the mean, and then the covariance. A slope has one of each kind.
        """
        of_mean = "mean", "coef", "mean_coef", "slope"
        of_covariance = "spread", "dispersion", "spread_coef", "slope"
        return np.eye(self.layout.width)[:, self.columns_of(*of_mean, *of_covariance)]

    def with_spread_design(self, data: Measured) -> Measured:
        if not len(self.to_spread):
            return data
        return data._replace(spread_design=np.tensordot(self.to_spread, data.mean_design, 1))

    def shear(self, params: Array, sign: int) -> Array:
        """The matrices (B, m, m) that add ``sign`` times β'x to the last value."""
        matrices = np.tile(np.eye(self.d + 1), (len(params), 1, 1))
        matrices[:, -1, :-1] = sign * self.layout.view(params[:, 0], "slope")
        return matrices

    def projected(self, params: Array, data: Measured) -> Measured:
        """The rows as the Gaussian model reads them, with a projection for each run (B, K, q)."""
        projection = np.zeros((self.d + 1, self.d + 2, len(params), 1))
        projection[:, :-1, :, 0] = self.shear(params, 1).transpose(1, 2, 0)
        return self.with_spread_design(data)._replace(projection=projection)

    def regressors(self, x: Array, design: Array) -> Array:
        """What β and γ multiply (d + t, ..., n), from values (d, ..., n) and the design."""
        found = np.empty((self.d + len(self.to_response), *x.shape[1:]))
        np.add(x.T, self.origin, out=found[: self.d].T)
        found[self.d :].swapaxes(0, -2)[:] = self.to_response @ design[:, 0]
        return found

    def distances(self, parts: Parts, data: Measured) -> Array:
        """How far (R, n) each measured y lies above the line of one fit, at the measured x."""
        regressors = self.regressors(data.values[:-1], data.mean_design)
        return data.values[-1] - np.tensordot(parts.regression, regressors, 1)

    def squeezed(self, params: Array, weights: Array, precision: Array) -> tuple[Array, int]:
        """One fit (K, q) with the spread of x taken out along its weakest direction, and η kept.

        That is the limit of an infinite slope. ``precision`` (d, d) says what is weak. Also returns
        the covariate that has the greatest part in that direction.
        """
        parts = self.parts(params)
        weights = weights / weights.sum()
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
    family: Family, roles: Roles, n_components: int, free: Arrays, held: Arrays, orthogonal: bool
) -> tuple[Attribute, ...]:
    """Describe the estimates, from masks of the ``free`` and the ``held`` ones.

    ``free`` has a "spread_coef" only if the spreads follow covariates.
    """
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
    if orthogonal:
        across = spread(ORTHOGONAL, (), "", free=False, root="orthogonal_scatter")
        found.append(replace(across, listed=False, linear=False))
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
    if (follows := free.get("spread_coef")) is not None:
        slopes = location("spread_coef", (d, roles.exact.size), "", free=follows, listed=False)
        found.append(replace(slopes, role=Role.SPREAD))
    return tuple(found)


def squared_orthogonal_scatter(estimates: Arrays) -> Array:
    """The intrinsic variance at right angles to the line."""
    return estimates["dispersion"] / (1 + np.square(estimates["coef"]).sum(axis=-1))


class Scales(NamedTuple):
    """The frame of the noisy covariates and then y, and the exact ones' designs for x and y.

    ``follows`` marks the exact covariates on which the spreads of x depend.
    """

    roles: Roles
    frame: Frame
    design: Design
    response_design: Design
    follows: Array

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
    def to_response(self) -> Array:
        """`Line.to_response`. Without an intercept, the design of y is a part of that of x."""
        if self.intercept:
            return np.eye(self.design.basis.shape[1])
        return self.design.from_user(self.response_design.to_user.T)

    @property
    def to_spread(self) -> Array:
        """`Line.to_spread`: an orthonormal basis of the columns that the spreads follow."""
        columns = self.design.own_columns[self.follows]
        return orth(columns.T, RANK_TOLERANCE).T if len(columns) else columns

    def standardise(self, family: Family, block: Block) -> Block:
        """The block in the frame's units, with a constant that keeps the density in the user's."""
        response = block.data.response
        block = standardise(block, self.frame)
        constant = block.constant + (0 if family.has_units else family.constant(response))
        return replace(block, constant=constant).with_data(
            mean_design=self.design.of(response.design), response=response._replace(design=None)
        )

    def coefficients(self, regression: Array) -> Arrays:
        """The intercept and ``coef_``, from β and γ side by side."""
        x = self.x
        y = self.y
        slope, coef = np.split(regression, [len(x.scale)], axis=-1)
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
        to_user = self.design.basis[1:]
        covariances = parts.spread * outer(unit, unit)
        dispersion = parts.dispersion[..., 0, 0] * self.y.scale**2
        found = self.coefficients(parts.regression[..., 0, :]) | {
            "dispersion": dispersion,
            "squared_scatter": dispersion,
            "means": centre + unit * parts.mean,
            "covariances": covariances,
            "variances": diagonal(covariances),
            "means_coef": (to_user[:, 1:] @ parts.mean_coef[..., 0, :, :] * unit).mT,
        }
        if self.follows.any():
            slopes = parts.spread_coef[..., 0, :].reshape(*dispersion.shape, len(unit), -1)
            # Collinear columns share an effect.
            used = self.follows | self.design.aliased[1:]
            found["spread_coef"] = slopes @ self.to_spread @ to_user.T * used
        return found | {ORTHOGONAL: squared_orthogonal_scatter(found)}

    def parts(self, estimates: Arrays) -> Parts:
        """The inverse of `estimates`, for one fit."""
        centre, unit, _ = self.x
        y = self.y
        coef = np.asarray(estimates["coef"])
        of_noisy = coef[self.roles.is_noisy]
        of_exact = coef[~self.roles.is_noisy]
        intercept = estimates["intercept"] - y.centre + of_noisy @ centre
        others = np.r_[intercept * self.intercept, of_exact] / y.scale
        from_user = self.design.dual[1:]
        level = np.zeros(unit.shape + of_exact.shape)
        spread_coef = estimates.get("spread_coef", level) @ from_user
        return Parts(
            mean=(estimates["means"] - centre) / unit,
            spread=estimates["covariances"] / outer(unit, unit),
            dispersion=estimates["dispersion"] / y.scale**2,
            slope=of_noisy * unit / y.scale,
            coef=self.response_design.from_user(others[None]),
            mean_coef=(estimates.get("means_coef", level) @ from_user[:, 1:]).T / unit,
            spread_coef=(spread_coef @ self.to_spread.T).ravel(),
        )
