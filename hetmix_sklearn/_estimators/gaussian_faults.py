"""What a fitted Gaussian mixture could not determine, and why."""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np

from .._core.block import Block
from .._core.selected import LEAST_LOG_CHANCE, SelectedMixture
from .._execution.passes import total_pass
from .._gaussian.components import GaussianComponents
from .._gaussian.kernels import whitening
from .._gaussian.lifted import LiftedTerms
from .._gaussian.structure import Structure
from .._inference.fit import Fit
from .._inference.louis import Louis, empty_components
from .._linalg.packed import diagonal, packed_index
from .._report.phrases import components_named, listed
from .._typing import Array
from .measured_rows import MeasuredRows
from .problem import Findings

# A number whose logarithm has a standard error above this is not determined.
_UNDETERMINED = 1.0
# A component with more than this share inside the window cannot hide much outside it.
_MOSTLY_SEEN = 0.5
# Below this share, a few rows stand for an arbitrary number of unseen ones; and below so many.
_BARELY_SEEN, _FEW_ROWS = 0.1, 4
# Limits that are each worth less than this share of a value all lie on one side of their component.
_WEAK_LIMITS = 0.15
_SAME = 1e-6


def are_interchangeable(structure: Structure, fixed_values: Array, measured: MeasuredRows) -> bool:
    """Whether all rows have one error, which the spreads can take up in place of a scale."""
    (least, greatest), m = measured.outline.errors, measured.n_measured
    all_free = bool(np.isnan(structure.split(fixed_values)[1]).all())
    if not greatest.any():
        return True
    if measured.projected:
        ratios = np.array(measured.rows.map(_errors_over_projections))
        return all_free and bool(ratios[:, 1].max() <= ratios[:, 0].min() * (1 + _SAME))
    error = least[packed_index(m)] if len(least) > m else np.diag(least)
    fits_in = np.allclose(structure.matrices(structure.packed(error)), error, _SAME, 0)
    return all_free and fits_in and np.allclose(least, greatest, _SAME, 0)


def _errors_over_projections(block: Block) -> tuple[float, float]:
    """The least and the greatest eigenvalue of S (R R')⁻¹. If all are equal, S acts as a spread."""
    matrices = block.data.projection[:, :-1, 0].transpose(2, 0, 1)
    whiten = whitening(matrices @ matrices.mT)
    values = np.linalg.eigvalsh(whiten @ block.data.error_matrices() @ whiten.mT)
    return values.min(), values.max()


