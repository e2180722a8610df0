"""The likelihood of a regression on noisy covariates from its definition, and simulated data."""

from functools import cache
from typing import NamedTuple

import naive
import numpy as np
from scipy import integrate, stats
from scipy.special import logsumexp
from sklearn.base import clone

from hetmix_sklearn import ErrorsInVariablesRegression, Measurements

KEYS = ("weights", "means", "covariances", "intercept", "coef", "dispersion", "means_coef")
KEYS += ("spread_coef",)


def parameters(model):
    return {
        key: np.array(getattr(model, f"{key}_"), float) for key in KEYS if hasattr(model, f"{key}_")
    }


def response(family, eta, phi, trials=1):
    """A SciPy distribution and its arguments, for any array of linear predictors."""
    law, arguments = naive.responses(
        family,
        {"intercept": 0, "coef": np.zeros((1, 1)), "dispersion": phi},
        np.zeros((1, 1)),
        np.ravel(eta),
        np.broadcast_to(trials, np.shape(eta)).ravel(),
    )
    return law, [
        np.reshape(a, np.shape(eta)) if np.size(a) > 1 else np.ravel(a)[0] for a in arguments
    ]


def log_response(family, y, eta, phi, trials=1):
    law, arguments = response(family, eta, phi, trials)
    return (law.logpmf if hasattr(law, "logpmf") else law.logpdf)(y, *arguments)


def adaptive(family, y, mean, variance, phi, trials=1):
    """log ∫ p(y | η) N(η; mean, variance) dη for one row, by SciPy's quadrature around the peak."""

    def logs(eta):
        return log_response(family, y, eta, phi, trials) + stats.norm.logpdf(
            eta, mean, variance**0.5
        )

    reach = 12 * variance**0.5
    x = np.linspace(min(mean - reach, -15), min(max(mean + reach, 15), 700), 4001)
    for _ in range(3):
        kept = x[np.convolve(logs(x) > logs(x).max() - 40, [1, 1, 1], "same") > 0]
        x = np.linspace(kept[0], kept[-1], 4001)
    peak = logs(x).max()
    knots = np.r_[np.linspace(x[0], x[-1], 8)[1:-1], np.clip([-8, 0, 8], x[1], x[-2])]
    return peak + np.log(
        integrate.quad(
            lambda t: np.exp(logs(t) - peak), x[0], x[-1], points=knots, epsabs=0, limit=200
        )[0]
    )


def given_covariates(model, data, params):
    """log α f(w), and the mean and variance of y's measured predictor given w; each (n, K)."""
    X, y = data["X"], data.get("y")
    n, p = X.shape
    errors = X.error_var if X.error_var.ndim == 3 else X.error_var[..., None] * np.eye(p)
    errors, values = np.nan_to_num(np.broadcast_to(errors, (n, p, p))), X.values
    if model.target is None:
        errors, values = np.pad(errors, [(0, 0), (0, 1), (0, 1)]), np.c_[values, np.zeros(n)]
        errors[:, -1, -1] = np.nan_to_num(y.error_var[:, 0]) if isinstance(y, Measurements) else 0
    own = p if model.target is None else model.target
    columns = np.delete(np.arange(len(errors[0])), own)
    is_noisy = np.einsum("naa->a", errors)[columns] > 0
    noisy, exact = columns[is_noisy], values[:, columns[~is_noisy]]
    slope, w, seen = params["coef"][is_noisy], values[:, noisy], ~np.isnan(values[:, noisy])
    shift = (
        (exact - exact.mean(axis=0)) @ params["means_coef"].T if "means_coef" in params else 0 * w
    )
    stretch = np.ones(w.shape)
    if "spread_coef" in params:
        stretch = np.exp((exact - exact.mean(axis=0)) @ params["spread_coef"].T)
    found = []
    for weight, mean, spread in zip(
        params["weights"], params["means"], params["covariances"], strict=True
    ):
        spread = spread * stretch[:, None] * stretch[..., None]
        centres = mean + np.nan_to_num(shift)
        total = np.where(
            seen[:, :, None] & seen[:, None],
            spread + errors[:, noisy[:, None], noisy],
            np.eye(len(noisy)),
        )
        gaps, cross = (
            np.where(seen, w - centres, 0),
            (spread @ slope + errors[:, own, noisy]) * seen,
        )
        pulled = np.linalg.solve(total, np.stack([gaps, cross], axis=-1))
        constant = np.log(2 * np.pi) * seen.sum(axis=1) + np.linalg.slogdet(total)[1]
        eta = (
            params["intercept"]
            + data.get("offset", 0)
            + centres @ slope
            + exact @ params["coef"][~is_noisy]
        )
        variance = spread @ slope @ slope + errors[:, own, own] - np.vecdot(cross, pulled[..., 1])
        found.append(
            [
                np.log(weight) - (constant + np.vecdot(gaps, pulled[..., 0])) / 2,
                eta + np.vecdot(cross, pulled[..., 0]),
                variance,
            ]
        )
    return np.transpose(found, (1, 2, 0))


