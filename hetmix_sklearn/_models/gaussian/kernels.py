"""The Gaussian likelihood of a block, in forms that differ only in what they can skip.

With T = V_k + S_i, P = T⁻¹ and z = P (w_i - μ_k), the scores are z for μ and (z z' - P)/2 for V.

Symmetric matrices are packed lower triangles with the entry on the first axis, so each entry is
one contiguous (K, B, n) array. A missing value has infinite error variance: its row and column
of P come out as exact zeros, which is marginalisation.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._engine.core.charts import Basis
from ..._engine.core.matrices import (
    SMALLEST_PIVOT,
    SMALLEST_VARIANCE,
    congruence,
    diagonal,
    lower,
    outer,
    pack,
    packed_index,
)
from ..._engine.core.protocol import Terms, count
from ..._typing import Array
from .measured import Measured

# Up to this many features, dot products beat a matrix product.
_NARROW = 4
# With more features than this, a shared error is quicker one component at a time.
WIDE = 16
# So many rows of a triangular matrix are multiplied at once: enough to keep BLAS at full speed.
_BAND = 24


class GaussianSums(NamedTuple):
    """Sums (B, K, ...) over the rows, weighted by their memberships.

    The two matrices are packed, or only their diagonals where V + S is diagonal.

    Attributes
    ----------
    counts : Σ 1
    score : Σ z
    score_products : Σ z z'
    precision : Σ P
    squared_precision : Σ diag(P)²
    scale_score, scale_information
        For each fitted `Parameters.scale` s, the gradient by s and the information about s².
    slopes
        With covariates, their `SlopeSums`.
    """

    counts: Array
    score: Array
    score_products: Array
    precision: Array
    squared_precision: Array
    scale_score: Any = None
    scale_information: Any = None
    slopes: Any = None


def by_entry(params: Array) -> Array:
    """Turn parameters (B, K, e) to (e, K, B, 1), to broadcast against the rows."""
    return np.ascontiguousarray(params.T)[..., None]


def _residuals(means: Array, data: Measured) -> Array:
    return data.values[:, None] - by_entry(means)


def weighted_sums(entries: Array, weighted: Array) -> Array:
    """Σ_i weighted · entries, from (e, K, B, n or 1) to (B, K, e)."""
    if entries.shape[-1] == 1:
        return (entries[..., 0] * weighted.sum(axis=-1)).T
    return np.vecdot(entries, weighted).T


def _products(left: Array, right: Array) -> Array:
    """Σ_i left · right', from (e, K, B, n) and (f, K, B, n) to (B, K, e, f)."""
    return left.transpose(2, 1, 0, 3) @ right.transpose(2, 1, 3, 0)


def transform(matrices: Array, entries: Array) -> Array:
    """Matrices (B, K, f, e) applied to each row's entries (e, K, B, n)."""
    result = np.empty((matrices.shape[-2], *entries.shape[1:]))
    np.matmul(matrices, entries.swapaxes(0, 2), out=result.swapaxes(0, 2))
    return result


def _symmetric(upper_left: Array, lower_left: Array, lower_right: Array) -> Array:
    """Join three blocks to symmetric matrices."""
    top = np.concatenate([upper_left, lower_left.mT], axis=-1)
    bottom = np.concatenate([lower_left, lower_right], axis=-1)
    return np.concatenate([top, bottom], axis=-2)


def _pool_variances(information: Array, per_feature: Array, scores: Array) -> Array:
    """Store the scores of d variances, or of one that stands for all; return its information."""
    d = len(per_feature)
    if len(scores) == d:
        np.multiply(per_feature, 0.5, out=scores)
        return information
    np.multiply(per_feature.sum(axis=0), 0.5, out=scores[0])
    between = information[..., d:, :].sum(axis=-2, keepdims=True)
    own = between[..., d:].sum(axis=-1, keepdims=True)
    return _symmetric(information[..., :d, :d], between[..., :d], own)


class GaussianTerms(Terms, Protocol):
    def per_row(self) -> tuple[Array, Array]:
        """z (d, K, B, n), and P (e, K, B, n or 1) in the form that the sums have it."""


