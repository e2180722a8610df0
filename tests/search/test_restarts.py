"""Starts, the order of components, local maxima and workers."""

import joblib
import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal, assert_equal
from scipy import stats
from scipy.special import logsumexp, softmax
from simulated import CASES, Case, assert_same_fit, gaussian, regression
from sklearn.exceptions import ConvergenceWarning
from sklearn.preprocessing import StandardScaler

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def three_clusters():
    """Two components must merge the left pair or the right pair. The left is better."""
    rng = np.random.default_rng(0)
    X = rng.normal(np.repeat([0, 10, 22], 60))
    estimator = HeteroscedasticGaussianMixture(2, random_state=0)
    return Case(estimator, {"X": X, "sample_error_var": rng.uniform(0, 0.2, 180)})


def test_local_maxima_are_distinct_true_and_best_first(three_clusters):
    model = three_clusters.fit(n_init=32)
    maxima = model.local_maxima_
    assert maxima.keys() == {"log_likelihood", "count", "weights", "means", "covariances"}
    assert (np.diff(maxima["log_likelihood"]) < -1e-3).all()
    assert maxima["count"].sum() == 32
    assert_allclose(maxima["means"][:2, :, 0], [[5, 22], [0, 16]], atol=0.5)
    for key, value in naive.parameters(model).items():
        assert_array_equal(maxima[key][0], value)
    for row, height in enumerate(maxima["log_likelihood"]):
        params = {key: value[row] for key, value in maxima.items()}
        assert_allclose(naive.log_likelihood(model, three_clusters.data, params), height)


def test_the_given_start_is_the_only_one_or_the_first_and_sets_the_order(three_clusters):
    start = {"means_init": [[16], [0]], "covariances_init": [[[36]], [[1]]]}
    assert_allclose(three_clusters.fit(n_init=1, **start).means_[:, 0], [16, 0], atol=0.5)
    assert_allclose(three_clusters.fit(**start).means_[:, 0], [22, 5], atol=0.5)


@pytest.mark.parametrize("n_init", [1, 8])
def test_components_are_sorted_unless_means_are_given(n_init):
    case = gaussian(n_components=3)
    model = case.fit(n_init=8)
    assert (np.diff(model.means_[:, 0]) > 0).all()
    other = case.fit(n_init=n_init, means_init=model.means_[[2, 0, 1]].round())
    assert_allclose(other.means_, model.means_[[2, 0, 1]], atol=1e-3)
    for key, errors in model.standard_errors_.items():
        assert_allclose(other.standard_errors_[key], errors[[2, 0, 1]], rtol=1e-3)


@pytest.mark.parametrize(
    "start",
    [
        {"weights_init": [0.4, 0.6]},
        {"covariances_init": [np.eye(2)] * 2},
        {"covariances_init": np.zeros((2, 2, 2))},
        {"covariances_init": np.eye(2), "covariance_type": "tied"},
    ],
)
def test_a_partial_start_is_completed_from_the_data(start):
    case = gaussian(covariance_type=start.get("covariance_type", "full"))
    assert_same_fit(case.fit(n_init=1, **start), case.fit())


@pytest.mark.parametrize("name", ["full-3d", "poisson"])
def test_one_warning_when_the_winner_has_not_converged(name):
    with pytest.warns(ConvergenceWarning, match="max_iter=1") as caught:
        model = CASES[name].fit(max_iter=1)
    assert [warning.filename.endswith("simulated.py") for warning in caught] == [True]
    assert (model.converged_, model.n_iter_) == (False, 1)
    assert model.diagnostics_ == {"convergence": str(caught[0].message)}


@pytest.mark.parametrize("name", ["full-3d", "everything"])
def test_warm_starts_continue_the_climb(name):
    model = CASES[name].fit_quietly(max_iter=1, n_init=1, warm_start=True)
    first = model.log_likelihood_
    with pytest.warns(ConvergenceWarning):
        second = model.fit(**CASES[name].data).log_likelihood_
    assert first < second < model.set_params(max_iter=100).fit(**CASES[name].data).log_likelihood_
    assert_same_fit(model, CASES[name].fit())


def test_a_warm_start_keeps_its_maximum_and_order_on_new_rows(three_clusters):
    model = three_clusters.fit(n_init=1, means_init=[[16], [0]], warm_start=True)
    model.set_params(n_init=32).fit(**three_clusters.rows(slice(0, None, 2)).data)
    assert_allclose(model.means_[:, 0], [16, 0], atol=0.5)


@pytest.mark.parametrize("change", [{"n_components": 3}, {"covariance_type": "diag"}])
def test_a_warm_start_of_another_model_is_refused(three_clusters, change):
    model = three_clusters.fit(warm_start=True).set_params(**change)
    with pytest.raises(ValueError, match="warm_start"):
        model.fit(**three_clusters.data)


@pytest.mark.parametrize("make", [int, np.random.RandomState, np.random.default_rng])
def test_a_seed_fixes_the_result(three_clusters, make):
    assert_equal(*(three_clusters.fit(random_state=make(3)).local_maxima_ for _ in range(2)))


