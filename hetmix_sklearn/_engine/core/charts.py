"""Local coordinates, and the steps and the penalty that keep a spread valid.

All the work is done in a basis where the rows' typical precision (V + S_i)⁻¹ is the identity, so
nothing depends on units, and an eigenvalue of V is the true share of the observed variance.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from .matrices import (
    SMALLEST_PIVOT,
    SMALLEST_VARIANCE,
    TINY,
    congruence,
    diagonal,
    eigh,
    lower,
    outer,
    pack,
    packed_index,
)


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


# A true share of the observed variance below this is what is left of converging to zero.
ZERO_SHARE = 1e-9


class Basis(NamedTuple):
    """F with F' P F = I for a precision P, and its inverse."""

    forward: Array
    inverse: Array

    @classmethod
    def of(cls, precision: Array, lengths: Array | None = None) -> "Basis":
        """The basis of ``precision``, whose diagonal is first rescaled to ``lengths`` if given."""
        scale = np.sqrt(diagonal(precision))
        values, vectors = eigh(precision / outer(scale, scale))
        roots = np.sqrt(np.maximum(values, SMALLEST_PIVOT / 10))[..., None, :]
        scale = (scale if lengths is None else np.sqrt(lengths))[..., :, None]
        return cls(vectors / roots / scale, (vectors * roots * scale).mT)

    @classmethod
    def along_axes(cls, precision: Array) -> "Basis":
        """The basis nearest to the axes, in which uncorrelated features are not mixed."""
        forward, inverse = cls.of(precision)
        scale = np.sqrt(diagonal(precision))
        directions = forward * scale[..., :, None]
        directions /= np.linalg.norm(directions, axis=-2, keepdims=True)
        return cls(forward @ directions.mT, directions @ inverse)

    def decompose(
        self, spread: Array, change: Array | None = None, barrier: Array | None = None
    ) -> tuple[Array, Array]:
        """λ ≥ 0, ascending, and F such that F diag(λ) F' is nearest to V + P⁻¹ change P⁻¹.

        A ``barrier`` b (..., 1) takes b log λ off half the squared distance, so that λ > 0.
        """
        whitened = self.inverse @ spread @ self.inverse.mT
        if change is not None:
            whitened = whitened + self.forward.mT @ change @ self.forward
        values, vectors = eigh(whitened)
        kept = np.maximum(values, 0)
        if barrier is not None:
            # The positive root of λ - b/λ = value, in a form that cancels no digits.
            kept += 2 * barrier / (np.hypot(values, 2 * np.sqrt(barrier)) + abs(values) + TINY)
        return kept, self.forward @ vectors

    def step(
        self, spread: Array, change: Array | None = None, barrier: Array | None = None
    ) -> Array:
        """V + P⁻¹ change P⁻¹, with negative eigenvalues set to zero.

        With change = mean(z z' - P) and z = P (w - μ) this is a Fisher scoring step. When all
        rows share one error it is the exact maximum, scatter minus error (Thamerus, Appendix A).
        """
        values, vectors = self.decompose(spread, change, barrier)
        return (vectors * values[..., None, :]) @ vectors.mT

    def chart(self, spread: Array, gradient: Array, counts: Array) -> Chart:
        """The chart V(E) = F (√Λ + E)(√Λ + E)' F', E lower triangular.

        V = 0 is an ordinary point of this chart, so Newton steps reach it and can leave it.
        ``gradient`` (..., m), E and the results are packed; ``counts`` broadcasts to (..., 1).
        """
        size = spread.shape[-1]
        i, j = lower(size)
        values, vectors = self.decompose(spread)
        # Largest first, so that the columns of E which span the null space come last.
        values = values[..., ::-1]
        vectors = vectors[..., ::-1]
        roots = np.sqrt(np.where(values < ZERO_SHARE, 0, values))
        on_diagonal = i == j
        unit = 1 / np.sqrt(counts * (values[..., j] + 0.25) * (1 + on_diagonal))
        jacobian = congruence(vectors) * (roots[..., j] * unit * (1 + on_diagonal))[..., None, :]

        twice_gradient = gradient[..., packed_index(size)] * (1 + np.eye(size))
        whitened = vectors.mT @ twice_gradient @ vectors
        curvature = whitened[..., i[:, None], i] * (j[:, None] == j) * outer(unit, unit)

        def move(coordinates: Array) -> Array:
            factor = np.zeros(vectors.shape)
            factor[..., i, j] = coordinates * unit + roots[..., j] * on_diagonal
            factor *= (factor**2).sum(axis=-2, keepdims=True) >= ZERO_SHARE
            factor = vectors @ factor
            return pack(factor @ factor.mT)

        return Chart(jacobian, curvature, move, np.broadcast_to(roots[..., -1:] == 0, unit.shape))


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
