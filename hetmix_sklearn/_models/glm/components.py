"""Regression components, and the table of their estimates."""

from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.block import Block, Frame
from ..._engine.core.charts import Basis, Chart
from ..._engine.core.layout import Layout, Segment
from ..._engine.core.matrices import SMALLEST_PIVOT, SMALLEST_VARIANCE, TINY, is_degenerate, padded
from ..._engine.core.protocol import Components, Residuals, SpreadSample, count
from ..._engine.core.slivers import Spreads
from ..._engine.core.table import SHARED, Attribute, Constraint, Role
from ..._typing import Array, Arrays
from .design import SLIGHT, Design, gram, inverse_root, on_design, solve, weighted_sum
from .family import Family, Responses, Slopes
from .held import Held
from .starts import RegressionStarts


def regression_attributes(family: Family, free: Arrays, held: Arrays) -> tuple[Attribute, ...]:
    """Describe estimates. The masks mark a shared coefficient in the first row alone."""
    intercept, coef = (free[key] | held.get(key, False) for key in ("intercept", "coef"))
    k = len(coef)
    owner = np.where(coef[-1], np.arange(k)[:, None], SHARED)
    location = partial(Attribute, role=Role.LOCATION)
    return (
        location("intercept", (k,), "intercept", free=free["intercept"], listed=intercept),
        location("coef", coef.shape, "coef[{}]", free=free["coef"], owner=owner, listed=coef),
        Attribute(
            "dispersion",
            (k,),
            family.dispersion_label or "",
            Role.SPREAD,
            free=family.has_dispersion,
            constraint=Constraint.POSITIVE,
            listed=family.has_dispersion,
        ),
    )


def dispersion_basis(precision: Array, squared_precision: Array, rows: Array) -> Basis:
    """The basis (B, K, 1, 1) in which a typical row's precision about φ is 1, from sums (B, K)."""
    # The root mean square is never below the mean, except where its squares underflow.
    typical = np.maximum(np.sqrt(squared_precision / rows), precision / rows)
    return Basis.of(typical[..., None, None] + TINY)


def dispersion_chart(basis: Basis, phi: Array, gradient: Array, rows: Array) -> Chart:
    """The chart of dispersions (B, K, 1), with ``rows`` (B, K) behind them, or (B, 1) if shared."""
    each = basis.chart(phi[..., None], gradient, rows[..., None])
    n = rows.shape[-1]
    return Chart(
        jacobian=each.jacobian[:, :n, 0] * np.eye(n),
        curvature=each.curvature[:, :n, 0] * np.eye(n),
        move=lambda coordinates: each.move(coordinates[..., None]),
        boundary=each.boundary,
    )


class RegressionSums(NamedTuple):
    """Sums (B, K, ...) over the rows, weighted by their memberships.

    Attributes
    ----------
    counts, rows
        The number of units, and of rows.
    coef_score, coef_information
        The gradient (r,) by the coefficients, and their labelled information (r, r).
    dispersion_score, precision, squared_precision
        The gradient by φ, and the sums of `Slopes.precision` and its square. None without φ.
    scale_score, scale_information
        As in `GaussianSums`, for fitted tails.
    """

    counts: Array
    rows: Array
    coef_score: Array
    coef_information: Array
    dispersion_score: Any = None
    precision: Any = None
    squared_precision: Any = None
    scale_score: Any = None
    scale_information: Any = None

    @property
    def mean_precision(self) -> Array:
        return self.precision / self.rows

    @property
    def phi_basis(self) -> Basis:
        return dispersion_basis(self.precision, self.squared_precision, self.rows)


class RegressionTerms:
    """The `Terms` of a standardised block of `Responses`."""

    def __init__(self, family: Family, coef: Array, phi: Array, block: Block) -> None:
        self.family = family
        self.block = block
        self.design = block.data.matrix
        self.eta = on_design(self.design, coef) + block.data.offset
        self.phi = phi.T[..., None] + SMALLEST_VARIANCE
        log_density = family.log_density(self.eta, self.phi, block.data)
        if block.data.observed is not None:
            log_density *= block.data.observed
        self.log_density = block.to_units(log_density)

    @cached_property
    def slopes(self) -> Slopes:
        return self.family.slopes(self.eta, self.phi, self.block.data)

    def sums(self, weighted: Array) -> RegressionSums:
        per_row = self.block.row_weights(weighted)
        slopes = self.slopes
        sums = RegressionSums(
            counts=count(weighted),
            rows=count(per_row),
            coef_score=weighted_sum(self.design, per_row * slopes.by_eta),
            coef_information=gram(self.design, per_row * slopes.eta_eta),
        )
        if slopes.precision is None:
            return sums
        scaled = per_row * slopes.precision
        return sums._replace(
            dispersion_score=count(per_row * slopes.by_phi),
            precision=count(scaled),
            squared_precision=count(scaled * slopes.precision),
        )

    def derivatives(self, weighted: Array, sums: RegressionSums, scores: Array) -> Array:
        weighted = self.block.row_weights(weighted)
        slopes = self.slopes
        first = len(scores) - len(self.block.data.design)
        scores[first:] = self.block.to_units(self.block.data.design[:, None] * slopes.by_eta)
        information = np.empty((*sums.rows.shape, len(scores), len(scores)))
        information[..., first:, first:] = sums.coef_information
        if slopes.by_phi is not None:
            scores[0] = self.block.to_units(slopes.by_phi)
            between = weighted_sum(self.design, weighted * slopes.eta_phi)
            information[..., 0, 1:] = information[..., 1:, 0] = between
            information[..., 0, 0] = count(weighted * slopes.phi_phi)
        return information


