"""The levels of the factors in a design, however they are coded.

Each level has coefficients of its own, so components can trade places within one level at little
cost in likelihood. With L levels that makes about (K!)^L maxima, too many for restarts.
"""

import numpy as np

from ..._typing import Array

_MOST_LEVELS = 256
_MOST_NUMBERS = 2**24


def _codes(column: Array) -> Array:
    """Number the distinct values in ascending order. The column has a spread of about 1."""
    order, codes = np.argsort(column), np.zeros(len(column), dtype=np.intp)
    codes[order[1:]] = np.cumsum(np.diff(column[order]) > 1e-7)
    return codes


def _candidates(columns: Array, most: int) -> list[Array]:
    """Masks (n,) of the rows that may be a level, from columns (p, n)."""
    discrete = [codes for codes in map(_codes, columns) if 0 < codes.max() < most]
    if not discrete:
        return []
    found, covered = [], np.zeros(columns.shape[1], dtype=bool)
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


def level_projections(design: Array, columns: Array) -> Array:
    """For each level, largest first, the map (r, r) from coefficients to their part in that level.

    The part gives the same linear predictor on the level's rows, and 0 on the others, as nearly as
    the design (r, n) allows. ``columns`` (p, r) gives the standardised columns of X in the design.
    """
    size = len(design)
    masks = np.array(_candidates(columns @ design, size), dtype=bool).reshape(-1, design.shape[1])
    # Trading places in a set of rows or in all the others is the same, but for the labels.
    masks ^= 2 * masks.sum(axis=1, keepdims=True) + masks[:, :1] > design.shape[1] + 0.5
    masks = np.array(list({mask.tobytes(): mask for mask in masks if mask.any()}.values()))
    if not len(masks):
        return np.empty((0, size, size))
    inverse = np.linalg.pinv(design, rcond=1e-7)
    masks = masks[np.abs(masks @ inverse @ design - masks).max(axis=1) < 1e-3]
    masks = masks[np.argsort(-masks.sum(axis=1), stable=True)]
    masks = masks[: min(_MOST_LEVELS, _MOST_NUMBERS // size**2)]
    return np.array([inverse[mask].T @ design[:, mask].T for mask in masks]).reshape(-1, size, size)
