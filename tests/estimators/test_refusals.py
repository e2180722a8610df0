"""Bad parameters, bad input and limits; and what a failed fit leaves behind."""

import copy
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_equal
from simulated import CASES, fitted, gaussian, regression
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")
both = pytest.mark.parametrize("name", ["full-entries", "poisson"])


def spoilt(case, key, value, rows=(7, 30)):
    array = np.array(case.data.get(key, np.ones(len(case.data["X"]))), dtype=float)
    array[list(rows)] = value
    return case.using(**{key: array})


@both
@pytest.mark.parametrize(
    ("parameter", "values"),
    {
        "n_components": [0, 1.5, "2", True, None],
        "tol": [-1, nan, inf, "small"],
        "max_iter": [0, 1e3],
        "n_init": [0, "many"],
        "warm_start": ["yes", None],
        "compute_standard_errors": ["always", None],
        "n_bootstrap": [-1, 0.5],
        "bootstrap": ["smooth", True],
        "bootstrap_n_init": [-1],
        "n_jobs": [0, 1.5],
        "random_state": [-1, "seed", 0.5],
        "verbose": [-1, "yes"],
    }.items(),
)
def test_a_bad_common_parameter_is_named(name, parameter, values):
    for value in values:
        with pytest.raises(ValueError, match=parameter):
            CASES[name].fit(**{parameter: value})


@pytest.mark.parametrize(
    ("parameter", "value", "message"),
    [
        ("covariance_type", "ful", "'full'"),
        ("weights_init", [0.5, 0.6], "sum to 1"),
        ("weights_init", [1.5, -0.5], r"\[0\]"),
        ("weights_init", [0.5, nan], "finite"),
        ("weights_init", [1], "shape"),
        ("means_init", [0, 1], "shape"),
        ("means_init", [[0, 1], [inf, 1]], r"\[1, 0\]"),
        ("means_init", [[0, 1], [1]], ""),
        ("covariances_init", np.eye(2), "shape"),
        ("covariances_init", [np.eye(2), [[1, 0.5], [0, 1]]], r"\[1\] is not symmetric"),
        ("covariances_init", [np.eye(2), [[1, 2], [2, 1]]], r"\[1\] is not positive"),
        ("fixed_weights", [1, nan], "leaves nothing"),
        ("fixed_weights", 0.3, "sum to 1"),
        ("fixed_weights", "equal", ""),
        ("fixed_means", inf, "finite"),
        ("fixed_means", "zero", ""),
        ("fixed_means", [[0, 1], [1]], ""),
        ("fixed_covariances", -1, "negative"),
        ("fixed_covariances", [np.eye(2), [[1, nan], [nan, 1]]], "whole or not at all"),
    ],
)
def test_a_bad_gaussian_parameter_is_named(parameter, value, message):
    with pytest.raises(ValueError, match=f"{parameter}.*{message}"):
        CASES["full-entries"].fit(**{parameter: value})


@pytest.mark.parametrize(
    "parameters",
    [
        {"family": "normal"},
        {"fit_intercept": "no"},
        {"shared_features": [3]},
        {"weight_features": ["a"]},
        {"excluded_features": [0.5]},
        {"shared_features": [0], "excluded_features": [0]},
        {"fit_intercept": False, "excluded_features": [0, 1, 2]},
    ],
)
def test_a_bad_regression_parameter_is_named(parameters):
    with pytest.raises(ValueError, match=".*".join(parameters)):
        CASES["poisson"].fit(**parameters)


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [
        ("full-entries", "X", [inf]),
        ("full-entries", "sample_error_var", [-1, nan, -inf]),
        ("fixed-means", "sample_error_var", [[[1, 0.5], [0, 1]], [[1, 2], [2, 1]]]),
        ("full-entries", "sample_weight", [-1, nan, inf]),
        ("gaussian", "X", [nan, inf]),
        ("gaussian", "y", [nan, inf]),
        ("gaussian", "offset", [nan, -inf]),
        ("gaussian", "sample_weight", [-1, nan]),
        ("known-errors", "sample_error_var", [-1, nan]),
        ("poisson", "y", [-1, 0.5]),
        ("binomial", "y", [-1, 0.5, 31]),
        ("binomial", "trials", [-1, 20.5, nan]),
        ("gamma", "y", [0, -1]),
        ("groups", "groups", [nan]),
    ],
)
def test_bad_input_is_named_with_its_first_row(name, key, values):
    for value in values:
        case = spoilt(CASES[name], key, value)
        for method in (clone(case.estimator).fit, fitted(name)[0].score):
            with pytest.raises(ValueError, match=rf"^{key} .*row 7\b"):
                method(**case.data)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("full-entries", {"sample_error_var": [1, 2]}, r"sample_error_var.*\(1, 2\)"),
        ("full-entries", {"sample_error_var": np.eye(2)}, r"sample_error_var.*\(1, 2, 2\)"),
        ("full-entries", {"sample_error_var": np.ones(199)}, "sample_error_var has shape"),
        ("full-entries", {"sample_error_var": [[1, inf]]}, "Column 1 of X has no observed"),
        ("full-entries", {"sample_error_var": inf}, "nothing to fit"),
        ("full-entries", {"sample_weight": np.ones(199)}, "sample_weight has shape"),
        ("full-entries", {"sample_weight": np.zeros(200)}, "nothing to fit"),
        ("full-entries", {"sample_weight": np.eye(200)[0]}, "n_components=2"),
        ("full-none", {"X": [[1, 2]]}, "n_components=2"),
        ("full-none", {"X": [1, 2, 3]}, "Reshape"),
        ("poisson", {"trials": 5}, "trials applies only to family='binomial'"),
        ("poisson", {"sample_error_var": 1}, "applies only to family='gaussian'"),
        ("poisson", {"y": np.ones(5)}, "y has shape"),
        ("poisson", {"y": None}, "requires y"),
        ("poisson", {"groups": np.zeros(240)}, "as many groups"),
        ("poisson", {"X": Measurements(np.ones(240), 1)}, "takes X as exact"),
        ("binomial", {"trials": None}, "from 0 to trials"),
        ("everything", {"groups": np.arange(240) // 2}, "Column 2.*varies within a group"),
    ],
)
def test_input_that_does_not_fit_the_model_is_refused(name, data, message):
    with pytest.raises(ValueError, match=message):
        CASES[name].using(**data).fit()


