"""The jobs that `waits` times. Each function of a size gives an estimator, and then its rows.

All rows are simulated. Unless stated, three unit populations lie 5 apart, and errors are 0.2 to 1.
"""

from functools import partial

import numpy as np
from scipy.special import expit
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import FunctionTransformer

import hetmix_sklearn as hx
from hetmix_sklearn import Measurements

MEANS = np.array([[0, 0, 0], [5, 0, 2], [2.5, 4.33, -1]])
WINDOW = -1, 6
FIELD = -5, 10
FIELD_SHARE = 0.25

mixture = partial(hx.HeteroscedasticGaussianMixture, backend="numpy", random_state=0)


def measured(true, rng, errors=(0.2, 1), **fields):
    std = rng.uniform(*errors, true.shape)
    return Measurements.from_std(rng.normal(true, std), std, **fields)


def in_window(values):
    return ((values > WINDOW[0]) & (values < WINDOW[1])).all(axis=1)


def smooth(values):
    return expit(values.sum(axis=1) + 1)


def with_hole(values):
    return np.linalg.norm(values - 0.7, axis=1) > 1


def populations(n, d=2, selection=None, fields=None, seed=0, **parameters):
    """n rows that pass a ``selection``. ``fields`` gives more for `Measurements`, from the rows."""
    rng = np.random.default_rng(seed)
    shape = 4 * n, d
    labels = rng.integers(3, size=4 * n)
    true = rng.normal(MEANS[labels, :d])
    if parameters.get("background"):
        true = np.where(rng.random((4 * n, 1)) < FIELD_SHARE, rng.uniform(*FIELD, shape), true)
    std = rng.uniform(0.2, 1, shape)
    values = rng.normal(true, std)
    kept = np.flatnonzero(rng.random(4 * n) < selection(values))[:n] if selection else np.arange(n)
    stated = {"values": values[kept], "std": std[kept]}
    stated |= {"bounds": WINDOW} if selection is in_window else {"completeness": selection}
    stated |= fields(values[kept], labels[kept], rng) if fields else {}
    X = Measurements.from_std(stated.pop("values"), stated.pop("std"), **stated)
    return mixture(**{"n_components": 3, "random_state": seed} | parameters), X


def gaps(values, labels, rng):
    return {"values": np.where(rng.random(values.shape) < 0.1, np.nan, values)}


def limits(values, labels, rng):
    return {"values": values.clip(0), "upper_limit": values < 0}


def covariates(values, labels, rng):
    return {"covariates": rng.normal(size=(len(values), 1))}


def some_labels(values, labels, rng):
    return {"labels": np.where(rng.random(len(labels)) < 0.1, labels, np.nan)}


def projections(values, labels, rng):
    matrices = np.eye(2) + rng.normal(0, 0.2, (len(values), 2, 2))
    return {"values": (matrices @ values[..., None])[..., 0], "projection": matrices}


def with_law(n, law):
    """Two populations in one feature, whose errors are not normal."""
    rng = np.random.default_rng(0)
    true = rng.normal(3 * rng.integers(2, size=n), 0.5)
    std = rng.uniform(0.2, 1, n)
    values = rng.normal(true, std)
    floors = np.where(rng.random(n) < 0.3, np.floor(values), np.nan)
    stated = {
        "normal": lambda: Measurements.from_std(values, std),
        "asymmetric": lambda: Measurements.from_std(values, std, std_above=1.3 * std),
        "dof": lambda: Measurements.from_std(values, std, dof=rng.integers(3, 10, n)),
        "between": lambda: Measurements.from_std(values, std, between=(floors, floors + 1)),
        "log": lambda: Measurements.from_std(rng.normal(np.exp(true), std), std, log=np.e),
        "counts": lambda: Measurements.from_counts(rng.poisson(5 * np.exp(true)), exposure=5),
    }
    return mixture(2), stated[law]()


def without_errors(n):
    """scikit-learn's mixture on the values of `populations`."""
    return GaussianMixture(3, random_state=0), populations(n)[1].values


def searched(n, job=populations):
    model, X = job(n)
    return GridSearchCV(model, {"n_components": [1, 2, 3, 4]}), X


def wrapped(n, wrapper):
    model, X = populations(n)
    return getattr(hx, wrapper)(model), X, np.arange(n) % 2


def studies(n, gap=0, **parameters):
    """Effects with a spread of 0.7, in two populations ``gap`` apart."""
    rng = np.random.default_rng(0)
    true = rng.normal(gap * rng.integers(2, size=n), 0.7)
    return mixture(2 if gap else 1, **parameters), measured(true, rng)


def ages(n):
    rng = np.random.default_rng(0)
    true = 3 + abs(rng.normal(0, 0.8, n)) * (rng.random(n) > 0.3)
    return hx.MinimumAgeModel(random_state=0), measured(true, rng, (0.05, 0.15))


