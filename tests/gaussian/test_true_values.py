"""`marginal`, `posterior` and `prediction_interval`, and the uncertainty of the fit in them."""

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats
from scipy.special import softmax
from simulated import GAUSSIAN, fitted

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements
from hetmix_sklearn._models.gaussian import problem as gaussian_problem

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(scope="module")
def spike_and_slab():
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.1, 1, 400)
    x = rng.normal(rng.normal(1, 2, 400) * (rng.random(400) < 0.5), np.sqrt(errors))
    model = HeteroscedasticGaussianMixture(
        2, fixed_means=[0, np.nan], fixed_covariances=[0, np.nan], random_state=0
    )
    return model.fit(x, sample_error_var=errors)


@pytest.mark.parametrize("row", [None, (0.3, 0.5), (-1.7, 0.2)])
def test_a_point_mass_beside_a_normal_matches_numerical_integration(spike_and_slab, row):
    model = spike_and_slab
    found = model.marginal()
    if row:
        found = model.posterior([row[0]], sample_error_var=row[1], plug_in=True)

    def likelihood(x):
        return stats.norm.pdf(row[0], x, np.sqrt(row[1])) if row else 1

    def slab(x):
        prior = stats.norm.pdf(x, model.means_[1, 0], np.sqrt(model.covariances_[1, 0, 0]))
        return model.weights_[1] * prior * likelihood(x)

    def mass(high, power=0):
        return integrate.quad(lambda x: x**power * slab(x), -20, high, epsabs=1e-13)[0]

    spike = model.weights_[0] * likelihood(0)
    total = spike + mass(20)
    for x in -1, 0, 0.8:
        below = (mass(x) + spike * (x >= 0)) / total
        assert_allclose(
            np.ravel([found.pdf(x), found.cdf(x), found.sf(x)]),
            [slab(x) / total, below, 1 - below],
            atol=1e-9,
        )
    mean = mass(20, 1) / total
    assert_allclose(
        np.ravel([found.mean(), found.std()]), [mean, np.sqrt(mass(20, 2) / total - mean**2)]
    )
    assert_allclose(found.false_sign_rate(), (spike + min(mass(0), mass(20) - mass(0))) / total)
    for share in 0.01, 0.5, 0.99:
        assert found.ppf((mass(0) + share * spike) / total) == 0
    assert_allclose(found.ppf(found.cdf(-0.5)), -0.5)
    assert_allclose(found.ppf(1 - found.sf(0.2)), 0.2)


def test_a_fixed_point_mass_stays_exact_under_the_uncertainty_of_the_fit(spike_and_slab):
    posterior = spike_and_slab.posterior([0.05, 9], sample_error_var=0.1)
    assert posterior.median()[0] == 0
    assert_allclose(posterior.false_sign_rate(), [1, 0], atol=0.12)


def test_point_masses_alone_have_steps_and_ends():
    model = HeteroscedasticGaussianMixture(
        2, fixed_weights=[0.25, 0.75], fixed_means=[0.1, 7.3], fixed_covariances=0
    )
    marginal = model.fit([0.0, 7.0, 8.0], sample_error_var=1).marginal()
    assert_array_equal(marginal.cdf([0, 0.1, 7, 7.3]), [0, 0.25, 0.25, 1])
    assert_array_equal(marginal.ppf([-1, 0, 0.25, 0.26, 0.9, 1]), [np.nan, 0.1, 0.1, 7.3, 7.3, 7.3])
    assert_array_equal(fitted("full-1d")[0].marginal().ppf([0, 1]), [-np.inf, np.inf])


@pytest.mark.parametrize("name", GAUSSIAN)
def test_the_posterior_of_a_feature_follows_scipy_and_a_clear_fit_adds_a_little(name):
    model, data = fitted(name)
    joint, means, covariances = naive.posteriors(model, **data)
    stds = np.sqrt(covariances[..., -1, -1].clip(1e-30))
    expected = np.vecdot(softmax(joint, axis=1), stats.norm.cdf(0.7, means[..., -1], stds))
    known, averaged = (model.posterior(**data, feature=-1, plug_in=p) for p in (True, False))
    assert_allclose(known.cdf(0.7), expected, atol=1e-9)
    assert known.cdf([[0], [1], [2]]).shape == (3, len(expected))

    (mean, plain), (same, wider) = (
        model.denoise(**data, return_cov=True, plug_in=p) for p in (True, False)
    )
    assert_allclose([known.mean(), known.var()], [mean[:, -1], plain[:, -1, -1]], atol=1e-9)
    assert_array_equal(same, mean)
    if noisy := plain[:, -1, -1].sum():
        assert 1 < wider[:, -1, -1].sum() / noisy < 1.15
        assert_allclose(wider[:, -1, -1], averaged.var(), rtol=0.25, atol=1e-12)
        assert 1 < averaged.var().sum() / noisy < 1.15
    lengths = [np.ptp(model.prediction_interval(-1, plug_in=p)) for p in (True, False)]
    assert 1 < lengths[1] / lengths[0] < 1.05


