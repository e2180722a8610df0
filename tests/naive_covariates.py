"""The likelihood of covariates and labels from its definition, and simulated rows."""

import numpy as np
from naive_catalogues import background, box_chance, mean_chance, rows_of
from scipy import stats
from scipy.special import softmax

from hetmix_sklearn import Measurements


def parameters(model):
    keys = [key for key in model.standard_errors_ if key != "stds"]
    return {key: np.array(getattr(model, f"{key}_"), dtype=float) for key in keys}


def terms(model, X, listed, pooled):
    """The centred covariates (n, d, p), with the logarithm of the errors if the model has it."""
    n, d = X.shape
    columns = np.empty((n, 0)) if listed is None else X.covariates[:, listed]
    columns = np.repeat((columns - columns.mean(axis=0))[:, None], d, axis=1)
    if not model.error_trend:
        return columns
    variances = np.einsum("naa->na", rows_of(X)[1])
    logs = np.log(np.where(np.isnan(X.values), np.nan, variances)) / 2
    logs = np.nan_to_num(logs - np.nanmean(logs, axis=0))
    if pooled:
        logs[:] = logs.mean(axis=1, keepdims=True)
    return np.dstack([columns, logs])


def populations(model, X, theta):
    """The weights (n, K), with any background's last; means (K, n, d); covariances (K, n, d, d)."""
    k, d = theta["means"].shape
    means = np.repeat(theta["means"][:, None], len(X), axis=1)
    if "mean_coef" in theta:
        design = terms(model, X, model.mean_covariates, pooled=False)
        means += np.einsum("kap,nap->kna", theta["mean_coef"], design)
    covariances = theta["covariances"]
    if model.covariance_type in ("diag", "spherical"):
        covariances = covariances.reshape(k, -1, 1) * np.eye(d)
    stretch = np.ones(means.shape)
    if "spread_coef" in theta:
        design = terms(model, X, model.spread_covariates, model.covariance_type == "spherical")
        stretch = np.exp(np.einsum("kap,nap->kna", theta["spread_coef"], design))
    covariances = np.broadcast_to(covariances, (k, d, d))[:, None]
    covariances = covariances * stretch[..., None] * stretch[..., None, :]

    fixed = np.full(k + bool(model.background), np.nan)
    if model.fixed_weights is not None:
        fixed[:k] = model.fixed_weights
    free = np.isnan(fixed)
    if "weight_coef" in theta:
        design = terms(model, X, model.weight_covariates, pooled=True)[:, 0]
        logits = theta["weight_intercept"] + design @ theta["weight_coef"].T
        if model.background:
            logits = np.c_[
                logits, theta["background_intercept"] + design @ theta["background_coef"]
            ]
        shares = softmax(np.where(free, logits, -np.inf), axis=1)
        return np.where(free, shares * (1 - np.nansum(fixed)), fixed), means, covariances
    weights = np.resize(theta["weights"], len(fixed))
    last = np.flatnonzero(free)[-1]
    weights[last] += 1 - weights.sum()
    return np.tile(weights, (len(X), 1)), means, covariances


def _density(values, means, totals, hidden, limited, ends):
    """Of rows with the same gaps and limits: that of the values, times the chance of the limits."""
    seen = ~hidden
    residuals = (values - means)[:, seen]
    root = np.linalg.cholesky(totals[:, seen][:, :, seen])
    white = np.linalg.solve(root, residuals[..., None])
    density = stats.norm.pdf(white).prod(axis=(1, 2)) / np.einsum("naa->na", root).prod(axis=1)
    if not limited.any():
        return density
    gain = np.linalg.solve(root, totals[:, seen][:, :, limited]).mT
    centres = means[:, limited] + (gain @ white)[..., 0]
    left = totals[:, limited][:, :, limited] - gain @ gain.mT
    return density * box_chance(centres, left, *(end[:, limited] for end in ends))


