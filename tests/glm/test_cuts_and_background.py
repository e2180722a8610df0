"""A Gaussian y under a selection or on a background, against SciPy and finite differences."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import Measurements, RegressionMixture

LOW = -0.5
HIGH = 9.0


def fades(values):
    return stats.norm.cdf(values[:, 0] - 1)


def survey(k=1, n=300, cut=False, thinned=False, limits=False, outliers=0.0, seed=0):
    """X, y and the offset of rows about 1 + x and, if k is 2, about 5 - x / 2."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    offset = rng.normal(0, 0.3, n)
    stds = rng.uniform(0.2, 0.6, n)
    line = np.where(rng.integers(k, size=n), 5 - x / 2, 1 + x)
    y = rng.normal(offset + line, np.hypot(0.6, stds))
    y = np.where(rng.random(n) < outliers, rng.uniform(-10, 19, n), y)
    kept = ((y > LOW) & (y < HIGH) | (not cut)) & (
        rng.random(n) < fades(y[:, None]) + (not thinned)
    )
    limited = (y < 0.5) & limits
    y = Measurements(
        np.where(limited, 0.5, y)[kept],
        stds[kept] ** 2,
        upper_limit=limited[kept] if limits else None,
        bounds=(LOW, HIGH) if cut else None,
        completeness=fades if thinned else None,
    )
    return x[kept, None], y, offset[kept]


def naive(flat, k, X, y, offset, background):
    """The log-likelihood of the free weights, intercepts, slopes and dispersions."""
    weights, intercept, coef, dispersion = np.split(flat, len(flat) - k * np.array([3, 2, 1]))
    weights = np.r_[weights, 1 - weights.sum()]
    values = y.values
    mean = intercept + coef * X + offset[:, None]
    total = dispersion + y.error_var.reshape(-1, 1)
    normal = stats.norm(mean, np.sqrt(total))
    limited = False if y.upper_limit is None else y.upper_limit
    low, high = (LOW, HIGH) if y.bounds else (-np.inf, np.inf)
    density = np.where(limited, normal.cdf(values) - normal.cdf(low), normal.pdf(values))
    chance = normal.cdf(high) - normal.cdf(low)
    if y.completeness:
        density = density * fades(values)[:, None]
        chance = stats.norm.cdf((mean - 1) / np.sqrt(1 + total))
    if y.completeness and y.bounds:
        nodes, widths = np.polynomial.legendre.leggauss(80)
        nodes = LOW + (HIGH - LOW) * (nodes[:, None] + 1) / 2
        widths = widths * fades(nodes) * (HIGH - LOW) / 2
        chance = np.tensordot(widths, normal.pdf(nodes[..., None]), 1)
    if background:
        flat = np.where(limited, values - LOW, fades(values)[:, None] if y.completeness else 1)
        density = np.c_[density, flat / (HIGH - LOW)]
        seen = widths.sum() / (HIGH - LOW) if y.completeness else 1
        chance = np.c_[chance, np.full(len(X), seen)]
    return np.log(density @ weights / (chance @ weights)).sum()


def derivatives(function, point, steps):
    moves = np.diag(steps)
    gradient = [(function(point + a) - function(point - a)) / 2 for a in moves]
    signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    hessian = [
        [sum(s * t * function(point + s * a + t * b) for s, t in signs) / 4 for b in moves]
        for a in moves
    ]
    return gradient / steps, hessian / np.outer(steps, steps)


@pytest.mark.parametrize(
    ("k", "case"),
    [
        (1, {"cut": True}),
        (2, {"cut": True, "limits": True}),
        (2, {"thinned": True}),
        (1, {"cut": True, "thinned": True, "outliers": 0.3}),
        (2, {"cut": True, "limits": True, "outliers": 0.3, "n": 500}),
    ],
)
def test_the_likelihood_and_the_standard_errors_match_scipy(k, case):
    X, y, offset = survey(k, **case)
    background = "uniform" if "outliers" in case else None
    model = RegressionMixture(k, background=background, n_init=4, random_state=0)
    model.fit(X, y, offset=offset)
    n_free = k - (not background)

    def flat(arrays):
        own = [arrays[key].ravel() for key in ("intercept", "coef", "dispersion")]
        return np.concatenate([arrays["weights"][:n_free], *own])

    def height(point):
        return naive(point, k, X, y, offset, background)

    point = flat({key: getattr(model, f"{key}_") for key in model.standard_errors_})
    errors = flat(model.standard_errors_)
    assert model.n_parameters_ == len(point)
    assert_allclose(model.log_likelihood_, height(point), atol=0.02 if y.completeness else 1e-7)
    assert_allclose(model.score(X, y, offset=offset) * len(X), model.log_likelihood_)
    gradient, hessian = derivatives(height, point, errors / 100)
    assert_allclose(gradient * errors, 0, atol=0.01)
    assert_allclose(errors, np.sqrt(np.diag(np.linalg.inv(-hessian))), rtol=3e-3)


