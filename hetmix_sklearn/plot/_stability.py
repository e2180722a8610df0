"""How well the data settle the components: their number, and their replicates."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from sklearn.frozen import FrozenEstimator

from .._engine.core.table import SHARED
from .._estimator.inspection import describe, with_derived
from .._estimator.n_components import Selection, select_n_components
from .._estimator.report import std_label
from .._typing import Array, Arrays
from ._display import AxisLabels, Display
from ._inputs import fitted_mixture
from ._marks import GREY, MOST_KEYS, colour, component_keys, halo, ink, key, marker

_MARKERS = {"bic": "o", "aic": "s", "icl": "^"}


class SelectionDisplay(Display):
    """The criterion against the number of components.

    Information criteria are drawn as differences from their lowest value, on a scale that is
    linear up to 10 and logarithmic above. The bootstrap test is drawn as its p-values. A candidate
    that collapsed has no point, and one that was only screened may lie somewhat too high.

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
            As for `select_n_components`, which needs ``n_components``. It fits clones, also of a
            frozen estimator.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : SelectionDisplay
        """
        if isinstance(estimator, FrozenEstimator):
            estimator = estimator.estimator
        return cls.from_selection(select_n_components(estimator, X, y, **keywords), ax=ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        table = self.table
        candidates = table["n_components"]
        unfinished = ~(table["converged"] | table.get("screened", False))
        faults = np.select([table["collapsed"], unfinished], ["\ncollapsed", "\nunfinished"], "")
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


class BootstrapDisplay(Display):
    """The bootstrap replicates of two parameters, and the solutions that they belong to.

    One cloud for each component is a stable fit. If there are several solutions, each has its
    number at the middle of its clouds, and the replicates of all but the commonest are hollow.

    Attributes
    ----------
    replicates : ndarray of shape (n_replicates, K, 2)
    labels : ndarray of shape (n_replicates,)
        The solution of each replicate.
    solutions : ndarray of shape (n_solutions, K, 2)
        Commonest first. The first ten are drawn.
    shares : ndarray of shape (n_solutions,)
    estimates : ndarray of shape (K, 2)
    weights, stability : ndarrays of shape (K,)
    names : tuple of two str
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    replicates: Array
    labels: Array
    solutions: Array
    shares: Array
    estimates: Array
    weights: Array
    stability: Array
    names: AxisLabels

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, parameters: Sequence[str] | None = None, ax: Axes | None = None
    ) -> Self:
        """Draw the replicates of a fit with ``n_bootstrap`` above 0.

        Parameters
        ----------
        estimator : HeteroscedasticGaussianMixture, RegressionMixture, or a Pipeline
        parameters : pair of str, default=None
            Named as in ``summary``, such as ``("mean[x0]", "weight")``. If None, the first two
            after the weight.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : BootstrapDisplay
        """
        mixture = fitted_mixture(estimator)[0]
        if not len(getattr(mixture, "bootstrap_labels_", ())):
            raise ValueError(
                "estimator has no bootstrap replicates. Fit it with n_bootstrap=200, say, or with "
                "fewer components if all failed."
            )
        description = describe(mixture)
        entries = description.entries
        labels = list(dict.fromkeys(entry.label for entry in entries))
        known = list(map(std_label, labels))
        if parameters is None:
            parameters = (sorted(labels, key="weight".__eq__) * 2)[:2]
        if len(parameters) != 2 or not set(parameters) <= {*known, *labels}:
            raise ValueError(f"parameters must be two of {known}, got {parameters!r}.")
        names = parameters[0], parameters[1]

        def points(arrays: Arrays) -> Array:
            """The two parameters (..., K, 2), with NaN where a component lacks one."""
            found = np.full((*entries[0].of(arrays).shape, description.n_components, 2), np.nan)
            for entry, (axis, name) in product(entries, enumerate(names)):
                if name in (entry.label, std_label(entry.label)):
                    owners = slice(None) if entry.owner == SHARED else [entry.owner]
                    values = entry.of(arrays)[..., None]
                    found[..., owners, axis] = values if name == entry.label else np.sqrt(values)
            return found

        solutions = with_derived(mixture, mixture.bootstrap_solutions_)
        return cls(
            replicates=points(mixture.bootstrap_samples_),
            labels=mixture.bootstrap_labels_,
            solutions=points(solutions),
            shares=solutions["share"],
            estimates=points(description.estimates),
            weights=getattr(mixture, "weights_", np.ones(1)),
            stability=mixture.bootstrap_stability_,
            names=names,
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        usual = self.labels == 0
        for k, cloud in enumerate(self.replicates.swapaxes(0, 1)):
            draw = partial(ax.plot, color=colour(k), marker=marker(k), ms=3.5, ls="")
            draw(*cloud[usual].T, alpha=0.6, mew=0)
            draw(*cloud[~usual].T, alpha=0.8, mew=0.6, mfc="none")
        notes = [f", stability {stability:.2f}" for stability in self.stability]
        component_keys(ax, self.weights, curves=False, notes=notes)
        ax.plot(*self.estimates.T, "+", color=ink(), ms=7, mew=0.9, zorder=4, label="the fit")
        solution_key = partial(key, ax, color=GREY, marker="o", ms=4, mfc="none")
        for s, share in enumerate(self.shares[:MOST_KEYS]):
            solution_key(f"solution {s}: {share:.0%} of replicates", mfc="none" if s else GREY)
            for point in self.solutions[s] if len(self.shares) > 1 else ():
                ax.annotate(
                    str(s), point, (4, 4), textcoords="offset points", path_effects=halo(ax)
                )
        if (rare := self.labels >= MOST_KEYS).any():
            solution_key(f"other solutions: {rare.mean():.0%}")
        return self.names
