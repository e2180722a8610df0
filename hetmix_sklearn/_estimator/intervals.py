"""A fitted estimator's intervals, by each method: for its estimates, and for functions of them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import pinvh
from scipy.special import fdtrc, ndtri, stdtrit
from sklearn.utils.validation import check_is_fitted

from .._engine.core.matrices import TINY
from .._engine.core.table import Entry, Role, Table
from .._engine.optimize.roots import HALF_THE_DIGITS
from .._inference.calibration import Calibration
from .._inference.fixed import n_differentiated, without_fixed
from .._inference.information import Louis
from .._inference.intervals import VERY_CLOSE, Derived, p_values, percentile_interval, wald_ends
from .._inference.profile import cut_offs_at_zero, off_zero, profile_intervals, rough_errors
from .._inference.spreads import Integral
from .._typing import Array, Arrays
from . import settings
from .normal import varied_heterogeneity
from .problem import Problem
from .report import std_label
from .report.concerns import Intervals, Widening

Training = Callable[[], Problem] | None
"""Reads the training rows, if they were given."""


class Interval(NamedTuple):
    """A number that follows from a fit, with its uncertainty."""

    estimate: float
    standard_error: float
    low: float
    high: float


@dataclass
class Calibrated:
    """Flat estimates (Q,), or those (R, Q) of a batch, with the intervals that need no rows."""

    table: Table
    estimates: Array
    calibration: Calibration | None
    robust: Any = "auto"
    method: str = "wald"

    def wald(self, wanted: Array, tail: Any) -> Array:
        """The intervals (..., Q, 2). Only the ``wanted`` (Q,) are sure to be complete."""
        return self._with_integral(self._wald(tail), wanted, tail)

    def _wald(self, tail: Any) -> Array:
        """The intervals (..., Q, 2) from the standard errors alone."""
        calibration = self._calibrated
        return self._moved(calibration.reach(tail, self.robust), calibration.totals)

    def _moved(self, reach: Array, totals: Array) -> Array:
        ends = wald_ends(self.estimates, np.array([-reach, reach]), self.table.constraints, totals)
        return np.moveaxis(ends, 0, -1)

    @property
    def _calibrated(self) -> Calibration:
        if self.calibration is None:
            raise ValueError(
                "This model was saved in format 1, which lacks what interval, p_value and "
                "robust=True need without the rows. Pass the training rows, or fit it again."
            )
        return self.calibration

    @cached_property
    def _integral(self) -> Integral | None:
        """The integral over the spreads. ``robust=True`` asks for the sandwich in its place."""
        fields = self.calibration and self.robust is not True and self.calibration.integral
        return Integral(**fields) if fields else None

    @cached_property
    def _settled(self) -> Array:
        """The estimates (Q,) whose intervals are the integral's alone, with or without the rows."""
        integral = self._integral
        if integral is None or not integral.exact:
            return np.zeros(self.estimates.shape, dtype=bool)
        is_robust = self._calibrated.is_robust(self.robust)
        return integral.by_location.any(axis=(-3, -2)) & np.logical_not(is_robust)

    def _rise(self, integral: Integral, tails: Array) -> Array:
        """How far (Q,) the integral raises each spread. A profile needs that only if dominated."""
        needed = self.method != "profile" or self._calibrated.dominated
        return integral.spread_reach(tails) * needed

    def _with_integral(self, ends: Array, wanted: Array, tail: Any) -> Array:
        """Extend intervals (Q, 2) to those of the integral, or replace those that it settles."""
        if (integral := self._integral) is None:
            return ends
        tails = np.broadcast_to(tail, len(wanted))
        reach = integral.location_reach(integral.by_location * wanted, tails)
        reach[..., 1] += self._rise(integral, tails)
        settled = self._settled & ~self._calibrated.unknown
        ends = np.where(settled[..., None], self.estimates[..., None], ends)
        spanned = _spanning(ends, self.estimates[..., None] + reach)
        return np.where(np.isnan(ends) | (reach == 0), ends, spanned)


