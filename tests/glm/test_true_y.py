"""The true y of a regression mixture: against Student's t, sae, and sums over a grid."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference_cases import _path
from scipy import stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture


def studies(n=12, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(100, 103, (n, 1))
    variances = rng.uniform(0.05, 0.6, n)
    return X, rng.normal(0.4 * X[:, 0], np.sqrt(0.5 + variances)), variances


@pytest.mark.parametrize("n", [4, 5, 12, 100, 1000])
@pytest.mark.parametrize("errors", [None, 0.0])
@pytest.mark.parametrize("reml", [False, True])
def test_exact_rows_give_students_prediction_interval(n, errors, reml):
    X, y, _ = studies(n)
    model = RegressionMixture(reml=reml).fit(X, y, sample_error_var=errors)
    design = np.c_[np.ones(n), X]
    coef, (squares,), *_ = np.linalg.lstsq(design, y)
    new = np.array([[1, 101.5], [1, 110]])
    leverage = np.square(new @ np.linalg.pinv(design)).sum(axis=1)
    reach = stats.t.ppf(0.95, n - 2) * np.sqrt(squares / (n - 2) * (1 + leverage))
    low, high = model.prediction_interval(new[:, 1:], 0.9)
    assert_allclose([new @ coef - low, high - new @ coef], [reach, reach], rtol=5e-3)
    assert_allclose(model.denoise(X, y, sample_error_var=errors), y, rtol=0)


def test_small_areas_match_sae():
    rows = pd.read_csv(_path("milk.csv"))
    X = pd.get_dummies(rows.MajorArea, drop_first=True).to_numpy(float)
    y = Measurements(rows.yi, rows.v)
    assert_allclose(RegressionMixture().fit(X, y).denoise(X, y), rows.eblup_ML, rtol=1e-4)
    model = RegressionMixture(reml=True).fit(X, y)
    assert_allclose(model.denoise(X, y), rows.eblup_REML, rtol=1e-4)
    # A posterior variance depends on the row's own residual, over which sae's error averages.
    assert_allclose(model.posterior(X, y).var().mean(), rows.mse_REML.mean(), rtol=0.05)


def test_an_intercept_alone_predicts_as_the_gaussian_mixture_does():
    _, y, variances = studies()
    y = Measurements(y, variances)
    expected = HeteroscedasticGaussianMixture().fit(y).prediction_interval()
    found = RegressionMixture().fit(None, y).prediction_interval(None)
    assert_allclose(np.ravel(found), expected, atol=0.01 * np.ptp(expected))


@pytest.mark.parametrize("scatter", [0.99, 1.02, 1.5])
def test_many_unequal_rows_with_little_spread_predict_as_the_gaussian_mixture_does(scatter):
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.02, 0.6, 3000)
    y = Measurements(scatter * rng.normal(0, np.sqrt(variances)), variances)
    expected = HeteroscedasticGaussianMixture().fit(y).prediction_interval()
    found = RegressionMixture().fit(None, y).prediction_interval(None)
    assert_allclose(np.ptp(found), np.ptp(expected), rtol=0.02)


def test_a_fixed_slope_is_as_good_as_an_offset():
    X, y, variances = studies()
    y = Measurements(y, variances)
    fixed = RegressionMixture(fixed_coef=0.1).fit(X, y)
    by_offset = RegressionMixture().fit(None, y, offset=0.1 * X[:, 0])
    expected = by_offset.prediction_interval(None, offset=0.1 * X[:, 0])
    assert_allclose(fixed.prediction_interval(X), expected, atol=1e-3)
    intervals = (model.confidence_intervals()["intercept"] for model in (fixed, by_offset))
    assert_allclose(*intervals, atol=1e-3)


def test_posteriors_match_a_grid_with_groups_offsets_limits_and_gaps():
    rng = np.random.default_rng(0)
    groups = rng.permutation(np.arange(80) // 2)
    X = rng.normal(size=(80, 1))
    offset = rng.normal(size=80)
    stds = rng.uniform(0.4, 1, 80)
    y = rng.normal(offset + np.where(groups % 2, 2 + X[:, 0], -X[:, 0]), np.hypot(0.8, stds))
    limited = y < -1
    y[limited] = -1
    y[np.flatnonzero(~limited)[:5]] = np.nan
    given = Measurements(y, stds**2, upper_limit=limited)
    keywords = {"offset": offset, "groups": groups}
    model = RegressionMixture(2, n_init=4, random_state=0).fit(X, given, **keywords)

    grid = np.linspace(-12, 12, 4001)[:, None, None]
    prior = stats.norm(model.predict_components(X, offset=offset), np.sqrt(model.dispersion_))
    z = (y[:, None] - grid) / stds[:, None]
    likelihood = np.where(limited[:, None], stats.norm.cdf(z), stats.norm.pdf(z))
    joint = prior.pdf(grid) * np.nan_to_num(likelihood, nan=1)
    chances = (joint / joint.sum(axis=0) * model.predict_proba(X, given, **keywords)).sum(axis=2)
    assert_allclose(model.denoise(X, given, **keywords), grid.ravel() @ chances, atol=1e-6)
    plain = model.posterior(X, given, plug_in=True, **keywords)
    assert_allclose(plain.cdf(0.003), chances[:2001].sum(axis=0), atol=1e-4)
    assert (model.posterior(X, given, **keywords).std() / plain.std()).mean() > 1
    low, high = model.prediction_interval(X, plug_in=True, offset=offset)
    assert_allclose(prior.cdf(low[:, None]) @ model.weights_, 0.025, atol=1e-6)
    assert (model.prediction_interval(X, offset=offset)[1] > high).all()


def test_the_doubt_in_a_line_reaches_rows_with_no_spread():
    X, y, _ = studies(400)
    model = RegressionMixture().fit(X, y, sample_error_var=100)
    assert model.dispersion_ == 0
    assert not model.posterior(X, y, sample_error_var=100, plug_in=True).std().any()
    assert (model.posterior(X, y, sample_error_var=100).std() > np.sqrt(100 / 400)).all()


@pytest.mark.parametrize("k", [1, 2])
def test_one_precise_row_does_not_rule_out_a_spread(k):
    errors = np.where(np.arange(30) < k, 0.001, 1)
    means = 20.0 * (np.arange(30) % k)
    y = Measurements.from_std(np.random.default_rng(0).normal(means, errors * 0.8), errors)
    model = RegressionMixture(k, n_init=4, random_state=0).fit(None, y)
    assert not model.dispersion_.any()
    expected = HeteroscedasticGaussianMixture(k, n_init=4, random_state=0).fit(y).posterior(y)
    assert_allclose(model.posterior(None, y).std(), expected.std(), rtol=0.25)


def test_refusals():
    X, y, variances = studies()
    counts = RegressionMixture(family="poisson").fit(X, y.round())
    for method in ("denoise", "posterior", "prediction_interval"):
        with pytest.raises(ValueError, match=f"{method} applies only to family='gaussian'"):
            getattr(counts, method)(X)
    model = RegressionMixture().fit(X, y, sample_error_var=variances, offset=1)
    with pytest.raises(ValueError, match="needs sample_error_var"):
        model.denoise(X, y, offset=1)
    with pytest.raises(ValueError, match="needs offset"):
        model.prediction_interval(X)
    with pytest.raises(ValueError, match="level"):
        model.prediction_interval(X, 95, offset=1)