@pytest.mark.parametrize(
    "case",
    [
        gaussian(3, n=2500, n_components=3),
        regression("gamma", n=4000),
        gaussian(n=60_000, n_init=4),
    ],
    ids=["gaussian", "regression", "many-rows"],
)
def test_results_are_identical_for_any_n_jobs(case):
    serial = case.fit(n_jobs=1)
    # The context sends even small tasks to other processes.
    with joblib.parallel_config(n_jobs=2):
        parallel = case.fit(n_jobs=2)
    assert_equal(parallel.local_maxima_, serial.local_maxima_)
    assert_equal(parallel.standard_errors_, serial.standard_errors_)
    assert_array_equal(parallel.score_samples(**case.data), serial.score_samples(**case.data))


def test_only_a_verbose_fit_prints(three_clusters, capsys):
    three_clusters.fit()
    assert capsys.readouterr() == ("", "")
    three_clusters.fit(verbose=1)
    assert "Fresh starts" in capsys.readouterr().out


def test_a_small_distant_population_is_found_in_nine_seeds_of_ten():
    rng = np.random.default_rng(0)
    errors = rng.uniform(0, 1, 1000)
    X = rng.normal(np.repeat([0, 5, 16], [485, 485, 30]), np.sqrt(1 + errors))
    case = Case(HeteroscedasticGaussianMixture(3), {"X": X, "sample_error_var": errors})
    smallest = np.array([case.fit(random_state=seed).weights_[2] for seed in range(10)])
    assert (abs(smallest - 0.03) < 1e-3).sum() >= 9


@pytest.mark.parametrize("seed", range(40))
def test_one_component_finds_the_higher_of_two_maxima_in_the_variance(seed):
    """Precise rows that agree and noisy ones that do not. The profile is taken on a fine grid."""
    rng = np.random.default_rng(seed)
    errors = np.r_[10 ** rng.uniform(-4, -1, rng.integers(1, 5)), 10 ** rng.uniform(-1, 1, 6)]
    y = rng.normal(
        0, np.sqrt(errors * np.where(errors > 0.1, rng.uniform(2, 20), rng.uniform(1, 9)))
    )
    totals = np.r_[0, np.logspace(-6, 3, 3000)][:, None] + errors
    means = (y / totals).sum(axis=1, keepdims=True) / (1 / totals).sum(axis=1, keepdims=True)
    highest = (-0.5 * (np.log(2 * np.pi * totals) + (y - means) ** 2 / totals)).sum(axis=1).max()
    mixture = HeteroscedasticGaussianMixture(random_state=0).fit(y, sample_error_var=errors)
    regression = RegressionMixture(fit_intercept=False, random_state=0)
    regression.fit(np.ones((len(y), 1)), y, sample_error_var=errors)
    assert min(mixture.log_likelihood_, regression.log_likelihood_) > highest - 1e-6


CODINGS = {
    "treatment": lambda dummies: dummies[:, 1:],
    "every level": lambda dummies: dummies,
    "sum": lambda dummies: dummies[:, 1:] - dummies[:, :1],
    "scaled": lambda dummies: StandardScaler().fit_transform(dummies[:, 1:]),
    "polynomial": lambda dummies: (
        dummies @ np.linalg.qr(np.vander(np.arange(8.0), 8, True))[0][:, 1:]
    ),
}


def with_a_factor(weights, n, seed):
    """Dummies for 8 levels, counts, and the maximum that plain EM finds from the truth."""
    rng = np.random.default_rng(seed)
    dummies, rates = np.eye(8)[np.arange(n) % 8], rng.lognormal(3, 1, (len(weights), 8))
    y = rng.poisson((rates @ dummies.T)[rng.choice(len(weights), n, p=weights), np.arange(n)])
    for _ in range(100):
        joint = np.log(weights)[:, None] + stats.poisson.logpmf(y, rates @ dummies.T)
        memberships = softmax(joint, axis=0)
        weights, rates = (
            memberships.mean(axis=1),
            memberships * y @ dummies / (memberships @ dummies),
        )
    return dummies, y, logsumexp(joint, axis=0).sum()


@pytest.mark.parametrize(
    ("coding", "weights", "n"),
    [
        *((coding, [0.7, 0.3], 1600) for coding in CODINGS),
        ("treatment", [0.55, 0.3, 0.15], 800),
        ("treatment", [0.52, 0.48], 48_000),
    ],
)
def test_components_are_joined_rightly_across_the_levels_of_a_factor(coding, weights, n):
    for seed in range(2 if n > 5000 else 5):
        dummies, y, from_truth = with_a_factor(weights, n, seed)
        model = RegressionMixture(len(weights), family="poisson", random_state=seed)
        model = Case(model, {"X": CODINGS[coding](dummies), "y": y}).fit_quietly()
        assert model.log_likelihood_ > from_truth - 0.01
        assert model.local_maxima_["count"].sum() <= 32


def test_a_level_that_could_be_joined_either_way_shows_as_a_rival_and_in_the_bootstrap():
    """Level 0 has as many rows on either line, and the others four times more on the lower."""
    rng = np.random.default_rng(0)
    level, place = np.divmod(np.arange(800), 100)
    upper = np.where(level == 0, place < 51, place < 20)
    y = rng.normal(level + 3 * upper, 0.3)
    model = RegressionMixture(2, n_bootstrap=40, bootstrap_n_init=1, random_state=0)
    model.fit(np.eye(8)[level][:, 1:], y)
    assert -np.diff(model.local_maxima_["log_likelihood"][:2]) < 3
    assert model.bootstrap_solutions_["share"][1] > 0.1