def regression(n, n_components=2, family="gaussian", cut=None, **parameters):
    """Planes in two exact features. A ``cut`` makes y below -1 "bounds" or an "upper_limit"."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3 * n, 2))
    second = rng.integers(n_components, size=3 * n)
    linear = 3 * second + (0.5 - second) * X[:, 0] + 0.05 * X[:, 1]
    model = hx.RegressionMixture(n_components, family=family, random_state=0, **parameters)
    if family == "poisson":
        return model, X[:n], rng.poisson(np.exp(linear[:n]))
    std = rng.uniform(0.2, 1, 3 * n)
    y = rng.normal(linear, np.hypot(0.7, std))
    kept = np.flatnonzero(y > (-1 if cut == "bounds" else -np.inf))[:n]
    stated = {cut: (-1, None) if cut == "bounds" else y[kept] < -1} if cut else {}
    y = y.clip(-1) if cut else y
    return model, X[kept], Measurements.from_std(y[kept], std[kept], **stated)


def line(n, family="gaussian", cut=None, **parameters):
    """A line with a scatter of 0.5 in one noisy covariate.

    A ``cut`` gives x below -1 an "upper_limit", or selects y by "bounds" or a "completeness".
    """
    rng = np.random.default_rng(0)
    x = rng.normal(0, 2, 2 * n)
    x_std, y_std = rng.uniform(0.2, 1, (2, 2 * n))
    w = rng.normal(x, x_std)
    y = rng.normal(1 + 0.5 * x, np.hypot(0.5, y_std))
    chances = {"bounds": y > 0, "completeness": smooth(y[:, None])}.get(cut, 1)
    kept = np.flatnonzero(rng.random(2 * n) < chances)[:n]
    X = Measurements.from_std(w[kept, None], x_std[kept, None])
    if cut == "upper_limit":
        X = Measurements(X.values.clip(-1), X.error_var, upper_limit=X.values < -1)
    model = hx.ErrorsInVariablesRegression(family=family, random_state=0, **parameters)
    if family == "binomial":
        return model, X, rng.random(n) < expit(x[kept])
    of_y = {"bounds": {"bounds": (0, None)}, "completeness": {"completeness": smooth}}
    return model, X, Measurements.from_std(y[kept], y_std[kept], **of_y.get(cut, {}))


def isochron(n):
    """A line with no scatter through ratios with small, correlated errors."""
    rng = np.random.default_rng(0)
    x = rng.uniform(0.1, 5, n)
    std = rng.uniform(0.5, 1.5, (n, 2)) * [0.02, 0.0002]
    errors = std[:, :, None] * std[:, None] * [[1, 0.3], [0.3, 1]]
    noise = np.linalg.cholesky(errors) @ rng.normal(size=(n, 2, 1))
    X = Measurements(np.c_[x, 0.705 + 0.014 * x] + noise[..., 0], errors)
    return hx.ErrorsInVariablesRegression(scatter=0, target=1, random_state=0), X


def undetermined_slope(n):
    """A logistic regression on two covariates whose errors explain all of their spread."""
    rng = np.random.default_rng(0)
    model = hx.ErrorsInVariablesRegression(family="binomial", random_state=0)
    return model, Measurements(rng.normal(size=(n, 2)), 1), rng.random(n) < 0.5


def grid_of_spreads(n, n_free=0, **parameters):
    """Sparse effects under 16 normals about 0, of which the last ``n_free`` have free spreads."""
    rng = np.random.default_rng(0)
    effects = rng.laplace(size=n) * (rng.random(n) < 0.2)
    variances = np.r_[0, np.geomspace(0.1, 10, 15)] ** 2
    variances[16 - n_free :] = np.nan
    model = mixture(16, fixed_means=0, fixed_covariances=variances, **parameters)
    return model, measured(effects, rng, (0.3, 1))


def grid_of_covariances(n, **parameters):
    """Twelve patterns of five effects at thirteen scales, and a point mass."""
    rng = np.random.default_rng(0)
    shared = [(1 - r) * np.eye(5) + r for r in (0, 0.25, 0.5, 0.75, 1)]
    directions = [*np.eye(5), [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]
    patterns = np.array(shared + [np.outer(v, v) for v in directions])
    scaled = np.kron(np.geomspace(0.1, 6.4, 13)[:, None, None] ** 2, patterns)
    covariances = np.concatenate([np.zeros((1, 5, 5)), scaled])
    effects = rng.normal(size=(n, 1)) * rng.choice([0, 1, 2], (n, 1))
    effects = effects * np.array([*directions, np.ones(5)])[rng.integers(8, size=n)]
    model = mixture(157, fixed_means=0, fixed_covariances=covariances, **parameters)
    return model, measured(effects, rng)


def grid_of_points(n, **parameters):
    points = np.stack(np.meshgrid(*[np.linspace(-4, 9, 30)] * 2), axis=-1).reshape(-1, 2)
    return populations(n, n_components=900, fixed_means=points, fixed_covariances=0, **parameters)


def logarithm(n):
    values = np.random.default_rng(0).lognormal(size=(n, 3))
    step = hx.PropagateErrors(FunctionTransformer(np.log), linearize=True)
    return step, Measurements.from_std(values, 0.05 * values)


def plain_logarithm(n):
    return FunctionTransformer(np.log), logarithm(n)[1].values


def columns(n):
    return hx.AttachErrors([0, 1], std=[2, 3]), np.random.default_rng(0).random((n, 4))