class DiagonalTerms:
    """V and S both diagonal: every feature on its own.

    The means and variances are (d, K, B, n or 1), and the ``errors`` (d, R, n) or (d, 1, 1).
    """

    def __init__(self, means: Array, variances: Array, errors: Array, data: Measured) -> None:
        residuals = data.values[:, None] - means
        total = variances + SMALLEST_VARIANCE + errors[:, None]
        self.precision = np.reciprocal(total)
        self.z = residuals * self.precision
        np.log(total, out=total)
        if data.missing is not None:
            np.copyto(total, 0, where=data.missing[:, None])
        self.log_density = np.einsum("akbn,akbn->kbn", residuals, self.z)
        for logarithm in total:
            self.log_density += logarithm
        self.log_density *= -0.5

    def per_row(self) -> tuple[Array, Array]:
        return self.z, self.precision

    def sums(self, weighted: Array) -> GaussianSums:
        return GaussianSums(
            count(weighted),
            weighted_sums(self.z, weighted),
            weighted_sums(np.square(self.z), weighted),
            weighted_sums(self.precision, weighted),
            weighted_sums(np.square(self.precision), weighted),
        )

    def derivatives(self, weighted: Array, sums: GaussianSums, scores: Array) -> Array:
        d = len(self.z)
        scores[:d] = self.z
        excess = np.square(self.z)
        excess -= self.precision
        scaled = self.precision * weighted
        by_variance = np.vecdot(scaled, excess) + 0.5 * (scaled * self.precision).sum(axis=-1)
        between, own = self.not_normal(weighted)
        information = np.zeros((*weighted.shape[1::-1], 2 * d, 2 * d))
        a = np.arange(d)
        information[..., a, a] = scaled.sum(axis=-1).T
        between = np.vecdot(scaled, self.z) - between
        information[..., a + d, a] = information[..., a, a + d] = between.T
        information[..., a + d, a + d] = (by_variance - own).T
        return _pool_variances(information, excess, scores[d:])

    def not_normal(self, weighted: Array) -> Any:
        """What higher cumulants add to the Hessian (d, K, B): by μ and V, and twice by V."""
        return 0, 0


def _rows(packed: Array, d: int) -> list[Array]:
    """Views of the rows of a packed triangle, so that ``rows[a][b]`` is its entry (a, b)."""
    return [packed[first : first + a + 1] for a, first in enumerate(packed_index(d)[0])]


def invert(total: Array, z: Array, missing: Array | None) -> Array:
    """Overwrite packed T with T⁻¹ and residuals z with T⁻¹ z; return log|T| + z' T⁻¹ z.

    This is the sweep operator, run over the entries with all rows and components at once.
    """
    d = len(z)
    index = packed_index(d)
    rows = _rows(total, d)
    floors = total[diagonal(index)[1:]] * SMALLEST_PIVOT
    energy = np.zeros(z.shape[1:])
    for p, row in enumerate(rows):
        pivot = row[p]
        if p:
            np.maximum(pivot, floors[p - 1], out=pivot)
        logarithm = np.log(pivot)
        if missing is not None:
            np.copyto(logarithm, 0, where=missing[p])
        energy += logarithm
        np.reciprocal(pivot, out=pivot)
        column = total[index[p, np.arange(d) != p]]
        ratios = column * pivot
        # The swept block holds +T⁻¹ rather than the textbook's -T⁻¹, hence the signs.
        for a in range(p):
            rows[a] += column[: a + 1] * ratios[a]
        for a, later in enumerate(rows[p + 1 :], start=p):
            later[:p] -= column[:p] * ratios[a]
            later[p] = ratios[a]
            later[p + 1 :] -= column[p : a + 1] * ratios[a]
        np.negative(ratios[:p], out=row[:p])
        z[:p] -= ratios[:p] * z[p]
        z[p + 1 :] -= ratios[p:] * z[p]
        energy += z[p] * pivot * z[p]
        z[p] *= pivot
    return energy


def complete_information(precision: Array, mixed: Array, squares: Array) -> Array:
    """-Σ r H by μ and packed V, from the sums of packed P, P (z, z z' - P)' and P P'."""
    d = mixed.shape[-1] - mixed.shape[-2]
    a, b = lower(d)
    index = packed_index(d)
    half = np.where(a == b, 0.5, 1.0)
    with_u = mixed[..., d:] + 0.5 * squares
    aa = index[a][:, a]
    ab = index[a][:, b]
    bb = index[b][:, b]
    by_spread = (
        with_u[..., aa, bb] + with_u[..., ab, ab.T] + with_u[..., ab.T, ab] + with_u[..., bb, aa]
    )
    between = mixed[..., index[a], b[:, None]] + mixed[..., index[b], a[:, None]]
    return _symmetric(precision[..., index], between * half[:, None], by_spread * outer(half, half))


