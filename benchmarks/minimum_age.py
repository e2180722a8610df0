"""Coverage and length of the 95% interval for the minimum of 60 simulated grains."""

import warnings

import numpy as np
from scipy import stats

from hetmix_sklearn import Measurements, MinimumAgeModel

from .report import table

N_GRAINS = 60
# The share at the minimum, which is 0, and the mean and std of the rest before the cut.
DESIGNS = [
    (0.1, 0, 0.3),
    (0.1, 0, 0.8),
    (0.3, 0, 0.5),
    (0.6, 0, 0.3),
    (0.1, 0.8, 0.5),
    (0.3, 0.4, 0.3),
]


def grains(share, mean, std, rng):
    above = stats.truncnorm.rvs(-mean / std, np.inf, mean, std, N_GRAINS, random_state=rng)
    true = np.where(rng.random(N_GRAINS) < share, 0, above)
    errors = rng.uniform(0.05, 0.15, N_GRAINS)
    return Measurements.from_std(rng.normal(true, errors), errors)


def intervals(X, free_mean):
    """The default interval without the rows and with them, and the latter never widened."""
    model = MinimumAgeModel(free_mean=free_mean, random_state=0).fit(X)

    def ends(*rows, robust="auto"):
        return model.confidence_intervals(*rows, robust=robust, parameters=["minimum"])["minimum"]

    profile = ends(X)
    return ends(), profile, ends(X, robust=False) if model.summary().widening else profile


def row(number, n_samples):
    share, mean, std = DESIGNS[number]
    rng = np.random.default_rng(number)
    found = [intervals(grains(share, mean, std, rng), mean > 0) for _ in range(n_samples)]
    low, high = np.transpose(found)
    coverages = np.mean((low <= 0) & (high >= 0), axis=1)
    lengths = np.nanmedian(high - low, axis=1)
    cells = [f"{c:.3f}, {length:.3f}" for c, length in zip(coverages, lengths, strict=True)]
    shares = np.mean(high[1] > high[2]), np.isinf(high[1] - low[1]).mean()
    return [3 + (mean > 0), share, mean, std, *cells, *(f"{each:.0%}" for each in shares)]


def run(n_samples):
    header = ["Parameters", "Share", "Mean", "Std"]
    header += ["Wald", "Profile", "Profile, robust=False", "Widened", "Unbounded"]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        rows = (row(number, n_samples) for number in range(len(DESIGNS)))
        table("The minimum age: coverage, and median length", header, rows)
