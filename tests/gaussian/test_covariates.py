"""Covariates and labels as people hold them, and all that follows from such a fit."""

import pickle

import dask.array as da
import naive_covariates as naive
import numpy as np
import pandas as pd
import polars as pl
import pytest
import reference_cases
from astropy import units
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from skops import io

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
    RegressionMixture,
    select_n_components,
)
from hetmix_sklearn._engine.execution.work import sum_pass

ALL = {"mean_covariates": [1, 0], "spread_covariates": [0], "weight_covariates": [1]}
NAMED = {"mean_covariates": ["b", "a"], "spread_covariates": "a", "weight_covariates": ["b"]}
X = naive.simulate()
TABLE = pd.DataFrame(
    np.c_[X.values, X.error_var, X.covariates], columns=["u", "v", "u_var", "v_var", "a", "b"]
)


def mixture(n_components=2, **settings):
    settings = {"n_init": 2, "random_state": 0} | settings
    return HeteroscedasticGaussianMixture(n_components, **settings)


def rows(covariates=X.covariates, **fields):
    return Measurements(X.values, X.error_var, covariates=covariates, **fields)


@pytest.fixture(scope="module")
def model():
    return mixture(**ALL).fit(X)


def test_the_members_of_carina():
    table = reference_cases.table("carina")
    X = AttachErrors(["v", "mg"], std=["v_err", "mg_err"], covariates=["x", "y", "log_radius"])
    X = X.fit_transform(table)
    settings = {"mean_covariates": ["x", "y"], "weight_covariates": ["log_radius"]}
    model = mixture(covariance_type="diag", n_init="auto", **settings).fit(X)
    wanted = reference_cases.real_job("carina_members")
    errors = model.standard_errors_
    assert_allclose(model.log_likelihood_, wanted["log_likelihood"], rtol=0, atol=0.01)
    for key, found in {
        "member_v_std": (model.covariances_[1, 0] ** 0.5, errors["stds"][1, 0]),
        "member_v_by_x": (model.mean_coef_[1, 0, 0], errors["mean_coef"][1, 0, 0]),
        "member_v_by_y": (model.mean_coef_[1, 0, 1], errors["mean_coef"][1, 0, 1]),
        "member_log_odds_by_log_radius": (model.weight_coef_[1, 0], errors["weight_coef"][1, 0]),
    }.items():
        assert_allclose(found, wanted[key], rtol=0.002)
    differing = (model.predict(X) == 1) != (table["p_member"] > 0.5)
    assert differing.sum() == wanted["stars_classed_otherwise_than_p_member"]


def test_the_red_sequence():
    attach = AttachErrors("colour", std="colour_err", covariates=["z", "mag"])
    X = attach.fit_transform(reference_cases.table("red_sequence"))
    model = HeteroscedasticGaussianMixture(mean_covariates=["z", "mag"], spread_covariates=["z"])
    errors = model.fit(X).standard_errors_
    wanted = reference_cases.real_job("red_sequence")
    assert_allclose(model.log_likelihood_, wanted["log_likelihood"], rtol=0, atol=0.01)
    for key, found in {
        "mean_by_z": (model.mean_coef_[0, 0, 0], errors["mean_coef"][0, 0, 0]),
        "mean_by_mag": (model.mean_coef_[0, 0, 1], errors["mean_coef"][0, 0, 1]),
        "std_at_mean_z": (model.covariances_.item() ** 0.5, errors["stds"].item()),
        "log_std_by_z": (model.spread_coef_.item(), errors["spread_coef"].item()),
    }.items():
        assert_allclose(found, wanted[key], rtol=0.002)


def test_scale_and_offset_change_only_the_coefficients(model):
    scale = np.array([1e-9, -1e7])
    other = clone(model).fit(rows((X.covariates + 1e5) * scale))
    assert_allclose(other.log_likelihood_, model.log_likelihood_)
    for key, factor in {"means": 1, "mean_coef": scale[::-1], "weight_coef": scale[1]}.items():
        assert_allclose(getattr(other, f"{key}_") * factor, getattr(model, f"{key}_"), atol=1e-5)
        assert_allclose(
            other.standard_errors_[key] * abs(factor), model.standard_errors_[key], 1e-4
        )


@pytest.mark.parametrize("library", [pd.DataFrame, pl.DataFrame])
def test_tables_pipelines_and_names(model, library):
    table = library(TABLE.to_dict("list"))
    attach = AttachErrors(["u", "v"], var=["u_var", "v_var"], covariates=["b", "a"])
    pipeline = make_pipeline(attach, PropagateErrors(StandardScaler()), mixture(**NAMED))
    pipeline.fit(table)
    assert_allclose(pipeline.predict_proba(table), model.predict_proba(X), atol=1e-5)
    assert_allclose(pipeline[-1].spread_coef_, model.spread_coef_, atol=1e-5)
    assert "mean[v] by b" in str(pipeline[-1].summary())
    pipeline[0].covariates = ["a", "b"]
    assert_allclose(pipeline.predict_proba(table), model.predict_proba(X), atol=1e-5)
    assert np.isfinite(cross_val_score(pipeline, table, cv=2)).all()


