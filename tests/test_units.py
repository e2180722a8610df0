"""Errors with astropy units are converted to those of their values, or refused."""

import astropy.units as u
import numpy as np
import pandas as pd
import pytest
from astropy.table import QTable, Table
from numpy.testing import assert_allclose
from simulated import CASES, assert_same_fit

from hetmix_sklearn import AttachErrors, Measurements

VALUES, STD = np.arange(6.0).reshape(3, 2), np.arange(1.0, 7).reshape(3, 2)


@pytest.fixture(params=[Table, QTable])
def catalogue(request):
    """As in Gaia's, a position in degrees has its error in milliarcseconds."""
    return request.param(
        {
            "ra": VALUES[:, 0] * u.deg,
            "g": VALUES[:, 1] * u.mag,
            "g_error": 1e3 * STD[:, 1] * u.mmag,
            "ra_error": 3.6e6 * STD[:, 0] * u.mas,
        }
    )


def test_the_columns_of_a_table_are_converted(catalogue):
    step = AttachErrors(["ra", "g"], std=["ra_error", "g_error"])
    by_hand = Measurements.from_std(catalogue["ra", "g"], catalogue["g_error", "ra_error"])
    for data in (step.fit_transform(catalogue), by_hand):
        assert_allclose(data.values, VALUES)
        assert_allclose(data.error_var, STD**2)


@pytest.mark.parametrize("variances", [0.5, STD[:, 0], STD, STD[:, :, None] * np.eye(2) + 0.5])
def test_every_shape_of_variances_is_converted(variances):
    found = Measurements(VALUES * u.Myr, 1e-6 * variances * u.Gyr**2)
    assert_allclose(found.error_var, Measurements(VALUES, variances).error_var)


def test_covariances_are_converted_for_each_pair_of_columns():
    values = QTable({"a": VALUES[:, 0] * u.m, "b": VALUES[:, 1] * u.cm})
    found = Measurements(values, [[[2, 1], [1, 2]]] * u.m**2)
    assert_allclose(found.error_var, [[[2, 100], [100, 20_000]]])


@pytest.mark.parametrize(("name", "measured"), [("full-entries", "X"), ("known-errors", "y")])
def test_the_keyword_is_converted(name, measured):
    case = CASES[name]
    with_units = {
        measured: case.data[measured] * u.km,
        "sample_error_var": 1e6 * case.data["sample_error_var"] * u.m**2,
    }
    assert_same_fit(case.using(**with_units).fit(), case.fit())


def test_standard_deviations_are_not_taken_for_variances(catalogue):
    with pytest.raises(ValueError, match=r"error_var is in 'Myr'.*Variances have the square"):
        Measurements(VALUES * u.Myr, STD * u.Myr)
    with pytest.raises(ValueError, match="'ra_error' is in 'mas', and its values are in 'deg'"):
        AttachErrors("ra", var="ra_error").fit_transform(catalogue)


@pytest.mark.parametrize(
    ("values", "std"),
    [
        (VALUES * u.km, STD),
        (VALUES, STD * u.km),
        (VALUES * u.ABmag, STD * u.mag),
        (pd.DataFrame(VALUES, columns=["unit", "itercols"]), STD * u.km),
        (Table(VALUES, units=[u.Unit("e/sec", parse_strict="silent")] * 2),) * 2,
    ],
)
def test_units_that_say_nothing_against_each_other_change_nothing(values, std):
    expected = VALUES if std is values else STD
    assert_allclose(Measurements.from_std(values, std).error_var, expected**2)
