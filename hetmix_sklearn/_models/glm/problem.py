"""The problem that `RegressionMixture` fits: its design, its model and its faults."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from ..._engine.core.block import Block, Frame
from ..._engine.core.mixing import MixingWeights, WeightCovariates
from ..._engine.core.mixture import EStep, Mixture
from ..._engine.core.protocol import Components
from ..._engine.execution.rows import Rows
from ..._engine.optimize.climb import NEGLIGIBLE_ROWS
from ..._engine.optimize.roots import HALF_THE_DIGITS
from ..._estimator import settings
from ..._estimator.mixing import find_separated_weights, labels_of, reference_units
from ..._estimator.normal import from_residuals, restricted
from ..._estimator.problem import Findings
from ..._estimator.reader import Arguments, read_columns
from ..._estimator.report.phrases import components_named, listed
from ..._inference.fit import Fit
from ..._inference.information import Louis, separated
from ..._typing import Array, Arrays
from ..gaussian.background_edges import first_background
from ..gaussian.covariates import Designs
from ..gaussian.faults import find_hidden
from ..gaussian.observation import ObservationModel
from ..gaussian.refined import RefinedProblem, RefinedRecord
from ..gaussian.selection import selected_mixture
from .components import RegressionComponents, RegressionTerms
from .design import FAR, Design
from .family import Family
from .held import Held
from .inputs import read_family, refuse_with_groups, regression_rows, require_gaussian
from .observed import ObservedComponents, observation_of


def cancels(slopes: Array, null: Array) -> bool:
    """Whether a function with these slopes by the coefficients is level along `Design.null`.

    The slopes come from differences, so they need cancel only to a quarter of their digits.
    """
    return bool((abs(slopes @ null) <= HALF_THE_DIGITS**0.5 * abs(slopes) @ abs(null)).all())


def row_weights(block: Block) -> Array:
    """The weight (n,) of each row, times that of its group."""
    return block.row_weights(block.weight)[0]


def _frame(block: Block, values: Array, error_var: Array | None = None) -> Frame:
    """The frame of values (d, n), in the rows that have weight."""
    errors = np.zeros(values.shape) if error_var is None else error_var
    return Frame.of(values, np.where(row_weights(block) > 0, errors, np.inf))


def build_design(raw: Rows, frame: Frame, intercept: bool, own: Array, shared: Array) -> Design:
    """The design that is orthonormal on the ordinary rows.

    One row with an x of 10⁹ would otherwise squeeze all the others into a point, and their digits
    would be lost wherever a component gives that row no weight.
    """
    used = np.r_[own, shared]

    def bounded_weights(block: Block) -> Array:
        """Weights under which no row counts for more than one at `FAR` typical deviations."""
        deviations = abs(block.data.design[used, 0].T - frame.centre[used])
        distance = (deviations / frame.scale[used]).max(axis=1, initial=FAR)
        return row_weights(block) * (FAR / distance) ** 2

    def totals(block: Block) -> Array:
        bounded = bounded_weights(block)
        n_far = np.count_nonzero(bounded < row_weights(block))
        return np.r_[bounded.sum(), n_far, block.data.design[:, 0] @ bounded]

    total, n_far, *moments = np.sum(raw.map(totals), axis=0)
    centre = np.array(moments) / total * intercept

    def factor(weights: Callable[[Block], Array]) -> Any:
        """R with R'R the mean of [1, x - centre][1, x - centre]', found without that square."""

        def of_block(block: Block) -> Any:
            centred = block.data.design[:, 0] - centre[:, None]
            columns = np.vstack([np.ones(block.n_rows), centred])
            return np.linalg.qr((columns * np.sqrt(weights(block) / total)).T, mode="r")

        return np.linalg.qr(np.vstack(raw.map(of_block)), mode="r")

    with_far_rows = factor(row_weights) if n_far else None
    return Design.orthonormal(
        centre, factor(bounded_weights), intercept, own, shared, with_far_rows
    )


def find_thin(
    found: Findings, fit: Fit, components: RegressionComponents, mean_weight: float
) -> Array:
    """Look for components with fewer rows than coefficients, and return their mask (K,)."""
    n_own = components.coef_layout.n_own
    fixed = np.column_stack([np.zeros(components.n_components), *components.terms[1].values()])
    thin = fit.sums.components.rows[0] < (n_own - fixed.sum(axis=1) - 0.1) * min(1, mean_weight)
    if thin.any():
        found.messages["thin"] = (
            f"There are fewer rows than coefficients ({n_own}) in {components_named(thin)}, "
            "which the data cannot determine. Use fewer components or features."
        )
    return thin


def find_separation(
    found: Findings, fit: Fit, components: RegressionComponents, thin: Array
) -> None:
    """Look for coefficients with no finite best value. ``thin`` components go unmentioned."""
    model = fit.model  # for workers, which must not be sent the fit with its rows
    width = components.layout.width

    def predictors(step: EStep, block: Block, direction: Array) -> tuple[Array, Array]:
        terms = cast(RegressionTerms, step.terms)
        weights = block.row_weights(step.memberships * block.weight) * terms.slopes.eta_eta
        own = model.split(direction).components[:, :width]
        return own[:, -len(terms.design) :] @ terms.design, weights[:, 0]

    information = components.coef_layout.fold_matrix(fit.sums.components.coef_information)[0]
    if held := components.held:
        # What is fixed is as well known as anything.
        closed = held.across @ held.across.T
        free = np.eye(len(closed)) - closed
        information = free @ information @ free + np.trace(information) * closed
    columns = model.layout.positions("coef", "shared_coef")
    masks = fit.table.unflatten(separated(fit, information, columns, predictors))
    intercept = found.undetermined["intercept"] = masks["intercept"]
    coef = found.undetermined["coef"] = masks["coef"]
    # A shared coefficient is blamed on all components only if none has one of its own.
    affected = intercept | coef[:, components.design.own].any(axis=1)
    affected = (affected if affected.any() else coef.any(axis=1)) & ~thin
    if affected.any():
        found.messages["separation"] = (
            f"There is separation in {components_named(affected)}: some rows are predicted "
            "perfectly, or a column does not vary there, so coefficients have no finite best "
            "value, and no standard error. Use fewer components or features."
        )


@dataclass(frozen=True, kw_only=True)
class RegressionRecord(RefinedRecord):
    """The unit (1,) in which y was fitted, and the columns of X that drive the weights.

    ``selected`` is as in a `GaussianRecord` of y.
    """

    scale: Any = None
    weight_columns: Any = None
    selected: bool = False


def _terms(logit: Design) -> Array:
    """The places of the intercept and of the weights' covariates among the 1 + p terms."""
    return np.r_[0, 1 + logit.own]


