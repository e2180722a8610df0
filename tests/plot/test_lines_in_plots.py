"""The displays of a line with outliers, limits and cuts."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference_cases import table
from scipy import stats

from hetmix_sklearn import ErrorsInVariablesRegression, Measurements, RegressionMixture, plot


def line(**parameters):
    return ErrorsInVariablesRegression(n_components=1, n_init=4, random_state=0, **parameters)


def legend(display):
    return [text.get_text() for text in display.ax_.get_legend().texts]


def simulated(n=60):
    """Measured x and y, each with an error of 2."""
    rng = np.random.default_rng(0)
    true = rng.normal(0, 10, n)
    return rng.normal(true, 2), rng.normal(3 * true, np.hypot(2, 5))


def test_the_check_is_that_of_the_distances_from_the_line():
    x, y = simulated()
    std = np.linspace(1, 3, 60)
    X = Measurements.from_std(x, std)
    Y = Measurements.from_std(y, 2)
    model = line().fit(X, Y)
    display = plot.FitCheckDisplay.from_estimator(model, X, Y, kind="value")
    errors = np.hypot(2, model.coef_ * std)
    expected = stats.norm.cdf(
        y, model.intercept_ + model.coef_ * x, np.hypot(errors, model.scatter_)
    )
    assert_allclose(display.errors, errors)
    assert_allclose(display.transforms[:, 0], expected)
    with pytest.raises(ValueError, match="takes no groups"):
        plot.FitCheckDisplay.from_estimator(model, X, Y, groups=np.arange(60))


def test_outliers_and_the_prediction_band_with_y_in_the_table():
    x, y = simulated()
    y[:3] = 200, -180, 150
    X = Measurements.from_std(pd.DataFrame({"mass": y, "size": x}), 2)
    model = line(target="mass", background="uniform").fit(X)
    display = plot.RegressionDisplay.from_estimator(model, X, prediction_band=True, level=0.8)
    assert (display.labels[:3] == -1).all()
    assert_array_equal(display.labels == -1, model.predict_proba(X)[:, -1] > 0.5)
    assert "background" in legend(display) and display.names == ("size", "mass")
    exact = Measurements(pd.DataFrame({"mass": np.nan, "size": display.grid}), 0)
    assert_allclose(display.prediction_band, model.prediction_interval(exact, 0.8))
    assert (np.diff([display.prediction_band[0], *display.band], axis=0) > 0).all()


def test_limits_on_both_axes_and_in_another_covariate():
    x, y = simulated()
    other = np.random.default_rng(1).normal(0, 10, 60)
    flags = np.c_[x < -10, other < -10]
    X = Measurements.from_std(np.c_[x, other].clip(-10), 2, upper_limit=flags)
    Y = Measurements.from_std(y.clip(None, 30), 2, lower_limit=y > 30)
    display = plot.RegressionDisplay.from_estimator(line().fit(X, Y), X, Y)
    assert_array_equal([display.x_limits, -display.limits], [x < -10, y > 30])
    assert_allclose(display.x_bars, [2 * (x >= -10)] * 2)
    assert_array_equal(np.isnan(display.y), other < -10)
    assert f"rows not drawn: {flags[:, 1].sum()}" in legend(display)
    (arrows,) = (each for each in display.ax_.collections if hasattr(each, "U"))
    assert arrows.U.sum() == -flags[:, 0].sum() and arrows.V.sum() == (y > 30).sum()


@pytest.mark.parametrize("model", [line(), RegressionMixture(n_init=1)])
def test_a_cut_is_drawn_only_where_all_rows_share_it(model):
    x, y = simulated()
    X = x[y > -10, None]
    Y = Measurements.from_std(y[y > -10], 2, bounds=(-10, np.inf))
    display = plot.RegressionDisplay.from_estimator(model.fit(X, Y), X, Y)
    assert display.cuts.tolist() == [-10] and "cut" in legend(display)
    moved = plot.RegressionDisplay.from_estimator(model, X, Y, offset=np.arange(len(X)) / 100)
    assert not moved.cuts.size


@pytest.mark.parametrize("model", [line(), RegressionMixture(n_init=1, random_state=0)])
def test_a_logarithmic_y_is_drawn_in_the_logarithm_less_its_offset(model):
    x, y = simulated()
    flux = 10 ** (y / 50 + 1)
    Y = Measurements.from_std(flux, 0.5, std_above=0.8, log=10)
    X = x[:, None]
    display = plot.RegressionDisplay.from_estimator(model.fit(X, Y, offset=1), X, Y, offset=1)
    clear = flux > 0.5
    assert_allclose(display.y[clear], y[clear] / 50)
    ends = display.y + np.array([[-1], [1]]) * display.bars
    assert_allclose(10 ** (ends + 1)[:, clear], [flux[clear] - 0.5, flux[clear] + 0.8])
    assert display.names[1] == "log10(y) − offset"
    check = plot.FitCheckDisplay.from_estimator(model, X, Y, offset=1, level=0.999)
    assert check.distances_.max() < check.limit_


def test_estimated_errors_in_x_leave_those_of_y_and_of_exact_columns_alone():
    x, y = simulated()
    std = np.sqrt(np.random.default_rng(1).chisquare(4, 60))
    X = Measurements.from_std(np.c_[np.arange(60) % 2, x], np.c_[0 * std, std], dof=4)
    Y = Measurements.from_std(y, 2)
    model = line().fit(X, Y)
    noisy, exact = (plot.RegressionDisplay.from_estimator(model, X, Y, feature=j) for j in (1, 0))
    assert_allclose(noisy.bars, 2)
    assert not exact.x_bars.any()
    assert noisy.x_errors.std() < std.std() / 2 and (noisy.x_bars > noisy.x_errors).all()


def test_the_bar_of_a_faint_value_does_not_take_the_axis():
    X = np.arange(30.0)[:, None]
    Y = Measurements.from_std(np.r_[1 + 1e-9, 3 + X[1:, 0]], 1, log=10)
    display = plot.RegressionDisplay.from_estimator(RegressionMixture(n_init=1).fit(X, Y), X, Y)
    assert display.bars[0, 0] > 8 and -2 < display.ax_.get_ylim()[0] < 0


def test_the_teaching_example_has_three_rows_off_the_line():
    rows = table("line_with_outliers")
    X = Measurements.from_std(
        np.c_[rows["x"], rows["y"]], np.c_[rows["x_err"], rows["y_err"]], rows["rho"]
    )
    model = line(target=1, background="uniform").fit(X)
    display = plot.RegressionDisplay.from_estimator(model, X)
    assert np.flatnonzero(display.labels == -1).tolist() == [1, 2, 3]
    check = plot.FitCheckDisplay.from_estimator(model, X)
    assert check.distances_.max() < check.limit_
