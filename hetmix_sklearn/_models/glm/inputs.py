"""The arguments of a regression, paired row by row, checked and read as blocks."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import column_or_1d

from ..._data.containers import DUMMIES, columns_of, is_dask
from ..._data.fields import NO_TYPICAL_ERROR, Incomplete, check_labels
from ..._data.labels import (
    align_rows,
    column_label,
    column_labels,
    is_error_of,
    lone_label,
    row_index,
)
from ..._data.measurements import Measurements, incomplete_of
from ..._data.observations import Observations, read_groups, read_observations, read_row_vector
from ..._data.units import as_strings, factor, ratio_factor, scaled, units_of
from ..._engine.core.block import Block
from ..._engine.execution.rows import Rows
from ..._estimator.mixing import with_labels
from ..._estimator.reader import Arguments, Chunk, refuse_codes_for_gaps, with_y_errors
from ..._estimator.record import Record
from ..._estimator.settings import check_choice, check_weights, refuse_rows
from ..._typing import Array
from ..gaussian.inputs import MeasuredRows
from .families import FAMILIES
from .family import Family, Responses, is_count
from .observed import measured_responses


def read_family(name: Any) -> Family:
    """The family with this name, which is checked."""
    check_choice("family", name, FAMILIES)
    return FAMILIES[name]


def require_gaussian(family: Family, what: str) -> None:
    """Raise unless the family has what is named."""
    if not family.has_units:
        raise ValueError(f"{what} applies only to family='gaussian', not to {family.name!r}.")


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
        for name in fields.given:
            if name in ("projection", "covariates"):
                raise ValueError(f"A regression's y can have no {name}. Put the covariates in X.")
            require_gaussian(family, f"y with {name}")
        if fields.labels is not None:
            features = features._replace(
                incomplete=features.incomplete._replace(labels=fields.labels)
            )
        (own,) = y._units or [None]
        errors = y.error_var.ravel()
        y, fields = fields.as_limits(y.values)
        y = y[:, 0]
        errors = errors[0] if len(errors) == 1 else errors
        if is_dask(y) or np.isnan(y).any():  # in Measurements, NaN marks a missing value
            errors = np.where(np.isnan(y), np.inf, errors)
    else:
        is_table = column_labels(errors, "sample_error_var") is not None
        _refuse_errors_of_features(lone_label(y), lone_label(errors), features, is_table)
        (own,) = units_of(y, 1)
        if isinstance(y, np.ndarray) and y.shape[1:] == (1,) and not fitted.model_type:
            column_or_1d(y[:1], warn=True)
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
    if offset is not None and family.has_units and fields.log is None:
        offset = scaled(offset, factor("offset", offset_unit, unit, of="y is") * to_fitted)
    elif offset is not None:
        offset = scaled(offset, ratio_factor("offset", offset_unit))
    groups = keywords.get("groups")
    fields = fields.in_other_units(np.array([to_fitted]))
    arguments = Arguments(
        X=features,
        weight=weight,
        y=y,
        y_error_var=error_var,
        y_limit=sides_of(fields, 0),
        y_fields=fields,
        offset=offset,
        trials=trials,
        groups=None if groups is None else read_groups(groups, features),
        y_unit=as_strings([unit])[0] if fitted.y_unit is None else fitted.y_unit,
    )
    return with_y_errors(arguments, fitted.limit_var)


def sides_of(fields: Incomplete, column: int) -> Any:
    """One column (n,) of any `Incomplete.sides`."""
    sides = fields.sides()
    return None if sides is None else sides[:, column]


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


def check_responses(family: Family, names: Array | None, chunk: Chunk, first_row: int) -> None:
    """Raise for a number that a regression on exact features cannot use."""
    features = chunk.values
    if not (finite := np.isfinite(features)).all():
        row, column = np.argwhere(~finite)[0]
        raise ValueError(
            f"X is {features[row, column]} in row {first_row + row}, column "
            f"{column_label(names, column)}. A regression cannot use NaN or "
            "inf in X: drop the row or fill it in."
        )
    check_weights(chunk.weight, first_row)
    check_labels(chunk.fields.labels, first_row)

    def refuse(name: str, values: Array, good: Any, rule: str) -> None:
        refuse_rows(~(good & np.isfinite(values)), first_row, name, values, rule)

    y = chunk.y
    if chunk.offset is not None:
        refuse("offset", chunk.offset, True, "it must be finite")
    if (trials := chunk.trials) is not None:
        refuse("trials", trials, is_count(trials), "it must be a whole number of at least 0")
    if (error_var := chunk.y_error_var) is not None:
        if chunk.y_limit is not None:
            blank = (chunk.y_limit != 0) & np.isnan(error_var)
            refuse_rows(blank, first_row, "the error of y", error_var, NO_TYPICAL_ERROR)
        rule = "a variance cannot be negative or NaN"
        refuse_rows(~(error_var >= 0), first_row, "sample_error_var", error_var, rule)
        y = None if y is None else np.where(np.isinf(error_var), 0, y)
    if y is None:
        return
    refuse("y", y, True, "it must be finite (not NaN or inf)")
    in_range = family.in_range(y, 1 if trials is None else trials)
    refuse("y", y, in_range, f"family={family.name!r} needs {family.needs}")


def read_response_block(family: Family, chunk: Chunk) -> Block:
    """The chunk as a block. Without y, it holds a placeholder in the family's range."""

    def row(values: Array | None, default: float) -> Array:
        return np.full((1, len(chunk.values)), default if values is None else values, dtype=float)

    rows = Responses(
        y=row(chunk.y, family.placeholder),
        design=np.array(chunk.values.T[:, None], dtype=float, order="C"),
        offset=row(chunk.offset, 0),
        trials=row(chunk.trials, 1) if "trials" in family.keywords else None,
    )
    weight = row(chunk.weight, 1)
    if chunk.y_error_var is not None:
        # A y of infinite variance is missing: `observed` masks it, and the rest is never used.
        observed = np.isfinite(chunk.y_error_var)[None]
        weight *= observed
        rows = rows._replace(
            y=np.where(observed, rows.y, 0),
            observed=observed,
            error_var=np.where(observed, row(chunk.y_error_var, 0), 0),
        )
    return with_labels(Block(rows, row(None, 0), weight), chunk.fields.labels)


