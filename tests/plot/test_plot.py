"""The displays: their numbers against SciPy, and what they put on the axes."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.pipeline import make_pipeline

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

plt = pytest.importorskip("matplotlib.pyplot")
plot = pytest.importorskip("hetmix_sklearn.plot")

# The first is not valid mathtext, so drawing it as such would raise.
NAMES = (r"$\oops$", "_x")
OF_ROWS = [
    plot.DensityDisplay,
    plot.EllipseDisplay,
    plot.ErrorDisplay,
    plot.DenoiseDisplay,
    plot.FitCheckDisplay,
    plot.RadialDisplay,
]


def mixture(n_components=2, **parameters):
    return HeteroscedasticGaussianMixture(n_components, n_init=4, random_state=0, **parameters)


def named(values):
    return np.rec.fromarrays(values.T, names=NAMES)


def legend(display):
    return " | ".join(text.get_text() for text in display.ax_.get_legend().get_texts())


@pytest.fixture(scope="module")
def X():
    """Two groups with correlated errors. Rows 0 to 9 lack one feature, and 10 to 14 the other."""
    rng = np.random.default_rng(0)
    errors = Measurements.from_std(np.zeros((300, 2)), rng.uniform(0.3, 1, (300, 2)), 0.6).error_var
    noise = np.linalg.cholesky(errors + np.eye(2)) @ rng.normal(size=(300, 2, 1))
    values = rng.choice([0, 6], (300, 1)) + noise[..., 0]
    values[:5, 0] = values[10:15, 1] = np.nan
    errors[5:10, 0, 0] = np.inf
    return Measurements(named(values), errors)


@pytest.fixture(scope="module")
def model(X):
    return mixture().fit(X)


@pytest.fixture(scope="module")
def bootstrapped(X):
    return mixture(n_bootstrap=30, bootstrap_n_init=0).fit(X)


@pytest.mark.parametrize("display_class", OF_ROWS)
def test_convention(display_class, model, X):
    display = display_class.from_estimator(model, X)
    display.figure_.draw_without_rendering()
    assert display.ax_.get_xlabel() and display.ax_.get_ylabel()
    first, ax = display.ax_, plt.subplots()[1]
    assert display.plot(ax).ax_ is ax and display.figure_ is ax.figure

    by_keyword = display_class.from_estimator(model, named(X.values), sample_error_var=X.error_var)
    for ours, theirs in zip(first.lines, by_keyword.ax_.lines, strict=True):
        assert_array_equal(ours.get_xydata(), theirs.get_xydata())
    with pytest.raises(ValueError, match="needs sample_error_var"):
        display_class.from_estimator(model, named(X.values))


def test_densities_match_scipy_and_integrate_to_one(model, X):
    display = plot.DensityDisplay.from_estimator(model, X, feature="_x")
    grid, means, variances = display.grid, model.means_[:, 1:], model.covariances_[:, 1, 1:]
    weights = model.weights_[:, None]
    assert_allclose(display.components, weights * stats.norm.pdf(grid, means, np.sqrt(variances)))
    errors = X.error_var[~np.isnan(X.values[:, 1]), 1, 1, None, None]
    each_row = weights * stats.norm.pdf(grid, means, np.sqrt(variances + errors))
    assert_allclose(display.broadened, each_row.sum(axis=1).mean(axis=0))
    for curve in display.components.sum(axis=0), display.broadened:
        assert np.trapezoid(curve, grid) == pytest.approx(1, abs=1e-3)
    assert display.histogram[0] @ np.diff(display.histogram[1]) == pytest.approx(1)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_louis_band_is_the_delta_method(kind, X):
    model = mixture(covariance_type=kind).fit(X)
    display = plot.DensityDisplay.from_estimator(model, feature=1)
    points = np.c_[np.full_like(display.grid, np.nan), display.grid]

    def density(name, step):
        moved, (key, position) = copy.deepcopy(model), name[:-1].split("[")
        getattr(moved, f"{key}_")[*map(int, position.split(","))] += step
        moved.weights_[1] = 1 - moved.weights_[0]
        return np.exp(moved.score_samples(named(points), sample_error_var=0))

    slopes = np.array([density(n, 1e-5) - density(n, -1e-5) for n in model.parameter_names_]) / 2e-5
    error = np.sqrt(np.einsum("ig,ij,jg->g", slopes, model.parameter_covariance_, slopes))
    reach = display.band[1] - display.components.sum(axis=0)
    assert_allclose(reach, stats.norm.ppf(0.975) * error, rtol=1e-5)


def test_bootstrap_band(bootstrapped):
    display = plot.DensityDisplay.from_estimator(bootstrapped, level=0.8)
    weights, means, stds = (
        bootstrapped.bootstrap_samples_[k] for k in ("weights", "means", "stds")
    )
    curves = weights[..., None] * stats.norm.pdf(display.grid, means[..., :1], stds[..., :1])
    assert_allclose(display.band, np.quantile(curves.sum(axis=1), [0.1, 0.9], axis=0))
    assert "80% band (bootstrap)" in legend(display)


def test_no_band_without_standard_errors(model):
    undetermined = copy.deepcopy(model)
    undetermined.parameter_covariance_[0] = undetermined.parameter_covariance_[:, 0] = np.nan
    for estimator in undetermined, model.condition({"_x": 3}, sample_error_var=0):
        display = plot.DensityDisplay.from_estimator(estimator)
        assert display.band is None and "no band" in legend(display)


def test_point_mass_and_placeholder():
    values = np.r_[np.linspace(-0.5, 0.5, 50), np.linspace(10, 20, 50), 9999]
    X = Measurements(values, np.r_[np.ones(100), 1e12])
    model = mixture().fit(X)
    display = plot.DensityDisplay.from_estimator(model, X)
    assert display.point_masses == {0: model.means_[0, 0]} and "a point mass" in legend(display)
    area = np.trapezoid(display.components.sum(axis=0), display.grid)
    assert area == pytest.approx(model.weights_[1], abs=1e-3)
    assert np.isfinite(display.band).all()
    assert display.ax_.get_xlim()[1] < 50


def test_far_tails_do_not_squeeze_the_rest(model, X):
    values = X.values.copy()
    values[20] = 500
    stray = Measurements(named(values), X.error_var)
    density = plot.DensityDisplay.from_estimator(model, stray)
    assert density.histogram[0] @ np.diff(density.histogram[1]) == pytest.approx(289 / 290)
    ellipses = plot.EllipseDisplay.from_estimator(model, stray)
    assert "rows off the axes: 1" in legend(ellipses)
    assert max(*density.ax_.get_xlim(), *ellipses.ax_.get_xlim(), *ellipses.ax_.get_ylim()) < 20


@pytest.mark.parametrize("display_class", [plot.DenoiseDisplay, plot.ErrorDisplay])
def test_a_few_outliers_do_not_take_the_axes(display_class, model, X):
    values = X.values.copy()
    values[20:26, 0] = [200, 300, 400, 500, -200, -300]
    display = display_class.from_estimator(model, Measurements(named(values), X.error_var))
    assert "rows off the axes: 6" in legend(display)
    assert np.abs([display.ax_.get_xlim(), display.ax_.get_ylim()]).max() < 20
    assert "off the axes" not in legend(display_class.from_estimator(model, X))


def test_a_small_distant_population_stays_on_the_axes():
    rng = np.random.default_rng(0)
    X = Measurements(rng.normal(np.repeat([0, 50], [480, 20])[:, None], 1, (500, 2)), 0.1)
    for display_class in plot.DenoiseDisplay, plot.EllipseDisplay:
        assert display_class.from_estimator(mixture().fit(X), X).ax_.get_xlim()[1] > 52


def test_only_a_component_without_spread_has_a_mark_at_its_centre(model, X):
    def marked(display):
        drawn = (line for line in display.ax_.lines if line.get_marker() != "None")
        points = {tuple(point) for line in drawn for point in line.get_xydata()}
        return [tuple(mean) in points for mean in display.means]

    assert marked(plot.EllipseDisplay.from_estimator(model, X)) == [False, False]
    points = mixture(fixed_covariances=0).fit(X)
    assert marked(plot.EllipseDisplay.from_estimator(points, X)) == [True, True]


def test_corner_panels_are_the_displays_of_their_features():
    rng = np.random.default_rng(0)
    values = rng.normal(rng.choice([0, 5], (200, 1)) * [1, 2, -1], [1, 2, 3])
    values[:9, 0] = np.nan
    X, weights = Measurements(values, rng.uniform(0.1, 0.5, (200, 3))), np.arange(200) % 3
    model, order = mixture().fit(X, sample_weight=weights), [2, 0, 1]
    display = plot.CornerDisplay.from_estimator(
        model, X, sample_weight=weights, features=order, ranges={"x0": (-1, 6)}, bins=7, level=0.5
    )
    assert [panel is None for panel in display.axes_.flat] == [0, 1, 1, 0, 0, 1, 0, 0, 0]
    for row, column in (1, 0), (2, 0), (2, 1):
        panel, pair = display.axes_[row, column], [order[column], order[row]]
        offsets = panel.lines[1].get_xydata() - model.means_[1, pair]
        precision = np.linalg.inv(model.covariances_[1][np.ix_(pair, pair)])
        assert_allclose(np.vecdot(offsets @ precision, offsets), stats.chi2.ppf(0.5, 2))
        assert panel.get_xlim() == display.axes_[column, column].get_xlim()
        assert panel.get_ylim() == display.axes_[row, row].get_xlim()
    assert [panel.get_xlabel() for panel in display.axes_[2]] == ["x2", "x0", "x1"]
    assert [panel.get_ylabel() for panel in display.axes_[:, 0]] == ["", "x0", "x1"]

    density = display.densities[1]
    counts = np.histogram(values[9:, 0], np.linspace(-1, 6, 8), weights=weights[9:])[0]
    assert_allclose(density.histogram[0], counts / weights[9:].sum())
    assert_allclose(density.components.sum(axis=0), model.marginal(0).pdf(density.grid))
    outside = np.count_nonzero((values[:, 0] < -1) | (values[:, 0] > 6))
    assert legend(display).endswith(f"rows off the axes: {outside}")
    assert legend(display).count("off the axes") == legend(display).count("component 0") == 1


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"features": ["_x"]}, "features must be two different features, or more"),
        ({"ranges": {"c": (0, 1)}}, "ranges holds 'c'"),
        ({"ranges": {0: (1, 0)}}, "low < high"),
        ({"ranges": [(0, 1), (0, 1)]}, "ranges must be a dict"),
        ({"bins": [0, 1]}, "bins must be an integer"),
        ({"ax": [None, None]}, "ax must be one Matplotlib Axes"),
    ],
)
def test_corner_refusals(model, X, keywords, message):
    with pytest.raises((ValueError, TypeError), match=message):
        plot.CornerDisplay.from_estimator(model, X, **keywords)


def test_weights_equal_repeated_rows(model, X):
    counts = np.arange(len(X)) % 3
    repeated, edges = X[np.repeat(np.arange(len(X)), counts)], np.linspace(-5, 11, 9)
    ours = plot.DensityDisplay.from_estimator(model, X, sample_weight=counts, bins=edges)
    theirs = plot.DensityDisplay.from_estimator(model, repeated, bins=edges)
    assert_allclose(ours.histogram[0], theirs.histogram[0])
    assert_allclose(ours.broadened, theirs.broadened)
    assert_allclose(
        plot.FitCheckDisplay.from_estimator(model, X, sample_weight=counts).distances_,
        plot.FitCheckDisplay.from_estimator(model, repeated).distances_,
    )


def test_ellipses_lie_at_their_mahalanobis_distance(model, X):
    display = plot.EllipseDisplay.from_estimator(model, X, features=("_x", 0), max_errors=len(X))

    def squared_distances(outlines, centres, covariances):
        offsets = outlines[..., ::-1] - centres[:, None]
        return np.vecdot(offsets @ np.linalg.inv(covariances), offsets)

    radii = squared_distances(display.ellipses, model.means_, model.covariances_)
    assert_allclose(radii, stats.chi2.ppf(0.95, 2))
    assert_allclose(squared_distances(display.error_ellipses, X.values[15:], X.error_var[15:]), 1)
    assert sorted(len(line.get_xdata()) for line in display.ax_.lines[-3:-1]) == [5, 10]
    assert display.ax_.get_xlabel() == "_x"


def test_errors_and_denoised_values(model, X):
    errors = plot.ErrorDisplay.from_estimator(model, X)
    assert_array_equal(errors.values, X.values[10:, 0])
    assert_allclose(errors.errors**2, X.error_var[10:, 0, 0])
    assert_array_equal(errors.labels, model.predict(X)[10:])
    assert sum(len(points.get_offsets()) for points in errors.ax_.collections) == len(X) - 10

    display = plot.DenoiseDisplay.from_estimator(model, X)
    means, covariances = model.denoise(X[10:], return_cov=True)
    assert_allclose(display.denoised, means[:, 0])
    assert_allclose(display.stds**2, covariances[:, 0, 0])


def test_fit_check_of_values_is_kolmogorovs(model, X):
    display = plot.FitCheckDisplay.from_estimator(model, X, kind="value")
    scales = np.sqrt(model.covariances_[:, 0, 0] + X.error_var[10:, 0, :1])
    expected = stats.norm.cdf(X.values[10:, :1], model.means_[:, 0], scales) @ model.weights_
    assert_allclose(display.transforms[:, 0], expected)
    thirds = np.array_split(expected[np.argsort(display.errors)], 3)
    distances = [np.sqrt(len(u)) * stats.kstest(u, "uniform").statistic for u in thirds]
    assert_allclose(display.distances_, distances)


@pytest.mark.parametrize("component", [None, 0])
@pytest.mark.parametrize("unit", [0.05, 1])
def test_fit_check_exposes_standard_deviations_passed_as_variances(unit, component):
    rng = np.random.default_rng(0)
    std = unit * rng.uniform(1, 10, 2000)
    values = rng.normal(unit * rng.choice([0, 40], 2000), np.hypot(3 * unit, std))
    right, wrong = (
        plot.FitCheckDisplay.from_estimator(mixture().fit(X), X, component=component, level=0.999)
        for X in (Measurements(values, std**2), Measurements(values, std))
    )
    assert right.distances_.max() < right.limit_ < wrong.distances_.max()


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "gamma"])
def test_regression_curves_and_check(family):
    rng = np.random.default_rng(0)
    X, offset = rng.uniform(0, 1, (600, 2)), rng.uniform(-0.5, 0.5, 600)
    linear = rng.choice([-1, 2], 600) + X[:, 0] + offset
    y, keywords = {
        "gaussian": (rng.normal(linear, np.sqrt(0.1 + X[:, 1])), {"sample_error_var": X[:, 1]}),
        "poisson": (rng.poisson(np.exp(linear)), {}),
        "binomial": (rng.binomial(20, 1 / (1 + np.exp(-linear))), {"trials": 20}),
        "gamma": (rng.gamma(10, np.exp(linear) / 10), {}),
    }[family]
    model = RegressionMixture(2, family=family, n_init=4, random_state=0)
    model.fit(X, y, offset=offset, **keywords)

    display = plot.RegressionDisplay.from_estimator(model, X, y, offset=offset, **keywords)
    design = np.c_[display.grid, np.full_like(display.grid, X[:, 1].mean())]
    at = {"offset": offset.mean(), "trials": 1} if family == "binomial" else {"offset": 0}
    assert_allclose(display.curves, model.predict_components(design, **at).T)
    # Each point keeps its distance from its component's mean, or its ratio to it.
    own = np.arange(600), display.labels
    trials = keywords.get("trials", 1)
    before = model.predict_components(X, offset=offset, trials=keywords.get("trials"))[own]
    held = np.c_[X[:, 0], np.full(600, X[:, 1].mean())]
    after = model.predict_components(held, **at | {"offset": offset * (trials > 1)})[own]
    is_additive = family in ("gaussian", "binomial")
    assert_allclose(display.y, after + (y - before) / trials if is_additive else after * y / before)
    assert (display.band[0] < display.curves).all() and (display.curves < display.band[1]).all()

    right, wrong = (
        plot.FitCheckDisplay.from_estimator(model, X, y, offset=o, level=0.999, **keywords)
        for o in (offset, -3 * offset)
    )
    assert right.distances_.max() < right.limit_ < wrong.distances_.max()


def test_regression_replicates_against_a_quantity():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 100)
    X, y = named(np.c_[x, x**2]), rng.normal(rng.choice([0, 5], 100) + x**2, 0.3)
    model = RegressionMixture(2, n_init=4, n_bootstrap=10, random_state=0).fit(X, y)
    display = plot.RegressionDisplay.from_estimator(model, X, y, against=x, max_replicates=4)
    assert_allclose(display.curves.T, model.predict_components(X)[np.argsort(x)])
    intercept, coef = (model.bootstrap_samples_[key][0, 1] for key in ("intercept", "coef"))
    assert_allclose(display.replicates[0, 1], np.polyval([*coef[::-1], intercept], np.sort(x)))
    assert "4 bootstrap replicates" in legend(display)
    assert plot.BootstrapDisplay.from_estimator(model).names == ("intercept", f"coef[{NAMES[0]}]")


def test_a_measured_response_keeps_its_name():
    x = np.arange(9.0)[:, None]
    y = Measurements(np.rec.fromarrays([np.sin(x[:, 0])], names="mass"), 0.1)
    display = plot.RegressionDisplay.from_estimator(RegressionMixture().fit(x, y), x, y)
    assert display.ax_.get_ylabel() == "mass"


def test_bootstrap_display(bootstrapped):
    parameters = f"std[{NAMES[0]}]", "weight"
    display = plot.BootstrapDisplay.from_estimator(bootstrapped, parameters=parameters)
    display.figure_.draw_without_rendering()
    samples = bootstrapped.bootstrap_samples_
    assert_array_equal(display.replicates, np.dstack([samples["stds"][..., 0], samples["weights"]]))
    assert_allclose(display.solutions[0], display.estimates)
    assert "solution 0: 100% of replicates" in legend(display)


def test_bootstrap_display_takes_the_names_of_the_summary():
    x = np.arange(20.0)[:, None]
    model = RegressionMixture(n_bootstrap=5, random_state=0).fit(x, np.sin(x[:, 0]))
    parameters = "residual std", "residual variance"
    display = plot.BootstrapDisplay.from_estimator(model, parameters=parameters)
    variances = model.bootstrap_samples_["dispersion"]
    assert_allclose(display.replicates, np.dstack([np.sqrt(variances), variances]))


def test_selection(X):
    display = plot.SelectionDisplay.from_estimator(mixture(), X, n_components=[1, 2])
    bic = display.table["bic"]
    assert_allclose(display.ax_.lines[0].get_ydata(), bic - bic[1])
    assert "chosen: 2" in legend(display)

    display.table["collapsed"][1] = True
    assert display.plot().ax_.get_xticklabels()[1].get_text() == "2\ncollapsed"
    assert_array_equal(display.ax_.lines[0].get_xydata()[:, 1], [0, np.nan])

    display.criterion, display.table["p_value"] = "bootstrap_lrt", np.array([0.01, np.nan])
    assert_array_equal(display.plot().ax_.lines[0].get_ydata(), [0.01, np.nan])


def test_pipeline():
    table = np.c_[np.arange(20.0), np.linspace(1, 2, 20)]
    pipeline = make_pipeline(AttachErrors([0], std=[1]), mixture(1)).fit(table)
    assert_allclose(plot.ErrorDisplay.from_estimator(pipeline, table).errors, table[:, 1])
    with pytest.raises(ValueError, match="would skip the steps"):
        plot.ErrorDisplay.from_estimator(pipeline, table, sample_error_var=1)
    with pytest.raises(ValueError, match="Use DensityDisplay"):
        plot.EllipseDisplay.from_estimator(pipeline, table)


def test_refusals_name_the_argument(model, bootstrapped, X):
    with pytest.raises(ValueError, match="feature holds 'c'"):
        plot.DensityDisplay.from_estimator(model, feature="c")
    with pytest.raises(ValueError, match="features must be two different"):
        plot.EllipseDisplay.from_estimator(model, X, features=(1, "_x"))
    with pytest.raises(ValueError, match="X has no value of feature"):
        plot.DenoiseDisplay.from_estimator(model, X[:10])
    limits = Measurements(named(X.values[20:]), 1, upper_limit=np.ones((280, 2), bool))
    with pytest.raises(ValueError, match="its rows are limits"):
        plot.CornerDisplay.from_estimator(model, limits)
    with pytest.raises(ValueError, match="component"):
        plot.FitCheckDisplay.from_estimator(model, X, component=2)
    with pytest.raises(ValueError, match="n_bootstrap"):
        plot.BootstrapDisplay.from_estimator(model)
    with pytest.raises(ValueError, match="parameters must be two of"):
        plot.BootstrapDisplay.from_estimator(bootstrapped, parameters=("weight", "slope"))
    with pytest.raises(TypeError, match="must be a RegressionMixture"):
        plot.RegressionDisplay.from_estimator(model, X, np.zeros(len(X)))


def test_fit_check_leaves_out_missing_responses():
    rng = np.random.default_rng(0)
    X, errors = rng.normal(size=(300, 1)), np.r_[np.full(30, np.inf), rng.uniform(0.1, 0.5, 270)]
    y = np.r_[np.full(30, np.nan), rng.normal(X[30:, 0], np.sqrt(1 + errors[30:]))]
    model = RegressionMixture().fit(X, y, sample_error_var=errors)
    with_gaps, without = (
        plot.FitCheckDisplay.from_estimator(model, X[rows], y[rows], sample_error_var=errors[rows])
        for rows in (slice(None), slice(30, None))
    )
    assert_allclose(with_gaps.distances_, without.distances_)
