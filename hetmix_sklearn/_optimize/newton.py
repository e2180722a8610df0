"""Trust-region Newton steps on the observed information."""

import numpy as np

from .._core.mixture import Mixture
from .._linalg.chart import Chart
from .._typing import Array
from .em import Evaluate, mark_collapsed
from .runs import Ascent, Status

# Eigenvalues are shares of the information that known labels would give. Below FLAT a direction
# counts as level ground; below -FLAT it leads uphill from a saddle.
FLAT = 1e-7


def spectrum(chart: Chart, information: Array, tether: Array | None = None) -> tuple[Array, Array]:
    """Eigenvalues, ascending, and eigenvectors of the information in the chart's coordinates.

    A penalty (tether'θ)²/2 on the log-likelihood, ``tether`` being (B, P), adds its curvature.
    """
    working = chart.jacobian if chart.to_working is None else chart.to_working @ chart.jacobian
    matrix = working.mT @ information @ working - chart.curvature
    if tether is not None:
        pulled = tether[:, None] @ chart.jacobian
        matrix += pulled.mT @ pulled
    return np.linalg.eigh(matrix)


def trust_step(curvatures: Array, slopes: Array, radius: Array) -> Array:
    """The u that maximises Σ slopes u - curvatures u²/2 within about ``radius`` (B,).

    It is slopes/(curvatures + shift), with the shift found by Newton's method on 1/|u|
    (Moré and Sorensen 1983).
    """
    lowest = curvatures[:, :1]
    saddle = lowest < -FLAT
    shifted = np.maximum(curvatures - lowest * saddle, FLAT)
    radius = radius[:, None]
    for _ in range(8):
        step = slopes / shifted
        length = np.sqrt(np.vecdot(step, step))[:, None]
        if not (too_long := length > 1.1 * radius).any():
            break
        bend = np.vecdot(step, step / shifted)[:, None]
        shifted += too_long * (length / radius - 1) * length**2 / (bend + np.finfo(float).tiny)
    # On a saddle with no slope to follow, the rest of the radius goes to the way out.
    spare = np.sqrt(np.maximum(radius**2 - length**2 + step[:, :1] ** 2, 0))
    step[:, :1] = np.where(
        saddle & (length < radius), np.copysign(spare, slopes[:, :1]), step[:, :1]
    )
    return step


def newton(
    model: Mixture, evaluate: Evaluate, ascent: Ascent, tol: float, max_iter: int
) -> tuple[Array, Array]:
    """Climb until the quadratic model puts the maximum within ``tol``.

    Returns the runs that ended so and the point of that maximum for each: one more step, which
    squares the error and needs no further derivatives.
    """
    radius = 0.3 * np.sqrt(ascent.sums["counts"].sum(axis=1))
    last, arrived = ascent.params.copy(), np.zeros(len(radius), dtype=bool)
    while (runs := np.flatnonzero(ascent.unfinished(max_iter) & ~arrived)).size:
        params, sums = ascent.at(runs)
        chart = model.chart(params, sums, sums["gradient"])
        curvatures, directions = spectrum(chart, sums["information"], sums.get("tether"))
        slopes = (sums["gradient"][:, None] @ chart.jacobian @ directions)[:, 0]
        step = trust_step(curvatures, slopes, radius[runs])
        promised = np.vecdot(step, slopes - 0.5 * curvatures * step)
        trial = chart.move((directions @ step[..., None])[..., 0])

        noise = ascent.noise(runs)
        distance = 0.5 * np.vecdot(slopes, slopes / np.maximum(np.abs(curvatures), FLAT))
        done = np.maximum(distance, promised) <= np.maximum(tol, 10 * noise)
        # A radius that has shrunk this far means that no step gains anything that can be measured.
        stuck = ~done & (promised <= np.maximum(1e-3 * tol, noise))
        on_a_slope = stuck & (np.vecdot(slopes, slopes) > 1e-2)
        done |= stuck
        ascent.status[runs[done & ~on_a_slope]] = Status.CONVERGED
        last[runs[done]], arrived[runs[done]] = trial[done], True
        if done.all():
            break

        runs, trial, step, promised = runs[~done], trial[~done], step[~done], promised[~done]
        kept = ascent.offer(runs, trial, evaluate(trial, runs)) / promised
        length = np.sqrt(np.vecdot(step, step))
        grown = np.where(kept > 0.75, np.maximum(radius[runs], 2 * length), radius[runs])
        radius[runs] = np.where(kept < 0.25, np.where(kept > 0, 0.5, 0.3) * length, grown)
        mark_collapsed(model, ascent, runs)
    return np.flatnonzero(arrived), last[arrived]
