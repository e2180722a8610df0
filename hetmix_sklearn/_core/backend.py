"""Who computes the sums of a pass. Every EM and Newton step gets them through this seam."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from .._typing import Array
from .block import Block
from .sums import Sums

if TYPE_CHECKING:
    from .mixture import Mixture

# Row-component pairs, and numbers, in a block that suits the processor's cache.
_MOST_PAIRS = 2**15
_MOST_NUMBERS = 2**20
# Shorter blocks cannot hide the interpreter, so wide models may hold more numbers, up to a limit.
_FEWEST_PAIRS = 2**11
_LIMIT_OF_NUMBERS = 2**24
# Twice this many numbers hold the arrays of any block that suits the cache.
_MOST_ROOM = 5 * 2**19


def make_room(model: "Mixture", n_pairs: int, information: bool) -> None:
    """Ask at once for the memory that the `Terms` of a block may take in many small arrays.

    glibc keeps freed memory only up to twice the largest array that it has seen. Otherwise every
    block faults its pages in anew, and a fit takes up to half as long again.
    """
    numbers = 4 * (model.components.footprint + model.layout.width * information + 2)
    _allocate_once(min(1 << (numbers * n_pairs).bit_length(), _MOST_ROOM))


@cache
def _allocate_once(n_numbers: int) -> None:
    np.empty(n_numbers)


class NumpyBackend:
    """The pass of any model, put together from its `Terms`.

    Densities, memberships and sums come from one call, so that a subclass can fuse them.
    """

    @property
    def is_compiled(self) -> bool:
        """Whether it runs compiled code, which releases the interpreter and gains from threads."""
        return False

    def weigh(self, model: "Mixture", params: Array, block: Block) -> tuple[Array, Array]:
        """The log-likelihood (n_units,) at one point (K, q), and `EStep.with_background`."""
        step = model.e_step(params[None], block, -np.inf)
        return step.log_likelihood[0], step.with_background[:, 0]

    def sums(self, model: "Mixture", params: Array, block: Block, information: bool) -> Sums:
        """The sums of one block, with Louis' if ``information`` is wanted."""
        make_room(model, len(params) * model.n_components * block.n_rows, information)
        return model.block_sums(params, block, information)

    def block_size(self, model: "Mixture", information: bool) -> int:
        """The number of pairs of a row and a component for one call, over all its runs."""
        numbers = max(model.components.footprint, model.layout.width * information)
        in_cache = min(_MOST_PAIRS, _MOST_NUMBERS // numbers)
        return max(in_cache, min(_FEWEST_PAIRS, _LIMIT_OF_NUMBERS // numbers))


NUMPY = NumpyBackend()
