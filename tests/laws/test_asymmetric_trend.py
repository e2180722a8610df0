"""Asymmetric errors that follow the values are a concern, unless their asymmetry explains it."""

import numpy as np
import pytest

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

N_ROWS = 600


def growing(true, rng):
    """Errors that grow with the true value, and lean a little either way."""
    std = np.exp(0.2 * (true - 10) + rng.normal(0, 0.3, N_ROWS))
    lean = rng.uniform(-0.15, 0.15, N_ROWS)
    return Measurements.from_std(
        rng.normal(true, std), std * (1 - lean), std_above=std * (1 + lean)
    )


def unrelated(true, rng):
    """Errors that all lean one way, and say nothing about the value."""
    std = rng.lognormal(0, 0.3, N_ROWS)
    return Measurements.from_std(rng.normal(true, std), 0.8 * std, std_above=1.2 * std)


def normal_in_the_logarithm(true, rng):
    """Errors in proportion to the measured value, for which the asymmetric law is the cure."""
    values = true * rng.lognormal(0, 0.2, N_ROWS)
    return Measurements.from_std(values, -values * np.expm1(-0.2), std_above=values * np.expm1(0.2))


@pytest.mark.parametrize("measure", [growing, unrelated, normal_in_the_logarithm])
@pytest.mark.parametrize("model", ["mixture", "regression", "line"])
def test_only_a_trend_that_the_asymmetry_does_not_explain_is_a_concern(model, measure):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(N_ROWS, 1))
    y = measure(rng.normal(10 + 0.5 * x[:, 0], 1.5), rng)
    if model == "mixture":
        fitted = HeteroscedasticGaussianMixture(random_state=0).fit(y)
    elif model == "regression":
        fitted = RegressionMixture(random_state=0).fit(x, y)
    else:
        fitted = ErrorsInVariablesRegression(1, random_state=0).fit(Measurements(x, 0.01), y)
    message = fitted.summary().concerns.get("errors_follow_values", "")
    assert "grow with the values" in message if measure is growing else not message
