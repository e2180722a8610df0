"""From starts to maxima: EM while it is the cheaper way up, then trust-region Newton steps."""

from collections import deque
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ..core.block import take_runs
from ..core.charts import Chart
from ..core.matrices import TINY
from ..core.mixture import Mixture
from ..core.protocol import Sums
from ..execution.rows import Rows
from ..execution.work import newton_cost, pass_cost
from .runs import ROUNDING, Ascent, Objective, Runs, Status

# A run stops once what is left to gain is estimated at this share of the tolerance.
_MARGIN = 1e-2
# A step or a leap that gains is doubled, and one that does not is quartered.
_GROWTH = 2
_SHRINKAGE = 0.25
# Near a maximum the height goes with the square of a step, so a shorter one is lost in rounding.
_SHORTEST_STEP = np.sqrt(ROUNDING)
# Bounds on a leap, in steps: at first, and ever. The least is one doubled step.
_FIRST_REACH = 4.0
_MOST_REACH = 1e3
# A leap of about one step would only repeat the current point.
_SHORTEST_LEAP = 1.5
# A start takes so many plain EM steps before any leap or Newton step.
PLAIN_STEPS = 3


class Stopping(NamedTuple):
    """Stop within ``tol`` of the maximum log-likelihood, or after ``max_iter`` passes.

    With ``noise``, runs take EM steps alone, and also stop once a ``window`` of those gains less
    than that. Runs that are too slow to reach the height ``record`` are given up.
    """

    tol: float
    max_iter: int
    noise: float = 0.0
    window: int = 0
    record: float = -np.inf

    @property
    def slack(self) -> float:
        """Log-likelihoods closer than this are one maximum's."""
        return max(100 * self.tol, self.noise)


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

    def stop(self, runs: Array, params: Array, sums: Sums, trial: Array) -> Array:
        """End the runs with too little left to gain, and return a mask of the others.

        That is the slope along the next step, times the slowest convergence seen.
        """
        small = np.maximum(_MARGIN * self.tol / self.slowest[runs], self.ascent.rounding(runs))
        change = self.model.layout.flatten(trial - params)
        rise = np.vecdot(self.model.gradient(params, sums), change)
        level = np.abs(rise) <= small * self.step[runs]
        self.ascent.settle(runs[level])
        return ~level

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
        self.reach[runs] = reach.clip(_GROWTH, _MOST_REACH)
        self.step[runs] = np.minimum(self.step[runs] * np.where(stepped, factor, 1), 1)
        self.ascent.settle(runs[self.step[runs] < _SHORTEST_STEP])


def climb_by_em(objective: Objective, starts: Array, stop: Stopping, cautious: bool = True) -> Runs:
    """M-steps and leaps alone. Unless ``cautious``, they go on past a collapse."""
    ascent = Ascent(objective, starts, record=stop.record, cautious=cautious)
    climb = _Climb(ascent, stop.tol)
    heights = deque([ascent.here.height.copy()], stop.window)
    while (runs := np.flatnonzero(ascent.unfinished(stop.max_iter))).size:
        params = ascent.params[runs]
        sums = ascent.of(ascent.here.sums, runs)
        trial = climb.model.m_step(params, sums, climb.step[runs])
        if not (going := climb.stop(runs, params, sums, trial)).any():
            break
        if not going.all():
            runs, params, sums, trial = take_runs((runs, params, sums, trial), going)
        leaping = climb.propose(runs, params, sums, trial)
        climb.accept(runs, params, trial, leaping)
        if stop.noise and len(heights) == stop.window:
            gains = ascent.here.height[runs] - heights[0][runs]
            ascent.settle(runs[gains < stop.noise])
        heights.append(ascent.here.height.copy())
    return ascent.result()


# Eigenvalues are shares of the information that known labels would give. Below FLAT, where half
# the digits are lost, a direction counts as level; below -FLAT it leads uphill from a saddle.
FLAT = np.sqrt(ROUNDING)
# The first radius is this share of √n standard errors, which is about a component's spread.
_FIRST_RADIUS = 0.3
# A step that keeps all but this share of its promise widens the radius; one that keeps less than
# this share narrows it.
_SMALL_SHARE = 0.25
# A step may overshoot the radius by this factor.
_LEEWAY = 1.1
# A run is stuck once the radius has shrunk until a step promises only the margin of the tolerance.
# It has not converged if its squared slope is still above this.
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
        if not (too_long := length > _LEEWAY * radius).any():
            break
        bend = np.vecdot(step, step / shifted)[:, None]
        shifted += too_long * (length / radius - 1) * length**2 / (bend + TINY)
    # On a saddle with no slope to follow, the rest of the radius goes to the way out.
    spare = np.sqrt(np.maximum(radius**2 - length**2 + step[:, :1] ** 2, 0))
    step[:, :1] = np.where(
        saddle & (length < radius), np.copysign(spare, slopes[:, :1]), step[:, :1]
    )
    return step