def mixture_of(
    components: Components,
    logit: Design | None = None,
    background: bool = False,
    reference: Sequence[Any] = (),
    labels: Any = None,
) -> Mixture:
    """The mixture with free weights, which depend on the design ``logit`` if there is one."""
    covariates = logit and WeightCovariates(logit.to_user[_terms(logit)], logit.own, reference)
    free = np.full(components.layout.n_components, np.nan)
    return Mixture(
        MixingWeights(free, background, covariates=covariates, labels=labels), components
    )


def with_weight_design(logit: Design | None, block: Block) -> Block:
    """A block in the user's units, with the design of any weights."""
    return replace(block, weight_design=logit.of(block.data.design)) if logit else block


def standardise(components: RegressionComponents, logit: Design | None, block: Block) -> Block:
    """The block in the units of the fit, with the design of any weights."""
    return components.standardise(with_weight_design(logit, block))


def encode(model: Mixture, logit: Design | None, estimates: Arrays, weight_columns: Array) -> Array:
    """The parameters (K, q) that published estimates stand for."""
    params = model.from_estimates(estimates)
    if logit and "weight_coef" in estimates:
        odds = np.zeros((len(params), len(logit.basis)))
        odds[:, 0] = estimates["weight_intercept"]
        odds[:, 1 + weight_columns] = estimates["weight_coef"]
        if model.mixing.background:
            odds[:, _terms(logit)] -= np.r_[
                estimates["background_intercept"], estimates["background_coef"]
            ]
        model.split(params).mixing[:] = logit.from_user(odds)
    return params


def _response_frame(block: Block) -> Frame:
    """The frame of y less its offset."""
    return _frame(block, block.data.y - block.data.offset, block.data.error_var)


