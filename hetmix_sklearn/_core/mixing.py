"""Mixing weights: constant, or a multinomial logit of each unit's features.

Both hold unnormalised log-weights, (B, K, width), which are free of constraints. Adding one
number to all components changes nothing; that direction has no gradient and no information. A
background puts it to use, by having the log-weight 0.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._linalg.basis import Basis
from .._linalg.packed import outer
from .._linalg.spreads import padded
from .._typing import Array, Arrays
from .block import Block
from .penalties import log_weight_prior
from .sums import CountSums, LogitSums, Sums
from .table import SHARED, Attribute, Constraint, Role

# Under separation the information vanishes. Steps are sized as if it were this share of a count.
_LEAST_INFORMATION = 1e-2


def weights_attributes(
    n_components: int, free: ArrayLike, background: bool = False
) -> tuple[Attribute, ...]:
    share: dict[str, Any] = {"role": Role.WEIGHT, "constraint": Constraint.SHARE, "linear": False}
    listed = n_components > 1 or background
    weights = Attribute("weights", (n_components,), "weight", free=free, listed=listed, **share)
    rest = Attribute(
        "background_weight", (), "background weight", free=False, owner=SHARED, **share
    )
    return (weights, rest) if background else (weights,)


def log_odds_attributes(n_components: int, columns: Array) -> tuple[Attribute, ...]:
    """Those of `LogitWeights.log_odds`, which are 0 for the first component."""
    later = np.arange(n_components) > 0
    shape = (n_components, len(columns))
    rows = later[:, None]
    return (
        Attribute(
            "weight_intercept", later.shape, "weight intercept", Role.LOG_ODDS, later, listed=later
        ),
        Attribute(
            "weight_coef",
            shape,
            "weight coef[{}]",
            Role.LOG_ODDS,
            rows,
            listed=rows,
            features=columns,
        ),
    )


def _log_softmax(logits: Array, axis: int) -> Array:
    shifted = logits - logits.max(axis=axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=axis, keepdims=True))


def _multinomial_covariance(shares: Array) -> Array:
    return shares[..., None] * np.eye(shares.shape[-1]) - outer(shares, shares)


@dataclass(frozen=True)
class ConstantWeights:
    """One weight per component. ``fixed`` (K,) is NaN where free; those share what is left.

    A ``background`` is one more free weight, which comes last wherever weights are listed. A
    ``prior`` (K,) is added to the counts of the components whose weights are free.
    """

    fixed: Array
    background: bool = False
    prior: Array | float = 0.0
    width = 1

    @cached_property
    def pseudo_counts(self) -> Array:
        return self.prior * np.isnan(self.fixed)

    @cached_property
    def all_pseudo_counts(self) -> Array:
        return np.r_[self.pseudo_counts, [0] * self.background]

    def penalty(self, params: Array) -> Array:
        if not self.pseudo_counts.any():
            return np.zeros(len(params))
        return -log_weight_prior(self.all_pseudo_counts, self.weights(params))

    @cached_property
    def all_fixed(self) -> Array:
        """With any background last, as are `all_pseudo_counts`."""
        return np.r_[self.fixed, [np.nan] * self.background]

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        """The last free weight is what the others leave."""
        free = np.isnan(self.all_fixed)
        k = len(self.fixed)
        return weights_attributes(k, (free & (np.cumsum(free) < free.sum()))[:k], self.background)

    def _split(self, params: Array) -> tuple[Array, Array, float]:
        """Which weights are free, their log shares of what is left (B, K), and what is left."""
        free = np.isnan(self.all_fixed)
        logits = params[..., 0]
        if self.background:
            logits = np.c_[logits, np.zeros(len(logits))]
        if free.all():
            return free, _log_softmax(logits, axis=1), 1.0
        log_shares = np.full(logits.shape, -np.inf)
        if free.any():
            log_shares[:, free] = _log_softmax(logits[:, free], axis=1)
        return free, log_shares, 1 - self.all_fixed[~free].sum()

    def _shares(self, params: Array) -> tuple[Array, Array]:
        """Of the components alone: which are free, and their shares (B, K) of what is left."""
        free, log_shares, _ = self._split(params)
        k = len(self.fixed)
        return free[:k], np.exp(log_shares[:, :k])

    def log_weights(self, params: Array, block: Block) -> Array:
        """(K, B, 1)."""
        free, log_shares, left = self._split(params)
        if not free.all():
            log_shares[:, ~free] = np.log(self.all_fixed[~free])
            log_shares[:, free] += np.log(left if free.any() else 1)
        return log_shares.T[..., None]

    def scores(self, block: Block) -> Array:
        """Derivatives of a component's unnormalised log-weight by its parameters."""
        return np.ones((1, 1, 1, 1))

    def sums(self, log_weights: Array, block: Block, weighted: Array, counts: Array) -> CountSums:
        return CountSums(np.c_[counts, weighted[-1].sum(axis=-1)] if self.background else counts)

    def derivatives(self, params: Array, sums: Sums) -> tuple[Array, Array]:
        """Gradient (B, K) and complete-data information (B, K, K)."""
        seen, selected, _ = sums.mixing
        shares = self._shares(params)[1]
        counts = (seen if selected is None else seen - selected) * np.isnan(self.all_fixed)
        counts += self.all_pseudo_counts
        total = counts.sum(axis=1, keepdims=True)
        gradient = counts[:, : len(self.fixed)] - total * shares
        return gradient, total[..., None] * _multinomial_covariance(shares)

    def normaliser(self, params: Array) -> Array:
        """The matrices (B, K, K) that take a unit's memberships to its gradient."""
        free, log_shares, _ = self._split(params)
        k = len(self.fixed)
        return (np.diag(free) - np.exp(log_shares)[..., None] * free)[:, :k]

    def unit_scores(self, params: Array, block: Block, memberships: Array) -> Array:
        """The gradient of each unit, (width, K, B, n_units)."""
        return (self.normaliser(params) @ memberships.swapaxes(0, 1)).swapaxes(0, 1)[None]

    def follow_normaliser(self, params: Array) -> Array:
        """Derivatives (B, K, K) of logits of which the fixed ones track log Σ_free exp(logit)."""
        free, shares = self._shares(params)
        return np.where(free[:, None], np.eye(len(free)), shares[:, None])

    def m_step(self, params: Array, sums: Sums, step: Array) -> Array:
        seen, selected, _ = sums.mixing
        k = len(self.fixed)
        seen = seen + self.all_pseudo_counts
        target = np.log(seen / (seen.sum(axis=1, keepdims=True) if selected is None else selected))
        target = (target[:, :k] - target[:, k:].sum(axis=1, keepdims=True))[..., None]
        return params + step[:, None, None] * (target - params * (selected is None))

    def jacobian(self, sums: Sums) -> Array:
        """dθ/du of the chart, which is linear, (B, K, K)."""
        free = np.isnan(self.fixed)
        counts = padded(sums.counts + self.pseudo_counts)
        jacobian = np.diag(free) / np.sqrt(counts)[:, None]
        if self.background:
            # What all log-weights have in common is known only as well as the background's.
            common = np.sqrt(
                counts / counts.sum(axis=1, keepdims=True) / (1 + sums.mixing.seen[:, -1:])
            )
            jacobian += outer(free, free * common)
        return jacobian

    def weights(self, params: Array) -> Array:
        """The weights, (B, K)."""
        free, log_shares, left = self._split(params)
        return np.where(free, left * np.exp(log_shares), self.all_fixed)

    def weight_jacobian(self, params: Array) -> Array:
        """Derivatives of `weights` by the flat parameters, (B, K, K)."""
        _, log_shares, left = self._split(params)
        return left * _multinomial_covariance(np.exp(log_shares))[..., : len(self.fixed)]

    def log_odds(self, params: Array) -> Arrays:
        return {}


