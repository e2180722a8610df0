"""The parameters of the model, and the joint normal distribution of w and η that they imply.

With u the design of the exact covariates, whose first column is 1, a component has
    x ~ N(μ + Γ u[1:], V),   η = β'(x + origin) + γ' T u,   w = x + error.
So (w, η) has the mean Θ'u and a covariance C, of which only the design differs between rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._core.layout import Layout, Segment
from .._linalg.basis import Basis
from .._linalg.packed import outer, pack, packed_index
from .._typing import Array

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
