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
from .box import NUMBERS_AT_ONCE, log_interval
from .kernels import whitening

# Trials are repeated at most so many times, lest a tiny chance of selection take for ever.
_MOST_ROUNDS = 200
# So many points stand for one distribution.
N_POINTS = 2**11

# The chances (n,) that values (n, m) are selected.
Chances = Callable[[Array], Array]


class Sources(NamedTuple):
    """N normal distributions, each cut to a box.

    The means and the ends are (N, m), and the covariances (N, m, m).
    """

    means: Array
    covariances: Array
    low: Array
    high: Array

    @property
    def _stds(self) -> Array:
        return np.sqrt(np.maximum(diagonal(self.covariances), SMALLEST_VARIANCE))

    @np.errstate(all="ignore")
    def draw(self, which: Array, rng: np.random.Generator, chances: Chances | None = None) -> Array:
        """A value (m,) from each of the sources ``which``, thinned by the ``chances``.

        The narrowest side is drawn inside the box, and the others until they fall there too. A
        trial *needs* some factor on the chances to be kept. Where they are so small that none is
        kept, the one that needs the least is taken, which has the same distribution.
        """
        m = self.means.shape[1]
        roots = square_root(self.covariances)
        ends = (np.array([self.low, self.high]) - self.means) / self._stds
        side = log_interval(*ends).argmin(axis=1)
        narrowest = np.arange(len(side)), side
        low, high = ends[:, *narrowest]
        std = self._stds[narrowest]
        slopes = self.covariances[narrowest] / std[:, None] ** 2

        values = np.empty((len(which), m))
        least_needs = np.full(len(which), np.inf)
        pending = np.arange(len(which))
        n_trials = 1
        for _ in range(_MOST_ROUNDS):
            places = np.repeat(pending, n_trials)
            own = which[places]
            trials = np.arange(len(own))
            noise = np.vecdot(roots[own], rng.standard_normal((len(own), 1, m)))
            inside = std[own] * truncated_normal(low[own], high[own], rng.random(len(own)))
            shift = inside - noise[trials, side[own]]
            drawn = self.means[own] + noise + slopes[own] * shift[:, None]
            clipped = drawn.clip(self.low[own], self.high[own])
            kept = ((clipped == drawn) | (np.arange(m) == side[own, None])).all(axis=1)
            needs = 0 if chances is None else (1 - rng.random(len(own))) / chances(clipped)
            needs = np.where(kept, needs, np.inf)
            best = trials[::n_trials] + needs.reshape(-1, n_trials).argmin(axis=1)
            best = best[needs[best] <= least_needs[pending]]
            values[places[best]] = clipped[best]
            least_needs[places[best]] = needs[best]
            if not (pending := pending[least_needs[pending] > 1]).size:
                break
            n_trials = min(2 * n_trials, 1 + NUMBERS_AT_ONCE // len(pending))
        return values

    @np.errstate(all="ignore")
    def evenly(self, k: int, chances: Chances | None) -> tuple[Array, Array]:
        """Points (m, N) that cover one source evenly, with their weights (Genz 1992)."""
        root = np.linalg.inv(whitening(self.covariances[k]))
        points = np.tile(self.means[k, :, None], N_POINTS)
        logs = np.zeros(N_POINTS)
        for j, shares in enumerate(even_shares(len(root), N_POINTS)):
            low, high = ((end[k, j] - points[j]) / root[j, j] for end in (self.low, self.high))
            logs += log_interval(low, high)
            points[j:] += root[j:, j, None] * truncated_normal(low, high, shares)
        return points, np.exp(logs - logs.max()) * (1 if chances is None else chances(points.T))

    def given(self, values: Array, seen: Array) -> "Sources":
        """The sources, conditioned on their ``values`` (N, m) where those are ``seen``."""
        inverse_stds = seen / self._stds
        scale = outer(inverse_stds, inverse_stds)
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
    top = log_ndtr(np.minimum(high, -low))
    bottom = log_ndtr(np.minimum(low, -high))
    drawn = ndtri_exp(top + np.log1p(shares * np.expm1(bottom - top)))
    return np.where(high > -low, -drawn, drawn)


def censored(
    drawn: Array, values: Array, limit: Array, present: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """New values (R, n) of one feature and their sides, censored as its ``values`` (n,) were.

    A row with a limit keeps it. Any other had some threshold that its value passed, which is drawn
    from Kaplan and Meier's estimate of the thresholds (Davison and Hinkley 1997, algorithm 3.1).
    """
    shown = drawn.copy()
    sides = np.zeros(drawn.shape, dtype=np.int8)
    for side in (1, -1):
        if not (own := limit == side).any():
            continue
        # Mirrored, lower limits are upper ones.
        mirrored = side * values
        levels, counts = np.unique(mirrored[own], return_counts=True)
        at_risk = np.sort(mirrored[present]).searchsorted(levels, side="right")
        hazards = np.r_[0, -np.log1p(-counts / (at_risk + 1e-12 * at_risk)).cumsum()]
        passed = hazards[levels.searchsorted(mirrored, side="right")]
        first = hazards.searchsorted(passed - rng.exponential(size=drawn.shape))
        thresholds = np.where(own, mirrored, np.r_[-np.inf, levels][first])
        hidden = (side * drawn < thresholds) & present
        shown[hidden] = side * thresholds[hidden]
        sides[hidden] = side
    return shown, sides
