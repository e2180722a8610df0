"""Random values as incomplete catalogues have them: inside a window, or behind a limit."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import stats
from scipy.special import log_ndtr, ndtri_exp

from .._linalg.packed import diagonal, outer
from .._linalg.spreads import SMALLEST_VARIANCE, square_root
from .._typing import Array
from .box import log_interval
from .kernels import whitening

_MOST_ROUNDS, _TRIALS_AT_ONCE = 200, 2**16
_N_POINTS = 2**11


class Sources(NamedTuple):
    """N normal distributions, each cut to a box.

    The means and the ends are (N, m), and the covariances (N, m, m).
    """

    means: Array
    covariances: Array
    low: Array
    high: Array

    @np.errstate(all="ignore")
    def draw(
        self,
        which: Array,
        rng: np.random.Generator,
        chances: Callable[[Array], Array] | None = None,
    ) -> Array:
        """A value (m,) from each of the sources ``which``, thinned by the ``chances``.

        The narrowest side is drawn inside the box, and the others until they fall there too. A
        trial *needs* some factor on the chances to be kept. Where they are so small that none is
        kept, the one that needs the least is taken, which has the same distribution.
        """
        every, roots = np.arange(len(self.means)), square_root(self.covariances)
        stds = np.sqrt(np.maximum(diagonal(self.covariances), SMALLEST_VARIANCE))
        low, high = (self.low - self.means) / stds, (self.high - self.means) / stds
        side = log_interval(low, high).argmin(axis=1)
        std, low, high = (a[every, side] for a in (stds, low, high))
        slopes = self.covariances[every, side] / std[:, None] ** 2

        values, pending, n_trials = np.empty((len(which), stds.shape[1])), np.arange(len(which)), 1
        least_needs = np.full(len(which), np.inf)
        for _ in range(_MOST_ROUNDS):
            places = np.repeat(pending, n_trials)
            own, trials = which[places], np.arange(len(places))
            noise = np.vecdot(roots[own], rng.standard_normal((len(own), 1, stds.shape[1])))
            inside = std[own] * truncated_normal(low[own], high[own], rng.random(len(own)))
            drawn = (
                self.means[own] + noise + slopes[own] * (inside - noise[trials, side[own]])[:, None]
            )
            clipped = drawn.clip(self.low[own], self.high[own])
            kept = ((clipped == drawn) | (np.arange(stds.shape[1]) == side[own, None])).all(axis=1)
            needs = 0 if chances is None else (1 - rng.random(len(own))) / chances(clipped)
            needs = np.where(kept, needs, np.inf)
            best = trials[::n_trials] + needs.reshape(-1, n_trials).argmin(axis=1)
            best = best[needs[best] <= least_needs[pending]]
            values[places[best]] = clipped[best]
            least_needs[places[best]] = needs[best]
            if not (pending := pending[least_needs[pending] > 1]).size:
                break
            n_trials = min(2 * n_trials, 1 + _TRIALS_AT_ONCE // len(pending))
        return values

    @np.errstate(all="ignore")
    def evenly(self, k: int, chances: Callable[[Array], Array] | None) -> tuple[Array, Array]:
        """Points (m, N) that cover one source evenly, with their weights (Genz 1992)."""
        m, low, high = self.means.shape[1], self.low[k, :, None], self.high[k, :, None]
        shares, logs = even_shares(m, _N_POINTS), np.zeros(_N_POINTS)
        root = np.linalg.inv(whitening(self.covariances[k]))
        points = np.tile(self.means[k, :, None], _N_POINTS)
        for j in range(m):
            ends = (low[j] - points[j]) / root[j, j], (high[j] - points[j]) / root[j, j]
            logs += log_interval(*ends)
            points[j:] += root[j:, j, None] * truncated_normal(*ends, shares[j])
        return points, np.exp(logs - logs.max()) * (1 if chances is None else chances(points.T))

    def given(self, values: Array, seen: Array) -> "Sources":
        """Each conditioned on its ``values`` (N, m) where those are ``seen``."""
        stds = np.sqrt(np.maximum(diagonal(self.covariances), SMALLEST_VARIANCE))
        scale = outer(seen / stds, seen / stds)
        gain = self.covariances @ (np.linalg.pinv(self.covariances * scale, hermitian=True) * scale)
        return self._replace(
            means=self.means + np.vecdot(gain, (values - self.means)[:, None]),
            covariances=(self.covariances - gain @ self.covariances) * outer(~seen, ~seen),
        )


@cache
def even_shares(m: int, n_points: int) -> Array:
    """Sobol's points (m, n) in the unit cube."""
    return stats.qmc.Sobol(m, scramble=False).random(n_points).T + 0.5 / n_points


def truncated_normal(low: Array, high: Array, shares: Array) -> Array:
    """Standard normal values between two ends, for ``shares`` that are uniform from 0 to 1."""
    top, bottom = log_ndtr(np.minimum(high, -low)), log_ndtr(np.minimum(low, -high))
    drawn = ndtri_exp(top + np.log1p(shares * np.expm1(bottom - top)))
    return np.where(high > -low, -drawn, drawn)


def censored(
    drawn: Array, values: Array, limit: Array, present: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """New values (R, n) of one feature and their sides, censored as its ``values`` (n,) were.

    A row with a limit keeps it. Any other had some threshold that its value passed, which is drawn
    from Kaplan and Meier's estimate of the thresholds (Davison and Hinkley 1997, algorithm 3.1).
    """
    shown, sides = drawn.copy(), np.zeros(drawn.shape, dtype=np.int8)
    for side in (side for side in (1, -1) if (limit == side).any()):
        # Mirrored, lower limits are upper ones.
        levels, counts = np.unique(side * values[limit == side], return_counts=True)
        at_risk = np.searchsorted(np.sort(side * values[present]), levels, side="right")
        hazards = np.r_[0, -np.log1p(-counts / (at_risk + 1e-12 * at_risk)).cumsum()]
        passed = hazards[np.searchsorted(levels, side * values, side="right")]
        first = np.searchsorted(hazards, passed - rng.exponential(size=drawn.shape))
        thresholds = np.where(limit == side, side * values, np.r_[-np.inf, levels][first])
        hidden = (side * drawn < thresholds) & present
        shown[hidden], sides[hidden] = side * thresholds[hidden], side
    return shown, sides
