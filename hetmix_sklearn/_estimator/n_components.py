"""The choice of the number of components."""

import warnings
from collections.abc import Iterable
from copy import copy
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
from sklearn.base import clone

from .._data.meta_estimators import fit_recorded, last_step, with_last_step
from .._engine.execution import progress
from .._engine.search.effort import (
    CANDIDATES_KEPT,
    FEW_COMPONENTS,
    MANY_STARTS,
    ROUGH_TOL,
    TOL,
    TRIAL_STEPS,
)
from .._inference.replicates import likelihood_ratio_test
from .._saving import SavedByName
from .._typing import Array, Arrays
from . import diagnostics, settings
from .base import BaseMixture
from .diagnostics import NOTABLE_GAP
from .fitting import n_starts
from .report.phrases import listed

_CRITERIA = ("bic", "aic", "icl", "bootstrap_lrt")
_COLUMNS_OF_THE_TEST = ("statistic", "p_value", "n_failed")
# The modules to which a candidate's own warnings are attributed.
_CALLERS_OF_FIT = f"{__name__}|{fit_recorded.__module__}"


@dataclass(frozen=True, repr=False)
class Selection(SavedByName):
    """The result of `select_n_components`. It prints as a table.

    Attributes
    ----------
    best_n_components : int
    best_estimator : estimator
        Fitted with that many components.
    table : dict of arrays
        A row for each candidate, in ascending order: ``"n_components"``, ``"log_likelihood"``,
        ``"n_parameters"``, ``"aic"``, ``"bic"``, ``"icl"``, ``"converged"``, ``"collapsed"`` and
        ``"screened"``. A screened candidate was too far behind after a short search to be
        finished, so a full fit would give it somewhat lower criteria.
        The bootstrap test adds the ``"statistic"``, ``"p_value"`` and ``"n_failed"`` replicates
        of each candidate against the next, NaN where no test was needed.
    criterion : str
    """

    best_n_components: int
    best_estimator: Any
    table: Arrays
    criterion: str

    def __repr__(self) -> str:
        columns = []
        for name, column in self.table.items():
            pattern = "{:.3f}" if column.dtype.kind == "f" else "{}"
            cells = [name, *map(pattern.format, column)]
            columns.append([cell.rjust(max(map(len, cells))) for cell in cells])
        lines = map("  ".join, zip(*columns, strict=True))
        verdict = f"Best by {self.criterion}: {self.best_n_components}"
        if self.best_n_components == self.table["n_components"][-1]:
            verdict += ", the largest candidate; more may be better still"
        return "\n".join([*lines, verdict])


class _Effort(IntEnum):
    """How far a candidate's search goes: a few short runs, moves from the best too, or all."""

    STARTS = 0
    MOVES = 1
    FULL = 2


def _candidate(template: Any, n_components: int, effort: _Effort) -> Any:
    """A clone with so many components, whose fit is cut short unless the effort is full."""
    mixture = clone(template).set_params(n_components=n_components)
    if effort < _Effort.FULL:
        mixture._is_screened = True
        mixture.set_params(
            n_init=2 * MANY_STARTS if effort == _Effort.MOVES else CANDIDATES_KEPT,
            max_iter=TRIAL_STEPS,
            tol=ROUGH_TOL,
            compute_standard_errors=False,
            n_bootstrap=0,
        )
    return mixture


def _row(X: Any, y: Any, keywords: Any, mixture: Any) -> dict[str, Any]:
    """The line of the table for a fitted candidate."""
    return {
        "n_components": mixture.n_components,
        "log_likelihood": mixture.log_likelihood_,
        "n_parameters": mixture.n_parameters_,
        **mixture._criteria(X, y, **keywords),
        "converged": mixture.converged_,
        "collapsed": "collapse" in mixture.diagnostics_,
        "screened": mixture._is_screened,
    }


def _deserved(table: Arrays, criterion: str, efforts: Array, shortfalls: Array) -> Array:
    """The effort that each candidate deserves, as the table stands.

    A longer search may find as much as it has ever added to one of the same effort, which are the
    ``shortfalls``; and before the moves, also what chance gives to one component. A candidate that
    this would put near the best goes a step further. So does one that collapsed, of which nothing
    is known. The neighbours of the best get the moves, which find a population that fresh starts
    miss.
    """
    values = np.where(table["collapsed"], np.inf, table[criterion])
    by_chance = table["n_parameters"] / table["n_components"] * (efforts == _Effort.STARTS)
    # Another maximum may have any entropy, so only the BIC bounds the ICL.
    bounds = table["aic" if criterion == "aic" else "bic"]
    could_win = bounds - 2 * (by_chance + shortfalls[efforts] + NOTABLE_GAP) < values.min()
    distances = abs(np.arange(len(values)) - values.argmin())
    return np.select(
        [distances == 0, could_win | table["collapsed"], distances == 1],
        [_Effort.FULL, np.minimum(efforts + 1, _Effort.FULL), _Effort.MOVES],
    )


def _compared(
    template: Any,
    mixtures: list[Any],
    efforts: Array,
    criterion: str,
    X: Any,
    y: Any,
    keywords: dict[str, Any],
) -> Arrays:
    """The table of fitted mixtures. Each that deserves more effort is replaced, the best first.

    Full fits come last, when the fewest candidates can still win.
    """
    row = partial(_row, X, y, keywords)
    rows = list(map(row, mixtures))
    shortfalls = np.zeros(len(_Effort))
    while True:
        table = {name: np.array([each[name] for each in rows]) for name in rows[0]}
        if not table["screened"].any():
            return table
        deserved = _deserved(table, criterion, efforts, shortfalls)
        if not (due := np.flatnonzero(efforts < deserved)).size:
            return table
        i = due[np.lexsort([table[criterion][due], deserved[due]])[0]]
        before = efforts[i]
        efforts[i] = deserved[i]
        mixtures[i] = _candidate(template, mixtures[i].n_components, efforts[i])
        rows[i] = row(mixtures[i].fit(X, y, **keywords))
        if not rows[i]["collapsed"]:
            gain = rows[i]["log_likelihood"] - table["log_likelihood"][i]
            shortfalls[before] = max(shortfalls[before], gain)


