"""The design of a regression, from rows that may not fit in memory."""

from collections.abc import Callable

import numpy as np
from scipy.linalg import qr

from .._core.block import Block
from .._core.frame import Frame
from .._execution.rows import Rows
from .._glm.design import FAR, Design
from .._report.phrases import listed
from .._typing import Array

# Slopes from differences cancel along a collinear direction to this share of their size.
_CANCELLED = 1e-4


def cancels(slopes: Array, null: Array) -> bool:
    """Whether a function with these slopes by the coefficients is level along `Design.null`."""
    return bool((abs(slopes @ null) <= _CANCELLED * abs(slopes) @ abs(null)).all())


def collinear(terms: list[str]) -> str:
    """The warning about these terms of a regression."""
    return (
        f"X has constant or collinear columns: {listed(terms)}. Predictions are not affected, but "
        "these coefficients are arbitrary and have no standard errors."
    )


def row_weights(block: Block) -> Array:
    """The weight (n,) of each row, times that of its group."""
    return block.row_weights(block.weight)[0]


def feature_frame(raw: Rows) -> Frame:
    """The middle of each column of X, and a typical deviation from it."""

    def of_block(block: Block) -> Frame:
        features = block.data.design[:, 0]
        absent = np.where(row_weights(block) > 0, 0, np.inf)
        return Frame.of(features, np.broadcast_to(absent, features.shape))

    return Frame.join(raw.map(of_block))


def build_design(raw: Rows, frame: Frame, intercept: bool, own: Array, shared: Array) -> Design:
    """The design that is orthonormal on the ordinary rows.

    One row with an x of 10⁹ would otherwise squeeze all the others into a point, and their digits
    would be lost wherever a component gives that row no weight.
    """
    used = np.r_[own, shared]

    def bounded_weights(block: Block) -> Array:
        """Weights under which no row counts for more than one at `FAR` typical deviations."""
        deviations = abs(block.data.design[used, 0].T - frame.centre[used])
        distance = (deviations / frame.scale[used]).max(axis=1, initial=FAR)
        return row_weights(block) * (FAR / distance) ** 2

    def totals(block: Block) -> Array:
        bounded = bounded_weights(block)
        n_far = np.count_nonzero(bounded < row_weights(block))
        return np.r_[bounded.sum(), n_far, block.data.design[:, 0] @ bounded]

    total, n_far, *moments = np.sum(raw.map(totals), axis=0)
    centre = np.array(moments) / total * intercept

    def factor(weights: Callable[[Block], Array]) -> Array:
        """R with R'R the mean of [1, x - centre][1, x - centre]', found without that square."""

        def of_block(block: Block) -> Array:
            centred = block.data.design[:, 0] - centre[:, None]
            columns = np.vstack([np.ones(block.n_rows), centred])
            return _triangle((columns * np.sqrt(weights(block) / total)).T)

        return _triangle(np.vstack(raw.map(of_block)))

    with_far_rows = factor(row_weights) if n_far else None
    return Design.orthonormal(
        centre, factor(bounded_weights), intercept, own, shared, with_far_rows
    )


def _triangle(matrix: Array) -> Array:
    """The factor R of a QR decomposition."""
    return qr(matrix, mode="r")[0][: matrix.shape[1]]
