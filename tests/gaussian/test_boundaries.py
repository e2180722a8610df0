"""Zero variances, collapse and singular information."""

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from simulated import COVARIANCE_TYPES, Case, fitted, gaussian
from sklearn.datasets import load_breast_cancer
from sklearn.exceptions import ConvergenceWarning

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")


def narrower_than_their_errors(n, d):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.5, 2, (n, d))
    return 0.6 * rng.normal(0, np.sqrt(errors)), errors


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
@pytest.mark.parametrize("d", [1, 3])
def test_a_zero_variance_is_exact_and_leaves_the_inverse_variance_mean(kind, d):
    X, errors = narrower_than_their_errors(100, d)
    model = HeteroscedasticGaussianMixture(covariance_type=kind, random_state=0)
    model.fit(X, sample_error_var=errors)
    assert model.converged_
    assert_array_equal(model.covariances_, 0)
    assert_allclose(model.means_[0], np.average(X, axis=0, weights=1 / errors), atol=1e-6)
    assert_allclose(model.standard_errors_["means"][0], (1 / errors).sum(axis=0) ** -0.5)
    assert np.isnan(model.standard_errors_["covariances"]).all()
    assert np.isnan(model.standard_errors_["stds"]).all()


def test_a_zero_residual_variance_leaves_weighted_least_squares():
    noise, errors = (array[:, 0] for array in narrower_than_their_errors(100, 1))
    x = np.linspace(0, 1, 100)
    model = RegressionMixture(random_state=0).fit(x[:, None], x + noise, sample_error_var=errors)
    coef, covariance = np.polyfit(x, x + noise, 1, w=errors**-0.5, cov="unscaled")
    assert model.dispersion_.tolist() == [0]
    assert np.isnan(model.standard_errors_["dispersion"]).all()
    assert_allclose([model.coef_.item(), model.intercept_.item()], coef, atol=1e-6)
    assert_allclose(model.standard_errors_["coef"].item(), covariance[0, 0] ** 0.5)


def test_parameters_off_the_boundary_keep_their_standard_errors():
    X, errors = narrower_than_their_errors(200, 1)
    X[100:] = 6 + 3 * X[100:]
    data = {"X": X, "sample_error_var": errors}
    model = HeteroscedasticGaussianMixture(2, random_state=0).fit(**data)
    assert model.covariances_[0] == 0
    regular = model.parameter_names_ != "covariances[0, 0, 0]"
    _, information = naive.derivatives(model, data, model.parameter_names_[regular])
    assert_array_equal(np.isfinite(model.parameter_covariance_), np.outer(regular, regular))
    covariance = model.parameter_covariance_[np.ix_(regular, regular)]
    assert_allclose(covariance, np.linalg.inv(information), rtol=1e-4, atol=1e-7)
    assert np.isnan(model.standard_errors_["stds"]).tolist() == [[True], [False]]


def test_a_covariance_can_be_zero_in_one_direction():
    X, _ = narrower_than_their_errors(200, 2)
    X += np.linspace(-4, 4, 200)[:, None]
    model = HeteroscedasticGaussianMixture(random_state=0).fit(X, sample_error_var=1)
    values, vectors = np.linalg.eigh(np.cov(X.T, bias=True))
    assert_allclose(model.covariances_[0], (values[1] - 1) * np.outer(*2 * [vectors[:, 1]]))
    totals = np.diag(model.covariances_[0]) + 1
    assert_allclose(model.standard_errors_["means"][0], np.sqrt(totals / 200))
    assert np.isnan(model.standard_errors_["covariances"]).all()


def test_a_collapsed_start_never_beats_a_proper_maximum():
    case = gaussian(1, "none")
    case = case.using(X=np.r_[case.data["X"], [[2.5]] * 3])
    start = {"means_init": [2.5, 3], "covariances_init": [1e-12, 8]}
    with pytest.warns(ConvergenceWarning, match="component 0 collapsed"):
        collapsed = case.fit(n_init=1, **start)
    model = case.fit(**start)
    assert not collapsed.converged_
    assert np.isnan(collapsed.standard_errors_["means"][0])
    assert model.converged_
    assert model.local_maxima_["covariances"].min() > 1e-3
    assert_allclose(model.log_likelihood_, case.fit().log_likelihood_)


def test_singular_information_warns_once_and_spares_what_is_identified():
    X, errors = narrower_than_their_errors(100, 1)
    X[50:] += 20
    estimator = HeteroscedasticGaussianMixture(3, fixed_covariances=0, n_init=1)
    case = Case(estimator, {"X": X, "sample_error_var": errors})
    with pytest.warns(UserWarning, match=r"singular.*weights\[0\], weights\[1\]") as caught:
        model = case.fit(means_init=[-0.1, 0.1, 20])
    assert len(caught) == 1
    assert_allclose(model.standard_errors_["weights"], [np.nan, np.nan, 0.05], rtol=1e-4)
    assert_allclose(model.standard_errors_["means"][2], (1 / errors[50:]).sum() ** -0.5, rtol=1e-4)


