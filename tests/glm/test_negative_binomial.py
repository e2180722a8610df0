"""The negative binomial family, from the Poisson limit to counts that are mostly zero."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference_cases import quine, reference
from scipy import optimize, stats
from simulated import CASES

from hetmix_sklearn import RegressionMixture
from hetmix_sklearn._models.glm.families import NegativeBinomial
from hetmix_sklearn._models.glm.family import Responses
from hetmix_sklearn.plot import FitCheckDisplay

pytestmark = pytest.mark.filterwarnings("error")


def fit(X, y, family="negative_binomial", **parameters):
    return RegressionMixture(family=family, random_state=0, **parameters).fit(X, y)


def by_product(y, mean, phi):
    """log f and two derivatives by φ, from Γ(y + ν)/Γ(ν) = ν^y Π (1 + φ j), in long doubles."""
    j, mean, phi = np.arange(y, dtype=np.longdouble), np.longdouble(mean), np.longdouble(phi)
    n = np.arange(1, 60)
    # log(1 + φ μ)/φ = -Σ (-μ)^n φ^(n - 1)/n
    rest = [
        -((-mean) ** n / n * factor * phi ** np.maximum(n - 1 - order, 0)).sum()
        for order, factor in enumerate([1, n - 1, (n - 1) * (n - 2)])
    ]
    p, ratios = mean / (1 + phi * mean), j / (1 + phi * j)
    return [
        np.log1p(phi * j).sum() + y * np.log(p) - np.log(j + 1).sum() - rest[0],
        ratios.sum() - y * p - rest[1],
        (ratios**2).sum() - y * p**2 + rest[2],
    ]


@pytest.mark.parametrize("phi", [0, 1e-14, 1e-7, 1e-3, 0.049, 0.051, 0.1])
@pytest.mark.parametrize("y", [0, 1, 7, 400])
def test_the_density_and_its_slopes_keep_their_digits_near_poissons(y, phi):
    family, rows = NegativeBinomial(), Responses(np.array([y * 1.0]), None, 0)
    arguments = np.log([3.0]), np.array([phi * 1.0]), rows
    slopes = family.slopes(*arguments)
    found = family.log_density(*arguments) + family.constant(rows), slopes.by_phi, slopes.phi_phi
    assert_allclose(np.ravel(found), np.array(by_product(y, 3, phi), dtype=float), rtol=1e-9)


@pytest.mark.parametrize("phi", [0.3, 5, 1e4])
def test_the_density_is_scipys_for_large_counts_and_dispersions(phi):
    family, rows = NegativeBinomial(), Responses(np.array([0, 3, 5e3, 1e6]), None, 0)
    found = family.log_density(np.log([4e3]), np.array([phi * 1.0]), rows) + family.constant(rows)
    assert_allclose(found, stats.nbinom.logpmf(rows.y, 1 / phi, 1 / (1 + 4e3 * phi)), rtol=1e-8)


def test_it_matches_mass_on_the_quine_data():
    X, y = quine()
    model, expected = fit(X, y), reference("quine_counts")["glm_nb"]
    coefficients = [expected["coef"][name] for name in ("(Intercept)", *X)]
    assert_allclose(np.r_[model.intercept_, model.coef_[0]], coefficients, atol=1e-6)
    assert_allclose(1 / model.dispersion_, expected["theta"], rtol=1e-6)
    assert_allclose([model.log_likelihood_, model.bic(X, y)], [expected["loglik"], expected["bic"]])
    # MASS gives the error of θ with the coefficients held.
    held = model.information_matrix_[-1, -1] ** -0.5 * expected["theta"] ** 2
    assert_allclose(held, expected["se_theta"], rtol=1e-4)
    # Its other errors use the expected information, which differs by terms of order 1/√n.
    errors = [expected["se_expected_information"][name] for name in X]
    assert_allclose(model.standard_errors_["coef"][0], errors, rtol=len(y) ** -0.5)


@pytest.mark.parametrize("seed", range(8))
def test_poisson_counts_reach_the_poisson_limit(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, 1))
    y = rng.poisson(np.exp(seed - 1 + 0.5 * X[:, 0]))
    model, poisson = fit(X, y), fit(X, y, "poisson")
    low, high = model.confidence_intervals(X, y)["dispersion"][0]
    assert model.converged_
    assert 0 <= low <= model.dispersion_[0] < high < np.inf
    mean = poisson.predict(X)
    if ((y - mean) ** 2 - y).sum() > 0:  # the score of φ at 0
        assert model.log_likelihood_ > poisson.log_likelihood_
        return
    assert model.dispersion_[0] == low == 0
    assert_allclose(model.log_likelihood_, poisson.log_likelihood_, rtol=1e-10)
    assert_allclose(model.coef_, poisson.coef_, rtol=1e-6)
    assert_allclose(model.standard_errors_["coef"], poisson.standard_errors_["coef"], rtol=1e-6)
    assert "no overdispersion. Those counts" in model.summary().concerns["boundary"]
    assert np.isfinite(model.sample(X)[0]).all()
    checks = (FitCheckDisplay.from_estimator(each, X, y) for each in (model, poisson))
    assert_allclose(*(check.transforms for check in checks), atol=1e-4)
    plt.close("all")


def test_counts_that_are_mostly_zero_reach_scipys_maximum():
    y = np.random.default_rng(0).negative_binomial(0.05, 0.05 / 2.05, 500)

    def deviance(logs):
        mean, phi = np.exp(logs)
        return -stats.nbinom.logpmf(y, 1 / phi, 1 / (1 + phi * mean)).sum()

    assert_allclose(fit(None, y).log_likelihood_, -optimize.minimize(deviance, [0, 0]).fun)


def test_a_level_with_no_events_is_named():
    X = np.repeat([[0.0], [1.0]], 50, axis=0)
    y = np.random.default_rng(0).negative_binomial(2, 0.4, 100) * (X[:, 0] == 0)
    with pytest.warns(UserWarning, match="separation"):
        assert np.isnan(fit(X, y).standard_errors_["coef"]).all()


def test_a_mixture_has_a_summary_a_bootstrap_and_a_fit_check():
    case = CASES["negative_binomial"]
    model = case.fit(n_components=1, n_bootstrap=60, bootstrap="parametric")
    row = model.summary(**case.data).to_frame().loc[0, "overdispersion"]
    assert row["low"] < row["estimate"] == model.dispersion_[0] < row["high"]
    assert_allclose(row["bootstrap_standard_error"], row["standard_error"], rtol=0.3)
    for family, fits in ("negative_binomial", True), ("poisson", False):
        model = case.fit(family=family, n_components=1 + fits)
        check = FitCheckDisplay.from_estimator(model, **case.data)
        assert (check.distances_ < check.limit_).all() == fits
    plt.close("all")
