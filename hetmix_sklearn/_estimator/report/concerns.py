"""What an estimator says of its fit, and what in that should worry the reader."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..._engine.core.table import SHARED, Entry
from ..._typing import Arrays
from .phrases import listed

Concerns = dict[str, str]
"""A message for each concern, by its name."""


class Wording(NamedTuple):
    """The phrases that depend on the model.

    Attributes
    ----------
    model : str
        Such as "full covariance".
    known_errors : str
        What follows the number of rows if they had errors.
    lacking : dict
        For each spread that can vanish, by its name, the components in which it has.
    why_lacking : str
        A sentence on what that says about the data.
    """

    model: str
    known_errors: str
    lacking: dict[str, list[int]]
    why_lacking: str


class Description(NamedTuple):
    """A fit's lines, its estimates keyed like ``standard_errors_``, how it was made, its checks."""

    entries: list[Entry]
    estimates: Arrays
    wording: Wording
    with_errors: bool
    sampling: bool
    bootstrap: str
    checks: Concerns
    uncorrected: Arrays | None = None
    """The estimates of a fit that ignores the errors, to be shown beside these."""
    is_line: bool = False
    """Whether the components only serve a regression that they all share."""
    reml: bool = False
    laws: tuple[str, ...] = ()
    parameters: Any = None
    """The estimates that are to get intervals, as `confidence_intervals` takes them."""

    @property
    def n_components(self) -> int:
        """The number of components, which is 1 if no estimate belongs to one."""
        return 1 + max([0, *(entry.owner for entry in self.entries)])

    def asked_for(self, parameters: Any) -> "Description":
        """The description without the components of a line, unless ``parameters`` names them."""
        if not self.is_line:
            return self._replace(parameters=parameters)
        if parameters is None:
            parameters = list({entry.key for entry in self.entries if entry.owner == SHARED})
        named = {str(name).partition("[")[0] for name in np.ravel(parameters)}
        named |= {entry.key for entry in self.entries if entry.label in np.ravel(parameters)}
        entries = [entry for entry in self.entries if entry.owner == SHARED or entry.key in named]
        return self._replace(entries=entries, parameters=parameters)


class Widening(NamedTuple):
    """Why intervals follow the sandwich ("scatter", "sampling" or "asked"); the top factor."""

    reason: str
    factor: float


class Intervals(NamedTuple):
    """The ``ends`` by one method, keyed like ``standard_errors_``.

    ``robust_errors`` are given if there was a ``widening``. ``vanished`` holds, by owner, the upper
    limit of a standard deviation that is 0 along a combination of features.
    """

    method: str | None
    ends: Arrays
    widening: Widening | None
    robust_errors: Arrays | None
    vanished: dict[int, float]
    p_values: Arrays | None = None
    """Those of 0, for the keys that were tested."""


# A gap in log-likelihood that matters: a maximum this close to the best is less than 20 times less
# likely, and is a rival. A winner that is charged more as a sliver is warned of.
NOTABLE_GAP = 3
# Below this mean Jaccard overlap, a component loses or gains a quarter of its rows.
_STABLE = 0.75
# The commonest bootstrap solution must take this share of the replicates.
_USUAL_SHARE = 0.9
# Bootstrap and Louis errors may differ by this factor, beyond the bootstrap's own noise.
_ERROR_RATIO = 1.5
# From this many singular components on, the fit is taken for a density that needs smoothing.
_MANY_SINGULAR = 3

_some = partial(listed, most=4, separator="; ")


def concerns(estimator: Any, description: Description) -> Concerns:
    """The fit's own warnings and failed checks, then whatever else its attributes show, by name."""
    found = estimator.diagnostics_ | description.checks
    if not hasattr(estimator, "local_maxima_"):  # it was derived from another fit
        return found
    if estimator.n_samples_ < 2 and not description.sampling:
        found["one_row"] = (
            f"The rows have a total weight of {estimator.n_samples_:.3g}, so the standard errors "
            "and criteria are those of one row at most. Frequency weights count copies of a row; "
            "see weight_type='sampling'."
        )
    if not found.keys() & {"collapse", "unobserved"}:
        found |= _on_boundary(estimator, description)
    found |= _of_search(estimator.local_maxima_)
    if hasattr(estimator, "bootstrap_stability_"):
        found |= _of_bootstrap(estimator) | _disagreement(estimator, description)
    return found


