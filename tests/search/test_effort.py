"""Large problems: what they cost in passes, what they reach, and what they publish."""

import re
from itertools import count

import naive
import naive_catalogues
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import stats
from simulated import NAN, Case, gaussian
from sklearn.cluster import KMeans

from hetmix_sklearn import (
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
    select_n_components,
)
from hetmix_sklearn._engine.execution import progress
from hetmix_sklearn._engine.optimize import weights
from hetmix_sklearn._engine.search import effort, schedule

pytestmark = pytest.mark.filterwarnings("error")


def helix(n, seed, k=16, **parameters):
    """True values around a curve that no number of components fits exactly."""
    rng = np.random.default_rng(seed)
    angle, variances = rng.uniform(0, 6, n), 10 ** rng.uniform(-2.5, -1, (n, 3))
    true = np.c_[np.cos(angle), np.sin(angle), angle / 4] + 0.2 * rng.standard_t(6, (n, 3))
    data = {"X": rng.normal(true, np.sqrt(variances)), "sample_error_var": variances}
    return Case(HeteroscedasticGaussianMixture(k, random_state=0, **parameters), data)


def textbook_em(X, variances, k, n_steps):
    """Bovy, Hogg and Roweis' (2011) steps, from k-means."""
    shares = np.eye(k)[KMeans(k, random_state=0).fit(X).labels_]
    centres, doubts, errors = X[:, None], 0, variances[:, None, None] * np.eye(X.shape[1])
    for _ in range(n_steps + 1):
        counts = shares.sum(axis=0)
        means = (shares[..., None] * centres).sum(axis=0) / counts[:, None]
        gaps = (centres - means)[..., None]
        spreads = np.einsum("nk,nkab->kab", shares / counts, gaps * gaps.mT + doubts)
        precision, gaps = np.linalg.inv(spreads + errors), (X[:, None] - means)[..., None]
        shares = counts * np.exp(-(gaps.mT @ precision @ gaps)[..., 0, 0] / 2)
        shares *= np.sqrt(np.linalg.det(precision))
        shares /= shares.sum(axis=1, keepdims=True)
        centres = means + (spreads @ precision @ gaps)[..., 0]
        doubts = spreads - spreads @ precision @ spreads
    return {"weights": counts / len(X), "means": means, "covariances": spreads}


@pytest.mark.slow
def test_a_density_is_as_good_as_long_em_in_few_passes(large, rows_summed):
    case, held_out = helix(10_000, 0, backend="numpy"), helix(20_000, 1).data
    model = case.fit()
    assert model.converged_
    assert sum(rows_summed) < 50 * 10_000
    reference = naive.log_likelihood(model, held_out, textbook_em(*case.data.values(), 16, 100))
    assert model.score(**held_out) > reference / 20_000 - 0.002


@pytest.mark.slow
def test_early_steps_on_batches_give_a_better_density_than_plain_em(large):
    """A given start gets plain steps alone, and stops by the same rule."""
    held_out, gains = helix(20_000, 99).data, []
    for seed in range(3):
        case = helix(20_000, seed, backend="numpy")
        centres = KMeans(16, random_state=0).fit(case.data["X"]).cluster_centers_
        plain = case.fit(n_init=1, means_init=centres)
        gains.append(case.fit().score(**held_out) - plain.score(**held_out))
    # That is the gain for each row which the rule takes for noise.
    assert np.mean(gains) > 0.0025


def test_short_of_the_maximum_no_uncertainty_is_published(large):
    case = helix(3000, 0, regularization=4)
    model = case.fit()
    assert model.converged_
    assert not hasattr(model, "standard_errors_")
    assert "tol=1e-6" in model.summary().concerns["approximate"]
    assert_allclose(model.log_likelihood_, naive.log_likelihood(model, case.data))
    for rows in (case.data, {}):
        with pytest.raises(ValueError, match="exact maximum"):
            model.confidence_intervals(**rows)


