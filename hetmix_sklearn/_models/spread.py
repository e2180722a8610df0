"""Covariance matrices and variances as parameters: steps and charts that keep them valid.

A spread is a stack (..., s, s) of positive semi-definite matrices; a variance has s = 1. All the
work is done in a basis where the rows' typical precision (V + S_i)⁻¹ is the identity, so nothing
depends on units, and an eigenvalue of V is the true share of the observed variance.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from .._typing import Array
from .protocol import Chart

# Exact rows under a zero variance have infinite density. These two limits of float64, relative
# to the spread of the data and of the component, keep such a fit finite until it is recognised.
SMALLEST_VARIANCE = 1e-26
SMALLEST_PIVOT = 1e-12
THINNEST = 100 * SMALLEST_PIVOT
# A true share of the observed variance below this is what is left of converging to zero.
ZERO_SHARE = 1e-9


@cache
def lower(size: int) -> tuple[Array, Array]:
    """Row and column of each entry of a packed lower triangle."""
    return np.tril_indices(size)


@cache
def packed_index(size: int) -> Array:
    """Position in the packed lower triangle of each entry of a symmetric matrix."""
    rows, columns = lower(size)
    index = np.empty((size, size), dtype=np.intp)
    index[rows, columns] = index[columns, rows] = np.arange(len(rows))
    return index


def pack(matrices: Array) -> Array:
    rows, columns = lower(matrices.shape[-1])
    return matrices[..., rows, columns]


def diagonal(matrices: Array) -> Array:
    return np.diagonal(matrices, axis1=-2, axis2=-1)


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def congruence(transform: Array) -> Array:
    """The matrix (..., m, m) that takes a packed X to the packed A X A', for A (..., s, s)."""
    i, j = lower(transform.shape[-1])
    left, right = transform[..., i, :], transform[..., j, :]
    return (left[..., i] * right[..., j] + left[..., j] * right[..., i]) / (1 + (i == j))


def _eigh(matrices: Array) -> tuple[Array, Array]:
    if matrices.shape[-1] == 1:
        return matrices[..., 0], np.ones_like(matrices)
    return np.linalg.eigh(matrices)


def square_root(matrices: Array) -> Array:
    """F with F F' equal to the given matrices, which may be singular or badly scaled."""
    scale = np.sqrt(np.maximum(diagonal(matrices), 0))
    divisor = np.where(scale > 0, scale, 1)
    values, vectors = _eigh(matrices / outer(divisor, divisor))
    return scale[..., :, None] * vectors * np.sqrt(np.maximum(values, 0))[..., None, :]


class Basis(NamedTuple):
    """F with F' P F = I for a precision P, and its inverse."""

    forward: Array
    inverse: Array

    @classmethod
    def of(cls, precision: Array, lengths: Array | None = None) -> "Basis":
        """The basis of ``precision``, whose diagonal is first rescaled to ``lengths`` if given."""
        scale = np.sqrt(diagonal(precision))
        values, vectors = _eigh(precision / outer(scale, scale))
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

    def decompose(self, spread: Array, change: Array | None = None) -> tuple[Array, Array]:
        """λ ≥ 0, ascending, and F such that F diag(λ) F' is nearest to V + P⁻¹ change P⁻¹."""
        whitened = self.inverse @ spread @ self.inverse.mT
        if change is not None:
            whitened = whitened + self.forward.mT @ change @ self.forward
        values, vectors = _eigh(whitened)
        return np.maximum(values, 0), self.forward @ vectors

    def step(self, spread: Array, change: Array | None = None) -> Array:
        """V + P⁻¹ change P⁻¹, with negative eigenvalues set to zero.

        With change = mean(z z' - P) and z = P (w - μ) this is a Fisher scoring step. When all
        rows share one error it is the exact maximum, scatter minus error (Thamerus, Appendix A).
        """
        values, vectors = self.decompose(spread, change)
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
        values, vectors = values[..., ::-1], vectors[..., ::-1]
        roots = np.sqrt(np.where(values < ZERO_SHARE, 0, values))
        unit = 1 / np.sqrt(counts * (values[..., j] + 0.25) * (1 + (i == j)))

        jacobian = congruence(vectors) * (roots[..., j] * unit * (1 + (i == j)))[..., None, :]

        twice_gradient = gradient[..., packed_index(size)] * (1 + np.eye(size))
        whitened = vectors.mT @ twice_gradient @ vectors
        curvature = whitened[..., i[:, None], i] * (j[:, None] == j) * outer(unit, unit)

        def move(coordinates: Array) -> Array:
            factor = np.zeros(vectors.shape)
            factor[..., i, j] = coordinates * unit + roots[..., j] * (i == j)
            factor *= (factor**2).sum(axis=-2, keepdims=True) >= ZERO_SHARE
            factor = vectors @ factor
            return pack(factor @ factor.mT)

        return Chart(jacobian, curvature, move, np.broadcast_to(roots[..., -1:] == 0, unit.shape))


def is_degenerate(precision: Array, thinnest: Array | float = THINNEST) -> Array:
    """Whether mean precisions (..., s, s) have run into the limits of float64."""
    lengths = diagonal(precision)
    degenerate = lengths.max(axis=-1) > 1e-5 / SMALLEST_VARIANCE
    if precision.shape[-1] > 1:
        scale = np.sqrt(np.maximum(lengths, SMALLEST_VARIANCE))
        correlation = precision / outer(scale, scale)
        np.einsum("...aa->...a", correlation)[...] = 1
        degenerate |= np.linalg.eigvalsh(correlation)[..., 0] < thinnest
    return degenerate


def is_singular(spreads: Array) -> Array:
    """Whether matrices (..., s, s) have no spread in some direction, but for rounding."""
    scale = np.sqrt(diagonal(spreads))
    scale = np.where(scale > 0, scale, 1)[..., None]
    return _eigh(spreads / scale / scale.mT)[0][..., 0] < SMALLEST_PIVOT


def padded(counts: Array) -> Array:
    """Counts (B, K) kept away from zero, so that a dying component takes steps of finite size."""
    return counts + 1e-3 * counts.mean(axis=1, keepdims=True)
