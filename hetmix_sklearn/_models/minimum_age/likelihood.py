"""The likelihood of Galbraith's minimum age model, as one component of the engine.

A share p of the true values lies at the minimum γ. The others follow N(γ + b σ, σ²), cut off below
γ. With s a row's error, r = w - γ, T = σ² + s² and e = r - b σ, its density is

    p N(r; 0, s²) + (1 - p) N(e; 0, T) Φ(a) / Φ(b),    a = (b s² + r σ) / (s √T).

The parameters are γ, p, σ and, if the mean is free, b.
"""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import erfcx, log_ndtr

from ..._engine.core.block import Block, Frame
from ..._engine.core.charts import Chart
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.mixture import IMAGINARY_STEP
from ..._engine.core.partitions import Points
from ..._engine.core.protocol import Components, Residuals, Starts, count
from ..._engine.core.table import SHARED, Attribute, Constraint, Role
from ..._engine.optimize.roots import HALF_THE_DIGITS
from ..._typing import Array, Arrays
from ..gaussian.truncated import truncated_normal
from ..gaussian.univariate import Distribution

# Each start has its minimum at one of these quantiles, and twice that share of the rows there.
_QUANTILES = np.array([0.1, 0, 0.02, 0.05, 0.2, 0.3, 0.4, 0.01])


class Grains(NamedTuple):
    """Values (R, n) and their whole errors (1, n), in the frame's units."""

    values: Array
    errors: Array


class GrainSums(NamedTuple):
    """The rows (B, 1), and the sums (B, 1, q) of their scores and of the squares of those."""

    counts: Array
    score: Array
    squared_score: Array


def _log_ndtr(x: Array) -> Array:
    """log Φ, which carries a tiny imaginary step as its slope does."""
    logs = log_ndtr(x.real)
    return logs + 1j * x.imag * _hazard(x.real) if np.iscomplexobj(x) else logs


def _hazard(x: Array) -> Array:
    """φ/Φ, the slope of log Φ."""
    ratio = np.sqrt(2 / np.pi) / erfcx(-x.real / np.sqrt(2))
    return ratio * (1 - 1j * x.imag * (x.real + ratio)) if np.iscomplexobj(x) else ratio


def unpack(params: Array) -> tuple[Any, ...]:
    """γ, p, σ and b, each (...,), of parameters (..., q)."""
    minimum, share, std, *shape = np.moveaxis(params, -1, 0)
    return minimum, share, std, shape[0] if shape else np.zeros(minimum.shape)


def truncated_mixture(params: Array, error_var: Any) -> Distribution:
    """The distribution of values with these errors (n, 1), or 0, under one fit (q,)."""
    minimum, share, std, b = unpack(params)
    variances = error_var + np.array([0, std**2])
    cuts = np.array(np.broadcast_to([-np.inf, np.inf, 0], (*variances.shape, 3)), dtype=float)
    cuts[..., 1, 0] = -b
    cuts[..., 1, 2] = std / np.sqrt(variances[..., 1])
    return Distribution(
        np.array([share, 1 - share]), minimum + np.array([0, b * std]), variances, cuts
    )


class GrainTerms:
    """A block under parameters (B, 1, q). Its arrays are (1, B, n)."""

    def __init__(self, params: Array, block: Block) -> None:
        self.params = params
        self.block = block
        minimum, p, std, b = unpack(params.swapaxes(0, 1)[:, :, None])
        s = block.data.errors
        r = block.data.values - minimum
        total = std**2 + s**2
        e = r - b * std
        unit = 1 / (s * np.sqrt(total))
        a = (b * s**2 + r * std) * unit
        log_at = -np.square(r / s) / 2 - np.log(s)
        log_above = -(e**2 / total + np.log(total)) / 2 + _log_ndtr(a) - _log_ndtr(b)
        peak = np.maximum(log_at.real, log_above.real)
        at = np.exp(log_at - peak)
        above = np.exp(log_above - peak)
        density = p * at + (1 - p) * above
        self.log_density = peak + np.log(density)
        self.at_minimum = p * at / density
        rest = 1 - self.at_minimum
        pull = e / total
        hazard = _hazard(a)
        by_std = pull * b + (pull**2 - 1 / total) * std + hazard * (r * unit - a * std / total)
        scores = [
            self.at_minimum * r / s**2 + rest * (pull - hazard * std * unit),
            (at - above) / density,
            rest * by_std,
            rest * (pull * std + hazard * s**2 * unit - _hazard(b)),
        ]
        self.scores = np.array(scores[: params.shape[-1]])

    def sums(self, weighted: Array) -> GrainSums:
        score = (self.scores * weighted).sum(axis=-1).T
        return GrainSums(count(weighted), score, np.vecdot(self.scores.real**2, weighted).T)

    def derivatives(self, weighted: Array, sums: GrainSums, scores: Array) -> Array:
        scores[:] = self.scores
        # The Hessian, by complex steps of the scores.
        steps = 1j * IMAGINARY_STEP * np.eye(len(scores))
        moved = [GrainTerms(self.params + step, self.block).sums(weighted).score for step in steps]
        return -np.stack(moved, axis=-1).imag / IMAGINARY_STEP


