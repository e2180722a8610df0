"""A uniform background, for rows whose errors are far wider than the field."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements


def fit_with_placeholder(variance):
    """A cluster on a field, in which every fifth row has this variance in its second feature."""
    rng = np.random.default_rng(0)
    true = np.r_[rng.normal(4, 0.4, (100, 2)), rng.uniform(0, 10, (300, 2))]
    X = rng.normal(true, 0.4)
    error_var = np.full(X.shape, 0.16)
    X[::5, 1] = 5
    error_var[::5, 1] = variance
    data = Measurements(X, error_var)
    model = HeteroscedasticGaussianMixture(background="uniform", random_state=0).fit(data)
    return model.predict_proba(data), model.denoise(data)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("variance", [1e12, 1e20, 1e40])
def test_a_huge_error_says_as_little_as_a_gap(variance):
    memberships, true = fit_with_placeholder(variance)
    expected_memberships, expected_true = fit_with_placeholder(np.inf)
    assert_allclose(memberships, expected_memberships, atol=0.01)
    assert_allclose(true, expected_true, atol=0.02)