def in_basis(root: Array | None, z: Array, precision: Array) -> tuple[Array, Array]:
    """z and packed P in the working basis whose inverse is ``root``, if there is one."""
    if root is None:
        return z, precision
    return transform(root, z), transform(congruence(root), precision)


def matrix_sums(z: Array, precision: Array, weighted: Array) -> GaussianSums:
    """Sum z (d, K, B, n) and packed P over the rows, with the weights (K, B, n)."""
    scaled = z * weighted
    lengths = precision[diagonal(packed_index(len(z)))]
    if len(z) <= _NARROW:
        squares = np.concatenate([np.vecdot(z[: a + 1], row) for a, row in enumerate(scaled)]).T
    else:
        squares = pack(_products(scaled, z))
    return GaussianSums(
        count(weighted),
        weighted_sums(z, weighted),
        squares,
        weighted_sums(precision, weighted),
        weighted_sums(np.square(lengths, out=lengths), weighted),
    )


class MatrixTerms(ABC):
    """What the kernels with a full precision share. A full covariance needs a working basis."""

    working_basis: Callable[[], Basis] | None

    @abstractmethod
    def per_row(self) -> tuple[Array, Array]: ...

    def derivatives(self, weighted: Array, sums: GaussianSums, scores: Array) -> Array:
        root = None if self.working_basis is None else self.working_basis().inverse
        return self.plain_derivatives(*in_basis(root, *self.per_row()), weighted, scores)

    def plain_derivatives(
        self, z: Array, precision: Array, weighted: Array, scores: Array
    ) -> Array:
        """Store the scores, and return the information -Σ r H.

        For symmetric directions E and F, -∂²/∂μ∂E = P E z and -∂²/∂E∂F = tr(E P F U).

        Here U = z z' - P/2. Products of two precisions square the condition number, so a full
        covariance is differentiated in a basis where the component is about round.
        """
        d = len(z)
        index = packed_index(d)
        scores[:d] = z
        typical = weighted_sums(precision, weighted)
        if self.working_basis is None:
            scaled = precision[index] * (z * weighted)[:, None]
            squares = weighted_sums(np.square(precision), weighted)[..., index]
            information = _symmetric(
                typical[..., index],
                scaled.sum(axis=-1).transpose(3, 2, 0, 1),
                np.vecdot(scaled, z).T - 0.5 * squares,
            )
            return _pool_variances(information, z * z - precision[diagonal(index)], scores[d:])

        excess = scores[d:]
        for a, row in enumerate(_rows(excess, d)):
            np.multiply(z[: a + 1], z[a], out=row)
        excess -= precision
        if precision.shape[-1] == 1:
            mixed = outer(precision[..., 0].T, weighted_sums(scores, weighted))
            squares = outer(precision[..., 0].T, typical)
        else:
            scaled = precision * weighted
            mixed = _products(scaled, scores)
            squares = _products(scaled, precision)
        for entry in diagonal(index):
            excess[entry] *= 0.5
        return complete_information(typical, mixed, squares)


class PerRowTerms(MatrixTerms):
    """The kernel for rows that each have their own error, so that each has its own P."""

    def __init__(
        self,
        means: Array,
        covariances: Array,
        data: Measured,
        working_basis: Callable[[], Basis] | None = None,
    ) -> None:
        self.working_basis = working_basis
        spread = by_entry(pack(covariances + SMALLEST_VARIANCE * np.eye(len(data.values))))
        self.z = _residuals(means, data)
        # A tied covariance, or that of a grid of points, is inverted once for all components.
        distinct = spread[:, :1] if (spread == spread[:, :1]).all() else spread
        total = distinct + data.error_covariances[:, None]
        self.log_density = invert(total, self.z, data.missing)
        self.precision = np.broadcast_to(total, (len(total), *self.log_density.shape))
        self.log_density *= -0.5

    def per_row(self) -> tuple[Array, Array]:
        return self.z, self.precision

    def sums(self, weighted: Array) -> GaussianSums:
        return matrix_sums(self.z, self.precision, weighted)


