"""Conversion, shapes, label pairing and validity of what users pass to an estimator."""

import subprocess
import sys
from decimal import Decimal
from types import SimpleNamespace

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from hetmix_sklearn import AttachErrors, Measurements
from hetmix_sklearn._data.checks import check_observations
from hetmix_sklearn._data.containers import as_numeric, is_dask
from hetmix_sklearn._data.labels import check_columns
from hetmix_sklearn._data.observations import (
    read_groups,
    read_observations,
    read_row_vector,
    refuse_errors_as_y,
)

NAN, INF = np.nan, np.inf
COLUMNS = {"a": [1, None], "b": [True, False]}


def rows_of(X):
    return read_observations(X, None)


def check_features(estimator, observations):
    check_columns(estimator, observations.values.shape[1], observations.feature_names)


@pytest.mark.parametrize(
    "data",
    [
        [[1, True], [None, False]],
        np.array([["1", 1.0], [pd.NA, Decimal(0)]], dtype=object),
        np.ma.array([[1, 1], [9999, 0]], mask=[[0, 0], [1, 0]]),
        np.ma.array([["1", "1"], ["--", "0"]], mask=[[0, 0], [1, 0]]),
        [np.ma.array([1, 1]), np.ma.array([9999, 0], mask=[1, 0])],
        np.array([(1, True), (NAN, False)], dtype=[("a", "f4"), ("b", "?")]),
        pd.DataFrame(COLUMNS),
        pd.DataFrame(COLUMNS).astype({"a": "Int64", "b": "boolean"}),
        pd.DataFrame(COLUMNS).convert_dtypes(dtype_backend="pyarrow"),
        pl.DataFrame(COLUMNS),
        pa.table(COLUMNS),
        da.ma.masked_equal(da.from_array(np.array([[1, 1], [9999, 0]]), chunks=1), 9999),
    ],
    ids=lambda data: type(data).__name__,
)
def test_containers_become_numbers_with_nan_for_missing(data):
    result = np.asarray(as_numeric(data, "X"))
    assert result.dtype.kind == "f"
    assert_array_equal(result, [[1, 1], [NAN, 0]])


def test_masked_input_is_not_changed():
    data = np.ma.array([1.0, 9999.0], mask=[0, 1])
    as_numeric(data, "X")
    assert_array_equal(data.data, [1, 9999])


def test_numeric_arrays_come_back_as_they_are(tmp_path):
    mapped = np.memmap(tmp_path / "x", dtype=np.float32, mode="w+", shape=(4, 2))
    for data in (np.ones((4, 4), dtype=np.int16)[:, ::2], mapped):
        observations = read_observations(data, data)
        assert observations.values is data
        assert observations.error_var is data


def test_dask_arrays_are_not_computed():
    def explode(block):
        raise AssertionError("computed")

    lazy = da.ones(6, chunks=2).map_blocks(explode, meta=np.empty(0))
    observations = read_observations(lazy, lazy)
    assert is_dask(observations.values)
    assert is_dask(observations.error_var)
    assert is_dask(read_row_vector(lazy[:, None], "y", observations))
    with pytest.raises(ValueError, match=r"X\.compute_chunk_sizes\(\)"):
        as_numeric(lazy[lazy > 0], "X")


def test_optional_libraries_are_not_imported():
    code = (
        "import sys; from hetmix_sklearn._data.observations import read_observations;"
        "read_observations([[1, None]], 1); sys.exit('dask' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("text", ["1,5", "<0.1"])
@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_text_is_named_by_column_and_row(table, text):
    with pytest.raises(ValueError, match=f"X column 'b', row 1: '{text}' is not a number"):
        as_numeric(table({"a": [1, 2, 3], "b": ["1", text, "?"]}), "X")


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ([[1, 2], [3, "1,5"]], ValueError, "X, row 1, column 1: '1,5'"),
        ([[1, 2], [3]], ValueError, "X must have rows of equal length"),
        ([[1, {"a": 1}]], TypeError, "argument must be .* string.* number"),
        ([1j], ValueError, "Complex data not supported"),
        ([None, np.complex64(1j)], ValueError, "Complex data not supported"),
        (pd.DataFrame({"t": pd.to_datetime(["2020-01-01"])}), TypeError, "X column 't'"),
        (np.array([1], dtype="m8[s]"), TypeError, "numbers are required"),
        (sparse.eye_array(2), TypeError, "sparse"),
    ],
)
def test_other_data_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        as_numeric(data, "X")


