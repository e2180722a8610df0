"""How far intervals must reach to cover as they say: for few rows, and for an imperfect model."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import chdtrc, digamma, ndtri, stdtrit

from .._engine.core.block import Block, add_records, map_arrays
from .._engine.core.matrices import TINY
from .._engine.core.mixture import Mixture
from .._engine.core.protocol import SpreadSample
from .._engine.core.restricted import RestrictedMixture
from .._engine.core.selected import SelectedMixture
from .._engine.core.table import SHARED, Constraint, Role
from .._engine.execution.work import blocks, total_pass
from .._engine.optimize.climb import NEGLIGIBLE_ROWS
from .._typing import Array
from .fit import Fit, copies
from .information import Louis
from .spreads import MOST_ROWS_READ, Integral, linearised

# The factors differ from 1 by about 1/m and are rounded by m ε, so more rows would gain nothing.
MOST_ROWS = np.finfo(float).eps ** -0.5


def normal_factors(m: Array, p: Array) -> tuple[Array, Array]:
    """The mean likelihood-ratio statistic of a location and of the variance, for m normal rows."""
    return (
        m * (digamma((m - p + 1) / 2) - digamma((m - p) / 2)),
        m * (np.log(m / 2) - digamma((m - p) / 2)) - p,
    )


def samples(louis: Louis, sample: SpreadSample, integrated: Array | bool) -> dict[str, Any]:
    """The fields of a `Calibration` for the normal sample that each estimate is taken to come from.

    For m normal rows with p fitted locations, the likelihood-ratio statistic has an exact mean:

        for a location     m [ψ((m - p + 1)/2) - ψ((m - p)/2)]      ≈ 1 + (p + 1/2)/m
        for the variance   m [log(m/2) - ψ((m - p)/2)] - p          ≈ 1 + (p²/2 + p + 1/3)/m

    Dividing by its mean brings the statistic close to χ² (Bartlett 1937). A component of a mixture
    is treated as such a sample, with m the number of labelled rows of equal error that would be as
    informative: its own rows, discounted for uncertain labels, and for unequal errors unless the
    estimate is among those (Q,) whose spread is ``integrated`` out.
    """
    fit = louis.fit
    roles = fit.table.roles
    owner = fit.table.owners
    shared = owner == SHARED
    common = sample.shared
    if common is None:
        # The sample of a shared spread is already that of all the components.
        shared &= roles != Role.SPREAD
        common = map_arrays(partial(np.sum, axis=-1), sample)
    m = np.where(shared, common.rows[..., None], sample.rows[..., owner])
    p = np.where(shared, common.n_locations[..., None], sample.n_locations[..., owner])

    counts = fit.of_runs(louis.sums.counts)
    counts = np.where(owner == SHARED, counts.sum(axis=-1, keepdims=True), counts[..., owner])
    dominated = m < np.sqrt(counts)
    # In a mixture the integral holds the labels, so the discount stays unless it is extreme.
    undiscounted = integrated & (dominated | (fit.model.n_components == 1))
    m = np.where(undiscounted, np.maximum(m, counts), m)
    m = np.minimum(m, MOST_ROWS)
    if isinstance(fit.model, SelectedMixture) or not fit.model.is_single:
        with np.errstate(invalid="ignore", divide="ignore"):
            # Uncertain labels leave this share of the information.
            m *= np.fmin(louis.labelled_errors / louis.standard_errors, 1) ** 2
    is_weight = roles == Role.WEIGHT
    m[..., is_weight | (roles == Role.LOG_ODDS)] = MOST_ROWS
    m = np.maximum(m, p + 1)
    if isinstance(fit.model, RestrictedMixture):
        # Each location that is integrated out takes one row with it, and needs no allowance.
        gone = np.clip(p - fit.model.n_slopes, 1, p)
        m = m - gone
        p = p - gone
    for_location, for_variance = normal_factors(m, p)
    factors = np.where((roles == Role.SPREAD) | (roles == Role.SCALE), for_variance, for_location)

    # A weight is a binomial share of n, whose statistic has mean 1 + (1/(α (1 - α)) - 1)/(6 n).
    weights = fit.flat_estimates[..., is_weight]
    n = fit.of_runs(louis.sums.mixing.seen).sum(axis=-1, keepdims=True)
    variances = np.maximum(weights * (1 - weights), 0.5 / n)
    factors[..., is_weight] = 1 + (1 / variances - 1) / (6 * n)
    return {"rows": m, "n_locations": p, "bartlett": factors, "dominated": dominated}


# Variances up to this many times the model's would widen an interval by less than 5%.
_NOTABLE = 1.1
# The chance that some estimate of a right model is taken to scatter too much. It leaves room
# below 5% for tests that are only approximate.
_FALSE_ALARM_RATE = 0.04
# In standard errors. Second differences over this step are far above the error of any integral.
_STEP = 0.1


class _Moments(NamedTuple):
    """J (r, r) where I is the identity; Σ u⁴ (Q,) for each unit's influence u on an estimate."""

    scatter: Array
    fourth: Array


