"""The Gaussian mixture in pipelines and searches: the right answer, or a refusal."""

import imblearn.pipeline
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.base import BaseEstimator, clone
from sklearn.decomposition import PCA
from sklearn.exceptions import FitFailedWarning
from sklearn.model_selection import (
    GridSearchCV,
    KFold,
    RandomizedSearchCV,
    cross_val_predict,
    cross_val_score,
    learning_curve,
    permutation_test_score,
    validation_curve,
)
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, RobustScaler, StandardScaler

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
)

N = 120
RNG = np.random.default_rng(0)
UNITS = np.array([1.0, 50.0])
STD = RNG.uniform(0.2, 1.0, (N, 2)) * UNITS
VAR = STD**2
X = (RNG.normal(size=(N, 2)) + 6 * RNG.integers(2, size=(N, 1))) * UNITS + RNG.normal(scale=STD)
TABLE = pd.DataFrame(np.hstack([X, STD]), columns=["a", "b", "a_err", "b_err"])
ALL = np.arange(N)
CV = KFold(2, shuffle=True, random_state=0)
FOLDS = list(CV.split(X))
OUR_MESSAGE = r"Measurements\(X, sample_error_var\)|PropagateErrors\(StandardScaler\("


def mixture(n_components=2, **parameters):
    return HeteroscedasticGaussianMixture(
        n_components, n_init=2, compute_standard_errors=False, random_state=0, **parameters
    )


def attach():
    return AttachErrors(values=["a", "b"], std=["a_err", "b_err"])


def by_hand(train, test, method="score", n_components=2, scaled=False):
    """Fit on some rows and call a method on others, with no help from scikit-learn."""
    center, scale = (X[train].mean(axis=0), X[train].std(axis=0)) if scaled else (0, 1)
    values, errors = (X - center) / scale, VAR / scale**2
    model = mixture(n_components).fit(values[train], sample_error_var=errors[train])
    return getattr(model, method)(values[test], sample_error_var=errors[test])


def fold_scores(**options):
    return [by_hand(train, test, **options) for train, test in FOLDS]


class Route:
    """One way of handing the errors to scikit-learn."""

    def __init__(self, carrier, routing):
        self.carrier, self.routing = carrier, routing
        self.X = {"keyword": X, "Measurements": Measurements(X, VAR), "AttachErrors": TABLE}[
            carrier
        ]
        self.keyword = {"sample_error_var": VAR} if carrier == "keyword" else {}
        self.model, self.prefix = mixture(), ""
        if carrier == "AttachErrors":
            self.model, self.prefix = self.pipeline(("mix", mixture())), "mix__"
        self.grid = {f"{self.prefix}n_components": [1, 2]}

    def pipeline(self, *steps):
        return Pipeline(
            [("attach", attach()), *steps] if self.carrier == "AttachErrors" else [*steps]
        )

    def fit_pipeline(self, *steps, prefix="mix__"):
        prefix = "" if self.routing else prefix
        params = {prefix + name: value for name, value in self.keyword.items()}
        pipeline = self.pipeline(*steps).fit(self.X, **params)
        return pipeline.predict_proba(self.X, **self.keyword)


def plain_pipeline(route):
    result = route.fit_pipeline(("nothing", "passthrough"), ("mix", mixture()))
    return result, by_hand(ALL, ALL, "predict_proba")


def bare_scaler(route):
    result = route.fit_pipeline(("scale", StandardScaler()), ("mix", mixture()))
    return result, by_hand(ALL, ALL, "predict_proba", scaled=True)


def wrapped_scaler(route):
    result = route.fit_pipeline(("scale", PropagateErrors(StandardScaler())), ("mix", mixture()))
    return result, by_hand(ALL, ALL, "predict_proba", scaled=True)


def nested_pipeline(route):
    inner = Pipeline([("mix", mixture())])
    result = route.fit_pipeline(("inner", inner), prefix="inner__mix__")
    return result, by_hand(ALL, ALL, "predict_proba")