@dataclass(frozen=True)
class GrainStarts(Starts):
    """Starts with the minimum at low quantiles of the values."""

    width: int
    n_components: int = 1

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        return Points(block.data.values[None], 1 / np.maximum(block.data.errors[None], 1) ** 2)

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        return self._at(block, memberships[0] * block.weight, _QUANTILES[:1])

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        quantiles = _QUANTILES[numbers % len(_QUANTILES)]
        return np.ones((len(numbers), 1)), self._at(block, block.weight, quantiles)

    def _at(self, block: Block, weight: Array, quantiles: Array) -> Array:
        """Parameters (B, 1, q) with the minimum at the ``quantiles`` of the precise values."""
        points = self.points(block, 1, np.random.default_rng(0))
        values, weight, quantiles = np.broadcast_arrays(
            points.coordinates[0], weight * points.trust[0], quantiles[:, None]
        )
        order = values.argsort(axis=1)
        below = np.take_along_axis(weight, order, 1).cumsum(axis=1)
        rank = (below > quantiles * below[:, -1:]).argmax(axis=1, keepdims=True)
        minimum = np.take_along_axis(values, np.take_along_axis(order, rank, 1), 1)
        excess = np.maximum(values - minimum, 0)
        mean = np.average(excess, 1, weight)
        std = np.sqrt(np.average(excess**2, 1, weight) - (self.width > 3) * mean**2)
        std = np.maximum(std, np.min(block.data.errors))
        columns = minimum[:, 0], np.maximum(2 * quantiles[:, 0], 0.02), std, mean / std
        return np.stack(columns[: self.width], axis=-1)[:, None]


@dataclass(frozen=True)
class MinimumAge(Components):
    """The whole model as one component, in the units of the ``frame``."""

    frame: Frame
    free_mean: bool

    is_one_population = True

    @cached_property
    def layout(self) -> Layout:
        return Layout(1, (Segment("all", 3 + self.free_mean),))

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        number = partial(Attribute, owner=SHARED)
        share = partial(number, constraint=Constraint.SHARE, linear=False)
        free = self.free_mean
        return (
            number("minimum", (), "minimum", Role.LOCATION),
            share("share", (), "share at the minimum", Role.WEIGHT),
            number("mean", (), "mean", Role.LOCATION, free=free, listed=free, linear=not free),
            number("std", (), "std", Role.SPREAD, constraint=Constraint.POSITIVE),
        )

    @property
    def starts(self) -> GrainStarts:
        return GrainStarts(self.layout.width)

    def estimates(self, params: Array) -> Arrays:
        minimum, share, std, b = unpack(params[..., 0, :])
        (centre,), (scale,), _ = self.frame
        minimum = centre + scale * minimum
        std = scale * std
        return {"minimum": minimum, "share": share, "mean": minimum + b * std, "std": std}

    def from_estimates(self, estimates: Arrays) -> Array:
        (centre,), (scale,), _ = self.frame
        minimum = estimates["minimum"]
        std = max(estimates["std"], HALF_THE_DIGITS * scale)
        b = (estimates["mean"] - minimum) / std
        params = (minimum - centre) / scale, estimates["share"], std / scale, b
        return np.array([params[: self.layout.width]])

    def evaluate(self, params: Array, block: Block) -> GrainTerms:
        return GrainTerms(params, block)

    def gradient(self, sums: GrainSums) -> Array:
        return sums.score

    def project(self, params: Array, sums: Any) -> Array:
        """Keep p and σ just inside their bounds, so that they have a logit and a logarithm."""
        valid = params.copy()
        valid[..., 1] = params[..., 1].clip(HALF_THE_DIGITS, 1 - HALF_THE_DIGITS)
        valid[..., 2] = params[..., 2].clip(HALF_THE_DIGITS)
        return valid

    def m_step(self, params: Array, sums: GrainSums, step: Array) -> Array:
        """A scoring step for each parameter on its own."""
        change = sums.score / (sums.squared_score + 1) / self.layout.width
        return self.project(params + step[:, None, None] * change, sums)

    def chart(self, params: Array, sums: GrainSums, gradient: Array) -> Chart:
        """With p = sin² θ and σ = t², a bound is an ordinary point that can be reached and left."""
        _, p, std, _ = unpack(params)
        roots = params.copy()
        roots[..., 1] = np.arcsin(np.sqrt(p))
        roots[..., 2] = np.sqrt(std)
        slopes = np.ones(params.shape)
        slopes[..., 1] = 2 * np.sqrt(p * (1 - p))
        slopes[..., 2] = 2 * np.sqrt(std)
        bends = np.zeros(params.shape)
        bends[..., 1] = 2 - 4 * p
        bends[..., 2] = 2
        units = 1 / np.sqrt(slopes**2 * sums.squared_score + np.sqrt(sums.counts[..., None]))

        def move(coordinates: Array) -> Array:
            moved = roots + units * coordinates[:, None]
            moved[..., 1] = np.sin(moved[..., 1]) ** 2
            moved[..., 2] **= 2
            return self.project(moved, sums)

        identity = np.eye(self.layout.width)
        boundary = slopes < 10 * np.sqrt(HALF_THE_DIGITS)
        return Chart(
            units * slopes * identity, units**2 * bends * gradient * identity, move, boundary
        )

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        minimum, share, std, b = unpack(params[0])
        above = b + truncated_normal(-b, np.array(np.inf), rng.random(labels.shape))
        true = minimum + std * above * (rng.random(labels.shape) > share)
        return block.with_data(values=rng.normal(true, block.data.errors))

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        values, errors = block.data
        measured = truncated_mixture(params[0], errors.T**2)

        def cdf(_: int, value: Array) -> Array:
            return measured.cdf(value)[None]

        return Residuals(values, errors**2, cdf(0, values[0])[None], cdf, np.ones((1, 1)))
