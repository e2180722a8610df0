"""Maxima that are easy to miss or to stop short of, each against an independent answer."""

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from reference_cases import gaia
from scipy import optimize, stats
from scipy.special import expit, logsumexp
from simulated import Case, gaussian, regression
from threadpoolctl import threadpool_info, threadpool_limits

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")

LAWS = {
    "gaussian": lambda eta: stats.norm(eta, 0.25),
    "poisson": lambda eta: stats.poisson(np.exp(np.minimum(eta, 30))),
}


def fit_and_truth(family, X, predictors, labels, rng):
    """A default fit to responses drawn from the lines, and the log-likelihood of those lines."""
    y = LAWS[family](predictors[np.arange(len(X)), labels]).rvs(random_state=rng)
    laws = LAWS[family](predictors)
    joint = (laws.logpdf if family == "gaussian" else laws.logpmf)(y[:, None])
    model = RegressionMixture(predictors.shape[1], family=family, random_state=0).fit(X, y)
    return model, logsumexp(joint + np.log(np.bincount(labels) / len(X)), axis=1).sum()


@pytest.mark.parametrize("family", LAWS)
@pytest.mark.parametrize(("width", "others"), [(1e-2, 0), (1e-5, 0), (1e-3, 2)])
@pytest.mark.parametrize("seed", range(3))
def test_a_line_over_a_narrow_range_of_x_is_found(family, width, others, seed):
    rng = np.random.default_rng(seed)
    labels, X = rng.choice(2, 400, p=[0.35, 0.65]), rng.random((400, 1 + others))
    X[labels == 0, 0] *= width
    lines = np.c_[2 + 3.5 * X[:, 0] / width, 1.5 - X[:, 0]] + 0.5 * X[:, 1:].sum(1, keepdims=True)
    model, truth = fit_and_truth(family, X, lines, labels, rng)
    assert model.log_likelihood_ > truth
    steep = model.coef_[:, 0].argmax()
    assert abs(model.coef_[steep, 0] - 3.5 / width) < 4 * model.standard_errors_["coef"][steep, 0]


@pytest.mark.parametrize("family", LAWS)
@pytest.mark.parametrize("code", [999, -1e9])
@pytest.mark.parametrize("seed", range(3))
def test_lines_are_found_beside_one_miscoded_x(family, code, seed):
    rng = np.random.default_rng(seed)
    labels, X = np.arange(300) % 3, rng.random((300, 2))
    X[0, 0] = code
    lines = 3 + np.outer(X[:, 0], [0, 2, -2.5]) + 0.4 * X[:, 1:]
    model, truth = fit_and_truth(family, X, lines, labels, rng)
    assert model.log_likelihood_ > truth


@pytest.mark.parametrize("far", [1e4, 1e10])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_far_row_that_agrees_with_the_model_changes_nothing(family, far):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(250, 3)) @ np.triu(np.ones((3, 3)))
    eta = X @ [0.5, -0.8, 0.2]
    y = rng.binomial(1, expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta))
    model = RegressionMixture(family=family, random_state=0)
    expected = Case(model, {"X": X, "y": y}).fit()
    model.fit(np.r_[X, [[0, far, 0]]], np.r_[y, 0])
    assert_allclose(model.coef_, expected.coef_, rtol=1e-4)
    assert_allclose(model.standard_errors_["coef"], expected.standard_errors_["coef"], rtol=1e-4)


@pytest.mark.parametrize("far", [1e4, 1e10])
def test_a_far_row_still_counts_in_least_squares(far):
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(100, 3)) @ np.triu(np.ones((3, 3))), rng.normal(size=100)
    X[0, 1] = far
    scales = np.r_[1, 1, far, 1]
    expected = np.linalg.lstsq(np.c_[np.ones(100), X] / scales, y)[0] / scales
    model = RegressionMixture().fit(X, y)
    assert_allclose(np.r_[model.intercept_, model.coef_[0]], expected, rtol=1e-5)


def test_a_far_row_that_disagrees_flattens_a_logistic_slope():
    rng = np.random.default_rng(3)
    x = np.r_[rng.normal(size=200), 1e4]
    y = np.r_[rng.binomial(1, expit(2 * x[:-1])), 0]

    def loss(p):
        return np.logaddexp(0, (1 - 2 * y) * (p[0] + p[1] * x / 1e4)).sum()

    best = optimize.minimize(loss, [0, 0], method="Nelder-Mead", tol=1e-10)
    model = RegressionMixture(family="binomial").fit(x[:, None], y)
    assert_allclose(model.log_likelihood_, -best.fun, atol=1e-6)


@pytest.mark.parametrize("start", [None, "stranded"])
@pytest.mark.parametrize("seed", range(2))
def test_weights_alone_reach_the_maximum_of_a_convex_solver(seed, start):
    rng = np.random.default_rng(seed)
    errors, spreads = rng.uniform(0.3, 2, 3000), np.r_[0, np.geomspace(0.05, 20, 13)]
    x = rng.normal(0, np.sqrt(errors + rng.choice([0, 1, 16], 3000, p=[0.7, 0.25, 0.05])))
    model = HeteroscedasticGaussianMixture(
        14,
        fixed_means=0,
        fixed_covariances=spreads**2,
        weights_init=start and np.r_[np.full(13, 1e-30), 1],
        n_init=1 if start else 32,
        random_state=0,
    )
    model = Case(model, {"X": x, "sample_error_var": errors}).fit_quietly()
    densities = stats.norm.pdf(x[:, None], 0, np.sqrt(spreads**2 + errors[:, None]))
    # The penalty n Σw makes the best weights sum to 1.
    solved = optimize.minimize(
        lambda w: len(x) * (w.sum() - 1) - np.log(densities @ w).sum(),
        np.full(14, 1 / 14),
        jac=lambda w: len(x) - 1 / (densities @ w) @ densities,
        bounds=[(1e-15, 1)] * 14,
        tol=1e-15,
    )
    assert model.converged_
    assert_allclose(model.log_likelihood_, -solved.fun, rtol=0, atol=0.01)
    assert "rival" not in model.summary().concerns


