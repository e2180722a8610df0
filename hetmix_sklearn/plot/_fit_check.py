"""`FitCheckDisplay`."""

from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from scipy.stats import kstwobign

from .. import ErrorsInVariablesRegression, MinimumAgeModel, RegressionMixture
from .._estimator.inspection import describe, places, unit_of_y
from .._estimator.settings import check_choice, check_integer, check_level
from .._inference.checks import informative
from .._typing import Array
from ._display import AxisLabels, Display
from ._inputs import MeasuredRows, fitted_mixture, read_responses, row_weights
from ._marks import GREY, ink, percent

# These are not the components' colours, because the groups are not components.
# The curves are too jagged for dashes to show, so they differ in lightness and by markers.
_STYLES = (("#56b4e9", "o"), ("#d55e00", "^"), ("#3f2a70", "s"))


class FitCheckDisplay(Display):
    """A check of the fit and of the stated errors, by the probability integral transform.

    A row's transform u is a fitted probability, under that row's own error. If all is well the
    transforms are uniform, for precise and imprecise rows alike. So the rows are split into thirds
    by their error, and each third's distribution F(u) is drawn as sqrt(n) (F(u) - u).

    With ``kind="distance"``, u is the probability of lying nearer the middle of the component than
    the row does, and a row counts in each component by its membership. A curve above the band
    means that those rows scatter less than the model says; below it, more. Standard deviations
    passed as variances push curves out of the band, because no true variance makes up for them in
    all thirds at once.

    With ``kind="value"``, u is the probability of a lower value under the whole mixture. That shows
    a wrong shape, or values that drift with their errors, but is slower to show wrong errors.

    For an `ErrorsInVariablesRegression` with a Gaussian y, the quantity is the distance from the
    line, and its error holds those of X too. Behind a limit or an error law, a value is drawn from
    the fit. Rows that have no comparable errors, such as counts or hard limits, give one curve.

    The band is Kolmogorov's, for all curves together. It is lenient on the training rows, to which
    the model was fitted, and takes the rows as independent.

    Attributes
    ----------
    transforms, shares : ndarrays of shape (n_used, K) or (n_used, 1)
        The transforms, and the share of its row that each stands for. They have one column for
        "value" or a single component.
    errors : ndarray of shape (n_used,)
        Standard deviations, as stated.
    sample_weight : ndarray of shape (n_used,)
    kind : str
    level : float
    name : str
    distances_ : ndarray of shape (n_curves,)
        Each curve's largest distance from 0, from the smallest errors to the largest. Equal errors
        stay together, so there can be fewer than three curves.
    limit_ : float
        The half-width of the band.
    ax_ : matplotlib.axes.Axes
    figure_ : matplotlib.figure.Figure
    """

    transforms: Array
    shares: Array
    errors: Array
    sample_weight: Array
    kind: str
    level: float
    name: str

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: Any,
        y: Any = None,
        *,
        sample_error_var: Any = None,
        sample_weight: Any = None,
        feature: int | str = 0,
        offset: Any = None,
        trials: Any = None,
        groups: Any = None,
        kind: str = "distance",
        component: int | None = None,
        level: float = 0.95,
        random_state: Any = None,
        ax: Axes | None = None,
    ) -> Self:
        """Check one feature of a Gaussian mixture, or the response of a regression.

        Parameters
        ----------
        estimator : any estimator of hetmix_sklearn, or a Pipeline that ends in one
        X : array-like of shape (n, d), or Measurements
        y : array-like of shape (n,) or Measurements, default=None
            For a regression.
        sample_error_var, sample_weight : default=None
            As for ``fit``.
        feature : int or str, default=0
            For a Gaussian mixture. Rows that lack it, or give it a huge error, are left out.
        offset, trials, groups : default=None
            For a regression, as for ``fit``.
        kind : {"distance", "value"}, default="distance"
        component : int, default=None
            Check this component alone, each row by its membership. Wrong errors show in a narrow
            component, and a broad one with many rows can drown that.
        level : float, default=0.95
            Of the band.
        random_state : int, RandomState or Generator, default=None
            Breaks the ties among counts, and draws values behind limits and through a selection.
            The estimator's, if None.
        ax : matplotlib.axes.Axes, default=None

        Returns
        -------
        display : FitCheckDisplay
        """
        check_choice("kind", kind, ("distance", "value"))
        check_level(level)
        mixture, inputs = fitted_mixture(estimator, X)
        keywords = {"sample_error_var": sample_error_var}
        if isinstance(mixture, ErrorsInVariablesRegression | RegressionMixture):
            keywords.update(offset=offset, trials=trials, groups=groups)
            given, measured, keywords = read_responses(mixture, inputs, y, **keywords)
            observations = given.X
        else:
            rows = MeasuredRows(estimator, X, sample_error_var, MinimumAgeModel, as_true=False)
            observations = rows.observations
            measured = rows.feature(feature)
        values, variances, drawn, transforms, shares, mixing = places(
            mixture, inputs, y, keywords, measured.column, random_state
        )
        weights = row_weights(mixture, sample_weight, observations)
        used = informative(values, np.where(weights > 0, variances, np.inf)) & measured.observed
        name = measured.name
        errors = measured.stated
        if isinstance(mixture, ErrorsInVariablesRegression):
            name += " about the line"
            errors = np.where(drawn, 0, unit_of_y(mixture) * np.sqrt(variances))
        # A drawn value without an error would pass for a precise one, and be sorted by its value.
        if not errors[drawn & used].all():
            errors = np.zeros_like(errors)
        if component is not None:
            check_integer("component", component, 0)
            if component > (last := describe(mixture).n_components - 1):
                raise ValueError(f"component must be from 0 to {last}, or None; got {component}.")
            transforms = transforms[:, [component]]
            shares = shares[:, [component]]
            name += f", component {component}"
        elif kind == "value":
            transforms = np.vecdot(transforms, mixing)[:, None]
            shares = np.ones_like(transforms)
        used &= shares.any(axis=1)
        if not used.any():
            raise ValueError(
                "No row of X has any weight to check. See sample_weight and component."
            )
        if kind == "distance":
            transforms = abs(2 * transforms - 1)
        return cls(
            transforms=transforms[used],
            shares=shares[used],
            errors=errors[used],
            sample_weight=weights[used],
            kind=kind,
            level=level,
            name=name,
        ).plot(ax)

    def _draw(self, ax: Axes) -> AxisLabels:
        weights = self.shares * self.sample_weight[:, None]
        cuts = np.quantile(
            self.errors, [1 / 3, 2 / 3], weights=weights.sum(axis=1), method="inverted_cdf"
        )
        thirds = np.searchsorted(cuts, self.errors)
        distances = []
        for third in np.unique(thirds):
            own = thirds == third
            shade, shape = _STYLES[third]
            u, excess = _departure(self.transforms[own].ravel(), weights[own].ravel())
            low, high = (f"{end:.2g}" for end in np.quantile(self.errors[own], [0, 1]))
            label = f"errors {low}" + f" to {high}" * (low != high)
            marked = np.searchsorted(u, np.arange(0.05, 0.85, 0.15) + 0.05 * third).tolist()
            label = label if self.errors.any() else "all rows"
            ax.plot(
                u,
                excess,
                color=shade,
                lw=1,
                marker=shape,
                markevery=marked,
                ms=4.5,
                mec=ink(),
                mew=0.5,
                label=label,
            )
            distances.append(abs(excess).max())
        self.distances_ = np.array(distances)
        self.limit_ = float(kstwobign.ppf(self.level ** (1 / len(distances))))
        label = f"{percent(self.level)} band of a right fit"
        ax.axhspan(-self.limit_, self.limit_, color=GREY, alpha=0.2, lw=0, label=label)
        ax.axhline(0, color=ink(), lw=0.6)
        if self.kind == "distance":
            for height, meaning in (0.96, "less"), (0.04, "more"):
                note = f"rows scatter {meaning} than the fit says"
                ax.text(0.02, height, note, va="center", size="small", transform=ax.transAxes)
        reach = 1.35 * max(self.limit_, *distances)
        ax.set(xlim=(0, 1), ylim=(-reach, reach))
        return f"u ({self.kind}) of {self.name}", "√n (F(u) − u)"


def _departure(transforms: Array, weights: Array) -> tuple[Array, Array]:
    """The corners of sqrt(n) (F(u) - u), for the weighted empirical distribution F."""
    order = np.argsort(transforms)
    n = weights.sum()
    u = np.r_[0, np.repeat(transforms[order], 2), 1]
    shares = np.repeat(np.r_[0, np.cumsum(weights[order])] / n, 2)
    return u, np.sqrt(n) * (shares - u)
