"""The methods of `RegressionMixture`."""

import warnings
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._core.block import Block
from .._core.frame import Frame
from .._core.mixing import MixingWeights, WeightCovariates, log_odds_attributes, weights_attributes
from .._core.mixture import Mixture
from .._core.table import Table
from .._execution.passes import row_pass
from .._glm.components import RegressionComponents
from .._glm.design import Design
from .._glm.families import FAMILIES
from .._glm.family import Family
from .._glm.table import regression_attributes
from .._input.features import check_columns
from .._pipeline.lost_keywords import refuse_lost_keywords
from .._report.description import Wording
from .._typing import Array, Arrays
from .base import BaseMixture
from .intervals import Training
from .problem import Query
from .regression_arguments import KEYWORDS, Arguments, read_arguments
from .regression_inputs import regression_rows
from .regression_problem import RegressionProblem, check_constant_in_groups, encode, standardise

_ALL_KEYWORDS = dict.fromkeys(KEYWORDS, True)


class BaseRegressionMixture(BaseMixture):
    """The methods of `hetmix_sklearn.RegressionMixture`."""

    family: str

    __metadata_request__fit: ClassVar = _ALL_KEYWORDS | {"sample_weight": True}
    __metadata_request__score: ClassVar = _ALL_KEYWORDS | {"sample_weight": True}
    __metadata_request__predict: ClassVar = {"offset": True, "trials": True}
    __metadata_request__predict_proba: ClassVar = _ALL_KEYWORDS | {"y": True}

    dispersion_: Array

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        family = FAMILIES.get(str(self.family))
        tags.target_tags.positive_only = family is not None and family.positive_only
        return tags

    def __sklearn_clone__(self) -> Self:
        # Workers never hear of groups that a search keeps for its splitter, but it clones first.
        refuse_lost_keywords(self, {"groups": None})
        return super().__sklearn_clone__()

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Find the highest maximum of the likelihood, and measure its uncertainty.

        A fit that fails or is interrupted leaves the estimator as it was.

        Parameters
        ----------
        X : array-like of shape (n, p), or None
            None fits intercepts alone. Other methods then take X=None too, for as many rows as
            their other arguments have, or else for one.
        y : array-like of shape (n,), or Measurements
        offset, trials, groups, sample_error_var, sample_weight : default=None
            See the class.

        Returns
        -------
        self
        """
        keywords = _keywords(offset, trials, groups, sample_error_var)
        keywords["sample_weight"] = sample_weight
        refuse_lost_keywords(self, keywords, y)
        return self._fit(self._problem(X, y, afresh=True, **keywords))

    def predict(self, X: Any, *, offset: Any = None, trials: Any = None) -> Array:
        """The mean of y under the whole mixture, of shape (n,)."""
        means, weights = self._means_and_weights(X, {"offset": offset, "trials": trials})
        return np.vecdot(means, weights)

    def predict_components(self, X: Any, *, offset: Any = None, trials: Any = None) -> Array:
        """The mean of y under each component, of shape (n, K)."""
        return self._means_and_weights(X, {"offset": offset, "trials": trials})[0]

    def predict_proba(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
    ) -> Array:
        """The probability of each component, of shape (n, K). Without y, the mixing weights."""
        if y is None:
            return self._means_and_weights(X, {})[1]
        query = self._query(X, y, **_keywords(offset, trials, groups, sample_error_var))
        return query.per_row(lambda _, memberships: memberships)

    def score_samples(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
    ) -> Array:
        """The log-density of each y, of shape (n,). A group's is split evenly among its rows.

        Without y nothing is observed, which has log-probability 0; that case warns.
        """
        if y is None:
            n_rows = len(self.predict_proba(X))
            warnings.warn("score_samples without y is 0 for every row; pass y.", stacklevel=2)
            return np.zeros(n_rows)
        query = self._query(X, y, **_keywords(offset, trials, groups, sample_error_var))
        return query.per_row(lambda log_density, _: log_density)

    def score(
        self,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """The mean log-likelihood per row; not R²."""
        keywords = _keywords(offset, trials, groups, sample_error_var)
        totals = self._scored(X, y, keywords, sample_weight).totals()
        return totals.log_likelihood / totals.n_samples

    def aic(
        self,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """Akaike's criterion, -2 ℓ + 2 p for p free parameters. Lower is better."""
        keywords = _keywords(offset, trials, groups, sample_error_var)
        return self._criteria(self._scored(X, y, keywords, sample_weight))["aic"]

    def bic(
        self,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """-2 (ℓ - ``sliver_gain_``) + p log n, the Bayesian criterion. n counts rows."""
        keywords = _keywords(offset, trials, groups, sample_error_var)
        return self._criteria(self._scored(X, y, keywords, sample_weight))["bic"]

    def icl(
        self,
        X: Any,
        y: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """`bic` plus twice the entropy of the memberships: it favours separate components."""
        keywords = _keywords(offset, trials, groups, sample_error_var)
        return self._criteria(self._scored(X, y, keywords, sample_weight))["icl"]

    def sample(
        self,
        X: Any,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        random_state: Any = None,
    ) -> tuple[Array, Array]:
        """Draw a response for each row of X.

        Parameters
        ----------
        X : array-like of shape (n, p)
        offset, trials, groups : default=None
        sample_error_var : default=None
            Errors to add to the true responses.
        random_state : int, RandomState or Generator, default=None
            The estimator's, if None.

        Returns
        -------
        y : ndarray of shape (n,)
        labels : ndarray of shape (n,)
        """
        keywords = _keywords(offset, trials, groups, sample_error_var)
        if sample_error_var is None:
            del keywords["sample_error_var"]
        query = self._query(X, None, **keywords)
        block = query.rows.gather()
        drawn, labels = query.model.simulate(query.params, block, 1, self._rng(random_state))
        y = drawn.data.y[0] * self._state["scale"]
        observed = block.data.observed
        y = y if observed is None else np.where(observed[0], y, np.nan)
        return query.in_user_order(y), query.in_user_order(block.to_rows(labels[0]))

    def confidence_intervals(
        self,
        X: Any = None,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        parameters: Any = None,
    ) -> Arrays:
        """An interval for every parameter, as in `HeteroscedasticGaussianMixture`.

        Parameters
        ----------
        X, y, offset, trials, groups, sample_error_var, sample_weight : default=None
            The training rows as `fit` had them. Only profile intervals need them.
        level : float, default=0.95
        method : {"profile", "wald", "bootstrap"}, default=None
            "profile" if the rows are given, else "wald".
        robust : "auto" or bool, default="auto"
        parameters : list of str, default=None

        Returns
        -------
        intervals : dict of arrays
            Keyed like ``standard_errors_``, with a last axis (low, high).
        """
        keywords = _keywords(offset, trials, groups, sample_error_var)
        training = self._training(X, y, **keywords, sample_weight=sample_weight)
        return self._confidence_intervals(training, level, method, robust, parameters)

    def _training(  # type: ignore[override]
        self,
        X: Any = None,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        sample_error_var: Any = None,
        sample_weight: Any = None,
    ) -> Training:
        keywords = _keywords(offset, trials, groups, sample_error_var)

        def read() -> RegressionProblem:
            self._arguments(X, y, keywords)
            return self._problem(X, y, **keywords, sample_weight=sample_weight)

        return None if X is None and y is None else read

    def _problem(self, X: Any, y: Any, afresh: bool = False, **keywords: Any) -> RegressionProblem:
        return RegressionProblem(self, X, y, keywords, self._earlier_state(afresh))

    def _arguments(self, X: Any, y: Any, keywords: dict[str, Any]) -> Arguments:
        """New rows, checked against the fit and in its units."""
        check_is_fitted(self)
        given = read_arguments(self._family, X, y, keywords, self._state)
        check_columns(self, given.X.values.shape[1], given.X.feature_names)
        self._require_keywords({k: value for k, value in given.keywords().items() if k in keywords})
        return given

    def _scored(self, X: Any, y: Any, keywords: dict[str, Any], sample_weight: Any) -> Query:
        if y is None:
            raise ValueError("A score requires y to be passed, but the target y is None.")
        return self._query(X, y, **keywords, sample_weight=sample_weight)

    def _query(self, X: Any, y: Any, **keywords: Any) -> Query:
        """The rows with the fitted mixture, rebuilt from the public attributes."""
        given = self._arguments(X, y, keywords)
        family = self._family
        drivers = self._state["weight_columns"]
        raw, places = regression_rows(family, given)
        check_constant_in_groups(raw, drivers, given.X.feature_names)
        raw, sampling = self._query_weights(raw, given.weight)
        k = len(self.weights_)
        p = self.n_features_in_
        design = Design.plain(p, np.arange(p))
        frame = Frame(np.zeros(1), self._state["scale"])
        components = RegressionComponents(k, family, design, frame)
        logit = Design.plain(p, drivers) if drivers.size else None
        covariates = WeightCovariates(logit.to_user, drivers) if logit else None
        mixing = MixingWeights(np.full(k, np.nan), covariates=covariates)
        model = Mixture(mixing, components)
        rows = raw.apply(partial(standardise, components, logit))
        params = encode(model, logit, self._estimates(), drivers)
        return Query(model, params, rows, places, sampling)

    def _means_and_weights(self, X: Any, keywords: dict[str, Any]) -> tuple[Array, ...]:
        model, params, rows, *_ = self._query(X, None, **keywords)
        mixing, own = model.split(params)
        scale = self._state["scale"]
        components = cast(RegressionComponents, model.components)

        def evaluate(block: Block) -> tuple[Array, Array]:
            eta = components.predictors(own, block) + block.data.offset
            means = components.family.mean(eta, block.data)
            weights = np.exp(model.mixing.log_weights(mixing[None], block))[:, 0]
            return (scale * means).T, np.broadcast_to(weights, means.shape).T

        return row_pass(model, rows, evaluate)

    @property
    def _family(self) -> Family:
        return FAMILIES[self._state["model_type"]]

    def _table(self) -> Table:
        k = len(self.weights_)
        free = self._state["free"]
        drivers = self._state["weight_columns"]
        own = regression_attributes(self._family, free["intercept"].any(), free["coef"])
        log_odds = log_odds_attributes(k, drivers) if drivers.size else ()
        return Table((*weights_attributes(k, free["weights"]), *own, *log_odds))

    def _wording(self) -> Wording:
        family = self._family
        return Wording(
            f"{family.name} family",
            "with known errors in y; X is taken as exact",
            {str(family.dispersion_label): np.flatnonzero(self.dispersion_ == 0).tolist()},
            family.zero_dispersion,
        )


def _keywords(*values: Any) -> dict[str, Any]:
    return dict(zip(KEYWORDS, values, strict=True))
