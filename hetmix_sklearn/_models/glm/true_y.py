"""The true y behind a Gaussian response, for any regression that can give its distribution."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import gammainc, gammaincinv, ndtr, roots_hermitenorm
from sklearn.utils.validation import check_is_fitted

from ..._engine.core.block import take_runs
from ..._engine.core.charts import ZERO_SHARE
from ..._engine.core.matrices import TINY
from ..._estimator import settings
from ..._inference.calibration import Calibration
from ..._inference.spreads import MOST_ROWS_READ, Integral, Nodes
from ..._typing import Array
from ..gaussian.predictive import N_QUANTILES
from ..gaussian.univariate import Distribution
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
            # The components of a line's x share one dispersion.
            shares = np.reshape(estimator._estimates().get("weights", 1), (len(fitted), -1))
            counts = estimator.n_samples_ * shares.sum(axis=1)
            found = _as_if_equal(calibration, fitted, counts, spreads, terms)
        # Rows that scatter too much add what their sandwich has beyond the model's covariance.
        excess = np.sqrt(np.maximum(calibration.followed_ratios("auto") - 1, 0))
        more = np.nan_to_num(calibration.root[terms] * excess)
        roots = np.concatenate([found.roots, [more] * len(found.roots)], axis=-1)
        return found._replace(weights=found.weights / found.weights.sum(), roots=roots)


def doubt_in_predictors(roots: Array, terms: Array) -> Array:
    """The variances (K, n, 1, 1) of the linear predictors, as `feature_posteriors` takes them.

    ``roots`` are those of one set of a `Doubt`, and ``terms`` (K or 1, 1 + p, n) are 1 and X.
    """
    return np.square(roots.mT @ terms).sum(axis=-2)[..., None, None]


def _likely(weights: Array) -> Array:
    """Mark the sets whose weight is not negligible."""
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


def _as_if_equal(
    calibration: Calibration, fitted: Array, counts: Array, spreads: Array, terms: Array
) -> Doubt:
    """The sets for rows of equal error that are as informative. For exact rows it is Student's t.

    The total variance is then a sum of squares over a χ², and at least the error's variance.
    The dispersions are ``fitted`` (K,) to so many ``counts`` of rows. The other arguments are those
    of `_integrated`.
    """
    rows = calibration.rows[spreads]
    # Unequal errors count as fewer rows, which must be more precise than the typical one.
    total = calibration.totals[spreads] * np.sqrt(rows / np.maximum(counts, rows))
    total = np.maximum(total, fitted) + TINY
    left = rows - calibration.n_locations[spreads]
    # Limits and a selection make a variance less certain than its rows suggest.
    errors = np.linalg.norm(calibration.root[spreads], axis=1)
    lost = np.fmax(rows * np.square(errors / total) / 2, 1)
    shape = np.maximum(left / lost, 1) / 2
    squares = shape * rows / left
    # It takes many quantiles to follow the tails of few degrees of freedom, and several for a
    # dispersion whose standard error is a large share of it.
    share = total / np.maximum(fitted * np.sqrt(shape), total)
    n_quantiles = 1 + int(np.max([MOST_ROWS_READ / (2 * shape), N_QUANTILES * share**2]))
    scores, weights = roots_hermitenorm(n_quantiles)
    scores, weights = take_runs((scores, weights), _likely(weights))
    possible = gammainc(shape, squares / np.maximum(1 - fitted / total, TINY**0.5))
    factors = squares / gammaincinv(shape, ndtr(scores)[:, None] * possible)
    return Doubt(
        weights=weights,
        dispersions=np.maximum(fitted + total * (factors - 1), 0),
        shifts=np.zeros((len(weights), *terms.shape)),
        roots=np.sqrt(factors)[..., None, None] * np.nan_to_num(calibration.root[terms]),
    )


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
        X, y : array-like or Measurements
            The rows, as `score` takes them.
        **keywords
            The per-row keywords of `score`.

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
        X, y : array-like or Measurements
            The rows, as `score` takes them.
        plug_in : bool, default=False
            True takes the fitted parameters as known. A fit without standard errors always does.
        **keywords
            The per-row keywords of `score`.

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
