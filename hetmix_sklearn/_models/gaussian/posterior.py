"""What a fitted mixture says about the true values of new objects and of measured rows.

Along each principal direction f of a component, V + δ f f' changes the likelihood of a row as if
it had one value, with the precision p = f'Pf and the residual f'z/p. So each direction is a small
meta-analysis. Its mean is integrated out under a flat prior. Its spread gets a prior that is flat
in the logarithm of the total variance (Jeffreys'), which for exact rows gives Student's prediction
interval. A few quantiles of that posterior then stand for all of it.
"""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr, softmax

from ..._engine.core.block import Block, take_runs
from ..._engine.core.charts import ZERO_SHARE
from ..._engine.core.matrices import (
    SMALLEST_VARIANCE,
    diagonal,
    is_singular,
    outer,
    pack,
    packed_index,
    square_root,
)
from ..._engine.core.mixture import Mixture
from ..._engine.core.protocol import Sums
from ..._typing import Array, Arrays
from .background import Background
from .components import GaussianComponents
from .kernels import GaussianSums, GaussianTerms
from .lifted import given_the_rest, sandwiched, show_rows, times
from .measured import Measured, standardise
from .structure import Structure
from .tracks import Tracks
from .univariate import Terms

# With more rows the likelihood has the shape that equal errors would give it.
MOST_ROWS_READ = 300
# This many quantiles stand for the posterior of a variance, which has a grid of this many cells.
_N_QUANTILES = 9
_N_CELLS = 48
# The grid reaches this many standard errors of the log of the total variance down and up.
_REACH_DOWN = 5
_REACH_UP = 9
# The quantiles are merged if the variance is known this well.
_NEGLIGIBLE = 0.02
# Rows that scatter too much count as fewer, but not as fewer than this: the tails would run wild.
_FEWEST_TRUSTED = 20
# This keeps divisors above 0 for a component with no rows, and its square does not underflow.
_TINY = 1e-100


class Predictive(NamedTuple):
    """M weighted sets of parameters, in the user's units. The doubt in a mean is added to its V.

    Attributes
    ----------
    weights : array of shape (M,)
    means : array of shape (M, K, d)
    spreads : array of shape (M, K, e)
        Packed, in the `predictive_structure`.
    excess : array of shape (K, e)
        By how much true values scatter about the fitted mean beyond the fitted spread.
    fitted : array
        The `fingerprint` of the estimates that all this belongs to.
    """

    weights: Array
    means: Array
    spreads: Array
    excess: Array
    fitted: Array


def fingerprint(estimates: Arrays) -> Array:
    """The means and covariances in one array, to tell whether a user has changed them."""
    return np.r_[np.ravel(estimates["means"]), np.ravel(estimates["covariances"])]


def predictive_structure(structure: Structure) -> Structure:
    """An untied structure, for the doubt in the means differs by component and by feature."""
    return Structure("full" if structure.is_matrix else "diag", structure.n_features)


class _Changed(NamedTuple):
    """What follows from changes δ of the variances, as arrays (M, K, G, s).

    Twice the log-likelihood rises by ``gain`` less ``widening``, which is Σ log(1 + δ p). The best
    mean moves by ``shift``, and has the variance ``doubt``.
    """

    widening: Array
    gain: Array
    shift: Array
    doubt: Array


class _Directions(NamedTuple):
    """Each row's weight, p and f'z, as arrays (K, G, s, n), and if the mean is free, (K, G, s)."""

    weight: Array
    precision: Array
    score: Array
    free_mean: Array

    def given(self, change: Array) -> _Changed:
        widened = np.maximum(1 + change[..., None] * self.precision, _TINY)
        shrunk = self.weight / widened
        doubt = self.free_mean / (np.vecdot(shrunk, self.precision) + _TINY)
        pull = np.vecdot(shrunk, self.score)
        return _Changed(
            widening=np.vecdot(np.log(widened), self.weight),
            gain=change * np.vecdot(shrunk, self.score**2) + pull**2 * doubt,
            shift=pull * doubt,
            doubt=doubt,
        )