def _on_boundary(estimator: Any, description: Description) -> Concerns:
    wording = description.wording
    cases = []
    for spread, owners in wording.lacking.items():
        if len(owners) > 1:
            cases.append(f"components {listed(owners)} have no {spread}")
        elif owners:
            owner = f"component {owners[0]}" if description.n_components > 1 else "it"
            owner = "y" if SHARED in owners else owner
            cases.append(f"{owner} has no {spread}")
    if not cases:
        return {}
    message = f"The fit is on a boundary: {_some(cases)}. {wording.why_lacking}"
    if "approximate" not in description.checks:
        message += (
            " A spread on the boundary has no Louis standard error; its profile interval, which "
            "needs the training rows, says how large it could be."
        )
    n_singular = sum(map(len, wording.lacking.values()))
    if n_singular >= _MANY_SINGULAR and getattr(estimator, "regularization", None) == 0:
        message = (
            f"{n_singular} of {description.n_components} components are singular, which makes a "
            f"poor density of the true values. For that, refit with regularization=4. {message}"
        )
    return {"boundary": message}


def _of_search(maxima: Arrays) -> Concerns:
    found = {}
    heights = maxima["log_likelihood"]
    gaps = heights[0] - heights[1:]
    if n_rivals := np.count_nonzero(gaps < NOTABLE_GAP):
        others = f", and {n_rivals - 1} more within {NOTABLE_GAP:g}" if n_rivals > 1 else ""
        found["rival"] = (
            f"Another maximum fits almost as well: its log-likelihood is only {gaps[0]:.2f} lower"
            f"{others}. Louis standard errors describe the best one alone; profile intervals span "
            "those that are not rejected. Compare them in local_maxima_ before you interpret the "
            "components."
        )
    if len(gaps) and maxima["count"][0] <= 1:
        found["single_start"] = (
            "Only one start reached the best maximum, so a higher one may exist. Raise n_init."
        )
    return found


def _of_bootstrap(estimator: Any) -> Concerns:
    found = {}
    stabilities = enumerate(estimator.bootstrap_stability_)
    if unstable := [f"component {k}, {value:.2f}" for k, value in stabilities if value < _STABLE]:
        found["unstable"] = (
            "Not every component keeps its rows from one bootstrap replicate to the next "
            f"(stability of {_some(unstable)}; 1 is stable). Do not take one below {_STABLE} for "
            "a population of its own without other evidence."
        )
    shares = estimator.bootstrap_solutions_["share"]
    if len(shares) > 1 and shares[0] < _USUAL_SHARE:
        found["solutions"] = (
            f"The bootstrap replicates fall into {len(shares)} different solutions; the two "
            f"commonest take {shares[0]:.0%} and {shares[1]:.0%}. The data do not settle which is "
            "right, and the bootstrap standard errors span them all. See bootstrap_solutions_."
        )
    return found


def _disagreement(estimator: Any, description: Description) -> Concerns:
    n_replicates = len(estimator.bootstrap_labels_)
    if n_replicates < 2 or not hasattr(estimator, "standard_errors_"):
        return {}
    # The log of a standard deviation of R replicates has a standard error of 1 / sqrt(2 (R - 1)).
    limit = np.log(_ERROR_RATIO) + np.sqrt(2 / (n_replicates - 1))
    distances = {}
    for entry in description.entries:
        louis = entry.of(estimator.standard_errors_)
        bootstrap = entry.of(estimator.bootstrap_standard_errors_)
        if louis > 0 and bootstrap > 0 and (distance := abs(np.log(bootstrap / louis))) > limit:
            distances[f"{bootstrap / louis:.1f} for {entry}"] = distance
    if not distances:
        return {}
    cases = _some(sorted(distances, key=distances.__getitem__, reverse=True))
    return {
        "disagreement": f"Bootstrap and Louis standard errors disagree. Their ratio is {cases}. "
        "The likelihood is far from quadratic or the model does not fit, so trust the larger error."
    }
