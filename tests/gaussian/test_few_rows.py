"""A few rows take a short way, which must answer as the general pass does."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._models.gaussian import few_rows

N = 1100  # More than the short way takes of any model.


def rows(d=2):
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.1, 1, (N, d))
    return rng.normal(4 * rng.integers(2, size=(N, 1)), np.sqrt(1 + variances)), variances


@pytest.mark.parametrize(
    "parameters",
    [
        *({"covariance_type": kind} for kind in ("full", "tied", "diag", "spherical")),
        {"error_scale": 1.3},
        {"error_scale": "fit"},
        {"error_tails": 4},
        {"background": "uniform"},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_few_rows_get_the_answers_that_they_get_among_many(parameters):
    assert N > few_rows.MOST_ENTRIES
    X, variances = rows()
    model = HeteroscedasticGaussianMixture(2, n_init=1, random_state=0, **parameters)
    model.fit(X[:200], sample_error_var=variances[:200])
    X[1, 0] = np.nan
    variances[2, 1] = np.inf
    variances[3] = 0
    for method in model.predict, model.predict_proba, model.score_samples:
        among_many = method(X, sample_error_var=variances)
        for some in [0], [1], [2], [3], [4, 5, 6]:
            alone = method(X[some], sample_error_var=variances[some])
            assert alone.dtype == among_many.dtype
            assert_allclose(alone, among_many[some], rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("dtype", [int, np.float32, np.longdouble])
def test_one_row_has_scipys_density_and_follows_a_changed_attribute(dtype):
    covariances = np.array([[[2, 1], [1, 3]], [[1, 0], [0, 1]]])
    model = HeteroscedasticGaussianMixture.from_parameters(
        [0.3, 0.7], [[0, 0], [2, 1]], covariances
    )
    row = Measurements(np.array([[1, 2]], dtype), np.array([[1, 4]], dtype))
    for _ in range(2):
        totals = covariances + np.diag([1, 4])
        densities = list(map(stats.multivariate_normal.pdf, [[1, 2]] * 2, model.means_, totals))
        assert_allclose(model.score_samples(row), np.log(model.weights_ @ densities))
        assert_array_equal(model.predict(row), np.argmax(model.weights_ * densities))
        model.means_[1] += 3


@pytest.mark.parametrize(
    ("value", "variance", "message"),
    [(np.inf, 1, "inf"), (1, -0.1, "negative"), (1, np.nan, "NaN")],
)
def test_one_bad_row_is_refused(value, variance, message):
    model = HeteroscedasticGaussianMixture.from_parameters([1], [0], [1])
    with pytest.raises(ValueError, match=f"(?i){message}"):
        model.predict(np.array([[value]]), sample_error_var=np.array([[variance]]))


def test_a_conditioned_model_keeps_its_tails_for_one_row():
    X, variances = rows()
    model = HeteroscedasticGaussianMixture(error_tails=4).fit(
        X[:50], sample_error_var=variances[:50]
    )
    conditioned = model.condition([1, np.nan], sample_error_var=0)
    far = Measurements(np.array([[20.0]]), np.array([[1.0]]))
    assert conditioned.score_samples(far) == pytest.approx(conditioned.score(far))
