"""Bias and coverage on incomplete catalogues, each of one simulated population."""

import warnings

import numpy as np
from joblib import Parallel, delayed
from scipy.special import expit

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, select_n_components

from .report import table

N = 1000
NORMAL = {"means[0, 0]": 0, "covariances[0, 0, 0]": 1}
VELOCITIES = np.array([[1.5, 0.4, 0], [0.4, 1, -0.2], [0, -0.2, 0.6]])


def _measured(rng, n=N, scale=1, most=0.5):
    errors = rng.uniform(0.01, most, n)
    return rng.normal(0, np.sqrt(1 + scale**2 * errors)), errors


def censored(rng):
    values, errors = _measured(rng)
    return Measurements(np.maximum(values, -0.59), errors, upper_limit=values < -0.59), {}, NORMAL


def cut(rng):
    values, errors = _measured(rng, int(N / 0.6))
    return Measurements(values, errors, bounds=(-0.28, None))[values > -0.28], {}, NORMAL


def _fades(values):
    return expit((0.5 - values[:, 0]) / 0.4)


def fading(rng):
    X = Measurements(*_measured(rng, int(N / 0.65)), completeness=_fades)
    return X[rng.random(len(X)) < _fades(X.values)], {}, NORMAL


def tangential(rng):
    sky = np.linalg.qr(rng.normal(size=(N, 3, 3)))[0].mT[:, :2]
    true, errors = (
        rng.multivariate_normal([1, 0, -2], VELOCITIES, N),
        rng.uniform(0.01, 0.5, (N, 2)),
    )
    X = Measurements(
        rng.normal(np.vecdot(sky, true[:, None]), np.sqrt(errors)), errors, projection=sky
    )
    return X, {}, {"means[0, 2]": -2, "covariances[0, 0, 0]": 1.5, "covariances[0, 1, 0]": 0.4}


def understated(rng):
    X = Measurements(*_measured(rng, scale=1.3, most=2))
    return X, {"error_scale": "fit"}, NORMAL | {"error_scale": 1.3}


DESIGNS = {
    "30% are upper limits": censored,
    "40% are cut": cut,
    "a smooth completeness loses 35%": fading,
    "tangential velocities only": tangential,
    "errors 1.3 times those stated": understated,
}


def _at(arrays, name):
    key, _, position = name.removesuffix("]").partition("[")
    return np.asarray(arrays(key))[tuple(map(int, position.split(","))) if position else ()]


def _one(design, seed):
    """For each parameter its truth, estimate, standard error and whether the interval covers."""
    X, parameters, truths = design(np.random.default_rng(seed))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = HeteroscedasticGaussianMixture(random_state=0, **parameters).fit(X)
    intervals, found = model.confidence_intervals(X, parameters=list(truths)), {}
    for name, truth in truths.items():
        low, high = _at(intervals.get, name)
        estimate = _at(lambda key: getattr(model, f"{key}_"), name)
        found[name] = truth, estimate, _at(model.standard_errors_.get, name), low <= truth <= high
    return found


def calibration(design, n_samples, n_jobs=-1):
    """By parameter: the truth, the mean estimate, its bias in standard errors, and the coverage."""
    samples = Parallel(n_jobs)(delayed(_one)(design, seed) for seed in range(n_samples))
    for name in samples[0]:
        truth, estimates, errors, covered = np.transpose([sample[name] for sample in samples])
        bias = (estimates.mean() - truth[0]) / np.nanmedian(errors)
        yield name, truth[0], estimates.mean(), bias, covered.mean()


def _cluster(seed):
    """Its number and spread over the true ones, with a background and with a second component."""
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.01, 0.1, (3000, 2))
    values = np.r_[rng.normal([3, 6], np.sqrt(0.25 + errors[:1000])), rng.uniform(0, 10, (2000, 2))]
    found = []
    for k, background in (1, "uniform"), (2, None):
        model = HeteroscedasticGaussianMixture(k, background=background, random_state=0)
        model.fit(Measurements(values, errors))
        spreads = np.linalg.det(model.covariances_) ** 0.25
        found += [3 * model.weights_[spreads.argmin()], spreads.min() / 0.5]
    return found


def _chosen(seed):
    X = cut(np.random.default_rng(seed))[0]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return [
            select_n_components(
                HeteroscedasticGaussianMixture(random_state=0), rows, n_components=[1, 2, 3]
            ).best_n_components
            for rows in (X, Measurements(X.values, X.error_var))
        ]


def run(n_samples):
    rows = (
        (label, f"`{name}`", f"{truth:g}", f"{mean:.3f}", f"{bias:.2f}", f"{coverage:.3f}")
        for label, design in DESIGNS.items()
        for name, truth, mean, bias, coverage in calibration(design, n_samples)
    )
    header = ["Catalogue", "Parameter", "Truth", "Mean estimate", "Bias / SE", "Coverage"]
    table(f"{n_samples} samples of about {N} rows", header, rows)

    seeds = range(n_samples // 10)
    ratios = np.reshape(Parallel(-1)(map(delayed(_cluster), seeds)), (-1, 2, 2))
    rows = (
        (
            label,
            *(f"{a.mean():.3f} ± {a.std():.3f}" for a in each.T),
            f"{(abs(each - 1) < 0.05).all(axis=1).mean():.2f}",
        )
        for label, each in zip(
            ("a background", "a second component"), ratios.swapaxes(0, 1), strict=True
        )
    )
    table(
        f"A cluster in a box, {len(seeds)} samples",
        ["The field is", "Members", "Spread", "Both within 5%"],
        rows,
    )
    ones = np.mean(np.equal(Parallel(-1)(map(delayed(_chosen), seeds)), 1), axis=0)
    table(f"BIC picks one cut population, {len(seeds)} samples", ["With bounds", "Without"], [ones])
