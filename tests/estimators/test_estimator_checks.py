"""scikit-learn's conventions."""

import inspect
import re

import numpy as np
import pytest
from simulated import fitted
from sklearn.utils.estimator_checks import parametrize_with_checks

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    MinimumAgeModel,
    RegressionMixture,
)

ESTIMATORS = [HeteroscedasticGaussianMixture, RegressionMixture]


class Rounding:
    """The checks of a regressor give it fractions, which a model of counts refuses."""

    def fit(self, X, y, sample_weight=None):
        if y is not None and np.asarray(y).dtype.kind == "f":
            y = np.round(np.asarray(y))
        return super().fit(X, y, sample_weight=sample_weight)

    def score(self, X, y, sample_weight=None):
        return super().score(X, np.round(np.asarray(y)), sample_weight=sample_weight)


class CountMixture(Rounding, RegressionMixture):
    pass


class CountLine(Rounding, ErrorsInVariablesRegression):
    pass


def inapplicable(estimator):
    """The one check that contradicts a mixture of regressions."""
    reason = {"check_regressors_no_decision_function": "predict_proba gives the memberships"}
    return reason if isinstance(estimator, RegressionMixture) else {}


# The checks fit noise and tiny tables, about which the estimators rightly warn.
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks(
    [estimator(k) for estimator in ESTIMATORS for k in (1, 2)]
    + [ErrorsInVariablesRegression(), CountLine(family="poisson")]
    + [CountMixture(2, family=family, n_init=4) for family in ("poisson", "negative_binomial")]
    + [RegressionMixture(2, family="gamma", n_init=4)],
    expected_failed_checks=inapplicable,
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def documented(function, section):
    text = inspect.getdoc(function).partition(f"{section}\n{'-' * len(section)}\n")[2]
    entries = re.findall(r"^(\w[\w, ]*) : ", re.split(r"\n\w+\n-+\n", text)[0], re.MULTILINE)
    return [name for entry in entries for name in entry.split(", ")]


@pytest.mark.parametrize("estimator", [*ESTIMATORS, ErrorsInVariablesRegression, MinimumAgeModel])
def test_docstrings_list_the_parameters_in_order(estimator):
    assert documented(estimator, "Parameters") == list(inspect.signature(estimator).parameters)
    for name, method in inspect.getmembers(estimator, inspect.isfunction):
        if name.startswith(("_", "set_", "get_", "summary")):
            continue
        if listed := documented(method, "Parameters"):
            names = list(inspect.signature(method).parameters)[1:]
            assert listed == [each for each in names if each != "keywords"], name


@pytest.mark.parametrize("name", ["full-1d", "everything"])
def test_every_fitted_attribute_is_documented(name):
    model, _ = fitted(name)
    listed = {entry for estimator in ESTIMATORS for entry in documented(estimator, "Attributes")}
    assert {attribute for attribute in vars(model) if attribute.endswith("_")} <= listed