@np.errstate(all="ignore")
def _moments(
    model: Mixture, params: Array, whiten: Array, directions: Array, sampling: bool, chunk: Block
) -> _Moments:
    def of_block(block: Block) -> _Moments:
        # A sampling weight scales the score of one unit, and a frequency counts equal ones.
        weight = block.weight.reshape(*params.shape[:-2], 1, -1)
        scores = whiten.mT @ model.unit_scores(params, block) * (weight if sampling else weight > 0)
        counts = copies(weight, sampling)
        fourth = np.zeros(directions.shape[:-1])
        is_free = np.atleast_2d(directions.any(axis=-1)).any(axis=0)
        influences = directions[..., is_free, :] @ scores
        fourth[..., is_free] = np.vecdot(np.square(np.square(influences)), counts)
        return _Moments((scores * counts) @ scores.mT, fourth)

    return add_records(map(of_block, blocks(model, chunk)))


def _noise_of_excess(fit: Fit, moves: Array) -> Array:
    """The variance (..., 1) of J - I along changes (..., P) of the parameters by a standard error.

    A unit adds f''/f to that difference, for its density f (White 1982). Where memberships are
    uncertain, this is far noisier than its share of J alone.
    """
    model = fit.model
    sides = _STEP * np.array([0, 1, -1])[:, None, None, None]
    points = np.concatenate(fit.runs + sides * moves[..., model.layout.index])
    replicates = np.tile(np.arange(len(fit.runs)), len(sides))

    def of_block(block: Block) -> Array:
        own = block.for_runs(replicates)
        logs = model.e_step(points, own).log_likelihood - model.log_selected(points, own)
        here, *beside = np.split(logs, len(sides))
        bends = np.expm1(beside - here).sum(axis=0) / _STEP**2
        return np.vecdot(bends**2, block.weight)

    return total_pass(model, fit.rows, of_block).reshape(*fit.batch, 1)


def _small_sample_factor(fit: Fit, n_parameters: Array) -> tuple[Array, Array]:
    """The factor G/(G - 1) · (n - 1)/(n - p) for G units of n rows, and G; each (..., 1)."""
    sampling = fit.sampling  # What a task refers to travels with it, so not the fit.

    def sizes(block: Block) -> list[Array]:
        weights = block.weight, block.row_weights(block.weight)
        return [copies(weight, sampling).sum(axis=-1) for weight in weights]

    n_units, n_rows = np.sum(fit.rows.map(sizes), axis=0).reshape(2, *fit.batch, 1)
    enough = (n_units > 1) & (n_rows > n_parameters)
    factor = n_units / (n_units - 1) * (n_rows - 1) / (n_rows - n_parameters)
    return np.where(enough, factor, np.nan), np.where(enough, n_units, np.inf)


