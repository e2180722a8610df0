"""The methods of `RegressionMixture`."""

import warnings
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import Tags

from ..._data.meta_estimators import refuse_lost_keywords
from ..._engine.core.block import Block, Frame, map_arrays
from ..._engine.core.mixing import log_odds_attributes, weights_attributes
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._engine.core.selected import SelectedMixture
from ..._engine.core.table import Attribute, Table
from ..._engine.execution.work import row_pass
from ..._estimator.base import AnyRecord, BaseMixture
from ..._estimator.memory import remembered
from ..._estimator.mixing import labels_of
from ..._estimator.problem import Query
from ..._estimator.reader import Arguments
from ..._estimator.report.concerns import Wording
from ..._inference.fit import Fit
from ..._inference.spreads import Linearised, Studies, linearised
from ..._typing import Array, Arrays
from ..gaussian.estimator import BaseHeteroscedasticGaussianMixture
from ..gaussian.faults import ALL_WEIGHTS
from ..gaussian.fitted_tails import ErrorTails
from ..gaussian.posterior import feature_posteriors
from ..gaussian.structure import TAIL_WEIGHT
from ..gaussian.univariate import Distribution
from .components import RegressionComponents, RegressionTerms, regression_attributes
from .design import Design
from .families import FAMILIES
from .family import Family
from .held import free_axes
from .inputs import (
    exact_features,
    paired_arguments,
    read_family,
    refuse_with_groups,
    regression_rows,
)
from .observed import ObservedComponents, observation_of
from .problem import (
    RegressionProblem,
    RegressionRecord,
    encode,
    mixture_of,
    standardise,
    with_weight_design,
)
from .true_y import Doubt, TrueY, doubt_in_predictors

_PER_ROW = dict.fromkeys(["offset", "trials", "groups", "sample_error_var"], True)


class BaseRegression(TrueY, ErrorTails, RegressorMixin, BaseMixture[AnyRecord]):
    """What both regressions share."""

    family: str

    __metadata_request__predict: ClassVar = {"offset": True, "trials": True}

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # for score is not R²
        family = FAMILIES.get(str(self.family))
        tags.target_tags.positive_only = family is not None and family.positive_only
        return tags

    @property
    def _family(self) -> Family:
        return FAMILIES[self._record.model_type]

    @property
    def _title(self) -> str:
        """The name of the model in a summary."""
        on_background = ", on a uniform background" * bool(self._record.background)
        return f"{self._family.name} family{on_background}"

    def _table_with(self, own: tuple[Attribute, ...]) -> Table:
        """The table of the components' ``own`` estimates, the weights, and any fitted tails."""
        record = self._record
        weights, *rest = weights_attributes(
            len(self.weights_), record.free["weights"], bool(record.background)
        )
        return Table((weights, *own, *[TAIL_WEIGHT] * record.fits_tails, *rest))


