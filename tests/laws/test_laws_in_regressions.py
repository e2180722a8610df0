"""The error laws in both regressions, against sums over a grid of the true values."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_cases import real_job, table
from scipy import special, stats
from test_laws import barlow

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    Measurements,
    MinimumAgeModel,
    RegressionMixture,
    fit_each,
)

GRID = np.linspace(-8, 8, 1601)
LAWS = ["asymmetric", "log", "poisson", "binomial", "between", "tails", "fitted tails"]


def measured(law, true, rng):
    """The rows, the estimator's parameters, and from ν to the likelihoods (n, G) on the grid."""
    std = rng.uniform(0.3, 0.6, (len(true), 1))
    true = true[:, None]
    value = rng.normal(true, std)
    if law == "asymmetric":
        rows = Measurements.from_std(value, std, std_above=1.4 * std)
        return rows, {}, lambda _: np.exp(barlow(GRID - value, std, 1.4 * std))
    if law == "log":
        value = rng.normal(np.exp(true), 2 * std)
        rows = Measurements.from_std(value, 2 * std, log=np.e)
        return rows, {}, lambda _: stats.norm.pdf(value, np.exp(GRID), 2 * std)
    if law == "poisson":
        k = rng.poisson(3 * np.exp(true))
        rows = Measurements.from_counts(k, exposure=3)
        return rows, {}, lambda _: stats.poisson.pmf(k, 3 * np.exp(GRID))
    if law == "binomial":
        k = rng.binomial(20, special.expit(true))
        rows = Measurements.from_counts(k, trials=20)
        return rows, {}, lambda _: stats.binom.pmf(k, 20, special.expit(GRID))
    if law == "between":
        low = np.floor(value)
        rows = Measurements.from_std(value * np.nan, std, between=(low, low + 1))
        chances = special.ndtr((low + 1 - GRID) / std) - special.ndtr((low - GRID) / std)
        return rows, {}, lambda _: chances
    if law == "fitted tails":
        std = 2 * std  # They show only in errors that are not small beside the spread.
    value = true + std * rng.standard_t(2, std.shape)
    tails = {"error_tails": 3 if law == "tails" else "fit"}
    return Measurements.from_std(value, std), tails, lambda nu: stats.t.pdf(value, nu, GRID, std)


