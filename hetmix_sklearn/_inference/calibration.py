"""How far intervals must reach to cover as they say: for few rows, and for an imperfect model."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from .._typing import Array
from .bartlett import samples
from .louis import Louis
from .sandwich import sandwich

Robust = bool | str


class Calibration(NamedTuple):
    """What a fit keeps of its uncertainty. Arrays are (Q,), one entry for each flat estimate.

    Attributes
    ----------
    rows, n_locations, bartlett, dominance
        The `Samples` behind the estimates.
    root, ratios, dof, leverage, exceeds
        The `Sandwich`.
    totals
        For a spread, its value with a typical error added.
    boundary
        The spreads that are 0 in some direction.
    unknown
        The other estimates that have no standard error.
    sampling : bool
        Whether the rows had sampling weights.
    """

    rows: Array
    n_locations: Array
    bartlett: Array
    dominance: Array
    root: Array
    ratios: Array
    dof: Array
    leverage: Array
    exceeds: bool
    totals: Array
    boundary: Array
    unknown: Array
    sampling: bool

    @classmethod
    def of(cls, louis: Louis, undetermined: Array | bool = False) -> "Calibration":
        """``undetermined`` marks estimates that are known to have no standard error."""
        fit = louis.fit
        model = louis.fit.model
        totals = fit.params[None].copy()
        own = model.split(totals).components
        own[:] = model.components.with_typical_errors(own, louis.sums.components)
        regular = ~np.isnan(louis.standard_errors) & ~np.asarray(undetermined)
        boundary = louis.on_boundary & ~np.asarray(undetermined)
        return cls(
            **samples(louis)._asdict(),
            **sandwich(louis, regular & fit.table.mask(fit.table.free))._asdict(),
            totals=fit.table.flatten(model.estimates(totals))[0],
            boundary=boundary,
            unknown=~regular & ~boundary,
            sampling=fit.sampling,
        )

    @property
    def model_errors(self) -> Array:
        """Louis' errors. On a boundary, that of a variance of as many rows stands in."""
        errors = np.linalg.norm(self.root, axis=1)
        return np.maximum(errors, self.boundary * np.abs(self.totals) * np.sqrt(2 / self.rows))

    @property
    def robust_errors(self) -> Array:
        errors = np.linalg.norm(self.root * np.sqrt(self.ratios), axis=1)
        errors = np.where(self.root.any(axis=1), errors, 0)
        return np.where(self.boundary | self.unknown, np.nan, errors)

    def is_robust(self, robust: Robust) -> bool:
        """Whether intervals follow the sandwich."""
        return self.sampling or (self.exceeds if robust == "auto" else bool(robust))

    def _quantiles(self, level: float) -> Array:
        """Student's, for errors that were estimated by maximum likelihood."""
        dof = self.rows - self.n_locations
        share = (1 + level) / 2
        student = stdtrit(dof, share) * np.sqrt(self.rows / dof)
        return np.maximum(student, ndtri(share) * np.sqrt(self.bartlett))

    def stretch(self, level: float, robust: Robust) -> Array:
        """The factor on the length of each interval. Only ``robust=True`` can shorten one."""
        if not self.is_robust(robust):
            return np.ones(len(self.rows))
        quantiles = stdtrit(np.minimum(self.dof, self.rows - self.n_locations), (1 + level) / 2)
        # Units that dominate a variance also draw the fit to them, which hides their scatter.
        quantiles *= np.sqrt(1 + 2 * self.leverage)
        with np.errstate(invalid="ignore"):
            factors = quantiles * self.robust_errors / (self._quantiles(level) * self.model_errors)
        factors = np.where(factors > 0, factors, 1)
        return np.maximum(factors, 1) if robust in ("auto", False) else factors

    def cut_offs(self, level: float, robust: Robust) -> Array:
        """The deviance at the ends of each profile interval.

        With an estimated spread it grows as m log(1 + t²/m) at t standard errors, not as t².
        """
        squares = self._quantiles(level) ** 2 / self.rows
        growth = np.log1p(squares * self.stretch(level, robust) ** 2) / np.log1p(squares)
        return ndtri((1 + level) / 2) ** 2 * self.bartlett * growth

    @property
    def variance_ratios(self) -> Array:
        """How many times more the estimates vary than the model allows, by default."""
        with np.errstate(invalid="ignore"):
            return np.fmax(
                self.is_robust("auto") * (self.robust_errors / self.model_errors) ** 2, 1
            )

    def reach(self, level: float, robust: Robust) -> Array:
        """Half the length of each Wald interval, were it symmetric."""
        quantiles = self._quantiles(level) * self.stretch(level, robust)
        reach = self.model_errors * np.maximum(quantiles, ndtri((1 + level) / 2) * self.dominance)
        return np.where(self.unknown, np.nan, reach)

    def along(self, slopes: Array, root: Array) -> "Calibration":
        """That of the one quantity with these slopes (Q,) by the estimates, and this root.

        It takes after each estimate by that one's share in its variance.
        """
        used = slopes != 0
        shares = np.square(slopes * self.model_errors)
        shares = shares / shares.sum() if shares.any() else np.full(len(used), 1 / len(used))
        dof = self.rows - self.n_locations
        rows = 1 / (shares @ (1 / self.rows))
        return self._replace(
            rows=np.array([rows]),
            n_locations=np.array([max(rows - 1 / (shares @ (1 / dof)), 0)]),
            bartlett=np.array([shares @ self.bartlett]),
            dominance=np.array([shares @ self.dominance]),
            root=root[None],
            dof=np.array([1 / (shares @ (1 / self.dof))]),
            leverage=np.array([shares @ self.leverage]),
            totals=np.zeros(1),
            boundary=self.boundary[used].any(keepdims=True),
            unknown=self.unknown[used].any(keepdims=True),
        )