class Examiner(NamedTuple):
    """Adds the faults of a fit to what was ``found``."""

    fit: Fit
    components: GaussianComponents
    measured: MeasuredRows
    feature: Callable[[Any], str]
    found: Findings

    def run(self, louis: Louis | None) -> None:
        measured = self.measured
        if (measured.any_missing or measured.has_limits) and not measured.projected:
            self._unobserved()
        if self.components.structure.fits_error_scale:
            self._error_scale()
        if isinstance(self.fit.model, SelectedMixture):
            self._outside(self.fit.model, louis)

    def _undetermined(self, means: Any, spreads: Array) -> None:
        """Mark means and variances (K, d), with their covariances."""
        structure, masks = self.components.structure, self.found.undetermined
        pairs = structure.to_attribute(structure.packed(spreads[:, :, None] | spreads[:, None])) > 0
        means = means & self.components.free_means
        for key, mask in (("means", means), ("variances", spreads), ("covariances", pairs)):
            masks[key] = masks.get(key, False) | mask

    def _unobserved(self) -> None:
        """Features that the rows of a component all but never show."""
        model, params = self.fit.model, self.fit.params[None]
        structure, observation = self.components.structure, self.components.observation

        def counts(block: Block) -> Array:
            step, data = model.e_step(params, block), block.data
            weighted, hidden = step.memberships[:, 0] * block.weight, data.hidden[:, 0].T
            limited = hidden & (data.limit is not None and data.limit[:, 0].T != 0)
            found = weighted @ np.stack([~hidden, hidden, limited, limited])
            if limited.any():
                own = diagonal(packed_index(structure.n_features))
                moments = observation.moments(structure, model.split(params).components, data)
                worth = cast(LiftedTerms, step.terms).shown.precision[own] * (
                    moments.spread[own] + moments.errors[own, None]
                )
                found[-1] = np.vecdot(worth[:, :, 0].clip(0, 1) * limited.T[:, None], weighted).T
            return found

        rows = self.fit.rows
        seen, unseen, n_limits, worth = total_pass(model, rows, counts) / rows.one_row
        free_means = self.components.free_means & (not structure.shared_means)
        free_spreads = self.components.free_spreads[:, None] & (structure.name in ("full", "diag"))
        # A mean needs a value, and a spread another. Weak limits can borrow a few from a neighbour.
        weak, needed = worth <= _WEAK_LIMITS * n_limits, free_means + free_spreads * 1.0
        needed += _FEW_ROWS * (weak & (n_limits > 5 * _FEW_ROWS) & free_means & free_spreads)
        lacking = (seen + worth * ~weak < needed - 0.5) & (unseen > np.maximum(seen, 1))
        if lacking.any():
            remedy = "Fix" if n_limits.any() else "Remove the column, or fix"
            cases = (f"column {self.feature(j)} in component {k}" for k, j in np.argwhere(lacking))
            self.found.messages["unobserved"] = (
                f"There is {'next to no' if n_limits.any() else 'at most one'} observed value of "
                f"{listed(cases)}. Its mean and spread there are arbitrary, so denoise, "
                f"condition, marginal and sample give NaN for it. {remedy} those parameters."
            )
            self.found.record["unobserved"] = lacking
            self._undetermined(lacking & free_means, lacking & free_spreads)

    def _error_scale(self) -> None:
        """The scale is known from that part of S P which no change of the spread can match."""
        model, params, components = self.fit.model, self.fit.params[None], self.components
        structure, observation = components.structure, components.observation
        if not np.isnan(structure.split(components.fixed)[2]).all():
            self.found.messages["error_scale"] = (
                "The data cannot determine error_scale: all rows have the same error, so larger "
                "errors and smaller true spreads fit alike. It was held at 1, which the other "
                "estimates and their standard errors assume."
            )
            return
        if observation.projected or not (structure.is_matrix or observation.is_diagonal(structure)):
            return

        def products(block: Block) -> Array:
            step, own = model.e_step(params, block), diagonal(packed_index(components.d))
            precision = cast(LiftedTerms, step.terms).shown.precision[own]
            share = precision * observation.errors(block.data)[own, None]
            pairs = np.array([share * share, share * precision, precision * precision])
            return np.vecdot(pairs, step.memberships * block.weight)[..., 0].mT

        own, mixed, other = structure.pool(total_pass(model, self.fit.rows, products))
        free = components.free_spreads[: len(own), None]
        information = (own - free * mixed**2 / (other + np.finfo(float).tiny)).sum() / 2
        if information * np.maximum(self.fit.estimates["error_scale"], 1) ** 4 < _UNDETERMINED**-2:
            self.found.messages["error_scale"] = (
                "The data cannot determine error_scale: the errors are too alike, or too small "
                "beside the true spreads. It and the spreads are arbitrary. Give it a number."
            )
            self.found.undetermined["error_scale"] = np.array(True)
            self._undetermined(
                False, components.free_spreads[:, None] & np.ones(components.d, bool)
            )

    def _outside(self, model: SelectedMixture, louis: Louis | None) -> None:
        """Components of which the window shows too little to say how much lies outside."""
        fit = self.fit
        chances = fit.sums.mixing.chances
        (log_chances,), (slopes,) = chances.logs, model.flat_slopes(chances)
        ran_away = (log_chances < LEAST_LOG_CHANCE) & model.restrained
        unknown = ran_away.copy()
        if louis is not None and np.isfinite(louis.observed_information).all():
            unknown |= (np.linalg.norm(louis.root_along(slopes), axis=1) > _UNDETERMINED) & (
                log_chances < np.log(_MOSTLY_SEEN)
            )
        unknown &= model.restrained | (not model.is_single)
        counts, weights = fit.sums.counts[0], fit.estimates["weights"]
        unknown &= ~empty_components(fit, counts)
        if np.isnan(model.mixing.fixed).all():
            # Against the weight of all that was seen, theirs is worth naming.
            notable = weights > 0.02 * (
                weights @ np.exp(log_chances) + fit.estimates.get("background_weight", 0)
            )
            unknown |= (
                notable
                & (counts < _FEW_ROWS * fit.rows.one_row)
                & (log_chances < np.log(_BARELY_SEEN))
            )
        if not unknown.any():
            return
        message = (
            f"The selection hides too much of {components_named(unknown)}: the rows cannot tell "
            "how many lie outside, so the mean and spread hold only as a shape inside it. "
        )
        self._undetermined(ran_away[:, None], ran_away[:, None] & np.ones(self.components.d, bool))
        if not model.is_single and np.isnan(model.mixing.fixed).all():
            message += (
                "That makes all of weights_ arbitrary; selected_weights_ has the shares of the "
                "rows in hand. "
            )
            self.found.undetermined.update(weights=np.array(True), background_weight=np.array(True))
            self.found.record["unbounded"] = True
        self.found.messages["window"] = message + (
            "Use fewer components or a wider window; for a flat field, background='uniform'."
        )
