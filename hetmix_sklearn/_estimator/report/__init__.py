"""The summary of a fit, from an estimator's public attributes and its `Description`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter
from typing import Any

import numpy as np

from ..._engine.core.table import SHARED
from ..._saving import SavedByName
from ..._typing import Array, Arrays
from .concerns import Description, Intervals, concerns
from .page import LABELS, Page, latex_table
from .phrases import counted, p_text, q_phrase, written

_ERRORS = {
    "standard_error": "Louis SE",
    "robust_standard_error": "robust SE",
    "bootstrap_standard_error": "bootstrap SE",
}
_WIDENINGS = {
    "scatter": (
        "They are widened up to {:.1f} times to follow the robust SE, because the rows scatter "
        "more than the model allows; robust=False does not widen them."
    ),
    "mswd": (
        "They are widened {:.1f} times, by the root of the MSWD and Student's t, because the rows "
        "scatter more than the model allows."
    ),
    "sampling": "They and the robust SE allow for the sampling weights.",
    "asked": "They follow the robust SE.",
}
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
        component's ``"stability"``. Coefficients, and the pooled mean of a meta-analysis, have the
        ``"p_value"`` of 0. Spreads are standard deviations. If the intervals follow the sandwich,
        also ``"robust_standard_error"``. `ErrorsInVariablesRegression` adds the ``"uncorrected"``
        coefficients, of a regression that ignores the errors of X. With profile intervals, a
        covariance that is singular along a combination of features has a row
        ``"std[vanished direction]"``.
    level : float
    method : {"profile", "wald", "bootstrap"} or None
        How the intervals were found. None if there are none.
    concerns : dict of str
        A message for each concern, by name: those of ``diagnostics_``, then ``"sharp_edge"``,
        ``"excess_scatter"``, ``"errors_follow_values"``, ``"errors_too_large"``, ``"misfit"``,
        ``"approximate"``, ``"few_rows"``, ``"one_row"``, ``"boundary"``, ``"rival"``,
        ``"single_start"``, ``"unstable"``, ``"solutions"`` and ``"disagreement"``. Empty when none
        was found.
    widening : str or None
        If the intervals follow the sandwich, a sentence that says so, and why.
    printed : boolean array of shape (n_rows,), or None for all
        The rows that are shown: those that ``parameters`` asked for. ``table`` has the others too,
        without intervals.
    """

    title: str
    facts: dict[str, str]
    table: Arrays
    level: float
    method: str | None
    concerns: dict[str, str]
    widening: str | None = None
    printed: Array | None = None

    def to_frame(self) -> Any:
        """``table`` as a `pandas.DataFrame`, indexed by component and parameter."""
        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError(
                'to_frame needs pandas: pip install ".[pandas]" in the source directory. The '
                "attribute table holds the same columns as arrays."
            ) from error
        return pd.DataFrame(self.table).set_index(LABELS)

    def to_latex(
        self,
        *,
        caption: str | None = None,
        label: str | None = None,
        parameters: Sequence[str] | Mapping[str, str] | None = None,
        longtable: bool = False,
    ) -> str:
        r"""The table as LaTeX, for a paper. It needs no LaTeX package, and names stay text.

        A note under the table gives the fit's statistics and the kind of interval. The concerns
        come first, as comments that are not printed.

        Parameters
        ----------
        caption : str, default=None
            In LaTeX. If None, the title.
        label : str, default=None
            The key for ``\ref``.
        parameters : list of str, or dict, default=None
            The rows to keep, named as in the table. A dict also gives the LaTeX to print for each,
            as in ``{"mean[parallax]": r"$\varpi$ (mas)"}``.
        longtable : bool, default=False
            Let the table run over several pages. That needs ``\usepackage{longtable}``.

        Returns
        -------
        source : str
        """
        printed = self.printed
        if parameters is not None:
            known = list(dict.fromkeys(self.table["parameter"]))
            chosen = [parameters] if isinstance(parameters, str) else list(parameters)
            if not chosen or not set(chosen) <= set(known):
                raise ValueError(f"parameters must be some of {known}, got {parameters!r}.")
            printed = np.isin(self.table["parameter"], chosen)
        symbols = parameters if isinstance(parameters, Mapping) else {}
        return latex_table(_page(self, printed, for_paper=True), caption, label, symbols, longtable)

    def __repr__(self) -> str:
        return _page(self, self.printed).text()

    def _repr_html_(self) -> str:
        return _page(self, self.printed).html()


