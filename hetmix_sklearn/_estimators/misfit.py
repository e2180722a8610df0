"""The symptoms that the checks of fit found, in words. They are concerns of the summary."""

from collections.abc import Sequence

from .._inference.checks import Symptom
from .._report.phrases import listed
from .problem import Problem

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
        concern: _message(problem, concern, own)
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