def whitening(total: Array) -> Array:
    """Lower triangular W with W T W' = I, for (..., d, d); pivots are floored as in `invert`."""
    d = total.shape[-1]
    total = total + SMALLEST_VARIANCE * np.eye(d)
    floors = SMALLEST_PIVOT * diagonal(total)
    # With many features LAPACK is far quicker, and serves unless a floor is needed.
    with suppress(np.linalg.LinAlgError):
        if d > WIDE and (diagonal(factor := np.linalg.cholesky(total)) ** 2 >= floors).all():
            return np.tril(np.linalg.inv(factor))
    # Cholesky's elimination turns the rows of (T, I) into those of (L', W), with T = L L'.
    both = np.concatenate(np.broadcast_arrays(total, np.eye(d)), axis=-1)
    for a in range(d):
        row = both[..., a, :]
        row -= (both[..., None, :a, a] @ both[..., :a, :])[..., 0, :]
        row /= np.sqrt(np.maximum(row[..., a], floors[..., a]))[..., None]
    return both[..., d:]


class SharedTerms(MatrixTerms):
    """One error for all rows: each component is factored once, to ``whiten`` (B, K, d, d)."""

    def __init__(
        self,
        means: Array,
        whiten: Array,
        data: Measured,
        working_basis: Callable[[], Basis] | None = None,
    ) -> None:
        self.whiten = whiten.swapaxes(0, 1)
        self.means = means.swapaxes(0, 1)[..., None]
        self.values = data.values.swapaxes(0, 1)
        self.working_basis = working_basis
        self.log_density = self._distances()
        self.log_density *= -0.5
        self.log_density += np.log(diagonal(self.whiten)).sum(axis=-1, keepdims=True)
        self.precision = by_entry(pack(whiten.mT @ whiten))

    @cached_property
    def white(self) -> Array:
        """W (w_i - μ_k), (K, B, d, n)."""
        self.spare = self.values - self.means
        return self.whiten @ self.spare

    def per_row(self) -> tuple[Array, Array]:
        return (self.whiten.mT @ self.white).transpose(2, 0, 1, 3), self.precision

    def _distances(self) -> Array:
        return np.einsum("kban,kban->kbn", self.white, self.white)

    def _moments(self, weighted: Array) -> tuple[Array, Array]:
        """The weighted sums of `white` and of its outer products."""
        scaled = np.multiply(self.white, np.sqrt(weighted)[:, :, None], out=self.spare)
        return np.vecdot(self.white, weighted[:, :, None]), scaled @ scaled.mT

    def sums(self, weighted: Array) -> GaussianSums:
        first, second = self._moments(weighted)
        lengths = self.precision[diagonal(packed_index(first.shape[-1]))]
        return GaussianSums(
            count(weighted),
            (first[:, :, None] @ self.whiten)[:, :, 0].swapaxes(0, 1),
            pack(self.whiten.mT @ second @ self.whiten).swapaxes(0, 1),
            weighted_sums(self.precision, weighted),
            weighted_sums(np.square(lengths), weighted),
        )


class WideTerms(SharedTerms):
    """`SharedTerms` for many features, one component at a time so as to stay in the cache."""

    def _each(self) -> Iterator[tuple[tuple[int, int], Array]]:
        for k, b in np.ndindex(self.whiten.shape[:2]):
            yield (k, b), self.values[b % len(self.values)]

    def _distances(self) -> Array:
        *_, d, n = self.values.shape
        distances = np.empty((*self.whiten.shape[:2], n))
        residuals, white = np.empty((2, d, n))
        for one, values in self._each():
            np.subtract(values, self.means[one], out=residuals)
            # In bands, to skip most of the zeros above the diagonal.
            for top in range(0, d, _BAND):
                band = slice(top, top + _BAND)
                seen = slice(top + _BAND)
                np.matmul(self.whiten[one][band, seen], residuals[seen], out=white[band])
            np.einsum("an,an->n", white, white, out=distances[one])
        return distances

    def _moments(self, weighted: Array) -> tuple[Array, Array]:
        first = np.empty(self.means.shape)
        second = np.empty(self.whiten.shape)
        for one, values in self._each():
            # All the lighter rows together add less to the sums than rounding does.
            rows = np.flatnonzero(weighted[one] > np.spacing(weighted[one].mean()))
            root = np.sqrt(weighted[one][rows])
            scaled = values.take(rows, axis=1, mode="clip")
            scaled -= self.means[one]
            scaled *= root
            first[one] = np.vecdot(scaled, root)[:, None]
            second[one] = scaled @ scaled.T
        return (self.whiten @ first)[..., 0], self.whiten @ second @ self.whiten.mT
