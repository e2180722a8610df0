"""Costs that must not run away: wide rows, factors of many levels, and calls at each limit."""

import tracemalloc
import warnings
from unittest.mock import patch

import numpy as np

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture
from hetmix_sklearn._engine.search.schedule import Search

from .report import duration, in_turns, seconds, table


def _denoise():
    rng, calls, widths = np.random.default_rng(0), [], (10, 100, 300, 1000)
    for d in widths:
        variances = rng.uniform(0.1, 1, (5000, d))
        X = rng.normal(4 * rng.integers(2, size=(5000, 1)), np.sqrt(1 + variances))
        model = HeteroscedasticGaussianMixture(2, covariance_type="diag", n_init=1, random_state=0)
        model.fit(X, sample_error_var=variances)
        calls.append(lambda m=model, X=X, v=variances: m.denoise(X, sample_error_var=v))
    for d, time in zip(widths, in_turns(calls), strict=True):
        yield f"{d:,}", duration(time), f"{time / (5000 * d) * 1e9:.0f} ns"


def _factor():
    for n_levels in (20, 60, 200):
        rng, levels = np.random.default_rng(0), np.arange(30 * n_levels) % n_levels
        X, means = np.eye(n_levels)[levels, 1:], rng.normal([0, 4], 2, (n_levels, 2))
        y = rng.normal(means[levels, rng.choice(2, len(X), p=[0.7, 0.3])], 0.5)
        model = RegressionMixture(2, random_state=0)
        whole = seconds(lambda m=model, X=X, y=y: m.fit(X, y), 1)
        with patch("hetmix_sklearn._engine.search.schedule.MOST_COMPONENTS", 0):
            starts = seconds(lambda m=model, X=X, y=y: m.fit(X, y), 1)
        with patch.object(Search, "_moves", lambda *_, **__: []):
            fresh = seconds(lambda m=model, X=X, y=y: m.fit(X, y), 1)
        yield n_levels, duration(whole), f"{whole / starts:.1f}×", f"{whole / fresh:.1f}×"


def _at_the_limits():
    """Memory peaks within the first step of a stage, so each is cut short."""
    rng, brief = np.random.default_rng(0), {"n_init": 1, "max_iter": 1, "random_state": 0}
    errors, search = {"compute_standard_errors": True}, {"n_init": 8}
    simulated = {"n_bootstrap": 1, "bootstrap": "parametric", "bootstrap_n_init": 0}
    calls = {
        "1,000 features, K = 1, 3,000 rows": (3000, 1000, {}, None),
        "999,557 parameters: K = 194, 100 features, 10,000 rows": (
            10_000,
            100,
            {"n_components": 194},
            None,
        ),
        "1,000 components, 2 features, 5,000 rows, with moves": (
            5000,
            2,
            {"n_components": 1000} | search,
            None,
        ),
        "Standard errors of 4,949 parameters: K = 1, 98 features": (500, 98, errors, None),
        "Standard errors of 4,997 parameters: K = 833, 2 features": (
            5000,
            2,
            {"n_components": 833} | errors,
            None,
        ),
        "A parametric replicate of 10,000,000 copies, 2 features": (1000, 2, simulated, 10_000),
    }
    for name, (n, d, parameters, weight) in calls.items():
        X, model = rng.normal(size=(n, d)), HeteroscedasticGaussianMixture(**brief | parameters)
        model.set_params(weight_type="frequency")
        tracemalloc.start()
        with patch("hetmix_sklearn._engine.search.schedule.MOST_ROUNDS", 1):
            model.fit(X, sample_error_var=0.1, sample_weight=weight and np.full(n, weight))
        yield name, f"{tracemalloc.get_traced_memory()[1] / 1e9:.2f} GB"
        tracemalloc.stop()


def run():
    warnings.simplefilter("ignore")
    table("Diagonal denoise of 5,000 rows, K = 2", ["Features", "Time", "For a value"], _denoise())
    header = ["Levels", "Default fit", "Over its starts alone", "Over its fresh starts alone"]
    table("A factor with 30 rows in each level, K = 2", header, _factor())
    table(
        "Memory at the limits",
        ["Call", "Peak allocation, without LAPACK's workspace"],
        _at_the_limits(),
    )
