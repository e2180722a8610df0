"""How much of a log-likelihood is owed to a few precise rows that happen to line up.

Short of collapsing, a component can settle on a handful of rows that lie almost on a point, line
or plane. Small samples are full of such maxima, and they are often the highest. A parameter that
is tuned finely gains by chance, and BIC's price of a parameter does not cover that. So a thin
component of few rows is charged for its tuning.

The constants were set on simulated samples of 10 to 150 rows; ``benchmarks populations`` checks
them on others.
"""

from typing import NamedTuple

import numpy as np

from ..._typing import Array
from .charts import Basis
from .matrices import SMALLEST_VARIANCE, TINY, diagonal

# Ordinary components differ in variance by this ratio, and lie this many variances apart.
_ORDINARY_THINNESS = 3
_ORDINARY_SEPARATION = 1.5
# Chance does not separate rows further than this, so what lies beyond is evidence in full.
_MOST_SEPARATION = 1000
# A spread counts for no more than this many times the median, so that one of outliers sets no norm.
_MOST_SPREAD = 10
# With this many rows for each tuned parameter the charge is gone, and with half of them it is full.
_ENOUGH_ROWS = 3.5


class Charges(NamedTuple):
    """What each component (B, K) is charged for being thin, and for lying apart."""

    thinness: Array
    separation: Array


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

    def charges(self) -> Charges:
        """For each tuned parameter, log thinness and ½ log separation.

        Thinness is how many times larger T would be under the typical spread, in each direction.
        Separation is the scatter of the locations over T; it catches pieces of one population that
        are all thin. Each counts only beyond what is ordinary.
        """
        # Rows with large errors say nothing about a spread, and are not counted.
        rows = np.mean(diagonal(self.precision) ** 2 / (self.squared_precision + TINY), axis=-1)
        rows += TINY
        n_charged = self._n_charged(rows)
        if not n_charged.any():
            return Charges(*np.zeros((2, *rows.shape[:2])))
        shares = rows / rows.sum(axis=1, keepdims=True)
        precision = self.precision / rows[..., None, None]
        whiten = Basis.of(precision + SMALLEST_VARIANCE * np.eye(precision.shape[-1])).inverse
        widening = whiten @ (self._typical_spread(shares) - self.true) @ whiten.mT
        thinness = np.maximum(1 + np.linalg.eigvalsh(widening), 1)
        # A small component answers for a small share of the scatter.
        scatter = np.minimum(2 * shares, 1) * (precision * self._scatter(shares)).sum((-2, -1))
        separation = (1 + scatter / thinness[..., -1]) / _ORDINARY_SEPARATION
        # Rows that meet in a point agree in s values each, so fewer of them rule out chance. They
        # are then charged only for being thinner in some directions than in their widest.
        as_one_value = self._fading(rows)
        compact = 1 - self._fading(rows * thinness.shape[-1]) / (as_one_value + TINY)
        ordinary = _ORDINARY_THINNESS * thinness[..., :1] ** compact[..., None]
        for_thinness = np.log(np.maximum(thinness / ordinary, 1)).sum(axis=-1)
        for_separation = np.log(np.clip(separation, 1, _MOST_SEPARATION)) / 2
        return Charges(np.vecdot(n_charged, for_thinness), np.vecdot(n_charged, for_separation))

    def _behind_spread(self, rows: Array) -> Array:
        return rows.sum(axis=1, keepdims=True) if self.shared else rows

    def _fading(self, rows: Array) -> Array:
        """From 1 where the rows (B, K, G) could line up by chance, to 0 where they are too many."""
        enough = _ENOUGH_ROWS * (self.n_fitted + 1)
        return np.clip(2 - 2 * self._behind_spread(rows) / enough, 0, 1)

    def _n_charged(self, rows: Array) -> Array:
        """The tuned parameters (B, K, G), fading out with the rows that their spread rests on."""
        tuned = np.minimum((self.n_fitted + 1) / self._behind_spread(rows), 1) * rows
        return self._fading(rows) * tuned * self.estimated[..., None]

    def _typical_spread(self, shares: Array) -> Array:
        """The mean of V over the components, (B, 1, G, s, s)."""
        sizes = diagonal(self.true).sum(axis=-1)
        order = np.argsort(sizes, axis=1)
        n_below = (np.take_along_axis(shares, order, 1).cumsum(1) < 0.5).sum(1, keepdims=True)
        most = _MOST_SPREAD * np.take_along_axis(np.sort(sizes, axis=1), n_below, axis=1)
        counted = shares * np.minimum(sizes, most) / (sizes + TINY)
        return (counted[..., None, None] * self.true).sum(axis=1, keepdims=True)

    def _scatter(self, shares: Array) -> Array:
        """The covariance of the locations, (B, 1, G, s, s)."""
        shares = shares[..., None, None]
        apart = self.locations - (shares * self.locations).sum(axis=1, keepdims=True)
        return (shares * apart @ apart.mT).sum(axis=1, keepdims=True)


def allowance(counts: Array) -> Array:
    """The charge (B,) that is waived, ½ log n: real populations of few rows earn about that."""
    return np.log(np.maximum(counts.sum(axis=1), 10)) / 2


def sliver_gain(charges: Array, counts: Array) -> Array:
    """What fits (B,) owe to slivers: their components' charges (B, K), beyond the allowance."""
    return np.maximum(charges.sum(axis=1) - allowance(counts), 0)
