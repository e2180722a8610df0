"""Fits of resampled or simulated rows: the bootstrap, and the likelihood-ratio test."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from .._engine.core.block import Block, join_runs
from .._engine.core.mixture import Mixture
from .._engine.execution import progress
from .._engine.execution.rows import Rows
from .._engine.execution.work import batches, dispatch, run_cost, worth_workers
from .._engine.optimize.climb import climb
from .._engine.optimize.runs import Runs, Status
from .._engine.search.effort import sample_size
from .._engine.search.schedule import Search, distinct_maxima
from .._typing import Array
from .fit import Fit, Seed, align, copies

T = TypeVar("T")

# This bounds the memory for the copies of rows that a parametric replicate writes out.
_MOST_SIMULATED_COPIES = 10**7


def resample(fit: Fit, n_replicates: int, seed: Seed) -> Rows:
    """Units drawn with replacement. A replicate is only a new vector of weights."""
    sampling = fit.sampling
    sizes = np.array(fit.rows.map(lambda block: copies(block.weight, sampling)[0].sum()))
    totals = np.random.default_rng(seed).multinomial(round(sum(sizes)), sizes / sum(sizes))
    draws = dict(zip(fit.rows.bounds, totals, strict=False))

    def reweight(block: Block, first_row: int) -> Block:
        counts = copies(block.weight[0], sampling)
        rng = np.random.default_rng([*seed, 1, first_row])
        drawn = rng.multinomial(draws[first_row], counts / (counts.sum() or 1), n_replicates)
        # A unit with a sampling weight takes it along.
        return replace(block, weight=drawn * (block.weight if sampling else 1.0))

    return fit.rows.apply_with_position(reweight)


def simulate(fit: Fit, n_replicates: int, seed: Seed) -> Rows:
    """New responses from the fit, each row keeping its error, its covariates and its gaps."""
    # What ``draw`` refers to travels with every chunk, so that must not be the fit with its rows.
    model = fit.model
    params = fit.params
    sampling = fit.sampling

    def draw(block: Block, first_row: int) -> Block:
        rng = np.random.default_rng([*seed, 1, first_row])
        block = block if sampling else block.written_out(n_replicates, rng)
        return model.simulate(params, block, n_replicates, rng)[0]

    return fit.rows.apply_with_position(draw)


def replicate_size(rows: Rows, parametric: bool, sampling: bool) -> int:
    """Count the rows in one replicate. Raises if the weights are no numbers of copies."""

    def sizes(block: Block) -> list[float]:
        weights = block.row_weights(block.weight) if parametric else block.weight
        return [block.n_rows, weights.sum(), np.maximum(np.ceil(weights), 1).sum()]

    n_rows, drawn, size = np.sum(rows.map(sizes), axis=0)
    if sampling:
        return int(n_rows)
    if drawn < 2:
        raise ValueError(
            f"A bootstrap draws as many rows (or groups) as the data hold, here {drawn:.3g}, and "
            "needs 2. Frequency weights count copies of a row; see weight_type='sampling'."
        )
    size = int(size if parametric else n_rows)
    if size - n_rows > _MOST_SIMULATED_COPIES:
        raise ValueError(
            f"A parametric bootstrap simulates every copy of a row, and sample_weight makes "
            f"{size:,} (the limit is {_MOST_SIMULATED_COPIES:,}). Use bootstrap='nonparametric'."
        )
    return size


def for_replicates(
    task: Callable[[Fit, range], T],
    fit: Fit,
    largest: Mixture,
    *,
    parametric: bool,
    n_replicates: int,
    n_runs: int,
    n_jobs: int | None,
    stage: str,
) -> T:
    """Join ``task(fit, numbers)`` for batches of replicates of ``n_runs`` runs of ``largest``."""
    size = replicate_size(fit.rows, parametric, fit.sampling)
    cost = n_runs * run_cost(largest, size)
    together = fit.rows.in_memory and size <= sample_size(fit.model)
    work = batches(n_replicates, cost if together else np.finfo(np.float32).max.item())
    # One level of parallelism: the cluster's over chunks, or else joblib's over replicates.
    n_jobs = 1 if fit.rows.on_dask else worth_workers(n_jobs, cost * n_replicates)
    serial = replace(fit, rows=replace(fit.rows, workers=None))
    progress.begin(stage)
    return join_runs(dispatch(partial(task, serial), work, n_jobs))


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
    params, overlaps, fresh, basins = for_replicates(
        partial(_fit_replicates, parametric, n_init, seed),
        fit,
        fit.model,
        parametric=parametric,
        n_replicates=n_replicates,
        n_runs=1 + n_init,
        n_jobs=n_jobs,
        stage="Bootstrap",
    )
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
    simulated = for_replicates(
        partial(_statistics, larger, n_init, seed),
        null,
        larger,
        parametric=True,
        n_replicates=n_replicates,
        n_runs=n_init,
        n_jobs=n_jobs,
        stage=f"Test of {null.model.n_components} components",
    )
    valid = np.maximum(simulated[~np.isnan(simulated)], 0)
    as_large = (valid >= statistic - 10 * null.stop.slack).sum()
    return float((1 + as_large) / (1 + len(valid))), n_replicates - len(valid)
