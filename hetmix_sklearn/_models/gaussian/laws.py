"""The likelihood of one true value, where that is no normal curve: a small class for each law.

A law has a natural variable, such as the logarithm of the expected count. Its methods count that
from its ``origin``, a place near the peak, as u. Its ``log_density`` is at most 1, and lacks the
``constant`` that makes it the likelihood of the value as given. ``variance`` is that of the normal
curve that stands in for it during a search. Given true values u, ``drawn`` is a new measurement.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln, expit, gammaln, kve

from ..._engine.core.matrices import SMALLEST_PIVOT
from ..._engine.optimize.roots import HALF_THE_DIGITS
from ..._typing import Array
from .quadrature import draw_pieces, pieces
from .truncated import log_interval
from .univariate import FLAT

# The square of the exponential of this is still finite.
_LARGEST_EXPONENT = np.log(np.finfo(float).max) / 4
_LOG_ROOT_TWO_PI = np.log(2 * np.pi) / 2


class Asymmetric(NamedTuple):
    """Barlow's curve for errors a below and b above, whose variance is linear in the true value.

    Lengths are in units of (a + b)/2, and the ``asymmetry`` is (b - a)/(b + a).
    """

    origin: Array
    asymmetry: Array

    @property
    def variance(self) -> Any:
        return 1.0

    @property
    def constant(self) -> Any:
        return -_LOG_ROOT_TWO_PI

    def log_density(self, u: Array) -> Array:
        variance = 2 * self.asymmetry * u + (1 - self.asymmetry**2)
        # Where that would be negative, a steep wall leads a climb back.
        return -0.5 * u * u / np.maximum(variance, SMALLEST_PIVOT)

    @property
    def steepest(self) -> tuple[Any, Any]:
        """The place and the width of the sharpest bend: the curve's edge, if that is near."""
        edge = (self.asymmetry - 1 / self.asymmetry) / 2
        is_near = abs(edge) < 2
        width = np.maximum(edge**2 / 8, np.sqrt(SMALLEST_PIVOT))
        return np.where(is_near, edge, 0), np.where(is_near, width, 1)

    @property
    def moments(self) -> tuple[Array, Array, Array]:
        """The curve's area, and the mean and the variance of u under it.

        The curve's own variance then has a generalised inverse Gaussian distribution.
        """
        # Outside this range the Bessel functions would cancel or overflow.
        size = abs(self.asymmetry).clip(np.sqrt(HALF_THE_DIGITS), 1 - SMALLEST_PIVOT)
        t = (1 / size**2 - 1) / 4
        unit = 2 * size * t
        first = kve(1, t)
        ratio = kve(2, t) / first
        mean = 2 * self.asymmetry * t * (ratio - 1)
        return 2 * unit * first, mean, unit**2 * (1 + 4 * ratio / t - ratio**2)

    def drawn(self, u: Array, rng: np.random.Generator) -> "Asymmetric":
        """A new measurement with the same errors. The true value less it follows the curve."""
        distinct, which = np.unique(self.asymmetry, return_inverse=True)
        zeros = np.zeros(len(distinct))
        curve = pieces(Asymmetric(zeros, distinct), zeros, zeros + FLAT**2)[..., which]
        return self._replace(origin=self.origin + u - FLAT * draw_pieces(curve, rng))


