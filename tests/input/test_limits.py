"""Limits as tables hold them: their flags, their errors, their level and their units."""

import pickle

import astropy.units as u
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from astropy.table import MaskedColumn, QTable
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hetmix_sklearn import (
    AttachErrors,
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    PropagateErrors,
    RegressionMixture,
)

NAN = np.nan
NUMBERS = {"v": [1.0, 2.0, 3.0, 4.0, 5.0], "e": [0.1, 0.2, 0.3, 0.4, 0.5]}
SIGNS = ["<", None, ">", None, "<"]
UPPER, LOWER = [1, 0, 0, 0, 1], [0, 0, 1, 0, 0]
BOTH_SIDES = {"upper_limit": {"v": "flag"}, "lower_limit": {"v": "flag"}}
TABLES = {
    "object": (pd.DataFrame, pd.Series(SIGNS, dtype=object)),
    "string": (pd.DataFrame, pd.Series(SIGNS, dtype="string")),
    "category": (pd.DataFrame, pd.Series(SIGNS, dtype="category")),
    "padded": (pd.DataFrame, [" < ", " ", ">=", "", "<="]),
    "typeset": (pd.DataFrame, ["≤", "=", "≥", NAN, "≲"]),
    "polars": (pl.DataFrame, pl.Series(SIGNS)),
    "polars-categorical": (pl.DataFrame, pl.Series(SIGNS, dtype=pl.Categorical)),
    "arrow": (pa.table, pa.array(SIGNS)),
    "arrow-dictionary": (pa.table, pa.array(SIGNS).dictionary_encode()),
    "pandas-dictionary": (
        pd.DataFrame,
        pd.arrays.ArrowExtensionArray(pa.array(SIGNS).dictionary_encode()),
    ),
    "bytes": (QTable, np.array([b"< ", b"", b">", b" ", b"<"])),
    "masked": (QTable, MaskedColumn(list("<<>><"), mask=[0, 1, 0, 1, 0])),
}


@pytest.mark.parametrize("name", TABLES)
def test_one_column_of_signs_flags_both_sides(name):
    make, flags = TABLES[name]
    table = make(NUMBERS | {"flag": flags})
    attached = AttachErrors("v", std="e", **BOTH_SIDES).fit_transform(table)
    direct = Measurements(NUMBERS["v"], 1, upper_limit=table["flag"], lower_limit=table["flag"])
    for X in attached, direct:
        assert X.upper_limit.dtype == bool
        assert_array_equal(np.c_[X.upper_limit, X.lower_limit].T, [UPPER, LOWER])


def test_a_table_of_flags_may_mix_signs_and_booleans_in_any_order():
    flags = pd.DataFrame({"e": [0, 1, 0, 0, 0], "v": ["<", "", "", "", "<"]}).astype({"e": bool})
    X = Measurements(pd.DataFrame(NUMBERS), 1, upper_limit=flags)
    assert_array_equal(X.upper_limit.T, [UPPER, [0, 1, 0, 0, 0]])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (SIGNS, "'>' in row 2.*as lower_limit too"),
        (["<", "", "UL", "", ""], "'UL' in row 2.*flags == 'UL'"),
        (["<", 0, 0, 0, "<"], "in row 1.*blank it"),
        ([0, -1, 0, 0, 0], "== -1"),
        ([NAN, 2.0, NAN, NAN, NAN], "== 2"),
    ],
)
def test_flags_that_would_go_unread_are_refused(flags, message):
    table = pd.DataFrame(NUMBERS | {"flag": flags})
    with pytest.raises(ValueError, match=message):
        AttachErrors("v", std="e", upper_limit={"v": "flag"}).fit_transform(table)
    with pytest.raises(ValueError, match=message):
        Measurements(table["v"], 1, upper_limit=table["flag"])


