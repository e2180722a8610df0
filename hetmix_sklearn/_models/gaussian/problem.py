"""The problem that `HeteroscedasticGaussianMixture` fits."""

from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from ..._data.checks import ROUNDING
from ..._data.fields import SAMPLED_ROWS
from ..._data.laws import refuse_with
from ..._data.observations import Observations
from ..._engine.core.block import Frame
from ..._engine.core.charts import Regularization
from ..._engine.core.matrices import diagonal, outer
from ..._engine.core.mixing import MixingWeights
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._engine.optimize.weights import is_concave
from ..._engine.search.effort import fit_cost
from ..._estimator import settings
from ..._estimator.mixing import find_separated_weights, labels_of, reference_units
from ..._estimator.normal import from_residuals, restricted
from ..._estimator.problem import Findings
from ..._estimator.reader import Arguments
from ..._estimator.report.phrases import components_named
from ..._inference.calibration import Calibration
from ..._inference.fit import Fit
from ..._inference.information import Louis
from ..._inference.spreads import MOST_ROWS_READ
from ..._typing import Array, Arrays
from .accuracy import FIRST_NODES
from .background import Background
from .background_edges import first_background, rescaled
from .compiled.backend import with_backend
from .completeness import CompletenessGrid
from .components import GaussianComponents
from .covariates import Covariates
from .faults import are_interchangeable, find_hidden, find_loose_error_scale, find_unobserved
from .inputs import MeasuredRows, measured_rows, read_parameters, read_weight_prior
from .measured import measured_frame, standardise, typical_error
from .observation import ObservationModel
from .predictive import Predictive, over_error_scales, predictive, with_lost_information
from .refined import RefinedProblem, RefinedRecord
from .selection import (
    refuse_many_limits,
    refuse_unseen_directions,
    selected_mixture,
)
from .structure import Structure
from .truncated import RULES
from .varying import VaryingComponents, with_slopes


@dataclass(frozen=True, kw_only=True)
class GaussianRecord(RefinedRecord):
    """What a Gaussian mixture remembers, in the user's units.

    Attributes
    ----------
    shared_means, fits_error_scale : bool
        With the ``model_type`` and ``fits_tails``, its `Structure`.
    centre, scale : arrays of shape (d,)
        The frame of the fit.
    n_nodes : int
        From how many integrals the rows' chances of selection were interpolated; 0 for none.
    selected : bool
        Whether the rows had passed a selection.
    unobserved : boolean array of shape (K, d), or None if there are none
        The features that each component's rows never showed.
    predictive : Predictive or None
    covariates : Covariates or None
    has_fixed_weight : boolean array of shape (K,)
    """

    nested = RefinedRecord.nested | {"predictive": Predictive, "covariates": Covariates}
    for_warm_start = ("units", "background")

    shared_means: bool = False
    fits_error_scale: bool = False
    centre: Any = None
    scale: Any = None
    n_nodes: int = FIRST_NODES
    selected: bool = False
    unobserved: Array | None = None
    predictive: Predictive | None = None
    covariates: Covariates | None = None
    has_fixed_weight: Any = False


def gaussian_components(
    structure: Structure,
    frame: Frame,
    fixed_values: Array,
    measured: MeasuredRows,
    background: Background | None,
    selection: Any,
) -> GaussianComponents:
    """The components for rows like these. All is given in the user's units."""
    if background and measured.projected:
        raise ValueError(
            "background cannot be combined with a projection: the rows give it no range in the "
            "true features. Use one more component, with a wide fixed covariance."
        )
    if background and (others := [law for law in measured.laws if law != "asymmetric errors"]):
        refuse_with(others, "background='uniform'")
    if measured.curved and structure.fits_error_scale:
        refuse_with(measured.laws, "error_scale='fit'")
    centre, scale, _ = measured_frame(frame, measured.n_measured, measured.projected)
    if isinstance(selection, CompletenessGrid):
        selection = selection.within(Frame(centre, scale))
    observation = ObservationModel(
        measured.n_measured,
        None if measured.shared_error is None else measured.shared_error / outer(scale, scale),
        measured.correlated,
        some_exact=measured.first_exact_row is not None,
        lifted=not measured.is_normal or measured.projected or structure.fits_error_scale,
        projected=measured.projected,
        selection=selection,
        background=background and background.in_frame(centre, scale),
        curved=measured.curved,
        tailed=measured.tailed,
    )
    has_many = measured.has_limits and measured.outline.n_limits.max() >= max(RULES)
    if measured.laws or (has_many and not observation.is_diagonal(structure)):
        observation = replace(observation, has_rough=True)
    refuse_many_limits(measured, observation.is_diagonal(structure))
    designs = measured.designs
    if not (designs.mean or designs.spread):
        return GaussianComponents(structure, frame, fixed_values, observation)
    fixed_values = with_slopes(structure, designs, fixed_values)
    return VaryingComponents(structure, frame, fixed_values, observation, designs=designs)


