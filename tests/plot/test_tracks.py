"""The displays of a model with covariates."""

import naive_covariates as naive
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

plot = pytest.importorskip("hetmix_sklearn.plot")

X = naive.simulate(120)
CENTRE = X.covariates.mean(axis=0)


@pytest.fixture(scope="module")
def model():
    settings = {"mean_covariates": [1, 0], "spread_covariates": [0], "weight_covariates": [1]}
    return HeteroscedasticGaussianMixture(2, n_init=2, random_state=0, **settings).fit(X)


def test_tracks_hold_where_the_other_covariates_are_at_their_means(model):
    display = plot.TrackDisplay.from_estimator(model, X, feature=1, covariate=0, level=0.9)
    assert display.names == ("c0 (other covariates at their means)", "x1")
    assert_allclose(display.x, X.covariates[:, 0])
    last = [[display.grid[-1], CENTRE[1]]]
    there = model.marginal(1, given=last)
    assert_allclose(display.tracks[:, -1], there.means)
    assert_allclose(display.stds[:, -1] ** 2, there.variances)
    wanted = model.interval(lambda m: m.marginal(1, given=last).means[1], level=0.9)
    assert_allclose(display.band[:, 1, -1], wanted[2:], rtol=1e-5)
    own = naive.populations(model, X, naive.parameters(model))[1][display.labels, range(120), 1]
    on_track = [np.interp(display.x, display.grid, track) for track in display.tracks]
    assert_allclose(display.y - np.choose(display.labels, on_track), X.values[:, 1] - own)


def test_a_curved_track_is_drawn_against_what_determines_it():
    x = pd.Series(X.covariates[:, 0], name="longitude")
    rows = Measurements(X.covariates[:, 1] + x**2, 0.1, covariates=np.c_[x, x**2])
    model = HeteroscedasticGaussianMixture(mean_covariates=[0, 1]).fit(rows)
    display = plot.TrackDisplay.from_estimator(model, rows, against=x)
    assert display.names[0] == "longitude"
    wanted = np.polyval(np.polyfit(x, rows.values[:, 0], 2), np.sort(x))
    assert_allclose(display.tracks[0], wanted, atol=1e-5)
    with pytest.raises(ValueError, match="covariate must be one of"):
        plot.TrackDisplay.from_estimator(model, rows, covariate="z")
    plain = HeteroscedasticGaussianMixture().fit(X.values)
    with pytest.raises(ValueError, match="no covariates"):
        plot.TrackDisplay.from_estimator(plain, X.values)


def test_an_error_trend_is_drawn_against_the_log_error():
    errors = {"sample_error_var": X.error_var}
    model = HeteroscedasticGaussianMixture(error_trend=True).fit(X.values, **errors)
    display = plot.TrackDisplay.from_estimator(model, X.values, feature=1, **errors)
    assert_allclose(display.x, np.log(X.error_var[:, 1]) / 2)
    assert_allclose(np.polyfit(display.grid, display.tracks[0], 1)[0], model.mean_coef_[0, 1, 0])
    assert np.isfinite(display.band).all()


def test_densities_ellipses_and_rays_are_over_the_covariates_of_the_rows(model):
    weights, means, spreads = naive.populations(model, X, naive.parameters(model))
    corner = plot.CornerDisplay.from_estimator(model, X)
    density = corner.densities[1]
    each = stats.norm.pdf(density.grid, means[..., 1:], spreads[..., 1, 1:] ** 0.5)
    assert_allclose(density.components, np.einsum("nk,kng->kg", weights, each) / 120)
    peak = density.components[0].argmax()
    at_peak = model.interval(lambda m: m.marginal(1, given=X).pdf(density.grid[peak]), robust=False)
    assert_allclose(np.ptp(density.band[:, peak]), 3.92 * at_peak.standard_error, rtol=1e-3)

    ellipses = corner.pairs[1, 0]
    rays = plot.RadialDisplay.from_estimator(model, X).means
    for k, share in enumerate(weights.T):
        mean = np.average(means[k], 0, share)
        covariance = np.average(spreads[k], 0, share) + np.cov(means[k].T, aweights=share, ddof=0)
        distances = np.vecdot(
            ellipses.ellipses[k] - mean, (ellipses.ellipses[k] - mean) @ np.linalg.inv(covariance)
        )
        assert_allclose(distances, stats.chi2.ppf(0.95, 2))
        assert_allclose(rays[k], mean[0])
    with pytest.raises(ValueError, match="pass X"):
        plot.DensityDisplay.from_estimator(model)


def test_a_forest_shows_each_study_s_fitted_mean(model):
    few = X[:8]
    forest = plot.ForestDisplay.from_estimator(model, few, method="wald", shrunken=True)
    _, means, spreads = naive.populations(model, X, naive.parameters(model))
    assert_allclose(forest.fitted, means[forest.labels, range(8), 0])
    precisions = model.predict_proba(few).T / (spreads[:, :8, 0, 0] + few.error_var[:, 0])
    assert_allclose(forest.shares, precisions.sum(axis=0) / precisions.sum())
    assert_allclose(forest.prediction, model.prediction_interval(given=few))


def test_a_track_without_spread_is_a_point_mass_for_each_row():
    x = np.arange(6.0)
    rows = Measurements(2 * x, 1, covariates=x)
    model = HeteroscedasticGaussianMixture(mean_covariates=0).fit(rows)
    assert_allclose(
        plot.DensityDisplay.from_estimator(model, rows).point_masses[0], 2 * x, atol=1e-5
    )
