"""Stacks of symmetric matrices: packed, factorised and checked. A variance is one of size 1."""

from functools import cache

import numpy as np

from ..._typing import Array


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
    """The lower triangles of matrices (..., s, s), row by row."""
    return matrices[..., *lower(matrices.shape[-1])]


def diagonal(matrices: Array) -> Array:
    return matrices.diagonal(axis1=-2, axis2=-1)


def outer(left: Array, right: Array) -> Array:
    return left[..., :, None] * right[..., None, :]


def congruence(transform: Array) -> Array:
    """The matrix that takes a packed X to the packed A X A', for A (..., s, t)."""
    a, b = lower(transform.shape[-2])
    i, j = lower(transform.shape[-1])
    left = transform[..., a, :]
    right = transform[..., b, :]
    return (left[..., i] * right[..., j] + left[..., j] * right[..., i]) / (1 + (i == j))


# Exact rows under a zero variance have infinite density. These two limits of float64, relative
# to the spread of the data and of the component, keep such a fit finite until it is recognised.
SMALLEST_VARIANCE = 1e-26
SMALLEST_PIVOT = 1e-12
# A correlation matrix with an eigenvalue below this has run into the second limit.
THINNEST = 100 * SMALLEST_PIVOT
# The least positive number, to keep a logarithm or a quotient finite.
TINY = np.finfo(float).tiny


def eigh(matrices: Array) -> tuple[Array, Array]:
    """Eigenvalues and eigenvectors, without the cost of LAPACK for matrices of one entry."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0], np.ones_like(matrices)
    return np.linalg.eigh(matrices)


def _correlation(matrices: Array) -> tuple[Array, Array]:
    """The matrices scaled to a unit diagonal, where theirs is positive; and its square root."""
    scale = np.sqrt(np.maximum(diagonal(matrices), 0))
    divisor = np.where(scale > 0, scale, 1)
    return matrices / outer(divisor, divisor), scale


def square_root(matrices: Array) -> Array:
    """F with F F' equal to the given matrices, which may be singular or badly scaled."""
    correlation, scale = _correlation(matrices)
    values, vectors = eigh(correlation)
    return scale[..., :, None] * vectors * np.sqrt(np.maximum(values, 0))[..., None, :]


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


def nullity(spreads: Array) -> Array:
    """The number of directions in which matrices (..., s, s) have no spread, but for rounding."""
    values = eigh(_correlation(spreads)[0])[0]
    return (values < SMALLEST_PIVOT).sum(axis=-1)


def is_singular(spreads: Array) -> Array:
    """Whether matrices (..., s, s) have no spread in some direction."""
    return nullity(spreads) > 0


def padded(counts: Array) -> Array:
    """Counts (B, K) kept away from zero, so that a dying component takes steps of finite size."""
    return counts + 1e-3 * counts.mean(axis=1, keepdims=True)