def encoded(model: Mixture, estimates: Arrays) -> Array:
    """The parameters (K, q) that the estimates of one fit stand for."""
    params = model.from_estimates(estimates)
    if covariates := model.mixing.covariates:
        odds = np.c_[estimates["weight_intercept"], estimates["weight_coef"]]
        if model.mixing.background:
            odds = odds - np.r_[estimates["background_intercept"], estimates["background_coef"]]
        model.split(params).mixing[:] = np.linalg.solve(covariates.to_user, odds.T).T
    return params


def _read_structure(estimator: Any, observations: Observations, fits_tails: bool) -> Structure:
    """The checked parameters that say what is fitted."""
    name = estimator.covariance_type
    settings.check_choice("covariance_type", name, ("full", "tied", "diag", "spherical"))
    settings.check_choice("shared_means", estimator.shared_means, (True, False))
    settings.check_choice("background", estimator.background, ("uniform", None))
    scale = estimator.error_scale
    fits_scale = isinstance(scale, str) and scale == "fit"
    if not (fits_scale or (isinstance(scale, Real) and 0 < float(scale) < np.inf)):
        raise ValueError(f"error_scale must be 'fit' or a positive number, got {scale!r}.")
    if scale != 1 and observations.error_var is None:
        raise ValueError(f"error_scale={scale!r} needs errors to scale. Pass sample_error_var.")
    fields = observations.incomplete
    if (scale != 1 or estimator.error_trend) and {"exposure", "trials"} & set(fields.given):
        raise ValueError("Counts have no stated errors for error_scale or error_trend to use.")
    shared_means = bool(estimator.shared_means)
    if shared_means and name == "tied" and estimator.n_components > 1:
        raise ValueError(
            "shared_means cannot be combined with covariance_type='tied': all components would be "
            "the same."
        )
    return Structure(name, observations.n_true, shared_means, fits_scale, fits_tails)