class BaseRegressionProblem(RefinedProblem):
    """What the problems of both regressions share. Their ``components`` have a ``held``."""

    advice_without_y = ""
    reach = None

    def __init__(self, estimator: Any, given: Arguments, earlier: Any) -> None:
        super().__init__(estimator, given, earlier)
        settings.check_choice("fit_intercept", estimator.fit_intercept, (True, False))
        settings.check_choice("background", estimator.background, ("uniform", None))
        if given.y is None:
            raise ValueError(
                f"{type(estimator).__name__} requires y to be passed, but the target y is None."
                + self.advice_without_y
            )
        self.family = read_family(estimator.family)
        self.intercept = bool(estimator.fit_intercept)
        self.has_background = estimator.background is not None
        if self.has_background:
            require_gaussian(self.family, "background='uniform'")
        self.remember(model_type=self.family.name)

    def _column_frame(self, raw: Rows, used: Any, numbers: Array) -> Frame:
        """The frame of the columns in ``raw``. The ``used`` ones have these ``numbers`` in X."""
        frame = Frame.join(raw.map(lambda block: _frame(block, block.data.design[:, 0])))
        settings.check_scales(
            frame.scale[used], lambda j: f"Column {self.feature(numbers[j])} of X"
        )
        return frame

    def _observed(self, raw: Rows, frame: Frame, earlier: Any) -> tuple[Rows, ObservationModel]:
        """The ``raw`` rows of ``measured`` with any chances, and how they are observed."""
        raw, selection = self._with_selection(raw, earlier)
        background = None
        if self.has_background:
            background = first_background(self.measured, earlier.background)
        self.remember(background=background, reach=self.reach)
        return raw, observation_of(self.measured, frame, background, selection)

    @property
    def n_parameters(self) -> int:
        """Collinear columns count once. Without a background, one weight follows from the rest."""
        held = self.components.held
        redundant = 0 if self.has_background else self.model.mixing.width
        return self.model.layout.size - redundant - (held.n_fixed if held else 0)

    def _named(self, intercept: Any, columns: Array) -> str:
        """Some columns of X, and the intercept if that is true, in words."""
        names = [f"column {self.feature(j)}" for j in columns]
        return listed(["the intercept"] * int(intercept) + names)

    def _collinear(self, intercept: Any, columns: Array) -> dict[str, str]:
        """The warning about these aliased terms, if there are any."""
        if not (intercept or columns.size):
            return {}
        return {
            "collinear": f"X has constant or collinear columns: {self._named(intercept, columns)}. "
            "Predictions are not affected, but these coefficients are arbitrary and have no "
            "standard errors."
        }


