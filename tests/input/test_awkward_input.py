"""Input that real catalogues hold."""

import naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from simulated import COVARIANCE_TYPES, Case, assert_same_fit, fitted, gaussian, regression
from sklearn.exceptions import ConvergenceWarning

from hetmix_sklearn import HeteroscedasticGaussianMixture

pytestmark = pytest.mark.filterwarnings("error")
every_type = pytest.mark.parametrize("kind", COVARIANCE_TYPES)


def case_of(X, errors, n_components=1, **parameters):
    estimator = HeteroscedasticGaussianMixture(n_components, random_state=0, **parameters)
    return Case(estimator, {"X": X, "sample_error_var": errors})


def with_row(case, value, variance):
    X, errors = case.data.values()
    return case.using(
        X=np.insert(X, 0, value, 0), sample_error_var=np.insert(errors, 0, variance, 0)
    )


@pytest.mark.parametrize("n_components", [1, 2])
def test_exact_rows_denoise_to_themselves(n_components):
    case = case_of([1, 2, 3, 4], [0, 0, 1, 1], n_components)
    means, covariances = case.fit_quietly().denoise(**case.data, return_cov=True)
    assert means[:2, 0].tolist() == [1, 2]
    assert_array_equal(covariances[:2], 0)
    known = case.fit_quietly().denoise(**case.data, return_cov=True, plug_in=True)[1]
    assert (known[2:] < 1).all()


def test_exact_features_denoise_to_themselves_beside_noisy_and_missing_ones():
    model, _ = fitted("full-3d")
    errors = [[0, 1, 1]]
    means, covariances = model.denoise([[0.1, 2, np.nan]], sample_error_var=errors, return_cov=True)
    assert means[0, 0] == 0.1
    assert not covariances[0, 0].any()
    assert (np.linalg.eigvalsh(covariances[0, 1:, 1:]) > 0).all()


@pytest.mark.parametrize(("value", "variance"), [(3, np.inf), (np.nan, 1), (np.nan, np.nan)])
def test_an_empty_row_changes_nothing_and_gets_the_prior(value, variance):
    case = gaussian(2, "entries")
    longer = with_row(case, value, variance)
    model, row = longer.fit(), longer.rows([0]).data
    assert_same_fit(model, case.fit())
    assert_allclose(model.bic(**longer.data), model.bic(**case.data))
    assert_allclose(model.predict_proba(**row)[0], model.weights_)
    assert_allclose(model.score_samples(**row), 0, atol=1e-12)
    mean, covariance = model.denoise(**row, return_cov=True, plug_in=True)
    between = np.cov(model.means_.T, aweights=model.weights_, bias=True)
    assert_allclose(mean[0], model.weights_ @ model.means_)
    assert_allclose(covariance[0], between + np.tensordot(model.weights_, model.covariances_, 1))


@every_type
@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("n_init", [1, 32])
def test_a_placeholder_row_changes_nothing(kind, d, n_init):
    case = gaussian(d, "entries", covariance_type=kind, n_init=n_init)
    assert_same_fit(with_row(case, 9999, 1e12).fit(), case.fit(), log_likelihood=False)


@pytest.mark.parametrize("errors", [None, 0, np.zeros(41)], ids=["none", "scalar", "rows"])
@every_type
def test_repeated_exact_values_end_in_a_named_collapse(errors, kind):
    case = case_of(np.repeat([7, 14, 30], [20, 20, 1])[:, None], errors, 3, covariance_type=kind)
    with pytest.warns(ConvergenceWarning, match="collapsed") as caught:
        model = case.fit()
    assert len(caught) == 1
    assert_allclose(model.means_[:, 0], [7, 14, 30])
    assert_allclose(model.weights_ * 41, [20, 20, 1])
    assert_allclose(model.covariances_, 0, atol=1e-12)
    assert np.isfinite(model.log_likelihood_)
    assert_array_equal(model.predict(**case.data), np.repeat([0, 1, 2], [20, 20, 1]))


@pytest.mark.parametrize("seed", range(4))
def test_too_many_components_for_one_population(seed):
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.2, 1, 30)
    case = case_of(rng.normal(0, np.sqrt(1 + errors)), errors, 3)
    model = case.fit_quietly(n_bootstrap=5)
    assert model.log_likelihood_ >= case.fit(n_components=2).log_likelihood_ - 1e-6
    assert np.isnan(model.standard_errors_["covariances"][model.covariances_ == 0]).all()
    assert not any((values <= 0).any() for values in model.standard_errors_.values())
    for method in (model.predict_proba, model.score_samples, model.icl, model.denoise):
        assert np.isfinite(method(**case.data)).all()
    assert np.isfinite(model.sample(10)[0]).all()
    for method in ("wald", "bootstrap"):
        for interval in model.confidence_intervals(method=method).values():
            assert not (interval[..., 0] > interval[..., 1]).any()


