"""What a fitted `HeteroscedasticGaussianMixture` says about true values."""

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from .._execution.passes import row_pass
from .._execution.tasks import threads_for
from .._gaussian.measured import standardise
from .._gaussian.posterior import (
    component_posteriors,
    denoise,
    feature_posteriors,
    without_unlikely_gaps,
)
from .._gaussian.predictive import Predictive, fingerprint, predictive_structure
from .._gaussian.structure import Structure
from .._gaussian.univariate import Distribution, Terms, flat_terms
from .._input.features import read_feature
from .._linalg.packed import outer
from .._typing import Array, Arrays
from . import settings
from .background import as_kept
from .gaussian import GaussianDensity
from .gaussian_inputs import one_object
from .gaussian_problem import mixture_of
from .measured_rows import measured_rows


class BaseHeteroscedasticGaussianMixture(GaussianDensity):
    """The methods of `hetmix_sklearn.HeteroscedasticGaussianMixture`."""

    def marginal(self, feature: int | str = 0, *, plug_in: bool = True) -> Distribution:
        """The distribution of one feature's true values.

        For the uncertainty of a number that follows from it, use it inside `interval`, as in
        ``model.interval(lambda m: m.marginal().sf(4), X)``. Every number is NaN if the rows of some
        component never showed the feature.

        Parameters
        ----------
        feature : int or str, default=0
        plug_in : bool, default=True
            False averages over the uncertainty of the fit, as `prediction_interval` does.

        Returns
        -------
        distribution : Distribution
            With ``pdf``, ``cdf``, ``sf``, ``ppf``, ``mean``, ``std`` and ``interval``.
        """
        check_is_fitted(self)
        column = read_feature(self, feature)[0]
        structure, prior = self._prior(plug_in)
        weights = np.asarray(prior["weights"])
        spreads = structure.from_attribute(np.asarray(prior["covariances"]), len(weights))
        variances = structure.variances(spreads)[:, column]
        unobserved = np.resize(self._unobserved[:, column], len(weights)) & (weights > 0)
        means = np.where(unobserved, np.nan, np.asarray(prior["means"])[:, column])
        terms = Terms(means, variances)
        if (background := self._background) is not None:
            weights = np.r_[weights, prior["background_weight"] * background.shares]
            terms = terms.followed_by(flat_terms(*background.ranges[..., column].T))
        return Distribution(weights / weights.sum(), *terms)

    def prediction_interval(
        self, feature: int | str = 0, level: float = 0.95, *, plug_in: bool = False
    ) -> tuple[float, float]:
        """Where the true value of a new object lies, such as the effect in a new study.

        Parameters
        ----------
        feature : int or str, default=0
        level : float, default=0.95
        plug_in : bool, default=False
            True takes the fitted parameters as known.

        Returns
        -------
        low, high : float
            NaN if the rows of some component never showed the feature.
        """
        settings.check_level(level)
        low, high = self.marginal(feature, plug_in=plug_in).interval(level)
        return float(low), float(high)

    def posterior(
        self, X: Any, feature: int | str = 0, *, sample_error_var: Any = None, plug_in: bool = False
    ) -> Distribution:
        """The distribution of one feature's true value in each row, given all of the row.

        Parameters
        ----------
        X : array-like of shape (n, d), or Measurements
        feature : int or str, default=0
        sample_error_var : float or array-like, default=None
        plug_in : bool, default=False
            True takes the fitted parameters as known. A fit without standard errors always does.

        Returns
        -------
        distribution : Distribution
            Its methods give one number for each row. It also has ``false_sign_rate()``.
        """
        measured = self._measured(X, None, sample_error_var, None, per_row=True)
        column = read_feature(self, feature)[0]
        structure, prior = self._prior(plug_in)
        model, _, params = mixture_of(structure, self._frame, prior, measured, self._background)
        unobserved = np.resize(self._unobserved, np.shape(prior["means"]))
        means = np.asarray(prior["means"])[:, column]
        each_block = partial(feature_posteriors, model, params, unobserved, column, means)
        return Distribution(*row_pass(model, measured.rows, each_block))

    def _predictive(self, plug_in: bool) -> Predictive | None:
        settings.check_choice("plug_in", plug_in, (True, False))
        if plug_in or (kept := self._state["predictive"]) is None:
            return None
        # Attributes that were set by hand have no uncertainty that the fit knows of.
        sets = Predictive(**kept)
        now = fingerprint(self._estimates())
        return (
            sets
            if now.shape == sets.fitted.shape and np.allclose(now, sets.fitted, 1e-14, 0)
            else None
        )

    def _prior(self, plug_in: bool) -> tuple[Structure, Arrays]:
        """The mixture of the true values: the fitted one, or one with K terms for each set."""
        estimates = self._known_estimates()
        if (sets := self._predictive(plug_in)) is None:
            return self._structure, estimates
        structure = predictive_structure(self._structure)
        return structure, estimates | {
            "weights": np.outer(sets.weights, estimates["weights"]).ravel(),
            "means": np.concatenate(sets.means),
            "covariances": structure.to_attribute(np.concatenate(sets.spreads)),
        }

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
        measured = self._measured(X, None, sample_error_var, None, per_row=True)
        model, _, params = self._model(measured)
        sets = self._predictive(plug_in)
        excess = sets.excess if sets else None
        if not (self._unobserved.any() or model.mixing.background):
            model = self._for_one_pass(model, measured.rows)
        each_block = partial(denoise, model, params, self._unobserved, return_cov, excess)
        with threads_for(model, self.n_jobs):
            means, *covariances = row_pass(model, measured.rows, each_block, by_backend=True)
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
        names = getattr(self, "feature_names_in_", None)
        units = self._state["units"]
        observations = one_object(X, sample_error_var, self.n_features_in_, names, units)
        self._check_query(observations)
        measured = measured_rows(observations, None, self.error_scale_, per_row=True)
        raw = measured.rows.gather()
        if raw.data.missing is None:
            raise ValueError("X gives every feature. Mark those that are wanted with NaN.")
        wanted = np.flatnonzero(raw.data.missing)
        model, components, params = self._model(measured)
        block = standardise(raw, components.frame)
        means, spreads = component_posteriors(components, model.split(params).components, block)
        centre = components.frame.centre[wanted]
        scale = components.frame.scale[wanted]
        structure = Structure(self._state["model_type"], len(wanted))
        spreads = spreads[:, 0][:, wanted[:, None], wanted] * np.outer(scale, scale)
        unobserved = self._unobserved[:, wanted]
        memberships = model.e_step(params[None], block, -np.inf).with_background[:, 0]
        weights = without_unlikely_gaps(memberships, unobserved).ravel()
        background = self._background
        weights, rest = weights[: len(params)], float(weights[len(params) :].sum())
        gaps = np.where(unobserved & (weights > 0)[:, None], np.nan, 1)
        if structure.name in ("full", "diag"):
            spreads *= outer(gaps, gaps)

        free = {"covariances": np.zeros(structure.shape(len(params)), dtype=bool)}
        state = {"centre": centre, "scale": scale, "keywords": {}, "free": free}
        state |= {"unobserved": unobserved, "calibration": None, "predictive": None, "checks": {}}
        state |= {
            "shared_means": False,
            "fits_error_scale": False,
            "reach": None,
            "selected": False,
            "unbounded": False,
        }
        state["background"] = as_kept(
            background and background.of_features(wanted), self.error_scale_
        )
        limit_var = observations.with_limit_var(self._state["limit_var"]).limit_var
        state["limit_var"] = np.broadcast_to(limit_var, self.n_features_in_)[wanted]
        conditional = type(self)(
            len(params),
            covariance_type=structure.name,
            background=None if background is None else "uniform",
            random_state=self.random_state,
        )
        conditional.__dict__ |= dict(
            weights_=weights,
            selected_weights_=weights.copy(),
            background_weight_=rest,
            error_scale_=self.error_scale_,
            means_=centre + scale * means[:, 0, wanted] * gaps,
            covariances_=structure.to_attribute(structure.packed(spreads)).copy(),
            log_likelihood_=np.nan,
            n_features_in_=len(wanted),
            diagnostics_=dict(self.diagnostics_),
            _state=self._state
            | state
            | {
                "units": [units[j] for j in wanted]
                if len(units or ()) == len(components.frame.scale)
                else None
            },
            **{
                name: vars(self)[name]
                for name in ("sliver_gain_", "converged_", "n_iter_", "n_parameters_", "n_samples_")
            },
            **({} if names is None else {"feature_names_in_": names[wanted]}),
        )
        return conditional
