"""Which error laws some rows have, and the checks of their fields. The fields are `Incomplete`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._typing import Array
from .checks import variances_of

# What messages call the law of each field.
_NAMES = {
    "asymmetry": "asymmetric errors",
    "log": "log",
    "exposure": "Poisson counts",
    "trials": "binomial counts",
    "dof": "dof",
    "between": "between",
}
_SCALES = {"log": "log={:.6g}", "exposure": "Poisson counts", "trials": "binomial counts"}


def laws_of(fields: Any, between: bool = True) -> list[str]:
    """Name the laws that the fields state. A model that cannot follow them must refuse the rows.

    A model that takes any limits takes those of ``between`` too, and can leave it out.
    """
    stated = [name for field, name in _NAMES.items() if getattr(fields, field) is not None]
    return [name for name in stated if between or name != "between"]


def scales_of(fields: Any, n_features: int) -> list[str]:
    """Name the scale on which a law models each feature, or "" where that is its own."""
    scales = [""] * n_features
    for field, scale in _SCALES.items():
        if (numbers := getattr(fields, field)) is not None:
            for j, number in enumerate(np.asarray(numbers[0], dtype=float)):
                scales[j] = scales[j] if np.isnan(number) else scale.format(number)
    return scales


def refuse_other_scales(
    name: str, fitted: Sequence[str], fields: Any, values: Array, variances: Array
) -> None:
    """Raise if new rows (n, d) lack the law of a feature, unless its values are all exact."""
    for j, (before, now) in enumerate(zip(fitted, scales_of(fields, len(fitted)), strict=True)):
        if before in ("", now):
            continue
        is_noisy = ~np.isnan(values) & (variances > 0) & (variances < np.inf)
        if now or is_noisy[:, j].any():
            raise ValueError(
                f"Column {j} of {name} was fitted with {before}, but these rows have "
                f"{now or 'no such law'}. State it as in the fit. Only exact values may be given "
                "on the scale of the model."
            )


def refuse_with(laws: Sequence[str], other: str) -> None:
    """Raise, because these laws cannot be combined with the `other` feature."""
    raise ValueError(_cannot_combine(laws, other))


def _cannot_combine(laws: Sequence[str], other: str) -> str:
    remedy = "Leave one of them out."
    if _NAMES["asymmetry"] in laws:
        remedy += (
            " To take the two errors for one normal error, write table['error'] = "
            "(abs(table['below']) + abs(table['above'])) / 2, and pass that as std."
        )
    return f"{other} cannot be combined with {' or '.join(laws)}. {remedy}"


def curved(fields: Any) -> Array:
    """Flag the values (n or 1, m or 1) whose law is that of a logarithm, a count or two errors."""
    flags = np.zeros((1, 1), dtype=bool)
    for field in fields.log, fields.exposure, fields.trials:
        if field is not None:
            flags = flags | ~np.isnan(field)
    return flags if fields.asymmetry is None else flags | (abs(fields.asymmetry) > 0)


@np.errstate(invalid="ignore")
def check_laws(values: Array, error_var: Array, fields: Any, refuse: Callable[..., None]) -> None:
    """Call ``refuse(flags, fault)`` for each way in which rows in memory may break their laws."""
    if not (laws := laws_of(fields, between=False)) and not fields.between:
        return
    asymmetry, log, exposure, trials, least = (
        np.nan if field is None else field
        for field in (fields.asymmetry, fields.log, fields.exposure, fields.trials, fields.least)
    )
    sides = 0 if fields.sides() is None else fields.sides()
    refuse(least > values, "the two ends of between are in the wrong order. Pass (low, high).")
    if fields.dof is not None:
        refuse(~(fields.dof[:, None] >= 1), "dof must be at least 1, or inf for a known variance.")
    refuse(np.abs(asymmetry) > 1, "asymmetry must lie between -1 and 1.")
    refuse((log <= 1) | np.isinf(log), "log must be a base above 1, such as 10 or np.e, or None.")
    refuse(
        (log > 1) & (values <= 0) & (variances_of(error_var) == 0),
        "{value:g} has no error, and so no logarithm. Give it its error.",
    )

    is_count = ~(np.isnan(exposure) & np.isnan(trials))
    is_whole = (values >= 0) & (values % 1 == 0)
    refuse(is_count & ~is_whole, "{value:g} is no count. Pass whole numbers, and no rates.")
    refuse((exposure <= 0) | np.isinf(exposure), "the exposure must be a positive number.")
    refuse(
        (trials < np.maximum(values, 1)) | (trials % 1 > 0) | np.isinf(trials),
        "trials must be a positive whole number, and at least the count {value:g}.",
    )
    n_laws = sum(field > 0 for field in (log, exposure, trials))
    refuse(is_count & ((n_laws > 1) | (sides != 0)), "a count can have no limit and no other law.")

    has_curve = curved(fields)
    if error_var.ndim == 3:
        shared = (np.abs(error_var) > 0) & ~np.eye(values.shape[1], dtype=bool)
        refuse(has_curve & shared.any(axis=2), _cannot_combine(laws, "Correlated errors"))
    if fields.bounds:
        is_cut = np.isfinite(fields.low) | np.isfinite(fields.high)
        refuse(is_cut & (has_curve | (fields.dof is not None)), _cannot_combine(laws, "bounds"))