@every_type
@pytest.mark.parametrize("errors", [None, 2e-7])
def test_narrow_distant_clusters_keep_their_widths(kind, errors):
    clusters = np.random.default_rng(0).normal([[100], [3000]], 0.001, (2, 200))
    model = case_of(clusters.reshape(-1, 1), errors, 2, covariance_type=kind).fit()
    expected = clusters.var(axis=1) - (errors or 0)
    expected = expected.mean() if kind == "tied" else expected
    # The standard error is a tenth of the variance, and tol allows √2e-6 of that.
    assert_allclose(model.covariances_.ravel(), expected, rtol=2e-4)


def read_only(array):
    array = array.astype(float)
    array.flags.writeable = False
    return array


CONTAINERS = {
    "float64": lambda array: array.astype(float),
    "float32": lambda array: array.astype(np.float32),
    "int16": lambda array: array.astype(np.int16),
    "uint16": lambda array: array.astype(np.uint16),
    "big-endian": lambda array: array.astype(">f8"),
    "list": lambda array: array.tolist(),
    "object": lambda array: array.astype(object),
    "nullable": lambda array: pd.DataFrame(array).astype("Int64"),
    "read-only": read_only,
    "fortran": lambda array: np.asfortranarray(array, dtype=float),
    "strided": lambda array: np.repeat(array[::-1] * 1.0, 2, axis=0)[::-2],
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    "case",
    [
        gaussian(2, "entries", n_init=2),
        regression(keywords=["sample_error_var", "offset"], n_init=2),
    ],
    ids=["gaussian", "regression"],
)
def test_containers_and_dtypes_give_the_float64_result_and_are_not_changed(case, container):
    # Whole numbers near 10000 are exact in every one of these types.
    data = {key: np.ceil(10 * abs(value)) for key, value in case.data.items()}
    data |= {"X": data["X"] + 10_000, "sample_weight": np.arange(len(data["X"])) % 3 * 100.0}
    given = {key: CONTAINERS[container](value) for key, value in data.items()}
    model, expected = (case.using(**rows).fit(weight_type="frequency") for rows in (given, data))
    assert_equal(model.local_maxima_, expected.local_maxima_)
    assert model.icl(**given) == expected.icl(**data)
    for key, value in data.items():
        assert_array_equal(np.asarray(given[key], dtype=float).reshape(value.shape), value)


def test_float32_values_near_10000_keep_a_narrow_width():
    X = np.random.default_rng(0).normal(10_000, 0.02, 500).astype(np.float32)
    model = case_of(X, np.float32(2**-14)).fit()
    assert_allclose(model.covariances_.item(), X.astype(float).var() - 2**-14)


def test_missing_entries_of_nullable_columns_are_missing_values():
    case = gaussian(2, "entries", missing=0.2)
    assert_same_fit(case.using(X=pd.DataFrame(case.data["X"]).astype("Float64")).fit(), case.fit())


@pytest.mark.parametrize("kind", ["full", "tied", "diag"])
@pytest.mark.parametrize("value", [0, 0.1])
def test_a_constant_column_is_named_if_exact_and_harmless_if_not(kind, value):
    case = gaussian(1, "scalar", covariance_type=kind)
    wider = case.using(X=pd.DataFrame({"x": case.data["X"][:, 0], "flag": value}))
    with pytest.warns(ConvergenceWarning, match="Column 'flag' of X is constant"):
        exact = wider.using(sample_error_var=[[0.3, 0]]).fit()
    for model in (exact, wider.fit()):
        assert_allclose(model.means_, np.c_[case.fit().means_, [value] * 2], atol=1e-2)
        assert_allclose(naive.covariance_matrices(model)[:, 1], 0, atol=1e-12)


@every_type
@pytest.mark.parametrize("errors", [None, 0.1])
def test_more_features_than_rows(kind, errors):
    case = case_of(np.random.default_rng(0).normal(size=(5, 8)), errors, covariance_type=kind)
    model = case.fit_quietly()
    assert_allclose(model.means_[0], case.data["X"].mean(axis=0), atol=1e-3)
    assert np.isfinite(model.covariances_).all()
    assert np.isfinite(model.score_samples(**case.data)).all()
    if errors is None and kind in ("full", "tied"):
        assert "8 features and only 5" in model.diagnostics_["collapse"]
    else:
        assert model.converged_


@pytest.mark.parametrize("text", ["1,5", "<0.1"])
def test_a_text_column_is_named(text):
    frame = pd.DataFrame({"mass": [1.0, 2, 3], "dose": ["1", text, "2"]})
    with pytest.raises(ValueError, match=f"'dose'.*'{text}'"):
        HeteroscedasticGaussianMixture().fit(frame)


@pytest.mark.parametrize(
    "name", ["full-3d", "diag-none", "full-missing", "gaussian", "gamma", "poisson"]
)
@pytest.mark.parametrize("distance", [1e6, -1e6])
def test_a_distant_row_has_finite_memberships(name, distance):
    model, data = fitted(name)
    data = data | {"X": data["X"] + distance}
    memberships = model.predict_proba(**data)
    assert (memberships >= 0).all()
    assert_allclose(memberships.sum(axis=1), 1)
    if name not in ("gamma", "poisson"):  # whose densities underflow in SciPy
        assert_allclose(model.score_samples(**data), naive.score_samples(model, data), atol=1e-9)
