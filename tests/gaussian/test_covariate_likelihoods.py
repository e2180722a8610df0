"""Covariates and labels, alone and with all else, against their likelihood written out."""

import naive_covariates as naive
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetmix_sklearn import HeteroscedasticGaussianMixture

MEANS = {"mean_covariates": [1, 0]}
SPREADS = {"spread_covariates": [0, 1]}
WEIGHTS = {"weight_covariates": [1, 0]}
TREND = {"error_trend": True}
ALL = {"mean_covariates": [1, 0], "spread_covariates": [0], "weight_covariates": [1]}
DIAG = {"covariance_type": "diag"}
NAN = np.nan

# What the rows hold, and the parameters.
CASES = {
    "means": ((), MEANS),
    "spreads": ((), SPREADS),
    "weights": ((), WEIGHTS),
    "trend": (["no covariates"], TREND),
    "labels": (["no covariates", "labels"], {}),
    "all": (["labels"], ALL | TREND),
    "diag": (["gaps"], ALL | DIAG | TREND),
    "diag, correlated": (["correlated", "gaps"], ALL | DIAG),
    "tied": (["correlated"], ALL | TREND | {"covariance_type": "tied"}),
    "spherical": (["gaps"], ALL | TREND | {"covariance_type": "spherical"}),
    "one error": (["one error"], MEANS),
    "one error, diag": (["one error"], MEANS | DIAG),
    "one error, cut": (["one error", "bounds"], MEANS | WEIGHTS),
    "limits": (["limits", "gaps"], ALL),
    "limits, diag": (["limits"], MEANS | DIAG),
    "cut": (["bounds", "labels"], ALL | TREND),
    "cut, weights": (["bounds"], WEIGHTS),
    "cut and limits": (["bounds", "limits", "gaps"], ALL | DIAG),
    "completeness": (["completeness"], ALL),
    "projection": (["projection", "limits"], ALL),
    "error scale": (["limits"], ALL | {"error_scale": "fit"}),
    "background": (["field", "labels"], ALL | {"background": "uniform"}),
    "background, cut": (["field", "bounds"], MEANS | WEIGHTS | {"background": "uniform"}),
    "shared means": ((), ALL | {"shared_means": True}),
    "fixed": ((), ALL | DIAG | {"fixed_means": [[0, NAN], [NAN, 5]], "fixed_covariances": 1}),
    "point mass": ((), ALL | DIAG | {"fixed_covariances": [[1, 0], [NAN, NAN]]}),
    "fixed weight": (["field"], ALL | {"background": "uniform", "fixed_weights": [0.4, NAN]}),
}
SLOW = ("completeness", "background, cut", "projection", "cut and limits", "fixed weight")
SLOW += ("background", "error scale")


def fitted(case):
    holds, settings = CASES[case]
    X = naive.simulate(holds=holds, apart=0 if case == "shared means" else 5)
    model = HeteroscedasticGaussianMixture(2, n_init=2, tol=1e-9, random_state=0, **settings)
    return model.fit(X), X


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=[pytest.mark.slow] * (c in SLOW)) for c in CASES]
)
def test_the_fit_is_the_maximum_and_its_covariance_is_the_curvature_there(case):
    model, X = fitted(case)
    theta = naive.parameters(model)
    # A completeness is tabulated, to a small share of a standard error.
    slack = 100 if case == "completeness" else 1
    each = naive.log_likelihoods(model, X, theta)
    assert_allclose(model.log_likelihood_, each.sum(), atol=1e-4 * slack, rtol=0)
    assert_allclose(model.score_samples(X), each, atol=1e-4 * slack)
    densities, _ = naive.joint(model, X, theta)
    assert_allclose(model.predict_proba(X), densities / densities.sum(1)[:, None], atol=1e-6)
    assert_allclose(model.weights_, naive.populations(model, X, theta)[0].mean(axis=0)[:2])

    # Along any direction that is one standard error long, the log-likelihood bends by 1.
    root = np.linalg.cholesky(model.parameter_covariance_)
    h = 0.01
    for direction in np.random.default_rng(0).normal(size=(4, len(root))):
        step = h * root @ direction / np.linalg.norm(direction)
        up, down = (
            naive.log_likelihoods(model, X, naive.moved(model, theta, side * step)).sum()
            for side in (1, -1)
        )
        assert abs(up - down) / (2 * h) < 1e-4 * slack
        assert_allclose((2 * each.sum() - up - down) / h**2, 1, rtol=1e-4 * slack)
    assert_allclose(model.information_matrix_ @ root @ root.T, np.eye(len(root)), atol=1e-4)


def test_sampling_weights_give_the_sandwich_of_the_weighted_likelihood():
    X = naive.simulate(holds=["labels"])
    weight = np.random.default_rng(1).uniform(0.5, 2, len(X))
    model = HeteroscedasticGaussianMixture(2, n_init=2, random_state=0, **ALL)
    model.fit(X, sample_weight=weight)
    theta = naive.parameters(model)
    # The naive design is centred without the weights.
    shift = X.covariates.mean(axis=0) - np.average(X.covariates, 0, weight)

    def each(step):
        own = naive.moved(model, theta, step)
        own["means"] += own["mean_coef"] @ shift[[1, 0]]
        stretch = np.exp(own["spread_coef"] @ shift[:1])
        own["covariances"] *= stretch[:, None] * stretch[..., None]
        own["weight_intercept"] += own["weight_coef"] @ shift[1:]
        return naive.log_likelihoods(model, X, own) * weight * model.n_samples_ / weight.sum()

    n, size = len(X), model.n_parameters_
    assert_allclose(each(np.zeros(size)).sum(), model.log_likelihood_)
    scores = np.array([each(step) - each(-step) for step in 1e-6 * np.eye(size)]) / 2e-6
    influence = np.linalg.solve(model.information_matrix_, scores)
    assert_allclose(
        model.parameter_covariance_, influence @ influence.T * n / (n - size), atol=1e-6
    )
