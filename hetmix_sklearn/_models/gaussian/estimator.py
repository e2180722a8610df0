"""The methods of `HeteroscedasticGaussianMixture`."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..._data.checks import ROUNDING
from ..._data.containers import as_numeric
from ..._data.labels import input_names
from ..._data.measurements import Measurements
from ..._data.meta_estimators import refuse_lost_keywords
from ..._data.observations import read_observations
from ..._data.shapes import in_feature_order
from ..._engine.core.block import Block, Frame, map_arrays
from ..._engine.core.matrices import is_singular, nullity, outer
from ..._engine.core.mixing import MixingWeights, weights_attributes
from ..._engine.core.mixture import Mixture
from ..._engine.core.selected import SelectedMixture
from ..._engine.core.table import SHARED, Table
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import pass_cost, row_pass, threads_for
from ..._estimator import settings
from ..._estimator.base import BaseMixture
from ..._estimator.memory import remembered
from ..._estimator.mixing import labels_of
from ..._estimator.problem import Query
from ..._estimator.reader import Arguments
from ..._estimator.report.concerns import Wording
from ..._typing import Array, Arrays
from .background import Background
from .background_edges import rescaled
from .compiled.backend import with_backend
from .components import GaussianComponents
from .covariates import Covariates, Designs
from .faults import ALL_WEIGHTS
from .inputs import MeasuredRows, measured_rows, one_object
from .measured import standardise
from .posterior import (
    component_posteriors,
    denoise,
    feature_posteriors,
    hidden_components,
    read_contrast,
    without_unlikely_gaps,
)
from .predictive import Predictive, fingerprint, predictive_structure
from .problem import GaussianProblem, GaussianRecord, encoded, gaussian_components
from .published import published_attributes
from .selection import Reach, with_selection
from .structure import Structure, dof_of, gaussian_attributes
from .tracks import Tracks
from .univariate import Distribution, Terms, flat_terms
from .varying import slope_attributes

# A simulated density rests on this many rows, each drawn 100 times. It bounds the curve's noise.
_ROWS_SIMULATED = 4000
_KEPT_BY_CONDITION = (
    "error_scale_",
    "sliver_gain_",
    "converged_",
    "n_iter_",
    "n_parameters_",
    "n_samples_",
)
# The arrays with an entry for each component that only a model with covariates has.
_OF_COVARIATES = ("mean_coef", "spread_coef", "weight_intercept", "weight_coef", "has_fixed_weight")
_ERRORS = {"sample_error_var": True}
_ERRORS_AND_WEIGHTS = _ERRORS | {"sample_weight": True}


class BaseHeteroscedasticGaussianMixture(DensityMixin, BaseMixture[GaussianRecord]):
    """The methods of `hetmix_sklearn.HeteroscedasticGaussianMixture`."""

    _problem_type = GaussianProblem
    _record_type = GaussianRecord

    __metadata_request__fit: ClassVar = _ERRORS_AND_WEIGHTS
    __metadata_request__score: ClassVar = _ERRORS_AND_WEIGHTS
    __metadata_request__predict: ClassVar = _ERRORS
    __metadata_request__predict_proba: ClassVar = _ERRORS

    backend: str

    means_: Array
    covariances_: Array
    error_scale_: float
    tail_weight_: float
    _varied_from: tuple[Any, Any]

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
        return self._fit(X, y, sample_error_var=sample_error_var, sample_weight=sample_weight)

    @classmethod
    def from_parameters(
        cls, weights: Any, means: Any, covariances: Any, *, feature_names: Any = None
    ) -> Self:
        """A fitted model with given parameters, such as those published in a paper.

        It has no standard errors, and takes new rows with or without errors.

        Parameters
        ----------
        weights : array-like of shape (K,)
            They must sum to 1, but for rounding to two decimals.
        means : array-like of shape (K, d)
        covariances : array-like of shape (K, d, d), or shaped like another ``covariance_type``
            Variances, not standard deviations. With one feature, these and the means may be flat.
        feature_names : list of str, default=None
            If None, the names of the columns of ``means``, if it has any.

        Returns
        -------
        model : HeteroscedasticGaussianMixture
        """
        model = cls()
        model.__dict__.update(published_attributes(weights, means, covariances, feature_names))
        return model

    def fit_predict(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Array:
        """`fit`, then `predict` for the same rows."""
        self.fit(X, y, sample_error_var=sample_error_var, sample_weight=sample_weight)
        return self.predict(X, sample_error_var=sample_error_var)

    def predict(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The most probable component of each row, of shape (n,); -1 for a background."""
        query = self._query_of(self._measured(X, sample_error_var))
        return self._labels(query.per_row(lambda _, memberships: memberships.argmax(axis=1)))

    def predict_proba(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The probability of each component given a row and its error, of shape (n, K).

        A background has one more column, the last.
        """
        query = self._query_of(self._measured(X, sample_error_var))
        return query.per_row(lambda _, memberships: memberships)

    def score_samples(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The log-density of each row, of shape (n,). With errors of 0, that of the true values.

        For rows with bounds or a completeness, it is the density among those that are selected.
        Raises if a component has no such density, because its covariance is singular.
        """
        measured = self._measured(X, sample_error_var)
        query = self._selected_query(measured)
        self._require_density(measured)
        return query.per_row(lambda log_density, _: log_density)

    def score(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> float:
        """The weighted mean of `score_samples`."""
        given = self._new_rows(X, y, sample_error_var, sample_weight)
        totals = self._selected_query(self._rows_of(given)).totals()
        # A row with no value has the log-density 0, and counts too.
        weight = len(given.X.values) if given.weight is None else given.weight.sum(dtype=float)
        return totals.log_likelihood / float(weight)

    def sample(
        self,
        n_samples: int = 1,
        *,
        given: Any = None,
        sample_error_var: Any = None,
        random_state: Any = None,
    ) -> tuple[Array, Array]:
        """Draw rows from the fitted mixture, in random order. They have passed no selection.

        Parameters
        ----------
        n_samples : int, default=1
        given : Measurements, or a table of covariates, default=None
            The rows whose covariates the draws have, which a model with covariates needs. If there
            are ``n_samples`` of them, each is used once and in order; if not, at random.
        sample_error_var : float or array-like, default=None
            Errors to add to the true values. An infinite variance gives NaN.
        random_state : int, RandomState or Generator, default=None
            The estimator's, if None.

        Returns
        -------
        X : ndarray of shape (n_samples, d)
            NaN in a feature that the training rows of the row's component never showed.
        labels : ndarray of shape (n_samples,)
            -1 for a background.
        """
        check_is_fitted(self)
        settings.check_integer("n_samples", n_samples, 1)
        d = self.n_features_in_
        errors = in_feature_order(sample_error_var, "sample_error_var", self._names)
        template = read_observations(np.zeros((n_samples, d)), errors, self._record.units)
        measured = measured_rows(Arguments(template), self.error_scale_, tails=self.error_tails_)
        rng = self._rng(random_state)
        block = measured.rows.gather()
        if self._record.covariates:
            rows = self._given(given).rows.gather()
            if rows.n_rows != n_samples:
                rows = rows.units(rng.integers(rows.n_rows, size=n_samples))
            data = rows.data
            block = block.with_data(mean_design=data.mean_design, spread_design=data.spread_design)
            block = replace(block, weight_design=rows.weight_design)
        field = self._background and self._background._replace(strays=0.0)
        model, params = _mixture(
            self._structure,
            self._known_estimates(),
            Frame(np.zeros(d), np.ones(d)),
            field,
            measured._replace(designs=self._designs),
        )
        drawn, labels = model.simulate(params, block, 1, rng)
        labels = self._labels(labels[0])
        unobserved = self._unobserved[labels] & (labels[:, None] >= 0)
        known = drawn.data.present[:, 0].T & ~unobserved
        return np.where(known, drawn.data.values[:, 0].T, np.nan).copy(order="C"), labels

    def marginal(
        self, feature: Any = 0, *, given: Any = None, plug_in: bool = True
    ) -> Distribution:
        """The distribution of one feature's true values.

        For the uncertainty of a number that follows from it, use it inside `interval`, as in
        ``model.interval(lambda m: m.marginal().sf(4), X)``. Every number is NaN if the rows of some
        component never showed the feature.

        Parameters
        ----------
        feature : int, str or dict, default=0
            A dict gives the coefficients of a contrast, as in ``{"a": 1, "b": -1}``.
        given : Measurements, or a table of covariates, default=None
            The rows over whose covariates to average, which a model with covariates needs. With
            ``error_trend`` their errors count too. Their values play no part.
        plug_in : bool, default=True
            False averages over the uncertainty of the fit, as `prediction_interval` does.

        Returns
        -------
        distribution : Distribution
            With ``pdf``, ``cdf``, ``sf``, ``ppf``, ``mean``, ``std`` and ``interval``.
        """
        check_is_fitted(self)
        contrast = read_contrast(self, feature, bool(self._background))
        used = np.flatnonzero(contrast)
        structure, prior = self._prior(plug_in)
        weights = prior["weights"]
        spreads = structure.from_attribute(prior["covariances"], len(weights))
        variances = structure.variances(spreads)[:, used] @ contrast[used] ** 2
        if structure.is_matrix and len(used) > 1:
            variances = np.abs(contrast @ structure.matrices(spreads) @ contrast)
        unobserved = np.resize(self._unobserved[:, used].any(axis=1), len(weights)) & (weights > 0)
        terms = Terms(prior["means"] @ contrast, variances)
        rest = prior.get("background_weight", 0)
        if self._record.covariates:
            weights, *moments = self._tracks(given, contrast, plug_in)
            rest = weights[:, len(unobserved) :].sum()
            weights = weights[:, : len(unobserved)].ravel()
            terms = Terms(*map(np.ravel, moments))
        unobserved = np.resize(unobserved, len(weights))
        terms = terms._replace(means=np.where(unobserved, np.nan, terms.means))
        if background := self._background:
            weights = np.r_[weights, rest]
            terms = terms.followed_by(flat_terms(*background.box[:, used]))
        return Distribution(weights / weights.sum(), *terms)

    def prediction_interval(
        self, feature: Any = 0, level: float = 0.95, *, given: Any = None, plug_in: bool = False
    ) -> tuple[float, float]:
        """Where the true value of a new object lies, such as the effect in a new study.

        Parameters
        ----------
        feature : int, str or dict, default=0
            A dict gives the coefficients of a contrast, as in ``{"a": 1, "b": -1}``.
        level : float, default=0.95
        given : Measurements, or a table of covariates, default=None
            As in `marginal`. One row gives the interval at its covariates.
        plug_in : bool, default=False
            True takes the fitted parameters as known.

        Returns
        -------
        low, high : float
            NaN if the rows of some component never showed the feature.
        """
        settings.check_level(level)
        low, high = self.marginal(feature, given=given, plug_in=plug_in).interval(level)
        return float(low), float(high)

    def posterior(
        self, X: Any, feature: Any = 0, *, sample_error_var: Any = None, plug_in: bool = False
    ) -> Distribution:
        """The distribution of one feature's true value in each row, given all of the row.

        Parameters
        ----------
        X : array-like of shape (n, d), or Measurements
        feature : int, str or dict, default=0
            A dict gives the coefficients of a contrast, as in ``{"a": 1, "b": -1}``.
        sample_error_var : float or array-like, default=None
        plug_in : bool, default=False
            True takes the fitted parameters as known. A fit without standard errors always does.

        Returns
        -------
        distribution : Distribution
            Its methods give one number for each row. It also has ``false_sign_rate()``.
        """
        given = self._new_rows(X, None, sample_error_var)
        contrast = read_contrast(self, feature, bool(self._background))
        structure, prior = self._prior(plug_in)
        sets = self._predictive(plug_in)
        scales = (
            self.error_scale_ if sets is None or sets.error_scales is None else sets.error_scales
        )
        scales = np.repeat(scales, len(prior["weights"]) // np.size(scales))
        parts = []
        for scale in np.unique(scales):
            keys = prior.keys() & {"weights", "means", *_OF_COVARIATES}
            own = {key: prior[key][scales == scale] for key in keys}
            spreads = structure.from_attribute(prior["covariances"], len(scales))
            own["covariances"] = structure.to_attribute(spreads[scales == scale])
            share = own["weights"].sum() / (prior["weights"].sum() or 1) or 1
            own["weights"] = own["weights"] / share
            measured = self._rows_of(given, per_row=True, scale=scale)
            background = rescaled(self._record.background, 1 / scale)
            model, params = _mixture(structure, prior | own, self._frame, background, measured)
            unobserved = np.resize(self._unobserved, own["means"].shape)
            each_block = partial(
                feature_posteriors, model, params, unobserved, contrast, own["means"] @ contrast
            )
            weights, *terms = row_pass(model, measured.rows, each_block)
            parts.append((share * weights, *terms))
        return Distribution(*map_arrays(lambda *arrays: np.concatenate(arrays, axis=1), *parts))

    def denoise(
        self,
        X: Any,
        *,
        sample_error_var: Any = None,
        return_cov: bool = False,
        plug_in: bool = False,
    ) -> Array | tuple[Array, Array]:
        """Estimate the true value behind each row, missing features and limits included.

        A feature that the training rows of the row's component never showed comes back as NaN.

        Parameters
        ----------
        X : array-like of shape (n, d), or Measurements
        sample_error_var : float or array-like, default=None
        return_cov : bool, default=False
        plug_in : bool, default=False
            True leaves the uncertainty of the fit out of the covariances. A fit without standard
            errors always does.

        Returns
        -------
        means : ndarray of shape (n, d)
            The posterior means under the fitted parameters.
        covariances : ndarray of shape (n, d, d)
            The covariances of the true values about those, if ``return_cov``.
        """
        measured = self._measured(X, sample_error_var, per_row=True)
        model, params = self._model(measured)
        sets = self._predictive(plug_in)
        excess = sets.excess if sets else None
        if not (self._unobserved.any() or model.mixing.background):
            model = self._for_one_pass(model, measured.rows)
        each_block = partial(denoise, model, params, self._unobserved, return_cov, excess)
        with threads_for(model, self.n_jobs):
            means, *covariances = row_pass(model, measured.rows, each_block, by_backend=True)
        if return_cov and sets and sets.error_scales is not None:
            # True values scatter as they do under a typical scale, and about other means.
            scale = np.sqrt(sets.weights @ sets.error_scales**2)
            given = self._new_rows(X, None, sample_error_var)
            measured = self._rows_of(given, per_row=True, scale=scale)
            model, params = self._model(measured)
            each_block = partial(denoise, model, params, self._unobserved, True, excess)
            others, spreads = row_pass(model, measured.rows, each_block)
            covariances = [spreads + outer(others - means, others - means)]
        return (means, covariances[0]) if return_cov else means

    def condition(self, X: Any, *, sample_error_var: Any = None) -> Self:
        """The mixture over the true values of the features that one object lacks.

        Parameters
        ----------
        X : array-like of shape (d,) or (1, d), Measurements of one row, or dict
            The object's measurements, with NaN for the features wanted; or a dict from feature
            names or numbers to the values that are known.
        sample_error_var : float, array-like or dict, default=None
            As for one row, or a dict like X. Entries of the wanted features are ignored. After a
            fit with errors, pass 0 for exact values.

        Returns
        -------
        conditional : HeteroscedasticGaussianMixture
            Fitted, over the wanted features in their order, with the components in this
            estimator's order. It has no standard errors, and can be called without errors. Its
            parameters are NaN for a feature that the object's component never showed.
        """
        check_is_fitted(self)
        record = self._record
        d = self.n_features_in_
        row = one_object(X, sample_error_var, d, self._names, record.units)
        given = Arguments(row.with_limit_var(record.limit_var))
        self._check_arguments(given, ["sample_error_var"])
        measured = self._rows_of(given, per_row=True)
        raw = measured.rows.gather()
        if raw.data.missing is None:
            raise ValueError("X gives every feature. Mark those that are wanted with NaN.")
        wanted = np.flatnonzero(raw.data.missing)
        model, params = self._model(measured)
        components = cast(GaussianComponents, model.components)
        block = standardise(raw, components.frame)
        means, spreads = component_posteriors(components, model.split(params).components, block)
        memberships = model.e_step(params[None], block, -np.inf).with_background[:, 0]

        k = len(params)
        structure = Structure(record.model_type, len(wanted))
        centre = record.centre[wanted]
        scale = record.scale[wanted]
        unobserved = self._unobserved[:, wanted]
        weights = without_unlikely_gaps(memberships, unobserved).ravel()
        gaps = np.where(unobserved & (weights[:k, None] > 0), np.nan, 1)
        spreads = spreads[:, 0][:, wanted[:, None], wanted] * np.outer(scale, scale)
        if structure.name in ("full", "diag"):
            spreads *= outer(gaps, gaps)
        units = record.units or []
        narrowed = GaussianRecord(
            model_type=structure.name,
            units=[units[j] for j in wanted] if len(units) == d else None,
            limit_var=np.broadcast_to(given.X.limit_var, d)[wanted],
            weighted=record.weighted,
            sampling=record.sampling,
            error_tails=self.error_tails_,
            free={"covariances": np.zeros(structure.shape(k), dtype=bool)},
            at_maximum=record.at_maximum,
            centre=centre,
            scale=scale,
            background=record.background and record.background.of_features(wanted),
            unobserved=unobserved,
        )
        conditional = type(self)(
            k,
            covariance_type=structure.name,
            background=record.background and "uniform",
            random_state=self.random_state,
        )
        conditional.__dict__.update(
            {name: getattr(self, name) for name in _KEPT_BY_CONDITION},
            weights_=weights[:k],
            selected_weights_=weights[:k].copy(),
            background_weight_=float(weights[k:].sum()),
            means_=centre + scale * means[:, 0, wanted] * gaps,
            covariances_=structure.to_attribute(structure.packed(spreads)).copy(),
            log_likelihood_=np.nan,
            heterogeneity_=None,
            n_features_in_=len(wanted),
            diagnostics_=dict(self.diagnostics_),
            _state=narrowed.saved(),
        )
        if self._names is not None:
            conditional.feature_names_in_ = self._names[wanted]
        return conditional

    @property
    def error_tails_(self) -> float | None:
        """The degrees of freedom of the errors, or None if they are normal."""
        check_is_fitted(self)
        record = self._record
        return float(dof_of(self.tail_weight_)) if record.fits_tails else record.error_tails

    @cached_property
    def selected_weights_(self) -> Array:
        """A fit sets this. It is worked out only for the varied models that `interval` makes."""
        check_is_fitted(self)
        if not self._record.selected:
            return self.weights_
        fitted, problem = self._varied_from
        if problem is None:
            raise TypeError(
                "Under a selection, an interval of selected_weights_ needs the training rows."
            )
        # The shares of a few typical rows differ from those of all by a constant.
        params = np.array([encoded(problem.model, m._estimates()) for m in (self, fitted)])
        varied, unvaried = problem.model.selected_shares(params)
        return fitted.selected_weights_ * (varied / unvaried)

    def _predictive(self, plug_in: bool) -> Predictive | None:
        """The parameter sets that stand for the uncertainty of the fit, if it is to be used."""
        settings.check_choice("plug_in", plug_in, (True, False))
        record = self._record
        sets = record.predictive
        if plug_in or not (sets and record.calibration):
            return None
        # Attributes that were set by hand have no uncertainty that the fit knows of.
        now = fingerprint(self._estimates())
        unchanged = now.shape == sets.fitted.shape and np.allclose(now, sets.fitted, 1e-14, 0)
        return sets if unchanged else None

    def _prior(self, plug_in: bool) -> tuple[Structure, Arrays]:
        """The mixture of the true values: the fitted one, or one with K terms for each set."""
        estimates = self._known_estimates()
        if (sets := self._predictive(plug_in)) is None:
            return self._structure, estimates
        structure = predictive_structure(self._structure)
        for key in estimates.keys() & _OF_COVARIATES:
            estimates[key] = np.concatenate([estimates[key]] * len(sets.weights))
        if "weight_intercept" in estimates:
            estimates["weight_intercept"] += np.log(sets.weights).repeat(len(self.weights_))
        return structure, estimates | {
            "weights": np.outer(sets.weights, estimates["weights"]).ravel(),
            "means": np.concatenate(sets.means),
            "covariances": structure.to_attribute(np.concatenate(sets.spreads)),
        }

    def _new_rows(
        self, X: Any, y: Any, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Arguments:
        errors = {"sample_error_var": sample_error_var}
        refuse_lost_keywords(self, errors)
        return self._arguments(X, y, errors | {"sample_weight": sample_weight})

    def _measured(self, X: Any, sample_error_var: Any, per_row: bool = False) -> MeasuredRows:
        return self._rows_of(self._new_rows(X, None, sample_error_var), per_row)

    def _rows_of(self, given: Arguments, per_row: bool = False, scale: Any = None) -> MeasuredRows:
        """New rows, with their designs and any labels, under the fitted error scale or another."""
        scale = self.error_scale_ if scale is None else scale
        record = self._record
        covariates = record.covariates
        if covariates is None and given.X.incomplete.covariates is not None:
            raise ValueError("These rows have covariates, but the model was fitted without any.")
        measured = measured_rows(
            given, scale, per_row=per_row, covariates=covariates, tails=self.error_tails_
        ).pooled(record.variance_prior)
        labels = labels_of(given, measured.rows, len(self.weights_), bool(record.background))
        return measured._replace(labels=labels).designed(covariates, self.n_features_in_)

    def _given(self, given: Any) -> MeasuredRows:
        """The argument ``given`` of a model with covariates."""
        error_trend = cast(Covariates, self._record.covariates).error_trend
        if isinstance(given, Measurements):
            return self._measured(given, None)
        if given is None or error_trend:
            raise ValueError(
                f"The populations depend on {'the errors' if error_trend else 'covariates'}, so "
                "say for which rows: pass given=X, with Measurements such as the training rows."
            )
        blank = np.zeros((len(as_numeric(given, "given")), self.n_features_in_))
        rows = read_observations(Measurements(blank, 0, covariates=given), None)
        return self._rows_of(Arguments(rows))

    def _tracks(self, given: Any, contrast: Array, plug_in: bool) -> tuple[Array, Array, Array]:
        """The weights, means and variances (n, K) of a true contrast in each of the given rows.

        A background's weight comes last. Unless ``plug_in``, they are those of `_prior`.
        """
        measured = self._given(given)
        structure, prior = self._prior(plug_in)
        d = self.n_features_in_
        unit = Frame(np.zeros(d), np.ones(d))
        model, params = _mixture(structure, prior, unit, self._background, measured)
        components = cast(GaussianComponents, model.components)
        own = model.split(params[None]).components
        spreads = components.structure.matrices(components.structure.split(own).spreads)
        doubt = self._doubt_in_means(contrast) if self._predictive(plug_in) else None

        def of_block(block: Block) -> tuple[Array, ...]:
            tracks = Tracks(components.structure, own, block.data)
            variances = np.einsum("a,b,ab...->...", contrast, contrast, tracks.stretched(spreads))
            means = np.tensordot(contrast, tracks.means, 1)
            if doubt is not None:
                # The sets hold the doubt at the mean covariates, and this is what the slopes add.
                at_rows = np.square(doubt.mT @ block.data.mean_design[:, 0]).sum(axis=1)
                added = np.maximum(at_rows - np.square(doubt[:, 0]).sum(axis=1, keepdims=True), 0)
                variances = variances + np.resize(added, (len(params), 1, block.n_rows))
            found = model.expected_memberships(params[None], block), means, variances
            return tuple(np.broadcast_to(a[:, 0].T, (block.n_rows, len(a))) for a in found)

        weights, means, variances = row_pass(model, measured.rows, of_block)
        return weights, means, variances

    def _doubt_in_means(self, contrast: Array) -> Array | None:
        """F (K, 1 + r, .), with F F' the covariance of a mean's coefficients on their design."""
        if not (design := self._designs.mean):
            return None
        calibration = cast(Any, self._record.calibration)
        root = calibration.root * np.sqrt(calibration.variance_ratios)[:, None]
        roots = self._table().unflatten(root)
        to_design = np.linalg.inv(design.basis)[:, design.places]
        slopes = np.einsum("a,tap,kapr->ktr", contrast, to_design, roots["mean_coef"])
        return np.concatenate([(contrast @ roots["means"])[:, None], slopes], axis=1)

    @property
    def _designs(self) -> Designs:
        covariates = self._record.covariates
        return covariates.designs(self.n_features_in_) if covariates else Designs()

    @property
    def _names(self) -> Any:
        return getattr(self, "feature_names_in_", None)

    @property
    def _structure(self) -> Structure:
        record = self._record
        return Structure(
            record.model_type,
            self.n_features_in_,
            record.shared_means,
            record.fits_error_scale,
            record.fits_tails,
        )

    @property
    def _frame(self) -> Frame:
        record = self._record
        return Frame(record.centre, record.scale)

    @property
    def _background(self) -> Background | None:
        return rescaled(self._record.background, 1 / self.error_scale_)

    def _to_draw(self) -> Arrays:
        return self._estimates() | {"means": np.where(self._unobserved, np.nan, self.means_)}

    @property
    def _unobserved(self) -> Array:
        """The features (K, d) that each component's training rows never showed."""
        mask = self._record.unobserved
        return np.zeros(np.shape(self.means_), dtype=bool) if mask is None else mask

    def _labels(self, components: Array) -> Array:
        """Numbers of components, with -1 for the background."""
        return np.where(components < len(self.weights_), components, -1)

    def _packed(self, covariances: ArrayLike) -> Array:
        """The spreads (..., K, e) of an array shaped like ``covariances_``, or of a stack."""
        return self._structure.from_attribute(np.asarray(covariances), len(self.weights_))

    def _variances(self, covariances: ArrayLike) -> Array:
        """The diagonals (..., K, d) of an array shaped like ``covariances_``, or of a stack."""
        return self._structure.variances(self._packed(covariances))

    def _singular(self, among: Array) -> Array:
        """The numbers of the components in a mask (K,) that have no spread in some direction."""
        blocks = self._structure.blocks(self._packed(self.covariances_)[among])
        return np.flatnonzero(among)[is_singular(blocks).any(axis=1)]

    def _known_estimates(self) -> Arrays:
        """The estimates as arrays, even if they were set by hand. Raises if some are NaN."""
        if np.isnan(self.means_).any():
            raise ValueError(
                "means_ holds NaN. condition gives that for a feature that the object's component "
                "never showed in the training rows, about which the model says nothing."
            )
        estimates = {key: np.asarray(value) for key, value in self._estimates().items()}
        if "weight_coef" in estimates:
            estimates["has_fixed_weight"] = self._record.has_fixed_weight
        return estimates

    def _require_density(self, measured: MeasuredRows) -> None:
        """Raise if no row could show a component, whose mass would then be missing unnoticed."""
        has_exact_rows = measured.first_exact_row is not None and not measured.projected
        if not has_exact_rows or "collapse" in self.diagnostics_:
            return
        singular = self._singular(np.greater(self.weights_, ROUNDING))
        if not singular.size:
            return
        find = partial(
            hidden_components, covariance_matrices(self)[singular], measured.shared_error
        )
        for k in singular[np.all(measured.rows.map(find), axis=0)]:
            raise ValueError(
                f"The true values have no density: component {k} has a singular covariance, so its "
                f"weight of {self.weights_[k]:.2g} lies on a point, line or plane. Pass a small "
                "positive sample_error_var to smooth it, or draw from the model with sample."
            )

    def _model(self, measured: MeasuredRows, selection: Any = None) -> tuple[Mixture, Array]:
        """The fitted mixture, rebuilt from the public attributes, with its parameters."""
        model, params = self._for_any_rows()
        own = cast(GaussianComponents, model.components)
        free = own.fixed_values[:, : own.structure.layout(1).width]
        components = gaussian_components(
            own.structure, own.frame, free, measured, self._background, selection
        )
        mixing = _with_labels(model.mixing, measured)
        return (Mixture if selection is None else SelectedMixture)(mixing, components), params

    @remembered
    def _for_any_rows(self) -> tuple[Mixture, Array]:
        """The fitted mixture for exact rows. Its weights and parameters serve for all others."""
        exact = Arguments(read_observations(np.zeros((1, self.n_features_in_)), None))
        measured = measured_rows(exact)._replace(designs=self._designs)
        estimates = self._known_estimates()
        return _mixture(self._structure, estimates, self._frame, self._background, measured)

    def _for_one_pass(self, model: Mixture, rows: Rows) -> Mixture:
        return with_backend(model, self.backend, pass_cost(model, rows.n_units))

    def _query_of(self, measured: MeasuredRows, selection: Any = None) -> Query:
        """The rows with the fitted model. Their memberships do not depend on any selection."""
        model, params = self._model(measured, selection)
        rows = measured.rows.apply(partial(standardise, frame=self._frame))
        return Query(self._for_one_pass(model, rows), params, rows, n_jobs=self.n_jobs)

    def _selected_query(self, measured: MeasuredRows) -> Query:
        """The rows with the fitted model, under the selection that they have passed."""
        return self._query_of(*with_selection(measured, self._reach(measured)))

    def _reach(self, measured: MeasuredRows) -> Reach | None:
        """Where to tabulate a completeness: as the fit did, so that no row sways another."""
        if measured.completeness is None:
            return None
        kept = self._record.reach
        if kept and len(kept.centre) == measured.n_measured:
            return kept.holding(measured)
        if measured.projected:
            return Reach.of(measured)
        reach = 6 * np.sqrt(self._variances(self.covariances_))
        box = np.array([(self.means_ - reach).min(axis=0), (self.means_ + reach).max(axis=0)])
        return Reach(box, *self._frame[:2]).holding(measured, always=True)

    def _query(self, X: Any, y: Any = None, **keywords: Any) -> Query:
        given = self._new_rows(X, y, **keywords)
        measured = self._rows_of(given)
        rows, sampling = self._query_weights(measured.rows, given.weight)
        return self._selected_query(measured._replace(rows=rows))._replace(sampling=sampling)

    def _unbounded(self) -> Arrays:
        return ALL_WEIGHTS

    def _with_derived(self, arrays: Arrays) -> Arrays:
        return arrays | {"stds": np.sqrt(self._variances(arrays["covariances"]))}

    def _table(self) -> Table:
        # A mixture from `condition` has no free parameters, and lists only its covariances.
        k = len(self.weights_)
        record = self._record
        free = defaultdict[str, Any](bool, record.free)
        own = gaussian_attributes(
            self._structure, k, free["means"], free["covariances"], free["error_scale"]
        )
        weights, *rest = weights_attributes(k, free["weights"], bool(record.background))
        designs = self._designs
        own += slope_attributes(self._structure, designs, free)
        if logit := designs.weight:
            fixed = np.where(record.has_fixed_weight, self.weights_, np.nan)
            mixing = MixingWeights(fixed, bool(record.background), covariates=logit.for_weights())
            weights, *rest = mixing.attributes
        return Table((weights, *own, *rest))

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
            n_vanished = nullity(covariance_matrices(self)[k])
            return np.linalg.eigvalsh(covariance_matrices(model)[k])[n_vanished - 1]

        return {
            SHARED if self._structure.tied else k: partial(eigenvalue, k)
            for k, flat in self._flat_components().items()
            if not flat.any()
        }


def _mixture(
    structure: Structure,
    estimates: Arrays,
    frame: Frame,
    background: Background | None,
    measured: MeasuredRows,
) -> tuple[Mixture, Array]:
    """The mixture with these estimates, for rows like these, and its parameters (K, q)."""
    k = len(estimates["weights"])
    plain = Structure(structure.name, structure.n_features)
    free = np.full((k, plain.layout(k).width), np.nan)
    components = gaussian_components(plain, frame, free, measured, background, None)
    mixing = MixingWeights(np.full(k, np.nan), bool(background))
    if logit := measured.designs.weight:
        fixed = np.where(estimates["has_fixed_weight"], estimates["weights"], np.nan)
        mixing = replace(mixing, fixed=fixed, covariates=logit.for_weights())
    model = Mixture(_with_labels(mixing, measured), components)
    return model, encoded(model, estimates)


def _with_labels(mixing: MixingWeights, measured: MeasuredRows) -> MixingWeights:
    """The weights, with any labels of the rows. Sets of parameters repeat the components."""
    if measured.labels is None:
        return mixing
    repeated = partial(np.resize, new_shape=len(mixing.fixed))
    return replace(mixing, labels=map_arrays(repeated, measured.labels))


# What plots may know of a Gaussian mixture.


def covariance_matrices(mixture: Any) -> Array:
    """The ``covariances_`` as (K, d, d), whatever their type."""
    return mixture._structure.matrices(mixture._packed(mixture.covariances_))


def shown_means(mixture: Any) -> Array:
    """The ``means_``, with NaN for a feature that a component never showed."""
    return mixture._to_draw()["means"]


def true_stds(mixture: Any, column: int) -> Array:
    """The standard deviations (K,) of one feature in the components."""
    return mixture._estimates()["stds"][:, column]


def background_ends(mixture: Any, column: int) -> Array:
    """The range (2,) of one feature in the background; empty without one."""
    return mixture._background.box[:, column] if mixture._background else np.empty(0)


def simulated_values(
    mixture: Any, X: Any, sample_error_var: Any, weights: Array, column: int
) -> tuple[Array, Array]:
    """Values of one column, drawn for rows like these and selected alike; and their components.

    A value behind a limit is NaN.
    """
    model, params, rows, *_ = mixture._query(X, sample_error_var=sample_error_var)
    rng = np.random.default_rng(0)
    chosen = rng.choice(len(weights), _ROWS_SIMULATED, p=weights / weights.sum())
    drawn, labels = model.simulate(params, rows.gather().units(chosen), 100, rng)
    centre, scale, _ = mixture._frame
    values = centre[column] + scale[column] * drawn.data.values[column]
    if drawn.data.limit is not None:
        values = np.where(drawn.data.limit[column], np.nan, values)
    return values, labels
