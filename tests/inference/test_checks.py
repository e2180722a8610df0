"""The checks that a fit runs on its own rows, as a bare summary reports them."""

import re
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_cases import table

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture
from hetmix_sklearn.plot import FitCheckDisplay

CHECKS = {"misfit", "errors_too_large", "errors_follow_values", "sharp_edge"}


def concerns(X, n_components=1, **keywords):
    model = HeteroscedasticGaussianMixture(n_components, n_init=8, random_state=0)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        found = model.fit(X, **keywords).summary().concerns
    return {name: message for name, message in found.items() if name in CHECKS}


def rows(seed, n, factor=1, d=1, separation=0):
    rng = np.random.default_rng(seed)
    stated = 0.2 * 10 ** rng.random((n, d))
    true = rng.normal(separation * rng.integers(2, size=(n, 1)), 1, (n, d))
    return Measurements(rng.normal(true, factor * stated), stated**2)


@pytest.mark.slow
@pytest.mark.parametrize(("n", "d", "k"), [(10, 1, 1), (100, 1, 1), (200, 3, 1), (100, 1, 2)])
def test_a_right_model_rarely_has_a_concern(n, d, k):
    raised = [bool(concerns(rows(seed, n, d=d, separation=4 * (k - 1)), k)) for seed in range(200)]
    assert np.mean(raised) <= 0.05


def test_errors_that_are_too_small_are_a_misfit_that_names_them():
    found = concerns(rows(0, 2000, factor=np.array([1, 1.3]), d=2))
    assert found.keys() == {"misfit"}
    assert re.search("of column 1;.*errors look too small", found["misfit"])


@pytest.mark.parametrize("shared", [False, True])
def test_errors_of_two_sigma_are_too_large(shared):
    X = rows(0, 400, factor=0.5)
    X = Measurements(np.random.default_rng(0).normal(0, 1.2, 400), 4) if shared else X
    assert "n_sigma" in concerns(X)["errors_too_large"]
    line = RegressionMixture().fit(np.linspace(0, 1, 400)[:, None], X)
    assert "errors of y look too large" in line.summary().concerns["errors_too_large"]


def test_a_shared_error_that_the_spread_makes_up_for_is_not_doubted():
    assert not concerns(Measurements(np.random.default_rng(0).normal(0, 3, 400), 4))


@pytest.mark.parametrize(("side", "word"), [(1, "below"), (-1, "above")])
@pytest.mark.parametrize("k", [1, 3])
def test_a_cut_is_a_sharp_edge_at_its_place(side, word, k):
    x = np.random.default_rng(0).normal(size=600)
    X = Measurements(side * (50 + 10 * x[x > -0.3]), 4)
    place = re.search(f"{word} (\\S+) in column 0", concerns(X, k)["sharp_edge"])[1]
    assert_allclose(float(place), side * 47, atol=0.2)


def test_a_skewed_population_that_thins_out_is_a_misfit_and_no_edge():
    assert concerns(np.random.default_rng(0).gamma(8, size=(2000, 1))).keys() == {"misfit"}


@pytest.mark.parametrize("k", [1, 2, 3])
def test_raw_radon_has_errors_that_follow_its_values_and_its_logarithm_has_not(k):
    radon = table("radon_us_counties")
    raw = concerns(Measurements(radon["mean"], radon["var_of_mean"]), k)
    assert "grow with the values" in raw["errors_follow_values"]
    assert not concerns(Measurements(radon["log_mean"], radon["log_var_of_mean"]), k)


def test_what_the_display_clearly_rejects_is_a_concern():
    n_rejected = 0
    for seed in range(15):
        X = rows(seed, 250, separation=4)
        model = HeteroscedasticGaussianMixture().fit(X)
        check = FitCheckDisplay.from_estimator(model, X, level=0.995)
        plt.close("all")
        if (check.distances_ > check.limit_).any():
            n_rejected += 1
            assert "misfit" in model.summary().concerns
    assert n_rejected >= 5


def test_gaps_that_depend_on_another_feature_are_no_misfit():
    X = np.random.default_rng(0).multivariate_normal([0, 0], [[1.1, 0.8], [0.8, 1.1]], 1000)
    X[X[:, 0] > 0, 1] = np.nan
    assert not concerns(Measurements(X, 0.1))


@pytest.mark.parametrize("step", [0.1, 0.5])
def test_rounded_values_are_no_misfit(step):
    x = step * np.round(np.random.default_rng(0).normal(size=3000) / step)
    assert not concerns(Measurements(x, step**2 / 12))


def test_repeated_counts_each_get_their_own_draw():
    y = np.random.default_rng(0).poisson(0.7, 50_000)
    assert not RegressionMixture(family="poisson", random_state=0).fit(None, y).summary().concerns


def test_weights_that_undo_a_selection_leave_no_concern():
    X, rng = rows(0, 3000), np.random.default_rng(1)
    completeness = 0.1 + 0.9 / (1 + np.exp(4 * X.values[:, 0]))
    seen = rng.random(3000) < completeness
    assert concerns(X[seen])
    assert not concerns(X[seen], sample_weight=1 / completeness[seen])


def test_many_rows_are_checked_on_a_sample_also_without_standard_errors():
    X = rows(0, 200_000, factor=1.3)
    model = HeteroscedasticGaussianMixture(compute_standard_errors=False, random_state=0).fit(X)
    assert "misfit" in model.summary().concerns
