"""The slope on a mismeasured exposure: bias and coverage, beside two shortcuts."""

import warnings
from itertools import product

import numpy as np
from joblib import Parallel, delayed
from scipy.special import expit

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

from .report import table

SLOPES = {"gaussian": 1, "binomial": 1, "poisson": 0.5}
# Each has mean 0 and variance 1.
EXPOSURES = {
    "two components": lambda n, rng: rng.normal(rng.choice([-0.6, 1.4], n, p=[0.7, 0.3]), 0.4),
    "two that overlap": lambda n, rng: rng.normal(rng.choice([-0.8, 0.8], n), 0.6),
    "skewed": lambda n, rng: (rng.gamma(3, size=n) - 3) / 3**0.5,
}


def simulate(family, exposure, n, rng):
    """The exposure, with errors as large as its spread, beside a dummy that shifts it; and y."""
    dummy, errors = 1.0 * (rng.random(n) < 0.4), rng.uniform(0.5, 1.5, n)
    true = EXPOSURES[exposure](n, rng) + 0.5 * dummy
    eta = SLOPES[family] * true + 0.5 * dummy
    y = {
        "gaussian": lambda: rng.normal(eta, 0.7),
        "binomial": lambda: 1 * (rng.random(n) < expit(eta - 0.5)),
        "poisson": lambda: rng.poisson(np.exp(eta + 0.5)),
    }[family]()
    return Measurements(np.c_[rng.normal(true, errors**0.5), dummy], np.c_[errors, 0 * errors]), y


def _plain(family, features, y):
    model = RegressionMixture(family=family).fit(features, y)
    return model.coef_[0, 0], *model.confidence_intervals(parameters=["coef"])["coef"][0, 0]


def _one(family, exposure, n, seed):
    """The slope with its interval by each method; then our standard error and K."""
    X, y = simulate(family, exposure, n, np.random.default_rng(seed))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = ErrorsInVariablesRegression(family=family, random_state=0).fit(X, y)
        ends = model.confidence_intervals(X, y, parameters=["coef[0]"])["coef"][0]
        # Regression calibration: the exposure's best linear prediction from w and the dummy.
        denoised = HeteroscedasticGaussianMixture().fit(X).denoise(X)
        others = [_plain(family, features, y) for features in (X.values, denoised)]
    return (
        [(model.coef_[0], *ends), *others],
        model.standard_errors_["coef"][0],
        model.n_components_,
    )


def _row(family, exposure, n, n_samples):
    samples = Parallel(-1)(delayed(_one)(family, exposure, n, seed) for seed in range(n_samples))
    methods, errors, sizes = map(np.array, zip(*samples, strict=True))
    methods = methods.transpose(1, 2, 0)
    truth, ours = SLOPES[family], methods[0]
    cells = (
        f"{np.median(slopes):.2f}, {((low <= truth) & (truth <= high)).mean():.3f}"
        for slopes, low, high in methods
    )
    bias = (
        f"{(ours[0].mean() - truth) / np.median(errors):.2f}" if np.isfinite(errors).all() else ""
    )
    unbounded = np.isinf(ours[1:]).any(axis=0).mean()
    return (
        family,
        exposure,
        n,
        truth,
        *cells,
        bias,
        f"{unbounded:.2f}",
        f"{sizes.mean():.1f}",
    )


FAULTS = ("a cut in y", "limits in both", "outliers")


def simulate_population(fault, n, rng):
    """A skewed x with a slope of 1, and errors on both axes, and one of the `FAULTS`."""
    size = 4 * n
    true = EXPOSURES["skewed"](size, rng)
    stds = rng.uniform(0.2, 0.4, (size, 2))
    values = rng.normal(np.c_[true, rng.normal(true, 0.5)], stds)
    fields = {}
    if fault == "a cut in y":
        median = -0.11
        kept = values[:, 1] > median
        values = values[kept]
        stds = stds[kept]
        fields["bounds"] = [-np.inf, median], np.inf
    elif fault == "limits in both":
        thirtieth_percentiles = [-0.62, -0.66]
        fields["upper_limit"] = values[:n] < thirtieth_percentiles
        values = np.maximum(values, thirtieth_percentiles)
    else:
        off = rng.random(size) < 0.1
        values[off] = rng.normal(rng.uniform([-3, -6], [5, 8], (off.sum(), 2)), stds[off])
    return Measurements.from_std(values[:n], stds[:n], **fields)


def _one_population(fault, n, seed):
    """The slope, its standard error and its profile interval; then the slope with no remedy."""
    data = simulate_population(fault, n, np.random.default_rng(seed))
    background = "uniform" if fault == "outliers" else None
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = ErrorsInVariablesRegression(target=1, background=background, random_state=0)
        ends = model.fit(data).confidence_intervals(data, parameters=["coef"])["coef"][0]
        plain = ErrorsInVariablesRegression(1, target=1, n_init=1, compute_standard_errors=False)
        plain.fit(Measurements(data.values, data.error_var))
    return model.coef_[0], model.standard_errors_["coef"][0], *ends, plain.coef_[0]


def _population_row(samples):
    slopes, errors, low, high, plain = np.transpose(samples)
    bias = (slopes.mean() - 1) / np.nanmedian(errors)
    return f"{bias:.2f}", f"{((low <= 1) & (high >= 1)).mean():.3f}", f"{np.median(plain):.2f}"


def _populations(n_samples):
    def row(fault, n):
        fits = (delayed(_one_population)(fault, n, seed) for seed in range(n_samples))
        return fault, n, *_population_row(Parallel(-1)(fits))

    header = ["Rows have", "Rows", "Bias / SE", "Coverage", "Slope if ignored"]
    rows = (row(*setting) for setting in product(FAULTS, (100, 1000)))
    table(f"A slope of 1, {n_samples} samples", header, rows)


def run(n_samples):
    header = ["Family", "Exposure", "Rows", "Slope", "Ours", "Uncorrected"]
    header += ["Regression calibration", "Our bias / SE", "Unbounded", "Mean K"]
    settings = product(SLOPES, EXPOSURES, (100, 1000))
    table(
        f"Median slope and coverage, {n_samples} samples",
        header,
        (_row(*s, n_samples) for s in settings),
    )
    _populations(n_samples)
