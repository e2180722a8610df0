"""Random awkward problems end in a valid fit, or in a refusal that they deserve.

HETMIX_EXAMPLES sets how many Gaussian problems are drawn; regressions get a third as many.
"""

import os

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from scipy.stats import iqr
from simulated import COVARIANCE_TYPES, FAMILIES, Case

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")
N_EXAMPLES = int(os.environ.get("HETMIX_EXAMPLES", "150"))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def sometimes(rng, size=None, chance=0.2):
    return rng.random(size) < chance


def awkward_table(rng, n, d):
    """Clusters in units of about 1, with some of the things that break a textbook EM."""
    X = (
        rng.normal(size=(n, d))
        + pick(rng, 0, 3, 1e3) * rng.normal(size=(3, d))[rng.integers(3, size=n)]
    )
    if sometimes(rng):
        X = X[rng.integers(rng.integers(1, n + 1), size=n)]
    if sometimes(rng):
        X = X.round()
    if sometimes(rng):
        X[:, -1] = pick(rng, 0, 1, 2 * X[:, 0], X[:, 0] + 1e-7 * rng.normal(size=n))
    if sometimes(rng):
        X[0] += pick(rng, 1e2, 1e6)
    return X


def awkward_weights(rng, n):
    return pick(rng, None, None, None, rng.integers(0, 4, n), 10 ** rng.uniform(-4, 4, n))


def awkward_errors(rng, n, d, units):
    rows, size = pick(rng, 1, n, n), pick(rng, 1e-6, 0.3, 1, 30)
    stds = size * units * 10 ** (pick(rng, 0.3, 3) * rng.uniform(-1, 1, (rows, d)))
    stds *= ~sometimes(rng, pick(rng, (rows, 1), (rows, d)), pick(rng, 0, 0, 0.3))
    gaps = sometimes(rng, (rows, d), pick(rng, 0, 0, 0.2))
    roots = stds[..., None] * rng.normal(size=(rows, d, rng.integers(1, d + 2)))
    matrices = np.where(gaps[..., None] & np.eye(d, dtype=bool), np.inf, roots @ roots.mT)
    variances = np.where(gaps, np.inf, stds**2)
    return pick(rng, None, np.resize(variances[:, 0], n), variances, matrices, matrices)


def gaussian_problem(seed):
    rng = np.random.default_rng([0, seed])
    n, d = pick(rng, 1, 2, 3, 5, 10, 10, 30, 30, 100), pick(rng, 1, 1, 2, 2, 3, 5)
    units = 10 ** pick(rng, np.zeros(d), rng.uniform(-30, 30) * np.ones(d), rng.uniform(-8, 8, d))
    X = (awkward_table(rng, n, d) + pick(rng, 0, 0, 1e8)) * units
    X[sometimes(rng, (n, d), pick(rng, 0, 0, 0.3))] = np.nan
    estimator = HeteroscedasticGaussianMixture(
        pick(rng, 1, 2, 2, 3, 4),
        covariance_type=pick(rng, *COVARIANCE_TYPES),
        n_init=pick(rng, 1, 4, 8),
        fixed_covariances=0 if sometimes(rng, chance=0.05) else None,
        random_state=seed,
    )
    errors, weights = awkward_errors(rng, n, d, units), awkward_weights(rng, n)
    return Case(estimator, {"X": X, "sample_error_var": errors, "sample_weight": weights})


