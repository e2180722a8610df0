"""The conventions of catalogues: codes, two-sided and relative errors, and slips in naming them."""

import warnings

import astropy.table
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.csv
import pytest
import reference_cases
import skops.io
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.decomposition import PCA
from sklearn.pipeline import make_pipeline

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
    RegressionMixture,
)
from hetmix_sklearn._data.containers import is_dask

pytestmark = pytest.mark.filterwarnings("error")

TABLE = pd.DataFrame(
    {"a": [10.0, -20], "a_em": [-1.0, 2], "a_ep": [3.0, 6], "b": [50.0, 200], "b_err": [4.0, 10]}
).assign(cov=[1.0, -2])
BOTH_SIDES = [("a_em", "a_ep"), "b_err"]


@pytest.mark.parametrize(
    ("parameters", "stds"),
    [
        ({}, [[2, 4], [4, 10]]),
        # Barlow's curve that has fallen by 2 at -1 and 3 has fallen by 1/2 at 1/4 ± √13/4.
        ({"n_sigma": 2}, [[13**0.5 / 4, 2], [13**0.5 / 2, 5]]),
        ({"n_sigma": [1, 4]}, [[2, 1], [4, 2.5]]),
        ({"relative": True}, [[20, 200], [80, 2000]]),
        ({"relative": [False, "percent"]}, [[2, 2], [4, 20]]),
        (
            {"relative": {"a": "percent"}, "n_sigma": {"a": 2}},
            [[13**0.5 / 40, 4], [13**0.5 / 10, 10]],
        ),
    ],
)
def test_conventions_become_standard_deviations(parameters, stds):
    data = AttachErrors(["a", "b"], std=BOTH_SIDES, **parameters).fit_transform(TABLE)
    assert_array_equal(data.values, TABLE[["a", "b"]])
    assert_allclose(data.error_var, np.square(stds))


@pytest.mark.parametrize("std", [("a_em", "a_ep"), [["a_em", "a_ep"]], {"a": ("a_ep", "a_em")}])
def test_one_feature_takes_its_pair_in_any_form(std):
    assert_allclose(AttachErrors("a", std=std).fit_transform(TABLE).error_var, [[4], [16]])


def test_covariances_and_correlations_stand_side_by_side_and_are_saved():
    step = AttachErrors(
        ["a", "b", "c"],
        std=[("a_em", "a_ep"), "b_err", "c_err"],
        n_sigma=2,
        missing=[-99],
        covariance={("b", "a"): "cov"},
        correlation={("a", "c"): "rho"},
    )
    table = TABLE.assign(a_em=-2.0, a_ep=2.0, c=0, c_err=6, rho=0.5)
    restored = skops.io.loads(skops.io.dumps(step.fit(table)), trusted=[AttachErrors])
    for each in (step, restored):
        assert_allclose(each.transform(table).error_var[0], [[1, 1, 1.5], [1, 4, 0], [1.5, 0, 9]])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("container", [np.asarray, da.from_array])
def test_codes_mark_a_value_as_missing_whatever_its_error(container, dtype):
    rows = [[1, 2, 2], [-99.9, 0, 0], [1e20, -5, nan], [3, 1, -99.9], [-99.8, 0, 0], [0, 1, 1]]
    step = AttachErrors(0, std=(1, 2), missing=[-99.9, 1e20, 0])
    data = step.fit_transform(container(np.array(rows, dtype)))
    assert is_dask(data.values) == (container is not np.asarray)
    assert_allclose(data.values[:, 0], [1, nan, nan, nan, -99.8, nan], rtol=1e-7)


def test_a_value_without_an_error_is_missing_only_if_that_is_asked_for():
    table, step = TABLE.assign(a_ep=[3, nan]), AttachErrors("a", std=("a_em", "a_ep"))
    with pytest.raises(ValueError, match=r"'a_ep', row 1.*missing=\[np\.nan\]"):
        step.fit_transform(table)
    assert_array_equal(step.set_params(missing=nan).fit_transform(table).values, [[10], [nan]])


