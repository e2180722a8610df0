"""`MinimumAgeModel` against SciPy and IsoplotR, and with each of the shared tools."""

import json
import pickle

import joblib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import reference_cases
import skops.io
from numpy.testing import assert_allclose, assert_equal
from scipy import integrate, optimize, special, stats
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from hetmix_sklearn import AttachErrors, Measurements, MinimumAgeModel, RegressionMixture, plot
from hetmix_sklearn._engine.core.block import Block
from hetmix_sklearn._models.minimum_age.likelihood import Grains, GrainTerms

KEYS = ["minimum", "share", "mean", "std"]
both_models = pytest.mark.parametrize("free_mean", [False, True])


def grains(share=0.3, mean=3.0, std=0.6, n=60, seed=0):
    """Values whose minimum is 3, and their errors."""
    rng = np.random.default_rng(seed)
    above = stats.truncnorm.rvs((3 - mean) / std, np.inf, mean, std, n, random_state=rng)
    errors = rng.uniform(0.05, 0.15, n)
    return rng.normal(np.where(rng.random(n) < share, 3, above), errors), errors


def fit(values, errors, **parameters):
    return MinimumAgeModel(random_state=0, **parameters).fit(values, sample_error_var=errors**2)


def estimates(model):
    return np.array([getattr(model, f"{key}_") for key in KEYS])


def by_quadrature(values, errors, minimum, share, mean, std):
    rest = stats.truncnorm((minimum - mean) / std, np.inf, mean, std)
    true = np.linspace(minimum + 1e-13, mean + 10 * std, 4001)[:, None]
    above = integrate.simpson(rest.pdf(true) * stats.norm.pdf(values, true, errors), true, axis=0)
    return np.log(share * stats.norm.pdf(values, minimum, errors) + (1 - share) * above).sum()


def by_galbraith(values, errors, minimum, share, mean, std):
    """The closed form, in the paper's parameters."""
    variance = 1 / (1 / std**2 + 1 / errors**2)
    centre = variance * (mean / std**2 + values / errors**2)
    total = std**2 + errors**2
    at = -np.square((values - minimum) / errors) / 2 - np.log(errors)
    above = -((values - mean) ** 2 / total + np.log(total)) / 2
    above += special.log_ndtr((centre - minimum) / np.sqrt(variance))
    above -= special.log_ndtr((mean - minimum) / std)
    return np.sum(
        np.logaddexp(np.log(share) + at, np.log1p(-share) + above) - np.log(2 * np.pi) / 2
    )


def highest(values, errors, free_mean, minimum=None, n_starts=12):
    """The best log-likelihood of random starts, with the minimum free or held."""

    def loss(x):
        mean = x[3] if free_mean else x[0]
        return -by_galbraith(values, errors, x[0], x[1], mean, x[2])

    span = values.min() - 1, values.max()
    bounds = [span if minimum is None else (minimum, minimum), (1e-9, 1 - 1e-9), (1e-3, 5), span]
    rng = np.random.default_rng(0)
    losses = []
    for quantile in np.linspace(0, 0.8, n_starts) ** 2:
        place = np.quantile(values, quantile) if minimum is None else minimum
        start = place, rng.random(), rng.uniform(0.05, 1), rng.choice(values)
        losses.append(optimize.minimize(loss, start, bounds=bounds).fun)
    return -min(losses)


def differences(function, x, step):
    moves = step * np.eye(len(x))
    return np.array([function(x + move) - function(x - move) for move in moves]) / (2 * step)


@pytest.fixture(scope="module")
def X():
    return Measurements.from_std(*grains())


@pytest.fixture(scope="module")
def model(X):
    return MinimumAgeModel(n_bootstrap=20, random_state=0).fit(X)


@pytest.mark.parametrize("params", [[3.1, 0.2, 0.5], [2.9, 0.7, 0.4, 1.5], [3, 0.1, 0.9, -1]])
def test_the_likelihood_and_its_gradient_are_those_of_quadrature(params):
    values, errors = grains(n=20)

    def naive(x):
        mean = x[0] + x[2] * x[3:].sum()
        return by_quadrature(values, errors, x[0], x[1], mean, x[2])

    params = np.array(params)
    block = Block(Grains(values[None], errors[None]), np.zeros((1, 20)), np.ones((1, 20)))
    terms = GrainTerms(params[None, None], block)
    assert_allclose(terms.log_density.sum() - 10 * np.log(2 * np.pi), naive(params), rtol=1e-7)
    gradient = terms.sums(np.ones((1, 1, 20))).score[0, 0]
    assert_allclose(gradient, differences(naive, params, 1e-5), rtol=1e-5)


