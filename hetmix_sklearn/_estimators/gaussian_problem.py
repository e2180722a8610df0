"""The problem that `HeteroscedasticGaussianMixture` fits."""

from functools import partial
from typing import Any

import numpy as np

from .._core.block import Block
from .._core.frame import Frame
from .._core.mixing import ConstantWeights
from .._core.mixture import Mixture
from .._core.sums import Sums
from .._execution.passes import total_pass
from .._gaussian.components import GaussianComponents
from .._gaussian.measured import frame_of, standardise
from .._gaussian.observation import ObservationModel
from .._gaussian.predictive import MOST_ROWS_READ, predictive
from .._gaussian.structure import Structure
from .._inference.calibration import Calibration
from .._inference.fit import Fit
from .._linalg.packed import diagonal, outer
from .._pipeline.observations import Observations
from .._report.phrases import listed
from .._typing import Array, Arrays
from . import settings
from .gaussian_inputs import (
    MeasuredRows,
    measured_rows,
    read_covariances,
    read_means,
    read_parameter,
    read_weights,
)
from .problem import Findings, Problem, check_enough_rows
from .weights import weighted_rows

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


def gaussian_components(
    structure: Structure, frame: Frame, fixed_values: Array, measured: MeasuredRows
) -> GaussianComponents:
    """The components for rows whose errors are like these."""
    if (shared_error := measured.shared_error) is not None:
        shared_error = shared_error / outer(frame.scale, frame.scale)
    some_exact = measured.first_exact_row is not None
    observation = ObservationModel(len(frame.scale), shared_error, measured.correlated, some_exact)
    return GaussianComponents(structure, frame, fixed_values, observation)


def mixture_of(
    structure: Structure, frame: Frame, estimates: Arrays, measured: MeasuredRows
) -> tuple[Mixture, GaussianComponents, Array]:
    """The mixture with these estimates, for rows like these; its components; its parameters."""
    layout = structure.layout(len(estimates["weights"]))
    free = np.full((layout.n_components, layout.width), np.nan)
    components = gaussian_components(structure, frame, free, measured)
    model = Mixture(ConstantWeights(np.full(layout.n_components, np.nan)), components)
    return model, components, model.from_estimates(estimates)


