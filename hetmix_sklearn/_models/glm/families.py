"""The response distributions."""

import numpy as np
from numpy.polynomial.polynomial import polyder, polyval
from scipy import stats
from scipy.special import digamma, expit, gammaln, polygamma

from ..._engine.core.matrices import TINY
from ..._typing import Array
from ..gaussian.univariate import normal_cdf
from .convolved import convolved
from .family import Family, PlottedResponses, Responses, Slopes, is_count

# The logarithm of the largest count that can be drawn. A row this far from a component has no share
# in it, and must add 0, not 0 × inf, to its sums.
_HIGHEST_EXPONENT = np.log(np.iinfo(np.int64).max / 2)
# Below this argument, the two series are exact to rounding. Each comes with two derivatives.
_SMALL = 0.05
_LOG_SERIES = [polyder((-1.0) ** np.arange(15) / np.arange(1, 16), order) for order in range(3)]
_STIRLING_TERMS = 1 / np.array([12, -360, 1260, -1680, 1188, -360360 / 691])
_STIRLING_SERIES = [polyder(np.kron(_STIRLING_TERMS, [0, 1]), order) for order in range(3)]


def _log_ratio(t: Array, order: int = 0) -> Array:
    """h(t) = log(1 + t)/t, or its derivative of the first or second ``order``."""
    large = np.maximum(t, _SMALL)
    found = np.log1p(large) / large
    for n in range(1, order + 1):
        found = ((-1) ** (n - 1) / (1 + large) ** n - n * found) / large
    small = t < _SMALL
    found[small] = polyval(t[small], _LOG_SERIES[order])
    return found


def _stirling(u: Array, order: int = 0) -> Array:
    """s(u), the error of Stirling's formula for log Γ(1/u), or its first or second derivative."""
    found = polyval(np.minimum(u, _SMALL), _STIRLING_SERIES[order])
    large = u > _SMALL
    # Counts repeat, and the special functions are slow.
    x, places = np.unique(1 / u[large], return_inverse=True)
    if order == 0:
        exact = gammaln(x) - (x - 0.5) * np.log(x) + x - 0.5 * np.log(2 * np.pi)
    else:
        exact = x**2 * (np.log(x) - digamma(x)) - x / 2
    if order == 2:
        exact = x**4 * polygamma(1, x) - x**3 - x**2 / 2 - 2 * x * exact
    found[large] = exact[places]
    return found


def _exp(eta: Array) -> Array:
    return np.exp(np.minimum(eta, _HIGHEST_EXPONENT))


def _with_errors(phi: Array, rows: Responses) -> Array:
    return phi if rows.error_var is None else phi + rows.error_var


class Gaussian(Family):
    """y ~ N(η, φ + error_var). Limits and all else are left to the Gaussian mixture's kernels."""

    name = "gaussian"
    dispersion_label = "residual variance"
    zero_dispersion = "The measurement errors explain all of that scatter."
    if_misfit = "Try more components or features or, for outliers, background='uniform'."
    keywords = ("sample_error_var",)
    has_units = True
    positive_only = False

    def mean(self, eta: Array, rows: Responses) -> Array:
        return eta

    def mean_over(self, eta: Array, variance: Array, rows: Responses) -> Array:
        return eta

    def constant(self, rows: Responses) -> Array:
        return np.full(rows.y.shape, -0.5 * np.log(2 * np.pi))

    def log_density(self, eta: Array, phi: Array, rows: Responses) -> Array:
        total = _with_errors(phi, rows)
        return -0.5 * (np.log(total) + np.square(rows.y - eta) / total)

    def slopes(self, eta: Array, phi: Array, rows: Responses) -> Slopes:
        precision = 1 / _with_errors(phi, rows)
        z = (rows.y - eta) * precision
        return Slopes(
            by_eta=z,
            eta_eta=precision,
            by_phi=0.5 * (z * z - precision),
            eta_phi=z * precision,
            phi_phi=precision * (z * z - 0.5 * precision),
            precision=precision,
        )

    def linearised(self, rows: Responses) -> tuple[Array, Array]:
        return rows.y, 1 / _with_errors(np.ones(rows.y.shape), rows)

    def draw(self, eta: Array, phi: Array, rows: Responses, rng: np.random.Generator) -> Array:
        return rng.normal(eta, np.sqrt(_with_errors(phi, rows)))

    def cdf(self, mean: Array, phi: Array, rows: Responses) -> Array:
        return normal_cdf(rows.y - mean, _with_errors(phi, rows))

    def moved(self, y: Array, eta: Array, shift: Array) -> Array:
        return y + shift

    def shown(self, rows: Responses, name: str, with_offset: bool) -> PlottedResponses:
        return PlottedResponses(rows.y - rows.offset, name + " − offset" * with_offset)


