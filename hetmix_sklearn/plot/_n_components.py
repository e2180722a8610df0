"""`SelectionDisplay`."""

from functools import partial
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .._estimators.n_components import Selection, select_n_components
from .._typing import Arrays
from ._display import AxisLabels, Display
from ._marks import GREY, ink

_MARKERS = {"bic": "o", "aic": "s", "icl": "^"}


class SelectionDisplay(Display):
    """The criterion against the number of components.

    Information criteria are drawn as differences from their lowest value, on a scale that is
    linear up to 10 and logarithmic above. The bootstrap test is drawn as its p-values. A candidate
    that collapsed has no point.

    Attributes
    ----------
    table : dict of arrays
    criterion : str
    best_n_components : int
        As in `Selection`.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    table: Arrays
    criterion: str
    best_n_components: int

    @classmethod
    def from_selection(cls, selection: Selection, *, ax: Axes | None = None) -> Self:
        """Draw a result of `select_n_components`.

        Parameters
        ----------
        selection : Selection
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : SelectionDisplay
        """
        return cls(
            table=selection.table,
            criterion=selection.criterion,
            best_n_components=selection.best_n_components,
        ).plot(ax)

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: Any, y: Any = None, *, ax: Axes | None = None, **keywords: Any
    ) -> Self:
        """Run `select_n_components`, and draw its result.

        Parameters
        ----------
        estimator, X, y, **keywords
            As for `select_n_components`, which needs ``n_components``.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : SelectionDisplay
        """
        return cls.from_selection(select_n_components(estimator, X, y, **keywords), ax=ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        table = self.table
        candidates = table["n_components"]
        faults = np.select(
            [table["collapsed"], ~table["converged"]], ["\ncollapsed", "\nunfinished"], ""
        )
        ax.set_xticks(candidates, [f"{k}{f}" for k, f in zip(candidates, faults, strict=True)])
        ax.set_xlim(candidates[0] - 0.4, candidates[-1] + 0.4)
        best = self.best_n_components
        ax.axvspan(best - 0.1, best + 0.1, color=GREY, alpha=0.25, lw=0, label=f"chosen: {best}")
        if self.criterion == "bootstrap_lrt":
            ax.plot(candidates, table["p_value"], "o-", color=ink(), label="bootstrap test")
            ax.set_ylim(-0.03, 1.03)
            return "number of components", "p-value against the next candidate"
        for name, symbol in _MARKERS.items():
            values = np.ma.masked_array(table[name], table["collapsed"])
            draw = partial(
                ax.plot, candidates, values - values.min(), marker=symbol, label=name.upper()
            )
            if name == self.criterion:
                draw(color=ink(), lw=2, zorder=3)
            else:
                draw(color=GREY, lw=1, ls="--", mfc="none")
        # The scale is linear up to the first power of ten.
        ax.set_yscale("symlog", linthresh=10, subs=range(2, 10))
        ax.yaxis.set_major_formatter("{x:,.0f}")
        top = max(1.5 * ax.dataLim.y1, 10)
        ax.set(yticks=[0, 5, *10 ** np.arange(1, np.log10(top) + 1)], ylim=(-0.6, top))
        return "number of components", "criterion above its lowest value"
