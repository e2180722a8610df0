"""The calls that `waits` times, by name. Add a case for each new method or option."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from sklearn.base import clone
from sklearn.mixture import GaussianMixture

import hetmix_sklearn as hx
from hetmix_sklearn import plot

from . import waits_jobs as jobs
from .gruen_leisch import SEIZURES

COVARIANCE_TYPES = "full", "tied", "diag", "spherical"


class Case(NamedTuple):
    """``use(estimator, *rows)`` of a ``job``, to be read ``beside`` another case of that size.

    The sizes are ``n`` and ten times that; None stands for a file, which has one size.
    """

    job: Callable
    use: Callable
    n: int | None
    beside: str | None = None
    fitted: bool = False

    def call(self, n: int | None) -> Callable[[], Any]:
        """The call to time, with all that precedes it done."""
        estimator, *rows = self.job(n)
        return partial(self.use, estimator.fit(*rows) if self.fitted else estimator, *rows)


CASES: dict[str, Case] = {}


def method(name, **keywords):
    return lambda estimator, *rows: getattr(estimator, name)(*rows, **keywords)


def add_fit(name, job, beside, n=500, **keywords):
    CASES[name] = Case(partial(job, **keywords), method("fit"), n, beside)


def add_use(name, of, use, beside=None, n=None):
    """A ``use`` of the fitted estimator of the case ``of``, by default beside that fit."""
    CASES[name] = Case(CASES[of].job, use, n or CASES[of].n, beside or of, fitted=True)


# Fits. A case with nothing beside it is a peer.
add_fit("GaussianMixture", jobs.without_errors, None)
add_fit("mixture", jobs.populations, "GaussianMixture")
add_fit("mixture-1d", jobs.populations, "GaussianMixture", d=1)
add_fit("mixture-3d", jobs.populations, "GaussianMixture", d=3)
add_fit("one", jobs.studies, "GaussianMixture", n=10)
add_fit("reml", jobs.studies, "one", n=10, reml=True)
add_fit("two", jobs.studies, "GaussianMixture", n=40, gap=5)
add_fit("minimum-age", jobs.ages, "one", n=50)
OPTIONS = {kind: {"covariance_type": kind} for kind in COVARIANCE_TYPES[1:]} | {
    "shared_means": {"shared_means": True},
    "fixed_means": {"fixed_means": jobs.MEANS[:, :2]},
    "error_scale": {"error_scale": "fit"},
    "error_tails": {"error_tails": 4},
    "error_tails-fit": {"error_tails": "fit"},
    "error_trend": {"error_trend": True},
    "regularization": {"regularization": 4, "weight_prior": 1},
    "background": {"background": "uniform"},
    "bootstrap": {"n_bootstrap": 20},
    "gaps": {"fields": jobs.gaps},
    "limits": {"fields": jobs.limits},
    "projection": {"fields": jobs.projections},
    "labels": {"fields": jobs.some_labels},
    "covariates": {"fields": jobs.covariates, "mean_covariates": 0},
    "spread_covariates": {"fields": jobs.covariates, "spread_covariates": 0},
    "weight_covariates": {"fields": jobs.covariates, "weight_covariates": 0},
}
for name, option in OPTIONS.items():
    add_fit(name, jobs.populations, "mixture", **option)
SELECTIONS = {"bounds": jobs.in_window, "completeness": jobs.smooth, "mask": jobs.with_hole}
for name, selection in SELECTIONS.items():
    add_fit(name, jobs.populations, "mixture", n=2000, selection=selection)
for name in "bounds", "completeness":
    add_fit(f"{name}-3d", CASES[name].job, "mixture-3d", d=3)
    add_fit(f"{name}-background", CASES[name].job, "background", **OPTIONS["background"])
    add_fit(f"{name}-covariates", CASES[name].job, "covariates", n=200, **OPTIONS["covariates"])
for name in "MixtureClassifier", "Denoiser":
    add_fit(name, jobs.wrapped, "mixture", wrapper=name)
add_fit("law-normal", jobs.with_law, "GaussianMixture", law="normal")
for name in "asymmetric", "dof", "between", "log", "counts":
    add_fit(f"law-{name}", jobs.with_law, "law-normal", law=name)

add_fit("regression", jobs.regression, "mixture")
add_fit("regression-one", jobs.regression, "one", n=30, n_components=1)
add_fit("regression-reml", CASES["regression-one"].job, "regression-one", n=30, reml=True)
add_fit("regression-poisson", jobs.regression, "regression", family="poisson")
add_fit("regression-weights", jobs.regression, "regression", weight_features=[0])
add_fit("regression-shared", jobs.regression, "regression", shared_features=[1])
add_fit("regression-background", jobs.regression, "regression", background="uniform")
add_fit("regression-bounds", jobs.regression, "regression", cut="bounds")
add_fit("regression-limits", jobs.regression, "regression", cut="upper_limit")
add_fit("regression-one-limits", CASES["regression-limits"].job, "one", n=30, n_components=1)
add_fit("line", jobs.line, "regression-one", n=200)
for name in "upper_limit", "bounds", "completeness":
    add_fit(f"line-{name}", jobs.line, "line", n=200, cut=name)
add_fit("line-background", jobs.line, "line", n=200, background="uniform")
add_fit("line-logistic", jobs.line, "line", n=200, family="binomial")
add_fit("line-undetermined", jobs.undetermined_slope, "line-logistic", n=20)
add_fit("isochron", jobs.isochron, "one", n=15)

# Grids, beside one pass over their rows.
GRIDS = {
    "grid-spreads": (jobs.grid_of_spreads, 1000),
    "grid-points": (jobs.grid_of_points, 1000),
    "grid-covariances": (jobs.grid_of_covariances, 100),
    "grid-large": (partial(jobs.grid_of_covariances, compute_standard_errors=False), 22_000),
}


def one_pass(job, n):
    """The grid with equal weights, which a few rows fit at once, and all of its rows."""
    grid, X = job(n)
    grid.set_params(fixed_weights=np.full(grid.n_components, 1 / grid.n_components))
    return grid.set_params(compute_standard_errors=False).fit(job(1000)[1]), X


for name, (job, n) in GRIDS.items():
    add_fit(name, job, f"{name}.score", n=n)
    CASES[f"{name}.score"] = Case(partial(one_pass, job), method("score"), n)
add_fit("grid-error_scale", jobs.grid_of_spreads, "grid-spreads", n=1000, error_scale="fit")
add_fit("grid-one-free", jobs.grid_of_spreads, "grid-spreads", n=200, n_free=1)
add_fit("grid-bootstrap", jobs.grid_of_points, "grid-points", n=1000, n_bootstrap=5)


# The choice of K.
def select(model, X):
    return hx.select_n_components(model, X, n_components=range(1, 7))


def select_by_bic(model, X):
    return min(clone(model).set_params(n_components=k).fit(X).bic(X) for k in range(1, 7))


def select_with_types(model, X):
    models = (clone(model).set_params(covariance_type=kind) for kind in COVARIANCE_TYPES)
    return [hx.select_n_components(each, X, n_components=range(1, 10)) for each in models]


def select_with_types_by_bic(_, X):
    models = (GaussianMixture(k, covariance_type=t) for k in range(1, 10) for t in COVARIANCE_TYPES)
    return min(each.set_params(random_state=0).fit(X).bic(X) for each in models)


def from_file(path, _):
    return jobs.mixture(), np.loadtxt(path, delimiter=",", skiprows=1)


CASES["GaussianMixture.bic"] = Case(jobs.without_errors, select_by_bic, 500)
CASES["select"] = Case(jobs.populations, select, 500, "GaussianMixture.bic")
for path in map(SEIZURES.with_name, ["diabetes.csv", "thyroid.csv"]):
    if path.exists():
        peer = f"GaussianMixture.bic-{path.stem}"
        CASES[peer] = Case(partial(from_file, path), select_with_types_by_bic, None)
        CASES[f"select-{path.stem}"] = Case(partial(from_file, path), select_with_types, None, peer)
add_fit("GaussianMixture-GridSearchCV", partial(jobs.searched, job=jobs.without_errors), None)
add_fit("GridSearchCV", jobs.searched, "GaussianMixture-GridSearchCV")


# Many small sets. The size counts the sets, and one fit of all their rows stands beside.
def each(n_rows, model, *rows):
    return hx.fit_each(model, *rows, by=np.arange(len(rows[0])) // n_rows)


def loop(n_rows, model, X):
    for first in range(0, len(X), n_rows):
        model.fit(X[first : first + n_rows]).confidence_intervals()


def add_sets(name, of, use, n_sets):
    job, _, n_rows, *_ = CASES[of]
    CASES[f"{of}-pooled"] = Case(lambda n: job(n * n_rows), method("fit"), n_sets)
    CASES[name] = Case(lambda n: job(n * n_rows), partial(use, n_rows), n_sets, f"{of}-pooled")


add_sets("one.loop", "one", loop, 10)
for name in "one", "reml", "regression-one", "regression-one-limits":
    add_sets(f"{name}.fit_each", name, each, 1000)
for name in "two", "isochron", "minimum-age":
    add_sets(f"{name}.fit_each", name, each, 10)

# Answers for rows, beside scikit-learn's pass over as many.
CASES["GaussianMixture.predict"] = Case(jobs.without_errors, method("predict"), 500, fitted=True)
QUERIES = {
    "mixture-1d": ["predict"],
    "mixture": ["predict", "predict_proba", "score_samples", "bic", "icl", "denoise", "posterior"],
    "regression": ["predict_proba", "score_samples", "denoise", "posterior"],
    "line": ["score", "denoise", "posterior"],
    "limits": ["denoise"],
    "law-log": ["denoise", "posterior"],
    "error_tails": ["denoise", "posterior"],
    "covariates": ["denoise"],
    "completeness": ["score"],
    "minimum-age": ["score"],
}
QUERIES_OF_X = {
    "regression": ["predict", "predict_components", "prediction_interval", "sample"],
    "line": ["predict", "prediction_interval"],
    "MixtureClassifier": ["predict_proba"],
    "Denoiser": ["transform"],
}


def of_x(name):
    return lambda estimator, X, _: getattr(estimator, name)(X)


for queries, use in (QUERIES, method), (QUERIES_OF_X, of_x):
    for of, names in queries.items():
        for name in names:
            add_use(f"{of}.{name}", of, use(name), "GaussianMixture.predict")
add_use("mixture.sample", "mixture", lambda m, X: m.sample(len(X)), "GaussianMixture.predict")


def posterior_intervals(model, X):
    return model.posterior(X).interval()


def new_rows(n):
    """A fit of few rows, whose doubt gives each posterior more terms, and n other rows."""
    model, X = jobs.populations(1000, d=1, seed=1)
    return model.fit(X), jobs.populations(n, d=1)[1]


add_use("posterior.interval", "mixture-1d", posterior_intervals, "mixture-1d.predict", n=10_000)
CASES["posterior.interval-new"] = Case(new_rows, posterior_intervals, 10_000, "mixture-1d.predict")


def first_row(job, n):
    model, X = job(n)
    return model.fit(X), X[:1]


CASES["GaussianMixture.one-row"] = Case(
    partial(first_row, jobs.without_errors), method("predict"), 500
)
OF_ONE_ROW = {
    "predict": method("predict"),
    "condition": lambda m, _: m.condition([1.0, np.nan], sample_error_var=0.1),
    "marginal": lambda m, _: m.marginal().sf(4),
    "prediction_interval": lambda m, _: m.prediction_interval(),
}
for name, use in OF_ONE_ROW.items():
    job = partial(first_row, jobs.populations)
    CASES[f"one-row.{name}"] = Case(job, use, 500, "GaussianMixture.one-row")
CASES["numpy.log"] = Case(jobs.plain_logarithm, method("fit_transform"), 100_000)
CASES["PropagateErrors"] = Case(jobs.logarithm, method("fit_transform"), 100_000, "numpy.log")
CASES["AttachErrors"] = Case(jobs.columns, method("fit_transform"), 100_000, "numpy.log")

# Uncertainty, beside the fit.
for of in "mixture", "one", "regression", "regression-one", "line", "minimum-age", "grid-spreads":
    add_use(f"{of}.summary", of, method("summary"))
    add_use(f"{of}.summary-wald", of, lambda m, *_: m.summary())
for of in "regression", "line":
    add_use(f"{of}.confidence_intervals", of, method("confidence_intervals"))
for of in SELECTIONS:
    add_use(f"{of}.summary", of, method("summary"), "mixture.summary")
for of in "covariates", "law-log", "error_tails", "line-bounds":
    add_use(f"{of}.summary", of, method("summary"))


def of_function(name, function, **keywords):
    return lambda estimator, *rows: getattr(estimator, name)(function, *rows, **keywords)


def separation(model):
    return model.means_[2, 0] - model.means_[0, 0]


add_use("mixture.interval", "mixture", of_function("interval", separation))
add_use("mixture.p_value", "mixture", of_function("p_value", separation, value=4.8))
add_use("line.p_value", "line", of_function("p_value", lambda m: m.coef_[0]))
add_use("regression.p_value", "regression", of_function("p_value", lambda m: m.coef_[:, 1]))


# Displays, beside the fit.
def display(name, with_rows=True, **keywords):
    def use(estimator, *rows):
        axes = Figure().subplots()
        return getattr(plot, name).from_estimator(estimator, *rows * with_rows, ax=axes, **keywords)

    return use


for name in "Density", "Ellipse", "Corner", "FitCheck", "Denoise", "Error":
    add_use(f"{name}Display", "mixture", display(f"{name}Display"))
add_use("SelectionDisplay", "mixture", display("SelectionDisplay", n_components=range(1, 5)))
add_use("BootstrapDisplay", "bootstrap", display("BootstrapDisplay", with_rows=False))
add_use("TrackDisplay", "covariates", display("TrackDisplay"))
add_use("ForestDisplay", "one", display("ForestDisplay"))
add_use("RadialDisplay", "one", display("RadialDisplay"))
add_use("RegressionDisplay", "regression", display("RegressionDisplay"))
add_use("RegressionDisplay-line", "line", display("RegressionDisplay"))
