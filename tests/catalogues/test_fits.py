"""What fits of incomplete catalogues find, say and refuse."""

import naive_catalogues as naive
import numpy as np
import pandas as pd
import pytest
from naive_catalogues import CATALOGUES, fitted, tobit
from numpy.testing import assert_allclose
from reference_cases import dwarfs, reference, table
from scipy import optimize, stats
from sklearn.base import clone

from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn import Measurements, RegressionMixture, select_n_components

pytestmark = pytest.mark.filterwarnings("error")


def cut_normal(n=1000, seed=0):
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0.01, 0.3, 2 * n)
    values = rng.normal(0, np.sqrt(1 + errors))
    kept = np.flatnonzero(values > -0.3)[:n]
    return Measurements(values[kept], errors[kept], bounds=(-0.3, None))


def test_the_dwarf_galaxies_line_with_limits():
    expected, X = reference("dwarfs_line_with_limits")["reference"], dwarfs()
    model = Mixture().fit(X)

    def slope(m):
        return m.covariances_[0, 0, 1] / m.covariances_[0, 0, 0]

    functions = {
        "intercept": lambda m: m.means_[0, 1] - slope(m) * m.means_[0, 0],
        "slope": slope,
        "scatter": lambda m: (m.covariances_[0, 1, 1] - slope(m) * m.covariances_[0, 0, 1]) ** 0.5,
        "x_mean": lambda m: m.means_[0, 0],
        "x_std": lambda m: m.covariances_[0, 0, 0] ** 0.5,
    }
    found = np.array([model.interval(f, robust=False)[:2] for f in functions.values()])
    assert_allclose(model.log_likelihood_, expected["loglik"], atol=1e-7)
    assert_allclose(found[:, 0], [expected[name] for name in functions], rtol=1e-5)
    assert_allclose(found[:, 1], expected["standard_errors"], rtol=1e-3)


def test_the_meta_analysis_with_an_outlier():
    expected, rows = reference("cdp_shared_mean")["reference"], table("cdp")
    X = Measurements(rows["yi"], rows["vi"])
    model = Mixture(2, shared_means=True, random_state=0).fit(X)
    found = [*model.means_[0], *model.covariances_.ravel(), model.weights_[1]]
    assert_allclose(found, list(expected["estimate"].values()), atol=2e-3)
    assert_allclose(model.log_likelihood_, expected["loglik"], atol=1e-6)
    assert_allclose(model.predict_proba(X)[:, 1], expected["outlier_prob"], atol=1e-4)
    assert model.n_parameters_ == 4
    # The reference found its ends to about three digits.
    for end in expected["ci"]:
        held = clone(model).set_params(fixed_means=end).fit(X)
        assert_allclose(2 * (model.log_likelihood_ - held.log_likelihood_), 3.8415, atol=0.05)
    # Ours has a small-sample correction, which the reference lacks.
    low, high = model.confidence_intervals(X)["means"][0, 0]
    assert low < expected["ci"][0] < expected["ci"][1] < high
    assert list(model.summary().table["component"]).count("all") == 1


def test_a_cut_population_is_one_and_is_found_whole():
    X = cut_normal()
    choice = select_n_components(Mixture(random_state=0), X, n_components=[1, 2, 3])
    model = choice.best_estimator
    assert choice.best_n_components == 1
    assert abs(model.means_.item()) < 2.5 * model.standard_errors_["means"].item() < 0.4
    assert model.summary().concerns == {}
    assert (
        "bounds="
        in Mixture().fit(X.values, sample_error_var=X.error_var).summary().concerns["sharp_edge"]
    )