class BaseRegressionMixture(BaseRegression[RegressionRecord]):
    """The methods of `hetmix_sklearn.RegressionMixture`."""

    _problem_type = RegressionProblem
    _record_type = RegressionRecord
    _keywords = (*_PER_ROW, "sample_weight")

    __metadata_request__fit: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__score: ClassVar = dict.fromkeys(_keywords, True)
    __metadata_request__predict_proba: ClassVar = _PER_ROW | {"y": True}

    dispersion_: Array
    selected_weights_ = BaseHeteroscedasticGaussianMixture.selected_weights_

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
        """The mean of y under the whole mixture, but for any background, of shape (n,)."""
        means, weights = self._means_and_weights(X, offset=offset, trials=trials)
        if self._record.background:
            weights = weights[:, :-1] / weights[:, :-1].sum(axis=1, keepdims=True)
        return np.vecdot(means, weights)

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
        """The probability of each component, of shape (n, K). Without y, the mixing weights.

        With a background, a last column holds its probability.
        """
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
            -1 for a background. No selection is applied.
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
        labels = np.where(labels < len(self.weights_), labels, -1)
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
        return self._standardised(self._raw_query(given, bool(self._record.background)))

    def _raw_query(self, given: Arguments, as_measured: bool) -> Query:
        """Rows in the user's units, with the fitted model as it observes such rows."""
        record = self._record
        raw, places, measured = regression_rows(
            self._family,
            given,
            record.weight_columns,
            as_measured=as_measured,
            tails=self.error_tails_,
        )
        raw, sampling = self._query_weights(raw, given.weight)
        model, params, _ = self._model()
        if record.background and given.groups is not None:
            refuse_with_groups("background")
        if labels := labels_of(given, raw, model.n_components, model.mixing.background):
            model = replace(model, mixing=replace(model.mixing, labels=labels))
        if measured:
            measured = measured._replace(rows=raw).pooled(record.variance_prior)
            measured, selection = record.with_selection(measured)
            raw = measured.rows
            frame = model.components.frame
            observation = observation_of(measured, frame, record.background, selection)
            own = ObservedComponents.of(model.components, observation)
            model = (Mixture if selection is None else SelectedMixture)(model.mixing, own)
        return Query(model, params, raw, places, sampling)

    def _standardised(self, query: Query) -> Query:
        components = cast(RegressionComponents, query.model.components)
        rows = query.rows.apply(partial(standardise, components, self._model()[2]))
        return query._replace(rows=rows)

    def _true_y(self, X: Any, y: Any, keywords: Any, doubt: Doubt, new: bool) -> Distribution:
        given = self._arguments(X, y, keywords if y is not None else {"offset": keywords["offset"]})
        if y is None:
            given = given._replace(y_error_var=np.full(len(given.X.values), np.inf))
        # Given its measurement, a true value does not depend on the chance that it was selected.
        given = given._replace(y_fields=given.y_fields._replace(completeness=None))
        query = self._raw_query(given, as_measured=True)
        each_block = partial(_true_values, query.model, query.params, self._model()[2], doubt, new)
        fields = row_pass(query.model, query.rows, each_block)
        return Distribution(*map_arrays(query.in_user_order, tuple(fields)))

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
        model = mixture_of(components, logit, bool(record.background))
        return model, encode(model, logit, self._estimates(), drivers), logit

    def _means_and_weights(self, X: Any, **keywords: Any) -> tuple[Array, ...]:
        """The mean of y and the mixing weight (n, K) of each component; then a background's."""
        given = self._arguments(X, None, keywords)
        model, params, rows, *_ = self._standardised(self._raw_query(given, as_measured=False))
        mixing, own = model.split(params)
        scale = self._record.scale
        components = cast(RegressionComponents, model.components)

        def evaluate(block: Block) -> tuple[Array, Array]:
            eta = components.predictors(own, block) + block.data.offset
            means = components.family.mean(eta, block.data)
            weights = np.exp(model.mixing.log_weights(mixing[None], block))[:, 0]
            return (scale * means).T, (weights * np.ones(block.n_rows)).T

        return row_pass(model, rows, evaluate)

    def _table(self) -> Table:
        record = self._record
        table = self._table_with(regression_attributes(self._family, record.free, record.held))
        if not record.weight_columns.size:
            return table
        k = len(self.weights_)
        free = np.ones(k + bool(record.background), dtype=bool)
        return Table((*table, *log_odds_attributes(k, record.weight_columns, free=free)))

    def _unbounded(self) -> Arrays:
        return ALL_WEIGHTS

    def _wording(self) -> Wording:
        family = self._family
        return Wording(
            self._title + ", before the selection" * self._record.selected,
            "with known errors in y; X is taken as exact",
            {str(family.dispersion_label): np.flatnonzero(self.dispersion_ == 0).tolist()},
            family.zero_dispersion,
        )


def _keywords(*values: Any) -> dict[str, Any]:
    """The per-row keywords by name, from their values in the order of the signatures."""
    return dict(zip(_PER_ROW, values, strict=True))


def _true_values(
    model: Any, params: Array, logit: Design | None, doubt: Doubt, new: bool, raw: Block
) -> tuple[Array, ...]:
    """The fields of the `Distribution` of each row's true y, with terms for each set in turn.

    A ``new`` row follows a regression, and so is not of the background.
    """
    components = model.components
    scale = components.frame.scale
    k = len(params)
    terms = np.vstack([np.ones(raw.n_rows), raw.data.matrix])
    raw = components.with_design(with_weight_design(logit, raw))
    parts = []
    for weight, dispersions, shifts, roots in zip(*doubt, strict=True):
        moved = params.copy()
        model.layout.view(moved, "dispersion")[:, 0] = dispersions / scale**2
        model.layout.view(moved, "coef")[:] += components.design.from_user(shifts / scale)
        doubts = doubt_in_predictors(roots, terms)
        memberships, *posteriors = feature_posteriors(
            model, moved, np.zeros((k, 1), dtype=bool), np.ones(1), np.zeros(k), raw, doubts
        )
        if new and model.mixing.background:
            memberships = memberships[:, :k] / memberships[:, :k].sum(axis=1, keepdims=True)
            posteriors = [None if array is None else array[:, :k] for array in posteriors]
        parts.append((weight * memberships, *posteriors))
    return map_arrays(lambda *arrays: np.concatenate(arrays, axis=1), *parts)


@linearised.register
def _as_studies(components: RegressionComponents, fit: Fit, sums: Sums) -> Linearised | None:
    """One direction for each component, if y has known errors and no coefficient is shared."""
    block = fit.rows.gather()
    rows = block.data
    k = components.n_components
    is_plain = not isinstance(components, ObservedComponents) or components.observation.is_plain
    if rows.error_var is None or not is_plain or (k > 1 and components.layout.n_shared):
        return None
    step = fit.model.e_step(fit.runs, block)
    slopes = cast(RegressionTerms, step.terms).slopes
    axes = free_axes(components.held, components.coef_layout.index)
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
    of_coef = np.einsum("kab,kacq->kbcq", axes, moves[:, 1:])
    return Linearised(studies, of_coef, moves[:, 0], exact=k == 1, shows_scatter=k == 1)


# What plots may know of a regression.


def family_of(model: Any) -> Family:
    return model._family
