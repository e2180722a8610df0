"""`HeteroscedasticGaussianMixture` as a density of measured rows."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._compiled.backend import with_backend
from .._core.frame import Frame
from .._core.mixing import weights_attributes
from .._core.mixture import Mixture
from .._core.selected import SelectedMixture
from .._core.table import SHARED, Table
from .._execution.costs import pass_cost
from .._execution.rows import Rows
from .._gaussian.components import GaussianComponents
from .._gaussian.measured import standardise
from .._gaussian.posterior import (
    hidden_components,
)
from .._gaussian.structure import Structure
from .._gaussian.table import gaussian_attributes
from .._input.features import check_columns, input_names
from .._linalg.spreads import is_singular, nullity
from .._pipeline.lost_keywords import refuse_lost_keywords
from .._pipeline.observations import Observations, read_observations, refuse_errors_as_y
from .._report.description import Wording
from .._typing import Array, Arrays
from . import settings
from .base import BaseMixture
from .gaussian_faults import reweighted
from .gaussian_inputs import sampling_errors
from .gaussian_problem import GaussianProblem, mixture_of
from .intervals import Training
from .measured_rows import MeasuredRows, measured_rows
from .problem import Problem, Query
from .windows import Reach, with_selection

_NO_WEIGHT = 1e-6
_ERRORS = {"sample_error_var": True}
_ERRORS_AND_WEIGHTS = _ERRORS | {"sample_weight": True}


class GaussianDensity(DensityMixin, BaseMixture):
    """Fitting, and all that concerns measured rows. Its subclass adds their true values."""

    __metadata_request__fit: ClassVar = _ERRORS_AND_WEIGHTS
    __metadata_request__score: ClassVar = _ERRORS_AND_WEIGHTS
    __metadata_request__predict: ClassVar = _ERRORS
    __metadata_request__predict_proba: ClassVar = _ERRORS

    backend: str

    means_: Array
    covariances_: Array
    error_scale_: float

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Self:
        """Find the highest maximum of the likelihood, and measure its uncertainty.

        A fit that fails or is interrupted leaves the estimator as it was.

        Parameters
        ----------
        X : array-like of shape (n, d), or Measurements
            The measured values. With errors, (n,) is one feature.
        y : ignored
        sample_error_var : float or array-like, default=None
            The error variances. Without them this is an ordinary Gaussian mixture.
        sample_weight : array-like of shape (n,), default=None
            Copies of each row, or sampling weights: see ``weight_type``.

        Returns
        -------
        self
        """
        keywords = {"sample_error_var": sample_error_var, "sample_weight": sample_weight}
        refuse_lost_keywords(self, keywords)
        return self._fit(self._problem(X, y, **keywords, afresh=True))

    def fit_predict(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Array:
        """`fit`, then `predict` for the same rows."""
        self.fit(X, y, sample_error_var=sample_error_var, sample_weight=sample_weight)
        return self.predict(X, sample_error_var=sample_error_var)

    def predict(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The most probable component of each row, of shape (n,); -1 for a background."""
        labels = self._unselected(X, sample_error_var).per_row(lambda _, r: r.argmax(axis=1))
        return np.where(labels < len(self.weights_), labels, -1)

    def predict_proba(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The probability of each component given a row and its error, of shape (n, K).

        A background has one more column, the last.
        """
        return self._unselected(X, sample_error_var).per_row(lambda _, memberships: memberships)

    def score_samples(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The log-density of each row, of shape (n,). With errors of 0, that of the true values.

        For rows with bounds or a completeness, it is the density among those that are selected.
        Raises if a component has no such density, because its covariance is singular.
        """
        measured = self._measured(X, None, sample_error_var, None)
        query = self._query_of(measured)
        self._require_density(measured)
        return query.per_row(lambda log_density, _: log_density)

    def score(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> float:
        """The weighted mean of `score_samples`."""
        measured = self._measured(X, y, sample_error_var, sample_weight)
        return self._query_of(measured).totals().log_likelihood / measured.total_weight

    def aic(self, X: Any, *, sample_error_var: Any = None, sample_weight: Any = None) -> float:
        """Akaike's criterion, -2 ℓ + 2 p for p free parameters. Lower is better."""
        query = self._query(X, None, sample_error_var, sample_weight)
        return self._criteria(query)["aic"]

    def bic(self, X: Any, *, sample_error_var: Any = None, sample_weight: Any = None) -> float:
        """The Bayesian criterion, -2 (ℓ - ``sliver_gain_``) + p log n. Lower is better.

        n counts the rows with a value.
        """
        query = self._query(X, None, sample_error_var, sample_weight)
        return self._criteria(query)["bic"]

    def icl(self, X: Any, *, sample_error_var: Any = None, sample_weight: Any = None) -> float:
        """`bic` plus twice the entropy of the memberships: it favours separate components."""
        query = self._query(X, None, sample_error_var, sample_weight)
        return self._criteria(query)["icl"]

    def sample(
        self, n_samples: int = 1, *, sample_error_var: Any = None, random_state: Any = None
    ) -> tuple[Array, Array]:
        """Draw rows from the fitted mixture, in random order. They have passed no selection.

        Parameters
        ----------
        n_samples : int, default=1
        sample_error_var : float or array-like, default=None
            Errors to add to the true values. An infinite variance gives NaN.
        random_state : int, RandomState or Generator, default=None
            The estimator's, if None.

        Returns
        -------
        X : ndarray of shape (n_samples, d)
        labels : ndarray of shape (n_samples,)
            -1 for a background.
        """
        check_is_fitted(self)
        settings.check_integer("n_samples", n_samples, 1)
        d = self.n_features_in_
        names = getattr(self, "feature_names_in_", None)
        template = sampling_errors(sample_error_var, (n_samples, d), names, self._state["units"])
        measured = measured_rows(template, None, self.error_scale_)
        model, _, params = self._model(measured, Frame(np.zeros(d), np.ones(d)))
        block = measured.rows.gather()
        drawn, labels = model.simulate(params, block, 1, self._rng(random_state))
        values, missing = drawn.data.values, drawn.data.missing
        values = values if missing is None else np.where(missing, np.nan, values)
        return np.ascontiguousarray(values[:, 0].T), np.where(
            labels[0] < len(params), labels[0], -1
        )

    def confidence_intervals(
        self,
        X: Any = None,
        *,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        parameters: Any = None,
    ) -> Arrays:
        """An interval for every parameter.

        Parameters
        ----------
        X, sample_error_var, sample_weight : default=None
            The training rows as `fit` had them. Only profile intervals need them.
        level : float, default=0.95
        method : {"profile", "wald", "bootstrap"}, default=None
            "profile" if X is given, else "wald". Profile likelihood is the one to report. Wald
            intervals are symmetric in the logit of a weight and the log of a variance. Both have a
            small-sample correction. "bootstrap" gives percentiles of ``bootstrap_samples_``.
        robust : "auto" or bool, default="auto"
            Whether the intervals follow ``robust_standard_errors_``. "auto" widens them to those
            when the rows scatter more than the model allows. With sampling weights they always do.
        parameters : list of str, default=None
            Keys such as ``"means"``, or entries of ``parameter_names_``. The others are NaN, and
            are not profiled.

        Returns
        -------
        intervals : dict of arrays
            Keyed like ``standard_errors_``, with a last axis (low, high).
        """
        training = self._training(X, sample_error_var=sample_error_var, sample_weight=sample_weight)
        return self._confidence_intervals(training, level, method, robust, parameters)

    def _training(  # type: ignore[override]
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> Training:
        def read() -> GaussianProblem:
            self._observations(X, sample_error_var)
            return self._problem(X, y, sample_error_var, sample_weight)

        return None if X is None else read

    def _problem(
        self,
        X: Any,
        y: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        afresh: bool = False,
    ) -> GaussianProblem:
        units = self._earlier_state(afresh).get("units")
        observations = read_observations(X, sample_error_var, units)
        refuse_errors_as_y(y, observations, warn=afresh)
        earlier = None if afresh else self._earlier_state(afresh)
        return GaussianProblem(self, observations, sample_weight, earlier)

    def _observations(self, X: Any, sample_error_var: Any) -> Observations:
        """New rows, checked against the fit and in its units."""
        observations = read_observations(X, sample_error_var, self._state["units"])
        self._check_query(observations)
        return observations

    def _check_query(self, observations: Observations) -> None:
        check_columns(self, observations.n_true, observations.true_names)
        self._require_keywords({"sample_error_var": observations.error_var})

    def _measured(
        self, X: Any, y: Any, sample_error_var: Any, sample_weight: Any, per_row: bool = False
    ) -> MeasuredRows:
        check_is_fitted(self)
        refuse_lost_keywords(self, {"sample_error_var": sample_error_var})
        observations = self._observations(X, sample_error_var)
        refuse_errors_as_y(y, observations)
        return measured_rows(observations, sample_weight, self.error_scale_, per_row=per_row)

    @property
    def _structure(self) -> Structure:
        name, *options = map(self._state.get, ("model_type", "shared_means", "fits_error_scale"))
        return Structure(str(name), self.n_features_in_, *map(bool, options))

    @property
    def _unobserved(self) -> Array:
        """The features (K, d) that each component's training rows never showed."""
        mask = self._state["unobserved"]
        return np.zeros(np.shape(self.means_), dtype=bool) if mask is None else mask

    def _require_density(self, measured: MeasuredRows) -> None:
        """Raise if no row could show a component, whose mass would then be missing unnoticed."""
        if (
            measured.first_exact_row is None
            or measured.projected
            or "collapse" in self.diagnostics_
        ):
            return
        structure, weights = self._structure, np.asarray(self.weights_)
        packed = structure.from_attribute(np.asarray(self.covariances_), len(weights))
        singular = is_singular(structure.blocks(packed)).any(axis=1) & (weights > _NO_WEIGHT)
        if not singular.any():
            return
        find = partial(
            hidden_components, structure.matrices(packed[singular]), measured.shared_error
        )
        for k in np.flatnonzero(singular)[np.all(measured.rows.map(find), axis=0)]:
            raise ValueError(
                f"The true values have no density: component {k} has a singular covariance, so its "
                f"weight of {weights[k]:.2g} lies on a point, line or plane. Pass a small positive "
                "sample_error_var to smooth it, or draw from the model with sample."
            )

    def _model(
        self, measured: MeasuredRows, frame: Frame | None = None, selection: Any = None
    ) -> tuple[Mixture, GaussianComponents, Array]:
        """The fitted mixture, rebuilt from the public attributes, with its parameters."""
        frame, background = frame or self._frame, self._state["background"]
        return mixture_of(
            self._structure, frame, self._known_estimates(), measured, background, selection
        )

    @property
    def _frame(self) -> Frame:
        return Frame(self._state["centre"], self._state["scale"])

    def _known_estimates(self) -> Arrays:
        if np.isnan(self.means_).any():
            raise ValueError(
                "means_ holds NaN. condition gives that for a feature that the object's component "
                "never showed in the training rows, about which the model says nothing."
            )
        estimates, counted = self._estimates(), self._state["counted"]
        return estimates if counted is None else estimates | reweighted(estimates, 1 / counted)

    def _as_attributes(self, estimates: Arrays) -> Arrays:
        return estimates | reweighted(estimates, self._state["counted"])

    def _params_in(self, problem: Problem) -> Array:
        return problem.restore(self._known_estimates(), self._state)

    def _dependents(self, problem: Problem | None) -> dict[str, Callable[[Any], Any]]:
        def chances(model: Any) -> Array:
            """The shares of a few typical rows, which differ from those of all by a constant."""
            if problem is None or not isinstance(problem.model, SelectedMixture):
                raise TypeError(
                    "Under a selection, an interval of selected_weights_ needs the training rows."
                )
            params = problem.restore(model._known_estimates(), self._state)
            return problem.model.selected_shares(params[None])[0]

        def selected_weights(model: Any) -> Array:
            if not self._state["selected"]:
                return model.weights_
            return self.selected_weights_ * (chances(model) / chances(self))

        return {"selected_weights_": selected_weights}

    def _unbounded(self) -> Arrays:
        shares = () if self._state["counted"] is None else ("weights", "background_weight")
        return dict.fromkeys(shares, np.array(True))

    def _reach(self, measured: MeasuredRows) -> Reach | None:
        """That of the fit if it had one, so that a row's score does not depend on the others."""
        if measured.completeness is None:
            return None
        kept = self._state["reach"]
        if kept is not None and len(kept["centre"]) == measured.n_measured:
            return Reach(**kept).holding(measured)
        if measured.projected:
            return Reach.of(measured)
        reach = 6 * np.sqrt(self._variances(self.covariances_))
        box = np.array([(self.means_ - reach).min(axis=0), (self.means_ + reach).max(axis=0)])
        return Reach(box, *self._frame[:2]).holding(measured, always=True)

    def _query_of(self, measured: MeasuredRows, selected: bool = True) -> Query:
        measured, selection = (
            with_selection(measured, self._reach(measured)) if selected else (measured, None)
        )
        model, components, params = self._model(measured, selection=selection)
        rows = measured.rows.apply(partial(standardise, frame=components.frame))
        return Query(self._for_one_pass(model, rows), params, rows, n_jobs=self.n_jobs)

    def _for_one_pass(self, model: Mixture, rows: Rows) -> Mixture:
        return with_backend(model, self.backend, pass_cost(model, rows.n_units))

    def _unselected(self, X: Any, sample_error_var: Any) -> Query:
        """For memberships, which no selection changes."""
        return self._query_of(self._measured(X, None, sample_error_var, None), selected=False)

    def _query(
        self, X: Any, y: Any = None, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Query:
        measured = self._measured(X, y, sample_error_var, sample_weight)
        rows, sampling = self._query_weights(measured.rows, sample_weight)
        return self._query_of(measured._replace(rows=rows))._replace(sampling=sampling)

    def _variances(self, covariances: ArrayLike) -> Array:
        """The diagonals (..., K, d) of arrays shaped like ``covariances_``, or stacks."""
        packed = self._structure.from_attribute(np.asarray(covariances), len(self.weights_))
        return self._structure.variances(packed)

    def _with_derived(self, arrays: Arrays) -> Arrays:
        return arrays | {"stds": np.sqrt(self._variances(arrays["covariances"]))}

    def _table(self) -> Table:
        # A mixture from `condition` has no free parameters, and lists only its covariances.
        k, free = len(self.weights_), defaultdict(bool, self._state["free"])
        own = gaussian_attributes(
            self._structure, k, free["means"], free["covariances"], free["error_scale"]
        )
        weights, *rest = weights_attributes(
            k, free["weights"], self._state["background"] is not None
        )
        return Table((weights, *own, *rest))

    def _flat_components(self) -> Iterator[tuple[int, Array]]:
        """The components with an estimated spread that is singular, and their features without."""
        structure = self._structure
        packed = structure.from_attribute(self.covariances_, len(self.weights_))
        for k in np.flatnonzero(self._variances(self._state["free"]["covariances"])[:, 0]).tolist():
            if is_singular(structure.blocks(packed[k])).any():
                yield k, structure.variances(packed[k]) == 0

    def _wording(self) -> Wording:
        names, lacking = input_names(self, None), defaultdict(list)
        for k, flat in self._flat_components():
            where = (
                f" in {', '.join(names[flat])}"
                if flat.any()
                else " along a combination of features"
            )
            lacking["true spread" + where * (not flat.all())].append(k)
        return Wording(
            f"{self._structure.name} covariance"
            + ", shared means" * self._structure.shared_means
            + ", on a uniform background" * (self._state["background"] is not None)
            + ", before the selection" * self._state["selected"],
            "with known errors; the estimates describe the true values",
            lacking,
            "The measurement errors explain all of that scatter.",
        )

    def _vanished_variances(self) -> dict[int, Callable[[Any], float]]:
        """The largest of the eigenvalues that are 0, where no one feature shows that."""
        tied, found = self._structure.tied, dict[int, Callable[[Any], float]]()

        def eigenvalue(owner: int, place: int, model: Any) -> float:
            return np.linalg.eigvalsh(model.covariances_[... if tied else owner])[place]

        for k in (k for k, flat in self._flat_components() if not flat.any()):
            n_vanished = nullity(self.covariances_[... if tied else k])
            found[SHARED if tied else k] = partial(eigenvalue, k, int(n_vanished) - 1)
        return found
