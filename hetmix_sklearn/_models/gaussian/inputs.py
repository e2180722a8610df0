"""The rows and the given parameters of a Gaussian mixture, checked and read."""

from collections.abc import Callable, Mapping
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ..._data.checks import ROUNDING, covariance_fault, variances_of
from ..._data.containers import Columns, as_numeric
from ..._data.fields import Incomplete, checked_errors, with_limit_errors
from ..._data.labels import column_label
from ..._data.laws import curved, laws_of, refuse_with
from ..._data.measurements import Measurements
from ..._data.observations import Observations, read_observations
from ..._data.shapes import in_feature_order
from ..._data.units import Units, factor, unit_of, units_of
from ..._engine.core.block import Block, Frame
from ..._engine.core.matrices import diagonal
from ..._engine.core.mixing import Labels
from ..._engine.execution.rows import Rows
from ..._estimator.mixing import with_labels
from ..._estimator.reader import Arguments, Chunk, refuse_codes_for_gaps
from ..._estimator.report.phrases import listed
from ..._estimator.settings import check_weights
from ..._typing import Array
from .covariates import Covariates, Designs
from .curves import with_curves
from .measured import Outline, as_matrices, frame_of, read_block, with_fields
from .structure import Structure
from .tails import VariancePrior


class MeasuredRows(NamedTuple):
    """Blocks in the user's units; the error (m, m) of all rows, unless the blocks carry theirs.

    The ``outline`` is None for rows that have nothing but values and errors, unless it was wanted.
    """

    rows: Rows
    shared_error: Array | None
    first_exact_row: int | None
    any_missing: bool
    correlated: bool
    n_measured: int
    names: Array | None
    has_limits: bool
    projected: bool
    completeness: Any
    outline: Any
    designs: Designs = Designs()
    labels: Labels | None = None
    laws: tuple[str, ...] = ()
    """The names of the laws that the rows have, other than limits."""

    @property
    def tailed(self) -> bool:
        return bool({"dof", "error_tails"} & set(self.laws))

    @property
    def curved(self) -> bool:
        return bool(set(self.laws) - {"dof", "error_tails"})

    @property
    def is_normal(self) -> bool:
        """Whether each value is there with a normal error, or else missing."""
        return not (self.has_limits or self.laws)

    def pooled(self, prior: VariancePrior | None) -> "MeasuredRows":
        """The rows with any estimated variances drawn towards the prior."""
        if prior is None or "dof" not in self.laws:
            return self
        return self._replace(rows=self.rows.apply(prior.pooled))

    def designed(self, covariates: Covariates | None, n_features: int) -> "MeasuredRows":
        """The rows with the designs of any fitted ``covariates``, with which they were read."""
        if covariates is None:
            return self
        designs = covariates.designs(n_features)
        rows = self.rows.apply(partial(covariates.designed, designs))
        return self._replace(rows=rows, designs=designs)

    @property
    def is_selected(self) -> bool:
        return self.completeness is not None or bool(self.outline and self.outline.bounded.size)

    def named(self, columns: Any) -> str:
        """The names of some columns, for a message."""
        return listed(column_label(self.names, j) for j in columns)

    def frame(self, of_true: bool = True) -> Frame:
        """The frame of the true features, or else of the measured ones."""
        shared = self.shared_error
        variances = np.zeros(self.n_measured) if shared is None else diagonal(shared)
        return Frame.join(
            self.rows.map(partial(frame_of, shared_variances=variances, of_true=of_true))
        )


