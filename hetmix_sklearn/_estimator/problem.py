"""What an estimator makes of its input: a problem to fit, or a query to answer."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import entr

from .._data.labels import column_label
from .._data.laws import scales_of
from .._engine.core.block import Block
from .._engine.core.mixture import Mixture
from .._engine.core.protocol import Sums
from .._engine.execution.rows import Rows
from .._engine.execution.work import row_pass, threads_for, total_pass
from .._engine.optimize.climb import Stopping
from .._inference.calibration import Calibration
from .._inference.fit import Fit
from .._inference.information import Louis
from .._inference.profile import profile_intervals
from .._typing import Array, Arrays
from . import settings
from .reader import Arguments, weighted_rows


@dataclass
class Findings:
    """What a model finds in its fit.

    Attributes
    ----------
    messages : dict
        Warnings, by name.
    undetermined : dict of arrays
        Masks of the estimates that the rows leave open.
    attributes, record : dict
        Public attributes, and fields of the `Record`, to add or replace.
    """

    messages: dict[str, str] = field(default_factory=dict)
    undetermined: Arrays = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    record: dict[str, Any] = field(default_factory=dict)


class Problem:
    """Training rows with their model, and what only that model knows about its parameters.

    A subclass checks the estimator's parameters, reads the ``given`` rows, and sets ``model``,
    ``rows`` and ``n_samples``. ``earlier`` is the record of the fit whose rows these are, what a
    warm start keeps of one, or else blank.

    Attributes
    ----------
    model : Mixture
    rows : Rows
    n_samples : float
        The total weight of the rows that hold a value.
    record : Record
        What the estimator is to remember, as far as it is known before the fit.
    user_order : bool
        Whether the first start gives the order of the components.
    tolerated : tuple of str
        Faults that are to be expected, and so only concerns of the summary.
    deviations : callable or None
        If the rows have a ``heterogeneity_``: from the components, their parameters (K, q) and a
        block, to its `Deviations`.
    stated_errors : callable or None
        For rows whose errors the checks of fit would lose: see `symptoms`.
    batched : tuple of str
        The fields of the blocks' data that may differ between replicates, if nothing else in the
        model belongs to these rows alone. `fit_each` takes rows with any other field one set at
        a time.
    """

    model: Mixture
    rows: Rows
    n_samples: float
    user_order = False
    tolerated: tuple[str, ...] = ()
    deviations: Any = None
    stated_errors: Any = None
    batched: tuple[str, ...] = ()
    misfit_advice = (
        "Try more components, another scale such as the logarithm, or look for outliers."
    )
    misfit_display = "; FitCheckDisplay shows how"
    edge_advice = "Refit with a wider cut, or flag the values that are limits."
    scale_advice = ""
    trend_advice = ""

    def __init__(self, estimator: Any, given: Arguments, earlier: Any) -> None:
        settings.check_common(estimator)
        reml = earlier.reml if earlier.model_type else getattr(estimator, "reml", False)
        settings.check_choice("reml", reml, (True, False))
        self.n_features = given.X.n_true
        self.feature_names = given.X.true_names
        self._is_pooled = estimator._is_pooled
        self._weighting = estimator.weight_type, given.weight is not None, earlier.weighted
        self.record = type(earlier)(
            units=given.X.units,
            y_unit=given.y_unit,
            limit_var=given.limit_var,
            keywords=given.keywords,
            scales=(
                scales_of(given.X.incomplete, given.X.values.shape[1]),
                scales_of(given.y_fields, 1),
            ),
            weighted=given.weight is not None,
            bootstrap=estimator.bootstrap,
            reml=bool(reml),
        )

    def remember(self, **fields: Any) -> None:
        """Set some fields of the record."""
        self.record = replace(self.record, **fields)

    def weighted(self, raw: Rows, n_components: int) -> Rows:
        """The rows with their weights on the scale of the likelihood. Raises for too few."""
        raw, sampling = weighted_rows(raw, *self._weighting)
        self.remember(sampling=sampling)
        n_units = raw.total_weight
        if n_units < n_components:
            # A row counts once, or as often as its weight says.
            n_units = max(n_units, sum(raw.map(lambda block: int(np.count_nonzero(block.weight)))))
        if n_units == 0:
            raise ValueError(
                "There is nothing to fit: every row has a sample_weight of zero or no observed "
                "value."
            )
        if n_units < n_components:
            units = "groups" if self.record.keywords["groups"] else "rows"
            raise ValueError(
                f"n_components={n_components} needs at least as many {units} with a value and a "
                f"positive weight, but X has {n_units:g} (n_samples={n_units:g})."
            )
        return raw

    def in_order(self, raw: Rows) -> Rows:
        """Rows that are in memory as `Block.canonical` has them, unless sets were pooled."""
        if self._is_pooled or not raw.in_memory:
            return raw
        return raw.apply(lambda block: block.canonical(merge=not self.record.sampling))

    def fit_at(self, params: Array, stop: Stopping) -> Fit:
        return Fit(self.model, self.rows, params, stop, self.record.sampling)

    def restore(self, estimates: Arrays, record: Any) -> Array:
        """The parameters (K, q), in this problem's model, of a fit with this record."""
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
        return Findings()

    def suspect(self, fit: Fit) -> Array | bool:
        """A mask (R,) of those in a batch of fits in which `examine` might find a fault."""
        return False

    def for_predictions(self, fit: Fit, sums: Sums, calibration: Calibration) -> dict[str, Any]:
        """The fields of the record with which predictions allow for the uncertainty of the fit."""
        return {}

    def law_advice(self, concern: str) -> str:
        """A sentence on an error law that may explain the concern with this name, or ""."""
        return ""

    def checked_name(self, number: int) -> str:
        """The name of one of the quantities in the model's `Residuals`."""
        return f"column {self.feature(number)}"

    def checked_value(self, number: int, value: float) -> float:
        """A value of that quantity, in the user's units."""
        return value

    def feature(self, column: int | np.integer) -> str:
        return column_label(self.feature_names, column)


def lengthened(fit: Fit, calibration: Calibration, *keys: str) -> dict[str, Any]:
    """The record's calibration, with these estimates' Wald intervals as long as their profiles'.

    The two are compared at two standard errors.
    """
    cut_offs = 2.0**2 * fit.table.mask(dict.fromkeys(keys, np.array(True)))
    low, high = profile_intervals(Louis(fit), [], cut_offs, n_jobs=1).T
    with np.errstate(divide="ignore", invalid="ignore"):
        factors = (high - low) / (4 * calibration.model_errors)
    return {"calibration": calibration._replace(least_factor=np.nan_to_num(factors, posinf=0))}


def _weigh(model: Mixture, params: Array, block: Block) -> tuple[Array, Array]:
    """As `NumpyBackend.weigh`, with the likelihood of a unit that has passed any selection."""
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
            log_likelihood, memberships = weigh(block)
            weight = block.weight[0]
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
