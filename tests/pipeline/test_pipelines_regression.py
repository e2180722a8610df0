"""The regression mixture's per-row keywords in pipelines and searches: right, or refused."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import clone, config_context
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import FitFailedWarning
from sklearn.linear_model import LinearRegression
from sklearn.metrics import r2_score
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    RandomizedSearchCV,
    cross_val_predict,
    cross_val_score,
    learning_curve,
)
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture

N = 120
RNG = np.random.default_rng(0)
X = RNG.normal(3, 2, (N, 1))
GROUPS = np.arange(N) // 3
LINEAR = 0.2 * X[:, 0] + np.where(GROUPS % 4 < 2, -1.5, 1.5)
OFFSET, TRIALS, VAR = RNG.uniform(1, 3, N), RNG.integers(20, 40, N), RNG.uniform(0.01, 0.1, N)
PROBLEMS = {
    "offset": ("poisson", RNG.poisson(np.exp(LINEAR + OFFSET)), OFFSET),
    "trials": ("binomial", RNG.binomial(TRIALS, 1 / (1 + np.exp(-LINEAR))), TRIALS),
    "groups": ("gaussian", RNG.normal(LINEAR, 0.5), GROUPS),
    "sample_error_var": ("gaussian", RNG.normal(LINEAR, np.sqrt(0.2 + VAR)), VAR),
}
ALL = np.arange(N)
FOLDS = list(GroupKFold(2).split(X, groups=GROUPS))
OUR_MESSAGE = r"enable_metadata_routing=True|Loop over the folds yourself"


class Problem:
    """A model whose fit needs one keyword."""

    def __init__(self, name, routing=False):
        family, self.y, self.value = PROBLEMS[name]
        self.name, self.routing, self.keyword = name, routing, {name: self.value}
        self.model = RegressionMixture(
            2, family=family, n_init=2, compute_standard_errors=False, random_state=0
        )

    def fit(self, rows, X=X):
        return clone(self.model).fit(X[rows], self.y[rows], **{self.name: self.value[rows]})

    def score(self, model, rows, X=X):
        return model.score(X[rows], self.y[rows], **{self.name: self.value[rows]})

    def fold_scores(self):
        return [self.score(self.fit(train), test) for train, test in FOLDS]

    def prefixed(self, prefix):
        return self.keyword if self.routing else {prefix + self.name: self.value}


def scaled_pipeline(problem):
    pipeline = Pipeline(
        [("scale", StandardScaler()), ("inner", Pipeline([("mix", problem.model)]))]
    )
    pipeline.fit(X, problem.y, **problem.prefixed("inner__mix__"))
    return pipeline[-1][-1].coef_, problem.fit(ALL, (X - X.mean()) / X.std()).coef_


def run_search(problem, search):
    scores = search.fit(X, problem.y, **problem.keyword).cv_results_["mean_test_score"]
    result = [*scores, search.best_estimator_.log_likelihood_]
    return result, [np.mean(problem.fold_scores()), problem.fit(ALL).log_likelihood_]


def grid_search(problem):
    return run_search(problem, GridSearchCV(problem.model, {"n_components": [2]}, cv=FOLDS))


def randomized_search(problem):
    search = RandomizedSearchCV(problem.model, {"n_components": [2]}, n_iter=1, cv=FOLDS)
    return run_search(problem, search)


def callable_scorer(problem):
    search = GridSearchCV(problem.model, {}, cv=FOLDS, scoring=lambda m, X, y: m.score(X, y))
    return run_search(problem, search)


def cross_validated_scores(problem):
    result = cross_val_score(problem.model, X, problem.y, cv=FOLDS, params=problem.keyword)
    return result, problem.fold_scores()


def scaled_cross_validated_scores(problem):
    pipeline = Pipeline([("scale", StandardScaler()), ("mix", problem.model)])
    result = cross_val_score(pipeline, X, problem.y, cv=FOLDS, params=problem.prefixed("mix__"))
    expected = []
    for train, test in FOLDS:
        scaled = (X - X[train].mean()) / X[train].std()
        expected.append(problem.score(problem.fit(train, scaled), test, scaled))
    return result, expected


def learning_curve_scores(problem):
    _, _, result = learning_curve(
        problem.model, X, problem.y, train_sizes=[45], cv=FOLDS, params=problem.keyword
    )
    return result[0], [problem.score(problem.fit(train[:45]), test) for train, test in FOLDS]


def metric_scores(problem):
    result = cross_val_score(
        problem.model, X, problem.y, cv=FOLDS, scoring="r2", params=problem.keyword
    )
    return result, [
        r2_score(problem.y[test], problem.fit(train).predict(X[test])) for train, test in FOLDS
    ]


def cross_validated_predictions(problem):
    result = cross_val_predict(problem.model, X, problem.y, cv=FOLDS, params=problem.keyword)
    expected = np.empty(N)
    for train, test in FOLDS:
        expected[test] = problem.fit(train).predict(X[test])
    return result, expected


WORKS = {
    scaled_pipeline: "always",
    grid_search: "with routing",
    randomized_search: "with routing",
    cross_validated_scores: "with routing",
    scaled_cross_validated_scores: "with routing",
    learning_curve_scores: "with routing",
    metric_scores: "if predict does not need it",
    cross_validated_predictions: "if predict does not need it",
    callable_scorer: "never",
}


@pytest.mark.parametrize("call", WORKS)
@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_every_keyword_is_right_or_refused(name, routing, call):
    works = {
        "always": True,
        "with routing": routing,
        "if predict does not need it": name in ("groups", "sample_error_var"),
        "never": False,
    }[WORKS[call]]
    with config_context(enable_metadata_routing=routing):
        if works:
            assert_allclose(*call(Problem(name, routing)), rtol=1e-6)
        else:
            with pytest.raises(ValueError, match=OUR_MESSAGE):
                call(Problem(name, routing))


@pytest.mark.parametrize("function", [cross_val_score, cross_val_predict])
@pytest.mark.parametrize("n_jobs", [1, 2])
def test_groups_that_only_the_splitter_would_get_are_refused(function, n_jobs):
    problem = Problem("groups")
    with pytest.raises(ValueError, match="groups would reach only the splitter"):
        function(problem.model, X, problem.y, groups=GROUPS, cv=GroupKFold(2), n_jobs=n_jobs)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_learning_curve_that_withholds_groups_stops_and_says_why(n_jobs):
    problem = Problem("groups")
    says_why = pytest.warns(FitFailedWarning, match="groups would reach only the splitter")
    with says_why, pytest.raises((ValueError, IndexError)):
        learning_curve(problem.model, X, problem.y, groups=GROUPS, cv=GroupKFold(2), n_jobs=n_jobs)


def test_a_parallel_search_that_withholds_groups_stops_without_a_refit():
    problem = Problem("groups")
    search = GridSearchCV(
        Pipeline([("mix", problem.model)]), {}, cv=GroupKFold(2), n_jobs=2, refit=False
    )
    with pytest.raises(ValueError, match="groups would reach only the splitter"):
        search.fit(X, problem.y, groups=GROUPS)


@config_context(enable_metadata_routing=True)
def test_routing_hands_groups_to_the_splitter_and_the_model():
    problem = Problem("groups")
    assert_allclose(*run_search(problem, GridSearchCV(problem.model, {}, cv=GroupKFold(2))))


@config_context(enable_metadata_routing=True)
def test_groups_can_be_routed_to_the_splitter_alone():
    problem = Problem("groups")
    model = problem.model.set_fit_request(groups=False).set_score_request(groups=False)
    result = cross_val_score(model, X, problem.y, cv=GroupKFold(2), params=problem.keyword)
    assert_allclose(result, cross_val_score(model, X, problem.y, cv=FOLDS))


@config_context(enable_metadata_routing=True)
def test_one_of_several_scorers_losing_the_offset_is_refused():
    problem = Problem("offset")
    search = GridSearchCV(problem.model, {}, scoring=["r2", "neg_max_error"], refit="r2")
    with pytest.raises(ValueError, match="scored without offset"):
        search.fit(X, problem.y, offset=OFFSET)


def test_transforming_y_without_its_errors_is_refused():
    problem = Problem("sample_error_var")
    model = TransformedTargetRegressor(problem.model, transformer=StandardScaler())
    with pytest.raises(ValueError, match="would leave sample_error_var as it is"):
        model.fit(X, problem.y, sample_error_var=VAR)


@pytest.mark.parametrize("routing", [False, True])
@pytest.mark.parametrize("in_pipeline", [False, True])
@pytest.mark.parametrize("search", [False, True])
@pytest.mark.parametrize("mixture", [RegressionMixture, HeteroscedasticGaussianMixture])
def test_held_out_rows_are_weighted_or_refused(mixture, search, in_pipeline, routing):
    model, y, weights = mixture(), PROBLEMS["groups"][1].round(), TRIALS - 19
    expected = [
        clone(model)
        .fit(X[train], y[train], sample_weight=weights[train])
        .score(X[test], y[test], sample_weight=weights[test])
        for train, test in FOLDS
    ]
    params = {"mix__" * (in_pipeline and not routing) + "sample_weight": weights}
    model = Pipeline([("mix", model)]) if in_pipeline else model

    def mean_score():
        if search:
            return GridSearchCV(model, {}, cv=FOLDS).fit(X, y, **params).best_score_
        return cross_val_score(model, X, y, cv=FOLDS, params=params).mean()

    with config_context(enable_metadata_routing=routing):
        if routing or (search and not in_pipeline):
            assert_allclose(mean_score(), np.mean(expected))
        else:
            with pytest.raises(ValueError, match="scored without sample_weight"):
                mean_score()


@pytest.mark.parametrize("routing", [False, True])
def test_a_pipeline_gives_memberships(routing):
    problem = Problem("offset", routing)
    pipeline = Pipeline([("scale", StandardScaler()), ("mix", problem.model)])
    with config_context(enable_metadata_routing=routing):
        pipeline.fit(X, problem.y, **problem.prefixed("mix__"))
        found = pipeline.predict_proba(X, y=problem.y, offset=OFFSET)
    expected = pipeline[-1].predict_proba(pipeline[0].transform(X), problem.y, offset=OFFSET)
    assert_allclose(found, expected)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_a_search_splits_y_as_measurements_with_routing_off(n_jobs):
    problem = Problem("sample_error_var")
    y, candidates = problem.y, [1, 2]
    search = GridSearchCV(problem.model, {"n_components": candidates}, cv=FOLDS, n_jobs=n_jobs)
    search.fit(X, Measurements(y, VAR))
    for place, n_components in enumerate(candidates):
        model = clone(problem.model).set_params(n_components=n_components)
        for fold, (train, test) in enumerate(FOLDS):
            model.fit(X[train], y[train], sample_error_var=VAR[train])
            expected = model.score(X[test], y[test], sample_error_var=VAR[test])
            assert_allclose(search.cv_results_[f"split{fold}_test_score"][place], expected)
    assert_allclose(search.best_estimator_.log_likelihood_, problem.fit(ALL).log_likelihood_)


def test_nothing_strips_y_of_its_errors():
    problem = Problem("sample_error_var")
    y = Measurements(problem.y, VAR)
    with pytest.raises(TypeError, match="the errors would be lost"):
        TransformedTargetRegressor(problem.model, transformer=StandardScaler()).fit(X, y)
    with pytest.raises(ValueError, match=r"r2_score\(y\.values, model\.predict\(X\)\)"):
        cross_val_score(problem.model, X, y, cv=FOLDS, scoring="r2")
    found = cross_val_score(
        problem.model, X, y, cv=FOLDS, scoring=lambda m, X, y: r2_score(y.values, m.predict(X))
    )
    assert_allclose(found, metric_scores(problem)[1])


class Wrapper(BaseEstimator):
    """A user's wrapper, which makes the groups itself if it is told their size."""

    def __init__(self, model, size=None):
        self.model, self.size = model, size

    def groups(self, X):
        return self.size and np.arange(len(X)) // self.size

    def fit(self, X, y):
        self.model_ = clone(self.model).fit(X, y, groups=self.groups(X))
        return self

    def score(self, X, y):
        return self.model_.score(X, y, groups=self.groups(X))