def test_an_empty_component_is_kept_and_named():
    case = gaussian(1, "rows", n_components=3, fixed_means=[np.nan, np.nan, 1e3])
    with pytest.warns(UserWarning, match="No rows are left for component 2"):
        model = case.fit(fixed_covariances=[np.nan, np.nan, 1])
    assert model.weights_[2] < 1e-6
    two = gaussian(1, "rows").using(**case.data).fit()
    assert_allclose(model.standard_errors_["means"][:2], two.standard_errors_["means"], rtol=1e-3)


def test_parameter_names_index_the_attributes():
    assert fitted("tied-1d")[0].parameter_names_.tolist() == [
        "weights[0]",
        "means[0, 0]",
        "means[1, 0]",
        "covariances[0, 0]",
    ]


def test_standard_errors_are_automatic_up_to_500_parameters():
    case = gaussian(31, "none", n_components=1, n_init=1)
    assert case.fit().n_parameters_ == 527
    assert not hasattr(case.fit(), "standard_errors_")
    model = case.fit(compute_standard_errors=True)
    assert_allclose(model.standard_errors_["means"][0], case.data["X"].std(axis=0) / 200**0.5)
    model.set_params(compute_standard_errors=False).fit(**case.data)
    assert not {"standard_errors_", "information_matrix_"} & vars(model).keys()


@pytest.mark.slow
def test_slivers_rarely_beat_the_populations_of_a_small_exact_sample():
    """Ranked by likelihood alone, a component of under 12 rows wins in most of these samples."""
    right = 0
    for seed in range(20):
        X = np.random.default_rng(seed).normal(size=(60, 4))
        X[:30, 0] += 4
        model = HeteroscedasticGaussianMixture(2, random_state=0).fit(X)
        right += 60 * model.weights_.min() >= 12
        assert_allclose(model.score(X) * 60, model.local_maxima_["log_likelihood"].max())
    assert right >= 18


@pytest.mark.parametrize(("centre", "width"), [(30, 0.01), (0.5, 1e-7)])
def test_a_few_rows_too_far_or_too_tight_for_chance_are_kept_with_a_warning(centre, width):
    X = np.random.default_rng(0).normal(size=(100, 1))
    X[:6] = centre + width * X[:6]
    model = HeteroscedasticGaussianMixture(2, n_init=100, random_state=0)
    with pytest.warns(UserWarning, match="is a sliver"):
        model.fit(X)
    assert_allclose(model.covariances_.min(), X[:6].var(), rtol=1e-3)


def test_a_collapse_onto_a_few_exact_rows_among_noisy_ones_names_them():
    """Thirteen of these rows have two features of 0 ± 0."""
    table = load_breast_cancer().data
    first = np.flatnonzero((table[:, 10:20] == 0).any(axis=1))[0]
    model = HeteroscedasticGaussianMixture(n_init=2, random_state=0)
    with pytest.warns(UserWarning, match=f"collapsed.*first row {first}, have a variance of 0"):
        model.fit(table[:, :10], sample_error_var=table[:, 10:20] ** 2)


def test_a_collapse_onto_one_exact_row_is_not_blamed_on_a_constant_column():
    X, errors = narrower_than_their_errors(30, 1)
    errors[2] = 0
    with pytest.warns(ConvergenceWarning, match="some, first row 2, have a variance of 0"):
        HeteroscedasticGaussianMixture().fit(X, sample_error_var=errors)


@pytest.mark.parametrize("flat", [np.zeros((2, 2)), np.ones((2, 2)), np.diag([0.0, 1])])
def test_true_values_have_no_density_beside_a_singular_component(flat):
    case = gaussian(2, "entries", fixed_covariances=[flat, np.full((2, 2), np.nan)])
    model, X = case.fit(), case.data["X"][:20]
    with pytest.raises(ValueError, match="component 0 has a singular covariance"):
        model.score_samples(X, sample_error_var=0)

    first_only = np.c_[X[:, 0], np.full(20, np.nan)]
    if flat[0, 0]:
        laws = stats.norm(model.means_[:, 0], np.sqrt(model.covariances_[:, 0, 0]))
        found = model.score_samples(first_only, sample_error_var=0)
        assert_allclose(np.exp(found), laws.pdf(X[:, :1]) @ model.weights_)
    else:
        with pytest.raises(ValueError, match="no density"):
            model.score_samples(first_only, sample_error_var=0)

    among_noisy = model.score_samples(X, sample_error_var=np.r_[0, np.ones(19)])[0]
    other = stats.multivariate_normal(model.means_[1], model.covariances_[1])
    assert_allclose(among_noisy, np.log(model.weights_[1]) + other.logpdf(X[0]))