def _scan(names: Array | None, limit_var: Any, chunk: Chunk, first_row: int) -> tuple[Any, ...]:
    """Check a chunk, and say what it holds.

    That is whether it has a gap, a limit, and a curve; the error of all its rows, or None if they
    differ; and the number of its first exact row, in an array that is empty if there is none.
    """
    values = chunk.values
    sides = chunk.fields.sides()
    error_var = checked_errors(values, chunk.error_var, chunk.fields, limit_var, names, first_row)
    check_weights(chunk.weight, first_row)
    first = error_var[:1].astype(float)
    same = (error_var[-1] == first).all() and (error_var == error_var[0]).all()
    exact = variances_of(error_var) == 0
    exact = exact if sides is None else exact & (sides == 0)
    return (
        np.isnan(values.min()) or np.isinf(error_var).any(),
        sides is not None and sides.any(),
        np.any(curved(chunk.fields)),
        first if same else None,
        first_row + np.flatnonzero(exact)[:1] // exact.shape[1],
    )


def measured_rows(
    given: Arguments,
    error_scale: float = 1,
    *,
    per_row: bool = False,
    to_fit: bool = False,
    outlined: bool = False,
    covariates: Covariates | None = None,
    tails: float | None = None,
    chunks: Rows | None = None,
    finish: Callable[[Block, Chunk], Block] = lambda block, _: block,
) -> MeasuredRows:
    """Check and read the rows. With ``per_row`` the blocks always carry their errors.

    Rows that are ``to_fit`` are also searched for placeholders, which a few new rows cannot show.
    With ``tails``, the errors are Student's with so many degrees of freedom.
    A model that has more than X makes its own ``chunks``, and may ``finish`` each block.
    """
    observations = given.X
    names = observations.feature_names
    limit_var = observations.limit_var
    incomplete = observations.incomplete
    n_measured = observations.values.shape[1]
    chunks = chunks or given.chunks()
    scans = chunks.map_with_position(partial(_scan, names, limit_var))
    gaps, limits, curves, errors, exact_rows = zip(*scans, strict=True)
    any_missing = any(gaps)
    has_limits = any(limits)
    projected = incomplete.projection is not None
    has_curves = any(curves)
    laws = laws_of(incomplete if has_curves else Incomplete(dof=incomplete.dof), between=False)
    if tails is not None and given.keywords["sample_error_var"]:
        laws.append("error_tails")
    _refuse_pairs(laws, incomplete)
    shared = None
    is_plain = not (per_row or laws or any_missing or has_limits or projected)
    if is_plain and all(each is not None and (each == errors[0]).all() for each in errors):
        matrix = as_matrices(errors[0], n_measured)[0]
        shared = (matrix + matrix.T) / 2 * error_scale**2

    read_terms = covariates and covariates.reader(observations)

    def read(chunk: Chunk, first_row: int) -> Block:
        fields = chunk.fields
        sides = fields.sides()
        own = None
        if shared is None:
            own = with_limit_errors(chunk.error_var, sides, limit_var)
            own = own if error_scale == 1 else own * np.float64(error_scale) ** 2
        block = read_block(chunk.values, own, chunk.weight, any_missing)
        if read_terms:
            stated = with_limit_errors(chunk.error_var, sides, limit_var)
            block = block.with_data(covariates=read_terms(chunk, stated, first_row))
        if (dof := fields.dof if tails is None else tails) is not None and laws:
            # Only a row without a value can have NaN or less than 1, which become inf.
            dof = np.broadcast_to(dof, block.weight.shape)
            block = block.with_data(dof=np.where(dof >= 1, dof.astype(float), np.inf))
        if not fields.given:
            return block
        block = with_labels(block, fields.labels)
        bounds = None
        if fields.low is not None:
            bounds = np.array(np.broadcast_arrays(fields.low, fields.high), float)
        block = with_fields(block, sides if has_limits else None, bounds, fields.projection)
        if has_limits and fields.least is not None:
            block = block.with_data(floor=np.array(fields.least.T[:, None], dtype=float))
        return with_curves(block, fields) if has_curves else block

    first_exact_row = min(np.concatenate(exact_rows), default=None)
    if to_fit and first_exact_row is not None and len(given.error_var) > 1:
        refuse_codes_for_gaps(chunks, names)
    rows = chunks.apply_with_position(lambda chunk, first: finish(read(chunk, first), chunk))
    return MeasuredRows(
        rows=rows,
        shared_error=shared,
        first_exact_row=first_exact_row,
        any_missing=any_missing,
        correlated=given.error_var.ndim == 3,
        n_measured=n_measured,
        names=names,
        has_limits=has_limits,
        projected=projected,
        completeness=incomplete.completeness,
        outline=Outline.join(rows.map(Outline.of)) if outlined or incomplete.given else None,
        laws=tuple(laws),
    )


