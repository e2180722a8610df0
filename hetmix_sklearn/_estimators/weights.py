"""What ``sample_weight`` means: copies of a row, or how many like it the row stands for."""

from dataclasses import replace

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows

WEIGHT_TYPES = ("auto", "frequency", "sampling")


def _by_group(block: Block) -> Block:
    """A group weighs the mean of its rows, which keep their ratios."""
    if block.row_weight is None:
        return block
    n_rows = np.add.reduceat(block.row_weight > 0, np.asarray(block.first_rows), axis=-1, dtype=int)
    means = block.to_units(np.ones(block.n_rows)) / np.maximum(n_rows, 1)
    row_weight = block.row_weight / block.to_rows(np.where(means > 0, means, 1))
    return replace(block, weight=means, row_weight=row_weight)


def _are_whole(block: Block) -> bool:
    """Past 2⁵³ every float is whole, and no count."""
    weights = block.row_weights(block.weight)
    return weights.max() < 2**53 and not (weights % 1).any()


def _sizes(block: Block) -> tuple[float, float, float]:
    """The largest weight; and in that unit, the sum of the weights and of their squares."""
    largest = block.weight.max()
    relative = block.weight / (largest or 1)
    return largest, relative.sum(), np.square(relative).sum()


def weighted_rows(rows: Rows, weight_type: str, has_weights: bool) -> tuple[Rows, bool]:
    """The rows, and whether their weights are sampling weights.

    Those are put on the scale where Σ w = Σ w², which is the effective number of units (Kish's).
    """
    if not has_weights or weight_type == "frequency":
        return rows, False
    if weight_type == "auto" and all(rows.map(_are_whole)):
        return rows, False
    rows = rows.apply(_by_group)
    largest, sums, squares = np.transpose(rows.map(_sizes))
    if not (unit := largest.max()):
        return rows, True
    factor = (largest / unit) @ sums / ((largest / unit) ** 2 @ squares)
    return rows.apply(lambda block: replace(block, weight=block.weight / unit * factor)), True
