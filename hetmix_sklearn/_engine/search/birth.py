"""From one maximum to a higher one: the least missed component moves to a crowd of rows.

A new component g with the share ε changes the fit's density f to f · (1 - ε + ε g/f). A compact
one has g/f near 0 for most rows, so its EM steps need only the few others.

Crowds are sought among all the rows, for a subsample would hide a small population.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from ..._typing import Array
from ..core.block import Block, all_finite, join_runs, map_arrays, take_runs
from ..core.matrices import TINY
from ..core.mixture import LOWEST_LOG_MEMBERSHIP, Mixture
from ..core.selected import SelectedMixture
from ..core.slivers import allowance
from ..execution.rows import Rows
from ..execution.work import row_pass, sum_pass
from ..optimize.stochastic import restore_fixed
from .effort import CANDIDATES_KEPT, MOST_MEMBERSHIPS
from .split_merge import (
    LEAST_HELD,
    LOCAL_STEPS,
    Weighed,
    find_neighbours,
    fit_pairs,
    merged,
    repeats_a_merger,
    weighed,
)

# A neighbourhood is a place and those nearest to it, so many in all. The next sizes are reached by
# pooling so many places into one, which keeps the whole scan linear in the rows.
_SIZES = (6, 12)
_POOLED = 3
# Of each size, so many neighbourhoods stay in the running.
_MOST_SEEDS = 2000


class Crowd(NamedTuple):
    """The numbers of some neighbouring rows, the weight that is unexpected, and its evidence."""

    rows: Array
    excess: float
    evidence: float


class _Scale(NamedTuple):
    """The clearest neighbourhoods of one size: their places (S, size), and the rows' (n,)."""

    evidence: Array
    excess: Array
    neighbourhoods: Array
    place_of_row: Array


def find_crowds(
    coordinates: Array, weight: Array, log_density: Array, least: float, rng: np.random.Generator
) -> Iterator[Crowd]:
    """Separate crowds among the rows (n, d), the clearest first.

    The evidence for a weight O where the fit expects E is Poisson's log-likelihood ratio,
    O log(O/E) - O + E. That of a crowd is above ``least``.
    """
    scales = list(_scales(coordinates, weight, log_density, rng))
    ranked = [
        (scale.evidence[seed], number, seed)
        for number, scale in enumerate(scales)
        for seed in np.flatnonzero(scale.evidence > least)
    ]
    taken = [np.zeros(scale.place_of_row.max() + 1, dtype=bool) for scale in scales]
    for evidence, number, seed in sorted(ranked, reverse=True):
        places = scales[number].neighbourhoods[seed]
        if taken[number][places].any():
            continue
        rows = np.flatnonzero(np.isin(scales[number].place_of_row, places))
        for scale, mask in zip(scales, taken, strict=True):
            mask[scale.place_of_row[rows]] = True
        yield Crowd(rows, scales[number].excess[seed], evidence)


