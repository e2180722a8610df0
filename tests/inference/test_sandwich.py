"""Robust standard errors, and intervals that widen to them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from reference_cases import DATA, quine, reference

from hetmix_sklearn import HeteroscedasticGaussianMixture, RegressionMixture

pytestmark = pytest.mark.filterwarnings("error")


def errors_of(model):
    return np.r_[
        model.robust_standard_errors_["intercept"], model.robust_standard_errors_["coef"][0]
    ]


def test_the_errors_are_rs_on_the_quine_data():
    (X, y), expected = quine(), reference("quine_counts")["poisson"]["se_HC0"]
    model = RegressionMixture(family="poisson").fit(X, y)
    factor = np.sqrt(146 / (146 - 7))
    assert_allclose(
        errors_of(model) / factor, [expected[n] for n in ("(Intercept)", *X)], rtol=1e-4
    )


def test_the_clustered_errors_are_rs_on_the_epilepsy_data():
    expected = reference("epil_clustered")["se_cluster_HC0"]
    rows = pd.read_csv(DATA / "epil.csv")
    X = rows.assign(trtprogabide=rows["trt"] == "progabide")[list(expected)[1:]]
    model = RegressionMixture(family="poisson").fit(X, rows["y"], groups=rows["subject"])
    factor = np.sqrt(59 / 58 * 235 / 231)
    assert_allclose(errors_of(model) / factor, list(expected.values()), rtol=1e-4)


def counts(seed, overdispersion, n=200):
    rng = np.random.default_rng(seed)
    X = rng.uniform(-1, 1, (n, 1))
    frailty = rng.gamma(1 / overdispersion, overdispersion, n) if overdispersion else 1
    y = rng.poisson(np.exp(2 + 0.5 * X[:, 0]) * frailty)
    return RegressionMixture(family="poisson", random_state=0).fit(X, y), X, y


@pytest.mark.parametrize("method", ["wald", "profile"])
def test_overdispersed_counts_widen_every_interval_and_the_summary_says_why(method):
    model, X, y = counts(0, 1)
    for robust, errors in ("auto", model.robust_standard_errors_), (False, model.standard_errors_):
        interval = model.confidence_intervals(X, y, method=method, robust=robust)["coef"].ravel()
        assert 1.96 <= np.diff(interval) / (2 * errors["coef"].item()) * 1.001 < 2.2
        ends = model.interval(lambda m: m.coef_[0, 0], X, y, method=method, robust=robust)
        assert_allclose(ends[1:], [errors["coef"].item(), *interval], rtol=1e-3)
        summary = model.summary(X, y, method=method, robust=robust)
        assert ("robust_standard_error" in summary.table) == bool(robust)
        assert ("scatter more than the model" in " ".join(str(summary).split())) == bool(robust)
    assert "negative_binomial" in summary.concerns["misfit"]


def test_a_right_model_is_rarely_widened():
    models = [counts(seed, 0)[0] for seed in range(60)]
    same = [m for m in models if m.summary().widening is None]
    assert len(same) >= 54
    for model in same:
        assert_equal(model.confidence_intervals(), model.confidence_intervals(robust=False))


def test_only_robust_true_shortens_an_interval():
    """A uniform population has lighter tails than a normal one, so its spread varies less."""
    model = HeteroscedasticGaussianMixture().fit(np.random.default_rng(0).uniform(size=(2000, 1)))
    auto, robust = (np.diff(model.confidence_intervals(robust=r)["stds"]) for r in ("auto", True))
    assert_allclose(robust / auto, np.sqrt(0.8 / 2), rtol=0.05)


def test_a_fit_without_standard_errors_widens_its_profile_all_the_same():
    model, X, y = counts(0, 1)
    bare = RegressionMixture(family="poisson", compute_standard_errors=False).fit(X, y)
    assert_allclose(*(m.confidence_intervals(X, y)["coef"] for m in (bare, model)), rtol=1e-4)
    assert "widened" in bare.summary(X, y).widening


def test_one_group_has_no_clustered_errors():
    _, X, y = counts(0, 0)
    model = RegressionMixture(family="poisson").fit(X, y, groups=np.zeros(200))
    assert np.isnan(errors_of(model)).all()
    assert np.isfinite(model.confidence_intervals()["coef"]).all()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("draw", "n", "least", "most"), [("normal", 300, 0, 2), ("laplace", 6000, 32, 40)]
)
def test_overlapping_populations_are_widened_only_if_the_model_is_wrong(draw, n, least, most):
    """Of 40 samples, 2 are 5%."""
    model = HeteroscedasticGaussianMixture(3, means_init=[0, 3.5, 7], n_init=1)
    n_widened = 0
    for seed in range(40):
        rng = np.random.default_rng(seed)
        std = rng.uniform(0.2, 1, n)
        X = rng.normal(getattr(rng, draw)(3.5 * rng.integers(3, size=n)), std)
        n_widened += model.fit(X, sample_error_var=std**2).summary().widening is not None
    assert least <= n_widened <= most
