"""Fits under a completeness that is hard to tabulate, against likelihoods in closed form."""

import pickle
import warnings
from pathlib import Path
from typing import NamedTuple

import naive_catalogues as naive
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import ndtr
from sklearn.base import clone

from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn import Measurements

pytestmark = pytest.mark.filterwarnings("error")


class Slope(NamedTuple):
    """A chance that rises from ``floor`` to 1 over a ``width``, across a plane."""

    normal: list
    offset: float = 0.1
    width: float = 1e-12
    floor: float = 0.0

    def __call__(self, values):
        return self.integral(values, np.zeros((1, values.shape[1], values.shape[1])))

    def integral(self, means, totals):
        std = np.sqrt(self.width**2 + totals @ self.normal @ self.normal)
        return self.floor + (1 - self.floor) * ndtr((means @ self.normal - self.offset) / std)


class Hole(NamedTuple):
    """A ball in which nothing is seen. Its integral holds for spherical covariances."""

    centre: list
    radius: float

    def __call__(self, values):
        return np.linalg.norm(values - self.centre, axis=1) > self.radius

    def integral(self, means, totals):
        variances = totals[:, 0, 0]
        offsets = np.square(means - self.centre).sum(axis=-1) / variances
        return stats.ncx2.sf(self.radius**2 / variances, len(self.centre), offsets)


def catalogue(completeness, means, spreads, n, errors, seed=0, far=None, correlated=False):
    """Simulated populations of equal size, with each row's errors between two ends."""
    rng = np.random.default_rng(seed)
    means = np.array(means, dtype=float)
    d = means.shape[1]
    labels = rng.integers(len(means), size=n)
    stds = np.exp(rng.uniform(*np.log(errors), (n, 1 if isinstance(completeness, Hole) else d)))
    roots = stds[..., None] * (np.eye(d) + correlated * rng.uniform(-0.5, 0.5, (n, d, d)))
    error_var = roots @ roots.mT
    spreads = np.array([each if np.ndim(each) else each * np.eye(d) for each in spreads])
    noise = np.linalg.cholesky(spreads[labels] + error_var) @ rng.normal(size=(n, d, 1))
    values = means[labels] + noise[..., 0]
    kept = rng.random(n) < completeness(values)
    if far is not None:
        values[kept.argmax()] = far
    return Measurements(values[kept], error_var[kept], completeness=completeness)


def exact_scores(model, X, params):
    d = X.shape[1]
    covariances = params["covariances"]
    if model.covariance_type == "spherical":
        covariances = covariances[:, None, None] * np.eye(d)
    density = chance = 0
    for weight, mean, spread in zip(params["weights"], params["means"], covariances, strict=True):
        totals = spread + X.error_var
        gaps = X.values - mean
        squares = np.vecdot(gaps, np.linalg.solve(totals, gaps[..., None])[..., 0])
        density += weight * np.exp(-squares / 2) / np.sqrt(np.linalg.det(2 * np.pi * totals))
        chance += weight * X.completeness.integral(mean, totals)
    return np.log(X.completeness(X.values) * density / chance)


def errors_of(model, X):
    """How many standard errors from the exact maximum the fit is, and its error in height."""
    steps = 1e-3 * np.linalg.cholesky(model.parameter_covariance_).T
    heights = [
        [exact_scores(model, X, naive.moved(model, s)).sum() for s in (h, -h)] for h in steps
    ]
    return np.linalg.norm(np.diff(heights)) / 2e-3, abs(model.log_likelihood_ - np.mean(heights))


def ridge(ratio, d=2):
    """A covariance along the diagonal that is so many times longer than it is wide."""
    return np.ones((d, d)) + np.eye(d) / ratio**2


