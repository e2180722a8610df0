"""The transformer from measurements to estimates of their true values."""

from typing import Any, ClassVar, Self

from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from .._data.labels import row_index
from .base import Wrapper


class _ToValues(OneToOneFeatureMixin, TransformerMixin, Wrapper):
    """scikit-learn puts the result of this `transform` into the table that `set_output` chose."""

    estimator_: Any

    def transform(self, X: Any, *, sample_error_var: Any = None) -> Any:
        check_is_fitted(self)
        return self.estimator_.denoise(X, sample_error_var=sample_error_var)


class BaseDenoiser(_ToValues):
    """The methods of `hetmix_sklearn.Denoiser`."""

    __metadata_request__transform: ClassVar = {"sample_error_var": True}

    def fit(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Self:
        """Fit a clone of the estimator to X. y is ignored."""
        mixture = self._mixture("denoise")
        mixture.fit(X, sample_error_var=sample_error_var, sample_weight=sample_weight)
        self.estimator_ = mixture
        self._take_columns(mixture)
        return self

    def transform(self, X: Any, *, sample_error_var: Any = None) -> Any:
        """The posterior mean of each row's true values, of shape (n, d)."""
        values = super().transform(X, sample_error_var=sample_error_var)
        # scikit-learn takes row labels only from a table, which Measurements are not.
        if row_index(values) is not None and row_index(X) is not None:
            values.index = X.index
        return values

    def fit_transform(
        self, X: Any, y: Any = None, *, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Any:
        """`fit`, then `transform` for the same rows."""
        self.fit(X, sample_error_var=sample_error_var, sample_weight=sample_weight)
        return self.transform(X, sample_error_var=sample_error_var)
