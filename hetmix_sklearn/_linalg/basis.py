"""Steps and charts that keep a spread valid.

All the work is done in a basis where the rows' typical precision (V + S_i)⁻¹ is the identity, so
nothing depends on units, and an eigenvalue of V is the true share of the observed variance.
"""

from typing import NamedTuple

import numpy as np

from .._typing import Array
from .chart import Chart
from .packed import congruence, diagonal, lower, outer, pack, packed_index
from .spreads import SMALLEST_PIVOT, TINY, eigh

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