@pytest.mark.parametrize("side", ["upper_limit", "lower_limit"])
def test_a_limit_ten_spreads_into_a_tail(side):
    sign, rng = 1 if side == "upper_limit" else -1, np.random.default_rng(0)
    values, flags = np.r_[-10, 10, rng.normal(size=2000)], np.arange(2002) < 2
    model = Mixture().fit(Measurements(sign * values, 0, **{side: flags}))

    def loss(theta):
        law = stats.norm(*theta)
        return -law.logcdf(values[:2]).sum() - law.logpdf(values[2:]).sum()

    best = optimize.minimize(loss, [0, 1], method="Nelder-Mead", tol=1e-10)
    assert_allclose(
        [sign * model.means_.item(), model.covariances_.item() ** 0.5], best.x, atol=1e-6
    )
    assert_allclose(model.log_likelihood_, -best.fun, atol=1e-8)


def test_a_window_ten_spreads_into_a_tail():
    values = stats.truncnorm.rvs(10, np.inf, size=4000, random_state=0)
    model = Mixture(fixed_covariances=1).fit(Measurements(values, 0, bounds=(10, None)))
    mean = model.means_.item()
    assert abs(mean) < 3 * model.standard_errors_["means"].item() < 0.6
    assert_allclose(
        model.log_likelihood_, stats.truncnorm.logpdf(values, 10 - mean, np.inf, mean).sum()
    )


def test_many_limits_in_a_row_need_independent_features():
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 11))
    X = Measurements(np.maximum(values, 0), 0.1, upper_limit=values < 0)
    with pytest.raises(ValueError, match=r"limits.* at most 8.*'diag'"):
        Mixture().fit(X)
    alone = [
        Mixture().fit(Measurements(X.values[:, j], 0.1, upper_limit=values[:, j] < 0))
        for j in range(11)
    ]
    together = Mixture(covariance_type="diag").fit(X)
    assert_allclose(together.log_likelihood_, sum(model.log_likelihood_ for model in alone))


def test_a_component_that_runs_from_the_window_is_named_and_all_answers_agree():
    rng = np.random.default_rng(0)
    values = np.r_[rng.weibull(0.85, 600), rng.normal(5, 0.3, 400)]
    X = Measurements(values, 0.001, bounds=(0, None))
    with pytest.warns(UserWarning, match="hides too much of component 0"):
        model = Mixture(2, random_state=0, n_bootstrap=4).fit(X)
    assert model.converged_
    assert_allclose(model.selected_weights_, [0.6, 0.4], atol=0.02)
    assert_allclose(model.marginal().weights, model.weights_)
    assert_allclose(np.mean(model.sample(5000)[1] == 1), model.weights_[1], atol=0.01)
    assert_allclose(naive.score_samples(model, X), model.score_samples(X))
    assert_allclose(model.score_samples(X).sum(), model.log_likelihood_)
    assert np.isnan(model.standard_errors_["weights"]).all()
    assert np.isnan(model.standard_errors_["means"]).tolist() == [[True], [False]]
    intervals = model.confidence_intervals(X, parameters=["weights", "means[1, 0]"])
    assert intervals["weights"].tolist() == [[0, 1]] * 2
    assert 4.9 < intervals["means"][1, 0, 0] < intervals["means"][1, 0, 1] < 5.1


@pytest.mark.parametrize("share", [0.01, 0.3])
def test_a_cluster_on_a_flat_field(share):
    rng, n = np.random.default_rng(0), 3000
    members = int(share * n)
    errors = rng.uniform(0.001, 0.01, (n, 2))
    values = np.r_[
        rng.normal([3, 6], np.sqrt(0.01 + errors[:members])), rng.uniform(0, 10, (n - members, 2))
    ]
    X = Measurements(values, errors, bounds=(0, 10))
    model = Mixture(background="uniform", random_state=0).fit(X)
    assert abs(model.selected_weights_[0] * n - members) < members**0.5
    assert_allclose(model.means_[0], [3, 6], atol=0.06)
    assert set(model.predict(X)) == {-1, 0}
    assert model.predict([[50, 50]], sample_error_var=0.01) == -1
    assert_allclose(
        model.score_samples([[50, 50]], sample_error_var=0.01),
        np.log(model.background_weight_ / 100),
    )
    drawn, labels = model.sample(4000, random_state=0)
    assert abs((labels == -1).mean() - model.background_weight_) < 0.03
    assert stats.kstest(drawn[labels == -1, 0], stats.uniform(0, 10).cdf).pvalue > 0.01