class Poisson(Family):
    """y ~ Poisson(exp η)."""

    name = "poisson"
    needs = "whole counts of at least 0 (exposure goes in offset)"
    if_misfit = "Try family='negative_binomial', or more components or features."
    is_discrete = True

    def constant(self, rows: Responses) -> Array:
        return -gammaln(rows.y + 1)

    def log_density(self, eta: Array, phi: Array, rows: Responses) -> Array:
        eta = np.minimum(eta, _HIGHEST_EXPONENT)
        return rows.y * eta - np.exp(eta)

    def slopes(self, eta: Array, phi: Array, rows: Responses) -> Slopes:
        mean = _exp(eta)
        return Slopes(by_eta=rows.y - mean, eta_eta=mean)

    def linearised(self, rows: Responses) -> tuple[Array, Array]:
        return np.log(rows.y + 0.5), np.sqrt(rows.y + 0.5)

    def draw(self, eta: Array, phi: Array, rows: Responses, rng: np.random.Generator) -> Array:
        return rng.poisson(_exp(eta)).astype(float)

    def cdf(self, mean: Array, phi: Array, rows: Responses) -> Array:
        return stats.poisson.cdf(rows.y, mean)


class Binomial(Family):
    """y ~ Binomial(trials, expit η)."""

    name = "binomial"
    needs = "a whole number of successes from 0 to trials (by default 1)"
    keywords = ("trials",)
    is_discrete = True
    positive_only = False

    def in_range(self, y: Array, trials: Array | int) -> Array:
        return is_count(y) & (y <= trials)

    def mean(self, eta: Array, rows: Responses) -> Array:
        return rows.trials * expit(eta)

    def mean_over(self, eta: Array, variance: Array, rows: Responses) -> Array:
        one = np.ones(1)
        success = convolved(self, eta, variance, one, Responses(one, trials=one))[0]
        return rows.trials * np.exp(success.log_mass)

    def constant(self, rows: Responses) -> Array:
        return gammaln(rows.trials + 1) - gammaln(rows.y + 1) - gammaln(rows.trials - rows.y + 1)

    def log_density(self, eta: Array, phi: Array, rows: Responses) -> Array:
        softplus = np.maximum(eta, 0) + np.log1p(np.exp(-np.abs(eta)))
        return rows.y * eta - rows.trials * softplus

    def slopes(self, eta: Array, phi: Array, rows: Responses) -> Slopes:
        chance = expit(eta)
        mean = rows.trials * chance
        return Slopes(by_eta=rows.y - mean, eta_eta=mean * (1 - chance))

    def linearised(self, rows: Responses) -> tuple[Array, Array]:
        successes = rows.y + 0.5
        failures = rows.trials - rows.y + 0.5
        return np.log(successes / failures), np.sqrt(successes * failures / (successes + failures))

    def draw(self, eta: Array, phi: Array, rows: Responses, rng: np.random.Generator) -> Array:
        return rng.binomial(rows.trials.astype(np.int64), expit(eta)).astype(float)

    def cdf(self, mean: Array, phi: Array, rows: Responses) -> Array:
        return stats.binom.cdf(rows.y, rows.trials, mean / rows.trials.clip(1))

    def moved(self, y: Array, eta: Array, shift: Array) -> Array:
        return y + (expit(eta + shift) - expit(eta))

    def shown(self, rows: Responses, name: str, with_offset: bool) -> PlottedResponses:
        """The shares of successes. An offset cannot be taken out, so curves get its mean."""
        shares = rows.y / np.where(rows.trials > 0, rows.trials, np.nan)
        return PlottedResponses(shares, f"{name} per trial", rows.offset.mean())


class Gamma(Family):
    """y has mean exp η and shape ν = 1/φ.

    log f = -½ log(2π φ) - s(φ) - ν D - log y, with D = e^t - 1 - t and t = log y - η. s is the
    error of Stirling's formula for log Γ(ν), with which no digits are lost for a small φ.
    """

    name = "gamma"
    needs = "positive values"
    dispersion_label = "dispersion"
    placeholder = 1

    def in_range(self, y: Array, trials: Array | int) -> Array:
        return y > 0

    def constant(self, rows: Responses) -> Array:
        return -np.log(rows.y)

    def _ratio_and_deviance(self, eta: Array, rows: Responses) -> tuple[Array, Array]:
        t = np.minimum(np.log(rows.y) - eta, _HIGHEST_EXPONENT)
        excess = np.expm1(t)
        return excess, excess - t

    def log_density(self, eta: Array, phi: Array, rows: Responses) -> Array:
        deviance = self._ratio_and_deviance(eta, rows)[1]
        return -0.5 * np.log(2 * np.pi * phi) - _stirling(phi) - deviance / phi

    def slopes(self, eta: Array, phi: Array, rows: Responses) -> Slopes:
        nu = 1 / phi
        slope = _stirling(phi, 1)
        information = nu**2 / 2 + 2 * nu * slope + _stirling(phi, 2)
        excess, deviance = self._ratio_and_deviance(eta, rows)
        by_phi = nu**2 * deviance - nu / 2 - slope
        return Slopes(
            by_eta=nu * excess,
            eta_eta=nu * (excess + 1),
            by_phi=by_phi,
            eta_phi=nu**2 * excess,
            phi_phi=2 * nu * by_phi + information,
            precision=np.sqrt(2 * information),
        )

    def linearised(self, rows: Responses) -> tuple[Array, Array]:
        return np.log(rows.y), np.ones(rows.y.shape)

    def draw(self, eta: Array, phi: Array, rows: Responses, rng: np.random.Generator) -> Array:
        return np.maximum(rng.gamma(1 / phi, np.exp(eta) * phi), TINY)

    def cdf(self, mean: Array, phi: Array, rows: Responses) -> Array:
        return stats.gamma.cdf(rows.y, 1 / phi, scale=mean * phi)


