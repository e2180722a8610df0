"""The rows of a data set, wherever they are held, as something to map functions over."""

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs, wrap_non_picklable_objects

from ..._memory_maps import detached, sendable
from ..._typing import Array
from ..core.block import Block
from .threads import is_holding_blas, one_blas_thread, threaded_map

T = TypeVar("T")

# A chunk is converted to a block on every pass and dropped again. One of about this many numbers
# stays in the processor's cache until it has been used.
_NUMBERS_IN_A_CHUNK = 2**18
# Data of up to this many numbers is converted once, and kept as one block.
_NUMBERS_KEPT_IN_MEMORY = 2**20


def _through(steps: Sequence[Callable[[Any, int], Any]], chunk: Any, first_row: int) -> Any:
    for step in steps:
        chunk = step(chunk, first_row)
    return chunk


@one_blas_thread()
def _run(*arguments: Any) -> Any:
    return _through(*arguments)


def _cut(chunk: tuple[Sequence[Any], Sequence[bool], int], first_row: int) -> tuple[Any, ...]:
    """One chunk of each array, from all arrays, which of them have rows, and a chunk's length."""
    arrays, per_row, size = chunk
    rows = slice(first_row, first_row + size)
    # Blocks and results may be views of these, and travel to and from workers.
    pairs = zip(arrays, per_row, strict=True)
    return tuple(detached(array[rows]) if cut else array for array, cut in pairs)


class _Kept(NamedTuple):
    """A chunk that needs none of the steps."""

    block: Block


def _unless_kept(steps: Sequence[Callable[[Any, int], Any]], chunk: Any, first_row: int) -> Block:
    return chunk.block if isinstance(chunk, _Kept) else _through(steps, chunk, first_row)


