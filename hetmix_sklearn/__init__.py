"""Mixture models for measurements with known errors, as scikit-learn estimators."""

# A saved file names an estimator by the module that declares it, and users of skops trust it by
# that name. So the estimators are declared here, each with its parameters and its documentation,
# while the modules that hold their methods are free to move.
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.metadata import version
from typing import Any

from numpy.typing import ArrayLike

from ._data.attach import BaseAttachErrors, Pairs
from ._data.attached_columns import Column
from ._data.measurements import Measurements
from ._data.propagate import BasePropagateErrors
from ._estimator.each import fit_each
from ._estimator.intervals import Interval
from ._estimator.n_components import Selection, select_n_components
from ._estimator.report import Summary
from ._models.gaussian.estimator import BaseHeteroscedasticGaussianMixture
from ._models.gaussian.univariate import Distribution
from ._models.glm.estimator import BaseRegressionMixture
from ._models.line.estimator import BaseErrorsInVariablesRegression
from ._models.minimum_age.estimator import BaseMinimumAgeModel
from ._wrappers.classifier import BaseMixtureClassifier
from ._wrappers.denoiser import BaseDenoiser

__version__ = version("hetmix-sklearn")

__all__ = [
    "AttachErrors",
    "Denoiser",
    "Distribution",
    "ErrorsInVariablesRegression",
    "HeteroscedasticGaussianMixture",
    "Interval",
    "Measurements",
    "MinimumAgeModel",
    "MixtureClassifier",
    "PropagateErrors",
    "RegressionMixture",
    "Selection",
    "Summary",
    "fit_each",
    "select_n_components",
]


def __getattr__(name: str) -> Any:
    """Import a submodule when it is first used, so that only plots need Matplotlib."""
    if name in ("datasets", "plot"):
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