def test_covariates_are_converted_to_the_units_of_the_fit(model):
    in_metres = clone(model).fit(rows(X.covariates * units.m))
    found = in_metres.score_samples(rows(100 * X.covariates * units.cm))
    assert_allclose(found, model.score_samples(X))


@pytest.mark.parametrize("kind", ["dask", "memory map"])
def test_lazy_rows_give_the_same_fit(kind, small_chunks, tmp_path):
    whole = naive.simulate(600, holds=["labels"])
    arrays = {"values": whole.values, "error_var": whole.error_var}
    arrays |= {"covariates": whole.covariates, "labels": whole.labels}
    for name, array in arrays.items():
        np.save(path := tmp_path / f"{name}.npy", array)
        arrays[name] = da.from_array(array, 300) if kind == "dask" else np.load(path, mmap_mode="r")
    model = mixture(error_trend=True, **ALL).fit(Measurements(**arrays))
    wanted = naive.log_likelihoods(model, whole, naive.parameters(model))
    assert_allclose(model.log_likelihood_, wanted.sum())
    assert_allclose(model.score_samples(Measurements(**arrays)), wanted)
    assert model.means_[0, 0] > 4 > 1 > model.means_[1, 0]
    lazy = Measurements(**arrays)
    assert_allclose(model.posterior(lazy).var(), model.posterior(whole).var())
    assert_allclose(model.prediction_interval(given=lazy), model.prediction_interval(given=whole))


def test_a_saved_model_answers_as_before(model):
    dumped = io.dumps(model)
    assert io.get_untrusted_types(data=dumped) == [f"hetmix_sklearn.{type(model).__name__}"]
    trusted = io.loads(dumped, trusted=io.get_untrusted_types(data=dumped))
    for opened in (pickle.loads(pickle.dumps(model)), trusted):
        assert_array_equal(opened.denoise(pickle.loads(pickle.dumps(X))), model.denoise(X))


def with_a(column):
    return TABLE[["a", "b"]].assign(a=column)


@pytest.mark.parametrize(
    ("fields", "settings", "message"),
    [
        ({"covariates": with_a(3.0)}, NAMED, "'a' is constant"),
        ({"covariates": with_a(2 * TABLE.b + 1)}, NAMED, "mean_covariates, 'a' is collinear"),
        ({"covariates": with_a(TABLE.a.mask(TABLE.index == 7))}, NAMED, "'a' is nan in row 7"),
        ({"covariates": with_a(pd.Categorical(TABLE.a > 0))}, NAMED, "'a' holds categories"),
        ({"covariates": with_a("north")}, NAMED, "column 'a', row 0: 'north' is not a number"),
        ({"covariates": with_a(TABLE.a)}, {"mean_covariates": "a"}, "uses the covariate 'b'"),
        ({"covariates": with_a(TABLE.a)}, {"mean_covariates": "c"}, "'c', which is no covariate"),
        ({"covariates": None}, ALL, "Give X some"),
        ({"covariates": X.covariates[:5]}, ALL, "covariates has shape"),
        ({"projection": np.eye(2)[None]}, ALL | {"error_trend": True}, "with a projection"),
        ({"labels": np.resize([0, 0.5], 300)}, ALL, "labels is 0.5 in row 1"),
        ({"labels": np.resize([0, 2], 300)}, ALL, "labels holds 2, but n_components=2"),
        ({"labels": np.resize([0, -1], 300)}, ALL | {"background": "uniform"}, "labels holds -1"),
        ({"labels": ["star"] * 300}, ALL, "labels holds names"),
    ],
)
def test_a_refusal_names_its_cause(fields, settings, message):
    with pytest.raises(ValueError, match=message):
        mixture(**settings).fit(rows(**fields))


def test_coefficients_that_the_rows_leave_open_are_named():
    x = X.covariates[:, 0]
    with pytest.warns(UserWarning, match="spread_coef_ is arbitrary"):
        fit = mixture(1, spread_covariates=[0]).fit(Measurements(X.values[:, 0], 100, covariates=x))
    assert np.isnan(fit.standard_errors_["spread_coef"]).all()
    apart = Measurements(X.covariates[:, 1] + 20 * (x > 0), 0.1, covariates=x)
    with pytest.warns(UserWarning, match="weight_covariates predict a component perfectly"):
        mixture(weight_covariates=[0]).fit(apart)


