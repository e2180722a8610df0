"""The highest maximum of a line, and the number of components that it gets by default."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import ErrorsInVariablesRegression as Line
from hetmix_sklearn import Measurements
from hetmix_sklearn._models.line import estimator as line_choice
from hetmix_sklearn._models.line.problem import LineProblem

pytestmark = pytest.mark.filterwarnings("error")


def highest_on_a_grid(points, stds):
    """The log-likelihood of points (n, 2) on a line through the origin, by angle and spread."""
    angles = np.linspace(0, np.pi, 180, endpoint=False)
    along = np.c_[np.cos(angles), np.sin(angles)][:, None, None, :, None]
    spreads = np.geomspace(1e-3, 1e3, 60)[:, None, None, None]
    totals = spreads * along * along.mT + np.eye(2) * stds[:, None] ** 2
    precisions = np.linalg.inv(totals)
    pulls = precisions @ along
    places = (points[:, None] @ pulls).sum(axis=2) / (along.mT @ pulls).sum(axis=2)
    gaps = points[..., None] - places[:, :, None] * along
    deviances = (gaps.mT @ precisions @ gaps)[..., 0, 0] + np.linalg.slogdet(2 * np.pi * totals)[1]
    return -deviances.sum(axis=-1).min() / 2


@pytest.mark.parametrize("side", [1, -1])
@pytest.mark.parametrize("seed", range(3))
def test_a_steep_line_is_found_where_the_uncorrected_one_is_flat(seed, side):
    points = np.random.default_rng(seed).normal([[3, -2], [4, 3.5], [6, -1.5]], 0.1) * [1, side]
    stds = np.array([[1, 0.5], [1.5, 0.7], [3, 2.5]])
    X, y = (Measurements.from_std(points[:, j], stds[:, j]) for j in range(2))
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        model = Line(scatter=0, fit_intercept=False, random_state=0).fit(X, y)
    assert model.log_likelihood_ > highest_on_a_grid(points, stds) - 1e-3


def counts(true, rng):
    return Measurements(rng.normal(true, 1), 1), rng.poisson(np.exp(0.5 + 0.5 * true))


def limits(true, rng):
    y = rng.normal(true, 0.7)
    return Measurements(rng.normal(true, 1), 1), Measurements(y.clip(0), 0, upper_limit=y < 0)


@pytest.mark.parametrize(("family", "observe"), [("poisson", counts), ("gaussian", limits)])
@pytest.mark.slow
def test_a_shape_that_the_bic_misses_does_not_steepen_the_slope(family, observe):
    slopes = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, y = observe(rng.exponential(size=100) - 1, rng)
        one, two, default = (
            Line(k, family=family, random_state=0).fit(X, y) for k in (1, 2, "auto")
        )
        if one.bic(X, y) < two.bic(X, y):
            slopes.append([model.coef_[0] for model in (one, two, default)])
    of_one, of_two, by_default = np.mean(slopes, axis=0)
    assert abs(by_default - of_two) < (of_one - of_two) / 4


@pytest.mark.slow
def test_a_normal_exposure_gives_no_warning_and_a_valid_standard_error():
    scores = []
    sizes = set()
    for seed in range(40):
        rng = np.random.default_rng(seed)
        model = Line(family="poisson", random_state=0).fit(*counts(rng.normal(size=300), rng))
        scores.append((model.coef_[0] - 0.5) / model.standard_errors_["coef"][0])
        sizes.add(model.n_components_)
    assert sizes == {1, 2}
    low, high = stats.chi2.interval(0.99, len(scores))
    assert low < np.square(scores).sum() < high


def test_a_component_with_a_fault_of_its_own_is_not_kept_for_its_slope(monkeypatch):
    rng = np.random.default_rng(0)
    X, y = counts(rng.exponential(size=100) - 1, rng)
    model = Line(family="poisson", random_state=0)
    assert model.fit(X, y).n_components_ == 2
    examine = LineProblem.examine

    def with_a_fault(problem, fit, louis):
        found = examine(problem, fit, louis)
        return replace(found, messages={"slope": ""} if fit.model.n_components > 1 else {})

    monkeypatch.setattr(LineProblem, "examine", with_a_fault)
    assert model.fit(X, y).n_components_ == 1


def test_a_linear_fit_follows_the_bic_since_no_shape_biases_it():
    """Flags that mark no limit change nothing."""
    for seed in range(4):
        rng = np.random.default_rng(seed)
        true = rng.gamma(4, 0.5, 100)
        X = Measurements(rng.normal(true, 1), 1)
        y = Measurements(rng.normal(true, 0.7), 0, upper_limit=np.zeros(100, dtype=bool))
        criteria = [Line(k, random_state=0).fit(X, y).bic(X, y) for k in (1, 2)]
        assert_allclose(Line(random_state=0).fit(X, y).bic(X, y), min(criteria))


def test_a_linear_fit_gives_the_full_search_only_to_the_size_that_it_keeps(monkeypatch):
    searches = []
    solved = line_choice.solved

    def recorded(estimator, problem, seed):
        searches.append((problem.model.n_components, estimator.n_init == "auto"))
        return solved(estimator, problem, seed)

    monkeypatch.setattr(line_choice, "solved", recorded)
    rng = np.random.default_rng(0)
    true = rng.normal(rng.choice([-3, 3], 100))
    Line(random_state=0).fit(Measurements(rng.normal(true, 0.7), 0.49), rng.normal(true))
    assert [size for size, is_full in searches if is_full] == [1, 2]
    assert (3, False) in searches


@pytest.fixture
def tried(monkeypatch):
    """The numbers of components that fits have tried."""
    sizes = []
    with_components = LineProblem.with_components

    def recorded(problem, n_components, rows):
        sizes.append(n_components)
        return with_components(problem, n_components, rows)

    monkeypatch.setattr(LineProblem, "with_components", recorded)
    return sizes


@pytest.mark.parametrize(
    ("family", "std", "could"),
    [
        ("gaussian", 0.1, False),
        ("gaussian", 0.5, True),
        ("poisson", 0.01, False),
        ("poisson", 0.1, True),
    ],
)
def test_no_mixture_is_tried_where_it_could_not_move_the_slope(tried, family, std, could):
    rng = np.random.default_rng(0)
    true = rng.uniform(-2, 2, 30)
    X = Measurements.from_std(rng.normal(true, std), std)
    y = rng.normal(true, 1) if family == "gaussian" else rng.poisson(np.exp(true / 2))
    model = Line(family=family, random_state=0).fit(X, y)
    assert (max(tried) > 1) == could
    if not could:
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            two = Line(2, family=family, random_state=0).fit(X, y)
        assert abs(two.coef_ - model.coef_) < 0.2 * model.standard_errors_["coef"]


def test_precise_covariates_still_get_the_components_that_the_checks_of_fit_ask_for():
    rng = np.random.default_rng(0)
    true = rng.normal(rng.choice([-3, 3], 300))
    X = Measurements.from_std(rng.normal(true, 0.01), 0.01)
    model = Line(random_state=0).fit(X, rng.normal(true))
    assert model.n_components_ == 2
    assert "misfit" not in model.summary().concerns


def test_a_fit_without_scatter_is_no_sign_of_small_errors():
    """One component finds no scatter here, as if y gave away each true x."""
    rng = np.random.default_rng(9)
    true = rng.normal(rng.choice([-0.9, 0.9], 100), 0.4)
    X, y = Measurements(rng.normal(true, 1), 1), rng.normal(true, 0.4)
    assert Line(1).fit(X, y).scatter_ == 0
    assert Line(random_state=0).fit(X, y).n_components_ == 2
