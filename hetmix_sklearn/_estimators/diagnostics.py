"""What went wrong in a fit, in words."""

import warnings
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._inference.fit import Fit
from .._inference.louis import Louis, empty_components
from .._optimize.runs import Runs, Status
from .._optimize.weights import is_concave
from .._report.phrases import components_named, listed
from .._typing import Arrays
from .problem import Problem

# A gap in log-likelihood that matters: a winner that is charged more as a sliver is warned of, and
# a sliver that loses by less is still shown as a rival.
NOTABLE_GAP = 3
# From this many fixed components on, they are the points of a grid.
_FEWEST_IN_A_GRID = 5


def entry_names(masks: Arrays) -> list[str]:
    """Names such as ``"means[1, 0]"`` for the marked entries."""
    return [
        f"{name}{index.tolist() or ''}"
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
    at_maximum: bool,
) -> dict[str, str]:
    """A message for each fault of the fit, after those already ``found``."""
    found = dict(found)
    model = fit.model
    if maxima.status[0] == Status.COLLAPSED:
        collapsed = model.components.collapsed(fit.sums.components)[0]
        found["collapse"] = (
            f"No proper maximum was found: {components_named(collapsed)} collapsed onto exact "
            "rows, where the likelihood is unbounded, so log_likelihood_ and the information "
            f"criteria mean nothing. {problem.explain_collapse()}"
        )
    elif maxima.status[0] == Status.UNFINISHED:
        found["convergence"] = (
            f"The best start did not converge in max_iter={fit.stop.max_iter} iterations. "
            "Raise max_iter, or tol."
            if maxima.n_iter[0] >= fit.stop.max_iter
            else "The best start did not converge: rounding errors stopped it on a slope, most "
            "often on the way to a collapse. Use fewer components."
        )
    # The components of a density are no populations, and neither are the points of a grid.
    is_grid = is_concave(model) and model.n_components >= _FEWEST_IN_A_GRID
    of_populations = at_maximum and not is_grid
    if of_populations and maxima.log_likelihood[0] - maxima.merit[0] > NOTABLE_GAP:
        own = model.split(fit.params[None]).components
        thinness = model.components.charges(own, fit.sums.components).thinness
        found["sliver"] = (
            f"Component {thinness.argmax()} is a sliver: a few precise rows that may line up by "
            "chance. Check its stability with n_bootstrap, or use fewer components."
        )
    if (
        of_populations
        and (empty := empty_components(fit, fit.shares * fit.rows.total_weight)).any()
    ):
        found["empty"] = (
            f"No rows are left for {components_named(empty)}. Either the data support fewer than "
            f"n_components={model.n_components}, or a given start or fixed value is far off."
        )
    if louis and of_populations and not found and louis.unidentified.any():
        masks = fit.table.unflatten(louis.unidentified)
        names = entry_names({name: masks[name] for name in fit.table.free})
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
    """Issue a warning for each fault."""
    for name, message in found.items():
        category = ConvergenceWarning if name in ("collapse", "convergence") else UserWarning
        warnings.warn(message, category, stacklevel=stacklevel + 1)