class GaussianProblem(Problem):
    """The checked parameters and rows of one call of `fit`."""

    def __init__(self, estimator: Any, observations: Observations, sample_weight: Any) -> None:
        settings.check_common(estimator)
        settings.check_choice("covariance_type", estimator.covariance_type, COVARIANCE_TYPES)
        k, d = estimator.n_components, observations.values.shape[1]
        names = observations.feature_names
        self.n_features, self.feature_names = d, names
        self.structure = structure = Structure(estimator.covariance_type, d)
        n_spreads, layout = 1 if structure.tied else k, structure.layout(k)
        settings.check_size(d, k, k - 1 + k * d + n_spreads * structure.width)

        def parameters(pattern: str, fixed: bool) -> tuple[Array, Array]:
            def given(key: str) -> tuple[str, Any]:
                name = pattern.format(key)
                square = key == "covariances" and structure.is_matrix
                return name, read_parameter(name, getattr(estimator, name), observations, square)

            means = read_means(*given("means"), k, d, fixed)
            spreads = read_covariances(*given("covariances"), k, structure, fixed)
            return read_weights(*given("weights"), k, fixed), layout.join(
                mean=means, spread=spreads
            )

        fixed_weights, fixed_values = parameters("fixed_{}", fixed=True)
        self.initial = parameters("{}_init", fixed=False)
        weights, values = self.initial
        self.user_order = not np.isnan(np.c_[weights, values[:, ~layout.shared]]).all()

        measured = measured_rows(observations, sample_weight, to_fit=True)
        raw, shared_error, _, self.first_exact_row, self.any_missing, _ = measured
        raw, self.sampling = weighted_rows(raw, estimator.weight_type, sample_weight is not None)
        if raw.in_memory:
            raw = raw.apply(partial(Block.canonical, merge=not self.sampling))
        self.n_samples = raw.total_weight
        check_enough_rows(raw, k, "rows")
        variances = np.zeros(d) if shared_error is None else diagonal(shared_error)
        frame = self._frame(raw.map(partial(frame_of, shared_variances=variances)))
        self.rows = raw.apply(partial(standardise, frame=frame))
        self.components = gaussian_components(structure, frame, fixed_values, measured)
        self.model = Mixture(ConstantWeights(fixed_weights), self.components)
        self.state = {
            "model_type": structure.name,
            "centre": frame.centre,
            "scale": frame.scale,
            "units": observations.units,
            "y_unit": None,
            "keywords": {"sample_error_var": observations.error_var is not None},
        }

    def _frame(self, frames: list[Frame]) -> Frame:
        centre, scale, error = Frame.join(frames)
        if np.isnan(centre).any():
            raise ValueError(
                f"Column {self.feature(int(np.isnan(centre).argmax()))} of X has no observed "
                "value: it is NaN, or has infinite variance, in every row with weight. Remove it."
            )
        settings.check_scales(scale, lambda j: f"Column {self.feature(j)} of X")
        if self.structure.name == "spherical":
            scale = np.full(len(scale), scale.max())
        return Frame(centre, scale, error)

    def first_start(self, seed: int) -> Array | None:
        (weights, values), components = self.initial, self.components
        if np.isnan(np.c_[weights, values]).all():
            return None
        values = np.where(np.isnan(components.fixed), components.encode(values), components.fixed)
        if np.isnan(np.c_[weights, values]).any():
            block, rng = self.rows.sample(5000, (seed,)), np.random.default_rng(seed)
            weights, values = components.starts.completed(block, weights, values, rng)
        return self.model.assemble(weights, values)

    def examine(self, fit: Fit) -> Findings:
        """Look for features that the rows of a component all but never show."""
        if not self.any_missing:
            return Findings({}, {})
        model, params = fit.model, fit.params[None]

        def counts(block: Block) -> Array:
            memberships = model.e_step(params, block).memberships[:, 0]
            missing = block.data.missing[:, 0].T
            return (memberships * block.weight) @ np.stack([~missing, missing])

        row_weight = min(1, self.n_samples / self.rows.n_units)
        seen, unseen = total_pass(model, self.rows, counts) / row_weight
        structure, free_means = self.structure, self.components.free_means
        free_spreads = self.components.free_spreads[:, None] & (structure.name in ("full", "diag"))
        # A mean needs a value, and a spread another.
        lacking = (seen < free_means + free_spreads * 1 - 0.5) & (unseen > np.maximum(seen, 1))
        if not lacking.any():
            return Findings({}, {})
        spreads = lacking & free_spreads
        pairs = structure.packed(spreads[:, :, None] | spreads[:, None])
        cases = (f"column {self.feature(j)} in component {k}" for k, j in np.argwhere(lacking))
        message = (
            f"There is at most one observed value of {listed(cases)}. Its mean and spread there "
            "are arbitrary, so denoise and condition give NaN for it. Remove the column, or fix "
            "those parameters."
        )
        masks = {"covariances": structure.to_attribute(pairs), "variances": spreads}
        masks["means"] = lacking & free_means
        return Findings({"unobserved": message}, masks, lacking)

    def predictive(self, fit: Fit, sums: Sums, calibration: Calibration) -> dict[str, Array]:
        ratios = fit.table.unflatten(calibration.variance_ratios)
        find = partial(predictive, fit.model, fit.params, sums, ratios)
        few = self.rows.n_units <= MOST_ROWS_READ
        return (self.rows.on_sample(find, MOST_ROWS_READ, ()) if few else find(None))._asdict()

    def checked_value(self, number: int, value: float) -> float:
        centre, scale, _ = self.components.frame
        return centre[number] + scale[number] * value

    def explain_collapse(self) -> str:
        # The frame's centre is one of the values, and missing ones are held as 0.
        varies = self.rows.map(lambda block: np.any(block.data.values * block.weight, (1, 2)))
        constant = np.flatnonzero(~np.any(varies, axis=0) & (self.components.frame.error == 0))
        if self.rows.n_units <= self.n_features:
            return (
                f"X has {self.n_features} features and only {self.rows.n_units} distinct rows; "
                "use fewer features, or covariance_type='diag'."
            )
        if constant.size:
            columns = listed(map(self.feature, constant))
            return f"Column {columns} of X is constant; remove it, or give it an error."
        if np.any(self.components.frame.error) and self.first_exact_row is not None:
            return (
                f"Most rows have errors, but some, first row {self.first_exact_row}, have a "
                "variance of 0. Give these their real error, or remove them."
            )
        return (
            "The causes are repeated values, a lone outlier, or columns that are linear functions "
            "of others. Use fewer components, or give the rows their errors; rounding to a step h "
            "is a sample_error_var of h²/12. Across a line or plane, errors below 1e-5 of its "
            "extent count as exact."
        )
