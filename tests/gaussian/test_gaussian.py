"""Fitting and using `HeteroscedasticGaussianMixture`."""

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from simulated import COVARIANCE_TYPES, assert_dicts_close, assert_same_fit, fitted, gaussian
from sklearn.mixture import GaussianMixture

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

pytestmark = pytest.mark.filterwarnings("error")
every_type = pytest.mark.parametrize("kind", COVARIANCE_TYPES)


@every_type
@pytest.mark.parametrize("shape", ["none", "scalar", "rows", "features", "entries", "matrix"])
def test_every_error_shape_equals_its_matrices(shape, kind):
    case = gaussian(2, shape, covariance_type=kind, n_init=2)
    model, matrices = case.fit(), naive.measurements(**case.data)[1]
    assert_allclose(model.log_likelihood_, naive.log_likelihood(model, case.data), rtol=1e-11)
    assert_same_fit(case.using(sample_error_var=matrices).fit(), model)


@every_type
@pytest.mark.parametrize("shape", ["entries", "matrices"])
def test_many_features(shape, kind):
    case = gaussian(14, shape, missing=0.1, n=300, covariance_type=kind, n_init=2)
    model = case.fit_quietly(compute_standard_errors=False)
    assert model.converged_
    assert_allclose(model.log_likelihood_, naive.log_likelihood(model, case.data), rtol=1e-11)
    assert_allclose(model.denoise(**case.data), naive.denoise(model, **case.data)[0], atol=1e-9)


@pytest.mark.parametrize("shape", ["none", "matrix"])
def test_many_features_with_one_error_agree_with_scipy_and_with_errors_by_row(shape):
    case = gaussian(30, shape, n=300, covariance_type="tied", n_init=2)
    settings = {"compute_standard_errors": True, "n_bootstrap": 3, "bootstrap_n_init": 0}
    model = case.fit(bootstrap="parametric", **settings)
    assert_allclose(model.log_likelihood_, naive.log_likelihood(model, case.data), rtol=1e-11)
    assert model.bootstrap_n_failed_ == 0
    # A difference of no consequence makes the errors per-row.
    matrices = (
        naive.measurements(**case.data)[1] + 1e-14 * np.eye(30) * np.arange(300)[:, None, None]
    )
    by_row = case.using(sample_error_var=matrices)
    start = {f"{key}_init": value for key, value in naive.parameters(model).items()}
    assert_same_fit(by_row.fit(n_init=1, compute_standard_errors=True, **start), model)


def test_one_feature_may_be_a_vector_and_errors_may_travel_with_it():
    case = gaussian(1, "rows")
    model, (X, errors) = case.fit(), case.data.values()
    assert_same_fit(case.using(X=X[:, 0]).fit(), model)
    assert_same_fit(case.using(X=Measurements(X, errors), sample_error_var=None).fit(), model)


@every_type
def test_without_errors_it_agrees_with_gaussian_mixture(kind):
    X = gaussian(3, "none").data["X"]
    start = {"covariance_type": kind, "weights_init": [0.5, 0.5], "means_init": [[2] * 3, [1] * 3]}
    identity = {"full": [np.eye(3)] * 2, "tied": np.eye(3), "diag": np.ones((2, 3))}.get(
        kind, [1, 1]
    )
    ours = HeteroscedasticGaussianMixture(2, covariances_init=identity, n_init=1, **start).fit(X)
    theirs = GaussianMixture(2, precisions_init=identity, reg_covar=0, tol=1e-14, max_iter=5000)
    theirs.set_params(**start).fit(X)
    assert_dicts_close(naive.parameters(ours), naive.parameters(theirs), atol=1e-5)
    for method in ("predict", "predict_proba", "score_samples", "score", "aic", "bic"):
        assert_allclose(getattr(ours, method)(X), getattr(theirs, method)(X), atol=1e-4)


@pytest.mark.parametrize("n_features", [1, 3])
def test_a_shared_error_is_subtracted_from_the_scatter(n_features):
    case = gaussian(n_features, "matrix", n_components=1)
    model, (X, error) = case.fit(), case.data.values()
    assert_allclose(model.means_[0], X.mean(axis=0))
    assert_allclose(model.covariances_, np.cov(X.T, bias=True) - error)


