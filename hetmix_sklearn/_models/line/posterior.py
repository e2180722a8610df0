"""The distribution of the true y behind a line's rows."""

from dataclasses import replace
from typing import Any, cast

import numpy as np

from ..._engine.core.block import Block, Frame, map_arrays
from ..._engine.core.mixture import Mixture
from ..._typing import Array
from ..gaussian.posterior import feature_posteriors
from ..gaussian.univariate import Terms
from ..glm.true_y import Doubt, doubt_in_predictors
from .components import LineComponents, with_free_weights


def _of_one_set(model: Mixture, params: Array, root: Array, block: Block) -> tuple[Any, ...]:
    """The weights and `Terms` (n, K) of η = β'x + ε on the line, in the frame's units.

    ``root`` (1 + p, r) is that of the covariance of the intercept and ``coef_``, in the user's.
    """
    components = cast(LineComponents, model.components)
    scales = components.scales
    mixing, own = model.split(params[None])
    joint_params, shown = components.as_joint(own[0], block)
    m = components.line.d + 1
    observation = replace(components.observation, projected=True, background=None)
    joint = replace(
        components.joint,
        frame=Frame(np.zeros(m), np.ones(m)),
        fixed_values=joint_params,
        observation=observation,
    )
    contrast = components.line.shear(own, 1)[0, -1]

    # The doubt in the line is one in the mean of ε, at the x that the covariates alone suggest.
    x = components.given_covariates(own, block)
    x = scales.x.centre + scales.x.scale * x[:, :, 0].T
    exact = scales.design.centre + block.data.mean_design[1:].T
    covariates = scales.roles.joined(x, exact.repeat(len(params), axis=1))
    terms = np.insert(covariates, 0, 1, axis=-1).transpose(1, 2, 0)
    return feature_posteriors(
        with_free_weights(joint),
        np.c_[mixing[0], joint_params],
        np.zeros((len(params), m), dtype=bool),
        contrast,
        joint.split(joint_params).means @ contrast,
        shown,
        doubt_in_predictors(root / scales.y.scale, terms) * np.diag(np.eye(m)[-1]),
    )


def true_y(model: Mixture, sets: Array, doubt: Doubt, new: bool, block: Block) -> tuple[Any, ...]:
    """The fields of the `Distribution` of each row's true y, in the user's units.

    ``sets`` (M, K, q) are the parameters of the ``doubt``. A ``new`` row is on the line.
    """
    components = cast(LineComponents, model.components)
    each = [_of_one_set(model, *pair, block) for pair in zip(sets, doubt.roots[:, 0], strict=True)]
    weights, *fields = map_arrays(lambda *arrays: np.concatenate(arrays, axis=1), *each)
    weights = weights * doubt.weights.repeat(weights.shape[1] // len(sets))
    terms = Terms(*fields)
    if (background := components.observation.background) and not new:
        off = doubt.weights @ model.e_step(sets, block, -np.inf).with_background[-1]
        flat = background.true_values(block.data, block.data.error_variances)
        terms = terms.followed_by(Terms(flat.means[-1], flat.variances[-1], flat.cuts[-1]))
        weights = np.c_[(1 - off[:, None]) * weights, off[:, None] * flat.weights]
    centre, scale, _ = components.scales.y
    means = centre + scale * terms.means + block.data.response.offset.T
    return weights, means, scale**2 * terms.variances, terms.cuts