def _scales(
    coordinates: Array, weight: Array, log_density: Array, rng: np.random.Generator
) -> Iterator[_Scale]:
    """Neighbourhoods of growing size. Rows with equal coordinates are one place from the start."""
    d = coordinates.shape[1]
    key = coordinates @ rng.uniform(1, 2, d)
    _, firsts, place_of_row = np.unique(key, return_index=True, return_inverse=True)
    places = coordinates[firsts]
    seen = np.bincount(place_of_row, weight)
    expected: Array | None = None
    while len(places) > _POOLED * _SIZES[-1]:
        reach, near = _tree(places).query(places, _SIZES[-1])
        if expected is None:
            in_balls = _expected_in_balls(near, reach**d, log_density[firsts])
            expected = in_balls[-1] / _SIZES[-1]
        else:
            in_balls = [expected[near[:, :size]].sum(axis=1) for size in _SIZES]
        for size, in_ball in zip(_SIZES, in_balls, strict=True):
            yield _compared(near[:, :size], seen, in_ball, place_of_row)
        kept = rng.choice(places, len(places) // _POOLED, replace=False)
        pool = np.unique(_tree(kept).query(places)[1], return_inverse=True)[1]
        moments = np.array([np.bincount(pool, seen * column) for column in places.T])
        seen = np.bincount(pool, seen)
        expected = np.bincount(pool, expected)
        places = (moments / seen).T
        place_of_row = pool[place_of_row]


def _tree(places: Array) -> KDTree:
    return KDTree(places, balanced_tree=False, compact_nodes=False)


def _expected_in_balls(near: Array, volumes: Array, log_density: Array) -> list[Array]:
    """For each size, a ball's volume times the density in it, up to a common factor.

    That density is the geometric mean of its rows', which one far row does not sway.
    """
    relative = log_density - log_density.max()
    return [volumes[:, size - 1] * np.exp(relative[near[:, :size]].mean(axis=1)) for size in _SIZES]


def _compared(near: Array, seen: Array, expected: Array, place_of_row: Array) -> _Scale:
    observed = seen[near].sum(axis=1)
    shares = expected / observed + TINY
    # The typical neighbourhood holds what is expected, which settles the common factor.
    shares = np.minimum(shares / np.median(shares), 1)
    evidence = observed * (shares - 1 - np.log(shares))
    best = np.argpartition(-evidence, min(_MOST_SEEDS, len(near) - 1))[:_MOST_SEEDS]
    return _Scale(evidence[best], (observed * (1 - shares))[best], near[best], place_of_row)


class Newborn(NamedTuple):
    """What a component gains, less what it owes to a sliver; its weight; its parameters (q,)."""

    gain: float
    weight: float
    params: Array


class _Site(NamedTuple):
    """The units that a new component reaches, and what turns its `Terms` there into log(g/f)."""

    block: Block
    offset: Array
    log_selected: float


def best_newborn(
    model: Mixture, block: Block, fit: Array, log_density: Array, k: int, crowds: Sequence[Crowd]
) -> Newborn:
    """The best of one component for each crowd, beside a fit (1, K, q) with the ``log_density``.

    Each is fitted as component ``k``, whose fixed values it keeps.
    """
    components = model.components
    total = block.weight.sum()
    own = slice(k, k + 1)
    params = np.array([_start(model, block, fit, k, crowd) for crowd in crowds])
    sites = [
        _site(model, block, fit, log_density, start[None, own], crowd)
        for start, crowd in zip(params, crowds, strict=True)
    ]
    shares = np.array([crowd.excess for crowd in crowds]) / total
    # The sums of the other components settle what is shared, and what counts as thin.
    of_fit = sum_pass(model, Rows.of_block(block), fit).components
    best = Newborn(-np.inf, 0, params[0, k])
    for _ in range(LOCAL_STEPS + 1):
        gains, own_sums = join_runs(
            [
                _local_step(model, site, start[None, own], share, total)
                for site, start, share in zip(sites, params, shares, strict=True)
            ]
        )
        sums = take_runs(of_fit, np.zeros(len(sites), dtype=np.intp))
        map_arrays(lambda whole, part: np.copyto(whole[:, own], part), sums, own_sums)
        sound = np.flatnonzero(all_finite((gains, sums)))
        if sound.size:
            sound = sound[~components.collapsed(take_runs(sums, sound))[:, k]]
        if not sound.size:
            break
        sums, params, gains = take_runs((sums, params, gains), sound)
        sites = [sites[number] for number in sound]
        shares = sums.counts[:, k] / total
        charges = components.charges(params, sums).thinness[:, k]
        gains -= np.maximum(charges - allowance(sums.counts), 0)
        if gains[top := gains.argmax()] > best.gain:
            weight = shares[top] / np.exp(sites[top].log_selected)
            best = Newborn(gains[top], weight, params[top, k].copy())
        params[:, k] = components.m_step(params, sums, np.ones(len(params)))[:, k]
    return best


def _start(model: Mixture, block: Block, fit: Array, k: int, crowd: Crowd) -> Array:
    """The fit's own parameters (K, q), with the crowd's mean and scatter for component k."""
    components = model.components
    # So heavy that the one typical row with which a start is mixed does not widen it.
    memberships = np.full((model.n_components, 1, len(crowd.rows)), float(block.n_units))
    start = components.starts.from_memberships(block.units(crowd.rows), memberships)[0, k]
    params = model.split(fit).components[0].copy()
    np.copyto(params[k], start, where=~components.layout.shared)
    return params


def _site(
    model: Mixture, block: Block, fit: Array, log_density: Array, start: Array, crowd: Crowd
) -> _Site:
    """The site of a component (1, 1, q). Under a selection, g and f are of the selected units."""
    log_selected = 0.0
    if isinstance(model, SelectedMixture):
        unit = block.units(crowd.rows[:1])
        of_start = model.components.selection(start, unit).log_density
        log_selected = (of_start - model.log_selected(fit, unit)).item()
    offset = block.to_units(block.constant)[0] - log_density - log_selected

    def log_densities(part: Block) -> tuple[Array]:
        return (model.components.evaluate(start, part).log_density[0, 0],)

    reached = row_pass(model, Rows.of_block(block), log_densities)[0] + offset
    reached = reached > np.log(LEAST_HELD)
    reached[crowd.rows] = True
    return _Site(block.units(np.flatnonzero(reached)), offset[reached], log_selected)


def _local_step(
    model: Mixture, site: _Site, params: Array, share: float, total: float
) -> tuple[Array, Any]:
    """The gain (1,) and the sums of a component (1, 1, q) with that share of the total weight."""
    terms = model.components.evaluate(params, site.block)
    ratios = np.exp(np.minimum(terms.log_density + site.offset, -LOWEST_LOG_MEMBERSHIP))
    odds = ratios * share / (1 - share)
    gain = np.vecdot(np.log1p(odds[0]), site.block.weight) + total * np.log1p(-share)
    return gain, terms.sums(odds / (1 + odds) * site.block.weight)


# Fewer rows are covered by the random neighbourhoods of starts and splits.
_FEWEST_ROWS = 1000
# These bound the memory of a scan, and its time, which doubles with each feature.
_MOST_ROWS = 2**19
_MOST_WORK = 2**23
# A population that gains this much in a sample does not escape the search of that sample.
_PLAIN_TO_SEE = 100
# So many crowds are fitted.
_MOST_CROWDS = 16
# A ball shows at least this share of what a component that is fitted to its crowd would gain.
_SHOWN_BY_A_BALL = 0.5


class _Death(NamedTuple):
    """What the log-likelihood loses without a component, and the fit (K, q) that is left."""

    price: float
    freed: int
    fit: Array


@dataclass(frozen=True)
class Birth:
    """Proposes the best new component on the rows, in place of each of the cheapest old ones.

    The samples of the rows that were ``searched`` already spare it most scans: if every component
    is worth much in one of them, a population that could replace one would have shown there.
    """

    model: Mixture
    rows: Rows
    searched: tuple[Block, ...] = ()

    def propose(self, fits: Array, replicates: Array, rng: np.random.Generator) -> Array:
        return self.starts(fits, rng)

    def starts(self, fit: Array, rng: np.random.Generator) -> Array:
        """Starts (m, K, q) from one fit (1, K, q), of which there are most often none."""
        if self.rows.n_units < _FEWEST_ROWS:
            return fit[:0]
        some = self.searched[0] if self.searched else self.rows.sample(_FEWEST_ROWS, (0,))
        d, n_views, _ = self.model.components.starts.points(some, 2, rng).coordinates.shape
        size = min(_MOST_ROWS, MOST_MEMBERSHIPS // self.model.n_components, _MOST_WORK >> d)
        # A regression's points are random views of its rows, in which it has no density.
        if n_views > 1 or size < _FEWEST_ROWS:
            return fit[:0]
        if any(needs_all(self.model, fit, block) for block in self.searched):
            return fit[:0]
        seed = (int(rng.integers(2**32)),)
        return self.rows.on_sample(partial(_starts, self.model, fit, seed), size, seed)


@np.errstate(all="ignore")
def least_price(model: Mixture, fit: Array, block: Block) -> float:
    """The most that a fit (1, K, q) would lose with one component fewer."""
    return _deaths(model, fit, block, weighed(model, fit, block))[0].price


def needs_all(model: Mixture, fit: Array, sample: Block) -> bool:
    """Whether a population that could replace a component of the fit would show in the sample."""
    return bool(least_price(model, fit, sample) > _PLAIN_TO_SEE * sample.weight.mean())


@np.errstate(all="ignore")
def _starts(model: Mixture, fit: Array, seed: tuple[int, ...], block: Block) -> Array:
    """Starts (m, K, q) from a fit (1, K, q); none if no crowd gains more than chance would."""
    rng = np.random.default_rng(seed)
    step = weighed(model, fit, block)
    log_density = step.log_likelihood[0]
    # The best of n neighbourhoods gains about log n by chance.
    by_chance = np.log(block.n_units) * Rows.of_block(block).one_row
    crowds = _crowds(model, block, log_density, _SHOWN_BY_A_BALL * by_chance, rng)
    if not crowds:
        return fit[:0]
    deaths = _deaths(model, fit, block, step)
    # The other components make up for a part of the price, once they may move.
    rebate = _PLAIN_TO_SEE * block.weight.mean()
    if crowds[0].evidence < _SHOWN_BY_A_BALL * (deaths[0].price - rebate):
        return fit[:0]
    born = best_newborn(model, block, fit, log_density, deaths[0].freed, crowds)
    if born.gain < by_chance:
        return fit[:0]
    starts = [_reborn(model, death, born) for death in deaths if death.price - rebate < born.gain]
    return np.reshape(starts, (-1, *fit.shape[1:]))


def _crowds(
    model: Mixture, block: Block, log_density: Array, least: float, rng: np.random.Generator
) -> list[Crowd]:
    """The clearest crowds among the units that are precise in every feature."""
    points = model.components.starts.points(block, 1, rng)
    weight = block.weight[0]
    precise = np.flatnonzero((points.trust > 0.5).all(axis=(0, 1)) & (weight > 0))
    coordinates = points.coordinates[:, 0, precise].T
    found = find_crowds(coordinates, weight[precise], log_density[precise], least, rng)
    return [crowd._replace(rows=precise[crowd.rows]) for crowd in islice(found, _MOST_CROWDS)]


def _deaths(model: Mixture, fit: Array, block: Block, step: Weighed) -> list[_Death]:
    """The cheapest way for a component to vanish, and the cheapest mergers, by their price."""
    shares = np.vecdot(step.memberships, block.weight)[..., None] / block.weight.sum()
    # The rows of one that vanishes go to all the others, and to any background.
    changes = np.log(np.maximum(1 - step.memberships, TINY) / (1 - shares))
    prices = np.nan_to_num(-np.vecdot(changes, block.weight)[:, 0], nan=np.inf, posinf=np.inf)
    deaths = [_Death(prices.min(), prices.argmin(), fit[0])]
    if model.n_components > 1:
        deaths += islice(_mergers(model, fit, block, step), CANDIDATES_KEPT - 1)
    return sorted(deaths, key=lambda death: death.price)


def _mergers(model: Mixture, fit: Array, block: Block, step: Weighed) -> Iterator[_Death]:
    """The mergers of each component with its neighbour, cheapest first."""
    heirs = find_neighbours(step.memberships, block.weight)[:, 0]
    held = step.memberships + step.memberships[heirs]
    log_weights = np.logaddexp(step.log_weights, step.log_weights[heirs])
    log_odds = log_weights - step.log_likelihood
    pairs = fit_pairs(model, block, fit, held, log_odds, first=np.full(held.shape, 0.5))
    prices = -pairs.gains[0]
    order = np.argsort(prices, stable=True)
    for freed in order[~repeats_a_merger(heirs)[order]]:
        yield _Death(prices[freed], freed, merged(model, fit[0], pairs, freed, heirs[freed]))


def _reborn(model: Mixture, death: _Death, born: Newborn) -> Array:
    """The fit (K, q) with the new component in the place of the freed one."""
    fit = death.fit.copy()
    sizes = model.log_sizes(fit)
    others = np.r_[np.delete(sizes, death.freed), [0] * model.mixing.background]
    sizes[death.freed] = np.logaddexp.reduce(others) + np.log(born.weight)
    model.split(fit).components[death.freed] = born.params
    return restore_fixed(model, fit)