class Logarithm(NamedTuple):
    """A linear value in units of its error, which may be asymmetric. The variable is its log."""

    value: Array
    asymmetry: Array

    @property
    def origin(self) -> Array:
        """The logarithm of a value far above its error, and about that of the error otherwise."""
        above = np.maximum(1 + self.asymmetry, 1 / FLAT)
        return np.log(above) + np.arcsinh(self.value / above / 2)

    @property
    def variance(self) -> Array:
        return 1 / (1 + np.exp(2 * self.origin))

    @property
    def constant(self) -> Any:
        return -_LOG_ROOT_TWO_PI

    def log_density(self, u: Array) -> Array:
        return Asymmetric(*self).log_density(_linear(self.origin, u) - self.value)

    @property
    def steepest(self) -> tuple[Any, Any]:
        edge, width = Asymmetric(*self).steepest
        linear = self.value + edge
        has_edge = (width < 1) & (linear > width)
        place = np.where(has_edge, np.log(linear) - self.origin, 0)
        return place, np.where(has_edge, width / linear, np.sqrt(self.variance))

    def drawn(self, u: Array, rng: np.random.Generator) -> "Logarithm":
        true = _linear(self.origin, u)
        return Logarithm(*Asymmetric(*self).drawn(true - self.value, rng))


class LogarithmBetween(NamedTuple):
    """`Logarithm` for a measurement of which only the limits are known. One may be open."""

    low: Array
    high: Array

    @property
    def _at_limit(self) -> Logarithm:
        return Logarithm(np.where(self.high < np.inf, self.high, self.low), np.zeros(1))

    @property
    def origin(self) -> Array:
        return self._at_limit.origin

    @property
    def variance(self) -> Array:
        return self._at_limit.variance

    @property
    def constant(self) -> Any:
        return 0.0

    def log_density(self, u: Array) -> Array:
        true = _linear(self.origin, u)
        return log_interval(self.low - true, self.high - true)

    @property
    def steepest(self) -> tuple[Any, Any]:
        return 0.0, np.sqrt(self.variance)


class Poisson(NamedTuple):
    """A count. The variable is the logarithm of its expectation, which includes the exposure."""

    counts: Array
    exposure: Array

    @property
    def origin(self) -> Array:
        return np.log(self.counts + 0.5)

    @property
    def variance(self) -> Array:
        return 1 / (self.counts + 0.5)

    @property
    def constant(self) -> Array:
        return self.counts * self.origin - (self.counts + 0.5) - gammaln(self.counts + 1)

    def log_density(self, u: Array) -> Array:
        return self.counts * u - (self.counts + 0.5) * np.expm1(np.minimum(u, _LARGEST_EXPONENT))

    @property
    def steepest(self) -> tuple[Any, Any]:
        return 0.0, np.sqrt(self.variance)

    def drawn(self, u: Array, rng: np.random.Generator) -> "Poisson":
        return self._replace(counts=rng.poisson(_linear(self.origin, u)))


class Binomial(NamedTuple):
    """Successes among trials. The variable is their log-odds."""

    counts: Array
    trials: Array

    @property
    def origin(self) -> Array:
        return np.log((self.counts + 0.5) / (self.trials - self.counts + 0.5))

    @property
    def variance(self) -> Array:
        return 1 / (self.counts + 0.5) + 1 / (self.trials - self.counts + 0.5)

    def _logs(self, odds: Array) -> Array:
        softplus = np.maximum(odds, 0) + np.log1p(np.exp(-abs(odds)))
        return self.counts * odds - self.trials * softplus

    @property
    def constant(self) -> Array:
        ways = -np.log1p(self.trials) - betaln(self.counts + 1, self.trials - self.counts + 1)
        return ways + self._logs(self.origin)

    def log_density(self, u: Array) -> Array:
        return self._logs(self.origin + u) - self._logs(self.origin)

    @property
    def steepest(self) -> tuple[Any, Any]:
        return 0.0, np.sqrt(self.variance)

    def drawn(self, u: Array, rng: np.random.Generator) -> "Binomial":
        return self._replace(counts=rng.binomial(self.trials.astype(int), expit(self.origin + u)))


def _linear(origin: Array, u: Array) -> Array:
    return np.exp(np.minimum(origin + u, _LARGEST_EXPONENT))


# The laws by their number in `Curves.kind`.
LAWS: dict[int, Any] = dict(
    enumerate([Asymmetric, Logarithm, LogarithmBetween, Poisson, Binomial], start=1)
)
KINDS = {law: kind for kind, law in LAWS.items()}
