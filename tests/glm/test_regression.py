"""Fitting and using `RegressionMixture`."""

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from simulated import (
    CASES,
    FAMILIES,
    REGRESSION,
    Case,
    assert_dicts_close,
    assert_same_fit,
    fitted,
    regression,
)
from sklearn.linear_model import (
    GammaRegressor,
    LinearRegression,
    LogisticRegression,
    PoissonRegressor,
)

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")
every_case = pytest.mark.parametrize("name", REGRESSION)


def only(data, *keys):
    return {key: data[key] for key in keys if key in data}


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("family", "glm"),
    [
        ("gaussian", LinearRegression()),
        ("poisson", PoissonRegressor(alpha=0, tol=1e-10, solver="newton-cholesky")),
        ("gamma", GammaRegressor(alpha=0, tol=1e-10, solver="newton-cholesky")),
        ("binomial", LogisticRegression(C=1e12, tol=1e-10, solver="newton-cholesky")),
    ],
)
def test_one_component_is_an_ordinary_glm(family, glm, fit_intercept):
    data = only(regression(family).data, "X", "y")
    if family == "binomial":
        data["y"] = data["y"] > 9
    model = RegressionMixture(family=family, fit_intercept=fit_intercept, random_state=0).fit(
        **data
    )
    glm.set_params(fit_intercept=fit_intercept).fit(**data)
    assert_allclose(model.coef_[0], glm.coef_.ravel(), atol=1e-5)
    assert_allclose(model.intercept_, glm.intercept_, atol=1e-5)


@every_case
def test_predictions_follow_the_definition(name):
    model, data = fitted(name)
    params, given = naive.parameters(model), only(data, "X", "offset", "trials")
    law, arguments = naive.responses(model.family, params, **data)
    means, priors = law.mean(*arguments), np.exp(naive.log_priors(model, params, data["X"]))
    assert (np.diff(model.intercept_) > 0).all()
    assert_allclose(model.predict_components(**given), means)
    assert_allclose(model.predict(**given), (priors * means).sum(axis=1))
    assert_allclose(model.predict_proba(data["X"]), priors)


@every_case
def test_samples_follow_the_fitted_mixture(name):
    (model, _), rng = fitted(name), np.random.default_rng(1)
    data = CASES[name].rows(np.tile(np.arange(240), 40)).data
    del data["y"]
    if "groups" in data:
        data["groups"] = data["groups"] + 1000 * np.repeat(np.arange(40), 240)
    y, labels = model.sample(**data, random_state=0)
    law, arguments = naive.responses(model.family, naive.parameters(model), **data)
    own = np.arange(len(y)), labels
    uniform = law.cdf(y[:, None], *arguments)[own]
    if hasattr(law, "pmf"):
        uniform -= rng.random(len(y)) * law.pmf(y[:, None], *arguments)[own]
    assert stats.kstest(uniform, "uniform").pvalue > 1e-4

    _, firsts, codes = np.unique(data.get("groups", own[0]), return_index=True, return_inverse=True)
    assert_array_equal(labels, labels[firsts][codes])
    chance = np.exp(naive.log_priors(model, naive.parameters(model), data["X"][firsts]))[:, 0]
    for feature in (np.ones(len(firsts)), data["X"][firsts, 2]):
        excess = ((labels[firsts] == 0) - chance) @ feature
        assert abs(excess) <= 4 * np.sqrt(chance * (1 - chance) @ feature**2)


def test_shared_and_excluded_features():
    model, data = fitted("everything")
    assert model.coef_[0, 1] == model.coef_[1, 1]
    assert model.coef_[0, 0] > 0 > model.coef_[1, 0]
    assert_array_equal(model.coef_[:, 2], 0)
    assert_array_equal(model.standard_errors_["coef"][:, 2], 0)
    assert abs(model.weight_coef_[1, 0] - 1) < 3 * model.standard_errors_["weight_coef"][1, 0]
    assert model.n_parameters_ == 7
    per_group = data["X"][np.unique(data["groups"], return_index=True)[1]]
    assert_allclose(model.weights_, model.predict_proba(per_group).mean(axis=0))


def test_columns_are_chosen_by_name_number_or_mask_and_groups_by_any_label():
    model, data = fitted("everything")
    labels = [f"site {group}" for group in data["groups"]]
    case = CASES["everything"].using(X=pd.DataFrame(data["X"], columns=list("abc")), groups=labels)
    other = case.fit(
        shared_features=[False, True, False], weight_features="c", excluded_features=[-1]
    )
    assert_same_fit(other, model)


