"""The small-sample correction of profile intervals.

For m normal rows with p fitted locations, the likelihood-ratio statistic has an exact mean:

    for a location     m [ψ((m - p + 1)/2) - ψ((m - p)/2)]      ≈ 1 + (p + 1/2)/m
    for the variance   m [log(m/2) - ψ((m - p)/2)] - p          ≈ 1 + (p²/2 + p + 1/3)/m

Dividing by its mean brings the statistic close to χ² (Bartlett 1937). A component of a mixture is
treated as such a sample, with m the number of labelled rows of equal error that would be as
informative: its own rows, discounted for unequal errors and for uncertain labels.
"""

import numpy as np
from scipy.special import digamma

from .._typing import Array
from .louis import Louis

SPREADS = ("covariances", "variances", "dispersion")


def normal_factors(m: Array, p: Array) -> tuple[Array, Array]:
    """The mean of the statistic for a location and for the variance."""
    return (
        m * (digamma((m - p + 1) / 2) - digamma((m - p) / 2)),
        m * (np.log(m / 2) - digamma((m - p) / 2)) - p,
    )


def bartlett_factors(louis: Louis) -> Array:
    """The factor (Q,) by which each estimate's cut-off is raised."""
    fit, layout = louis.fit, louis.fit.model.layout
    rows, locations = (array[0] for array in fit.model.components.spread_sample(louis.sums))
    is_spread = fit.flat(dict.fromkeys(SPREADS, np.array(True)))
    owned = np.abs(fit.jacobian[:, layout.index[:, : layout.n_own]]).sum(axis=-1)
    component, shared = owned.argmax(axis=1), ~owned.any(axis=1) & ~is_spread
    m = np.where(shared, rows.sum(), rows[component])
    p = np.where(shared, locations.sum(), locations[component])

    with np.errstate(invalid="ignore", divide="ignore"):
        kept = np.nan_to_num((louis.labelled_errors / louis.standard_errors) ** 2, nan=1)
    of_mixing = fit.jacobian[:, : fit.model.mixing.width * layout.n_components].any(axis=1)
    m, kept = np.where(of_mixing, np.inf, m), np.where(of_mixing, 1, kept)
    m = np.clip(np.minimum(m, 1e7) * np.minimum(kept, 1), p + 1, None)
    for_location, for_variance = normal_factors(m, p)
    factors = np.where(is_spread, for_variance, for_location)

    # A weight is a binomial share of n, whose statistic has mean 1 + (1/(α (1 - α)) - 1)/(6 n).
    weights, n = fit.estimates["weights"], louis.sums["counts"].sum()
    factors[: len(weights)] = 1 + (1 / np.maximum(weights * (1 - weights), 0.5 / n) - 1) / (6 * n)
    return factors
