"""The short way to the memberships of a few plain rows, such as one object in a loop.

The general pass spends far longer on its blocks and its model than on so few rows. Here each pair
of a row and a component is factored by LAPACK, in one call.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._engine.core.matrices import diagonal
from ..._estimator.reader import Arguments
from ..._typing import Array

# Beyond so many entries in the covariances of all those pairs, the general pass is quicker.
MOST_ENTRIES = 1024


class FewRows(NamedTuple):
    """The log-densities (n,) and the memberships (n, K). They answer as a `Query` does."""

    log_density: Array
    memberships: Array

    def per_row(self, keep: Callable[[Array, Array], Array]) -> Array:
        return keep(*self)


class PlainMixture(NamedTuple):
    """Normal components with regular covariances, in the user's units.

    Attributes
    ----------
    log_heights : array of shape (K,)
        log α - (d/2) log 2π.
    means : array of shape (K, d)
    covariances : array of shape (K, d, d)
    """

    log_heights: Array
    means: Array
    covariances: Array

    @np.errstate(all="ignore")
    def weigh(self, given: Arguments, error_scale: float) -> FewRows | None:
        """The rows, if they are few, whole and sound, with independent errors and no fields."""
        values = given.X.values
        errors = given.error_var
        is_plain = type(values) is type(errors) is np.ndarray and errors.ndim == 2
        is_few = len(values) * self.covariances.size <= MOST_ENTRIES
        if not (is_plain and is_few) or given.X.incomplete.given:
            return None
        if not 0 <= errors.min() <= errors.max() < np.inf:
            return None
        matrices = error_scale**2 * errors.astype(float)[:, None, None] * np.eye(values.shape[1])
        roots = np.linalg.cholesky(self.covariances + matrices)
        residuals = values.astype(float)[:, None] - self.means
        white = np.linalg.solve(roots, residuals[..., None])[..., 0]
        joint = self.log_heights - (white * white / 2 + np.log(diagonal(roots))).sum(axis=-1)
        log_density = np.logaddexp.reduce(joint, axis=1)
        if not np.isfinite(log_density.sum()):
            return None
        return FewRows(log_density, np.exp(joint - log_density[:, None]))