def test_a_background_that_is_not_there():
    values = np.random.default_rng(1).normal(size=300)
    X = Measurements(values, 0.1, bounds=(-30, 30))
    model, plain = Mixture(background="uniform", random_state=0).fit(X), Mixture().fit(X)
    assert model.background_weight_ < 1e-6
    assert_allclose(model.standard_errors_["means"], plain.standard_errors_["means"], rtol=1e-4)
    low, high = model.confidence_intervals(X)["background_weight"]
    assert low < 1e-6 < 0.005 < high < 0.03


def test_a_given_error_scale_is_the_same_as_scaled_errors():
    X = CATALOGUES["scale-2d"][1]
    scaled = Measurements(X.values, 1.69 * X.error_var)
    model, plain = Mixture(error_scale=1.3).fit(X), Mixture().fit(scaled)
    assert model.error_scale_ == 1.3
    assert_allclose(model.score_samples(X), plain.score_samples(scaled))
    assert_allclose(model.denoise(X, return_cov=True)[1], plain.denoise(scaled, return_cov=True)[1])
    assert_allclose(
        model.sample(5, sample_error_var=1, random_state=0)[0],
        plain.sample(5, sample_error_var=1.69, random_state=0)[0],
    )


def test_the_profile_of_an_error_scale_is_that_of_refits():
    model, X = fitted("scale-1d")
    ends = model.confidence_intervals(X, parameters=["error_scale"], robust=False)["error_scale"]
    for end in ends:
        deviance = 2 * (
            model.log_likelihood_ - clone(model).set_params(error_scale=end).fit(X).log_likelihood_
        )
        assert 3.8 < deviance < 4


@pytest.mark.parametrize("variation", [0, 0.02])
def test_an_error_scale_that_the_data_cannot_determine(variation):
    rng = np.random.default_rng(0)
    X = Measurements(rng.normal(size=300), 0.3 + variation * rng.random(300))
    with pytest.warns(UserWarning, match="cannot determine error_scale"):
        model = Mixture(error_scale="fit").fit(X)
    assert np.isnan(model.standard_errors_["error_scale"])
    low, high = model.confidence_intervals(X)["error_scale"]
    assert low < 0.01 < 1.5 < high
    assert variation or model.error_scale_ == 1


def test_point_masses_determine_the_scale_of_equal_errors():
    values = np.random.default_rng(0).normal(0, 2, 200)
    model = Mixture(error_scale="fit", fixed_covariances=0).fit(values, sample_error_var=1)
    assert_allclose(
        [model.error_scale_, model.standard_errors_["error_scale"]],
        values.std() * np.array([1, 0.05]),
        rtol=1e-5,
    )


def test_a_projection_is_a_back_projection_with_a_huge_error():
    model, X = fitted("projection-3d")
    inverse = np.linalg.pinv(X.projection)
    errors = inverse @ X.error_var @ inverse.mT + 1e6 * (np.eye(3) - inverse @ X.projection)
    other = Mixture(2, means_init=model.means_, n_init=1)
    other.fit((inverse @ X.values[..., None])[..., 0], sample_error_var=errors)
    assert_allclose(other.means_, model.means_, atol=1e-4)
    assert_allclose(
        other.standard_errors_["covariances"], model.standard_errors_["covariances"], rtol=1e-3
    )


@pytest.mark.parametrize(
    "name",
    [
        "limits-2d",
        "cut-gaps",
        "fades-background",
        "projection-2d",
        "scale-1d",
        "shared-1d",
        "own bounds-gaps",
    ],
)
def test_a_parametric_bootstrap_agrees_with_louis(name):
    model, X = fitted(name)
    model = (
        clone(model)
        .set_params(n_bootstrap=60, bootstrap="parametric", bootstrap_n_init=0, n_init=8)
        .fit(X)
    )
    for key, errors in model.standard_errors_.items():
        replicates, estimates = model.bootstrap_samples_[key], getattr(model, f"{key}_", None)
        low, middle, high = np.quantile(replicates, [0.16, 0.5, 0.84], axis=0)
        assert_allclose((high - low) / 2, errors, rtol=0.6, err_msg=key)
        assert estimates is None or (abs(middle - estimates) < 0.8 * errors).all(), key