@pytest.mark.parametrize("n", [5, 12, 100, 2000])
@pytest.mark.parametrize("d", [1, 3])
def test_exact_rows_get_students_prediction_interval(n, d):
    """With d features, Jeffreys' prior leaves n - d degrees of freedom."""
    x = np.random.default_rng(0).normal(size=(n + d, d)) @ np.triu(np.ones((d, d)))
    n, column = len(x), x[:, -1]
    scale = np.sqrt(n * column.var() / (n - d) * (1 + 1 / n))
    found = HeteroscedasticGaussianMixture().fit(x).prediction_interval(d - 1)
    assert_allclose(found - column.mean(), stats.t.interval(0.95, n - d, scale=scale), rtol=0.1 / n)


@pytest.mark.parametrize("spread", [0, 0.6])
def test_unequal_errors_match_the_average_over_a_grid_of_means_and_variances(spread):
    rng = np.random.default_rng(0)
    errors = rng.uniform(0.02, 0.4, 8)
    x = rng.normal(0, np.sqrt(spread**2 + errors * (0.5 + spread)))
    model = HeteroscedasticGaussianMixture().fit(x, sample_error_var=errors)
    assert (model.covariances_.item() == 0) == (spread == 0)
    means, variances = np.meshgrid(np.linspace(-5, 5, 801), np.geomspace(1e-5, 100, 400))
    totals = variances[..., None] + errors
    logs = stats.norm.logpdf(x, means[..., None], np.sqrt(totals)).sum(axis=-1)
    left = 1 - softmax(-np.log(totals), axis=-1)
    weights = softmax(logs - np.average(np.log(totals), -1, left) + np.log(variances))
    for end, share in zip(model.prediction_interval(), [0.025, 0.975], strict=True):
        found = (weights * stats.norm.cdf(end, means, np.sqrt(variances))).sum()
        assert_allclose(found, share, atol=1e-3)

    weights *= stats.norm.pdf(0.9, means, np.sqrt(variances + 0.3))
    gain = variances / (variances + 0.3)
    below = stats.norm.cdf(0.5, means + gain * (0.9 - means), np.sqrt(0.3 * gain))
    found = model.posterior([0.9], sample_error_var=0.3).cdf(0.5)
    assert_allclose(found, np.average(below, weights=weights), atol=3e-3)


@pytest.mark.parametrize("name", ["full-3d", "tied-missing", "diag-entries", "spherical-3d"])
def test_the_sums_of_many_rows_say_about_what_the_rows_do(name, monkeypatch):
    added = []
    for most in 1000, 0:
        monkeypatch.setattr(gaussian_problem, "MOST_ROWS_READ", most)
        model = GAUSSIAN[name].fit(n_init=4)
        added.append(model.marginal(plug_in=False).var() - model.marginal().var())
    assert_allclose(*added, rtol=0.25)


def test_very_many_rows_with_no_spread_leave_room_for_one():
    x = 0.99 * stats.zscore(np.random.default_rng(0).normal(size=20_000))
    model = HeteroscedasticGaussianMixture().fit(X := Measurements(x, 1))
    variance = model.denoise(X[:1], return_cov=True)[1].item()
    assert model.covariances_.item() == 0
    assert 0.3 < variance / np.sqrt(2 / 20_000) < 1


@pytest.mark.slow
@pytest.mark.parametrize(("n", "spread"), [(5, 0.6), (10, 0.3), (30, 0.3)])
def test_few_rows_cover_their_true_values_and_a_new_one(n, spread):
    covered = []
    for seed in range(400):
        rng = np.random.default_rng(seed)
        true, errors = rng.normal(0, spread, n), rng.uniform(0.02, 0.4, n)
        model = HeteroscedasticGaussianMixture().fit(
            X := Measurements(rng.normal(true, errors**0.5), errors)
        )
        (means, covariances), (low, high) = (
            model.denoise(X, return_cov=True),
            model.posterior(X).interval(),
        )
        covered.append(
            [
                np.mean(abs(true - means.ravel()) < 1.96 * np.sqrt(covariances.ravel())),
                np.mean((low < true) & (true < high)),
                np.ptp(stats.norm.cdf(model.prediction_interval(), 0, spread)),
            ]
        )
    assert (np.mean(covered, axis=0) > 0.92).all()


@pytest.mark.parametrize("least", [1e-3, 1e-8])
def test_one_very_precise_study_does_not_vouch_for_a_spread_of_zero(least):
    """The four others, of error 1, leave room for a spread of about ½."""
    X = Measurements([0.5, -0.2, 1.1, -0.5, 1.4], [least, 1, 1, 1, 1])
    model = HeteroscedasticGaussianMixture().fit(X)
    assert model.covariances_.item() == 0
    assert 1.5 < np.ptp(model.confidence_intervals()["means"]) < 3
    assert 1.5 < np.ptp(model.prediction_interval()) < 6


def test_attributes_that_were_set_by_hand_are_taken_as_known():
    model = GAUSSIAN["full-1d"].fit()
    model.means_ = model.means_ + 10
    assert model.prediction_interval() == model.prediction_interval(plug_in=True)


def test_bad_arguments_are_named():
    model, data = fitted("full-1d")
    with pytest.raises(ValueError, match="feature holds 'mass'"):
        model.marginal("mass")
    with pytest.raises(ValueError, match="level must"):
        model.posterior(**data).interval(95)
    with pytest.raises(ValueError, match="fitted with sample_error_var"):
        model.posterior(data["X"])
