"""A fit, with the estimates that users see as one flat vector."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.mixture import Mixture
from .._execution.rows import Rows
from .._optimize.climb import Stopping
from .._typing import Array, Arrays


def flatten(estimates: Arrays) -> Array:
    """Arrays with B first as one array (B, Q)."""
    return np.concatenate([value.reshape(len(value), -1) for value in estimates.values()], axis=1)


@dataclass(frozen=True)
class Fit:
    """Parameters (K, q) at a maximum of the model's likelihood on the rows."""

    model: Mixture
    rows: Rows
    params: Array
    stop: Stopping

    @cached_property
    def estimates(self) -> Arrays:
        return {name: value[0] for name, value in self.model.estimates(self.params[None]).items()}

    def unflatten(self, flat: Array) -> Arrays:
        """(Q, ...) as arrays shaped like the estimates, with the further axes last."""
        cuts = np.cumsum([value.size for value in self.estimates.values()])[:-1]
        return {
            name: piece.reshape(value.shape + flat.shape[1:])
            for (name, value), piece in zip(
                self.estimates.items(), np.split(flat, cuts), strict=True
            )
        }

    def flat(self, arrays: Arrays) -> Array:
        """The inverse of `unflatten` for masks; an estimate that is left out gets False."""
        masks = (np.broadcast_to(arrays.get(k, False), v.shape) for k, v in self.estimates.items())
        return np.concatenate([mask.ravel() for mask in masks])

    def share_jacobian(self, params: Array) -> Array:
        """Derivatives of the weights by all the flat parameters, (B, K, P)."""
        jacobian = self.model.mixing.share_jacobian(self.model.split(params)[0])
        return np.pad(jacobian, [(0, 0), (0, 0), (0, self.model.layout.size - jacobian.shape[-1])])

    @cached_property
    def jacobian(self) -> Array:
        """Derivatives of the flat estimates by the flat parameters, (Q, P).

        An affine map sends imaginary unit vectors to its exact slopes, however far its origin is.
        """
        layout = self.model.layout
        slopes = flatten(
            self.model.affine_estimates(1j * np.eye(layout.size)[:, layout.index])
        ).imag
        return np.vstack([self.share_jacobian(self.params[None])[0], slopes.T])
