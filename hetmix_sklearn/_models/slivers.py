"""How much of a log-likelihood is owed to a few precise rows that happen to line up.

Short of collapsing, a component can settle on a handful of rows that lie almost on a point, line
or plane. Small samples are full of such maxima, and they are often the highest. A parameter that
is tuned to 1/t of the range that it could have had gains about log t by chance, which BIC's price
of a parameter does not cover. So a thin component of few rows is charged for its tuning.

The constants were set on simulated samples of 10 to 60 rows; ``benchmarks populations`` checks
them on others.
"""

from typing import NamedTuple

import numpy as np

from .._typing import Array
from .spread import SMALLEST_VARIANCE, Basis, diagonal

# An ordinary component is rarely thinner than this share of the variance that it is compared with.
_THIN = 0.25
# With this many rows for each tuned parameter the charge is gone, and with half of them it is full.
_ENOUGH_ROWS = 4


class Spreads(NamedTuple):
    """The spreads of a batch of fits, each G blocks of s × s, and the rows behind them.

    With T = V + S_i the total variance of row i, and sums weighted by the memberships:

    Attributes
    ----------
    true : array of shape (B, K, G, s, s)
        V.
    precision : array of shape (B, K, G, s, s)
        Σ T⁻¹.
    squared_precision : array of shape (B, K, G, s)
        Σ diag(T⁻¹)².
    locations : array of shape (B, K, G, s, e)
        Where each component lies; e is 1 for a mean, and the number of coefficients for a line.
    estimated : boolean array that broadcasts to (K,)
    n_fitted : int
        How many rows a component can pass through exactly.
    shared : bool
        Whether the components have one spread, and so are thin together.
    """

    true: Array
    precision: Array
    squared_precision: Array
    locations: Array
    estimated: Array
    n_fitted: int
    shared: bool = False

    def tuning(self, among_components: bool = False) -> Array:
        """The charge (B, K): the number of tuned parameters times Σ log(thinness) over directions.

        A component's T is compared with what its rows would have under a reference spread. That is
        the average V, plus the scatter of the locations in proportion to the component's share, so
        that two halves of one population are both thin. ``among_components`` leaves that part out.
        """
        tiny, size = np.finfo(float).tiny, self.true.shape[-1]
        # Rows with large errors say nothing about a spread, and are not counted.
        rows = (diagonal(self.precision) ** 2 / (self.squared_precision + tiny)).mean(
            axis=-1
        ) + tiny
        behind = rows.sum(axis=1, keepdims=True) + 0 * rows if self.shared else rows
        n_tuned = self.n_fitted + 1
        few = np.clip(2 - 2 * behind / (_ENOUGH_ROWS * n_tuned), 0, 1) * self.estimated[..., None]
        if not few.any():
            return np.zeros(rows.shape[:2])
        shares = (rows / rows.sum(axis=1, keepdims=True))[..., None, None]
        reference = (shares * self.true).sum(axis=1, keepdims=True)
        if not among_components:
            apart = self.locations - (shares * self.locations).sum(axis=1, keepdims=True)
            scatter = (shares * apart @ apart.mT).sum(axis=1, keepdims=True)
            reference = reference + np.minimum(2 * shares, 1) * scatter
        typical = self.precision / rows[..., None, None] + SMALLEST_VARIANCE * np.eye(size)
        whiten = Basis.of(typical).inverse
        widening = 1 + np.linalg.eigvalsh(whiten @ (reference - self.true) @ whiten.mT)
        thinness = np.log(np.maximum(_THIN * widening, 1)).sum(axis=-1)
        return (few * np.minimum(behind, n_tuned) * rows / behind * thinness).sum(axis=-1)


def allowance(counts: Array) -> Array:
    """The charge (B,) that is waived, log n: real populations of few rows earn about that much."""
    return np.log(np.maximum(counts.sum(axis=1), 10))


def sliver_gain(tuning: Array, counts: Array) -> Array:
    """What fits (B,) owe to slivers: their components' charges (B, K), beyond the allowance."""
    return np.maximum(tuning.sum(axis=1) - allowance(counts), 0)
