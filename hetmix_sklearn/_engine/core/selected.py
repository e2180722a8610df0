"""A mixture whose units are seen only if they pass a selection.

A unit's likelihood is f/Z, with Z = Σ α_k Z_k the chance that one like it is selected. Z has the
form of a mixture's density, so the unit is joined by another of weight -1, and all sums subtract.
"""

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._typing import Array
from .block import Block, map_arrays
from .charts import Chart
from .matrices import outer
from .mixture import EStep, Mixture
from .protocol import Chances, Sums, Terms, WithSelection, count

# A component whose spread is free can run away from the window, leaving only its tail there. Once
# its log-chance of being selected is below this, half the square of the shortfall is a penalty.
LEAST_LOG_CHANCE = np.log(1e-4)


class Nodes(Protocol):
    """A ``block`` of J units, from whose Z that of any other is interpolated."""

    @property
    def block(self) -> Block: ...

    def to_rows(self, at_nodes: Array, block: Block) -> Array:
        """Values (..., n) for the block's units, from those (..., J) of the nodes."""

    def weights(self, block: Block) -> Array:
        """The weights (R, J), some of them negative, with which the nodes stand for the block."""


class _AtNodes(NamedTuple):
    """`CountSums.seen` and `Nodes.weights`, until all blocks have been added."""

    seen: Array
    weights: Array


class _Typical(NamedTuple):
    """log Z_k (B, K) over the typical units, their terms, and their shares (K, B, n) in it."""

    log_chance: Array
    terms: Terms
    shares: Array


