"""Local coordinates for Newton steps and standard errors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._typing import Array


class Chart(NamedTuple):
    """Unconstrained coordinates u around the current parameters.

    They are scaled so that, were the labels known, a unit of u would be about a standard error.
    That makes steps and tolerances free of the data's units. A coordinate that would move a
    fixed parameter moves nothing.

    Attributes
    ----------
    jacobian : array of shape (B, P, P)
        dθ/du at u = 0.
    curvature : array of shape (B, P, P)
        Σ_j (∂ℓ/∂θ_j) ∂²θ_j/∂u², the chart's own share of the Hessian.
    move : callable
        From u (B, P) to valid parameters (B, K, q).
    boundary : boolean array of shape (B, K, q)
        The parameters of a spread that is zero in some direction.
    to_working : array of shape (B, P, P), or None for the identity
        From a change of θ to one of the linear coordinates in which `Terms.derivatives` works.
    """

    jacobian: Array
    curvature: Array
    move: Callable[[Array], Array]
    boundary: Array
    to_working: Array | None = None

    @classmethod
    def linear(cls, params: Array, jacobian: Array, index: Array) -> "Chart":
        """The chart θ + J u of parameters with no constraint; ``index`` is that of their layout."""
        return cls(
            jacobian,
            np.zeros(jacobian.shape),
            lambda coordinates: params + (jacobian @ coordinates[..., None])[:, index, 0],
            np.zeros(params.shape, dtype=bool),
        )

    def followed_by(self, other: "Chart") -> "Chart":
        """The chart of these parameters and then the other's. Only those may have `to_working`."""
        size = self.jacobian.shape[-1]

        def joined(first: Array, second: Array) -> Array:
            total = size + second.shape[-1]
            matrices = np.zeros((len(second), total, total))
            matrices[:, :size, :size] = first
            matrices[:, size:, size:] = second
            return matrices

        def move(coordinates: Array) -> Array:
            return np.dstack([self.move(coordinates[:, :size]), other.move(coordinates[:, size:])])

        return Chart(
            joined(self.jacobian, other.jacobian),
            joined(self.curvature, other.curvature),
            move,
            np.dstack([self.boundary, other.boundary]),
            None if other.to_working is None else joined(np.eye(size), other.to_working),
        )
