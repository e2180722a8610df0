"""Rows that need an error law, and were given without it, are told which."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.preprocessing import FunctionTransformer, PowerTransformer, StandardScaler

from hetmix_sklearn import HeteroscedasticGaussianMixture as Mixture
from hetmix_sklearn import Measurements, PropagateErrors, RegressionMixture

LOG = FunctionTransformer(np.log)


def linearized(transformer, X):
    return PropagateErrors(transformer, linearize=True).fit_transform(X)


@pytest.mark.parametrize("transformer", [LOG, PowerTransformer("box-cox")])
@pytest.mark.parametrize(("n_rows", "ratio"), [(1, 1.5), (300, 0.35)])
def test_linearizing_refuses_what_it_would_bias(transformer, n_rows, ratio):
    values = np.random.default_rng(0).lognormal(size=400)
    ratios = np.where(np.arange(400) < n_rows, ratio, 0.05)
    with pytest.raises(ValueError, match=r"bends too much.*log=10"):
        linearized(transformer, Measurements.from_std(values, ratios * values))


def test_small_errors_and_a_few_larger_ones_are_linearized():
    values = np.random.default_rng(0).lognormal(size=60_000)
    ratios = np.where(np.arange(len(values)) < 20, 0.6, 0.15)
    found = linearized(LOG, Measurements.from_std(values, ratios * values))
    assert_allclose(found.error_var[:, 0], ratios**2, rtol=1e-6)


@pytest.mark.parametrize("std", [1e-16, 1e6])
def test_a_straight_map_takes_errors_of_any_size(std):
    values = np.random.default_rng(0).normal(size=500)
    found = linearized(StandardScaler(), Measurements.from_std(values, std))
    assert_allclose(found.values[:, 0], (values - values.mean()) / values.std())


def advice(fit, rows):
    model = Mixture().fit(rows) if fit == "mixture" else RegressionMixture().fit(None, rows)
    return " ".join(str(model.summary()).split())


@pytest.mark.parametrize("fit", ["mixture", "regression"])
def test_the_concerns_name_the_law(fit):
    rng = np.random.default_rng(0)
    std = rng.uniform(0.5, 1, 500)
    wild = Measurements.from_std(rng.normal(size=500) + std * rng.standard_t(2, 500), std)
    assert "error_tails" in advice(fit, wild)
    assert "from_counts" not in advice(fit, wild)
    counts = rng.poisson(rng.lognormal(2.5, 0.3, 500))
    assert "from_counts" in advice(fit, Measurements(counts, counts))
    assert "from_counts" not in advice(fit, Measurements.from_counts(counts))
