"""Weighted normal equations for all components at once, coupled by their shared coefficients."""

import numpy as np

from .._core.layout import Layout
from .._linalg.basis import Basis
from .._linalg.packed import diagonal, outer
from .._linalg.spreads import SMALLEST_PIVOT
from .._typing import Array
from .design import RANK_TOLERANCE


def weighted_sum(design: Array, weights: Array) -> Array:
    """Σ_i weights x_i, from (r, n) and (K, B, n) to (B, K, r)."""
    return (weights @ design.T).swapaxes(0, 1)


def gram(design: Array, weights: Array) -> Array:
    """Σ_i weights x_i x_i', from (r, n) and (K, B, n) to (B, K, r, r)."""
    return (weights.swapaxes(0, 1)[:, :, None] * design) @ design.T


def inverse_root(layout: Layout, information: Array, floor: Array) -> Array:
    """F (B, P, P) with F F' the inverse of information (B, K, r, r) plus floor (B, K)."""
    # Along a direction that no row determines, rounding must not look like a curvature.
    padding = floor[..., None] + RANK_TOLERANCE * diagonal(information)
    padding = padding[..., None] * np.eye(information.shape[-1])
    return Basis.of(layout.fold_matrix(information + padding)).forward


def solve(layout: Layout, information: Array, floor: Array, gradient: Array) -> Array:
    """The Newton step (B, K, r) for a gradient (B, K, r)."""
    matrix = information + floor[..., None, None] * np.eye(information.shape[-1])
    if layout.n_shared:
        matrix = layout.fold_matrix(matrix)
        gradient = layout.fold(gradient.T).T
    scale = np.sqrt(diagonal(matrix))
    correlation = matrix / outer(scale, scale) + SMALLEST_PIVOT / 10 * np.eye(scale.shape[-1])
    step = np.linalg.solve(correlation, (gradient / scale)[..., None])[..., 0] / scale
    return step[:, layout.index] if layout.n_shared else step
