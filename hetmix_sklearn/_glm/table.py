"""The attributes of regression components."""

import numpy as np

from .._core.table import SHARED, Attribute, Constraint, Role
from .._typing import Array
from .family import Family


def regression_attributes(family: Family, intercept: bool, free: Array) -> tuple[Attribute, ...]:
    """Describe estimates. ``free`` (K, p) marks a shared coefficient in the first row alone."""
    k = len(free)
    owner = np.where(free[-1], np.arange(k)[:, None], SHARED)
    return (
        Attribute("intercept", (k,), "intercept", Role.LOCATION, free=intercept, listed=intercept),
        Attribute(
            "coef", free.shape, "coef[{}]", Role.LOCATION, free=free, owner=owner, listed=free
        ),
        Attribute(
            "dispersion",
            (k,),
            family.dispersion_label or "",
            Role.SPREAD,
            free=family.has_dispersion,
            constraint=Constraint.POSITIVE,
            listed=family.has_dispersion,
        ),
    )
