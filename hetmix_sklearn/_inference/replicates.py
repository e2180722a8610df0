"""Batches of resampled or simulated data sets, fitted in parallel."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._execution import progress
from .._execution.costs import run_cost
from .._execution.rows import Rows
from .._execution.tasks import batches, dispatch, worth_workers
from .._search.effort import sample_size
from .fit import Fit, Seed, copies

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
) -> list[T]:
    """Call ``task(fit, numbers)`` for batches of replicates of ``n_runs`` runs of ``largest``."""
    size = replicate_size(fit.rows, parametric, fit.sampling)
    cost = n_runs * run_cost(largest, size)
    together = fit.rows.in_memory and size <= sample_size(fit.model)
    work = batches(n_replicates, cost if together else np.finfo(np.float32).max.item())
    # One level of parallelism: the cluster's over chunks, or else joblib's over replicates.
    n_jobs = 1 if fit.rows.on_dask else worth_workers(n_jobs, cost * n_replicates)
    serial = replace(fit, rows=replace(fit.rows, workers=None))
    progress.begin(stage)
    return dispatch(partial(task, serial), work, n_jobs)
