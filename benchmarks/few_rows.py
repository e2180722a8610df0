"""Default 95% intervals of a mean or a slope, and their tests, for few rows with uneven errors.

It uses only public names, so the second table also runs on release 0.2.0.
"""

import warnings
from itertools import product

import numpy as np
from joblib import Parallel, delayed

import hetmix_sklearn
from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture

from .report import table

SPREADS = (0, 0.3, 1, 3)
UNEVEN = {
    "0.05, and twenty of 0.5": np.r_[0.05, np.full(20, 0.5)],
    **{f"{n} from 0.14 to 0.63": np.sqrt(np.linspace(0.02, 0.4, n)) for n in (3, 5, 10)},
}


def designs():
    """The name, the errors and the target of each line. The slope is that between two arms."""
    for name, errors in UNEVEN.items():
        yield name, errors, "mean"
    for n, n_precise, target in product((3, 5, 10, 30), (0, 1, 2), ("mean", "slope")):
        errors = np.where(np.arange(n) < n_precise, 0.001, 1)
        yield f"{n}, of which {n_precise} precise", errors, target


def samples(errors, target, spread, seed, n_samples=1):
    """The model, the rows of all samples, and the key of the estimate, whose truth is 0."""
    spread = spread * np.median(errors[errors > 0.001])
    arms = np.tile(np.arange(len(errors)) % 2, n_samples)[:, None]
    errors = np.tile(errors, n_samples)
    values = np.random.default_rng(seed).normal(0, np.hypot(spread, errors))
    measured = Measurements.from_std(values, errors)
    if target == "slope":
        return RegressionMixture(random_state=0), [arms, measured], "coef"
    return HeteroscedasticGaussianMixture(random_state=0), [measured], "means"


def outcome(errors, target, spread, seed):
    """The intervals with and without the rows."""
    warnings.simplefilter("ignore")
    model, rows, key = samples(errors, target, spread, seed)
    model.fit(*rows)
    return [model.confidence_intervals(*r, parameters=[key])[key].ravel() for r in (rows, ())]


def _cells(n_samples):
    for number, (name, errors, target) in enumerate(designs()):
        by = np.arange(n_samples).repeat(len(errors))
        shares = []
        for j, spread in enumerate(SPREADS):
            model, rows, key = samples(errors, target, spread, (number, j), n_samples)
            found = hetmix_sklearn.fit_each(model, *rows, by=by)
            low, high = found.intervals[key].reshape(-1, 2).T
            shares.append(f"{np.mean((low <= 0) & (high >= 0)):.3f}")
        yield name, target, *shares


def cells(n_samples=1000):
    """Every cell without the rows, from `fit_each`."""
    header = ["Errors", "Of a", *(f"Spread {spread}" for spread in SPREADS)]
    table(f"Coverage without the rows, {n_samples} samples", header, _cells(n_samples))


def _lines(n_samples):
    for number, (name, errors, target) in enumerate(designs()):
        tasks = product(enumerate(SPREADS), range(n_samples))
        found = Parallel(-1)(
            delayed(outcome)(errors, target, spread, (number, j, i)) for (j, spread), i in tasks
        )
        low, high = np.reshape(found, (len(SPREADS), n_samples, 2, 2)).T
        worst = ((low <= 0) & (high >= 0)).mean(axis=1).min(axis=1)
        lengths = np.median((high - low)[..., 0], axis=1)
        yield name, target, *(f"{c:.3f} ({n:.3g})" for c, n in zip(worst, lengths, strict=True))


def null_outcome(kind, n, seed):
    """Whether a right model is widened, and whether one and three true values are rejected."""
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.02, 0.4, (n, 3))
    values = rng.normal(0, np.sqrt(errors + 0.16 * (kind != "fixed effect")))
    if kind == "meta-regression":
        rows = rng.normal(size=(n, 3)), Measurements(values[:, 0], errors[:, 0])
        model = RegressionMixture(random_state=0)
        name = "coef_"
    else:
        rows = (Measurements(values, errors),)
        fixed = 0 if kind == "fixed effect" else None
        model = HeteroscedasticGaussianMixture(fixed_covariances=fixed, random_state=0)
        name = "means_"
    model.fit(*rows)
    one = model.p_value(lambda m: getattr(m, name)[0, 0])
    three = model.p_value(lambda m: getattr(m, name))
    return model.summary().widening is not None, one < 0.05, three < 0.05


def _null_lines(n_samples):
    for kind, n in product(("meta-regression", "three means", "fixed effect"), (10, 30)):
        found = Parallel(-1)(delayed(null_outcome)(kind, n, (n, i)) for i in range(n_samples))
        yield kind, n, *(f"{share:.3f}" for share in np.mean(found, axis=0))


def run(n_samples=1000):
    if hasattr(hetmix_sklearn, "fit_each"):
        cells(n_samples)
    title = f"Worst coverage over spreads of {SPREADS} errors (length at 0), {n_samples} samples"
    table(title, ["Errors", "Of a", "With the rows", "Without"], _lines(n_samples))
    header = ["Model", "Rows", "Widened", "One number rejected", "Three rejected"]
    table(f"Right models at the 5% level, {n_samples} samples", header, _null_lines(n_samples))
