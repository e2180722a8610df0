"""Student's errors: given a factor λ ~ Gamma(ν/2, ν/2), a row has the normal error S/λ.

So each row is repeated at the nodes of one integral over log λ, any `Terms` are worked out for the
repeats, and these are averaged. That is exact in any number of features, and with limits.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import brentq
from scipy.special import digamma, polygamma

from ..._engine.core.block import Block, map_arrays
from ..._engine.core.matrices import SMALLEST_PIVOT, TINY
from ..._engine.execution.rows import Rows
from ..._typing import Array
from .kernels import weighted_sums
from .measured import Measured, places_of

# Minus the logarithm of the error of the integral: in a fit, and in the search before it.
EXACT = 16
ROUGH = 2
# So many nodes serve for tails down to a quarter of a degree of freedom.
_MOST_NODES = 256


def _fall(depth: Any) -> Array:
    """A bound on the t > 0 at which exp(-t) - 1 + t reaches this depth."""
    return depth - np.expm1(-depth - np.sqrt(2 * depth))


class Scales(NamedTuple):
    """The N nodes of all rows, one row after another.

    Attributes
    ----------
    counts : int array of shape (n,)
    logs : array of shape (B or 1, N)
        log λ.
    falls : array like it
        log λ - λ + 1. The log-density of log λ is ν/2 times this, but for a constant.
    half : array of shape (B or 1, n or 1)
        ν/2.
    """

    counts: Array
    logs: Array
    falls: Array
    half: Array

    @classmethod
    def of(cls, dof: Array, squares: Array, m: int, depth: float, n_nodes: int = 0) -> "Scales":
        """The nodes for rows of m values with the squared residuals (n,), in units of the errors.

        Rows get as many as the ``depth`` calls for, or else ``n_nodes``.
        """
        half = np.minimum(dof / 2, 1 / SMALLEST_PIVOT)
        # No posterior of log λ is higher or narrower than that of a row without spread or residual,
        # nor lower than if its whole residual were error.
        shape = half + m / 2
        top = np.log1p(depth / shape + np.sqrt(2 * depth / shape)) + np.log(shape / half)
        bottom = np.log1p(squares / (2 * half)) + _fall(depth / half)
        span = top + np.minimum(bottom, _fall(-np.log(TINY) / half))
        step = 2 * np.pi / np.hypot(2 * depth / np.pi, np.sqrt(3 * depth * shape))
        if n_nodes:
            step = span / n_nodes
        counts = np.fmin(np.rint(span / step).max(axis=0), _MOST_NODES).astype(np.intp)
        numbers = np.arange(0.5, counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        top, step = (a if a.shape[-1] == 1 else a.repeat(counts, axis=-1) for a in (top, step))
        logs = np.maximum(top - step * numbers, np.log(TINY) / 4)
        return cls(counts, logs, logs - np.expm1(logs), half)

    def repeat(self, per_row: Array) -> Array:
        """Each row's entry at each of its nodes. One entry for all rows stays as it is."""
        is_shared = per_row.shape[-1] < len(self.counts)
        return per_row if is_shared else per_row.repeat(self.counts, axis=-1)

    def add(self, per_node: Array, how: Any = np.add) -> Array:
        """Sum over the nodes of each row, or reduce them by another ufunc."""
        return how.reduceat(per_node, self.counts.cumsum() - self.counts, axis=-1)

    @property
    def log_weights(self) -> Array:
        logs = self.falls * self.repeat(self.half)
        return logs - self.repeat(np.log(self.add(np.exp(logs))))

    def weigh(self, logs: Array) -> tuple[Array, Array]:
        """Each row's log-average of exp(logs), and the shares of its nodes in that."""
        shares = logs + self.log_weights
        peak = self.add(shares, np.maximum)
        shares -= self.repeat(peak)
        np.exp(shares, out=shares)
        total = self.add(shares)
        shares /= self.repeat(total)
        return peak + np.log(total), shares

    def repeated(self, data: Measured) -> Measured:
        """The rows at their nodes, with normal errors."""
        return map_arrays(self.repeat, data._replace(dof=None)).given_factors(np.exp(-self.logs))


