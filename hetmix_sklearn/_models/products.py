"""Sums of outer products over the rows."""

import sys

import numpy as np

from .._typing import Array

# BLAS starts its own threads for a product of more multiplications than this.
_ONE_THREAD = 2**18


def run_length(multiplications: int) -> int:
    """How many rows to hand to BLAS at once, if each takes so many multiplications.

    Narrow factors go in short runs. BLAS's threads gain nothing on them, and stall badly when
    other threads or processes are using the cores.
    """
    length = _ONE_THREAD // (multiplications + 1)
    return length if length >= 128 else sys.maxsize


def products(left: Array, right: Array) -> Array:
    """Σ_i left_i right_i', from (..., e, n) and (..., f, n) to (..., e, f)."""
    n, length = left.shape[-1], run_length(left.shape[-2] * right.shape[-2])
    if n <= length:
        return left @ right.mT
    whole = n - n % length

    def runs(factor: Array) -> Array:
        return np.moveaxis(factor[..., :whole].reshape(*factor.shape[:-1], -1, length), -2, 0)

    return (runs(left) @ runs(right).mT).sum(axis=0) + left[..., whole:] @ right[..., whole:].mT
