"""What a family of components must provide to be fitted, and to have its uncertainty measured."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from .._linalg.chart import Chart
from .._typing import Array, Arrays
from .block import Block
from .layout import Layout

if TYPE_CHECKING:
    from .slivers import Spreads


class Points(NamedTuple):
    """Units as points (e, 1 or B, n_units) for starts to cluster; trust in each entry, 0 to 1."""

    coordinates: Array
    trust: Array


class Terms(Protocol):
    """One block evaluated at one batch of parameters.

    ``weighted`` is each unit's weight times its responsibilities, (K, B, n_units).
    """

    log_density: Array
    """log f_k of each unit without the block's constant, (K, B, n_units); may be overwritten."""

    def sums(self, weighted: Array) -> Arrays:
        """Sums over the units, with B first, for `m_step`, `chart` and `collapsed`."""

    def derivatives(self, weighted: Array, scores: Array) -> Array:
        """Write ∂ log f_k/∂θ into ``scores`` (q, K, B, n_units); return -Σ r H, (B, K, q, q)."""


class Level(Protocol):
    """Rows that have s parameters of their own in every component, such as a level of a factor."""

    @property
    def basis(self) -> Array:
        """The directions (q, s) of a component's parameters that change no other row."""

    @property
    def dual(self) -> Array:
        """From a component's parameters to their coordinates along the basis, (q, s)."""

    @property
    def rows(self) -> Array:
        """A mask of its rows in the block where it was found."""

    def units(self, block: Block) -> Array:
        """The numbers of the units that hold one of its rows."""

    def derivatives(self, terms: Terms, weighted: Array) -> tuple[Array, Array]:
        """The gradient (B, K, s) along the basis, and the labelled information (B, K, s, s)."""


class Starts(Protocol):
    """Rough parameters (B, K, q) of a family's components, to climb from."""

    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points: ...

    def from_memberships(self, block: Block, memberships: Array) -> Array:
        """Parameters for the given memberships (K, B, n_units)."""

    def fresh(self, block: Block, kinds: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Shares (B, K) and parameters; ``kinds`` (B,) counts through the recipes."""

    def levels(self, block: Block) -> Sequence[Level]:
        """The levels that the block shows, if any."""


class Components(Protocol):
    """An immutable family of K component densities.

    ``params`` is (B, K, q). ``sums`` is what `Terms.sums` returns, added over all blocks, and
    ``"counts"``, the expected number of units in each component, (B, K).
    """

    @property
    def layout(self) -> Layout: ...

    @property
    def fixed(self) -> Array:
        """The value of each fixed parameter and NaN for each free one, (K, q)."""

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one row and component. Plans the work without a clock."""

    @property
    def footprint(self) -> int:
        """About how many numbers a row and component take while `Terms.sums` is computed."""

    def evaluate(self, params: Array, block: Block) -> Terms: ...

    def gradient(self, sums: Arrays) -> Array:
        """∂ℓ/∂θ, (B, K, q); of a shared parameter, each component's share."""

    def m_step(self, params: Array, sums: Arrays, step: Array) -> Array:
        """Go the share ``step`` (B,) of one M-step. A short enough one must not go downhill."""

    def project(self, params: Array, sums: Arrays) -> Array:
        """The valid parameters nearest to extrapolated ones."""

    def chart(self, params: Array, sums: Arrays, gradient: Array) -> Chart:
        """Coordinates for Newton steps and standard errors, given ∂ℓ/∂θ as (B, K, q)."""

    def collapsed(self, sums: Arrays) -> Array:
        """Which components have shrunk onto exact rows, (B, K)."""

    def spreads(self, params: Array, sums: Arrays) -> "Spreads":
        """The spreads and the rows behind them, by which slivers are recognised."""

    @property
    def starts(self) -> Starts: ...

    def without_errors(self, block: Block) -> "tuple[Components, Block] | None":
        """The error-free problem whose fit is a start, or None where there is none."""

    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        """The block with R new responses, from parameters (K, q) and labels (R, n_units)."""

    def estimates(self, params: Array) -> Arrays:
        """What users see, in their units. Affine in ``params``, which may be complex."""

    def spread_sample(self, sums: Arrays) -> tuple[Array, Array]:
        """For each component, the rows behind its spread and the locations fitted to those rows.

        Both are (B, K). The rows are infinite where no spread is estimated.
        """