@dataclass(frozen=True)
class LogitWeights:
    """Weights proportional to exp(γ_k' v), with v the block's ``weight_design``.

    Attributes
    ----------
    fixed : array of shape (K,)
        All NaN.
    to_user : array of shape (1 + n_weight_features, width)
        From γ to the intercept and coefficients in the user's units.
    columns : array of shape (n_weight_features,)
        The numbers of those features in X.
    reference : pairs of arrays of shapes (width, n) and (n,)
        The units over which `weights` averages, in blocks: their v, and their share of the weight.
    """

    fixed: Array
    to_user: Array
    columns: Array
    reference: Sequence[tuple[Array, Array]] = ()
    background = False

    @property
    def width(self) -> int:
        return self.to_user.shape[1]

    @property
    def pseudo_counts(self) -> Array:
        return np.zeros(len(self.fixed))

    def penalty(self, params: Array) -> Array:
        return np.zeros(len(params))

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        k = len(self.fixed)
        return *weights_attributes(k, free=False), *log_odds_attributes(k, self.columns)

    @staticmethod
    def design(block: Block) -> Array:
        """v for each unit, (width, n_units)."""
        assert block.weight_design is not None
        design = block.weight_design[:, 0]
        return design if block.first_rows is None else design[:, block.first_rows]

    def log_weights(self, params: Array, block: Block) -> Array:
        """(K, B, n_units)."""
        return _log_softmax(params.swapaxes(0, 1) @ self.design(block), axis=0)

    def scores(self, block: Block) -> Array:
        return self.design(block)[:, None, None]

    def unit_scores(self, params: Array, block: Block, memberships: Array) -> Array:
        return self.scores(block) * (memberships - np.exp(self.log_weights(params, block)))

    def sums(self, log_weights: Array, block: Block, weighted: Array, counts: Array) -> LogitSums:
        design = self.design(block)
        prior = np.exp(log_weights)
        n_components, n_runs, n_units = prior.shape
        expected = prior * block.weight
        products = design[:, None, None] * prior
        flat = products.reshape(-1, n_runs, n_units).swapaxes(0, 1)
        own = np.einsum("akbn,cn,kl->bakcl", products * block.weight, design, np.eye(n_components))
        between = (flat * block.weight[:, None]) @ flat.mT
        gradient = ((weighted - expected) @ design.T).transpose(1, 2, 0)
        return LogitSums(gradient.reshape(n_runs, -1), own.reshape(between.shape) - between)

    def derivatives(self, params: Array, sums: Sums) -> tuple[Array, Array]:
        assert sums.mixing is not None
        return sums.mixing

    def m_step(self, params: Array, sums: Sums, step: Array) -> Array:
        jacobian = self.jacobian(sums)
        change = jacobian @ (jacobian.mT @ self.derivatives(params, sums)[0][..., None])
        return params + step[:, None, None] * change.reshape(len(params), self.width, -1).mT

    def jacobian(self, sums: Sums) -> Array:
        assert sums.mixing is not None
        information = sums.mixing.information
        floor = (
            _LEAST_INFORMATION
            * sums.counts.mean(axis=1)[:, None, None]
            * np.eye(information.shape[1])
        )
        return Basis.of(information + floor).forward

    def _at_reference(self, params: Array) -> Iterator[tuple[Array, Array, Array]]:
        """For each block, the weights (K, B, n) of its units, their v and their shares."""
        for design, share in self.reference:
            yield np.exp(_log_softmax(params.swapaxes(0, 1) @ design, axis=0)), design, share

    def weights(self, params: Array) -> Array:
        return np.sum([prior @ share for prior, _, share in self._at_reference(params)], axis=0).T

    def weight_jacobian(self, params: Array) -> Array:
        n_runs, n_components, width = params.shape
        total = np.zeros((n_runs, n_components, width, n_components))
        for prior, design, share in self._at_reference(params):
            total += np.einsum("kbn,an,kl->bkal", prior, design * share, np.eye(n_components))
            total -= np.einsum("kbn,an,lbn->bkal", prior, design * share, prior)
        return total.reshape(n_runs, n_components, -1)

    def log_odds(self, params: Array) -> Arrays:
        """Log-odds against the first component."""
        coefficients = (params - params[..., :1, :]) @ self.to_user.T
        return {"weight_intercept": coefficients[..., 0], "weight_coef": coefficients[..., 1:]}