SMALL = (0.05, 0.3)
TINY = (0.002, 0.01)
HARD = {
    "step in one": (Slope([1]), [[0]], [1], 20_000, SMALL),
    "step in two": (Slope([1, 1]), [[0, 0]], [1], 20_000, SMALL),
    "steep in three": (Slope([1, 1, 1], 0, 0.25, 0.05), [[0, 0, 0]], [1], 10_000, SMALL),
    "small hole": (Hole([0.3, 0], 0.2), [[0, 0]], [1], 10_000, SMALL),
    "narrow on a hole": (Hole([3.01, 2], 0.02), [[3, 2], [0, 0]], [4e-4, 100], 2000, TINY),
    "far row": (Slope([1, -1], 0.1, 0.3), [[0, 0]], [1], 1200, SMALL, 0, [30_001, 30_000]),
    "cut along a ridge": (Slope([1, -1], 0, floor=0.1), [[0, 0]], [ridge(100)], 2000, TINY),
    "correlated errors": (Slope([1, 1], 0, 0.3), [[0, 0]], [1], 4000, (0.2, 1), 0, None, True),
}
HARD_AND_SLOW = {
    "errors far apart": (Slope([1, 1], 0, 0.1), [[0, 0]], [0.01], 4000, (0.01, 10)),
    "step in three": (Slope([1, 1, 1]), [[0, 0, 0]], [1], 40_000, SMALL),
    "ridge in three": (Slope([1, 1, 1], 0), [[0, 0, 0]], [ridge(3, 3)], 4000, TINY),
    "narrow on a step in three": (
        Slope([1, 1, 1], 5, floor=0.2), [[3, 2, 0], [0, 0, 0]], [4e-4, 100], 6000, TINY
    ),
}  # fmt: skip


def fit(completeness, means, *others, **options):
    X = catalogue(completeness, means, *others)
    shape = "spherical" if isinstance(completeness, Hole) else "full"
    return Mixture(len(means), covariance_type=shape, n_init=4, random_state=0, **options).fit(X), X


@pytest.mark.parametrize(
    "name", [*HARD, *(pytest.param(name, marks=pytest.mark.slow) for name in HARD_AND_SLOW)]
)
def test_the_fit_is_at_the_maximum_of_the_exact_likelihood(name):
    model, X = fit(*(HARD | HARD_AND_SLOW)[name])
    shift, height = errors_of(model, X)
    assert shift < 0.15
    assert height < 4


def test_a_hole_that_only_a_small_cluster_meets_is_noticed():
    rng = np.random.default_rng(0)
    hole = Hole([3.0005, 2], 0.001)
    values = np.r_[rng.normal(0, 10, (2000, 2)), rng.normal([3, 2], 0.001, (500, 2))]
    values = values[hole(values)]
    X = Measurements(values, np.tile(1e-8 * np.eye(2), (len(values), 1, 1)), completeness=hole)
    model = Mixture(2, covariance_type="spherical", means_init=[[0, 0], [3, 2]], n_init=1).fit(X)
    assert errors_of(model, X)[0] < 0.15


def test_later_calls_find_the_likelihood_of_a_refined_fit():
    model, X = fit(*HARD["cut along a ridge"], n_bootstrap=20, bootstrap_n_init=0)
    assert model._state["reach"]["level"] > 0
    assert_allclose(model.score_samples(X).sum(), model.log_likelihood_, atol=0.1)
    new = catalogue(*HARD["cut along a ridge"][:3], 200, (0.001, 0.1), seed=1)
    exact = exact_scores(model, new, naive.parameters(model))
    assert_allclose(model.score_samples(new), exact, atol=2e-3)

    *_, low, high = model.interval(lambda m: m.means_[0, 0], X)
    error = model.standard_errors_["means"][0, 0]
    assert_allclose([low, high], model.means_[0, 0] + [-1.96 * error, 1.96 * error], atol=error / 5)
    assert abs(model.bootstrap_samples_["means"][:, 0, 0].mean() - model.means_[0, 0]) < error


def test_detail_that_no_table_can_follow_is_refused():
    """Each row is seen on a stripe of its own, so the chance between the rows decides the fit."""
    values = np.random.default_rng(0).normal(size=20_000).round(5)

    def stripes(w):
        return abs(w[:, 0] - w[:, 0].round(5)) < 1e-9 + 1e-8 * (w[:, 0] > 0)

    with pytest.raises(ValueError, match="more detail in column 0 than a table"):
        Mixture().fit(Measurements(values, 0.01, completeness=lambda w: 1e-4 + 0.9 * stripes(w)))


