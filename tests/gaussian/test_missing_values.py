"""Missing values, and the true values behind a row: `denoise` and `condition`."""

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from simulated import CASES, COVARIANCE_TYPES, GAUSSIAN, Case, assert_same_fit, fitted

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

pytestmark = pytest.mark.filterwarnings("error")
WITH_GAPS = [name for name in GAUSSIAN if "missing" in name]
CLOSE = {"rtol": 0, "atol": 1e-9}


@pytest.mark.parametrize("name", GAUSSIAN)
def test_likelihood_and_denoise_match_scipy_row_by_row(name):
    model, data = fitted(name)[0], CASES[name].rows(slice(80)).data
    joint = naive.posteriors(model, **data)[0]
    assert_allclose(model.score_samples(**data), logsumexp(joint, axis=1), **CLOSE)
    means, covariances = naive.denoise(model, **data)
    assert_allclose(model.denoise(**data), means, **CLOSE)
    found = model.denoise(**data, return_cov=True, plug_in=True)
    assert_allclose(found[0], means, **CLOSE)
    assert_allclose(found[1], covariances, **CLOSE)


@pytest.mark.parametrize("name", WITH_GAPS)
def test_nan_masks_and_infinite_variance_mean_the_same(name):
    model, data = fitted(name)
    X, errors, seen = naive.measurements(**data)
    filled = np.where(seen, X, 9999)
    infinite = np.where(~seen[..., None] & np.eye(X.shape[1], dtype=bool), np.inf, errors)
    unknown = np.where(seen[:, :, None] & seen[:, None], errors, np.nan)
    for values, given in (
        (np.ma.array(filled, mask=~seen), errors),
        (filled, infinite),
        (X, unknown),
    ):
        case = CASES[name].using(X=values, sample_error_var=given)
        assert_same_fit(case.fit(n_init=2), model)
        for method in (model.predict_proba, model.score_samples, model.denoise, model.bic):
            assert_allclose(method(**case.data), method(**data), **CLOSE)


@pytest.mark.parametrize("name", WITH_GAPS)
def test_condition_matches_scipy(name):
    model, data = fitted(name)
    X, errors, seen = naive.measurements(**data)
    for row in np.flatnonzero(~seen.all(axis=1))[:25]:
        joint, means, covariances = naive.posterior(model, X[row], errors[row], seen[row])
        found, wanted = model.condition(X[row], sample_error_var=errors[row]), ~seen[row]
        assert_allclose(found.weights_, softmax(joint), **CLOSE)
        assert_allclose(found.means_, means[:, wanted], **CLOSE)
        assert_allclose(
            naive.covariance_matrices(found), covariances[:, wanted][..., wanted], **CLOSE
        )


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_a_conditional_is_a_fitted_estimator_that_obeys_bayes_rule(kind):
    model, _ = fitted(f"{kind}-3d")
    given, rest = [np.nan, 1.5, np.nan], np.array([[0.0, 1], [3, 2]])
    conditional = model.condition(given, sample_error_var=0.4)
    rows = np.r_[np.insert(rest, 1, 1.5, axis=1), [given]]
    densities = model.score_samples(rows, sample_error_var=[[0, 0.4, 0]])
    assert_allclose(conditional.score_samples(rest), densities[:2] - densities[2])
    assert conditional.sample(3)[0].shape == (3, 2)
    twice = conditional.condition([1, np.nan])
    once = model.condition([1, 1.5, np.nan], sample_error_var=[0, 0.4, 0])
    for key, value in naive.parameters(once).items():
        assert_allclose(naive.parameters(twice)[key], value)


def test_condition_takes_names_dicts_and_measurements():
    case = CASES["full-3d"]
    model = case.using(X=pd.DataFrame(case.data["X"], columns=list("abc"))).fit()
    expected = model.condition([[np.nan, 1.5, np.nan]], sample_error_var=[[0, 0.4, 0]])
    row = pd.DataFrame({"a": [np.nan], "b": [1.5], "c": [np.nan]})
    for X, errors in [
        ({"b": 1.5}, {"b": 0.4}),
        ({1: 1.5}, 0.4),
        (row, 0.4),
        (row.iloc[0][::-1], pd.Series({"b": 0.4})),
        (Measurements(row, 0.4), None),
        ([7, 1.5, 7], [np.inf, 0.4, np.inf]),
    ]:
        found = model.condition(X, sample_error_var=errors)
        assert found.feature_names_in_.tolist() == ["a", "c"]
        assert_array_equal(found.means_, expected.means_)