def test_an_infinite_relative_error_of_zero_is_a_missing_value():
    data = AttachErrors(0, std=1, relative=True).fit_transform([[0, inf], [0, 0.1]])
    assert_array_equal(data.error_var, [[inf], [0]])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_sigma": 0}, "n_sigma must hold positive"),
        ({"n_sigma": [2]}, "n_sigma must be one setting, or one for each"),
        ({"relative": {"c": True}}, "relative must be one setting"),
        ({"relative": "%"}, "False, True or 'percent'"),
        ({"missing": "--"}, "missing.*'--' is not a number"),
        ({"std": None, "var": ["a_ep", "b_err"], "n_sigma": 2}, "do not apply to var"),
        ({"std": None, "var": BOTH_SIDES}, "in std, a pair"),
        ({"covariance": {("a", "b"): "b"}}, "'b', row 0: .* from -1 to 1"),
        ({"covariance": {("a", "b"): "cov"}, "correlation": {("b", "a"): "cov"}}, "only once"),
    ],
)
def test_a_convention_that_makes_no_sense_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        AttachErrors(["a", "b"], **{"std": BOTH_SIDES} | parameters).fit_transform(TABLE)


def attach_to_ones(values, std):
    entries = std.values() if isinstance(std, dict) else std
    names = [name for entry in entries if entry for name in np.ravel(entry)]
    table = pd.DataFrame({name: [1.0] for name in [*values, *map(str, names)]})
    return AttachErrors(values, std=std).fit_transform(table).error_var


@pytest.mark.parametrize(
    ("values", "std"),
    [
        (["ra", "dec"], ["e_dec", "e_ra"]),
        (["x", "y"], ["dy", "dx"]),
        (["x", "y"], ["y_noise", "x_noise"]),
        (["x", "y"], ["yerr", None]),
        (["g", "g_r"], ["g_r_err", "g_err"]),
        (["x", "y", "z"], ["x_err", "z_err", "y_err"]),
        (["x", "y"], [("x_em", "y_ep"), ("y_em", "x_ep")]),
        (["mean radius", "mean area"], ["area error", "radius error"]),
    ],
)
def test_crossed_names_are_refused_unless_a_dict_insists(values, std):
    with pytest.raises(ValueError, match=r"is given as the error of .* but is named after"):
        attach_to_ones(values, std)
    assert attach_to_ones(values, dict(zip(values, std, strict=True)))[0, 0] == 1


@pytest.mark.parametrize(
    ("values", "std"),
    [
        (["x", "y"], ["x_err", "x_err"]),
        (["g", "g_r"], ["g_err", "g_r_err"]),
        (["g", "g_r"], [None, "g_r_err"]),
        (["g", "colour"], ["g_err", "g_r_err"]),
        (["ra", "pmra"], ["first", "pmra_error"]),
    ],
)
def test_names_that_only_overlap_are_welcome(values, std):
    assert attach_to_ones(values, std)[0, 1] == 1


def noisy(n=80):
    rng = np.random.default_rng(0)
    std = rng.uniform(0.2, 0.6, (n, 2))
    return rng.normal(20, np.hypot(3, std)), std**2


def mixture():
    return HeteroscedasticGaussianMixture(n_init=1)


ROUTES = {
    "array": lambda X, v: mixture().fit(X, sample_error_var=v),
    "matrices": lambda X, v: mixture().fit(X, sample_error_var=v[:, :, None] * np.eye(2)),
    "chunks": lambda X, v: mixture().fit(da.from_array(X, chunks=(25, 2)), sample_error_var=v),
    "rotated": lambda X, v: PropagateErrors(PCA()).fit(Measurements(X, v)),
    "response": lambda X, v: RegressionMixture().fit(X[:, :1], X[:, 1], sample_error_var=v[:, 1]),
}


@pytest.mark.parametrize(
    "codes",
    [
        [-99],
        [np.float32(99.99)],
        [1e20],
        [-999.25],
        [-32768] * 30,
        [-999, 9999, -99],
        [-99, -999, 99, 1e20],
    ],
)
@pytest.mark.parametrize("route", ROUTES)
def test_a_placeholder_without_an_error_is_refused(route, codes):
    X, variances = noisy()
    X[0], variances[0] = 9999, 1e12
    rows = slice(31, 31 + len(codes))
    X[rows, 1], variances[rows, 1] = codes, 0
    with pytest.raises(ValueError, match=r"(column 1|y) is .* ± 0 in row 31,.*missing=\["):
        ROUTES[route](X, variances)


def test_the_remedies_for_a_placeholder_work():
    X, variances = (array[:, 0] for array in noisy())
    expected = mixture().fit(X[1:], sample_error_var=variances[1:]).log_likelihood_
    X[0], variances[0] = -99, 0
    pipeline = make_pipeline(AttachErrors(0, var=1, missing=[-99]), mixture())
    unweighted = mixture().fit(X, sample_error_var=variances, sample_weight=np.arange(80) > 0)
    for model in (pipeline.fit(np.c_[X, variances])[-1], unweighted):
        assert_allclose(model.log_likelihood_, expected)