def joint(model, X, theta):
    """α_k f_k of each row (n, K), which is 0 where its label denies k; its chance of selection."""
    values, errors, gaps, bounds, limited, ends = rows_of(X)
    weights, means, covariances = populations(model, X, theta)
    if X.projection is not None:
        means = (X.projection @ means[..., None])[..., 0]
        covariances = X.projection @ covariances @ X.projection.mT
    totals = covariances + errors * theta.get("error_scale", model.error_scale_) ** 2
    densities, chances = np.ones((2, *weights.shape))
    patterns = np.c_[gaps | limited, limited]
    cut = np.isfinite(bounds).any(axis=(0, 1))
    for k, (mean, total) in enumerate(zip(means, totals, strict=True)):
        for pattern in np.unique(patterns, axis=0):
            own = (patterns == pattern).all(axis=1)
            own_ends = [end[own] for end in ends]
            flags = np.split(pattern, 2)
            densities[own, k] = _density(values[own], mean[own], total[own], *flags, own_ends)
        if cut.any():
            window = (end[:, cut] for end in bounds)
            chances[:, k] = box_chance(mean[:, cut], total[:, cut][:, :, cut], *window)
        if X.completeness:
            chances[:, k] = mean_chance(X.completeness, mean, total)
            densities[:, k] *= X.completeness(values)
    if model.background:
        densities[:, -1], chances[:, -1] = background(model, X)
    if X.labels is not None:
        numbers = np.r_[range(len(means)), -1][: weights.shape[1]]
        densities *= np.isnan(X.labels)[:, None] | (X.labels[:, None] == numbers)
    return weights * densities, (weights * chances).sum(axis=1)


def log_likelihoods(model, X, theta):
    densities, chances = joint(model, X, theta)
    return np.log(densities.sum(axis=1) / chances)


def moved(model, theta, step):
    """The parameters after a step in the order of ``parameter_names_``, with their repeats."""
    theta = {key: value.copy() for key, value in theta.items()}
    for name, change in zip(model.parameter_names_, step, strict=True):
        key, _, position = name.removesuffix("]").partition("[")
        index = [int(i) for i in position.split(",") if i]
        shared = {
            "means": model.shared_means,
            "mean_coef": model.shared_means,
            "spread_coef": model.covariance_type == "tied",
        }
        if shared.get(key):
            index[0] = slice(None)
        if key == "spread_coef" and model.covariance_type == "spherical":
            index[1] = slice(None)
        theta[key][*index] += change
        if key == "covariances" and model.covariance_type in ("full", "tied"):
            theta[key][*index[:-2], index[-1], index[-2]] = theta[key][*index]
    return theta


def simulate(n=300, seed=0, holds=(), apart=5.0):
    """Two populations in two features, in which all follows two covariates; and the true labels."""
    rng = np.random.default_rng(seed)
    covariates = rng.normal(size=(n, 2))
    labels = (rng.logistic(size=n) < covariates[:, 1]).astype(int)
    true = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 1]], n) * np.exp(
        0.2 * covariates[:, :1]
    )
    true *= np.where(labels, 1, 1 if apart else 4)[:, None]
    true += apart * labels[:, None] + covariates @ [[0.8, -0.3], [0.2, 0.5]]
    if "field" in holds:
        labels[: n // 4] = -1
        true[: n // 4] = rng.uniform(-12, 17, (n // 4, 2))
    fields = {}
    if "projection" in holds:
        fields["projection"] = np.eye(2) + 0.2 * rng.normal(size=(n, 2, 2))
        true = (fields["projection"] @ true[..., None])[..., 0]
    std = 0.5 * rng.lognormal(0, 0.5, (n, 2)).clip(max=3)
    std = np.full((1, 2), 0.5) if "one error" in holds else std
    rho = 0.5 * ("correlated" in holds)
    values = true + std * rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], n)
    kept = np.ones(n, dtype=bool)
    if "bounds" in holds:
        fields["bounds"] = [-1, None], [None, None]
        kept = values[:, 0] > -1
    if "completeness" in holds:
        fields["completeness"] = completeness
        kept = rng.random(n) < completeness(values)
    if "limits" in holds:
        fields["upper_limit"] = (values < 0) & (rng.random((n, 2)) < 0.4)
        values[fields["upper_limit"]] = 0
    if "gaps" in holds:
        values[rng.random(n) < 0.15, 1] = np.nan
    if "labels" in holds:
        # Against the order of the means, so that sorting the components would show.
        fields["labels"] = np.where(rng.random(n) < 0.05, np.array([1, 0, -1])[labels], np.nan)
    if "no covariates" not in holds:
        fields["covariates"] = covariates
    return Measurements.from_std(values, std, rho or None, **fields)[kept]


def completeness(values):
    return stats.norm.cdf(values[:, 0] / 3 + 0.5)
