"""The chance of being selected, as a polynomial in a row's errors.

Rows that have the same bounds differ in that chance through their errors alone, and smoothly. So
a few dozen integrals serve any number of rows.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from math import comb
from typing import Any

import numpy as np
from numpy.polynomial.chebyshev import chebvander
from scipy.linalg import qr

from .._core.block import Block
from .._linalg.packed import diagonal, lower, pack, packed_index
from .._typing import Array

# No polynomial has a higher degree than this share of the nodes that are allowed.
_DEGREE_PER_NODE = 0.25
# Candidates for the nodes are one row from each of about so many cubes.
_N_CUBES = 4096
# A polynomial that is below this on all rows is taken to vanish there.
_VANISHING = 1e-6


def error_coordinates(features: Array, typical: Array, block: Block) -> Array:
    """The log-variances and correlations (D, n) of each row's error plus ``typical`` variances."""
    data = block.data
    c = len(features)
    chosen = pack(packed_index(len(data.values))[np.ix_(features, features)])
    errors = data.packed_errors()[chosen, 0]
    variances = errors[diagonal(packed_index(c))] + typical[:, None]
    a, b = lower(c)
    return np.where(
        (a == b)[:, None], np.log(variances[a]), errors / np.sqrt(variances[a] * variances[b])
    )


@dataclass(frozen=True)
class Interpolation:
    """Chebyshev polynomials in those `error_coordinates` that vary between their ``ends`` (2, D).

    They have the highest total degree at which there are no more than ``most`` of them. With a
    ``block`` of the rows whose chances are computed, they are the `Nodes` of a selection.
    """

    features: Array
    typical: Array
    ends: Array
    most: int
    block: Any = None

    @cached_property
    def _varying(self) -> Array:
        return np.flatnonzero(self.ends[1] > self.ends[0])

    @cached_property
    def _powers(self) -> Array:
        """The degree (D, M) of each polynomial in each coordinate."""
        d = len(self._varying)
        degrees = range(int(_DEGREE_PER_NODE * self.most) + 1)
        degree = max(p for p in degrees if comb(p + d, d) <= self.most)
        terms = np.array(list(combinations_with_replacement(range(d + 1), degree)))
        return (terms == np.arange(d)[:, None, None]).sum(axis=-1)

    def _places(self, block: Block) -> Array:
        """The coordinates from 0 to 1. Only rows without a weight can lie beyond."""
        low, high = self.ends[:, self._varying, None]
        coordinates = error_coordinates(self.features, self.typical, block)[self._varying]
        return ((coordinates - low) / (high - low)).clip(0, 1)

    def _at(self, block: Block) -> Array:
        """The values (M, n) of the polynomials."""
        values = np.ones((self._powers.shape[1], block.n_rows))
        for places, powers in zip(self._places(block), self._powers, strict=True):
            values *= chebvander(2 * places - 1, powers.max()).T[powers]
        return values

    def nodes_among(self, block: Block) -> Block:
        """Rows from which the polynomials are well determined on all the others."""
        block = block.units(np.flatnonzero(block.weight[0]))
        if not block.n_rows:
            return block
        if block.n_rows > _N_CUBES:
            d = len(self._varying)
            side = _N_CUBES ** (1 / max(d, 1))
            cubes = (side + 2) ** np.arange(d) @ np.round(side * self._places(block))
            block = block.units(np.unique(cubes, return_index=True)[1])
        triangle, order = qr(self._at(block), mode="r", pivoting=True)
        return block.units(order[: np.count_nonzero(abs(triangle.diagonal()) > _VANISHING)])

    @cached_property
    def _inverse(self) -> Array:
        return np.linalg.pinv(self._at(self.block))

    def to_rows(self, at_nodes: Array, block: Block) -> Array:
        return at_nodes @ self._inverse @ self._at(block)

    def weights(self, block: Block) -> Array:
        return block.weight @ self._at(block).T @ self._inverse.T
