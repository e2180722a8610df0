"""Beside scikit-learn's GaussianMixture: a pass, a whole fit, and a loop of small fits."""

import warnings
from functools import partial

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .report import duration, in_turns, seconds, table
from .workloads import (
    WORKLOADS,
    Shape,
    error_free_start,
    log_likelihood,
    one_pass,
    ours_from,
    parameters,
    simulate,
    sklearn_from,
)

GAP = 0.01


def _passes():
    for name in "AB":
        shape = WORKLOADS[name]._replace(n=100_000)
        X, errors = simulate(shape)
        start = error_free_start(X, shape.k)
        fits = [partial(sklearn_from(start, tol=0, max_iter=count).fit, X) for count in (22, 2)]
        long, short, ours = in_turns([*fits, one_pass(X, errors, start)])
        theirs = (long - short) / 20
        yield shape.d, shape.k, duration(ours), duration(theirs), f"{theirs / ours:.1f}×"


def _fit(shape, shared):
    """GaussianMixture is stopped at the first iteration that is close enough, found beforehand."""
    X = simulate(shape)[0]
    error = shared * np.eye(shape.d)
    X += np.sqrt(shared) * np.random.default_rng(1).standard_normal(X.shape)
    start = error_free_start(X, shape.k, max_iter=1)
    ours, start = ours_from(start, tol=GAP), (*start[:2], start[2] + error)
    our_time = seconds(lambda: ours.fit(X, sample_error_var=shared or None), 9)
    peak = ours_from(parameters(ours)).fit(X, sample_error_var=shared or None)
    goal = log_likelihood(X, error, *parameters(peak)) - GAP
    assert log_likelihood(X, error, *parameters(ours)) >= goal
    stepper, count = sklearn_from(start, tol=0, max_iter=1, warm_start=True), 1
    while stepper.fit(X).score(X) * len(X) < goal and count < 2000:
        count += 1
    assert log_likelihood(X, 0, *parameters(stepper)) >= goal
    their_time = seconds(lambda: sklearn_from(start, tol=0, max_iter=count).fit(X), 9)
    cells = f"{duration(our_time)} ({ours.n_iter_})", f"{duration(their_time)} ({count})"
    return shape.d, shared, *cells, f"{their_time / our_time:.1f}×"


def _replicates():
    rng = np.random.default_rng(0)
    X = rng.normal(rng.choice([0, 5, 10], 100, p=[0.7, 0.2, 0.1]), 1)[:, None]
    start = parameters(ours_from(([0.7, 0.2, 0.1], [0, 5, 10], [1, 1, 1])).fit(X))
    model = ours_from(start, n_bootstrap=1000, bootstrap_n_init=0, random_state=0)
    resamples = X[rng.integers(100, size=(1000, 100))]
    peaks = [ours_from(start).fit(sample) for sample in resamples]
    for tol in (1e-3, 1e-5):
        fits = [
            sklearn_from(start, tol=tol, max_iter=10_000).set_params(reg_covar=1e-12) for _ in peaks
        ]
        pairs = list(zip(fits, resamples, strict=True))
        ours, theirs = in_turns(
            [partial(model.fit, X), lambda pairs=pairs: [fit.fit(sample) for fit, sample in pairs]]
        )
        close = [
            log_likelihood(sample, 0, *parameters(fit)) >= peak.log_likelihood_ - GAP
            for (fit, sample), peak in zip(pairs, peaks, strict=True)
            if peak.converged_
        ]
        yield (
            tol,
            f"{np.mean(close):.1%}",
            duration(theirs),
            duration(ours),
            f"{theirs / ours:.0f}×",
        )


def run():
    warnings.simplefilter("ignore", ConvergenceWarning)
    warnings.filterwarnings("ignore", ".*bootstrap replicates collapsed")
    header = ["d", "K", "Ours, with errors", "GaussianMixture, without", "Ratio"]
    table("One pass over 100,000 rows", header, _passes())
    shapes = [Shape(20_000, d, 4, 0, spread) for d, spread in ((1, 3), (2, 3), (10, 1), (50, 0.5))]
    header = ["d", "Shared error", "Ours (steps)", "GaussianMixture (iterations)", "Ratio"]
    rows = (_fit(shape, shared) for shape in shapes for shared in (0, 0.05))
    table("20,000 rows and K = 4, to within 0.01 of the maximum", header, rows)
    header = [
        "GaussianMixture's tol",
        "Its fits within 0.01 of their maximum",
        "GaussianMixture loop",
        "Ours",
        "Ratio",
    ]
    table("1,000 warm-started replicates, n = 100, K = 3", header, _replicates())
