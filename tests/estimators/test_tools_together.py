"""Tools that were made apart and are used together, on simulated rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

from hetmix_sklearn import (
    AttachErrors,
    ErrorsInVariablesRegression,
    Measurements,
    RegressionMixture,
)
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture


def studies(seed, n=12):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 5, (n, 1))
    variances = rng.uniform(0.2, 0.8, n)
    return x, Measurements(rng.normal(x[:, 0] - 1, np.sqrt(1.2 + variances)), variances)


@pytest.mark.parametrize("seed", range(12))
def test_a_ratio_has_the_p_values_of_its_interval_and_no_end_beyond_a_pole(seed):
    model = RegressionMixture().fit(*studies(seed))

    def crossing(m):
        return -m.intercept_[0] / m.coef_[0, 0]

    ends = np.array(model.interval(crossing)[2:])
    if model.confidence_intervals()["coef"][0, 0, 0] > 0:
        assert_allclose([model.p_value(crossing, value=end) for end in ends], 0.05, rtol=0.01)
    wide = model.interval(crossing, level=1 - model.p_value(lambda m: m.coef_) / 100)
    assert wide[2:] == (-np.inf, np.inf)


@pytest.mark.parametrize("estimator", [RegressionMixture, ErrorsInVariablesRegression, Mixture])
def test_the_interval_of_i_squared_follows_that_of_the_spread(estimator):
    x, y = studies(0, 30)
    y = Measurements(100 * y.values, 100**2 * y.error_var)
    rows = (y,) if estimator is Mixture else (x, y)
    model = estimator(reml=True).fit(*rows)
    design = np.c_[np.ones(len(x)), x][:, : len(rows)]
    w = 1 / y.error_var
    left = np.diag(w[:, 0]) - w * design @ np.linalg.solve(design.T @ (w * design), (w * design).T)
    typical = (len(x) - len(rows)) / np.trace(left)
    key = "covariances" if estimator is Mixture else "dispersion"
    spreads = model.confidence_intervals(*rows)[key].ravel()
    found = model.interval(lambda m: m.heterogeneity_["I2"], *rows)
    assert_allclose(found[2:], spreads / (spreads + typical), rtol=1e-4)


def test_a_line_takes_the_limit_of_y_exactly_beside_one_of_x():
    rng = np.random.default_rng(0)
    x = rng.normal(3, 1.5, 150)
    errors = np.array([[0.3, 0.16]])
    X = Measurements(rng.normal(np.c_[1 + 2 * x, x], [1, 0.4]), errors)
    row = Measurements([[6.0, 2]], errors, upper_limit=[[True, True]])
    line = ErrorsInVariablesRegression(1, target=0).fit(X).posterior(row, plug_in=True)
    joint = Mixture().fit(X).posterior(row, 0, plug_in=True)
    assert_allclose(line.interval(), joint.interval(), atol=1e-3)


def test_a_line_does_not_forget_the_errors_of_y():
    x, y = studies(0)
    with pytest.raises(ValueError, match="needs y as Measurements"):
        ErrorsInVariablesRegression().fit(x, y).denoise(x, y.values[:, 0])


def test_published_tables_are_read_by_their_labels():
    matrix = pd.DataFrame([[1, 0.5], [0.5, 4]], index=["b", "a"], columns=["b", "a"])
    means = [pd.Series({"b": 0, "a": 1}), pd.Series({"a": 3, "b": 2})]
    model = Mixture.from_parameters([0.5, 0.5], means, [matrix] * 2, feature_names=["a", "b"])
    assert_allclose(model.means_, [[1, 0], [3, 2]])
    assert_allclose(model.covariances_[1], [[4, 0.5], [0.5, 1]])
    assert_allclose(Mixture.from_parameters([1], [0, 1], np.eye(2)).means_, [[0, 1]])


def test_new_rows_need_no_column_of_labels():
    rng = np.random.default_rng(0)
    component = np.arange(60) % 2
    table = pd.DataFrame({"v": rng.normal(-8 * component), "e": 0.3, "known": np.nan})
    table.loc[:5, "known"] = component[:6]
    pipeline = make_pipeline(AttachErrors("v", std="e", labels="known"), Mixture(2)).fit(table)
    assert (pipeline.predict(table[["v", "e"]]) == component).all()


def test_one_row_of_fixed_coefficients_serves_all_components():
    x, y = studies(0, 60)
    model = RegressionMixture(2, fixed_coef=[np.nan, 0.5], random_state=0)
    assert (model.fit(np.c_[x, np.sin(x)], y).coef_[:, 1] == 0.5).all()


@pytest.mark.parametrize("law", ["log", "asymmetric", "tails", "between"])
def test_the_uncorrected_line_follows_the_law_of_y(law):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 1))
    y = rng.normal(np.exp(rng.normal(x[:, 0], 0.3)), 0.5)
    ends = np.where(y < 1, [[-5], [1]], np.nan)
    Y = {
        "log": Measurements.from_std(y, 0.5, log=10),
        "asymmetric": Measurements.from_std(y, 0.4, std_above=0.7),
        "tails": Measurements.from_std(y, 0.5),
        "between": Measurements.from_std(np.where(y < 1, np.nan, y), 0.5, between=tuple(ends)),
    }[law]
    settings = {"error_tails": 3 if law == "tails" else None, "compute_standard_errors": False}
    line = ErrorsInVariablesRegression(1, **settings).fit(Measurements(x, 0.1), Y)
    plain = RegressionMixture(**settings).fit(x, Y)
    assert_allclose(line.uncorrected_coef_, plain.coef_[0], rtol=1e-3)


def test_the_summary_says_on_which_scale_a_law_puts_the_estimates():
    values = np.random.default_rng(0).lognormal(2, 0.5, 30)
    text = str(Mixture().fit(Measurements.from_std(values, 1, log=10)).summary())
    assert "of their logarithm" in text
    assert "known errors" not in text