@pytest.mark.parametrize(
    ("values", "given", "read"),
    [
        ((5, 3), (), (1, 1)),
        ((5, 3), (5,), (5, 1)),
        ((5, 3), (5, 3), (5, 3)),
        ((5, 3), (1, 3), (1, 3)),
        ((5, 3), (5, 3, 3), (5, 3, 3)),
        ((5, 3), (1, 3, 3), (1, 3, 3)),
        ((3, 3), (3,), (3, 1)),
        ((3, 3), (3, 3), (3, 3)),
        ((5,), (5,), (5, 1)),
        ((5,), (5, 1, 1), (5, 1, 1)),
    ],
)
def test_error_shapes(values, given, read):
    observations = read_observations(np.zeros(values), np.ones(given))
    assert observations.values.shape == (*values, 1)[:2]
    assert observations.error_var.shape == read


@pytest.mark.parametrize(
    ("values", "errors", "message"),
    [
        ((5, 3), np.ones(3), r"shape \(1, 3\): .*\[None, :\]"),
        ((5, 3), np.eye(3), r"shape \(1, 3, 3\): .*\[None, :, :\]"),
        ((5, 3), np.ones((4, 3)), r"sample_error_var has shape \(4, 3\)"),
        ((5, 3), np.ones((5, 1, 1)), r"sample_error_var has shape \(5, 1, 1\)"),
        ((5,), None, "Reshape your data"),
        ((5, 3, 3), None, "Found array with dim 3"),
        ((0, 3), None, r"0 sample\(s\) \(shape=\(0, 3\)\) while a minimum of 1"),
        ((5, 0), None, r"0 feature\(s\) \(shape=\(5, 0\)\) while a minimum of 1"),
    ],
)
def test_wrong_shapes(values, errors, message):
    with pytest.raises(ValueError, match=message):
        read_observations(np.zeros(values), errors)


def test_measurements_and_the_keyword_together_are_refused():
    with pytest.raises(ValueError, match="Leave sample_error_var out"):
        read_observations(Measurements([1, 2], 1), 1)


def test_feature_names_follow_the_rule_of_scikit_learn():
    for table in (pd.DataFrame, pl.DataFrame, pa.table):
        assert_array_equal(read_observations(table(COLUMNS), None).feature_names, ["a", "b"])
    assert read_observations(pd.DataFrame([[1, 2]]), None).feature_names is None
    with pytest.raises(TypeError, match="string names"):
        read_observations(pd.DataFrame([[1, 2]], columns=["a", 0]), None)


@pytest.fixture
def frame():
    return pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]}, index=["p", "q", "r"])


def test_pandas_rows_and_columns_pair_by_label(frame):
    shuffled = frame.loc[["r", "p", "q"], ["b", "a"]]
    assert_array_equal(read_observations(frame, shuffled).error_var, frame)
    assert_array_equal(read_observations(frame, shuffled["a"]).error_var, frame[["a"]])
    assert_array_equal(read_observations(frame, shuffled.loc[["q"]]).error_var, [[2, 5]])
    for X in (frame, Measurements(frame, 1)):
        assert_array_equal(read_row_vector(shuffled["a"], "y", rows_of(X)), [1, 2, 3])
        assert_array_equal(read_groups(shuffled["a"], rows_of(X)), [0, 1, 2])


@pytest.mark.parametrize(
    ("own", "other", "message"),
    [
        ([0, 1, 2], [2, 0, 1], "may only count the rows"),
        ([2, 0, 1], [0, 1, 2], "may only count the rows"),
        ([5, 5, 6], [6, 5, 5], "repeated labels"),
        ([5, 6, 7], [6, 5, 8], "no label 7"),
    ],
)
def test_indexes_that_cannot_be_paired_safely_are_refused(frame, own, other, message):
    with pytest.raises(ValueError, match=message):
        read_observations(frame.set_axis(own), frame.set_axis(other))


def test_equal_indexes_may_repeat_labels(frame):
    frame.index = [5, 5, 6]
    assert_array_equal(read_observations(frame, frame.copy()).error_var, frame)


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("features", "labels", "expected"),
    [
        (["a", "b"], ["a_err", "b_err"], [1, 2]),
        (["a", "b"], ["b_err", "a_err"], [2, 1]),
        (["x", "y"], ["dy", "dx"], [2, 1]),
        (["pmra", "pmdec"], ["pmdec_error", "pmra_error"], [2, 1]),
        (["g", "g_r"], ["e_g_r", "e_g"], [2, 1]),
        (["mean radius", "mean area"], ["area error", "radius error"], [2, 1]),
        (["a", "b"], ["first", "second"], [1, 2]),
    ],
)
def test_error_columns_pair_by_name(table, features, labels, expected):
    X = table({feature: [0, 0, 0] for feature in features})
    errors = table({labels[0]: [1, 1, 1], labels[1]: [2, 2, 2]})
    assert_array_equal(read_observations(X, errors).error_var[0], expected)