class RegressionProblem(BaseRegressionProblem):
    """The checked parameters and rows of one call of `fit`."""

    def __init__(self, estimator: Any, given: Arguments, earlier: RegressionRecord) -> None:
        super().__init__(estimator, given, earlier)
        k = estimator.n_components
        p = self.n_features
        family = self.family
        settings.check_integer("n_components", k, 1)
        if self.has_background and given.groups is not None:
            refuse_with_groups("background")
        if family.has_units:
            self.edge_advice = "State the cut, with y as Measurements that have bounds=."
        settings.check_size(p, k, k * (p + 3) * (p + 1) // 2)
        shared, drivers, unused = (
            read_columns(name, getattr(estimator, name), given.X)
            for name in ("shared_features", "weight_features", "excluded_features")
        )
        for column in np.intersect1d(unused, shared):
            raise ValueError(
                f"Column {self.feature(column)} is in shared_features and excluded_features."
            )
        own = np.setdiff1d(np.arange(p), np.r_[shared, unused])

        raw, _, measured = regression_rows(
            family,
            given,
            drivers,
            to_fit=True,
            as_measured=self.has_background,
            tails=self.record.error_tails,
        )
        is_curved = measured is not None and measured.curved
        self.can_separate = family.is_discrete or given.y_limit is not None or is_curved
        weighted = self._pooled(self.weighted(raw, k), measured)
        # Most laws rule out the background that a Gaussian family advises.
        self.misfit_advice = (Family if self.record.laws else family).if_misfit
        raw = self.in_order(weighted)
        self.n_samples = float(sum(raw.map(lambda block: row_weights(block).sum())))

        used = np.r_[own, shared, drivers]
        columns = self._column_frame(raw, used, used)
        self.design = build_design(raw, columns, self.intercept, own, shared)
        if not self.design.basis.size:
            raise ValueError(
                "There is no coefficient to fit: fit_intercept is False, and every column of X is "
                "zero or in excluded_features."
            )
        frame = Frame(np.zeros(1), np.ones(1))
        if family.has_units:
            frame = Frame.join(raw.map(_response_frame))
            frame = frame._replace(centre=frame.centre * self.intercept)
            settings.check_scales(frame.scale, lambda _: "y")
        self.components: Any = self._with_held(
            RegressionComponents(k, family, self.design, frame), estimator
        )

        is_normal = family.has_units
        if measured:
            self.measured = measured._replace(rows=raw)
            raw, observation = self._observed(weighted, frame, earlier)
            self.components = ObservedComponents.of(self.components, observation)
            self.remember(selected=observation.selection is not None)
            is_normal = observation.is_plain

        self.logit = (
            build_design(raw, columns, True, drivers, drivers[:0]) if drivers.size else None
        )
        self.rows = raw.apply(partial(standardise, self.components, self.logit))
        reference = reference_units(self.rows) if self.logit else []
        labels = labels_of(given, raw, k, self.has_background, to_fit=True)
        self.model = mixture_of(
            self._with_tails(self.components), self.logit, self.has_background, reference, labels
        )
        if self.record.selected:
            # The design tells it that a row's chance depends on more than its error.
            designed = self.measured._replace(designs=Designs(cast(Any, self.design)))
            self.model = selected_mixture(self.model, self.components, self.rows, designed, 0)
        self.model = restricted(self, is_normal)
        if is_normal and k == 1:
            self.deviations = from_residuals
        if k == 1:
            self.batched = "y", "design", "offset", "trials", "observed", "error_var"
        if self.model.is_single and not self.record.selected:
            self.batched += "values", "errors", "missing", "limit", "mean_design"
        self.remember(scale=frame.scale, weight_columns=drivers, held=self.components.terms[1])

    def _with_held(self, components: RegressionComponents, estimator: Any) -> RegressionComponents:
        """The components with the estimator's fixed intercepts and coefficients."""
        layout = components.coef_layout
        aliased = self.design.aliased
        held = Held.read(
            estimator,
            lambda flat: components.coefficients(flat[:, layout.index]),
            layout.size,
            {"intercept": aliased[0], "coef": aliased[1:]},
            self.feature_names,
        )
        for column in self.design.shared if held else ():
            if len(np.unique(cast(Held, held).values["coef"][:, column])) > 1:
                raise ValueError(
                    f"Column {self.feature(column)} is in shared_features, so fixed_coef must "
                    "hold the same for it in every component."
                )
        return replace(components, held=held)

    def restore(self, estimates: Arrays, record: RegressionRecord) -> Array:
        return encode(self.model, self.logit, estimates, record.weight_columns)

    def sort_key(self, params: Array) -> Array:
        estimates = self.model.components.estimates(self.model.split(params).components)
        own = self.design.own
        if self.design.intercept or not own.size:
            return estimates["intercept"]
        return estimates["coef"][..., own[0]]

    def aliased(self) -> Arrays:
        masks = {"intercept": self.design.aliased[0], "coef": self.design.aliased[1:]}
        if logit := self.logit:
            # The log-odds of the first component are 0 by definition.
            odds = np.outer(np.arange(self.model.n_components) > 0, logit.aliased[_terms(logit)])
            masks |= {"weight_intercept": odds[:, 0], "weight_coef": odds[:, 1:]}
        return masks

    def is_estimable(self, slopes: Arrays) -> bool:
        if logit := self.logit:
            odds = np.c_[slopes["weight_intercept"], slopes["weight_coef"]]
            if not cancels(odds, logit.null[_terms(logit)]):
                return False
        return cancels(np.c_[slopes["intercept"], slopes["coef"]], self.design.null)

    def checked_name(self, number: int) -> str:
        return "y"

    def checked_value(self, number: int, value: float) -> float:
        centre, scale, _ = self.components.frame
        return centre[0] + scale[0] * value

    def explain_collapse(self) -> str:
        return (
            "A regression passes exactly through its rows when it has no more rows than "
            "coefficients, or when y repeats. Use fewer components or features, or give y its "
            "errors with sample_error_var."
        )

    def suspect(self, fit: Fit) -> Array | bool:
        """Flag the fits in which some row's predictor has next to no data behind it."""
        if not self.can_separate:
            return False
        design = fit.rows.gather().data.matrix
        information = fit.sums.components.coef_information[:, 0]
        variances = (design * np.linalg.solve(information, design)).sum(axis=-2)
        return ~(abs(variances).max(axis=-1) < 1 / NEGLIGIBLE_ROWS)

    def examine(self, fit: Fit, louis: Louis | None) -> Findings:
        found = Findings()
        thin = find_thin(found, fit, self.components, self.n_samples / self.rows.n_units)
        if self.can_separate:
            find_separation(found, fit, self.components, thin)
        if self.record.selected:
            found.attributes["selected_weights_"] = fit.shares
            find_hidden(found, fit, self.components, louis)
            # It marks a component that has run away by the Gaussian mixture's keys.
            if (ran_away := found.undetermined.get("variances")) is not None:
                for key in ("intercept", "coef", "dispersion"):
                    mask = ran_away if key == "coef" else ran_away[:, 0]
                    found.undetermined[key] = found.undetermined.get(key, False) | mask
        if self.logit and not self.model.is_single:
            find_separated_weights(found, fit, "weight_features")
        aliased = self.design.aliased | (self.logit.aliased if self.logit else False)
        found.messages |= self._collinear(aliased[0], np.flatnonzero(aliased[1:]))
        return found
