"""A fit whose components are all fixed, as a model that has nothing but weights.

Its information matrix has one row for each component, and its passes read kept densities.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._engine.core.block import Block
from .._engine.core.charts import Chart
from .._engine.core.layout import Layout, Segment
from .._engine.core.matrices import outer
from .._engine.core.mixture import LOWEST_LOG_MEMBERSHIP, EStep, Mixture, NumpyBackend
from .._engine.core.protocol import CountSums, LouisSums, Sums, WithBackground, count
from .._engine.core.table import Attribute
from .._engine.optimize.weights import (
    DENSITIES_IN_A_BLOCK,
    is_concave,
    tabulated,
    with_kept_densities,
)
from .._typing import Array, Arrays
from .fit import Fit


class _Counts(NamedTuple):
    counts: Array


@dataclass
class _Terms:
    log_density: Array

    def sums(self, weighted: Array) -> _Counts:
        return _Counts(count(weighted))

    def derivatives(self, weighted: Array, sums: _Counts, scores: Array) -> Array:
        return np.zeros((*sums.counts.shape, 0, 0))


@dataclass(frozen=True)
class _Fixed(WithBackground):
    """The components of the ``whole`` model, with no parameters. They read `Densities`."""

    whole: Mixture

    def tabulated(self, block: Block) -> Block:
        return tabulated(self.whole, self.whole.components.fixed[None], np.zeros(1, int), block)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.whole.n_components, (Segment("none", 0),))

    @property
    def attributes(self) -> Sequence[Attribute]:
        return self.whole.components.attributes

    @property
    def cost(self) -> float:
        return 0

    @cached_property
    def _estimates(self) -> Arrays:
        return self.whole.components.estimates(self.whole.components.fixed[None])

    def estimates(self, params: Array) -> Arrays:
        return {key: np.repeat(one, len(params), axis=0) for key, one in self._estimates.items()}

    def from_estimates(self, estimates: Arrays) -> Array:
        return self.fixed

    def evaluate(self, params: Array, block: Block) -> _Terms:
        return _Terms(np.log(block.data.table[: params.shape[1]]).repeat(len(params), axis=1))

    def log_background(self, block: Block, selected: bool = False) -> Array:
        return np.log(block.data.table[-1])

    def gradient(self, sums: _Counts) -> Array:
        return np.zeros((*sums.counts.shape, 0))

    def m_step(self, params: Array, sums: _Counts, step: Array) -> Array:
        return params

    def chart(self, params: Array, sums: _Counts, gradient: Array) -> Chart:
        return Chart.linear(params, np.zeros((len(params), 0, 0)), self.layout.index)

    @property
    def starts(self) -> NoReturn:
        raise NotImplementedError("Only the whole model is searched.")

    def simulate(self, *arguments: Any) -> NoReturn:
        raise NotImplementedError("Only the whole model can draw rows.")


class _LongBlocks(NumpyBackend):
    def block_size(self, model: Mixture, information: bool) -> int:
        return DENSITIES_IN_A_BLOCK


@dataclass(frozen=True)
class _WeightsAlone(Mixture):
    components: _Fixed

    @cached_property
    def patterns(self) -> Array:
        return self.components.whole.patterns

    def e_step(self, params: Array, block: Block, lowest: float = LOWEST_LOG_MEMBERSHIP) -> EStep:
        return super().e_step(params, self.components.tabulated(block), lowest)

    def block_sums(self, params: Array, block: Block, information: bool) -> Sums:
        """The sums, as products of the densities f: the memberships are α f / (α · f)."""
        block = self.components.tabulated(block)
        table = block.data.table[:, 0]
        weights = np.maximum(self.mixing.weights(params), np.exp(LOWEST_LOG_MEMBERSHIP))
        total = weights @ table
        seen = weights * ((block.weight / total) @ table.T)
        own = slice(self.n_components)
        counts = seen[:, own].copy()
        louis = None
        if information:
            each_run = (table[own] * factor for factor in np.sqrt(block.weight) / total)
            products = np.array([scaled @ scaled.T for scaled in each_run])
            louis = LouisSums(
                complete=np.zeros((*counts.shape, 0, 0)),
                within=counts[..., None, None],
                between=products * outer(weights[:, own], weights[:, own]),
            )
        log_likelihood = np.vecdot(np.log(total) + block.constant, block.weight)
        return Sums(log_likelihood, _Counts(counts), CountSums(seen), louis)


def without_fixed(fit: Fit) -> Fit:
    """The fit with the same estimates and weights alone for parameters, if nothing else is free."""
    model = fit.model
    if not is_concave(model):
        return fit
    components = _Fixed(model)
    return replace(
        fit,
        model=_WeightsAlone(model.mixing, components, _LongBlocks()),
        rows=with_kept_densities(fit.rows, components.tabulated, model.n_components),
        params=model.split(fit.params).mixing.copy(),
    )


def n_differentiated(model: Mixture) -> int:
    """The number of rows in the information matrix of a fit `without_fixed`."""
    return model.n_components if is_concave(model) else model.layout.size