@pytest.mark.parametrize("factor", [1e-5, 1e-100])
@pytest.mark.parametrize("runs_away", [False, True])
def test_a_constant_factor_changes_nothing(factor, runs_away):
    rng = np.random.default_rng(0)
    slope = Slope([1], 0, 0.3)
    values = rng.exponential(size=400) ** 1.3 if runs_away else rng.normal(size=400)
    values = np.r_[values, rng.normal(20, 1, 100)][:, None]
    values = values[rng.random(500) < slope(values)]

    def results(scale):
        X = Measurements(values, 0.05, completeness=lambda w: scale * slope(w))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            model = Mixture(2, n_init=2, n_bootstrap=3, bootstrap_n_init=0, random_state=0).fit(X)
        assert ("window" in model.diagnostics_) == runs_away
        found = model.weights_, model.means_, model.standard_errors_["means"]
        found += model.bootstrap_samples_["means"], model.score_samples(X)
        return np.concatenate(found, axis=None), model.summary().concerns.keys()

    plain = results(1)
    scaled = results(factor)
    assert_allclose(scaled[0], plain[0], rtol=1e-3)
    assert scaled[1] == plain[1]


@pytest.mark.parametrize(
    ("traits", "options"),
    [
        (["box"], {}),
        (["box", "independent"], {"error_scale": "fit", "background": "uniform"}),
        (["fades in all", "independent"], {"weight_prior": [3, 3]}),
    ],
)
def test_interpolated_chances_give_the_fit_of_one_integral_a_row(traits, options, monkeypatch):
    estimator, X = naive.catalogue(2, *traits, n=800, n_init=2, n_bootstrap=1, **options)
    estimator.set_params(bootstrap="nonparametric", bootstrap_n_init=0)
    weights = np.random.default_rng(0).integers(0, 3, len(X)) + np.arange(len(X)) % 9 // 2
    model = clone(estimator).fit(X, sample_weight=weights)
    assert model._problem(X, sample_weight=weights).model.nodes is not None
    monkeypatch.setattr("hetmix_sklearn._models.gaussian.problem.FIRST_NODES", 0)
    exact = clone(estimator).fit(X, sample_weight=weights)

    close = 0.01 * exact.standard_errors_["means"].min()
    assert_allclose(model.log_likelihood_, exact.log_likelihood_, atol=0.1)
    assert_allclose(model.means_, exact.means_, atol=close)
    assert_allclose(*(m.bootstrap_samples_["means"] for m in (model, exact)), atol=close)
    for name in ("standard_errors_", "robust_standard_errors_"):
        assert_allclose(*(getattr(m, name)["covariances"] for m in (model, exact)), rtol=2e-3)


def test_rows_on_dask_give_the_fit_of_rows_in_memory():
    da = pytest.importorskip("dask.array")
    model, X = fit(*HARD["cut along a ridge"])
    chunks = (da.from_array(a, chunks=(400, *a.shape[1:])) for a in (X.values, X.error_var))
    lazy = clone(model).fit(Measurements(*chunks, completeness=X.completeness))
    assert errors_of(lazy, X)[0] < 0.15


@pytest.mark.parametrize("d", [1, 2, 3])
def test_a_model_of_format_2_answers_by_the_table_that_it_had(d):
    """The file is never rewritten. It holds models, their simulated rows and their answers."""
    saved = Path(__file__).parents[1] / "saved" / "completeness_format_2.pkl"
    model, values, errors, scores, ends = pickle.loads(saved.read_bytes())[d - 1]
    X = Measurements(values, errors, completeness=lambda w: w.sum(axis=1) > -0.5)
    assert_allclose(model.score_samples(X), scores, rtol=1e-10)
    assert_allclose(model.interval(lambda m: m.means_[0, 0], X)[2:], ends, rtol=1e-4)


@pytest.mark.slow
def test_a_cut_that_all_tables_blur_alike_is_refused():
    """The tables can be turned along only one of two needles, and a cut runs down the other."""
    needles = [ridge(1e4), np.diag([1, 1e-10])]
    X = catalogue(Slope([1, -1], 0, floor=0.1), [[0, 0], [0, 3]], needles, 1000, (1e-7, 1e-7))
    start = {"means_init": [[0, 0], [0, 3]], "covariances_init": needles, "n_init": 1}
    with pytest.raises(ValueError, match="more detail in column 0, 1 than a table"):
        Mixture(2, **start).fit(X)
