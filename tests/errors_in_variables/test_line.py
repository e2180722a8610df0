"""`ErrorsInVariablesRegression` against its likelihood written out, and other tools' results."""

import astropy.units as u
import naive_line as naive
import numpy as np
import pandas as pd
import pytest
from naive import locate
from naive_line import LINES, fitted, line
from numpy.testing import assert_allclose
from reference_cases import dwarfs, reference, table
from scipy import optimize, stats
from scipy.special import softmax

from hetmix_sklearn import ErrorsInVariablesRegression as Line
from hetmix_sklearn import Measurements, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", LINES)
def test_the_likelihood_its_maximum_and_its_curvature(name):
    model, data = fitted(name)
    both, alone = naive.log_likelihoods(model, data)
    assert model.diagnostics_ == {}
    assert model.n_parameters_ == len(model.parameter_names_)
    assert_allclose(model.log_likelihood_, both.sum(), rtol=0, atol=1e-8 * len(both))
    assert_allclose(model.score(**data), (both - alone).mean(), atol=1e-8)
    assert_allclose(model.bic(**data), model.n_parameters_ * np.log(len(both)) - 2 * both.sum())

    # Along a direction of one standard error, the slope is 0 and the curvature 1.
    root, step = np.linalg.cholesky(model.parameter_covariance_), 0.02
    for direction in np.random.default_rng(0).normal(size=(3, len(root))):
        move = step * root @ direction / np.linalg.norm(direction)
        up, down = (
            naive.log_likelihoods(model, data, naive.moved(model, m))[0].sum()
            for m in (move, -move)
        )
        assert abs(up - down) / (2 * step) < 2e-3
        assert_allclose((2 * both.sum() - up - down) / step**2, 1, rtol=1e-3)


@pytest.mark.parametrize("name", ["gamma-all", "negative_binomial", "no intercept", "target"])
def test_the_curvature_away_from_the_maximum_and_the_sandwich(name):
    case = LINES[name].rows(slice(100))
    with pytest.warns(UserWarning):
        model = case.fit(n_init=1, max_iter=1)

    def heights(steps):
        return naive.log_likelihoods(model, case.data, naive.moved(model, steps))[0]

    movable = np.array(["weights" not in label for label in model.parameter_names_])
    for direction in np.random.default_rng(0).normal(size=(3, len(movable))) * movable:
        bend = 2 * heights(0 * direction) - heights(2e-4 * direction) - heights(-2e-4 * direction)
        assert_allclose(
            direction @ model.information_matrix_ @ direction, bend.sum() / 4e-8, rtol=1e-4
        )

    case = LINES[name].rows(slice(150))
    model = case.fit(n_components=1)
    covariance, p = model.parameter_covariance_, model.n_parameters_
    scores = np.array([heights(h) - heights(-h) for h in 1e-5 * np.eye(p)]) / 2e-5
    expected = np.sqrt(np.diag(covariance @ scores @ scores.T @ covariance) * 150 / (150 - p))
    found = [
        model.robust_standard_errors_[key][at] for key, at in map(locate, model.parameter_names_)
    ]
    assert_allclose(found, expected, rtol=1e-4)


@pytest.mark.parametrize("name", ["gaussian-all", "poisson-all", "trials", "gamma", "limits"])
def test_predictions_are_means_given_the_measured_values(name):
    model, data = fitted(name)
    of_w, mean, variance = naive.given_covariates(
        model, data | {"y": None}, naive.parameters(model)
    )
    t = np.linspace(-8, 8, 81)
    eta = mean[..., None] + np.sqrt(variance)[..., None] * t
    law, arguments = naive.response(
        model.family, eta, 1, np.reshape(data.get("trials", 1), (-1, 1, 1))
    )
    expected = np.vecdot(softmax(of_w, axis=1), law.mean(*arguments) @ softmax(-(t**2) / 2))
    assert_allclose(
        model.predict(**{k: v for k, v in data.items() if k != "y"}), expected, rtol=1e-7, atol=1e-9
    )


