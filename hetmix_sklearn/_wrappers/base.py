"""What the estimators that hold a mixture have in common."""

from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator, MetaEstimatorMixin, clone, is_regressor
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags

from .._data.labels import record_columns
from .._saving import Saved


class Wrapper(Saved, MetaEstimatorMixin, BaseEstimator):
    """Holds an ``estimator``, for which None stands for a default of the type ``_default``."""

    __metadata_request__fit: ClassVar = {"sample_error_var": True, "sample_weight": True}

    _default: ClassVar[type]
    estimator: Any

    def set_params(self, **params: Any) -> Self:
        """Set parameters. Those of the mixture are named as in ``estimator__n_components``."""
        if self.estimator is None and any("__" in name for name in params):
            self.estimator = self._default()
        return super().set_params(**params)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _mixture(self, method: str) -> Any:
        """A clone of the estimator, which must have the method and keep the units of X."""
        mixture = self._default() if self.estimator is None else clone(self.estimator)
        name = type(self).__name__
        if any(isinstance(part, Pipeline) for part in (mixture, *mixture.get_params().values())):
            raise ValueError(
                f"The estimator of a {name} cannot be a Pipeline. Put its other steps in front: "
                f"make_pipeline(PropagateErrors(StandardScaler()), {name}(mixture))."
            )
        if is_regressor(mixture) or not hasattr(mixture, method):
            raise TypeError(
                f"The estimator of a {name} must be a model of X with the method {method}, such as "
                f"{self._default.__name__}; got {type(mixture).__name__}."
            )
        return mixture

    def _take_columns(self, fitted: Any) -> None:
        record_columns(self, fitted.n_features_in_, getattr(fitted, "feature_names_in_", None))