def test_groups_of_one_row_are_no_groups():
    assert_same_fit(CASES["poisson"].using(groups=np.arange(240)).fit(), fitted("poisson")[0])


def test_with_no_features_it_is_the_mixture_of_measurements():
    X, y, errors = regression(keywords=["sample_error_var"]).data.values()
    model = RegressionMixture(2, excluded_features=[0, 1, 2], random_state=0)
    model.fit(X, y, sample_error_var=errors)
    other = HeteroscedasticGaussianMixture(2, random_state=0).fit(y, sample_error_var=errors)
    assert_allclose(model.log_likelihood_, other.log_likelihood_)
    assert_allclose(model.parameter_covariance_, other.parameter_covariance_, rtol=1e-3)


@every_case
def test_units_and_order_of_the_columns_change_nothing_else(name):
    model, data = fitted(name)
    factors, order = np.array([1e-8, 1e8, -3]), [2, 0, 1]
    roles = only(model.get_params(), "shared_features", "weight_features", "excluded_features")
    roles = {role: [order.index(j) for j in columns] for role, columns in roles.items() if columns}
    case = CASES[name].using(X=(data["X"] * factors)[:, order])
    other, back = case.fit(**roles), np.argsort(order)
    assert_allclose(other.log_likelihood_, model.log_likelihood_)
    assert_allclose(other.coef_[:, back] * factors, model.coef_, atol=1e-4)
    errors = other.standard_errors_["coef"][:, back] * abs(factors)
    assert_allclose(errors, model.standard_errors_["coef"], rtol=1e-4)
    assert_allclose(other.predict_proba(**case.data), model.predict_proba(**data), atol=1e-4)


@pytest.mark.parametrize("name", [*FAMILIES, "everything"])
def test_a_distant_origin_of_the_columns_changes_only_the_intercept(name):
    model, data = fitted(name)
    case = CASES[name].using(X=data["X"] + 1e6)
    other = case.fit()
    order = np.argsort(other.intercept_ + 1e6 * other.coef_.sum(axis=1))
    assert_allclose(other.coef_[order], model.coef_, atol=1e-4)
    assert_allclose(
        other.standard_errors_["coef"][order], model.standard_errors_["coef"], rtol=1e-4
    )
    assert_allclose(other.score(**case.data), model.score(**data))


@pytest.mark.parametrize("factor", [1e-8, 1e8])
def test_units_of_the_response_change_nothing_else(factor):
    model, data = fitted("known-errors")
    powers = {"y": 1, "offset": 1, "sample_error_var": 2}
    other = (
        CASES["known-errors"]
        .using(**{key: data[key] * factor**p for key, p in powers.items()})
        .fit()
    )
    powers = {"weights": 0, "intercept": 1, "coef": 1, "dispersion": 2}
    found = {key: naive.parameters(other)[key] / factor**p for key, p in powers.items()}
    assert_dicts_close(found, naive.parameters(model), atol=1e-5)

    model, data = fitted("gamma")
    other = CASES["gamma"].using(y=data["y"] * factor).fit()
    assert_allclose(other.intercept_ - np.log(factor), model.intercept_, atol=1e-5)
    assert_allclose(other.dispersion_, model.dispersion_, atol=1e-5)


@pytest.mark.parametrize(
    ("sizes", "intercepts"),
    [([150, 150], [0, 5]), ([970, 30], [0, 10]), ([485, 485, 30], [0, 5, 15])],
)
@pytest.mark.slow
def test_parallel_lines_and_small_components_are_found_in_nine_seeds_of_ten(sizes, intercepts):
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 10, (sum(sizes), 1))
    y = rng.normal(np.repeat(intercepts, sizes) + 2 * X[:, 0])
    models = [RegressionMixture(len(sizes), random_state=seed).fit(X, y) for seed in range(10)]
    found = [
        np.allclose(model.predict_components([[5]]) - 10, intercepts, atol=0.75) for model in models
    ]
    assert sum(found) >= 9


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(
    ("slope", "message", "undetermined"),
    [(2, "column 1, column 3", [1, 3]), (0, "the intercept, column 3", [3])],
)
def test_collinear_columns_are_named_and_change_no_prediction(name, slope, message, undetermined):
    model, data = fitted(name)
    case = CASES[name].using(X=np.c_[data["X"], slope * data["X"][:, 1] + 7 * (slope == 0)])
    with pytest.warns(UserWarning, match=f"collinear columns: {message}") as caught:
        other = case.fit()
    assert len(caught) == 1
    assert other.n_parameters_ == model.n_parameters_
    assert_allclose(other.score_samples(**case.data), model.score_samples(**data), atol=1e-4)
    assert np.flatnonzero(np.isnan(other.standard_errors_["coef"][0])).tolist() == undetermined
    assert_allclose(
        other.standard_errors_["coef"][:, 0], model.standard_errors_["coef"][:, 0], rtol=1e-4
    )


