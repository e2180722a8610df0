"""The observed information (Louis 1982): standard errors, and the estimates that have none."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._engine.core.block import Block
from .._engine.core.charts import Chart
from .._engine.core.mixture import EStep
from .._engine.core.protocol import Sums
from .._engine.core.table import Role
from .._engine.execution.work import total_pass
from .._engine.optimize.climb import NEGLIGIBLE_ROWS, spectrum
from .._typing import Array
from .fit import Fit

# A direction that keeps less than this share of the information of known labels is undetermined,
# and so is an estimate with more than this share of its squared gradient along such directions.
_SINGULAR = 1e-5


def empty_components(fit: Fit, counts: Array) -> Array:
    """Flag the components (K,) that hold less than a thousandth of a row."""
    return counts < NEGLIGIBLE_ROWS * fit.rows.one_row


def _regular_root(curvatures: Array, loadings: Array) -> Array:
    """Scale the loadings (m, P) on the eigenvectors of an information, and drop singular ones."""
    regular = curvatures > _SINGULAR
    # In a batch, a direction that only some fits lack stays, as a column of zeros.
    kept = np.atleast_2d(regular).any(axis=0)
    return (loadings / np.sqrt(np.where(regular, curvatures, np.inf))[..., None, :])[..., kept]


@dataclass(frozen=True)
class Louis:
    """The information at a fit, and what follows for each of the Q flat estimates.

    It is inverted in the model's chart. There a spread on its boundary has curvature of its own,
    so the other parameters get the errors of the model that holds it there. For a batch of fits,
    the roots, errors and masks have its leading axis.
    """

    fit: Fit

    @cached_property
    def sums(self) -> Sums:
        return self.fit.pass_sums(information=True)

    @cached_property
    @np.errstate(all="ignore")
    def observed_information(self) -> Array:
        """The information (1, P, P), in working coordinates."""
        return self.fit.model.information(self.fit.runs, self.sums)

    @cached_property
    def chart(self) -> Chart:
        model = self.fit.model
        params = self.fit.runs
        return model.chart(params, self.sums, model.gradient(params, self.sums))

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """Eigenvalues (P,) and eigenvectors (P, P) of the information, in the chart."""
        return self.fit.of_runs(spectrum(self.chart, self.observed_information))

    @cached_property
    def axes(self) -> Array:
        """The eigenvectors (P, P) as changes of the flat parameters."""
        return self.fit.of_runs(self.chart.jacobian) @ self.spectrum[1]

    @cached_property
    def root(self) -> Array:
        """R (Q, r), with R R' the covariance of the estimates."""
        return self.fit.jacobian @ self.parameter_root

    @cached_property
    def parameter_root(self) -> Array:
        """The root (P, r) for the flat parameters."""
        return _regular_root(self.spectrum[0], self.axes)

    @property
    def rank(self) -> Array:
        """The number (1,) of directions that are determined."""
        return (self.spectrum[0] > _SINGULAR).sum(axis=-1, keepdims=True)

    def root_along(self, gradients: Array) -> Array:
        """The root (m, P) for functions with these gradients (m, P); huge where undetermined."""
        return gradients @ self.axes / np.sqrt(np.maximum(self.spectrum[0], _SINGULAR**2))

    def _in_working(self, changes: Array) -> Array:
        """Convert changes (P, m) of the parameters to working coordinates."""
        to_working = self.fit.of_runs(self.chart.to_working)
        return changes if to_working is None else to_working @ changes

    @property
    def whitening(self) -> Array:
        """W (P, r): a score g in working coordinates moves the estimates by `root` W' g."""
        return self._in_working(self.parameter_root)

    def moved(self, steps: Array) -> Array:
        """The parameters (B, K, q) after each of the steps (B, P) in the chart."""
        return np.concatenate([self.chart.move(step) for step in steps[:, None]])

    def deviances(self, params: Array) -> Array:
        """Twice the fall of the log-likelihood from the fit to each of the points (B, K, q)."""
        return 2 * (self.sums.log_likelihood - self.fit.objective.at(params).height)

    def _involving(self, parameters: Array) -> Array:
        """The estimates, weights aside, that depend on any of the marked parameters (K, q)."""
        marked = self.fit.model.layout.fold(parameters.T).T[..., None, :]
        return np.logical_and(self.fit.jacobian, marked).any(axis=-1) & (
            self.fit.table.roles != Role.WEIGHT
        )

    @cached_property
    def lost(self) -> Array:
        """Estimates of a collapsed or empty component, (Q,)."""
        model = self.fit.model
        empty = empty_components(self.fit, self.fit.of_runs(self.sums.counts))
        components = empty | self.fit.of_runs(model.components.collapsed(self.sums.components))
        lost = self._involving(components[..., None] & ~model.layout.shared)
        weights = model.table.spans.get("weights", range(0))
        free = np.isnan(model.mixing.fixed)
        lost[..., weights] = empty & free
        if model.mixing.background and empty_components(self.fit, self.sums.mixing.seen[0])[-1]:
            lost[model.table.spans["background_weight"]] = True
            lost[weights] |= free & (free.sum() == 1)
        return lost

    @cached_property
    def on_boundary(self) -> Array:
        """Estimates (Q,) of a spread that is 0 in some direction, in a component that is sound."""
        return self._involving(self.fit.of_runs(self.chart.boundary)) & ~self.lost

    @cached_property
    def unidentified(self) -> Array:
        """Estimates (Q,) of sound components, off the boundary, that the rows do not determine."""
        squares = np.square(self.fit.jacobian @ self.axes)
        is_flat = ~(self.spectrum[0][..., None, :] > _SINGULAR)
        singular = np.vecdot(squares, is_flat) > _SINGULAR * squares.sum(axis=-1)
        return singular & ~self.on_boundary & ~self.lost

    @cached_property
    def standard_errors(self) -> Array:
        """The standard errors (Q,), NaN where there is none."""
        lacking = self.unidentified | self.on_boundary | self.lost
        return np.where(lacking, np.nan, np.linalg.norm(self.root, axis=-1))

    def information(self, chosen: Array) -> Array:
        """The information about the chosen estimates, which must be a full set of parameters."""
        jacobian = self.fit.jacobian[chosen]
        lengths = np.where(jacobian.any(axis=1), np.linalg.norm(jacobian, axis=1), 1)
        inverse = self._in_working(np.linalg.pinv(jacobian / lengths[:, None]) / lengths)
        information = inverse.T @ self.observed_information[0] @ inverse
        return (information + information.T) / 2

    @property
    def labelled_errors(self) -> Array:
        """The standard errors (Q,) that the components' estimates would have with known labels."""
        information = self.fit.model.labelled_information(self.fit.runs, self.sums)
        curvatures, directions = self.fit.of_runs(spectrum(self.chart, information))
        loadings = self.fit.jacobian @ (self.fit.of_runs(self.chart.jacobian) @ directions)
        return np.linalg.norm(_regular_root(curvatures, loadings), axis=-1)


