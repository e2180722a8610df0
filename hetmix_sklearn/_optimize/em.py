"""EM over the labels, safeguarded and extrapolated."""

from collections import deque

import numpy as np

from .._core.records import take_runs
from .._core.sums import Sums
from .._typing import Array
from .runs import Ascent, Status

# A run stops once what is left to gain is estimated at this share of the tolerance.
_MARGIN = 1e-2
# A step or a leap that gains is doubled, and one that does not is quartered.
_GROWTH = 2
_SHRINKAGE = 0.25
# If a step this short does not gain, the run is at a maximum but for rounding.
_SHORTEST_STEP = 1e-8
# Bounds on a leap, in steps: at first, and ever.
_FIRST_REACH = 4.0
_LEAST_REACH = 2
_MOST_REACH = 1e3
# A leap of about one step would only repeat the current point.
_SHORTEST_LEAP = 1.5
# A start takes so many plain EM steps before any leap or Newton step.
PLAIN_STEPS = 3


def leap(first: Array, second: Array, third: Array, length: Array) -> Array:
    """The point ``length`` steps along the parabola through three (Varadhan and Roland 2008).

    If the steps shrink by ρ each time, a length of 1/(1 - ρ) lands on their limit.
    """
    return first + 2 * length * (second - first) + length**2 * (third - 2 * second + first)


class _Climb:
    """What EM remembers of each run.

    Attributes
    ----------
    step : the share of an M-step to take next
    trail, gains : the two points before the current one, and what the moves from them gained
    in_a_row : how many plain steps have gained since the last leap or refusal
    reach : the longest leap to try
    slowest : the longest leap that the gains have called for
    """

    def __init__(self, ascent: Ascent, tol: float) -> None:
        n_runs = len(ascent.params)
        self.ascent = ascent
        self.model = ascent.objective.model
        self.tol = tol
        self.step = np.ones(n_runs)
        self.in_a_row = np.zeros(n_runs, dtype=int)
        self.trail = np.zeros((2, *ascent.params.shape))
        self.gains = np.zeros((2, n_runs))
        self.reach = np.full(n_runs, _FIRST_REACH)
        self.slowest = np.ones(n_runs)

    def stop(self, runs: Array, params: Array, sums: Sums, trial: Array) -> bool:
        """End the runs with too little left to gain, and say whether there were any.

        That is the slope along the next step, times the slowest convergence seen.
        """
        small = np.maximum(_MARGIN * self.tol / self.slowest[runs], self.ascent.rounding(runs))
        change = self.model.layout.flatten(trial - params)
        rise = np.vecdot(self.model.gradient(params, sums), change)
        level = np.abs(rise) <= small * self.step[runs]
        self.ascent.status[runs[level]] = Status.CONVERGED
        return bool(level.any())

    def propose(self, runs: Array, params: Array, sums: Sums, trial: Array) -> Array:
        """Put a leap into ``trial`` where two steps have shown a rate; return a mask of those."""
        leaping = (self.in_a_row[runs] >= 2) & (self.ascent.n_iter[runs] >= PLAIN_STEPS)
        if not leaping.any():
            return leaping
        leapers = runs[leaping]
        rate = np.sqrt(self.gains[1, leapers] / self.gains[0, leapers])
        length = 1 / np.maximum(1 - rate, 1 / self.reach[leapers])
        self.slowest[leapers] = np.maximum(self.slowest[leapers], length)
        first, second = self.trail[:, leapers]
        ahead = leap(first, second, params[leaping], length[:, None, None])
        ahead = self.model.project(ahead, take_runs(sums, leaping))
        leaping[leaping] = worthwhile = length > _SHORTEST_LEAP
        trial[leaping] = ahead[worthwhile]
        return leaping

    def accept(self, runs: Array, params: Array, trial: Array, leaping: Array) -> None:
        """Move to the trials that are no lower, and size the next step or leap by the outcome."""
        gain = self.ascent.offer(runs, trial, give=self.ascent.rounding(runs))
        rose = gain > 0
        stepped = ~leaping
        self.trail[:, runs] = self.trail[1, runs], params
        self.gains[:, runs] = self.gains[1, runs], gain
        self.in_a_row[runs] = np.where(rose & stepped, self.in_a_row[runs] + 1, 0)
        factor = np.where(rose, _GROWTH, _SHRINKAGE)
        reach = self.reach[runs] * np.where(leaping, factor, 1)
        self.reach[runs] = np.clip(reach, _LEAST_REACH, _MOST_REACH)
        self.step[runs] = np.minimum(self.step[runs] * np.where(stepped, factor, 1), 1)
        self.ascent.status[runs[self.step[runs] < _SHORTEST_STEP]] = Status.CONVERGED


def em(
    ascent: Ascent, tol: float, max_iter: int, cautious: bool, noise: float, window: int
) -> None:
    """Climb by M-steps and leaps. A ``cautious`` climb stops at a collapse.

    A run that gains less than ``noise`` in a ``window`` of steps has also converged.
    """
    climb = _Climb(ascent, tol)
    heights = deque([ascent.here.height.copy()], window)
    while (runs := np.flatnonzero(ascent.unfinished(max_iter))).size:
        params = ascent.params[runs]
        sums = take_runs(ascent.here.sums, runs)
        trial = climb.model.m_step(params, sums, climb.step[runs])
        if climb.stop(runs, params, sums, trial):
            continue
        leaping = climb.propose(runs, params, sums, trial)
        climb.accept(runs, params, trial, leaping)
        if noise and len(heights) == window:
            gains = ascent.here.height[runs] - heights[0][runs]
            ascent.status[runs[gains < noise]] = Status.CONVERGED
        heights.append(ascent.here.height.copy())
        if cautious:
            ascent.mark_collapsed(runs)
