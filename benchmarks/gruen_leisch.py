"""The two experiments of Grün and Leisch (2004)."""

import warnings
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed

from hetmix_sklearn import RegressionMixture

from .report import table

SEIZURES = Path(__file__).resolve().parents[2] / "shared" / "data" / "seizure.csv"
# Intercept and slope of each line, in order of intercept.
SOLUTIONS = np.array([[[1, -2], [2, 2]], [[1, 3], [2, -3]]])
SHARES = ("solution 1", "solution 2", "only 1", "only 2", "neither", "both")
PAPER = {
    (0.5, "new"): (0.49, 0.46, 0.45, 0.43, 0.05, 0.06),
    (0.5, "bootstrap"): (0.38, 0.41, 0.36, 0.39, 0.20, 0.04),
    (0.6, "new"): (0.74, 0.20, 0.72, 0.18, 0.06, 0.03),
    (0.6, "bootstrap"): (0.58, 0.20, 0.56, 0.18, 0.22, 0.03),
    (0.7, "new"): (0.87, 0.01, 0.87, 0.01, 0.12, 0.00),
    (0.7, "bootstrap"): (0.68, 0.04, 0.66, 0.04, 0.28, 0.01),
}


def simulate(weight, rng):
    """100 rows, half at x = 0 and half at x = 1, from solution 1 with variance 0.1."""
    x = np.repeat([0.0, 1.0], 50)
    intercept, slope = SOLUTIONS[0, (rng.random(100) < weight).astype(int)].T
    return x[:, None], rng.normal(intercept + slope * x, np.sqrt(0.1))


def _ten_runs(X, y, rng):
    """The paper's protocol is ten runs on each sample. A run here is a default fit."""
    found = []
    for _ in range(10):
        model = RegressionMixture(2, compute_standard_errors=False, random_state=rng)
        lines = np.c_[model.fit(X, y).intercept_, model.coef_]
        found.append(np.abs(lines - SOLUTIONS).max(axis=(1, 2)) < 0.25)
    first, second = np.any(found, axis=0)
    ever = [first and not second, second and not first, not (first or second), first and second]
    return [*np.mean(found, axis=0), *ever]


def _data_set(weight, n_resamples, seed):
    """The shares for one data set, together with its resamples."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    X, y = simulate(weight, rng)
    samples = [np.arange(100), *rng.integers(100, size=(n_resamples, 100))]
    return np.mean([_ten_runs(X[rows], y[rows], rng) for rows in samples], axis=0)


def _table_1(n_samples):
    for number, ((weight, kind), printed) in enumerate(PAPER.items()):
        size = 1 if kind == "new" else 50
        shares = np.array(
            Parallel(-1)(
                delayed(_data_set)(weight, size - 1, (2004, number, i))
                for i in range(max(n_samples // size, 2))
            )
        )
        # Resamples of one data set are not independent, so the error is that between data sets.
        errors = shares.std(axis=0, ddof=1) / np.sqrt(len(shares))
        cells = zip(shares.mean(axis=0), errors, printed, strict=True)
        yield (
            weight,
            kind,
            *(f"{ours:.2f} ± {error:.2f} ({paper:.2f})" for ours, error, paper in cells),
        )


def seizures():
    """X, y and the offset. The file is flexmix's `seizure`, with Treatment as 0 or 1."""
    rows = np.genfromtxt(SEIZURES, delimiter=",", names=True)
    treated, log_day = rows["Treatment"], np.log(rows["Day"])
    return np.c_[treated, log_day, treated * log_day], rows["Seizures"], np.log(rows["Hours"])


def _seizure_bootstrap(n_samples):
    X, y, offset = seizures()
    model = RegressionMixture(
        2,
        family="poisson",
        n_bootstrap=n_samples,
        bootstrap="parametric",
        n_jobs=-1,
        random_state=0,
    ).fit(X, y, offset=offset)
    design, samples = np.c_[np.ones(len(X)), X], model.bootstrap_samples_
    curves = samples["intercept"][..., None] + samples["coef"] @ X.T
    names = list(model.parameter_names_)
    for period, days in (("baseline", X[:, 0] == 0), ("treatment", X[:, 0] == 1)):
        ratios = []
        for k in range(2):
            own = [
                names.index(f"intercept[{k}]"),
                *(names.index(f"coef[{k}, {j}]") for j in range(3)),
            ]
            covariance = model.parameter_covariance_[np.ix_(own, own)]
            louis = np.sqrt(np.vecdot(design @ covariance, design))
            ratios.append(f"{np.median((curves[:, k].std(axis=0) / louis)[days]):.2f}")
        yield f"Bootstrap over Louis error of the log rate, {period}", ", ".join(ratios)
    gap = curves[:, 1] - curves[:, 0]
    crossed = gap[:, X[:, 0] == 0].mean(axis=1) * gap[:, X[:, 0] == 1].mean(axis=1) < 0
    yield "Replicates that join low baseline days to high treatment days", f"{crossed.mean():.1%}"
    yield (
        "Shares of the solutions",
        ", ".join(f"{s:.3f}" for s in model.bootstrap_solutions_["share"][:5]),
    )
    yield "Failed replicates", model.bootstrap_n_failed_


def run(n_samples=1000):
    table("Table 1: ours (the paper's)", ["Weight", "Samples", *SHARES], _table_1(n_samples))
    if SEIZURES.exists():
        table(
            "Parametric bootstrap of the seizure fit",
            ["", "Components"],
            _seizure_bootstrap(n_samples),
        )
    else:
        print(f"\nThe seizure experiment is skipped: {SEIZURES} is absent.")
