"""Saved models open whole, now and in later releases."""

import copy
import pickle
import pickletools
from functools import partial
from pathlib import Path

import astropy.units as u
import cloudpickle
import joblib
import numpy as np
import pandas as pd
import pytest
import skops.io
from astropy.table import Column
from numpy.testing import assert_allclose, assert_equal
from simulated import CASES
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import hetmix_sklearn
from hetmix_sklearn import (
    AttachErrors,
    Denoiser,
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    MinimumAgeModel,
    MixtureClassifier,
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


def chance(values):
    return 1 / (1 + np.exp(values[:, 0] - 12))


class Chances:
    @staticmethod
    def of(values):
        return chance(values)


def namesake():
    def chance(values):
        return np.ones(len(values))

    return chance


def by_trusting_skops(saved, path=None):
    data = skops.io.dumps(saved)
    return skops.io.loads(data, trusted=skops.io.get_untrusted_types(data=data))


def holders_of(function):
    yield "completeness", AttachErrors("x", std="e", completeness=function)
    yield "completeness", Measurements([1.0, 2.0], 1, completeness=function)
    yield "transformer", PropagateErrors(FunctionTransformer(function))


@pytest.mark.parametrize(
    "function", [lambda values: values[:, 0], namesake(), partial(namesake()), Chances.of]
)
def test_skops_refuses_a_function_that_it_could_not_find_again(function):
    for name, holder in holders_of(function):
        with pytest.raises(TypeError, match=f"could not open {name}.*top level"):
            skops.io.dumps([holder])
        for copied in (cloudpickle.loads(cloudpickle.dumps(holder)), copy.deepcopy(holder)):
            assert vars(copied).keys() == vars(holder).keys()


@pytest.mark.parametrize("round_trip", [by_pickle, by_joblib, by_trusting_skops])
def test_a_function_of_a_module_is_saved(round_trip, tmp_path):
    for name, holder in holders_of(chance):
        held = getattr(round_trip(holder, tmp_path / "saved"), name)
        assert getattr(held, "func", held) is chance


@pytest.mark.parametrize("round_trip", [by_pickle, by_joblib, by_skops])
def test_quantities_keep_their_units(round_trip, tmp_path):
    bounds = {"x": (1 * u.cm, None), "y": [[1, 2] * u.imperial.ft, 20 * u.ABmag]}
    for saved in (
        AttachErrors(["x", "y"], std=["e", "f"], bounds=bounds),
        HeteroscedasticGaussianMixture(fixed_means=[[3]] * u.km, covariances_init=[1] * u.m**2),
        ErrorsInVariablesRegression(scatter=0.1 * u.dex),
    ):
        before = repr(vars(saved))
        assert repr(vars(round_trip(saved, tmp_path / "saved"))) == before == repr(vars(saved))


def test_skops_refuses_a_unit_that_it_would_lose_and_pickle_keeps_it():
    for value in [1.0] * u.def_unit("smoot", 1.7 * u.m), Column([1.0], unit="m"):
        model = HeteroscedasticGaussianMixture(fixed_means=value)
        with pytest.raises(TypeError, match="could not open fixed_means"):
            skops.io.dumps(model)
        assert pickle.loads(pickle.dumps(model)).fixed_means.unit == value.unit


@pytest.mark.parametrize("round_trip", [by_pickle, by_joblib, by_trusting_skops])
def test_every_public_class_round_trips(round_trip, models, tmp_path):
    values, errors = CASES["full-1d"].data.values()
    np.save(tmp_path / "values.npy", values)
    X = Measurements(np.load(tmp_path / "values.npy", mmap_mode="r"), errors)
    choice = select_n_components(CASES["full-1d"].estimator, X, n_components=[1, 2])
    model = choice.best_estimator
    line = ErrorsInVariablesRegression(1, random_state=np.random.default_rng(0))
    things = [X, choice, model.summary(), model.marginal(), model.interval(lambda m: m.weights_[0])]
    things += [line.fit(X, np.arange(len(X))), models[1][0], *models[2][0]]
    things += [MinimumAgeModel(known_spread=0.1).fit(X)]
    things += [Denoiser().fit(X), MixtureClassifier().fit(X, values[:, 0] > np.median(values))]
    names = {type(thing).__name__ for thing in things}
    assert names == set(hetmix_sklearn.__all__) - {"fit_each", "select_n_components"}
    for thing in things:
        loaded = round_trip(thing, tmp_path / type(thing).__name__)
        assert type(loaded) is type(thing)
        assert repr(loaded).partition(" at 0x")[0] == repr(thing).partition(" at 0x")[0]
    assert_equal(round_trip(X, tmp_path / "again").values, values)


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
    str(model.summary()).encode("cp1252")
    table = model.summary(parameters=list(model.standard_errors_) if name == "line" else None).table
    for column, values in answers["table"].items():
        assert_allclose(table[column], values, rtol=1e-9, err_msg=column)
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
