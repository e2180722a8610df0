"""The small-sample correction of intervals."""

from typing import NamedTuple

import numpy as np
from scipy.special import digamma

from .._core.records import map_arrays, take_runs
from .._core.table import SHARED, Role
from .._typing import Array
from .louis import Louis

# The factors are 1 to seven digits at this many rows, and rounding takes over beyond.
MOST_ROWS = 1e7
# With fewer rows than this, a component has no others beside its heaviest.
_SOME_OTHERS = 1.5


class Samples(NamedTuple):
    """For each flat estimate (Q,): m, p, and the factor by which its cut-off is raised.

    If one row far outweighs the others, a mean has that row's error, which takes the spread to be
    0. Only the others can tell whether it is, and their error is ``dominance`` times as large.
    """

    rows: Array
    n_locations: Array
    bartlett: Array
    dominance: Array


def normal_factors(m: Array, p: Array) -> tuple[Array, Array]:
    """The mean likelihood-ratio statistic of a location and of the variance, for m normal rows."""
    return (
        m * (digamma((m - p + 1) / 2) - digamma((m - p) / 2)),
        m * (np.log(m / 2) - digamma((m - p) / 2)) - p,
    )


def samples(louis: Louis) -> Samples:
    """Find the normal sample that each estimate of a fit is treated as coming from.

    For m normal rows with p fitted locations, the likelihood-ratio statistic has an exact mean:

        for a location     m [ψ((m - p + 1)/2) - ψ((m - p)/2)]      ≈ 1 + (p + 1/2)/m
        for the variance   m [log(m/2) - ψ((m - p)/2)] - p          ≈ 1 + (p²/2 + p + 1/3)/m

    Dividing by its mean brings the statistic close to χ² (Bartlett 1937). A component of a mixture
    is treated as such a sample, with m the number of labelled rows of equal error that would be as
    informative: its own rows, discounted for unequal errors and for uncertain labels.
    """
    fit = louis.fit
    roles = fit.table.roles
    sample = take_runs(fit.model.components.spread_sample(louis.sums.components), 0)
    owner = fit.table.column(lambda attribute: attribute.owners)
    m = sample.rows[owner]
    p = sample.n_locations[owner]
    shared = owner == SHARED
    common = sample.shared
    if common is None:
        # The sample of a shared spread is already that of all the components.
        shared &= roles != Role.SPREAD
        common = map_arrays(np.sum, sample)
    m = np.where(shared, common.rows, m)
    p = np.where(shared, common.n_locations, p)

    is_mean = (roles == Role.LOCATION) & (p <= 1) & (louis.sums.counts[0, owner] > _SOME_OTHERS)
    with np.errstate(invalid="ignore", divide="ignore"):
        # The others' share of the precision is about (m - 1)/2.
        dominance = np.where(is_mean & (m > 1), np.sqrt(2 / (m - 1)), 0)
        # Uncertain labels leave this share of the information.
        kept = np.fmin(louis.labelled_errors / louis.standard_errors, 1) ** 2
    m = np.minimum(m, MOST_ROWS) * kept
    m[np.isin(roles, [Role.WEIGHT, Role.LOG_ODDS])] = MOST_ROWS
    m = np.maximum(m, p + 1)
    for_location, for_variance = normal_factors(m, p)
    factors = np.where(np.isin(roles, [Role.SPREAD, Role.SCALE]), for_variance, for_location)

    # A weight is a binomial share of n, whose statistic has mean 1 + (1/(α (1 - α)) - 1)/(6 n).
    is_weight = roles == Role.WEIGHT
    weights = fit.flat_estimates[is_weight]
    n = fit.rows.total_weight
    variances = np.maximum(weights * (1 - weights), 0.5 / n)
    factors[is_weight] = 1 + (1 / variances - 1) / (6 * n)
    return Samples(m, p, factors, dominance)
