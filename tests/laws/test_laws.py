"""Each error law against SciPy's quadrature, and its standard errors against differences."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, special, stats

from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn import Measurements


def barlow(delta, below, above):
    variance = below * above + (above - below) * delta
    logs = -(delta**2) / (2 * np.maximum(variance, 1e-100))
    return logs - np.log(np.sqrt(2 * np.pi) * (below + above) / 2)


def student(x):
    return stats.t.logpdf(1 - x, 3, scale=0.5)


# One row, and the logarithm of its likelihood for a true value.
ROWS = {
    "mild": (Measurements.from_std([1], 0.9, std_above=1.1), lambda x: barlow(x - 1, 0.9, 1.1)),
    "lopsided": (Measurements.from_std([1], 2, std_above=0.4), lambda x: barlow(x - 1, 2, 0.4)),
    "faint": (Measurements([3], 1, log=np.e), lambda x: stats.norm.logpdf(3, np.exp(x))),
    "negative": (Measurements([-1], 4, log=10), lambda x: stats.norm.logpdf(-1, 10**x, 2)),
    "log, lopsided": (
        Measurements.from_std([2], 0.5, std_above=1.5, log=np.e),
        lambda x: barlow(np.exp(x) - 2, 0.5, 1.5),
    ),
    "log, limit": (
        Measurements([3], 1, log=np.e, upper_limit=[True]),
        lambda x: special.log_ndtr(3 - np.exp(x)),
    ),
    "no count": (Measurements.from_counts([0]), lambda x: -np.exp(x)),
    "count": (
        Measurements.from_counts([7], exposure=2),
        lambda x: stats.poisson.logpmf(7, 2 * np.exp(x)),
    ),
    "all trials": (Measurements.from_counts([9], trials=9), lambda x: 9 * special.log_expit(x)),
    "between": (
        Measurements([np.nan], 0.25, between=([0], [2])),
        lambda x: np.log(special.ndtr(2 - 2 * abs(x - 1)) - special.ndtr(-2 - 2 * abs(x - 1))),
    ),
    "student": (Measurements([1], 0.25, dof=3), student),
}


@np.errstate(all="ignore")
def reference(logs, mean, std):
    """The log-likelihood by adaptive quadrature, and the posterior's CDF on a grid."""
    grid = np.unique(np.r_[mean + std * np.linspace(-14, 14, 8001), np.linspace(-9, 9, 8001)])
    heights = np.nan_to_num(logs(grid) + stats.norm.logpdf(grid, mean, std), nan=-np.inf)
    top = heights.max()
    edges = grid[heights > top - 40]
    edges = edges[np.linspace(0, len(edges) - 1, 9).astype(int)]

    def density(x):
        return np.exp(logs(x[:, 0]) + stats.norm.logpdf(x[:, 0], mean, std) - top)

    cdf = integrate.cumulative_trapezoid(np.exp(heights - top), grid, initial=0)
    total = integrate.quad(
        lambda x: density(np.array([[x]]))[0], edges[0], edges[-1], points=edges[1:-1], epsrel=1e-9
    )[0]
    return top + np.log(total), grid, cdf / cdf[-1]


@pytest.mark.parametrize("name", ROWS)
@pytest.mark.parametrize(("mean", "std"), [(0.7, 0), (0.7, 1e-3), (0, 1), (2, 100), (-4, 0.5)])
def test_a_row_matches_quadrature(name, mean, std):
    X, logs = ROWS[name]
    model = Mixture.from_parameters([1], [mean], [std**2])
    if not std:
        assert_allclose(model.score_samples(X), logs(mean), atol=1e-6, rtol=0)
        return
    expected, grid, cdf = reference(logs, mean, std)
    assert_allclose(model.score_samples(X), expected, atol=1e-6, rtol=0)
    if (name, std) == ("faint", 100):
        return  # Normal pieces cannot follow a posterior that is a spike beside so long a plateau.
    posterior = model.posterior(X)
    shares = np.array([0.025, 0.5, 0.975])
    assert_allclose(posterior.cdf(np.interp(shares, cdf, grid)[:, None])[:, 0], shares, atol=0.012)
    means, covariances = model.denoise(X, return_cov=True)
    assert_allclose(means[0], posterior.mean(), atol=0.02 * posterior.std()[0])
    assert_allclose(covariances[0, 0], posterior.var(), rtol=0.03)


def sample(law, true, rng):
    """Measurements of the true values (n, d), and the parameters that the mixture needs."""
    std = rng.uniform(0.3, 0.8, true.shape)
    noise = rng.normal(size=true.shape)
    if law == "asymmetric":
        # The measurement is normal in the logarithm of the value plus 4.
        factor = np.exp(std / 5)
        value = (true + 4) * factor**noise
        below = value - value / factor
        return Measurements.from_std(value - 4, below, std_above=below * factor), {}
    if law == "log":
        return Measurements.from_std(np.exp(true) + std * noise, std, log=np.e), {}
    if law == "poisson":
        return Measurements.from_counts(rng.poisson(5 * std * np.exp(true)), exposure=5 * std), {}
    if law == "binomial":
        return Measurements.from_counts(rng.binomial(30, special.expit(true)), trials=30), {}
    if law == "between":
        low = np.floor(true + std * noise)
        return Measurements.from_std(true * np.nan, std, between=(low, low + 1)), {}
    values = true + std * noise / np.sqrt(rng.chisquare(3, (len(true), 1)) / 3)
    if law == "dof":
        return Measurements.from_std(values, std**3 * 3, dof=rng.integers(2, 6, len(true))), {}
    X = Measurements.from_std(values.clip(-1), std, upper_limit=values < -1)
    return X, {"error_tails": "fit" if law == "fitted tails" else 3}


