"""What went wrong in a fit, in words."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._execution.passes import sum_pass
from .._inference.fit import Fit
from .._inference.louis import Louis, empty_components
from .._optimize.runs import Runs, Status
from .._report.phrases import components_named, listed
from .._typing import Arrays
from .problem import Problem

_NOTABLE_SLIVER = 3


def entry_names(masks: Arrays) -> list[str]:
    """Names such as ``"means[1, 0]"`` for the marked entries."""
    return [
        f"{name}[{', '.join(map(str, index))}]"
        for name, mask in masks.items()
        for index in np.argwhere(mask)
    ]


def faults(
    estimator: Any,
    problem: Problem,
    fit: Fit,
    maxima: Runs,
    louis: Louis | None,
    found: dict[str, str],
    n_failed: int,
) -> dict[str, str]:
    """A message for each kind of fault that the fit has, after those already ``found``."""
    found = dict(found)
    if maxima.status[0] == Status.COLLAPSED:
        sums = sum_pass(fit.model, fit.rows, fit.params[None])
        collapsed = fit.model.components.collapsed(sums)[0]
        found["collapse"] = (
            f"No proper maximum was found: {components_named(collapsed)} collapsed onto exact "
            "rows, where the likelihood is unbounded, so log_likelihood_ and the information "
            f"criteria mean nothing. {problem.explain_collapse()}"
        )
    elif maxima.status[0] == Status.UNFINISHED:
        found["convergence"] = (
            f"The best start did not converge in max_iter={estimator.max_iter} iterations. "
            "Raise max_iter, or tol."
            if maxima.n_iter[0] >= estimator.max_iter
            else "The best start did not converge: rounding errors stopped it on a slope, most "
            "often on the way to a collapse. Use fewer components."
        )
    if maxima.log_likelihood[0] - maxima.merit[0] > _NOTABLE_SLIVER:
        params = fit.params[None]
        sums = sum_pass(fit.model, fit.rows, params)
        thinness = fit.model.components.spreads(fit.model.split(params)[1], sums).charges()[0]
        found["sliver"] = (
            f"Component {thinness.argmax()} is a sliver: a few precise rows that may line up by "
            "chance. Check its stability with n_bootstrap, or use fewer components."
        )
    if (empty := empty_components(fit, fit.estimates["weights"] * fit.rows.total_weight)).any():
        found["empty"] = (
            f"No rows are left for {components_named(empty)}. Either the data support fewer than "
            f"n_components={estimator.n_components}, or a given start or fixed value is far off."
        )
    if louis and not found and louis.unidentified.any():
        masks = fit.unflatten(louis.unidentified)
        names = entry_names({name: masks[name] for name in problem.free()})
        found["singular"] = (
            f"The information matrix is singular: the data do not determine {listed(names)}, "
            "whose standard errors are NaN. Most often n_components is too large."
        )
    if n_failed:
        found["bootstrap"] = (
            f"{n_failed} of {estimator.n_bootstrap} bootstrap replicates collapsed or did not "
            "converge. They are counted in bootstrap_n_failed_, and the bootstrap results, which "
            "leave them out, may understate the uncertainty."
        )
    return found


def warn(found: dict[str, str], stacklevel: int) -> None:
    for kind, message in found.items():
        category = ConvergenceWarning if kind in ("collapse", "convergence") else UserWarning
        warnings.warn(message, category, stacklevel=stacklevel + 1)
