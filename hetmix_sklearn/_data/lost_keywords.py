"""Refuse a fit whose per-row keywords scikit-learn is about to lose or leave unscaled.

A search turns an exception in `score` into NaN and returns its first candidate, so the refusal
has to come from `fit`. scikit-learn does not tell an estimator who is fitting it, so this module
reads the calling frames. It is the only one that depends on scikit-learn's internals, and it
only ever refuses: it never alters a result.
"""

import inspect
import warnings
from collections.abc import Iterator
from types import FrameType
from typing import Any

from sklearn import get_config
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

_FIT_AND_SCORE = {"_fit_and_score", "_permutation_test_score"}
_TAKE_GROUPS = {
    "cross_validate",
    "cross_val_predict",
    "learning_curve",
    "validation_curve",
    "permutation_test_score",
}
_METHODS = {"fit", "fit_predict", "predict", "predict_proba", "score"}
_WATCHED = {"_fit_and_predict"} | _FIT_AND_SCORE | _TAKE_GROUPS | _METHODS

_USE_MEASUREMENTS = (
    "Pass the errors inside X, in place of the keyword: Measurements(X, sample_error_var), as in "
    "GridSearchCV(model, grid).fit(Measurements(X, sample_error_var))."
)
_ENABLE_ROUTING = "sklearn.set_config(enable_metadata_routing=True)"


def refuse_lost_keywords(estimator: Any, keywords: dict[str, object]) -> None:
    """Raise a ValueError if the code that is calling `estimator` would mishandle a keyword.

    Parameters
    ----------
    estimator : estimator
        The estimator being called.
    keywords : dict
        Its per-row keywords as the user passed them, with None for those not given.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    lacks_groups = "groups" in keywords and "groups" not in given
    if not given and not lacks_groups:
        return
    frames = list(_calling_frames())
    try:
        _refuse(estimator, given, lacks_groups, frames)
    except ValueError as error:
        # In parallel, the curves lose an error from `clone` and fail with one of their own.
        in_curve = not given and any(function.endswith("_curve") for function, _ in frames)
        if in_curve or any(_is_validation_curve(*frame) for frame in frames):
            warnings.warn(str(error), FitFailedWarning, stacklevel=2)
        raise


def _refuse(
    estimator: Any,
    given: dict[str, object],
    lacks_groups: bool,
    frames: list[tuple[str, dict[str, Any]]],
) -> None:
    for function, variables in frames:
        passed = variables.get("fit_params") or variables.get("params") or {}
        forwarded = function in _TAKE_GROUPS and "groups" in passed
        if lacks_groups and not (forwarded or any(key.endswith("__groups") for key in passed)):
            _refuse_withheld_groups(estimator, function, variables)
        for name, value in given.items():
            # A keyword that did not come through this frame was made by a wrapper of the user's,
            # which is then in charge of it. Identity finds one routed under an alias.
            for key in passed:
                if key.rpartition("__")[2] != name and passed[key] is not value:
                    continue
                if name == "sample_weight":
                    _refuse_unweighted(function, variables)
                else:
                    _refuse_unscaled(estimator, name, variables.get("self"))
                    _refuse_dropped(estimator, name, key, function, variables)


def _calling_frames() -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and local variables of each watched function, innermost first."""
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        function = frame.f_code.co_name
        if function in _WATCHED and frame.f_globals.get("__name__", "").startswith("sklearn."):
            yield function, frame.f_locals
        frame = frame.f_back


def _is_validation_curve(function: str, variables: dict[str, Any]) -> bool:
    """Recognise, in a worker too, the one caller that turns failed fits into NaN unannounced."""
    sets_parameters = function == "_fit_and_score" and variables["parameters"] is not None
    return sets_parameters and variables["candidate_progress"] is None


def _is_regression(estimator: Any) -> bool:
    return get_tags(estimator).target_tags.required


def _refuse_unscaled(estimator: Any, name: str, caller: Any) -> None:
    """Raise if `caller` transforms the quantity that the keyword describes."""
    if isinstance(caller, TransformedTargetRegressor) and name != "groups":
        raise ValueError(
            f"TransformedTargetRegressor transforms y, but would leave {name} as it is. "
            f"Transform both yourself, and call model.fit(X, y, {name}={name})."
        )
    if isinstance(caller, Pipeline) and not _is_regression(estimator):
        for label, step in caller.steps[:-1]:
            if step not in (None, "passthrough"):
                raise ValueError(
                    f"The pipeline step {label!r} transforms X, but would leave {name} in the old "
                    "units. Wrap each transformer, and pass the errors inside X in place of the "
                    f"keyword: make_pipeline(PropagateErrors({type(step).__name__}(...)), model)"
                    f".fit(Measurements(X, {name}))."
                )


