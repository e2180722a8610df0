"""Where the background of measured rows lies."""

import numpy as np

from .._typing import Array
from .measured_rows import MeasuredRows


def background_box(measured: MeasuredRows) -> Array:
    """The rows' bounds (2, m) or, where those are open, their range."""
    outline, sides = measured.outline, np.array([[1], [-1]])
    is_open = np.isinf(outline.hull)
    box = np.where(is_open, outline.values, outline.hull)
    # A limit at or beyond the outermost measured value hides how far the background reaches.
    hidden = is_open & (outline.limit[::-1] == sides) & (outline.measured != outline.values)
    if hidden.any():
        raise ValueError(
            f"A background needs a range, and limits hide where the values of column "
            f"{measured.named(np.flatnonzero(hidden.any(axis=0)))} end. Give it bounds on that "
            "side."
        )
    if (flat := np.flatnonzero(box[1] <= box[0])).size:
        raise ValueError(
            f"A background needs a range in every feature, but column {measured.named(flat)} is "
            "constant. Remove it, or give it bounds."
        )
    return box
