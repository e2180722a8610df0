"""Each kind of incomplete catalogue, against its likelihood written out."""

import naive_catalogues as naive
import numpy as np
import pytest
from naive_catalogues import CATALOGUES, fitted
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

SLOW = ("box-3d", "fades in all-3d", "fades in all-2d", "all-tied", "all-spherical")
pytestmark = pytest.mark.filterwarnings("error")


def given_the_edges(model):
    """The covariance of the estimates, were the edges of any background known."""
    if model.background:
        return np.linalg.inv(model.information_matrix_)
    return model.parameter_covariance_


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CATALOGUES]
)
def test_the_likelihood_its_maximum_and_its_curvature(name):
    model, X = fitted(name)
    assert model.diagnostics_ == {}
    f, Z = naive.densities(model, X)
    expected, by_grid = np.log(f.sum(axis=1) / Z.sum(axis=1)), X.completeness is not None
    assert abs(model.score_samples(X) - expected).mean() < (1e-4 if by_grid else 1e-10)
    # The fit interpolates the integrals of a completeness, and scores take one for each row.
    assert_allclose(model.log_likelihood_, model.score_samples(X).sum(), 1e-12, 0.1 * by_grid)
    memberships = f / f.sum(axis=1, keepdims=True)
    assert_allclose(model.predict_proba(X), memberships, atol=1e-9)
    if X.bounds is None and not by_grid:
        assert_array_equal(model.selected_weights_, model.weights_)
    else:
        assert_allclose(model.selected_weights_, memberships.mean(axis=0)[:2], atol=1e-9)
    assert_allclose(model.weights_.sum() + model.background_weight_, 1)

    # Along a direction of one standard error, the slope is 0 and the curvature 1.
    root, step = np.linalg.cholesky(given_the_edges(model)), 0.02
    for direction in np.random.default_rng(0).normal(size=(3, len(root))):
        move = step * root @ direction / np.linalg.norm(direction)
        up, down = (
            naive.score_samples(model, X, naive.moved(model, m)).sum() for m in (move, -move)
        )
        assert abs(up - down) / (2 * step) < 2e-3
        assert_allclose((2 * expected.sum() - up - down) / step**2, 1, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["limits-2d", "cut-gaps", "all-diag", "projection-limits-cut-scale", "shared-2d"]
)
def test_the_curvature_is_right_away_from_the_maximum(name):
    estimator, X = CATALOGUES[name]
    with pytest.warns(UserWarning):
        model = clone(estimator).set_params(n_init=1, max_iter=1).fit(X[:120])
    height, step = naive.score_samples(model, X[:120]).sum(), 2e-4
    movable = np.array(["weights" not in name for name in model.parameter_names_])
    for direction in np.random.default_rng(0).normal(size=(4, len(movable))) * movable:
        moves = (naive.moved(model, sign * step * direction) for sign in (1, -1))
        bend = 2 * height - sum(naive.score_samples(model, X[:120], m).sum() for m in moves)
        assert_allclose(
            direction @ model.information_matrix_ @ direction, bend / step**2, rtol=1e-4
        )


@pytest.mark.parametrize(
    "name", ["limits-2d", "cut-2d", "fades-background", "scale-2d", "fixed weight"]
)
def test_robust_errors_are_the_sandwich_of_finite_differences(name):
    model, X = fitted(name)
    covariance, (n, p) = given_the_edges(model), (len(X), model.n_parameters_)

    def heights(steps):
        return naive.score_samples(model, X, naive.moved(model, steps))

    scores = np.array([heights(h) - heights(-h) for h in 1e-6 * np.eye(p)]) / 2e-6
    sandwich = covariance @ scores @ scores.T @ covariance * n / (n - p)
    of_edges = model.parameter_covariance_ - covariance
    ratios = np.diag(sandwich + of_edges) / np.diag(model.parameter_covariance_)
    for label, ratio in zip(model.parameter_names_, ratios, strict=True):
        key, position = naive.locate(label)
        found = model.robust_standard_errors_[key][position] / model.standard_errors_[key][position]
        assert_allclose(found**2, ratio, rtol=1e-3)


@pytest.mark.parametrize(
    "name", ["limits-2d", "own bounds-gaps", "fades-gaps", "projection-2d", "background-2d"]
)
def test_weights_equal_repeated_rows(name):
    estimator, X = CATALOGUES[name]
    weights = np.random.default_rng(1).integers(0, 3, len(X))
    weighted = clone(estimator).set_params(n_init=8).fit(X, sample_weight=weights)
    repeated = clone(weighted).fit(X[np.repeat(np.arange(len(X)), weights)[::-1]])
    assert_allclose(weighted.log_likelihood_, repeated.log_likelihood_, atol=1e-4)
    assert_allclose(
        weighted.standard_errors_["means"], repeated.standard_errors_["means"], rtol=1e-3
    )
