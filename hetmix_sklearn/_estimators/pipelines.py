"""The mixture at the end of a pipeline, and what reaches it."""

from typing import Any

from sklearn import get_config
from sklearn.pipeline import Pipeline


def last_step(estimator: Any, X: Any = None) -> tuple[Any, Any]:
    """The mixture at the end of a pipeline, and X as it arrives there."""
    while isinstance(estimator, Pipeline):
        for _, step in estimator.steps[:-1]:
            X = X if X is None or step in (None, "passthrough") else step.transform(X)
        estimator = estimator[-1]
    return estimator, X


def own_keywords(estimator: Any, fit_params: dict[str, Any]) -> dict[str, Any]:
    """The fit parameters that reach the mixture, by prefix or by routing, under its own names."""
    prefix = ""
    while isinstance(estimator, Pipeline):
        prefix, estimator = f"{prefix}{estimator.steps[-1][0]}__", estimator[-1]
    if prefix and get_config()["enable_metadata_routing"]:
        requests = estimator.get_metadata_routing().fit.requests
        keys = {name: name if alias is True else alias for name, alias in requests.items()}
        return {name: fit_params[key] for name, key in keys.items() if key in fit_params}
    return {
        key.removeprefix(prefix): value
        for key, value in fit_params.items()
        if key.startswith(prefix)
    }
