"""Fixed intercepts and coefficients, against offsets and a naive fit."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from hetmix_sklearn import ErrorsInVariablesRegression, Measurements, RegressionMixture

RNG = np.random.default_rng(0)
X = pd.DataFrame(RNG.normal([3, -1], 1, (80, 2)), columns=["a", "b"])
ETA = (0.5 + 0.3 * X.a - 0.2 * X.b).to_numpy()


@pytest.mark.parametrize(
    ("y", "settings"),
    [
        (RNG.normal(ETA), {}),
        (Measurements(RNG.normal(ETA), RNG.uniform(0.1, 0.5, 80)), {"reml": True}),
        (RNG.poisson(np.exp(ETA)), {"family": "poisson"}),
    ],
)
@pytest.mark.parametrize("estimator", [RegressionMixture, ErrorsInVariablesRegression])
def test_fixed_terms_are_an_offset(estimator, y, settings):
    fixed = {"fixed_intercept": 0.4, "fixed_coef": pd.Series({"b": -0.3, "a": np.nan})}
    model = estimator(**fixed, **settings).fit(X, y)
    offset = 0.4 - 0.3 * X.b
    expected = RegressionMixture(fit_intercept=False, **settings).fit(X[["a"]], y, offset=offset)
    assert model.intercept_ == 0.4 and model.coef_.ravel()[1] == -0.3
    assert model.n_parameters_ == expected.n_parameters_ == len(model.parameter_names_)
    assert_allclose(model.log_likelihood_, expected.log_likelihood_, atol=1e-4)
    errors = model.standard_errors_["coef"].ravel()
    assert_allclose(errors, [expected.standard_errors_["coef"].item(), 0], rtol=1e-4)
    assert_allclose(
        model.confidence_intervals(X, y)["coef"].reshape(2, 2),
        [expected.confidence_intervals(X[["a"]], y, offset=offset)["coef"][0, 0], [-0.3, -0.3]],
        rtol=1e-3,
    )
    assert str(model.summary()).count("fixed") == 2
    assert (model.heterogeneity_ or {}) == pytest.approx(expected.heterogeneity_ or {}, rel=1e-4)


def test_one_component_is_flat_and_keeps_its_place():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, 200)
    y = rng.normal(np.where(rng.random(200) < 0.4, -1, 2 + x), 0.5)
    model = RegressionMixture(2, fixed_coef=[np.nan, 0], n_bootstrap=5, random_state=0)
    model.fit(x[:, None], y)

    def deviance(p):
        first = p[0] * stats.norm.pdf(y, p[1] + p[2] * x, p[3])
        return -np.log(first + (1 - p[0]) * stats.norm.pdf(y, p[4], p[5])).sum()

    naive = optimize.minimize(deviance, [0.6, 2, 1, 0.5, -1, 0.5], method="Nelder-Mead", tol=1e-7)
    assert_allclose(model.log_likelihood_, -naive.fun, atol=1e-4)
    assert_allclose(model.intercept_, naive.x[[1, 4]], atol=1e-3)
    assert_array_equal(model.bootstrap_samples_["coef"][:, 1], 0)


def test_a_line_in_a_noisy_x_through_a_fixed_point_or_with_a_fixed_slope():
    rng = np.random.default_rng(0)
    noisy = Measurements(rng.normal(X.a, 0.3), 0.09)
    y = rng.normal(1 + 2 * X.a, 0.5)
    model = ErrorsInVariablesRegression(1, fixed_intercept=1).fit(noisy, y)
    expected = ErrorsInVariablesRegression(1, fit_intercept=False).fit(noisy, y - 1)
    assert_allclose(model.coef_, expected.coef_, rtol=1e-5)
    assert_allclose(model.uncorrected_coef_, expected.uncorrected_coef_, rtol=1e-3)
    assert_allclose(model.standard_errors_["coef"], expected.standard_errors_["coef"], rtol=1e-3)
    for reml in False, True:
        model = ErrorsInVariablesRegression(fixed_coef=2, reml=reml).fit(noisy, y)
        assert_allclose(model.intercept_, np.mean(y - 2 * noisy.values[:, 0]), rtol=1e-4)
        assert not model.diagnostics_


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fixed_coef": [1, 2, 3]}, r"fixed_coef must have shape \(2, 2\)"),
        ({"fixed_intercept": np.inf}, "fixed_intercept must be finite"),
        ({"fixed_intercept": 1, "fit_intercept": False}, "fixed_intercept holds a value"),
        ({"fixed_coef": 1, "excluded_features": ["b"]}, "fixed_coef holds a value"),
        ({"fixed_coef": [[1, 2], [1, np.nan]], "shared_features": ["b"]}, "must hold the same"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(ValueError, match=message):
        RegressionMixture(2, **settings).fit(X, ETA)