@np.errstate(all="ignore")
def sandwich(louis: Louis, tested: Array) -> dict[str, Any]:
    """The fields of a `Calibration` for the sandwich. Only ``tested`` (Q,) can show an excess.

    With I the information and J = Σ g g' the scatter of the units' scores, the covariance of the
    estimates is I⁻¹ J I⁻¹ (Huber 1967; White 1982). If the model is right, J is about I. A unit is
    a row or a group, so with groups the errors are clustered.
    """
    fit = louis.fit
    root = louis.root
    whiten = louis.whitening
    factor, n_units = _small_sample_factor(fit, louis.rank)
    lengths = np.linalg.norm(root, axis=-1, keepdims=True)
    directions = root / np.where(lengths > 0, lengths, 1)
    of_chunk = partial(_moments, fit.model, fit.params, whiten, directions, fit.sampling)

    # Louis' own sums most often hold J, so many rows of a right model need no further pass.
    moments = None
    scatter = None if fit.sampling or fit.batch else fit.model.score_scatter(fit.params, louis.sums)
    if scatter is None:
        moments = add_records(fit.rows.map(of_chunk))
        scatter = moments.scatter
    else:
        scatter = whiten.T @ scatter @ whiten
    values, vectors = np.linalg.eigh(np.where(np.isfinite(scatter), scatter, 0))
    values = np.maximum(values, 0)
    variances = np.vecdot(np.square(directions @ vectors), values[..., None, :])
    notable = tested & (factor * variances > _NOTABLE)
    if moments is None and notable.any():
        moments = add_records(fit.rows.map(of_chunk))

    # A sum of u² has the relative variance Σ u⁴/(Σ u²)² - 1/G, which is 2/dof for a χ².
    normal = np.full(variances.shape, 2 / (np.clip(n_units, 2, MOST_ROWS) - 1))
    noise = normal
    if moments is not None:
        noise = np.fmax(noise, np.minimum(moments.fourth / variances**2 - 1 / n_units, 2))
    evidence = np.log(np.where(notable, variances, 1)) / np.sqrt(noise)
    n_tests = np.maximum(tested.sum(axis=-1, keepdims=True), 1)
    needed = -ndtri(_FALSE_ALARM_RATE / n_tests)
    suspect = evidence > needed
    exceeds = suspect.any(axis=-1, keepdims=True) & (fit.model.is_single or fit.sampling)
    # In a mixture, an excess must also stand out from the noise of I. The first that does suffices.
    for j in np.flatnonzero(np.atleast_2d(suspect).any(axis=0)):
        if (is_open := suspect[..., [j]] & ~exceeds).any():
            moves = np.vecdot(louis.parameter_root, directions[..., [j], :])
            ratio = variances[..., [j]]
            by_chance = ratio * np.log(ratio) < needed * np.sqrt(_noise_of_excess(fit, moves))
            exceeds |= is_open & ~by_chance
    return {
        "root": root @ vectors,
        "ratios": factor * values,
        "dof": 2 / noise,
        "leverage": noise - normal,
        "exceeds": fit.number(exceeds),
    }


def _of_spreads(louis: Louis, sample: SpreadSample) -> tuple[dict[str, Any], Array | bool]:
    """The fields of a `Calibration` from an integral over the spreads, or a test of a fixed one.

    Also returns the estimates (Q,) that the integral moves. Either needs the rows, which are read
    if they are few, or if a few precise ones dominate a spread.
    """
    fit = louis.fit
    dominated = (sample.rows < np.sqrt(louis.sums.counts)).any()
    is_small = fit.rows.n_units <= MOST_ROWS_READ ** (1 + dominated)
    if not (rows := is_small and linearised(fit.model.components, fit, louis.sums)):
        return {}, False
    own = fit.jacobian[..., fit.model.split(fit.model.layout.index).components]
    own = own.reshape(*own.shape[:-2], -1).mT
    location_moves, spread_moves = (
        moves.reshape(*moves.shape[:-2], -1) for moves in (rows.location_moves, rows.spread_moves)
    )
    by_location = location_moves @ own[..., None, :, :]
    by_location *= fit.table.constraints == Constraint.NONE  # A spread may depend on a slope.
    by_spread = spread_moves @ own
    studies = rows.studies

    def total(array: Any) -> Array:
        return array.reshape(*fit.batch, -1).sum(axis=-1, keepdims=True)

    if by_spread.any():
        counts = studies.weight.sum(axis=-1).reshape(*fit.batch, -1, 1)
        used = by_spread.any(axis=-1, keepdims=True) & (counts > NEGLIGIBLE_ROWS)
        by_spread *= used & (fit.table.constraints == Constraint.POSITIVE)
        by_location = by_location * used[..., None]
        integrated = (by_location.any(axis=-2) | (by_spread != 0)).any(axis=-2)
        return {"integral": Integral.of(rows, by_location, by_spread)._asdict()}, integrated
    dof = total(studies.weight) - total(studies.design.any(axis=-2))
    if not rows.shows_scatter or (dof < 1).all():
        return {}, False
    squares = total(studies.weight * studies.score**2 / (studies.precision + TINY)) * (dof >= 1)
    dof = np.maximum(dof, 1)
    moved = by_location.any(axis=(-3, -2))
    is_excess = (total(moved) > 0) & (chdtrc(dof, squares) < _FALSE_ALARM_RATE)
    fields = {
        "mswd": moved * squares / dof,
        "mswd_dof": fit.number(dof),
        "exceeds": fit.number(is_excess),
    }
    return fields, False


