"""The format of saved estimators.

A saved estimator is its public class path and its ``__dict__``: constructor parameters, fitted
attributes and, in the mixtures, ``_state``. A release that changes the meaning or the names of any
of them raises `FORMAT` by one, and adds the step from the old format to `Saved.__setstate__`.
"""

from importlib import import_module
from typing import Any

import numpy as np

FORMAT = 3

_INCOMPLETE = dict.fromkeys(["upper_limit", "lower_limit", "bounds", "completeness", "projection"])
# What format 1 lacks, with the values under which it answers as it did: attributes by the name of
# the class or of a base class, and the entries of a fitted mixture's ``_state``.
_ATTRIBUTES_NEW_IN_2: dict[str, dict[str, Any]] = {
    "AttachErrors": {
        "covariance": None,
        "missing": None,
        "n_sigma": 1,
        "relative": False,
        "_units": None,
        **_INCOMPLETE,
    },
    "BaseMixture": {"weight_type": "frequency"},
    "HeteroscedasticGaussianMixture": {
        "background": None,
        "shared_means": False,
        "error_scale": 1.0,
        "regularization": 0.0,
        "weight_prior": None,
        "backend": "auto",
    },
    "Measurements": {"_units": None, "_lone_labels": (None, None), **_INCOMPLETE},
    "PropagateErrors": {"_units": None},
}
_STATE_NEW_IN_2: dict[str, Any] = {
    "units": None,
    "y_unit": None,
    "unobserved": None,
    "sampling": False,
    "calibration": None,
    "predictive": None,
    "checks": {},
    "at_maximum": True,
    "penalty": 0.0,
}
_GAUSSIAN_STATE_NEW_IN_2: dict[str, Any] = {
    "shared_means": False,
    "fits_error_scale": False,
    "background": None,
    "reach": None,
    "selected": False,
    "counted": None,
}
# The same for format 2.
_ATTRIBUTES_NEW_IN_3: dict[str, dict[str, Any]] = {}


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

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_format": FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        # In format 1, `Measurements` had no number.
        if (found := state.pop("_format", 1)) > FORMAT:
            raise ValueError(
                f"This {type(self).__name__} was saved in format {found}, and this release of "
                f"hetmix_sklearn reads formats up to {FORMAT}. Upgrade hetmix_sklearn."
            )
        for migrate in (_from_format_1, _from_format_2)[found - 1 :]:
            state = migrate(type(self), state)
        vars(self).update(state)


def _with_defaults(
    cls: type, state: dict[str, Any], defaults: dict[str, dict[str, Any]]
) -> dict[str, Any]:
    for base in cls.__mro__:
        state = defaults.get(base.__name__, {}) | state
    return state


def _from_format_1(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    state = _with_defaults(cls, state, _ATTRIBUTES_NEW_IN_2)
    if "_state" in state:
        remembered = _STATE_NEW_IN_2 | state["_state"]
        remembered["model_type"] = remembered.pop("kind")
        state |= {"_state": remembered, "sliver_gain_": 0.0}
    if "means_" in state:
        state["_state"] |= _GAUSSIAN_STATE_NEW_IN_2
        state |= {"background_weight_": 0.0, "error_scale_": 1.0}
        state["selected_weights_"] = np.array(state["weights_"])
    if errors := state.get("standard_errors_"):
        state["robust_standard_errors_"] = {
            k: np.full(np.shape(e), np.nan) for k, e in errors.items()
        }
    return state


def _from_format_2(cls: type, state: dict[str, Any]) -> dict[str, Any]:
    if "selected_weights_" in state:
        reach = state["_state"]["reach"]
        state["_state"] |= {"n_nodes": 0, "reach": reach and reach | {"level": None}}
    return _with_defaults(cls, state, _ATTRIBUTES_NEW_IN_3)