def test_the_bootstrap_test_keeps_one_cut_population():
    choice = select_n_components(
        Mixture(n_init=4, random_state=0),
        cut_normal(200),
        n_components=[1, 2],
        criterion="bootstrap_lrt",
        n_bootstrap=19,
    )
    assert choice.best_n_components == 1


@pytest.mark.parametrize(
    "name",
    [
        "limits-2d",
        "cut-2d",
        "fades-gaps",
        "projection-3d",
        "background-2d",
        "scale-2d",
        "box-shared error",
    ],
)
def test_the_checks_pass_a_right_model_and_notice_a_wrong_one(name):
    model = fitted(name)[0]
    checks = {"misfit", "sharp_edge", "errors_too_large", "errors_follow_values"}
    assert not checks & model.summary().concerns.keys()
    _, more = naive.catalogue(
        *{
            "limits-2d": (2, "limits"),
            "cut-2d": (2, "cut"),
            "box-shared error": (2, "box", "shared"),
            "fades-gaps": (3, "fades", "gaps"),
            "projection-3d": (3, "projection"),
        }.get(name, (2,)),
        n=1500,
    )
    wrong = clone(model).set_params(
        n_components=1,
        n_init=4,
        covariance_type="spherical",
        fixed_covariances=0.05,
        background=None,
    )
    assert checks & wrong.fit(more).summary().concerns.keys()


def test_a_regression_with_limits_has_tobins_likelihood():
    X, y = tobit()
    model = RegressionMixture(2, random_state=0, n_bootstrap=40, bootstrap="parametric").fit(X, y)
    typical = np.quantile(y.error_var[~(y.upper_limit | y.lower_limit)], 0.5, method="inverted_cdf")
    error_var = np.nan_to_num(y.error_var, nan=typical)

    def height(theta):
        weight, intercept, slope, variance = theta[0], *theta[1:].reshape(3, 2)
        law = stats.norm(intercept + X * slope, np.sqrt(variance + error_var))
        each = np.where(
            y.upper_limit,
            law.cdf(y.values),
            np.where(y.lower_limit, law.sf(y.values), law.pdf(y.values)),
        )
        return np.log(each @ [weight, 1 - weight]).sum()

    theta = np.r_[model.weights_[0], model.intercept_, model.coef_[:, 0], model.dispersion_]
    steps = 1e-4 * np.eye(7)
    bends = [
        [
            height(theta + a + b)
            + height(theta - a - b)
            - height(theta + a - b)
            - height(theta - a + b)
            for a in steps
        ]
        for b in steps
    ]
    assert_allclose([model.log_likelihood_, model.score(X, y) * len(X)], height(theta), rtol=1e-12)
    assert_allclose(model.information_matrix_, -np.array(bends) / 4e-8, rtol=1e-4, atol=1e-3)
    assert_allclose(
        model.bootstrap_standard_errors_["coef"], model.standard_errors_["coef"], rtol=0.35
    )
    assert_allclose(model.bootstrap_samples_["coef"].mean(axis=0), model.coef_, atol=0.04)
    assert model.summary().concerns == {}


VALUES = np.random.default_rng(0).normal(size=(30, 4))
FLAGS = VALUES < -1


def fades(values):
    return stats.norm.cdf(values[:, 0])


