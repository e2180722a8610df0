"""Mixing weights: a multinomial logit of each unit's covariates, or of a constant.

Their parameters (B, K, width) are the coefficients of unnormalised log-weights, and are free of
constraints. Adding one number to all components changes nothing; that direction has no gradient and
no information. A background puts it to use, by having the log-weight 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..._typing import Array, Arrays
from .block import Block, add_records, map_arrays
from .charts import Basis, Chart
from .matrices import TINY, lower, outer, packed_index, padded
from .protocol import CountSums, Derivatives, Sums
from .table import SHARED, Attribute, Constraint, Role

# Under separation the information vanishes. Steps are sized as if it were this share of a count.
LEAST_INFORMATION = 1e-2
# One step leaves at least this share of the root of a weight.
_LEAST_SHRUNK = 0.1
UNLABELLED = np.iinfo(np.intp).min
"""The entry of `Block.labels` for a row whose component is not known."""


def weights_attributes(
    n_components: int, free: ArrayLike, background: bool = False
) -> tuple[Attribute, ...]:
    """Describe the weights, and that of any background."""
    share = partial(Attribute, role=Role.WEIGHT, constraint=Constraint.SHARE, linear=False)
    listed = n_components > 1 or background
    weights = share("weights", (n_components,), "weight", free=free, listed=listed)
    rest = share("background_weight", (), "background weight", free=False, owner=SHARED)
    return (weights, rest) if background else (weights,)


def log_odds_attributes(
    n_components: int, columns: Array, terms: Sequence[str] = (), free: Any = None
) -> tuple[Attribute, ...]:
    """Describe `MixingWeights.log_odds`, by ``columns`` of X or else by ``terms`` with these names.

    ``free`` marks the weights that are not fixed, followed by any background's. The log-odds of
    the first of those are 0.
    """
    free = np.ones(n_components, dtype=bool) if free is None else free
    later = free & (np.cumsum(free) > 1)
    found = []
    masks = [later[:n_components], *later[n_components:]]
    for name, own in zip(["weight", "background"], masks, strict=False):
        owner = None if own.ndim else SHARED
        odds = partial(Attribute, role=Role.LOG_ODDS, owner=owner)
        slopes = partial(odds, free=own[..., None], listed=own[..., None], features=columns)
        found += [
            odds(f"{name}_intercept", own.shape, f"{name} intercept", free=own, listed=own),
            slopes(f"{name}_coef", (*own.shape, len(columns)), f"{name} coef[{{}}]", terms=terms),
        ]
    return tuple(found)


def packed_products(left: Array, right: Array) -> Array:
    """The products left[b] · right[a] of rows with b ≤ a, as a packed lower triangle."""
    products = np.empty((len(left) * (len(left) + 1) // 2, *left.shape[1:]))
    for a, row in enumerate(right):
        np.multiply(left[: a + 1], row, out=products[a * (a + 1) // 2 :][: a + 1])
    return products


def _information(shares: Array, design: Array, counts: Array) -> Array:
    """Σ_i c_i v_i v_i' ⊗ (diag s_i - s_i s_i'), (B, width, K, width, K).

    The shares s are (K, B, n), the design v is (width, n), and the counts c are (B, n) or (n,).
    The shares sum to 1, so each row of diag s - s s' sums to 0 and only pairs need adding up.
    """
    k, n_runs, _ = shares.shape
    if design.size == 1:
        pairs = outer(shares[..., 0].T * counts, shares[..., 0].T)[:, None, None]
    else:
        terms = design[:, None] * counts
        terms = packed_products(terms, design).transpose(1, 0, 2)
        sums = terms @ packed_products(shares[:-1], shares[1:]).transpose(1, 2, 0)
        pairs = np.zeros((n_runs, len(design), len(design), k, k))
        later, earlier = lower(k - 1)
        pairs[..., later + 1, earlier] = sums[:, packed_index(len(design))]
        pairs = pairs + pairs.mT
    own = np.einsum("...aa->...a", pairs)
    own[:] = 0
    own[:] = -pairs.sum(axis=-1)
    return -pairs.swapaxes(2, 3)


class WeightCovariates(NamedTuple):
    """What the weights depend on. A block holds the design v, which begins with a constant.

    Attributes
    ----------
    to_user : array of shape (1 + n_covariates, width)
        From the parameters to the intercept and coefficients in the user's units.
    columns : array of shape (n_covariates,)
        The numbers of the covariates in X.
    reference : pairs of arrays of shapes (width, n) and (n,)
        The units over which the weights are averaged, in blocks: their v, and their share of the
        total weight.
    terms : sequence of str
        The names of the covariates, if they are not in X.
    """

    to_user: Array
    columns: Array
    reference: Sequence[tuple[Array, Array]] = ()
    terms: Sequence[str] = ()


class Labels(NamedTuple):
    """The components of rows that have `Block.labels`. Such a row's likelihood is α_k f_k alone.

    Attributes
    ----------
    numbers : int array of shape (K,)
        The label that stands for each component.
    pinned : array of shape (K,)
        The same, with NaN for those that no row names, and that may therefore swap places.
    """

    numbers: Array
    pinned: Array

    def rule_out(self, joint: Array, block: Block) -> None:
        """Overwrite log α_k f_k (K, B, n), and then any background's, where labels deny it."""
        numbers = np.r_[self.numbers, -1][: len(joint), None, None]
        np.copyto(joint, -np.inf, where=(block.labels != UNLABELLED) & (block.labels != numbers))

    def shown(self, drawn: Array, block: Block) -> Block:
        """The block in which the rows with a label show the ``drawn`` components (R, n) instead."""
        labels = np.r_[self.numbers, -1][drawn]
        return replace(block, labels=np.where(block.labels == UNLABELLED, UNLABELLED, labels))


