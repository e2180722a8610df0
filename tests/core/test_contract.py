"""What must hold for every model."""

import copy

import naive
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import entr
from simulated import CASES, assert_dicts_close, assert_same_fit, fitted

pytestmark = [pytest.mark.parametrize("name", CASES), pytest.mark.filterwarnings("error")]


def assert_matrices_close(found, expected):
    """To 1e-4 of the diagonal, since an entry off it may be near zero."""
    scale = np.sqrt(abs(np.outer(np.diag(expected), np.diag(expected))))
    assert_allclose(found / scale, expected / scale, rtol=1e-4, atol=1e-4)


def weights_for(name):
    return np.random.default_rng(1).integers(0, 4, len(CASES[name].data["X"]))


def test_likelihood_and_memberships_follow_the_definition(name):
    model, data = fitted(name)
    assert model.converged_
    assert model.diagnostics_ == {}
    assert_allclose(model.log_likelihood_, naive.log_likelihood(model, data), rtol=1e-11)
    assert_allclose(
        model.score_samples(**data), naive.score_samples(model, data), atol=1e-9, rtol=0
    )
    assert_allclose(model.predict_proba(**data), naive.memberships(model, data), atol=1e-9, rtol=0)


def test_score_and_criteria_follow_the_definition(name):
    model, data = fitted(name)
    model = copy.copy(model).set_params(weight_type="frequency")
    data = data | {"sample_weight": weights_for(name) / 2}
    has_value = ~np.isnan(data["X"]).all(axis=1)
    n, p = data["sample_weight"] @ has_value, len(model.parameter_names_)
    log_likelihood = naive.log_likelihood(model, data)
    joint, counts, codes = naive.units(model, data)
    memberships = np.exp(joint - np.logaddexp.reduce(joint, axis=1, keepdims=True))
    entropy = entr(memberships).sum(axis=1) @ (counts * (np.bincount(codes, has_value) > 0))
    assert model.n_parameters_ == p
    assert_allclose(model.score(**data), log_likelihood / data["sample_weight"].sum())
    assert_allclose(model.aic(**data), 2 * p - 2 * log_likelihood)
    assert_allclose(model.bic(**data), p * np.log(n) - 2 * log_likelihood)
    assert_allclose(model.icl(**data), p * np.log(n) - 2 * log_likelihood + 2 * entropy)


def test_the_likelihood_never_falls(name):
    heights = []
    for max_iter in range(1, 30):
        model = CASES[name].fit_quietly(n_init=1, max_iter=max_iter, compute_standard_errors=False)
        heights.append(naive.log_likelihood(model, CASES[name].data))
        if model.converged_:
            break
    assert model.converged_
    assert (np.diff(heights) >= -1e-9).all()


def test_a_start_reaches_its_maximum_in_a_few_steps(name):
    """EM alone takes many times more, and so do Newton steps with a wrong curvature."""
    model = CASES[name].fit(n_init=1, compute_standard_errors=False)
    assert model.converged_
    assert model.n_iter_ <= 15


def test_standard_errors_match_finite_differences(name):
    model, data = fitted(name)
    gradient, information = naive.derivatives(model, data)
    covariance = np.linalg.inv(information)
    assert (np.linalg.eigvalsh(information) > 0).all()
    assert gradient @ covariance @ gradient / 2 < 1e-6
    assert_matrices_close(model.information_matrix_, information)
    assert_matrices_close(model.parameter_covariance_, covariance)
    one_per_unit = np.unique(naive.units(model, data)[2], return_index=True)[1]
    expected = naive.standard_errors(model, data["X"][one_per_unit], covariance)
    assert_dicts_close(model.standard_errors_, expected, rtol=1e-4)


@pytest.mark.parametrize("weight_type", ["frequency", "sampling"])
def test_robust_errors_are_the_sandwich_of_finite_differences(name, weight_type):
    case = CASES[name]
    codes = naive.units(*fitted(name))[2]
    weights = np.random.default_rng(1).integers(1, 4, codes.max() + 1)
    weights *= np.bincount(codes, ~np.isnan(case.data["X"]).all(axis=1)) > 0
    data = case.data | {"sample_weight": weights[codes]}
    model = case.using(**data).fit(n_init=8, weight_type=weight_type)
    names, n_rows = model.parameter_names_, np.count_nonzero(weights[codes])
    if weight_type == "frequency":
        n_rows, scale = weights[codes].sum(), 1
    else:
        # Each unit counts once, with its gradient times its weight.
        data, scale = case.data, weights * weights.sum() / (weights @ weights)

    def heights(steps):
        joint = naive.units(model, data, naive.moved(model, names, steps))[0]
        return scale * np.logaddexp.reduce(joint, axis=1)

    scores = np.array([heights(h) - heights(-h) for h in 1e-6 * np.eye(len(names))]) / 2e-6
    copies = naive.units(model, data)[1] * (weights > 0)
    n_units = copies.sum()
    bread = np.linalg.inv(model.information_matrix_)
    factor = n_units / (n_units - 1) * (n_rows - 1) / (n_rows - len(names))
    expected = np.sqrt(factor * np.diag(bread @ (scores * copies) @ scores.T @ bread))
    found = [model.robust_standard_errors_[key][at] for key, at in map(naive.locate, names)]
    assert_allclose(found, expected, rtol=1e-4)


def test_second_derivatives_match_finite_differences_away_from_the_maximum(name):
    """Terms that vanish at the maximum still steer the climb. Weights are left out, because
    away from it their curvature depends on how they are parametrised."""
    case = CASES[name].rows(slice(80)).using(sample_weight=weights_for(name)[:80] / 2)
    model = case.fit_quietly(n_init=1, max_iter=1, weight_type="frequency")
    chosen = [i for i, label in enumerate(model.parameter_names_) if "weights" not in label][-8:]
    _, information = naive.derivatives(model, case.data, model.parameter_names_[chosen])
    assert_matrices_close(model.information_matrix_[np.ix_(chosen, chosen)], information)


def test_weights_equal_repeated_rows(name):
    case, weights = CASES[name], weights_for(name)
    weighted = case.using(sample_weight=weights).fit(n_init=8)
    repeated = case.rows(np.repeat(np.arange(len(weights)), weights)).fit(n_init=8)
    assert weighted.n_samples_ == repeated.n_samples_
    assert_dicts_close(weighted.local_maxima_, repeated.local_maxima_)
    assert_dicts_close(weighted.standard_errors_, repeated.standard_errors_)
    assert_dicts_close(weighted.confidence_intervals(), repeated.confidence_intervals())
    assert weighted.summary().concerns == repeated.summary().concerns
    data = case.data | {"sample_weight": weights}
    assert_allclose(weighted.log_likelihood_, naive.log_likelihood(weighted, data))


def test_row_order_does_not_matter(name):
    model, data = fitted(name)
    order = np.random.default_rng(2).permutation(len(data["X"]))
    shuffled = CASES[name].rows(order)
    other = shuffled.fit()
    assert_same_fit(other, model)
    assert_array_equal(other.local_maxima_["count"], model.local_maxima_["count"])
    assert_allclose(model.predict_proba(**shuffled.data), model.predict_proba(**data)[order])


def test_a_warm_start_stays_at_the_maximum(name):
    model = CASES[name].fit(n_init=1, warm_start=True)
    before = {key: value.copy() for key, value in naive.parameters(model).items()}
    model.set_params(max_iter=5, n_init=32, random_state=1).fit(**CASES[name].data)
    assert model.local_maxima_["count"].tolist() == [1]
    assert_dicts_close(naive.parameters(model), before, atol=1e-4)
