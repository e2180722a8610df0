"""Populations that chance invents, those that are real, and collapse."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_cases import measured, reference
from simulated import Case

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture, select_n_components

MIXTURE = HeteroscedasticGaussianMixture(compute_standard_errors=False, random_state=0)
LINES = RegressionMixture(compute_standard_errors=False, random_state=0)


def one_population(seed, n, lowest, highest, line=False):
    rng = np.random.default_rng([5, seed])
    std = np.geomspace(lowest, highest, n)
    values, x = rng.normal(0, np.hypot(1, std)), rng.normal(size=(n, 1))
    if line:
        return Case(LINES, {"X": x, "y": values + x[:, 0], "sample_error_var": std**2})
    return Case(MIXTURE, {"X": values, "sample_error_var": std**2})


def best_by_bic(case):
    return 1 + np.argmin([case.fit_quietly(n_components=k).bic(**case.data) for k in (1, 2, 3)])


@pytest.mark.parametrize(
    "setting", [(20, 1e-5, 1e-5), (15, 0.01, 10), (15, 0.1, 1, True), (25, 0.01, 10, True)]
)
@pytest.mark.slow
def test_bic_rarely_invents_a_population(setting):
    """The rate is to be at most 15%, which gives 7 of 20 in one such test of fifty."""
    assert sum(best_by_bic(one_population(seed, *setting)) > 1 for seed in range(20)) < 7


@pytest.mark.parametrize("line", [False, True])
def test_fits_with_tiny_errors_are_those_of_exact_rows(line):
    for seed in range(10):
        case = one_population(seed, 40, 1e-7, 1e-7, line)
        exact = case.using(sample_error_var=0).fit_quietly(n_components=2)
        nearly = case.fit_quietly(n_components=2)
        assert_allclose(nearly.log_likelihood_, exact.log_likelihood_, atol=1e-3)


def test_two_small_populations_far_apart_are_kept_without_a_warning():
    for seed in range(10):
        case = one_population(seed, 16, 0.01, 0.3)
        case = case.using(X=case.data["X"] + 12 * (np.arange(16) % 2))
        assert best_by_bic(case) >= 2
        assert case.fit(n_components=2).diagnostics_ == {}


def test_the_outlier_among_the_cdp_trials_is_a_population_of_its_own():
    y, errors = measured("cdp_k1")
    choice = select_n_components(MIXTURE, y, n_components=[1, 2, 3], sample_error_var=errors)
    expected = reference("cdp_k2_common_mean")["scipy_check"]["best_with_free_means"]
    assert_allclose(choice.best_estimator.means_[:, 0], expected["means"], rtol=1e-3)
    assert choice.best_estimator.covariances_.ravel().tolist() == [0, 0]


def test_bic_and_icl_leave_out_the_gain_of_a_sliver_and_aic_does_not():
    X = np.random.default_rng(0).normal(size=(50, 1))
    X[:3] = 15 + 1e-3 * X[:3]
    model = Case(MIXTURE, {"X": X}).fit_quietly(n_components=2)
    deviance = -2 * model.log_likelihood_
    assert model.sliver_gain_ > 3
    assert_allclose(model.aic(X), deviance + 10)
    assert_allclose(
        [model.bic(X), model.icl(X)], deviance + 2 * model.sliver_gain_ + 5 * np.log(50)
    )
    assert f"{model.bic(X):.2f}" in model.summary().facts["AIC, BIC"]


@pytest.mark.parametrize("kind", ["full", "diag"])
@pytest.mark.parametrize(("d", "others"), [(2, 0.05), (3, 0.05), (3, 0)])
@pytest.mark.parametrize("seed", range(3))
def test_exact_repeats_in_one_of_several_features_are_a_collapse(kind, d, others, seed):
    rng = np.random.default_rng(seed)
    X, errors = rng.normal(size=(60, d)), others * rng.uniform(0.2, 2, (60, d))
    # A further row very near the repeats would bound the likelihood.
    X[:, -1] += 0.1 * np.sign(X[:, -1] - 0.7)
    X[:12, -1], errors[:12, -1] = 0.7, 0
    case = Case(MIXTURE, {"X": X, "sample_error_var": errors})
    model = case.fit_quietly(n_components=2, covariance_type=kind, compute_standard_errors=True)
    variances = model.covariances_[:, -1] if kind == "diag" else model.covariances_[:, -1, -1]
    on_the_repeats = (abs(model.means_[:, -1] - 0.7) < 1e-4) & (variances < 1e-12)
    assert on_the_repeats.any() == ("collapse" in model.diagnostics_)
    assert "convergence" not in model.diagnostics_

    start = {"means_init": np.outer([0.7, 0], np.eye(d)[-1]), "n_init": 1}
    thin = np.array([[1] * (d - 1) + [1e-4], [1] * d])
    start["covariances_init"] = thin if kind == "diag" else thin[..., None] * np.eye(d)
    assert (
        "collapse" in case.fit_quietly(n_components=2, covariance_type=kind, **start).diagnostics_
    )


@pytest.mark.parametrize(("n_far", "spread"), [(1, 0), (40, 1), (40, 1e4)])
def test_a_distant_population_does_not_cost_a_small_cluster_its_place(n_far, spread):
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(np.repeat([[0, 0], [7, 0]], [100, 6], axis=0))
        X = np.r_[X, rng.normal(1e6, spread, (n_far, 2))]
        case = Case(MIXTURE, {"X": X, "sample_error_var": 0.1})
        two, three = (case.fit_quietly(n_components=k) for k in (2, 3))
        assert three.bic(**case.data) < two.bic(**case.data)
        assert_allclose(three.weights_[1] * len(X), 6, atol=0.5)


def test_tiny_clusters_count_once_they_are_far_enough_apart():
    for seed in range(5):
        X = np.random.default_rng(seed).normal(1000 * (np.arange(12) % 3))
        assert best_by_bic(Case(MIXTURE, {"X": X, "sample_error_var": 0.05})) == 3
