"""`RegressionDisplay` with a prediction band, and with a background."""

import numpy as np
import pandas as pd
from numpy.testing import assert_allclose

from hetmix_sklearn import Measurements, RegressionMixture, plot


def test_the_band_is_the_prediction_interval_and_outliers_are_marked():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(60, 2)), columns=["a", "b"])
    offset = rng.normal(size=60)
    values = rng.normal(X.a - X.b + offset, 0.5)
    values[:2] = 20, -20
    y = Measurements(values, 0.1)
    model = RegressionMixture(background="uniform", n_init=4, random_state=0)
    model.fit(X, y, offset=offset)
    display = plot.RegressionDisplay.from_estimator(
        model, X, y, offset=offset, level=0.8, prediction_band=True
    )
    along = pd.DataFrame({"a": display.grid, "b": X.b.mean()})
    assert_allclose(display.prediction_band, model.prediction_interval(along, 0.8, offset=0))
    assert np.flatnonzero(display.labels == -1).tolist() == [0, 1]
    assert "80% prediction band" in [text.get_text() for text in display.ax_.get_legend().texts]
