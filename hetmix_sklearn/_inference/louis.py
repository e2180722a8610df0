"""Standard errors from the observed information (Louis 1982)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from .._core.records import take_runs
from .._core.sums import Sums
from .._core.table import Role
from .._execution.passes import sum_pass
from .._linalg.chart import Chart
from .._optimize.climb import NEGLIGIBLE_ROWS
from .._optimize.newton import spectrum
from .._typing import Array
from .fit import Fit

# A direction that keeps less than this share of the information of known labels is undetermined.
_SINGULAR = 1e-5
# So is an estimate with more than this share of its gradient along such directions.
_INVOLVED = 1e-3


def empty_components(fit: Fit, counts: Array) -> Array:
    """Which components (K,) hold less than a thousandth of a row."""
    return counts < NEGLIGIBLE_ROWS * fit.rows.one_row


@dataclass(frozen=True)
class Louis:
    """The information at a fit, and what follows for each of the Q flat estimates.

    It is inverted in the model's chart. There a spread on its boundary has curvature of its own,
    so the other parameters get the errors of the model that holds it there.
    """

    fit: Fit

    @cached_property
    def sums(self) -> Sums:
        return sum_pass(self.fit.model, self.fit.rows, self.fit.params[None], information=True)

    @cached_property
    @np.errstate(all="ignore")
    def observed_information(self) -> Array:
        """(1, P, P), in working coordinates."""
        return self.fit.model.information(self.fit.params[None], self.sums)

    @cached_property
    def chart(self) -> Chart:
        model = self.fit.model
        params = self.fit.params[None]
        return model.chart(params, self.sums, model.gradient(params, self.sums))

    @cached_property
    def spectrum(self) -> tuple[Array, Array]:
        """Eigenvalues (P,) and eigenvectors (P, P) of the information, in the chart."""
        return take_runs(spectrum(self.chart, self.observed_information), 0)

    def _root(self, curvatures: Array, directions: Array) -> tuple[Array, Array]:
        """R (Q, r) with R R' the covariance of the estimates, and which of them it misses."""
        loadings = self.fit.jacobian @ (self.chart.jacobian[0] @ directions)
        regular = curvatures > _SINGULAR
        root = loadings[:, regular] / np.sqrt(curvatures[regular])
        singular, whole = (np.linalg.norm(a, axis=1) for a in (loadings[:, ~regular], loadings))
        return root, singular > _INVOLVED * whole

    @cached_property
    def _inverse(self) -> tuple[Array, Array]:
        return self._root(*self.spectrum)

    @property
    def root(self) -> Array:
        return self._inverse[0]

    def root_along(self, gradients: Array) -> Array:
        """As `root`, for functions with these gradients (m, P). It is huge where undetermined."""
        curvatures, directions = self.spectrum
        loadings = gradients @ self.chart.jacobian[0] @ directions
        return loadings / np.sqrt(np.maximum(curvatures, _SINGULAR**2))

    @property
    def whitening(self) -> Array:
        """W (P, r): a score g in working coordinates moves the estimates by `root` W' g."""
        curvatures, directions = self.spectrum
        chart = self.chart
        regular = curvatures > _SINGULAR
        whiten = chart.jacobian[0] @ directions[:, regular] / np.sqrt(curvatures[regular])
        return whiten if chart.to_working is None else chart.to_working[0] @ whiten

    def _involving(self, parameters: Array) -> Array:
        """The estimates, weights aside, that depend on any of the marked parameters (K, q)."""
        slopes = self.fit.jacobian[:, self.fit.model.layout.index[parameters]]
        return (np.count_nonzero(slopes, axis=1) > 0) & (self.fit.table.roles != Role.WEIGHT)

    @cached_property
    def _lost(self) -> Array:
        """Estimates of a collapsed or empty component, (Q,)."""
        model = self.fit.model
        empty = empty_components(self.fit, self.sums.counts[0])
        components = empty | model.components.collapsed(self.sums.components)[0]
        lost = self._involving(components[:, None] & ~model.layout.shared)
        lost[model.table.spans["weights"]] = empty & np.isnan(model.mixing.fixed)
        if model.mixing.background and empty_components(self.fit, self.sums.mixing.seen[0])[-1]:
            lost[model.table.spans["background_weight"]] = True
            lost[model.table.spans["weights"]] |= np.isnan(model.mixing.fixed) & (
                np.isnan(model.mixing.fixed).sum() == 1
            )
        return lost

    @cached_property
    def on_boundary(self) -> Array:
        """Other estimates, of a spread that is 0 in some direction, (Q,)."""
        return self._involving(self.chart.boundary[0]) & ~self._lost

    @property
    def irregular(self) -> Array:
        return self.on_boundary | self._lost

    @property
    def unidentified(self) -> Array:
        """Other estimates that the information does not determine, (Q,)."""
        return self._inverse[1] & ~self.irregular

    @cached_property
    def standard_errors(self) -> Array:
        """(Q,), NaN where there is none."""
        root, missed = self._inverse
        return np.where(missed | self.irregular, np.nan, np.linalg.norm(root, axis=1))

    def information(self, chosen: Array) -> Array:
        """The information about the chosen estimates, which must be a full set of parameters."""
        jacobian = self.fit.jacobian[chosen]
        lengths = np.where(jacobian.any(axis=1), np.linalg.norm(jacobian, axis=1), 1)
        inverse = np.linalg.pinv(jacobian / lengths[:, None]) / lengths
        if self.chart.to_working is not None:
            inverse = self.chart.to_working[0] @ inverse
        information = inverse.T @ self.observed_information[0] @ inverse
        return (information + information.T) / 2

    @property
    def labelled_errors(self) -> Array:
        """The standard errors (Q,) that the components' estimates would have with known labels."""
        information = self.fit.model.labelled_information(self.fit.params[None], self.sums)
        labelled = spectrum(self.chart, information)
        return np.linalg.norm(self._root(*take_runs(labelled, 0))[0], axis=1)
