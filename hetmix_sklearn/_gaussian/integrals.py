"""Derivatives of the logarithm of a normal density that is integrated over some of its values.

They are taken by the mean, and are the cumulants of the score z = C⁻¹ (w - mean) under the
integrand. Those by the covariance follow, because any such integral F has ∂F/∂C = ½ ∂²F/∂mean². So
it acts like a measured value with some score and precision, plus a third and a fourth cumulant.

Arrays have the c dimensions first. An *index* is a sorted tuple of the dimensions by which a
derivative is taken.
"""

from collections.abc import Callable
from functools import cached_property, reduce
from itertools import combinations, product
from typing import Any

import numpy as np

from .._typing import Array
from .box import conditional, log_mass

Index = tuple[int, ...]
# Below this log-chance, 140 standard deviations out, the cumulants are lost in rounding.
_REMOTE = -1e4


class LogIntegral:
    """log F, with its derivatives from the ``moment``, ∂F/F, of each index.

    Attributes
    ----------
    log_mass : array
    score : array of shape (c, ...)
        The first derivatives.
    precision : array of shape (c, c, ...)
        The second, negated.
    remote : boolean array
        Where the higher derivatives are taken as 0.
    """

    def __init__(self, log_mass: Array, c: int, moment: Callable[[Index], Array]) -> None:
        self.log_mass = log_mass
        self.remote = np.zeros(log_mass.shape, dtype=bool)
        self._c = c
        self._moment = moment
        self._cumulants: dict[Index, Array] = {}
        self.score = self._tensor(1)
        self.precision = -self._tensor(2)

    def _cumulant(self, index: Index) -> Array:
        """The moment, less a cumulant times a moment for each way to split the index in two."""
        if index not in self._cumulants:
            total = self._moment(index)
            for n in range(len(index) - 1):
                for chosen in combinations(index[1:], n):
                    rest = reduce(_without, chosen, index[1:])
                    total = total - self._cumulant((index[0], *chosen)) * self._moment(rest)
            self._cumulants[index] = total
        return self._cumulants[index]

    @np.errstate(all="ignore")
    def _tensor(self, order: int) -> Array:
        indices = product(range(self._c), repeat=order)
        entries = np.array([self._cumulant(tuple(sorted(index))) for index in indices])
        return entries.reshape((self._c,) * order + self.log_mass.shape)

    def higher(self) -> tuple[Array, Array]:
        """The third and the fourth derivatives, as (c, c², ...) and (c², c², ...)."""
        c = self._c
        third, fourth = (
            self._tensor(2 + n).reshape(c**n, c * c, *self.remote.shape) for n in (1, 2)
        )
        third[..., self.remote] = fourth[..., self.remote] = 0
        return third, fourth


def over_box(low: Array, high: Array, covariance: Array) -> LogIntegral:
    """The chance of a box whose ends (c, ...) are counted from the mean."""
    box = _Box(low, high, covariance)
    integral = LogIntegral(box.log_mass, len(low), box.moment)
    integral.remote = remote = box.log_mass < _REMOTE
    if remote.any():
        # It is then as if the nearest value inside had been measured.
        nearest = np.clip(0, low, high)
        own = np.diag_indices(len(low))
        precision = (nearest != 0) / covariance[own]
        np.copyto(integral.score, nearest * precision, where=remote)
        integral.precision[..., remote] = 0
        integral.precision[own] += precision * remote
    return integral


class _Box:
    """Moving the mean carries mass through the faces, which are boxes of one less dimension."""

    def __init__(self, low: Array, high: Array, covariance: Array) -> None:
        self.ends = low, high
        self.covariance = covariance
        self.log_mass = log_mass(low, high, covariance)
        self._moments: dict[Index, Array] = {}

    @cached_property
    def _faces(self) -> list["_Face"]:
        return [
            _Face(self, i, sign, edge)
            for sign, edges in zip((1, -1), self.ends, strict=True)
            for i, edge in enumerate(edges)
            if np.isfinite(edge).any()
        ]

    def moment(self, index: Index) -> Array:
        if index not in self._moments:
            faces = (face for face in self._faces if face.i == index[0])
            terms = [face.share * face.moment(index[1:]) for face in faces]
            self._moments[index] = reduce(np.add, terms or [np.zeros_like(self.log_mass)])
        return self._moments[index]


class _Face:
    """G, the density of dimension i at an edge times the chance that the others are then inside.

    It obeys Stein's identity, Σ_j C_ij ∂_j G = edge · G, which gives the derivatives by i. Its
    ``share`` is G over the box's mass: negative at a high edge, and 0 at an infinite one.
    """

    def __init__(self, box: _Box, i: int, sign: int, edge: Array) -> None:
        self.i = i
        self.covariances = box.covariance[i]
        is_open = np.isinf(edge)
        self.edge = edge = np.where(is_open, 0, edge) if is_open.any() else edge
        variance = self.covariances[i]
        slope = edge / variance
        exponent = -0.5 * edge * slope
        self._moments: dict[Index, Any] = {(): 1}
        self.others: list[int] = []
        if len(self.covariances) == 1:
            self._moments[i,] = slope
        else:
            self.others, slopes, left = conditional(box.covariance, i)
            low, high = (ends[self.others] - slopes * edge for ends in box.ends)
            self.inner = _Box(low, high, left)
            exponent = exponent + self.inner.log_mass
        self.share = np.exp(exponent - box.log_mass)
        self.share *= sign / np.sqrt(2 * np.pi * variance)
        np.copyto(self.share, 0, where=is_open)

    def moment(self, index: Index) -> Any:
        if index not in self._moments:
            self._moments[index] = self._by_edge(index) if self.i in index else self._inside(index)
        return self._moments[index]

    def _inside(self, index: Index) -> Array:
        found = self.inner.moment(tuple(map(self.others.index, index)))
        return np.where(self.inner.log_mass < 2 * _REMOTE, 0, found)

    def _by_edge(self, index: Index) -> Array:
        i = self.i
        rest = _without(index, self.i)
        total = self.edge * self.moment(rest)
        if i in rest:
            total = total - rest.count(i) * self.moment(_without(rest, i))
        for j in self.others:
            total = total - self.covariances[j] * self.moment(tuple(sorted((*rest, j))))
        return total / self.covariances[i]


def _without(index: Index, i: int) -> Index:
    place = index.index(i)
    return index[:place] + index[place + 1 :]
