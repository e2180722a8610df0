"""`Summary`, and how it is gathered from a fit."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .._core.table import SHARED
from .._saving import SavedByName
from .._typing import Array, Arrays
from .concerns import concerns
from .description import Description
from .digits import written
from .page import Page
from .phrases import counted

_ERRORS = {"standard_error": "Louis SE", "bootstrap_standard_error": "bootstrap SE"}
_METHODS = {"profile": "profile-likelihood", "wald": "Wald", "bootstrap": "bootstrap percentile"}


@dataclass(frozen=True, repr=False, eq=False)
class Summary(SavedByName):
    """The estimates of a fit, their uncertainty, and what should worry their reader.

    It prints as aligned text and shows as HTML in a notebook. Numbers are shown down to the second
    digit of their standard error; ``table`` and `to_frame` hold them in full.

    Attributes
    ----------
    title : str
    facts : dict of str
        The fit statistics, as they are shown.
    table : dict of arrays of shape (n_rows,)
        A row for each distinct parameter: ``"component"`` (``"all"`` if shared), ``"parameter"``
        and ``"estimate"``. Where the fit has them, also ``"standard_error"`` (Louis),
        ``"bootstrap_standard_error"``, the interval's ``"low"`` and ``"high"``, and the
        component's ``"stability"``.
    level : float
    method : {"profile", "wald", "bootstrap"} or None
        How the intervals were found. None if there are none.
    concerns : dict of str
        A message for each concern, by name: those of ``diagnostics_``, then ``"one_row"``,
        ``"boundary"``, ``"rival"``, ``"single_start"``, ``"unstable"``, ``"solutions"`` and
        ``"disagreement"``. Empty when none was found.
    """

    title: str
    facts: dict[str, str]
    table: Arrays
    level: float
    method: str | None
    concerns: dict[str, str]

    def to_frame(self) -> Any:
        """``table`` as a `pandas.DataFrame`, indexed by component and parameter."""
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                'to_frame needs pandas: pip install ".[pandas]" in the source directory. The '
                "attribute table holds the same columns as arrays."
            ) from error
        return pd.DataFrame(self.table).set_index(["component", "parameter"])

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def _page(self) -> Page:
        table = self.table
        headings = {"estimate": "estimate"} | _ERRORS
        headings |= {end: f"{100 * self.level:g}% {end}" for end in ("low", "high")}
        headings = {name: heading for name, heading in headings.items() if name in table}
        rows = []
        for i, component in enumerate(table["component"]):
            numbers = {name: float(table[name][i]) for name in headings}
            is_first = i == 0 or component != table["component"][i - 1]
            row = [str(component) * is_first, table["parameter"][i], *_cells(numbers)]
            if "stability" in table:
                stability = table["stability"][i]
                row.append(f"{stability:.2f}" if is_first and not np.isnan(stability) else "")
            rows.append(row)
        header = ["component", "parameter", *headings.values()]
        header += ["stability"] * ("stability" in table)
        legend = self._legend(any("n/a" in row[2:] for row in rows))
        return Page(self.title, self.facts, header, rows, legend, list(self.concerns.values()))

    def _legend(self, has_gaps: bool) -> str:
        if self.method is None:
            return "No intervals: this model has no Louis standard errors."
        legend = f"Intervals: {_METHODS[self.method]}."
        if self.method == "wald":
            legend += " Pass the training rows for profile intervals, which cover better."
        return legend + " n/a: on a boundary, or not determined by the data." * has_gaps


def _cells(numbers: dict[str, float]) -> list[str]:
    """One parameter's numbers, all to the precision of its smallest error."""
    if numbers.get("standard_error") == 0:
        return [f"{numbers['estimate'] + 0.0:.12g}", "fixed", *[""] * (len(numbers) - 2)]
    errors = [numbers[name] for name in _ERRORS if numbers.get(name, 0) > 0]
    error = min(errors, default=(numbers.get("high", 0) - numbers.get("low", 0)) / 4)
    return [written(number, error) for number in numbers.values()]


def summarise(
    estimator: Any,
    description: Description,
    training: tuple[Any, ...],
    keywords: dict[str, Any],
    level: float,
    method: str | None,
) -> Summary:
    """The summary of a fitted estimator, for the arguments of its ``summary``."""
    rows = *training[:2], keywords.get("X"), keywords.get("y")
    if method is None and any(argument is not None for argument in rows):
        method = "profile"
    elif method is None and hasattr(estimator, "standard_errors_"):
        method = "wald"
    listed = description.entries

    def column(arrays: Arrays) -> Array:
        return np.array([parameter.of(arrays) for parameter in listed], dtype=float)

    owners = [parameter.owner for parameter in listed]
    table = {
        "component": np.array(["all" if k == SHARED else k for k in owners], dtype=object),
        "parameter": np.array([parameter.label for parameter in listed], dtype=object),
        "estimate": column(description.estimates),
    }
    for name in _ERRORS:
        if hasattr(estimator, f"{name}s_"):
            table[name] = column(getattr(estimator, f"{name}s_"))
    if method is not None:
        found = estimator.confidence_intervals(*training, level=level, method=method, **keywords)
        for end, name in enumerate(("low", "high")):
            table[name] = column({key: ends[..., end] for key, ends in found.items()})
    if hasattr(estimator, "bootstrap_stability_"):
        stability = estimator.bootstrap_stability_
        table["stability"] = np.array([np.nan if k == SHARED else stability[k] for k in owners])
    size = counted(len(estimator.weights_), "component")
    title = f"{type(estimator).__name__}: {size}, {description.wording.model}"
    facts = _facts(estimator, description)
    return Summary(title, facts, table, level, method, concerns(estimator, description))


def _facts(estimator: Any, description: Description) -> dict[str, str]:
    rows = f"{estimator.n_samples_:,.10g}"
    if not hasattr(estimator, "local_maxima_"):
        return {"Conditional": f"on one object's measurements, from a fit to {rows} rows"}
    if description.with_errors:
        rows += f", {description.wording.known_errors}"
    deviance, n_parameters = -2 * estimator.log_likelihood_, estimator.n_parameters_
    bic = deviance + 2 * estimator.sliver_gain_ + n_parameters * np.log(estimator.n_samples_)
    slivers = 2 * estimator.sliver_gain_
    charge = f", of which {slivers:.2f} for slivers" if slivers else ""
    counts = estimator.local_maxima_["count"]
    facts = {
        "Rows": rows,
        "Log-likelihood": (
            f"{estimator.log_likelihood_:.2f}, with {counted(n_parameters, 'free parameter')}"
        ),
        "AIC, BIC": f"{deviance + 2 * n_parameters:.2f}, {bic:.2f}{charge}",
        "Search": (
            f"{counted(int(counts[0]), 'start')} reached this maximum, and {counts[1:].sum()} "
            "a lower one"
            if estimator.converged_
            else "no start converged to this fit"
        ),
    }
    if hasattr(estimator, "bootstrap_n_failed_"):
        n_failed = estimator.bootstrap_n_failed_
        total = len(estimator.bootstrap_labels_) + n_failed
        replicates = counted(total, f"{description.bootstrap} replicate")
        facts["Bootstrap"] = f"{replicates}, of which {n_failed} failed"
    return facts