def sample(n=60, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(0.3, 0.8, n)
    return x, rng.normal(0.2 + 0.6 * x, 0.6), rng


def errors_by_differences(model, log_likelihood):
    """The standard errors of `parameter_names_`, other than the weights, from a function."""
    free = [name for name in model.parameter_names_ if not name.startswith("weights")]
    steps = 1e-3 * np.eye(len(free))

    def at(step):
        moved = copy.deepcopy(model)
        for name, change in zip(free, step, strict=True):
            key = name.split("[")[0] + "_"
            setattr(moved, key, getattr(moved, key) + change)
        return log_likelihood(moved)

    hessian = np.empty(steps.shape)
    for i, j in zip(*np.tril_indices(len(free)), strict=True):
        a, b = steps[[i, j]]
        hessian[i, j] = hessian[j, i] = (at(a + b) + at(-a - b) - at(a - b) - at(b - a)) / 4e-6
    keys = [name.split("[")[0] for name in free]
    own = [np.ravel(model.standard_errors_[key])[0] for key in keys]
    return own, np.sqrt(np.diag(np.linalg.inv(-hessian)))


def total(joint):
    return np.log(joint.sum(axis=1) * (GRID[1] - GRID[0])).sum()


@pytest.mark.parametrize("law", LAWS)
def test_a_law_of_y(law):
    x, true, rng = sample(seed=1)
    offset = rng.uniform(-0.3, 0.3, len(x))
    y, parameters, curves = measured(law, true + offset, rng)
    X = x[:, None]
    model = RegressionMixture(random_state=0, **parameters).fit(X, y, offset=offset)

    def joint(m):
        mean = m.intercept_ + m.coef_[0] * X + offset[:, None]
        return curves(m.error_tails_) * stats.norm.pdf(GRID, mean, np.sqrt(m.dispersion_))

    assert_allclose(model.log_likelihood_, total(joint(model)), atol=1e-5)
    assert_allclose(*errors_by_differences(model, lambda m: total(joint(m))), rtol=2e-3)
    assert model.heterogeneity_ is None

    line = ErrorsInVariablesRegression(random_state=0, **parameters).fit(X, y, offset=offset)
    assert_allclose(line.standard_errors_["coef"], model.standard_errors_["coef"][0], rtol=1e-3)
    shares = joint(model) / joint(model).sum(axis=1, keepdims=True)
    for fit in model, pickle.loads(pickle.dumps(line)):
        assert_allclose(fit.score(X, y, offset=offset) * len(x), model.log_likelihood_, atol=1e-4)
        assert_allclose(fit.denoise(X, y, offset=offset), shares @ GRID, atol=1e-3)
        known = fit.posterior(X, y, offset=offset, plug_in=True)
        assert_allclose(known.cdf(0.505), shares @ (GRID < 0.505), atol=0.02)
        assert (fit.posterior(X, y, offset=offset).var() > 0.8 * known.var()).all()


@pytest.mark.parametrize("law", LAWS)
def test_a_law_of_x(law):
    true, y, rng = sample(seed=2)
    X, parameters, curves = measured(law, true, rng)
    model = ErrorsInVariablesRegression(1, random_state=0, **parameters).fit(X, y)

    def of_x(m):
        std = np.sqrt(m.covariances_.item())
        return curves(m.error_tails_) * stats.norm.pdf(GRID, m.means_.item(), std)

    def joint(m):
        return of_x(m) * stats.norm.pdf(y[:, None], m.intercept_ + m.coef_ * GRID, m.scatter_)

    assert_allclose(model.log_likelihood_, total(joint(model)), atol=1e-5)
    assert_allclose(*errors_by_differences(model, lambda m: total(joint(m))), rtol=2e-3)
    expected = of_x(model) @ GRID / of_x(model).sum(axis=1)
    assert_allclose(model.predict(X), model.intercept_ + model.coef_ * expected, atol=1e-5)
    assert_allclose(model.score(X, y) * len(y), total(joint(model)) - total(of_x(model)), atol=1e-4)
    assert_allclose(model.denoise(X, y), y, atol=1e-6)


def test_heavy_tails_in_x_with_counts_for_y():
    true, eta, rng = sample()
    y = rng.poisson(np.exp(eta))
    X, parameters, curves = measured("tails", true, rng)
    model = ErrorsInVariablesRegression(1, family="poisson", **parameters).fit(X, y)
    joint = curves(3) * stats.norm.pdf(GRID, model.means_.item(), model.covariances_.item() ** 0.5)
    means = np.exp(model.intercept_ + model.coef_ * GRID)
    of_y = stats.poisson.pmf(y[:, None], means)
    assert_allclose(model.log_likelihood_, total(joint * of_y), atol=1e-4)
    assert_allclose(model.predict(X), joint @ means / joint.sum(axis=1), rtol=1e-4)


def test_the_dof_of_y_leave_the_errors_of_x_normal():
    x, true, rng = sample()
    w = rng.normal(x, 0.4)
    stated = 0.2 * rng.chisquare(3, len(x)) / 3 / rng.gamma(2, 0.5, len(x))
    y = Measurements(rng.normal(true, 0.4), stated, dof=3)
    line = ErrorsInVariablesRegression(1).fit(Measurements(w, 0.16), y)
    prior = line._record.variance_prior
    shift = special.digamma(prior.dof / 2) - np.log(prior.dof / 2)
    typical = np.exp(prior.coefficients[1] @ [1, np.log(4)] + shift)
    scale = np.sqrt((prior.dof * typical + 3 * stated) / (prior.dof + 3))
    mean = line.means_.item()
    variance = line.covariances_.item()
    gain = variance / (variance + 0.16)
    eta = line.intercept_ + line.coef_ * (mean + gain * (w - mean))
    std = np.sqrt(line.dispersion_ + line.coef_**2 * gain * 0.16)
    joint = stats.t.pdf(y.values, 3 + prior.dof, GRID, scale[:, None])
    joint *= stats.norm.pdf(GRID, eta[:, None], std)
    of_w = stats.norm.logpdf(w, mean, np.sqrt(variance + 0.16)).sum()
    assert_allclose(line.log_likelihood_, total(joint) + of_w, atol=1e-5)
    assert_allclose(line.score(Measurements(w, 0.16), y) * len(w), total(joint), atol=1e-5)

    on_exact = RegressionMixture().fit(w[:, None], y)
    same = ErrorsInVariablesRegression().fit(w[:, None], y)
    assert_allclose(on_exact.score(w[:9, None], y[:9]), same.score(w[:9, None], y[:9]), atol=1e-4)
    with pytest.raises(ValueError, match="different dof"):
        line.fit(Measurements(w, 0.16, dof=5), y)


@pytest.mark.parametrize("law", ["log", "between", "fitted tails"])
def test_two_regressions_with_groups(law):
    x, true, rng = sample(80)
    groups = np.arange(80) % 20
    y, parameters, curves = measured(law, true + 2.0 * (groups % 2), rng)
    X = x[:, None]
    model = RegressionMixture(2, random_state=0, **parameters).fit(X, y, groups=groups)
    means = model.predict_components(X).T[..., None]
    spreads = np.sqrt(model.dispersion_)[:, None, None]
    joint = curves(model.error_tails_) * stats.norm.pdf(GRID, means, spreads)
    each = joint.sum(axis=2) * (GRID[1] - GRID[0])
    of_groups = model.weights_[:, None] * each.reshape(2, 4, 20).prod(axis=1)
    assert_allclose(model.log_likelihood_, np.log(of_groups.sum(axis=0)).sum(), atol=1e-4)
    expected = (of_groups / of_groups.sum(axis=0))[:, groups] * (joint @ GRID) / joint.sum(axis=2)
    assert_allclose(model.denoise(X, y, groups=groups), expected.sum(axis=0), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("estimator", [RegressionMixture, ErrorsInVariablesRegression])
def test_the_tools_follow_the_law(estimator, law):
    x, true, rng = sample(100, seed=3)
    y, parameters, _ = measured(law, true, rng)
    X = x[:, None] if estimator is RegressionMixture else Measurements(rng.normal(x, 0.2), 0.04)
    model = estimator(1, n_bootstrap=20, bootstrap="parametric", random_state=0, **parameters)
    model.fit(X, y)
    error = model.standard_errors_["coef"].item()
    assert 0.5 < model.bootstrap_standard_errors_["coef"].item() / error < 1.6
    assert abs(model.bootstrap_samples_["coef"].mean() - model.coef_.item()) < error
    profile = model.confidence_intervals(X, y, parameters=["coef"])["coef"]
    assert_allclose(profile, model.confidence_intervals()["coef"], atol=error)
    assert "coef" in str(model.summary())
    each = fit_each(model, X, y, by=np.arange(100) // 50)
    alone = estimator(1, random_state=0, **parameters).fit(X[:50], y[:50])
    assert_allclose(each.log_likelihood[0], alone.log_likelihood_, atol=1e-3)


def test_a_target_column_and_an_exact_logarithm():
    x, true, rng = sample()
    size = rng.lognormal(size=len(x))
    w = rng.normal(x, 0.2)
    y = rng.normal(np.exp(true), 0.5)
    whole = Measurements(np.c_[size, y, w], [[0, 0.25, 0.04]], log=[10, np.e, None])
    model = ErrorsInVariablesRegression(1, target=1).fit(whole)
    X = Measurements(np.c_[np.log10(size), w], [[0, 0.04]])
    same = ErrorsInVariablesRegression(1).fit(X, Measurements(y, 0.25, log=np.e))
    assert_allclose(model.coef_, same.coef_, atol=1e-4)
    assert_allclose(model.predict(whole), same.predict(X), atol=1e-4)


def test_what_cannot_follow_a_law_refuses_it():
    x, true, rng = sample()
    logged = measured("log", true, rng)[0]
    counts = rng.poisson(2, len(x))
    X = x[:, None]
    for fit, message in [
        (lambda: RegressionMixture(reml=True).fit(X, logged), "error law"),
        (lambda: ErrorsInVariablesRegression(reml=True).fit(logged, x), "error law"),
        (lambda: RegressionMixture(background="uniform").fit(X, logged), "combined with log"),
        (lambda: RegressionMixture(error_tails=4).fit(X, true), "needs errors"),
        (lambda: ErrorsInVariablesRegression(error_tails=4).fit(X, true), "needs errors"),
        (lambda: ErrorsInVariablesRegression(family="poisson").fit(logged, counts), "X with log"),
        (lambda: MinimumAgeModel().fit(logged), "combined with log"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit()


def test_planet_masses():
    rows = table("planet_masses")
    job = real_job("planet_masses")
    X = Measurements.from_std(rows["log_radius"], rows["log_radius_err"])
    y = Measurements.from_std(rows["mass"], rows["mass_err"], log=np.e)
    line = ErrorsInVariablesRegression(1, random_state=0).fit(X, y)
    assert_allclose(line.log_likelihood_, job["log_likelihood"], atol=1e-4)
    for key, name in ("intercept", "intercept"), ("coef", "slope"), ("scatter", "scatter"):
        found = np.ravel([getattr(line, f"{key}_"), line.standard_errors_[key]])
        assert_allclose(found, job[name], atol=2e-4)


def test_the_sensitivity_of_a_screening_test():
    rows = table("auditc")
    job = real_job("auditc_sensitivity")
    y = Measurements.from_counts(rows["TP"], trials=rows["TP"] + rows["FN"])
    model = RegressionMixture().fit(None, y)
    assert_allclose(model.log_likelihood_, job["log_likelihood"], atol=1e-4)
    found = np.r_[model.intercept_, model.standard_errors_["intercept"], model.dispersion_**0.5]
    assert_allclose(found, [*job["mean"], job["std"][0]], atol=2e-4)
