"""Covariates that were computed from each other's noisy values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import FunctionTransformer, PolynomialFeatures, SplineTransformer

from hetmix_sklearn import ErrorsInVariablesRegression, Measurements, PropagateErrors

rng = np.random.default_rng(0)
TRUE = rng.normal(5, 1, (300, 2))
GROUP = np.arange(300) >= 270
MEASURED = rng.normal(TRUE, 0.3)
Y = rng.normal(TRUE.sum(axis=1), 0.2)
ONE = Measurements(MEASURED[:, :1], 0.09)
PRODUCTS = PolynomialFeatures(interaction_only=True, include_bias=False)


def fit(X, y=Y, **parameters):
    model = ErrorsInVariablesRegression(n_components=1, n_init=1, random_state=0, **parameters)
    return model.fit(X, y)


@pytest.mark.parametrize(
    ("transformer", "X"),
    [
        (PolynomialFeatures(3), ONE),
        (PRODUCTS, Measurements(MEASURED, 0.09)),
        (PRODUCTS, Measurements(np.c_[MEASURED[:, 0], GROUP], [[0.09, 0]])),
        (SplineTransformer(), ONE),
        (FunctionTransformer(lambda x: np.c_[x, np.log(x)]), ONE),
        (FunctionTransformer(lambda x: np.c_[x, np.maximum(x - 5, 0)]), ONE),
    ],
)
def test_terms_of_one_noisy_value_are_refused_and_not_advised(transformer, X):
    with pytest.raises(ValueError, match="not affine") as refusal:
        PropagateErrors(transformer).fit(X)
    assert "linearize" not in str(refusal.value)
    with pytest.raises(ValueError, match="functions of each other"):
        fit(PropagateErrors(transformer, linearize=True).fit_transform(X))


def test_a_product_that_was_given_independent_errors_is_refused():
    values = np.c_[MEASURED[:, 0], GROUP, MEASURED[:, 0] * GROUP]
    with pytest.raises(ValueError, match="Columns 0 and 2 of X"):
        fit(Measurements(values, 0.09 * np.c_[np.ones(300), np.zeros(300), GROUP]))


@pytest.mark.parametrize("dummy", [GROUP, ~GROUP])
def test_a_product_with_a_dummy_is_refused_without_its_factor_too(dummy):
    values = np.c_[dummy, MEASURED[:, 0] * GROUP]
    with pytest.raises(ValueError, match="Columns 0 and 1 of X"):
        fit(Measurements(values, 0.09 * np.c_[np.zeros(300), GROUP]))


@pytest.mark.parametrize("correlation", [0.999, 1, np.where(GROUP, 1, 0.99)])
def test_errors_with_a_common_source_are_fitted(correlation):
    rng = np.random.default_rng(1)
    std = rng.uniform(0.2, 0.5, (300, 1)) * [1, 2]
    first, second = rng.normal(size=(2, 300))
    errors = std * np.c_[first, correlation * first + np.sqrt(1 - correlation**2) * second]
    model = fit(Measurements.from_std(TRUE + errors, std, correlation))
    assert_allclose(model.coef_, 1, atol=3 * model.standard_errors_["coef"].max())


def test_the_terms_of_exact_columns_are_fitted():
    exact = TRUE[:, 1]
    model = fit(Measurements(np.c_[MEASURED[:, 0], exact, exact**2], [[0.09, 0, 0]]))
    assert (abs(model.coef_ - [1, 1, 0]) < 3 * model.standard_errors_["coef"]).all()


def test_columns_that_share_a_large_offset_are_no_product():
    plain, shifted = (
        fit(Measurements(np.c_[MEASURED + offset, ~GROUP | (Y > 9)], [[0.09, 0.09, 0]]))
        for offset in (0, 1e7)
    )
    assert_allclose(shifted.coef_, plain.coef_, atol=1e-4)
