"""The bootstrap of a mixture, with fresh starts in every replicate (Grün and Leisch 2004)."""

from functools import partial
from typing import NamedTuple

import numpy as np

from .._core.records import join_runs
from .._optimize.climb import climb
from .._optimize.runs import Runs, Status
from .._search.maxima import distinct_maxima
from .._search.schedule import Search
from .._typing import Array
from .alignment import align
from .fit import Fit, Seed
from .replicates import for_replicates, resample, simulate

# A replicate is one noisy draw, and needs fewer digits than the fit.
_REPLICATE_TOLERANCE = 1e-4


class Bootstrap(NamedTuple):
    """The replicates that ended at a proper maximum, labelled like the fit.

    Attributes
    ----------
    params : array of shape (R, K, q)
    overlaps : array of shape (R, K)
        Jaccard overlap of each component with the fit's.
    solutions : Runs
        The distinct solutions, commonest first.
    shares : array of shape (n_solutions,)
    members : array of shape (R,)
        The solution of each replicate.
    """

    params: Array
    overlaps: Array
    solutions: Runs
    shares: Array
    members: Array


def _fit_replicates(
    parametric: bool, n_init: int, seed: Seed, fit: Fit, numbers: range
) -> tuple[Array, Array, Array, Runs]:
    """Fit a batch of replicates.

    Returns the winners, their overlaps, which of them came from fresh starts, and the maxima that
    those reach on the original rows.
    """
    n = len(numbers)
    seed = (*seed, numbers.start)
    tol = float(np.clip(_REPLICATE_TOLERANCE, fit.stop.tol, fit.stop.slack))
    search = Search(fit.model, fit.stop._replace(tol=tol), seed, n)
    rows = (simulate if parametric else resample)(fit, n, seed)
    runs = search.run(rows, fit.params[None], n_init, near=True)
    best = runs.best(n, search.slack)
    best = best[runs.status[best] == Status.CONVERGED]
    params, overlaps = align(fit.model, fit.rows, fit.params, runs.params[best])
    fresh = best >= n
    basins = runs.take(best[fresh])
    if fresh.any():
        basins = climb(fit.objective, params[fresh], fit.stop)
        # A solution that collapses on the original rows exists only in its replicate.
        basins.params[~basins.proper] = params[fresh][~basins.proper]
        basins.log_likelihood[:] = fit.objective.at(basins.params).height
    return params, overlaps, fresh, basins


def bootstrap(
    fit: Fit,
    n_replicates: int,
    *,
    parametric: bool,
    n_init: int,
    seed: Seed,
    n_jobs: int | None,
) -> Bootstrap:
    """Fit replicates from the fitted solution and ``n_init`` fresh starts (Grün and Leisch 2004).

    Replicates are the same *solution* if their fits, continued on the original rows, end at the
    same maximum. That needs no distance between parameters, and so no units and no threshold.
    """
    kept = for_replicates(
        partial(_fit_replicates, parametric, n_init, seed),
        fit,
        fit.model,
        parametric=parametric,
        n_replicates=n_replicates,
        n_runs=1 + n_init,
        n_jobs=n_jobs,
        stage="Bootstrap",
    )
    params, overlaps, fresh, basins = join_runs(kept)
    fitted = Runs(
        params=fit.params[None],
        log_likelihood=fit.sums.log_likelihood,
        status=np.array([Status.CONVERGED]),
        n_iter=np.zeros(1, dtype=int),
        merit=fit.sums.log_likelihood,
        sliver_gain=np.zeros(1),
    )
    basins = join_runs([fitted, basins])
    probe = fit.rows.sample(1000, seed)
    leaders, basin_members = distinct_maxima(fit.model, probe, basins, fit.stop.slack)
    # A winner that started from the fit belongs to the fit's own basin, which is the first.
    members = basin_members[fresh * np.cumsum(fresh)]
    counts = np.bincount(members)
    order = np.argsort(-counts, stable=True)
    rank = np.argsort(order)
    order = order[counts[order] > 0]
    return Bootstrap(
        params=params,
        overlaps=overlaps,
        solutions=basins.take(leaders[order]),
        shares=counts[order] / len(params),
        members=rank[members],
    )
