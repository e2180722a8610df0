"""Lines that outliers cannot sway: for starts, and to tell when a few rows decide a slope."""

from math import isqrt
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, comb, ndtri

from ..._engine.core.matrices import SMALLEST_VARIANCE, outer
from ..._engine.core.restricted import pseudo_root
from ..._typing import Array

# With a fifth of the rows off a line of four coefficients, all trials fail once in 4,000 times.
_N_TRIALS = 16


def resistant_fit(design: Array, y: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Coefficients (p,) for a design (n, p), and the squared residuals (n,) about them.

    Of several fits through p random rows, it has the least median of squares (Rousseeuw 1984).
    """
    rows = rng.integers(len(y), size=(_N_TRIALS, design.shape[1]))
    trials = np.vecdot(np.linalg.pinv(design[rows]), y[rows][:, None])
    squares = np.square(trials @ design.T - y)
    best = np.median(squares, axis=1).argmin()
    return trials[best], squares[best]


class Sway(NamedTuple):
    """A number of outliers; the change (p,) of the coefficients without them, and a margin for it.

    The margin is a root (p, p) of the other rows' covariance, times a normal quantile.
    """

    n_rows: int
    change: Array
    margin: Array


def sway(design: Array, y: Array, level: float, rng: np.random.Generator) -> Sway | None:
    """Find up to √n rows that lie off the least-squares fit of the others, if there are any.

    The fall of the sum of squares is tested at this ``level``, as if all subsets had been tried.
    """
    n, p = design.shape
    sizes = np.arange(min(isqrt(n), (n - p) // 2) + 1)
    if len(sizes) < 2:
        return None
    coef, squares = resistant_fit(design, y, rng)
    rows = np.c_[design, y - design @ coef][squares.argsort()]
    inner, outer_rows = np.split(rows, [n - sizes[-1]])
    sums = np.cumsum([inner.T @ inner, *outer(outer_rows, outer_rows)], axis=0)[::-1]
    roots = pseudo_root(sums[:, :p, :p])[0]
    explained = np.vecdot(roots.mT, sums[:, None, p, :p])
    left = np.maximum(sums[:, p, p] - np.vecdot(explained, explained), 0) + SMALLEST_VARIANCE
    dof = n - p - sizes
    chances = betainc(dof / 2, sizes / 2, np.minimum(left / left[0], 1)) * comb(n, sizes)
    size = chances[1:].argmin() + 1
    if chances[size] * sizes[-1] > level:
        return None
    fits = np.vecdot(roots, explained[:, None])
    margin = -ndtri(level / 2) * np.sqrt(left[size] / dof[size]) * roots[size]
    return Sway(int(size), fits[size] - fits[0], margin)