@pytest.mark.parametrize(
    ("X", "errors", "message"),
    [
        ([1, 2, 3], 0, "every feature"),
        ([[1, 2, np.nan]] * 2, 0, "one object"),
        ([1, np.nan], 0, "2 features"),
        ({"z": 1}, 0, "'z'"),
        ({0: 1}, None, "sample_error_var=0"),
        ({0: 1, 1: 1}, {0: 1}, "NaN"),
        ({0: 1}, -1, "negative"),
    ],
)
def test_condition_refuses(X, errors, message):
    with pytest.raises(ValueError, match=message):
        fitted("full-3d")[0].condition(X, sample_error_var=errors)


def test_features_that_are_never_seen_together_have_no_covariance_error():
    case = CASES["full-entries"]
    X = np.where(np.arange(200)[:, None] % 2 == [0, 1], case.data["X"], np.nan)
    with pytest.warns(UserWarning, match=r"singular.*covariances\[0, 1, 0\]"):
        model = case.using(X=X).fit(n_components=1)
    apart = case.using(X=X).fit(n_components=1, covariance_type="diag")
    assert np.isnan(model.standard_errors_["covariances"][0, 1, 0])
    assert_allclose(model.standard_errors_["stds"], apart.standard_errors_["stds"], rtol=1e-4)


@pytest.mark.parametrize("rows", [["b", "a"], ["a", "b"]])
def test_a_labelled_covariance_matrix_is_read_by_name(rows):
    case = CASES["full-entries"]
    case = case.using(X=pd.DataFrame(case.data["X"], columns=["a", "b"]))
    matrix = pd.DataFrame([[1, 0.5], [0.5, 9]], index=["a", "b"], columns=["a", "b"])
    shuffled = matrix.loc[rows, ["b", "a"]]
    model = case.fit(covariance_type="tied", fixed_covariances=shuffled)
    assert_array_equal(model.covariances_, matrix)
    assert_array_equal(
        model.condition({"a": 3}, sample_error_var=shuffled).means_,
        model.condition({"a": 3}, sample_error_var={"a": 1}).means_,
    )


@pytest.mark.parametrize("covariance_type", COVARIANCE_TYPES)
@pytest.mark.parametrize("distance", [8, 20])
def test_a_feature_that_one_population_never_shows_is_named_and_has_no_error(
    covariance_type, distance
):
    X = np.random.default_rng(0).normal(size=(200, 2))
    X[:100] += distance, np.nan
    estimator = HeteroscedasticGaussianMixture(2, covariance_type=covariance_type, random_state=0)
    model = Case(estimator, {"X": X, "sample_error_var": 0.1}).fit_quietly(n_bootstrap=10)
    assert "column 1 in component 1" in model.diagnostics_["unobserved"]
    own_spread = covariance_type in ("full", "diag")
    for errors in (model.standard_errors_, model.bootstrap_standard_errors_):
        assert_array_equal(np.isnan(errors["means"]), [[0, 0], [0, 1]])
        assert np.isnan(errors["stds"][1, 1]) == own_spread
        assert np.isfinite(errors["stds"][0]).all()

    rows = [[0, np.nan], [distance, np.nan]]
    means, covariances = model.denoise(rows, sample_error_var=0.1, return_cov=True)
    assert_array_equal(np.isnan(means), [[0, 0], [0, 1]])
    assert_array_equal(np.isnan(covariances), [[[0, 0], [0, 0]], [[0, 1], [1, 1]]])
    assert np.isfinite(model.denoise(X[100:], sample_error_var=0.1)).all()
    drawn, labels = model.sample(50)
    assert_array_equal(np.isnan(drawn), np.outer(labels == 1, [0, 1]))
    assert np.isnan([*model.prediction_interval(1), model.marginal(1).sf(0)]).all()
    assert np.isfinite(model.prediction_interval(0)).all()
    seen, unseen = (model.condition(row, sample_error_var=0.1) for row in rows)
    assert_allclose(seen.weights_ @ seen.means_, means[0, 1:])
    assert np.isnan(unseen.means_[1])
    with pytest.raises(ValueError, match="never showed"):
        unseen.sample()
