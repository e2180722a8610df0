"""Laws in tables, pipelines and other models; real data; and the pairs that are refused."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from reference_cases import _path
from scipy import integrate, stats
from sklearn.decomposition import PCA
from sklearn.preprocessing import FunctionTransformer, MaxAbsScaler, StandardScaler

from hetmix_sklearn import AttachErrors, Measurements, PropagateErrors
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture

RNG = np.random.default_rng(0)
STD = RNG.uniform(0.2, 0.6, (120, 2))
VALUES = RNG.normal(RNG.normal(4, 0.6, (120, 1)), np.hypot(STD, 0.4))
PAIRS = Measurements.from_std(VALUES, STD, std_above=1.5 * STD)
LOGS = Measurements.from_std(VALUES, STD, log=[10, None])
COUNTS = Measurements.from_counts(RNG.poisson(np.exp(VALUES) / 10), exposure=0.1)
BINS = Measurements.from_std(VALUES, STD, between=(np.floor(VALUES), np.floor(VALUES) + 1))
ESTIMATED = Measurements.from_std(VALUES, STD, dof=RNG.integers(2, 9, 120))
EACH = [PAIRS, LOGS, COUNTS, BINS, ESTIMATED]


def test_binomial_counts_reproduce_a_fine_grid():
    table = pd.read_csv(_path("auditc.csv"))
    model = Mixture().fit(Measurements.from_counts(table.TP, trials=table.TP + table.FN))
    found = [model.log_likelihood_, model.means_.item(), model.covariances_.item() ** 0.5]
    assert_allclose(found, [-51.908046, 2.589735, 1.693119], atol=1e-4)
    assert_allclose(model.standard_errors_["means"], 0.486939, rtol=1e-3)


def test_planet_masses_reproduce_a_fine_grid():
    table = pd.read_csv(_path("planet_masses.csv"))
    step = AttachErrors(
        ["log_radius", "mass"], std=["log_radius_err", "mass_err"], log={"mass": np.e}
    )
    model = Mixture().fit(step.fit_transform(table))
    (xx, xy), (_, yy) = model.covariances_[0]
    found = [
        model.log_likelihood_,
        model.means_[0] @ [-xy / xx, 1],
        xy / xx,
        (yy - xy**2 / xx) ** 0.5,
    ]
    assert_allclose(found, [-197.626851, 0.579851, 1.331924, 0.526902], atol=1e-3)


@pytest.mark.slow
def test_null_effects_with_estimated_errors_are_not_confident():
    table = pd.read_csv(_path("null_effects.csv"))
    X = Measurements.from_std(table.b, table.se, dof=4)
    spreads = np.r_[0, np.geomspace(0.005, 5, 20)]
    prior = np.eye(21)[0] * 9
    grid = Mixture(21, fixed_means=0, fixed_covariances=spreads**2, weight_prior=prior).fit(X)
    assert (grid.posterior(X).false_sign_rate() < 0.05).sum() <= 35


def test_student_errors_are_exact_in_several_features_with_a_limit():
    covariance = np.array([[1, 0.6], [0.6, 0.5]])
    model = Mixture.from_parameters([1], [[0, 0]], [covariance])

    def density(factor):
        total = covariance + np.diag([0.2, 0.3]) / factor
        slope = total[0, 1] / total[0, 0]
        below = stats.norm.cdf(-3, slope * 4, np.sqrt(total[1, 1] - slope * total[0, 1]))
        first = stats.norm.pdf(4, 0, np.sqrt(total[0, 0]))
        return first * below * stats.gamma.pdf(factor, 1.5, scale=1 / 1.5)

    X = Measurements([[4, -3]], [[0.2, 0.3]], dof=3, upper_limit=[[False, True]])
    expected = integrate.quad(density, 0, 20, points=[0.01, 0.1, 1], epsabs=0)[0]
    assert_allclose(model.score_samples(X), np.log(expected), atol=1e-6, rtol=0)


def test_pooling_finds_the_prior_and_keeps_it_for_new_rows():
    rng = np.random.default_rng(1)
    true = 6 * 0.25 / rng.chisquare(6, 3000)
    X = Measurements(rng.normal(0, np.sqrt(true + 1)), true * rng.chisquare(3, 3000) / 3, dof=3)
    model = pickle.loads(pickle.dumps(Mixture().fit(X)))
    assert 4.5 < model._record.variance_prior.dof < 8
    assert_allclose(model.denoise(X[:3]), model.denoise(X)[:3])


@pytest.mark.parametrize("X", EACH)
def test_lazy_rows_and_subsets_give_the_same(X):
    da = pytest.importorskip("dask.array")
    model = Mixture.from_parameters([1], [[1, 4]], [[[1, 0.3], [0.3, 1]]])
    lazy = X[:]
    lazy.values = da.from_array(X.values, chunks=(50, 2))
    scores = model.score_samples(X)
    assert_allclose(model.score_samples(lazy), scores)
    assert_allclose(model.score_samples(X[[7, 2]]), scores[[7, 2]])


@pytest.mark.slow
@pytest.mark.parametrize("X", EACH)
@pytest.mark.parametrize("covariance_type", ["full", "diag"])
def test_laws_combine_with_covariates_and_profiles(X, covariance_type):
    X = X[:]
    vars(X).update(covariates=STD[::-1, :1], _covariate_units=[None])
    model = Mixture(covariance_type=covariance_type, mean_covariates=[0]).fit(X)
    low, high = model.confidence_intervals(X, parameters=["means[0, 0]"])["means"][0, 0]
    assert_allclose(high - low, 4 * model.standard_errors_["means"][0, 0], rtol=0.2)
    # A posterior takes only its own hidden value exactly, and any that correlate by their moments.
    posterior = model.posterior(X, 1, plug_in=True)
    gaps = (posterior.mean() - model.denoise(X)[:, 1]) / posterior.std()
    assert abs(gaps).max() < (0.2 if covariance_type == "full" else 0.01)


@pytest.mark.parametrize("X", [PAIRS, BINS, ESTIMATED])
def test_a_falling_affine_map_carries_the_law(X):
    turned = PropagateErrors(FunctionTransformer(lambda x: 1 - 2 * x)).fit_transform(X)
    before, after = (Mixture(covariance_type="diag").fit(rows) for rows in (X, turned))
    assert_allclose(after.means_, 1 - 2 * before.means_, atol=1e-4)
    assert_allclose(after.covariances_, 4 * before.covariances_, rtol=1e-3)


def test_asymmetric_errors_follow_a_curved_map_by_their_ends():
    X = Measurements.from_std([10.0, 100], [5, 90], std_above=[10, 900])
    logs = PropagateErrors(FunctionTransformer(np.log10), linearize=True).fit_transform(X)
    assert_allclose(logs.asymmetry, 0, atol=1e-12)
    assert_allclose(logs.error_var.ravel(), [np.log10(2) ** 2, 1])
    assert PropagateErrors(MaxAbsScaler()).fit_transform(LOGS).log[0, 0] == 10


def test_a_step_saved_by_an_earlier_release_still_averages():
    rows = [[10.0, 1, 3], [12, 2, 2]]
    step = AttachErrors(0, std=(1, 2)).fit(rows)
    assert_allclose(step.transform(rows).asymmetry, [[0.5], [0]])
    state = step.__getstate__() | {"_format": 2}
    del state["_averages_pairs"]
    step.__setstate__(state)
    assert step.transform(rows).asymmetry is None
    assert_allclose(step.transform(rows).error_var, 4)


@pytest.mark.parametrize(
    ("step", "X", "message"),
    [
        (PropagateErrors(StandardScaler()), LOGS, "changes a column with log"),
        (PropagateErrors(MaxAbsScaler()), COUNTS, "changes a column with exposure"),
        (PropagateErrors(PCA()), PAIRS, "mixes .* asymmetric errors"),
        (Mixture(background="uniform"), COUNTS, "background='uniform' cannot be combined"),
        (Mixture(error_scale="fit"), LOGS, "error_scale='fit' cannot be combined with log"),
        (Mixture(error_tails=4), ESTIMATED, "dof and error_tails cannot"),
        (Mixture(error_tails="heavy"), PAIRS, "error_tails must be"),
        (Mixture(reml=True), ESTIMATED, "reml=True needs"),
        (Mixture(), Measurements(VALUES, 1, dof=0), "dof must be at least 1"),
        (Mixture(), Measurements(VALUES, 1, log=True), "log must be a base"),
        (Mixture(), Measurements(VALUES, 1, log=10, bounds=(0, None)), "bounds cannot"),
        (Mixture(), Measurements([1, 0], 0, log=10), "Row 1.*no logarithm"),
        (Mixture(), Measurements([1, 2], 1, between=([0, 3], [1, 2])), "Row 1.*wrong order"),
        (Mixture(), Measurements.from_counts([1, 0.5]), "Row 1.*no count"),
        (Mixture(), Measurements.from_counts([1, 5], trials=3), "Row 1.*at least the count"),
        (Mixture(), Measurements.from_counts([1, 5], exposure=[1, None]), "Row 1.*exposure"),
        (Mixture(), Measurements.from_std(VALUES, 1, 0.5, std_above=2), "Correlated errors"),
        (Mixture(), Measurements.from_counts(np.ones((3, 9))), "at most 8"),
    ],
)
def test_refusals(step, X, message):
    with pytest.raises(ValueError, match=message):
        getattr(step, "fit_transform", step.fit)(X)
