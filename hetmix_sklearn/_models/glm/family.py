"""What a response distribution provides. Nothing outside it knows a family by name."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from ..._typing import Array


class Responses(NamedTuple):
    """A block's rows of a regression, each array (1 or R, n) but for the design.

    Attributes
    ----------
    y : array
    design : array of shape (p, 1, n)
        The columns of X, or of the orthonormal design once the block is standardised.
    offset : array
    trials : array
        For a family that takes them; else None.
    observed : boolean array
    error_var : array
        If y has known errors, which rows have a y, and their variances; else None.
    """

    y: Array
    design: Any = None
    offset: Any = None
    trials: Any = None
    observed: Any = None
    error_var: Any = None

    @property
    def matrix(self) -> Array:
        """The design as (p, n), or as (R, p, n) if the replicates do not share it."""
        return self.design[:, 0] if self.design.shape[1] == 1 else self.design.swapaxes(0, 1)


class Slopes(NamedTuple):
    """First and negated second derivatives of the log-density, by η and φ.

    ``precision`` is the P for which the information about φ is close to P²/2. Without a
    dispersion, it and the derivatives by φ are None.
    """

    by_eta: Array
    eta_eta: Array
    by_phi: Any = None
    eta_phi: Any = None
    phi_phi: Any = None
    precision: Any = None


class PlottedResponses(NamedTuple):
    """Responses (n,) on a common footing, the label of their axis, and the curves' offset."""

    y: Array
    label: str
    offset: float = 0.0


class Family(ABC):
    """A distribution of y, given the linear predictor η and the dispersion φ ≥ 0.

    The defaults are those of a log link. Where η is (K, B, n), φ is (K, B, 1).
    """

    name: ClassVar[str]
    needs: ClassVar[str] = ""
    """The range of y in words, for the refusal of one that fails `in_range`."""
    dispersion_label: ClassVar[str | None] = None
    """The name of φ in a summary; None if the family has none."""
    zero_dispersion: ClassVar[str] = ""
    """A sentence on what φ = 0 says about the data."""
    if_misfit: ClassVar[str] = "Try more components or features, or look for outliers."
    """Advice for when the checks of fit fail."""
    keywords: ClassVar[tuple[str, ...]] = ()
    """Which of ``trials`` and ``sample_error_var`` it takes."""
    is_discrete: ClassVar[bool] = False
    """Whether y is a count, which can be predicted perfectly."""
    has_units: ClassVar[bool] = False
    """Whether η and √φ are in the units of y, so that y may be shifted and scaled."""
    positive_only: ClassVar[bool] = True
    """scikit-learn's tag for y."""
    placeholder: ClassVar[float] = 0
    """A y in the range, for rows that have none."""

    @property
    def has_dispersion(self) -> bool:
        return self.dispersion_label is not None

    def in_range(self, y: Array, trials: Array | int) -> Array:
        """A mask of the finite y that the distribution can give."""
        return is_count(y) if self.is_discrete else np.array(True)

    def mean(self, eta: Array, rows: Responses) -> Array:
        return np.exp(eta)

    def mean_over(self, eta: Array, variance: Array, rows: Responses) -> Array:
        """The mean of y, averaged over a normal linear predictor."""
        return np.exp(eta + variance / 2)

    @abstractmethod
    def constant(self, rows: Responses) -> Array:
        """The term of the log-density that holds no parameter."""

    @abstractmethod
    def log_density(self, eta: Array, phi: Array, rows: Responses) -> Array: ...

    @abstractmethod
    def slopes(self, eta: Array, phi: Array, rows: Responses) -> Slopes: ...

    def eta_slopes(self, eta: Array, phi: Array, rows: Responses) -> tuple[Array, Array]:
        """The first two of `slopes`, for a family that has a quicker way to them."""
        return self.slopes(eta, phi, rows)[:2]

    @abstractmethod
    def linearised(self, rows: Responses) -> tuple[Array, Array]:
        """The response on the scale of η, and its relative precision there. For starts."""

    @abstractmethod
    def draw(self, eta: Array, phi: Array, rows: Responses, rng: np.random.Generator) -> Array: ...

    @abstractmethod
    def cdf(self, mean: Array, phi: Array, rows: Responses) -> Array:
        """The probability of a response no larger than y."""

    def transforms(
        self, mean: Array, phi: Array, rows: Responses, rng: np.random.Generator
    ) -> Array:
        """F(y), which is uniform under the model. A count gets a draw from F(y - 1) to F(y)."""
        upper = self.cdf(mean, phi, rows)
        if not self.is_discrete:
            return upper
        lower = self.cdf(mean, phi, rows._replace(y=rows.y - 1))
        return upper - rng.random(rows.y.shape) * (upper - lower)

    def moved(self, y: Array, eta: Array, shift: Array) -> Array:
        """Responses as `shown` has them, had their linear predictor η been larger by ``shift``."""
        return y * np.exp(shift)

    def shown(self, rows: Responses, name: str, with_offset: bool) -> PlottedResponses:
        """The responses as a plot shows them beside the mean curves: with the offset taken out."""
        return PlottedResponses(rows.y / np.exp(rows.offset), name + " / exp(offset)" * with_offset)


def is_count(values: Array) -> Array:
    return (values >= 0) & (values == np.round(values))
