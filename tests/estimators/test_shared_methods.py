"""What the methods that all estimators share must not lose or let through."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from simulated import CASES, fitted
from sklearn.exceptions import NotFittedError

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements


@pytest.mark.parametrize("method", ["aic", "bic", "icl", "confidence_intervals"])
@pytest.mark.parametrize("misplaced", [0.9, np.full(200, 2)], ids=["level", "weights"])
def test_a_model_without_y_does_not_ignore_a_second_argument(method, misplaced):
    model, data = fitted("full-entries")
    X = Measurements(data["X"], data["sample_error_var"])
    with pytest.raises(TypeError, match="by keyword"):
        getattr(model, method)(X, misplaced)


def test_selected_weights_need_a_fit():
    with pytest.raises(NotFittedError):
        _ = HeteroscedasticGaussianMixture().selected_weights_


def test_one_fixed_number_is_a_variance_and_a_table_is_a_whole_matrix():
    case = CASES["full-entries"]
    case = case.using(X=pd.DataFrame(case.data["X"], columns=["a", "b"]))
    matrix = pd.DataFrame([[2, 0.5], [0.5, 1]], columns=["b", "a"], index=["b", "a"])
    for given, expected in [(3, 3 * np.eye(2)), (matrix, [[1, 0.5], [0.5, 2]])]:
        model = case.fit(covariance_type="tied", fixed_covariances=given)
        assert_allclose(model.covariances_, expected)