def climb_by_newton(objective: Objective, starts: Array, stop: Stopping) -> Runs:
    """Newton steps until the quadratic model puts the maximum within ``tol``, and then one to it.

    That last step squares the error, and needs no further derivatives.
    """
    ascent = Ascent(objective, starts, derivatives=True, record=stop.record)
    radius = _FIRST_RADIUS * np.sqrt(ascent.here.sums.counts.sum(axis=1))
    last = ascent.params.copy()
    arrived = np.zeros(len(radius), dtype=bool)
    while (runs := np.flatnonzero(ascent.unfinished(stop.max_iter) & ~arrived)).size:
        proposal = _propose(ascent, runs, radius[runs])
        done = _stop(ascent, runs, proposal, stop.tol)
        last[runs[done]] = proposal.trial[done]
        arrived[runs[done]] = True
        if (going := runs[~done]).size:
            goes_on = bool(ascent.n_iter[going].min() + 1 < stop.max_iter)
            gains = ascent.offer(going, proposal.trial[~done], derivatives=goes_on)
            kept = gains / proposal.promised[~done]
            radius[going] = _next_radius(radius[going], proposal.length[~done], kept)
    if (runs := np.flatnonzero(arrived)).size:
        ascent.offer(runs, last[runs], give=ascent.rounding(runs))
    return ascent.result()


class _Proposal(NamedTuple):
    """A trial point, and by the quadratic model: its gain, that of the maximum, and the slope."""

    trial: Array
    length: Array
    promised: Array
    left_to_gain: Array
    squared_slope: Array


def _propose(ascent: Ascent, runs: Array, radius: Array) -> _Proposal:
    """The best point of each run's quadratic model within its radius."""
    here = ascent.of(ascent.here, runs)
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
    stuck = proposal.promised <= np.maximum(_MARGIN * tol, rounding)
    ascent.settle(runs[close | (stuck & (proposal.squared_slope <= _STEEP))])
    return close | stuck


def _next_radius(radius: Array, length: Array, kept: Array) -> Array:
    """The radius after a step of this length, which has ``kept`` this share of its promise."""
    grown = np.where(kept > 1 - _SMALL_SHARE, np.maximum(radius, 2 * length), radius)
    return np.where(kept < _SMALL_SHARE, np.where(kept > 0, 0.5, 0.3) * length, grown)


# Beyond this, the information matrix is too large to build and factorise.
_MOST_PARAMETERS_FOR_NEWTON = 2000
# A component with less than this share of a row is empty.
NEGLIGIBLE_ROWS = 1e-3
# Newton steps take over after so many EM steps at the latest.
_MOST_EM_PASSES = 300
# Curvature is cheap where EM gets no more passes than this, or it costs less than the overhead.
_CHEAP_PASSES = 20
# The interpreter takes about this long over a Newton step, however few the rows and the runs.
NANOSECONDS_OF_OVERHEAD = 1e6


def em_passes(model: Mixture, rows: Rows) -> float:
    """EM runs for about as long as the Newton steps that would replace it."""
    if model.layout.size > _MOST_PARAMETERS_FOR_NEWTON:
        return np.inf
    ratio = newton_cost(model, rows.n_units) / pass_cost(model, rows.n_units)
    return min(max(PLAIN_STEPS, int(4 * ratio) - 10), _MOST_EM_PASSES)


def climb(objective: Objective, starts: Array, stop: Stopping, near: bool = False) -> Runs:
    """The maximum above each start. Starts that are ``near`` one skip the first EM steps.

    An empty component that would gain by growing is given some rows, and its run goes on.
    """
    if stop.noise:
        return climb_by_em(objective, starts, stop)
    model = objective.model
    rows = objective.rows
    runs = _ascend(objective, starts, stop, near)
    negligible = NEGLIGIBLE_ROWS * rows.one_row
    going = np.arange(len(starts))
    while True:
        smallest = model.weights(runs.params[going]).min(axis=1)
        going = going[(smallest * rows.total_weight < negligible) & runs.proper[going]]
        going = going[runs.n_iter[going] < stop.max_iter]
        if not going.size:
            return runs
        params = runs.params[going]
        revived = model.revive(params, objective.take(going).at(params).sums, negligible)
        changed = (revived != params).any(axis=(1, 2))
        if not (going := going[changed]).size:
            return runs
        rest = stop._replace(max_iter=stop.max_iter - runs.n_iter[going].min())
        again = _ascend(objective.take(going), revived[changed], rest, near)
        again.n_iter[:] += runs.n_iter[going]
        rose = again.proper & (again.log_likelihood > runs.log_likelihood[going] + stop.tol)
        going = going[rose]
        runs.put(going, again.take(rose))


def _ascend(objective: Objective, starts: Array, stop: Stopping, near: bool) -> Runs:
    """EM steps, and then Newton steps for the runs that need them."""
    model = objective.model
    rows = objective.rows
    if near and em_passes(model, rows) <= PLAIN_STEPS:
        return climb_by_newton(objective, starts, stop)
    n_passes = int(min(em_passes(model, rows), stop.max_iter))
    runs = climb_by_em(objective, starts, stop._replace(max_iter=n_passes))
    # EM also comes to rest on saddles, such as two equal components. Where curvature is cheap,
    # it has the last word.
    cheap = n_passes <= _CHEAP_PASSES or newton_cost(model, rows.n_units) < NANOSECONDS_OF_OVERHEAD
    doubted = (runs.status == Status.CONVERGED) & (cheap and not near)
    going = np.flatnonzero(doubted | (runs.status == Status.UNFINISHED))
    if going.size and n_passes < stop.max_iter:
        rest = stop._replace(max_iter=stop.max_iter - n_passes)
        finished = climb_by_newton(objective.take(going), runs.params[going], rest)
        finished.n_iter[:] += runs.n_iter[going]
        runs.put(going, finished)
    return runs