@pytest.mark.parametrize(
    ("fields", "parameters", "message"),
    [
        (
            {"bounds": (0, None)},
            {},
            r"Row 0, column 1: -0.132105 lies outside the bounds \(0, inf\)",
        ),
        ({"bounds": (9, -9)}, {}, "Low must be below high"),
        ({"bounds": (np.nan, 9)}, {}, r"the bounds are \(nan, 9\)"),
        ({"bounds": [-9, 9, 1]}, {}, "bounds must be a pair"),
        ({"bounds": (np.zeros(30), 9)}, {}, r"bounds\[0\] has shape \(30,\)"),
        ({"bounds": (-9, 9)}, {}, "columns 0, 1, 2.* at most 3"),
        ({"upper_limit": FLAGS, "lower_limit": FLAGS}, {}, "both an upper and a lower"),
        ({"upper_limit": VALUES}, {}, "must be True or False"),
        ({"upper_limit": FLAGS[:, 0]}, {}, r"upper_limit has shape \(30,\)"),
        ({"completeness": np.ones(30)}, {}, "must be a function"),
        ({"completeness": lambda w: w[:, 0]}, {}, "chance from 0 to 1"),
        ({"completeness": lambda w: 0.5}, {}, r"gave shape \(\)"),
        ({"completeness": lambda w: w[:, 0] > 0}, {}, "is 0 for row 1"),
        ({"completeness": lambda w: stats.norm.cdf(w.sum(axis=1))}, {}, "at most 3"),
        ({"completeness": fades, "upper_limit": FLAGS}, {}, "limits in column 0"),
        (
            {"completeness": fades, "bounds": (np.where(np.arange(4), -np.inf, VALUES - 1), None)},
            {},
            "differ between rows",
        ),
        ({"projection": np.eye(4)}, {}, r"\(1, 4, d\)"),
        ({"projection": np.full((1, 4, 2), np.nan)}, {}, "projection of .* holds NaN"),
        ({"projection": np.eye(4, 5)[None]}, {}, "shows the true feature 4"),
        (
            {"projection": np.eye(4)[None]},
            {"background": "uniform"},
            "background cannot be combined with a projection",
        ),
        ({}, {"background": True}, "background must be one of"),
        ({}, {"background": "uniform", "fixed_weights": [0.5, 0.5]}, "leaves nothing"),
        ({}, {"error_scale": 0}, "error_scale must be"),
        ({}, {"shared_means": True, "covariance_type": "tied"}, "shared_means cannot be combined"),
        ({}, {"shared_means": True, "means_init": VALUES[:2]}, "must be equal"),
    ],
)
def test_refusals_name_the_cause(fields, parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Mixture(2, **parameters).fit(Measurements(VALUES, 0.1, **fields))


def test_other_refusals():
    with pytest.raises(ValueError, match="upper_limit=flags"):
        Mixture().fit(pd.DataFrame({"a": ["1.5", "<0.6", "2"]}))
    with pytest.raises(ValueError, match="needs errors to scale"):
        Mixture(error_scale="fit").fit(VALUES)
    with pytest.raises(ValueError, match="missing values in column 0"):
        Mixture().fit(Measurements(np.where(FLAGS, np.nan, VALUES), 0.1, completeness=fades))
    with pytest.raises(ValueError, match="y can have no covariates"):
        RegressionMixture().fit(VALUES, Measurements(VALUES[:, 0], 0.1, covariates=VALUES))
    with pytest.raises(ValueError, match="both an upper and a lower"):
        RegressionMixture().fit(
            None, Measurements(VALUES[:, 0], 0.1, upper_limit=FLAGS[:, 0], lower_limit=FLAGS[:, 0])
        )


def test_a_background_needs_bounds_behind_limits():
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(size=1500), rng.uniform(-6, 6, 1500)]
    fields = {"values": np.maximum(values, -3), "error_var": 0.01, "upper_limit": values < -3}
    with pytest.raises(ValueError, match="limits hide where the values of column 0 end"):
        Mixture(background="uniform").fit(Measurements(**fields))
    model = Mixture(background="uniform", random_state=0).fit(
        Measurements(**fields, bounds=(-6, None))
    )
    assert_allclose([model.background_weight_, model.covariances_.item()], [0.5, 1], rtol=0.1)
    assert_allclose(model.score_samples(Measurements([12], 0.01, bounds=(11, 13))), np.log(0.5))