def log_likelihoods(model, data, params=None):
    """Of each row's w and y together, and of its w alone. The integral is on a fine, fixed grid."""
    params = parameters(model) if params is None else params
    of_w, mean, variance = given_covariates(model, data, params)
    y = data.get("y")
    if model.family == "gaussian":
        source, j = (y, 0) if model.target is None else (data["X"], model.target)
        values = source.values[:, [j]] if isinstance(source, Measurements) else y[:, None]
        law = stats.norm(mean, np.sqrt(variance + params["dispersion"]))
        of_y = np.nan_to_num(law.logpdf(values))
        for name, tail in ("upper_limit", law.logcdf), ("lower_limit", law.logsf):
            if (flags := getattr(source, name, None)) is not None:
                of_y = np.where(flags[:, [j]], tail(values), of_y)
    else:
        t, trials = np.linspace(-9, 9, 241), np.reshape(data.get("trials", 1), (-1, 1, 1))
        eta = mean[..., None] + np.sqrt(variance)[..., None] * t
        logs = log_response(model.family, y[:, None, None], eta, params["dispersion"], trials)
        of_y = logsumexp(logs + stats.norm.logpdf(t), axis=-1) + np.log(t[1] - t[0])
    return logsumexp(of_w + of_y, axis=1), logsumexp(of_w, axis=1)


def moved(model, steps):
    """The parameters after a step in each of ``parameter_names_``."""
    params = parameters(model)
    for name, step in zip(model.parameter_names_, steps, strict=True):
        key, index = naive.locate(name)
        params[key][index] += step
        if key == "weights" and not model.background:
            params[key][-1] -= step
        if key == "covariances":
            params[key][index[0], index[2], index[1]] = params[key][index]
    return params


class Case(NamedTuple):
    estimator: ErrorsInVariablesRegression
    data: dict

    def fit(self, **parameters):
        return clone(self.estimator).set_params(**parameters).fit(**self.data)

    def rows(self, index):
        return self._replace(data={key: value[index] for key, value in self.data.items()})


def line(family="gaussian", *traits, d=1, n=300, seed=0, **parameters):
    """Two populations of true covariates, of which the first is to the left of any exact ones."""
    rng, parameters = (
        np.random.default_rng(seed),
        {"n_components": 2, "random_state": 0} | parameters,
    )
    exact = np.c_[rng.random(n) < 0.4, rng.normal(size=n)][:, : 2 * ("exact" in traits)]
    true = (
        0.6 * rng.normal(size=(n, d))
        + 2.5 / d**0.5 * (rng.random((n, 1)) < 0.5)
        + 0.4 * exact[:, :1].sum(axis=1, keepdims=True)
    )
    roots = rng.normal(size=(n, d + 1, d + 3)) * np.sqrt(0.2 / (d + 3))
    errors, noise = roots @ roots.mT, np.vecdot(roots, rng.normal(size=(n, 1, d + 3)))
    data = {"offset": rng.uniform(-0.3, 0.3, n)} if "offset" in traits else {}
    data |= {"trials": rng.integers(1, 12, n)} if "trials" in traits else {}
    eta = (
        true @ np.array([0.8, -0.4, 0.3])[:d]
        + exact @ np.array([0.5, -0.2])[: exact.shape[1]]
        + data.get("offset", 0)
    )
    eta += parameters.get("fit_intercept", True) * (-1 if family == "binomial" else 0.5)
    law, arguments = response(
        family,
        eta,
        0.3 if parameters.get("scatter") is None else parameters["scatter"] ** 2 + 1e-30,
        data.get("trials", 1),
    )
    y, w, fields = law.rvs(*arguments, random_state=rng), true + noise[:, :d], {}
    if "gaps" in traits:
        w[rng.random((n, d)) < 0.15] = np.nan
    if "y errors" in traits or "target" in traits:
        y = y + (noise[:, d] if "target" in traits else rng.normal(0, errors[:, d, d] ** 0.5))
    if "limits" in traits:
        fields, y = {"upper_limit": y < 0.3, "lower_limit": y > 3}, y.clip(0.3, 3)
    values, places = (
        np.c_[w[:, :1], exact, w[:, 1:], y],
        np.r_[0, 1 + exact.shape[1] + np.arange(d)],
    )
    matrices = np.zeros((n, *values.shape[1:] * 2))
    matrices[:, places[:, None], places] = errors
    if "target" in traits:
        parameters["target"] = values.shape[1] - 1
        fields = {
            name: np.pad(flags[:, None], [(0, 0), (parameters["target"], 0)])
            for name, flags in fields.items()
        }
        data["X"] = Measurements(values, matrices, **fields)
    else:
        data["X"] = Measurements(values[:, :-1], matrices[:, :-1, :-1])
        data["y"] = Measurements(y, errors[:, d, d], **fields) if "y errors" in traits else y
    return Case(ErrorsInVariablesRegression(family=family, **parameters), data)


FAMILIES = ("gaussian", "poisson", "negative_binomial", "binomial", "gamma")
LINES = {
    **{family: line(family) for family in FAMILIES},
    **{f"{family}-all": line(family, "exact", "gaps", "offset", d=2, n=500) for family in FAMILIES},
    "trials": line("binomial", "trials", "exact"),
    "three covariates": line("poisson", "gaps", d=3, n_components=1),
    "no intercept": line("poisson", "exact", fit_intercept=False),
    "through the origin": line("gaussian", fit_intercept=False),
    "limits": line("gaussian", "y errors", "limits", "exact", "offset"),
    "target": line("gaussian", "target", "limits", "exact", "gaps", d=2),
    "york": line("gaussian", "target", scatter=0),
    "given scatter": line("gaussian", "y errors", scatter=0.5, n_components=1),
}


@cache
def fitted(name):
    """The fit of a case, and its data. Callers must change neither."""
    return LINES[name].fit(), LINES[name].data
