"""What a fitted Gaussian mixture could not determine, and why."""

from typing import Any, cast

import numpy as np

from ..._data.checks import ROUNDING
from ..._engine.core.block import Block
from ..._engine.core.matrices import diagonal, packed_index
from ..._engine.core.selected import LEAST_LOG_CHANCE, SelectedMixture
from ..._engine.execution.work import total_pass
from ..._estimator.problem import Findings
from ..._estimator.report.phrases import components_named, listed
from ..._inference.fit import Fit
from ..._inference.information import Louis, empty_components
from ..._typing import Array
from .components import GaussianComponents
from .inputs import MeasuredRows
from .kernels import whitening
from .structure import Structure

# A number whose logarithm has a standard error above this is not determined.
_UNDETERMINED = 1.0
# A component with more than this share inside the window cannot hide much outside it.
_MOSTLY_SEEN = 0.5
# Below this share inside the window, a few rows stand for an arbitrary number of unseen ones.
_BARELY_SEEN = 0.1
# Fewer rows than this may be borrowed from a neighbour, and determine no component.
_FEW_ROWS = 4
# Limits that are each worth less than this share of a value all lie on one side of their component.
_WEAK_LIMITS = 0.15

ALL_WEIGHTS = dict.fromkeys(["weights", "background_weight"], np.array(True))
"""The masks of the estimates that a component outside the selection makes arbitrary."""


def are_interchangeable(structure: Structure, fixed_values: Array, measured: MeasuredRows) -> bool:
    """Whether all rows have one error, which the spreads can take up in place of a scale."""
    least, greatest = measured.outline.errors
    if not greatest.any():
        return True
    if not np.isnan(structure.split(fixed_values).spreads).all():
        return False
    if measured.projected:
        lowest, highest = np.transpose(measured.rows.map(_errors_over_projections))
        return highest.max() <= lowest.min() * (1 + ROUNDING)
    m = measured.n_measured
    error = least[packed_index(m)] if len(least) > m else np.diag(least)
    fits_in = np.allclose(structure.matrices(structure.packed(error)), error, ROUNDING, 0)
    return fits_in and np.allclose(least, greatest, ROUNDING, 0)


def _errors_over_projections(block: Block) -> tuple[float, float]:
    """The least and the greatest eigenvalue of S (R R')⁻¹. If all are equal, S acts as a spread."""
    matrices = block.data.projection[:, :-1, 0].transpose(2, 0, 1)
    whiten = whitening(matrices @ matrices.mT)
    values = np.linalg.eigvalsh(whiten @ block.data.error_matrices() @ whiten.mT)
    return values.min(), values.max()


def _mark(found: Findings, components: GaussianComponents, means: Any, variances: Array) -> None:
    """Mark as undetermined some means and variances (K, d or 1), with their covariances."""
    structure = components.structure
    variances = variances & np.ones(components.d, bool)
    pairs = structure.packed(variances[:, :, None] | variances[:, None])
    for key, mask in (
        ("means", means & components.free_means),
        ("variances", variances),
        ("covariances", structure.to_attribute(pairs) > 0),
    ):
        found.undetermined[key] = found.undetermined.get(key, False) | mask


def _precisions(terms: Any) -> Array:
    """The diagonal of P, (d, K, B, n)."""
    z, precision = terms.per_row()
    return precision if len(precision) == len(z) else precision[diagonal(packed_index(len(z)))]


