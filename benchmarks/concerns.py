"""How often the checks of fit speak up: when the model is right, and for each fault."""

import warnings
from functools import partial

import numpy as np
from joblib import Parallel, delayed

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

from .report import table

CONCERNS = ("misfit", "errors_too_large", "errors_follow_values", "sharp_edge")


def gaussian(
    rng, n, k=1, d=1, spread=1, factor=1, cut=-np.inf, draw="standard_normal", n_fitted=None
):
    """Populations 4 apart. Stated errors are log-uniform from 0.2 to 2, and off by ``factor``."""
    stated = 0.2 * 10 ** rng.random((n, d))
    true = spread * getattr(rng, draw)(size=(n, d)) + 4 * rng.integers(k, size=(n, 1))
    X = rng.normal(true, factor * stated)
    seen = X[:, 0] > cut
    model = HeteroscedasticGaussianMixture(n_fitted or k, random_state=0)
    return model.fit(X[seen], sample_error_var=stated[seen] ** 2)


def proportional_errors(rng, n):
    true = rng.lognormal(0, 0.5, n)
    errors = 0.2 * true * rng.uniform(0.5, 1.5, n)
    return HeteroscedasticGaussianMixture().fit(
        rng.normal(true, errors), sample_error_var=errors**2
    )


def regression(rng, n, family, k=1, overdispersion=0):
    X, keywords = rng.normal(size=(n, 2)), {}
    eta = 0.5 * X[:, 0] + 2 * rng.integers(k, size=n)
    if family == "gaussian":
        keywords["sample_error_var"] = errors = (0.2 * 10 ** rng.random(n)) ** 2
        y = rng.normal(eta, np.sqrt(0.25 + errors))
    elif family == "binomial":
        y = rng.logistic(eta) > 0
    elif family == "gamma":
        y = np.exp(eta) * rng.gamma(5, 0.2, n)
    else:
        frailty = rng.gamma(1 / overdispersion, overdispersion, n) if overdispersion else 1
        y = rng.poisson(np.exp(1 + eta) * frailty)
    return RegressionMixture(k, family=family, random_state=0).fit(X, y, **keywords)


RIGHT = {
    "10 rows": partial(gaussian, n=10),
    "30 rows, no true spread": partial(gaussian, n=30, spread=0),
    "100 rows": partial(gaussian, n=100),
    "10,000 rows": partial(gaussian, n=10_000),
    "100 rows, K = 2": partial(gaussian, n=100, k=2),
    "300 rows, 3 features": partial(gaussian, n=300, d=3),
    "meta-regression, 30 rows": partial(regression, n=30, family="gaussian"),
    "Poisson, 200 rows, K = 2": partial(regression, n=200, family="poisson", k=2),
    "logistic, 200 rows": partial(regression, n=200, family="binomial"),
    "gamma, 200 rows": partial(regression, n=200, family="gamma"),
}
WRONG = {
    "errors 1.3 times those stated, 500 rows": partial(gaussian, n=500, factor=1.3),
    "the same, 1,000 rows": partial(gaussian, n=1000, factor=1.3),
    "Laplace population, 1,000 rows": partial(gaussian, n=1000, draw="laplace"),
    "two populations fitted as one, 200 rows": partial(gaussian, n=200, k=2, n_fitted=1),
    "Poisson, overdispersion 0.3, 200 rows": partial(
        regression, n=200, family="poisson", overdispersion=0.3
    ),
    "2σ errors, 200 rows": partial(gaussian, n=200, factor=0.5),
    "the same, 400 rows": partial(gaussian, n=400, factor=0.5),
    "errors of about 20% of the value, 100 rows": partial(proportional_errors, n=100),
    "300 rows, then cut at −0.3σ": partial(gaussian, n=300, cut=-0.3),
    "the same, fitted with K = 3": partial(gaussian, n=300, cut=-0.3, n_fitted=3),
}


def _raised(experiment, seed):
    warnings.simplefilter("ignore")
    summary = experiment(np.random.default_rng(seed)).summary()
    raised = [name in summary.concerns for name in CONCERNS]
    return *raised, any(raised), summary.widening is not None


def _rows(experiments, n_samples):
    for number, (label, experiment) in enumerate(experiments.items()):
        found = Parallel(-1)(delayed(_raised)(experiment, (number, i)) for i in range(n_samples))
        yield label, *(f"{share:.1%}" for share in np.mean(found, axis=0))


def run(n_samples=1000):
    header = ["Data", *CONCERNS, "any", "intervals widened"]
    table(f"A right model, {n_samples} samples", header, _rows(RIGHT, n_samples))
    table(f"A wrong model, {n_samples // 5} samples", header, _rows(WRONG, n_samples // 5))