@dataclass(frozen=True)
class Rows:
    """Chunks of the data, and the steps that turn a chunk into a `Block`.

    Attributes
    ----------
    chunks : sequence
        One block, references to the user's arrays, or tuples of Dask's delayed arrays.
    bounds : sequence of int
        The first unit of each chunk, then the number of units.
    steps : tuple of functions of (chunk, first row)
        Wrapped so that closures reach the workers of any joblib backend. The chunks are not, so
        that joblib still passes memory maps by reference.
    on_dask : bool
    workers : an open `joblib.Parallel` that shares out the chunks, or None
    """

    chunks: Sequence[Any]
    bounds: Sequence[int]
    steps: tuple[Callable[[Any, int], Any], ...] = ()
    on_dask: bool = False
    workers: Parallel | None = None

    @classmethod
    def of_block(cls, block: Block) -> "Rows":
        return cls([block], [0, block.n_units])

    @classmethod
    def of_arrays(cls, arrays: Sequence[Any], on_dask: bool) -> "Rows":
        """Chunks of arrays with rows first. None, and an array of one row for all, go to each."""
        n = arrays[0].shape[0]
        per_row = [array is not None and array.shape[0] == n for array in arrays]
        width = sum(array.size // n for array, cut in zip(arrays, per_row, strict=True) if cut)
        if on_dask:
            return cls._of_dask(list(map(detached, arrays)), per_row)
        arrays = [
            sendable(array) if cut else detached(array)
            for array, cut in zip(arrays, per_row, strict=True)
        ]
        size = n if n * width <= _NUMBERS_KEPT_IN_MEMORY else max(_NUMBERS_IN_A_CHUNK // width, 256)
        firsts = range(0, n, size)
        return cls([(arrays, per_row, size)] * len(firsts), [*firsts, n], (_cut,))

    @classmethod
    def _of_dask(cls, arrays: Sequence[Any], per_row: Sequence[bool]) -> "Rows":
        import dask.array as da

        lazy = [
            a for a, cut in zip(arrays, per_row, strict=True) if cut and isinstance(a, da.Array)
        ]
        sizes = tuple(size for size in lazy[0].chunks[0] if size)
        columns = [
            da.asarray(array).rechunk((sizes, *array.shape[1:])).to_delayed().ravel()
            if cut
            else [array] * len(sizes)
            for array, cut in zip(arrays, per_row, strict=True)
        ]
        return cls(list(zip(*columns, strict=True)), np.cumsum([0, *sizes]).tolist(), on_dask=True)

    @property
    def n_units(self) -> int:
        return self.bounds[-1]

    @property
    def in_memory(self) -> bool:
        return isinstance(self.chunks[0], Block)

    def map_with_position(self, function: Callable[[Any, int], T]) -> list[T]:
        """``function(chunk, first_row)`` for each chunk, in order. Only the results travel."""
        if len(self.chunks) == 1 and not self.on_dask and (self.n_units == 1 or is_holding_blas()):
            # Few rows are done sooner than it takes to arrange for threads or workers.
            return [_through((*self.steps, function), self.chunks[0], 0)]
        task = partial(_run, (*self.steps, wrap_non_picklable_objects(function)))
        if self.on_dask:
            import dask

            lazy = dask.delayed(task, pure=False)
            return list(dask.compute(*map(lazy, self.chunks, self.bounds)))
        if self.workers is None:
            return threaded_map(task, self.chunks, self.bounds)
        size = -(-len(self.chunks) // effective_n_jobs(self.workers.n_jobs))
        shares = (slice(first, first + size) for first in range(0, len(self.chunks), size))
        results = self.workers(
            delayed(threaded_map)(task, self.chunks[s], self.bounds[s]) for s in shares
        )
        return [result for share in results for result in share]

    def map(self, function: Callable[[Any], T]) -> list[T]:
        return self.map_with_position(lambda chunk, _: function(chunk))

    def apply_with_position(self, function: Callable[[Any, int], Block]) -> "Rows":
        """The rows that ``function`` makes of each chunk: at once if they are few, else lazily."""
        if len(self.chunks) == 1 and not self.on_dask:
            return Rows.of_block(self.map_with_position(function)[0])
        return replace(self, steps=(*self.steps, wrap_non_picklable_objects(function)))

    def apply(self, function: Callable[[Any], Block]) -> "Rows":
        return self.apply_with_position(lambda chunk, _: function(chunk))

    def keeping(self, function: Callable[[Block], list[Block]], n_units: int) -> "Rows":
        """The rows, with what ``function`` makes of the first ``n_units`` or fewer kept in memory.

        The other rows stay as they are, and so do all that lie on Dask.
        """
        rows = self
        if self.in_memory and 0 < n_units < self.n_units:
            halves = map(self.chunks[0].units, [slice(n_units), slice(n_units, None)])
            rows = Rows(list(halves), [0, n_units, self.n_units])
        n_chunks = bisect_right(rows.bounds, n_units) - 1
        if rows.on_dask or not n_chunks:
            return rows
        found = replace(rows, chunks=rows.chunks[:n_chunks]).map(function)
        kept = [block for chunk in found for block in chunk]
        firsts = np.cumsum([0, *(block.n_units for block in kept[:-1])]).tolist()
        return Rows(
            chunks=[*map(_Kept, kept), *rows.chunks[n_chunks:]],
            bounds=[*firsts, *rows.bounds[n_chunks:]],
            steps=(partial(_unless_kept, rows.steps),),
        )

    @cached_property
    def total_weight(self) -> float:
        """The sum of the units' weights, in the first replicate."""
        return sum(self.map(lambda block: float(block.weight[0].sum())))

    @property
    def one_row(self) -> float:
        """The weight that counts as one row: 1, unless the units weigh less on average."""
        return min(1, self.total_weight / self.n_units)

    def gather(self) -> Block:
        """All the rows as one block, in memory."""
        return Block.join(self.map(lambda block: block))

    def _joined(self, choose: Callable[[Block, int], Block], function: Callable[[Block], T]) -> T:
        """``function`` of what ``choose`` takes from all chunks. On Dask, a worker computes it."""
        if not self.on_dask:
            return function(Block.join(self.map_with_position(choose)))
        import dask

        lazy = dask.delayed(partial(_run, (*self.steps, choose)), pure=False)
        last = partial(_run, [lambda blocks, _: function(Block.join(blocks))])
        chosen = list(map(lazy, self.chunks, self.bounds))
        return dask.delayed(last, pure=False)(chosen, 0).compute()

    def sample(
        self, n_units: int, seed: Sequence[int], needed: Mapping[int, Array] | None = None
    ) -> Block:
        """About ``n_units`` random units, drawn as in `on_sample`."""
        return self.on_sample(lambda block: block, n_units, seed, needed)

    def on_sample(
        self,
        function: Callable[[Block], T],
        n_units: int,
        seed: Sequence[int],
        needed: Mapping[int, Array] | None = None,
    ) -> T:
        """``function`` of about ``n_units`` random units as one block; of all if there are no more.

        Units are drawn in proportion to their weight, and reweighted to stand for the whole.
        ``needed`` gives, for the first unit of each chunk, units of it that are always taken.
        """
        n_all = self.n_units  # The closures below must not hold the rows.
        if n_all <= n_units:
            return self._joined(lambda block, _: block, function)
        rate = n_units / self.total_weight

        def choose(block: Block, first_row: int) -> Block:
            chance = np.minimum(block.weight[0] * rate, 1)
            if needed is not None:
                chance[needed[first_row]] = 1
            lottery = np.random.default_rng([*seed, first_row]).random(block.n_units)
            chosen = np.flatnonzero(lottery < chance)
            drawn = block.units(chosen)
            return replace(drawn, weight=drawn.weight / chance[chosen])

        def rescaled(block: Block) -> T:
            return function(replace(block, weight=block.weight * (block.n_units / n_all)))

        return self._joined(choose, rescaled)