Predictors = Callable[[EStep, Block, Array], tuple[Array, Array]]
"""For a direction (K, q), the change in each linear predictor and the information about it."""


def separated(fit: Fit, information: Array, columns: Array, predictors: Predictors) -> Array:
    """Flag the estimates (Q,) that owe most of their variance to directions with next to no data.

    ``information`` is that of known labels, about the flat parameters ``columns`` of an orthonormal
    design. A direction that changes the predictors by a, each with information w, has Σ w a². It
    is judged on the rows that it moves, by (Σ w a²)²/Σ w a⁴, however few of all the rows they are.
    """
    model = fit.model
    rows = fit.rows
    params = fit.params[None]
    values, vectors = np.linalg.eigh(information)
    rounding = 1e-14 * values[-1] + np.finfo(float).tiny
    values = np.maximum(values, rounding)
    least = NEGLIGIBLE_ROWS * rows.one_row
    flat = (values == rounding) & (values < least)
    doubted = np.flatnonzero(~flat & (values < NEGLIGIBLE_ROWS * rows.total_weight))
    directions = np.zeros((len(doubted), model.layout.size))
    directions[:, columns] = vectors[:, doubted].T

    def fourth_moments(block: Block) -> list[float]:
        step = model.e_step(params, block)
        pairs = (predictors(step, block, u[model.layout.index]) for u in directions)
        return [(weights * change**4).sum() for change, weights in pairs]

    if doubted.size:
        flat[doubted] = values[doubted] ** 2 < least * total_pass(model, rows, fourth_moments)
    loadings = fit.jacobian[:, columns] @ vectors
    loadings /= np.abs(loadings).max(axis=1, keepdims=True) + np.finfo(float).tiny
    variances = loadings**2 * (values[0] / values)
    return variances[:, flat].sum(axis=1) > variances[:, ~flat].sum(axis=1)
