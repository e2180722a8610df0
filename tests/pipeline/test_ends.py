"""Limits, bounds and laws under transformers that bend, or that mix in an exact column."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.preprocessing import FunctionTransformer

from hetmix_sklearn import Measurements, PropagateErrors

VALUES = np.array([[-2.0, 1], [1, 2], [3, 4]])
FIRST_IS_NOISY = [[1e-4, 0]]
ONE_LIMIT = np.array([[0, 0], [1, 0], [0, 0]], dtype=bool)


def carried(function, X):
    return PropagateErrors(FunctionTransformer(function), linearize=True).fit_transform(X)


def test_a_limit_cannot_follow_a_transform_that_turns_round():
    # x < 1 does not imply x² < 1, as the first row shows.
    X = Measurements(VALUES, FIRST_IS_NOISY, upper_limit=ONE_LIMIT)
    with pytest.raises(ValueError, match="turns round in column 0"):
        carried(np.square, X)
    assert_array_equal(carried(np.square, X[1:]).upper_limit, ONE_LIMIT[1:])


def test_a_limit_follows_a_product_with_an_exact_column_but_a_bound_cannot():
    def product(x):
        return -x[:, :1] * x[:, 1:]

    found = carried(product, Measurements(VALUES, FIRST_IS_NOISY, upper_limit=ONE_LIMIT))
    assert_array_equal(found.lower_limit, ONE_LIMIT[:, :1])
    with pytest.raises(ValueError, match="mixes or repeats column 0, which has bounds"):
        carried(product, Measurements(VALUES, FIRST_IS_NOISY, bounds=([-5, None], None)))


def test_an_exact_column_keeps_its_logarithm():
    X = Measurements(VALUES, FIRST_IS_NOISY, log=[None, 10])
    assert_array_equal(carried(lambda x: 2 * x, X).log, [[np.nan, 10]])


def test_the_two_limits_of_a_value_change_places_under_a_falling_transform():
    X = Measurements([1.0, 2, 4], 1e-4, between=([np.nan, 2, 4], [np.nan, 5, 8]))
    assert_allclose(np.hstack(carried(np.reciprocal, X).between)[1:], [[0.2, 0.5], [0.125, 0.25]])
