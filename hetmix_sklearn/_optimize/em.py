"""EM over the labels, safeguarded and extrapolated."""

from collections.abc import Callable

import numpy as np

from .._core.mixture import Mixture
from .._typing import Array, Arrays
from .runs import Ascent, Status

Evaluate = Callable[[Array, Array], Arrays]
"""From parameters (B, K, q) and the numbers of their runs (B,) to the sums of one pass."""


def mark_collapsed(model: Mixture, ascent: Ascent, runs: Array) -> None:
    collapsed = model.components.collapsed(ascent.at(runs)[1]).any(axis=1)
    ascent.status[runs[collapsed]] = Status.COLLAPSED


def em(
    model: Mixture, evaluate: Evaluate, ascent: Ascent, tol: float, max_iter: int, cautious: bool
) -> None:
    """Climb by M-steps. A ``cautious`` climb stops at a collapse.

    A step that would lower the likelihood is not taken, and the next is shorter. After two steps
    in a row, their gains give the rate ρ at which EM is converging, and the next trial leaps
    1/(1 - ρ) steps ahead along the parabola through the three points (SQUAREM; Varadhan and
    Roland 2008). The slowest rate seen, with the slope along the next step, estimates the distance
    left to the maximum.
    """
    n_runs = len(ascent.params)
    step, reach, slowest = np.ones(n_runs), np.full(n_runs, 4.0), np.ones(n_runs)
    gains, in_a_row = np.zeros((2, n_runs)), np.zeros(n_runs, dtype=int)
    trail = np.zeros((2, *ascent.params.shape))
    while (runs := np.flatnonzero(ascent.unfinished(max_iter))).size:
        params, sums = ascent.at(runs)
        trial = model.m_step(params, sums, step[runs])
        noise = ascent.noise(runs)
        small = np.maximum(1e-2 * tol / slowest[runs], noise)
        rise = np.vecdot(model.gradient(params, sums), model.layout.flatten(trial - params))
        if (level := np.abs(rise) <= small * step[runs]).any():
            ascent.status[runs[level]] = Status.CONVERGED
            continue
        leaping = (in_a_row[runs] >= 2) & (ascent.n_iter[runs] >= 3)
        if leaping.any():
            leapers = runs[leaping]
            rate = np.sqrt(gains[1, leapers] / gains[0, leapers])
            length = 1 / np.maximum(1 - rate, 1 / reach[leapers])
            slowest[leapers] = np.maximum(slowest[leapers], length)
            (first, second), ahead = trail[:, leapers], length[:, None, None]
            bend = params[leaping] - 2 * second + first
            leap = first + 2 * ahead * (second - first) + ahead**2 * bend
            # A leap of about one step would only repeat the current point.
            leaping[leaping] = worthwhile = length > 1.5
            trial[leaping] = model.project(leap, ascent.at(leapers)[1])[worthwhile]

        gain = ascent.offer(runs, trial, evaluate(trial, runs), noise)
        rose, stepped = gain > 0, ~leaping
        trail[:, runs] = trail[1, runs], params
        gains[:, runs] = gains[1, runs], gain
        in_a_row[runs] = np.where(rose & stepped, in_a_row[runs] + 1, 0)
        reach[runs] = np.clip(reach[runs] * np.where(leaping, np.where(rose, 2, 0.25), 1), 2, 1e3)
        step[runs] = np.minimum(step[runs] * np.where(stepped, np.where(rose, 2, 0.25), 1), 1)

        ascent.status[runs[step[runs] < 1e-8]] = Status.CONVERGED
        if cautious:
            mark_collapsed(model, ascent, runs)
