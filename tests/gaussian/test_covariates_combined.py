"""Covariates, error trends and labels, each together with the other options of a fit."""

import pickle
from copy import deepcopy

import naive_covariates as naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from skops import io

from hetmix_sklearn import (
    Denoiser,
    HeteroscedasticGaussianMixture,
    Measurements,
    MixtureClassifier,
    RegressionMixture,
    select_n_components,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

KINDS = {
    "means": ({"mean_covariates": [0, 1]}, []),
    "all": ({"mean_covariates": [1, 0], "spread_covariates": 0, "weight_covariates": 1}, []),
    "trend": ({"error_trend": True}, ["no covariates"]),
    "labels": ({}, ["no covariates", "labels"]),
}
OPTIONS = {
    "reml": ({"n_components": 1, "reml": True}, []),
    "error scale": ({"error_scale": "fit"}, []),
    "background": ({"background": "uniform"}, ["field"]),
    "shared means": ({"shared_means": True}, []),
    "tied": ({"covariance_type": "tied", "fixed_means": [[0, np.nan], [np.nan] * 2]}, ["gaps"]),
    "spherical": ({"covariance_type": "spherical", "regularization": 1}, ["limits"]),
    "bounds": ({"covariance_type": "diag", "fixed_weights": [0.5, np.nan]}, ["bounds"]),
}
QUICK = [("means", "shared means"), ("all", "tied"), ("trend", "reml"), ("labels", "error scale")]


def mixture(n_components=2, **settings):
    return HeteroscedasticGaussianMixture(n_components, n_init=2, random_state=0, **settings)


def studies(n=9):
    rng = np.random.default_rng(3)
    x = rng.normal(3, 2, (n, 2))
    std = rng.uniform(0.2, 1, n)
    return x, rng.normal(x @ [0.5, -0.2], np.hypot(std, 1)), std


@pytest.mark.parametrize(
    ("kind", "option"),
    [
        pytest.param(kind, option, marks=[] if (kind, option) in QUICK else pytest.mark.slow)
        for kind in KINDS
        for option in OPTIONS
    ],
)
def test_all_that_follows_from_a_fit(kind, option):
    settings = KINDS[kind][0] | OPTIONS[option][0]
    holds = KINDS[kind][1] + OPTIONS[option][1]
    X = naive.simulate(150, holds=holds, apart=0 if option == "shared means" else 5)
    if (kind, option) == ("labels", "reml"):
        with pytest.raises(ValueError, match="labels holds 1, but n_components=1"):
            mixture(**settings).fit(X)
        return
    model = mixture(**settings).fit(X)
    assert model.converged_
    assert_allclose(model.score_samples(X).sum(), model.log_likelihood_, rtol=1e-5)

    # The doubt in the fit widens what is predicted, and with so many rows not by much.
    plain = model.posterior(X, 1, plug_in=True)
    averaged = model.posterior(X, 1)
    assert np.median(abs(averaged.mean() - plain.mean()) / plain.std()) < 0.1
    denoised = model.denoise(X, return_cov=True)[1][:, 1, 1]
    assert 0.9 < np.median(averaged.var() / plain.var()) < 1.4
    assert_allclose(np.median(denoised / averaged.var()), 1, atol=0.15)
    stds = [model.marginal(1, given=X, plug_in=choice).std() for choice in (False, True)]
    assert 0.99 < stds[0] / stds[1] < 1.2

    key = "mean_coef" if "mean_coef" in model.standard_errors_ else "means"
    place = (0, 1, 0)[: model.standard_errors_[key].ndim]
    end = model.confidence_intervals(X, parameters=f"{key}{list(place)}")[key][place][0]
    p_value = model.p_value(lambda m: getattr(m, f"{key}_")[place], X, value=end)
    assert_allclose(p_value, 0.05, rtol=0.03)
    assert model.summary().to_latex().count("] by ") >= (key == "mean_coef") * 2

    dumped = io.dumps(model)
    opened = io.loads(dumped, trusted=[f"hetmix_sklearn.{type(model).__name__}"])
    assert_array_equal(opened.posterior(X, 1).var(), averaged.var())
    warm = pickle.loads(pickle.dumps(model)).set_params(warm_start=True).fit(X)
    assert_allclose(warm.log_likelihood_, model.log_likelihood_, rtol=0, atol=0.02)

    covariates = None if X.covariates is None else X.covariates[:1]
    row = Measurements([[2.5, np.nan]], 0.3, covariates=covariates)
    assert_allclose(model.condition(row).marginal().mean(), model.denoise(row)[0, 1])


@pytest.mark.parametrize("reml", [False, True])
def test_one_feature_is_a_meta_regression(reml):
    x, y, std = studies()
    X = Measurements.from_std(y, std, covariates=x)
    rows = x, Measurements.from_std(y, std)
    model = mixture(1, mean_covariates=[0, 1], reml=reml, tol=1e-12).fit(X)
    line = RegressionMixture(1, reml=reml, tol=1e-12).fit(*rows)
    assert model.heterogeneity_ == pytest.approx(line.heterogeneity_, rel=1e-4)
    for own, other in ((), ()), ((X,), rows):
        found = model.confidence_intervals(*own)
        wanted = line.confidence_intervals(*other)
        assert_allclose(found["mean_coef"][:, 0], wanted["coef"], rtol=1e-4)
        assert_allclose(found["covariances"].ravel(), wanted["dispersion"].ravel(), rtol=1e-3)
    assert_allclose(model.p_value(lambda m: m.mean_coef_), line.p_value(lambda m: m.coef_), 1e-4)


def test_predictions_are_the_integral_over_the_line_and_the_spread():
    x, y, std = studies(14)
    model = mixture(1, mean_covariates=[0, 1]).fit(Measurements.from_std(y, std, covariates=x))
    design = np.c_[np.ones(14), x]
    new = np.array([1, 9, -3])
    tau = np.linspace(0.005, 8, 800)
    precision = 1 / (std**2 + tau[:, None] ** 2)
    covariance = np.linalg.inv(design.T * precision[:, None] @ design)
    coef = np.einsum("tab,nb,tn->ta", covariance, design, precision * y)
    left = 1 - precision * np.einsum("na,tab,nb->tn", design, covariance, design)
    logs = np.log(precision) - precision * (y - coef @ design.T) ** 2
    logs = (logs.sum(axis=1) + np.linalg.slogdet(covariance)[1]) / 2
    weights = tau * np.exp(logs + np.average(np.log(precision), axis=1, weights=left))
    means = coef @ new
    variances = tau**2 + new @ covariance @ new

    def below(value):
        return np.average(stats.norm.cdf(value, means, variances**0.5), weights=weights)

    wanted = [optimize.brentq(lambda v, p=p: below(v) - p, -50, 50) for p in (0.025, 0.975)]
    assert_allclose(model.prediction_interval(given=[new[1:]]), wanted, atol=0.003 * np.ptp(wanted))

    # The true value of a study that the fit has used.
    kept = std[0] ** 2 * precision[:, 0]
    centres = y[0] + kept * (coef @ design[0] - y[0])
    spreads = tau**2 * kept + kept**2 * (design[0] @ covariance @ design[0])
    mean = np.average(centres, weights=weights)
    variance = np.average(spreads + (centres - mean) ** 2, weights=weights)
    posterior = model.posterior(Measurements.from_std(y[:1], std[:1], covariates=x[:1]))
    assert_allclose(posterior.mean(), mean, atol=0.03 * variance**0.5)
    assert_allclose(posterior.var(), variance, rtol=0.03)


@pytest.mark.parametrize("shared_means", [False, True])
def test_with_many_rows_the_doubt_is_that_of_the_coefficients(shared_means):
    X = naive.simulate(2000, holds=["correlated"], apart=0 if shared_means else 12)
    k = 1 + shared_means
    model = mixture(k, mean_covariates=[0, 1], shared_means=shared_means).fit(X)
    far = [[300, -200]]
    doubt = model.marginal(1, given=far, plug_in=False).var() - model.marginal(1, given=far).var()
    error = model.interval(lambda m: m.mean_coef_[0, 1] @ far[0], robust=False).standard_error
    # Where the components overlap, the rows say less than they would with labels.
    assert 0.95 - 0.3 * shared_means < doubt / error**2 < 1.05
    gap = Measurements([[np.nan, np.nan]], 1, covariates=far)
    assert_allclose(
        model.denoise(gap, return_cov=True)[1][0, 1, 1], model.posterior(gap, 1).var(), 0.01
    )


def test_sets_at_several_error_scales_leave_the_background_its_share():
    X = naive.simulate(150, holds=["field"])
    model = mixture(background="uniform", error_scale="fit", **KINDS["all"][0]).fit(X)
    gap = Measurements([[np.nan, np.nan]], 1, covariates=[[0, 0]])
    wanted = model.marginal(given=gap, plug_in=False).sf(11)
    assert_allclose(model.posterior(gap).sf(11), wanted, rtol=0.02)


def test_reml_with_a_spread_that_follows_a_covariate_is_scipy_s():
    x, y, std = studies(30)
    X = Measurements.from_std(y, std, covariates=x)
    model = mixture(1, mean_covariates=[0, 1], spread_covariates=0, reml=True).fit(X)
    design = np.c_[np.ones(30), x]

    def loss(numbers):
        total = std**2 + np.exp(numbers[0] + 2 * numbers[1] * (x[:, 0] - x[:, 0].mean()))
        information = design.T / total @ design
        residuals = y - design @ np.linalg.solve(information, design.T @ (y / total))
        return np.sum(np.log(total) + residuals**2 / total) + np.linalg.slogdet(information)[1]

    found = [np.log(model.covariances_.item()), model.spread_coef_.item()]
    assert_allclose(found, optimize.minimize(loss, [0, 0]).x, atol=2e-3)


def test_coefficients_that_were_set_by_hand_are_used():
    X = naive.simulate(60)
    model = mixture(1, mean_covariates=[0, 1]).fit(X)
    untouched = deepcopy(model)
    before = model.score(X)
    model.mean_coef_[0, 0, 0] += 1
    assert model.score(X) < before == untouched.score(X)
    assert_array_equal(model.posterior(X).mean(), model.posterior(X, plug_in=True).mean())


@pytest.mark.parametrize("covariates", [False, True])
def test_a_grid_believes_labels(covariates):
    X = naive.simulate(200)
    grid = np.linspace(-4, 8, 7)[:, None]
    labels = np.where(
        np.arange(200) < 40, abs(X.values[:, :1] - grid.T).argmin(axis=1) // 2, np.nan
    )
    rows = Measurements(
        X.values[:, 0], 4, labels=labels, covariates=X.covariates[:, 1] if covariates else None
    )
    settings = {
        "fixed_means": grid,
        "fixed_covariances": np.ones(7),
        "covariance_type": "spherical",
    }
    if covariates:
        settings |= {"mean_covariates": 0, "shared_means": False}
    model = mixture(7, **settings).fit(rows)
    assert_allclose(model.predict_proba(rows).mean(axis=0), model.weights_, atol=1e-3)
    assert_allclose(model.score_samples(rows).sum(), model.log_likelihood_)
    assert (model.weights_[:4] >= np.bincount(labels[:40].astype(int), minlength=4) / 201).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_the_wrappers_the_bootstrap_and_the_choice_of_components(kind):
    settings, holds = KINDS[kind]
    X = naive.simulate(holds=holds)
    model = HeteroscedasticGaussianMixture(2, random_state=0, **settings)
    chosen = select_n_components(model, X, n_components=range(1 + (kind == "labels"), 4))
    best = chosen.best_estimator
    assert chosen.best_n_components == 2
    denoiser = Denoiser(mixture(**settings, n_bootstrap=8, bootstrap="parametric"))
    assert_allclose(denoiser.fit_transform(X), best.denoise(X), atol=1e-3)
    assert denoiser.estimator_.bootstrap_stability_.min() > 0.9
    classes = best.predict(X)
    classifier = MixtureClassifier(mixture(1, **settings))
    if kind == "labels":
        with pytest.raises(ValueError, match="labels"):
            classifier.fit(X, classes)
    else:
        assert classifier.fit(X, classes).score(X, classes) > 0.95