@dataclass(frozen=True)
class MixingWeights:
    """The free weights share what the fixed ones leave, in proportion to exp(γ_k' v).

    Attributes
    ----------
    fixed : array of shape (K,)
        NaN where a weight is free.
    background : bool
        Whether there is one more free weight. It comes last wherever weights are listed.
    prior : float or array of shape (K,)
        Pseudo-counts for the components whose weights are free. They lie at the mean covariates.
    covariates : WeightCovariates, or None if v is the constant 1
    labels : Labels, or None if no row has one
    in_roots : bool
        Whether Newton steps move the roots of constant weights. That suits a grid, whose weights
        keep going to 0 and coming back from it.
    """

    fixed: Array
    background: bool = False
    prior: Array | float = 0.0
    covariates: WeightCovariates | None = None
    labels: Labels | None = None
    in_roots: bool = False

    @cached_property
    def width(self) -> int:
        return self.covariates.to_user.shape[1] if self.covariates else 1

    @cached_property
    def all_fixed(self) -> Array:
        """The fixed weights, followed by NaN for any background."""
        return np.r_[self.fixed, [np.nan] * self.background]

    @cached_property
    def _free(self) -> Array:
        return np.isnan(self.all_fixed)

    @cached_property
    def has_fixed(self) -> bool:
        return not self._free.all()

    @cached_property
    def _is_alone(self) -> bool:
        """Whether there is one free weight and no other, which is then 1."""
        return len(self._free) == 1 and not self.has_fixed

    @cached_property
    def _left(self) -> float:
        """The sum of the free weights, if there are any."""
        return 1 - np.nansum(self.fixed) * self._free.any()

    @cached_property
    def pseudo_counts(self) -> Array:
        return self.prior * np.isnan(self.fixed)

    @cached_property
    def all_pseudo_counts(self) -> Array:
        """The pseudo-counts, followed by 0 for any background."""
        return np.r_[self.pseudo_counts, [0] * self.background]

    @cached_property
    def _centre(self) -> Array:
        """The design (width, 1) of a unit with the mean covariates."""
        return np.eye(self.width, 1)

    @cached_property
    def _reference(self) -> Sequence[tuple[Array, Array]]:
        return self.covariates.reference if self.covariates else [(self._centre, np.ones(1))]

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        k = len(self.fixed)
        if self.covariates:
            odds = log_odds_attributes(
                k, self.covariates.columns, self.covariates.terms, self._free
            )
            return weights_attributes(k, False, self.background) + odds
        # The last free weight is what the others leave.
        estimated = self._free & (np.cumsum(self._free) < self._free.sum())
        return weights_attributes(k, estimated[:k], self.background)

    @staticmethod
    def design(block: Block) -> Array:
        """v for each unit, (width, n_units); (1, 1) without covariates."""
        if block.weight_design is None:
            return np.ones((1, 1))
        design = block.weight_design[:, 0]
        return design if block.first_rows is None else design[:, block.first_rows]

    def _log_shares(self, params: Array, design: Array) -> Array:
        """The logarithm (K, B, n) of each share in what is left; -∞ for a fixed weight."""
        if self._is_alone:
            return np.zeros((1, len(params), design.shape[1]))
        logits = params.swapaxes(0, 1) @ design
        if self.background:
            logits = np.concatenate([logits, np.zeros_like(logits[:1])])
        if self.has_fixed:
            logits[~self._free] = -np.inf
            if not self._free.any():
                return logits
        logits -= logits.max(axis=0)
        logits -= np.log(np.exp(logits).sum(axis=0))
        return logits

    def _shares(self, params: Array, design: Array) -> Array:
        return np.exp(self._log_shares(params, design))

    def shares_of(self, log_weights: Array) -> Array:
        """Each share (K, B, n) in what is left, from `log_weights`; 0 for a fixed weight."""
        weights = np.exp(log_weights)
        return weights * (self._free / self._left)[:, None, None] if self.has_fixed else weights

    def log_weights(self, params: Array, block: Block) -> Array:
        """log α_k, (K, B, n_units or 1), with one more row for a background."""
        logs = self._log_shares(params, self.design(block))
        if self.has_fixed:
            logs += np.log(self._left)
            logs[~self._free] = np.log(self.all_fixed[~self._free, None, None])
        return logs

    def penalty(self, params: Array) -> Array:
        """Minus the log-prior Σ_k a_k log α_k, (B,), for the pseudo-counts a."""
        if not self.pseudo_counts.any():
            return np.zeros(len(params))
        weights = self._left * self._shares(params, self._centre)[..., 0]
        return -self.all_pseudo_counts @ np.log(np.maximum(weights, TINY))

    def _excess(self, shares: Array, counts: Array) -> tuple[Array, Array]:
        """How far counts (K, B, n) exceed their shares of the free total, and that total (B, n)."""
        if self.has_fixed:
            counts = counts * self._free[:, None, None]
        total = counts.sum(axis=0)
        return (counts - total * shares)[: len(self.fixed)], total

    def unit_scores(self, log_weights: Array, block: Block, memberships: Array) -> Array:
        """The gradient of each unit, (width, K, B, n_units)."""
        excess = self._excess(self.shares_of(log_weights), memberships)[0]
        return self.design(block)[:, None, None] * excess

    def normaliser(self, params: Array) -> Array:
        """The matrix (K, K) from a unit's memberships to its gradient, for one constant run."""
        identity = np.eye(len(self._free))[:, None]
        return self._excess(self._shares(params, self._centre), identity)[0][:, 0]

    def follow_normaliser(self, params: Array) -> Array:
        """Derivatives (B, K, K) of constant logits, if the fixed ones track log Σ_free exp."""
        k = len(self.fixed)
        shares = self._shares(params, self._centre)[:k].transpose(1, 2, 0)
        return np.where(self._free[:k, None], np.eye(k), shares)

    def _derivatives(
        self, shares: Array, design: Array, counts: Array, information: bool = True
    ) -> Derivatives:
        excess, total = self._excess(shares, counts)
        gradient = (excess @ design.T).transpose(1, 2, 0).reshape(len(total), -1)
        if not information:
            return Derivatives(gradient)
        matrix = _information(shares, design, total)[:, :, : len(excess), :, : len(excess)]
        return Derivatives(gradient, matrix.reshape(*gradient.shape, -1))

    def sums(self, log_weights: Array, block: Block, weighted: Array, counts: Array) -> CountSums:
        """The sums of a block, from its weighted memberships and the components' counts."""
        seen = np.c_[counts, weighted[-1].sum(axis=-1)] if self.background else counts
        if not self.covariates:
            return CountSums(seen)
        of_units = self._derivatives(self.shares_of(log_weights), self.design(block), weighted)
        return CountSums(seen, derivatives=of_units)

    def less(self, own: CountSums, other: CountSums, selected: Array, block: Block) -> CountSums:
        """Join the sums of the units and of their selection, with its memberships (K, B, n)."""
        if not self.covariates:
            return CountSums(own.seen, other.seen)
        derivatives = map_arrays(np.subtract, own.derivatives, other.derivatives)
        shares = np.r_[selected, 1 - selected.sum(axis=0, keepdims=True)]
        metric = _information(shares, self.design(block), block.weight)[:, :, :-1, :, :-1]
        metric = metric.reshape(derivatives.information.shape)
        metric = metric if own.metric is None else metric + own.metric
        return CountSums(own.seen, other.seen, derivatives=derivatives, metric=metric)

    def derivatives(self, params: Array, sums: Sums, information: bool = True) -> Derivatives:
        """The derivatives over all blocks, and over the prior's units at the mean covariates."""
        if self._is_alone:
            return Derivatives(
                np.zeros(params[:, 0].shape), np.zeros((len(params), self.width, self.width))
            )
        own = sums.mixing
        if self.covariates and not self.pseudo_counts.any():
            return own.derivatives
        counts = own.seen if own.selected is None else own.seen - own.selected
        # Without covariates all units lie there, and their counts are all that was kept.
        counts = self.all_pseudo_counts + counts * (self.covariates is None)
        shares = self._shares(params, self._centre)
        at_centre = self._derivatives(shares, self._centre, counts.T[..., None], information)
        return add_records([at_centre, own.derivatives]) if self.covariates else at_centre

    def m_step(self, params: Array, sums: Sums, step: Array) -> Array:
        """Go the share ``step`` (B,) of the way to the maximum; with covariates, to Newton's."""
        if self.covariates:
            gradient, information = self.derivatives(params, sums)
            root = self._inverse_root(information, sums)
            change = (root @ (root.mT @ gradient[..., None])).reshape(params.mT.shape).mT
            return params + step[:, None, None] * change
        k = len(self.fixed)
        seen = sums.mixing.seen + self.all_pseudo_counts
        selected = sums.mixing.selected
        target = np.log(seen / (seen.sum(axis=1, keepdims=True) if selected is None else selected))
        target = target[:, :k] - target[:, k:].sum(axis=1, keepdims=True)
        return params + step[:, None, None] * (target[..., None] - params * (selected is None))

    def _inverse_root(self, information: Array, sums: Sums) -> Array:
        """F with F F' about the inverse of the information. It moves no fixed weight."""
        if sums.mixing.metric is not None:
            information = information + sums.mixing.metric
        free = np.tile(np.isnan(self.fixed), self.width)
        floor = LEAST_INFORMATION * sums.counts.mean(axis=1)[:, None, None] * np.eye(len(free))
        return Basis.of(information + floor).forward * free[:, None]

    def chart(self, params: Array, sums: Sums, gradient: Array, index: Array) -> Chart:
        """Coordinates for the weights, which lie at ``index`` in the flat gradient (B, P)."""
        if self.in_roots:
            return self._chart_of_roots(params, sums, gradient[:, index[:, 0]])
        return Chart.linear(params, self._jacobian(params, sums), index)

    def _chart_of_roots(self, params: Array, sums: Sums, gradient: Array) -> Chart:
        """Move each u in the count c = √(1 + u²) - 1: a root below one row, and linear above.

        So 0 is an ordinary point, and the ridges on which neighbours trade rows are straight. A
        weight that is pulled by more than its own size has far to go, and keeps the logarithm.
        """
        counts = sums.counts + self.pseudo_counts
        by_root = abs(gradient) < counts
        unit = np.isnan(self.fixed) / np.sqrt(np.where(by_root, counts, padded(counts)))
        identity = np.eye(len(self.fixed))
        bend = 1 / ((counts + 1) * (counts + 2)) - 1

        def move(coordinates: Array) -> Array:
            change = unit * coordinates
            # A root that fell to nothing at once could never be pulled back.
            of_root = np.maximum(abs(1 + change * (counts + 1) / (counts + 2)), _LEAST_SHRUNK)
            square = of_root**2 * (counts + 2)
            of_count = square / (np.sqrt(1 + counts * square) + 1)
            return params + np.where(by_root, np.log(of_count), change)[..., None]

        return Chart(
            jacobian=identity * unit[:, None],
            curvature=identity * (by_root * gradient * unit**2 * bend)[:, None],
            move=move,
            boundary=np.zeros(params.shape, dtype=bool),
        )

    def _jacobian(self, params: Array, sums: Sums) -> Array:
        """dθ/du of the linear chart, (B, width K, width K)."""
        if self.covariates:
            return self._inverse_root(self.derivatives(params, sums).information, sums)
        free = np.isnan(self.fixed)
        counts = padded(sums.counts + self.pseudo_counts)
        jacobian = np.diag(free) / np.sqrt(counts)[:, None]
        if self.background:
            # What all log-weights have in common is known only as well as the background's.
            shares = counts / counts.sum(axis=1, keepdims=True)
            jacobian += outer(free, free * np.sqrt(shares / (1 + sums.mixing.seen[:, -1:])))
        return jacobian

    def weights(self, params: Array) -> Array:
        """The weights (B, K), averaged over the units, with one more column for a background."""
        mean = sum(self._shares(params, design) @ share for design, share in self._reference)
        # The units' shares sum to 1 only but for rounding, which must not lift a weight above 1.
        mean = mean / np.maximum(np.sum(mean, axis=0), TINY)
        return np.where(self._free, self._left * mean.T, self.all_fixed)

    def weight_jacobian(self, params: Array) -> Array:
        """Derivatives of `weights` by the flat parameters, (B, K, width K)."""
        # They are the rows of the information that belong to the design's constant.
        total = add_records(
            _information(self._shares(params, design), design, share / design[0])[:, 0]
            for design, share in self._reference
        )
        # A lone free weight cannot move, whatever rounding has left in its slopes.
        left = self._left * (self._free.sum() > 1)
        return left * total[..., : len(self.fixed)].reshape(*total.shape[:2], -1)

    def log_odds(self, params: Array) -> Arrays:
        """The coefficients of the log-odds against the first free weight, with covariates."""
        if not self.covariates:
            return {}
        free = np.isnan(self.fixed)[:, None]
        coefficients = params @ self.covariates.to_user.T * free
        first = coefficients[..., free.argmax(), :]
        own = (coefficients - first[..., None, :]) * free
        found = {"weight_intercept": own[..., 0], "weight_coef": own[..., 1:]}
        if self.background:
            found |= {"background_intercept": -first[..., 0], "background_coef": -first[..., 1:]}
        return found
