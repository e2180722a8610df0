"""The design of a regression, from rows that may not fit in memory."""

from collections.abc import Callable
from functools import partial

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
    return (
        f"X has constant or collinear columns: {listed(terms)}. Predictions are not affected, but "
        "these coefficients are arbitrary and have no standard errors."
    )


def feature_frame(raw: Rows) -> Frame:
    """The middle of each column of X, and a typical deviation from it."""
    return Frame.join(raw.map(_feature_frame))


def build_design(raw: Rows, frame: Frame, intercept: bool, own: Array, shared: Array) -> Design:
    """The design that is orthonormal on the ordinary rows.

    One row with an x of 10⁹ would otherwise squeeze all the others into a point, and their digits
    would be lost wherever a component gives that row no weight.
    """
    weights = partial(_bounded_weights, frame, np.r_[own, shared])

    def totals(block: Block) -> Array:
        bounded = weights(block)
        n_far = np.count_nonzero(bounded < _weights(block))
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

    with_far_rows = factor(_weights) if n_far else None
    return Design.orthonormal(centre, factor(weights), intercept, own, shared, with_far_rows)


def _triangle(matrix: Array) -> Array:
    return qr(matrix, mode="r")[0][: matrix.shape[1]]


def _weights(block: Block) -> Array:
    return block.row_weights(block.weight)[0]


def _feature_frame(block: Block) -> Frame:
    features = block.data.design[:, 0]
    absent = np.where(_weights(block) > 0, 0, np.inf)
    return Frame.of(features, np.broadcast_to(absent, features.shape))


def _bounded_weights(frame: Frame, columns: Array, block: Block) -> Array:
    """Weights under which no row counts for more than one at `FAR` typical deviations."""
    deviations = np.abs(block.data.design[columns, 0].T - frame.centre[columns])
    distance = (deviations / frame.scale[columns]).max(axis=1, initial=FAR)
    return _weights(block) * (FAR / distance) ** 2