def regression_problem(seed):
    rng = np.random.default_rng([1, seed])
    n, p, family = pick(rng, 1, 3, 5, 10, 30, 30, 100), pick(rng, 1, 2, 4), pick(rng, *FAMILIES)
    X, unit = awkward_table(rng, n, p), 10.0 ** pick(rng, 0, -8, 8)
    eta = np.tanh(X[:, 0]) * pick(rng, 0, 1, 10) + rng.choice([0, pick(rng, 0, 3)], n)
    data = {"sample_weight": awkward_weights(rng, n)}
    if family == "gaussian":
        y = unit * (eta + pick(rng, 0, 1, 1) * rng.normal(size=n))
        errors = unit**2 * 10 ** rng.uniform(-3, 3, n) * ~sometimes(rng, n, pick(rng, 0, 0.3))
        data["sample_error_var"] = pick(rng, None, errors)
    elif family == "poisson":
        y = rng.poisson(np.exp(eta + pick(rng, -3, 0, 5)))
    elif family == "negative_binomial":
        shape = pick(rng, 0.1, 2, 1e6)
        y = rng.poisson(np.exp(eta + pick(rng, -3, 0, 5)) * rng.gamma(shape, 1 / shape, n))
    elif family == "binomial":
        data["trials"] = rng.integers(pick(rng, 0, 1), pick(rng, 2, 10, 10_000), n)
        y = rng.binomial(data["trials"], expit(eta))
    else:
        y = unit * np.exp(eta) * rng.gamma(pick(rng, 0.2, 5, 1e6), size=n)
    if sometimes(rng):
        data["offset"] = rng.normal(size=n)
    roles = {
        role: [rng.integers(p)]
        for role in (pick(rng, "shared_features", "excluded_features"), "weight_features")
        if sometimes(rng)
    }
    if sometimes(rng) and "weight_features" not in roles:
        data["groups"] = rng.integers(n // 2 + 1, size=n)
    estimator = RegressionMixture(
        pick(rng, 1, 2, 2, 3),
        family=family,
        fit_intercept=not sometimes(rng),
        n_init=pick(rng, 1, 4, 8),
        random_state=seed,
        **roles,
    )
    return Case(
        estimator, data | {"X": X * 10 ** (pick(rng, 0, 8) * rng.uniform(-1, 1, p)), "y": y}
    )


def grounds_for_refusal(estimator, X, y=None, sample_weight=None, **data):
    """Words of each refusal that the problem deserves."""
    weight = np.ones(len(X)) if sample_weight is None else sample_weight
    values, errors, seen = naive.measurements(X if y is None else y, **data)
    seen &= weight[:, None] > 0
    used, stds = seen.any(axis=1), np.sqrt(np.einsum("naa->na", errors))
    distinct = np.unique(np.nan_to_num(np.c_[X, values, stds][used]), axis=0)
    n_units = max(len(distinct), weight[used].sum())
    if "groups" in data:
        n_units = len(set(data["groups"][used]))
    if n_units < estimator.n_components:
        yield "needs at least as many" if n_units else "nothing to fit"
    if not seen.any(axis=0).all():
        yield "has no observed value"
    for column, std, shown in zip(values.T, stds.T, seen.T, strict=True):
        exact, noisy = column[shown & (std == 0)], column[shown & (std > 0)]
        if noisy.size and (abs(exact - np.median(noisy)) > 10 * iqr(noisy)).any():
            yield "far outside the rows"
    columns = np.delete(X[used], getattr(estimator, "excluded_features", None) or [], axis=1)
    if not (getattr(estimator, "fit_intercept", True) or columns.any()):
        yield "no coefficient"


def checked_fit(case):
    """The fit, after the checks that hold for both models; None if it was rightly refused."""
    try:
        model = case.fit_quietly()
    except ValueError as error:
        if any(words in str(error) for words in grounds_for_refusal(case.estimator, **case.data)):
            return None
        raise
    assert all(np.isfinite(value).all() for value in naive.parameters(model).values())
    assert np.isfinite(model.log_likelihood_)
    assert model.converged_ or model.diagnostics_
    for errors in (*model.standard_errors_.values(), *model.robust_standard_errors_.values()):
        assert not ((errors < 0) | np.isinf(errors)).any()
    table = model.summary().table
    slack = 1e-9 * abs(table["estimate"])
    assert not (table["low"] > table["estimate"] + slack).any()
    assert not (table["high"] < table["estimate"] - slack).any()
    rows = {key: value for key, value in case.data.items() if key != "sample_weight"}
    for shares in (model.weights_, model.predict_proba(**rows)):
        assert (shares >= 0).all()
        assert_allclose(shares.sum(axis=-1), 1)
    assert np.isfinite(model.score_samples(**rows)).all()
    return model


def assert_covariances(matrices):
    variances = np.einsum("kaa->ka", matrices)
    assert (variances >= 0).all()
    scale = np.sqrt(np.where(variances > 0, variances, 1))
    correlations = matrices / scale[:, None] / scale[..., None]
    assert_allclose(correlations, correlations.mT, atol=1e-9, equal_nan=False)
    assert np.linalg.eigvalsh(correlations).min() > -1e-9


@pytest.mark.parametrize("seed", range(N_EXAMPLES))
def test_a_gaussian_fit_is_valid_or_refused(seed):
    case = gaussian_problem(seed)
    if model := checked_fit(case):
        assert_covariances(naive.covariance_matrices(model))
        X, errors, _ = case.data.values()
        means, covariances = model.denoise(X, sample_error_var=errors, return_cov=True)
        known = np.isfinite(means)
        assert known.all() or "unobserved" in model.diagnostics_
        assert (np.isfinite(covariances) == known[:, None] & known[..., None]).all()
        assert (np.einsum("naa->na", covariances)[known] >= 0).all()
        assert np.isfinite(model.sample(5)[0]).all() or "unobserved" in model.diagnostics_
        low, high = model.posterior(X, sample_error_var=errors).interval()
        assert (low <= high)[known[:, 0]].all() or "unobserved" in model.diagnostics_
        assert np.diff(model.prediction_interval()) >= 0 or "unobserved" in model.diagnostics_


@pytest.mark.parametrize("seed", range(N_EXAMPLES // 3))
def test_a_regression_fit_is_valid_or_refused(seed):
    if model := checked_fit(regression_problem(seed)):
        assert (model.dispersion_ >= 0).all()