def select_n_components(
    estimator: Any,
    X: Any,
    y: Any = None,
    *,
    n_components: Iterable[int],
    criterion: str = "bic",
    level: float = 0.05,
    n_bootstrap: int = 199,
    **fit_params: Any,
) -> Selection:
    """Fit each candidate number of components, and choose one.

    With ``n_init="auto"`` and an information criterion, candidates of up to ten components are
    first screened by a short search. Only those that could then win get a full fit, as the chosen
    one always does. With a number for ``n_init``, all get that many starts.

    A candidate that collapsed is passed over, with a warning. The other warnings are the chosen
    fit's.

    Parameters
    ----------
    estimator : one of this package's mixtures or regressions, or a Pipeline that ends in one
        It is cloned. Its ``random_state``, ``n_jobs`` and ``verbose`` also serve the test.
    X : array-like of shape (n, d), Measurements, or None
    y : array-like of shape (n,) or Measurements, default=None
    n_components : iterable of int
        The candidates, in any order.
    criterion : {"bic", "aic", "icl", "bootstrap_lrt"}, default="bic"
        The parametric bootstrap likelihood-ratio test goes up from the smallest candidate, and
        stops at the first that is not rejected in favour of the next.
    level : float, default=0.05
        The significance level of each test.
    n_bootstrap : int, default=199
        The replicates of each test.
    **fit_params
        Passed to ``fit``, such as ``sample_error_var``.

    Returns
    -------
    selection : Selection
        With ``best_n_components``, ``best_estimator`` and ``table``.
    """
    settings.check_choice("criterion", criterion, _CRITERIA)
    settings.check_level(level)
    settings.check_integer("n_bootstrap", n_bootstrap, 1)
    if criterion == "bootstrap_lrt" and (n_bootstrap + 1) * level < 1 - 1e-9:
        raise ValueError(f"n_bootstrap={n_bootstrap} is too few to ever reject at level={level}.")
    template, _ = last_step(estimator)
    if not isinstance(template, BaseMixture):
        raise ValueError(
            "estimator must be a mixture or a regression of hetmix_sklearn, or a Pipeline that "
            f"ends in one, got {estimator!r}."
        )
    candidates = list(n_components) if isinstance(n_components, Iterable) else []
    if not candidates:
        raise ValueError(
            f"n_components must list candidates, such as range(1, 6), got {n_components!r}."
        )
    for candidate in candidates:
        settings.check_integer("Each of n_components", candidate, 1)
    candidates = sorted(set(map(int, candidates)))

    given = {name: getattr(template, name) for name in ("tol", "n_init")}
    template = clone(template)
    if criterion == "bootstrap_lrt":
        # The data must get the search and the exact maxima that the replicates get.
        tol = TOL if template.tol == "auto" else template.tol
        template.set_params(tol=tol, n_init=n_starts(template))
    # A short search says little about many components.
    is_screened = (np.array(candidates) <= FEW_COMPONENTS) & (template.n_init == "auto")
    efforts = np.where(is_screened, _Effort.STARTS, _Effort.FULL)
    mixtures = list(map(partial(_candidate, template), candidates, efforts))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning, module=_CALLERS_OF_FIT)
        # The steps before the mixture are fitted once, so all candidates see the same rows.
        fitted, X, y, keywords = fit_recorded(estimator, mixtures[0], X, y, fit_params)
        for mixture in mixtures[1:]:
            mixture.fit(X, y, **keywords)
        table = _compared(template, mixtures, efforts, criterion, X, y, keywords)
    collapsed = table["collapsed"]
    proper = np.flatnonzero(~collapsed).tolist() or [0]
    if criterion != "bootstrap_lrt":
        best = min(proper, key=lambda i: table[criterion][i])
    else:
        table |= {name: np.full(len(mixtures), np.nan) for name in _COLUMNS_OF_THE_TEST}
        best = proper[0]
        seed = settings.draw_seed(mixtures[0].random_state)
        for smaller, larger in pairwise(proper):
            null = mixtures[smaller]
            rival = mixtures[larger]
            statistic = max(2 * (rival.log_likelihood_ - null.log_likelihood_), 0)
            table["statistic"][smaller] = statistic
            # Both models are to see the replicates alike, with the background of the null.
            with_more = copy(rival)
            with_more._state = null._state
            with progress.shown(null.verbose):
                table["p_value"][smaller], table["n_failed"][smaller] = likelihood_ratio_test(
                    null._restored(null._training(X, y, **keywords)()),
                    with_more._training(X, y, **keywords)().model,
                    statistic,
                    n_replicates=n_bootstrap,
                    n_init=n_starts(null),
                    seed=(seed, 2, smaller),
                    n_jobs=null.n_jobs,
                )
            if table["p_value"][smaller] > level:
                break
            best = larger
    if collapsed.any() and not collapsed.all():
        passed_over = table["n_components"][collapsed]
        reason = mixtures[collapsed.argmax()].diagnostics_["collapse"]
        message = f"n_components={listed(passed_over)} could not be compared. {reason}"
        diagnostics.warn({"collapse": message}, stacklevel=2)
    diagnostics.warn(mixtures[best].diagnostics_, stacklevel=2)
    return Selection(
        candidates[best],
        with_last_step(fitted, mixtures[best].set_params(**given)),
        table,
        criterion,
    )
