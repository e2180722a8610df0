"""One pass over the rows, in blocks that fit the processor's cache."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from .._core.block import Block
from .._core.mixture import Mixture
from .._typing import Array, Arrays
from .rows import Rows

_LONGEST_BLOCK = 10_000
_MOST_PAIRS = 2**15

# glibc hands freed memory back to the system until it has once seen a large array freed, and
# every block would then fault its pages in anew, at up to three times the cost of the arithmetic.
np.empty(30 * 2**20, dtype=np.uint8)


def _pairs_in_a_block(model: Mixture, information: bool) -> int:
    """Row-component pairs: enough to hide the interpreter, and not too many to hold."""
    numbers = max(model.components.footprint, model.layout.width * information)
    return max(min(_MOST_PAIRS, 2**20 // numbers), min(2048, 2**24 // numbers))


def blocks(
    model: Mixture, block: Block, information: bool = True, n_runs: int = 1
) -> Iterator[Block]:
    """The block in pieces of equal length, short enough to evaluate ``n_runs`` runs at once."""
    most = _pairs_in_a_block(model, information) // (model.n_components * max(n_runs, 1))
    most = min(max(most, 32), _LONGEST_BLOCK)
    n_pieces = -(-block.n_rows // most)
    if n_pieces <= 1:
        yield block
        return
    size = -(-block.n_units // n_pieces)
    for first in range(0, block.n_units, size):
        yield block.units(slice(first, first + size))


def add_sums(terms: Iterable[Arrays]) -> Arrays:
    terms = iter(terms)
    total = next(terms)
    for term in terms:
        total = {name: total[name] + term[name] for name in total}
    return total


def all_finite(sums: Arrays) -> Array:
    """Which runs (B,) have only finite sums."""
    return np.isfinite(sum(value.reshape(len(value), -1).sum(axis=1) for value in sums.values()))


def _part_sums(
    model: Mixture, params: Array, owners: Array, information: bool, part: Block
) -> Arrays:
    pairs = model.n_components * max(part.n_rows, 1)
    n_runs = max(_pairs_in_a_block(model, information) // pairs, 1)
    batches = []
    # A trial step may overflow. It then fails the comparison of likelihoods, and is dropped.
    with np.errstate(all="ignore"):
        for first in range(0, len(params), n_runs):
            runs = slice(first, first + n_runs)
            pieces = blocks(model, part.replicates(owners[runs]), information)
            batches.append(
                add_sums(model.sums(params[runs], piece, information) for piece in pieces)
            )
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def sum_pass(
    model: Mixture,
    rows: Rows,
    params: Array,
    owners: Array | None = None,
    information: bool = False,
) -> Arrays:
    """The model's sums for runs (B, K, q), run b on replicate ``owners[b]``.

    With ``information`` they include ``"gradient"`` (B, P) and ``"information"`` (B, P, P).
    A run with a sum that is not finite gets a log-likelihood of -inf.
    """
    owners = np.zeros(len(params), dtype=np.intp) if owners is None else owners
    with np.errstate(all="ignore"):
        sums = add_sums(rows.map(partial(_part_sums, model, params, owners, information)))
        if information:
            sums["gradient"] = model.gradient(params, sums)
            sums["information"] = model.information(params, sums)
            del sums["within"], sums["between"]
        sums["log_likelihood"] = np.where(all_finite(sums), sums["log_likelihood"], -np.inf)
    return sums


def row_pass(
    model: Mixture, rows: Rows, function: Callable[[Block], tuple[Array, ...]]
) -> tuple[Array, ...]:
    """The arrays, rows first, that ``function`` gives for each block, joined."""
    parts = rows.map(lambda part: [function(block) for block in blocks(model, part)])
    results = [result for part in parts for result in part]
    return tuple(np.concatenate(pieces) for pieces in zip(*results, strict=True))


def total_pass(model: Mixture, rows: Rows, function: Callable[[Block], ArrayLike]) -> Array:
    """The sum of what ``function`` gives for each block."""
    parts = rows.map(lambda part: np.array([function(b) for b in blocks(model, part)]).sum(axis=0))
    return np.sum(parts, axis=0)
