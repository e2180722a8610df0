"""Sampling weights have no scale, and all uncertainty allows for them."""

import dask.array as da
import matplotlib.pyplot as plt
import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose
from simulated import CASES, assert_dicts_close, gaussian

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    RegressionMixture,
    select_n_components,
)
from hetmix_sklearn.plot import FitCheckDisplay

pytestmark = pytest.mark.filterwarnings("error")


def survey(n, seed=0):
    return np.random.default_rng(seed).lognormal(0, 0.5, n)


def results(case, bootstrap):
    model = case.fit(n_bootstrap=8, n_init=8, bootstrap=bootstrap)
    found = {name: getattr(model, name)(**case.data) for name in ("score", "aic", "bic", "icl")}
    found["totals"] = model.log_likelihood_, model.n_samples_
    found["check"] = FitCheckDisplay.from_estimator(model, **case.data).distances_
    plt.close("all")
    dicts = naive.parameters(model), model.standard_errors_, model.bootstrap_standard_errors_
    dicts += model.confidence_intervals(), model.confidence_intervals(**case.data)
    return found | {f"{i} {key}": v for i, each in enumerate(dicts) for key, v in each.items()}


@pytest.mark.parametrize("bootstrap", ["nonparametric", "parametric"])
@pytest.mark.parametrize("name", ["diag-entries-missing", "weight-features", "groups"])
def test_no_result_depends_on_the_scale(name, bootstrap):
    weights = survey(len(CASES[name].data["X"]))
    scales = 1 / weights.sum(), 1e-180, 1e200
    first, *others = (
        results(CASES[name].using(sample_weight=s * weights), bootstrap) for s in scales
    )
    for other in others:
        assert_dicts_close(other, first, rtol=1e-5, atol=1e-9)


def test_a_weighted_mean_has_the_error_of_survey_sampling():
    """Values repeat, and each of the rows that share one was still drawn on its own."""
    x, weights = np.random.default_rng(1).integers(5, size=(500, 1)), survey(500)
    model = HeteroscedasticGaussianMixture(n_bootstrap=1000, bootstrap_n_init=0, random_state=0)
    model.fit(x, sample_weight=weights)
    mean = np.average(x[:, 0], weights=weights)
    error = np.linalg.norm(weights * (x[:, 0] - mean)) / weights.sum() * np.sqrt(500 / 498)
    assert_allclose([model.means_.item(), model.standard_errors_["means"].item()], [mean, error])
    assert_allclose(model.parameter_covariance_[0, 0], error**2)
    assert_allclose(model.bootstrap_standard_errors_["means"], error, rtol=0.08)
    assert_allclose(model.n_samples_, weights.sum() ** 2 / (weights @ weights))
    assert "sampling weights" in str(model.summary())
    assert "Louis" not in str(model.summary())


def test_small_whole_weights_are_copies_unless_said_otherwise():
    case = gaussian(1, "rows")
    plain, weighted = case.fit(), case.using(sample_weight=np.full(200, 9))
    assert_allclose(
        3 * weighted.fit().standard_errors_["means"], plain.standard_errors_["means"], 1e-4
    )
    sampled = weighted.fit(weight_type="sampling")
    assert_dicts_close(sampled.standard_errors_, plain.robust_standard_errors_, rtol=1e-4)
    assert_allclose(sampled.bic(**weighted.data), plain.bic(**case.data))
    with pytest.raises(ValueError, match="weight_type must be"):
        case.fit(weight_type="survey")


@pytest.mark.parametrize(
    "estimator", [HeteroscedasticGaussianMixture, RegressionMixture, ErrorsInVariablesRegression]
)
def test_large_whole_weights_are_refused_until_their_type_is_given(estimator):
    X, y = np.random.default_rng(0).normal(size=(2, 200, 1))
    rows = (X,) if estimator is HeteroscedasticGaussianMixture else (X, y[:, 0])
    weights = np.round(50 * survey(200))
    both_ways = "weight_type='frequency'.*weight_type='sampling'"
    with pytest.raises(ValueError, match=both_ways):
        estimator().fit(*rows, sample_weight=weights)
    with pytest.raises(ValueError, match=both_ways):
        estimator().fit(*rows).bic(*rows, sample_weight=weights)
    counted = estimator(weight_type="frequency").fit(*rows, sample_weight=weights)
    assert counted.n_samples_ == weights.sum()
    assert estimator(weight_type="sampling").fit(*rows, sample_weight=weights).n_samples_ < 200

    # A fit that has read its weights as counts goes on doing so, but a new fit asks again.
    expected = counted.bic(*rows, sample_weight=weights)
    counted.set_params(weight_type="auto", warm_start=True)
    assert counted.bic(*rows, sample_weight=weights) == expected
    counted.confidence_intervals(*rows, sample_weight=weights)
    with pytest.raises(ValueError, match=both_ways):
        counted.fit(*rows, sample_weight=weights)


def test_new_rows_of_a_survey_are_no_copies_when_their_weights_happen_to_be_whole():
    case = gaussian(1, "rows")
    model = case.using(sample_weight=survey(200)).fit()
    assert_allclose(model.bic(**case.data, sample_weight=np.full(200, 7)), model.bic(**case.data))


def test_a_groups_weight_counts_the_group_and_does_not_sharpen_its_membership():
    case = CASES["groups"]
    twice = case.data["groups"] < 20
    rows = np.r_[np.arange(240), np.flatnonzero(twice)]
    repeated = case.rows(rows).using(
        groups=np.r_[case.data["groups"], 100 + case.data["groups"][twice]]
    )
    weighted = case.using(sample_weight=0.5 + 0.5 * twice)
    assert_dicts_close(*(naive.parameters(c.fit()) for c in (weighted, repeated)), atol=1e-4)


def test_one_regression_weighs_each_row_within_its_group():
    data, weights = CASES["groups"].data, survey(240)
    grouped = RegressionMixture().fit(**data, sample_weight=weights)
    alone = RegressionMixture().fit(data["X"], data["y"], sample_weight=weights)
    assert_allclose(grouped.coef_, alone.coef_, atol=1e-6)


def test_chunks_share_one_scale():
    case = gaussian(1, "rows").using(sample_weight=survey(200) * np.repeat([1, 5], 100))
    lazy = case.using(**{key: da.from_array(value, 50) for key, value in case.data.items()})
    assert_dicts_close(*(c.fit(n_init=4).standard_errors_ for c in (lazy, case)), rtol=1e-3)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_bic_finds_one_population_under_weights_that_undo_a_selection():
    chosen = []
    for seed in range(40):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=600)
        completeness = 0.1 + 0.9 / (1 + np.exp(2 * x))
        seen = rng.random(600) < completeness
        rows = {"X": x[seen], "sample_error_var": 0.1, "sample_weight": 1 / completeness[seen]}
        model = HeteroscedasticGaussianMixture(n_init=8, random_state=0)
        chosen.append(select_n_components(model, n_components=[1, 2], **rows).best_n_components)
    assert chosen.count(1) >= 36
