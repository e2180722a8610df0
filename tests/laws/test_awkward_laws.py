"""Error laws on awkward, simulated input."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import FunctionTransformer

from hetmix_sklearn import (
    AttachErrors,
    ErrorsInVariablesRegression,
    Measurements,
    PropagateErrors,
    RegressionMixture,
)
from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture


def test_a_group_of_one_leaves_the_pooling_of_the_others_alone():
    groups = np.random.default_rng(0).normal(size=(60, 3))
    table = pd.DataFrame({"mean": groups.mean(1), "var": groups.var(1, ddof=1) / 3, "dof": 2})
    table.loc[60] = [1, np.nan, 0]
    attach = AttachErrors("mean", var="var", dof="dof", missing=[np.nan])
    without, whole = (Mixture().fit(attach.fit_transform(t)) for t in (table[:60], table))
    assert_allclose(whole.log_likelihood_, without.log_likelihood_)


def test_a_line_leaves_a_rough_maximum_beyond_the_edge_of_a_curve():
    """The normal stand-in has its maximum at no scatter, where a true x is impossible."""
    rng = np.random.default_rng(34)
    true = rng.normal(size=40)
    below = rng.uniform(0.2, 0.5, 40)
    above = below * rng.uniform(0.6, 1.8, 40)
    X = Measurements.from_std(true + below * rng.normal(size=40), below, std_above=above)
    model = ErrorsInVariablesRegression(1, random_state=0).fit(X, rng.normal(true, 0.15))
    assert model.converged_
    assert abs(model.coef_[0] - 1) < 3 * model.standard_errors_["coef"][0]


@pytest.mark.parametrize("log", [None, np.e])
def test_new_rows_need_the_scale_of_the_fit(log):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 1))
    y = Measurements.from_std(rng.lognormal(2, 0.5, 40), 0.5, log=10)
    other = Measurements.from_std(y.values, 0.5, log=log)
    mixture = Mixture().fit(y)
    with pytest.raises(ValueError, match="X was fitted with log=10"):
        mixture.denoise(other)
    with pytest.raises(ValueError, match="y was fitted with log=10"):
        RegressionMixture().fit(x, y).score(x, other)
    assert np.isfinite(mixture.score_samples([[1.0]], sample_error_var=0)).all()


def test_exposures_are_read_like_other_columns():
    table = np.array([[3, 2.5], [4, 9999]])
    assert_allclose(AttachErrors(0, exposure={0: 1}).fit_transform(table).exposure, table[:, 1:])
    with pytest.raises(ValueError, match=r"Row 1.*exposure"):
        Mixture().fit(AttachErrors(0, exposure={0: 1}, missing=9999).fit_transform(table))


def test_an_integer_label_is_not_also_a_position():
    X = Measurements(pd.DataFrame([[1.0, 2]], columns=[1, 2]), 0.1, log={1: 10})
    assert_allclose(X.log, [[10, np.nan]])


def test_a_map_may_not_turn_between_two_limits():
    X = Measurements([2, 3, np.nan], 0, between=([np.nan, np.nan, -0.3], [np.nan, np.nan, 0.7]))
    with pytest.raises(ValueError, match="turns round"):
        PropagateErrors(FunctionTransformer(np.square), linearize=True).fit_transform(X)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("n_events", [0, 20])
def test_counts_without_an_event_determine_no_rate(n_events):
    model = Mixture().fit(Measurements.from_counts(1 * (np.arange(400) < n_events)))
    assert ("unobserved" in model.diagnostics_) == (n_events == 0)


def test_true_is_no_number_of_degrees_of_freedom():
    with pytest.raises(ValueError, match="error_tails must be"):
        Mixture(error_tails=True).fit(Measurements([0.0, 1, 3], 1))
    with pytest.raises(ValueError, match="dof must hold"):
        Measurements([0.0, 1, 3], 1, dof=True)


def test_a_missing_y_needs_no_dof():
    rng = np.random.default_rng(0)
    x = rng.normal(size=30)
    y = np.where(np.arange(30) == 3, np.nan, rng.normal(x))
    line = ErrorsInVariablesRegression(1)
    slopes = [
        line.fit(Measurements(x, 0.01), Measurements(y, 0.1, dof=dof)).coef_
        for dof in (4, 4 + 0 * y)
    ]
    assert_allclose(*slopes, rtol=1e-4)


@pytest.mark.parametrize("error_scale", [2, "fit"])
def test_scaled_errors_are_pooled_in_new_rows_as_in_the_fit(error_scale):
    rng = np.random.default_rng(0)
    std = np.exp(rng.normal(0, 0.7, 300))
    stated = std * np.sqrt(rng.chisquare(6, 300) / 6)
    X = Measurements.from_std(rng.normal(0, np.hypot(1, 2 * std)), stated, dof=6)
    model = Mixture(error_scale=error_scale, random_state=0).fit(X)
    assert model.error_scale_ > 1.5
    assert model.score_samples(X).sum() == pytest.approx(model.log_likelihood_)
