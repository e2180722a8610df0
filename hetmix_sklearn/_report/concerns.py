"""What should worry the reader of a fit, in plain words."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._core.table import SHARED, Entry
from .description import Description
from .phrases import listed

# A maximum this close to the best is less than 20 times less likely.
_RIVAL_GAP = 3.0
# Below this mean Jaccard overlap, a component loses or gains a quarter of its rows.
_STABLE = 0.75
_USUAL_SHARE = 0.9
_ERROR_RATIO = 1.5
_MANY_SINGULAR = 3

_some = partial(listed, most=4, separator="; ")


def concerns(estimator: Any, description: Description) -> dict[str, str]:
    """The fit's own warnings and failed checks, then whatever else its attributes show, by name."""
    found = estimator.diagnostics_ | description.checks
    for name, (attribute, check) in _CHECKS.items():
        if hasattr(estimator, attribute) and (message := check(estimator, description)):
            found[name] = message
    return found


def _boundary(estimator: Any, description: Description) -> str | None:
    cases = [
        f"components {listed(flat)} have no {spread}"
        if flat[1:]
        else f"{'y' if flat[0] == SHARED else f'component {flat[0]}'} has no {spread}"
        for spread, flat in description.wording.lacking.items()
        if flat
    ]
    if not cases or estimator.diagnostics_.keys() & {"collapse", "unobserved"}:
        return None
    message = f"The fit is on a boundary: {_some(cases)}. {description.wording.why_lacking}"
    if "approximate" not in description.checks:
        message += (
            " A spread on the boundary has no Louis standard error; its profile interval, which "
            "needs the training rows, says how large it could be."
        )
    n_singular = sum(map(len, description.wording.lacking.values()))
    if n_singular >= _MANY_SINGULAR and getattr(estimator, "regularization", None) == 0:
        message = (
            f"{n_singular} of {len(estimator.weights_)} components are singular, which makes a "
            f"poor density of the true values. For that, refit with regularization=4. {message}"
        )
    return message


def _one_row(estimator: Any, description: Description) -> str | None:
    if estimator.n_samples_ >= 2 or description.sampling:
        return None
    return (
        f"The rows have a total weight of {estimator.n_samples_:.3g}, so the standard errors and "
        "criteria are those of one row at most. Frequency weights count copies of a row; see "
        "weight_type='sampling'."
    )


def _rival(estimator: Any, description: Description) -> str | None:
    heights = estimator.local_maxima_["log_likelihood"]
    gaps = heights[0] - heights[1:]
    if not (n_rivals := np.count_nonzero(gaps < _RIVAL_GAP)):
        return None
    others = f", and {n_rivals - 1} more within {_RIVAL_GAP:g}" if n_rivals > 1 else ""
    return (
        f"Another maximum fits almost as well: its log-likelihood is only {gaps[0]:.2f} lower"
        f"{others}. Louis standard errors describe the best one alone; profile intervals span "
        "those that are not rejected. Compare them in local_maxima_ before you interpret the "
        "components."
    )


def _single_start(estimator: Any, description: Description) -> str | None:
    counts = estimator.local_maxima_["count"]
    if counts[0] > 1 or len(counts) == 1:
        return None
    return "Only one start reached the best maximum, so a higher one may exist. Raise n_init."


def _unstable(estimator: Any, description: Description) -> str | None:
    stability = estimator.bootstrap_stability_
    unstable = [f"component {k}, {stability[k]:.2f}" for k in np.flatnonzero(stability < _STABLE)]
    if not unstable:
        return None
    return (
        f"Not every component keeps its rows from one bootstrap replicate to the next (stability "
        f"of {_some(unstable)}; 1 is stable). Do not take one below {_STABLE} for a population "
        "of its own without other evidence."
    )


def _solutions(estimator: Any, description: Description) -> str | None:
    shares = estimator.bootstrap_solutions_["share"]
    if len(shares) < 2 or shares[0] >= _USUAL_SHARE:
        return None
    return (
        f"The bootstrap replicates fall into {len(shares)} different solutions; the two commonest "
        f"take {shares[0]:.0%} and {shares[1]:.0%}. The data do not settle which is right, and "
        "the bootstrap standard errors span them all. See bootstrap_solutions_."
    )


def _disagreement(estimator: Any, description: Description) -> str | None:
    n_replicates = len(estimator.bootstrap_labels_)
    if n_replicates < 2 or not hasattr(estimator, "standard_errors_"):
        return None
    ratios: dict[Entry, float] = {}
    for parameter in description.entries:
        louis = parameter.of(estimator.standard_errors_)
        bootstrap = parameter.of(estimator.bootstrap_standard_errors_)
        if louis > 0 and bootstrap > 0:
            ratios[parameter] = bootstrap / louis
    # The log of a standard deviation of R replicates has a standard error of 1 / sqrt(2 (R - 1)).
    limit = np.log(_ERROR_RATIO) + 2 / np.sqrt(2 * (n_replicates - 1))
    distances = {parameter: abs(np.log(ratio)) for parameter, ratio in ratios.items()}
    apart = sorted((p for p in ratios if distances[p] > limit), key=lambda p: -distances[p])
    if not apart:
        return None
    cases = _some(f"{ratios[parameter]:.1f} for {parameter}" for parameter in apart)
    return (
        f"Bootstrap and Louis standard errors disagree. Their ratio is {cases}. The likelihood "
        "is far from quadratic or the model does not fit, so trust the larger error."
    )


# Each check, after the attribute without which it has nothing to read.
_CHECKS: dict[str, tuple[str, Callable[[Any, Description], str | None]]] = {
    "one_row": ("local_maxima_", _one_row),
    "boundary": ("local_maxima_", _boundary),
    "rival": ("local_maxima_", _rival),
    "single_start": ("local_maxima_", _single_start),
    "unstable": ("bootstrap_stability_", _unstable),
    "solutions": ("bootstrap_solutions_", _solutions),
    "disagreement": ("bootstrap_standard_errors_", _disagreement),
}
