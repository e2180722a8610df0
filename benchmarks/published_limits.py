"""Coverage when half the rows of a simulated population are published as 95% upper limits."""

import warnings

import numpy as np
from joblib import Parallel, delayed
from scipy.stats import norm

from hetmix_sklearn import AttachErrors, HeteroscedasticGaussianMixture

from .report import table

N = 200
LEVEL = 0.95
# For each reading of the table, the column of the errors and the limit_level.
READINGS = {
    "`limit_level=0.95`": ("given", LEVEL),
    "The same, with the limits' errors blank": ("blank", LEVEL),
    "As thresholds, without `limit_level`": ("given", None),
    "As hard limits, with an error of 0": ("zero", None),
}


def published(seed):
    """A standard normal population, whose lower half of the measurements are given as limits."""
    rng = np.random.default_rng(seed)
    std = rng.uniform(0.3, 0.7, N)
    measured = rng.normal(rng.normal(size=N), std)
    is_limit = measured < 0
    columns = {
        "value": np.where(is_limit, measured + norm.ppf(LEVEL) * std, measured),
        "is_limit": is_limit,
        "given": std,
        "blank": np.where(is_limit, np.nan, std),
        "zero": np.where(is_limit, 0, std),
    }
    return np.rec.fromarrays(list(columns.values()), names=list(columns))


def _one(seed, errors, level):
    """The fitted mean and spread, and whether the profile interval of each covers the truth."""
    attach = AttachErrors("value", std=errors, upper_limit={"value": "is_limit"}, limit_level=level)
    X = attach.fit_transform(published(seed))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = HeteroscedasticGaussianMixture(random_state=0).fit(X)
    intervals = model.confidence_intervals(X)
    mean, variance = intervals["means"].ravel(), intervals["covariances"].ravel()
    covered = mean[0] <= 0 <= mean[1], variance[0] <= 1 <= variance[1]
    return model.means_.item(), model.covariances_.item() ** 0.5, *covered


def averages(reading, n_samples, n_jobs=-1):
    """The mean over the samples of the fitted mean, the fitted spread and their two coverages."""
    tasks = (delayed(_one)(seed, *READINGS[reading]) for seed in range(n_samples))
    return np.mean(Parallel(n_jobs)(tasks), axis=0)


def run(n_samples):
    header = ["Reading", "Mean (0)", "Spread (1)", "Coverage of the mean", "Of the spread"]
    rows = ((name, *(f"{x:.3f}" for x in averages(name, n_samples))) for name in READINGS)
    table(f"{n_samples} samples of {N} rows, half of them 95% upper limits", header, rows)
