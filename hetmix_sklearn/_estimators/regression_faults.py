"""What a fitted mixture of regressions could not determine, and why."""

from typing import cast

import numpy as np

from .._core.block import Block
from .._core.mixture import EStep
from .._glm.components import RegressionComponents, RegressionTerms
from .._inference.fit import Fit
from .._inference.separation import separated
from .._report.phrases import components_named
from .._typing import Array
from .problem import Findings


def find_thin(
    found: Findings, fit: Fit, components: RegressionComponents, mean_weight: float
) -> Array:
    """Look for components with fewer rows than coefficients, and return their mask (K,)."""
    n_own = components.coef_layout.n_own
    thin = fit.sums.components.rows[0] < (n_own - 0.1) * min(1, mean_weight)
    if thin.any():
        found.messages["thin"] = (
            f"There are fewer rows than coefficients ({n_own}) in {components_named(thin)}, "
            "which the data cannot determine. Use fewer components or features."
        )
    return thin


def find_separation(
    found: Findings, fit: Fit, components: RegressionComponents, thin: Array
) -> None:
    """Look for coefficients with no finite best value. ``thin`` components go unmentioned."""
    model = fit.model  # for workers, which must not be sent the fit with its rows

    def predictors(step: EStep, block: Block, direction: Array) -> tuple[Array, Array]:
        terms = cast(RegressionTerms, step.terms)
        weights = block.row_weights(step.memberships * block.weight) * terms.slopes.eta_eta
        return components.predictors(model.split(direction).components, block), weights[:, 0]

    information = components.coef_layout.fold_matrix(fit.sums.components.coef_information)[0]
    columns = model.layout.positions("coef", "shared_coef")
    masks = fit.table.unflatten(separated(fit, information, columns, predictors))
    intercept = found.undetermined["intercept"] = masks["intercept"]
    coef = found.undetermined["coef"] = masks["coef"]
    # A shared coefficient is blamed on all components only if none has one of its own.
    affected = intercept | coef[:, components.design.own].any(axis=1)
    affected = (affected if affected.any() else coef.any(axis=1)) & ~thin
    if affected.any():
        found.messages["separation"] = (
            f"There is separation in {components_named(affected)}: some rows are predicted "
            "perfectly, or a column does not vary there, so coefficients have no finite best "
            "value, and no standard error. Use fewer components or features."
        )


def find_separated_weights(found: Findings, fit: Fit) -> None:
    """Look for coefficients of the mixing weights with no finite best value."""
    model = fit.model

    def predictors(step: EStep, block: Block, direction: Array) -> tuple[Array, Array]:
        prior = np.exp(step.log_weights[:, 0])
        change = model.split(direction).mixing @ model.mixing.design(block)
        return change - (prior * change).sum(axis=0), prior * block.weight

    # Adding one predictor to all components changes nothing, so the first is held.
    columns = model.split(model.layout.index[1:]).mixing.ravel()
    information = fit.sums.mixing.derivatives.information[0][np.ix_(columns, columns)]
    masks = fit.table.unflatten(separated(fit, information, columns, predictors))
    for key in ("weight_intercept", "weight_coef"):
        found.undetermined[key] = masks[key]
        if masks[key].any():
            found.messages["weight_separation"] = (
                "There is separation in the mixing weights: weight_features predict a "
                "component perfectly, so weight_coef_ has no finite best value."
            )
