"""Rough costs of the work. They plan it without a clock, so that no result depends on one.

They are NumPy's whatever the backend, so that both take the same steps.
"""

from .._core.mixture import Mixture
from .threads import n_threads

STEPS_IN_A_RUN = 20
_COMPILED_SPEED_UP = 5


def pass_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds for one plain pass of one run."""
    return model.cost * model.n_components * n_units + 30 * model.layout.size


def newton_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds for one Newton iteration of one run."""
    size = model.layout.size
    width = model.layout.width
    per_unit = 0.03 * size**2 + model.n_components * (2 * width + 0.12 * width**2)
    return pass_cost(model, n_units) + per_unit * n_units + 60 * size**2 + 0.2 * size**3


def run_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds from a start to its maximum."""
    return STEPS_IN_A_RUN * newton_cost(model, n_units)


def step_time(model: Mixture, n_units: int, information: bool = False) -> float:
    """For progress alone: nanoseconds for a step with the backend and the threads at hand."""
    plain = pass_cost(model, n_units)
    more = (newton_cost(model, n_units) - plain) * information
    if model.backend.is_compiled:
        plain = plain / _COMPILED_SPEED_UP / n_threads()
        more = more / n_threads()
    return plain + more + 1000 * model.layout.size
