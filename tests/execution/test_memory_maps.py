"""Rows that reach a worker are the rows that the user holds."""

import os
import pickle
import tempfile

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_equal
from simulated import gaussian, regression
from sklearn.model_selection import cross_val_score

from hetmix_sklearn import ErrorsInVariablesRegression, Measurements, select_n_components
from hetmix_sklearn._engine.execution import work
from hetmix_sklearn._engine.execution.rows import Rows
from hetmix_sklearn._memory_maps import sendable

FATES = ("kept", "unflushed", "edited", "deleted", "replaced", "nameless")


def random_view(values, rng, folder, fate=None):
    """A view of a memory map that shows the values, in a random layout and state of its file."""
    fate = fate or rng.choice(FATES if os.name == "posix" else FATES[:3])
    path = folder / str(rng.integers(2**62))
    axes = rng.permutation(values.ndim)
    steps = rng.choice([1, 1, -1, 2, -3], values.ndim)
    shape = tuple(np.take(values.shape, axes) * abs(steps))
    dtype = values.dtype.newbyteorder(rng.choice(["=", ">"]))
    record = np.dtype([("flag", "u1", (rng.choice([0, 0, 3]),)), ("value", dtype)])
    offset, order = rng.choice([0, 8, 4099]), rng.choice(["C", "F"])
    size = np.prod(shape) * record.itemsize
    path.write_bytes(rng.bytes(offset + size))
    with tempfile.TemporaryFile() if fate == "nameless" else path.open("r+b") as file:
        mode = {"edited": "c", "nameless": "w+"}.get(fate, "r+")
        if rng.random() < 0.5:
            whole = np.memmap(file, record, mode, offset, shape, order)
        else:
            whole = np.memmap(file, "u1", mode, offset, size).view(record)
            whole = whole.reshape(shape, order=order)
    view = whole["value"][tuple(slice(None, None, step) for step in steps)]
    view = view.transpose(np.argsort(axes))
    view[...] = values
    if fate == "kept":
        whole.flush()
    if fate in ("deleted", "replaced"):
        path.unlink()
    if fate == "replaced":
        path.write_bytes(rng.bytes(offset + size))
    return np.asarray(view) if rng.random() < 0.5 else view


def test_random_views_go_to_workers_and_back(tmp_path, small_chunks):
    rng = np.random.default_rng(0)
    with joblib.Parallel(2, max_nbytes=2000) as workers:
        for _ in range(40):
            dtypes = rng.choice(["f8", "f4", "i2", "?"], 3)
            shapes = [(600,), (600, 3), (600, 2, 2)]
            arrays = [
                rng.integers(3, size=s).astype(t) for s, t in zip(shapes, dtypes, strict=True)
            ]
            rows = Rows.of_arrays([random_view(a, rng, tmp_path) for a in arrays], False)
            chunks = Rows(rows.chunks, rows.bounds, rows.steps, workers=workers).map(tuple)
            assert_equal([np.concatenate(parts) for parts in zip(*chunks, strict=True)], arrays)


def file_seen(array):
    while not isinstance(array, np.memmap | None):
        array = getattr(array, "base", None)
    return getattr(array, "filename", None)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
def test_a_view_that_its_file_holds_is_not_copied(mode, tmp_path):
    np.save(path := tmp_path / "rows.npy", np.arange(600_000.0).reshape(-1, 3))
    whole = np.load(path, mmap_mode=mode)
    views = whole, whole.T, whole[5:], whole[::-1, 1:], whole.view("i8")
    seen = joblib.Parallel(2)(joblib.delayed(file_seen)(sendable(view)) for view in views)
    assert list(map(str, seen)) == [str(path)] * len(views)


@pytest.mark.skipif(os.name != "posix", reason="a mapped file cannot be replaced")
def test_a_file_may_be_replaced_between_two_passes(tmp_path):
    np.save(path := tmp_path / "rows.npy", np.arange(9.0))
    sent = sendable(np.load(path, mmap_mode="r"))
    pickle.dumps(sent)
    np.save(other := tmp_path / "other.npy", np.zeros(9))
    other.replace(path)
    assert joblib.Parallel(2)([joblib.delayed(np.sum)(sent)]) == [36]


def results(kind, place, n_jobs):
    """The fit, its replicates, intervals and answers. Each per-row array goes through ``place``."""
    settings = {"n_jobs": n_jobs, "n_init": 2, "n_bootstrap": 2, "bootstrap_n_init": 0}
    weights = np.random.default_rng(0).integers(1, 4, 600).astype(float)
    if kind == "regression":
        model, data = regression("binomial", ["offset"], n=600, n_components=1)
        data = {name: place(array) for name, array in data.items()}
    else:
        model, data = gaussian(2, "entries", n=600, n_components=1)
        values, errors = data.values()
        limits = {"upper_limit": place((values < -1) & [True, False])} if kind == "limits" else {}
        data = {"X": Measurements(place(values), place(errors), **limits)}
    if kind == "line":
        model = ErrorsInVariablesRegression(1, random_state=0)
        data["y"] = place(values.sum(axis=1) + np.random.default_rng(1).normal(0, 2, 600))
    model.set_params(**settings).fit(**data, sample_weight=place(weights))
    first = model.parameter_names_[0].partition("[")[0]
    ends = model.confidence_intervals(**data, sample_weight=place(weights), parameters=[first])
    found = [model.log_likelihood_, model.score(**data), ends[first]]
    found += model.bootstrap_samples_.values()
    if kind == "gaussian":
        model.set_params(n_bootstrap=0, tol=1e-2)
        test = {"criterion": "bootstrap_lrt", "n_bootstrap": 3, "level": 0.25}
        found += select_n_components(model, **data, n_components=[1, 2], **test).table.values()
    return np.concatenate([np.ravel(each) for each in found])


@pytest.mark.parametrize(
    ("seed", "kind", "in_chunks"),
    [
        (0, "regression", True),
        (1, "regression", False),
        (2, "gaussian", True),
        (3, "gaussian", False),
        (4, "limits", True),
        (5, "line", True),
    ],
)
def test_random_views_give_the_same_fit_with_any_jobs(
    seed, kind, in_chunks, tmp_path, request, monkeypatch
):
    if in_chunks:
        request.getfixturevalue("small_chunks")
    monkeypatch.setattr(work, "_NANOSECONDS_WORTH_WORKERS", 0)

    def on_views(n_jobs, backend):
        rng = np.random.default_rng(seed)
        with joblib.parallel_config(backend):
            folder = tmp_path / f"{backend}{n_jobs}"
            folder.mkdir()
            return results(kind, lambda array: random_view(array, rng, folder), n_jobs)

    serial = on_views(1, "loky")
    assert_allclose(serial, results(kind, np.array, 1), rtol=1e-7)
    assert_equal(on_views(2, "loky"), serial)
    assert_equal(on_views(2, "threading"), serial)


def test_measurements_reach_the_workers_of_a_cross_validation(tmp_path):
    model, data = gaussian(2, "entries", n_components=1)
    values, errors = data.values()
    np.save(tmp_path / "values.npy", values.T.copy())
    X = Measurements(np.load(tmp_path / "values.npy", mmap_mode="r").T, errors)
    assert_allclose(*(cross_val_score(model, X, cv=2, n_jobs=n_jobs) for n_jobs in (1, 2)))
