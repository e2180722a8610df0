"""What an estimator makes of its input: a problem to fit, or a query to answer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from .._core.block import Block
from .._core.mixture import Mixture
from .._core.sums import Sums
from .._execution.passes import row_pass, total_pass
from .._execution.rows import Rows
from .._execution.tasks import threads_for
from .._inference.calibration import Calibration
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._input.features import column_label
from .._optimize.climb import Stopping
from .._typing import Array, Arrays


class Findings(NamedTuple):
    """Warnings by name, and masks of the estimates that a fit leaves undetermined.

    ``attributes`` and ``state`` are added to the estimator's, or replace them.
    """

    messages: dict[str, str]
    undetermined: Arrays
    attributes: dict[str, Any]
    state: dict[str, Any]


class Problem:
    """Training rows with their model, and what only the estimator knows about its parameters.

    Attributes
    ----------
    model : Mixture
    rows : Rows
    n_samples : float
        The total weight of the rows that hold a value.
    n_features : int
    feature_names : array of str, or None
    state : dict
        What the fitted estimator must remember, beside its public attributes, to answer queries.
    """

    model: Mixture
    rows: Rows
    n_samples: float
    n_features: int
    feature_names: Array | None
    state: dict[str, Any]
    sampling = False
    """Whether the rows have sampling weights."""
    misfit_advice = (
        "Try more components, another scale such as the logarithm, or look for outliers."
    )
    misfit_display = "; FitCheckDisplay shows how"
    edge_advice = "Refit with a wider cut, or flag the values that are limits."
    scale_advice = ""
    user_order = False
    """Whether the first start gives the order of the components."""

    def restore(self, estimates: Arrays, state: dict[str, Any]) -> Array:
        """The parameters (K, q), in this problem's model, of a fit that had the given state."""
        return self.model.from_estimates(estimates)

    def refined(self, params: Array, stop: Stopping) -> "Problem | None":
        """A more exact problem, if the best fit (K, q) of this one shows the need for it."""
        return None

    def first_start(self, seed: int) -> Array | None:
        """The start (K, q) that the user gave."""
        return None

    def sort_key(self, params: Array) -> Array:
        """The value (B, K) by which components are ordered: their first estimate."""
        key = self.model.components.attributes[0].key
        return self.model.estimates(params)[key].reshape(*params.shape[:2], -1)[..., 0]

    def aliased(self) -> Arrays:
        """Masks of the estimates that no data of this design could determine."""
        return {}

    def is_estimable(self, slopes: Arrays) -> bool:
        """Whether a function with these slopes by the estimates is free of what is aliased."""
        return True

    @property
    def n_parameters(self) -> int:
        return int(sum(mask.sum() for mask in self.model.table.free.values()))

    def explain_collapse(self) -> str:
        """A sentence on why the fit collapsed, and what to do."""
        return "Use fewer components."

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        """The faults that are particular to the model."""
        return Findings({}, {}, {}, {})

    def predictive(self, fit: Fit, sums: Sums, calibration: Calibration) -> dict[str, Array] | None:
        """What the estimator keeps in order to predict with the uncertainty of the fit."""
        return None

    def checked_name(self, number: int) -> str:
        """The name of one of the quantities in the model's `Residuals`."""
        return f"column {self.feature(number)}"

    def checked_value(self, number: int, value: float) -> float:
        """A value of that quantity, in the user's units."""
        return value

    def feature(self, column: int | np.integer) -> str:
        return column_label(self.feature_names, column)

    def _in_order(self, raw: Rows) -> Rows:
        """Rows that are in memory as `Block.canonical` has them."""
        if not raw.in_memory:
            return raw
        return raw.apply(lambda block: block.canonical(merge=not self.sampling))


def check_enough_rows(rows: Rows, n_components: int, units: str) -> None:
    """A row counts once, or as often as its weight says."""
    n_units = rows.total_weight
    if n_units < n_components:
        n_units = max(n_units, sum(rows.map(lambda block: int(np.count_nonzero(block.weight)))))
    if n_units == 0:
        raise ValueError(
            "There is nothing to fit: every row has a sample_weight of zero or no observed value."
        )
    if n_units < n_components:
        raise ValueError(
            f"n_components={n_components} needs at least as many {units} with a value and a "
            f"positive weight, but X has {n_units:g} (n_samples={n_units:g})."
        )


def _weigh(model: Mixture, params: Array, block: Block) -> tuple[Array, Array]:
    """As `Backend.weigh`, with the likelihood of a unit that has passed any selection."""
    log_likelihood, memberships = model.backend.weigh(model, params, block)
    return (log_likelihood[None] - model.log_selected(params[None], block))[0], memberships


class Totals(NamedTuple):
    log_likelihood: float
    entropy: float
    n_samples: float


class Query(NamedTuple):
    """New rows, with a fitted estimator's model and parameters (K, q).

    ``places`` says where each of the user's rows went, if they were sorted into groups.
    """

    model: Mixture
    params: Array
    rows: Rows
    places: Array | None = None
    sampling: bool = False
    n_jobs: int | None = 1

    def per_row(self, keep: Callable[[Array, Array], Array]) -> Array:
        """``keep(log_density (n,), memberships (n, K))``. A group's rows share its log-density."""

        weigh = partial(_weigh, self.model, self.params)

        def evaluate(block: Block) -> tuple[Array]:
            log_likelihood, memberships = weigh(block)
            log_density = block.to_rows(log_likelihood / block.unit_sizes)
            return (keep(log_density, block.to_rows(memberships).T),)

        with threads_for(self.model, self.n_jobs):
            return self.in_user_order(row_pass(self.model, self.rows, evaluate, by_backend=True)[0])

    def in_user_order(self, per_row: Array) -> Array:
        return np.ascontiguousarray(per_row if self.places is None else per_row[self.places])

    def totals(self, with_entropy: bool = False) -> Totals:
        weigh = partial(_weigh, self.model, self.params)

        def add(block: Block) -> list[float]:
            (log_likelihood, memberships), weight = weigh(block), block.weight[0]
            entropy = entr(memberships).sum(axis=0) @ weight if with_entropy else np.nan
            return [log_likelihood @ weight, entropy, block.row_weights(weight).sum()]

        with threads_for(self.model, self.n_jobs):
            totals = Totals(*total_pass(self.model, self.rows, add, by_backend=True).tolist())
        if totals.n_samples == 0:
            raise ValueError("Every row has a sample_weight of zero or no observed value.")
        return totals

    def criteria(self, n_parameters: int, sliver_gain: float) -> dict[str, float]:
        log_likelihood, entropy, n_samples = self.totals(with_entropy=True)
        if n_samples < 2 <= self.rows.n_units and not self.sampling:
            raise ValueError(
                f"The rows have a total weight of {n_samples:.3g}, so a criterion would take them "
                "for one row at most. Frequency weights count copies of a row; see "
                "weight_type='sampling'."
            )
        bic = -2 * (log_likelihood - sliver_gain) + n_parameters * float(np.log(n_samples))
        return {"aic": -2 * log_likelihood + 2 * n_parameters, "bic": bic, "icl": bic + 2 * entropy}
