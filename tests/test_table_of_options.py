"""The manual's table of what works with which estimator is true of the estimators.

A field of the rows works if it changes the fit. Where the table denies it, it must be refused.
"""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit
from sklearn.base import clone

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    MinimumAgeModel,
    RegressionMixture,
)
from hetmix_sklearn._data.fields import FIELDS

QUICK = {"n_init": 1, "tol": 0.01, "compute_standard_errors": False, "random_state": 0}
ESTIMATORS = {
    "Gaussian mixture": HeteroscedasticGaussianMixture(**QUICK),
    "Regression mixture": RegressionMixture(**QUICK),
    "Errors in X": ErrorsInVariablesRegression(1, **QUICK),
    "Minimum age": MinimumAgeModel(**QUICK),
}

rng = np.random.default_rng(0)
x = rng.integers(3, 20, 30).astype(float)
y = x + rng.integers(8, size=30)
STD = rng.uniform(0.5, 1, 30)
FIRST = np.arange(30) < 3


def rows(values, **fields):
    return Measurements.from_std(values, STD, **fields)


# How to give some values each field.
WITH_FIELD = {
    "Gaps": lambda v: rows(np.where(FIRST, np.nan, v)),
    "upper_limit": lambda v: rows(v, upper_limit=FIRST),
    "lower_limit": lambda v: rows(v, lower_limit=FIRST),
    "bounds": lambda v: rows(v, bounds=(2, None)),
    "completeness": lambda v: rows(v, completeness=lambda values: expit(values[:, 0] - 2)),
    "between": lambda v: rows(v, between=tuple(np.where(FIRST, [v - 3, v + 3], np.nan))),
    "std_above": lambda v: rows(v, std_above=1.5 * STD),
    "log": lambda v: rows(v, log=10),
    "from_counts": Measurements.from_counts,
    "dof": lambda v: rows(v, dof=3),
    "projection": lambda v: rows(v, projection=STD[:, None]),
    "covariates": lambda v: rows(v, covariates=STD),
    "labels": lambda v: rows(v, labels=v > 12),
}
# The parameters without which a field has no part to play.
NEEDS = {"covariates": {"mean_covariates": [0]}, "labels": {"n_components": 2}}


def cells():
    """Each option of the table with each estimator, and what the table says of the two."""
    page = (Path(__file__).parents[1] / "docs/choosing.md").read_text("utf-8")
    section = page.partition("## What works with what")[2].partition("\n## ")[0]
    header, *lines = (line.split(" | ") for line in re.findall(r"^\| (.*) \|$", section, re.M))
    return [
        (option, name, claim)
        for options, *claims in lines
        for option in re.findall(r"\w+", re.sub(r"\(.*?\)", "", options))
        for name, claim in zip(header[1:], claims, strict=True)
    ]


def takes_effect(model, plain, with_field):
    """Whether the arguments with a field give another fit. False if they are refused."""
    try:
        found = clone(model).fit(*with_field).log_likelihood_
    except (ValueError, TypeError):
        return False
    if getattr(model, "mean_covariates", None):
        model = clone(model).set_params(mean_covariates=None)
    expected = model.fit(*plain).log_likelihood_
    assert np.isfinite(found)
    assert found != pytest.approx(expected), "The field is ignored."
    return True


def where_it_works(option, model):
    """The cell of the table for a field, as fits show it."""
    if isinstance(model, RegressionMixture):
        plain = x[:, None], rows(y)
    elif isinstance(model, ErrorsInVariablesRegression):
        plain = rows(x), rows(y)
    else:
        return "yes" if takes_effect(model, [rows(x)], [WITH_FIELD[option](x)]) else "no"
    places = {"X": (WITH_FIELD[option](x), plain[1]), "y": (plain[0], WITH_FIELD[option](y))}
    return ", ".join(place for place in places if takes_effect(model, plain, places[place])) or "no"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("option", "name", "claim"), cells())
def test_a_cell_is_true(option, name, claim):
    model = clone(ESTIMATORS[name])
    parameters = model.get_params()
    if option in WITH_FIELD:
        needs = {key: value for key, value in NEEDS.get(option, {}).items() if key in parameters}
        assert where_it_works(option, model.set_params(**needs)) == claim
    else:
        exists = option in parameters or hasattr(type(model), option)
        assert ("yes" if exists else "no") == claim


def test_the_table_has_every_field():
    made_by = {"asymmetry": "std_above", "exposure": "from_counts", "trials": "from_counts"}
    listed = {option for option, _, _ in cells()}
    assert {made_by.get(field, field) for field in FIELDS} <= WITH_FIELD.keys() <= listed
