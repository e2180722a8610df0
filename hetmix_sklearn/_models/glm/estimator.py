"""The methods of `RegressionMixture`."""

import warnings
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from ..._data.meta_estimators import refuse_lost_keywords
from ..._engine.core.block import Block, Frame
from ..._engine.core.mixing import log_odds_attributes, weights_attributes
from ..._engine.core.protocol import Sums
from ..._engine.core.table import Table
from ..._engine.execution.work import row_pass
from ..._estimator.base import BaseMixture
from ..._estimator.memory import remembered
from ..._estimator.problem import Query
from ..._estimator.reader import Arguments
from ..._estimator.report.concerns import Wording
from ..._inference.fit import Fit
from ..._inference.spreads import Linearised, Studies, linearised
from ..._typing import Array
from .components import RegressionComponents, RegressionTerms, regression_attributes
from .design import Design
from .families import FAMILIES
from .family import Family
from .inputs import exact_features, paired_arguments, read_family, regression_rows
from .problem import RegressionProblem, RegressionRecord, encode, mixture_of, standardise

_PER_ROW = dict.fromkeys(["offset", "trials", "groups", "sample_error_var"], True)


class BaseRegressionMixture(RegressorMixin, BaseMixture[RegressionRecord]):
    """The methods of `hetmix_sklearn.RegressionMixture`."""

    _problem_type = RegressionProblem
    _record_type = RegressionRecord
    _keywords = (*_PER_ROW, "sample_weight")

    family: str

    __metadata_request__fit: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__score: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__predict: ClassVar = {"offset": True, "trials": True}
    __metadata_request__predict_proba: ClassVar = _PER_ROW | {"y": True}

    dispersion_: Array

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # for score is not R²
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
        return self._fit(X, y, **keywords, sample_weight=sample_weight)

    def predict(self, X: Any, *, offset: Any = None, trials: Any = None) -> Array:
        """The mean of y under the whole mixture, of shape (n,)."""
        return np.vecdot(*self._means_and_weights(X, offset=offset, trials=trials))

    def predict_components(self, X: Any, *, offset: Any = None, trials: Any = None) -> Array:
        """The mean of y under each component, of shape (n, K)."""
        return self._means_and_weights(X, offset=offset, trials=trials)[0]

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
            return self._means_and_weights(X)[1]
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
        totals = self._scored(X, y, **keywords, sample_weight=sample_weight).totals()
        return totals.log_likelihood / totals.n_samples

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
        query = self._query(X, **keywords)
        block = query.rows.gather()
        drawn, labels = query.model.simulate(query.params, block, 1, self._rng(random_state))
        y = drawn.data.y[0] * self._record.scale
        observed = block.data.observed
        y = y if observed is None else np.where(observed[0], y, np.nan)
        return query.in_user_order(y), query.in_user_order(block.to_rows(labels[0]))

    def _read(
        self, X: Any, y: Any, keywords: dict[str, Any], fitted: RegressionRecord
    ) -> Arguments:
        family = read_family(fitted.model_type or self.family)
        return paired_arguments(
            family, exact_features(X, y, keywords, fitted.units), y, keywords, fitted
        )

    def _query(self, X: Any, y: Any = None, **keywords: Any) -> Query:
        given = self._arguments(X, y, keywords)
        raw, places = regression_rows(self._family, given, self._record.weight_columns)
        raw, sampling = self._query_weights(raw, given.weight)
        model, params, logit = self._model()
        rows = raw.apply(partial(standardise, cast(RegressionComponents, model.components), logit))
        return Query(model, params, rows, places, sampling)

    @remembered
    def _model(self) -> tuple[Any, Array, Design | None]:
        """The fitted mixture, its parameters, and the design of its weights."""
        record = self._record
        drivers = record.weight_columns
        p = self.n_features_in_
        design = Design.plain(p, np.arange(p))
        frame = Frame(np.zeros(1), record.scale)
        components = RegressionComponents(len(self.weights_), self._family, design, frame)
        logit = Design.plain(p, drivers) if drivers.size else None
        model = mixture_of(components, logit)
        return model, encode(model, logit, self._estimates(), drivers), logit

    def _means_and_weights(self, X: Any, **keywords: Any) -> tuple[Array, ...]:
        """The mean of y and the mixing weight (n, K) of each component."""
        model, params, rows, *_ = self._query(X, **keywords)
        mixing, own = model.split(params)
        scale = self._record.scale
        components = cast(RegressionComponents, model.components)

        def evaluate(block: Block) -> tuple[Array, Array]:
            eta = components.predictors(own, block) + block.data.offset
            means = components.family.mean(eta, block.data)
            weights = np.exp(model.mixing.log_weights(mixing[None], block))[:, 0]
            return (scale * means).T, np.broadcast_to(weights, means.shape).T

        return row_pass(model, rows, evaluate)

    @property
    def _family(self) -> Family:
        return FAMILIES[self._record.model_type]

    def _table(self) -> Table:
        k = len(self.weights_)
        record = self._record
        free = record.free
        drivers = record.weight_columns
        own = regression_attributes(self._family, free, record.held)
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
    """The per-row keywords by name, from their values in the order of the signatures."""
    return dict(zip(_PER_ROW, values, strict=True))


@linearised.register
def _as_studies(components: RegressionComponents, fit: Fit, sums: Sums) -> Linearised | None:
    """One direction for each component, if y has known errors and no coefficient is shared."""
    block = fit.rows.gather()
    rows = block.data
    k = components.n_components
    if rows.error_var is None or rows.limit is not None or (k > 1 and components.layout.n_shared):
        return None
    step = fit.model.e_step(fit.runs, block)
    slopes = cast(RegressionTerms, step.terms).slopes
    # Each component's coefficients move along the axes that no constraint closes.
    index = components.coef_layout.index
    across = components.held.across[index] if components.held else np.zeros((*index.shape, 1))
    closed, axes = np.linalg.eigh(across @ across.mT)
    axes *= closed[:, None] < 1 / 2
    weight = block.row_weights(step.memberships * block.weight) * rows.observed
    studies = Studies(
        variance=fit.model.split(fit.params).components[..., 0],
        weight=fit.of_runs(weight.swapaxes(0, 1)),
        precision=fit.of_runs(slopes.eta_eta.swapaxes(0, 1)),
        score=fit.of_runs(slopes.by_eta.swapaxes(0, 1)),
        design=rows.matrix.mT[..., None, :, :] @ axes,
    )
    shape = components.fixed.shape
    moves = np.eye(components.fixed.size).reshape(*shape, *shape)
    locations = np.einsum("gab,gakq->gbkq", axes, moves[:, 1:])
    return Linearised(studies, locations, moves[:, 0], exact=k == 1, shows_scatter=k == 1)


# What plots may know of a regression.


def family_of(model: Any) -> Family:
    return model._family
