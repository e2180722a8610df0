"""``regularization`` and ``weight_prior``, against their formulas."""

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats
from simulated import COVARIANCE_TYPES, NAN, Case, gaussian

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements

pytestmark = pytest.mark.filterwarnings("error")


def median_error(errors, covariance_type):
    stds = np.sqrt(np.einsum("naa->na", errors))
    correlations = np.median(errors / stds[:, None] / stds[..., None], axis=0)
    typical = correlations * np.outer(*[np.median(stds, axis=0)] * 2)
    return typical if covariance_type in ("full", "tied") else np.diag(np.diag(typical))


@pytest.mark.parametrize(
    "case",
    [
        *(gaussian(2, n=61, covariance_type=kind) for kind in COVARIANCE_TYPES),
        gaussian(1, "rows", n=61),
        gaussian(2, "matrix", n=61),
        gaussian(2, "entries", n=61, covariance_type="diag"),
        gaussian(1, "rows", n=61, n_components=3, fixed_weights=[NAN, 0.3, NAN]),
    ],
)
def test_the_fit_and_its_information_are_those_of_the_penalised_likelihood(case, monkeypatch):
    prior = np.array([9, 0, 4.5])[: case.estimator.n_components]
    model, plain = case.fit(regularization=3, weight_prior=prior), naive.log_likelihood
    assert_allclose(model.log_likelihood_, plain(model, case.data))
    assert model.local_maxima_["log_likelihood"][0] == model.log_likelihood_
    typical = median_error(naive.measurements(**case.data)[1], model.covariance_type)

    def penalised(model, data, params):
        spreads = naive.covariance_matrices(model, params["covariances"])
        logs = np.linalg.slogdet(spreads)[1] - np.linalg.slogdet(spreads + typical)[1]
        return plain(model, data, params) + 1.5 * logs.sum() + prior @ np.log(params["weights"])

    monkeypatch.setattr(naive, "log_likelihood", penalised)
    gradient, information = naive.derivatives(model, case.data)
    assert gradient @ np.linalg.solve(information, gradient) < 2e-6
    assert_allclose(model.information_matrix_, information, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("kind", COVARIANCE_TYPES)
def test_em_alone_arrives_where_newton_does(kind, monkeypatch):
    case = gaussian(2, n=61, covariance_type=kind, regularization=3, weight_prior=[5, 0], n_init=1)
    expected = case.fit()
    monkeypatch.setattr("hetmix_sklearn._engine.optimize.climb._MOST_PARAMETERS_FOR_NEWTON", 0)
    found = case.fit(means_init=expected.means_ + 0.3, covariances_init=0 * expected.covariances_)
    assert_allclose(found.covariances_, expected.covariances_, atol=1e-3)
    assert_allclose(found.weights_, expected.weights_, atol=1e-3)


def test_regularization_leaves_no_covariance_singular_and_the_summary_points_to_it():
    rng = np.random.default_rng(0)
    variances = rng.uniform(0.5, 1, (300, 3))
    centres = 10 * np.arange(300)[:, None] // 750 * 8.0
    data = {"X": rng.normal(centres, 0.8 * np.sqrt(variances)), "sample_error_var": variances}
    case = Case(HeteroscedasticGaussianMixture(4, n_init=4, random_state=0), data)
    assert "regularization=4" in case.fit_quietly().summary().concerns["boundary"]
    model = case.fit_quietly(regularization=4)
    assert np.linalg.eigvalsh(model.covariances_).min() > 0.05
    assert "boundary" not in model.summary().concerns


def test_regularization_has_no_units_and_reads_weights_as_copies():
    case, units = gaussian(2, n=61, regularization=4), np.array([1e-5, 1e7])
    weights = np.random.default_rng(0).integers(0, 4, 61)
    expected = case.rows(np.repeat(np.arange(61), weights)).fit()
    X, errors = case.data.values()
    scaled = case.using(X=X * units, sample_error_var=errors * np.outer(units, units))
    found = scaled.using(sample_weight=weights).fit()
    assert_allclose(found.covariances_ / np.outer(units, units), expected.covariances_, rtol=1e-4)


@pytest.mark.parametrize("change", [{"regularization": 0}, {"weight_prior": [20, 0]}])
def test_a_profile_under_another_penalty_than_the_fits_is_refused(change):
    case = gaussian(1, "rows", regularization=4)
    with pytest.raises(ValueError, match="that fit had"):
        case.fit().set_params(**change).confidence_intervals(**case.data)


def test_a_point_mass_and_exact_rows_are_not_penalised():
    case = gaussian(1, "rows", fixed_covariances=[0, NAN])
    assert case.fit(regularization=4).covariances_[0] == 0
    exact = gaussian(2, "none")
    assert_array_equal(exact.fit(regularization=4).covariances_, exact.fit().covariances_)


def test_a_projection_that_shows_everything_changes_nothing():
    case = gaussian(2, "entries", n=61, regularization=4)
    X = Measurements(*case.data.values(), projection=np.tile(np.eye(2), (61, 1, 1)))
    found = Case(case.estimator, {"X": X}).fit()
    assert_allclose(found.covariances_, case.fit().covariances_, rtol=1e-4)


def test_both_penalties_work_under_a_cut_where_pseudo_counts_are_of_selected_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(rng.choice([0, 5], 300), 1.1)
    x = x[x > -0.5]
    X = Measurements(x, 0.2, bounds=(-0.5, np.inf))
    model = HeteroscedasticGaussianMixture(2, regularization=4, weight_prior=[30, 0])
    model.set_params(random_state=0).fit(X)

    def loss(p):
        weights, laws = np.array([p[0], 1 - p[0]]), stats.norm(p[1:3], np.sqrt(p[3:] + 0.2))
        selected = weights * laws.sf(-0.5)
        height = np.log(laws.pdf(x[:, None]) @ weights / selected.sum()).sum()
        height += 30 * np.log(selected[0] / selected.sum())
        return -height - 2 * np.log(p[3:] / (p[3:] + 0.2)).sum()

    found = np.r_[model.weights_[0], model.means_[:, 0], model.covariances_.ravel()]
    best = optimize.minimize(loss, found, method="Nelder-Mead", tol=1e-8)
    assert loss(found) < best.fun + 1e-5
    steps = 1e-4 * np.eye(5)
    bends = [[loss(found + a + b) - loss(found + a - b) for b in steps] for a in [*steps, *-steps]]
    assert_allclose(
        model.information_matrix_, np.subtract(*np.split(np.array(bends), 2)) / 4e-8, 1e-3, 1e-2
    )
    low, high = model.confidence_intervals(X, parameters=["weights"])["weights"][0]
    assert low < model.weights_[0] < high


@pytest.mark.parametrize(
    ("parameter", "value"),
    [
        *(("regularization", value) for value in (-1, NAN, "auto", None)),
        *(("weight_prior", value) for value in ([1], [1, -1], [NAN, 1], "null")),
    ],
)
def test_a_bad_penalty_is_named(parameter, value):
    with pytest.raises((ValueError, TypeError), match=parameter):
        gaussian().fit(**{parameter: value})
