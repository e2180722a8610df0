"""A mixture of weights and components as one model for the engine, and its pass in NumPy."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, cast

import numpy as np

from ..._typing import Array, Arrays
from .block import Block
from .charts import Chart
from .layout import Layout, Segment
from .matrices import TINY
from .mixing import MixingWeights
from .protocol import Components, LouisSums, Sums, Terms, WithBackground, WithLimits, WithPenalty
from .slivers import sliver_gain
from .table import Table

# Row-component pairs, and numbers, in a block that suits the processor's cache.
_MOST_PAIRS = 2**15
_MOST_NUMBERS = 2**20
# Shorter blocks cannot hide the interpreter, so wide models may hold more numbers, up to a limit.
_FEWEST_PAIRS = 2**11
_LIMIT_OF_NUMBERS = 2**24
# Twice this many numbers hold the arrays of any block that suits the cache.
_MOST_ROOM = 5 * 2**19


def make_room(model: "Mixture", n_pairs: int, information: bool) -> None:
    """Ask at once for the memory that the `Terms` of a block may take in many small arrays.

    glibc keeps freed memory only up to twice the largest array that it has seen. Otherwise every
    block faults its pages in anew, and a fit takes up to half as long again.
    """
    numbers = 4 * (model.components.footprint + model.layout.width * information + 2)
    _allocate_once(min(1 << (numbers * n_pairs).bit_length(), _MOST_ROOM))


@cache
def _allocate_once(n_numbers: int) -> None:
    np.empty(n_numbers)


class NumpyBackend:
    """The pass of any model, put together from its `Terms`.

    Densities, memberships and sums come from one call, so that a subclass can fuse them.
    """

    @property
    def is_compiled(self) -> bool:
        """Whether it runs compiled code, which releases the interpreter and gains from threads."""
        return False

    def weigh(self, model: "Mixture", params: Array, block: Block) -> tuple[Array, Array]:
        """The log-likelihood (n_units,) at one point (K, q), and `EStep.with_background`."""
        step = model.e_step(params[None], block, -np.inf)
        return step.log_likelihood[0], step.with_background[:, 0]

    def sums(self, model: "Mixture", params: Array, block: Block, information: bool) -> Sums:
        """The sums of one block, with Louis' if ``information`` is wanted."""
        make_room(model, len(params) * model.n_components * block.n_rows, information)
        return model.block_sums(params, block, information)

    def block_size(self, model: "Mixture", information: bool) -> int:
        """The number of pairs of a row and a component for one call, over all its runs."""
        numbers = max(model.components.footprint, model.layout.width * information)
        numbers += model.components.footprint_of_derivatives * information
        in_cache = min(_MOST_PAIRS, _MOST_NUMBERS // numbers)
        return max(in_cache, min(_FEWEST_PAIRS, _LIMIT_OF_NUMBERS // numbers))


NUMPY = NumpyBackend()


# While fitting, memberships stop at exp(-250): no count is ever zero, and no product of them
# falls among the subnormal numbers, which are slow.
LOWEST_LOG_MEMBERSHIP = -250.0
# A weight that an EM step would raise by less than this share is at rest: the gain goes as
# its square, which is lost in rounding.
_LEAST_GROWTH = np.sqrt(np.finfo(float).eps)
# The step of complex differentiation. Its square is lost in rounding,
# and dividing by a power of 2 is exact.
IMAGINARY_STEP = 2.0**-40


def _labels(chances: Array, uniform: Array) -> Array:
    """The components that uniform numbers (...) draw, with these chances (K, ...)."""
    return (uniform > chances.cumsum(axis=0)[:-1]).sum(axis=0)


def _transform_weights(matrices: Array, transform: Array) -> None:
    """Replace M (..., P, P) by T M T', where T (..., K, K) acts on the first K parameters alone."""
    k = transform.shape[-1]
    matrices[..., :k, :] = transform @ matrices[..., :k, :]
    matrices[..., :k] = matrices[..., :k] @ transform.mT


class EStep(NamedTuple):
    """Log-likelihood (B, n_units) and memberships (K, B, n_units), and what led to them.

    ``with_background`` and ``log_weights`` have one more row than K if there is a background.
    """

    log_likelihood: Array
    memberships: Array
    with_background: Array
    log_weights: Array
    terms: Terms


class Split(NamedTuple):
    """Views of a mixture's parameters: those of its weights, and those of its components."""

    mixing: Array
    components: Array


@dataclass(frozen=True)
class Mixture:
    """Parameters are (B, K, q): the segment ``"mixing"``, then those of the components."""

    mixing: MixingWeights
    components: Components
    backend: NumpyBackend = NUMPY

    @cached_property
    def layout(self) -> Layout:
        own = self.components.layout
        return Layout(own.n_components, (Segment("mixing", self.mixing.width), *own.segments))

    @cached_property
    def table(self) -> Table:
        weights, *others = self.mixing.attributes
        first = [] if self.components.is_one_population else [weights]
        return Table((*first, *self.components.attributes, *others))

    @cached_property
    def is_single(self) -> bool:
        """Whether all units belong to one component."""
        return self.n_components == 1 and not self.mixing.background

    @cached_property
    def cost(self) -> float:
        return self.components.cost

    @property
    def rough(self) -> "Mixture | None":
        """A much cheaper model with nearly the same maxima, in which to look for them."""
        rough = self.components.rough
        return None if rough is None else replace(self, components=rough)

    @cached_property
    def n_components(self) -> int:
        return self.layout.n_components

    @cached_property
    def patterns(self) -> Array:
        """Equal numbers (K,) for components that are constrained alike, and may swap labels."""
        fixed = np.c_[self.mixing.fixed, self.mixing.pseudo_counts, self.components.constraints]
        if self.mixing.labels:
            fixed = np.c_[fixed, self.mixing.labels.pinned]
        fixed = np.nan_to_num(fixed, nan=np.inf)
        _, firsts, kinds = np.unique(fixed, axis=0, return_index=True, return_inverse=True)
        return firsts[kinds.ravel()]

    def split(self, params: Array) -> Split:
        return Split(params[..., : self.mixing.width], params[..., self.mixing.width :])

    def log_sizes(self, params: Array) -> Array:
        """A view (..., K) to which log c can be added to make a component c times as heavy."""
        return params[..., 0]

    def assemble(self, weights: Array, component_params: Array) -> Array:
        """Parameters with the constant ``weights`` (..., K), against 1 for a background."""
        mixing = np.zeros((*weights.shape, self.mixing.width))
        mixing[..., 0] = np.log(np.maximum(weights, TINY))
        return np.concatenate([mixing, component_params], axis=-1)

    def e_step(self, params: Array, block: Block, lowest: float = LOWEST_LOG_MEMBERSHIP) -> EStep:
        terms = self.components.evaluate(self.split(params).components, block)
        step = self.weigh(params, block, terms, lowest)
        step.log_likelihood[:] += block.to_units(block.constant)
        return step

    def weigh(
        self,
        params: Array,
        block: Block,
        terms: Terms,
        lowest: float = LOWEST_LOG_MEMBERSHIP,
        selected: bool = False,
    ) -> EStep:
        """The E-step of any terms, without the block's constant."""
        log_weights = self.mixing.log_weights(self.split(params).mixing, block)
        joint = terms.log_density
        if self.mixing.background:
            flat = cast(WithBackground, self.components).log_background(block, selected)
            joint = np.concatenate([joint, np.broadcast_to(flat, joint[:1].shape)])
        joint += log_weights
        if self.mixing.labels and not selected:
            self.mixing.labels.rule_out(joint, block)
        peak = joint.max(axis=0)
        joint -= peak
        np.maximum(joint, lowest, out=joint)
        np.exp(joint, out=joint)
        total = joint.sum(axis=0)
        peak += np.log(total)
        joint *= np.reciprocal(total, out=total)
        return EStep(
            log_likelihood=peak,
            memberships=joint[: self.n_components],
            with_background=joint,
            log_weights=log_weights,
            terms=terms,
        )

    def log_selected(self, params: Array, block: Block) -> Array | float:
        """The log-chance (B, n_units) of being in the sample, which `e_step` leaves in."""
        return 0.0

    def expected_memberships(self, params: Array, block: Block) -> Array:
        """Memberships (K, B, n_units or 1) before any value is seen, with a background's."""
        return np.exp(self.mixing.log_weights(self.split(params).mixing, block))

    def block_sums(self, params: Array, block: Block, information: bool) -> Sums:
        """The sums of one block, with Louis' if ``information`` is wanted."""
        return self.step_sums(self.e_step(params, block), block, information)

    def step_sums(self, step: EStep, block: Block, information: bool) -> Sums:
        """The sums of one block, from its E-step."""
        with_background = step.with_background * block.weight
        weighted = with_background[: self.n_components]
        components = step.terms.sums(weighted)
        return Sums(
            log_likelihood=np.vecdot(step.log_likelihood, block.weight),
            components=components,
            mixing=self.mixing.sums(step.log_weights, block, with_background, components.counts),
            louis=self.louis_sums(step, block, weighted, components) if information else None,
        )

    def finish(self, params: Array, sums: Sums) -> Sums:
        """The sums of all blocks, with the terms that belong to no row."""
        return sums._replace(log_likelihood=sums.log_likelihood - Mixture.penalty(self, params))

    def penalty(self, params: Array) -> Array:
        """The amount (B,) that `finish` takes off the log-likelihood."""
        mixing, own = self.split(params)
        penalty = self.mixing.penalty(mixing)
        if isinstance(self.components, WithPenalty):
            penalty += self.components.penalty(own)
        return penalty

    def louis_sums(self, step: EStep, block: Block, weighted: Array, sums: Any) -> LouisSums:
        """The sums of Louis' identity, I = Σ_i [g_i g_i' - Σ_k r_ik (H_ik + s_ik s_ik')].

        s_ik and H_ik are the score and Hessian of log(α_k f_k) at unit i, and g_i = Σ_k r_ik s_ik.
        The normaliser of the weights is common to all components and left to `information`.
        """
        scores, complete = self._scores(step, block, weighted, sums)
        if (block.weight != 1).any():
            scores *= np.sqrt(block.weight)
        expected = scores * step.memberships
        unit_scores = self.layout.fold(expected).swapaxes(0, 1)
        within = expected.transpose(2, 1, 0, 3) @ scores.transpose(2, 1, 3, 0)
        between = unit_scores @ unit_scores.mT
        if self.mixing.covariates and self.mixing.has_fixed:
            between += self._of_fixed_weights(step, block, expected, unit_scores)
        return LouisSums(complete, within, between)

    def _of_fixed_weights(self, step: EStep, block: Block, expected: Array, units: Array) -> Array:
        """The terms (B, P, P) that fixed weights add to Louis' sums if there are covariates.

        Fixed weights stand outside the normaliser, which is as if their logits followed it. So
        their scores gain its gradient m. With ρ their total membership and h the sum of their r s,
        that adds m (ρ g - h - ρ (1 - ρ) m / 2)' and its transpose.
        """
        is_fixed = np.isfinite(self.mixing.fixed)[:, None, None]
        shares = self.mixing.shares_of(step.log_weights)[: self.n_components]
        slopes = np.zeros(expected.shape)
        slopes[: self.mixing.width] = self.mixing.design(block)[:, None, None] * shares
        m = self.layout.fold(slopes * np.sqrt(block.weight)).swapaxes(0, 1)
        h = self.layout.fold(expected * is_fixed).swapaxes(0, 1)
        rho = (step.memberships * is_fixed).sum(axis=0)[:, None]
        cross = m @ (rho * units - h - rho * (1 - rho) / 2 * m).mT
        return cross + cross.mT

    def _scores(self, step: EStep, block: Block, weighted: Array, sums: Any) -> tuple[Array, Array]:
        """The scores s (q, K, B, n_units), and the components' -Σ r H."""
        width = self.mixing.width
        scores = np.empty((self.layout.width, *weighted.shape))
        scores[:width] = self.mixing.design(block)[:, None, None]
        return scores, step.terms.derivatives(weighted, sums, scores[width:])

    def unit_scores(self, params: Array, block: Block) -> Array:
        """Each unit's whole gradient (..., P, n_units) at (..., K, q), in working coordinates."""
        step = self.e_step(params.reshape(-1, *params.shape[-2:]), block)
        return self.step_scores(step, block).reshape(*params.shape[:-2], self.layout.size, -1)

    def step_scores(self, step: EStep, block: Block) -> Array:
        """Each unit's whole gradient (B, P, n_units), from an E-step."""
        weighted = step.memberships * block.weight
        scores = self._scores(step, block, weighted, step.terms.sums(weighted))[0]
        scores *= step.memberships
        scores[: self.mixing.width] = self.mixing.unit_scores(
            step.log_weights, block, step.with_background
        )
        return self.layout.fold(scores).swapaxes(0, 1)

    def score_scatter(self, params: Array, sums: Sums) -> Array | None:
        """Σ g g' (P, P) of the `unit_scores`, if Louis' sums give it: with constant weights."""
        if self.mixing.covariates or self.mixing.background or sums.louis is None:
            return None
        scatter = sums.louis.between[0].copy()
        _transform_weights(scatter, self.mixing.normaliser(self.split(params[None]).mixing))
        return scatter

    def gradient(self, params: Array, sums: Sums) -> Array:
        """∂ℓ/∂θ, (B, P), from the sums over all blocks."""
        mixing, own = self.split(params)
        by_own = self.components.gradient(sums.components)
        if isinstance(self.components, WithPenalty):
            by_own = by_own - self.components.penalty_gradient(own)
        by_mixing = self.mixing.derivatives(mixing, sums, information=False).gradient
        return np.concatenate([by_mixing, self.components.layout.fold(by_own.T).T], axis=1)

    def information(self, params: Array, sums: Sums) -> Array:
        """The observed information (B, P, P) in working coordinates, from all blocks' sums."""
        louis = cast(LouisSums, sums.louis)
        mixing = self.split(params).mixing
        blocks = self._complete(params, sums) - louis.within
        information = self.layout.fold_matrix(blocks) + louis.between
        if self.mixing.has_fixed and not self.mixing.covariates:
            # Fixed weights stand outside the normaliser, which is as if their logits followed it.
            _transform_weights(information, self.mixing.follow_normaliser(mixing).mT)
        size = mixing[0].size
        information[:, :size, :size] += self.mixing.derivatives(mixing, sums).information
        return information

    def _complete(self, params: Array, sums: Sums) -> Array:
        """Each component's information (B, K, q, q) were the labels known; 0 for its weight."""
        blocks = np.zeros((*params.shape, self.layout.width))
        own = blocks[..., self.mixing.width :, self.mixing.width :]
        own += cast(LouisSums, sums.louis).complete
        if isinstance(self.components, WithPenalty):
            own += self.components.penalty_hessian(self.split(params).components)
        return blocks

    def labelled_information(self, params: Array, sums: Sums) -> Array:
        """The information (B, P, P) about the components alone, were the labels known."""
        return self.layout.fold_matrix(self._complete(params, sums))

    def m_step(self, params: Array, sums: Sums, step: Array) -> Array:
        """Go the share ``step`` (B,) of one M-step."""
        mixing, own = self.split(params)
        own = self.components.m_step(own, sums.components, step)
        return np.concatenate([self.mixing.m_step(mixing, sums, step), own], axis=-1)

    def revive(self, params: Array, sums: Sums, negligible: float) -> Array:
        """The parameters with rows put back into components that should not have lost theirs.

        The slope by a log-weight vanishes with the weight, so a climb can come to rest at a weight
        of almost 0 although the slope by the weight itself is positive, which no maximum allows.
        Those whose count is below ``negligible`` get ten times that.
        """
        gradient = self.mixing.derivatives(self.split(params).mixing, sums).gradient
        slopes = gradient[:, : self.n_components]
        stranded = (sums.counts < negligible) & (slopes > _LEAST_GROWTH * sums.counts)
        revived = params.copy()
        self.log_sizes(revived)[stranded] += np.log(10 * negligible / sums.counts[stranded])
        return revived

    def sliver_gains(self, params: Array, sums: Sums) -> tuple[Array, Array]:
        """The gains (B,) that fits may owe to chance: by thinness alone, and with separation too.

        Maxima of one model are ranked by the first. The second, with which models are compared,
        would favour a maximum that blurs a small cluster into its surroundings.
        """
        thin, apart = self.components.charges(self.split(params).components, sums.components)
        return sliver_gain(thin, sums.counts), sliver_gain(thin + apart, sums.counts)

    def project(self, params: Array, sums: Sums) -> Array:
        """The valid parameters nearest to extrapolated ones."""
        mixing, own = self.split(params)
        return np.concatenate([mixing, self.components.project(own, sums.components)], axis=-1)

    def chart(self, params: Array, sums: Sums, gradient: Array) -> Chart:
        """Coordinates for Newton steps and standard errors, given the flat gradient (B, P)."""
        mixing, own = self.split(params)
        index = self.split(self.layout.index)
        of_mixing = self.mixing.chart(mixing, sums, gradient, index.mixing)
        of_own = self.components.chart(own, sums.components, gradient[:, index.components])
        return of_mixing.followed_by(of_own)

    def simulate(
        self, params: Array, block: Block, n_replicates: int, rng: np.random.Generator
    ) -> tuple[Block, Array]:
        """Replicates of the block drawn from parameters (K, q), and their labels (R, n_units)."""
        own = self.split(params).components
        chances = self.expected_memberships(params[None], block)
        labels = _labels(chances, rng.random((n_replicates, block.n_units)))
        if self.mixing.labels:
            block = self.mixing.labels.shown(labels, block)
        return self.components.simulate(own, labels, block, rng), labels

    def limits(self, block: Block) -> Any:
        """`WithLimits.limits`, or None for components that know none."""
        return self.components.limits(block) if isinstance(self.components, WithLimits) else None

    def uncensor(self, params: Array, block: Block, rng: np.random.Generator) -> Block:
        """The block as it might have been without its limits, given one fit (K, q)."""
        if not (isinstance(self.components, WithLimits) and np.any(self.limits(block))):
            return block
        chances = self.e_step(params[None], block).with_background[:, 0]
        labels = _labels(chances, rng.random(block.n_units))
        return self.components.uncensor(self.split(params).components, labels, block, rng)

    def weights(self, params: Array) -> Array:
        """The weights (B, K) of the components."""
        return self.mixing.weights(self.split(params).mixing)[:, : self.n_components]

    def _by_key(self, weights: Array) -> Arrays:
        """Split an array (B, K, ...), with any background last, into the weights' attributes."""
        if not self.mixing.background:
            return {"weights": weights}
        return {"weights": weights[:, :-1], "background_weight": weights[:, -1]}

    def _other_estimates(self, params: Array) -> Arrays:
        mixing, own = self.split(params)
        return self.components.estimates(own) | self.mixing.log_odds(mixing)

    def estimates(self, params: Array) -> Arrays:
        """The attributes of the table, in the user's units and with B first."""
        weights = self.mixing.weights(self.split(params).mixing)
        return self._by_key(weights) | self._other_estimates(params)

    def from_estimates(self, estimates: Arrays) -> Array:
        """The parameters (K, q) of one fit's estimates, with constant weights."""
        weights = np.asarray(estimates.get("weights", [1.0]))
        if self.mixing.background:
            weights = weights / max(float(estimates.get("background_weight", 1)), 1e-300)
        return self.assemble(weights, self.components.from_estimates(estimates))

    def _weight_slopes(self, params: Array) -> Arrays:
        """Derivatives (B, ..., P) of the weights' attributes."""
        slopes = self.mixing.weight_jacobian(self.split(params).mixing)
        padding = self.layout.size - slopes.shape[-1]
        return self._by_key(np.pad(slopes, [(0, 0), (0, 0), (0, padding)]))

    def _other_slopes(self, params: Array) -> Arrays:
        """Derivatives (B P, ...) of the other attributes at B points, by a complex step."""
        steps = 1j * IMAGINARY_STEP * np.eye(self.layout.size)[:, self.layout.index]
        moved = self._other_estimates(
            (params[..., None, :, :] + steps).reshape(-1, *steps.shape[1:])
        )
        return {key: values.imag / IMAGINARY_STEP for key, values in moved.items()}

    def jacobian(self, params: Array) -> Array:
        """Derivatives (..., Q, P) of the flat estimates by the flat parameters, at (..., K, q)."""
        of_weights = self._weight_slopes(params.reshape(-1, *params.shape[-2:]))
        slopes = {
            key: a.swapaxes(1, -1).reshape(-1, *a.shape[1:-1]) for key, a in of_weights.items()
        }
        flat = self.table.flatten(slopes | self._other_slopes(params))
        return np.ascontiguousarray(flat.reshape(*params.shape[:-2], self.layout.size, -1).mT)

    def tangent(self, key: str, params: Array) -> tuple[Array, Array]:
        """The m entries (B, m) of one attribute, and their derivatives (B, m, P)."""
        values = self.estimates(params)[key]
        slopes = self._weight_slopes(params).get(key)
        if slopes is None:
            slopes = np.array([np.moveaxis(self._other_slopes(p)[key], 0, -1) for p in params])
        return values.reshape(len(params), -1), slopes.reshape(len(params), -1, self.layout.size)
