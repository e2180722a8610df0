"""Weights with any mix of covariates, fixed values, a background and a prior."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import softmax

from hetmix_sklearn._engine.core.block import Block, Frame
from hetmix_sklearn._engine.core.mixing import MixingWeights, WeightCovariates
from hetmix_sklearn._engine.core.mixture import Mixture
from hetmix_sklearn._engine.core.protocol import WithBackground
from hetmix_sklearn._engine.execution.rows import Rows
from hetmix_sklearn._engine.execution.work import sum_pass
from hetmix_sklearn._models.glm.components import RegressionComponents
from hetmix_sklearn._models.glm.design import Design
from hetmix_sklearn._models.glm.families import FAMILIES
from hetmix_sklearn._models.glm.family import Responses

FLAT = 0.05
FIXED = [np.nan, np.nan, np.nan], [np.nan, 0.3, np.nan], [0.1, 0.3, np.nan]
pytestmark = pytest.mark.filterwarnings("error")


class Counts(RegressionComponents, WithBackground):
    def log_background(self, block, selected=False):
        return np.log(FLAT) - block.constant


class Case:
    """Three Poisson components, with the likelihood written out in SciPy."""

    def __init__(self, width, fixed, background, prior):
        rng = np.random.default_rng(0)
        self.y = rng.poisson(rng.choice([1, 4, 9], 50)).astype(float)
        self.weight = rng.uniform(0.5, 2, 50)
        self.design = np.r_[np.ones((1, 50)), rng.normal(size=(width - 1, 50))]
        self.fixed = np.r_[fixed, [np.nan] * background]
        self.prior = np.r_[prior * np.isnan(fixed), [0] * background]
        self.params = np.c_[rng.normal(0, 0.5, (3, width)), np.log([1.5, 3, 8])]
        # The flat parameters go through the columns. Those of a fixed weight never move.
        self.free = np.flatnonzero(np.r_[np.tile(np.isnan(fixed), width), [True] * 3])

        no_columns = np.arange(0)
        frame = Frame(np.zeros(1), np.ones(1))
        components = Counts(3, FAMILIES["poisson"], Design.plain(0, no_columns), frame)
        covariates = None
        if width > 1:
            reference = [(self.design, self.weight / self.weight.sum())]
            covariates = WeightCovariates(np.eye(width), np.arange(width - 1), reference)
        mixing = MixingWeights(np.array(fixed), background, prior, covariates)
        self.model = Mixture(mixing, components)
        responses = Responses(self.y[None], np.empty((0, 1, 50)), np.zeros((1, 50)))
        design = self.design[:, None] if covariates else None
        raw = Block(responses, np.zeros((1, 50)), self.weight[None], weight_design=design)
        self.block = components.standardise(raw)

    def sums(self, params):
        return sum_pass(self.model, Rows.of_block(self.block), params[None], information=True)

    def weights(self, params, design):
        logits = np.r_[params[:, :-1] @ design, np.zeros((len(self.fixed) - 3, design.shape[1]))]
        free = np.isnan(self.fixed)
        weights = np.repeat(self.fixed[:, None], design.shape[1], axis=1)
        weights[free] = (1 - np.nansum(self.fixed)) * softmax(logits[free], axis=0)
        return weights

    def mean_weights(self, params):
        return np.average(self.weights(params, self.design), axis=1, weights=self.weight)

    def per_row(self, params):
        densities = np.full((len(self.fixed), 50), FLAT)
        densities[:3] = stats.poisson.pmf(self.y, np.exp(params[:, -1:]))
        return np.log((self.weights(params, self.design) * densities).sum(axis=0))

    def objective(self, params):
        at_mean = self.weights(params, np.eye(len(self.design), 1))[:, 0]
        return self.per_row(params) @ self.weight + self.prior @ np.log(at_mean)

    def slopes(self, function, params):
        """Central differences by the free parameters, which come first."""
        steps = 1e-4 * np.eye(params.size)[self.free].reshape(-1, *params.T.shape).mT
        return (
            np.array([function(params + step) - function(params - step) for step in steps]) / 2e-4
        )


@pytest.fixture(params=list(product([1, 3], FIXED, [False, True], [0, 2.5])), ids=str)
def case(request):
    return Case(*request.param)


def test_the_likelihood_and_its_derivatives_follow_the_definition(case):
    sums = case.sums(case.params)
    assert_allclose(sums.log_likelihood, case.objective(case.params))
    gradient = case.model.gradient(case.params[None], sums)[0]
    assert_allclose(gradient[case.free], case.slopes(case.objective, case.params), atol=1e-5)
    information = case.model.information(case.params[None], sums)[0]
    hessian = case.slopes(lambda params: case.slopes(case.objective, params), case.params)
    assert_allclose(information[np.ix_(case.free, case.free)], -hessian, atol=1e-4)
    scores = case.model.unit_scores(case.params, case.block)
    assert_allclose(scores[case.free], case.slopes(case.per_row, case.params), atol=1e-6)


def test_the_mean_weights_and_their_derivatives_follow_the_definition(case):
    mixing = case.model.split(case.params[None]).mixing
    assert_allclose(case.model.mixing.weights(mixing)[0], case.mean_weights(case.params))
    slopes = case.model.mixing.weight_jacobian(mixing)[0].T
    expected = case.slopes(case.mean_weights, case.params)
    assert_allclose(slopes[case.free[:-3]], expected[:-3], atol=1e-8)


def test_em_climbs_and_the_chart_moves_no_fixed_weight(case):
    params = case.params[None]
    sums = case.sums(case.params)
    moved = case.model.m_step(params, sums, np.array([0.5]))[0]
    assert case.objective(moved) > case.objective(case.params)
    chart = case.model.chart(params, sums, case.model.gradient(params, sums))
    assert np.flatnonzero(chart.jacobian[0].any(axis=1)).tolist() == case.free.tolist()
