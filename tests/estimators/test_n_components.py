"""The choice of the number of components."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from reference_cases import table as real_table
from scipy import stats
from simulated import CASES
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, TargetEncoder

from hetmix_sklearn import (
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
    RegressionMixture,
    select_n_components,
)
from hetmix_sklearn._engine.execution import work
from hetmix_sklearn._inference import replicates

pytestmark = pytest.mark.filterwarnings("error")
MODEL = HeteroscedasticGaussianMixture(n_init=8, random_state=0)


def populations(n_true, n=150, seed=0):
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0, 1, n)
    return Measurements(rng.normal(8 * rng.integers(n_true, size=n), np.sqrt(1 + errors)), errors)


@pytest.mark.parametrize("criterion", ["bic", "aic", "icl"])
def test_the_table_holds_each_fit_and_the_lowest_wins(criterion):
    data = populations(3)
    choice = select_n_components(MODEL, data, n_components=[3, 1, 6, 3], criterion=criterion)
    assert_array_equal(choice.table["n_components"], [1, 3, 6])
    best = [1, 3, 6][choice.table[criterion].argmin()]
    assert choice.best_n_components == choice.best_estimator.n_components == best
    assert best == 3 or (criterion == "aic" and best > 3), "only AIC is prone to overfit"
    assert_allclose(choice.table[criterion].min(), getattr(choice.best_estimator, criterion)(data))
    assert f"Best by {criterion}: {best}" in repr(choice)
    assert not hasattr(MODEL, "weights_")


def test_the_test_stops_at_the_first_candidate_that_stands():
    choice = select_n_components(
        MODEL,
        populations(3),
        n_components=[5, 1, 3, 4],
        criterion="bootstrap_lrt",
        n_bootstrap=99,
        level=0.01,
    )
    assert choice.best_n_components == 3
    assert choice.table["p_value"][0] == 0.01
    assert np.isnan(choice.table["p_value"][2:]).all()
    assert_allclose(choice.table["statistic"][:2], 2 * np.diff(choice.table["log_likelihood"])[:2])


def p_value(seed):
    data = populations(1, 40, seed)
    choice = select_n_components(
        MODEL, data, n_components=[1, 2], criterion="bootstrap_lrt", n_bootstrap=19
    )
    return choice.table["p_value"][0]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.slow
def test_p_values_are_uniform_under_the_null():
    ranks = [20 * p_value(seed) for seed in range(60)]
    assert stats.chisquare(np.histogram(ranks, [0, 5.5, 10.5, 15.5, 21])[0]).pvalue > 0.001


def test_the_test_is_identical_for_any_n_jobs(monkeypatch):
    simulated, dispatch = [], replicates.dispatch

    def spy(task, batches, n_jobs):
        simulated.append(dispatch(task, batches, n_jobs))
        assert len(batches) >= 4
        assert joblib.effective_n_jobs(n_jobs) == len(simulated)
        return simulated[-1]

    monkeypatch.setattr(replicates, "dispatch", spy)
    monkeypatch.setattr(work, "_NANOSECONDS_IN_A_TASK", 2e6)
    monkeypatch.setattr(work, "_NANOSECONDS_WORTH_WORKERS", 0)
    settings = {"n_components": [1, 2], "criterion": "bootstrap_lrt", "n_bootstrap": 39}
    serial, parallel = (
        select_n_components(clone(MODEL).set_params(n_jobs=n), populations(1), **settings)
        for n in (1, 2)
    )
    assert_equal(*simulated)
    assert_equal(parallel.table, serial.table)


@pytest.mark.parametrize("criterion", ["bic", "bootstrap_lrt"])
def test_regressions_and_pipelines_are_selected(criterion):
    settings = {"n_components": [1, 2], "criterion": criterion, "n_bootstrap": 19}
    estimator, data = CASES["everything"]
    assert select_n_components(estimator, **data, **settings).best_n_components == 2
    pipeline = make_pipeline(PropagateErrors(StandardScaler()), MODEL)
    choice = select_n_components(pipeline, populations(2), **settings)
    assert choice.best_estimator.predict_proba(populations(2)).shape == (150, 2)


def test_a_collapsed_candidate_never_wins():
    X = np.repeat([[7.0], [14.0]], 20, axis=0)
    with pytest.warns(UserWarning, match="n_components=2 could not be compared.*collapsed"):
        choice = select_n_components(MODEL, X, n_components=[1, 2])
    assert_array_equal(choice.table["collapsed"], [False, True])
    assert choice.best_n_components == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_components": 4}, "must list candidates"),
        ({"n_components": [0, 1]}, "n_components must be an integer"),
        ({"criterion": "cv"}, "criterion must be"),
        ({"criterion": "bootstrap_lrt", "n_bootstrap": 10}, "too few"),
        ({"estimator": StandardScaler()}, "estimator must be"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        select_n_components(
            **{"estimator": MODEL, "X": populations(1), "n_components": [1, 2]} | arguments
        )


def test_the_fit_parameters_of_other_steps_stay_out_of_the_criteria():
    pipeline, weights = make_pipeline(StandardScaler(), MODEL), np.arange(150) % 3
    X = populations(2).values
    table = select_n_components(
        pipeline, X, n_components=[1, 2], standardscaler__sample_weight=weights
    ).table
    assert_allclose(table["aic"], 2 * (table["n_parameters"] - table["log_likelihood"]))


def test_copies_that_sum_to_one_are_refused_and_not_left_without_a_penalty():
    case = CASES["full-1d"].using(sample_weight=np.full(200, 1 / 200))
    model = case.fit(weight_type="frequency")
    with pytest.raises(ValueError, match="see weight_type='sampling'"):
        select_n_components(model, n_components=[1, 2], **case.data)
    assert "one_row" in model.summary().concerns


def test_criteria_are_those_of_the_features_that_the_fit_saw():
    rng = np.random.default_rng(0)
    levels = np.arange(120)[:, None] % 30
    y = rng.normal(levels[:, 0] % 3)
    np.random.seed(0)  # noqa: NPY002 (the encoder shuffles its folds)
    pipeline = make_pipeline(TargetEncoder(), RegressionMixture(n_init=2, random_state=0))
    choice = select_n_components(pipeline, levels, y, n_components=[2, 1])
    table = choice.table
    deviance = -2 * table["log_likelihood"]
    assert_allclose(table["aic"], deviance + 2 * table["n_parameters"])
    assert choice.best_estimator[-1].n_components == choice.best_n_components
    assert choice.best_estimator.predict(levels).shape == (120,)
    assert not hasattr(pipeline[0], "encodings_")


DEFAULT = HeteroscedasticGaussianMixture(random_state=0)


@pytest.mark.parametrize("criterion", ["bic", "aic", "icl"])
def test_screening_leaves_the_choice_and_the_winner_as_full_fits_have_them(criterion):
    data = populations(3, n=400)
    choice = select_n_components(DEFAULT, data, n_components=range(1, 6), criterion=criterion)
    full = select_n_components(
        clone(DEFAULT).set_params(n_init=32), data, n_components=range(1, 6), criterion=criterion
    )
    screened = choice.table["screened"]
    assert screened[0]
    assert not screened[choice.best_n_components - 1]
    assert not full.table["screened"].any()
    assert choice.best_n_components == full.best_n_components
    alone = clone(DEFAULT).set_params(n_components=choice.best_n_components).fit(data)
    assert choice.best_estimator.get_params() == alone.get_params()
    assert_equal(choice.best_estimator.standard_errors_, alone.standard_errors_)
    assert choice.best_estimator.summary().concerns == alone.summary().concerns


def test_screening_finds_a_small_cluster_that_fresh_starts_miss():
    rng = np.random.default_rng(0)
    rows = np.r_[rng.normal(size=(4000, 2)), rng.normal(1, 0.004, (15, 2))]
    choice = select_n_components(DEFAULT, Measurements(rows, 1e-5), n_components=range(1, 4))
    assert choice.best_n_components == 2


def test_screened_candidates_have_the_edges_of_their_background_fitted():
    rng = np.random.default_rng(0)
    true = np.r_[rng.uniform(0, 10, (1500, 2)), rng.normal(3, 0.4, (300, 2))]
    X = Measurements.from_std(rng.normal(true, 0.6), 0.6)
    model = clone(DEFAULT).set_params(background="uniform")
    table = select_n_components(model, X, n_components=[1, 3]).table
    assert table["screened"][1]
    assert table["log_likelihood"][1] > table["log_likelihood"][0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "of_mclust"), [("diabetes", "full", 4751.3164), ("thyroid", "diag", 4777.9069)]
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_choice_on_clinical_data_is_no_worse_than_mclusts(name, kind, of_mclust):
    X = np.array(real_table(name).tolist())
    model = clone(DEFAULT).set_params(covariance_type=kind)
    assert (
        select_n_components(model, X, n_components=range(1, 10)).best_estimator.bic(X) < of_mclust
    )
