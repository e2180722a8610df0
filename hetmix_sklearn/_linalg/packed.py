"""Stacks of matrices, and symmetric ones packed as their lower triangles."""

from functools import cache

import numpy as np

from .._typing import Array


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
