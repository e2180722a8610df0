"""Rows that are read chunk by chunk: large arrays, memory maps and Dask arrays."""

import os
import signal
import tracemalloc

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulated import CASES, assert_dicts_close, assert_same_fit, gaussian

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture
from hetmix_sklearn._engine.execution import rows

START = {
    "n_init": 1,
    "weights_init": [0.5, 0.5],
    "means_init": [[0, 0], [3, 3]],
    "covariances_init": [np.eye(2)] * 2,
}


@pytest.mark.parametrize("name", ["tied-missing", "full-matrix", "weight-features", "everything"])
def test_chunks_give_the_fit_of_the_whole(name, request):
    case = CASES[name].rows(np.tile(np.arange(200), 4))
    whole = case.fit()
    request.getfixturevalue("small_chunks")
    in_chunks = case.fit()
    assert_same_fit(in_chunks, whole)
    assert_allclose(
        in_chunks.predict_proba(**case.data), whole.predict_proba(**case.data), atol=1e-4
    )
    np.testing.assert_equal(case.fit(n_jobs=2).standard_errors_, in_chunks.standard_errors_)


@pytest.mark.parametrize("kind", ["nonparametric", "parametric"])
def test_chunks_are_bootstrapped_and_profiled(kind, small_chunks):
    case = gaussian(1, "rows", n=700)
    model = case.fit(n_bootstrap=60, bootstrap=kind, bootstrap_n_init=0, n_jobs=2)
    assert_dicts_close(model.bootstrap_standard_errors_, model.standard_errors_, rtol=0.35)
    assert_dicts_close(
        model.confidence_intervals(**case.data), model.confidence_intervals(), atol=0.05
    )


def test_separation_is_found_in_chunks_shared_among_workers(small_chunks):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=1000), np.arange(1000) < 3]
    with pytest.warns(UserWarning, match="separation"):
        RegressionMixture(family="poisson", n_jobs=2).fit(X, rng.poisson(1 - X[:, 1]))


def test_a_bad_row_is_named_by_its_place_in_the_whole(small_chunks):
    errors = np.where(np.arange(1000) == 777, -1.0, 1)
    with pytest.raises(ValueError, match="row 777"):
        HeteroscedasticGaussianMixture().fit(np.arange(1000), sample_error_var=errors)


def test_starts_on_a_subsample_reach_the_maximum_of_sorted_rows():
    rng = np.random.default_rng(0)
    truth = {
        "weights_init": [0.6, 0.39, 0.01],
        "means_init": [0, 4, 12],
        "covariances_init": [1, 1, 1],
    }
    errors = rng.uniform(0, 1, 100_000)
    X = np.sort(rng.normal(rng.choice([0, 4, 12], 100_000, p=truth["weights_init"]), 1.2))
    searched, started = (
        HeteroscedasticGaussianMixture(3, random_state=0, **start).fit(X, sample_error_var=errors)
        for start in ({}, truth | {"n_init": 1})
    )
    assert_same_fit(searched, started)


def test_a_memory_map_is_never_copied(tmp_path):
    n, rng = 4_000_000, np.random.default_rng(0)
    X, errors = np.memmap(tmp_path / "rows", np.float64, "w+", shape=(2, n))
    errors[:] = rng.uniform(0, 1, n)
    X[:] = rng.normal(5, np.sqrt(2 + errors))
    tracemalloc.start()
    model = HeteroscedasticGaussianMixture(random_state=0).fit(X, sample_error_var=errors)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes
    assert abs(model.covariances_.item() - 2) < 4 * model.standard_errors_["covariances"].item()


@pytest.fixture
def client():
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
    )
    with cluster, distributed.Client(cluster) as client:
        yield client


def chunked(case, sizes=(500, 700)):
    """X and the errors as Dask arrays whose chunks do not line up."""
    import dask.array as da

    X, errors = case.data.values()
    return case.using(
        X=da.from_array(X, (sizes[0], 1)), sample_error_var=da.from_array(errors, sizes[1])
    )


def assert_equal_to_1e_8(found, expected):
    for name in ("log_likelihood_", "weights_", "means_", "covariances_"):
        assert_allclose(getattr(found, name), getattr(expected, name), rtol=1e-8)
    assert_dicts_close(found.standard_errors_, expected.standard_errors_, rtol=1e-8)


@pytest.mark.slow
def test_a_cluster_gives_the_fit_of_memory_also_when_a_worker_is_lost(client, monkeypatch):
    case = gaussian(missing=0.1, n=3000)
    expected, lazy = case.fit(**START), chunked(case)
    lazy = lazy.using(**{name: array.persist() for name, array in lazy.data.items()})
    assert_equal_to_1e_8(lazy.fit(**START), expected)

    passes, map_chunks = [], rows.Rows.map_with_position

    def lose_a_worker(self, function):
        passes.append(results := map_chunks(self, function))
        if len(passes) == 6:
            os.kill(next(iter(client.cluster.workers.values())).pid, signal.SIGKILL)
        return results

    before = set(client.nthreads())
    monkeypatch.setattr(rows.Rows, "map_with_position", lose_a_worker)
    joined = rows.Rows._joined
    monkeypatch.setattr(rows.Rows, "_joined", lambda *a: passes.append(joined(*a)) or passes[-1])
    assert_equal_to_1e_8(lazy.fit(**START), expected)
    assert not before <= set(client.nthreads())
    assert "Block" not in repr(passes), "rows travelled to the client"


@pytest.mark.slow
def test_restarts_and_replicates_run_on_a_cluster(client):
    case = gaussian(1, "rows", n=500)
    with joblib.parallel_config(backend="dask"):
        remote = case.fit(n_bootstrap=400)
    assert sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 2
    np.testing.assert_equal(remote.bootstrap_samples_, case.fit(n_bootstrap=400).bootstrap_samples_)


def test_every_method_takes_dask_arrays():
    pytest.importorskip("dask.array")
    case = gaussian(missing=0.1, n=1200)
    lazy = chunked(case)
    model = lazy.fit(n_init=4, n_bootstrap=2, bootstrap_n_init=0)
    assert_same_fit(model, case.fit())
    for name in ("predict", "predict_proba", "score_samples", "score", "bic", "denoise"):
        assert_allclose(getattr(model, name)(**lazy.data), getattr(model, name)(**case.data))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow
def test_a_tight_cluster_of_a_few_rows_in_a_thousand_is_found_in_a_field(seed):
    rng = np.random.default_rng(seed)
    errors, centre = rng.uniform(0, 1e-3, (60_000, 2)), rng.normal(0, 0.5, 2)
    field = rng.normal(size=(59_900, 2)) + rng.choice([0, 3], (59_900, 1))
    true = np.r_[field, rng.normal(centre, 0.02, (100, 2))]
    model = HeteroscedasticGaussianMixture(3, random_state=seed)
    model.fit(rng.normal(true, np.sqrt(errors)), sample_error_var=errors)
    assert_allclose(model.means_[model.weights_.argmin()], centre, atol=0.03)
