"""`BootstrapDisplay`."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes

from .._core.table import SHARED
from .._estimators.inspection import describe, with_derived
from .._typing import Array, Arrays
from ._display import AxisLabels, Display
from ._inputs import fitted_mixture
from ._marks import GREY, colour, component_keys, halo, ink, key, marker

# Rarer solutions share one entry, which bounds the length of the legend.
_MOST_SOLUTIONS = 4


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
        Commonest first. The first four are drawn.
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
        known = list(dict.fromkeys(entry.label for entry in description.entries))
        if parameters is None:
            parameters = (sorted(known, key="weight".__eq__) * 2)[:2]
        if len(parameters) != 2 or not set(parameters) <= set(known):
            raise ValueError(f"parameters must be two of {known}, got {parameters!r}.")
        names = parameters[0], parameters[1]

        def points(arrays: Arrays) -> Array:
            """The two parameters (..., K, 2), with NaN where a component lacks one."""
            batch = description.entries[0].of(arrays).shape
            found = np.full((*batch, description.n_components, 2), np.nan)
            for entry, axis in product(description.entries, (0, 1)):
                if entry.label == names[axis]:
                    owners = slice(None) if entry.owner == SHARED else [entry.owner]
                    found[..., owners, axis] = entry.of(arrays)[..., None]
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
        for s, share in enumerate(self.shares[:_MOST_SOLUTIONS]):
            solution_key(f"solution {s}: {share:.0%} of replicates", mfc="none" if s else GREY)
            for point in self.solutions[s] if len(self.shares) > 1 else ():
                ax.annotate(
                    str(s), point, (4, 4), textcoords="offset points", path_effects=halo(ax)
                )
        if (rare := self.labels >= _MOST_SOLUTIONS).any():
            solution_key(f"other solutions: {rare.mean():.0%}")
        return self.names
