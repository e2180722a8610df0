"""What components must provide, what they may provide, and the sums that a pass keeps of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..._typing import Array, Arrays
from . import partitions
from .block import Block
from .charts import Chart
from .layout import Layout
from .partitions import Points
from .slivers import Charges, Spreads
from .table import Attribute


class Derivatives(NamedTuple):
    """The gradient (B, width K) by the weights' parameters, and their labelled information."""

    gradient: Array
    information: Any = None


class Chances(NamedTuple):
    """log Z_k (B, K), a typical unit's log-chance of selection, and its gradient (B, K, q')."""

    logs: Array
    slopes: Array


class CountSums(NamedTuple):
    """The units (B, K) of each component, and then of any background.

    Under a selection, ``selected`` are those that the model expects to have passed it. After a
    whole pass there are also the components' `Chances`. Counts do not suffice for weights that
    depend on covariates, so those add up their `Derivatives`. A selection cancels that
    information, and then a ``metric`` of the same shape sizes the steps.
    """

    seen: Array
    selected: Array | None = None
    chances: Any = None
    derivatives: Any = None
    metric: Any = None


class LouisSums(NamedTuple):
    """The three terms of Louis' identity, as `Mixture.louis_sums` writes it.

    Attributes
    ----------
    complete : array of shape (B, K, q', q')
        -Σ r H, for the q' parameters of the components alone.
    within : array of shape (B, K, q, q)
        Σ r s s'.
    between : array of shape (B, P, P)
        Σ g g'.
    """

    complete: Array
    within: Array
    between: Array


class Sums(NamedTuple):
    """The log-likelihood (B,), the record that `Terms.sums` returns, and what else was needed.

    ``mixing`` holds `CountSums`. After a whole pass, the log-likelihood is less the model's own
    `Mixture.penalty`.
    """

    log_likelihood: Array
    components: Any
    mixing: Any
    louis: LouisSums | None

    @property
    def counts(self) -> Array:
        """The expected number of units in each component, (B, K)."""
        return self.components.counts


class Terms(Protocol):
    """One block evaluated at one batch of parameters.

    ``weighted`` is each unit's weight times its memberships, (K, B, n_units).
    """

    log_density: Array
    """log f_k of each unit without the block's constant, (K, B, n_units); may be overwritten."""

    def sums(self, weighted: Array) -> Any:
        """A record of sums over the units, with B first. Its ``counts`` are those of `count`."""

    def derivatives(self, weighted: Array, sums: Any, scores: Array) -> Array:
        """Write ∂ log f_k/∂θ into ``scores`` (q, K, B, n_units); return -Σ r H, (B, K, q, q).

        ``sums`` are those of the same ``weighted``, and may hold some of the answer.
        """


def count(weighted: Array) -> Array:
    """The expected number of units in each component, (B, K)."""
    return weighted.sum(axis=-1).T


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


