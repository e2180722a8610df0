"""Astropy units: those of errors against their values, and of new rows against the fit's.

A unit is None, an astropy unit, or its string. The string of a plain Column's unit ends in "?":
such a column keeps its unit through arithmetic, so it is compared but never converted.
"""

import math
from functools import reduce
from importlib import import_module
from operator import mul
from typing import Any

import numpy as np

from .._typing import Array
from .containers import columns_of, unit_of

Units = list[Any]


def units_of(data: Any, n_features: int) -> Units:
    """Return the unit of each feature, from a table's columns or from an array's one unit."""
    units = [unit_of(column) for column in (columns_of(data, "X") or {0: data}).values()]
    return units * (n_features // len(units))


def first_known(units: Units, others: Units | None) -> Units:
    """Return `units`, with `others` in the place of those that are None."""
    pairs = zip(units, others or units, strict=True)
    return [other if unit is None else unit for unit, other in pairs]


def as_strings(units: Units) -> Units:
    """Return the units in the form that a fit keeps, which needs no astropy to be opened."""
    return [None if unit is None else str(unit) for unit in units]


def factor(name: str, own: Any, *wanted: Any, of: str = "its values are") -> float:
    """Return what turns numbers in the unit `own` into the product of the `wanted` ones.

    Where a unit is None, they are taken to agree. `of` says in a message whose unit is wanted.
    """
    if own is None:
        return 1
    texts = as_strings([own, *wanted])
    if None in texts:
        return 1
    label, *labels = (text.removesuffix("?") for text in texts)
    # The square of a plain Column still has the unit of the Column.
    if label in labels and (len(wanted) == 1 or label != texts[0]):
        return 1
    is_doubted = [label, *labels] != texts
    astropy = import_module("astropy.units")
    try:
        with astropy.imperial.enable():
            source, *targets = (
                astropy.Unit(unit.removesuffix("?")) if isinstance(unit, str) else unit
                for unit in (own, *wanted)
            )
        # A difference in a logarithmic unit, such as an error of mag(AB), is in plain mag.
        target = reduce(mul, (getattr(unit, "function_unit", unit) for unit in targets))
        ratio = (source / target).to("")
    except (ValueError, astropy.UnitsError):
        ratio = math.nan
    if math.isclose(ratio, 1) or not (is_doubted or math.isnan(ratio)):
        return ratio
    remedy = "No known factor joins the two: convert it yourself, or pass plain numbers."
    if is_doubted:
        remedy = (
            "One is the unit of a plain astropy Column, which survives arithmetic and may be "
            "stale. If the units are right, pass QTable(table), in fit too; if not, the columns' "
            ".value."
        )
    elif len(wanted) == 2:
        remedy = f"Variances have the square of the values' unit. {remedy}"
    needed = " and ".join(map(repr, dict.fromkeys(labels)))
    raise ValueError(f"{name} is in {label!r}, and {of} in {needed}. {remedy}")


def rising_factor(name: str, own: Any, wanted: Any) -> float:
    """Return the factor of a limit or a bound, or refuse one that would swap its side."""
    if (ratio := factor(name, own, wanted)) < 0:
        raise ValueError(
            f"{name} is in {str(own)!r}, which falls as {str(wanted)!r}, the unit of its values, "
            f"rises. Convert it with .to({str(wanted)!r}), and say which side it is on then."
        )
    return ratio


def ratio_factor(name: str, own: Any, wanted: str = "") -> float:
    """Return the factor of a pure number: 1, unless a Quantity gives it a dimension or scale."""
    is_plain = (isinstance(own, str) and own != "%?") or str(own) == ""
    return 1 if is_plain else factor(name, own, wanted, of="should be")


def to_fitted(units: Units, fitted: Units, names: Any) -> tuple[Array, Units]:
    """Return the factors (d,) that bring values to the `fitted` units, and their units then."""
    labels = range(len(units)) if names is None else names
    triples = zip(labels, units, fitted, strict=True)
    factors = [factor(f"X column {c!r}", own, unit, of="the fit was") for c, own, unit in triples]
    return np.array(factors), as_strings(first_known(fitted, units))


def scaled(array: Array, factors: Any) -> Array:
    """Multiply (n, d) by factors (d,), or covariances (n, d, d) by those of their variances."""
    factors = np.asarray(factors).ravel()
    if len(set(factors.tolist())) == 1:
        return array if factors[0] == 1 else array * factors[0]
    return array * (np.sqrt(np.outer(factors, factors)) if array.ndim == 3 else factors)
