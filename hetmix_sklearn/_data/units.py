"""Errors that carry astropy units, in the units of their values."""

from typing import Any

import numpy as np

from .._typing import Array


def units_of(data: Any) -> list[Any]:
    """Return the unit of each column of a table, or the one unit of anything else; None if none."""
    columns = data.itercols() if hasattr(type(data), "itercols") else [data]
    units = [getattr(column, "unit", None) for column in columns]
    return [unit if hasattr(unit, "is_equivalent") else None for unit in units]


def in_units(errors: Array, name: str, own: list[Any], wanted: list[Any], power: int) -> Array:
    """Convert errors to the values' units, raised to `power`: 1 for std and 2 for variances.

    `errors` is (n or 1, d or 1) or (n or 1, d, d). `own` and `wanted` hold one unit, or one for
    each feature. Where either is None, the units are taken to agree.
    """
    d = max(len(own), len(wanted))
    pairs = zip(own * (d // len(own)), wanted * (d // len(wanted)), strict=True)
    factors = np.array([_factor(name, unit, target, power) for unit, target in pairs])
    if (factors == 1).all():
        return errors
    return errors * (factors if errors.ndim == 2 else np.sqrt(np.outer(factors, factors)))


def _factor(name: str, unit: Any, target: Any, power: int) -> float:
    if unit is None or target is None or (power == 1 and unit == target):
        return 1
    # An error in a logarithmic unit, such as mag(AB), is a difference: plain mag.
    target = getattr(target, "function_unit", target)
    try:
        return unit.to(target**power)
    except ValueError as error:
        kind = "Standard deviations have" if power == 1 else "Variances have the square of"
        raise ValueError(
            f"{name} is in {str(unit)!r}, and its values are in {str(target)!r}. {kind} the "
            "values' unit. Correct it, or pass the errors as plain numbers."
        ) from error
