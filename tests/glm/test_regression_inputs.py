"""A regression's y as `Measurements`, X=None, and errors that belong elsewhere."""

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from simulated import CASES, assert_same_fit

from hetmix_sklearn import (
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
    plot,
    select_n_components,
)

CASE = CASES["known-errors"]
X, Y, VAR, OFFSET = (CASE.data[key] for key in ("X", "y", "sample_error_var", "offset"))
MEASURED = CASE.using(y=Measurements(Y, VAR), sample_error_var=None)


def test_y_as_measurements_equals_the_keyword_in_every_method():
    found, expected = MEASURED.fit(n_init=2), CASE.fit(n_init=2)
    assert_equal(found.local_maxima_, expected.local_maxima_)
    for method in ("predict_proba", "score_samples", "score", "bic", "confidence_intervals"):
        assert_equal(
            getattr(found, method)(**MEASURED.data), getattr(expected, method)(**CASE.data)
        )
    assert "known errors in y" in found.summary().facts["Rows"]
    with pytest.raises(ValueError, match="fitted with sample_error_var"):
        found.score(X, Y, offset=OFFSET)


@pytest.mark.parametrize("container", [np.asarray, da.from_array])
@pytest.mark.parametrize("errors", [0.1, VAR], ids=["shared", "own"])
def test_nan_in_measurements_is_a_missing_y(errors, container):
    y = Measurements(container(np.r_[np.nan, Y[1:]]), errors)
    expected = CASE.using(sample_error_var=errors).rows(slice(1, None)).fit(n_components=1)
    assert_same_fit(MEASURED.using(y=y).fit(n_components=1), expected)


def test_y_pairs_with_x_by_label_and_the_keywords_with_y_if_x_has_none():
    labels = [f"row {i}" for i in range(len(Y))]
    y, variances = pd.Series(Y, labels), pd.Series(VAR, labels)
    for data in (
        {
            "X": pd.DataFrame(X, labels),
            "y": Measurements(y[::-1], variances),
            "sample_error_var": None,
        },
        {"y": y, "sample_error_var": variances[::-1]},
    ):
        assert_same_fit(CASE.using(**data).fit(n_components=1), CASE.fit(n_components=1))


@pytest.mark.parametrize(
    ("family", "y", "errors", "message"),
    [
        ("gaussian", Measurements(Y, VAR), VAR, "sample_error_var must be left out"),
        ("gaussian", Measurements(X, VAR), None, "must have one feature"),
        ("gamma", Measurements(Y**2, VAR), None, "only to family='gaussian'.*y as Measurements"),
    ],
)
def test_y_as_measurements_is_refused_where_it_cannot_work(family, y, errors, message):
    with pytest.raises(ValueError, match=message):
        RegressionMixture(family=family).fit(X, y, sample_error_var=errors)


def fit_named(feature, response, errors):
    features = pd.DataFrame({feature: X[:, 0]})
    return RegressionMixture().fit(features, pd.Series(Y, name=response), sample_error_var=errors)


@pytest.mark.parametrize("label", ["dose_var", "var_dose", "Dose error", "e_dose", "doseerr"])
@pytest.mark.parametrize("library", [pd, pl])
def test_errors_named_after_a_feature_are_refused(library, label):
    table = library.DataFrame({label: VAR})
    for errors in (table, table[label], library.DataFrame({"dose": VAR})):
        with pytest.raises(ValueError, match="named after the feature 'dose'"):
            fit_named("dose", "effect", errors)


@pytest.mark.parametrize(
    ("feature", "response", "label"),
    [
        ("g", "g_r", "g_r_err"),
        ("dose", None, "dose_response_var"),
        ("speed", "speed_sigma", "speed_sigma_err"),
        ("sei", "yi", "sei"),
        ("n", "yi", "n"),
        ("i", "yi", "vi"),
    ],
)
def test_errors_of_y_may_resemble_a_feature(feature, response, label):
    found = fit_named(feature, response, pd.Series(VAR, name=label))
    assert_array_equal(found.coef_, fit_named(feature, response, VAR).coef_)


def test_intercepts_alone_are_the_gaussian_mixture_of_y():
    y, variances = CASES["full-1d"].data.values()
    data = Measurements(y, variances)
    expected = HeteroscedasticGaussianMixture(2, random_state=0).fit(data)
    choice = select_n_components(RegressionMixture(random_state=0), None, data, n_components=[1, 2])
    found = choice.best_estimator
    assert found.coef_.shape == (2, 0)
    assert_allclose(found.log_likelihood_, expected.log_likelihood_, atol=1e-5)
    assert_allclose(found.intercept_, expected.means_[:, 0], atol=1e-3)
    assert_allclose(found.predict_proba(None, data), expected.predict_proba(data), atol=1e-3)
    assert_allclose(found.predict(None), [found.weights_ @ found.intercept_])
    assert found.summary(None, data).method == "profile"
    intervals = found.confidence_intervals(y=data)["intercept"]
    assert_allclose(intervals, expected.confidence_intervals(data)["means"][:, 0], atol=5e-3)


@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma"])
def test_intercepts_alone_equal_a_column_of_ones(family):
    case = CASES[family]
    found = case.using(X=None).fit(n_init=4, n_bootstrap=2)
    expected = case.using(X=np.ones((240, 1))).fit(n_init=4, fit_intercept=False)
    assert_allclose(found.log_likelihood_, expected.log_likelihood_, atol=1e-5)
    errors = found.standard_errors_["intercept"], expected.standard_errors_["coef"][:, 0]
    assert_allclose(*errors, rtol=1e-2)
    keywords = {key: value for key, value in case.data.items() if key not in ("X", "y")}
    means = found.predict(None, **keywords), expected.predict(np.ones((240, 1)), **keywords)
    assert_allclose(*means, rtol=1e-3)
    assert found.sample(None, **keywords)[0].shape == (240,)


def test_the_plots_take_measurements_and_no_x():
    plt.switch_backend("agg")
    data = Measurements(Y, VAR)
    model = RegressionMixture().fit(None, data)
    shown = plot.RegressionDisplay.from_estimator(model, None, data, against=X[:, 0])
    assert_allclose(shown.errors**2, VAR)
    assert_allclose(shown.curves, model.intercept_[0])
    check = plot.FitCheckDisplay.from_estimator
    assert_array_equal(
        check(model, None, data).transforms, check(model, None, Y, sample_error_var=VAR).transforms
    )
    with pytest.raises(ValueError, match="Pass against"):
        plot.RegressionDisplay.from_estimator(model, None, data)
    plt.close("all")


@pytest.mark.parametrize("name", ["dose_err", "dose_stddev", "dose_err_mg"])
def test_the_errors_of_a_feature_are_refused_inside_y_too(name):
    table = pd.DataFrame({"dose": X[:, 0], "y": Y, name: np.sqrt(VAR)})
    with pytest.raises(ValueError, match=f"{name!r} is named after the feature 'dose'"):
        RegressionMixture().fit(table[["dose"]], Measurements.from_std(table["y"], table[name]))


@pytest.mark.parametrize("library", [pd, pl])
def test_whole_numbers_kept_as_text_are_not_fitted_as_a_slope(library):
    with pytest.raises(ValueError, match=r"'site' holds whole numbers as text.*get_dummies"):
        RegressionMixture().fit(library.DataFrame({"site": ["01", "02", "10"] * 80}), Y)
    as_text = RegressionMixture().fit(library.DataFrame({"x": list(map(str, X[:, 0]))}), Y)
    assert_allclose(as_text.coef_, RegressionMixture().fit(X[:, :1], Y).coef_)
