"""The methods of `HeteroscedasticGaussianMixture`."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from ..._data.observations import read_observations
from ..._data.shapes import in_feature_order
from ..._engine.core.block import Frame, map_arrays
from ..._engine.core.matrices import outer
from ..._engine.execution.work import row_pass, threads_for
from ..._estimator import settings
from ..._estimator.reader import Arguments
from ..._typing import Array
from .background_edges import rescaled
from .conditional import conditioned
from .described import DescribedMixture
from .fitted import OF_COVARIATES, mixture_with
from .inputs import measured_rows
from .posterior import (
    denoise,
    feature_posteriors,
    read_contrast,
)
from .predictive import doubt_in_means
from .published import published_attributes
from .univariate import Distribution, Terms, flat_terms

_ERRORS = {"sample_error_var": True}
_ERRORS_AND_WEIGHTS = _ERRORS | {"sample_weight": True}


class BaseHeteroscedasticGaussianMixture(DescribedMixture):
    """The methods of `hetmix_sklearn.HeteroscedasticGaussianMixture`."""

    __metadata_request__fit: ClassVar = _ERRORS_AND_WEIGHTS
    __metadata_request__score: ClassVar = _ERRORS_AND_WEIGHTS
    __metadata_request__predict: ClassVar = _ERRORS
    __metadata_request__predict_proba: ClassVar = _ERRORS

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
        query = self._weighed(X, sample_error_var)
        return self._labels(query.per_row(lambda _, memberships: memberships.argmax(axis=1)))

    def predict_proba(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The probability of each component given a row and its error, of shape (n, K).

        A background has one more column, the last.
        """
        query = self._weighed(X, sample_error_var)
        return query.per_row(lambda _, memberships: memberships)

    def score_samples(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The log-density of each row, of shape (n,). With errors of 0, that of the true values.

        For rows with bounds or a completeness, it is the density among those that are selected.
        Raises if a component has no such density, because its covariance is singular.
        """
        query = self._weighed(X, sample_error_var, for_density=True)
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
        model, params = mixture_with(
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
            weights, *moments = self._tracks(given, contrast[None], plug_in)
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
            keys = prior.keys() & {"weights", "means", "doubt", *OF_COVARIATES}
            own = {key: prior[key][scales == scale] for key in keys}
            spreads = structure.from_attribute(prior["covariances"], len(scales))
            own["covariances"] = structure.to_attribute(spreads[scales == scale])
            share = own["weights"].sum() / (prior["weights"].sum() or 1) or 1
            own["weights"] = own["weights"] / share
            if "weight_intercept" in own:
                own["weight_intercept"] -= np.log(share)
            measured = self._rows_of(given, per_row=True, scale=scale)
            background = rescaled(self._record.background, 1 / scale)
            model, params = mixture_with(structure, prior | own, self._frame, background, measured)
            unobserved = np.resize(self._unobserved, own["means"].shape)
            each_block = partial(
                feature_posteriors, model, params, unobserved, contrast, own["means"] @ contrast
            )
            if "doubt" in own:
                doubt = partial(doubt_in_means, structure, own["doubt"])
                each_block = partial(each_block, doubts=doubt)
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
        if not (self._unobserved.any() or model.mixing.background):
            model = self._for_one_pass(model, measured.rows)
        each_block = partial(denoise, model, params, self._unobserved, return_cov, sets)
        with threads_for(model, self.n_jobs):
            means, *covariances = row_pass(model, measured.rows, each_block, by_backend=True)
        if return_cov and sets and sets.error_scales is not None:
            # True values scatter as they do under a typical scale, and about other means.
            scale = np.sqrt(sets.weights @ sets.error_scales**2)
            given = self._new_rows(X, None, sample_error_var)
            measured = self._rows_of(given, per_row=True, scale=scale)
            model, params = self._model(measured)
            each_block = partial(denoise, model, params, self._unobserved, True, sets)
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
        return conditioned(self, X, sample_error_var)
