"""The mixture at the end of a pipeline, and what reaches it."""

from typing import Any, Self

from sklearn.base import BaseEstimator, clone
from sklearn.pipeline import Pipeline


def last_step(estimator: Any, X: Any = None) -> tuple[Any, Any]:
    """Return the mixture at the end of a pipeline, and X as it arrives there."""
    while isinstance(estimator, Pipeline):
        for _, step in estimator.steps[:-1]:
            # A step without transform is a sampler, which acts in fit alone.
            if X is not None and hasattr(step, "transform"):
                X = step.transform(X)
        estimator = estimator[-1]
    return estimator, X


def with_last_step(estimator: Any, step: Any) -> Any:
    """Put `step` in the place of the mixture, and return the whole."""
    if not isinstance(estimator, Pipeline):
        return step
    label, last = estimator.steps[-1]
    estimator.steps = [*estimator.steps[:-1], (label, with_last_step(last, step))]
    return estimator


class _Recorder(BaseEstimator):
    """Stands in for a mixture, and keeps what a pipeline hands to its `fit`."""

    def __init__(self, mixture: Any) -> None:
        self.mixture = mixture

    def get_metadata_routing(self) -> Any:
        return self.mixture.get_metadata_routing()

    def fit(self, X: Any, y: Any = None, **keywords: Any) -> Self:
        self.mixture.fit(X, y, **keywords)  # here, where lost keywords can be noticed
        self.arguments_ = X, y, keywords
        return self


def fit_recorded(estimator: Any, mixture: Any, X: Any, y: Any, params: dict[str, Any]) -> Any:
    """Fit a clone of `estimator` that ends in `mixture`.

    Returns it with the X, y and keywords that the mixture was fitted on. They cannot be made
    again: a TargetEncoder, for one, gives other features in `fit_transform` than in `transform`.
    """
    recorder = _Recorder(mixture)
    fitted = with_last_step(clone(estimator), recorder).fit(X, y, **params)
    return with_last_step(fitted, mixture), *recorder.arguments_
