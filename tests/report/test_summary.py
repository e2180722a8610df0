"""The summary: its numbers, its digits, its concerns and its three forms."""

import copy
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture
from hetmix_sklearn._estimator.report.phrases import written


def two_groups(names=("a", "b"), n=200):
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.1, 0.5, (n, len(names)))
    values = rng.normal(rng.choice([0, 8], (n, 1)), np.sqrt(1 + variances))
    return Measurements(np.rec.fromarrays(values.T, names=names), variances)


def mixture(n_components=2, **parameters):
    return HeteroscedasticGaussianMixture(n_components, n_init=4, random_state=0, **parameters)


def column(summary, name):
    keys = zip(summary.table["component"], summary.table["parameter"], strict=True)
    return dict(zip(keys, summary.table[name], strict=True))


@pytest.fixture(scope="module")
def fitted():
    return mixture(n_bootstrap=60, bootstrap_n_init=1).fit(two_groups())


@pytest.fixture
def model(fitted):
    return copy.deepcopy(fitted)


@pytest.mark.parametrize(
    ("value", "error", "expected"),
    [
        (100.0012, 0.0001, "100.00120"),
        (0.0001, 0.0001, "0.00010"),
        (3e-9, 2e-10, "3.00e-09"),
        (12345.678, 230, "12350"),
        (6.02214e23, 3e19, "6.02214e+23"),
        (1.2345, 0.0999, "1.23"),
        (-0.0001, 0.5, "0.00"),
        (0, 0.5, "0"),
        (1 / 3, np.nan, "0.33333"),
        (1 / 3, 1e-300, "0.333333333333333"),
        (np.nan, 1, "n/a"),
        (-np.inf, 1, "-inf"),
    ],
)
def test_digits_follow_the_error(value, error, expected):
    assert written(value, error) == expected


def test_table_holds_the_attributes(model):
    summary, wald = model.summary(level=0.9), model.confidence_intervals(level=0.9)
    for row, key, position in [
        ((0, "weight"), "weights", 0),
        ((1, "mean[a]"), "means", (1, 0)),
        ((0, "std[b]"), "stds", (0, 1)),
        ((1, "cov[a, b]"), "covariances", (1, 0, 1)),
    ]:
        for name, source in {
            "standard_error": model.standard_errors_[key],
            "bootstrap_standard_error": model.bootstrap_standard_errors_[key],
            "low": wald[key][..., 0],
            "high": wald[key][..., 1],
        }.items():
            assert column(summary, name)[row] == source[position]
    assert column(summary, "estimate")[0, "std[b]"] == np.sqrt(model.covariances_[0, 1, 1])
    assert column(summary, "stability")[1, "weight"] == model.bootstrap_stability_[1]
    X = two_groups()
    assert summary.facts["AIC, BIC"] == f"{model.aic(X):.2f}, {model.bic(X):.2f}"
    assert "90% low" in str(summary) and "Intervals: Wald" in str(summary)
    assert summary.concerns == {} and "Take care" not in str(summary)


def test_training_rows_give_profile_intervals():
    X = two_groups(("a",))
    model = mixture().fit(X)
    summary = model.summary(X)
    assert column(summary, "low")[1, "std[a]"] == model.confidence_intervals(X)["stds"][1, 0, 0]
    assert "Intervals: profile" in str(summary)


def test_text_is_aligned(model):
    lines = repr(model.summary()).splitlines()
    top, bottom = (i for i, line in enumerate(lines) if line.startswith("---"))
    end = lines[top - 1].index("95% high") + len("95% high")
    assert bottom - top - 1 == 12
    assert all(line[end - 1].isdigit() for line in lines[top + 1 : bottom])
    assert all(line[end : end + 1] in ("", " ") for line in lines[top + 1 : bottom])


@pytest.mark.parametrize("n_components", [1, 2])
@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_each_distinct_parameter_is_listed_once(kind, n_components):
    model = mixture(n_components, covariance_type=kind).fit(two_groups())
    summary = model.summary()
    # All K weights are shown, of which one is not free; a lone weight of 1 is not shown.
    assert len(column(summary, "estimate")) == model.n_parameters_ + (n_components > 1)
    assert ("all" in summary.table["component"]) == (kind == "tied")
    assert (summary.table["standard_error"] > 0).all()


@pytest.mark.parametrize("family", ["gaussian", "poisson", "binomial", "gamma"])
def test_regression_parameters(family):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 3))
    linear = rng.choice([-1, 2], 300) + 0.3 * X[:, 0]
    y = {
        "gaussian": rng.normal(linear, 0.5),
        "poisson": rng.poisson(np.exp(linear)),
        "binomial": rng.binomial(20, 1 / (1 + np.exp(-linear))),
        "gamma": rng.gamma(10, np.exp(linear) / 10),
    }[family]
    columns = {"shared_features": [0], "weight_features": [2], "excluded_features": [2]}
    model = RegressionMixture(2, family=family, n_init=4, random_state=0, **columns)
    model.fit(X, y, trials=20 if family == "binomial" else None)
    estimates = column(model.summary(), "estimate")
    assert len(estimates) == model.n_parameters_ + 2  # the average weights are derived
    assert estimates["all", "coef[x0]"] == model.coef_[0, 0]
    assert estimates[1, "coef[x1]"] == model.coef_[1, 1]
    assert estimates[1, "weight coef[x2]"] == model.weight_coef_[1, 0]


