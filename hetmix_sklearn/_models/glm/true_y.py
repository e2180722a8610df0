"""The true y behind a Gaussian response, for any regression that can give its distribution."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammainc, gammaincinv, ndtr, roots_hermitenorm
from sklearn.utils.validation import check_is_fitted

from ..._engine.core.block import map_arrays, take_runs
from ..._engine.core.charts import ZERO_SHARE
from ..._engine.core.matrices import TINY
from ..._estimator import settings
from ..._inference.calibration import Calibration
from ..._inference.spreads import MOST_ROWS_READ, Integral, Nodes
from ..._typing import Array
from ..gaussian.univariate import Distribution, Terms
from .inputs import require_gaussian


class Doubt(NamedTuple):
    """The uncertainty of K regressions, as M weighted sets of parameters in the user's units.

    Attributes
    ----------
    weights : array of shape (M,)
    dispersions : array of shape (M, K)
    shifts : array of shape (M, K, 1 + p)
        The changes of the intercept and the coefficients that go with those dispersions.
    roots : array of shape (M, K, 1 + p, r)
        Roots of their covariances.
    """

    weights: Array
    dispersions: Array
    shifts: Array
    roots: Array

    @classmethod
    def of(cls, estimator: Any, plug_in: bool) -> "Doubt":
        """That of a fitted regression. With ``plug_in``, or without standard errors, one set."""
        fitted = np.ravel(estimator.dispersion_)
        spans = estimator._table().spans
        coef = np.reshape(spans["coef"], np.atleast_2d(estimator.coef_).shape)
        terms = np.c_[spans["intercept"], coef].astype(int)
        calibration = estimator._record.calibration
        if plug_in or calibration is None:
            nothing = np.zeros((1, *terms.shape))
            return cls(np.ones(1), fitted[None], nothing, nothing[..., None])
        # The integral holds a mixture's labels, which is the lesser fault if a few rows dominate.
        integral = calibration.integral and Integral(**calibration.integral)
        spreads = np.array(spans["dispersion"])
        if integral and (integral.exact or np.any(calibration.dominated)):
            found = _integrated(integral, spreads, terms)
        else:
            found = _as_if_equal(calibration, fitted, spreads, terms)
        # Rows that scatter too much add what their sandwich has beyond the model's covariance.
        excess = np.sqrt(np.maximum(calibration.followed_ratios("auto") - 1, 0))
        more = np.nan_to_num(calibration.root[terms] * excess)
        roots = np.concatenate([found.roots, [more] * len(found.roots)], axis=-1)
        return found._replace(weights=found.weights / found.weights.sum(), roots=roots)


def _likely(weights: Array) -> Array:
    return weights > ZERO_SHARE * weights.max()


def _integrated(integral: Integral, spreads: Array, terms: Array) -> Doubt:
    """The nodes of the integral over each spread, under the prior for predictions.

    That prior is flat in the logarithm of the total variance. The places of the dispersions and of
    the coefficients among the flat estimates are ``spreads`` (K,) and ``terms`` (K, 1 + p).
    """
    own = np.arange(len(spreads))
    cells = np.arange(0.5, len(integral.weights))[:, None]
    variances = Nodes(*integral[:3]).variances(cells)
    dispersions = variances * integral.by_spread[own, spreads]
    below = np.cumsum(integral.weights * np.sqrt(variances * integral.precisions) + TINY, axis=0)
    below /= below[-1]
    # A set joins the nodes at which all components have the same share of their weight below.
    ends = np.unique(below)
    weights = np.diff(ends, prepend=0)
    ends, weights = take_runs((ends, weights), _likely(weights))
    nodes = (below < ends[:, None, None]).sum(axis=1), own
    slopes = integral.by_location[own[:, None], :, terms]
    shifts = np.vecdot(slopes, integral.shifts[nodes][:, :, None])
    return Doubt(weights, dispersions[nodes], shifts, slopes @ integral.roots[nodes])


def _as_if_equal(calibration: Calibration, fitted: Array, spreads: Array, terms: Array) -> Doubt:
    """The sets for rows of equal error that are as informative. For exact rows it is Student's t.

    The total variance is then a sum of squares over a χ², and at least the error's variance.
    The dispersions are ``fitted`` (K,), and the other arguments are those of `_integrated`.
    """
    total = np.maximum(calibration.totals[spreads], fitted) + TINY
    rows = calibration.rows[spreads]
    left = rows - calibration.n_locations[spreads]
    # Limits and a selection make a variance less certain than its rows suggest.
    lost = np.fmax(rows * np.square(calibration.model_errors[spreads] / total) / 2, 1)
    shape = np.maximum(left / lost, 1) / 2
    squares = shape * rows / left
    # The fewer the degrees of freedom, the more quantiles it takes to follow the tails.
    scores, weights = roots_hermitenorm(1 + int(MOST_ROWS_READ / (2 * shape.min())))
    scores, weights = take_runs((scores, weights), _likely(weights))
    possible = gammainc(shape, squares / np.maximum(1 - fitted / total, TINY**0.5))
    factors = squares / gammaincinv(shape, ndtr(scores)[:, None] * possible)
    return Doubt(
        weights=weights,
        dispersions=np.maximum(fitted + total * (factors - 1), 0),
        shifts=np.zeros((len(weights), *terms.shape)),
        roots=np.sqrt(factors)[..., None, None] * np.nan_to_num(calibration.root[terms]),
    )


def widened(weights: Array, terms: Terms, spreads: Array, doubts: Array, n_own: int) -> Terms:
    """Posteriors (n, T) of true values, given that the means of their priors are in doubt.

    The first ``n_own`` terms go through the K components in turn. Those had priors with the
    variances ``spreads``, and means whose own variances are ``doubts`` (n, K). A posterior follows
    its prior's mean by the share of the variance that it keeps. The row does not narrow that doubt,
    for it may be one of those that the fit has used.
    """

    def by_component(field: Array) -> Array:
        return np.stack(np.hsplit(field[:, :n_own], n_own // doubts.shape[1]), axis=2)

    shares = by_component(weights) + TINY
    alone = Distribution(shares / shares.sum(2, keepdims=True), *map_arrays(by_component, terms))
    kept = (alone.var() / (spreads + TINY)).clip(0, 1)
    added = np.zeros(terms.variances.shape)
    added[:, :n_own] = np.tile(doubts * kept**2, shares.shape[2])
    variances = terms.variances + added
    if terms.cuts is None:
        return terms._replace(variances=variances)
    cuts = terms.cuts.copy()
    cuts[..., 2] *= np.sqrt(1 - added / (variances + TINY))
    return Terms(terms.means, variances, cuts)


class TrueY:
    """The methods about the true y. A regression gives them `_true_y` and its ``_family``."""

    _family: Any
    _all_keywords: Any

    def _true_y(self, X: Any, y: Any, keywords: Any, doubt: Doubt, new: bool) -> Distribution:
        """The distribution of each row's true y. A ``new`` object has no measured y."""
        raise NotImplementedError

    def _asked(self, method: str, plug_in: bool) -> Doubt:
        """Check a call of one of the methods, and return the doubt that it allows for."""
        check_is_fitted(self)
        settings.check_choice("plug_in", plug_in, (True, False))
        require_gaussian(self._family, method)
        return Doubt.of(self, plug_in)

    def denoise(self, X: Any, y: Any = None, **keywords: Any) -> Array:
        """Estimate the true y behind each row, missing values and limits included.

        Parameters
        ----------
        X, y, **keywords
            The rows and the per-row keywords, as `score` takes them.

        Returns
        -------
        means : ndarray of shape (n,)
            The posterior means under the fitted parameters: the shrunken values.
        """
        doubt = self._asked("denoise", plug_in=True)
        return self._true_y(X, y, self._all_keywords(keywords), doubt, new=False).mean()

    def posterior(
        self, X: Any, y: Any = None, *, plug_in: bool = False, **keywords: Any
    ) -> Distribution:
        """The distribution of the true y in each row, given all of the row.

        Parameters
        ----------
        X, y, **keywords
            The rows and the per-row keywords, as `score` takes them.
        plug_in : bool, default=False
            True takes the fitted parameters as known. A fit without standard errors always does.

        Returns
        -------
        distribution : Distribution
            Its methods, such as ``interval`` and ``sf``, give one number for each row.
        """
        doubt = self._asked("posterior", plug_in)
        return self._true_y(X, y, self._all_keywords(keywords), doubt, new=False)

    def prediction_interval(
        self, X: Any, level: float = 0.95, *, plug_in: bool = False, offset: Any = None
    ) -> tuple[Array, Array]:
        """Where the true y of a new object lies, such as the effect in a new study.

        Parameters
        ----------
        X : array-like of shape (n, p)
            As `predict` takes it.
        level : float, default=0.95
        plug_in : bool, default=False
            True takes the fitted parameters as known. A fit without standard errors always does.
        offset : float or array-like of shape (n,), default=None

        Returns
        -------
        low, high : ndarrays of shape (n,)
        """
        doubt = self._asked("prediction_interval", plug_in)
        settings.check_level(level)
        return self._true_y(X, None, {"offset": offset}, doubt, new=True).interval(level)
