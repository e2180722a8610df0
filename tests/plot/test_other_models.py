"""Summaries and the radial plot of a model that has no components; a density with a blind spot."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, RegressionMixture, plot
from hetmix_sklearn._core.table import SHARED, Attribute, Role, Table
from hetmix_sklearn._estimators.base import BaseMixture
from hetmix_sklearn._pipeline.observations import read_observations
from hetmix_sklearn._report import summarise
from hetmix_sklearn._report.description import Description, Wording


def legend(display):
    return [text.get_text() for text in display.ax_.get_legend().get_texts()]


class TwoPlaces(BaseMixture):
    """A stand-in, with only what a summary and a radial plot may ask of an estimator."""

    def fit(self, X):
        self.n_features_in_ = 1
        self.minimum_ = 1.0
        self.mean_ = 2.0
        self.std_ = 0.5
        return self

    def _observations(self, X, sample_error_var):
        return read_observations(X, sample_error_var)

    def _table(self):
        roles = {"minimum": Role.LOCATION, "mean": Role.LOCATION, "std": Role.SPREAD}
        return Table(tuple(Attribute(k, (), k, role, owner=SHARED) for k, role in roles.items()))


def test_a_model_without_components_has_a_ray_for_each_place():
    X = Measurements.from_std(np.linspace(0.8, 3, 20), np.linspace(0.1, 0.3, 20))
    display = plot.RadialDisplay.from_estimator(TwoPlaces().fit(X), X, transform=np.exp)
    assert legend(display) == ["minimum: 2.72", "mean: 7.39", "±2σ about 4.48"]
    ends = np.array([ray.get_xydata()[1] for ray in display.ax_.lines[:2]])
    assert_allclose(ends[:, 1] / ends[:, 0], [-0.5, 0.5])
    assert len(display.ax_.collections[0].get_offsets()) == 20

    line = RegressionMixture().fit(X.values, np.sin(X.values[:, 0]))
    with pytest.raises(TypeError, match="got RegressionMixture"):
        plot.RadialDisplay.from_estimator(line, X)


def test_a_model_without_components_has_a_summary():
    model = TwoPlaces().fit(None)
    vars(model).update(
        diagnostics_={},
        n_samples_=20,
        log_likelihood_=-10.0,
        n_parameters_=3,
        sliver_gain_=0.0,
        converged_=True,
        local_maxima_={"log_likelihood": np.array([-10.0]), "count": np.array([4])},
    )
    wording = Wording("two places", "with errors", {"spread": [SHARED]}, "", whole="the rest")
    entries = model._table().entries(["x0"])
    description = Description(entries, model._estimates(), wording, True, False, "", {})
    summary = summarise(model, description, None, 0.95)
    assert summary.title == "TwoPlaces: 1 component, two places"
    assert summary.table["estimate"].tolist() == [1, 2, 0.5]
    for page in repr(summary), summary._repr_html_(), summary.to_latex():
        assert "minimum" in page and "the rest has no spread" in page


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore::UserWarning")
@pytest.mark.parametrize("fields", [{}, {"upper_limit": np.eye(200, 2, -150) > 0}])
def test_no_curve_for_a_component_that_never_showed_the_feature(fields):
    rng = np.random.default_rng(0)
    values = rng.normal(np.repeat([[0, 0], [20, 3]], 100, axis=0))
    values[:100, 1] = np.nan
    X = Measurements(values, 0.1, **fields)
    model = HeteroscedasticGaussianMixture(2, n_init=4, random_state=0).fit(X)
    display = plot.DensityDisplay.from_estimator(model, X, feature=1)
    assert np.isnan(display.components).all(axis=1).tolist() == [True, False]
    assert display.band is None and "component 0 (50%): never measured" in legend(display)
    assert not any("true values" in entry for entry in legend(display))
    std = np.sqrt(model.covariances_[1, 1, 1] + 0.1)
    expected = stats.norm.pdf(display.grid, model.means_[1, 1], std)
    assert_allclose(display.broadened, expected, atol=0.02 if fields else 1e-12)


def test_the_broadened_density_blurs_a_background_by_the_scaled_errors():
    rng = np.random.default_rng(0)
    values = np.r_[rng.normal(0, 0.8, 150), rng.uniform(-8, 8, 100)]
    X = Measurements(values, 0.09)
    model = HeteroscedasticGaussianMixture(background="uniform", error_scale=2.0, random_state=0)
    display = plot.DensityDisplay.from_estimator(model.fit(X), X)
    true = np.linspace(-30, 30, 60_001)
    kernel = stats.norm.pdf(display.grid[::20, None], true, 0.6)
    expected = np.trapezoid(kernel * model.marginal().pdf(true), true)
    assert_allclose(display.broadened[::20], expected, atol=1e-4)