def test_a_cut_is_noticed_and_then_allowed_for():
    X, y, offset = survey(n=2000)
    kept = y.values[:, 0] > 1
    X = X[kept]
    offset = offset[kept]
    ignored = RegressionMixture().fit(X, y[kept], offset=offset)
    assert ignored.coef_[0, 0] < 0.8
    assert "bounds=" in str(ignored.summary())
    y = Measurements(y.values[kept], y.error_var[kept], bounds=(1, None))
    model = RegressionMixture().fit(X, y, offset=offset)
    assert abs(model.coef_[0, 0] - 1) < 3 * model.standard_errors_["coef"]
    text = str(model.summary(X, y, offset=offset))
    assert "before the selection" in text
    assert "bounds=" not in text


def test_a_background_takes_the_outliers():
    X, y, offset = survey(outliers=0.15)
    assert "background='uniform'" in str(RegressionMixture().fit(X, y, offset=offset).summary())
    model = RegressionMixture(background="uniform", random_state=0).fit(X, y, offset=offset)
    assert abs(model.coef_[0, 0] - 1) < 3 * model.standard_errors_["coef"]
    chances = model.predict_proba(X, y, offset=offset)
    far = abs(y.values[:, 0] - 1 - X[:, 0] - offset) > 4
    assert (chances[far, -1] > 0.99).all()
    assert_allclose(chances.mean(axis=0), [*model.weights_, model.background_weight_], atol=1e-4)
    assert_allclose(model.predict_proba(X[:1])[0], chances.mean(axis=0), atol=1e-4)
    assert_allclose(model.predict(X, offset=0), model.intercept_ + X @ model.coef_[0])
    assert_allclose(model.denoise(X, y, offset=offset)[far], y.values[far, 0], atol=1)
    drawn, labels = model.sample(np.zeros((4000, 1)), offset=0)
    assert_allclose((labels == -1).mean(), model.background_weight_, atol=0.02)
    low, high = model.prediction_interval([[0]], 0.9, offset=0)
    assert_allclose(((low < drawn) & (drawn < high))[labels == 0].mean(), 0.9, atol=0.02)
    opened = pickle.loads(pickle.dumps(model))
    assert_allclose(opened.score(X, y, offset=offset) * len(X), model.log_likelihood_)
    wald = model.confidence_intervals()["coef"]
    assert_allclose(opened.confidence_intervals(X, y, offset=offset)["coef"], wald, atol=0.02)


@pytest.mark.parametrize("bootstrap", ["parametric", "nonparametric"])
def test_the_bootstrap_follows(bootstrap):
    X, y, offset = survey(cut=True, limits=True, outliers=0.3)
    model = RegressionMixture(
        background="uniform",
        n_bootstrap=60,
        bootstrap=bootstrap,
        bootstrap_n_init=1,
        random_state=0,
    ).fit(X, y, offset=offset)
    errors = model.standard_errors_["coef"]
    assert_allclose(model.bootstrap_standard_errors_["coef"], errors, rtol=0.35)
    assert abs(model.bootstrap_samples_["coef"].mean() - model.coef_) < errors / 2


def test_weight_features_and_fixed_terms_combine_with_both():
    X, y, offset = survey(2, cut=True, outliers=0.3)
    model = RegressionMixture(
        2,
        background="uniform",
        weight_features=[0],
        fixed_coef=[1, np.nan],
        n_init=4,
        random_state=0,
    ).fit(X, y, offset=offset)
    assert model.n_parameters_ == 9
    assert_allclose(model.coef_[:, 0], [1, -0.5], atol=0.3)
    assert_allclose(model.score(X, y, offset=offset) * len(X), model.log_likelihood_)
    share = model.interval(lambda m: m.selected_weights_[0], X, y, offset=offset)
    assert share.low < model.predict_proba(X, y, offset=offset)[:, 0].mean() < share.high


def test_refusals():
    X, y, _ = survey(cut=True)
    counts = np.ones(len(X))
    for model, given, keywords, message in [
        (RegressionMixture(family="poisson"), y, {}, "y with bounds applies only"),
        (
            RegressionMixture(family="poisson", background="uniform"),
            counts,
            {},
            "background='uniform' app",
        ),
        (RegressionMixture(background="flat"), y, {}, "background must be"),
        (RegressionMixture(reml=True), y, {}, "reml=True needs"),
        (RegressionMixture(), y, {"groups": counts}, "bounds cannot be combined with groups"),
        (RegressionMixture(background="uniform"), y.values[:, 0], {"groups": counts}, "groups"),
        (RegressionMixture(), Measurements(y.values, 1, bounds=(1, 9)), {}, "outside the bounds"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(X, given, **keywords)
