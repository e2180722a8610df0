"""The true y behind a line's rows, and that of a new object."""

import naive_line as naive
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from hetmix_sklearn import ErrorsInVariablesRegression as Line
from hetmix_sklearn import Measurements

pytestmark = pytest.mark.filterwarnings("error")


def test_the_posterior_and_the_prediction_are_those_of_a_grid():
    model, data = naive.fitted("limits")
    y = data["y"]
    of_w, mean, variance = naive.given_covariates(
        model, data | {"y": None}, naive.parameters(model)
    )
    grid = np.linspace(-5, 8, 1301)[:, None]
    each = stats.norm.pdf(grid[..., None], mean, np.sqrt(variance + model.dispersion_))
    prior = np.vecdot(each, softmax(of_w, axis=1))
    error = stats.norm(grid, np.sqrt(y.error_var[:, 0]))
    shown = [tail(y.values[:, 0]) for tail in (error.cdf, error.sf, error.pdf)]
    posterior = prior * np.select([y.upper_limit.T, y.lower_limit.T], shown[:2], shown[2])
    posterior /= posterior.sum(axis=0)

    means = (grid * posterior).sum(axis=0)
    assert_allclose(model.denoise(**data), means, atol=1e-5)
    found = model.posterior(**data, plug_in=True)
    assert_allclose(found.var(), ((grid - means) ** 2 * posterior).sum(axis=0), atol=1e-5)
    assert (model.posterior(**data).var().mean() > found.var().mean()).all()
    low, _ = model.prediction_interval(data["X"], 0.8, plug_in=True, offset=data["offset"])
    assert_allclose((prior * (grid < low)).sum(axis=0) / prior.sum(axis=0), 0.1, atol=3e-3)


def test_denoise_is_exact_for_limits_on_both_axes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    w, v = rng.normal([x, rng.normal(x, 0.2)], 0.1)
    X = Measurements.from_std(w.clip(-0.3), 0.1, upper_limit=w < -0.3)
    y = Measurements.from_std(v.clip(0), 0.1, upper_limit=v < 0)
    model = Line(1).fit(X, y)
    true_y = np.linspace(-7, 2, 400)
    true_x = true_y[:, None]
    density = stats.norm.pdf(true_y, model.intercept_ + model.coef_ * true_x, model.scatter_)
    density *= stats.norm.pdf(true_x, model.means_, np.sqrt(model.covariances_[0]))
    density *= stats.norm.cdf(-0.3, true_x, 0.1) * stats.norm.cdf(0, true_y, 0.1)
    expected = np.average(true_y, weights=density.sum(axis=0))
    assert_allclose(model.denoise(X, y)[(w < -0.3) & (v < 0)], expected, atol=1e-6)


@pytest.mark.parametrize("std", [0, 1e-4])
def test_nearly_exact_rows_give_students_prediction_interval(std):
    rng = np.random.default_rng(0)
    X = np.c_[np.ones(12), rng.normal(size=(12, 2)) * [1, 50]]
    y = rng.normal(X @ [1, 2, 0.01])
    new = np.array([[1, 0, 0], [1, 3, -100]])
    coef, squares, *_ = np.linalg.lstsq(X, y)
    leverage = np.vecdot(new @ np.linalg.inv(X.T @ X), new)
    expected = stats.t.interval(0.95, 9, new @ coef, np.sqrt(squares / 9 * (1 + leverage)))
    model = Line(1, spread_covariates=None).fit(Measurements.from_std(X[:, 1:], [[0, std]]), y)
    assert_allclose(model.prediction_interval(Measurements(new[:, 1:], 0)), expected, atol=0.03)


def test_an_outlier_keeps_its_own_value():
    rng = np.random.default_rng(0)
    x = rng.normal(size=60)
    values = rng.normal(x, 0.3) + np.r_[6, -5, 4, np.zeros(57)]
    X = Measurements.from_std(rng.normal(x, 0.1), 0.1)
    y = Measurements.from_std(values, 0.25)
    model = Line(1, background="uniform", random_state=0).fit(X, y)
    assert_allclose(model.denoise(X, y)[:3], values[:3], atol=0.3)
    assert_allclose(model.denoise(X, y), model.posterior(X, y, plug_in=True).mean(), atol=1e-9)
    assert model.n_parameters_ == len(model.parameter_names_) == 6
    assert_allclose(np.mean(model.prediction_interval(X), axis=0), model.predict(X), atol=0.01)


def test_other_families_refuse():
    model, data = naive.fitted("poisson")
    with pytest.raises(ValueError, match="denoise applies only to family='gaussian'"):
        model.denoise(**data)