def find_unobserved(
    found: Findings, fit: Fit, components: GaussianComponents, measured: MeasuredRows
) -> None:
    """Look for features that the rows of a component all but never show."""
    model = fit.model
    params = fit.params[None]
    structure = components.structure

    def counts(block: Block) -> Array:
        """The weights (4, K, d) of values, of gaps or limits, of limits, and what those tell."""
        step = model.e_step(params, block)
        data = block.data
        weighted = step.memberships[:, 0] * block.weight
        limited = np.broadcast_to(data.limit is not None and data.limit != 0, data.values.shape)
        hidden = (limited | ~data.present)[:, 0].T
        limited = limited[:, 0].T
        sums = weighted @ np.stack([~hidden, hidden, limited, limited])
        if limited.any() or data.curves is not None:
            own = model.split(params).components
            spreads = components.observation.margins(structure, own, data)[1]
            errors = data.finite_variances[:, None] * structure.error_factor(own[0]) ** 2
            worth = (_precisions(step.terms) * (spreads + errors))[:, :, 0].clip(0, 1)
            sums[-1] = np.vecdot(worth * limited.T[:, None], weighted).T
            # A count of 0 says as little as a limit does, once the mean lies far below it.
            curved = data.curved & ~hidden.T[:, None]
            lost = np.vecdot((1 - worth) * curved, weighted).T
            sums[0] -= lost
            sums[1] += lost
        return sums

    seen, unseen, n_limits, worth = total_pass(model, fit.rows, counts) / fit.rows.one_row
    free_means = components.free_means & (not structure.shared_means)
    free_spreads = components.free_spreads[:, None] & (structure.name in ("full", "diag"))
    # A mean needs a value, and a spread another. Weak limits can borrow a few from a neighbour.
    weak = worth <= _WEAK_LIMITS * n_limits
    needed = free_means + free_spreads * 1.0
    needed += _FEW_ROWS * (weak & (n_limits > 5 * _FEW_ROWS) & (needed == 2))
    lacking = (seen + worth * ~weak < needed - 0.5) & (unseen > np.maximum(seen, 1))
    if lacking.any():
        remedy = "Fix" if n_limits.any() else "Remove the column, or fix"
        cases = (f"column {measured.named([j])} in component {k}" for k, j in np.argwhere(lacking))
        found.messages["unobserved"] = (
            f"There is {'next to no' if n_limits.any() else 'at most one'} observed value of "
            f"{listed(cases)}. Its mean and spread there are arbitrary, so denoise, "
            f"condition, marginal and sample give NaN for it. {remedy} those parameters."
        )
        found.record["unobserved"] = lacking
        _mark(found, components, lacking & free_means, lacking & free_spreads)


def find_loose_error_scale(found: Findings, fit: Fit, components: GaussianComponents) -> None:
    """Look at that part of S P which no change of a spread can match. It alone tells the scale."""
    structure = components.structure
    observation = components.observation
    if observation.projected or not (structure.is_matrix or components.is_diagonal):
        return
    variances = diagonal(packed_index(components.d))
    # The function below goes to workers, so it must not hold the fit with its rows.
    model = fit.model
    params = fit.params[None]

    def products(block: Block) -> Array:
        step = model.e_step(params, block)
        precision = _precisions(step.terms)
        share = precision * observation.errors(block.data)[variances, None]
        pairs = np.array([share**2, share * precision, precision**2])
        return np.vecdot(pairs, step.memberships * block.weight)[..., 0].mT

    own, mixed, other = structure.pool(total_pass(model, fit.rows, products))
    free = components.free_spreads[:, None]
    information = (own - free[: len(own)] * mixed**2 / (other + np.finfo(float).tiny)).sum() / 2
    if information * np.maximum(fit.estimates["error_scale"], 1) ** 4 < _UNDETERMINED**-2:
        found.messages["error_scale"] = (
            "The data cannot determine error_scale: the errors are too alike, or too small "
            "beside the true spreads. It and the spreads are arbitrary. Give it a number."
        )
        found.undetermined["error_scale"] = np.array(True)
        _mark(found, components, False, free)


def find_hidden(
    found: Findings, fit: Fit, components: GaussianComponents, louis: Louis | None
) -> None:
    """Look for components of which a selection shows too little to say how much lies outside."""
    model = cast(SelectedMixture, fit.model)
    chances = fit.sums.mixing.chances
    log_chances = chances.logs[0]
    counts = fit.sums.counts[0]
    free_weights = not model.mixing.has_fixed
    unknown = ran_away = (log_chances < LEAST_LOG_CHANCE) & model.restrained
    if louis and np.isfinite(louis.observed_information).all():
        errors = np.linalg.norm(louis.root_along(model.flat_slopes(chances)[0]), axis=1)
        unknown = unknown | (errors > _UNDETERMINED) & (log_chances < np.log(_MOSTLY_SEEN))
    unknown = unknown & (model.restrained | (not model.is_single)) & ~empty_components(fit, counts)
    if free_weights:
        # Against the weight of all that was seen, theirs is worth naming.
        weights = fit.estimates["weights"]
        seen = weights @ np.exp(log_chances) + fit.estimates.get("background_weight", 0)
        few = counts < _FEW_ROWS * fit.rows.one_row
        unknown |= (weights > 0.02 * seen) & few & (log_chances < np.log(_BARELY_SEEN))
    if not unknown.any():
        return
    _mark(found, components, ran_away[:, None], ran_away[:, None])
    of_weights = ""
    if free_weights and not model.is_single:
        of_weights = (
            "That makes all of weights_ arbitrary; selected_weights_ has the shares of the "
            "rows in hand. "
        )
        found.undetermined |= ALL_WEIGHTS
        found.record["unbounded"] = True
    found.messages["window"] = (
        f"The selection hides too much of {components_named(unknown)}: the rows cannot tell how "
        f"many lie outside, so the mean and spread hold only as a shape inside it. {of_weights}"
        "Use fewer components or a wider window; for a flat field, background='uniform'."
    )
