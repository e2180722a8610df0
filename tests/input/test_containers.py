"""What a container holds beside its numbers is read, or refused with a conversion that works."""

import astropy.units as u
import dask
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from astropy.io import fits
from astropy.nddata import NDDataArray, StdDevUncertainty
from astropy.table import QTable
from astropy.utils.masked import Masked
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

SITES = pd.DataFrame({"site": pd.Categorical([3, 1, 2] * 4)})
Y = np.array([5.0, 1, 9] * 4) + np.repeat([-1, 1, -2, 2], 3)


@pytest.mark.parametrize(
    "X",
    [
        SITES,
        pa.table(SITES),
        pa.table(SITES).to_pandas(types_mapper=pd.ArrowDtype),
        pl.DataFrame({"site": ["3", "1", "2"] * 4}, schema={"site": pl.Categorical}),
        pl.DataFrame({"site": ["3", "1", "2"] * 4}, schema={"site": pl.Enum(["1", "2", "3"])}),
        pd.DataFrame({"site": ["c", "a", "b"] * 4}),
    ],
)
def test_categories_and_text_are_refused_with_the_way_to_dummies(X):
    for fit in (RegressionMixture().fit, AttachErrors("site", std=[None]).fit_transform):
        with pytest.raises(ValueError, match=r"X column 'site'.*get_dummies"):
            fit(X, Y)


def test_the_dummies_give_the_mean_of_each_level():
    dummies = pd.get_dummies(SITES, columns=["site"], drop_first=True)
    assert_allclose(RegressionMixture().fit(dummies, Y).coef_, [[8, 4]])


@pytest.mark.parametrize("wrap", [pd.Categorical, lambda v: pa.array(v).dictionary_encode()])
def test_a_bare_column_of_categories_is_refused(wrap):
    with pytest.raises(ValueError, match="values holds categories"):
        Measurements(wrap([5.0, None, 7.0]), 1)


@pytest.mark.parametrize(
    "groups",
    [
        pa.chunked_array([pa.array([4, None, 5] * 4).dictionary_encode()]),
        pa.table({"g": pa.array(["p", None, "q"] * 4).dictionary_encode()}),
        Masked(np.arange(12), np.arange(12) == 1),
    ],
)
def test_a_null_is_never_taken_for_a_group(groups):
    with pytest.raises(ValueError, match="groups has no label in row 1"):
        RegressionMixture().fit(None, Y, groups=groups)


@pytest.mark.parametrize("name", [None, "id"])
def test_a_stored_pandas_index_is_no_feature(name):
    frame = pd.DataFrame({"a": [1.0, 2, 6], "e": 0.5}, index=pd.Index([7, 3, 90], name=name))
    stored = pa.Table.from_pandas(frame)
    for table in [stored] + [pl.from_arrow(stored)] * (name is None):
        with pytest.raises(ValueError, match="stored pandas index"):
            Measurements(table, 1)
        assert_array_equal(AttachErrors("a", std="e").fit_transform(table).values, frame[["a"]])
    for remedy in (stored.to_pandas(), stored.select(["a", "e"])):
        assert_array_equal(Measurements(remedy, 1).values, frame)


def hidden_masks(dtype):
    """Chunks as a netCDF reader makes them: only some are masked, and Dask is not told."""
    chunks = (
        np.array([[1, 1], [3, 1]], dtype),
        np.ma.masked_equal(np.array([[-9, 1], [8, 1]], dtype), -9),
    )
    return da.concatenate([da.from_delayed(dask.delayed(c), (2, 2), dtype) for c in chunks])


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_masked_dask_chunks_are_missing_values(dtype):
    lazy = hidden_masks(dtype)
    attached = AttachErrors(0, std=1, missing=[99]).fit_transform(lazy)
    for data in (Measurements(lazy[:, :1], 1), attached):
        assert_array_equal(np.asarray(data.values)[:, 0], [1, 3, nan, 8])
        assert_allclose(HeteroscedasticGaussianMixture().fit(data).means_, 4, rtol=1e-3)
    with pytest.raises(ValueError, match="y is nan in row 2"):
        RegressionMixture().fit(None, lazy[:, 0])