@dataclass(frozen=True)
class RegressionComponents(Components):
    """A component's parameters are φ, if the family has one, then the design's coefficients.

    ``frame`` is that of y if the family has units, and otherwise the identity. Parameters that
    break the constraints in ``held`` stand for the nearest ones that meet them.
    """

    n_components: int
    family: Family
    design: Design
    frame: Frame
    held: Held | None = None

    @property
    def _n_dispersions(self) -> int:
        return int(self.family.has_dispersion)

    @cached_property
    def coef_layout(self) -> Layout:
        own = Segment("coef", self.design.own_columns.shape[1])
        shared = Segment("shared_coef", self.design.n_shared, shared=True)
        return Layout(self.n_components, (own, shared))

    @cached_property
    def layout(self) -> Layout:
        dispersion = Segment("dispersion", self._n_dispersions)
        return Layout(self.n_components, (dispersion, *self.coef_layout.segments))

    @property
    def _n_locations(self) -> Array:
        """The number (K,) of each component's free coefficients, with its part of shared ones."""
        layout = self.coef_layout
        free = 1 - np.square(self.held.across).sum(axis=1) if self.held else np.ones(layout.size)
        return free[layout.index] @ np.where(layout.shared, 1 / self.n_components, 1)

    @cached_property
    def terms(self) -> tuple[Arrays, Arrays]:
        """Masks of the intercepts and coefficients that are free, and of those that are fixed."""
        coef = np.zeros((self.n_components, len(self.design.centre)), dtype=bool)
        coef[:, self.design.own] = coef[0, self.design.shared] = True
        used = {"intercept": np.full(self.n_components, self.design.intercept), "coef": coef}
        held = {key: mask & used[key] for key, mask in self.held.masks.items()} if self.held else {}
        return {key: mask ^ held.get(key, False) for key, mask in used.items()}, held

    @property
    def attributes(self) -> tuple[Attribute, ...]:
        return regression_attributes(self.family, *self.terms)

    @property
    def constraints(self) -> Array:
        return np.column_stack([self.fixed, *(self.held.values.values() if self.held else ())])

    def predictors(self, params: Array, block: Block) -> Array:
        """x'β without the offset, (K, n), for parameters (K, q)."""
        return self._split(params)[0] @ block.data.matrix

    def _split(self, params: Array) -> tuple[Array, Array]:
        """The coefficients, made to meet any constraints, and φ."""
        phi = params[..., 0] if self._n_dispersions else np.ones(params.shape[:-1])
        coef = params[..., self._n_dispersions :]
        # On many rows the search tries a component alone, which has no label and so no constraint.
        if self.held and coef.shape[-2] == self.n_components:
            index = self.coef_layout.index
            flat = self.coef_layout.fold(coef.T).T / np.bincount(index.ravel())
            coef = self.held.nearest(flat)[..., index]
        return coef, phi

    def _join(self, coef: Array, phi: Array) -> Array:
        return np.concatenate([phi[..., None], coef], axis=-1) if self._n_dispersions else coef

    def evaluate(self, params: Array, block: Block) -> RegressionTerms:
        return RegressionTerms(self.family, *self._split(params), block)

    def gradient(self, sums: RegressionSums) -> Array:
        return self._join(sums.coef_score, sums.dispersion_score)

    def _typical(self, sums: RegressionSums) -> Array:
        """The typical information about a coefficient.

        Each gets a share of it, without which separation has no step size. The share is slight, or
        it would outweigh a component whose rows span a narrow range of x.
        """
        return padded(sums.rows) * (1 if self.family.is_discrete else sums.mean_precision)

    def m_step(self, params: Array, sums: RegressionSums, step: Array) -> Array:
        coef, phi = self._split(params)
        step = step[:, None]
        floor = SMALLEST_PIVOT * self._typical(sums)
        layout = self.coef_layout
        if self.held:
            root = self.held.narrowed(inverse_root(layout, sums.coef_information, floor))
            score = layout.fold(sums.coef_score.T).T
            shift = (root @ (root.mT @ score[..., None]))[:, layout.index, 0]
        else:
            shift = solve(layout, sums.coef_information, floor, sums.coef_score)
        if self._n_dispersions:
            # The residuals are wanted about the new coefficients, which explain this much more.
            pull = (sums.coef_information @ shift[..., None])[..., 0]
            explained = np.vecdot(shift, 2 * sums.coef_score - pull) * sums.mean_precision
            change = (2 * step * sums.dispersion_score - step**2 * explained) / sums.rows
            moved = sums.phi_basis.step(phi[..., None, None], change[..., None, None])
            phi = moved[..., 0, 0]
        return self._join(coef + step[..., None] * shift, phi)

    def project(self, params: Array, sums: RegressionSums) -> Array:
        coef, phi = self._split(params)
        return self._join(coef, np.maximum(phi, 0))

    def chart(self, params: Array, sums: RegressionSums, gradient: Array) -> Chart:
        coef, phi = self._split(params)
        rows = padded(sums.rows)
        information = sums.coef_information * (rows / sums.rows)[..., None, None]
        root = inverse_root(self.coef_layout, information, SLIGHT * self._typical(sums))
        root = self.held.narrowed(root) if self.held else root
        of_coef = Chart.linear(coef, root, self.coef_layout.index)
        if not self._n_dispersions:
            return of_coef
        of_phi = dispersion_chart(sums.phi_basis, phi[..., None], gradient[..., :1], rows)
        return of_phi.followed_by(of_coef)

    def collapsed(self, sums: RegressionSums) -> Array:
        if not self._n_dispersions:
            return super().collapsed(sums)
        return is_degenerate(sums.mean_precision[..., None, None])

    def spreads(self, params: Array, sums: RegressionSums) -> Spreads | None:
        if not self._n_dispersions:
            return None
        coef, phi = self._split(params)
        return Spreads(
            true=phi[..., None, None, None],
            precision=sums.precision[..., None, None, None],
            squared_precision=sums.squared_precision[..., None, None],
            locations=coef[:, :, None, None],
            estimated=np.array([True]),
            n_fitted=self.coef_layout.n_own,
        )

    @property
    def starts(self) -> RegressionStarts:
        return RegressionStarts(self.family, self.coef_layout, self.design.own_columns)

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        rows = block.data
        labels = block.to_rows(labels)
        eta = np.take_along_axis(self.predictors(params, block), labels, axis=0) + rows.offset
        phi = self._split(params)[1][labels] + SMALLEST_VARIANCE
        return self._with_rows(block, rows._replace(y=self.family.draw(eta, phi, rows, rng)))

    def _with_rows(self, block: Block, rows: Responses) -> Block:
        """The block with these standardised rows, and the constant that belongs to them."""
        constant = self.family.constant(rows) - np.log(self.frame.scale)
        if rows.observed is not None:
            constant = constant * rows.observed
        return replace(block, data=rows, constant=constant)

    def standardise(self, block: Block) -> Block:
        """A block in the user's units, in the form that is fitted."""
        raw = block.data
        centre, scale, _ = self.frame
        rows = raw._replace(
            y=(raw.y - centre) / scale,
            design=self.design.of(raw.design),
            offset=raw.offset / scale,
            error_var=None if raw.error_var is None else raw.error_var / scale**2,
        )
        return self._with_rows(block, rows)

    def coefficients(self, coef: Array) -> Arrays:
        """The user's intercepts and coefficients, from those (..., K, r) of the design."""
        centre, scale, _ = self.frame
        coef = scale * coef @ self.design.to_user.T
        return {"intercept": centre + coef[..., 0], "coef": coef[..., 1:]}

    def estimates(self, params: Array) -> Arrays:
        coef, phi = self._split(params)
        found = self.coefficients(coef) | {"dispersion": phi * self.frame.scale**2}
        return self.held.exact(found) if self.held else found

    def from_estimates(self, estimates: Arrays) -> Array:
        centre, scale, _ = self.frame
        coef = self.design.from_user(
            np.c_[estimates["intercept"] - centre, estimates["coef"]] / scale
        )
        shared = self.coef_layout.view(coef, "shared_coef")
        shared[:] = shared.mean(axis=0)
        return self._join(coef, estimates["dispersion"] / scale**2)

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals:
        rows = block.data
        family = self.family
        terms = self.evaluate(params[None], block)
        mean = family.mean(terms.eta[:, 0], rows)
        phi = terms.phi[:, 0]

        def cdf(_: int, value: Array) -> Array:
            return family.cdf(mean, phi, rows._replace(y=np.full(rows.y.shape, value)))

        found = Residuals(
            values=rows.y,
            error_var=np.zeros(rows.y.shape),
            transforms=family.transforms(mean, phi, rows, rng)[None],
            cdf=None if family.is_discrete else cdf,
            n_locations=self._n_locations[None],
        )
        if rows.error_var is None:
            return found
        return found._replace(
            error_var=np.where(rows.observed, rows.error_var, np.inf),
            score=terms.slopes.by_eta.swapaxes(0, 1),
            precision=terms.slopes.eta_eta.swapaxes(0, 1),
        )

    def with_typical_errors(self, params: Array, sums: RegressionSums) -> Array:
        if not self._n_dispersions:
            return params
        return self._join(self._split(params)[0], sums.phi_basis.forward[..., 0, 0] ** 2)

    def spread_sample(self, sums: RegressionSums) -> SpreadSample:
        rows = np.full(sums.rows.shape, np.inf)
        if self._n_dispersions:
            rows = sums.precision**2 / sums.squared_precision
        return SpreadSample(rows, np.full(rows.shape, self._n_locations))
