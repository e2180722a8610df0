"""The distribution of a new true value, averaged over what the rows leave open about μ and V.

Along each principal direction f of a component, V + δ f f' changes the likelihood of a row as if
it had one value, with the precision p = f'Pf and the residual f'z/p. So each direction is a small
meta-analysis. Its mean is integrated out under a flat prior. Its spread gets a prior that is flat
in the logarithm of the total variance (Jeffreys'), which for exact rows gives Student's prediction
interval. A few quantiles of that posterior then stand for all of it.
"""

from typing import NamedTuple, cast

import numpy as np
from numpy.polynomial.hermite_e import hermegauss
from scipy.special import ndtr, softmax

from .._core.block import Block
from .._core.mixture import Mixture
from .._core.records import take_runs
from .._core.sums import Sums
from .._linalg.basis import ZERO_SHARE
from .._linalg.packed import diagonal, pack
from .._typing import Array, Arrays
from .components import GaussianComponents
from .kernels import GaussianSums, GaussianTerms
from .structure import Structure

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
