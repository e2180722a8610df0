"""Coverage and cost of each error law on simulated rows, beside the normal approximation."""

import time
import warnings

import numpy as np
from scipy.special import expit, logit

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

from .report import table

SPREAD = 0.6
GAP = 3


def asymmetric(true, rng):
    """The measurement is normal in the logarithm of the value plus 4."""
    factor = np.exp(rng.uniform(0.05, 0.15, true.shape))
    value = (true + 4) * factor ** rng.normal(size=true.shape)
    below = value - value / factor
    above = below * factor
    normal = Measurements.from_std(value - 4, (below + above) / 2)
    return Measurements.from_std(value - 4, below, std_above=above), normal, {}


def logarithm(true, rng):
    """The normal approximation drops the values below 0."""
    std = rng.uniform(0.2, 0.8, true.shape)
    value = rng.normal(np.exp(true), std)
    kept = np.where(value > 0, value, np.nan)
    normal = Measurements.from_std(np.log(kept), std / kept)
    return Measurements.from_std(value, std, log=np.e), normal, {}


def poisson(true, rng):
    exposure = rng.uniform(1, 5, true.shape)
    counts = rng.poisson(exposure * np.exp(true))
    normal = Measurements(np.log((counts + 0.5) / exposure), 1 / (counts + 0.5))
    return Measurements.from_counts(counts, exposure=exposure), normal, {}


def binomial(true, rng):
    trials = rng.integers(20, 80, true.shape)
    counts = rng.binomial(trials, expit(true))
    share = (counts + 0.5) / (trials + 1)
    normal = Measurements(logit(share), 1 / ((trials + 1) * share * (1 - share)))
    return Measurements.from_counts(counts, trials=trials), normal, {}


def between(true, rng):
    std = rng.uniform(0.1, 0.3, true.shape)
    low = np.floor(rng.normal(true, std))
    X = Measurements.from_std(true * np.nan, std, between=(low, low + 1))
    return X, Measurements.from_std(low + 0.5, std), {}


def estimated(true, rng):
    """Means of 2 to 6 observations, whose true variances differ by about half."""
    size = rng.integers(2, 7, true.shape)
    variance = 8 / rng.chisquare(10, true.shape) / size
    value = rng.normal(true, np.sqrt(variance))
    stated = variance * rng.chisquare(size - 1) / (size - 1)
    return Measurements(value, stated, dof=size - 1), Measurements(value, stated), {}


def tails(true, rng):
    std = rng.uniform(0.2, 0.6, true.shape)
    X = Measurements.from_std(true + std * rng.standard_t(3, true.shape), std)
    return X, X, {"error_tails": 3}


def fitted_tails(true, rng):
    return *tails(true, rng)[:2], {"error_tails": "fit"}


LAWS = [asymmetric, logarithm, poisson, binomial, between, estimated, tails, fitted_tails]


def population(n, k, d, rng):
    """True values whose features have a correlation of 0.8."""
    scatter = 0.8**0.5 * rng.normal(size=(n, 1)) + 0.2**0.5 * rng.normal(size=(n, d))
    return GAP * rng.integers(k, size=(n, 1)) + SPREAD * scatter


def covered(X, true, k, parameters):
    """The shares of the means, the spreads and the first 100 true values inside their intervals."""
    model = HeteroscedasticGaussianMixture(k, random_state=0, **parameters).fit(X)
    intervals = model.confidence_intervals()
    chances = model.posterior(X[:100]).cdf(true[:100, 0])
    truths = {"means": GAP * np.arange(k)[:, None], "stds": SPREAD}
    inside = [(intervals[k][..., 0] <= t) & (t <= intervals[k][..., 1]) for k, t in truths.items()]
    return [*map(np.mean, inside), np.mean(abs(chances - 0.5) <= 0.475)]


def coverage(law, n, k, d, n_samples):
    rng = np.random.default_rng([n, k, d])
    found = []
    for _ in range(n_samples):
        true = population(n, k, d, rng)
        X, normal, parameters = law(true, rng)
        found.append([covered(X, true, k, parameters), covered(normal, true, k, {})])
    cells = [f"{own:.2f} ({normal:.2f})" for own, normal in np.mean(found, axis=0).T]
    return [law.__name__, n, k, d, *cells]


def seconds(X, k, parameters):
    """The least CPU time of two fits."""
    times = []
    for _ in range(2):
        start = time.process_time()
        HeteroscedasticGaussianMixture(k, random_state=0, **parameters).fit(X)
        times.append(time.process_time() - start)
    return min(times)


def cost(law):
    cells = [law.__name__]
    for k in 1, 2:
        rng = np.random.default_rng(k)
        X, normal, parameters = law(population(10_000, k, 1, rng), rng)
        own = seconds(X, k, parameters)
        cells.append(f"{own:.2f} s, {own / seconds(normal, k, {}):.1f}")
    return cells


def run(n_samples):
    designs = [(law, n, k, 1) for law in LAWS for n in (100, 1000) for k in (1, 2)]
    designs += [(asymmetric, 100, 1, 2), (asymmetric, 1000, 1, 2)]
    header = ["Law", "Rows", "Populations", "Features", "Means", "Spreads", "True values"]
    with warnings.catch_warnings(action="ignore"):
        title = "10,000 rows: CPU time, and its ratio to that with normal errors"
        table(title, ["Law", "One population", "Two"], map(cost, LAWS))
        title = "Coverage of 95% intervals, with the normal approximation in brackets"
        table(title, header, (coverage(*design, n_samples) for design in designs))
