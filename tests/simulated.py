"""Simulated data for every model, each with a clear maximum away from all boundaries."""

import warnings
from functools import cache
from typing import NamedTuple

import naive
import numpy as np
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator, clone

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")
FAMILIES = ("gaussian", "poisson", "negative_binomial", "binomial", "gamma")


class Case(NamedTuple):
    """An unfitted estimator, and the arguments of its `fit`."""

    estimator: BaseEstimator
    data: dict

    def fit(self, **parameters):
        return clone(self.estimator).set_params(**parameters).fit(**self.data)

    def fit_quietly(self, **parameters):
        """Without the estimator's own warnings, which stay in ``diagnostics_``."""
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            return self.fit(**parameters)

    def using(self, **data):
        return Case(self.estimator, self.data | data)

    def rows(self, index):
        n = len(self.data["X"])
        per_row = {key: value for key, value in self.data.items() if np.shape(value)[:1] == (n,)}
        return self.using(**{key: value[index] for key, value in per_row.items()})


def gaussian(d=2, errors="matrices", missing=0.0, n=200, **parameters):
    """Overlapping populations, measured with errors of the named shape."""
    rng, k = np.random.default_rng(0), parameters.setdefault("n_components", 2)
    labels = rng.choice(k, n, p=np.arange(2, k + 2) / np.arange(2, k + 2).sum())
    mixing = np.eye(d) + 0.2 * rng.normal(size=(k, d, d)) * (1 - np.eye(d))
    true = 5 / d**0.5 * labels[:, None] + np.einsum(
        "nab,nb->na", mixing[labels], rng.normal(size=(n, d))
    )
    roots = rng.normal(size=(n, d, d + 1)) * np.sqrt(0.3 / (d + 1))
    matrices, variances = roots @ roots.mT, rng.uniform(0.05, 0.6, (n, d))
    given = {
        "none": None,
        "scalar": 0.3,
        "rows": variances[:, 0],
        "features": variances[:1],
        "entries": variances,
        "matrix": matrices[:1],
        "matrices": matrices,
    }[errors]
    X = true
    if given is not None:
        roots = np.linalg.cholesky(naive.measurements(true, given)[1])
        X = true + np.einsum("nab,nb->na", roots, rng.normal(size=(n, d)))
    X[rng.random((n, d)) < missing] = np.nan
    estimator = HeteroscedasticGaussianMixture(random_state=0, **parameters)
    return Case(estimator, {"X": X, "sample_error_var": given})


def regression(family="gaussian", keywords=(), n=240, **parameters):
    """Two regressions on three columns. The last is constant in groups and drives the weights."""
    rng = np.random.default_rng(0)
    groups = rng.integers(n // 4, size=n) if "groups" in keywords else np.arange(n)
    X = np.c_[rng.uniform(-1, 1, (n, 2)), rng.normal(size=n)[groups]]
    labels = (X[:, 2] + rng.logistic(0.4, size=n)[groups] > 0).astype(int)
    available = {
        "groups": groups,
        "offset": rng.uniform(-0.5, 0.5, n),
        "trials": rng.integers(10, 30, n),
        "sample_error_var": rng.uniform(0, 0.2, n),
    }
    data = {key: available[key] for key in (*keywords, *["trials"] * (family == "binomial"))}
    truth = {
        "intercept": np.array([0.5, 2.5])
        + {"binomial": -1.5, "negative_binomial": 2}.get(family, 0),
        "coef": np.array([[0.6, 0.3, 0], [-0.4, 0.3, 0]]),
        "dispersion": np.array([0.2, 0.3]),
    }
    law, arguments = naive.responses(family, truth, X, **data)
    y = law.rvs(*arguments, random_state=rng)[np.arange(n), labels]
    estimator = RegressionMixture(2, family=family, random_state=0).set_params(**parameters)
    return Case(estimator, {"X": X, "y": y, **data})


NAN = np.nan
GAUSSIAN = {
    **{
        f"{kind}-{d}d": gaussian(d, covariance_type=kind)
        for kind in COVARIANCE_TYPES
        for d in (1, 3)
    },
    **{
        f"{kind}-missing": gaussian(3, missing=0.3, n=300, covariance_type=kind)
        for kind in COVARIANCE_TYPES
    },
    **{
        f"{kind}-{errors}": gaussian(2, errors, covariance_type=kind)
        for kind in ("full", "diag")
        for errors in ("none", "entries", "matrix")
    },
    "missing-without-errors": gaussian(2, "none", missing=0.3),
    "diag-entries-missing": gaussian(2, "entries", missing=0.3, covariance_type="diag"),
    "three-components": gaussian(1, "rows", n_components=3),
    "fixed-weight": gaussian(1, "rows", n_components=3, fixed_weights=[NAN, 0.3, NAN]),
    "fixed-means": gaussian(fixed_means=[[0, NAN], [NAN, NAN]]),
    "fixed-covariance": gaussian(fixed_covariances=[[[1, 0.2], [0.2, 1]], np.full((2, 2), NAN)]),
}
REGRESSION = {
    **{family: regression(family, ["offset"]) for family in FAMILIES},
    "known-errors": regression("gaussian", ["sample_error_var", "offset"]),
    "groups": regression("gaussian", ["groups"]),
    "shared": regression("gamma", shared_features=[1]),
    "no-intercept": regression("poisson", fit_intercept=False, n_components=1),
    "weight-features": regression("poisson", weight_features=[0, 2]),
    "everything": regression(
        "binomial",
        ["groups", "offset"],
        shared_features=[1],
        weight_features=[2],
        excluded_features=[2],
    ),
}
CASES = GAUSSIAN | REGRESSION


@cache
def fitted(name):
    """The default fit of a case, and its data. Callers must change neither."""
    return CASES[name].fit(), CASES[name].data


def assert_dicts_close(found, expected, **tolerances):
    assert found.keys() == expected.keys()
    for key, value in expected.items():
        assert_allclose(found[key], value, err_msg=key, **tolerances)


def assert_same_fit(found, expected, log_likelihood=True):
    """Within 1e-6 of the maximum, the default, parameters are within √2e-6 standard errors."""
    if log_likelihood:
        assert_allclose(found.log_likelihood_, expected.log_likelihood_, rtol=0, atol=2e-6)
    for key, value in naive.parameters(expected).items():
        gaps = abs(naive.parameters(found)[key] - value)
        assert (gaps <= 3e-3 * expected.standard_errors_[key]).all(), (key, gaps)
    assert_dicts_close(found.standard_errors_, expected.standard_errors_, rtol=1e-3)
