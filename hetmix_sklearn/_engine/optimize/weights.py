"""The best weights for components that stay as they are, on densities that are computed once.

The log-likelihood Σ_i w_i log(α · f_i) is concave in the weights α, and at its maximum few of them
are above 0. Each step is Newton's in a *window* of the components: those that have weight, and a
draw from those that would gain by some. All the others move as one. So a pass costs little more
than a product of the densities with a vector, however many the components are.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ..._typing import Array
from ..core.block import Block, add_records, map_arrays
from ..core.mixture import Mixture
from ..core.selected import SelectedMixture
from ..execution.rows import Rows
from ..execution.work import blocks, parts
from .climb import Stopping, climb, climb_by_em
from .runs import ROUNDING, Objective, Runs, Status

# So many densities are kept in memory. Those of further rows are computed anew in each pass.
_MOST_DENSITIES_KEPT = 2**27
# The densities in a block: few enough for the cache, and enough to hide the interpreter.
DENSITIES_IN_A_BLOCK = 2**19
# From this many fixed components on, they are the points of a grid.
_FEWEST_IN_A_GRID = 5
# A window has room for at least so many components that have no weight yet.
_NEWCOMERS = 128
# Far from the maximum this share of a step is EM's, which restores any weight that some rows need.
_SHARE_OF_EM = 0.25
# An interior-point step aims at this share of the duality gap, and leaves as much of the way to a
# boundary.
_CENTRING = 0.05


def _has_plain_weights(model: Mixture) -> bool:
    """Whether the likelihood is concave in the weights. A selection's normaliser is convex."""
    return not (model.mixing.covariates or isinstance(model, SelectedMixture))


def is_concave(model: Mixture) -> bool:
    """Whether only the weights are free, and have one maximum."""
    return _has_plain_weights(model) and not np.isnan(model.components.fixed).any()


def is_grid(model: Mixture) -> bool:
    """Whether the components are many, and fixed in all but what they share."""
    own = model.components.fixed[:, ~model.components.layout.shared]
    are_many = model.n_components >= _FEWEST_IN_A_GRID
    return are_many and _has_plain_weights(model) and not np.isnan(own).any()


def for_newton(model: Mixture) -> Mixture:
    """The model in the form in which Newton steps climb best: on a grid, with weights as roots."""
    in_roots = is_concave(model) or is_grid(model)
    return replace(model, mixing=replace(model.mixing, in_roots=True)) if in_roots else model


class Densities(NamedTuple):
    """A block's data: the densities (K, B, n_units) over exp(constant), with any background's."""

    table: Array


def tabulated(model: Mixture, components: Array, replicates: Array, block: Block) -> Block:
    """The block with its `Densities` under the components' parameters (B, K, q) for its data."""
    if isinstance(block.data, Densities):
        return block
    even = model.assemble(np.ones(components.shape[:2]), components)
    weights = model.mixing.weights(model.split(even).mixing).T[..., None]

    def of_part(part: Block) -> Block:
        step = model.e_step(even, part)
        return Block(Densities(step.with_background / weights), step.log_likelihood, part.weight)

    in_cache = blocks(model, block.for_runs(replicates), information=False, n_runs=len(even))
    return Block.join(list(map(of_part, in_cache)))


