"""Timed calls of the search. Each function takes a size and returns the call to time."""

from functools import partial

import numpy as np
from sklearn.model_selection import GridSearchCV

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    select_n_components,
)

from .gruen_leisch import SEIZURES

_mixture = partial(HeteroscedasticGaussianMixture, backend="numpy", random_state=0)


def three_populations(n_rows, seed=0):
    """Unit populations that lie 5 apart in two features, with errors from 0.2 to 1."""
    rng = np.random.default_rng(seed)
    means = rng.choice([[0, 0], [5, 0], [2.5, 4.33]], n_rows)
    std = rng.uniform(0.2, 1, means.shape)
    return Measurements.from_std(rng.normal(means, np.hypot(1, std)), std)


def choice_of_components(n_rows, seed=0):
    """`select_n_components` from 1 to 6."""
    X = three_populations(n_rows, seed)
    return partial(select_n_components, _mixture(), X, n_components=range(1, 7))


def choice_on_exact_rows(name):
    """Four covariance types and 1 to 9 components, on "diabetes" or "thyroid"."""
    X = np.loadtxt(SEIZURES.with_name(f"{name}.csv"), delimiter=",", skiprows=1)
    models = [_mixture(covariance_type=kind) for kind in ("full", "tied", "diag", "spherical")]
    return lambda: [select_n_components(model, X, n_components=range(1, 10)) for model in models]


def grid_search(n_rows, seed=0):
    """`GridSearchCV` from 1 to 4 components, in five folds."""
    search = GridSearchCV(_mixture(), {"n_components": [1, 2, 3, 4]})
    return partial(search.fit, three_populations(n_rows, seed))


def isochron(n_rows, seed=0):
    """A line with no scatter through ratios with small, correlated errors."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0.1, 5, n_rows)
    std = rng.uniform(0.5, 1.5, (n_rows, 2)) * [0.02, 0.0002]
    errors = std[:, :, None] * std[:, None] * [[1, 0.3], [0.3, 1]]
    noise = np.linalg.cholesky(errors) @ rng.normal(size=(n_rows, 2, 1))
    X = Measurements(np.c_[x, 0.705 + 0.014 * x] + noise[..., 0], errors)
    return partial(ErrorsInVariablesRegression(scatter=0, target=1, random_state=0).fit, X)


def undetermined_slope(n_rows, seed=0):
    """A logistic regression on two covariates whose errors explain all of their spread."""
    rng = np.random.default_rng(seed)
    X = Measurements(rng.normal(size=(n_rows, 2)), 1)
    model = ErrorsInVariablesRegression(family="binomial", random_state=0)
    return partial(model.fit, X, rng.random(n_rows) < 0.5)
