"""The way back from the attributes of a fitted Gaussian mixture to a model for new rows."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import DensityMixin
from sklearn.utils.validation import check_is_fitted

from ..._data.checks import ROUNDING
from ..._data.containers import as_numeric
from ..._data.measurements import Measurements
from ..._data.meta_estimators import refuse_lost_keywords
from ..._data.observations import read_observations
from ..._engine.core.block import Block, Frame, map_arrays
from ..._engine.core.matrices import TINY, is_singular
from ..._engine.core.mixing import MixingWeights, weights_attributes
from ..._engine.core.mixture import Mixture
from ..._engine.core.selected import SelectedMixture
from ..._engine.core.table import Table
from ..._engine.execution.rows import Rows
from ..._engine.execution.work import pass_cost, row_pass
from ..._estimator import settings
from ..._estimator.base import BaseMixture
from ..._estimator.memory import remembered
from ..._estimator.mixing import labels_of
from ..._estimator.problem import Query
from ..._estimator.reader import Arguments
from ..._typing import Array, Arrays
from .background import Background
from .background_edges import rescaled
from .compiled.backend import with_backend
from .components import GaussianComponents
from .covariates import Covariates, Designs
from .faults import ALL_WEIGHTS
from .few_rows import MOST_ENTRIES, FewRows, PlainMixture
from .fitted_tails import ErrorTails
from .inputs import MeasuredRows, measured_rows
from .measured import standardise
from .posterior import hidden_components
from .predictive import Predictive, doubt_in_means, fingerprint, predictive_structure
from .problem import GaussianProblem, GaussianRecord, encoded, gaussian_components
from .selection import Reach, with_selection
from .structure import Structure, gaussian_attributes
from .tracks import Tracks
from .varying import slope_attributes

# The arrays with an entry for each component that only a model with covariates has.
OF_COVARIATES = ("mean_coef", "spread_coef", "weight_intercept", "weight_coef", "has_fixed_weight")


class FittedMixture(ErrorTails, DensityMixin, BaseMixture[GaussianRecord]):
    """Reads new rows as the fit did, and rebuilds its model from the public attributes."""

    _problem_type = GaussianProblem
    _record_type = GaussianRecord

    backend: str

    means_: Array
    covariances_: Array
    error_scale_: float
    _varied_from: tuple[Any, Any]

    @cached_property
    def selected_weights_(self) -> Array:
        """A fit sets this. It is worked out only for the varied models that `interval` makes."""
        check_is_fitted(self)
        if not self._record.selected:
            return self.weights_
        fitted, problem = self._varied_from
        if problem is None:
            raise TypeError(
                "Under a selection, an interval of selected_weights_ needs the training rows."
            )
        # The shares of a few typical rows differ from those of all by a constant.
        params = np.array([problem.restore(m._estimates(), self._record) for m in (self, fitted)])
        varied, unvaried = problem.model.selected_shares(params)
        return fitted.selected_weights_ * (varied / unvaried)

    def _predictive(self, plug_in: bool) -> Predictive | None:
        """The parameter sets that stand for the uncertainty of the fit, if it is to be used."""
        settings.check_choice("plug_in", plug_in, (True, False))
        record = self._record
        sets = record.predictive
        if plug_in or not (sets and record.calibration):
            return None
        # Attributes that were set by hand have no uncertainty that the fit knows of.
        now = fingerprint(self._estimates())
        unchanged = now.shape == sets.fitted.shape and np.allclose(now, sets.fitted, 1e-14, 0)
        return sets if unchanged else None

    def _prior(self, plug_in: bool) -> tuple[Structure, Arrays]:
        """The mixture of the true values: the fitted one, or one with K terms for each set."""
        estimates = self._known_estimates()
        if (sets := self._predictive(plug_in)) is None:
            return self._structure, estimates
        structure = predictive_structure(self._structure)
        for key in estimates.keys() & OF_COVARIATES:
            estimates[key] = np.concatenate([estimates[key]] * len(sets.weights))
        if "weight_intercept" in estimates:
            estimates["weight_intercept"] += np.log(sets.weights).repeat(len(self.weights_))
        for key, of_sets in {"mean_coef": sets.mean_coef, "doubt": sets.doubts}.items():
            if of_sets is not None:
                estimates[key] = np.concatenate(of_sets)
        return structure, estimates | {
            "weights": np.outer(sets.weights, estimates["weights"]).ravel(),
            "means": np.concatenate(sets.means),
            "covariances": structure.to_attribute(np.concatenate(sets.spreads)),
        }

    def _new_rows(
        self, X: Any, y: Any, sample_error_var: Any = None, sample_weight: Any = None
    ) -> Arguments:
        errors = {"sample_error_var": sample_error_var}
        refuse_lost_keywords(self, errors)
        return self._arguments(X, y, errors | {"sample_weight": sample_weight})

    def _measured(self, X: Any, sample_error_var: Any, per_row: bool = False) -> MeasuredRows:
        return self._rows_of(self._new_rows(X, None, sample_error_var), per_row)

    def _rows_of(self, given: Arguments, per_row: bool = False, scale: Any = None) -> MeasuredRows:
        """New rows, with their designs and any labels, under the fitted error scale or another."""
        scale = self.error_scale_ if scale is None else scale
        record = self._record
        covariates = record.covariates
        if covariates is None and given.X.incomplete.covariates is not None:
            raise ValueError("These rows have covariates, but the model was fitted without any.")
        prior = record.variance_prior
        if prior and record.fits_error_scale:  # The fit pooled the errors as they were stated.
            prior = prior.scaled(scale)
        measured = measured_rows(
            given, scale, per_row=per_row, covariates=covariates, tails=self.error_tails_
        ).pooled(prior)
        labels = labels_of(given, measured.rows, len(self.weights_), bool(record.background))
        return measured._replace(labels=labels).designed(covariates, self.n_features_in_)

    def _given(self, given: Any) -> MeasuredRows:
        """The argument ``given`` of a model with covariates."""
        error_trend = cast(Covariates, self._record.covariates).error_trend
        if isinstance(given, Measurements):
            return self._measured(given, None)
        if given is None or error_trend:
            raise ValueError(
                f"The populations depend on {'the errors' if error_trend else 'covariates'}, so "
                "say for which rows: pass given=X, with Measurements such as the training rows."
            )
        blank = np.zeros((len(as_numeric(given, "given")), self.n_features_in_))
        rows = read_observations(Measurements(blank, 0, covariates=given), None)
        return self._rows_of(Arguments(rows))

    def _tracks(self, given: Any, contrasts: Array, plug_in: bool) -> tuple[Array, ...]:
        """The mixture of some true contrasts (c, d) in each of the given rows.

        That is its weights (n, K) with any background's last, its means (n, K, c) and its
        covariances (n, K, c, c). Unless ``plug_in``, they are those of `_prior`.
        """
        measured = self._given(given)
        structure, prior = self._prior(plug_in)
        d = self.n_features_in_
        unit = Frame(np.zeros(d), np.ones(d))
        model, params = mixture_with(structure, prior, unit, self._background, measured)
        components = cast(GaussianComponents, model.components)
        own = model.split(params[None]).components

        def of_block(block: Block) -> tuple[Array, ...]:
            tracks = Tracks(components.structure, own, block.data)
            spreads = tracks.spreads
            if "doubt" in prior:
                doubts = doubt_in_means(structure, prior["doubt"], block)
                spreads = spreads + doubts.transpose(2, 3, 0, 1)[:, :, :, None]
            found = (
                model.expected_memberships(params[None], block),
                np.tensordot(contrasts, tracks.means, 1),
                np.einsum("xa,yb,ab...->xy...", contrasts, contrasts, spreads),
            )
            by_row = (each.T[:, 0] for each in found)
            return tuple(np.broadcast_to(a, (block.n_rows, *a.shape[1:])) for a in by_row)

        return row_pass(model, measured.rows, of_block)

    @property
    def _designs(self) -> Designs:
        covariates = self._record.covariates
        return covariates.designs(self.n_features_in_) if covariates else Designs()

    @property
    def _names(self) -> Any:
        return getattr(self, "feature_names_in_", None)

    @property
    def _structure(self) -> Structure:
        record = self._record
        return Structure(
            record.model_type,
            self.n_features_in_,
            record.shared_means,
            record.fits_error_scale,
            record.fits_tails,
        )

    @property
    def _frame(self) -> Frame:
        record = self._record
        return Frame(record.centre, record.scale)

    @property
    def _background(self) -> Background | None:
        return rescaled(self._record.background, 1 / self.error_scale_)

    @property
    def _unobserved(self) -> Array:
        """The features (K, d) that each component's training rows never showed."""
        mask = self._record.unobserved
        return np.zeros(np.shape(self.means_), dtype=bool) if mask is None else mask

    def _labels(self, components: Array) -> Array:
        """Numbers of components, with -1 for the background."""
        return np.where(components < len(self.weights_), components, -1)

    def _packed(self, covariances: ArrayLike) -> Array:
        """The spreads (..., K, e) of an array shaped like ``covariances_``, or of a stack."""
        return self._structure.from_attribute(np.asarray(covariances), len(self.weights_))

    @property
    def _matrices(self) -> Array:
        """The ``covariances_`` as (K, d, d), whatever their type."""
        return self._structure.matrices(self._packed(self.covariances_))

    def _variances(self, covariances: ArrayLike) -> Array:
        """The diagonals (..., K, d) of an array shaped like ``covariances_``, or of a stack."""
        return self._structure.variances(self._packed(covariances))

    def _singular(self, among: Array) -> Array:
        """The numbers of the components in a mask (K,) that have no spread in some direction."""
        blocks = self._structure.blocks(self._packed(self.covariances_)[among])
        return np.flatnonzero(among)[is_singular(blocks).any(axis=1)]

    def _known_estimates(self) -> Arrays:
        """The estimates as arrays, even if they were set by hand. Raises if some are NaN."""
        if np.isnan(self.means_).any():
            raise ValueError(
                "means_ holds NaN. condition gives that for a feature that the object's component "
                "never showed in the training rows, about which the model says nothing."
            )
        estimates = {key: np.asarray(value) for key, value in self._estimates().items()}
        if "weight_coef" in estimates:
            estimates["has_fixed_weight"] = self._record.has_fixed_weight
        return estimates

    def _require_density(self, measured: MeasuredRows) -> None:
        """Raise if no row could show a component, whose mass would then be missing unnoticed."""
        has_exact_rows = measured.first_exact_row is not None and not measured.projected
        if not has_exact_rows or "collapse" in self.diagnostics_:
            return
        singular = self._singular(np.greater(self.weights_, ROUNDING))
        if not singular.size:
            return
        find = partial(hidden_components, self._matrices[singular], measured.shared_error)
        for k in singular[np.all(measured.rows.map(find), axis=0)]:
            raise ValueError(
                f"The true values have no density: component {k} has a singular covariance, so its "
                f"weight of {self.weights_[k]:.2g} lies on a point, line or plane. Pass a small "
                "positive sample_error_var to smooth it, or draw from the model with sample."
            )

    def _model(self, measured: MeasuredRows, selection: Any = None) -> tuple[Mixture, Array]:
        """The fitted mixture, rebuilt from the public attributes, with its parameters."""
        model, params = self._for_any_rows()
        own = cast(GaussianComponents, model.components)
        free = own.fixed_values[:, : own.structure.layout(1).width]
        components = gaussian_components(
            own.structure, own.frame, free, measured, self._background, selection
        )
        mixing = _with_labels(model.mixing, measured)
        return (Mixture if selection is None else SelectedMixture)(mixing, components), params

    @remembered
    def _for_any_rows(self) -> tuple[Mixture, Array]:
        """The fitted mixture for exact rows. Its weights and parameters serve for all others."""
        exact = Arguments(read_observations(np.zeros((1, self.n_features_in_)), None))
        measured = measured_rows(exact)._replace(designs=self._designs)
        estimates = self._known_estimates()
        return mixture_with(self._structure, estimates, self._frame, self._background, measured)

    @remembered
    def _plain(self) -> PlainMixture | None:
        """The fitted mixture, if it is a few normal components that each have a density."""
        record = self._record
        weights = self._known_estimates()["weights"]
        has_more = record.background or record.covariates or record.laws or record.error_tails
        if has_more or len(weights) * self.n_features_in_**2 > MOST_ENTRIES:
            return None
        if "collapse" in self.diagnostics_ or is_singular(self._matrices).any():
            return None
        log_weights = np.log(np.maximum(weights / weights.sum(), TINY))
        log_heights = log_weights - self.n_features_in_ / 2 * np.log(2 * np.pi)
        return PlainMixture(log_heights, np.array(self.means_), self._matrices)

    def _weighed(self, X: Any, sample_error_var: Any, for_density: bool = False) -> Query | FewRows:
        """New rows with the fitted model. Only their density depends on any selection."""
        given = self._new_rows(X, None, sample_error_var)
        if (plain := self._plain()) and (few := plain.weigh(given, self.error_scale_)):
            return few
        measured = self._rows_of(given)
        if not for_density:
            return self._query_of(measured)
        query = self._selected_query(measured)
        self._require_density(measured)
        return query

    def _for_one_pass(self, model: Mixture, rows: Rows) -> Mixture:
        return with_backend(model, self.backend, pass_cost(model, rows.n_units))

    def _query_of(self, measured: MeasuredRows, selection: Any = None) -> Query:
        """The rows with the fitted model."""
        model, params = self._model(measured, selection)
        rows = measured.rows.apply(partial(standardise, frame=self._frame))
        return Query(self._for_one_pass(model, rows), params, rows, n_jobs=self.n_jobs)

    def _selected_query(self, measured: MeasuredRows) -> Query:
        """The rows with the fitted model, under the selection that they have passed."""
        return self._query_of(*with_selection(measured, self._reach(measured)))

    def _reach(self, measured: MeasuredRows) -> Reach | None:
        """Where to tabulate a completeness: as the fit did, so that no row sways another."""
        if measured.completeness is None:
            return None
        kept = self._record.reach
        if kept and len(kept.centre) == measured.n_measured:
            return kept.holding(measured)
        if measured.projected:
            return Reach.of(measured)
        reach = 6 * np.sqrt(self._variances(self.covariances_))
        box = np.array([(self.means_ - reach).min(axis=0), (self.means_ + reach).max(axis=0)])
        return Reach(box, *self._frame[:2]).holding(measured, always=True)

    def _query(self, X: Any, y: Any = None, **keywords: Any) -> Query:
        given = self._new_rows(X, y, **keywords)
        measured = self._rows_of(given)
        rows, sampling = self._query_weights(measured.rows, given.weight)
        return self._selected_query(measured._replace(rows=rows))._replace(sampling=sampling)

    def _unbounded(self) -> Arrays:
        return ALL_WEIGHTS

    def _with_derived(self, arrays: Arrays) -> Arrays:
        return arrays | {"stds": np.sqrt(self._variances(arrays["covariances"]))}

    def _table(self) -> Table:
        # A mixture from `condition` has no free parameters, and lists only its covariances.
        k = len(self.weights_)
        record = self._record
        free = defaultdict[str, Any](bool, record.free)
        own = gaussian_attributes(
            self._structure, k, free["means"], free["covariances"], free["error_scale"]
        )
        weights, *rest = weights_attributes(k, free["weights"], bool(record.background))
        designs = self._designs
        own += slope_attributes(self._structure, designs, free)
        if logit := designs.weight:
            fixed = np.where(record.has_fixed_weight, self.weights_, np.nan)
            mixing = MixingWeights(fixed, bool(record.background), covariates=logit.for_weights())
            weights, *rest = mixing.attributes
        return Table((weights, *own, *rest))


def mixture_with(
    structure: Structure,
    estimates: Arrays,
    frame: Frame,
    background: Background | None,
    measured: MeasuredRows,
) -> tuple[Mixture, Array]:
    """The mixture with these estimates, for rows like these, and its parameters (K, q)."""
    k = len(estimates["weights"])
    plain = Structure(structure.name, structure.n_features)
    free = np.full((k, plain.layout(k).width), np.nan)
    components = gaussian_components(plain, frame, free, measured, background, None)
    mixing = MixingWeights(np.full(k, np.nan), bool(background))
    if logit := measured.designs.weight:
        fixed = np.where(estimates["has_fixed_weight"], estimates["weights"], np.nan)
        mixing = replace(mixing, fixed=fixed, covariates=logit.for_weights())
    model = Mixture(_with_labels(mixing, measured), components)
    return model, encoded(model, estimates)


def _with_labels(mixing: MixingWeights, measured: MeasuredRows) -> MixingWeights:
    """The weights, with any labels of the rows. Sets of parameters repeat the components."""
    if measured.labels is None:
        return mixing
    repeated = partial(np.resize, new_shape=len(mixing.fixed))
    return replace(mixing, labels=map_arrays(repeated, measured.labels))
