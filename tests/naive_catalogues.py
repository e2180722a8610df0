"""The likelihood of an incomplete catalogue from its definition, and simulated catalogues.

Nothing in the likelihood comes from the package. Integrals are by fixed rules, so that they can be
differenced; test_integrals.py holds the package to SciPy's adaptive ones.
"""

from functools import cache
from itertools import product

import numpy as np
from naive import locate
from numpy.polynomial.hermite_e import hermegauss
from numpy.polynomial.legendre import leggauss
from scipy import stats
from scipy.special import expit, ndtr
from sklearn.base import clone

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

KEYS = ("weights", "means", "covariances", "error_scale", "background_weight")


def parameters(model):
    return {key: np.array(getattr(model, f"{key}_"), dtype=float) for key in KEYS}


def box_chance(means, covariances, low, high):
    """For stacks (N, c): Gauss-Legendre over the first dimension, of the chance of the others."""
    std = np.sqrt(covariances[:, 0, 0])
    a, b = (low[:, 0] - means[:, 0]) / std, (high[:, 0] - means[:, 0]) / std
    if means.shape[1] == 1:
        return np.where(a > 0, ndtr(-a) - ndtr(-b), ndtr(b) - ndtr(a))
    a, b = np.maximum(a, np.minimum(b, 0) - 8), np.minimum(b, np.maximum(a, 0) + 8)
    slopes = covariances[:, 1:, 0] / std[:, None]
    left = covariances[:, 1:, 1:] - slopes[:, :, None] * slopes[:, None]
    nodes, weights = leggauss(48)
    t = a + (b - a) * (nodes[:, None] + 1) / 2
    shifted = np.concatenate(means[:, 1:] + slopes * t[..., None])
    rest = [np.concatenate([array] * len(nodes)) for array in (left, low[:, 1:], high[:, 1:])]
    return weights @ (stats.norm.pdf(t) * box_chance(shifted, *rest).reshape(t.shape)) * (b - a) / 2


def mean_chance(completeness, means, covariances):
    """By Gauss-Hermite."""
    m = means.shape[1]
    nodes, weights = hermegauss({1: 80, 2: 30, 3: 14}[m])
    points = (
        means[:, None]
        + np.array(list(product(nodes, repeat=m))) @ np.linalg.cholesky(covariances).mT
    )
    weights = np.prod(list(product(weights / weights.sum(), repeat=m)), axis=1)
    return completeness(points.reshape(-1, m)).reshape(len(means), -1) @ weights


def rows_of(X):
    """Values, error covariances, gaps, the ends of the bounds, and those of the limits."""
    n, m = X.shape
    errors = X.error_var if X.error_var.ndim == 3 else X.error_var[..., None] * np.eye(m)
    errors, gaps = np.nan_to_num(np.broadcast_to(errors, (n, m, m))), np.isnan(X.values)
    low, high = X.bounds or (-np.inf, np.inf)
    low, high = np.where(gaps, -np.inf, low), np.where(gaps, np.inf, high)
    upper, lower = (
        gaps & False if f is None else f & ~gaps for f in (X.upper_limit, X.lower_limit)
    )
    ends = np.where(lower, X.values, low), np.where(upper, X.values, high)
    return X.values, errors, gaps, (low, high), upper | lower, ends


def background(model, X):
    """Each row's likelihood and chance of being selected (2, n), given the fitted box."""
    kept, total = model._state["background"], 0
    values, errors, gaps, bounds, limited, ends = rows_of(X)
    std = np.hypot(kept["error_scale"] * np.einsum("naa->na", errors) ** 0.5, kept["softness"])
    nodes, weights = leggauss(400)
    for share, box, blurred in [
        (1 - kept["strays"], kept["box"], kept["blurred"]),
        (kept["strays"], kept["reach"], kept["blurred"] & False),
    ]:

        def density(w, box=box, blurred=blurred):
            below = np.where(blurred[0], ndtr((box[0] - w) / std), 0)
            above = np.where(blurred[1], ndtr((w - box[1]) / std), 0)
            return (1 - below - above) / (box[1] - box[0])

        def mass(low, high, box=box, blurred=blurred):
            low = np.where(np.isinf(low), box[0] - 9 * std * blurred[0], low)
            high = np.where(np.isinf(high), box[1] + 9 * std * blurred[1], high)
            points = low + (high - low) * (nodes[:, None, None] + 1) / 2
            return np.tensordot(weights, density(points), 1) * (high - low).clip(0) / 2

        flat = np.where(gaps, 1, np.where(limited, mass(*ends), density(values))).prod(axis=1)
        chance = np.where(gaps, 1, mass(*bounds)).prod(axis=1)
        if X.completeness is not None:
            points = stats.qmc.Sobol(len(box.T), scramble=False).random(2**14)
            chance = np.full(len(X), X.completeness(stats.qmc.scale(points, *box)).mean())
        total += share * np.array([flat, chance])
    return total


