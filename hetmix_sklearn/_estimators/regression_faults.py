"""What a fitted mixture of regressions could not determine, and why."""

from typing import cast

import numpy as np

from .._core.block import Block
from .._core.mixture import EStep
from .._glm.components import RegressionComponents, RegressionSums, RegressionTerms
from .._inference.fit import Fit
from .._inference.separation import separated
from .._report.phrases import components_named
from .._typing import Array, Arrays
from .problem import Findings


def _separated_coefficients(
    fit: Fit, components: RegressionComponents, sums: RegressionSums
) -> Arrays:

    model = fit.model

    def predictors(step: EStep, block: Block, direction: Array) -> tuple[Array, Array]:
        terms = cast(RegressionTerms, step.terms)
        weights = block.row_weights(step.memberships * block.weight) * terms.slopes.eta_eta
        return components.predictors(model.split(direction).components, block), weights[:, 0]

    information = components.coef_layout.fold_matrix(sums.coef_information)[0]
    columns = model.layout.positions("coef", "shared_coef")
    masks = fit.table.unflatten(separated(fit, information, columns, predictors))
    return {name: masks[name] for name in ("intercept", "coef")}


def _separated_weights(fit: Fit) -> Arrays:
    model = fit.model

    def predictors(step: EStep, block: Block, direction: Array) -> tuple[Array, Array]:
        prior = np.exp(step.log_weights[:, 0])
        change = model.split(direction).mixing @ model.mixing.design(block)
        return change - (prior * change).sum(axis=0), prior * block.weight

    # Adding one predictor to all components changes nothing, so the first is held.
    columns = model.split(model.layout.index[1:]).mixing.ravel()
    information = fit.sums.mixing.derivatives.information[0][np.ix_(columns, columns)]
    masks = fit.table.unflatten(separated(fit, information, columns, predictors))
    return {name: masks[name] for name in ("weight_intercept", "weight_coef")}


def examine(
    fit: Fit, components: RegressionComponents, own: Array, row_weight: float, has_limits: bool
) -> Findings:
    """Look for too few rows and for separation.

    ``own`` numbers the columns of X that are not shared, and ``row_weight`` is the mean weight.
    """
    found = Findings()
    sums = fit.sums.components
    n_own = components.coef_layout.n_own
    thin = sums.rows[0] < (n_own - 0.1) * min(1, row_weight)
    if thin.any():
        found.messages["thin"] = (
            f"There are fewer rows than coefficients ({n_own}) in {components_named(thin)}, "
            "which the data cannot determine. Use fewer components or features."
        )
    if components.family.is_discrete or has_limits:
        found.undetermined.update(masks := _separated_coefficients(fit, components, sums))
        affected = masks["intercept"] | masks["coef"][:, own].any(axis=1)
        if (affected := (affected if affected.any() else masks["coef"].any(axis=1)) & ~thin).any():
            found.messages["separation"] = (
                f"There is separation in {components_named(affected)}: some rows are predicted "
                "perfectly, or a column does not vary there, so coefficients have no finite best "
                "value, and no standard error. Use fewer components or features."
            )
    if fit.model.mixing.covariates and fit.model.n_components > 1:
        found.undetermined.update(masks := _separated_weights(fit))
        if any(mask.any() for mask in masks.values()):
            found.messages["weight_separation"] = (
                "There is separation in the mixing weights: weight_features predict a "
                "component perfectly, so weight_coef_ has no finite best value."
            )
    return found
