"""Measured rows as blocks.

A block has ``"values"`` (d, R, n), zero where missing; ``"errors"``, as variances (d, R, n) or
packed covariances, unless all rows share one; and ``"missing"`` (d, R, n) if any value is.
"""

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._linalg.packed import diagonal, lower, packed_index
from .._typing import Array


def as_matrices(error_var: Array, d: int) -> Array:
    """Variances (n, d or 1) or covariances (n, d, d), as covariances."""
    return error_var if error_var.ndim == 3 else error_var[..., None] * np.eye(d)


def error_variances(errors: Array, d: int) -> Array:
    """The variances (d, R, n) among a block's errors."""
    return errors if len(errors) == d else errors[diagonal(packed_index(d))]


def read_block(
    values: Array, error_var: Array | None, weight: Array | None, any_missing: bool
) -> Block:
    """Checked rows (n, d) as a block in the user's units. A row with no value gets no weight."""
    n, d = values.shape
    fields = {"values": np.array(values.T[:, None], dtype=float, order="C")}
    weight = np.ones((1, n)) if weight is None else np.array(weight, dtype=float)[None]
    if error_var is not None:
        fields["errors"] = errors = np.empty((d * (d + 1) // 2 if error_var.ndim == 3 else d, 1, n))
        if error_var.ndim == 3:
            for entry, (a, b) in enumerate(zip(*lower(d), strict=True)):
                errors[entry, 0] = error_var[:, a, b]
        else:
            errors[:, 0] = error_var.T
        if any_missing:
            missing = np.isnan(fields["values"]) | (error_variances(errors, d) == np.inf)
            a, b = lower(d) if len(errors) > d else (np.arange(d), np.arange(d))
            np.copyto(
                errors, np.where(a == b, np.inf, 0)[:, None, None], where=missing[a] | missing[b]
            )
            fields["values"][missing] = 0
            fields["missing"] = missing
            weight[missing.all(axis=0)] = 0
    return Block(fields | {"constant": np.zeros((1, n))}, weight)


def frame_of(block: Block, shared_variances: Array) -> Frame:
    """The frame of a block; ``shared_variances`` (d,) stand in if it has no errors of its own."""
    values = block.fields["values"][:, 0]
    variances = shared_variances[:, None]
    if "errors" in block.fields:
        variances = error_variances(block.fields["errors"], len(values))[:, 0]
    if not block.weight.all():
        variances = np.where(block.weight > 0, variances, np.inf)
    return Frame.of(values, np.broadcast_to(variances, values.shape))


def standardise(block: Block, frame: Frame) -> Block:
    """The block in the frame's units, with a constant that keeps the density in the user's."""
    scale, d = frame.scale, len(frame.scale)
    values = block.fields["values"] - frame.centre[:, None, None]
    values /= scale[:, None, None]
    per_feature = -np.log(scale * np.sqrt(2 * np.pi))
    fields = {"values": values, "constant": np.full((1, block.n_rows), per_feature.sum())}
    if (errors := block.fields.get("errors")) is not None:
        a, b = lower(d) if len(errors) > d else (np.arange(d), np.arange(d))
        fields["errors"] = errors / (scale[a] * scale[b])[:, None, None]
    if (missing := block.fields.get("missing")) is not None:
        values[missing] = 0
        fields["constant"] = np.einsum("a,arn->rn", per_feature, ~missing)
    return block.with_fields(**fields)
