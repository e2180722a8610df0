"""A logistic regression on a mismeasured exposure: beside SciPy's BFGS, and on many rows."""

import time
import tracemalloc

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy import optimize
from scipy.special import log_expit, log_softmax, logsumexp

from hetmix_sklearn import ErrorsInVariablesRegression
from hetmix_sklearn._engine.search.schedule import fresh_starts

from .errors_in_variables import simulate
from .report import duration, seconds, table

NODES, WEIGHTS = hermegauss(20)


def _loss(theta, w, errors, dummy, y):
    """Of the intercept, two coefficients, x's slope on the dummy, and three for each component."""
    (intercept, slope, effect, shift), (logits, means, roots) = (
        theta[:4],
        theta[4:].reshape(3, -1, 1),
    )
    centres, total = means + shift * (dummy - dummy.mean()), roots**2 + errors
    true, left = centres + roots**2 / total * (w - centres), roots**2 * errors / total
    eta = (intercept + effect * dummy + slope * true)[..., None] + slope * np.sqrt(left)[
        ..., None
    ] * NODES
    of_y = np.log(np.exp(log_expit((2 * y[:, None] - 1) * eta)) @ WEIGHTS / WEIGHTS.sum())
    of_w = -(np.log(2 * np.pi * total) + (w - centres) ** 2 / total) / 2
    return -logsumexp(log_softmax(logits, axis=0) + of_w + of_y, axis=0).sum()


def _bfgs(model, X, y):
    """The log-likelihood at our K, after as many of our starts as we make for each K we try."""
    rows, best = (X.values[:, 0], X.error_var[:, 0], X.values[:, 1], y), {}
    whole = model._problem(X, y)
    for k in range(1, model.n_components_ + 2):
        problem = whole.with_components(k, whole.rows)
        numbers = np.arange(16 if k > 1 else 8)
        starts = fresh_starts(
            problem.model, problem.rows.gather(), numbers, 0 * numbers, np.random.default_rng(0)
        )
        e = problem.model.estimates(starts)
        thetas = np.c_[
            e["intercept"],
            e["coef"],
            e["means_coef"][:, 0],
            np.log(e["weights"]),
            e["means"][..., 0],
            e["variances"][..., 0] ** 0.5,
        ]
        best[k] = -min(optimize.minimize(_loss, theta, rows, method="BFGS").fun for theta in thetas)
    return best[model.n_components_]


def _beside_bfgs(seed):
    X, y = simulate("binomial", "two components", 1000, np.random.default_rng(seed))
    model = ErrorsInVariablesRegression(family="binomial", random_state=0)
    ours, began = seconds(lambda: model.fit(X, y), 3), time.perf_counter()
    with np.errstate(all="ignore"):
        height = _bfgs(model, X, y)
    theirs = time.perf_counter() - began
    gap = model.log_likelihood_ - height
    return (
        seed,
        model.n_components_,
        duration(ours),
        duration(theirs),
        f"{theirs / ours:.0f}×",
        f"{gap:.1e}",
    )


def _many(n):
    X, y = simulate("binomial", "two components", n, np.random.default_rng(0))
    model = ErrorsInVariablesRegression(2, family="binomial", random_state=0)
    spent = seconds(lambda: model.fit(X, y), 1)
    tracemalloc.start()
    model.fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (
        f"{n:,}",
        duration(spent),
        f"{1e6 * spent / n:.0f} µs",
        f"{peak / 1e6:.0f} MB",
        f"{model.coef_[0]:.3f}",
    )


def run():
    header = ["Sample", "K", "Ours", "BFGS", "Ratio", "Our log-likelihood less its"]
    table("A default logistic fit of 1,000 rows", header, map(_beside_bfgs, range(3)))
    header = ["Rows", "Time", "Per row", "Peak memory", "Slope"]
    table("Two components", header, map(_many, (10**4, 10**5, 10**6)))
