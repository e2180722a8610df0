"""The symptoms that the checks of fit found, in words. They are concerns of the summary."""

from collections import defaultdict
from collections.abc import Sequence

from .._inference.checks import Symptom
from .._report.phrases import listed
from .problem import Problem

# The most specific first: one fault often shows in several ways.
_CONCERNS = {
    "lower_pile": "sharp_edge",
    "upper_pile": "sharp_edge",
    "lower_edge": "sharp_edge",
    "upper_edge": "sharp_edge",
    "errors_follow_values": "errors_follow_values",
    "errors_too_large": "errors_too_large",
    "errors_too_small": "misfit",
    "shape": "misfit",
    "scatter": "misfit",
}


def misfit_concerns(problem: Problem, symptoms: Sequence[Symptom]) -> dict[str, str]:
    by_concern = defaultdict(list)
    for symptom in symptoms:
        by_concern[_CONCERNS[symptom.name]].append(symptom)
    return {
        concern: _message(problem, concern, by_concern[concern])
        for concern in dict.fromkeys(_CONCERNS.values())
        if concern in by_concern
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
        )
    if concern == "sharp_edge":
        piles = [_pile_message(problem, s) for s in symptoms if s.name.endswith("pile")]
        edges = [s for s in symptoms if s.name.endswith("edge")]
        return " ".join(piles[:2] + ([_edge_message(problem, edges)] if edges else []))
    advice = problem.misfit_advice
    scale = problem.scale_advice
    if any(symptom.name == "errors_too_small" for symptom in symptoms):
        advice = f"Its errors look too small, so check those first{scale}. {advice}"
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
