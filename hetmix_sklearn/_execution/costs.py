"""Rough costs of the work. They plan it without a clock, so that no result depends on one.

They are NumPy's whatever the backend, so that both take the same steps.
"""

from .._core.mixture import Mixture

_STEPS_IN_A_RUN = 20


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
    return _STEPS_IN_A_RUN * newton_cost(model, n_units)
