"""The coverage of a regression's default 95% intervals for true values, and for a slope whose
rows were selected on y or lie among outliers. All rows are simulated."""

import warnings
from itertools import product

import numpy as np
from scipy.special import ndtr

from hetmix_sklearn import Measurements, RegressionMixture

from .report import table

SPREADS = (0.1, 1, 3)
N_NEW = 40


def covered(kind, n, spread, rng):
    """The shares of true values in the posteriors of fitted and of new rows, and in predictions.

    They come by default and then with ``plug_in``.
    """
    k = 2 if kind == "two lines" else 1
    x = rng.uniform(-1, 1, (n + N_NEW, 1))
    true = rng.normal(x[:, 0] + 6 * np.hypot(spread, 1) * (np.arange(len(x)) % k), spread)
    errors = rng.uniform(0.5, 1.5, len(x))
    errors[0] *= 0.001 if kind == "one precise row" else 1
    values = rng.normal(true, errors)
    limit = -0.5 * np.hypot(spread, 1)
    flags = values < limit if kind == "a third are limits" else None
    values = values if flags is None else values.clip(limit)
    y = Measurements.from_std(values, errors, upper_limit=flags)
    model = RegressionMixture(k, n_init=4, random_state=0).fit(x[:n], y[:n])
    shares = []
    for plug_in in (False, True):
        places = model.posterior(x, y, plug_in=plug_in).cdf(true)
        predicted = model.posterior(x[n:], plug_in=plug_in).cdf(true[n:])
        shares += [np.mean(abs(p - 0.5) < 0.475) for p in (places[:n], places[n:], predicted)]
    return shares


def _true_values(n_samples):
    cases = [*product(["errors of 0.5 to 1.5", "one precise row"], (5, 10, 30))]
    for number, (kind, n) in enumerate([*cases, ("a third are limits", 20), ("two lines", 30)]):
        rng = np.random.default_rng(number)
        found = [[covered(kind, n, spread, rng) for _ in range(n_samples)] for spread in SPREADS]
        shares = np.mean(found, axis=1)
        ranges = (f"{each.min():.2f} to {each.max():.2f}" for each in shares.T[:3])
        yield kind, n, *ranges, f"{shares[:, 3:].min():.2f}"


def completeness(values):
    return ndtr(2 * (values[:, 0] - 0.7))


def slope(kind, n, rng):
    """The error of a slope of 1 and of a plain fit's, its standard error, and whether it covers."""
    x = rng.exponential(size=4 * n)
    errors = rng.uniform(0.2, 0.6, len(x))
    values = rng.normal(x, np.hypot(0.5, errors))
    kept = np.ones(len(x), dtype=bool)
    fields = {}
    if kind == "bounds":
        kept = values > 0.7
        fields["bounds"] = (0.7, None)
    elif kind == "completeness":
        kept = rng.random(len(x)) < completeness(values[:, None])
        fields["completeness"] = completeness
    else:
        values = np.where(rng.random(len(x)) < 0.1, rng.uniform(-10, 15, len(x)), values)
    X, values, errors = (column[kept][:n] for column in (x[:, None], values, errors))
    plain = RegressionMixture(compute_standard_errors=False, n_init=1)
    plain.fit(X, values, sample_error_var=errors**2)
    model = RegressionMixture(background=None if fields else "uniform", random_state=0)
    model.fit(X, Measurements.from_std(values, errors, **fields))
    low, high = model.confidence_intervals()["coef"].ravel()
    error = model.standard_errors_["coef"].item()
    return model.coef_.item() - 1, plain.coef_.item() - 1, error, low < 1 < high


def _slopes(n_samples):
    n = 100
    for number, kind in enumerate(["bounds", "completeness", "background"]):
        rng = np.random.default_rng(number)
        bias, ignored, error, share = np.mean([slope(kind, n, rng) for _ in range(n_samples)], 0)
        yield kind, n, f"{ignored:.3f}", f"{bias:.3f}", f"{error:.3f}", f"{share:.3f}"


def run(n_samples=1000):
    warnings.simplefilter("ignore")
    title = f"Coverage of true values over spreads of {SPREADS} errors, {n_samples} samples"
    header = ["Case", "Rows", "Fitted rows", "New rows", "Predictions", "Worst with plug_in"]
    table(title, header, _true_values(n_samples))
    header = ["Case", "Rows", "Bias if ignored", "Bias", "Standard error", "Coverage"]
    table(f"A slope of 1, {n_samples} samples", header, _slopes(n_samples))
