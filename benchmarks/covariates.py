"""Populations that follow covariates: a faint stream, errors that follow the values, and a pass."""

import time
import warnings

import numpy as np
from sklearn.preprocessing import SplineTransformer

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._engine.execution.threads import one_blas_thread
from hetmix_sklearn._engine.execution.work import sum_pass

from .report import table


def stream(seed, n=3000, d=1, width=0.1, flat=False):
    """5% of the rows on a spline in a field of spread 3; the true coefficients, and memberships."""
    rng = np.random.default_rng(seed)
    along = rng.uniform(0, 1, (n, 1))
    splines = SplineTransformer(n_knots=4, include_bias=False).fit_transform(along)
    curves = 2.5 * np.sin(5 * along + rng.uniform(0, 7, d))
    centred = splines - splines.mean(axis=0)
    coef = np.linalg.lstsq(centred, curves)[0]
    inside = rng.random(n) < 0.05
    field = rng.uniform(-5.2, 5.2, (n, d)) if flat else rng.normal(0, 3, (n, d))
    true = np.where(inside[:, None], rng.normal(centred @ coef, width), field)
    std = rng.uniform(0.03, 0.1, (n, d))
    return Measurements.from_std(rng.normal(true, std), std, covariates=splines), coef.T, inside


def fit_stream(X, flat=False):
    settings = {"n_components": 1, "background": "uniform"} if flat else {"n_components": 2}
    model = HeteroscedasticGaussianMixture(mean_covariates=range(5), random_state=0, **settings)
    return model.fit(X)


def _streams(n_samples, **setting):
    """A stream counts as found if its rows are five times as likely as the others to be in it."""
    found = 0
    covered = []
    for seed in range(n_samples):
        X, coef, inside = stream(seed, **setting)
        model = fit_stream(X, setting.get("flat", False))
        k = model.weights_.argmin()
        chances = model.predict_proba(X)[:, k]
        if chances[inside].mean() > 5 * chances[~inside].mean():
            found += 1
            low, high = np.moveaxis(model.confidence_intervals()["mean_coef"][k], -1, 0)
            covered.append((low < coef) & (coef < high))
    return setting, f"{found} of {n_samples}", f"{np.mean(covered):.3f}"


def growing_errors(seed, n=500):
    """A population of mean 10 and spread 2, whose errors grow with the true value."""
    rng = np.random.default_rng(seed)
    true = rng.normal(10, 2, n)
    std = np.exp(0.2 * (true - 10) + rng.normal(0, 0.3, n))
    return Measurements.from_std(rng.normal(true, std), std)


def _trend(n_samples, error_trend):
    found = []
    for seed in range(n_samples):
        X = growing_errors(seed)
        model = HeteroscedasticGaussianMixture(error_trend=error_trend, random_state=0).fit(X)
        true = model.marginal(given=X)
        found.append([true.mean(), true.std(), "errors_follow_values" in model.summary().concerns])
    mean, std, concern = np.mean(found, axis=0)
    biases = (np.mean(found, axis=0)[:2] - [10, 2]) / np.std(found, axis=0)[:2]
    return error_trend, f"{mean:.2f}", f"{std:.2f}", *biases.round(2), f"{concern:.0%}"


def _few_studies(n_samples, n, d):
    """How often intervals hold a slope, a study's true value, and that of a new study."""
    covered = []
    for seed in range(n_samples):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n + 1, 1))
        true = x + rng.multivariate_normal(np.zeros(d), 0.25 * (np.eye(d) + 1) / 2, n + 1)
        std = rng.uniform(0.2, 1, (n, d))
        X = Measurements.from_std(rng.normal(true[:n], std), std, covariates=x[:n])
        model = HeteroscedasticGaussianMixture(mean_covariates=[0], random_state=0).fit(X)
        found = (
            (1, *model.confidence_intervals()["mean_coef"][0, :, 0].T),
            (true[:n, 0], *model.posterior(X).interval(0.95)),
            (true[n, 0], *model.prediction_interval(given=x[n:])),
        )
        covered.append([np.mean((low < value) & (value < high)) for value, low, high in found])
    return n, d, *np.mean(covered, axis=0).round(3)


def _one_pass(X, k, backend, **settings):
    estimator = HeteroscedasticGaussianMixture(k, backend=backend, **settings)
    problem = estimator.set_params(means_init=X.values[:k])._problem(X)
    params = problem.first_start(0)[None]

    @one_blas_thread()
    def seconds():
        start = time.process_time()
        problem.model.m_step(params, sum_pass(problem.model, problem.rows, params), np.ones(1))
        return time.process_time() - start

    return seconds


def _passes(d, k, n=50_000):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(n, d)), rng.uniform(0.1, 1, (n, d))
    varying = Measurements(*rows, covariates=rng.normal(size=(n, 3)))
    settings = {"mean_covariates": range(3), "weight_covariates": range(3)}
    ratios = []
    for backend in ("numpy", "numba"):
        both = (
            _one_pass(Measurements(*rows), k, backend),
            _one_pass(varying, k, backend, **settings),
        )
        plain, with_covariates = np.min([[each() for each in both] for _ in range(9)], axis=0)
        ratios.append(f"{with_covariates / plain:.1f}")
    return d, k, *ratios


SETTINGS = ({}, {"d": 2}, {"flat": True})


def run(n_samples):
    warnings.simplefilter("ignore", UserWarning)
    table(
        "A pass with three covariates in the means and weights, in plain passes",
        ["Features", "Components", "NumPy", "numba"],
        (_passes(d, k) for d in (1, 2, 5) for k in (3, 8)),
    )
    table(
        "Errors that grow with the true value",
        [
            "error_trend",
            "Mean",
            "Spread",
            "Bias of the mean, in errors",
            "Of the spread",
            "Concern",
        ],
        (_trend(n_samples, error_trend) for error_trend in (False, True)),
    )
    table(
        "Coverage of 95% intervals in a meta-regression of few studies",
        ["Studies", "Features", "Slope", "Posterior", "Prediction"],
        (_few_studies(5 * n_samples, n, d) for n, d in ((6, 2), (12, 2), (10, 3))),
    )
    table(
        "A curved stream of 5% of the rows",
        ["Setting", "Found", "Coverage of the coefficients"],
        (_streams(n_samples, **setting) for setting in SETTINGS),
    )