@pytest.mark.parametrize("labels", [["b", "c"], ["b_err", "sigma_a"], ["B_err", "other"]])
def test_error_columns_that_contradict_their_place_are_refused(frame, labels):
    with pytest.raises(ValueError, match=f"{labels[0]!r} seems to belong to 'b'"):
        read_observations(frame, frame.set_axis(labels, axis=1))


@pytest.mark.parametrize("n_rows", [2, 3])
def test_errors_indexed_by_feature_are_not_taken_for_rows(frame, n_rows):
    X, per_feature = frame[:n_rows], pd.Series({"b": 2.0, "a": 1.0})
    with pytest.raises(ValueError, match=r"\.to_frame\(\)\.T"):
        read_observations(X, per_feature)
    assert_array_equal(read_observations(X, per_feature.to_frame().T).error_var, [[1, 2]])
    with pytest.raises(ValueError, match=r"to_numpy\(\)\[None\]"):
        read_observations(X, frame.cov())


@pytest.mark.parametrize(
    ("values", "errors", "message"),
    [
        ([1, -INF], [1, 1], "X contains infinity in row 103, column 1"),
        ([1, 1], [1, -1e-300], "negative in row 103, column 1"),
        ([1, 1], [-INF, 1], "negative in row 103, column 0"),
        ([1, NAN], [NAN, 1], "NaN in row 103, column 0"),
        ([1, 1], [[1, 0], [0, -1]], "negative in row 103, column 1"),
        ([1, 1], [[1, NAN], [NAN, 1]], "NaN in row 103, as the covariance"),
        ([1, 1], [[1, INF], [INF, 1]], "infinite in row 103, as the covariance"),
        ([1, 1], [[1, 0.5], [0, 1]], "not symmetric in row 103"),
        ([1, 1], [[1, 1.001], [1.001, 1]], "not positive semi-definite in row 103"),
        ([1, 1], [[0, 1e-30], [1e-30, 1]], "not positive semi-definite in row 103"),
    ],
)
def test_the_first_invalid_row_is_named(values, errors, message):
    X = np.ones((6, 2))
    error_var = np.zeros((6, *np.shape(errors)))
    X[1], error_var[1] = NAN, NAN
    X[[3, 5]], error_var[[3, 5]] = values, errors
    with pytest.raises(ValueError, match=message):
        check_observations(X, error_var, first_row=100)


def is_accepted(values, error_var):
    try:
        check_observations(np.array(values), np.array(error_var))
    except ValueError:
        return False
    return True


@pytest.mark.parametrize(
    ("values", "errors"),
    [
        ([1, NAN], [0, -99]),
        ([1, INF], [0, INF]),
        ([1, NAN], [[1, NAN], [5, NAN]]),
        ([1, 9999], [[0, INF], [NAN, INF]]),
        ([1, 1], [[0, 0], [0, 0]]),
        ([1, 1], [[1, -2], [-2, 4]]),
    ],
)
def test_missing_exact_and_singular_rows_are_valid(values, errors):
    assert is_accepted([values], [errors])


def test_values_are_checked_without_errors():
    assert is_accepted([[1, NAN]], [[0]])
    assert not is_accepted([[1, INF]], [[0]])


def test_shared_errors_are_judged_on_the_observed_features_of_each_row():
    indefinite = np.array([[[1.0, 2], [2, 1]]])
    values = np.tile([[1, NAN], [NAN, 1]], (20_000, 1))
    assert is_accepted(values, indefinite)
    values[39_000] = 1
    with pytest.raises(ValueError, match="row 39000"):
        check_observations(values, indefinite)


@pytest.mark.parametrize("d", [2, 3, 8])
def test_definiteness_agrees_with_eigenvalues_in_any_units(d):
    rng = np.random.default_rng(d)
    factors = rng.normal(size=(200, d, d))
    matrices = factors @ factors.mT - rng.uniform(0, 1 / d, (200, 1, 1)) * np.eye(d)
    smallest = np.linalg.eigvalsh(matrices)[:, 0]
    units = 10 ** rng.uniform(-30, 30, (200, d))
    scaled = matrices * units[:, :, None] * units[:, None, :]
    accepted = np.array([is_accepted(np.zeros((1, d)), [matrix]) for matrix in scaled])
    decided = abs(smallest) > 1e-3
    assert 0 < accepted.sum() < 200
    assert_array_equal(accepted[decided], smallest[decided] > 0)


