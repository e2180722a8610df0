"""A line with limits in X, cuts, outliers, and spreads that follow its exact covariates."""

import pickle
from functools import cache

import naive_line as naive
import numpy as np
import pytest
from numpy.polynomial.legendre import leggauss
from numpy.testing import assert_allclose
from reference_cases import table
from scipy import stats
from scipy.special import expit, ndtr

from hetmix_sklearn import ErrorsInVariablesRegression as Line
from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

pytestmark = pytest.mark.filterwarnings("error")

X_LIMIT = -0.6
Y_LIMIT = 0.2
# The window in x and y. It lies within the outliers' range, so that they are flat in it.
LOW = np.array([-2.5, -1.0])
HIGH = np.array([3.0, 5.0])
NODES, WEIGHTS = leggauss(40)


def completeness(y):
    return ndtr((y[:, -1] - 0.5) / 0.8)


def draw(traits, n=150, seed=0):
    """The values (n, 2), their errors, the flags of upper limits, and a dummy."""
    rng = np.random.default_rng(seed)
    dummy = 1.0 * (rng.random(8 * n) < 0.5) * ("dummy" in traits)
    x = rng.normal(0.3 * dummy, 0.7 * np.exp(0.6 * dummy))
    stds = rng.uniform(0.15, 0.35, (len(x), 2))
    values = rng.normal(np.c_[x, rng.normal(1 + x + 0.4 * dummy, 0.4)], stds)
    if "background" in traits:
        off = rng.random(len(x)) < 0.25
        values[off] = rng.uniform(LOW, HIGH, (off.sum(), 2))
    kept = ((values > LOW) & (values < HIGH)).all(axis=1) | ("bounds" not in traits)
    if "completeness" in traits:
        kept &= rng.random(len(x)) < completeness(values)
    limits = np.array([X_LIMIT, Y_LIMIT])
    flags = (values < limits) & ["x limits" in traits, "y limits" in traits]
    return [each[kept][:n] for each in (np.where(flags, limits, values), stds, flags, dummy)]


def as_arguments(traits, values, stds, flags, dummy):
    p = 1 + ("dummy" in traits)
    of_x = {"upper_limit": np.c_[flags[:, 0], 0 * dummy][:, :p]}
    of_y = {"upper_limit": flags[:, 1]}
    if "bounds" in traits:
        of_x["bounds"] = [LOW[0], -np.inf][:p], [HIGH[0], np.inf][:p]
        of_y["bounds"] = LOW[1], HIGH[1]
    if "completeness" in traits:
        of_y["completeness"] = completeness
    columns = np.c_[values[:, 0], dummy][:, :p]
    X = Measurements.from_std(columns, np.c_[stds[:, 0], 0 * dummy][:, :p], **of_x)
    return X, Measurements.from_std(values[:, 1], stds[:, 1], **of_y)


def log_likelihood(traits, rows, params):
    """Integrate over each row's measured x by quadrature, and take y given that from SciPy."""
    values, stds, flags, dummy = rows
    low, high = (LOW, HIGH) if "bounds" in traits else np.array([[-7, -np.inf], [7, np.inf]])
    centred = (dummy - dummy.mean())[:, None]
    slope, effect = np.r_[params["coef"], 0][:2]
    weight = params["weights"][0]
    mean = params["means"].item() + np.sum(params.get("means_coef", 0)) * centred
    spread = params["covariances"].item() * np.exp(
        2 * np.sum(params.get("spread_coef", 0)) * centred
    )
    total = spread + stds[:, :1] ** 2
    left = slope**2 * (spread - spread**2 / total) + params["dispersion"] + stds[:, 1:] ** 2

    def on(end):
        half = (end - low[0]) / 2
        return low[0] + half * (NODES + 1), half * WEIGHTS

    def given(w):
        true = mean + spread / total * (w - mean)
        centre = params["intercept"] + slope * true + effect * dummy[:, None]
        return stats.norm.pdf(w, mean, np.sqrt(total)), centre

    def density(w):
        of_w, centre = given(w)
        below = ndtr((Y_LIMIT - centre) / left**0.5) - ndtr((low[1] - centre) / left**0.5)
        at = stats.norm.pdf(values[:, 1:], centre, left**0.5)
        return of_w * np.where(flags[:, 1:], below, at)

    nodes, lengths = on(X_LIMIT)
    found = weight * np.where(flags[:, 0], density(nodes) @ lengths, density(values[:, :1])[:, 0])
    if "background" in traits:
        flat = np.where(flags, [X_LIMIT, Y_LIMIT] - LOW, 1) / (HIGH - LOW)
        found += (1 - weight) * flat.prod(axis=1)
    chance = 1
    if "bounds" in traits:
        nodes, lengths = on(high[0])
        of_w, centre = given(nodes)
        inside = ndtr((high[1] - centre) / left**0.5) - ndtr((low[1] - centre) / left**0.5)
        chance = weight * (of_w * inside) @ lengths + 1 - weight
    if "completeness" in traits:
        variance = slope**2 * spread + params["dispersion"] + stds[:, 1:] ** 2
        chance = ndtr((given(mean)[1] - 0.5) / np.sqrt(variance + 0.8**2))[:, 0]
        found *= completeness(values)
    return np.log(found / chance).sum()


