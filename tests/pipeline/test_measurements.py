"""Measurements keep each row with its error."""

import pickle

import dask.array as da
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

from hetmix_sklearn import Measurements
from hetmix_sklearn._data.checks import check_observations
from hetmix_sklearn._data.containers import is_dask
from hetmix_sklearn._data.observations import read_observations

VALUES = np.arange(10.0).reshape(5, 2)
ERRORS = {
    "scalar": 2.0,
    "per row": np.arange(5.0),
    "per entry": VALUES + 1,
    "per feature": [[1.0, 2.0]],
    "covariances": np.arange(5.0)[:, None, None] * np.eye(2),
    "shared covariance": [[[2.0, 1.0], [1.0, 2.0]]],
}


def spelled_out(data):
    return np.broadcast_to(data.error_var, (len(data), 2, 2)[: data.error_var.ndim])


@pytest.mark.parametrize("errors", ERRORS.values(), ids=ERRORS)
@pytest.mark.parametrize(
    "rows", [[3, 0], slice(1, 4), VALUES[:, 0] > 3, -1, (np.array([4, 2]), ...), np.s_[:2, :], []]
)
def test_indexing_keeps_rows_errors_and_labels_together(errors, rows):
    data = Measurements(pd.DataFrame(VALUES, columns=["a", "b"], index=list("pqrst")), errors)
    positions = np.atleast_1d(np.arange(5)[rows[0] if isinstance(rows, tuple) else rows])
    subset = data[rows]
    assert subset.shape == (len(positions), 2)
    assert_array_equal(subset.values, VALUES[positions])
    assert_array_equal(spelled_out(subset), spelled_out(data)[positions])
    assert_array_equal(subset.feature_names, ["a", "b"])
    assert_array_equal(subset.index, data.index[positions])


def test_shared_errors_stay_shared_when_rows_equal_features():
    assert_array_equal(Measurements(VALUES, [[1, 2]])[[0, 1]].error_var, [[1, 2]])


def test_an_empty_selection_cannot_be_fitted():
    with pytest.raises(ValueError, match="0 sample"):
        read_observations(Measurements(VALUES, 1)[:0], None)


def test_columns_cannot_be_indexed():
    with pytest.raises(IndexError, match="only be indexed by row"):
        Measurements(VALUES, 1)[:, 0]


def test_train_test_split_and_pickle():
    for part in train_test_split(Measurements(VALUES, VALUES + 1), random_state=0):
        restored = pickle.loads(pickle.dumps(part))
        assert_array_equal(restored.error_var, part.values + 1)


@pytest.mark.parametrize("strip", [np.asarray, np.log, StandardScaler().fit_transform])
def test_the_errors_cannot_be_stripped(strip):
    with pytest.raises(TypeError, match=r"PropagateErrors\(StandardScaler\(\)\)"):
        strip(Measurements(VALUES, 1))


def test_errors_are_required():
    with pytest.raises(ValueError, match="error_var is None"):
        Measurements(VALUES, None)


def test_repr_shows_shapes_and_names():
    data = Measurements(pd.DataFrame(VALUES, columns=["a", "b"]), 1)
    assert repr(data) == (
        "<Measurements of shape (5, 2), error variances (1, 1), features ['a', 'b']>"
    )


def test_memory_maps_and_dask_arrays_stay_lazy(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    part = Measurements(mapped, mapped)[1:3]
    assert isinstance(part.values, np.memmap)
    assert isinstance(part.error_var, np.memmap)

    lazy = da.from_array(VALUES, chunks=2)
    part = Measurements.from_std(lazy, lazy, lazy[:, 0] / 10)[[3, 1]]
    assert is_dask(part.values)
    assert is_dask(part.error_var)
    expected = Measurements.from_std(VALUES, VALUES, VALUES[:, 0] / 10)[[3, 1]]
    assert_array_equal(part.error_var.compute(), expected.error_var)


def test_from_std_squares_without_overflow():
    std = np.array([200, 300], dtype=np.int16)
    assert_array_equal(Measurements.from_std([0, 0], std).error_var, [[40_000], [90_000]])


@pytest.mark.parametrize(
    "correlation",
    [0.5, np.full(5, 0.5), [[1, 0.5], [0.5, 1]], np.tile([[1, 0.5], [0.5, 1]], (5, 1, 1))],
)
def test_from_std_with_correlation(correlation):
    data = Measurements.from_std(VALUES, [[2, 3]], correlation)
    assert_array_equal(spelled_out(data), [[[4, 3], [3, 9]]] * 5)


def test_from_std_pairs_a_labelled_correlation_matrix_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 3)), columns=list("abc"))
    data = Measurements.from_std(frame, 1, frame[["c", "a", "b"]].corr())
    assert_allclose(data.error_var[0], frame.corr())


@pytest.mark.parametrize("correlation", [None, 0.0])
def test_a_negative_std_is_not_squared_away(correlation):
    values, std = [[1, np.nan], [1, 1], [1, 1]], [[1, -99], [0, np.inf], [1, -99]]
    data = Measurements.from_std(values, std, correlation)
    with pytest.raises(ValueError, match="negative in row 2, column 1"):
        check_observations(data.values, data.error_var)


@pytest.mark.parametrize(
    ("std", "correlation", "message"),
    [
        (np.ones((5, 2, 2)), None, "std has shape"),
        (1, np.ones(4), "correlation has shape"),
        (1, [[4, 1], [1, 9]], "1 on its diagonal"),
    ],
)
def test_from_std_refuses(std, correlation, message):
    with pytest.raises(ValueError, match=message):
        Measurements.from_std(VALUES, std, correlation)


@pytest.mark.parametrize("dtype", [bool, "boolean"])
def test_a_labelled_mask_selects_by_label(dtype):
    ages = pd.Series([1.0, 2.0, 3.0], index=list("pqr"))
    assert_array_equal(Measurements(ages, 1)[(ages[::-1] > 2).astype(dtype)].values, [[3]])


def test_default_column_labels_in_another_order_are_refused():
    with pytest.raises(ValueError, match="may only count the columns"):
        Measurements(pd.DataFrame(VALUES)[[1, 0]], pd.DataFrame(VALUES))