def test_the_baseline_risk_regression():
    expected, rows = reference("bcg_baseline_risk"), table("bcg_baseline_risk")
    model = Line(random_state=0).fit(
        Measurements(rows["x"], rows["var_x"]), Measurements(rows["y"], rows["var_y"])
    )
    found = model.intercept_, *model.coef_, model.dispersion_, model.log_likelihood_
    assert_allclose(
        found,
        [*expected["intercept_slope"], expected["residual_variance"], expected["loglik"]],
        atol=1e-5,
    )
    assert_allclose(model.standard_errors_["coef"], expected["slope_se"], rtol=0.02)


def test_the_logistic_regression_on_bilirubin():
    expected, rows = reference("pbc_logistic"), table("pbc_bilirubin")
    model = Line(2, family="binomial", random_state=0).fit(
        Measurements(rows["w"], rows["var_w"]), rows["y"]
    )
    full, errors = expected["full_ml"], model.standard_errors_
    assert_allclose(
        [model.intercept_, *model.coef_, model.log_likelihood_],
        [*full["coef"], full["loglik_w_and_y"]],
        atol=1e-4,
    )
    assert_allclose([errors["intercept"], *errors["coef"]], full["se"], rtol=1e-3)
    assert_allclose(
        [model.means_.ravel(), model.covariances_.ravel() ** 0.5],
        [full["x_means"], full["x_stds"]],
        atol=1e-4,
    )
    assert_allclose(
        [model.uncorrected_intercept_, *model.uncorrected_coef_],
        expected["naive"]["coef"],
        atol=1e-4,
    )


def test_the_dwarf_galaxies_line_with_limits():
    expected = reference("dwarfs_line_with_limits")["reference"]
    model = Line(1, target="vlos_sigma").fit(dwarfs())
    found, errors = [model.intercept_, *model.coef_, model.scatter_], model.standard_errors_
    assert_allclose(
        [*found, model.log_likelihood_],
        [expected[k] for k in ("intercept", "slope", "scatter", "loglik")],
        atol=1e-6,
    )
    assert_allclose(
        [errors["intercept"], *errors["coef"], errors["scatter"]],
        expected["standard_errors"][:3],
        rtol=1e-3,
    )


def arsenate():
    rows = table("arsenate")
    return Measurements.from_std(rows["aas"], rows["seaas"]), Measurements.from_std(
        rows["aes"], rows["seaes"]
    )


def test_yorks_line():
    york = reference("arsenate_york")["york_IsoplotR_6.6"]
    model = Line(scatter=0, random_state=0).fit(*arsenate())
    for found, (expected, error) in (model.intercept_, york["a"]), (model.coef_[0], york["b"]):
        assert abs(found - expected) < error / 2


@pytest.mark.parametrize("widest", [10, 2000, 1e5])
def test_a_precise_isochron_is_yorks_line(widest):
    """Where x spreads far beyond its errors its distribution says nothing, as York has it."""
    rng, true = np.random.default_rng(0), np.geomspace(0.1, widest, 8)
    stds = np.c_[1e-3 * true, np.full(8, 1e-5)]
    errors = Measurements.from_std(stds, stds, rng.uniform(0, 0.9, 8)).error_var
    noise = np.vecdot(np.linalg.cholesky(errors), rng.normal(size=(8, 1, 2)))
    values, units = np.c_[true, 0.7 + 0.01 * true] + noise, np.array([1e-5, 1e-5])
    model = Line(1, scatter=0, target=1).fit(data := Measurements(values, errors))

    def residuals(theta):
        intercept, slope = [0.7, 0.01] + units * theta
        normal = np.array([-slope, 1])
        return (values @ normal - intercept) / np.sqrt(errors @ normal @ normal)

    york = optimize.least_squares(residuals, [1, 1], jac="3-point")
    expected = np.sqrt(np.diag(np.linalg.inv(york.jac.T @ york.jac))) * units
    gaps = np.r_[model.intercept_, model.coef_] - [0.7, 0.01] - york.x * units
    assert_allclose(gaps / expected, 0, atol=0.02)
    found = model.standard_errors_["intercept"], *model.standard_errors_["coef"]
    assert_allclose(found, expected, rtol=0.01)
    assert model.confidence_intervals(data)["scatter"].tolist() == [0, 0]


