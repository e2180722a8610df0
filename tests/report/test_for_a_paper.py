"""The summary of a meta-analysis, a meta-regression and a line."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from hetmix_sklearn import (
    ErrorsInVariablesRegression,
    HeteroscedasticGaussianMixture,
    Measurements,
    RegressionMixture,
)

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 4, (20, 1))
Y = Measurements(RNG.normal(0.3 + X[:, 0], 0.8), RNG.uniform(0.1, 0.3, 20))


def test_one_component_goes_unmentioned():
    for summary in (
        HeteroscedasticGaussianMixture(n_bootstrap=3, random_state=0).fit(Y).summary(),
        RegressionMixture(reml=True).fit(X, Y).summary(),
    ):
        for text in str(summary), summary._repr_html_(), summary.to_latex():
            assert not {"component", "search", "stability"} & set(text.lower().split())
            assert "Heterogeneity" in text and "0.0001" in text
        assert "I² = " in str(summary).encode("cp1252").decode("cp1252")
    assert "$<0.0001$" in summary.to_latex() and "REML" in summary.facts["Estimation"]


def test_p_values_match_the_intervals_and_spreads_are_standard_deviations():
    model = RegressionMixture().fit(X, Y)
    table = model.summary().table
    assert table["parameter"].tolist() == ["intercept", "coef[x0]", "residual std"]
    ends = model.confidence_intervals(level=1 - table["p_value"][0])["intercept"]
    assert_allclose(abs(ends).min(), 0, atol=1e-9)
    assert np.isnan(table["p_value"][2])
    variances = [*model.dispersion_, *model.confidence_intervals()["dispersion"][0]]
    assert_allclose([table[name][2] ** 2 for name in ("estimate", "low", "high")], variances)
    error = 2 * table["estimate"][2] * table["standard_error"][2]
    assert_allclose(error, model.standard_errors_["dispersion"])


def test_the_mixture_of_a_noisy_x_is_listed_on_request():
    model = ErrorsInVariablesRegression(2, n_init=2, random_state=0).fit(Measurements(X, 0.05), Y)
    summary = model.summary()
    assert summary.table["parameter"].tolist() == ["intercept", "coef[x0]", "scatter"]
    assert "Search" not in summary.facts and "MSWD" in summary.facts["Heterogeneity"]
    asked = model.summary(parameters=["coef", "means"]).table
    assert_allclose(asked["estimate"][3:], model.means_[:, 0])
    assert np.isnan(asked["p_value"][3:]).all()


@pytest.mark.parametrize("parameters", ["coef", ["coef[0, 0]"]])
def test_only_what_was_asked_for_is_printed(parameters):
    summary = RegressionMixture().fit(X, Y).summary(parameters=parameters)
    for text in str(summary), summary._repr_html_(), summary.to_latex():
        assert "coef[x0]" in text
        assert not any(word in text for word in ("intercept", "residual", "n/a"))
    assert summary.table["parameter"].tolist() == ["intercept", "coef[x0]", "residual std"]
    assert "intercept" in summary.to_latex(parameters=["intercept"])


def test_the_rows_of_one_component_still_name_it():
    model = HeteroscedasticGaussianMixture(2, n_init=2, random_state=0).fit(Y)
    source = model.summary(parameters=["means[0, 0]"]).to_latex()
    assert "Component 0" in source and "Component 1" not in source


@pytest.mark.parametrize("with_errors", [True, False])
def test_a_paper_gets_plain_names(with_errors):
    summary = RegressionMixture(compute_standard_errors=with_errors).fit(X, Y).summary()
    source = summary.to_latex()
    assert "Louis" in str(summary) and "Louis" not in source
    assert ("& SE " in source) == with_errors
    assert "residual SD &" in source
    assert "tau &" in summary.to_latex(parameters={"residual std": "tau"})


def test_the_names_that_a_summary_prints_choose_its_rows():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"age": rng.normal(size=60), "dose": rng.normal(size=60)})
    y = Measurements(rng.normal(8 * rng.integers(2, size=60) + X["dose"]), 0.1)
    model = RegressionMixture(2, random_state=0).fit(X, y)
    by_name = model.confidence_intervals(parameters=["coef[dose]"])["coef"]
    by_place = model.confidence_intervals(parameters=["coef[0, 1]", "coef[1, 1]"])["coef"]
    np.testing.assert_equal(by_name, by_place)
    assert np.isfinite(by_name[:, 1]).all()
    for name in model.summary().table["parameter"]:
        summary = model.summary(parameters=[name])
        assert set(summary.table["parameter"][summary.printed]) == {name}
    with pytest.raises(ValueError, match="requires y to be passed"):
        model.summary(X)


def test_rows_are_chosen_without_standard_errors_too():
    model = HeteroscedasticGaussianMixture(compute_standard_errors=False).fit([[1.0], [2], [4]])
    assert "std[x0]" not in str(model.summary(parameters=["means"]))
    with pytest.raises(ValueError, match="parameters holds 'modes'"):
        model.summary(parameters=["modes"])