LAWS = ["asymmetric", "log", "poisson", "binomial", "between", "dof", "tails", "fitted tails"]


def differenced_errors(model, X):
    """Standard errors from second differences of the log-likelihood."""
    names = [name.partition("[") for name in model.parameter_names_]
    steps = np.sqrt(np.diag(model.parameter_covariance_)) / 50

    def height(shift):
        moved = copy.deepcopy(model)
        for (key, _, index), change in zip(names, shift * steps, strict=True):
            values = np.array(getattr(moved, f"{key}_"))
            place = tuple(map(int, index[:-1].split(","))) if index else ()
            values[place] += change
            if key == "covariances" and values.ndim == 3:
                values[place[0], place[2], place[1]] = values[place]
            setattr(moved, f"{key}_", values[()])
        return moved.score(X) * len(X)

    units = np.eye(len(names))
    middle = height(0 * steps)
    own = [height(a) + height(-a) - 2 * middle for a in units]
    hessian = np.diag(own)
    for i, j in zip(*np.tril_indices(len(names), -1), strict=True):
        both = height(units[i] + units[j]) + height(-units[i] - units[j]) - 2 * middle
        hessian[i, j] = hessian[j, i] = (both - own[i] - own[j]) / 2
    return steps * np.sqrt(np.diag(np.linalg.inv(-hessian)))


@pytest.mark.parametrize("law", LAWS)
@pytest.mark.parametrize("d", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_standard_errors_match_differences(law, d):
    rng = np.random.default_rng(0)
    true = 0.5 + 0.6 * rng.normal(size=(200, 1)) + 0.4 * rng.normal(size=(200, d))
    X, parameters = sample(law, true, rng)
    model = Mixture(random_state=0, **parameters).fit(X)
    assert model.converged_ and model.heterogeneity_ is None
    assert_allclose(model.score(X) * 200, model.log_likelihood_, atol=1e-4)
    is_approximate = d > 1 and law in LAWS[:4]
    errors = np.sqrt(np.diag(model.parameter_covariance_))
    assert_allclose(errors, differenced_errors(model, X), rtol=0.02 if is_approximate else 0.002)


@pytest.mark.parametrize("law", LAWS[:-1])
def test_the_parametric_bootstrap_follows_the_law(law):
    rng = np.random.default_rng(1)
    X, parameters = sample(law, rng.normal(0.5, 0.8, (100, 1)), rng)
    model = Mixture(
        n_bootstrap=40, bootstrap="parametric", bootstrap_n_init=0, random_state=0, **parameters
    ).fit(X)
    for key, fitted in ("means", model.means_), ("covariances", model.covariances_):
        error = model.standard_errors_[key].item()
        assert abs(model.bootstrap_samples_[key].mean() - fitted.item()) < 0.6 * error
        assert 0.65 < model.bootstrap_standard_errors_[key].item() / error < 1.35


def test_laws_become_normal():
    rng = np.random.default_rng(2)
    std = rng.uniform(0.3, 1, (80, 2))
    values = rng.normal(rng.normal(size=(80, 1)), np.hypot(std, 0.7))
    plain = Mixture().fit(Measurements.from_std(values, std))
    for fields, tails in [({"std_above": std * (1 + 1e-7)}, None), ({"dof": 1e8}, None), ({}, 1e8)]:
        model = Mixture(error_tails=tails).fit(Measurements.from_std(values, std, **fields))
        assert_allclose(model.log_likelihood_, plain.log_likelihood_, atol=1e-4)
        assert_allclose(model.parameter_covariance_, plain.parameter_covariance_, atol=1e-5)


def test_two_correlated_curves_are_near_their_double_integral():
    covariance = [[1, 0.8], [0.8, 1]]
    model = Mixture.from_parameters([1], [[0, 0]], [covariance])
    values = np.random.default_rng(3).multivariate_normal([0, 0], covariance, 10)
    grid = np.linspace(-7, 7, 500)
    prior = stats.multivariate_normal(cov=covariance).pdf(np.dstack(np.meshgrid(grid, grid)))
    first, second = np.exp(barlow(grid - values.T[..., None], 0.5, 1))
    exact = np.log(np.vecdot(first @ prior, second) * (grid[1] - grid[0]) ** 2)
    found = model.score_samples(Measurements.from_std(values, 0.5, std_above=1))
    assert_allclose(found, exact, atol=0.01)


def test_normal_errors_leave_moderate_tails_open():
    rng = np.random.default_rng(4)
    std = rng.uniform(0.3, 1, 200)
    X = Measurements.from_std(rng.uniform(-1.5, 1.5, 200) * np.hypot(std, 0.5), std)
    model = Mixture(error_tails="fit").fit(X)
    low, high = model.confidence_intervals(X, parameters=["tail_weight"])["tail_weight"]
    assert model.error_tails_ > 1000
    assert low < 1e-3 and 0.1 < high < 0.7