class Starts(ABC):
    """Rough parameters (B, K, q) of the components, to climb from."""

    @property
    @abstractmethod
    def n_components(self) -> int: ...

    @abstractmethod
    def points(self, block: Block, n_runs: int, rng: np.random.Generator) -> Points: ...

    @abstractmethod
    def from_memberships(self, block: Block, memberships: Array) -> Array:
        """Parameters for the given memberships (K, B, n_units), of which some may be all 0."""

    def fresh(self, block: Block, numbers: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Weights (B, K) and parameters for the starts with these ``numbers`` (B,): by k-means."""
        points = self.points(block, len(numbers), rng)
        spread_out = numbers % 2 == 0
        unknown = np.full((self.n_components, len(points.coordinates)), np.nan)
        centres = partitions.seed_centres(points, block.weight, spread_out, unknown, rng)
        memberships = partitions.k_means(points, block.weight, centres, spread_out)
        shares = partitions.shares(memberships, block.weight)
        return shares, self.from_memberships(block, memberships)

    def levels(self, block: Block) -> Sequence[Level]:
        """The levels that the block shows, if any."""
        return ()


class SpreadSample(NamedTuple):
    """For each component (B, K): the rows behind its spread, and the locations fitted to them.

    The rows are infinite where no spread is estimated. ``shared`` is the sample (B,) behind all
    that the components have in common, if that is not the sum of theirs.
    """

    rows: Array
    n_locations: Array
    shared: Any = None


class Residuals(NamedTuple):
    """A block's m measured quantities under each component, for the checks of fit.

    Attributes
    ----------
    values, error_var : arrays of shape (m, n)
        The variance is infinite where a value is missing.
    transforms : array of shape (m, K, n)
        The probability of a lower value, which is uniform among a component's rows.
    cdf : callable, or None for counts
        From the number of a quantity and one value of it, to that probability (K, n).
    n_locations : array of shape (m, K)
        How many parameters were fitted to the place of each.
    score, precision : arrays of shape (m, K, n), or None if there are no errors
        z = P (w - μ), and the diagonal of P.
    """

    values: Array
    error_var: Array
    transforms: Array
    cdf: Callable[[int, Array], Array] | None
    n_locations: Array
    score: Any = None
    precision: Any = None


class Components(ABC):
    """K component densities, immutable. The defaults suit those that have no spread to estimate.

    The abstract methods are all that a fit needs. Components that can do more also derive from
    `WithPenalty`, `WithBackground`, `WithSelection` or `WithLimits`.

    ``params`` is (B, K, q). ``sums`` is the record of `Terms.sums`, added over all blocks.
    """

    is_one_population = False
    """Whether one component is the whole model, which then has no weights among its estimates."""

    @property
    @abstractmethod
    def layout(self) -> Layout: ...

    @property
    @abstractmethod
    def attributes(self) -> Sequence[Attribute]:
        """The lines of the model's table for `estimates`."""

    @abstractmethod
    def estimates(self, params: Array) -> Arrays:
        """The estimates in the user's units. Complex ``params`` serve to differentiate them."""

    @abstractmethod
    def from_estimates(self, estimates: Arrays) -> Array:
        """The parameters (K, q) that the estimates of one fit stand for."""

    @abstractmethod
    def evaluate(self, params: Array, block: Block) -> Terms: ...

    @abstractmethod
    def gradient(self, sums: Any) -> Array:
        """∂ℓ/∂θ, (B, K, q); of a shared parameter, each component's share."""

    @abstractmethod
    def m_step(self, params: Array, sums: Any, step: Array) -> Array:
        """Go the share ``step`` (B,) of one M-step. A short enough one must not go downhill."""

    @abstractmethod
    def chart(self, params: Array, sums: Any, gradient: Array) -> Chart:
        """Coordinates for Newton steps and standard errors, given ∂ℓ/∂θ as (B, K, q)."""

    @property
    @abstractmethod
    def starts(self) -> Starts: ...

    @abstractmethod
    def simulate(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        """The block with R new responses, from parameters (K, q) and labels (R, n_units)."""

    @property
    def fixed(self) -> Array:
        """The value of each fixed parameter and NaN for each free one, (K, q)."""
        return np.full((self.layout.n_components, self.layout.width), np.nan)

    @property
    def constraints(self) -> Array:
        """All values (K, ·) that are held, or NaN. Components that differ here keep their label."""
        return self.fixed

    @property
    def cost(self) -> float:
        """Rough nanoseconds for one row and component in NumPy."""
        return 20 + 2 * self.layout.width + 0.1 * self.layout.width**2

    @property
    def footprint(self) -> int:
        """The rough count of numbers that a row and component take in `Terms.sums`."""
        return self.layout.width

    @property
    def footprint_of_derivatives(self) -> int:
        """The further numbers that they take in `Terms.derivatives`, if those are many."""
        return 0

    @property
    def rough(self) -> "Components | None":
        """Much cheaper components with nearly the same maxima, if there are such."""
        return None

    def project(self, params: Array, sums: Any) -> Array:
        """The valid parameters nearest to extrapolated ones."""
        return params

    def collapsed(self, sums: Any) -> Array:
        """A mask (B, K) of the components that have shrunk onto exact rows."""
        return np.zeros(sums.counts.shape, dtype=bool)

    def spreads(self, params: Array, sums: Any) -> Spreads | None:
        """The spreads and the rows behind them, by which slivers are recognised."""
        return None

    def charges(self, params: Array, sums: Any) -> Charges:
        spreads = self.spreads(params, sums)
        return Charges(*np.zeros((2, *sums.counts.shape))) if spreads is None else spreads.charges()

    def spread_sample(self, sums: Any) -> SpreadSample:
        return SpreadSample(np.full(sums.counts.shape, np.inf), np.ones(sums.counts.shape))

    def with_typical_errors(self, params: Array, sums: Any) -> Array:
        """The parameters with each spread replaced by the typical total variance of its rows."""
        return params

    def residuals(self, params: Array, block: Block, rng: np.random.Generator) -> Residuals | None:
        """The residuals of ungrouped rows at one point (K, q); None if a fit cannot be checked."""
        return None


class WithPenalty(Components):
    """Components whose parameters are penalised. Their `m_step` must allow for it."""

    @abstractmethod
    def penalty(self, params: Array) -> Array | float:
        """The amount (B,) that is taken off the log-likelihood."""

    @abstractmethod
    def penalty_gradient(self, params: Array) -> Array | float:
        """The gradient (B, K, q) of the penalty."""

    @abstractmethod
    def penalty_hessian(self, params: Array) -> Array | float:
        """The Hessian (B, K, q, q) of the penalty, in the coordinates of `Terms.derivatives`."""


class WithBackground(Components):
    """Components beside which there can be a background, a density with no parameters."""

    @abstractmethod
    def log_background(self, block: Block, selected: bool = False) -> Array:
        """The background's `Terms.log_density` (R, n), or its log-chance of being ``selected``."""


class WithSelection(Components):
    """Components of a `SelectedMixture`, whose units are seen only if they pass a selection."""

    @abstractmethod
    def selection(self, params: Array, block: Block) -> Terms:
        """Terms whose density is the chance that a unit is selected."""

    @abstractmethod
    def less(self, sums: Any, other: Any) -> Any:
        """The ``sums``, with the gradient of ``other`` taken off theirs."""


class WithLimits(Components):
    """Components that can draw the values behind upper and lower limits."""

    @abstractmethod
    def limits(self, block: Block) -> Array | None:
        """An array (m, n) that is nonzero where a measured value is a limit, or None."""

    @abstractmethod
    def uncensor(
        self, params: Array, labels: Array, block: Block, rng: np.random.Generator
    ) -> Block:
        """The block with a value drawn behind each limit, from parameters (K, q) and labels."""
