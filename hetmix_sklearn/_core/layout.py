"""Where each component's parameters stand in one flat vector."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._typing import Array


@dataclass(frozen=True)
class Layout:
    """K components of ``width`` parameters each, of which the last ``n_shared`` are common.

    The (K, q) form repeats shared parameters. The flat form holds the first parameter of every
    component, then the second, and so on, and the shared ones once at the end.
    """

    n_components: int
    width: int
    n_shared: int = 0

    @property
    def n_own(self) -> int:
        return self.width - self.n_shared

    @property
    def size(self) -> int:
        return self.n_own * self.n_components + self.n_shared

    @cached_property
    def index(self) -> Array:
        """Flat position of each parameter, (K, q)."""
        n_own = self.n_own * self.n_components
        own = np.arange(n_own).reshape(self.n_own, self.n_components).T
        shared = np.tile(np.arange(n_own, self.size), (self.n_components, 1))
        return np.hstack([own, shared])

    def flatten(self, params: Array) -> Array:
        """Parameters (..., K, q) as (..., P)."""
        flat = np.empty((*params.shape[:-2], self.size))
        flat[..., self.index] = params
        return flat

    def fold(self, per_component: Array) -> Array:
        """Derivatives (q, K, ...) by each component's parameters, as flat ones (P, ...)."""
        own = per_component[: self.n_own].reshape(-1, *per_component.shape[2:])
        if not self.n_shared:
            return own
        return np.concatenate([own, per_component[self.n_own :].sum(axis=1)])

    def place(self, blocks: Array) -> Array:
        """Blocks (B, K, q, q) that agree on the shared parameters, as one matrix (B, P, P)."""
        matrix = np.zeros((len(blocks), self.size, self.size))
        matrix[:, self.index[:, :, None], self.index[:, None, :]] = blocks
        return matrix

    def fold_matrix(self, blocks: Array) -> Array:
        """Second derivatives (B, K, q, q) as flat ones (B, P, P)."""
        matrix = self.place(blocks)
        if shared := self.n_shared:
            matrix[:, -shared:, -shared:] = blocks[:, :, -shared:, -shared:].sum(axis=1)
        return matrix