@pytest.mark.parametrize(
    "exact",
    [
        [20, 9.9, 31],
        [0, 0],
        [55],
        [4871.2093],
        np.linspace(5000, 5010, 6),
        np.geomspace(1, 1e6, 79),
        [-99] * 80,
    ],
    ids=["among", "zero", "outlier", "measured", "population", "all-but-one", "column"],
)
def test_ordinary_exact_values_are_fitted(exact):
    X, variances = (array[:, 0] for array in noisy())
    X += 1e4 * (exact[0] == 0)
    X[: len(exact)], variances[: len(exact)] = exact, 0
    model = HeteroscedasticGaussianMixture(fixed_covariances=4, n_init=1)
    model.fit(X, sample_error_var=variances)
    assert_allclose(model.means_.item(), np.average(X, weights=1 / (4 + variances)), rtol=1e-4)


@pytest.mark.parametrize(
    "y", [np.arange(80) % 9 + 1.0, np.arange(80) % 3 * 4 + 1, np.arange(80) + 30, np.full(80, 4)]
)
def test_whole_variances_in_the_place_of_y_get_a_warning(y):
    with pytest.warns(UserWarning, match="sample_error_var"):
        mixture().fit(noisy()[0], y)


@pytest.mark.parametrize(
    "y",
    [
        load_digits().target[:80],
        load_digits().target[:80] * 1.0,
        np.arange(80) % 12 + 1,
        np.arange(80) % 3 + 1.0,
        np.arange(80) % 2 * 2 - 1,
        np.arange(80) < 5,
        pd.Categorical(np.arange(80) % 2 * 10.5),
        ["p", "q"] * 40,
    ],
)
def test_class_labels_in_the_place_of_y_get_none(y):
    assert mixture().fit(noisy()[0], y).log_likelihood_ == mixture().fit(noisy()[0]).log_likelihood_


def test_the_breast_cancer_table_is_read_as_it_is():
    table, labels = load_breast_cancer(return_X_y=True, as_frame=True)
    names = [name.removeprefix("mean ") for name in table if name.startswith("mean ")]
    step = AttachErrors([f"mean {name}" for name in names], std=[f"{name} error" for name in names])
    pipeline = make_pipeline(step, mixture().set_params(covariance_type="diag"))
    assert pipeline.fit(table, labels)[-1].n_samples_ == len(table)


@pytest.mark.parametrize(
    "read_csv", [pd.read_csv, pl.read_csv, pyarrow.csv.read_csv, astropy.table.Table.read]
)
def test_dwarf_galaxies_go_from_the_file_to_a_fit(read_csv):
    features, rows = ["M_V", "metallicity_spectroscopic"], reference_cases.table("dwarf_galaxies")
    values, below, above = (
        np.column_stack([rows[f + end] for f in features]) for end in ("", "_em", "_ep")
    )
    values[np.isnan(below)] = nan
    expected = mixture().fit(Measurements.from_std(values, below, std_above=above))

    # One galaxy has a metallicity but no error for it.
    step = AttachErrors(features, std=[(f"{f}_em", f"{f}_ep") for f in features], missing=[nan])
    with warnings.catch_warnings(action="ignore"):
        table = read_csv(str(reference_cases.DATA / "dwarf_galaxies.csv"))
    found = make_pipeline(step, mixture()).fit(table)[-1]
    assert found.n_samples_ == 68
    assert_array_equal(found.feature_names_in_, features)
    assert_allclose(found.means_, expected.means_, rtol=1e-4)
    assert_allclose(found.covariances_, expected.covariances_, rtol=1e-3)


def test_names_that_differ_from_their_errors_in_the_middle_are_not_crossed():
    table = pd.DataFrame({"mag_g": [1.0], "mag_r": 2.0, "magErr_g": 0.5, "magErr_r": 3.0})
    step = AttachErrors(["mag_g", "mag_r"], std=["magErr_g", "magErr_r"])
    assert_array_equal(step.fit_transform(table).error_var, [[0.25, 9]])
    with pytest.raises(ValueError, match="'magErr_r' is given as the error of 'mag_g'"):
        step.set_params(std=["magErr_r", "magErr_g"]).fit(table)


def test_codes_by_column_are_refused_and_not_taken_for_their_keys():
    with pytest.raises(ValueError, match="missing lists codes"):
        AttachErrors(0, std=1, missing={0: -99}).fit([[0.0, 1]])
