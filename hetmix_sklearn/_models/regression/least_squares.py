"""Weighted normal equations for all components at once, coupled by their shared coefficients."""

import numpy as np

from ..._typing import Array
from ..layout import Layout
from ..products import products
from ..spread import Basis


def gram(design: Array, weights: Array) -> Array:
    """Σ_i weights x_i x_i', from (r, n) and (K, B, n) to (B, K, r, r)."""
    return products(weights.swapaxes(0, 1)[:, :, None] * design, design[None, None])


def inverse_root(layout: Layout, information: Array, floor: Array) -> Array:
    """F (B, P, P) with F F' the inverse of information (B, K, r, r) plus floor (B, K)."""
    padding = floor[..., None, None] * np.eye(information.shape[-1])
    return Basis.of(layout.fold_matrix(information + padding)).forward


def solve(layout: Layout, information: Array, floor: Array, gradient: Array) -> Array:
    """The Newton step (B, K, r) for a gradient (B, K, r)."""
    root = inverse_root(layout, information, floor)
    return (root @ (root.mT @ layout.fold(gradient.T).T[..., None]))[:, layout.index, 0]