def _refuse_pairs(laws: list[str], fields: Incomplete) -> None:
    """Raise for laws that cannot be combined with each other, or with a selection."""
    if len(laws) > 1 and {"dof", "error_tails"} & set(laws):
        raise ValueError(
            f"{' and '.join(laws)} cannot be combined: Student's errors take the place of normal "
            "ones only. Keep the one that matters most."
        )
    if laws and fields.completeness is not None:
        refuse_with(laws, "completeness")
    if "error_tails" in laws and fields.bounds:
        refuse_with(laws, "bounds")


def _refuse(bad: Array, name: str, array: Array, rule: str) -> None:
    """Raise for the first entry of a parameter where ``bad`` holds."""
    for index in np.argwhere(bad).tolist():
        raise ValueError(f"{name}{index} is {array[*index]}; it must {rule}.")


def _read(name: str, value: Any, shape: tuple[int, ...], fixed: bool) -> Array:
    """An array of the attribute's shape, NaN if not given. With one feature, it may be flat.

    Only a ``fixed`` parameter may hold NaN, or be one number for all entries.
    """
    if value is None:
        return np.full(shape, np.nan)
    array = np.array(as_numeric(value, name), dtype=float)
    if (fixed and array.ndim == 0) or array.shape == shape[:1] == (prod(shape),):
        array = np.resize(array, shape)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}.")
    _refuse(np.isinf(array) if fixed else ~np.isfinite(array), name, array, "be finite")
    return array


def read_weight_prior(value: Any, n_components: int) -> Array:
    """The pseudo-counts (K,) of the components."""
    if value is None:
        return np.zeros(n_components)
    counts = _read("weight_prior", value, (n_components,), fixed=True)
    _refuse(~(counts >= 0), "weight_prior", counts, "be a pseudo-count, and not negative")
    return counts


def _check_weights(name: str, weights: Array, fixed: bool, background: bool) -> None:
    """Raise unless the weights sum to 1, or to less where others are free to take the rest."""
    _refuse((weights <= 0) | (weights > 1), name, weights, "lie in (0, 1]")
    total = np.nansum(weights)
    if np.isnan(weights).any() or (background and fixed):
        if total >= 1:
            raise ValueError(
                f"{name} sums to {total:.8g}, which leaves nothing for the free weights."
            )
    elif total - 1 > ROUNDING or (1 - total > ROUNDING and not background):
        raise ValueError(f"{name} must sum to 1, but sums to {total:.8g}.")


def _check_covariance(name: str, entries: Array, is_matrix: bool) -> None:
    """Raise unless one component's covariance is valid, or all NaN."""
    if np.isnan(entries).all():
        return
    if np.isnan(entries).any():
        raise ValueError(f"{name} is partly NaN; a covariance is fixed whole or not at all.")
    if np.min(entries.diagonal() if is_matrix else entries) < 0:
        raise ValueError(f"{name} has a negative variance.")
    if is_matrix and (fault := covariance_fault(entries)):
        raise ValueError(f"{name} is not {fault}.")


