"""The format of saved estimators.

A saved estimator is its public class path and its ``__dict__``: constructor parameters, fitted
attributes and, in the mixtures, ``_state``. A release that changes the meaning or the names of any
of them raises `FORMAT` by one, and adds the step from the old format to `Saved.__setstate__`.
"""

import pickle
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from ._memory_maps import detached

FORMAT = 3

_INCOMPLETE = dict.fromkeys(["upper_limit", "lower_limit", "bounds", "completeness", "projection"])
_INCOMPLETE |= {"covariates": None, "labels": None}
_INCOMPLETE |= dict.fromkeys(["dof", "log", "exposure", "trials"])
_OF_REGRESSIONS = {"fixed_intercept": None, "fixed_coef": None, "reml": False, "background": None}
_OF_REGRESSIONS |= {"error_tails": None}
# The attributes that older formats may lack, by the name of the class or of a base class, with the
# values under which a model answers as it did. What a ``_state`` lacks, its `Record` fills in.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "AttachErrors": {
        "covariance": None,
        "missing": None,
        "n_sigma": 1,
        "relative": False,
        "limit_level": None,
        "_limit_var": 0.0,
        "_middle": np.nan,
        "_averages_pairs": True,
        "_units": None,
        **_INCOMPLETE,
    },
    "BaseMixture": {"weight_type": "frequency"},
    "HeteroscedasticGaussianMixture": {
        "background": None,
        "shared_means": False,
        "error_scale": 1.0,
        "error_tails": None,
        "regularization": 0.0,
        "weight_prior": None,
        "backend": "auto",
        "reml": False,
        "mean_covariates": None,
        "spread_covariates": None,
        "weight_covariates": None,
        "error_trend": False,
    },
    "RegressionMixture": _OF_REGRESSIONS,
    "ErrorsInVariablesRegression": _OF_REGRESSIONS | {"spread_covariates": None},
    "Measurements": {
        "_units": None,
        "_lone_labels": (None, None),
        "asymmetry": None,
        "between": None,
        "covariate_names": None,
        "_covariate_units": None,
        **_INCOMPLETE,
    },
    "PropagateErrors": {"_units": None, "_limit_var": 0.0},
}

# pickle, joblib, cloudpickle and copy ask `__reduce_ex__` for the state. skops does not.
_is_pickling = ContextVar("is_pickling", default=False)
_QUANTITY = "_value_and_unit"


def blank(name: str) -> Any:
    """An empty instance of a public class. Pickles name this function, so it never moves."""
    return object.__new__(getattr(import_module(__package__), name))


class SavedByName:
    """For a public class in a private module, whose path is to stay out of pickles."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not type(self).__module__.startswith(f"{__package__}."):
            return super().__reduce_ex__(protocol)
        return blank, (type(self).__name__,), self.__getstate__()


class Saved:
    """Adds the format's number to the state that pickle, joblib and skops store."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        token = _is_pickling.set(True)
        try:
            return super().__reduce_ex__(protocol)
        finally:
            _is_pickling.reset(token)

    def __getstate__(self) -> dict[str, Any]:
        state = _map_leaves(detached, vars(self))
        if not _is_pickling.get() and "skops.io" in sys.modules:
            for name, value in state.items():
                state[name] = _map_leaves(partial(_for_skops, name), value)
        return state | {"_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = _map_leaves(_with_unit, state)
        # In format 1, `Measurements` had no number.
        if (found := state.pop("_format", 1)) > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {found}, and this release of "
                f"hetmix_sklearn reads formats up to {FORMAT}. Upgrade hetmix_sklearn."
            )
        for migrate in (_from_format_1, _from_format_2)[found - 1 :]:
            migrate(state)
        if found < FORMAT:
            for base in type(self).__mro__:
                state = _DEFAULTS.get(base.__name__, {}) | state
        vars(self).update(state)


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Nested dicts, lists and tuples, with the function applied to all else that they hold."""
    if type(value) is dict and _QUANTITY not in value:
        return {key: _map_leaves(function, entry) for key, entry in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_map_leaves(function, entry) for entry in value)
    return function(value)


def _with_unit(value: Any) -> Any:
    """The quantity that `_for_skops` wrote as a dict. Any other value is returned as it is."""
    if type(value) is not dict:
        return value
    from astropy import units

    with units.imperial.enable():
        return units.Quantity(*value[_QUANTITY], subok=True)


def _for_skops(name: str, value: Any) -> Any:
    """A value in a form that skops can open again. skops itself does not check that."""
    if value is None or type(value) is np.ndarray or isinstance(value, int | float | str):
        return value
    from skops import io

    stored = value
    if isinstance(value, np.ndarray) and hasattr(value, "to_value"):
        stored = {_QUANTITY: (value.to_value(), str(value.unit))}  # type: ignore[attr-defined]
    try:
        # pickle refuses a function that its name does not lead to. skops would save the name.
        if b"astropy.units" in pickle.dumps(stored):
            raise TypeError("its units would be lost")
        trial = io.dumps(stored)
        _map_leaves(_with_unit, io.loads(trial, trusted=io.get_untrusted_types(data=trial)))
    except Exception as error:
        raise TypeError(
            f"skops could not open {name} again, because of the {type(value).__name__} in it. "
            "Define functions with def at the top level of a module, and use lists, arrays or "
            "quantities in the place of tables. Or save with cloudpickle.dump."
        ) from error
    return stored


def _from_format_1(state: dict[str, Any]) -> None:
    """Bring a state to format 2, in place."""
    if remembered := state.get("_state"):
        remembered["model_type"] = remembered.pop("kind")
        state["sliver_gain_"] = 0.0
    if "means_" in state:
        state |= {"background_weight_": 0.0, "error_scale_": 1.0}
        state["selected_weights_"] = np.array(state["weights_"])
    if errors := state.get("standard_errors_"):
        state["robust_standard_errors_"] = {
            k: np.full(np.shape(e), np.nan) for k, e in errors.items()
        }


def _from_format_2(state: dict[str, Any]) -> None:
    """Bring a state to format 3, in place."""
    if "_state" not in state:
        return
    state["heterogeneity_"] = None
    remembered = state["_state"]
    remembered |= {"limit_var": 0.0, "x_limit_var": 0.0, "weighted": True}
    if calibration := remembered.get("calibration"):
        calibration["least_factor"] = calibration.pop("dominance")
    for name, message in remembered.get("checks", {}).items():
        remembered["checks"][name] = message.replace("2σ", "2-sigma")
    if "selected_weights_" in state:
        reach = remembered.get("reach")
        remembered |= {"n_nodes": 0, "reach": reach and reach | {"level": None}}
    if (counted := remembered.pop("counted", None)) is not None:
        # The weights showed only this share of each component, while all methods used the whole.
        remembered["unbounded"] = True
        weights = state["weights_"] / counted
        total = weights.sum() + state["background_weight_"]
        state["weights_"] = weights / total
        state["background_weight_"] = state["background_weight_"] / total
    if (box := remembered.get("background")) is not None:
        # No errors blurred this box, and its density went on beyond it.
        remembered["background"] = {
            "box": box,
            "blurred": np.zeros(box.shape, dtype=bool),
            "softness": np.zeros(box.shape[1]),
            "reach": box,
            "strays": 0.0,
            "error_scale": 1.0,
        }
