"""Trust-region Newton steps on the observed information."""

from typing import NamedTuple

import numpy as np

from .._core.records import take_runs
from .._linalg.chart import Chart
from .._typing import Array
from .runs import Ascent, Status

# Eigenvalues are shares of the information that known labels would give. Below FLAT a direction
# counts as level ground; below -FLAT it leads uphill from a saddle.
FLAT = 1e-7
# The first radius is this share of √n standard errors, which is about a component's spread.
_FIRST_RADIUS = 0.3
# A step that keeps more than the first share of its promise widens the radius; one that keeps
# less than the second narrows it.
_GOOD = 0.75
_POOR = 0.25
# A step may overshoot the radius by this factor.
_LEEWAY = 1.1
# A run is stuck once the radius has shrunk until a step promises this share of the tolerance. It
# has not converged if its squared slope is still above the second figure.
_STUCK = 1e-3
_STEEP = 1e-2


def spectrum(
    chart: Chart, information: Array, penalty_root: Array | None = None
) -> tuple[Array, Array]:
    """Eigenvalues, ascending, and eigenvectors of the information in the chart's coordinates.

    A penalty whose Hessian is A'A adds that, given A as ``penalty_root`` (B, t, P).
    """
    working = chart.jacobian if chart.to_working is None else chart.to_working @ chart.jacobian
    matrix = working.mT @ information @ working - chart.curvature
    if penalty_root is not None:
        pulled = penalty_root @ chart.jacobian
        matrix += pulled.mT @ pulled
    values, vectors = np.linalg.eigh(matrix)
    return values, vectors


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
        if not (too_long := length > _LEEWAY * radius).any():
            break
        bend = np.vecdot(step, step / shifted)[:, None]
        shifted += too_long * (length / radius - 1) * length**2 / (bend + np.finfo(float).tiny)
    # On a saddle with no slope to follow, the rest of the radius goes to the way out.
    spare = np.sqrt(np.maximum(radius**2 - length**2 + step[:, :1] ** 2, 0))
    step[:, :1] = np.where(
        saddle & (length < radius), np.copysign(spare, slopes[:, :1]), step[:, :1]
    )
    return step


def newton(ascent: Ascent, tol: float, max_iter: int) -> None:
    """Climb until the quadratic model puts the maximum within ``tol``, and then step to it.

    That last step squares the error, and needs no further derivatives.
    """
    radius = _FIRST_RADIUS * np.sqrt(ascent.here.sums.counts.sum(axis=1))
    last = ascent.params.copy()
    arrived = np.zeros(len(radius), dtype=bool)
    while (runs := np.flatnonzero(ascent.unfinished(max_iter) & ~arrived)).size:
        proposal = _propose(ascent, runs, radius[runs])
        done = _stop(ascent, runs, proposal, tol)
        last[runs[done]] = proposal.trial[done]
        arrived[runs[done]] = True
        if (going := runs[~done]).size:
            radius[going] = _accept(ascent, going, take_runs(proposal, ~done), radius[going])
            ascent.mark_collapsed(going)
    if (runs := np.flatnonzero(arrived)).size:
        ascent.offer(runs, last[runs], give=ascent.rounding(runs))
        ascent.mark_collapsed(runs)


class _Proposal(NamedTuple):
    """A trial point, and by the quadratic model: its gain, that of the maximum, and the slope."""

    trial: Array
    length: Array
    promised: Array
    left_to_gain: Array
    squared_slope: Array


def _propose(ascent: Ascent, runs: Array, radius: Array) -> _Proposal:
    """The best point of each run's quadratic model within its radius."""
    here = take_runs(ascent.here, runs)
    chart = ascent.objective.model.chart(ascent.params[runs], here.sums, here.gradient)
    curvatures, directions = spectrum(chart, here.information, here.penalty_root)
    slopes = (here.gradient[:, None] @ chart.jacobian @ directions)[:, 0]
    step = trust_step(curvatures, slopes, radius)
    return _Proposal(
        trial=chart.move((directions @ step[..., None])[..., 0]),
        length=np.sqrt(np.vecdot(step, step)),
        promised=np.vecdot(step, slopes - 0.5 * curvatures * step),
        left_to_gain=0.5 * np.vecdot(slopes, slopes / np.maximum(np.abs(curvatures), FLAT)),
        squared_slope=np.vecdot(slopes, slopes),
    )


def _stop(ascent: Ascent, runs: Array, proposal: _Proposal, tol: float) -> Array:
    """Which runs are done. Those that are at a maximum are marked as converged."""
    rounding = ascent.rounding(runs)
    close = np.maximum(proposal.left_to_gain, proposal.promised) <= np.maximum(tol, 10 * rounding)
    stuck = proposal.promised <= np.maximum(_STUCK * tol, rounding)
    ascent.status[runs[close | (stuck & (proposal.squared_slope <= _STEEP))]] = Status.CONVERGED
    return close | stuck


def _accept(ascent: Ascent, runs: Array, proposal: _Proposal, radius: Array) -> Array:
    """Move to the trials that gain, and return the next radius."""
    kept = ascent.offer(runs, proposal.trial, derivatives=True) / proposal.promised
    grown = np.where(kept > _GOOD, np.maximum(radius, 2 * proposal.length), radius)
    return np.where(kept < _POOR, np.where(kept > 0, 0.5, 0.3) * proposal.length, grown)
