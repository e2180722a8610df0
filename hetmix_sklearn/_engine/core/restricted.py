"""The restricted likelihood (REML) of one normal component, from passes of the ordinary one.

The log-likelihood ℓ is quadratic in the locations β, with an information I that depends on the
spreads θ alone. The maximum of ℓ - ½ log|I| is at the restricted estimate of θ, and at the
generalised least-squares β that goes with it.

Let β vary normally about its value, with the covariance I⁻¹. The gradient of ℓ - ½ log|I| is then
the expected gradient of ℓ, and its information the expected one less ½ tr(I⁻¹ I_j I⁻¹ I_k), where
I_j = ∂I/∂θ_j. All sums are at most quadratic in β, so two points on each axis of I⁻¹ give these
exactly.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ..._typing import Array
from .block import map_arrays
from .matrices import SMALLEST_PIVOT
from .mixture import Mixture
from .protocol import Sums


def pseudo_root(information: Array) -> tuple[Array, Array]:
    """F (..., p, p) with F F' the pseudo-inverse of an information; the log of its determinant.

    A direction that no row determines is a column of zeros, and has no part in the determinant.
    """
    values, vectors = np.linalg.eigh(np.nan_to_num(information))
    known = values > SMALLEST_PIVOT * values[..., -1:]
    values = np.where(known, values, 1)
    return vectors * (known / np.sqrt(values))[..., None, :], np.log(values).sum(axis=-1)


def _expected(here: Array, around: Array) -> Array:
    """The mean of a quadratic (B, ...), from its values (B 2 p, ...) one deviation to each side."""
    return here + (around.reshape(len(here), -1, *here.shape[1:]) - here[:, None]).sum(axis=1) / 2


@dataclass(frozen=True, kw_only=True)
class RestrictedMixture(Mixture):
    """One component whose locations are integrated out of the likelihood.

    Attributes
    ----------
    locations : array of shape (P, p)
        The directions of the flat parameters that move the mean and nothing else.
    n_slopes : int
        How many other locations there are. They move the covariance too, and stay in.
    """

    locations: Array
    n_slopes: int

    @cached_property
    def plain(self) -> Mixture:
        """The same model with its ordinary likelihood."""
        return Mixture(self.mixing, self.components, self.backend)

    def restricted_sums(
        self, plain_pass: Callable[..., Sums], params: Array, replicates: Array, information: bool
    ) -> Sums:
        """The sums of all rows, given ``plain_pass(params, replicates, information)``."""
        here: Any = plain_pass(params, replicates, True)
        to_working = self.chart(params, here, self.gradient(params, here)).to_working
        working = self.locations if to_working is None else to_working @ self.locations
        root, log_determinant = pseudo_root(
            working.mT @ self.labelled_information(params, here) @ working
        )
        steps = (self.locations @ root).mT
        moved = (params + np.hstack([steps, -steps])).reshape(-1, *params.shape[1:])
        around: Any = plain_pass(moved, replicates.repeat(2 * steps.shape[1]), information)
        louis = None
        if information:
            sides = self.labelled_information(moved, around)
            up, down = np.split(sides.reshape(len(params), -1, *sides.shape[1:]), 2, axis=1)
            changes = self.split((working @ root).mT[:, None] @ (up - down) / 2).components
            traces = np.einsum("nabj,nabk->njk", changes, changes)[:, None]
            complete = _expected(here.louis.complete, around.louis.complete) - traces / 2
            louis = here.louis._replace(complete=complete)
        return here._replace(
            log_likelihood=here.log_likelihood - log_determinant / 2,
            components=map_arrays(_expected, here.components, around.components),
            louis=louis,
        )
