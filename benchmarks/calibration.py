"""Whether the bootstrap and its test mean what they say, on simulated data."""

import warnings

import numpy as np
from joblib import Parallel, delayed

from hetmix_sklearn import HeteroscedasticGaussianMixture, select_n_components

from .report import table
from .thamerus import Setting, simulate

SEPARATED = Setting((0.6, 0.4), (0, 8), (1, 1), 500, 0.3)
SINGLE = Setting((1.0,), (0,), (1,), 50, 0.5)


def _bootstrap(seed):
    """Ratios of the standard errors, the lowest stability, and that with a component too many."""
    warnings.simplefilter("ignore")
    X, errors = simulate(SEPARATED, np.random.default_rng(seed))
    right, too_many = (
        HeteroscedasticGaussianMixture(k, n_bootstrap=count, random_state=seed[-1]).fit(
            X, sample_error_var=errors
        )
        for k, count in ((2, 500), (3, 100))
    )
    ratios = [
        (right.bootstrap_standard_errors_[name] / right.standard_errors_[name]).ravel()
        for name in ("weights", "means", "stds")
    ]
    return (
        np.concatenate(ratios),
        right.bootstrap_stability_.min(),
        too_many.bootstrap_stability_.min(),
    )


def _rejects(seed):
    warnings.simplefilter("ignore")
    X, errors = simulate(SINGLE, np.random.default_rng(seed))
    model = HeteroscedasticGaussianMixture(compute_standard_errors=False, random_state=seed[-1])
    selection = select_n_components(
        model,
        X,
        n_components=[1, 2],
        criterion="bootstrap_lrt",
        n_bootstrap=39,
        sample_error_var=errors,
    )
    return selection.best_n_components == 2


def _rows(n_samples):
    count = max(n_samples // 20, 1)
    results = Parallel(-1)(delayed(_bootstrap)((1, i)) for i in range(count))
    ratios, stable, spurious = map(np.array, zip(*results, strict=True))
    yield (
        f"Bootstrap over Louis errors, {count} samples",
        f"{ratios.min():.2f} to {ratios.max():.2f}",
    )
    yield "Share of those ratios within 15% of 1", f"{np.mean(np.abs(ratios - 1) < 0.15):.1%}"
    yield "Lowest stability", f"{stable.min():.3f}"
    yield (
        "With a component too many, samples with a stability below 0.8",
        f"{np.mean(spurious < 0.8):.0%}",
    )
    rejected = Parallel(-1)(delayed(_rejects)((2, i)) for i in range(n_samples))
    yield f"A true K = 1 rejected at level 0.05, {n_samples} samples", f"{np.mean(rejected):.1%}"


def run(n_samples=1000):
    table("Calibration of the bootstrap", ["", "Result"], _rows(n_samples))
