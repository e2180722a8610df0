"""The models, written slowly from their definitions. Nothing here comes from the package.

``params`` is a dict keyed like ``standard_errors_``, and ``data`` holds the arguments of `fit`.
"""

from itertools import combinations_with_replacement

import numpy as np
from scipy import stats
from scipy.special import expit, log_softmax, logsumexp, softmax

NAMES = ("weights", "means", "covariances", "intercept", "coef", "dispersion")


def parameters(model):
    names = (*NAMES, "weight_intercept", "weight_coef")
    return {name: getattr(model, f"{name}_") for name in names if hasattr(model, f"{name}_")}


def covariance_matrices(model, covariances=None):
    """(K, d, d), whatever the covariance type."""
    covariances = model.covariances_ if covariances is None else covariances
    k, d = model.means_.shape
    if model.covariance_type in ("full", "tied"):
        return np.broadcast_to(covariances, (k, d, d))
    return np.array([np.eye(d) * variances for variances in covariances])


def measurements(X, sample_error_var=None, **_):
    """Values (n, d), error covariances (n, d, d), and which entries were observed (n, d)."""
    X = np.reshape(X, (len(X), -1))
    n, d = X.shape
    errors = np.asarray(0.0 if sample_error_var is None else sample_error_var)
    if errors.ndim < 3:
        variances = errors.reshape(-1, 1) if errors.ndim < 2 else errors
        errors = np.where(np.eye(d), variances[:, None, :], 0)
    errors = np.broadcast_to(errors, (n, d, d))
    return X, errors, ~np.isnan(X) & (np.einsum("naa->na", errors) != np.inf)


def posterior(model, value, error, seen):
    """For one row: log α_k f_k (K,), and the true value's mean and covariance under each k."""
    joint, means, covariances = np.log(model.weights_), [], []
    for k, (mean, spread) in enumerate(zip(model.means_, covariance_matrices(model), strict=True)):
        total = (spread + error)[np.ix_(seen, seen)]
        if seen.any():
            joint[k] += stats.multivariate_normal.logpdf(value[seen], mean[seen], total)
        gain = spread[:, seen] @ np.linalg.inv(total)
        means.append(mean + gain @ (value - mean)[seen])
        covariances.append(spread - gain @ spread[seen])
    return joint, np.array(means), np.array(covariances)


def posteriors(model, **data):
    """`posterior` for each row, stacked."""
    rows = [posterior(model, *row) for row in zip(*measurements(**data), strict=True)]
    return tuple(np.array(part) for part in zip(*rows, strict=True))


def denoise(model, **data):
    joint, means, covariances = posteriors(model, **data)
    memberships = softmax(joint, axis=1)
    mean = np.einsum("nk,nka->na", memberships, means)
    gaps = means - mean[:, None]
    scatter = covariances + gaps[..., :, None] * gaps[..., None, :]
    return mean, np.einsum("nk,nkab->nab", memberships, scatter)


def _gaussian_joint(model, params, data):
    """The first result of `posteriors`, fast enough for finite differences."""
    X, errors, seen = measurements(**data)
    totals = covariance_matrices(model, params["covariances"]) + errors[:, None]
    # A missing feature becomes an independent standard normal at 0, with its constant left out.
    totals = np.where(seen[:, None, :, None] & seen[:, None, None, :], totals, np.eye(X.shape[1]))
    gaps = np.where(seen[:, None], X[:, None] - params["means"], 0)
    distances = (gaps * np.linalg.solve(totals, gaps[..., None])[..., 0]).sum(axis=-1)
    constants = np.log(2 * np.pi) * seen.sum(axis=1, keepdims=True)
    return np.log(params["weights"]) - (constants + np.linalg.slogdet(totals)[1] + distances) / 2


def responses(family, params, X, offset=0, trials=1, sample_error_var=0, **_):
    """The SciPy distribution of y for each row and component, as (distribution, arguments)."""
    eta = np.reshape(offset, (-1, 1)) + params["intercept"] + X @ params["coef"].T
    phi, errors = params["dispersion"], np.reshape(sample_error_var, (-1, 1))
    if family == "gaussian":
        return stats.norm, (eta, np.sqrt(phi + errors))
    if family == "poisson":
        return stats.poisson, (np.exp(eta),)
    if family == "negative_binomial":
        return stats.nbinom, (1 / phi, 1 / (1 + phi * np.exp(eta)))
    if family == "binomial":
        return stats.binom, (np.reshape(trials, (-1, 1)), expit(eta))
    return stats.gamma, (1 / phi, 0, np.exp(eta) * phi)