class Request(Calibrated):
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
        self.tail = (1 - level) / 2
        table = estimator._table()
        record = estimator._record
        estimates = table.unpublished(estimator._estimates())
        super().__init__(table, estimates, record.calibration, robust, method)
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
            self.louis = Louis(off_zero(without_fixed(fit)))
            self.calibration = self.calibration or Calibration.of(self.louis, self.aliased)

    def of_estimates(self, parameters: Any) -> Arrays:
        """Intervals keyed like ``standard_errors_``; NaN but for the chosen ``parameters``."""
        ends = self._ends(asked_for(self.estimator, parameters), self.tail)
        return self.table.published(self.table.unflatten(ends))

    def _ends(self, wanted: Array, tail: Any, at_zero: Array | None = None) -> Array:
        """The intervals (Q, 2) of the flat estimates; NaN for those that are not ``wanted``.

        ``at_zero`` are the cut-offs (Q,) at which the profiles reach 0. With them, parabolas
        through those points stand in for the profiles, which is as good for a test of 0.
        """
        ends = np.full((len(wanted), 2), np.nan)
        if self.method == "wald":
            ends = self.wald(wanted, tail)
        elif self.method == "bootstrap":
            ends = self._bootstrap()
        elif self.louis:
            cut_offs = self._calibrated.cut_offs(tail, self.robust)
            cut_offs = np.where(wanted & self._profiled, cut_offs, 0)
            if at_zero is None:
                ends = profile_intervals(self.louis, self.rivals, cut_offs, self.estimator.n_jobs)
            else:
                reach = abs(self.estimates) * np.sqrt(cut_offs) / np.sqrt(at_zero + TINY)
                ends = self.estimates[:, None] + np.outer(reach, [-1, 1])
            ends = np.where(np.isnan(ends), ends, _spanning(ends, self.estimates[:, None]))
            ends = self._with_integral(ends, wanted, tail)
            ends[self.aliased] = self.table.ranges[self.aliased]
        ends[self.unbounded] = self.table.ranges[self.unbounded]
        ends[~wanted] = np.nan
        return ends

    @property
    def _profiled(self) -> Array:
        """The estimates (Q,) whose intervals need a profile."""
        return ~(self.unbounded | self._settled)

    def _wald(self, tail: Any) -> Array:
        """The Wald intervals (Q, 2)."""
        if self.calibration is None and self.robust is not True:
            # Format 1 has the standard errors alone. That of a square is 2 root · error.
            estimates = self.estimator._estimates()
            errors = self.estimator.standard_errors_
            reach = -ndtri(tail) * self.table.column(
                lambda a: 2 * estimates[a.root] * errors[a.root] if a.root else errors[a.key]
            )
            return self._moved(reach, self.estimates)
        return super()._wald(tail)

    def _bootstrap(self) -> Array:
        """The percentile intervals (Q, 2)."""
        samples = self.estimator.bootstrap_samples_
        errors = self.estimator.bootstrap_standard_errors_
        found = {key: percentile_interval(samples[key], errors[key], self.level) for key in samples}
        ends = self.table.unpublished({key: np.moveaxis(e, -1, 0) for key, e in found.items()}).T
        if self.calibration is not None:
            # Most replicates of a spread on its boundary stay there, however large it could be.
            on = self.calibration.boundary & ~np.isnan(ends[:, 0])
            ends[on] = _spanning(ends, self.wald(on, self.tail))[on]
        return ends

    def on_estimates(self, function: Callable[[Any], Any]) -> Callable[[Array], Array]:
        """The user's function of a model, as one of the flat estimates."""
        if not callable(function):
            raise TypeError(f"function must be like lambda m: m.weights_[0], got {function!r}.")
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
        follows_spread = estimator._record.typical_error_var is not None

        def of_estimates(estimates: Array) -> Array:
            arrays = self.table.unflatten(estimates.copy())
            varied = object.__new__(type(estimator))
            varied.__dict__ = unchanged | {f"{key}_": arrays[key][()] for key in keys}
            if follows_spread:
                change = estimates - self.estimates
                varied.heterogeneity_ = varied_heterogeneity(estimator, self.table, change)
            return np.asarray(function(varied))

        return of_estimates

    def of_function(
        self, function: Callable[[Any], Any], sides: Sequence[int] = (-1, 1)
    ) -> Interval:
        """The interval of a function of the model. A profile follows only the given ``sides``."""
        numbers = self.on_estimates(function)
        found = numbers(self.estimates)
        if found.size != 1 or not isinstance(found.item(), Real):
            raise TypeError(
                f"function must return one real number, but gave {found.dtype} of shape "
                f"{found.shape}. Call interval once for each number."
            )

        def number(estimates: Array) -> float:
            return float(numbers(estimates).item())

        value = _finite(found).item()
        if self.method == "profile" and self.louis is None:
            return Interval(value, np.nan, np.nan, np.nan)
        ends = np.full(2, np.nan)
        if self.method == "bootstrap":
            replicates = self.table.unpublished(self.estimator.bootstrap_samples_)
            values = np.array([number(replicate) for replicate in replicates])
            error = float(values.std(ddof=1)) if len(values) > 1 else np.nan
            ends = percentile_interval(values[:, None], np.array([error]), self.level)[0]
            if self.calibration is None:
                return Interval(value, error, *ends.tolist())
        derived, own = self._derived(number)
        if self.method != "bootstrap":
            error = derived.standard_error(own, self.robust)
        ends = _spanning(ends, self._derived_ends(derived, own, self.tail, sides))
        return Interval(value, error, *ends.tolist())

    def _derived(self, number: Callable[[Array], float]) -> tuple[Derived, Calibration]:
        """A function of the flat estimates with its slopes, and its own calibration."""
        derived = Derived(number, self.table, self.estimates, self._scales)
        return derived, derived.calibrated(self._calibrated)

    def _derived_ends(
        self, derived: Derived, own: Calibration, tail: float, sides: Sequence[int]
    ) -> Array:
        """The interval (2,) of a function; NaN where the bootstrap's needs nothing added."""
        used = derived.by_estimate != 0
        is_isolated = used.any() and derived.ignores_others(self.estimates)
        if is_isolated and used.sum() == 1:
            sole = int(used.argmax())
            if (carried := derived.carried(sole, self._ends(used, tail)[sole])) is not None:
                return carried
        if self._is_arbitrary(derived.by_estimate):
            return np.array([-np.inf, np.inf])
        settled = is_isolated and self._settled[used].all()
        ends = np.full(2, np.nan)
        if self.louis:
            # The plain profile lies within the integral's interval, unless the function bends.
            cut_off = ndtri(tail) ** 2 if settled else own.cut_offs(tail, self.robust)[0]
            ends = derived.profile_interval(self.louis, self.rivals, cut_off, sides)
            ends = np.where(np.isnan(ends), ends, _spanning(ends, np.array([derived.value])))
        elif settled and self.method == "wald" and not own.unknown[0]:
            ends[:] = derived.value
        elif self.method == "wald" or own.boundary[0]:
            ends = derived.wald_interval(self._calibrated, own, tail, self.robust)
        if self._integral is None or np.isnan(ends).any():
            return ends
        rise = self._rise(self._integral, np.full(len(used), tail))
        return _spanning(ends, derived.integrated_interval(self._integral, tail, rise))

    @property
    def _tolerance(self) -> float:
        """The share of its reach within which the end of an interval is known."""
        return VERY_CLOSE if self.louis else HALF_THE_DIGITS

    def p_value(self, function: Callable[[Any], Any], value: Any) -> float:
        """Test that a function of the model has this value; several numbers, jointly."""
        numbers = self.on_estimates(function)
        found = _finite(numbers(self.estimates))
        try:
            tested = np.broadcast_to(
                np.asarray_chkfinite(value, float).squeeze(), found.squeeze().shape
            )
        except (TypeError, ValueError):
            raise ValueError(
                f"value must be one finite number, or one for each of the {found.size} that "
                f"function returns, got {value!r}."
            ) from None
        if self.method == "profile" and self.louis is None:
            return np.nan
        parts = [self._derived(partial(_entry, numbers, j)) for j in range(found.size)]
        tested = tested.ravel()
        if len(parts) == 1:
            return self._p_value(*parts[0], tested[0])
        return self._joint_p_value(numbers, parts, tested)

    def _p_value(self, derived: Derived, own: Calibration, value: float) -> float:
        """One less the level at which the function's interval ends at the value."""
        gaps = np.array([value - derived.value])
        side = 1 if gaps[0] > 0 else -1

        def reach(tails: Array, _: Array) -> Array:
            return (
                self._derived_ends(derived, own, tails[0], [side])[[int(side > 0)]] - derived.value
            )

        errors = derived.unit * own.errors(self.robust)
        return p_values(reach, gaps, errors, self._tolerance).item()

    def _joint_p_value(
        self,
        numbers: Callable[[Array], Array],
        parts: list[tuple[Derived, Calibration]],
        values: Array,
    ) -> float:
        """Test the combination of the numbers that departs most, and allow for that choice.

        Its squared t, over the number k of independent ones, is an F (Scheffé 1953). Where their
        covariance is estimated as a matrix and not by one spread, it is Hotelling's T².
        """
        root = np.array(
            [own.root[0] * np.sqrt(own.followed_ratios(self.robust)) for _, own in parts]
        )
        if self._integral and self._settled.any():
            root = np.c_[root, [d.location_slopes(self._integral).ravel() for d, _ in parts]]
        lengths = np.linalg.norm(root, axis=1)
        root /= np.where(lengths > 0, lengths, 1)[:, None]
        units = np.array([d.unit for d, _ in parts]) * np.where(lengths > 0, lengths, 1)
        gaps = (numbers(self.estimates).ravel() - values) / units
        inverse, k = pinvh(root @ root.T, rtol=HALF_THE_DIGITS, return_rank=True)
        factors = inverse @ gaps / units
        if any(own.boundary[0] or own.unknown[0] for _, own in parts) or not k:
            return np.nan
        derived, own = self._derived(lambda point: factors @ (numbers(point).ravel() - values))
        t = stdtrit(dof := own.dof_of(self.robust)[0], self._p_value(derived, own, 0) / 2)
        owners = self.table.owners
        spreads = self.table.is_free & (self.table.roles == Role.SPREAD)
        n_spreads = np.isin(owners[spreads], owners[derived.by_estimate != 0]).sum()
        is_matrix = n_spreads > 1 or np.ndim(own.followed_ratios(self.robust)) > 0
        left = max(dof - (k - 1) * is_matrix, 1)
        return float(fdtrc(k, left, t**2 * left / (k * dof)))

    def _p_values_of_zero(self, chosen: Array, ends: Array) -> Array:
        """The p-values (Q,) of 0 that match the intervals (Q, 2); NaN but for the ``chosen``."""
        errors = self._calibrated.errors(self.robust)
        chosen = chosen & (errors != 0)
        found = np.full(len(chosen), np.nan)

        def search(tested: Array, at_zero: Any) -> None:
            def reach(tails: Array, numbers: Array) -> Array:
                which = np.flatnonzero(tested)[numbers]
                every = np.full(len(tested), self.tail)
                every[which] = tails
                wanted = np.isin(np.arange(len(tested)), which)
                lower, upper = self._ends(wanted, every, at_zero).T - self.estimates
                return np.where(self.estimates < 0, upper, lower)[which]

            if tested.any():
                gaps = -self.estimates[tested]
                found[tested] = p_values(reach, gaps, errors[tested], self._tolerance)

        at_zero = self.louis and cut_offs_at_zero(
            self.louis, self.rivals, chosen & self._profiled & ~self.aliased, self.estimator.n_jobs
        )
        search(chosen, at_zero)
        # In a mixture, 0 may be likely only with other labels, which the interval does not reach.
        # Wherever the two disagree, the interval itself is sought at other levels.
        size = 2 * self.tail
        is_left_out = (ends[:, 0] > 0) | (ends[:, 1] < 0)
        search(np.where(is_left_out, found >= size, found < size), None)
        return np.where(is_left_out, found.clip(max=size * (1 - VERY_CLOSE)), found.clip(size))

    def _is_arbitrary(self, slopes: Array) -> bool:
        """Whether a function with these slopes (Q,) by the estimates could take any value."""
        if slopes[self.unbounded & (self.table.roles != Role.WEIGHT)].any():
            return True
        return self.louis is not None and not self.problem.is_estimable(
            self.table.unflatten(slopes)
        )

    @cached_property
    def _scales(self) -> Array:
        """Rough standard errors (Q,) for all estimates but the fixed ones."""
        if self.louis:
            return rough_errors(self.louis) * self.louis.fit.jacobian.any(axis=1)
        calibration = self._calibrated
        return np.where(calibration.unknown, np.abs(self.estimates) + 1, calibration.model_errors)

    def for_summary(self, parameters: Any, tested: list[str]) -> Intervals:
        """The intervals of the estimates, with p-values for the ``tested`` keys, and remarks."""
        chosen = asked_for(self.estimator, parameters)
        ends = self._ends(chosen, self.tail)
        widening = None
        robust_errors = None
        calibration = self.calibration
        if calibration and self.method != "bootstrap" and calibration.is_robust(self.robust):
            reason = "scatter" if self.robust == "auto" else "asked"
            reason = "sampling" if calibration.sampling else reason
            reason = "mswd" if calibration.follows_mswd(self.robust) else reason
            widening = Widening(reason, float(calibration.stretch(self.tail, self.robust).max()))
            robust_errors = self.table.published_errors(
                calibration.errors(self.robust), self.estimates
            )
        vanished = {}
        if self.louis and parameters is None:
            for k, variance in self.estimator._vanished_variances().items():
                vanished[k] = np.sqrt(max(self.of_function(variance, sides=[1]).high, 0))
        of_zero = {}
        if tested and calibration and self.method != "bootstrap":
            found = self._p_values_of_zero(chosen & _chosen(self.table, tested), ends)
            of_zero = {key: self.table.unflatten(found)[key] for key in tested}
        by_key = self.table.published(self.table.unflatten(ends))
        return Intervals(self.method, by_key, widening, robust_errors, vanished, of_zero)


