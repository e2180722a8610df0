"""`ErrorsInVariablesRegression` in pipelines, searches, files, chunks and plots."""

import pickle

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import skops.io
from naive_line import LINES, fitted
from numpy.testing import assert_allclose, assert_equal
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hetmix_sklearn import AttachErrors, Measurements, PropagateErrors, plot, select_n_components
from hetmix_sklearn import ErrorsInVariablesRegression as Line
from hetmix_sklearn._models.line import estimator as line_choice

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def as_table(name):
    data = LINES[name].data
    X, columns = data["X"], list("abcde")[: data["X"].shape[1]]
    stds = np.einsum("naa->na", X.error_var) ** 0.5
    table = pd.DataFrame(np.c_[X.values, stds], columns=[*columns, *(f"{c}_err" for c in columns)])
    return table, AttachErrors(columns, std=[f"{c}_err" for c in columns]), data.get("y")


@pytest.mark.parametrize("name", ["binomial-all", "limits", "york"])
def test_a_search_over_a_pipeline(name):
    (table, attach, y), estimator = as_table(name), LINES[name].estimator
    line = Line(family=estimator.family, target=estimator.target, n_init=4, random_state=0)
    pipeline = make_pipeline(attach, PropagateErrors(StandardScaler()), line)
    grid = {"errorsinvariablesregression__n_components": [1, 2]}
    search = GridSearchCV(pipeline, grid, cv=2, error_score="raise").fit(table, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    unscaled = make_pipeline(attach, line).set_params(**search.best_params_).fit(table, y)
    if estimator.target is None:
        assert_allclose(search.predict(table), unscaled.predict(table), atol=1e-3)
    assert cross_val_predict(unscaled, table, y, cv=2).shape == (len(table),)


def test_select_n_components():
    estimator, data = LINES["binomial"]
    assert select_n_components(estimator, **data, n_components=[1, 2]).best_n_components == 2


@pytest.mark.parametrize("name", ["target", "trials"])
def test_a_saved_model_is_whole(name):
    model, data = fitted(name)
    assert b"hetmix_sklearn._" not in pickle.dumps(model)
    trusted = ["hetmix_sklearn.ErrorsInVariablesRegression"]
    for loaded in (
        pickle.loads(pickle.dumps(model)),
        skops.io.loads(skops.io.dumps(model), trusted=trusted),
    ):
        assert_equal(vars(loaded), vars(model))
        assert loaded.score(**data) == model.score(**data)


@pytest.mark.parametrize("name", ["trials", "gaussian-all"])
def test_dask_arrays_give_the_same_fit(name):
    model, data = fitted(name)

    def lazy(array):
        return da.from_array(array, chunks=(170, *array.shape[1:]))

    chunked = {key: lazy(value) for key, value in data.items() if key != "X"}
    chunked["X"] = Measurements(lazy(data["X"].values), lazy(data["X"].error_var))
    other = LINES[name]._replace(data=chunked).fit(n_init=4)
    assert_allclose(other.coef_, model.coef_, atol=1e-4)
    assert_allclose(other.score(**chunked), model.score(**data), atol=1e-6)


@pytest.mark.parametrize("name", ["trials", "limits", "gaussian-all"])
def test_workers_share_the_chunks(name, request):
    model, _ = fitted(name)
    request.getfixturevalue("small_chunks")
    assert_allclose(LINES[name].fit(n_init=4, n_jobs=2).coef_, model.coef_, atol=1e-4)


def test_components_are_chosen_on_a_sample_and_fitted_on_all(monkeypatch):
    monkeypatch.setattr(line_choice, "MOST_ROWS_TO_CHOOSE", 200)
    model = LINES["gaussian"].fit(n_components="auto")
    assert_allclose(model.log_likelihood_, fitted("gaussian")[0].log_likelihood_)


@pytest.mark.parametrize("name", ["limits", "trials", "target"])
def test_the_display(name):
    plt.switch_backend("agg")
    model, data = LINES[name].fit(n_bootstrap=3), LINES[name].data
    display = plot.RegressionDisplay.from_estimator(model, **data)
    assert (display.band[0] < display.curves[0]).all()
    assert (display.curves[0] < display.band[1]).all()
    assert np.ptp(display.uncorrected) < np.ptp(display.curves)
    assert display.replicates.shape == (3, 1, 200)
    seen = ~np.isnan(display.x)
    assert_allclose(display.x_errors[seen] ** 2, data["X"].error_var[seen, 0, 0])
    assert display.limits.any() == (name != "trials")
    if name == "limits":
        row = np.r_[display.grid[0], data["X"].values[:, 1:].mean(axis=0)]
        assert_allclose(
            display.band[:, 0], model.interval(lambda m: m.intercept_ + m.coef_ @ row)[2:]
        )
    assert plot.BootstrapDisplay.from_estimator(model).names == ("intercept", "coef[x0]")
    plt.close("all")
