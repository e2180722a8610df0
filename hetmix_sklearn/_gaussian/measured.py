"""Measured rows as blocks."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._linalg.packed import diagonal, lower, outer, packed_index
from .._linalg.spreads import square_root
from .._typing import Array


class Measured(NamedTuple):
    """A block's rows of m measured values. They carry no errors if all rows share one.

    Attributes
    ----------
    values : array of shape (m, R, n)
        0 where missing.
    independent_errors : array of shape (m, 1, n), or None
        Variances, infinite where a value is missing.
    correlated_errors : array of shape (m (m + 1)/2, 1, n), or None
        In their place, packed covariances.
    missing : boolean array of shape (m, 1, n), or None if no value is
    limit : int array of shape (m, R, n), or None if no value is one
        1 for an upper limit, -1 for a lower one, and else 0.
    bounds : array of shape (2, m, 1, n), or None
        Open where a value is missing.
    projection : array of shape (m, d + 1, 1, n), or None
        R, and a last column that is added to R x.
    """

    values: Array
    independent_errors: Array | None = None
    correlated_errors: Array | None = None
    missing: Array | None = None
    limit: Any = None
    bounds: Any = None
    projection: Any = None

    @property
    def present(self) -> Array:
        """Where there is a value or a limit."""
        return np.ones(self.values.shape, dtype=bool) if self.missing is None else ~self.missing

    @property
    def hidden(self) -> Array | None:
        """Where there is no measured value."""
        if self.limit is None:
            return self.missing
        return self.limit != 0 if self.missing is None else (self.limit != 0) | self.missing

    def intervals(self) -> tuple[Array, Array]:
        """The ends (m, R, n) between which each value behind a limit lies."""
        low, high = (-np.inf, np.inf) if self.bounds is None else self.bounds
        low = np.where(self.limit < 0, np.maximum(self.values, low), low)
        high = np.where(self.limit > 0, np.minimum(self.values, high), high)
        return np.where(self.limit == 0, -np.inf, low), np.where(self.limit == 0, np.inf, high)

    @property
    def has_errors(self) -> bool:
        return self.independent_errors is not None or self.correlated_errors is not None

    @property
    def error_variances(self) -> Array:
        """(m, 1, n), for rows that carry their errors."""
        if self.correlated_errors is not None:
            return self.correlated_errors[diagonal(packed_index(len(self.values)))]
        assert self.independent_errors is not None
        return self.independent_errors

    def packed_errors(self) -> Array:
        """(m (m + 1)/2, 1, n), with 0 for a missing value."""
        errors = self.correlated_errors
        m = len(self.values)
        if errors is None:
            errors = np.zeros((m * (m + 1) // 2, *self.error_variances.shape[1:]))
            errors[diagonal(packed_index(m))] = self.error_variances
        return errors if self.missing is None else np.where(errors == np.inf, 0, errors)

    def error_matrices(self) -> Array:
        """(n, m, m), with 0 for a missing value."""
        return self.packed_errors()[:, 0].T[:, packed_index(len(self.values))]


def as_matrices(error_var: Array, d: int) -> Array:
    """Variances (n, d or 1) or covariances (n, d, d), as covariances."""
    return error_var if error_var.ndim == 3 else error_var[..., None] * np.eye(d)


def read_block(
    values: Array, error_var: Array | None, weight: Array | None, any_missing: bool
) -> Block:
    """Checked rows (n, m) as a block in the user's units. A row with no value gets no weight."""
    n, m = values.shape
    data = Measured(np.array(values.T[:, None], dtype=float, order="C"))
    weight = np.ones((1, n)) if weight is None else np.array(weight, dtype=float)[None]
    if error_var is None:
        return Block(data, np.zeros((1, n)), weight)
    correlated = error_var.ndim == 3 and m > 1
    a, b = lower(m) if correlated else np.diag_indices(m)
    errors = np.empty((len(a), 1, n))
    if error_var.ndim == 3:
        for entry, (row, column) in enumerate(zip(a, b, strict=True)):
            errors[entry, 0] = error_var[:, row, column]
    else:
        errors[:, 0] = error_var.T
    data = Measured(data.values, None, errors) if correlated else Measured(data.values, errors)
    if any_missing:
        missing = np.isnan(data.values) | (data.error_variances == np.inf)
        np.copyto(errors, np.where(a == b, np.inf, 0)[:, None, None], where=missing[a] | missing[b])
        data.values[missing] = 0
        weight[missing.all(axis=0)] = 0
        data = data._replace(missing=missing)
    return Block(data, np.zeros((1, n)), weight)


def with_fields(block: Block, limit: Any, bounds: Any, projection: Any) -> Block:
    """The block with any sides (n, m), bounds (2, n or 1, m) and projection (n or 1, m, d)."""
    data: Measured = block.data
    present = data.present
    if limit is not None:
        data = data._replace(
            limit=np.where(present, limit.T[:, None], 0).astype(np.int8, order="C")
        )
    if bounds is not None:
        open_ends = np.reshape([-np.inf, np.inf], (2, 1, 1, 1))
        data = data._replace(bounds=np.where(present, bounds.mT[:, :, None], open_ends).copy())
    if projection is not None:
        matrices = np.pad(
            projection.transpose(1, 2, 0)[:, :, None], [(0, 0), (0, 1), (0, 0), (0, 0)]
        )
        data = data._replace(
            projection=np.where(present[:, None], matrices, 0).astype(float, order="C")
        )
    return replace(block, data=data)