CASES = [
    ("x limits",),
    ("x limits", "y limits"),
    ("bounds",),
    ("completeness",),
    ("bounds", "background"),
    ("dummy",),
    ("dummy", "x limits", "completeness"),
    ("dummy", "x limits", "y limits", "bounds", "background"),
]


@cache
def fitted(traits):
    rows = draw(traits)
    X, y = as_arguments(traits, *rows)
    model = Line(
        1,
        background="uniform" if "background" in traits else None,
        spread_covariates=[1] if "dummy" in traits else None,
        random_state=0,
    )
    return model.fit(X, y), rows, X, y


@pytest.mark.parametrize("traits", CASES, ids=", ".join)
def test_the_likelihood_its_maximum_and_its_curvature(traits):
    model, rows, X, y = fitted(traits)
    height = log_likelihood(traits, rows, naive.parameters(model))
    # A completeness is tabulated near the rows, which gives each chance to about four digits.
    is_tabulated = "completeness" in traits
    assert_allclose(model.log_likelihood_, height, atol=len(X) * (2e-4 if is_tabulated else 1e-6))
    assert_allclose(model.aic(X, y), 2 * model.n_parameters_ - 2 * model.log_likelihood_)

    # Along a direction of one standard error, the slope is 0 and the curvature 1.
    root = np.linalg.cholesky(model.parameter_covariance_)
    step = 0.02
    for direction in np.random.default_rng(0).normal(size=(4, len(root))):
        move = step * root @ direction / np.linalg.norm(direction)
        up, down = (log_likelihood(traits, rows, naive.moved(model, m)) for m in (move, -move))
        assert abs(up - down) / (2 * step) < (2e-2 if is_tabulated else 5e-3)
        assert_allclose((2 * height - up - down) / step**2, 1, rtol=1e-2 if is_tabulated else 2e-3)


