"""What ``sample_weight`` means: copies of a row, or how many like it the row stands for."""

from dataclasses import replace

import numpy as np

from .._core.block import Block
from .._execution.rows import Rows

# Read as counts, whole weights claim Σ w rows; read as a survey's, (Σ w)² / Σ w². "auto" chooses
# only while the two agree to this factor, which no weights of up to this size can exceed.
_LARGEST_DOUBT = 20


def _by_group(block: Block) -> Block:
    """A group weighs the mean of its rows, which keep their ratios."""
    if block.row_weight is None:
        return block
    n_rows = np.add.reduceat(block.row_weight > 0, np.asarray(block.first_rows), axis=-1, dtype=int)
    means = block.to_units(np.ones(block.n_rows)) / np.maximum(n_rows, 1)
    row_weight = block.row_weight / block.to_rows(np.where(means > 0, means, 1))
    return replace(block, weight=means, row_weight=row_weight)


def _whole_sums(block: Block) -> tuple[float, float]:
    """Σ w and Σ w², or NaN unless all weights are whole. Past 2⁵³ every float is, and no count."""
    weights = block.row_weights(block.weight)
    if weights.max() >= 2**53 or (weights % 1).any():
        return np.nan, np.nan
    return weights.sum(), np.square(weights).sum()


def _are_counts(rows: Rows, after_counts: bool) -> bool:
    """Tell whether all weights are whole, and raise if they may as well be those of a survey."""
    total, squares = np.sum(rows.map(_whole_sums), axis=0)
    if squares > _LARGEST_DOUBT * total and not after_counts:
        raise ValueError(
            f"sample_weight holds large whole numbers. As counts they stand for {total:,.0f} rows, "
            f"and as survey weights for {total**2 / squares:,.0f}, with standard errors "
            f"{np.sqrt(squares / total):.3g} times as large. Say which they are: "
            "weight_type='frequency' if each row was observed that many times, or "
            "weight_type='sampling' if it was observed once and stands for that many."
        )
    return not np.isnan(total)


def _sizes(block: Block) -> tuple[float, float, float]:
    """The largest weight; and in that unit, the sum of the weights and of their squares."""
    largest = block.weight.max()
    relative = block.weight / (largest or 1)
    return largest, relative.sum(), np.square(relative).sum()


def weighted_rows(
    rows: Rows, weight_type: str, has_weights: bool, after_counts: bool
) -> tuple[Rows, bool]:
    """The rows, and whether their weights are sampling weights.

    Those are put on the scale where Σ w = Σ w², which is the effective number of units (Kish's).
    Whole weights of any size are counts ``after_counts``, that is, for a model fitted to such.
    """
    if not has_weights or weight_type == "frequency":
        return rows, False
    if weight_type == "auto" and _are_counts(rows, after_counts):
        return rows, False
    rows = rows.apply(_by_group)
    largest, sums, squares = np.transpose(rows.map(_sizes))
    if not (unit := largest.max()):
        return rows, True
    factor = (largest / unit) @ sums / ((largest / unit) ** 2 @ squares)
    return rows.apply(lambda block: replace(block, weight=block.weight / unit * factor)), True
