"""Fitting again, where a fit shows how to improve the problem that it solved."""

from typing import Any

import numpy as np

from .._optimize.climb import NEGLIGIBLE_ROWS, climb
from .._optimize.objective import Objective
from .searching import Solution, search_stop

# Refinements of one part can call for those of another. This ends any that go round in a circle.
_MOST_REFINEMENTS = 16


def refined(estimator: Any, solution: Solution, seed: int, warm: bool) -> Solution:
    """The solution of the last of the problem's refinements."""
    problem, maxima, counts = solution
    stop = search_stop(estimator, problem)
    for _ in range(_MOST_REFINEMENTS):
        # A run that stuck on a slope goes on, for a rough integral may be what stopped it.
        if not maxima.proper[0] or maxima.n_iter[0] >= stop.max_iter:
            break
        if (better := problem.refined(maxima.params[0], stop)) is None:
            break
        problem = better
        objective = Objective(problem.model, problem.rows)
        runs = climb(objective, maxima.params, stop, near=True)
        heights = runs.log_likelihood[0], maxima.log_likelihood[0]
        change = np.ptp([*heights, *objective.at(maxima.params[:1]).height])
        # A change of more than chance can give may have raised a maximum that was not there, and
        # no climb brings back a background that has died.
        is_large = change > problem.n_parameters * problem.rows.one_row
        rest = problem.model.estimates(runs.params[:1]).get("background_weight", 1)
        if not warm and (is_large or rest * problem.rows.n_units < NEGLIGIBLE_ROWS):
            problem, maxima, counts = estimator._solved(problem, seed)
        else:
            runs.n_iter[:] += maxima.n_iter
            order = np.lexsort([-runs.merit, ~runs.proper])[: max(runs.proper.sum(), 1)]
            maxima = runs.take(order)
            counts = counts[order]
    return Solution(problem, maxima, counts)