@pytest.mark.parametrize(
    "traits", [*CASES[1:5], ("background",), ("bounds", "completeness", "background")], ids=str
)
def test_one_component_is_the_joint_gaussian_mixture(traits):
    model, (values, stds, flags, _), X, y = fitted(traits)
    fields = {"bounds": (LOW, HIGH), "completeness": completeness}
    fields = {name: field for name, field in fields.items() if name in traits}
    both = Measurements.from_std(values, stds, upper_limit=flags, **fields)
    joint = HeteroscedasticGaussianMixture(background=model.background, random_state=0).fit(both)
    slope = joint.interval(
        lambda m: m.covariances_[0, 0, 1] / m.covariances_[0, 0, 0], robust=False
    )
    for line in model, Line(1, target=1, background=model.background, random_state=0).fit(both):
        assert_allclose(line.log_likelihood_, joint.log_likelihood_, atol=1e-2)
        assert_allclose(line.coef_, slope.estimate, atol=0.02 * slope.standard_error)
        assert_allclose(line.standard_errors_["coef"], slope.standard_error, rtol=0.01)
    if model.background:
        assert_allclose(model.predict_proba(X, y), joint.predict_proba(both), atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize("bootstrap", ["nonparametric", "parametric"])
def test_all_together_has_profiles_a_bootstrap_and_a_file(bootstrap):
    model, _, X, y = fitted(CASES[-1])
    error = model.standard_errors_["coef"][0]
    ends = model.confidence_intervals(X, y, parameters=["coef[0]"], robust=False)["coef"][0]
    assert_allclose(np.ptp(ends), 4 * error, rtol=0.2)
    again = Line(**model.get_params() | {"n_bootstrap": 30, "bootstrap": bootstrap}).fit(X, y)
    assert_allclose(again.bootstrap_standard_errors_["coef"][0], error, rtol=0.5)
    assert pickle.loads(pickle.dumps(model)).score(X, y) == model.score(X, y)
    assert b"hetmix_sklearn._" not in pickle.dumps(model)


def test_an_offset_moves_the_bounds_with_it():
    model, (values, stds, *_), X, _ = fitted(("bounds",))
    offset = np.linspace(0, 9, len(X))
    bounds = LOW[1] + offset, HIGH[1] + offset
    y = Measurements.from_std(values[:, 1] + offset, stds[:, 1], bounds=bounds)
    assert_allclose(Line(1).fit(X, y, offset=offset).coef_, model.coef_, rtol=1e-4)
    with pytest.raises(ValueError, match="offset cannot be combined with a completeness"):
        Line(1).fit(X, Measurements(y.values, 1, completeness=completeness), offset=offset)


def test_an_exact_column_is_modelled_if_it_has_limits_or_selects_rows():
    values, _, flags, _ = draw(("x limits",))
    w, y = values.T
    assert Line(1).fit(Measurements(w, 0, upper_limit=flags[:, 0]), y).means_.shape == (1, 1)
    assert Line(1).fit(Measurements(w, 0, completeness=completeness), y).means_.shape == (1, 1)
    assert Line(1).fit(Measurements(w, 0, bounds=(-1, 9)), y).means_.shape == (1, 0)


def test_a_blank_error_of_a_limit_in_x_is_the_typical_one():
    _, (values, stds, flags, _), _, y = fitted(("x limits",))
    limited = flags[:, 0]
    typical = np.quantile(stds[~limited, 0], 0.5, method="inverted_cdf")
    blank, filled = (
        Measurements.from_std(values[:, 0], np.where(limited, std, stds[:, 0]), upper_limit=limited)
        for std in (np.nan, typical)
    )
    model = Line(1).fit(blank, y)
    assert_allclose(model.predict(blank[limited]), Line(1).fit(filled, y).predict(filled[limited]))


def test_the_teaching_example_with_outliers():
    rows = table("line_with_outliers")
    values, stds = (np.c_[rows["x" + end], rows["y" + end]] for end in ("", "_err"))
    data = Measurements.from_std(values, stds, rows["rho"])
    plain = Line(target=1, random_state=0).fit(data)
    assert "background='uniform'" in plain.summary().concerns["few_rows"]
    assert not hasattr(plain, "predict_proba")
    model = Line(target=1, background="uniform", random_state=0).fit(data)
    assert 2.0 < model.coef_[0] < 2.6
    assert np.flatnonzero(model.predict_proba(data)[:, -1] > 0.5).tolist() == [1, 2, 3]


@pytest.mark.parametrize("x_std", [0, 0.1])
def test_outliers_are_named_only_if_they_decide_the_slope(x_std):
    rng = np.random.default_rng(0)
    x = np.sort(rng.normal(size=60))
    X = Measurements.from_std(rng.normal(x, x_std), x_std)
    y = rng.normal(x, 0.3)

    def concerns(rows):
        return Line(1).fit(X, y - 4 * np.isin(np.arange(60), rows)).summary().concerns

    assert concerns([]) == {}
    assert "without 3 rows" in concerns([57, 58, 59])["few_rows"]
    assert "few_rows" not in concerns([30])


def test_the_checks_look_at_the_distances_from_the_line():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    X = Measurements.from_std(rng.normal(x, 0.02), 0.02)
    misfit = Line(1).fit(X, x + 0.1 * rng.exponential(size=600)).summary().concerns["misfit"]
    assert "scatter of y about the line." in misfit
    for traits in CASES[2], CASES[-1]:
        assert "misfit" not in fitted(traits)[0].summary().concerns


@pytest.mark.parametrize("x_std", [0, 0.2])
def test_the_orthogonal_scatter_and_its_interval(x_std):
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    X = Measurements.from_std(rng.normal(x, x_std), x_std)
    y = rng.normal(2 * x, 1)
    model = Line(1).fit(X, y)
    assert_allclose(model.orthogonal_scatter_, model.scatter_ / np.hypot(1, model.coef_[0]))
    ends = model.confidence_intervals(X, y, parameters=["orthogonal_scatter"])
    _, error, *expected = model.interval(lambda m: m.orthogonal_scatter_, X, y)
    assert_allclose(ends["orthogonal_scatter"], expected, rtol=0.05)
    assert_allclose(model.standard_errors_["orthogonal_scatter"], error, rtol=1e-3)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_the_spread_follows_a_dummy_only_where_the_data_ask_for_it(family):
    rng = np.random.default_rng(0)
    dummy = rng.random(400) < 0.5
    for ratio in 1, 4:
        true = rng.normal(0, np.where(dummy, ratio, 1))
        y = rng.normal(true) if family == "gaussian" else rng.random(400) < expit(true)
        X = Measurements.from_std(np.c_[rng.normal(true, 0.7), 1e6 * dummy], [[0.7, 0]])
        model = Line(1, family=family, random_state=0).fit(X, y)
        assert hasattr(model, "spread_coef_") == (ratio > 1)
    low, high = model.confidence_intervals(X, y, parameters=["spread_coef"])["spread_coef"][0, 0]
    assert low < np.log(4) / 1e6 < high
    assert_allclose(model.aic(X, y), 2 * model.n_parameters_ - 2 * model.log_likelihood_)
    assert not hasattr(model.set_params(spread_covariates=None).fit(X, y), "spread_coef_")


@pytest.mark.parametrize("family", ["gaussian", "negative_binomial"])
def test_two_spreads_that_follow_two_covariates(family):
    case = naive.line(family, "exact", "gaps", d=2, n=200, n_components=1)
    with pytest.warns(UserWarning, match="did not converge"):
        model = case.fit(spread_covariates=[1, 2], n_init=1, max_iter=2)

    def height(steps):
        return naive.log_likelihoods(model, case.data, naive.moved(model, steps))[0].sum()

    directions = np.random.default_rng(0).normal(size=(3, model.n_parameters_))
    assert model.spread_coef_.all()
    assert_allclose(model.log_likelihood_, height(0 * directions[0]))
    for move in 2e-4 * directions:
        bend = 2 * height(0 * move) - height(move) - height(-move)
        assert_allclose(move @ model.information_matrix_ @ move, bend, rtol=1e-4)
