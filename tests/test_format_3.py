"""Models that release 0.3.0 saved answer as they did.

The pickle holds, by name, a model, its simulated rows, and its `answers` when it was saved. The
other two files hold the models alone. None is ever rewritten.
"""

import pickle
from functools import partial
from pathlib import Path

import joblib
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import hetmix_sklearn
from hetmix_sklearn import HeteroscedasticGaussianMixture, MinimumAgeModel

SAVED = Path(__file__).with_name("saved")
MODELS = ["covariates", "error_trend", "dof", "curves", "tails", "selected", "reml", "error_scale"]
MODELS += ["meta_regression", "regression", "line", "line_outliers", "logistic_line", "minimum_age"]
MODELS += ["unobserved"]


def answers(model, rows):
    """What follows from the attributes and from each part of the record."""
    found = {"score": model.score(*rows), "bic": model.bic(*rows)}
    found |= model.confidence_intervals()
    if isinstance(model, MinimumAgeModel):
        return found | {"marginal": model.marginal().ppf([0.5, 0.9])}
    if getattr(model, "family", "gaussian") != "gaussian":
        return found | {"predict": model.predict(rows[0])}
    few = [each[:5] for each in rows]
    found |= {"denoise": model.denoise(*few), "posterior": model.posterior(*few).interval()}
    if not isinstance(model, HeteroscedasticGaussianMixture):
        return found | {"prediction": model.prediction_interval(few[0])}
    given = few[0] if hasattr(model, "mean_coef_") else None
    return found | {"prediction": model.prediction_interval(given=given)}


@pytest.fixture(scope="module", params=["pkl", "joblib", "skops"])
def saved(request):
    whole = pickle.loads((SAVED / "format_3.pkl").read_bytes())
    if request.param == "pkl":
        return whole
    public = [f"hetmix_sklearn.{name}" for name in hetmix_sklearn.__all__]
    load = joblib.load if request.param == "joblib" else partial(skops.io.load, trusted=public)
    models = load(SAVED / f"format_3.{request.param}")
    return {name: (models[name], *rest) for name, (_, *rest) in whole.items()}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_answers_as_it_did(saved, name):
    model, rows, expected = saved[name]
    found = answers(model, rows)
    for key, values in expected.items():
        assert_allclose(found[key], values, rtol=1e-6, atol=1e-9, err_msg=key)
    assert type(model).__name__ in str(model.summary())


def test_the_steps_and_the_wrappers_answer_as_they_did(saved):
    (attach, denoiser, classifier), columns, expected = saved["steps"]
    table = pd.DataFrame(columns)
    assert_allclose(make_pipeline(attach, denoiser).transform(table), expected["denoised"], 1e-6)
    assert_allclose(classifier.predict_proba(attach.transform(table)), expected["classes"], 1e-6)
    assert vars(attach).keys() == vars(clone(attach).fit(table)).keys()


def test_the_saved_models_use_every_field_of_the_records(saved):
    """A later release that misreads any one field then fails a test."""
    used = set()
    fields = set()
    for name in MODELS:
        model = saved[name][0]
        for field, default in model._record_type().saved().items():
            fields.add(field)
            if repr(model._state[field]) != repr(default):
                used.add(field)
    # Format 2 pins the units. The others differ only in fits that are large or faulty.
    assert fields - used <= {"y_unit", "n_nodes", "at_maximum", "unbounded"}
