"""The origin and unit in which measured values are fitted."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._typing import Array

# A frame need only be rough, so no more than about so many rows of a block are sorted.
_ROWS_LOOKED_AT = 1024


def _quantile(values: Array, share: float) -> Array:
    """An order statistic along the last axis, ignoring NaN; NaN where nothing is left."""
    ordered = np.sort(values, axis=-1)
    place = ((~np.isnan(ordered)).sum(axis=-1, keepdims=True) - 1) * share
    return np.take_along_axis(ordered, np.maximum(place, 0).astype(int), axis=-1)[..., 0]


class Frame(NamedTuple):
    """A typical value, a typical deviation from it, and a smallish error, each (d,).

    None is swayed by outliers or by placeholders with huge errors. The maximum of the
    likelihood does not depend on the frame; the starts and the limits of float64 do.
    """

    centre: Array
    scale: Array
    error: Array | float = 0.0

    @classmethod
    def of(cls, values: Array, variances: Array) -> "Frame":
        """The frame of values (d, n) with error variances (d, n), infinite where missing."""
        stride = -(-values.shape[-1] // _ROWS_LOOKED_AT)
        if np.isfinite(variances[:, ::stride]).any(axis=-1).all():
            values = values[:, ::stride]
            variances = variances[:, ::stride]
        errors = np.sqrt(np.where(np.isinf(variances), np.nan, variances))
        small_error = _quantile(errors, 0.25)
        centre = _quantile(np.where(errors <= small_error[:, None], values, np.nan), 0.5)
        deviations = abs(values - centre[:, None])
        resolved = deviations > errors + 1e-13 * abs(centre[:, None])
        scale = _quantile(np.where(resolved, deviations, np.nan), 0.5)
        return cls(centre, np.where(np.isnan(scale), small_error, scale), small_error)

    @classmethod
    def join(cls, frames: Sequence["Frame"]) -> "Frame":
        """One frame with a positive scale. The centre is NaN for a feature with no value."""
        centre, scale, error = frames[0]
        if len(frames) > 1:
            centres, scales, errors = np.array(frames).transpose(1, 2, 0)
            centre = _quantile(centres, 0.5)
            error = _quantile(errors, 0.5)
            scales = scales + abs(centres - centre[:, None])
            scale = _quantile(np.where(scales > 0, scales, np.nan), 0.5)
        of_constant = np.where(centre != 0, abs(centre), 1)
        return cls(centre, np.where(scale > 0, scale, of_constant), error)
