"""Rough costs of the work. They plan it without a clock, so that no result depends on one."""

from .._core.mixture import Mixture


def pass_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds for one plain pass of one run."""
    return model.backend.cost(model) * model.n_components * n_units + 30 * model.layout.size


def newton_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds for one Newton iteration of one run."""
    size, width = model.layout.size, model.layout.width
    per_unit = 0.03 * size**2 + model.n_components * (2 * width + 0.12 * width**2)
    return pass_cost(model, n_units) + per_unit * n_units + 60 * size**2 + 0.2 * size**3


def run_cost(model: Mixture, n_units: int) -> float:
    """Rough nanoseconds from a start to its maximum."""
    return 20 * newton_cost(model, n_units)
