"""Measured rows as blocks."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._linalg.packed import diagonal, lower, packed_index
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
    """

    values: Array
    independent_errors: Array | None = None
    correlated_errors: Array | None = None
    missing: Array | None = None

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

    def error_matrices(self) -> Array:
        """(n, m, m), with 0 for a missing value."""
        m = len(self.values)
        if self.correlated_errors is not None:
            return np.nan_to_num(self.correlated_errors[:, 0].T, posinf=0)[:, packed_index(m)]
        return as_matrices(np.nan_to_num(self.error_variances[:, 0].T, posinf=0), m)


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


def frame_of(block: Block, shared_variances: Array) -> Frame:
    """The frame of a block; ``shared_variances`` (m,) stand in if it has no errors of its own."""
    data: Measured = block.data
    values = data.values[:, 0]
    variances = data.error_variances[:, 0] if data.has_errors else shared_variances[:, None]
    if not block.weight.all():
        variances = np.where(block.weight > 0, variances, np.inf)
    return Frame.of(values, np.broadcast_to(variances, values.shape))


def standardise(block: Block, frame: Frame) -> Block:
    """The block in the frame's units, with a constant that keeps the density in the user's."""
    values, independent, correlated, missing = block.data
    scale, per_feature = frame.scale[:, None, None], -np.log(frame.scale * np.sqrt(2 * np.pi))
    values = values - frame.centre[:, None, None]
    values /= scale
    if independent is not None:
        independent = independent / (scale * scale)
    if correlated is not None:
        a, b = lower(len(scale))
        correlated = correlated / (scale[a] * scale[b])
    constant = np.full((1, block.n_rows), per_feature.sum())
    if missing is not None:
        values[missing] = 0
        constant = np.einsum("a,arn->rn", per_feature, ~missing)
    data = Measured(values, independent, correlated, missing)
    return replace(block, data=data, constant=constant)