@pytest.mark.parametrize(
    "method", ["predict", "predict_proba", "score_samples", "score", "aic", "bic", "icl", "denoise"]
)
def test_a_method_needs_a_fit_and_the_errors_that_the_fit_had(method):
    model, data = fitted("full-entries")
    with pytest.raises(NotFittedError):
        getattr(clone(model), method)(**data)
    with pytest.raises(ValueError, match="sample_error_var=0"):
        getattr(model, method)(data["X"])


@pytest.mark.parametrize(
    ("name", "key"),
    [("everything", key) for key in ("offset", "trials", "groups")]
    + [("known-errors", "sample_error_var")],
)
def test_a_regression_needs_the_keywords_that_the_fit_had(name, key):
    model, data = fitted(name)
    for method in (model.score, model.score_samples, model.predict_proba, model.bic):
        with pytest.raises(ValueError, match=f"fitted with {key}"):
            method(**data | {key: None})
    if key in ("offset", "trials"):
        with pytest.raises(ValueError, match=f"fitted with {key}"):
            model.predict(data["X"], **{"offset": 0, "trials": 1, key: None})


@pytest.mark.parametrize(
    ("model", "shape", "message"),
    [
        (HeteroscedasticGaussianMixture(), (5, 20_000), "20,000 features"),
        (HeteroscedasticGaussianMixture(5000), (6000, 1), "5,000 components"),
        (HeteroscedasticGaussianMixture(50), (60, 900), "free parameters"),
        (HeteroscedasticGaussianMixture(5, compute_standard_errors=True), (60, 100), "Standard"),
        (RegressionMixture(), (5, 20_000), "20,000 features"),
        (RegressionMixture(5000), (6000, 1), "5,000 components"),
    ],
)
def test_a_model_past_the_limits_is_refused_before_memory_is_spent(model, shape, message):
    X = np.random.default_rng(0).normal(size=shape)
    y = X[:, 0] if isinstance(model, RegressionMixture) else None
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message) as refusal:
            model.fit(X, y)
        assert tracemalloc.get_traced_memory()[1] < 2e7
    finally:
        tracemalloc.stop()
    refusal.match(r"about [\d,.]+ [MG]B of memory")


@both
@pytest.mark.parametrize("warm_start", [False, True])
def test_a_failed_or_interrupted_fit_leaves_the_estimator_as_it_was(name, warm_start, monkeypatch):
    case = CASES[name]
    model = case.fit(warm_start=warm_start).set_params(max_iter=1, verbose=1, n_bootstrap=2)
    before = copy.deepcopy(vars(model))
    other = case.using(X=pd.DataFrame(case.data["X"] ** 2).add_prefix("x"))
    with pytest.raises(ValueError, match="sample_weight"):
        model.fit(**other.data, sample_weight=-1)
    with pytest.raises(ConvergenceWarning):
        model.fit(**other.data)

    def interrupt(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sys.stdout.write", interrupt)
        model.fit(**other.data)
    assert_equal(vars(model), before)


def test_a_failed_first_fit_leaves_the_estimator_unfitted():
    case = gaussian(max_iter=1)
    with pytest.raises(ConvergenceWarning):
        case.estimator.fit(**case.data)
    with pytest.raises(NotFittedError):
        case.estimator.sample()


@pytest.mark.parametrize("unit", [1e-100, 1e-69, 1e69, 1e100])
@pytest.mark.parametrize("scaled", ["measurements", "X", "y"])
def test_extreme_units_give_the_same_uncertainty_or_are_refused(scaled, unit):
    case = gaussian(2, "entries") if scaled == "measurements" else regression()
    name, key = ("X", "stds") if scaled == "measurements" else (scaled, "coef")
    other = case.using(**{name: case.data[name] * unit})
    if scaled == "measurements":
        other = other.using(sample_error_var=case.data["sample_error_var"] * unit**2)
    if not 1e-70 < unit < 1e70:
        with pytest.raises(ValueError, match=f"{name} varies by about.*Change its units"):
            other.fit()
        return
    factor, plain, model = 1 / unit if scaled == "X" else unit, case.fit(), other.fit()
    assert_allclose(model.standard_errors_[key] / factor, plain.standard_errors_[key], rtol=1e-4)
    found, expected = (
        m.confidence_intervals(**c.data)[key] for m, c in [(model, other), (plain, case)]
    )
    assert_allclose(found / factor, expected, rtol=1e-3)
    assert np.isfinite(model.information_matrix_).all()
