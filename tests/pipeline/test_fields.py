"""Every field of `Measurements` is attached, split with the rows and carried by a transformer."""

import inspect

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_equal
from sklearn.preprocessing import FunctionTransformer

from hetmix_sklearn import AttachErrors, Measurements, PropagateErrors
from hetmix_sklearn._data.fields import FIELDS

TABLE = pd.DataFrame({"v": [1.0, 2, 4], "e": 0.5, "flag": [True, False, False], "end": [5.0, 6, 7]})
# The parameter of `AttachErrors` that makes each field from that table.
PARAMETERS = {
    "upper_limit": {"v": "flag"},
    "lower_limit": {"v": "flag"},
    "bounds": {"v": ("e", "end")},
    "completeness": np.tanh,
    "projection": [["end", 1]],
    "covariates": ["end", "e"],
    "labels": "flag",
    "dof": "end",
    "log": 10,
}
# The other laws need more than one parameter.
STEPS = {
    "between": AttachErrors("gap", std="e", lower_limit={"gap": "v"}, upper_limit={"gap": "end"}),
    "asymmetry": AttachErrors("v", std=("e", "end")),
    "exposure": AttachErrors("v", exposure={"v": "end"}),
    "trials": AttachErrors("v", trials={"v": "end"}),
}


def attached(name, table=TABLE):
    step = STEPS.get(name) or AttachErrors("v", std="e", **{name: PARAMETERS[name]})
    return step.fit_transform(table.assign(gap=np.nan))


def contents(X, name):
    field = getattr(X, name)
    assert field is not None
    return field(X.values).ravel() if callable(field) else field


def test_every_keyword_of_measurements_is_a_declared_field():
    assert set(inspect.signature(Measurements).parameters) == {"values", "error_var", *FIELDS}


@pytest.mark.parametrize("name", FIELDS)
@pytest.mark.parametrize("rows", [[2, 0], [1], [0, 0, 2, 1]])
def test_a_field_is_split_with_its_rows(name, rows):
    assert_equal(
        contents(attached(name)[rows], name), contents(attached(name, TABLE.iloc[rows]), name)
    )


@pytest.mark.parametrize("name", FIELDS)
def test_a_field_passes_through_the_identity(name):
    X = attached(name)
    carried = PropagateErrors(FunctionTransformer()).fit_transform(X)
    assert_equal(contents(carried, name), contents(X, name))
