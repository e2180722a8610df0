"""Astropy units are converted, to those of the values and of the fit, or refused."""

import pickle

import astropy.units as u
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from astropy.table import QTable, Table
from numpy.testing import assert_allclose
from simulated import CASES, assert_same_fit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hetmix_sklearn import (
    AttachErrors,
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
    RegressionMixture,
)

VALUES, STD = np.arange(6.0).reshape(3, 2), np.arange(1.0, 7).reshape(3, 2)


@pytest.fixture
def catalogue():
    """As in Gaia's, a position in degrees has its error in milliarcseconds."""
    return QTable(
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


def sky(unit, table=QTable):
    """Simulated positions with correlated errors, stated in mas and written in `unit`."""
    rng = np.random.default_rng(0)
    std = rng.uniform(0.2, 0.5, (50, 2))
    numbers = np.c_[rng.normal(5, np.hypot(1, std)), std].T
    columns = dict(zip(["x", "y", "x_err", "y_err"], (numbers * u.mas).to(unit), strict=True))
    return table(columns | {"xy": (0.3 * std.prod(axis=1) * u.mas**2).to(u.arcsec * unit)})


def attach():
    return AttachErrors(["x", "y"], std=["x_err", "y_err"], covariance={("x", "y"): "xy"})


def test_a_covariance_column_has_the_product_of_two_units():
    table = sky(u.mas)
    table["y"] = table["y"].to(u.deg)
    errors = attach().fit_transform(table).error_var
    assert_allclose(errors[:, 0, 1] / np.sqrt(errors[:, 0, 0] * errors[:, 1, 1]), 0.3)


@pytest.mark.parametrize("first", ["attach", "scaler", "mixture"])
def test_the_first_fitted_step_converts_later_rows_and_saves_strings(first):
    steps = [attach(), PropagateErrors(StandardScaler()), HeteroscedasticGaussianMixture()]
    fitted, later = sky(u.mas), sky(u.deg)
    if first != "attach":
        fitted, later = (attach().fit_transform(table) for table in (fitted, later))
    pipeline = make_pipeline(*steps[["attach", "scaler", "mixture"].index(first) :])
    saved = pickle.dumps(pipeline.fit(fitted))
    assert b"astropy" not in saved
    assert_allclose(pickle.loads(saved).score_samples(later), pipeline.score_samples(fitted))


@pytest.fixture(scope="module")
def in_mas():
    table = sky(u.mas)
    errors = table["x_err"] ** 2
    return HeteroscedasticGaussianMixture().fit(table["x", "y"], sample_error_var=errors)


def test_a_mixture_answers_in_the_units_of_its_fit(in_mas):
    fitted, later = (
        {"X": t["x", "y"], "sample_error_var": t["x_err"] ** 2} for t in map(sky, (u.mas, u.deg))
    )
    plain_errors = later | {"sample_error_var": later["sample_error_var"].value}
    plain_values = later | {"X": fitted["X"].to_pandas()}
    for rows in (later, plain_errors, plain_values):
        assert_allclose(in_mas.denoise(**rows), in_mas.denoise(**fitted))
    intervals = [in_mas.confidence_intervals(**rows)["means"] for rows in (later, fitted)]
    assert_allclose(*intervals, rtol=1e-4)
    draws = [
        in_mas.sample(3, sample_error_var=v, random_state=0)[0] for v in (1e-6 * u.arcsec**2, 1)
    ]
    assert_allclose(*draws)
    with pytest.raises(ValueError, match="'x' is in 's', and the fit was in 'mas'"):
        in_mas.score(QTable(VALUES * u.s, names=["x", "y"]), sample_error_var=1)


def test_a_new_fit_takes_the_new_units_unless_it_is_warm():
    model = HeteroscedasticGaussianMixture().fit(VALUES[:, :1] * u.km)
    assert_allclose(model.fit(VALUES[:, :1] * u.m).means_, 2)
    assert_allclose(model.set_params(warm_start=True).fit(VALUES[:, :1] * u.cm).means_, 0.02, 1e-2)


@pytest.mark.parametrize(
    ("X", "errors"),
    [
        ([0.006, np.nan] * u.arcsec, 2e-7 * u.arcsec**2),
        ([0.006, np.nan] * u.arcsec, [2e-7, 1]),
        ([6, np.nan], 2e-7 * np.eye(2) * u.arcsec**2),
        ([0.006 * u.arcsec, np.nan], [0.2 * u.mas**2, 1]),
        (da.from_array(np.array([6, np.nan])), 0.2),
        ({"x": 0.006 * u.arcsec}, {"x": 2e-7 * u.arcsec**2}),
        (QTable({"y": [np.nan], "x": [0.006] * u.arcsec})[0], 0.2 * u.mas**2),
    ],
)
def test_condition_converts_one_object_in_any_form(in_mas, X, errors):
    found = in_mas.condition(X, sample_error_var=errors)
    expected = in_mas.condition([6, np.nan], sample_error_var=0.2)
    assert_allclose(found.means_, expected.means_)
    assert_allclose(found.covariances_, expected.covariances_)
    later, plain = QTable({"y": [0.005] * u.arcsec}), pd.DataFrame({"y": [5]})
    assert_allclose(found.score(later), expected.score(plain))


def test_a_parameter_in_another_unit_is_refused():
    X = VALUES[:, :1] * u.km
    assert HeteroscedasticGaussianMixture(fixed_means=1 * u.km).fit(X).means_.item() == 1
    for parameter in ({"fixed_means": 1000 * u.m}, {"covariances_init": [1] * u.m**2}):
        with pytest.raises(ValueError, match="Give it in the units of X"):
            HeteroscedasticGaussianMixture(**parameter).fit(X)


def test_a_regression_converts_x_y_the_offset_and_the_errors():
    case = CASES["known-errors"]
    X, y, variances, offset = (case.data[k] for k in ("X", "y", "sample_error_var", "offset"))
    model = case.using(X=X * u.h, y=y * u.km, offset=1000 * offset * u.m).fit()
    expected = case.fit()
    assert_same_fit(model, expected)
    X, in_m = 60 * X * u.min, 1000 * y * u.m
    assert_allclose(model.predict(X, offset=1 * u.m), expected.predict(X.value / 60, offset=0.001))
    for rows in (
        {"y": in_m, "offset": 1000 * offset, "sample_error_var": variances * u.km**2},
        {"y": Measurements(in_m, 1e6 * variances), "offset": offset * u.km},
    ):
        assert_allclose(model.score(X, **rows), expected.score(**case.data))


def test_the_offset_of_a_log_link_is_a_pure_number():
    hours = Table({"hours": [1.0, 2, 4] * u.h})["hours"]
    model = RegressionMixture(family="poisson").fit(None, [3, 6, 12], offset=np.log(hours))
    assert_allclose(np.exp(model.intercept_), 3, rtol=1e-3)
    with pytest.raises(ValueError, match="offset is in 'h'"):
        model.fit(None, [3, 6, 12], offset=hours.quantity)


@pytest.mark.parametrize("nest", [list, lambda rows: [list(row) for row in rows]])
def test_a_list_of_quantities_is_refused(nest):
    rows = [[1, 2] * u.km, [3000, 4000] * u.m]
    with pytest.raises(TypeError, match=r"units\.Quantity\(values\)"):
        Measurements(nest(rows), 1)
    assert_allclose(Measurements(u.Quantity(rows), 1).values, [[1, 2], [3, 4]])


def test_the_unit_of_a_plain_column_is_compared_but_never_converted(catalogue):
    table = Table({"x": VALUES[:, 0] * u.km, "e": STD[:, 0] * u.km, "v": STD[:, 0] ** 2 * u.km**2})
    for variances in (table["e"] ** 2, table["v"], table["v"].quantity):
        assert_allclose(Measurements(table["x"], variances).error_var[:, 0], STD[:, 0] ** 2)
    stale = r"may be stale.*QTable\(table\)"
    with pytest.raises(ValueError, match=stale):
        AttachErrors("ra", std="ra_error").fit_transform(Table(catalogue))
    for fitted, later in ((Table, QTable), (QTable, Table)):
        model = HeteroscedasticGaussianMixture().fit(sky(u.mas, fitted)["x", "y"])
        assert model.score(sky(u.mas, later)["x", "y"]) == model.score(sky(u.mas, fitted)["x", "y"])
        with pytest.raises(ValueError, match=stale):
            model.score(sky(u.deg, later)["x", "y"])


@pytest.mark.parametrize(
    ("fitted", "later"),
    [(u.ABmag, u.Jy), (u.Jy, u.ABmag), (u.dex(u.cm), u.dex(u.m)), (u.K, u.deg_C)],
)
def test_units_that_no_factor_joins_are_refused(fitted, later):
    model = HeteroscedasticGaussianMixture().fit(VALUES[:, :1] * fitted)
    assert np.isfinite(model.score(VALUES[:, :1] * fitted))
    with pytest.raises(ValueError, match="convert it yourself"):
        model.score(VALUES[:, :1] * later)


@pytest.mark.parametrize("relative", [True, "percent"])
def test_a_relative_error_in_percent_is_one_under_either_setting(relative):
    table = QTable({"x": [50.0] * u.km, "e": [10.0] * u.percent})
    assert_allclose(
        AttachErrors("x", std="e", relative=relative).fit_transform(table).error_var, 25
    )


def test_a_fit_in_miles_converts_kilometres():
    x = np.random.default_rng(0).normal(size=(30, 1)) * u.imperial.mi
    model = HeteroscedasticGaussianMixture().fit(x)
    assert_allclose(model.score(x.to(u.km)), model.score(x.value))


def test_a_plain_y_is_in_the_unit_of_its_offset():
    x, y = np.random.default_rng(0).normal(size=(2, 30, 1))
    model = RegressionMixture().fit(x, y[:, 0], offset=1 * u.km)
    assert_allclose(model.predict(x, offset=1000 * u.m), model.predict(x, offset=1))


def test_a_plain_column_of_percentages_is_not_taken_for_fractions():
    table = Table({"x": [10.0], "e": [5.0] * u.percent})
    step = AttachErrors("x", std="e", relative="percent")
    assert_allclose(step.fit_transform(table).error_var, 0.25)
    with pytest.raises(ValueError, match="is in '%'"):
        step.set_params(relative=True).fit_transform(table)


def test_a_row_of_a_plain_table_is_refused_for_the_units_that_it_drops():
    X = np.random.default_rng(0).normal(size=(30, 2)) * u.mas
    model = HeteroscedasticGaussianMixture().fit(QTable(X, names=["a", "b"]))
    with pytest.raises(TypeError, match="units"):
        model.condition(Table({"a": [1.0] * u.arcsec, "b": [np.nan] * u.mas})[0])