def back_projected(data: Measured) -> tuple[Array, Array]:
    """The least true values (d, R, n) that each row allows, and its share (d, 1, n) in each.

    Features count by the size of their columns in R, and imprecise values count for little.
    """
    matrices = data.projection[:, :-1, 0].transpose(2, 0, 1)
    n_showing = np.maximum(matrices.any(axis=1).sum(axis=0), 1)
    sizes = np.linalg.norm(matrices, axis=(0, 1)) / np.sqrt(n_showing)
    sizes = np.where(sizes > 0, sizes, 1)
    matrices = matrices / sizes

    # The errors and the values, as those of a projection of length 1.
    lengths = np.square(matrices).sum(axis=2)
    lengths = np.where(lengths > 0, lengths, 1)
    errors = np.nan_to_num(data.error_variances[:, 0].T, posinf=0) / lengths
    typical = np.median(errors) + np.median(np.square(data.values[:, 0].T) / lengths)
    ridge = as_matrices(lengths * (1e-6 + errors / (4 * typical or 1)), len(data.values))
    inverse = np.linalg.solve(matrices @ matrices.mT + ridge, matrices)
    values = np.einsum("nad,arn->drn", inverse / sizes, data.values - data.projection[:, -1])
    return values, (inverse * matrices).sum(axis=1).T[:, None]


def _median(values: Array, weight: Array) -> float:
    """The lower median of the finite values (n,), with these weights; 0 if there are none."""
    kept = np.isfinite(values) & (weight > 0)
    return (
        np.quantile(values[kept], 0.5, weights=weight[kept], method="inverted_cdf")
        if kept.any()
        else 0
    )


def typical_error(block: Block) -> Array:
    """S̄ (d, d) of rows that carry their errors: the median variances and correlations.

    With projections, it is the error that holds as much information as a row has on average.
    """
    data = block.data
    weight = block.weight[0]
    variances = data.error_variances[:, 0]
    index = packed_index(len(data.values))
    stds = np.sqrt([_median(each, weight) for each in variances])
    if data.projection is not None:
        scaled = (
            data.projection[:, :-1, 0]
            / np.maximum(stds, 1e-6 * stds.max() or np.inf)[:, None, None]
        )
        return np.linalg.pinv(np.einsum("adn,aen->de", scaled * weight, scaled) / weight.sum())
    if data.correlated_errors is None:
        return np.diag(stds**2)
    a, b = lower(len(stds))
    with np.errstate(invalid="ignore"):
        products = np.sqrt(np.where(variances < np.inf, variances, np.nan))
        correlations = data.correlated_errors[:, 0] / (products[a] * products[b])
    # Medians of valid correlations need not be valid together.
    root = square_root(np.array([_median(each, weight) for each in correlations])[index])
    return root @ root.T * outer(stds, stds)


def frame_of(block: Block, shared_variances: Array, of_true: bool = True) -> Frame:
    """The frame of a block; ``shared_variances`` (m,) stand in if it has no errors of its own."""
    data: Measured = block.data
    values = data.values[:, 0]
    variances = data.error_variances[:, 0] if data.has_errors else shared_variances[:, None]
    if data.projection is not None and of_true:
        values, shares = (a[:, 0] for a in back_projected(data))
        shown = shares > 0.1 * shares.max(axis=1, keepdims=True)
        values = values / np.where(shown, shares, 1)
        variances = np.where(shown, 0, np.inf)
    if not block.weight.all():
        variances = np.where(block.weight > 0, variances, np.inf)
    return Frame.of(values, np.broadcast_to(variances, values.shape))


def measured_frame(frame: Frame, n_measured: int, projected: bool) -> Frame:
    """With a projection the frame is that of the true features, and the values stay as they are."""
    return Frame(np.zeros(n_measured), np.ones(n_measured)) if projected else frame


def standardise(block: Block, frame: Frame) -> Block:
    """The block in the frame's units, with a constant that keeps the density in the user's."""
    data: Measured = block.data
    values, independent, correlated, missing, limit, bounds, projection = data
    if projection is not None:
        matrices = projection[:, :-1]
        origin = np.einsum("adrn,d->arn", matrices, frame.centre)[:, None]
        projection = np.hstack([matrices * frame.scale[:, None, None], origin])
    frame = measured_frame(frame, len(values), projection is not None)
    centre = frame.centre[:, None, None]
    scale = frame.scale[:, None, None]
    values = values - centre
    values /= scale
    if independent is not None:
        independent = independent / (scale * scale)
    if correlated is not None:
        a, b = lower(len(scale))
        correlated = correlated / (scale[a] * scale[b])
    if bounds is not None:
        bounds = (bounds - centre) / scale
    if missing is not None:
        values[missing] = 0
    per_feature = -np.log(frame.scale * np.sqrt(2 * np.pi))
    hidden = data.hidden
    constant = per_feature.sum() if hidden is None else np.einsum("a,arn->rn", per_feature, ~hidden)
    data = Measured(values, independent, correlated, missing, limit, bounds, projection)
    return replace(block, data=data, constant=block.constant + constant)
