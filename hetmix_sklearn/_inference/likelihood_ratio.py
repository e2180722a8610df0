"""The parametric bootstrap test of a smaller mixture against a larger one (McLachlan 1987)."""

from functools import partial

import numpy as np

from .._core.mixture import Mixture
from .._search.schedule import Search
from .._typing import Array
from .fit import Fit, Seed
from .replicates import for_replicates, simulate


def _statistics(larger: Mixture, n_init: int, seed: Seed, null: Fit, numbers: range) -> Array:
    """Twice the gain in log-likelihood for a batch of replicates; NaN after a collapse."""
    n = len(numbers)
    seed = (*seed, numbers.start)
    rows = simulate(null, n, seed)
    heights = []
    for model in (null.model, larger):
        search = Search(model, null.stop, seed, n)
        runs = search.run(rows, np.empty(0), n_init)
        best = runs.take(runs.best(n, search.slack))
        height = best.log_likelihood + model.penalty(best.params)
        heights.append(np.where(best.proper, height, np.nan))
    return 2 * (heights[1] - heights[0])


def likelihood_ratio_test(
    null: Fit,
    larger: Mixture,
    statistic: float,
    *,
    n_replicates: int,
    n_init: int,
    seed: Seed,
    n_jobs: int | None,
) -> tuple[float, int]:
    """The p-value of twice the gain in log-likelihood, and how many replicates collapsed.

    Replicates get the same search as the data did, or their gains would be smaller than its
    (McLachlan 1987).
    """
    simulated = np.concatenate(
        for_replicates(
            partial(_statistics, larger, n_init, seed),
            null,
            larger,
            parametric=True,
            n_replicates=n_replicates,
            n_runs=n_init,
            n_jobs=n_jobs,
            stage=f"Test of {null.model.n_components} components",
        )
    )
    valid = np.maximum(simulated[~np.isnan(simulated)], 0)
    as_large = (valid >= statistic - 10 * null.stop.slack).sum()
    return float((1 + as_large) / (1 + len(valid))), n_replicates - len(valid)
