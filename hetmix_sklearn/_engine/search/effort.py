"""How hard to look, where the user has left that to "auto". It follows from the problem alone."""

import numpy as np

from ..._typing import Array
from ..core.block import Block
from ..core.mixture import Mixture
from ..execution.rows import Rows
from ..execution.work import newton_cost, pass_cost
from ..optimize.climb import NANOSECONDS_OF_OVERHEAD, PLAIN_STEPS, Stopping, em_passes
from ..optimize.runs import STEPS_WITH_A_LEAP
from ..optimize.weights import is_concave

# The defaults of ``tol`` and ``max_iter``.
TOL = 1e-6
MAX_ITER = 1000
# The tolerance of a climb that need only come near its maximum.
ROUGH_TOL = 0.01
# A thrifty search begins on at least so many rows, and its second sample is so many times larger.
FEWEST_ROWS_TRIED = 1500
GROWTH_OF_SAMPLES = 8
# With fewer starts, all are fresh and no moves are made. A thrifty search makes so many at a time.
MANY_STARTS = 8
# A short trial has so many steps, enough for two leaps. So many candidates are followed up.
TRIAL_STEPS = 2 * STEPS_WITH_A_LEAP
CANDIDATES_KEPT = 3
# Beyond what chance gives, the rest of a climb seldom gains more than this for each row.
_LATE_GAIN_OF_A_ROW = 0.01
# A move, a repair, a refinement or a sweep is made at most so many times.
MOST_ROUNDS = 20
# Rows times components, which bounds the memory of a move.
MOST_MEMBERSHIPS = 2**22
# The usual number of Newton steps from near a maximum.
STEPS_FROM_NEAR = 5
# Up to so many components every one is taken for a population, to be found and measured.
FEW_COMPONENTS = 10
# Work that is reckoned at more than this takes minutes in all. A tight maximum of many components
# takes Newton steps in proportion to its parameters.
_NANOSECONDS_TO_FINISH = 1e10
# Few rows are worth more patience, so the cost that does not grow with them counts for this much.
_SHARE_OF_ALGEBRA = 0.1
# A fit owes about P/2 of its log-likelihood to the noise in its sample. Gains of this much for each
# parameter, or for each row, are far below that, and other rows do not show them.
_NOISE_OF_A_PARAMETER = 0.05
_NOISE_OF_A_ROW = 2.5e-3
# Gains are taken over two leaps, which gain far more than the steps between them; or over one, with
# fewer rows than this for each parameter, where the steps soon fit nothing but noise.
_SCARCE_ROWS = 50
# Components are distinct if the rows' highest memberships have a larger mean.
_DISTINCT = 0.75
# The usual passes of a fit: over the sample for each component, and over all the rows.
_PASSES_OVER_THE_SAMPLE = 100
_PASSES_OVER_ALL = 30


def sample_size(model: Mixture) -> int:
    """The most units on which starts are tried."""
    return max(5000, min(10 * model.layout.size, 20_000), 50 * model.n_components)


def first_size(model: Mixture) -> int:
    """The units on which a thrifty search tries its fresh starts."""
    return min(max(FEWEST_ROWS_TRIED, 30 * model.layout.size), sample_size(model))


def chance_gain(model: Mixture) -> int:
    """How far chance and overfitting can move a log-likelihood: about a unit for each parameter."""
    return 10 + model.layout.size


def gain_of_no_population(model: Mixture, rows: Rows) -> float:
    """A gain too small to be a population's: half the price that BIC sets on a component."""
    return model.layout.n_own * np.log(rows.total_weight / rows.one_row) / 4 * rows.one_row


def gain_of_noise(model: Mixture, rows: Rows) -> float:
    """A gain that is no population's, and too small for other rows to show."""
    return min(gain_of_no_population(model, rows), _NOISE_OF_A_ROW * rows.total_weight)


def within_reach(model: Mixture, rows: Rows) -> float:
    """The most that a climb is likely to add to a trial or a move, once all components shift."""
    return (chance_gain(model) / rows.n_units + _LATE_GAIN_OF_A_ROW) * rows.total_weight


def trial_steps(model: Mixture, rows: Rows) -> int:
    """The steps that show what a start is worth: EM's and a few of Newton's, if that is short."""
    return int(min(em_passes(model, rows) + STEPS_FROM_NEAR, 2 * TRIAL_STEPS))


def n_finalists(model: Mixture, n_units: int) -> int:
    """How many runs go on after a trial: a few, or all that cost less than the interpreter does."""
    return max(CANDIDATES_KEPT, int(NANOSECONDS_OF_OVERHEAD / newton_cost(model, n_units)))


def is_a_survey(model: Mixture, n_units: int) -> bool:
    """Whether the components are many and free to move, and a tight maximum would take minutes.

    The weights of a grid creep along ridges of the likelihood, so slow gains there are no noise.
    """
    free = np.isnan(model.components.fixed[:, ~model.components.layout.shared]).any(axis=1)
    step = newton_cost(model, n_units) - (1 - _SHARE_OF_ALGEBRA) * newton_cost(model, 0)
    return free.sum() > FEW_COMPONENTS and step * model.layout.size > _NANOSECONDS_TO_FINISH


def is_large(model: Mixture, n_units: int) -> bool:
    """Whether the full search would take minutes."""
    trial = model.components.cost * model.n_components * min(n_units, sample_size(model))
    is_slow = _PASSES_OVER_THE_SAMPLE * trial > _NANOSECONDS_TO_FINISH
    return is_a_survey(model, n_units) or (is_slow and not model.is_single)


def fit_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds that a default fit spends on passes in NumPy."""
    is_searched = not (model.is_single or is_concave(model))
    n_trials = _PASSES_OVER_THE_SAMPLE * model.n_components * is_searched
    on_sample = pass_cost(model, min(n_units, sample_size(model)))
    return n_trials * on_sample + _PASSES_OVER_ALL * pass_cost(model, n_units)


def are_distinct(model: Mixture, block: Block, params: Array) -> bool:
    """Whether most units clearly belong to one component of a fit (1, K, q).

    EM cannot move such components past each other, but soon brings them to rest. Overlapping ones
    slide into any gap, and go on sliding.
    """
    memberships = model.backend.weigh(model, params[0], block)[1]
    return bool(np.average(memberships.max(axis=0), weights=block.weight[0]) > _DISTINCT)


def within_noise(model: Mixture, rows: Rows, max_iter: int) -> Stopping:
    """When a survey stops: once further steps would only fit the noise in the sample."""
    one_row = rows.one_row
    noise = max(
        _NOISE_OF_A_PARAMETER * model.layout.size * one_row, _NOISE_OF_A_ROW * rows.total_weight
    )
    scarce = rows.total_weight < _SCARCE_ROWS * model.layout.size * one_row
    window = PLAIN_STEPS if scarce else TRIAL_STEPS
    return Stopping(ROUGH_TOL * one_row, max_iter, noise=noise, window=window)