def nested_pipeline_with_scaler(route):
    scale, inner = make_pipeline(PropagateErrors(StandardScaler())), Pipeline([("mix", mixture())])
    result = route.fit_pipeline(("scale", scale), ("inner", inner), prefix="inner__mix__")
    return result, by_hand(ALL, ALL, "predict_proba", scaled=True)


def run_search(route, search):
    results = search.fit(route.X, **route.keyword).cv_results_
    candidates = results[f"param_{route.prefix}n_components"]
    return results["mean_test_score"], [np.mean(fold_scores(n_components=k)) for k in candidates]


def grid_search(route):
    return run_search(route, GridSearchCV(route.model, route.grid, cv=CV))


def randomized_search(route):
    search = RandomizedSearchCV(route.model, route.grid, n_iter=2, cv=CV, random_state=0)
    return run_search(route, search)


def callable_scorer(route):
    def scorer(model, X, y=None):
        return model.score_samples(X).mean()

    return run_search(route, GridSearchCV(route.model, route.grid, cv=CV, scoring=scorer))


def cross_validated_scores(route):
    return cross_val_score(route.model, route.X, cv=CV, params=route.keyword), fold_scores()


def cross_validated_predictions(route):
    result = cross_val_predict(
        route.model, route.X, cv=CV, params=route.keyword, method="predict_proba"
    )
    expected = np.empty((N, 2))
    for train, test in FOLDS:
        expected[test] = by_hand(train, test, "predict_proba")
    return result, expected


def learning_curve_scores(route):
    _, *result = learning_curve(
        route.model, route.X, None, train_sizes=[40], cv=CV, params=route.keyword
    )
    on_train = [by_hand(train[:40], train[:40]) for train, _ in FOLDS]
    return result, [[on_train], [[by_hand(train[:40], test) for train, test in FOLDS]]]


# With which settings of metadata routing each call works when the errors are a keyword.
KEYWORD_WORKS = {
    plain_pipeline: {False, True},
    bare_scaler: set(),
    wrapped_scaler: set(),
    nested_pipeline: {False, True},
    nested_pipeline_with_scaler: set(),
    grid_search: {True},
    randomized_search: {True},
    callable_scorer: set(),
    cross_validated_scores: {True},
    cross_validated_predictions: set(),
    learning_curve_scores: {True},
}


@pytest.mark.parametrize("call", KEYWORD_WORKS)
@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("carrier", ["keyword", "Measurements", "AttachErrors"])
def test_every_route_is_right_or_refused(carrier, routing, call):
    works = routing in KEYWORD_WORKS[call] if carrier == "keyword" else call is not bare_scaler
    with config_context(enable_metadata_routing=routing):
        if works:
            assert_allclose(*call(Route(carrier, routing)), rtol=1e-6, atol=1e-9)
        else:
            with pytest.raises(
                ValueError if carrier == "keyword" else TypeError, match=OUR_MESSAGE
            ):
                call(Route(carrier, routing))


