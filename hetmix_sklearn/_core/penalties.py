"""The regularization that keeps spreads away from zero."""

from typing import NamedTuple

import numpy as np

from .._linalg.basis import Basis
from .._linalg.packed import congruence, lower
from .._linalg.spreads import SMALLEST_PIVOT, SMALLEST_VARIANCE
from .._typing import Array


class Regularization(NamedTuple):
    """(c/2) Σ_k [log|V_k| - log|V_k + S̄|], for spreads (B, K, G, s, s).

    It is about 0 for a spread far wider than the typical error, and -∞ for a singular one.

    Attributes
    ----------
    strength : array of shape (K, 1, 1)
        c, and 0 for a spread that is fixed.
    error : array of shape (G, s, s)
        S̄.
    """

    strength: Array
    error: Array

    def _shares(self, spreads: Array) -> tuple[Array, Array]:
        """λ and W such that (V + S̄)⁻¹ = W W' and V⁻¹ = W diag(1/λ) W'."""
        floored = spreads + SMALLEST_VARIANCE * np.eye(spreads.shape[-1])
        whiten = Basis.of(floored + self.error).forward
        shares, vectors = Basis(whiten, whiten.mT).decompose(floored)
        return np.maximum(shares, SMALLEST_PIVOT), vectors

    def value(self, spreads: Array) -> Array:
        """The term (B,) that is added to the log-likelihood; NaN for a run that is not finite."""
        sound = np.isfinite(spreads).all(axis=(1, 2, 3, 4))
        values = np.full(len(spreads), np.nan)
        logs = np.log(self._shares(spreads[sound])[0])
        values[sound] = (self.strength * logs).sum(axis=(1, 2, 3)) / 2
        return values

    def inverses(self, spreads: Array) -> tuple[Array, Array]:
        """V⁻¹ and (V + S̄)⁻¹. The gradient is c/2 times the first less the second."""
        shares, vectors = self._shares(np.nan_to_num(spreads, posinf=0, neginf=0))
        return (vectors / shares[..., None, :]) @ vectors.mT, vectors @ vectors.mT

    def information(self, spreads: Array, root: Array) -> Array:
        """Minus the Hessian (B, K, G, e, e) by packed entries, in the basis with inverse ``root``.

        Along symmetric E and F, that of log|V| is tr(V⁻¹ E V⁻¹ F).
        """
        own, total = (congruence(root @ a @ root.mT) for a in self.inverses(spreads))
        a, b = lower(spreads.shape[-1])
        return self.strength[..., None] * (own - total) * np.where(a == b, 0.5, 1)[:, None]
