"""REML and the heterogeneity, against metafor, sae, and naive formulas."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference_cases import _path
from scipy import optimize, stats

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

DIGITS = {"rtol": 1e-4, "atol": 2e-7}


def job(name):
    case = json.loads(_path("real_jobs.json").read_text())["cases"][name]
    return case, pd.read_csv(_path(case["file"]))


def test_published_meta_analyses_match_metafor():
    case, table = job("meta_analyses")
    for name, rows in table.groupby("set"):
        model = HeteroscedasticGaussianMixture(reml=True).fit(Measurements(rows.yi, rows.vi))
        expected = case["sets"][name]
        # metafor stops once a step in the variance is below 1e-5.
        assert_allclose(model.covariances_.item(), expected["tau2"], 1e-4, 1e-5, err_msg=name)
        assert_allclose(model.means_.item(), expected["b"], 1e-4, 1e-5, err_msg=name)
        assert_allclose(model.heterogeneity_["I2"], expected["I2"] / 100, 0, 5e-4, err_msg=name)


@pytest.mark.parametrize(
    ("name", "columns"),
    [("", []), ("_ablat", ["ablat"]), ("_alloc", ["random", "systematic", "ablat"])],
)
@pytest.mark.parametrize("estimator", [RegressionMixture, ErrorsInVariablesRegression])
def test_meta_regressions_match_metafor(name, columns, estimator):
    case, rows = job("bcg_reml")
    expected = case[f"bcg{name}_REML_knha"]
    X = rows.join(pd.get_dummies(rows.alloc))[columns].astype(float) if columns else None
    model = (estimator if columns else RegressionMixture)(reml=True)
    model.fit(X, Measurements(rows.yi, rows.vi))
    assert_allclose(np.r_[model.intercept_, model.coef_.ravel()], expected["b"], **DIGITS)
    assert_allclose(model.dispersion_, expected["tau2"], **DIGITS)
    assert_allclose(model.heterogeneity_["Q"], expected["QE"], **DIGITS)
    assert_allclose(100 * model.heterogeneity_["I2"], expected["I2"], **DIGITS)
    assert model.heterogeneity_["dof"] == 12 - len(columns)


def test_small_areas_match_sae():
    case, rows = job("milk")
    X = pd.get_dummies(rows.MajorArea, drop_first=True).to_numpy(float)
    model = RegressionMixture(reml=True).fit(X, rows.yi, sample_error_var=rows.v)
    assert_allclose(model.dispersion_, case["REML"]["A"], **DIGITS)
    assert_allclose(np.r_[model.intercept_, model.coef_[0]], case["REML"]["beta"], **DIGITS)


def bivariate(n=12):
    rng = np.random.default_rng(1)
    errors = Measurements.from_std(np.zeros((n, 2)), rng.uniform(0.2, 0.7, (n, 2)), 0.4).error_var
    spread = [[2, 1.5], [1.5, 3]]
    return Measurements([rng.multivariate_normal([5, 0], spread + e) for e in errors], errors)


def restricted(X, means, packed, free):
    totals = X.error_var + np.array(packed)[[[0, 1], [1, 2]]]
    pairs = zip(X.values, totals, strict=True)
    information = np.linalg.inv(totals).sum(axis=0)[np.ix_(free, free)]
    plain = sum(stats.multivariate_normal.logpdf(row, means, total) for row, total in pairs)
    return plain - np.linalg.slogdet(information)[1] / 2, plain


@pytest.mark.parametrize("free", [[0, 1], [1]])
def test_several_features_have_the_maximum_and_curvature_of_the_naive_formula(free):
    X = bivariate()
    fixed = None if len(free) == 2 else [[5, np.nan]]
    model = HeteroscedasticGaussianMixture(reml=True, fixed_means=fixed, tol=1e-12).fit(X)
    here = np.r_[model.means_[0, free], model.covariances_[0][np.tril_indices(2)]]

    def heights(point):
        return restricted(X, np.r_[5, point[:-3]][-2:], point[-3:], free)

    def slopes(point):
        steps = 1e-3 * np.eye(len(point))
        return np.array([heights(point + h)[0] - heights(point - h)[0] for h in steps]) / 2e-3

    assert_allclose(slopes(here), 0, atol=1e-4)
    curvature = [(slopes(here - h) - slopes(here + h)) / 2e-3 for h in 1e-3 * np.eye(len(here))]
    assert_allclose(model.information_matrix_, curvature, 1e-4, 1e-5)
    assert_allclose([model.log_likelihood_, len(X) * model.score(X)], heights(here)[1])


def test_exact_rows_give_least_squares_with_students_intervals():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(9, 1))
    y = rng.normal(X[:, 0])
    expected = stats.linregress(X[:, 0], y)
    model = RegressionMixture(reml=True).fit(X, y)
    assert model.heterogeneity_ is None
    assert_allclose(model.standard_errors_["coef"], expected.stderr, rtol=1e-5)
    ends = expected.slope + expected.stderr * stats.t.ppf([0.025, 0.975], 7)
    for rows in (), (X, y):
        intervals = model.confidence_intervals(*rows, robust=False)
        assert_allclose(intervals["coef"][0, 0], ends, atol=0.01 * np.ptp(ends))
    assert_allclose(model.summary(robust=False).table["p_value"][1], expected.pvalue, rtol=1e-3)


def test_replicates_are_restricted_fits():
    """The ordinary variance of five rows is a fifth too small."""
    X = np.random.default_rng(0).normal(size=(5, 1))
    model = HeteroscedasticGaussianMixture(
        reml=True, n_bootstrap=1000, bootstrap="parametric", bootstrap_n_init=0, random_state=0
    ).fit(X)
    assert_allclose(model.bootstrap_samples_["covariances"].mean(), X.var(ddof=1), rtol=0.07)
    assert_allclose(model.bootstrap_solutions_["log_likelihood"], model.log_likelihood_)


def test_reml_is_refused_by_name():
    x = np.arange(20.0)
    for model, *rows in [
        (HeteroscedasticGaussianMixture(2), Measurements(x, 1)),
        (HeteroscedasticGaussianMixture(background="uniform"), Measurements(x, 1)),
        (HeteroscedasticGaussianMixture(), Measurements(x, 1, bounds=(-1, 30))),
        (HeteroscedasticGaussianMixture(), Measurements(x, 1, upper_limit=x < 2)),
        (RegressionMixture(family="poisson"), None, x),
        (RegressionMixture(), None, Measurements(x, 1, upper_limit=x < 2)),
        (ErrorsInVariablesRegression(2), Measurements(x, 1), x % 3),
    ]:
        with pytest.raises(ValueError, match="reml=True needs"):
            model.set_params(reml=True).fit(*rows)


@pytest.mark.parametrize("scatter", [0, None])
def test_the_mswd_of_a_line_is_yorks(scatter):
    X = bivariate()
    model = ErrorsInVariablesRegression(target=1, scatter=scatter, random_state=0).fit(X)

    def chi_square(line):
        contrast = np.array([-line[1], 1])
        return np.sum((X.values @ contrast - line[0]) ** 2 / (contrast @ X.error_var @ contrast))

    least = optimize.minimize(chi_square, [model.intercept_, *model.coef_]).fun
    assert_allclose(model.heterogeneity_["mswd"], least / 10, rtol=1e-6)
    assert_allclose(model.heterogeneity_["p_value"], stats.chi2.sf(least, 10), rtol=1e-4)
    assert ("excess_scatter" in model.summary().concerns) == (scatter == 0)


def test_heterogeneity_counts_copies_and_skips_gaps():
    values = np.array([0.1, 2, -1, 0.5, np.nan])
    errors = np.array([0.2, 0.5, 0.1, 1, 1])
    counts = np.array([1, 2, 3, 0, 1])
    weights = (counts / errors)[:4]
    q = weights @ (values[:4] - np.average(values[:4], weights=weights)) ** 2
    X = Measurements(values, errors)
    for spread, is_concern in (0, True), (2, False):
        model = HeteroscedasticGaussianMixture(fixed_covariances=spread)
        found = model.fit(X, sample_weight=counts).heterogeneity_
        assert_allclose([found["Q"], found["dof"], found["I2"]], [q, 5, 1 - 5 / q])
        assert ("excess_scatter" in model.summary().concerns) == is_concern
    assert model.fit(X, sample_weight=counts + 0.5).heterogeneity_ is None
    assert model.fit(bivariate()).heterogeneity_ is None
    assert model.fit(Measurements(values, errors * counts)).heterogeneity_ is None