@pytest.mark.parametrize("with_errors", [True, False])
def test_a_fixed_zero_is_no_boundary(with_errors):
    model = mixture(fixed_covariances=0, compute_standard_errors=with_errors).fit(two_groups())
    summary = model.summary()
    assert "boundary" not in summary.concerns
    assert str(summary).count("fixed") == 6 * with_errors
    assert ("low" in summary.table) == with_errors
    assert ("No intervals" in str(summary)) != with_errors


def test_boundary():
    values = np.linspace(-0.5, 0.5, 30)
    summary = mixture(1).fit(values, sample_error_var=1).summary(values, sample_error_var=1)
    assert "it has no true spread" in summary.concerns["boundary"]
    assert np.isnan(column(summary, "standard_error")[0, "std[x0]"])
    assert column(summary, "low")[0, "std[x0]"] == 0 < column(summary, "high")[0, "std[x0]"]
    assert "n/a: on a boundary" in " ".join(str(summary).split())

    line = mixture(1).fit(np.outer(20 * values, [1, 2]), sample_error_var=1)
    assert "along a combination" in line.summary().concerns["boundary"]
    line = RegressionMixture().fit(values[:, None], values**2, sample_error_var=1)
    assert "no residual variance" in line.summary().concerns["boundary"]


@pytest.mark.parametrize(
    ("gap", "counts", "expected"),
    [(0.5, [3, 1], {"rival"}), (9, [1, 3], {"single_start"}), (9, [3, 1], set())],
)
def test_concerns_about_the_search(model, gap, counts, expected):
    heights = model.log_likelihood_ - np.array([0, gap])
    model.local_maxima_ = {"log_likelihood": heights, "count": np.array(counts)}
    assert set(model.summary().concerns) == expected


def test_concerns_about_the_bootstrap(model):
    model.bootstrap_stability_[1] = 0.4
    model.bootstrap_solutions_["share"] = np.array([0.6, 0.4])
    model.bootstrap_standard_errors_["means"][1, 0] = 4 * model.standard_errors_["means"][1, 0]
    concerns = model.summary().concerns
    assert "component 1, 0.40" in concerns["unstable"]
    assert "60% and 40%" in concerns["solutions"]
    assert "4.0 for mean[a] of component 1" in concerns["disagreement"]


@pytest.mark.filterwarnings("ignore:.*bootstrap replicates")
def test_a_collapsed_fit_whose_replicates_all_failed():
    with pytest.warns(ConvergenceWarning):
        model = mixture(n_bootstrap=3).fit(np.repeat([[0.0], [1.0]], 10, axis=0))
    summary = model.summary(method="bootstrap")
    assert summary.concerns == model.diagnostics_
    assert summary.facts["Bootstrap"].endswith("of which 3 failed")
    assert np.isnan(summary.table["bootstrap_standard_error"]).all()
    assert "nan" not in str(summary).split()


def test_conditioned(model):
    conditional = model.condition({"a": 4}, sample_error_var=0)
    summary = conditional.summary()
    assert summary.table["parameter"].tolist() == ["weight", "mean[b]", "std[b]"] * 2
    assert_array_equal(summary.table["estimate"][::3], conditional.weights_)
    assert list(summary.facts) == ["Conditional"] and summary.method is None


def test_markup_in_names_stays_text():
    name = "<img src=x> &amp; $a$"
    model = mixture(1).fit(
        np.rec.fromarrays([np.zeros(9), np.arange(9.0)], names=[name, "b"]), sample_error_var=1
    )
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(model.summary()._repr_html_())
    assert "img" not in tags
    assert f"mean[{name}]" in texts
    assert any(f"no true spread in {name}" in text for text in texts)


def test_to_frame(model):
    pytest.importorskip("pandas")
    frame = model.summary().to_frame()
    assert_allclose(frame.xs("mean[b]", level="parameter")["estimate"], model.means_[:, 1])
    assert frame.loc[(1, "weight"), "standard_error"] == model.standard_errors_["weights"][1]


def test_to_frame_without_pandas_names_the_extra(model, monkeypatch):
    summary = model.summary()
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match=r"\[pandas\]"):
        summary.to_frame()


def test_unfitted():
    with pytest.raises(NotFittedError):
        mixture().summary()


def test_a_fixed_value_keeps_its_digits():
    days = 2459000.25 + np.random.default_rng(0).normal(size=(50, 1))
    assert "2459000.25 " in str(mixture(1, fixed_means=2459000.25).fit(days).summary())


def test_the_bootstrap_is_named_as_it_was_run(model):
    before = model.summary().facts["Bootstrap"]
    assert model.set_params(bootstrap="parametric").summary().facts["Bootstrap"] == before
