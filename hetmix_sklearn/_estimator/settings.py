"""Checks of constructor parameters, and the limits of what is fitted."""

from collections.abc import Callable, Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from sklearn.utils import check_random_state

from .._typing import Array

# The largest model that is fitted, by what is counted. The limits bound the memory of a search.
_LIMITS = {"features": 1000, "components (n_components)": 1000, "free parameters": 1_000_000}
# A grid needs no search.
_MOST_COMPONENTS_IN_A_GRID = 10_000
# These bound the memory of an information matrix, and the time that it takes unasked.
MOST_PARAMETERS_WITH_ERRORS = 5000
MOST_PARAMETERS_FOR_AUTO = 500
# The information about a variance has the fourth power of the unit, which float64 must hold.
_WIDEST_SCALE = 1e70

_CHOICES: dict[str, Any] = {
    "warm_start": (True, False),
    "compute_standard_errors": ("auto", True, False),
    "weight_type": ("auto", "frequency", "sampling"),
    "bootstrap": ("nonparametric", "parametric"),
}


def check_integer(name: str, value: Any, least: int) -> None:
    if not isinstance(value, Integral) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")


def check_not_negative(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 <= float(value) < np.inf:
        raise ValueError(f"{name} must be a finite number of at least 0, got {value!r}.")


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not isinstance(value, str | bool | np.bool_ | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}.")


def check_level(level: Any) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise ValueError(f"level must lie strictly between 0 and 1, got {level!r}.")


def check_common(estimator: Any) -> None:
    """Check the parameters that all estimators have."""
    for name in ("tol", "max_iter", "n_init"):
        setting = getattr(estimator, name)
        if isinstance(setting, str):
            if setting != "auto":
                raise ValueError(f"{name} must be 'auto' or a number, got {setting!r}.")
        elif name == "tol":
            check_not_negative(name, setting)
        else:
            check_integer(name, setting, 1)
    for name, choices in _CHOICES.items():
        check_choice(name, getattr(estimator, name), choices)
    check_integer("n_bootstrap", estimator.n_bootstrap, 0)
    check_integer("bootstrap_n_init", estimator.bootstrap_n_init, 0)
    if not isinstance(estimator.verbose, bool):
        check_integer("verbose", estimator.verbose, 0)
    n_jobs = estimator.n_jobs
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(f"n_jobs must be None or an integer other than 0, got {n_jobs!r}.")


def draw_seed(random_state: Any) -> int:
    """The one number from which all randomness of a call follows."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31))
    except ValueError as error:
        raise ValueError(f"random_state is not valid: {error}") from error


def _memory(n_numbers: float) -> str:
    """The size of so many floats, in words."""
    gigabytes = 8 * n_numbers / 1e9
    return f"about {gigabytes:,.1f} GB" if gigabytes >= 1 else f"about {1000 * gigabytes:.0f} MB"


def check_size(n_features: int, n_components: int, n_parameters: int, advice: str = "") -> None:
    """Refuse a model past the limits before any memory is spent on it."""
    sizes = n_features, n_components, n_parameters
    for (what, limit), size in zip(_LIMITS.items(), sizes, strict=True):
        if size > limit:
            starts = 50 * max(100, n_components) * (15 * n_components + n_features)
            raise ValueError(
                f"This model has {size:,} {what}, and the limit is {limit:,}. Fitting it would "
                f"need {_memory(300 * n_parameters + starts)} of memory. Use fewer features or "
                f"components{advice}."
            )


def check_grid_size(n_components: int) -> None:
    """Refuse a grid past the limit."""
    if n_components > _MOST_COMPONENTS_IN_A_GRID:
        raise ValueError(
            f"This grid has {n_components:,} components (n_components), and the limit is "
            f"{_MOST_COMPONENTS_IN_A_GRID:,}. Use a coarser grid."
        )


def check_scales(scales: Array, name: Callable[[int], str]) -> None:
    """Refuse quantities whose typical deviations are too large or too small to compute with."""
    for j in np.flatnonzero((scales < 1 / _WIDEST_SCALE) | (scales > _WIDEST_SCALE)).tolist():
        raise ValueError(
            f"{name(j)} varies by about {scales[j]:.0e}, and float64 cannot hold the uncertainty "
            f"of a fit outside {1 / _WIDEST_SCALE:.0e} to {_WIDEST_SCALE:.0e}. Change its units."
        )


def check_information_size(n_parameters: int, wanted_for: str) -> None:
    """Refuse an information matrix past the limit."""
    if n_parameters > MOST_PARAMETERS_WITH_ERRORS:
        raise ValueError(
            f"{wanted_for} for {n_parameters:,} parameters would need "
            f"{_memory(26 * n_parameters**2)} of memory; the limit is "
            f"{MOST_PARAMETERS_WITH_ERRORS:,} parameters. Use the bootstrap instead, with "
            "compute_standard_errors=False."
        )


def refuse_rows(bad: Array, first_row: int, name: str, values: Array, rule: str) -> None:
    """Raise for the first row where ``bad`` (n,) holds."""
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(f"{name} is {values[row]} in row {first_row + row}, but {rule}.")


def check_weights(weight: Array | None, first_row: int) -> None:
    if weight is not None:
        rule = "weights must be finite and not negative"
        refuse_rows(~((weight >= 0) & (weight < np.inf)), first_row, "sample_weight", weight, rule)