def _page(summary: Summary, printed: Array | None, for_paper: bool = False) -> Page:
    """Write the ``printed`` rows out. A paper's readers get no advice, and no "Louis"."""
    kept = ... if printed is None else printed
    table = {name: column[kept] for name, column in summary.table.items()}
    percent = f"{100 * summary.level:g}%"
    headings = dict(
        estimate="estimate",
        **_ERRORS,
        low=f"{percent} low",
        high=f"{percent} high",
        p_value="p",
        uncorrected="uncorrected",
    )
    if for_paper:
        headings["standard_error"] = "SE"
    if summary.widening == _WIDENINGS["sampling"]:
        del headings["standard_error"]  # which then repeats the robust one
    headings = {name: heading for name, heading in headings.items() if name in table}
    several = not set(summary.table["component"]) <= {0, "all"}
    with_stability = several and "stability" in table
    rows = []
    for i, (previous, component) in enumerate(pairwise([None, *table["component"]])):
        numbers = {name: float(table[name][i]) for name in headings}
        label = str(component) if several and component != previous else ""
        row = [label, table["parameter"][i], *_cells(numbers)]
        if with_stability:
            stability = table["stability"][i]
            row.append(f"{stability:.2f}" if label and not np.isnan(stability) else "")
        rows.append(row)
    header = [*LABELS, *headings.values(), *["stability"] * with_stability]
    legend = _legend(summary, any("n/a" in row[2:] for row in rows), for_paper)
    return Page(summary.title, summary.facts, header, rows, legend, list(summary.concerns.values()))


def _legend(summary: Summary, has_gaps: bool, for_paper: bool) -> str:
    """The note under the table, on the kind of its intervals."""
    if summary.method is None:
        return "" if for_paper else "No intervals: this model has no Louis standard errors."
    legend = f"Intervals: {_METHODS[summary.method]}."
    if summary.widening:
        legend += f" {summary.widening}"
    if summary.method == "wald" and not for_paper:
        legend += " Pass the training rows for profile intervals, which cover better."
    return legend + " n/a: on a boundary, not determined by the data, or not asked for." * has_gaps


def _cells(numbers: dict[str, float]) -> list[str]:
    """One parameter's numbers, all to the precision of its smallest error."""
    if numbers.get("standard_error", numbers.get("robust_standard_error")) == 0:
        return [f"{numbers['estimate'] + 0.0:.12g}", "fixed", *[""] * (len(numbers) - 2)]
    errors = [numbers[name] for name in _ERRORS if numbers.get(name, 0) > 0]
    error = min(errors, default=(numbers.get("high", 0) - numbers.get("low", 0)) / 4)
    cells = {name: written(number, error) for name, number in numbers.items()}
    if "p_value" in numbers:
        cells["p_value"] = p_text(numbers["p_value"])
    # These two apply to coefficients alone, so a gap in them needs no explanation.
    cells |= {name: "" for name in ("p_value", "uncorrected") if np.isnan(numbers.get(name, 0))}
    return list(cells.values())


def summarise(
    estimator: Any,
    description: Description,
    intervals: Intervals | None,
    asked: Arrays,
    level: float,
) -> Summary:
    """Put the summary together. ``intervals`` is None for a fit without standard errors.

    ``asked`` holds the masks of the estimates to print.
    """
    intervals = intervals or Intervals(None, {}, None, None, {})
    size = f"{description.n_components:,} components, " * (description.n_components > 1)
    widening = intervals.widening
    table = _table(estimator, description, intervals, asked)
    # A vanished direction has NaN here, and so is printed.
    printed = table.pop("asked", np.zeros(1)) != 0
    return Summary(
        title=f"{type(estimator).__name__}: {size}{description.wording.model}",
        facts=_facts(estimator, description),
        table=table,
        level=level,
        method=intervals.method,
        concerns=concerns(estimator, description),
        widening=_WIDENINGS[widening.reason].format(widening.factor) if widening else None,
        printed=printed if printed.any() else None,
    )


def effects(estimator: Any, description: Description) -> list[str]:
    """The keys of the estimates for which 0 means no effect: in a regression or a meta-analysis."""
    keys = {entry.key for entry in description.entries}
    is_pooled = not hasattr(estimator, "coef_") and estimator.heterogeneity_ is not None
    return [k for k in keys if k.endswith(("intercept", "coef")) or (is_pooled and k == "means")]


def std_label(label: str) -> str:
    """The name of an estimate in a summary, which gives a variance as its root."""
    return re.sub(" variance$", " std", label)


def _as_root(line: dict[str, Any]) -> dict[str, Any]:
    """The numbers of a variance as those of a standard deviation, by the delta method."""
    twice_root = 2 * np.sqrt(line["estimate"]) or np.nan
    return {
        name: number / twice_root if name in _ERRORS else np.sqrt(number)
        for name, number in line.items()
    }