class RegressionRows(NamedTuple):
    """Checked blocks in the user's units.

    ``places`` says where each row went, if they were sorted into groups. ``measured`` describes
    blocks of `MeasuredResponses`, and is None for plain `Responses`.
    """

    rows: Rows
    places: Array | None
    measured: MeasuredRows | None


def regression_rows(
    family: Family,
    given: Arguments,
    weight_columns: Array,
    to_fit: bool = False,
    as_measured: bool = False,
    tails: float | None = None,
) -> RegressionRows:
    """Read the rows, ``as_measured`` if asked or if y has more than normal errors and labels.

    The ``weight_columns`` of X must be constant within a group.
    """
    names = given.X.feature_names
    chunks = given.chunks()
    chunks.map_with_position(partial(check_responses, family, names))
    if to_fit and given.y_error_var is not None:
        refuse_codes_for_gaps(chunks, None, in_y=True)
    measured = None
    tails = None if given.y_error_var is None else tails
    if as_measured or tails or set(given.y_fields.given) - {"labels"}:
        measured = measured_responses(given, tails)
    rows = measured.rows if measured else chunks.apply(partial(read_response_block, family))
    if (codes := given.groups) is None:
        return RegressionRows(rows, None, measured)
    if given.X.incomplete.labels is not None:
        refuse_with_groups("labels")
    for name in {"bounds", "completeness"}.intersection(given.y_fields.given):
        refuse_with_groups(name)

    order = np.argsort(codes, stable=True)
    block = rows.gather().units(order)
    first_rows = np.flatnonzero(np.diff(codes[order], prepend=-1))
    present = np.add.reduceat(block.weight, first_rows, axis=-1) > 0
    block = replace(block, weight=present * 1.0, first_rows=first_rows, row_weight=block.weight)
    features = block.data.design[weight_columns, 0]
    varies = (features != block.to_rows(features[:, first_rows])).any(axis=1)
    for column in weight_columns[varies]:
        raise ValueError(
            f"Column {column_label(names, column)} is in weight_features "
            "but varies within a group. A group has one set of mixing weights, so use a value "
            "per group, such as the group's mean."
        )
    return RegressionRows(Rows.of_block(block), np.argsort(order), measured)


def refuse_with_groups(name: str) -> None:
    raise ValueError(f"{name} cannot be combined with groups. Leave one of the two out.")