def test_the_number_of_members_has_an_interval():
    model, X = fitted("cut-1d")
    share, error, low, high = model.interval(lambda m: m.selected_weights_[0], X)
    assert share == model.selected_weights_[0]
    assert_allclose([error, (high - low) / 3.92], (share * (1 - share) / len(X)) ** 0.5, rtol=0.1)
    with pytest.raises(TypeError, match="needs the training rows"):
        model.interval(lambda m: m.selected_weights_[0])
    model = fitted("limits-1d")[0]
    assert model.interval(lambda m: m.selected_weights_[0]) == model.interval(
        lambda m: m.weights_[0]
    )


def test_a_fixed_component_outside_the_window_is_named():
    with pytest.warns(UserWarning) as record:
        model = Mixture(2, fixed_means=[[-30], [0]], fixed_covariances=1).fit(cut_normal())
    assert any("hides too much of component 0" in str(warning.message) for warning in record)
    assert model.selected_weights_[1] > 0.99


def test_a_sharp_completeness_beside_a_wide_population():
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(0, 0.1, 2000), rng.normal(0, 30, 2000)]
    X = Measurements(
        values, 4e-4, completeness=lambda w: 0.1 + 0.9 * stats.norm.cdf(-w[:, 0] / 0.08)
    )
    model = Mixture(2, n_init=8, random_state=0).fit(X[rng.random(4000) < X.completeness(X.values)])
    assert (abs(model.means_) < 2.5 * model.standard_errors_["means"]).all()


def test_limits_alone_can_determine_a_population():
    rng = np.random.default_rng(0)
    values, thresholds = rng.normal(size=(2, 2000))
    model = Mixture().fit(
        Measurements(
            thresholds, 0, upper_limit=values < thresholds, lower_limit=values > thresholds
        )
    )
    assert (
        abs(model.covariances_.item() - 1)
        < 2.5 * model.standard_errors_["covariances"].item()
        < 0.3
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_population_wholly_behind_a_limit_is_named(seed):
    values = np.random.default_rng(seed).normal(np.repeat([-6, 3], [200, 300]))
    with pytest.warns(UserWarning, match="next to no observed value of column 0 in component 0"):
        Mixture(2, n_init=8, random_state=0).fit(
            Measurements(np.maximum(values, 0), 0.04, upper_limit=values < 0)
        )


def test_what_projections_cannot_show():
    with pytest.raises(ValueError, match="some combination of the true features"):
        Mixture().fit(Measurements(VALUES[:, :2], 0.25, projection=[[[1, 1, 0], [0, 0, 1]]]))
    sky = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 3, 3)))[0][:, :2]
    with pytest.warns(UserWarning, match="held at 1"):
        model = Mixture(error_scale="fit").fit(Measurements(VALUES[:, :2], 0.01, projection=sky))
    assert model.condition([1, np.nan, np.nan], sample_error_var=0.1).means_.shape == (1, 2)


def test_a_level_that_is_wholly_censored_is_separated():
    X, y = VALUES[:, :1] > 0.5, VALUES[:, 1] - 20 * (VALUES[:, 0] > 0.5)
    with pytest.warns(UserWarning, match="separation"):
        RegressionMixture().fit(X, Measurements(np.maximum(y, -5), 0, upper_limit=y < -5))


def test_a_selected_share_has_its_interval_beside_a_component_that_ran_away():
    rng = np.random.default_rng(0)
    values = np.r_[rng.exponential(1, 700), rng.normal(2, 0.1, 300)]
    X = Measurements.from_std(values[values < 4], 0.05, bounds=(0, 4))
    with pytest.warns(UserWarning, match="hides too much"):
        model = Mixture(2, random_state=0).fit(X)
    share, _, low, high = model.interval(lambda m: m.selected_weights_[1], X)
    binomial = 1.96 * np.sqrt(share * (1 - share) / len(X))
    assert binomial < share - low < 1.5 * binomial
    assert binomial < high - share < 1.5 * binomial
