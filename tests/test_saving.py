"""Saved models open whole, now and in later releases."""

import pickle
import pickletools
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose, assert_equal
from simulated import CASES
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import hetmix_sklearn
from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
    select_n_components,
)

SAVED = Path(__file__).with_name("saved")


def fitted_models():
    """Each estimator and a pipeline, with the arguments of their `score`."""
    for name in ("full-missing", "everything"):
        yield CASES[name].fit(n_bootstrap=5), CASES[name].data
    X, errors = CASES["full-entries"].data.values()
    table = pd.DataFrame(np.c_[X, errors], columns=["a", "b", "a_var", "b_var"])
    pipeline = make_pipeline(
        AttachErrors(values=["a", "b"], var=["a_var", "b_var"]),
        PropagateErrors(StandardScaler()),
        HeteroscedasticGaussianMixture(2, random_state=0),
    )
    yield pipeline.fit(table), {"X": table}


@pytest.fixture(scope="module")
def models():
    return list(fitted_models())


def by_pickle(model, path):
    return pickle.loads(pickle.dumps(model))


def by_joblib(model, path):
    return joblib.load(joblib.dump(model, path)[0], mmap_mode="r")


def by_skops(model, path):
    skops.io.dump(model, path)
    return open_with_skops(path)


@pytest.mark.parametrize("round_trip", [by_pickle, by_joblib, by_skops])
def test_models_and_pipelines_round_trip(models, round_trip, tmp_path):
    for number, (model, data) in enumerate(models):
        loaded = round_trip(model, tmp_path / str(number))
        assert loaded.score(**data) == model.score(**data)
        before, after = (each[-1] if hasattr(each, "steps") else each for each in (model, loaded))
        assert_equal(vars(after), vars(before))


def paths_in(saved):
    strings = {str(argument) for _, argument, _ in pickletools.genops(pickle.dumps(saved))}
    return {text for text in strings if text.startswith("hetmix")}


def test_only_public_paths_are_saved(models):
    for model, _ in models:
        assert paths_in(model) == {"hetmix_sklearn"}


def test_data_and_results_are_saved_without_the_paths_of_their_modules():
    X = Measurements(*CASES["full-1d"].data.values())
    choice = select_n_components(CASES["full-1d"].estimator, X, n_components=[1, 2])
    for saved in X, choice, choice.best_estimator.summary():
        assert paths_in(saved) <= {"hetmix_sklearn", "hetmix_sklearn._saving"}
        loaded = pickle.loads(pickle.dumps(saved))
        assert (type(loaded), repr(loaded)) == (type(saved), repr(saved))


def test_a_newer_format_is_refused():
    model = HeteroscedasticGaussianMixture()
    with pytest.raises(ValueError, match=r"saved in format 4.*Upgrade"):
        model.__setstate__(model.__getstate__() | {"_format": 4})


def open_with_skops(path):
    public = [f"hetmix_sklearn.{name}" for name in hetmix_sklearn.__all__]
    return skops.io.load(path, trusted=public)


@pytest.mark.parametrize("tool", ["pkl", "joblib", "skops"])
@pytest.mark.parametrize("name", ["gaussian", "regression"])
def test_format_1_opens_whole(name, tool):
    """The files are never rewritten. A pickle holds a model, its simulated rows and answers."""
    model, data, answers = pickle.loads((SAVED / f"{name}_format_1.pkl").read_bytes())
    if tool != "pkl":
        load = joblib.load if tool == "joblib" else open_with_skops
        model = load(SAVED / f"{name}_format_1.{tool}")
    assert_allclose(model.score(**data), answers["score"], rtol=1e-10)
    assert_allclose(model.predict_proba(**data), answers["predict_proba"], atol=1e-10)
    for method in ("wald", "bootstrap", "profile"):
        intervals = model.confidence_intervals(**data, method=method)
        assert_allclose(intervals["weights"], answers[method], rtol=1e-2)
    assert "stability" in str(model.summary())
    refitted = type(model)(**model.get_params()).fit(**data)
    assert vars(model).keys() == vars(refitted).keys()
    assert model._state.keys() == refitted._state.keys()
    assert_allclose(model.set_params(warm_start=True).fit(**data).weights_, refitted.weights_, 1e-4)


@pytest.mark.parametrize("tool", ["pkl", "joblib", "skops"])
@pytest.mark.parametrize("name", ["catalogue", "survey", "regression", "line"])
def test_format_2_opens_whole(name, tool):
    """The files are never rewritten. A pickle holds a model, its simulated rows and answers."""
    model, data, answers = pickle.loads((SAVED / f"{name}_format_2.pkl").read_bytes())
    if tool != "pkl":
        load = joblib.load if tool == "joblib" else open_with_skops
        model = load(SAVED / f"{name}_format_2.{tool}")
    assert_allclose(model.score(**data), answers["score"], rtol=1e-10)
    assert model.summary().concerns.keys() == answers["concerns"].keys()
    for column, values in answers["table"].items():
        assert_allclose(model.summary().table[column], values, rtol=1e-9, err_msg=column)
    if "profile" in answers:
        ends = model.interval(lambda m: m.weights_[0], **data)[2:]
        assert_allclose(ends, answers["profile"], rtol=1e-2)
    if "denoise" in answers:
        assert_allclose(model.denoise(**data, return_cov=True)[1], answers["denoise"], atol=1e-10)
    refitted = clone(model).fit(**data)
    assert vars(model).keys() == vars(refitted).keys()
    assert model._state.keys() == refitted._state.keys()


def test_the_steps_of_format_2_open_whole():
    steps, columns, answers = pickle.loads((SAVED / "pipeline_format_2.pkl").read_bytes())
    pipeline, table = make_pipeline(*steps), pd.DataFrame(columns)
    assert_allclose(pipeline.score_samples(table), answers["score_samples"], rtol=1e-10)
    for old, new in zip(steps, clone(pipeline).fit(table), strict=True):
        assert vars(old).keys() == vars(new).keys()


def test_format_1_lacks_the_uncertainty_of_its_fit_and_answers_as_it_did():
    model, data, answers = pickle.loads((SAVED / "gaussian_format_1.pkl").read_bytes())
    assert_allclose(model.confidence_intervals()["weights"], answers["wald"], rtol=1e-12)
    assert_equal(*(model.denoise(**data, return_cov=True, plug_in=p) for p in (False, True)))
    assert model.prediction_interval() == model.prediction_interval(plug_in=True)
    assert np.isnan(model.robust_standard_errors_["means"]).all()
    with pytest.raises(ValueError, match=r"format 1.*Pass the training rows"):
        model.interval(lambda m: m.weights_[0])
    ends = model.interval(lambda m: m.weights_[0], **data)[2:]
    assert_allclose(ends, answers["profile"][0], rtol=1e-2)


def test_the_steps_and_measurements_of_format_1_open_whole():
    """The file holds three fitted steps, their simulated table, its Measurements, and answers."""
    steps, columns, data, answers = pickle.loads((SAVED / "pipeline_format_1.pkl").read_bytes())
    pipeline, table = make_pipeline(*steps), pd.DataFrame(columns)
    assert_allclose(pipeline.score(table), answers["score"], rtol=1e-10)
    assert_allclose(pipeline[1:].predict_proba(data), answers["predict_proba"], atol=1e-10)
    attached = clone(steps[0]).fit(table)
    scaled = PropagateErrors(StandardScaler()).fit(data)
    for old, new in ((steps[0], attached), (steps[1], scaled), (data, attached.transform(table))):
        assert vars(old).keys() == vars(new).keys()
    assert_allclose(attached.transform(table).error_var, data.error_var)