def test_numeric_flags_in_a_lazy_table_are_refused():
    table = da.from_array(np.c_[NUMBERS["v"], NUMBERS["e"], UPPER], 2)
    with pytest.raises(ValueError, match="make it boolean"):
        AttachErrors(0, std=1, upper_limit={0: 2}).fit_transform(table)


def censored(n=121):
    """Columns x and y; the errors of y with blanks for its limits, and with their median."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    std = rng.uniform(0.2, 0.6, n)
    y = rng.normal(x, np.hypot(0.5, std))
    floor = np.sort(y)[50]
    hidden = y < floor
    filled = np.where(hidden, np.median(std[~hidden]), std)
    columns = {"x": x, "y": np.maximum(y, floor), "hidden": hidden, "ex": 0.2, "filled": filled}
    return pd.DataFrame(columns | {"blank": np.where(hidden, NAN, std), "zero": std * ~hidden})


def y_of(table, errors, wrap=np.asarray):
    values, std, flags = (wrap(table[c].to_numpy()) for c in ("y", errors, "hidden"))
    return Measurements.from_std(values, std, upper_limit=flags)


def joint(table, errors):
    flags = np.outer(table["hidden"], [False, True])
    values, std = table[["x", "y"]].to_numpy(), table[["ex", errors]].to_numpy()
    return Measurements.from_std(values, std, correlation=0, upper_limit=flags)


def mixture():
    return HeteroscedasticGaussianMixture(n_init=1, random_state=0)


def line(**parameters):
    return ErrorsInVariablesRegression(n_components=1, n_init=1, random_state=0, **parameters)


def attached(errors):
    return AttachErrors("y", std=errors, upper_limit={"y": "hidden"})


# An estimator, and its arguments from a table and the name of the column of errors.
ROUTES = {
    "mixture": (mixture(), lambda t, e: [y_of(t, e)]),
    "dask": (mixture(), lambda t, e: [y_of(t, e, lambda a: da.from_array(a, 61))]),
    "matrices": (mixture(), lambda t, e: [joint(t, e)]),
    "regression": (RegressionMixture(n_init=1), lambda t, e: [t[["x"]].to_numpy(), y_of(t, e)]),
    "line": (line(), lambda t, e: [Measurements(t["x"].to_numpy(), 0.04), y_of(t, e)]),
    "target": (line(target=1), lambda t, e: [joint(t, e)]),
    "attached": (make_pipeline(attached("e"), mixture()), lambda t, e: [t.assign(e=t[e])]),
    "propagated": (
        make_pipeline(PropagateErrors(StandardScaler()), mixture()),
        lambda t, e: [y_of(t, e)],
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_blank_error_is_the_median_of_the_fits_detections_in_any_batch(route):
    (estimator, arguments), table = ROUTES[route], censored()
    model, right = (clone(estimator).fit(*arguments(table, e)) for e in ("blank", "filled"))
    limits = table[table["hidden"]]
    for rows in table, limits[:1], pd.concat([limits[:2], table[~table["hidden"]][:1]]):
        expected = right.score(*arguments(rows, "filled"))
        assert_allclose(model.score(*arguments(rows, "blank")), expected, rtol=1e-6)
    hard = model.score(*arguments(table, "zero"))
    assert abs(hard - right.score(*arguments(table, "filled"))) > 1e-3


@pytest.mark.parametrize("route", ["mixture", "regression", "target", "attached", "propagated"])
def test_a_model_of_format_2_still_takes_a_blank_error_for_0(route):
    (estimator, arguments), table = ROUTES[route], censored()
    model = clone(estimator).fit(*arguments(table, "zero"))
    for step in [step for _, step in model.steps] if hasattr(model, "steps") else [model]:
        state = pickle.loads(pickle.dumps(step.__getstate__())) | {"_format": 2}
        state.pop("_limit_var", None)
        state.get("_state", {}).pop("limit_var", None)
        if calibration := state.get("_state", {}).get("calibration"):
            calibration["dominance"] = calibration.pop("least_factor")
        step.__setstate__(state)
    assert model.score(*arguments(table, "blank")) == model.score(*arguments(table, "zero"))


def test_a_fit_without_limits_has_an_error_for_those_of_new_rows():
    table = censored()
    model = mixture().fit(Measurements.from_std(*table[~table["hidden"]][["y", "blank"]].values.T))
    one = table[table["hidden"]][:1]
    alone = attached("blank").fit_transform(one)
    alone.feature_names = None
    assert_allclose(model.denoise(alone), model.denoise(y_of(one, "filled")))


def test_a_conditional_model_keeps_the_typical_error():
    table = censored()
    model = mixture().fit(joint(table, "blank")).condition([0.5, NAN], sample_error_var=0.04)
    assert_allclose(model.score(y_of(table, "blank")), model.score(y_of(table, "filled")))


def test_weights_count_as_copies_in_the_typical_error():
    table = censored()
    copies = np.where(table["blank"] > 0.5, 5, np.arange(len(table)) % 2)
    weighted = mixture().fit(y_of(table, "blank"), sample_weight=copies)
    repeated = mixture().fit(y_of(table.loc[table.index.repeat(copies)], "blank"))
    assert_allclose(weighted.log_likelihood_, repeated.log_likelihood_)


@pytest.mark.parametrize("route", ["mixture", "regression", "target"])
def test_blank_errors_without_any_detection_are_refused(route):
    (estimator, arguments), table = ROUTES[route], censored()
    with pytest.raises(ValueError, match="0 to make it a hard limit"):
        clone(estimator).fit(*arguments(table[table["hidden"]], "blank"))


@pytest.mark.parametrize("relative", [False, True])
def test_limit_level_recovers_the_measurements(relative):
    measured, share = np.array(NUMBERS["v"]), np.array(NUMBERS["e"]) / 2
    std = share * measured
    limits = measured + np.subtract(UPPER, LOWER) * norm.ppf(0.9) * std
    table = pd.DataFrame({"v": limits, "e": share if relative else std, "flag": SIGNS})
    attach = AttachErrors("v", std="e", relative=relative, limit_level=0.9, **BOTH_SIDES)
    X = attach.fit_transform(table)
    assert_allclose(np.c_[X.values, X.error_var], np.c_[measured, std**2])
    assert X.upper_limit is None


def test_limit_level_takes_the_typical_error_and_leaves_hard_limits():
    table = pd.DataFrame(NUMBERS | {"e": [NAN, 2, 0, 2, 4], "flag": SIGNS})
    attach = AttachErrors("v", std="e", n_sigma=2, limit_level={"v": norm.cdf(3)}, **BOTH_SIDES)
    X = attach.fit_transform(table)
    assert_allclose(X.values[:, 0], [-2, 2, 3, 4, -1])
    assert_array_equal(np.c_[X.upper_limit, X.lower_limit].T, [[0] * 5, LOWER])
    assert_allclose(attach.transform(table[:1]).values, [[-2]])


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        (BOTH_SIDES | {"limit_level": 95}, "between 0.5 and 1"),
        ({"limit_level": 0.95}, "needs limits"),
        (BOTH_SIDES | {"limit_level": 0.95}, "both an upper and a lower"),
    ],
)
def test_a_limit_level_that_cannot_be_applied_is_refused(parameters, message):
    with pytest.raises(ValueError, match=message):
        AttachErrors("v", std="e", **parameters).fit(pd.DataFrame(NUMBERS | {"flag": True}))


def test_a_falling_unit_turns_the_limits_bounds_and_correlations_of_new_rows():
    table = censored()
    values, hidden = table[["x", "y"]].to_numpy(), np.outer(table["hidden"], [False, True])

    def rows(y, error, correlation, **fields):
        columns = QTable({"x": values[:, 0], "y": y})
        return Measurements.from_std(columns, [[0.2, error]], correlation, **fields)

    mag = values[:, 1] * u.mag
    in_mag = rows(mag, 0.5, 0.7, upper_limit=hidden, bounds=([None, -5], [None, 10]))
    in_dex = rows(mag.to(u.dex), 0.2, -0.7, lower_limit=hidden, bounds=([None, -4], [None, 2]))
    model = mixture().fit(in_mag)
    assert_allclose(model.score_samples(in_dex), model.score_samples(in_mag))


@pytest.mark.parametrize("estimator", [RegressionMixture(n_init=1), line()])
def test_a_falling_unit_turns_the_limits_of_y(estimator):
    table = censored()
    X, mag, hidden = table[["x"]], table["y"].to_numpy() * u.mag, table["hidden"].to_numpy()
    in_mag = Measurements.from_std(mag, 0.5, upper_limit=hidden)
    in_dex = Measurements.from_std(mag.to(u.dex), 0.5 * u.mag, lower_limit=hidden)
    model = clone(estimator).fit(X, in_mag)
    assert_allclose(model.score(X, in_dex), model.score(X, in_mag))


def test_attach_errors_turns_the_signs_and_correlations_of_a_falling_unit():
    std = [NAN, 0.5, 0.5, 0.5, 1] * u.mag
    table = QTable({"v": NUMBERS["v"] * u.mag, "e": std, "w": NUMBERS["v"], "f": NUMBERS["e"]})
    table["r"], table["flag"] = 0.8, list("<=>=<")
    attach = AttachErrors(["v", "w"], std=["e", "f"], correlation={("v", "w"): "r"}, **BOTH_SIDES)
    right = attach.fit_transform(table)
    table["v"], table["r"], table["flag"] = table["v"].to(u.dex), -0.8, list(">=<=>")
    found = attach.transform(table)
    for name in "values", "error_var", "upper_limit", "lower_limit":
        assert_allclose(getattr(found, name), getattr(right, name))


def test_a_limit_or_bound_that_falls_as_its_values_rise_is_refused():
    table = QTable({"v": [1, NAN] * u.mag, "e": [0.1, 0.1], "end": [NAN, 1] * u.dex})
    for field in {"upper_limit": {"v": "end"}}, {"bounds": {"v": (None, "end")}}:
        with pytest.raises(ValueError, match="which side"):
            AttachErrors("v", std="e", **field).fit_transform(table)
    with pytest.raises(ValueError, match="which side"):
        Measurements(table["v"], 0.1, bounds=(1 * u.dex, None))


@pytest.mark.parametrize("code", [NAN, -99.0])
def test_the_advised_line_keeps_the_limits_of_values_that_a_code_marks(code):
    table = pd.DataFrame(NUMBERS | {"v": [code, 2, 3, 4, NAN], "depth": 1.5})
    attach = AttachErrors("v", std="e", upper_limit={"v": "depth"}, missing=[code])
    with pytest.raises(ValueError, match="blank it beside the values") as refusal:
        attach.fit(table)
    table["depth"] = eval(str(refusal.value).split("beside the values: ")[1].rstrip("."))
    assert_array_equal(attach.fit_transform(table).upper_limit[:, 0], UPPER)


def test_a_limit_level_only_for_features_without_limits_is_refused():
    table = pd.DataFrame(NUMBERS | {"w": NUMBERS["v"], "flag": SIGNS})
    attach = AttachErrors(["v", "w"], std=["e", "e"], limit_level={"w": 0.95}, **BOTH_SIDES)
    with pytest.raises(ValueError, match=r"needs limits.*upper_limit=\{'w'"):
        attach.fit(table)


def test_masked_flags_in_a_list_of_rows_flag_nothing():
    rows = list(np.ma.array(np.ones((2, 2), dtype=bool), mask=np.eye(2)))
    assert_array_equal(Measurements(np.eye(2), 1, upper_limit=rows).upper_limit, 1 - np.eye(2))
