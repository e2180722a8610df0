"""Asymmetric errors on a uniform background, against SciPy's quadrature. The data are simulated."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

from hetmix_sklearn import ErrorsInVariablesRegression, Measurements, RegressionMixture
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn._models.gaussian.laws import Asymmetric

BELOW = 0.2
ABOVE = 0.3
STD = (BELOW + ABOVE) / 2


def barlow(delta):
    variance = max(BELOW * ABOVE + (ABOVE - BELOW) * delta, 1e-100)
    return np.exp(-(delta**2) / (2 * variance)) / (np.sqrt(2 * np.pi) * STD)


def with_errors(values):
    return Measurements.from_std(values, BELOW, std_above=ABOVE)


def measure(true, rng):
    """Values about which the true ones lie as Barlow's curve does."""
    grid = np.linspace(-1, 4, 2000)
    heights = np.array([barlow(delta) for delta in grid])
    return with_errors(true - rng.choice(grid, true.shape, p=heights / heights.sum()))


def weighted(value, density, low, high, power=0):
    """The integral of x to a power against the likelihood of a measured value and a density."""
    low = max(low, value - 1)
    high = min(high, value + 8)
    return integrate.quad(lambda x: x**power * barlow(x - value) * density(x), low, high)[0]


@pytest.mark.parametrize("asymmetry", [-1, -0.6, 0, 1e-9, 1e-4, 0.01, 0.2, 0.99])
def test_the_moments_of_a_curve(asymmetry):
    law = Asymmetric(0, np.float64(asymmetry))
    u = np.linspace(-150, 150, 300_001)
    heights = np.exp(law.log_density(u))
    mean = np.average(u, weights=heights)
    variance = np.average((u - mean) ** 2, weights=heights)
    assert_allclose(law.moments, [heights.sum() / 1000, mean, variance], rtol=2e-4, atol=1e-7)


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    X = measure(np.r_[rng.normal(0, 0.5, 600), rng.uniform(-9, 9, 400)], rng)
    return Mixture(background="uniform", random_state=0).fit(X), X


def test_the_fit_is_not_shifted_by_the_longer_error(fitted):
    model, X = fitted
    assert abs(model.means_.item()) < 2.5 * model.standard_errors_["means"].item()
    assert_allclose(model.score(X) * len(X), model.log_likelihood_)
    assert not model.diagnostics_
    averaged = Mixture(background="uniform", random_state=0).fit(Measurements(X.values, STD**2))
    assert averaged.means_.item() < -3 * model.standard_errors_["means"].item()


def test_rows_match_quadrature(fitted):
    model, _ = fitted
    field = model._record.background
    low, high = field.box[:, 0]
    population = stats.norm(model.means_.item(), model.covariances_.item() ** 0.5)
    # Strays are few, and their density goes on beyond the box.
    inside, beyond = (
        model.background_weight_ * field.shares / np.ptp([field.box, field.reach], 1).T[0]
    )

    def moment(value, power):
        def smooth(x):
            return model.weights_[0] * population.pdf(x) + beyond

        flat = weighted(value, lambda _: inside, low, high, power)
        return flat + weighted(value, smooth, -np.inf, np.inf, power)

    values = np.array([-5, -1.5, 0, 1.2, 3])
    mass, first, second = (np.array([moment(value, n) for value in values]) for n in range(3))
    X = with_errors(values)
    assert_allclose(model.score_samples(X), np.log(mass), atol=1e-6, rtol=0)
    posterior = model.posterior(X, plug_in=True)
    assert_allclose(model.denoise(X)[:, 0], first / mass, atol=1e-5, rtol=0)
    assert_allclose(posterior.mean(), first / mass, atol=1e-4, rtol=0)
    assert_allclose(posterior.var(), second / mass - (first / mass) ** 2, rtol=1e-3)

    # At an edge, only the curve's mean and variance count.
    near = np.add.outer([low, high], np.linspace(-2, 2, 17) * STD).ravel()
    gaps = np.exp(model.score_samples(with_errors(near))) - [moment(value, 0) for value in near]
    assert abs(gaps).max() < 0.1 * inside


def test_the_checks_of_fit_draw_the_background_from_its_own_posterior(fitted):
    model, X = fitted
    mixture, params, rows, *_ = model._query(X)
    block = rows.gather()
    own = mixture.split(params).components
    labels = np.ones(block.n_rows, dtype=int)
    drawn = mixture.components.uncensor(own, labels, block, np.random.default_rng(0))
    shifts = (drawn.data.values - block.data.values) * model._record.scale
    expected = weighted(0, np.ones_like, -1, 8, 1) / weighted(0, np.ones_like, -1, 8)
    assert_allclose(shifts.mean(), expected, atol=0.05)


@pytest.mark.parametrize(
    "model", [RegressionMixture(), ErrorsInVariablesRegression(1)], ids=["exact x", "noisy x"]
)
def test_a_regression_gives_its_outliers_their_own_errors(model):
    rng = np.random.default_rng(1)
    x = rng.normal(size=150)
    true = np.r_[rng.normal(1 + 2 * x[:120], 0.3), rng.uniform(-20, 20, 30)]
    X = x[:, None] if isinstance(model, RegressionMixture) else Measurements(x, 1e-3)
    model.set_params(background="uniform", random_state=0).fit(X, measure(true, rng))
    assert abs(np.ravel(model.intercept_) - 1) < 3 * np.ravel(model.standard_errors_["intercept"])
    middle = np.argsort(abs(x))[:1]
    posterior = model.posterior(X[middle], with_errors([-8.0]), plug_in=True)
    mass, first = (weighted(-8, np.ones_like, -np.inf, np.inf, n) for n in range(2))
    assert_allclose(posterior.mean(), first / mass, atol=1e-4)


def test_the_doubt_in_a_regression_widens_every_piece_of_a_posterior():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(60, 1))
    y = np.r_[rng.normal(2 * X[:50, 0], 0.4), rng.uniform(-20, 20, 10)]
    model = RegressionMixture(background="uniform", random_state=0).fit(X, Measurements(y, STD**2))
    far = [[12.0]]
    expected, found = (
        model.posterior(far, Measurements.from_std(model.predict(far), STD, std_above=above)).var()
        for above in (STD, STD * (1 + 1e-6))
    )
    assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_combines_with_other_features_that_have_correlations_gaps_limits_and_bounds():
    rng = np.random.default_rng(3)
    true = np.r_[rng.normal(0, 0.6, (200, 3)), rng.uniform(-8, 8, (100, 3))]
    values = np.c_[measure(true[:, 0], rng).values, rng.normal(true[:, 1:], STD)].clip(max=9)
    values[::10, 0] = np.nan
    errors = np.tile(STD**2 * np.array([[1, 0, 0], [0, 1, 0.3], [0, 0.3, 1]]), (300, 1, 1))
    limited = np.outer(np.arange(300) % 20 == 1, [False, True, False])
    bounds = [-np.inf, -np.inf, -9], [np.inf, np.inf, 9.5]
    asymmetry = np.tile([(ABOVE - BELOW) / (ABOVE + BELOW), 0, 0], (300, 1))
    X = Measurements(
        values + limited, errors, asymmetry=asymmetry, upper_limit=limited, bounds=bounds
    )
    model = Mixture(background="uniform", n_bootstrap=6, bootstrap_n_init=0, random_state=0)
    model.set_params(bootstrap="parametric").fit(X)
    errors = model.standard_errors_["means"]
    assert (abs(model.means_) < 3 * errors).all()
    assert (abs(model.bootstrap_samples_["means"].mean(axis=0) - model.means_) < 2 * errors).all()