class GaussianProblem(RefinedProblem):
    """The checked parameters and rows of one call of `fit`."""

    edge_advice = "State the cut, with bounds= in Measurements or AttachErrors."
    scale_advice = " (error_scale='fit' estimates a factor on them)"

    def __init__(self, estimator: Any, given: Arguments, earlier: GaussianRecord) -> None:
        super().__init__(estimator, given, earlier)
        k = estimator.n_components
        settings.check_integer("n_components", k, 1)
        self.structure = structure = _read_structure(estimator, given.X, self.record.fits_tails)
        d = self.n_features
        n_parameters = k - 1 + k * d + (1 if structure.tied else k) * structure.width
        advice = ", or a simpler covariance_type"
        if estimator.fixed_means is None or estimator.fixed_covariances is None:
            settings.check_size(d, k, n_parameters, advice)
        else:
            settings.check_size(d, 1, 0)
            settings.check_grid_size(k)
        settings.check_not_negative("regularization", estimator.regularization)
        # The penalty itself empties the components that a density does not need.
        self.tolerated = ("empty",) if estimator.regularization else ()
        has_background = estimator.background is not None
        prior = read_weight_prior(estimator.weight_prior, k)
        fixed_weights, fixed_values = read_parameters(estimator, structure, given.X, fixed=True)
        self.initial = weights, values = read_parameters(estimator, structure, given.X, fixed=False)
        self.user_order = not np.isnan(np.c_[weights, values[:, ~structure.layout(k).shared]]).all()

        fits_scale = structure.fits_error_scale
        self.error_scale = 1.0 if fits_scale else float(estimator.error_scale)
        covariates = Covariates.asked_for(estimator, given.X)
        measured = measured_rows(
            given,
            self.error_scale,
            per_row=fits_scale,
            to_fit=True,
            outlined=has_background or fits_scale,
            covariates=covariates,
            tails=self.record.error_tails,
        )
        raw = self.weighted(measured.rows, k if np.isnan(fixed_values).any() else 1)
        raw = self._pooled(raw, measured)
        refuse_unseen_directions(measured)
        self.measured = measured._replace(rows=self.in_order(raw))
        frame = self._frame()
        raw, selection = self._with_selection(raw, earlier)
        covariates = covariates and covariates.fitted_to(raw)
        measured = measured._replace(rows=raw).designed(covariates, d)
        self.rows = measured.rows.apply(partial(standardise, frame=frame))
        self.n_samples = raw.total_weight

        self.holds_scale = fits_scale and are_interchangeable(structure, fixed_values, measured)
        if self.holds_scale:
            structure.split(fixed_values).scale[:, 0] = 1
        background = None
        if has_background:
            earlier_background = rescaled(earlier.background, 1 / self.error_scale)
            background = first_background(self.measured, earlier_background)
        components = gaussian_components(
            structure, frame, fixed_values, measured, background, selection
        )
        self.components = components = self._regularized(components, estimator.regularization)
        labels = labels_of(given, raw, k, has_background, to_fit=True)
        mixing = MixingWeights(fixed_weights, has_background, prior, labels=labels)
        if logit := measured.designs.weight:
            mixing = replace(mixing, covariates=logit.for_weights(reference_units(self.rows)))
        model = Mixture(mixing, components)
        if selection is not None:
            model = selected_mixture(model, components, self.rows, measured, earlier.n_nodes)
        if not is_concave(model):
            settings.check_size(d, k, n_parameters, advice)
        self.model = with_backend(model, estimator.backend, fit_cost(model, self.rows.n_units))
        is_normal = selection is None and measured.is_normal
        self.model = restricted(self, is_normal)
        if is_normal and model.is_single and d == 1 and not (measured.projected or fits_scale):
            self.deviations = from_residuals
        if selection is None and not (has_background or fits_scale or estimator.regularization):
            self.batched = "values", "errors", "missing", "limit"
        self.remember(
            model_type=structure.name,
            shared_means=structure.shared_means,
            fits_error_scale=fits_scale,
            centre=frame.centre,
            scale=frame.scale,
            background=rescaled(background, self.error_scale),
            reach=self.reach,
            n_nodes=earlier.n_nodes,
            selected=selection is not None,
            covariates=covariates,
            has_fixed_weight=np.isfinite(fixed_weights),
        )
        if not estimator.error_trend:
            self.trend_advice = " If the errors follow the true values, set error_trend=True."

    def _frame(self) -> Frame:
        """The checked frame of the rows. A spherical covariance needs one unit for all features."""
        centre, scale, error = self.measured.frame()
        for column in np.flatnonzero(np.isnan(centre)):
            raise ValueError(
                f"Column {self.feature(column)} of X has no observed value: it is NaN, or has "
                "infinite variance, in every row with weight. Remove it."
            )
        settings.check_scales(scale, lambda j: f"Column {self.feature(j)} of X")
        if self.structure.spherical:
            scale[:] = scale.max()
        return Frame(centre, scale, error)

    def _regularized(self, components: GaussianComponents, strength: float) -> GaussianComponents:
        """The components with a penalty on spreads that are thin beside a typical error."""
        if not strength:
            return components
        if (error := components.observation.shared_error) is None:
            error = self.rows.on_sample(typical_error, SAMPLED_ROWS, (0,))
        if not error.any():
            return components  # for the penalty is then 0
        blocks = error[None] if self.structure.is_matrix else diagonal(error)[:, None, None]
        strengths = float(strength) * components.free_spreads[:, None, None]
        return replace(components, regularization=Regularization(strengths, blocks))

    def restore(self, estimates: Arrays, record: GaussianRecord) -> Array:
        for key, span in self.model.table.spans.items():
            if key.endswith("_coef") and np.size(estimates.get(key, ())) != len(span):
                raise ValueError(
                    f"The last fit had other covariates in {key}_. Set the parameters back, or fit "
                    "again with warm_start=False."
                )
        return encoded(self.model, estimates)

    def first_start(self, seed: int) -> Array | None:
        weights, values = self.initial
        components = self.components
        if np.isnan(np.c_[weights, values]).all():
            return None
        values = np.c_[values, self.structure.slopes(components.fixed)]
        values = np.where(np.isnan(components.fixed), components.encode(values), components.fixed)
        if np.isnan(np.c_[weights, values]).any():
            weights, values = components.starts.completed(
                self.rows.sample(5000, (seed,)), weights, values, np.random.default_rng(seed)
            )
        if self.record.background and weights.sum() < 1 - ROUNDING:
            weights = weights / (1 - weights.sum())
        return self.model.assemble(weights, values)

    def sort_key(self, params: Array) -> Array:
        if not self.structure.shared_means:
            return super().sort_key(params)
        return self.structure.variances(self.model.layout.view(params, "spread")).sum(axis=-1)

    def aliased(self) -> Arrays:
        return {"error_scale": np.array(self.holds_scale)}

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        measured = self.measured
        found = Findings(attributes={"selected_weights_": fit.shares})
        if not self.record.background:
            found.attributes["background_weight_"] = 0.0
        may_hide = measured.any_missing or measured.has_limits or measured.curved
        if may_hide and not measured.projected:
            find_unobserved(found, fit, self.components, measured)
        if self.holds_scale:
            found.messages["error_scale"] = (
                "The data cannot determine error_scale: all rows have the same error, so larger "
                "errors and smaller true spreads fit alike. It was held at 1, which the other "
                "estimates and their standard errors assume."
            )
        elif self.structure.fits_error_scale:
            find_loose_error_scale(found, fit, self.components)
        else:
            found.attributes["error_scale_"] = self.error_scale
        if "spread_coef" in fit.table.spans:
            vanished = (fit.estimates["variances"] == 0)[..., None] & fit.table.free["spread_coef"]
            if vanished.any():
                found.undetermined["spread_coef"] = vanished
                owners = components_named(vanished.any(axis=(1, 2)))
                found.messages["no_spread"] = (
                    f"The errors explain all the scatter of {owners} in some feature, so its "
                    "spread_coef_ is arbitrary and has no standard error."
                )
        if self.model.mixing.covariates:
            find_separated_weights(found, fit, "weight_covariates")
        if self.record.selected:
            find_hidden(found, fit, self.components, louis)
        return found

    def suspect(self, fit: Fit) -> Array | bool:
        """Flag the fits with a component whose rows mostly hide a feature."""
        block = fit.rows.gather()
        if (hidden := block.data.hidden) is None:
            return False
        weighted = fit.model.e_step(fit.runs, block).memberships * block.weight
        return (np.vecdot(weighted[:, None], hidden - 0.5) > 0).any(axis=(0, 1))

    def for_predictions(self, fit: Fit, sums: Sums, calibration: Calibration) -> dict[str, Any]:
        ratios = fit.table.unflatten(calibration.variance_ratios)
        errors = fit.table.unflatten(calibration.model_errors)
        is_incomplete = (
            not self.measured.is_normal or self.measured.projected or self.record.selected
        )
        if is_incomplete:
            ratios = with_lost_information(self.components, sums.components, errors, ratios)
        by_sums = is_incomplete or "spread_coef" in fit.table.spans
        block = None if by_sums or self.rows.n_units > MOST_ROWS_READ else self.rows.gather()

        def given(other: Fit) -> Predictive:
            own_sums = sums if other is fit else other.sums
            return predictive(fit.model, other.params, own_sums, ratios, block)

        # A scale is as good as known if it is as precise as the standard deviation of so many rows.
        doubt = errors.get("error_scale", 0) * np.sqrt(2 * MOST_ROWS_READ)
        is_loose = not self.holds_scale and doubt > fit.estimates.get("error_scale", 1)
        found = over_error_scales(fit, given) if is_loose else given(fit)
        return super().for_predictions(fit, sums, calibration) | {"predictive": found}

    def checked_name(self, number: int) -> str:
        return f"column {self.measured.named([number])}"

    def checked_value(self, number: int, value: float) -> float:
        centre, scale, _ = self.components.measured_frame
        return centre[number] + scale[number] * value

    def explain_collapse(self) -> str:
        if self.rows.n_units <= self.n_features:
            return (
                f"X has {self.n_features} features and only {self.rows.n_units} distinct rows; "
                "use fewer features, or covariance_type='diag'."
            )
        # The frame's centre is one of the values, and missing ones are held as 0.
        varies = self.rows.map(lambda block: np.any(block.data.values * block.weight, (1, 2)))
        is_exact = self.components.measured_frame.error == 0
        if (constant := np.flatnonzero(is_exact & ~np.any(varies, axis=0))).size:
            columns = self.measured.named(constant)
            return f"Column {columns} of X is constant; remove it, or give it an error."
        first_exact_row = self.measured.first_exact_row
        if np.any(self.components.frame.error) and first_exact_row is not None:
            return (
                f"Most rows have errors, but some, first row {first_exact_row}, have a "
                "variance of 0. Give these their real error, or remove them."
            )
        return (
            "The causes are repeated values, a lone outlier, or columns that are linear functions "
            "of others. Use fewer components, or give the rows their errors; rounding to a step h "
            "is a sample_error_var of h²/12. Across a line or plane, errors below 1e-5 of its "
            "extent count as exact."
        )
