"""What limits and cuts cost, and a cut catalogue on a background beside pyGMMis."""

import logging
import time
from functools import partial

import numpy as np
import pygmmis
from scipy import stats
from scipy.special import expit

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

from .report import duration, in_turns, table
from .workloads import WORKLOADS, error_free_start, one_pass, ours_from, parameters, simulate

WEIGHTS, BACKGROUND, SIDE, ERROR = np.array([0.3, 0.3, 0.4]), 0.2, 10, 0.3
MEANS = np.array([[1, 3], [5, 6], [8.5, 8]])
COVARIANCES = np.array([[[1, 0.4], [0.4, 0.8]], [[1.2, -0.5], [-0.5, 1]], [[1, 0.3], [0.3, 1.5]]])


def in_box(values):
    return ((values > 0) & (values < SIDE)).all(axis=1)


def holed_box(values):
    return in_box(values) & (np.hypot(*(values - [6, 5]).T) > 1)


def fading(values):
    return in_box(values) * expit(8.5 - values[:, 1])


def _passes(name):
    X, errors = simulate(WORKLOADS[name])
    start, n = error_free_start(X, WORKLOADS[name].k), len(X)
    low = np.where(np.arange(X.shape[1]), -np.inf, X[:, 0].min())
    first = (np.quantile(X, 0.2, axis=0) > X) & (np.arange(X.shape[1]) == 0)
    anywhere = np.random.default_rng(0).random(X.shape) < 1 - 0.8 ** (1 / X.shape[1])
    fields = {}, {"bounds": (low, None)}, {"upper_limit": first}, {"upper_limit": anywhere}
    plain, *others = in_turns(
        [one_pass(Measurements(X, errors, **f), None, start) for f in fields], 15
    )
    return (
        name,
        f"{n:,}",
        X.shape[1],
        duration(plain),
        *(f"{other / plain:.1f}" for other in others),
    )


def _in_features(c):
    """A pass with ``c`` features cut, read by a completeness, or limits in 20% of the rows."""
    X, errors = simulate(WORKLOADS["C"])
    start, first = error_free_start(X, WORKLOADS["C"].k), np.arange(X.shape[1]) < c
    fields = [
        {},
        {"upper_limit": first & (np.arange(len(X)) % 5 == 0)[:, None]},
        {"bounds": (np.where(first, X.min(axis=0), -np.inf), None)},
        {"completeness": lambda values: expit(values[:, :c].sum(axis=1) / 5)},
    ][: 4 if c < 4 else 2]
    plain, *others = in_turns(
        [one_pass(Measurements(X, errors, **f), None, start) for f in fields], 3
    )
    return c, *(f"{other / plain:.1f}" for other in others), *["refused"] * (4 - len(fields))


def _catalogue(selection, equal_errors, rng, n=5000):
    """The selected values, and their error variances."""
    labels = rng.choice(4, n, p=[*(1 - BACKGROUND) * WEIGHTS, BACKGROUND])
    variances = ERROR**2 * (np.ones(n) if equal_errors else rng.uniform(0.2, 1.8, n))
    values = rng.uniform(0, SIDE, (n, 2))
    for k, (mean, covariance) in enumerate(zip(MEANS, COVARIANCES, strict=True)):
        true = rng.multivariate_normal(mean, covariance, (labels == k).sum())
        values[labels == k] = rng.normal(true, np.sqrt(variances[labels == k, None]))
    kept = rng.random(n) < selection(values)
    return values[kept], variances[kept]


def _distance(weights, means, covariances):
    """Kullback and Leibler's, from the true populations to the fitted ones, by simulation."""
    rng = np.random.default_rng(0)
    draws = np.vstack(
        [
            rng.multivariate_normal(m, c, int(1e5 * w))
            for w, m, c in zip(WEIGHTS, MEANS, COVARIANCES, strict=True)
        ]
    )

    def logs(weights, *others):
        terms = [
            stats.multivariate_normal(*pair, allow_singular=True).pdf(draws)
            for pair in zip(*others, strict=True)
        ]
        return np.log(weights @ np.array(terms) / weights.sum())

    return np.mean(logs(WEIGHTS, MEANS, COVARIANCES) - logs(weights, means, covariances))


def _pygmmis(tol, values, variances, selection, start, seed):
    """It also needs errors for the rows that it did not see, which it draws from those it did."""
    gmm, rng = pygmmis.GMM(3, 2), np.random.RandomState(seed)
    gmm.amp[:], gmm.mean[:], gmm.covar[:] = start[0] / 2, *start[1:]
    errors, equal = variances[:, None, None] * np.eye(2), np.ptp(variances) == 0
    pygmmis.fit(
        gmm,
        values,
        covar=errors[0] if equal else errors,
        init_method="none",
        sel_callback=selection,
        covar_callback=lambda w: errors[0 if equal else rng.randint(len(errors), size=len(w))],
        background=pygmmis.Background(np.array([[0, 0], [SIDE, SIDE]]), amp=0.5),
        tol=tol,
        maxiter=300,
        rng=rng,
    )
    return gmm.amp, gmm.mean, gmm.covar


def _ours(from_start, values, variances, selection, start, seed):
    model = ours_from(start, tol=0.01) if from_start else HeteroscedasticGaussianMixture(3)
    completeness = None if selection is in_box else selection
    X = Measurements(values, variances, bounds=(0, SIDE), completeness=completeness)
    return parameters(model.set_params(background="uniform", random_state=seed).fit(X))


FITS = {
    "pyGMMis, default tol": partial(_pygmmis, 1e-3),
    "pyGMMis, tol=1e-5": partial(_pygmmis, 1e-5),
    "ours, from its start": partial(_ours, True),
    "ours, default": partial(_ours, False),
}


def _beside_pygmmis(label, selection, equal_errors):
    results = []
    for seed in range(5):
        values, variances = _catalogue(selection, equal_errors, np.random.default_rng(seed))
        start = error_free_start(values, 3)
        for method in FITS.values():
            began = time.perf_counter()
            found = method(values, variances, selection, start, seed)
            results.append((time.perf_counter() - began, _distance(*found)))
    medians = np.median(np.reshape(results, (-1, len(FITS), 2)), axis=0)
    cells = (f"{duration(seconds)}, {distance:.4f}" for seconds, distance in medians)
    return label, *cells, "{:.0f}× and {:.0f}×".format(*medians[:2, 0] / medians[2, 0])


def run():
    header = ["Workload", "Rows", "Features", "Plain pass", "One cut feature"]
    header += ["20% limits in one feature", "20% of the rows with limits anywhere"]
    table("A pass, in plain passes", header, map(_passes, "ABC"))
    header = ["Features", "Limits in 20% of the rows", "Bounds", "Completeness"]
    table("The same for several features of workload C", header, map(_in_features, (1, 2, 3, 4)))
    logging.getLogger("pygmmis").setLevel(logging.ERROR)
    designs = [
        ("a box", in_box, True),
        ("a box, unequal errors", in_box, False),
        ("a box with a hole", holed_box, True),
        ("a box, fading to one side", fading, True),
    ]
    title = "Three populations on a background: time, and distance from the truth"
    table(
        title, ["Selection", *FITS, "Ratios from one start"], (_beside_pygmmis(*d) for d in designs)
    )
