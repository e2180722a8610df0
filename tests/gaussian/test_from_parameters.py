"""A model from published parameters answers as the fit that had them."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

from_parameters = HeteroscedasticGaussianMixture.from_parameters


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_it_answers_as_the_fit(kind):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(rng.choice([0, 6], (60, 1)), 1, (60, 3)), columns=list("abc"))
    X = Measurements(table, 0.2)
    fit = HeteroscedasticGaussianMixture(2, covariance_type=kind, n_init=2, random_state=0).fit(X)
    model = from_parameters(fit.weights_, fit.means_, fit.covariances_, feature_names=list("abc"))
    model = pickle.loads(pickle.dumps(model))
    assert model.covariance_type == kind
    for method in "score_samples", "predict_proba", "denoise", "bic":
        assert_allclose(getattr(model, method)(X), getattr(fit, method)(X), atol=1e-10)
    expected = fit.condition({"b": 1}, sample_error_var=0)
    assert_allclose(model.condition({"b": 1}).means_, expected.means_)
    assert "not fitted" in str(model.summary())


def test_one_feature_may_be_flat_and_weights_rounded():
    model = from_parameters([0.33, 0.33, 0.33], [0, 5, 9], [1, 4, 0])
    assert_allclose(model.marginal().cdf(3), stats.norm.cdf(3, [0, 5], [1, 2]).sum() / 3)
    assert model.sample(4, random_state=0)[0].shape == (4, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0.5, 0.6], [0, 1], [1, 1]), "weights must be shares"),
        (([1], [np.nan], [1]), "means.* must be finite"),
        (([1], [[0, 0]], [[[1, 2], [2, 1]]]), r"covariances\[0\] is not"),
        (([0.5, 0.5], np.eye(2), np.eye(2)), "may be one matrix"),
        (([0.5, 0.5], [0, 1], [1, 1, 1]), "covariances must have shape"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(ValueError, match=message):
        from_parameters(*arguments)
