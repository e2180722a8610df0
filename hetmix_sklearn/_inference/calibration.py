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
    def of(cls, louis: Louis, undetermined: Array) -> "Calibration":
        """Calibrate a fit. ``undetermined`` (Q,) marks estimates that can have no error."""
        fit = louis.fit
        totals = fit.params[None].copy()
        own = fit.model.split(totals).components
        own[:] = fit.model.components.with_typical_errors(own, louis.sums.components)
        regular = ~np.isnan(louis.standard_errors) & ~undetermined
        boundary = louis.on_boundary & ~undetermined
        return cls(
            **samples(louis)._asdict(),
            **sandwich(louis, regular & fit.table.mask(fit.table.free))._asdict(),
            totals=fit.estimates_at(totals)[0],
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
        """The sandwich's standard errors, NaN where there is none."""
        errors = np.linalg.norm(self.root * np.sqrt(self.ratios), axis=1)
        errors = np.where(self.root.any(axis=1), errors, 0)
        return np.where(self.boundary | self.unknown, np.nan, errors)

    def is_robust(self, robust: Robust) -> bool:
        """Whether intervals follow the sandwich."""
        return self.sampling or (self.exceeds if robust == "auto" else bool(robust))

    @property
    def _residual_dof(self) -> Array:
        return self.rows - self.n_locations

    def _quantiles(self, share: float) -> Array:
        """Student's quantiles, for errors that were estimated by maximum likelihood."""
        student = stdtrit(self._residual_dof, share) * np.sqrt(self.rows / self._residual_dof)
        # Many coefficients bias a dispersion, which only its Bartlett factor allows for.
        return np.maximum(student, ndtri(share) * np.sqrt(self.bartlett))

    @np.errstate(invalid="ignore")
    def stretch(self, level: float, robust: Robust) -> Array:
        """The factor on the length of each interval. Only ``robust=True`` can shorten one."""
        if not self.is_robust(robust):
            return np.ones(len(self.rows))
        share = (1 + level) / 2
        quantiles = stdtrit(np.minimum(self.dof, self._residual_dof), share)
        # Units that dominate a variance also draw the fit to them, which hides their scatter.
        quantiles *= np.sqrt(1 + 2 * self.leverage)
        factors = quantiles * self.robust_errors / (self._quantiles(share) * self.model_errors)
        least = 1 if robust in ("auto", False) else 0
        return np.where(factors > least, factors, 1)

    def cut_offs(self, level: float, robust: Robust) -> Array:
        """The deviance at the ends of each profile interval.

        With an estimated spread it grows as m log(1 + t²/m) at t standard errors, not as t².
        """
        share = (1 + level) / 2
        squares = self._quantiles(share) ** 2 / self.rows
        growth = np.log1p(squares * self.stretch(level, robust) ** 2) / np.log1p(squares)
        return ndtri(share) ** 2 * self.bartlett * growth

    @property
    @np.errstate(invalid="ignore")
    def variance_ratios(self) -> Array:
        """The factor by which each estimate varies more than the model allows, by default."""
        return np.fmax(self.is_robust("auto") * (self.robust_errors / self.model_errors) ** 2, 1)

    def reach(self, level: float, robust: Robust) -> Array:
        """Half the length of each Wald interval, were it symmetric."""
        share = (1 + level) / 2
        quantiles = self._quantiles(share) * self.stretch(level, robust)
        reach = self.model_errors * np.maximum(quantiles, ndtri(share) * self.dominance)
        return np.where(self.unknown, np.nan, reach)

    def along(self, slopes: Array, root: Array) -> "Calibration":
        """The calibration of one quantity, from its root (r,) and slopes (Q,) by the estimates.

        It takes after each estimate by that one's share in its variance.
        """
        used = slopes != 0
        variances = np.square(slopes * self.model_errors)[None]
        shares = variances if variances.any() else np.ones(variances.shape)
        shares /= shares.sum()

        def harmonic_mean(values: Array) -> Array:
            return 1 / (shares @ (1 / values))

        rows = harmonic_mean(self.rows)
        return self._replace(
            rows=rows,
            n_locations=np.maximum(rows - harmonic_mean(self._residual_dof), 0),
            bartlett=shares @ self.bartlett,
            dominance=shares @ self.dominance,
            root=root[None],
            dof=harmonic_mean(self.dof),
            leverage=shares @ self.leverage,
            totals=np.zeros(1),
            boundary=self.boundary[used].any(keepdims=True),
            unknown=self.unknown[used].any(keepdims=True),
        )
