"""What the estimators have in common."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from .._core.table import Table
from .._execution import progress
from .._execution.rows import Rows
from .._execution.tasks import shared_out
from .._execution.threads import one_blas_thread
from .._inference.calibration import Calibration
from .._inference.fit import Fit
from .._input.features import input_names
from .._report import Summary, summarise
from .._report.description import Description, Wording
from .._saving import Saved
from .._typing import Array, Arrays
from . import diagnostics, settings
from .fitting import fitted_attributes
from .intervals import Interval, Request, Training
from .problem import Problem, Query
from .searching import stopping
from .weights import weighted_rows

_WARM = ("units", "y_unit", "background")
_WITHOUT = {
    "sample_error_var": "exact values, pass sample_error_var=0",
    "offset": "no offset, pass offset=0",
    "trials": "a single trial, pass trials=1",
    "groups": "that every row stands alone, pass groups=np.arange(len(X))",
}


class BaseMixture(Saved, BaseEstimator):
    """Fitting and intervals, for a subclass that turns its input into a `Problem`."""

    _n_starts = 32
    """What n_init="auto" stands for, unless the problem is large."""

    n_components: Any
    warm_start: bool
    weight_type: str
    n_jobs: int | None
    random_state: Any
    verbose: int

    weights_: Array
    log_likelihood_: float
    sliver_gain_: float
    n_parameters_: int
    n_features_in_: int
    local_maxima_: Arrays
    standard_errors_: Arrays
    bootstrap_samples_: Arrays
    bootstrap_standard_errors_: Arrays
    diagnostics_: dict[str, str]
    _state: dict[str, Any]

    def summary(
        self,
        *training: Any,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        parameters: Any = None,
        **keywords: Any,
    ) -> Summary:
        """The estimates with their uncertainty, the fit's statistics, and what should worry you.

        Parameters
        ----------
        *training, **keywords
            The training rows as `confidence_intervals` takes them, for profile intervals. Without
            them the intervals are Wald's.
        level, method, robust, parameters
            As in `confidence_intervals`.

        Returns
        -------
        summary : Summary
            It prints as text, shows as HTML in a notebook, and has ``to_frame()``.
        """
        check_is_fitted(self)
        rows = self._training(*training, **keywords)
        intervals = None
        if rows or method or hasattr(self, "standard_errors_"):
            with one_blas_thread():
                intervals = Request(self, rows, level, method, robust).for_summary(parameters)
        return summarise(self, self._describe(), intervals, level)

    @one_blas_thread()
    def interval(
        self,
        function: Callable[[Any], Any],
        X: Any = None,
        y: Any = None,
        *,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        **keywords: Any,
    ) -> Interval:
        """An interval for any number that follows from the fit.

        Parameters
        ----------
        function : callable
            From a model with the fitted attributes to one number, as in
            ``lambda m: m.means_[1, 0] - m.means_[0, 0]``. It is called many times, with the
            attributes changed, and should be continuous in them.
        X, y : default=None
            The training rows as `fit` had them. With them the interval is by profile likelihood,
            which is the one to report.
        level : float, default=0.95
        method : {"profile", "wald", "bootstrap"}, default=None
        robust : "auto" or bool, default="auto"
            As in `confidence_intervals`.
        **keywords
            The per-row keywords that `fit` had, such as ``sample_error_var``.

        Returns
        -------
        interval : named tuple (estimate, standard_error, low, high)
            The standard error is the delta method's, on the sandwich if the interval was widened,
            or else the replicates'. It is NaN if the number rests on an estimate that has none.
        """
        training = self._training(X, y, **keywords)
        return Request(self, training, level, method, robust).of_function(function)

    def _training(self, X: Any = None, y: Any = None, **keywords: Any) -> Training:
        """What reads the training rows, if any are given."""
        raise NotImplementedError

    @property
    def _calibration(self) -> Calibration | None:
        kept = self._state["calibration"]
        return kept and Calibration(**kept)

    def _vanished_variances(self) -> dict[int, Callable[[Any], float]]:
        """By owner, functions of a model: variances that are 0 in the fit, yet not listed."""
        return {}

    def _dependents(self, problem: Problem | None) -> dict[str, Callable[[Any], Any]]:
        """Attributes that are no estimates but change with them, as functions of a model."""
        return {}

    def _unbounded(self) -> Arrays:
        """Masks of the estimates that the fit has found the data to say nothing about."""
        return {}

    def _query_weights(self, rows: Rows, sample_weight: Any) -> tuple[Rows, bool]:
        """`weighted_rows` for new rows. After sampling weights, whole ones are no copies either."""
        weight_type = "sampling" if self._state["sampling"] else self.weight_type
        return weighted_rows(rows, weight_type, sample_weight is not None, self._state)

    def _table(self) -> Table:
        """The table of the fitted model, rebuilt from the attributes and ``_state``."""
        raise NotImplementedError

    def _wording(self) -> Wording:
        return Wording(self._state["model_type"], "with known errors", {}, "")

    def _with_derived(self, arrays: Arrays) -> Arrays:
        """Arrays keyed like the attributes, with the estimates that are no attribute added."""
        return arrays

    def _estimates(self) -> Arrays:
        """The fitted parameters, keyed like ``standard_errors_``."""
        keys = (attribute.key for attribute in self._table() if not attribute.root)
        return self._with_derived({key: getattr(self, f"{key}_") for key in keys})

    def _describe(self) -> Description:
        return Description(
            self._table().entries(input_names(self, None).tolist()),
            self._estimates(),
            self._wording(),
            bool(self._state["keywords"].get("sample_error_var")),
            self._state["sampling"],
            self._state["bootstrap"],
            self._state["checks"],
        )

    def _is_warm(self) -> bool:
        """A collapsed fit is no start: the likelihood cannot be climbed out of it."""
        fitted = hasattr(self, "_state") and "collapse" not in self.diagnostics_
        return bool(self.warm_start) and fitted

    def _earlier_state(self, afresh: bool) -> dict[str, Any]:
        """The last fit's ``_state``. A warm start takes only its units and its background."""
        if not afresh:
            return getattr(self, "_state", {})
        return {key: self._state.get(key) for key in _WARM if self._is_warm()}

    def _check_same_model(self, problem: Problem, purpose: str) -> None:
        before: tuple[Any, ...] = len(self.weights_), self.n_features_in_, self._state["model_type"]
        now: tuple[Any, ...] = (
            problem.model.n_components,
            problem.n_features,
            problem.state["model_type"],
        )
        names = getattr(self, "feature_names_in_", None)
        if names is not None and problem.feature_names is not None:
            before = (*before, *names)
            now = (*now, *problem.feature_names)
        if before != now:
            raise ValueError(
                f"{purpose} the last fit, whose (n_components, n_features, type, features) were "
                f"{before} and are now {now}. Fit again, with warm_start=False."
            )

    def _fit(self, problem: Problem) -> Self:
        if self._is_warm():
            self._check_same_model(problem, "warm_start=True continues")
        with (
            progress.shown(bool(self.verbose)),
            shared_out(problem.model, problem.rows, self.n_jobs) as problem.rows,
        ):
            attributes = fitted_attributes(self, problem, self._is_warm())
        diagnostics.warn(attributes["diagnostics_"], stacklevel=3)
        # One assignment, after all that can fail or be interrupted.
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = kept | attributes
        return self

    def _params_in(self, problem: Problem) -> Array:
        return problem.restore(self._estimates(), self._state)

    def _rivals_in(self, problem: Problem) -> list[Array]:
        """The parameters (K, q) of each of the lower ``local_maxima_``."""
        maxima = self.local_maxima_
        return [
            problem.restore({name: rows[row] for name, rows in maxima.items()}, self._state)
            for row in range(1, len(maxima["count"]))
        ]

    def _restored(self, problem: Problem) -> Fit:
        """The fit on its training rows, which the problem must hold."""
        self._check_same_model(problem, "Profile intervals are those of")
        fit = Fit(
            problem.model,
            problem.rows,
            self._params_in(problem),
            stopping(self, problem),
            problem.sampling,
        )
        (penalty,) = fit.model.penalty(fit.params[None])
        found = fit.sums.log_likelihood[0] + penalty
        same = np.isclose(found, self.log_likelihood_, rtol=1e-7, atol=1e-5 * problem.n_samples)
        same &= problem.n_parameters == self.n_parameters_
        if not same and "collapse" not in self.diagnostics_:
            raise ValueError(
                "Profile intervals need the training rows, with the keywords and parameters that "
                f"fit had. These give a log-likelihood of {found:.8g} with {problem.n_parameters} "
                f"parameters, and the fit has {self.log_likelihood_:.8g} with {self.n_parameters_}."
            )
        if same and not np.isclose(penalty, self._state["penalty"], rtol=0.02, atol=0.01):
            raise ValueError(
                "Profile intervals need the regularization and weight_prior that fit had. Set them "
                "back, or fit again."
            )
        return fit

    @one_blas_thread()
    def _confidence_intervals(
        self, training: Training, level: float, method: str | None, robust: Any, parameters: Any
    ) -> Arrays:
        return Request(self, training, level, method, robust).of_estimates(parameters)

    def _criteria(self, query: Query) -> dict[str, float]:
        return query.criteria(self.n_parameters_, self.sliver_gain_)

    def _require_keywords(self, keywords: dict[str, Any]) -> None:
        """Raise if a per-row keyword that the fit had is None now."""
        for name, value in keywords.items():
            if value is None and self._state["keywords"].get(name):
                raise ValueError(
                    f"This model was fitted with {name}, so it needs {name} for these rows too. "
                    f"To mean {_WITHOUT[name]}."
                )

    def _rng(self, random_state: Any) -> np.random.Generator:
        seed = settings.draw_seed(self.random_state if random_state is None else random_state)
        return np.random.default_rng(seed)
