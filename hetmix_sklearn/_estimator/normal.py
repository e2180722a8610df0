"""The tools for rows that are normal about one mean or line: REML, and the heterogeneity."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import null_space
from scipy.special import chdtrc

from .._engine.core.block import Block, add_records
from .._engine.core.matrices import SMALLEST_PIVOT
from .._engine.core.mixture import Mixture
from .._engine.core.restricted import RestrictedMixture, pseudo_root
from .._engine.core.table import Role, Table
from .._engine.optimize.runs import ROUNDING
from .._engine.search.effort import TOL
from .._inference.fit import Fit
from .._typing import Array
from .problem import Findings, Problem
from .report.phrases import q_phrase

# The step of a difference by the locations. It is exact for all but the slope of a noisy x.
_STEP = np.cbrt(np.finfo(float).eps)
# `residuals` takes a generator, but draws nothing for normal rows.
_UNUSED = np.random.default_rng(0)
# The scatter about a fixed spread is a concern if chance gives as much less often than this.
_LEVEL_OF_EXCESS = 0.05


def _locations(model: Mixture, jacobian: Array) -> Array:
    """An orthonormal basis (P, p) of the changes of the flat parameters that move the locations."""
    table = model.table
    slopes = jacobian[(table.roles == Role.LOCATION) & jacobian.any(axis=1)]
    unit_slopes = slopes / np.linalg.norm(slopes, axis=1, keepdims=True)
    basis, lengths, _ = np.linalg.svd(unit_slopes.T, full_matrices=False)
    return basis[:, lengths > SMALLEST_PIVOT]


def restricted(problem: Problem, is_normal: bool, slopes: str | None = None) -> Mixture:
    """The problem's model, with the restricted likelihood if that was asked for.

    ``slopes`` names a segment of locations that also enter the covariance of the rows.
    """
    model = problem.model
    if not problem.record.reml:
        return model
    if not (is_normal and model.is_single):
        raise ValueError(
            "reml=True needs rows that are normal about one mean or line: n_components=1, a "
            "Gaussian family, and no background, limits, bounds, completeness or error law. Set "
            "reml=False."
        )
    every = locations = _locations(model, model.jacobian(np.ones(model.layout.index.shape)))
    if slopes and (moves := every[model.layout.positions(slopes)]).size:
        # A slope that is fixed moves by rounding alone.
        locations = every @ null_space(np.where(abs(moves) > SMALLEST_PIVOT, moves, 0))
    if not locations.size:
        return model
    n_slopes = every.shape[1] - locations.shape[1]
    return RestrictedMixture(
        model.mixing, model.components, model.backend, locations=locations, n_slopes=n_slopes
    )


def penalty(fit: Fit, params: Array) -> Array:
    """What is added (B,) to the heights of maxima (B, K, q) to give their log-likelihoods.

    Under REML all get the fit's ½ log|I|, so that they keep their order and their distances.
    """
    found = fit.model.penalty(params)
    if not isinstance(fit.model, RestrictedMixture):
        return found
    plain = replace(fit, model=fit.model.plain).sums
    return found + plain.log_likelihood - fit.sums.log_likelihood


class Deviations(NamedTuple):
    """Each row's distance (n,) from the mean or line, and the variances that go with it.

    ``error_var`` is infinite where a value is missing. ``spread`` is that of the true values.
    """

    distances: Array
    error_var: Array
    spread: Array


def from_residuals(components: Any, params: Array, block: Block) -> Deviations:
    """The `Deviations` of one component (1, q) with one measured quantity."""
    found = components.residuals(params, block, _UNUSED)
    total = 1 / found.precision[0, 0]
    error_var = found.error_var[0]
    spread = np.fmax(total - (1 + ROUNDING) * error_var, 0)
    return Deviations(found.score[0, 0] * total, error_var, spread)


class _Squares(NamedTuple):
    """Sums over rows of precision w, with deviations u in standard errors and their slopes J (p,).

    They are Σ 1, Σ u², Σ J u, Σ J J', Σ w, Σ w J J', and Σ w times the spread.
    """

    n_rows: float
    chi_square: float
    pull: Array
    information: Array
    precision: float
    weighted_information: Array
    spread: float


@np.errstate(all="ignore")
def _squares(
    deviations: Callable[[Array, Block], Deviations], points: Array, with_spread: bool, block: Block
) -> _Squares:
    """The sums at the first of the points (1 + p, K, q). The others lie one step from it."""
    found = np.array([deviations(point, block) for point in points])
    distances, error_var, spread = found.swapaxes(0, 1)
    counts = block.row_weights(block.weight)[0]
    used = (counts > 0) & (error_var[0] < np.inf)
    counts = counts[used]
    precision = 1 / (error_var + with_spread * spread)[:, used]
    u = distances[:, used] * np.sqrt(precision)
    slopes = (u[1:] - u[0]) / _STEP
    weights = counts * precision[0]
    return _Squares(
        n_rows=counts.sum(),
        chi_square=counts @ u[0] ** 2,
        pull=slopes * counts @ u[0],
        information=slopes * counts @ slopes.T,
        precision=weights.sum(),
        weighted_information=slopes * weights @ slopes.T,
        spread=weights @ spread[0, used],
    )


def _heterogeneity(problem: Problem, fit: Fit, with_spread: bool) -> dict[str, float] | None:
    """The statistics of the weighted least-squares fit, which Gauss-Newton steps find."""
    model = fit.model
    locations = _locations(model, fit.jacobian).T[:, model.split(model.layout.index).components]
    offsets = _STEP * np.concatenate([np.zeros((1, *locations.shape[1:])), locations])
    deviations = partial(problem.deviations, model.components)

    def squares_at(params: Array) -> _Squares:
        of_chunk = partial(_squares, deviations, params + offsets, with_spread)
        return add_records(fit.rows.map(of_chunk))

    params = model.split(fit.params).components
    best = squares_at(params)
    if not np.isfinite(best.chi_square):
        return None  # some row has no error
    share = 1.0
    while True:
        root = pseudo_root(best.information)[0]
        pull = best.pull @ root
        gain = share * pull @ pull
        # Where the distances are linear, a step gains what it promises, but for rounding.
        if gain * (_STEP**2 if problem.deviations is from_residuals else 1) < TOL:
            break
        trial = params - share * np.tensordot(root @ pull, locations, 1)
        if (found := squares_at(trial)).chi_square < best.chi_square:
            params = trial
            best = found
        else:
            share /= 2

    q = max(float(best.chi_square - gain), 0.0)
    dof = float(best.n_rows - root.any(axis=0).sum())
    if dof <= 0:
        return {"Q": q, "dof": dof} | dict.fromkeys(["p_value", "mswd", "I2"], np.nan)
    # Higgins and Thompson's typical error variance, against which I² sets the spread.
    typical = dof / (best.precision - np.vdot(root, best.weighted_information @ root))
    # A spread that was fixed says nothing, so that of DerSimonian and Laird stands in.
    i2 = 1 - dof / max(q, dof)
    if _fits_spread(model):
        i2 = best.spread / (best.spread + typical * best.precision)
        unit = np.abs(fit.jacobian[_spread_of(model.table)]).max()
        problem.remember(typical_error_var=float(typical * unit))
    return {"Q": q, "dof": dof, "p_value": float(chdtrc(dof, q)), "mswd": q / dof, "I2": float(i2)}


def _spread_of(table: Table) -> int:
    """The place of the variance about the mean or line among the estimates. It is the first."""
    return next(table.spans[a.key].start for a in table if a.role == Role.SPREAD and not a.root)


def _fits_spread(model: Mixture) -> bool:
    """Whether the spread about the mean or line is estimated."""
    return bool(model.table.is_free[_spread_of(model.table)])


def varied_heterogeneity(estimator: Any, table: Table, change: Array) -> dict[str, float]:
    """``heterogeneity_`` after a change (Q,) of the estimates. Only I² depends on them."""
    fitted = estimator.heterogeneity_
    odds = fitted["I2"] / (1 - fitted["I2"])
    odds += change[_spread_of(table)] / estimator._record.typical_error_var
    return fitted | {"I2": 1 - 1 / (1 + max(odds, 0))}


def heterogeneity(problem: Problem, fit: Fit) -> Findings:
    """The attribute ``heterogeneity_``, and a concern if the rows exceed a fixed spread."""
    record = problem.record
    found = Findings(attributes={"heterogeneity_": None})
    if not (problem.deviations and record.keywords["sample_error_var"]) or record.sampling:
        return found
    found.attributes["heterogeneity_"] = _heterogeneity(problem, fit, with_spread=False)
    excess = None if _fits_spread(fit.model) else _heterogeneity(problem, fit, with_spread=True)
    if excess and excess["p_value"] < _LEVEL_OF_EXCESS:
        found.messages["excess_scatter"] = (
            "The rows scatter more than their errors and the fixed spread allow: "
            f"the MSWD is {excess['mswd']:.2f} ({q_phrase(excess)}). Check the errors, or let the "
            "fit estimate the spread."
        )
    return found
