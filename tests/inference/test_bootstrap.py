"""The bootstrap: its errors, stabilities and solutions."""

import joblib
import naive
import numpy as np
import pytest
import reference_cases
from numpy.testing import assert_allclose, assert_array_equal
from simulated import Case, gaussian, regression

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

KINDS = ("nonparametric", "parametric")


def separated(seed, n_components=2, n=500, n_true=2):
    rng = np.random.default_rng(seed)
    errors = rng.uniform(0, 0.3, n)
    X = rng.normal(10 * rng.integers(n_true, size=n), np.sqrt(1 + errors))
    model = HeteroscedasticGaussianMixture(n_components, random_state=seed)
    return Case(model, {"X": X, "sample_error_var": errors})


def two_lines(levels, seed=0):
    """Grün and Leisch's example. With x only 0 or 1, its points can be joined in two ways."""
    rng = np.random.default_rng(seed)
    x = np.resize(levels, 100)
    y = rng.normal(np.where(rng.random(100) < 0.5, 1 - 2 * x, 2 + 2 * x), np.sqrt(0.1))
    return Case(RegressionMixture(2, n_bootstrap=100, random_state=0), {"X": x[:, None], "y": y})


@pytest.mark.parametrize("kind", KINDS)
def test_separated_populations_are_stable_and_agree_with_louis(kind):
    model = separated(0).fit(n_bootstrap=500, bootstrap=kind)
    for name, errors in model.standard_errors_.items():
        assert_allclose(model.bootstrap_standard_errors_[name], errors, rtol=0.15)
        assert model.bootstrap_samples_[name].shape == (500, *errors.shape)
    assert (model.bootstrap_stability_ > 0.95).all()
    assert model.bootstrap_n_failed_ == 0
    assert_array_equal(model.bootstrap_solutions_["share"], [1])


# The regressions' labels depend on the last column, so only this weight feature makes them right.
LARGE = {
    "missing": gaussian(2, missing=0.3, n=1500, covariance_type="tied"),
    "fixed": gaussian(n=1500, fixed_means=[[0, np.nan], [np.nan, np.nan]]),
    "gamma": regression("gamma", ["offset"], 1500, weight_features=[2]),
    "known-errors": regression("gaussian", ["sample_error_var"], 1500, weight_features=[2]),
    "grouped": regression("binomial", ["groups"], 1500, shared_features=[1], weight_features=[2]),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", LARGE)
def test_every_kind_of_model_agrees_with_louis(name, kind):
    """200 replicates give a standard error to 5%; the tolerance is five times that."""
    model = LARGE[name].fit(n_bootstrap=200, bootstrap=kind, bootstrap_n_init=0)
    for key, errors in model.standard_errors_.items():
        assert_allclose(model.bootstrap_standard_errors_[key], errors, rtol=0.25, err_msg=key)


@pytest.mark.parametrize("kind", KINDS)
def test_the_errors_of_old_faithful_match_mclust(kind):
    """Both have about 1,000 replicates, so a ratio has a Monte Carlo error of 3% to 5%."""
    expected = reference_cases.reference("faithful_k2_full")["bootstrap_se"][kind]
    model = HeteroscedasticGaussianMixture(
        2, n_bootstrap=1000, bootstrap=kind, bootstrap_n_init=0, random_state=0
    )
    errors = model.fit(reference_cases.measured("faithful_k2_full")[0]).bootstrap_standard_errors_
    assert_allclose(errors["weights"], expected["weights"], rtol=0.15)
    assert_allclose(errors["means"], expected["means"][::-1], rtol=0.15)


@pytest.mark.slow
def test_a_spurious_component_is_unstable_in_most_samples():
    fits = [separated(seed, 3).fit_quietly(n_bootstrap=30) for seed in range(7)]
    assert np.mean([model.bootstrap_stability_.min() < 0.8 for model in fits]) > 0.5


def test_stability_is_the_mean_jaccard_overlap_of_the_original_rows():
    case = gaussian(1, "rows", n_components=3)
    model = case.fit(n_bootstrap=20)
    labels, overlaps = model.predict(**case.data), []
    for i in range(20):
        for name in ("weights", "means", "covariances"):
            setattr(model, f"{name}_", model.bootstrap_samples_[name][i])
        ours, theirs = (
            np.arange(3)[:, None] == each for each in (labels, model.predict(**case.data))
        )
        overlaps.append((ours & theirs).sum(axis=1) / (ours | theirs).sum(axis=1))
    assert_allclose(model.bootstrap_stability_, np.mean(overlaps, axis=0))


def test_twelve_components_are_aligned():
    model = separated(0, 12, 600, 12).fit(n_bootstrap=20)
    assert np.abs(model.bootstrap_samples_["means"] - model.means_).max() < 1
    assert model.bootstrap_stability_.min() > 0.95


@pytest.mark.parametrize("kind", KINDS)
def test_results_are_identical_for_any_n_jobs(kind):
    case = separated(0, 3)
    serial = case.fit_quietly(n_bootstrap=120, bootstrap=kind, n_jobs=1)
    with joblib.parallel_config(n_jobs=2):
        parallel = case.fit_quietly(n_bootstrap=120, bootstrap=kind)
    for name in ("bootstrap_samples_", "bootstrap_solutions_", "bootstrap_stability_"):
        np.testing.assert_equal(getattr(parallel, name), getattr(serial, name))


@pytest.mark.parametrize("kind", KINDS)
def test_weights_equal_repeats_and_units_do_not_matter(kind):
    case, copies = separated(1, 3, 80), np.arange(80) % 3
    settings = {"n_bootstrap": 30, "bootstrap": kind}
    weighted = case.using(sample_weight=copies).fit_quietly(**settings)
    X, errors = case.rows(np.repeat(np.arange(80), copies)).data.values()
    repeated = case.using(X=X * 2.0**30, sample_error_var=errors * 2.0**60).fit_quietly(**settings)
    assert_allclose(repeated.bootstrap_stability_, weighted.bootstrap_stability_)
    assert_allclose(repeated.bootstrap_solutions_["share"], weighted.bootstrap_solutions_["share"])


def test_collapsed_replicates_are_counted_and_reported():
    """Half of the resamples of two exact rows hold only one of them."""
    model = HeteroscedasticGaussianMixture(n_bootstrap=100, random_state=0)
    with pytest.warns(UserWarning, match="of 100 bootstrap replicates collapsed"):
        model.fit([[0.0], [1.0]])
    assert 35 <= model.bootstrap_n_failed_ <= 65
    assert len(model.bootstrap_samples_["means"]) == 100 - model.bootstrap_n_failed_


def test_a_fit_survives_the_failure_of_every_replicate():
    model = HeteroscedasticGaussianMixture(n_bootstrap=5, random_state=0)
    with pytest.warns(UserWarning, match="collapsed"):
        model.fit(np.ones((10, 1)))
    assert model.bootstrap_n_failed_ == 5
    assert np.isnan(model.bootstrap_stability_).all()
    assert np.isnan(model.confidence_intervals(method="bootstrap")["means"]).all()


def test_whole_groups_are_resampled():
    """Rows that repeat within their group add no information, which only the bootstrap can know."""
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(60, 1)), rng.normal(size=60), np.repeat(np.arange(60), 9)
    model = RegressionMixture(n_bootstrap=400, random_state=0).fit(
        X[groups], y[groups], groups=groups
    )
    ratio = model.bootstrap_standard_errors_["intercept"] / model.standard_errors_["intercept"]
    assert_allclose(ratio, 3, rtol=0.15)