@dataclass(frozen=True)
class SelectedMixture(Mixture):
    """The weights are those of the population, before the selection.

    Attributes
    ----------
    typical : Block
        A few units that stand for all, with weights that add to 1. Only a fit needs them.
    restrained : boolean array of shape (K,)
        The components that could run away.
    selection_cost : float
        As `Components.cost`; 0 if the typical units take the place of all in Z.
    nodes : Nodes or None
        If None, Z is computed for each unit.
    log_greatest : float
        The greatest log-chance of a unit. `Chances` are counted from it, so that a constant factor
        changes nothing.
    least_log_chance : float
        Where the restraint sets in.
    for_search : SelectedMixture or None
        The `rough` model.
    """

    components: WithSelection
    typical: Any = None
    restrained: Any = None
    selection_cost: float = 1.0
    nodes: Nodes | None = None
    log_greatest: float = 0.0
    least_log_chance: float = LEAST_LOG_CHANCE
    for_search: "SelectedMixture | None" = None

    @property
    def cost(self) -> float:
        return self.components.cost + self.selection_cost

    @property
    def rough(self) -> "SelectedMixture | None":
        return self.for_search

    def _terms(self, params: Array, block: Block) -> Terms:
        """The terms whose density is Z_k."""
        return self.components.selection(self.split(params).components, block)

    def _selection(self, params: Array, block: Block, terms: Terms | None = None) -> EStep:
        """The E-step of Z, from its `_terms` if those are at hand."""
        terms = copy(terms or self._terms(params, block))
        terms.log_density = terms.log_density.copy()  # which the E-step overwrites
        return self.weigh(params, block, terms, selected=True)

    def _per_unit(self, of: Callable[[Block], Array], block: Block) -> Array:
        """Numbers (..., n) that depend on the units through their Z alone."""
        if self.nodes is None:
            return of(block)
        return self.nodes.to_rows(of(self.nodes.block), block)

    def log_selected(self, params: Array, block: Block) -> Array:
        return self._per_unit(lambda units: self._selection(params, units).log_likelihood, block)

    def expected_memberships(self, params: Array, block: Block) -> Array:
        found = self._per_unit(lambda units: self._selection(params, units).with_background, block)
        return found.clip(0, 1)

    def _less_selection(
        self, sums: Sums, params: Array, block: Block, terms: Terms | None = None
    ) -> Sums:
        """The sums, less those of log Z over the block."""
        selection = self._selection(params, block, terms)

        def of(weight: Array) -> Sums:
            return self.step_sums(selection, replace(block, weight=weight), sums.louis is not None)

        if sums.louis is None or (block.weight >= 0).all():
            other = of(block.weight)
        else:
            # Louis' sums take the roots of the weights.
            other = map_arrays(np.subtract, of(block.weight.clip(0)), of((-block.weight).clip(0)))
        return Sums(
            sums.log_likelihood - other.log_likelihood,
            self.components.less(sums.components, other.components),
            self.mixing.less(sums.mixing, other.mixing, selection.memberships, block),
            map_arrays(np.subtract, sums.louis, other.louis),
        )

    def block_sums(self, params: Array, block: Block, information: bool) -> Sums:
        """The sums of a block, less those of log Z unless that is left to `finish`."""
        sums = super().block_sums(params, block, information)
        if self.nodes is not None:
            weights = self.nodes.weights(block) * np.ones((len(params), 1))
            return sums._replace(mixing=_AtNodes(sums.mixing.seen, weights))
        if not self.selection_cost:
            return sums
        return self._less_selection(sums, params, block)

    def unit_scores(self, params: Array, block: Block) -> Array:
        def of_selection(units: Block) -> Array:
            return self.step_scores(self._selection(params[None], units), units)[0]

        return super().unit_scores(params, block) - self._per_unit(of_selection, block)

    def score_scatter(self, params: Array, sums: Sums) -> None:
        return None

    @cached_property
    def _last_terms(self) -> dict[bytes, Terms]:
        """The typical terms of the last step, which the pass at its end needs again."""
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_last_terms"}

    def _typical(self, params: Array) -> _Typical:
        key = self.split(params).components.tobytes()
        terms = self._last_terms.get(key) or self._terms(params.copy(), self.typical)
        self._last_terms.clear()
        self._last_terms[key] = terms
        logs = terms.log_density + np.log(self.typical.weight)
        total = np.logaddexp.reduce(logs, axis=-1, keepdims=True)
        return _Typical(total[..., 0].T - self.log_greatest, terms, np.exp(logs - total))

    def selected_shares(self, params: Array) -> Array:
        """Each component's share (B, K) of the typical units."""
        return count(self._selection(params, self.typical).memberships * self.typical.weight)

    def flat_slopes(self, chances: Chances) -> Array:
        """The gradients (B, K, P) of the log-chances by the flat parameters."""
        slopes = np.zeros((*chances.logs.shape, self.layout.size))
        own = np.arange(self.n_components)[:, None], self.split(self.layout.index).components
        slopes[:, *own] = chances.slopes
        return slopes

    def _shortfall(self, log_chance: Array) -> Array:
        """How far (B, K) each restrained component lies below ``least_log_chance``."""
        return np.maximum(self.least_log_chance - log_chance, 0) * self.restrained

    def penalty(self, params: Array) -> Array:
        """The priors and the restraint, which are all that is left of a pass over no rows."""
        rough = replace(self, nodes=None, selection_cost=0)
        no_rows = replace(self.typical, weight=0 * self.typical.weight)
        return -rough.finish(params, rough.block_sums(params, no_rows, False)).log_likelihood

    def _with_prior(self, params: Array, sums: Sums) -> Sums:
        """The sums with the units of a prior on the weights.

        They count among the selected ones, or the prior would reward running away. They are
        typical units of known label, and add a_k log(Z_k/Z) to the usual a_k log α_k.
        """
        terms = self._typical(params).terms
        counts = self.mixing.pseudo_counts
        weight = self.typical.weight
        weighted = np.broadcast_to(counts[:, None, None] * weight, terms.log_density.shape)
        block = replace(self.typical, weight=counts.sum() * weight)
        before = sums.mixing.selected
        sums = self._less_selection(sums, params, block, terms)
        own = terms.sums(weighted)
        if sums.louis is not None:
            scores = np.empty((self.components.layout.width, *weighted.shape))
            sums.louis.complete[:] += terms.derivatives(weighted, own, scores)
        return Sums(
            sums.log_likelihood + np.vecdot(terms.log_density, weighted).sum(axis=0),
            self.components.less(sums.components, map_arrays(np.negative, own)),
            sums.mixing._replace(selected=before + sums.mixing.selected),
            sums.louis,
        )

    def finish(self, params: Array, sums: Sums) -> Sums:
        """Take off log Z where a few units stand for all, and add any prior and the restraint."""
        sums = super().finish(params, sums)
        log_chance, terms, shares = self._typical(params)
        chances = Chances(log_chance, self.components.gradient(terms.sums(shares)))
        if self.nodes is not None:
            block = replace(self.nodes.block, weight=sums.mixing.weights)
            sums = self._less_selection(sums, params, block)
        elif not self.selection_cost:
            weight = sums.mixing.seen.sum(axis=1, keepdims=True) * self.typical.weight
            block = replace(self.typical, weight=weight)
            sums = self._less_selection(sums, params, block, terms)
        if self.mixing.pseudo_counts.any():
            sums = self._with_prior(params, sums)
        sums = sums._replace(mixing=sums.mixing._replace(chances=chances))
        if not (shortfall := self._shortfall(log_chance)).any():
            return sums
        pull = terms.sums(-shares * shortfall.T[..., None])
        if sums.louis is not None:
            scores = np.empty((self.components.layout.width, *shares.shape))
            terms.derivatives(shares, pull, scores)
            slopes = np.vecdot(scores, shares).T * (shortfall > 0)[..., None]
            sums.louis.complete[:] += outer(slopes, slopes)
        return sums._replace(
            log_likelihood=sums.log_likelihood - np.square(shortfall).sum(axis=1) / 2,
            components=self.components.less(sums.components, pull),
        )

    def _holding_shares(self, before: Array, moved: Array) -> Array:
        """The ``moved`` parameters, with weights that keep each share of the selected units.

        The rows determine those shares well, whatever a component does outside the window.
        """
        change = self._typical(moved).log_chance - before
        self.log_sizes(moved)[:] -= change * np.isnan(self.mixing.fixed)
        return moved

    def m_step(self, params: Array, sums: Sums, step: Array) -> Array:
        moved = super().m_step(params, sums, step)
        return moved if self.is_single else self._holding_shares(sums.mixing.chances.logs, moved)

    def chart(self, params: Array, sums: Sums, gradient: Array) -> Chart:
        """The mixture's chart, bent so that a component's moves keep its share of the units."""
        chart = super().chart(params, sums, gradient)
        if self.is_single:
            return chart
        log_chance = sums.mixing.chances.logs
        slopes = self.flat_slopes(sums.mixing.chances)
        is_free = np.isnan(self.mixing.fixed)[:, None]
        chart.jacobian[:, : self.n_components] -= is_free * slopes @ chart.jacobian
        move = chart.move
        return chart._replace(move=lambda u: self._holding_shares(log_chance, move(u)))
