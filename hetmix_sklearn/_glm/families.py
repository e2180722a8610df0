"""Response distributions, as functions of the linear predictor η and the dispersion φ.

``fields`` holds a block's ``"y"`` and, where they apply, ``"trials"`` and ``"error_var"``.
"""

from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import digamma, expit, gammaln, polygamma

from .._typing import Array, Arrays

# A row this far from a component has no share in it, and must add 0, not 0 × inf, to its sums.
_HIGHEST_EXPONENT = 100


class Slopes(NamedTuple):
    """First and negated second derivatives of the log-density.

    ``precision`` is the P for which the information about φ is close to P²/2.
    """

    by_eta: Array
    eta_eta: Array
    by_phi: Array | None = None
    eta_phi: Array | None = None
    phi_phi: Array | None = None
    precision: Array | None = None


class Family(Protocol):
    """A distribution with its link."""

    has_dispersion: bool

    def mean(self, eta: Array, fields: Arrays) -> Array: ...

    def constant(self, fields: Arrays) -> Array:
        """The part of the log-density that holds no parameter."""

    def log_density(self, eta: Array, phi: Array, fields: Arrays) -> Array: ...

    def slopes(self, eta: Array, phi: Array, fields: Arrays) -> Slopes: ...

    def linearised(self, fields: Arrays) -> tuple[Array, Array]:
        """The response on the scale of η, and its relative precision there. For starts."""

    def draw(self, eta: Array, phi: Array, fields: Arrays, rng: np.random.Generator) -> Array: ...


class Gaussian:
    """y ~ N(η, φ + error_var)."""

    has_dispersion = True

    def mean(self, eta: Array, fields: Arrays) -> Array:
        return eta

    def constant(self, fields: Arrays) -> Array:
        return np.full(fields["y"].shape, -0.5 * np.log(2 * np.pi))

    def log_density(self, eta: Array, phi: Array, fields: Arrays) -> Array:
        total = phi + fields.get("error_var", 0)
        return -0.5 * (np.log(total) + np.square(fields["y"] - eta) / total)

    def slopes(self, eta: Array, phi: Array, fields: Arrays) -> Slopes:
        precision = 1 / (phi + fields.get("error_var", 0))
        z = (fields["y"] - eta) * precision
        by_phi = 0.5 * (z * z - precision)
        phi_phi = precision * (z * z - 0.5 * precision)
        return Slopes(z, precision, by_phi, z * precision, phi_phi, precision)

    def linearised(self, fields: Arrays) -> tuple[Array, Array]:
        return fields["y"], 1 / (1 + fields.get("error_var", np.zeros(fields["y"].shape)))

    def draw(self, eta: Array, phi: Array, fields: Arrays, rng: np.random.Generator) -> Array:
        return rng.normal(eta, np.sqrt(phi + fields.get("error_var", 0)))


class Poisson:
    """y ~ Poisson(exp η)."""

    has_dispersion = False

    def mean(self, eta: Array, fields: Arrays) -> Array:
        return np.exp(eta)

    def constant(self, fields: Arrays) -> Array:
        return -gammaln(fields["y"] + 1)

    def log_density(self, eta: Array, phi: Array, fields: Arrays) -> Array:
        eta = np.minimum(eta, _HIGHEST_EXPONENT)
        return fields["y"] * eta - np.exp(eta)

    def slopes(self, eta: Array, phi: Array, fields: Arrays) -> Slopes:
        mean = np.exp(np.minimum(eta, _HIGHEST_EXPONENT))
        return Slopes(fields["y"] - mean, mean)

    def linearised(self, fields: Arrays) -> tuple[Array, Array]:
        return np.log(fields["y"] + 0.5), np.sqrt(fields["y"] + 0.5)

    def draw(self, eta: Array, phi: Array, fields: Arrays, rng: np.random.Generator) -> Array:
        return rng.poisson(np.exp(np.minimum(eta, 40))).astype(float)


class Binomial:
    """y ~ Binomial(trials, expit η)."""

    has_dispersion = False

    def mean(self, eta: Array, fields: Arrays) -> Array:
        return fields["trials"] * expit(eta)

    def constant(self, fields: Arrays) -> Array:
        y, trials = fields["y"], fields["trials"]
        return gammaln(trials + 1) - gammaln(y + 1) - gammaln(trials - y + 1)

    def log_density(self, eta: Array, phi: Array, fields: Arrays) -> Array:
        softplus = np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta)))
        return fields["y"] * eta - fields["trials"] * softplus

    def slopes(self, eta: Array, phi: Array, fields: Arrays) -> Slopes:
        chance = expit(eta)
        mean = fields["trials"] * chance
        return Slopes(fields["y"] - mean, mean * (1 - chance))

    def linearised(self, fields: Arrays) -> tuple[Array, Array]:
        successes, failures = fields["y"] + 0.5, fields["trials"] - fields["y"] + 0.5
        return np.log(successes / failures), np.sqrt(successes * failures / (successes + failures))

    def draw(self, eta: Array, phi: Array, fields: Arrays, rng: np.random.Generator) -> Array:
        return rng.binomial(fields["trials"].astype(np.int64), expit(eta)).astype(float)


class Gamma:
    """y has mean exp η and shape ν = 1/φ.

    log f = c(ν) - ν D - log y, with c(ν) = ν log ν - ν - log Γ(ν), D = e^t - 1 - t and
    t = log y - η. For large ν, c and its derivatives cancel badly and come from Stirling's series.
    """

    has_dispersion = True
    _STIRLING = 1e3

    def mean(self, eta: Array, fields: Arrays) -> Array:
        return np.exp(eta)

    def constant(self, fields: Arrays) -> Array:
        return -np.log(fields["y"])

    def _ratio_and_deviance(self, eta: Array, fields: Arrays) -> tuple[Array, Array]:
        t = np.minimum(np.log(fields["y"]) - eta, _HIGHEST_EXPONENT)
        excess = np.expm1(t)
        return excess, excess - t

    def log_density(self, eta: Array, phi: Array, fields: Arrays) -> Array:
        nu = 1 / phi
        series = 0.5 * np.log(nu / (2 * np.pi)) - phi / 12
        c = np.where(nu > self._STIRLING, series, nu * np.log(nu) - nu - gammaln(nu))
        return c - nu * self._ratio_and_deviance(eta, fields)[1]

    def slopes(self, eta: Array, phi: Array, fields: Arrays) -> Slopes:
        nu, large = 1 / phi, phi * self._STIRLING < 1
        first = np.where(large, phi / 2 + phi**2 / 12, np.log(nu) - digamma(nu))
        second = np.where(large, -(phi**2) / 2 - phi**3 / 6, phi - polygamma(1, nu))
        excess, deviance = self._ratio_and_deviance(eta, fields)
        by_phi = nu**2 * (deviance - first)
        phi_phi = 2 * nu * by_phi - nu**4 * second
        precision = nu**2 * np.sqrt(-2 * second)
        return Slopes(nu * excess, nu * (excess + 1), by_phi, nu**2 * excess, phi_phi, precision)

    def linearised(self, fields: Arrays) -> tuple[Array, Array]:
        return np.log(fields["y"]), np.ones(fields["y"].shape)

    def draw(self, eta: Array, phi: Array, fields: Arrays, rng: np.random.Generator) -> Array:
        return np.maximum(rng.gamma(1 / phi, np.exp(eta) * phi), np.finfo(float).tiny)


FAMILIES: dict[str, Family] = {
    "gaussian": Gaussian(),
    "poisson": Poisson(),
    "binomial": Binomial(),
    "gamma": Gamma(),
}
