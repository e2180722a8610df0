"""The arguments of a regression's methods, paired row by row and in the model's units."""

from typing import Any

import numpy as np

from .._glm.families import FAMILIES
from .._glm.family import Family
from .._input.incomplete import Incomplete
from .._input.labels import align_rows, column_labels, is_error_of, lone_label, row_index
from .._input.limits import typical_variances, with_limit_errors
from .._input.numeric import DUMMIES, is_dask
from .._input.tables import columns_of
from .._input.units import as_strings, factor, ratio_factor, scaled, units_of
from .._pipeline.measurements import Measurements, incomplete_of
from .._pipeline.observations import Observations, read_groups, read_observations, read_row_vector
from .reader import Arguments
from .record import Record
from .settings import check_choice


def read_family(name: Any) -> Family:
    """The family with this name, which is checked."""
    check_choice("family", name, FAMILIES)
    return FAMILIES[name]


def with_y_errors(given: Arguments, limit_var: Any) -> Arguments:
    """The arguments with ``limit_var`` for each limit of y whose error is blank.

    If that is None, it is the typical variance of these rows.
    """
    if given.y is None or given.y_error_var is None:
        return given._replace(limit_var=0.0 if limit_var is None else limit_var)
    errors = given.y_error_var[:, None]
    sides = None if given.y_limit is None else given.y_limit[:, None]
    if limit_var is None:
        limit_var = float(typical_variances(given.y[:, None], errors, sides, given.weight)[0])
    errors = with_limit_errors(errors, sides, limit_var)
    return given._replace(y_error_var=errors[:, 0], limit_var=limit_var)


def paired_arguments(
    family: Family, features: Observations, y: Any, keywords: dict[str, Any], fitted: Record
) -> Arguments:
    """Pair the arguments row by row, and convert them to the units of the ``fitted`` rows."""
    if features.row_labels is None:
        keywords = {k: align_rows(data, k, row_index(y), "y") for k, data in keywords.items()}
    errors = keywords.get("sample_error_var")
    fields = Incomplete()
    if isinstance(y, Measurements):
        if errors is not None or y.shape[1] != 1:
            raise ValueError(
                "y as Measurements must have one feature, and sample_error_var must be left out."
            )
        _refuse_errors_of_features(*y._lone_labels, features)
        y = align_rows(y, "y", features.row_labels)
        fields = incomplete_of(y)
        if refused := set(fields.given) - {"upper_limit", "lower_limit"}:
            raise ValueError(f"A regression's y can have limits, but no {min(refused)}.")
        (own,) = y._units or [None]
        errors = y.error_var.ravel()
        y = y.values[:, 0]
        errors = errors[0] if len(errors) == 1 else errors
        if is_dask(y) or np.isnan(y).any():  # in Measurements, NaN marks a missing value
            errors = np.where(np.isnan(y), np.inf, errors)
    else:
        is_table = column_labels(errors, "sample_error_var") is not None
        _refuse_errors_of_features(lone_label(y), lone_label(errors), features, is_table)
        (own,) = units_of(y, 1)
    given = keywords | {"y": y, "sample_error_var": errors}
    for name in ("trials", "sample_error_var"):
        if given.get(name) is not None and name not in family.keywords:
            only = " or ".join(repr(f.name) for f in FAMILIES.values() if name in f.keywords)
            note = " The same holds for y as Measurements." * (name == "sample_error_var")
            raise ValueError(f"{name} applies only to family={only}, not to {family.name!r}.{note}")
    names = ("y", "offset", "trials", "sample_error_var", "sample_weight")
    y, offset, trials, error_var, weight = (
        read_row_vector(given.get(n), n, features) for n in names
    )

    # An offset or a variance without a unit is in that of y, and a y without one in the fit's or
    # else in the offset's.
    unit = fitted.y_unit if own is None else own
    (offset_unit,) = units_of(given.get("offset"), 1)
    if unit is None and family.has_units:
        unit = offset_unit
    to_fitted = factor("y", unit, fitted.y_unit, of="the fit was")
    if y is not None:
        y = scaled(y, to_fitted)
    if error_var is not None:
        to_y = factor("sample_error_var", *units_of(errors, 1), unit, unit)
        error_var = scaled(error_var, to_y * to_fitted**2)
    if offset is not None and family.has_units:
        offset = scaled(offset, factor("offset", offset_unit, unit, of="y is") * to_fitted)
    elif offset is not None:
        offset = scaled(offset, ratio_factor("offset", offset_unit))
    groups = keywords.get("groups")
    arguments = Arguments(
        X=features,
        weight=weight,
        y=y,
        y_error_var=error_var,
        y_limit=sides_of(fields.with_sides_turned(np.array([to_fitted < 0])), 0),
        offset=offset,
        trials=trials,
        groups=None if groups is None else read_groups(groups, features),
        y_unit=as_strings([unit])[0] if fitted.y_unit is None else fitted.y_unit,
    )
    return with_y_errors(arguments, fitted.limit_var)


def sides_of(fields: Incomplete, column: int) -> Any:
    """One column (n,) of `Incomplete.sides`, with 2 for a row that is flagged twice."""
    if (sides := fields.sides()) is None:
        return None
    if fields.upper_limit is not None and fields.lower_limit is not None:
        sides = sides + 2 * ((fields.upper_limit == 1) & (fields.lower_limit == 1))
    return sides[:, column]


def exact_features(X: Any, y: Any, keywords: dict[str, Any], units: Any) -> Observations:
    """Read X. None has no columns, and as many rows as the other arguments, or else one."""
    if isinstance(X, Measurements):
        raise ValueError(
            "RegressionMixture takes X as exact, so it cannot use Measurements. For errors in X, "
            "use ErrorsInVariablesRegression. Known variances of y go in sample_error_var."
        )
    if X is not None:
        refuse_codes(X, features := read_observations(X, None, units))
        return features
    per_row = (a for a in (y, *keywords.values()) if isinstance(a, list | tuple) or np.shape(a))
    return Observations(np.empty((len(next(per_row, [0])), 0)), None, [], None, None)


def refuse_codes(X: Any, features: Observations) -> None:
    """Whole numbers that are kept as text are most often labels, such as those of sites."""
    for j, (label, column) in enumerate((columns_of(X, "X") or {}).items()):
        is_text = isinstance(np.asarray(column[:1]).ravel().tolist()[0], str)
        if is_text and not (features.values[:, j] % 1).any():
            raise ValueError(
                f"X column {label!r} holds whole numbers as text, which may be categories. Either "
                f"{DUMMIES}; or, if they are quantities, cast them to float."
            )


def _refuse_errors_of_features(
    y_name: str | None, label: str | None, features: Observations, is_table: bool = False
) -> None:
    """Raise if the errors' ``label`` is named after a column of X, and not after y."""
    if features.feature_names is None or is_error_of(label, y_name):
        return
    for feature in features.feature_names:
        # A lone column keeps its name through arithmetic, as in 4 / table["n"].
        if is_error_of(label, feature) and (is_table or label != feature):
            raise ValueError(
                f"sample_error_var and Measurements hold the errors of y, but their column "
                f"{label!r} is named after the feature {feature!r}. For errors in X, pass X as "
                "Measurements to ErrorsInVariablesRegression. "
                "If these are the errors of y, pass them as a plain array."
            )