def log_priors(model, params, X):
    """The log mixing weights of a regression, (n, K)."""
    if model.weight_features is None:
        return np.tile(np.log(params["weights"]), (len(X), 1))
    odds = params["weight_intercept"] + X[:, model.weight_features] @ params["weight_coef"].T
    return log_softmax(odds, axis=1)


def units(model, data, params=None):
    """log α_k f_k of each row or group, how often each counts, and the unit of each row."""
    params = parameters(model) if params is None else params
    n = len(data["X"])
    weight = data.get("sample_weight", np.ones(n))
    if "means" in params:
        return _gaussian_joint(model, params, data), weight, np.arange(n)
    law, arguments = responses(model.family, params, **data)
    density = (law.logpmf if hasattr(law, "logpmf") else law.logpdf)(data["y"][:, None], *arguments)
    priors = log_priors(model, params, data["X"])
    if "groups" not in data:
        return priors + density, weight, np.arange(n)
    _, firsts, codes = np.unique(data["groups"], return_index=True, return_inverse=True)
    members = (codes == np.arange(len(firsts))[:, None]) * weight
    return priors[firsts] + members @ density, members.any(axis=1), codes


def log_likelihood(model, data, params=None):
    joint, counts, _ = units(model, data, params)
    return np.logaddexp.reduce(joint, axis=1) @ counts


def score_samples(model, data):
    joint, _, codes = units(model, data)
    return (logsumexp(joint, axis=1) / np.bincount(codes))[codes]


def memberships(model, data):
    joint, _, codes = units(model, data)
    return softmax(joint, axis=1)[codes]


def locate(name):
    """``"means[1, 0]"`` as ``("means", (1, 0))``."""
    key, _, position = name.removesuffix("]").partition("[")
    return key, tuple(map(int, position.split(","))) if position else ()


def moved(model, names, steps):
    """The fitted parameters after a step in each named one, with their constraints kept."""
    params = {key: np.array(value) for key, value in parameters(model).items()}
    for name, step in zip(names, steps, strict=True):
        key, index = locate(name)
        if key == "coef" and index[1] in (model.shared_features or ()):
            index = slice(None), index[1]
        params[key][index] += step
        if key == "weights":
            fixed = getattr(model, "fixed_weights", None)
            params[key][-1 if fixed is None else np.flatnonzero(np.isnan(fixed))[-1]] -= step
        if key == "covariances" and model.covariance_type in ("full", "tied"):
            params[key][(*index[:-2], index[-1], index[-2])] = params[key][index]
    return params


def derivatives(model, data, names=None, step=2e-4):
    """The gradient and the negated Hessian in the named parameters, by central differences."""
    names = model.parameter_names_ if names is None else names

    def height(steps):
        return log_likelihood(model, data, moved(model, names, steps))

    axes = step * np.eye(len(names))
    gradient = np.array([height(axis) - height(-axis) for axis in axes]) / (2 * step)
    information = np.empty(axes.shape)
    for i, j in combinations_with_replacement(range(len(names)), 2):
        same, opposite = axes[i] + axes[j], axes[i] - axes[j]
        bend = height(same) + height(-same) - height(opposite) - height(-opposite)
        information[i, j] = information[j, i] = -bend / (2 * step) ** 2
    return gradient, information


def standard_errors(model, X, covariance, step=1e-6):
    """The delta method, for every entry of ``standard_errors_``."""
    names = model.parameter_names_

    def estimates(steps):
        params = moved(model, names, steps)
        if "covariances" in params:
            matrices = covariance_matrices(model, params["covariances"])
            params["stds"] = np.sqrt(np.einsum("kaa->ka", matrices))
        if "weight_coef" in params:
            params["weights"] = np.exp(log_priors(model, params, X)).mean(axis=0)
        return params

    pairs = [(estimates(axis), estimates(-axis)) for axis in step * np.eye(len(names))]
    errors = {}
    for key in pairs[0][0]:
        slopes = np.array([up[key] - down[key] for up, down in pairs]) / (2 * step)
        errors[key] = np.sqrt(np.einsum("i...,ij,j...->...", slopes, covariance, slopes))
    return errors
