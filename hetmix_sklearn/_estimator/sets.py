"""Many small data sets in one table, and which of them are alike enough to share a model."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._data.checks import variances_of
from .._engine.core.block import Frame, arrays_in
from .._typing import Array
from .reader import Arguments, Chunk

# The rows of a batch. They bound the memory, and fewer would wait for their slowest runs.
_ROWS_IN_A_BATCH = 2**15
_PER_ROW = *Chunk._fields[3:], "groups"


def rows_of(given: Arguments, rows: Array | slice) -> Arguments:
    """The arguments for some of the rows, in memory."""
    X = given.X

    def take(array: Any) -> Any:
        is_per_row = array is not None and len(array) == len(X.values)
        return np.asarray(array)[rows] if is_per_row else array

    fields = X.incomplete.map_arrays(take)
    return given._replace(
        X=X._replace(values=take(X.values), error_var=take(X.error_var), incomplete=fields),
        y_fields=given.y_fields.map_arrays(take),
        **{name: take(getattr(given, name)) for name in _PER_ROW},
    )


class Sets(NamedTuple):
    """Data sets with these ``numbers`` and ``sizes`` (R,), each padded to one length by repeats."""

    given: Arguments
    numbers: Array
    sizes: Array

    def take(self, sets: Array) -> "Sets":
        """Some of the sets, padded only to the longest of them."""
        length = len(self.given.X.values) // len(self.sizes)
        rows = length * sets[:, None] + np.arange(self.sizes[sets].max())
        return Sets(rows_of(self.given, rows.ravel()), self.numbers[sets], self.sizes[sets])

    @np.errstate(all="ignore")
    def kinds(self, ratio: float) -> Array:
        """Numbers (·, R) in which sets must agree to be fitted in one frame, and in one way.

        Their scales lie within a factor of ``ratio``, and their centres within so many scales.
        """
        given = self.given
        shape = len(self.sizes), -1
        variances = np.broadcast_to(variances_of(given.error_var), given.X.values.shape)
        columns = list(zip(given.X.values.T, variances.T, strict=True))
        if given.y is not None:
            columns.append(
                (given.y, 0 * given.y if given.y_error_var is None else given.y_error_var)
            )
        kinds = []
        for column in columns:
            values, errors = (array.reshape(shape).astype(float) for array in column)
            centre, scale, _ = Frame.of(values, np.where(np.isnan(values), np.inf, errors))
            usual = Frame.join([Frame.of(np.array([centre, scale]), np.zeros((2, len(scale))))])
            usual_centre, usual_scale = usual.centre
            usual_scale = usual_scale or 1
            level = np.round(np.log(np.where(scale == 0, 1, scale / usual_scale)) / np.log(ratio))
            place = np.round((centre - usual_centre) / (usual_scale * ratio ** (level + 1)))
            # A few exact rows among noisy ones may be codes for gaps, which only a single fit sees.
            is_exact = errors == 0
            is_mixed = is_exact.any(axis=1) & ~is_exact.all(axis=1)
            kinds += [level, place, is_exact[:, 0], is_mixed * (1 + self.numbers)]
        for field in arrays_in((*given.X.incomplete.arrays, *given.y_fields.arrays)):
            if len(field) == len(given.X.values):
                kinds.append(field.reshape(shape).any(axis=1))
        return np.nan_to_num(kinds, nan=np.inf)


def _equal(keys: Array) -> list[Array]:
    """The numbers of the columns of ``keys`` (·, R), in groups that are equal."""
    order = np.lexsort(keys)
    differs = (keys[:, order[1:]] != keys[:, order[:-1]]).any(axis=0)
    return np.split(order, 1 + np.flatnonzero(differs))


def batches_of(given: Arguments, codes: Array, ratio: float) -> Iterator[Sets]:
    """The sets that the ``codes`` (n,) number, in batches of like size and of one `Sets.kinds`."""
    given = rows_of(given, slice(None))
    order = np.argsort(codes, stable=True)
    sizes = np.bincount(codes)
    firsts = np.cumsum(sizes) - sizes
    for numbers in _equal(np.ceil(np.log2(sizes))[None]):
        own = sizes[numbers]
        rows = order[firsts[numbers, None] + np.arange(own.max()) % own[:, None]]
        padded = Sets(rows_of(given, rows.ravel()), numbers, own)
        for alike in _equal(padded.kinds(ratio)):
            n_batches = min(1 + own[alike].sum() // _ROWS_IN_A_BATCH, len(alike))
            yield from map(padded.take, np.array_split(alike, n_batches))
