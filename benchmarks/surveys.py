"""Default fits of many components, of a grid, and beside the first release."""

import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial
from pathlib import Path

import dask.array as da
import numpy as np
import pygmmis
from sklearn.cluster import KMeans

from hetmix_sklearn import HeteroscedasticGaussianMixture
from hetmix_sklearn._engine.core.matrices import outer, pack, packed_index
from hetmix_sklearn._engine.execution.work import sum_pass

from .report import duration, in_turns, seconds, table
from .workloads import Shape, log_likelihood, one_pass, ours_from, ridge, rough_start, simulate

N_ROWS, GAP, N_SEEDS = 51_200, 0.002, 5
FIRST_RELEASE = "9bf54c3"
_TIMED = """
import timeit
from benchmarks.workloads import WORKLOADS, HeteroscedasticGaussianMixture, simulate
for seed in range(5):
    X, errors = simulate(WORKLOADS["B"], seed)
    model = HeteroscedasticGaussianMixture(4, random_state=0)
    times = timeit.repeat(lambda: model.fit(X, sample_error_var=errors), number=1, repeat=3)
    print(min(times), model.log_likelihood_)
"""


def _k_means(X, k):
    labels = KMeans(k, random_state=0).fit(X).labels_
    clusters = [X[labels == label] for label in range(k)]
    spreads = [np.cov(rows.T, bias=True) + 1e-6 * np.eye(X.shape[1]) for rows in clusters]
    return np.bincount(labels) / len(X), np.array([c.mean(0) for c in clusters]), np.array(spreads)


def _textbook_em(X, errors, start, strength):
    """The fit after each of Bovy, Hogg and Roweis' steps, computed from our sums."""
    problem = ours_from(start, regularization=strength, backend="numba")._problem(
        X, sample_error_var=errors
    )
    model, params, index = problem.model, problem.first_start(0)[None], packed_index(X.shape[1])
    while True:
        sums = sum_pass(model, problem.rows, params).components
        counts, (_, means, spreads) = (
            sums.counts[..., None],
            np.split(params, [1, 1 + len(index)], -1),
        )
        spreads = spreads[..., index]
        shift = (spreads @ sums.score[..., None])[..., 0] / counts
        change = spreads @ (sums.score_products - sums.precision)[..., index] @ spreads
        if strength:
            typical = model.components.regularization.error
            change += strength * spreads @ np.linalg.solve(spreads + typical, typical)
        spreads = spreads + change / np.maximum(counts, 1)[..., None] - outer(shift, shift)
        params = np.concatenate([np.log(counts), means + shift, pack(spreads)], axis=-1)
        estimates = model.estimates(params[0][None])
        yield [estimates[key][0] for key in ("weights", "means", "covariances")]


def _ridge(k, strength, steps):
    (_, X, errors), (_, *held_out) = ridge(N_ROWS), ridge(4 * N_ROWS, seed=1)
    start, judge = _k_means(X, k), ours_from(rough_start(X, k), max_iter=1, backend="numba")
    with warnings.catch_warnings(action="ignore"):
        judge.fit(X, sample_error_var=errors)

    def score(fit):
        judge.weights_, judge.means_, judge.covariances_ = fit
        return judge.score(held_out[0], sample_error_var=held_out[1])

    fits = [
        fit
        for _, fit in zip(range(max(steps)), _textbook_em(X, errors, start, strength), strict=False)
    ]
    goal = max(score(fits[n - 1]) for n in steps)
    passes, times, gaps = [], [], []
    for seed in range(N_SEEDS):
        model = HeteroscedasticGaussianMixture(k, regularization=strength, random_state=seed)
        fit = partial(model.fit, X, sample_error_var=errors)
        model.set_params(backend="numpy")
        passes.append(seconds(fit, 1) / seconds(one_pass(X, errors, start), 2))
        assert model.converged_
        gaps.append(score((model.weights_, model.means_, model.covariances_)) - goal)
        model.set_params(backend="auto", n_jobs=2)
        times.append(seconds(fit, 2))
    theirs = ["", ""]
    if not strength:
        needed = 1 + next(n for n, fit in enumerate(fits) if score(fit) >= goal - GAP)
        gmm = pygmmis.GMM(k, X.shape[1])
        gmm.amp[:], gmm.mean[:], gmm.covar[:] = start
        spent = seconds(
            lambda: pygmmis.fit(gmm, X, covar=errors, init_method="none", tol=0, maxiter=needed), 1
        )
        reached = log_likelihood(*held_out, gmm.amp, gmm.mean, gmm.covar) / len(held_out[0]) - goal
        theirs = (
            f"{duration(spent)} ({needed} steps, {reached:+.4f})",
            f"{spent / np.median(times):.0f}×",
        )
    return (
        f"K = {k}, regularization={strength}",
        f"{min(gaps):+.4f} to {max(gaps):+.4f}",
        f"{min(passes):.0f} to {max(passes):.0f}",
        duration(np.median(times)),
        *theirs,
    )