@both_models
def test_the_information_is_that_of_finite_differences(free_mean):
    values, errors = grains(mean=3.8)
    model = fit(values, errors, free_mean=free_mean)
    assert_allclose(model.log_likelihood_, by_quadrature(values, errors, *estimates(model)))
    names = model.parameter_names_.tolist()
    assert names == [key for key in KEYS if free_mean or key != "mean"]

    def naive(x):
        return by_galbraith(values, errors, **{"mean": x[0]} | dict(zip(names, x, strict=True)))

    top = np.array([getattr(model, f"{name}_") for name in names])
    hessian = differences(lambda x: differences(naive, x, 1e-5), top, 1e-5)
    assert_allclose(model.information_matrix_, -hessian, rtol=1e-4, atol=1e-2)
    found = [model.standard_errors_[name] for name in names]
    assert_allclose(found, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=1e-3)


def sample(kind, seed):
    share = {"concordant": 1, "none at the minimum": 0}.get(kind, 0.3)
    values, errors = grains(share, mean=3.5, seed=seed)
    if kind == "low outlier":
        values[0] = 2
    return values, errors


@pytest.mark.filterwarnings("ignore::UserWarning")
@both_models
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["plain", "low outlier", "concordant", "none at the minimum"])
def test_the_fit_is_the_highest_maximum(kind, seed, free_mean):
    values, errors = sample(kind, seed)
    model = fit(values, errors, free_mean=free_mean, compute_standard_errors=False)
    assert model.converged_
    assert model.log_likelihood_ > highest(values, errors, free_mean) - 1e-3


@both_models
def test_concordant_grains_give_their_weighted_mean(free_mean):
    values, errors = grains(share=1)
    errors *= 2
    with pytest.warns(UserWarning, match="explain all of the scatter"):
        model = fit(values, errors, free_mean=free_mean)
    assert list(model.diagnostics_) == ["one_age"]
    mean = np.average(values, weights=errors**-2)
    error = np.sum(errors**-2) ** -0.5
    assert_allclose(model.minimum_, mean, atol=0.01 * error)
    X = Measurements.from_std(values, errors)
    low, high = model.confidence_intervals(X, parameters=["minimum"])["minimum"]
    # A lower minimum with some spread fits too, but no spread helps a higher one.
    assert low < mean - 3 * error
    assert_allclose(high, mean + 1.96 * error, atol=0.02 * error)


def test_the_profile_of_a_lower_maximum_finds_its_way_past_the_highest():
    n_with_rivals = 0
    for seed in range(12):
        X = Measurements.from_std(*grains(std=0.5, seed=seed))
        model = MinimumAgeModel(random_state=0).fit(X)
        n_with_rivals += "rival" in model.summary().concerns
        assert np.isfinite(model.confidence_intervals(X, parameters=["minimum"])["minimum"]).all()
    assert n_with_rivals


def test_the_interval_without_rows_is_as_long_as_the_profile(model, X):
    (wald,) = np.diff(model.confidence_intervals()["minimum"])
    (profile,) = np.diff(model.confidence_intervals(X)["minimum"])
    assert wald > 1.1 * 2 * 1.96 * model.standard_errors_["minimum"]
    assert_allclose(wald, profile, rtol=0.05)


@both_models
def test_the_profile_interval_ends_where_the_likelihood_has_fallen(free_mean):
    values, errors = grains(mean=3 + 0.8 * free_mean)
    model = fit(values, errors, free_mean=free_mean)
    ends = model.confidence_intervals(values, sample_error_var=errors**2, robust=False)["minimum"]
    falls = [model.log_likelihood_ - highest(values, errors, free_mean, end) for end in ends]
    assert_allclose(falls, stats.chi2.ppf(0.95, 1) / 2, atol=0.01)