@pytest.mark.parametrize("n_jobs", [1, 2])
@pytest.mark.parametrize("from_table", [False, True])
def test_searches_work_under_the_default_configuration(from_table, n_jobs):
    model, data, name = mixture(), Measurements(X, VAR), "n_components"
    if from_table:
        model, data = make_pipeline(attach(), PropagateErrors(StandardScaler()), model), TABLE
        name = "heteroscedasticgaussianmixture__n_components"
    search = GridSearchCV(model, {name: [1, 2, 3, 4]}, cv=CV, n_jobs=n_jobs).fit(data)

    scores = search.cv_results_["mean_test_score"]
    assert np.isfinite(scores).all()
    assert scores[1] == pytest.approx(np.mean(fold_scores(scaled=from_table)))
    for method in ("predict", "predict_proba", "score", "score_samples"):
        expected = by_hand(ALL, ALL, method, search.best_params_[name], scaled=from_table)
        assert_allclose(getattr(search, method)(data), expected, rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("scaler", [StandardScaler(), MinMaxScaler(), RobustScaler(), PCA()])
def test_memberships_through_an_affine_step_equal_the_direct_fit(scaler):
    data = Measurements(X, VAR)
    direct = mixture(tol=1e-12).fit(data).predict_proba(data)
    pipeline = make_pipeline(PropagateErrors(scaler), mixture(tol=1e-12)).fit(data)
    assert_allclose(pipeline.predict_proba(data), direct, atol=1e-6)


@pytest.mark.parametrize("output", ["default", "pandas"])
@pytest.mark.parametrize("table", [TABLE, pl.from_pandas(TABLE)], ids=["pandas", "polars"])
@pytest.mark.filterwarnings("error")
def test_tables_work_and_keep_their_names(table, output):
    pipeline = make_pipeline(attach(), PropagateErrors(StandardScaler()), mixture())
    pipeline.set_output(transform=output)
    assert_allclose(cross_val_score(pipeline, table, cv=CV), fold_scores(scaled=True))
    assert_array_equal(pipeline.fit(table)[-1].feature_names_in_, ["a", "b"])


def test_missing_values_pass_through_a_pipeline():
    table = TABLE.copy()
    table.loc[::7, "a"] = np.nan
    table.loc[::5, ["b", "b_err"]] = 9999, np.inf
    direct = make_pipeline(attach(), mixture(tol=1e-12)).fit(table)
    scaled = make_pipeline(attach(), PropagateErrors(StandardScaler()), mixture(tol=1e-12))
    assert_allclose(scaled.fit(table).predict_proba(table), direct.predict_proba(table), atol=1e-6)


@pytest.mark.parametrize(
    "method",
    [
        "fit_predict",
        "predict",
        "predict_proba",
        "score_samples",
        "score",
        "aic",
        "bic",
        "icl",
        "denoise",
    ],
)
def test_every_method_takes_measurements(method):
    call = getattr(mixture().fit(Measurements(X, VAR)), method)
    assert_array_equal(call(Measurements(X, VAR)), call(X, sample_error_var=VAR))
    with pytest.raises(ValueError, match="Leave sample_error_var out"):
        call(Measurements(X, VAR), sample_error_var=VAR)


@pytest.mark.parametrize("method", ["fit", "fit_predict", "score"])
def test_errors_in_the_place_of_y_are_refused(method):
    with pytest.raises(ValueError, match="looks like errors"):
        getattr(mixture().fit(X), method)(X, VAR[:, :, None] * np.eye(2))


def test_shuffled_pandas_errors_are_never_paired_by_position():
    values = TABLE[["a", "b"]].rename(index=str)
    errors = (TABLE[["b_err", "a_err"]] ** 2).rename(index=str).sample(frac=1, random_state=0)
    score = mixture().fit(values, sample_error_var=errors).score(values, sample_error_var=errors)
    assert score == pytest.approx(by_hand(ALL, ALL))
    with (
        config_context(enable_metadata_routing=True),
        pytest.raises(ValueError, match=r"sample_error_var\.loc\[X\.index\]"),
    ):
        cross_val_score(mixture(), values, cv=CV, params={"sample_error_var": errors})


def test_a_search_in_worker_processes_stops():
    search = GridSearchCV(mixture(), {"n_components": [1, 2]}, n_jobs=2, refit=False)
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        search.fit(X, sample_error_var=VAR)


def test_permutation_test_stops():
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        permutation_test_score(mixture(), X, ALL % 2, params={"sample_error_var": VAR})


def test_validation_curve_explains_its_nan_scores():
    with pytest.warns(FitFailedWarning, match=OUR_MESSAGE):
        scores = validation_curve(
            mixture(),
            X,
            None,
            param_name="n_components",
            param_range=[1],
            params={"sample_error_var": VAR},
        )
    assert np.isnan(scores).all()


@config_context(enable_metadata_routing=True)
def test_a_scaler_outside_a_search_is_seen():
    pipeline = make_pipeline(StandardScaler(), GridSearchCV(mixture(), {}, cv=CV))
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        pipeline.fit(X, sample_error_var=VAR)


@config_context(enable_metadata_routing=True)
def test_a_keyword_routed_under_an_alias_is_followed():
    model = mixture().set_fit_request(sample_error_var="noise")
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        make_pipeline(StandardScaler(), model).fit(X, noise=VAR)
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        cross_val_score(model, X, cv=CV, params={"noise": VAR})
    model.set_score_request(sample_error_var="noise")
    for estimator in (model, make_pipeline(model)):
        assert_allclose(cross_val_score(estimator, X, cv=CV, params={"noise": VAR}), fold_scores())


@pytest.mark.parametrize("method", ["predict", "predict_proba"])
def test_errors_first_given_after_a_scaler_was_fitted_are_refused(method):
    pipeline = make_pipeline(StandardScaler(), mixture()).fit(X)
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        getattr(pipeline, method)(X, sample_error_var=VAR)


def test_a_pipeline_is_never_scored_without_the_errors_it_was_fitted_with():
    pipeline = Pipeline([("mix", mixture())]).fit(X, mix__sample_error_var=VAR)
    with pytest.raises(ValueError, match="sample_error_var"):
        pipeline.score(X, sample_error_var=VAR)
    with config_context(enable_metadata_routing=True):
        assert pipeline.score(X, sample_error_var=VAR) == pytest.approx(by_hand(ALL, ALL))


class ErrorsInColumns(BaseEstimator):
    """A user's wrapper, which makes the keyword itself and so cannot lose it."""

    def fit(self, X, y=None):
        self.model_ = mixture().fit(X[:, :2], sample_error_var=X[:, 2:])
        return self

    def score(self, X, y=None):
        return self.model_.score(X[:, :2], sample_error_var=X[:, 2:])


def test_a_wrapper_that_supplies_the_keyword_is_left_alone():
    assert_allclose(cross_val_score(ErrorsInColumns(), np.hstack([X, VAR]), cv=CV), fold_scores())


class OwnPipeline(Pipeline):
    """A subclass whose `fit` never enters scikit-learn's."""

    def fit(self, X, y=None, **options):
        scaled = self[0].fit_transform(X)
        self[-1].fit(scaled, sample_error_var=options["mix__sample_error_var"])
        return self


@pytest.mark.parametrize("kind", [imblearn.pipeline.Pipeline, OwnPipeline])
def test_a_subclass_of_pipeline_cannot_leave_errors_unscaled(kind):
    pipeline = kind([("scale", StandardScaler()), ("mix", mixture())])
    with pytest.raises(ValueError, match=OUR_MESSAGE):
        pipeline.fit(X, mix__sample_error_var=VAR)


@pytest.mark.parametrize("zero", [0, np.zeros_like(X)], ids=["scalar", "array"])
def test_errors_of_zero_need_no_scaling(zero):
    pipeline = Pipeline([("scale", StandardScaler()), ("mix", mixture())])
    expected = clone(pipeline).fit(X).predict_proba(X)
    pipeline.fit(X, mix__sample_error_var=zero)
    assert_allclose(pipeline.predict_proba(X, sample_error_var=zero), expected)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("data", [X, Measurements(X, VAR)], ids=["plain", "Measurements"])
def test_a_wrapped_transformer_gets_the_metadata_it_asks_for(data, routing):
    weights, scaler = 1 + 5 * (X[:, 0] > 3), StandardScaler()
    with config_context(enable_metadata_routing=routing):
        scaler = scaler.set_fit_request(sample_weight="w") if routing else scaler
        pipeline = Pipeline([("scale", PropagateErrors(scaler)), ("mix", mixture())])
        params = {"w" if routing else "scale__sample_weight": weights}
        alone = clone(pipeline[:1]).fit(data, **params)[0]
        for step in (pipeline.fit(data, **params)[0], alone):
            assert_allclose(step.transformer_.mean_, np.average(X, axis=0, weights=weights))