def test_new_rows_need_what_the_fit_had(model):
    with pytest.raises(ValueError, match="fitted with covariates"):
        model.predict(rows(None))
    with pytest.raises(ValueError, match="fitted without any"):
        mixture(1).fit(rows(None)).predict(X)
    for method in (model.marginal, model.sample, model.prediction_interval):
        with pytest.raises(ValueError, match="pass given=X"):
            method()
    with pytest.raises(ValueError, match="errors that differ"):
        mixture(error_trend=True).fit(Measurements(X.values, 0.5))
    with pytest.raises(ValueError, match="column 0 of X has an error of 0"):
        mixture(1, error_trend=True).fit(rows(None)).score(Measurements(X.values, 0))


@pytest.mark.parametrize("covariance_type", ["full", "diag", "spherical"])
def test_true_values_follow_each_row_s_own_population(covariance_type):
    X = naive.simulate(holds=["labels"], apart=3)
    model = mixture(covariance_type=covariance_type, error_trend=True, **ALL).fit(X)
    theta = naive.parameters(model)
    weights, means, spreads = naive.populations(model, X, theta)
    memberships = naive.joint(model, X, theta)[0]
    memberships /= memberships.sum(axis=1, keepdims=True)
    gain = spreads @ np.linalg.inv(spreads + X.error_var[..., None] * np.eye(2))
    centres = means + (gain @ (X.values - means)[..., None])[..., 0]
    wanted = np.einsum("nk,kna->na", memberships, centres)
    apart = centres - wanted
    scatter = spreads - gain @ spreads + apart[..., None] * apart[..., None, :]
    scatter = np.einsum("nk,knab->nab", memberships, scatter)
    found = model.denoise(X, return_cov=True, plug_in=True)
    assert_allclose(found[0], wanted, atol=1e-8)
    assert_allclose(found[1], scatter, atol=1e-8)
    assert_allclose(model.posterior(X, 1, plug_in=True).var(), scatter[:, 1, 1])
    assert_allclose(model.posterior(X, 1).mean(), wanted[:, 1], atol=0.1)
    assert_allclose(model.denoise(X, return_cov=True)[1], scatter, atol=0.1)

    below = stats.norm.cdf(1, means[..., 1], spreads[..., 1, 1] ** 0.5).T * weights
    marginal = model.marginal(1, given=X)
    assert_allclose(marginal.cdf(1), below.sum(axis=1).mean())
    drawn, _ = model.sample(4000, given=X)
    assert stats.kstest(drawn[:, 1], lambda x: np.interp(x, GRID, marginal.cdf(GRID))).pvalue > 0.01


GRID = np.linspace(-8, 12, 200)


def test_a_limit_and_a_gap_are_filled_from_the_row_s_own_population(model):
    values = [[np.nan, 0.5]]
    limited = Measurements(values, 0.2, covariates=[[2, -1]], upper_limit=[[False, True]])
    mean = model.denoise(limited)[0, 0]
    assert_allclose(model.posterior(limited, plug_in=True).mean(), mean)
    row = Measurements(values, 0.2, covariates=[[2, -1]])
    assert_allclose(model.condition(row).marginal().mean(), model.denoise(row)[0, 0])


def test_a_prediction_far_from_the_rows_allows_for_the_doubt_in_the_slopes():
    rng = np.random.default_rng(0)
    x = rng.normal(size=200)
    y = x + rng.normal(size=200)
    model = mixture(1, mean_covariates=[0]).fit(Measurements(y, 0, covariates=x))
    line = stats.linregress(x, y)
    scatter = np.std(y - line.slope * x, ddof=2)
    error = np.hypot(scatter * (1 + 1 / 200) ** 0.5, line.stderr * (30 - x.mean()))
    wanted = stats.t.interval(0.95, 198, line.intercept + 30 * line.slope, error)
    assert_allclose(model.prediction_interval(given=[30]), wanted, atol=0.02 * np.ptp(wanted))


def test_error_trend_takes_away_the_bias_and_the_concern():
    rng = np.random.default_rng(0)
    true = rng.normal(10, 2, 5000)
    std = np.exp(0.2 * (true - 10) + rng.normal(0, 0.3, 5000))
    X = Measurements.from_std(rng.normal(true, std), std)
    plain = mixture(1).fit(X)
    assert "error_trend=True" in plain.summary().concerns["errors_follow_values"]
    assert plain.marginal(given=X).mean() < 9.75
    model = mixture(1, error_trend=True).fit(X)
    assert not model.summary().concerns
    found = model.marginal(given=X)
    assert_allclose([found.mean(), found.std()], [true.mean(), true.std()], atol=0.06)


