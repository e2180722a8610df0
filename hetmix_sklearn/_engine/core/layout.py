"""The parameters that are climbed in: their names, and their places in one flat vector."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ..._typing import Array


class Segment(NamedTuple):
    """Adjacent parameters of each component, or ``shared`` by all of them."""

    name: str
    width: int
    shared: bool = False


@dataclass(frozen=True)
class Layout:
    """K components, each with the same segments.

    The (K, q) form repeats shared parameters. The flat form (P,) goes through the q columns in
    turn, and holds K values for each, or one if it is shared.
    """

    n_components: int
    segments: tuple[Segment, ...]

    @cached_property
    def columns(self) -> dict[str, slice]:
        """The place of each segment among the q."""
        ends = accumulate(segment.width for segment in self.segments)
        return {s.name: slice(e - s.width, e) for s, e in zip(self.segments, ends, strict=True)}

    @cached_property
    def shared(self) -> Array:
        """A mask (q,) of the shared parameters."""
        return np.array([s.shared for s in self.segments for _ in range(s.width)], dtype=bool)

    @cached_property
    def width(self) -> int:
        return sum(segment.width for segment in self.segments)

    @cached_property
    def n_shared(self) -> int:
        return sum(segment.width for segment in self.segments if segment.shared)

    @property
    def n_own(self) -> int:
        return self.width - self.n_shared

    @cached_property
    def size(self) -> int:
        return self.n_own * self.n_components + self.n_shared

    @cached_property
    def index(self) -> Array:
        """Flat position of each parameter, (K, q)."""
        counts = np.where(self.shared, 1, self.n_components)
        return np.cumsum(counts) - counts + np.outer(np.arange(self.n_components), ~self.shared)

    def view(self, params: Array, name: str) -> Array:
        """One segment of parameters (..., q), which can be written to."""
        return params[..., self.columns[name]]

    def positions(self, *names: str) -> Array:
        """The flat positions of some segments, ascending."""
        return np.unique(np.hstack([self.view(self.index, name) for name in names]))

    def join(self, **segments: Array) -> Array:
        """Parameters (..., q) from each segment by its name."""
        return np.concatenate([segments[name] for name in self.columns], axis=-1)

    def flatten(self, params: Array) -> Array:
        """Parameters (..., K, q) as (..., P)."""
        flat = np.empty((*params.shape[:-2], self.size))
        flat[..., self.index] = params
        return flat

    def fold(self, per_component: Array) -> Array:
        """Derivatives (q, K, ...) by each component's parameters, as flat ones (P, ...)."""
        shape = -1, *per_component.shape[2:]
        if not self.n_shared:
            return per_component.reshape(shape)
        segments = ((s.shared, per_component[self.columns[s.name]]) for s in self.segments)
        return np.concatenate([a.sum(1) if shared else a.reshape(shape) for shared, a in segments])

    def place(self, blocks: Array) -> Array:
        """Matrices (B, K, q, q) that agree on the shared parameters, as one (B, P, P)."""
        matrix = np.zeros((len(blocks), self.size, self.size))
        matrix[:, self.index[:, :, None], self.index[:, None, :]] = blocks
        return matrix

    def fold_matrix(self, blocks: Array) -> Array:
        """Second derivatives (B, K, q, q) as flat ones (B, P, P)."""
        matrix = self.place(blocks)
        if self.n_shared:
            columns = np.flatnonzero(self.shared)
            flat = self.index[0, columns]
            matrix[:, flat[:, None], flat] = blocks[:, :, columns[:, None], columns].sum(axis=1)
        return matrix