def _each_block(function: Callable[[Block], Block], width: int, chunk: Block) -> list[Block]:
    """The function of each block of a chunk whose units have ``width`` densities."""
    return list(map(function, parts(chunk, DENSITIES_IN_A_BLOCK // width)))


def with_kept_densities(rows: Rows, tabulate: Callable[[Block], Block], width: int) -> Rows:
    """The rows, as many of them `tabulated` as memory allows, at ``width`` densities a unit."""
    return rows.keeping(partial(_each_block, tabulate, width), _MOST_DENSITIES_KEPT // width)


class _Quadratic(NamedTuple):
    """The log-likelihood (B,), its gradient (B, K), and minus its Hessian in a window and rest."""

    height: Array
    gradient: Array
    curvature: Array


def _quadratic(
    tabulate: Callable[[Block], Block], weights: Array, window: Array, rest: Array, chunk: Block
) -> _Quadratic:
    """Sum over a chunk at the weights (B, K). The ``rest`` (B, K) is one mixture of components."""
    runs = np.arange(len(weights))[:, None]
    both = np.stack([weights, rest])[:, :, None]

    @np.errstate(all="ignore")
    def of_block(block: Block) -> _Quadratic:
        block = tabulate(block)
        table = block.data.table.swapaxes(0, 1)
        total, of_rest = (both @ table)[:, :, 0]
        scaled = table[runs, np.c_[window, runs * 0]]
        scaled[:, -1] = of_rest
        scaled *= (np.sqrt(block.weight) / total)[:, None]
        return _Quadratic(
            height=np.vecdot(np.log(total), block.weight),
            gradient=(table @ (block.weight / total)[..., None])[..., 0],
            curvature=scaled @ scaled.mT,
        )

    return add_records(map(of_block, parts(chunk, DENSITIES_IN_A_BLOCK // weights.size)))


def _gap(weights: Array, gradient: Array) -> Array:
    """A bound (B, 1) on what a concave function can gain by sharing out the weights anew."""
    return np.vecdot(weights, gradient.max(axis=1, keepdims=True) - gradient)[:, None]


def _inside(values: Array, change: Array) -> Array:
    """The positive values (B, m) after as much of the change as keeps them so."""
    worst = (-change / values).max(axis=1, keepdims=True)
    return values + change / np.maximum(worst / (1 - _CENTRING), 1)


def _maximum(
    start: Array, slopes: Array, curvature: Array, prior: Array, gap: Array
) -> tuple[Array, Array]:
    """The best weights (B, m) for a quadratic about ``start`` plus Σ prior log α; which are not 0.

    This is an interior-point method, as exact as is of use with the ``gap`` (B, 1) still to gain.
    """
    m = start.shape[1]
    left = start.sum(axis=1, keepdims=True)
    count = np.vecdot(start, slopes)[:, None] + prior.sum(axis=1, keepdims=True)
    gap = np.clip(gap, ROUNDING * count, count)
    distance = gap / count
    wanted = np.maximum(gap * np.minimum(distance, _CENTRING**2), ROUNDING * count)
    weights = start + distance * (left / m - start)
    slack = gap / m / weights
    for _ in range(-int(np.log2(ROUNDING))):  # Each step closes far more than half of the gap.
        gradient = slopes - (curvature @ (weights - start)[..., None])[..., 0] + prior / weights
        if not (_gap(weights, gradient) > wanted).any():
            break
        gradient -= np.vecdot(weights, gradient)[:, None] / left
        target = _CENTRING * np.maximum(np.vecdot(weights, slack)[:, None], wanted) / m
        # In relative changes of the weights, the system keeps its digits as some of them vanish.
        system = curvature * weights[:, None] * weights[..., None]
        np.einsum("bkk->bk", system)[:] += prior + weights * (slack + ROUNDING * count * weights)
        sides = np.stack([weights * gradient + target, weights], axis=-1)
        pull, push = np.linalg.solve(system, sides).transpose(2, 0, 1)
        relative = pull - push * (np.vecdot(weights, pull) / np.vecdot(weights, push))[:, None]
        slack = _inside(slack, target / weights - slack * (1 + relative))
        weights = _inside(weights, weights * relative)
    return weights, weights * count > slack * left**2


class _Point(NamedTuple):
    """A run's highest point, and where it leads. All but the height and the gap are (B, K).

    ``by_newton`` and ``by_em`` are the weights after one step of each. ``claims`` ranks the
    components for a place in the next window, and is infinite for those that have weight.
    """

    height: Array
    gap: Array
    weights: Array
    by_newton: Array
    by_em: Array
    claims: Array


def _point(
    sum_pass: Callable[..., _Quadratic], model: Mixture, weights: Array, claims: Array
) -> _Point:
    """Make a pass at the weights (B, K), with the highest of the ``claims`` for its window."""
    free = np.isnan(model.mixing.all_fixed)
    prior = model.mixing.all_pseudo_counts
    runs = np.arange(len(weights))[:, None]
    n_held = (claims == np.inf).sum(axis=1).max()
    size = min(n_held + max(n_held // 2, _NEWCOMERS), free.sum() - 1)
    window = np.argsort(np.where(free, -claims, np.inf), axis=1)[:, :size]
    outside = np.tile(free, (len(weights), 1))
    outside[runs, window] = False
    weight_of_rest = np.vecdot(weights, outside)[:, None]
    rest = weights * outside / weight_of_rest
    height, slopes, curvature = sum_pass(weights, window, rest)

    gradient = slopes + prior / weights
    gap = _gap(weights[:, free], gradient[:, free])
    found, have_weight = _maximum(
        np.c_[weights[runs, window], weight_of_rest],
        np.c_[slopes[runs, window], np.vecdot(slopes, rest)],
        curvature,
        np.c_[prior[window], outside @ prior],
        gap,
    )
    by_newton = np.where(free, rest * found[:, -1:], weights)
    by_newton[runs, window] = found[:, :-1]
    mean = np.average(gradient, axis=1, weights=weights * free, keepdims=True)
    # The steepest components are all neighbours, so newcomers are drawn by their slope instead.
    claims = gradient - mean
    claims /= np.random.default_rng(window[0]).random(len(free)) ** np.sign(claims)
    claims[runs, window] = np.where(have_weight[:, :-1], np.inf, claims[runs, window])
    return _Point(
        height=(height + np.log(weights) @ prior)[:, None],
        gap=gap,
        weights=weights,
        by_newton=by_newton,
        by_em=np.where(free, weights * gradient / mean, weights),
        claims=claims,
    )


@np.errstate(all="ignore")
def best_weights(objective: Objective, components: Array, stop: Stopping) -> Runs:
    """The runs with the best weights for these parameters (B, K, q) of their components."""
    model = objective.model
    n_runs = len(components)
    replicates = objective.replicates
    replicates = np.zeros(n_runs, dtype=np.intp) if replicates is None else replicates
    even = model.assemble(np.ones(components.shape[:2]), components)
    weights = model.mixing.weights(model.split(even).mixing)
    tabulate = partial(tabulated, model, components, replicates)
    n_steps = 0
    unfinished = np.zeros(n_runs, dtype=bool)
    if np.isnan(model.mixing.all_fixed).sum() > 1:
        rows = with_kept_densities(objective.rows, tabulate, weights.size)

        def sum_pass(at: Array, window: Array, rest: Array) -> _Quadratic:
            return add_records(rows.map(partial(_quadratic, tabulate, at, window, rest)))

        count = objective.rows.total_weight + model.mixing.pseudo_counts.sum()
        rounding = ROUNDING * count
        tol = max(stop.tol, rounding * weights.shape[1])
        best = _point(sum_pass, model, weights, np.random.default_rng(0).random(weights.shape))
        caution = np.full((n_runs, 1), _SHARE_OF_EM)
        while (unfinished := best.gap[:, 0] > tol).any() and n_steps < stop.max_iter:
            n_steps += 1
            trial = best.by_newton + caution * (best.by_em - best.by_newton)
            new = _point(sum_pass, model, np.maximum(trial, ROUNDING**2), best.claims)
            rose = new.height >= best.height - rounding - ROUNDING * abs(best.height)
            best = map_arrays(partial(np.where, rose & unfinished[:, None]), new, best)
            caution = np.where(rose, np.minimum(best.gap / count, _SHARE_OF_EM), np.sqrt(caution))
        weights = best.weights
    if model.mixing.background:
        weights = weights[:, :-1] / weights[:, -1:]
    # A climb of no steps measures the runs, and finds any that have collapsed.
    runs = climb_by_em(objective, model.assemble(weights, components), stop._replace(max_iter=0))
    runs.n_iter[:] = n_steps
    runs.status[runs.proper & ~unfinished] = Status.CONVERGED
    return runs


def climb_grid(objective: Objective, components: Array, stop: Stopping) -> Runs:
    """The maxima above the components' parameters (B, K, q), of which few or none are free.

    A climb in all parameters cannot bring back a weight from 0, so it takes turns with
    `best_weights`.
    """
    model = objective.model
    runs = best_weights(objective, components, stop)
    objective = replace(objective, model=for_newton(model))
    going = np.flatnonzero(runs.proper & (not is_concave(model)))
    while going.size:
        climbed = climb(objective.take(going), runs.params[going], stop, near=True)
        climbed.n_iter[:] += runs.n_iter[going]
        runs.put(going, climbed)
        if not (going := going[climbed.proper & (climbed.n_iter < stop.max_iter)]).size:
            break
        again = best_weights(
            objective.take(going), model.split(runs.params[going]).components, stop
        )
        again.n_iter[:] += runs.n_iter[going]
        rose = again.log_likelihood > runs.log_likelihood[going] + stop.tol
        going = going[rose]
        runs.put(going, again.take(rose))
    return runs
