"""How many components the true covariates get, chosen for the sake of the slopes.

They are added while the BIC falls. But large errors hide a shape from the BIC long before it stops
biasing a slope, so the first component that the BIC refuses is kept if it moves one.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows
from .._inference.checks import symptoms
from .._inference.louis import Louis
from .._linalg.spreads import SMALLEST_VARIANCE
from .._optimize.runs import Runs
from .._typing import Array
from . import diagnostics, settings
from .line_problem import LineProblem
from .searching import Solution, solved, stopping

# A sample of so many rows chooses the number of components, which bounds the time that takes.
_MOST_ROWS_TO_CHOOSE = 20_000
# A bias of so many standard errors takes less than 0.005 from the coverage of a 95% interval.
_NEGLIGIBLE_SHIFT = 0.2
# Akaike's price of one parameter. A component that gains less cannot repay the noise of its shift.
_LEAST_GAIN = 1


@dataclass(frozen=True)
class Candidate:
    """A problem with its maxima, best first, and how often each was found."""

    estimator: Any
    problem: LineProblem
    maxima: Runs
    counts: Array

    @cached_property
    def louis(self) -> Louis:
        stop = stopping(self.estimator, self.problem)
        return Louis(self.problem.fit_at(self.maxima.params[0], stop))

    @property
    def height(self) -> float:
        """The log-likelihood, less what it owes to slivers."""
        return self.maxima.log_likelihood[0] - self.maxima.sliver_gain[0]

    @property
    def bic(self) -> float:
        n_rows = max(self.problem.rows.total_weight, 2)
        return -2 * self.height + self.problem.n_parameters * np.log(n_rows)

    def faults(self) -> set[str]:
        """The names of the warnings that this fit would give."""
        fit = self.louis.fit
        found = self.problem.examine(fit, self.louis).messages
        found = diagnostics.faults(
            self.estimator, self.problem, fit, self.maxima, self.louis, found, 0, True
        )
        return set(found)

    def is_enough(self, seed: int) -> bool:
        """Whether no other shape could move the slopes, and the checks of fit ask for none.

        The shape only fills in the share of the true covariates' variance V that a row's errors S
        hide, which is below 1 and below S/V. The square of a shift, in standard errors, is at most
        about the sum of those shares if it is a bias, and their mean if it is noise.
        """
        fit = self.louis.fit
        line = self.problem.components.line
        (spread,) = line.parts(fit.model.split(fit.params).components).spread
        variances, axes = np.linalg.eigh(spread)
        precisions = axes**2 @ (1 / np.maximum(variances, SMALLEST_VARIANCE))

        def hidden(block: Block) -> float:
            errors = block.data.measured.error_variances[:-1, 0]
            return np.minimum(precisions[:, None] * errors, 1).sum(axis=0) @ block.weight[0]

        share = sum(fit.rows.map(hidden)) / fit.rows.total_weight
        if self.problem.shape_can_bias:
            share *= self.problem.n_samples
        return share < _NEGLIGIBLE_SHIFT**2 and not symptoms(fit, (seed, 3))

    def is_corrected_by(self, larger: "Candidate") -> bool:
        """Whether the ``larger`` model moves a slope, and has no fault that this one lacks."""
        has_errors = larger.problem.model.layout.size <= settings.MOST_PARAMETERS_WITH_ERRORS
        gains = larger.height - self.height > _LEAST_GAIN
        if not (self.problem.shape_can_bias and has_errors and gains):
            return False
        fit = self.louis.fit
        errors = fit.table.unflatten(self.louis.standard_errors)["coef"]
        shifts = np.abs(larger.louis.fit.estimates["coef"] - fit.estimates["coef"])
        return (shifts > _NEGLIGIBLE_SHIFT * errors).any() and larger.faults() <= self.faults()


def chosen(estimator: Any, problem: LineProblem, seed: int) -> Solution:
    """The fit to keep. Of many rows, a sample makes the choice."""

    def fitted(n_components: int, rows: Rows) -> Candidate:
        other = problem.with_components(n_components, rows)
        _, maxima, counts = solved(estimator, other, seed)
        return Candidate(estimator, other, maxima, counts)

    rows = problem.rows
    if rows.n_units > _MOST_ROWS_TO_CHOOSE:
        rows = Rows.of_block(rows.sample(_MOST_ROWS_TO_CHOOSE, (seed,)))
    kept = fitted(1, rows)
    most = 1 if kept.maxima.proper[0] and kept.is_enough(seed) else problem.most_components
    for n_components in range(2, most + 1):
        larger = fitted(n_components, rows)
        if not larger.maxima.proper[0]:
            break
        if larger.bic >= kept.bic:
            if kept.maxima.proper[0] and kept.is_corrected_by(larger):
                kept = larger
            break
        kept = larger
    if rows is not problem.rows:
        kept = fitted(kept.problem.model.n_components, problem.rows)
    return Solution(kept.problem, kept.maxima, kept.counts)