def test_a_regression_component_with_no_weight_comes_back():
    case = regression("poisson")
    model = case.fit(warm_start=True)
    best, model.weights_ = model.log_likelihood_, np.array([1e-40, 1])
    model.intercept_[1] = np.log(case.data["y"].mean())
    assert_allclose(model.fit(**case.data).log_likelihood_, best)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_dozen_distant_rows_among_very_many_are_found(seed):
    """Placeholders of still lower density must not hide them."""
    rng = np.random.default_rng(seed)
    centres, errors = 5.0 * rng.integers(2, size=400_000), rng.uniform(0, 0.5, 400_000)
    centres[-12:], errors[:3000] = -9, 1e60
    x = rng.normal(centres, np.sqrt(1 + errors))
    model = HeteroscedasticGaussianMixture(3, random_state=seed).fit(x, sample_error_var=errors)
    assert_allclose(model.means_[:, 0], [x[-12:].mean(), 0, 5], atol=0.2)
    assert_allclose(model.weights_[0] * model.n_samples_, 12, rtol=0.05)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.slow
def test_a_dozen_rows_off_two_lines_among_very_many_are_found(seed):
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=200_000), np.r_[rng.integers(2, size=199_988), [2] * 12]
    y = rng.normal(np.choose(labels, [0, 6, 18]) + x)
    model = RegressionMixture(3, random_state=seed).fit(x[:, None], y)
    assert_allclose(model.weights_[2] * len(x), 12, rtol=0.05)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.slow
def test_many_unequal_populations_are_all_found(seed):
    rng, k = np.random.default_rng(seed), 16
    means = 7 * np.indices((4, 4)).reshape(2, k).T + rng.normal(size=(k, 2))
    counts, spreads = (
        rng.permutation(np.geomspace(15, 300, k)).astype(int),
        rng.uniform(0.3, 1.5, k),
    )
    labels = np.repeat(np.arange(k), counts)
    errors = rng.uniform(0.05, 0.3, (len(labels), 2))
    X = rng.normal(means[labels], np.sqrt(spreads[labels, None] ** 2 + errors))
    model = HeteroscedasticGaussianMixture(k, random_state=0)
    case = Case(model, {"X": X, "sample_error_var": errors})
    from_truth = case.fit_quietly(n_init=1, means_init=means)
    assert case.fit_quietly().log_likelihood_ > from_truth.log_likelihood_ - 0.01


@pytest.mark.parametrize(("k", "best_known"), [(5, -13382.636), (6, -13338.653)])
@pytest.mark.slow
def test_both_clusters_in_the_gaia_field_are_found(k, best_known):
    """``benchmarks search`` says where these maxima come from."""
    X, errors = gaia(["pmra", "pmdec"])
    # From the fresh starts of seed 7, only a cut around a badly explained row leads on.
    # Seeds 4, 9 and 13 need the thorough moves that follow a large gain, and their divisions.
    for seed in (0, 4, 7, 9, 13):
        model = HeteroscedasticGaussianMixture(k, random_state=seed)
        assert model.fit(X, sample_error_var=errors).log_likelihood_ > best_known - 0.01


@pytest.mark.parametrize("backend", ["loky", "threading", "multiprocessing"])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
def test_a_large_model_is_identical_under_any_backend_and_number_of_threads(backend, capsys):
    case = gaussian(9, "entries", n=600, n_init=8, n_bootstrap=2, bootstrap_n_init=0)
    with threadpool_limits(1):
        serial = case.fit(n_jobs=1)
    with threadpool_limits(2), joblib.parallel_config(backend, n_jobs=2):
        before = threadpool_info()
        parallel = case.fit(n_jobs=2, verbose=1)
        assert threadpool_info() == before
    for name in ("local_maxima_", "information_matrix_", "bootstrap_samples_"):
        assert_equal(getattr(parallel, name), getattr(serial, name))
    assert "Bootstrap: 2/2" in capsys.readouterr().out


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:.*fork.*:RuntimeWarning")
def test_intervals_and_rows_in_chunks_reach_workers_of_the_multiprocessing_backend():
    small, large = regression(), gaussian(1, "rows", n=600_000, n_init=2, n_bootstrap=2)
    model = small.fit()
    expected = model.confidence_intervals(**small.data), large.fit(bootstrap_n_init=0).means_
    with joblib.parallel_config("multiprocessing", n_jobs=2):
        found = model.confidence_intervals(**small.data), large.fit(bootstrap_n_init=0).means_
    assert_equal(found, expected)


@pytest.mark.parametrize("seed", range(5))
def test_unequal_fixed_covariances_go_to_the_clusters_that_they_fit(seed):
    rng, spreads = np.random.default_rng(seed), np.geomspace(0.4, 2, 6)
    means = rng.permutation(6) * 12.0
    data = {"X": rng.normal(np.repeat(means, 50), np.repeat(spreads, 50)), "sample_error_var": 0}
    case = Case(
        HeteroscedasticGaussianMixture(6, fixed_covariances=spreads**2, random_state=0), data
    )
    assert case.fit().log_likelihood_ > case.fit(n_init=1, means_init=means).log_likelihood_ - 1e-3
