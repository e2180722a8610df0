"""A fitted estimator's intervals, by each method: for its estimates, and for functions of them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri
from sklearn.utils.validation import check_is_fitted

from .._engine.core.table import Role, Table
from .._inference.calibration import Calibration
from .._inference.fixed import n_differentiated, without_fixed
from .._inference.information import Louis
from .._inference.intervals import Derived, percentile_interval, wald_ends
from .._inference.profile import off_zero, profile_intervals, rough_errors
from .._typing import Array, Arrays
from . import settings
from .problem import Problem
from .report.concerns import Intervals, Widening

Training = Callable[[], Problem] | None
"""Reads the training rows, if they were given."""


class Interval(NamedTuple):
    """A number that follows from a fit, with its uncertainty."""

    estimate: float
    standard_error: float
    low: float
    high: float


class Request:
    """One call for intervals, with its arguments checked."""

    def __init__(
        self, estimator: Any, training: Training, level: float, method: Any, robust: Any
    ) -> None:
        check_is_fitted(estimator)
        settings.check_level(level)
        settings.check_choice("robust", robust, ("auto", True, False))
        method = method or ("profile" if training else "wald")
        settings.check_choice("method", method, ("profile", "wald", "bootstrap"))
        self.estimator = estimator
        self.level = level
        self.method = method
        self.robust = robust
        self.table = estimator._table()
        record = estimator._record
        self.calibration: Calibration | None = record.calibration
        self.estimates = self.table.unpublished(estimator._estimates())
        self.unbounded = self.table.mask(estimator._unbounded()) & record.unbounded
        self.louis: Louis | None = None
        self.problem: Any = None
        if not record.at_maximum:
            raise ValueError(
                "Intervals need the exact maximum. This fit is large, and stopped once its gains "
                "were within sampling noise. Refit with tol=1e-6."
            )
        if method == "profile":
            self._prepare_profile(training)
        elif method == "bootstrap" and not hasattr(estimator, "bootstrap_samples_"):
            raise ValueError("method='bootstrap' needs replicates: fit with n_bootstrap=1000, say.")
        elif method == "wald" and not hasattr(estimator, "standard_errors_"):
            raise ValueError(
                "method='wald' needs standard errors: fit with compute_standard_errors=True, or "
                "pass the training rows for profile intervals."
            )

    def _prepare_profile(self, training: Training) -> None:
        """Restore the fit on its rows. A collapsed one has no profile, and gets no `louis`."""
        if training is None:
            raise ValueError("method='profile' needs the training rows: pass them as to fit.")
        problem = training()
        settings.check_information_size(n_differentiated(problem.model), "Profile intervals")
        fit = self.estimator._restored(problem)
        if "collapse" not in self.estimator.diagnostics_:
            self.problem = problem
            self.rivals = _rivals(self.estimator, problem)
            self.aliased = self.table.mask(problem.aliased())
            self.louis = Louis(off_zero(without_fixed(fit, to_profile=True)))
            self.calibration = self.calibration or Calibration.of(self.louis, self.aliased)

    def _required_calibration(self, wanted: str) -> Calibration:
        if self.calibration is None:
            raise ValueError(
                f"This model was saved in format 1, which lacks what {wanted} needs without the "
                "rows. Pass the training rows, or fit it again."
            )
        return self.calibration

    def of_estimates(self, parameters: Any) -> Arrays:
        """Intervals keyed like ``standard_errors_``; NaN but for the chosen ``parameters``."""
        ends = self._ends(_chosen(self.table, parameters))
        return self.table.published(self.table.unflatten(ends))

    def _ends(self, wanted: Array) -> Array:
        """The intervals (Q, 2) of the flat estimates; NaN for those that are not ``wanted``."""
        ends = np.full((len(wanted), 2), np.nan)
        if self.method == "wald":
            ends = self._wald()
        elif self.method == "bootstrap":
            ends = self._bootstrap()
        elif self.louis and self.calibration:
            profiled = wanted & ~self.unbounded
            cut_offs = self.calibration.cut_offs(self.level, self.robust) * profiled
            ends = profile_intervals(self.louis, self.rivals, cut_offs, self.estimator.n_jobs)
            ends[self.aliased] = self.table.ranges[self.aliased]
        ends[self.unbounded] = self.table.ranges[self.unbounded]
        ends[~wanted] = np.nan
        return ends

    def _wald(self) -> Array:
        """The Wald intervals (Q, 2)."""
        if self.calibration is None and self.robust is not True:
            # Format 1 has the standard errors alone. That of a square is 2 root · error.
            estimates = self.estimator._estimates()
            errors = self.estimator.standard_errors_
            reach = ndtri((1 + self.level) / 2) * self.table.column(
                lambda a: 2 * estimates[a.root] * errors[a.root] if a.root else errors[a.key]
            )
            totals = self.estimates
        else:
            calibration = self._required_calibration("robust=True")
            reach = calibration.reach(self.level, self.robust)
            totals = calibration.totals
        return wald_ends(self.estimates, np.outer([-1, 1], reach), self.table.constraints, totals).T

    def _bootstrap(self) -> Array:
        """The percentile intervals (Q, 2)."""
        samples = self.estimator.bootstrap_samples_
        errors = self.estimator.bootstrap_standard_errors_
        found = {key: percentile_interval(samples[key], errors[key], self.level) for key in samples}
        ends = self.table.unpublished({key: np.moveaxis(e, -1, 0) for key, e in found.items()}).T
        if self.calibration is not None:
            # Most replicates of a spread on its boundary stay there, however large it could be.
            on = self.calibration.boundary & ~np.isnan(ends[:, 0])
            ends[on] = _spanning(ends, self._wald())[on]
        return ends

    def _on_estimates(self, function: Callable[[Any], Any]) -> Callable[[Array], float]:
        """The user's function of a model, as one of the flat estimates."""
        estimator = self.estimator
        # What follows from the estimates is a cached property, and is worked out if it is read.
        unchanged = {
            name: value
            for name, value in vars(estimator).items()
            if not isinstance(getattr(type(estimator), name, None), cached_property)
        }
        unchanged["_state"] = replace(estimator._record, calibration=None).saved()
        unchanged["_varied_from"] = estimator, self.problem

        keys = list(self.table.free)

        def of_estimates(estimates: Array) -> float:
            arrays = self.table.unflatten(estimates.copy())
            varied = object.__new__(type(estimator))
            varied.__dict__ = unchanged | {f"{key}_": arrays[key][()] for key in keys}
            value = np.asarray(function(varied))
            if value.size != 1 or not isinstance(value.item(), Real):
                raise TypeError(
                    f"function must return one real number, but gave {value.dtype} of shape "
                    f"{value.shape}. Call interval once for each number."
                )
            return float(value.item())

        return of_estimates

    def of_function(
        self, function: Callable[[Any], Any], sides: Sequence[int] = (-1, 1)
    ) -> Interval:
        """The interval of a function of the model. A profile follows only the given ``sides``."""
        if not callable(function):
            raise TypeError(f"function must be like lambda m: m.weights_[0], got {function!r}.")
        of_estimates = self._on_estimates(function)
        if not np.isfinite(value := of_estimates(self.estimates)):
            raise ValueError(f"function is {value} for the fitted model, so it has no interval.")
        if self.method == "profile" and self.louis is None:
            return Interval(value, np.nan, np.nan, np.nan)
        error = np.nan
        ends = np.full(2, np.nan)
        if self.method == "bootstrap":
            replicates = self.table.unpublished(self.estimator.bootstrap_samples_)
            values = np.array([of_estimates(replicate) for replicate in replicates])
            error = float(values.std(ddof=1)) if len(values) > 1 else np.nan
            ends = percentile_interval(values[:, None], np.array([error]), self.level)[0]
            if self.calibration is None:
                return Interval(value, error, *ends.tolist())

        calibration = self._required_calibration("interval")
        derived = Derived(of_estimates, self.table, self.estimates, self._scales(calibration))
        own = derived.calibrated(calibration)
        if self.method != "bootstrap":
            error = derived.standard_error(own, self.robust)
        if (plain := derived.plain) is not None:
            ends = self._ends(np.arange(len(self.estimates)) == plain)[plain]
        elif self._is_arbitrary(derived.by_estimate):
            return Interval(value, error, -np.inf, np.inf)
        elif self.louis:
            (cut_off,) = own.cut_offs(self.level, self.robust)
            ends = derived.profile_interval(self.louis, self.rivals, cut_off, sides)
        elif self.method == "wald" or own.boundary[0]:
            ends = _spanning(ends, derived.wald_interval(calibration, own, self.level, self.robust))
        return Interval(value, error, *ends.tolist())

    def _is_arbitrary(self, slopes: Array) -> bool:
        """Whether a function with these slopes (Q,) by the estimates could take any value."""
        if slopes[self.unbounded & (self.table.roles != Role.WEIGHT)].any():
            return True
        return self.louis is not None and not self.problem.is_estimable(
            self.table.unflatten(slopes)
        )

    def _scales(self, calibration: Calibration) -> Array:
        """Rough standard errors (Q,) for all estimates but the fixed ones."""
        if self.louis:
            return rough_errors(self.louis) * self.louis.fit.jacobian.any(axis=1)
        return np.where(calibration.unknown, np.abs(self.estimates) + 1, calibration.model_errors)

    def for_summary(self, parameters: Any) -> Intervals:
        """The intervals of the estimates, with what a summary says about them."""
        ends = self.of_estimates(parameters)
        widening = None
        robust_errors = None
        calibration = self.calibration
        if calibration and self.method != "bootstrap" and calibration.is_robust(self.robust):
            reason = "scatter" if self.robust == "auto" else "asked"
            reason = "sampling" if calibration.sampling else reason
            widening = Widening(reason, float(calibration.stretch(self.level, self.robust).max()))
            robust_errors = self.table.published_errors(calibration.robust_errors, self.estimates)
        vanished = {}
        if self.louis and parameters is None:
            for k, variance in self.estimator._vanished_variances().items():
                vanished[k] = np.sqrt(max(self.of_function(variance, sides=[1]).high, 0))
        return Intervals(self.method, ends, widening, robust_errors, vanished)


