"""What went wrong in a fit, and what its checks found, in words."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from .._engine.optimize.runs import Runs, Status
from .._engine.optimize.weights import is_grid
from .._inference.checks import Symptom
from .._inference.fit import Fit
from .._inference.information import Louis, empty_components
from .._typing import Arrays
from .problem import Problem
from .report.concerns import NOTABLE_GAP
from .report.phrases import components_named, listed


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
            f"criteria mean nothing. {problem.explain_collapse()}{problem.law_advice('collapse')}"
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
    of_populations = at_maximum and not is_grid(model)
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


# The symptoms of each concern. The most specific come first: one fault often shows in several ways.
_CONCERNS = {
    "sharp_edge": ("lower_pile", "upper_pile", "lower_edge", "upper_edge"),
    "errors_follow_values": ("errors_follow_values",),
    "errors_too_large": ("errors_too_large",),
    "misfit": ("errors_too_small", "shape", "scatter"),
}


def misfit_concerns(problem: Problem, symptoms: Sequence[Symptom]) -> dict[str, str]:
    """A message for each concern that has any of these symptoms."""
    return {
        concern: _message(problem, concern, own) + problem.law_advice(concern)
        for concern, names in _CONCERNS.items()
        if (own := [symptom for symptom in symptoms if symptom.name in names])
    }


def _message(problem: Problem, concern: str, symptoms: list[Symptom]) -> str:
    names = listed(dict.fromkeys(problem.checked_name(s.feature) for s in symptoms), 4, " and ")
    if concern == "errors_too_large":
        return (
            f"The errors of {names} look too large: the rows scatter less than those allow. Check "
            "whether they are 2-sigma or 95% errors (AttachErrors has n_sigma), or standard "
            "deviations where variances belong. Errors that are too large make true spreads "
            f"too small{problem.scale_advice}."
        )
    if concern == "errors_follow_values":
        trend = "grow" if symptoms[0].value > 0 else "shrink"
        hint = " (for positive values, the logarithm, by PropagateErrors)" * (trend == "grow")
        return (
            f"The errors of {names} {trend} with the values, but the model takes an error to say "
            "nothing about its value, so precise rows pull the estimates their way. Try a scale "
            f"on which the trend is gone{hint}, or check that the precise rows alone give the same."
            + problem.trend_advice
        )
    if concern == "sharp_edge":
        piles = [_pile_message(problem, s) for s in symptoms if s.name.endswith("pile")]
        edges = [s for s in symptoms if s.name.endswith("edge")]
        return " ".join(piles[:2] + ([_edge_message(problem, edges)] if edges else []))
    advice = problem.misfit_advice
    if any(symptom.name == "errors_too_small" for symptom in symptoms):
        advice = f"Its errors look too small, so check those first{problem.scale_advice}. {advice}"
    return f"The fit does not match the scatter of {names}{problem.misfit_display}. {advice}"


def _pile_message(problem: Problem, pile: Symptom) -> str:
    end, flags = ("lowest", "upper") if pile.name == "lower_pile" else ("highest", "lower")
    return (
        f"Many rows share the {end} value of {problem.checked_name(pile.feature)}. If they are "
        f"limits, the fit is biased until you flag them, with {flags}_limit= in Measurements or "
        "AttachErrors."
    )


def _edge_message(problem: Problem, symptoms: list[Symptom]) -> str:
    edges = (
        f"{'below' if s.name == 'lower_edge' else 'above'} "
        f"{problem.checked_value(s.feature, s.value):.4g} in {problem.checked_name(s.feature)}"
        for s in symptoms
    )
    return (
        f"The rows end sharply: none lies {listed(edges, most=4)}, where the fit expects some. "
        "If the sample was cut there, the estimates describe what is left, and more components "
        f"may only trace the edge. {problem.edge_advice} If the quantity cannot pass that "
        "value, use a scale such as the logarithm."
    )
