"""The problem that `HeteroscedasticGaussianMixture` fits."""

from functools import partial
from typing import Any

import numpy as np

from .._core import partitions
from .._core.block import Block
from .._core.frame import Frame
from .._core.mixing import ConstantWeights
from .._core.mixture import Mixture
from .._execution.passes import total_pass
from .._gaussian.components import GaussianComponents
from .._gaussian.measured import frame_of, standardise
from .._gaussian.structure import Structure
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

COVARIANCE_TYPES = ("full", "tied", "diag", "spherical")


def gaussian_components(
    structure: Structure, frame: Frame, fixed_values: Array, measured: MeasuredRows
) -> GaussianComponents:
    """The components for rows whose errors are like these."""
    if (shared_error := measured.shared_error) is not None:
        shared_error = shared_error / outer(frame.scale, frame.scale)
    some_exact = measured.first_exact_row is not None
    return GaussianComponents(
        structure, frame, fixed_values, shared_error, some_exact, measured.correlated
    )


def encode(model: Mixture, components: GaussianComponents, estimates: Arrays) -> Array:
    """The parameters (K, q) that published estimates stand for."""
    weights = np.asarray(estimates["weights"])
    covariances = np.asarray(estimates["covariances"])
    spreads = components.structure.from_attribute(covariances, len(weights))
    values = components.encode(np.c_[estimates["means"], spreads])
    return model.assemble(weights, np.where(np.isnan(components.fixed), values, components.fixed))


class GaussianProblem(Problem):
    """The checked parameters and rows of one call of `fit`."""

    def __init__(self, estimator: Any, observations: Observations, sample_weight: Any) -> None:
        settings.check_common(estimator)
        settings.check_choice("covariance_type", estimator.covariance_type, COVARIANCE_TYPES)
        k, d = estimator.n_components, observations.values.shape[1]
        names = observations.feature_names
        self.n_features, self.feature_names = d, names
        self.structure = structure = Structure(estimator.covariance_type, d)
        n_spreads = 1 if structure.name == "tied" else k
        settings.check_size(d, k, k - 1 + k * d + n_spreads * structure.width)

        def parameters(pattern: str, fixed: bool) -> tuple[Array, Array]:
            def given(part: str) -> tuple[str, Any]:
                name = pattern.format(part)
                square = part == "covariances" and structure.is_matrix
                return name, read_parameter(name, getattr(estimator, name), observations, square)

            means = read_means(*given("means"), k, d, fixed)
            spreads = read_covariances(*given("covariances"), k, structure, fixed)
            return read_weights(*given("weights"), k, fixed), np.hstack([means, spreads])

        fixed_weights, fixed_values = parameters("fixed_{}", fixed=True)
        self.initial = parameters("{}_init", fixed=False)
        distinguishing = np.c_[self.initial][:, : 1 + d if structure.name == "tied" else None]
        self.user_order = not np.isnan(distinguishing).all()

        measured = measured_rows(observations, sample_weight, to_fit=True)
        raw, shared_error, _, self.first_exact_row, self.any_missing, _ = measured
        if raw.in_memory:
            raw = raw.apply(Block.canonical)
        self.n_samples = raw.total_weight
        check_enough_rows(raw, k, "rows")
        variances = np.zeros(d) if shared_error is None else diagonal(shared_error)
        frame = self._frame(raw.map(partial(frame_of, shared_variances=variances)))
        self.rows = raw.apply(partial(standardise, frame=frame))
        self.components = gaussian_components(structure, frame, fixed_values, measured)
        self.model = Mixture(ConstantWeights(fixed_weights), self.components)
        self.state = {
            "kind": structure.name,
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

    def restore(self, estimates: Arrays, state: dict[str, Any]) -> Array:
        return encode(self.model, self.components, estimates)

    def first_start(self, seed: int) -> Array | None:
        """What the user left out comes from the rows nearest to each mean, or from k-means."""
        (weights, values), components, d = self.initial, self.components, self.n_features
        if np.isnan(np.c_[weights, values]).all():
            return None
        values = np.where(np.isnan(components.fixed), components.encode(values), components.fixed)
        if np.isnan(np.c_[weights, values]).any():
            block, rng = self.rows.sample(5000, (seed,)), np.random.default_rng(seed)
            means = values[:, :d]
            if np.isnan(means).any():
                means = components.starts.fresh(block, np.zeros(1, dtype=int), rng)[1][0, :, :d]
                means = np.where(
                    np.isnan(values[:, :d]), means[np.argsort(means[:, 0])], values[:, :d]
                )
            memberships = partitions.nearest(
                components.starts.points(block, 1, rng), means.T[..., None]
            )
            guessed = components.starts.from_memberships(block, memberships)[0]
            values = np.where(np.isnan(values), guessed, values)
            weights = np.where(
                np.isnan(weights), partitions.shares(memberships, block.weight)[0], weights
            )
        return self.model.assemble(weights, values)

    def sort_key(self, params: Array) -> Array:
        return self.model.split(params)[1][..., 0]

    def free(self) -> Arrays:
        structure, free = self.structure, np.isnan(self.components.fixed)
        spreads = structure.to_attribute(free[:, self.n_features :]).astype(bool)
        return {
            "weights": self.free_weights(),
            "means": free[:, : self.n_features],
            "covariances": np.tril(spreads) if structure.is_matrix else spreads,
        }

    def examine(self, fit: Fit) -> Findings:
        """Look for features that the rows of a component all but never show."""
        if not self.any_missing:
            return Findings({}, {})
        model, params = fit.model, fit.params[None]

        def counts(block: Block) -> Array:
            memberships = model.e_step(params, block).responsibilities[:, 0]
            missing = block.fields["missing"][:, 0].T
            return (memberships * block.weight) @ np.stack([~missing, missing])

        row_weight = min(1, self.n_samples / self.rows.n_units)
        seen, unseen = total_pass(model, self.rows, counts) / row_weight
        free, structure = np.isnan(self.components.fixed), self.structure
        free_means, own_spread = free[:, : self.n_features], structure.name in ("full", "diag")
        free_spreads = free[:, -1:] & own_spread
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

    def explain_collapse(self) -> str:
        # The frame's centre is one of the values, and missing ones are held as 0.
        varies = self.rows.map(lambda block: np.any(block.fields["values"] * block.weight, (1, 2)))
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
