"""One more component, fitted to a crowd with the rest of the mixture held.

A new component g with the share ε changes the fit's density f to f · (1 - ε + ε g/f). A compact
one has g/f near 0 for most rows, so its EM steps need only the few others.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import all_finite, join_runs, map_arrays, take_runs
from .._core.selected import SelectedMixture
from .._core.slivers import allowance
from .._execution.passes import row_pass, sum_pass
from .._execution.rows import Rows
from .._typing import Array
from .crowds import Crowd
from .pairs import LEAST_HELD, LOCAL_STEPS, WIDEST_LOG_RATIO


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
    ratios = np.exp(np.minimum(terms.log_density + site.offset, WIDEST_LOG_RATIO))
    odds = ratios * share / (1 - share)
    gain = np.vecdot(np.log1p(odds[0]), site.block.weight) + total * np.log1p(-share)
    return gain, terms.sums(odds / (1 + odds) * site.block.weight)