def _directions(
    model: Mixture, params: Array, sums: Sums, axes: Array, block: Block | None
) -> _Directions:
    """Project the rows onto the principal ``axes``. Without a block, their sums stand in."""
    components = cast(GaussianComponents, model.components)
    structure = components.structure
    free = structure.vectors(components.free_means).max(axis=-1, keepdims=True)
    free = free & (not structure.shared_means)
    if block is None:
        # Two rows of equal error, one spread to either side, with as much information as all.
        total = components.blocks(sums.components.precision)[0]
        squares = structure.vectors(sums.components.squared_precision)[0]
        rows = diagonal(total) ** 2 / (squares + _TINY)
        rows = rows.mean(axis=-1, keepdims=True)[..., None] + _TINY
        precision = diagonal(axes.mT @ total @ axes)[..., None] / rows
        return _Directions(
            rows * [0.5, 0.5], precision * [1, 1], np.sqrt(precision) * [-1, 1], free
        )
    step = model.e_step(params[None], block)
    score, precision = cast(GaussianTerms, step.terms).per_row()
    score = structure.vectors(score[:, :, 0].T)[..., None, :] @ axes
    precision = diagonal(axes.mT @ components.blocks(precision[:, :, 0].T) @ axes)
    precision, score = (
        np.moveaxis(a, 0, -1) for a in np.broadcast_arrays(precision, score[..., 0, :])
    )
    weight = (step.memberships * block.weight)[:, None] * (precision > 0)
    return _Directions(weight, precision, score, free)


def _quantiles(
    rows: _Directions, structure: Structure, fitted: Array, trust: Array, levels: Array
) -> Array:
    """The posterior quantiles (M, K, G, s) of each variance, where the total is about 1."""
    pooled = structure.pool
    weight = rows.weight[None]
    n_rows = pooled(weight.sum(axis=-1)) + _TINY
    first = pooled(np.vecdot(weight, rows.precision))
    second = pooled(np.vecdot(weight, rows.precision**2))
    n_effective = first**2 / (second + _TINY) + _TINY
    trust = np.maximum(trust, np.minimum(_FEWEST_TRUSTED / n_effective, 1))
    error = np.sqrt(2 / np.maximum(trust * n_effective, 1))
    # Cells are even in log(τ + sqrt(τ² + noise)): like τ near 0, and like its log far from it.
    noise = np.maximum(1 - fitted, ZERO_SHARE)
    # One very precise row sets the unit, and the others lie this far above it in the logarithm.
    logs = np.vecdot(weight, np.log(np.where(weight > 0, rows.precision, 1)))
    above = np.maximum(-pooled(logs) / n_rows, 0) * (n_effective < 2)
    reach = np.concatenate([-_REACH_DOWN * error, _REACH_UP * error + above])
    ends = np.maximum((fitted + noise) * np.exp(reach) - noise, 0)
    low, high = np.log(np.sqrt(ends) + np.sqrt(ends + noise))

    def variances(cells: Array) -> Array:
        position = np.exp(low + (high - low) * cells / _N_CELLS)
        return np.square(position - noise / position) / 4

    grid = variances(np.arange(0.5, _N_CELLS)[:, None, None, None])
    changed = rows.given(grid - fitted)
    of_mean = np.log(np.where(rows.free_mean, changed.doubt, 1))
    # The prior is worth two more rows, and each of the other directions costs one.
    extra = (3 - fitted.shape[-1]) * pooled(changed.widening) / n_rows
    cell_sizes = np.log(grid * (grid + noise))
    likelihood = trust * pooled(changed.gain + of_mean - changed.widening)
    mass = softmax((likelihood - extra + cell_sizes) / 2, axis=0) + _TINY
    below = mass.cumsum(axis=0) - mass
    return variances(((levels[:, None, None, None, None] - below) / mass).clip(0, 1).sum(axis=1))


