"""The pipelines and searches around a mixture: what reaches it, and what they would lose.

A search turns an exception in `score` into NaN and returns its first candidate, so the refusal
has to come from `fit`. scikit-learn does not tell an estimator who is fitting it, so this module
reads the calling frames. It is the only one that depends on scikit-learn's internals. It only
ever refuses, and never on account of a frame that it cannot read.
"""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple, Self

from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from .containers import as_numeric
from .measurements import Measurements

_FIT_AND_SCORE = {"_fit_and_score", "_permutation_test_score"}
_CURVES = {"learning_curve", "validation_curve"}
_TAKE_GROUPS = {"cross_validate", "cross_val_predict", "permutation_test_score"} | _CURVES
_METHODS = {"fit", "fit_predict", "predict", "predict_proba", "score"}
_WATCHED = {"_fit_and_predict"} | _FIT_AND_SCORE | _TAKE_GROUPS | _METHODS
_ROUTE = (
    "Call sklearn.set_config(enable_metadata_routing=True), leave scoring=None, and pass {0}={0} "
    "to a search's fit, or params=dict({0}={0}) to cross_val_score, without a step prefix."
)


class _Caller(NamedTuple):
    """A calling function, its local variables, and the name of the one with the keywords."""

    function: str
    variables: dict[str, Any]
    keywords: str


def refuse_lost_keywords(estimator: Any, keywords: dict[str, Any], y: Any = None) -> None:
    """Raise a ValueError if the code that is calling `estimator` would mishandle a keyword.

    `keywords` are as the user passed them, with None for those not given. A regression passes
    its y too, unless it is only being cloned.
    """
    given = {name: value for name, value in keywords.items() if value is not None}
    callers = list(_callers()) if given or "groups" in keywords else []
    try:
        for caller in callers:
            with suppress(KeyError, AttributeError, TypeError):
                _refuse_in(caller, estimator, given, y)
                if "groups" in keywords and "groups" not in given:
                    _refuse_withheld_groups(estimator, caller, is_fit=y is not None)
    except ValueError as error:
        # validation_curve turns failed fits into NaN unannounced; in a worker it shows by setting
        # parameters without candidates. In parallel, the curves also lose an error from `clone`.
        if any(
            (variables.get("parameters") and variables.get("candidate_progress", 0) is None)
            or (function in _CURVES and not given)
            for function, variables, _ in callers
        ):
            warnings.warn(str(error), FitFailedWarning, stacklevel=2)
        raise


def _callers() -> Iterator[_Caller]:
    """Yield each watched function of scikit-learn or of a Pipeline, innermost first."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if (function := frame.f_code.co_name) in _WATCHED:
            _, _, keywords, variables = inspect.getargvalues(frame)
            if _is_standard(frame.f_globals.get("__name__", ""), variables.get("self")):
                keywords = keywords or ("params" if function in _TAKE_GROUPS else "fit_params")
                yield _Caller(function, variables, keywords)


def _is_standard(module: str, owner: Any) -> bool:
    """Tell whether code hands keywords on as scikit-learn does. A user's wrapper may not."""
    return module.startswith("sklearn.") or isinstance(owner, Pipeline)


def _refuse_in(caller: _Caller, estimator: Any, given: dict[str, Any], y: Any) -> None:
    scorer = caller.variables["scorer"] if caller.function in _FIT_AND_SCORE else None
    scorers = [] if scorer is None else list(getattr(scorer, "_scorers", {0: scorer}).values())
    if isinstance(y, Measurements) and any(hasattr(s, "_response_method") for s in scorers):
        raise ValueError(
            "A metric cannot take y as Measurements. Leave scoring=None, or pass a function: "
            "scoring=lambda model, X, y: r2_score(y.values, model.predict(X))."
        )
    for key, passed in (caller.variables[caller.keywords] or {}).items():
        for name, value in given.items():
            # A keyword that did not come through this frame was made by a wrapper of the user's,
            # which is then in charge of it. Identity finds one routed under an alias.
            if key.rpartition("__")[2] != name and passed is not value:
                continue
            if name != "sample_weight":
                _refuse_unscaled(estimator, name, value, caller.variables.get("self"))
            _refuse_dropped(estimator, name, key, caller, scorers)


