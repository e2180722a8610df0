"""A fitted model is built once for its queries, and again whenever its attributes change."""

import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    MinimumAgeModel,
    RegressionMixture,
)
from hetmix_sklearn._estimator import memory

pytestmark = pytest.mark.filterwarnings("ignore")
VALUES = np.random.default_rng(0).gamma(3, size=(60, 1))
X = Measurements(VALUES, 0.1)
Y = np.random.default_rng(1).normal(VALUES[:, 0])


@pytest.mark.parametrize(
    ("model", "data", "name"),
    [
        (HeteroscedasticGaussianMixture(2, n_init=1), [X], "means_"),
        (RegressionMixture(2, n_init=1), [VALUES, Y], "coef_"),
        (ErrorsInVariablesRegression(n_components=1), [X, Y], "coef_"),
        (MinimumAgeModel(), [X], "minimum_"),
    ],
)
def test_answers_follow_the_attributes_and_leave_no_trace(model, data, name):
    model = copy.copy(model).set_params(random_state=0).fit(*data)
    saved = pickle.dumps(model)
    first = model.score(*data)
    results = memory._memories[model].results
    assert model.score(*data) == first
    assert memory._memories[model].results is results
    assert pickle.dumps(model) == saved

    setattr(model, name, np.array(getattr(model, name) - 0.25))
    replaced = model.score(*data)
    assert first != replaced == copy.deepcopy(model).score(*data)
    getattr(model, name)[...] -= 0.25
    assert replaced != model.score(*data) == copy.deepcopy(model).score(*data)
    model.fit(*(each[:40] for each in data))
    assert_array_equal(model.score(*data), copy.deepcopy(model).score(*data))

    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