def _refuse_dropped(
    estimator: Any, name: str, key: str, function: str, variables: dict[str, Any]
) -> None:
    """Raise if the held-out rows would be predicted or scored without the keyword."""
    by_hand = (
        "Loop over the folds yourself: for train, test in cv.split(X): model.fit(X[train], "
        f"y[train], {name}={name}[train]).predict(X[test], {name}={name}[test])."
    )
    if function == "_fit_and_predict" and _takes(estimator, variables["method"], name):
        problem, remedy = "cross_val_predict would predict the held-out rows", by_hand
    elif function in _FIT_AND_SCORE and not _scorers_cope(estimator, name, key, variables):
        problem = "The held-out rows would be scored"
        remedy = (
            f"Call {_ENABLE_ROUTING}, leave scoring=None, and pass it without a step prefix: "
            f"search.fit(X, y, {name}={name}), or cross_val_score(model, X, y, "
            f"params={{'{name}': {name}}})."
        )
    else:
        return
    remedy = remedy if _is_regression(estimator) else _USE_MEASUREMENTS
    raise ValueError(f"{problem} without {name}, which only fit receives. {remedy}")


def _refuse_unweighted(function: str, variables: dict[str, Any]) -> None:
    """Raise if the estimator's own score would count each held-out row once, unasked.

    Whether another scorer should be weighted is its author's choice.
    """
    if function not in _FIT_AND_SCORE or get_config()["enable_metadata_routing"]:
        return
    is_own_score = all(type(s).__name__ == "_PassthroughScorer" for s in _scorers(variables))
    if is_own_score and "sample_weight" not in (variables["score_params"] or {}):
        raise ValueError(
            "The held-out rows would be scored without sample_weight, which only fit receives. "
            f"Call {_ENABLE_ROUTING}, and pass it without a step prefix: search.fit(X, y, "
            "sample_weight=w), or cross_val_score(model, X, y, params={'sample_weight': w})."
        )


def _scorers(variables: dict[str, Any]) -> list[Any]:
    scorer = variables["scorer"]
    return list(getattr(scorer, "_scorers", {"score": scorer}).values())


def _scorers_cope(estimator: Any, name: str, key: str, variables: dict[str, Any]) -> bool:
    """Tell whether every scorer either receives the keyword or has no need of it."""
    alias = estimator.get_metadata_routing().score.requests.get(name)
    is_routed = key in variables["score_params"] or alias in variables["score_params"]
    for single in _scorers(variables):
        if hasattr(single, "_response_method"):  # a metric, which only ever calls predict(X)
            if _takes(estimator, "predict", name):
                return False
        elif not (is_routed and hasattr(single, "get_metadata_routing")):
            return False
    return True


def _takes(estimator: Any, method: str, name: str) -> bool:
    return name in inspect.signature(getattr(estimator, method)).parameters


def _refuse_withheld_groups(estimator: Any, function: str, variables: dict[str, Any]) -> None:
    """Raise if a search or cross-validation keeps the user's groups for its splitter."""
    if function in _TAKE_GROUPS:
        model, groups = variables["estimator"], variables["groups"]
    elif hasattr(variables.get("self"), "cv"):
        model, groups = variables["self"], variables.get("params", {}).get("groups")
    else:
        return
    while isinstance(model, Pipeline) or hasattr(model, "cv"):
        model = model[-1] if isinstance(model, Pipeline) else getattr(model, "estimator", None)
    if groups is None or type(model) is not type(estimator):
        return
    if not get_config()["enable_metadata_routing"]:
        raise ValueError(
            f"groups would reach only the splitter, and {type(estimator).__name__} would be "
            f"fitted without groups. For it to reach both, call {_ENABLE_ROUTING}, then "
            "search.fit(X, y, groups=groups) or cross_val_score(model, X, y, params={'groups': "
            "groups}). If it is meant for the splitter alone, pass "
            "cv=list(splitter.split(X, y, groups)) instead."
        )
