"""Derivatives of the logarithm of a normal density that is integrated over some of its values.

They are taken by the mean, and are the cumulants of the score z = C⁻¹ (w - mean) under the
integrand. Those by the covariance follow, because any such integral F has ∂F/∂C = ½ ∂²F/∂mean². So
it acts like a measured value with some score and precision, plus a third and a fourth cumulant.

Arrays have the c dimensions first. An *index* is a sorted tuple of the dimensions by which a
derivative is taken.
"""

from collections.abc import Callable
from functools import cached_property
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
        self.log_mass, self._c, self._moment = log_mass, c, moment
        self.remote = np.zeros(log_mass.shape, dtype=bool)
        self._cumulants: dict[Index, Array] = {}
        self.score, self.precision = self._tensor(1), -self._tensor(2)

    def _cumulant(self, index: Index) -> Array:
        if index not in self._cumulants:
            total, places = self._moment(index), range(1, len(index))
            for chosen in (each for n in range(len(places)) for each in combinations(places, n)):
                rest = tuple(index[j] for j in places if j not in chosen)
                total = total - self._cumulant(
                    tuple(index[j] for j in (0, *chosen))
                ) * self._moment(rest)
            self._cumulants[index] = total
        return self._cumulants[index]

    @np.errstate(all="ignore")
    def _tensor(self, order: int) -> Array:
        indices = product(range(self._c), repeat=order)
        entries = np.array([self._cumulant(tuple(sorted(index))) for index in indices])
        return entries.reshape((self._c,) * order + self.log_mass.shape)

    def higher(self) -> tuple[Array, Array]:
        """The third and the fourth derivatives, as (c, c², ...) and (c², c², ...)."""
        c, shape, remote = self._c, self.log_mass.shape, self.remote
        third, fourth = (self._tensor(2 + n).reshape(c**n, c * c, *shape) for n in (1, 2))
        third[..., remote] = fourth[..., remote] = 0
        return third, fourth


def over_box(low: Array, high: Array, covariance: Array) -> LogIntegral:
    """The chance of a box whose ends (c, ...) are counted from the mean."""
    box = _Box(low, high, covariance)
    integral = LogIntegral(box.log_mass, len(low), box.moment)
    integral.remote = remote = box.log_mass < _REMOTE
    if remote.any():
        # It is then as if the nearest value inside had been measured.
        nearest, c = np.clip(0, low, high), range(len(low))
        precision = (nearest != 0) / covariance[c, c]
        np.copyto(integral.score, nearest * precision, where=remote)
        integral.precision[..., remote] = 0
        integral.precision[c, c] += precision * remote
    return integral


class _Box:
    """Moving the mean carries mass through the faces, which are boxes of one less dimension."""

    def __init__(self, low: Array, high: Array, covariance: Array) -> None:
        self.low, self.high, self.covariance = low, high, covariance
        self.log_mass = log_mass(low, high, covariance)
        self._moments: dict[Index, Array] = {}

    @cached_property
    def _faces(self) -> list[list[tuple[Array, "_Face"]]]:
        """For each dimension its finite faces, each after its signed share of the mass."""
        faces: list[list[tuple[Array, _Face]]] = [[] for _ in self.low]
        for i, (sign, ends) in product(range(len(faces)), [(1, self.low), (-1, self.high)]):
            if (finite := np.isfinite(ends[i])).any():
                edge = ends[i] if finite.all() else np.where(finite, ends[i], 0)
                face = _Face(self, i, edge)
                share = np.exp(face.exponent - self.log_mass)
                share *= sign / np.sqrt(2 * np.pi * self.covariance[i, i])
                faces[i].append((share if finite.all() else np.where(finite, share, 0), face))
        return faces

    def moment(self, index: Index) -> Array:
        if index not in self._moments:
            terms = [share * face.moment(index[1:]) for share, face in self._faces[index[0]]]
            self._moments[index] = (
                sum(terms[1:], terms[0]) if terms else np.zeros_like(self.log_mass)
            )
        return self._moments[index]


class _Face:
    """G, the density of dimension i at an edge times the chance that the others are then inside.

    It obeys Stein's identity, Σ_j C_ij ∂_j G = edge · G, which gives the derivatives by i.
    """

    def __init__(self, box: _Box, i: int, edge: Array) -> None:
        self.i, self.edge, self.covariances = i, edge, box.covariance[i]
        slope = edge / box.covariance[i, i]
        self._moments: dict[Index, Any] = {(): 1, (i,): slope}
        self.exponent = -0.5 * edge * slope
        self.others: list[int] = []
        if len(box.low) > 1:
            del self._moments[i,]
            self.others, slopes, left = conditional(box.covariance, i)
            low, high = (ends[self.others] - slopes * edge for ends in (box.low, box.high))
            self.inner = _Box(low, high, left)
            self.exponent = self.exponent + self.inner.log_mass

    def moment(self, index: Index) -> Any:
        if index not in self._moments:
            self._moments[index] = self._by_edge(index) if self.i in index else self._inside(index)
        return self._moments[index]

    def _inside(self, index: Index) -> Array:
        found = self.inner.moment(tuple(map(self.others.index, index)))
        return np.where(self.inner.log_mass < 2 * _REMOTE, 0, found)

    def _by_edge(self, index: Index) -> Array:
        i, rest = self.i, _without(index, self.i)
        total = self.edge * self.moment(rest)
        if i in rest:
            total = total - rest.count(i) * self.moment(_without(rest, i))
        for j in self.others:
            total = total - self.covariances[j] * self.moment(tuple(sorted((*rest, j))))
        return total / self.covariances[i]


def _without(index: Index, i: int) -> Index:
    place = index.index(i)
    return index[:place] + index[place + 1 :]