@dataclass
class TailTerms:
    """The terms of rows with Student's errors, from the ``inner`` ones of their repeats.

    The sums are those of the repeats, as in EM over λ. If ν is fitted, ``root`` (B, 1) is the
    parameter τ of `Structure.dof`, and ``column`` its place if that is not the last.
    """

    inner: Any
    scales: Scales
    root: Array | None = None
    column: int | None = None

    def __post_init__(self) -> None:
        self.log_density, self.shares = self.scales.weigh(self.inner.log_density)

    @property
    def tails(self) -> "TailTerms":
        """The terms themselves, where `FittedTails` looks for them."""
        return self

    def _mean(self, per_node: Array) -> Array:
        return self.scales.add(per_node * self.shares)

    def per_row(self) -> tuple[Array, Array]:
        z, precision = self.inner.per_row()
        a, b = places_of(precision, len(z))
        score = self._mean(z)
        gaps = z - self.scales.repeat(score)
        return score, self._mean(precision - gaps[a] * gaps[b])

    def _by_half(self) -> tuple[Array, Array]:
        """The score by ν/2 at each node (B, N), and each row's information if λ were seen."""
        scales = self.scales
        prior = np.exp(scales.log_weights)
        scores = scales.falls - scales.repeat(scales.add(prior * scales.falls))
        return scores, scales.add(prior * scores**2)

    def sums(self, weighted: Array) -> Any:
        return self.with_own(self.inner.sums(self.scales.repeat(weighted) * self.shares), weighted)

    def with_own(self, sums: Any, weighted: Array) -> Any:
        """The sums with those of any fitted τ, after those of an error scale."""
        if self.root is None:
            return sums
        by_square = self._mean(self._by_half()[0]) * (self.scales.half**2 / -2)
        score, information = (
            weighted_sums(each[None], weighted)
            for each in (2 * self.root * by_square, by_square**2)
        )
        if sums.scale_score is not None:
            score = np.concatenate([sums.scale_score, score], axis=-1)
            information = np.concatenate([sums.scale_information, information], axis=-1)
        return sums._replace(scale_score=score, scale_information=information)

    def derivatives(self, weighted: Array, sums: Any, scores: Array) -> Array:
        """Louis' identity once more, with λ as what is missing."""
        at_nodes = self.scales.repeat(weighted) * self.shares
        each = np.empty((len(scores) - (self.root is not None), *at_nodes.shape))
        information = self.inner.derivatives(at_nodes, sums, each)
        if self.root is not None:
            column = self.column or len(each)
            half = self.scales.half
            by_half, known = self._by_half()
            slope = -(half**2) * self.root
            bend = half**2 * (2 * half * self.root**2 - 1)
            each = np.insert(each, column, slope * by_half, axis=0)
            for axis in -1, -2:
                information = np.insert(information, column, 0, axis=axis)
            own = slope**2 * known - bend * self._mean(by_half)
            information[..., column, column] = np.vecdot(own, weighted).T
        scores[:] = self._mean(each)
        each -= self.scales.repeat(scores)
        return information - (each * at_nodes).transpose(2, 1, 0, 3) @ each.transpose(2, 1, 3, 0)


class VariancePrior(NamedTuple):
    """The scaled inverse χ² distribution of the true error variances (Smyth 2004).

    For each feature, the logarithm of its scale is linear in log(ν + 1). The ``coefficients``
    (m, 2) are NaN for a feature without errors. ``dof`` is what the prior is worth.
    """

    coefficients: Array
    dof: float

    @classmethod
    def of(cls, rows: Rows) -> "VariancePrior":
        """Match the mean and the variance of the logarithms of the rows' estimated variances."""

        def products(block: Block) -> Array:
            data = block.data
            variances = data.finite_variances[:, 0]
            dof = np.nan_to_num(data.dof[0], posinf=1)
            used = (variances > 0) & (data.dof < np.inf) & data.tailed[:, 0]
            logs = np.log(np.where(used, variances, 1)) - _log_bias(dof)
            terms = np.array(
                np.broadcast_arrays(1, np.log1p(dof), logs, polygamma(1, dof / 2), dof)
            )
            return np.einsum(
                "ajn,bjn->jab", terms[:3] * (used * block.row_weights(block.weight)), terms
            )

        sums = np.sum(rows.map(products), axis=0)
        inverse = np.linalg.pinv(sums[:, :2, :2], SMALLEST_PIVOT, hermitian=True)
        coefficients = np.vecdot(inverse, sums[:, None, 2, :2])
        squares = np.sum(sums[:, 2, 2] - np.vecdot(coefficients, sums[:, 2, :2]))
        n_values, _, _, by_chance, total_dof = sums[:, 0].sum(axis=0)
        n_left = n_values - np.vdot(inverse, sums[:, :2, :2])
        coefficients[sums[:, 0, 0] == 0] = np.nan
        if n_left < 0.5:
            return cls(coefficients, 0.0)
        # The prior cannot be worth more than all the rows of a feature together.
        most = total_dof / np.count_nonzero(sums[:, 0, 0])
        excess = squares / n_left - by_chance / n_values
        dof = most
        if excess > polygamma(1, most / 2):
            dof = brentq(lambda dof: polygamma(1, dof / 2) - excess, SMALLEST_PIVOT, most)
        return cls(coefficients, float(dof))

    def scaled(self, factor: float) -> "VariancePrior":
        """The prior for errors whose standard deviations have been multiplied by a factor."""
        return self._replace(coefficients=self.coefficients + np.array([2 * np.log(factor), 0]))

    def pooled(self, block: Block) -> Block:
        """The block with each variance drawn towards the prior's, whose ``dof`` it gains."""
        data = block.data
        if not self.dof or len(data.values) != len(self.coefficients):
            return block
        own = data.finite_variances
        intercept, slope = self.coefficients.T[..., None, None]
        is_estimated = (data.dof < np.inf) & data.tailed
        dof = np.where(is_estimated, data.dof, 1)
        typical = np.exp(intercept + slope * np.log1p(dof) + _log_bias(self.dof))
        pooled = (self.dof * typical + dof * own) / (self.dof + dof)
        changed = is_estimated & data.present & np.isfinite(pooled)
        if data.limit is not None:
            changed &= (data.limit == 0) | (own > 0)  # A hard limit stays one.
        data = data.with_variances(np.where(changed, pooled, data.error_variances))
        return replace(block, data=data._replace(dof=data.dof + self.dof))


def _log_bias(dof: Any) -> Any:
    """The mean of log(χ²/ν)."""
    return digamma(dof / 2) - np.log(dof / 2)