def test_an_unidentified_design_shows_both_solutions():
    model = two_lines([0.0, 1.0]).fit()
    solutions = model.bootstrap_solutions_
    assert solutions["share"][:2].sum() > 0.95
    assert solutions["share"][1] > 0.15
    assert_allclose(np.sort(solutions["coef"][:2].ravel()), [-3, -2, 2, 3], atol=0.3)
    assert model.bootstrap_stability_.max() < 0.85
    assert_allclose(np.bincount(model.bootstrap_labels_) / 100, solutions["share"])


def test_an_identified_design_shows_one_solution():
    model = two_lines([0.0, 0.5, 1.0]).fit()
    assert_array_equal(model.bootstrap_solutions_["share"], [1])
    assert model.bootstrap_stability_.min() > 0.85
    for name, value in naive.parameters(model).items():
        assert_allclose(model.bootstrap_solutions_[name][0], value)


def test_the_seizure_fit_has_an_unstable_baseline_and_other_joins():
    parameters, X, y, keywords = reference_cases.regression("seizure_poisson_k2")
    model = RegressionMixture(**parameters, n_bootstrap=200, bootstrap="parametric", random_state=0)
    samples, baseline = model.fit(X, y, **keywords).bootstrap_samples_, X[:, 0] == 0
    curves = samples["intercept"][..., None] + samples["coef"] @ X.T
    design = np.c_[np.ones(len(X)), X]
    for k in range(2):
        own = [name.startswith((f"intercept[{k}", f"coef[{k}")) for name in model.parameter_names_]
        louis = np.sqrt(np.vecdot(design @ model.parameter_covariance_[np.ix_(own, own)], design))
        ratio = curves[:, k].std(axis=0) / louis
        assert_allclose(np.median(ratio[~baseline]), 1, rtol=0.15)
        assert np.median(ratio[baseline]) > 1.15
    gap = curves[:, 1] - curves[:, 0]
    crossed = gap[:, baseline].mean(axis=1) * gap[:, ~baseline].mean(axis=1) < 0
    assert crossed.mean() > 0.03
    assert len(model.bootstrap_solutions_["share"]) > 1


def test_progress_is_shown_only_when_asked(capsys):
    separated(0).fit(n_bootstrap=40)
    assert capsys.readouterr().out == ""
    separated(0).fit(n_bootstrap=40, verbose=1)
    assert "Bootstrap: 40/40" in capsys.readouterr().out


@pytest.mark.parametrize("weight", [0.2, 1.5])
@pytest.mark.parametrize("kind", KINDS)
def test_fractional_weights_count_as_fractions_of_a_row(kind, weight):
    case = separated(0, 1, n_true=1).using(sample_weight=np.full(500, weight))
    model = case.fit(n_bootstrap=400, bootstrap=kind, bootstrap_n_init=0)
    assert_allclose(
        model.bootstrap_standard_errors_["means"], model.standard_errors_["means"], rtol=0.15
    )