def _table(estimator: Any, description: Description, intervals: Intervals, asked: Arrays) -> Arrays:
    """The columns of `Summary.table`, and one that tells which rows were "asked" for."""
    columns = dict(
        estimate=description.estimates,
        uncorrected=description.uncorrected,
        standard_error=getattr(estimator, "standard_errors_", None),
        robust_standard_error=intervals.robust_errors,
        bootstrap_standard_error=getattr(estimator, "bootstrap_standard_errors_", None),
        low={key: ends[..., 0] for key, ends in intervals.ends.items()},
        high={key: ends[..., 1] for key, ends in intervals.ends.items()},
        p_value=intervals.p_values,
        asked=asked,
    )
    given = {name: arrays for name, arrays in columns.items() if arrays}
    rows = []
    for owner, entries in groupby(description.entries, attrgetter("owner")):
        for entry in entries:
            line = {name: entry.of(arrays) for name, arrays in given.items() if entry.key in arrays}
            label = std_label(entry.label)
            rows.append((owner, label, line if label == entry.label else _as_root(line)))
        if owner in intervals.vanished:
            line = dict(estimate=0, low=0, high=intervals.vanished[owner])
            rows.append((owner, "std[vanished direction]", line))
    owners, labels, lines = zip(*rows, strict=True)
    table = dict(
        component=np.array(["all" if k == SHARED else k for k in owners], object),
        parameter=np.array(labels, object),
    )
    for name in given:
        if any(name in line for line in lines):
            table[name] = np.array([line.get(name, np.nan) for line in lines], float)
    if hasattr(estimator, "bootstrap_stability_"):
        # SHARED is -1, and so takes the NaN.
        table["stability"] = np.append(estimator.bootstrap_stability_, np.nan).take(owners)
    return table


_OF_LAWS = {
    "asymmetric errors": "asymmetric",
    "log": "those of the values as given, while the estimates are of their logarithm",
    "Poisson counts": "those of Poisson counts, while the estimates are of the log rate",
    "binomial counts": "those of binomial counts, while the estimates are of the log-odds",
    "dof": "themselves estimated, and pooled",
    "error_tails": "Student's",
}


def _facts(estimator: Any, description: Description) -> dict[str, str]:
    """The lines above the table. A model that was derived from another fit has only one."""
    rows = f"{estimator.n_samples_:,.10g}"
    if description.sampling:
        rows = f"{estimator.n_samples_:,.1f} in effect, under sampling weights"
    if np.isnan(estimator.n_samples_):
        return {"Parameters": "given, and not fitted"}
    if not hasattr(estimator, "local_maxima_"):
        return {"Conditional": f"on one object's measurements, from a fit to {rows} rows"}
    if description.with_errors:
        rows += f", {description.wording.known_errors}"
    if description.laws:
        rows = rows.replace("known errors", "errors")
    deviance = -2 * estimator.log_likelihood_
    n_parameters = estimator.n_parameters_
    slivers = 2 * estimator.sliver_gain_
    bic = deviance + slivers + n_parameters * np.log(estimator.n_samples_)
    charge = f", of which {slivers:.2f} for slivers" if slivers else ""
    counts = estimator.local_maxima_["count"]
    facts = {
        "Rows": rows,
        "Log-likelihood": (
            f"{estimator.log_likelihood_:.2f}, with {counted(n_parameters, 'free parameter')}"
        ),
        "AIC, BIC": f"{deviance + 2 * n_parameters:.2f}, {bic:.2f}{charge}",
    }
    if description.laws:
        facts["Errors"] = "; ".join(_OF_LAWS.get(law, law) for law in description.laws)
    if description.reml:
        facts["Estimation"] = "REML; the log-likelihood is the ordinary one, at these estimates"
    if (found := estimator.heterogeneity_) and found["dof"] > 0:
        share = "" if description.is_line else f"I² = {found['I2']:.1%}, "
        facts["Heterogeneity"] = f"{share}MSWD = {found['mswd']:.2f}; {q_phrase(found)}"
    if description.n_components > 1 or "background_weight" in description.estimates:
        facts["Search"] = (
            f"{counted(int(counts[0]), 'start')} reached this maximum, and {counts[1:].sum()} "
            "a lower one"
            if estimator.converged_
            else "no start converged to this fit"
        )
    if hasattr(estimator, "bootstrap_n_failed_"):
        n_failed = estimator.bootstrap_n_failed_
        total = len(estimator.bootstrap_labels_) + n_failed
        replicates = counted(total, f"{description.bootstrap} replicate")
        facts["Bootstrap"] = f"{replicates}, of which {n_failed} failed"
    return facts
