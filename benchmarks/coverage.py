"""The coverage and length of 95% intervals when rows are few, weighted or overdispersed.

Each experiment draws one sample and returns, by label, the truth and its (low, high).
"""

import warnings
from functools import partial

import numpy as np
from joblib import Parallel, delayed
from scipy import stats
from scipy.special import expit

from hetmix_sklearn import (
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
    select_n_components,
)

from .report import table

Z = stats.norm.ppf(0.975)


def _fit(X, n_components=1, **keywords):
    return HeteroscedasticGaussianMixture(n_components, random_state=0).fit(X, **keywords)


def _around(estimate, error):
    return estimate - Z * error, estimate + Z * error


def _studies(n, spread, rng, means=0):
    true, errors = rng.normal(means, spread, n), rng.uniform(0.02, 0.4, n)
    return true, Measurements(rng.normal(true, np.sqrt(errors)), errors)


def true_values(n, spread, n_components, rng):
    true, X = _studies(n + 1, spread, rng, 2.5 * rng.integers(n_components, size=n + 1))
    (true, new), X = (true[:-1], true[-1]), X[:-1]
    model, found = _fit(X, n_components), {}
    for plug_in, suffix in (False, ""), (True, ", plug-in"):
        means, covariances = model.denoise(X, return_cov=True, plug_in=plug_in)
        found["denoise" + suffix] = true, _around(means.ravel(), np.sqrt(covariances.ravel()))
        found["prediction" + suffix] = new, model.prediction_interval(plug_in=plug_in)
    return found | {"posterior": (true, model.posterior(X).interval())}


def weighted_sample(design, rng):
    """About 300 rows of a standard normal population, with weights that undo their selection."""
    if design == "survey":
        return _studies(300, 1, rng)[1], 1000 * rng.lognormal(0, 0.8, 300)
    X = _studies(600, 1, rng)[1]
    completeness = 0.05 + 0.95 * expit(-2 * X.values[:, 0])
    seen = rng.random(600) < completeness
    return X[seen], 1 / completeness[seen]


def weighted(design, rng):
    X, weights = weighted_sample(design, rng)
    model = _fit(X, sample_weight=weights)
    copies = HeteroscedasticGaussianMixture(weight_type="frequency").fit(X, sample_weight=weights)
    return {
        "as copies": (0, copies.confidence_intervals(robust=False)["means"].ravel()),
        "Wald": (0, model.confidence_intervals()["means"].ravel()),
        "profile": (0, model.confidence_intervals(X, sample_weight=weights)["means"].ravel()),
    }


def counts(n, overdispersion, rng):
    X = rng.normal(size=(n, 1))
    frailty = rng.gamma(1 / overdispersion, overdispersion, n) if overdispersion else 1
    y = rng.poisson(np.exp(2 + 0.5 * X[:, 0]) * frailty)
    model = RegressionMixture(family="poisson", random_state=0).fit(X, y)
    return {
        "robust=False": (0.5, model.confidence_intervals(X, y, robust=False)["coef"].ravel()),
        "Wald": (0.5, model.confidence_intervals()["coef"].ravel()),
        "profile": (0.5, model.confidence_intervals(X, y)["coef"].ravel()),
    }


def derived(separation, rng):
    X = _studies(100, 1, rng, separation * (rng.random(100) < 0.3))[1]
    model, limit, found = _fit(X, 2), separation + 1.5, {}
    quantities = {
        "tail": (
            lambda m: m.marginal().sf(limit),
            stats.norm.sf(limit, [0, separation]) @ [0.7, 0.3],
        ),
        "difference": (lambda m: m.means_[1, 0] - m.means_[0, 0], separation),
    }
    for name, (function, truth) in quantities.items():
        estimate, error, *ends = model.interval(function, X)
        found |= {
            f"{name}, delta method": (truth, _around(estimate, error)),
            f"{name}, profile": (truth, ends),
        }
    return found


def _outcome(experiment, seed):
    warnings.simplefilter("ignore")
    found = experiment(np.random.default_rng(seed))
    return {
        label: (np.mean((low <= truth) & (truth <= high)), np.mean(high - low))
        for label, (truth, (low, high)) in found.items()
    }


def _table(title, experiment, columns, settings, n_samples):
    """A cell is the coverage, then the median length. An interval that is NaN is a miss."""

    def rows():
        for number, setting in enumerate(settings):
            task = delayed(partial(_outcome, partial(experiment, *setting)))
            found = Parallel(-1)(task((number, i)) for i in range(n_samples))
            cells = (np.transpose([sample[label] for sample in found]) for label in labels)
            yield *setting, *(f"{c.mean():.3f} ({np.nanmedian(length):.2g})" for c, length in cells)

    labels = sorted(_outcome(partial(experiment, *settings[0]), 0))
    table(f"{title}, {n_samples} samples", [*columns, *labels], rows())


def _chosen(design, seed):
    warnings.simplefilter("ignore")
    X, weights = weighted_sample(design, np.random.default_rng(seed))
    model = HeteroscedasticGaussianMixture(compute_standard_errors=False, random_state=0)
    return select_n_components(
        model, X, n_components=[1, 2, 3], sample_weight=weights
    ).best_n_components


def _right_choices(designs, n_samples):
    for design in designs:
        chosen = Parallel(-1)(delayed(_chosen)(design, i) for i in range(n_samples))
        yield design, f"{np.mean(np.equal(chosen, 1)):.1%}"


def run(n_samples=1000):
    few = [(5, 0.6, 1), (10, 0.3, 1), (10, 0.6, 1), (30, 0.3, 1), (30, 0.1, 1), (30, 0.3, 2)]
    _table("True values", true_values, ["Rows", "Spread", "K"], few, n_samples)
    designs = ["completeness", "survey"]
    _table("A weighted mean", weighted, ["Weights"], [[name] for name in designs], n_samples)
    excess = [(50, 1), (200, 1), (200, 0.05), (200, 0)]
    _table("A Poisson slope", counts, ["Rows", "Overdispersion"], excess, n_samples)
    _table("Derived numbers", derived, ["Separation"], [[3], [5]], n_samples // 2)
    count = max(n_samples // 5, 1)
    title = f"BIC finds one population under sampling weights, {count} samples"
    table(title, ["Weights", "K = 1"], _right_choices(designs, count))
