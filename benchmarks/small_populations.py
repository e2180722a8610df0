"""Whether a default fit finds one compact population among many rows, and each of many."""

import warnings
from itertools import count, cycle

import numpy as np
from joblib import Parallel, delayed
from scipy.optimize import brentq
from scipy.special import logsumexp

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

from .report import table
from .workloads import ours_from

SIZES = (3000, 30_000, 300_000)
LEAST_GAIN, MOST_GAIN = 30, 45
WIDTH_OF_THE_FIELD = 6
# The number of populations, of features and of rows.
CROWDED = ((16, 7, 3000), (32, 3, 30_000), (64, 5, 6000))


def _log_normal(values, std, mean, covariance):
    total = covariance + np.square(std)[:, None] * np.eye(len(mean))
    gaps = values - mean
    distances = np.vecdot(gaps, np.linalg.solve(total, gaps[..., None])[..., 0])
    return -(np.linalg.slogdet(2 * np.pi * total)[1] + distances) / 2


def _covariance(rng, d):
    """Its axes point anywhere, and have lengths from 0.7 to 1.4."""
    root = np.linalg.qr(rng.normal(size=(d, d)))[0] * 2 ** rng.uniform(-0.5, 0.5, d)
    return root @ root.T


def compact_population(n, d, n_broad, rng):
    """Rows with a compact population, and the true weights, means and covariances.

    It lies among ``n_broad`` components of about unit spread or, without any, on a flat field. Its
    own spread is 0.01 to 0.2, and errors differ tenfold. Its size is set for the gain to expect.
    """
    spread = np.exp(rng.uniform(np.log(0.01), np.log(0.2)))
    means = [*rng.normal(0, 2, (n_broad, d))]
    covariances = [_covariance(rng, d) for _ in means]
    weights = rng.dirichlet(np.full(n_broad, 5))
    if n_broad:
        means.append(rng.multivariate_normal(means[0], covariances[0]))
    else:
        means.append(WIDTH_OF_THE_FIELD * rng.uniform(0.1, 0.9, d))
    covariances.append(spread**2 * _covariance(rng, d))

    def errors(size):
        return spread * 10 ** rng.uniform(-0.7, 0.3, (size, d))

    def draw(k, size):
        std = errors(size)
        return rng.normal(rng.multivariate_normal(means[k], covariances[k], size), std), std

    members = draw(-1, 2000)
    logs = [_log_normal(*members, *each) for each in zip(means, covariances, strict=True)]
    log_field = -d * np.log(WIDTH_OF_THE_FIELD)
    if n_broad:
        log_field = logsumexp(logs[:-1], axis=0, b=weights[:, None])

    def expected_gain(size):
        contrast = size / n * np.exp(logs[-1] - log_field)
        return size * np.mean((1 + 1 / contrast) * np.log1p(contrast) - 1)

    size = max(round(brentq(lambda size: expected_gain(size) - LEAST_GAIN, 0.1, n)), 2 * d + 2)
    parts = [draw(k, rows) for k, rows in enumerate(rng.multinomial(n, weights) if n_broad else [])]
    parts = parts or [(rng.uniform(0, WIDTH_OF_THE_FIELD, (n, d)), errors(n))]
    values, std = map(np.concatenate, zip(*parts, draw(-1, size), strict=True))
    bounds = None if n_broad else (0, WIDTH_OF_THE_FIELD)
    kept = np.flatnonzero(((values > 0) & (values < WIDTH_OF_THE_FIELD)).all(axis=1) | n_broad)
    kept = rng.permutation(kept)
    X = Measurements.from_std(values[kept], std[kept], bounds=bounds)
    return X, (np.r_[n * weights, size] / (n + size), np.array(means), np.array(covariances))


def barely_visible(n, d, n_broad, seed):
    """A sample whose compact population gains 30 to 45; the settings; the height to reach."""
    for attempt in count():
        rng = np.random.default_rng([n, d, n_broad, seed, attempt])
        X, (weights, means, covariances) = compact_population(n, d, n_broad, rng)
        settings = {"background": None if n_broad else "uniform", "compute_standard_errors": False}
        goal = ours_from((weights, means, covariances), tol=0.01, **settings).fit(X)
        without = -len(X) * d * np.log(WIDTH_OF_THE_FIELD)
        if n_broad:
            broad = weights[:-1] / weights[:-1].sum(), means[:-1], covariances[:-1]
            without = ours_from(broad, tol=0.01).fit(X).log_likelihood_
        if LEAST_GAIN <= goal.log_likelihood_ - without <= MOST_GAIN:
            return X, settings, goal.log_likelihood_


def _finds_compact(n, d, n_broad, seed):
    warnings.simplefilter("ignore")
    X, settings, goal = barely_visible(n, d, n_broad, seed)
    model = HeteroscedasticGaussianMixture(n_broad + 1, random_state=seed, **settings)
    return model.fit(X).log_likelihood_ > goal - 3


def distinct_populations(k, d, n, seed):
    """Rows of populations whose weights differ 20-fold and spreads 4.5-fold, and the truth."""
    rng = np.random.default_rng([k, d, n, seed])
    weights = np.geomspace(1, 0.05, k)
    weights /= weights.sum()
    means = rng.uniform(0, 8 * k ** (1 / d), (k, d))
    spreads = np.exp(rng.uniform(-1, 0.5, k))
    labels = rng.choice(k, n, p=weights)
    std = np.exp(rng.uniform(np.log(0.1), np.log(0.7), (n, d)))
    X = Measurements.from_std(rng.normal(means[labels], np.hypot(spreads[labels, None], std)), std)
    return X, (weights, means, spreads[:, None, None] ** 2 * np.eye(d))


def _shortfall(k, d, n, seed):
    warnings.simplefilter("ignore")
    X, truth = distinct_populations(k, d, n, seed)
    default = HeteroscedasticGaussianMixture(k, compute_standard_errors=False, random_state=seed)
    return ours_from(truth).fit(X).log_likelihood_ - default.fit(X).log_likelihood_


def _compact_rows(n_samples):
    for n_broad in range(4):
        # Bounds in more than two features are slow to integrate.
        features = cycle((1, 2, 3, 4) if n_broad else (1, 2))
        samples = list(zip(features, range(n_samples), strict=False))
        found = [
            sum(Parallel(-1)(delayed(_finds_compact)(n, d, n_broad, seed) for d, seed in samples))
            for n in SIZES
        ]
        yield f"{n_broad} broad" if n_broad else "A background", *found


def _crowded_rows(n_samples):
    for case in CROWDED:
        gaps = np.array(Parallel(-1)(delayed(_shortfall)(*case, s) for s in range(n_samples)))
        yield *case, sum(gaps < 10), f"{gaps.max():.1f}"


def run(n_samples=1000):
    n_samples = max(n_samples // 100, 1)
    title = f"A compact population is found, in {n_samples} samples"
    table(title, ["Beside", *(f"{n:,} rows" for n in SIZES)], _compact_rows(n_samples))
    header = ["Populations", "Features", "Rows", f"Within 10, of {n_samples}", "Worst shortfall"]
    table("Distinct populations, beside a start at the truth", header, _crowded_rows(n_samples))
