"""What a journal wants of a forest plot and a bubble plot, and frozen estimators."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import make_pipeline

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

plot = pytest.importorskip("hetmix_sklearn.plot")

STUDIES = Measurements.from_std([-5, -1, 0.5, 1, 2, 3], [1.5, 1, 0.9, 0.8, 1, 1.2])


def texts(display):
    return [text.get_text() for text in display.ax_.texts]


def test_a_forest_has_weights_and_heterogeneity_and_no_ratio_of_zero():
    model = HeteroscedasticGaussianMixture(reml=True).fit(STUDIES)
    written = texts(plot.ForestDisplay.from_estimator(model, STUDIES, transform=np.exp))
    precisions = 1 / (STUDIES.error_var.ravel() + model.covariances_.item())
    shares = [float(text[:-1]) for text in written if re.fullmatch(r"[\d.]+%", text)]
    assert_allclose(shares, 100 * precisions / precisions.sum(), atol=0.05)
    assert f"Q = {model.heterogeneity_['Q']:.2f} on 5 df" in written[-1]
    lows = [float(text[1:].split(",")[0]) for text in written if text.startswith("[")]
    assert len(lows) == 8 and min(lows) > 0
    assert_allclose(lows[0], np.exp(-5 - 1.96 * 1.5), rtol=0.05)


def test_each_regression_has_the_band_of_its_interval():
    rng = np.random.default_rng(0)
    X = rng.uniform(0, 1, (60, 1))
    y = rng.normal(np.arange(60) % 2 * 9 + X[:, 0])
    model = RegressionMixture(2, n_init=2, random_state=0).fit(X, y)
    display = plot.RegressionDisplay.from_estimator(FrozenEstimator(model), X, y, level=0.8)
    at = display.grid[100]
    expected = model.interval(lambda m: m.intercept_[1] + m.coef_[1, 0] * at, level=0.8)
    assert_allclose(display.band[:, 1, 100], expected[2:], atol=1e-3)
    assert_array_equal(display.y, y)


@pytest.mark.parametrize("name", ["Density", "Error", "Denoise", "FitCheck", "Radial", "Forest"])
def test_frozen_estimators_and_pipelines(name):
    table = np.c_[STUDIES.values, STUDIES.error_var]
    pipeline = make_pipeline(AttachErrors([0], var=[1]), HeteroscedasticGaussianMixture())
    draw = getattr(plot, f"{name}Display").from_estimator
    expected = draw(pipeline.fit(table), table).ax_.dataLim.bounds
    inside = make_pipeline(pipeline[0], FrozenEstimator(pipeline[1]))
    for estimator in FrozenEstimator(pipeline), inside:
        assert draw(estimator, table).ax_.dataLim.bounds == expected
    with pytest.raises(ValueError, match="would skip the steps"):
        draw(FrozenEstimator(pipeline), table, sample_error_var=1)