def test_a_fixed_scatter_above_the_best_one_holds():
    data = line("gaussian", "y errors", scatter=0, n=50).data
    model = Line(1, scatter=0.5).fit(**data)
    assert_allclose(model.scatter_, 0.5)
    assert_allclose(model.log_likelihood_, naive.log_likelihoods(model, data)[0].sum())
    with_units = Measurements(data["y"].values * u.s, data["y"].error_var)
    assert_allclose(Line(1, scatter=500 * u.ms).fit(data["X"], with_units).coef_, model.coef_)


def test_one_level_without_events_leaves_the_other_coefficients():
    rng = np.random.default_rng(0)
    true, levels = rng.normal(size=400), rng.integers(4, size=400)
    y = (rng.logistic(true) > 0) & (levels != 2)
    X = Measurements(np.c_[rng.normal(true, 0.5), np.eye(4)[levels, 1:]], [[0.25, 0, 0, 0]])
    with pytest.warns(UserWarning, match="separation in column 2:"):
        model = Line(1, family="binomial").fit(X, y)
    assert np.isnan(model.standard_errors_["coef"]).tolist() == [False, False, True, False]


@pytest.mark.parametrize("family", naive.FAMILIES)
def test_without_errors_it_is_the_ordinary_glm(family):
    data = LINES[f"{family}-all"].data
    data = data | {"X": np.nan_to_num(data["X"].values)}
    model, plain = Line(family=family).fit(**data), RegressionMixture(family=family).fit(**data)
    assert (model.n_components_, model.means_.shape) == (1, (1, 0))
    assert_allclose(model.log_likelihood_, plain.log_likelihood_, atol=1e-5)
    assert_allclose(model.uncorrected_coef_, model.coef_, atol=1e-4)
    found, expected = (each.confidence_intervals(**data) for each in (model, plain))
    for key in "intercept", "coef", "dispersion":
        errors = plain.standard_errors_[key][0]
        assert_allclose(model.standard_errors_[key], errors, rtol=1e-3)
        assert_allclose(found[key], expected[key][0], atol=2e-3 * errors.max())
    assert_allclose(
        model.predict(data["X"], offset=0), plain.predict(data["X"], offset=0), rtol=1e-4, atol=1e-6
    )


def test_two_distinct_populations_get_two_components():
    case = LINES["poisson"]
    criteria = [
        case.fit(n_components=k, compute_standard_errors=False).bic(**case.data) for k in (1, 2)
    ]
    model = case.fit(n_components="auto")
    assert model.n_components_ == 2
    assert_allclose(model.bic(**case.data), min(criteria))
    assert np.isfinite(model.confidence_intervals(**case.data, parameters=["coef"])["coef"]).all()
    assert model.set_params(warm_start=True).fit(**case.rows(slice(30)).data).n_components_ == 2


def test_the_profile_of_the_scatter_is_that_of_refits_and_may_start_at_zero():
    case = line("gaussian", "y errors", scatter=0.05, n_components=2, seed=1)
    model = case.fit(scatter=None)
    low, high = model.confidence_intervals(**case.data, parameters=["scatter"], robust=False)[
        "scatter"
    ]
    assert low == 0
    assert 3.8 < 2 * (model.log_likelihood_ - case.fit(scatter=high).log_likelihood_) < 4.1
    assert_allclose(
        model.interval(lambda m: m.scatter_, **case.data, robust=False).high, high, rtol=1e-2
    )


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("seed", range(3))
def test_a_slope_that_the_errors_leave_undetermined(family, seed):
    rng = np.random.default_rng(seed)
    X, (law, arguments) = (
        Measurements(rng.normal(2, 1, 150), 1),
        naive.response(family, np.zeros(150), 1),
    )
    y = law.rvs(*arguments, random_state=rng)
    with pytest.warns(UserWarning) as record:
        model = Line(family=family, random_state=0).fit(X, y)
    assert ["The slope is not determined" in str(warning.message) for warning in record] == [True]
    assert np.isnan(model.standard_errors_["coef"]).all()
    for rows in (), (X, y):
        assert model.confidence_intervals(*rows, parameters=["coef"])["coef"].tolist() == [
            [-np.inf, np.inf]
        ]
    assert model.interval(lambda m: 2 * m.coef_[0])[2:] == (-np.inf, np.inf)
    assert abs(model.predict(X).mean() - y.mean()) < 0.1