def test_dask_chunks_with_units_are_refused():
    with pytest.raises(TypeError, match="units or labels of their own"):
        HeteroscedasticGaussianMixture().fit(da.from_array(Y[:, None] * u.km))


def test_masks_in_nested_lists_are_read():
    matrices = [[np.ma.array([1, 9], mask=[0, 1]), Masked(np.array([9, 2]), [1, 0])]]
    assert_array_equal(Measurements([[0, 0]], matrices).error_var, [[[1, nan], [nan, 2]]])


class WithUnits(np.ndarray):
    """As the arrays of unyt and pint."""

    units = "km"


@pytest.mark.parametrize(
    ("data", "remedy"),
    [
        (NDDataArray(Y, mask=Y > 8), r"numpy\.ma\.array\(values\.data, mask=values\.mask\)"),
        (NDDataArray(Y, uncertainty=StdDevUncertainty(Y**2)), r"Measurements\(values\.data"),
        (xr.DataArray(Y, coords={"row": np.arange(12)}), r"values\.to_pandas\(\)"),
        (Y.view(WithUnits), "an astropy Quantity, or plain numbers"),
        ([pd.Series({"a": 1, "b": 2}), pd.Series({"b": 2, "a": 1})], r"DataFrame\(values\)"),
        (pa.record_batch({"a": Y}), r"pyarrow\.table\(values\)"),
        (pl.LazyFrame({"a": Y}), r"values\.collect\(\)"),
    ],
)
def test_a_container_that_holds_more_than_is_read_is_refused(data, remedy):
    with pytest.raises(TypeError, match=remedy):
        Measurements(data, 1)


@pytest.mark.parametrize(
    "data",
    [
        xr.DataArray(Y),
        NDDataArray(Y),
        np.rec.fromarrays([Y], names="mask"),
        pd.DataFrame({"units": Y}),
        pd.Series(Y, index=["coords", "columns", *"abcdefghij"]),
    ],
)
def test_a_container_that_holds_nothing_more_is_read(data):
    assert_array_equal(Measurements(data, 1).values[:, 0], Y)


def test_fits_records_are_refused_and_their_table_has_the_nulls(tmp_path):
    columns = [fits.Column("a", "J", null=-7, array=[1, -7]), fits.Column("e", "E", array=[1, 1])]
    fits.BinTableHDU.from_columns(columns).writeto(path := tmp_path / "rows.fits")
    step = AttachErrors("a", std="e")
    with pytest.raises(TypeError, match=r"QTable\.read\(path\)"):
        step.fit(fits.getdata(path))
    assert_array_equal(step.fit_transform(QTable.read(path)).values, [[1], [nan]])


def test_repeated_column_names_are_refused():
    with pytest.raises(ValueError, match="X repeats a column name"):
        HeteroscedasticGaussianMixture().fit(pd.DataFrame([[1, 2]], columns=["a", "a"]))


@pytest.mark.parametrize("sort", [False, True])
def test_index_levels_in_another_order_are_refused(sort):
    index = pd.MultiIndex.from_product([[0, 1], [0, 1]], names=["plate", "well"])
    values = pd.Series([1.0, 2, 3, 4], index)
    swapped = values.swaplevel().sort_index() if sort else values.swaplevel()
    with pytest.raises(ValueError, match=r"error_var\.reorder_levels\(\['plate', 'well'\]\)"):
        Measurements(values, swapped)
    with pytest.raises(ValueError, match="axis=1"):
        Measurements(values.to_frame().T, swapped.to_frame().T)
    data = Measurements(values, swapped.reorder_levels(index.names))
    assert_array_equal(data.error_var, data.values)