@every_type
@pytest.mark.parametrize("errors", ["none", "matrices"])
@pytest.mark.parametrize(
    ("factors", "shift"), [([1e-8] * 3, 0), ([1e8] * 3, 0), ([1e-8, 1, 1e8], 0), ([1] * 3, 1e8)]
)
def test_units_change_nothing_else(kind, errors, factors, shift):
    case = gaussian(3, errors, covariance_type=kind, n_init=8)
    factors = np.array(factors if kind != "spherical" else [factors[0]] * 3)
    X, given = case.data.values()
    squares, shift = np.outer(factors, factors), shift * X.std(axis=0)
    changed = case.using(
        X=X * factors + shift, sample_error_var=None if given is None else given * squares
    )
    model, other = case.fit(), changed.fit()
    assert_allclose(other.weights_, model.weights_, atol=1e-5)
    assert_allclose((other.means_ - shift) / factors, model.means_, atol=1e-5)
    assert_allclose(
        naive.covariance_matrices(other) / squares, naive.covariance_matrices(model), atol=1e-5
    )
    assert_allclose(other.log_likelihood_ + len(X) * np.log(factors).sum(), model.log_likelihood_)
    for key in ("means", "stds"):
        assert_allclose(
            other.standard_errors_[key] / factors, model.standard_errors_[key], rtol=1e-4
        )
    assert_allclose(
        other.predict_proba(**changed.data), model.predict_proba(**case.data), atol=1e-5
    )


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_a_common_factor_in_the_weights_only_scales_the_information(factor):
    case = gaussian()
    model, other = (
        case.fit(),
        case.using(sample_weight=np.full(200, factor)).fit(weight_type="frequency"),
    )
    assert_dicts_close(naive.parameters(other), naive.parameters(model), atol=1e-5)
    expected = {key: value / factor**0.5 for key, value in model.standard_errors_.items()}
    assert_dicts_close(other.standard_errors_, expected, rtol=1e-4)


def test_labels_are_the_most_probable_components():
    case = gaussian()
    labels = case.fit().fit_predict(**case.data)
    assert_array_equal(labels, naive.memberships(case.fit(), case.data).argmax(axis=1))


def test_feature_names_are_kept_and_checked():
    frame = pd.DataFrame(gaussian().data["X"], columns=["a", "b"])
    model = HeteroscedasticGaussianMixture().fit(frame)
    assert model.feature_names_in_.tolist() == ["a", "b"]
    with pytest.raises(ValueError, match="feature names"):
        model.predict(frame[["b", "a"]])
    assert not hasattr(model.fit(frame.to_numpy()), "feature_names_in_")


@every_type
@pytest.mark.parametrize("errors", ["none", "entries", "matrix", "matrices"])
def test_samples_follow_the_fitted_mixture(kind, errors):
    model, n = fitted(f"{kind}-3d")[0], 20_000
    given = gaussian(3, errors, n=n).data["sample_error_var"]
    X, labels = model.sample(n, sample_error_var=given, random_state=0)
    totals = naive.covariance_matrices(model)[labels] + naive.measurements(X, given)[1]
    white = np.linalg.solve(np.linalg.cholesky(totals), (X - model.means_[labels])[..., None])[
        ..., 0
    ]
    assert stats.kstest(white.ravel(), "norm").pvalue > 1e-4
    assert_allclose(white.T @ white / n, np.eye(3), atol=5 * np.sqrt(2 / n))
    for half in np.split(labels, 2):
        assert stats.binomtest(half.sum(), n // 2, model.weights_[1]).pvalue > 1e-4


def test_samples_are_seeded_and_infinite_variance_gives_nan():
    model, _ = fitted("full-3d")
    assert_array_equal(model.sample(5)[0], model.sample(5, random_state=0)[0])
    assert (model.sample(5)[0] != model.sample(5, random_state=1)[0]).all()
    X, labels = model.sample(sample_error_var=[[0, np.inf, 1]])
    assert labels.shape == (1,)
    assert np.isnan(X).tolist() == [[False, True, False]]


@pytest.mark.parametrize("with_errors", [False, True])
def test_standard_errors_survive_nearly_collinear_features(with_errors):
    """A shear that leaves 1 - R² at 1e-9 maps the fit and its errors like any linear change."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2)) + rng.choice([0, 4], (300, 1))
    shear = np.array([[1, 0], [1, 3e-5]])
    errors = rng.uniform(0, 0.5, (300, 1, 1)) * np.diag([0, 1]) * with_errors
    round_, thin = (
        HeteroscedasticGaussianMixture(2, random_state=0).fit(
            X @ A.T, sample_error_var=A @ errors @ A.T
        )
        for A in (np.eye(2), shear)
    )
    assert thin.converged_
    assert_allclose(thin.weights_, round_.weights_, rtol=1e-4)
    assert_allclose(thin.standard_errors_["weights"], round_.standard_errors_["weights"], rtol=1e-3)
    assert_allclose(
        thin.standard_errors_["stds"][:, 0], round_.standard_errors_["stds"][:, 0], rtol=1e-3
    )
