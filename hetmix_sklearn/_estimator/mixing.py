"""What the mixing weights of any model need from its rows: their covariates and known labels."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, cast

import numpy as np

from .._engine.core.block import Block
from .._engine.core.mixing import UNLABELLED, Labels, MixingWeights
from .._engine.core.mixture import NUMPY, EStep
from .._engine.execution.rows import Rows
from .._inference.fit import Fit
from .._inference.information import separated
from .._typing import Array
from .problem import Findings
from .reader import Arguments


def with_labels(block: Block, labels: Any) -> Block:
    """The block with any checked labels (n,), which are NaN where unknown."""
    if labels is None:
        return block
    return replace(block, labels=np.where(np.isnan(labels), UNLABELLED, labels).astype(int)[None])


def _labels_in(block: Block) -> Array:
    return np.unique(cast(Array, block.labels))


def labels_of(
    given: Arguments, rows: Rows, n_components: int, background: bool = False, to_fit: bool = False
) -> Labels | None:
    """The `Labels` of the rows, if any were given. Raises for one that is of no component."""
    if given.X.incomplete.labels is None:
        return None
    found = np.concatenate(rows.map(_labels_in))
    if (found >= n_components).any():
        raise ValueError(
            f"labels holds {found.max()}, but n_components={n_components} numbers them from 0 "
            f"to {n_components - 1}. Count labels from 0, or use more components."
        )
    # In scikit-learn, -1 marks a row with no label. Only a NaN shows that it does not here.
    if -1 in found and not (background and (UNLABELLED in found or not to_fit)):
        raise ValueError(
            "labels holds -1, which needs a background to stand for, and other rows that are NaN. "
            "If it marks the rows that have no label, pass np.where(labels < 0, np.nan, labels)."
        )
    numbers = np.arange(n_components)
    return Labels(numbers, np.where(np.isin(numbers, found), numbers, np.nan))


def _reference_blocks(total_weight: float, chunk: Block) -> list[tuple[Array, Array]]:
    design = MixingWeights.design(chunk)
    shares = chunk.weight[0] / total_weight
    slices = (slice(first, first + 4096) for first in range(0, chunk.n_units, 4096))
    return [(design[:, units], shares[units]) for units in slices]


def reference_units(rows: Rows) -> list[tuple[Array, Array]]:
    """`WeightCovariates.reference`, in blocks short enough to evaluate for many runs."""
    return list(chain(*rows.map(partial(_reference_blocks, rows.total_weight))))


def find_separated_weights(found: Findings, fit: Fit, parameter: str) -> None:
    """Look for coefficients of the mixing weights with no finite best value."""
    model = fit.model

    def predictors(step: EStep, block: Block, direction: Array) -> tuple[Array, Array]:
        prior = model.mixing.shares_of(step.log_weights)[:, 0]
        change = np.zeros(prior.shape)
        change[: model.n_components] = model.split(direction).mixing @ model.mixing.design(block)
        return change - (prior * change).sum(axis=0), prior * block.weight

    # Adding one predictor to all changes nothing, so a background or else the first is held.
    moving = np.flatnonzero(np.isnan(model.mixing.fixed))[int(not model.mixing.background) :]
    if not moving.size:
        return
    columns = model.split(model.layout.index[moving]).mixing.ravel()
    if model.backend.is_compiled:
        # A compiled pass has only a stand-in for this information.
        fit = replace(fit, model=replace(model, backend=NUMPY))
    sums = fit.sums.mixing
    information = sums.derivatives.information if sums.metric is None else sums.metric
    information = information[0][np.ix_(columns, columns)]
    masks = fit.table.unflatten(separated(fit, information, columns, predictors))
    for key in masks.keys() & model.mixing.log_odds(model.split(fit.params).mixing).keys():
        found.undetermined[key] = masks[key]
        if masks[key].any():
            found.messages["weight_separation"] = (
                f"There is separation in the mixing weights: {parameter} predict a "
                "component perfectly, so weight_coef_ has no finite best value."
            )