@pytest.mark.parametrize(("d", "rank"), [(2, 1), (5, 1), (5, 3), (20, 10)])
def test_singular_covariances_computed_in_float32_are_valid(d, rank):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(3000, d, rank)).astype(np.float32)
    weights = rng.uniform(size=rank).astype(np.float32)
    assert is_accepted(np.zeros((3000, d)), (factors * weights) @ factors.mT)


def test_row_vectors():
    X = rows_of([[0, 0]] * 3)
    assert_array_equal(read_row_vector(2, "offset", X), [2, 2, 2])
    assert_array_equal(read_row_vector([[1], [2], [3]], "offset", X), [1, 2, 3])
    for wrong in ([1], [1, 2], np.ones((3, 2))):
        with pytest.raises(ValueError, match=r"offset has shape .* X has 3 rows"):
            read_row_vector(wrong, "offset", X)


@pytest.mark.parametrize(
    "groups",
    [
        [10, 9, 10],
        ["b", "a", "b"],
        [("a", 2), ("a", 1), ("a", 2)],
        [1, "1", 1],
        [[2], [1], [2]],
        np.array([2**60 + 1, 2**60, 2**60 + 1]),
        pd.Series(["b", "a", "b"], dtype="category"),
        pd.to_datetime(["2021", "2020", "2021"]),
        pl.Series(["b", "a", "b"]),
    ],
)
def test_group_codes_follow_the_sorted_labels(groups):
    assert_array_equal(read_groups(groups, rows_of(np.zeros((3, 1)))), [1, 0, 1])


@pytest.mark.parametrize(
    "groups",
    [
        ["a", None, "b"],
        np.array([1, NAN, 2]),
        np.ma.array([1, 1, 2], mask=[0, 1, 0]),
        pd.Series(["a", None, "b"], dtype="string"),
        pd.to_datetime(["2021", None, "2021"]),
        pl.Series([1, None, 2]),
    ],
)
def test_a_missing_group_is_refused(groups):
    with pytest.raises(ValueError, match="groups has no label in row 1"):
        read_groups(groups, rows_of(np.zeros((3, 1))))


def test_features_are_compared_with_those_of_the_fit(frame):
    named = SimpleNamespace(n_features_in_=2, feature_names_in_=np.array(["a", "b"], dtype=object))
    unnamed = SimpleNamespace(n_features_in_=2)
    with pytest.raises(ValueError, match="must be in the same order"):
        check_features(named, read_observations(Measurements(frame[["b", "a"]], 1), None))
    with pytest.raises(ValueError, match=r"unseen at fit time:\n- c\n.* now missing:\n- b\n"):
        check_features(named, read_observations(frame.rename(columns={"b": "c"}), None))
    with pytest.raises(ValueError, match=r"X has 1 features, but \w+ is expecting 2"):
        check_features(unnamed, read_observations([[1]], None))
    with pytest.warns(UserWarning, match="X does not have valid feature names"):
        check_features(named, read_observations(frame.to_numpy(), None))
    with pytest.warns(UserWarning, match="fitted without feature names"):
        check_features(unnamed, read_observations(frame, None))


@pytest.mark.parametrize(
    ("d", "y", "refused"),
    [
        (2, np.ones((3, 2)), True),
        (2, np.ones((3, 2, 2)), True),
        (2, [0.1, 0.2, 1], True),
        (2, 1, True),
        (1, [0.1, 0.2, 1], True),
        (1, [[0.1], [0.2], [1]], True),
        (1, np.ones((3, 1, 1)), True),
        (1, [0, 1, 2], False),
        (1, [[0.0], [1.0], [NAN]], False),
        (2, ["a", "b", "a"], False),
        (2, [-0.5, 0.5, 1.5], False),
        (2, np.eye(3), False),
        (2, None, False),
    ],
)
def test_errors_in_the_place_of_y_are_told_from_labels(d, y, refused):
    observations = read_observations(np.zeros((3, d)), None)
    if refused:
        with pytest.raises(ValueError, match=r"fit\(X, sample_error_var=Xerr\)"):
            refuse_errors_as_y(y, observations)
    else:
        assert refuse_errors_as_y(y, observations) is None


def test_a_dask_table_is_refused_and_a_dask_scalar_is_read():
    table = dd.from_pandas(pd.DataFrame({"a": [1.0, 2.0], "b": 0.1}), npartitions=2)
    for read in (lambda X: read_observations(X, None), AttachErrors("a", std="b").fit):
        with pytest.raises(TypeError, match=r"to_dask_array\(lengths=True\)"):
            read(table)
    assert_array_equal(
        read_row_vector(da.ones(3).sum(), "offset", rows_of(np.ones((2, 1)))), [3, 3]
    )
