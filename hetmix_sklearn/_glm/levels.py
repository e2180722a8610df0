"""The levels of the factors in a design, however they are coded.

Each level has coefficients of its own, so components can trade places within one level at little
cost in likelihood. With L levels that makes about (K!)^L maxima, too many for restarts.
"""

from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._linalg.spreads import SMALLEST_PIVOT
from .._typing import Array
from .design import NEGLIGIBLE_SHARE, RANK_TOLERANCE
from .least_squares import gram, weighted_sum


class FactorLevel(NamedTuple):
    """A `Level` of a regression. ``local`` (r, s) is its basis among the design's own columns."""

    basis: Array
    dual: Array
    rows: Array
    local: Array

    def _design(self, block: Block) -> Array:
        return self.local.T @ block.data.matrix[: len(self.local)]

    def units(self, block: Block) -> Array:
        inside = abs(self._design(block)).max(axis=0) > NEGLIGIBLE_SHARE
        return np.unique(block.to_rows(np.arange(block.n_units))[inside])

    def derivatives(self, terms: Any, weighted: Array) -> tuple[Array, Array]:
        design = self._design(terms.block)
        weighted = terms.block.row_weights(weighted)
        gradient = weighted_sum(design, weighted * terms.slopes.by_eta)
        return gradient, gram(design, weighted * terms.slopes.eta_eta)


def _codes(column: Array) -> Array:
    """Number the distinct values in ascending order. The column has a spread of about 1."""
    order = np.argsort(column)
    codes = np.zeros(len(column), dtype=np.intp)
    codes[order[1:]] = np.cumsum(np.diff(column[order]) > RANK_TOLERANCE)
    return codes


def _candidates(columns: Array, most: int) -> list[Array]:
    """Masks (n,) of the rows that may be a level, from columns (p, n)."""
    discrete = [codes for codes in map(_codes, columns) if 0 < codes.max() < most]
    if not discrete:
        return []
    found: list[Array] = []
    covered = np.zeros(columns.shape[1], dtype=bool)
    for codes in discrete:
        if codes.max() > 1:
            found.extend(codes == np.unique(codes)[:, None])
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
        found.extend(cells == np.unique(cells)[:, None])
    return found


def _smaller_side(mask: Array) -> Array:
    """The mask or its complement: the one with fewer rows, or else without the first row."""
    return ~mask if 2 * mask.sum() + mask[0] > len(mask) else mask


def find_levels(design: Array, columns: Array, padding: tuple[int, int]) -> list[FactorLevel]:
    """The sets of rows to which the design (r, n) gives an intercept of their own.

    ``columns`` (p, r) gives the standardised columns of X in the design. ``padding`` counts a
    component's other parameters, before and after these r.
    """
    # Trading places in a set of rows or in all the others is the same, but for the labels.
    sides = map(_smaller_side, _candidates(columns @ design, len(design)))
    distinct = {mask.tobytes(): mask for mask in sides if mask.any()}
    if not distinct:
        return []
    orthonormal, lengths, axes = np.linalg.svd(design.T, full_matrices=False)
    kept = lengths > SMALLEST_PIVOT * lengths[0]
    lengths = lengths[kept]
    axes = axes[kept].T
    whole = 1 - NEGLIGIBLE_SHARE**2
    levels = []
    for mask in distinct.values():
        inside = orthonormal[mask][:, kept]
        if np.square(inside.sum(axis=0)).sum() < whole * len(inside):
            continue
        _, shares, directions = np.linalg.svd(inside, full_matrices=False)
        directions = directions[shares**2 > whole].T
        local = axes / lengths @ directions
        dual = axes * lengths @ directions
        widths = padding, (0, 0)
        levels.append(FactorLevel(np.pad(local, widths), np.pad(dual, widths), mask, local))
    return levels
