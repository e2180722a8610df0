"""From one maximum to a higher one: the component that is least missed moves to a crowd.

Crowds are sought among all the rows, for a subsample would hide a small population.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._execution.rows import Rows
from .._optimize.stochastic import restore_fixed
from .._typing import Array
from .crowds import Crowd, find_crowds
from .effort import MOST_MEMBERSHIPS
from .newborn import Newborn, best_newborn
from .pairs import Weighed, find_neighbours, fit_pairs, merged, repeats_a_merger, weighed

# Fewer rows are covered by the random neighbourhoods of starts and splits.
_FEWEST_ROWS = 1000
# These bound the memory of a scan, and its time, which doubles with each feature.
_MOST_ROWS = 2**19
_MOST_WORK = 2**23
# A population that gains this much in a sample does not escape the search of that sample.
_PLAIN_TO_SEE = 100
# So many crowds are fitted, and the best is tried with so many mergers.
_MOST_CROWDS = 16
_MOST_MERGERS = 2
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
        if any(self._needs_all(fit, block) for block in self.searched):
            return fit[:0]
        seed = (int(rng.integers(2**32)),)
        return self.rows.on_sample(partial(_starts, self.model, fit, seed), size, seed)

    @np.errstate(all="ignore")
    def _needs_all(self, fit: Array, block: Block) -> bool:
        cheapest = _deaths(self.model, fit, block, weighed(self.model, fit, block))[0]
        return bool(cheapest.price > _PLAIN_TO_SEE * block.weight.mean())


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
    changes = np.log(np.maximum(1 - step.memberships, np.finfo(float).tiny) / (1 - shares))
    prices = np.nan_to_num(-np.vecdot(changes, block.weight)[:, 0], nan=np.inf, posinf=np.inf)
    deaths = [_Death(prices.min(), prices.argmin(), fit[0])]
    if model.n_components > 1:
        deaths += islice(_mergers(model, fit, block, step), _MOST_MERGERS)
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
