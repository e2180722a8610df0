"""The levels of the factors in a design, however they are coded.

Each level has coefficients of its own, so components can trade places within one level at little
cost in likelihood. With L levels that makes about (K!)^L maxima, too many for restarts.
"""

from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._typing import Array
from .least_squares import gram

_RANK_TOLERANCE = 1e-12
# A direction belongs to a level if no more than this share of its length lies on other rows.
_LEAK = 1e-6


class FactorLevel(NamedTuple):
    """A `Level` of a regression. ``local`` (r, s) is its basis among the design's own columns."""

    basis: Array
    dual: Array
    rows: Array
    local: Array

    def _design(self, block: Block) -> Array:
        return self.local.T @ block.data.design[: len(self.local), 0]

    def units(self, block: Block) -> Array:
        inside = np.abs(self._design(block)).max(axis=0) > _LEAK
        return np.unique(block.to_rows(np.arange(block.n_units))[inside])

    def derivatives(self, terms: Any, weighted: Array) -> tuple[Array, Array]:
        design = self._design(terms.block)
        weighted = terms.block.row_weights(weighted)
        gradient = ((weighted * terms.slopes.by_eta) @ design.T).swapaxes(0, 1)
        return gradient, gram(design, weighted * terms.slopes.eta_eta)


def _codes(column: Array) -> Array:
    """Number the distinct values in ascending order. The column has a spread of about 1."""
    order = np.argsort(column)
    codes = np.zeros(len(column), dtype=np.intp)
    codes[order[1:]] = np.cumsum(np.diff(column[order]) > 1e-7)
    return codes


def _candidates(columns: Array, most: int) -> list[Array]:
    """Masks (n,) of the rows that may be a level, from columns (p, n)."""
    discrete = [codes for codes in map(_codes, columns) if 0 < codes.max() < most]
    if not discrete:
        return []
    found = []
    covered = np.zeros(columns.shape[1], dtype=bool)
    for codes in discrete:
        if codes.max() > 1:
            found += [codes == code for code in range(codes.max() + 1)]
            continue
        # A run of dummies that never overlap is one factor, and leaves out its reference level.
        dummy = codes == 1
        if (covered & dummy).any():
            found.append(~covered)
            covered = np.zeros_like(covered)
        found.append(dummy)
        covered = covered | dummy
    found.append(~covered)
    cells = np.unique(discrete, axis=1, return_inverse=True)[1].ravel()
    if cells.max() < most:
        found += [cells == cell for cell in range(cells.max() + 1)]
    return found


def find_levels(design: Array, columns: Array, padding: tuple[int, int]) -> list[FactorLevel]:
    """The sets of rows to which the design (r, n) gives an intercept of their own.

    ``columns`` (p, r) gives the standardised columns of X in the design. ``padding`` counts a
    component's other parameters, before and after these r.
    """
    masks = _candidates(columns @ design, len(design))
    # Trading places in a set of rows or in all the others is the same, but for the labels.
    masks = [mask ^ (2 * mask.sum() + mask[0] > len(mask) + 0.5) for mask in masks]
    masks = list({mask.tobytes(): mask for mask in masks if mask.any()}.values())
    if not masks:
        return []
    orthonormal, lengths, axes = np.linalg.svd(design.T, full_matrices=False)
    rank = (lengths > _RANK_TOLERANCE * lengths[0]).sum()
    orthonormal = orthonormal[:, :rank]
    lengths = lengths[:rank]
    axes = axes[:rank]
    levels = []
    for mask in masks:
        if np.square(orthonormal[mask].sum(axis=0)).sum() < (1 - _LEAK**2) * mask.sum():
            continue
        _, kept, directions = np.linalg.svd(orthonormal[mask], full_matrices=False)
        directions = directions[kept**2 > 1 - _LEAK**2].T
        local = axes.T / lengths @ directions
        dual = axes.T * lengths @ directions
        basis, dual = (np.pad(matrix, [padding, (0, 0)]) for matrix in (local, dual))
        levels.append(FactorLevel(basis, dual, mask, local))
    return levels
