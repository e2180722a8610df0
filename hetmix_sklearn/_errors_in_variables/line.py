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

_SQUEEZE = 1e-3


class Parts(NamedTuple):
    """Parameters by name: μ (d,), V (d, d), φ (1 or 0,), β (d,), γ (t,) and Γ' (r - 1, d)."""

    mean: Array
    spread: Array
    dispersion: Array
    slope: Array
    coef: Array
    mean_coef: Array


@dataclass(frozen=True)
class Line:
    """All in the frame's units.

    Attributes
    ----------
    origin : array of shape (d,)
        Where 0 is left without an intercept, which otherwise takes it up.
    to_response : array of shape (t, r)
        T, from the design to that of the response.
    has_dispersion : bool
    adds_dispersion : bool
        Whether φ is a variance that adds to that of η. Otherwise it is the last joint parameter.
    shear : array of shape (B, 1, d), or 0
        A slope times w that is taken off η and y. Where the rows lie very close to the line, w and
        y are so correlated that their covariance would otherwise lose its digits.
    """

    n_components: int
    origin: Array
    to_response: Array
    has_dispersion: bool
    adds_dispersion: bool
    shear: Any = 0.0

    @property
    def d(self) -> int:
        return len(self.origin)

    @cached_property
    def layout(self) -> Layout:
        d, (t, r) = self.d, self.to_response.shape
        widths = d, d * (d + 1) // 2, int(self.has_dispersion), d, t, (r - 1) * d
        named = zip(Parts._fields, widths, strict=True)
        return Layout(self.n_components, tuple(Segment(*s, i > 1) for i, s in enumerate(named)))

    def parts(self, params: Array) -> Parts:
        parts = Parts(*(self.layout.view(params, name) for name in Parts._fields))
        shape = *params.shape[:-1], self.to_response.shape[1] - 1, self.d
        return parts._replace(
            spread=parts.spread[..., packed_index(self.d)], mean_coef=parts.mean_coef.reshape(shape)
        )

    def join(self, parts: Parts) -> Array:
        """The inverse of `parts`; the leading axes broadcast."""
        flat = parts._replace(
            spread=pack(parts.spread),
            mean_coef=parts.mean_coef.reshape(
                *parts.mean_coef.shape[:-2], self.layout.segments[-1].width
            ),
        )
        shape = np.broadcast_shapes(*(part.shape[:-1] for part in flat))
        return np.concatenate(
            [np.broadcast_to(part, (*shape, part.shape[-1])) for part in flat], axis=-1
        )

    def lift(self, parts: Parts) -> Array:
        """[I β] (..., d, d + 1), with which (w, η) follows x."""
        identity = np.broadcast_to(np.eye(self.d), parts.spread.shape)
        return np.concatenate([identity, (parts.slope - self.shear)[..., None]], axis=-1)

    def _centres(self, parts: Parts) -> Array:
        """The coefficients (..., r, d) of the mean of x."""
        return np.concatenate([parts.mean[..., None, :], parts.mean_coef], axis=-2)

    def joint(self, params: Array) -> tuple[Array, Array]:
        """Θ (..., r, d + 1) and C (..., d + 1, d + 1)."""
        parts = self.parts(params)
        lift = self.lift(parts)
        means, covariance = self._centres(parts) @ lift, lift.mT @ parts.spread @ lift
        means[..., -1] += parts.coef @ self.to_response
        means[..., 0, -1] += parts.slope @ self.origin
        if self.adds_dispersion:
            covariance[..., -1, -1] += parts.dispersion.sum(axis=-1)
        return means, covariance

    def pull_back(
        self, params: Array, by_means: Array, by_covariance: Array, by_phi: Array
    ) -> Array:
        """A gradient by the parameters, from those by Θ, by C's every entry, and by φ (..., 1)."""
        parts = self.parts(params)
        lift, of_eta = self.lift(parts), by_means[..., -1]
        by_centres, pulled = by_means @ lift.mT, lift @ by_covariance
        by_slope = (of_eta[..., None] * self._centres(parts)).sum(axis=-2) + of_eta[
            ..., :1
        ] * self.origin
        by_slope = by_slope + 2 * (parts.spread @ pulled[..., -1:])[..., 0]
        by_phi = by_covariance[..., -1, -1:] if self.adds_dispersion else by_phi
        return self.join(
            Parts(
                by_centres[..., 0, :],
                pulled @ lift.mT * (2 - np.eye(self.d)),
                by_phi[..., : int(self.has_dispersion)],
                by_slope,
                of_eta @ self.to_response.T,
                by_centres[..., 1:, :],
            )
        )

    def squeezed(self, params: Array, weights: Array, precision: Array) -> tuple[Array, int]:
        """One fit (K, q) with the spread of x taken out along its weakest direction, and η kept.

        That is the limit of an infinite slope. ``precision`` (d, d) says what is weak. Also returns
        the covariate that has the greatest part in that direction.
        """
        parts, basis = self.parts(params), Basis.of(precision)
        centre = weights @ parts.mean
        gaps = parts.mean - centre
        axes = basis.decompose(np.tensordot(weights, parts.spread + outer(gaps, gaps), 1))[1]
        projection = np.outer(axes[:, 0], np.linalg.inv(axes)[0])
        shrink, change = (
            np.eye(self.d) - (1 - _SQUEEZE) * projection,
            (1 / _SQUEEZE - 1) * parts.slope[0] @ projection,
        )
        moved = np.vstack([centre + self.origin, parts.mean_coef[0]]) @ change
        params = self.join(
            parts._replace(
                mean=centre + gaps @ shrink.T,
                spread=shrink @ parts.spread @ shrink.T,
                slope=parts.slope + change,
                coef=parts.coef - moved @ np.linalg.pinv(self.to_response),
            )
        )
        return params, int(np.diag(projection).argmax())