def densities(model, X, params=None):
    """α_k f_k and α_k Z_k of each row, both (n, K), with any background in one more column."""
    params = parameters(model) if params is None else params
    values, errors, gaps, bounds, limited, ends = rows_of(X)
    (n, m), (k, d) = values.shape, params["means"].shape
    spreads = params["covariances"]
    if model.covariance_type in ("diag", "spherical"):
        spreads = spreads.reshape(k, -1, 1) * np.eye(d)
    R = np.broadcast_to(np.eye(d) if X.projection is None else X.projection, (n, m, d))
    f, Z = np.ones((2, n, k))
    for j, (mean, spread) in enumerate(
        zip(params["means"], np.broadcast_to(spreads, (k, d, d)), strict=True)
    ):
        means, totals = R @ mean, R @ spread @ R.mT + params["error_scale"] ** 2 * errors
        for pattern in np.unique(gaps + 2 * limited, axis=0):
            rows = (gaps + 2 * limited == pattern).all(axis=1)
            seen, cut, T = pattern == 0, pattern == 2, totals[rows]
            among, residuals = T[:, seen][:, :, seen], (values - means)[rows][:, seen]
            inverse = np.linalg.inv(among)
            distances = np.einsum("na,nab,nb->n", residuals, inverse, residuals)
            f[rows, j] = np.exp(-distances / 2) / np.sqrt(np.linalg.det(2 * np.pi * among))
            if cut.any():
                cross = T[:, cut][:, :, seen]
                centres = means[rows][:, cut] + np.einsum(
                    "nca,nab,nb->nc", cross, inverse, residuals
                )
                left = T[:, cut][:, :, cut] - cross @ inverse @ cross.mT
                f[rows, j] *= box_chance(centres, left, *(end[rows][:, cut] for end in ends))
        if X.completeness is not None:
            Z[:, j] = mean_chance(X.completeness, means, totals)
        elif (cut := np.isfinite(bounds).any(axis=(0, 1))).any():
            Z[:, j] = box_chance(
                means[:, cut], totals[:, cut][:, :, cut], *(end[:, cut] for end in bounds)
            )
    f, Z = f * params["weights"], Z * params["weights"]
    if model.background:
        flat, chance = params["background_weight"] * background(model, X)
        f, Z = np.c_[f, flat], np.c_[Z, chance]
    if X.completeness is not None:
        f *= X.completeness(np.nan_to_num(values))[:, None]
    return f, Z


def score_samples(model, X, params=None):
    f, Z = densities(model, X, params)
    return np.log(f.sum(axis=1) / Z.sum(axis=1))


def moved(model, steps):
    """The parameters after a step in each of ``parameter_names_``."""
    params = parameters(model)
    for name, step in zip(model.parameter_names_, steps, strict=True):
        key, index = locate(name)
        index = (slice(None), index[1]) if key == "means" and model.shared_means else index
        params[key][index] += step
        if key == "weights" and model.background:
            params["background_weight"] -= step
        elif key == "weights":
            params[key][-1] -= step
        if key == "covariances" and model.covariance_type in ("full", "tied"):
            params[key][(*index[:-2], index[-1], index[-2])] = params[key][index]
    return params


def fades(values):
    return expit((3.5 - values[:, 0]) / 0.7)


def fades_in_all(values):
    return 0.9 * expit(values.sum(axis=1) / values.shape[1] ** 0.5 + 1)


