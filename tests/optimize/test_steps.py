"""The trust-region step and the extrapolation of EM, each on its own."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from hetmix_sklearn import HeteroscedasticGaussianMixture
from hetmix_sklearn._engine.optimize.climb import Stopping, climb_by_em, leap, trust_step
from hetmix_sklearn._engine.optimize.runs import Objective


def gain(step, curvatures, slopes):
    return step @ (slopes - curvatures * step / 2)


def test_the_trust_step_is_newtons_when_that_is_short_enough():
    curvatures, slopes = np.array([[0.5, 1, 4]]), np.array([[1.0, -2, 3]])
    assert_allclose(trust_step(curvatures, slopes, np.array([10.0])), slopes / curvatures)


@pytest.mark.parametrize("seed", range(12))
def test_the_trust_step_is_the_best_of_its_length(seed):
    rng = np.random.default_rng(seed)
    curvatures, slopes = np.sort(rng.normal(seed % 3, 1, 4)), 3 * rng.normal(size=4)
    step = trust_step(curvatures[None], slopes[None], np.array([0.7]))[0]
    length = np.linalg.norm(step)
    assert 0.7 - 1e-9 <= length <= 1.1 * 0.7
    inside = optimize.NonlinearConstraint(np.linalg.norm, 0, length)
    best = optimize.minimize(
        lambda u: -gain(u, curvatures, slopes), 0.01 * slopes, constraints=inside, tol=1e-12
    )
    assert_allclose(gain(step, curvatures, slopes), -best.fun, rtol=1e-6)


def test_the_trust_step_leaves_a_saddle_that_has_no_slope():
    step = trust_step(np.array([[-1.0, 2]]), np.zeros((1, 2)), np.array([0.5]))
    assert_allclose(abs(step), [[0.5, 0]])


@pytest.mark.parametrize("rate", [0.3, 0.9, 0.999])
def test_a_leap_lands_on_the_limit_of_steps_that_shrink_evenly(rate):
    limit, gap = np.array([1.0, -2.0]), np.array([0.5, 3.0])
    points = [limit + gap * rate**n for n in range(3)]
    assert_allclose(leap(*points, 1 / (1 - rate)), limit, rtol=1e-8)
    assert_allclose(leap(*points, 1), points[2])


def test_extrapolation_halves_the_steps_of_plain_em():
    rng = np.random.default_rng(0)
    x = rng.normal(2 * (rng.random(2000) < 0.4))
    weights, means, variances = np.array([0.5, 0.5]), np.array([-1.0, 3.0]), np.ones(2)
    start = {"weights_init": weights, "means_init": means, "covariances_init": variances}
    problem = HeteroscedasticGaussianMixture(2, **start)._problem(x[:, None])
    starts, stop = problem.first_start(0)[None], Stopping(1e-6, 10_000)
    runs = climb_by_em(Objective(problem.model, problem.rows), starts, stop)

    heights = [-np.inf]
    while heights[-1] < runs.log_likelihood[0] and len(heights) < 10_000:
        joint = weights * stats.norm.pdf(x[:, None], means, np.sqrt(variances))
        heights.append(np.log(joint.sum(axis=1)).sum())
        shares = joint / joint.sum(axis=1, keepdims=True)
        weights, means = shares.mean(axis=0), x @ shares / shares.sum(axis=0)
        variances = (shares * (x[:, None] - means) ** 2).sum(axis=0) / shares.sum(axis=0)
    assert_allclose(heights[-1], runs.log_likelihood[0], rtol=0, atol=1e-6)
    assert runs.n_iter[0] < len(heights) / 2
