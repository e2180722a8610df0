"""Calls on grids, transformers and single rows. Each function of a size gives a call to time."""

from functools import partial

import numpy as np
from sklearn.preprocessing import FunctionTransformer

from hetmix_sklearn import HeteroscedasticGaussianMixture, Measurements, PropagateErrors


def _grid(means, covariances, n_components, **parameters):
    return HeteroscedasticGaussianMixture(
        n_components,
        fixed_means=means,
        fixed_covariances=covariances,
        backend="numpy",
        random_state=0,
        **parameters,
    )


def _populations(n_rows):
    rng = np.random.default_rng(0)
    true = rng.normal(np.array([[0, 0], [5, 0], [0, 5]])[rng.integers(3, size=n_rows)])
    std = rng.uniform(0.2, 1, true.shape)
    return Measurements.from_std(rng.normal(true, std), std)


def _sparse_effects(n_rows, **parameters):
    rng = np.random.default_rng(0)
    effects = rng.laplace(size=n_rows) * (rng.random(n_rows) < 0.2)
    std = rng.uniform(0.3, 1, n_rows)
    grid = _grid(0, np.r_[0, np.geomspace(0.1, 10, 15)] ** 2, 16, **parameters)
    return grid, Measurements.from_std(rng.normal(effects, std), std)


def grid_of_covariances(n_rows=1000, standard_errors=True):
    """Twelve patterns of five effects at thirteen scales, and a point mass."""
    rng = np.random.default_rng(0)
    shared = [(1 - r) * np.eye(5) + r for r in (0, 0.25, 0.5, 0.75, 1)]
    directions = [*np.eye(5), [1, 1, 0, 0, 0], [0, 0, 1, 1, 1]]
    patterns = np.array(shared + [np.outer(v, v) for v in directions])
    scaled = np.kron(np.geomspace(0.1, 6.4, 13)[:, None, None] ** 2, patterns)
    covariances = np.concatenate([np.zeros((1, 5, 5)), scaled])
    effects = rng.normal(size=(n_rows, 1)) * rng.choice([0, 1, 2], (n_rows, 1))
    effects = effects * np.array([*directions, np.ones(5)])[rng.integers(8, size=n_rows)]
    std = rng.uniform(0.2, 1, effects.shape)
    grid = _grid(0, covariances, 157, compute_standard_errors=standard_errors)
    return partial(grid.fit, Measurements.from_std(rng.normal(effects, std), std))


def grid_of_covariances_without_errors(n_rows=22_000):
    return grid_of_covariances(n_rows, standard_errors=False)


def grid_of_points(n_rows=10_000, side=30):
    points = np.stack(np.meshgrid(*[np.linspace(-4, 9, side)] * 2), axis=-1).reshape(-1, 2)
    return partial(_grid(points, 0, len(points)).fit, _populations(n_rows))


def summary_of_a_grid(n_rows=10_000):
    grid, X = _sparse_effects(n_rows)
    return partial(grid.fit(X).summary, X)


def grid_with_an_error_scale(n_rows=1000):
    grid, X = _sparse_effects(n_rows, error_scale="fit")
    return partial(grid.fit, X)


def errors_of_a_logarithm(n_rows=1_000_000):
    values = np.random.default_rng(0).lognormal(size=(n_rows, 3))
    step = PropagateErrors(FunctionTransformer(np.log), linearize=True)
    return partial(step.fit_transform, Measurements.from_std(values, 0.05 * values))


def predict_one_row(n_rows=500):
    X = _populations(n_rows)
    return partial(HeteroscedasticGaussianMixture(3, random_state=0).fit(X).predict, X[:1])


def condition_one_row(n_rows=500):
    model = HeteroscedasticGaussianMixture(3, random_state=0).fit(_populations(n_rows))
    return partial(model.condition, [1.0, np.nan], sample_error_var=0.1)