def _packed(variances: Array, axes: Array) -> Array:
    """The packed matrices (..., e) with these variances (..., G, s) along the axes."""
    packed = pack((axes * variances[..., None, :]) @ axes.mT)
    return packed.reshape(*packed.shape[:-2], -1)


def with_lost_information(
    components: GaussianComponents, sums: GaussianSums, errors: Arrays, ratios: Arrays
) -> Arrays:
    """Multiply the ``ratios`` by how much more the estimates vary than their sums of P suggest.

    That is what a selection, limits or an error scale cost. ``errors`` are the standard errors.
    """
    scale = components.frame.scale
    precision = diagonal(components.blocks(sums.precision)).reshape(-1, len(scale))
    means = np.square(errors["means"] / scale) * precision
    variances = np.square(errors["variances"] / scale**2) * sums.squared_precision[0] / 2
    return {
        "means": ratios["means"] * np.fmax(means, 1),
        "variances": ratios["variances"] * np.fmax(variances, 1),
    }


def predictive(
    model: Mixture, params: Array, sums: Sums, ratios: Arrays, block: Block | None
) -> Predictive:
    """Average over the doubt in a fit (K, q), from its sums and, if they are few, its rows.

    ``ratios`` (K, d) say how much more ``"means"`` and ``"variances"`` vary than the model allows.
    """
    components = cast(GaussianComponents, model.components)
    structure = components.structure
    own = model.split(params).components
    fitted, axes = take_runs(components.principal_axes(own[None], sums.components), 0)
    rows = _directions(model, params, sums, axes, block)
    nodes, weights = hermegauss(_N_QUANTILES)
    weights = weights / weights.sum()
    of_means, of_spreads = (
        structure.vectors(ratios[key]).mean(-1, keepdims=True) for key in ("means", "variances")
    )

    trust = 1 / of_spreads[: len(fitted), : fitted.shape[1]]
    quantiles = _quantiles(rows, structure, fitted, trust, ndtr(nodes))
    # A component with no rows says nothing about itself, and has no weight either.
    used = rows.weight.sum(axis=-1) > 1e-3
    changes = np.where(used & components.free_spreads[:, None, None], quantiles - fitted, 0)
    changed = rows.given(changes)
    shifts = np.where(used, changed.shift, 0)
    doubts = np.where(used, changed.doubt, 0) * of_means

    # The top two quantiles have almost no weight, but with few rows they would outweigh the others.
    excess = changes + doubts + shifts**2
    excess = np.tensordot(weights, np.minimum(excess, excess[-3]), 1).clip(0)
    if (np.abs(changes[_N_QUANTILES // 2 + 1]) <= _NEGLIGIBLE * fitted).all():
        changes, shifts, doubts = np.average([changes, shifts, doubts], 1, weights, keepdims=True)
        weights = np.ones(1)

    scale = structure.vectors(components.frame.scale)[..., None]
    user_axes = scale * axes
    free_axes = user_axes * structure.vectors(components.free_means)[..., None]
    estimates = components.estimates(own)
    held = ~components.free_spreads[:, None]
    shifts = (free_axes @ shifts[..., None]).reshape(-1, *estimates["means"].shape)
    as_fitted = structure.from_attribute(estimates["covariances"], len(own))
    spreads = np.where(held, as_fitted, _packed(fitted + changes, user_axes))
    of_shared_mean: Array | float = 0
    if structure.shared_means:
        root = scale * components.shared_mean_root(own[None], sums.components)
        of_shared_mean = _packed(of_means[0], root).ravel()
    excess_axes = np.where(held[..., None, None], free_axes, user_axes)
    return Predictive(
        weights=weights,
        means=estimates["means"] + shifts,
        spreads=spreads + _packed(doubts, free_axes) + of_shared_mean,
        excess=_packed(excess, excess_axes) + of_shared_mean,
        fitted=fingerprint(estimates),
    )


# A row takes no gaps over from a component that is this much less likely than its own.
_UNLIKELY = 0.01


def _entries_last(entries: Array) -> Array:
    """Turn the entries (e, K, 1, n) of a single run to (K, n, e)."""
    return entries[:, :, 0].transpose(1, 2, 0)


def _spreads(components: GaussianComponents, params: Array) -> Array:
    """Each V: as variances (K, d) if V + S is diagonal, and else as matrices (K, d, d)."""
    structure = components.structure
    unpack = structure.variances if components.is_diagonal else structure.matrices
    return unpack(structure.split(params).spreads)


def _centres(components: GaussianComponents, params: Array, score: Array, data: Measured) -> Array:
    """The posterior means μ + V z, (K, n, d), for the scores z (d, K, 1, n)."""
    if data.has_tracks:
        tracks = Tracks(components.structure, params[None], data)
        return _entries_last(tracks.means + times(tracks.covariances, score))
    spreads = _spreads(components, params)
    score = _entries_last(score)
    shifts = spreads[:, None] * score if components.is_diagonal else score @ spreads
    return components.structure.split(params).means[:, None] + shifts


def component_posteriors(
    components: GaussianComponents, params: Array, block: Block
) -> tuple[Array, Array]:
    """Means (K, n, d) and covariances (K, n, d, d) of the true values, given the component.

    They are μ + V z and V - G V, with G = V P. Without limits and projections the latter is
    computed as (I - G) V (I - G)' + G S G', which keeps its digits when the error is far below the
    spread. The block must carry its errors.
    """
    identity = np.eye(components.d)
    lifted = components.observation.lifted
    score, precision = components.evaluate(params[None], block).per_row()
    centres = _centres(components, params, score, block.data)
    spreads = _spreads(components, params)[:, None]
    if block.data.has_tracks:
        stretch = _entries_last(Tracks(components.structure, params[None], block.data).stretch)
        spreads = spreads * (stretch**2 if components.is_diagonal else outer(stretch, stretch))
    precision = _entries_last(precision)
    if components.is_diagonal:
        gain = spreads * precision
        errors = block.data.finite_variances[:, 0].T
        left = abs(1 - gain) * spreads if lifted else (1 - gain) ** 2 * spreads + gain**2 * errors
        return centres, left[..., None] * identity

    gain = spreads @ precision[..., packed_index(components.d)]
    if lifted:
        left = spreads - gain @ spreads
    else:
        unexplained = (identity - gain) @ square_root(spreads)
        left = unexplained @ unexplained.mT + gain @ block.data.error_matrices() @ gain.mT
    # Under a singular error, rounding can leave a variance of zero just below it.
    return centres, np.where(identity, abs(left), (left + left.mT) / 2)


def _background_posterior(background: Background, data: Measured) -> tuple[Array, Array]:
    """The mean (1, n, d) and covariance of the true values of rows from the background.

    Near an edge, the errors keep their correlations.
    """
    true = background.true_values(data, data.error_variances)
    variances = true.var().T
    errors = data.error_matrices()
    ratios = np.sqrt(variances / np.maximum(diagonal(errors), SMALLEST_VARIANCE))
    ratios[np.isinf(_error_variances(data))] = 0
    covariances = errors * outer(ratios, ratios)
    np.einsum("naa->na", covariances)[:] = variances
    return true.mean().T[None], covariances[None]


def _cut_posteriors(
    components: GaussianComponents, params: Array, feature: int, data: Measured
) -> Terms:
    """The posteriors (n, K) of one true feature, each a normal distribution that one limit cuts.

    It is the feature's own limit, or else the first. Others act through their first two moments.
    """
    observation = components.observation
    structure = components.structure
    limited = data.limit != 0
    features = np.indices(limited.shape)[0]
    is_own = (features == feature) & (not observation.projected)
    picks = features == (limited * (1 + is_own)).argmax(axis=0)
    others = data._replace(missing=picks & limited | ~data.present, limit=data.limit * ~picks)

    # The value behind that limit, given the rest of its row.
    mean, spread, errors, lift, _ = observation.moments(structure, params[None], data)
    _, score, precision, _ = show_rows(mean, spread, errors, others, components.is_diagonal)
    index = packed_index(len(limited))
    total = (spread + errors[:, None])[index]
    directions, centre, variance = given_the_rest(
        picks[None, :, None], mean, total, score, precision
    )
    std = np.sqrt(variance[0, 0])
    ends = (data.intervals().sum(axis=1, where=picks, keepdims=True) - centre) / std

    # The true value, from its covariances with the measured ones.
    tracks = Tracks(structure, params[None], data)
    prior = tracks.stretched(structure.matrices(structure.split(params[None]).spreads))[feature]
    cross = (prior if lift is None else times(lift.swapaxes(0, 1), prior))[None]
    true_mean = tracks.means[feature] + times(cross, score)
    true_variance = np.maximum(prior[feature] - sandwiched(cross, precision[index]), 0)
    rho = times(cross, directions[0]) / std / np.sqrt(true_variance + SMALLEST_VARIANCE)
    cuts = np.concatenate([ends, rho.clip(-1, 1)])
    return Terms(true_mean[0, :, 0].T, true_variance[0, :, 0].T, cuts[:, :, 0].T)


def without_unlikely_gaps(memberships: Array, unobserved: Array) -> Array:
    """Memberships (K, n) without unlikely components that have an ``unobserved`` (K, d) feature."""
    unlikely = memberships < _UNLIKELY * memberships.max(axis=0)
    unlikely[: len(unobserved)] &= unobserved.any(axis=1, keepdims=True)
    unlikely[len(unobserved) :] = False  # A background shows every feature.
    kept = np.where(unlikely, 0, memberships)
    return kept / kept.sum(axis=0)


def _error_variances(data: Measured) -> Array:
    """The error variances (n, d) of the true features: infinite for one that was not measured."""
    if data.projection is not None:
        return np.full_like(data.projection[0, :-1, 0].T, np.inf)
    variances = data.error_variances
    return (variances if data.limit is None else np.where(data.limit, np.inf, variances))[:, 0].T


def _weigh(memberships: Array, unobserved: Array, data: Measured) -> tuple[Array, Array]:
    """The memberships (K, n) to average with, and a factor of 1 or NaN (n, d) for each true value.

    NaN is for a feature that is ``unobserved`` (K, d) in the row's most probable component or, if
    the row lacks the feature too, in any that is not unlikely.
    """
    if not unobserved.any() or data.projection is not None:
        return memberships, np.ones_like(unobserved[:1], dtype=float)
    memberships = without_unlikely_gaps(memberships, unobserved)
    variances = _error_variances(data)
    unobserved = np.pad(unobserved, [(0, len(memberships) - len(unobserved)), (0, 0)])
    guessed = (memberships.T @ unobserved > 0) & np.isinf(variances)
    unknown = guessed | (unobserved[memberships.argmax(axis=0)] & (variances > 0))
    return memberships, np.where(unknown, np.nan, 1)


def denoise(
    model: Mixture,
    params: Array,
    unobserved: Array,
    covariances: bool,
    excess: Array | None,
    raw: Block,
) -> tuple[Array, ...]:
    """Posterior means (n, d) and, if asked, covariances (n, d, d), all in the user's units.

    The covariances are about those means, for true values with spreads wider by the ``excess``.
    """
    components = wider = cast(GaussianComponents, model.components)
    own = wider_params = model.split(params).components
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    if excess is not None:
        wider = replace(components, structure=predictive_structure(components.structure))
        means, spreads, _ = components.structure.split(own)
        wider_params = np.c_[means, spreads + excess / wider.structure.packed(outer(scale, scale))]
        wider_params = np.c_[wider_params, components.structure.slopes(own)]

    compiled = None
    if model.backend.is_compiled:
        wanted = _spreads(wider, wider_params) if covariances else None
        compiled = cast(Any, model.backend).true_values(model, params, block, wanted)
    if compiled is not None:
        mean, total = compiled
    else:
        step: Any = model.e_step(params[None], block, -np.inf)
        memberships, known = _weigh(step.with_background[:, 0], unobserved, block.data)
        scale = scale * known
        centres = _centres(components, own, step.terms.per_row()[0], block.data)
        if (background := components.observation.background) is not None:
            flat_centres, flat_spreads = _background_posterior(background, block.data)
            centres = np.concatenate([centres, flat_centres])
        mean = np.einsum("kn,kna->na", memberships, centres)
        if covariances:
            centres[: len(own)], spreads = component_posteriors(wider, wider_params, block)
            if background is not None:
                spreads = np.concatenate([spreads, flat_spreads])
            spreads += outer(centres - mean, centres - mean)
            total = np.einsum("kn,knab->nab", memberships, spreads)

    noisy = _error_variances(raw.data) > 0
    values = centre + scale * mean
    values = values if noisy.all() else np.where(noisy, values, raw.data.values[:, 0].T)
    return (values, total * outer(scale * noisy, scale * noisy)) if covariances else (values,)


def feature_posteriors(
    model: Mixture, params: Array, unobserved: Array, feature: int, prior_means: Array, raw: Block
) -> tuple[Any, ...]:
    """The fields of the `Distribution` of one feature's true values, in the user's units.

    Means are counted from the ``prior_means`` (K,), so that a point mass stays exactly in place.
    """
    components = cast(GaussianComponents, model.components)
    centre, scale, _ = components.frame
    block = standardise(raw, components.frame)
    data = block.data
    own = model.split(params).components
    memberships = model.e_step(params[None], block, -np.inf).with_background[:, 0]
    memberships, known = _weigh(memberships, unobserved, data)
    if data.limit is None:
        centres, spreads = component_posteriors(components, own, block)
        terms = Terms(centres[..., feature].T, spreads[..., feature, feature].T)
    else:
        terms = _cut_posteriors(components, own, feature, data)
    origins = components.structure.split(own).means[:, feature]
    if (background := components.observation.background) is not None:
        flat = background.true_values(data, data.error_variances)
        terms = terms.followed_by(
            Terms(flat.means[feature], flat.variances[feature], flat.cuts[feature])
        )
        memberships = np.r_[memberships[:-1], memberships[-1] * flat.weights.T]
        extra = (0, len(background.shares))
        origins = np.pad(origins, extra)
        prior_means = np.pad(prior_means, extra, constant_values=centre[feature])

    noisy = _error_variances(raw.data)[:, [feature]] > 0
    values = np.nan if components.observation.projected else raw.data.values[feature].T
    means = np.where(noisy, prior_means + scale[feature] * (terms.means - origins), values)
    variances = scale[feature] ** 2 * terms.variances * noisy
    known = known[:, [feature]]
    return memberships.T, means * known, variances * known, terms.cuts


def hidden_components(covariances: Array, shared_error: Array | None, raw: Block) -> Array:
    """Mark the components (K,) that have no density at any row: no spread where it is exact."""
    if shared_error is None:
        variances = _error_variances(raw.data)[raw.weight[0] > 0]
    else:
        variances = diagonal(shared_error)[None]
    hidden = np.ones(len(covariances), dtype=bool)
    for exact in np.unique(variances == 0, axis=0):
        hidden &= exact.any() and is_singular(covariances[:, exact][:, :, exact])
    return hidden