class HeteroscedasticGaussianMixture(BaseHeteroscedasticGaussianMixture):
    """A Gaussian mixture for rows that each have their own known measurement error.

    Row i is observed as w_i = x_i + u_i, with u_i ~ N(0, S_i) and S_i known. The true x_i come
    from a mixture, so w_i ~ Σ_k α_k N(μ_k, V_k + S_i). The fit is by maximum likelihood with no
    ridge, and the fitted attributes describe the true values.

    Every method that takes rows takes the S_i as ``sample_error_var``, or inside a `Measurements`
    passed as X. They are **variances**: a scalar, (n,), (n, d), (1, d), (n, d, d) or (1, d, d).
    0 is an exact value; ``inf``, or NaN in X, is a missing one. Limits, cuts, projections,
    error laws, covariates and known labels travel in `Measurements`.

    Parameters
    ----------
    n_components : int, default=1
        The number of populations, K.
    covariance_type : {"full", "diag", "tied", "spherical"}, default="full"
        The form of the V_k, as in `sklearn.mixture.GaussianMixture`. Errors may be correlated
        under any of them.
    background : {None, "uniform"}, default=None
        "uniform" adds a field that is flat up to the rows' ``bounds``. Where those are open, its
        edges are fitted, errors blur them, and a few far rows count as strays of the field.
        `predict` calls it -1, and it is the last column of `predict_proba`.
    shared_means : bool, default=False
        One mean for all components, which are then ordered by their spread. With two, the wider
        takes the outliers.
    mean_covariates : list of str or int, default=None
        Names or numbers among the rows' ``covariates``. Each component's means are linear in them.
    spread_covariates : list of str or int, default=None
        The logarithm of each standard deviation is linear in these. Correlations stay as they are.
    weight_covariates : list of str or int, default=None
        The log-odds of the components are linear in these.
    error_trend : bool, default=False
        For errors that grow or shrink with the true values. Each feature's mean and spread also
        follow the logarithm of its own error, and the weights follow the row's mean of those.
    error_scale : float or "fit", default=1.0
        A factor on every error's standard deviation. Fitting it needs errors that differ.
    error_tails : float, "fit" or None, default=None
        Degrees of freedom ν ≥ 1 that make the errors Student's, with the stated ones as their
        scale. The features of a row are wild together. 4 is a usual choice against outliers.
    regularization : float, default=0.0
        c in (c/2) Σ_k [log|V_k| - log|V_k + S̄|], which is added to the log-likelihood; S̄ is the
        median error. It keeps covariances from becoming singular, and has no units. Use about 4
        for a density of many components. Without errors it has no effect.
    weight_prior : float or array-like of shape (K,), default=None
        Pseudo-counts, added to each component's count of rows. ``[9, 0, 0, ...]`` favours the
        first component. Under a selection they count among the selected rows.
    reml : bool, default=False
        Estimate the spread by restricted likelihood, which allows for the fitted means. It needs
        one component, and normal errors, and no background, limits or selection. Standard errors,
        profiles and the
        bootstrap follow it. ``log_likelihood_`` and the criteria stay those of the ordinary
        likelihood, at these estimates.
    tol : float or "auto", default="auto"
        A run stops when its total log-likelihood is estimated to be this close to the maximum.
        "auto" is 1e-6, except with more than ten components in so large a fit that it would take
        minutes. Such a fit stops once its gains are small against sampling noise, and has standard
        errors only if its maximum then turns out to be near.
    max_iter : int or "auto", default="auto"
        The most EM and Newton steps in one run over all rows. "auto" is 1000.
    n_init : int or "auto", default="auto"
        The number of starts: half fresh, and half made from the best of those. "auto" is up to 32:
        it stops once they agree, and finishes only the most promising ones where that loses
        little. A fit that would still take minutes has one start. One component gets at most
        eight, and a model in which only the weights are free needs one.
    weights_init : array-like of shape (K,), default=None
    means_init : array-like of shape (K, d), default=None
    covariances_init : array-like shaped like ``covariances_``, default=None
        The first start; with ``n_init=1`` the only one. What is left out is taken from the data.
        Components keep the order given here.
    warm_start : bool, default=False
        Whether a further `fit` has the last solution as its only start.
    fixed_weights : float or array-like of shape (K,), default=None
    fixed_means : float or array-like of shape (K, d), default=None
    fixed_covariances : float or array-like shaped like ``covariances_``, default=None
        Values to hold fixed, with NaN for those that are free. A scalar holds for all; for
        covariances it multiplies the identity, so 0 gives point masses. A component's covariance
        is fixed whole or not at all.
    weight_type : {"auto", "frequency", "sampling"}, default="auto"
        What ``sample_weight`` holds. Frequency weights are copies of a row. Sampling weights, as
        from a survey or 1/completeness, say how many like it the row stands for; they have no
        scale, and all uncertainty allows for them. "auto" is "sampling" unless all are whole. It
        takes small whole weights for frequencies, and refuses large ones, which may be either.
    compute_standard_errors : "auto" or bool, default="auto"
        "auto" computes them for up to 500 free parameters. True, like ``n_bootstrap``, makes
        ``tol="auto"`` go to the maximum however large the problem is.
    n_bootstrap : int, default=0
        The number of bootstrap replicates.
    bootstrap : {"nonparametric", "parametric"}, default="nonparametric"
        Resample the rows with their errors, or simulate from the fit with each row's error.
    bootstrap_n_init : int, default=4
        Fresh starts for each replicate, beside the fitted solution. With 0 the bootstrap is
        faster, and blind to other solutions.
    backend : {"auto", "numpy", "numba"}, default="auto"
        Who computes the passes over the rows. "numba" needs the extra ``fast``; "auto" uses it if
        it is installed and there is enough work to repay loading it. Limits, cuts, projections,
        labels, a fitted ``error_scale``, spreads that follow covariates and more than 16
        correlated features always go through NumPy.
    n_jobs : int, default=None
        Processes for the starts and the replicates, and processes or (with numba) threads for the
        rows of a large fit. Results do not depend on it.
    random_state : int, RandomState or Generator, default=None
        Seeds the starts, the bootstrap and `sample`.
    verbose : int, default=0
        Above 0, show one line with the stage of the fit and how much of it is done.

    Attributes
    ----------
    weights_ : ndarray of shape (K,)
    means_ : ndarray of shape (K, d)
        In ascending order of the first feature, unless ``*_init``, ``fixed_*`` or labels gave one.
    covariances_ : ndarray
        Of shape (K, d, d) if "full", (K, d) if "diag", (d, d) if "tied", (K,) if "spherical".
    mean_coef_, spread_coef_ : ndarrays of shape (K, d, p)
        Only with such covariates: a column for each as listed, and a last for ``error_trend``.
        ``means_`` and ``covariances_`` then hold at the training rows' mean covariates.
    weight_intercept_ : ndarray of shape (K,)
    weight_coef_ : ndarray of shape (K, p)
        Only with such covariates: the log-odds against the first component whose weight is free,
        at the mean covariates, and their slopes. ``weights_`` is then the training rows' average.
    background_intercept_, background_coef_ : float, and ndarray of shape (p,)
        The same for a background.
    background_weight_ : float
        What ``weights_`` leave of 1.
    selected_weights_ : ndarray of shape (K,)
        Each component's share of the rows. With ``bounds`` or ``completeness`` the attributes above
        describe the population before that selection, and this the part that passed it.
    error_scale_ : float
    error_tails_ : float or None
        A fitted one stops at 10,000, which stands for normal errors.
    tail_weight_ : float
        Only with ``error_tails="fit"``: 1/√ν, or 0 for normal errors. This has the interval.
    log_likelihood_ : float
        The total over the training rows, without ``regularization`` or ``weight_prior``.
    sliver_gain_ : float
        The share of it that thin components of few rows may owe to chance, which `bic` and `icl`
        leave out. Most often 0.
    heterogeneity_ : dict or None
        For one component and one feature with known errors: Cochran's ``"Q"`` about the weighted
        mean, its ``"dof"`` and ``"p_value"``, their ratio ``"mswd"``, and ``"I2"``, the share of a
        typical row's variance that is true spread. None with limits, a selection, a background, a
        projection, an error law, a fitted ``error_scale``, sampling weights or an error of 0.
    converged_ : bool
    n_iter_ : int
    n_parameters_ : int
        The number of free parameters.
    n_samples_ : float
        The total weight of the training rows that hold a value. With sampling weights, their
        effective number (Σ w)²/Σ w², to which the weights are scaled.
    n_features_in_ : int
        d, which with a projection is the number of true features.
    feature_names_in_ : ndarray of shape (d,)
        Only if X had string column names, and no projection.
    local_maxima_ : dict of arrays
        A row for each distinct maximum found, best first: ``"log_likelihood"``, the ``"count"`` of
        starts that reached it, ``"weights"``, ``"means"`` and ``"covariances"``.
    diagnostics_ : dict of str
        The warnings of the fit, by name. Empty when all is well.
    standard_errors_ : dict of arrays
        ``"weights"``, ``"means"`` and ``"covariances"``, shaped like the attributes, and ``"stds"``
        (K, d), from the observed information. 0 for a fixed parameter; NaN for one on the boundary
        or not identified. With sampling weights they are the robust ones. Also
        ``"background_weight"``, ``"error_scale"`` and ``"tail_weight"``, if those are fitted.
    robust_standard_errors_ : dict of arrays
        The same from the sandwich, which holds when the rows scatter otherwise than the model says.
    information_matrix_ : ndarray of shape (n_parameters, n_parameters)
    parameter_covariance_ : ndarray of shape (n_parameters, n_parameters)
    parameter_names_ : ndarray of shape (n_parameters,)
        The rows of both matrices, such as ``"means[1, 0]"``.
    bootstrap_stability_ : ndarray of shape (K,)
        The mean Jaccard overlap between the rows of a component and those of its match in a
        replicate. 1 is stable.
    bootstrap_standard_errors_ : dict of arrays
        Keyed like ``standard_errors_``.
    bootstrap_samples_ : dict of arrays
        The same keys, for each replicate that did not fail, with labels aligned to the fit.
    bootstrap_solutions_ : dict of arrays
        A row for each maximum of the training likelihood that replicates led to, commonest first:
        their ``"share"``, its ``"log_likelihood"``, and its parameters.
    bootstrap_labels_ : ndarray of shape (n_replicates,)
        The row of ``bootstrap_solutions_`` for each replicate.
    bootstrap_n_failed_ : int
        Replicates that collapsed or did not converge.

    Examples
    --------
    >>> import numpy as np
    >>> from hetmix_sklearn import HeteroscedasticGaussianMixture
    >>> rng = np.random.default_rng(0)
    >>> variances = rng.uniform(0, 2, 2000)
    >>> measured = rng.normal(rng.choice([0, 8], 2000), np.sqrt(1 + variances))
    >>> model = HeteroscedasticGaussianMixture(2, random_state=0)
    >>> model.fit(measured, sample_error_var=variances).covariances_.round().ravel()
    array([1., 1.])
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        background: str | None = None,
        shared_means: bool = False,
        mean_covariates: Column | Sequence[Column] | None = None,
        spread_covariates: Column | Sequence[Column] | None = None,
        weight_covariates: Column | Sequence[Column] | None = None,
        error_trend: bool = False,
        error_scale: float | str = 1.0,
        error_tails: float | str | None = None,
        regularization: float = 0.0,
        weight_prior: ArrayLike | None = None,
        reml: bool = False,
        tol: float | str = "auto",
        max_iter: int | str = "auto",
        n_init: int | str = "auto",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        covariances_init: ArrayLike | None = None,
        warm_start: bool = False,
        fixed_weights: ArrayLike | None = None,
        fixed_means: ArrayLike | None = None,
        fixed_covariances: ArrayLike | None = None,
        weight_type: str = "auto",
        compute_standard_errors: bool | str = "auto",
        n_bootstrap: int = 0,
        bootstrap: str = "nonparametric",
        bootstrap_n_init: int = 4,
        backend: str = "auto",
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.background = background
        self.shared_means = shared_means
        self.mean_covariates = mean_covariates
        self.spread_covariates = spread_covariates
        self.weight_covariates = weight_covariates
        self.error_trend = error_trend
        self.error_scale = error_scale
        self.error_tails = error_tails
        self.regularization = regularization
        self.weight_prior = weight_prior
        self.reml = reml
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.weights_init = weights_init
        self.means_init = means_init
        self.covariances_init = covariances_init
        self.warm_start = warm_start
        self.fixed_weights = fixed_weights
        self.fixed_means = fixed_means
        self.fixed_covariances = fixed_covariances
        self.weight_type = weight_type
        self.compute_standard_errors = compute_standard_errors
        self.n_bootstrap = n_bootstrap
        self.bootstrap = bootstrap
        self.bootstrap_n_init = bootstrap_n_init
        self.backend = backend
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose


class RegressionMixture(BaseRegressionMixture):
    """A mixture of generalised linear models.

    y_i | x_i ~ Σ_k α_k F(g⁻¹(offset_i + b_k + x_i'β_k), φ_k), fitted by maximum likelihood.

    Methods share these per-row keywords, each of shape (n,) or, but for ``groups``, a scalar. A
    model that was fitted with one needs it wherever it matters afterwards.

    ``offset``
        Added to the linear predictor, such as the log of an exposure.
    ``trials``
        For "binomial": y counts the successes out of these. 1 if not given.
    ``groups``
        Labels. The rows of a group come from one component.
    ``sample_error_var``
        For "gaussian": the known variance of y, which makes a mixture of meta-regressions.
        ``inf`` marks a y as missing. In its place y can be `Measurements`, which a search splits
        with no metadata routing, and which can hold limits, error laws, ``bounds``, a
        ``completeness`` and known ``labels``. With ``log`` or counts, the regression, its offset
        and all its results are in the logarithm or the log-odds.
    ``sample_weight``
        Frequency weights are copies of the row, in its group if it has one. With sampling weights,
        a group weighs the mean of its rows.

    Parameters
    ----------
    n_components : int, default=1
        The number of regressions, K.
    family : {"gaussian", "poisson", "negative_binomial", "binomial", "gamma"}, default="gaussian"
        The link is the identity for "gaussian", the logit for "binomial", and otherwise the log.
    fit_intercept : bool, default=True
    shared_features : list of int or str, default=None
        Columns with one coefficient for all components.
    weight_features : list of int or str, default=None
        Columns that also drive the mixing weights, by a multinomial logit.
    excluded_features : list of int or str, default=None
        Columns that stay out of the regressions, such as weight features with no other role.
    background : {None, "uniform"}, default=None
        For "gaussian": "uniform" adds a flat density of y, for rows that follow no regression.
    error_tails : float, "fit" or None, default=None
        As for `HeteroscedasticGaussianMixture`, for the known errors of y.
    fixed_intercept : float or array-like of shape (K,), default=None
    fixed_coef : float or array-like of shape (K, p), default=None
        Values to hold fixed, with NaN for those that are free. A scalar holds for all.
    reml : bool, default=False
        As for `HeteroscedasticGaussianMixture`, with one "gaussian" component, and no limits or
        error law.
    tol : float or "auto", default="auto"
    max_iter : int or "auto", default="auto"
    n_init : int or "auto", default="auto"
    warm_start : bool, default=False
    weight_type : {"auto", "frequency", "sampling"}, default="auto"
    compute_standard_errors : "auto" or bool, default="auto"
    n_bootstrap : int, default=0
    bootstrap : {"nonparametric", "parametric"}, default="nonparametric"
    bootstrap_n_init : int, default=4
    n_jobs : int, default=None
    random_state : int, RandomState or Generator, default=None
    verbose : int, default=0
        As for `HeteroscedasticGaussianMixture`. The nonparametric bootstrap resamples whole groups,
        and robust standard errors are clustered by them.

    Attributes
    ----------
    weights_ : ndarray of shape (K,)
        Shares of the rows, or of the groups. With weight features, their training average.
    intercept_ : ndarray of shape (K,)
        Ascending. Without an intercept, components are ordered by their first own coefficient.
        One with fixed values keeps its place.
    coef_ : ndarray of shape (K, p)
    dispersion_ : ndarray of shape (K,)
        The true residual variance for "gaussian", 1/shape for "gamma", φ in the variance μ + φ μ²
        for "negative_binomial", and otherwise 1.
    weight_intercept_ : ndarray of shape (K,)
    weight_coef_ : ndarray of shape (K, n_weight_features)
        With weight features, in the order of X: the log-odds of each component against the first.
    background_weight_ : float
        With a background, its share. It and ``weights_`` add to 1.
    selected_weights_ : ndarray of shape (K,)
        The shares of the rows in hand. Under a selection, ``weights_`` are those before it.
    error_tails_, tail_weight_
        As for `HeteroscedasticGaussianMixture`.

    Notes
    -----
    The other attributes are those of `HeteroscedasticGaussianMixture`, from ``log_likelihood_`` on.
    Their dicts are keyed by the names above, without the underscore.

    Examples
    --------
    >>> import numpy as np
    >>> from hetmix_sklearn import RegressionMixture
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(0, 10, (500, 1))
    >>> y = rng.choice([-1, 2], 500) * X[:, 0] + rng.normal(size=500)
    >>> np.sort(RegressionMixture(2, random_state=0).fit(X, y).coef_.ravel()).round()
    array([-1.,  2.])
    """

    def __init__(
        self,
        n_components: int = 1,
        *,
        family: str = "gaussian",
        fit_intercept: bool = True,
        shared_features: Any = None,
        weight_features: Any = None,
        excluded_features: Any = None,
        background: str | None = None,
        error_tails: float | str | None = None,
        fixed_intercept: ArrayLike | None = None,
        fixed_coef: ArrayLike | None = None,
        reml: bool = False,
        tol: float | str = "auto",
        max_iter: int | str = "auto",
        n_init: int | str = "auto",
        warm_start: bool = False,
        weight_type: str = "auto",
        compute_standard_errors: bool | str = "auto",
        n_bootstrap: int = 0,
        bootstrap: str = "nonparametric",
        bootstrap_n_init: int = 4,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.family = family
        self.fit_intercept = fit_intercept
        self.shared_features = shared_features
        self.weight_features = weight_features
        self.excluded_features = excluded_features
        self.background = background
        self.error_tails = error_tails
        self.fixed_intercept = fixed_intercept
        self.fixed_coef = fixed_coef
        self.reml = reml
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.warm_start = warm_start
        self.weight_type = weight_type
        self.compute_standard_errors = compute_standard_errors
        self.n_bootstrap = n_bootstrap
        self.bootstrap = bootstrap
        self.bootstrap_n_init = bootstrap_n_init
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose


class ErrorsInVariablesRegression(BaseErrorsInVariablesRegression):
    """A generalised linear model whose covariates are measured with known errors.

    y_i | x_i ~ F(g⁻¹(offset_i + b + x_i'β), φ), where only w_i = x_i + u_i is seen and the true x_i
    follow a Gaussian mixture. All of it is fitted together by maximum likelihood, so the slope is
    not flattened by the errors.

    X is `Measurements`, which may have gaps and correlated errors. A column whose errors are all 0
    is an exact covariate, such as a dummy: it needs no model, and the means of the true ones may
    depend on it. A Gaussian y may be `Measurements` too, and then both may have limits, error laws,
    bounds and a completeness. Of those, the other families take only ``dof`` in X.

    Parameters
    ----------
    n_components : int or "auto", default="auto"
        Of the mixture of the true covariates. "auto" adds components, up to six, while that lowers
        the BIC of at most 20,000 rows, and one more if it corrects a slope.
    family : {"gaussian", "poisson", "negative_binomial", "binomial", "gamma"}, default="gaussian"
        As in `RegressionMixture`.
    fit_intercept : bool, default=True
    scatter : float, default=None
        For "gaussian", a fixed standard deviation of the true y about the line. 0 is York's line.
    target : int or str, default=None
        The column of X that holds y, for errors of y that are correlated with those of X.
    background : {"uniform"}, default=None
        For "gaussian", outliers that are uniform in y and the noisy covariates. The last column of
        `predict_proba` is each row's chance of being one.
    spread_covariates : "auto", list of str or int, or None, default="auto"
        The exact columns of X in which the logarithm of each true covariate's standard deviation
        is linear. "auto" takes them all if a test at the 1% level asks for it, and else none.
    error_tails : float, "fit" or None, default=None
        As for `HeteroscedasticGaussianMixture`. The errors of X and y in a row are wild together.
    fixed_intercept : float, default=None
    fixed_coef : float or array-like shaped like ``coef_``, default=None
        Values to hold fixed, with NaN for those that are free.
    reml : bool, default=False
        Allow for the fitted means and coefficients in the spreads, for a Gaussian y without limits,
        error laws, cuts or a background. The true covariates then have one component.
    tol : float or "auto", default="auto"
    max_iter : int or "auto", default="auto"
    n_init : int or "auto", default="auto"
    warm_start : bool, default=False
    weight_type : {"auto", "frequency", "sampling"}, default="auto"
    compute_standard_errors : "auto" or bool, default="auto"
    n_bootstrap : int, default=0
    bootstrap : {"nonparametric", "parametric"}, default="nonparametric"
    bootstrap_n_init : int, default=4
    n_jobs : int, default=None
    random_state : int, RandomState or Generator, default=None
    verbose : int, default=0
        As for `HeteroscedasticGaussianMixture`.

    Attributes
    ----------
    coef_ : ndarray of shape (p,)
        In the order of X, without a ``target``.
    intercept_ : float
    dispersion_ : float
        As in `RegressionMixture`.
    scatter_ : float
        For "gaussian", the root of that: the intrinsic scatter.
    orthogonal_scatter_ : float
        That scatter at right angles to the line, in the units in which X and y were given.
    background_weight_ : float
        If there is a background, its share of the population.
    error_tails_, tail_weight_
        As for `HeteroscedasticGaussianMixture`.
    uncorrected_coef_ : ndarray of shape (p,)
    uncorrected_intercept_ : float
        Those of the regression that takes X as exact, on the rows without gaps.
    n_components_ : int
    weights_ : ndarray of shape (K,)
    means_ : ndarray of shape (K, d)
    covariances_ : ndarray of shape (K, d, d)
        The mixture of the d noisy covariates' true values, at the average of the exact ones.
    means_coef_ : ndarray of shape (d, p - d)
        If there are both kinds, how the means of the true values change with the exact covariates.
    spread_coef_ : ndarray of shape (d, p - d)
        If their spreads change too, the slopes of the logarithms of their standard deviations.
    log_likelihood_ : float
        That of the noisy covariates and y together.
    heterogeneity_ : dict or None
        For a Gaussian y with errors, and no limits, error laws, cuts or background, the statistics
        of York's line, whatever the fitted scatter and the number of components. Rows with gaps are
        left out.

    Notes
    -----
    The other attributes are those of `HeteroscedasticGaussianMixture`, from ``sliver_gain_`` on.
    Their dicts are keyed by the names of the estimates above, without the underscore.

    Examples
    --------
    >>> import numpy as np
    >>> from hetmix_sklearn import ErrorsInVariablesRegression, Measurements
    >>> rng = np.random.default_rng(0)
    >>> true = rng.normal(size=5000)
    >>> X, y = Measurements(rng.normal(true, 1), 1), rng.normal(2 * true, 1)
    >>> model = ErrorsInVariablesRegression(random_state=0).fit(X, y)
    >>> model.uncorrected_coef_.round(), model.coef_.round()
    (array([1.]), array([2.]))
    """

    def __init__(
        self,
        n_components: int | str = "auto",
        *,
        family: str = "gaussian",
        fit_intercept: bool = True,
        scatter: float | None = None,
        target: int | str | None = None,
        background: str | None = None,
        spread_covariates: Any = "auto",
        error_tails: float | str | None = None,
        fixed_intercept: ArrayLike | None = None,
        fixed_coef: ArrayLike | None = None,
        reml: bool = False,
        tol: float | str = "auto",
        max_iter: int | str = "auto",
        n_init: int | str = "auto",
        warm_start: bool = False,
        weight_type: str = "auto",
        compute_standard_errors: bool | str = "auto",
        n_bootstrap: int = 0,
        bootstrap: str = "nonparametric",
        bootstrap_n_init: int = 4,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.family = family
        self.fit_intercept = fit_intercept
        self.scatter = scatter
        self.target = target
        self.background = background
        self.spread_covariates = spread_covariates
        self.error_tails = error_tails
        self.fixed_intercept = fixed_intercept
        self.fixed_coef = fixed_coef
        self.reml = reml
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.warm_start = warm_start
        self.weight_type = weight_type
        self.compute_standard_errors = compute_standard_errors
        self.n_bootstrap = n_bootstrap
        self.bootstrap = bootstrap
        self.bootstrap_n_init = bootstrap_n_init
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose


class MinimumAgeModel(BaseMinimumAgeModel):
    """The lowest of the true values behind one noisy feature, by Galbraith's minimum age model.

    A share of the true values lies at the minimum, and the rest follow a normal distribution that
    is cut off below it. In luminescence and fission-track dating, those are the grains that were
    fully reset and the ones that were not. The values are taken as given, so take logarithms first.

    Parameters
    ----------
    known_spread : float, default=0.0
        A standard deviation that is added to every error in quadrature, such as the overdispersion
        of well-bleached grains.
    free_mean : bool, default=False
        False puts the mean of the normal distribution at the minimum, which leaves three
        parameters. True fits it, which takes many more rows.
    tol : float or "auto", default="auto"
    max_iter : int or "auto", default="auto"
    n_init : int or "auto", default="auto"
    warm_start : bool, default=False
    weight_type : {"auto", "frequency", "sampling"}, default="auto"
    compute_standard_errors : "auto" or bool, default="auto"
    n_bootstrap : int, default=0
    bootstrap : {"nonparametric", "parametric"}, default="nonparametric"
    bootstrap_n_init : int, default=4
    n_jobs : int, default=None
    random_state : int, RandomState or Generator, default=None
    verbose : int, default=0
        As for `HeteroscedasticGaussianMixture`.

    Attributes
    ----------
    minimum_ : float
    share_ : float
        The share of the true values that lie at the minimum.
    mean_, std_ : float
        The mean and standard deviation of the normal distribution, before it is cut off.

    Notes
    -----
    The other attributes are those of `HeteroscedasticGaussianMixture`, from ``log_likelihood_`` on.
    Their dicts are keyed by the names above, without the underscore.

    Examples
    --------
    >>> import numpy as np
    >>> from hetmix_sklearn import MinimumAgeModel
    >>> rng = np.random.default_rng(0)
    >>> true = 3 + abs(rng.normal(0, 0.8, 500)) * (rng.random(500) > 0.3)
    >>> model = MinimumAgeModel().fit(rng.normal(true, 0.1), sample_error_var=0.01)
    >>> print(f"{model.minimum_:.1f}")
    3.0
    """

    def __init__(
        self,
        *,
        known_spread: float = 0.0,
        free_mean: bool = False,
        tol: float | str = "auto",
        max_iter: int | str = "auto",
        n_init: int | str = "auto",
        warm_start: bool = False,
        weight_type: str = "auto",
        compute_standard_errors: bool | str = "auto",
        n_bootstrap: int = 0,
        bootstrap: str = "nonparametric",
        bootstrap_n_init: int = 4,
        n_jobs: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.known_spread = known_spread
        self.free_mean = free_mean
        self.tol = tol
        self.max_iter = max_iter
        self.n_init = n_init
        self.warm_start = warm_start
        self.weight_type = weight_type
        self.compute_standard_errors = compute_standard_errors
        self.n_bootstrap = n_bootstrap
        self.bootstrap = bootstrap
        self.bootstrap_n_init = bootstrap_n_init
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose


class MixtureClassifier(BaseMixtureClassifier):
    """A classifier for rows with errors: one mixture for each class, and Bayes' rule.

    A row is judged by its own error, so a noisy one gets probabilities near ``class_prior_``, and
    a missing feature or a limit counts for what it shows. The new rows may be more or less precise
    than the training rows, but must have passed the same selection.

    Parameters
    ----------
    estimator : estimator, default=None
        The mixture that is cloned for each class, or a search over one, which then chooses for
        each class apart. None stands for ``HeteroscedasticGaussianMixture()``.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
    estimators_ : list of estimators
        The fitted clone of each class.
    class_prior_ : ndarray of shape (n_classes,)
        Each class's share of the training rows, by weight.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        If X had names.
    """

    _default = HeteroscedasticGaussianMixture

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator


class Denoiser(BaseDenoiser):
    """A transformer from `Measurements` to plain estimates of the true values.

    It lets any estimator follow in a pipeline. Noisy values are drawn towards their population,
    and gaps and limits are filled, as by `HeteroscedasticGaussianMixture.denoise`. The estimates
    scatter less than the true values do, so they suit prediction, but not a study of the spread.

    Parameters
    ----------
    estimator : HeteroscedasticGaussianMixture, default=None
        It is cloned. None stands for one with the default parameters.

    Attributes
    ----------
    estimator_ : HeteroscedasticGaussianMixture
        The fitted clone.
    n_features_in_ : int
    feature_names_in_ : ndarray of shape (n_features,)
        If X had names.
    """

    _default = HeteroscedasticGaussianMixture

    def __init__(self, estimator: Any = None) -> None:
        self.estimator = estimator


class AttachErrors(BaseAttachErrors, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Make `Measurements` from the value and error columns of a table.

    As the first step of a pipeline, it lets searches and cross-validation split one table,
    errors included. Strings select columns by name and integers by position. Other columns
    are ignored, and need not be numeric.

    Parameters
    ----------
    values : column or list of columns
        The observed values, one column per feature.
    std : column, list of columns or dict, default=None
        The standard deviation of each feature's error, in the order of `values` or keyed by them.
        None in place of a column marks an exact feature. A pair of columns holds the errors below
        and above, of either sign, which are fitted as asymmetric. Give either `std` or `var`.
    var : column, list of columns or dict, default=None
        Like `std`, for columns that hold variances.
    correlation : dict, default=None
        Maps a pair of `values` to the column with the correlation of their errors, as in
        ``{("pmra", "pmdec"): "pmra_pmdec_corr"}``. Other pairs are uncorrelated.
    covariance : dict, default=None
        Like `correlation`, for columns that hold the covariance of the errors.
    missing : number or list of numbers, default=None
        Codes such as -99. A value is missing where it, or its error, is one of them. With NaN
        among them, a value that has no error is missing too, and not refused.
    n_sigma : float, list or dict, default=1
        How many standard deviations the `std` columns hold, for all features or for each.
    relative : bool, "percent", list or dict, default=False
        Whether they hold fractions (True) or percentages of the value, for all or for each.
    upper_limit, lower_limit : dict, default=None
        Maps some of `values` to a column. One of booleans, or of "<", ">" and blanks, flags the
        values that are limits; signs may serve both sides. A numeric one holds the limit where the
        value is missing, and is blank elsewhere. A limit's blank error is the median one of the
        detections in `fit`, and an error of 0 makes it a hard limit. A row with numbers in both
        columns lies between them.
    limit_level : float, list or dict, default=None
        The level, such as 0.95, of limits that are one-sided confidence limits, for all features
        or for each. The measurement that each was computed from is recovered with its error, and
        takes its place. A limit without an error is warned of if that puts it more than five
        typical errors beyond the median detection. None means thresholds that the measurement did
        not pass.
    bounds : dict, default=None
        Maps some of `values` to the (low, high) between which the rows were selected. Each end is
        a number, None, or the name of a column.
    completeness : callable, default=None
        As in `Measurements`, of the `values` in their order.
    projection : list of lists, default=None
        For each of `values`, its coefficient on each true feature: a number or a column's name.
    covariates : column or list of columns, default=None
        Exact columns on which the populations may depend.
    labels : column, default=None
        The number of a row's component, and blank or a `missing` code where that is not known.
    dof : column or float, default=None
        The degrees of freedom with which each row's variances were estimated. An integer is a
        column's position only if all `values` are.
    log : float, list or dict, default=None
        The base of the logarithm in which a feature is modelled, for all or for each. Its values
        and errors stay linear.
    exposure, trials : dict, default=None
        Maps those of `values` that are Poisson, or binomial, counts to a number or a column's name.
        Their `std` is None. If `values` are positions, an integer is one too.

    Attributes
    ----------
    n_features_in_ : int
        The number of columns of the table seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if all are strings.

    Examples
    --------
    >>> from hetmix_sklearn import AttachErrors
    >>> AttachErrors(values=[0], std=[1]).fit_transform([[10.0, 0.5], [12.0, 2.0]]).error_var
    array([[0.25],
           [4.  ]])
    """

    def __init__(
        self,
        values: Column | Sequence[Column],
        *,
        std: Any = None,
        var: Any = None,
        correlation: Pairs | None = None,
        covariance: Pairs | None = None,
        missing: float | Sequence[float] | None = None,
        n_sigma: Any = 1,
        relative: Any = False,
        upper_limit: Mapping[Column, Column] | None = None,
        lower_limit: Mapping[Column, Column] | None = None,
        limit_level: Any = None,
        bounds: Mapping[Column, Any] | None = None,
        completeness: Callable[[Any], Any] | None = None,
        projection: Sequence[Sequence[str | float]] | None = None,
        covariates: Column | Sequence[Column] | None = None,
        labels: Column | None = None,
        dof: Column | float | None = None,
        log: Any = None,
        exposure: Mapping[Column, str | float] | None = None,
        trials: Mapping[Column, str | float] | None = None,
    ) -> None:
        self.values = values
        self.std = std
        self.var = var
        self.correlation = correlation
        self.covariance = covariance
        self.missing = missing
        self.n_sigma = n_sigma
        self.relative = relative
        self.upper_limit = upper_limit
        self.lower_limit = lower_limit
        self.limit_level = limit_level
        self.bounds = bounds
        self.completeness = completeness
        self.projection = projection
        self.covariates = covariates
        self.labels = labels
        self.dof = dof
        self.log = log
        self.exposure = exposure
        self.trials = trials


class PropagateErrors(BasePropagateErrors, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Apply a transformer to the values of `Measurements`, and its derivative to the errors.

    An affine transformer, x -> A x + b, turns an error covariance S into exactly A S A'.
    Scalers, PCA and column selections are affine; any other is refused unless `linearize` is
    set. Data without errors simply pass through the transformer.

    A missing value stays missing, in every output that depends on it. A row is refused if one
    output mixes its missing and its observed features, as PCA does. Limits and bounds follow their
    feature, which must not be mixed with others. Its transform must only rise, or only fall, which
    swaps their sides. A completeness needs an ``inverse_transform``, and a projection a linear
    one without a shift.
    Asymmetric errors follow by their two ends. A feature with ``log`` can only be rescaled, and
    counts can only be passed on.

    Parameters
    ----------
    transformer : transformer
        Cloned, and fitted on the values alone, with NaN where they are missing. Named columns
        reach it as a polars DataFrame if they came from one, and else as a pandas one.
    linearize : bool, default=False
        Use each row's own derivative for A, which is right to first order. A log then gives
        the variance (std / value)². `fit` refuses rows across whose errors the function bends so
        much that it would bias a mean; ``log`` in `Measurements` is exact for those. Powers
        and products of a noisy value, kept beside it, cannot be fitted.

    Attributes
    ----------
    transformer_ : transformer
        The fitted clone.
    jacobian_ : ndarray of shape (n_features_out, n_features) or None
        The matrix A. None if `linearize` is set, or the data had no errors.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, if they had any.

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> from hetmix_sklearn import Measurements, PropagateErrors
    >>> data = Measurements([0.0, 4.0], [1.0, 2.0])
    >>> PropagateErrors(StandardScaler()).fit_transform(data).error_var
    array([[0.25],
           [0.5 ]])
    """

    def __init__(self, transformer: Any, linearize: bool = False) -> None:
        self.transformer = transformer
        self.linearize = linearize
