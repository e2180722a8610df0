"""The displays under each error law, against SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.special import expit, logit

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, plot

ONE_SIGMA = 1 - 2 * stats.norm.sf(1)


def known(mean=0.0, variance=1.0, d=1):
    return HeteroscedasticGaussianMixture.from_parameters(
        [1.0], np.full((1, d), mean), variance * np.eye(d)[None]
    )


def fitted(X, **parameters):
    return HeteroscedasticGaussianMixture(n_init=1, random_state=0, **parameters).fit(X)


def forest(X, level=0.95, **parameters):
    return plot.ForestDisplay.from_estimator(fitted(X, **parameters), X, level=level, method="wald")


def texts(display):
    return [text.get_text() for text in display.ax_.texts + display.ax_.get_legend().texts]


def test_asymmetric_intervals_end_where_barlows_curve_has_fallen():
    values = np.array([-3.0, 0, 1, 4])
    X = Measurements.from_std(values, 0.2, std_above=0.5)
    assert_allclose(forest(X, ONE_SIGMA).studies, values[:, None] + [0, -0.2, 0.5], atol=1e-12)
    gaps = forest(X).studies[:, 1:] - values[:, None]
    assert_allclose(gaps**2 / (0.2 * 0.5 + 0.3 * gaps), stats.chi2.ppf(0.95, 1))


def test_counts_have_exact_intervals_on_the_scale_of_the_model():
    counts = np.array([0, 1, 5, 12, 20])
    shares = forest(Measurements.from_counts(counts, trials=20))
    expected = [stats.binomtest(k, 20).proportion_ci() for k in counts]
    assert_allclose(shares.studies, logit(np.c_[counts / 20, expected]), 1e-6)
    assert shares.ax_.get_xlabel() == "log-odds of x0"
    assert not any("limit" in text for text in texts(shares))

    rate, low, high = np.exp(forest(Measurements.from_counts(counts, exposure=4)).studies.T)
    assert_allclose(rate, counts / 4)
    assert_allclose(stats.poisson.cdf(counts, 4 * high), 0.025)
    assert_allclose(stats.poisson.sf(counts - 1, 4 * low), [1, 0.025, 0.025, 0.025, 0.025])


def test_students_intervals_and_pooled_variances():
    rng = np.random.default_rng(0)
    std = np.sqrt(rng.chisquare(2, 30) / 2)
    values = rng.normal(0, 2, 30)
    ends = forest(Measurements.from_std(values, std), error_tails=3).studies[:, 1:]
    assert_allclose(ends.T, stats.t.interval(0.95, 3, values, std))

    X = Measurements.from_std(values, std, dof=2)
    display = forest(X)
    prior = fitted(X)._record.variance_prior
    reach = np.ptp(display.studies[:, 1:], axis=1) / 2
    pooled = (reach / stats.t.ppf(0.975, 2 + prior.dof)) ** 2
    assert_allclose(np.polyfit(std**2, pooled, 1)[0], 2 / (2 + prior.dof))


def test_a_value_between_two_limits_is_an_interval():
    low = np.array([0, 1, np.nan, 3, 5])
    X = Measurements.from_std([0.5, 1.5, 2.2, 4, 5.5], 0.1, between=(low, [1, 2, np.nan, 5, 6]))
    display = forest(X)
    assert_array_equal(display.studies[3], [np.nan, 3, 5])
    assert texts(display).count("between") == 4
    rows = plot.DenoiseDisplay.from_estimator(fitted(X), X)
    assert_allclose(np.c_[rows.values, rows.spans][2:4], [[2.2, 0], [4, 1]])
    assert "between two limits" in texts(rows) and not rows.limits.any()


def test_logarithms_are_drawn_as_such_and_faint_values_as_limits():
    flux = np.array([100, 10, 0.5, -3, 20, 30])
    X = Measurements.from_std(np.c_[flux, np.arange(6)], 1, log=[10, None])
    display = plot.EllipseDisplay.from_estimator(known(d=2), X)
    assert_allclose(10 ** display.values[:, 0], [100, 10, 1.5, 1, 20, 30])
    assert_array_equal(display.limits[:, 0], [0, 0, 1, 1, 0, 0])
    assert_allclose(np.quantile(10 ** display.error_ellipses[1, :, 0], [0, 1]), [9, 11])
    assert display.names == ("log10(x0)", "x1")
    assert_allclose(plot.ErrorDisplay.from_estimator(known(d=2), X).errors, 1)


def test_a_track_has_asymmetric_bars():
    x = np.arange(8.0)
    X = Measurements.from_std(x + np.sin(3 * x), 0.1, std_above=0.3, covariates=x)
    display = plot.TrackDisplay.from_estimator(fitted(X, mean_covariates=[0]), X)
    (bars,) = display.ax_.containers[0].lines[2]
    assert_allclose(np.array(bars.get_segments())[..., 1], X.values + np.array([-0.1, 0.3]))


def test_a_count_lies_in_the_radial_band_if_its_interval_holds_the_centre():
    counts = np.arange(16)
    X = Measurements.from_counts(counts)
    display = plot.RadialDisplay.from_estimator(known(np.log(6)), X)
    chances = np.minimum(stats.poisson.cdf(counts, 6), stats.poisson.sf(counts - 1, 6))
    assert_array_equal(abs(display.standardised) < 2, chances > stats.norm.sf(2))
    slopes = display.standardised / display.precisions
    assert_allclose(6 * np.exp(slopes[1:]), counts[1:])
    with pytest.raises(ValueError, match="ErrorDisplay cannot draw counts"):
        plot.ErrorDisplay.from_estimator(known(), X)


def simulated(law, rng, n=3000):
    """Rows whose true values are standard normal."""
    true = rng.normal(size=n)
    std = rng.uniform(0.5, 2, n)
    if law == "log":
        return Measurements.from_std(rng.normal(np.exp(true), std), std, log=np.e)
    if law == "poisson":
        return Measurements.from_counts(rng.poisson(2 * np.exp(true)), exposure=2)
    if law == "binomial":
        return Measurements.from_counts(rng.binomial(5, expit(true)), trials=5)
    if law == "dof":
        return Measurements.from_std(true + std * rng.standard_t(2, n), std, dof=2)
    low = 2 * np.floor(rng.normal(true, std) / 2)
    return Measurements.from_std(low + 1, std, between=(low, low + 2))


@pytest.mark.parametrize("law", ["log", "poisson", "binomial", "dof", "between"])
def test_the_density_and_the_check_accept_the_true_model_and_no_other(law):
    X = simulated(law, np.random.default_rng(0))

    def departures(model):
        """The largest gap between the two distribution functions, and the check's; 1 is a limit."""
        density = plot.DensityDisplay.from_estimator(model, X)
        heights, edges = density.histogram
        below = np.r_[0, np.cumsum(np.diff(density.grid) * density.broadened[1:])]
        gaps = heights * np.diff(edges) - np.diff(np.interp(edges, density.grid, below))
        check = plot.FitCheckDisplay.from_estimator(model, X, kind="value", level=0.999)
        limit = stats.kstwo.ppf(0.999, len(X))
        return np.array([abs(gaps.cumsum()).max() / limit, check.distances_.max() / check.limit_])

    assert (departures(known().set_params(random_state=0)) < 1).all()
    assert (departures(known(1).set_params(random_state=0)) > 1).all()


def test_no_broadened_density_where_it_cannot_be_simulated():
    X = Measurements.from_std(np.arange(1.0, 9), 1, log=10, upper_limit=np.arange(8) < 2)
    display = plot.DensityDisplay.from_estimator(known(), X)
    assert display.broadened is None and "no fit with the errors: log has limits" in texts(display)