def _million(k=256):
    curve = ridge(1_000_000, 7)[1:]
    lazy = [da.from_array(array, (100_000, *array.shape[1:])).persist() for array in curve]
    separate = simulate(Shape(1_000_000, 7, k, 0.5, 3))
    for name, data, held in (
        ("Workload E", curve, curve),
        ("on Dask", curve, lazy),
        ("Separate populations", separate, separate),
    ):
        pass_time = seconds(one_pass(*data, rough_start(data[0], k), "numba", 2), 2)
        model = HeteroscedasticGaussianMixture(k, n_jobs=2, random_state=0)
        tracemalloc.start()
        began = time.perf_counter()
        model.fit(held[0], sample_error_var=held[1])
        spent, peak = time.perf_counter() - began, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert model.converged_
        yield (
            name,
            duration(pass_time),
            duration(spent),
            f"{spent / pass_time:.0f}",
            f"{peak / 1e9:.2f} GB",
            f"{model.log_likelihood_ / 1e6:.4f}",
        )


def _beside_the_first_release():
    root = Path(__file__).parents[1]
    with tempfile.TemporaryDirectory() as old:
        subprocess.run(["git", "clone", "--quiet", root, old], check=True)
        subprocess.run(["git", "checkout", "--quiet", FIRST_RELEASE], cwd=old, check=True)
        outputs = [
            subprocess.check_output([sys.executable, "-c", _TIMED], cwd=at, text=True)
            for at in (old, root)
        ]
    before, now = (np.loadtxt(output.splitlines()) for output in outputs)
    for seed, (then, ours) in enumerate(zip(before, now, strict=True)):
        times = duration(then[0]), duration(ours[0]), f"{then[0] / ours[0]:.1f}×"
        yield seed, *times, f"{abs(ours[1] - then[1]):.0e}"


def _grid(n=10_000, k=24):
    rng = np.random.default_rng(0)
    variances, spreads = rng.gamma(5, 0.2, n), np.r_[0, np.geomspace(0.02, 40, k - 1)] ** 2
    x = rng.normal(rng.standard_t(4, n) * (rng.random(n) < 0.2), np.sqrt(variances))
    model = HeteroscedasticGaussianMixture(k, fixed_means=0, fixed_covariances=spreads)
    step = one_pass(x, variances, (np.full(k, 1 / k), np.zeros(k), spreads))
    fit, one = in_turns([partial(model.fit, x, sample_error_var=variances), step])
    yield duration(fit), f"{fit / one:.0f}"


def run():
    header = ["Default fit", "Held-out score, less EM's", "NumPy, in passes", "numba, 2 threads"]
    rows = (_ridge(*case) for case in ((32, 0, [300]), (128, 4, [10, 30, 100])))
    table(f"Workload E, {N_SEEDS} seeds", [*header, "pyGMMis", "Ratio"], rows)
    header = ["Data", "A pass", "Default fit", "In passes", "Peak allocation", "Score"]
    table("A million rows, 7 features, K = 256, 2 threads", header, _million())
    header = ["Sample", "0.1.0", "Now", "Ratio", "Gap in log-likelihood"]
    table("Default fits of five samples of workload B", header, _beside_the_first_release())
    table("A grid of 24 spreads on 10,000 effects", ["Default fit", "In passes"], _grid())