def test_two_covariates_whose_true_values_are_one():
    rng = np.random.default_rng(0)
    true = rng.normal(size=(400, 1))
    with pytest.warns(UserWarning, match="alone or combined with the others"):
        Line(random_state=0).fit(
            Measurements(rng.normal(true, 0.5, (400, 2)), 0.25), rng.normal(true[:, 0], 0.3)
        )


def test_separation_leaves_one_limit():
    w = np.r_[-3:-1:15j, 1:3:15j]
    with pytest.warns(UserWarning, match="separation"):
        model = Line(1, family="binomial").fit(X := Measurements(w, 0.01), w > 0)
    low, high = model.confidence_intervals(X, w > 0, parameters=["coef"])["coef"][0]
    assert 0.5 < low < 5
    assert high == np.inf


def test_collinear_exact_covariates():
    X, y = LINES["trials"].data["X"], LINES["gaussian"].data["y"]
    values, errors = X.values, np.einsum("naa->na", X.error_var)
    expected = Line(1).fit(Measurements(values, errors), y)
    twice = Measurements(np.c_[values, 1 - values[:, 1]], np.pad(errors, [(0, 0), (0, 1)]))
    with pytest.warns(UserWarning, match="collinear columns: the intercept, column 1"):
        model = Line(1).fit(twice, y)
    for other in model, Line(1, fit_intercept=False).fit(twice, y):
        assert_allclose(
            other.predict(twice), expected.predict(Measurements(values, errors)), atol=1e-4
        )
        assert_allclose(
            other.standard_errors_["coef"][0], expected.standard_errors_["coef"][0], rtol=1e-3
        )


@pytest.mark.parametrize("name", ["limits", "trials", "gamma", "target"])
@pytest.mark.parametrize("bootstrap", ["nonparametric", "parametric"])
def test_the_bootstrap_agrees_with_louis(name, bootstrap):
    model = LINES[name].fit(n_bootstrap=50, bootstrap=bootstrap, bootstrap_n_init=1)
    errors = model.standard_errors_["coef"]
    assert_allclose(model.bootstrap_standard_errors_["coef"], errors, rtol=0.35)
    assert (abs(model.bootstrap_samples_["coef"].mean(axis=0) - model.coef_) < 0.6 * errors).all()


@pytest.mark.parametrize("name", ["poisson-all", "target"])
def test_weights_equal_repeated_rows_and_units_do_not_matter(name):
    case, (model, data) = LINES[name], fitted(name)
    weights = np.random.default_rng(0).integers(0, 3, len(data["X"]))
    weighted = case._replace(data=data | {"sample_weight": weights}).fit()
    repeated = case.rows(np.repeat(np.arange(len(weights)), weights)[::-1]).fit()
    assert_allclose(weighted.parameter_covariance_, repeated.parameter_covariance_, rtol=1e-6)

    X, factors = data["X"], np.array([1e-8, 1e5, 1, 1e3, 1])[: data["X"].shape[1]]
    flags = {side: getattr(X, side) for side in ("upper_limit", "lower_limit")}
    moved = Measurements(
        (X.values + 1e4) * factors, X.error_var * np.outer(factors, factors), **flags
    )
    other = case._replace(data=data | {"X": moved}).fit()
    assert_allclose(other.coef_ * factors[:4], model.coef_, rtol=1e-4)
    assert_allclose(
        other.standard_errors_["coef"] * factors[:4], model.standard_errors_["coef"], rtol=1e-3
    )


