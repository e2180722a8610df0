"""A background is a field that is seen with errors, and a few far rows do not move it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

pytestmark = pytest.mark.filterwarnings("error")
FAR = [[40, 25], [-300, 5], [6, 1e4]]


def fit(X, **parameters):
    model = HeteroscedasticGaussianMixture(background="uniform", n_init=8, random_state=0)
    return model.set_params(**parameters).fit(X)


def field(d, error, n=2000, seed=0):
    """Values and errors: a quarter are a cluster, and the others uniform from 0 to 10."""
    rng = np.random.default_rng(seed)
    true = np.r_[rng.normal(4, 0.5, (n // 4, d)), rng.uniform(0, 10, (3 * n // 4, d))]
    std = error * rng.uniform(0.5, 1.5, true.shape)
    return rng.normal(true, std), std


def assert_right_share(model):
    error = model.standard_errors_["weights"][0]
    assert abs(model.weights_[0] - 0.25) < 3 * error < 0.08


@pytest.mark.parametrize("error", [0, 0.1, 1])
@pytest.mark.parametrize("d", [1, 2, 3])
def test_errors_blur_the_edges_and_the_cluster_keeps_its_share(d, error):
    model = fit(Measurements.from_std(*field(d, error)))
    assert_right_share(model)
    drawn, labels = model.sample(4000)
    assert_allclose(np.quantile(drawn[labels == -1], [0.02, 0.98]), [0.2, 9.8], atol=0.3)
    assert not model.summary().concerns.keys() & {"misfit", "sharp_edge"}


@pytest.mark.parametrize("error", [0, 0.7])
def test_far_rows_move_nothing_and_belong_to_the_background(error):
    values, std = field(2, error)
    plain = fit(Measurements.from_std(values, std))
    X = Measurements.from_std(np.r_[values, FAR], np.r_[std, std[:3]])
    model = fit(X)
    for key in ("weights", "means", "covariances"):
        shift = getattr(model, f"{key}_") - getattr(plain, f"{key}_")
        assert (abs(shift) < 0.3 * plain.standard_errors_[key]).all()
    assert (model.predict(X)[-3:] == -1).all()
    assert_allclose(model.denoise(X)[-3:], FAR)
    assert_allclose(model.marginal(1).std(), plain.marginal(1).std(), rtol=0.01)
    assert abs(model.sample(20_000)[0]).max() < 11
    gap = Measurements([[8, np.nan], [8, 5]], [[0.1, 0.1], [0.1, 1e8]])
    assert_allclose(*(m.denoise(gap, return_cov=True)[1] for m in (model, plain)), atol=0.2)


def test_values_with_huge_errors_count_for_nothing():
    values, std = field(2, 0.3)
    blank = np.random.default_rng(1).random(values.shape) < [0.1, 0]
    gaps = fit(Measurements.from_std(np.where(blank, np.nan, values), std))
    filled = fit(Measurements.from_std(np.where(blank, 9999, values), np.where(blank, 1e6, std)))
    assert_allclose(filled.weights_, gaps.weights_, atol=0.1 * gaps.standard_errors_["weights"][0])


def test_a_huge_error_beside_a_bound_does_not_decide_the_population():
    values, std = field(2, 0.3)
    kept = values[:, 0] > 2
    model = fit(Measurements.from_std(values[kept], std[kept], bounds=([2, -np.inf], None)))
    rows = Measurements([[4, 4]] * 3, [[1e4, 0.1], [1e8, 0.1], [np.inf, 0.1]])
    assert np.ptp(model.predict_proba(rows)[:, 0]) < 0.2


def test_a_field_that_ends_at_its_bounds_thins_out_towards_them():
    values, std = field(2, 1, n=4000)
    inside = ((values > 0) & (values < 10)).all(axis=1)
    assert_right_share(fit(Measurements.from_std(values[inside], std[inside], bounds=(0, 10))))


@pytest.mark.parametrize("bounds", [(-2, 12), (-3, None), (-50, 60)])
@pytest.mark.parametrize("error", [0.4, 1])
def test_bounds_beyond_the_field_do_not_dilute_it(bounds, error):
    values, std = field(2, error)
    inside = ((values > bounds[0]) & (values < (bounds[1] or np.inf))).all(axis=1)
    assert_right_share(fit(Measurements.from_std(values[inside], std[inside], bounds=bounds)))


def test_the_edges_follow_a_fitted_error_scale():
    values, std = field(2, 0.6, n=4000)
    X = Measurements.from_std(values, std / 2)
    model = fit(X, error_scale="fit")
    assert_right_share(model)
    assert_allclose(model.score_samples(X).sum(), model.log_likelihood_)


@pytest.mark.parametrize("outliers", [[], [1e4], [10, 1e3, -1e6]])
@pytest.mark.parametrize("seed", range(3))
def test_a_box_does_not_pose_as_a_noisy_population(outliers, seed):
    """Under large errors a blurred box is nearly normal, and would free the component."""
    rng = np.random.default_rng(seed)
    std = rng.uniform(1, 2, 300 + len(outliers))
    values = rng.normal(np.r_[rng.normal(size=300), outliers], std)
    assert fit(Measurements.from_std(values, std)).weights_[0] > 0.85


def test_a_box_does_not_shrink_onto_a_second_population():
    rng = np.random.default_rng(0)
    X = Measurements.from_std(rng.normal(np.repeat([0, 5], 500), 0.7), 0.5)
    assert fit(X, n_components=2).bic(X) < fit(X).bic(X) - 100


@pytest.fixture(scope="module")
def noisy():
    values, std = field(1, 0.7)
    X = Measurements.from_std(np.r_[values, [[30]]], np.r_[std, [[0.7]]])
    return fit(X), X


@pytest.mark.parametrize("std", [0, 0.3, 1])
def test_the_density_is_proper_and_is_that_of_the_draws(noisy, std):
    model = noisy[0]
    grid = np.linspace(-8, 30, 20_001)
    density = np.exp(model.score_samples(Measurements.from_std(grid, std)))
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    assert_allclose(cdf[-1], 1, atol=1e-3)
    drawn = model.sample(20_000, sample_error_var=std**2)[0].ravel()
    assert stats.kstest(drawn, lambda x: np.interp(x, grid, cdf)).pvalue > 1e-3


@pytest.mark.parametrize("value", [-1.5, 0.2, 4, 10.5])
def test_a_true_value_near_the_edge_follows_bayes_rule(noisy, value):
    model, row = noisy[0], Measurements.from_std([value], 0.8)
    grid = np.linspace(value - 7, value + 7, 100_001)
    # Strays, which alone lie at 25, have that density everywhere.
    prior = model.marginal().pdf(grid) + np.exp(model.score_samples(Measurements([25], 0)))
    joint = prior * stats.norm.pdf(value, grid, 0.8)
    mean = np.average(grid, weights=joint)
    expected = [mean, np.average((grid - mean) ** 2, weights=joint)]
    posterior = model.posterior(row, plug_in=True)
    assert_allclose(np.ravel([posterior.mean(), posterior.var()]), expected, atol=2e-3)
    denoised = model.denoise(row, return_cov=True, plug_in=True)
    assert_allclose([each.item() for each in denoised], expected, atol=2e-3)


def test_a_saved_fit_finds_its_edges_again_for_a_profile(noisy):
    model, X = pickle.loads(pickle.dumps(noisy))
    profile = model.confidence_intervals(X, parameters=["weights"])["weights"]
    assert_allclose(profile, model.confidence_intervals()["weights"], atol=0.01)


def test_chunks_give_the_same_field(small_chunks, noisy):
    model, X = noisy
    assert_allclose(fit(X).weights_, model.weights_, atol=2e-3)


def test_standard_errors_and_intervals_count_the_fitted_edges():
    """Against the curvature of a SciPy likelihood, in which the two edges are parameters."""
    values, std = (each.ravel() for each in field(1, 1.2, n=6000))
    X = Measurements.from_std(values, std)
    model = fit(X)

    def height(theta):
        weight, mean, variance, low, high = theta
        cluster = stats.norm.pdf(values, mean, np.sqrt(variance + std**2))
        flat = (stats.norm.cdf(high, values, std) - stats.norm.cdf(low, values, std)) / (high - low)
        return np.log(weight * cluster + (1 - weight) * flat).sum()

    own = model.weights_, model.means_, model.covariances_, model._state["background"]["box"]
    theta = np.concatenate(own, axis=None)
    steps = 1e-3 * np.eye(5)
    information = [
        [
            sum(-s * t * height(theta + s * a + t * b) for s in (1, -1) for t in (1, -1)) / 4e-6
            for a in steps
        ]
        for b in steps
    ]
    expected = np.linalg.inv(information)[0, 0] ** 0.5
    assert expected > 1.1 * np.linalg.inv(np.array(information)[:3, :3])[0, 0] ** 0.5
    assert_allclose(model.standard_errors_["weights"], expected, rtol=0.03)
    for rows in (), (X,):
        ends = model.confidence_intervals(*rows, robust=False)["weights"]
        assert_allclose(np.ptp(ends), 3.92 * expected, rtol=0.04)
        _, error, low, high = model.interval(lambda m: 2 * m.weights_[0], *rows, robust=False)
        assert_allclose([error / 2, (high - low) / 7.84], expected, rtol=0.04)
