"""`fit_each` gives what a loop of single fits gives."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    MinimumAgeModel,
    RegressionMixture,
    fit_each,
)
from hetmix_sklearn._estimator import each

Gaussian = HeteroscedasticGaussianMixture


def sets(kind, n_sets=8, seed=0):
    """The arguments of a fit, its keywords, and the set of each row, in random order."""
    rng = np.random.default_rng(seed)
    fewest = 33 if kind in ("two", "tails", "grains") else 9
    by = rng.permutation(np.repeat(np.arange(n_sets), rng.integers(fewest, fewest + 8, n_sets)))
    n = len(by)
    d = 2 if kind in ("pairs", "gaps") else 1
    std = rng.uniform(0.2, 1, (n, d))
    values = rng.normal(0, np.hypot(std, (by % 2)[:, None]))
    x = rng.normal(size=(n, 2))
    fields = {}
    if kind == "two":
        values += 8 * (rng.random((n, 1)) < 0.5)
    elif kind == "tails":
        values = values * (1 + 9 * (rng.random((n, 1)) < 0.1) * (std < 0.5))
    elif kind == "gaps":
        values[rng.random((n, d)) < 0.1] = np.nan
    elif kind == "units":
        unit = np.array([1e-9, 1e9])[by // 4 % 2, None]
        values = (values + 1e6 * (by[:, None] % 2)) * unit
        std = std * unit
    elif kind.endswith("limits"):
        fields["upper_limit"] = values < -0.9
        values = np.maximum(values, -0.9)
        std[fields["upper_limit"] & kind.startswith("blank")] = np.nan
    elif kind == "counts":
        return (x, rng.poisson(np.exp(1 + x[:, 0] / 2))), {"offset": std[:, 0]}, by
    elif kind == "binary":
        return (x[:, :1], 1 * (rng.logistic(size=n) < 3 * x[:, 0])), {}, by
    elif kind == "exact":
        return (values,), {}, by
    X = Measurements.from_std(values, std, **fields)
    if kind in ("slopes", "y limits", "blank y limits"):
        return (x, X), {}, by
    if kind == "line":
        return (Measurements(values + 5 * x[:, :1], 0.01), X), {}, by
    return (X,), {"sample_weight": std[:, 0]} if kind == "weights" else {}, by


def assert_like_single_fits(found, estimator, arguments, keywords, by, level=0.95):
    for number, label in enumerate(found.labels):
        own = by == label
        with warnings.catch_warnings(action="ignore"):
            model = clone(estimator).fit(
                *(a[own] for a in arguments), **{key: a[own] for key, a in keywords.items()}
            )
        if "collinear" in model.diagnostics_:
            assert found.reasons[number] == model.diagnostics_["collinear"]
            continue
        assert found.log_likelihood[number] == pytest.approx(model.log_likelihood_, abs=1e-5)
        assert found.converged[number] == model.converged_
        assert found.warnings[number] == " ".join(model.diagnostics_.values())
        assert found.estimates.keys() == model.standard_errors_.keys()
        for key, ends in model.confidence_intervals(level=level).items():
            origin = model._estimates()[key]
            unit = np.nan_to_num(ends[..., 1] - ends[..., 0], posinf=0).max(initial=0)
            close = {"rtol": 1e-3, "atol": 1e-5 * unit, "err_msg": f"{key} of {label}"}
            assert_allclose(found.estimates[key][number] - origin, 0, **close)
            assert_allclose(
                found.standard_errors[key][number], model.standard_errors_[key], **close
            )
            origin = np.expand_dims(origin, -1)
            assert_allclose(found.intervals[key][number] - origin, ends - origin, **close)


BATCHED = [
    ("plain", Gaussian()),
    ("plain", Gaussian(reml=True)),
    ("plain", Gaussian(fixed_covariances=0)),
    ("plain", Gaussian(fixed_means=0.3, error_scale=0.5)),
    ("units", Gaussian()),
    ("tails", Gaussian()),
    ("exact", Gaussian()),
    ("limits", Gaussian()),
    ("pairs", Gaussian()),
    ("pairs", Gaussian(covariance_type="spherical")),
    ("gaps", Gaussian(covariance_type="diag")),
    ("two", Gaussian(2, covariance_type="tied")),
    ("slopes", RegressionMixture()),
    ("slopes", RegressionMixture(reml=True, fixed_coef=[0.1, np.nan])),
    ("y limits", RegressionMixture()),
    ("counts", RegressionMixture(family="poisson")),
]
LOOPED = [
    ("blank y limits", RegressionMixture()),
    ("weights", Gaussian()),
    ("blank limits", Gaussian()),
    ("plain", Gaussian(regularization=1)),
    ("binary", RegressionMixture(family="binomial")),
    ("line", ErrorsInVariablesRegression()),
    ("grains", MinimumAgeModel()),
]


@pytest.mark.parametrize(("kind", "estimator"), BATCHED, ids=str)
def test_batches_give_the_results_of_single_fits(kind, estimator, monkeypatch):
    singles = []
    single = each._single
    monkeypatch.setattr(each, "_single", lambda *given: singles.append(1) or single(*given))
    arguments, keywords, by = sets(kind)
    estimator = clone(estimator).set_params(random_state=0)
    found = fit_each(estimator, *arguments, by=by, level=0.9, **keywords)
    assert_like_single_fits(found, estimator, arguments, keywords, by, level=0.9)
    assert len(singles) <= len(found.labels) / 2


@pytest.mark.parametrize(("kind", "estimator"), LOOPED, ids=str)
def test_what_no_batch_takes_gives_them_too(kind, estimator):
    arguments, keywords, by = sets(kind, 6 if kind == "binary" else 2)
    estimator = clone(estimator).set_params(random_state=0)
    found = fit_each(estimator, *arguments, by=by, **keywords)
    assert_like_single_fits(found, estimator, arguments, keywords, by)


def test_a_set_that_cannot_be_fitted_spoils_no_other():
    (X,), _, by = sets("plain")
    clean = fit_each(Gaussian(), X, by=by)
    values = X.values.copy()
    variances = X.error_var.copy()
    variances[np.argmax(by == 1)] = -1
    values[by == 2] = np.nan
    values[by == 3] = 1
    variances[by == 3] = 0
    found = fit_each(Gaussian(), values, by=by, sample_error_var=variances)
    bad = np.isin(found.labels, [1, 2, 3])
    assert_array_equal(found.reasons != "", bad)
    assert_array_equal(found.converged, ~bad)
    assert "negative" in found.reasons[1]
    assert "collapsed" in found.reasons[3]
    assert np.isnan(found.log_likelihood[bad]).all()
    assert np.isnan(found.intervals["means"][bad]).all()
    assert_allclose(found.intervals["means"][~bad], clean.intervals["means"][~bad], atol=1e-5)


def test_tiny_sets_and_a_slope_that_one_set_leaves_open():
    rng = np.random.default_rng(0)
    by = np.repeat(np.arange(9), [1, 1, 2, 2, 3, 3, 6, 6, 6])
    y = Measurements(rng.normal(size=len(by)), rng.uniform(0.1, 1, len(by)))
    x = np.where(by == 7, 0.5, rng.normal(size=len(by)))[:, None]
    for estimator, arguments in (Gaussian(), (y,)), (RegressionMixture(), (x, y)):
        found = fit_each(estimator, *arguments, by=by)
        assert_like_single_fits(found, estimator, arguments, {}, by)
    assert_array_equal(np.flatnonzero(found.reasons), [0, 1, 7])
    assert "constant or collinear" in found.reasons[7]
    assert np.isnan(found.estimates["coef"][7]).all()
    assert np.isnan(found.intervals["intercept"][7]).all()


def test_labels_as_people_hold_them():
    pd = pytest.importorskip("pandas")
    (X,), _, by = sets("plain", 3)
    expected = fit_each(Gaussian(), X, by=by).estimates["means"][::-1]
    names = np.array(["c", "b", "a"])[by]
    table = pd.DataFrame({"effect": X.values[:, 0], "var": X.error_var[:, 0], "gene": names})
    table.index += 100
    shuffled = table["gene"].sample(frac=1, random_state=0)
    for labels in names, list(names), shuffled, shuffled.astype("category"):
        found = fit_each(Gaussian(), table[["effect"]], by=labels, sample_error_var=table["var"])
        assert list(found.labels) == ["a", "b", "c"]
        assert_allclose(found.estimates["means"], expected, atol=1e-7)


def test_refusals():
    (X,), _, by = sets("plain", 3)
    with pytest.raises(ValueError, match="by has shape"):
        fit_each(Gaussian(), X, by=by[1:])
    with pytest.raises(ValueError, match="by has no label in row 0"):
        fit_each(Gaussian(), X, by=np.r_[np.nan, by[1:]])
    with pytest.raises(ValueError, match=r"No set can be fitted.*covariance_type"):
        fit_each(Gaussian(covariance_type="round"), X, by=by)
    with pytest.raises(ValueError, match="level"):
        fit_each(Gaussian(), X, by=by, level=95)
    with pytest.raises(TypeError, match="estimator must be"):
        fit_each("gaussian", X, by=by)


def test_the_higher_of_two_maxima_in_the_spread_is_found():
    rng = np.random.default_rng(0)
    std = np.exp(rng.normal(0, 1.5, (400, 5)))
    values = rng.standard_t(3, std.shape) * std
    X = Measurements.from_std(values.ravel(), std.ravel())
    found = fit_each(Gaussian(), X, by=np.arange(400).repeat(5))

    totals = np.r_[0, np.geomspace(1e-5, 1e4, 300)][:, None, None] + std**2
    means = np.average(np.broadcast_to(values, totals.shape), 2, 1 / totals, keepdims=True)
    profiles = -(np.log(2 * np.pi * totals) + (values - means) ** 2 / totals).sum(axis=2) / 2
    has_two = (profiles[1] < profiles[0]) & (np.diff(profiles, axis=0) > 0).any(axis=0)
    assert (has_two & (profiles.argmax(axis=0) == 0)).any()
    assert (has_two & (profiles.argmax(axis=0) > 0)).any()
    assert (found.log_likelihood > profiles.max(axis=0) - 1e-6).all()


@pytest.mark.parametrize("estimator", [Gaussian(), Gaussian(fixed_covariances=0)], ids=str)
def test_only_the_sets_that_scatter_too_much_are_widened(estimator):
    rng = np.random.default_rng(0)
    by = np.arange(4).repeat(200)
    std = rng.uniform(0.2, 1, len(by))
    values = np.where(by % 2, rng.standard_t(2, len(by)), rng.normal(0, std))
    X = Measurements.from_std(values, std)
    found = fit_each(estimator, X, by=by)
    assert_like_single_fits(found, estimator, (X,), {}, by)
    widened = [clone(estimator).fit(X[by == j]).summary().widening is not None for j in range(4)]
    assert 0 < sum(widened) < 4
