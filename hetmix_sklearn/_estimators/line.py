"""The methods of `ErrorsInVariablesRegression`."""

from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from scipy.special import logsumexp, softmax
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from .._core.block import Block
from .._core.frame import Frame
from .._core.mixing import MixingWeights, weights_attributes
from .._core.mixture import Mixture
from .._core.table import SHARED, Table
from .._errors_in_variables.components import LineComponents
from .._errors_in_variables.scales import Roles, Scales, line_attributes
from .._errors_in_variables.terms import Joint, Predictor
from .._execution.passes import row_pass, total_pass
from .._glm.design import Design
from .._glm.families import FAMILIES
from .._glm.family import Family
from .._input.features import check_columns
from .._linalg.packed import diagonal
from .._pipeline.lost_keywords import refuse_lost_keywords
from .._pipeline.measurements import Measurements
from .._pipeline.observations import read_observations
from .._report.description import Description, Wording
from .._typing import Array, Arrays
from .base import BaseMixture
from .intervals import Training
from .line_problem import LineProblem
from .line_rows import line_arguments, line_rows
from .problem import Query
from .regression_arguments import Arguments

_KEYWORDS = {"offset": True, "trials": True}


class BaseErrorsInVariablesRegression(BaseMixture):
    """The methods of `hetmix_sklearn.ErrorsInVariablesRegression`."""

    _n_starts = 16

    __metadata_request__fit: ClassVar = _KEYWORDS | {"sample_weight": True}
    __metadata_request__score: ClassVar = _KEYWORDS | {"sample_weight": True}
    __metadata_request__predict: ClassVar = _KEYWORDS

    family: str
    target: Any
    dispersion_: float
    covariances_: Array
    uncorrected_coef_: Array
    uncorrected_intercept_: float

    def __sklearn_tags__(self) -> Tags:
        tags, family = super().__sklearn_tags__(), FAMILIES.get(str(self.family))
        tags.target_tags.required = self.target is None
        tags.target_tags.positive_only = family is not None and family.positive_only
        return tags

    @property
    def scatter_(self) -> float:
        if not (hasattr(self, "_state") and self._family.has_units):
            raise AttributeError("scatter_ is that of a fit with a Gaussian y.")
        return np.sqrt(self.dispersion_)

    def fit(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Fit the regression and the distribution of the true covariates together.

        A fit that fails or is interrupted leaves the estimator as it was.

        Parameters
        ----------
        X : Measurements of shape (n, p), or array-like if all columns are exact
        y : array-like of shape (n,), or Measurements
            Left out if it is the column ``target`` of X.
        offset, trials, sample_weight : default=None
            As in `RegressionMixture`.

        Returns
        -------
        self
        """
        keywords = {"offset": offset, "trials": trials, "sample_weight": sample_weight}
        refuse_lost_keywords(self, keywords, y)
        return self._fit(self._problem(X, y, afresh=True, **keywords))

    def predict(self, X: Any, *, offset: Any = None, trials: Any = None) -> Array:
        """The mean of y given each row's measured covariates and their errors, of shape (n,).

        Imprecise covariates are drawn in towards their populations. For the relation itself, give
        errors of 0. A ``target`` column must be there, and is not used.
        """
        query = self._query(X, None, offset=offset, trials=trials, with_y=False)
        (centre, scale, _), family = self._frame, self._family

        def means(block: Block) -> tuple[Array]:
            log_joint, eta = _given_covariates(query, block)
            rows = block.data.response
            each = family.mean_over(
                centre[-1] + scale[-1] * eta.mean + rows.offset, eta.variance, rows
            )
            return ((softmax(log_joint, axis=0) * each).sum(axis=0)[0],)

        return row_pass(query.model, query.rows, means)[0]

    def score(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """The weighted mean of log p(y | measured covariates), over the rows with a y; not R²."""
        query = self._query(X, y, offset=offset, trials=trials, sample_weight=sample_weight)
        per_feature, measured_y = (
            -np.log(self._frame.scale[:-1] * np.sqrt(2 * np.pi)),
            self._family.has_units,
        )

        def totals(block: Block) -> list[float]:
            missing = block.data.measured.missing[:, 0]
            both = query.model.e_step(query.params[None], block, -np.inf).log_likelihood[0]
            alone = (
                logsumexp(_given_covariates(query, block)[0], axis=0)[0]
                + per_feature @ ~missing[:-1]
            )
            weight = block.weight[0] * ~(missing[-1] & measured_y)
            return [(both - alone) @ weight, weight.sum()]

        total, weight = total_pass(query.model, query.rows, totals)
        if not weight:
            raise ValueError("Every row has a sample_weight of zero or no y.")
        return float(total / weight)

    def aic(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """Akaike's criterion of the covariates and y together, -2 ℓ + 2 p. Lower is better."""
        query = self._query(X, y, offset=offset, trials=trials, sample_weight=sample_weight)
        return self._criteria(query)["aic"]

    def bic(
        self,
        X: Any,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """The Bayesian criterion of the same, -2 (ℓ - ``sliver_gain_``) + p log n."""
        query = self._query(X, y, offset=offset, trials=trials, sample_weight=sample_weight)
        return self._criteria(query)["bic"]

    def confidence_intervals(
        self,
        X: Any = None,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
        level: float = 0.95,
        method: str | None = None,
        robust: bool | str = "auto",
        parameters: Any = None,
    ) -> Arrays:
        """An interval for every parameter, as in `HeteroscedasticGaussianMixture`.

        Parameters
        ----------
        X, y, offset, trials, sample_weight : default=None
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
        training = self._training(X, y, offset=offset, trials=trials, sample_weight=sample_weight)
        return self._confidence_intervals(training, level, method, robust, parameters)

    def _training(  # type: ignore[override]
        self,
        X: Any = None,
        y: Any = None,
        *,
        offset: Any = None,
        trials: Any = None,
        sample_weight: Any = None,
    ) -> Training:
        keywords = {"offset": offset, "trials": trials, "sample_weight": sample_weight}

        def read() -> LineProblem:
            self._arguments(X, y, keywords)
            return self._problem(X, y, **keywords)

        return None if X is None else read

    def _problem(self, X: Any, y: Any, afresh: bool = False, **keywords: Any) -> LineProblem:
        earlier = self._earlier_state(afresh)
        return LineProblem(self, X, y, keywords, earlier, len(self.weights_) if earlier else None)

    def _arguments(self, X: Any, y: Any, keywords: dict[str, Any]) -> Arguments:
        """New rows, checked against the fit and in its units."""
        check_is_fitted(self)
        observations = read_observations(X, None, self._state["units"])
        check_columns(self, observations.values.shape[1], observations.feature_names)
        if self._roles.noisy.size and not isinstance(X, Measurements):
            raise ValueError(
                "This model was fitted with errors in X, so it needs X as Measurements for these "
                "rows too. To mean exact values, pass Measurements(X, 0)."
            )
        given = line_arguments(self._family, X, y, self._roles.target, keywords, self._state)[0]
        self._require_keywords({name: getattr(given, name) for name in _KEYWORDS})
        return given

    def _query(self, X: Any, y: Any, with_y: bool = True, **keywords: Any) -> Query:
        """The rows with the fitted model, rebuilt from the public attributes."""
        given, family, roles = self._arguments(X, y, keywords), self._family, self._roles
        if not with_y:
            given = given._replace(y=None, error_var=None, limit=None)
        elif given.y is None:
            raise ValueError("A score requires y to be passed, but the target y is None.")
        raw, sampling = self._query_weights(
            line_rows(family, given, roles.target, roles)[0], given.weight
        )
        n_exact, k = len(roles.exact), len(self.weights_)
        design = Design.plain(n_exact, np.arange(n_exact))._replace(
            centre=self._state["exact_centre"]
        )
        scales = Scales(roles, self._frame, design, design)
        model = Mixture(
            MixingWeights(np.full(k, np.nan)),
            LineComponents(k, family, scales, np.eye(n_exact + 1)),
        )
        rows = raw.apply(partial(scales.standardise, family))
        return Query(model, model.from_estimates(self._estimates()), rows, None, sampling)

    @property
    def _family(self) -> Family:
        return FAMILIES[self._state["model_type"]]

    @property
    def _roles(self) -> Roles:
        return Roles(**self._state["roles"])

    @property
    def _frame(self) -> Frame:
        return Frame(self._state["centre"], self._state["scale"])

    def _table(self) -> Table:
        k, free = len(self.weights_), self._state["free"]
        own = line_attributes(
            self._family, self._roles, k, bool(free["intercept"]), bool(free["dispersion"])
        )
        return Table((*weights_attributes(k, free["weights"]), *own))

    def _with_derived(self, arrays: Arrays) -> Arrays:
        derived = {"stds": np.sqrt(diagonal(np.asarray(arrays["covariances"])))}
        if self._family.has_units:
            derived["scatter"] = np.sqrt(arrays["dispersion"])
        return {key: np.asarray(value) for key, value in (arrays | derived).items()}

    def _unbounded(self) -> Arrays:
        free = self._state["free"]
        return {key: free[key] for key in ("intercept", "coef") if self._state["unbounded"]}

    def _wording(self) -> Wording:
        family, free = self._family, self._state["free"]["dispersion"]
        label = "intrinsic scatter" if family.has_units else str(family.dispersion_label)
        return Wording(
            f"{family.name} family",
            "with known errors; the components describe the true covariates",
            {label: [SHARED] * bool(free and self.dispersion_ == 0)},
            family.zero_dispersion or "The measurement errors explain all of that scatter.",
        )

    def _describe(self) -> Description:
        """The regression comes first."""
        found = super()._describe()
        plain = {key: np.full(value.shape, np.nan) for key, value in found.estimates.items()}
        plain |= {
            "intercept": np.asarray(self.uncorrected_intercept_),
            "coef": self.uncorrected_coef_,
        }
        return found._replace(
            entries=sorted(found.entries, key=lambda entry: entry.owner),
            with_errors=self._roles.noisy.size > 0,
            uncorrected=plain,
        )


def _given_covariates(query: Query, block: Block) -> tuple[Array, Predictor]:
    """log α f(w) of each component (K, 1, n), without the constant, and η given w."""
    mixing, own = query.model.split(query.params[None])
    predictor = Joint.of(
        cast(LineComponents, query.model.components).line, own, block.data
    ).predictor()
    return predictor.log_density + query.model.mixing.log_weights(mixing, block), predictor
