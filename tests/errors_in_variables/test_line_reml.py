"""REML for a line allows for the slopes of its noisy covariates."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetmix_sklearn import ErrorsInVariablesRegression as Line
from hetmix_sklearn import Measurements, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")


def rows(d, n=14):
    rng = np.random.default_rng(0)
    X = rng.normal(3, 2, (n, d))
    return X, rng.normal(X.sum(axis=1))


@pytest.mark.parametrize("d", [1, 2])
def test_equal_errors_give_the_moments_with_the_divisors_of_least_squares(d):
    X, y = rows(d)
    model = Line(reml=True, tol=1e-10).fit(Measurements(X, 0.1), Measurements(y, 0.2))
    measured = np.atleast_2d(np.cov(X.T))
    flattened, (squares,), *_ = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean())
    cross = measured @ flattened
    slopes = np.linalg.solve(measured - 0.1 * np.eye(d), cross)
    scatter = squares / (len(y) - 1 - d) - 0.2 - (slopes - flattened) @ cross
    assert_allclose(model.covariances_[0], measured - 0.1 * np.eye(d), rtol=1e-4)
    assert_allclose(model.coef_, slopes, rtol=1e-4)
    assert_allclose(model.dispersion_, scatter, rtol=1e-4)


def test_nearly_exact_covariates_give_the_restricted_fit_of_exact_ones():
    X, y = rows(2)
    y = Measurements(y, 0.1)
    expected = RegressionMixture(reml=True, tol=1e-10).fit(X, y)
    model = Line(reml=True, tol=1e-10).fit(Measurements(X, 1e-8), y)
    assert_allclose(model.dispersion_, expected.dispersion_[0], rtol=1e-4)
    for key in "coef", "dispersion":
        assert_allclose(model.standard_errors_[key], expected.standard_errors_[key][0], rtol=1e-3)


@pytest.mark.parametrize("settings", [{"fit_intercept": False}, {"fixed_intercept": 1}])
def test_it_needs_an_intercept_unless_the_slope_or_the_scatter_is_fixed(settings):
    X, y = rows(1)
    X = Measurements(X, 0.1)
    with pytest.raises(ValueError, match=r"reml=True cannot allow for the slope of a noisy X"):
        Line(reml=True, **settings).fit(X, y)
    assert Line(reml=True, fixed_coef=1, **settings).fit(X, y).converged_
    assert Line(reml=True, scatter=1, **settings).fit(X, y).converged_
