"""The search for the level at which an interval reaches 0."""

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import ndtr, ndtri

from hetmix_sklearn import Measurements, RegressionMixture
from hetmix_sklearn._inference.intervals import p_values


def test_a_jump_is_located_unless_its_level_is_lost_in_rounding():
    gaps = np.array([20.0, 20, 20, 20])
    jumps = np.array([np.inf, 2.5, 7, 15])
    searched = []

    def reach(tails, numbers):
        searched.extend(numbers)
        return np.where(-ndtri(tails) < jumps[numbers], -ndtri(tails), np.inf)

    found = p_values(reach, gaps, np.ones(4), 1e-6)
    assert_allclose(found, [*2 * ndtr(-np.array([20, 2.5, 7])), np.finfo(float).eps], rtol=1e-3)
    assert searched.count(3) == 2


def test_the_p_values_of_a_mixture_are_the_levels_at_which_its_profiles_end_at_0():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 1))
    second = rng.integers(2, size=150)
    y = Measurements(rng.normal(3 * second + (0.3 - 0.5 * second) * X[:, 0], 0.8), 0.2)
    model = RegressionMixture(2, random_state=0).fit(X, y)
    table = model.summary(X, y).table
    for k, p_value in enumerate(table["p_value"][table["parameter"] == "coef[x0]"]):
        ends = model.confidence_intervals(X, y, level=1 - p_value)["coef"][k, 0]
        assert abs(ends).min() < 1e-3 * np.ptp(ends)