def _refuse_unscaled(estimator: Any, name: str, value: Any, owner: Any) -> None:
    """Raise if `owner` transforms the quantity that the keyword describes. 0 is 0 in any unit."""
    transforms_y = isinstance(owner, TransformedTargetRegressor) and name != "groups"
    if transforms_y and as_numeric(value, name).any():
        raise ValueError(
            f"TransformedTargetRegressor transforms y, but would leave {name} as it is. "
            f"Transform both yourself, and call model.fit(X, y, {name}={name})."
        )
    if isinstance(owner, Pipeline) and not get_tags(estimator).target_tags.required:
        for label, step in owner.steps[:-1]:
            if hasattr(step, "transform") and as_numeric(value, name).any():
                raise ValueError(
                    f"The pipeline step {label!r} transforms X, but would leave {name} in the old "
                    "units. Wrap each transformer, and pass the errors inside X in place of the "
                    f"keyword: make_pipeline(PropagateErrors({type(step).__name__}(...)), model)"
                    f".fit(Measurements(X, {name}))."
                )


def _refuse_dropped(estimator: Any, name: str, key: str, caller: _Caller, scorers: Any) -> None:
    """Raise if the held-out rows would be predicted or scored without the keyword."""
    function, variables, _ = caller
    if function == "_fit_and_predict" and _takes(estimator, variables["method"], name):
        problem = "cross_val_predict would predict the held-out rows"
        remedy = (
            "Loop over the folds yourself: for train, test in cv.split(X): model.fit(X[train], "
            f"y[train], {name}={name}[train]).predict(X[test], {name}={name}[test])."
        )
    elif not all(_copes(scorer, estimator, name, key, caller) for scorer in scorers):
        problem = "The held-out rows would be scored"
        remedy = _ROUTE.format(name)
    else:
        return
    if name == "sample_error_var":
        if get_tags(estimator).target_tags.required:
            remedy = f"Pass Measurements(y, {name}) in place of the keyword. Or: {remedy}"
        else:
            remedy = f"Pass Measurements(X, {name}) in place of the keyword."
    raise ValueError(f"{problem} without {name}, which only fit receives. {remedy}")


def _copes(scorer: Any, estimator: Any, name: str, key: str, caller: _Caller) -> bool:
    """Tell whether a scorer either receives the keyword or has no need of it."""
    routed = caller.variables["score_params"] or {}
    if name == "sample_weight":  # whether other scorers are weighted is their authors' choice
        is_own_score = type(scorer).__name__ == "_PassthroughScorer"
        return name in routed or not is_own_score or get_config()["enable_metadata_routing"]
    if hasattr(scorer, "_response_method"):  # a metric, which only ever calls predict(X)
        return not _takes(estimator, "predict", name)
    alias = estimator.get_metadata_routing().score.requests.get(name)
    return (key in routed or alias in routed) and hasattr(scorer, "get_metadata_routing")


def _takes(estimator: Any, method: str, name: str) -> bool:
    return name in inspect.signature(getattr(estimator, method)).parameters


def _refuse_withheld_groups(estimator: Any, caller: _Caller, is_fit: bool) -> None:
    """Raise if a search or cross-validation keeps the user's groups for its splitter."""
    variables = caller.variables
    passed = variables[caller.keywords] or {}
    if caller.function in _TAKE_GROUPS and "groups" not in passed:
        model = variables["estimator"]
        groups = variables["groups"]
    elif hasattr(variables.get("self"), "cv"):
        model = variables["self"]
        groups = passed.get("groups")
    else:
        return
    is_forwarded = any(key.endswith("__groups") for key in passed)
    if groups is None or is_forwarded or get_config()["enable_metadata_routing"]:
        return
    # A clone inside a wrapper of the user's may yet be fitted with groups of that wrapper's making.
    if is_fit or _holds(model, type(estimator)):
        raise ValueError(
            f"groups would reach only the splitter, and {type(estimator).__name__} would be "
            f"fitted without groups. {_ROUTE.format('groups')} If it is meant for the splitter "
            "alone, pass cv=list(splitter.split(X, y, groups)) instead."
        )


def _holds(holder: Any, wanted: type) -> bool:
    """Look for a `wanted` estimator in standard meta-estimators and in their grids."""
    if isinstance(holder, BaseEstimator) and _is_standard(type(holder).__module__, holder):
        holder = holder.get_params(deep=False)
    members = list(holder.values()) if isinstance(holder, dict) else holder
    if isinstance(members, list | tuple):
        return any(_holds(member, wanted) for member in members)
    return isinstance(holder, wanted)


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
