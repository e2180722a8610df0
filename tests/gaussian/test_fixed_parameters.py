"""`fixed_weights`, `fixed_means` and `fixed_covariances`."""

import naive
import numpy as np
import pytest
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal
from simulated import COVARIANCE_TYPES, Case, gaussian

from hetmix_sklearn import HeteroscedasticGaussianMixture

pytestmark = pytest.mark.filterwarnings("error")
MATRIX = [[1.1, 0.3], [0.3, 0.9]]


@pytest.mark.parametrize(
    ("kind", "key", "value", "n_parameters"),
    [
        ("full", "weights", [0.3, 0.7], 10),
        ("full", "weights", [nan, 0.7], 10),
        ("full", "weights", 0.5, 10),
        ("full", "means", [[3.3, 3.7], [0.1, nan]], 8),
        ("tied", "means", [[nan, nan], [0.1, 0.1]], 6),
        ("full", "covariances", [np.full((2, 2), nan), MATRIX], 8),
        ("tied", "covariances", MATRIX, 5),
        ("diag", "covariances", [[0.7, 1.3], [nan, nan]], 7),
        ("spherical", "covariances", [nan, 1.1], 6),
    ],
)
def test_fixed_values_are_exact_and_the_rest_is_at_its_maximum(kind, key, value, n_parameters):
    case = gaussian(covariance_type=kind, **{f"fixed_{key}": value})
    model = case.fit(n_init=8, n_bootstrap=3, bootstrap_n_init=1)
    value = np.broadcast_to(value, getattr(model, f"{key}_").shape)
    fixed = ~np.isnan(value)
    assert_array_equal(getattr(model, f"{key}_")[fixed], value[fixed])
    assert (model.bootstrap_samples_[key][:, fixed] == value[fixed]).all()
    assert_array_equal(model.standard_errors_[key][fixed], 0)
    assert_array_equal(model.bootstrap_standard_errors_[key][fixed], 0)
    assert model.n_parameters_ == len(model.parameter_names_) == n_parameters
    assert_allclose(model.aic(**case.data), 2 * n_parameters - 2 * model.log_likelihood_)
    gradient, information = naive.derivatives(model, case.data)
    covariance = np.linalg.inv(information)
    assert gradient @ covariance @ gradient / 2 < 1e-6
    assert_allclose(np.diag(model.parameter_covariance_), np.diag(covariance), rtol=1e-4)


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
@pytest.mark.parametrize("variance", [0, 0.7])
def test_a_scalar_covariance_multiplies_the_identity(kind, variance):
    model = gaussian(2, "entries", covariance_type=kind, fixed_covariances=variance).fit()
    assert_array_equal(naive.covariance_matrices(model), [variance * np.eye(2)] * 2)
    assert_array_equal(model.standard_errors_["stds"], 0)
    assert model.n_parameters_ == 5
    assert model.means_[0, 0] < model.means_[1, 0]


@pytest.mark.parametrize("place", [0, 1])
def test_a_spike_at_zero_stays_where_it_was_put(place):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.05, 0.3, 1000)
    X = rng.normal(np.r_[np.zeros(700), rng.normal(2, 1.5, 300)], np.sqrt(errors))
    spike = np.roll([0, nan], place)
    estimator = HeteroscedasticGaussianMixture(2, fixed_means=spike, fixed_covariances=spike)
    model = Case(estimator, {"X": X, "sample_error_var": errors}).fit(random_state=0)
    assert model.means_[place] == model.covariances_[place] == 0
    assert abs(model.weights_[place] - 0.7) < 3 * model.standard_errors_["weights"][place] < 0.1
    drawn, labels = model.sample(100)
    assert_array_equal(drawn[labels == place], 0)


def test_a_fixed_weight_finds_the_population_of_that_size():
    case = gaussian(1, "rows")
    free = case.fit()
    model = case.fit(fixed_weights=free.weights_[::-1])
    assert_allclose(model.means_, free.means_[::-1], atol=1e-3)


def test_a_model_with_nothing_free_can_be_fitted_and_used():
    case = gaussian(fixed_weights=[0.4, 0.6], fixed_means=[[3, 3], [0, 0]], fixed_covariances=1)
    model = case.fit()
    assert model.converged_
    assert model.n_parameters_ == 0
    assert model.information_matrix_.shape == (0, 0)
    assert_allclose(model.bic(**case.data), -2 * naive.log_likelihood(model, case.data))


def test_fixed_values_win_over_initial_ones_and_over_a_warm_start():
    case = gaussian(1, "rows")
    model = case.fit(means_init=[1, 4], fixed_means=[0.1, nan], n_init=1, warm_start=True)
    assert model.means_[0] == 0.1
    model.set_params(fixed_means=[0.2, nan], fixed_weights=[0.3, 0.7]).fit(**case.data)
    assert (model.means_[0], model.weights_[0]) == (0.2, 0.3)
    assert_allclose(model.log_likelihood_, naive.log_likelihood(model, case.data))
