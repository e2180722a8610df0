"""Densities with a blind spot, and with a background."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, plot


def legend(display):
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::UserWarning")
@pytest.mark.parametrize("fields", [{}, {"upper_limit": np.eye(200, 2, -150) > 0}])
def test_no_curve_for_a_component_that_never_showed_the_feature(fields):
    rng = np.random.default_rng(0)
    values = rng.normal(np.repeat([[0, 0], [20, 3]], 100, axis=0))
    values[:100, 1] = np.nan
    X = Measurements(values, 0.1, **fields)
    model = HeteroscedasticGaussianMixture(2, n_init=4, random_state=0).fit(X)
    display = plot.DensityDisplay.from_estimator(model, X, feature=1)
    assert np.isnan(display.components).all(axis=1).tolist() == [True, False]
    assert display.band is None and "component 0 (50%): never measured" in legend(display)
    assert not any("true values" in entry for entry in legend(display))
    std = np.sqrt(model.covariances_[1, 1, 1] + 0.1)
    expected = stats.norm.pdf(display.grid, model.means_[1, 1], std)
    assert_allclose(display.broadened, expected, atol=0.02 if fields else 1e-12)


def test_no_ellipse_ray_or_diamond_for_a_component_that_never_showed_the_feature():
    values = np.random.default_rng(0).normal(np.repeat([[0, 0], [20, 3]], 20, axis=0))
    values[:20, 1] = np.nan
    X = Measurements(values, 0.1)
    with pytest.warns(UserWarning, match="arbitrary"):
        model = HeteroscedasticGaussianMixture(2, n_init=4, random_state=0).fit(X)
    ellipses = plot.EllipseDisplay.from_estimator(model, X)
    assert np.isnan(ellipses.ellipses[..., 1]).all(axis=1).tolist() == [True, False]
    assert [text.get_text() for text in ellipses.ax_.texts] == ["1"]
    radial = plot.RadialDisplay.from_estimator(model, X, feature=1)
    assert_allclose(radial.centre, model.means_[1, 1])
    assert "component 0 (50%): never measured" in legend(radial)
    forest = plot.ForestDisplay.from_estimator(model, X, feature=1, method="wald")
    assert np.isnan(forest.pooled).all(axis=1).tolist() == [True, False]


def test_the_broadened_density_blurs_a_background_by_the_scaled_errors():
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(0, 0.8, 150), rng.uniform(-8, 8, 100)]
    X = Measurements(values, 0.09)
    model = HeteroscedasticGaussianMixture(background="uniform", error_scale=2.0, random_state=0)
    display = plot.DensityDisplay.from_estimator(model.fit(X), X)
    true = np.linspace(-30, 30, 60_001)
    kernel = stats.norm.pdf(display.grid[::20, None], true, 0.6)
    expected = np.trapezoid(kernel * model.marginal().pdf(true), true)
    assert_allclose(display.broadened[::20], expected, atol=1e-4)
