"""The checks of fit on gaps that are written as huge errors, and on limits that nobody flagged."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)
from hetmix_sklearn.plot import FitCheckDisplay

KINDS = ["mixture", "regression", "line"]


def simulated(n=600):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 1))
    return x, rng.normal(x[:, 0], 2), rng.random(n)


def fitted(kind, x, y):
    """A model of the `Measurements` y, and the arguments that it was fitted on."""
    model, arguments = {
        "mixture": (HeteroscedasticGaussianMixture(), [y]),
        "regression": (RegressionMixture(), [x, y]),
        "line": (ErrorsInVariablesRegression(n_components=1), [Measurements(x, 0.01), y]),
    }[kind]
    return model.set_params(random_state=0).fit(*arguments), arguments


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("share", "code", "error"), [(0.1, 0, 1e6), (0.8, 99, 999)])
def test_a_value_with_a_huge_error_is_checked_as_a_gap(kind, share, code, error):
    x, y, lottery = simulated()
    gap = lottery < share
    blank = fitted(kind, x, Measurements(np.where(gap, np.nan, y), 1))
    filled = fitted(kind, x, Measurements.from_std(np.where(gap, code, y), np.where(gap, error, 1)))
    assert filled[0].summary().concerns.keys() == blank[0].summary().concerns.keys()
    if kind != "line":
        right, found = (FitCheckDisplay.from_estimator(m, *rows) for m, rows in (blank, filled))
        plt.close("all")
        assert_allclose(found.distances_, right.distances_, atol=0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_errors_that_are_all_huge_are_still_noticed():
    x, y, lottery = simulated()
    model, _ = fitted("mixture", x, Measurements.from_std(y, 1000 * (1 + lottery)))
    assert "errors_too_large" in model.summary().concerns


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("floor", "decimals"), [(0, 9), (-3, 9), (-2, 1)])
@pytest.mark.parametrize(("sign", "advice"), [(1, "upper_limit="), (-1, "lower_limit=")])
def test_rows_tied_at_an_extreme_get_advice_about_limits(kind, floor, decimals, sign, advice):
    x, y, _ = simulated()
    model, _ = fitted(kind, x, Measurements(sign * np.maximum(y.round(decimals), floor), 0.1))
    message = model.summary().concerns["sharp_edge"]
    assert advice in message
    assert "cut" not in message


def test_rounded_rows_that_were_cut_still_get_advice_about_cuts():
    x, y, _ = simulated(3000)
    rounded = np.round(4 * y) / 4
    model, _ = fitted("mixture", x, Measurements(rounded[rounded >= 0], 0.1))
    message = model.summary().concerns["sharp_edge"]
    assert "bounds=" in message
    assert "upper_limit" not in message


def test_the_zeros_of_counts_are_no_limits():
    x, _, _ = simulated()
    counts = np.random.default_rng(1).poisson(np.exp(x[:, 0] - 1))
    model = ErrorsInVariablesRegression(family="poisson", n_components=1, random_state=0)
    assert "sharp_edge" not in model.fit(Measurements(x, 0.01), counts).summary().concerns