def test_a_few_labels_give_the_fit_of_scipy_and_keep_their_numbers_in_the_bootstrap():
    X = naive.simulate(400, holds=["labels", "no covariates"], apart=2.5)
    model = mixture(covariance_type="diag", n_init="auto", n_bootstrap=10).fit(X)

    def loss(numbers):
        theta = {"weights": np.full(2, numbers[0]), "means": numbers[1:5].reshape(2, 2)}
        theta["covariances"] = np.exp(numbers[5:]).reshape(2, 2)
        return -naive.log_likelihoods(model, X, theta).sum()

    start = np.array([0.5, 2.5, 2.5, 0, 0, 0, 0, 0, 0])
    best = optimize.minimize(loss, start, bounds=[(0.1, 0.9)] + [(None, None)] * 8, tol=1e-10)
    assert_allclose(model.log_likelihood_, -best.fun, rtol=0, atol=1e-4)
    assert_allclose(model.means_.ravel(), best.x[1:5], atol=2e-3)
    parametric = clone(model).set_params(bootstrap="parametric", n_init=2).fit(X)
    for fit in (model, parametric):
        assert (np.diff(fit.bootstrap_samples_["means"][..., 0]) < 0).all()


def test_a_mixture_of_regressions_takes_labels_too():
    X = naive.simulate(holds=["labels"])
    y = Measurements(X.values[:, 0], X.error_var[:, 0], labels=X.labels)
    regression = RegressionMixture(2, random_state=0).fit(X.covariates, y)
    same = Measurements(y.values, y.error_var, labels=X.labels, covariates=X.covariates)
    model = mixture(mean_covariates=[0, 1]).fit(same)
    assert_allclose(regression.log_likelihood_, model.log_likelihood_)
    assert_allclose(regression.coef_, model.mean_coef_[:, 0], atol=1e-4)
    assert_allclose(regression.predict_proba(X.covariates, y), model.predict_proba(same), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("bootstrap", ["parametric", "nonparametric"])
def test_the_bootstrap_agrees_with_the_standard_errors(model, bootstrap):
    other = clone(model).set_params(n_bootstrap=100, bootstrap=bootstrap, bootstrap_n_init=1).fit(X)
    for key in ("mean_coef", "spread_coef", "weight_coef"):
        assert_allclose(other.bootstrap_standard_errors_[key], model.standard_errors_[key], 0.35)


@pytest.mark.slow
def test_intervals_warm_starts_and_the_choice_of_components(model):
    keys = ["mean_coef[1, 0, 1]", "spread_coef[0, 1, 0]", "weight_coef"]
    profile = model.confidence_intervals(X, parameters=keys)
    wald = model.confidence_intervals(parameters=keys)
    for key in ("mean_coef", "spread_coef", "weight_coef"):
        assert_allclose(profile[key], wald[key], atol=0.2 * model.standard_errors_[key].max())
    median = model.interval(lambda m: m.marginal(given=[[1, -1]]).median())
    assert median.low < median.estimate < median.high
    warm = pickle.loads(pickle.dumps(model)).set_params(warm_start=True).fit(X)
    assert warm.n_iter_ <= 2
    assert select_n_components(model, X, n_components=[1, 2, 3]).best_n_components == 2


@pytest.mark.slow
def test_a_faint_curved_stream_is_found():
    rng = np.random.default_rng(0)
    along = rng.uniform(-1, 1, 3000)
    inside = rng.random(3000) < 0.05
    true = np.where(inside, rng.normal(3 * np.sin(3 * along), 0.08), rng.normal(0, 3, 3000))
    X = Measurements(true, 1e-3, covariates=along[:, None] ** np.arange(1, 6))
    model = mixture(mean_covariates=range(5), n_init="auto").fit(X)
    chances = model.predict_proba(X)[:, model.weights_.argmin()]
    assert chances[inside].mean() > 0.4 > 0.05 > chances[~inside].mean()


@pytest.mark.slow
def test_the_compiled_pass_is_numpy_s():
    pytest.importorskip("numba")
    X = naive.simulate(holds=["gaps", "field"])
    estimator = mixture(mean_covariates=[0, 1], weight_covariates=[1], background="uniform")
    found = []
    for backend in ("numpy", "numba"):
        problem = estimator.set_params(backend=backend, means_init=[[0, 0], [5, 5]])._problem(X)
        assert problem.model.backend.is_compiled == (backend == "numba")
        params = problem.first_start(0)[None] + np.array([[0.1], [0.3]])
        sums = sum_pass(problem.model, problem.rows, params)
        metric = sums.components.slopes.mean_metric
        fit = estimator.fit(X)
        gradient = problem.model.gradient(params, sums)
        found.append([sums.log_likelihood, gradient, metric, fit.predict_proba(X), fit.denoise(X)])
    for of_numpy, compiled in zip(*found, strict=True):
        assert_allclose(compiled, of_numpy, rtol=1e-4, atol=1e-4)
