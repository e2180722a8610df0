"""Default fits of real data, against established software and published results."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_cases import best_known, gaussian_parameters, measured, reference, regression

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

META_ANALYSES = [
    f"{name}_k1"
    for name in (
        "bcg",
        "raudenbush1985",
        "hine1989",
        "cdp",
        "aspirin",
        "radon_us_counties",
        "ludwig_mixture",
        "cueva_anton_ca1",
    )
]
FREE = [
    *META_ANALYSES,
    "berkey1998_2d_k1",
    "radon_us_counties_k2",
    "radon_us_counties_k3",
    "cueva_anton_ca1_k2",
    "ludwig_mixture_k2",
    "gaia_ngc2323_2d_k3",
    "gaia_ngc2323_3d_k3",
    "faithful_k2_full",
    "faithful_k3_tied",
    "faithful_k2_diag",
    "faithful_k2_spherical",
    "galaxies_k3",
]
POINT_MASSES = [
    f"{name}_k{k}_zero_variance" for name in ("ludwig_mixture", "aspirin") for k in (2, 3)
]
FIXED = [*POINT_MASSES, "cueva_anton_ca1_k2_fixed_variance", "cueva_anton_ca1_k3_fixed_variance"]
META_REGRESSIONS = ["bcg_k1_ablat", "raudenbush1985_k1_weeks_capped"]
FLEXMIX = [
    "seizure_poisson_k2",
    "npreg_poisson_k2",
    "betablocker_binomial_k3",
    "betablocker_binomial_k3_shared_slope",
]


def fit(case, seed=0, **changes):
    if case in (*FREE, *FIXED):
        X, errors = measured(case)
        parameters = gaussian_parameters(case) | changes
        model = HeteroscedasticGaussianMixture(**parameters, random_state=seed)
        return model.fit(X, sample_error_var=errors)
    parameters, X, y, keywords = regression(case)
    return RegressionMixture(**parameters, random_state=seed).fit(X, y, **keywords)


def heights(case, **changes):
    return np.array([fit(case, seed, **changes).log_likelihood_ for seed in range(10)])


@pytest.mark.parametrize("case", [*FREE, *FIXED, *META_REGRESSIONS, *FLEXMIX, "npreg_gaussian_k2"])
@pytest.mark.slow
def test_the_best_known_maximum_is_reached_in_nine_seeds_of_ten(case):
    shortfalls = best_known(case) - heights(case)
    assert (shortfalls < 0.01).sum() >= 9, shortfalls


@pytest.mark.parametrize("case", POINT_MASSES)
def test_free_variances_do_as_well_as_point_masses(case):
    shortfalls = best_known(case) - heights(case, fixed_covariances=None)
    assert (shortfalls < 0.01).sum() >= 9, shortfalls


def test_tonedata_reaches_either_listed_maximum():
    listed = [
        reference(f"tonedata_gaussian_k2{end}")["reference"]["loglik"] for end in ("", "_local")
    ]
    gaps = abs(heights("tonedata_gaussian_k2")[:, None] - listed).min(axis=1)
    assert (gaps < 0.01).sum() >= 9, gaps


@pytest.mark.parametrize("case", META_ANALYSES)
def test_meta_analyses_and_blups_match_metafor(case):
    model, expected, (y, errors) = fit(case), reference(case)["reference"], measured(case)
    close = 1e-4 * expected["coef_se"][0]
    assert_allclose(model.means_[0], expected["coef"], rtol=0, atol=close)
    assert_allclose(model.covariances_.item(), expected["tau2"], atol=1e-4 * expected["tau2_se"])
    blups = model.denoise(y, sample_error_var=errors)[:, 0]
    assert_allclose(blups, expected["blup"], rtol=0, atol=10 * close)
    assert_allclose(model.aic(y, sample_error_var=errors), expected["aic"])
    assert_allclose(model.bic(y, sample_error_var=errors), expected["bic"])


def test_a_bivariate_meta_analysis_matches_metafor():
    model, expected = fit("berkey1998_2d_k1"), reference("berkey1998_2d_k1")["reference"]
    assert_allclose(model.means_, expected["means"], rtol=1e-4)
    assert_allclose(model.covariances_, expected["covariances"], rtol=1e-3)


@pytest.mark.parametrize("case", META_REGRESSIONS)
def test_meta_regressions_match_metafor(case):
    model, expected = fit(case), reference(case)["reference"]
    _, X, y, keywords = regression(case)
    assert_allclose(np.r_[model.intercept_, model.coef_[0]], expected["coef"], rtol=1e-4)
    assert_allclose(model.dispersion_, expected["tau2"], atol=1e-4 * expected["tau2_se"])
    assert_allclose(model.bic(X, y, **keywords), expected["bic"])


def test_free_variances_reach_exactly_zero_on_the_zircon_ages():
    assert fit("ludwig_mixture_k2").covariances_.ravel().tolist() == [0, 0]


@pytest.mark.parametrize("case", FIXED)
def test_fixed_variances_give_the_estimates_of_the_dating_tools(case):
    model, expected = fit(case), reference(case)["reference"]
    order, errors = np.argsort(expected["means"]), model.standard_errors_["means"][:, 0]
    assert model.n_parameters_ == 2 * len(order) - 1
    assert model.covariances_.ravel().tolist() == expected["variances"]
    assert (abs(model.means_[:, 0] - np.take(expected["means"], order)) < 0.01 * errors).all()
    assert_allclose(model.weights_, np.take(expected["weights"], order), atol=1e-3)


def coefficients(estimates):
    return np.c_[estimates["intercept"], estimates["coef"]]


@pytest.mark.parametrize("case", FLEXMIX)
def test_estimates_and_standard_errors_match_flexmix(case):
    model, expected = fit(case), reference(case)["reference"]
    coef, errors = np.array(expected["coef"]), np.array(expected["coef_se"])
    if "shared" in case:
        coef = np.insert(coef, 1, expected["shared_coef_Treatment"], axis=1)
        errors = np.insert(errors, 1, expected["shared_coef_se"], axis=1)
    order = np.argsort(coef[:, 0])
    assert model.n_parameters_ == expected["n_parameters"]
    assert_allclose(model.weights_, np.take(expected["weights"], order), atol=1e-4)
    assert_allclose(np.c_[model.intercept_, model.coef_], coef[order], atol=1e-3)
    # flexmix takes its Hessian by differences with a step of 1e-3.
    assert_allclose(coefficients(model.standard_errors_), errors[order], rtol=1e-3)


def test_the_seizure_fit_is_that_of_the_paper_in_nine_seeds_of_ten():
    case, n_right = reference("seizure_poisson_k2"), 0
    errors = case["scipy_check"]["coef_se_observed_information"]
    for seed in range(10):
        model = fit("seizure_poisson_k2", seed)
        n_right += (
            round(model.log_likelihood_, 3) == -376.176
            and model.weights_[1].round(2) == case["published"]["weight_first_component"]
            and np.c_[model.intercept_, model.coef_][::-1].round(2).tolist()
            == case["published"]["coef"]
            and np.allclose(coefficients(model.standard_errors_)[::-1], errors, rtol=1e-4, atol=0)
        )
    assert n_right >= 9
