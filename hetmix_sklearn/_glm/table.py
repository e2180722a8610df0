"""The attributes of regression components."""

import numpy as np

from .._core.table import SHARED, Attribute, Constraint, Role
from .._typing import Array
from .family import Family


def regression_attributes(family: Family, intercept: bool, free: Array) -> tuple[Attribute, ...]:
    """``free`` (K, p) marks the coefficients; a shared one in the first component alone."""
    k = len(free)
    owner = np.where(free[-1], np.arange(len(free))[:, None], SHARED)
    return (
        Attribute("intercept", (k,), "intercept", Role.LOCATION, intercept, listed=intercept),
        Attribute("coef", free.shape, "coef[{}]", Role.LOCATION, free, owner=owner, listed=free),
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