@pytest.mark.parametrize("n_components", [1, 2])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_separation_is_named(family, n_components):
    x = np.linspace(-1, 1, 40)
    X, y = (x, x > 0) if family == "binomial" else (x > 0, (x > 0) * (np.arange(40) % 7))
    estimator = RegressionMixture(n_components, family=family, random_state=0)
    model = Case(estimator, {"X": X[:, None], "y": y}).fit_quietly()
    assert "separation in component" in model.diagnostics_["separation"]
    assert np.isfinite(model.coef_).all()
    assert_allclose(model.predict(X[:20, None]), 0, atol=1e-4)


def test_separation_in_the_weights_is_named():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 1))
    with pytest.warns(UserWarning, match="separation in the mixing weights"):
        model = RegressionMixture(2, weight_features=[0], random_state=0)
        model.fit(X, rng.normal(20 * (X[:, 0] > 0)))
    assert_array_equal(model.predict_proba(X).argmax(axis=1), X[:, 0] > 0)


def test_a_component_with_fewer_rows_than_coefficients_is_named():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(60, 3)), np.r_[rng.poisson(3, 58), 5000, 9000]
    with pytest.warns(UserWarning, match=r"fewer rows than coefficients \(4\) in component"):
        model = RegressionMixture(2, family="poisson", random_state=0)
        model.fit(X, y, groups=np.arange(60) // 2)
    assert_allclose(model.predict_components(X[58:])[:, model.weights_.argmin()], y[58:], rtol=0.01)


@pytest.mark.parametrize("family", ["gaussian", "gamma"])
@pytest.mark.parametrize("n_rows", [2, 30])
def test_a_perfect_fit_is_named_as_a_collapse(family, n_rows):
    X = np.linspace(1, 2, n_rows)[:, None]
    y = 3 * X[:, 0] if family == "gaussian" else np.exp(X[:, 0])
    model = Case(RegressionMixture(family=family, random_state=0), {"X": X, "y": y}).fit_quietly()
    assert "collapsed" in model.diagnostics_["collapse"]
    assert_allclose(model.predict(X), y)


@pytest.mark.parametrize("n", [300, 100_000])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_rare_exposure_with_no_events_is_named_and_has_no_error(family, n):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=n), np.arange(n) < 3]
    y = (rng.random(n) < 0.4) * (1 - X[:, 1])
    model = RegressionMixture(family=family, n_bootstrap=5, bootstrap_n_init=0, random_state=0)
    with pytest.warns(UserWarning, match="separation in component 0"):
        model.fit(X, y)
    for errors in (model.standard_errors_, model.bootstrap_standard_errors_):
        assert_array_equal(np.isnan(np.c_[errors["intercept"], errors["coef"]]), [[0, 0, 1]])
    y[0] = 1
    assert not model.set_params(n_bootstrap=0).fit(X, y).diagnostics_


def test_a_far_row_that_is_predicted_perfectly_is_no_separation():
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=500), 1e3]
    model = RegressionMixture(family="binomial").fit(x[:, None], rng.logistic(x) > 0)
    assert not model.diagnostics_
    assert model.standard_errors_["coef"] < 0.2


def test_a_rare_weight_feature_that_decides_the_component_is_named():
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=50_000), np.arange(50_000) < 3]
    y = rng.normal(20 * (rng.random(50_000) < 0.5) * (1 - X[:, 1]))
    model = RegressionMixture(2, weight_features=[0, 1], excluded_features=[1], n_init=2)
    with pytest.warns(UserWarning, match="separation in the mixing weights"):
        model.set_params(random_state=0).fit(X, y)
    assert_array_equal(np.isnan(model.standard_errors_["weight_coef"]), [[0, 0], [0, 1]])