def read_parameters(
    estimator: Any, structure: Structure, observations: Observations, fixed: bool
) -> tuple[Array, Array]:
    """The ``fixed`` or else the initial weights (K,) and parameters (K, q), NaN where not given.

    Tables are put in the order of the features. Quantities must be in the units of X.
    """
    k = estimator.n_components
    d = structure.n_features
    name_of = ("fixed_{}" if fixed else "{}_init").format

    def read(key: str, shape: tuple[int, ...], power: int = 1) -> Array:
        name = name_of(key)
        value = getattr(estimator, name)
        square = power == 2 and structure.is_matrix
        if value is not None and observations.incomplete.projection is None:
            value = in_feature_order(value, name, observations.feature_names, square)
            for own, unit in zip(units_of(value, d), observations.units, strict=False):
                if not np.isclose(factor(name, own, *[unit] * power), 1):
                    raise ValueError(
                        f"{name} is in {own}, and X in {unit}. Give it in the units of X."
                    )
        array = _read(name, value, shape, fixed)
        # One number is the variance in every direction.
        is_number = value is not None and as_numeric(value, name).ndim == 0
        return array * np.eye(d) if square and is_number else array

    means = read("means", (k, d))
    covariances = read("covariances", structure.shape(k), power=2)
    for number, entries in enumerate([covariances] if structure.tied else covariances):
        which = "" if structure.tied else f"[{number}]"
        _check_covariance(name_of("covariances") + which, entries, structure.is_matrix)
    if structure.shared_means and not np.array_equal(means[1:], means[:-1], equal_nan=True):
        raise ValueError(f"With shared_means, all rows of {name_of('means')} must be equal.")
    weights = read("weights", (k,))
    _check_weights(name_of("weights"), weights, fixed, estimator.background is not None)
    return weights, structure.layout(k).join(
        mean=means,
        spread=structure.from_attribute(covariances, k),
        error_scale=np.full((k, structure.n_scales), np.nan),
    )


def one_object(
    X: Any, sample_error_var: Any, d: int, names: Array | None, units: Units | None
) -> Observations:
    """The arguments of `condition` as one row, for which (d,) and (d, d) are unambiguous."""
    labels = list(range(d) if names is None else names)
    positions = {key: j for j, label in enumerate(labels) for key in (j, label)}

    def as_table(data: Any, name: str) -> Any:
        """Entries that are given one by one become columns, and so keep their own units."""
        is_flat = isinstance(data, list | tuple) and not any(map(np.ndim, data))
        if is_flat and len(data) == d:
            data = dict(enumerate(data))
        elif names is not None and hasattr(data, "keys") and np.ndim(data) < 2:
            if any(isinstance(unit_of(c), str) for c in getattr(data, "columns", {}).values()):
                raise TypeError(f"{name} is a row without its table's units. Pass table[[row]].")
            data = dict(data)  # a pandas Series, or a row of an astropy table
        if not isinstance(data, Mapping):
            return data
        table = Columns({label: [np.nan] for label in labels})
        for key, value in data.items():
            if key not in positions:
                raise ValueError(f"{name} has the key {key!r}, which is none of {list(positions)}.")
            table[labels[positions[key]]] = np.reshape(value, 1)
        return table

    def with_row_axis(data: Any, name: str) -> Any:
        return (data if isinstance(data, np.ndarray) else as_numeric(data, name))[None]

    X = as_table(X, "X")
    errors = as_table(sample_error_var, "sample_error_var")
    is_array = d > 1 and not isinstance(errors, Columns | None)
    if is_array and as_numeric(errors, "sample_error_var").shape in ((d,), (d, d)):
        errors = in_feature_order(errors, "sample_error_var", names, square=True)
        errors = with_row_axis(errors, "sample_error_var")
    if not isinstance(X, Measurements) and as_numeric(X, "X").ndim == 1:
        X = with_row_axis(X, "X")
    observations = read_observations(X, errors, units)
    if len(observations.values) != 1:
        raise ValueError(
            f"condition takes one object, but X has {len(observations.values)} rows. "
            "denoise gives the mean and covariance of the missing features for many."
        )
    refused = {"upper_limit", "lower_limit", "projection"} & set(observations.incomplete.given)
    if refused := refused | set(laws_of(observations.incomplete)):
        raise ValueError(
            f"condition cannot take {min(refused)}. For such a row, denoise and posterior give the "
            "true values of all features."
        )
    if observations.feature_names is None:
        return observations._replace(feature_names=names)
    return observations