@pytest.mark.parametrize("where", ["target", "target in workers", "wrapper", "grid"])
def test_withheld_groups_are_noticed_wherever_the_model_is(where):
    problem = Problem("groups")
    model, grid = TransformedTargetRegressor(problem.model), {}
    if where == "wrapper":
        model = Wrapper(problem.model)
    elif where == "grid":
        model, grid = Pipeline([("model", LinearRegression())]), {"model": [problem.model]}
    n_jobs = 1 + ("workers" in where)
    search = GridSearchCV(model, grid, cv=GroupKFold(2), refit=False, n_jobs=n_jobs)
    with pytest.raises(ValueError, match="groups would reach only the splitter"):
        search.fit(X, problem.y, groups=GROUPS)


def test_a_wrapper_that_makes_its_own_groups_is_left_alone():
    problem = Problem("groups")
    model = Wrapper(problem.model, size=3)
    found = cross_val_score(model, X, problem.y, groups=GROUPS, cv=GroupKFold(2))
    assert_allclose(found, problem.fold_scores())


@pytest.mark.parametrize(
    "renamed",
    [
        *("self", "estimator", "groups", "params", "fit_params", "score_params"),
        *("scorer", "method", "parameters", "candidate_progress"),
    ],
)
def test_a_variable_that_scikit_learn_renames_breaks_no_correct_program(renamed, monkeypatch):
    read = inspect.getargvalues

    def without_it(frame):
        found = read(frame)
        return found._replace(locals={k: v for k, v in found.locals.items() if k != renamed})

    monkeypatch.setattr(inspect, "getargvalues", without_it)
    problem = Problem("groups")
    problem.model.set_params(n_components=1)
    assert_allclose(*cross_validated_predictions(problem))
    assert_allclose(*metric_scores(problem))
    with config_context(enable_metadata_routing=True):
        assert_allclose(*cross_validated_scores(problem))
