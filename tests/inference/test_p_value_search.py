"""The search for the level at which an interval reaches 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import ndtr, ndtri

from hetmix_sklearn import Measurements, RegressionMixture
from hetmix_sklearn._estimator import intervals
from hetmix_sklearn._inference import profile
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


def test_a_summary_needs_few_climbs_and_gives_the_p_value_of_each(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 2))
    y = 1 * (rng.logistic(size=100) < X @ [1.5, 0.2])
    model = RegressionMixture(family="binomial").fit(X, y)
    expected = [model.p_value(lambda m, j=j: m.coef_[0, j], X, y) for j in range(2)]
    climbs = []
    climb = profile._climb
    monkeypatch.setattr(profile, "_climb", lambda *given: climbs.append(1) or climb(*given))
    model.confidence_intervals(X, y)
    for_intervals = len(climbs)
    assert_allclose(model.summary(X, y).table["p_value"][1:], expected, rtol=0.01)
    assert len(climbs) <= 2 * for_intervals + 4


def test_a_swap_of_labels_is_no_reason_to_accept_0():
    """The other line has the intercept 0, so the deviance of this one's is small again there."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(120, 1))
    y = rng.normal(1.8 * rng.integers(2, size=120) + X[:, 0], 0.5)
    model = RegressionMixture(2, random_state=0)
    y -= model.fit(X, y).intercept_[0]
    table = model.fit(X, y).summary(X, y).table
    first, second = table["p_value"][table["parameter"] == "intercept"]
    assert first > 0.05
    assert second < 1e-4


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_the_interval_decides_if_the_search_for_0_took_another_path(factor, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, 2))
    y = rng.poisson(np.exp(X[:, 0] / 2))
    model = RegressionMixture(family="poisson").fit(X, y)
    expected = model.summary(X, y).table["p_value"]
    at_zero = profile.cut_offs_at_zero
    monkeypatch.setattr(intervals, "cut_offs_at_zero", lambda *given: factor * at_zero(*given))
    found = model.summary(X, y).table["p_value"]
    misled = (expected < 0.05) == (factor < 1)
    assert misled.any()
    assert_allclose(found[misled], expected[misled], rtol=0.02)