def _student(dof: Array, tail: Any) -> Array:
    """Student's upper quantiles. They are slow, and a batch has few distinct degrees of freedom."""
    if dof.ndim == 1:
        return -stdtrit(dof, tail)
    distinct, places = np.unique_inverse(dof.astype(np.float32))
    return -stdtrit(distinct.astype(float), tail)[places]


Robust = bool | str


class Calibration(NamedTuple):
    """What a fit keeps of its uncertainty. Arrays are (Q,), one entry for each flat estimate.

    Attributes
    ----------
    rows, n_locations
        The m and p of the normal sample that stands behind each estimate.
    bartlett
        The factor by which its cut-off is raised.
    dominated
        Whether its spread rests on fewer rows than the root of their number.
    root, ratios : arrays of shapes (Q, r) and (r,)
        Louis' covariance is R R' for the root R, and the sandwich is R diag(ratios) R'. The ratios
        include the small-sample factor, and are NaN if there are too few units.
    dof
        The degrees of freedom of each sandwich variance (Satterthwaite's).
    leverage
        How much more of that variance rests on a few units than it would for normal scores.
    exceeds : bool
        Whether some such variance is larger than Louis' by more than chance explains.
    totals
        For a spread, its value with a typical error added.
    boundary
        The spreads that are 0 in some direction.
    unknown
        The other estimates that have no standard error.
    sampling : bool
        Whether the rows had sampling weights.
    inflation
        The factor on each variance for the fit's ``nuisance``, which the root includes.
    integral : dict or None
        The fields of the `Integral` over the spreads, if the rows were read for one.
    mswd, mswd_dof
        Where the spread is fixed, the mean squared weighted deviation of the rows, which is 0 for
        estimates that do not depend on it, and its degrees of freedom. It then decides ``exceeds``.
    least_factor
        A Wald interval is at least so many times the normal one, where a model knows better.

    Methods take the ``tail`` that an interval leaves on each side: one number, or (Q,). For a
    batch of fits, arrays have its leading axis, and ``exceeds`` and ``mswd_dof`` are (R, 1).
    """

    rows: Array
    n_locations: Array
    bartlett: Array
    root: Array
    ratios: Array
    dof: Array
    leverage: Array
    exceeds: Any
    totals: Array
    boundary: Array
    unknown: Array
    sampling: bool
    inflation: Array | float = 1.0
    dominated: Any = False
    integral: dict[str, Any] | None = None
    mswd: Any = 0.0
    mswd_dof: Any = 0.0
    least_factor: Any = 0.0

    @classmethod
    def of(cls, louis: Louis, undetermined: Array) -> "Calibration":
        """Calibrate a fit. ``undetermined`` (Q,) marks estimates that can have no error."""
        fit = louis.fit
        totals = fit.runs.copy()
        own = fit.model.split(totals).components
        own[:] = fit.model.components.with_typical_errors(own, louis.sums.components)
        regular = ~np.isnan(louis.standard_errors) & ~undetermined
        boundary = louis.on_boundary & ~undetermined
        sample = fit.of_runs(fit.model.components.spread_sample(louis.sums.components))
        of_spreads, integrated = _of_spreads(louis, sample)
        found = cls(
            **samples(louis, sample, integrated),
            **sandwich(louis, regular & fit.table.is_free) | of_spreads,
            totals=fit.of_runs(fit.estimates_at(totals)),
            boundary=boundary,
            unknown=~regular & ~boundary,
            sampling=fit.sampling,
        )
        return found._with_root(fit.nuisance(louis)) if fit.nuisance and regular.any() else found

    def _with_root(self, more: Array) -> "Calibration":
        """The calibration with ``more`` (Q, E) in the root of the covariance."""
        own = np.vecdot(self.root, self.root)
        return self._replace(
            root=np.c_[self.root, more],
            ratios=np.r_[self.ratios, np.ones(more.shape[1])],
            inflation=1 + np.vecdot(more, more) / np.where(own > 0, own, 1),
        )

    @property
    def model_errors(self) -> Array:
        """Louis' errors. On a boundary, that of a variance of as many rows stands in."""
        errors = np.linalg.norm(self.root, axis=-1)
        return np.maximum(errors, self.boundary * np.abs(self.totals) * np.sqrt(2 / self.rows))

    @property
    def robust_errors(self) -> Array:
        """The sandwich's standard errors, NaN where there is none."""
        errors = np.linalg.norm(self.root * np.sqrt(self.ratios)[..., None, :], axis=-1)
        errors = np.where(self.root.any(axis=-1), errors, 0)
        return np.where(self.boundary | self.unknown, np.nan, errors)

    def is_robust(self, robust: Robust) -> Any:
        """Whether intervals follow the sandwich."""
        return self.sampling or (self.exceeds if robust == "auto" else bool(robust))

    def follows_mswd(self, robust: Robust) -> Any:
        """Whether intervals are widened by the MSWD, in the place of the sandwich."""
        return robust == "auto" and not self.sampling and self.exceeds & (self.mswd_dof > 0)

    def errors(self, robust: Robust) -> Array:
        """The standard errors that intervals follow."""
        errors = self.model_errors
        if not np.any(self.is_robust(robust)):
            return errors
        by_mswd = errors * np.sqrt(np.maximum(self.mswd, 1))
        errors = np.where(self.is_robust(robust), self.robust_errors, errors)
        return np.where(self.follows_mswd(robust), by_mswd, errors)

    def followed_ratios(self, robust: Robust) -> Array | float:
        """The sandwich's ``ratios`` if intervals follow it, and else 1."""
        follows = self.is_robust(robust) and not self.follows_mswd(robust)
        return np.nan_to_num(self.ratios, nan=1) if follows else 1.0

    def dof_of(self, robust: Robust) -> Array:
        """The degrees of freedom of those errors."""
        by_mswd = np.where(self.mswd > 0, self.mswd_dof, self._residual_dof)
        dof = np.minimum(np.where(self.is_robust(robust), self.dof, np.inf), self._residual_dof)
        return np.where(self.follows_mswd(robust), by_mswd, dof)

    @property
    def _residual_dof(self) -> Array:
        return self.rows - self.n_locations

    def _quantiles(self, tail: Any) -> Array:
        """Student's quantiles, for errors that were estimated by maximum likelihood."""
        student = _student(self._residual_dof, tail) * np.sqrt(self.rows / self._residual_dof)
        # Many coefficients bias a dispersion, which only its Bartlett factor allows for.
        return np.maximum(student, -ndtri(tail) * np.sqrt(self.bartlett))

    @np.errstate(invalid="ignore")
    def stretch(self, tail: Any, robust: Robust) -> Array:
        """The factor on the length of each interval. Only ``robust=True`` can shorten one."""
        if not np.any(self.is_robust(robust)):
            return np.ones(self.rows.shape)
        quantiles = _student(self.dof_of(robust), tail)
        # Units that dominate a variance also draw the fit to them, which hides their scatter.
        quantiles *= np.sqrt(1 + 2 * self.leverage * (1 - self.follows_mswd(robust)))
        factors = quantiles * self.errors(robust) / (self._quantiles(tail) * self.model_errors)
        least = 1 if robust in ("auto", False) else 0
        return np.where(self.is_robust(robust) & (factors > least), factors, 1)

    def cut_offs(self, tail: Any, robust: Robust) -> Array:
        """The deviance at the ends of each profile interval.

        With an estimated spread it grows as m log(1 + t²/m) at t standard errors, not as t².
        """
        squares = self._quantiles(tail) ** 2 / self.rows
        growth = np.log1p(squares * self.stretch(tail, robust) ** 2) / np.log1p(squares)
        return ndtri(tail) ** 2 * self.bartlett * self.inflation * growth

    @property
    @np.errstate(invalid="ignore")
    def variance_ratios(self) -> Array:
        """The factor by which each estimate varies more than the model allows, by default."""
        return np.fmax((self.errors("auto") / self.model_errors) ** 2, 1)

    def reach(self, tail: Any, robust: Robust) -> Array:
        """Half the length of each Wald interval, were it symmetric."""
        quantiles = self._quantiles(tail) * self.stretch(tail, robust)
        reach = self.model_errors * np.maximum(quantiles, -ndtri(tail) * self.least_factor)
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
            inflation=(shares * self.inflation).sum(axis=1),
            mswd=(shares * self.mswd).sum(axis=1),
            least_factor=(shares * self.least_factor).sum(axis=1),
            root=root[None],
            dof=harmonic_mean(self.dof),
            leverage=shares @ self.leverage,
            totals=np.zeros(1),
            boundary=self.boundary[used].any(keepdims=True),
            unknown=self.unknown[used].any(keepdims=True),
        )
