"""What every estimator can do: fit, compare, and say how sure its estimates are."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils.validation import check_is_fitted

from .._data.labels import check_columns, input_names
from .._data.meta_estimators import refuse_lost_keywords
from .._engine.core.table import Table
from .._engine.execution import progress
from .._engine.execution.rows import Rows
from .._engine.execution.threads import one_blas_thread
from .._engine.execution.work import shared_out
from .._inference.fit import Fit
from .._saving import Saved
from .._typing import Array, Arrays
from . import diagnostics, normal, settings
from .fitting import Solution, fitted_attributes, solved, stopping
from .intervals import Interval, Request, Training, asked_for
from .problem import Problem, Query
from .reader import Arguments, read_measurements, weighted_rows
from .record import Record
from .report import Summary, effects, summarise
from .report.concerns import Description, Wording

AnyRecord = TypeVar("AnyRecord", bound=Record)

_WITHOUT = {
    "sample_error_var": "exact values, pass sample_error_var=0. Errors can also come inside "
    "Measurements, as AttachErrors makes them",
    "offset": "no offset, pass offset=0",
    "trials": "a single trial, pass trials=1",
    "groups": "that every row stands alone, pass groups=np.arange(len(X))",
}


class BaseMixture(Saved, BaseEstimator, Generic[AnyRecord]):
    """The tools of all estimators.

    A subclass names its `Problem`, its `Record` and its per-row keywords, and defines `fit`,
    `_query` and `_table`. The other private methods are there to be overridden where needed.
    """

    _problem_type: ClassVar[type[Problem]]
    _record_type: type[AnyRecord]
    _keywords: ClassVar[tuple[str, ...]] = ("sample_error_var", "sample_weight")
    _n_starts = 32
    """The most starts that n_init="auto" stands for."""
    _is_screened = False
    """Whether it is a candidate's short fit, of which only the criteria are read."""
    _is_pooled = False
    """Whether its rows are many data sets, one after the other, and so must keep their order."""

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
    diagnostics_: dict[str, str]
    _state: dict[str, Any]
    """The `_record`, in the plain form in which it is saved."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if hasattr(self, "_state"):
            self._state = self._record_type.completed(self._state)

    def aic(self, X: Any, y: Any = None, **keywords: Any) -> float:
        """Akaike's criterion, -2 ℓ + 2 p for p free parameters. Lower is better.

        It takes the rows and the per-row keywords as `score` does.
        """
        return self._criteria(X, self._wanted(y), **keywords)["aic"]

    def bic(self, X: Any, y: Any = None, **keywords: Any) -> float:
        """The Bayesian criterion, -2 (ℓ - ``sliver_gain_``) + p log n. Lower is better.

        It takes the rows and the per-row keywords as `score` does. n counts the rows with a value.
        """
        return self._criteria(X, self._wanted(y), **keywords)["bic"]

    def icl(self, X: Any, y: Any = None, **keywords: Any) -> float:
        """`bic` plus twice the entropy of the memberships: it favours separate components."""
        return self._criteria(X, self._wanted(y), **keywords)["icl"]

    @one_blas_thread()
    def confidence_intervals(
        self,
        X: Any = None,
        y: Any = None,
        *,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        parameters: Any = None,
        **keywords: Any,
    ) -> Arrays:
        """An interval for every parameter.

        Parameters
        ----------
        X, y : default=None
            The training rows as `fit` had them. Only profile intervals need them.
        level : float, default=0.95
        method : {"profile", "wald", "bootstrap"}, default=None
            "profile" if the rows are given, else "wald". Profile likelihood is the one to report.
            Wald intervals are symmetric in the logit of a weight and the log of a variance. Both
            have a small-sample correction. "bootstrap" gives percentiles of ``bootstrap_samples_``.
        robust : "auto" or bool, default="auto"
            Whether the intervals follow ``robust_standard_errors_``. "auto" widens them to those
            when the rows scatter more than the model allows. With sampling weights they always do.
        parameters : list of str, default=None
            Keys such as ``"means"``, names in a summary, or entries of ``parameter_names_``. The
            others are NaN, and are not profiled.
        **keywords
            The per-row keywords that `fit` had, such as ``sample_error_var``.

        Returns
        -------
        intervals : dict of arrays
            Keyed like ``standard_errors_``, with a last axis (low, high).
        """
        training = self._training(X, self._wanted(y), **keywords)
        return Request(self, training, level, method, robust).of_estimates(parameters)

    def summary(
        self,
        X: Any = None,
        y: Any = None,
        *,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        parameters: Any = None,
        **keywords: Any,
    ) -> Summary:
        """The estimates with their uncertainty, the fit's statistics, and what should worry you.

        Parameters
        ----------
        X, y, **keywords
            The training rows as `confidence_intervals` takes them, for profile intervals. Without
            them the intervals are Wald's.
        level, method, robust, parameters
            As in `confidence_intervals`. Only the rows of ``parameters`` are printed. The mixture
            of a noisy X is listed only where that names it, as in ``["coef", "means", "stds"]``.

        Returns
        -------
        summary : Summary
            It prints as text, shows as HTML in a notebook, and has ``to_frame()``.
        """
        check_is_fitted(self)
        rows = self._training(X, y, **keywords)
        description = self._describe().asked_for(parameters)
        intervals = None
        if rows or method or hasattr(self, "standard_errors_"):
            with one_blas_thread():
                request = Request(self, rows, level, method, robust)
                intervals = request.for_summary(description.parameters, effects(self, description))
        table = self._table()
        asked = table.published(table.unflatten(asked_for(self, description.parameters)), np.copy)
        return summarise(self, description, intervals, asked, level)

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

    @one_blas_thread()
    def p_value(
        self,
        function: Callable[[Any], Any],
        X: Any = None,
        y: Any = None,
        *,
        value: Any = 0.0,
        robust: bool | str = "auto",
        **keywords: Any,
    ) -> float:
        """The two-sided p-value for the hypothesis that a number from the fit equals ``value``.

        It is below 0.05 exactly when the 95% `interval` leaves the value out, and so for any level.

        Parameters
        ----------
        function : callable
            As in `interval`. If it returns several numbers, as ``lambda m: m.coef_`` does, they
            are tested jointly. That gives NaN if one of them has no standard error.
        X, y : default=None
            As in `interval`.
        value : float or array-like, default=0.0
            One for all the numbers, or one for each.
        robust : "auto" or bool, default="auto"
        **keywords
            As in `interval`.

        Returns
        -------
        p_value : float
        """
        training = self._training(X, self._wanted(y), **keywords)
        return Request(self, training, 0.95, None, robust).p_value(function, value)

    # What a model provides.

    def _read(self, X: Any, y: Any, keywords: dict[str, Any], fitted: AnyRecord) -> Arguments:
        """A method's arguments, read as the ``fitted`` rows were."""
        return read_measurements(X, y, keywords, fitted)

    def _query(self, X: Any, y: Any = None, **keywords: Any) -> Query:
        """New rows with the fitted model, which is rebuilt from the public attributes."""
        raise NotImplementedError

    def _table(self) -> Table:
        """The table of the fitted model's estimates."""
        raise NotImplementedError

    def _solved(self, problem: Any, seed: int) -> Solution:
        """The maxima of the problem, or of the one that the model chooses in its place."""
        return solved(self, problem, seed)

    def _wording(self) -> Wording:
        return Wording(self._record.model_type, "with known errors", {}, "")

    def _with_derived(self, arrays: Arrays) -> Arrays:
        """Arrays keyed like the attributes, with the estimates that are no attribute added."""
        return arrays

    def _to_draw(self) -> Arrays:
        """The estimates, with NaN for any location that no row has shown."""
        return self._estimates()

    def _vanished_variances(self) -> dict[int, Callable[[Any], float]]:
        """By owner, functions of a model: variances that are 0 in the fit, yet not listed."""
        return {}

    def _unbounded(self) -> Arrays:
        """Masks of the estimates that are arbitrary if the record says that any are."""
        return {}

    # Fitting.

    @property
    def _record(self) -> AnyRecord:
        return self._record_type.opened(self._state)

    def _is_warm(self) -> bool:
        """Whether a fit continues the last. The likelihood cannot be climbed out of a collapse."""
        fitted = hasattr(self, "_state") and "collapse" not in self.diagnostics_
        return bool(self.warm_start) and fitted

    def _problem(self, X: Any, y: Any = None, **keywords: Any) -> Problem:
        """The problem of a new fit."""
        earlier = self._record.carried_over() if self._is_warm() else self._record_type()
        return self._problem_type(self, self._read(X, y, keywords, earlier), earlier)

    @one_blas_thread()
    def _fit(self, X: Any, y: Any, **keywords: Any) -> Self:
        refuse_lost_keywords(self, keywords, y)
        problem = self._problem(X, y, **keywords)
        start = None
        if self._is_warm():
            self._check_same_model(problem, "warm_start=True continues")
            start = problem.restore(self._estimates(), self._record)
        with (
            progress.shown(bool(self.verbose)),
            shared_out(problem.model, problem.rows, self.n_jobs) as problem.rows,
        ):
            attributes = fitted_attributes(self, problem, start)
        diagnostics.warn(attributes["diagnostics_"], stacklevel=4)
        # One assignment, after all that can fail or be interrupted.
        kept = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        self.__dict__ = kept | attributes
        return self

    def _check_same_model(self, problem: Problem, purpose: str) -> None:
        before = [len(getattr(self, "weights_", [1])), self.n_features_in_, self._record.model_type]
        now = [problem.model.n_components, problem.n_features, problem.record.model_type]
        names = getattr(self, "feature_names_in_", None)
        if names is not None and problem.feature_names is not None:
            before += list(names)
            now += list(problem.feature_names)
        if before != now:
            raise ValueError(
                f"{purpose} the last fit, whose (n_components, n_features, type, features) were "
                f"{tuple(before)} and are now {tuple(now)}. Fit again, with warm_start=False."
            )

    # New rows.

    def _arguments(self, X: Any, y: Any, keywords: dict[str, Any]) -> Arguments:
        """New rows in the fit's units, with its columns and with those ``keywords`` that it had."""
        if not hasattr(self, "_state"):
            check_is_fitted(self)
        given = self._read(X, y, keywords, self._record)
        self._check_arguments(given, keywords)
        return given

    def _check_arguments(self, given: Arguments, needed: Iterable[str]) -> None:
        check_columns(self, given.X.n_true, given.X.true_names)
        record = self._record
        if record.laws:
            given.check_scales(*record.scales)
        fitted = record.keywords
        for name in needed:
            if fitted.get(name) and not given.keywords[name]:
                raise ValueError(
                    f"This model was fitted with {name}, so it needs {name} for these rows too. "
                    f"To mean {_WITHOUT[name]}."
                )

    def _wanted(self, y: Any) -> Any:
        """The argument y. A model that has none would ignore a misplaced level or weights."""
        if y is not None and isinstance(self, DensityMixin):
            raise TypeError(
                f"{type(self).__name__} has no y. Pass all but X by keyword, as in sample_weight=w."
            )
        return y

    def _all_keywords(self, keywords: dict[str, Any]) -> dict[str, Any]:
        """Every per-row keyword of `fit`, with None for those that are not given."""
        for name in keywords.keys() - self._keywords:
            raise TypeError(
                f"{type(self).__name__} got an unexpected keyword argument {name!r}. Its per-row "
                f"keywords are {', '.join(self._keywords)}."
            )
        return dict.fromkeys(self._keywords) | keywords

    def _query_weights(self, rows: Rows, sample_weight: Any) -> tuple[Rows, bool]:
        """`weighted_rows` for new rows. After sampling weights, whole ones are no copies either."""
        record = self._record
        weight_type = "sampling" if record.sampling else self.weight_type
        return weighted_rows(rows, weight_type, sample_weight is not None, record.weighted)

    def _require_y(self, y: Any, purpose: str) -> None:
        if y is None and self.__sklearn_tags__().target_tags.required:
            raise ValueError(f"{purpose} requires y to be passed, but the target y is None.")

    def _scored(self, X: Any, y: Any, **keywords: Any) -> Query:
        """`_query` for all that `fit` takes."""
        self._require_y(y, "A score")
        return self._query(X, y, **self._all_keywords(keywords))

    def _criteria(self, X: Any, y: Any, **keywords: Any) -> dict[str, float]:
        return self._scored(X, y, **keywords).criteria(self.n_parameters_, self.sliver_gain_)

    def _rng(self, random_state: Any) -> np.random.Generator:
        seed = settings.draw_seed(self.random_state if random_state is None else random_state)
        return np.random.default_rng(seed)

    # The estimates, and the training rows again.

    def _estimates(self) -> Arrays:
        """The fitted parameters, keyed like ``standard_errors_``."""
        keys = (attribute.key for attribute in self._table() if not attribute.root)
        return self._with_derived({key: getattr(self, f"{key}_") for key in keys})

    def _describe(self) -> Description:
        record = self._record
        return Description(
            entries=self._table().entries(input_names(self, None).tolist()),
            estimates=self._estimates(),
            wording=self._wording(),
            with_errors=record.keywords.get("sample_error_var", False),
            sampling=record.sampling,
            bootstrap=record.bootstrap,
            checks=record.checks,
            reml=record.reml,
            laws=record.laws,
        )

    def _training(self, X: Any, y: Any, **keywords: Any) -> Training:
        """What reads the training rows as the problem that the fit solved, if any are given."""
        keywords = self._all_keywords(keywords)
        if X is None and y is None:
            return None
        self._require_y(y, "A profile on the training rows")
        return lambda: self._problem_type(self, self._arguments(X, y, keywords), self._record)

    def _restored(self, problem: Problem) -> Fit:
        """The fit on its training rows, which the problem must hold."""
        self._check_same_model(problem, "Profile intervals are those of")
        params = problem.restore(self._estimates(), self._record)
        fit = problem.fit_at(params, stopping(self, problem))
        (penalty,) = normal.penalty(fit, params[None])
        found = fit.sums.log_likelihood[0] + penalty
        same = np.isclose(found, self.log_likelihood_, rtol=1e-7, atol=1e-5 * problem.n_samples)
        same &= problem.n_parameters == self.n_parameters_
        if not same and "collapse" not in self.diagnostics_:
            raise ValueError(
                "Profile intervals need the training rows, with the keywords and parameters that "
                f"fit had. These give a log-likelihood of {found:.8g} with {problem.n_parameters} "
                f"parameters, and the fit has {self.log_likelihood_:.8g} with {self.n_parameters_}."
                " Without those rows, pass method='wald'."
            )
        if same and not np.isclose(penalty, self._record.penalty, rtol=0.02, atol=0.01):
            raise ValueError(
                "Profile intervals need the regularization and weight_prior that fit had. Set them "
                "back, or fit again."
            )
        return fit
