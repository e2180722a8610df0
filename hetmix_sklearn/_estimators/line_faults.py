"""Slopes that a regression on noisy covariates could not determine."""

import numpy as np
from scipy.stats import chi2

from .._errors_in_variables.components import LineComponents
from .._inference.fit import Fit
from .._inference.louis import Louis
from .._typing import Arrays

# The slope counts as determined once a spread of 0 in x is rejected at this level.
_LEVEL_OF_SPREAD = 0.01
# A standard error above this, on the scale of η, means that a coefficient has no finite best value.
_SEPARATED = 30


def without_spread(fit: Fit, components: LineComponents) -> int | None:
    """The noisy covariate that is most in a direction along which x might not vary, if any."""
    line = components.line
    if not line.d or not np.isfinite(fit.sums.log_likelihood[0]):
        return None
    precision = np.diag(1 / (components.scales.error_variances[:-1] + 1e-6))
    params = fit.params.copy()
    own = fit.model.split(params).components
    own[:], weakest = line.squeezed(own, fit.estimates["weights"], precision)
    deviance = 2 * (fit.sums.log_likelihood - fit.objective.at(params[None]).height)[0]
    is_rejected = deviance > chi2.isf(_LEVEL_OF_SPREAD, line.d + 2 * line.n_components - 1)
    return None if is_rejected else weakest


def separated_coefficients(louis: Louis) -> Arrays:
    """Masks of the coefficients whose variance is mostly along directions with next to no data."""
    fit = louis.fit
    layout = fit.model.layout
    columns = layout.positions("slope", "coef")
    root = np.nan_to_num(louis.root_along(np.eye(layout.size)[columns]))
    directions, errors, _ = np.linalg.svd(root, full_matrices=False)
    loadings = fit.jacobian[:, columns] @ directions * errors
    loose = np.hypot.reduce(loadings * (errors > _SEPARATED), axis=1, initial=0)
    firm = np.hypot.reduce(loadings * (errors <= _SEPARATED), axis=1, initial=0)
    masks = fit.table.unflatten(loose > firm)
    return {key: masks[key] for key in ("intercept", "coef")}
