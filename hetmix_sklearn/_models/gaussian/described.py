"""What summaries and plots are told of a fitted Gaussian mixture."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from ..._data.labels import input_names
from ..._engine.core.matrices import TINY, nullity, outer
from ..._engine.core.table import SHARED
from ..._estimator.report.concerns import Wording
from ..._typing import Array, Arrays
from .fitted import FittedMixture
from .inputs import measured_rows
from .laws import KINDS, Binomial, LogarithmBetween, Poisson
from .measured import Measured

# A simulated density rests on this many rows, each drawn 100 times. It bounds the curve's noise.
_ROWS_SIMULATED = 4000


class DescribedMixture(FittedMixture):
    """The wording of a summary, and the spreads that it has to explain."""

    def _to_draw(self) -> Arrays:
        return self._estimates() | {"means": np.where(self._unobserved, np.nan, self.means_)}

    def _flat_components(self) -> dict[int, Array]:
        """The components with an estimated spread that is singular, and their features without."""
        is_free = self._variances(self._record.free["covariances"])[:, 0] > 0
        flat = self._variances(self.covariances_) == 0
        return {k: flat[k] for k in self._singular(is_free).tolist()}

    def _wording(self) -> Wording:
        record = self._record
        lacking = defaultdict(list)
        for k, flat in self._flat_components().items():
            names = ", ".join(input_names(self, None)[flat])
            where = f" in {names}" if flat.any() else " along a combination of features"
            lacking["true spread" + where * (not flat.all())].append(k)
        return Wording(
            f"{record.model_type} covariance"
            + ", shared means" * record.shared_means
            + ", on a uniform background" * bool(record.background)
            + ", at the mean covariates" * bool(record.covariates)
            + ", before the selection" * record.selected,
            "with known errors; the estimates describe the true values",
            lacking,
            "The measurement errors explain all of that scatter.",
        )

    def _vanished_variances(self) -> dict[int, Callable[[Any], float]]:
        """The largest of the eigenvalues that are 0, where no one feature shows that."""

        def eigenvalue(k: int, model: Any) -> float:
            n_vanished = nullity(self._matrices[k])
            return np.linalg.eigvalsh(model._matrices[k])[n_vanished - 1]

        return {
            SHARED if self._structure.tied else k: partial(eigenvalue, k)
            for k, flat in self._flat_components().items()
            if not flat.any()
        }


# What plots may know of a Gaussian mixture.


def has_covariates(mixture: Any) -> bool:
    """Whether its populations differ from row to row, as they also do under ``error_trend``."""
    return mixture._record.covariates is not None


def shown_means(mixture: Any) -> Array:
    """The ``means_``, with NaN for a feature that a component never showed."""
    return mixture._to_draw()["means"]


def true_stds(mixture: Any, column: int) -> Array:
    """The standard deviations (K,) of one feature in the components, at the mean covariates."""
    return mixture._estimates()["stds"][:, column]


def true_moments(mixture: Any, given: Any, columns: list[int]) -> tuple[Array, Array]:
    """The `shown_means` (K, c) and covariances (K, c, c) of some features in the components.

    With covariates they are those over all the ``given`` rows, and so include the trends.
    """
    means = shown_means(mixture)[:, columns]
    if not has_covariates(mixture):
        return means, mixture._matrices[:, columns][..., columns]
    weights, own, covariances = mixture._tracks(
        given, np.eye(mixture.n_features_in_)[columns], True
    )
    weights = weights[:, : len(means)] + TINY
    weights /= weights.sum(axis=0)
    means = means + np.einsum("nk,nka->ka", weights, own - means)
    return means, np.einsum("nk,nkab->kab", weights, covariances + outer(own - means, own - means))


def true_tracks(mixture: Any, given: Any, column: int) -> tuple[Array, Array]:
    """The means and variances (n or 1, K) of one feature in the components, for the given rows."""
    if not has_covariates(mixture):
        return mixture.means_[None, :, column], true_stds(mixture, column)[None] ** 2
    _, means, variances = mixture._tracks(given, np.eye(mixture.n_features_in_)[[column]], True)
    return means[..., 0], variances[..., 0, 0]


def covariates_of(mixture: Any, given: Any, column: int) -> tuple[Arrays, ...]:
    """By name: the means of the covariates, and their values (n,) in the given rows less those.

    Then the same values for just the columns of ``mean_coef_``, and of ``spread_coef_``. With
    ``error_trend``, the log error that one feature follows counts as a covariate.
    """
    covariates = mixture._record.covariates
    rows = measured_rows(mixture._new_rows(given, None), covariates=covariates).rows
    terms = covariates.terms(rows.gather())
    p = len(covariates.units)
    names = covariates.named(range(p))
    own = np.r_[:p, p + column][: len(names)]
    found = [covariates.centre[own], terms[own]]
    found = [dict(zip(names, each, strict=True)) for each in found]
    for design in mixture._designs[:2]:
        used = design and design.terms[design.places[column % len(design.places)]]
        found.append(dict(zip(design.names, terms[used], strict=True)) if design else {})
    return tuple(found)


def background_ends(mixture: Any, column: int) -> Array:
    """The range (2,) of one feature in the background; empty without one."""
    return mixture._background.box[:, column] if mixture._background else np.empty(0)


@np.errstate(all="ignore")
def histogram_values(data: Measured, column: int) -> Array:
    """One column (R, n) as a histogram takes it, with NaN behind a limit.

    A count, or a value between two limits, gets a random place within its step.
    """
    values = data.values[column]
    shares = np.random.default_rng(1).random(values.shape)
    if data.curves is not None:
        kind, _, unit, counts, size = (field[column] for field in data.curves)
        for law in Poisson, Binomial:
            step = law(counts + shares - 0.5, size).origin - law(counts, size).origin
            values = np.where(kind == KINDS[law], values + step / unit, values)
    if data.limit is None:
        return values
    floor = -np.inf if data.floor is None else data.floor[column]
    between = np.where(floor > -np.inf, floor + shares * (values - floor), np.nan)
    return np.where(data.limit[column], between, values)


def simulated_values(
    mixture: Any, X: Any, sample_error_var: Any, weights: Array, column: int
) -> tuple[Array, Array] | None:
    """The `histogram_values` of rows like these, selected alike; and their components.

    None where logarithms have limits with errors, which cannot be simulated.
    """
    model, params, rows, *_ = mixture._query(X, sample_error_var=sample_error_var)
    block = rows.gather()
    if block.data.curves and (block.data.curves.kind == KINDS[LogarithmBetween]).any():
        return None
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(weights), _ROWS_SIMULATED, p=weights / weights.sum())
    drawn, labels = model.simulate(params, block.units(chosen), 100, rng)
    centre, scale, _ = mixture._frame
    return centre[column] + scale[column] * histogram_values(drawn.data, column), labels