@both_models
def test_the_real_grains_give_what_isoplotr_does(free_mean):
    jobs = json.loads(reference_cases._path("real_jobs.json").read_text())
    expected = jobs["cases"]["minimum_age"][f"mam{3 + free_mean}_sigmab_0.1"]
    rows = reference_cases.table("cueva_anton_ca1")
    X = Measurements.from_std(np.log(rows["de"]), rows["se"] / rows["de"])
    model = MinimumAgeModel(known_spread=0.1, free_mean=free_mean, random_state=0).fit(X)
    wanted = np.log(expected["min_age"]), expected["p"], expected["mu_log"], expected["sigma"]
    assert_allclose(estimates(model), wanted, atol=1e-5)
    assert_allclose(model.log_likelihood_, expected["loglik"], atol=1e-6)
    if not free_mean:
        age = model.interval(lambda m: np.exp(m.minimum_), X, robust=False)
        assert_allclose([age.low, age.high], expected["ci95"], rtol=1e-4)
        assert "Try free_mean=True" in " ".join(model.summary().concerns.values())


def test_a_known_spread_is_added_to_the_errors():
    values, errors = grains()
    model = fit(values, errors, known_spread=0.1)
    wider = fit(values, np.hypot(errors, 0.1))
    assert_allclose(estimates(model), estimates(wider), atol=1e-4)
    assert_allclose(60 * model.score(values, sample_error_var=errors**2), wider.log_likelihood_)
    exact = MinimumAgeModel(known_spread=0.1).fit(values[:, None])
    assert_allclose(estimates(exact), estimates(fit(values, np.full(60, 0.1))), atol=1e-4)


def test_tables_gaps_and_units_change_nothing(model):
    values, errors = grains()
    table = pd.DataFrame({"se": np.r_[errors, np.nan], "dose": np.r_[values, np.nan]})
    attached = make_pipeline(AttachErrors("dose", std="se"), MinimumAgeModel()).fit(table)[-1]
    plain = MinimumAgeModel().fit(table[["dose"]], sample_error_var=table["se"] ** 2)
    for other in attached, plain:
        assert other.feature_names_in_.tolist() == ["dose"] and other.n_samples_ == 60
        assert_allclose(estimates(other), estimates(model), atol=1e-4)
    scaled = fit(1e6 * values, 1e6 * errors)
    assert_allclose(estimates(scaled) / [1e6, 1, 1e6, 1e6], estimates(model), atol=1e-4)


def test_weights_count_copies(X):
    copies = np.arange(60) % 3
    weighted = MinimumAgeModel().fit(X, sample_weight=copies)
    repeated = fit(*np.repeat(grains(), copies, axis=1))
    assert_allclose(estimates(weighted), estimates(repeated), atol=1e-4)
    assert_allclose(weighted.information_matrix_, repeated.information_matrix_, rtol=1e-3)


def test_a_warm_start_stays_at_the_maximum(X):
    model = MinimumAgeModel(warm_start=True).fit(X)
    before = estimates(model)
    assert_allclose(estimates(model.fit(X)), before, atol=1e-4)
    assert model.local_maxima_["count"].tolist() == [1]


def test_the_marginal_is_the_cut_mixture():
    model = fit(*grains(mean=3.8), free_mean=True)
    minimum, share, mean, std = estimates(model)
    rest = stats.truncnorm((minimum - mean) / std, np.inf, mean, std)
    x = np.array([2, minimum, 3.5, 5])
    assert_allclose(model.marginal().cdf(x), share * (x >= minimum) + (1 - share) * rest.cdf(x))


def test_the_summary(model, X):
    summary = model.summary(X)
    assert summary.title == "MinimumAgeModel: 3 parameters"
    assert_allclose(summary.table["estimate"], [model.minimum_, model.share_, model.std_])
    for page in repr(summary), summary._repr_html_(), summary.to_latex():
        assert "share at the minimum" in page


@pytest.mark.parametrize("kind", ["nonparametric", "parametric"])
def test_the_bootstrap_agrees_with_the_information(kind):
    model = fit(*grains(0.5, 4, 0.4, n=150), free_mean=True, n_bootstrap=40, bootstrap=kind)
    assert model.bootstrap_n_failed_ == 0
    intervals = model.confidence_intervals(method="bootstrap")
    for key, estimate in zip(KEYS, estimates(model), strict=True):
        assert 2 / 3 < model.bootstrap_standard_errors_[key] / model.standard_errors_[key] < 3 / 2
        assert intervals[key][0] < estimate < intervals[key][1]


