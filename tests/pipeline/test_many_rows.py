"""Errors of many rows, for which an elementwise transformer moves all entries at once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import FunctionTransformer

from hetmix_sklearn import Measurements, PropagateErrors
from hetmix_sklearn._data.derivatives import Map


def measurements():
    rng = np.random.default_rng(0)
    values = rng.lognormal(size=(30_000, 3))
    return Measurements.from_std(values, 0.05 * values)


def carried(function, X):
    return PropagateErrors(FunctionTransformer(function), linearize=True).fit_transform(X)


def test_a_logarithm_with_gaps_and_exact_values_needs_no_matrices(monkeypatch):
    X = measurements()
    X.values[::7, 0] = np.nan
    X.error_var[::11, 1] = 0
    X.error_var[::13, 2] = np.inf
    monkeypatch.delattr(Map, "carry")
    found = carried(np.log, X)
    seen = np.isfinite(X.values + X.error_var)
    assert_allclose(found.values, np.where(seen, np.log(X.values), np.nan))
    assert_allclose(found.error_var[seen], (X.error_var / X.values**2)[seen], rtol=1e-8)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: np.log(x)[:, ::-1],
        lambda x: np.log(x[:, :2]),
        lambda x: np.log(x) + 1e-6 * x[:, :1],
        lambda x: x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True) / 20, 1),
    ],
)
def test_other_transformers_give_what_they_give_row_by_row(function, monkeypatch):
    X = measurements()
    found = carried(function, X)
    monkeypatch.setattr(Map, "carry_elementwise", lambda *_: None)
    assert_allclose(found.error_var, carried(function, X).error_var, rtol=1e-12)


def test_a_late_row_outside_the_domain_is_named():
    X = measurements()
    X.values[29_000, 1] = -1
    with pytest.raises(ValueError, match="no finite value or derivative at row 29000"):
        carried(np.log, X)