def test_the_likelihood_ratio_test_compares_exact_maxima(large, monkeypatch):
    monkeypatch.setattr(effort, "FEW_COMPONENTS", 1)
    case, settings = helix(150, 0, k=2, n_init=2), {"criterion": "bootstrap_lrt", "n_bootstrap": 19}
    choice = select_n_components(case.estimator, **case.data, n_components=[2, 3], **settings)
    expected = [case.fit(n_components=k, tol=1e-6).log_likelihood_ for k in (2, 3)]
    assert_equal(choice.table["log_likelihood"], expected)
    assert choice.best_estimator.tol == "auto"


def test_few_rows_and_grids_go_to_their_maximum():
    few = gaussian(8, "entries", n=300, n_components=12)
    nearly_a_grid = grid(60_000, error_scale="fit")[0]
    spreads = np.geomspace(0.01, 100, 48)
    nearly_a_grid.estimator.set_params(n_components=48, fixed_covariances=spreads)
    for case, expected in ((few, False), (nearly_a_grid, False), (helix(60_000, 0, k=48), True)):
        problem = case.estimator._problem(**case.data)
        assert effort.is_a_survey(problem.model, problem.rows.n_units) == expected


@pytest.mark.parametrize("seed", range(3))
def test_a_costly_regression_still_joins_the_levels_of_a_factor(seed, monkeypatch):
    rng, levels = np.random.default_rng(seed), np.arange(900) % 30
    means, labels = rng.normal(0, 2, (30, 2)), rng.choice(2, 900, p=[0.65, 0.35])
    x = rng.normal(size=900)
    y = rng.normal(means[levels, labels] + (1 - 2 * labels) * x, 0.5)
    case = Case(
        RegressionMixture(2, random_state=0), {"X": np.c_[x, np.eye(30)[levels, 1:]], "y": y}
    )
    expected = case.fit_quietly()
    monkeypatch.setattr(schedule, "is_large", lambda *_: True)
    assert case.fit_quietly().log_likelihood_ == expected.log_likelihood_


@pytest.mark.parametrize("asked", [{"tol": 1e-6}, {"compute_standard_errors": True}])
def test_asking_for_the_maximum_or_for_standard_errors_gets_both(asked, large):
    case = helix(1500, 0, k=11, regularization=4)
    model = case.fit_quietly(**asked)
    assert "approximate" not in model.summary().concerns
    assert np.nanmin(model.standard_errors_["means"]) > 0
    before = model.log_likelihood_
    model.set_params(warm_start=True, tol=1e-9).fit(**case.data)
    assert_allclose(model.log_likelihood_, before, rtol=0, atol=0.01)


@pytest.mark.parametrize("seed", range(3))
def test_distinct_populations_are_all_found_and_measured(seed, large):
    rng, k = np.random.default_rng(seed), 16
    means = 8 * np.indices((4, 4)).reshape(2, k).T + rng.normal(size=(k, 2))
    labels = np.repeat(np.arange(k), rng.permutation(np.geomspace(40, 2000, k)).astype(int))
    variances = rng.uniform(0.05, 0.3, (len(labels), 2))
    X = rng.normal(means[labels], np.sqrt(rng.uniform(0.3, 2, k)[labels, None] + variances))
    model = HeteroscedasticGaussianMixture(k, random_state=0)
    case = Case(model, {"X": X, "sample_error_var": variances})
    found, expected = case.fit(), case.fit(n_init=1, tol=1e-6, means_init=means)
    assert_allclose(found.log_likelihood_, expected.log_likelihood_, rtol=0, atol=1e-4)
    errors = (np.sort(fit.standard_errors_["weights"]) for fit in (found, expected))
    assert_allclose(*errors, rtol=1e-3)


def test_a_survey_depends_on_the_seed_and_not_on_backend_threads_or_progress(large, capsys):
    case = helix(4000, 0, regularization=4)
    expected = case.fit(backend="numba")
    assert_equal(case.fit(backend="numba", n_jobs=2, verbose=1).means_, expected.means_)
    assert_allclose(case.fit(backend="numpy").means_, expected.means_, atol=1e-7)
    assert not np.allclose(case.fit(random_state=1).means_, expected.means_)