def test_a_saved_model_answers_as_before(model, X, tmp_path):
    stored = skops.io.dumps(model)
    trusted = ["hetmix_sklearn.MinimumAgeModel"]
    assert b"_minimum_age" not in pickle.dumps(model)
    for loaded in (
        pickle.loads(pickle.dumps(model)),
        joblib.load(joblib.dump(model, tmp_path / "model")[0], mmap_mode="r"),
        skops.io.loads(stored, trusted=trusted),
    ):
        assert loaded.score(X) == model.score(X)
        assert_equal(loaded.bootstrap_samples_, model.bootstrap_samples_)
        assert repr(loaded.summary(X)) == repr(model.summary(X))


@pytest.fixture
def figures():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_the_checks_of_fit_tell_a_wrong_shape_from_the_right_one(figures):
    X = Measurements.from_std(*grains(0.1, 4.5, 0.2, n=200))
    for free_mean in False, True:
        model = MinimumAgeModel(free_mean=free_mean, random_state=0).fit(X)
        display = plot.FitCheckDisplay.from_estimator(model, X, kind="value")
        assert (display.distances_.max() < display.limit_) == free_mean
        assert ("does not match" not in repr(model.summary())) == free_mean


@both_models
def test_the_radial_plot_has_a_ray_for_each_place(free_mean, figures):
    X = Measurements.from_std(*grains(mean=3.8))
    model = MinimumAgeModel(free_mean=free_mean, random_state=0).fit(X)
    display = plot.RadialDisplay.from_estimator(model, X, transform=np.exp)
    places = {"minimum": model.minimum_} | ({"mean": model.mean_} if free_mean else {})
    legend = [text.get_text() for text in display.ax_.get_legend().get_texts()]
    assert legend[:-1] == [f"{name}: {np.exp(place):.3g}" for name, place in places.items()]
    ends = np.array([ray.get_xydata()[1] for ray in display.ax_.lines[: len(places)]])
    assert_allclose(display.centre + ends[:, 1] / ends[:, 0], list(places.values()))
    line = RegressionMixture().fit(X.values, np.sin(X.values[:, 0]))
    with pytest.raises(TypeError, match="got RegressionMixture"):
        plot.RadialDisplay.from_estimator(line, X)


@pytest.mark.parametrize(
    ("parameters", "X", "message"),
    [
        ({}, Measurements(np.eye(5, 2), 0.1), "one feature, but X has 2"),
        ({}, np.arange(5.0)[:, None], "Row 0 has no error.*sample_error_var"),
        ({}, Measurements(np.arange(3.0), [1, 0, 1]), "Row 1 has no error"),
        ({}, Measurements(np.arange(3.0), 1, upper_limit=[True, False, False]), "upper_limit"),
        ({"known_spread": -1}, Measurements(np.arange(5.0), 1), "known_spread must be"),
        ({"free_mean": "yes"}, Measurements(np.arange(5.0), 1), "free_mean must be"),
    ],
)
def test_bad_input_is_named(parameters, X, message):
    with pytest.raises(ValueError, match=message):
        MinimumAgeModel(**parameters).fit(X)


class OnTheFirstColumn(MinimumAgeModel):
    """scikit-learn's checks pass tables of several columns, and have no tag for taking one."""

    def _read(self, X, y, keywords, fitted):
        if super()._read(X, y, keywords, fitted).X.n_true > 1:
            X = np.asarray(X)[:, :1]
        return super()._read(X, y, keywords, fitted)


# The checks fit noise and tiny tables, about which the estimator rightly warns.
@pytest.mark.filterwarnings("ignore::UserWarning")
@parametrize_with_checks([OnTheFirstColumn(known_spread=0.1)])
def test_scikit_learn_checks(estimator, check):
    if check.func.__name__.startswith("check_n_features_in"):
        # These two count the columns, and so meet the refusal.
        with pytest.raises(ValueError, match="takes one feature"):
            check(MinimumAgeModel(known_spread=0.1))
    else:
        check(estimator)