def catalogue(d, *traits, n=300, seed=0, **parameters):
    """An estimator, and two simulated populations with the named traits."""
    rng, many = np.random.default_rng(seed), 4 * n
    labels = rng.random(many) < 0.5
    mixing = np.eye(d) + 0.25 * rng.normal(size=(2, d, d)) * (1 - np.eye(d))
    true = np.einsum("nab,nb->na", mixing[1 * labels], rng.normal(size=(many, d)))
    if parameters.get("shared_means"):
        true *= np.where(labels, 4, 1)[:, None]
    else:
        true = 0.7 * true + 4 / d**0.5 * labels[:, None]
    fields, m = {}, max(d - 1, 1) if "projection" in traits else d
    if "projection" in traits:
        fields["projection"] = np.linalg.qr(rng.normal(size=(many, d, d)))[0][:, :m] * rng.uniform(
            0.7, 1.3, (many, m, 1)
        )
        true = (fields["projection"] @ true[..., None])[..., 0]
    roots = rng.normal(size=(many, m, m + 1)) * np.sqrt(0.25 / (m + 1))
    errors = roots @ roots.mT * (np.eye(m) if "independent" in traits else 1)
    errors = (
        np.broadcast_to(errors[:1] * ("exact" not in traits), errors.shape)
        if {"shared", "exact"} & set(traits)
        else errors
    )
    factor = 1.3 if parameters.get("error_scale") else 1
    values = true + factor * np.einsum(
        "nab,nb->na", np.linalg.cholesky(errors + 1e-300 * np.eye(m)), rng.normal(size=(many, m))
    )
    if parameters.get("background"):
        values = np.where(rng.random((many, 1)) < 0.3, rng.uniform(-4, 7, (many, m)), values)

    low, high, kept = np.full((many, m), -np.inf), np.full((many, m), np.inf), np.ones(many, bool)
    if "cut" in traits:
        low[:, 0] = -0.7
    if "box" in traits:
        low[:], high[:] = -1.2, 4 / d**0.5 + 1.2
    if "own bounds" in traits:
        low[:, 0] = rng.uniform(-2.5, 0, many)
    if "projection" in traits:
        low -= 3
    kept &= ((low < values) & (values < high)).all(axis=1)
    completeness = (
        fades if "fades" in traits else fades_in_all if "fades in all" in traits else None
    )
    if completeness:
        kept &= rng.random(many) < completeness(values)
    if "limits" in traits:
        upper, lower = rng.uniform(-1, 0.3, (many, m)), 4 / d**0.5 + rng.uniform(0, 1.5, (many, m))
        readable = np.arange(m) >= ("fades" in traits)
        fields["upper_limit"], fields["lower_limit"] = (
            (values < upper) & readable,
            (values > lower) & readable,
        )
        values = np.where(
            fields["upper_limit"], upper, np.where(fields["lower_limit"], lower, values)
        )
    if "gaps" in traits:
        gaps = (rng.random((many, m)) < 0.15) & (np.arange(m) >= ("fades" in traits))
        values = np.where(gaps & ~gaps.all(axis=1, keepdims=True), np.nan, values)
    rows = np.flatnonzero(kept)[:n]
    fields = {name: field[rows] for name, field in fields.items()}
    if np.isfinite(low).any():
        fields["bounds"] = low[rows], high[rows]
    errors = np.einsum("naa->na", errors) if "independent" in traits else errors
    X = Measurements(values[rows], errors[rows], completeness=completeness, **fields)
    return HeteroscedasticGaussianMixture(**{"n_components": 2, "random_state": 0} | parameters), X


def tobit(n=300):
    rng = np.random.default_rng(0)
    X, errors = rng.normal(size=(n, 1)), rng.uniform(0, 0.2, n)
    y = np.where(rng.random(n) < 0.5, 2, -1) + X[:, 0] + rng.normal(0, np.sqrt(0.2 + errors))
    upper, lower = y < -1.5, y > 3
    errors[upper & (rng.random(n) < 0.5)] = np.nan
    return X, Measurements(y.clip(-1.5, 3), errors, upper_limit=upper, lower_limit=lower)


BACKGROUND, SCALE, SHARED = (
    {"background": "uniform"},
    {"error_scale": "fit"},
    {"shared_means": True},
)
CATALOGUES = {
    **{
        f"{trait}-{d}d": catalogue(d, trait)
        for trait in ("limits", "cut", "box", "projection", "fades in all")
        for d in (1, 2, 3)
    },
    **{
        f"{trait}-gaps": catalogue(3, trait, "gaps")
        for trait in ("limits", "cut", "projection", "fades", "own bounds")
    },
    **{
        f"{name}-{d}d": catalogue(d, *["gaps"] * (d == 3), **options)
        for name, options in {"background": BACKGROUND, "scale": SCALE, "shared": SHARED}.items()
        for d in (1, 2, 3)
    },
    **{
        f"all-{kind}": catalogue(
            2,
            "limits",
            "box",
            "gaps",
            *["independent"] * (kind == "diag"),
            covariance_type=kind,
            n=500,
            **BACKGROUND,
            **SCALE,
        )
        for kind in ("full", "tied", "diag", "spherical")
    },
    "box-gaps": catalogue(2, "box", "gaps"),
    "box-shared error": catalogue(2, "box", "shared"),
    "limits-exact": catalogue(2, "limits", "exact"),
    "fades-exact": catalogue(2, "fades", "exact"),
    "fades-limits": catalogue(2, "fades", "limits"),
    "fades-background": catalogue(2, "fades", **BACKGROUND),
    "projection-limits-cut-scale": catalogue(
        3, "projection", "limits", "cut", covariance_type="tied", n=600, **SCALE
    ),
    "projection-diag": catalogue(3, "projection", "independent", covariance_type="diag"),
    "shared-limits-diag": catalogue(3, "limits", "independent", covariance_type="diag", **SHARED),
    "scale-given": catalogue(2, "cut", error_scale=1.3),
    "fixed weight": catalogue(1, "cut", fixed_weights=[0.4, np.nan], **BACKGROUND),
}


@cache
def fitted(name):
    """The default fit, and its rows. Callers must change neither."""
    estimator, X = CATALOGUES[name]
    return clone(estimator).fit(X), X
