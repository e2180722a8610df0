"""Estimates that run off to infinity, because some rows can be predicted perfectly."""

from collections.abc import Callable

import numpy as np

from .._core.block import Block
from .._core.mixture import EStep
from .._execution.passes import total_pass
from .._typing import Array
from .fit import Fit

# Less information than this about a linear predictor is a standard error above 30.
_LEAST_INFORMATION = 1e-3

Predictors = Callable[[EStep, Block, Array], tuple[Array, Array]]
"""For a direction (K, q), the change in each linear predictor and the information about it."""


def separated(fit: Fit, information: Array, columns: Array, predictors: Predictors) -> Array:
    """Flag the estimates (Q,) that owe most of their variance to directions with next to no data.

    ``information`` is that of known labels, about the flat parameters ``columns`` of an orthonormal
    design. A direction that changes the predictors by a, each with information w, has Σ w a². It
    is judged on the rows that it moves, by (Σ w a²)²/Σ w a⁴, however few of all the rows they are.
    """
    model = fit.model
    rows = fit.rows
    params = fit.params[None]
    values, vectors = np.linalg.eigh(information)
    rounding = 1e-14 * values[-1] + np.finfo(float).tiny
    values = np.maximum(values, rounding)
    least = _LEAST_INFORMATION * rows.one_row
    flat = (values == rounding) & (values < least)
    doubted = np.flatnonzero(~flat & (values < _LEAST_INFORMATION * rows.total_weight))
    directions = np.zeros((len(doubted), model.layout.size))
    directions[:, columns] = vectors[:, doubted].T

    def fourth_moments(block: Block) -> list[float]:
        step = model.e_step(params, block)
        pairs = (predictors(step, block, u[model.layout.index]) for u in directions)
        return [(weights * change**4).sum() for change, weights in pairs]

    if doubted.size:
        flat[doubted] = values[doubted] ** 2 < least * total_pass(model, rows, fourth_moments)
    loadings = fit.jacobian[:, columns] @ vectors
    loadings /= np.abs(loadings).max(axis=1, keepdims=True) + np.finfo(float).tiny
    variances = loadings**2 * (values[0] / values)
    return variances[:, flat].sum(axis=1) > variances[:, ~flat].sum(axis=1)
