"""How often the default search reaches the best known maximum, and the best K."""

import warnings

import numpy as np
from joblib import Parallel, delayed

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    select_n_components,
)

from .gruen_leisch import SEIZURES
from .report import table
from .workloads import ours_from

GAIA = SEIZURES.with_name("gaia_ngc2323.csv")
N_ROWS = 3000


def _unequal(k, seed):
    """The default fit's log-likelihood, less that of a fit started at the truth."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng([k, seed])
    weights = 50 ** np.linspace(0, 1, k)
    weights, means = weights / weights.sum(), 8 * np.sqrt(k) * rng.random((k, 2))
    roots = (
        rng.standard_normal((k, 2, 4)) * rng.permutation(np.geomspace(0.15, 1, k))[:, None, None]
    )
    labels, variances = rng.choice(k, N_ROWS, p=weights), 10 ** rng.uniform(-2, -0.3, (N_ROWS, 2))
    true = means[labels] + np.vecdot(roots[labels], rng.standard_normal((N_ROWS, 1, 4)))
    data = {"X": rng.normal(true, np.sqrt(variances)), "sample_error_var": variances}
    default = HeteroscedasticGaussianMixture(k, compute_standard_errors=False, random_state=0)
    from_truth = ours_from((weights, means, roots @ roots.mT))
    return default.fit(**data).log_likelihood_ - from_truth.fit(**data).log_likelihood_


def _gaia(k, seed, n_init="auto"):
    attach = AttachErrors(
        ["pmra", "pmdec"],
        std=["pmra_error", "pmdec_error"],
        correlation={("pmra", "pmdec"): "pmra_pmdec_corr"},
    )
    X = attach.fit_transform(np.genfromtxt(GAIA, delimiter=",", names=True))
    return (
        HeteroscedasticGaussianMixture(k, n_init=n_init, random_state=seed).fit(X).log_likelihood_
    )


def _screened(seed):
    """Whether screening picks the K that 32 starts for each do, and its winner's shortfall."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng([28, seed])
    n = rng.choice([50, 150, 400, 1200])
    d = rng.integers(1, 4)
    k = rng.integers(1, 5)
    labels = rng.choice(k, n, p=rng.dirichlet([2] * k))
    means = rng.normal(0, rng.choice([1.5, 3, 5]), (k, d))
    roots = rng.normal(size=(k, d, d + 2)) * 10 ** rng.uniform(-1, 0, (k, 1, 1))
    true = means[labels] + np.vecdot(roots[labels], rng.normal(size=(n, 1, d + 2)))
    std = 10 ** rng.uniform(-1.3, 0, (n, d))
    X = Measurements.from_std(rng.normal(true, std), std)
    default, full = (
        select_n_components(
            HeteroscedasticGaussianMixture(n_init=n_init, random_state=seed),
            X,
            n_components=range(1, 6),
        )
        for n_init in ("auto", 32)
    )
    chosen = default.best_n_components
    gap = default.best_estimator.log_likelihood_ - full.table["log_likelihood"][chosen - 1]
    return chosen == full.best_n_components, gap


def _rows(count):
    for k in (15, 30):
        gaps = np.array(Parallel(-1)(delayed(_unequal)(k, seed) for seed in range(count)))
        yield (
            f"K = {k}, simulated",
            "within 2 of a start at the truth",
            sum(gaps > -2),
            f"{gaps.min():.1f}",
        )
    for k in (5, 6) if GAIA.exists() else ():
        tasks = [delayed(_gaia)(k, count, 400), *(delayed(_gaia)(k, seed) for seed in range(count))]
        heights = np.array(Parallel(-1)(tasks))
        gaps = heights[1:] - heights.max()
        goal = f"{heights.max():.3f}, the best of these and 400 more starts"
        yield f"K = {k}, Gaia", goal, sum(gaps > -0.01), f"{gaps.min():.1f}"


def run(n_samples=1000):
    count = max(n_samples // 100, 1)
    table("The default search", ["Data", "Goal", f"Reached, of {count}", "Worst"], _rows(count))
    same, gaps = np.transpose(Parallel(-1)(map(delayed(_screened), range(20 * count))))
    header = ["Samples", "The same K", "Winner within 0.01 of its best", "Worst"]
    row = len(same), int(same.sum()), sum(gaps > -0.01), f"{gaps.min():.2f}"
    table("Screened candidates, beside 32 starts for each", header, [row])
