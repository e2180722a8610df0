"""The classifier and the transformer that are built on a mixture, on simulated rows."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from hetmix_sklearn import (
    AttachErrors,
    Denoiser,
    Measurements,
    MixtureClassifier,
    PropagateErrors,
)
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture

# The class "ring" has two clumps, one on each side of the class "core".
CENTRES = np.array([[0, 0], [-3, 1], [3, 1]])
SHARES = np.array([0.4, 0.3, 0.3])


def classes(n, seed=0):
    rng = np.random.default_rng(seed)
    clump = rng.choice(3, n, p=SHARES)
    std = rng.uniform(0.2, 2, (n, 2))
    values = rng.normal(CENTRES[clump], np.hypot(0.7, std))
    return Measurements.from_std(values, std), np.where(clump == 0, "core", "ring")


@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([MixtureClassifier(), Denoiser()])
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_error_rate_is_within_a_point_of_the_bayes_rate():
    model = MixtureClassifier(Mixture(2, random_state=0)).fit(*classes(5000))
    X, y = classes(20_000, seed=1)
    scale = np.sqrt(0.7**2 + X.error_var)
    joint = SHARES[:, None] * stats.norm.pdf(X.values, CENTRES[:, None], scale).prod(axis=-1)
    core = joint[0] / joint.sum(axis=0)
    assert model.score(X, y) > np.mean((core > 0.5) == (y == "core")) - 0.01
    assert abs(model.predict_proba(X)[:, 0] - core).mean() < 0.02


def test_a_row_that_shows_nothing_gets_the_weighted_prior():
    X, y = classes(200)
    weights = np.where(y == "core", 3, 1)
    model = MixtureClassifier().fit(X, y, sample_weight=weights)
    share = np.average(y == "core", weights=weights)
    blank = Measurements([[np.nan, np.nan]], 1)
    assert np.allclose(model.predict_proba(blank), [[share, 1 - share]])


def test_a_pipeline_is_cross_validated_and_searched_on_a_table():
    X, y = classes(400)
    table = pd.DataFrame(np.c_[X.values, X.error_var], columns=["a", "b", "va", "vb"])
    attach = AttachErrors(["a", "b"], var=["va", "vb"])
    pipeline = make_pipeline(attach, PropagateErrors(StandardScaler()), MixtureClassifier())
    scores = cross_validate(pipeline, table, y, scoring="roc_auc", cv=2)["test_score"]
    assert scores.min() > 0.8
    grid = {"estimator__n_components": [1, 2], "estimator__random_state": [0]}
    search = GridSearchCV(MixtureClassifier(), grid, scoring="neg_log_loss", cv=2).fit(X, y)
    assert np.isfinite(search.cv_results_["mean_test_score"]).all()
    chosen = search.best_params_["estimator__n_components"]
    assert [len(each.weights_) for each in search.best_estimator_.estimators_] == [chosen] * 2


@pytest.mark.parametrize("table", [np.array, np.ndarray.tolist, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize("error_var", [None, 0.5])
def test_any_container_gives_the_same_probabilities(table, error_var):
    X, y = classes(60)
    found = []
    for values in (X.values, table(X.values)):
        model = MixtureClassifier().fit(values, y, sample_error_var=error_var)
        model = pickle.loads(pickle.dumps(model))
        found.append(model.predict_proba(values, sample_error_var=error_var))
    assert np.allclose(*found, atol=1e-4)


def test_classes_are_paired_with_the_rows_by_their_labels():
    X, y = classes(60)
    table = pd.DataFrame(X.values, index=np.arange(60) + 100)
    y = pd.Series(y, index=table.index)
    straight, turned = (MixtureClassifier().fit(table, each) for each in (y, y[::-1]))
    assert np.array_equal(straight.predict(table), turned.predict(table))
    assert straight.score(table, y[::-1]) == np.mean(straight.predict(table) == y)


def test_what_would_give_wrong_probabilities_is_refused():
    X, y = classes(60)
    scaled = make_pipeline(PropagateErrors(StandardScaler()), Mixture())
    with pytest.raises(ValueError, match="cannot be a Pipeline"):
        MixtureClassifier(scaled).fit(X, y)
    with pytest.raises(ValueError, match="needs sample_error_var"):
        MixtureClassifier().fit(X, y).predict(X.values)
    params = {"sample_error_var": X.error_var}
    with pytest.raises(ValueError, match="scored without sample_error_var"):
        cross_validate(MixtureClassifier(), X.values, y, params=params, error_score="raise")
    with pytest.raises(ValueError, match=r"class 'rare'.*needs at least as many rows"):
        MixtureClassifier(Mixture(2, n_init=1)).fit(X, np.where(np.arange(60), "usual", "rare"))


def test_the_denoiser_shrinks_as_one_normal_population_does():
    X, _ = classes(100)
    denoiser = Denoiser(Mixture(covariance_type="diag"))
    found = denoiser.fit_transform(X.values, sample_error_var=X.error_var)
    mean, variance = denoiser.estimator_.means_, denoiser.estimator_.covariances_
    assert np.allclose(found, mean + variance / (variance + X.error_var) * (X.values - mean))


def test_the_denoiser_keeps_the_labels_of_a_table_and_feeds_any_estimator():
    X, y = classes(100)
    table = pd.DataFrame(X.values, columns=["a", "b"], index=np.arange(100)[::-1] + 5)
    table.iloc[0, 0] = np.nan
    X = Measurements(table, X.error_var)
    pipeline = make_pipeline(Denoiser(), LogisticRegression()).set_output(transform="pandas")
    denoised = pipeline.fit(X, y)[0].transform(X)
    assert denoised.index.equals(table.index)
    assert denoised.columns.equals(table.columns)
    assert np.isfinite(pipeline.predict_proba(X)).all()