def _rivals(estimator: Any, problem: Problem) -> list[Array]:
    """The parameters (K, q) of each of the lower ``local_maxima_``."""
    maxima = estimator.local_maxima_
    return [
        problem.restore({name: rows[row] for name, rows in maxima.items()}, estimator._record)
        for row in range(1, len(maxima["count"]))
    ]


def _spanning(first: Array, second: Array) -> Array:
    """The intervals (..., 2) that hold both, or the one that is not NaN."""
    return np.stack([np.fmin(first, second)[..., 0], np.fmax(first, second)[..., 1]], axis=-1)


def _chosen(table: Table, parameters: Any) -> Array:
    """The flat estimates (Q,) that are named by a key, or as in ``parameter_names_``."""
    masks = {a.public_key: np.full(a.shape, parameters is None) for a in table}
    for name in [] if parameters is None else np.ravel(np.asarray(parameters, dtype=object)):
        key, _, position = str(name).removesuffix("]").partition("[")
        try:
            masks[key][tuple(map(int, position.split(","))) if position else ...] = True
        except (KeyError, IndexError, ValueError):
            example = list(masks)[1]
            raise ValueError(
                f"parameters holds {name!r}. Use the keys {list(masks)}, or entries of "
                f"parameter_names_ such as '{example}{[0] * masks[example].ndim}'."
            ) from None
    return table.column(lambda a: masks[a.public_key] | (a.symmetric and masks[a.public_key].mT))