def _rivals(estimator: Any, problem: Problem) -> list[Array]:
    """The parameters (K, q) of each of the lower ``local_maxima_``."""
    maxima = estimator.local_maxima_
    return [
        problem.restore({name: rows[row] for name, rows in maxima.items()}, estimator._record)
        for row in range(1, len(maxima["count"]))
    ]


def _finite(found: Array) -> Array:
    """What a function gives for the fitted model, as floats. Raises unless they are finite."""
    if found.dtype.kind not in "biuf" or not found.size:
        raise TypeError(f"function must return real numbers, but gave {found!r}.")
    if not np.isfinite(found).all():
        raise ValueError(f"function is {found} for the fitted model, so it has no interval.")
    return found.astype(float)


def _entry(numbers: Callable[[Array], Array], position: int, estimates: Array) -> float:
    return float(numbers(estimates).flat[position])


def _spanning(first: Array, second: Array) -> Array:
    """The intervals (..., 2) that hold both, or the one that is not NaN."""
    return np.stack([np.fmin(first, second)[..., 0], np.fmax(first, second)[..., -1]], axis=-1)


def asked_for(estimator: Any, parameters: Any) -> Array:
    """The flat estimates (Q,) that a user's argument ``parameters`` names."""
    entries = () if parameters is None else estimator._describe().entries
    return _chosen(estimator._table(), parameters, entries)


def _chosen(table: Table, parameters: Any, entries: Sequence[Entry] = ()) -> Array:
    """The flat estimates (Q,) named by a key, as in ``parameter_names_``, or as in a summary."""
    masks = {a.public_key: np.full(a.shape, parameters is None) for a in table}
    for name in [] if parameters is None else np.ravel(np.asarray(parameters, dtype=object)):
        labelled = [entry for entry in entries if std_label(entry.label) == name]
        if labelled and name not in masks:
            for entry in labelled:
                masks[entry.key][entry.position] = True
            continue
        key, _, position = str(name).removesuffix("]").partition("[")
        try:
            masks[key][tuple(map(int, position.split(","))) if position else ...] = True
        except (KeyError, IndexError, ValueError):
            example = list(masks)[1]
            raise ValueError(
                f"parameters holds {name!r}. Use the keys {list(masks)}, the names in a summary, "
                f"or entries of parameter_names_ such as '{example}{[0] * masks[example].ndim}'."
            ) from None
    return table.column(lambda a: masks[a.public_key] | (a.symmetric and masks[a.public_key].mT))