def test_a_survey_runs_on_dask_arrays(large):
    da = pytest.importorskip("dask.array")
    case = helix(8000, 0, regularization=4, backend="numba")
    lazy = case.using(**{key: da.from_array(a, (2000, 3)) for key, a in case.data.items()})
    found, expected = lazy.fit(), case.fit()
    assert_allclose(found.score(**lazy.data), found.log_likelihood_ / 8000)
    assert_allclose(found.log_likelihood_ / 8000, expected.log_likelihood_ / 8000, atol=0.01)


def test_a_survey_recovers_from_a_collapse(large):
    case = helix(3000, 0, k=12)
    X = np.r_[case.data["X"], np.full((2, 3), 2.5)]
    assert "collapse" not in case.using(X=X, sample_error_var=None).fit_quietly().diagnostics_
    model = Case(RegressionMixture(20, random_state=0), {"X": X[:, :2], "y": X[:, 2]}).fit_quietly()
    assert "collapse" not in model.diagnostics_


def grid(n=2000, **parameters):
    rng = np.random.default_rng(0)
    variances, spreads = rng.uniform(0.3, 2, n), np.r_[0, np.geomspace(0.05, 20, 11)] ** 2
    x = rng.normal(0, np.sqrt(variances + rng.choice([0, 1, 16], n, p=[0.7, 0.25, 0.05])))
    model = HeteroscedasticGaussianMixture(12, fixed_means=0, fixed_covariances=spreads)
    densities = stats.norm.pdf(x[:, None], 0, np.sqrt(spreads + variances[:, None]))
    return Case(model.set_params(**parameters), {"X": x, "sample_error_var": variances}), densities


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"weight_prior": [9] + [0] * 11},
        {"fixed_weights": [NAN, 0.2] + [NAN] * 10},
        {"background": "uniform"},
    ],
)
def test_a_grid_reaches_its_maximum_with_hardly_a_pass(parameters, kept, rows_summed, monkeypatch):
    case, densities = grid(**parameters)
    monkeypatch.setattr(weights, "_MOST_DENSITIES_KEPT", weights._MOST_DENSITIES_KEPT * kept)
    model = case.fit()
    assert model.converged_
    # The edges of a background take passes to fit.
    assert sum(rows_summed) <= 5 * len(densities) or model.background
    found, prior = model.weights_, np.array(parameters.get("weight_prior", 0))
    if model.background:
        found = np.r_[found, model.background_weight_]
        flat = naive_catalogues.background(model, Measurements(*case.data.values()))[0]
        densities = np.c_[densities, flat]
    assert_allclose(model.log_likelihood_, np.log(densities @ found).sum())
    # No free weight has a steeper slope than their mean, which bounds what is left to gain.
    free = np.isnan(parameters.get("fixed_weights", found * NAN))
    slopes = (1 / (densities @ found) @ densities + prior / found)[free]
    assert slopes.max() - np.average(slopes, weights=found[free]) < 1e-4


def test_replicates_of_a_grid_converge_and_are_one_solution():
    model = grid(500, n_bootstrap=30, bootstrap="parametric", random_state=0)[0].fit()
    assert model.bootstrap_n_failed_ == 0
    assert model.bootstrap_standard_errors_["weights"].max() > 0.01
    assert len(model.bootstrap_solutions_["share"]) == 1


def test_progress_is_one_line_with_each_stage_in_turn(capsys):
    gaussian(1, "rows").fit(verbose=1, n_bootstrap=20)
    shown = capsys.readouterr().out
    assert shown.index("\n") == len(shown) - 1
    stages = list(dict.fromkeys(re.findall(r"\r([A-Za-z ]+[a-z])", shown)))
    assert stages == ["Fresh starts", "Move", "Standard errors and checks", "Bootstrap", "Done"]
    assert "Fresh starts: 8/8" in shown
    assert "Bootstrap: 20/20" in shown


def test_a_stage_of_unknown_length_counts_its_steps(large, monkeypatch, capsys):
    monkeypatch.setattr(progress, "monotonic", count().__next__)
    helix(20_000, 0, k=24, regularization=4).fit_quietly(verbose=1)
    steps = re.findall(r"\rAll rows: step (\d+)", capsys.readouterr().out)
    assert len(steps) > 2
    assert list(map(int, steps)) == list(range(1, len(steps) + 1))