class NegativeBinomial(Poisson):
    """Counts with mean μ = exp η and variance μ + φ μ². At φ = 0 they are Poisson's.

    The textbook's log Γ(y + 1/φ) - log Γ(1/φ) loses all its digits as φ goes to 0. With
    h(t) = log(1 + t)/t, and s(1/x) the error of Stirling's formula for log Γ(x), none are lost in

        log f = y η - log y! - y + (y - ½) log(1 + φ y) + y h(φ y) + s(φ/(1 + φ y)) - s(φ)
                - y log(1 + φ μ) - μ h(φ μ).
    """

    name = "negative_binomial"
    if_misfit = Family.if_misfit
    dispersion_label = "overdispersion"
    zero_dispersion = "Those counts scatter no more than Poisson's."

    # With φ μ below this, the CDF is Poisson's to about as many digits.
    _POISSON = 1e-8
    # Smaller means say nothing about φ, and would call for steps in it that overflow.
    _LEAST_MEAN = 1e-6

    def constant(self, rows: Responses) -> Array:
        return super().constant(rows) - rows.y

    def log_density(self, eta: Array, phi: Array, rows: Responses) -> Array:
        eta = np.minimum(eta, _HIGHEST_EXPONENT)
        y = rows.y
        mean = np.exp(eta)
        of_y = (y - 0.5) * np.log1p(phi * y) + y * _log_ratio(phi * y)
        of_y += _stirling(phi / (1 + phi * y)) - _stirling(phi)
        return of_y + y * (eta - np.log1p(phi * mean)) - mean * _log_ratio(phi * mean)

    def slopes(self, eta: Array, phi: Array, rows: Responses) -> Slopes:
        mean = _exp(eta)
        y = rows.y
        phi_y = phi * y
        phi_mean = phi * mean
        a = 1 / (1 + phi_y)
        b = 1 / (1 + phi_mean)
        precision = mean * b
        by_eta = (y - mean) * b
        slope = _stirling(phi * a, 1) * a**2
        by_phi = (y - 0.5) * y * a + y**2 * _log_ratio(phi_y, 1) + slope - _stirling(phi, 1)
        phi_phi = (y - 0.5) * (y * a) ** 2 - y**3 * _log_ratio(phi_y, 2) + _stirling(phi, 2)
        phi_phi += 2 * y * a * slope - a**4 * _stirling(phi * a, 2)
        return Slopes(
            by_eta=by_eta,
            eta_eta=precision * b / a,
            by_phi=by_phi - y * precision - mean**2 * _log_ratio(phi_mean, 1),
            eta_phi=precision * by_eta,
            phi_phi=phi_phi + mean**3 * _log_ratio(phi_mean, 2) - y * precision**2,
            precision=1 / (phi + 1 / np.maximum(mean, self._LEAST_MEAN)),
        )

    def eta_slopes(self, eta: Array, phi: Array, rows: Responses) -> tuple[Array, Array]:
        mean = _exp(eta)
        b = 1 / (1 + phi * mean)
        return (rows.y - mean) * b, mean * b * b * (1 + phi * rows.y)

    def draw(self, eta: Array, phi: Array, rows: Responses, rng: np.random.Generator) -> Array:
        frailty = np.maximum(rng.gamma(1 / phi, phi), TINY)
        return super().draw(eta + np.log(frailty), phi, rows, rng)

    def cdf(self, mean: Array, phi: Array, rows: Responses) -> Array:
        excess = np.maximum(phi * mean, self._POISSON)
        cdf = stats.nbinom.cdf(rows.y, mean / excess, 1 / (1 + excess))
        return np.where(excess > self._POISSON, cdf, super().cdf(mean, phi, rows))


FAMILIES: dict[str, Family] = {
    family.name: family
    for family in (Gaussian(), Poisson(), NegativeBinomial(), Binomial(), Gamma())
}
