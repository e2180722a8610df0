"""Bayes' rule over one mixture for each class."""

from typing import Any, ClassVar, Self

import narwhals as nw
import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin, clone
from sklearn.utils import indexable
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from .._data.labels import align_rows, row_index
from .._data.measurements import Measurements
from .._data.meta_estimators import refuse_lost_keywords
from .._data.observations import read_observations, read_row_vector
from .._typing import Array
from .base import Wrapper

_ERRORS = {"sample_error_var": True}


def _with_errors(X: Any, sample_error_var: Any) -> Any:
    """X with any errors inside it, so that they are split with the rows."""
    if sample_error_var is None:
        return X
    read_observations(X, sample_error_var)  # Its messages name the keyword.
    return Measurements(X, sample_error_var)


def _rows_of(X: Any, rows: Array) -> Any:
    """Some rows of X, in its own kind of container, which keeps names and units."""
    (X,) = indexable(np.asarray(X) if isinstance(X, list | tuple) else X)
    return nw.to_native(nw.from_native(X, pass_through=True)[rows], pass_through=True)


class BaseMixtureClassifier(ClassifierMixin, Wrapper):
    """The methods of `hetmix_sklearn.MixtureClassifier`."""

    __metadata_request__score: ClassVar = _ERRORS | {"sample_weight": True}
    __metadata_request__predict: ClassVar = _ERRORS
    __metadata_request__predict_proba: ClassVar = _ERRORS
    __metadata_request__predict_log_proba: ClassVar = _ERRORS

    def fit(
        self, X: Any, y: Any, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Self:
        """Fit a clone of the estimator to the rows of each class.

        Parameters
        ----------
        X : array-like of shape (n, d), or Measurements
        y : array-like of shape (n,)
            The classes.
        sample_error_var : float or array-like, default=None
        sample_weight : array-like of shape (n,), default=None

        Returns
        -------
        self
        """
        refuse_lost_keywords(self, {"sample_error_var": sample_error_var})
        template = self._mixture("score_samples")
        X = _with_errors(X, sample_error_var)
        observations = read_observations(X, None)
        n_rows = len(observations.values)
        y = validate_data(clone(self), y=align_rows(y, "y", observations.row_labels))
        check_classification_targets(y)
        if len(y) != n_rows:
            raise ValueError(f"X has {n_rows} rows, but y has {len(y)}.")
        weights = read_row_vector(sample_weight, "sample_weight", observations)
        counts = np.ones(n_rows) if weights is None else np.asarray(weights, dtype=float)
        classes = np.unique(y[counts != 0])
        if not classes.size:
            raise ValueError("There is nothing to fit: every row has a sample_weight of zero.")

        estimators = []
        sizes = []
        for label in classes.tolist():
            rows = np.flatnonzero(y == label)
            keywords = {} if weights is None else {"sample_weight": counts[rows]}
            try:
                estimators.append(clone(template).fit(_rows_of(X, rows), **keywords))
            except ValueError as error:
                raise ValueError(f"Among the rows of class {label!r}: {error}") from error
            sizes.append(counts[rows].sum())
        self.classes_ = classes
        self.estimators_ = estimators
        self.class_prior_ = np.divide(sizes, sum(sizes))
        self._take_columns(estimators[0])
        return self

    def predict_log_proba(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The logarithm of `predict_proba`."""
        check_is_fitted(self)
        X = _with_errors(X, sample_error_var)
        log_densities = np.transpose([each.score_samples(X) for each in self.estimators_])
        return log_softmax(log_densities + np.log(self.class_prior_), axis=1)

    def predict_proba(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The probability of each of ``classes_`` given a row and its error, (n, n_classes)."""
        return np.exp(self.predict_log_proba(X, sample_error_var=sample_error_var))

    def predict(self, X: Any, *, sample_error_var: Any = None) -> Array:
        """The most probable class of each row, of shape (n,)."""
        best = self.predict_log_proba(X, sample_error_var=sample_error_var).argmax(axis=1)
        return self.classes_[best]

    def score(
        self, X: Any, y: Any, sample_weight: Any = None, *, sample_error_var: Any = None
    ) -> float:
        """The weighted share of the rows whose class is predicted rightly."""
        index = row_index(X)
        return super().score(
            _with_errors(X, sample_error_var),
            align_rows(y, "y", index),
            align_rows(sample_weight, "sample_weight", index),
        )
