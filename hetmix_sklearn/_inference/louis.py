"""Standard errors from the observed information (Louis 1982)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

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
    return counts < NEGLIGIBLE_ROWS * min(1, counts.sum() / fit.rows.n_units)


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
        model, params = self.fit.model, self.fit.params[None]
        return model.chart(params, self.sums, model.gradient(params, self.sums))

    def _root(self, information: Array) -> tuple[Array, Array]:
        """R (Q, r) with R R' the covariance of the estimates, and which of them it misses."""
        curvatures, directions = (array[0] for array in spectrum(self.chart, information))
        loadings = self.fit.jacobian @ (self.chart.jacobian[0] @ directions)
        regular = curvatures > _SINGULAR
        root = loadings[:, regular] / np.sqrt(curvatures[regular])
        singular, whole = (np.linalg.norm(a, axis=1) for a in (loadings[:, ~regular], loadings))
        return root, singular > _INVOLVED * whole

    @cached_property
    def _inverse(self) -> tuple[Array, Array]:
        return self._root(self.observed_information)

    def _involving(self, parameters: Array) -> Array:
        """The estimates, weights aside, that depend on any of the marked parameters (K, q)."""
        slopes = self.fit.jacobian[:, self.fit.model.layout.index[parameters]]
        return (np.count_nonzero(slopes, axis=1) > 0) & (self.fit.table.roles != Role.WEIGHT)

    @cached_property
    def irregular(self) -> Array:
        """Estimates on a boundary, or of a collapsed or empty component, (Q,)."""
        model, empty = self.fit.model, empty_components(self.fit, self.sums.counts[0])
        lost = (empty | model.components.collapsed(self.sums.components)[0])[:, None]
        irregular = self._involving(self.chart.boundary[0] | (lost & ~model.layout.shared))
        irregular[model.table.spans["weights"]] = empty & np.isnan(model.mixing.fixed)
        return irregular

    @property
    def unidentified(self) -> Array:
        """Other estimates that the information does not determine, (Q,)."""
        return self._inverse[1] & ~self.irregular

    @property
    def standard_errors(self) -> Array:
        """(Q,), NaN where there is none."""
        root, missed = self._inverse
        return np.where(missed | self.irregular, np.nan, np.linalg.norm(root, axis=1))

    def covariance(self, chosen: Array) -> Array:
        """The covariance of the chosen estimates, NaN for those with no standard error."""
        root = self._inverse[0][chosen]
        valid = np.where(np.isnan(self.standard_errors[chosen]), np.nan, 1)
        return root @ root.T * np.outer(valid, valid)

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
        return np.linalg.norm(self._root(self.fit.model.labelled_information(self.sums))[0], axis=1)
