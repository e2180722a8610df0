"""The parameter ``error_tails``, and a fitted ν for components that know only a given one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from sklearn.utils.validation import check_is_fitted

from ..._engine.core.block import Block
from ..._engine.core.charts import Chart
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import SMALLEST_PIVOT
from ..._engine.core.partitions import Points
from ..._engine.core.protocol import SpreadSample, Starts, WithLimits
from ..._engine.core.table import Attribute
from ..._typing import Array, Arrays
from .components import NO_SCALE, scale_step, scale_unit
from .structure import TAIL_WEIGHT, dof_of


def read_tails(tails: Any, has_errors: bool) -> dict[str, Any]:
    """The fields of a `RefinedRecord` for the parameter ``error_tails``, which is checked."""
    is_fitted = isinstance(tails, str) and tails == "fit"
    if tails is None:
        return {}
    if tails is True or not (is_fitted or (isinstance(tails, Real) and float(tails) >= 1)):
        raise ValueError(
            f"error_tails must be None, 'fit' or a number of at least 1, got {tails!r}."
        )
    if not has_errors:
        raise ValueError(
            f"error_tails={tails!r} needs errors. Pass sample_error_var, or Measurements."
        )
    return {"fits_tails": is_fitted, "error_tails": np.inf if is_fitted else float(tails)}


class ErrorTails:
    """The attribute ``error_tails_``, for an estimator that has a `RefinedRecord`."""

    _record: Any
    tail_weight_: float

    @property
    def error_tails_(self) -> float | None:
        """The degrees of freedom of the errors, or None if they are normal."""
        check_is_fitted(self)
        record = self._record
        return float(dof_of(self.tail_weight_)) if record.fits_tails else record.error_tails


def _joined(params: Array, last: Any) -> Array:
    """Parameters (..., q) with one more."""
    return np.append(params, np.broadcast_to(last, (*params.shape[:-1], 1)), axis=-1)


def _at_tails(params: Array, block: Block) -> Block:
    """The block with the ν of one fit (K, q) in each row."""
    return block.with_data(dof=np.full((1, block.n_rows), dof_of(params[0, -1] / 2)))


@dataclass(frozen=True)
class _Starts(Starts):
    """The ``inner`` starts, with τ = 1."""

    inner: Any

    @property
    def n_components(self) -> int:
        return self.inner.n_components

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points:
        return self.inner.points(block, n_runs, rng)

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        return _joined(self.inner.from_memberships(block, memberships), 1)

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        weights, params = self.inner.fresh(block, numbers, rng)
        return weights, _joined(params, 1)

    def levels(self, block: Block) -> Sequence[Any]:
        return [
            level._replace(basis=_joined(level.basis.T, 0).T, dual=_joined(level.dual.T, 0).T)
            for level in self.inner.levels(block)
        ]


@dataclass(frozen=True)
class FittedTails(WithLimits):
    """The ``inner`` components, and a last, shared parameter: the τ of `Structure.dof`.

    Their terms must have the `TailTerms` as ``tails``. Rough ones hold τ, as the mixture's do.
    """

    inner: Any
    is_free: bool = True

    @cached_property
    def layout(self) -> Layout:
        own = self.inner.layout
        return Layout(own.n_components, (*own.segments, Segment("tails", 1, shared=True)))

    @property
    def attributes(self) -> Sequence[Attribute]:
        return *self.inner.attributes, TAIL_WEIGHT

    @property
    def fixed(self) -> Array:
        return _joined(self.inner.fixed, np.nan if self.is_free else 1)

    @property
    def constraints(self) -> Array:
        return self.inner.constraints

    @property
    def cost(self) -> float:
        return self.inner.cost

    @property
    def footprint(self) -> int:
        return self.inner.footprint

    @property
    def rough(self) -> "FittedTails | None":
        return FittedTails(self.inner.rough, is_free=False) if self.is_free else None

    @property
    def starts(self) -> Starts:
        return _Starts(self.inner.starts)

    def estimates(self, params: Array) -> Arrays:
        return self.inner.estimates(params[..., :-1]) | {"tail_weight": params[..., 0, -1] / 2}

    def from_estimates(self, estimates: Arrays) -> Array:
        return _joined(self.inner.from_estimates(estimates), 2 * estimates.get("tail_weight", 0.5))

    def evaluate(self, params: Array, block: Block) -> Any:
        if block.data.dof is None:  # The factors on the errors have been drawn.
            return self.inner.evaluate(params[..., :-1], block)
        root = params[:, :1, -1]
        terms = self.inner.evaluate(params[..., :-1], block.with_data(dof=dof_of(root / 2)))
        terms.tails.root = root
        terms.tails.column = None
        return terms

    def gradient(self, sums: Any) -> Array:
        return _joined(self.inner.gradient(sums), sums.scale_score)

    def m_step(self, params: Array, sums: Any, step: Array) -> Array:
        root = scale_step(params[..., -1:], sums, step * self.is_free)
        return _joined(self.inner.m_step(params[..., :-1], sums, step), root)

    def project(self, params: Array, sums: Any) -> Array:
        root = abs(params[..., -1:]) + SMALLEST_PIVOT
        return _joined(self.inner.project(params[..., :-1], sums), root)

    def chart(self, params: Array, sums: Any, gradient: Array) -> Chart:
        root = params[..., -1:]
        unit = scale_unit(root[:, :1], sums) * self.is_free
        own = Chart(
            jacobian=unit,
            curvature=np.zeros(unit.shape),
            move=lambda u: np.maximum(abs(root + unit * u[:, None]), SMALLEST_PIVOT),
            boundary=root < NO_SCALE * unit,
        )
        inner = self.inner.chart(params[..., :-1], sums, gradient[..., :-1])
        return inner.followed_by(own)

    def collapsed(self, sums: Any) -> Array:
        return self.inner.collapsed(sums)

    def spreads(self, params: Array, sums: Any) -> Any:
        return self.inner.spreads(params[..., :-1], sums)

    def spread_sample(self, sums: Any) -> SpreadSample:
        return self.inner.spread_sample(sums)

    def with_typical_errors(self, params: Array, sums: Any) -> Array:
        typical = self.inner.with_typical_errors(params[..., :-1], sums)
        return _joined(typical, np.maximum(params[..., -1:], 1))

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        return self.inner.simulate(params[:, :-1], labels, _at_tails(params, block), rng)

    def limits(self, block: Block) -> Array | None:
        return self.inner.limits(block)

    def uncensor(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        return self.inner.uncensor(params[:, :-1], labels, _at_tails(params, block), rng)

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Any:
        return self.inner.residuals(params[:, :-1], block, rng)
