"""The mixture of the features that one object lacks, given those that it has."""

from typing import Any, cast

import numpy as np

from ..._engine.core.matrices import outer
from ..._estimator.reader import Arguments
from .components import GaussianComponents
from .inputs import one_object
from .measured import standardise
from .posterior import component_posteriors, without_unlikely_gaps
from .published import attributes_of
from .structure import Structure

_KEPT_BY_CONDITION = (
    "error_scale_",
    "sliver_gain_",
    "converged_",
    "n_iter_",
    "n_parameters_",
    "n_samples_",
)


def conditioned(mixture: Any, X: Any, sample_error_var: Any) -> Any:
    """The result of a fitted mixture's ``condition``."""
    record = mixture._record
    d = mixture.n_features_in_
    row = one_object(X, sample_error_var, d, mixture._names, record.units)
    given = Arguments(row.with_limit_var(record.limit_var))
    mixture._check_arguments(given, ["sample_error_var"])
    measured = mixture._rows_of(given, per_row=True)
    raw = measured.rows.gather()
    if raw.data.missing is None:
        raise ValueError("X gives every feature. Mark those that are wanted with NaN.")
    wanted = np.flatnonzero(raw.data.missing)
    model, params = mixture._model(measured)
    components = cast(GaussianComponents, model.components)
    block = standardise(raw, components.frame)
    means, spreads = component_posteriors(components, model.split(params).components, block)
    memberships = model.e_step(params[None], block, -np.inf).with_background[:, 0]

    k = len(params)
    structure = Structure(record.model_type, len(wanted))
    centre = record.centre[wanted]
    scale = record.scale[wanted]
    unobserved = mixture._unobserved[:, wanted]
    weights = without_unlikely_gaps(memberships, unobserved).ravel()
    gaps = np.where(unobserved & (weights[:k, None] > 0), np.nan, 1)
    spreads = spreads[:, 0][:, wanted[:, None], wanted] * np.outer(scale, scale)
    if structure.name in ("full", "diag"):
        spreads *= outer(gaps, gaps)
    units = record.units or []
    attributes = attributes_of(
        structure,
        weights[:k],
        centre + scale * means[:, 0, wanted] * gaps,
        structure.to_attribute(structure.packed(spreads)).copy(),
        None if mixture._names is None else mixture._names[wanted],
        units=[units[j] for j in wanted] if len(units) == d else None,
        limit_var=np.broadcast_to(given.X.limit_var, d)[wanted],
        weighted=record.weighted,
        sampling=record.sampling,
        error_tails=mixture.error_tails_,
        at_maximum=record.at_maximum,
        centre=centre,
        scale=scale,
        background=record.background and record.background.of_features(wanted),
        unobserved=unobserved,
    )
    conditional = type(mixture)(
        background=record.background and "uniform", random_state=mixture.random_state
    )
    conditional.__dict__.update(
        attributes | {name: getattr(mixture, name) for name in _KEPT_BY_CONDITION},
        background_weight_=float(weights[k:].sum()),
        diagnostics_=dict(mixture.diagnostics_),
    )
    return conditional
