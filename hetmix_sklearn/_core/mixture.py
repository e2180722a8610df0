"""A mixture: mixing weights and a family of components, as one model for the engine."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._linalg.chart import Chart
from .._typing import Array, Arrays
from .block import Block
from .layout import Layout
from .mixing import ConstantWeights, LogitWeights
from .protocol import Components, Terms
from .slivers import sliver_gain

# While fitting, responsibilities stop at exp(-250): no count is ever zero, and no product of
# them falls among the subnormal numbers, which are slow.
_LOWEST_LOG_RESPONSIBILITY = -250.0
# A weight that an EM step would raise by less than this share is at rest.
_LEAST_GROWTH = 1e-6


class EStep(NamedTuple):
    """Log-likelihood (B, n_units) and responsibilities (K, B, n_units), and what led to them."""

    log_likelihood: Array
    responsibilities: Array
    log_weights: Array
    terms: Terms


@dataclass(frozen=True)
class Mixture:
    """Parameters are (B, K, q): the mixing parameters of a component, then its own."""

    mixing: ConstantWeights | LogitWeights
    components: Components

    @cached_property
    def layout(self) -> Layout:
        own = self.components.layout
        return Layout(own.n_components, self.mixing.width + own.width, own.n_shared)

    @property
    def n_components(self) -> int:
        return self.layout.n_components

    @cached_property
    def kinds(self) -> Array:
        """Equal numbers (K,) for components that are constrained alike, and so may swap labels."""
        pattern = np.nan_to_num(np.c_[self.mixing.fixed, self.components.fixed], nan=np.inf)
        return (pattern[:, None] == pattern).all(axis=-1).argmax(axis=1)

    def split(self, params: Array) -> tuple[Array, Array]:
        return params[..., : self.mixing.width], params[..., self.mixing.width :]

    def assemble(self, shares: Array, component_params: Array) -> Array:
        """Parameters with the constant weights ``shares`` (B, K)."""
        mixing = np.zeros((*shares.shape, self.mixing.width))
        mixing[..., 0] = np.log(np.maximum(shares, np.finfo(float).tiny))
        return np.concatenate([mixing, component_params], axis=-1)

    def e_step(
        self, params: Array, block: Block, lowest: float = _LOWEST_LOG_RESPONSIBILITY
    ) -> EStep:
        mixing, own = self.split(params)
        terms = self.components.evaluate(own, block)
        log_weights = self.mixing.log_weights(mixing, block)
        joint = terms.log_density
        joint += log_weights
        peak = joint.max(axis=0)
        joint -= peak
        np.maximum(joint, lowest, out=joint)
        np.exp(joint, out=joint)
        total = joint.sum(axis=0)
        peak += np.log(total)
        peak += block.to_units(block.fields["constant"])
        joint *= np.reciprocal(total, out=total)
        return EStep(peak, joint, log_weights, terms)

    def sums(self, params: Array, block: Block, information: bool) -> Arrays:
        """Everything that one iteration needs from a block, as sums over its units."""
        step = self.e_step(params, block)
        weighted = step.responsibilities * block.weight
        sums = {
            "log_likelihood": np.vecdot(step.log_likelihood, block.weight),
            "counts": weighted.sum(axis=-1).T,
            **step.terms.sums(weighted),
            **self.mixing.sums(step.log_weights, block, weighted),
        }
        return sums | self._louis_sums(step, block, weighted) if information else sums

    def _louis_sums(self, step: EStep, block: Block, weighted: Array) -> Arrays:
        """The sums of Louis' identity, I = Σ_i [g_i g_i' - Σ_k r_ik (H_ik + s_ik s_ik')].

        s_ik and H_ik are the score and Hessian of log(α_k f_k) at unit i, and g_i = Σ_k r_ik s_ik.
        The normaliser of the weights is common to all components and left to `information`.
        """
        width = self.mixing.width
        scores = np.empty((self.layout.width, *weighted.shape))
        scores[:width] = self.mixing.scores(block)
        complete = step.terms.derivatives(weighted, scores[width:])
        if (block.weight != 1).any():
            scores *= np.sqrt(block.weight)
        expected = scores * step.responsibilities
        unit_scores = self.layout.fold(expected).swapaxes(0, 1)
        return {
            "complete": complete,
            "within": expected.transpose(2, 1, 0, 3) @ scores.transpose(2, 1, 3, 0),
            "between": unit_scores @ unit_scores.mT,
        }

    def gradient(self, params: Array, sums: Arrays) -> Array:
        """∂ℓ/∂θ, (B, P), from the sums over all blocks."""
        own = self.components.layout.fold(self.components.gradient(sums).T).T
        return np.hstack([self.mixing.derivatives(self.split(params)[0], sums)[0], own])

    def information(self, params: Array, sums: Arrays) -> Array:
        """The observed information (B, P, P) in working coordinates, from all blocks' sums."""
        width = self.mixing.width
        blocks = -sums["within"]
        blocks[..., width:, width:] += sums["complete"]
        information = self.layout.fold_matrix(blocks) + sums["between"]
        size, mixing = width * self.n_components, params[..., :width]
        if isinstance(self.mixing, ConstantWeights) and not np.isnan(self.mixing.fixed).all():
            # Fixed weights stand outside the normaliser, which is as if their logits followed it.
            follow = self.mixing.follow_normaliser(mixing)
            information[:, :size] = follow.mT @ information[:, :size]
            information[..., :size] = information[..., :size] @ follow
        information[:, :size, :size] += self.mixing.derivatives(mixing, sums)[1]
        return information

    def m_step(self, params: Array, sums: Arrays, step: Array) -> Array:
        mixing, own = self.split(params)
        moved = [self.mixing.m_step(mixing, sums, step), self.components.m_step(own, sums, step)]
        return np.concatenate(moved, axis=-1)

    def revive(self, params: Array, sums: Arrays, negligible: float) -> Array:
        """The parameters with rows put back into components that should not have lost theirs.

        The slope by a log-weight vanishes with the weight, so a climb can come to rest at a weight
        of almost 0 although the slope by the weight itself is positive, which no maximum allows.
        Those whose count is below ``negligible`` get ten times that.
        """
        counts = sums["counts"]
        slopes = self.mixing.derivatives(self.split(params)[0], sums)[0][:, : self.n_components]
        stranded = (counts < negligible) & (slopes > _LEAST_GROWTH * counts)
        revived = params.copy()
        revived[stranded, 0] += np.log(10 * negligible / counts[stranded])
        return revived

    def sliver_gains(self, params: Array, sums: Arrays) -> tuple[Array, Array]:
        """What fits (B,) may owe to chance: through thinness alone, and with separation too.

        Maxima of one model are ranked by the first. The second, with which models are compared,
        would favour a maximum that blurs a small cluster into its surroundings.
        """
        thinness, separation = self.components.spreads(self.split(params)[1], sums).charges()
        counts = sums["counts"]
        return sliver_gain(thinness, counts), sliver_gain(thinness + separation, counts)

    def project(self, params: Array, sums: Arrays) -> Array:
        mixing, own = self.split(params)
        return np.concatenate([mixing, self.components.project(own, sums)], axis=-1)

    def chart(self, params: Array, sums: Arrays, gradient: Array) -> Chart:
        mixing, own = self.split(params)
        size = self.mixing.width * self.n_components
        inner = self.components.chart(own, sums, self.split(gradient[:, self.layout.index])[1])
        mixing_jacobian = self.mixing.jacobian(sums)
        jacobian, curvature = np.zeros((2, len(params), self.layout.size, self.layout.size))
        jacobian[:, :size, :size] = mixing_jacobian
        jacobian[:, size:, size:] = inner.jacobian
        curvature[:, size:, size:] = inner.curvature

        def move(coordinates: Array) -> Array:
            change = mixing_jacobian @ coordinates[:, :size, None]
            moved = mixing + change.reshape(len(params), -1, self.n_components).mT
            return np.concatenate([moved, inner.move(coordinates[:, size:])], axis=-1)

        boundary = np.concatenate([np.zeros(mixing.shape, dtype=bool), inner.boundary], axis=-1)
        to_working = None
        if inner.to_working is not None:
            to_working = np.tile(np.eye(self.layout.size), (len(params), 1, 1))
            to_working[:, size:, size:] = inner.to_working
        return Chart(jacobian, curvature, move, boundary, to_working)

    def simulate(
        self, params: Array, block: Block, n_replicates: int, rng: np.random.Generator
    ) -> tuple[Block, Array]:
        """Replicates of the block drawn from parameters (K, q), and their labels (R, n_units)."""
        mixing, own = self.split(params)
        thresholds = np.exp(self.mixing.log_weights(mixing[None], block)).cumsum(axis=0)
        labels = (rng.random((n_replicates, block.n_units)) > thresholds[:-1]).sum(axis=0)
        return self.components.simulate(own, labels, block, rng), labels

    def affine_estimates(self, params: Array) -> Arrays:
        mixing, own = self.split(params)
        return self.components.estimates(own) | self.mixing.estimates(mixing)

    def estimates(self, params: Array) -> Arrays:
        """What users see, in their units, with B first."""
        return {"weights": self.mixing.shares(self.split(params)[0])} | self.affine_estimates(
            params
        )