def test_the_summary_shows_the_uncorrected_slope_and_notices_overdispersion():
    model, data = fitted("negative_binomial")
    frame = model.summary(**data, parameters=["coef"]).to_frame()
    assert list(frame.index[:3]) == [
        ("all", "intercept"),
        ("all", "coef[x0]"),
        ("all", "overdispersion"),
    ]
    plain = RegressionMixture(family="negative_binomial").fit(data["X"].values, data["y"])
    assert_allclose(frame["uncorrected"].iloc[1], plain.coef_.item(), atol=1e-4)
    assert model.summary().concerns == {}
    assert "uncorrected" in repr(model.summary())
    y = stats.nbinom.rvs(0.5, 0.05, size=300, random_state=0)
    assert (
        " y. Look for outliers"
        in Line(2, family="poisson", random_state=0).fit(data["X"], y).summary().concerns["misfit"]
    )


FRAME = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=["a", "b", "y"])
NOISY, Y = Measurements(FRAME[["a", "b"]], [[0.01, 0]]), FRAME["y"]


@pytest.mark.parametrize(
    ("parameters", "X", "y", "message"),
    [
        ({}, NOISY, None, "name it in the parameter target"),
        ({"target": "a"}, NOISY, Y, "leave the argument y out"),
        ({"target": "z"}, NOISY, None, "no column of X"),
        ({"target": 0, "family": "poisson"}, NOISY, None, "target needs a y with errors"),
        ({"scatter": -1}, NOISY, Y, "scatter must be"),
        ({"scatter": 0, "family": "gamma"}, NOISY, Y**2, "family='gamma' has none"),
        ({"n_components": "many"}, NOISY, Y, "n_components must be"),
        ({"family": "poisson"}, NOISY, Y, "needs whole counts"),
        ({"family": "gamma"}, NOISY, Measurements(Y**2, 1), "y as Measurements"),
        ({"family": "gamma"}, Measurements(FRAME, 1, upper_limit=FRAME > 1), Y**2, "X with limits"),
        ({"family": "gamma"}, Measurements(FRAME, 1, bounds=(-9, 9)), Y**2, "X with bounds"),
        ({"family": "gamma"}, NOISY, Measurements(Y**2, 0, bounds=(0, 99)), "y with bounds"),
        (
            {"family": "gamma", "background": "uniform"},
            NOISY,
            Y**2,
            "background='uniform' applies only",
        ),
        ({"background": "flat"}, NOISY, Y, "background must be"),
        ({"spread_covariates": ["a"]}, NOISY, Y, "holds column 'a'. It must list exact"),
        ({}, Measurements(FRAME, 1, covariates=Y), Y, "cannot take X with covariates"),
        ({}, NOISY, Measurements(Y, 1, bounds=(0, 9)), "column 'y': .* outside the bounds"),
        ({"reml": True}, NOISY, Measurements(Y, 1, bounds=(-9, 9)), "reml=True needs"),
        ({}, Measurements(FRAME.where(FRAME < 1), [[1, 0, 1]]), Y, "'b' of X is exact"),
    ],
)
def test_refusals_name_the_cause(parameters, X, y, message):
    with pytest.raises(ValueError, match=message):
        Line(**parameters).fit(X, y)


def test_new_rows_must_be_like_the_old():
    model = Line(1).fit(NOISY, Y)
    with pytest.raises(ValueError, match=r"pass Measurements\(X, 0\)"):
        model.predict(FRAME[["a", "b"]])
    with pytest.raises(ValueError, match="'b' of X has errors, but was exact"):
        model.predict(Measurements(FRAME[["a", "b"]], 1))
    assert_allclose(
        model.predict(Measurements(FRAME[["a", "b"]], 0)),
        model.intercept_ + FRAME[["a", "b"]] @ model.coef_,
    )
    with pytest.raises(ValueError, match="ErrorsInVariablesRegression"):
        RegressionMixture().fit(NOISY, Y)
