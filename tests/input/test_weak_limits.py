"""Confidence limits without an error, which the typical error would turn into precise values."""

import numpy as np
import pandas
import pytest
from astropy import units as u
from astropy.table import QTable
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

from hetmix_sklearn import AttachErrors

Z = norm.ppf(0.95)


def catalogue(sign=1):
    """Detections of 3 to 28, each ± 1; a limit of 3.5, and a weak one of 21."""
    values = sign * np.array([3, 4, 5, 7, 28, 3.5, 21])
    columns = {"v": values, "e": [1] * 5 + [np.nan] * 2, "flag": [False] * 5 + [True] * 2}
    return pandas.DataFrame(columns, index=[*"abcde", "strong", "weak"])


def attach(side="upper_limit"):
    return AttachErrors("v", std="e", limit_level=0.95, **{side: {"v": "flag"}})


@pytest.mark.parametrize(("sign", "side"), [(1, "upper_limit"), (-1, "lower_limit")])
def test_a_weak_limit_is_warned_of_with_the_line_that_makes_it_a_hard_one(sign, side):
    table = catalogue(sign)
    with pytest.warns(UserWarning, match="'v', row 5: this limit has no error") as caught:
        attach(side).fit_transform(table[1:])  # as in a fold, whose positions are not the table's
    table = eval(str(caught[0].message).split("table = ")[1].rstrip("."))
    X = attach(side).fit_transform(table)
    assert_allclose(X.values[5:, 0], [sign * (3.5 - Z), sign * 21])
    assert_array_equal(X.error_var[5:, 0], [1, 0])
    assert_array_equal(getattr(X, side)[:, 0], table.index == "weak")


def test_a_weak_limit_with_its_own_error_is_recovered():
    X = attach().fit_transform(catalogue().fillna({"e": {"weak": 2}}))
    assert_allclose(X.values[-1], 21 - 2 * Z)


def test_new_rows_are_judged_by_the_detections_of_the_fit_in_any_unit():
    def in_unit(table, unit):
        return QTable(
            {c: (table[c].to_numpy() * u.km).to(unit) for c in "ve"} | {"flag": table.flag}
        )

    step = attach().fit(in_unit(catalogue()[:5], u.km))
    assert_allclose(step.transform(in_unit(catalogue()[5:6], u.m)).values, 3.5 - Z)
    with pytest.warns(UserWarning, match="too weak"):
        step.transform(in_unit(catalogue()[6:], u.m))


@pytest.mark.parametrize("mean", [0, 1.5, 5])
def test_the_non_detections_of_one_survey_raise_no_warning(mean):
    rng = np.random.default_rng(0)
    std = rng.uniform(0.3, 0.7, 5000)
    measured = rng.normal(rng.normal(mean, 1 + mean / 3, 5000), std)
    hidden = measured < 3 * std
    table = pandas.DataFrame(
        {"v": measured + hidden * Z * std, "e": np.where(hidden, np.nan, std), "flag": hidden}
    )
    recovered = table["v"] - hidden * Z * np.quantile(std[~hidden], 0.5, method="lower")
    assert_allclose(attach().fit_transform(table).values[:, 0], recovered)
