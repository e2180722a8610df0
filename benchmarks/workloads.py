"""Simulated workloads, and a likelihood that shares no code with the package."""

import warnings
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp
from sklearn.exceptions import ConvergenceWarning
from sklearn.mixture import GaussianMixture

from hetmix_sklearn import HeteroscedasticGaussianMixture
from hetmix_sklearn._engine.execution.threads import one_blas_thread, with_threads
from hetmix_sklearn._engine.execution.work import sum_pass


class Shape(NamedTuple):
    n: int
    d: int
    k: int
    noise: float
    spread: float


WORKLOADS = {
    "A": Shape(20000, 1, 3, 4, 4),
    "B": Shape(10000, 2, 4, 0.3, 3),
    "C": Shape(5000, 5, 5, 1, 2),
    "D": Shape(10000, 2, 4, 4, 3),
}


def _wishart_roots(rng, count, d, degrees):
    """F such that F F' is Wishart with mean I."""
    return rng.standard_normal((count, d, degrees)) / np.sqrt(degrees)


def simulate(shape, seed=0):
    """Measured values (n, d) and error covariances (n, d, d)."""
    n, d, k, noise, spread = shape
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.full(k, 8))
    if d == 1:
        means, roots = spread * np.arange(k)[:, None], np.ones((k, 1, 1))
    else:
        means, roots = rng.normal(0, spread, (k, d)), _wishart_roots(rng, k, d, d + 3)
    X, errors = np.empty((n, d)), np.zeros((n, d, d) if noise else (1, d, d))
    for first in range(0, n, 100_000):
        rows = slice(first, min(first + 100_000, n))
        labels = rng.choice(k, rows.stop - first, p=weights)
        for label in range(k):
            draws = rng.standard_normal(((labels == label).sum(), roots.shape[-1]))
            X[rows][labels == label] = means[label] + draws @ roots[label].T
        if noise:
            size = np.sqrt(noise * rng.uniform(0, 2, (len(labels), 1, 1)))
            root = size * _wishart_roots(rng, len(labels), d, d + 2)
            errors[rows] = root @ root.mT
            X[rows] += (root @ rng.standard_normal((len(labels), d + 2, 1)))[..., 0]
    return X, errors


def ridge(n, d=4, seed=0):
    """Workload E: true values along a curve with heavy tails, their measurements and errors."""
    rng, features = np.random.default_rng(seed), np.arange(d)
    place = rng.beta(2, 3, size=(n, 1))
    curve = np.sin(features + (features + 2) * place) + 0.3 * np.cos(
        np.where(features % 2, 14, 7) * place
    )
    true = curve + (0.04 + 0.08 * place) * rng.standard_t(5, size=(n, d))
    stds = 10 ** rng.uniform(-1.7, -0.5, size=(n, 1)) * rng.uniform(0.7, 1.4, size=(n, d))
    apart = abs(features[:, None] - features)
    correlation = np.select([apart == 0, apart == 1], [1, -0.4])
    noise = stds * (rng.normal(size=(n, d)) @ np.linalg.cholesky(correlation).T)
    return true, true + noise, correlation * stds[:, None] * stds[..., None]


def parameters(model):
    return model.weights_, model.means_, model.covariances_


def error_free_start(X, k, max_iter=100):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        return parameters(GaussianMixture(k, max_iter=max_iter, random_state=0).fit(X))


def log_likelihood(X, errors, weights, means, covariances):
    terms = []
    for weight, mean, covariance in zip(weights, means, covariances, strict=True):
        total, residuals = covariance + errors, X - mean
        distance = np.vecdot(residuals, (np.linalg.inv(total) @ residuals[..., None])[..., 0])
        terms.append(np.log(weight) - 0.5 * (np.linalg.slogdet(2 * np.pi * total)[1] + distance))
    return logsumexp(terms, axis=0).sum()


def ours_from(start, **settings):
    weights, means, covariances = start
    return HeteroscedasticGaussianMixture(
        len(weights),
        n_init=1,
        weights_init=weights,
        means_init=means,
        covariances_init=covariances,
        **{"compute_standard_errors": False} | settings,
    )


def sklearn_from(start, **settings):
    weights, means, covariances = start
    return GaussianMixture(
        len(weights),
        weights_init=weights,
        means_init=means,
        precisions_init=np.linalg.inv(covariances),
        reg_covar=0,
        **settings,
    )


def one_pass(X, errors, start, backend="numpy", n_threads=1, information=False):
    """A function that does one E-step and M-step over all the rows."""
    problem = ours_from(start, backend=backend)._problem(X, sample_error_var=errors)
    model, params = problem.model, problem.first_start(0)[None]

    @with_threads(n_threads)
    @one_blas_thread()
    def step():
        sums = sum_pass(model, problem.rows, params, information=information)
        return model.m_step(params, sums, np.ones(1))

    return step


def rough_start(X, k):
    """Any start will do to time a pass."""
    return np.full(k, 1 / k), X[:k], np.tile(np.cov(X.T).reshape(X.shape[1], -1) / 4, (k, 1, 1))
